//! The requests of producers and operators, and the registry's listings of the local services.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_circuit_manager::Manager;
use hourglass_model::items::Items;
use hourglass_model::time::Now;
use hourglass_model::{CircuitId, Endpoint, LeaseTerm, ProviderName, ServiceName, codec, excerpt, format_size};
use hourglass_registry::Listing;
use hourglass_services::ServiceRole;
use hourglass_services::layer::{
    AcceptError, CommitError, Description, Full, ModuleError, ModuleRecord, Offer, Output, RequestKey, Service,
    ServiceLayer,
};
use serde_json::value::RawValue;

use crate::api::{
    Announcement, Answer, Caller, Commit, IdempotencyKey, ListingView, ModuleView, Problem, ProblemKind, ServiceView,
};
use crate::settings::Settings;

pub(super) const DEFAULT_LEASE: LeaseTerm = LeaseTerm::For(Duration::from_secs(60));
const MAX_TOPICS: usize = 64;
/// An announcement is copied to three cores for each topic, and to every circuit that it might fit.
const MAX_ANNOUNCEMENT_BYTES: usize = 256 << 10;
const MAX_FORMER_DESCRIPTIONS: usize = 4;

fn find<'a>(name: &ServiceName, layer: &'a ServiceLayer) -> Result<&'a Service, Problem> {
    layer.service(name).ok_or_else(|| {
        ProblemKind::NotFound
            .because(format!("this provider has no service `{name}`; announce it first, with PUT /v1/services/NAME"))
    })
}

/// Finds a service that an application may post to or end. That leaves out Hourglass's own, such as a circuit's store.
fn find_writable<'a>(name: &ServiceName, layer: &'a ServiceLayer) -> Result<&'a Service, Problem> {
    check_name(name)?;
    find(name, layer)
}

pub(super) fn find_operator<'a>(name: &ServiceName, layer: &'a ServiceLayer) -> Result<&'a Service, Problem> {
    let service = find(name, layer)?;
    if service.offer().role != ServiceRole::Operator {
        return Err(ProblemKind::Conflict
            .because(format!("`{name}` is no operator, so it has no input; announce it with \"role\":\"operator\"")));
    }
    Ok(service)
}

/// Returns whether the service is new. `is_listed` says whether it already exists on disk and in the registry.
pub(crate) fn announce(
    name: &ServiceName,
    announcement: Announcement,
    is_listed: bool,
    layer: &mut ServiceLayer,
    settings: &Settings,
) -> Result<bool, Problem> {
    let Announcement { mut topics, predicates, lease, role, schema, qos, mut units, time_field, allow } = announcement;
    if let Some(known) = layer.service(name).filter(|_| units.is_empty()) {
        units.clone_from(&known.offer().units);
    }
    let mut seen = BTreeSet::new();
    topics.retain(|topic| seen.insert(topic.clone()));
    let offer = Offer { role, description: Description { topics, predicates }, schema, qos, allow, units };
    check_name(name)?;
    check_offer(&offer, time_field.as_deref(), settings.max_predicates)?;

    // Only a renewal may be answered before it is on disk.
    let is_renewal = || is_listed && layer.service(name).is_some_and(|known| *known.offer() == offer);
    if layer.peek_storage().is_failing() && !is_renewal() {
        return Err(Full::Disk.into());
    }
    let created = layer.announce(name, offer, lease.unwrap_or(DEFAULT_LEASE), time_field);
    created.map_err(|error| ProblemKind::Conflict.because(error.to_string()))
}

pub(super) fn check_name(name: &ServiceName) -> Result<(), Problem> {
    if name.is_reserved() {
        return Err(ProblemKind::Invalid
            .because(format!("`{name}` begins with `$`, which is kept for Hourglass's own services")));
    }
    Ok(())
}

pub(super) fn check_offer(offer: &Offer, time_field: Option<&str>, max_predicates: usize) -> Result<(), Problem> {
    let Description { topics, predicates } = &offer.description;
    let count = predicates.len().max(offer.qos.len());
    let size = codec::encode(offer).len() + time_field.map_or(0, str::len);
    let error = match topics.iter().find(|topic| topic.is_reserved()) {
        Some(topic) => format!("`{topic}` begins with `$`, which is kept for Hourglass's own topics"),
        None if topics.is_empty() => "a service needs a topic; give one in \"topics\"".to_owned(),
        None if topics.len() > MAX_TOPICS => format!("{} topics are more than the limit of {MAX_TOPICS}", topics.len()),
        None if count > max_predicates => format!(
            "{count} predicates are more than the limit of {max_predicates}; raise --max-predicates, or give fewer"
        ),
        None if !matches!(offer.role, ServiceRole::Producer | ServiceRole::Operator) => {
            "\"role\" is producer or operator".to_owned()
        }
        None if size > MAX_ANNOUNCEMENT_BYTES => {
            let size = format_size(size as u64);
            let limit = format_size(MAX_ANNOUNCEMENT_BYTES as u64);
            return Err(
                ProblemKind::TooLarge.because(format!("the announcement takes {size}, and the limit is {limit}"))
            );
        }
        None => return Ok(()),
    };
    Err(ProblemKind::Invalid.because(error))
}

pub(crate) fn renew(name: &ServiceName, layer: &mut ServiceLayer) -> Result<(), Problem> {
    if !find_writable(name, layer)?.has_ended() {
        layer.renew_service(name);
    }
    Ok(())
}

pub(crate) fn end(name: &ServiceName, layer: &mut ServiceLayer) -> Result<(), Problem> {
    find_writable(name, layer)?;
    layer.end_service(name);
    Ok(())
}

/// Appends a producer's items to its log. The reply must wait until they are on disk.
pub(crate) fn accept(
    name: &ServiceName,
    batches: Vec<Items>,
    key: Option<IdempotencyKey>,
    layer: &mut ServiceLayer,
) -> Result<Answer, Problem> {
    find_writable(name, layer)?;
    let hash = |IdempotencyKey { key, fingerprint, is_numbered }| match is_numbered {
        false => Ok(RequestKey::new(name, &key, fingerprint)),
        true => RequestKey::numbered(name, &key, fingerprint).ok_or_else(|| {
            ProblemKind::Invalid.because("with `numbered`, the Idempotency-Key ends in a number, as `run7-42` does")
        }),
    };
    match layer.accept(name, batches, key.map(hash).transpose()?) {
        Ok(count) => Ok(Answer::Accepted { count }),
        Err(AcceptError::Full(full)) => Err(full.into()),
        Err(error @ (AcceptError::KeyReused | AcceptError::KeyOvertaken)) => {
            Err(ProblemKind::KeyReused.because(error.to_string()))
        }
        Err(error @ AcceptError::TooManyKeys { .. }) => Err(ProblemKind::Full.because(error.to_string())),
    }
}

pub(crate) fn accept_together(
    parts: Vec<(ServiceName, Vec<Items>)>,
    layer: &mut ServiceLayer,
) -> Result<Answer, Problem> {
    for (name, _) in &parts {
        find_writable(name, layer)?;
    }
    match layer.accept_together(parts) {
        Ok(count) => Ok(Answer::Accepted { count }),
        // Telegraf splits a batch that is too large, and would retry a full buffer for ever.
        Err(full @ Full::LargerThanBuffer { .. }) => Err(ProblemKind::TooLarge.because(full.to_string())),
        Err(full) => Err(full.into()),
    }
}

/// A connector's service keeps the terms that the connector gave it.
pub(crate) fn set_units(
    name: &ServiceName,
    units: BTreeMap<String, String>,
    layer: &mut ServiceLayer,
    settings: &Settings,
) -> Result<(), Problem> {
    let service = find_writable(name, layer)?;
    let mut terms = service.terms();
    if terms.owner_tag.is_some() || terms.offer.units == units {
        return Ok(());
    }
    terms.offer.units = units;
    check_offer(&terms.offer, terms.time_field.as_deref(), settings.max_predicates)?;
    let lease = service.lease();
    layer.announce_terms(name, terms, lease).map_err(|error| ProblemKind::Conflict.because(error.to_string()))
}

pub(crate) fn commit(name: &ServiceName, commit: Commit, layer: &mut ServiceLayer) -> Result<Answer, Problem> {
    find_operator(name, layer)?;
    let mut outputs = Vec::new();
    for output in commit.outputs {
        let circuits = output.circuits.map(|circuits| circuits.iter().map(|it| recipient(name, it, layer)).collect());
        outputs.push(Output { batches: output.batches, circuits: circuits.transpose()? });
    }
    match layer.commit(name, (commit.after, commit.offset), outputs, commit.state, commit.log.as_deref()) {
        Ok(committed) => Ok(Answer::Committed { offset: find(name, layer)?.committed().0, committed }),
        Err(CommitError::Offset(error)) => Err(error.into()),
        Err(CommitError::Full(full)) => Err(full.into()),
    }
}

/// The circuit that an operator addresses an output to. An id is not checked, since its circuit may have ended after
/// the input was read. A name must be unambiguous.
fn recipient(operator: &ServiceName, circuit: &str, layer: &ServiceLayer) -> Result<CircuitId, Problem> {
    if let Ok(id) = circuit.parse() {
        return Ok(id);
    }
    match layer.circuits_of(operator).filter(|(_, name)| *name == Some(circuit)).collect::<Vec<_>>()[..] {
        [(id, _)] => Ok(id),
        _ => Err(ProblemKind::Invalid.because(format!(
            "`{}` names no one circuit that this operator is on; use the ids that its input lines give in \"circuits\"",
            excerpt(circuit)
        ))),
    }
}

pub(crate) fn view(
    name: &ServiceName,
    me: &ProviderName,
    layer: &ServiceLayer,
    now: Now,
) -> Result<Box<ServiceView>, Problem> {
    let service = find(name, layer)?;
    let endpoint = Endpoint { provider: me.clone(), service: name.clone() };
    let (backlog_items, seq) = layer.service_counts(service);
    let (offset, state) = service.committed();
    Ok(Box::new(ServiceView {
        name: name.clone(),
        listing: listing_view(endpoint, service.offer().clone(), true, service.has_ended()),
        lease: service.lease(),
        time_field: service.time_field().map(str::to_owned),
        seq,
        backlog_items,
        interval: layer.interval_asked_of(service),
        now: now.wall,
        is_now_suspect: now.wall_suspect,
        offset,
        state: state.and_then(|state| RawValue::from_string(state.to_owned()).ok()),
    }))
}

/// What the registry should hold for a local service.
pub(crate) fn listing(name: &ServiceName, layer: &ServiceLayer, parent: Option<&ProviderName>) -> Option<Listing> {
    let service = layer.service(name)?;
    let mut listing = Listing::new(name.clone(), service.offer().clone());
    listing.ended = service.has_ended();
    listing.overdue = service.is_overdue();
    listing.parent = parent.cloned();
    listing.born = Some(service.born());
    listing.former_allow = service.former_allow().cloned();
    if layer.is_hidden(service) {
        listing.offer.allow = Some(BTreeSet::new());
    }
    for description in service.former_descriptions().filter(|it| **it != service.offer().description) {
        if listing.former.contains(description) {
            continue;
        }
        if listing.former.len() < MAX_FORMER_DESCRIPTIONS {
            listing.former.push(description.clone());
        } else {
            listing.former_topics.extend(description.topics.iter().cloned());
        }
    }
    Some(listing)
}

pub(crate) fn listing_view(endpoint: Endpoint, offer: Offer, reachable: bool, ended: bool) -> ListingView {
    let Offer { role, description: Description { topics, predicates }, schema, qos, allow, units } = offer;
    ListingView { endpoint, topics, predicates, reachable, ended, role, schema, qos, units, allow }
}

pub(crate) fn add_module(
    file: &[u8],
    caller: &Caller,
    layer: &mut ServiceLayer,
    manager: &Manager,
) -> Result<Answer, Problem> {
    let token = match caller {
        Caller::Token { name, is_admin: false } => Some(&**name),
        _ => None,
    };
    let (record, created) = layer.add_module(file, token, manager.modules()).map_err(|error| {
        let kind = if matches!(error, ModuleError::Full) { ProblemKind::Full } else { ProblemKind::Invalid };
        kind.because(error.to_string())
    })?;
    Ok(Answer::Module { created, module: module_view(record) })
}

pub(crate) fn module_views(layer: &ServiceLayer) -> Vec<ModuleView> {
    layer.modules().into_iter().map(module_view).collect()
}

fn module_view(ModuleRecord { hash, bytes, is_stateless, .. }: ModuleRecord) -> ModuleView {
    ModuleView { hash, bytes, stateless: is_stateless }
}
