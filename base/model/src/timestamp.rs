//! Event time: a count of microseconds, and the ways in which people and devices write one.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::SignedDuration;
use jiff::civil::{Date, DateTime, date};
use jiff::fmt::temporal::Pieces;
use serde::{Deserialize, Serialize};

use crate::excerpt;

pub const SECOND: i64 = 1_000_000;
pub const DAY: i64 = 86_400 * SECOND;
/// 0000-01-01T00:00:00Z and the last microsecond of 9999: what RFC 3339 can write.
const EARLIEST: i64 = -62_167_219_200 * SECOND;
const LATEST: i64 = 253_402_300_800 * SECOND - 1;
const EPOCH: DateTime = date(1970, 1, 1).at(0, 0, 0, 0);
/// The Gregorian calendar repeats after 400 years. `jiff` stops at the year 9999 and a timestamp does not, so
/// [`date_of`] and [`days_of`] ask it only about the first cycle.
const YEARS_IN_CYCLE: i64 = 400;
const DAYS_IN_CYCLE: i64 = 146_097;

/// An instant, in microseconds since the Unix epoch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Timestamp(i64);

/// Why a text is not a time.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TimeError {
    #[error(
        "`{0}` is not a time; write RFC 3339 (2026-12-25T08:00:00Z), YYYY-MM-DD HH:MM:SS (UTC), \
         or Unix seconds, milliseconds, microseconds or nanoseconds"
    )]
    Unreadable(String),
    #[error("`{text}` is not a time: its {part} is out of range")]
    OutOfRange { text: String, part: &'static str },
}

enum ParseFailure {
    Shape,
    Range(&'static str),
}

impl Timestamp {
    pub const MIN: Self = Self(i64::MIN);
    pub const MAX: Self = Self(i64::MAX);

    pub const fn from_micros(micros: i64) -> Self {
        Self(micros)
    }

    pub const fn as_micros(self) -> i64 {
        self.0
    }

    pub fn saturating_sub(self, duration: Duration) -> Self {
        Self::from_micros(self.as_micros().saturating_sub_unsigned(duration.as_micros().try_into().unwrap_or(u64::MAX)))
    }

    pub fn saturating_add(self, duration: Duration) -> Self {
        Self::from_micros(self.as_micros().saturating_add_unsigned(duration.as_micros().try_into().unwrap_or(u64::MAX)))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let micros = |span: Duration| i64::try_from(span.as_micros()).unwrap_or(i64::MAX);
        Self(time.duration_since(UNIX_EPOCH).map_or_else(|before| -micros(before.duration()), micros))
    }
}

/// RFC 3339 in UTC, with three fraction digits, or six when needed. Clamps to the years 0000 to 9999.
impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let micros = self.0.clamp(EARLIEST, LATEST);
        let civil = EPOCH + SignedDuration::from_micros(micros);
        let digits = if micros % 1000 == 0 { 3 } else { 6 };
        match f.width() {
            None => write!(f, "{civil:.digits$}Z"),
            Some(_) => f.pad(&format!("{civil:.digits$}Z")),
        }
    }
}

impl FromStr for Timestamp {
    type Err = TimeError;

    fn from_str(text: &str) -> Result<Self, TimeError> {
        let trimmed = text.trim();
        let is_date = trimmed.as_bytes().get(..5).is_some_and(|head| head[4] == b'-' && head[3].is_ascii_digit());
        let micros = if is_date { read_calendar(trimmed) } else { read_unix(trimmed) };
        match micros.and_then(|micros| within(micros, EARLIEST, LATEST, "year")) {
            Ok(micros) => Ok(Self(micros)),
            Err(ParseFailure::Shape) => Err(TimeError::Unreadable(excerpt(text))),
            Err(ParseFailure::Range(part)) => Err(TimeError::OutOfRange { text: excerpt(text), part }),
        }
    }
}

fn within(number: i64, least: i64, most: i64, part: &'static str) -> Result<i64, ParseFailure> {
    if (least..=most).contains(&number) { Ok(number) } else { Err(ParseFailure::Range(part)) }
}

/// Reads `YYYY-MM-DD`, with an optional time of day and offset. Without an offset the time is in UTC.
fn read_calendar(text: &str) -> Result<i64, ParseFailure> {
    const DATE_BYTES: usize = "YYYY-MM-DD".len();
    const MAX_LOCAL_BYTES: usize = "YYYY-MM-DDTHH:MM:SS.ffffff".len();
    // `jiff` would take `08-05` for an hour and an offset, and leave a zone's name in brackets unapplied.
    let has_minutes = text.as_bytes().get("YYYY-MM-DDTHH".len()) == Some(&b':');
    if !text.is_ascii() || text.contains('[') || (text.len() > DATE_BYTES && !has_minutes) {
        return Err(ParseFailure::Shape);
    }
    // Loggers also write a space before the offset, `UTC` in place of `Z`, and any number of fraction digits.
    let clock_bytes = text.bytes().skip(DATE_BYTES + 1).take_while(|byte| matches!(byte, b'0'..=b':' | b'.' | b','));
    let (local, zone) = text.split_at(text.len().min(DATE_BYTES + 1 + clock_bytes.count()));
    let has_long_fraction =
        local.len() > MAX_LOCAL_BYTES && local[MAX_LOCAL_BYTES..].bytes().all(|it| it.is_ascii_digit());
    let local = if has_long_fraction { &local[..MAX_LOCAL_BYTES] } else { local };
    let zone = zone.strip_prefix(' ').unwrap_or(zone);
    let is_utc = ["", "Z", "UTC", "GMT"].iter().any(|utc| zone.eq_ignore_ascii_case(utc));
    let standard: Cow<'_, str> = match is_utc {
        true => local.into(),
        false if local.len() + zone.len() == text.len() => text.into(),
        false => [local, zone].concat().into(),
    };

    let pieces = Pieces::parse(standard.as_ref()).map_err(|error| match error.is_range() {
        false => ParseFailure::Shape,
        true if local[..local.len().min(DATE_BYTES)].parse::<Date>().is_err() => ParseFailure::Range("month or day"),
        true => ParseFailure::Range("time of day or offset"),
    })?;
    let offset = pieces.to_numeric_offset().map_or(0, |offset| i64::from(offset.seconds()) * SECOND);
    let civil = pieces.date().to_datetime(pieces.time().unwrap_or_default());
    Ok(civil.duration_since(EPOCH).as_micros() as i64 - within(offset, 1 - DAY, DAY - 1, "offset")?)
}

/// Works on the digits, since a float cannot hold a time in nanoseconds.
fn read_unix(text: &str) -> Result<i64, ParseFailure> {
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let exponent: i16 = exponent.parse().map_err(|_| ParseFailure::Shape)?;
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = whole.bytes().chain(fraction.bytes());
    if whole.is_empty() || !digits.clone().all(|byte| byte.is_ascii_digit()) {
        return Err(ParseFailure::Shape);
    }
    let zeros = digits.clone().take_while(|digit| *digit == b'0').count();
    let whole_digits = whole.len() as i64 - zeros as i64 + i64::from(exponent);
    // The number of digits gives the unit. Eleven digits of seconds reach the year 5138, and as milliseconds would lie
    // before April 1973.
    let micros_digits = match whole_digits {
        ..=11 => whole_digits + 6,
        12..=14 => whole_digits + 3,
        15..=17 => whole_digits,
        18..=20 => whole_digits - 3,
        _ => return Err(ParseFailure::Range("year")),
    };
    let kept = digits.skip(zeros).chain(std::iter::repeat(b'0')).take(micros_digits.max(0) as usize);
    Ok(sign * kept.fold(0, |number, digit| number * 10 + i64::from(digit - b'0')))
}

/// The days from the Unix epoch to a date, which must exist.
pub fn days_of(year: i64, month: i64, day: i64) -> i64 {
    let cycles = (year - 1970).div_euclid(YEARS_IN_CYCLE);
    let in_first_cycle = date((year - cycles * YEARS_IN_CYCLE) as i16, month as i8, day as i8);
    cycles * DAYS_IN_CYCLE + in_first_cycle.duration_since(EPOCH.date()).as_hours() / 24
}

/// The year, month and day that lie `days` after the Unix epoch.
pub fn date_of(days: i64) -> (i64, i64, i64) {
    let date = EPOCH.date() + SignedDuration::from_hours(24 * days.rem_euclid(DAYS_IN_CYCLE));
    let year = i64::from(date.year()) + days.div_euclid(DAYS_IN_CYCLE) * YEARS_IN_CYCLE;
    (year, date.month().into(), date.day().into())
}
