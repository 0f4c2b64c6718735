//! Distinct counts and set expressions, from a k-minimum-values sample. Every site and every set samples by the same
//! hash, so samples can be compared. The distance between two samples estimates how many values one has that the other
//! lacks.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{Method, Summary};
use crate::track::updates::Updates;

pub(in crate::track) struct Sample {
    pub(in crate::track) size: usize,
}

/// In rising order.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::track) struct Hashes(pub(in crate::track) Vec<u64>);

#[derive(Default, Serialize, Deserialize)]
pub(in crate::track) struct Least {
    hashes: BTreeSet<u64>,
    /// The number of values that the hashes added since the last `settle` stand for.
    moved: f64,
}

impl Sample {
    /// The fraction of all values that a sample covers, which is 1 until the sample is full.
    fn coverage(&self, count: usize, last: Option<&u64>) -> f64 {
        last.filter(|_| count >= self.size).map_or(1.0, |last| (*last as f64 + 1.0) / u64::MAX as f64)
    }

    /// Estimates the distinct count. The last hash of a full sample only marks its end, and is not counted.
    fn estimate(&self, count: usize, last: Option<&u64>) -> f64 {
        count.min(self.size - 1) as f64 / self.coverage(count, last)
    }

    /// The hashes that count, and how many values each stands for.
    pub(in crate::track) fn drawn<'a>(&self, hashes: &'a Hashes) -> (&'a [u64], f64) {
        let Hashes(hashes) = hashes;
        (&hashes[..hashes.len().min(self.size - 1)], 1.0 / self.coverage(hashes.len(), hashes.last()))
    }

    fn extend(&self, hashes: &mut Hashes, more: impl IntoIterator<Item = u64>) {
        hashes.0.extend(more);
        hashes.0.sort();
        hashes.0.dedup();
        hashes.0.truncate(self.size);
    }
}

impl Method for Sample {
    type Own = Least;
    type Summary = Hashes;
    /// The hashes that are new.
    type Change = Vec<u64>;

    fn size(&self) -> usize {
        self.size
    }

    fn is_whole(&self) -> bool {
        false
    }

    fn take(&self, own: &mut Least, key: &[u8], _: f64, _: f64) -> bool {
        let hash = xxh3_64(key);
        let is_full = own.hashes.len() >= self.size;
        if (is_full && own.hashes.last().is_some_and(|last| hash >= *last)) || !own.hashes.insert(hash) {
            return false;
        }
        if is_full {
            own.hashes.pop_last();
        }
        own.moved += 1.0 / self.coverage(own.hashes.len(), own.hashes.last());
        true
    }

    fn moved(&self, own: &Least) -> f64 {
        own.moved
    }

    fn settle(&self, own: &mut Least, _: Option<&Updates>) {
        own.moved = 0.0;
    }

    fn own_mass(&self, own: &Least) -> f64 {
        self.estimate(own.hashes.len(), own.hashes.last())
    }

    fn own_bytes(&self, own: &Least) -> u64 {
        16 * own.hashes.len() as u64
    }

    fn summarise(&self, own: &Least) -> (Hashes, f64) {
        (Hashes(own.hashes.iter().copied().collect()), 0.0)
    }

    fn add(&self, hashes: &mut Hashes, updates: &Updates) {
        self.extend(hashes, updates.iter().map(|(key, _)| xxh3_64(key)));
    }

    fn combine(&self, hashes: &mut Hashes, other: &Hashes, _: f64) {
        self.extend(hashes, other.0.iter().copied());
    }

    fn mass(&self, hashes: &Hashes) -> f64 {
        self.estimate(hashes.0.len(), hashes.0.last())
    }

    fn distance(&self, truth: &Hashes, prediction: &Hashes) -> f64 {
        self.change(prediction, truth, 0.0).len() as f64 * self.drawn(truth).1
    }

    fn extent(&self, hashes: &Hashes) -> (usize, u64) {
        (hashes.0.len(), 8 * hashes.0.len() as u64)
    }

    fn change(&self, from: &Hashes, to: &Hashes, _: f64) -> Vec<u64> {
        to.0.iter().copied().filter(|hash| from.0.binary_search(hash).is_err()).collect()
    }

    fn changed(&self, mut hashes: Hashes, new: Vec<u64>) -> Option<Hashes> {
        self.extend(&mut hashes, new);
        Some(hashes)
    }

    fn wrap(hashes: Hashes) -> Summary {
        Summary::Hashes(hashes)
    }
}
