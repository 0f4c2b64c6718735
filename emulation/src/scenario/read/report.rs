//! Collects a file's errors, and keeps the totals that have limits.

use std::cell::{Cell, RefCell};

use hourglass_model::{Diagnostic, Diagnostics, Position};

use super::limits::Total;

/// Nobody reads more errors than this.
const MAX_ERRORS: usize = 100;
const START: (usize, Position) = (0, Position { line: 1, column: 1 });

pub(super) struct Report<'a> {
    /// Its lines end with LF.
    pub(super) text: &'a str,
    faults: RefCell<Vec<(usize, String)>>,
    totals: [Cell<u64>; Total::KINDS],
    is_over_a_limit: Cell<bool>,
    /// The offset that was last located, so that rising offsets take one pass over the text.
    cursor: Cell<(usize, Position)>,
}

impl<'a> Report<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self {
            text,
            faults: RefCell::default(),
            totals: Default::default(),
            is_over_a_limit: Cell::new(false),
            cursor: Cell::new(START),
        }
    }

    pub(super) fn add(&self, offset: usize, message: String) {
        if !self.is_closed() {
            self.faults.borrow_mut().push((offset, message));
        }
    }

    /// Adds an error unless there is one at this offset already, since every member of a group may have the same.
    pub(super) fn add_once(&self, offset: usize, message: impl FnOnce() -> String) {
        if !self.is_closed() && self.faults.borrow().iter().all(|(earlier, _)| *earlier != offset) {
            self.add(offset, message());
        }
    }

    pub(super) fn count(&self) -> usize {
        self.faults.borrow().len()
    }

    /// Whether there is no point in reading on.
    pub(super) fn is_closed(&self) -> bool {
        self.is_over_a_limit.get() || self.count() >= MAX_ERRORS
    }

    /// Adds to a total. Passing its limit is an error at `offset`, which ends the reading.
    pub(super) fn spend(&self, offset: usize, total: Total, amount: u64) -> Option<()> {
        let sum = &self.totals[total as usize];
        let (limit, what) = total.limit();
        sum.set(sum.get().saturating_add(amount));
        if sum.get() > limit {
            self.add(offset, format!("this takes the scenario over the limit of {limit} {what}"));
            self.is_over_a_limit.set(true);
        }
        (!self.is_closed()).then_some(())
    }

    pub(super) fn position(&self, offset: usize) -> Position {
        let (from, base) = Some(self.cursor.get()).filter(|(from, _)| *from <= offset).unwrap_or(START);
        let Some(rest) = self.text.get(from..) else { return Position::of(self.text, offset) };
        let position = match Position::of(rest, offset - from) {
            Position { line: 1, column } => Position { line: base.line, column: base.column + column - 1 },
            Position { line, column } => Position { line: base.line + line - 1, column },
        };
        self.cursor.set((offset, position));
        position
    }

    pub(super) fn faults(&self) -> Diagnostics {
        let mut faults = self.faults.take();
        faults.sort_by_key(|(offset, _)| *offset);
        Diagnostics(
            faults.into_iter().map(|(at, message)| Diagnostic { position: self.position(at), message }).collect(),
        )
    }
}
