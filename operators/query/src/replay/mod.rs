//! Recomputes a span of a query's rows from its history, in bounded memory and in short steps.
//!
//! The chunks are sorted by time and streamed through a new pipeline. If the pipeline outgrows memory, the nodes that
//! take the history are emptied, and each of their windows is then evaluated in parts.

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
use crate::program::{MAX_TIME, Node, RootProgram, Times};
use crate::run::{EFFORT, Failure, Pipeline, TOO_MUCH_STATE, Work};

/// About 30 ms of work.
const BYTES_PER_STEP: u64 = 512 << 10;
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
    /// The range of times of the rows to emit.
    outputs: Times,
    /// The rows before this time have been emitted, or reported as failed.
    skipped_to: i64,
    /// Rows that need a higher watermark than this are not emitted.
    limit: i64,
    /// Whether the goal is to rebuild the state of a live pipeline. If so, the replay stops as soon as that state
    /// outgrows memory.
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
    /// The pipeline that was to be restored does not fit in memory.
    TooLarge,
}

fn timed_nodes(program: &RootProgram) -> impl Iterator<Item = (usize, &Node)> {
    program.nodes.iter().enumerate().filter(|(_, node)| node.is_timed())
}

fn is_batch(program: &RootProgram) -> bool {
    timed_nodes(program).count() == 1
}

/// The nodes that the history feeds. The set is empty unless each of them can be evaluated outside a pipeline.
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
    /// A replay of a lane's rows at the times `outputs`. `as_of` is as in a [`Selection`].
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
            limit: (outputs.1 + program.longest_wait()).min(if waits { limit } else { MAX_TIME }),
            restores: false,
            pipeline: Pipeline::starting_at(&program.nodes, outputs.0),
            chunks: Vec::new(),
            next_windows: BTreeMap::new(),
        }
    }

    /// A replay that rebuilds the state of a lane that has emitted every row due by `closed`.
    pub(crate) fn of_state(program: &RootProgram, history: &History, lane: Option<Endpoint>, closed: i64) -> Replay {
        let first = program.first_open_output(closed);
        let selection = Selection { lane, times: (program.inputs_of((first, MAX_TIME)).0, MAX_TIME), as_of: None };
        let mut chunks = history.chunks_of(&selection);
        chunks.sort_by_key(|chunk| chunk.times.0);
        let pipeline = Pipeline::starting_at(&program.nodes, first);
        let phase = Phase::Streaming(0);
        Replay {
            selection,
            outputs: (MAX_TIME, -MAX_TIME),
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

    /// The restored pipeline, or `None` if it did not fit in memory.
    pub(crate) fn into_pipeline(self) -> Option<Pipeline> {
        matches!(self.phase, Phase::Done).then_some(self.pipeline)
    }

    /// The replay has emitted every row before this time.
    pub(crate) fn complete_before(&self, program: &RootProgram) -> i64 {
        let closed = self.pipeline.closed();
        if self.is_done() {
            i64::MAX
        } else {
            program.first_open_output(closed).min(program.outputs_of((closed, closed)).0)
        }
    }

    /// Does one step, and leaves the rows in `work`. The replay's own state should stay within `budget`.
    pub(crate) fn step(&mut self, program: &RootProgram, budget: u64, source: &mut Source<'_>, work: &mut Work<'_>) {
        work.is_batch = !self.restores && is_batch(program);
        while !self.is_done() && source.bytes_read < BYTES_PER_STEP && work.effort < EFFORT {
            work.effort += 16;
            self.advance(program, budget, source, work);
        }
        let (first, last) = self.outputs;
        let limit = self.limit;
        work.outputs.retain(|output| (first..=last).contains(&output.time) && output.needed_watermark <= limit);
        work.failures.retain(|failure| {
            let (start, end) = failure.window;
            end > first && start <= last
        });
    }

    fn advance(&mut self, program: &RootProgram, budget: u64, source: &mut Source<'_>, work: &mut Work<'_>) {
        match &mut self.phase {
            Phase::Sorting(sort) => {
                if let Some(chunks) = sort.step((budget / GROWTH).max(LEAST_OVERLAP), &self.selection, source) {
                    self.chunks = chunks;
                    self.phase = Phase::Streaming(0);
                }
            }
            &mut Phase::Streaming(next) => self.stream(next, program, budget, source, work),
            Phase::Between => self.begin_large(program, work),
            Phase::Large(window) => {
                if window.step(budget / 2, source, &mut self.pipeline, work) {
                    let at = window.node();
                    let from = window.next_from();
                    self.next_windows.insert(at, from);
                    if window.was_large() || self.next_windows.len() > 1 || from == MAX_TIME {
                        self.phase = Phase::Between;
                    } else {
                        self.resume_streaming(at, from, program);
                    }
                }
                if self.pipeline.bytes() > work.memory {
                    self.give_up(program, work);
                }
            }
            Phase::Done | Phase::TooLarge => unreachable!("a finished replay is not stepped"),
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
        let reached = self.chunks.get(next).map_or(MAX_TIME, |chunk| chunk.times.0).min(self.limit);
        if !self.pipeline.advance(reached, reached, EFFORT, work) {
            return;
        }
        let Some(chunk) = self.chunks.get(next) else { return self.phase = Phase::Done };
        source.read(chunk, &self.selection, |header, time, record| {
            if let Some(it) = decode_record(record) {
                self.pipeline.take_record(header.outlet, time, it, work);
            }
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
            self.next_windows = cleared.collect();
            self.phase = Phase::Between;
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
            from < MAX_TIME && (due_after(node, from) <= self.limit || has_events_due)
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

    /// Goes back to streaming, which is far quicker for small windows because many of them share a chunk.
    fn resume_streaming(&mut self, at: usize, from: i64, program: &RootProgram) {
        self.pipeline.skip_to(at, &program.nodes[at], from);
        self.stream_from(first_input_after(&program.nodes[at], from));
    }

    fn stream_from(&mut self, first_input: i64) {
        self.selection.times.0 = self.selection.times.0.max(first_input);
        self.chunks = Chunk::within(self.chunks.iter(), self.selection.lane.as_ref(), self.selection.times);
        self.phase = Phase::Streaming(0);
    }

    /// Reports the next rows as failed, and continues after them.
    fn give_up(&mut self, program: &RootProgram, work: &mut Work<'_>) {
        let reached = self.pipeline.closed().max(self.chunks.first().map_or(-MAX_TIME, |chunk| chunk.times.0));
        let (first, last) = program.outputs_of((reached, reached));
        let first = first.max(self.skipped_to);
        let last = last.max(program.outputs_of((self.skipped_to, self.skipped_to)).0).max(self.skipped_to);
        let window = (program.inputs_of((first, first)).0, last + 1);
        work.outputs.retain(|output| output.time < first);
        work.failures.push(Failure { window, reason: TOO_MUCH_STATE });
        self.stream_from(program.inputs_of((last + 1, MAX_TIME)).0);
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
