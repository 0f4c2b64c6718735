//! Durations and sizes as people write them. The arithmetic is in integers, so `0.1s` is exact.

use std::time::Duration;

use crate::excerpt;

const SECOND: u128 = 1_000_000_000;
const DAY: u128 = 86_400 * SECOND;
/// Added to a present-day time, this still fits in 64 bits of nanoseconds.
const MAX_YEARS: u128 = 500;

/// Nanoseconds in each unit, with its spellings. The first spelling is the one that is printed.
const TIME_UNITS: [(u128, &[&str]); 9] = [
    (365 * DAY, &["y", "yr", "yrs", "year", "years"]),
    (7 * DAY, &["w", "wk", "wks", "week", "weeks"]),
    (DAY, &["d", "day", "days"]),
    (3600 * SECOND, &["h", "hr", "hrs", "hour", "hours"]),
    (60 * SECOND, &["m", "min", "mins", "minute", "minutes"]),
    (SECOND, &["s", "sec", "secs", "second", "seconds"]),
    (1_000_000, &["ms", "msec", "msecs", "millis", "millisecond", "milliseconds"]),
    (1_000, &["us", "µs", "μs", "usec", "micros", "microsecond", "microseconds"]),
    (1, &["ns", "nsec", "nanos", "nanosecond", "nanoseconds"]),
];

const SIZE_PREFIXES: [(&str, &str); 6] =
    [("K", "kilo"), ("M", "mega"), ("G", "giga"), ("T", "tera"), ("P", "peta"), ("E", "exa")];

/// Why a text is not a duration or a size.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum UnitError {
    #[error("`{0}` is not a duration; write a number and a unit (ms, s, m, h or d), such as `500ms` or `1h30m`")]
    NotADuration(String),
    #[error("`{0}` has no unit; write `{0}s` for seconds, or use ms, m, h or d")]
    NoUnit(String),
    #[error("`{0}` is too long; the longest duration is {MAX_YEARS} years")]
    TooLong(String),
    #[error("`{0}` is not a size; write a number of bytes, or add a unit, such as `64MB` or `1GiB`")]
    NotASize(String),
    #[error("`{0}` is too large; a size must be below 16 EiB")]
    TooLarge(String),
}

/// Reads `500ms`, `5 sec`, `1h30m` or `1.5h`. The only number that needs no unit is 0.
pub fn parse_duration(text: &str) -> Result<Duration, UnitError> {
    let unreadable = || UnitError::NotADuration(excerpt(text));
    let lower = text.trim().to_lowercase();
    let mut rest = lower.as_str();
    let mut nanos = 0u128;
    loop {
        let (number, unit, after) = split_term(rest);
        if unit.is_empty() && number == lower {
            return match scale(number, SECOND).ok_or_else(unreadable)? {
                0 => Ok(Duration::ZERO),
                _ => Err(UnitError::NoUnit(excerpt(number))),
            };
        }
        let (size, _) = TIME_UNITS.iter().find(|(_, names)| names.contains(&unit)).ok_or_else(unreadable)?;
        nanos = nanos.saturating_add(scale(number, *size).ok_or_else(unreadable)?);
        rest = after;
        if rest.is_empty() {
            break;
        }
    }
    if nanos > MAX_YEARS * 365 * DAY {
        return Err(UnitError::TooLong(excerpt(text)));
    }
    Ok(Duration::from_nanos(nanos as u64))
}

/// Writes a duration exactly, such as `1h30m`, in a form that [`parse_duration`] reads back.
pub fn format_duration(duration: Duration) -> String {
    let mut left = duration.as_nanos();
    let mut text = String::new();
    for (size, names) in TIME_UNITS.iter().filter(|(size, _)| *size <= DAY) {
        if left >= *size {
            text += &format!("{}{}", left / size, names[0]);
            left %= size;
        }
    }
    if text.is_empty() { "0s".into() } else { text }
}

/// Reads the time between two samples.
pub fn parse_interval(text: &str) -> Result<Duration, String> {
    match parse_duration(text).map_err(|error| error.to_string())? {
        interval if interval < Duration::from_millis(1) => Err("a sampling interval is at least 1ms".into()),
        interval => Ok(interval),
    }
}

/// Reads `64MB` (powers of 1000), `1GiB` (powers of 1024) or a bare number of bytes, in any case.
pub fn parse_size(text: &str) -> Result<u64, UnitError> {
    let (number, unit, rest) = split_term(text.trim());
    let bytes = size_unit(unit).filter(|_| rest.is_empty()).and_then(|size| scale(number, size));
    let bytes = bytes.ok_or_else(|| UnitError::NotASize(excerpt(text)))?;
    u64::try_from(bytes).map_err(|_| UnitError::TooLarge(excerpt(text)))
}

/// Writes a size for people to read, such as `512 B`, `1 MiB`, `64 MB` or `1.5 GiB`. It may round.
pub fn format_size(bytes: u64) -> String {
    if let Some((count, unit)) = whole_units(bytes).filter(|(count, _)| *count < 1000) {
        return format!("{count} {unit}");
    }
    match (bytes.max(1).ilog(1024) as usize).checked_sub(1) {
        Some(index) => format!("{:.1} {}iB", bytes as f64 / 1024f64.powi(index as i32 + 1), SIZE_PREFIXES[index].0),
        None => format!("{bytes} B"),
    }
}

/// The size as a count of the largest unit above a byte that divides it.
pub fn whole_units(bytes: u64) -> Option<(u64, String)> {
    let units = SIZE_PREFIXES
        .iter()
        .zip(1..)
        .flat_map(|((prefix, _), power)| [(1000u64.pow(power), prefix, "B"), (1024u64.pow(power), prefix, "iB")]);
    let (size, prefix, suffix) = units.filter(|(size, ..)| bytes >= *size && bytes.is_multiple_of(*size)).last()?;
    Some((bytes / size, format!("{prefix}{suffix}")))
}

fn size_unit(unit: &str) -> Option<u128> {
    let unit = unit.to_lowercase();
    let prefix = ["bytes", "byte", "b"].iter().find_map(|word| unit.strip_suffix(word)).unwrap_or(&unit);
    if prefix.is_empty() {
        return Some(1);
    }
    let (base, prefix) = prefix.strip_suffix('i').map_or((1000u128, prefix), |prefix| (1024, prefix));
    let index = SIZE_PREFIXES.iter().position(|(short, long)| short.eq_ignore_ascii_case(prefix) || *long == prefix)?;
    Some(base.pow(index as u32 + 1))
}

/// Splits off a leading number and the word after it.
fn split_term(text: &str) -> (&str, &str, &str) {
    let (number, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let rest = rest.trim_start();
    let (unit, rest) = rest.split_at(rest.find(|c: char| !c.is_alphabetic()).unwrap_or(rest.len()));
    (number, unit, rest.trim_start())
}

/// A decimal number times `size`, rounded down and saturating.
fn scale(number: &str, size: u128) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if (whole.is_empty() && fraction.is_empty()) || fraction.contains('.') {
        return None;
    }
    let times_size = |digit: u8| u128::from(digit - b'0') * size;
    let whole = whole.bytes().fold(0u128, |sum, digit| sum.saturating_mul(10).saturating_add(times_size(digit)));
    Some(whole.saturating_add(fraction.bytes().rev().fold(0, |sum, digit| (sum + times_size(digit)) / 10)))
}
