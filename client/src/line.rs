//! One line of a circuit or of an operator's input. A JSON payload is never parsed here, so it stays as it was sent.

use std::collections::BTreeMap;
use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use crate::Error;

/// An item, or a notice about the items.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Line {
    /// A reading.
    Item(Item),
    /// A change in a producer's state, or a report of lost readings.
    Notice(Notice),
}

impl Line {
    /// Reads one line of the items or input route. With this, a test can feed a [`Service`](crate::Service).
    pub fn parse(raw: impl Into<String>) -> Result<Self, Error> {
        let raw = raw.into();
        let unexpected = |error: &dyn fmt::Display| Error::Unexpected(format!("a line cannot be read: {error}"));
        let fields: Fields = serde_json::from_str(&raw).map_err(|error| unexpected(&error))?;
        let Fields { offset, producer, circuits, input, lost, history, reason, count, .. } = fields;
        let (None, Some(data)) = (&fields.notice, fields.data) else {
            let kind = fields.notice.unwrap_or(NoticeKind::Other(String::new()));
            let Fields { window, revision, missing, .. } = fields;
            let rows = fields.rows.into_iter().map(Payload::Json).collect();
            return Ok(Self::Notice(Notice {
                offset,
                kind,
                producer,
                lost,
                history,
                reason,
                count,
                window,
                revision,
                missing,
                rows,
                circuits,
                input,
                raw,
            }));
        };
        let text = || serde_json::from_str::<String>(data.get()).map_err(|error| unexpected(&error));
        let data = match fields.payload_type.as_deref() {
            Some("xml") => Payload::Xml(text()?),
            Some("text") => Payload::Text(text()?),
            Some("base64") => Payload::Bytes(BASE64_STANDARD.decode(text()?).map_err(|error| unexpected(&error))?),
            _ => Payload::Json(data),
        };
        let Fields { topic, epoch, seq, time, time_suspect, window, missing, approximate, bound, error, .. } = fields;
        let is_final = fields.is_final.unwrap_or(true);
        let producer = producer.unwrap_or_default();
        Ok(Self::Item(Item {
            offset,
            producer,
            topic,
            epoch,
            seq,
            time,
            time_suspect,
            window,
            is_final,
            missing,
            approximate,
            partial: fields.partial,
            attempt: fields.attempt,
            bound,
            error,
            data,
            circuits,
            input,
            raw,
        }))
    }

    /// Its place in the stream, from 1.
    pub fn offset(&self) -> u64 {
        match self {
            Self::Item(item) => item.offset,
            Self::Notice(notice) => notice.offset,
        }
    }

    /// The JSON as the node sent it, without the line break.
    pub fn raw(&self) -> &str {
        match self {
            Self::Item(item) => &item.raw,
            Self::Notice(notice) => &notice.raw,
        }
    }
}

/// One reading. `producer`, `epoch` and `seq` together identify it on any circuit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Item {
    /// Its place in the stream, from 1.
    pub offset: u64,
    /// The endpoint that published it.
    pub producer: String,
    /// The topic that it was published on.
    pub topic: String,
    /// Which run of its producer's provider accepted it.
    pub epoch: String,
    /// Its producer's sequence number.
    pub seq: u64,
    /// Its event time, in RFC 3339.
    pub time: String,
    /// Whether it was timed by a clock known to be wrong.
    pub time_suspect: bool,
    /// The window that a query's row is for. A [revision](NoticeKind::Revised) may replace its rows.
    pub window: Option<Window>,
    /// False only for a query's provisional row, which a final one will follow.
    pub is_final: bool,
    /// The producers that a query's row did not wait for.
    pub missing: Vec<String>,
    /// Whether a best-effort query worked the row out from a sample.
    pub approximate: bool,
    /// Whether `from` or `until` cuts its window.
    pub partial: bool,
    /// On a provisional row of a range that cannot end. The rows of a later attempt replace those of an earlier one.
    pub attempt: Option<u64>,
    /// The relative error of a tracked query's row, over all that the producers in `missing` have reported and all
    /// that the others have.
    pub bound: Option<f64>,
    /// What that comes to, by column, for those whose counts or sums have a figure.
    pub error: BTreeMap<String, f64>,
    /// What was published, or a query's row.
    pub data: Payload,
    /// In an operator's input, the circuits that it follows.
    pub circuits: Vec<String>,
    /// In an operator's input, which of the operator's children it came from, from 0.
    pub input: usize,
    raw: String,
}

impl Item {
    /// The JSON as the node sent it, without the line break.
    pub fn raw(&self) -> &str {
        &self.raw
    }
}

/// A span of event time.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Window {
    /// Its first instant, in RFC 3339.
    pub start: String,
    /// The first instant after it.
    pub end: String,
}

/// A change in a producer's state, or a report of lost readings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Notice {
    /// Its place in the stream, from 1.
    pub offset: u64,
    /// What happened.
    pub kind: NoticeKind,
    /// The producer that it concerns. A gap from corruption at the consumer's provider has none.
    pub producer: Option<String>,
    /// How many items a gap cost, where that can be known.
    pub lost: Option<u64>,
    /// A gap's items were gone before the circuit was created, so it is no loss.
    pub history: bool,
    /// Why there is a gap, or why a query failed.
    pub reason: Option<String>,
    /// How many items came late.
    pub count: Option<u64>,
    /// The window that was revised, or that failed.
    pub window: Option<Window>,
    /// How often that window has been revised.
    pub revision: Option<u64>,
    /// The producers that a revision still lacks.
    pub missing: Vec<String>,
    /// All of the window's rows after a revision, or all of `producer`'s if it names one. With none, they are withdrawn.
    pub rows: Vec<Payload>,
    /// In an operator's input, the circuits that it concerns.
    pub circuits: Vec<String>,
    /// In an operator's input, which of the operator's children it concerns, from 0.
    pub input: usize,
    raw: String,
}

/// What a notice is about. The first four come only on a circuit with `notify="true"`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NoticeKind {
    /// A producer joined the circuit.
    Joined,
    /// A producer went out of reach.
    Disconnected,
    /// It is back.
    Reconnected,
    /// It has ended, and all its items are delivered.
    Ended,
    /// Items were lost.
    Gap,
    /// Late items have changed the rows of a window that was final.
    Revised,
    /// An item came too late even to revise its window.
    Late,
    /// A query or a module has stopped, and gives no more. With a `window`, only that has failed.
    Failed,
    /// A notice, or a kind of line, that is newer than this library.
    #[serde(untagged)]
    Other(String),
}

/// What an item carries.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Payload {
    /// JSON as it was sent: key order, 64-bit integers and the spelling of numbers.
    Json(Box<RawValue>),
    /// An XML document.
    Xml(String),
    /// Any text.
    Text(String),
    /// Any bytes.
    Bytes(Vec<u8>),
}

impl Payload {
    /// A value as a JSON payload.
    pub fn json(value: &(impl Serialize + ?Sized)) -> Result<Self, Error> {
        Ok(Self::Json(serde_json::value::to_raw_value(value)?))
    }

    /// Reads a JSON payload into a type of yours. Any other payload is an error.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Error> {
        match self {
            Self::Json(json) => Ok(serde_json::from_str(json.get())?),
            _ => Err(Error::Json(serde::de::Error::custom("the payload is not JSON"))),
        }
    }
}

/// JSON, XML and text as they are, and bytes in Base64.
impl fmt::Display for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Json(json) => f.write_str(json.get()),
            Self::Xml(text) | Self::Text(text) => f.write_str(text),
            Self::Bytes(bytes) => f.write_str(&BASE64_STANDARD.encode(bytes)),
        }
    }
}

#[derive(Deserialize)]
struct Fields {
    offset: u64,
    notice: Option<NoticeKind>,
    producer: Option<String>,
    #[serde(default)]
    topic: String,
    #[serde(default)]
    epoch: String,
    #[serde(default)]
    seq: u64,
    #[serde(default)]
    time: String,
    #[serde(default)]
    time_suspect: bool,
    #[serde(rename = "type")]
    payload_type: Option<String>,
    #[serde(default, deserialize_with = "even_if_null")]
    data: Option<Box<RawValue>>,
    window: Option<Window>,
    #[serde(rename = "final")]
    is_final: Option<bool>,
    #[serde(default)]
    missing: Vec<String>,
    #[serde(default)]
    approximate: bool,
    #[serde(default)]
    partial: bool,
    attempt: Option<u64>,
    revision: Option<u64>,
    #[serde(default)]
    rows: Vec<Box<RawValue>>,
    bound: Option<f64>,
    #[serde(default)]
    error: BTreeMap<String, f64>,
    count: Option<u64>,
    lost: Option<u64>,
    #[serde(default)]
    history: bool,
    reason: Option<String>,
    #[serde(default)]
    circuits: Vec<String>,
    #[serde(default)]
    input: usize,
}

/// `null` is a payload like any other, which `Option` alone would take for an absent one.
fn even_if_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(deserializer).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn payload(fields: &str) -> Payload {
        match Line::parse(format!(r#"{{"offset":1,{fields}}}"#)).unwrap() {
            Line::Item(item) => item.data,
            notice => panic!("{notice:?}"),
        }
    }

    #[test]
    fn json_stays_as_it_was_sent() {
        for json in [r#"{"z":1.50,"a":18446744073709551615,"e":1E400}"#, "null", r#""text""#] {
            assert_eq!(payload(&format!(r#""data":{json}"#)).to_string(), json);
        }
    }

    #[test]
    fn other_payloads_are_decoded() {
        assert!(matches!(payload(r#""type":"xml","data":"<a>\n</a>""#), Payload::Xml(xml) if xml == "<a>\n</a>"));
        assert!(matches!(payload(r#""type":"base64","data":"AP8=""#), Payload::Bytes(bytes) if bytes == [0, 255]));
    }

    #[test]
    fn a_notice_from_a_newer_node_is_still_a_notice() {
        let line = Line::parse(r#"{"offset":4,"notice":"moved","producer":null,"to":"x"}"#).unwrap();
        assert!(
            matches!(line, Line::Notice(Notice { offset: 4, kind: NoticeKind::Other(kind), .. }) if kind == "moved")
        );
    }
}
