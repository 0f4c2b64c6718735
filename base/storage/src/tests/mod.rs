//! A rig that drives storage as a provider would, on a disk that misbehaves on request.

mod costs;
mod damage;
mod full_disk;
mod golden;
mod model;
mod promises;
mod random;
mod rollbacks;
mod salvaging;

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;

use super::*;
use crate::disk::{Disk, FileIdentity};
use crate::memory_disk::MemoryDisk;

/// With no padding, so that files are short enough to damage at every byte.
const OPTIONS: StorageOptions = StorageOptions { segment_bytes: 16 << 10, checkpoint_bytes: 256 << 10, block_bytes: 1 };

#[derive(Default)]
struct Faults {
    /// After this many more changes the process is as good as dead: none reaches the disk.
    changes_left: Option<u32>,
    unreadable: Option<(String, Range<u64>)>,
    file_size_limit: Option<u64>,
    segment_bytes_read: u64,
    segment_bytes_written: u64,
}

struct FaultyDisk(MemoryDisk, Rc<RefCell<Faults>>);

impl FaultyDisk {
    fn change(&mut self) -> io::Result<&mut MemoryDisk> {
        if let Some(left) = &mut self.1.borrow_mut().changes_left {
            *left = left.checked_sub(1).ok_or_else(|| io::Error::other("killed"))?;
        }
        Ok(&mut self.0)
    }
}

impl Disk for FaultyDisk {
    fn list(&mut self) -> io::Result<Vec<(String, u64)>> {
        self.0.list()
    }

    fn read_at(&mut self, name: &str, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut faults = self.1.borrow_mut();
        let overlaps = |bad: &Range<u64>| bad.start < offset + length as u64 && offset < bad.end;
        if faults.unreadable.as_ref().is_some_and(|(file, bad)| file == name && overlaps(bad)) {
            return Err(io::Error::from_raw_os_error(5));
        }
        faults.segment_bytes_read += if name.starts_with("segment") { length as u64 } else { 0 };
        self.0.read_at(name, offset, length)
    }

    fn write_at(&mut self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        if self.1.borrow().file_size_limit.is_some_and(|limit| offset + bytes.len() as u64 > limit) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.1.borrow_mut().segment_bytes_written += if name.starts_with("segment") { bytes.len() as u64 } else { 0 };
        self.change()?.write_at(name, offset, bytes)
    }

    fn truncate(&mut self, name: &str, length: u64) -> io::Result<()> {
        self.change()?.truncate(name, length)
    }

    fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        self.change()?.rename(from, to)
    }

    fn remove(&mut self, name: &str) -> io::Result<()> {
        self.change()?.remove(name)
    }

    fn free_bytes(&mut self) -> io::Result<u64> {
        self.0.free_bytes()
    }

    fn identity(&mut self, name: &str) -> io::Result<FileIdentity> {
        self.0.identity(name)
    }
}

struct Rig {
    storage: Storage,
    disk: MemoryDisk,
    faults: Rc<RefCell<Faults>>,
    notes: Vec<String>,
    rollback: Option<Rollback>,
    now: Time,
}

impl Rig {
    fn new() -> Rig {
        Rig::open(&MemoryDisk::new(), OPTIONS, 1)
    }

    /// Returns with recovery's first job still to run.
    fn open(disk: &MemoryDisk, options: StorageOptions, run: u64) -> Rig {
        let faults = Rc::<RefCell<Faults>>::default();
        let (storage, recovery) = Storage::open(Box::new(FaultyDisk(disk.clone(), faults.clone())), options, run)
            .unwrap_or_else(|error| panic!("{error}"));
        let Recovery { notes, rollback } = recovery;
        Rig { now: storage.clock(), storage, disk: disk.clone(), faults, notes, rollback }
    }

    fn restart(self) -> Rig {
        Rig::open(&self.disk, self.storage.options, self.storage.run + 1)
    }

    fn reopen(self) -> Rig {
        let run = self.storage.run + 1;
        let (storage, recovery) = self.storage.reopen(run).unwrap();
        Rig { storage, notes: recovery.notes, rollback: recovery.rollback, ..self }
    }

    fn try_settle(&mut self) -> Result<(), Failure> {
        loop {
            self.storage.flush(self.now)?;
            let Some(job) = self.storage.poll_sync() else { return Ok(()) };
            self.storage.on_synced(job.lane, self.disk.sync(&job))?;
        }
    }

    fn settle(&mut self) {
        self.try_settle().unwrap();
    }

    /// Lets time pass, waking storage only when it asks.
    fn wait(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        self.settle();
        while let Some(deadline) = self.storage.deadline().filter(|deadline| *deadline <= end) {
            assert!(deadline > self.now, "storage would keep its driver spinning");
            self.now = deadline;
            self.settle();
        }
        self.now = end;
    }

    fn checkpoint(&mut self) {
        self.storage.checkpoint();
        self.settle();
        assert!(self.storage.is_settled());
    }

    /// Appends frames of one position each, which [`Rig::lost`] can check.
    fn append(&mut self, log: LogId, count: u64, size: usize) {
        for _ in 0..count {
            let position = self.storage.head(log);
            self.storage.append(log, 1, stamp(position), body(position, size));
        }
    }

    /// Reads the whole log, and returns the positions that are reported damaged.
    fn lost(&mut self, log: LogId) -> Vec<u64> {
        let mut from = self.storage.base(log);
        let mut lost = Vec::new();
        loop {
            match self.storage.read(log, from, 5000).unwrap() {
                Read::Frames(frames) => {
                    for frame in frames {
                        let body = body(from, frame.body.len());
                        assert_eq!(frame, Frame { first: from, span: 1, stamp: stamp(from), body });
                        from += 1;
                    }
                }
                Read::Damaged { until } => {
                    assert!(until > from);
                    lost.extend(from..until);
                    from = until;
                }
                Read::Freed { .. } => panic!("nothing was freed at {from}"),
                Read::End => break,
            }
        }
        assert_eq!(from, self.storage.synced_head(log));
        lost
    }
}

fn stamp(micros: u64) -> Stamp {
    [micros as i64; 3].into()
}

fn body(position: u64, size: usize) -> Bytes {
    let mut body = position.to_le_bytes().repeat(size.div_ceil(8));
    body.truncate(size);
    body.into()
}

fn files(disk: &MemoryDisk, prefix: &str) -> Vec<(String, u64)> {
    disk.clone().list().unwrap().into_iter().filter(|(name, _)| name.starts_with(prefix)).collect()
}

/// Every file, with its bytes.
fn everything(disk: &MemoryDisk) -> BTreeMap<String, Vec<u8>> {
    files(disk, "").into_iter().map(|(name, _)| (name.clone(), contents(disk, &name))).collect()
}

/// The newest journal's name, and its length without the zeros at its end.
fn newest_journal(disk: &MemoryDisk) -> (String, u64) {
    let (name, _) = files(disk, "journal").pop().expect("there is a journal");
    let written = contents(disk, &name).iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
    (name, written as u64)
}

fn contents(disk: &MemoryDisk, name: &str) -> Vec<u8> {
    disk.clone().read_at(name, 0, usize::MAX).unwrap()
}
