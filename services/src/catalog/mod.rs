//! The services of this provider: announcing, renewing, ending and removing them.

mod accepting;
mod expiry;
mod idempotency;
mod offer;
mod predecessors;
mod progress;
mod record;
mod rejected;
mod service;
mod successors;
mod tag_quota;
#[cfg(test)]
mod tests;
mod vanished;
mod zone_error;

use std::collections::BTreeMap;
use std::ops::{Index, Range};
use std::time::Duration;

use hourglass_model::codec::Corrupt;
use hourglass_model::lease::Lease;
use hourglass_model::time::Time;
use hourglass_model::timers::Timers;
use hourglass_model::{LeaseTerm, ProviderName, ServiceName, TopicFilter};
use hourglass_storage::Table;

pub use self::accepting::TagsReport;
pub(crate) use self::expiry::Expiry;
use self::idempotency::Keys;
pub use self::idempotency::RequestKey;
pub(crate) use self::idempotency::Seen;
pub use self::offer::{Account, Description, Offer, OwnerTag, ServiceRole, Terms};
use self::progress::ServiceProgress;
pub(crate) use self::progress::union;
use self::record::ServiceRecord;
pub(crate) use self::record::{EraView, ServiceKind};
pub use self::rejected::REJECTED_TOPIC;
use self::rejected::Rejected;
pub use self::service::Service;
pub(crate) use self::successors::VanishingFlow;
use self::tag_quota::TagQuota;
use crate::context::{Context, Event, InboxId, LogOwner};
use crate::flow::FlowSpec;

pub(crate) struct Catalog {
    services: BTreeMap<ServiceName, Service>,
    /// When to check each service's lease and expire its items.
    timers: Timers<ServiceName>,
    tags: TagQuota,
    rejected: Rejected,
    keys: Keys,
    /// The topics that only this provider's own circuits may read.
    hidden_topics: Vec<TopicFilter>,
    /// Every member has seen the listings that this provider had up to this time.
    seen_by_all_until: Option<Time>,
    /// When this provider last asked for that watermark.
    watermark_requested_at: Time,
    /// From users' producers and operators, since the start.
    accepted_items: u64,
}

impl Index<&ServiceName> for Catalog {
    type Output = Service;

    #[track_caller]
    fn index(&self, name: &ServiceName) -> &Service {
        self.services.get(name).expect("the caller has made sure that the service exists")
    }
}

impl Catalog {
    pub(crate) fn load(cx: &mut Context) -> Result<Catalog, Corrupt> {
        let mut catalog = Catalog {
            services: BTreeMap::new(),
            timers: Timers::default(),
            tags: TagQuota::default(),
            rejected: Rejected::new(cx.policy.buffer_limit, cx.policy.max_item_bytes),
            keys: Keys::load(&mut cx.storage, cx.now.time)?,
            hidden_topics: Vec::new(),
            seen_by_all_until: None,
            watermark_requested_at: Time::ZERO,
            accepted_items: 0,
        };
        for mut record in Table::Service.all::<ServiceRecord>(&cx.storage)? {
            let name = record.name.clone();
            let progress = Table::ServiceProgress.get(&cx.storage, name.as_str())?.unwrap_or_default();
            let state = Table::OperatorState.get(&cx.storage, name.as_str())?;
            record.lease.resume(cx.now.time);
            catalog.tags.set(&name, record.tag.as_ref());
            if name == *catalog.rejected.name() {
                catalog.rejected.attach(record.log, &mut cx.storage);
            }
            cx.set_log_owner(record.log, LogOwner::Service(name.clone()));
            if let Some(input) = record.input {
                cx.set_log_owner(input, LogOwner::Inbox(InboxId::Operator(name.clone())));
            }
            catalog.timers.schedule_by(&name, cx.now.time);
            cx.emit(Event::ServiceChanged(name.clone()));
            catalog.services.insert(name, Service::new(record, progress, state, cx.now.time));
        }
        Ok(catalog)
    }

    pub(crate) fn get(&self, name: &ServiceName) -> Option<&Service> {
        self.services.get(name)
    }

    pub(crate) fn get_mut(&mut self, name: &ServiceName) -> Option<&mut Service> {
        self.services.get_mut(name)
    }

    #[track_caller]
    pub(crate) fn existing_mut(&mut self, name: &ServiceName) -> &mut Service {
        self.services.get_mut(name).expect("the caller has made sure that the service exists")
    }

    pub(crate) fn contains(&self, name: &ServiceName) -> bool {
        self.services.contains_key(name)
    }

    /// A service that applications and the registry may know of.
    pub(crate) fn listed(&self, name: &ServiceName) -> Option<&Service> {
        self.get(name).filter(|service| *service.kind() == ServiceKind::Listed)
    }

    pub(crate) fn len(&self) -> usize {
        self.services.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Service> {
        self.services.values()
    }

    pub(crate) fn names_where(&self, is_wanted: impl Fn(&Service) -> bool) -> Vec<ServiceName> {
        self.iter().filter(|service| is_wanted(service)).map(|service| service.name().clone()).collect()
    }

    /// Creates a service with an empty log and a lease that never lapses.
    pub(crate) fn create(
        &mut self,
        cx: &mut Context,
        name: &ServiceName,
        kind: ServiceKind,
        offer: Offer,
        retain: Option<Duration>,
    ) {
        let log = cx.create_log(0, LogOwner::Service(name.clone()));
        let is_module = matches!(kind, ServiceKind::Module(_));
        let record = ServiceRecord {
            name: name.clone(),
            kind,
            offer,
            time_field: None,
            lease: Lease::new(LeaseTerm::Forever, cx.now.time),
            ended: None,
            is_overdue: false,
            born: cx.stamp(cx.now.wall),
            log,
            input: is_module.then(|| cx.create_log(0, LogOwner::Inbox(InboxId::Operator(name.clone())))),
            eras: Vec::new(),
            former_allow: None,
            retain,
            tag: None,
            moved: None,
        };
        let service = Service::new(record, ServiceProgress::default(), None, cx.now.time);
        service.save_and_relist(cx);
        assert!(self.services.insert(name.clone(), service).is_none(), "`{name}` was created twice");
    }

    /// Creates the service, or changes what it offers. Returns whether an existing offer changed. Follow it with
    /// [`renew`](Self::renew) and [`save`](Self::save).
    pub(crate) fn announce(
        &mut self,
        cx: &mut Context,
        name: &ServiceName,
        offer: Offer,
        term: LeaseTerm,
        time_field: Option<String>,
    ) -> bool {
        if !self.contains(name) {
            self.create(cx, name, ServiceKind::Listed, offer.clone(), None);
        }
        self.tags.set(name, None);
        let record = &mut self.existing_mut(name).record;
        if offer.role == ServiceRole::Operator && record.input.is_none() {
            record.input = Some(cx.create_log(0, LogOwner::Inbox(InboxId::Operator(name.clone()))));
        }
        if term != record.lease.term() {
            record.lease = Lease::new(term, cx.now.time);
        }
        record.time_field = time_field;
        record.tag = None;
        let has_changed = record.replace_offer(offer, cx.storage.base(record.log)..cx.storage.head(record.log));
        if has_changed {
            cx.emit(Event::ServiceChanged(name.clone()));
        }
        has_changed
    }

    pub(crate) fn save(&self, cx: &mut Context, name: &ServiceName) {
        self[name].save(cx);
    }

    /// Renews a service's lease, and revives it if it had ended. An unknown name is ignored.
    pub(crate) fn renew(&mut self, cx: &mut Context, name: &ServiceName) {
        let Some(service) = self.services.get_mut(name) else { return };
        let is_saved_lease_stale = service.record.lease.renew(cx.now.time);
        service.record.is_overdue = false;
        self.timers.schedule_by(name, service.record.lease.expires());
        if service.record.ended.take().is_some() {
            service.save_and_relist(cx);
        } else if is_saved_lease_stale {
            service.save(cx);
        }
    }

    /// Returns false if the service is unknown, or had ended already.
    pub(crate) fn end(&mut self, cx: &mut Context, name: &ServiceName) -> bool {
        let Some(service) = self.services.get_mut(name).filter(|service| !service.has_ended()) else { return false };
        service.record.ended = Some(cx.now.time);
        service.save_and_relist(cx);
        self.timers.schedule_by(name, cx.now.time);
        true
    }

    /// Deletes a service and its logs, if it exists.
    pub(crate) fn remove(&mut self, cx: &mut Context, name: &ServiceName) {
        let Some(service) = self.services.remove(name) else { return };
        cx.remove_log(service.log());
        if let Some(input) = service.input() {
            cx.remove_log(input);
            cx.emit(Event::Readable(InboxId::Operator(name.clone())));
        }
        for table in [Table::Service, Table::ServiceProgress, Table::OperatorState] {
            table.delete(&mut cx.storage, name.as_str());
        }
        self.timers.cancel(name);
        self.tags.set(name, None);
        cx.emit(Event::ServiceChanged(name.clone()));
    }

    /// Call when a flow out of the service is removed, with the positions that it had delivered.
    pub(crate) fn note_flow_removed(&mut self, cx: &mut Context, name: &ServiceName, delivered: Range<u64>) {
        if let Some(service) = self.services.get_mut(name) {
            service.note_delivered(cx, delivered);
            self.timers.schedule_by(name, cx.now.time);
        }
    }

    pub(crate) fn note_readmitted(&mut self, cx: &mut Context, manager: &ProviderName) {
        for service in self.services.values_mut() {
            service.note_readmitted(cx, manager);
        }
    }

    /// Whether a flow may read a service that is not one of its circuit's own stages.
    pub(crate) fn allows(&self, me: &ProviderName, service: &Service, spec: &FlowSpec) -> bool {
        !service.kind().is_private()
            && (spec.sink == *me || !self.rejected.owns(service.log()))
            && service.offer().allows(&spec.owner.manager, me)
            && (spec.owner.manager == *me || !self.is_hidden(service))
    }

    /// Whether the service has, or holds items of, a topic that an exported view hides from other providers.
    pub(crate) fn is_hidden(&self, service: &Service) -> bool {
        let descriptions = service.former_descriptions().chain([&service.offer().description]);
        let mut topics = descriptions.flat_map(|description| &description.topics);
        service.offer().role != ServiceRole::Store
            && topics.any(|topic| self.hidden_topics.iter().any(|filter| filter.matches(topic)))
    }

    /// Returns whether the list changed.
    pub(crate) fn set_hidden_topics(&mut self, topics: Vec<TopicFilter>) -> bool {
        let has_changed = self.hidden_topics != topics;
        self.hidden_topics = topics;
        has_changed
    }

    pub(crate) fn check_invariants(&self, cx: &Context) {
        for (name, service) in &self.services {
            assert!(matches!(cx.log_owner(service.log()), Some(LogOwner::Service(owner)) if owner == name));
            assert!(service.input().is_none_or(|input| matches!(cx.log_owner(input), Some(LogOwner::Inbox(_)))));
            assert_eq!(self.tags.contains(name), service.record.tag.is_some(), "the tag of `{name}` is miscounted");
        }
        assert!(self.tags.iter().all(|name| self.contains(name)), "a tag has outlived its service");
    }
}
