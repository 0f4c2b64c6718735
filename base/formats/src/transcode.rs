//! Turns a stream of UTF-8 or UTF-16 into UTF-8 without a byte order mark, however it is cut into chunks.
//!
//! UTF-8 passes through uncopied and unchecked: it is checked item by item, where a fault has a line.

use encoding_rs::DecoderResult;
use hourglass_model::utf16_of;

use crate::DecodeError;
use crate::error::Cause;
use crate::split::{Sink, Split};

const UTF8_MARK: &[u8] = "\u{feff}".as_bytes();
/// UTF-16 is converted into this much at a time, so that a large chunk is not held twice.
const CONVERTED_BYTES: usize = 16 << 10;

pub(crate) enum Transcoder {
    /// With the first bytes.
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
                (Self::Unknown(first), []) => return if is_last { split.feed(first, sink) } else { Ok(()) },
                (Self::Unknown(first), [byte, rest @ ..]) => {
                    first.push(*byte);
                    chunk = rest;
                    if first.len() >= 2 && *first != UTF8_MARK[..2] {
                        let first = std::mem::take(first);
                        *self = utf16_of(&first).map_or(Self::Utf8, |utf16| {
                            Self::Utf16(utf16.new_decoder_with_bom_removal(), vec![0; CONVERTED_BYTES])
                        });
                        self.feed(first.strip_prefix(UTF8_MARK).unwrap_or(&first), split, sink)?;
                    }
                }
            }
        }
    }
}
