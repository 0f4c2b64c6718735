//! What a record looks like, if it is cut by some separator.
//!
//! A *value* is a cell that no one would give a column as its name: a number, a date or a time.

use super::cells::{Cell, Separator, width};
use super::numbers::{Number, is_null};
use crate::dates::is_date;

/// Counts of a record's cells.
#[derive(Default, Clone, Copy)]
pub(super) struct Shape {
    pub(super) all: usize,
    /// Without the empty ones at the end.
    pub(super) width: usize,
    pub(super) filled: usize,
    pub(super) values: usize,
    pub(super) nulls: usize,
}

impl Shape {
    /// Has no cells if the quotes rule this separator out.
    pub(super) fn of(text: &str, separator: Separator) -> Self {
        let (text, mut cells) = (uncommented(text), Vec::new());
        if separator.cut(text, &mut cells).is_err() {
            return Self::default();
        }
        let filled = || cells.iter().filter(|cell| !cell.is_empty()).map(|cell: &Cell| cell.text(text).trim_ascii());
        Self {
            all: cells.len(),
            width: width(&cells),
            filled: filled().count(),
            values: filled().filter(|text| is_value(text)).count(),
            nulls: filled().filter(|text| is_null(text)).count(),
        }
    }

    pub(super) fn fits(self, columns: usize) -> bool {
        columns > 1 && (self.width..=self.all).contains(&columns)
    }

    pub(super) fn is_data(self) -> bool {
        self.values > 0 && 2 * (self.values + self.nulls) > self.filled
    }

    pub(super) fn is_padded(self) -> bool {
        self.all > self.width + 1
    }

    /// As a title is, or the names of groups of columns.
    pub(super) fn is_sparse(self) -> bool {
        self.values == 0 && (self.width < 2 || 2 * self.filled < self.width)
    }
}

/// A header may be written as a comment.
pub(super) fn uncommented(text: &str) -> &str {
    text.strip_prefix("# ").unwrap_or(text)
}

pub(super) fn is_value(text: &str) -> bool {
    let is_time = || text.bytes().all(|byte| byte.is_ascii_digit() || b"-+/:. TZ".contains(&byte));
    Number::parse(text).is_some()
        || (text.starts_with(|first: char| first.is_ascii_digit()) && is_time())
        || is_date(text)
}
