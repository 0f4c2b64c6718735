//! When a link sends heartbeats, and which of them want an answer.
//!
//! On an idle link the dialer beats and the listener answers with a beat that the dialer's next acknowledges, so one
//! exchange serves both. That would leave the listener a whole interval behind in noticing that it is not heard. So a
//! beat that gets no answer is soon followed by a second, which shows the listener that its answer went astray.

use std::time::Duration;

use hourglass_model::time::Time;

use super::frame::Haste;
use super::pace::Pace;

/// A link that has just failed is watched this closely, and less so for as long as it then holds.
pub(super) const WATCHFUL_INTERVAL: Duration = Duration::from_millis(500);
/// With [`Pace::patience`], this keeps an outage on a fast link from going unnoticed for 5 s.
pub(super) const STEADY_INTERVAL: Duration = Duration::from_millis(2400);
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
/// A busy link needs no heartbeats, but the two clocks still drift apart.
const CLOCK_INTERVAL: Duration = Duration::from_secs(30);

/// How a link came about.
#[derive(Clone, Copy, Default)]
pub struct Outset {
    pub is_dialer: bool,
    /// The last link to this peer failed lately.
    pub is_watchful: bool,
}

pub(super) struct Pulse {
    outset: Outset,
    opened: Time,
    next_clock: Time,
    /// A beat that the peer is owed in answer to its own.
    answer: Option<Haste>,
    answered: Time,
    /// When a beat was sent that is to be followed by a second, unless it is answered.
    unanswered: Option<Time>,
}

impl Pulse {
    pub(super) fn new(now: Time, outset: Outset) -> Pulse {
        Pulse { outset, opened: now, next_clock: now, answer: None, answered: now, unanswered: None }
    }

    pub(super) fn probe(&mut self, now: Time) {
        self.next_clock = now;
    }

    /// The peer wants an answer to a beat. `pace` has had the acknowledgement that came with it.
    pub(super) fn on_beat(&mut self, pace: &Pace) {
        self.answer = pace.idle_since().map(|_| if pace.is_all_acknowledged() { Haste::None } else { Haste::Prompt });
    }

    /// The beat to send now, if any. `is_busy` says that data is about to go, and `is_acknowledging` that a frame is.
    pub(super) fn take(&mut self, now: Time, pace: &Pace, is_busy: bool, is_acknowledging: bool) -> Option<Haste> {
        self.unanswered.take_if(|sent| pace.newest_acknowledged() >= Some(*sent));
        let answer = self.answer.take().filter(|_| !is_busy);
        // A beat that is nearly due rides with an acknowledgement, which saves a packet.
        let early = if is_acknowledging { self.interval(now, pace) / 4 } else { Duration::ZERO };
        let haste = if self.next_clock <= now || (answer.is_none() && !is_busy && self.due(pace) <= now + early) {
            self.unanswered = pace.idle_since().map(|_| now);
            Haste::Prompt
        } else if self.unanswered.take_if(|sent| *sent + pace.answer_time() <= now).is_some() {
            Haste::Prompt
        } else {
            answer.inspect(|_| self.answered = now)?
        };
        self.next_clock = now + CLOCK_INTERVAL;
        Some(haste)
    }

    pub(super) fn deadline(&self, pace: &Pace) -> Time {
        let second = self.unanswered.map_or(Time::NEVER, |sent| sent + pace.answer_time());
        self.due(pace).min(self.next_clock).min(second)
    }

    fn due(&self, pace: &Pace) -> Time {
        let Some(since) = pace.idle_since().map(|since| since.max(self.answered)) else { return Time::NEVER };
        let lag = if self.outset.is_dialer { Duration::ZERO } else { pace.answer_time() };
        since + self.interval(since, pace) + lag
    }

    pub(super) fn interval(&self, now: Time, pace: &Pace) -> Duration {
        let watchful = WATCHFUL_INTERVAL + now.since(self.opened) / 20;
        let relaxed = if self.outset.is_watchful { watchful.min(STEADY_INTERVAL) } else { STEADY_INTERVAL };
        relaxed.max(pace.round_trip().unwrap_or_default() * 4).min(LONGEST_INTERVAL)
    }
}
