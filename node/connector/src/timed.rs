//! Items whose event time travels beside their payload, one a line.
//!
//! ```text
//! {"time":"2026-12-25T08:00:01Z","data":{..}}
//! {"uptime":1041.25,"data":{..}}
//! {"time":null,"data":{..}}       takes the time of acceptance
//! ```
//!
//! `uptime` is in seconds on any steady clock of the sender, which says with each request what that clock reads. So a
//! sender needs no wall clock, and a body that is sent again is still the same body. A request may be long on its way,
//! so the sender may also say what the provider's clock read at that moment.

use std::borrow::Cow;
use std::io::Write;

use hourglass_formats::{DecodeOptions, check_json};
use hourglass_model::items::{Items, ItemsBuilder};
use hourglass_model::{PayloadKind, Timestamp, json_string};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

pub const MEDIA_TYPE: &str = "application/vnd.hourglass.timed+ndjson";
/// The oldest that a reading may be: a century.
const MAX_AGE_SECONDS: f64 = 3.2e9;

#[derive(Clone, Copy)]
pub enum When {
    Time(Timestamp),
    Uptime(f64),
    Accepted,
}

/// One moment, on the sender's clock and on the provider's.
#[derive(Clone, Copy)]
pub struct Moment {
    pub uptime: Option<f64>,
    pub wall: Timestamp,
    pub is_wall_suspect: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct BadLine {
    pub line: u64,
    pub is_too_large: bool,
    cause: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Line<'a> {
    #[serde(borrow, default, deserialize_with = "even_if_null")]
    time: Option<&'a RawValue>,
    uptime: Option<f64>,
    #[serde(borrow)]
    data: &'a RawValue,
}

fn even_if_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(deserializer).map(Some)
}

pub fn write_line(body: &mut Vec<u8>, when: When, json: &str) {
    let _ = match when {
        When::Time(time) => writeln!(body, r#"{{"time":"{time}","data":{json}}}"#),
        When::Accepted => writeln!(body, r#"{{"time":null,"data":{json}}}"#),
        When::Uptime(seconds) => writeln!(body, r#"{{"uptime":{seconds:.6},"data":{json}}}"#),
    };
}

pub fn content_type(uptime: f64, wall: Timestamp) -> String {
    format!("{MEDIA_TYPE}; uptime={uptime:.6}; time=\"{wall}\"")
}

impl Moment {
    /// Reads the moment from the parameters of a `Content-Type`. Without a `time` there, the provider's clock is used.
    pub fn named_in(content_type: &str, (now, is_wall_suspect): (Timestamp, bool)) -> Result<Moment, String> {
        let parameter = |wanted: &str| {
            let mut parameters = content_type.split(';').filter_map(|part| part.split_once('='));
            Some(parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))?.1.trim().trim_matches('"'))
        };
        let wall = parameter("time").map_or(Ok(now), str::parse);
        let wall = wall.map_err(|error| format!("the Content-Type's `time`: {error}"))?;
        Ok(Moment { uptime: parameter("uptime").and_then(|text| text.parse().ok()), wall, is_wall_suspect })
    }
}

pub fn pack(text: &str, now: Moment, options: &DecodeOptions) -> Result<Vec<Items>, BadLine> {
    let options = DecodeOptions { time_field: None, ..options.clone() };
    let mut items = ItemsBuilder::default();
    for (line, text) in (1..).zip(text.lines()).filter(|(_, text)| !text.trim().is_empty()) {
        let bad = |cause: String| BadLine { line, is_too_large: false, cause };
        let parsed: Line<'_> = serde_json::from_str(text)
            .map_err(|error| bad(format!(r#"{error}; write {{"time":..,"data":..}} or {{"uptime":..,"data":..}}"#)))?;
        let time = parsed.time(now).map_err(bad)?;
        let (json, _) = check_json(parsed.data.get(), &options)
            .map_err(|error| BadLine { is_too_large: error.is_too_large(), ..bad(format!("`data`: {error}")) })?;
        match time {
            Some(time) if parsed.uptime.is_some() && now.is_wall_suspect => {
                items.push_suspect(PayloadKind::Json, time, json.as_bytes())
            }
            _ => items.push(PayloadKind::Json, time, json.as_bytes()),
        }
    }
    Ok(items.finish())
}

impl Line<'_> {
    fn time(&self, now: Moment) -> Result<Option<Timestamp>, String> {
        let time = self.time.filter(|time| time.get() != "null");
        if self.time.is_some() && time.is_none() && self.uptime.is_none() {
            return Ok(None);
        }
        let time = match (time, self.uptime, now.uptime) {
            (Some(time), None, _) => {
                json_string(time.get()).unwrap_or(Cow::Borrowed(time.get())).parse().map_err(|error| format!("{error}"))
            }
            (None, Some(taken), Some(sent)) if (sent - taken).abs() < MAX_AGE_SECONDS => {
                Ok(Timestamp::from_micros(now.wall.as_micros().saturating_sub(((sent - taken) * 1e6).round() as i64)))
            }
            (None, Some(taken), Some(sent)) => {
                Err(format!("an `uptime` of {taken} s is not within a century of the Content-Type's {sent} s"))
            }
            (None, Some(_), None) => {
                Err("add `; uptime=SECONDS` to the Content-Type, with that clock's reading".into())
            }
            _ => Err("give either a `time` or an `uptime`".into()),
        };
        time.map(Some)
    }
}
