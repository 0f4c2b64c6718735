//! InfluxDB line protocol: one point a line, except that a line end inside a field's quotes belongs to its text.

use hourglass_model::PayloadKind;

use super::{Sink, Split};
use crate::error::{Cause, ItemError, Place};
use crate::influx::PointWriter;
use crate::{DecodeError, Reading, check};

#[derive(Default)]
pub(crate) struct Points {
    lines_before: u64,
    /// The current point so far, and the number of line ends in it.
    held: Vec<u8>,
    lines_held: u64,
    /// How much of `held` has been searched for quotes, and the state after that.
    scanned: usize,
    state: State,
    after_cr: bool,
    /// Whether the rest of the line is passed over, as its point was too large.
    is_skipping: bool,
    writer: PointWriter,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Indent,
    Comment,
    /// In the measurement or the tags, where a quote is an ordinary character.
    Tags,
    Fields,
    ValueStart,
    Text,
}

impl Points {
    /// Whether the point so far ends inside a field's quotes.
    fn is_in_text(&mut self) -> bool {
        if self.scanned == 0 && memchr::memchr(b'"', &self.held).is_none() {
            return false;
        }
        let mut bytes = self.held[self.scanned..].iter().peekable();
        while let Some(byte) = bytes.next() {
            self.state =
                match (self.state, byte) {
                    (State::Indent, b' ' | b'\t') => State::Indent,
                    (State::Indent, b'#') | (State::Comment, _) => State::Comment,
                    (State::Text, b'\\') => {
                        bytes.next();
                        State::Text
                    }
                    (state, b'\\') if bytes.next_if(|next| b", =".contains(next)).is_some() => {
                        if state == State::Indent { State::Tags } else { state }
                    }
                    (State::Tags, b' ') | (State::Text, b'"') => State::Fields,
                    (State::Indent | State::Tags, _) => State::Tags,
                    (State::Text, _) | (State::ValueStart, b'"') => State::Text,
                    (State::Fields, b'=') => State::ValueStart,
                    (State::Fields | State::ValueStart, _) => State::Fields,
                };
        }
        self.scanned = self.held.len();
        self.state == State::Text
    }

    fn hold(&mut self, bytes: &[u8], sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        if self.is_skipping {
            return Ok(());
        }
        if self.held.len() + bytes.len() > sink.options.max_item_bytes {
            let error = sink.too_large().on_line(self.lines_before + 1);
            self.drop_unfinished();
            self.is_skipping = true;
            return sink.skip(error, self.line());
        }
        self.held.extend_from_slice(bytes);
        Ok(())
    }

    fn end_point(&mut self, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        let start = Place { line: self.lines_before + 1, column: 1 };
        let last_line = self.line();
        let outcome = self.emit(start.line, sink).map_err(|error| error.within(&self.held, start));
        self.drop_unfinished();
        self.is_skipping = false;
        self.lines_before += 1;
        outcome.or_else(|error| sink.skip(error, last_line))
    }

    fn emit(&mut self, line: u64, sink: &mut Sink<'_>) -> Result<(), ItemError> {
        let text = check::utf8(&self.held)?.trim_ascii().trim_start_matches('\u{feff}');
        if text.is_empty() || text.starts_with('#') {
            return Ok(());
        }
        if text.contains('\0') {
            return Err(Cause::Nul.into());
        }
        let options = sink.options;
        let (measurement, time) =
            self.writer.write(text, options.spelling.precision, &options.measurement).map_err(Cause::from)?;
        check::size(self.writer.json.len(), options)?;
        sink.emit(Reading {
            kind: PayloadKind::Json,
            payload: &self.writer.json,
            time,
            line,
            measurement: &measurement,
        });
        Ok(())
    }
}

impl Split for Points {
    fn feed(&mut self, bytes: &[u8], sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        let mut from = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', bytes) {
            let is_second_half = self.after_cr && end == from && bytes[end] == b'\n';
            self.hold(&bytes[from..end], sink)?;
            if self.is_in_text() {
                self.lines_held += u64::from(!is_second_half);
                self.hold(&bytes[end..=end], sink)?;
            } else if !is_second_half {
                self.end_point(sink)?;
            }
            self.after_cr = bytes[end] == b'\r';
            from = end + 1;
        }
        self.after_cr &= from == bytes.len();
        self.hold(&bytes[from..], sink)
    }

    fn finish(&mut self, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        self.end_point(sink)
    }

    fn line(&self) -> u64 {
        self.lines_before + self.lines_held + 1
    }

    fn drop_unfinished(&mut self) -> Option<u64> {
        let first_line = (!self.held.is_empty()).then_some(self.lines_before + 1);
        self.held.clear();
        self.lines_before += std::mem::take(&mut self.lines_held);
        self.scanned = 0;
        self.state = State::Indent;
        first_line
    }
}
