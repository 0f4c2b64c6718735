//! The acknowledgement that a link owes its peer.

use std::time::Duration;

use hourglass_model::time::Time;

use super::frame::Haste;
use super::pace::MIN_WINDOW;

/// With this much unacknowledged the peer's smallest window is half used, so it is told at once.
const AT_ONCE_BYTES: usize = MIN_WINDOW / 2;

pub(super) struct Owed {
    frames: u64,
    bytes: usize,
    last_arrival: Time,
    /// When it must be sent, if nothing else has taken it along.
    pub(super) due: Time,
    /// Whether it is only for a trickle, whose sender is in no hurry.
    pub(super) is_leisurely: bool,
}

impl Default for Owed {
    fn default() -> Owed {
        Owed { frames: 0, bytes: 0, last_arrival: Time::ZERO, due: Time::NEVER, is_leisurely: false }
    }
}

impl Owed {
    pub(super) fn add(&mut self, now: Time, wire_bytes: usize, haste: Haste) {
        (self.frames, self.bytes, self.last_arrival) = (self.frames + 1, self.bytes + wire_bytes, now);
        if let Some(allowance) = haste.allowance() {
            self.is_leisurely = haste == Haste::Leisurely && (self.is_leisurely || self.due == Time::NEVER);
            self.due = self.due.min(now + allowance);
        }
        if self.bytes >= AT_ONCE_BYTES {
            self.due = now;
        }
    }

    /// How many frames to acknowledge, and how long ago the last of them came.
    pub(super) fn take(&mut self, now: Time) -> (u64, Duration) {
        let Owed { frames, last_arrival, .. } = std::mem::take(self);
        (frames, if frames == 0 { Duration::ZERO } else { now.since(last_arrival) })
    }
}
