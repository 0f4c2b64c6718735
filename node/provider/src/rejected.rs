//! Which circuits may read `$rejected`. It holds what any client sent to any topic, whatever the `allow` of that
//! topic's rule, so it is for this node's admins alone.

use hourglass_circuit_manager::Compiled;
use hourglass_hcdl::{Circuit, NodeKind};
use hourglass_model::{Host, ProviderName, TopicFilter};
use hourglass_services::layer::REJECTED_TOPIC;

use crate::api::{Caller, Problem, ProblemKind};

/// Neither a wildcard nor an endpoint alone finds a service on a reserved topic, so a circuit has to name it.
pub(crate) fn is_named_by(filter: &TopicFilter) -> bool {
    filter.first_level() == Some(REJECTED_TOPIC)
}

pub(crate) fn is_read_by(circuit: &Circuit, queries: &[Compiled]) -> bool {
    let topics = circuit.nodes().filter_map(|node| node.kind.selector()?.topic.as_ref());
    topics.chain(queries.iter().flat_map(|query| query.plan.topics())).any(is_named_by)
}

pub(crate) fn needs_admin() -> Problem {
    ProblemKind::Forbidden.because("reading `$rejected` needs a token with the scope `admin`")
}

/// Refuses a circuit that is not an admin's, or that would give the items to anything but its own consumer at `here`.
pub(crate) fn check_reader(circuit: &Circuit, maker: &Caller, here: &ProviderName) -> Result<(), Problem> {
    if !maker.is_admin() {
        return Err(needs_admin());
    }
    let is_elsewhere = |host: &Host| !matches!(host, Host::Name(name) if name == here);
    let exposes_items = |kind: &NodeKind| matches!(kind, NodeKind::Store { .. } | NodeKind::Operator(_));
    if circuit.nodes().any(|node| exposes_items(&node.kind) || node.at.as_ref().is_some_and(is_elsewhere)) {
        return Err(ProblemKind::Forbidden.because(format!(
            "`{REJECTED_TOPIC}` never leaves this node and is for its admins alone, so it cannot go into a store, an \
             exported view, an application's operator, or an element at another provider"
        )));
    }
    Ok(())
}
