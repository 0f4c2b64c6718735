//! The values and errors that cross the storage API.

use std::io;

use bytes::Bytes;
use hourglass_model::time::Time;
use hourglass_model::{Epoch, Timestamp};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StorageOptions {
    /// The most that a segment file holds, unless one frame is larger. Space comes back a segment at a time.
    pub segment_bytes: u64,
    /// How far the journal grows before a checkpoint, which bounds the work of recovery.
    pub checkpoint_bytes: u64,
    /// The most that the disk is expected to lose in one spot. The two copies of any metadata never share such a block.
    pub block_bytes: u64,
}

/// Once its creation is synced, a log's id is never used for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LogId(pub(super) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EpochStart {
    pub epoch: Epoch,
    pub first: u64,
}

/// The number of a group. Numbers from before a reopening mean nothing after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Commit(pub u64);

/// The times kept with each frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[i64; 3]", into = "[i64; 3]")]
pub struct Stamp {
    pub accepted: Time,
    pub wall: Timestamp,
    pub latest_event: Timestamp,
}

impl Stamp {
    /// The field-wise maximum.
    pub(super) fn latest(self, other: Stamp) -> Stamp {
        Stamp {
            accepted: self.accepted.max(other.accepted),
            wall: self.wall.max(other.wall),
            latest_event: self.latest_event.max(other.latest_event),
        }
    }
}

impl From<[i64; 3]> for Stamp {
    fn from([accepted, wall, latest_event]: [i64; 3]) -> Stamp {
        Stamp {
            accepted: Time::from_micros(accepted),
            wall: Timestamp::from_micros(wall),
            latest_event: Timestamp::from_micros(latest_event),
        }
    }
}

impl From<Stamp> for [i64; 3] {
    fn from(stamp: Stamp) -> [i64; 3] {
        [stamp.accepted.as_micros(), stamp.wall.as_micros(), stamp.latest_event.as_micros()]
    }
}

/// Covers the positions `first..first + span`, at least one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub first: u64,
    pub span: u32,
    pub stamp: Stamp,
    pub body: Bytes,
}

impl Frame {
    /// The position after its last.
    pub fn end(&self) -> u64 {
        self.first + u64::from(self.span)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Read {
    Frames(Vec<Frame>),
    /// The positions before `until` were trimmed or freed.
    Freed {
        until: u64,
    },
    /// The positions before `until` are lost.
    Damaged {
        until: u64,
    },
    /// Nothing is synced at this position yet.
    End,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recovery {
    /// Torn tails and damage, as sentences for the operator.
    pub notes: Vec<String>,
    /// Set if this start may lack changes that an earlier run had synced. Every opening reports it until the first
    /// group after an opening is synced, so a caller that records the loss in that group cannot miss it.
    pub rollback: Option<Rollback>,
}

/// Why synced changes may be missing. A kill or a power cut alone never causes a rollback.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rollback {
    /// The directory was copied into place, and the original may have gone on after the copy was made.
    Restored,
    /// A journal is missing, shortened or unreadable, or the directory was salvaged.
    Damaged,
}

/// Why a directory cannot be opened. No file has been changed.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot read the data directory: {0}; if the disk has bad sectors, run `hourglass salvage` on it")]
    Io(#[from] io::Error),
    #[error(
        "`{file}` is in disk format {found}, and this version of Hourglass reads format {supported}; \
         run the version that wrote it"
    )]
    OtherFormat { file: String, found: u32, supported: u32 },
    #[error(
        "the data directory is damaged: {0}; run `hourglass salvage` on it to start with what is intact, \
         or restore it from a backup"
    )]
    Damaged(String),
}

/// The journal could not be written or synced, and the changes since the last synced commit are void.
#[derive(Debug, thiserror::Error)]
#[error("cannot write the journal: {0}")]
pub struct Failure(#[source] pub(super) io::Error);
