//! Finds the separator and the header from a table's first records.
//!
//! It decides record by record and as early as it can, so that chunks make no difference and a live table flows from
//! its first row.

use std::ops::RangeInclusive;

use super::cells::{COMMA, DELIMITERS, Separator, TAB, usual_separators, width};
use super::names::Names;
use super::numbers::Number;
use super::shape::{Shape, has_word_above_value, is_comment, uncommented};
use super::{Heading, TableError};
use crate::DecodeError;

/// Room for the details that a logger writes above its table.
const MAX_RECORDS: usize = 100;
/// This many records of one width are a table, even if they hold no value.
const STEADY_RECORDS: usize = 8;

#[derive(Default)]
pub(super) struct Head {
    /// The names that the user gave.
    pub(super) columns: Option<Vec<String>>,
    /// The separator that the user or Excel's `sep=` line declared.
    pub(super) declared: Option<Separator>,
    pub(super) records: Vec<Record>,
    bytes: usize,
}

pub(super) struct Record {
    pub(super) text: String,
    pub(super) line: u64,
    /// The record's shape under each separator that may be the table's.
    shapes: Vec<(Separator, Shape)>,
}

/// How to read the table.
pub(super) struct Layout {
    pub(super) heading: Heading,
    /// An index into [`Head::records`].
    pub(super) first_row: usize,
}

/// A separator, and the record with which the table starts.
type Start = (Separator, usize);

impl Head {
    /// Adds a record, and returns the layout once it is known.
    pub(super) fn take(&mut self, text: &str, line: u64, max_bytes: usize) -> Result<Option<Layout>, DecodeError> {
        if let (1, [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', byte @ ..=b'~', rest @ ..]) =
            (line, text.trim_matches('"').as_bytes())
            && rest.iter().all(|more| more == byte)
            && *byte != b'"'
        {
            self.declared.get_or_insert(Separator::Byte(*byte));
            return Ok(None);
        }
        // A header that was copied from a web page.
        let has_only_hard_spaces = self.records.is_empty()
            && !text.contains([' ', '\t', ',', ';', '|'])
            && !text.split('\u{a0}').any(|word| word.starts_with(|c: char| c.is_ascii_digit()));
        let text = &if has_only_hard_spaces { text.replace('\u{a0}', " ") } else { text.into() };
        let shapes: Vec<_> = self.separators().map(|separator| (separator, Shape::of(text, separator))).collect();
        if shapes.iter().any(|(_, shape)| shape.all > 0 && shape.filled == 0) {
            return Ok(None);
        }
        self.bytes += text.len();
        self.records.push(Record { text: text.into(), line, shapes });
        match self.start_by_value() {
            Some(start) => self.layout(start).map(Some),
            None if self.bytes > max_bytes || self.has_seen_enough() => self.settle(),
            None => Ok(None),
        }
    }

    /// Chooses the best layout for the records so far, without waiting for more.
    pub(super) fn settle(&self) -> Result<Option<Layout>, DecodeError> {
        let Some(last) = self.records.len().checked_sub(1) else { return Ok(None) };
        let first = self.records.iter().position(|record| !record.is_comment()).unwrap_or(0);
        let delimiters = || self.separators().filter(|separator| *separator != Separator::Spaces);
        let by_widest_row = delimiters().find_map(|separator| {
            let rows = (first..=last).map(|row| (row, self.records[row].shape(separator)));
            let (widest, _) = rows.filter(|(_, shape)| shape.values > 0).max_by_key(|(_, shape)| shape.width)?;
            self.start_of(widest, separator)
        });
        let by_first_pair =
            || (first..=last).find_map(|row| delimiters().find_map(|separator| self.start_of(row, separator)));
        let by_spaces = || {
            let start = self.start_of(last, Separator::Spaces)?;
            let shapes = || self.records[start.1..].iter().map(|record| record.shape(Separator::Spaces));
            (self.columns.is_some() || shapes().any(|shape| shape.values > 0)).then_some(start)
        };
        let by_first = || {
            let record = &self.records[first];
            let is_wide = |separator: &Separator| record.shape(*separator).all > 1;
            let spaces = || Some(Separator::Spaces).filter(|spaces| is_wide(spaces) && record.shape(*spaces).is_data());
            (delimiters().find(is_wide).or_else(spaces).or(self.declared).unwrap_or(COMMA), first)
        };
        self.layout(by_widest_row.or_else(by_first_pair).or_else(by_spaces).unwrap_or_else(by_first)).map(Some)
    }

    /// For input that has paused: whether the records, though they are only words, are a header and rows.
    pub(super) fn is_short_table(&self) -> bool {
        let mut records = self.records.iter().filter(|record| !record.is_comment());
        // Two lines with a space in the first may well be a title and a header.
        let is_long_enough = match (records.next(), records.count()) {
            (Some(first), 1) => !first.text.contains(' '),
            (_, rows) => rows > 1 || (self.columns.is_some() && !self.records.is_empty()),
        };
        is_long_enough && self.separators().any(|separator| self.is_steady(separator))
    }

    /// Whether a delimiter cuts every record to one width.
    fn is_steady(&self, separator: Separator) -> bool {
        let mut widths = self.records.iter().filter(|it| !it.is_comment()).map(|it| it.shape(separator).all);
        separator != Separator::Spaces && widths.next().is_some_and(|all| all > 1 && widths.all(|other| other == all))
    }

    /// The lines above the table, other than comments.
    pub(super) fn title(&self, layout: &Layout) -> Option<RangeInclusive<u64>> {
        let start = layout.first_row - usize::from(layout.heading.has_header);
        let mut lines = self.records[..start].iter().filter(|record| !record.is_comment()).map(|record| record.line);
        let first = lines.next()?;
        Some(first..=lines.next_back().unwrap_or(first))
    }

    /// Whether the layout is so plain that text of an unknown format may be taken for a table.
    pub(super) fn is_plain(&self, Layout { heading, first_row }: &Layout, below: &[Shape]) -> bool {
        let Heading { separator, names, .. } = heading;
        let row = self.records.get(*first_row).map(|row| row.shape(*separator)).unwrap_or_default();
        let is_row = |shape: &Shape| shape.fits(names.len()) && shape.values > 0;
        let alike = below.iter().filter(|shape| is_row(shape)).count();
        // Many consistent rows make up for a long title, or for a word among values that are separated by spaces.
        let is_steady = alike >= STEADY_RECORDS && alike >= below.len() - below.len() / 10;
        let has_values = *separator != Separator::Spaces || row.values == row.all || (is_steady && row.is_data());
        let title = self.records.iter().take(first_row - 1).filter(|record| !record.is_comment());
        let is_table = is_row(&row) && has_values && 2 * alike + 1 >= below.len() && (is_steady || title.count() <= 1);
        self.declared.is_some() || is_table
    }

    /// The start of the table, if the last record is plainly a row of it.
    fn start_by_value(&self) -> Option<Start> {
        let (last, above) = self.records.split_last().filter(|(last, _)| !last.is_comment())?;
        let of_many = self.separators().find_map(|separator| {
            let shape = last.shape(separator);
            // Spaces need more evidence, since any two sentences may have as many words. A padded record is ruled out
            // as the header, since a spreadsheet pads a title to the width of its table.
            let is_plain = if separator == Separator::Spaces { shape.is_data() } else { shape.values > 0 };
            let is_padded = |(_, start): &Start| self.records[*start].shape(separator).is_padded();
            self.start_of(above.len(), separator)
                .filter(|start| is_plain && (self.columns.is_some() || !is_padded(start)))
        });
        let of_one = || {
            let is_lone = |record: &Record| DELIMITERS.iter().all(|separator| record.shape(*separator).all < 2);
            let first = self.records.iter().position(|record| !record.is_comment());
            let start = match (&self.columns, above) {
                (Some(columns), _) => first.filter(|_| columns.len() == 1),
                _ if !above.iter().all(is_lone) => None,
                // With one column, only an empty line tells a title from a header.
                (None, [.., title, header]) if header.line > title.line + 1 => Some(above.len() - 1),
                (None, _) => first.filter(|first| *first < above.len()).or(above.len().checked_sub(1)),
            };
            Number::parse(last.text.trim_ascii()).and(Some((self.declared.unwrap_or(COMMA), start?)))
        };
        of_many.or_else(of_one)
    }

    fn separators(&self) -> impl Iterator<Item = Separator> + use<> {
        let declared = self.declared;
        declared.into_iter().chain(usual_separators().filter(move |_| declared.is_none()))
    }

    /// Where a table of several columns starts, if this record is a row of it.
    fn start_of(&self, row: usize, separator: Separator) -> Option<Start> {
        let shape = self.records[row].shape(separator);
        let start = match &self.columns {
            Some(columns) if shape.fits(columns.len()) => {
                let is_row = |record: &Record| !record.is_comment() && record.shape(separator).fits(columns.len());
                self.records.iter().position(is_row)
            }
            Some(_) => None,
            None => {
                let is_header = |at: &usize| {
                    let header = self.records[*at].shape(self.records[*at].header_separator(separator));
                    header.values == 0 && !header.is_sparse() && shape.fits(header.width)
                };
                let plain = (0..row).filter(|at| !self.records[*at].is_comment()).find(is_header);
                plain.or(row.checked_sub(1).filter(is_header))
            }
        }?;
        // A separator that needs no title is the likelier one.
        let has_title = self.records[..start].iter().any(|record| !record.is_comment());
        let has_better_separator =
            || !self.is_steady(separator) && self.separators().any(|other| self.is_steady(other));
        (!has_title || !has_better_separator()).then_some((separator, start))
    }

    fn has_seen_enough(&self) -> bool {
        let end_with = |count: usize, is_row: fn(Separator, Shape) -> bool| {
            let Some(last) = self.records.len().checked_sub(count).map(|from| &self.records[from..]) else {
                return false;
            };
            self.separators().any(|separator| {
                let all = last[0].shape(separator).all;
                let is_alike = |shape: Shape| all > 1 && shape.all == all && is_row(separator, shape);
                last.iter().all(|record| !record.is_comment() && is_alike(record.shape(separator)))
            })
        };
        self.records.len() >= MAX_RECORDS
            || end_with(2, |_, shape| shape.is_data())
            || end_with(STEADY_RECORDS, |separator, shape| separator != Separator::Spaces && !shape.is_padded())
    }

    fn layout(&self, (separator, start): Start) -> Result<Layout, DecodeError> {
        let first = &self.records[start];
        let cut_by = if self.columns.is_some() { separator } else { first.header_separator(separator) };
        let text = uncommented(&first.text);
        let mut cells = Vec::new();
        cut_by.cut(text, &mut cells).map_err(|error| error.on_line(first.line))?;
        let found: Vec<_> = cells[..width(&cells)].iter().map(|cell| cell.name(text)).collect();
        let is_header = self.columns.as_ref().is_none_or(|columns| {
            columns.len() == found.len() && columns.iter().zip(&found).all(|(a, b)| a.eq_ignore_ascii_case(b))
        });
        let shape = first.shape(cut_by);
        if self.columns.is_none() && (shape.values > 0 || shape.nulls == shape.filled) {
            return Err(TableError::NoHeader.on_line(first.line));
        }
        let names = self.columns.clone().unwrap_or(found);
        let first_row = start + usize::from(is_header);
        self.check_title(separator, start, &names)?;
        self.check_first_row(separator, first_row, is_header)?;
        let has_values = self.records.get(first_row).is_none_or(|row| row.shape(separator).values > 0);
        let opening = (first_row > 0).then(|| separator.first_name(&self.records[0].text)).flatten();
        let heading = Heading { separator, names, has_header: is_header, opening, has_values };
        Ok(Layout { heading, first_row })
    }

    /// Records above the table are dropped, so refuse any that looks like a part of the table.
    fn check_title(&self, separator: Separator, start: usize, names: &[String]) -> Result<(), DecodeError> {
        let least_cells = if self.columns.is_some() { 2 } else { names.len().max(2) };
        let is_row = |shape: Shape| match separator {
            Separator::Spaces => shape.is_data() || (shape.values > 0 && shape.all == names.len()),
            Separator::Byte(_) => shape.is_data() || shape.filled >= least_cells,
        };
        let known = Names::new(names);
        let is_header = |text: &str| {
            let mut cells = Vec::new();
            separator != Separator::Spaces
                && separator.cut(text, &mut cells).is_ok()
                && known.count_in(&cells, text) > 1
        };
        let is_part = |record: &&Record| is_row(record.shape(separator)) || is_header(&record.text);
        match self.records[..start].iter().filter(|record| !record.is_comment()).find(is_part) {
            Some(record) => Err(TableError::Title(self.records[start].line).on_line(record.line)),
            None => Ok(()),
        }
    }

    /// Refuses a first row of words above values, which may be units, names or a failed reading. If the user confirmed
    /// the header with `--columns`, the row is a reading.
    fn check_first_row(&self, separator: Separator, row: usize, has_header: bool) -> Result<(), DecodeError> {
        let [first, next, ..] = &self.records[row..] else { return Ok(()) };
        let words = first.shape(separator);
        let below = next.shape(separator);
        let is_doubtful = words.values + words.nulls == 0
            && words.all == below.all
            && has_word_above_value(&first.text, &next.text, separator);
        if !is_doubtful || (has_header && self.columns.is_some()) {
            return Ok(());
        }
        Err(if has_header { TableError::SecondHeader } else { TableError::OtherHeader }.on_line(first.line))
    }
}

impl Record {
    fn shape(&self, separator: Separator) -> Shape {
        self.shapes.iter().find(|(by, _)| *by == separator).map(|(_, shape)| *shape).unwrap_or_default()
    }

    fn is_comment(&self) -> bool {
        is_comment(&self.text)
    }

    /// A header is often typed with spaces above rows that a program wrote with tabs.
    fn header_separator(&self, of_rows: Separator) -> Separator {
        let is_typed = of_rows == TAB && self.shape(of_rows).all == 1;
        if is_typed && self.shape(Separator::Spaces).all > 1 { Separator::Spaces } else { of_rows }
    }
}
