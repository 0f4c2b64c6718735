//! Standing queries. Each is indexed by a tag that all of its matches must have, so that a new listing is tested only
//! against the queries that it might match.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_expr::Rank;
use hourglass_model::{ProviderName, ServiceName};

use crate::listing::{Listing, Query};

pub(crate) struct Watches<K> {
    queries: BTreeMap<K, (Query, Vec<Tag>)>,
    by_tag: BTreeMap<Tag, BTreeSet<K>>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Tag {
    Service(ServiceName),
    Predicate(String, Rank),
    /// The levels of a topic filter before its first wildcard.
    Levels(String),
}

impl<K> Default for Watches<K> {
    fn default() -> Self {
        Watches { queries: BTreeMap::new(), by_tag: BTreeMap::new() }
    }
}

impl<K: Ord + Clone> Watches<K> {
    pub(crate) fn insert(&mut self, key: K, query: Query) {
        self.remove(&key);
        let tags = self.tags_for(&query);
        for tag in &tags {
            self.by_tag.entry(tag.clone()).or_default().insert(key.clone());
        }
        self.queries.insert(key, (query, tags));
    }

    /// Chooses, among the sets of tags that could index a query, the set that the fewest other watches use.
    fn tags_for(&self, query: &Query) -> Vec<Tag> {
        let users = |tag: &Tag| self.by_tag.get(tag).map_or(0, BTreeSet::len);
        let tag = |(key, rank): (&str, &Rank)| Tag::Predicate(key.into(), rank.clone());
        let probe = query.probe();
        let points = probe.points(&|key, rank| users(&tag((key, rank)))).map(|set| set.into_iter().map(tag).collect());
        let filter = query.selection.topic.as_ref().map_or("#", |filter| filter.as_str());
        let levels = Vec::from_iter(filter.split('/').take_while(|level| !matches!(*level, "+" | "#"))).join("/");
        let service = query.service.clone().map(|service| vec![Tag::Service(service)]);
        let choices = service.into_iter().chain(points).chain([vec![Tag::Levels(levels)]]);
        choices.min_by_key(|tags: &Vec<Tag>| tags.iter().map(users).sum::<usize>()).expect("the levels are a choice")
    }

    /// Returns whether the watch was there.
    pub(crate) fn remove(&mut self, key: &K) -> bool {
        let Some((_, tags)) = self.queries.remove(key) else { return false };
        for tag in tags {
            if self.by_tag.get_mut(&tag).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
                self.by_tag.remove(&tag);
            }
        }
        true
    }

    pub(crate) fn contains(&self, key: &K) -> bool {
        self.queries.contains_key(key)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&K, &Query)> {
        self.queries.iter().map(|(key, (query, _))| (key, query))
    }

    pub(crate) fn matching(&self, owner: &ProviderName, listing: &Listing) -> Vec<(K, &Query)> {
        let candidates = self.candidates(listing).into_iter().map(|key| (key, &self.queries[key].0));
        candidates.filter(|(_, query)| query.matches(owner, listing)).map(|(key, query)| (key.clone(), query)).collect()
    }

    pub(crate) fn candidates(&self, listing: &Listing) -> BTreeSet<&K> {
        if listing.has_unknown_predicates() || self.queries.is_empty() {
            return self.queries.keys().collect();
        }
        let starts = listing
            .topics()
            .map(|topic| topic.as_str())
            .flat_map(|topic| topic.match_indices('/').map(|(at, _)| &topic[..at]).chain(["", topic]));
        let tags = listing.ranks().map(|(key, rank)| Tag::Predicate(key.into(), rank));
        let tags =
            tags.chain(starts.map(|start| Tag::Levels(start.into()))).chain([Tag::Service(listing.service.clone())]);
        tags.filter_map(|tag| self.by_tag.get(&tag)).flatten().collect()
    }
}
