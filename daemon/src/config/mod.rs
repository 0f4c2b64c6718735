//! What a node's owner chooses. A flag and the config file's key of the same name are read by the same code.

mod file;
mod mote;
mod mqtt;
mod section;
mod standing;
#[cfg(test)]
mod tests;
mod values;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use hourglass_hcdl::{parse_duration, parse_size};
use hourglass_provider::{ITEM_LIMIT_CEILING, ModuleSenders, Settings};

pub(crate) use self::file::read as read_file;
pub(crate) use self::mqtt::MqttConfig;
pub(crate) use self::values::{Detours, HostPort, Origin, split_host};
use crate::mote::MoteSettings;
use crate::sockets;
use crate::standing::Errand;

/// Parsers recurse, and this many levels fit on any thread's stack.
const DEPTH_CEILING: usize = 256;
/// A body is held in memory whole, and is accepted in one write.
const BODY_CEILING: usize = 1 << 30;

/// The flags and keys of `hourglass node`, checked. Nothing is touched until it is [`run`](crate::run).
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) settings: Settings,
    pub(crate) data_dir: PathBuf,
    pub(crate) listen: Option<HostPort>,
    pub(crate) advertise: Vec<HostPort>,
    pub(crate) dial_via: Detours,
    pub(crate) api: HostPort,
    pub(crate) tls_cert: Option<PathBuf>,
    pub(crate) tls_key: Option<PathBuf>,
    logs_json: bool,
    pub(crate) motes: Vec<MoteSettings>,
    pub(crate) errands: Vec<Errand>,
    pub(crate) allow_hosts: Vec<String>,
    pub(crate) allow_origins: Vec<Origin>,
    pub(crate) max_body_bytes: usize,
    pub(crate) max_hcdl_bytes: usize,
    pub(crate) max_depth: usize,
    pub(crate) mqtt: MqttConfig,
}

/// A flag or a config file that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("--{flag}: {cause}")]
    Flag { flag: String, cause: String },
    #[error("line {line}: {cause}")]
    Line { line: usize, cause: String },
    #[error("{}: {cause}", .path.display())]
    File { path: PathBuf, cause: String },
}

/// Checks the text of a config file, and the files that it names from `directory`.
pub fn check_config(text: &str, directory: &Path) -> Result<(), ConfigError> {
    file::apply(&mut Config::default(), text, directory)
}

/// How one key sets its part of a [`Config`].
#[derive(Clone, Copy)]
enum Setter {
    One(fn(&mut Config, &str) -> Result<(), String>),
    Many(fn(&mut Config, &[String]) -> Result<(), String>),
}

const KEYS: [(&str, Setter); 33] = [
    ("name", Setter::One(|config, text| set(&mut config.settings.name, parse(text).map(Some)))),
    ("data-dir", Setter::One(|config, text| set(&mut config.data_dir, values::directory(text)))),
    ("listen", Setter::One(|config, text| set(&mut config.listen, parse(text).map(Some)))),
    ("advertise", Setter::Many(|config, texts| set(&mut config.advertise, each(texts, values::dialable)))),
    ("dial-via", Setter::Many(|config, texts| set(&mut config.dial_via, each(texts, values::detour).map(Detours)))),
    ("api", Setter::One(|config, text| set(&mut config.api, parse(text)))),
    ("mqtt", Setter::One(|config, text| set(&mut config.mqtt.listen, parse(text).map(Some)))),
    ("tls-cert", Setter::One(|config, text| set(&mut config.tls_cert, parse(text).map(Some)))),
    ("tls-key", Setter::One(|config, text| set(&mut config.tls_key, parse(text).map(Some)))),
    ("log-format", Setter::One(|config, text| set(&mut config.logs_json, is_json(text)))),
    ("join", Setter::One(|config, text| set(&mut config.settings.join, parse(text).map(Some)))),
    (
        "max-disconnect",
        Setter::One(|config, text| set(&mut config.settings.max_disconnect, parse_duration(text).map(Some))),
    ),
    ("parent", Setter::One(|config, text| set(&mut config.settings.parent, parse(text).map(Some)))),
    ("retain", Setter::One(|config, text| set(&mut config.settings.retain, parse_duration(text)))),
    ("allow-host", Setter::Many(|config, texts| set(&mut config.allow_hosts, each(texts, values::host)))),
    ("allow-origin", Setter::Many(|config, texts| set(&mut config.allow_origins, each(texts, parse)))),
    ("buffer-limit", Setter::One(|config, text| set(&mut config.settings.buffer_limit, above_zero(text)))),
    ("when-full", Setter::One(|config, text| set(&mut config.settings.when_full, parse(text)))),
    (
        "max-item-size",
        Setter::One(|config, text| set(&mut config.settings.max_item_bytes, size(text, ITEM_LIMIT_CEILING))),
    ),
    ("max-body-size", Setter::One(|config, text| set(&mut config.max_body_bytes, size(text, BODY_CEILING)))),
    ("max-hcdl-size", Setter::One(|config, text| set(&mut config.max_hcdl_bytes, size(text, ITEM_LIMIT_CEILING)))),
    ("max-depth", Setter::One(|config, text| set(&mut config.max_depth, values::count(text, DEPTH_CEILING)))),
    ("max-predicates", Setter::One(|config, text| set(&mut config.settings.max_predicates, count(text)))),
    ("max-idempotency-keys", Setter::One(|config, text| set(&mut config.settings.max_idempotency_keys, count(text)))),
    ("max-query-memory", Setter::One(|config, text| set(&mut config.settings.max_query_bytes, above_zero(text)))),
    ("max-operators", Setter::One(|config, text| set(&mut config.settings.hosting.max_operators, count_or_zero(text)))),
    (
        "max-operator-memory",
        Setter::One(|config, text| set(&mut config.settings.hosting.operator_memory, above_zero(text))),
    ),
    ("max-wasm-memory", Setter::One(|config, text| set(&mut config.settings.hosting.wasm_memory, above_zero(text)))),
    (
        "wasm-fuel",
        Setter::One(|config, text| set(&mut config.settings.hosting.wasm_fuel, count(text).map(|fuel| fuel as u64))),
    ),
    ("wasm-from", Setter::Many(|config, texts| set(&mut config.settings.hosting.wasm_from, module_senders(texts)))),
    ("max-mqtt-clients", Setter::One(|config, text| set(&mut config.mqtt.max_clients, count(text)))),
    ("max-mqtt-topics", Setter::One(|config, text| set(&mut config.mqtt.max_topics, count(text)))),
    (
        "max-mqtt-subscriptions",
        Setter::One(|config, text| {
            set(&mut config.mqtt.max_subscriptions, values::count(text, mqtt::SUBSCRIPTIONS_CEILING))
        }),
    ),
];

impl Default for Config {
    fn default() -> Config {
        Config {
            settings: Settings::new(values::name_of_host(&sockets::host_name())),
            data_dir: "hourglass-data".into(),
            listen: None,
            advertise: Vec::new(),
            dial_via: Detours::default(),
            api: HostPort { host: "127.0.0.1".into(), port: 16801 },
            tls_cert: None,
            tls_key: None,
            logs_json: false,
            motes: Vec::new(),
            errands: Vec::new(),
            allow_hosts: Vec::new(),
            allow_origins: Vec::new(),
            max_body_bytes: 64 << 20,
            max_hcdl_bytes: 1 << 20,
            max_depth: 64,
            mqtt: MqttConfig::default(),
        }
    }
}

impl Config {
    /// The defaults, changed by a TOML file.
    pub fn from_file(path: &Path) -> Result<Config, ConfigError> {
        let failed = |cause| ConfigError::File { path: path.into(), cause };
        let mut config = Config::default();
        let text = file::read(path).map_err(failed)?;
        file::apply(&mut config, &text, path.parent().unwrap_or(path)).map_err(|error| failed(error.to_string()))?;
        Ok(config)
    }

    /// Replaces whatever the flag's key was. `flag` has no leading dashes; with no `values` it was not given.
    pub fn set_flag(&mut self, flag: &str, values: &[String]) -> Result<(), ConfigError> {
        if values.is_empty() {
            return Ok(());
        }
        let outcome = setter(flag).ok_or_else(|| "there is no such flag".to_owned());
        outcome
            .and_then(|setter| setter.apply(self, values))
            .map_err(|cause| ConfigError::Flag { flag: flag.into(), cause })
    }

    /// Whether the log is to be JSON, one object a line.
    pub fn logs_json(&self) -> bool {
        self.logs_json
    }

    /// Where a core listens.
    pub(crate) fn listen_address(&self) -> HostPort {
        self.listen.clone().unwrap_or(HostPort { host: "0.0.0.0".into(), port: 16800 })
    }
}

impl Setter {
    fn apply(self, config: &mut Config, values: &[String]) -> Result<(), String> {
        match (self, values) {
            (Setter::Many(set), _) => set(config, values),
            (Setter::One(set), [value]) => set(config, value),
            (Setter::One(_), _) => Err("give exactly one value".into()),
        }
    }
}

fn setter(key: &str) -> Option<Setter> {
    KEYS.iter().find(|(name, _)| *name == key).map(|(_, setter)| *setter)
}

fn set<T>(field: &mut T, value: Result<T, impl Display>) -> Result<(), String> {
    *field = value.map_err(|error| error.to_string())?;
    Ok(())
}

fn parse<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.trim().parse().map_err(|error: T::Err| error.to_string())
}

/// Each text may itself be a list, with commas.
fn each<T>(texts: &[String], read: fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
    texts.iter().flat_map(|text| text.split(',')).map(|text| read(text.trim())).collect()
}

fn above_zero(text: &str) -> Result<u64, String> {
    match parse_size(text).map_err(|error| error.to_string())? {
        0 => Err("nothing would fit; give a size above zero, such as `64MiB`".into()),
        bytes => Ok(bytes),
    }
}

fn size(text: &str, ceiling: usize) -> Result<usize, String> {
    let bytes = usize::try_from(above_zero(text)?).ok().filter(|bytes| *bytes <= ceiling);
    bytes.ok_or_else(|| format!("it can be at most {}", hourglass_hcdl::format_size(ceiling as u64)))
}

fn count(text: &str) -> Result<usize, String> {
    values::count(text, u32::MAX as usize)
}

fn count_or_zero(text: &str) -> Result<usize, String> {
    if text.trim() == "0" { Ok(0) } else { count(text).map_err(|error| error.replace("from 1", "from 0")) }
}

fn is_json(format: &str) -> Result<bool, String> {
    match format.trim().to_ascii_lowercase().as_str() {
        "json" => Ok(true),
        "text" => Ok(false),
        _ => Err("write `text` or `json`".into()),
    }
}

fn module_senders(texts: &[String]) -> Result<ModuleSenders, String> {
    let words = each(texts, |word| Ok(word.to_owned()))?;
    match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["any"] => Ok(ModuleSenders::Any),
        ["none"] => Ok(ModuleSenders::Only(BTreeSet::new())),
        ref names if names.contains(&"any") || names.contains(&"none") => {
            Err("give `any`, or `none`, or the names of providers".into())
        }
        ref names => names.iter().map(|name| parse(name)).collect::<Result<_, _>>().map(ModuleSenders::Only),
    }
}
