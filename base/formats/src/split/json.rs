//! JSON values one after another, where each member of a top-level array is an item of its own.
//!
//! This only counts brackets and quotes to find the end of an item; the sink checks its syntax.

use hourglass_model::PayloadKind;

use super::senml::{self, Pack};
use super::{Sink, Split, Tracker};
use crate::DecodeError;
use crate::error::{Cause, ItemError, Place};
use crate::json_syntax::{self, Nesting, is_space, is_word_part};

#[derive(Default)]
pub(crate) struct JsonValues {
    tracker: Tracker,
    outer: Outer,
    /// The item so far, without its line breaks and their indentation. Empty between items.
    item: Vec<u8>,
    /// For each line of the item, its offset in `item` and its position in the input, for reporting errors.
    lines: Vec<(usize, Place)>,
    after_break: bool,
    nesting: Nesting,
    /// Set if the arrays are SenML packs.
    pack: Option<Pack>,
}

/// What is expected next between items.
#[derive(Default, Clone, Copy, PartialEq)]
enum Outer {
    /// Outside any array.
    #[default]
    Value,
    FirstMember,
    Member,
    Comma,
}

impl JsonValues {
    pub(crate) fn of_senml(is_stream: bool) -> Self {
        Self { pack: Some(Pack::new(is_stream)), ..Self::default() }
    }

    fn between_items(&mut self, byte: u8, place: Place, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        let fail = |message: &str| Err(Cause::Json(message.into()).at(place));
        self.outer = match (self.outer, byte) {
            _ if is_space(byte) => self.outer,
            (Outer::Value, b'[') => Outer::FirstMember,
            (Outer::FirstMember | Outer::Comma, b']') => {
                if let Some(pack) = &mut self.pack {
                    pack.end(sink);
                }
                Outer::Value
            }
            (Outer::Comma, b',') => Outer::Member,
            (Outer::Comma, _) => return fail("expected `,` or `]` after a member of the array"),
            (Outer::Member, b']') => return fail("expected a value, but found `]`; remove the comma before it"),
            (Outer::Value, b',') => {
                return fail("a comma stands between values; remove it, or put them all in `[` and `]`");
            }
            (Outer::Value, _) if self.pack.is_some() => return Err(Cause::from(senml::SenmlError::NoPack).at(place)),
            (outer, _) => {
                self.lines.push((0, place));
                self.in_item(byte, place, sink)?;
                if outer == Outer::Value { Outer::Value } else { Outer::Comma }
            }
        };
        Ok(())
    }

    fn in_item(&mut self, byte: u8, place: Place, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        if byte == b'\n' && self.nesting.is_in_string() {
            // A string may not span lines, and the sink will say so.
            return self.end_item(sink);
        }
        if byte == b'\n' || (self.after_break && is_space(byte)) {
            self.after_break = true;
            return Ok(());
        }
        if std::mem::take(&mut self.after_break) {
            // Removing the line break must not join two words, which would hide a syntax error.
            if is_word_part(byte) && self.item.last().copied().is_some_and(is_word_part) {
                self.item.push(b' ');
            }
            self.lines.push((self.item.len(), place));
        }
        if self.item.len() >= sink.options.max_item_bytes {
            return Err(self.place(self.oversize_error(sink)));
        }
        self.item.push(byte);
        self.nesting.push(byte);
        if self.nesting.is_at_top() && !is_word_part(byte) { self.end_item(sink) } else { Ok(()) }
    }

    /// The error for an item over the size limit. A missing bracket makes an item swallow those after it, and the
    /// syntax error is then the more useful one.
    fn oversize_error(&self, sink: &Sink<'_>) -> ItemError {
        let last_word = self.item.iter().rposition(|byte| !is_word_part(*byte)).unwrap_or(0);
        match json_syntax::check(&self.item, sink.options.max_depth) {
            Err(error) if error.offset < Some(last_word) => error,
            _ => sink.too_large().into(),
        }
    }

    fn end_item(&mut self, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        if let Some((_, start)) = self.lines.first() {
            let taken = match &mut self.pack {
                Some(pack) => pack.take(&self.item, start.line, sink),
                None => sink.item(PayloadKind::Json, &self.item, start.line),
            };
            taken.map_err(|error| self.place(error))?;
        }
        self.item.clear();
        self.lines.clear();
        Ok(())
    }

    fn place(&self, error: ItemError) -> DecodeError {
        let line = self.lines.iter().rfind(|(start, _)| *start <= error.offset.unwrap_or(0));
        let (start, place) = line.copied().unwrap_or((0, self.tracker.next));
        ItemError { offset: error.offset.map(|offset| offset - start), ..error }.within(&self.item[start..], place)
    }
}

impl Split for JsonValues {
    fn feed(&mut self, bytes: &[u8], sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        for &byte in bytes {
            let Some((byte, place)) = self.tracker.step(byte) else { continue };
            // Only the byte after it shows that a bare number or word has ended.
            if self.nesting.is_at_top() && !is_word_part(byte) {
                self.end_item(sink)?;
            }
            if self.item.is_empty() {
                self.between_items(byte, place, sink)?;
            } else {
                self.in_item(byte, place, sink)?;
            }
        }
        Ok(())
    }

    fn finish(&mut self, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        self.end_item(sink)?;
        match self.outer {
            Outer::Value => Ok(()),
            _ if self.pack.as_ref().is_some_and(|pack| pack.is_stream) => Ok(()),
            _ => Err(Cause::Json("the input ends inside an array; add its `]`".into()).at(self.tracker.next)),
        }
    }

    fn line(&self) -> u64 {
        self.tracker.next.line
    }
}
