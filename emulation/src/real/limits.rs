//! The scenarios that real processes on one machine cannot run.

use hourglass_model::{Diagnostic, Diagnostics, Position};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::scenario::{FaultKind, Scenario};

/// Each provider is a process, and needs a relay port for each core.
const MAX_PROVIDERS: usize = 64;
/// Every pair of cores is linked. Twice as many can keep two processors too busy to finish the handshakes.
const MAX_CORES: usize = 16;
/// Each application has a thread, and a connection or two.
const MAX_APPLICATIONS: usize = 2000;
const FIX: &str = "or run without --real";

pub(super) fn check(scenario: &Scenario) -> Result<(), Diagnostics> {
    let whole_file = Position { line: 1, column: 1 };
    let mut faults = Vec::from_iter(excess(scenario).map(|message| Diagnostic { position: whole_file, message }));
    for fault in &scenario.faults {
        let reason = match fault.kind {
            FaultKind::PowerCut => "the system keeps what a killed process had not synced",
            FaultKind::DiskFull => "a disk of a node's own cannot be mounted without root",
            FaultKind::SyncFailure => "a disk cannot be made to fail without root",
            FaultKind::ClockStep { .. } => "they all share this machine's clock",
            _ => continue,
        };
        let message = format!("real nodes cannot have a `{}`, since {reason}; remove it, {FIX}", fault.kind.name());
        faults.push(Diagnostic { position: fault.position, message });
    }
    // One entry of the file may stand for a fault at each provider of a group.
    faults.sort_by_key(|fault| fault.position);
    faults.dedup();
    if faults.is_empty() { Ok(()) } else { Err(Diagnostics(faults)) }
}

fn excess(scenario: &Scenario) -> Option<String> {
    let providers = scenario.providers.len();
    let cores = scenario.cores().count();
    let applications = scenario.producers.len() + scenario.operators.len() + scenario.circuits.len();
    let applications = applications + scenario.moves.len() + scenario.drains.len();
    for (count, limit, what) in [
        (providers, MAX_PROVIDERS, "providers"),
        (cores, MAX_CORES, "cores"),
        (applications, MAX_APPLICATIONS, "producers, operators and circuits"),
    ] {
        if count > limit {
            return Some(format!("there are {count} {what}, and real nodes allow {limit}; use fewer, {FIX}"));
        }
    }
    // A relay has a port, and two sockets for each connection. A client keeps two descriptors for each connection.
    let needed = (providers * (3 * cores + 12) + 4 * applications + 64) as u64;
    let allowed = getrlimit(Resource::Nofile).maximum.filter(|allowed| *allowed < needed)?;
    Some(format!("real nodes need {needed} open files for this, and `ulimit -Hn` allows {allowed}; raise that, {FIX}"))
}

pub(super) fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this is refused, the present limit may still be enough.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
