//! The SQL functions on times. All dates are in UTC.

use hourglass_model::Timestamp;
use hourglass_model::timestamp::{DAY, SECOND, date_of, days_of};

use super::{Function, Scalar};

const MINUTE: i64 = 60 * SECOND;
const HOUR: i64 = 60 * MINUTE;
/// The Unix epoch was a Thursday.
const DAYS_FROM_MONDAY: i64 = 3;

pub(super) const PARTS: [&str; 11] =
    ["epoch", "year", "quarter", "month", "day", "doy", "dow", "isodow", "hour", "minute", "second"];
pub(super) const UNITS: [&str; 8] = ["year", "quarter", "month", "week", "day", "hour", "minute", "second"];

pub(super) fn apply(function: Function, arguments: &[Scalar<'_>]) -> Option<Scalar<'static>> {
    let unit = arguments.first()?;
    let value = arguments.get(1)?;
    let name = || unit.text().map(str::to_ascii_lowercase);
    if let (Function::DatePart, Scalar::Interval(micros)) = (function, value) {
        return (name()? == "epoch").then(|| seconds(*micros));
    }
    let time = value.time()?.as_micros();
    let start = match function {
        Function::DatePart => return part(&name()?, time),
        Function::DateTrunc => truncated(&name()?, time)?,
        _ => {
            let origin = arguments.get(2).map_or(Some(Timestamp::default()), Scalar::time)?.as_micros();
            time.checked_sub(time.checked_sub(origin)?.rem_euclid(unit.interval().filter(|width| *width > 0)?))?
        }
    };
    Some(Scalar::Time(Timestamp::from_micros(start)))
}

fn seconds(micros: i64) -> Scalar<'static> {
    Scalar::Float(micros as f64 / SECOND as f64)
}

fn part(name: &str, time: i64) -> Option<Scalar<'static>> {
    let days = time.div_euclid(DAY);
    let clock = time.rem_euclid(DAY);
    let (year, month, day) = date_of(days);
    let number = match name {
        "epoch" => return Some(seconds(time)),
        "second" => return Some(seconds(clock % MINUTE)),
        "year" => year,
        "quarter" => (month + 2) / 3,
        "month" => month,
        "day" => day,
        "doy" => days - days_of(year, 1, 1) + 1,
        "dow" => (days + DAYS_FROM_MONDAY + 1).rem_euclid(7),
        "isodow" => (days + DAYS_FROM_MONDAY).rem_euclid(7) + 1,
        "hour" => clock / HOUR,
        "minute" => clock % HOUR / MINUTE,
        _ => return None,
    };
    Some(Scalar::Int(number.into()))
}

fn truncated(unit: &str, time: i64) -> Option<i64> {
    let days = time.div_euclid(DAY);
    let (year, month, _) = date_of(days);
    let (count, length) = match unit {
        "year" => (days_of(year, 1, 1), DAY),
        "quarter" => (days_of(year, month - (month - 1) % 3, 1), DAY),
        "month" => (days_of(year, month, 1), DAY),
        "week" => (days - (days + DAYS_FROM_MONDAY).rem_euclid(7), DAY),
        "day" => (days, DAY),
        "hour" => (time.div_euclid(HOUR), HOUR),
        "minute" => (time.div_euclid(MINUTE), MINUTE),
        "second" => (time.div_euclid(SECOND), SECOND),
        _ => return None,
    };
    count.checked_mul(length)
}
