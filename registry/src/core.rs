//! What a core does for the whole registry. [`Core`] routes messages and changes of links to the parts that own the
//! state.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{ProviderName, codec};

use crate::asks::Asks;
use crate::message::Body;
use crate::outbox::Outbox;
use crate::presence::{CORE_ABSENCE, Presence, Presences, Reaction};
use crate::publisher::Publisher;
use crate::ring::Ring;
use crate::root::{Reach, Record, Root};
use crate::watermark::Watermark;
use crate::{CHECKED_ENTRIES, Event};

pub struct Core {
    me: ProviderName,
    now: Time,
    ring: Ring,
    publisher: Publisher,
    asks: Asks,
    root: Root,
    presences: Presences,
    watermark: Watermark,
    outbox: Outbox,
}

impl Core {
    pub(crate) fn new(me: ProviderName, key: [u8; 32], now: Time) -> Core {
        let mut ring = Ring::default();
        ring.insert(me.clone(), key);
        let mut publisher = Publisher::default();
        publisher.add_client(me.clone());
        Core {
            now,
            ring,
            publisher,
            asks: Asks::default(),
            root: Root::default(),
            presences: Presences::new(me.clone()),
            watermark: Watermark::new(now),
            outbox: Outbox::new(me.clone()),
            me,
        }
    }

    pub fn set_clock(&mut self, now: Time) {
        self.now = now;
    }

    /// How many cores the network has, including this one.
    pub fn set_core_count(&mut self, count: usize) {
        self.ring.set_core_count(count);
    }

    pub fn reaches_every_core(&self) -> bool {
        self.ring.missing_cores() == 0
    }

    /// The core that an edge is linked to, or was last linked to.
    pub fn home_of(&self, edge: &ProviderName) -> Option<&ProviderName> {
        self.presences.get(edge).map(Presence::home)
    }

    pub fn max_disconnect_of(&self, edge: &ProviderName) -> Option<Duration> {
        self.presences.max_disconnect_of(edge)
    }

    /// The other core to which a different running copy of this edge is connected, if any.
    pub fn home_of_duplicate(&self, edge: &ProviderName, instance: u64) -> Option<&ProviderName> {
        self.presences.home_of_duplicate(edge, instance, &self.ring)
    }

    /// Whether `owner` is a linked core, or an edge that is connected to one.
    pub fn reaches(&self, owner: &ProviderName) -> bool {
        self.presences.reaches(owner, &self.ring)
    }

    /// The age of the seen-by-all watermark for `asker`'s listings, or `None` if not all `members` have seen those
    /// since `asker` last connected. A member is waited for as long as it said that it might be away, and for at least
    /// a day.
    pub fn watermark_age<'a>(
        &self,
        asker: &ProviderName,
        members: impl Iterator<Item = &'a ProviderName>,
    ) -> Option<Duration> {
        let longest_wait = |member| self.max_disconnect_of(member).unwrap_or_default().max(CORE_ABSENCE);
        let others = members.filter(|member| **member != self.me && *member != asker);
        let watermark = self.watermark.over(others.map(|member| (member, longest_wait(member))), self.now)?;
        (*asker == self.me || self.watermark.was_listed_by(asker, watermark)).then(|| self.now.since(watermark))
    }

    /// Stops the watermark from advancing for a while on behalf of `member`, as if it had been away for a moment.
    pub fn hold_watermark(&mut self, member: &ProviderName) {
        self.watermark.hold(member, self.now);
    }

    /// Restores one stored record. A corrupt one is skipped, since its owner or another root will send it again.
    pub fn restore(&mut self, value: &[u8]) {
        match codec::decode(value) {
            Ok(Record::Listing(owner, listing)) => {
                self.root.restore(&owner, listing);
                self.presences.update_expiry(&owner, &self.ring, self.now);
            }
            Ok(Record::Presence(presence)) => self.on_presence(presence),
            Err(_) => {}
        }
    }

    /// Every record that [`restore`](Self::restore) would need.
    pub fn records(&self) -> Vec<Vec<u8>> {
        let share = self.root.share();
        let listings = share
            .owners()
            .flat_map(|owner| share.services_of(owner).map(|listing| Record::Listing(owner.clone(), listing.clone())));
        let presences = self.presences.all().cloned().map(Record::Presence);
        presences.chain(listings).map(|record| codec::encode(&record)).collect()
    }

    pub fn on_core_up(&mut self, core: &ProviderName, key: [u8; 32]) {
        let before = self.ring.clone();
        self.ring.insert(core.clone(), key);
        // The core is told of every edge, and not only of ours, since the homes of the others may be gone.
        self.outbox.send_to_core(core, Body::Presence(self.presences.all().cloned().collect()));
        self.on_ring_changed(&before);
        let reach = Reach { ring: &self.ring, presences: &self.presences };
        self.root.report_return(core, reach, &mut self.outbox);
        for presence in self.presences.all().filter(|presence| presence.home() == core) {
            if self.reaches(presence.edge()) {
                self.root.report_return(presence.edge(), reach, &mut self.outbox);
            }
        }
    }

    pub fn on_core_down(&mut self, core: &ProviderName) {
        let before = self.ring.clone();
        self.ring.remove(core);
        self.root.cancel_watches_from(core);
        self.on_ring_changed(&before);
    }

    fn on_ring_changed(&mut self, before: &Ring) {
        for client in self.publisher.clients() {
            self.publisher.move_listings(client, before, &self.ring, &mut self.outbox);
        }
        self.asks.on_ring_changed(&self.ring, &mut self.outbox);
        for member in Vec::from_iter(self.watermark.members().chain(self.ring.cores()).cloned()) {
            self.watermark.set_online(&member, self.reaches(&member), self.now);
        }
        for owner in self.root.share().owners() {
            self.presences.update_expiry(owner, &self.ring, self.now);
            if !self.reaches(owner) {
                self.root.hand_over(owner, &self.me, &self.ring, &mut self.outbox);
            }
        }
    }

    pub fn on_edge_up(&mut self, edge: &ProviderName, instance: u64, max_disconnect: Duration) {
        self.publisher.add_client(edge.clone());
        self.announce_presence(self.presences.connected(edge, instance, max_disconnect));
    }

    pub fn on_edge_down(&mut self, edge: &ProviderName) {
        self.publisher.remove_client(edge);
        self.asks.on_edge_down(edge, &self.ring, &mut self.outbox);
        if let Some(presence) = self.presences.disconnected(edge) {
            self.announce_presence(presence);
        }
    }

    /// Drops the listings and watches of a provider that is no longer a member.
    pub fn forget(&mut self, provider: &ProviderName) {
        self.root.keep_only(provider, &BTreeSet::new(), &mut self.outbox);
        self.presences.cancel_expiry(provider);
        self.asks.end_offline_watches(provider, &mut self.outbox);
        if let Some(presence) = self.presences.revoked(provider) {
            self.record_presence(presence);
        }
    }

    pub(crate) fn on_message(&mut self, from: &ProviderName, body: Body) {
        if self.ring.contains(from) { self.on_core_message(from, body) } else { self.on_client_message(from, body) }
    }

    /// A client may speak only for itself.
    pub(crate) fn on_client_message(&mut self, client: &ProviderName, body: Body) {
        let Core { publisher, asks, ring, outbox, .. } = self;
        if !publisher.has_client(client) {
            return;
        }
        match body {
            Body::Publish { owner, put, remove } if owner == *client => {
                publisher.publish(client, put, &remove, ring, outbox)
            }
            Body::Keep { owner, .. } if owner == *client => {
                asks.end_offline_watches(client, outbox);
                publisher.on_complete(client, ring, outbox);
            }
            Body::Ask { key, query, watch } if key.asker == *client => asks.start(key, query, watch, ring, outbox),
            Body::Cancel { key } if key.asker == *client => asks.cancel(&key, outbox),
            _ => {}
        }
    }

    fn on_core_message(&mut self, from: &ProviderName, body: Body) {
        let Core { root, asks, ring, presences, outbox, .. } = self;
        let reach = Reach { ring, presences };
        let is_agent_of = |owner| from == owner || presences.get(owner).is_some_and(|it| it.home() == from);
        match body {
            Body::Publish { ref owner, .. } | Body::Keep { ref owner, .. } if !is_agent_of(owner) => {}
            Body::Publish { owner, put, remove } => {
                for service in &remove {
                    root.remove(&owner, service, outbox);
                }
                for listing in put {
                    root.put(&owner, listing, reach, outbox);
                }
            }
            Body::Keep { owner, services } => root.keep_only(&owner, &services, outbox),
            Body::Adopt { owner, listings } => {
                // A reachable owner publishes for itself, and the sender's copy may be stale.
                if !presences.reaches(&owner, ring) && !presences.get(&owner).is_some_and(Presence::is_expired) {
                    root.adopt(&owner, listings, reach, outbox);
                    presences.update_expiry(&owner, ring, self.now);
                }
            }
            Body::Presence(received) => self.on_presences(from, received),
            Body::Ask { key, query, watch } => root.answer(from, key, query, watch, reach, outbox),
            Body::Cancel { key } => root.cancel_watch(from, key),
            Body::Answer { key, found, whole } => asks.on_root_answer(from, key, found, whole.is_some(), ring, outbox),
        }
    }

    fn on_presences(&mut self, from: &ProviderName, received: Vec<Presence>) {
        let corrections = self.presences.corrections(from, &received);
        if !corrections.is_empty() {
            self.outbox.send_to_core(from, Body::Presence(corrections));
        }
        for presence in received {
            if let Some(home) = self.presences.overruled_home(from, &presence, &self.ring) {
                self.outbox.send_to_core(home, Body::Presence(vec![presence.clone()]));
            }
            self.on_presence(presence);
        }
    }

    fn on_presence(&mut self, received: Presence) {
        let edge = received.edge().clone();
        match self.presences.react(received, self.publisher.has_client(&edge), &self.ring) {
            Reaction::Ignore => {}
            Reaction::Record(presence) => self.record_presence(presence),
            Reaction::Evict(presence) => {
                self.outbox.push(Event::Evict(edge));
                self.record_presence(presence);
            }
            Reaction::Reassert(presence) => {
                self.announce_presence(presence);
                self.publisher.move_listings(&edge, &Ring::default(), &self.ring, &mut self.outbox);
            }
            Reaction::Retract(presence) => self.announce_presence(presence),
        }
    }

    fn announce_presence(&mut self, presence: Presence) {
        for core in self.ring.cores().filter(|core| **core != self.me) {
            self.outbox.send_to_core(core, Body::Presence(vec![presence.clone()]));
        }
        self.record_presence(presence);
    }

    fn record_presence(&mut self, presence: Presence) {
        let edge = presence.edge().clone();
        let is_expired = presence.is_expired();
        let value = codec::encode(&Record::Presence(presence.clone()));
        self.outbox.push(Event::Share { key: edge.as_str().into(), value: Some(value) });
        self.outbox.push(Event::HomeChanged(edge.clone()));
        if *presence.home() != self.me {
            self.asks.end_offline_watches(&edge, &mut self.outbox);
        }
        self.presences.insert(presence, &self.ring, self.now);
        let is_reachable = self.reaches(&edge);
        self.watermark.set_online(&edge, is_reachable, self.now);
        if is_expired {
            self.root.keep_only(&edge, &BTreeSet::new(), &mut self.outbox);
        } else if is_reachable {
            self.root.report_return(&edge, Reach { ring: &self.ring, presences: &self.presences }, &mut self.outbox);
        }
    }

    /// Expires the listings of owners that have been away for too long, and delivers the core's messages to itself.
    pub(crate) fn run(&mut self, now: Time, events: &mut VecDeque<Event>) {
        self.now = now;
        for owner in self.presences.take_expired(now) {
            if !self.reaches(&owner) {
                self.root.keep_only(&owner, &BTreeSet::new(), &mut self.outbox);
                if let Some(presence) = self.presences.timed_out(&owner) {
                    self.record_presence(presence);
                }
            }
        }
        while let Some(body) = self.outbox.pop_loopback() {
            self.on_core_message(&self.me.clone(), body);
        }
        events.extend(self.outbox.take_events());
    }

    pub(crate) fn take_own_answer(&mut self) -> Option<Body> {
        self.outbox.pop_own_answer()
    }

    pub(crate) fn deadline(&self) -> Time {
        if self.outbox.is_empty() { self.presences.deadline() } else { Time::ZERO }
    }

    pub(crate) fn is_linked_to(&self, provider: &ProviderName) -> bool {
        self.ring.contains(provider) || self.publisher.has_client(provider)
    }

    pub(crate) fn link_count(&self) -> usize {
        // This core is both in its own ring and its own client.
        self.ring.cores().len() + self.publisher.clients().len() - 2
    }

    pub(crate) fn check_invariants(&self) {
        assert!(self.ring.contains(&self.me) && self.publisher.has_client(&self.me));
        self.asks.check_invariants(&self.ring, |asker| self.publisher.has_client(asker));
        for edge in self.publisher.clients().filter(|client| **client != self.me).take(CHECKED_ENTRIES) {
            assert!(self.presences.get(edge).is_some(), "`{edge}` is linked, and has no presence");
        }
    }
}
