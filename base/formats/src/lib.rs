//! Internal to Hourglass: decoders that turn what devices and files hold into readings.
//!
//! They open no file and read no clock, so that the HTTP route and the command line take and refuse exactly the same input.
//!
//! ```
//! use hourglass_formats::{DecodeOptions, Decoder, Format, Reading};
//!
//! let mut payloads = Vec::new();
//! let mut keep = |reading: Reading<'_>| payloads.push(reading.payload.to_vec());
//! let mut decoder = Decoder::new(Format::JsonLines, DecodeOptions::default());
//! decoder.feed(b"{\"spo2\":88}\r\n{\"sp", &mut keep)?;
//! decoder.feed(b"o2\":91}", &mut keep)?;
//! decoder.finish(&mut keep)?;
//! assert_eq!(payloads, [br#"{"spo2":88}"#, br#"{"spo2":91}"#]);
//! # Ok::<(), hourglass_formats::DecodeError>(())
//! ```

mod check;
mod dates;
mod decoder;
mod error;
mod expansion;
mod format;
mod guess;
mod influx;
mod json_syntax;
mod spelling;
mod split;
mod survey;
mod transcode;
mod workbook;
pub mod xml;
mod zero_runs;

pub use check::{check_json, check_xml};
pub use dates::RecentTimes;
pub use decoder::{DecodeOptions, Decoder, InheritedFormat, Reading, Skipped};
pub use error::DecodeError;
pub use expansion::{Gunzip, is_gzip};
pub use format::{Format, FormatError};
pub use guess::{binary_kind, may_be_header};
pub use influx::{Measurement, Precision};
pub use spelling::{Charset, Dates, DecimalMark, Spelling, SpellingError, UtcOffset};
pub use split::{Separator, Units};
pub use survey::{Survey, Tally};
pub use workbook::{ReadSeek, WorkbookError, is_workbook, sheet_as_csv};
pub use zero_runs::ZeroRuns;
