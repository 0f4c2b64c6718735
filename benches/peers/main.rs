//! Hourglass beside NATS and Mosquitto, each as an edge and a core: `cargo bench --bench peers`. After `--`, names of
//! trials choose among them. `docs/reference/performance.md` has the method and the figures.

mod network;
mod packets;
mod process;
mod readings;
mod systems;
mod table;
mod trials;

use std::error::Error;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use crate::table::Table;

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;
type Trial = fn(&mut Table) -> Outcome<()>;

const INSIDE: &str = "HOURGLASS_BENCH_IS_INSIDE";
const TRIALS: [(&str, Trial); 15] = [
    ("rate", trials::speed::rate),
    ("mqtt", trials::speed::mqtt),
    ("latency", trials::speed::latency),
    ("backlog", trials::backlog::drain),
    ("slow-link", trials::slow_link::run),
    ("bulk-bytes", trials::bytes::bulk),
    ("trickle-bytes", trials::bytes::trickle),
    ("idle-bytes", trials::bytes::idle),
    ("restart", trials::backlog::restart),
    ("messages", trials::bytes::messages),
    ("limits", trials::limits::run),
    ("slow-disk", trials::slow_disk::run),
    ("scale", trials::scale::run),
    ("registry", trials::registry::run),
    ("tracking", trials::tracking::run),
];

fn main() -> ExitCode {
    match if std::env::var_os(INSIDE).is_some() { measure() } else { go_inside() } {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// In namespaces of its own it needs no root, reaches no other machine, and leaves no process behind.
fn go_inside() -> Outcome<()> {
    let error = Command::new("unshare")
        .args(["--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"])
        .arg(std::env::current_exe()?)
        .args(std::env::args().skip(1))
        .env(INSIDE, "1")
        .exec();
    Err(format!("cannot run `unshare`, which is in util-linux: {error}").into())
}

fn measure() -> Outcome<()> {
    let chosen: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    let names = TRIALS.map(|(name, _)| name);
    if let Some(unknown) = chosen.iter().find(|word| !names.contains(&word.as_str())) {
        return Err(format!("there is no trial `{unknown}`; they are {}", names.join(", ")).into());
    }
    process::clear_scratch()?;
    println!("{}\n", systems::versions()?.join(", "));
    let mut table = Table::default();
    for (name, trial) in TRIALS.iter().filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|it| it == name)) {
        eprintln!("{name}:");
        trial(&mut table).map_err(|error| format!("{name}: {error}"))?;
    }
    print!("\n{table}");
    Ok(())
}
