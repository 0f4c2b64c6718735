//! The formats that readings come in, and their names.

use std::fmt;
use std::str::FromStr;

use hourglass_model::excerpt;

/// How input is cut into items.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// A JSON value on each line that is not blank.
    JsonLines,
    /// JSON values one after another. Each member of a top-level array is an item.
    Json,
    /// A table with any usual separator. Each row is an item: a JSON object.
    Csv,
    /// SenML packs in JSON. Each resolved record is an item, and those of a pack are in time order.
    Senml,
    /// The same as a stream: the records are items as they come, and the pack need not be closed.
    SenmlStream,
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
    #[error("`{0}` is not a format; write `jsonl`, `json`, `csv`, `senml`, `sensml`, `xml` or `lines`")]
    UnknownName(String),
    #[error(
        "the Content-Type `{0}` is not supported; send application/x-ndjson, application/json, text/csv, \
         application/senml+json, application/xml, text/plain or application/octet-stream"
    )]
    UnknownContentType(String),
    #[error("the charset `{0}` is not supported; send UTF-8")]
    Charset(String),
    #[error("of SenML only JSON is supported, and not `{0}`; send application/senml+json")]
    SenmlEncoding(String),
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
            "application/senml+json" => Self::Senml,
            "application/sensml+json" => Self::SenmlStream,
            _ if essence.starts_with("application/senml") || essence.starts_with("application/sensml") => {
                return Err(FormatError::SenmlEncoding(excerpt(essence)));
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

    /// The field in which every item of this format has its time.
    pub fn time_field(self) -> Option<&'static str> {
        matches!(self, Self::Senml | Self::SenmlStream).then_some("t")
    }

    /// The `Content-Type` under which to send this format.
    pub fn content_type(self) -> &'static str {
        match self {
            Self::JsonLines => "application/x-ndjson",
            Self::Json => "application/json",
            Self::Csv => "text/csv",
            Self::Senml => "application/senml+json",
            Self::SenmlStream => "application/sensml+json",
            Self::Xml => "application/xml",
            Self::Lines => "text/plain",
            Self::Bytes => "application/octet-stream",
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
            "senml" => Ok(Self::Senml),
            "sensml" => Ok(Self::SenmlStream),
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
            Self::Senml => "senml",
            Self::SenmlStream => "sensml",
            Self::Xml => "xml",
            Self::Lines => "lines",
            Self::Bytes => "bytes",
        })
    }
}
