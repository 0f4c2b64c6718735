//! Writes groups to the journal, and handles a disk that refuses them.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;
use std::{io, mem};

use hourglass_model::time::Time;

use super::{Commit, Failure, LogId, Storage};
use crate::disk::{SyncJob, SyncLane};

/// Soon enough that freed space is noticed at once, and rare enough to cost nothing.
pub(super) const RETRY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Health {
    Healthy,
    /// Changes stay in memory, and the group is retried at `probe_at`. No checkpoint runs.
    Failing {
        probe_at: Time,
    },
    /// A [`Failure`] was returned. Memory holds changes that will never reach the disk, so nothing more is written.
    Broken,
}

#[derive(Default)]
pub(super) struct SyncLanes {
    unpolled: VecDeque<SyncJob>,
    busy: BTreeSet<SyncLane>,
    /// Whether recovery rewrote the unconfirmed data, so that a successful sync makes it durable.
    pub confirming: bool,
    /// The journal's lane is syncing the directory, to make the names of tombstones durable.
    is_syncing_tombstones: bool,
}

impl SyncLanes {
    pub fn submit(&mut self, job: SyncJob) {
        self.busy.insert(job.lane);
        self.unpolled.push_back(job);
    }
}

impl Storage {
    pub fn is_failing(&self) -> bool {
        self.health != Health::Healthy
    }

    /// Whether a job has yet to be polled or reported.
    pub fn is_syncing(&self) -> bool {
        !self.lanes.busy.is_empty()
    }

    /// Nothing is dirty, in flight or being checkpointed.
    pub fn is_settled(&self) -> bool {
        let checkpointing = !self.is_failing() && self.checkpoints.is_under_way();
        self.pending_commit() == self.synced && !self.is_syncing() && !checkpointing
    }

    /// The size of the frames that are appended but not synced.
    pub(super) fn unsynced_bytes(&self) -> u64 {
        self.open.frame_bytes + self.sealed.as_ref().map_or(0, |group| group.frame_bytes)
    }

    /// Once [`synced_commit`](Storage::synced_commit) reaches this, every change made so far is durable.
    pub fn pending_commit(&self) -> Commit {
        let ahead = match &self.sealed {
            Some(_) if self.open.is_dirty() => 2,
            Some(group) => u64::from(!group.empty),
            None => u64::from(self.open.is_dirty()),
        };
        Commit(self.synced.0 + ahead)
    }

    pub fn synced_commit(&self) -> Commit {
        self.synced
    }

    /// Starts a group, a probe or checkpoint work, if any is due.
    pub fn flush(&mut self, now: Time) -> Result<(), Failure> {
        self.now = now;
        self.room.forget();
        let due = self.group_due().is_some_and(|due| due <= now);
        if due && let Err(error) = if self.unconfirmed.is_some() { self.confirm_again() } else { self.write_group() } {
            return self.on_journal_error(error);
        }
        if self.may_run_maintenance() {
            self.keep_ballast();
            self.run_maintenance();
        }
        if self.marker_sync_due().is_some_and(|due| due <= now) {
            self.lanes.submit(self.marker.start_background_sync());
        }
        if due && let Some(at) = &mut self.checkpoints.write_ready_at {
            *at = now;
        }
        Ok(())
    }

    /// When [`flush`](Storage::flush) must be called even if nothing else happens.
    pub fn deadline(&self) -> Option<Time> {
        let maintenance = self.may_run_maintenance().then(|| self.checkpoint_due()).flatten();
        let writing =
            self.checkpoints.write_ready_at.filter(|_| self.may_run_maintenance() && !self.checkpoints.is_retrying());
        self.group_due().into_iter().chain(maintenance).chain(writing).chain(self.marker_sync_due()).min()
    }

    pub fn poll_sync(&mut self) -> Option<SyncJob> {
        self.lanes.unpolled.pop_front()
    }

    /// Returns the logs whose synced head grew.
    pub fn on_synced(&mut self, lane: SyncLane, result: io::Result<()>) -> Result<Vec<LogId>, Failure> {
        if !self.lanes.busy.remove(&lane) || self.health == Health::Broken {
            return Ok(Vec::new());
        }
        self.room.forget();
        match (lane, result) {
            (SyncLane::Checkpoint, result) if self.marker.is_syncing_in_background() => {
                self.marker.on_background_sync(result)
            }
            (SyncLane::Checkpoint, result) => self.on_checkpoint_synced(result),
            (SyncLane::Journal, result) if self.lanes.is_syncing_tombstones => {
                self.lanes.is_syncing_tombstones = false;
                if result.is_ok() {
                    self.files.empty_tombstones();
                }
            }
            (SyncLane::Journal, result) if self.unconfirmed.is_some() => self.on_recovery_synced(result),
            (SyncLane::Journal, result) if self.marker.is_awaited() => {
                self.marker.on_awaited_sync(result);
                return Ok(self.on_group_synced());
            }
            (SyncLane::Journal, Ok(())) => match self.record_group() {
                Some(job) => self.lanes.submit(job),
                None => return Ok(self.on_group_synced()),
            },
            (SyncLane::Journal, Err(error)) => self.on_journal_error(error)?,
        }
        Ok(Vec::new())
    }

    pub(super) fn start_failing(&mut self) {
        self.health = Health::Failing { probe_at: self.now + RETRY };
        self.drop_ballast_if_short();
    }

    fn may_run_maintenance(&self) -> bool {
        self.health == Health::Healthy && self.unconfirmed.is_none()
    }

    /// When the marker's background sync is due. It uses the checkpoint's lane, so it waits while a checkpoint runs.
    fn marker_sync_due(&self) -> Option<Time> {
        self.marker.background_sync_at().filter(|_| self.may_run_maintenance() && !self.checkpoints.is_running())
    }

    fn group_due(&self) -> Option<Time> {
        match self.health {
            _ if self.lanes.busy.contains(&SyncLane::Journal) => None,
            Health::Healthy => self.open.is_dirty().then_some(self.now),
            Health::Failing { probe_at } => Some(probe_at),
            Health::Broken => None,
        }
    }

    fn write_group(&mut self) -> io::Result<()> {
        let group = self.sealed.get_or_insert_with(|| {
            self.clock = self.now;
            mem::take(&mut self.open).seal(self.now, &self.values, &self.logs)
        });
        let job = self.journal.write(&mut self.files, self.synced.0 + 1, group, &self.options)?;
        self.lanes.submit(job);
        Ok(())
    }

    /// Records in the marker that the sealed group is synced. Returns a job that the group must still wait for, if any.
    fn record_group(&mut self) -> Option<SyncJob> {
        self.origin.on_group_synced(&mut self.files, self.now);
        self.marker.record_group(&mut self.files, self.now, self.synced.0 + 1, self.journal.file_to_record())
    }

    fn on_group_synced(&mut self) -> Vec<LogId> {
        let Some(group) = self.sealed.take() else { return Vec::new() };
        self.synced.0 += 1;
        if !self.open.is_dirty() {
            self.journal.mark_synced(&mut self.files, self.synced.0);
        }
        // After a retried group, stay in the failing state: the changes that piled up may not fit, and a `Failure`
        // would discard them.
        let backlog = group.retried && self.open.is_dirty();
        self.health = if backlog { Health::Failing { probe_at: self.now } } else { Health::Healthy };
        self.files.remove_segments(group.dropped_segments);

        let mut grown = Vec::new();
        for change in &group.record.logs {
            if let (Some(last), Some(log)) = (change.appends.last(), self.logs.get_mut(change.log)) {
                log.synced_head = last.first.saturating_add(last.span.into());
                self.checkpoints.note_waiting(self.now, change.log, log.waiting_bytes);
                grown.push(change.log);
            }
        }
        self.install_snapshot();
        grown
    }

    fn on_journal_error(&mut self, error: io::Error) -> Result<(), Failure> {
        if let Some(group) = &mut self.sealed {
            group.retried = true;
            self.journal.abandon(&mut self.files);
        }
        if self.is_failing() {
            tracing::debug!(%error, "the disk still fails");
            let is_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
            if is_full && self.room.has_ballast() {
                self.drop_ballast();
            } else if is_full {
                // Recording the trims needs space, which only removing the trimmed files can give back.
                let sealed = self.sealed.iter().flat_map(|group| &group.dropped_segments);
                self.files.leave_tombstones(sealed.chain(&self.open.dropped_segments).copied());
                if self.files.tombstones.await_sync() {
                    self.lanes.is_syncing_tombstones = true;
                    self.lanes.submit(SyncJob { lane: SyncLane::Journal, files: Vec::new(), directory: true });
                }
            }
            self.start_failing();
            return Ok(());
        }
        self.health = Health::Broken;
        for job in self.lanes.unpolled.drain(..) {
            self.lanes.busy.remove(&job.lane);
        }
        Err(Failure(error))
    }
}
