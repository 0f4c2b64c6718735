//! The keys that a flag and a line of the config file both set, and how each reads its value.

use std::collections::BTreeSet;
use std::fmt::Display;

use hourglass_model::{parse_duration, parse_size};
use hourglass_provider::{ITEM_LIMIT_CEILING, ModuleSenders};
use hourglass_transport::Detours;

use super::values::{self, each, parse};
use super::{Config, mqtt};

/// Parsers recurse, and this many levels fit on any thread's stack.
const DEPTH_CEILING: usize = 256;
/// A body is held in memory whole, and is accepted in one write.
const BODY_CEILING: usize = 1 << 30;

/// How one key sets its part of a [`Config`].
#[derive(Clone, Copy)]
pub(super) enum Setter {
    One(fn(&mut Config, &str) -> Result<(), String>),
    Many(fn(&mut Config, &[String]) -> Result<(), String>),
}

pub(super) const KEYS: [(&str, Setter); 34] = [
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
    ("max-query-disk", Setter::One(|config, text| set(&mut config.settings.max_query_disk, above_zero(text)))),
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

impl Setter {
    pub(super) fn apply(self, config: &mut Config, values: &[String]) -> Result<(), String> {
        match (self, values) {
            (Setter::Many(set), _) => set(config, values),
            (Setter::One(set), [value]) => set(config, value),
            (Setter::One(_), _) => Err("give exactly one value".into()),
        }
    }
}

pub(super) fn setter(key: &str) -> Option<Setter> {
    KEYS.iter().find(|(name, _)| *name == key).map(|(_, setter)| *setter)
}

fn set<T>(field: &mut T, value: Result<T, impl Display>) -> Result<(), String> {
    *field = value.map_err(|error| error.to_string())?;
    Ok(())
}

fn above_zero(text: &str) -> Result<u64, String> {
    match parse_size(text).map_err(|error| error.to_string())? {
        0 => Err("nothing would fit; give a size above zero, such as `64MiB`".into()),
        bytes => Ok(bytes),
    }
}

fn size(text: &str, ceiling: usize) -> Result<usize, String> {
    let bytes = usize::try_from(above_zero(text)?).ok().filter(|bytes| *bytes <= ceiling);
    bytes.ok_or_else(|| format!("it can be at most {}", hourglass_model::format_size(ceiling as u64)))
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
