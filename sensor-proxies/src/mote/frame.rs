//! The frames of a TinyOS serial line, which are alike in 1.x and 2.x.
//!
//! ```text
//! 7E | body | CRC low | CRC high | 7E        between the flags, 7E and 7D travel as 7D and the byte XOR 20
//! ```

use crc::{CRC_16_XMODEM, Crc};

const FLAG: u8 = 0x7e;
const ESCAPE: u8 = 0x7d;
const FLIP: u8 = 0x20;
const CRC: Crc<u16> = Crc::<u16>::new(&CRC_16_XMODEM);
/// A protocol byte, a sequence number and the CRC, which is all that an acknowledgement has.
const MIN_BYTES: usize = 4;
/// The same framing, around the longest packet that a SerialForwarder can carry.
const MAX_BYTES: usize = MIN_BYTES + 255;

/// Finds frames in a stream. Any flag may open a frame, so damage never reaches past the next one.
#[derive(Default)]
pub(super) struct Deframer {
    state: State,
    bytes: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Hunting,
    Inside,
    Escaped,
}

#[derive(Debug, PartialEq)]
pub(super) enum Frame {
    /// From the protocol byte to the end of the packet.
    Whole(Vec<u8>),
    Damaged,
}

impl Deframer {
    pub(super) fn push(&mut self, byte: u8) -> Option<Frame> {
        match (self.state, byte) {
            (_, FLAG) => return self.close(),
            (State::Hunting, _) => {}
            (State::Inside, ESCAPE) => self.state = State::Escaped,
            (State::Inside, _) => self.bytes.push(byte),
            (State::Escaped, _) => {
                self.bytes.push(byte ^ FLIP);
                self.state = State::Inside;
            }
        }
        (self.bytes.len() > MAX_BYTES).then(|| {
            *self = Deframer::default();
            Frame::Damaged
        })
    }

    /// Discards an unfinished frame at the end of the stream, and returns whether there was one.
    pub(super) fn tear(&mut self) -> bool {
        !std::mem::take(self).bytes.is_empty()
    }

    fn close(&mut self) -> Option<Frame> {
        let was_escaped = std::mem::replace(&mut self.state, State::Inside) == State::Escaped;
        let bytes = std::mem::take(&mut self.bytes);
        let (body, crc) = bytes.split_last_chunk().filter(|_| bytes.len() >= MIN_BYTES)?;
        let is_whole = !was_escaped && CRC.checksum(body) == u16::from_le_bytes(*crc);
        Some(if is_whole { Frame::Whole(body.to_vec()) } else { Frame::Damaged })
    }
}

/// A mote loses a frame that shares a flag with the one before, so each gets two.
pub(super) fn framed(body: &[u8]) -> Vec<u8> {
    let mut bytes = vec![FLAG];
    for byte in body.iter().copied().chain(CRC.checksum(body).to_le_bytes()) {
        match byte {
            FLAG | ESCAPE => bytes.extend([ESCAPE, byte ^ FLIP]),
            _ => bytes.push(byte),
        }
    }
    bytes.push(FLAG);
    bytes
}
