//! One connection to a peer, shared by every circuit: messages in, compressed frames out, and one heartbeat.
//!
//! Each end judges the link by what it hears acknowledged, not by what it hears, so a cut in either direction shows at
//! both ends. Any frame that carries data is a heartbeat too.

mod frame;
mod lanes;
mod owed;
mod pace;
mod pulse;
mod remnants;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use hourglass_model::codec::Garbled;
use hourglass_model::time::Time;

use frame::{Frame, FrameReader, FrameWriter, Haste, Payload};
pub use lanes::Lane;
use lanes::{Inbound, Outbound};
use owed::Owed;
use pace::Pace;
pub use pulse::Outset;
use pulse::Pulse;
pub use remnants::Remnant;
use remnants::Remnants;

/// Receipts wait for company only up to this size, which is half of the smallest fragment.
const HELD_RECEIPT_BYTES: usize = 256;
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
    pulse: Pulse,
    owed: Owed,
    /// Whether all that waits to be sent is a few receipts.
    has_only_receipts: bool,
    last_data: Option<Time>,
    /// When a frame arrived that left a message unfinished, so that the next was sent right behind it.
    mid_message_at: Option<Time>,
    /// Until when the peer's backlog is expected to go on arriving. Its acknowledgements may be queued behind that.
    backlog_until: Time,
    /// The peer's clock minus ours. Each sample is too low by the time that it spent on the way.
    clock_offsets: VecDeque<i64>,
}

impl Link {
    pub fn new(now: Time, outset: Outset) -> Link {
        Link {
            reader: FrameReader::default(),
            writer: FrameWriter::default(),
            outbound: Outbound::default(),
            inbound: Inbound::new(STRANGER_MESSAGE_BYTES),
            remnants: Remnants::default(),
            pace: Pace::new(now),
            opened: now,
            pulse: Pulse::new(now, outset),
            owed: Owed::default(),
            has_only_receipts: false,
            last_data: None,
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
        self.has_only_receipts = false;
        self.outbound.push(lane, message);
    }

    /// For a message that only answers the peer's data. While that is a trickle, it waits a little for others.
    pub fn send_receipt(&mut self, lane: Lane, message: Bytes) {
        let is_among_receipts = self.has_only_receipts || self.outbound.is_empty();
        self.outbound.push(lane, message);
        self.has_only_receipts = is_among_receipts && self.outbound.bytes_through(Lane::Bulk) <= HELD_RECEIPT_BYTES;
    }

    /// Takes back the last receipt if it is still waiting, so that a later one can stand for both.
    pub fn withdraw_receipt(&mut self, lane: Lane) -> bool {
        self.has_only_receipts && self.outbound.withdraw(lane)
    }

    pub fn is_idle(&self, lane: Lane) -> bool {
        self.outbound.is_idle(lane)
    }

    /// How large a message to make for `lane` now, if any. Data waits in its log rather than here, where what is more
    /// urgent could not pass it in the same lane.
    pub fn appetite(&self, lane: Lane) -> Option<usize> {
        let hungry = self.pace.has_room() && self.outbound.bytes_through(lane) < self.pace.fragment();
        hungry
            .then(|| self.pace.window().max(2 * self.pace.frame_load(self.writer.shrinkage)).clamp(16 << 10, 256 << 10))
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
            if !matches!(frame.payload, Payload::None) {
                self.owed.add(now, wire_bytes, frame.haste);
            }
            match frame.payload {
                Payload::None => {}
                Payload::Heartbeat(clock) => {
                    self.clock_offsets.truncate(CLOCK_SAMPLES - 1);
                    self.clock_offsets.push_front(clock.as_micros().saturating_sub(now.as_micros()));
                    if frame.haste != Haste::None {
                        self.owed.due = now;
                        self.pulse.on_beat(&self.pace);
                    }
                }
                Payload::Fragments(fragments) => {
                    self.inbound.push(fragments, &mut self.remnants)?;
                    self.note_backlog(now);
                }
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
        let is_busy = !self.outbound.is_empty() && !self.has_only_receipts;
        let beat = self.pulse.take(now, &self.pace, is_busy, self.owed.due <= now);
        let holds_receipts = self.has_only_receipts && self.owed.is_leisurely && now < self.owed.due && beat.is_none();
        if let Some(haste) = beat {
            self.write(now, Payload::Heartbeat(now), haste, &mut pieces)?;
        }
        while self.pace.has_room() && !self.outbound.is_empty() && !holds_receipts {
            let fragments = self.outbound.fragments(self.pace.frame_load(self.writer.shrinkage), &mut self.remnants);
            let haste = self.haste_for(now, fragments.len());
            self.write(now, Payload::Fragments(&fragments), haste, &mut pieces)?;
        }
        if self.owed.due <= now {
            self.write(now, Payload::None, Haste::Prompt, &mut pieces)?;
        }
        Ok(pieces)
    }

    fn haste_for(&mut self, now: Time, bytes: usize) -> Haste {
        let can_wait = self.outbound.is_empty() && self.pace.can_wait_for(bytes);
        if can_wait && self.has_only_receipts {
            return Haste::None;
        }
        let pause = self.last_data.replace(now).map(|last| now.since(last));
        if can_wait && pause.is_some() && pause < Haste::Leisurely.allowance() {
            Haste::Leisurely
        } else {
            Haste::Prompt
        }
    }

    fn write(
        &mut self,
        now: Time,
        payload: Payload<'_>,
        haste: Haste,
        pieces: &mut Vec<Vec<u8>>,
    ) -> Result<(), LinkError> {
        let (acknowledges, ack_delay) = self.owed.take(now);
        let mut out = pieces.pop_if(|piece| piece.len() < self.pace.fragment() / 2).unwrap_or_default();
        let (numbered, before) = (!matches!(payload, Payload::None), out.len());
        self.writer.write(&Frame { acknowledges, ack_delay, haste, payload }, &mut out)?;
        if numbered {
            self.pace.on_sent(now, out.len() - before, haste);
        }
        pieces.push(out);
        Ok(())
    }

    pub fn deadline(&self) -> Time {
        self.owed.due.min(self.pulse.deadline(&self.pace)).min(self.gives_up_at())
    }

    /// Sends a heartbeat at once, to learn whether the peer is still there.
    pub fn probe(&mut self, now: Time) {
        self.pulse.probe(now);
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

    /// Our running time at the peer's `time`: never earlier than the truth, but for drift.
    pub fn own_time(&self, time: Time) -> Option<Time> {
        self.clock_offsets.iter().max().map(|offset| Time::from_micros(time.as_micros().saturating_sub(*offset)))
    }
}
