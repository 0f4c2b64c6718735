//! Turns one point of InfluxDB's line protocol into a JSON object.
//!
//! ```text
//! measurement,tag=value,.. field=1.5,count=3i,on=true,note="text" timestamp
//! ```

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use hourglass_model::{Timestamp, excerpt};

use crate::SpellingError;
use crate::json_syntax::write_string;

/// A timestamp that is read as nanoseconds and falls before 1971 was probably meant in another unit.
const FIRST_LIKELY_NANOS: i64 = 365 * 86_400 * 1_000_000_000;

/// The unit of the timestamps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Precision {
    nanos: i64,
}

/// Whether a point's measurement is written into its item, as `_measurement`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Measurement {
    #[default]
    Always,
    /// It is left out if it is this one, which is the topic.
    Unless(String),
    Never,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum InfluxError {
    #[error("the point has no measurement; start it with one, as in `climate,room=3 temp=21.5`")]
    NoMeasurement,
    #[error("the point has no fields; put a space before them, as in `climate,room=3 temp=21.5`")]
    NoFields,
    #[error("the {0} `{1}` is not written as KEY=VALUE; put `\\` before a space, a comma or `=` inside either")]
    Pair(&'static str, String),
    #[error(
        "the field `{0}` has the value `{1}`; write a finite number, an integer such as 3i, true, false, or \"text\""
    )]
    Value(String, String),
    #[error("the text of the field `{0}` is not closed; end it with a quote, and write a quote inside it as `\\\"`")]
    Unclosed(String),
    #[error("the {0} `{1}` is given twice; keep one")]
    Twice(&'static str, String),
    #[error("`{0}` is not a timestamp; write one whole number, from the years 1677 to 2262")]
    Timestamp(String),
    #[error("as nanoseconds, the timestamp `{0}` is in 1970; give its unit, as in --precision {1}")]
    Precision(i64, &'static str),
}

const PRECISIONS: [(&str, i64); 9] = [
    ("ns", 1),
    ("us", 1_000),
    ("ms", 1_000_000),
    ("s", 1_000_000_000),
    ("m", 60_000_000_000),
    ("h", 3_600_000_000_000),
    // As InfluxDB 1 spells them.
    ("n", 1),
    ("u", 1_000),
    ("µ", 1_000),
];

impl Precision {
    pub const NANOSECONDS: Precision = Precision { nanos: 1 };
}

impl FromStr for Precision {
    type Err = SpellingError;

    fn from_str(text: &str) -> Result<Self, SpellingError> {
        let found = PRECISIONS.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        let refusal = || SpellingError::new(text, "a precision", "`ns`, `us`, `ms` or `s`");
        found.map(|(_, nanos)| Self { nanos: *nanos }).ok_or_else(refusal)
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(PRECISIONS.iter().find(|(_, nanos)| *nanos == self.nanos).map_or("", |(name, _)| name))
    }
}

/// Writes points as JSON, in buffers that are used again.
#[derive(Default)]
pub(crate) struct PointWriter {
    pub(crate) json: Vec<u8>,
    /// Where each key is in `json`, without its closing quote, and whether it is a tag's.
    keys: Vec<(Range<usize>, bool)>,
}

impl PointWriter {
    /// Returns the point's measurement and its time.
    pub(crate) fn write<'a>(
        &mut self,
        mut line: &'a str,
        precision: Option<Precision>,
        shown: &Measurement,
    ) -> Result<(Cow<'a, str>, Option<Timestamp>), InfluxError> {
        self.json.clear();
        self.keys.clear();
        let measurement = take_name(&mut line, b", ");
        if measurement.is_empty() {
            return Err(InfluxError::NoMeasurement);
        }
        if matches!(shown, Measurement::Always) || matches!(shown, Measurement::Unless(topic) if *topic != measurement)
        {
            self.write_key("_measurement", true);
            write_string(&measurement, &mut self.json);
        }
        while let Some(rest) = line.strip_prefix(',') {
            line = rest;
            let key = self.take_key(&mut line, true)?;
            let value = take_name(&mut line, b", =");
            if value.is_empty() || line.starts_with('=') {
                return Err(InfluxError::Pair("tag", excerpt(&key)));
            }
            write_string(&value, &mut self.json);
        }
        line = line.trim_ascii_start();
        if line.is_empty() {
            return Err(InfluxError::NoFields);
        }
        loop {
            let key = self.take_key(&mut line, false)?;
            self.take_value(&mut line, &key)?;
            let Some(rest) = line.strip_prefix(',') else { break };
            line = rest;
        }
        self.json.push(b'}');
        self.separate_equal_keys()?;
        Ok((measurement, read_time(line, precision)?))
    }

    fn take_key<'a>(&mut self, line: &mut &'a str, is_tag: bool) -> Result<Cow<'a, str>, InfluxError> {
        let key = take_name(line, b", =");
        let rest = line.strip_prefix('=').filter(|_| !key.is_empty());
        *line = rest.ok_or_else(|| InfluxError::Pair(if is_tag { "tag" } else { "field" }, excerpt(&key)))?;
        self.write_key(&key, is_tag);
        Ok(key)
    }

    fn write_key(&mut self, key: &str, is_tag: bool) {
        self.json.push(if self.json.is_empty() { b'{' } else { b',' });
        let start = self.json.len();
        write_string(key, &mut self.json);
        self.keys.push((start + 1..self.json.len() - 1, is_tag));
        self.json.push(b':');
    }

    fn take_value(&mut self, line: &mut &str, key: &str) -> Result<(), InfluxError> {
        if let Some(rest) = line.strip_prefix('"') {
            *line = rest;
            let text = take_escaped(line, b"\"", b"\"\\");
            *line = line.strip_prefix('"').ok_or_else(|| InfluxError::Unclosed(excerpt(key)))?;
            write_string(&text, &mut self.json);
            return Ok(());
        }
        let (value, rest) = line.split_at(memchr::memchr2(b',', b' ', line.as_bytes()).unwrap_or(line.len()));
        *line = rest;
        let json: Option<Cow<'_, str>> = match value {
            _ if is_plain_number(value) => Some(value.into()),
            "t" | "T" | "true" | "True" | "TRUE" => Some("true".into()),
            "f" | "F" | "false" | "False" | "FALSE" => Some("false".into()),
            _ if let Some(digits) = value.strip_suffix('i') => {
                digits.parse::<i64>().ok().map(|it| it.to_string().into())
            }
            _ if let Some(digits) = value.strip_suffix('u') => {
                digits.parse::<u64>().ok().map(|it| it.to_string().into())
            }
            _ => value.parse().ok().and_then(serde_json::Number::from_f64).map(|it| it.to_string().into()),
        };
        self.json.extend(json.ok_or_else(|| InfluxError::Value(excerpt(key), excerpt(value)))?.as_bytes());
        Ok(())
    }

    /// A tag and a field may share a key. The tag's then gets the suffix `_tag`.
    fn separate_equal_keys(&mut self) -> Result<(), InfluxError> {
        let json = &self.json;
        self.keys.sort_unstable_by_key(|(key, is_tag)| (&json[key.clone()], *is_tag));
        let mut ends = Vec::new();
        for [(one, is_tag), (other, is_other_tag)] in self.keys.array_windows() {
            if json[one.clone()] != json[other.clone()] {
                continue;
            }
            let key = String::from_utf8_lossy(&json[one.clone()]);
            let renamed = format!("{key}_tag");
            if is_tag == is_other_tag
                || self.keys.binary_search_by_key(&renamed.as_bytes(), |it| &json[it.0.clone()]).is_ok()
            {
                return Err(InfluxError::Twice(if *is_tag { "tag" } else { "field" }, excerpt(&key)));
            }
            ends.push(other.end);
        }
        if !ends.is_empty() {
            ends.sort_unstable();
            let starts = [0].into_iter().chain(ends.clone());
            let pieces =
                Vec::from_iter(starts.zip(ends.into_iter().chain([json.len()])).map(|(from, to)| &json[from..to]));
            self.json = pieces.join(&b"_tag"[..]);
        }
        Ok(())
    }
}

/// Whether the text is a JSON number as it stands, and short enough to be finite.
fn is_plain_number(text: &str) -> bool {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, "0"));
    let is_digits = |part: &str| (1..100).contains(&part.len()) && part.bytes().all(|byte| byte.is_ascii_digit());
    is_digits(whole) && is_digits(fraction) && (whole.len() == 1 || !whole.starts_with('0'))
}

fn take_name<'a>(line: &mut &'a str, ends: &[u8]) -> Cow<'a, str> {
    take_escaped(line, ends, ends)
}

/// Takes text up to the first of `ends` that is not escaped. A backslash stays, unless it is before one of `escapable`.
fn take_escaped<'a>(line: &mut &'a str, ends: &[u8], escapable: &[u8]) -> Cow<'a, str> {
    let bytes = line.as_bytes();
    let mut unescaped = String::new();
    let mut from = 0;
    let mut at = 0;
    while at < bytes.len() && !ends.contains(&bytes[at]) {
        if bytes[at] == b'\\' && bytes.get(at + 1).is_some_and(|next| escapable.contains(next)) {
            unescaped.push_str(&line[from..at]);
            at += 1;
            from = at;
        }
        at += 1;
    }
    let last = &line[from..at];
    *line = &line[at..];
    if from == 0 { last.into() } else { (unescaped + last).into() }
}

fn read_time(rest: &str, precision: Option<Precision>) -> Result<Option<Timestamp>, InfluxError> {
    let text = rest.trim_ascii();
    if text.is_empty() {
        return Ok(None);
    }
    let count = text.parse::<i64>().ok().filter(|_| rest.starts_with(' '));
    let nanos = count.and_then(|count| count.checked_mul(precision.unwrap_or(Precision::NANOSECONDS).nanos));
    let nanos = nanos.ok_or_else(|| InfluxError::Timestamp(excerpt(text)))?;
    if precision.is_none() && (0..FIRST_LIKELY_NANOS).contains(&nanos) {
        let fits = |(_, unit): &&(&str, i64)| nanos.saturating_mul(*unit) >= FIRST_LIKELY_NANOS;
        return Err(InfluxError::Precision(nanos, PRECISIONS[..4].iter().find(fits).map_or("s", |(name, _)| name)));
    }
    Ok(Some(Timestamp::from_micros(nanos.div_euclid(1000))))
}
