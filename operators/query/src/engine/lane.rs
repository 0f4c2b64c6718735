//! When rows are final, and when they are given provisionally. A *lane* is a pipeline with the producers that it waits
//! for: all of the query's, or just one.

use std::collections::VecDeque;
use std::time::Duration;

use hourglass_model::time::Time;
use serde::{Deserialize, Serialize};

use super::standing::{Pass, Standing};
use crate::program::{FAR, RootProgram, Times};
use crate::run::{Arrival, EFFORT, Output, Pipeline, Work};

/// Producers that are merely a little apart give no provisional rows. A pause this long also ends a burst of late input.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);
/// Late input that keeps coming is revised for this often.
const LONGEST_BURST: Duration = Duration::from_secs(10);
/// Leads are remembered this finely, as a share of the wait, and at most this many.
const LEADS: u32 = 1024;
/// Past this many spans of rows to revise, the nearest two are joined.
const MAX_SPANS: usize = 64;

#[derive(Serialize, Deserialize)]
pub(super) struct Lane {
    pipeline: Pipeline,
    /// A copy that does not wait for the missing, and how far its rows have been given.
    preview: Option<Pipeline>,
    previewed: i64,
    /// Since when the preview has been due to go this far.
    awaited: Option<(Time, i64)>,
    /// How far the foremost producer had come at times when the others had not.
    leads: VecDeque<(Time, i64)>,
    /// The history has all of its input from this time on. Release 0.1.0 kept none.
    #[serde(default = "far")]
    floor: i64,
    /// The earliest and the latest time in its input, and when it last had any.
    #[serde(default)]
    times: Option<Times>,
    #[serde(default)]
    touched: Time,
    /// Its timed nodes are empty, and their input is only in the history.
    #[serde(default)]
    is_spilled: bool,
    #[serde(default)]
    deferred: Option<Deferred>,
    /// Its rows reflect the deferred input through this serial number.
    #[serde(default)]
    applied: u64,
    /// Jobs leave the provider at least as much time as they take.
    #[serde(default)]
    rests_until: Time,
    /// Its range had ended before its first input, so it gives no row until it has all.
    #[serde(default)]
    is_range: bool,
}

fn far() -> i64 {
    FAR
}

/// Input that is in the history and not in the pipeline, and that changes rows which may have been given.
#[derive(Serialize, Deserialize)]
struct Deferred {
    since: Time,
    last: Time,
    /// The times of those rows: sorted, and apart.
    spans: Vec<Times>,
}

/// What one round of a lane came to.
#[derive(Default)]
pub(super) struct Round {
    pub(super) changed: bool,
    pub(super) is_unfinished: bool,
    /// Time alone may bring its next rows.
    pub(super) is_watched: bool,
    pub(super) provisional: Vec<Output>,
    pub(super) replay: Option<Replays>,
}

/// What a lane needs worked out from the history before it can go on.
pub(super) struct Replays {
    pub(super) revise: Vec<Times>,
    /// Give the rows that are due through here.
    pub(super) close: Option<i64>,
    pub(super) restore: bool,
}

/// What may close a lane's windows in one round.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pace {
    /// Its producers' progress. With true, it gives provisional rows too.
    Standing(bool),
    /// Nothing: its range has ended, and the rest of that may come in any order.
    Held,
    Finished,
}

impl Lane {
    pub(super) fn new(program: &RootProgram, keeps_history: bool, is_range: bool) -> Lane {
        Lane {
            pipeline: Pipeline::new(&program.nodes),
            preview: None,
            previewed: -FAR,
            awaited: None,
            leads: VecDeque::new(),
            floor: if keeps_history { -FAR } else { FAR },
            times: None,
            touched: Time::ZERO,
            is_spilled: false,
            deferred: None,
            applied: 0,
            rests_until: Time::ZERO,
            is_range,
        }
    }

    /// Goes on from a lane that was forgotten. The rows that depend on its input have been given.
    pub(super) fn resume_after(&mut self, last_input: i64, program: &RootProgram) {
        self.pipeline.close_through(program.outputs_of((last_input, last_input)).1 + program.longest_wait());
        self.raise_floor(last_input + 1);
    }

    /// Whether its rows can be worked out from the history.
    pub(super) fn is_replayable(&self, program: &RootProgram) -> bool {
        program.is_replayable() || (self.is_range && program.is_replayable_whole())
    }

    pub(super) fn fits(&self, program: &RootProgram) -> bool {
        self.preview.iter().chain([&self.pipeline]).all(|pipeline| pipeline.fits(&program.nodes))
    }

    pub(super) fn pipeline(&self) -> &Pipeline {
        &self.pipeline
    }

    /// For its windows of rows, and for the rows that pass through no timed node.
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
        self.times.unwrap_or((FAR, -FAR))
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

    /// The history begins now, with input up to `newest` already in the pipeline.
    pub(super) fn begin_history(&mut self, newest: i64) {
        if self.floor == FAR {
            (self.floor, self.times) = (newest + 1, Some((self.closed().min(newest), newest)));
        }
    }

    /// The history no longer has what lies before `time`.
    pub(super) fn raise_floor(&mut self, time: i64) {
        self.floor = self.floor.max(time);
    }

    /// Whether the history has all that the rows from `first` on depend on, and all that the open ones do.
    pub(super) fn can_revise(&self, program: &RootProgram, first: i64) -> bool {
        program.inputs_of((first, FAR)).0.min(program.first_open_input(self.closed())) >= self.floor
    }

    pub(super) fn note_input(&mut self, time: i64, now: Time) {
        super::notes::widen(&mut self.times, (time, time));
        self.touched = now;
    }

    /// Takes input that is in time.
    pub(super) fn take(&mut self, arrival: Arrival, work: &mut Work<'_>) {
        if let Some(preview) = &mut self.preview {
            let copy = Arrival { content: arrival.content.clone(), ..arrival };
            work.aside(|work| preview.take(copy, work));
        }
        if !self.is_spilled {
            self.pipeline.take(arrival, work);
        }
    }

    /// Notes that the rows at these times are to be worked out again.
    pub(super) fn defer(&mut self, (first, last): Times, now: Time) {
        let deferred = self.deferred.get_or_insert(Deferred { since: now, last: now, spans: Vec::new() });
        let spans = &mut deferred.spans;
        let touching = spans.partition_point(|span| span.1 < first)..spans.partition_point(|span| span.0 <= last);
        let joined = spans[touching.clone()].iter().fold((first, last), |all, it| (all.0.min(it.0), all.1.max(it.1)));
        spans.splice(touching, [joined]);
        if spans.len() > MAX_SPANS {
            let nearest = (1..spans.len()).min_by_key(|at| spans[*at].0 - spans[at - 1].1).expect("there are several");
            spans[nearest - 1].1 = spans.remove(nearest).1;
        }
        deferred.last = now;
    }

    pub(super) fn spill(&mut self, program: &RootProgram) {
        self.pipeline.replace_timed(Pipeline::new(&program.nodes), &program.nodes);
        (self.is_spilled, self.preview, self.awaited) = (true, None, None);
    }

    /// Takes the timed nodes that the history gives.
    pub(super) fn restore(&mut self, pipeline: Pipeline, program: &RootProgram) {
        self.pipeline.replace_timed(pipeline, &program.nodes);
        self.is_spilled = false;
    }

    /// Gives up every window that has input so far, and gives the times of their rows.
    pub(super) fn abandon(&mut self, program: &RootProgram, latest_believed: i64) -> Times {
        let (first, last) = program.outputs_of((self.times().0, self.times().1.min(latest_believed)));
        let first = first.max(program.first_open_output(self.closed()));
        self.spill(program);
        self.is_spilled = false;
        self.pipeline.close_through(last + program.longest_wait());
        (first, last)
    }

    /// Call when its replays are done. `serial` is that of the latest input.
    pub(super) fn end_replays(&mut self, serial: u64, began: Time, now: Time) {
        (self.applied, self.rests_until) = (serial, now + now.since(began));
    }

    /// How far the query must be to give its next row, or no further than that if it is spilled.
    pub(super) fn next_due(&self, program: &RootProgram) -> Option<i64> {
        if !self.is_spilled {
            return self.pipeline.next_due(&program.nodes);
        }
        let is_open = program.outputs_of(self.times()).1 >= program.first_open_output(self.closed());
        is_open.then(|| program.next_possible_due(self.closed()))
    }

    /// Final rows go to `work`. Unless the lane `is_stirred` by an input, a round that gives nothing changes nothing.
    pub(super) fn advance(
        &mut self,
        program: &RootProgram,
        (standing, pace): (&Standing<'_>, Pace),
        now: Time,
        is_stirred: bool,
        work: &mut Work<'_>,
    ) -> Round {
        if pace == Pace::Held {
            return Round::default();
        }
        let excused = |pass: &Pass<'_>| {
            let waited = pass.wait.map_or(0, |wait| self.leads.partition_point(|(since, _)| *since + wait <= now));
            pass.reached.max(waited.checked_sub(1).map_or(-FAR, |last| self.leads[last].1))
        };
        let reached = standing.passes.iter().map(excused).fold(standing.by_the_clock, i64::min);
        let is_due = self.next_due(program).is_some_and(|due| due <= reached);
        let mut round = Round::default();
        // The pipeline lacks what was deferred, so it must not give a row that depends on that.
        let is_stale = self.is_spilled || self.defers_open_rows(program);
        if self.is_ready_for_replays(is_stale && is_due, pace, now) {
            let replays =
                self.begin_replays(program, is_stale, Some(reached).filter(|_| is_due && self.is_spilled), pace);
            return Round { changed: true, replay: Some(replays), ..round };
        }
        if !is_stale && (is_stirred || is_due || self.leads.front().is_some_and(|(_, lead)| *lead <= reached)) {
            let is_done = self.pipeline.advance(reached, reached.min(standing.settled()), EFFORT, work);
            round = Round { changed: true, is_unfinished: !is_done, ..round };
        }
        if round.is_unfinished {
            return round;
        }
        round.changed |= self.note_lead(standing, now, reached);
        if pace == Pace::Standing(true) && !is_stale {
            self.foresee(standing.foreseen(), now, &mut round, work);
        }
        let waits_on_clock = self.next_due(program).is_some() && (standing.waits_on_clock || (is_stale && is_due));
        round.is_watched = self.awaited.is_some() || !self.leads.is_empty() || self.has_deferred() || waits_on_clock;
        round
    }

    fn defers_open_rows(&self, program: &RootProgram) -> bool {
        let last = self.deferred.as_ref().and_then(|deferred| deferred.spans.last());
        last.is_some_and(|(_, last)| *last >= program.first_open_output(self.closed()))
    }

    fn is_ready_for_replays(&self, is_row_due: bool, pace: Pace, now: Time) -> bool {
        let is_burst_over = |it: &Deferred| now.since(it.last) >= PATIENCE || now.since(it.since) >= LONGEST_BURST;
        match pace {
            Pace::Finished => is_row_due || self.has_deferred(),
            _ => now >= self.rests_until && (is_row_due || self.deferred.as_ref().is_some_and(is_burst_over)),
        }
    }

    fn begin_replays(&mut self, program: &RootProgram, is_stale: bool, close: Option<i64>, pace: Pace) -> Replays {
        let close = close.map(|reached| reached.min(program.outputs_of(self.times()).1 + program.longest_wait()));
        if is_stale {
            self.spill(program);
        }
        let revise = self.deferred.take().map(|deferred| deferred.spans).unwrap_or_default();
        Replays { revise, close, restore: is_stale && pace != Pace::Finished }
    }

    /// Gives whether anything changed.
    fn note_lead(&mut self, standing: &Standing<'_>, now: Time, reached: i64) -> bool {
        let (count, closed) = (self.leads.len(), if self.is_spilled { self.closed().min(reached) } else { reached });
        while self.leads.pop_front_if(|(_, lead)| *lead <= closed).is_some() {}
        let changed = self.leads.len() != count;
        let (lead, waits) = (standing.lead(), standing.passes.iter().filter_map(|pass| pass.wait));
        let has_input = self.is_spilled || self.pipeline.bytes() > 0;
        let Some(wait) = waits.min().filter(|_| lead > reached && has_input) else { return changed };
        match self.leads.back() {
            Some((since, last)) if *last >= lead || now.since(*since) < wait / LEADS => changed,
            _ if self.leads.len() > 4 * LEADS as usize => changed,
            _ => {
                self.leads.push_back((now, lead));
                true
            }
        }
    }

    fn foresee(&mut self, foreseen: i64, now: Time, round: &mut Round, work: &mut Work<'_>) {
        let (before, nodes) = ((self.awaited, self.preview.is_some()), work.nodes);
        let is_due_by = |pipeline: &Pipeline, time: i64| pipeline.next_due(nodes).is_some_and(|due| due <= time);
        // Whoever was behind may have caught up meanwhile.
        let awaited = self.awaited.map(|(since, until)| (since, until.min(foreseen)));
        self.awaited = awaited.filter(|(_, until)| *until > self.previewed && is_due_by(&self.pipeline, *until));
        if let Some((_, until)) = self.awaited.filter(|(since, _)| *since + PATIENCE <= now) {
            let preview = self.preview.get_or_insert_with(|| self.pipeline.clone());
            let mut rows = work.aside(|work| round.is_unfinished = !preview.advance(until, -FAR, EFFORT, work));
            rows.retain(|output| output.needs > self.previewed.max(self.closed()));
            (round.provisional, round.changed) = (rows, true);
            if !round.is_unfinished {
                (self.previewed, self.awaited) = (until, None);
            }
        }
        if self.awaited.is_none() && !is_due_by(&self.pipeline, self.previewed) {
            self.preview = None;
        }
        if foreseen > self.previewed && is_due_by(self.preview.as_ref().unwrap_or(&self.pipeline), foreseen) {
            self.awaited.get_or_insert((now, foreseen));
        }
        round.changed |= before != (self.awaited, self.preview.is_some());
    }
}
