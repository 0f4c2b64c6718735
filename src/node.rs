//! `hourglass node`: its flags and its log. The daemon reads each value, as it does the config file's.

use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use hourglass_daemon::{Config, ConfigError};
use rustix::process::{Resource, getrlimit};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::failure::Failure;

const LOG_VARIABLE: &str = "HOURGLASS_LOG";

#[derive(clap::Args)]
pub(crate) struct NodeArgs {
    /// This provider's name [default: the invite's, or else the machine's]
    #[arg(long, value_name = "N")]
    name: Option<String>,
    /// Where its key and its logs are kept [default: ./hourglass-data]
    #[arg(long, value_name = "D")]
    data_dir: Option<String>,
    /// A file that takes each of these flags as a key; a flag wins over it
    #[arg(long, value_name = "FILE.toml")]
    config: Option<PathBuf>,
    /// Join a network with a line from `hourglass invite`; ignored once it has been used here
    #[arg(long, value_name = "INVITE")]
    join: Option<String>,
    /// Where a core listens for other providers [default: 0.0.0.0:16800]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// Where others should dial this core; may be repeated [default: where it listens]
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Vec<String>,
    /// Dial OTHER, such as a tunnel's near end, in place of a core's address; may be repeated
    #[arg(long, value_name = "CORE=OTHER")]
    dial_via: Vec<String>,
    /// Where the HTTP API listens; anywhere but loopback it demands a token [default: 127.0.0.1:16801]
    #[arg(long, value_name = "HOST:PORT")]
    api: Option<String>,
    /// Where to take MQTT clients; anywhere but loopback it demands a token as the password [default: nowhere]
    #[arg(long, value_name = "HOST:PORT")]
    mqtt: Option<String>,
    /// A certificate chain in PEM, with which the API and MQTT speak TLS; it is read again when it changes
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<String>,
    /// That certificate's private key, in PEM
    #[arg(long, value_name = "FILE")]
    tls_key: Option<String>,
    /// How the log on stderr is written [default: text]
    #[arg(long, value_name = "text|json")]
    log_format: Option<String>,
    /// More host names under which the API answers
    #[arg(long, value_name = "H", num_args = 1..)]
    allow_host: Vec<String>,
    /// Web origins whose pages may use the API, such as http://localhost:3000
    #[arg(long, value_name = "O", num_args = 1..)]
    allow_origin: Vec<String>,
    /// How long an edge may be away before its circuits and services are given up [default: 24h]
    #[arg(long, value_name = "DUR")]
    max_disconnect: Option<String>,
    /// The core that merges this provider's partial results of queries with those of its other children
    #[arg(long, value_name = "CORE")]
    parent: Option<String>,
    /// How long items are kept for circuits that ask for them later [default: 24h]
    #[arg(long, value_name = "DUR")]
    retain: Option<String>,
    /// The most disk that items may take [default: 1GiB]
    #[arg(long, value_name = "SIZE")]
    buffer_limit: Option<String>,
    /// What to do at the buffer limit [default: refuse]
    #[arg(long, value_name = "refuse|drop-oldest")]
    when_full: Option<String>,
    /// The largest item, at most 64MiB [default: 1MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    max_item_size: Option<String>,
    /// The largest request body, at most 1GiB [default: 64MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    max_body_size: Option<String>,
    /// The largest text of HCDL or SQL, at most 64MiB [default: 1MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    max_hcdl_size: Option<String>,
    /// The deepest nesting in HCDL and in JSON and XML items, at most 256 [default: 64]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_depth: Option<String>,
    /// The most predicates in an announcement [default: 256]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_predicates: Option<String>,
    /// The most idempotency keys that are remembered [default: 2000000]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_idempotency_keys: Option<String>,
    /// The most memory for the windows of one query [default: 64MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    max_query_memory: Option<String>,
    /// The most that one query keeps on disk, for revisions and for windows that outgrow memory [default: 2GiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    max_query_disk: Option<String>,
    /// The most queries and modules that run here; with 0, none do [default: 10000]
    #[arg(long, value_name = "N", help_heading = "Operators")]
    max_operators: Option<String>,
    /// The memory for all of them; past it, some are moved away [default: 512MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Operators")]
    max_operator_memory: Option<String>,
    /// The most memory for one WebAssembly module [default: 128MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Operators")]
    max_wasm_memory: Option<String>,
    /// About how many instructions a module may take for one item [default: 50000000]
    #[arg(long, value_name = "N", help_heading = "Operators")]
    wasm_fuel: Option<String>,
    /// The providers whose circuits may run modules here [default: any]
    #[arg(long, value_name = "any|none|PROVIDER", num_args = 1.., help_heading = "Operators")]
    wasm_from: Vec<String>,
    /// The most MQTT connections, and the most sessions that are kept [default: 10000]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_mqtt_clients: Option<String>,
    /// The most producers that are announced for MQTT topics [default: 10000]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_mqtt_topics: Option<String>,
    /// The most subscriptions of one MQTT client, at most 500 [default: 256]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_mqtt_subscriptions: Option<String>,
}

pub(crate) fn run(args: NodeArgs) -> Result<(), Failure> {
    restart_with_one_heap();
    let config = configure(&args).map_err(Failure::bad_input)?;
    let is_json = config.logs_json();
    start_log(is_json)?;
    hourglass_daemon::run(config).map_err(|error| match is_json && tracing::enabled!(tracing::Level::ERROR) {
        true => {
            tracing::error!("{error}");
            Failure::from(error).told()
        }
        false => error.into(),
    })
}

/// glibc reserves 64 MiB of address space for each thread's heap, which under a low `ulimit -v` leaves none to use. It
/// can only be told not to before a process starts.
fn restart_with_one_heap() {
    const HEAPS: &str = "MALLOC_ARENA_MAX";
    let is_tight = getrlimit(Resource::As).current.is_some_and(|bytes| bytes < 2 << 30);
    if cfg!(target_env = "gnu")
        && is_tight
        && std::env::var_os(HEAPS).is_none()
        && let Ok(program) = std::env::current_exe()
    {
        // If this fails, the node may well manage as it is.
        let _ = Command::new(program).args(std::env::args_os().skip(1)).env(HEAPS, "1").exec();
    }
}

fn configure(args: &NodeArgs) -> Result<Config, ConfigError> {
    let mut config = args.config.as_deref().map(Config::from_file).transpose()?.unwrap_or_default();
    for (flag, values) in [
        ("name", args.name.as_slice()),
        ("data-dir", args.data_dir.as_slice()),
        ("join", args.join.as_slice()),
        ("listen", args.listen.as_slice()),
        ("advertise", &args.advertise),
        ("dial-via", &args.dial_via),
        ("api", args.api.as_slice()),
        ("mqtt", args.mqtt.as_slice()),
        ("tls-cert", args.tls_cert.as_slice()),
        ("tls-key", args.tls_key.as_slice()),
        ("log-format", args.log_format.as_slice()),
        ("allow-host", &args.allow_host),
        ("allow-origin", &args.allow_origin),
        ("max-disconnect", args.max_disconnect.as_slice()),
        ("parent", args.parent.as_slice()),
        ("max-query-memory", args.max_query_memory.as_slice()),
        ("max-query-disk", args.max_query_disk.as_slice()),
        ("retain", args.retain.as_slice()),
        ("buffer-limit", args.buffer_limit.as_slice()),
        ("when-full", args.when_full.as_slice()),
        ("max-item-size", args.max_item_size.as_slice()),
        ("max-body-size", args.max_body_size.as_slice()),
        ("max-hcdl-size", args.max_hcdl_size.as_slice()),
        ("max-depth", args.max_depth.as_slice()),
        ("max-predicates", args.max_predicates.as_slice()),
        ("max-idempotency-keys", args.max_idempotency_keys.as_slice()),
        ("max-operators", args.max_operators.as_slice()),
        ("max-operator-memory", args.max_operator_memory.as_slice()),
        ("max-wasm-memory", args.max_wasm_memory.as_slice()),
        ("wasm-fuel", args.wasm_fuel.as_slice()),
        ("wasm-from", &args.wasm_from),
        ("max-mqtt-clients", args.max_mqtt_clients.as_slice()),
        ("max-mqtt-topics", args.max_mqtt_topics.as_slice()),
        ("max-mqtt-subscriptions", args.max_mqtt_subscriptions.as_slice()),
    ] {
        config.set_flag(flag, values)?;
    }
    Ok(config)
}

/// Only our own crates are heard: libp2p warns of every stranger that knocks.
pub(crate) fn start_log(is_json: bool) -> Result<(), Failure> {
    let level = match std::env::var(LOG_VARIABLE).unwrap_or_default().trim() {
        "" => LevelFilter::INFO,
        level => level.parse().map_err(|_| {
            Failure::bad_input(format!("{LOG_VARIABLE} must be one of off, error, warn, info, debug and trace"))
        })?,
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .with_target(false)
        // Otherwise a log that cannot be written, as on a full disk, is itself reported with a panic.
        .log_internal_errors(false);
    let lines = if is_json { lines.json().flatten_event(true).with_span_list(false).boxed() } else { lines.boxed() };
    let ours = Targets::new().with_target("hourglass", level);
    tracing_subscriber::registry().with(lines).with(ours).try_init().map_err(Failure::other)
}
