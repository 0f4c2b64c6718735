//! The formats that readings come in, and how to tell which one some input has.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use hourglass_hcdl::{Utf16, excerpt};

use crate::split::Table;
use crate::{DecodeOptions, json_syntax};

/// More than this much of a file would not change a guess.
const SAMPLE_BYTES: usize = 64 << 10;

/// How input is cut into items.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// A JSON value on each line that is not blank.
    JsonLines,
    /// JSON values one after another. Each member of a top-level array is an item.
    Json,
    /// A table with any usual separator. Each row is an item: a JSON object.
    Csv,
    /// Each top-level element is an item.
    Xml,
    /// Each line that is not empty is an item of text.
    Lines,
    /// The whole input is one item.
    Bytes,
}

/// A format that is unknown, or that this version cannot read.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("`{0}` is not a format; write `jsonl`, `json`, `csv`, `xml` or `lines`")]
    UnknownName(String),
    #[error(
        "the Content-Type `{0}` is not supported; send application/x-ndjson, application/json, text/csv, \
         application/xml, text/plain or application/octet-stream"
    )]
    UnknownContentType(String),
    #[error("the charset `{0}` is not supported; send UTF-8")]
    Charset(String),
    #[error("{format} is not supported in this version; {mend}")]
    Unsupported { format: &'static str, mend: &'static str },
}

impl Format {
    /// The format that a `Content-Type` header names.
    pub fn from_content_type(header: &str) -> Result<Self, FormatError> {
        let header = header.to_ascii_lowercase();
        let mut parts = header.split(';').map(str::trim);
        let essence = parts.next().unwrap_or_default();
        let format = match essence {
            "application/octet-stream" => return Ok(Self::Bytes),
            "application/x-ndjson"
            | "application/ndjson"
            | "application/jsonl"
            | "application/x-jsonl"
            | "application/jsonlines"
            | "application/x-jsonlines"
            | "application/json-lines"
            | "text/jsonl" => Self::JsonLines,
            "application/json" | "text/json" => Self::Json,
            "application/xml" | "text/xml" => Self::Xml,
            "text/plain" => Self::Lines,
            "text/csv" | "application/csv" | "text/tab-separated-values" => Self::Csv,
            _ if essence.starts_with("application/senml") || essence.starts_with("application/sensml") => {
                let mend = "send application/json to publish the records as they are";
                return Err(FormatError::Unsupported { format: "SenML (application/senml+json)", mend });
            }
            _ if essence.ends_with("+json") => Self::Json,
            _ if essence.ends_with("+xml") => Self::Xml,
            _ => return Err(FormatError::UnknownContentType(excerpt(essence))),
        };
        let charset = parts.filter_map(|part| part.split_once('=')).find(|(name, _)| name.trim() == "charset");
        match charset.map(|(_, charset)| charset.trim().trim_matches('"')) {
            None | Some("utf-8" | "utf8" | "utf-16" | "utf-16le" | "utf-16be" | "us-ascii" | "ascii") => Ok(format),
            Some("windows-1252" | "cp1252" | "iso-8859-1" | "latin1") if format == Self::Csv => Ok(format),
            Some(other) => Err(FormatError::Charset(excerpt(other))),
        }
    }

    /// The `Content-Type` under which to send this format.
    pub fn content_type(self) -> &'static str {
        match self {
            Self::JsonLines => "application/x-ndjson",
            Self::Json => "application/json",
            Self::Csv => "text/csv",
            Self::Xml => "application/xml",
            Self::Lines => "text/plain",
            Self::Bytes => "application/octet-stream",
        }
    }

    /// The format of a file by its extension, or else by how it starts. Never [`Format::Bytes`].
    pub fn guess(file_name: Option<&str>, first_bytes: &[u8]) -> Result<Self, FormatError> {
        let extension = file_name.and_then(|name| Path::new(name).extension()?.to_str());
        match extension.unwrap_or_default().parse() {
            Err(FormatError::UnknownName(_)) => Ok(by_content(&sample(first_bytes))),
            named => named,
        }
    }
}

impl FromStr for Format {
    type Err = FormatError;

    fn from_str(name: &str) -> Result<Self, FormatError> {
        match name.trim().to_ascii_lowercase().as_str() {
            "jsonl" | "ndjson" => Ok(Self::JsonLines),
            "json" => Ok(Self::Json),
            "xml" => Ok(Self::Xml),
            "lines" | "txt" => Ok(Self::Lines),
            "csv" | "tsv" => Ok(Self::Csv),
            "senml" => Err(FormatError::Unsupported {
                format: "SenML (senml)",
                mend: "use `--format json` to publish the records as they are",
            }),
            _ => Err(FormatError::UnknownName(excerpt(name))),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::JsonLines => "jsonl",
            Self::Json => "json",
            Self::Csv => "csv",
            Self::Xml => "xml",
            Self::Lines => "lines",
            Self::Bytes => "bytes",
        })
    }
}

/// The start of some input as text. It may be cut in the middle of a character.
fn sample(bytes: &[u8]) -> String {
    let bytes = &bytes[..bytes.len().min(SAMPLE_BYTES)];
    match Utf16::detect(bytes) {
        Some(order) => {
            String::from_utf16_lossy(&bytes.as_chunks().0.iter().map(|pair| order.unit(*pair)).collect::<Vec<_>>())
        }
        None => String::from_utf8_lossy(bytes).into_owned(),
    }
}

/// What looks like broken JSON or XML is taken as such, so that it gets an error and is not published as text.
fn by_content(sample: &str) -> Format {
    let text = sample.trim_start_matches('\u{feff}').trim_start();
    let check = |text: &str| json_syntax::check(text.as_bytes(), DecodeOptions::default().max_depth);
    let whole_lines = text.rsplit_once(['\n', '\r']).map_or(text, |(whole, _)| whole);
    let first = text.split(['\n', '\r']).next().unwrap_or_default().trim_end();
    let after_first = text.get(1..).unwrap_or_default();
    match text.chars().next() {
        Some('{') if check(first).is_ok() => Format::JsonLines,
        Some('{') => Format::Json,
        Some('[') if check(first).is_ok() && first.len() < text.trim_end().len() => Format::JsonLines,
        Some('[') if after_first.trim_start().starts_with(['{', '[', '"']) => Format::Json,
        // Lines of a log often start with a bracket too.
        Some('[') if check(first).err().is_none_or(|flaw| flaw.offset == Some(first.len())) => Format::Json,
        Some('<') if after_first.starts_with(|c: char| c.is_alphabetic() || "?!_".contains(c)) => Format::Xml,
        _ if !is_mostly_objects(text) && Table::is_start_of_one(text) => Format::Csv,
        _ if whole_lines.split(['\n', '\r']).all(|line| line.trim().is_empty() || check(line).is_ok()) => {
            Format::JsonLines
        }
        _ if is_mostly_objects(text) => Format::JsonLines,
        _ => Format::Lines,
    }
}

/// As JSON Lines are when a comment, a banner or the end of a cut line comes first.
fn is_mostly_objects(text: &str) -> bool {
    let lines: Vec<_> = text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty()).collect();
    2 * lines.iter().filter(|line| line.starts_with("{\"") && line.ends_with('}')).count() >= lines.len()
}
