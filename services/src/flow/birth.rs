//! The moment of a circuit's creation, which decides where a flow that begins "now" begins.

use std::time::Duration;

use hourglass_link::Link;
use hourglass_model::Timestamp;
use hourglass_model::time::{Now, Time};
use serde::{Deserialize, Serialize};

/// When a circuit was created, by the clocks of the provider that holds this.
///
/// It is carried from clock to clock, hop by hop, and each conversion errs early: an item too many is less harmful
/// than an item missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Birth {
    pub time: Time,
    pub wall: Timestamp,
    pub(crate) manager_wall: Timestamp,
    /// It has been through a restart, so `time` rests on a wall clock that may have been stepped.
    pub(crate) is_reckoned: bool,
    /// By how much the conversions may have erred.
    #[serde(default, skip_serializing_if = "Duration::is_zero")]
    pub(crate) slack: Duration,
    /// How much earlier restarts have made `time`, on the word of a wall clock that may have jumped forward.
    #[serde(default, skip_serializing_if = "Duration::is_zero")]
    downtime: Duration,
    /// Only on a link: the latest that it can have been, in the sender's running time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    latest_at_sender: Option<Time>,
}

/// How long a set-up may take to find its services, and again to link them.
/// Long enough for a link that has silently died to be noticed, and for several round trips on a slow one.
pub const SETUP_LIMIT: Duration = Duration::from_secs(10);
/// How long a set-up waits for a producer that it can do without. A flow that is opened later goes by the birth.
pub const STRAGGLER_LIMIT: Duration = Duration::from_secs(2);
const UNMEASURED_ROUND_TRIP: Duration = Duration::from_secs(1);
/// Two readings of a pair of clocks may differ by this much though neither was stepped.
const CLOCK_JITTER: Duration = Duration::from_millis(100);
/// A clock that has gone back by less is taken to have been corrected, and by no more than this.
pub(crate) const CLOCK_CORRECTION: Duration = Duration::from_secs(5 * 60);
/// Before anything, with room left for any conversion.
const LONG_AGO: Time = Time::from_micros(i64::MIN / 4);

impl Birth {
    /// The most time that can have passed since, unseen by the provider that holds this.
    pub fn time_away(&self) -> Duration {
        self.slack.saturating_add(self.downtime)
    }

    /// By its manager's clock, as that read then.
    pub fn manager_wall(&self) -> Timestamp {
        self.manager_wall
    }

    pub fn at(now: Now) -> Birth {
        Birth {
            time: now.time,
            wall: now.wall,
            manager_wall: now.wall,
            is_reckoned: false,
            slack: Duration::ZERO,
            downtime: Duration::ZERO,
            latest_at_sender: None,
        }
    }

    /// Call on one that is about to be sent over a link.
    pub fn leave(&mut self, link: &Link) {
        self.latest_at_sender = Some(self.time + self.slack);
        self.time = link.peer_time(self.time);
        self.slack = self.slack.saturating_add(link.round_trip().unwrap_or(UNMEASURED_ROUND_TRIP));
    }

    pub(crate) fn earlier_by(self, span: Duration) -> Birth {
        let (wall, manager_wall) = (self.wall.saturating_sub(span), self.manager_wall.saturating_sub(span));
        Birth { time: self.time - span, wall, manager_wall, ..self }
    }

    /// When our wall clock read what the manager's did, if a correction could explain that; or else the earliest that one could.
    pub(crate) fn by_own_clock(&self, now: Now) -> Time {
        let plausible = self.time - CLOCK_CORRECTION..self.time + CLOCK_CORRECTION;
        Some(now.time_at(self.manager_wall)).filter(|time| plausible.contains(time)).unwrap_or(plausible.start)
    }

    /// The latest that it can have been, by running time and by any wall clock.
    pub(crate) fn latest(&self) -> (Time, Timestamp) {
        (self.time + self.slack, self.wall.saturating_add(self.slack).max(self.manager_wall))
    }

    /// Whether our wall clock and the manager's are further apart than a correction could explain.
    pub(crate) fn have_clocks_parted(&self) -> bool {
        Duration::from_micros(self.wall.as_micros().abs_diff(self.manager_wall.as_micros())) > CLOCK_CORRECTION
    }

    /// The latest that it can have been, whatever any wall clock did.
    pub(crate) fn latest_by_running_time(&self) -> Time {
        self.time + self.time_away()
    }

    /// Call on one that a peer sent, once `time` is in our running time.
    pub fn arrive(&mut self, link: &Link, now: Now) {
        // The sender's sample of our clock may have been held up for far longer than a round trip.
        if let Some(latest) = self.latest_at_sender.take().and_then(|latest| link.own_time(latest)) {
            self.slack = self.slack.max(latest.since(self.time));
        }
        self.wall = now.wall_at(self.time);
    }

    /// Call on one read from disk: running time stood still while this provider was down, and others' did not.
    pub fn resume(&mut self, now: Now) {
        let reckoned = now.time_at(self.wall);
        let (recorded, clock_went_back) = (self.time, reckoned.since(self.time) > CLOCK_JITTER);
        self.time = match reckoned.since(self.time) {
            behind if behind <= CLOCK_JITTER => reckoned.min(self.time),
            behind if behind <= CLOCK_CORRECTION => self.time - CLOCK_CORRECTION,
            // By a clock that has gone far back there is no telling how long that was.
            _ => LONG_AGO,
        };
        let doubt = if clock_went_back { &mut self.slack } else { &mut self.downtime };
        *doubt = doubt.saturating_add(recorded.since(self.time));
        (self.wall, self.is_reckoned) = (self.wall.min(now.wall_at(self.time)), true);
    }
}
