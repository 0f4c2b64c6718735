//! Deserializers for the values in a config file. No error here quotes a value, since it may be a password.

use std::fmt::Display;
use std::ops::Deref;
use std::str::FromStr;

use hourglass_model::{Predicates, Value, excerpt};
use serde::de::{Deserialize, Deserializer, Error};

use super::values::{each, parse};

/// A value as it would be typed after a flag. In a file it may also be a number.
#[derive(Clone)]
pub(super) struct Text(String);

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl From<String> for Text {
    fn from(text: String) -> Text {
        Text(text)
    }
}

impl TryFrom<toml::Value> for Text {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Text, String> {
        match value {
            toml::Value::String(text) => Ok(Text(text)),
            toml::Value::Integer(_) | toml::Value::Float(_) => Ok(Text(value.to_string())),
            other => Err(format!("it cannot be a TOML {}; write one value in quotes", other.type_str())),
        }
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Text, D::Error> {
        Text::try_from(toml::Value::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

/// Reads one value with `read`.
pub(super) fn read_with<'de, D: Deserializer<'de>, T, E: Display>(
    deserializer: D,
    read: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>, D::Error> {
    read(&Text::deserialize(deserializer)?).map(Some).map_err(D::Error::custom)
}

/// Parses one value, without the spaces around it.
pub(super) fn trimmed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    read_with(deserializer, parse)
}

/// Parses one value in which spaces count.
pub(super) fn exact<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    read_with(deserializer, str::parse)
}

/// An array of values. One value counts as an array of one.
pub(super) fn texts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<Text>>, D::Error> {
    let values = match toml::Value::deserialize(deserializer)? {
        toml::Value::Array(values) => values,
        value => vec![value],
    };
    values.into_iter().map(Text::try_from).collect::<Result<_, _>>().map(Some).map_err(D::Error::custom)
}

/// Like [`texts`], but parses each value, and splits it at commas first.
pub(super) fn list<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    deserializer: D,
) -> Result<Option<Vec<T>>, D::Error> {
    texts(deserializer)?.map(|texts| each(&texts, parse)).transpose().map_err(D::Error::custom)
}

/// A table of plain values, each with the type that TOML gives it.
pub(super) fn predicates<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Predicates, D::Error> {
    let toml::Value::Table(table) = toml::Value::deserialize(deserializer)? else {
        return Err(D::Error::custom(r#"write them as a table, such as { ward = 3, wing = "east" }"#));
    };
    let typed = |(name, value): (String, toml::Value)| match value {
        _ if name.is_empty() => Err("one has no name; give it one".to_owned()),
        toml::Value::String(text) => Ok((name, Value::Text(text))),
        toml::Value::Boolean(truth) => Ok((name, Value::Bool(truth))),
        toml::Value::Integer(number) => Ok((name, Value::Int(number))),
        toml::Value::Float(number) if number.is_finite() => Ok((name, Value::Float(number))),
        _ => Err(format!(
            "`{}` must be text in quotes, a finite number, true or false; put a name with a dot in quotes",
            excerpt(&name)
        )),
    };
    table.into_iter().map(typed).collect::<Result<_, _>>().map_err(D::Error::custom)
}
