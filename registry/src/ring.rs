//! Which cores are the roots of a topic.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_model::ProviderName;
use sha2::{Digest, Sha256};

use crate::listing::{Listing, Query};

const ROOTS: usize = 3;

/// libp2p's peer id for an Ed25519 key is this prefix and the key: an identity multihash of the key's protobuf form.
const PEER_ID_PREFIX: [u8; 6] = [0x00, 0x24, 0x08, 0x01, 0x12, 0x20];

#[derive(Clone, Default)]
pub(crate) struct Ring {
    /// The reachable cores, each with its position in Kademlia's key space.
    reachable: BTreeMap<ProviderName, [u8; 32]>,
    /// How many cores are members, reachable or not.
    core_count: usize,
}

impl Ring {
    pub(crate) fn insert(&mut self, core: ProviderName, key: [u8; 32]) {
        self.reachable.insert(core, Sha256::new().chain_update(PEER_ID_PREFIX).chain_update(key).finalize().into());
    }

    pub(crate) fn remove(&mut self, core: &ProviderName) {
        self.reachable.remove(core);
    }

    pub(crate) fn contains(&self, core: &ProviderName) -> bool {
        self.reachable.contains_key(core)
    }

    pub(crate) fn cores(&self) -> impl ExactSizeIterator<Item = &ProviderName> {
        self.reachable.keys()
    }

    pub(crate) fn set_core_count(&mut self, count: usize) {
        self.core_count = count;
    }

    pub(crate) fn missing_cores(&self) -> usize {
        self.core_count.saturating_sub(self.reachable.len())
    }

    /// Whether every topic has a reachable root, which is so if fewer cores are missing than a topic has roots.
    pub(crate) fn covers_every_topic(&self) -> bool {
        self.missing_cores() < ROOTS
    }

    fn roots(&self, shard: &str) -> impl Iterator<Item = &ProviderName> + use<'_> {
        let mut cores: Vec<_> = self.reachable.iter().collect();
        if cores.len() > ROOTS {
            let target: [u8; 32] = Sha256::digest(shard).into();
            cores.select_nth_unstable_by_key(ROOTS, |(_, place)| {
                std::array::from_fn::<u8, 32, _>(|at| place[at] ^ target[at])
            });
        }
        cores.into_iter().take(ROOTS).map(|(core, _)| core)
    }

    pub(crate) fn roots_of(&self, listing: &Listing) -> BTreeSet<&ProviderName> {
        listing.shards().into_iter().flat_map(|shard| self.roots(shard)).collect()
    }

    /// Every core that may hold a match.
    pub(crate) fn roots_for(&self, query: &Query) -> BTreeSet<ProviderName> {
        match query.shard() {
            Some(shard) => self.roots(shard).cloned().collect(),
            None => self.cores().cloned().collect(),
        }
    }
}
