//! Fast-AGMS sketches: in each row, an update adds its weight with a random sign to one counter. The distance between
//! two sketches is the Euclidean one, in the row where that is greatest.
//!
//! A table that is joined to several others has a key for each. Their signs multiply, and their counters' numbers
//! combine by exclusive or, so that the size of a join is a product under the Walsh-Hadamard transform.

use hourglass_model::codec::Reader;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Method, Summary};
use crate::track::updates::{Updates, is_whole};

pub(in crate::track) const DEPTH: usize = 5;

pub(in crate::track) struct Sketch {
    pub(in crate::track) width: usize,
    pub(in crate::track) edges: Vec<u64>,
}

/// The counters, row after row. Empty while all are zero.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::track) struct Counters(Vec<f64>);

/// A sketch that knows the sum of squares in each of its rows.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::track) struct NormedCounters {
    counters: Counters,
    squares: [f64; DEPTH],
}

/// For each row of the sketch, a counter's index and a sign.
type Buckets = [(usize, f64); DEPTH];

pub(in crate::track) fn median(mut rows: [f64; DEPTH]) -> f64 {
    rows.sort_unstable_by(f64::total_cmp);
    rows[DEPTH / 2]
}

fn root_of_greatest(squares: [f64; DEPTH]) -> f64 {
    squares.into_iter().fold(0.0, f64::max).sqrt()
}

/// SplitMix64's mixing function, which derives each row's hash from one hash.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

fn walsh_hadamard(row: &mut [f64]) {
    for half in (0..row.len().trailing_zeros()).map(|level| 1 << level) {
        for block in row.chunks_exact_mut(2 * half) {
            let (low, high) = block.split_at_mut(half);
            for (low, high) in low.iter_mut().zip(high) {
                (*low, *high) = (*low + *high, *low - *high);
            }
        }
    }
}

impl Sketch {
    #[inline]
    fn buckets(&self, key: &[u8]) -> Buckets {
        let mut parts = Reader::new(key);
        let mut bits = [0; DEPTH];
        for edge in &self.edges {
            let part = if self.edges.len() == 1 { key } else { parts.bytes().unwrap_or_default() };
            let hash = xxh3_64_with_seed(part, *edge);
            for (bits, row) in bits.iter_mut().zip(1u64..) {
                *bits ^= mix(hash.wrapping_add(row.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
            }
        }
        std::array::from_fn(|row| {
            (row * self.width + (bits[row] as usize & (self.width - 1)), 1.0 - 2.0 * (bits[row] >> 63) as f64)
        })
    }

    fn filled<'a>(&self, counters: &'a mut Counters) -> &'a mut [f64] {
        counters.0.resize(DEPTH * self.width, 0.0);
        &mut counters.0
    }

    fn row<'a>(&self, counters: &'a Counters, row: usize) -> &'a [f64] {
        counters.0.get(row * self.width..(row + 1) * self.width).unwrap_or_default()
    }

    fn squares(&self, counters: &Counters) -> [f64; DEPTH] {
        std::array::from_fn(|row| self.row(counters, row).iter().map(|counter| counter * counter).sum())
    }

    #[inline]
    fn raise(&self, normed: &mut NormedCounters, buckets: &Buckets, weight: f64) {
        let counters = self.filled(&mut normed.counters);
        for ((at, sign), squares) in buckets.iter().zip(&mut normed.squares) {
            *squares += weight * (2.0 * sign * counters[*at] + weight);
            counters[*at] += sign * weight;
        }
    }

    /// Each row's estimate of how often a key has occurred.
    pub(in crate::track) fn frequencies(&self, counters: &Counters, key: &[u8]) -> [f64; DEPTH] {
        self.buckets(key).map(|(at, sign)| sign * counters.0.get(at).unwrap_or(&0.0))
    }

    pub(in crate::track) fn join_size(&self, tables: &[&Counters]) -> f64 {
        median(std::array::from_fn(|row| {
            if let [one, other] = tables {
                return self.row(one, row).iter().zip(self.row(other, row)).map(|(one, other)| one * other).sum();
            }
            let mut product = vec![1.0; self.width];
            for table in tables {
                let mut spectrum = self.row(table, row).to_vec();
                spectrum.resize(self.width, 0.0);
                walsh_hadamard(&mut spectrum);
                for (product, factor) in product.iter_mut().zip(spectrum) {
                    *product *= factor;
                }
            }
            product.iter().sum::<f64>() / self.width as f64
        }))
    }
}

impl Method for Sketch {
    /// A sketch of all the site's updates, and one of those since the last `settle`.
    type Own = (NormedCounters, NormedCounters);
    type Summary = Counters;
    /// A unit and, for each counter that changes, its distance from the previous such counter and its change in units.
    type Change = (f64, Vec<usize>, Vec<i64>);

    fn size(&self) -> usize {
        DEPTH * self.width
    }

    fn is_whole(&self) -> bool {
        false
    }

    fn take(&self, (all, recent): &mut Self::Own, key: &[u8], weight: f64, _: f64) -> bool {
        let buckets = self.buckets(key);
        self.raise(all, &buckets, weight);
        self.raise(recent, &buckets, weight);
        true
    }

    fn moved(&self, (_, recent): &Self::Own) -> f64 {
        root_of_greatest(recent.squares)
    }

    fn settle(&self, (all, recent): &mut Self::Own, only: Option<&Updates>) {
        recent.squares = [0.0; DEPTH];
        let Some(updates) = only else {
            recent.counters.0.fill(0.0);
            // Recompute the sums, or rounding errors would accumulate for ever.
            all.squares = self.squares(&all.counters);
            return;
        };
        let counters = self.filled(&mut recent.counters);
        for (at, _) in updates.iter().flat_map(|(key, _)| self.buckets(key)) {
            counters[at] = 0.0;
        }
    }

    fn own_mass(&self, (all, _): &Self::Own) -> f64 {
        median(all.squares).max(0.0).sqrt()
    }

    fn own_bytes(&self, (all, recent): &Self::Own) -> u64 {
        self.extent(&all.counters).1 + self.extent(&recent.counters).1
    }

    fn summarise(&self, (all, _): &Self::Own) -> (Counters, f64) {
        (all.counters.clone(), 0.0)
    }

    fn add(&self, counters: &mut Counters, updates: &Updates) {
        for (key, weight) in updates.iter() {
            let counters = self.filled(counters);
            for (at, sign) in self.buckets(key) {
                counters[at] += sign * weight;
            }
        }
    }

    fn combine(&self, counters: &mut Counters, other: &Counters, factor: f64) {
        for (counter, other) in self.filled(counters).iter_mut().zip(&other.0) {
            *counter += factor * other;
        }
    }

    fn mass(&self, counters: &Counters) -> f64 {
        median(self.squares(counters)).sqrt()
    }

    fn distance(&self, truth: &Counters, prediction: &Counters) -> f64 {
        let mut difference = truth.clone();
        self.combine(&mut difference, prediction, -1.0);
        root_of_greatest(self.squares(&difference))
    }

    fn extent(&self, counters: &Counters) -> (usize, u64) {
        (counters.0.len(), 8 * counters.0.len() as u64)
    }

    /// The unit is a power of two, so that whole counters stay whole.
    fn change(&self, from: &Counters, to: &Counters, tolerance: f64) -> Self::Change {
        let mut difference = to.clone();
        self.combine(&mut difference, from, -1.0);
        let greatest = difference.0.iter().fold(f64::MIN_POSITIVE, |most, it| it.abs().max(most));
        let finest = if difference.0.iter().all(|it| is_whole(*it)) { 1.0 } else { greatest / 1e12 };
        let coarsest = 2.0 * tolerance / (self.width as f64).sqrt();
        let unit = f64::from_bits(coarsest.max(finest).max(f64::MIN_POSITIVE).to_bits() >> 52 << 52);
        let moves = difference.0.iter().map(|it| (it / unit).round() as i64).enumerate().filter(|(_, by)| *by != 0);
        let (gaps, moves) = moves.scan(0, |last, (at, by)| Some((at - std::mem::replace(last, at), by))).unzip();
        (unit, gaps, moves)
    }

    fn changed(&self, mut counters: Counters, (unit, gaps, moves): Self::Change) -> Option<Counters> {
        let filled = self.filled(&mut counters);
        let mut at = 0usize;
        for (gap, by) in gaps.into_iter().zip(moves) {
            at = at.checked_add(gap)?;
            *filled.get_mut(at)? += unit * by as f64;
        }
        unit.is_finite().then_some(counters)
    }

    fn wrap(counters: Counters) -> Summary {
        Summary::Counters(counters)
    }
}
