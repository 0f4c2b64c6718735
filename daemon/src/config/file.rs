//! The config file: TOML whose keys are the flags. No error quotes a whole line, since one may hold an invite.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use hourglass_hcdl::{decode_text, excerpt};
use toml::de::{DeTable, DeValue};

use super::{Config, ConfigError, KEYS, Setter, setter};

/// A thousand times a usual file. Anything larger is another file, named by mistake.
const MAX_FILE_BYTES: u64 = 1 << 20;

pub(super) fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot read this config file: {error}"))? as u64 > MAX_FILE_BYTES {
        return Err("it is over 1 MiB, which is too large for a config file".into());
    }
    Ok(decode_text(&bytes).map_err(|error| error.to_string())?.into_owned())
}

/// A relative path in the text is taken from `directory`.
pub(super) fn apply(config: &mut Config, text: &str, directory: &Path) -> Result<(), ConfigError> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let line_at = |offset: usize| 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
    let table = DeTable::parse(&text).map_err(|error| {
        let line = line_at(error.span().map_or(0, |span| span.start));
        let key = text.lines().nth(line - 1).and_then(|line| line.split_once('=')).map(|(key, _)| key.trim());
        let place = key.map(|key| format!("`{}`: ", excerpt(key))).unwrap_or_default();
        let cause = format!("{place}this is not TOML ({}); write `key = \"value\"`, each key once", error.message());
        ConfigError::Line { line, cause }
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let mut seen = BTreeSet::new();
    for (written, value) in entries {
        let key = written.get_ref().trim_start_matches('-').replace('_', "-").to_ascii_lowercase();
        let outcome = match setter(&key) {
            None => Err(unknown(&key)),
            Some(_) if !seen.insert(key.clone()) => Err("it is set twice; keep one".into()),
            Some(setter) => texts(setter, value.get_ref()).and_then(|values| setter.apply(config, &values)),
        };
        outcome.map_err(|cause| ConfigError::Line {
            line: line_at(written.span().start),
            cause: format!("`{}`: {cause}", excerpt(written.get_ref())),
        })?;
    }
    if seen.contains("data-dir") {
        config.data_dir = directory.join(&config.data_dir);
    }
    Ok(())
}

/// A value, as it would be typed after the flag.
fn texts(setter: Setter, value: &DeValue<'_>) -> Result<Vec<String>, String> {
    let text = |value: &DeValue<'_>| match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => Ok(u128::from_str_radix(number.as_str(), number.radix())
            .map_or_else(|_| number.as_str().to_owned(), |number| number.to_string())),
        DeValue::Float(number) => Ok(number.as_str().to_owned()),
        other => Err(format!("it cannot be a TOML {}; write one value in quotes", other.type_str())),
    };
    match (setter, value) {
        (Setter::Many(_), DeValue::Array(values)) => values.iter().map(|value| text(value.get_ref())).collect(),
        _ => Ok(vec![text(value)?]),
    }
}

fn unknown(key: &str) -> String {
    let names = KEYS.map(|(name, _)| name);
    let is_near = |name: &&&str| key.len().abs_diff(name.len()) <= 2 && edit_distance(key, name) <= 2;
    match (key, names.iter().find(is_near)) {
        ("mqtt", _) => "MQTT is not supported in this version; remove it".into(),
        ("config", _) => "one config file cannot name another; remove it".into(),
        (_, Some(name)) => format!("there is no such key; did you mean `{name}`?"),
        (_, None) => {
            format!("there is no such key; the keys, which stand under no [heading], are {}", names.join(", "))
        }
    }
}

fn edit_distance(from: &str, to: &str) -> usize {
    let mut row: Vec<usize> = (0..=to.len()).collect();
    for (done, old) in from.bytes().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], done + 1);
        for (index, new) in to.bytes().enumerate() {
            let cheapest = (diagonal + usize::from(old != new)).min(row[index] + 1).min(row[index + 1] + 1);
            diagonal = std::mem::replace(&mut row[index + 1], cheapest);
        }
    }
    row[to.len()]
}
