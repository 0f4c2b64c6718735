//! Cuts a table into records of UTF-8. A record is a line, except that a line end inside quotes is kept, and does not
//! end it.

use hourglass_model::decode_windows_1252;

use super::cells::{DELIMITERS, Separator};
use super::shape::Shape;
use super::{Heading, TableError};
use crate::DecodeError;
use crate::error::Cause;
use crate::split::Sink;

/// A quote is taken for a stray one when this many lines after it look like rows.
const ROWS_AFTER_STRAY_QUOTE: u8 = 2;

#[derive(Default)]
pub(super) struct Records {
    /// Until the separator is known, a quote may open after any separator.
    pub(super) separator: Option<Separator>,
    /// The table's width. It is set only when bad lines are skipped, so that a stray quote does not hold up the rows
    /// below it.
    columns: Option<usize>,
    /// The first line that was read as Windows-1252.
    pub(super) first_converted: Option<u64>,
    held: Vec<u8>,
    /// How many of the last lines that are held look like rows.
    rows_held: u8,
    /// Whether the record in `held` has already been returned.
    is_complete: bool,
    converted: String,
    quoting: Quoting,
    lines_before: u64,
    lines_held: u64,
    after_cr: bool,
    /// Once UTF-8 has been seen, bytes that are not UTF-8 are damage, and not Windows-1252.
    has_utf8: bool,
    /// Whether the rest of the line is passed over, as its record was too large.
    is_skipping: bool,
}

#[derive(Default, Clone, Copy, PartialEq)]
enum Quoting {
    #[default]
    CellStart,
    Bare,
    Open,
    /// After a closing quote, or after the first half of a doubled quote.
    Closed,
}

impl Records {
    pub(super) fn expect(&mut self, heading: &Heading, sink: &Sink<'_>) {
        self.separator = Some(heading.separator);
        self.columns = sink.skips_errors.then_some(heading.names.len());
    }

    /// Takes bytes up to the end of the next record, and returns that with its first line.
    pub(super) fn next(&mut self, bytes: &mut &[u8], limit: usize) -> Result<Option<(&str, u64)>, DecodeError> {
        if self.is_complete {
            self.is_complete = false;
            self.held.clear();
        }
        while let [first, rest @ ..] = *bytes {
            if std::mem::take(&mut self.after_cr) && *first == b'\n' {
                self.held.extend((self.quoting == Quoting::Open).then_some(b'\n'));
                *bytes = rest;
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', bytes);
            let piece = &bytes[..end.unwrap_or(bytes.len())];
            if self.is_skipping {
                let Some(end) = end else { break };
                self.is_skipping = false;
                self.after_cr = bytes[end] == b'\r';
                *bytes = &bytes[end + 1..];
                self.lines_before += 1;
                continue;
            }
            let room = limit.saturating_sub(self.held.len());
            self.hold(&piece[..piece.len().min(room)], end.is_some() && piece.len() <= room);
            let is_open = self.quoting == Quoting::Open;
            if piece.len() + usize::from(is_open && end.is_some()) > room {
                let cause =
                    if is_open && self.lines_held > 0 { TableError::Unclosed.into() } else { Cause::TooLarge(limit) };
                let error = cause.on_line(self.lines_before + 1);
                self.drop_unfinished();
                self.is_skipping = true;
                return Err(error);
            }
            let Some(end) = end else { break };
            self.after_cr = bytes[end] == b'\r';
            *bytes = &bytes[end + 1..];
            if !is_open || self.has_stray_quote() {
                return self.complete().map(Some);
            }
            self.held.push(if self.after_cr { b'\r' } else { b'\n' });
            self.lines_held += 1;
        }
        Ok(None)
    }

    /// Call this at the end of the input.
    pub(super) fn check_closed(&self) -> Result<(), DecodeError> {
        if self.quoting == Quoting::Open { Err(TableError::Unclosed.on_line(self.lines_before + 1)) } else { Ok(()) }
    }

    pub(super) fn line(&self) -> u64 {
        self.lines_before + self.lines_held + 1
    }

    /// The last line of the record that was most recently returned or refused.
    pub(super) fn last_line(&self) -> u64 {
        self.lines_before + u64::from(self.is_skipping)
    }

    /// The first line of a record that has not ended yet.
    pub(super) fn unfinished(&self) -> Option<u64> {
        (!self.is_complete && !self.held.is_empty()).then_some(self.lines_before + 1)
    }

    pub(super) fn drop_unfinished(&mut self) -> Option<u64> {
        let first_line = self.unfinished();
        self.held.clear();
        self.lines_before += std::mem::take(&mut self.lines_held);
        self.quoting = Quoting::CellStart;
        first_line
    }

    /// Whether the open quote is a stray one. Call this at each line end inside quotes.
    fn has_stray_quote(&mut self) -> bool {
        let (Some(columns), Some(separator)) = (self.columns, self.separator) else { return false };
        let is_row = memchr::memrchr2(b'\n', b'\r', &self.held).is_some_and(|end| {
            let shape = Shape::of(&String::from_utf8_lossy(&self.held[end + 1..]), separator);
            shape.fits(columns) && shape.values > 0
        });
        self.rows_held = if is_row { self.rows_held + 1 } else { 0 };
        self.rows_held >= ROWS_AFTER_STRAY_QUOTE
    }

    fn hold(&mut self, piece: &[u8], ends_line: bool) {
        self.held.extend_from_slice(piece);
        if ends_line && memchr::memchr(b'"', piece).is_none() {
            return;
        }
        for byte in piece {
            let separates = || match self.separator {
                Some(separator) => separator.is(*byte),
                None => DELIMITERS.iter().any(|separator| separator.is(*byte)),
            };
            self.quoting = match (self.quoting, byte) {
                (Quoting::Open, b'"') => Quoting::Closed,
                (Quoting::Open, _) | (Quoting::CellStart | Quoting::Closed, b'"') => Quoting::Open,
                (Quoting::CellStart, b' ' | b'\t') => Quoting::CellStart,
                _ if separates() => Quoting::CellStart,
                _ => Quoting::Bare,
            };
        }
    }

    fn complete(&mut self) -> Result<(&str, u64), DecodeError> {
        let line = self.lines_before + 1;
        self.lines_before = line + self.lines_held;
        self.lines_held = 0;
        self.quoting = Quoting::CellStart;
        self.is_complete = true;
        if memchr::memchr(0, &self.held).is_some() {
            return Err(Cause::Nul.on_line(line));
        }
        match str::from_utf8(&self.held) {
            Ok(text) => {
                self.has_utf8 |= !text.is_ascii();
                // Files that were joined have a byte order mark each.
                Ok((text.trim_start_matches('\u{feff}'), line))
            }
            Err(_) if self.has_utf8 => Err(Cause::Encoding("UTF-8").on_line(line)),
            Err(_) => {
                self.converted =
                    decode_windows_1252(&self.held).ok_or_else(|| TableError::CodePage.on_line(line))?.into();
                self.first_converted.get_or_insert(line);
                Ok((&self.converted, line))
            }
        }
    }
}
