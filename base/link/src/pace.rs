//! How much a link may have on its way, and how long it waits for an answer.
//!
//! What is in a socket's buffer cannot be overtaken, so the window is what the link was seen to deliver in one round
//! trip and a little more. The rest waits in lanes and logs, where priority still counts.

use std::collections::VecDeque;
use std::time::Duration;

use hourglass_model::codec::Garbled;
use hourglass_model::time::Time;

use super::frame::{Haste, MAX_FRAGMENTS_BYTES};

pub(super) const MIN_WINDOW: usize = 4 << 10;
/// For a link that takes over a second to carry [`MIN_WINDOW`].
const CRAWLING_WINDOW: usize = 1 << 10;
const FIRST_WINDOW: usize = 8 << 10;
/// A first answer this late may mean such a link.
const SLOW_START: Duration = Duration::from_millis(500);
/// What may stand between an alert and the wire.
const MAX_PIECE_BYTES: usize = 16 << 10;
const FAST_ROUND_TRIP: Duration = Duration::from_millis(10);
const MAX_WINDOW: usize = 4 << 20;
/// The queue that is allowed to stand at the bottleneck, unless half the round trip is more.
const QUEUE_ALLOWANCE: Duration = Duration::from_millis(100);
/// If the rate falls, that queue takes as many times longer to pass, and an alert waits behind it.
const ALERT_QUEUE_ALLOWANCE: Duration = Duration::from_millis(25);
/// A link that stalls and then delivers in a burst would stand idle with so short a queue.
const BURSTY_QUEUE_ALLOWANCE: Duration = Duration::from_millis(250);
/// Outlasts three TCP retransmissions (200, 400 and 800 ms), and a busy peer's pause.
const BASE_PATIENCE: Duration = Duration::from_millis(2250);
const UNMEASURED_PATIENCE: Duration = Duration::from_secs(4);
pub(super) const MAX_PATIENCE: Duration = Duration::from_secs(30);
/// A route can get longer, so the shortest round trip is only remembered for so long.
const SHORTEST_MEMORY: Duration = Duration::from_secs(60);
/// TCP's shortest wait before it sends a lost packet again.
const STALL: Duration = Duration::from_millis(200);
/// So many stalls within that time are a link that loses packets, and not a few short cuts.
const LOSSY_STALLS: usize = 8;
const STALL_MEMORY: Duration = Duration::from_secs(60);
/// So many small frames still fit the smallest credit that a flow has.
const TRICKLE_FRAMES: usize = 16;

pub(super) struct Pace {
    window: usize,
    expects_alerts: bool,
    /// In bytes a second. It fades, but not as fast as losses pull single samples down.
    best_rate: usize,
    /// When each of the latest ended, and how long it had lasted.
    stalls: VecDeque<(Time, Duration)>,
    loss_patience: Duration,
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
    haste: Haste,
    delivered_before: u64,
    /// A link that was not kept busy says nothing about how much more, or less, it could carry.
    window_was_used: bool,
}

struct RoundTrips {
    smoothed: Duration,
    variation: Duration,
    shortest: Duration,
    shortest_at: Time,
}

impl Pace {
    pub(super) fn new(now: Time) -> Pace {
        Pace {
            window: FIRST_WINDOW,
            expects_alerts: false,
            best_rate: 0,
            stalls: VecDeque::new(),
            loss_patience: Duration::ZERO,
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

    /// Small on a slow link, where 16 KiB would take longer to send than the queue that is allowed, or even the patience.
    pub(super) fn fragment(&self) -> usize {
        (self.window / 4).clamp(CRAWLING_WINDOW / 2, MAX_PIECE_BYTES)
    }

    /// How much to put in a frame, if the last shrank so many times. That may not hold, which only a fast link can afford.
    pub(super) fn frame_load(&self, shrinkage: usize) -> usize {
        let is_fast = self.round_trip().is_some_and(|round_trip| round_trip < FAST_ROUND_TRIP);
        (self.fragment() * shrinkage.clamp(1, if is_fast { 16 } else { 1 })).min(MAX_FRAGMENTS_BYTES)
    }

    /// Whether so little is on its way that a late acknowledgement would hold nothing up.
    pub(super) fn can_wait_for(&self, bytes: usize) -> bool {
        self.in_flight.len() < TRICKLE_FRAMES && self.in_flight_bytes + bytes < self.window.min(MIN_WINDOW) / 4
    }

    pub(super) fn on_sent(&mut self, now: Time, bytes: usize, haste: Haste) {
        self.in_flight_bytes += bytes;
        let window_was_used = self.in_flight_bytes * 2 >= self.window;
        let delivered_before = self.delivered_bytes;
        self.in_flight.push_back(SentFrame { at: now, bytes, haste, delivered_before, window_was_used });
    }

    pub(super) fn on_acknowledged(&mut self, now: Time, frames: u64, delay: Duration) -> Result<(), Garbled> {
        if frames > self.in_flight.len() as u64 {
            return Err(Garbled::new("it acknowledges frames that were never sent"));
        }
        let bytes: usize = self.in_flight.iter().take(frames as usize).map(|frame| frame.bytes).sum();
        let held = self.awaited().filter(|frame| frame.haste == Haste::Leisurely).and_then(|it| it.haste.allowance());
        let waited = self.waiting_since().map_or(Duration::ZERO, |since| now.since(since + held.unwrap_or_default()));
        let Some(newest) = self.in_flight.drain(..frames as usize).next_back() else { return Ok(()) };
        self.in_flight_bytes -= bytes;
        self.delivered_bytes += bytes as u64;
        (self.last_progress, self.confirmed) = (now, self.confirmed.max(now - delay));
        self.newest_acknowledged = Some(newest.at);

        let elapsed = now.since(newest.at);
        if self.round_trips.is_none() && elapsed > SLOW_START {
            self.window = CRAWLING_WINDOW * 2;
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
            .clamp(self.best_rate.clamp(CRAWLING_WINDOW, MIN_WINDOW), MAX_WINDOW);
        }
        Ok(())
    }

    /// TCP doubles its wait each time that one packet is lost again, so a lossy link gets two more such tries than it
    /// has lately needed. The two longest stalls do not count, since they may have been cuts.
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
        self.loss_patience = if lengths.len() < LOSSY_STALLS { Duration::ZERO } else { lengths[lengths.len() - 3] * 5 };
    }

    /// Smooths as TCP does (RFC 6298). Gives the shortest recent round trip.
    fn measure(&mut self, now: Time, sample: Duration) -> Duration {
        let first = RoundTrips { smoothed: sample, variation: sample / 2, shortest: sample, shortest_at: now };
        let trips = self.round_trips.get_or_insert(first);
        trips.variation = (trips.variation * 3 + trips.smoothed.abs_diff(sample)) / 4;
        trips.smoothed = (trips.smoothed * 7 + sample) / 8;
        // Our own queue lengthens a sample, so only one taken with little in flight may raise the shortest.
        let stale = now.since(trips.shortest_at) > SHORTEST_MEMORY && self.in_flight_bytes <= MIN_WINDOW;
        if sample <= trips.shortest || stale {
            (trips.shortest, trips.shortest_at) = (sample, now);
        }
        trips.shortest
    }

    pub(super) fn round_trip(&self) -> Option<Duration> {
        self.round_trips.as_ref().map(|trips| trips.smoothed)
    }

    pub(super) fn patience(&self) -> Duration {
        let measured = |trips: &RoundTrips| BASE_PATIENCE + trips.smoothed * 2 + trips.variation * 2;
        self.round_trips.as_ref().map_or(UNMEASURED_PATIENCE, measured).max(self.loss_patience).min(MAX_PATIENCE)
    }

    /// A link that makes any progress is alive, however long its queue.
    pub(super) fn gives_up_at(&self) -> Time {
        self.waiting_since().map_or(Time::NEVER, |since| since + self.patience())
    }

    fn waiting_since(&self) -> Option<Time> {
        self.awaited().map(|oldest| oldest.at.max(self.last_progress))
    }

    /// The oldest frame that the peer owes an answer to.
    fn awaited(&self) -> Option<&SentFrame> {
        self.in_flight.iter().find(|frame| frame.haste != Haste::None)
    }

    /// Since when the link has not been seen to work, unless an answer is awaited.
    pub(super) fn idle_since(&self) -> Option<Time> {
        self.awaited().is_none().then_some(self.confirmed)
    }

    pub(super) fn is_all_acknowledged(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Within which a prompt answer nearly always comes. On a fast link it is less than [`STALL`].
    pub(super) fn answer_time(&self) -> Duration {
        let measured = |trips: &RoundTrips| STALL / 2 + trips.smoothed + trips.variation * 4;
        self.round_trips.as_ref().map_or(UNMEASURED_PATIENCE, measured)
    }

    /// When the newest frame that the peer has acknowledged was sent.
    pub(super) fn newest_acknowledged(&self) -> Option<Time> {
        self.newest_acknowledged
    }
}
