//! The length of a window, which may follow UTC's calendar.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::format_duration;
use crate::timestamp::{DAY, date_of, days_of};

/// The Unix epoch was a Thursday.
const FIRST_MONDAY: i64 = 4 * DAY;

/// Times and fixed lengths are in microseconds. A fixed length is stored as the plain number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Period {
    /// Its boundaries are its multiples since the Unix epoch.
    Fixed(i64),
    /// Its boundaries are Mondays.
    Weeks { weeks: u16 },
    /// Its boundaries are the first days of months, counted from January 1970.
    Months { months: u16 },
}

impl Period {
    /// Reads a whole number of weeks, months, quarters or years.
    pub fn of_calendar(text: &str) -> Option<Period> {
        let (count, unit) = text.trim().split_at(text.trim().find(|c: char| !c.is_ascii_digit())?);
        let count: u16 = count.parse().ok()?;
        let months = match unit.trim().to_lowercase().as_str() {
            "w" | "wk" | "wks" | "week" | "weeks" => return Some(Period::Weeks { weeks: count }),
            "mon" | "mons" | "month" | "months" => 1,
            "quarter" | "quarters" => 3,
            "y" | "yr" | "yrs" | "year" | "years" => 12,
            _ => return None,
        };
        Some(Period::Months { months: count.saturating_mul(months) })
    }

    /// The longest that the period can last, in microseconds.
    pub fn longest(self) -> i64 {
        match self {
            Period::Fixed(length) => length,
            Period::Weeks { weeks } => i64::from(weeks) * 7 * DAY,
            Period::Months { months } => (i64::from(months / 12) * 366 + i64::from(months % 12) * 31) * DAY,
        }
    }

    /// A fixed length that divides both the period and each of its boundaries.
    pub fn divisor(self) -> i64 {
        if let Period::Fixed(length) = self { length } else { DAY }
    }

    /// The last boundary that is not after `time`.
    pub fn floor(self, time: i64) -> i64 {
        self.boundary(time, 0)
    }

    /// The first boundary after `time`.
    pub fn next_boundary(self, time: i64) -> i64 {
        self.boundary(time, 1)
    }

    fn boundary(self, time: i64, later: i64) -> i64 {
        let (origin, length) = match self {
            Period::Fixed(length) => (0, length),
            Period::Weeks { .. } => (FIRST_MONDAY, self.longest()),
            Period::Months { months } => {
                let months = i64::from(months);
                return first_of((month_of(time).div_euclid(months) + later) * months);
            }
        };
        time - (time - origin).rem_euclid(length) + later * length
    }

    /// The time one period before `end`. A month before 31 March is 1 March, so that the result never falls as `end`
    /// rises.
    pub fn before(self, end: i64) -> i64 {
        let Period::Months { months } = self else { return end - self.longest() };
        let own = month_of(end);
        let earlier = month_of(end) - i64::from(months);
        (first_of(earlier) + end - first_of(own)).min(first_of(earlier + 1))
    }
}

/// The month of `time`, counted from January 1970.
fn month_of(time: i64) -> i64 {
    let (year, month, _) = date_of(time.div_euclid(DAY));
    (year - 1970) * 12 + month - 1
}

fn first_of(month: i64) -> i64 {
    days_of(1970 + month.div_euclid(12), month.rem_euclid(12) + 1, 1) * DAY
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, unit) = match *self {
            Period::Fixed(length) => {
                return f.write_str(&format_duration(Duration::from_micros(length.unsigned_abs())));
            }
            Period::Weeks { weeks } => (weeks, "week"),
            Period::Months { months } if months % 12 == 0 => (months / 12, "year"),
            Period::Months { months } => (months, "month"),
        };
        write!(f, "{count} {unit}{}", if count == 1 { "" } else { "s" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Timestamp;

    fn day(date: &str) -> i64 {
        format!("{date}T00:00:00Z").parse::<Timestamp>().unwrap().as_micros()
    }

    #[test]
    fn calendar_periods_begin_where_the_calendar_does() {
        let cases = [
            ("1 week", "2024-02-26", "2024-03-04"),
            ("1 month", "2024-02-01", "2024-03-01"),
            ("1 Quarter", "2024-01-01", "2024-04-01"),
            ("1y", "2024-01-01", "2025-01-01"),
        ];
        for (text, start, end) in cases {
            let period = Period::of_calendar(text).unwrap();
            let leap_day = day("2024-02-29") + 1;
            assert_eq!((period.floor(leap_day), period.next_boundary(leap_day)), (day(start), day(end)), "{text}");
            assert_eq!(period.before(day(end)), day(start), "{text}");
        }
        assert_eq!(Period::Months { months: 1 }.before(day("2023-03-31")), day("2023-03-01"));
        assert_eq!(Period::Months { months: 12 }.floor(day("1969-12-31")), day("1969-01-01"));
        assert_eq!((Period::of_calendar("7d"), Period::of_calendar("1.5 weeks")), (None, None));
    }
}
