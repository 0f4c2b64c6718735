//! Times that are spread over several fields, such as a date and a time of day, or a year, a month, a day and an hour.

use std::fmt::Write;

use hourglass_model::excerpt;
use jiff::civil::Date;

use super::DateError;
use super::written::DateParts;

/// A field's name and its value.
pub(crate) type Field<'a> = (&'a str, &'a str);

const TIME: [&str; 12] =
    ["time", "tod", "clock", "zeit", "uhrzeit", "heure", "hora", "ora", "tijd", "tid", "czas", "hms"];
const YEAR: [&str; 5] = ["year", "yy", "yyyy", "yr", "jahr"];
const MONTH: [&str; 5] = ["month", "mm", "mo", "mon", "monat"];
const DAY: [&str; 4] = ["day", "dd", "dy", "tag"];
const DAY_OF_YEAR: [&str; 6] = ["doy", "yday", "jday", "julian", "dayofyear", "jul"];
const HOUR: [&str; 5] = ["hour", "hh", "hr", "h", "stunde"];
const HOUR_AND_MINUTE: [&str; 5] = ["hhmm", "hm", "hrmin", "hourminute", "hrmn"];
const MINUTE_OR_SECOND: [&str; 7] = ["minute", "mm", "mn", "mi", "second", "sec", "ss"];
const ZONE: [&str; 3] = ["tz", "timezone", "utcoffset"];
/// A daily table may give the time of something else, and then its date stands alone.
const OTHER_TIMES: [&str; 8] = ["sun", "max", "min", "peak", "dur", "length", "run", "total"];

/// Whether the name, or its first word, is one of `words`.
fn is_named(name: &str, words: &[&str]) -> bool {
    let name = name.to_ascii_lowercase();
    let letters = name.replace(|c: char| !c.is_alphabetic(), "");
    let first = name.split(|c: char| !c.is_alphabetic()).find(|word| !word.is_empty());
    words.iter().any(|word| letters == *word || first == Some(word))
}

fn is_integer(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Finds the fields that a list such as `Date,Time` names. A name may hold commas itself. The error is the first name that
/// is missing.
pub(crate) fn find_fields<T>(list: &str, find: impl Fn(&str) -> Option<T>) -> Result<Vec<(&str, T)>, &str> {
    let mut fields = Vec::new();
    let mut rest = list;
    while !rest.is_empty() {
        let ends = [rest.len()].into_iter().chain(rest.rmatch_indices(',').map(|(at, _)| at));
        let longest = ends.filter_map(|end| Some((end, find(rest[..end].trim())?))).next();
        let (end, found) = longest.ok_or_else(|| rest.split(',').next().unwrap_or(rest).trim())?;
        fields.push((rest[..end].trim(), found));
        rest = rest.get(end + 1..).unwrap_or_default();
    }
    if fields.is_empty() { Err(list) } else { Ok(fields) }
}

/// What each of the fields of a time holds, as far as its name tells. Names are the same for every item.
pub(crate) struct Joiner {
    /// The second field is the day of the year.
    has_day_of_year: bool,
    /// The positions of the year, the month and the day, if they are three fields.
    date_order: [usize; 3],
    /// For each field, whether a number in it is an hour, and whether it is an hour and a minute.
    clocks: Vec<(bool, bool)>,
}

impl Joiner {
    pub(crate) fn new<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Self {
        let position = |words: &[&str]| names.clone().take(3).position(|name| is_named(name, words));
        let by_names = || Some([position(&YEAR)?, position(&MONTH)?, position(&DAY)?]);
        let is_day_of_year = |name: &str| is_named(name, &DAY_OF_YEAR);
        let is_hour_and_minute = |name: &str| is_named(name, &HOUR_AND_MINUTE);
        // Older Campbell loggers write `Year,Day,Hour_Minute`.
        let has_day_of_year = names.clone().nth(1).is_some_and(is_day_of_year)
            || (position(&YEAR) == Some(0) && position(&DAY) == Some(1) && position(&MONTH).is_none());
        let clocks = names.clone().map(|name| (is_named(name, &HOUR), is_hour_and_minute(name))).collect();
        Self { has_day_of_year, date_order: by_names().unwrap_or([0, 1, 2]), clocks }
    }

    /// Writes the values as one text.
    pub(crate) fn join(&self, values: &[&str], text: &mut String) -> Result<(), DateError> {
        let unreadable = || DateError::Unreadable(excerpt(&values.join(" ")));
        text.clear();
        // Writing to a `String` cannot fail.
        let date_fields = match values {
            [year, day, ..] if self.has_day_of_year => {
                let first = year.parse().ok().filter(|_| year.len() == 4).and_then(|year| Date::new(year, 1, 1).ok());
                let date = first.and_then(|first| first.with().day_of_year(day.parse().ok()?).build().ok());
                _ = write!(text, "{}", date.ok_or_else(unreadable)?);
                2
            }
            [first, second, third, ..]
                if is_integer(first) && first.len() <= 4 && !second.contains(':') && is_integer(third) =>
            {
                let [year, month, day] = self.date_order.map(|at| values[at]);
                _ = write!(text, "{year}-{month}-{day}");
                3
            }
            _ => {
                text.push_str(values[0]);
                1
            }
        };
        let rest = &values[date_fields..];
        let numbers = rest.iter().take_while(|value| is_integer(value)).count();
        let (clock, rest) = match rest {
            [_, _, second, ..] if numbers == 2 && second.starts_with(|c: char| c.is_ascii_digit()) => rest.split_at(3),
            _ => rest.split_at(numbers),
        };
        _ = match (clock, self.clocks.get(date_fields)) {
            ([], _) => Ok(()),
            ([number], Some((_, true))) => write!(text, " {number:0>4}"),
            ([hour], Some((true, _))) if hour.len() <= 2 => write!(text, " {hour}:00"),
            ([number], _) if matches!(number.len(), 4 | 6 | 8) => write!(text, " {number}"),
            // `5` may be five o'clock, or five past midnight.
            ([_], _) => return Err(unreadable()),
            (parts, _) => write!(text, " {}", parts.join(":")),
        };
        for value in rest {
            text.push(' ');
            text.push_str(value);
        }
        Ok(())
    }
}

fn is_date_alone(text: &str) -> bool {
    DateParts::parse(text).is_some_and(|written| written.parts().len() == 3 && written.clock.is_none())
}

fn is_clock_alone(text: &str) -> bool {
    DateParts::parse(text).is_some_and(|written| written.parts().is_empty() && written.clock.is_some())
}

/// Refuses a time field that holds only a part of the time, when the fields beside it hold the rest.
pub(crate) fn check_neighbours(fields: &[Field<'_>], at: usize, has_offset: bool) -> Result<(), DateError> {
    let (name, value) = fields[at];
    // The numbers that follow a field and are named as parts of a time.
    let run_from = |first: usize, kinds: &[&[&str]]| {
        let is_part = |(name, value): &&Field<'_>| is_integer(value) && kinds.iter().any(|words| is_named(name, words));
        first..first + 1 + fields[first + 1..].iter().take_while(is_part).count()
    };
    let is_time_of_day = |other: &usize| {
        let (name, value) = fields[*other];
        let is_of_something_else = OTHER_TIMES.iter().any(|word| name.to_ascii_lowercase().contains(word));
        let is_hour = is_named(name, &HOUR_AND_MINUTE) || (is_named(name, &HOUR) && name.len() > 1);
        (is_clock_alone(value) && !is_of_something_else && (other.abs_diff(at) == 1 || is_named(name, &TIME)))
            || (is_integer(value)
                && (is_hour || (is_named(name, &TIME) && matches!(value.len(), 4 | 6) && *other == at + 1)))
    };
    let mut others = (at + 1..fields.len()).chain(0..at);
    let mut wanted = match value {
        _ if is_date_alone(value) => match others.find(is_time_of_day) {
            Some(clock) => Vec::from_iter([at].into_iter().chain(run_from(clock, &[&MINUTE_OR_SECOND]))),
            None => return Ok(()),
        },
        _ if is_clock_alone(value) => match others.find(|other| is_date_alone(fields[*other].1)) {
            Some(date) => vec![date, at],
            None => return Ok(()),
        },
        _ if is_integer(value) && is_named(name, &YEAR) => {
            run_from(at, &[&MONTH, &DAY, &DAY_OF_YEAR, &HOUR, &HOUR_AND_MINUTE, &MINUTE_OR_SECOND]).collect()
        }
        _ if DateParts::parse(value).is_some_and(|written| written.clock.is_some() && written.zone.is_none()) => {
            vec![at]
        }
        _ => return Ok(()),
    };
    let zone = wanted.iter().max().map(|last| last + 1).filter(|next| {
        fields
            .get(*next)
            .is_some_and(|(name, value)| is_named(name, &ZONE) && !matches!(*value, "UTC" | "GMT" | "Z" | "null"))
    });
    wanted.extend(zone.filter(|_| !has_offset));
    if wanted.len() == 1 {
        return Ok(());
    }
    let list = Vec::from_iter(wanted.into_iter().map(|at| fields[at].0)).join(",");
    Err(DateError::Beside { list, alone: is_date_alone(value).then(|| name.to_owned()) })
}
