//! One connection to a peer, shared by every circuit: messages in, compressed frames out, and one heartbeat.
//!
//! Each end judges the link by whether its own frames are acknowledged, and not by whether it receives any, so a cut in
//! either direction shows at both ends. Any frame that carries data serves as a heartbeat too.

mod frame;
mod heartbeats;
mod lanes;
mod pacer;
mod pending_ack;
mod remnants;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use hourglass_model::codec::Corrupt;
use hourglass_model::time::Time;

use frame::{AckUrgency, Frame, FrameReader, FrameWriter, Payload};
use heartbeats::Heartbeats;
pub use heartbeats::LinkStart;
pub use lanes::Lane;
use lanes::{Inbound, Outbound};
use pacer::Pacer;
use pending_ack::PendingAck;
pub use remnants::PartialMessage;
use remnants::Remnants;

/// Receipts are held back for batching only up to this size, which is half of the smallest fragment.
const HELD_RECEIPT_BYTES: usize = 256;
const CLOCK_SAMPLES: usize = 4;
/// How long a gap in the peer's backlog may last. A peer that cannot hear us stops sending, so on a fast link a backlog
/// delays the detection of a cut by only this much.
const BACKLOG_PAUSE: Duration = Duration::from_secs(1);
/// Until a peer is known to be a member, it may make us hold no more than this.
const NON_MEMBER_MESSAGE_BYTES: usize = 64 << 10;
/// The largest item that a provider can be set to accept, and room for what travels with it.
const MEMBER_MESSAGE_BYTES: usize = 72 << 20;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LinkError {
    #[error("it sent a corrupt frame: {0}")]
    Corrupt(#[from] Corrupt),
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
    pacer: Pacer,
    opened: Time,
    heartbeats: Heartbeats,
    pending_ack: PendingAck,
    /// Whether all that waits to be sent is a few receipts.
    has_only_receipts: bool,
    last_data: Option<Time>,
    /// When the last frame arrived, if it left a message unfinished. The next frame was then sent right behind it.
    mid_message_at: Option<Time>,
    /// Until when the peer's backlog is expected to go on arriving. Its acknowledgements may be queued behind that.
    backlog_until: Time,
    /// The peer's clock minus ours. Each sample is too low by the time that it spent on the way.
    clock_offsets: VecDeque<i64>,
}

impl Link {
    pub fn new(now: Time, outset: LinkStart) -> Link {
        Link {
            reader: FrameReader::default(),
            writer: FrameWriter::default(),
            outbound: Outbound::default(),
            inbound: Inbound::new(NON_MEMBER_MESSAGE_BYTES),
            remnants: Remnants::default(),
            pacer: Pacer::new(now),
            opened: now,
            heartbeats: Heartbeats::new(now, outset),
            pending_ack: PendingAck::default(),
            has_only_receipts: false,
            last_data: None,
            mid_message_at: None,
            backlog_until: now,
            clock_offsets: VecDeque::new(),
        }
    }

    /// Call this once the peer has proved to be a member. `remnants` are the partial messages left by its earlier
    /// links.
    pub fn admit(&mut self, remnants: Vec<PartialMessage>) {
        self.inbound.limit = MEMBER_MESSAGE_BYTES;
        for offer in self.remnants.offer(remnants) {
            self.outbound.offer(&offer);
        }
    }

    /// Takes the partial messages of a dead link, oldest first, for the next link to the same peer.
    pub fn take_partial_messages(&mut self) -> Vec<PartialMessage> {
        self.remnants.leave(&self.inbound.partial)
    }

    /// Shortens the queue allowed in the socket, because an alert cannot overtake bytes that are already there.
    pub fn expect_alerts(&mut self) {
        self.pacer.expect_alerts();
    }

    /// Messages arrive in order within a lane. Past a bound on what is queued, `transmit` fails.
    pub fn send(&mut self, lane: Lane, message: Bytes) {
        self.has_only_receipts = false;
        self.outbound.push(lane, message);
    }

    /// Sends a message that only answers the peer's data. While that data is a slow stream, receipts are held briefly
    /// and sent together.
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

    /// How large a message the caller should make for `lane` now, or `None` if the link has enough queued. Data waits
    /// in its log and not here, because a more urgent message cannot overtake another in the same lane.
    pub fn wanted_message_size(&self, lane: Lane) -> Option<usize> {
        let wants_more = self.pacer.has_room() && self.outbound.bytes_through(lane) < self.pacer.fragment();
        wants_more.then(|| {
            self.pacer.window().max(2 * self.pacer.frame_load(self.writer.compression_ratio)).clamp(16 << 10, 256 << 10)
        })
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
            self.pacer.on_acknowledged(now, frame.acknowledges, frame.ack_delay)?;
            if !matches!(frame.payload, Payload::None) {
                self.pending_ack.add(now, wire_bytes, frame.urgency);
            }
            match frame.payload {
                Payload::None => {}
                Payload::Heartbeat(clock) => {
                    self.clock_offsets.truncate(CLOCK_SAMPLES - 1);
                    self.clock_offsets.push_front(clock.as_micros().saturating_sub(now.as_micros()));
                    if frame.urgency != AckUrgency::None {
                        self.pending_ack.due = now;
                        self.heartbeats.on_heartbeat(&self.pacer);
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
            self.pacer.note_wait(now, now.since(before));
            self.backlog_until = self.backlog_until.max(now + BACKLOG_PAUSE.max(now.since(before) * 3));
        }
    }

    fn times_out_at(&self) -> Time {
        let unanswered = self.pacer.times_out_at();
        self.backlog_until.clamp(unanswered, unanswered + pacer::MAX_TIMEOUT)
    }

    /// The bytes to write to the connection now, in pieces that each take little time at the link's rate.
    pub fn transmit(&mut self, now: Time) -> Result<Vec<Vec<u8>>, LinkError> {
        if self.times_out_at() <= now {
            return Err(LinkError::Silent(self.pacer.timeout()));
        }
        if self.outbound.is_overflowing() {
            return Err(LinkError::Overflow);
        }
        self.remnants.expire(now.since(self.opened));
        let mut pieces = Vec::new();
        let is_busy = !self.outbound.is_empty() && !self.has_only_receipts;
        let heartbeat = self.heartbeats.take(now, &self.pacer, is_busy, self.pending_ack.due <= now);
        let holds_receipts =
            self.has_only_receipts && self.pending_ack.may_delay && now < self.pending_ack.due && heartbeat.is_none();
        if let Some(urgency) = heartbeat {
            self.write(now, Payload::Heartbeat(now), urgency, &mut pieces)?;
        }
        while self.pacer.has_room() && !self.outbound.is_empty() && !holds_receipts {
            let fragments =
                self.outbound.fragments(self.pacer.frame_load(self.writer.compression_ratio), &mut self.remnants);
            let urgency = self.urgency_for(now, fragments.len());
            self.write(now, Payload::Fragments(&fragments), urgency, &mut pieces)?;
        }
        if self.pending_ack.due <= now {
            self.write(now, Payload::None, AckUrgency::Prompt, &mut pieces)?;
        }
        Ok(pieces)
    }

    fn urgency_for(&mut self, now: Time, bytes: usize) -> AckUrgency {
        let can_wait = self.outbound.is_empty() && self.pacer.can_wait_for(bytes);
        if can_wait && self.has_only_receipts {
            return AckUrgency::None;
        }
        let pause = self.last_data.replace(now).map(|last| now.since(last));
        if can_wait && pause.is_some() && pause < AckUrgency::Delayed.max_delay() {
            AckUrgency::Delayed
        } else {
            AckUrgency::Prompt
        }
    }

    fn write(
        &mut self,
        now: Time,
        payload: Payload<'_>,
        urgency: AckUrgency,
        pieces: &mut Vec<Vec<u8>>,
    ) -> Result<(), LinkError> {
        let (acknowledges, ack_delay) = self.pending_ack.take(now);
        let mut out = pieces.pop_if(|piece| piece.len() < self.pacer.fragment() / 2).unwrap_or_default();
        let numbered = !matches!(payload, Payload::None);
        let before = out.len();
        self.writer.write(&Frame { acknowledges, ack_delay, urgency, payload }, &mut out)?;
        if numbered {
            self.pacer.on_sent(now, out.len() - before, urgency);
        }
        pieces.push(out);
        Ok(())
    }

    pub fn deadline(&self) -> Time {
        self.pending_ack.due.min(self.heartbeats.deadline(&self.pacer)).min(self.times_out_at())
    }

    /// Sends a heartbeat at once, to learn whether the peer is still there.
    pub fn probe(&mut self, now: Time) {
        self.heartbeats.probe(now);
    }

    /// Whether the peer has acknowledged a frame that was sent at `time` or later.
    pub fn has_answered_since(&self, time: Time) -> bool {
        self.pacer.newest_acknowledged() >= Some(time)
    }

    pub fn round_trip(&self) -> Option<Duration> {
        self.pacer.round_trip()
    }

    /// The peer's running time at our `time`. Apart from clock drift, the estimate is never too late.
    pub fn peer_time(&self, time: Time) -> Time {
        let offset = self.clock_offsets.iter().max();
        Time::from_micros(offset.map_or(i64::MIN, |offset| time.as_micros().saturating_add(*offset)))
    }

    /// Our running time at the peer's `time`. Apart from clock drift, the estimate is never too early.
    pub fn own_time(&self, time: Time) -> Option<Time> {
        self.clock_offsets.iter().max().map(|offset| Time::from_micros(time.as_micros().saturating_sub(*offset)))
    }
}
