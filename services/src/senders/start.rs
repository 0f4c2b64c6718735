//! Working out where in a service's log an opened flow begins, resumes and stops, and which gaps it is owed first.

use std::ops::Range;
use std::time::Duration;

use hourglass_model::entry::{Entry, Gap, GapReason};
use hourglass_model::time::Time;
use hourglass_model::{ProviderName, Timestamp};
use hourglass_storage::{Read, Stamp};

use super::SendCursor;
use super::first_gaps::FirstGaps;
use crate::catalog::Service;
use crate::context::{Context, RecentRollback};
use crate::flow::{Begin, Birth, CLOCK_CORRECTION, Change, Lineage, Mark, Open, Stop};
use crate::policy::DAY;

/// A best-effort flow that comes back still gets the items that are this fresh, unless its link was down when they came.
const BEST_EFFORT_FRESHNESS: Duration = Duration::from_secs(1);
/// After a link comes up, the flows that were waiting for it are opened within this time.
const TIME_TO_REOPEN: Duration = Duration::from_secs(60);

/// What the layer knows of an opening's source, beside its log. The gaps are only ever set for a stage.
#[derive(Clone, Copy, Default)]
pub(crate) struct SourceState {
    /// The gap that is owed because the stage was created anew, or may be a stale copy that a rollback brought back.
    pub(crate) lost_state: Option<GapReason>,
    /// A gap that reached a shared module before this circuit's flow out of it began.
    pub(crate) early_gap: Option<GapReason>,
    /// The same for a gap that is only history.
    pub(crate) has_early_history_gap: bool,
    /// It is a query engine that has more rows to give.
    pub(crate) is_busy: bool,
    /// The circuit is still being set up, so a range that ends at its creation ends at the head of the log.
    pub(crate) creation_is_now: bool,
}

/// Where a flow goes on from, and the steps that it is sent first.
pub(super) struct Start {
    pub(super) position: u64,
    pub(super) steps: Vec<(Mark, Change)>,
    pub(super) first_gaps: FirstGaps,
}

/// One opening of a flow at its source.
pub(super) struct Opening<'a> {
    pub(super) cx: &'a mut Context,
    pub(super) service: &'a Service,
    pub(super) source: SourceState,
    pub(super) peer: &'a ProviderName,
    pub(super) open: &'a Open,
    /// The cursor that an earlier opening left.
    pub(super) known: Option<&'a SendCursor>,
}

impl Opening<'_> {
    pub(super) fn mark(&self, position: u64) -> Mark {
        Lineage::of(&self.cx.storage, self.service.log()).mark(position)
    }

    fn seek(&mut self, passes: &dyn Fn(&Stamp) -> bool) -> u64 {
        self.cx.storage.seek(self.service.log(), passes)
    }

    fn linked_since(&self) -> Time {
        self.cx.links.linked_since(self.peer).expect("only a linked peer's opening is taken")
    }

    /// The position before which the flow stops. `None` if it has no end, or that is not known yet.
    pub(super) fn stop(&mut self) -> Option<u64> {
        let known_stop = self.known.and_then(SendCursor::stop);
        match self.open.spec.stop {
            Stop::Never => None,
            _ if known_stop.is_some() => known_stop,
            Stop::AtHead if self.source.is_busy => None,
            Stop::AtCreation if !self.source.creation_is_now => {
                let stop = self.first_surely_after(self.open.birth);
                // The items that a rollback lost may have come before the circuit, though the notice of that came after.
                Some(stop + u64::from(self.is_rollback_notice(stop)))
            }
            Stop::AtCreation | Stop::AtHead => Some(self.cx.storage.head(self.service.log())),
        }
    }

    /// The notices of rollbacks are the only ones in a producer's log.
    fn is_rollback_notice(&mut self, position: u64) -> bool {
        match self.service.rollback_notice() {
            Some(last) if position < last => match self.cx.storage.read(self.service.log(), position, 0) {
                Ok(Read::Frames(frames)) => Entry::from_bytes(&frames[0].body).is_ok_and(|entry| entry.run().is_none()),
                _ => false,
            },
            last => last == Some(position),
        }
    }

    /// For a receiver that has had nothing. `inherited` is where an earlier circuit of the same name had got to, and
    /// `history_end` is from [`end_of_freed_history`](Self::end_of_freed_history).
    pub(super) fn begin(&mut self, inherited: Option<u64>, history_end: u64) -> Start {
        let open = self.open;
        let (position, has_missed_items) = self.first_position();
        let position = inherited.map_or(position, |from| from.min(position));
        let has_missed_history = has_missed_items && history_end > 0;
        let loss = self.source.lost_state.or((has_missed_items && history_end == 0).then_some(GapReason::Expired));
        let loss = loss.or_else(|| self.loss_before_announcement());
        // A rollback may have brought back a producer that the circuit had finished with, so items may be repeated.
        let predates_rollback = self.cx.setbacks.last_rollback().is_some_and(|rollback| open.birth.time <= rollback.at);
        let may_repeat = predates_rollback && self.service.rollback_notice() > Some(position);
        // The producer that the manager found was deleted before the flow came, and this one only has its name.
        let is_another_producer = open.spec.source_born.is_some_and(|found| found != self.service.born());
        let diverged = FirstGaps::default().with(Some(GapReason::Diverged));
        let (position, gaps) = match self.known.map(|known| known.progress) {
            // A stage's provider has lost its cursor. What the stage had passed on must not be sent to it again.
            Some(known) if self.must_not_repeat() && known.delivered.skipped_from > known.start => {
                (known.delivered.position, diverged)
            }
            // One of the two ends was rolled back, so the items that follow may be repeats.
            Some(known) if known.delivered.skipped_from > known.start => (known.start.min(position), diverged),
            // The answer to an earlier opening was lost. The items that the flow has skipped since may have been freed.
            Some(known) => (known.delivered.past_skipped(known.start.min(position)), known.first_gaps.with(loss)),
            None => match self.service.delivered_before_vanishing(open.spec.id) {
                Some(delivered) if delivered > position => (delivered, diverged),
                _ => {
                    (position, FirstGaps::default().with(loss).with(is_another_producer.then_some(GapReason::Expired)))
                }
            },
        };
        let first_gaps = gaps.with(may_repeat.then_some(GapReason::Diverged)).with(self.source.early_gap);
        let first_gaps = first_gaps.with_expired_history(has_missed_history || self.source.has_early_history_gap);
        Start { position, steps: first_gaps.steps_after(0, self.mark(position)).collect(), first_gaps }
    }

    /// The position before which items have been freed, if all of those were accepted before the circuit was created,
    /// and otherwise 0.
    pub(super) fn end_of_freed_history(&mut self) -> u64 {
        let Some(freed) = self.cx.storage.discarded(self.service.log()) else { return 0 };
        if self.open.spec.begin == Begin::Creation {
            return 0;
        }
        let end = self.seek(&|stamp| stamp.accepted >= freed.accepted);
        if self.open.setting_up && self.open.spec.is_from_producer() {
            return end;
        }
        let (first_later, has_freed_later_items) = self.first_maybe_after(self.open.birth);
        if has_freed_later_items { 0 } else { end.min(first_later) }
    }

    /// For a receiver that has everything before `mark`.
    pub(super) fn resume(&mut self, mark: Mark) -> Start {
        let log = self.service.log();
        let known = self.known.map(|known| known.progress);
        let first_gaps = known.map(|known| known.first_gaps).unwrap_or_default();
        let diverged = |to: Mark, also: Option<GapReason>| {
            let steps = [GapReason::Diverged].into_iter().chain(also).map(|reason| (to, Change::gap(reason))).collect();
            Start { position: to.position, steps, first_gaps }
        };
        if Lineage::of(&self.cx.storage, log).holds(mark) {
            let position = match known {
                // A stage's provider was restored. What the stage had passed on since the backup must not be sent again.
                Some(known) if self.must_not_repeat() && mark.position < known.delivered.skipped_from => {
                    return diverged(self.mark(known.delivered.position), None);
                }
                Some(known) => {
                    let reached = [known.former, known.delivered, known.held];
                    reached.iter().fold(mark.position, |position, reached| reached.past_skipped(position))
                }
                None => mark.position,
            };
            let owed = first_gaps.with(self.source.lost_state.filter(|_| known.is_none()));
            return Start {
                position,
                steps: owed.steps_after(self.open.cursor.steps.max(1), mark).collect(),
                first_gaps,
            };
        }
        // The receiver has read a history that this log does not continue.
        let fork = Lineage::of(&self.cx.storage, log).fork(&self.open.cursor.seen);
        // An earlier opening may have begun the flow in this log, with an answer that never arrived.
        let begun_at = known.map_or(u64::MAX, |known| known.start);
        let position = fork.unwrap_or_else(|| self.first_position().0.min(begun_at));
        // The mark names the epoch that goes on from the fork, so the receiver still knows how far it had the old one.
        let epoch = Lineage::of(&self.cx.storage, log).epoch_from(position).epoch;
        // This gap stands for the same items as the notice of a rollback at the fork, so that notice is skipped.
        let position = position + u64::from(self.service.rollback_notice() == Some(position));
        diverged(Mark { epoch, position }, self.source.early_gap)
    }

    /// Whether the flow's sink is a stage that may have passed its items on. A snapshot is never passed on.
    fn must_not_repeat(&self) -> bool {
        let spec = &self.open.spec;
        let known = self.known.map(SendCursor::spec);
        // After a rollback, here or at the manager, the earlier sink may have been a stale copy of the stage.
        let has_moved = known.is_some_and(|known| known.sink != spec.sink);
        if has_moved && (spec.had_stale_plan || self.cx.was_rolled_back_recently()) {
            return false;
        }
        // The stage may have lost its cursor at one host, and then moved to the manager.
        let was_away = known.is_some_and(|known| known.ends_away_from_manager());
        (was_away || spec.ends_away_from_manager()) && !self.service.is_snapshot()
    }

    /// A producer that was announced after a rollback may be one that the rollback lost. Returns the reason for a gap,
    /// if the circuit wants items from before the rollback and had no chance to find the producer missing.
    fn loss_before_announcement(&self) -> Option<GapReason> {
        let RecentRollback { first_at, at, reason } = self.cx.setbacks.last_rollback()?;
        let open = self.open;
        let would_be_retained = open.birth.time.since(at) < self.cx.policy.retain;
        let reaches_back =
            open.spec.begin.reaches_back_to(self.cx.now.wall_at(at), self.cx.now.wall_at(open.birth.time));
        let wants_earlier_items = open.birth.time <= at || (would_be_retained && reaches_back);
        let first_chance = open.birth.latest().0.max(self.linked_since() + TIME_TO_REOPEN);
        let born = self.service.born();
        let is_suspect = (first_at..at + DAY).contains(&born) && (open.setting_up || born <= first_chance);
        (open.spec.is_from_producer() && wants_earlier_items && is_suspect).then_some(reason)
    }

    /// The first position that the flow wants, and whether an unknown number of earlier items that it wants are gone.
    pub(super) fn first_position(&mut self) -> (u64, bool) {
        let log = self.service.log();
        match self.open.spec.begin {
            Begin::Oldest if self.service.is_snapshot() => (self.cx.storage.base(log), false),
            // A shared module takes nothing in for a circuit until this flow has begun.
            Begin::Oldest if self.service.is_shared() => (self.cx.storage.head(log), false),
            Begin::Oldest => (0, false),
            Begin::Creation if self.open.setting_up => (self.cx.storage.head(log), false),
            Begin::Creation => self.first_maybe_after(self.open.birth),
            Begin::Earlier(by) => self.first_maybe_after(self.open.birth.earlier_by(by)),
            Begin::EventTime(from) => {
                let is_wanted = |stamp: &Stamp| stamp.latest_event >= from;
                (self.seek(&is_wanted), self.cx.storage.discarded(log).as_ref().is_some_and(is_wanted))
            }
        }
    }

    /// The first item that may have been accepted after `birth`, and whether such items have been freed.
    fn first_maybe_after(&mut self, birth: Birth) -> (u64, bool) {
        let started = self.cx.started;
        // Running time decides for this run. It stood still between runs, so for an earlier run the wall clock may also
        // say that an item came first, by the earlier of this provider's reckoning and the manager's.
        let may_be_later = |stamp: &Stamp| {
            stamp.accepted >= birth.time
                && (stamp.accepted > started || stamp.wall >= birth.wall.min(birth.manager_wall))
        };
        if may_be_later(&self.service.birth_stamp()) {
            return (0, false);
        }
        let discarded = self.cx.storage.discarded(self.service.log());
        let position = self.seek(&may_be_later);
        let has_missed = discarded.as_ref().is_some_and(may_be_later);
        if !birth.is_reckoned {
            return (position, has_missed);
        }
        // The birth has been through a restart. The network's clock is a second witness, for the items that it dated.
        let undated = Timestamp::MAX;
        let has_missed =
            has_missed || discarded.is_some_and(|stamp| (birth.manager_wall..undated).contains(&stamp.wall));
        let first_dated = self.seek(&|stamp| stamp.wall >= birth.manager_wall);
        if first_dated < self.seek(&|stamp| stamp.wall >= undated) {
            return (position.min(first_dated), has_missed);
        }
        // For the other items there is only this provider's own clock.
        let by_own_clock = birth.by_own_clock(self.cx.now);
        let is_later =
            |stamp: &Stamp| stamp.accepted >= by_own_clock && (stamp.accepted >= started || stamp.wall >= undated);
        (position.min(self.seek(&is_later)), has_missed || discarded.as_ref().is_some_and(is_later))
    }

    /// The first item that was certainly accepted after `birth`. At the end of a range, doubt must count the other way:
    /// both clocks have to say that an item came too late.
    fn first_surely_after(&mut self, birth: Birth) -> u64 {
        let (time, wall) = birth.latest();
        let started = self.cx.started;
        let present = self.cx.network_wall().max(self.cx.now.wall);
        // Items are dated by the network's clock too, which may be ahead of this provider's and the manager's.
        let wall = wall.max(present.saturating_sub(self.cx.now.time.since(time)));
        let first_of_this_run = self.seek(&|stamp| stamp.accepted > started);
        let mut first = self.seek(&|stamp| stamp.accepted >= time && stamp.wall >= wall);
        // An item without a sound date has running time as its only witness.
        let first_undated = self.seek(&|stamp| stamp.wall > present);
        if first >= first_undated {
            let latest = birth.latest_by_running_time();
            first = first.max(self.seek(&|stamp| stamp.accepted >= latest));
        }
        // Both clocks may have been corrected alike while this provider was down.
        let beyond_doubt = wall.saturating_add(CLOCK_CORRECTION);
        first = first.max(self.seek(&|stamp| stamp.wall >= beyond_doubt).min(first_of_this_run));
        // Running time stood still between runs, so an earlier run's items can be judged only by dates that make sense,
        // on clocks that agree.
        let can_judge_earlier_runs = first_undated >= first_of_this_run && !birth.have_clocks_parted();
        if can_judge_earlier_runs { first } else { first.max(first_of_this_run) }
    }

    /// The gap with which a best-effort flow skips the `wanted` items that came while it was away.
    pub(super) fn skip_outage(&mut self, wanted: Range<u64>) -> Option<(Mark, Change)> {
        let fresh_since = self.linked_since().max(self.cx.now.time - BEST_EFFORT_FRESHNESS);
        let first_fresh = self.seek(&|stamp| stamp.accepted >= fresh_since);
        let end = first_fresh.min(self.cx.storage.synced_head(self.service.log())).min(wanted.end);
        let skipped = Some(wanted.start..end).filter(|skipped| !skipped.is_empty())?;
        Some((self.mark(end), Change::Gap(Gap::new(self.service.items_in(skipped), GapReason::BestEffort))))
    }
}
