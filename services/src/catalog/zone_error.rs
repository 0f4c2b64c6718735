//! Notices a live device whose times are steadily a whole number of half hours from the clock. It probably writes local
//! time, which has been taken for UTC.

use hourglass_model::Timestamp;

const MINUTE: i64 = 60_000_000;
const HALF_HOUR: i64 = 30 * MINUTE;
/// Allows for a clock that drifts, and for the reading's way here.
const TOLERANCE: i64 = 2 * MINUTE;
/// Zones lie up to 14 hours from UTC.
const MOST_HALF_HOURS: i64 = 28;
/// One batch may match by chance, but the batches of a backlog differ from one another.
const STEADY_BATCHES: u8 = 3;
/// The warning ends when the device has been silent for this long.
const MEMORY: i64 = 24 * 60 * MINUTE;

#[derive(Default)]
pub(super) struct ZoneError {
    half_hours: i8,
    /// How many batches in a row have been that far ahead.
    batches: u8,
    noted_at: Timestamp,
}

impl ZoneError {
    /// Call with the latest time in each batch. Returns whether this batch is the first to make the error steady.
    pub(super) fn note(&mut self, time: Timestamp, now: Timestamp) -> bool {
        let ahead = time.as_micros().saturating_sub(now.as_micros());
        let half_hours = ahead.saturating_add(HALF_HOUR / 2).div_euclid(HALF_HOUR);
        let is_whole =
            (1..=MOST_HALF_HOURS).contains(&half_hours.abs()) && (ahead - half_hours * HALF_HOUR).abs() <= TOLERANCE;
        let half_hours = if is_whole { half_hours as i8 } else { 0 };
        let before = if half_hours == self.half_hours { self.batches } else { 0 };
        *self = ZoneError { half_hours, batches: before.saturating_add(is_whole.into()), noted_at: now };
        self.batches == STEADY_BATCHES
    }

    /// What is wrong with the producer's times, if the error is steady.
    pub(super) fn describe(&self, now: Timestamp) -> Option<String> {
        let is_steady = self.batches >= STEADY_BATCHES && now.as_micros() - self.noted_at.as_micros() < MEMORY;
        is_steady.then(|| {
            let minutes = i64::from(self.half_hours).abs() * 30;
            let side = if self.half_hours > 0 { "ahead of" } else { "behind" };
            format!(
                "its times are steadily {}:{:02} hours {side} this node's clock, so they may be local times; name their zone with \
                 --utc-offset, or `utc_offset` in its MQTT rule; if they have a zone or are Unix time, correct the device's clock",
                minutes / 60,
                minutes % 60
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The description after batches that are these many minutes ahead.
    fn after(minutes_ahead: &[i64]) -> Option<String> {
        let now = Timestamp::from_micros(1_800_000_000_000_000);
        let mut error = ZoneError::default();
        for minutes in minutes_ahead {
            error.note(Timestamp::from_micros(now.as_micros() + minutes * MINUTE), now);
        }
        error.describe(now)
    }

    #[test]
    fn only_a_steady_whole_number_of_half_hours_is_reported() {
        assert!(after(&[330, 329, 331]).unwrap().contains("5:30 hours ahead"));
        assert!(after(&[0, -420, -421, -420]).unwrap().contains("7:00 hours behind"));
        for harmless in [&[60, 60][..], &[0; 5], &[-45; 5], &[-180, -120, -60], &[60, 60, 60, 0], &[-1440; 5]] {
            assert_eq!(after(harmless), None, "{harmless:?}");
        }
    }
}
