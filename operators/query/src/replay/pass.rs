//! One pass of a replay: it evaluates the timed nodes at one depth, none of which feeds another.
//!
//! The chunks are sorted by time and streamed through a new pipeline. If the pipeline outgrows memory, its nodes are
//! emptied, and each of their windows is then evaluated by itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ChunkReader;
use super::large::{LargeWindow, due_after, first_input_after};
use super::sort::Sort;
use crate::history::{Chunk, Selection, decode_record};
use crate::program::{MAX_TIME, RESULT, RootProgram, Times, Trigger};
use crate::run::{EFFORT, Failure, Pipeline, TOO_MUCH_STATE, Work};

/// Records take about this many times more in memory than on disk.
const GROWTH: u64 = 16;
const LEAST_OVERLAP: u64 = 256 << 10;

#[derive(Serialize, Deserialize)]
pub(super) struct Pass {
    depth: usize,
    selection: Selection,
    outputs: Times,
    pipeline: Pipeline,
    /// In the order of their first times, once they are sorted. `streamed` of them have been read.
    chunks: Vec<Chunk>,
    streamed: usize,
    phase: Phase,
    /// For each node of the pass, a time before which it has no window or event left to evaluate.
    next_windows: BTreeMap<usize, i64>,
}

#[derive(Serialize, Deserialize)]
enum Phase {
    Sorting(Sort),
    Streaming,
    /// Before the next window that is evaluated by itself.
    Between,
    Large(Box<LargeWindow>),
    Done,
}

impl Pass {
    pub(super) fn new(
        program: &RootProgram,
        depth: usize,
        selection: Selection,
        outputs: Times,
        chunks: Vec<Chunk>,
    ) -> Pass {
        let own = (0..program.nodes.len()).filter(|at| program.depth_of(*at) == Some(depth));
        let first = |at: usize| if program.nodes[at].outlet.is_none() { outputs.0 } else { -MAX_TIME };
        Pass {
            depth,
            selection,
            outputs,
            pipeline: Pipeline::starting_at(&program.nodes, outputs.0),
            chunks: Vec::new(),
            streamed: 0,
            phase: Phase::Sorting(Sort::new(chunks)),
            next_windows: own.map(|at| (at, first(at))).collect(),
        }
    }

    pub(super) fn depth(&self) -> usize {
        self.depth
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done)
    }

    /// The pass has emitted every row that is due by this watermark.
    pub(super) fn closed(&self) -> i64 {
        self.pipeline.closed()
    }

    pub(super) fn step(
        &mut self,
        program: &RootProgram,
        budget: u64,
        reader: &mut ChunkReader<'_>,
        work: &mut Work<'_>,
    ) {
        match &mut self.phase {
            Phase::Sorting(sort) => {
                if let Some(chunks) = sort.step((budget / GROWTH).max(LEAST_OVERLAP), &self.selection, reader) {
                    self.chunks = chunks;
                    self.phase = Phase::Streaming;
                }
            }
            Phase::Streaming => self.stream(program, budget, reader, work),
            Phase::Between => self.begin_large(program, reader, work),
            Phase::Large(window) => {
                if window.step(budget / 2, reader, &mut self.pipeline, work) {
                    let at = window.node();
                    let from = window.next_from();
                    self.next_windows.insert(at, from);
                    let is_alone = self.next_windows.len() == 1 && !program.records_direct_rows();
                    if is_alone && !window.was_large() && from < MAX_TIME {
                        self.resume_streaming(at, from, program);
                    } else {
                        self.phase = Phase::Between;
                    }
                }
            }
            Phase::Done => unreachable!("a finished pass is not stepped"),
        }
        // Windows of rows cannot be evaluated on disk.
        if self.pipeline.bytes() - self.pipeline.timed_bytes() > work.memory {
            work.failures.push(Failure { window: (self.outputs.0, self.outputs.1 + 1), reason: TOO_MUCH_STATE });
            self.phase = Phase::Done;
        }
    }

    fn stream(&mut self, program: &RootProgram, budget: u64, reader: &mut ChunkReader<'_>, work: &mut Work<'_>) {
        let reached = self.chunks.get(self.streamed).map_or(MAX_TIME, |chunk| chunk.times.0);
        let has_advanced = self.pipeline.advance(reached, reached, EFFORT, work);
        if std::mem::take(&mut work.must_spill) {
            self.stop_streaming(program);
        } else if has_advanced && self.streamed == self.chunks.len() {
            self.phase = Phase::Done;
        } else if has_advanced {
            self.read_next_chunk(true, reader, work);
            if self.pipeline.timed_bytes() > budget {
                self.stop_streaming(program);
            }
        }
    }

    /// Rows that go straight to the result are taken in any case.
    fn read_next_chunk(&mut self, fills_nodes: bool, reader: &mut ChunkReader<'_>, work: &mut Work<'_>) {
        reader.read(&self.chunks[self.streamed], &self.selection, |header, time, record| {
            let is_wanted = match header.outlet {
                RESULT => self.depth == 0,
                (at, _) => fills_nodes && self.next_windows.contains_key(&at),
            };
            if is_wanted && let Some(it) = decode_record(record) {
                self.pipeline.take_record(header.outlet, time, it, work);
            }
        });
        self.streamed += 1;
    }

    fn stop_streaming(&mut self, program: &RootProgram) {
        self.pipeline.replace_timed(Pipeline::new(&program.nodes), &program.nodes);
        let closed = self.pipeline.closed();
        for (at, from) in &mut self.next_windows {
            let node = &program.nodes[*at];
            let first_open = match node.trigger {
                Trigger::Windows { slide, .. } => slide.floor(closed - node.lag),
                _ => closed - node.lag - node.reach_ahead(),
            };
            *from = first_open.max(*from).max(self.chunks[0].times.0);
        }
        self.phase = Phase::Between;
    }

    fn begin_large(&mut self, program: &RootProgram, reader: &mut ChunkReader<'_>, work: &mut Work<'_>) {
        let limit = work.batch_limit.expect("a pass is a batch");
        let next = self.next_windows.iter().map(|(at, from)| (*at, &program.nodes[*at], *from));
        let due = next.filter(|&(_, node, from)| {
            // Some of a stretch's events may be due though its last are not.
            let first_due = if node.is_events() { node.due_for(from) } else { due_after(node, from) };
            from < MAX_TIME && (node.is_eager() || first_due <= limit)
        });
        let reached = due.clone().map(|(_, node, from)| node.due_for(from) - 1).min().unwrap_or(MAX_TIME);
        let first = due.min_by_key(|&(_, node, from)| due_after(node, from));
        if program.records_direct_rows() && self.chunks.get(self.streamed).is_some_and(|it| it.times.0 <= reached) {
            return self.read_next_chunk(false, reader, work);
        }
        self.pipeline.close_through(reached);
        self.phase = match first {
            Some((at, node, from)) => {
                Phase::Large(Box::new(LargeWindow::new(at, node, from, &self.chunks, &self.selection)))
            }
            None => Phase::Done,
        };
    }

    /// Goes back to streaming, which is far quicker for small windows because many of them share a chunk.
    fn resume_streaming(&mut self, at: usize, from: i64, program: &RootProgram) {
        let node = &program.nodes[at];
        self.pipeline.skip_to(at, node, from);
        self.selection.times.0 = self.selection.times.0.max(first_input_after(node, from));
        self.chunks = Chunk::within(self.chunks.iter(), self.selection.lane.as_ref(), self.selection.times);
        self.streamed = 0;
        self.phase = Phase::Streaming;
    }

    pub(super) fn archived(&self) -> Vec<u64> {
        let own = self.chunks.iter().filter_map(Chunk::id);
        match &self.phase {
            Phase::Sorting(sort) => sort.chunks().filter_map(Chunk::id).collect(),
            Phase::Large(window) => own.chain(window.archived()).collect(),
            _ => own.collect(),
        }
    }
}
