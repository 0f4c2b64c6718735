//! When final windows stop being revised: `revise` after they became final, or after a missing producer returned.

use std::collections::VecDeque;
use std::time::Duration;

use hourglass_model::time::Time;
use serde::{Deserialize, Serialize};

/// A window may stay open to revisions longer than asked by this share of the period, or by the least interval.
const SAMPLES: u32 = 64;
const LEAST_INTERVAL: Duration = Duration::from_millis(250);
/// A producer that has been out of reach for longer than this no longer pauses the period.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Expiry {
    /// How far the rows were final, and lacked no producer that was out of reach, from each of these moments on.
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

    /// Takes how far the rows have been settled since the last change. Gives how far they were `period` ago, if that
    /// is news.
    pub(super) fn sample(&mut self, settled: i64, period: Duration, now: Time) -> Option<i64> {
        self.sampled_at = Some(now);
        self.samples.iter_mut().for_each(|(_, earlier)| *earlier = settled.min(*earlier));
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
        let (mut expiry, period) = (Expiry::default(), Duration::from_secs(10));
        let mut sample = |changed: i64, now: i64, settled| {
            expiry.note_change(Time::from_micros(changed * 1_000_000));
            expiry.sample(settled, period, Time::from_micros(now * 1_000_000))
        };
        assert_eq!([sample(0, 5, 100), sample(5, 10, 200), sample(10, 11, 150)], [None, Some(100), None]);
        assert_eq!([sample(11, 16, 300), sample(16, 40, 300)], [Some(150), Some(300)]);
    }
}
