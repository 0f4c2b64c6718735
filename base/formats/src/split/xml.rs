//! XML elements one after another, each an item. Declarations and comments between them are dropped.
//!
//! This only counts tags to find the end of an item; the sink checks that it is well-formed. Line ends become LF,
//! as they would in any XML reader.

use hourglass_model::PayloadKind;

use super::{Sink, Split, Tracker};
use crate::error::{Cause, Place};
use crate::json_syntax::is_space;
use crate::{DecodeError, check};

pub(crate) struct XmlElements {
    tracker: Tracker,
    state: State,
    /// The item so far. Empty between items.
    item: Vec<u8>,
    /// Where the item starts, or between items the latest markup.
    start: Place,
    depth: usize,
    /// The last three bytes.
    recent: [u8; 3],
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Content,
    /// After `<`.
    Markup,
    /// After `<!`.
    Bang,
    Tag {
        is_end: bool,
        quote: Option<u8>,
    },
    Doctype {
        quote: Option<u8>,
    },
    /// In a comment, CDATA or a processing instruction. It cannot end for another `at_least` bytes.
    Until {
        end: &'static [u8],
        at_least: u8,
    },
}

impl Default for XmlElements {
    fn default() -> Self {
        Self {
            tracker: Tracker::default(),
            state: State::Content,
            item: Vec::new(),
            start: Place::START,
            depth: 0,
            recent: [0; 3],
        }
    }
}

impl XmlElements {
    fn step(&mut self, byte: u8, place: Place, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        let fail = |message: &str, place| Err(Cause::Xml(message.into()).at(place));
        let is_outside = self.depth == 0;
        self.recent = [self.recent[1], self.recent[2], byte];
        if is_outside && self.state == State::Markup && !matches!(byte, b'!' | b'?') {
            self.item.push(b'<');
        }
        if !self.item.is_empty() {
            if self.item.len() >= sink.options.max_item_bytes {
                // A missing end tag makes an item swallow those after it, and the syntax error is then the more useful
                // one.
                let error = check::stray_end_tag(&self.item).unwrap_or_else(|| sink.too_large().into());
                return Err(error.within(&self.item, self.start));
            }
            self.item.push(byte);
        }
        self.state = match (self.state, byte) {
            (State::Content, b'<') => {
                self.start = if is_outside { place } else { self.start };
                State::Markup
            }
            (State::Content, _) if is_outside && !is_space(byte) => {
                return fail("text stands outside any element; each item starts with `<`", place);
            }
            (State::Content, _) => State::Content,
            (State::Markup, b'!') => State::Bang,
            (State::Markup, b'?') => State::Until { end: b"?>", at_least: 1 },
            (State::Markup, _) => State::Tag { is_end: byte == b'/', quote: None },
            (State::Bang, b'-') => State::Until { end: b"-->", at_least: 3 },
            (State::Bang, b'[') if !is_outside => State::Until { end: b"]]>", at_least: 0 },
            (State::Bang, b'D' | b'd') => State::Doctype { quote: None },
            (State::Bang, _) => {
                return fail("`<!` starts only a comment, a DOCTYPE, or CDATA inside an element", place);
            }
            (State::Until { end, at_least: 0 }, _) if self.recent.ends_with(end) => State::Content,
            (State::Until { end, at_least }, _) => State::Until { end, at_least: at_least.saturating_sub(1) },
            (State::Doctype { quote: None }, b'[') => {
                return fail(
                    "a DOCTYPE with an internal subset is not supported; remove it and write out its entities",
                    place,
                );
            }
            (State::Doctype { quote: None }, b'>') => State::Content,
            (State::Doctype { quote }, _) => State::Doctype { quote: quote_after(quote, byte) },
            (State::Tag { is_end, quote: None }, b'>') => {
                self.depth = if is_end {
                    self.depth.saturating_sub(1)
                } else {
                    self.depth + usize::from(self.recent[1] != b'/')
                };
                if self.depth == 0 {
                    self.end_item(sink)?;
                }
                State::Content
            }
            (State::Tag { quote: Some(_), .. }, b'<') => {
                return fail("an attribute may not hold `<`; write `&lt;`, or add the quote that is missing", place);
            }
            // The tag before this one was not ended, and the sink will say so.
            (State::Tag { .. }, b'<') => self.end_item(sink).map(|()| State::Content)?,
            (State::Tag { is_end, quote }, _) => State::Tag { is_end, quote: quote_after(quote, byte) },
        };
        Ok(())
    }

    fn end_item(&mut self, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        sink.item(PayloadKind::Xml, &self.item, self.start.line)
            .map_err(|error| error.within(&self.item, self.start))?;
        self.item.clear();
        Ok(())
    }
}

fn quote_after(quote: Option<u8>, byte: u8) -> Option<u8> {
    match quote {
        None => matches!(byte, b'"' | b'\'').then_some(byte),
        open => open.filter(|open| *open != byte),
    }
}

impl Split for XmlElements {
    fn feed(&mut self, bytes: &[u8], sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        for &byte in bytes {
            if let Some((byte, place)) = self.tracker.step(byte) {
                self.step(byte, place, sink)?;
            }
        }
        Ok(())
    }

    fn finish(&mut self, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        match self.state {
            _ if !self.item.is_empty() => self.end_item(sink),
            State::Content => Ok(()),
            _ => Err(Cause::Xml("the input ends before this markup does; close it".into()).at(self.start)),
        }
    }

    fn line(&self) -> u64 {
        self.tracker.next.line
    }
}
