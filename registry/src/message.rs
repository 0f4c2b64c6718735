//! What registries say to each other. An owner says to its agent what an agent then says to the roots.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use hourglass_model::{ProviderName, ServiceName};
use serde::{Deserialize, Serialize};

use crate::listing::{Found, Listing, Query};
use crate::presence::Presence;

/// Listings in one message. At the largest that a listing can be, that is still far below a link's limit.
pub(crate) const PAGE: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Message(pub(crate) Body);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Body {
    Publish {
        owner: ProviderName,
        put: Vec<Arc<Listing>>,
        remove: Vec<ServiceName>,
    },
    /// Whatever else the receiver has of this owner is stale.
    Keep {
        owner: ProviderName,
        services: BTreeSet<ServiceName>,
    },
    /// From root to root: listings whose owner is not there to send them.
    Adopt {
        owner: ProviderName,
        listings: Vec<Arc<Listing>>,
    },
    Presence(Vec<Presence>),
    Ask {
        key: AskKey,
        query: Query,
        watch: bool,
    },
    Cancel {
        key: AskKey,
    },
    /// `whole` is given with the last of the present matches.
    Answer {
        key: AskKey,
        found: Vec<Found>,
        whole: Option<bool>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct AskKey {
    pub(crate) asker: ProviderName,
    pub(crate) number: u64,
}

impl AskKey {
    /// An asker's keys, from this number on.
    pub(crate) fn all_from(asker: &ProviderName, first: u64) -> RangeInclusive<AskKey> {
        AskKey { asker: asker.clone(), number: first }..=AskKey { asker: asker.clone(), number: u64::MAX }
    }
}

impl Body {
    pub(crate) fn publications(owner: &ProviderName, put: Vec<Arc<Listing>>, remove: Vec<ServiceName>) -> Vec<Body> {
        let publish = |put, remove| Body::Publish { owner: owner.clone(), put, remove };
        let removals = remove.chunks(PAGE * PAGE).map(|page| publish(Vec::new(), page.to_vec()));
        removals.chain(put.chunks(PAGE).map(|page| publish(page.to_vec(), Vec::new()))).collect()
    }
}
