//! Moving frames from the journal to segments, and letting the journal go.
//!
//! A checkpoint starts when no change is open, so its snapshot is the state after one particular group. Then, in
//! order: segments and snapshot are synced; that group is synced; the snapshot takes its name; the directory is synced;
//! the journals are removed. Whichever step fails, the journals still hold everything, and it is tried again.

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
use super::records::{Place, Snapshot};
use super::replay::{self, Bounds, Replayed};
use super::{LogId, Storage, segment};
use crate::disk::{SyncJob, SyncLane};

/// A log's frames wait until they make a write of a good size; if its readers keep up, they are trimmed first.
const LOG_WAITING: u64 = 256 << 10;
const RIPE_DELAY: Duration = Duration::from_millis(5);
/// The memory that synced frames may take while they wait, over all logs.
const ALL_WAITING: u64 = 2 << 20;
/// How far a limit may be overrun while checkpoints fail, before appends are refused.
const OVERRUN: u64 = 4;
/// A journal this large is worth a checkpoint just to give its dead frames' space back.
const WORTH_TIDYING: u64 = 1 << 20;
/// Keeps a busy log, whose frames all die young, from paying for a checkpoint with each mebibyte.
const TIDY_DELAY: Duration = Duration::from_secs(1);
/// The same when space is short: a quarter of the ballast, so that the checkpoint still fits.
const WORTH_RECLAIMING: u64 = 32 << 10;

#[derive(Default)]
pub(super) struct Checkpoints {
    /// The last group in the snapshot that is known to be durable.
    pub snapshot_group: u64,
    /// With its copy.
    pub snapshot_bytes: u64,
    /// Also if its copy is missing or out of date.
    snapshot_damaged: bool,
    running: Option<Running>,
    requested: bool,
    /// Set from a failure until a checkpoint succeeds.
    retry_at: Option<Time>,
    tidy_at: Option<Time>,
    /// Frame bytes since the last checkpoint began.
    appended: u64,
    dropped: u64,
    /// Logs with enough waiting for a write.
    ripe: BTreeSet<LogId>,
    /// They are written while the next group is being synced, so that no producer waits for it, or else then.
    pub ripe_at: Option<Time>,
}

struct Running {
    stage: Stage,
    group: u64,
    snapshot_bytes: u64,
    /// The number of the first journal that it does not replace.
    next_journal: u64,
    /// The journal was full, so the next may well fill too.
    is_for_size: bool,
    /// How far each segment is being synced.
    segments: Vec<(u64, Place)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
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
            self.ripe_at.get_or_insert(now + if waiting_bytes > ALL_WAITING / 2 { Duration::ZERO } else { RIPE_DELAY });
            self.ripe.insert(log);
        }
    }
}

impl Storage {
    /// Asks for a checkpoint that covers every change so far. Whether it succeeds or fails, storage then settles.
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

    /// Whether failures have left more in memory or in the journal than should be.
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
        state.retry_at.or((state.requested || full).then_some(self.now)).or(state.tidy_at)
    }

    pub(super) fn keep_house(&mut self) {
        if self.checkpoints.running.is_none() {
            self.watch_journal();
        }
        let outcome = if self.checkpoint_due().is_some_and(|due| due <= self.now) {
            self.start_checkpoint()
        } else if self.checkpoints.retry_at.is_none() && self.checkpoints.ripe_at.is_none_or(|at| at <= self.now) {
            self.checkpoints.ripe_at = None;
            self.write_ripe()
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
            self.files.distrusted |= running.stage == Stage::SyncingFiles;
            self.retry_later(&error);
        } else if running.stage == Stage::SyncingFiles {
            for (id, synced) in &running.segments {
                match self.files.unsynced.get_mut(id) {
                    Some(unsynced) if unsynced.to > *synced => unsynced.from = *synced,
                    _ => drop(self.files.unsynced.remove(id)),
                }
            }
            self.checkpoints.running = Some(Running { stage: Stage::AwaitingGroup, ..running });
            self.install_snapshot();
        } else {
            let worth_keeping = if running.is_for_size { self.options.checkpoint_bytes } else { u64::MAX };
            self.journal.retire(&mut self.files, running.next_journal, worth_keeping);
            let state = &mut self.checkpoints;
            (state.snapshot_group, state.snapshot_bytes) = (running.group, running.snapshot_bytes);
            (state.snapshot_damaged, state.retry_at) = (false, None);
            state.requested &= self.open.is_dirty() || !self.journal.files.is_empty();
        }
    }

    pub(super) fn install_snapshot(&mut self) {
        let ready = |running: &mut Running| running.stage == Stage::AwaitingGroup && running.group <= self.synced.0;
        let Some(running) = self.checkpoints.running.take_if(ready) else { return };
        let disk = &mut self.files.disk;
        match disk.rename(NEXT_SNAPSHOT, SNAPSHOT).and_then(|()| disk.rename(NEXT_SNAPSHOT_COPY, SNAPSHOT_COPY)) {
            Ok(()) => {
                self.checkpoints.running = Some(Running { stage: Stage::SyncingName, ..running });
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
        let (bytes, state) = (self.journal.bytes(), &mut self.checkpoints);
        let live = state.appended.saturating_sub(state.dropped).min(self.logs.bytes());
        let is_mostly_dead = state.dropped > 0 && bytes > WORTH_TIDYING.max(state.snapshot_bytes).max(2 * live);
        if is_mostly_dead || self.journal.holds_used_file() {
            state.tidy_at.get_or_insert(self.now + TIDY_DELAY);
        }
        if bytes > WORTH_RECLAIMING && self.sealed.is_some() && !self.open.is_dirty() {
            self.has_space(0);
        }
    }

    fn write_ripe(&mut self) -> io::Result<()> {
        for log in mem::take(&mut self.checkpoints.ripe) {
            if self.logs.get(log).is_some_and(|log| log.waiting_bytes > LOG_WAITING) {
                self.write_out(log, self.synced_head(log))?;
            }
        }
        let synced_waiting = |storage: &Storage| storage.logs.waiting_bytes().saturating_sub(storage.unsynced_bytes());
        if synced_waiting(self) > ALL_WAITING {
            // Stopping halfway spares the many logs that have little from making a file each.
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
        if self.files.distrusted {
            self.rewrite_segments().map_err(|error| io::Error::other(error.to_string()))?;
        }
        // The group in flight goes too: its frames count for nothing there until the snapshot takes its name.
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
        self.files.write_anew(NEXT_SNAPSHOT, &[&half, &half])?;
        self.files.write_anew(NEXT_SNAPSHOT_COPY, &[&half])?;

        self.journal.switch();
        let segments = Vec::from_iter(self.files.unsynced.iter().map(|(id, unsynced)| (*id, unsynced.to)));
        let snapshots = [NEXT_SNAPSHOT, NEXT_SNAPSHOT_COPY].map(String::from);
        let files = segments.iter().map(|(id, _)| format::segment_name(*id)).chain(snapshots);
        self.lanes.submit(SyncJob { lane: SyncLane::Checkpoint, files: files.collect(), directory: true });
        let (snapshot_bytes, next_journal) = (3 * half.len() as u64, self.journal.next_number);
        let is_for_size = !self.checkpoints.requested && self.journal.bytes() > self.journal_limit();
        let state = &mut self.checkpoints;
        state.running =
            Some(Running { stage: Stage::SyncingFiles, group, snapshot_bytes, next_journal, is_for_size, segments });
        (state.requested, state.tidy_at, state.appended, state.dropped) = (false, None, 0, 0);
        (state.ripe, state.ripe_at) = Default::default();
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
                    left.extend((rest.from < rest.to).then_some((key(&rest), rest)));
                }
            }
            Ok(())
        };
        let (after, last) = (self.checkpoints.snapshot_group, Some(self.last_sealed_group()));
        let bounds = Bounds { after, last, ..Bounds::default() };
        replay::replay(&mut self.files, &self.journal.files, bounds, &mut Vec::new(), copy)?;
        self.files.distrusted = false;
        Ok(())
    }

    fn retry_later(&mut self, error: &io::Error) {
        if self.checkpoints.retry_at.replace(self.now + RETRY).is_none() {
            tracing::warn!(%error, "cannot move frames out of the journal, which keeps them; trying again");
        }
        (self.checkpoints.requested, self.checkpoints.ripe_at) = (false, None);
        if self.checkpoints.running.is_none() {
            self.files.remove(NEXT_SNAPSHOT);
            self.files.remove(NEXT_SNAPSHOT_COPY);
        }
    }
}
