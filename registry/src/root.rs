//! A core as a root: it holds its share of the listings, answers for them, and keeps those whose owner is away.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hourglass_model::{ProviderName, ServiceName, codec};
use serde::{Deserialize, Serialize};

use crate::Event;
use crate::core::Core;
use crate::listing::{Found, Listing, Query};
use crate::message::{AskKey, Body, PAGE};
use crate::presence::Presence;

/// One record of the share, as the driver keeps it.
#[derive(Serialize, Deserialize)]
pub(crate) enum Kept {
    Listing(ProviderName, Arc<Listing>),
    Presence(Presence),
}

impl Core {
    /// A record that cannot be read is left out: its owner, or another root, will send it again.
    pub fn restore(&mut self, value: &[u8]) {
        match codec::decode(value) {
            Ok(Kept::Listing(owner, listing)) => {
                self.share.put(&owner, listing);
                self.note_reach(&owner);
            }
            Ok(Kept::Presence(presence)) => self.on_presence(presence),
            Err(_) => {}
        }
    }

    /// All that [`restore`](Self::restore) would need.
    pub fn records(&self) -> Vec<Vec<u8>> {
        let of = |owner| {
            self.share.services_of(owner).map(|listing| Kept::Listing(ProviderName::clone(owner), listing.clone()))
        };
        let presences = self.presences.values().cloned().map(Kept::Presence);
        presences.chain(self.share.owners().flat_map(of)).map(|kept| codec::encode(&kept)).collect()
    }

    pub(crate) fn on_publish(&mut self, owner: &ProviderName, put: Vec<Arc<Listing>>, remove: &[ServiceName]) {
        remove.iter().for_each(|service| self.unshelve(owner, service));
        put.into_iter().for_each(|listing| self.shelve(owner, listing));
    }

    pub(crate) fn keep_only(&mut self, owner: &ProviderName, services: &BTreeSet<ServiceName>) {
        let held = self.share.services_of(owner).map(|listing| listing.service.clone());
        for service in held.filter(|service| !services.contains(service)).collect::<Vec<_>>() {
            self.unshelve(owner, &service);
        }
    }

    fn shelve(&mut self, owner: &ProviderName, listing: Arc<Listing>) {
        if !self.share.put(owner, listing.clone()) {
            return;
        }
        let value = codec::encode(&Kept::Listing(owner.clone(), listing.clone()));
        self.events.push(Event::Share { key: format!("{owner}/{}", listing.service).into(), value: Some(value) });
        for (agent, key) in Vec::from_iter(self.watches.matching(owner, &listing).into_iter().map(|(key, _)| key)) {
            if key.asker != *owner {
                let found = vec![self.found(owner, &listing)];
                self.tell_core(&agent, Body::Answer { key, found, whole: None });
            }
        }
    }

    fn unshelve(&mut self, owner: &ProviderName, service: &ServiceName) {
        if self.share.remove(owner, service) {
            self.events.push(Event::Share { key: format!("{owner}/{service}").into(), value: None });
        }
    }

    fn found(&self, owner: &ProviderName, listing: &Arc<Listing>) -> Found {
        let (reachable, edge) = (self.reaches(owner), self.presences.contains_key(owner));
        Found { provider: owner.clone(), listing: listing.clone(), reachable, edge }
    }

    pub(crate) fn answer(&mut self, agent: &ProviderName, key: AskKey, query: Query, watch: bool) {
        let others = self.share.find(&query).filter(|(owner, _)| **owner != key.asker);
        let mut found: Vec<Found> = others.map(|(owner, listing)| self.found(owner, listing)).collect();
        while found.len() > PAGE {
            let page = found.split_off(found.len() - PAGE);
            self.tell_core(agent, Body::Answer { key: key.clone(), found: page, whole: None });
        }
        self.tell_core(agent, Body::Answer { key: key.clone(), found, whole: Some(true) });
        if watch {
            self.watches.insert((agent.clone(), key), query);
        }
    }

    /// Gives an owner's listings again to the watches that are waiting for one to be within reach.
    pub(crate) fn report_return(&mut self, owner: &ProviderName) {
        let mut answers = Vec::new();
        for listing in self.share.services_of(owner) {
            for ((agent, key), _) in
                self.watches.matching(owner, listing).into_iter().filter(|(_, query)| query.returns)
            {
                answers.push((agent, key, self.found(owner, listing)));
            }
        }
        for (agent, key, found) in answers {
            self.tell_core(&agent, Body::Answer { key, found: vec![found], whole: None });
        }
    }

    pub(crate) fn forget_watches_from(&mut self, agent: &ProviderName) {
        let theirs = self.watches.iter().map(|(key, _)| key).filter(|(from, _)| from == agent);
        for key in theirs.cloned().collect::<Vec<_>>() {
            self.watches.remove(&key);
        }
    }

    /// Makes sure that the present roots have the listings of an owner that is not there to send them.
    pub(crate) fn hand_over(&mut self, owner: &ProviderName) {
        if self.reaches(owner) {
            return;
        }
        let mut by_root: BTreeMap<ProviderName, Vec<Arc<Listing>>> = BTreeMap::new();
        for listing in self.share.services_of(owner) {
            for root in self.ring.roots_of(listing).into_iter().filter(|root| **root != self.me) {
                by_root.entry(root.clone()).or_default().push(listing.clone());
            }
        }
        for (root, listings) in by_root {
            for page in listings.chunks(PAGE) {
                self.tell_core(&root, Body::Adopt { owner: owner.clone(), listings: page.to_vec() });
            }
        }
    }

    /// An owner that is within reach speaks for itself, and the sender's copy may be stale.
    pub(crate) fn on_adopt(&mut self, owner: &ProviderName, listings: Vec<Arc<Listing>>) {
        if self.reaches(owner) || self.presences.get(owner).is_some_and(|presence| presence.expired) {
            return;
        }
        for listing in listings {
            if self.share.get(owner, &listing.service).is_none() {
                self.shelve(owner, listing);
            }
        }
        self.note_reach(owner);
    }
}
