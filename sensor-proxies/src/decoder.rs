//! Turns a stream of bytes into readings.
//!
//! The readings and the error are the same however the stream is cut into chunks, and no more than one item is held,
//! but for the first rows of a table.

use hourglass_hcdl::{PayloadKind, Timestamp, excerpt};

use crate::error::Cause;
use crate::split::{JsonValues, Lines, Sink, Split, Table, Whole, XmlElements};
use crate::transcode::Transcoder;
use crate::{DecodeError, Format};

/// Decodes one file or body. Call `feed` with each chunk, then `finish`. An error is final, and is given again.
pub struct Decoder {
    options: DecodeOptions,
    /// `None` for bytes, which are not text.
    transcoder: Option<Transcoder>,
    split: Box<dyn Split>,
    state: Result<(), DecodeError>,
}

/// Where an item's time is, and how much of an item is taken.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DecodeOptions {
    /// In JSON a key, or else a path such as `a.b`; in a table a column; in XML an attribute or child of the item's element.
    pub time_field: Option<String>,
    pub max_item_bytes: usize,
    /// How many objects, arrays or elements may be inside one another, the outermost included.
    pub max_depth: usize,
}

/// One item of the input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reading<'a> {
    pub kind: PayloadKind,
    /// UTF-8 unless the kind is bytes. JSON is trimmed and on one line, and otherwise as it was written.
    pub payload: &'a [u8],
    /// Present exactly when a time field is named.
    pub time: Option<Timestamp>,
    /// The line on which the item starts, from 1.
    pub line: u64,
}

impl Decoder {
    pub fn new(format: Format, options: DecodeOptions) -> Self {
        let split: Box<dyn Split> = match format {
            Format::JsonLines => Box::new(Lines::new(PayloadKind::Json)),
            Format::Lines => Box::new(Lines::new(PayloadKind::Text)),
            Format::Json => Box::<JsonValues>::default(),
            Format::Csv => Box::<Table>::default(),
            Format::Xml => Box::<XmlElements>::default(),
            Format::Bytes => Box::<Whole>::default(),
        };
        let state = match (&options.time_field, format) {
            (Some(field), Format::Lines | Format::Bytes) => Err(Cause::NoFields(excerpt(field)).on_line(1)),
            _ => Ok(()),
        };
        Self { options, transcoder: (format != Format::Bytes).then(Transcoder::default), split, state }
    }

    /// For a table with no header. A first row that repeats the names is skipped.
    pub fn with_columns(columns: &[String], options: DecodeOptions) -> Self {
        Self { split: Box::new(Table::with_columns(columns)), ..Self::new(Format::Csv, options) }
    }

    /// Emits each item that this chunk completes, up to the first fault.
    pub fn feed(&mut self, chunk: &[u8], emit: &mut dyn FnMut(Reading<'_>)) -> Result<(), DecodeError> {
        self.state.clone()?;
        let sink = &mut Sink { options: &self.options, emit };
        self.state = match &mut self.transcoder {
            Some(transcoder) => transcoder.feed(chunk, &mut *self.split, sink),
            None => self.split.feed(chunk, sink),
        };
        self.state.clone()
    }

    /// Emits an item that only the end of the input completes, or reports one that it cuts short.
    pub fn finish(mut self, emit: &mut dyn FnMut(Reading<'_>)) -> Result<(), DecodeError> {
        self.state?;
        let sink = &mut Sink { options: &self.options, emit };
        if let Some(transcoder) = &mut self.transcoder {
            transcoder.finish(&mut *self.split, sink)?;
        }
        self.split.finish(sink)
    }
}

impl Default for DecodeOptions {
    fn default() -> Self {
        Self { time_field: None, max_item_bytes: 1 << 20, max_depth: 64 }
    }
}
