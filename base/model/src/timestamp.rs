//! Event time: a count of microseconds, and the ways in which people and devices write one.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::excerpt;

pub const SECOND: i64 = 1_000_000;
pub const DAY: i64 = 86_400 * SECOND;
/// 0000-01-01T00:00:00Z and the last microsecond of 9999: what RFC 3339 can write.
const EARLIEST: i64 = -62_167_219_200 * SECOND;
const LATEST: i64 = 253_402_300_800 * SECOND - 1;
/// The Gregorian calendar repeats after 400 years, which are this many days.
const DAYS_IN_ERA: i64 = 146_097;
/// Counting years from March puts the leap day last. This is the Unix epoch in days since 0000-03-01.
const EPOCH_DAY: i64 = 719_468;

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

enum Flaw {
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
        let (year, month, day) = date_of(micros.div_euclid(DAY));
        let (second, fraction) = (micros.rem_euclid(DAY) / SECOND, micros.rem_euclid(SECOND));
        let mut text = *b"0000-00-00T00:00:00.000000Z";
        let clock = [(11..13, second / 3600), (14..16, second / 60 % 60), (17..19, second % 60), (20..26, fraction)];
        for (places, mut number) in [(0..4, year), (5..7, month), (8..10, day)].into_iter().chain(clock) {
            for digit in text[places].iter_mut().rev() {
                *digit = b'0' + (number % 10) as u8;
                number /= 10;
            }
        }
        let last = if fraction % 1000 == 0 { 23 } else { 26 };
        text[last] = b'Z';
        f.pad(str::from_utf8(&text[..=last]).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for Timestamp {
    type Err = TimeError;

    fn from_str(text: &str) -> Result<Self, TimeError> {
        let trimmed = text.trim();
        let is_date = trimmed.as_bytes().get(..5).is_some_and(|head| head[4] == b'-' && head[3].is_ascii_digit());
        let micros = if is_date { read_calendar(Cursor(trimmed.as_bytes())) } else { read_unix(trimmed) };
        match micros.and_then(|micros| within(micros, EARLIEST, LATEST, "year")) {
            Ok(micros) => Ok(Self(micros)),
            Err(Flaw::Shape) => Err(TimeError::Unreadable(excerpt(text))),
            Err(Flaw::Range(part)) => Err(TimeError::OutOfRange { text: excerpt(text), part }),
        }
    }
}

fn within(number: i64, least: i64, most: i64, part: &'static str) -> Result<i64, Flaw> {
    if (least..=most).contains(&number) { Ok(number) } else { Err(Flaw::Range(part)) }
}

struct Cursor<'a>(&'a [u8]);

impl Cursor<'_> {
    fn take(&mut self, any_of: &[u8]) -> Option<u8> {
        let (first, rest) = self.0.split_first().filter(|(first, _)| any_of.contains(first))?;
        self.0 = rest;
        Some(*first)
    }

    fn expect(&mut self, any_of: &[u8]) -> Result<&mut Self, Flaw> {
        self.take(any_of).map(|_| self).ok_or(Flaw::Shape)
    }

    fn digit(&mut self) -> Option<i64> {
        self.take(b"0123456789").map(|digit| i64::from(digit - b'0'))
    }

    fn number(&mut self, digits: usize) -> Result<i64, Flaw> {
        (0..digits).try_fold(0, |number, _| Ok(number * 10 + self.digit().ok_or(Flaw::Shape)?))
    }
}

fn read_calendar(mut text: Cursor<'_>) -> Result<i64, Flaw> {
    let year = text.number(4)?;
    let month = within(text.expect(b"-")?.number(2)?, 1, 12, "month")?;
    let day = text.expect(b"-")?.number(2)?;
    let days = days_of(year, month, day);
    if date_of(days) != (year, month, day) {
        return Err(Flaw::Range("day"));
    }
    if text.0.is_empty() {
        return Ok(days * DAY);
    }
    let hour = within(text.expect(b"Tt ")?.number(2)?, 0, 23, "hour")?;
    let minute = within(text.expect(b":")?.number(2)?, 0, 59, "minute")?;
    let mut micros = days * DAY + (hour * 60 + minute) * 60 * SECOND;
    if text.take(b":").is_some() {
        // Unix time has no leap second, so the second before it is told twice.
        micros += within(text.number(2)?, 0, 60, "second")?.min(59) * SECOND;
        if text.take(b".,").is_some() {
            let mut place = SECOND / 10;
            micros += text.number(1)? * place;
            while let Some(digit) = text.digit() {
                place /= 10;
                micros += digit * place;
            }
        }
    }
    Ok(micros - read_offset(text)?)
}

fn read_offset(mut text: Cursor<'_>) -> Result<i64, Flaw> {
    text.take(b" ");
    if [&b""[..], b"Z", b"UTC", b"GMT"].iter().any(|utc| text.0.eq_ignore_ascii_case(utc)) {
        return Ok(0);
    }
    let sign = if text.take(b"+-").ok_or(Flaw::Shape)? == b'+' { 1 } else { -1 };
    let mut minutes = within(text.number(2)?, 0, 23, "offset")? * 60;
    if !text.0.is_empty() {
        text.take(b":");
        minutes += within(text.number(2)?, 0, 59, "offset")?;
    }
    if text.0.is_empty() { Ok(sign * minutes * 60 * SECOND) } else { Err(Flaw::Shape) }
}

/// Works on the digits, since a float cannot hold a time in nanoseconds.
fn read_unix(text: &str) -> Result<i64, Flaw> {
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let exponent: i16 = exponent.parse().map_err(|_| Flaw::Shape)?;
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = whole.bytes().chain(fraction.bytes());
    if whole.is_empty() || !digits.clone().all(|byte| byte.is_ascii_digit()) {
        return Err(Flaw::Shape);
    }
    let zeros = digits.clone().take_while(|digit| *digit == b'0').count();
    let whole_digits = whole.len() as i64 - zeros as i64 + i64::from(exponent);
    // Eleven digits of seconds reach the year 5138, and as milliseconds would lie before April 1973.
    let micros_digits = match whole_digits {
        ..=11 => whole_digits + 6,
        12..=14 => whole_digits + 3,
        15..=17 => whole_digits,
        18..=20 => whole_digits - 3,
        _ => return Err(Flaw::Range("year")),
    };
    let kept = digits.skip(zeros).chain(std::iter::repeat(b'0')).take(micros_digits.max(0) as usize);
    Ok(sign * kept.fold(0, |number, digit| number * 10 + i64::from(digit - b'0')))
}

fn days_before(year_of_era: i64) -> i64 {
    year_of_era * 365 + year_of_era / 4 - year_of_era / 100
}

pub fn days_of(year: i64, month: i64, day: i64) -> i64 {
    let year = year - i64::from(month <= 2);
    let day_of_year = (153 * ((month + 9) % 12) + 2) / 5 + day - 1;
    year.div_euclid(400) * DAYS_IN_ERA + days_before(year.rem_euclid(400)) + day_of_year - EPOCH_DAY
}

pub fn date_of(days: i64) -> (i64, i64, i64) {
    let (era, day) = ((days + EPOCH_DAY).div_euclid(DAYS_IN_ERA), (days + EPOCH_DAY).rem_euclid(DAYS_IN_ERA));
    let year_of_era = (day - day / 1460 + day / 36_524 - day / (DAYS_IN_ERA - 1)) / 365;
    let day_of_year = day - days_before(year_of_era);
    let from_march = (5 * day_of_year + 2) / 153;
    let month = (from_march + 2) % 12 + 1;
    (era * 400 + year_of_era + i64::from(month <= 2), month, day_of_year - (153 * from_march + 2) / 5 + 1)
}
