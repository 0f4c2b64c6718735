//! The monotonic clock and the wall clock. Nothing here reads a clock: a driver says what time it is.
//!
//! Leases, timers and retention use [`Time`], which no step of the wall clock can disturb. Wall time and event time are
//! [`Timestamp`]s, and never decide when something expires.

use std::ops::{Add, Sub};
use std::time::Duration;

use crate::Timestamp;
use serde::{Deserialize, Serialize};

/// A provider's running time in microseconds. It is monotonic, carries on across restarts, and does not advance while
/// the provider is down.
///
/// It is signed because a moment that a peer names may lie before this provider first ran.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(i64);

impl Time {
    pub const ZERO: Time = Time(0);
    pub const NEVER: Time = Time(i64::MAX);

    pub const fn from_micros(micros: i64) -> Time {
        Time(micros)
    }

    pub const fn as_micros(self) -> i64 {
        self.0
    }

    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Time) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
    }
}

fn micros(duration: Duration) -> i64 {
    i64::try_from(duration.as_micros()).unwrap_or(i64::MAX)
}

impl Add<Duration> for Time {
    type Output = Time;

    fn add(self, duration: Duration) -> Time {
        Time(self.0.saturating_add(micros(duration)))
    }
}

impl Sub<Duration> for Time {
    type Output = Time;

    fn sub(self, duration: Duration) -> Time {
        Time(self.0.saturating_sub(micros(duration)))
    }
}

/// Both clocks at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    pub time: Time,
    pub wall: Timestamp,
    /// The wall clock is known to be wrong.
    pub wall_suspect: bool,
    /// The wall time by a core's clock, or `None` if no core has reported it since this provider started.
    pub network_wall: Option<Timestamp>,
}

impl Now {
    /// What the wall clock read at `time`, had it not been stepped since.
    pub fn wall_at(&self, time: Time) -> Timestamp {
        Timestamp::from_micros(self.wall.as_micros().saturating_add(time.0.saturating_sub(self.time.0)))
    }

    /// When the wall clock will read `wall`, or did, unless it is stepped.
    pub fn time_at(&self, wall: Timestamp) -> Time {
        Time(self.time.0.saturating_add(wall.as_micros().saturating_sub(self.wall.as_micros())))
    }
}
