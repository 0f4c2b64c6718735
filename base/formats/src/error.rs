//! Why input was refused, and where.

use std::fmt;

use hourglass_model::{Position, format_size};

use crate::dates;
use crate::influx::InfluxError;
use crate::split::{MAX_GROWTH, SenmlError, TableError};
use crate::xml::XmlError;

/// Input that is not what its format says, or is over a limit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DecodeError {
    line: u64,
    column: Option<u64>,
    /// Boxed to keep results small on the hot path.
    cause: Box<Cause>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Cause {
    #[error("the item is larger than the item size limit of {} ({} bytes); split it, or raise the limit", format_size(*.0 as u64), .0)]
    TooLarge(usize),
    #[error("the item is nested deeper than the nesting limit of {0}; flatten it, or raise the limit")]
    TooDeep(usize),
    #[error("the text is not valid {0}; save it as UTF-8")]
    Encoding(&'static str),
    #[error(
        "a zero byte cuts into this line; if a power cut left it, remove the line, and if the text is UTF-16 without a byte order \
         mark, save it as UTF-8"
    )]
    Nul,
    #[error("invalid JSON: {0}")]
    Json(String),
    #[error("invalid XML: {0}")]
    Xml(String),
    #[error(transparent)]
    Table(#[from] TableError),
    #[error("invalid line protocol: {0}")]
    Influx(#[from] InfluxError),
    #[error("invalid SenML: {0}")]
    Senml(#[from] SenmlError),
    #[error(
        "the items come to over {MAX_GROWTH} times the input, as each repeats its names; shorten those, or split it"
    )]
    Growth,
    #[error("the line has no end, so it may have been cut short")]
    Unfinished,
    #[error("the item has no time field `{0}`; add it, or name another field")]
    NoTime(String),
    #[error("the time field `{}` is {}: {}", .0, if .1.is_ambiguity() { "ambiguous" } else { "unreadable" }, .1)]
    BadTime(String, dates::DateError),
    #[error(
        "the time field `{0}` cannot be read, since plain text and bytes have no fields; send JSON, CSV or XML, or name no time field"
    )]
    NoFields(String),
}

/// An error inside one item, before the item's position in the input is known.
#[derive(Debug)]
pub(crate) struct ItemError {
    /// In bytes from the start of the item. `None` if it is the item as a whole that is wrong.
    pub(crate) offset: Option<usize>,
    pub(crate) cause: Box<Cause>,
}

/// A line and a column of the input, from 1. Columns count characters.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Place {
    pub(crate) line: u64,
    pub(crate) column: u64,
}

impl DecodeError {
    /// The line of the input, from 1.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// Whether an item was over the size limit, rather than malformed.
    pub fn is_too_large(&self) -> bool {
        matches!(*self.cause, Cause::TooLarge(_))
    }

    /// Whether the input may be valid, but can be read in more than one way. A [`Survey`](crate::Survey) may find out
    /// which.
    pub fn is_ambiguity(&self) -> bool {
        match &*self.cause {
            Cause::BadTime(_, error) => error.is_ambiguity(),
            cause => matches!(
                cause,
                Cause::Table(TableError::Thousands(_) | TableError::MixedMarks { .. })
                    | Cause::Influx(InfluxError::Precision(..))
            ),
        }
    }

    /// The flag, without its dashes, that the message tells the user to give.
    pub fn suggested_flag(&self) -> Option<&'static str> {
        match &*self.cause {
            Cause::BadTime(_, dates::DateError::Zone(_) | dates::DateError::Skipped(..)) => Some("utc-offset"),
            Cause::BadTime(_, dates::DateError::Beside { .. }) => Some("time-field"),
            Cause::BadTime(_, dates::DateError::Repeated(..)) => None,
            Cause::Influx(InfluxError::Precision(..)) => Some("precision"),
            Cause::BadTime(_, error) if error.is_ambiguity() => Some("dates"),
            Cause::Table(TableError::Width { .. }) => Some("separator"),
            Cause::Table(TableError::NoHeader) => Some("columns"),
            Cause::Table(TableError::SecondHeader(_)) => Some("header-rows"),
            Cause::Table(TableError::Thousands(_) | TableError::MixedMarks { .. }) => Some("decimal"),
            _ => None,
        }
    }

    pub(crate) fn is_about_quotes(&self) -> bool {
        matches!(*self.cause, Cause::Table(TableError::Unclosed | TableError::AfterQuote))
    }

    /// Whether skipping the line would put the values below it under the wrong names.
    pub(crate) fn changes_later_rows(&self) -> bool {
        matches!(*self.cause, Cause::Table(TableError::NewHeader))
    }
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.column {
            Some(column) => write!(f, "line {}, column {column}: {}", self.line, self.cause),
            None => write!(f, "line {}: {}", self.line, self.cause),
        }
    }
}

impl std::error::Error for DecodeError {}

impl Cause {
    pub(crate) fn on_line(self, line: u64) -> DecodeError {
        DecodeError { line, column: None, cause: Box::new(self) }
    }

    pub(crate) fn at(self, place: Place) -> DecodeError {
        DecodeError { line: place.line, column: Some(place.column), cause: Box::new(self) }
    }

    pub(crate) fn at_offset(self, offset: usize) -> ItemError {
        ItemError { offset: Some(offset), cause: Box::new(self) }
    }
}

impl From<Cause> for ItemError {
    fn from(cause: Cause) -> Self {
        Self { offset: None, cause: Box::new(cause) }
    }
}

impl From<XmlError> for ItemError {
    fn from(error: XmlError) -> Self {
        Cause::Xml(error.to_string()).at_offset(error.offset)
    }
}

impl ItemError {
    /// Converts the offset into a line and column, given the item and where it starts in the input.
    pub(crate) fn within(self, item: &[u8], start: Place) -> DecodeError {
        let Some(offset) = self.offset else { return self.cause.on_line(start.line) };
        let inner = Position::of(&String::from_utf8_lossy(item), offset);
        let first_column = if inner.line == 1 { start.column } else { 1 };
        self.cause.at(Place {
            line: start.line + u64::from(inner.line) - 1,
            column: first_column + u64::from(inner.column) - 1,
        })
    }
}

impl Place {
    pub(crate) const START: Self = Self { line: 1, column: 1 };
}
