//! Announcing, renewing and ending the services of this provider.

use std::time::Duration;

use hourglass_model::codec::Garbled;
use hourglass_model::lease::Lease;
use hourglass_model::{CircuitId, LeaseTerm, ServiceName};
use hourglass_storage::Table;

use super::service::{ServiceProgress, ServiceRecord};
use super::{Event, InboxId, LogOwner, Offer, Service, ServiceLayer, ServiceRole};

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
            self.claimed.set(&name, record.claim.as_ref());
            if name == *self.rejected.name() {
                self.rejected.attach(record.log, &mut self.storage);
            }
            self.owners.insert(record.log, LogOwner::Service(name.clone()));
            self.owners.extend(record.input.map(|input| (input, LogOwner::Inbox(InboxId::Operator(name.clone())))));
            if record.module.is_some() {
                self.add_machine(&name);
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
        self.services.get(name).filter(|service| !service.record.waypoint && !service.record.is_withdrawn)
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
        let held = self.storage.base(service.record.log)..self.storage.head(service.record.log);
        service.keep_held_items_restricted(offer.allow.as_ref(), held.clone());
        if offer.description != service.record.offer.description {
            service.close_era(held);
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
        self.claimed.set(name, None);
        if std::mem::replace(&mut service.record.offer, offer) != service.record.offer {
            self.events.push_back(Event::ServiceChanged(name.clone()));
            self.enforce_allow(name);
        }
        self.renew_service(name);
        self.save_service(name);
        Ok(created)
    }

    pub(super) fn create_service(&mut self, name: &ServiceName, offer: Offer) {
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
            former_allow: None,
            waypoint: false,
            retain: None,
            claim: None,
            program: None,
            module: None,
            is_withdrawn: false,
            is_image: false,
            moved: None,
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

    /// What a circuit has stored here is not to be replayed by any circuit that is not reading it already.
    pub fn withdraw_stores(&mut self, circuit: CircuitId) {
        for name in self.stages_of(circuit) {
            if let Some(service) = self.services.get_mut(&name).filter(|service| !service.record.waypoint) {
                (service.record.is_withdrawn, service.record.retain) = (true, Some(Duration::ZERO));
                self.save_service(&name);
                self.events.push_back(Event::ServiceChanged(name));
            }
        }
    }

    pub(super) fn remove_service(&mut self, name: &ServiceName) {
        self.retire_feeds(name, |_| true);
        let Some(service) = self.services.remove(name) else { return };
        self.remove_engine(name);
        self.remove_machine(name);
        self.remove_log(service.record.log);
        if let Some(input) = service.record.input {
            self.remove_log(input);
            self.events.push_back(Event::Readable(InboxId::Operator(name.clone())));
        }
        Table::Service.delete(&mut self.storage, name.as_str());
        Table::ServiceProgress.delete(&mut self.storage, name.as_str());
        Table::OperatorState.delete(&mut self.storage, name.as_str());
        self.service_timers.cancel(name);
        self.claimed.set(name, None);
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
