//! The disk as the rest of storage sees it: reads that survive bad sectors, buffered reading and writing, and the
//! segment bytes that still await a sync.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;

use bytes::Bytes;

use super::LogId;
use super::format::{self, ASIDE_PREFIX, FILE_HEADER};
use super::records::Boundary;
use super::tombstones::Tombstones;
use crate::disk::{Disk, FileIdentity};

/// The page cache fails reads in units of this size.
const PAGE: u64 = 4096;
/// `EIO`, which has this number on every Unix and no `ErrorKind`.
const MEDIUM_ERROR: i32 = 5;
/// From about this size, copying a body into a buffer costs more than a write of its own.
const DIRECT_WRITE: usize = 32 << 10;
/// Large enough that the cost of a call vanishes, and small enough to stay in the processor's cache.
pub(super) const CHUNK: u64 = 256 << 10;

/// Each file's length, by its name.
pub(super) type Listing = BTreeMap<String, u64>;

pub(super) struct Files {
    pub disk: Box<dyn Disk>,
    /// The secret behind every segment's salt.
    pub salt: u64,
    pub next_segment: u64,
    /// By segment, what was written since the last checkpoint that succeeded.
    pub unsynced: BTreeMap<u64, Unsynced>,
    /// A sync failed, so everything in `unsynced` must be written again.
    pub needs_rewrite: bool,
    /// The offsets of the pages that could not be read, and were filled with zeros.
    pub bad_pages: BTreeSet<u64>,
    pub tombstones: Tombstones,
}

#[derive(Clone, Copy)]
pub(super) struct Unsynced {
    pub log: LogId,
    pub file: SegmentFile,
    pub from: Boundary,
    pub to: Boundary,
}

/// Enough to find and check any frame of a segment.
#[derive(Clone, Copy)]
pub(super) struct SegmentFile {
    pub id: u64,
    pub first_byte: u64,
}

impl SegmentFile {
    pub fn name(self) -> String {
        format::segment_name(self.id)
    }

    pub fn offset(self, place: Boundary) -> u64 {
        FILE_HEADER + place.byte - self.first_byte
    }

    pub fn salt(self, files: &Files) -> u32 {
        format::mix(files.salt, self.id)
    }
}

impl Files {
    pub fn new(disk: Box<dyn Disk>, salt: u64) -> Files {
        Files {
            disk,
            salt,
            next_segment: 1,
            unsynced: BTreeMap::new(),
            needs_rewrite: false,
            bad_pages: BTreeSet::new(),
            tombstones: Tombstones::default(),
        }
    }

    /// An I/O error if any page in this range was unreadable, in the file that was read since `bad_pages` was cleared.
    pub fn medium_error(&self, bytes: Range<u64>) -> Option<io::Error> {
        let page = self.bad_pages.range(bytes.start - bytes.start % PAGE..bytes.end).next();
        page.map(|_| io::Error::from_raw_os_error(MEDIUM_ERROR))
    }

    /// A missing file reads as empty, and an unreadable page as zeros: checksums then say what was lost.
    pub fn read(&mut self, name: &str, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        match self.disk.read_at(name, offset, length as usize) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) if error.raw_os_error() == Some(MEDIUM_ERROR) => {
                self.read_by_page(name, offset..offset + length)
            }
            outcome => outcome,
        }
    }

    fn read_by_page(&mut self, name: &str, mut range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while !range.is_empty() {
            let length = (PAGE - range.start % PAGE).min(range.end - range.start);
            match self.disk.read_at(name, range.start, length as usize) {
                Ok(page) => bytes.extend(page),
                Err(error) if error.raw_os_error() == Some(MEDIUM_ERROR) => {
                    bytes.resize(bytes.len() + length as usize, 0);
                    self.bad_pages.insert(range.start - range.start % PAGE);
                }
                Err(error) => return Err(error),
            }
            range.start += length;
        }
        Ok(bytes)
    }

    /// Creates the file if it is missing, and returns its identity.
    pub fn create(&mut self, name: &str) -> io::Result<FileIdentity> {
        self.disk.write_at(name, 0, &[])?;
        self.disk.identity(name)
    }

    /// Replaces any file of that name with these parts, one after another.
    pub fn replace_file(&mut self, name: &str, parts: &[&[u8]]) -> io::Result<()> {
        self.disk.remove(name)?;
        let mut offset = 0;
        for part in parts {
            self.disk.write_at(name, offset, part)?;
            offset += part.len() as u64;
        }
        Ok(())
    }

    /// Renames files so that storage neither reads nor removes them. Returns the prefix that their names were given.
    pub fn set_aside(&mut self, listing: &Listing, names: &[String]) -> io::Result<String> {
        let number = |name: &String| name.strip_prefix(ASIDE_PREFIX)?.split_once('-')?.0.parse::<u32>().ok();
        let prefix = format!("{ASIDE_PREFIX}{}-", u64::from(listing.keys().filter_map(number).max().unwrap_or(0)) + 1);
        names.iter().try_for_each(|name| self.disk.rename(name, &format!("{prefix}{name}")))?;
        Ok(prefix)
    }

    /// Removes a file that nothing depends on, so an error is only logged. The next start finds the file again.
    pub fn remove(&mut self, name: &str) {
        if let Err(error) = self.disk.remove(name) {
            tracing::warn!(file = name, %error, "cannot remove a file that is no longer needed");
        }
    }

    /// Truncates a tail that nothing depends on, so an error is only logged.
    pub fn truncate_tail(&mut self, name: &str, length: u64) {
        if length == 0 {
            self.remove(name);
        } else if let Err(error) = self.disk.truncate(name, length) {
            tracing::warn!(file = name, %error, "cannot cut back a file");
        }
    }

    pub fn remove_segments(&mut self, ids: impl IntoIterator<Item = u64>) {
        for id in ids {
            self.unsynced.remove(&id);
            let name = self.tombstones.forget(id);
            self.remove(&name);
        }
    }

    /// Frees the space of dropped segments before the journal has recorded the drop.
    pub fn leave_tombstones(&mut self, ids: impl IntoIterator<Item = u64>) {
        for id in ids {
            self.unsynced.remove(&id);
            self.tombstones.leave(&mut *self.disk, id);
        }
    }

    pub fn empty_tombstones(&mut self) {
        self.tombstones.empty_renamed(&mut *self.disk);
    }
}

/// Reads ahead in one file.
pub(super) struct ReadAhead {
    name: String,
    file_length: u64,
    read_ahead: u64,
    offset: u64,
    bytes: Bytes,
}

impl ReadAhead {
    pub fn new(name: String, file_length: u64, read_ahead: u64) -> ReadAhead {
        ReadAhead { name, file_length, read_ahead, offset: 0, bytes: Bytes::new() }
    }

    /// Fewer than `length` bytes only where the file ends.
    pub fn get(&mut self, files: &mut Files, offset: u64, length: u64) -> io::Result<Bytes> {
        let left = self.file_length.saturating_sub(offset);
        let length = length.min(left);
        if length == 0 {
            return Ok(Bytes::new());
        }
        if offset < self.offset || offset + length > self.offset + self.bytes.len() as u64 {
            self.bytes = files.read(&self.name, offset, length.max(self.read_ahead).min(left))?.into();
            self.offset = offset;
        }
        let start = (offset - self.offset) as usize;
        Ok(self.bytes.slice(start..self.bytes.len().min(start + length as usize)))
    }

    /// The first offset at or after `from` where `decode` accepts the next `length` bytes.
    pub fn search<T>(
        &mut self,
        files: &mut Files,
        mut from: u64,
        length: u64,
        decode: impl Fn(&[u8], u64) -> Option<T>,
    ) -> io::Result<Option<(u64, T)>> {
        // The match is nearly always at `from` itself, so read no more than that at first.
        let mut reach = length;
        loop {
            let bytes = self.get(files, from, reach)?;
            // Skip the zeros at the end of a journal, since no header is all zeros.
            let zeros = bytes.as_chunks::<64>().0.iter().take_while(|chunk| **chunk == [0; 64]).count() * 64;
            let mut candidates = bytes.windows(length as usize).zip(from..).skip(zeros.saturating_sub(length as usize));
            let found = candidates.find_map(|(bytes, offset)| Some((offset, decode(bytes, offset)?)));
            if found.is_some() || (bytes.len() as u64) < reach {
                return Ok(found);
            }
            from += reach - length + 1;
            reach = CHUNK;
        }
    }
}

/// Gathers small writes to one file, and passes large ones through uncopied.
pub(super) struct Appender {
    name: String,
    offset: u64,
    buffer: Vec<u8>,
}

impl Appender {
    /// If `offset` is zero, the file's header is written first.
    pub fn new(name: String, offset: u64, magic: &[u8; 8]) -> Appender {
        Appender { name, offset, buffer: if offset == 0 { format::file_header(magic) } else { Vec::new() } }
    }

    /// Where the next byte will go.
    pub fn offset(&self) -> u64 {
        self.offset + self.buffer.len() as u64
    }

    pub fn push(&mut self, files: &mut Files, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() >= DIRECT_WRITE {
            self.flush(files)?;
            files.disk.write_at(&self.name, self.offset, bytes)?;
            self.offset += bytes.len() as u64;
            return Ok(());
        }
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() as u64 >= CHUNK { self.flush(files) } else { Ok(()) }
    }

    pub fn flush(&mut self, files: &mut Files) -> io::Result<()> {
        if !self.buffer.is_empty() {
            files.disk.write_at(&self.name, self.offset, &self.buffer)?;
            self.offset = self.offset();
            self.buffer.clear();
        }
        Ok(())
    }
}
