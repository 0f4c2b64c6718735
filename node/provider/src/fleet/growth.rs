//! Estimates how many readings a provider takes in a given time, from how they have arrived so far.
//!
//! Arrivals are counted in buckets of several lengths. The emptiest and the fullest recent bucket of a fitting length
//! give a range. So a steady sender gets a narrow range, and one that batches or bursts gets a wide one.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The shortest bucket.
pub(super) const TICK: Duration = Duration::from_secs(2);
/// The lengths of the buckets, in ticks: from 2 s to an hour.
const BUCKET_TICKS: [u64; 5] = [1, 5, 30, 300, 1800];
/// How many buckets of each length, and how many pauses, are remembered.
const REMEMBERED: usize = 30;
/// The outages that an estimate is sent for, in seconds. Others are interpolated.
const OUTAGES: [f64; 5] = [4.0, 30.0, 300.0, 3600.0, 86_400.0];
/// A range is widened by this fraction, and a smaller change is not worth sending.
pub(super) const TOLERANCE: f64 = 0.1;

/// The fewest and the most readings to expect in each of the [`OUTAGES`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Growth([(u64, u64); OUTAGES.len()]);

impl Growth {
    pub(super) fn after(&self, outage: Duration) -> (u64, u64) {
        let seconds = outage.as_secs_f64();
        let points = |index: usize| (OUTAGES[index], self.0[index].0 as f64, self.0[index].1 as f64);
        let (from, to) = match OUTAGES.iter().position(|known| *known >= seconds) {
            // A whole batch may come at any moment.
            Some(0) => ((0.0, 0.0, points(0).2), points(0)),
            Some(index) => (points(index - 1), points(index)),
            None => ((0.0, 0.0, 0.0), points(OUTAGES.len() - 1)),
        };
        let share = (seconds - from.0) / (to.0 - from.0);
        let low = from.1 + share * (to.1 - from.1);
        let high = from.2 + share * (to.2 - from.2);
        (low as u64, high.max(low).ceil() as u64)
    }

    /// Whether some bound differs by more than this fraction, and by more than one reading.
    pub(super) fn differs_from(&self, other: &Growth, fraction: f64) -> bool {
        let differs = |one: u64, other: u64| differ(one as f64, other as f64, fraction, 1.0);
        self.0.iter().zip(&other.0).any(|(one, other)| differs(one.0, other.0) || differs(one.1, other.1))
    }
}

/// Whether two figures differ by more than `fraction` of the larger, plus `margin`.
pub(super) fn differ(one: f64, other: f64, fraction: f64, margin: f64) -> bool {
    (one - other).abs() > fraction * one.max(other) + margin
}

/// Counts arrivals, from the first on.
#[derive(Default)]
pub(super) struct Arrivals {
    buckets: [Buckets; BUCKET_TICKS.len()],
    total: u64,
    /// The arrivals of the first tick, which are in no bucket.
    first: u64,
    /// The ticks since the last arrival, or since the start.
    idle_ticks: u64,
    /// The lengths of the latest pauses between arrivals, in ticks.
    pauses: VecDeque<u64>,
}

#[derive(Default)]
struct Buckets {
    closed: VecDeque<u64>,
    open_count: u64,
    open_ticks: u64,
}

impl Buckets {
    fn least(&self) -> f64 {
        self.closed.iter().copied().min().unwrap_or(0) as f64
    }

    fn most(&self) -> f64 {
        self.closed.iter().copied().max().unwrap_or(0) as f64
    }

    fn mean(&self) -> f64 {
        self.closed.iter().sum::<u64>() as f64 / self.closed.len().max(1) as f64
    }
}

impl Arrivals {
    pub(super) fn add_tick(&mut self, count: u64) {
        let has_begun = self.total > 0;
        self.total += count;
        if count == 0 {
            self.idle_ticks += 1;
        } else {
            if has_begun && self.idle_ticks > 0 {
                remember(&mut self.pauses, self.idle_ticks);
            }
            self.idle_ticks = 0;
        }
        // The arrivals began somewhere within their first tick, which would make a steady rate look unsteady.
        if !has_begun {
            self.first = count;
            return;
        }
        for (buckets, length) in self.buckets.iter_mut().zip(BUCKET_TICKS) {
            buckets.open_count += count;
            buckets.open_ticks += 1;
            if buckets.open_ticks == length {
                remember(&mut buckets.closed, buckets.open_count);
                buckets.open_count = 0;
                buckets.open_ticks = 0;
            }
        }
    }

    pub(super) fn idle_ticks(&self) -> u64 {
        self.idle_ticks
    }

    /// The arrivals a second, over the last minute.
    pub(super) fn rate(&self) -> f64 {
        let ticks = &self.buckets[0];
        // The first tick may be a whole burst, or only the start of a steady flow.
        let first = if ticks.closed.len() < REMEMBERED { self.first } else { 0 };
        let with_first = (first + ticks.closed.iter().sum::<u64>()) as f64 / (ticks.closed.len() + 1) as f64;
        ticks.mean().max(with_first) / TICK.as_secs_f64()
    }

    /// `None` until there is enough to go by.
    pub(super) fn growth(&self) -> Option<Growth> {
        if self.total == 0 {
            return (self.idle_ticks >= REMEMBERED as u64).then(Growth::default);
        }
        (self.buckets[0].closed.len() >= 2).then(|| Growth(OUTAGES.map(|it| self.expected_in(it / TICK.as_secs_f64()))))
    }

    fn expected_in(&self, ticks: f64) -> (u64, u64) {
        let fits = |index: &usize| BUCKET_TICKS[*index] as f64 <= ticks && self.buckets[*index].closed.len() >= 2;
        let index = (0..BUCKET_TICKS.len()).rfind(fits).unwrap_or(0);
        let buckets = &self.buckets[index];
        let times = ticks / BUCKET_TICKS[index] as f64;
        // An outage may hold one batch more or less, and only shorter buckets show batches that fill these evenly.
        let spread = |buckets: &Buckets| buckets.most() - buckets.least();
        let batch = self.buckets[..index].iter().map(spread).fold(0.0, f64::max);
        let doubt = batch / buckets.closed.len() as f64;
        let slowest = buckets.least().min(buckets.mean() - doubt);
        let fastest = buckets.most().min(2.0 * buckets.mean()).max(buckets.mean() + doubt);
        let mut low = times * slowest - batch;
        let mut high = times * fastest + spread(buckets).max(batch);

        // Long buckets are slow to show that the rate has changed.
        let longest_pause = self.pauses.iter().copied().max().unwrap_or(0);
        let latest = |count: u64| self.buckets[0].closed.iter().rev().take(count as usize).copied();
        high = high.max(ticks * latest(2).min().unwrap_or(0) as f64);
        if longest_pause + 2 <= REMEMBERED as u64 {
            low = low.min(ticks * latest(longest_pause + 2).max().unwrap_or(0) as f64);
        }
        if self.idle_ticks > 2 * longest_pause + 1 {
            low = 0.0;
            // The arrivals were one burst. There may be another, but nothing suggests a series of them.
            if self.pauses.is_empty() {
                let is_recent = self.idle_ticks < REMEMBERED as u64;
                let resumed = ticks * self.buckets[0].most().max(self.first as f64);
                high = (if is_recent { resumed } else { high }).min(self.total as f64);
            }
        }
        ((low * (1.0 - TOLERANCE)) as u64, (high * (1.0 + TOLERANCE)).ceil() as u64)
    }
}

fn remember(latest: &mut VecDeque<u64>, value: u64) {
    if latest.len() == REMEMBERED {
        latest.pop_front();
    }
    latest.push_back(value);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(counts: impl IntoIterator<Item = u64>, outage_s: u64) -> Option<(u64, u64)> {
        let mut arrivals = Arrivals::default();
        counts.into_iter().for_each(|count| arrivals.add_tick(count));
        Some(arrivals.growth()?.after(Duration::from_secs(outage_s)))
    }

    #[test]
    fn a_steady_rate_gives_a_narrow_range() {
        for (ticks, outage_s) in [(4, 10), (100, 600), (50_000, 7), (50_000, 200_000)] {
            let (low, high) = after([0, 0, 7].into_iter().chain((0..ticks).map(|it| 19 + it % 3)), outage_s).unwrap();
            let truth = 10 * outage_s;
            assert!(low <= truth && truth <= high && high <= low * 3 / 2 + 5, "{low}..{high} after {ticks} ticks");
        }
    }

    #[test]
    fn a_burst_that_has_ended_is_not_taken_for_a_rate() {
        assert_eq!(after([6000, 4000, 0, 0, 0], 600), Some((0, 11_000)));
        assert_eq!(after(std::iter::repeat_n(200, 40_000).chain([0; 3]), 30), Some((0, 3301)));
        assert_eq!(after([10_000].into_iter().chain([0; 200]), 20), Some((0, 0)));
    }

    #[test]
    fn the_range_holds_what_a_periodic_sender_goes_on_to_send() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..500 {
            let period = random.u64(1..400);
            let batch = random.u64(1..1000);
            let count_at = |tick: u64| if tick.is_multiple_of(period) { batch } else { 0 };
            let cut = random.u64(6 * period + 10..20 * period + 20);
            let outage = random.u64(period..50 * period);
            let truth: u64 = (cut..cut + outage).map(count_at).sum();
            let (low, high) = after((0..cut).map(count_at), 2 * outage).unwrap();
            assert!(low <= truth && truth <= high, "{truth} is not in {low}..{high}: {period} {cut} {outage}");
        }
    }

    #[test]
    fn a_rate_that_has_just_changed_widens_the_range() {
        let (low, _) = after([200; 1000].into_iter().chain([2; 5]), 1000).unwrap();
        let (_, high) = after([2; 1000].into_iter().chain([200; 5]), 1000).unwrap();
        assert!(low <= 1000 && high >= 100_000, "{low} {high}");
    }

    #[test]
    fn the_rate_counts_a_first_burst_for_a_minute() {
        let rate = |first: u64, later: u64, ticks: usize| {
            let mut arrivals = Arrivals::default();
            [0, first].into_iter().chain(vec![later; ticks]).for_each(|count| arrivals.add_tick(count));
            arrivals.rate()
        };
        assert_eq!([rate(1000, 0, 9), rate(1000, 0, 30), rate(3, 20, 4)], [50.0, 0.0, 10.0]);
    }

    #[test]
    fn there_is_no_estimate_without_evidence() {
        assert_eq!([after([0; 5], 60), after([0, 9], 60), after([0; 40], 60)], [None, None, Some((0, 0))]);
    }
}
