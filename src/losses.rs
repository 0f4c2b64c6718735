//! `hourglass losses`: lists the readings that were lost, and marks them as seen.

use std::collections::BTreeMap;

use clap::Args;
use hourglass_client::{Client, Loss};
use hourglass_connector::{Failure, counted};
use hourglass_model::excerpt;
use hourglass_sinks::terminal::table;
use serde_json::Value;

use crate::terminal::{print, say};

#[derive(Args, Debug)]
pub(crate) struct LossesArgs {
    /// Mark the listed losses as seen, which ends their warnings
    #[arg(long, conflicts_with = "json")]
    seen: bool,
    /// Print the node's JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(client: &Client, args: LossesArgs) -> Result<(), Failure> {
    let losses = client.losses()?;
    print(&match args.json {
        true => client.get_raw(&["losses"], &[])?,
        false => {
            table(["PROVIDER", "CIRCUIT", "PRODUCER", "READINGS", "REASON", "LATEST", "SEEN"], losses.iter().map(row))
        }
    })?;
    warn_if_partial(client, &losses)?;
    if args.seen { mark_seen(client, &losses) } else { Ok(()) }
}

fn warn_if_partial(client: &Client, losses: &[Loss]) -> Result<(), Failure> {
    let network: Value = serde_json::from_str(&client.get_raw(&["providers"], &[])?).map_err(Failure::other)?;
    let providers = || network["providers"].as_array().into_iter().flatten();
    if network["whole_network"] == false {
        say("this is an edge, which lists only its own losses; a core lists the whole network's");
        return Ok(());
    }
    let silent = providers().filter(|it| it["reachable"] != true || it["waiting"].is_null());
    let silent = Vec::from_iter(silent.filter_map(|it| it["name"].as_str()));
    if !silent.is_empty() {
        let count = counted(silent.len() as u64, "provider");
        say(format!("warning: the losses of {count} are not known at present: {}", excerpt(&silent.join(", "))));
    }
    let unseen: u64 = providers().filter_map(|it| it["summary"]["unseen_losses"].as_u64()).sum();
    let unlisted = unseen.saturating_sub(losses.iter().filter(|loss| !loss.seen).count() as u64);
    if unlisted > 0 {
        say(format!("warning: other providers have {unlisted} more, which are listed once these are marked as seen"));
    }
    Ok(())
}

fn row(loss: &Loss) -> [String; 7] {
    let without_circuit = if loss.producer.is_some() { "(dropped there)" } else { "(various)" };
    [
        loss.provider.clone(),
        loss.circuit_name.as_deref().or(loss.circuit.as_deref()).unwrap_or(without_circuit).to_owned(),
        loss.producer.clone().unwrap_or_default(),
        count_in_words(loss.lost, loss.uncounted),
        loss.reason.clone(),
        loss.last.clone(),
        if loss.seen { "yes" } else { "no" }.into(),
    ]
}

pub(crate) fn count_in_words(known: u64, has_uncounted: bool) -> String {
    match (known, has_uncounted) {
        (known, false) => known.to_string(),
        (0, true) => "unknown".into(),
        (known, true) => format!("{known} or more"),
    }
}

/// A provider that is out of reach does not stop the others' losses from being marked.
fn mark_seen(client: &Client, losses: &[Loss]) -> Result<(), Failure> {
    let mut unseen: BTreeMap<&str, Vec<&Loss>> = BTreeMap::new();
    for loss in losses.iter().filter(|loss| !loss.seen) {
        unseen.entry(&loss.provider).or_default().push(loss);
    }
    let mut outcome = Ok(());
    for (provider, own) in unseen {
        match client.mark_losses_seen(provider, &own) {
            Ok(()) => say(format!("marked as seen at {provider}: {}", own.len())),
            Err(error) => outcome = outcome.and(Err(error.into())),
        }
    }
    outcome
}
