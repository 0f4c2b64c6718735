//! Synced groups that are gone are always reported, and what lies before them is kept.

use fastrand::Rng;

use super::*;

const GROUPS: u64 = 6;

/// Position 0 is in a segment, and each of the next few is a group of the journal.
fn stocked(options: StorageOptions) -> (Rig, LogId) {
    let mut rig = Rig::open(&MemoryDisk::new(), options, 1);
    let log = rig.storage.create_log(0);
    rig.append(log, 1, 40);
    rig.checkpoint();
    for _ in 0..GROUPS {
        rig.append(log, 1, 40);
        rig.settle();
    }
    (rig, log)
}

/// Checks that any loss is reported, and returns how many positions can be read.
#[track_caller]
fn intact(disk: &MemoryDisk, log: LogId) -> u64 {
    let mut rig = Rig::open(disk, OPTIONS, 2);
    let head = rig.storage.head(log);
    if head <= GROUPS {
        assert_eq!(rig.rollback, Some(Rollback::Damaged));
        assert!(rig.notes.iter().any(|note| note.contains("damaged") && note.contains("journal-")), "{:?}", rig.notes);
    }
    head - rig.lost(log).len() as u64
}

/// How many frames lie wholly in the snapshot's segment or in the first `length` bytes of the journal.
fn frames_within(journal: &[u8], length: u64) -> u64 {
    // A body that has lost only the zeros at its end is whole.
    let kept = [&journal[..length as usize], &[0; 8]].concat();
    let holds = |position: &u64| kept.windows(40).any(|bytes| bytes == body(*position, 40));
    1 + (1..=GROUPS).filter(holds).count() as u64
}

#[test]
fn a_journal_that_is_deleted_or_cut_at_any_byte_is_reported_even_after_a_power_cut() {
    let (rig, log) = stocked(OPTIONS);
    let (name, written) = newest_journal(&rig.disk);
    let journal = contents(&rig.disk, &name);
    for length in 0..written {
        let (rig, _) = stocked(OPTIONS);
        let has_power = length % 2 == 0;
        if !has_power {
            rig.disk.power_cut(&mut Rng::with_seed(length));
        }
        assert!(rig.disk.shorten_newest_journal(|_| length));
        assert_eq!(intact(&rig.disk, log), frames_within(&journal, length), "cut at {length}");
    }
    rig.disk.power_cut(&mut Rng::with_seed(1));
    assert!(rig.disk.delete_newest_journal());
    assert_eq!(intact(&rig.disk, log), 1);
}

#[test]
fn a_tail_of_zeros_is_reported_after_a_kill_and_after_a_later_power_cut() {
    for has_power in [true, false] {
        let (mut rig, log) = stocked(OPTIONS);
        if !has_power {
            rig.wait(2);
            rig.disk.power_cut(&mut Rng::with_seed(1));
        }
        let (name, written) = newest_journal(&rig.disk);
        for start in 0..written {
            let mut disk = rig.disk.image();
            disk.write_at(&name, start, &vec![0; (written - start) as usize]).unwrap();
            assert_eq!(intact(&disk, log), frames_within(&contents(&disk, &name), written), "zeros from {start}");
        }
    }
}

#[test]
fn cutting_only_the_unused_part_of_a_journal_is_no_rollback() {
    let (rig, log) = stocked(StorageOptions { block_bytes: 4096, ..OPTIONS });
    rig.disk.shorten_newest_journal(|written| written + 100);
    let rig = rig.restart();
    assert_eq!((rig.rollback, rig.storage.head(log)), (None, GROUPS + 1));
}

#[test]
fn a_lost_marker_is_reported_since_it_may_hide_a_loss() {
    for is_emptied in [true, false] {
        let (mut rig, _) = stocked(OPTIONS);
        if is_emptied { rig.disk.truncate(format::MARKER, 0) } else { rig.disk.remove(format::MARKER) }.unwrap();
        assert_eq!(rig.restart().rollback, Some(Rollback::Damaged));
    }
}

#[test]
fn a_rollback_is_reported_at_every_start_until_a_group_is_synced() {
    for seed in 0..400 {
        let rng = &mut Rng::with_seed(seed);
        let (rig, log) = stocked(OPTIONS);
        let expected = [Rollback::Restored, Rollback::Damaged][seed as usize % 2];
        let disk = if expected == Rollback::Restored { rig.disk.backup() } else { rig.disk };
        if expected == Rollback::Damaged {
            disk.power_cut(rng);
            disk.shorten_newest_journal(|written| rng.u64(..written / 2));
        }
        for run in 2..6 {
            let mut rig = Rig::open(&disk, OPTIONS, run);
            assert_eq!(rig.rollback, Some(expected), "seed {seed}");
            match rng.u8(..4) {
                0 => {}
                1 => rig.settle(),
                fault => {
                    rig.settle();
                    rig.append(log, 1, 40);
                    disk.fail_syncs(fault == 2);
                    rig.storage.flush(rig.now).unwrap();
                    if fault == 2 {
                        assert!(rig.try_settle().is_err());
                        assert_eq!(rig.reopen().rollback, Some(expected), "seed {seed}");
                        disk.fail_syncs(false);
                    }
                }
            }
            disk.power_cut(rng);
        }
        let mut rig = Rig::open(&disk, OPTIONS, 9);
        rig.storage.put(b"gap".to_vec(), Vec::new());
        rig.settle();
        disk.power_cut(rng);
        assert_eq!(rig.restart().rollback, None, "seed {seed}");
    }
}

#[test]
fn a_backup_that_is_written_over_the_directory_is_noticed_and_newer_files_are_kept() {
    for (restarts, deletes_first) in [(true, true), (true, false), (false, true), (false, false)] {
        let (mut rig, log) = stocked(OPTIONS);
        let backup = everything(&rig.disk);
        rig = if restarts { rig.restart() } else { rig };
        rig.wait(1);
        rig.append(log, 1, 40);
        rig.checkpoint();
        rig.append(log, 1, 40);
        rig.settle();
        let (newer, _) = newest_journal(&rig.disk);
        for name in everything(&rig.disk).keys().filter(|name| deletes_first && !backup.contains_key(*name)) {
            rig.disk.remove(name).unwrap();
        }
        for (name, bytes) in &backup {
            rig.disk.write_at(name, 0, bytes).unwrap();
            rig.disk.truncate(name, bytes.len() as u64).unwrap();
        }
        let mut rig = rig.restart();
        assert_eq!((rig.rollback, rig.storage.head(log), rig.lost(log)), (Some(Rollback::Restored), 7, vec![]));
        assert_eq!(files(&rig.disk, &format!("aside-1-{newer}")).len(), usize::from(!deletes_first));
    }
}

#[test]
fn a_marker_that_a_release_without_markers_left_behind_is_no_rollback() {
    let (rig, log) = stocked(OPTIONS);
    let stale = [format::MARKER, format::SNAPSHOT_COPY].map(|name| (name, contents(&rig.disk, name)));
    let mut rig = rig.restart();
    rig.checkpoint();
    rig.append(log, 1, 40);
    rig.settle();
    for (name, bytes) in stale.iter() {
        rig.disk.write_at(name, 0, bytes).unwrap();
    }
    let rig = rig.restart();
    assert_eq!((rig.rollback, rig.storage.head(log)), (None, GROUPS + 2));
}

#[test]
fn a_cut_journal_never_keeps_a_frame_without_one_that_was_to_be_written_first() {
    let write_group = || {
        let mut rig = Rig::open(&MemoryDisk::new(), OPTIONS, 1);
        let [items, keys] = [0; 2].map(|_| rig.storage.create_log(1));
        rig.checkpoint();
        rig.append(items, 1, 41);
        rig.append(keys, 1, 41);
        rig.storage.write_first(keys);
        rig.settle();
        (rig.disk, items, keys)
    };
    let (name, written) = newest_journal(&write_group().0);
    let outcomes = (0..written).step_by(7).map(|length| {
        let (mut disk, items, keys) = write_group();
        disk.truncate(&name, length).unwrap();
        let mut rig = Rig::open(&disk, OPTIONS, 2);
        [keys, items].map(|log| rig.storage.head(log) == 2 && rig.lost(log).is_empty())
    });
    let mut outcomes = Vec::from_iter(outcomes);
    outcomes.dedup();
    assert_eq!(outcomes, [[false, false], [true, false], [true, true]]);
}
