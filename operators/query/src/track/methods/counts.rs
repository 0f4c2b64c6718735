//! Heavy hitters. The distance between two summaries is the most by which they differ on any value, or on the total.
//!
//! A site keeps its own readings in a Misra-Gries summary: when there are too many values, every count is lowered.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use foldhash::fast::FixedState;
use serde::{Deserialize, Serialize};

use super::{Method, Summary};
use crate::track::updates::Updates;

/// What an entry takes beside its key.
const ENTRY_BYTES: u64 = 80;

pub(in crate::track) struct Counts {
    pub(in crate::track) size: usize,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::track) struct Counted {
    pub(in crate::track) counts: BTreeMap<Bytes, f64>,
    total: f64,
    key_bytes: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(in crate::track) struct Frequent {
    /// The hasher has a fixed seed, so that the same readings give the same snapshot.
    counts: HashMap<Bytes, f64, FixedState>,
    total: f64,
    key_bytes: u64,
    /// By how much every count has been lowered.
    lowered: f64,
    settled: f64,
}

impl Counted {
    fn count(&mut self, key: &[u8], weight: f64) {
        match self.counts.get_mut(key) {
            Some(count) => *count += weight,
            None => {
                self.key_bytes += key.len() as u64;
                self.counts.insert(Bytes::copy_from_slice(key), weight);
            }
        }
    }
}

impl Frequent {
    /// Lowers all counts so that at most `kept` remain. More than `kept` counts lose the same amount, so the amounts
    /// sum to less than the total divided by `kept`.
    fn lower(&mut self, kept: usize) {
        let mut counts = Vec::from_iter(self.counts.values().copied());
        let by = *counts.select_nth_unstable_by(kept, |one, other| other.total_cmp(one)).1;
        self.counts.retain(|_, count| {
            *count -= by;
            *count > 0.0
        });
        self.key_bytes = self.counts.keys().map(|key| key.len() as u64).sum();
        self.lowered += by;
    }
}

impl Method for Counts {
    type Own = Frequent;
    type Summary = Counted;
    type Change = (i64, Vec<(Bytes, i64)>);

    fn size(&self) -> usize {
        self.size
    }

    fn is_whole(&self) -> bool {
        true
    }

    fn take(&self, own: &mut Frequent, key: &[u8], _: f64, precision: f64) -> bool {
        match own.counts.get_mut(key) {
            Some(count) => *count += 1.0,
            None => {
                own.key_bytes += key.len() as u64;
                own.counts.insert(Bytes::copy_from_slice(key), 1.0);
            }
        }
        own.total += 1.0;
        let kept = (1.0 / precision) as usize;
        if own.counts.len() / 2 > kept {
            own.lower(kept);
        }
        true
    }

    fn moved(&self, own: &Frequent) -> f64 {
        own.total - own.settled
    }

    fn settle(&self, own: &mut Frequent, _: Option<&Updates>) {
        own.settled = own.total;
    }

    fn own_mass(&self, own: &Frequent) -> f64 {
        own.total
    }

    fn own_bytes(&self, own: &Frequent) -> u64 {
        ENTRY_BYTES * own.counts.len() as u64 + own.key_bytes
    }

    fn summarise(&self, own: &Frequent) -> (Counted, f64) {
        let counts = own.counts.iter().map(|(key, count)| (key.clone(), *count)).collect();
        (Counted { counts, total: own.total, key_bytes: own.key_bytes }, own.lowered)
    }

    fn add(&self, counted: &mut Counted, updates: &Updates) {
        for (key, weight) in updates.iter() {
            counted.count(key, weight);
            counted.total += weight;
        }
    }

    fn combine(&self, counted: &mut Counted, other: &Counted, factor: f64) {
        for (key, count) in &other.counts {
            counted.count(key, factor * count);
        }
        counted.total += factor * other.total;
    }

    fn mass(&self, counted: &Counted) -> f64 {
        counted.total
    }

    fn distance(&self, truth: &Counted, prediction: &Counted) -> f64 {
        let farthest = |one: &Counted, other: &Counted| {
            let differences = one.counts.iter().map(|(key, count)| count - other.counts.get(key).unwrap_or(&0.0));
            differences.fold(0.0, |most, difference| difference.abs().max(most))
        };
        farthest(truth, prediction).max(farthest(prediction, truth)).max((truth.total - prediction.total).abs())
    }

    fn extent(&self, counted: &Counted) -> (usize, u64) {
        (counted.counts.len(), ENTRY_BYTES * counted.counts.len() as u64 + counted.key_bytes)
    }

    fn change(&self, _: &Counted, to: &Counted, tolerance: f64) -> Self::Change {
        let large = to.counts.iter().filter(|(_, count)| count.abs() > tolerance);
        (to.total.round() as i64, large.map(|(key, count)| (key.clone(), count.round() as i64)).collect())
    }

    fn changed(&self, _: Counted, (total, counts): Self::Change) -> Option<Counted> {
        let mut counted = Counted { total: total as f64, ..Counted::default() };
        for (key, count) in counts {
            counted.count(&key, count as f64);
        }
        Some(counted)
    }

    fn wrap(counted: Counted) -> Summary {
        Summary::Counted(counted)
    }
}
