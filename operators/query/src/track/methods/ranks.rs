//! Quantiles and histograms. The distance between two summaries is the most by which they differ on any interval.
//!
//! A site keeps its own readings in a Greenwald-Khanna summary, with a lower and an upper bound on each rank.

use serde::{Deserialize, Serialize};

use super::{Method, Summary};
use crate::track::updates::{Updates, number_of};

/// Sorting fewer than this at a time would cost more than it saves.
const LEAST_BATCH: usize = 1024;

pub(in crate::track) struct Ranks {
    pub(in crate::track) size: usize,
}

/// Values in rising order, each with the number of readings that it stands for. In a prediction that number may be
/// negative.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::track) struct Points(pub(in crate::track) Vec<(f64, f64)>);

/// A value, and the lower and upper bound on its rank. The bounds hold for all values up to the next step's.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Step(f64, u64, u64);

#[derive(Default, Serialize, Deserialize)]
pub(in crate::track) struct Staircase {
    steps: Vec<Step>,
    unsorted: Vec<f64>,
    count: u64,
    settled: u64,
}

impl Staircase {
    /// The steps with the unsorted readings merged in, which widens no step.
    fn merged(&self) -> Vec<Step> {
        let mut fresh = self.unsorted.clone();
        fresh.sort_unstable_by(f64::total_cmp);
        let mut merged = Vec::with_capacity(self.steps.len() + fresh.len());
        let mut old = self.steps.iter().peekable();
        let mut fresh = fresh.into_iter().peekable();
        let mut least = 0;
        let mut most = 0;
        let mut added = 0;
        while let Some(value) =
            old.peek().map(|it| it.0).into_iter().chain(fresh.peek().copied()).min_by(f64::total_cmp)
        {
            if let Some(step) = old.next_if(|step| step.0.total_cmp(&value).is_eq()) {
                least = step.1;
                most = step.2;
            }
            while fresh.next_if(|next| next.total_cmp(&value).is_eq()).is_some() {
                added += 1;
            }
            merged.push(Step(value, least + added, most + added));
        }
        merged
    }

    /// Merges steps up to this width. The last step stays separate, so that the total is exact.
    fn compress(&mut self, width: u64) {
        let mut merged = self.merged();
        let last = merged.pop();
        self.steps.clear();
        for step in merged {
            match self.steps.last_mut() {
                Some(before) if step.2.saturating_sub(before.1) <= width => before.2 = before.2.max(step.2),
                _ => self.steps.push(step),
            }
        }
        self.steps.extend(last);
        self.unsorted.clear();
    }
}

impl Points {
    /// Each value, with the count of readings that are no greater.
    pub(in crate::track) fn ranks(&self) -> impl Iterator<Item = (f64, f64)> {
        self.0.iter().scan(0.0, |rank, (value, weight)| {
            *rank += weight;
            Some((*value, *rank))
        })
    }

    fn of_ranks(ranks: impl Iterator<Item = (f64, f64)>) -> Points {
        let weights = ranks.scan(0.0, |before, (value, rank)| Some((value, rank - std::mem::replace(before, rank))));
        Points(weights.filter(|(_, weight)| *weight != 0.0).collect())
    }

    fn extend(&mut self, more: impl Iterator<Item = (f64, f64)>) {
        self.0.extend(more);
        // This sort is quick on runs that are in order already.
        self.0.sort_by(|one, other| one.0.total_cmp(&other.0));
        self.0.dedup_by(|next, kept| {
            let is_same = next.0 == kept.0;
            kept.1 += if is_same { next.1 } else { 0.0 };
            is_same
        });
    }
}

impl Method for Ranks {
    type Own = Staircase;
    type Summary = Points;
    /// Values and weights are listed separately, because they compress better that way.
    type Change = (Vec<f64>, Vec<i64>);

    fn size(&self) -> usize {
        self.size
    }

    fn is_whole(&self) -> bool {
        true
    }

    fn take(&self, own: &mut Staircase, key: &[u8], _: f64, precision: f64) -> bool {
        let Some(value) = number_of(key) else { return false };
        own.unsorted.push(value);
        own.count += 1;
        if own.unsorted.len() >= own.steps.len().max(LEAST_BATCH) {
            own.compress((precision * own.count as f64) as u64);
        }
        true
    }

    fn moved(&self, own: &Staircase) -> f64 {
        own.count.saturating_sub(own.settled) as f64
    }

    fn settle(&self, own: &mut Staircase, _: Option<&Updates>) {
        own.settled = own.count;
    }

    fn own_mass(&self, own: &Staircase) -> f64 {
        own.count as f64
    }

    fn own_bytes(&self, own: &Staircase) -> u64 {
        24 * own.steps.len() as u64 + 8 * own.unsorted.len() as u64
    }

    fn summarise(&self, own: &Staircase) -> (Points, f64) {
        let steps = own.merged();
        let widest = steps.iter().map(|step| step.2.saturating_sub(step.1)).max().unwrap_or(0);
        (Points::of_ranks(steps.iter().map(|step| (step.0, (step.1 as f64).midpoint(step.2 as f64)))), widest as f64)
    }

    fn add(&self, points: &mut Points, updates: &Updates) {
        points.extend(updates.iter().filter_map(|(key, weight)| Some((number_of(key)?, weight))));
    }

    fn combine(&self, points: &mut Points, other: &Points, factor: f64) {
        points.extend(other.0.iter().map(|(value, weight)| (*value, factor * weight)));
    }

    fn mass(&self, points: &Points) -> f64 {
        points.0.iter().map(|(_, weight)| weight).sum()
    }

    fn distance(&self, truth: &Points, prediction: &Points) -> f64 {
        let mut difference = truth.clone();
        self.combine(&mut difference, prediction, -1.0);
        let (low, high) = difference.ranks().fold((0.0, 0.0), |(low, high), (_, it)| (it.min(low), it.max(high)));
        high - low
    }

    fn extent(&self, points: &Points) -> (usize, u64) {
        (points.0.len(), 16 * points.0.len() as u64)
    }

    /// Each run of values whose ranks lie within the tolerance becomes its first, with the middle rank.
    fn change(&self, _: &Points, to: &Points, tolerance: f64) -> Self::Change {
        let mut runs = Vec::<(f64, f64, f64)>::new();
        let mut ranks = to.ranks().peekable();
        while let Some((value, rank)) = ranks.next() {
            match runs.last_mut().filter(|_| ranks.peek().is_some()) {
                Some((_, low, high)) if high.max(rank) - low.min(rank) <= tolerance => {
                    *low = low.min(rank);
                    *high = high.max(rank);
                }
                _ => runs.push((value, rank, rank)),
            }
        }
        let points = Points::of_ranks(runs.into_iter().map(|(value, low, high)| (value, low.midpoint(high).round())));
        points.0.into_iter().map(|(value, weight)| (value, weight as i64)).unzip()
    }

    fn changed(&self, _: Points, (values, weights): Self::Change) -> Option<Points> {
        let is_valid = values.is_sorted() && values.iter().all(|value| value.is_finite());
        is_valid.then(|| Points(values.into_iter().zip(weights.into_iter().map(|weight| weight as f64)).collect()))
    }

    fn wrap(points: Points) -> Summary {
        Summary::Points(points)
    }
}
