//! What storage spends, counted in bytes, files and syncs.

use super::*;

const LARGE: StorageOptions = StorageOptions { segment_bytes: 16 << 20, checkpoint_bytes: 16 << 20, ..OPTIONS };

#[test]
fn ten_thousand_logs_share_one_sync_and_one_copy_of_a_body() {
    let mut rig = Rig::open(&MemoryDisk::new(), LARGE, 1);
    let logs = Vec::from_iter((0..10_000).map(|_| rig.storage.create_log(0)));
    rig.settle();
    let before = newest_journal(&rig.disk).1;
    let shared = body(0, 64 << 10);
    for log in logs.iter() {
        rig.storage.append(*log, 1, stamp(0), shared.clone());
    }
    rig.storage.flush(rig.now).unwrap();
    let job = rig.storage.poll_sync().unwrap();
    assert_eq!((job.files.len(), rig.storage.poll_sync()), (1, None));
    rig.storage.on_synced(job.lane, rig.disk.sync(&job)).unwrap();
    rig.settle();
    assert!(logs.iter().all(|log| rig.storage.synced_head(*log) == 1));
    assert!(newest_journal(&rig.disk).1 - before < 1 << 20);
    assert_eq!(rig.restart().lost(logs[9_999]), [0; 0]);
}

#[test]
fn nearly_every_group_waits_for_one_sync_only() {
    for size in [100, 60_000] {
        let mut rig = Rig::open(&MemoryDisk::new(), StorageOptions { block_bytes: 4096, ..LARGE }, 1);
        let log = rig.storage.create_log(0);
        let mut syncs = 0;
        rig.settle();
        for _ in 0..1000 {
            rig.append(log, 1, size);
            rig.storage.flush(rig.now).unwrap();
            while let Some(job) = rig.storage.poll_sync() {
                syncs += usize::from(job.lane == crate::disk::SyncLane::Journal);
                rig.storage.on_synced(job.lane, rig.disk.sync(&job)).unwrap();
            }
            rig.storage.trim(log, u64::MAX);
        }
        assert!((1000..1025).contains(&syncs), "{syncs} syncs for groups of {size} bytes");
    }
}

#[test]
fn frames_trimmed_promptly_are_never_written_to_a_segment() {
    let mut rig = Rig::open(&MemoryDisk::new(), LARGE, 1);
    let log = rig.storage.create_log(0);
    for _ in 0..100 {
        rig.append(log, 10, 5000);
        rig.settle();
        rig.storage.trim(log, u64::MAX);
    }
    assert!(rig.disk.used_bytes() > 5_000_000);
    rig.wait(2);
    assert_eq!(rig.faults.borrow().segment_bytes_written, 0);
    assert!(rig.disk.used_bytes() < 140_000);
    assert_eq!(rig.storage.deadline(), None);
}

#[test]
fn a_busy_journal_is_written_in_place_and_gives_its_space_back_when_it_falls_idle() {
    let options = StorageOptions { checkpoint_bytes: 1 << 20, block_bytes: 4096, ..LARGE };
    for size in [100, 50_000] {
        let mut rig = Rig::open(&MemoryDisk::new(), options, 1);
        let log = rig.storage.create_log(0);
        let mut growths = 0;
        for _ in 0..600 {
            let before = Vec::from_iter(files(&rig.disk, "journal").into_iter().chain(files(&rig.disk, "spare")));
            rig.append(log, 1, size);
            rig.settle();
            let is_longer = |(_, length): &(String, u64)| before.iter().all(|(_, old)| length > old);
            growths += usize::from(files(&rig.disk, "journal").iter().any(is_longer));
        }
        assert!(growths < 100, "{growths} of the groups made a file longer");

        let copy = rig.disk.image();
        let (_, recovery) = Storage::open(Box::new(copy.clone()), options, 2).unwrap();
        assert_eq!(recovery.notes, [""; 0], "what lies past the last group is no torn write");
        let mut restarted = Rig::open(&copy, options, 3);
        assert_eq!((restarted.lost(log), restarted.storage.head(log)), (vec![], 600));
        rig.storage.trim(log, u64::MAX);
        rig.wait(3);
        assert!(rig.disk.used_bytes() < 200_000, "{:?}", files(&rig.disk, ""));
    }
}

#[test]
fn memory_stays_flat_under_a_backlog_and_files_go_with_the_trim() {
    for log_count in [1, 40] {
        let mut rig = Rig::open(&MemoryDisk::new(), LARGE, 1);
        let logs = Vec::from_iter((0..log_count).map(|_| rig.storage.create_log(0)));
        let mut bodies = Vec::new();
        for index in 0..2000 {
            bodies.push(body(index, 10_000));
            rig.storage.append(logs[index as usize % log_count], 1, stamp(0), bodies[index as usize].clone());
            rig.settle();
            if index % 50 == 0 {
                let retained = bodies.iter().filter(|body| !body.is_unique()).count() * 10_000;
                assert!(retained <= if log_count == 1 { 1 << 20 } else { 2 << 20 });
            }
        }
        for log in logs.iter() {
            rig.storage.trim(*log, u64::MAX);
        }
        assert_eq!(rig.storage.total_bytes(), 0);
        assert!(bodies.iter().all(Bytes::is_unique));
        assert!(!files(&rig.disk, "segment").is_empty(), "files must stay until the trim is synced");
        rig.settle();
        assert_eq!(files(&rig.disk, "segment"), []);
        assert!(rig.storage.logs.iter().all(|(_, log)| log.waiting.capacity() + log.segments.capacity() <= 8));
    }
}

#[test]
fn opening_reads_no_segment_and_readers_do_not_rescan() {
    let mut rig = Rig::open(&MemoryDisk::new(), LARGE, 1);
    let log = rig.storage.create_log(0);
    rig.append(log, 4000, 1000);
    rig.checkpoint();
    rig.storage.trim(log, 7);
    rig.settle();
    let mut rig = rig.restart();
    assert_eq!(rig.faults.borrow().segment_bytes_read, 0);

    let mut cursors = [3000, 7, 1000, 1000, 2000];
    let mut read_on = |rig: &mut Rig| {
        for cursor in &mut cursors {
            let Ok(Read::Frames(frames)) = rig.storage.read(log, *cursor, 32 << 10) else { panic!("at {cursor}") };
            *cursor += frames.len() as u64;
        }
    };
    read_on(&mut rig);
    rig.faults.borrow_mut().segment_bytes_read = 0;
    for _ in 0..20 {
        read_on(&mut rig);
    }
    assert!(rig.faults.borrow().segment_bytes_read < 100 * (48 << 10));

    rig.faults.borrow_mut().segment_bytes_read = 0;
    assert_eq!(rig.storage.seek(log, &|it| it.wall >= stamp(2900).wall), 2900);
    assert_eq!(rig.storage.position_keeping(log, 1500 * 1048), 2500);
    assert!(rig.faults.borrow().segment_bytes_read < 600 << 10);
}
