//! From a driver's clocks to a provider's: its running time, and whether its wall clock can be believed.

use std::time::Duration;

use hourglass_model::Timestamp;
use hourglass_model::time::{Now, Time};

use crate::seam::Clocks;

/// The start of 2025. No Hourglass ran before, so an earlier reading is a clock that was never set.
const EARLIEST_WALL: Timestamp = Timestamp::from_micros(1_735_689_600_000_000);
/// An edge that differs from its core by more than this is taken to be the one that is wrong.
const TOLERATED_SKEW: Duration = Duration::from_secs(5 * 60);

pub(crate) struct Clock {
    /// The running time at which the driver's uptime was zero.
    origin: Time,
    /// Our home core's wall clock, as it read at one moment of our running time.
    reference: Option<Now>,
    is_core: bool,
}

impl Clock {
    /// Running time goes on from just after the last moment that was written down.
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

/// What an edge's clocks read at the moment that it hears its home core's.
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
