//! The config file: TOML whose keys are the flags. No error quotes a whole line, since one may hold an invite.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use hourglass_hcdl::{decode_text, excerpt};
use toml::de::DeTable;

use super::section::{Section, line_at};
use super::{Config, ConfigError, KEYS, Setter, setter};

/// A thousand times a usual file. Anything larger is another file, named by mistake.
const MAX_FILE_BYTES: u64 = 1 << 20;
/// The headings, which no flag stands for.
const SECTIONS: [&str; 2] = ["mqtt", "mote"];

pub(crate) fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot read it: {error}"))? as u64 > MAX_FILE_BYTES {
        return Err("it is over 1 MiB, which is too large for a config file".into());
    }
    Ok(decode_text(&bytes).map_err(|error| error.to_string())?.into_owned())
}

/// A relative path in the text is taken from `directory`.
pub(super) fn apply(config: &mut Config, text: &str, directory: &Path) -> Result<(), ConfigError> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let table = DeTable::parse(&text).map_err(|error| not_toml(&text, &error))?;
    let keys: Vec<_> = KEYS.iter().map(|(key, _)| *key).chain(SECTIONS).collect();
    let top = Section::top(&text, table.get_ref(), &keys)?;
    for key in top.keys() {
        match setter(key) {
            Some(Setter::One(set)) => _ = top.optional(key, |value| set(config, value))?,
            Some(Setter::Many(set)) => _ = top.list(key, |values| set(config, values))?,
            None if key == "mote" => config.motes = super::mote::read(&top, directory)?,
            None => return Err(top.fault(key, "MQTT is not supported in this version; remove it")),
        }
    }
    if top.has("data-dir") {
        config.data_dir = directory.join(&config.data_dir);
    }
    Ok(())
}

fn not_toml(text: &str, error: &toml::de::Error) -> ConfigError {
    let line = line_at(text, error.span().map_or(0, |span| span.start));
    let key = text.lines().nth(line - 1).and_then(|line| line.split_once('=')).map(|(key, _)| key.trim());
    let place = key.map(|key| format!("`{}`: ", excerpt(key))).unwrap_or_default();
    let cause = format!("{place}this is not TOML ({}); write `key = \"value\"`, each key once", error.message());
    ConfigError::Line { line, cause }
}
