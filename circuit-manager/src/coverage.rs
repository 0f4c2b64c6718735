//! The producers that a query may lack. This is stored, because the searches that it comes from restart with the provider.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::searches::Searches;
use crate::terms::Terms;

/// Needs are given by their index.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Coverage {
    /// The needs that the registry has never answered in full.
    unanswered: BTreeSet<usize>,
    /// The producers that match a need, but that the circuit may not read.
    left_out: BTreeMap<usize, BTreeSet<String>>,
}

impl Coverage {
    /// The coverage of a new circuit with a query. Only a need for a local producer is sure to be answered.
    pub(crate) fn new(terms: &Terms) -> Coverage {
        let is_remote = |need: &usize| terms.needs[*need].provider.as_ref() != Some(terms.manager());
        Coverage { unanswered: terms.producer_needs().filter(is_remote).collect(), left_out: BTreeMap::new() }
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.unanswered.is_empty() && self.left_out.is_empty()
    }

    pub(crate) fn is_unanswered(&self, need: usize) -> bool {
        self.unanswered.contains(&need)
    }

    pub(crate) fn has_unanswered(&self) -> bool {
        !self.unanswered.is_empty()
    }

    pub(crate) fn left_out(&self, need: usize) -> impl Iterator<Item = &String> {
        self.left_out.get(&need).into_iter().flatten()
    }

    /// Takes in what the searches have found. Returns whether the coverage changed.
    pub(crate) fn update(&mut self, searches: &Searches) -> bool {
        let before = self.clone();
        for (need, search) in searches.iter().enumerate() {
            let mut left_out = BTreeSet::from_iter(search.rejected_producers().map(ToString::to_string));
            let earlier = self.left_out.remove(&need);
            if search.has_had_full_answer() {
                self.unanswered.remove(&need);
            } else {
                left_out.extend(earlier.into_iter().flatten());
            }
            if !left_out.is_empty() {
                self.left_out.insert(need, left_out);
            }
        }
        *self != before
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{VITALS, allowing, producer, terms};

    #[test]
    fn a_left_out_producer_is_remembered_until_the_registry_answers_in_full() {
        let terms = terms(VITALS);
        let mut coverage = Coverage::new(&terms);
        let mut searches = Searches::new(&terms);
        searches.on_found(0, vec![allowing(producer("edge-1"), &["core-2"])], false);
        searches.take_joining(0, false, false);
        assert!(coverage.update(&searches));

        let mut restarted = Searches::new(&terms);
        restarted.on_settled(0, false);
        assert!(!coverage.update(&restarted));
        assert_eq!(Vec::from_iter(coverage.left_out(0)), ["edge-1/pulse"]);
        assert!(coverage.is_unanswered(0));

        restarted.on_settled(0, true);
        assert!(coverage.update(&restarted));
        assert!(coverage.is_complete());
    }
}
