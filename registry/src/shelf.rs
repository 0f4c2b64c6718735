//! Listings, by owner and by topic.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use hourglass_hcdl::{ProviderName, ServiceName};

use crate::listing::{Listing, Query};

#[derive(Default)]
pub(crate) struct Shelf {
    by_owner: BTreeMap<ProviderName, BTreeMap<ServiceName, Arc<Listing>>>,
    by_topic: BTreeMap<String, BTreeSet<(ProviderName, ServiceName)>>,
}

impl Shelf {
    pub(crate) fn get(&self, owner: &ProviderName, service: &ServiceName) -> Option<&Arc<Listing>> {
        self.by_owner.get(owner)?.get(service)
    }

    pub(crate) fn owners(&self) -> impl Iterator<Item = &ProviderName> {
        self.by_owner.keys()
    }

    pub(crate) fn services_of(&self, owner: &ProviderName) -> impl Iterator<Item = &Arc<Listing>> + use<'_> {
        self.by_owner.get(owner).into_iter().flat_map(BTreeMap::values)
    }

    /// Whether that changed anything.
    pub(crate) fn put(&mut self, owner: &ProviderName, listing: Arc<Listing>) -> bool {
        if self.get(owner, &listing.service) == Some(&listing) {
            return false;
        }
        self.remove(owner, &listing.service);
        for topic in listing.topics() {
            self.by_topic.entry(topic.to_string()).or_default().insert((owner.clone(), listing.service.clone()));
        }
        self.by_owner.entry(owner.clone()).or_default().insert(listing.service.clone(), listing);
        true
    }

    /// Whether it was there.
    pub(crate) fn remove(&mut self, owner: &ProviderName, service: &ServiceName) -> bool {
        let Some(services) = self.by_owner.get_mut(owner) else { return false };
        let Some(listing) = services.remove(service) else { return false };
        if services.is_empty() {
            self.by_owner.remove(owner);
        }
        for topic in listing.topics() {
            if let Some(listed) = self.by_topic.get_mut(topic.as_str()) {
                listed.remove(&(owner.clone(), service.clone()));
                if listed.is_empty() {
                    self.by_topic.remove(topic.as_str());
                }
            }
        }
        true
    }

    pub(crate) fn find<'a>(&'a self, query: &'a Query) -> impl Iterator<Item = (&'a ProviderName, &'a Arc<Listing>)> {
        let candidates: BTreeSet<(&ProviderName, &ServiceName)> = match (&query.provider, &query.service) {
            (Some(owner), Some(service)) => BTreeSet::from([(owner, service)]),
            (Some(owner), None) => self.services_of(owner).map(|listing| (owner, &listing.service)).collect(),
            (None, _) => self.under_topic(query).map(|(owner, service)| (owner, service)).collect(),
        };
        let listed = candidates.into_iter().filter_map(|(owner, service)| Some((owner, self.get(owner, service)?)));
        listed.filter(|(owner, listing)| query.matches(owner, listing))
    }

    /// Those under the query's topic, or under any that begins as it does before its first wildcard.
    fn under_topic<'a>(&'a self, query: &'a Query) -> impl Iterator<Item = &'a (ProviderName, ServiceName)> {
        let filter = query.selection.topic.as_ref().map_or("#", |filter| filter.as_str());
        let wildcard = filter.find(['+', '#']);
        let prefix = wildcard.map_or(filter, |at| filter[..at].trim_end_matches('/'));
        let topics = self.by_topic.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        let fits = move |topic: &str| if wildcard.is_some() { topic.starts_with(prefix) } else { topic == prefix };
        topics.take_while(move |(topic, _)| fits(topic)).flat_map(|(_, listed)| listed)
    }
}
