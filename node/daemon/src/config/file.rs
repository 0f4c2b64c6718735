//! The config file: TOML whose keys are the flags. No error quotes a whole line, since one may hold an invite.

use std::collections::BTreeSet;
use std::path::Path;

use hourglass_model::excerpt;
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::table::{KeyError, TablesOrValue, normalized};
use super::{Config, ConfigError, NodeOptions, connectors, mote, mqtt};

/// A relative path in the text is taken from `directory`.
pub(super) fn apply(config: &mut Config, text: &str, directory: &Path) -> Result<(), ConfigError> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let document = DeTable::parse(&text).map_err(|error| not_toml(&text, &error))?;
    apply_document(config, &document, directory)
        .map_err(|KeyError { offset, message }| ConfigError::Line { line: line_at(&text, offset), cause: message })
}

fn apply_document(config: &mut Config, document: &Spanned<DeTable<'_>>, directory: &Path) -> Result<(), KeyError> {
    check_no_key_repeats(document.get_ref())?;
    let top =
        TablesOrValue::<NodeOptions>::deserialize(toml::Deserializer::from(document.clone())).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            match key_at(document.get_ref(), offset) {
                Some(key) => KeyError::new(offset, key, error.message()),
                None => KeyError { offset, message: error.message().into() },
            }
        })?;
    let TablesOrValue::One(top) = top else { unreachable!("a TOML document is a table") };

    top.apply(config, directory).map_err(|error| top.error(&error.key, error.cause))?;
    config.motes = mote::read(&top.mote, directory)?;
    config.producers = connectors::producers(&top.producer, directory)?;
    config.circuits = connectors::circuits(&top.circuit, directory)?;
    match &top.mqtt {
        Some(mqtt::MqttKey::Table(table)) => mqtt::apply(config, table),
        _ => Ok(()),
    }
}

/// TOML itself does not know that `max-depth` and `Max_Depth` are the same key.
fn check_no_key_repeats(table: &DeTable<'_>) -> Result<(), KeyError> {
    let mut entries = Vec::from_iter(table);
    entries.sort_by_key(|(key, _)| key.span().start);
    let mut seen = BTreeSet::new();
    for (key, value) in entries {
        let name = normalized(key.get_ref());
        // The names of predicates are the user's own, and are taken as they are written.
        if name != "predicates" {
            tables_in(value.get_ref()).into_iter().try_for_each(check_no_key_repeats)?;
        }
        if !seen.insert(name) {
            return Err(KeyError::new(key.span().start, key.get_ref(), "it is set twice; keep one"));
        }
    }
    Ok(())
}

/// The innermost key that starts at `offset`, or whose value does.
fn key_at<'a>(table: &'a DeTable<'_>, offset: usize) -> Option<&'a str> {
    table.iter().find_map(|(key, value)| {
        let inner = tables_in(value.get_ref()).into_iter().find_map(|table| key_at(table, offset));
        inner.or([key.span().start, value.span().start].contains(&offset).then_some(&**key.get_ref()))
    })
}

fn tables_in<'a, 'i>(value: &'a DeValue<'i>) -> Vec<&'a DeTable<'i>> {
    match value {
        DeValue::Array(values) => values.iter().filter_map(|value| value.get_ref().as_table()).collect(),
        value => value.as_table().into_iter().collect(),
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

fn not_toml(text: &str, error: &toml::de::Error) -> ConfigError {
    let line = line_at(text, error.span().map_or(0, |span| span.start));
    if is_mqtt_clash(text, line) {
        let cause = "TOML cannot have the key `mqtt` beside a heading that begins with it; in place of that key, write \
                     `[mqtt]` and under it `listen = \"HOST:PORT\"`";
        return ConfigError::Line { line, cause: cause.into() };
    }
    let key = text.lines().nth(line - 1).and_then(|line| line.split_once('=')).map(|(key, _)| key.trim());
    let place = key.map(|key| format!("`{}`: ", excerpt(key))).unwrap_or_default();
    let cause = format!("{place}this is not TOML ({}); write `key = \"value\"`, each key once", error.message());
    ConfigError::Line { line, cause }
}

/// Whether this line is a heading such as `[[mqtt.topic]]`, and an earlier one sets `mqtt` as the flag would.
fn is_mqtt_clash(text: &str, line: usize) -> bool {
    let heading = text.lines().nth(line - 1).and_then(|line| line.trim_start().strip_prefix('['));
    let sets_mqtt = |line: &str| line.split_once('=').is_some_and(|(key, _)| key.trim() == "mqtt");
    heading.is_some_and(|heading| heading.trim_start_matches(['[', ' ']).starts_with("mqtt"))
        && text.lines().take(line).any(sets_mqtt)
}
