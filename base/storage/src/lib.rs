//! Internal to Hourglass: many append-only logs and a small key-value map, changed atomically together.
//! `docs/internals/storage.md` has the format.
//!
//! Every change joins the open *group*. A group goes to the journal with one sync, and is all or nothing after a power
//! cut. Frames then wait in memory and move to their log's segment files lazily; a checkpoint syncs those, writes a
//! snapshot and drops the journal.
//!
//! - At most one group is unsynced on disk, so only the last can be torn.
//! - The snapshot and the journals after it always hold everything synced. Segments count only as far as the
//!   snapshot says.
//! - The marker says how far the journal was synced, so that recovery notices if part of it is gone.
//! - Memory holds a few words for each segment, and no operation but a checkpoint visits every log.

mod checkpoint;
mod commit;
mod contents;
pub mod disk;
mod files;
mod format;
mod group;
mod inspection;
mod journal;
mod log;
mod logs;
mod marker;
pub mod memory_disk;
mod origin;
mod records;
mod recovery;
mod replay;
mod room;
mod salvage;
mod search;
mod segment;
mod table;
#[cfg(test)]
mod tests;
mod tombstones;
mod types;

use std::collections::BTreeMap;
use std::io;
use std::ops::{Bound, Range};

use bytes::Bytes;
use hourglass_model::Epoch;
use hourglass_model::time::Time;

use self::checkpoint::Checkpoints;
use self::commit::{Health, SyncLanes};
use self::contents::Unconfirmed;
use self::files::Files;
use self::group::{OpenGroup, SealedGroup};
use self::journal::Journal;
use self::log::{Body, Log};
use self::logs::Logs;
use self::marker::Marker;
use self::origin::Origin;
use self::room::Room;
pub use self::salvage::{Salvage, SalvageError, salvage};
pub use self::table::Table;
pub use self::types::{Commit, Failure, LogId, OpenError, Recovery, Rollback, StorageOptions};
pub use self::types::{EpochStart, Frame, Read, Stamp};

/// After every turn call [`flush`](Storage::flush), run each job from [`poll_sync`](Storage::poll_sync) and report it
/// to [`on_synced`](Storage::on_synced). After a [`Failure`], call [`reopen`](Storage::reopen).
///
/// Other crates reach the map through [`Table`](crate::Table), and the logs only through the layer.
/// An unknown [`LogId`] behaves as an empty log that ignores changes.
pub struct Storage {
    options: StorageOptions,
    run: u64,
    files: Files,
    journal: Journal,
    marker: Marker,
    origin: Origin,
    values: BTreeMap<Bytes, Bytes>,
    logs: Logs,
    open: OpenGroup,
    /// The group after `synced`. It is being synced, or is waiting to be retried.
    sealed: Option<SealedGroup>,
    synced: Commit,
    /// What recovery found, until a sync has made it durable.
    unconfirmed: Option<Unconfirmed>,
    recovering: bool,
    health: Health,
    lanes: SyncLanes,
    checkpoints: Checkpoints,
    room: Room,
    /// The time of the last group.
    clock: Time,
    /// The time of the last flush.
    now: Time,
}

impl Storage {
    /// The `now` of the last group; after opening, of the last that was recovered.
    pub fn clock(&self) -> Time {
        self.clock
    }

    pub(crate) fn put(&mut self, key: Vec<u8>, value: Vec<u8>) {
        let key = Bytes::from(key.into_boxed_slice());
        let before = self.values.insert(key.clone(), Bytes::copy_from_slice(&value));
        if before.as_deref() != Some(&value) {
            self.open.put(key, before.is_some());
        }
    }

    pub(crate) fn delete(&mut self, key: &[u8]) {
        if let Some((key, _)) = self.values.remove_entry(key) {
            self.open.delete(key);
        }
    }

    pub(crate) fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.values.get(key).map(|value| &value[..])
    }

    /// The entries whose keys begin with `prefix`, in order.
    pub(crate) fn scan<'a>(&'a self, prefix: &[u8]) -> impl Iterator<Item = (&'a [u8], &'a [u8])> + use<'a> {
        let entries = self.values.range::<[u8], _>((Bound::Included(prefix), Bound::Unbounded));
        let prefix = prefix.to_vec();
        entries.map(|(key, value)| (&key[..], &value[..])).take_while(move |(key, _)| key.starts_with(&prefix))
    }

    pub fn create_log(&mut self, first: u64) -> LogId {
        let log = self.logs.unused_id();
        let start = EpochStart { epoch: self.next_epoch(log), first };
        self.logs.insert(log, Log::new(start));
        self.open.create(log, start);
        log
    }

    pub fn logs(&self) -> impl Iterator<Item = LogId> {
        self.logs.iter().map(|(id, _)| id)
    }

    pub fn remove_log(&mut self, log: LogId) {
        let held = self.bytes(log);
        if let Some(state) = self.logs.get(log).filter(|_| self.is_failing()) {
            for segment in &state.segments {
                self.files.tombstones.deny(segment.id);
            }
        }
        if self.logs.remove(log, &mut self.open.dropped_segments) {
            self.open.remove(log);
            self.checkpoints.count_dropped(held);
        }
    }

    /// Adds a frame that covers the next `span` positions, or one if `span` is zero.
    pub fn append(&mut self, log: LogId, span: u32, stamp: Stamp, body: Bytes) {
        let epoch = self.next_epoch(log);
        let span = span.max(1);
        self.logs.change(log, |state| {
            let start = EpochStart { epoch, first: state.head.position };
            if state.enter_epoch(start) {
                self.open.enter_epoch(log, start);
            }
            self.open.append(log, Frame { first: start.first, span, stamp, body: body.clone() });
            self.checkpoints.count_appended(state.push(span, stamp, Body::Memory(body)));
        });
    }

    /// Puts what the open group appends to this log ahead of the other logs' frames in the journal.
    pub fn write_first(&mut self, log: LogId) {
        self.open.write_first(log);
    }

    /// The position that the next append will take.
    pub fn head(&self, log: LogId) -> u64 {
        self.logs.get(log).map_or(0, |log| log.head.position)
    }

    pub fn synced_head(&self, log: LogId) -> u64 {
        self.logs.get(log).map_or(0, |log| log.synced_head)
    }

    /// The first position that has not been trimmed.
    pub fn base(&self, log: LogId) -> u64 {
        self.logs.get(log).map_or(0, |log| log.front.base)
    }

    /// The log's epochs, oldest first. Each ends where the next begins.
    pub fn lineage(&self, log: LogId) -> &[EpochStart] {
        self.logs.get(log).map_or(&[], |log| &log.lineage)
    }

    /// A random id that is new at each start. It may be shown to peers, since it reveals no more about the salts than
    /// an epoch does.
    pub fn run_id(&self) -> u32 {
        format::mix(self.run, u64::MAX - 1)
    }

    /// The epoch that an append would get now.
    pub fn next_epoch(&self, log: LogId) -> Epoch {
        Epoch(format::mix(self.run, log.0))
    }

    /// Reads contiguous synced frames, beginning with the frame that holds `from`: at least one, then up to
    /// `max_bytes`, counted as [`bytes`](Storage::bytes) counts.
    ///
    /// An error may be transient. A frame that the disk keeps failing to read becomes [`Read::Damaged`] at the third
    /// try.
    pub fn read(&mut self, log: LogId, from: u64, max_bytes: usize) -> io::Result<Read> {
        self.logs.get_mut(log).map_or(Ok(Read::End), |log| log.read(&mut self.files, from, max_bytes as u64))
    }

    /// Like [`read`](Storage::read), but retries at once, for a caller that will not try again later.
    pub fn read_with_retries(&mut self, log: LogId, from: u64, max_bytes: usize) -> io::Result<Read> {
        let first = self.read(log, from, max_bytes);
        (1..search::READ_TRIES).fold(first, |outcome, _| outcome.or_else(|_| self.read(log, from, max_bytes)))
    }

    /// The body of the frame that holds `position`, synced or not. `None` if it is lost.
    pub fn read_frame(&mut self, log: LogId, position: u64) -> Option<Bytes> {
        let state = self.logs.get(log)?;
        if position >= state.synced_head {
            let frame = state.waiting.get(state.waiting.partition_point(|it| it.extent.end.position <= position))?;
            return frame.body.load_checked(&mut self.files).ok()?;
        }
        let Ok(Read::Frames(mut frames)) = self.read_with_retries(log, position, 0) else { return None };
        Some(frames.swap_remove(0).body)
    }

    /// Raises the base to `before`, even in mid-frame, but not past the synced head.
    pub fn trim(&mut self, log: LogId, before: u64) {
        let before = before.min(self.synced_head(log));
        if before > self.base(log) {
            let held = self.total_bytes();
            self.logs.change(log, |state| state.trim(&mut self.files, before, &mut self.open.dropped_segments));
            self.open.trim(log);
            self.checkpoints.count_dropped(held - self.total_bytes());
        }
    }

    /// Drops the whole segments inside `range`, and the synced frames there that are in no segment yet. A range that
    /// starts at or before the base is a trim to its end. Returns the bytes freed.
    pub fn free(&mut self, log: LogId, range: Range<u64>) -> u64 {
        let held = self.total_bytes();
        if range.start <= self.base(log) {
            self.trim(log, range.end);
        } else if let Some(hole) = self.logs.get(log).and_then(|state| state.freeable(range)) {
            self.logs.change(log, |state| state.punch(hole, &mut self.open.dropped_segments));
            self.open.punch(log, hole);
            self.checkpoints.count_dropped(held - self.total_bytes());
        }
        held - self.total_bytes()
    }

    /// The size of the frames that are not wholly trimmed or freed, with their headers, synced or not.
    pub fn bytes(&self, log: LogId) -> u64 {
        self.logs.get(log).map_or(0, |log| log.bytes)
    }

    /// The size of the frames in the open group.
    pub fn open_bytes(&self) -> u64 {
        self.open.frame_bytes
    }

    pub fn total_bytes(&self) -> u64 {
        self.logs.bytes()
    }

    /// Like [`bytes`](Storage::bytes), from the frame that holds `position` on.
    pub fn bytes_from(&mut self, log: LogId, position: u64) -> u64 {
        self.logs.get_mut(log).map_or(0, |log| log.bytes_from(&mut self.files, position))
    }

    /// The lowest frame boundary from which at most `bytes` remain to the head, or the base if all of the log fits.
    pub fn position_keeping(&mut self, log: LogId, bytes: u64) -> u64 {
        self.logs.get_mut(log).map_or(0, |log| log.position_keeping(&mut self.files, bytes))
    }

    /// The stamp of the first frame still held.
    pub fn oldest(&mut self, log: LogId) -> Option<Stamp> {
        self.logs.get_mut(log)?.oldest(&mut self.files)
    }

    /// The stamp of the frame that holds `position`, if it can be found just now.
    pub fn stamp_at(&mut self, log: LogId, position: u64) -> Option<Stamp> {
        self.logs.get_mut(log)?.stamp_at(&mut self.files, position)
    }

    /// The first held position in a frame, synced or not, whose stamp satisfies `passes`, or else the head. `passes`
    /// must be monotone in each field. A damaged frame is judged by the stamp of what follows it.
    pub fn seek(&mut self, log: LogId, passes: &dyn Fn(&Stamp) -> bool) -> u64 {
        self.logs.get_mut(log).map_or(0, |log| log.seek(&mut self.files, passes))
    }

    /// The field-wise maximum stamp of the frames that were trimmed or freed so far, even in part.
    pub fn discarded(&self, log: LogId) -> Option<Stamp> {
        self.logs.get(log)?.front.discarded
    }
}
