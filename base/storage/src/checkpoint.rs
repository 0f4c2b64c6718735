//! Moves frames from the journal to segments, so that the journal can be removed.
//!
//! A checkpoint starts when no change is open, so its snapshot is the state after one particular group. Then, in order:
//! segments and snapshot are synced; that group is synced; the snapshot is renamed into place; the directory is synced;
//! the journals are removed. Whichever step fails, the journals still hold everything, and the checkpoint is tried
//! again.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::time::Duration;
use std::{io, mem};

use hourglass_model::time::Time;

use super::commit::RETRY;
use super::files::{Files, Unsynced};
use super::format::{self, NEXT_SNAPSHOT, NEXT_SNAPSHOT_COPY, SNAPSHOT, SNAPSHOT_COPY};
use super::log::Waiting;
use super::records::{Boundary, Snapshot};
use super::replay::{self, Bounds, Replayed};
use super::{LogId, Storage, segment};
use crate::disk::{SyncJob, SyncLane};

/// A log's frames stay in memory until they make a write of this size. If the log's readers keep up, the frames are
/// trimmed first.
const LOG_WAITING: u64 = 256 << 10;
const WRITE_DELAY: Duration = Duration::from_millis(5);
/// The memory that synced frames may take while they wait, over all logs.
const ALL_WAITING: u64 = 2 << 20;
/// How far a limit may be overrun while checkpoints fail, before appends are refused.
const OVERRUN: u64 = 4;
/// A journal this large is worth a checkpoint just to give its dead frames' space back.
const WORTH_COMPACTING: u64 = 1 << 20;
/// Keeps a busy log, whose frames are all trimmed at once, from causing a checkpoint for each mebibyte.
const COMPACT_DELAY: Duration = Duration::from_secs(1);
/// Like [`WORTH_COMPACTING`], when space is short. It is a quarter of the ballast, so that the checkpoint still fits.
const WORTH_RECLAIMING: u64 = 32 << 10;

#[derive(Default)]
pub(super) struct Checkpoints {
    /// The last group in the snapshot that is known to be durable.
    pub snapshot_group: u64,
    /// The size of the snapshot and its copy together.
    pub snapshot_bytes: u64,
    /// Also set if the snapshot's copy is missing or out of date.
    snapshot_damaged: bool,
    running: Option<Running>,
    requested: bool,
    /// Set from a failure until a checkpoint succeeds.
    retry_at: Option<Time>,
    compact_at: Option<Time>,
    /// The frame bytes that were appended, and dropped, since the last checkpoint began.
    appended: u64,
    dropped: u64,
    /// The logs that have enough frames in memory for a write.
    ready_logs: BTreeSet<LogId>,
    /// When to write those logs at the latest. They are written sooner while the next group is being synced, so that no
    /// producer waits for the write.
    pub write_ready_at: Option<Time>,
}

struct Running {
    phase: CheckpointPhase,
    group: u64,
    snapshot_bytes: u64,
    /// The number of the first journal that this checkpoint does not replace.
    next_journal: u64,
    /// The checkpoint began because the journal was full, so the next journal may well fill too.
    is_for_size: bool,
    /// How far each segment is being synced.
    segments: Vec<(u64, Boundary)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CheckpointPhase {
    SyncingFiles,
    AwaitingGroup,
    SyncingName,
}

impl Checkpoints {
    pub fn after(snapshot_group: u64, snapshot_bytes: u64, intact: bool) -> Checkpoints {
        Checkpoints { snapshot_group, snapshot_bytes, snapshot_damaged: !intact, ..Checkpoints::default() }
    }

    pub fn is_under_way(&self) -> bool {
        self.requested || self.running.is_some()
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn is_retrying(&self) -> bool {
        self.retry_at.is_some()
    }

    pub fn count_appended(&mut self, bytes: u64) {
        self.appended += bytes;
    }

    pub fn count_dropped(&mut self, bytes: u64) {
        self.dropped += bytes;
    }

    pub fn note_waiting(&mut self, now: Time, log: LogId, waiting_bytes: u64) {
        if waiting_bytes > LOG_WAITING {
            self.write_ready_at
                .get_or_insert(now + if waiting_bytes > ALL_WAITING / 2 { Duration::ZERO } else { WRITE_DELAY });
            self.ready_logs.insert(log);
        }
    }
}

impl Storage {
    /// Asks for a checkpoint that covers every change so far. Whether it succeeds or fails,
    /// [`is_settled`](Storage::is_settled) becomes true afterwards.
    pub fn checkpoint(&mut self) {
        let journalled = self.synced.0 > 0 && !self.journal.files.is_empty();
        let changed = journalled || self.pending_commit() > self.synced;
        self.checkpoints.requested |= changed || self.checkpoints.snapshot_damaged;
    }

    pub(super) fn reclaim_journal(&mut self) {
        let state = &self.checkpoints;
        let idle = state.running.is_none() && state.retry_at.is_none();
        if idle && self.journal.bytes() > WORTH_RECLAIMING.max(state.snapshot_bytes / 2) {
            self.checkpoint();
        }
    }

    /// Whether failed checkpoints have left too much in memory or in the journal.
    pub(super) fn is_backed_up(&self) -> bool {
        self.checkpoints.retry_at.is_some()
            && (self.logs.waiting_bytes() > OVERRUN * ALL_WAITING
                || self.journal.bytes() / OVERRUN > self.journal_limit())
    }

    pub(super) fn checkpoint_due(&self) -> Option<Time> {
        let state = &self.checkpoints;
        if self.marker.is_syncing_in_background() {
            return None;
        }
        // Before any group is synced, a power cut could leave segments and nothing else, which looks like damage.
        if state.running.is_some() || self.open.is_dirty() || self.synced.0 == 0 {
            return None;
        }
        let full = self.journal.bytes() > self.journal_limit();
        state.retry_at.or((state.requested || full).then_some(self.now)).or(state.compact_at)
    }

    pub(super) fn run_maintenance(&mut self) {
        if self.checkpoints.running.is_none() {
            self.watch_journal();
        }
        let outcome = if self.checkpoint_due().is_some_and(|due| due <= self.now) {
            self.start_checkpoint()
        } else if self.checkpoints.retry_at.is_none() && self.checkpoints.write_ready_at.is_none_or(|at| at <= self.now)
        {
            self.checkpoints.write_ready_at = None;
            self.write_ready_logs()
        } else {
            Ok(())
        };
        if let Err(error) = outcome {
            self.retry_later(&error);
        }
    }

    pub(super) fn on_checkpoint_synced(&mut self, result: io::Result<()>) {
        let Some(running) = self.checkpoints.running.take() else { return };
        if let Err(error) = result {
            self.files.needs_rewrite |= running.phase == CheckpointPhase::SyncingFiles;
            self.retry_later(&error);
        } else if running.phase == CheckpointPhase::SyncingFiles {
            for (id, synced) in &running.segments {
                match self.files.unsynced.get_mut(id) {
                    Some(unsynced) if unsynced.to > *synced => unsynced.from = *synced,
                    _ => drop(self.files.unsynced.remove(id)),
                }
            }
            self.checkpoints.running = Some(Running { phase: CheckpointPhase::AwaitingGroup, ..running });
            self.install_snapshot();
        } else {
            let worth_keeping = if running.is_for_size { self.options.checkpoint_bytes } else { u64::MAX };
            self.journal.retire(&mut self.files, running.next_journal, worth_keeping);
            let state = &mut self.checkpoints;
            state.snapshot_group = running.group;
            state.snapshot_bytes = running.snapshot_bytes;
            state.snapshot_damaged = false;
            state.retry_at = None;
            state.requested &= self.open.is_dirty() || !self.journal.files.is_empty();
        }
    }

    pub(super) fn install_snapshot(&mut self) {
        let ready =
            |running: &mut Running| running.phase == CheckpointPhase::AwaitingGroup && running.group <= self.synced.0;
        let Some(running) = self.checkpoints.running.take_if(ready) else { return };
        let disk = &mut self.files.disk;
        match disk.rename(NEXT_SNAPSHOT, SNAPSHOT).and_then(|()| disk.rename(NEXT_SNAPSHOT_COPY, SNAPSHOT_COPY)) {
            Ok(()) => {
                self.checkpoints.running = Some(Running { phase: CheckpointPhase::SyncingName, ..running });
                self.lanes.submit(SyncJob { lane: SyncLane::Checkpoint, files: Vec::new(), directory: true });
            }
            Err(error) => self.retry_later(&error),
        }
    }

    /// At four times the snapshot's size, snapshots are at most a fifth of what is written.
    fn journal_limit(&self) -> u64 {
        self.options.checkpoint_bytes.max(4 * self.checkpoints.snapshot_bytes)
    }

    /// Plans a checkpoint if the journal is mostly dead, or if even metadata is running short of space.
    fn watch_journal(&mut self) {
        let bytes = self.journal.bytes();
        let state = &mut self.checkpoints;
        let live = state.appended.saturating_sub(state.dropped).min(self.logs.bytes());
        let is_mostly_dead = state.dropped > 0 && bytes > WORTH_COMPACTING.max(state.snapshot_bytes).max(2 * live);
        if is_mostly_dead || self.journal.holds_used_file() {
            state.compact_at.get_or_insert(self.now + COMPACT_DELAY);
        }
        if bytes > WORTH_RECLAIMING && self.sealed.is_some() && !self.open.is_dirty() {
            self.has_space(0);
        }
    }

    fn write_ready_logs(&mut self) -> io::Result<()> {
        for log in mem::take(&mut self.checkpoints.ready_logs) {
            if self.logs.get(log).is_some_and(|log| log.waiting_bytes > LOG_WAITING) {
                self.write_out(log, self.synced_head(log))?;
            }
        }
        let synced_waiting = |storage: &Storage| storage.logs.waiting_bytes().saturating_sub(storage.unsynced_bytes());
        if synced_waiting(self) > ALL_WAITING {
            // Stop at half the limit, so that the many logs with few frames do not each create a file.
            for log in self.logs.with_waiting() {
                if synced_waiting(self) > ALL_WAITING / 2 {
                    self.write_out(log, self.synced_head(log))?;
                }
            }
        }
        Ok(())
    }

    fn write_out(&mut self, id: LogId, until: u64) -> io::Result<()> {
        self.room.forget();
        let segment_bytes = self.options.segment_bytes;
        self.logs.change(id, |log| log.write_out(&mut self.files, id, until, segment_bytes)).unwrap_or(Ok(()))
    }

    fn last_sealed_group(&self) -> u64 {
        self.synced.0 + u64::from(self.sealed.is_some())
    }

    fn start_checkpoint(&mut self) -> io::Result<()> {
        self.make_room_for_checkpoint()?;
        if self.files.needs_rewrite {
            self.rewrite_segments().map_err(|error| io::Error::other(error.to_string()))?;
        }
        // Write the frames of the group in flight too. They do not count until the snapshot is renamed into place.
        for log in self.logs.with_waiting() {
            self.write_out(log, u64::MAX)?;
        }
        let group = self.last_sealed_group();
        let snapshot = Snapshot {
            group,
            clock: self.clock,
            salt: self.files.salt,
            next_log: self.logs.next_id,
            next_segment: self.files.next_segment,
            values: Cow::Borrowed(&self.values),
            logs: self.logs.iter().map(|(id, log)| (id, log.to_record())).collect(),
        };
        let half = snapshot.encode_half(self.options.block_bytes)?;
        self.room.forget();
        self.files.replace_file(NEXT_SNAPSHOT, &[&half, &half])?;
        self.files.replace_file(NEXT_SNAPSHOT_COPY, &[&half])?;

        self.journal.switch();
        let segments = Vec::from_iter(self.files.unsynced.iter().map(|(id, unsynced)| (*id, unsynced.to)));
        let snapshots = [NEXT_SNAPSHOT, NEXT_SNAPSHOT_COPY].map(String::from);
        let files = segments.iter().map(|(id, _)| format::segment_name(*id)).chain(snapshots);
        self.lanes.submit(SyncJob { lane: SyncLane::Checkpoint, files: files.collect(), directory: true });
        let snapshot_bytes = 3 * half.len() as u64;
        let next_journal = self.journal.next_number;
        let is_for_size = !self.checkpoints.requested && self.journal.bytes() > self.journal_limit();
        let state = &mut self.checkpoints;
        state.running = Some(Running {
            phase: CheckpointPhase::SyncingFiles,
            group,
            snapshot_bytes,
            next_journal,
            is_for_size,
            segments,
        });
        state.requested = false;
        state.compact_at = None;
        state.appended = 0;
        state.dropped = 0;
        state.ready_logs = Default::default();
        state.write_ready_at = Default::default();
        Ok(())
    }

    /// After a failed sync the kernel may have dropped the pages, so their frames are copied from the journal again.
    fn rewrite_segments(&mut self) -> Result<(), Box<dyn Error>> {
        let key = |unsynced: &Unsynced| (unsynced.log, unsynced.from.position);
        let mut left = BTreeMap::from_iter(self.files.unsynced.values().map(|unsynced| (key(unsynced), *unsynced)));
        let copy = |files: &mut Files, group: Replayed| -> Result<(), Box<dyn Error>> {
            for change in &group.record.logs {
                for append in &change.appends {
                    let Some(unsynced) = left.remove(&(change.log, append.first)) else { continue };
                    let frame = Waiting::new(unsynced.from, append.span, append.stamp, group.body(append.body));
                    segment::write(files, unsynced.file, unsynced.from, [&frame])?;
                    let rest = Unsynced { from: frame.extent.end, ..unsynced };
                    if rest.from < rest.to {
                        left.insert(key(&rest), rest);
                    }
                }
            }
            Ok(())
        };
        let after = self.checkpoints.snapshot_group;
        let last = Some(self.last_sealed_group());
        let bounds = Bounds { after, last, ..Bounds::default() };
        replay::replay(&mut self.files, &self.journal.files, bounds, &mut Vec::new(), copy)?;
        self.files.needs_rewrite = false;
        Ok(())
    }

    fn retry_later(&mut self, error: &io::Error) {
        if self.checkpoints.retry_at.replace(self.now + RETRY).is_none() {
            tracing::warn!(%error, "cannot move frames out of the journal, which keeps them; trying again");
        }
        self.checkpoints.requested = false;
        self.checkpoints.write_ready_at = None;
        if self.checkpoints.running.is_none() {
            self.files.remove(NEXT_SNAPSHOT);
            self.files.remove(NEXT_SNAPSHOT_COPY);
        }
    }
}
