//! Durations and sizes as people write them. `jiff` and `bytesize` parse them in integers, so `0.1s` is exact.

use std::time::Duration;

use bytesize::ByteSize;
use jiff::SpanRelativeTo;
use jiff::fmt::friendly::SpanParser;

use crate::excerpt;

const SECOND: u128 = 1_000_000_000;
const DAY: u128 = 86_400 * SECOND;
/// Added to a present-day time, this still fits in 64 bits of nanoseconds.
const MAX_YEARS: u128 = 500;

/// The units that durations are printed in, with their nanoseconds. Printed durations are stored and compared, as in
/// the HCDL of a named circuit, so their form must not change with a library's.
const TIME_UNITS: [(u128, &str); 7] =
    [(DAY, "d"), (3600 * SECOND, "h"), (60 * SECOND, "m"), (SECOND, "s"), (1_000_000, "ms"), (1_000, "us"), (1, "ns")];

const SIZE_PREFIXES: [&str; 6] = ["K", "M", "G", "T", "P", "E"];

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
    let too_long = || UnitError::TooLong(excerpt(text));
    let lower = text.trim().to_lowercase();
    // `jiff` would also take a sign, a time of day, and the comma of `1,000s` as a decimal mark.
    if lower.contains(['+', '-', ':', ',']) {
        return Err(unreadable());
    }
    if let Some(number) = lower.parse::<f64>().ok().filter(|_| !lower.contains(char::is_alphabetic)) {
        return if number == 0.0 { Ok(Duration::ZERO) } else { Err(UnitError::NoUnit(excerpt(&lower))) };
    }
    let span = SpanParser::new().parse_span(&lower).map_err(|error| {
        let overflows = |digits: &str| !digits.is_empty() && digits.parse::<i64>().is_err();
        if error.is_range() || lower.split(|c: char| !c.is_ascii_digit()).any(overflows) {
            too_long()
        } else {
            unreadable()
        }
    })?;
    // A year counts as 365 days. A month has no fixed length, so `jiff` refuses it here.
    let rest = span.years(0).to_duration(SpanRelativeTo::days_are_24_hours());
    let rest = rest.ok().filter(|_| !span.is_negative()).ok_or_else(unreadable)?;
    let nanos = u128::from(span.get_years().unsigned_abs()) * 365 * DAY + rest.unsigned_abs().as_nanos();
    if nanos > MAX_YEARS * 365 * DAY {
        return Err(too_long());
    }
    Ok(Duration::from_nanos(nanos as u64))
}

/// Writes a duration exactly, such as `1h30m`, in a form that [`parse_duration`] reads back.
pub fn format_duration(duration: Duration) -> String {
    let mut left = duration.as_nanos();
    let mut text = String::new();
    for (size, unit) in TIME_UNITS {
        if left >= size {
            text += &format!("{}{unit}", left / size);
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
    match text.trim().parse() {
        // `bytesize` saturates.
        Ok(ByteSize(u64::MAX)) => Err(UnitError::TooLarge(excerpt(text))),
        Ok(ByteSize(bytes)) => Ok(bytes),
        Err(_) => Err(UnitError::NotASize(excerpt(text))),
    }
}

/// Writes a size for people to read, such as `512 B`, `1 MiB`, `64 MB` or `1.5 GiB`. It may round.
pub fn format_size(bytes: u64) -> String {
    if let Some((count, unit)) = whole_units(bytes).filter(|(count, _)| *count < 1000) {
        return format!("{count} {unit}");
    }
    match (bytes.max(1).ilog(1024) as usize).checked_sub(1) {
        Some(index) => format!("{:.1} {}iB", bytes as f64 / 1024f64.powi(index as i32 + 1), SIZE_PREFIXES[index]),
        None => format!("{bytes} B"),
    }
}

/// The size as a count of the largest unit above a byte that divides it.
pub fn whole_units(bytes: u64) -> Option<(u64, String)> {
    let units = SIZE_PREFIXES
        .iter()
        .zip(1..)
        .flat_map(|(prefix, power)| [(1000u64.pow(power), prefix, "B"), (1024u64.pow(power), prefix, "iB")]);
    let (size, prefix, suffix) = units.filter(|(size, ..)| bytes >= *size && bytes.is_multiple_of(*size)).last()?;
    Some((bytes / size, format!("{prefix}{suffix}")))
}
