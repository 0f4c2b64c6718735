//! Resumes a long message where a dead link left off. Otherwise an item that takes longer to send than the link ever
//! stays up would block its flow for ever.
//!
//! The receiver keeps the part that had arrived (a *remnant*), and offers its hash on the next link. A sender that
//! finds those same bytes in a message leaves them out. Only the contents are compared, so the sender may have
//! restarted meanwhile.
//!
//! ```text
//! offer = length, the first 16 bytes, SHA-256
//! ```

use std::time::Duration;

use hourglass_model::codec::{Corrupt, Reader, put_varint};
use sha2::{Digest, Sha256};

/// A flow message that is sent again differs in its first few numbers, so a remnant begins after them.
const HEAD_BYTES: usize = 64;
/// The offsets at which to look for a remnant in the new message, likeliest first, since those numbers may have become
/// longer or shorter.
const SHIFTS: [isize; 9] = [0, 1, -1, 2, -2, 3, -3, 4, -4];
const WORTH_KEEPING_BYTES: usize = 1024;
const MAX_OFFERS: usize = 4;
/// The most hashes that a link computes for messages that only resemble an offer.
const MAX_MISSES: usize = 32;
/// How long a sender may use an offer. The receiver keeps the remnant twice as long, so that it outlasts any message in
/// flight.
const OFFER_LIFE: Duration = Duration::from_secs(5 * 60);

/// What had arrived of a message when its link died.
pub struct PartialMessage {
    bytes: Vec<u8>,
    digest: [u8; 32],
}

impl PartialMessage {
    fn of(partial: &[u8]) -> Option<PartialMessage> {
        let bytes = partial.get(HEAD_BYTES..).filter(|bytes| bytes.len() >= WORTH_KEEPING_BYTES)?;
        Some(PartialMessage { bytes: bytes.to_vec(), digest: Sha256::digest(bytes).into() })
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }
}

struct Offer {
    length: usize,
    opening: [u8; 16],
    digest: [u8; 32],
}

/// Both ends number the offers in the order in which they were made. Each is used once.
#[derive(Default)]
pub(super) struct Remnants {
    ours: Vec<Option<PartialMessage>>,
    theirs: Vec<Option<Offer>>,
    misses: usize,
}

impl Remnants {
    /// Keeps the newest remnants, which come last, and returns the encoded offer of each.
    pub(super) fn offer(&mut self, remnants: Vec<PartialMessage>) -> impl Iterator<Item = Vec<u8>> {
        let surplus = remnants.len().saturating_sub(MAX_OFFERS);
        self.ours = remnants.into_iter().skip(surplus).map(Some).collect();
        self.ours.iter().flatten().map(|remnant| {
            let mut offer = Vec::new();
            put_varint(&mut offer, remnant.size() as u64);
            [&offer, &remnant.bytes[..16], &remnant.digest].concat()
        })
    }

    pub(super) fn on_offer(&mut self, offer: &[u8]) -> Result<(), Corrupt> {
        let mut reader = Reader::new(offer);
        let offer = Offer { length: reader.small()? as usize, opening: reader.array()?, digest: reader.array()? };
        if self.theirs.len() < MAX_OFFERS {
            self.theirs.push(Some(offer));
        }
        Ok(())
    }

    /// Finds an offer that matches `message`. Returns its number, and the range of bytes that the peer has, which never
    /// includes the last byte.
    pub(super) fn find(&mut self, message: &[u8]) -> Option<(u8, std::ops::Range<usize>)> {
        for (number, slot) in (0..).zip(&mut self.theirs) {
            let Some(offer) = slot else { continue };
            for start in SHIFTS.map(|shift| HEAD_BYTES.saturating_add_signed(shift)) {
                let range = start..start.saturating_add(offer.length);
                if range.end >= message.len() || !message[range.clone()].starts_with(&offer.opening) {
                    continue;
                }
                if self.misses < MAX_MISSES && Sha256::digest(&message[range.clone()])[..] == offer.digest {
                    *slot = None;
                    return Some((number, range));
                }
                self.misses += 1;
            }
        }
        None
    }

    pub(super) fn take(&mut self, number: &[u8]) -> Result<Vec<u8>, Corrupt> {
        let remnant = number.first().and_then(|number| self.ours.get_mut(usize::from(*number))?.take());
        remnant
            .map(|remnant| remnant.bytes)
            .ok_or_else(|| Corrupt::new("a fragment resumes a message that was not offered"))
    }

    pub(super) fn expire(&mut self, link_age: Duration) {
        if link_age > OFFER_LIFE {
            self.theirs.clear();
        }
        if link_age > OFFER_LIFE * 2 {
            self.ours.clear();
        }
    }

    /// Takes the remnants that this link did not use, followed by this link's own partial messages.
    pub(super) fn leave(&mut self, partials: &[Vec<u8>]) -> Vec<PartialMessage> {
        self.ours.drain(..).flatten().chain(partials.iter().filter_map(|partial| PartialMessage::of(partial))).collect()
    }
}
