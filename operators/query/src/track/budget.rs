//! Divides an error bound between a summary's own error, ε, and the sites' drift, θ, and combines the two again.

use super::methods::DEPTH;
use super::{Measure, SummaryKind};

/// A sample of `SAMPLE_FACTOR / ε²` values is accurate to ε nearly 99 times in 100.
const SAMPLE_FACTOR: f64 = 6.0;
/// By Chebyshev, a row of `SKETCH_FACTOR × variance / ε²` counters errs at most 18 times in 100. The median of five
/// rows then errs less than once in 20.
const SKETCH_FACTOR: f64 = 5.5;
/// The largest share of the bound that a sample or a sketch takes as its own error. Its memory grows with the inverse
/// square of that share.
const SUMMARY_PART: f64 = 0.75;

/// The variance of one counter's estimate of a join, over the product of the squared norms.
fn variance(tables: usize) -> f64 {
    power(3.0, tables.max(2) - 1) - 1.0
}

/// Unlike `powi`, this gives the same result on every machine.
fn power(base: f64, exponent: usize) -> f64 {
    std::iter::repeat_n(base, exponent).product()
}

impl Measure {
    pub(super) const MAX_SIZE: usize = 1 << 32;

    pub fn new(kind: SummaryKind, bound: f64) -> Measure {
        let squared = power(SUMMARY_PART * bound, 2);
        let size = match &kind {
            SummaryKind::Totals { .. } => 2.0,
            SummaryKind::Ranks => 4.0 / bound,
            SummaryKind::Counts { .. } => 8.0 / bound,
            SummaryKind::Sample { .. } => SAMPLE_FACTOR / squared,
            SummaryKind::Sketch { tables, .. } => SKETCH_FACTOR * variance(*tables) / squared,
        };
        let size = (size.ceil() as usize).min(Measure::MAX_SIZE);
        let size = if matches!(kind, SummaryKind::Sketch { .. }) { size.next_power_of_two() } else { size };
        let mut measure = Measure { kind, size, drift: 0.0 };
        let mut step = bound;
        for _ in 0..40 {
            if measure.bound_at(measure.drift + step) <= bound {
                measure.drift += step;
            }
            step /= 2.0;
        }
        if let SummaryKind::Sample { sets } = measure.kind {
            measure.drift /= sets as f64;
        }
        measure
    }

    /// The summary's own error, ε. It is zero for deterministic summaries, whose slack covers whatever they leave out.
    pub(super) fn own_error(&self) -> f64 {
        match &self.kind {
            SummaryKind::Sample { .. } => (SAMPLE_FACTOR / self.size as f64).sqrt(),
            SummaryKind::Sketch { tables, .. } => (SKETCH_FACTOR * variance(*tables) / self.size as f64).sqrt(),
            _ => 0.0,
        }
    }

    /// The bound that holds if the predictions are within `drift` of the truth.
    pub(super) fn bound_at(&self, drift: f64) -> f64 {
        let own = self.own_error();
        match &self.kind {
            SummaryKind::Totals { .. } | SummaryKind::Ranks => drift,
            // A count may be too low for a value that must be listed, and too high for one that must not, and the total
            // may be off too.
            SummaryKind::Counts { share } => 2.0 * (1.0 + share) * drift,
            SummaryKind::Sample { .. } => own + (1.0 + own) * drift,
            SummaryKind::Sketch { tables, .. } => {
                let drifted = power(1.0 + drift, *tables);
                own * drifted + power(1.0 + own, (*tables).max(2)) * (drifted - 1.0)
            }
        }
    }

    /// The total slack that the sites may have, for each unit of mass. It is less than the drift, because the
    /// coordinator knows the mass itself only to within the slack.
    pub(super) fn rate(&self) -> f64 {
        // The squared norms of sketches add up only roughly as those of their streams do.
        let margin = if matches!(self.kind, SummaryKind::Sketch { .. }) { 0.85 } else { 0.95 };
        margin * self.drift / (1.0 + 2.0 * self.drift)
    }

    /// The fraction of the rate that goes to a subtree with this `part` of all sites.
    pub(super) fn share_of(&self, part: f64) -> f64 {
        match self.kind {
            // Errors add linearly, but norms add only as the root of the sum of squares. So each of k sites gets θ/√k.
            SummaryKind::Sketch { .. } => part.sqrt(),
            // Every site may hold the same values, and each hold back different ones.
            SummaryKind::Sample { .. } => part,
            _ => 1.0,
        }
    }

    /// The approximate memory of one summary.
    pub fn bytes(&self) -> u64 {
        let entry = match self.kind {
            SummaryKind::Sketch { .. } => 8 * DEPTH as u64,
            SummaryKind::Sample { .. } => 16,
            _ => 128,
        };
        entry * self.size as u64
    }
}
