//! One end of a TinyOS serial link: packets in frames, with acknowledgements.
//!
//! | Body | 2.x | 1.x |
//! |---|---|---|
//! | acknowledgement: protocol, sequence number | 43 | 40 |
//! | packet that wants one: protocol, sequence number, packet | 44 | 41 |
//! | packet: protocol, packet | 45 | 42 |

use std::time::Duration;

use super::frame::{Deframer, Frame, framed};

const ACK_1: u8 = 0x40;
const ACKED_PACKET_1: u8 = 0x41;
const PACKET_1: u8 = 0x42;
const ACK: u8 = 0x43;
const ACKED_PACKET: u8 = 0x44;
const PACKET: u8 = 0x45;
/// Where TinyOS's own host starts, so that captures of the two can be compared.
const FIRST_SEQUENCE: u8 = 0x26;
/// As long as TinyOS's Java host waits.
const ACK_WAIT: Duration = Duration::from_secs(1);
/// A mote does not filter repeats, so few are risked.
const ATTEMPTS: u8 = 3;

pub(super) struct SerialLink {
    deframer: Deframer,
    waiting: Option<Vec<u8>>,
    in_flight: Option<InFlight>,
    next_sequence: u8,
    /// The last frame that was acknowledged, which comes again if the acknowledgement is lost.
    acknowledged: Vec<u8>,
    out: Vec<u8>,
}

struct InFlight {
    packet: Vec<u8>,
    sequence: u8,
    attempts: u8,
    due: Duration,
}

#[derive(Debug, PartialEq)]
pub(super) enum Received {
    Packet(Vec<u8>),
    /// Of TinyOS 1.x.
    OldPacket(Vec<u8>),
    Damage,
}

impl Default for SerialLink {
    fn default() -> Self {
        SerialLink {
            deframer: Deframer::default(),
            waiting: None,
            in_flight: None,
            next_sequence: FIRST_SEQUENCE,
            acknowledged: Vec::new(),
            out: Vec::new(),
        }
    }
}

impl SerialLink {
    pub(super) fn push(&mut self, byte: u8) -> Option<Received> {
        let Frame::Whole(body) = self.deframer.push(byte)? else { return Some(Received::Damage) };
        let packet = |protocol, bytes: &[u8]| match protocol {
            PACKET | ACKED_PACKET => Received::Packet(bytes.to_vec()),
            _ => Received::OldPacket(bytes.to_vec()),
        };
        match body[..] {
            [protocol @ (PACKET | PACKET_1), ref bytes @ ..] => Some(packet(protocol, bytes)),
            [protocol @ (ACKED_PACKET | ACKED_PACKET_1), sequence, ref bytes @ ..] => {
                self.out.extend(framed(&[if protocol == ACKED_PACKET { ACK } else { ACK_1 }, sequence]));
                let received = (body != self.acknowledged).then(|| packet(protocol, bytes));
                self.acknowledged = body;
                received
            }
            [ACK | ACK_1, sequence] => {
                self.in_flight.take_if(|sent| sent.sequence == sequence);
                None
            }
            _ => Some(Received::Damage),
        }
    }

    /// Sends a packet, and repeats it until it is acknowledged. A mote takes one at a time, so the link must be idle.
    pub(super) fn send(&mut self, packet: Vec<u8>) {
        self.waiting = Some(packet);
    }

    /// Sends a packet as a mote does, once and with no acknowledgement.
    pub(super) fn tell(&mut self, packet: &[u8]) {
        self.out.extend(framed(&[&[PACKET], packet].concat()));
    }

    /// Sends what is due. True if a packet was given up.
    pub(super) fn advance(&mut self, now: Duration) -> bool {
        let overdue = self.in_flight.take_if(|sent| sent.due <= now);
        let is_given_up = overdue.as_ref().is_some_and(|sent| sent.attempts >= ATTEMPTS);
        let again = overdue.filter(|_| !is_given_up).map(|sent| (sent.packet, sent.attempts));
        if self.in_flight.is_none()
            && let Some((packet, attempts)) = again.or_else(|| Some((self.waiting.take()?, 0)))
        {
            let sequence = self.next_sequence;
            self.next_sequence = sequence.wrapping_add(1);
            self.out.extend(framed(&[&[ACKED_PACKET, sequence], &packet[..]].concat()));
            self.in_flight = Some(InFlight { packet, sequence, attempts: attempts + 1, due: now + ACK_WAIT });
        }
        is_given_up
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.in_flight.as_ref().map(|sent| sent.due)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.in_flight.is_none() && self.waiting.is_none()
    }

    pub(super) fn take_bytes(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.out)
    }

    /// Resets the link after the line has gone. Returns whether a frame was unfinished.
    pub(super) fn reset(&mut self) -> bool {
        std::mem::take(self).deframer.tear()
    }
}
