//! Cutting messages into fragments, so that an urgent one can pass a long one, and joining them again.
//!
//! ```text
//! fragment = lane + 8 if it ends its message, length, bytes
//!          | 16, length, the offer of a remnant
//!          | lane + 32, 1, the number of the offer whose bytes come next
//! ```

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use hourglass_model::Priority;
use hourglass_model::codec::{Corrupt, Reader, put_bytes};

use super::remnants::Remnants;

/// An earlier lane always goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Control,
    Alert,
    /// Membership and the registry, which can be bulky and must not delay an alert.
    Directory,
    Normal,
    Bulk,
}

impl From<Priority> for Lane {
    fn from(priority: Priority) -> Lane {
        match priority {
            Priority::Alert => Lane::Alert,
            Priority::Normal => Lane::Normal,
            Priority::Bulk => Lane::Bulk,
        }
    }
}

const LANES: usize = 5;
const LAST: u8 = 8;
const OFFER: u8 = 16;
const REMNANT: u8 = 32;
/// One of the largest messages in each data lane. Only a peer that asks for more than it reads gets near this.
const MAX_QUEUED_BYTES: usize = 256 << 20;

#[derive(Default)]
pub(super) struct Outbound {
    queues: [VecDeque<Bytes>; LANES],
    bytes: [usize; LANES],
    in_mid_message: [bool; LANES],
    /// Offers of remnants. They are sent ahead of the next fragments, and so before any flow is opened.
    offers: Vec<u8>,
}

impl Outbound {
    pub(super) fn offer(&mut self, offer: &[u8]) {
        self.offers.push(OFFER);
        put_bytes(&mut self.offers, offer);
    }

    pub(super) fn push(&mut self, lane: Lane, message: Bytes) {
        self.bytes[lane as usize] += message.len();
        self.queues[lane as usize].push_back(message);
    }

    /// Removes a lane's last message, unless part of it has been sent. Returns whether it was removed.
    pub(super) fn withdraw(&mut self, lane: Lane) -> bool {
        let queue = &mut self.queues[lane as usize];
        let is_begun = self.in_mid_message[lane as usize];
        let last = if is_begun && queue.len() == 1 { None } else { queue.pop_back() };
        last.map(|message| self.bytes[lane as usize] -= message.len()).is_some()
    }

    pub(super) fn is_idle(&self, lane: Lane) -> bool {
        self.queues[lane as usize].is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queues.iter().all(VecDeque::is_empty)
    }

    /// The queued bytes that would be sent before a message that joined `lane` now.
    pub(super) fn bytes_through(&self, lane: Lane) -> usize {
        self.bytes[..=lane as usize].iter().sum()
    }

    pub(super) fn is_overflowing(&self) -> bool {
        self.bytes_through(Lane::Bulk) > MAX_QUEUED_BYTES
    }

    /// Takes the most urgent `size` queued bytes, or all of them if there are fewer, as encoded fragments.
    pub(super) fn fragments(&mut self, size: usize, remnants: &mut Remnants) -> Vec<u8> {
        let mut out = std::mem::take(&mut self.offers);
        for (lane, queue) in self.queues.iter_mut().enumerate() {
            while let Some(message) = queue.front_mut().filter(|_| out.len() < size) {
                if !self.in_mid_message[lane]
                    && let Some((number, known)) = remnants.find(message)
                {
                    out.push(lane as u8);
                    put_bytes(&mut out, &message[..known.start]);
                    out.extend([lane as u8 | REMNANT, 1, number]);
                    message.advance(known.end);
                    self.bytes[lane] -= known.end;
                }
                let length = message.len().min(size.saturating_sub(out.len()));
                let last = length == message.len();
                self.in_mid_message[lane] = !last;
                out.push(lane as u8 | if last { LAST } else { 0 });
                put_bytes(&mut out, &message[..length]);
                message.advance(length);
                self.bytes[lane] -= length;
                if last {
                    queue.pop_front();
                }
            }
        }
        out
    }
}

pub(super) struct Inbound {
    pub(super) limit: usize,
    pub(super) partial: [Vec<u8>; LANES],
    whole: VecDeque<Bytes>,
}

impl Inbound {
    pub(super) fn new(limit: usize) -> Inbound {
        Inbound { limit, partial: Default::default(), whole: VecDeque::new() }
    }

    pub(super) fn push(&mut self, fragments: &[u8], remnants: &mut Remnants) -> Result<(), Corrupt> {
        let mut reader = Reader::new(fragments);
        while !reader.is_empty() {
            let header = reader.byte()?;
            let bytes = reader.bytes()?;
            if header == OFFER {
                remnants.on_offer(bytes)?;
                continue;
            }
            let partial = self.partial.get_mut(usize::from(header & !(LAST | REMNANT)));
            let partial = partial.ok_or_else(|| Corrupt::new("a fragment names an unknown lane"))?;
            match header & REMNANT {
                0 => partial.extend_from_slice(bytes),
                _ => partial.extend(remnants.take(bytes)?),
            }
            if partial.len() > self.limit {
                return Err(Corrupt(format!("a message is longer than {} bytes", self.limit)));
            }
            if header & LAST != 0 {
                self.whole.push_back(std::mem::take(partial).into());
            }
        }
        Ok(())
    }

    pub(super) fn is_in_mid_message(&self) -> bool {
        self.partial.iter().any(|partial| !partial.is_empty())
    }

    pub(super) fn pop(&mut self) -> Option<Bytes> {
        self.whole.pop_front()
    }
}
