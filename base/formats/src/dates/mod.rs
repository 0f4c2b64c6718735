//! Reads the time field, in any usual spelling.
//!
//! A time that can be read in two ways is never guessed. The user says which is meant, or another time in the same
//! input shows it.

mod error;
mod joined;
mod local;
mod lookalike;
mod written;
mod zone_in_name;

use std::ops::{Range, RangeInclusive};

use hourglass_model::{TimeError, Timestamp, excerpt};
use jiff::civil::{Date, date};

pub(crate) use self::error::DateError;
pub(crate) use self::joined::{Joiner, check_neighbours, find_fields, is_date_alone};
use self::local::LocalTimes;
pub use self::local::RecentTimes;
use self::lookalike::lookalike;
pub(crate) use self::written::read_offset;
use self::written::{Clock, DateParts, Part, Zone};
use crate::{Dates, DecodeOptions};

const SECOND: i64 = 1_000_000;
/// The years 0000 to 9999, which RFC 3339 can write.
const WRITABLE: Range<i64> = -62_167_219_200 * SECOND..253_402_300_800 * SECOND;
/// The Unix epoch among a spreadsheet's days, in each of its two systems.
const SERIAL_EPOCH: f64 = 25_569.0;
const SERIAL_1904_EPOCH: f64 = 24_107.0;
/// A number is taken to look like a date only if that falls in these years.
const LIKELY_YEARS: RangeInclusive<i16> = 1970..=2099;
const LIKELY_SERIALS: Range<f64> = SERIAL_EPOCH..73_051.0;
/// Unix times in seconds from 1980 to 2069. Outside them, a count is more likely from another epoch, such as 1900 or 1904.
const LIKELY_SECONDS: Range<i64> = 315_532_800..3_155_760_000;
/// Finer units are likely only from 2000. As nanoseconds, Windows ticks fall in 1974, and .NET ticks in 1990.
const FIRST_LIKELY_FINE_SECOND: i64 = 946_684_800;
/// Seconds since the start of a recording are allowed for this long.
const ELAPSED_SECONDS: i64 = 365 * 86_400;
/// The seconds from the start of each count of ticks to the Unix epoch.
const TICK_EPOCHS: [(Dates, &str, i64); 2] =
    [(Dates::Filetime, "Windows ticks", 11_644_473_600), (Dates::DotNet, ".NET ticks", 62_135_596_800)];
/// As in POSIX, the two-digit years from this one on are 19xx, and the others 20xx.
const FIRST_SHORT_YEAR: i16 = 69;

/// Reads the times of one input, and remembers what they reveal about the order of day and month.
pub(crate) struct TimeReader {
    given: Option<Dates>,
    local: LocalTimes,
    /// The first date that could be read in only one order, and its line.
    order_evidence: Option<(Dates, String, u64)>,
    has_unix_time: bool,
    /// Whether a date of unknown order is accepted for now, because a later date may reveal the order.
    pub(crate) defers_ambiguity: bool,
    /// The first date that was accepted in that way, and its line.
    unresolved: Option<(String, u64)>,
}

/// Where a time was found, which decides what a bare number may mean.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TimeSource {
    /// A JSON number, which a program wrote.
    JsonNumber,
    Text,
    /// A table cell, which a spreadsheet may have written.
    Cell,
}

#[derive(Clone, Copy)]
pub(crate) struct Time {
    pub(crate) at: Timestamp,
    /// Whether the text as it stands gives this time to any reader of RFC 3339 and Unix time.
    pub(crate) is_standard: bool,
    has_clock: bool,
}

impl TimeReader {
    pub(crate) fn new(options: &DecodeOptions) -> Self {
        Self {
            given: options.spelling.dates,
            local: LocalTimes::new(options),
            order_evidence: None,
            has_unix_time: false,
            defers_ambiguity: false,
            unresolved: None,
        }
    }

    /// The `--dates` setting with which another reader would read any part of this input in the same way.
    pub(crate) fn dates(&self) -> Option<Dates> {
        let order = self.order_evidence.as_ref().map(|(order, ..)| *order);
        self.given.or(order).or(self.has_unix_time.then_some(Dates::Unix))
    }

    /// The first ambiguous date and its line, unless a later date has revealed the order.
    pub(crate) fn unresolved(&self) -> Option<(DateError, u64)> {
        self.unresolved
            .clone()
            .filter(|_| self.order_evidence.is_none())
            .map(|(text, line)| (DateError::Order(text), line))
    }

    pub(crate) fn set_now(&mut self, now: Timestamp) {
        self.local.set_now(now);
    }

    pub(crate) fn take_zone_from_unit(&mut self, unit: &str) {
        self.local.take_zone_from(&format!("time ({unit})"));
    }

    pub(crate) fn has_named_zone(&self) -> bool {
        self.local.has_named_zone()
    }

    pub(crate) fn recent(&self) -> RecentTimes {
        self.local.recent()
    }

    pub(crate) fn remark(&self) -> Option<String> {
        self.local.remark()
    }

    pub(crate) fn read(&mut self, text: &str, source: TimeSource, line: u64) -> Result<Time, DateError> {
        self.parse(text.trim(), source, line).inspect(|time| self.local.note(time.at, text, line))
    }

    fn parse(&mut self, text: &str, source: TimeSource, line: u64) -> Result<Time, DateError> {
        if is_number(text) {
            return self.number(text, source, line);
        }
        let standard = (text.as_bytes().get(4) == Some(&b'-')).then(|| text.parse().ok()).flatten();
        match standard {
            Some(at) if self.local.is_utc() => Ok(Time { at, is_standard: true, has_clock: true }),
            _ => self.written(text, line).map(|time| Time { is_standard: standard == Some(time.at), ..time }),
        }
    }

    /// Only the first number can be ambiguous, because a count of seconds eventually passes through every value.
    fn number(&mut self, text: &str, source: TimeSource, line: u64) -> Result<Time, DateError> {
        match self.given {
            Some(Dates::Serial) => return self.serial(text, SERIAL_EPOCH),
            Some(Dates::Serial1904) => return self.serial(text, SERIAL_1904_EPOCH),
            Some(given) if let Some((.., epoch)) = TICK_EPOCHS.iter().find(|(dates, ..)| *dates == given) => {
                let local = ticks(text, *epoch).ok_or_else(|| DateError::Unreadable(excerpt(text)))?;
                return self.in_zone(text, local, None, true);
            }
            _ => {}
        }
        let is_open = !self.has_unix_time && self.given != Some(Dates::Unix);
        let digits = text.find('.').unwrap_or(text.len());
        let is_likely = || text.get(..4).and_then(|year| year.parse().ok()).is_some_and(|y| LIKELY_YEARS.contains(&y));
        match digits {
            // As Unix time these would be six centuries away.
            14 | 17 if is_likely() => {
                if let Ok(time) = self.written(text, line) {
                    return Ok(time);
                }
            }
            8 | 10 | 12 if self.given == Some(Dates::YearFirst) => return self.written(text, line),
            8 | 12
                if is_open && source != TimeSource::JsonNumber && is_likely() && self.written(text, line).is_ok() =>
            {
                return Err(DateError::Compact(excerpt(text)));
            }
            _ if is_open && source == TimeSource::Cell && text.parse().is_ok_and(|n| LIKELY_SERIALS.contains(&n)) => {
                return Err(DateError::Serial(excerpt(text)));
            }
            _ if is_open
                && source != TimeSource::JsonNumber
                && let Some((other, fix)) = lookalike(text) =>
            {
                return Err(DateError::Lookalike(excerpt(text), other, fix));
            }
            _ => {}
        }
        let at = text.parse().map_err(|error| match error {
            TimeError::OutOfRange { text, part } => DateError::OutOfRange(text, part),
            TimeError::Unreadable(text) => DateError::Unreadable(text),
        })?;
        if is_open {
            check_year(text, at)?;
        }
        self.has_unix_time = true;
        Ok(Time { at, is_standard: true, has_clock: true })
    }

    fn serial(&self, text: &str, epoch: f64) -> Result<Time, DateError> {
        let days: f64 = text.parse().map_err(|_| DateError::Unreadable(excerpt(text)))?;
        let seconds = (days - epoch) * 86_400.0;
        // A fraction of a day rarely has exact decimals, so round to a whole second if the digits allow it.
        let places = text.split_once('.').map_or(0, |(_, fraction)| fraction.len().min(20));
        let is_whole = (seconds - seconds.round()).abs() <= 43_200.0 / 10f64.powi(places as i32);
        let millis = if is_whole { seconds.round() * 1000.0 } else { (seconds * 1000.0).round() };
        self.in_zone(text, (millis * 1000.0) as i64, None, places > 0)
    }

    fn written(&mut self, text: &str, line: u64) -> Result<Time, DateError> {
        let written = DateParts::parse(text).ok_or_else(|| DateError::Unreadable(excerpt(text)))?;
        let out_of_range = |part| DateError::OutOfRange(excerpt(text), part);
        let clock = written.clock.map_or(Ok(0), micros_into_day).map_err(out_of_range)?;
        let (year, month, day) = self.order(&written, text, line)?;
        let day = Date::new(year, month as i8, day as i8)
            .map_err(|_| out_of_range(if (1..=12).contains(&month) { "day" } else { "month" }))?;
        let micros = day.duration_since(date(1970, 1, 1)).as_secs() * SECOND + clock;
        self.in_zone(text, micros, written.zone, written.clock.is_some())
    }

    fn in_zone(&self, text: &str, local: i64, zone: Option<Zone>, has_clock: bool) -> Result<Time, DateError> {
        match self.local.to_utc(text, local, zone)? {
            micros if WRITABLE.contains(&micros) => Ok(Time {
                at: Timestamp::from_micros(micros),
                is_standard: false,
                has_clock: has_clock || micros != local,
            }),
            _ => Err(DateError::OutOfRange(excerpt(text), "year")),
        }
    }

    /// The year, the month and the day.
    fn order(&mut self, written: &DateParts, text: &str, line: u64) -> Result<(i16, i16, i16), DateError> {
        use Dates::{DayFirst, MonthFirst, YearFirst};
        use Part::{MonthName, Short, Year};
        let full = |year| year + if year < FIRST_SHORT_YEAR { 2000 } else { 1900 };
        match (written.parts(), self.given) {
            (&[Year(year), Short(month) | MonthName(month), Short(day)], _)
            | (&[Short(day), MonthName(month), Year(year)] | &[MonthName(month), Short(day), Year(year)], _) => {
                Ok((year, month, day))
            }
            (&[Short(first), Short(second), Year(year)], _) => Ok(if self.is_day_first(first, second, text, line)? {
                (year, second, first)
            } else {
                (year, first, second)
            }),
            (&[Short(year), Short(month) | MonthName(month), Short(day)], Some(YearFirst))
            | (&[Short(day), Short(month), Short(year)], Some(DayFirst))
            | (&[Short(month), Short(day), Short(year)], Some(MonthFirst))
            | (&[Short(day), MonthName(month), Short(year)], Some(DayFirst | MonthFirst))
            | (&[MonthName(month), Short(day), Short(year)], Some(DayFirst | MonthFirst | YearFirst)) => {
                Ok((full(year), month, day))
            }
            ([Short(_), Short(_) | MonthName(_), Short(_)] | [MonthName(_), Short(_), Short(_)], _) => {
                Err(DateError::ShortYear(excerpt(text)))
            }
            ([], _) if written.clock.is_some() => Err(DateError::Partial(excerpt(text), "day")),
            ([Short(_), Short(_) | MonthName(_)] | [MonthName(_), Short(_)], _) => {
                Err(DateError::Partial(excerpt(text), "year"))
            }
            _ => Err(DateError::Unreadable(excerpt(text))),
        }
    }

    fn is_day_first(&mut self, first: i16, second: i16, text: &str, line: u64) -> Result<bool, DateError> {
        let shown = match (first, second) {
            (13..=31, 1..=12) => Some(Dates::DayFirst),
            (1..=12, 13..=31) => Some(Dates::MonthFirst),
            (1..=12, 1..=12) if first != second => None,
            // Both orders give the same day, or both are invalid.
            _ => return Ok(true),
        };
        let given = self.given.filter(|given| matches!(given, Dates::DayFirst | Dates::MonthFirst));
        let order = match (given, &self.order_evidence, shown) {
            (Some(given), _, Some(shown)) if given != shown => return Err(DateError::OtherOrder(excerpt(text), given)),
            (_, Some((order, earlier, line)), Some(shown)) if *order != shown => {
                return Err(DateError::Contradiction { text: excerpt(text), earlier: earlier.clone(), line: *line });
            }
            (Some(order), ..) | (_, &Some((order, ..)), _) => order,
            (None, None, Some(shown)) => self.order_evidence.insert((shown, excerpt(text), line)).0,
            (None, None, None) if self.defers_ambiguity && self.given.is_none() => {
                self.unresolved.get_or_insert_with(|| (excerpt(text), line));
                Dates::DayFirst
            }
            (None, None, None) => return Err(DateError::Order(excerpt(text))),
        };
        Ok(order == Dates::DayFirst)
    }
}

impl Time {
    /// As a JSON string in RFC 3339, with no more than the time needs: a date alone stays a date.
    pub(crate) fn to_json(self) -> String {
        let mut json = format!("\"{}", self.at);
        match json.strip_suffix(".000Z").map(str::len) {
            _ if !self.has_clock => json.truncate("\"YYYY-MM-DD".len()),
            Some(whole_seconds) => json.replace_range(whole_seconds.., "Z"),
            None => {}
        }
        json + "\""
    }
}

/// Whether the text has the shape of a whole date, which nobody would give a column as its name.
pub(crate) fn is_date(text: &str) -> bool {
    DateParts::parse(text).is_some_and(|written| written.parts().len() == 3)
}

/// Ticks of 100 ns, as microseconds since the Unix epoch.
fn ticks(text: &str, epoch_seconds: i64) -> Option<i64> {
    text.parse::<u64>().ok().map(|ticks| (ticks / 10) as i64 - epoch_seconds * SECOND)
}

/// Refuses a number that gives an unlikely year as Unix time.
fn check_year(text: &str, time: Timestamp) -> Result<(), DateError> {
    let seconds = time.as_micros() / SECOND;
    let is_in_seconds = text.parse().is_ok_and(|number: f64| number.abs() < 1e11);
    let is_likely = LIKELY_SECONDS.contains(&seconds) && (is_in_seconds || seconds >= FIRST_LIKELY_FINE_SECOND);
    if is_likely || seconds.abs() < ELAPSED_SECONDS {
        return Ok(());
    }
    let fits = |epoch: i64| ticks(text, epoch).is_some_and(|micros| LIKELY_SECONDS.contains(&(micros / SECOND)));
    Err(match TICK_EPOCHS.iter().find(|(.., epoch)| fits(*epoch)) {
        Some((dates, name, _)) => DateError::Ticks(excerpt(text), name, *dates),
        None => DateError::Implausible(excerpt(text), time.to_string()[..4].to_owned()),
    })
}

fn is_number(text: &str) -> bool {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let rest = unsigned.trim_start_matches(|c: char| c.is_ascii_digit());
    let after_fraction = rest.strip_prefix('.').unwrap_or(rest).trim_start_matches(|c: char| c.is_ascii_digit());
    rest.len() < unsigned.len() && (after_fraction.is_empty() || after_fraction.starts_with(['e', 'E']))
}

/// The error names the part that is out of range.
fn micros_into_day(clock: Clock) -> Result<i64, &'static str> {
    let Clock { hour, minute, second, micros, is_afternoon } = clock;
    let hour = match (hour, is_afternoon) {
        (1..=12, Some(is_afternoon)) => hour % 12 + if is_afternoon { 12 } else { 0 },
        (0, Some(false)) | (13..=23, Some(true)) | (0..=23, None) => hour,
        // Some loggers end a day with 24:00.
        (24, None) if (minute, second, micros) == (0, 0, 0) => hour,
        _ => return Err("hour"),
    };
    match (minute, second) {
        (60.., _) => Err("minute"),
        (_, 61..) => Err("second"),
        // Unix time has no leap second, so second 60 is read as second 59.
        _ => Ok((i64::from(hour * 60 + minute) * 60 + i64::from(second.min(59))) * SECOND + micros),
    }
}
