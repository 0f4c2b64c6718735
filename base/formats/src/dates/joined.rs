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
/// Alone, this may be the minute. As the first word of a name it is a minimum.
const MIN: &str = "min";
const ZONE: [&str; 3] = ["tz", "timezone", "utcoffset"];
/// A daily table may give the time of something else, and then its date stands alone.
const OTHER_TIMES: [&str; 8] = ["sun", "max", "min", "peak", "dur", "length", "run", "total"];

/// Whether the name, or its first word, is one of `words`.
fn is_named(name: &str, words: &[&str]) -> bool {
    // A field of a nested object is named by its path.
    let name =
        name.rsplit_once('.').filter(|(_, last)| is_word(last)).map_or(name, |(_, last)| last).to_ascii_lowercase();
    let letters = name.replace(|c: char| !c.is_alphabetic(), "");
    let first = name.split(|c: char| !c.is_alphabetic()).find(|word| !word.is_empty());
    words.iter().any(|word| letters == *word || first == Some(word))
}

fn is_word(text: &str) -> bool {
    text.starts_with(char::is_alphabetic) && text.chars().all(|c| c.is_alphanumeric() || c == '_')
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
        // `0.25` may be a quarter of a day.
        if values.iter().any(|value| value.is_empty())
            || values.get(1).is_some_and(|it| it.starts_with("0.") && it.parse::<f64>().is_ok())
        {
            return Err(unreadable());
        }
        text.clear();
        // A spreadsheet may keep a whole date and time in both cells, and show only a part of each.
        if let [first, second, rest @ ..] = values
            && let (Some((date, _)), Some((_, clock))) = (split_at_clock(first), split_at_clock(second))
            && !date.is_empty()
            && !second.starts_with(['+', '-'])
            && is_clock_alone(clock)
        {
            text.push_str(&[&[date, clock], rest].concat().join(" "));
            return Ok(());
        }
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
            ([number], _) if matches!(number.len(), 3 | 4 | 6 | 8) || *number == "0" => write!(text, " {number:0>4}"),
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

pub(crate) fn is_date_alone(text: &str) -> bool {
    DateParts::parse(text).is_some_and(|written| written.parts().len() == 3 && written.clock.is_none())
}

fn is_clock_alone(text: &str) -> bool {
    DateParts::parse(text).is_some_and(|written| written.parts().is_empty() && written.clock.is_some())
}

/// What comes before the time of day, and the rest.
fn split_at_clock(text: &str) -> Option<(&str, &str)> {
    let (before_colon, _) = text.split_once(':')?;
    Some(before_colon.rfind([' ', 'T']).map_or(("", text), |at| (&text[..at], &text[at + 1..])))
}

/// The positions of the fields that make up a time, as more of them are found.
struct Parts<'a> {
    fields: &'a [Field<'a>],
    positions: Vec<usize>,
}

impl Parts<'_> {
    fn last(&self) -> usize {
        *self.positions.last().expect("a time has at least one field")
    }

    /// Empty if the values cannot be joined.
    fn text(&self) -> String {
        let values = Vec::from_iter(self.positions.iter().map(|at| self.fields[*at].1));
        let mut text = String::new();
        let joined = Joiner::new(self.positions.iter().map(|at| self.fields[*at].0)).join(&values, &mut text);
        joined.map(|()| text).unwrap_or_default()
    }

    fn names(&self) -> String {
        Vec::from_iter(self.positions.iter().map(|at| self.fields[*at].0)).join(",")
    }

    /// Adds the fields that directly follow, for as long as they are parts.
    fn extend_while(&mut self, is_part: impl Fn(&str, &str) -> bool) {
        let mut next = self.positions.iter().max().map_or(0, |last| last + 1);
        while self.fields.get(next).is_some_and(|(name, value)| is_part(name, value)) {
            self.positions.push(next);
            next += 1;
        }
    }

    /// The first of the other fields that passes the test, starting after the last part.
    fn find(&self, test: impl Fn(usize) -> bool) -> Option<usize> {
        (self.last() + 1..self.fields.len()).chain(0..self.last()).find(|at| !self.positions.contains(at) && test(*at))
    }

    fn is_time_of_day(&self, at: usize) -> bool {
        let (name, value) = self.fields[at];
        let is_of_something_else = OTHER_TIMES.iter().any(|word| name.to_ascii_lowercase().contains(word));
        let is_hour = is_named(name, &HOUR_AND_MINUTE) || (is_named(name, &HOUR) && name.len() > 1);
        let is_beside = self.positions.iter().any(|part| part.abs_diff(at) == 1);
        // As in `830`, `13.30.00` or `0.5`. A longer whole number is Unix time.
        let is_other_form = value.starts_with(|c: char| c.is_ascii_digit())
            && if is_integer(value) { value.len() <= 6 } else { value.len() <= 8 || !is_date_alone(value) };
        (is_integer(value) && is_hour)
            || (!is_of_something_else
                && ((is_clock_alone(value) && (is_beside || is_named(name, &TIME)))
                    || (is_other_form && is_named(name, &TIME) && at == self.last() + 1)))
    }
}

/// Refuses fields that hold only a part of the time, when the fields beside them hold the rest.
pub(crate) fn check_neighbours(fields: &[Field<'_>], chosen: &[usize], has_offset: bool) -> Result<(), DateError> {
    let mut parts = Parts { fields, positions: chosen.to_vec() };
    let alone = is_date_alone(&parts.text()).then(|| parts.names());
    let (first_name, first_value) = fields[chosen[0]];
    if is_clock_alone(&parts.text()) {
        let Some(date) = parts.find(|at| is_date_alone(fields[at].1)) else { return Ok(()) };
        parts.positions.insert(0, date);
    } else if is_integer(first_value) && is_named(first_name, &YEAR) {
        let is_of_date = |name: &str| is_named(name, &DAY) || is_named(name, &DAY_OF_YEAR) || is_named(name, &MONTH);
        parts.extend_while(|name, value| is_integer(value) && is_of_date(name));
    }
    let text = parts.text();
    let is_midnight =
        parts.positions.len() == 1 && [" 00:00:00", " 00:00", "T00:00:00"].iter().any(|end| text.ends_with(end));
    if is_date_alone(&text) {
        parts.positions.extend(parts.find(|at| parts.is_time_of_day(at)));
    } else if is_midnight {
        parts.positions.extend(
            parts.find(|at| is_named(fields[at].0, &TIME) && is_clock_alone(fields[at].1) && parts.is_time_of_day(at)),
        );
    }
    let (last_name, last_value) = fields[parts.last()];
    let is_finer = |name: &str| is_named(name, &MINUTE_OR_SECOND) || name.eq_ignore_ascii_case(MIN);
    if parts.positions.len() > 1
        && is_integer(last_value)
        && !is_date_alone(&parts.text())
        && (is_named(last_name, &HOUR) || is_finer(last_name))
    {
        parts.extend_while(|name, value| is_integer(value) && is_finer(name));
    }
    if DateParts::parse(&parts.text()).is_some_and(|written| written.clock.is_some() && written.zone.is_none()) {
        parts.extend_while(|_, value| ["am", "pm"].iter().any(|half| value.eq_ignore_ascii_case(half)));
        parts.extend_while(|name, value| {
            !has_offset && is_named(name, &ZONE) && !matches!(value, "UTC" | "GMT" | "Z" | "null")
        });
    }
    if parts.positions.len() == chosen.len() { Ok(()) } else { Err(DateError::Beside { list: parts.names(), alone }) }
}
