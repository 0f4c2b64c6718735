//! One table of the config file: its top, a `[heading]`, or one of several `[[headings]]`.
//!
//! A key may be written with `-` or `_` and in any case, and stands once. Each fault names its line and its key.

use hourglass_model::{Predicates, Value, excerpt, nearest};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::ConfigError;
use super::keys::setter;

pub(super) struct Section<'a> {
    /// The whole file, for counting lines.
    text: &'a str,
    /// As a message shows it, such as `[[mqtt.topic]]`. Empty at the top of the file.
    heading: &'static str,
    offset: usize,
    /// In the order in which they were written.
    entries: Vec<Entry<'a>>,
}

struct Entry<'a> {
    key: &'static str,
    written: &'a str,
    offset: usize,
    value: &'a DeValue<'a>,
}

impl<'a> Section<'a> {
    pub(super) fn top(text: &'a str, table: &'a DeTable<'a>, keys: &[&'static str]) -> Result<Self, ConfigError> {
        Section { text, heading: "", offset: 0, entries: Vec::new() }.holding(table, keys)
    }

    /// The tables under `key`, each of which may have only `keys`. One `[heading]` counts as a list of one.
    pub(super) fn sections(
        &self,
        key: &str,
        heading: &'static str,
        keys: &[&'static str],
    ) -> Result<Vec<Section<'a>>, ConfigError> {
        let open = |offset: usize, value: &'a DeValue<'a>| match value {
            DeValue::Table(table) => {
                Section { text: self.text, heading, offset, entries: Vec::new() }.holding(table, keys)
            }
            other => {
                let cause = format!("it cannot be a TOML {}; write its keys under {heading}", other.type_str());
                Err(self.fault(key, cause))
            }
        };
        match self.entry(key) {
            None => Ok(Vec::new()),
            Some(Entry { value: DeValue::Array(tables), .. }) => {
                tables.iter().map(|table| open(table.span().start, table.get_ref())).collect()
            }
            Some(entry) => Ok(vec![open(entry.offset, entry.value)?]),
        }
    }

    fn holding(mut self, table: &'a DeTable<'a>, keys: &[&'static str]) -> Result<Self, ConfigError> {
        let mut pairs: Vec<_> = table.iter().collect();
        pairs.sort_by_key(|(key, _)| key.span().start);
        for (written, value) in pairs {
            let (offset, written) = (written.span().start, &**written.get_ref());
            let spelt = spelling(written);
            let key = match keys.iter().find(|key| spelling(key) == spelt) {
                None => Err(self.unknown(&spelt, keys)),
                Some(key) if self.has(key) => Err("it is set twice; keep one".to_owned()),
                Some(key) => Ok(*key),
            };
            let key = key.map_err(|cause| self.fault_at(offset, written, &cause))?;
            self.entries.push(Entry { key, written, offset, value: value.get_ref() });
        }
        Ok(self)
    }

    fn unknown(&self, key: &str, keys: &[&str]) -> String {
        let (heading, all) = (self.heading, keys.join(", "));
        match nearest(key, keys) {
            _ if key == "config" => "one config file cannot name another; remove it".into(),
            _ if setter(key).is_some() => {
                format!("it stands under {heading}, but is a key of the node; move it above the first [heading]")
            }
            Some(name) => format!("there is no such key; did you mean `{name}`?"),
            None if heading.is_empty() => {
                format!("there is no such key; the keys, which stand under no [heading], are {all}")
            }
            None => format!("there is no such key; the keys of {heading} are {all}"),
        }
    }

    fn entry(&self, key: &str) -> Option<&Entry<'a>> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.entry(key).is_some()
    }

    /// Whether `key` holds other keys, and not a value.
    pub(super) fn has_table(&self, key: &str) -> bool {
        self.entry(key).is_some_and(|entry| entry.value.is_table())
    }

    /// The keys that are set, in the order in which they were written.
    pub(super) fn keys(&self) -> impl Iterator<Item = &'static str> {
        self.entries.iter().map(|entry| entry.key)
    }

    /// `read` is given the value as it would be typed after a flag.
    pub(super) fn optional<T>(
        &self,
        key: &str,
        read: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, ConfigError> {
        self.read(key, |value| read(&as_typed(value)?))
    }

    pub(super) fn required<T>(
        &self,
        key: &str,
        read: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<T, ConfigError> {
        self.optional(key, read)?.ok_or_else(|| self.fault(key, format!("this {} lacks it; add it", self.heading)))
    }

    /// One value counts as a list of one.
    pub(super) fn list<T>(
        &self,
        key: &str,
        read: impl FnOnce(&[String]) -> Result<T, String>,
    ) -> Result<Option<T>, ConfigError> {
        self.read(key, |value| match value {
            DeValue::Array(values) => {
                read(&values.iter().map(Spanned::get_ref).map(as_typed).collect::<Result<Vec<_>, _>>()?)
            }
            value => read(&[as_typed(value)?]),
        })
    }

    /// False if it is not set.
    pub(super) fn switch(&self, key: &str) -> Result<bool, ConfigError> {
        let read = |value: &DeValue<'_>| value.as_bool().ok_or_else(|| "write true or false, without quotes".into());
        self.read(key, read).map(Option::unwrap_or_default)
    }

    /// A table of plain values, each with the type that TOML gives it. Empty if `key` is not set.
    pub(super) fn predicates(&self, key: &str) -> Result<Predicates, ConfigError> {
        let predicates = self.read(key, |value| {
            let table = value.as_table().ok_or(r#"write them as a table, such as { ward = 3, wing = "east" }"#)?;
            let typed = table.iter().map(|(name, value)| match predicate(value.get_ref()) {
                _ if name.get_ref().is_empty() => Err("one has no name; give it one".to_owned()),
                Some(value) => Ok((name.get_ref().to_string(), value)),
                None => Err(format!(
                    "`{}` must be text in quotes, a finite number, true or false; put a name with a dot in quotes",
                    excerpt(name.get_ref())
                )),
            });
            typed.collect()
        });
        predicates.map(Option::unwrap_or_default)
    }

    fn read<T>(
        &self,
        key: &str,
        read: impl FnOnce(&DeValue<'_>) -> Result<T, String>,
    ) -> Result<Option<T>, ConfigError> {
        self.entry(key).map(|entry| read(entry.value)).transpose().map_err(|cause| self.fault(key, cause))
    }

    /// On the key's line, or on the heading's if the key is not set.
    pub(super) fn fault(&self, key: &str, cause: impl AsRef<str>) -> ConfigError {
        let (offset, written) = self.entry(key).map_or((self.offset, key), |entry| (entry.offset, entry.written));
        self.fault_at(offset, written, cause.as_ref())
    }

    fn fault_at(&self, offset: usize, key: &str, cause: &str) -> ConfigError {
        ConfigError::Line { line: line_at(self.text, offset), cause: format!("`{}`: {cause}", excerpt(key)) }
    }
}

pub(super) fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

fn spelling(key: &str) -> String {
    key.trim_start_matches('-').replace('_', "-").to_ascii_lowercase()
}

fn as_typed(value: &DeValue<'_>) -> Result<String, String> {
    match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => Ok(u128::from_str_radix(number.as_str(), number.radix())
            .map_or_else(|_| number.as_str().to_owned(), |number| number.to_string())),
        DeValue::Float(number) => Ok(number.as_str().to_owned()),
        other => Err(format!("it cannot be a TOML {}; write one value in quotes", other.type_str())),
    }
}

fn predicate(value: &DeValue<'_>) -> Option<Value> {
    match value {
        DeValue::String(text) => Some(Value::Text(text.to_string())),
        DeValue::Boolean(truth) => Some(Value::Bool(*truth)),
        DeValue::Integer(_) => as_typed(value).ok().map(|digits| Value::from_text(&digits)),
        DeValue::Float(number) => number.as_str().parse().ok().filter(|it: &f64| it.is_finite()).map(Value::Float),
        _ => None,
    }
}
