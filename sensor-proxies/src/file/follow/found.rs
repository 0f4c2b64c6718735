//! What a followed file has given: the items that are ready to be sent, and the lines that were skipped among them.

use std::collections::VecDeque;

use hourglass_connector::Batch;
use hourglass_connector::unreported::Unreported;
use hourglass_formats::{DecodeError, Decoder, Format, Reading, Skipped};

use super::bookmark::Mark;
use super::losses::BAD_LINES;
use crate::file::spec::InputSpec;

pub(super) struct Found {
    /// After the last item or skipped line.
    end: Position,
    batch: Batch,
    /// The position after each item of the batch. It is kept until the whole batch is committed.
    positions: Vec<Position>,
    /// The lines that were skipped among those items. They are reported once the bookmark has passed them.
    skipped: VecDeque<SkippedLines>,
}

#[derive(Clone, Copy, Default)]
struct Position {
    /// The number of items and skipped lines.
    count: u64,
    line: u64,
}

struct SkippedLines {
    /// How many items of the batch came before them.
    after_items: usize,
    lines: u64,
    detail: String,
}

pub(super) struct Skips {
    /// Whether any item has been read. Until then an error is more likely to be in the flags than in the line.
    pub are_allowed: bool,
    /// The first error that came before any item.
    pub refused: Option<DecodeError>,
    pub lines: u64,
}

impl Found {
    pub fn new(format: Format) -> Found {
        Found { end: Position::default(), batch: Batch::new(format), positions: Vec::new(), skipped: VecDeque::new() }
    }

    /// The number of items and skipped lines.
    pub fn count(&self) -> u64 {
        self.end.count
    }

    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    pub fn take_batch(&mut self, decoder: &Decoder) -> Batch {
        self.batch.take(decoder)
    }

    /// Passes over what the mark has dealt with.
    pub fn take(&mut self, next: Result<Reading<'_>, Skipped>, mark: &Mark, skips: &mut Skips, spec: &InputSpec) {
        if skips.refused.is_some() {
            return;
        }
        if let Some(skipped) = next.as_ref().err().filter(|_| !skips.are_allowed) {
            skips.refused = Some(skipped.error.clone());
            return;
        }
        let has_passed = mark.has_passed(self.end.count);
        self.end =
            Position { count: self.end.count + 1, line: next.as_ref().map_or_else(|it| it.last_line, |it| it.line) };
        match next {
            _ if has_passed => {}
            Ok(reading) => {
                skips.are_allowed = true;
                self.batch.push(reading);
                self.positions.push(self.end);
            }
            Err(Skipped { error, last_line }) => {
                let name = &spec.name;
                let lines = last_line.saturating_sub(error.line()) + 1;
                skips.lines += lines;
                let detail = match last_line > error.line() {
                    true => format!("skipped up to line {last_line} of {name}, from {error}"),
                    false => format!("skipped in {name}: {error}"),
                };
                spec.reporter.warn(&detail);
                let after_items = self.batch.len();
                let before = self.skipped.pop_back_if(|it| it.after_items == after_items).map_or(0, |it| it.lines);
                self.skipped.push_back(SkippedLines { after_items, lines: before + lines, detail });
            }
        }
    }

    /// Moves the mark past the first `accepted` items of the batch that was taken.
    pub fn commit(&mut self, accepted: usize, mark: &mut Mark) {
        let position = if accepted == self.positions.len() {
            // The end of the batch also passes the lines that were skipped after its last item.
            self.positions.clear();
            self.pass_skipped(accepted, &mut mark.unreported);
            self.end
        } else {
            self.pass_skipped(accepted - 1, &mut mark.unreported);
            self.positions[accepted - 1]
        };
        mark.done = position.count;
        mark.line = position.line;
        mark.in_doubt = None;
        mark.sent_before.retain(|range| range.end > position.count);
    }

    /// Queues a report of the skipped lines that have at most `items` items of the batch before them.
    fn pass_skipped(&mut self, items: usize, unreported: &mut Unreported) {
        while let Some(skipped) = self.skipped.pop_front_if(|skipped| skipped.after_items <= items) {
            unreported.add(BAD_LINES, Some(skipped.lines), skipped.detail);
        }
    }
}
