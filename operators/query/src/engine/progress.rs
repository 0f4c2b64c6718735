//! Computes a producer's watermark from the event times of its readings and the times at which they were accepted.

/// A reading that is older than this when it is accepted is a replay or an outlier, and does not count towards the
/// learned delay.
const MAX_DELAY: i64 = 10 * 60 * 1_000_000;
/// A delay is remembered for one to two of these periods. The period exceeds any delay, so a logger's next upload
/// renews it.
const DELAY_PERIOD: i64 = MAX_DELAY + 60 * 1_000_000;
/// A producer counts as replaying for this long after it gave a reading older than `MAX_DELAY`.
const REPLAY: i64 = 60 * 1_000_000;
/// A reading may be dated this long after its acceptance, because two correct clocks can differ.
const JITTER: i64 = 1_000_000;
/// A delay above this is ignored as an outlier if the second greatest age is less than half of it.
const OUTLIER_DELAY: i64 = 60 * 1_000_000;

/// The two greatest ages that some readings had when they were accepted.
#[derive(Clone, Copy, Default)]
struct Ages {
    greatest: Option<i64>,
    second: Option<i64>,
}

impl Ages {
    #[inline]
    fn add(&mut self, age: Option<i64>) {
        self.second = self.second.max(age.min(self.greatest));
        self.greatest = self.greatest.max(age);
    }

    fn with(mut self, other: Ages) -> Ages {
        self.add(other.greatest);
        self.add(other.second);
        self
    }

    fn delay(self) -> Option<i64> {
        match (self.greatest, self.second) {
            (Some(greatest), Some(second)) if greatest > OUTLIER_DELAY && second < greatest / 2 => Some(second),
            _ => self.greatest,
        }
    }
}

/// A producer's watermark and learned delay. All times are by the network's clock.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    reached: Option<i64>,
    /// The number of the `DELAY_PERIOD` period with the latest sample, and the ages in that period and in the one
    /// before.
    delays: Option<(i64, [Ages; 2])>,
    replayed_at: Option<i64>,
}

/// The times of readings that were accepted together.
pub(super) struct Accepted {
    at: i64,
    newest: Option<i64>,
    ages: Ages,
    has_old: bool,
    has_misdated: bool,
}

impl Accepted {
    pub(super) fn at(at: i64) -> Accepted {
        Accepted { at, newest: None, ages: Ages::default(), has_old: false, has_misdated: false }
    }

    #[inline]
    pub(super) fn add(&mut self, time: i64, is_suspect: bool) {
        let age = self.at - time;
        if is_suspect || age < -JITTER {
            self.has_misdated = true;
            return;
        }
        self.newest = self.newest.max(Some(time));
        if age > MAX_DELAY { self.has_old = true } else { self.ages.add(Some(age.max(0))) }
    }
}

impl Progress {
    /// The watermark: no reading from before this time is expected, apart from the query's allowed lateness.
    pub(super) fn reached(&self) -> Option<i64> {
        self.reached
    }

    pub(super) fn delay(&self) -> Option<i64> {
        self.delays.and_then(|(_, [present, earlier])| present.with(earlier).delay())
    }

    /// The delay to use in an idle report at `wall`. A delay that no reading has renewed for an hour counts as zero.
    pub(super) fn delay_at(&self, wall: i64) -> Option<i64> {
        let (span, _) = self.delays?;
        if wall.div_euclid(DELAY_PERIOD) - span > 6 { Some(0) } else { self.delay() }
    }

    /// Takes readings from the producer's own log.
    pub(super) fn take(&mut self, readings: &Accepted, learns_delay: bool) {
        self.replayed_at = readings.has_old.then_some(readings.at).or(self.replayed_at);
        let is_live = self.replayed_at.is_none_or(|at| readings.at - at > REPLAY);
        // Learn no delay during a replay, because a file that is replayed up to the present passes through every age.
        if is_live && readings.ages.greatest.is_some() {
            let span = readings.at.div_euclid(DELAY_PERIOD);
            self.delays = Some(match self.delays {
                Some((own, [present, earlier])) if own >= span => (own, [present.with(readings.ages), earlier]),
                Some((own, [present, _])) if own + 1 == span => (span, [readings.ages, present]),
                _ => (span, [readings.ages, Ages::default()]),
            });
        }
        let by_acceptance = readings.at - self.delay().unwrap_or(0);
        let by_times = readings.newest.map(|newest| newest.min(if learns_delay { by_acceptance } else { readings.at }));
        // A misdated reading's own time means nothing, but its acceptance shows that a live producer has come this far.
        self.advance_to(by_times.max((readings.has_misdated && is_live).then_some(by_acceptance)));
    }

    /// Takes items that a stage forwarded, whose original acceptance time is unknown.
    pub(super) fn take_forwarded(&mut self, items: &Accepted) {
        self.advance_to(items.newest);
    }

    pub(super) fn advance_to(&mut self, time: Option<i64>) {
        self.reached = self.reached.max(time);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: i64 = 1_000_000;

    /// In seconds: each batch's acceptance, and the times in it.
    fn reached(batches: &[(i64, &[i64])], learns_delay: bool) -> Option<i64> {
        let mut progress = Progress::default();
        for (at, times) in batches {
            let mut readings = Accepted::at(at * 1_000_000);
            for time in times.iter() {
                readings.add(time * 1_000_000, false);
            }
            progress.take(&readings, learns_delay);
        }
        progress.reached().map(|time| time / 1_000_000)
    }

    #[test]
    fn a_reading_from_ahead_counts_no_further_than_its_acceptance_and_not_at_all_in_a_replay() {
        assert_eq!(reached(&[(NOW, &[NOW + 240])], true), Some(NOW));
        assert_eq!(reached(&[(NOW, &[5]), (NOW + 1, &[NOW + 240])], true), Some(5));
        assert_eq!(reached(&[(NOW, &[NOW - 30]), (NOW + 1, &[NOW + 240])], false), Some(NOW - 29));
    }

    #[test]
    fn the_slowest_device_of_a_gateway_sets_the_delay_until_it_is_forgotten() {
        let mixed: (i64, &[i64]) = (NOW, &[NOW - 90, NOW - 85, NOW]);
        assert_eq!(reached(&[mixed, (NOW + 10, &[NOW + 10])], true), Some(NOW - 80));
        assert_eq!(reached(&[mixed, (NOW + 10, &[NOW + 10])], false), Some(NOW + 10));
        assert_eq!(reached(&[mixed, (NOW + 1400, &[NOW + 1400])], true), Some(NOW + 1400));
    }

    #[test]
    fn neither_one_odd_reading_nor_a_file_that_reaches_the_present_sets_a_delay() {
        assert_eq!(reached(&[(NOW, &[NOW]), (NOW + 1, &[NOW - 400]), (NOW + 2, &[NOW + 2])], true), Some(NOW + 2));
        assert_eq!(reached(&[(NOW, &[NOW - 900, NOW - 590]), (NOW, &[NOW - 500, NOW - 400, NOW])], true), Some(NOW));
        assert_eq!(reached(&[(NOW, &[NOW - 40, NOW])], true), Some(NOW - 40));
    }
}
