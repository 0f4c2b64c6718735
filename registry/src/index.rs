//! Listings, indexed by owner, by topic and by predicate. The cost of a lookup is proportional to the matches of its
//! most selective condition.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use hourglass_expr::{Probe, Rank};
use hourglass_model::{ProviderName, ServiceName};

use crate::listing::{Listing, Query};

/// A listing's position in `slots`, which is cheaper to store in each map than its two names.
type Slot = usize;

#[derive(Default)]
pub(crate) struct Index {
    slots: Vec<Option<(ProviderName, Arc<Listing>)>>,
    free: Vec<Slot>,
    by_owner: BTreeMap<ProviderName, BTreeMap<ServiceName, Slot>>,
    by_topic: BTreeSet<(Box<str>, Slot)>,
    by_predicate: BTreeMap<String, BTreeSet<(Rank, Slot)>>,
    /// The listings that have dropped some of their former predicates, and so may match any condition.
    unknown_predicates: BTreeSet<Slot>,
}

impl Index {
    pub(crate) fn get(&self, owner: &ProviderName, service: &ServiceName) -> Option<&Arc<Listing>> {
        let (_, listing) = self.at(*self.by_owner.get(owner)?.get(service)?);
        Some(listing)
    }

    fn at(&self, slot: Slot) -> (&ProviderName, &Arc<Listing>) {
        let (owner, listing) = self.slots[slot].as_ref().expect("an indexed slot is in use");
        (owner, listing)
    }

    pub(crate) fn owners(&self) -> impl Iterator<Item = &ProviderName> {
        self.by_owner.keys()
    }

    fn slots_of(&self, owner: &ProviderName) -> impl Iterator<Item = Slot> + use<'_> {
        self.by_owner.get(owner).into_iter().flat_map(BTreeMap::values).copied()
    }

    pub(crate) fn services_of(&self, owner: &ProviderName) -> impl Iterator<Item = &Arc<Listing>> + use<'_> {
        self.slots_of(owner).map(|slot| self.at(slot)).map(|(_, listing)| listing)
    }

    /// Returns whether that changed anything.
    pub(crate) fn put(&mut self, owner: &ProviderName, listing: Arc<Listing>) -> bool {
        if self.get(owner, &listing.service) == Some(&listing) {
            return false;
        }
        self.remove(owner, &listing.service);
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.by_topic.extend(listing.topics().map(|topic| (topic.as_str().into(), slot)));
        for (key, rank) in listing.ranks() {
            self.by_predicate.entry(key.into()).or_default().insert((rank, slot));
        }
        if listing.has_unknown_predicates() {
            self.unknown_predicates.insert(slot);
        }
        self.by_owner.entry(owner.clone()).or_default().insert(listing.service.clone(), slot);
        self.slots[slot] = Some((owner.clone(), listing));
        true
    }

    /// Returns whether the listing was there.
    pub(crate) fn remove(&mut self, owner: &ProviderName, service: &ServiceName) -> bool {
        let Some(services) = self.by_owner.get_mut(owner) else { return false };
        let Some(slot) = services.remove(service) else { return false };
        if services.is_empty() {
            self.by_owner.remove(owner);
        }
        let (_, listing) = self.slots[slot].take().expect("an indexed slot is in use");
        for topic in listing.topics() {
            self.by_topic.remove(&(topic.as_str().into(), slot));
        }
        for (key, rank) in listing.ranks() {
            if self.by_predicate.get_mut(key).is_some_and(|ranks| ranks.remove(&(rank, slot)) && ranks.is_empty()) {
                self.by_predicate.remove(key);
            }
        }
        self.unknown_predicates.remove(&slot);
        self.free.push(slot);
        true
    }

    /// The matching listings, in the order of their owners' and their own names.
    pub(crate) fn find<'a>(&'a self, query: &'a Query) -> impl Iterator<Item = (&'a ProviderName, &'a Arc<Listing>)> {
        let listed = self.candidates(query).into_iter().map(|slot| self.at(slot));
        let mut found = Vec::from_iter(listed.filter(|(owner, listing)| query.matches(owner, listing)));
        found.sort_unstable_by_key(|(owner, listing)| (*owner, &listing.service));
        found.into_iter()
    }

    /// Tries each way to narrow the search, with a limit that grows until one of them fits.
    pub(crate) fn candidates(&self, query: &Query) -> BTreeSet<Slot> {
        if let (Some(owner), Some(service)) = (&query.provider, &query.service) {
            return self.by_owner.get(owner).and_then(|services| services.get(service)).into_iter().copied().collect();
        }
        let probe = query.probe();
        let mut limit = 4;
        let unknown_predicates = || self.unknown_predicates.iter().copied().take_while(|_| query.former);
        loop {
            let found =
                self.probe(&probe, limit).and_then(|slots| up_to(limit, slots.into_iter().chain(unknown_predicates())));
            let found = found.or_else(|| up_to(limit, self.slots_of(query.provider.as_ref()?)));
            if let Some(slots) = found.or_else(|| up_to(limit, self.under_topic(query))) {
                return slots.into_iter().collect();
            }
            limit *= 4;
        }
    }

    fn probe(&self, probe: &Probe, limit: usize) -> Option<Vec<Slot>> {
        match probe {
            Probe::Within { key, low, high } => {
                let from_low = self.by_predicate.get(key).into_iter().flat_map(|ranks| ranks.range((low.clone(), 0)..));
                let within = from_low.take_while(|(rank, _)| high.as_ref().is_none_or(|high| rank <= high));
                up_to(limit, within.map(|(_, slot)| *slot))
            }
            Probe::AllOf(all) => all.iter().find_map(|probe| self.probe(probe, limit)),
            Probe::AnyOf(any) => any.iter().try_fold(Vec::new(), |mut slots, probe| {
                slots.extend(self.probe(probe, limit - slots.len())?);
                Some(slots)
            }),
        }
    }

    /// The listings on the query's topic or, if that has a wildcard, on any topic that starts with the part before it.
    fn under_topic<'a>(&'a self, query: &'a Query) -> impl Iterator<Item = Slot> {
        let filter = query.selection.topic.as_ref().map_or("#", |filter| filter.as_str());
        let wildcard = filter.find(['+', '#']);
        let prefix = wildcard.map_or(filter, |at| filter[..at].trim_end_matches('/'));
        let topics = self.by_topic.range((Bound::Included((prefix.into(), 0)), Bound::Unbounded));
        let fits = move |topic: &str| if wildcard.is_some() { topic.starts_with(prefix) } else { topic == prefix };
        topics.take_while(move |(topic, _)| fits(topic)).map(|(_, slot)| *slot)
    }
}

fn up_to(limit: usize, slots: impl Iterator<Item = Slot>) -> Option<Vec<Slot>> {
    Some(Vec::from_iter(slots.take(limit + 1))).filter(|slots| slots.len() <= limit)
}
