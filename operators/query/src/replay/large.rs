//! Evaluates one window of a node, or one stretch of its events, that may not fit in memory. Its records are split by
//! hash until each part fits.

use serde::{Deserialize, Serialize};

use super::Source;
use super::ranked::SortedRuns;
use super::split::{Part, Split};
use crate::history::{Chunk, Header, Selection, decode_record};
use crate::program::{MAX_TIME, Node, Times, Trigger};
use crate::run::{Carry, Failure, IMMEDIATE, PartTables, Pipeline, Ranking, TOO_MUCH_STATE, Work, hash_in};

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
    /// The parts still to evaluate. The next part is the last in the list.
    parts: Vec<Part>,
    /// The tables loaded so far for the next part, and the number of chunks that were read into them.
    loaded: Option<(PartTables, usize)>,
    split: Option<Split>,
    carry: Carry,
    runs: SortedRuns,
    /// The window had to be split, or failed.
    was_large: bool,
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
    end + node.reach_ahead()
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
            parts: vec![Part { chunks: own, keys: (0, u64::MAX) }],
            loaded: None,
            split: None,
            carry: Carry::default(),
            runs: SortedRuns::default(),
            was_large: false,
        }
    }

    pub(super) fn node(&self) -> usize {
        self.node
    }

    pub(super) fn was_large(&self) -> bool {
        self.was_large
    }

    /// Where the next window with records begins, once this window is done.
    pub(super) fn next_from(&self) -> i64 {
        self.span.1.max(self.later.1)
    }

    /// Does one step, and passes any rows through `pipeline`. Returns whether the window is done.
    pub(super) fn step(
        &mut self,
        budget: u64,
        source: &mut Source<'_>,
        pipeline: &mut Pipeline,
        work: &mut Work<'_>,
    ) -> bool {
        let node = &work.nodes[self.node];
        let library = work.library;
        let end = self.span.1;
        let later = &mut self.later;
        let at = self.node;
        let last = inputs_of(node, self.span).1;
        let mut record_of = |header: &Header, time: i64, record: &[u8]| {
            if header.outlet.0 != at {
                return None;
            }
            later.1 = if time >= later.0 { later.1.min(time) } else { later.1 };
            let table = node.tables.get(header.outlet.1)?;
            let is_inside = !matches!(node.trigger, Trigger::Windows { .. }) || time >= table.range.before(end);
            (time <= last && is_inside).then(|| decode_record(record))?
        };
        if let Some(split) = &mut self.split {
            let hash = |header: &Header, time, record: &[u8]| {
                Some(hash_in(node, library, header.outlet.1, time, &record_of(header, time, record)?.0))
            };
            if let Some(parts) = split.step(&self.selection, source, hash) {
                self.parts.extend(parts);
                self.split = None;
            }
            return false;
        }
        let Some(part) = self.parts.last() else { return self.merge(source, pipeline, work) };
        let (tables, count) = self.loaded.get_or_insert_with(|| (PartTables::new(node), 0));
        let Some(chunk) = part.chunks.get(*count) else {
            self.evaluate(source, pipeline, work);
            return false;
        };
        source.read(chunk, &self.selection, |header, time, record| {
            if let Some(it) = record_of(header, time, record) {
                tables.insert(node, header.outlet.1, time, it);
            }
        });
        *count += 1;
        self.was_large |= tables.bytes() > budget;
        if tables.bytes() > budget && part.keys.0 < part.keys.1 {
            self.loaded = None;
            self.split = self.parts.pop().map(Split::new);
        } else if tables.bytes() > work.memory {
            work.failures.push(Failure { window: self.span, reason: TOO_MUCH_STATE });
            // Not all records were read, so assume that the next window follows at once.
            self.later.1 = self.span.1;
            return true;
        }
        false
    }

    fn evaluate(&mut self, source: &mut Source<'_>, pipeline: &mut Pipeline, work: &mut Work<'_>) {
        let (tables, _) = self.loaded.take().expect("the part was loaded");
        let node = &work.nodes[self.node];
        let (start, end) = self.span;
        self.parts.pop();
        work.effort += tables.bytes() / 64;
        if let Trigger::Events { is_eager, ahead, .. } = node.trigger {
            let mut rows = tables.events(node, (start, end - 1), work).into_iter().peekable();
            while let Some(time) = rows.peek().map(|(time, _)| *time) {
                let own = std::iter::from_fn(|| rows.next_if(|(next, _)| *next == time));
                pipeline.pass_on(self.node, own, None, if is_eager { IMMEDIATE } else { time + ahead + 1 }, work);
            }
            return;
        }
        let rows = tables.window(node, self.span, &mut self.carry, self.parts.last().map(|part| part.keys.0), work);
        match Ranking::of(node, work.library) {
            Some(_) => self.runs.add(rows, source.archive),
            None => {
                pipeline.pass_on(self.node, rows.into_iter().map(|(_, row)| (end - 1, row)), Some(self.span), end, work)
            }
        }
    }

    /// Merges the sorted runs of the parts. Returns whether the merge is done.
    fn merge(&mut self, source: &mut Source<'_>, pipeline: &mut Pipeline, work: &mut Work<'_>) -> bool {
        let Some(ranking) = Ranking::of(&work.nodes[self.node], work.library) else { return true };
        let (rows, is_done) = self.runs.step(&ranking, source.archive);
        let end = self.span.1;
        work.effort += if is_done { 0 } else { crate::run::EFFORT };
        pipeline.pass_on(self.node, rows.into_iter().map(|row| (end - 1, row)), Some(self.span), end, work);
        is_done
    }

    pub(super) fn archived(&self) -> impl Iterator<Item = u64> {
        let chunks = self.parts.iter().flat_map(|part| &part.chunks).chain(self.split.iter().flat_map(Split::chunks));
        chunks.filter_map(Chunk::id).chain(self.runs.archived())
    }
}
