//! The acknowledgement that a link has yet to send to its peer.

use std::time::Duration;

use hourglass_model::time::Time;

use super::frame::AckUrgency;
use super::pacer::MIN_WINDOW;

/// With this much unacknowledged, the peer's smallest window is half used, so the acknowledgement is sent at once.
const AT_ONCE_BYTES: usize = MIN_WINDOW / 2;

pub(super) struct PendingAck {
    frames: u64,
    bytes: usize,
    last_arrival: Time,
    /// When the acknowledgement must be sent, unless another frame has carried it by then.
    pub(super) due: Time,
    /// Whether all the unacknowledged frames allow a delayed acknowledgement.
    pub(super) may_delay: bool,
}

impl Default for PendingAck {
    fn default() -> PendingAck {
        PendingAck { frames: 0, bytes: 0, last_arrival: Time::ZERO, due: Time::NEVER, may_delay: false }
    }
}

impl PendingAck {
    pub(super) fn add(&mut self, now: Time, wire_bytes: usize, urgency: AckUrgency) {
        self.frames += 1;
        self.bytes += wire_bytes;
        self.last_arrival = now;
        if let Some(max_delay) = urgency.max_delay() {
            self.may_delay = urgency == AckUrgency::Delayed && (self.may_delay || self.due == Time::NEVER);
            self.due = self.due.min(now + max_delay);
        }
        if self.bytes >= AT_ONCE_BYTES {
            self.due = now;
        }
    }

    /// How many frames to acknowledge, and how long ago the last of them came.
    pub(super) fn take(&mut self, now: Time) -> (u64, Duration) {
        let PendingAck { frames, last_arrival, .. } = std::mem::take(self);
        (frames, if frames == 0 { Duration::ZERO } else { now.since(last_arrival) })
    }
}
