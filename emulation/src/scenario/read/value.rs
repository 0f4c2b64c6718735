//! A TOML value, and the functions that turn one into a setting. Each error gives the cause and the fix.

use std::fmt::Display;
use std::ops::{Range, RangeInclusive};
use std::str::FromStr;
use std::time::Duration;

use hourglass_expr::Expr;
use hourglass_model::{Predicates, excerpt, format_duration, parse_duration, parse_size, suggest};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::limits;

#[derive(Clone)]
pub(super) enum Value {
    Text(String),
    Integer(i128),
    Float(f64),
    Bool(bool),
    Date,
    List(Vec<Value>),
    /// With the offset at which it starts.
    Table(Vec<Entry>, usize),
    /// A value whose error has been reported already.
    Invalid,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) key: String,
    /// The offset of the key.
    pub(super) offset: usize,
    pub(super) value: Value,
    /// The span of the value.
    pub(super) span: Range<usize>,
    /// Whether a placeholder had a part in the value.
    pub(super) is_filled: bool,
}

pub(super) type Read<T> = Result<T, String>;

/// In the order of the file.
pub(super) fn entries(table: DeTable<'_>) -> Vec<Entry> {
    let entries = table.into_iter().map(|(key, value)| Entry {
        offset: key.span().start,
        key: key.into_inner().into_owned(),
        span: value.span(),
        value: Value::new(value),
        is_filled: false,
    });
    let mut entries: Vec<_> = entries.collect();
    entries.sort_by_key(|entry| entry.offset);
    entries
}

impl Value {
    fn new(value: Spanned<DeValue<'_>>) -> Self {
        let offset = value.span().start;
        match value.into_inner() {
            DeValue::String(text) => Self::Text(text.into_owned()),
            DeValue::Integer(number) => {
                i128::from_str_radix(number.as_str(), number.radix()).map_or(Self::Float(f64::INFINITY), Self::Integer)
            }
            DeValue::Float(number) => Self::Float(number.as_str().parse().unwrap_or(f64::NAN)),
            DeValue::Boolean(truth) => Self::Bool(truth),
            DeValue::Datetime(_) => Self::Date,
            DeValue::Array(list) => Self::List(list.into_iter().map(Self::new).collect()),
            DeValue::Table(table) => Self::Table(entries(table), offset),
        }
    }

    /// The value as text, if it is a scalar.
    pub(super) fn to_text(&self) -> Option<String> {
        match self {
            Self::Text(text) => Some(text.clone()),
            Self::Integer(number) => Some(number.to_string()),
            Self::Float(number) => Some(format!("{number:?}")),
            Self::Bool(truth) => Some(truth.to_string()),
            _ => None,
        }
    }

    pub(super) fn is_not<T>(&self, wanted: impl Display) -> Read<T> {
        let found = match self {
            Self::Text(text) => format!("the text \"{}\"", excerpt(text)),
            Self::Date => "a date or a time of day".into(),
            Self::List(list) if list.is_empty() => "an empty list".into(),
            Self::List(list) => format!("a list of {}", list.len()),
            other => other.to_text().unwrap_or_else(|| "a table".into()),
        };
        Err(format!("write {wanted}, not {found}"))
    }

    pub(super) fn as_str(&self) -> Read<&str> {
        match self {
            Self::Text(text) => Ok(text),
            other => other.is_not("a text in quotes"),
        }
    }

    pub(super) fn text(&self) -> Read<String> {
        self.as_str().map(Into::into)
    }

    pub(super) fn parse<T: FromStr<Err: Display>>(&self) -> Read<T> {
        self.as_str()?.trim().parse().map_err(|error: T::Err| error.to_string())
    }

    pub(super) fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Read<T> {
        let word = self.as_str()?.trim().to_ascii_lowercase().replace(['_', ' '], "-");
        choices.iter().find(|(name, _)| *name == word).map(|(_, choice)| *choice).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            format!("`{}` is unknown; {}", excerpt(&word), suggest(&word, &names))
        })
    }

    pub(super) fn flag(&self) -> Read<bool> {
        match self {
            Self::Bool(truth) => Ok(*truth),
            other => other.is_not("true or false, with no quotes"),
        }
    }

    pub(super) fn whole(&self, range: RangeInclusive<u64>) -> Read<u64> {
        match *self {
            Self::Integer(number) if u64::try_from(number).is_ok_and(|n| range.contains(&n)) => Ok(number as u64),
            _ => self.is_not(format_args!("a whole number from {} to {}", range.start(), range.end())),
        }
    }

    pub(super) fn number(&self, range: RangeInclusive<f64>) -> Read<f64> {
        match *self {
            Self::Integer(number) if range.contains(&(number as f64)) => Ok(number as f64),
            Self::Float(number) if range.contains(&number) => Ok(number),
            _ => self.is_not(format_args!("a number from {} to {}", range.start(), range.end())),
        }
    }

    /// A list that is not empty. One value stands for a list of itself.
    pub(super) fn list<T>(&self, read: impl FnMut(&Value) -> Read<T>) -> Read<Vec<T>> {
        match self {
            Self::List(list) if list.is_empty() => self.is_not("at least one value"),
            Self::List(list) => list.iter().map(read).collect(),
            one => std::iter::once(one).map(read).collect(),
        }
    }

    pub(super) fn pair(&self, wanted: &str) -> Read<[&Value; 2]> {
        match self {
            Self::List(list) if list.len() == 2 => Ok([&list[0], &list[1]]),
            other => other.is_not(wanted),
        }
    }

    pub(super) fn duration(&self) -> Read<Duration> {
        match self {
            Self::Text(text) => parse_duration(text).map_err(|error| error.to_string()),
            Self::Integer(0) => Ok(Duration::ZERO),
            Self::Integer(1..) | Self::Float(f64::MIN_POSITIVE..=f64::MAX) => {
                let number = self.to_text().unwrap_or_default();
                Err(format!("{number} has no unit; write \"{number}s\" for seconds, or use ms, m, h or d"))
            }
            other => other.is_not("a duration in quotes, such as \"10s\""),
        }
    }

    pub(super) fn duration_in(&self, range: RangeInclusive<Duration>) -> Read<Duration> {
        Some(self.duration()?).filter(|duration| range.contains(duration)).map(Ok).unwrap_or_else(|| {
            let [least, most] = [range.start(), range.end()].map(|bound| format_duration(*bound));
            self.is_not(format_args!("a duration from {least} to {most}"))
        })
    }

    pub(super) fn signed_micros(&self, lengths: RangeInclusive<Duration>) -> Read<i64> {
        let Value::Text(text) = self else { return self.is_not("a duration with a sign, such as \"-1h\" or \"+90d\"") };
        let text = text.trim();
        let length = Value::Text(text.strip_prefix(['+', '-', '−']).unwrap_or(text).into());
        let micros = length.duration_in(lengths)?.as_micros() as i64;
        Ok(if text.starts_with(['-', '−']) { -micros } else { micros })
    }

    /// A moment of a scenario that lasts until `end`.
    pub(super) fn time(&self, end: Duration) -> Read<Duration> {
        within(self.duration()?, end)
    }

    pub(super) fn size(&self, most: u64) -> Read<u64> {
        let bytes = match self {
            Self::Text(text) => parse_size(text).map_err(|error| error.to_string())?,
            Self::Integer(number) => u64::try_from(*number).unwrap_or(0),
            other => return other.is_not("a size, such as \"100B\" or \"64MiB\""),
        };
        match bytes {
            0 => self.is_not("a size above zero"),
            _ if bytes > most => self.is_not(format_args!("at most {}", hourglass_model::format_size(most))),
            _ => Ok(bytes),
        }
    }

    pub(super) fn bits_per_second(&self) -> Read<u64> {
        let wanted = "a number and a unit (bit/s, kbit/s, Mbit/s or Gbit/s), such as \"256kbit/s\"";
        let Self::Text(text) = self else { return self.is_not(wanted) };
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let unit = unit.trim();
        if unit.ends_with("B/s") || unit.ends_with("Bps") {
            return Err(format!("`{}` may mean bytes or bits; write {wanted}", excerpt(unit)));
        }
        let unit = unit.to_ascii_lowercase();
        let prefix = ["bit/s", "bits/s", "b/s", "bps", "bit"].iter().find_map(|suffix| unit.strip_suffix(suffix));
        let power = ["", "k", "m", "g", "t"].iter().position(|known| Some(*known) == prefix);
        let (Ok(number), Some(power)) = (number.trim().parse::<f64>(), power) else { return self.is_not(wanted) };
        match (number * 1000f64.powi(power as i32)).round() {
            rate if limits::BITS_PER_SECOND.contains(&rate) => Ok(rate as u64),
            _ => self.is_not("a bandwidth from 1kbit/s to 1000Gbit/s (a link that carries nothing is a `cut`)"),
        }
    }

    pub(super) fn loss(&self) -> Read<f64> {
        let share = match self {
            Self::Text(text) => match text.trim().strip_suffix('%') {
                Some(percent) => percent.trim().parse::<f64>().ok().map(|percent| percent / 100.0),
                None => text.trim().parse().ok(),
            },
            other => other.number(0.0..=1.0).ok(),
        };
        let wanted = "a share from 0 to below 100%, such as \"1%\" or 0.01";
        share.filter(|share| (0.0..1.0).contains(share)).map_or_else(|| self.is_not(wanted), Ok)
    }

    pub(super) fn predicates(&self) -> Read<Predicates> {
        use hourglass_model::Value as Predicate;
        let Self::Table(entries, _) = self else { return self.is_not("a table, such as { town = \"Boston\" }") };
        let read = |Entry { key, value, .. }: &Entry| {
            let typed = match *value {
                _ if key.is_empty() || key.contains(char::is_control) => Err("give it a plain name".into()),
                Self::Text(ref text) if !text.contains(char::is_control) => Ok(Predicate::Text(text.clone())),
                Self::Integer(number) if let Ok(number) = number.try_into() => Ok(Predicate::Int(number)),
                Self::Float(number) if number.is_finite() => Ok(Predicate::Float(number)),
                Self::Bool(truth) => Ok(Predicate::Bool(truth)),
                _ => value.is_not("one line of text, a finite number of 64 bits, true or false"),
            };
            typed.map(|typed| (key.clone(), typed)).map_err(|cause| format!("`{}`: {cause}", excerpt(key)))
        };
        entries.iter().map(read).collect()
    }

    pub(super) fn condition(&self) -> Read<Expr> {
        let condition = self.parse()?;
        timeless(&condition).map(|()| condition)
    }
}

pub(super) fn within(time: Duration, end: Duration) -> Read<Duration> {
    if time <= end {
        return Ok(time);
    }
    let [time, end] = [time, end].map(format_duration);
    Err(format!("{time} is after the scenario's end at {end}; make it earlier, or lengthen the `duration`"))
}

pub(super) fn timeless(condition: &Expr) -> Read<()> {
    // `_meta` is an error exactly where `_time` is the item's time, and not a part of a text or of a longer name.
    let text = condition.as_str();
    if text.contains("_time") && Expr::parse(&text.replace("_time", "_meta")).is_err() {
        return Err("the ledger cannot tell which readings pass a filter on `_time`; filter on their fields".into());
    }
    Ok(())
}
