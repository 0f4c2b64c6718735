//! Finds where each item of a format starts and ends: a splitter for each format, and what they share.

mod json;
mod lines;
mod points;
mod senml;
mod table;
mod whole;
mod xml;

use hourglass_model::PayloadKind;

use crate::dates::TimeReader;
use crate::error::{Cause, ItemError, Place};
use crate::{DecodeError, DecodeOptions, Reading, Skipped, check};
pub(crate) use json::JsonValues;
pub(crate) use lines::Lines;
pub(crate) use points::Points;
pub(crate) use senml::{SenmlError, is_unmistakable as is_unmistakable_senml};
pub(crate) use table::{Heading, Marks, Table, TableError};
pub use table::{Separator, Units};
pub(crate) use whole::Whole;
pub(crate) use xml::XmlElements;

/// The most JSON that one byte of input may produce. Table rows and SenML records repeat names that the input has only
/// once, so without a limit a small input could produce any amount.
pub(crate) const MAX_GROWTH: u64 = 32;
const FREE_BYTES: u64 = 64 << 20;

pub(crate) type Emit<'a> = dyn FnMut(Result<Reading<'_>, Skipped>) + 'a;

pub(crate) trait Split: Send + Sync {
    fn feed(&mut self, bytes: &[u8], sink: &mut Sink<'_>) -> Result<(), DecodeError>;

    fn finish(&mut self, sink: &mut Sink<'_>) -> Result<(), DecodeError>;

    /// Emits the items that are held only because more input might come, if that is safe.
    fn pause(&mut self, _: &mut Sink<'_>) -> Result<(), DecodeError> {
        Ok(())
    }

    fn remarks(&self) -> Vec<String> {
        Vec::new()
    }

    /// The line that the next byte would be on.
    fn line(&self) -> u64;

    /// Drops an unterminated line or row, and returns the line on which it starts.
    fn drop_unfinished(&mut self) -> Option<u64> {
        None
    }

    fn heading(&self) -> Option<&Heading> {
        None
    }

    fn inherit(&mut self, _: Option<Heading>) {}
}

/// Checks the items that a splitter finds, and emits them.
pub(crate) struct Sink<'a> {
    pub(crate) options: &'a DecodeOptions,
    pub(crate) conventions: &'a mut Conventions,
    pub(crate) skips_errors: bool,
    pub(crate) emit: &'a mut Emit<'a>,
}

/// What the input has revealed about how it writes dates and numbers.
pub(crate) struct Conventions {
    pub(crate) times: TimeReader,
    pub(crate) marks: Marks,
}

impl Conventions {
    pub(crate) fn new(options: &DecodeOptions) -> Self {
        Self { times: TimeReader::new(options), marks: Marks::new(options.spelling.decimal) }
    }
}

impl Sink<'_> {
    fn item(&mut self, kind: PayloadKind, payload: &[u8], line: u64) -> Result<(), ItemError> {
        check::size(payload.len(), self.options)?;
        let times = &mut self.conventions.times;
        let time = match kind {
            PayloadKind::Json => check::json_item(check::utf8(payload)?, self.options, times, line)?,
            PayloadKind::Xml => check::xml_item(check::utf8(payload)?, self.options, times, line)?.1,
            PayloadKind::Text => check::text_item(payload).map(|()| None)?,
            PayloadKind::Bytes => None,
        };
        self.emit(Reading::new(kind, payload, time, line));
        Ok(())
    }

    fn emit(&mut self, reading: Reading<'_>) {
        (self.emit)(Ok(reading));
    }

    /// Reports an error after which the splitter can go on. Returns the error if it may not be skipped.
    fn skip(&mut self, error: DecodeError, last_line: u64) -> Result<(), DecodeError> {
        if !self.skips_errors || error.is_ambiguity() || error.changes_later_rows() {
            return Err(error);
        }
        (self.emit)(Err(Skipped { error, last_line }));
        Ok(())
    }

    fn too_large(&self) -> Cause {
        Cause::TooLarge(self.options.max_item_bytes)
    }
}

/// How many more bytes of JSON the input so far may produce.
struct GrowthBudget(u64);

impl Default for GrowthBudget {
    fn default() -> Self {
        Self(FREE_BYTES)
    }
}

impl GrowthBudget {
    fn spend(&mut self, input_bytes: usize, json_bytes: usize) -> Result<(), Cause> {
        let earned = self.0.saturating_add(MAX_GROWTH * (input_bytes as u64 + 1));
        self.0 = earned.checked_sub(json_bytes as u64).ok_or(Cause::Growth)?;
        Ok(())
    }
}

/// Tracks the line and column in the input, a byte at a time.
struct Tracker {
    next: Place,
    after_cr: bool,
}

impl Default for Tracker {
    fn default() -> Self {
        Self { next: Place::START, after_cr: false }
    }
}

impl Tracker {
    /// Returns the byte and its position. Any line end comes out as one LF.
    fn step(&mut self, byte: u8) -> Option<(u8, Place)> {
        let place = self.next;
        let after_cr = std::mem::replace(&mut self.after_cr, byte == b'\r');
        match byte {
            b'\n' if after_cr => return None,
            b'\n' | b'\r' => {
                self.next = Place { line: place.line + 1, column: 1 };
                return Some((b'\n', place));
            }
            // A UTF-8 continuation byte.
            0x80..=0xBF => {}
            _ => self.next.column += 1,
        }
        Some((byte, place))
    }
}
