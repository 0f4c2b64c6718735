//! How far a receiver has a source's log, in terms that survive a wipe or a restore at either end.

use hourglass_model::Epoch;
use hourglass_model::codec::COUNT_LIMIT;
use hourglass_storage::{EpochStart, LogId, Storage};
use serde::{Deserialize, Serialize};

use super::{Change, Step};

/// How many epochs a receiver remembers. A backup older than that many starts shares none with it.
const REMEMBERED_EPOCHS: usize = 64;

/// Everything before `position`, in the history that `epoch` belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Mark {
    pub(crate) epoch: Epoch,
    pub(crate) position: u64,
}

/// A place in a flow. The source goes by the mark; a relay, whose log holds steps, by their count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Point {
    pub(crate) steps: u64,
    pub(crate) mark: Mark,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    pub(crate) steps: u64,
    /// How far each recent epoch was had, the current one last. Empty until the flow has begun.
    pub(crate) seen: Vec<Mark>,
    /// The last thing heard was that the producer had ended.
    pub(crate) ended: bool,
}

impl Cursor {
    pub(crate) fn mark(&self) -> Option<Mark> {
        self.seen.last().copied()
    }

    pub(crate) fn point(&self) -> Option<Point> {
        self.mark().map(|mark| Point { steps: self.steps, mark })
    }

    pub(crate) fn is_sane(&self) -> bool {
        self.steps < COUNT_LIMIT
            && self.seen.len() <= REMEMBERED_EPOCHS
            && self.seen.iter().all(|mark| mark.position < COUNT_LIMIT)
    }

    pub(crate) fn advance(&mut self, step: &Step) {
        self.steps += 1;
        self.seen.retain(|mark| mark.epoch != step.to.epoch);
        if self.seen.len() == REMEMBERED_EPOCHS {
            self.seen.remove(0);
        }
        self.seen.push(step.to);
        self.ended = step.change == Change::Ended || (self.ended && !step.has_items());
    }
}

/// A log's epochs, with the one that its next append would open.
pub(crate) struct Lineage<'a> {
    written: &'a [EpochStart],
    upcoming: Epoch,
    head: u64,
}

impl<'a> Lineage<'a> {
    pub(crate) fn of(storage: &'a Storage, log: LogId) -> Lineage<'a> {
        Lineage { written: storage.lineage(log), upcoming: storage.next_epoch(log), head: storage.head(log) }
    }

    /// Each epoch with where it ends, newest first.
    fn ends(&self) -> impl Iterator<Item = Mark> {
        let mut end = self.head;
        let written = self
            .written
            .iter()
            .rev()
            .map(move |start| Mark { epoch: start.epoch, position: std::mem::replace(&mut end, start.first) });
        std::iter::once(Mark { epoch: self.upcoming, position: self.head }).chain(written)
    }

    /// Whether this log is, or continues, the one in which `mark` was made.
    pub(crate) fn holds(&self, mark: Mark) -> bool {
        self.ends().any(|end| end.epoch == mark.epoch && mark.position <= end.position)
    }

    /// Where this log parts from the history that a receiver has seen, if they have any in common.
    pub(crate) fn fork(&self, seen: &[Mark]) -> Option<u64> {
        self.ends().find_map(|end| Some(seen.iter().find(|mark| mark.epoch == end.epoch)?.position.min(end.position)))
    }

    /// The mark of a receiver that has everything before `position`.
    pub(crate) fn mark(&self, position: u64) -> Mark {
        let start = self.written.iter().rev().find(|start| start.first < position).or(self.written.first());
        Mark { epoch: start.map_or(self.upcoming, |start| start.epoch), position }
    }

    /// The epoch that holds `position`, or will, and where it ends.
    pub(crate) fn epoch_from(&self, position: u64) -> Mark {
        let upcoming = Mark { epoch: self.upcoming, position: self.head };
        self.ends().take_while(|end| end.position > position).last().unwrap_or(upcoming)
    }

    /// The newest epochs with where each begins, newest first.
    pub(crate) fn recent(&self, count: usize) -> impl Iterator<Item = EpochStart> {
        let unopened = self.written.last().is_none_or(|last| last.epoch != self.upcoming);
        let upcoming = unopened.then_some(EpochStart { epoch: self.upcoming, first: self.head });
        upcoming.into_iter().chain(self.written.iter().rev().copied()).take(count)
    }
}
