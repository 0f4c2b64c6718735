//! `move` and `drain`: taking running operators to other providers.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use clap::Args;
use hourglass_client::{Client, Error, Hosted};
use hourglass_connector::{Failure, counted};
use hourglass_model::{ProviderName, format_duration, parse_duration};
use hourglass_sinks::terminal::table;

use crate::terminal::say;

const ASK_EVERY: Duration = Duration::from_millis(200);

#[derive(Args, Debug)]
pub(crate) struct MoveArgs {
    /// The circuit's id or name, at the node that manages it
    circuit: String,
    /// The operator's id, as `hourglass circuits CIRCUIT` lists it
    operator: String,
    /// Where it is to run. It is then pinned there
    #[arg(long, value_name = "PROVIDER")]
    to: ProviderName,
}

pub(crate) fn move_operator(client: &Client, MoveArgs { circuit, operator, to }: MoveArgs) -> Result<(), Failure> {
    client.move_operator(&circuit, &operator, to.as_str()).map_err(|error| match error {
        Error::Unreachable { .. } => Failure::from(error).with_note(format!(
            "If it had the request, the move may have been made; `hourglass circuits {circuit}` tells."
        )),
        other => other.into(),
    })?;
    say(format!("{operator} now runs at {to}"));
    Ok(())
}

#[derive(Args, Debug)]
pub(crate) struct DrainArgs {
    /// The provider to empty. It takes no operators until --undo, also after a restart
    provider: ProviderName,
    /// Let it take operators again
    #[arg(long)]
    undo: bool,
    /// Stop waiting once no operator has left for this long; the drain goes on
    #[arg(long, value_name = "DUR", default_value = "60s", value_parser = parse_duration, conflicts_with = "undo")]
    patience: Duration,
}

pub(crate) fn drain(client: &Client, DrainArgs { provider, undo, patience }: DrainArgs) -> Result<(), Failure> {
    if undo {
        client.undrain(provider.as_str())?;
        say(format!("{provider} takes operators again"));
        return Ok(());
    }
    let mut fewest = u64::MAX;
    let mut since = Instant::now();
    let drain = loop {
        let drain = client.drain(provider.as_str())?;
        if drain.remaining > 0 && drain.remaining < fewest {
            say(format!("{} left to move", counted(drain.remaining, "operator")));
            fewest = drain.remaining;
            since = Instant::now();
        }
        if drain.remaining == 0 || since.elapsed() >= patience {
            break drain;
        }
        thread::sleep(ASK_EVERY);
    };
    let (stuck, bound): (Vec<_>, Vec<_>) = drain.operators.into_iter().partition(|operator| operator.movable);
    if drain.remaining > 0 {
        let count = counted(drain.remaining, "operator");
        let waited = format_duration(patience);
        let managers = Vec::from_iter(BTreeSet::from_iter(stuck.iter().map(|operator| operator.manager.clone())));
        let fix = format!("`hourglass circuits CIRCUIT` at {} says why. The drain goes on.", managers.join(" or "));
        let failure = Failure::other(format!("{provider} still has {count}, and none has left for {waited}"));
        return Err(failure.with_note(format!("{}{fix}", listed(stuck))));
    }
    say(format!("{provider} is drained; afterwards, run `hourglass drain {provider} --undo`"));
    if !bound.is_empty() {
        say("these are bound to it, and their input is buffered while it is down:");
        for line in listed(bound).lines() {
            say(line);
        }
    }
    Ok(())
}

fn listed(operators: Vec<Hosted>) -> String {
    let rows = operators.into_iter().map(|it| [it.circuit, it.name.unwrap_or_default(), it.manager, it.kind]);
    table(["CIRCUIT", "NAME", "MANAGER", "KIND"], rows)
}
