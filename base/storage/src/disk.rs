//! The interface to the disk: one flat directory of files.
//!
//! Reads and writes are plain calls, since they only touch the page cache. A sync can take long, so it is a [`SyncJob`]
//! that the driver runs elsewhere and reports back as an input.

use std::io;

/// After a power cut, a file's contents are certain only as of its last sync, and its name (created, renamed or
/// removed) only as of the last sync of the directory.
pub trait Disk {
    /// Every file's name and length.
    fn list(&mut self) -> io::Result<Vec<(String, u64)>>;
    /// Up to `length` bytes; fewer only where the file ends.
    fn read_at(&mut self, name: &str, offset: u64, length: usize) -> io::Result<Vec<u8>>;
    /// Creates the file if need be. On an error, any part of `bytes` may have been written.
    fn write_at(&mut self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// Shortens the file, or extends it with zeros.
    fn truncate(&mut self, name: &str, length: u64) -> io::Result<()>;
    /// Replaces `to` if it exists.
    fn rename(&mut self, from: &str, to: &str) -> io::Result<()>;
    /// Succeeds if the file is already gone.
    fn remove(&mut self, name: &str) -> io::Result<()>;
    fn free_bytes(&mut self) -> io::Result<u64>;
    fn identity(&mut self, name: &str) -> io::Result<FileIdentity>;
}

/// Attributes that a file keeps through writes, renames and reboots, but that a copy of the file does not share. A
/// field is zero if the file system cannot give it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FileIdentity {
    pub inode: u64,
    pub birth_time: u64,
    /// Stands in for a missing birth time: when the directory's contents were put in place.
    pub installed_time: u64,
}

impl FileIdentity {
    /// Compares the fields that are known in both identities.
    pub fn differs_from(self, other: FileIdentity) -> bool {
        [(self.inode, other.inode), (self.birth_time, other.birth_time), (self.installed_time, other.installed_time)]
            .into_iter()
            .any(|(ours, theirs)| ours != 0 && theirs != 0 && ours != theirs)
    }
}

/// Each lane has at most one job at a time, and a job in one lane never waits for the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SyncLane {
    /// The syncs that producers and peers are waiting for.
    Journal,
    /// Housekeeping, which may touch many files.
    Checkpoint,
}

/// Sync each file, skipping any that is gone, and then the directory if asked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SyncJob {
    pub lane: SyncLane,
    pub files: Vec<String>,
    pub directory: bool,
}
