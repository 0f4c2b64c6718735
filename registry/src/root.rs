//! A core as a root: it holds its share of the listings, answers queries about them, and keeps the listings of owners
//! that are away.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hourglass_model::{ProviderName, ServiceName, codec};
use serde::{Deserialize, Serialize};

use crate::Event;
use crate::index::Index;
use crate::listing::{Found, Listing, Query};
use crate::message::{AskKey, Body, PAGE};
use crate::outbox::Outbox;
use crate::presence::{Presence, Presences};
use crate::ring::Ring;
use crate::watches::Watches;

/// One record of a core's share, as the driver stores it.
#[derive(Serialize, Deserialize)]
pub(crate) enum Record {
    Listing(ProviderName, Arc<Listing>),
    Presence(Presence),
}

#[derive(Default)]
pub(crate) struct Root {
    share: Index,
    /// Each under the name of the agent that sent it.
    watches: Watches<(ProviderName, AskKey)>,
}

/// What a root needs in order to say whether a listing's owner can be reached.
#[derive(Clone, Copy)]
pub(crate) struct Reach<'a> {
    pub(crate) ring: &'a Ring,
    pub(crate) presences: &'a Presences,
}

impl Reach<'_> {
    fn found(self, owner: &ProviderName, listing: &Arc<Listing>) -> Found {
        let reachable = self.presences.reaches(owner, self.ring);
        let edge = self.presences.get(owner).is_some();
        Found { provider: owner.clone(), listing: listing.clone(), reachable, edge }
    }
}

impl Root {
    pub(crate) fn share(&self) -> &Index {
        &self.share
    }

    /// Adds a listing that the driver had stored, without telling anybody.
    pub(crate) fn restore(&mut self, owner: &ProviderName, listing: Arc<Listing>) {
        self.share.put(owner, listing);
    }

    /// Stores a listing. If that is a change, the driver and the matching watches are told.
    pub(crate) fn put(&mut self, owner: &ProviderName, listing: Arc<Listing>, reach: Reach<'_>, outbox: &mut Outbox) {
        if !self.share.put(owner, listing.clone()) {
            return;
        }
        let value = codec::encode(&Record::Listing(owner.clone(), listing.clone()));
        outbox.push(Event::Share { key: format!("{owner}/{}", listing.service).into(), value: Some(value) });
        for ((agent, key), _) in self.watches.matching(owner, &listing) {
            if key.asker != *owner {
                let found = vec![reach.found(owner, &listing)];
                outbox.send_to_core(&agent, Body::Answer { key, found, whole: None });
            }
        }
    }

    pub(crate) fn remove(&mut self, owner: &ProviderName, service: &ServiceName, outbox: &mut Outbox) {
        if self.share.remove(owner, service) {
            outbox.push(Event::Share { key: format!("{owner}/{service}").into(), value: None });
        }
    }

    pub(crate) fn keep_only(&mut self, owner: &ProviderName, services: &BTreeSet<ServiceName>, outbox: &mut Outbox) {
        let held = self.share.services_of(owner).map(|listing| listing.service.clone());
        for service in Vec::from_iter(held.filter(|service| !services.contains(service))) {
            self.remove(owner, &service, outbox);
        }
    }

    /// Sends the current matches in pages. A watch is then kept, and gets later matches too.
    pub(crate) fn answer(
        &mut self,
        agent: &ProviderName,
        key: AskKey,
        query: Query,
        is_watch: bool,
        reach: Reach<'_>,
        outbox: &mut Outbox,
    ) {
        let others = self.share.find(&query).filter(|(owner, _)| **owner != key.asker);
        let mut found: Vec<Found> = others.map(|(owner, listing)| reach.found(owner, listing)).collect();
        while found.len() > PAGE {
            let page = found.split_off(found.len() - PAGE);
            outbox.send_to_core(agent, Body::Answer { key: key.clone(), found: page, whole: None });
        }
        outbox.send_to_core(agent, Body::Answer { key: key.clone(), found, whole: Some(true) });
        if is_watch {
            self.watches.insert((agent.clone(), key), query);
        }
    }

    pub(crate) fn cancel_watch(&mut self, agent: &ProviderName, key: AskKey) {
        self.watches.remove(&(agent.clone(), key));
    }

    pub(crate) fn cancel_watches_from(&mut self, agent: &ProviderName) {
        let theirs = self.watches.iter().map(|(key, _)| key).filter(|(from, _)| from == agent);
        for key in Vec::from_iter(theirs.cloned()) {
            self.watches.remove(&key);
        }
    }

    /// Sends the listings of an owner that is reachable again to the watches that asked for that with `returns`.
    pub(crate) fn report_return(&self, owner: &ProviderName, reach: Reach<'_>, outbox: &mut Outbox) {
        for listing in self.share.services_of(owner) {
            for ((agent, key), query) in self.watches.matching(owner, listing) {
                if query.returns {
                    let found = vec![reach.found(owner, listing)];
                    outbox.send_to_core(&agent, Body::Answer { key, found, whole: None });
                }
            }
        }
    }

    /// Sends an owner's listings to their other roots. This is for an owner that is not there to send them itself.
    pub(crate) fn hand_over(&self, owner: &ProviderName, me: &ProviderName, ring: &Ring, outbox: &mut Outbox) {
        let mut by_root: BTreeMap<&ProviderName, Vec<Arc<Listing>>> = BTreeMap::new();
        for listing in self.share.services_of(owner) {
            for root in ring.roots_of(listing).into_iter().filter(|root| *root != me) {
                by_root.entry(root).or_default().push(listing.clone());
            }
        }
        for (root, listings) in by_root {
            for page in listings.chunks(PAGE) {
                outbox.send_to_core(root, Body::Adopt { owner: owner.clone(), listings: page.to_vec() });
            }
        }
    }

    /// Takes the listings that another root has handed over, unless we have our own copy.
    pub(crate) fn adopt(
        &mut self,
        owner: &ProviderName,
        listings: Vec<Arc<Listing>>,
        reach: Reach<'_>,
        outbox: &mut Outbox,
    ) {
        for listing in listings {
            if self.share.get(owner, &listing.service).is_none() {
                self.put(owner, listing, reach, outbox);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{listing, name, outbox, ring, sent};

    #[test]
    fn a_watch_gets_the_current_matches_in_pages_and_then_changes_until_its_agent_is_lost() {
        let ring = ring(&["agent", "owner"]);
        let presences = Presences::new(name("me"));
        let reach = Reach { ring: &ring, presences: &presences };
        let mut outbox = outbox();
        let mut root = Root::default();
        for number in 0..=PAGE {
            root.restore(&name("owner"), listing(&format!("s{number}")));
        }
        let key = AskKey { asker: name("agent"), number: 1 };
        root.answer(&name("agent"), key, Query::default(), true, reach, &mut outbox);
        let pages = sent(&mut outbox);
        assert!(matches!(
            &pages[..],
            [(_, Body::Answer { whole: None, .. }), (_, Body::Answer { whole: Some(_), .. })]
        ));

        root.put(&name("owner"), listing("s0"), reach, &mut outbox);
        root.put(&name("owner"), listing("new"), reach, &mut outbox);
        assert_eq!(sent(&mut outbox).len(), 1);

        root.cancel_watches_from(&name("agent"));
        root.put(&name("owner"), listing("later"), reach, &mut outbox);
        assert!(sent(&mut outbox).is_empty());
    }
}
