//! A table, as people save one: each row becomes a JSON object.
//!
//! Only the first records are held, until they show the layout; after that, one record at a time.

mod cells;
mod head;
mod numbers;
mod records;
mod rows;

use self::head::{Head, Layout};
use self::records::Records;
use self::rows::{MAX_GROWTH, Rows};
use super::{Sink, Split};
use crate::error::Cause;
use crate::{DecodeError, DecodeOptions};

#[derive(Default)]
pub(crate) struct Table {
    records: Records,
    head: Head,
    rows: Option<Rows>,
}

/// What is wrong with a table.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Fault {
    #[error(
        "the row has {found} {}, but the table has {wanted} {}; give each column a cell, if only an empty one, and put \
         quotes around a cell that holds the separator",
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
    #[error("this is not text; save the table as CSV")]
    Binary,
    #[error(
        "the table seems to have no header, as this row holds a number or a time; add one, or publish with --columns"
    )]
    NoHeader,
    #[error("this may be a title, or a row that does not fit the table on line {0}; mend it, or start it with `# `")]
    Title(u64),
    #[error(
        "this row has only words above numbers, so it may be units or a second header; remove it, or empty the cells \
         that are not readings"
    )]
    SecondHeader,
    #[error("this row looks like a header, with other names than --columns gives; remove it, or leave --columns out")]
    OtherHeader,
    #[error(
        "`{0}` may be a fraction or thousands; save the table with commas between cells, decimal points, and no mark \
         between thousands"
    )]
    Thousands(String),
    #[error(
        "`{text}` has another decimal mark than `{earlier}` on line {line}, which may then be thousands; write \
         numbers with no mark between thousands, and with one decimal mark throughout"
    )]
    MixedMarks { text: String, earlier: String, line: u64 },
    #[error(
        "as items, the rows are over {MAX_GROWTH} times as large as the table; shorten the names of the columns, or \
         split the table"
    )]
    Growth,
}

impl Fault {
    fn on_line(self, line: u64) -> DecodeError {
        Cause::from(self).on_line(line)
    }
}

impl Table {
    pub(crate) fn with_columns(columns: &[String]) -> Self {
        let mut table = Self::default();
        table.head.columns = Some(columns.iter().map(|name| name.trim().into()).collect());
        table
    }

    /// Whether some text is plainly a table, and not lines of a log: a header, and below it a row with a value.
    pub(crate) fn is_start_of_one(sample: &str) -> bool {
        let (mut table, mut bytes) = (Self::default(), sample.as_bytes());
        let limit = DecodeOptions::default().max_item_bytes;
        while let Ok(Some((record, line))) = table.records.next(&mut bytes, limit) {
            match table.head.take(record, line, limit) {
                Ok(None) => {}
                Ok(Some(layout)) => return table.head.is_plain(&layout),
                Err(_) => break,
            }
        }
        table.head.declared.is_some()
    }

    /// Emits the rows that were held.
    fn start(&mut self, layout: Option<Layout>, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        let Some(Layout { separator, names, header, first_row }) = layout else { return Ok(()) };
        self.records.separator = Some(separator);
        let rows = self.rows.insert(Rows::new(separator, &names, header, sink));
        let held = std::mem::take(&mut self.head).records;
        held[first_row..].iter().try_for_each(|record| rows.take(&record.text, record.line, sink))
    }
}

impl Split for Table {
    fn feed(&mut self, mut bytes: &[u8], sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        let limit = sink.options.max_item_bytes;
        while let Some((record, line)) = self.records.next(&mut bytes, limit)? {
            if let Some(rows) = &mut self.rows {
                rows.take(record, line, sink)?;
            } else {
                let layout = self.head.take(record, line, limit)?;
                self.records.separator = self.head.declared;
                self.start(layout, sink)?;
            }
        }
        Ok(())
    }

    fn finish(&mut self, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        self.records.check_closed()?;
        self.feed(b"\r", sink)?;
        self.start(self.head.settle()?, sink)?;
        self.rows.as_ref().map_or(Ok(()), Rows::finish)
    }

    fn line(&self) -> u64 {
        self.records.line()
    }
}
