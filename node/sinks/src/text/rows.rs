//! Items as the rows of a CSV file or a table.
//!
//! The header names every field of the first batch. A field that appears later gets a new column at the right, so
//! no column ever moves and no value is dropped.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};

use hourglass_client::{Item, Payload};
use hourglass_connector::Reporter;
use hourglass_model::{excerpt, intended_json};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::terminal::{Widths, printable};

/// Without a limit, items that use their keys as data would make the rows wider for ever.
const MAX_COLUMNS: usize = 4096;
/// The columns that come from the envelope.
const FIXED: [&str; 2] = ["_time", "_producer"];
const WINDOW: [&str; 2] = ["_window_start", "_window_end"];
/// The columns that a later row of an open-ended query may have. CSV has only one header, so it names them from the
/// start.
const LATER_MARKS: [&str; 4] = ["_missing", "_partial", "_revision", "_withdrawn"];
/// The topic of rows that a query computes from several items.
const ROW_TOPIC: &str = "$query";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    Csv,
    Table,
}

pub(crate) struct Rows {
    layout: Layout,
    /// Each row says whether it is final.
    shows_provisional: bool,
    is_open_ended: bool,
    header: Vec<String>,
    column_of: BTreeMap<String, usize>,
    /// How many columns of the header have been printed or announced.
    announced: usize,
    /// The cells of each row since the last write, with their columns.
    waiting: Vec<Vec<(usize, String)>>,
    widths: Widths,
}

impl Rows {
    pub(crate) fn new(layout: Layout, shows_provisional: bool, is_open_ended: bool) -> Self {
        Self {
            layout,
            shows_provisional,
            is_open_ended,
            header: Vec::new(),
            column_of: BTreeMap::new(),
            announced: 0,
            waiting: Vec::new(),
            widths: Widths::default(),
        }
    }

    pub(crate) fn awaits_header(&self) -> bool {
        self.announced == 0
    }

    pub(crate) fn push(&mut self, item: &Item, is_terminal: bool) -> io::Result<()> {
        let layout = self.layout;
        let text = |text: &str| layout.cell(&if is_terminal { printable(text) } else { text.into() });
        // People want to see a window, and not which operator made its rows.
        let own = match &item.window {
            Some(window) if layout == Layout::Table => [(WINDOW[0], &window.start), (WINDOW[1], &window.end)],
            _ => [(FIXED[0], &item.time), (FIXED[1], &item.producer)],
        };
        let certainty = item.bound.map_or(("_final", item.is_final.to_string()), |it| ("_bound", it.to_string()));
        let marks = [certainty, ("_missing", item.missing.join(" "))];
        let marks = marks.into_iter().filter(|_| self.shows_provisional || item.bound.is_some() || !item.is_final);
        let own = Vec::from_iter(own.map(|(key, value)| (key, value.clone())).into_iter().chain(marks));
        // If a query selects `_time` or `_producer`, its value replaces the envelope's.
        let is_row = item.topic == ROW_TOPIC;
        let data = fields(&item.data).into_iter().map(|(key, value)| match own.iter().find(|(name, _)| *name == key) {
            Some((_, same)) if !is_row && *same != value => (format!("data.{key}"), value),
            _ => (key, value),
        });
        let errors = item.error.iter().map(|(key, error)| (format!("_error.{key}"), error.to_string()));
        let has_marks = own.len() > FIXED.len();
        let missing = (!item.missing.is_empty() && !has_marks).then(|| ("_missing".to_owned(), item.missing.join(" ")));
        let errors = errors.chain(missing).chain(item.partial.then(|| ("_partial".to_owned(), true.to_string())));
        let is_csv_window = layout == Layout::Csv && item.window.is_some();
        // A revision's `_time` tells its window, as that of the first rows does.
        let data = data.filter(|(key, _)| {
            !(is_csv_window && self.announced > 0 && WINDOW.contains(&key.as_str())) || self.column_of.contains_key(key)
        });
        let cells = own.iter().map(|(key, value)| (key.to_string(), value.clone())).chain(data).chain(errors);
        let mut cells = Vec::from_iter(cells);
        if is_csv_window && self.is_open_ended && self.announced == 0 {
            let absent =
                Vec::from_iter(LATER_MARKS.into_iter().filter(|mark| cells.iter().all(|(key, _)| key != mark)));
            cells.extend(absent.into_iter().map(|mark| (mark.to_owned(), String::new())));
        }
        let mut row = Vec::new();
        for (key, value) in cells {
            let column = match self.column_of.get(&key) {
                Some(column) => *column,
                None if self.header.len() == MAX_COLUMNS => {
                    let reason = format!("the items have over {MAX_COLUMNS} different fields; use --output jsonl");
                    return Err(io::Error::other(reason));
                }
                None => {
                    self.header.push(text(&key));
                    *self.column_of.entry(key).or_insert(self.header.len() - 1)
                }
            };
            row.push((column, text(&value)));
        }
        self.waiting.push(row);
        Ok(())
    }

    pub(crate) fn write_to(&mut self, writer: &mut impl Write, reporter: &Reporter) -> io::Result<()> {
        let waiting = std::mem::take(&mut self.waiting);
        if waiting.is_empty() {
            return Ok(());
        }
        let columns = self.header.len();
        let rows = waiting.iter().map(|cells| {
            let mut row = vec![String::new(); columns];
            for (column, cell) in cells {
                row[*column].clone_from(cell);
            }
            row
        });
        if self.layout == Layout::Table {
            for row in rows.clone().chain([self.header.clone()]) {
                self.widths.fit(&row);
            }
        }
        if self.layout == Layout::Csv && self.announced > 0 {
            for (index, name) in self.header.iter().enumerate().skip(self.announced) {
                reporter.info(format!(
                    "the field `{}` came after the CSV header; it is column {}",
                    excerpt(name),
                    index + 1
                ));
            }
        } else if self.announced < columns {
            writer.write_all(self.line(&self.header).as_bytes())?;
        }
        self.announced = columns;
        rows.into_iter().try_for_each(|row| writer.write_all(self.line(&row).as_bytes()))
    }

    fn line(&self, row: &[String]) -> String {
        match self.layout {
            Layout::Csv => row.join(",") + "\n",
            Layout::Table => self.widths.line(row),
        }
    }
}

impl Layout {
    fn cell(self, text: &str) -> String {
        if self == Self::Table {
            return text.into();
        }
        let is_number = text.parse::<f64>().is_ok() && text.ends_with(|c: char| c.is_ascii_digit());
        // OWASP's list of what makes a spreadsheet run a cell.
        let is_formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
        let guard = if is_formula && !is_number { "'" } else { "" };
        // Some spreadsheets also split at semicolons and tabs, and would run what follows.
        if text.contains([',', '"', '\n', '\r', ';', '\t']) {
            format!("\"{guard}{}\"", text.replace('"', "\"\""))
        } else {
            format!("{guard}{text}")
        }
    }
}

/// An object's fields in their order, or any other payload under the name `data`.
fn fields(payload: &Payload) -> Vec<(String, String)> {
    match payload {
        Payload::Json(json) => match fields_in_order(json.get()) {
            Some(fields) => fields.into_iter().map(|(key, value)| (key, cell_text(value))).collect(),
            None => vec![("data".into(), cell_text(json))],
        },
        Payload::Text(text) if let Some(json) = intended_json(text.as_bytes()).filter(|json| json.starts_with('{')) => {
            fields(&Payload::Json(RawValue::from_string(json).expect("it is JSON")))
        }
        other => vec![("data".into(), other.to_string())],
    }
}

fn cell_text(json: &RawValue) -> String {
    match json.get() {
        "null" => String::new(),
        string if string.starts_with('"') => serde_json::from_str(string).unwrap_or_else(|_| string.into()),
        other => other.into(),
    }
}

/// `None` unless it is an object.
pub fn fields_in_order(json: &str) -> Option<Vec<(String, &RawValue)>> {
    serde_json::Deserializer::from_str(json).deserialize_map(InOrder).ok()
}

struct InOrder;

impl<'de> Visitor<'de> for InOrder {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
