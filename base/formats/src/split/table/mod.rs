//! A table, as people save one: each row becomes a JSON object.
//!
//! Only the first records are held, until they show the layout; after that, one record at a time.

mod cells;
mod guess;
mod head;
mod names;
mod numbers;
mod records;
mod rows;
mod shape;
mod time;
mod units;

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

pub use self::cells::Separator;
use self::head::{Head, Layout};
use self::names::Names;
pub(crate) use self::numbers::Marks;
use self::records::Records;
use self::rows::Rows;
use self::shape::{Shape, is_comment};
pub use self::units::Units;
use super::{Sink, Split};
use crate::error::Cause;
use crate::{DecodeError, Spelling};

#[derive(Default)]
pub(crate) struct Table {
    records: Records,
    head: Head,
    /// This table's heading or, until that is known, the previous file's.
    heading: Option<Heading>,
    rows: Option<Rows>,
    /// The lines that were skipped as a title.
    title: Option<RangeInclusive<u64>>,
    /// The line of a last row that has no line end.
    unterminated: Option<u64>,
}

/// How to read a table's rows.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Heading {
    separator: Separator,
    names: Vec<String>,
    has_header: bool,
    /// The first cell of the file, if that cell is in a title or the header.
    opening: Option<String>,
    /// Whether the first row holds a number or a time.
    has_values: bool,
    /// The rows of units, widths or codes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    under_names: Vec<String>,
}

/// What is wrong with a table.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum TableError {
    #[error(
        "the row has {found} {}, but the table has {wanted} {}; give each column a cell, if only an empty one, and put \
         quotes around a cell that holds the separator. If that was mistaken, name it, as in --separator semicolon",
        if *found == 1 { "cell" } else { "cells" },
        if *wanted == 1 { "column" } else { "columns" }
    )]
    Width { found: usize, wanted: usize },
    #[error("a quote in this row is not closed; close it, and write a quote inside a cell as `\"\"`")]
    Unclosed,
    #[error(
        "a cell goes on after its closing quote; add the quote that is missing, and write one inside a cell as `\"\"`"
    )]
    AfterQuote,

    #[error(
        "the table seems to have no header, as this row holds a number or a time; add one, or name the columns, \
         as in --columns time,temp"
    )]
    NoHeader,
    #[error("this may be a title, or a row that does not fit the table on line {0}; fix it, or start it with `# `")]
    Title(u64),
    #[error(
        "this row has only words above numbers; give --header-rows {0} if it is part of the header, or --header-rows 1 if it \
         is a reading, or remove the lines above it if it has the names"
    )]
    SecondHeader(u64),
    #[error("this row looks like a header, with other names than --columns gives; remove it, or leave --columns out")]
    OtherHeader,
    #[error("this row is a new header, with other columns than the first; publish each table on its own")]
    NewHeader,
    #[error("the text is neither UTF-8 nor a western language in Windows-1252; name its encoding with --charset")]
    CodePage,
    #[error("this row starts with `{0}`, so it sums up the others and is not a reading; remove it")]
    Summary(String),
    #[error("the item has no time field `{field}`; {fix}")]
    NoTime { field: String, fix: String },
    #[error("`{0}` may be a fraction or thousands; give the decimal mark with --decimal point or --decimal comma")]
    Thousands(String),
    #[error(
        "`{text}` has another decimal mark than `{earlier}` on line {line}, which may then be thousands; give the \
         mark with --decimal point or --decimal comma"
    )]
    MixedMarks { text: String, earlier: String, line: u64 },
}

impl TableError {
    fn on_line(self, line: u64) -> DecodeError {
        Cause::from(self).on_line(line)
    }
}

impl Heading {
    pub(crate) fn units(&self) -> Units {
        units::units_in(&self.under_names, &self.names, self.separator)
    }

    /// Whether the first record of the next file is a row, so that the file has no header of its own.
    fn goes_on_with(&self, record: &str) -> bool {
        let shape = Shape::of(record, self.separator);
        let fits = shape.fits(self.names.len())
            || shape.starts_row(self.names.len(), self.separator)
            || (self.names.len() == 1 && shape.filled > 0);
        let first = self.separator.first_name(record);
        let is_opening = first == self.opening || first.is_some_and(|first| Names::new(&self.names).has(&first));
        fits && !is_opening && !is_comment(record) && (shape.values > 0 || !self.has_values)
    }
}

impl Table {
    pub(crate) fn new(columns: Option<&[String]>, spelling: Spelling) -> Self {
        let mut table = Self::default();
        table.head.columns = columns.map(|names| names.iter().map(|name| name.trim().into()).collect());
        table.head.declared = spelling.separator;
        table.head.header_rows = spelling.header_rows.map(Into::into);
        table.records.separator = spelling.separator;
        table
    }

    /// Emits the rows that were held.
    fn start(&mut self, layout: Option<Layout>, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        let Some(layout) = layout else { return Ok(()) };
        self.title = self.head.title(&layout);
        let Layout { heading, first_row, .. } = layout;
        self.records.expect(&heading, sink);
        let rows = self.rows.insert(Rows::new(self.heading.insert(heading), sink));
        rows.unterminated = self.unterminated;
        let held = std::mem::take(&mut self.head).records;
        held[first_row..].iter().try_for_each(|record| take_row(rows, &record.text, record.line, sink))
    }
}

fn take_row(rows: &mut Rows, record: &str, line: u64, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
    let Err(error) = rows.take(record, line, sink) else { return Ok(()) };
    let record = record.replace("\r\n", "\n").replace('\r', "\n");
    match record.split_once('\n').filter(|_| error.is_about_quotes()) {
        // The lines that a stray quote swallowed are rows of their own.
        Some((_, swallowed)) => {
            sink.skip(error, line)?;
            (line + 1..).zip(swallowed.split('\n')).try_for_each(|(line, row)| take_row(rows, row, line, sink))
        }
        None => sink.skip(error, line + record.matches('\n').count() as u64),
    }
}

impl Split for Table {
    fn feed(&mut self, mut bytes: &[u8], sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        let limit = sink.options.max_item_bytes;
        loop {
            match (self.records.next(&mut bytes, limit), &mut self.rows) {
                (Ok(None), _) => return Ok(()),
                (Err(error), None) => return Err(error),
                (Err(error), Some(_)) => sink.skip(error, self.records.last_line())?,
                (Ok(Some((record, line))), Some(rows)) => take_row(rows, record, line, sink)?,
                (Ok(Some((record, line))), None) => {
                    let is_first = self.head.records.is_empty();
                    if let Some(heading) = self.heading.as_ref().filter(|last| is_first && last.goes_on_with(record)) {
                        take_row(self.rows.insert(Rows::new(heading, sink)), record, line, sink)?;
                        self.records.expect(heading, sink);
                        continue;
                    }
                    let layout = self.head.take(record, line, limit)?;
                    self.records.separator = self.head.declared;
                    self.start(layout, sink)?;
                }
            }
        }
    }

    fn finish(&mut self, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        self.records.check_closed()?;
        self.unterminated = self.records.unfinished();
        if let Some(rows) = &mut self.rows {
            rows.unterminated = self.unterminated;
        }
        self.feed(b"\r", sink)?;
        self.start(self.head.settle()?, sink)
    }

    fn pause(&mut self, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        if self.head.is_short_table() { self.start(self.head.settle()?, sink) } else { Ok(()) }
    }

    fn remarks(&self) -> Vec<String> {
        let title = self.title.as_ref().map(|lines| match (lines.start(), lines.end()) {
            (first, last) if first == last => format!("line {first} was skipped as a title"),
            (first, last) => format!("lines {first} to {last} were skipped as a title"),
        });
        let converted = self.records.first_converted;
        let encoding = converted.map(|line| format!("line {line} is not UTF-8, so the table was read as Windows-1252"));
        let under_names = self.heading.as_ref().map_or(0, |heading| heading.under_names.len());
        let rows = if under_names == 1 {
            "the row under the names was".into()
        } else {
            format!("the {under_names} rows under the names were")
        };
        let header = (under_names > 0).then(|| format!("{rows} read as part of the header"));
        title.into_iter().chain(header).chain(encoding).collect()
    }

    fn line(&self) -> u64 {
        self.records.line()
    }

    fn drop_unfinished(&mut self) -> Option<u64> {
        self.records.drop_unfinished()
    }

    fn heading(&self) -> Option<&Heading> {
        self.heading.as_ref()
    }

    fn inherit(&mut self, heading: Option<Heading>) {
        self.heading = heading;
    }
}
