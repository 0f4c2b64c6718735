//! Decides when final windows can no longer be revised: `revise` after they became final, or after a missing producer
//! returned.

use std::collections::VecDeque;
use std::time::Duration;

use hourglass_model::time::Time;
use serde::{Deserialize, Serialize};

/// The watermark is sampled this many times a period, but at most every `LEAST_INTERVAL`. A window may stay revisable
/// for up to one interval longer than asked.
const SAMPLES: u32 = 64;
const LEAST_INTERVAL: Duration = Duration::from_millis(250);
/// A producer that has been unreachable for longer than this stops pausing the revision period.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Expiry {
    /// For each sampled moment, the time up to which rows were final and lacked no unreachable producer.
    samples: VecDeque<(Time, i64)>,
    sampled_at: Option<Time>,
    changed_at: Time,
}

impl Expiry {
    pub(super) fn note_change(&mut self, now: Time) {
        self.changed_at = now;
    }

    pub(super) fn changed_at(&self) -> Time {
        self.changed_at
    }

    pub(super) fn is_due(&self, period: Duration, now: Time) -> bool {
        self.sampled_at.is_none_or(|at| now.since(at) >= (period / SAMPLES).max(LEAST_INTERVAL))
    }

    /// Records that rows have been final up to `settled` since the last change. Returns how far they were final
    /// `period` ago, if a sample has just reached that age.
    pub(super) fn sample(&mut self, settled: i64, period: Duration, now: Time) -> Option<i64> {
        self.sampled_at = Some(now);
        for (_, earlier) in &mut self.samples {
            *earlier = settled.min(*earlier);
        }
        self.samples.push_back((self.changed_at, settled));
        let expired = self.samples.partition_point(|(at, _)| now.since(*at) >= period);
        self.samples.drain(..expired).next_back().map(|(_, settled)| settled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_period_counts_from_the_change_and_pauses_while_progress_is_held_back() {
        let mut expiry = Expiry::default();
        let period = Duration::from_secs(10);
        let mut sample = |changed: i64, now: i64, settled| {
            expiry.note_change(Time::from_micros(changed * 1_000_000));
            expiry.sample(settled, period, Time::from_micros(now * 1_000_000))
        };
        assert_eq!([sample(0, 5, 100), sample(5, 10, 200), sample(10, 11, 150)], [None, Some(100), None]);
        assert_eq!([sample(11, 16, 300), sample(16, 40, 300)], [Some(150), Some(300)]);
    }
}
