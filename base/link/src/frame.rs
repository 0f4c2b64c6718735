//! A link's bytes, version 1.
//!
//! ```text
//! stream = newest version spoken, oldest version spoken, 'H', 'G', frame*
//! frame  = length, kind + 8 * urgency, frames newly acknowledged, delay of that acknowledgement in 100 us, payload
//! kind 0 : no payload; the only kind that is not itself acknowledged
//! kind 1 : a heartbeat; the sender's running time in microseconds
//! kind 2 : fragments
//! kind 3 : fragments, as the next flushed piece of the link's one zstd stream
//! urgency: acknowledge 0 promptly, 1 within 550 ms, 2 with whatever is sent next
//! ```
//!
//! Numbers are varints. One compression context spans the link, so a small batch gains from the ones before it.

use std::time::Duration;

use hourglass_model::codec::{Corrupt, Reader, put_signed, put_varint};
use hourglass_model::time::Time;
use zstd::stream::raw::{CParameter, DParameter, Decoder, Encoder, InBuffer, Operation, OutBuffer};

use super::LinkError;

const VERSION: u8 = 1;
const PREAMBLE: [u8; 4] = [VERSION, VERSION, b'H', b'G'];

/// The most that one frame carries, before compression. Larger pieces would compress no better, and no faster.
pub(super) const MAX_FRAGMENTS_BYTES: usize = 64 << 10;
/// Room for headers, and for what compression adds to noise.
const MAX_FRAME_BYTES: usize = MAX_FRAGMENTS_BYTES + 1024;
/// Below this, zstd's own three-byte block header eats the gain.
const WORTH_COMPRESSING_BYTES: usize = 32;
/// 128 KiB of history holds a thousand readings, and keeps a core with hundreds of edges small.
const WINDOW_LOG: u32 = 17;
const DELAY_UNIT_MICROS: u64 = 100;

pub(super) struct Frame<'a> {
    pub(super) acknowledges: u64,
    pub(super) ack_delay: Duration,
    pub(super) urgency: AckUrgency,
    pub(super) payload: Payload<'a>,
}

/// How soon the sender of a frame wants it acknowledged. On a quiet link, a packet costs far more than its contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AckUrgency {
    Prompt,
    /// The frame is part of a slow stream, and can share an acknowledgement with the next few frames.
    Delayed,
    /// The frame only answers the peer, and needs no packet for its own acknowledgement.
    None,
}

impl AckUrgency {
    /// How long the receiver may delay the acknowledgement.
    pub(super) fn max_delay(self) -> Option<Duration> {
        match self {
            // Long enough for a sync to end and its acknowledgement to share the frame; short beside any timeout.
            AckUrgency::Prompt => Some(Duration::from_millis(20)),
            // The rest of the link's timeout still outlasts three TCP retransmissions.
            AckUrgency::Delayed => Some(Duration::from_millis(550)),
            AckUrgency::None => None,
        }
    }
}

pub(super) enum Payload<'a> {
    None,
    Heartbeat(Time),
    Fragments(&'a [u8]),
}

#[derive(Default)]
pub(super) struct FrameWriter {
    begun: bool,
    encoder: Option<Encoder<'static>>,
    /// The compression ratio of the last compressed frame.
    pub(super) compression_ratio: usize,
}

impl FrameWriter {
    pub(super) fn write(&mut self, frame: &Frame<'_>, out: &mut Vec<u8>) -> Result<(), LinkError> {
        if !self.begun {
            self.begun = true;
            out.extend(PREAMBLE);
        }
        let mut body = vec![0];
        put_varint(&mut body, frame.acknowledges);
        put_varint(&mut body, frame.ack_delay.as_micros() as u64 / DELAY_UNIT_MICROS);
        let kind = match frame.payload {
            Payload::None => 0,
            Payload::Heartbeat(clock) => {
                put_signed(&mut body, clock.as_micros());
                1
            }
            Payload::Fragments(fragments) if fragments.len() < WORTH_COMPRESSING_BYTES => {
                body.extend_from_slice(fragments);
                2
            }
            Payload::Fragments(fragments) => {
                self.compress(fragments, &mut body).map_err(|error| LinkError::Compression(error.to_string()))?;
                self.compression_ratio = fragments.len() / body.len();
                3
            }
        };
        body[0] = kind + 8 * frame.urgency as u8;
        put_varint(out, body.len() as u64);
        out.extend_from_slice(&body);
        Ok(())
    }

    fn compress(&mut self, plain: &[u8], body: &mut Vec<u8>) -> std::io::Result<()> {
        let encoder = match &mut self.encoder {
            Some(encoder) => encoder,
            None => {
                let mut encoder = Encoder::new(1)?;
                encoder.set_parameter(CParameter::WindowLog(WINDOW_LOG))?;
                self.encoder.insert(encoder)
            }
        };
        body.reserve(plain.len() + 512);
        let position = body.len();
        let mut input = InBuffer::around(plain);
        let mut output = OutBuffer::around_pos(body, position);
        while input.pos() < plain.len() {
            encoder.run(&mut input, &mut output)?;
        }
        match encoder.flush(&mut output)? {
            0 => Ok(()),
            _ => Err(std::io::Error::other("a fragment grew more than zstd allows for")),
        }
    }
}

#[derive(Default)]
pub(super) struct FrameReader {
    begun: bool,
    received: Vec<u8>,
    consumed: usize,
    decoder: Option<Decoder<'static>>,
    plain: Vec<u8>,
}

impl FrameReader {
    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.received.drain(..std::mem::take(&mut self.consumed));
        self.received.extend_from_slice(bytes);
    }

    /// The next whole frame, and how many bytes it took on the wire.
    pub(super) fn next(&mut self) -> Result<Option<(Frame<'_>, usize)>, LinkError> {
        if !self.begun {
            let Some(&[newest, oldest, b0, b1]) = self.received.first_chunk() else { return Ok(None) };
            if [b0, b1] != PREAMBLE[2..] {
                return Err(Corrupt::new("it does not begin as a Hourglass link does").into());
            }
            if !(oldest..=newest).contains(&VERSION) {
                return Err(LinkError::Version { oldest, newest, ours: VERSION });
            }
            self.begun = true;
            self.consumed = PREAMBLE.len();
        }
        let waiting = &self.received[self.consumed..];
        if waiting.len() < 3 && waiting.iter().all(|byte| *byte >= 0x80) {
            return Ok(None);
        }
        let mut reader = Reader::new(waiting);
        let length = reader.small().ok().map(|length| length as usize).filter(|length| *length <= MAX_FRAME_BYTES);
        let length = length.ok_or_else(|| Corrupt(format!("a frame is longer than {MAX_FRAME_BYTES} bytes")))?;
        let Ok(body) = reader.take(length) else { return Ok(None) };
        let wire_bytes = waiting.len() - reader.rest().len();
        self.consumed += wire_bytes;

        let mut reader = Reader::new(body);
        let kind = reader.byte()?;
        let acknowledges = reader.count()?;
        let ack_delay = Duration::from_micros(reader.varint()?.saturating_mul(DELAY_UNIT_MICROS));
        let urgency = [AckUrgency::Prompt, AckUrgency::Delayed, AckUrgency::None].get(usize::from(kind / 8)).copied();
        let urgency = urgency.ok_or_else(|| Corrupt(format!("{kind} is not a known kind of frame")))?;
        let payload = match kind % 8 {
            0 => Payload::None,
            1 => Payload::Heartbeat(Time::from_micros(reader.signed()?)),
            2 => Payload::Fragments(reader.rest()),
            3 => {
                decompress(&mut self.decoder, reader.rest(), &mut self.plain)
                    .map_err(|error| Corrupt(format!("it does not decompress: {error}")))?;
                Payload::Fragments(&self.plain)
            }
            _ => return Err(Corrupt(format!("{kind} is not a known kind of frame")).into()),
        };
        Ok(Some((Frame { acknowledges, ack_delay, urgency, payload }, wire_bytes)))
    }
}

fn decompress(decoder: &mut Option<Decoder<'static>>, packed: &[u8], plain: &mut Vec<u8>) -> std::io::Result<()> {
    let decoder = match decoder {
        Some(decoder) => decoder,
        None => {
            let mut fresh = Decoder::new()?;
            fresh.set_parameter(DParameter::WindowLogMax(WINDOW_LOG))?;
            decoder.insert(fresh)
        }
    };
    plain.clear();
    let mut input = InBuffer::around(packed);
    // Go on while the buffer is full, since the decoder may hold more. Grow it in small steps, so that a quiet link
    // keeps a small buffer.
    while input.pos() < packed.len() || plain.len() == plain.capacity() {
        plain.reserve(1 << 10);
        let position = plain.len();
        decoder.run(&mut input, &mut OutBuffer::around_pos(plain, position))?;
        if plain.len() >= MAX_FRAME_BYTES {
            return Err(std::io::Error::other("it holds more than a frame may"));
        }
    }
    Ok(())
}
