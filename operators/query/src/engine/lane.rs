//! Decides when rows are final, and when they are emitted provisionally.
//!
//! A *lane* is a pipeline together with the producers that it waits for. A query has one lane for all its producers, or
//! one for each producer if it never combines them.

use std::collections::VecDeque;
use std::time::Duration;

use hourglass_model::time::Time;
use serde::{Deserialize, Serialize};

use super::watermarks::{ProducerWatermark, Watermarks};
use crate::program::{MAX_TIME, RootProgram, Times};
use crate::run::{Arrival, EFFORT, Output, Pipeline, Work};

/// Provisional rows wait this long, so that producers that are only slightly apart cause none. A pause this long also
/// ends a burst of late input.
pub(super) const QUIET_PERIOD: Duration = Duration::from_secs(1);
/// If late input keeps coming, it is revised at this interval.
const LONGEST_BURST: Duration = Duration::from_secs(10);
/// The high watermark is sampled at most this many times in one maximum wait. At most four times as many samples are
/// kept.
const HIGH_WATERMARK_SAMPLES: u32 = 1024;
/// Past this many spans of rows to revise, the nearest two are merged.
const MAX_SPANS: usize = 64;

#[derive(Serialize, Deserialize)]
pub(super) struct Lane {
    pipeline: Pipeline,
    /// A copy of the pipeline that does not wait for missing producers, and gives provisional rows. It has emitted them
    /// up to `previewed`.
    preview: Option<Pipeline>,
    previewed: i64,
    /// The watermark that the preview is due to reach, and since when it has been due.
    awaited: Option<(Time, i64)>,
    /// Samples of the fastest producer's watermark, taken while others were behind. After the maximum wait, a slow
    /// producer counts as having reached a sample.
    #[serde(rename = "leads")]
    high_watermarks: VecDeque<(Time, i64)>,
    /// The history has all of the lane's input from this time on. Release 0.1.0 kept no history.
    #[serde(default = "no_history")]
    floor: i64,
    /// The earliest and the latest event time in the lane's input. `touched` is when input last came.
    #[serde(default)]
    times: Option<Times>,
    #[serde(default)]
    touched: Time,
    /// The lane's timed nodes were emptied to save memory, so their input is only in the history.
    #[serde(default)]
    is_spilled: bool,
    #[serde(default)]
    deferred: Option<Deferred>,
    /// The emitted rows reflect the deferred input up to this serial number.
    #[serde(default)]
    applied: u64,
    /// No replay starts before this time, so that jobs take at most half of the provider's time.
    #[serde(rename = "rests_until", default)]
    next_replay_at: Time,
    /// The query's range had ended before the lane's first input, so the lane emits no row until it has all its input.
    #[serde(default)]
    is_range: bool,
}

fn no_history() -> i64 {
    MAX_TIME
}

/// Input that is in the history but not in the pipeline, and that changes rows which may have been emitted.
#[derive(Serialize, Deserialize)]
struct Deferred {
    since: Time,
    last: Time,
    /// The times of those rows, as sorted and disjoint spans.
    spans: Vec<Times>,
}

/// The outcome of advancing a lane once.
#[derive(Default)]
pub(super) struct Round {
    pub(super) changed: bool,
    pub(super) is_unfinished: bool,
    /// A timer can make this lane emit rows without new input.
    pub(super) is_watched: bool,
    pub(super) provisional: Vec<Output>,
    pub(super) replay: Option<Replays>,
}

/// The replays of the history that a lane needs before it can go on.
pub(super) struct Replays {
    pub(super) revise: Vec<Times>,
    /// Emit the rows that are due up to this watermark.
    pub(super) close: Option<i64>,
    pub(super) restore: bool,
}

/// What closes a lane's windows in one round.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ClosePolicy {
    /// The producers' watermarks. With `true`, the lane emits provisional rows too.
    ByWatermark(bool),
    /// Nothing closes them, because the range has ended and its remaining input may come in any order.
    Held,
    Finished,
}

impl Lane {
    pub(super) fn new(program: &RootProgram, keeps_history: bool, is_range: bool) -> Lane {
        Lane {
            pipeline: Pipeline::new(&program.nodes),
            preview: None,
            previewed: -MAX_TIME,
            awaited: None,
            high_watermarks: VecDeque::new(),
            floor: if keeps_history { -MAX_TIME } else { MAX_TIME },
            times: None,
            touched: Time::ZERO,
            is_spilled: false,
            deferred: None,
            applied: 0,
            next_replay_at: Time::ZERO,
            is_range,
        }
    }

    /// Continues from a lane that was dropped. The rows that depend on that lane's input have already been emitted.
    pub(super) fn resume_after(&mut self, last_input: i64, program: &RootProgram) {
        self.pipeline.close_through(program.outputs_of((last_input, last_input)).1 + program.longest_wait());
        self.raise_floor(last_input + 1);
    }

    /// Whether the lane's rows can be recomputed from the history.
    pub(super) fn is_replayable(&self, program: &RootProgram) -> bool {
        program.is_replayable() || (self.is_range && program.is_replayable_whole())
    }

    pub(super) fn fits(&self, program: &RootProgram) -> bool {
        self.preview.iter().chain([&self.pipeline]).all(|pipeline| pipeline.fits(&program.nodes))
    }

    pub(super) fn pipeline(&self) -> &Pipeline {
        &self.pipeline
    }

    /// The pipeline, for input to windows of rows and for rows that pass through no timed node.
    pub(super) fn untimed(&mut self) -> &mut Pipeline {
        &mut self.pipeline
    }

    pub(super) fn closed(&self) -> i64 {
        self.pipeline.closed()
    }

    pub(super) fn floor(&self) -> i64 {
        self.floor
    }

    pub(super) fn applied(&self) -> u64 {
        self.applied
    }

    pub(super) fn times(&self) -> Times {
        self.times.unwrap_or((MAX_TIME, -MAX_TIME))
    }

    pub(super) fn touched(&self) -> Time {
        self.touched
    }

    pub(super) fn is_spilled(&self) -> bool {
        self.is_spilled
    }

    pub(super) fn has_deferred(&self) -> bool {
        self.deferred.is_some()
    }

    /// Starts the history of a lane that had none. Input up to `newest` may already be in the pipeline.
    pub(super) fn begin_history(&mut self, newest: i64) {
        if self.floor == MAX_TIME {
            self.floor = newest + 1;
            self.times = Some((self.closed().min(newest), newest));
        }
    }

    /// Records that the history no longer has the input before `time`.
    pub(super) fn raise_floor(&mut self, time: i64) {
        self.floor = self.floor.max(time);
    }

    /// Whether the history has all the input for the rows from `first` on, and for the rows that are still open.
    pub(super) fn can_revise(&self, program: &RootProgram, first: i64) -> bool {
        program.inputs_of((first, MAX_TIME)).0.min(program.first_open_input(self.closed())) >= self.floor
    }

    pub(super) fn note_input(&mut self, time: i64, now: Time) {
        super::diagnostics::widen(&mut self.times, (time, time));
        self.touched = now;
    }

    /// Takes input that is not late.
    pub(super) fn take(&mut self, arrival: Arrival, work: &mut Work<'_>) {
        if let Some(preview) = &mut self.preview {
            let copy = Arrival { content: arrival.content.clone(), ..arrival };
            work.run_isolated(|work| preview.take(copy, work));
        }
        if !self.is_spilled {
            self.pipeline.take(arrival, work);
        }
    }

    /// Schedules the rows at these times to be recomputed.
    pub(super) fn defer(&mut self, (first, last): Times, now: Time) {
        let deferred = self.deferred.get_or_insert(Deferred { since: now, last: now, spans: Vec::new() });
        let spans = &mut deferred.spans;
        let touching = spans.partition_point(|span| span.1 < first)..spans.partition_point(|span| span.0 <= last);
        let joined = spans[touching.clone()].iter().fold((first, last), |all, it| (all.0.min(it.0), all.1.max(it.1)));
        spans.splice(touching, [joined]);
        if spans.len() > MAX_SPANS {
            let nearest =
                (1..spans.len()).min_by_key(|at| spans[*at].0 - spans[at - 1].1).expect("there are several spans");
            spans[nearest - 1].1 = spans.remove(nearest).1;
        }
        deferred.last = now;
    }

    pub(super) fn spill(&mut self, program: &RootProgram) {
        self.pipeline.replace_timed(Pipeline::new(&program.nodes), &program.nodes);
        self.is_spilled = true;
        self.preview = None;
        self.awaited = None;
    }

    /// Takes over the timed nodes of a pipeline that was rebuilt from the history.
    pub(super) fn restore(&mut self, pipeline: Pipeline, program: &RootProgram) {
        self.pipeline.replace_timed(pipeline, &program.nodes);
        self.is_spilled = false;
    }

    /// Discards every window that has input so far, and returns the range of times of their rows.
    pub(super) fn abandon(&mut self, program: &RootProgram, latest_plausible: i64) -> Times {
        let (first, last) = program.outputs_of((self.times().0, self.times().1.min(latest_plausible)));
        let first = first.max(program.first_open_output(self.closed()));
        self.spill(program);
        self.is_spilled = false;
        self.pipeline.close_through(last + program.longest_wait());
        (first, last)
    }

    /// Call this when the lane's replays are done. `serial` is the serial number of the latest input.
    pub(super) fn end_replays(&mut self, serial: u64, began: Time, now: Time) {
        self.applied = serial;
        self.next_replay_at = now + now.since(began);
    }

    /// The watermark at which the lane's next row is due. For a spilled lane this is only a lower bound.
    pub(super) fn next_due(&self, program: &RootProgram) -> Option<i64> {
        if !self.is_spilled {
            return self.pipeline.next_due(&program.nodes);
        }
        let is_open = program.outputs_of(self.times()).1 >= program.first_open_output(self.closed());
        is_open.then(|| program.next_possible_due(self.closed()))
    }

    /// Closes the windows that are due, and leaves their final rows in `work`. Unless an input has made the lane dirty,
    /// a round that emits nothing changes nothing.
    pub(super) fn advance(
        &mut self,
        program: &RootProgram,
        (watermarks, policy): (&Watermarks<'_>, ClosePolicy),
        now: Time,
        is_dirty: bool,
        work: &mut Work<'_>,
    ) -> Round {
        if policy == ClosePolicy::Held {
            return Round::default();
        }
        let after_max_wait = |watermark: &ProducerWatermark<'_>| {
            let waited = watermark
                .wait
                .map_or(0, |wait| self.high_watermarks.partition_point(|(since, _)| *since + wait <= now));
            watermark.reached.max(waited.checked_sub(1).map_or(-MAX_TIME, |last| self.high_watermarks[last].1))
        };
        let reached = watermarks.per_producer.iter().map(after_max_wait).fold(watermarks.clock_limit, i64::min);
        let is_due = self.next_due(program).is_some_and(|due| due <= reached);
        let mut round = Round::default();
        // The pipeline lacks the deferred input, so it must not emit a row that depends on that input.
        let is_stale = self.is_spilled || self.defers_open_rows(program);
        if self.is_ready_for_replays(is_stale && is_due, policy, now) {
            let replays =
                self.begin_replays(program, is_stale, Some(reached).filter(|_| is_due && self.is_spilled), policy);
            return Round { changed: true, replay: Some(replays), ..round };
        }
        if !is_stale
            && (is_dirty
                || is_due
                || self.high_watermarks.front().is_some_and(|(_, high_watermark)| *high_watermark <= reached))
        {
            work.can_spill = program.is_replayable() && program.first_open_input(self.closed()) >= self.floor;
            let is_done = self.pipeline.advance(reached, reached.min(watermarks.settled()), EFFORT, work);
            if std::mem::take(&mut work.must_spill) {
                self.spill(program);
            }
            round = Round { changed: true, is_unfinished: !is_done, ..round };
        }
        if round.is_unfinished {
            return round;
        }
        round.changed |= self.sample_high_watermark(watermarks, now, reached);
        if policy == ClosePolicy::ByWatermark(true) && !is_stale {
            self.advance_preview(watermarks.preview_limit(), now, &mut round, work);
        }
        let waits_on_clock = self.next_due(program).is_some() && (watermarks.waits_on_clock || (is_stale && is_due));
        round.is_watched =
            self.awaited.is_some() || !self.high_watermarks.is_empty() || self.has_deferred() || waits_on_clock;
        round
    }

    fn defers_open_rows(&self, program: &RootProgram) -> bool {
        let last = self.deferred.as_ref().and_then(|deferred| deferred.spans.last());
        last.is_some_and(|(_, last)| *last >= program.first_open_output(self.closed()))
    }

    fn is_ready_for_replays(&self, is_row_due: bool, policy: ClosePolicy, now: Time) -> bool {
        let is_burst_over = |it: &Deferred| now.since(it.last) >= QUIET_PERIOD || now.since(it.since) >= LONGEST_BURST;
        match policy {
            ClosePolicy::Finished => is_row_due || self.has_deferred(),
            _ => now >= self.next_replay_at && (is_row_due || self.deferred.as_ref().is_some_and(is_burst_over)),
        }
    }

    fn begin_replays(
        &mut self,
        program: &RootProgram,
        is_stale: bool,
        close: Option<i64>,
        policy: ClosePolicy,
    ) -> Replays {
        let close = close.map(|reached| reached.min(program.outputs_of(self.times()).1 + program.longest_wait()));
        if is_stale {
            self.spill(program);
        }
        let revise = self.deferred.take().map(|deferred| deferred.spans).unwrap_or_default();
        Replays { revise, close, restore: is_stale && policy != ClosePolicy::Finished }
    }

    /// Samples the high watermark, and drops the samples that the lane has passed. Returns whether anything changed.
    fn sample_high_watermark(&mut self, watermarks: &Watermarks<'_>, now: Time, reached: i64) -> bool {
        let count = self.high_watermarks.len();
        let closed = if self.is_spilled { self.closed().min(reached) } else { reached };
        while self.high_watermarks.pop_front_if(|(_, high_watermark)| *high_watermark <= closed).is_some() {}
        let changed = self.high_watermarks.len() != count;
        let high_watermark = watermarks.high_watermark();
        let waits = watermarks.per_producer.iter().filter_map(|watermark| watermark.wait);
        let has_input = self.is_spilled || self.pipeline.bytes() > 0;
        let Some(wait) = waits.min().filter(|_| high_watermark > reached && has_input) else { return changed };
        match self.high_watermarks.back() {
            Some((since, last)) if *last >= high_watermark || now.since(*since) < wait / HIGH_WATERMARK_SAMPLES => {
                changed
            }
            _ if self.high_watermarks.len() > 4 * HIGH_WATERMARK_SAMPLES as usize => changed,
            _ => {
                self.high_watermarks.push_back((now, high_watermark));
                true
            }
        }
    }

    fn advance_preview(&mut self, preview_limit: i64, now: Time, round: &mut Round, work: &mut Work<'_>) {
        let before = (self.awaited, self.preview.is_some());
        let nodes = work.nodes;
        let is_due_by = |pipeline: &Pipeline, time: i64| pipeline.next_due(nodes).is_some_and(|due| due <= time);
        // A slow producer may have caught up meanwhile.
        let awaited = self.awaited.map(|(since, until)| (since, until.min(preview_limit)));
        self.awaited = awaited.filter(|(_, until)| *until > self.previewed && is_due_by(&self.pipeline, *until));
        if let Some((_, until)) = self.awaited.filter(|(since, _)| *since + QUIET_PERIOD <= now) {
            let preview = self.preview.get_or_insert_with(|| self.pipeline.clone());
            let mut rows =
                work.run_isolated(|work| round.is_unfinished = !preview.advance(until, -MAX_TIME, EFFORT, work));
            rows.retain(|output| output.needed_watermark > self.previewed.max(self.closed()));
            round.provisional = rows;
            round.changed = true;
            if !round.is_unfinished {
                self.previewed = until;
                self.awaited = None;
            }
        }
        if self.awaited.is_none() && !is_due_by(&self.pipeline, self.previewed) {
            self.preview = None;
        }
        if preview_limit > self.previewed && is_due_by(self.preview.as_ref().unwrap_or(&self.pipeline), preview_limit) {
            self.awaited.get_or_insert((now, preview_limit));
        }
        round.changed |= before != (self.awaited, self.preview.is_some());
    }
}
