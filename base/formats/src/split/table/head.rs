//! Finds the separator and the header from a table's first records.
//!
//! It decides record by record and as early as it can, so that chunks make no difference and a live table flows from
//! its first row.

use std::ops::RangeInclusive;

use super::cells::{COMMA, DELIMITERS, Separator, TAB, usual_separators, width};
use super::names::Names;
use super::numbers::Number;
use super::shape::{Shape, campbell_header_rows, has_word_above_value, is_comment, is_value, unhashed};
use super::units::{Evidence, cells_of, evidence, has_only_unit_numbers};
use super::{Heading, TableError};
use crate::DecodeError;
use crate::dates::is_date;

/// Room for the details that a logger writes above its table.
const MAX_RECORDS: usize = 100;
/// This many records of one width are a table, even if they hold no value.
const STEADY_RECORDS: usize = 8;
/// Up to this many rows of only words under the names may be part of the header.
const MAX_WORD_ROWS: usize = 4;

#[derive(Default)]
pub(super) struct Head {
    /// The names that the user gave.
    pub(super) columns: Option<Vec<String>>,
    /// The separator that the user or Excel's `sep=` line declared.
    pub(super) declared: Option<Separator>,
    /// How many lines the header takes, if the user or the file's first line has said so.
    pub(super) header_rows: Option<u8>,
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
    /// Indexes into [`Head::records`]: where the table starts, and its first reading.
    start: usize,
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
        if self.records.is_empty() {
            self.header_rows = self.header_rows.or(campbell_header_rows(text));
        }
        let shape_under = |separator| match Shape::of(text, separator) {
            shape if shape.values > 0 && has_only_unit_numbers(text, separator) => Shape { values: 0, ..shape },
            shape => shape,
        };
        let shapes: Vec<_> = self.separators().map(|separator| (separator, shape_under(separator))).collect();
        if shapes.iter().any(|(_, shape)| shape.all > 0 && shape.filled == 0) {
            return Ok(None);
        }
        self.bytes += text.len();
        self.records.push(Record { text: text.into(), line, shapes });
        match self.start_by_value() {
            Some((_, start)) if self.is_in_header(start, line) => Ok(None),
            Some(start) => self.layout(start).map(Some),
            None if self.bytes > max_bytes || self.records.len() >= MAX_RECORDS => self.settle(),
            None if self.has_seen_enough() => {
                Ok(self.settle()?.filter(|layout| !self.is_in_header(layout.start, line)))
            }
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
        let by_short_rows = || delimiters().find_map(|separator| self.header_above_short_rows(separator));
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
        let start = by_widest_row.or_else(by_short_rows).or_else(by_first_pair).or_else(by_spaces);
        self.layout(start.unwrap_or_else(by_first)).map(Some)
    }

    /// The header of a table whose first rows all lack their last cells.
    fn header_above_short_rows(&self, separator: Separator) -> Option<Start> {
        let shapes = Vec::from_iter(self.records.iter().map(|record| record.shape(separator)));
        let row = shapes.last().filter(|row| self.columns.is_none() && row.values > 0 && row.all > 1)?;
        let above = (0..=shapes.iter().rposition(|shape| shape.values == 0)?).rev();
        let is_header = |at: &usize| shapes[*at].values == 0 && !shapes[*at].is_sparse() && shapes[*at].width > row.all;
        let headers = above.filter(is_header).filter(|at| !self.records[*at].is_comment());
        Some((separator, headers.max_by_key(|at| shapes[*at].width)?))
    }

    /// Whether a line is among those that the header is said to take.
    fn is_in_header(&self, start: usize, line: u64) -> bool {
        let header = &self.records[start];
        let last_line_of_names = header.line + header.text.matches('\n').count() as u64;
        self.header_rows.is_some_and(|rows| line < last_line_of_names + u64::from(rows))
    }

    /// The first record under the names that is not a row of units, widths or codes.
    fn first_reading(&self, (separator, start): Start) -> usize {
        let below = &self.records[start + 1..];
        let data = below.iter().find(|record| !record.is_comment() && record.shape(separator).values > 0);
        let is_header_row = |record: &&Record| {
            if self.header_rows.is_some() {
                return self.is_in_header(start, record.line);
            }
            let is_above_values = |data: &Record| has_word_above_value(unhashed(&record.text), &data.text, separator);
            let is_comment = record.text.starts_with('#')
                && data.map_or(self.records[start].text.starts_with('#'), |data| data.starts_with_value(separator));
            is_comment
                || (record.shape(separator).values == 0
                    && match evidence(&record.text, separator) {
                        Evidence::Strong => data.is_none_or(is_above_values),
                        Evidence::Weak => data.is_some_and(is_above_values) && self.columns.is_none(),
                        Evidence::None => false,
                    })
        };
        start + 1 + below.iter().take_while(is_header_row).count()
    }

    /// For input that has paused: whether the records, though they are only words, are a header and rows.
    pub(super) fn is_short_table(&self) -> bool {
        let mut records = self.records.iter().filter(|record| !record.is_comment());
        // Two lines with a space in the first may well be a title and a header.
        let is_long_enough = match (records.next(), records.count()) {
            (Some(first), 1) => !first.text.contains(' '),
            (_, rows) => rows > 1 || (self.columns.is_some() && !self.records.is_empty()),
        };
        // A logger writes its names and units long before its first reading.
        let has_words =
            |separator| self.records.last().is_some_and(|last| evidence(&last.text, separator) == Evidence::None);
        let is_past_header =
            self.header_rows.is_none_or(|rows| self.records.iter().filter(|it| !it.is_comment()).count() > rows.into());
        is_long_enough
            && is_past_header
            && self.separators().any(|separator| self.is_steady(separator) && has_words(separator))
    }

    /// Whether a delimiter cuts every record to one width.
    fn is_steady(&self, separator: Separator) -> bool {
        let mut widths = self.records.iter().filter(|it| !it.is_comment()).map(|it| it.shape(separator).all);
        separator != Separator::Spaces && widths.next().is_some_and(|all| all > 1 && widths.all(|other| other == all))
    }

    /// The lines above the table, other than comments.
    pub(super) fn title(&self, layout: &Layout) -> Option<RangeInclusive<u64>> {
        let mut lines =
            self.records[..layout.start].iter().filter(|record| !record.is_comment()).map(|record| record.line);
        let first = lines.next()?;
        Some(first..=lines.next_back().unwrap_or(first))
    }

    /// Whether the layout is so plain that text of an unknown format may be taken for a table.
    pub(super) fn is_plain(&self, Layout { heading, start, first_row }: &Layout, below: &[Shape]) -> bool {
        let Heading { separator, names, .. } = heading;
        let row = self.records.get(*first_row).map(|row| row.shape(*separator)).unwrap_or_default();
        let is_row = |shape: &Shape| shape.starts_row(names.len(), *separator);
        let alike = below.iter().filter(|shape| is_row(shape)).count();
        // Many consistent rows make up for a long title, or for a word among values that are separated by spaces.
        let is_steady = alike >= STEADY_RECORDS && alike >= below.len() - below.len() / 10;
        let has_values =
            *separator != Separator::Spaces || row.values + row.nulls == row.all || (is_steady && row.is_data());
        let title = self.records.iter().take(*start).filter(|record| !record.is_comment());
        let is_table = is_row(&row) && has_values && 2 * alike + 1 >= below.len() && (is_steady || title.count() <= 1);
        self.declared.is_some() || self.header_rows.is_some() || is_table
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
                // The names and their units may both be written as comments.
                let is_units = |at: &usize| {
                    *at > 0 && evidence(&self.records[*at].text, separator) != Evidence::None && is_header(&(at - 1))
                };
                plain.or_else(|| (0..row).rev().find(|at| !is_units(at)).filter(is_header))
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
        end_with(2, |_, shape| shape.is_data())
            || end_with(STEADY_RECORDS, |separator, shape| separator != Separator::Spaces && !shape.is_padded())
    }

    /// The names are the first of the header's lines. If readings would fall within it, it began further up.
    fn start_above_readings(&self, (separator, start): Start) -> usize {
        let is_reading = |at: &usize| {
            let record = &self.records[*at];
            let mut cells = Vec::new();
            self.is_in_header(start, record.line)
                && record.shape(separator).values > 1
                && separator.cut(&record.text, &mut cells).is_ok()
                && cells.iter().any(|cell| is_date(cell.text(&record.text)))
        };
        let first_reading = (start + 1..self.records.len()).find(is_reading);
        first_reading.zip(self.header_rows).and_then(|(at, rows)| at.checked_sub(rows.into())).unwrap_or(start)
    }

    /// Joins names that are written over two lines, which shows in a first name that only the second line has.
    fn complete_names(&self, (separator, start): Start, names: &mut Vec<String>) {
        let Some(below) = self.records.get(start + 1).filter(|it| self.is_in_header(start, it.line)) else { return };
        let ends = cells_of(&below.text, separator);
        let is_begun_below =
            names.first().is_some_and(String::is_empty) && ends.first().is_some_and(|it| !it.is_empty());
        if is_begun_below && below.shape(separator).values == 0 && evidence(&below.text, separator) != Evidence::Strong
        {
            names.resize(names.len().max(ends.len()), String::new());
            for (name, end) in names.iter_mut().zip(ends) {
                *name = format!("{name} {end}").trim().to_owned();
            }
        }
    }

    fn layout(&self, (separator, start): Start) -> Result<Layout, DecodeError> {
        let start = self.start_above_readings((separator, start));
        let first = &self.records[start];
        let cut_by = if self.columns.is_some() { separator } else { first.header_separator(separator) };
        let text = unhashed(&first.text);
        let mut cells = Vec::new();
        cut_by.cut(text, &mut cells).map_err(|error| error.on_line(first.line))?;
        let mut found: Vec<_> = cells[..width(&cells)].iter().map(|cell| cell.name(text)).collect();
        self.complete_names((separator, start), &mut found);
        let is_header = self.columns.as_ref().is_none_or(|columns| {
            columns.len() == found.len() && columns.iter().zip(&found).all(|(a, b)| unhashed(a).eq_ignore_ascii_case(b))
        });
        let shape = first.shape(cut_by);
        if self.columns.is_none()
            && self.header_rows.is_none_or(|rows| rows == 1)
            && (shape.values > 0 || shape.nulls == shape.filled)
        {
            return Err(TableError::NoHeader.on_line(first.line));
        }
        let names = self.columns.clone().unwrap_or(found);
        let first_row = if is_header { self.first_reading((separator, start)) } else { start };
        self.check_title(separator, start, &names)?;
        self.check_first_row((separator, start), first_row, is_header)?;
        let has_values = self.records.get(first_row).is_none_or(|row| row.shape(separator).values > 0);
        let opening = (first_row > 0).then(|| separator.first_name(&self.records[0].text)).flatten();
        let under_names = self.records[start..first_row].iter().skip(1).map(|record| record.text.clone()).collect();
        let heading = Heading { separator, names, has_header: is_header, opening, has_values, under_names };
        Ok(Layout { heading, start, first_row })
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

    /// Refuses first rows of words above values, which may be units, names or failed readings. If the user confirmed the
    /// header with `--columns` or `--header-rows`, they are readings.
    fn check_first_row(&self, (separator, start): Start, row: usize, has_header: bool) -> Result<(), DecodeError> {
        let rows = &self.records[row..];
        let is_words = |record: &&Record| record.shape(separator).values + record.shape(separator).nulls == 0;
        // In a single column, several words are more likely to be states than more of the header.
        let most = if self.records[start].shape(separator).all > 1 { MAX_WORD_ROWS } else { 1 };
        let count = rows.iter().take(most).take_while(is_words).count();
        let Some(next) = rows.get(count).filter(|_| count > 0) else { return Ok(()) };
        let first = &rows[0];
        let last = &rows[count - 1];
        let is_doubtful = first.shape(separator).all == next.shape(separator).all
            && has_word_above_value(&first.text, &next.text, separator);
        if !is_doubtful || (has_header && (self.columns.is_some() || self.header_rows.is_some())) {
            return Ok(());
        }
        let lines = last.line - self.records[start].line + 1;
        Err(if has_header { TableError::SecondHeader(lines) } else { TableError::OtherHeader }.on_line(first.line))
    }
}

impl Record {
    fn shape(&self, separator: Separator) -> Shape {
        self.shapes.iter().find(|(by, _)| *by == separator).map(|(_, shape)| *shape).unwrap_or_default()
    }

    fn is_comment(&self) -> bool {
        is_comment(&self.text)
    }

    fn starts_with_value(&self, separator: Separator) -> bool {
        separator.first_name(&self.text).is_some_and(|first| is_value(&first))
    }

    /// A header is often typed with spaces above rows that a program wrote with tabs.
    fn header_separator(&self, of_rows: Separator) -> Separator {
        let is_typed = of_rows == TAB && self.shape(of_rows).all == 1;
        if is_typed && self.shape(Separator::Spaces).all > 1 { Separator::Spaces } else { of_rows }
    }
}
