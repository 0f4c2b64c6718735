//! Turns a stream of UTF-8, or of UTF-16 with a byte order mark, into UTF-8 without the mark, however it is cut into
//! chunks.
//!
//! UTF-8 passes through uncopied and unchecked. It is checked item by item, so that an error has a line number.

use encoding_rs::{DecoderResult, Encoding, UTF_8};

use crate::DecodeError;
use crate::error::Cause;
use crate::split::{Sink, Split};

/// The longest byte order mark.
const MARK_BYTES: usize = 3;
/// UTF-16 is converted into this much at a time, so that a large chunk is not held twice.
const CONVERTED_BYTES: usize = 16 << 10;

pub(crate) enum Transcoder {
    /// Holds the first bytes, until they show whether there is a byte order mark.
    Unknown(Vec<u8>),
    Utf8,
    Utf16(encoding_rs::Decoder, Vec<u8>),
}

impl Default for Transcoder {
    fn default() -> Self {
        Self::Unknown(Vec::new())
    }
}

impl Transcoder {
    pub(crate) fn feed(&mut self, chunk: &[u8], split: &mut dyn Split, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        self.convert(chunk, false, split, sink)
    }

    pub(crate) fn finish(&mut self, split: &mut dyn Split, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        self.convert(&[], true, split, sink)
    }

    fn convert(
        &mut self,
        mut chunk: &[u8],
        is_last: bool,
        split: &mut dyn Split,
        sink: &mut Sink<'_>,
    ) -> Result<(), DecodeError> {
        loop {
            match (&mut *self, chunk) {
                (Self::Utf8, _) => return split.feed(chunk, sink),
                (Self::Utf16(decoder, converted), _) => {
                    let (outcome, read, written) =
                        decoder.decode_to_utf8_without_replacement(chunk, converted, is_last);
                    split.feed(&converted[..written], sink)?;
                    chunk = &chunk[read..];
                    match outcome {
                        DecoderResult::InputEmpty => return Ok(()),
                        DecoderResult::OutputFull => {}
                        DecoderResult::Malformed(..) => return Err(Cause::Encoding("UTF-16").on_line(split.line())),
                    }
                }
                (Self::Unknown(_), []) if !is_last => return Ok(()),
                (Self::Unknown(first), []) => {
                    let first = std::mem::take(first);
                    self.start(&first, split, sink)?;
                }
                (Self::Unknown(first), [byte, rest @ ..]) => {
                    first.push(*byte);
                    chunk = rest;
                    // No byte order mark holds ASCII, so a short first line is not held up.
                    if first.len() == MARK_BYTES || byte.is_ascii() {
                        let first = std::mem::take(first);
                        self.start(&first, split, sink)?;
                    }
                }
            }
        }
    }

    /// Chooses the encoding by the byte order mark in the `first` bytes, and converts the rest of them.
    fn start(&mut self, first: &[u8], split: &mut dyn Split, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        let (encoding, mark_bytes) = Encoding::for_bom(first).unwrap_or((UTF_8, 0));
        *self = if encoding == UTF_8 {
            Self::Utf8
        } else {
            Self::Utf16(encoding.new_decoder_without_bom_handling(), vec![0; CONVERTED_BYTES])
        };
        self.feed(&first[mark_bytes..], split, sink)
    }
}
