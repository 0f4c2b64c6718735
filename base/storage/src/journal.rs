//! Writing the journal.
//!
//! ```text
//! | file header | opening record | bodies, padding | closing record | synced record, if idle | opening record | ...
//! ```
//!
//! A sync that changes neither a file's length nor its blocks leaves the file system nothing of its own to commit, and
//! takes a third of the time. So zeros are written ahead of small groups, and a file that filled quickly is used again
//! under a new salt. In such a file, a record's length of zeros marks the end.
//!
//! The file is also extended ahead of its groups, so that the marker can record a length that many groups fit in. The
//! file is never cut below that length, so a shorter one has been damaged.
//!
//! A file is added to only by the run that made it, and never after it failed. Its name gives its first group, which
//! says two things: every earlier group was synced, and whatever older files hold from that group on is void.

use std::io;

use super::StorageOptions;
use super::files::{Appender, CHUNK, Files};
use super::format::{self, JOURNAL_MAGIC, JOURNAL_PREFIX, RECORD_HEADER, RecordHeader, RecordKind, SPARE};
use super::group::SealedGroup;
use crate::disk::{SyncJob, SyncLane};

/// For a larger group, writing its place twice would cost more than it saves.
const SMALL_GROUP_BLOCKS: u64 = 4;
/// A journal that has had less is as good as idle.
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
    /// How far the last file goes on, if that is past its length.
    prepared: u64,
    /// A length that the last file has on disk, at least.
    extended: u64,
    /// The length that the marker was given for the last file, or zero.
    recorded: u64,
    /// The length of a file that waits to be used again.
    spare: Option<u64>,
    /// Whether the last file was one.
    is_reused: bool,
    pub next_number: u64,
    secret: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct JournalFile {
    pub number: u64,
    pub first_group: u64,
    /// In the name, where damage to the contents cannot reach it.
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
        let (number, first_group) = (counter()?, counter()?);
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
        (self.growing, self.synced_length) = (true, file.length);
        if fresh {
            self.prepared = self.spare.take_if(|_| files.disk.rename(SPARE, &file.name()).is_ok()).unwrap_or(0);
            self.is_reused = self.prepared > 0;
            (self.extended, self.recorded) = (self.prepared, 0);
        }
        let outcome = write_group(files, &mut file, number, group, options.block_bytes, self.is_reused);
        if outcome.is_ok() {
            self.prepare(files, &file, options);
            self.extend(files, &file, options);
        }
        self.files.push(file);
        outcome.map(|()| SyncJob { lane: SyncLane::Journal, files: vec![file.name()], directory: fresh })
    }

    /// It only saves time, so it may fail, and it takes no space that is scarce.
    fn prepare(&mut self, files: &mut Files, file: &JournalFile, options: &StorageOptions) {
        let (block, written) = (options.block_bytes, file.length - self.synced_length);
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
                self.cut_back(files, file);
            }
        }
    }

    /// Most file systems take no space for this. If it fails, the next group waits for the marker's sync again.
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
    fn cut_back(&mut self, files: &mut Files, file: &JournalFile) {
        self.extended = file.length.max(self.recorded);
        files.cut_back(&file.name(), self.extended);
    }

    /// The last file, with the length for the marker to record. Call it when the latest group has been synced.
    pub fn file_to_record(&mut self) -> JournalFile {
        let file = self.files.last().expect("a group was written");
        if file.length > self.recorded {
            self.recorded = self.extended.max(file.length);
        }
        JournalFile { length: self.recorded, ..*file }
    }

    /// Takes back the latest group, and leaves its file for good.
    pub fn abandon(&mut self, files: &mut Files) {
        self.growing = false;
        let Some(failed) = self.files.pop() else { return };
        let file = JournalFile { length: self.synced_length, ..failed };
        self.cut_back(files, &file);
        let end = failed.length.min(self.recorded);
        let erase = |at: u64| files.disk.write_at(&file.name(), at, &vec![0; CHUNK.min(end - at) as usize]);
        if let Err(error) = (file.length..end).step_by(CHUNK as usize).try_for_each(erase) {
            // On a full disk this stops where the group's own write did.
            tracing::debug!(%error, "cannot erase all of a failed write");
        }
        self.files.extend((file.length > 0).then_some(file));
    }

    /// Lets recovery tell damage in the latest group from a torn write. Nothing else depends on it, so it may fail.
    pub fn mark_synced(&mut self, files: &mut Files, group: u64) {
        let Some(file) = self.files.last_mut() else { return };
        let kind = RecordKind::Synced;
        let header = RecordHeader { kind, group, metadata_length: 0, bodies_length: 0, metadata_crc: 0 };
        let record = [&header.encode(file.salt, file.length)[..], end_mark(self.is_reused)].concat();
        match files.disk.write_at(&file.name(), file.length, &record) {
            Ok(()) => file.length += RECORD_HEADER,
            Err(_) => {
                let file = *file;
                self.cut_back(files, &file);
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

    /// Removes the files before this one, but for one that is at least `worth_keeping` long.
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

    /// Whether a checkpoint would give back space that only a busy journal has a use for.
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
