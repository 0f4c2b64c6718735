//! When a link sends heartbeats, and which of them ask for an answer.
//!
//! On an idle link the dialer sends a heartbeat, and the listener answers with its own, which the dialer's next
//! heartbeat acknowledges. One exchange thus serves both ends, but the listener would be a whole interval late in
//! noticing that it is not heard. So a heartbeat that gets no answer is soon followed by a second, which shows the
//! listener that its answer was lost.

use std::time::Duration;

use hourglass_model::time::Time;

use super::frame::AckUrgency;
use super::pacer::Pacer;

/// The heartbeat interval right after a link has failed. It grows for as long as the new link stays up.
pub(super) const INTERVAL_AFTER_FAILURE: Duration = Duration::from_millis(500);
/// With [`Pacer::timeout`], this keeps an outage on a fast link from going unnoticed for 5 s.
pub(super) const STEADY_INTERVAL: Duration = Duration::from_millis(2400);
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
/// A busy link needs no heartbeats, but the two clocks still drift apart.
const CLOCK_INTERVAL: Duration = Duration::from_secs(30);

/// How a link was opened.
#[derive(Clone, Copy, Default)]
pub struct LinkStart {
    pub is_dialer: bool,
    /// The previous link to this peer failed recently, so heartbeats start more often.
    pub failed_recently: bool,
}

pub(super) struct Heartbeats {
    outset: LinkStart,
    opened: Time,
    next_clock: Time,
    /// A heartbeat to send in answer to the peer's.
    answer: Option<AckUrgency>,
    answered: Time,
    /// When a heartbeat was sent that will be repeated unless it is acknowledged.
    unanswered: Option<Time>,
}

impl Heartbeats {
    pub(super) fn new(now: Time, outset: LinkStart) -> Heartbeats {
        Heartbeats { outset, opened: now, next_clock: now, answer: None, answered: now, unanswered: None }
    }

    pub(super) fn probe(&mut self, now: Time) {
        self.next_clock = now;
    }

    /// The peer sent a heartbeat that asks for an answer. `pacer` has already seen the acknowledgement in the same
    /// frame.
    pub(super) fn on_heartbeat(&mut self, pacer: &Pacer) {
        self.answer =
            pacer.idle_since().map(|_| if pacer.is_all_acknowledged() { AckUrgency::None } else { AckUrgency::Prompt });
    }

    /// The heartbeat to send now, if any. `is_busy` means that data is about to be sent, and `is_acknowledging` that an
    /// acknowledgement is.
    pub(super) fn take(
        &mut self,
        now: Time,
        pacer: &Pacer,
        is_busy: bool,
        is_acknowledging: bool,
    ) -> Option<AckUrgency> {
        self.unanswered.take_if(|sent| pacer.newest_acknowledged() >= Some(*sent));
        let answer = self.answer.take().filter(|_| !is_busy);
        // A heartbeat that is nearly due is sent early with an acknowledgement, which saves a packet.
        let early = if is_acknowledging { self.interval(now, pacer) / 4 } else { Duration::ZERO };
        let urgency = if self.next_clock <= now || (answer.is_none() && !is_busy && self.due(pacer) <= now + early) {
            self.unanswered = pacer.idle_since().map(|_| now);
            AckUrgency::Prompt
        } else if self.unanswered.take_if(|sent| *sent + pacer.answer_time() <= now).is_some() {
            AckUrgency::Prompt
        } else {
            answer.inspect(|_| self.answered = now)?
        };
        self.next_clock = now + CLOCK_INTERVAL;
        Some(urgency)
    }

    pub(super) fn deadline(&self, pacer: &Pacer) -> Time {
        let second = self.unanswered.map_or(Time::NEVER, |sent| sent + pacer.answer_time());
        self.due(pacer).min(self.next_clock).min(second)
    }

    fn due(&self, pacer: &Pacer) -> Time {
        let Some(since) = pacer.idle_since().map(|since| since.max(self.answered)) else { return Time::NEVER };
        let lag = if self.outset.is_dialer { Duration::ZERO } else { pacer.answer_time() };
        since + self.interval(since, pacer) + lag
    }

    pub(super) fn interval(&self, now: Time, pacer: &Pacer) -> Duration {
        let watchful = INTERVAL_AFTER_FAILURE + now.since(self.opened) / 20;
        let relaxed = if self.outset.failed_recently { watchful.min(STEADY_INTERVAL) } else { STEADY_INTERVAL };
        relaxed.max(pacer.round_trip().unwrap_or_default() * 4).min(LONGEST_INTERVAL)
    }
}
