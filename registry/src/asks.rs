//! The agent's job for queries: it keeps each client's lookups and watches at their roots, and passes the answers on.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_model::{Endpoint, ProviderName};

use crate::listing::{Found, Query};
use crate::message::{AskKey, Body, PAGE};
use crate::offline_watch::OfflineWatch;
use crate::outbox::Outbox;
use crate::ring::Ring;

/// Offline watches are numbered from here. An edge's own numbers never get this high.
const FIRST_OFFLINE_NUMBER: u64 = 1 << 63;
/// The most offline watches that are kept for one edge.
const MAX_OFFLINE_WATCHES: usize = 256;

#[derive(Default)]
pub(crate) struct Asks(BTreeMap<AskKey, Ask>);

struct Ask {
    query: Query,
    is_watch: bool,
    /// Set if the asker is away. What is found is then kept for its return.
    offline: Option<OfflineWatch>,
    /// All three roots are asked, because a core that has only just become a root may not have every listing yet.
    asked: BTreeSet<ProviderName>,
    /// The roots that have yet to finish their answer.
    awaited: BTreeSet<ProviderName>,
    /// What was passed on while roots were awaited, so that a listing crosses an edge's link only once.
    passed_on: BTreeMap<Endpoint, Found>,
}

impl Asks {
    /// Starts a client's ask. If it resumes a watch from before an absence, the client first gets what it missed.
    pub(crate) fn start(&mut self, key: AskKey, query: Query, is_watch: bool, ring: &Ring, outbox: &mut Outbox) {
        let resumed = self.offline_watches(&key.asker).filter(|(_, ask)| ask.query == query);
        let missed = Vec::from_iter(resumed.filter_map(|(_, ask)| ask.offline.as_ref()).flat_map(OfflineWatch::missed));
        for page in missed.chunks(PAGE) {
            outbox.send_to_client(&key.asker, Body::Answer { key: key.clone(), found: page.to_vec(), whole: None });
        }
        self.insert(key, Ask::new(query, is_watch, None), ring, outbox);
    }

    fn insert(&mut self, key: AskKey, ask: Ask, ring: &Ring, outbox: &mut Outbox) {
        self.0.insert(key.clone(), ask);
        self.move_to_roots(&key, ring, outbox);
    }

    pub(crate) fn on_ring_changed(&mut self, ring: &Ring, outbox: &mut Outbox) {
        for key in Vec::from_iter(self.0.keys().cloned()) {
            self.move_to_roots(&key, ring, outbox);
        }
    }

    fn move_to_roots(&mut self, key: &AskKey, ring: &Ring, outbox: &mut Outbox) {
        let ask = self.0.get_mut(key).expect("the caller has the key from this map");
        let roots = ring.roots_for(&ask.query);
        let was_waiting = !ask.awaited.is_empty();
        ask.awaited.retain(|root| roots.contains(root));
        for root in roots.difference(&ask.asked) {
            ask.awaited.insert(root.clone());
            outbox.send_to_core(root, Body::Ask { key: key.clone(), query: ask.query.clone(), watch: ask.is_watch });
        }
        for root in ask.asked.difference(&roots).filter(|root| ring.contains(root)) {
            outbox.send_to_core(root, Body::Cancel { key: key.clone() });
        }
        ask.asked = roots;
        // The last root that was awaited may be gone.
        if was_waiting {
            self.pass_on(key.clone(), Vec::new(), true, ring, outbox);
        }
    }

    /// `is_last` says that the root has sent all of its current matches. An answer to a cancelled ask is ignored.
    pub(crate) fn on_root_answer(
        &mut self,
        root: &ProviderName,
        key: AskKey,
        mut found: Vec<Found>,
        is_last: bool,
        ring: &Ring,
        outbox: &mut Outbox,
    ) {
        let Some(ask) = self.0.get_mut(&key) else { return };
        found.retain(|found| found.provider != key.asker);
        if !ask.awaited.is_empty() {
            found.retain(|found| ask.passed_on.insert(found.endpoint(), found.clone()).as_ref() != Some(found));
        }
        let may_settle = is_last && ask.awaited.remove(root);
        self.pass_on(key, found, may_settle, ring, outbox);
    }

    fn pass_on(&mut self, key: AskKey, found: Vec<Found>, may_settle: bool, ring: &Ring, outbox: &mut Outbox) {
        let ask = self.0.get_mut(&key).expect("the caller has just used this ask");
        let settles = may_settle && ask.awaited.is_empty();
        if settles {
            ask.passed_on.clear();
        }
        if let Some(offline) = &mut ask.offline {
            return offline.on_found(found, settles);
        }
        if settles && !ask.is_watch {
            self.0.remove(&key);
        }
        if settles || !found.is_empty() {
            let whole = settles.then_some(ring.covers_every_topic());
            outbox.send_to_client(&key.asker.clone(), Body::Answer { key, found, whole });
        }
    }

    /// Does nothing for a lookup that has already settled.
    pub(crate) fn cancel(&mut self, key: &AskKey, outbox: &mut Outbox) {
        for root in self.0.remove(key).filter(|ask| ask.is_watch).map(|ask| ask.asked).unwrap_or_default() {
            outbox.send_to_core(&root, Body::Cancel { key: key.clone() });
        }
    }

    /// Cancels the asks of an edge whose link is lost, and replaces its watches with offline watches.
    pub(crate) fn on_edge_down(&mut self, edge: &ProviderName, ring: &Ring, outbox: &mut Outbox) {
        let own = self.0.range(AskKey::all_from(edge, 0)).filter(|(_, ask)| ask.offline.is_none());
        let own = Vec::from_iter(own.map(|(key, ask)| (key.clone(), ask.is_watch.then(|| ask.query.clone()))));
        for (key, watched) in own {
            self.cancel(&key, outbox);
            // A watch with `returns` wants any one match, and loses nothing if a match comes and goes.
            if let Some(query) = watched.filter(|query| !query.returns) {
                self.start_offline_watch(edge, query, ring, outbox);
            }
        }
    }

    fn offline_watches(&self, edge: &ProviderName) -> impl Iterator<Item = (&AskKey, &Ask)> + use<'_> {
        self.0.range(AskKey::all_from(edge, FIRST_OFFLINE_NUMBER))
    }

    /// Watches with the same query share one offline watch.
    fn start_offline_watch(&mut self, edge: &ProviderName, query: Query, ring: &Ring, outbox: &mut Outbox) {
        let count = self.offline_watches(edge).count();
        if count < MAX_OFFLINE_WATCHES && self.offline_watches(edge).all(|(_, ask)| ask.query != query) {
            let key = AskKey { asker: edge.clone(), number: FIRST_OFFLINE_NUMBER + count as u64 };
            self.insert(key, Ask::new(query, true, Some(OfflineWatch::default())), ring, outbox);
        }
    }

    pub(crate) fn end_offline_watches(&mut self, edge: &ProviderName, outbox: &mut Outbox) {
        for key in Vec::from_iter(self.offline_watches(edge).map(|(key, _)| key.clone())) {
            self.cancel(&key, outbox);
        }
    }

    pub(crate) fn check_invariants(&self, ring: &Ring, is_client: impl Fn(&ProviderName) -> bool) {
        for (key, ask) in self.0.iter().take(crate::CHECKED_ENTRIES) {
            assert!(ask.offline.is_some() || is_client(&key.asker), "{key:?} has outlived its asker's link");
            assert!(ask.awaited.is_subset(&ask.asked), "{key:?} awaits a root that it has not asked");
            assert!(ask.asked.iter().all(|root| ring.contains(root)), "{key:?} is at a root that is gone");
        }
    }
}

impl Ask {
    fn new(query: Query, is_watch: bool, offline: Option<OfflineWatch>) -> Ask {
        Ask { query, is_watch, offline, asked: BTreeSet::new(), awaited: BTreeSet::new(), passed_on: BTreeMap::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{found, name, outbox, ring, sent};

    fn key(number: u64) -> AskKey {
        AskKey { asker: name("edge"), number }
    }

    #[test]
    fn a_lookup_passes_a_listing_on_once_and_settles_when_its_last_root_is_lost() {
        let mut outbox = outbox();
        let mut asks = Asks::default();
        let three = ring(&["a", "b", "c"]);
        asks.start(key(1), Query::default(), false, &three, &mut outbox);
        assert_eq!(sent(&mut outbox).len(), 3);

        for root in ["a", "b"] {
            asks.on_root_answer(&name(root), key(1), vec![found("meter")], true, &three, &mut outbox);
        }
        assert!(matches!(&sent(&mut outbox)[..], [(_, Body::Answer { whole: None, .. })]));

        asks.on_ring_changed(&ring(&["a", "b"]), &mut outbox);
        assert!(matches!(&sent(&mut outbox)[..], [(_, Body::Answer { whole: Some(true), .. })]));
        assert!(asks.0.is_empty());
    }

    #[test]
    fn a_returning_edge_is_told_of_the_producers_that_appeared_while_it_was_away() {
        let mut outbox = outbox();
        let mut asks = Asks::default();
        let ring = ring(&["a"]);
        asks.start(key(1), Query::default(), true, &ring, &mut outbox);
        asks.on_edge_down(&name("edge"), &ring, &mut outbox);
        asks.on_root_answer(&name("a"), key(FIRST_OFFLINE_NUMBER), vec![found("old")], true, &ring, &mut outbox);
        let later = vec![found("old"), found("new")];
        asks.on_root_answer(&name("a"), key(FIRST_OFFLINE_NUMBER), later, false, &ring, &mut outbox);
        sent(&mut outbox);

        asks.start(key(2), Query::default(), true, &ring, &mut outbox);
        let (_, Body::Answer { found: missed, .. }) = sent(&mut outbox).remove(0) else { panic!("no answer") };
        assert_eq!(missed, [Found { reachable: false, ..found("new") }]);
    }
}
