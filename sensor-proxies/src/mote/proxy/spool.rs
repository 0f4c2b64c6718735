//! A queue of bodies on disk, for a proxy whose node is away or full. It outlasts the proxy.
//!
//! The folder holds numbered segments, and exists only while there is something to keep. A segment has a record on each
//! line: `+` while the body waits or `-` once it is accepted, the CRC-32 of the JSON in hex, and the body as JSON.
//!
//! ```text
//! +1c291ca3{"run":"..","first":0,"readings":10,"lines":"..","started":1798185600000000}
//! ```

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use hourglass_connector::unreported::Unreported;

use super::body::Body;

/// One segment at a time is held in memory.
const SEGMENT_BYTES: u64 = 1 << 20;
/// The node may be on the same disk, and needs room to drain its buffer.
const DISK_RESERVE_BYTES: u64 = 64 << 20;
const UNREPORTED: &str = "unreported.json";

pub(super) struct Spool {
    folder: PathBuf,
    /// The folder, locked, once it exists.
    lock: Option<File>,
    /// The number and the length of each, oldest first.
    segments: VecDeque<(u64, u64)>,
    /// The waiting bodies of the oldest segment with their offsets, or nothing if it has not been read.
    head: VecDeque<(u64, Body)>,
    /// The newest segment, while it takes more.
    tail: Option<File>,
    unsynced: Vec<File>,
    damaged: u64,
}

impl Spool {
    /// Opens the spool, with whatever an earlier run left in it.
    pub(super) fn open(folder: PathBuf) -> io::Result<Spool> {
        let mut spool = Spool {
            folder,
            lock: None,
            segments: VecDeque::new(),
            head: VecDeque::new(),
            tail: None,
            unsynced: Vec::new(),
            damaged: 0,
        };
        if spool.folder.exists() {
            spool.claim_folder()?;
        }
        Ok(spool)
    }

    fn claim_folder(&mut self) -> io::Result<()> {
        if self.lock.is_some() {
            return Ok(());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let lock = File::open(&self.folder)?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(io::Error::other("another proxy of this name is using it"));
        }
        let segment =
            |entry: fs::DirEntry| Some((entry.file_name().to_str()?.parse().ok()?, entry.metadata().ok()?.len()));
        self.segments = fs::read_dir(&self.folder)?.flatten().filter_map(segment).collect();
        self.segments.make_contiguous().sort_unstable();
        // The folder's own name must survive a power cut too, and the levels above it may be as new.
        self.unsynced.extend(self.folder.ancestors().skip(1).take(4).filter_map(|above| File::open(above).ok()));
        self.lock = Some(lock);
        Ok(())
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.segments.iter().map(|(_, length)| length).sum()
    }

    /// It is durable once the files of [`take_unsynced`](Self::take_unsynced) are synced.
    pub(super) fn push(&mut self, body: &Body) -> io::Result<()> {
        self.claim_folder()?;
        if self.tail.is_none() || self.segments.back().is_none_or(|(_, length)| *length >= SEGMENT_BYTES) {
            self.start_segment()?;
        }
        let (file, (_, length)) = self.tail.as_ref().zip(self.segments.back_mut()).expect("a segment was started");
        let json = serde_json::to_string(body)?;
        let record = format!("+{:08x}{json}\n", crc32fast::hash(json.as_bytes()));
        // The caller keeps a body that fails, so no part of it may stay here.
        file.write_all_at(record.as_bytes(), *length).inspect_err(|_| _ = file.set_len(*length))?;
        *length += record.len() as u64;
        Ok(())
    }

    fn start_segment(&mut self) -> io::Result<()> {
        let disk = rustix::fs::statvfs(&self.folder)?;
        if disk.f_bavail.saturating_mul(disk.f_frsize) < DISK_RESERVE_BYTES {
            return Err(io::Error::new(ErrorKind::StorageFull, "its disk is nearly full"));
        }
        let number = self.segments.back().map_or(0, |(number, _)| number.saturating_add(1));
        let file = File::options().write(true).create_new(true).mode(0o600).open(self.path(number))?;
        self.segments.push_back((number, 0));
        self.unsynced.extend(self.tail.replace(file).into_iter().chain(File::open(&self.folder)));
        Ok(())
    }

    /// For the caller to sync, on a thread that may block.
    pub(super) fn take_unsynced(&mut self) -> Vec<File> {
        self.unsynced.drain(..).chain(self.tail.as_ref().and_then(|file| file.try_clone().ok())).collect()
    }

    pub(super) fn front(&mut self) -> Option<&Body> {
        while self.head.is_empty() {
            let &(number, _) = self.segments.front()?;
            if self.segments.len() == 1 {
                self.tail = None;
            }
            self.head = self.read(number);
            if self.head.is_empty() {
                self.remove_segment(0);
            }
        }
        self.head.front().map(|(_, body)| body)
    }

    /// Removes the body that [`front`](Self::front) returned. If a crash loses the removal, the body is sent again
    /// under a key that the node knows.
    pub(super) fn pop(&mut self) {
        let (offset, _) = self.head.pop_front().expect("there was a front");
        if self.head.is_empty() {
            return self.remove_segment(0);
        }
        let file = File::options().write(true).open(self.path(self.segments[0].0));
        let _ = file.and_then(|file| file.write_all_at(b"-", offset));
    }

    /// Gives up the oldest segment that is not being sent, and returns its bodies.
    pub(super) fn drop_oldest(&mut self) -> Option<Vec<Body>> {
        let &(number, _) = self.segments.get(1).filter(|_| self.segments.len() > 2)?;
        let bodies = self.read(number);
        self.remove_segment(1);
        Some(bodies.into_iter().map(|(_, body)| body).collect())
    }

    /// How many records or segments could not be read, since this was last asked.
    pub(super) fn take_damaged(&mut self) -> u64 {
        std::mem::take(&mut self.damaged)
    }

    pub(super) fn take_unreported(&mut self) -> Unreported {
        let path = self.folder.join(UNREPORTED);
        let json = fs::read(&path).unwrap_or_default();
        let _ = fs::remove_file(path);
        serde_json::from_slice(&json).unwrap_or_default()
    }

    pub(super) fn keep_unreported(&mut self, unreported: &Unreported) -> io::Result<()> {
        self.claim_folder()?;
        fs::write(self.folder.join(UNREPORTED), serde_json::to_vec(unreported)?)
    }

    fn read(&mut self, number: u64) -> VecDeque<(u64, Body)> {
        let bytes = fs::read(self.path(number)).inspect_err(|_| self.damaged += 1).unwrap_or_default();
        let mut bodies = VecDeque::new();
        let mut offset = 0;
        for record in bytes.split_inclusive(|byte| *byte == b'\n') {
            match parse(record) {
                Some((b'+', body)) => bodies.push_back((offset, body)),
                Some((b'-', _)) => {}
                _ => self.damaged += 1,
            }
            offset += record.len() as u64;
        }
        bodies
    }

    fn remove_segment(&mut self, index: usize) {
        let (number, _) = self.segments.remove(index).expect("the caller has read that segment");
        let _ = fs::remove_file(self.path(number));
    }

    fn path(&self, number: u64) -> PathBuf {
        self.folder.join(format!("{number:010}"))
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        if self.lock.is_some() {
            // It fails, as it should, unless the folder is empty.
            let _ = fs::remove_dir(&self.folder);
        }
    }
}

fn parse(record: &[u8]) -> Option<(u8, Body)> {
    let ([mark, checksum @ ..], json) = record.strip_suffix(b"\n")?.split_first_chunk::<9>()?;
    let is_intact = checksum == format!("{:08x}", crc32fast::hash(json)).as_bytes();
    Some((*mark, serde_json::from_slice(json).ok().filter(|_| is_intact)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn body(first: u64, bytes: usize) -> Body {
        Body { first, readings: 1, lines: "x".repeat(bytes), ..Body::default() }
    }

    fn drain(spool: &mut Spool) -> Vec<u64> {
        std::iter::from_fn(|| spool.front().map(|body| body.first).inspect(|_| spool.pop())).collect()
    }

    #[test]
    fn a_later_run_gets_what_was_not_accepted_and_counts_damage() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join("spool");
        let mut spool = Spool::open(folder.clone()).unwrap();
        assert!(!folder.exists());
        for first in 0..4 {
            spool.push(&body(first, 10)).unwrap();
        }
        assert_eq!(spool.front(), Some(&body(0, 10)));
        spool.pop();
        spool.push(&body(4, 10)).unwrap();
        assert!(Spool::open(folder.clone()).is_err());
        let segment = spool.path(0);
        drop(spool);

        fs::write(&segment, fs::read_to_string(&segment).unwrap().replace(r#""first":2"#, r#""first":7"#)).unwrap();
        let mut spool = Spool::open(folder.clone()).unwrap();
        assert_eq!((drain(&mut spool), spool.take_damaged(), spool.bytes()), (vec![1, 3, 4], 1, 0));
        drop(spool);
        assert!(!folder.exists());
    }

    #[test]
    fn making_room_spares_the_segment_that_is_being_sent_and_the_newest() {
        let scratch = tempfile::tempdir().unwrap();
        let mut spool = Spool::open(scratch.path().join("spool")).unwrap();
        for first in 0..3 {
            spool.push(&body(first, SEGMENT_BYTES as usize)).unwrap();
        }
        assert_eq!(spool.drop_oldest().unwrap()[0].first, 1);
        assert!(spool.drop_oldest().is_none());
        assert_eq!(drain(&mut spool), [0, 2]);
    }
}
