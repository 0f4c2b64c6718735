//! The producers that a query may lack. This is kept on disk, since the searches that it comes from begin anew at a start.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_storage::Storage;
use serde::{Deserialize, Serialize};

use crate::circuit::Managed;
use crate::need::NeedKind;

/// By the index of a need.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Coverage {
    /// The needs that the registry has never answered in full.
    unanswered: BTreeSet<usize>,
    /// The producers that fit a need, but that the circuit may not read.
    left_out: BTreeMap<usize, BTreeSet<String>>,
}

impl Coverage {
    pub(crate) fn is_whole(&self) -> bool {
        *self == Coverage::default()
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
}

impl Managed {
    /// Call once the plan is made.
    pub(crate) fn begin_coverage(&mut self) {
        let manager = Some(&self.record.owner.manager);
        let needs = self.record.needs.iter().enumerate().filter(|_| self.has_query());
        let remote = needs.filter(|(_, need)| need.kind != NeedKind::Operator && need.provider.as_ref() != manager);
        self.record.coverage.unanswered = remote.map(|(index, _)| index).collect();
    }

    /// Takes what the searches have found, and tells the query if that is news.
    pub(crate) fn update_coverage(&mut self, storage: &mut Storage) {
        if self.record.closed || !self.has_query() {
            return;
        }
        let mut coverage = self.record.coverage.clone();
        for (need, search) in self.searches.iter().enumerate() {
            let mut left_out = BTreeSet::from_iter(search.left_out());
            let earlier = coverage.left_out.remove(&need);
            if search.was_ever_whole || search.settled == Some(true) {
                coverage.unanswered.remove(&need);
            } else {
                left_out.extend(earlier.into_iter().flatten());
            }
            if !left_out.is_empty() {
                coverage.left_out.insert(need, left_out);
            }
        }
        if coverage != self.record.coverage {
            self.record.coverage = coverage;
            self.save(storage);
            self.assign_everywhere();
        }
    }
}
