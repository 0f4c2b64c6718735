//! How much a link may have on its way, and how long it waits for an answer.
//!
//! What is in a socket's buffer cannot be overtaken, so the window is what the link was seen to deliver in one round
//! trip and a little more. The rest waits in lanes and logs, where priority still counts.

use std::collections::VecDeque;
use std::time::Duration;

use super::frame::MAX_FRAGMENTS_BYTES;
use crate::codec::Garbled;
use crate::time::Time;

pub(super) const MIN_WINDOW: usize = 4 << 10;
const FIRST_WINDOW: usize = 8 << 10;
const MAX_WINDOW: usize = 4 << 20;
/// The queue that is allowed to stand at the bottleneck, unless half the round trip is more.
const QUEUE_ALLOWANCE: Duration = Duration::from_millis(100);
/// Outlasts three TCP retransmissions (200, 400 and 800 ms), and a busy peer's pause.
const BASE_PATIENCE: Duration = Duration::from_millis(2250);
const UNMEASURED_PATIENCE: Duration = Duration::from_secs(4);
pub(super) const MAX_PATIENCE: Duration = Duration::from_secs(30);
/// A route can get longer, so the shortest round trip is only remembered for so long.
const SHORTEST_MEMORY: Duration = Duration::from_secs(60);

pub(super) struct Pace {
    window: usize,
    in_flight: VecDeque<SentFrame>,
    in_flight_bytes: usize,
    delivered_bytes: u64,
    last_progress: Time,
    newest_acknowledged: Option<Time>,
    round_trips: Option<RoundTrips>,
}

struct SentFrame {
    at: Time,
    bytes: usize,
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
            in_flight: VecDeque::new(),
            in_flight_bytes: 0,
            delivered_bytes: 0,
            last_progress: now,
            newest_acknowledged: None,
            round_trips: None,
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
        (self.window / 4).min(MAX_FRAGMENTS_BYTES)
    }

    pub(super) fn on_sent(&mut self, now: Time, bytes: usize) {
        self.in_flight_bytes += bytes;
        let window_was_used = self.in_flight_bytes * 2 >= self.window;
        self.in_flight.push_back(SentFrame { at: now, bytes, delivered_before: self.delivered_bytes, window_was_used });
    }

    pub(super) fn on_acknowledged(&mut self, now: Time, frames: u64, delay: Duration) -> Result<(), Garbled> {
        if frames > self.in_flight.len() as u64 {
            return Err(Garbled::new("it acknowledges frames that were never sent"));
        }
        let bytes: usize = self.in_flight.iter().take(frames as usize).map(|frame| frame.bytes).sum();
        let Some(newest) = self.in_flight.drain(..frames as usize).next_back() else { return Ok(()) };
        self.in_flight_bytes -= bytes;
        self.delivered_bytes += bytes as u64;
        self.last_progress = now;
        self.newest_acknowledged = Some(newest.at);

        let elapsed = now.since(newest.at);
        let shortest = self.measure(now, elapsed.saturating_sub(delay));
        if newest.window_was_used {
            let allowed = shortest + QUEUE_ALLOWANCE.max(shortest / 2);
            let delivered = u128::from(self.delivered_bytes - newest.delivered_before);
            let fitting = usize::try_from(delivered * allowed.as_micros() / elapsed.as_micros().max(1));
            let fitting = fitting.unwrap_or(MAX_WINDOW);
            self.window = if elapsed <= allowed {
                fitting.clamp(self.window, self.window + bytes)
            } else {
                fitting.clamp(self.window.saturating_sub(bytes), self.window)
            }
            .clamp(MIN_WINDOW, MAX_WINDOW);
        }
        Ok(())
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
        self.round_trips.as_ref().map_or(UNMEASURED_PATIENCE, measured).min(MAX_PATIENCE)
    }

    /// A link that makes any progress is alive, however long its queue.
    pub(super) fn gives_up_at(&self) -> Time {
        self.in_flight.front().map_or(Time::NEVER, |oldest| oldest.at.max(self.last_progress) + self.patience())
    }

    /// Since when nothing has been awaiting an answer.
    pub(super) fn idle_since(&self) -> Option<Time> {
        self.in_flight.is_empty().then_some(self.last_progress)
    }

    /// When the newest frame that the peer has acknowledged was sent.
    pub(super) fn newest_acknowledged(&self) -> Option<Time> {
        self.newest_acknowledged
    }
}
