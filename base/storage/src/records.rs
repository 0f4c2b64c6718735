//! The metadata on disk, as MessagePack arrays. The order of these fields is part of the format.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use hourglass_model::time::Time;
use serde::{Deserialize, Serialize};

use super::format::{self, FILE_HEADER, SNAPSHOT, SNAPSHOT_MAGIC};
use super::{EpochStart, LogId, OpenError, Stamp};

/// A frame boundary. `byte` counts the bytes of every frame since the log began, so it does not depend on which file
/// holds the frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Boundary {
    pub position: u64,
    pub byte: u64,
}

/// One frame, or a run of them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Extent {
    pub start: Boundary,
    pub end: Boundary,
    /// The field-wise maximum of the frames' stamps.
    pub latest: Stamp,
}

impl Extent {
    pub fn bytes(&self) -> u64 {
        self.end.byte - self.start.byte
    }

    /// The positions that a single frame covers.
    pub fn span(&self) -> u32 {
        (self.end.position - self.start.position) as u32
    }

    pub fn through(self, later: Extent) -> Extent {
        Extent { start: self.start, end: later.end, latest: self.latest.latest(later.latest) }
    }
}

/// The outcome of all trims so far. Recording it spares recovery from reading segments.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Front {
    pub base: u64,
    /// Where the first held frame starts, or else the head.
    pub held: Boundary,
    pub discarded: Option<Stamp>,
}

impl Front {
    pub fn discard(&mut self, stamp: Stamp) {
        self.discarded = Some(self.discarded.map_or(stamp, |earlier| earlier.latest(stamp)));
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct GroupRecord {
    pub clock: Time,
    pub next_log: u64,
    /// A value of `None` deletes the key.
    pub values: Vec<(Bytes, Option<Bytes>)>,
    pub logs: Vec<LogChange>,
    pub removed_logs: Vec<LogId>,
}

/// The changes are applied in the order of these fields.
#[derive(Serialize, Deserialize)]
pub(super) struct LogChange {
    pub log: LogId,
    /// Whether the group created the log, which then starts with `epoch`.
    pub created: bool,
    pub epoch: Option<EpochStart>,
    pub appends: Vec<Append>,
    pub holes: Vec<Extent>,
    pub front: Option<Front>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Append {
    pub first: u64,
    pub span: u32,
    pub stamp: Stamp,
    pub body: BodyRecord,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct BodyRecord {
    /// The offset among the group's bodies.
    pub offset: u64,
    pub length: u32,
    pub crc: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Snapshot<'a> {
    /// The last group that the snapshot includes.
    pub group: u64,
    pub clock: Time,
    pub salt: u64,
    pub next_log: u64,
    pub next_segment: u64,
    pub values: Cow<'a, BTreeMap<Bytes, Bytes>>,
    pub logs: Vec<(LogId, LogRecord)>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct LogRecord {
    pub front: Front,
    pub head: Boundary,
    pub lineage: Vec<EpochStart>,
    pub segments: Vec<(u64, Extent)>,
    pub holes: Vec<Range<u64>>,
}

impl Snapshot<'_> {
    /// One of the file's two identical halves: `| file header | length 8 | crc 4 | metadata | padding |`.
    pub fn encode_half(&self, block_bytes: u64) -> io::Result<Vec<u8>> {
        let metadata = rmp_serde::to_vec(self).map_err(io::Error::other)?;
        let mut half = format::file_header(SNAPSHOT_MAGIC);
        half.put_u64_le(metadata.len() as u64);
        half.put_u32_le(crc32fast::hash(&metadata));
        half.put_slice(&metadata);
        half.resize(half.len().next_multiple_of(block_bytes as usize), 0);
        Ok(half)
    }

    /// Also says whether the file is free of damage.
    pub fn decode(file: &[u8]) -> Result<(Snapshot<'static>, bool), OpenError> {
        let (first, second) = file.split_at(file.len() / 2);
        format::check_file_header(SNAPSHOT, SNAPSHOT_MAGIC, file)?;
        format::check_file_header(SNAPSHOT, SNAPSHOT_MAGIC, second)?;
        // The first half is decoded from the whole file, because in a truncated file it reaches past the middle.
        let snapshot = Snapshot::decode_half(file).or_else(|| Snapshot::decode_half(second));
        let snapshot = snapshot.ok_or_else(|| OpenError::Damaged(format!("both copies in `{SNAPSHOT}` are bad")));
        Ok((snapshot?, first == second))
    }

    /// Reads the separate copy, if it has the length and the checksum that a half of the damaged `file` states.
    pub fn decode_copy(copy: &[u8], file: &[u8]) -> Option<Snapshot<'static>> {
        let start = copy.get(..FILE_HEADER as usize + 12)?;
        let is_current = file.starts_with(start) || file[file.len() / 2..].starts_with(start);
        Snapshot::decode_half(copy).filter(|_| is_current)
    }

    fn decode_half(half: &[u8]) -> Option<Snapshot<'static>> {
        let mut rest = half.get(FILE_HEADER as usize..)?;
        let length = rest.try_get_u64_le().ok()?;
        let crc = rest.try_get_u32_le().ok()?;
        let metadata = rest.get(..usize::try_from(length).ok()?).filter(|bytes| crc32fast::hash(bytes) == crc)?;
        rmp_serde::from_slice(metadata).ok()
    }
}
