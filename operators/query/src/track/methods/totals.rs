//! Counts and sums. An error is relative to the sum of the absolute values, since the sum itself may be zero.

use serde::{Deserialize, Serialize};

use super::{Method, Summary};
use crate::track::updates::{Updates, number_of};

pub(in crate::track) struct Totals {
    pub(in crate::track) is_whole: bool,
}

/// The sum of the values, and the sum of their absolute values.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(in crate::track) struct Sums(pub(in crate::track) f64, f64);

impl Sums {
    fn add(&mut self, key: &[u8], weight: f64) {
        let value = number_of(key).unwrap_or(0.0);
        *self = Sums(self.0 + weight * value, self.1 + weight * value.abs());
    }
}

impl Method for Totals {
    /// The sums now, and at the last `settle`.
    type Own = (Sums, Sums);
    type Summary = Sums;
    type Change = Sums;

    fn size(&self) -> usize {
        2
    }

    fn is_whole(&self) -> bool {
        self.is_whole
    }

    fn take(&self, own: &mut Self::Own, key: &[u8], weight: f64, _: f64) -> bool {
        own.0.add(key, weight);
        true
    }

    fn moved(&self, own: &Self::Own) -> f64 {
        self.distance(&own.0, &own.1)
    }

    fn settle(&self, own: &mut Self::Own, _: Option<&Updates>) {
        own.1 = own.0;
    }

    fn own_mass(&self, own: &Self::Own) -> f64 {
        self.mass(&own.0)
    }

    fn own_bytes(&self, _: &Self::Own) -> u64 {
        0
    }

    fn summarise(&self, own: &Self::Own) -> (Sums, f64) {
        (own.0, 0.0)
    }

    fn add(&self, sums: &mut Sums, updates: &Updates) {
        for (key, weight) in updates.iter() {
            sums.add(key, weight);
        }
    }

    fn combine(&self, sums: &mut Sums, other: &Sums, factor: f64) {
        *sums = Sums(sums.0 + factor * other.0, sums.1 + factor * other.1);
    }

    fn mass(&self, sums: &Sums) -> f64 {
        sums.1.abs()
    }

    fn distance(&self, truth: &Sums, prediction: &Sums) -> f64 {
        (truth.0 - prediction.0).abs().max((truth.1 - prediction.1).abs())
    }

    fn extent(&self, _: &Sums) -> (usize, u64) {
        (2, 0)
    }

    fn change(&self, _: &Sums, to: &Sums, _: f64) -> Sums {
        *to
    }

    fn changed(&self, _: Sums, sums: Sums) -> Option<Sums> {
        (sums.0 + sums.1).is_finite().then_some(sums)
    }

    fn wrap(sums: Sums) -> Summary {
        Summary::Sums(sums)
    }
}
