//! The requests of producers and operators, and keeping the registry in step with the local services.

use std::collections::BTreeSet;
use std::time::Duration;

use hourglass_model::items::Items;
use hourglass_model::{CircuitId, Endpoint, LeaseTerm, ServiceName, TopicFilter, codec, format_size};
use hourglass_registry::Listing;
use hourglass_services::ServiceRole;
use hourglass_services::layer::{AcceptError, CommitError, Description, Full, Offer, Output, RequestKey, Service};
use serde_json::value::RawValue;

use super::Node;
use super::reads::offset_problem;
use super::requests::{Deferred, Outcome};
use crate::api::{Announcement, Answer, Commit, IdempotencyKey, ListingView, Problem, ProblemKind, ServiceView};
use crate::seam::RequestId;

pub(super) const DEFAULT_LEASE: LeaseTerm = LeaseTerm::For(Duration::from_secs(60));
const MAX_TOPICS: usize = 64;
/// An announcement is copied to three cores for each topic, and to every circuit that it might fit.
const MAX_ANNOUNCEMENT_BYTES: usize = 256 << 10;
const MAX_FORMER_DESCRIPTIONS: usize = 4;

impl Node {
    fn own_service(&self, name: &ServiceName) -> Result<&Service, Problem> {
        self.layer.service(name).ok_or_else(|| {
            ProblemKind::NotFound.because(format!(
                "this provider has no service `{name}`; announce it first, with PUT /v1/services/NAME"
            ))
        })
    }

    /// A service that an application may give items to or end, which a circuit's store is not.
    fn applications_service(&self, name: &ServiceName) -> Result<&Service, Problem> {
        check_name(name)?;
        self.own_service(name)
    }

    pub(super) fn announce(
        &mut self,
        id: RequestId,
        name: ServiceName,
        announcement: Announcement,
    ) -> Result<Outcome, Problem> {
        let Announcement { mut topics, predicates, lease, role, schema, qos, time_field, allow } = announcement;
        let mut seen = BTreeSet::new();
        topics.retain(|topic| seen.insert(topic.clone()));
        let offer = Offer { role, description: Description { topics, predicates }, schema, qos, allow };
        check_name(&name)?;
        self.check_offer(&offer, time_field.as_deref())?;

        let before = self.listing(&name);
        // Only a renewal may be answered before it is on disk.
        if self.layer.storage().is_failing()
            && (before.is_none() || self.layer.service(&name).is_none_or(|known| *known.offer() != offer))
        {
            return Err(Full::Disk.into());
        }
        let created = self.layer.announce(&name, offer, lease.unwrap_or(DEFAULT_LEASE), time_field);
        let created = created.map_err(|error| ProblemKind::Conflict.because(error.to_string()))?;
        let answer = Answer::Announced { created, service: self.service_view(&name)? };
        if created {
            self.unlisted.insert(name.clone());
            self.deferred.push(Deferred::List { id, name, answer });
            return Ok(Outcome::Later);
        }
        Ok(self.confirm_listing(id, &name, before, answer))
    }

    pub(super) fn check_offer(&self, offer: &Offer, time_field: Option<&str>) -> Result<(), Problem> {
        let Description { topics, predicates } = &offer.description;
        let (count, limit) = (predicates.len().max(offer.qos.len()), self.settings.max_predicates);
        let size = codec::encode(offer).len() + time_field.map_or(0, str::len);
        let fault = match topics.iter().find(|topic| topic.is_reserved()) {
            Some(topic) => format!("`{topic}` begins with `$`, which is kept for Hourglass's own topics"),
            None if topics.is_empty() => "a service needs a topic; give one in \"topics\"".to_owned(),
            None if topics.len() > MAX_TOPICS => {
                format!("{} topics are more than the limit of {MAX_TOPICS}", topics.len())
            }
            None if count > limit => {
                format!("{count} predicates are more than the limit of {limit}; raise --max-predicates, or give fewer")
            }
            None if !matches!(offer.role, ServiceRole::Producer | ServiceRole::Operator) => {
                "\"role\" is producer or operator".to_owned()
            }
            None if size > MAX_ANNOUNCEMENT_BYTES => {
                let (size, limit) = (format_size(size as u64), format_size(MAX_ANNOUNCEMENT_BYTES as u64));
                return Err(
                    ProblemKind::TooLarge.because(format!("the announcement takes {size}, and the limit is {limit}"))
                );
            }
            None => return Ok(()),
        };
        Err(ProblemKind::Invalid.because(fault))
    }

    pub(super) fn confirm_listing(
        &mut self,
        id: RequestId,
        name: &ServiceName,
        before: Option<Listing>,
        answer: Answer,
    ) -> Outcome {
        let changed = self.listing(name).filter(|listing| Some(listing) != before.as_ref());
        let Some(listing) = changed else { return Outcome::Synced(answer) };
        let topic = listing.offer.description.topics.first().cloned().map(TopicFilter::from);
        self.registry.announce(listing);
        self.confirm(id, topic, answer)
    }

    pub(super) fn renew_service(&mut self, name: &ServiceName) -> Result<Outcome, Problem> {
        if !self.applications_service(name)?.has_ended() {
            self.layer.renew_service(name);
        }
        Ok(Outcome::Now(Answer::Done))
    }

    pub(super) fn end_service(&mut self, id: RequestId, name: &ServiceName) -> Result<Outcome, Problem> {
        self.applications_service(name)?;
        let before = self.listing(name);
        self.layer.end_service(name);
        Ok(self.confirm_listing(id, name, before, Answer::Done))
    }

    pub(super) fn accept(
        &mut self,
        name: &ServiceName,
        batches: Vec<Items>,
        key: Option<IdempotencyKey>,
    ) -> Result<Outcome, Problem> {
        self.applications_service(name)?;
        let digest = |IdempotencyKey { key, fingerprint, is_numbered }| match is_numbered {
            false => Ok(RequestKey::new(name, &key, fingerprint)),
            true => RequestKey::numbered(name, &key, fingerprint).ok_or_else(|| {
                ProblemKind::Invalid.because("with `numbered`, the Idempotency-Key ends in a number, as `run7-42` does")
            }),
        };
        let key = key.map(digest).transpose()?;
        match self.layer.accept(name, batches, key) {
            Ok(count) => Ok(Outcome::Synced(Answer::Accepted { count })),
            Err(AcceptError::Full(full)) => Err(full.into()),
            Err(error @ (AcceptError::KeyReused | AcceptError::KeyOvertaken)) => {
                Err(ProblemKind::KeyReused.because(error.to_string()))
            }
            Err(error @ AcceptError::TooManyKeys { .. }) => Err(ProblemKind::Full.because(error.to_string())),
        }
    }

    pub(super) fn commit(&mut self, name: &ServiceName, commit: Commit) -> Result<Outcome, Problem> {
        self.own_operator(name)?;
        let mut outputs = Vec::new();
        for output in commit.outputs {
            let circuits = output.circuits.map(|circuits| circuits.iter().map(|it| self.addressee(name, it)).collect());
            outputs.push(Output { batches: output.batches, circuits: circuits.transpose()? });
        }
        match self.layer.commit(name, (commit.after, commit.offset), outputs, commit.state, commit.log.as_deref()) {
            Ok(committed) => {
                Ok(Outcome::Synced(Answer::Committed { offset: self.own_service(name)?.committed().0, committed }))
            }
            Err(CommitError::Offset(error)) => Err(offset_problem(&error)),
            Err(CommitError::Full(full)) => Err(full.into()),
        }
    }

    pub(super) fn own_operator(&self, name: &ServiceName) -> Result<&Service, Problem> {
        Some(self.own_service(name)?).filter(|service| service.offer().role == ServiceRole::Operator).ok_or_else(|| {
            ProblemKind::Conflict
                .because(format!("`{name}` is no operator, so it has no input; announce it with \"role\":\"operator\""))
        })
    }

    /// An id is taken on trust, since its circuit may have ended after the input was read. A name must be unambiguous.
    fn addressee(&self, operator: &ServiceName, circuit: &str) -> Result<CircuitId, Problem> {
        if let Ok(id) = circuit.parse() {
            return Ok(id);
        }
        match self.layer.circuits_of(operator).filter(|(_, name)| *name == Some(circuit)).collect::<Vec<_>>()[..] {
            [(id, _)] => Ok(id),
            _ => Err(ProblemKind::Invalid.because(format!(
                "`{}` names no one circuit that this operator is on; use the ids that its input lines give in \"circuits\"",
                hourglass_model::excerpt(circuit)
            ))),
        }
    }

    pub(super) fn service_view(&self, name: &ServiceName) -> Result<Box<ServiceView>, Problem> {
        let service = self.own_service(name)?;
        let endpoint = Endpoint { provider: self.me().clone(), service: name.clone() };
        let ((backlog_items, seq), (offset, state)) = (self.layer.service_counts(service), service.committed());
        Ok(Box::new(ServiceView {
            name: name.clone(),
            listing: listing_view(endpoint, service.offer().clone(), true, service.has_ended()),
            lease: service.lease(),
            time_field: service.time_field().map(str::to_owned),
            seq,
            backlog_items,
            interval: self.layer.interval_asked_of(service),
            now: self.now.wall,
            is_now_suspect: self.now.wall_suspect,
            offset,
            state: state.and_then(|state| RawValue::from_string(state.to_owned()).ok()),
        }))
    }

    fn listing(&self, name: &ServiceName) -> Option<Listing> {
        let service = self.layer.service(name).filter(|_| !self.unlisted.contains(name))?;
        let mut listing = Listing::new(name.clone(), service.offer().clone());
        (listing.ended, listing.overdue) = (service.has_ended(), service.is_overdue());
        listing.parent = self.settings.parent.clone();
        listing.born = Some(service.born());
        listing.former_allow = service.former_allow().cloned();
        if self.layer.is_hidden(service) {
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

    pub(super) fn relist(&mut self, name: &ServiceName) {
        match self.listing(name) {
            Some(listing) => self.registry.announce(listing),
            None => self.registry.withdraw(name),
        }
    }
}

pub(super) fn check_name(name: &ServiceName) -> Result<(), Problem> {
    if name.is_reserved() {
        return Err(ProblemKind::Invalid
            .because(format!("`{name}` begins with `$`, which is kept for Hourglass's own services")));
    }
    Ok(())
}

pub(super) fn listing_view(endpoint: Endpoint, offer: Offer, reachable: bool, ended: bool) -> ListingView {
    let Offer { role, description: Description { topics, predicates }, schema, qos, allow } = offer;
    ListingView { endpoint, topics, predicates, reachable, ended, role, schema, qos, allow }
}
