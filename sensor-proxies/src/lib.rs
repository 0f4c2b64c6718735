//! Internal to Hourglass: decoders that turn what devices and files hold into readings.
//!
//! They do no IO, so that the HTTP route and the command line take and refuse exactly the same input.
//!
//! ```
//! use hourglass_sensor_proxies::{DecodeOptions, Decoder, Format, Reading};
//!
//! let mut payloads = Vec::new();
//! let mut keep = |reading: Reading<'_>| payloads.push(reading.payload.to_vec());
//! let mut decoder = Decoder::new(Format::JsonLines, DecodeOptions::default());
//! decoder.feed(b"{\"spo2\":88}\r\n{\"sp", &mut keep)?;
//! decoder.feed(b"o2\":91}", &mut keep)?;
//! decoder.finish(&mut keep)?;
//! assert_eq!(payloads, [br#"{"spo2":88}"#, br#"{"spo2":91}"#]);
//! # Ok::<(), hourglass_sensor_proxies::DecodeError>(())
//! ```

mod check;
mod decoder;
mod error;
mod format;
mod json_syntax;
mod split;
mod transcode;

pub use check::{check_json, check_xml};
pub use decoder::{DecodeOptions, Decoder, Reading};
pub use error::DecodeError;
pub use format::{Format, FormatError};
