//! Tells the format of a file from its name and from how it starts.

use std::path::Path;

use crate::error::ItemError;
use crate::split::{Table, is_unmistakable_senml};
use crate::{DecodeOptions, Decoder, Format, Precision, Reading, Spelling, is_workbook, json_syntax};

/// More than this much of a file would not change a guess.
const SAMPLE_BYTES: usize = 64 << 10;
/// A title, the names, and two rows under them.
const MAX_HEADER_LINES: usize = 4;

impl Format {
    /// The format of a file by its extension and by how it starts. The name may end in `.gz`, and the bytes are then those inside.
    pub fn guess(file_name: Option<&str>, first_bytes: &[u8]) -> Self {
        if is_workbook(first_bytes) {
            return Self::Workbook;
        }
        let file_name = file_name.map(|name| name.strip_suffix(".gz").unwrap_or(name));
        let extension = file_name.and_then(|name| Path::new(name).extension()?.to_str()).unwrap_or_default();
        let sample = sample(first_bytes);
        let text = sample.trim_start_matches('\u{feff}').trim_start();
        let is_log_file = ["txt", "log", "dat"].iter().any(|known| extension.eq_ignore_ascii_case(known));
        match extension.parse() {
            Ok(Self::Json | Self::JsonLines | Self::Lines) | Err(_) if is_senml(text) => Self::Senml,
            Ok(Self::Json) if is_json_lines(text) => Self::JsonLines,
            Ok(Self::JsonLines) if is_one_array(text) => Self::Json,
            Ok(Self::Lines) | Err(_) if is_line_protocol(text) => Self::Influx,
            // A table with no valid header will be refused, which is better than publishing its numbers as text.
            _ if is_log_file && !text.starts_with(['{', '[', '<']) && Table::is_mostly_numbers(whole_lines(text)) => {
                Self::Csv
            }
            Ok(Self::Lines) if is_log_file => in_text_file(text),
            Ok(named) => named,
            Err(_) => by_content(text),
        }
    }
}

/// Whether input that has paused may so far be only the header of a table. A logger writes that long before its first row.
pub fn may_be_header(first_bytes: &[u8], has_time_field: bool) -> bool {
    let sample = sample(first_bytes);
    let whole = || lines(whole_lines(sample.trim_start_matches('\u{feff}')));
    // Lines of text have no fields, so the user has all but said that this is something else.
    Table::may_be_header(whole())
        || (has_time_field && whole().filter(|line| !line.starts_with('#')).count() <= MAX_HEADER_LINES)
}

/// The start of some input as text. It may be cut in the middle of a character.
fn sample(bytes: &[u8]) -> String {
    let bytes = &bytes[..bytes.len().min(SAMPLE_BYTES)];
    let text = encoding_rs::UTF_8.decode(bytes).0;
    if !text.contains('\0') {
        return text.into_owned();
    }
    // The decoder skips zero bytes between lines.
    text.split_inclusive(['\n', '\r']).map(|line| line.trim_start_matches('\0')).collect()
}

/// Names the kind of a file that holds no readings as text, such as `an image (png)`.
pub fn binary_kind(first_bytes: &[u8]) -> Option<String> {
    use infer::MatcherType::{Archive, Audio, Doc, Image, Text, Video};
    // Some signatures are ordinary letters, such as the `BM` of a bitmap and of the column `BMP280`.
    let has_control_bytes = first_bytes.iter().take(32).any(|byte| matches!(byte, 0..=8 | 14..=26));
    let is_text = encoding_rs::Encoding::for_bom(first_bytes).is_some() || !has_control_bytes;
    let is_binary = |found: &infer::Type| match found.extension() {
        "pdf" => true,
        "tar" => first_bytes.contains(&0),
        _ => !is_text,
    };
    let found = infer::get(first_bytes).filter(is_binary)?;
    let kind = match (found.matcher_type(), found.extension()) {
        (Text, _) => return None,
        (_, "xls" | "ods") => "a workbook in another format than xlsx",
        (Doc, _) | (_, "pdf") => "a document",
        (_, "sqlite") => "a database",
        (Image, _) => "an image",
        (Archive, _) => "an archive",
        (Audio | Video, _) => "a recording",
        _ => "a binary file",
    };
    Some(format!("{kind} ({})", found.extension()))
}

/// Logs also have lines such as `started port=80`, so every line must end in a long timestamp too.
fn is_line_protocol(text: &str) -> bool {
    let whole = whole_lines(text);
    let has_timestamp =
        |line: &str| line.rsplit(' ').next().is_some_and(|last| last.len() >= 10 && last.parse::<i64>().is_ok());
    let spelling = Spelling { precision: Some(Precision::NANOSECONDS), ..Spelling::default() };
    let mut decoder = Decoder::new(Format::Influx, DecodeOptions { spelling, ..DecodeOptions::default() });
    let mut points = lines(whole).filter(|line| !line.starts_with('#')).peekable();
    points.peek().is_some()
        && points.all(has_timestamp)
        && decoder.feed(whole.as_bytes(), &mut |_| {}).and_then(|()| decoder.finish(&mut |_| {})).is_ok()
}

/// What looks like broken JSON or XML is taken as such, so that it gets an error and is not published as text.
fn by_content(text: &str) -> Format {
    let first = lines(text).next().unwrap_or_default();
    let after_first = text.get(1..).unwrap_or_default();
    match text.chars().next() {
        Some('{') if is_json(first) => Format::JsonLines,
        Some('{') => Format::Json,
        Some('[') if is_json(first) && first.len() < text.trim_end().len() => Format::JsonLines,
        Some('[') if after_first.trim_start().starts_with(['{', '[', '"']) => Format::Json,
        // Lines of a log often start with a bracket too.
        Some('[') if check_syntax(first).err().is_none_or(|error| error.offset == Some(first.len())) => Format::Json,
        Some('<') if after_first.starts_with(|c: char| c.is_alphabetic() || "?!_".contains(c)) => Format::Xml,
        _ if !is_mostly_objects(text) && Table::is_start_of_one(text) => Format::Csv,
        _ if lines(whole_lines(text)).all(is_json) || is_mostly_objects(text) => Format::JsonLines,
        _ => Format::Lines,
    }
}

/// Prose may start with a bracket of any kind, so here JSON and XML have to give an item to count.
fn in_text_file(text: &str) -> Format {
    match by_content(text) {
        Format::Csv => Format::Csv,
        _ if text.is_empty() => Format::Lines,
        Format::Json if is_mostly_objects(text) && !is_one_array(text) => Format::JsonLines,
        Format::JsonLines if is_mostly_objects(text) || lines(whole_lines(text)).all(is_json) => Format::JsonLines,
        format if items(format, text).is_some_and(|items| !items.is_empty()) => format,
        _ => Format::Lines,
    }
}

/// The items that the text completes, or `None` if it has an error.
fn items(format: Format, text: &str) -> Option<Vec<String>> {
    let mut items = Vec::new();
    let mut keep = |reading: Reading<'_>| items.push(String::from_utf8_lossy(reading.payload).into_owned());
    Decoder::new(format, DecodeOptions::default()).feed(text.as_bytes(), &mut keep).ok().map(|()| items)
}

fn is_senml(text: &str) -> bool {
    text.starts_with('[') && items(Format::Json, text).is_some_and(|records| is_unmistakable_senml(&records))
}

/// Whether the text is JSON Lines. Arrays of objects, one on each line, are not: they are batches, whose members are
/// the items.
fn is_json_lines(text: &str) -> bool {
    let whole = || lines(if text.len() < SAMPLE_BYTES / 2 { text } else { whole_lines(text) });
    let is_one_object = || whole().count() == 1 && text.starts_with('{');
    (whole().count() > 1 || is_one_object()) && whole().all(|line| is_json(line) && !starts_array_of_objects(line))
}

fn is_one_array(text: &str) -> bool {
    let mut lines = lines(text);
    starts_array_of_objects(text) && (lines.next().is_some_and(|first| !first.ends_with(']')) || lines.next().is_none())
}

/// Recognises JSON Lines even if a comment, a banner or the end of a cut line comes first.
fn is_mostly_objects(text: &str) -> bool {
    2 * lines(text).filter(|line| line.starts_with("{\"") && line.ends_with('}')).count() >= lines(text).count()
}

fn starts_array_of_objects(text: &str) -> bool {
    text.strip_prefix('[').is_some_and(|members| members.trim_start().starts_with('{'))
}

fn is_json(text: &str) -> bool {
    check_syntax(text).is_ok()
}

fn check_syntax(json: &str) -> Result<(), ItemError> {
    json_syntax::check(json.as_bytes(), DecodeOptions::default().max_depth)
}

/// The text without its last line, which the sample may have cut.
fn whole_lines(text: &str) -> &str {
    text.rsplit_once(['\n', '\r']).map_or(text, |(whole, _)| whole)
}

/// The lines that are not blank, trimmed.
fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty())
}
