//! A disk that is small, full or failing.

use super::*;

#[test]
fn a_small_disk_refuses_before_it_fails_and_accepts_again_after_a_trim() {
    let disk = MemoryDisk::new();
    disk.set_capacity(Some(4 << 20));
    let mut rig =
        Rig::open(&disk, StorageOptions { segment_bytes: 16 << 20, checkpoint_bytes: 16 << 20, block_bytes: 4096 }, 1);
    let log = rig.storage.create_log(0);
    for _ in 0..3 {
        rig.wait(2);
        assert!(rig.storage.has_room(1 << 20));
        while rig.storage.has_room(30_000) {
            rig.append(log, 1, 30_000);
            rig.settle();
            // The first refusal asks for the journal's space back.
            rig.storage.has_room(30_000);
            rig.settle();
        }
        assert!(rig.storage.bytes(log) > 3 << 20);
        for cursor in 0..5000_u32 {
            rig.storage.put(b"cursor".to_vec(), cursor.to_le_bytes().to_vec());
            rig.settle();
        }
        assert_eq!(rig.lost(log), [0; 0]);
        rig.storage.trim(log, u64::MAX);
    }
}

#[test]
fn a_full_disk_opens_delivers_and_resumes_by_itself() {
    let mut rig = Rig::new();
    let log = rig.storage.create_log(0);
    rig.append(log, 100, 1000);
    rig.checkpoint();
    rig.append(log, 100, 1000);
    rig.settle();
    rig.disk.set_capacity(Some(0));
    rig.append(log, 1, 100_000);
    assert!(rig.try_settle().unwrap_err().to_string().contains("cannot write the journal"));

    let mut rig = rig.reopen();
    rig.wait(2);
    assert!(rig.storage.is_failing() && rig.storage.is_settled());

    let mut rig = rig.restart();
    assert!(rig.storage.is_failing() && !rig.storage.has_room(1));
    rig.wait(2);
    assert_eq!((rig.storage.head(log), rig.lost(log)), (200, vec![]));
    rig.storage.trim(log, 150);
    rig.storage.put(b"cursor".to_vec(), vec![150]);
    let commit = rig.storage.pending_commit();
    rig.wait(2);
    assert_eq!(files(&rig.disk, "segment"), []);
    assert!(rig.storage.is_failing() && rig.storage.synced_commit() < commit);

    rig.disk.set_capacity(None);
    rig.wait(1);
    assert!(rig.storage.has_room(1 << 20) && rig.storage.synced_commit() >= commit);
    assert_eq!(files(&rig.disk, format::BALLAST).len(), 1);
    rig.disk.power_cut(&mut fastrand::Rng::with_seed(1));
    let mut rig = rig.restart();
    assert_eq!((rig.storage.base(log), rig.lost(log), rig.storage.get(b"cursor")), (150, vec![], Some(&[150][..])));
}

#[test]
fn after_a_crash_on_a_full_disk_trimmed_frames_are_freed_and_those_of_a_removed_log_are_damaged() {
    let mut rig = Rig::new();
    let [trimmed, removed] = [0, 0].map(|first| rig.storage.create_log(first));
    rig.append(trimmed, 100, 1000);
    rig.append(removed, 100, 1000);
    rig.checkpoint();
    rig.disk.set_capacity(Some(0));
    let mut rig = rig.restart();
    rig.storage.trim(trimmed, 100);
    rig.storage.remove_log(removed);
    rig.wait(2);
    assert_eq!(files(&rig.disk, "segment"), []);

    rig.disk.power_cut(&mut fastrand::Rng::with_seed(1));
    let mut rig = rig.restart();
    assert_eq!(rig.storage.read(trimmed, 0, 0).unwrap(), Read::Freed { until: 100 });
    assert!(matches!(rig.storage.read(removed, 0, 0).unwrap(), Read::Damaged { .. }));
    rig.disk.set_capacity(None);
    rig.wait(2);
    assert_eq!(files(&rig.disk, "freed"), []);
    assert_eq!(rig.restart().storage.base(trimmed), 100);
}

#[test]
fn the_ballast_makes_room_for_metadata_when_something_else_fills_the_disk() {
    let mut rig = Rig::new();
    rig.settle();
    rig.disk.set_capacity(Some(rig.disk.used_bytes()));
    rig.storage.put(b"key".to_vec(), vec![1]);
    assert!(rig.try_settle().is_err());
    let mut rig = rig.reopen();
    assert_eq!(rig.storage.get(b"key"), None);
    rig.storage.put(b"key".to_vec(), vec![2]);
    rig.wait(1);
    assert!(!rig.storage.is_failing() && !rig.storage.has_room(1));
    assert_eq!(rig.restart().storage.get(b"key"), Some(&[2][..]));
}

#[test]
fn a_limit_on_file_size_is_met_with_new_files() {
    let mut rig = Rig::open(&MemoryDisk::new(), StorageOptions { segment_bytes: 16 << 20, ..OPTIONS }, 1);
    let log = rig.storage.create_log(0);
    rig.settle();
    rig.faults.borrow_mut().file_size_limit = Some(100_000);
    for _ in 0..300 {
        assert!(rig.storage.has_room(10_000));
        rig.append(log, 1, 10_000);
        if rig.try_settle().is_err() {
            rig = rig.reopen();
        }
        rig.wait(1);
    }
    assert!(rig.storage.head(log) > 250);
    assert_eq!(rig.restart().lost(log), [0; 0]);
}

#[test]
fn segments_whose_sync_failed_are_written_again_before_the_journal_goes() {
    for seed in 0..20 {
        let mut rig = Rig::new();
        let log = rig.storage.create_log(0);
        rig.append(log, 50, 1000);
        rig.settle();
        rig.disk.fail_syncs(true);
        rig.checkpoint();
        rig.disk.fail_syncs(false);
        assert_eq!(files(&rig.disk, "journal").len(), 1);
        rig.wait(1);
        assert_eq!(files(&rig.disk, "journal"), []);
        rig.disk.power_cut(&mut fastrand::Rng::with_seed(seed));
        let mut rig = rig.restart();
        assert_eq!((rig.storage.head(log), rig.lost(log)), (50, vec![]), "seed {seed}");
    }
}

#[test]
fn appends_are_refused_while_checkpoints_keep_failing() {
    let mut rig = Rig::new();
    let log = rig.storage.create_log(0);
    rig.settle();
    while rig.storage.has_room(10_000) {
        assert!(rig.storage.head(log) < 200);
        rig.append(log, 1, 10_000);
        rig.storage.flush(rig.now).unwrap();
        while let Some(job) = rig.storage.poll_sync() {
            rig.disk.fail_syncs(job.lane == crate::disk::SyncLane::Checkpoint);
            rig.storage.on_synced(job.lane, rig.disk.sync(&job)).unwrap();
        }
    }
    rig.disk.fail_syncs(false);
    rig.wait(1);
    assert!(rig.storage.has_room(10_000));
}
