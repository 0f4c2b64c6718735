//! Works a span of a query's rows out again from its history, in bounded memory and a short step at a time.
//!
//! The chunks are sorted by time and streamed through a new pipeline. If that outgrows memory, the nodes that they go
//! into are emptied, and each of their windows is then evaluated in parts.

mod large;
mod ranked;
mod sort;
mod split;

use std::collections::{BTreeMap, BTreeSet};

use hourglass_model::Endpoint;
use hourglass_model::operator::Archive;
use serde::{Deserialize, Serialize};

use self::large::{LargeWindow, due_after, first_input_after};
use self::sort::Sort;
use crate::history::{Chunk, Header, History, Selection, decode_record};
use crate::program::{FAR, Node, RootProgram, Times};
use crate::run::{EFFORT, Failure, Pipeline, TOO_MUCH_STATE, Work};

/// About 30 ms of work.
const BYTES_A_STEP: u64 = 512 << 10;
/// Records take about this many times more in memory than on disk.
const GROWTH: u64 = 16;
const LEAST_OVERLAP: u64 = 256 << 10;

/// What a step reads from.
pub(crate) struct Source<'a> {
    history: &'a History,
    archive: &'a mut dyn Archive,
    bytes_read: u64,
}

impl<'a> Source<'a> {
    pub(crate) fn new(history: &'a History, archive: &'a mut dyn Archive) -> Source<'a> {
        Source { history, archive, bytes_read: 0 }
    }

    fn read(&mut self, chunk: &Chunk, selection: &Selection, visit: impl FnMut(&Header, i64, &[u8])) {
        self.bytes_read += chunk.bytes;
        self.history.read(chunk, selection, self.archive, visit);
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Replay {
    selection: Selection,
    /// The times of the rows that it gives.
    outputs: Times,
    /// The rows before this time have been given, or given up.
    skipped_to: i64,
    /// It gives no row that needs more progress than this.
    limit: i64,
    /// It is to end with the state that a live pipeline would have, or else as soon as that outgrows memory.
    restores: bool,
    pipeline: Pipeline,
    /// In the order of their first times, once they are sorted.
    chunks: Vec<Chunk>,
    phase: Phase,
    /// While windows are evaluated in parts: for each node that records go into, where its next window begins.
    next_windows: BTreeMap<usize, i64>,
}

#[derive(Serialize, Deserialize)]
enum Phase {
    Sorting(Sort),
    /// With the index of the next chunk.
    Streaming(usize),
    /// Before the next window that is evaluated in parts.
    Between,
    Large(Box<LargeWindow>),
    Done,
    /// It was to restore a pipeline, and that does not fit.
    TooLarge,
}

fn timed_nodes(program: &RootProgram) -> impl Iterator<Item = (usize, &Node)> {
    program.nodes.iter().enumerate().filter(|(_, node)| node.is_timed())
}

fn is_batch(program: &RootProgram) -> bool {
    timed_nodes(program).count() == 1
}

/// The nodes that the history goes into. There are none unless each can be evaluated apart from a pipeline.
fn entry_nodes(program: &RootProgram) -> BTreeSet<usize> {
    let untimed = program.nodes.iter().filter(|node| !node.is_timed() && program.is_replayable());
    let outlets = program.inputs.iter().map(|input| input.outlet).chain(untimed.map(|node| node.outlet)).flatten();
    let entries = outlets.map(|(at, _)| at).filter(|at| program.nodes.get(*at).is_some_and(Node::is_timed));
    let is_fed_by_node = |at: usize| timed_nodes(program).any(|(_, it)| it.outlet.is_some_and(|(next, _)| next == at));
    let stands_alone = |at: usize| !is_fed_by_node(at) && (is_batch(program) || !program.nodes[at].is_eager());
    if !program.records_direct_rows() && entries.clone().all(stands_alone) {
        entries.collect()
    } else {
        BTreeSet::new()
    }
}

impl Replay {
    /// Of a lane's rows at these times. `as_of` is as in a [`Selection`].
    pub(crate) fn of_rows(
        program: &RootProgram,
        history: &History,
        (lane, as_of): (Option<Endpoint>, Option<u64>),
        outputs: Times,
        limit: i64,
    ) -> Replay {
        let selection = Selection { lane, times: program.inputs_of(outputs), as_of };
        // An eager join gives its rows without waiting.
        let waits = !is_batch(program) || !timed_nodes(program).all(|(_, node)| node.is_eager());
        Replay {
            phase: Phase::Sorting(Sort::new(history.chunks_of(&selection))),
            selection,
            outputs,
            skipped_to: outputs.0,
            limit: (outputs.1 + program.longest_wait()).min(if waits { limit } else { FAR }),
            restores: false,
            pipeline: Pipeline::starting_at(&program.nodes, outputs.0),
            chunks: Vec::new(),
            next_windows: BTreeMap::new(),
        }
    }

    /// Of the state of a lane that has given all that was due by `closed`.
    pub(crate) fn of_state(program: &RootProgram, history: &History, lane: Option<Endpoint>, closed: i64) -> Replay {
        let first = program.first_open_output(closed);
        let selection = Selection { lane, times: (program.inputs_of((first, FAR)).0, FAR), as_of: None };
        let mut chunks = history.chunks_of(&selection);
        chunks.sort_by_key(|chunk| chunk.times.0);
        let (pipeline, phase) = (Pipeline::starting_at(&program.nodes, first), Phase::Streaming(0));
        Replay {
            selection,
            outputs: (FAR, -FAR),
            skipped_to: first,
            limit: closed,
            restores: true,
            pipeline,
            chunks,
            phase,
            next_windows: BTreeMap::new(),
        }
    }

    pub(crate) fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done | Phase::TooLarge)
    }

    /// Takes the state that it was to restore, unless that does not fit.
    pub(crate) fn into_pipeline(self) -> Option<Pipeline> {
        matches!(self.phase, Phase::Done).then_some(self.pipeline)
    }

    /// It has given every row before this time.
    pub(crate) fn complete_before(&self, program: &RootProgram) -> i64 {
        let closed = self.pipeline.closed();
        if self.is_done() {
            i64::MAX
        } else {
            program.first_open_output(closed).min(program.outputs_of((closed, closed)).0)
        }
    }

    /// Its rows go to `work`. Its own state is to stay within `budget`.
    pub(crate) fn step(&mut self, program: &RootProgram, budget: u64, source: &mut Source<'_>, work: &mut Work<'_>) {
        work.is_batch = !self.restores && is_batch(program);
        while !self.is_done() && source.bytes_read < BYTES_A_STEP && work.effort < EFFORT {
            work.effort += 16;
            self.advance(program, budget, source, work);
        }
        let (first, last) = self.outputs;
        let limit = self.limit;
        work.outputs.retain(|output| (first..=last).contains(&output.time) && output.needs <= limit);
        work.failures.retain(|failure| {
            let (start, end) = failure.window;
            end > first && start <= last
        });
    }

    fn advance(&mut self, program: &RootProgram, budget: u64, source: &mut Source<'_>, work: &mut Work<'_>) {
        match &mut self.phase {
            Phase::Sorting(sort) => {
                if let Some(chunks) = sort.step((budget / GROWTH).max(LEAST_OVERLAP), &self.selection, source) {
                    (self.chunks, self.phase) = (chunks, Phase::Streaming(0));
                }
            }
            &mut Phase::Streaming(next) => self.stream(next, program, budget, source, work),
            Phase::Between => self.begin_large(program, work),
            Phase::Large(window) => {
                if window.step(budget / 2, source, &mut self.pipeline, work) {
                    let (at, from) = (window.node(), window.next_from());
                    self.next_windows.insert(at, from);
                    if window.was_large() || self.next_windows.len() > 1 || from == FAR {
                        self.phase = Phase::Between;
                    } else {
                        self.resume_streaming(at, from, program);
                    }
                }
                if self.pipeline.bytes() > work.memory {
                    self.give_up(program, work);
                }
            }
            Phase::Done | Phase::TooLarge => unreachable!("it is stepped only until it is done"),
        }
    }

    fn stream(
        &mut self,
        next: usize,
        program: &RootProgram,
        budget: u64,
        source: &mut Source<'_>,
        work: &mut Work<'_>,
    ) {
        let reached = self.chunks.get(next).map_or(FAR, |chunk| chunk.times.0).min(self.limit);
        if !self.pipeline.advance(reached, reached, EFFORT, work) {
            return;
        }
        let Some(chunk) = self.chunks.get(next) else { return self.phase = Phase::Done };
        source.read(chunk, &self.selection, |header, time, record| {
            decode_record(record).into_iter().for_each(|it| self.pipeline.take_record(header.outlet, time, it, work));
        });
        self.phase = Phase::Streaming(next + 1);
        if self.pipeline.bytes() <= budget {
            return;
        }
        let entries = entry_nodes(program);
        if self.restores {
            self.phase = Phase::TooLarge;
        } else if !entries.is_empty() {
            let first = self.chunks[0].times.0;
            let cleared =
                entries.into_iter().map(|at| (at, self.pipeline.clear_node(at, &program.nodes[at]).max(first)));
            (self.next_windows, self.phase) = (cleared.collect(), Phase::Between);
        } else if self.pipeline.bytes() > work.memory {
            self.give_up(program, work);
        }
    }

    fn begin_large(&mut self, program: &RootProgram, work: &mut Work<'_>) {
        let next = self.next_windows.iter().map(|(at, from)| (*at, &program.nodes[*at], *from));
        let reached = next.clone().map(|(_, node, from)| from + node.reach_ahead()).fold(self.limit, i64::min);
        // Some of a stretch's events may be due though its last are not.
        let due = next.filter(|&(_, node, from)| {
            let has_events_due = node.is_events() && from + node.reach_ahead() < self.limit;
            from < FAR && (due_after(node, from) <= self.limit || has_events_due)
        });
        let first = due.min_by_key(|&(_, node, from)| due_after(node, from));
        if !self.pipeline.advance(reached, reached, EFFORT, work) {
            return;
        }
        self.phase = match first {
            Some((at, node, from)) => {
                Phase::Large(Box::new(LargeWindow::new(at, node, from, &self.chunks, &self.selection)))
            }
            // A window may end before the limit with no later one due.
            None if reached < self.limit => Phase::Streaming(self.chunks.len()),
            None => Phase::Done,
        };
    }

    /// Small windows are far quicker streamed, since many of them share a chunk.
    fn resume_streaming(&mut self, at: usize, from: i64, program: &RootProgram) {
        self.pipeline.skip_to(at, &program.nodes[at], from);
        self.stream_from(first_input_after(&program.nodes[at], from));
    }

    fn stream_from(&mut self, first_input: i64) {
        self.selection.times.0 = self.selection.times.0.max(first_input);
        self.chunks = Chunk::within(self.chunks.iter(), self.selection.lane.as_ref(), self.selection.times);
        self.phase = Phase::Streaming(0);
    }

    /// Fails the first rows that are still to come, and goes on after them.
    fn give_up(&mut self, program: &RootProgram, work: &mut Work<'_>) {
        let reached = self.pipeline.closed().max(self.chunks.first().map_or(-FAR, |chunk| chunk.times.0));
        let (first, last) = program.outputs_of((reached, reached));
        let (first, last) = (
            first.max(self.skipped_to),
            last.max(program.outputs_of((self.skipped_to, self.skipped_to)).0).max(self.skipped_to),
        );
        let window = (program.inputs_of((first, first)).0, last + 1);
        work.outputs.retain(|output| output.time < first);
        work.failures.push(Failure { window, reason: TOO_MUCH_STATE });
        self.stream_from(program.inputs_of((last + 1, FAR)).0);
        self.pipeline = Pipeline::starting_at(&program.nodes, last + 1);
        self.skipped_to = last + 1;
    }

    pub(crate) fn archived(&self) -> Vec<u64> {
        let own = self.chunks.iter().filter_map(Chunk::id);
        match &self.phase {
            Phase::Sorting(sort) => sort.chunks().filter_map(Chunk::id).collect(),
            Phase::Large(window) => own.chain(window.archived()).collect(),
            _ => own.collect(),
        }
    }
}
