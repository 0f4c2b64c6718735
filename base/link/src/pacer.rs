//! Congestion control and timeouts: how many bytes a link may have in flight, and how long it waits for an
//! acknowledgement.
//!
//! Bytes in a socket's buffer cannot be overtaken, so the window is only a little more than the link was seen to
//! deliver in one round trip. The rest waits in lanes and logs, where priority still counts.

use std::collections::VecDeque;
use std::time::Duration;

use hourglass_model::codec::Corrupt;
use hourglass_model::time::Time;

use super::frame::{AckUrgency, MAX_FRAGMENTS_BYTES};

pub(super) const MIN_WINDOW: usize = 4 << 10;
/// The window for a link that takes over a second to carry [`MIN_WINDOW`].
const SLOW_LINK_WINDOW: usize = 1 << 10;
const FIRST_WINDOW: usize = 8 << 10;
/// A first acknowledgement that takes this long suggests such a slow link.
const SLOW_START: Duration = Duration::from_millis(500);
/// The largest piece that an alert may have to wait behind.
const MAX_PIECE_BYTES: usize = 16 << 10;
const FAST_ROUND_TRIP: Duration = Duration::from_millis(10);
const MAX_WINDOW: usize = 4 << 20;
/// The queueing delay that is allowed at the bottleneck, unless half the round trip is more.
const QUEUE_ALLOWANCE: Duration = Duration::from_millis(100);
/// The shorter delay for a link with alerts. If the rate falls, the queue takes proportionally longer, and an alert
/// waits behind it.
const ALERT_QUEUE_ALLOWANCE: Duration = Duration::from_millis(25);
/// The longer delay for a link that stalls and then delivers in a burst, which a short queue would leave idle.
const BURSTY_QUEUE_ALLOWANCE: Duration = Duration::from_millis(250);
/// Outlasts three TCP retransmissions (200, 400 and 800 ms), and a busy peer's pause.
const BASE_TIMEOUT: Duration = Duration::from_millis(2250);
const UNMEASURED_TIMEOUT: Duration = Duration::from_secs(4);
pub(super) const MAX_TIMEOUT: Duration = Duration::from_secs(30);
/// A route can get longer, so the shortest round trip is only remembered for so long.
const SHORTEST_MEMORY: Duration = Duration::from_secs(60);
/// TCP's shortest wait before it sends a lost packet again.
const STALL: Duration = Duration::from_millis(200);
/// This many stalls within `STALL_MEMORY` mean that the link loses packets, and was not merely cut a few times.
const LOSSY_STALLS: usize = 8;
const STALL_MEMORY: Duration = Duration::from_secs(60);
/// This many small frames still fit in the smallest credit that a flow has.
const TRICKLE_FRAMES: usize = 16;

pub(super) struct Pacer {
    window: usize,
    expects_alerts: bool,
    /// In bytes a second. It decays, but more slowly than packet loss pulls single samples down.
    best_rate: usize,
    /// For each recent stall, when it ended and how long it lasted.
    stalls: VecDeque<(Time, Duration)>,
    loss_timeout: Duration,
    in_flight: VecDeque<SentFrame>,
    in_flight_bytes: usize,
    delivered_bytes: u64,
    last_progress: Time,
    /// When the peer is last known to have heard us, give or take a round trip.
    confirmed: Time,
    newest_acknowledged: Option<Time>,
    round_trips: Option<RoundTrips>,
}

struct SentFrame {
    at: Time,
    bytes: usize,
    urgency: AckUrgency,
    delivered_before: u64,
    /// Whether the window was at least half full. Otherwise the frame says nothing about the link's capacity.
    window_was_used: bool,
}

struct RoundTrips {
    smoothed: Duration,
    variation: Duration,
    shortest: Duration,
    shortest_at: Time,
}

impl Pacer {
    pub(super) fn new(now: Time) -> Pacer {
        Pacer {
            window: FIRST_WINDOW,
            expects_alerts: false,
            best_rate: 0,
            stalls: VecDeque::new(),
            loss_timeout: Duration::ZERO,
            in_flight: VecDeque::new(),
            in_flight_bytes: 0,
            delivered_bytes: 0,
            last_progress: now,
            confirmed: now,
            newest_acknowledged: None,
            round_trips: None,
        }
    }

    pub(super) fn expect_alerts(&mut self) {
        self.expects_alerts = true;
    }

    fn queue_allowance(&self) -> Duration {
        match (self.expects_alerts, self.stalls.len() > 1) {
            (true, false) => ALERT_QUEUE_ALLOWANCE,
            (false, true) => BURSTY_QUEUE_ALLOWANCE,
            _ => QUEUE_ALLOWANCE,
        }
    }

    pub(super) fn window(&self) -> usize {
        self.window
    }

    pub(super) fn has_room(&self) -> bool {
        self.in_flight_bytes < self.window
    }

    /// The fragment size. It is small on a slow link, where 16 KiB would take longer to send than the allowed queueing
    /// delay, or even the timeout.
    pub(super) fn fragment(&self) -> usize {
        (self.window / 4).clamp(SLOW_LINK_WINDOW / 2, MAX_PIECE_BYTES)
    }

    /// How many bytes to put in a frame, given the last frame's compression ratio. The next frame may compress worse,
    /// so only a fast link relies on the ratio.
    pub(super) fn frame_load(&self, compression_ratio: usize) -> usize {
        let is_fast = self.round_trip().is_some_and(|round_trip| round_trip < FAST_ROUND_TRIP);
        (self.fragment() * compression_ratio.clamp(1, if is_fast { 16 } else { 1 })).min(MAX_FRAGMENTS_BYTES)
    }

    /// Whether so little is in flight that a delayed acknowledgement would hold nothing up.
    pub(super) fn can_wait_for(&self, bytes: usize) -> bool {
        self.in_flight.len() < TRICKLE_FRAMES && self.in_flight_bytes + bytes < self.window.min(MIN_WINDOW) / 4
    }

    pub(super) fn on_sent(&mut self, now: Time, bytes: usize, urgency: AckUrgency) {
        self.in_flight_bytes += bytes;
        let window_was_used = self.in_flight_bytes * 2 >= self.window;
        let delivered_before = self.delivered_bytes;
        self.in_flight.push_back(SentFrame { at: now, bytes, urgency, delivered_before, window_was_used });
    }

    pub(super) fn on_acknowledged(&mut self, now: Time, frames: u64, delay: Duration) -> Result<(), Corrupt> {
        if frames > self.in_flight.len() as u64 {
            return Err(Corrupt::new("it acknowledges frames that were never sent"));
        }
        let bytes: usize = self.in_flight.iter().take(frames as usize).map(|frame| frame.bytes).sum();
        let held =
            self.awaited().filter(|frame| frame.urgency == AckUrgency::Delayed).and_then(|it| it.urgency.max_delay());
        let waited = self.waiting_since().map_or(Duration::ZERO, |since| now.since(since + held.unwrap_or_default()));
        let Some(newest) = self.in_flight.drain(..frames as usize).next_back() else { return Ok(()) };
        self.in_flight_bytes -= bytes;
        self.delivered_bytes += bytes as u64;
        self.last_progress = now;
        self.confirmed = self.confirmed.max(now - delay);
        self.newest_acknowledged = Some(newest.at);

        let elapsed = now.since(newest.at);
        if self.round_trips.is_none() && elapsed > SLOW_START {
            self.window = SLOW_LINK_WINDOW * 2;
        }
        let shortest = self.measure(now, elapsed.saturating_sub(delay));
        self.note_wait(now, waited);
        if newest.window_was_used {
            let allowed = shortest + self.queue_allowance().max(shortest / 2);
            let delivered = u128::from(self.delivered_bytes - newest.delivered_before);
            let carried_in = |time: Duration| {
                usize::try_from(delivered * time.as_micros() / elapsed.as_micros().max(1)).unwrap_or(usize::MAX)
            };
            let fitting = carried_in(allowed);
            self.best_rate = carried_in(Duration::from_secs(1)).max(self.best_rate - self.best_rate / 8);
            self.window = if elapsed <= allowed {
                fitting.clamp(self.window, self.window + bytes)
            } else {
                fitting.clamp(self.window.saturating_sub(bytes), self.window)
            }
            .clamp(self.best_rate.clamp(SLOW_LINK_WINDOW, MIN_WINDOW), MAX_WINDOW);
        }
        Ok(())
    }

    /// Records a stall, and lengthens the timeout of a lossy link. TCP doubles its wait each time the same packet is
    /// lost, so the timeout allows two more retries than the link has recently needed. The two longest stalls are
    /// ignored, since they may have been cuts.
    pub(super) fn note_wait(&mut self, now: Time, waited: Duration) {
        let Some(RoundTrips { shortest, .. }) = self.round_trips else { return };
        let before = self.stalls.len();
        self.stalls.retain(|(ended, _)| now.since(*ended) < STALL_MEMORY);
        if waited >= shortest + STALL {
            self.stalls.push_back((now, waited));
        } else if self.stalls.len() == before {
            return;
        }
        let mut lengths = Vec::from_iter(self.stalls.iter().map(|(_, length)| *length));
        lengths.sort_unstable();
        self.loss_timeout = if lengths.len() < LOSSY_STALLS { Duration::ZERO } else { lengths[lengths.len() - 3] * 5 };
    }

    /// Smooths the round trip as TCP does (RFC 6298). Returns the shortest recent round trip.
    fn measure(&mut self, now: Time, sample: Duration) -> Duration {
        let first = RoundTrips { smoothed: sample, variation: sample / 2, shortest: sample, shortest_at: now };
        let trips = self.round_trips.get_or_insert(first);
        trips.variation = (trips.variation * 3 + trips.smoothed.abs_diff(sample)) / 4;
        trips.smoothed = (trips.smoothed * 7 + sample) / 8;
        // Our own queue lengthens a sample, so only a sample taken with little in flight may raise the shortest round
        // trip.
        let stale = now.since(trips.shortest_at) > SHORTEST_MEMORY && self.in_flight_bytes <= MIN_WINDOW;
        if sample <= trips.shortest || stale {
            trips.shortest = sample;
            trips.shortest_at = now;
        }
        trips.shortest
    }

    pub(super) fn round_trip(&self) -> Option<Duration> {
        self.round_trips.as_ref().map(|trips| trips.smoothed)
    }

    pub(super) fn timeout(&self) -> Duration {
        let measured = |trips: &RoundTrips| BASE_TIMEOUT + trips.smoothed * 2 + trips.variation * 2;
        self.round_trips.as_ref().map_or(UNMEASURED_TIMEOUT, measured).max(self.loss_timeout).min(MAX_TIMEOUT)
    }

    /// When the link times out. Any acknowledgement restarts the timeout, however long the queue is.
    pub(super) fn times_out_at(&self) -> Time {
        self.waiting_since().map_or(Time::NEVER, |since| since + self.timeout())
    }

    fn waiting_since(&self) -> Option<Time> {
        self.awaited().map(|oldest| oldest.at.max(self.last_progress))
    }

    /// The oldest frame in flight that asked for an acknowledgement.
    fn awaited(&self) -> Option<&SentFrame> {
        self.in_flight.iter().find(|frame| frame.urgency != AckUrgency::None)
    }

    /// When the link was last seen to work, or `None` while an acknowledgement is awaited.
    pub(super) fn idle_since(&self) -> Option<Time> {
        self.awaited().is_none().then_some(self.confirmed)
    }

    pub(super) fn is_all_acknowledged(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// The time within which a prompt acknowledgement nearly always comes. On a fast link it is less than [`STALL`].
    pub(super) fn answer_time(&self) -> Duration {
        let measured = |trips: &RoundTrips| STALL / 2 + trips.smoothed + trips.variation * 4;
        self.round_trips.as_ref().map_or(UNMEASURED_TIMEOUT, measured)
    }

    /// When the newest frame that the peer has acknowledged was sent.
    pub(super) fn newest_acknowledged(&self) -> Option<Time> {
        self.newest_acknowledged
    }
}
