//! The config file: TOML whose keys are the flags. No error quotes a whole line, since one may hold an invite.

use std::path::Path;

use hourglass_model::excerpt;
use toml::de::DeTable;

use super::keys::{KEYS, Setter, setter};
use super::section::{Section, line_at};
use super::{Config, ConfigError, mqtt};

/// The headings that no flag stands for.
const SECTIONS: [&str; 3] = ["mote", "producer", "circuit"];

/// A relative path in the text is taken from `directory`.
pub(super) fn apply(config: &mut Config, text: &str, directory: &Path) -> Result<(), ConfigError> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let table = DeTable::parse(&text).map_err(|error| not_toml(&text, &error))?;
    let keys: Vec<_> = KEYS.iter().map(|(key, _)| *key).chain(SECTIONS).collect();
    let top = Section::top(&text, table.get_ref(), &keys)?;
    for key in top.keys() {
        match setter(key) {
            _ if key == "mqtt" && top.has_table(key) => {}
            Some(Setter::One(set)) => _ = top.optional(key, |value| set(config, value))?,
            Some(Setter::Many(set)) => _ = top.list(key, |values| set(config, values))?,
            None => {}
        }
    }
    config.motes = super::mote::read(&top, directory)?;
    config.errands = super::standing::read(&top, directory)?;
    for path in [&mut config.tls_cert, &mut config.tls_key].into_iter().flatten() {
        *path = directory.join(&path);
    }
    if top.has_table("mqtt") {
        mqtt::apply(config, &top)?;
    }
    if top.has("data-dir") {
        config.data_dir = directory.join(&config.data_dir);
    }
    Ok(())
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
