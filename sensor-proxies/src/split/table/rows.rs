//! Turns the records below the header into JSON objects, in buffers that are used again.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::ops::Range;

use hourglass_hcdl::PayloadKind;

use super::Fault;
use super::cells::{Cell, SEMICOLON, Separator, width};
use super::numbers::{Marks, Number, is_null};
use crate::error::Place;
use crate::split::Sink;
use crate::{DecodeError, Reading, check};

/// Each row repeats the names, so a small table could make any amount of JSON.
pub(super) const MAX_GROWTH: u64 = 32;
const FREE_BYTES: u64 = 64 << 20;

pub(super) struct Rows {
    separator: Separator,
    columns: Vec<Column>,
    /// Joined files repeat it.
    header: Option<String>,
    marks: Marks,
    cells: Vec<Cell>,
    json: Vec<u8>,
    /// How much more JSON the input so far may make.
    allowance: u64,
}

struct Column {
    /// `"name":`
    key: Vec<u8>,
    is_named: bool,
    is_time: bool,
}

impl Rows {
    pub(super) fn new(separator: Separator, names: &[String], header: Option<String>, sink: &Sink<'_>) -> Self {
        let column = |(name, given): (String, &String)| {
            let mut key = Vec::new();
            write_string(&name, false, &mut key);
            key.push(b':');
            Column { key, is_named: !given.is_empty(), is_time: sink.options.time_field.as_ref() == Some(&name) }
        };
        Self {
            separator,
            columns: distinct(names).into_iter().zip(names).map(column).collect(),
            header: header.filter(|_| names.len() > 1),
            marks: Marks::default(),
            cells: Vec::new(),
            json: Vec::new(),
            allowance: FREE_BYTES,
        }
    }

    pub(super) fn take(&mut self, record: &str, line: u64, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        if !self.cut(record).map_err(|fault| fault.on_line(line))? {
            return Ok(());
        }
        let time = self.write(record, line).map_err(|fault| fault.on_line(line))?;
        if self.json.len() > sink.options.max_item_bytes {
            return Err(sink.too_large().on_line(line));
        }
        let allowance = self.allowance.saturating_add(MAX_GROWTH * (record.len() as u64 + 1));
        self.allowance = allowance.checked_sub(self.json.len() as u64).ok_or_else(|| Fault::Growth.on_line(line))?;
        let time = sink.options.time_field.as_ref().map_or(Ok(None), |field| {
            let text = time.and_then(|range| str::from_utf8(&self.json[range]).ok());
            check::read_time(field, text.map(|text| text.trim_matches('"')))
        });
        let time = time.map_err(|flaw| flaw.within(&[], Place { line, column: 1 }))?;
        (sink.emit)(Reading { kind: PayloadKind::Json, payload: &self.json, time, line });
        Ok(())
    }

    pub(super) fn finish(&self) -> Result<(), DecodeError> {
        if self.separator == SEMICOLON { self.marks.check_presumed_point() } else { Ok(()) }
    }

    /// Whether the record is a row, with a cell for each column.
    fn cut(&mut self, record: &str) -> Result<bool, Fault> {
        let wanted = self.columns.len();
        // With one column there is no separator, so the comma of `21,5` is part of the number.
        let is_lone_number = wanted == 1 && Number::parse(record.trim_ascii()).is_some();
        let separator = if is_lone_number { Separator::Spaces } else { self.separator };
        if self.header.as_deref() == Some(record) {
            return Ok(false);
        }
        separator.cut(record, &mut self.cells)?;
        match (width(&self.cells), self.cells.len()) {
            (0, _) => Ok(false),
            (1, 1) if record == "```" => Ok(false),
            (found, _) if found > wanted => Err(Fault::Width { found, wanted }),
            (_, found) if found < wanted => Err(Fault::Width { found, wanted }),
            _ => Ok(true),
        }
    }

    /// Returns where the time is in the JSON.
    fn write(&mut self, record: &str, line: u64) -> Result<Option<Range<usize>>, Fault> {
        let Self { columns, cells, marks, json, .. } = self;
        let has_semicolons = self.separator == SEMICOLON;
        let mut time = None;
        json.clear();
        for (column, cell) in columns.iter().zip(&*cells).filter(|(column, cell)| column.is_named || !cell.is_empty()) {
            json.push(if json.is_empty() { b'{' } else { b',' });
            json.extend_from_slice(&column.key);
            let (start, text) = (json.len(), cell.text(record));
            if let Some(number) = Number::parse(text.trim_ascii()) {
                let groups = marks.groups(&number, has_semicolons, line).or_else(|fault| {
                    // The rest of the row may tell.
                    let mut numbers = cells.iter().filter_map(|cell| Number::parse(cell.text(record).trim_ascii()));
                    match fault {
                        Fault::Thousands(_) => numbers.try_for_each(|number| marks.learn(&number))?,
                        _ => return Err(fault),
                    }
                    marks.groups(&number, has_semicolons, line)
                })?;
                number.write(groups, json);
            } else if is_null(text.trim_ascii()) {
                json.extend_from_slice(b"null");
            } else {
                write_string(text, cell.is_quoted, json);
            }
            if column.is_time {
                time = Some(start..json.len());
            }
        }
        json.push(b'}');
        Ok(time)
    }
}

/// An empty name becomes `column_N`, and a repeated one `NAME_2`, `NAME_3` and so on, passing over names in use.
fn distinct(names: &[String]) -> Vec<String> {
    let given: HashSet<_> = names.iter().collect();
    let (mut used, mut counts) = (HashSet::new(), HashMap::new());
    let name = |(number, name): (usize, &String)| {
        let stem = if name.is_empty() { format!("column_{number}") } else { name.clone() };
        let mut free = stem.clone();
        let count = counts.entry(stem.clone()).or_insert(1);
        while (free != *name && given.contains(&free)) || !used.insert(free.clone()) {
            *count += 1;
            free = format!("{stem}_{count}");
        }
        free
    };
    (1..).zip(names).map(name).collect()
}

fn write_string(text: &str, has_doubled_quotes: bool, json: &mut Vec<u8>) {
    json.push(b'"');
    let mut rest = text.as_bytes();
    while let Some(at) = rest.iter().position(|byte| matches!(byte, b'"' | b'\\' | ..b' ')) {
        json.extend_from_slice(&rest[..at]);
        match rest[at] {
            b'\n' => json.extend_from_slice(b"\\n"),
            b'\t' => json.extend_from_slice(b"\\t"),
            byte @ (b'"' | b'\\') => json.extend([b'\\', byte]),
            byte => _ = write!(json, "\\u{byte:04x}"),
        }
        rest = &rest[at + 1 + usize::from(has_doubled_quotes && rest[at] == b'"')..];
    }
    json.extend_from_slice(rest);
    json.push(b'"');
}
