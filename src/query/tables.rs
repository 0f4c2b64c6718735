//! A static table from a file, as SQL. The file is read just as `publish` would read it.

use std::io::Read;
use std::ops::ControlFlow;
use std::path::Path;

use hourglass_connector::Failure;
use hourglass_connector::input::Input;
use hourglass_formats::{DecodeOptions, Decoder, Format, Reading, sheet_as_csv};
use hourglass_model::{PayloadKind, format_size};
use hourglass_sinks::text::fields_in_order;
use serde_json::value::RawValue;

/// A table travels in the query's text, and on to every producer.
const MAX_BYTES: u64 = 4 << 20;
const MAX_COLUMNS: usize = 1000;

pub(super) fn definition(name: &str, path: &Path) -> Result<String, Failure> {
    let input = Input::open(path)?;
    let mut bytes = Vec::new();
    (&input.file).take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(|error| input.unreadable(error))?;
    // The guess takes a single column of words for text, but here it must be a table.
    let format = match Format::guess(Some(&input.name), &bytes) {
        Format::Lines => Format::Csv,
        format => format,
    };
    if format == Format::Workbook && bytes.len() as u64 <= MAX_BYTES {
        let mut workbook = std::io::Cursor::new(std::mem::take(&mut bytes));
        let converted = sheet_as_csv(&mut workbook, None, 16 * MAX_BYTES, &mut |chunk| {
            bytes.extend(chunk);
            if bytes.len() as u64 > MAX_BYTES { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        converted.map_err(|error| input.refusal(error))?;
    }
    if bytes.len() as u64 > MAX_BYTES {
        return Err(input.refusal(format!("a static table is at most {}", format_size(MAX_BYTES))));
    }
    let mut objects = Vec::new();
    let mut keep = |reading: Reading<'_>| {
        objects.push((
            reading.line,
            (reading.kind == PayloadKind::Json).then(|| String::from_utf8_lossy(reading.payload).into_owned()),
        ));
    };
    let mut decoder = Decoder::new(format, DecodeOptions::default());
    decoder.feed(&bytes, &mut keep).and_then(|()| decoder.finish(&mut keep)).map_err(|error| input.refusal(error))?;

    let mut columns = Vec::new();
    let mut rows = Vec::new();
    for (line, object) in &objects {
        let fields = object.as_deref().and_then(fields_in_order);
        let mut row = Vec::new();
        for (key, value) in
            fields.ok_or_else(|| input.refusal(format!("line {line}: a table's rows are objects, or lines of CSV")))?
        {
            let at = columns.iter().position(|known| *known == key).unwrap_or(columns.len());
            columns.extend((at == columns.len()).then_some(key));
            if at == MAX_COLUMNS {
                return Err(input.refusal(format!("a static table has at most {MAX_COLUMNS} columns")));
            }
            row.resize(row.len().max(at + 1), "NULL".to_owned());
            row[at] = literal(value);
        }
        rows.push(row);
    }
    if columns.is_empty() {
        return Err(input.refusal("it has no rows; a table needs a header and at least one"));
    }
    for row in rows.iter_mut() {
        row.resize(columns.len(), "NULL".to_owned());
    }
    let rows = rows.iter().map(|row| format!("({})", row.join(",")));
    let names = Vec::from_iter(columns.iter().map(|column| quoted(column, '"')));
    Ok(format!(
        "CREATE TEMP TABLE {} ({}) AS VALUES {}",
        quoted(name, '"'),
        names.join(", "),
        Vec::from_iter(rows).join(",")
    ))
}

fn quoted(text: &str, quote: char) -> String {
    format!("{quote}{}{quote}", text.replace(quote, &format!("{quote}{quote}")))
}

/// An array or an object is its text.
fn literal(json: &RawValue) -> String {
    match json.get() {
        text if text.starts_with('"') => quoted(&serde_json::from_str(text).unwrap_or_else(|_| text.to_owned()), '\''),
        text if text.starts_with(['[', '{']) => quoted(text, '\''),
        plain => plain.to_owned(),
    }
}
