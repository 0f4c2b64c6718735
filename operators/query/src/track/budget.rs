//! Dividing a bound between a summary's own error, ε, and the sites' drift, θ; and putting the two together again.

use super::methods::DEPTH;
use super::{Family, Measure};

/// A sample of this many over ε² values is right to ε nearly 99 times in 100.
const SAMPLE_FACTOR: f64 = 6.0;
/// By Chebyshev, a row that is this many times its variance over ε² wide errs 18 times in 100 at most. The median of
/// five then errs less than once in 20.
const SKETCH_FACTOR: f64 = 5.5;
/// The most of the bound that a sample or a sketch takes for itself. Memory grows with the square of what it is denied.
const SUMMARY_PART: f64 = 0.75;

/// The variance of one counter's estimate of a join, over the product of the squared norms.
fn variance(tables: usize) -> f64 {
    power(3.0, tables.max(2) - 1) - 1.0
}

/// Unlike `powi`, it is the same on every machine.
fn power(base: f64, exponent: usize) -> f64 {
    std::iter::repeat_n(base, exponent).product()
}

impl Measure {
    pub(super) const MAX_SIZE: usize = 1 << 32;

    pub(crate) fn new(family: Family, bound: f64) -> Measure {
        let squared = power(SUMMARY_PART * bound, 2);
        let size = match &family {
            Family::Totals { .. } => 2.0,
            Family::Ranks => 4.0 / bound,
            Family::Counts { .. } => 8.0 / bound,
            Family::Sample { .. } => SAMPLE_FACTOR / squared,
            Family::Sketch { tables, .. } => SKETCH_FACTOR * variance(*tables) / squared,
        };
        let size = (size.ceil() as usize).min(Measure::MAX_SIZE);
        let size = if matches!(family, Family::Sketch { .. }) { size.next_power_of_two() } else { size };
        let mut measure = Measure { family, size, drift: 0.0 };
        let mut step = bound;
        for _ in 0..40 {
            if measure.bound_at(measure.drift + step) <= bound {
                measure.drift += step;
            }
            step /= 2.0;
        }
        if let Family::Sample { sets } = measure.family {
            measure.drift /= sets as f64;
        }
        measure
    }

    /// ε. The deterministic summaries have none beside their slack, which covers whatever they leave out.
    pub(super) fn own_error(&self) -> f64 {
        match &self.family {
            Family::Sample { .. } => (SAMPLE_FACTOR / self.size as f64).sqrt(),
            Family::Sketch { tables, .. } => (SKETCH_FACTOR * variance(*tables) / self.size as f64).sqrt(),
            _ => 0.0,
        }
    }

    /// The bound that holds if the predictions are within `drift` of the truth.
    pub(super) fn bound_at(&self, drift: f64) -> f64 {
        let own = self.own_error();
        match &self.family {
            Family::Totals { .. } | Family::Ranks => drift,
            // A count may be too low where it must be shown, and too high where it must not, and so may the total.
            Family::Counts { share } => 2.0 * (1.0 + share) * drift,
            Family::Sample { .. } => own + (1.0 + own) * drift,
            Family::Sketch { tables, .. } => {
                let drifted = power(1.0 + drift, *tables);
                own * drifted + power(1.0 + own, (*tables).max(2)) * (drifted - 1.0)
            }
        }
    }

    /// The slack that the sites may have between them, for each unit of what they hold. It is less than the drift,
    /// because the coordinator knows even that amount only to within the slack.
    pub(super) fn rate(&self) -> f64 {
        // The squared norms of sketches add up only roughly as those of their streams do.
        let margin = if matches!(self.family, Family::Sketch { .. }) { 0.85 } else { 0.95 };
        margin * self.drift / (1.0 + 2.0 * self.drift)
    }

    /// How much of the rate goes to sites that are this `part` of all.
    pub(super) fn share_of(&self, part: f64) -> f64 {
        match self.family {
            // Errors add up, and norms only as the root of the sum of their squares: θ/√k for each of k sites.
            Family::Sketch { .. } => part.sqrt(),
            // Every site may hold the same values, and each hold back different ones.
            Family::Sample { .. } => part,
            _ => 1.0,
        }
    }

    /// About what one summary takes.
    pub(crate) fn bytes(&self) -> u64 {
        let entry = match self.family {
            Family::Sketch { .. } => 8 * DEPTH as u64,
            Family::Sample { .. } => 16,
            _ => 128,
        };
        entry * self.size as u64
    }
}
