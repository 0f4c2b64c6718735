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
    /// A summary on a link, given the last.
    type Change: Serialize + DeserializeOwned;

    /// About how many entries a summary has.
    fn size(&self) -> usize;
    /// Whether the truth is in whole numbers, so that a whole slack still holds once an answer is rounded.
    fn is_whole(&self) -> bool;

    /// Takes an update in constant or logarithmic time, and gives whether it made any difference. What it forgets to
    /// save memory stays below `precision` of all that it has taken.
    fn take(&self, own: &mut Self::Own, key: &[u8], weight: f64, precision: f64) -> bool;
    /// At most how far the updates since the last `settle` have moved it. This takes constant time.
    fn moved(&self, own: &Self::Own) -> f64;
    /// `only` are those updates, if they are few, so that this need not take a pass.
    fn settle(&self, own: &mut Self::Own, only: Option<&Updates>);
    /// The same as the `mass` of its summary, in constant time.
    fn own_mass(&self, own: &Self::Own) -> f64;
    fn own_bytes(&self, own: &Self::Own) -> u64;
    /// Also gives how far that may be from the truth.
    fn summarise(&self, own: &Self::Own) -> (Self::Summary, f64);

    fn add(&self, summary: &mut Self::Summary, updates: &Updates);
    fn combine(&self, summary: &mut Self::Summary, other: &Self::Summary, factor: f64);
    /// What errors are relative to.
    fn mass(&self, summary: &Self::Summary) -> f64;
    fn distance(&self, truth: &Self::Summary, prediction: &Self::Summary) -> f64;
    /// How many entries it has, and about how many bytes they take.
    fn extent(&self, summary: &Self::Summary) -> (usize, u64);

    /// The fewest bytes that lead from one summary to within about `tolerance` of another.
    fn change(&self, from: &Self::Summary, to: &Self::Summary, tolerance: f64) -> Self::Change;
    /// `None` if the change makes no sense.
    fn changed(&self, from: Self::Summary, change: Self::Change) -> Option<Self::Summary>;
    fn wrap(summary: Self::Summary) -> Summary;
}
