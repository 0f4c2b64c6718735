//! One item a line, as JSON or as text. A line that lies whole in a chunk is not copied.

use hourglass_model::PayloadKind;

use super::{Sink, Split};
use crate::DecodeError;
use crate::error::Place;
use crate::json_syntax::is_space;

pub(crate) struct Lines {
    kind: PayloadKind,
    /// Where the item on the current line starts.
    start: Place,
    /// The part of the current line that earlier chunks held.
    partial: Vec<u8>,
    /// Whether the last byte was a CR, so that an LF now would end no line.
    after_cr: bool,
    /// Whether the current line was skipped for its size.
    is_skipped: bool,
}

impl Lines {
    pub(crate) fn new(kind: PayloadKind) -> Self {
        Self { kind, start: Place::START, partial: Vec::new(), after_cr: false, is_skipped: false }
    }

    /// Space around a JSON value is no part of the item, and does not count towards its size.
    fn is_padding(&self, byte: u8) -> bool {
        self.kind == PayloadKind::Json && is_space(byte)
    }

    fn skip_indent<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let indent = bytes.iter().take_while(|byte| self.partial.is_empty() && self.is_padding(**byte)).count();
        self.start.column += indent as u64;
        &bytes[indent..]
    }

    fn hold(&mut self, bytes: &[u8], sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        if self.is_skipped {
            return Ok(());
        }
        let room = sink.options.max_item_bytes - self.partial.len();
        let (kept, over) = bytes.split_at(room.min(bytes.len()));
        if !over.iter().all(|byte| self.is_padding(*byte)) {
            self.is_skipped = true;
            self.partial.clear();
            return sink.skip(sink.too_large().on_line(self.start.line), self.start.line);
        }
        self.partial.extend_from_slice(kept);
        Ok(())
    }

    fn end_line(&mut self, last_part: &[u8], sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        let mut line = self.skip_indent(last_part);
        if !self.partial.is_empty() || self.is_skipped {
            self.hold(line, sink)?;
            line = &self.partial;
        }
        if let Some(last) = line.iter().rposition(|byte| !self.is_padding(*byte)) {
            let item = sink.item(self.kind, &line[..=last], self.start.line);
            item.or_else(|error| sink.skip(error.within(line, self.start), self.start.line))?;
        }
        self.is_skipped = false;
        self.partial.clear();
        self.start = Place { line: self.start.line + 1, column: 1 };
        Ok(())
    }
}

impl Split for Lines {
    fn feed(&mut self, bytes: &[u8], sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        let mut from = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', bytes) {
            if !(self.after_cr && end == from && bytes[end] == b'\n') {
                self.end_line(&bytes[from..end], sink)?;
            }
            self.after_cr = bytes[end] == b'\r';
            from = end + 1;
        }
        self.after_cr &= from == bytes.len();
        let rest = self.skip_indent(&bytes[from..]);
        self.hold(rest, sink)
    }

    fn finish(&mut self, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        self.end_line(&[], sink)
    }

    fn line(&self) -> u64 {
        self.start.line
    }

    fn drop_unfinished(&mut self) -> Option<u64> {
        (!std::mem::take(&mut self.partial).is_empty()).then_some(self.start.line)
    }
}
