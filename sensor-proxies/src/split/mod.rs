//! Finds where each item of a format starts and ends. A splitter holds at most one item, of at most the limit.

mod json;
mod lines;
mod table;
mod xml;

use hourglass_hcdl::PayloadKind;

use crate::error::{Cause, Flaw, Place};
use crate::{DecodeError, DecodeOptions, Reading, check};
pub(crate) use json::JsonValues;
pub(crate) use lines::Lines;
pub(crate) use table::{Fault as TableFault, Table};
pub(crate) use xml::XmlElements;

pub(crate) trait Split: Send + Sync {
    fn feed(&mut self, bytes: &[u8], sink: &mut Sink<'_>) -> Result<(), DecodeError>;

    fn finish(&mut self, sink: &mut Sink<'_>) -> Result<(), DecodeError>;

    /// The line that the next byte would be on.
    fn line(&self) -> u64;
}

/// Checks the items that a splitter finds, and emits them.
pub(crate) struct Sink<'a> {
    pub(crate) options: &'a DecodeOptions,
    pub(crate) emit: &'a mut dyn FnMut(Reading<'_>),
}

impl Sink<'_> {
    fn item(&mut self, kind: PayloadKind, payload: &[u8], line: u64) -> Result<(), Flaw> {
        if payload.len() > self.options.max_item_bytes {
            return Err(self.too_large().into());
        }
        let time = match kind {
            PayloadKind::Json => check::json_item(check::utf8(payload)?, self.options)?,
            PayloadKind::Xml => check::xml_item(check::utf8(payload)?, self.options)?.1,
            PayloadKind::Text => check::utf8(payload).map(|_| None)?,
            PayloadKind::Bytes => None,
        };
        (self.emit)(Reading { kind, payload, time, line });
        Ok(())
    }

    fn too_large(&self) -> Cause {
        Cause::TooLarge(self.options.max_item_bytes)
    }
}

/// Follows the place in the input, a byte at a time.
struct Tracker {
    next: Place,
    after_cr: bool,
}

impl Default for Tracker {
    fn default() -> Self {
        Self { next: Place::START, after_cr: false }
    }
}

impl Tracker {
    /// The byte and its place. Any line end comes out as one LF.
    fn step(&mut self, byte: u8) -> Option<(u8, Place)> {
        let place = self.next;
        let after_cr = std::mem::replace(&mut self.after_cr, byte == b'\r');
        match byte {
            b'\n' if after_cr => return None,
            b'\n' | b'\r' => {
                self.next = Place { line: place.line + 1, column: 1 };
                return Some((b'\n', place));
            }
            // The rest of a character.
            0x80..=0xBF => {}
            _ => self.next.column += 1,
        }
        Some((byte, place))
    }
}

/// The whole input as one item of bytes.
#[derive(Default)]
pub(crate) struct Whole(Vec<u8>);

impl Split for Whole {
    fn feed(&mut self, bytes: &[u8], sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        if self.0.len() + bytes.len() > sink.options.max_item_bytes {
            return Err(sink.too_large().on_line(1));
        }
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    fn finish(&mut self, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        if self.0.is_empty() {
            return Ok(());
        }
        sink.item(PayloadKind::Bytes, &self.0, 1).map_err(|flaw| flaw.within(&self.0, Place::START))
    }

    fn line(&self) -> u64 {
        1
    }
}
