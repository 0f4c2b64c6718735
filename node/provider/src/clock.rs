//! Derives the provider's running time from the driver's clocks, and judges whether the wall clock can be trusted.

use std::time::Duration;

use hourglass_model::Timestamp;
use hourglass_model::time::{Now, Time};

use crate::driver::Clocks;

/// The start of 2025. No Hourglass ran before, so an earlier reading is a clock that was never set.
const EARLIEST_WALL: Timestamp = Timestamp::from_micros(1_735_689_600_000_000);
/// If an edge's clock differs from its core's by more than this, the edge's is assumed to be wrong.
const TOLERATED_SKEW: Duration = Duration::from_secs(5 * 60);

pub(crate) struct Clock {
    /// The running time at which the driver's uptime was zero.
    origin: Time,
    /// Our home core's wall clock, as it read at one moment of our running time.
    reference: Option<Now>,
    is_core: bool,
}

impl Clock {
    /// Running time continues from just after the last time that was saved.
    pub(crate) fn resume(recorded: Time, clocks: Clocks, is_core: bool) -> Clock {
        Clock { origin: recorded + Duration::from_micros(1) - clocks.uptime, reference: None, is_core }
    }

    pub(crate) fn read(&self, clocks: Clocks) -> Now {
        let time = self.origin + clocks.uptime;
        judge(time, clocks.wall, self.reference.map(|reference| reference.wall_at(time)), self.is_core)
    }

    pub(crate) fn compare_with(&mut self, time: Time, wall: Timestamp) {
        self.reference = if_ever_set(wall).map(|wall| Now { time, wall, ..Now::default() });
    }

    pub(crate) fn uptime_at(&self, time: Time) -> Duration {
        time.since(self.origin)
    }
}

/// An edge's `now`, judged against the wall clock that its home core has just sent.
pub(crate) fn compared_with(now: Now, core_wall: Timestamp) -> Now {
    judge(now.time, now.wall, if_ever_set(core_wall), false)
}

fn if_ever_set(wall: Timestamp) -> Option<Timestamp> {
    (wall >= EARLIEST_WALL).then_some(wall)
}

fn judge(time: Time, wall: Timestamp, reference: Option<Timestamp>, is_core: bool) -> Now {
    let skew = reference.map_or(0, |reference| reference.as_micros().abs_diff(wall.as_micros()));
    let wall_suspect = wall < EARLIEST_WALL || Duration::from_micros(skew) > TOLERATED_SKEW;
    Now { time, wall, wall_suspect, network_wall: reference.or((is_core && !wall_suspect).then_some(wall)) }
}
