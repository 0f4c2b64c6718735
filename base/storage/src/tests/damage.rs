//! Damage costs only the frame that it hits, and is reported exactly.

use super::format::{FILE_HEADER, FRAME_HEADER, FrameHeader, RECORD_HEADER};
use super::*;

const BODY: u64 = 40;

/// Positions 0 to 9 are in a segment, and 10 to 15 in three groups of the journal.
fn stocked() -> (MemoryDisk, LogId) {
    let mut rig = Rig::new();
    let log = rig.storage.create_log(0);
    rig.storage.put(b"old".to_vec(), b"1".to_vec());
    rig.append(log, 10, BODY as usize);
    rig.checkpoint();
    for group in 0..3 {
        rig.storage.put(b"new".to_vec(), vec![group]);
        rig.append(log, 2, BODY as usize);
        rig.settle();
    }
    rig.disk.remove(format::BALLAST).unwrap();
    (rig.disk, log)
}

/// Where each frame's own bytes lie in the file.
fn frames_in(disk: &MemoryDisk, name: &str) -> Vec<(u64, Range<u64>)> {
    let bytes = contents(disk, name);
    let body_at = |position| bytes.windows(BODY as usize).position(|it| it == body(position, BODY as usize)).unwrap();
    let (positions, size, start): (_, _, &dyn Fn(u64) -> u64) = match name.get(..7).unwrap_or_default() {
        "segment" => (0..10, FRAME_HEADER + BODY, &|position| FILE_HEADER + position * (FRAME_HEADER + BODY)),
        "journal" => (10..16, BODY, &|position| body_at(position) as u64),
        _ => return Vec::new(),
    };
    positions.map(|position| (position, start(position)..start(position) + size)).collect()
}

fn refusal(disk: &MemoryDisk) -> String {
    let before = everything(disk);
    let error = Storage::open(Box::new(disk.clone()), OPTIONS, 9).err().expect("it should refuse to open");
    assert!(everything(disk) == before, "a refusal must touch nothing");
    assert_eq!(error.to_string().contains("hourglass salvage"), !matches!(error, OpenError::OtherFormat { .. }));
    error.to_string()
}

#[test]
fn a_flipped_bit_in_any_byte_of_any_file_costs_only_the_frame_it_is_in() {
    let (original, log) = stocked();
    assert_eq!(files(&original, "").len(), 6);
    for (name, length) in files(&original, "") {
        let frames = frames_in(&original, &name);
        for offset in 0..length {
            let disk = original.image();
            disk.flip_bit(&name, offset);
            let hit = Vec::from_iter(frames.iter().filter(|(_, bytes)| bytes.contains(&offset)).map(|frame| frame.0));
            let mut rig = Rig::open(&disk, OPTIONS, 2);
            assert_eq!(rig.rollback, None, "{name} at {offset}");
            if name == format::SNAPSHOT || (name.starts_with("journal") && !hit.is_empty()) {
                assert!(rig.notes[0].contains(&name), "{name} at {offset}");
            }
            for _ in ["from the journal", "after a checkpoint"] {
                assert_eq!((rig.storage.head(log), rig.lost(log)), (16, hit.clone()), "{name} at {offset}");
                assert_eq!((rig.storage.get(b"old"), rig.storage.get(b"new")), (Some(&b"1"[..]), Some(&[2][..])));
                rig.settle();
                rig = rig.restart();
                assert_eq!(rig.notes, [""; 0]);
            }
        }
    }
}

#[test]
fn a_lost_block_anywhere_costs_only_the_frames_in_it() {
    const BLOCK: u64 = 4096;
    let options = StorageOptions { block_bytes: BLOCK, ..OPTIONS };
    let mut rig = Rig::open(&MemoryDisk::new(), options, 1);
    let log = rig.storage.create_log(0);
    rig.storage.put(b"old".to_vec(), b"1".to_vec());
    rig.checkpoint();
    for group in 0..20 {
        rig.storage.put(vec![group], vec![group]);
        rig.append(log, 1, BODY as usize);
        rig.settle();
    }
    for (name, length) in [files(&rig.disk, "journal"), files(&rig.disk, "snapshot")].concat() {
        for offset in (0..length).step_by(BLOCK as usize) {
            let mut disk = rig.disk.image();
            disk.write_at(&name, offset, &vec![0; BLOCK.min(length - offset) as usize]).unwrap();
            let mut damaged = Rig::open(&disk, options, 2);
            assert_eq!((damaged.storage.head(log), damaged.storage.scan(b"").count()), (20, 21), "{name} at {offset}");
            assert!(damaged.lost(log).len() <= 1, "{name} at {offset}");
        }
    }
}

#[test]
fn a_payload_that_imitates_a_header_is_not_taken_for_one() {
    let mut rig = Rig::new();
    let log = rig.storage.create_log(0);
    // It even has the right salt, as a copy of the segment's own bytes would.
    let salt = format::mix(rig.storage.files.salt, 1);
    let forged = FrameHeader { first: 1, span: 2, body_length: 0, stamp: stamp(7), body_crc: 0 };
    rig.storage.append(log, 1, stamp(0), forged.encode(salt, FILE_HEADER).to_vec().into());
    rig.append(log, 3, 20);
    rig.checkpoint();
    rig.disk.flip_bit(&format::segment_name(1), FILE_HEADER);
    assert_eq!(rig.lost(log), [0]);
}

#[test]
fn a_missing_or_short_segment_reads_as_damaged_and_can_be_passed() {
    let (mut disk, log) = stocked();
    let name = format::segment_name(1);
    disk.truncate(&name, FILE_HEADER + 7 * (FRAME_HEADER + BODY) - 1).unwrap();
    let mut rig = Rig::open(&disk, OPTIONS, 2);
    assert!(rig.notes[0].contains(&name));
    assert_eq!(rig.lost(log), [6, 7, 8, 9]);
    assert_eq!(rig.storage.seek(log, &|it| it.accepted >= stamp(8).accepted), 7);
    disk.remove(&name).unwrap();
    assert_eq!(rig.lost(log), Vec::from_iter(0..10));
    rig.storage.trim(log, 4);
    assert_eq!(rig.lost(log), Vec::from_iter(4..10));
    rig.storage.trim(log, 10);
    assert_eq!(rig.storage.bytes(log), 6 * (FRAME_HEADER + BODY));
}

#[test]
fn an_unreadable_page_is_tried_again_and_then_costs_only_its_frames() {
    let mut rig = Rig::new();
    let log = rig.storage.create_log(0);
    rig.append(log, 12, 1024 - FRAME_HEADER as usize);
    rig.checkpoint();
    rig.faults.borrow_mut().unreadable = Some((format::segment_name(1), 4096..8192));
    assert!(matches!(rig.storage.read(log, 0, 1 << 20), Ok(Read::Frames(frames)) if frames.len() == 3));
    for (from, until) in [(3, 4), (4, 8)] {
        assert!(rig.storage.read(log, from, 0).is_err() && rig.storage.read(log, from, 0).is_err());
        assert_eq!(rig.storage.read(log, from, 0).unwrap(), Read::Damaged { until });
    }
    assert_eq!(rig.storage.read_with_retries(log, 5, 0).unwrap(), Read::Damaged { until: 8 });
    assert!(matches!(rig.storage.read(log, 8, 1 << 20), Ok(Read::Frames(frames)) if frames.len() == 4));
    rig.faults.borrow_mut().unreadable = None;
    assert_eq!(rig.lost(log), [0; 0]);
}

#[test]
fn an_unreadable_page_of_the_journal_stops_a_start_only_where_it_could_hide_a_group() {
    let options = StorageOptions { block_bytes: 4096, checkpoint_bytes: 1 << 20, segment_bytes: 1 << 20 };
    let mut rig = Rig::open(&MemoryDisk::new(), options, 1);
    let log = rig.storage.create_log(0);
    for _ in 0..4 {
        rig.append(log, 1, 20_000);
        rig.settle();
    }
    let (journal, end) = newest_journal(&rig.disk);
    let open = |bad: u64| {
        let faults = Faults { unreadable: Some((journal.clone(), bad..bad + 1)), ..Faults::default() };
        let disk = FaultyDisk(rig.disk.clone(), Rc::new(faults.into()));
        Storage::open(Box::new(disk), options, 2).map(|(storage, _)| storage.head(log))
    };
    assert!(open(end).is_err());
    assert_eq!([open(30_000).unwrap(), open(end + 20_000).unwrap()], [4, 4]);
}

#[test]
fn a_torn_last_group_is_dropped_whole_and_stray_files_are_harmless() {
    let mut rig = Rig::new();
    let log = rig.storage.create_log(0);
    rig.append(log, 10, BODY as usize);
    rig.checkpoint();
    rig.storage.put(b"new".to_vec(), vec![1]);
    rig.append(log, 4, BODY as usize);
    rig.settle();
    rig.storage.put(b"new".to_vec(), vec![2]);
    rig.append(log, 2, BODY as usize);
    rig.storage.flush(rig.now).unwrap();
    let mut disk = rig.disk.clone();
    let (journal, _) = newest_journal(&rig.disk);
    let torn = frames_in(&disk, &journal)[5].1.start + 3;
    disk.write_at(&journal, torn, &[0; 4096]).unwrap();
    for stray in [format::NEXT_SNAPSHOT, "segment-0000000077", "journal-", "node.key"] {
        disk.write_at(stray, 0, &[]).unwrap();
    }
    let mut rig = Rig::open(&disk, OPTIONS, 2);
    assert!(rig.notes[0].contains("unfinished write") && rig.rollback.is_none());
    assert_eq!((rig.storage.head(log), rig.lost(log), rig.storage.get(b"new")), (14, vec![], Some(&[1][..])));
    assert_eq!((files(&disk, "segment").len(), files(&disk, "snapshot").len(), files(&disk, "node").len()), (1, 1, 1));
}

#[test]
fn lost_metadata_is_refused_with_nothing_touched() {
    let (original, _) = stocked();
    let (journal, _) = files(&original, "journal").remove(0);

    let disk = original.image();
    disk.flip_bit(&journal, FILE_HEADER + RECORD_HEADER);
    disk.flip_bit(&journal, frames_in(&original, &journal)[1].1.end);
    assert!(refusal(&disk).contains(&format!("group 2 in `{journal}`")));

    let mut disk = original.image();
    disk.flip_bit(format::SNAPSHOT, 30);
    disk.flip_bit(format::SNAPSHOT, files(&disk, format::SNAPSHOT)[0].1 - 1);
    disk.flip_bit(format::SNAPSHOT_COPY, 30);
    assert!(refusal(&disk).contains("both copies in `snapshot`"));
    disk.remove(format::SNAPSHOT).unwrap();
    assert!(refusal(&disk).contains("is missing"));
    disk.remove(&journal).unwrap();
    assert!(refusal(&disk).contains("`snapshot` is missing"));
}

#[test]
fn a_snapshot_with_both_halves_bad_is_read_from_its_copy_unless_that_may_be_older() {
    let (original, log) = stocked();
    let length = files(&original, format::SNAPSHOT)[0].1;
    let with_flips = |offset: u64| {
        let disk = original.image();
        disk.flip_bit(format::SNAPSHOT, offset);
        disk.flip_bit(format::SNAPSHOT, length / 2 + offset);
        disk
    };
    let mut rig = Rig::open(&with_flips(30), OPTIONS, 2);
    assert!(rig.notes[0].contains("`copy-of-snapshot` was used"), "{:?}", rig.notes);
    assert_eq!((rig.rollback, rig.storage.head(log), rig.lost(log)), (None, 16, Vec::new()));

    let checksum = FILE_HEADER + 8;
    assert!(refusal(&with_flips(checksum)).contains("both copies in `snapshot`"));
}

#[test]
fn a_newer_format_is_refused_naming_both_versions() {
    for prefix in ["snapshot", "journal"] {
        let (mut disk, _) = stocked();
        let (name, _) = files(&disk, prefix).remove(0);
        disk.write_at(&name, 8, &[2]).unwrap();
        disk.write_at(&name, 12, &crc32fast::hash(&contents(&disk, &name)[..12]).to_le_bytes()).unwrap();
        let message = refusal(&disk);
        assert!(message.contains(&name) && message.contains("format 2") && message.contains("format 1"), "{message}");
    }
}
