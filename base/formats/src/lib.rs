//! Internal to Hourglass: decoders that turn what devices and files hold into readings.
//!
//! They do no IO and read no clock, so that the HTTP route and the command line take and refuse exactly the same input.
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
mod format;
mod guess;
mod json_syntax;
mod spelling;
mod split;
mod survey;
mod transcode;
pub mod xml;

pub use check::{check_json, check_xml};
pub use decoder::{DecodeOptions, Decoder, InheritedFormat, Reading, Skipped};
pub use error::DecodeError;
pub use format::{Format, FormatError};
pub use spelling::{Dates, DecimalMark, Spelling, SpellingError, UtcOffset};
pub use split::Separator;
pub use survey::{Survey, Tally};
