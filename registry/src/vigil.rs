//! A home keeps watch for an edge that is away.
//!
//! The roll call stops waiting for an edge in the end. A producer can then come and go unknown to its circuits, so its
//! home remembers what came, and tells them when the edge returns. They then report a gap.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_model::{Endpoint, ProviderName};

use crate::agent::Ask;
use crate::core::Core;
use crate::listing::{Found, Query};
use crate::message::{AskKey, Body, PAGE};

/// An edge counts its own asks from one, and never gets this far.
const FIRST_NUMBER: u64 = 1 << 63;
/// For one edge: how many different watches are kept up, and how many producers each remembers.
const MAX_VIGILS: usize = 256;
const MAX_MISSED: usize = 4096;

#[derive(Default)]
pub(crate) struct Vigil {
    /// The roots have said what was there when the edge left, which it knows of.
    has_begun: bool,
    known: BTreeSet<Endpoint>,
    missed: BTreeMap<Endpoint, Found>,
}

impl Vigil {
    pub(crate) fn note(&mut self, found: Vec<Found>, settles: bool) {
        for found in found {
            if !self.has_begun {
                self.known.insert(found.endpoint());
            } else if !self.known.contains(&found.endpoint()) && self.missed.len() < MAX_MISSED {
                self.missed.insert(found.endpoint(), Found { reachable: false, ..found });
            }
        }
        self.has_begun |= settles;
    }
}

impl Core {
    /// Circuits that ask the same share one.
    pub(crate) fn keep_vigil(&mut self, edge: &ProviderName, query: Query) {
        let kept: Vec<&Ask> = self.asks.range(AskKey::all_from(edge, FIRST_NUMBER)).map(|(_, ask)| ask).collect();
        if kept.len() < MAX_VIGILS && kept.iter().all(|ask| ask.query != query) {
            let key = AskKey { asker: edge.clone(), number: FIRST_NUMBER + kept.len() as u64 };
            self.start_ask(key, query, true, Some(Vigil::default()));
        }
    }

    /// Tells a watch that has come back what it missed.
    pub(crate) fn report_vigil(&mut self, key: &AskKey, query: &Query) {
        let kept = self.asks.range(AskKey::all_from(&key.asker, FIRST_NUMBER)).filter(|(_, ask)| ask.query == *query);
        let missed: Vec<Found> =
            kept.filter_map(|(_, ask)| ask.vigil.as_ref()).flat_map(|it| it.missed.values().cloned()).collect();
        for page in missed.chunks(PAGE) {
            self.tell_ward(&key.asker, Body::Answer { key: key.clone(), found: page.to_vec(), whole: None });
        }
    }

    pub(crate) fn end_vigils(&mut self, edge: &ProviderName) {
        for key in self.asks.range(AskKey::all_from(edge, FIRST_NUMBER)).map(|(key, _)| key.clone()).collect::<Vec<_>>()
        {
            self.cancel_ask(&key);
        }
    }
}
