//! Items as the rows of a CSV file or a table.
//!
//! The header names every field of the first batch. A field that appears later gets a new column at the right, so
//! no column ever moves and no value is dropped.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;

use hourglass_client::Item;
use hourglass_connector::Reporter;
use hourglass_model::excerpt;

use super::cells::{CellOptions, WINDOW, for_each_cell};
use crate::terminal::{Widths, printable};

/// Without a limit, items that use their keys as data would make the rows wider for ever.
const MAX_COLUMNS: usize = 4096;
/// The columns that a later row of an open-ended query may have. CSV has only one header, so it names them from the
/// start.
const LATER_MARKS: [&str; 4] = ["_missing", "_partial", "_revision", "_withdrawn"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    Csv,
    Table,
}

pub(crate) struct Rows {
    layout: Layout,
    shows_provisional: bool,
    is_open_ended: bool,
    is_terminal: bool,
    columns: Columns,
    /// How many columns of the header have been printed or announced.
    announced: usize,
    /// The printed text of all cells since the last write.
    text: String,
    /// The column of each of those cells, and its place in `text`.
    cells: Vec<(usize, Range<usize>)>,
    /// Where each row ends in `cells`.
    row_ends: Vec<usize>,
    widths: Widths,
}

#[derive(Default)]
struct Columns {
    names: Vec<String>,
    by_name: BTreeMap<String, usize>,
}

impl Columns {
    /// Rows mostly have their fields in the same order, so the column `likely` is tried first.
    fn find(&self, name: &str, likely: usize) -> Option<usize> {
        if self.names.get(likely).is_some_and(|known| known == name) {
            Some(likely)
        } else {
            self.by_name.get(name).copied()
        }
    }

    /// `None` if there are too many.
    fn add(&mut self, name: &str) -> Option<usize> {
        let column = Some(self.names.len()).filter(|count| *count < MAX_COLUMNS)?;
        self.names.push(name.to_owned());
        self.by_name.insert(name.to_owned(), column);
        Some(column)
    }
}

impl Rows {
    pub(crate) fn new(layout: Layout, shows_provisional: bool, is_open_ended: bool, is_terminal: bool) -> Self {
        Self {
            layout,
            shows_provisional,
            is_open_ended,
            is_terminal,
            columns: Columns::default(),
            announced: 0,
            text: String::new(),
            cells: Vec::new(),
            row_ends: Vec::new(),
            widths: Widths::default(),
        }
    }

    pub(crate) fn awaits_header(&self) -> bool {
        self.announced == 0
    }

    pub(crate) fn push(&mut self, item: &Item) -> io::Result<()> {
        // People want to see a window, and not which operator made its rows.
        let options =
            CellOptions { shows_window: self.layout == Layout::Table, shows_provisional: self.shows_provisional };
        let is_csv_window = self.layout == Layout::Csv && item.window.is_some();
        let mut likely = 0;
        let mut fits = true;
        for_each_cell(item, options, &mut |name, text| {
            let known = self.columns.find(name, likely);
            // A revision's `_time` tells its window, as that of the first rows does.
            if known.is_none() && is_csv_window && self.announced > 0 && WINDOW.contains(&name) {
                return;
            }
            let Some(column) = known.or_else(|| self.columns.add(name)) else { return fits = false };
            let start = self.text.len();
            self.layout.write_cell(text, self.is_terminal, &mut self.text);
            self.cells.push((column, start..self.text.len()));
            likely = column + 1;
        });
        if is_csv_window && self.is_open_ended && self.announced == 0 {
            for mark in LATER_MARKS {
                fits &= self.columns.find(mark, 0).or_else(|| self.columns.add(mark)).is_some();
            }
        }
        if !fits {
            self.cells.truncate(self.row_ends.last().copied().unwrap_or(0));
            let reason = format!("the items have over {MAX_COLUMNS} different fields; use --output jsonl");
            return Err(io::Error::other(reason));
        }
        self.row_ends.push(self.cells.len());
        Ok(())
    }

    pub(crate) fn write_to(&mut self, writer: &mut dyn Write, reporter: &Reporter) -> io::Result<()> {
        if self.row_ends.is_empty() {
            return Ok(());
        }
        let header = Vec::from_iter(self.columns.names.iter().map(|name| {
            let mut cell = String::new();
            self.layout.write_cell(name, self.is_terminal, &mut cell);
            cell
        }));
        let mut lines = String::with_capacity(self.text.len() + self.row_ends.len() * header.len());
        match self.layout {
            Layout::Csv => self.write_csv(&header, reporter, &mut lines),
            Layout::Table => self.write_table(&header, &mut lines),
        }
        self.announced = header.len();
        self.text.clear();
        self.cells.clear();
        self.row_ends.clear();
        writer.write_all(lines.as_bytes())
    }

    /// Gives `take` each waiting row, with a cell for every column.
    fn for_each_row(&self, mut take: impl FnMut(&[&str])) {
        let mut row = vec![""; self.columns.names.len()];
        let mut start = 0;
        for end in self.row_ends.iter().copied() {
            row.fill("");
            for (column, place) in &self.cells[start..end] {
                row[*column] = &self.text[place.clone()];
            }
            take(&row);
            start = end;
        }
    }

    fn write_csv(&self, header: &[String], reporter: &Reporter, lines: &mut String) {
        if self.announced == 0 {
            *lines += &(header.join(",") + "\n");
        } else {
            for (number, name) in (1..).zip(header).skip(self.announced) {
                reporter
                    .info(format!("the field `{}` came after the CSV header; it is column {number}", excerpt(name)));
            }
        }
        self.for_each_row(|row| {
            for cell in row {
                lines.push_str(cell);
                lines.push(',');
            }
            lines.pop();
            lines.push('\n');
        });
    }

    fn write_table(&mut self, header: &[String], lines: &mut String) {
        let mut rows = Vec::new();
        self.for_each_row(|row| rows.push(Vec::from_iter(row.iter().map(|cell| (*cell).to_owned()))));
        self.widths.fit(header);
        rows.iter().for_each(|row| self.widths.fit(row));
        if self.announced < header.len() {
            *lines += &self.widths.line(header);
        }
        lines.extend(rows.iter().map(|row| self.widths.line(row)));
    }
}

impl Layout {
    fn write_cell(self, text: &str, is_terminal: bool, out: &mut String) {
        let text = &*if is_terminal { printable(text) } else { text.into() };
        if self == Self::Table {
            return out.push_str(text);
        }
        let is_number = || text.ends_with(|c: char| c.is_ascii_digit()) && text.parse::<f64>().is_ok();
        // OWASP's list of what makes a spreadsheet run a cell.
        let is_formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
        let guard = if is_formula && !is_number() { "'" } else { "" };
        // Some spreadsheets also split at semicolons and tabs, and would run what follows.
        if text.bytes().any(|byte| matches!(byte, b',' | b'"' | b'\n' | b'\r' | b';' | b'\t')) {
            out.extend(["\"", guard, &text.replace('"', "\"\""), "\""]);
        } else {
            out.push_str(guard);
            out.push_str(text);
        }
    }
}
