//! A watch that a home core keeps running for an edge that is away.
//!
//! The seen-by-all watermark eventually stops waiting for an absent edge. A producer can then come and go without that
//! edge's circuits knowing. So the home remembers the producers that appeared, and lists them when the edge returns.
//! The circuits then report a gap.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_model::Endpoint;

use crate::listing::Found;

/// The most producers that one watch remembers.
const MAX_MISSED: usize = 4096;

#[derive(Default)]
pub(crate) struct OfflineWatch {
    /// The roots have finished their first answer.
    has_settled: bool,
    /// The producers in that first answer. They existed when the edge left, so it knows of them.
    known: BTreeSet<Endpoint>,
    missed: BTreeMap<Endpoint, Found>,
}

impl OfflineWatch {
    pub(crate) fn on_found(&mut self, found: Vec<Found>, settles: bool) {
        for found in found {
            if !self.has_settled {
                self.known.insert(found.endpoint());
            } else if !self.known.contains(&found.endpoint()) && self.missed.len() < MAX_MISSED {
                self.missed.insert(found.endpoint(), Found { reachable: false, ..found });
            }
        }
        self.has_settled |= settles;
    }

    pub(crate) fn missed(&self) -> impl Iterator<Item = Found> {
        self.missed.values().cloned()
    }
}
