//! Rebuilds the timed nodes of a spilled lane from the history, if they fit in memory again.

use hourglass_model::Endpoint;
use serde::{Deserialize, Serialize};

use super::ChunkReader;
use crate::history::{Chunk, History, Selection, decode_record};
use crate::program::{MAX_TIME, RootProgram};
use crate::run::{EFFORT, Pipeline, Work};

#[derive(Serialize, Deserialize)]
pub(crate) struct Restore {
    selection: Selection,
    /// The lane has emitted every row that was due by this watermark.
    closed: i64,
    /// The next chunk is last.
    chunks: Vec<Chunk>,
    /// `None` once it has outgrown memory.
    pipeline: Option<Pipeline>,
    is_done: bool,
}

impl Restore {
    pub(crate) fn new(program: &RootProgram, history: &History, lane: Option<Endpoint>, closed: i64) -> Restore {
        let first = program.first_open_output(closed);
        let selection = Selection { lane, times: (program.inputs_of((first, MAX_TIME)).0, MAX_TIME), as_of: None };
        let mut chunks = history.chunks_of(&selection);
        chunks.sort_by_key(|chunk| chunk.times.0);
        chunks.reverse();
        let pipeline = Some(Pipeline::starting_at(&program.nodes, first));
        Restore { selection, closed, chunks, pipeline, is_done: false }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.is_done || self.pipeline.is_none()
    }

    pub(crate) fn into_pipeline(self) -> Option<Pipeline> {
        self.pipeline
    }

    /// Does one step. The rows and failures that it leaves in `work` have been reported before.
    pub(crate) fn step(&mut self, budget: u64, reader: &mut ChunkReader<'_>, work: &mut Work<'_>) {
        work.can_spill = true;
        while let Some(pipeline) = self.pipeline.as_mut().filter(|_| !self.is_done && reader.has_time_left(work)) {
            work.effort += 16;
            let reached = self.chunks.last().map_or(MAX_TIME, |chunk| chunk.times.0).min(self.closed);
            if pipeline.advance(reached, reached, EFFORT, work) {
                match self.chunks.pop() {
                    Some(chunk) => reader.read(&chunk, &self.selection, |header, time, record| {
                        if let Some(it) = decode_record(record) {
                            pipeline.take_record(header.outlet, time, it, work);
                        }
                    }),
                    None => self.is_done = true,
                }
            }
            if work.must_spill || pipeline.bytes() > budget {
                self.pipeline = None;
            }
        }
    }
}
