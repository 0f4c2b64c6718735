//! Writes one sheet of an Excel workbook as CSV, so that it is read like any other table. Each row is one line, so that an
//! error names the row.

use std::fmt::Write;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::ControlFlow;

use calamine::{CellErrorType, DataRef, ExcelDateTime, Reader, SheetType, Xlsx};
use hourglass_model::{excerpt, format_size};
use zip::ZipArchive;

use crate::expansion::check_expansion;

const CHUNK_BYTES: usize = 64 << 10;
/// Excel's own limits.
const MAX_ROWS: u32 = 1 << 20;
const MAX_COLUMNS: u32 = 1 << 14;
const DAY_MILLIS: f64 = 86_400_000.0;

#[derive(Debug, thiserror::Error)]
pub enum WorkbookError {
    #[error("it is not a readable xlsx workbook ({0}); save it as xlsx or CSV, without a password")]
    Unreadable(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("it has no sheet `{wanted}`; its sheets are `{}`", excerpt(&.sheets.join("`, `")))]
    NoSheet { wanted: String, sheets: Vec<String> },
}

fn unreadable(error: impl ToString) -> WorkbookError {
    WorkbookError::Unreadable(excerpt(&error.to_string()))
}

/// Whether a file is a zip archive that starts with the parts of a workbook.
pub fn is_workbook(first_bytes: &[u8]) -> bool {
    let has = |name: &str| memchr::memmem::find(first_bytes, name.as_bytes()).is_some();
    first_bytes.starts_with(b"PK\x03\x04") && (has("xl/workbook.xml") || has("xl/worksheets/"))
}

/// The workbook reader is large, so it is compiled once, for a trait object.
pub trait ReadSeek: Read + Seek {}

impl<T: Read + Seek> ReadSeek for T {}

/// Gives a sheet, or else the first, to `take` in chunks. Returns the names of the other sheets. The texts and styles of
/// a workbook are held in memory, and may take at most `max_shared_bytes` as XML.
pub fn sheet_as_csv(
    mut file: &mut dyn ReadSeek,
    sheet: Option<&str>,
    max_shared_bytes: u64,
    take: &mut dyn FnMut(&[u8]) -> ControlFlow<()>,
) -> Result<Vec<String>, WorkbookError> {
    let size = file.seek(SeekFrom::End(0)).map_err(unreadable)?;
    check_parts(&mut file, size, max_shared_bytes)?;
    file.rewind().map_err(unreadable)?;
    let mut workbook = Xlsx::new(file).map_err(unreadable)?;
    let worksheets = workbook.sheets_metadata().iter().filter(|it| it.typ == SheetType::WorkSheet);
    let mut sheets = Vec::from_iter(worksheets.map(|it| it.name.clone()));
    let is_wanted = |name: &String| sheet.is_none_or(|wanted| wanted.to_lowercase() == name.to_lowercase());
    let Some(at) = sheets.iter().position(is_wanted) else {
        return Err(WorkbookError::NoSheet { wanted: excerpt(sheet.unwrap_or_default()), sheets });
    };
    let name = sheets.remove(at);
    let mut cells = workbook.worksheet_cells_reader(&name).map_err(unreadable)?;

    let mut csv = Csv::default();
    let mut written = 0;
    while let Some(cell) = cells.next_cell().map_err(unreadable)? {
        csv.push(cell.get_position(), cell.get_value())?;
        if csv.text.len() >= CHUNK_BYTES {
            written += csv.text.len() as u64;
            check_expansion(size, written).map_err(|error| WorkbookError::TooLarge(error.to_string()))?;
            if take(std::mem::take(&mut csv.text).as_bytes()).is_break() {
                return Ok(sheets);
            }
        }
    }
    csv.end_row();
    _ = take(csv.text.as_bytes());
    Ok(sheets)
}

/// Unpacks every part without keeping it, since the sizes that an archive states may be false.
fn check_parts(file: impl Read + Seek, size: u64, max_shared_bytes: u64) -> Result<(), WorkbookError> {
    let mut archive = ZipArchive::new(file).map_err(unreadable)?;
    let mut compressed = 0;
    let mut expanded = 0;
    let mut shared = 0;
    for index in 0..archive.len() {
        let mut part = archive.by_index(index).map_err(unreadable)?;
        let name = String::from_utf8_lossy(part.name_raw()).to_ascii_lowercase();
        let is_shared = (name.ends_with(".xml") || name.ends_with(".rels")) && !name.contains("/worksheets/");
        compressed = size.min(part.compressed_size().saturating_add(compressed));
        let too_large = |error: io::Error| WorkbookError::TooLarge(error.to_string());
        check_expansion(compressed, part.size().saturating_add(expanded)).map_err(too_large)?;
        let stated = part.size();
        let actual = io::copy(&mut (&mut part).take(stated + 1), &mut io::sink()).map_err(unreadable)?;
        if actual > stated {
            return Err(unreadable("a part is larger than it says"));
        }
        expanded += actual;
        shared += if is_shared { actual } else { 0 };
        if shared > max_shared_bytes {
            let limit = format_size(max_shared_bytes);
            return Err(WorkbookError::TooLarge(format!("its texts expand past the limit of {limit}; save it as CSV")));
        }
    }
    Ok(())
}

#[derive(Default)]
struct Csv {
    text: String,
    /// The position of the cell that is being written.
    row: u32,
    column: u32,
    is_row_empty: bool,
    /// For each column so far, whether it has had a time of day, so that its midnights are written with one too.
    has_clock: Vec<bool>,
}

impl Csv {
    fn push(&mut self, (row, column): (u32, u32), value: &DataRef<'_>) -> Result<(), WorkbookError> {
        if matches!(value, DataRef::Empty) {
            return Ok(());
        }
        let is_first = self.has_clock.is_empty();
        if row >= MAX_ROWS || column >= MAX_COLUMNS || (!is_first && (row, column) <= (self.row, self.column)) {
            return Err(unreadable(format!("a cell of row {} is out of place", u64::from(row) + 1)));
        }
        while self.row < row {
            self.end_row();
        }
        self.move_to(column);
        self.is_row_empty = false;
        if self.has_clock.len() <= column as usize {
            self.has_clock.resize(column as usize + 1, false);
        }
        // Writing to a `String` cannot fail.
        _ = match value {
            DataRef::Int(number) => write!(self.text, "{number}"),
            DataRef::Float(number) if number.fract() == 0.0 && number.abs() < 1e18 => write!(self.text, "{number}"),
            DataRef::Float(number) => write!(self.text, "{number:?}"),
            DataRef::Bool(truth) => write!(self.text, "{truth}"),
            DataRef::DateTime(time) => self.write_time(time),
            DataRef::SharedString(text) => self.write_text(text),
            DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => self.write_text(text),
            DataRef::Error(CellErrorType::NA) | DataRef::Empty => Ok(()),
            DataRef::Error(error) => self.write_text(&error.to_string()),
        };
        Ok(())
    }

    fn move_to(&mut self, column: u32) {
        self.text.extend((self.column..column).map(|_| ','));
        self.column = column;
    }

    /// A sheet leaves out the empty cells at the end of a row.
    fn end_row(&mut self) {
        if !self.is_row_empty {
            self.move_to(self.has_clock.len().saturating_sub(1) as u32);
        }
        self.text.push('\n');
        self.row += 1;
        self.column = 0;
        self.is_row_empty = true;
    }

    fn write_text(&mut self, text: &str) -> std::fmt::Result {
        write!(self.text, "\"{}\"", text.replace('"', "\"\""))
    }

    fn write_time(&mut self, time: &ExcelDateTime) -> std::fmt::Result {
        let all_millis = (time.as_f64() * DAY_MILLIS).round();
        // A time of day that has run past midnight is not a date in 1900.
        let has_date = time.is_datetime() && time.as_f64() >= 2.0;
        let millis = if has_date { all_millis % DAY_MILLIS } else { all_millis.abs() } as u64;
        if has_date {
            // Rounding may carry the last moment of a day into the next, which the library's own date would not show.
            let is_carried = (all_millis / DAY_MILLIS).floor() > time.as_f64().floor();
            let (year, month, day, hour, ..) = time.to_ymd_hms_milli();
            let date = jiff::civil::Date::new(year as i16, month as i8, day as i8).unwrap_or_default();
            write!(self.text, "{}", if is_carried && hour == 23 { date.tomorrow().unwrap_or(date) } else { date })?;
            let has_clock = &mut self.has_clock[self.column as usize];
            *has_clock |= millis > 0;
            if !*has_clock {
                return Ok(());
            }
            self.text.push(' ');
        } else if all_millis < 0.0 {
            self.text.push('-');
        }
        let seconds = millis / 1000;
        write!(self.text, "{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)?;
        if millis.is_multiple_of(1000) { Ok(()) } else { write!(self.text, ".{:03}", millis % 1000) }
    }
}
