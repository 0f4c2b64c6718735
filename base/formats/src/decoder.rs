//! Turns a stream of bytes into readings.
//!
//! The readings and the error are the same however the stream is cut into chunks. At most one item is held in memory,
//! except for the first rows of a table and the records of a SenML pack.

use hourglass_model::{PayloadKind, Timestamp, excerpt};
use serde::{Deserialize, Serialize};

use crate::error::Cause;
use crate::split::{
    Conventions, Emit, Heading, JsonValues, Lines, Points, Sink, Split, Table, Units, Whole, XmlElements,
};
use crate::transcode::Transcoder;
use crate::zero_runs::ZeroFilter;
use crate::{DecodeError, Format, Measurement, RecentTimes, Separator, Spelling, ZeroRuns};

/// Decodes one file or body. Call `feed` with each chunk, then `finish`. After an error, every later call returns that
/// error.
pub struct Decoder {
    format: Format,
    options: DecodeOptions,
    /// `None` for bytes, which are not text.
    transcoder: Option<Transcoder>,
    filter: ZeroFilter,
    pub(crate) conventions: Conventions,
    state: Result<(), DecodeError>,
}

/// Where an item's time is, and the limits on an item.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DecodeOptions {
    /// In JSON a key, or else a path such as `a.b`; in a table a column; in XML an attribute or child of the item's
    /// element. It may list several of them with commas. SenML and line protocol have no use for it.
    pub time_field: Option<String>,
    pub max_item_bytes: usize,
    /// How many objects, arrays or elements may be inside one another, the outermost included.
    pub max_depth: usize,
    /// What SenML's relative times are counted from. Without it they are refused.
    pub now: Option<Timestamp>,
    /// Of the items before this input.
    pub recent_times: RecentTimes,
    pub spelling: Spelling,
    pub measurement: Measurement,
}

/// One item of the input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reading<'a> {
    pub kind: PayloadKind,
    /// UTF-8 unless the kind is bytes. JSON is trimmed and on one line, and otherwise as it was written.
    pub payload: &'a [u8],
    /// Present if a time field is named, the format is SenML, or a line of line protocol has a timestamp.
    pub time: Option<Timestamp>,
    /// The line on which the item starts, from 1.
    pub line: u64,
    /// Empty unless the format is line protocol.
    pub measurement: &'a str,
}

impl<'a> Reading<'a> {
    pub fn new(kind: PayloadKind, payload: &'a [u8], time: Option<Timestamp>, line: u64) -> Self {
        Self { kind, payload, time, line, measurement: "" }
    }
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
    /// Kept only for a zone with daylight saving.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    recent_times: Option<RecentTimes>,
}

impl InheritedFormat {
    /// For the same file, saved again. Its times begin again too.
    pub fn rewound(&self) -> Self {
        Self { recent_times: self.recent_times.map(RecentTimes::rewound), ..self.clone() }
    }
}

impl Decoder {
    pub fn new(format: Format, mut options: DecodeOptions) -> Self {
        if format == Format::Workbook {
            options.spelling = Spelling { separator: Some(Separator::Byte(b',')), charset: None, ..options.spelling };
        }
        let split: Box<dyn Split> = match format {
            Format::JsonLines => Box::new(Lines::new(PayloadKind::Json)),
            Format::Lines => Box::new(Lines::new(PayloadKind::Text)),
            Format::Json => Box::<JsonValues>::default(),
            Format::Csv | Format::Workbook => Box::new(Table::new(None, options.spelling)),
            Format::Influx => Box::<Points>::default(),
            Format::Senml => Box::new(JsonValues::of_senml(false)),
            Format::SenmlStream => Box::new(JsonValues::of_senml(true)),
            Format::Xml => Box::<XmlElements>::default(),
            Format::Bytes => Box::<Whole>::default(),
        };
        let state = match (&options.time_field, format) {
            (Some(field), Format::Lines | Format::Bytes) => Err(Cause::NoFields(excerpt(field)).on_line(1)),
            _ => Ok(()),
        };
        let transcoder = (format != Format::Bytes).then(|| Transcoder::new(options.spelling.charset));
        Self {
            format,
            conventions: Conventions::new(&options),
            options,
            transcoder,
            filter: ZeroFilter::new(split),
            state,
        }
    }

    /// Names the columns of a table with no header, unless `columns` is empty. A first row that repeats them is skipped.
    pub fn with_columns(mut self, columns: &[String]) -> Self {
        if !columns.is_empty() {
            assert!(self.format.is_table(), "only a table has columns");
            self.filter = ZeroFilter::new(Box::new(Table::new(Some(columns), self.options.spelling)));
        }
        self
    }

    /// For a file that replaces another, as after a rotation. A table with no header then gets the earlier file's
    /// columns.
    pub fn after(mut self, earlier: &InheritedFormat) -> Self {
        self.options.spelling = self.options.spelling.or(earlier.spelling);
        self.options.recent_times = earlier.recent_times.unwrap_or_default();
        self.conventions = Conventions::new(&self.options);
        self.filter.split.inherit(earlier.heading.clone());
        self
    }

    pub fn inherited_format(&self) -> InheritedFormat {
        let recent_times = self.conventions.times.has_named_zone().then(|| self.conventions.times.recent());
        InheritedFormat { spelling: self.spelling(), heading: self.filter.split.heading().cloned(), recent_times }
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
        let mut remarks = self.filter.split.remarks();
        remarks.extend(self.conventions.times.remark());
        remarks
    }

    /// Whether an item's time depends on more than its payload and the [`spelling`](Self::spelling).
    pub fn needs_input_for_times(&self) -> bool {
        // A table matches a name with or without its `#`, and its columns may be any that can be joined.
        let is_of_columns = |field: &String| field.contains([',', '#']);
        self.format == Format::Influx
            || self.conventions.times.has_named_zone()
            || self.options.time_field.iter().any(is_of_columns)
    }

    pub fn zero_runs(&self) -> ZeroRuns {
        self.filter.skipped
    }

    /// The units that a table gives under its header.
    pub fn units(&self) -> Units {
        self.filter.split.heading().map(Heading::units).unwrap_or_default()
    }

    /// Call this when the input pauses. It emits the first rows of a table of words, which otherwise wait for more
    /// input. Set `skips_errors` if the input is fed with [`feed_skipping_errors`](Self::feed_skipping_errors).
    pub fn pause(&mut self, skips_errors: bool, emit: &mut Emit<'_>) -> Result<(), DecodeError> {
        self.state.clone()?;
        let sink = &mut Sink { options: &self.options, conventions: &mut self.conventions, skips_errors, emit };
        self.state = self.filter.split.pause(sink);
        self.state.clone()
    }

    /// Sets the time from which SenML's relative times are counted, for input that arrives over time.
    pub fn set_now(&mut self, now: Timestamp) {
        self.options.now = Some(now);
        self.conventions.times.set_now(now);
    }

    /// Emits each item that this chunk completes, up to the first error.
    pub fn feed(&mut self, chunk: &[u8], emit: &mut dyn FnMut(Reading<'_>)) -> Result<(), DecodeError> {
        self.take(chunk, false, &mut |found| found.into_iter().for_each(&mut *emit))
    }

    /// Emits an item that only the end of the input completes, or reports one that it cuts short.
    pub fn finish(&mut self, emit: &mut dyn FnMut(Reading<'_>)) -> Result<(), DecodeError> {
        self.end(false, &mut |found| found.into_iter().for_each(&mut *emit))
    }

    /// Like `feed`, but a bad line or row is skipped. An ambiguity still stops decoding, and so does an error in a
    /// table's header, or in a format whose lines are not independent.
    pub fn feed_skipping_errors(&mut self, chunk: &[u8], emit: &mut Emit<'_>) -> Result<(), DecodeError> {
        self.take(chunk, true, emit)
    }

    /// Like `finish`, for a file that may have been cut anywhere: a last line that has no end is skipped.
    pub fn finish_skipping_errors(&mut self, emit: &mut Emit<'_>) -> Result<(), DecodeError> {
        let last_line = self.filter.split.line();
        let unfinished = self.filter.split.drop_unfinished();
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
            Some(transcoder) => transcoder.feed(chunk, &mut self.filter, sink),
            None => self.filter.split.feed(chunk, sink),
        };
        self.state.clone()
    }

    pub(crate) fn end(&mut self, skips_errors: bool, emit: &mut Emit<'_>) -> Result<(), DecodeError> {
        self.state.clone()?;
        let sink = &mut Sink { options: &self.options, conventions: &mut self.conventions, skips_errors, emit };
        if let Some(transcoder) = self.transcoder.as_mut().filter(|_| !skips_errors) {
            transcoder.finish(&mut self.filter, sink)?;
        }
        self.filter.split.finish(sink)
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
        Self {
            time_field: None,
            max_item_bytes: 1 << 20,
            max_depth: 64,
            now: None,
            recent_times: RecentTimes::default(),
            spelling: Spelling::default(),
            measurement: Measurement::default(),
        }
    }
}
