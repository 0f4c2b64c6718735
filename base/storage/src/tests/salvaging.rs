//! Salvage makes any damaged directory open, keeps what is intact, and deletes nothing.

use std::panic;

use fastrand::Rng;

use super::*;

fn run_salvage(disk: &MemoryDisk, faults: Faults) -> Result<Salvage, SalvageError> {
    let faults = Rc::new(RefCell::new(faults));
    let mut sync = |job: &_| match faults.borrow().changes_left {
        Some(0) => Err(io::Error::other("killed")),
        _ => disk.sync(job),
    };
    salvage(Box::new(FaultyDisk(disk.clone(), faults.clone())), 77, &mut sync)
}

/// Positions 0 to 9 are in a segment, and each of 10 to 19 is a group of the journal, with a key of its own.
fn stocked() -> (Rig, LogId) {
    let mut rig = Rig::open(&MemoryDisk::new(), StorageOptions { block_bytes: 4096, ..OPTIONS }, 1);
    let log = rig.storage.create_log(0);
    rig.storage.put(b"member".to_vec(), vec![1]);
    rig.append(log, 10, 40);
    rig.checkpoint();
    for group in 0..10 {
        rig.storage.put(vec![group], Vec::new());
        rig.append(log, 1, 40);
        rig.settle();
    }
    (rig, log)
}

#[test]
fn an_intact_directory_is_left_as_it_is() {
    let (rig, _) = stocked();
    let before = everything(&rig.disk);
    assert_eq!(run_salvage(&rig.disk, Faults::default()).unwrap(), Salvage::NotNeeded { notes: vec![] });
    assert!(everything(&rig.disk) == before);
}

#[test]
fn the_copy_stands_in_for_a_lost_snapshot() {
    let (mut rig, log) = stocked();
    rig.disk.remove(format::SNAPSHOT).unwrap();
    run_salvage(&rig.disk, Faults::default()).unwrap();
    let mut rig = rig.restart();
    assert_eq!((rig.rollback, rig.storage.head(log), rig.lost(log)), (Some(Rollback::Damaged), 20, vec![]));
    assert_eq!(rig.storage.get(b"member"), Some(&[1][..]));
}

#[test]
fn groups_beyond_lost_ones_are_kept_and_the_lost_positions_read_as_damaged() {
    let (mut rig, log) = stocked();
    rig.disk.write_at(&newest_journal(&rig.disk).0, 3 * 4096, &[0; 3 * 4096]).unwrap();
    let Salvage::Done { report } = run_salvage(&rig.disk, Faults::default()).unwrap() else { panic!("it was sound") };
    assert!(report.contains(&"Lost: groups (2), with their items (at least 2).".to_owned()), "{report:?}");
    let mut rig = rig.restart();
    assert_eq!((rig.storage.head(log), rig.lost(log), rig.storage.scan(b"").count()), (20, vec![13, 14, 15], 9));
}

#[test]
fn an_unreadable_page_at_the_end_of_the_journal_is_given_up() {
    let (rig, log) = stocked();
    let (name, written) = newest_journal(&rig.disk);
    let faults = Faults { unreadable: Some((name, written - 4096..written)), ..Faults::default() };
    assert!(matches!(run_salvage(&rig.disk, faults), Ok(Salvage::Done { .. })));
    let mut rig = rig.restart();
    assert_eq!((rig.rollback, rig.storage.head(log), rig.lost(log)), (Some(Rollback::Damaged), 19, vec![]));
}

#[test]
fn any_damage_is_salvaged_however_often_that_is_interrupted() {
    let seeds = std::env::var("HOURGLASS_STORAGE_SEEDS").map_or(300, |count| count.parse().unwrap());
    let salvaged =
        |seed: &u64| panic::catch_unwind(|| damage_and_salvage(*seed)).unwrap_or_else(|_| panic!("seed {seed}"));
    let count = (0..seeds).filter(salvaged).count() as u64;
    assert!(count > seeds / 5, "only {count} directories needed salvage");
}

/// Returns whether the directory needed it.
fn damage_and_salvage(seed: u64) -> bool {
    let rng = &mut Rng::with_seed(seed);
    let options = StorageOptions { segment_bytes: 2000, block_bytes: 1 << rng.u32(..10), ..OPTIONS };
    let mut rig = Rig::open(&MemoryDisk::new(), options, seed);
    let mut logs = vec![rig.storage.create_log(0)];
    rig.settle();
    for _ in 0..rng.u32(5..80) {
        let log = *rng.choice(&logs).unwrap();
        match rng.u8(..20) {
            0 => logs.push(rig.storage.create_log(0)),
            1 => rig.checkpoint(),
            2 => rig = rig.restart(),
            3 | 4 => rig.storage.trim(log, rng.u64(..=rig.storage.head(log))),
            _ => rig.append(log, rng.u64(1..5), rng.usize(8..300)),
        }
        rig.settle();
    }
    let heads = Vec::from_iter(logs.iter().map(|log| rig.storage.head(*log)));
    let mut disk = rig.disk.clone();
    for _ in 0..rng.u8(1..5) {
        let prefix = ["journal", "journal", "snapshot", "copy", "segment", "marker"][rng.usize(..6)];
        let Some((name, length)) = rng.choice(files(&disk, prefix)) else { continue };
        let length = if prefix == "journal" { newest_journal(&disk).1.min(length) } else { length };
        let start = rng.u64(..=length);
        match rng.u8(..5) {
            0 => disk.remove(&name),
            1 => disk.truncate(&name, start),
            _ => disk.write_at(&name, start, &vec![rng.u8(..2) * 0xa5; rng.u64(..=length - start) as usize]),
        }
        .unwrap();
    }

    let (mut disk, before) = (disk.image(), everything(&disk));
    let uninterrupted = disk.image();
    let is_needed = matches!(run_salvage(&uninterrupted, Faults::default()).unwrap(), Salvage::Done { .. });
    for _ in 0..rng.u8(..4) {
        drop(run_salvage(&disk, Faults { changes_left: Some(rng.u32(..25)), ..Faults::default() }));
        disk.power_cut(rng);
    }
    run_salvage(&disk, Faults::default()).unwrap();
    let after = Vec::from_iter(everything(&disk).into_values());
    for (name, bytes) in before.iter().filter(|(name, _)| *name != format::MARKER) {
        assert!(after.contains(bytes), "`{name}` was not kept");
    }
    disk.remove(format::BALLAST).unwrap();

    let mut rig = Rig::open(&disk, options, seed + 1000);
    let mut twin = Rig::open(&uninterrupted, options, seed + 1000);
    assert!(!is_needed || rig.rollback == Some(Rollback::Damaged));
    for (log, head) in logs.into_iter().zip(heads) {
        assert!(rig.storage.head(log) == head || rig.rollback.is_some(), "a loss was not reported");
        assert_eq!((rig.storage.head(log), rig.lost(log)), (twin.storage.head(log), twin.lost(log)));
        rig.append(log, 1, 8);
        rig.settle();
        rig.storage.trim(log, rng.u64(..=head));
    }
    rig.storage.put(b"gap".to_vec(), Vec::new());
    rig.checkpoint();
    assert_eq!(rig.restart().rollback, None);
    is_needed
}
