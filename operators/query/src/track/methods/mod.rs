//! The summaries. Each can be scaled and added to another, so one way of predicting and of merging serves them all.

mod counts;
mod ranks;
mod sample;
mod sketch;
mod totals;

pub(super) use counts::{Counted, Counts};
pub(super) use ranks::{Points, Ranks};
pub(super) use sample::{Hashes, Sample};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub(super) use sketch::{Counters, DEPTH, Sketch, median};
pub(super) use totals::{Sums, Totals};

use super::updates::Updates;

pub(super) enum Summary {
    Sums(Sums),
    Points(Points),
    Counted(Counted),
    Hashes(Hashes),
    Counters(Counters),
}

pub(super) trait Method {
    /// What a site keeps of the readings that it takes itself.
    type Own: Default + Serialize + DeserializeOwned;
    type Summary: Clone + Default + Serialize + DeserializeOwned;
    /// How a summary is sent on a link, relative to the last one sent.
    type Change: Serialize + DeserializeOwned;

    /// About how many entries a summary has.
    fn size(&self) -> usize;
    /// Whether the true values are whole numbers, so that a whole slack still holds after an answer is rounded.
    fn is_whole(&self) -> bool;

    /// Applies an update in constant or logarithmic time, and returns whether it made any difference. The error from
    /// saving memory stays below `precision` times the total so far.
    fn take(&self, own: &mut Self::Own, key: &[u8], weight: f64, precision: f64) -> bool;
    /// An upper bound on how far the updates since the last `settle` have moved the summary. This takes constant time.
    fn moved(&self, own: &Self::Own) -> f64;
    /// Resets [`moved`](Self::moved) to zero. If there were few updates, `only` lists them, which saves a pass over the
    /// summary.
    fn settle(&self, own: &mut Self::Own, only: Option<&Updates>);
    /// The same as the `mass` of its summary, in constant time.
    fn own_mass(&self, own: &Self::Own) -> f64;
    fn own_bytes(&self, own: &Self::Own) -> u64;
    /// Returns the summary, and how far it may be from the truth.
    fn summarise(&self, own: &Self::Own) -> (Self::Summary, f64);

    fn add(&self, summary: &mut Self::Summary, updates: &Updates);
    fn combine(&self, summary: &mut Self::Summary, other: &Self::Summary, factor: f64);
    /// What errors are relative to.
    fn mass(&self, summary: &Self::Summary) -> f64;
    fn distance(&self, truth: &Self::Summary, prediction: &Self::Summary) -> f64;
    /// The number of entries in a summary, and about how many bytes they take.
    fn extent(&self, summary: &Self::Summary) -> (usize, u64);

    /// The shortest encoding that turns `from` into a summary within about `tolerance` of `to`.
    fn change(&self, from: &Self::Summary, to: &Self::Summary, tolerance: f64) -> Self::Change;
    /// Applies a change. Returns `None` if the change is invalid.
    fn changed(&self, from: Self::Summary, change: Self::Change) -> Option<Self::Summary>;
    fn wrap(summary: Self::Summary) -> Summary;
}
