//! Turns a stream of UTF-8 or UTF-16 into UTF-8 without a byte order mark, however it is cut into chunks.
//!
//! UTF-8 passes through uncopied and unchecked: it is checked item by item, where a fault has a line.

use hourglass_hcdl::Utf16;

use crate::DecodeError;
use crate::error::Cause;
use crate::split::{Sink, Split};

const UTF8_MARK: &[u8] = "\u{feff}".as_bytes();
/// UTF-16 is converted this many bytes at a time, so that a large chunk is not held twice.
const SLICE_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(crate) struct Transcoder {
    encoding: Encoding,
    /// The first bytes while the encoding is unknown; later, the start of a UTF-16 character.
    held: Vec<u8>,
    converted: String,
}

#[derive(Default, Clone, Copy)]
enum Encoding {
    #[default]
    Unknown,
    Utf8,
    Utf16(Utf16),
}

impl Transcoder {
    pub(crate) fn feed(
        &mut self,
        mut chunk: &[u8],
        split: &mut dyn Split,
        sink: &mut Sink<'_>,
    ) -> Result<(), DecodeError> {
        loop {
            match (self.encoding, chunk) {
                (Encoding::Utf8, _) => return split.feed(chunk, sink),
                (Encoding::Utf16(order), _) => {
                    return chunk.chunks(SLICE_BYTES).try_for_each(|slice| self.convert(order, slice, split, sink));
                }
                (Encoding::Unknown, []) => return Ok(()),
                (Encoding::Unknown, [byte, rest @ ..]) => {
                    self.held.push(*byte);
                    chunk = rest;
                    self.detect(split, sink)?;
                }
            }
        }
    }

    pub(crate) fn finish(&mut self, split: &mut dyn Split, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        match self.encoding {
            Encoding::Unknown => split.feed(&self.held, sink),
            Encoding::Utf16(_) if !self.held.is_empty() => Err(Cause::Encoding("UTF-16").on_line(split.line())),
            _ => Ok(()),
        }
    }

    fn detect(&mut self, split: &mut dyn Split, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        if self.held.len() < 2 || self.held == UTF8_MARK[..2] {
            return Ok(());
        }
        let first = std::mem::take(&mut self.held);
        let order = Utf16::detect(&first);
        self.encoding = order.map_or(Encoding::Utf8, Encoding::Utf16);
        let is_mark = matches!(&first[..], UTF8_MARK | [0xFF, 0xFE] | [0xFE, 0xFF]);
        if is_mark { Ok(()) } else { self.feed(&first, split, sink) }
    }

    fn convert(
        &mut self,
        order: Utf16,
        slice: &[u8],
        split: &mut dyn Split,
        sink: &mut Sink<'_>,
    ) -> Result<(), DecodeError> {
        self.held.extend_from_slice(slice);
        let (mut pairs, _) = self.held.as_chunks();
        if let [whole @ .., last] = pairs
            && matches!(order.unit(*last), 0xD800..=0xDBFF)
        {
            pairs = whole;
        }
        self.converted.clear();
        let outcome = char::decode_utf16(pairs.iter().map(|pair| order.unit(*pair)))
            .try_for_each(|decoded| decoded.map(|character| self.converted.push(character)));
        let used = pairs.len() * 2;
        self.held.drain(..used);
        split.feed(self.converted.as_bytes(), sink)?;
        outcome.map_err(|_| Cause::Encoding("UTF-16").on_line(split.line()))
    }
}
