//! Evaluates one window of a node, or one stretch of its events, by itself: in memory if it fits, and otherwise on disk.

use serde::{Deserialize, Serialize};

use super::ChunkReader;
use super::stored::StoredEvaluation;
use crate::history::{Chunk, Selection, decode_record};
use crate::program::{MAX_TIME, Node, Row, Times, Trigger};
use crate::run::{Cause, Pipeline, Tables, Work};

/// Events are taken at least this many microseconds at a time.
const LEAST_STRETCH: i64 = 1_000_000;

#[derive(Serialize, Deserialize)]
pub(super) struct LargeWindow {
    node: usize,
    /// The window, or the times of the driving rows.
    span: (i64, i64),
    selection: Selection,
    /// The time from which records belong to the next window, and the earliest such record seen so far.
    later: (i64, i64),
    chunks: Vec<Chunk>,
    /// How many of the chunks have been read into `input`.
    loaded: usize,
    input: Input,
}

#[derive(Serialize, Deserialize)]
enum Input {
    InMemory(Tables),
    OnDisk(StoredEvaluation),
}

/// The times of a node's records that a window with this end, or the driving rows in this span, depend on.
fn inputs_of(node: &Node, (start, end): (i64, i64)) -> Times {
    match node.trigger {
        Trigger::Events { behind, ahead, .. } => (start - behind, end - 1 + ahead),
        _ => (node.tables.iter().map(|table| table.range.before(end)).min().unwrap_or(end), end - 1),
    }
}

/// The first window or stretch of events after `from`, and the earliest time of the records of the one after it.
fn span_from(node: &Node, from: i64) -> ((i64, i64), i64) {
    match node.trigger {
        Trigger::Windows { slide, span, .. } => {
            let end = slide.next_boundary(from);
            ((span.before(end), end), inputs_of(node, (end, slide.next_boundary(end))).0)
        }
        Trigger::Events { behind, ahead, .. } => {
            let end = from + (behind + ahead).max(LEAST_STRETCH);
            ((from, end), end)
        }
        Trigger::Counts { .. } => unreachable!("only a timed node has a history"),
    }
}

/// The watermark at which the first window after `from` is due.
pub(super) fn due_after(node: &Node, from: i64) -> i64 {
    let ((_, end), _) = span_from(node, from);
    node.due_for(end - 1)
}

/// The first time of the records that the windows after `from` depend on.
pub(super) fn first_input_after(node: &Node, from: i64) -> i64 {
    let (span, _) = span_from(node, from);
    inputs_of(node, span).0
}

impl LargeWindow {
    /// Starts on the first window that ends after `from`, or on the events that begin there.
    pub(super) fn new(at: usize, node: &Node, from: i64, chunks: &[Chunk], selection: &Selection) -> LargeWindow {
        let (span, next_input) = span_from(node, from);
        let inputs = inputs_of(node, span);
        let (begun, later) = chunks.split_at(chunks.partition_point(|chunk| chunk.times.0 <= inputs.1));
        // A chunk that begins inside a gap between windows is read only to find the next time.
        let own = Chunk::within(begun.iter(), selection.lane.as_ref(), (inputs.0, MAX_TIME));
        LargeWindow {
            node: at,
            span,
            selection: Selection { times: (inputs.0.max(selection.times.0), selection.times.1), ..selection.clone() },
            later: (next_input, later.first().map_or(MAX_TIME, |chunk| chunk.times.0)),
            chunks: own,
            loaded: 0,
            input: Input::InMemory(Tables::new(node)),
        }
    }

    pub(super) fn node(&self) -> usize {
        self.node
    }

    pub(super) fn was_large(&self) -> bool {
        matches!(self.input, Input::OnDisk(_))
    }

    /// Where the next window with records begins, once this window is done.
    pub(super) fn next_from(&self) -> i64 {
        self.span.1.max(self.later.1)
    }

    /// Does one step, and passes any rows through `pipeline`. Returns whether the window is done.
    pub(super) fn step(
        &mut self,
        budget: u64,
        reader: &mut ChunkReader<'_>,
        pipeline: &mut Pipeline,
        work: &mut Work<'_>,
    ) -> bool {
        let node = &work.nodes[self.node];
        if self.loaded < self.chunks.len() {
            self.load_chunk(reader, work);
            match &mut self.input {
                Input::InMemory(tables) if tables.bytes() > budget => self.move_to_disk(budget, work),
                Input::OnDisk(stored) if self.loaded == self.chunks.len() => {
                    stored.finish_tables(node, work.library, reader.archive);
                    return stored.is_done();
                }
                _ => {}
            }
            return false;
        }
        let (start, end) = self.span;
        let (rows, is_done) = match (&mut self.input, &node.trigger) {
            (Input::OnDisk(stored), _) => (stored.step(node, reader, work), stored.is_done()),
            (Input::InMemory(tables), Trigger::Windows { block, .. }) => {
                match tables.window(node, *block, self.span, work) {
                    Ok(rows) => (rows.into_iter().map(|row| (end - 1, row)).collect(), true),
                    Err(Cause::TooLarge) => {
                        self.move_to_disk(budget, work);
                        return false;
                    }
                    Err(cause) => {
                        work.fail(self.span, cause);
                        return true;
                    }
                }
            }
            (Input::InMemory(tables), _) => {
                let rows = node.first_driver().map(|driver| tables.events(driver, (start, end - 1), work));
                (rows.unwrap_or_default(), true)
            }
        };
        self.pass_on(rows, pipeline, work);
        is_done
    }

    fn move_to_disk(&mut self, budget: u64, work: &Work<'_>) {
        self.loaded = 0;
        self.input = Input::OnDisk(StoredEvaluation::new(&work.nodes[self.node], self.span, budget, work.library));
    }

    fn load_chunk(&mut self, reader: &mut ChunkReader<'_>, work: &Work<'_>) {
        let node = &work.nodes[self.node];
        let (_, last) = inputs_of(node, self.span);
        let (next_input, earliest) = &mut self.later;
        reader.read_and_write(&self.chunks[self.loaded], &self.selection, |header, time, record, archive| {
            let (at, table) = header.outlet;
            let Some(range) = node.tables.get(table).filter(|_| at == self.node).map(|it| it.range) else { return };
            if time >= *next_input {
                *earliest = time.min(*earliest);
            }
            if time > last || (!node.is_events() && time < range.before(self.span.1)) {
                return;
            }
            match &mut self.input {
                Input::InMemory(tables) if let Some(it) = decode_record(record) => tables.insert(node, table, time, it),
                Input::InMemory(_) => {}
                Input::OnDisk(stored) => stored.add(table, time, record, work.library, archive),
            }
        });
        self.loaded += 1;
    }

    fn pass_on(&self, mut rows: Vec<(i64, Row)>, pipeline: &mut Pipeline, work: &mut Work<'_>) {
        let node = &work.nodes[self.node];
        let window = Some(self.span).filter(|_| !node.is_events());
        for same_time in rows.chunk_by_mut(|one, other| one.0 == other.0) {
            let (time, _) = same_time[0];
            let own = same_time.iter_mut().map(std::mem::take);
            pipeline.pass_on(self.node, own, window, node.needed_for(time), work);
        }
    }

    pub(super) fn archived(&self) -> Vec<u64> {
        if let Input::OnDisk(stored) = &self.input { stored.archived() } else { Vec::new() }
    }
}
