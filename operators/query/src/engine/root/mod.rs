//! The top of a query: it takes digests into its lanes, and gives rows and notices.

mod jobs;
mod limits;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use hourglass_model::entry::{Gap, GapReason, Notice, NoticeEvent};
use hourglass_model::operator::{Archive, Emission, Engine, Horizon, Input, Moment, Scope};
use hourglass_model::time::Time;
use hourglass_model::{Endpoint, Timestamp, codec};
use serde::{Deserialize, Serialize};

use self::jobs::Jobs;
use super::admit::{Admission, Recorder};
use super::caveats::Spans;
use super::digest::Digest;
use super::expiry::Expiry;
use super::job::RevisionNumbers;
use super::lane::{PATIENCE, Pace};
use super::lanes::{ForgottenLanes, LaneId, Lanes};
use super::marks::{Finality, Marker, report_failure};
use super::roster::{Roster, is_stage};
use super::standing::Standing;
use super::{FAR_AHEAD, Notes, failure};
use crate::history::History;
use crate::program::{FAR, RootProgram, in_range};
use crate::run::{Library, Work};

/// How often lanes that wait on the clock are looked at.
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
    /// The lanes that have had news, and those that wait on the clock.
    stirred: BTreeSet<LaneId>,
    watched: BTreeSet<LaneId>,
    /// The last sweep that changed anything.
    swept: i64,
    /// Some lane has rows left to give.
    is_busy: bool,
    /// The rest of a digest that was too much work for one step, and whatever has come during that or a job.
    backlog: VecDeque<Input>,
    /// By input.
    notes: BTreeMap<u32, Notes>,
    misfits: u64,
    sampled: Spans,
    partial: Spans,
    /// It has given up some of its history before its time.
    is_short_of_disk: bool,
    is_finished: bool,
    failure: Option<String>,
    /// It has had an input since release 0.1.0.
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

    fn stir(&mut self, producers: Vec<Endpoint>) {
        match self.program.is_by_producer && !producers.iter().any(is_stage) {
            true => {
                let known = producers.into_iter().map(Some).filter(|id| self.state.lanes.get(id).is_some());
                self.state.stirred.extend(known);
            }
            false => self.stir_all(),
        }
    }

    fn stir_all(&mut self) {
        let lanes = self.state.lanes.iter().filter(|_| self.program.rhythm.is_some());
        self.state.stirred.extend(lanes.map(|(id, _)| id.clone()));
    }

    fn take(&mut self, flow: u64, digest: Digest, moment: Moment, archive: &mut dyn Archive, out: &mut Vec<Emission>) {
        let Root { program, library, state } = self;
        let Some(input) = state.roster.input_of(flow).filter(|input| (*input as usize) < program.inputs.len()) else {
            return;
        };
        let source = state.roster.source_of(flow).cloned();
        let Digest { mut words, slices, batches, sections, mut notes } = digest;
        state.sampled.add(notes.sampled.take());
        state.partial.add(notes.partial.take());
        if let lost @ 1.. = std::mem::take(&mut notes.skipped) {
            let event = NoticeEvent::Gap(Gap { lost: Some(lost), reason: GapReason::BestEffort });
            out.push(Emission::Notice(Notice { producer: source.clone(), event }));
        }
        let work = Work::new(&program.nodes, library, moment.memory);
        let mut admission = Admission {
            lanes: &mut state.lanes,
            forgotten: &state.forgotten,
            recorder: Recorder::new(program, &mut state.history, archive, moment, work),
            marker: Marker::new(program, &state.scope, [&state.sampled, &state.partial]),
            input,
            source,
            out,
            stirred: &mut state.stirred,
            given_bytes: 0,
        };
        slices.into_iter().for_each(|(start, slice)| admission.take_slice(start, slice));
        sections.into_iter().for_each(|section| notes.unapplied += u64::from(!admission.take_section(section)));
        let postponed = Vec::from_iter(batches.into_iter().filter_map(|batch| admission.take_batch(batch)));
        state.misfits += admission.recorder.work.misfits;
        if !postponed.is_empty() {
            let rest = Digest { words: std::mem::take(&mut words), batches: postponed, ..Digest::default() };
            state.backlog.push_front(Input::Digest { flow, bytes: codec::encode(&rest).into() });
        }
        let why = notes.failure.take();
        state.notes.entry(input).or_default().absorb(notes);
        let heard = words.into_iter().filter_map(|word| state.roster.hear(flow, word, moment)).collect();
        self.stir(heard);
        if let Some(why) = why {
            out.push(failure(&why));
            archive.note_released(self.state.history.bytes());
            self.state = State { notes: std::mem::take(&mut self.state.notes), failure: Some(why), ..State::default() };
        }
    }

    /// Gives whether anything changed.
    fn tick(&mut self, moment: Moment, out: &mut Vec<Emission>) -> bool {
        let Root { program, library, state } = self;
        let sweep = moment.time.as_micros() / SWEEP.as_micros() as i64;
        let stirred = std::mem::take(&mut state.stirred);
        let watched = state.watched.iter().filter(|id| sweep != state.swept && !stirred.contains(id)).cloned();
        let due = Vec::from_iter(watched.map(|id| (id, false)).chain(stirred.iter().map(|id| (id.clone(), true))));
        let (mut work, mut changed) = (Work::new(&program.nodes, library, moment.memory), !stirred.is_empty());
        state.is_busy = false;
        for (id, is_stirred) in due {
            let Some((rhythm, lane)) = program.rhythm.zip(state.lanes.get(&id)) else {
                changed |= state.watched.remove(&id);
                continue;
            };
            let mut standing = Standing::of(program, rhythm, &state.roster, (id.as_ref(), lane.times().1), moment);
            let pace = pace_of(program, &state.scope, state.is_finished, &id, &mut standing);
            let mut round = state
                .lanes
                .change_known(&id, |lane| lane.advance(program, (&standing, pace), moment.time, is_stirred, &mut work));
            let marker = Marker::new(program, &state.scope, [&state.sampled, &state.partial]).of_lane(&id, &standing);
            marker.write(&mut work.outputs, Finality::InOrder, None, out);
            marker.write(&mut round.provisional, Finality::Provisional, None, out);
            report_failures(&mut work, program, &id, &mut state.partial, out);
            if let Some(replays) = round.replay {
                state.jobs.add_replays(&id, replays, &state.lanes);
            } else if pace == Pace::Held && id.is_none() && program.feeds_consumer && program.is_replayable() {
                let has_paused = moment.time.since(state.expiry.changed_at()) >= PATIENCE;
                let attempt = (state.history.serial(), standing.incomplete());
                round.is_watched = standing.is_stalled() && !state.jobs.has_previewed(&attempt);
                if round.is_watched && has_paused {
                    state.jobs.add_preview(attempt);
                    round.changed = true;
                }
            }
            state.is_busy |= round.is_unfinished;
            state.stirred.extend(round.is_unfinished.then(|| id.clone()));
            changed |= round.changed;
            changed |= if round.is_watched { state.watched.insert(id) } else { state.watched.remove(&id) };
        }
        if changed {
            (state.swept, state.misfits) = (sweep, state.misfits + work.misfits);
        }
        changed
    }

    /// Gives whether anything changed.
    fn apply(&mut self, moment: Moment, input: &Input, archive: &mut dyn Archive, out: &mut Vec<Emission>) -> bool {
        let is_current = !moment.is_of_first_release();
        let mut changed = is_current && !std::mem::replace(&mut self.state.keeps_history, true);
        if changed {
            self.state.lanes.retain(|_, lane| {
                lane.begin_history(in_range(moment.wall) + FAR_AHEAD);
                true
            });
        }
        changed |= is_current && !matches!(input, Input::Tick) && self.expire(moment, archive);
        let has_effect = match input {
            Input::Tick => self.tick(moment, out),
            Input::Digest { flow, bytes } => {
                self.take(*flow, Digest::read(bytes), moment, archive, out);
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
                self.stir_all();
                self.state.is_busy |= !self.state.stirred.is_empty();
                true
            }
            _ => self.state.roster.update(input, moment).map(|producers| self.stir(producers)).is_some(),
        };
        if has_effect && is_current {
            self.state.expiry.note_change(moment.time);
            self.keep_within_limits(moment, archive, out);
        }
        changed || has_effect
    }
}

/// Also finishes the standing of a lane that waits for nothing more.
fn pace_of(
    program: &RootProgram,
    scope: &Scope,
    is_finished: bool,
    lane: &LaneId,
    standing: &mut Standing<'_>,
) -> Pace {
    let has_ended = scope.ended_at.is_some();
    if is_finished || (has_ended && lane.is_some() && standing.is_complete()) {
        standing.finish();
        return Pace::Finished;
    }
    if has_ended { Pace::Held } else { Pace::Standing(program.feeds_consumer && lane.is_none()) }
}

/// The rows that rest on a window which failed are partial.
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
    fn step(&mut self, moment: Moment, input: &Input, archive: &mut dyn Archive, out: &mut Vec<Emission>) -> bool {
        match input {
            Input::Level { .. } | Input::Allot(_) | Input::Resend => return false,
            _ if self.state.failure.is_some() => return false,
            Input::Tick if !self.state.jobs.is_empty() => self.run_job(moment, archive, out),
            _ if self.state.backlog.is_empty() && self.state.jobs.is_empty() => {
                return self.apply(moment, input, archive, out);
            }
            Input::Tick => {
                let next = self.state.backlog.pop_front().expect("it has a job or a backlog");
                self.apply(moment, &next, archive, out);
            }
            _ => self.state.backlog.push_back(input.clone()),
        }
        true
    }

    fn is_busy(&self) -> bool {
        self.state.is_busy || !self.state.backlog.is_empty() || !self.state.jobs.is_empty()
    }

    fn horizon(&self, moment: Moment) -> Option<Horizon> {
        let (program, state, rhythm) = (&self.program, &self.state, self.program.rhythm?);
        let standing = Standing::of(program, rhythm, &state.roster, (None, -FAR), moment);
        let closed = state.lanes.get(&None).map_or(-FAR, |lane| lane.closed());
        let reached = standing.horizon(moment).max(closed.min(standing.by_the_clock));
        let due = state.lanes.iter().filter_map(|(_, lane)| lane.next_due(program)).min();
        let has_rows_waiting = !state.backlog.is_empty() || !state.jobs.is_empty();
        let time = if has_rows_waiting { -FAR } else { (reached + 1).min(due.unwrap_or(FAR)) - program.longest_wait() };
        let left_out = state.scope.left_out.iter().map(|name| (name.clone(), -FAR));
        let at = |time: i64| Timestamp::from_micros(time.max(-FAR / 2));
        let missing = standing.short_of(reached).into_iter().chain(left_out).map(|(name, since)| (name, at(since)));
        Some(Horizon { time: at(time), missing: missing.collect() })
    }

    fn failure(&self) -> Option<&str> {
        self.state.failure.as_deref()
    }

    fn deadline(&self, moment: Moment) -> Time {
        match (self.state.stirred.is_empty() && !self.is_busy(), self.state.watched.is_empty()) {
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
        let inputs =
            self.state.notes.iter().filter_map(|(at, notes)| Some((self.program.inputs.get(*at as usize)?, notes)));
        let (misfit, far_ahead) = ("a value of the wrong type", "closed no window");
        let warnings = BTreeSet::from_iter(inputs.flat_map(|(input, notes)| notes.warnings(input, misfit, far_ahead)));
        let misfits = (self.state.misfits > 0)
            .then(|| format!("a value had the wrong type {} times, and counted as NULL", self.state.misfits));
        let disk = (self.state.is_short_of_disk && self.program.revises()).then(|| {
            "its input has outgrown --max-query-disk or the disk, so its older windows can no longer be revised"
                .to_owned()
        });
        let failure = self.state.failure.as_ref().map(|why| format!("the query has stopped: {why}"));
        failure.into_iter().chain(warnings).chain(misfits).chain(disk).collect()
    }
}
