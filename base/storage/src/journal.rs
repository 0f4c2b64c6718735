//! Writing the journal.
//!
//! ```text
//! | file header | opening record | bodies, padding | closing record | synced record, if idle | opening record | ...
//! ```
//!
//! A sync that changes neither a file's length nor its blocks needs no file system commit, and takes a third of the
//! time. So zeros are written ahead of small groups, and a file that filled quickly is reused under a new salt. In a
//! reused file, a record header of zeros marks the end.
//!
//! The file is also extended ahead of its groups, so that the marker can record a length that many groups fit in. The
//! file is never truncated below that length, so a shorter file has been damaged.
//!
//! A file is appended to only by the run that created it, and never after a write to it has failed. Its name gives its
//! first group, which says two things: every earlier group was synced, and whatever older files hold from that group on
//! is void.

use std::io;

use super::StorageOptions;
use super::files::{Appender, CHUNK, Files};
use super::format::{self, JOURNAL_MAGIC, JOURNAL_PREFIX, RECORD_HEADER, RecordHeader, RecordKind, SPARE};
use super::group::SealedGroup;
use crate::disk::{SyncJob, SyncLane};

/// Zeros are written ahead only of groups up to this size. For a larger group, writing its blocks twice costs more than
/// it saves.
const SMALL_GROUP_BLOCKS: u64 = 4;
/// A journal that is shorter than this counts as idle, and gets no zeros written ahead.
const BUSY_BLOCKS: u64 = 16;
/// The least that a file is extended by: a quarter of the ballast.
const EXTENSION_BLOCKS: u64 = 8;
const AMPLE_SPACE: u64 = 64 << 20;

pub(super) struct Journal {
    /// Oldest first.
    pub files: Vec<JournalFile>,
    /// Whether the next group may go in the last file.
    growing: bool,
    /// The last file's length before the latest group.
    synced_length: u64,
    /// The offset up to which the last file's blocks are already written, if that is past its groups.
    prepared: u64,
    /// A lower bound on the last file's length on disk.
    extended: u64,
    /// The length that the marker was given for the last file, or zero.
    recorded: u64,
    /// The length of a file that is kept for reuse.
    spare: Option<u64>,
    /// Whether the last file is a reused one.
    is_reused: bool,
    pub next_number: u64,
    secret: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct JournalFile {
    pub number: u64,
    pub first_group: u64,
    /// The salt is stored in the name, where damage to the contents cannot reach it.
    pub salt: u32,
    pub length: u64,
}

impl JournalFile {
    pub fn name(&self) -> String {
        format!("{JOURNAL_PREFIX}{:010}-{}-{:08x}", self.number, self.first_group, self.salt)
    }

    /// Whether the two are one file, whatever their lengths.
    pub fn is(&self, other: &JournalFile) -> bool {
        *self == JournalFile { length: self.length, ..*other }
    }

    pub fn parse(name: &str, length: u64) -> Option<JournalFile> {
        let mut parts = name.strip_prefix(JOURNAL_PREFIX)?.split('-');
        let mut counter = || parts.next()?.parse::<i64>().ok().map(i64::unsigned_abs);
        let number = counter()?;
        let first_group = counter()?;
        let file = JournalFile { number, first_group, salt: u32::from_str_radix(parts.next()?, 16).ok()?, length };
        (file.name() == name).then_some(file)
    }
}

impl Journal {
    pub fn new(files: Vec<JournalFile>, next_number: u64, secret: u64) -> Journal {
        Journal {
            files,
            growing: false,
            synced_length: 0,
            prepared: 0,
            extended: 0,
            recorded: 0,
            spare: None,
            is_reused: false,
            next_number,
            secret,
        }
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.length).sum()
    }

    /// Returns the job that makes the group durable. If this or the job fails, call [`Journal::abandon`].
    pub fn write(
        &mut self,
        files: &mut Files,
        number: u64,
        group: &SealedGroup,
        options: &StorageOptions,
    ) -> io::Result<SyncJob> {
        let fresh = !self.growing;
        let mut file = self.files.pop_if(|_| !fresh).unwrap_or_else(|| {
            self.next_number += 1;
            let salt = format::mix(self.secret, !self.next_number);
            JournalFile { number: self.next_number - 1, first_group: number, salt, length: 0 }
        });
        self.growing = true;
        self.synced_length = file.length;
        if fresh {
            self.prepared = self.spare.take_if(|_| files.disk.rename(SPARE, &file.name()).is_ok()).unwrap_or(0);
            self.is_reused = self.prepared > 0;
            self.extended = self.prepared;
            self.recorded = 0;
        }
        let outcome = write_group(files, &mut file, number, group, options.block_bytes, self.is_reused);
        if outcome.is_ok() {
            self.prepare(files, &file, options);
            self.extend(files, &file, options);
        }
        self.files.push(file);
        outcome.map(|()| SyncJob { lane: SyncLane::Journal, files: vec![file.name()], directory: fresh })
    }

    /// Writes zeros ahead of the groups. This only saves time, so it may fail, and it is skipped when space is short.
    fn prepare(&mut self, files: &mut Files, file: &JournalFile, options: &StorageOptions) {
        let block = options.block_bytes;
        let written = file.length - self.synced_length;
        let is_small = written <= SMALL_GROUP_BLOCKS * block;
        if !is_small || file.length + written <= self.prepared || file.length < BUSY_BLOCKS * block {
            return;
        }
        let start = self.prepared.max(file.length);
        self.prepared = start + (4 * file.length).min(options.checkpoint_bytes / 8);
        if has_ample_space(files) {
            let zeros = vec![0; CHUNK.min(self.prepared - start) as usize];
            let fill = |offset| files.disk.write_at(&file.name(), offset, &zeros);
            if (start..self.prepared).step_by(CHUNK as usize).try_for_each(fill).is_ok() {
                self.extended = self.extended.max(self.prepared);
            } else {
                self.truncate_tail(files, file);
            }
        }
    }

    /// Extends the file ahead of its groups, which takes no space on most file systems. If it fails, the next group
    /// waits for the marker's sync again.
    fn extend(&mut self, files: &mut Files, file: &JournalFile, options: &StorageOptions) {
        if file.length <= self.recorded {
            return;
        }
        let ahead = if has_ample_space(files) { (4 * file.length).min(options.checkpoint_bytes / 4) } else { 0 };
        let length = file.length + ahead.max(EXTENSION_BLOCKS * options.block_bytes);
        if length > self.extended && files.disk.truncate(&file.name(), length).is_ok() {
            self.extended = length;
        }
    }

    /// Cuts off what follows the file's groups, as far as the recorded length allows.
    fn truncate_tail(&mut self, files: &mut Files, file: &JournalFile) {
        self.extended = file.length.max(self.recorded);
        files.truncate_tail(&file.name(), self.extended);
    }

    /// The last file, with the length for the marker to record. Call it when the latest group has been synced.
    pub fn file_to_record(&mut self) -> JournalFile {
        let file = self.files.last().expect("a group was written");
        if file.length > self.recorded {
            self.recorded = self.extended.max(file.length);
        }
        JournalFile { length: self.recorded, ..*file }
    }

    /// Erases the latest group, and stops appending to its file for good.
    pub fn abandon(&mut self, files: &mut Files) {
        self.growing = false;
        let Some(failed) = self.files.pop() else { return };
        let file = JournalFile { length: self.synced_length, ..failed };
        self.truncate_tail(files, &file);
        let end = failed.length.min(self.recorded);
        let erase = |at: u64| files.disk.write_at(&file.name(), at, &vec![0; CHUNK.min(end - at) as usize]);
        if let Err(error) = (file.length..end).step_by(CHUNK as usize).try_for_each(erase) {
            // On a full disk this stops where the group's own write did.
            tracing::debug!(%error, "cannot erase all of a failed write");
        }
        if file.length > 0 {
            self.files.push(file);
        }
    }

    /// Appends a `Synced` record, so that recovery can tell damage in the latest group from a torn write. Nothing else
    /// depends on the record, so the write may fail.
    pub fn mark_synced(&mut self, files: &mut Files, group: u64) {
        let Some(file) = self.files.last_mut() else { return };
        let kind = RecordKind::Synced;
        let header = RecordHeader { kind, group, metadata_length: 0, bodies_length: 0, metadata_crc: 0 };
        let record = [&header.encode(file.salt, file.length)[..], end_mark(self.is_reused)].concat();
        match files.disk.write_at(&file.name(), file.length, &record) {
            Ok(()) => file.length += RECORD_HEADER,
            Err(_) => {
                let file = *file;
                self.truncate_tail(files, &file);
            }
        }
    }

    /// The next group starts a new file.
    pub fn switch(&mut self) {
        self.growing = false;
    }

    pub fn remove(&mut self, files: &mut Files, unneeded: impl Fn(&JournalFile) -> bool) {
        for file in self.files.extract_if(.., |file| unneeded(file)) {
            files.remove(&file.name());
        }
    }

    /// Removes the files numbered below `next_number`, but keeps one for reuse if it is at least `worth_keeping` long.
    pub fn retire(&mut self, files: &mut Files, next_number: u64, worth_keeping: u64) {
        if self.spare.take().is_some() {
            files.remove(SPARE);
        }
        let is_kept = |file: &JournalFile| file.number < next_number && file.length >= worth_keeping;
        if let Some(at) = self.files.iter().position(is_kept)
            && has_ample_space(files)
            && files.disk.rename(&self.files[at].name(), SPARE).is_ok()
        {
            self.spare = Some(self.files.remove(at).length);
        }
        self.remove(files, |file| file.number < next_number);
    }

    /// Whether a checkpoint would free a spare or reused file, which only a busy journal needs.
    pub fn holds_used_file(&self) -> bool {
        self.spare.is_some() || (self.is_reused && self.growing)
    }
}

fn has_ample_space(files: &mut Files) -> bool {
    files.disk.free_bytes().is_ok_and(|free| free > AMPLE_SPACE)
}

fn end_mark(is_reused: bool) -> &'static [u8] {
    if is_reused { &[0; RECORD_HEADER as usize] } else { &[] }
}

fn write_group(
    files: &mut Files,
    file: &mut JournalFile,
    number: u64,
    group: &SealedGroup,
    block_bytes: u64,
    is_reused: bool,
) -> io::Result<()> {
    let metadata = rmp_serde::to_vec(&group.record).map_err(io::Error::other)?;
    let mut appender = Appender::new(file.name(), file.length, JOURNAL_MAGIC);
    let bodies_offset = appender.offset() + RECORD_HEADER + metadata.len() as u64;
    let bodies_length: u64 = group.bodies.iter().map(|body| body.len() as u64).sum();
    let padding = bodies_offset.next_multiple_of(block_bytes).saturating_sub(bodies_offset + bodies_length);
    let opening = RecordHeader {
        kind: RecordKind::Opening,
        group: number,
        metadata_length: u32::try_from(metadata.len()).map_err(io::Error::other)?,
        bodies_length: bodies_length + padding,
        metadata_crc: crc32fast::hash(&metadata),
    };
    let closing = RecordHeader { kind: RecordKind::Closing, ..opening };
    // Set first, so that a write which fails halfway can be erased.
    file.length = bodies_offset + opening.bodies_length + closing.length();
    appender.push(files, &opening.encode(file.salt, appender.offset()))?;
    appender.push(files, &metadata)?;
    for body in &group.bodies {
        appender.push(files, body)?;
    }
    appender.push(files, &vec![0; padding as usize])?;
    appender.push(files, &closing.encode(file.salt, appender.offset()))?;
    appender.push(files, &metadata)?;
    assert_eq!(appender.offset(), file.length);
    appender.push(files, end_mark(is_reused))?;
    appender.flush(files)
}
