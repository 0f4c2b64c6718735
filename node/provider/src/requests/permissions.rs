//! Checks a request against who owns the circuit or service that it names, and against the state of the disk.

use std::collections::BTreeSet;

use hourglass_circuit_manager::Manager;
use hourglass_services::layer::{Service, ServiceLayer};

use super::services::DEFAULT_LEASE;
use crate::api::{Announcement, Caller, Inbox, Problem, Request};
use crate::rejected;
use crate::tokens::{Action, Ownership, Resource};

/// Refuses a request that would harm another caller's circuit or service. Returns the record to pass to
/// [`record_ownership`] if the request succeeds.
pub(crate) fn check_ownership(
    caller: &Caller,
    request: &Request,
    layer: &ServiceLayer,
    manager: &Manager,
) -> Result<Option<Ownership>, Problem> {
    let storage = layer.peek_storage();
    let on_circuit = |circuit: &str, action| match manager.find(circuit) {
        Some(id) => Ownership::load(Resource::Circuit(id), storage).permit(caller, action),
        None => Ok(None),
    };
    let on_service = |name, action: &dyn Fn(&Service) -> Action| {
        let resource = Resource::Service(Clone::clone(name));
        let Some(service) = layer.service(name) else { return Ok(Some(Ownership::new(resource, caller))) };
        if service.terms().owner_tag.is_none() {
            return Ownership::load(resource, storage).permit(caller, action(service));
        }
        // A proxy's producer belongs to the node. Any record under its name is left over from a deleted service.
        let of_node = Ownership::new(resource, &Caller::Node);
        Ok(Some(of_node.permit(caller, action(service))?.unwrap_or(of_node)))
    };
    match request {
        Request::OpenCircuit { name: Some(name), .. } | Request::RunSql { name: Some(name), .. } => {
            on_circuit(name, Action::Renew)
        }
        Request::Read { inbox: Inbox::Circuit(circuit), .. } if !caller.is_admin() => {
            let reads_rejected = |id| manager.topics(id).any(rejected::is_named_by);
            if manager.find(circuit).is_some_and(reads_rejected) { Err(rejected::needs_admin()) } else { Ok(None) }
        }
        Request::Ack { circuit, .. } => on_circuit(circuit, Action::Consume),
        Request::DeleteCircuit { circuit } | Request::Move { circuit, .. } => on_circuit(circuit, Action::Destroy),
        Request::Announce { name, announcement } => on_service(name, &|service| effect_of(announcement, service)),
        Request::SetUnits { name, .. } => on_service(name, &|_| Action::Change),
        Request::EndService { name } => on_service(name, &|_| Action::End),
        Request::Commit { name, .. } => on_service(name, &|_| Action::Consume),
        _ => Ok(None),
    }
}

/// What an announcement would do to the existing service of that name.
fn effect_of(announcement: &Announcement, service: &Service) -> Action {
    let Announcement { topics, predicates, lease, role, schema, qos, units, time_field, allow } = announcement;
    let offer = service.offer();
    let mut seen = BTreeSet::new();
    let is_same = topics.iter().filter(|topic| seen.insert(*topic)).eq(&offer.description.topics)
        && (predicates, role, schema, qos) == (&offer.description.predicates, &offer.role, &offer.schema, &offer.qos)
        && (units.is_empty() || *units == offer.units)
        && time_field.as_deref() == service.time_field()
        && lease.unwrap_or(DEFAULT_LEASE) == service.lease();
    match (*allow == offer.allow, is_same) {
        (false, _) => Action::Destroy,
        (true, false) => Action::Change,
        (true, true) if service.has_ended() => Action::Revive,
        (true, true) => Action::Renew,
    }
}

/// Saves an ownership record, and deletes the records in its bucket whose circuit or service is gone.
pub(crate) fn record_ownership(ownership: &Ownership, layer: &mut ServiceLayer, manager: &Manager) {
    for resource in ownership.neighbours(layer.peek_storage()) {
        let exists = match &resource {
            Resource::Circuit(id) => manager.standing(*id).is_some(),
            Resource::Service(name) => layer.service(name).is_some(),
        };
        if !exists {
            resource.forget(layer.storage());
        }
    }
    ownership.save(layer.storage());
}

/// Whether a request must be refused while the disk is failing, because its reply would promise a change that is not
/// synced. A request that frees space or renews a lease is accepted, and written when the disk works again. Items are
/// refused by the service layer instead, since only it can recognize a repeated idempotency key.
pub(crate) fn needs_working_disk(request: &Request, manager: &Manager) -> bool {
    match request {
        Request::OpenCircuit { name, .. } | Request::RunSql { name, .. } => {
            name.as_ref().is_none_or(|name| manager.find(name).is_none())
        }
        Request::Commit { .. }
        | Request::Invite { .. }
        | Request::Revoke { .. }
        | Request::Move { .. }
        | Request::MarkLossesSeen { .. }
        | Request::AddModule { .. }
        | Request::CreateToken { .. }
        | Request::RevokeToken { .. } => true,
        _ => false,
    }
}
