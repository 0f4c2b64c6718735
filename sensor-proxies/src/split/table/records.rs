//! Cuts a table into records of UTF-8: lines, but for the line ends inside quotes, which become LF.

use super::Fault;
use super::cells::{DELIMITERS, Separator};
use crate::DecodeError;
use crate::error::Cause;

#[derive(Default)]
pub(super) struct Records {
    /// Until it is known, a quote may open after any separator.
    pub(super) separator: Option<Separator>,
    held: Vec<u8>,
    /// Whether what is held was already returned.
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
    /// Or half-way through a doubled quote.
    Closed,
}

impl Records {
    /// Takes bytes up to the end of the next record, and returns that with its first line.
    pub(super) fn next(&mut self, bytes: &mut &[u8], limit: usize) -> Result<Option<(&str, u64)>, DecodeError> {
        if self.is_complete {
            self.is_complete = false;
            self.held.clear();
        }
        while let [first, rest @ ..] = *bytes {
            if std::mem::take(&mut self.after_cr) && *first == b'\n' {
                *bytes = rest;
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', bytes);
            let piece = &bytes[..end.unwrap_or(bytes.len())];
            if self.is_skipping {
                let Some(end) = end else { break };
                (self.is_skipping, self.after_cr, *bytes) = (false, bytes[end] == b'\r', &bytes[end + 1..]);
                self.lines_before += 1;
                continue;
            }
            let room = limit.saturating_sub(self.held.len());
            self.hold(&piece[..piece.len().min(room)], end.is_some() && piece.len() <= room);
            let is_open = self.quoting == Quoting::Open;
            if piece.len() + usize::from(is_open && end.is_some()) > room {
                let cause =
                    if is_open && self.lines_held > 0 { Fault::Unclosed.into() } else { Cause::TooLarge(limit) };
                let error = cause.on_line(self.lines_before + 1);
                self.drop_unfinished();
                self.is_skipping = true;
                return Err(error);
            }
            let Some(end) = end else { break };
            self.after_cr = bytes[end] == b'\r';
            *bytes = &bytes[end + 1..];
            if !is_open {
                return self.complete().map(Some);
            }
            self.held.push(b'\n');
            self.lines_held += 1;
        }
        Ok(None)
    }

    /// For the end of the input.
    pub(super) fn check_closed(&self) -> Result<(), DecodeError> {
        if self.quoting == Quoting::Open { Err(Fault::Unclosed.on_line(self.lines_before + 1)) } else { Ok(()) }
    }

    pub(super) fn line(&self) -> u64 {
        self.lines_before + self.lines_held + 1
    }

    /// Of the record that was last returned or refused.
    pub(super) fn last_line(&self) -> u64 {
        self.lines_before + u64::from(self.is_skipping)
    }

    pub(super) fn drop_unfinished(&mut self) -> Option<u64> {
        let first_line = (!self.is_complete && !self.held.is_empty()).then_some(self.lines_before + 1);
        self.held.clear();
        self.lines_before += std::mem::take(&mut self.lines_held);
        self.quoting = Quoting::CellStart;
        first_line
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
        (self.lines_before, self.lines_held) = (line + self.lines_held, 0);
        (self.quoting, self.is_complete) = (Quoting::CellStart, true);
        if memchr::memchr(0, &self.held).is_some() {
            return Err(Fault::Binary.on_line(line));
        }
        match str::from_utf8(&self.held) {
            Ok(text) => {
                self.has_utf8 |= !text.is_ascii();
                // Files that were joined have a byte order mark each.
                Ok((text.trim_start_matches('\u{feff}'), line))
            }
            Err(_) if self.has_utf8 => Err(Cause::Encoding("UTF-8").on_line(line)),
            Err(_) => {
                self.converted = encoding_rs::WINDOWS_1252.decode_without_bom_handling(&self.held).0.into_owned();
                Ok((&self.converted, line))
            }
        }
    }
}
