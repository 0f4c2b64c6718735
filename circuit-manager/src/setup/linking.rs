//! The order in which a new circuit's hosts are assigned, and when enough of its links are up for it to start.

use std::collections::BTreeSet;
use std::time::Duration;

use hourglass_model::ProviderName;
use hourglass_services::flow::{Health, Refusal, SETUP_LIMIT, STRAGGLER_LIMIT};

use super::SetupError;
use crate::hosts::Hosts;
use crate::layout::{Branch, Layout};
use crate::need::Need;

/// Set-up goes from the consumer towards the sensors, so a host waits for the host that its output goes to.
pub(super) fn blocked_hosts(layout: &Layout, hosts: &Hosts) -> BTreeSet<ProviderName> {
    let plan = layout.plan();
    let mut seen = BTreeSet::from([layout.manager()]);
    let mut blocked = BTreeSet::new();
    for leg in &plan.legs {
        let Some(stage) = leg.source_stage().map(|stage| &plan.stages[stage]) else { continue };
        let next = plan.host(leg.sink, layout.manager());
        // Only a host's stage nearest to the consumer counts, or two hosts could wait for each other.
        let is_first_stage = !stage.is_helper() && seen.insert(stage.host());
        if is_first_stage && next != layout.manager() && hosts.has_never_answered(next) {
            blocked.insert(stage.host().clone());
        }
    }
    blocked
}

/// Whether every link that the circuit cannot do without is up, and the other links have had their time.
pub(super) fn is_linked(needs: &[Need], layout: &Layout, hosts: &Hosts, waited: Duration) -> Result<bool, SetupError> {
    let waits_for_stragglers = waited < STRAGGLER_LIMIT;
    let awaited_host = hosts.awaited().find(|host| waits_for_stragglers || !layout.hosts_only_helpers(host));
    let mut awaited = awaited_host.map(ToString::to_string);

    let is_essential = |branch: &&Branch| !layout.is_from_producer(branch) && !layout.is_from_helper(branch);
    for branch in layout.branches().iter().filter(is_essential) {
        match branch.health {
            Health::Connected => {}
            // A stage's output may be opened a moment before the stage's own assignment arrives.
            Health::Connecting | Health::Refused(Refusal::Missing) => awaited = Some(branch.source.to_string()),
            // If the provider is unknown, the report for that host will give a better error.
            Health::Disconnected if awaited.is_some() => {}
            _ => return Err(failure(branch, "operator".to_owned())),
        }
    }
    for (index, need) in needs.iter().enumerate() {
        let branches = || layout.branches().of_need(index);
        let is_satisfied = need.waits() || branches().any(|branch| branch.health == Health::Connected);
        match (branches().find(|branch| branch.health == Health::Connecting), branches().next()) {
            (Some(straggler), _) if !is_satisfied || waits_for_stragglers => {
                awaited = Some(straggler.source.to_string())
            }
            (None, Some(branch)) if !is_satisfied => return Err(failure(branch, need.to_string())),
            _ => {}
        }
    }
    match awaited {
        Some(awaited) if waited >= SETUP_LIMIT => Err(SetupError::Unreachable(awaited)),
        awaited => Ok(awaited.is_none()),
    }
}

fn failure(branch: &Branch, need: String) -> SetupError {
    let why = |refusal| format!("`{}` refused, since {refusal}", branch.source);
    match branch.health {
        Health::Refused(Refusal::NotAllowed) => SetupError::NotAllowed { need, why: why(Refusal::NotAllowed) },
        Health::Refused(refusal) => SetupError::NoMatch { need, why: why(refusal) },
        _ => SetupError::Unreachable(branch.source.to_string()),
    }
}
