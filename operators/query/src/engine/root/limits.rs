//! Keeping the root within its memory and its disk, and forgetting what can no longer be revised.

use hourglass_model::operator::{Archive, Emission, StepContext};

use super::Root;
use crate::engine::FAR_AHEAD;
use crate::engine::expiry::LONGEST_PAUSE;
use crate::engine::marks::report_failure;
use crate::program::{MAX_TIME, clamp_time};
use crate::run::TOO_MUCH_STATE;

const FAR_AHEAD_GIVEN_UP: &str =
    "readings that are dated far ahead have outgrown --max-query-disk, and some are left out; set the sender's clock";

/// The memory that the lanes may hold. The rest is for provisional rows, for a job, and for evaluating a window.
pub(super) fn memory_budget(moment: StepContext) -> u64 {
    moment.memory / 2
}

impl Root {
    pub(super) fn keep_within_limits(
        &mut self,
        moment: StepContext,
        archive: &mut dyn Archive,
        out: &mut Vec<Emission>,
    ) {
        // Allow more while lanes are dirty, because the next tick will emit and free what they hold.
        let slack = if self.state.dirty.is_empty() { 0 } else { memory_budget(moment) / 2 };
        if self.state.lanes.bytes() > memory_budget(moment) + slack && self.state.jobs.is_empty() {
            self.free_memory(moment, archive, out);
        }
        if self.state.jobs.is_empty() {
            self.drop_far_ahead(moment, archive, out);
            self.free_disk(moment, archive);
        }
    }

    fn free_memory(&mut self, moment: StepContext, archive: &mut dyn Archive, out: &mut Vec<Emission>) {
        let Root { program, state, .. } = self;
        let must_free = state.lanes.bytes() > moment.memory;
        for id in state.lanes.by_size() {
            if state.lanes.bytes() <= memory_budget(moment) / 4 * 3 {
                break;
            }
            state.lanes.change_known(&id, |lane| {
                let has_history =
                    lane.is_replayable(program) && program.first_open_input(lane.closed()) >= lane.floor();
                if lane.pipeline().timed_bytes() < lane.pipeline().bytes() / 2 {
                    lane.untimed().store_row_windows(&program.nodes, moment, archive);
                } else if has_history || (must_free && lane.is_replayable(program)) {
                    lane.spill(program);
                } else if must_free {
                    let (first, last) = lane.abandon(program, clamp_time(moment.wall) + FAR_AHEAD);
                    report_failure(out, id.as_ref(), (program.inputs_of((first, first)).0, last + 1), TOO_MUCH_STATE);
                }
            });
        }
    }

    /// Limits input that is dated far ahead to half of the disk, so that a wrong clock cannot crowd out current
    /// readings.
    fn drop_far_ahead(&mut self, moment: StepContext, archive: &mut dyn Archive, out: &mut Vec<Emission>) {
        let Root { program, state, .. } = self;
        if state.history.bytes() > moment.disk
            && let Some(lost) = state.history.drop_after(clamp_time(moment.wall) + FAR_AHEAD, moment.disk / 2, archive)
        {
            let (start, last) = program.inputs_of(program.outputs_of(lost));
            report_failure(out, None, (start, last + 1), FAR_AHEAD_GIVEN_UP);
            state.partial.add(Some(lost));
        }
    }

    /// Drops the oldest input first, so that revisions are given up before open windows.
    fn free_disk(&mut self, moment: StepContext, archive: &mut dyn Archive) {
        let Root { program, state, .. } = self;
        let over_limit = (state.history.bytes() > moment.disk).then(|| state.history.time_keeping(moment.disk / 8 * 7));
        let only_for_revisions = (moment.is_disk_short && state.history.bytes() > 0).then(|| {
            let open = state.lanes.iter().filter(|(_, lane)| lane.next_due(program).is_some() || lane.has_deferred());
            let needed =
                open.map(|(_, it)| if it.has_deferred() { -MAX_TIME } else { program.first_open_input(it.closed()) });
            state.history.time_keeping(state.history.bytes() / 2).min(Some(needed.min().unwrap_or(MAX_TIME)))
        });
        let Some(time) = over_limit.flatten().max(only_for_revisions.flatten()) else { return };
        let before = state.history.bytes();
        state.history.drop_before(time, archive);
        if state.history.bytes() < before {
            state.is_short_of_disk = true;
            state.lanes.retain(|_, lane| {
                lane.raise_floor(if lane.times().0 < time { time.min(lane.times().1 + 1) } else { -MAX_TIME });
                true
            });
        }
    }

    /// Drops the history and the lanes that can no longer be revised. Returns whether anything changed.
    pub(super) fn expire(&mut self, moment: StepContext, archive: &mut dyn Archive) -> bool {
        let Root { program, state, .. } = self;
        let now = moment.time;
        let period = program.revision_period();
        if !state.expiry.is_due(period.min(moment.retain), now) {
            return false;
        }
        let open =
            state.lanes.iter().filter(|(_, lane)| lane.next_due(program).is_some()).map(|(_, lane)| lane.closed());
        let lateness = program.timing.map_or(0, |timing| timing.lateness);
        let pauses = |since| program.revises() && now.since(since) < LONGEST_PAUSE;
        let members = state.roster.members().map(|(.., member)| member);
        let away = members.clone().filter(|it| it.is_away() && it.away_since.is_some_and(pauses));
        let below = members.flat_map(|member| member.missing.values().copied()).filter(|since| *since > -MAX_TIME / 2);
        let below = below.filter(|since| clamp_time(moment.wall) - since < crate::program::micros(LONGEST_PAUSE));
        let foremost = state.lanes.iter().map(|(_, lane)| lane.closed()).max().unwrap_or(-MAX_TIME);
        let settled = open.chain(away.map(|member| member.progress() - lateness)).chain(below).fold(foremost, i64::min);
        let expired = state.expiry.sample(settled.max(-MAX_TIME), period, now).filter(|_| program.is_replayable());
        let mut needed = MAX_TIME;
        let longest_silence = program.longest_silence(moment.retain);
        state.lanes.retain(|id, lane| {
            lane.untimed().forget_row_windows(&program.nodes, now, longest_silence, archive);
            let is_open = lane.next_due(program).is_some() || lane.pipeline().bytes() > 0;
            if let Some(expired) = expired.filter(|_| !lane.has_deferred()) {
                lane.raise_floor(program.first_open_input(expired.min(lane.closed())));
                // A lane that has been quiet since the expired time must not keep other lanes' input in the history.
                let is_spent = !is_open && lane.closed() < expired;
                lane.raise_floor(if is_spent { lane.times().1 + 1 } else { -MAX_TIME });
            }
            needed = if lane.floor() <= lane.times().1 { needed.min(lane.floor()) } else { needed };
            let is_in_use = is_open || lane.has_deferred() || now.since(lane.touched()) <= longest_silence;
            let gone = id.as_ref().filter(|producer| !is_in_use && state.roster.members_for(producer).is_empty());
            if let Some(producer) = gone.filter(|_| lane.times().1 > -MAX_TIME) {
                state.forgotten.add(producer.clone(), lane.times().1);
            }
            gone.is_none()
        });
        state.history.drop_before(needed, archive);
        state.history.forget_replacements_before(needed);
        state.numbers.forget_before(needed);
        true
    }
}
