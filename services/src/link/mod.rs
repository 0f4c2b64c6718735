//! One connection to a peer, shared by every circuit: messages in, compressed frames out, and one heartbeat.
//!
//! Each end judges the link by what it hears acknowledged, not by what it hears, so a cut in either direction shows at
//! both ends. Any frame that carries data is a heartbeat too.

mod frame;
mod lanes;
mod pace;
mod remnants;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use frame::{Frame, FrameReader, FrameWriter, Payload};
pub use lanes::Lane;
use lanes::{Inbound, Outbound};
use pace::Pace;
pub use remnants::Remnant;
use remnants::Remnants;

use crate::codec::Garbled;
use crate::time::Time;

/// Long enough for a sync to end and its acknowledgement to share the frame; short beside any timeout.
const ACK_DELAY: Duration = Duration::from_millis(20);
/// With this much unacknowledged the peer's smallest window is half used, so it is told at once.
const ACK_AT_ONCE_BYTES: usize = pace::MIN_WINDOW / 2;
/// A link that has just failed is watched this closely, and less so for as long as it then holds.
const WATCHFUL_INTERVAL: Duration = Duration::from_millis(500);
/// With [`Pace::patience`], this keeps an outage on a fast link from going unnoticed for 5 s.
const STEADY_INTERVAL: Duration = Duration::from_millis(1500);
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
/// A busy link needs no heartbeats, but the two clocks still drift apart.
const CLOCK_INTERVAL: Duration = Duration::from_secs(30);
const CLOCK_SAMPLES: usize = 4;
/// A peer that cannot hear us stops sending, so this is all that a backlog adds to noticing a cut on a fast link.
const BACKLOG_PAUSE: Duration = Duration::from_secs(1);
/// Until a peer is known to be a member, it may make us hold no more than this.
const STRANGER_MESSAGE_BYTES: usize = 64 << 10;
/// The largest item that a provider can be set to accept, and room for what travels with it.
const MEMBER_MESSAGE_BYTES: usize = 72 << 20;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LinkError {
    #[error("it sent a garbled frame: {0}")]
    Garbled(#[from] Garbled),
    #[error("it speaks wire format {oldest} to {newest} and this provider speaks {ours}; upgrade the older of the two")]
    Version { oldest: u8, newest: u8, ours: u8 },
    #[error("it has acknowledged nothing for {:.1} s", .0.as_secs_f64())]
    Silent(Duration),
    #[error("it takes messages more slowly than they arise")]
    Overflow,
    #[error("compression failed: {0}")]
    Compression(String),
}

/// After any call, [`transmit`](Link::transmit), and then wait for [`deadline`](Link::deadline).
pub struct Link {
    reader: FrameReader,
    writer: FrameWriter,
    outbound: Outbound,
    inbound: Inbound,
    remnants: Remnants,
    pace: Pace,
    opened: Time,
    watchful: bool,
    next_clock: Time,
    unacked: Option<Unacked>,
    /// When a frame arrived that left a message unfinished, so that the next was sent right behind it.
    mid_message_at: Option<Time>,
    /// Until when the peer's backlog is expected to go on arriving. Its acknowledgements may be queued behind that.
    backlog_until: Time,
    /// The peer's clock minus ours. Each sample is too low by the time that it spent on the way.
    clock_offsets: VecDeque<i64>,
}

/// Frames that were received and not yet acknowledged.
struct Unacked {
    frames: u64,
    bytes: usize,
    last_arrival: Time,
    due: Time,
}

impl Link {
    /// `watchful` says that the last link to this peer failed lately.
    pub fn new(now: Time, watchful: bool) -> Link {
        Link {
            reader: FrameReader::default(),
            writer: FrameWriter::default(),
            outbound: Outbound::default(),
            inbound: Inbound::new(STRANGER_MESSAGE_BYTES),
            remnants: Remnants::default(),
            pace: Pace::new(now),
            opened: now,
            watchful,
            next_clock: now,
            unacked: None,
            mid_message_at: None,
            backlog_until: now,
            clock_offsets: VecDeque::new(),
        }
    }

    /// The peer has proved to be a member, whose earlier links left these remnants.
    pub fn admit(&mut self, remnants: Vec<Remnant>) {
        self.inbound.limit = MEMBER_MESSAGE_BYTES;
        self.remnants.offer(remnants).for_each(|offer| self.outbound.offer(&offer));
    }

    /// What a dead link leaves for the next one to the same peer, oldest first.
    pub fn leave_remnants(&mut self) -> Vec<Remnant> {
        self.remnants.leave(&self.inbound.partial)
    }

    /// From now on less may wait in the socket, where an alert cannot pass it.
    pub fn expect_alerts(&mut self) {
        self.pace.expect_alerts();
    }

    /// Messages arrive in order within a lane. Past a bound on what is queued, `transmit` fails.
    pub fn send(&mut self, lane: Lane, message: Bytes) {
        self.outbound.push(lane, message);
    }

    pub fn is_idle(&self, lane: Lane) -> bool {
        self.outbound.is_idle(lane)
    }

    /// How large a message to make for `lane` now, if any. Data waits in its log rather than here, where what is more
    /// urgent could not pass it in the same lane.
    pub fn appetite(&self, lane: Lane) -> Option<usize> {
        let hungry = self.pace.has_room() && self.outbound.bytes_through(lane) < self.pace.fragment();
        hungry.then(|| self.pace.window().clamp(16 << 10, 256 << 10))
    }

    pub fn receive(&mut self, bytes: &[u8]) {
        self.reader.push(bytes);
    }

    /// The next whole message among the bytes received.
    pub fn next_message(&mut self, now: Time) -> Result<Option<Bytes>, LinkError> {
        loop {
            if let Some(message) = self.inbound.pop() {
                return Ok(Some(message));
            }
            let Some((frame, wire_bytes)) = self.reader.next()? else { return Ok(None) };
            self.pace.on_acknowledged(now, frame.acknowledges, frame.ack_delay)?;
            let urgent = match frame.payload {
                Payload::None => continue,
                Payload::Heartbeat(clock) => {
                    self.clock_offsets.truncate(CLOCK_SAMPLES - 1);
                    self.clock_offsets.push_front(clock.as_micros().saturating_sub(now.as_micros()));
                    true
                }
                Payload::Fragments(fragments) => {
                    self.inbound.push(fragments, &mut self.remnants)?;
                    self.note_backlog(now);
                    false
                }
            };
            let due = now + ACK_DELAY;
            let unacked = self.unacked.get_or_insert(Unacked { frames: 0, bytes: 0, last_arrival: now, due });
            unacked.frames += 1;
            unacked.bytes += wire_bytes;
            unacked.last_arrival = now;
            if urgent || unacked.bytes >= ACK_AT_ONCE_BYTES {
                unacked.due = now;
            }
        }
    }

    fn note_backlog(&mut self, now: Time) {
        let before = std::mem::replace(&mut self.mid_message_at, self.inbound.is_in_mid_message().then_some(now));
        if let Some(before) = before.or(self.mid_message_at) {
            self.pace.note_wait(now, now.since(before));
            self.backlog_until = self.backlog_until.max(now + BACKLOG_PAUSE.max(now.since(before) * 3));
        }
    }

    fn gives_up_at(&self) -> Time {
        let unanswered = self.pace.gives_up_at();
        self.backlog_until.clamp(unanswered, unanswered + pace::MAX_PATIENCE)
    }

    /// What should be written to the connection now, in pieces that are each soon sent at the link's pace.
    pub fn transmit(&mut self, now: Time) -> Result<Vec<Vec<u8>>, LinkError> {
        if self.gives_up_at() <= now {
            return Err(LinkError::Silent(self.pace.patience()));
        }
        if self.outbound.is_overflowing() {
            return Err(LinkError::Overflow);
        }
        self.remnants.expire(now.since(self.opened));
        let mut pieces = Vec::new();
        // A heartbeat that is nearly due rides with the acknowledgement of the peer's, which saves a packet.
        let ack_due = self.unacked.as_ref().is_some_and(|unacked| unacked.due <= now);
        let early = if ack_due { self.interval(now) / 4 } else { Duration::ZERO };
        if self.next_clock <= now || (self.outbound.is_empty() && self.heartbeat_due() <= now + early) {
            self.next_clock = now + CLOCK_INTERVAL;
            self.write(now, Payload::Heartbeat(now), &mut pieces)?;
        }
        while self.pace.has_room() && !self.outbound.is_empty() {
            let fragments = self.outbound.fragments(self.pace.fragment(), &mut self.remnants);
            self.write(now, Payload::Fragments(&fragments), &mut pieces)?;
        }
        if ack_due && self.unacked.is_some() {
            self.write(now, Payload::None, &mut pieces)?;
        }
        Ok(pieces)
    }

    fn write(&mut self, now: Time, payload: Payload<'_>, pieces: &mut Vec<Vec<u8>>) -> Result<(), LinkError> {
        let (acknowledges, ack_delay) = self
            .unacked
            .take()
            .map_or((0, Duration::ZERO), |unacked| (unacked.frames, now.since(unacked.last_arrival)));
        let mut out = pieces.pop_if(|piece| piece.len() < self.pace.fragment() / 2).unwrap_or_default();
        let (numbered, before) = (!matches!(payload, Payload::None), out.len());
        self.writer.write(&Frame { acknowledges, ack_delay, payload }, &mut out)?;
        if numbered {
            self.pace.on_sent(now, out.len() - before);
        }
        pieces.push(out);
        Ok(())
    }

    pub fn deadline(&self) -> Time {
        let ack = self.unacked.as_ref().map_or(Time::NEVER, |unacked| unacked.due);
        ack.min(self.heartbeat_due()).min(self.next_clock).min(self.gives_up_at())
    }

    /// Sends a heartbeat at once, to learn whether the peer is still there.
    pub fn probe(&mut self, now: Time) {
        self.next_clock = now;
    }

    /// Whether the peer has acknowledged a frame that was sent at `time` or later.
    pub fn has_answered_since(&self, time: Time) -> bool {
        self.pace.newest_acknowledged() >= Some(time)
    }

    pub fn round_trip(&self) -> Option<Duration> {
        self.pace.round_trip()
    }

    /// The peer's running time at our `time`: never later than the truth, but for drift.
    pub fn peer_time(&self, time: Time) -> Time {
        let offset = self.clock_offsets.iter().max();
        Time::from_micros(offset.map_or(i64::MIN, |offset| time.as_micros().saturating_add(*offset)))
    }

    fn heartbeat_due(&self) -> Time {
        self.pace.idle_since().map_or(Time::NEVER, |since| since + self.interval(since))
    }

    fn interval(&self, now: Time) -> Duration {
        let relaxed = if self.watchful { WATCHFUL_INTERVAL + now.since(self.opened) / 20 } else { STEADY_INTERVAL };
        let slow_link = self.pace.round_trip().unwrap_or_default() * 4;
        relaxed.min(STEADY_INTERVAL).max(slow_link).min(LONGEST_INTERVAL)
    }
}
