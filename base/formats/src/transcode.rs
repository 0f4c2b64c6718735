//! Turns a stream of text into UTF-8 without a byte order mark, however it is cut into chunks. Its encoding is that of its
//! mark, or else the one that the user named, or else UTF-8.
//!
//! UTF-8 passes through uncopied and unchecked. It is checked item by item, so that an error has a line number.

use encoding_rs::{DecoderResult, Encoding, UTF_8};

use crate::error::Cause;
use crate::split::Sink;
use crate::zero_runs::ZeroFilter;
use crate::{Charset, DecodeError};

/// The longest byte order mark.
const MARK_BYTES: usize = 3;
/// Text is converted into this much at a time, so that a large chunk is not held twice.
const CONVERTED_BYTES: usize = 16 << 10;

pub(crate) enum Transcoder {
    /// Holds the first bytes, until they show whether there is a byte order mark.
    Unknown(Vec<u8>, &'static Encoding),
    Utf8,
    Other(encoding_rs::Decoder, Vec<u8>),
}

impl Transcoder {
    pub(crate) fn new(charset: Option<Charset>) -> Self {
        Self::Unknown(Vec::new(), charset.map_or(UTF_8, |charset| charset.0))
    }

    pub(crate) fn feed(
        &mut self,
        chunk: &[u8],
        split: &mut ZeroFilter,
        sink: &mut Sink<'_>,
    ) -> Result<(), DecodeError> {
        self.convert(chunk, false, split, sink)
    }

    pub(crate) fn finish(&mut self, split: &mut ZeroFilter, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        self.convert(&[], true, split, sink)
    }

    fn convert(
        &mut self,
        mut chunk: &[u8],
        is_last: bool,
        split: &mut ZeroFilter,
        sink: &mut Sink<'_>,
    ) -> Result<(), DecodeError> {
        loop {
            match (&mut *self, chunk) {
                (Self::Utf8, _) => return split.feed(chunk, sink),
                (Self::Other(decoder, converted), _) => {
                    let (outcome, read, written) =
                        decoder.decode_to_utf8_without_replacement(chunk, converted, is_last);
                    split.feed(&converted[..written], sink)?;
                    chunk = &chunk[read..];
                    match outcome {
                        DecoderResult::InputEmpty => return Ok(()),
                        DecoderResult::OutputFull => {}
                        DecoderResult::Malformed(..) => {
                            let name = decoder.encoding().name();
                            let name = if name.starts_with("UTF-16") { "UTF-16" } else { name };
                            return Err(Cause::Encoding(name).on_line(split.line()));
                        }
                    }
                }
                (Self::Unknown(..), []) if !is_last => return Ok(()),
                (Self::Unknown(first, named), []) => {
                    let first = std::mem::take(first);
                    let named = *named;
                    self.start(&first, named, split, sink)?;
                }
                (Self::Unknown(first, named), [byte, rest @ ..]) => {
                    first.push(*byte);
                    chunk = rest;
                    // No byte order mark holds ASCII, so a short first line is not held up.
                    if first.len() == MARK_BYTES || byte.is_ascii() {
                        let first = std::mem::take(first);
                        let named = *named;
                        self.start(&first, named, split, sink)?;
                    }
                }
            }
        }
    }

    /// Chooses the encoding by the byte order mark in the `first` bytes, and converts the rest of them.
    fn start(
        &mut self,
        first: &[u8],
        named: &'static Encoding,
        split: &mut ZeroFilter,
        sink: &mut Sink<'_>,
    ) -> Result<(), DecodeError> {
        let (encoding, mark_bytes) = Encoding::for_bom(first).unwrap_or((named, 0));
        *self = if encoding == UTF_8 {
            Self::Utf8
        } else {
            Self::Other(encoding.new_decoder_without_bom_handling(), vec![0; CONVERTED_BYTES])
        };
        self.feed(&first[mark_bytes..], split, sink)
    }
}
