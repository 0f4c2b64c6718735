//! Which cores are the roots of a topic.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_model::ProviderName;
use sha2::{Digest, Sha256};

use crate::listing::{Listing, Query};

pub(crate) const ROOTS: usize = 3;

/// How libp2p makes a peer id of an Ed25519 key: an identity multihash of its protobuf form.
const PEER_ID_PREFIX: [u8; 6] = [0x00, 0x24, 0x08, 0x01, 0x12, 0x20];

/// The cores that are within reach, each at its place in Kademlia's key space.
#[derive(Clone, Default)]
pub(crate) struct Ring(BTreeMap<ProviderName, [u8; 32]>);

impl Ring {
    pub(crate) fn insert(&mut self, core: ProviderName, key: [u8; 32]) {
        self.0.insert(core, Sha256::new().chain_update(PEER_ID_PREFIX).chain_update(key).finalize().into());
    }

    pub(crate) fn remove(&mut self, core: &ProviderName) {
        self.0.remove(core);
    }

    pub(crate) fn contains(&self, core: &ProviderName) -> bool {
        self.0.contains_key(core)
    }

    pub(crate) fn cores(&self) -> impl ExactSizeIterator<Item = &ProviderName> {
        self.0.keys()
    }

    fn roots(&self, shard: &str) -> impl Iterator<Item = &ProviderName> + use<'_> {
        let mut cores: Vec<_> = self.0.iter().collect();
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
