//! Turns a stream of bytes into readings.
//!
//! The readings and the error are the same however the stream is cut into chunks. At most one item is held in memory,
//! except for the first rows of a table and the records of a SenML pack.

use hourglass_model::{PayloadKind, Timestamp, excerpt};
use serde::{Deserialize, Serialize};

use crate::error::Cause;
use crate::split::{Conventions, Emit, Heading, JsonValues, Lines, Sink, Split, Table, Whole, XmlElements};
use crate::transcode::Transcoder;
use crate::{DecodeError, Format, Spelling};

/// Decodes one file or body. Call `feed` with each chunk, then `finish`. After an error, every later call returns that
/// error.
pub struct Decoder {
    options: DecodeOptions,
    /// `None` for bytes, which are not text.
    transcoder: Option<Transcoder>,
    split: Box<dyn Split>,
    pub(crate) conventions: Conventions,
    state: Result<(), DecodeError>,
}

/// Where an item's time is, and the limits on an item.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DecodeOptions {
    /// In JSON a key, or else a path such as `a.b`; in a table a column; in XML an attribute or child of the item's
    /// element. SenML has no use for it.
    pub time_field: Option<String>,
    pub max_item_bytes: usize,
    /// How many objects, arrays or elements may be inside one another, the outermost included.
    pub max_depth: usize,
    /// What SenML's relative times are counted from. Without it they are refused.
    pub now: Option<Timestamp>,
    pub spelling: Spelling,
}

/// One item of the input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reading<'a> {
    pub kind: PayloadKind,
    /// UTF-8 unless the kind is bytes. JSON is trimmed and on one line, and otherwise as it was written.
    pub payload: &'a [u8],
    /// Present exactly when a time field is named, or the format is SenML.
    pub time: Option<Timestamp>,
    /// The line on which the item starts, from 1.
    pub line: u64,
}

/// Lines that gave no item because of an error.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Skipped {
    /// The error names the first of the lines.
    pub error: DecodeError,
    pub last_line: u64,
}

/// The date order, decimal mark and header that a file turned out to have. After a rotation they apply to the next
/// file, unless that file shows otherwise.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct InheritedFormat {
    spelling: Spelling,
    heading: Option<Heading>,
}

impl Decoder {
    pub fn new(format: Format, options: DecodeOptions) -> Self {
        let split: Box<dyn Split> = match format {
            Format::JsonLines => Box::new(Lines::new(PayloadKind::Json)),
            Format::Lines => Box::new(Lines::new(PayloadKind::Text)),
            Format::Json => Box::<JsonValues>::default(),
            Format::Csv => Box::new(Table::new(None, options.spelling.separator)),
            Format::Senml => Box::new(JsonValues::of_senml(false)),
            Format::SenmlStream => Box::new(JsonValues::of_senml(true)),
            Format::Xml => Box::<XmlElements>::default(),
            Format::Bytes => Box::<Whole>::default(),
        };
        let state = match (&options.time_field, format) {
            (Some(field), Format::Lines | Format::Bytes) => Err(Cause::NoFields(excerpt(field)).on_line(1)),
            _ => Ok(()),
        };
        let transcoder = (format != Format::Bytes).then(Transcoder::default);
        Self { conventions: Conventions::new(options.spelling), options, transcoder, split, state }
    }

    /// For a table with no header. A first row that repeats the names is skipped.
    pub fn with_columns(columns: &[String], options: DecodeOptions) -> Self {
        Self {
            split: Box::new(Table::new(Some(columns), options.spelling.separator)),
            ..Self::new(Format::Csv, options)
        }
    }

    /// For a file that replaces another, as after a rotation. A table with no header then gets the earlier file's
    /// columns.
    pub fn after(mut self, precedent: &InheritedFormat) -> Self {
        self.options.spelling = self.options.spelling.or(precedent.spelling);
        self.conventions = Conventions::new(self.options.spelling);
        self.split.inherit(precedent.heading.clone());
        self
    }

    pub fn precedent(&self) -> InheritedFormat {
        InheritedFormat { spelling: self.spelling(), heading: self.split.heading().cloned() }
    }

    /// The spelling that the user gave, completed by what the input has revealed so far.
    pub fn spelling(&self) -> Spelling {
        Spelling {
            dates: self.conventions.times.dates(),
            decimal: self.conventions.marks.decimal(),
            ..self.options.spelling
        }
    }

    /// What has been assumed or passed over so far, which the user may want to check.
    pub fn remarks(&self) -> Vec<String> {
        self.split.remarks()
    }

    /// Call this when the input pauses. It emits the first rows of a table of words, which otherwise wait for more
    /// input. Set `skips_errors` if the input is fed with [`feed_skipping_errors`](Self::feed_skipping_errors).
    pub fn pause(&mut self, skips_errors: bool, emit: &mut Emit<'_>) -> Result<(), DecodeError> {
        self.state.clone()?;
        let sink = &mut Sink { options: &self.options, conventions: &mut self.conventions, skips_errors, emit };
        self.state = self.split.pause(sink);
        self.state.clone()
    }

    /// Sets the time from which SenML's relative times are counted, for input that arrives over time.
    pub fn set_now(&mut self, now: Timestamp) {
        self.options.now = Some(now);
    }

    /// Emits each item that this chunk completes, up to the first error.
    pub fn feed(&mut self, chunk: &[u8], emit: &mut dyn FnMut(Reading<'_>)) -> Result<(), DecodeError> {
        self.take(chunk, false, &mut |found| found.into_iter().for_each(&mut *emit))
    }

    /// Emits an item that only the end of the input completes, or reports one that it cuts short.
    pub fn finish(mut self, emit: &mut dyn FnMut(Reading<'_>)) -> Result<(), DecodeError> {
        self.end(false, &mut |found| found.into_iter().for_each(&mut *emit))
    }

    /// Like `feed`, but a bad line or row is skipped. An ambiguity still stops decoding, and so does an error in a
    /// table's header, or in a format whose lines are not independent.
    pub fn feed_skipping_errors(&mut self, chunk: &[u8], emit: &mut Emit<'_>) -> Result<(), DecodeError> {
        self.take(chunk, true, emit)
    }

    /// Like `finish`, for a file that may have been cut anywhere: a last line that has no end is skipped.
    pub fn finish_skipping_errors(&mut self, emit: &mut Emit<'_>) -> Result<(), DecodeError> {
        let last_line = self.split.line();
        let unfinished = self.split.drop_unfinished();
        self.end(true, emit)?;
        if let Some(line) = unfinished {
            emit(Err(Skipped { error: Cause::Unfinished.on_line(line), last_line }));
        }
        Ok(())
    }

    fn take(&mut self, chunk: &[u8], skips_errors: bool, emit: &mut Emit<'_>) -> Result<(), DecodeError> {
        self.state.clone()?;
        let sink = &mut Sink { options: &self.options, conventions: &mut self.conventions, skips_errors, emit };
        self.state = match &mut self.transcoder {
            Some(transcoder) => transcoder.feed(chunk, &mut *self.split, sink),
            None => self.split.feed(chunk, sink),
        };
        self.state.clone()
    }

    pub(crate) fn end(&mut self, skips_errors: bool, emit: &mut Emit<'_>) -> Result<(), DecodeError> {
        self.state.clone()?;
        let sink = &mut Sink { options: &self.options, conventions: &mut self.conventions, skips_errors, emit };
        if let Some(transcoder) = self.transcoder.as_mut().filter(|_| !skips_errors) {
            transcoder.finish(&mut *self.split, sink)?;
        }
        self.split.finish(sink)
    }

    /// The first ambiguity that a survey accepted and that later input has not resolved.
    pub(crate) fn unresolved(&self) -> Option<DecodeError> {
        let field = || excerpt(self.options.time_field.as_deref().unwrap_or_default());
        let date =
            self.conventions.times.unresolved().map(|(error, line)| Cause::BadTime(field(), error).on_line(line));
        date.into_iter().chain(self.conventions.marks.unresolved()).min_by_key(DecodeError::line)
    }
}

impl Default for DecodeOptions {
    fn default() -> Self {
        Self { time_field: None, max_item_bytes: 1 << 20, max_depth: 64, now: None, spelling: Spelling::default() }
    }
}
