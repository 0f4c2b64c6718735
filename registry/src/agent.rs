//! A core acting for itself and its edges: it keeps their listings and watches at the right roots.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hourglass_model::{Endpoint, ProviderName, ServiceName};

use crate::core::Core;
use crate::listing::{Found, Listing, Query};
use crate::message::{AskKey, Body};
use crate::ring::{ROOTS, Ring};
use crate::vigil::Vigil;

#[derive(Default)]
pub(crate) struct Ward {
    listings: BTreeMap<ServiceName, Arc<Listing>>,
    /// It has sent all that it has, so whatever else a root holds of it is stale.
    complete: bool,
}

pub(crate) struct Ask {
    pub(crate) query: Query,
    watch: bool,
    /// Its asker is away, and what it finds is kept for its return.
    pub(crate) vigil: Option<Vigil>,
    /// All three roots are asked: one that has only just become a root may not have everything yet.
    asked: BTreeSet<ProviderName>,
    awaited: BTreeSet<ProviderName>,
    /// What was passed on while answers were awaited, so that it crosses an edge's link once.
    passed_on: BTreeMap<Endpoint, Found>,
}

/// What to send to each root about one owner.
#[derive(Default)]
struct Changes(BTreeMap<ProviderName, (Vec<Arc<Listing>>, Vec<ServiceName>)>);

impl Changes {
    fn put(&mut self, root: &ProviderName, listing: &Arc<Listing>) {
        self.0.entry(root.clone()).or_default().0.push(listing.clone());
    }

    fn remove(&mut self, root: &ProviderName, listing: &Listing) {
        self.0.entry(root.clone()).or_default().1.push(listing.service.clone());
    }
}

impl Core {
    pub(crate) fn on_ward_message(&mut self, ward: &ProviderName, body: Body) {
        let Some(state) = self.wards.get_mut(ward) else { return };
        match body {
            Body::Publish { owner, put, remove } if owner == *ward => self.publish_for(ward, put, &remove),
            Body::Keep { owner, .. } if owner == *ward => {
                state.complete = true;
                self.end_vigils(ward);
                self.prune_for(ward, &Ring::default());
            }
            Body::Ask { key, query, watch } if key.asker == *ward => {
                self.report_vigil(&key, &query);
                self.start_ask(key, query, watch, None);
            }
            Body::Cancel { key } if key.asker == *ward => self.cancel_ask(&key),
            _ => {}
        }
    }

    pub(crate) fn start_ask(&mut self, key: AskKey, query: Query, watch: bool, vigil: Option<Vigil>) {
        let (asked, awaited, passed_on) = Default::default();
        self.asks.insert(key.clone(), Ask { query, watch, vigil, asked, awaited, passed_on });
        self.move_ask(&key);
    }

    fn publish_for(&mut self, owner: &ProviderName, put: Vec<Arc<Listing>>, remove: &[ServiceName]) {
        let Some(ward) = self.wards.get_mut(owner) else { return };
        let mut changes = Changes::default();
        for old in remove.iter().filter_map(|service| ward.listings.remove(service)) {
            self.ring.roots_of(&old).into_iter().for_each(|root| changes.remove(root, &old));
        }
        for listing in put {
            let roots = self.ring.roots_of(&listing);
            if let Some(old) = ward.listings.insert(listing.service.clone(), listing.clone()) {
                self.ring.roots_of(&old).difference(&roots).for_each(|root| changes.remove(root, &old));
            }
            roots.into_iter().for_each(|root| changes.put(root, &listing));
        }
        self.send_changes(owner, changes);
    }

    fn send_changes(&mut self, owner: &ProviderName, changes: Changes) {
        for (root, (put, remove)) in changes.0 {
            Body::publications(owner, put, remove).into_iter().for_each(|body| self.tell_core(&root, body));
        }
    }

    /// Tells each core that is not in `told` exactly which of an owner's listings it should have.
    fn prune_for(&mut self, owner: &ProviderName, told: &Ring) {
        let Some(ward) = self.wards.get(owner).filter(|ward| ward.complete) else { return };
        let untold = self.ring.cores().filter(|core| !told.contains(core));
        let mut kept: BTreeMap<ProviderName, BTreeSet<_>> =
            untold.map(|core| (core.clone(), BTreeSet::new())).collect();
        for listing in ward.listings.values() {
            for root in self.ring.roots_of(listing) {
                if let Some(services) = kept.get_mut(root) {
                    services.insert(listing.service.clone());
                }
            }
        }
        for (core, services) in kept {
            self.tell_core(&core, Body::Keep { owner: owner.clone(), services });
        }
    }

    /// Brings the roots from what they held under `before` to what they should hold now.
    pub(crate) fn move_listings(&mut self, before: &Ring) {
        for owner in self.wards.keys().cloned().collect::<Vec<_>>() {
            self.move_listings_of(&owner, before);
        }
    }

    pub(crate) fn move_listings_of(&mut self, owner: &ProviderName, before: &Ring) {
        let mut changes = Changes::default();
        for listing in self.wards.get(owner).into_iter().flat_map(|ward| ward.listings.values()) {
            let (old, new) = (before.roots_of(listing), self.ring.roots_of(listing));
            new.difference(&old).for_each(|root| changes.put(root, listing));
            old.difference(&new).filter(|root| self.ring.contains(root)).for_each(|root| changes.remove(root, listing));
        }
        self.send_changes(owner, changes);
        self.prune_for(owner, before);
    }

    pub(crate) fn move_asks(&mut self) {
        for key in self.asks.keys().cloned().collect::<Vec<_>>() {
            self.move_ask(&key);
        }
    }

    fn move_ask(&mut self, key: &AskKey) {
        let Some(ask) = self.asks.get_mut(key) else { return };
        let roots = self.ring.roots_for(&ask.query);
        let before = std::mem::replace(&mut ask.asked, roots.clone());
        let was_waiting = !ask.awaited.is_empty();
        ask.awaited.retain(|root| roots.contains(root));
        ask.awaited.extend(roots.difference(&before).cloned());
        let (query, watch) = (ask.query.clone(), ask.watch);
        for root in roots.difference(&before) {
            self.tell_core(root, Body::Ask { key: key.clone(), query: query.clone(), watch });
        }
        for root in before.difference(&roots) {
            if self.ring.contains(root) {
                self.tell_core(root, Body::Cancel { key: key.clone() });
            }
        }
        if was_waiting {
            self.pass_on(key.clone(), Vec::new(), true);
        }
    }

    pub(crate) fn on_root_answer(&mut self, root: &ProviderName, key: AskKey, mut found: Vec<Found>, last: bool) {
        let Some(ask) = self.asks.get_mut(&key) else { return };
        found.retain(|found| found.provider != key.asker);
        if !ask.awaited.is_empty() {
            found.retain(|found| ask.passed_on.insert(found.endpoint(), found.clone()).as_ref() != Some(found));
        }
        let may_settle = last && ask.awaited.remove(root);
        self.pass_on(key, found, may_settle);
    }

    fn pass_on(&mut self, key: AskKey, found: Vec<Found>, may_settle: bool) {
        let Some(ask) = self.asks.get_mut(&key) else { return };
        let settles = may_settle && ask.awaited.is_empty();
        if settles {
            ask.passed_on.clear();
        }
        if let Some(vigil) = &mut ask.vigil {
            return vigil.note(found, settles);
        }
        if settles && !ask.watch {
            self.asks.remove(&key);
        }
        // With fewer cores away than a topic has roots, one of each topic's roots has answered.
        let whole = settles.then_some(self.core_count.saturating_sub(self.ring.cores().len()) < ROOTS);
        if settles || !found.is_empty() {
            self.tell_ward(&key.asker.clone(), Body::Answer { key, found, whole });
        }
    }

    pub(crate) fn cancel_ask(&mut self, key: &AskKey) {
        for root in self.asks.remove(key).filter(|ask| ask.watch).map(|ask| ask.asked).unwrap_or_default() {
            self.tell_core(&root, Body::Cancel { key: key.clone() });
        }
    }

    pub(crate) fn release_ward(&mut self, ward: &ProviderName) {
        self.wards.remove(ward);
        let own = self.asks.range(AskKey::all_from(ward, 0)).filter(|(_, ask)| ask.vigil.is_none());
        for (key, watched) in
            own.map(|(key, ask)| (key.clone(), ask.watch.then(|| ask.query.clone()))).collect::<Vec<_>>()
        {
            self.cancel_ask(&key);
            // A watch for any one match has missed nothing by a match that is gone again.
            if let Some(query) = watched.filter(|query| !query.returns) {
                self.keep_vigil(ward, query);
            }
        }
    }
}
