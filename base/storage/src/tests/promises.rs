//! The parts of the API that the model does not cover.

use super::*;

#[test]
fn an_unknown_log_is_empty_and_its_id_is_never_used_again() {
    let mut rig = Rig::new();
    let log = rig.storage.create_log(5);
    rig.storage.remove_log(log);
    rig.settle();
    let mut rig = rig.restart();
    rig.settle();
    let storage = &mut rig.storage;
    storage.append(log, 1, stamp(0), body(0, 9));
    storage.trim(log, 9);
    storage.remove_log(log);
    assert_eq!((storage.free(log, 1..9), storage.head(log), storage.total_bytes()), (0, 0, 0));
    assert_eq!((storage.read(log, 0, 9).unwrap(), storage.oldest(log)), (Read::End, None));
    assert!(storage.is_settled());
    assert_ne!(storage.create_log(0), log);
}

#[test]
fn a_commit_that_was_promised_arrives_though_its_change_is_undone() {
    let mut rig = Rig::new();
    rig.storage.put(b"key".to_vec(), vec![1]);
    let commit = rig.storage.pending_commit();
    rig.storage.delete(b"key");
    rig.settle();
    assert!(rig.storage.synced_commit() >= commit);
}

#[test]
fn a_scan_gives_just_the_keys_with_the_prefix_in_order() {
    let mut storage = Rig::new().storage;
    for key in ["b/2", "a", "b/1", "b", "c"] {
        storage.put(key.into(), Vec::new());
    }
    assert_eq!(Vec::from_iter(storage.scan(b"b/").map(|(key, _)| key)), [b"b/1", b"b/2"]);
}

#[test]
fn the_clock_resumes_from_the_last_group() {
    let mut rig = Rig::new();
    rig.wait(7);
    rig.storage.create_log(0);
    rig.wait(1);
    for _ in ["from the journal", "from the snapshot"] {
        rig = rig.restart();
        assert_eq!(rig.storage.clock(), Time::from_micros(7_000_000));
        rig.settle();
        assert_eq!(files(&rig.disk, "journal"), []);
    }
}

#[test]
fn each_run_has_its_own_epoch_and_only_256_emptied_ones_are_kept() {
    let mut rig = Rig::new();
    let log = rig.storage.create_log(0);
    for _ in 0..300 {
        let epoch = rig.storage.next_epoch(log);
        rig.append(log, 2, 0);
        assert_eq!(rig.storage.lineage(log).last(), Some(&EpochStart { epoch, first: rig.storage.head(log) - 2 }));
        rig.settle();
        rig = rig.restart();
    }
    assert_eq!(rig.storage.lineage(log).len(), 300);
    rig.storage.trim(log, 581);
    rig.settle();
    assert_eq!(rig.restart().storage.lineage(log)[0].first, 580 - 2 * 256);
    assert_eq!(Epoch(0xbeef).to_string(), "0000beef");
}

#[test]
fn freeing_a_range_drops_just_the_whole_segments_inside_it() {
    let mut rig = Rig::new();
    let log = rig.storage.create_log(0);
    rig.append(log, 64, 1024 - format::FRAME_HEADER as usize);
    rig.checkpoint();
    assert_eq!(rig.storage.free(log, 10..50), 32 << 10);
    rig.settle();
    assert_eq!(files(&rig.disk, "segment").len(), 2);
    assert_eq!(rig.restart().storage.read(log, 16, 0).unwrap(), Read::Freed { until: 48 });
}
