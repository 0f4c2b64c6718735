//! The messages between registries. An owner sends its agent the same messages that the agent then sends to the roots.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use hourglass_model::{ProviderName, ServiceName};
use serde::{Deserialize, Serialize};

use crate::listing::{Found, Listing, Query};
use crate::presence::Presence;

/// The most listings in one message. Even with the largest listings, a message stays far below a link's limit.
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
    /// The receiver should drop this owner's listings of any other service.
    Keep {
        owner: ProviderName,
        services: BTreeSet<ServiceName>,
    },
    /// From root to root: the listings of an owner that is unreachable.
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
    /// `whole` is set in the message that ends the current matches. It is false if some roots were unreachable.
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
