//! The event time of each reading.

use std::time::Duration;

use hourglass_model::Timestamp;

use crate::scenario::{Producer, Scenario};

/// The start of 2020, which is never ahead of a clock.
const REPLAY_ORIGIN_MS: i64 = 1_577_836_800_000;

/// The event time of the scenario's time zero, in milliseconds.
#[derive(Clone, Copy)]
pub(super) struct Origin(i64);

impl Default for Origin {
    fn default() -> Origin {
        Origin(REPLAY_ORIGIN_MS)
    }
}

impl Origin {
    /// Readings are live if any producer has clocks. Otherwise they are dated long ago, as those of a file are.
    pub(super) fn of(scenario: &Scenario, began: Timestamp) -> Origin {
        let is_live = scenario.producers.iter().any(|producer| !producer.clocks.errors.is_empty());
        if is_live { Origin(began.as_micros() / 1000) } else { Origin::default() }
    }

    pub(super) fn is_live(self) -> bool {
        self.0 != REPLAY_ORIGIN_MS
    }

    /// The event time in milliseconds of a producer's reading with this index. A batch covers the time since the last.
    pub(super) fn date(self, producer: &Producer, index: usize, posted: Duration) -> i64 {
        let Producer { clocks, every, batch, .. } = producer;
        let disorder = fastrand::Rng::with_seed(index as u64).fork().i64(0..=clocks.disorder.as_millis() as i64);
        let by_its_device = index.checked_rem(clocks.errors.len()).map_or(0, |device| {
            let waited = every.mul_f64((batch - 1 - index % batch) as f64 / *batch as f64);
            clocks.errors[device] / 1000 - waited.as_millis() as i64
        });
        self.0 + posted.as_millis() as i64 + by_its_device - disorder
    }

    /// The scenario's time at an event time, or zero if that is earlier.
    pub(super) fn elapsed_at(self, time: Timestamp) -> Duration {
        Duration::from_micros((time.as_micros() - self.0 * 1000).max(0).unsigned_abs())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_take_turns_and_a_batch_covers_its_interval() {
        let text = "duration = '1m'\n[[provider]]\nname = 'hq'\nrole = 'core'\n[[producer]]\nprovider = 'hq'\n\
                    topic = 't'\nevery = '8s'\nbatch = 4\nclocks = ['0s', '+30s']";
        let scenario = Scenario::parse(text, &|_| unreachable!()).unwrap();
        let origin = Origin::of(&scenario, Timestamp::from_micros(100_000_000));
        let dates = [0, 1, 2, 3].map(|index| origin.date(&scenario.producers[0], index, Duration::from_secs(8)));
        assert_eq!(dates, [102_000, 134_000, 106_000, 138_000]);
    }
}
