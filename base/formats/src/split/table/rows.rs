//! Turns the records below the header into JSON objects, in buffers that are used again.

use std::io::Write;
use std::ops::Range;

use hourglass_model::PayloadKind;

use super::cells::{Cell, SEMICOLON, Separator, width};
use super::names::{Names, distinct};
use super::numbers::{Marks, Number, is_null, respelled};
use super::shape::{campbell_header_rows, is_comment, is_value, uncommented, unhashed};
use super::time::TimeColumns;
use super::{Heading, TableError};
use crate::dates::is_date;
use crate::split::{GrowthBudget, Sink};
use crate::{DecodeError, Reading, check};

/// What a spreadsheet's last row says where the others have a number or a time.
const SUMMARIES: [&str; 7] = ["total", "totals", "grand total", "subtotal", "sum", "average", "mean"];

pub(super) struct Rows {
    separator: Separator,
    columns: Vec<Column>,
    /// For recognising the header again, which concatenated files repeat.
    names: Names,
    /// Whether the first row starts with a number or a time.
    is_keyed: Option<bool>,
    under_names: Vec<String>,
    time: Option<TimeColumns>,
    /// The fewest cells that a row has had.
    fewest_cells: usize,
    /// Whether the file itself has shown this many columns. Names that the user gave may be too many.
    has_shown_width: bool,
    /// The line of a last row that has no line end, and so may have been cut short.
    pub(super) unterminated: Option<u64>,
    cells: Vec<Cell>,
    json: Vec<u8>,
    /// Where each column's value is in `json`.
    places: Vec<Range<usize>>,
    growth_budget: GrowthBudget,
}

struct Column {
    /// `"name":`
    key: Vec<u8>,
    is_named: bool,
    has_numbers: bool,
}

impl Rows {
    pub(super) fn new(heading: &Heading, sink: &mut Sink<'_>) -> Self {
        let Heading { separator, names, under_names, has_header, .. } = heading;
        let column = |(name, given): (String, &String)| {
            let mut key = Vec::new();
            write_string(&name, false, &mut key);
            key.push(b':');
            Column { key, is_named: !given.is_empty(), has_numbers: false }
        };
        let has_offset = sink.options.spelling.utc_offset.is_some();
        let time = sink.options.time_field.as_ref().map(|field| TimeColumns::new(field, distinct(names), has_offset));
        let units = heading.units();
        for unit in time.iter().flat_map(TimeColumns::names).filter_map(|name| units.get(name)) {
            sink.conventions.times.take_zone_from_unit(unit);
        }
        Self {
            separator: *separator,
            columns: distinct(names).into_iter().zip(names).map(column).collect(),
            names: Names::new(names),
            is_keyed: None,
            under_names: under_names.clone(),
            time,
            fewest_cells: names.len(),
            has_shown_width: *has_header,
            unterminated: None,
            cells: Vec::new(),
            json: Vec::new(),
            places: Vec::new(),
            growth_budget: GrowthBudget::default(),
        }
    }

    pub(super) fn take(&mut self, record: &str, line: u64, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        // A logger that restarts writes its whole header again.
        if self.under_names.iter().any(|row| row == record) || campbell_header_rows(record).is_some() {
            return Ok(());
        }
        // Skip comments only if rows start with a number or a time. In a first column of words, `# 12` may be data.
        if record.starts_with('#') && is_comment(record) && self.is_keyed == Some(true) {
            self.cut(uncommented(record), line).or_else(|error| match error {
                TableError::NewHeader => Err(error.on_line(line)),
                _ => Ok(false),
            })?;
            return Ok(());
        }
        if !self.cut(record, line).map_err(|error| error.on_line(line))? {
            return Ok(());
        }
        self.refuse_summary(record).map_err(|error| error.on_line(line))?;
        self.write(record, line, &mut sink.conventions.marks).map_err(|error| error.on_line(line))?;
        let time =
            self.time.as_mut().map(|time| time.read(&mut self.json, &self.places, line, &mut sink.conventions.times));
        let time = time.transpose().map_err(|cause| cause.on_line(line))?;
        check::size(self.json.len(), sink.options).map_err(|cause| cause.on_line(line))?;
        self.growth_budget.spend(record.len(), self.json.len()).map_err(|cause| cause.on_line(line))?;
        sink.emit(Reading::new(PayloadKind::Json, &self.json, time, line));
        Ok(())
    }

    fn refuse_summary(&mut self, record: &str) -> Result<(), TableError> {
        let first = self.cells.first().map_or("", |cell| cell.text(record));
        let is_keyed = *self.is_keyed.get_or_insert_with(|| is_value(first));
        let is_summary = || SUMMARIES.iter().any(|word| word.eq_ignore_ascii_case(first.trim_end_matches(':')));
        if is_keyed && first.starts_with(char::is_alphabetic) && is_summary() {
            Err(TableError::Summary(first.into()))
        } else {
            Ok(())
        }
    }

    /// Whether the record is a row.
    fn cut(&mut self, record: &str, line: u64) -> Result<bool, TableError> {
        let wanted = self.columns.len();
        // With one column there is no separator, so the comma of `21,5` is part of the number.
        let is_lone_number = wanted == 1 && Number::parse(record.trim_ascii()).is_some();
        let separator = if is_lone_number { Separator::Spaces } else { self.separator };
        separator.cut(record, &mut self.cells)?;
        if wanted > 1 && self.is_header(record)? {
            return Ok(false);
        }
        match (width(&self.cells), self.cells.len()) {
            // This is how pandas writes a missing value that is alone in its row.
            (0, 1) if wanted == 1 && self.cells[0].is_quoted => Ok(true),
            (0, _) => Ok(false),
            (1, 1) if record == "```" => Ok(false),
            (found, _) if found > wanted => Err(TableError::Width { found, wanted }),
            (_, found) if found < wanted && !self.lacks_only_last_cells(record, line) => {
                Err(TableError::Width { found, wanted })
            }
            (_, found) => {
                self.fewest_cells = self.fewest_cells.min(found);
                self.has_shown_width = true;
                Ok(true)
            }
        }
    }

    /// Tells a short row from a message of the logger, a footer, a row that was cut, and one whose cells have shifted.
    fn lacks_only_last_cells(&self, record: &str, line: u64) -> bool {
        let first = self.cells[0].text(record).trim_ascii();
        let may_be_cut = self.unterminated == Some(line) && self.cells.len() < self.fewest_cells;
        let is_word = |cell: &Cell| !is_null(cell.text(record)) && !is_value(cell.text(record));
        let has_shifted =
            self.columns.iter().zip(&self.cells).any(|(column, cell)| column.has_numbers && is_word(cell));
        self.has_shown_width
            && self.separator != Separator::Spaces
            && (self.cells.len() > 1 || is_date(first))
            && (self.is_keyed != Some(true) || is_value(first))
            && !may_be_cut
            && !has_shifted
    }

    /// Whether the record in `self.cells` repeats the header. A header that names other columns is an error.
    fn is_header(&self, record: &str) -> Result<bool, TableError> {
        // This runs for every row, and most are told by their first few bytes.
        let has_no_letters = |text: &str| !text.is_empty() && text.bytes().all(|byte| matches!(byte, b'+'..=b':'));
        if self.cells.iter().any(|cell| has_no_letters(cell.text(record))) {
            return Ok(false);
        }
        // A header is often typed with spaces above rows that have tabs, or as a comment.
        let text = unhashed(record);
        let mut cells = Vec::new();
        let separator = if self.cells.len() == 1 { Separator::Spaces } else { self.separator };
        if separator.cut(text, &mut cells).is_ok() && self.names.are(&cells, text) {
            return Ok(true);
        }
        let has_numbers = || self.columns.iter().any(|column| column.has_numbers);
        match self.names.count_in(&self.cells, record) {
            1 if self.cells.len() > 1 && self.names.has(&self.cells[0].name(record)) && has_numbers() => {
                Err(TableError::NewHeader)
            }
            count if count > 1 && 2 * count >= width(&self.cells) => Err(TableError::NewHeader),
            _ => Ok(false),
        }
    }

    fn write(&mut self, record: &str, line: u64, marks: &mut Marks) -> Result<(), TableError> {
        let Self { columns, cells, json, places, separator, .. } = self;
        let has_semicolons = *separator == SEMICOLON;
        places.clear();
        json.clear();
        json.push(b'{');
        for (column, cell) in columns.iter_mut().zip(cells.iter().chain(std::iter::repeat(&Cell::EMPTY))) {
            if !column.is_named && cell.is_empty() {
                places.push(0..0);
                continue;
            }
            if json.len() > 1 {
                json.push(b',');
            }
            json.extend_from_slice(&column.key);
            let start = json.len();
            let text = cell.text(record);
            let mut plain = None;
            if marks.is_plain_number(text) {
                column.has_numbers = true;
                json.extend_from_slice(text.as_bytes());
            } else if let Some(number) = Number::parse(text.trim_ascii())
                .or_else(|| Number::parse(plain.insert(respelled(text.trim_ascii(), column.has_numbers)?)))
            {
                column.has_numbers = true;
                let groups = marks.groups(&number, has_semicolons, line).or_else(|error| {
                    // Other numbers in the row may reveal the decimal mark.
                    let mut numbers = cells.iter().filter_map(|cell| Number::parse(cell.text(record).trim_ascii()));
                    match error {
                        TableError::Thousands(_) => numbers.try_for_each(|number| marks.learn(&number))?,
                        _ => return Err(error),
                    }
                    marks.groups(&number, has_semicolons, line)
                })?;
                number.write(groups, json);
            } else if is_null(text.trim_ascii()) || separator.marks_missing(text) {
                json.extend_from_slice(b"null");
            } else {
                write_string(text, cell.is_quoted, json);
            }
            places.push(start..json.len());
        }
        json.push(b'}');
        Ok(())
    }
}

fn write_string(text: &str, has_doubled_quotes: bool, json: &mut Vec<u8>) {
    json.push(b'"');
    let mut rest = text.as_bytes();
    while let Some(at) = rest.iter().position(|byte| matches!(byte, b'"' | b'\\' | ..b' ')) {
        json.extend_from_slice(&rest[..at]);
        match rest[at] {
            b'\n' => json.extend_from_slice(b"\\n"),
            b'\r' => json.extend_from_slice(b"\\r"),
            b'\t' => json.extend_from_slice(b"\\t"),
            byte @ (b'"' | b'\\') => json.extend([b'\\', byte]),
            byte => _ = write!(json, "\\u{byte:04x}"),
        }
        rest = &rest[at + 1 + usize::from(has_doubled_quotes && rest[at] == b'"')..];
    }
    json.extend_from_slice(rest);
    json.push(b'"');
}
