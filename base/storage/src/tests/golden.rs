//! The bytes of format 1. A change to any of them needs a new version.

use super::*;

const GOLDEN: &str = include_str!("format-1.txt");

#[test]
fn the_format_is_written_byte_for_byte() {
    let mut rig = Rig::open(&MemoryDisk::new(), StorageOptions { segment_bytes: 1, ..OPTIONS }, 1);
    let log = rig.storage.create_log(10);
    let doomed = rig.storage.create_log(0);
    rig.storage.put(b"a".to_vec(), b"old".to_vec());
    rig.append(log, 4, 3);
    rig.wait(1);
    rig.storage.trim(log, 11);
    rig.storage.free(log, 12..13);
    rig.checkpoint();
    rig.storage.delete(b"a");
    rig.storage.put(b"b".to_vec(), b"new".to_vec());
    rig.storage.remove_log(doomed);
    rig.storage.create_log(0);
    rig.storage.append(log, 2, [1, 2, -3].into(), Bytes::from_static(b"pulse"));
    rig.storage.trim(log, 12);
    rig.storage.free(log, 13..14);
    rig.storage.flush(rig.now).unwrap();
    // The segments are copied before the sync lets them go.
    let mut disk = rig.disk.image();
    rig.settle();
    let (journal, _) = files(&disk, "journal").remove(0);
    disk.write_at(&journal, 0, &contents(&rig.disk, &journal)).unwrap();
    disk.truncate(&journal, newest_journal(&disk).1).unwrap();
    assert!(contents(&disk, format::SNAPSHOT) == contents(&disk, format::SNAPSHOT_COPY).repeat(2));
    // The marker and the origin file have golden bytes of their own.
    for name in [format::BALLAST, format::SNAPSHOT_COPY, format::MARKER, &files(&disk, "origin")[0].0] {
        disk.remove(name).unwrap();
    }

    let hex = |line: &[u8]| String::from_iter(line.iter().map(|byte| format!("{byte:02x}"))) + "\n";
    let dump =
        |(name, _): (String, u64)| format!("{name}\n{}", String::from_iter(contents(&disk, &name).chunks(48).map(hex)));
    let written = Vec::from_iter(files(&disk, "").into_iter().map(dump)).join("\n");
    assert!(written == GOLDEN, "written:\n{written}end");
}

#[test]
fn the_format_is_read_back() {
    let mut disk = MemoryDisk::new();
    for (name, hex) in GOLDEN.split("\n\n").map(|file| file.split_once('\n').unwrap()) {
        let hex = hex.replace('\n', "");
        let bytes = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap());
        disk.write_at(name, 0, &Vec::from_iter(bytes)).unwrap();
    }
    let Rig { mut storage, notes, rollback, .. } = Rig::open(&disk, OPTIONS, 2);
    assert_eq!((notes, rollback), (vec![], None));
    assert_eq!(Vec::from_iter(storage.scan(b"")), [(&b"b"[..], &b"new"[..])]);
    assert_eq!(storage.read(LogId(0), 0, 0).unwrap(), Read::Freed { until: 14 });
    let frame = Frame { first: 14, span: 2, stamp: [1, 2, -3].into(), body: Bytes::from_static(b"pulse") };
    assert_eq!(storage.read(LogId(0), 15, 0).unwrap(), Read::Frames(vec![frame]));
}
