//! Announcing, renewing and ending the services of this provider, the stages of circuits among them.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use hourglass_hcdl::{LeaseTerm, ProviderName, ServiceName, Topic};
use serde::{Deserialize, Serialize};

use super::service::{ServiceProgress, ServiceRecord};
use super::{Description, Event, InboxId, LogOwner, Offer, Service, ServiceLayer, ServiceRole};
use crate::codec::Garbled;
use crate::flow::{CircuitId, Owner};
use crate::lease::Lease;
use crate::records::Table;

/// A service that exists for one circuit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageSpec {
    pub service: ServiceName,
    pub kind: StageKind,
    /// Who may replay a store: only those whom all of its producers allow.
    pub allow: Option<BTreeSet<ProviderName>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StageKind {
    /// Holds items on their way, for a filter or a buffer that is pinned to this provider.
    Waypoint,
    Store {
        topic: Topic,
        retain: Option<Duration>,
    },
    /// Runs this program on digests. Its log is as a waypoint's.
    Engine(Bytes),
}

#[derive(Debug, thiserror::Error)]
pub enum AnnounceError {
    #[error(
        "`{0}` is an operator on live circuits, so it cannot become a producer; announce it with \"role\":\"operator\""
    )]
    OperatorInUse(ServiceName),
}

impl ServiceLayer {
    pub(super) fn load_services(&mut self) -> Result<(), Garbled> {
        for mut record in Table::Service.all::<ServiceRecord>(&self.storage)? {
            let name = record.name.clone();
            let progress = Table::ServiceProgress.get(&self.storage, name.as_str())?.unwrap_or_default();
            record.lease.resume(self.now.time);
            self.claimed.extend(record.claim.is_some().then(|| name.clone()));
            self.owners.insert(record.log, LogOwner::Service(name.clone()));
            self.owners.extend(record.input.map(|input| (input, LogOwner::Inbox(InboxId::Operator(name.clone())))));
            if let Some((circuit, owner)) = &record.stage_of {
                self.join_part(*circuit, owner).stages.insert(name.clone());
            }
            self.service_timers.ring_by(&name, self.now.time);
            self.events.push_back(Event::ServiceChanged(name.clone()));
            let state = Table::OperatorState.get(&self.storage, name.as_str())?;
            if let Some(program) = &record.program {
                self.load_engine(&name, program)?;
            }
            self.services.insert(name, Service { state, ..Service::new(record, progress, self.now.time) });
        }
        Ok(())
    }

    /// A service that applications and the registry may know of.
    pub fn service(&self, name: &ServiceName) -> Option<&Service> {
        self.services.get(name).filter(|service| !service.record.waypoint)
    }

    /// Announces or renews. Gives whether the service is new.
    pub fn announce(
        &mut self,
        name: &ServiceName,
        offer: Offer,
        term: LeaseTerm,
        time_field: Option<String>,
    ) -> Result<bool, AnnounceError> {
        let created = !self.services.contains_key(name);
        if created {
            self.create_service(name, offer.clone());
        }
        let Some(service) = self.services.get_mut(name) else { return Ok(created) };
        if offer.role != ServiceRole::Operator && !service.intakes.is_empty() {
            return Err(AnnounceError::OperatorInUse(name.clone()));
        }
        let log = service.record.log;
        if offer.description != service.record.offer.description {
            service.close_era(self.storage.base(log)..self.storage.head(log));
        }
        if offer.role == ServiceRole::Operator && service.record.input.is_none() {
            let input = self.storage.create_log(0);
            self.owners.insert(input, LogOwner::Inbox(InboxId::Operator(name.clone())));
            service.record.input = Some(input);
        }
        if term != service.lease() {
            service.record.lease = Lease::new(term, self.now.time);
        }
        service.record.time_field = time_field;
        service.record.claim = None;
        self.claimed.remove(name);
        if std::mem::replace(&mut service.record.offer, offer) != service.record.offer {
            self.events.push_back(Event::ServiceChanged(name.clone()));
            self.enforce_allow(name);
        }
        self.renew_service(name);
        self.save_service(name);
        Ok(created)
    }

    fn create_service(&mut self, name: &ServiceName, offer: Offer) {
        let record = ServiceRecord {
            name: name.clone(),
            offer,
            time_field: None,
            lease: Lease::new(LeaseTerm::Forever, self.now.time),
            ended: None,
            is_overdue: false,
            born: self.stamp(self.now.wall),
            log: self.create_log(0, LogOwner::Service(name.clone())),
            input: None,
            eras: Vec::new(),
            stage_of: None,
            waypoint: false,
            retain: None,
            claim: None,
            program: None,
        };
        self.services.insert(name.clone(), Service::new(record, ServiceProgress::default(), self.now.time));
        self.events.push_back(Event::ServiceChanged(name.clone()));
    }

    /// Renews a service's lease, and revives it if it had ended.
    pub fn renew_service(&mut self, name: &ServiceName) {
        let Some(service) = self.services.get_mut(name) else { return };
        let stale = service.record.lease.renew(self.now.time);
        let revived = service.record.ended.take().is_some();
        service.record.is_overdue = false;
        self.service_timers.ring_by(name, service.record.lease.expires());
        if revived {
            self.events.push_back(Event::ServiceChanged(name.clone()));
        }
        if stale || revived {
            self.save_service(name);
        }
    }

    /// What it accepted is still delivered, and it stays findable for as long as items are retained.
    pub fn end_service(&mut self, name: &ServiceName) {
        let Some(service) = self.services.get_mut(name).filter(|service| !service.has_ended()) else { return };
        service.record.ended = Some(self.now.time);
        self.rouse_audience(name, None);
        self.save_service(name);
        self.service_timers.ring_by(name, self.now.time);
        self.events.push_back(Event::ServiceChanged(name.clone()));
        self.wake_feeds(name);
    }

    /// Makes the stage, or narrows who may read it. One that belongs to another circuit is left alone.
    pub fn install_stage(&mut self, circuit: CircuitId, owner: &Owner, spec: StageSpec) {
        let name = spec.service;
        if !name.is_reserved() || !self.is_owner(circuit, owner) {
            return;
        }
        if !self.services.contains_key(&name) {
            let (topics, retain) = match &spec.kind {
                StageKind::Waypoint | StageKind::Engine(_) => (Vec::new(), None),
                StageKind::Store { topic, retain } => (vec![topic.clone()], *retain),
            };
            let description = Description { topics, ..Description::default() };
            self.create_service(&name, Offer { role: ServiceRole::Store, description, ..Offer::default() });
            if let Some(service) = self.services.get_mut(&name) {
                service.record.stage_of = Some((circuit, owner.clone()));
                service.record.waypoint = !matches!(spec.kind, StageKind::Store { .. });
                service.record.retain = retain;
                if let StageKind::Engine(program) = &spec.kind {
                    service.record.program = Some(program.clone());
                    // It has nothing on disk yet, so there is nothing that could be garbled.
                    _ = self.load_engine(&name, program);
                }
            }
            self.join_part(circuit, owner).stages.insert(name.clone());
        }
        let Some(service) = self.services.get_mut(&name).filter(|service| service.is_stage_of(circuit)) else { return };
        if std::mem::replace(&mut service.record.offer.allow, spec.allow) != service.record.offer.allow {
            self.events.push_back(Event::ServiceChanged(name.clone()));
            self.enforce_allow(&name);
        }
        self.save_service(&name);
    }

    /// A store that holds anything stays for replay, as a producer that has ended.
    pub(super) fn dismiss_stage(&mut self, name: &ServiceName) {
        let Some(service) = self.services.get_mut(name) else { return };
        service.record.stage_of = None;
        if service.record.waypoint || self.storage.head(service.record.log) == 0 {
            self.remove_service(name);
        } else {
            self.end_service(name);
        }
    }

    pub(super) fn remove_service(&mut self, name: &ServiceName) {
        self.retire_feeds(name, |_| true);
        let Some(service) = self.services.remove(name) else { return };
        self.remove_engine(name);
        self.remove_log(service.record.log);
        if let Some(input) = service.record.input {
            self.remove_log(input);
            self.events.push_back(Event::Readable(InboxId::Operator(name.clone())));
        }
        Table::Service.delete(&mut self.storage, name.as_str());
        Table::ServiceProgress.delete(&mut self.storage, name.as_str());
        Table::OperatorState.delete(&mut self.storage, name.as_str());
        self.service_timers.cancel(name);
        self.claimed.remove(name);
        self.events.push_back(Event::ServiceChanged(name.clone()));
    }

    pub(super) fn save_service(&mut self, name: &ServiceName) {
        if let Some(service) = self.services.get(name) {
            Table::Service.put(&mut self.storage, name.as_str(), &service.record);
        }
    }

    pub(super) fn save_service_progress(&mut self, name: &ServiceName) {
        if let Some(service) = self.services.get(name) {
            Table::ServiceProgress.put(&mut self.storage, name.as_str(), &service.progress);
        }
    }
}

impl Service {
    pub(super) fn is_stage_of(&self, circuit: CircuitId) -> bool {
        self.record.stage_of.as_ref().is_some_and(|(own, _)| *own == circuit)
    }
}
