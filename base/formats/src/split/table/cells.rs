//! Cuts a record into cells.
//!
//! `csv-core` cannot do this job. It cannot separate at runs of spaces, it splits `"1", "21,5"` into three cells
//! because a space precedes the quote, and it reports no stray quote, so that a missing quote silently joins two rows.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::TableError;

pub(super) const TAB: Separator = Separator::Byte(b'\t');
pub(super) const SEMICOLON: Separator = Separator::Byte(b';');
pub(super) const COMMA: Separator = Separator::Byte(b',');
/// In order of preference: a comma is likelier to be part of a cell than a tab is.
pub(super) const DELIMITERS: [Separator; 4] = [TAB, SEMICOLON, COMMA, Separator::Byte(b'|')];

/// What stands between the cells of a table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Separator {
    /// Always ASCII.
    Byte(u8),
    /// Runs of spaces and tabs.
    Spaces,
}

/// Where a cell's text is in its record, without the spaces and quotes around it.
pub(super) struct Cell {
    range: Range<usize>,
    pub(super) is_quoted: bool,
}

impl Cell {
    pub(super) const EMPTY: Cell = Cell { range: 0..0, is_quoted: false };

    /// The cell's text. In a quoted cell, inner quotes are still doubled.
    pub(super) fn text<'a>(&self, record: &'a str) -> &'a str {
        &record[self.range.clone()]
    }

    pub(super) fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    pub(super) fn name(&self, record: &str) -> String {
        let text = self.text(record).trim();
        if self.is_quoted { text.replace("\"\"", "\"").replace("\r\n", "\n") } else { text.into() }
    }
}

impl Separator {
    pub(super) fn is(self, byte: u8) -> bool {
        match self {
            Self::Byte(separator) => byte == separator,
            Self::Spaces => is_blank(byte),
        }
    }

    /// Between spaces a cell cannot be empty, so weather buoys write `MM`.
    pub(super) fn marks_missing(self, text: &str) -> bool {
        self == Self::Spaces && text == "MM"
    }

    pub(super) fn first_name(self, record: &str) -> Option<String> {
        let mut cells = Vec::new();
        self.cut(record, &mut cells).ok().and(cells.first()).map(|cell| cell.name(record))
    }

    /// Replaces the contents of `cells` with the record's cells, of which there is at least one.
    pub(super) fn cut(self, record: &str, cells: &mut Vec<Cell>) -> Result<(), TableError> {
        let bytes = record.as_bytes();
        let is_padding = |byte: u8| is_blank(byte) && self != Self::Byte(byte);
        let skip = |from: usize| from + bytes[from..].iter().take_while(|byte| is_padding(**byte)).count();
        cells.clear();
        let mut at = 0;
        loop {
            at = skip(at);
            let end;
            if bytes.get(at) == Some(&b'"') {
                let close = closing_quote(bytes, at + 1).ok_or(TableError::Unclosed)?;
                cells.push(Cell { range: at + 1..close, is_quoted: true });
                end = if self == Self::Spaces { close + 1 } else { skip(close + 1) };
                if bytes.get(end).is_some_and(|byte| !self.is(*byte)) {
                    return Err(TableError::AfterQuote);
                }
            } else {
                end = at + bytes[at..].iter().take_while(|byte| !self.is(**byte)).count();
                let padding = bytes[at..end].iter().rev().take_while(|byte| is_blank(**byte)).count();
                cells.push(Cell { range: at..end - padding, is_quoted: false });
            }
            if end == bytes.len() || (self == Self::Spaces && skip(end) == bytes.len()) {
                return Ok(());
            }
            at = end + 1;
        }
    }
}

/// The separators that are tried when none is declared, in order of preference.
pub(super) fn usual_separators() -> impl Iterator<Item = Separator> {
    DELIMITERS.into_iter().chain([Separator::Spaces])
}

/// How many cells there are, without the empty ones at the end.
pub(super) fn width(cells: &[Cell]) -> usize {
    cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
}

fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

fn closing_quote(bytes: &[u8], mut from: usize) -> Option<usize> {
    loop {
        let quote = from + memchr::memchr(b'"', &bytes[from..])?;
        if bytes.get(quote + 1) != Some(&b'"') {
            return Some(quote);
        }
        from = quote + 2;
    }
}
