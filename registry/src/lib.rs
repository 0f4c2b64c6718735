//! Internal to Hourglass: the registry. Nothing here is promised to other programs; use `hourglass-client`.
//!
//! Every provider owns its own listings and always knows them. It sends them, and its queries, to its *agent*: an
//! edge's home core, or a core itself. The provider is that agent's *client*. The agent passes each on to the *roots*
//! of its topic, the three live cores nearest to the topic's first level in Kademlia's metric, and does so again
//! whenever those change.
//!
//! So listings need no versions. While their owner is reachable, one agent sends them in order. While it is away they
//! cannot change, and the roots hand them over among themselves.

mod asks;
mod core;
mod index;
#[cfg(test)]
mod index_tests;
mod listing;
mod message;
mod offline_watch;
mod outbox;
mod presence;
mod publisher;
mod ring;
mod root;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod watches;
mod watermark;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{ProviderName, ServiceName, TopicFilter};
use hourglass_services::flow::Selection;
use hourglass_services::layer::REJECTED_TOPIC;

pub use crate::core::Core;
use crate::index::Index;
use crate::watches::Watches;
pub use listing::{CONTROL_TOPIC, Found, HEALTH_TOPIC, Listing, OWNER_PREDICATE, Query, VIEW_TOPIC};
pub use message::Message;
use message::{AskKey, Body};

/// After a start, lookups wait this long for the provider's links to come up, rather than settle with too few matches.
const WARM_UP: Duration = Duration::from_millis(1500);
/// `check_invariants` looks at no more entries of a table than this, so that a turn of a large emulation stays cheap.
const CHECKED_ENTRIES: usize = 32;

/// Names one of this provider's own lookups or watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AskId(u64);

#[derive(Debug)]
pub enum Event {
    Send {
        to: ProviderName,
        message: Message,
    },
    /// The same listing may be reported more than once.
    Found {
        ask: AskId,
        found: Vec<Found>,
    },
    /// All current matches have been reported or, if `whole` is false, only those at reachable roots. A watch settles
    /// again after an outage.
    Settled {
        ask: AskId,
        whole: bool,
    },
    /// A change to a record of this core's share. The share can be rebuilt, so the driver need not sync it.
    Share {
        key: Vec<u8>,
        value: Option<Vec<u8>>,
    },
    /// This edge has changed its home, connected or disconnected.
    HomeChanged(ProviderName),
    /// This edge has connected to another core, so its link to this core should be closed.
    Evict(ProviderName),
}

/// After any call, [`flush`](Registry::flush) and then [`poll`](Registry::poll) until `None`.
pub struct Registry {
    me: ProviderName,
    local: Index,
    unpublished: BTreeSet<ServiceName>,
    next_ask: u64,
    watches: Watches<AskId>,
    /// The asks that have yet to settle, each with whether it is a watch.
    unsettled: BTreeMap<AskId, (Query, bool)>,
    agent: Option<ProviderName>,
    warming_until: Option<Time>,
    core: Option<Core>,
    events: VecDeque<Event>,
}

impl Registry {
    /// `key` is the provider's public key if it is a core.
    pub fn new(me: ProviderName, key: Option<[u8; 32]>, now: Time) -> Registry {
        Registry {
            core: key.map(|key| Core::new(me.clone(), key, now)),
            me,
            local: Index::default(),
            unpublished: BTreeSet::new(),
            // A root may still answer a watch from before a restart, and that answer must not be taken for a new ask's.
            next_ask: now.as_micros().unsigned_abs(),
            watches: Watches::default(),
            unsettled: BTreeMap::new(),
            agent: None,
            warming_until: Some(now + WARM_UP),
            events: VecDeque::new(),
        }
    }

    /// What only a core has: its share, and where edges are at home.
    pub fn core(&self) -> Option<&Core> {
        self.core.as_ref()
    }

    pub fn core_mut(&mut self) -> Option<&mut Core> {
        self.core.as_mut()
    }

    pub fn announce(&mut self, listing: Listing) {
        let listing = Arc::new(listing);
        if !self.local.put(&self.me, listing.clone()) {
            return;
        }
        self.unpublished.insert(listing.service.clone());
        for (ask, _) in self.watches.matching(&self.me, &listing) {
            self.events.push_back(Event::Found { ask, found: vec![self.found_here(listing.clone())] });
        }
    }

    pub fn withdraw(&mut self, service: &ServiceName) {
        if self.local.remove(&self.me, service) {
            self.unpublished.insert(service.clone());
        }
    }

    fn found_here(&self, listing: Arc<Listing>) -> Found {
        Found { provider: self.me.clone(), listing, reachable: true, edge: self.core.is_none() }
    }

    fn new_ask(&mut self) -> AskId {
        self.next_ask += 1;
        AskId(self.next_ask)
    }

    /// Starts a lookup. With `watch`, it goes on reporting matches as they are announced.
    pub fn ask(&mut self, query: Query, watch: bool) -> AskId {
        let ask = self.new_ask();
        let found: Vec<Found> = self.local.find(&query).map(|(_, listing)| self.found_here(listing.clone())).collect();
        self.events.push_back(Event::Found { ask, found });
        if watch {
            self.watches.insert(ask, query.clone());
        }
        if is_local(&query, &self.me) {
            self.events.push_back(Event::Settled { ask, whole: true });
        } else {
            self.ask_agent(ask, query, watch);
        }
        ask
    }

    /// Finds nothing, and settles once the topic's roots have all that this provider has announced so far.
    pub fn confirm(&mut self, topic: Option<TopicFilter>) -> AskId {
        let ask = self.new_ask();
        // A query reaches the roots after the announcements before it, and no root returns a provider's own listings.
        let selection = Selection { topic, conditions: Vec::new() };
        let query = Query { selection, provider: Some(self.me.clone()), service: "$".parse().ok(), ..Query::default() };
        self.ask_agent(ask, query, false);
        ask
    }

    fn ask_agent(&mut self, ask: AskId, query: Query, watch: bool) {
        if self.agent.is_none() && self.warming_until.is_none() {
            return self.events.push_back(Event::Settled { ask, whole: false });
        }
        self.publish();
        self.send_to_agent(Body::Ask { key: self.key_of(ask), query: query.clone(), watch });
        self.unsettled.insert(ask, (query, watch));
    }

    pub fn cancel(&mut self, ask: AskId) {
        let was_watch = self.watches.remove(&ask);
        let was_unsettled = self.unsettled.remove(&ask).is_some();
        if was_watch || was_unsettled {
            self.send_to_agent(Body::Cancel { key: self.key_of(ask) });
        }
    }

    fn key_of(&self, ask: AskId) -> AskKey {
        AskKey { asker: self.me.clone(), number: ask.0 }
    }

    /// Whether this provider has an agent, and so can reach the rest of the registry.
    pub fn is_connected(&self) -> bool {
        self.agent.is_some()
    }

    /// Sets or clears an edge's home. A new home is sent all of the edge's listings and open asks.
    pub fn set_home(&mut self, home: Option<ProviderName>) {
        self.agent = home;
        self.warming_until = None;
        if self.agent.is_none() {
            for ask in std::mem::take(&mut self.unsettled).into_keys() {
                self.events.push_back(Event::Settled { ask, whole: false });
            }
            return;
        }
        self.unpublished = self.local.services_of(&self.me).map(|listing| listing.service.clone()).collect();
        self.unpublished.retain(|service| service.as_str() != REJECTED_TOPIC);
        let services = self.unpublished.clone();
        self.publish();
        let remote = self.watches.iter().filter(|(_, query)| !is_local(query, &self.me));
        self.unsettled.extend(remote.map(|(ask, query)| (*ask, (query.clone(), true))));
        for (ask, (query, watch)) in self.unsettled.clone() {
            self.send_to_agent(Body::Ask { key: self.key_of(ask), query, watch });
        }
        // This comes last, since it also tells the agent that no more watches will be resumed.
        self.send_to_agent(Body::Keep { owner: self.me.clone(), services });
    }

    fn publish(&mut self) {
        let mut put = Vec::new();
        let mut remove = Vec::new();
        for service in std::mem::take(&mut self.unpublished) {
            match self.local.get(&self.me, &service) {
                // Only this provider's own circuits find it.
                Some(_) if service.as_str() == REJECTED_TOPIC => {}
                Some(listing) => put.push(listing.clone()),
                None => remove.push(service),
            }
        }
        for body in Body::publications(&self.me, put, remove) {
            self.send_to_agent(body);
        }
    }

    fn send_to_agent(&mut self, body: Body) {
        match (&self.agent, &mut self.core) {
            (None, _) => {}
            (Some(_), Some(core)) => core.on_client_message(&self.me, body),
            (Some(home), None) => self.events.push_back(Event::Send { to: home.clone(), message: Message(body) }),
        }
    }

    pub fn on_message(&mut self, from: &ProviderName, Message(body): Message) {
        match &mut self.core {
            Some(core) => core.on_message(from, body),
            None => self.on_answer(body),
        }
    }

    fn on_answer(&mut self, body: Body) {
        let Body::Answer { key, mut found, whole } = body else { return };
        let ask = AskId(key.number);
        // Our own listings are always at least as new here as at the roots.
        found.retain(|found| found.provider != self.me);
        if !found.is_empty() && (self.unsettled.contains_key(&ask) || self.watches.contains(&ask)) {
            self.events.push_back(Event::Found { ask, found });
        }
        if let Some(whole) = whole {
            let was_unsettled = self.unsettled.remove(&ask).is_some();
            if was_unsettled || self.watches.contains(&ask) {
                self.events.push_back(Event::Settled { ask, whole });
            }
        }
    }

    pub fn flush(&mut self, now: Time) {
        if let Some(until) = self.warming_until
            && (until <= now || self.core.as_ref().is_some_and(Core::reaches_every_core))
        {
            self.set_home(self.core.is_some().then(|| self.me.clone()));
        }
        self.publish();
        while let Some(core) = &mut self.core {
            core.run(now, &mut self.events);
            let Some(answer) = core.take_own_answer() else { break };
            self.on_answer(answer);
        }
    }

    pub fn poll(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn deadline(&self) -> Time {
        let core = self.core.as_ref().map_or(Time::NEVER, Core::deadline);
        let unflushed = (!self.unpublished.is_empty() || !self.events.is_empty()).then_some(Time::ZERO);
        unflushed.or(self.warming_until).unwrap_or(Time::NEVER).min(core)
    }

    pub fn has_own_listing(&self, service: &ServiceName) -> bool {
        self.local.get(&self.me, service).is_some()
    }

    /// Whether the registry has been told of a link to another provider, and not of its loss.
    pub fn is_linked_to(&self, provider: &ProviderName) -> bool {
        match &self.core {
            Some(core) => core.is_linked_to(provider),
            None => self.agent.as_ref() == Some(provider),
        }
    }

    pub fn link_count(&self) -> usize {
        self.core.as_ref().map_or(usize::from(self.agent.is_some()), Core::link_count)
    }

    /// Panics if the registry's tables disagree with each other.
    pub fn check_invariants(&self) {
        let can_settle = self.agent.is_some() || self.warming_until.is_some();
        assert!(can_settle || self.unsettled.is_empty(), "an ask waits for an agent that is gone");
        if let Some(core) = &self.core {
            core.check_invariants();
        }
    }
}

/// Whether only a listing of the provider `me` itself can answer a query.
fn is_local(query: &Query, me: &ProviderName) -> bool {
    query.provider.as_ref() == Some(me) || query.shard() == Some(REJECTED_TOPIC)
}
