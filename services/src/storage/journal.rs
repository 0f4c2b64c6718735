//! Writing the journal.
//!
//! ```text
//! | file header | opening record | bodies, padding | closing record | synced record, if idle | opening record | ...
//! ```
//!
//! A file is added to only by the run that made it, and never after it failed. Its name gives its first group, which
//! says two things: every earlier group was synced, and whatever older files hold from that group on is void.

use std::io;

use super::files::{Appender, Files};
use super::format::{self, JOURNAL_MAGIC, JOURNAL_PREFIX, RECORD_HEADER, RecordHeader, RecordKind};
use super::group::SealedGroup;
use crate::disk::{SyncJob, SyncLane};

pub(super) struct Journal {
    /// Oldest first.
    pub files: Vec<JournalFile>,
    /// Whether the next group may go in the last file.
    growing: bool,
    /// The last file's length before the latest group.
    synced_length: u64,
    pub next_number: u64,
    secret: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
        Journal { files, growing: false, synced_length: 0, next_number, secret }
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
        block_bytes: u64,
    ) -> io::Result<SyncJob> {
        let fresh = !self.growing;
        let mut file = self.files.pop_if(|_| !fresh).unwrap_or_else(|| {
            self.next_number += 1;
            let salt = format::mix(self.secret, !self.next_number);
            JournalFile { number: self.next_number - 1, first_group: number, salt, length: 0 }
        });
        (self.growing, self.synced_length) = (true, file.length);
        let outcome = write_group(files, &mut file, number, group, block_bytes);
        self.files.push(file);
        outcome.map(|()| SyncJob { lane: SyncLane::Journal, files: vec![file.name()], directory: fresh })
    }

    /// Takes back the latest group, and leaves its file for good.
    pub fn abandon(&mut self, files: &mut Files) {
        self.growing = false;
        if let Some(file) = self.files.pop() {
            files.cut_back(&file.name(), self.synced_length);
            if self.synced_length > 0 {
                self.files.push(JournalFile { length: self.synced_length, ..file });
            }
        }
    }

    /// Lets recovery tell damage in the latest group from a torn write. Nothing else depends on it, so it may fail.
    pub fn mark_synced(&mut self, files: &mut Files, group: u64) {
        let Some(file) = self.files.last_mut() else { return };
        let kind = RecordKind::Synced;
        let header = RecordHeader { kind, group, metadata_length: 0, bodies_length: 0, metadata_crc: 0 };
        match files.disk.write_at(&file.name(), file.length, &header.encode(file.salt, file.length)) {
            Ok(()) => file.length += RECORD_HEADER,
            Err(_) => files.cut_back(&file.name(), file.length),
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
}

fn write_group(
    files: &mut Files,
    file: &mut JournalFile,
    number: u64,
    group: &SealedGroup,
    block_bytes: u64,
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
    appender.push(files, &opening.encode(file.salt, appender.offset()))?;
    appender.push(files, &metadata)?;
    for body in &group.bodies {
        appender.push(files, body)?;
    }
    appender.push(files, &vec![0; padding as usize])?;
    appender.push(files, &closing.encode(file.salt, appender.offset()))?;
    appender.push(files, &metadata)?;
    appender.flush(files)?;
    file.length = appender.offset();
    Ok(())
}
