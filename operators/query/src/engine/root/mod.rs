//! The top of a query. It takes partial results into its lanes, and emits rows and notices.

mod jobs;
mod limits;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use hourglass_model::entry::{Gap, GapReason, Notice, NoticeEvent};
use hourglass_model::operator::{Archive, Emission, Engine, Input, Scope, StepContext, Watermark};
use hourglass_model::time::Time;
use hourglass_model::{Endpoint, Timestamp, codec};
use serde::{Deserialize, Serialize};

use self::jobs::Jobs;
use super::admit::{Admission, Recorder};
use super::expiry::Expiry;
use super::job::RevisionNumbers;
use super::lane::{ClosePolicy, QUIET_PERIOD};
use super::lanes::{ForgottenLanes, LaneId, Lanes};
use super::marked_spans::Spans;
use super::marks::{Finality, RowWriter, report_failure};
use super::partial_result::PartialResult;
use super::roster::{Roster, is_stage};
use super::watermarks::Watermarks;
use super::{Diagnostics, FAR_AHEAD, failure};
use crate::history::History;
use crate::program::{MAX_TIME, RootProgram, clamp_time};
use crate::run::{Library, Work};

/// How often the lanes that wait on the clock are checked.
const SWEEP: Duration = Duration::from_millis(250);

pub(super) struct Root {
    program: RootProgram,
    library: Library,
    state: State,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct State {
    roster: Roster,
    lanes: Lanes,
    forgotten: ForgottenLanes,
    history: History,
    expiry: Expiry,
    numbers: RevisionNumbers,
    jobs: Jobs,
    scope: Scope,
    /// The lanes that need a tick because of new input. `watched` has those that wait on the clock.
    #[serde(rename = "stirred")]
    dirty: BTreeSet<LaneId>,
    watched: BTreeSet<LaneId>,
    /// The number of the last sweep that changed anything.
    swept: i64,
    /// Some lane has rows left to emit.
    is_busy: bool,
    /// Input that is waiting: the rest of a partial result that was too much for one step, and whatever came during
    /// that or during a job.
    backlog: VecDeque<Input>,
    /// Keyed by the number of the query's input.
    #[serde(rename = "notes")]
    diagnostics: BTreeMap<u32, Diagnostics>,
    #[serde(rename = "misfits")]
    type_mismatches: u64,
    sampled: Spans,
    partial: Spans,
    /// Some history was dropped early for lack of disk space.
    is_short_of_disk: bool,
    is_finished: bool,
    failure: Option<String>,
    /// False until the first input that is not from release 0.1.0, which kept no history.
    keeps_history: bool,
}

impl Root {
    pub(super) fn new(mut program: RootProgram, snapshot: Option<&[u8]>) -> Option<Root> {
        let mut state: State = snapshot.map_or(Ok(State::default()), codec::decode).ok()?;
        state.roster.build_index();
        state.lanes.count_bytes();
        let library = Library::new(std::mem::take(&mut program.blocks));
        state.lanes.fit(&program).then_some(Root { program, library, state })
    }

    fn mark_dirty(&mut self, producers: Vec<Endpoint>) {
        if self.program.is_by_producer && !producers.iter().any(is_stage) {
            let known = producers.into_iter().map(Some).filter(|id| self.state.lanes.get(id).is_some());
            self.state.dirty.extend(known);
        } else {
            self.mark_all_dirty()
        }
    }

    fn mark_all_dirty(&mut self) {
        let lanes = self.state.lanes.iter().filter(|_| self.program.timing.is_some());
        self.state.dirty.extend(lanes.map(|(id, _)| id.clone()));
    }

    fn take(
        &mut self,
        flow: u64,
        partial_result: PartialResult,
        moment: StepContext,
        archive: &mut dyn Archive,
        out: &mut Vec<Emission>,
    ) {
        let Root { program, library, state } = self;
        let Some(input) = state.roster.input_of(flow).filter(|input| (*input as usize) < program.inputs.len()) else {
            return;
        };
        let source = state.roster.source_of(flow).cloned();
        let PartialResult { mut reports, slices, batches, sections, mut diagnostics } = partial_result;
        state.sampled.add(diagnostics.sampled.take());
        state.partial.add(diagnostics.partial.take());
        if let lost @ 1.. = std::mem::take(&mut diagnostics.skipped) {
            let event = NoticeEvent::Gap(Gap::new(Some(lost), GapReason::BestEffort));
            out.push(Emission::Notice(Notice { producer: source.clone(), event }));
        }
        let work = Work::new(&program.nodes, library, moment.memory);
        let mut admission = Admission {
            lanes: &mut state.lanes,
            forgotten: &state.forgotten,
            recorder: Recorder::new(program, &mut state.history, archive, moment, work),
            row_writer: RowWriter::new(program, &state.scope, [&state.sampled, &state.partial]),
            input,
            source,
            out,
            dirty: &mut state.dirty,
            emitted_bytes: 0,
        };
        for (start, slice) in slices {
            admission.take_slice(start, slice);
        }
        for section in sections {
            diagnostics.unapplied += u64::from(!admission.take_section(section));
        }
        let postponed = Vec::from_iter(batches.into_iter().filter_map(|batch| admission.take_batch(batch)));
        state.type_mismatches += admission.recorder.work.type_mismatches;
        if !postponed.is_empty() {
            let rest =
                PartialResult { reports: std::mem::take(&mut reports), batches: postponed, ..PartialResult::default() };
            state.backlog.push_front(Input::PartialResult { flow, bytes: codec::encode(&rest).into() });
        }
        let why = diagnostics.failure.take();
        state.diagnostics.entry(input).or_default().absorb(diagnostics);
        let updated =
            reports.into_iter().filter_map(|report| state.roster.apply_report(flow, report, moment)).collect();
        self.mark_dirty(updated);
        if let Some(why) = why {
            out.push(failure(&why));
            archive.note_released(self.state.history.bytes());
            self.state = State {
                diagnostics: std::mem::take(&mut self.state.diagnostics),
                failure: Some(why),
                ..State::default()
            };
        }
    }

    /// Advances the lanes that are dirty or due for a sweep. Returns whether anything changed.
    fn tick(&mut self, moment: StepContext, out: &mut Vec<Emission>) -> bool {
        let Root { program, library, state } = self;
        let sweep = moment.time.as_micros() / SWEEP.as_micros() as i64;
        let dirty = std::mem::take(&mut state.dirty);
        let watched = state.watched.iter().filter(|id| sweep != state.swept && !dirty.contains(id)).cloned();
        let due = Vec::from_iter(watched.map(|id| (id, false)).chain(dirty.iter().map(|id| (id.clone(), true))));
        let mut work = Work::new(&program.nodes, library, moment.memory);
        let mut changed = !dirty.is_empty();
        state.is_busy = false;
        for (id, is_dirty) in due {
            let Some((timing, lane)) = program.timing.zip(state.lanes.get(&id)) else {
                changed |= state.watched.remove(&id);
                continue;
            };
            let mut watermarks = Watermarks::of(program, timing, &state.roster, (id.as_ref(), lane.times().1), moment);
            let policy = close_policy(program, &state.scope, state.is_finished, &id, &mut watermarks);
            let mut round = state.lanes.change_known(&id, |lane| {
                lane.advance(program, (&watermarks, policy), moment.time, is_dirty, &mut work)
            });
            let row_writer =
                RowWriter::new(program, &state.scope, [&state.sampled, &state.partial]).of_lane(&id, &watermarks);
            row_writer.write(&mut work.outputs, Finality::InOrder, None, out);
            row_writer.write(&mut round.provisional, Finality::Provisional, None, out);
            report_failures(&mut work, program, &id, &mut state.partial, out);
            if let Some(replays) = round.replay {
                state.jobs.add_replays(&id, replays, &state.lanes);
            } else if policy == ClosePolicy::Held && id.is_none() && program.feeds_consumer && program.is_replayable() {
                let has_paused = moment.time.since(state.expiry.changed_at()) >= QUIET_PERIOD;
                let attempt = (state.history.serial(), watermarks.incomplete());
                round.is_watched = watermarks.is_stalled() && !state.jobs.has_previewed(&attempt);
                if round.is_watched && has_paused {
                    state.jobs.add_preview(attempt);
                    round.changed = true;
                }
            }
            state.is_busy |= round.is_unfinished;
            if round.is_unfinished {
                state.dirty.insert(id.clone());
            }
            changed |= round.changed;
            changed |= if round.is_watched { state.watched.insert(id) } else { state.watched.remove(&id) };
        }
        if changed {
            state.swept = sweep;
            state.type_mismatches += work.type_mismatches;
        }
        changed
    }

    /// Returns whether anything changed.
    fn apply(
        &mut self,
        moment: StepContext,
        input: &Input,
        archive: &mut dyn Archive,
        out: &mut Vec<Emission>,
    ) -> bool {
        let is_current = !moment.is_of_first_release();
        let mut changed = is_current && !self.state.keeps_history;
        if changed {
            self.state.keeps_history = true;
            self.state.lanes.retain(|_, lane| {
                lane.begin_history(clamp_time(moment.wall) + FAR_AHEAD);
                true
            });
        }
        changed |= is_current && !matches!(input, Input::Tick) && self.expire(moment, archive);
        let has_effect = match input {
            Input::Tick => self.tick(moment, out),
            Input::PartialResult { flow, bytes } => {
                self.take(*flow, PartialResult::read(bytes), moment, archive, out);
                true
            }
            Input::Scope(scope) if *scope == self.state.scope => false,
            Input::Finish if self.state.is_finished => false,
            Input::Scope(_) | Input::Finish => {
                match input {
                    Input::Scope(scope) => {
                        self.state.roster.set_incomplete(scope.is_cut_off);
                        self.state.scope = scope.clone();
                    }
                    _ => self.state.is_finished = true,
                }
                self.mark_all_dirty();
                self.state.is_busy |= !self.state.dirty.is_empty();
                true
            }
            _ => self.state.roster.update(input, moment).map(|producers| self.mark_dirty(producers)).is_some(),
        };
        if has_effect && is_current {
            self.state.expiry.note_change(moment.time);
            self.keep_within_limits(moment, archive, out);
        }
        changed || has_effect
    }
}

/// Chooses what closes a lane's windows. If the lane waits for nothing more, this also advances `watermarks` to the end
/// of time.
fn close_policy(
    program: &RootProgram,
    scope: &Scope,
    is_finished: bool,
    lane: &LaneId,
    watermarks: &mut Watermarks<'_>,
) -> ClosePolicy {
    let has_ended = scope.ended_at.is_some();
    if is_finished || (has_ended && lane.is_some() && watermarks.is_complete()) {
        watermarks.finish();
        return ClosePolicy::Finished;
    }
    if has_ended { ClosePolicy::Held } else { ClosePolicy::ByWatermark(program.feeds_consumer && lane.is_none()) }
}

/// Reports the failed windows, and marks the rows that depend on them as partial.
fn report_failures(
    work: &mut Work<'_>,
    program: &RootProgram,
    lane: &LaneId,
    partial: &mut Spans,
    out: &mut Vec<Emission>,
) {
    for failure in work.failures.drain(..) {
        report_failure(out, lane.as_ref(), failure.window, failure.reason);
        partial.add(Some((failure.window.1 - 1, failure.window.1 - 1)).filter(|_| program.nodes.len() > 1));
    }
}

impl Engine for Root {
    fn step(&mut self, moment: StepContext, input: &Input, archive: &mut dyn Archive, out: &mut Vec<Emission>) -> bool {
        match input {
            Input::CaughtUp { .. } | Input::SitePosition(_) | Input::Resend => return false,
            _ if self.state.failure.is_some() => return false,
            Input::Tick if !self.state.jobs.is_empty() => self.run_job(moment, archive, out),
            _ if self.state.backlog.is_empty() && self.state.jobs.is_empty() => {
                return self.apply(moment, input, archive, out);
            }
            Input::Tick => {
                let next = self.state.backlog.pop_front().expect("with no job, the backlog has input");
                self.apply(moment, &next, archive, out);
            }
            _ => self.state.backlog.push_back(input.clone()),
        }
        true
    }

    fn is_busy(&self) -> bool {
        self.state.is_busy || !self.state.backlog.is_empty() || !self.state.jobs.is_empty()
    }

    fn horizon(&self, moment: StepContext) -> Option<Watermark> {
        let program = &self.program;
        let state = &self.state;
        let timing = self.program.timing?;
        let watermarks = Watermarks::of(program, timing, &state.roster, (None, -MAX_TIME), moment);
        let closed = state.lanes.get(&None).map_or(-MAX_TIME, |lane| lane.closed());
        let reached = watermarks.horizon(moment).max(closed.min(watermarks.clock_limit));
        let due = state.lanes.iter().filter_map(|(_, lane)| lane.next_due(program)).min();
        let has_rows_waiting = !state.backlog.is_empty() || !state.jobs.is_empty();
        let time = if has_rows_waiting {
            -MAX_TIME
        } else {
            (reached + 1).min(due.unwrap_or(MAX_TIME)) - program.longest_wait()
        };
        let left_out = state.scope.left_out.iter().map(|name| (name.clone(), -MAX_TIME));
        let at = |time: i64| Timestamp::from_micros(time.max(-MAX_TIME / 2));
        let missing = watermarks.short_of(reached).into_iter().chain(left_out).map(|(name, since)| (name, at(since)));
        Some(Watermark { time: at(time), missing: missing.collect() })
    }

    fn failure(&self) -> Option<&str> {
        self.state.failure.as_deref()
    }

    fn deadline(&self, moment: StepContext) -> Time {
        match (self.state.dirty.is_empty() && !self.is_busy(), self.state.watched.is_empty()) {
            (false, _) => moment.time,
            (_, false) => moment.time + SWEEP,
            _ => Time::NEVER,
        }
    }

    fn archived(&self) -> Vec<u64> {
        let State { history, lanes, jobs, .. } = &self.state;
        let row_windows = lanes.iter().flat_map(|(_, lane)| lane.pipeline().archived());
        BTreeSet::from_iter(history.archived().chain(row_windows).chain(jobs.archived())).into_iter().collect()
    }

    fn bytes(&self) -> u64 {
        self.state.lanes.bytes()
    }

    fn snapshot(&self) -> Vec<u8> {
        codec::encode(&self.state)
    }

    fn warnings(&self) -> Vec<String> {
        let inputs = self
            .state
            .diagnostics
            .iter()
            .filter_map(|(at, diagnostics)| Some((self.program.inputs.get(*at as usize)?, diagnostics)));
        let type_mismatch = "a value of the wrong type";
        let far_ahead = "closed no window";
        let warnings = BTreeSet::from_iter(
            inputs.flat_map(|(input, diagnostics)| diagnostics.warnings(input, type_mismatch, far_ahead)),
        );
        let type_mismatches = (self.state.type_mismatches > 0)
            .then(|| format!("a value had the wrong type {} times, and counted as NULL", self.state.type_mismatches));
        let disk = (self.state.is_short_of_disk && self.program.revises()).then(|| {
            "its input has outgrown --max-query-disk or the disk, so its older windows can no longer be revised"
                .to_owned()
        });
        let failure = self.state.failure.as_ref().map(|why| format!("the query has stopped: {why}"));
        failure.into_iter().chain(warnings).chain(type_mismatches).chain(disk).collect()
    }
}
