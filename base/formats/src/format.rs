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
    /// InfluxDB line protocol. Each point is an item: a JSON object of its tags and fields.
    Influx,
    /// An Excel workbook. A decoder takes one of its sheets, from [`sheet_as_csv`](crate::sheet_as_csv).
    Workbook,
    /// The whole input is one item.
    Bytes,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "`{0}` is not a format; write `jsonl`, `json`, `csv`, `xlsx`, `influx`, `senml`, `sensml`, `xml`, `lines` or `binary`"
)]
pub struct FormatError(String);

const WORKBOOK_TYPE: &str = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet";
/// InfluxDB has no media type of its own.
const INFLUX_TYPE: &str = "application/vnd.influxdb.line-protocol";

impl Format {
    /// The format that a `Content-Type` header names. Any other type is one item of bytes.
    pub fn from_content_type(header: &str) -> Self {
        let essence = header.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        match essence.as_str() {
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
            WORKBOOK_TYPE => Self::Workbook,
            INFLUX_TYPE => Self::Influx,
            _ if essence.starts_with("image/") => Self::Bytes,
            _ if essence.ends_with("+json") => Self::Json,
            _ if essence.ends_with("+xml") => Self::Xml,
            _ => Self::Bytes,
        }
    }

    pub fn is_table(self) -> bool {
        matches!(self, Self::Csv | Self::Workbook)
    }

    /// Whether the format itself says when each item was taken.
    pub fn has_own_times(self) -> bool {
        matches!(self, Self::Senml | Self::SenmlStream | Self::Influx)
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
            Self::Influx => INFLUX_TYPE,
            Self::Workbook => WORKBOOK_TYPE,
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
            "influx" | "lp" => Ok(Self::Influx),
            "xlsx" | "xlsm" => Ok(Self::Workbook),
            "binary" => Ok(Self::Bytes),
            _ => Err(FormatError(excerpt(name))),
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
            Self::Influx => "influx",
            Self::Workbook => "xlsx",
            Self::Bytes => "binary",
        })
    }
}
