//! The settings of a node. clap fills this struct from the flags and serde from the config file, so each flag is a key.

use std::fmt::Display;
use std::path::Path;

use hourglass_model::parse_duration;
use hourglass_provider::ITEM_LIMIT_CEILING;
use hourglass_transport::Detours;
use serde::Deserialize;

use super::Config;
use super::connectors::{CircuitTable, ProducerTable};
use super::fields::{Text, texts};
use super::mote::MoteTable;
use super::mqtt::{self, MqttKey};
use super::table::{Heading, Tables};
use super::values::{self, count, each, parse, positive_size, size_up_to};

/// Parsers recurse, and this many levels fit on any thread's stack.
const DEPTH_CEILING: usize = 256;
/// A body is held in memory whole, and is accepted in one write.
const BODY_CEILING: usize = 1 << 30;
const COUNT_CEILING: usize = u32::MAX as usize;

// Values stay text until `apply`, since clap's own errors would repeat them, and one may be an invite. (A doc comment
// here would become the command's help.)
#[derive(Default, clap::Args, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct NodeOptions {
    /// This provider's name [default: the invite's, or else the machine's]
    #[arg(long, value_name = "N")]
    name: Option<Text>,
    /// Where its key and its logs are kept [default: ./hourglass-data]
    #[arg(long, value_name = "D")]
    data_dir: Option<Text>,
    /// Join a network with a line from `hourglass invite`; ignored once it has been used here
    #[arg(long, value_name = "INVITE")]
    join: Option<Text>,
    /// Where a core listens for other providers [default: 0.0.0.0:16800]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<Text>,
    /// Where others should dial this core; may be repeated [default: where it listens]
    #[arg(long, value_name = "HOST:PORT")]
    #[serde(deserialize_with = "texts")]
    advertise: Option<Vec<Text>>,
    /// Dial OTHER, such as a tunnel's near end, in place of a core's address; may be repeated
    #[arg(long, value_name = "CORE=OTHER")]
    #[serde(deserialize_with = "texts")]
    dial_via: Option<Vec<Text>>,
    /// Where the HTTP API listens; anywhere but loopback it demands a token [default: 127.0.0.1:16801]
    #[arg(long, value_name = "HOST:PORT")]
    api: Option<Text>,
    /// Where to take MQTT clients; anywhere but loopback it demands a token as the password [default: nowhere]
    #[arg(long, value_name = "HOST:PORT")]
    pub(super) mqtt: Option<MqttKey>,
    /// A certificate chain in PEM, with which the API and MQTT speak TLS; it is read again when it changes
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<Text>,
    /// That certificate's private key, in PEM
    #[arg(long, value_name = "FILE")]
    tls_key: Option<Text>,
    /// How the log on stderr is written [default: text]
    #[arg(long, value_name = "text|json")]
    log_format: Option<Text>,
    /// More host names under which the API answers
    #[arg(long, value_name = "H", num_args = 1..)]
    #[serde(deserialize_with = "texts")]
    allow_host: Option<Vec<Text>>,
    /// Web origins whose pages may use the API, such as http://localhost:3000
    #[arg(long, value_name = "O", num_args = 1..)]
    #[serde(deserialize_with = "texts")]
    allow_origin: Option<Vec<Text>>,
    /// How long an edge may be away before its circuits and services are given up [default: 24h]
    #[arg(long, value_name = "DUR")]
    max_disconnect: Option<Text>,
    /// The core that merges this provider's partial results of queries with those of its other children
    #[arg(long, value_name = "CORE")]
    parent: Option<Text>,
    /// How long items are kept for circuits that ask for them later [default: 24h]
    #[arg(long, value_name = "DUR")]
    retain: Option<Text>,
    /// The most disk that items may take [default: 1GiB]
    #[arg(long, value_name = "SIZE")]
    buffer_limit: Option<Text>,
    /// What to do at the buffer limit [default: refuse]
    #[arg(long, value_name = "refuse|drop-oldest")]
    when_full: Option<Text>,
    /// The largest item, at most 64MiB [default: 1MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    max_item_size: Option<Text>,
    /// The largest request body, at most 1GiB [default: 64MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    max_body_size: Option<Text>,
    /// The largest text of HCDL or SQL, at most 64MiB [default: 1MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    max_hcdl_size: Option<Text>,
    /// The deepest nesting in HCDL and in JSON and XML items, at most 256 [default: 64]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_depth: Option<Text>,
    /// The most predicates in an announcement [default: 256]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_predicates: Option<Text>,
    /// The most idempotency keys that are remembered [default: 2000000]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_idempotency_keys: Option<Text>,
    /// The most memory for the windows of one query [default: 64MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    max_query_memory: Option<Text>,
    /// The most that one query keeps on disk, for revisions and for windows that outgrow memory [default: 2GiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    max_query_disk: Option<Text>,
    /// The most queries and modules that run here; with 0, none do [default: 10000]
    #[arg(long, value_name = "N", help_heading = "Operators")]
    max_operators: Option<Text>,
    /// The memory for all of them; past it, some are moved away [default: 512MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Operators")]
    max_operator_memory: Option<Text>,
    /// The most memory for one WebAssembly module [default: 128MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Operators")]
    max_wasm_memory: Option<Text>,
    /// About how many instructions a module may take for one item [default: 50000000]
    #[arg(long, value_name = "N", help_heading = "Operators")]
    wasm_fuel: Option<Text>,
    /// The providers whose circuits may run modules here [default: any]
    #[arg(long, value_name = "any|none|PROVIDER", num_args = 1.., help_heading = "Operators")]
    #[serde(deserialize_with = "texts")]
    wasm_from: Option<Vec<Text>>,
    /// The most MQTT connections, and the most sessions that are kept [default: 10000]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_mqtt_clients: Option<Text>,
    /// The most producers that are announced for MQTT topics [default: 10000]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_mqtt_topics: Option<Text>,
    /// The most subscriptions of one MQTT client, at most 500 [default: 256]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_mqtt_subscriptions: Option<Text>,

    #[arg(skip)]
    pub(super) mote: Tables<MoteTable>,
    #[arg(skip)]
    pub(super) producer: Tables<ProducerTable>,
    #[arg(skip)]
    pub(super) circuit: Tables<CircuitTable>,
}

impl Heading for NodeOptions {
    const HEADING: &str = "";
}

/// A value that cannot be used.
pub(super) struct OptionError {
    /// The flag without its dashes, which is also the key.
    pub key: String,
    pub cause: String,
}

impl NodeOptions {
    /// Sets in `config` whatever is given here. A relative path is taken from `directory`.
    pub(super) fn apply(&self, config: &mut Config, directory: &Path) -> Result<(), OptionError> {
        macro_rules! set {
            ($option:ident => $target:expr, $read:expr) => {
                set(stringify!($option), self.$option.as_deref(), &mut $target, $read)?
            };
        }
        let path = |text: &str| Ok::<_, String>(Some(directory.join(text.trim())));
        let any_count = |text: &str| count(text, 1..=COUNT_CEILING);

        set!(data_dir => config.data_dir, |text| values::directory(text).map(|path| directory.join(path)));
        set!(listen => config.listen, |text| parse(text).map(Some));
        set!(advertise => config.advertise, |texts| each(texts, values::dialable));
        set!(dial_via => config.dial_via, |texts| each(texts, values::detour).map(Detours));
        set!(api => config.api, parse);
        set!(tls_cert => config.tls_cert, path);
        set!(tls_key => config.tls_key, path);
        set!(log_format => config.logs_json, values::is_json);
        set!(allow_host => config.allow_hosts, |texts| each(texts, values::host));
        set!(allow_origin => config.allow_origins, |texts| each(texts, parse));
        set!(max_body_size => config.max_body_bytes, |text| size_up_to(text, BODY_CEILING));
        set!(max_hcdl_size => config.max_hcdl_bytes, |text| size_up_to(text, ITEM_LIMIT_CEILING));
        set!(max_depth => config.max_depth, |text| count(text, 1..=DEPTH_CEILING));

        let provider = &mut config.settings;
        set!(name => provider.name, |text| parse(text).map(Some));
        set!(join => provider.join, |text| parse(text).map(Some));
        set!(max_disconnect => provider.max_disconnect, |text| parse_duration(text).map(Some));
        set!(parent => provider.parent, |text| parse(text).map(Some));
        set!(retain => provider.retain, parse_duration);
        set!(buffer_limit => provider.buffer_limit, positive_size);
        set!(when_full => provider.when_full, parse);
        set!(max_item_size => provider.max_item_bytes, |text| size_up_to(text, ITEM_LIMIT_CEILING));
        set!(max_predicates => provider.max_predicates, any_count);
        set!(max_idempotency_keys => provider.max_idempotency_keys, any_count);
        set!(max_query_memory => provider.max_query_bytes, positive_size);
        set!(max_query_disk => provider.max_query_disk, positive_size);
        set!(max_operators => provider.hosting.max_operators, |text| count(text, 0..=COUNT_CEILING));
        set!(max_operator_memory => provider.hosting.operator_memory, positive_size);
        set!(max_wasm_memory => provider.hosting.wasm_memory, positive_size);
        set!(wasm_fuel => provider.hosting.wasm_fuel, |text| any_count(text).map(|fuel| fuel as u64));
        set!(wasm_from => provider.hosting.wasm_from, values::module_senders);

        set("mqtt", self.mqtt.as_ref().and_then(MqttKey::address), &mut config.mqtt.listen, |text| {
            parse(text).map(Some)
        })?;
        set!(max_mqtt_clients => config.mqtt.max_clients, any_count);
        set!(max_mqtt_topics => config.mqtt.max_topics, any_count);
        set!(max_mqtt_subscriptions => config.mqtt.max_subscriptions, |text| count(text, 1..=mqtt::SUBSCRIPTIONS_CEILING));
        Ok(())
    }

    /// Whether `key` is one of these flags.
    pub(super) fn has_flag(key: &str) -> bool {
        let command = <Self as clap::Args>::augment_args(clap::Command::new("node"));
        command.get_arguments().any(|argument| argument.get_long() == Some(key))
    }

    #[cfg(test)]
    pub(crate) fn from_flags(flags: &[&str]) -> NodeOptions {
        let command = <Self as clap::Args>::augment_args(clap::Command::new("node"));
        let matches = command.no_binary_name(true).args_override_self(true).try_get_matches_from(flags).unwrap();
        clap::FromArgMatches::from_arg_matches(&matches).unwrap()
    }
}

fn set<V: ?Sized, T, E: Display>(
    field: &str,
    value: Option<&V>,
    target: &mut T,
    read: impl FnOnce(&V) -> Result<T, E>,
) -> Result<(), OptionError> {
    if let Some(value) = value {
        *target =
            read(value).map_err(|error| OptionError { key: field.replace('_', "-"), cause: error.to_string() })?;
    }
    Ok(())
}
