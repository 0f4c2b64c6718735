//! Recomputes a span of a query's rows from its history, in bounded memory and in short steps.
//!
//! The timed nodes are evaluated in passes, from those nearest the input to those that give the result. A pass writes the
//! rows for the next one to disk.

mod large;
mod pass;
mod restore;
mod sort;
mod split;
mod stored;

use hourglass_model::Endpoint;
use hourglass_model::operator::Archive;
use serde::{Deserialize, Serialize};

use self::pass::Pass;
pub(crate) use self::restore::Restore;
use crate::history::{Chunk, ChunkListWriter, Header, History, Selection, encode_record};
use crate::program::{MAX_TIME, RootProgram, Row, Times};
use crate::run::{Arrival, Content, EFFORT, Work};

/// About 30 ms of work.
const BYTES_PER_STEP: u64 = 512 << 10;

/// Reads chunks for one step, and counts their bytes.
pub(crate) struct ChunkReader<'a> {
    history: &'a History,
    archive: &'a mut dyn Archive,
    bytes_read: u64,
}

impl<'a> ChunkReader<'a> {
    pub(crate) fn new(history: &'a History, archive: &'a mut dyn Archive) -> ChunkReader<'a> {
        ChunkReader { history, archive, bytes_read: 0 }
    }

    fn read(&mut self, chunk: &Chunk, selection: &Selection, mut visit: impl FnMut(&Header, i64, &[u8])) {
        self.read_and_write(chunk, selection, |header, time, record, _| visit(header, time, record));
    }

    fn read_and_write(
        &mut self,
        chunk: &Chunk,
        selection: &Selection,
        visit: impl FnMut(&Header, i64, &[u8], &mut dyn Archive),
    ) {
        self.bytes_read += chunk.bytes;
        self.history.read(chunk, selection, self.archive, visit);
    }

    fn has_time_left(&self, work: &Work<'_>) -> bool {
        self.bytes_read < BYTES_PER_STEP && work.effort < EFFORT
    }
}

/// Recomputes the rows of one lane at some times.
#[derive(Serialize, Deserialize)]
pub(crate) struct Replay {
    selection: Selection,
    /// The range of times of the rows to emit.
    outputs: Times,
    /// Rows that need a higher watermark than this are not emitted.
    limit: i64,
    pass: Pass,
    /// The rows for the next pass.
    passed_on: ChunkListWriter,
}

impl Replay {
    /// `as_of` is as in a [`Selection`].
    pub(crate) fn new(
        program: &RootProgram,
        history: &History,
        (lane, as_of): (Option<Endpoint>, Option<u64>),
        outputs: Times,
        limit: i64,
    ) -> Replay {
        let selection = Selection { lane, times: program.inputs_of(outputs), as_of };
        let deepest = (0..program.nodes.len()).filter_map(|at| program.depth_of(at)).max().unwrap_or(0);
        Replay {
            pass: Pass::new(program, deepest, selection.clone(), outputs, history.chunks_of(&selection)),
            selection,
            outputs,
            limit: limit.min(outputs.1 + program.longest_wait()),
            passed_on: ChunkListWriter::default(),
        }
    }

    pub(crate) fn limit(&self) -> i64 {
        self.limit
    }

    pub(crate) fn is_done(&self) -> bool {
        self.pass.depth() == 0 && self.pass.is_done()
    }

    /// The replay has emitted every row before this time.
    pub(crate) fn complete_before(&self, program: &RootProgram) -> i64 {
        let closed = self.pass.closed();
        match self.pass.depth() {
            0 if self.pass.is_done() => i64::MAX,
            0 => program.first_open_output(closed).min(program.outputs_of((closed, closed)).0),
            _ => i64::MIN,
        }
    }

    /// Does one step, and leaves the rows in `work`. The replay's own state should stay within `budget`.
    pub(crate) fn step(
        &mut self,
        program: &RootProgram,
        budget: u64,
        reader: &mut ChunkReader<'_>,
        work: &mut Work<'_>,
    ) {
        work.batch_limit = Some(self.limit);
        work.can_spill = program.is_replayable();
        while !self.is_done() && reader.has_time_left(work) {
            work.effort += 16;
            if self.pass.is_done() {
                self.begin_next_pass(program, reader);
            } else {
                self.pass.step(program, budget, reader, work);
                self.write_arrivals(reader.archive, work);
            }
        }
        let (first, last) = self.outputs;
        work.outputs.retain(|output| (first..=last).contains(&output.time));
        work.failures.retain(|failure| {
            let (start, end) = failure.window;
            end > first && start <= last
        });
    }

    fn begin_next_pass(&mut self, program: &RootProgram, reader: &mut ChunkReader<'_>) {
        let depth = self.pass.depth() - 1;
        let mut chunks = self.passed_on.finish(reader.archive);
        if program.has_input_at(depth) {
            chunks.extend(reader.history.chunks_of(&self.selection));
        }
        // A cell is dated by the start of its slice, which may precede all the input that it was made from.
        let selection = Selection { times: (-MAX_TIME, self.selection.times.1), ..self.selection.clone() };
        self.pass = Pass::new(program, depth, selection, self.outputs, chunks);
    }

    fn write_arrivals(&mut self, archive: &mut dyn Archive, work: &mut Work<'_>) {
        let mut record = Vec::new();
        for Arrival { outlet, time, content } in work.arrivals.drain(..) {
            let header = Header::temporary(self.selection.lane.clone(), outlet.expect("an arrival is for a node"));
            let mut write = |values: &Row, state: &Row| {
                encode_record(&mut record, values, state);
                self.passed_on.push(&header, time, &record, archive);
                work.effort += record.len() as u64 / 4;
            };
            match content {
                Content::Row(row) => write(&row, &Row::new()),
                Content::Cells(cells) => cells.for_each(write),
            }
        }
    }

    pub(crate) fn archived(&self) -> impl Iterator<Item = u64> {
        self.pass.archived().into_iter().chain(self.passed_on.chunks().iter().filter_map(Chunk::id))
    }
}
