//! Which circuits may read `$rejected`. It holds what any client sent to any topic, whatever the `allow` of that topic's
//! rule, so it is for this node's admins alone.

use hourglass_circuit_manager::Compiled;
use hourglass_hcdl::{Circuit, NodeKind};
use hourglass_model::{Host, ProviderName, TopicFilter};
use hourglass_services::layer::REJECTED_TOPIC;

use crate::api::{Problem, ProblemKind};

/// Neither a wildcard nor an endpoint alone finds a service on a reserved topic, so a circuit has to name it.
pub(crate) fn is_named_by(filter: &TopicFilter) -> bool {
    filter.first_level() == Some(REJECTED_TOPIC)
}

pub(crate) fn is_read_by(circuit: &Circuit, queries: &[Compiled]) -> bool {
    let topics = circuit.nodes().filter_map(|node| node.kind.selector()?.topic.as_ref());
    topics.chain(queries.iter().flat_map(|query| query.plan.topics())).any(is_named_by)
}

/// Refuses a circuit that would give the items to anything but its own consumer at `here`.
pub(crate) fn check_confined(circuit: &Circuit, here: &ProviderName) -> Result<(), Problem> {
    let is_elsewhere = |host: &Host| !matches!(host, Host::Name(name) if name == here);
    let is_open = |kind: &NodeKind| matches!(kind, NodeKind::Store { .. } | NodeKind::Operator(_));
    if circuit.nodes().any(|node| is_open(&node.kind) || node.at.as_ref().is_some_and(is_elsewhere)) {
        return Err(ProblemKind::Forbidden.because(format!(
            "`{REJECTED_TOPIC}` never leaves this node and is for its admins alone, so it cannot go into a store, an \
             exported view, an application's operator, or an element at another provider"
        )));
    }
    Ok(())
}
