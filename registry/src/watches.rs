//! Standing queries, kept by the first level of their topic so that a new listing meets only those that it might match.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_hcdl::ProviderName;

use crate::listing::{Listing, Query};

pub(crate) struct Watches<K> {
    queries: BTreeMap<K, Query>,
    by_shard: BTreeMap<Option<String>, BTreeSet<K>>,
}

impl<K> Default for Watches<K> {
    fn default() -> Self {
        Watches { queries: BTreeMap::new(), by_shard: BTreeMap::new() }
    }
}

impl<K: Ord + Clone> Watches<K> {
    pub(crate) fn insert(&mut self, key: K, query: Query) {
        self.remove(&key);
        self.by_shard.entry(query.shard().map(str::to_owned)).or_default().insert(key.clone());
        self.queries.insert(key, query);
    }

    /// Whether it was there.
    pub(crate) fn remove(&mut self, key: &K) -> bool {
        let Some(query) = self.queries.remove(key) else { return false };
        let shard = query.shard().map(str::to_owned);
        if self.by_shard.get_mut(&shard).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
            self.by_shard.remove(&shard);
        }
        true
    }

    pub(crate) fn contains(&self, key: &K) -> bool {
        self.queries.contains_key(key)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&K, &Query)> {
        self.queries.iter()
    }

    pub(crate) fn matching(&self, owner: &ProviderName, listing: &Listing) -> Vec<K> {
        let shards = listing.shards().into_iter().map(|shard| Some(shard.to_owned())).chain([None]);
        let keys = shards.filter_map(|shard| self.by_shard.get(&shard)).flatten();
        keys.filter(|key| self.queries.get(key).is_some_and(|query| query.matches(owner, listing))).cloned().collect()
    }
}
