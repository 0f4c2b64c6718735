//! The changes that will share one sync. Repeated changes to one key, and repeated trims of one log, coalesce.

use std::collections::BTreeMap;

use bytes::Bytes;
use hourglass_model::time::Time;

use super::format::FRAME_HEADER;
use super::logs::Logs;
use super::records::{Append, BodyRecord, Extent, GroupRecord, LogChange};
use super::{EpochStart, Frame, LogId};

#[derive(Default)]
pub(super) struct OpenGroup {
    /// Each changed key, and whether it existed before this group.
    keys: BTreeMap<Bytes, bool>,
    logs: BTreeMap<LogId, OpenLog>,
    removed_logs: Vec<LogId>,
    /// Files to remove once the group is synced.
    pub dropped_segments: Vec<u64>,
    pub frame_bytes: u64,
}

#[derive(Default)]
struct OpenLog {
    created: bool,
    epoch: Option<EpochStart>,
    frames: Vec<Frame>,
    holes: Vec<Extent>,
    trimmed: bool,
    is_written_first: bool,
}

pub(super) struct SealedGroup {
    pub record: GroupRecord,
    pub bodies: Vec<Bytes>,
    pub dropped_segments: Vec<u64>,
    pub frame_bytes: u64,
    /// The group holds no change, and only tests the disk.
    pub empty: bool,
    /// Writing the group has failed before, so changes may have piled up behind it.
    pub retried: bool,
}

impl OpenGroup {
    pub fn is_dirty(&self) -> bool {
        !(self.keys.is_empty() && self.logs.is_empty() && self.removed_logs.is_empty())
    }

    pub fn put(&mut self, key: Bytes, existed: bool) {
        self.keys.entry(key).or_insert(existed);
    }

    pub fn delete(&mut self, key: Bytes) {
        // Forget a key that was created and deleted in this group, unless the group would become empty: a caller may be
        // waiting for its commit.
        if self.keys.get(&key) == Some(&false) && self.keys.len() > 1 {
            self.keys.remove(&key);
        } else {
            self.keys.entry(key).or_insert(true);
        }
    }

    pub fn create(&mut self, log: LogId, start: EpochStart) {
        self.logs.insert(log, OpenLog { created: true, epoch: Some(start), ..OpenLog::default() });
    }

    pub fn remove(&mut self, log: LogId) {
        let came_and_went = self.logs.remove(&log).is_some_and(|open| open.created);
        if !came_and_went || !self.is_dirty() {
            self.removed_logs.push(log);
        }
    }

    pub fn enter_epoch(&mut self, log: LogId, start: EpochStart) {
        self.logs.entry(log).or_default().epoch = Some(start);
    }

    pub fn append(&mut self, log: LogId, frame: Frame) {
        self.frame_bytes += FRAME_HEADER + frame.body.len() as u64;
        self.logs.entry(log).or_default().frames.push(frame);
    }

    pub fn write_first(&mut self, log: LogId) {
        self.logs.entry(log).or_default().is_written_first = true;
    }

    pub fn trim(&mut self, log: LogId) {
        self.logs.entry(log).or_default().trimmed = true;
    }

    pub fn punch(&mut self, log: LogId, hole: Extent) {
        self.logs.entry(log).or_default().holes.push(hole);
    }

    pub fn seal(self, clock: Time, values: &BTreeMap<Bytes, Bytes>, logs: &Logs) -> SealedGroup {
        let empty = !self.is_dirty();
        let mut bodies = Bodies::default();
        let mut open_logs = Vec::from_iter(self.logs);
        open_logs.sort_by_key(|(_, open)| !open.is_written_first);
        let changes = open_logs.into_iter().map(|(log, open)| LogChange {
            log,
            created: open.created,
            epoch: open.epoch,
            appends: open.frames.into_iter().map(|frame| bodies.add(frame)).collect(),
            holes: open.holes,
            front: logs.get(log).filter(|_| open.trimmed).map(|log| log.front),
        });
        let record = GroupRecord {
            clock,
            next_log: logs.next_id,
            values: self.keys.into_keys().map(|key| (key.clone(), values.get(&key).cloned())).collect(),
            logs: changes.collect(),
            removed_logs: self.removed_logs,
        };
        let dropped_segments = self.dropped_segments;
        let frame_bytes = self.frame_bytes;
        SealedGroup { record, bodies: bodies.distinct, dropped_segments, frame_bytes, empty, retried: false }
    }
}

/// Lays out a group's bodies, with one copy of any that several frames share.
#[derive(Default)]
struct Bodies {
    distinct: Vec<Bytes>,
    /// Keyed by address and length. `distinct` keeps each body alive, so no address is reused.
    by_address: BTreeMap<(*const u8, usize), BodyRecord>,
    length: u64,
}

impl Bodies {
    fn add(&mut self, Frame { first, span, stamp, body }: Frame) -> Append {
        let body = *self.by_address.entry((body.as_ptr(), body.len())).or_insert_with(|| {
            let record = BodyRecord { offset: self.length, length: body.len() as u32, crc: crc32fast::hash(&body) };
            self.length += body.len() as u64;
            self.distinct.push(body);
            record
        });
        Append { first, span, stamp, body }
    }
}
