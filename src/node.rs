//! `hourglass node`: reads the flags, starts the log and runs the node.

use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use hourglass_connector::Failure;
use hourglass_daemon::{Config, NodeOptions};
use rustix::process::{Resource, getrlimit};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

const LOG_VARIABLE: &str = "HOURGLASS_LOG";

#[derive(clap::Args)]
pub(crate) struct NodeArgs {
    /// A file that takes each of these flags as a key; a flag wins over it
    #[arg(long, value_name = "FILE.toml")]
    config: Option<PathBuf>,
    #[command(flatten)]
    options: NodeOptions,
}

pub(crate) fn run(args: NodeArgs) -> Result<(), Failure> {
    restart_with_one_heap();
    let config = Config::load(args.config.as_deref(), &args.options).map_err(Failure::bad_input)?;
    let is_json = config.logs_json();
    start_log(is_json)?;
    hourglass_daemon::run(config).map_err(|error| match is_json && tracing::enabled!(tracing::Level::ERROR) {
        true => {
            tracing::error!("{error}");
            Failure::from(error).without_message()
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
        // If the exec fails, the node runs as it is, which may well work.
        let _ = Command::new(program).args(std::env::args_os().skip(1)).env(HEAPS, "1").exec();
    }
}

/// Only Hourglass's own crates are logged, since libp2p warns of every unknown peer that connects.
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
