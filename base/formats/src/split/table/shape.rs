//! What a record looks like, if it is cut by some separator.
//!
//! A *value* is a cell that no one would give a column as its name: a number, a date or a time.

use super::cells::{Cell, Separator, width};
use super::numbers::{Number, is_null, respelled};
use crate::dates::is_date;

/// Counts of a record's cells.
#[derive(Default, Clone, Copy)]
pub(super) struct Shape {
    pub(super) all: usize,
    /// The number of cells, not counting empty ones at the end.
    pub(super) width: usize,
    pub(super) filled: usize,
    pub(super) values: usize,
    pub(super) nulls: usize,
}

impl Shape {
    /// The shape has no cells if the record's quotes are invalid under this separator.
    pub(super) fn of(text: &str, separator: Separator) -> Self {
        let text = uncommented(text);
        let mut cells = Vec::new();
        if separator.cut(text, &mut cells).is_err() {
            return Self::default();
        }
        let filled = || cells.iter().filter(|cell| !cell.is_empty()).map(|cell: &Cell| cell.text(text).trim_ascii());
        Self {
            all: cells.len(),
            width: width(&cells),
            filled: filled().count(),
            values: filled().filter(|text| is_value(text)).count(),
            nulls: filled().filter(|text| is_null(text) || separator.marks_missing(text)).count(),
        }
    }

    pub(super) fn fits(self, columns: usize) -> bool {
        columns > 1 && (self.width..=self.all).contains(&columns)
    }

    /// Whether the record is a row of values that may lack its last cells.
    pub(super) fn starts_row(self, columns: usize, separator: Separator) -> bool {
        let is_short = separator != Separator::Spaces && (2..columns).contains(&self.all) && self.is_data();
        self.values > 0 && (self.fits(columns) || is_short)
    }

    pub(super) fn is_data(self) -> bool {
        self.values > 0 && 2 * (self.values + self.nulls) > self.filled
    }

    pub(super) fn is_padded(self) -> bool {
        self.all > self.width + 1
    }

    /// Whether the record has few cells filled, as a title or a row of group names has.
    pub(super) fn is_sparse(self) -> bool {
        self.values == 0 && (self.width < 2 || 2 * self.filled < self.width)
    }
}

/// A header may be written as a comment, but `# of beds` is a name.
pub(super) fn uncommented(text: &str) -> &str {
    text.strip_prefix("# ").filter(|rest| !rest.starts_with("of ")).unwrap_or(text)
}

/// The same for a row that is known to be part of the header, where the `#` needs no space after it.
pub(super) fn unhashed(text: &str) -> &str {
    uncommented(text.strip_prefix('#').filter(|rest| rest.starts_with(char::is_alphabetic)).unwrap_or(text))
}

/// PowerShell's `#TYPE` line, Markdown's fences and the first line of a Campbell logger's file count too.
pub(super) fn is_comment(text: &str) -> bool {
    uncommented(text).len() < text.len()
        || text.starts_with("##")
        || text.trim_end() == "#"
        || text.starts_with("#TYPE ")
        || text.starts_with("```")
        || campbell_header_rows(text).is_some()
}

/// If this is the first line of a Campbell logger's file, how many lines of header follow it.
pub(super) fn campbell_header_rows(text: &str) -> Option<u8> {
    let text = text.strip_prefix('"').unwrap_or(text);
    let starts_with = |name: &str| text.strip_prefix(name).is_some_and(|rest| rest.starts_with(['"', ',', ';', '\t']));
    [("TOA5", 3), ("TOACI1", 1)].into_iter().find(|(name, _)| starts_with(name)).map(|(_, rows)| rows)
}

/// Whether some column has a word in the upper record and has a value in the lower.
pub(super) fn has_word_above_value(upper: &str, lower: &str, separator: Separator) -> bool {
    let mut above = Vec::new();
    let mut below = Vec::new();
    let is_cut = separator.cut(upper, &mut above).and(separator.cut(lower, &mut below)).is_ok();
    let is_number = |text| respelled(text, true).is_some_and(|plain| Number::parse(&plain).is_some());
    let is_word = |cell: &Cell| !cell.is_empty() && !is_number(cell.text(upper));
    is_cut && above.iter().zip(&below).any(|(word, cell)| is_word(word) && is_value(cell.text(lower).trim_ascii()))
}

pub(super) fn is_value(text: &str) -> bool {
    let is_time = || text.bytes().all(|byte| byte.is_ascii_digit() || b"-+/:. TZ".contains(&byte));
    Number::parse(text).is_some()
        || (text.starts_with(|first: char| first.is_ascii_digit()) && is_time())
        || is_date(text)
}
