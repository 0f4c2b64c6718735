//! How an input is decoded, and how its errors are worded.

use std::time::SystemTime;

use hourglass_connector::{Failure, Limits, Reporter};
use hourglass_formats::{DecodeError, DecodeOptions, Decoder, Format};
use hourglass_model::Timestamp;

use super::pace::Pace;

/// The size of a pipe on Linux, and as much as a guess at the format looks at.
pub(super) const CHUNK_BYTES: usize = 64 << 10;
const SEPARATORS: [char; 3] = [',', ';', '\t'];
pub(super) const MAY_BE_HEADER: &str =
    "the first line may be a header, so it waits for the second; --format would tell at once";

#[derive(Clone)]
pub(super) struct InputSpec {
    /// The name that messages use for the input.
    pub name: String,
    /// `None` if the format is to be guessed.
    pub format: Option<Format>,
    /// Empty unless the input is a table with no header.
    pub columns: Vec<String>,
    pub options: DecodeOptions,
    pub pace: Option<Pace>,
    pub reporter: Reporter,
}

impl InputSpec {
    /// Makes the decoder refuse what the node would refuse. Without `limits`, the defaults apply.
    pub fn apply_limits(&mut self, limits: Option<Limits>) {
        if let Some(limits) = limits {
            self.options.max_item_bytes = limits.max_item_bytes;
            self.options.max_depth = limits.max_depth;
        }
    }

    /// The format of input that starts with these bytes, unless the other flags do not suit it.
    pub fn format_of(&self, head: &[u8]) -> Result<Format, Failure> {
        let time_field = self.options.time_field.as_deref();
        let is_other_field = |own| time_field.is_some_and(|named| named != own);
        let format = self.format.unwrap_or_else(|| Format::guess(Some(&self.name), head));
        let has_times = time_field.or(format.time_field()).is_some();
        if format.time_field().is_some_and(is_other_field) {
            return Err(self.refusal_as(format, "a SenML record has its own time; leave --time-field out"));
        }
        if matches!(self.pace, Some(Pace::Recorded(_))) && !has_times {
            let fix = "name the field that holds them with --time-field, or give a rate, as in --pace 10/s or 1/5s";
            return Err(Failure::bad_input(format!("--pace needs the recorded times; {fix}")));
        }
        Ok(format)
    }

    /// A logger writes its header long before its first row, and a header alone would be taken for a line of text.
    pub fn can_guess_format(&self, head: &[u8]) -> bool {
        let may_be_header = || {
            let text = String::from_utf8_lossy(head).replace('\0', "");
            let whole = text.rsplit_once(['\n', '\r']).unwrap_or_default().0.trim();
            let is_one_row = !whole.contains(['\n', '\r']) && whole.contains(SEPARATORS) && !whole.contains(", ");
            is_one_row && self.format_of(head).is_ok_and(|format| format == Format::Lines)
        };
        self.format.is_some() || head.len() >= CHUNK_BYTES || (has_whole_line(head) && !may_be_header())
    }

    /// A table of words cannot be told from prose, so the user is told if the input was taken for prose.
    pub fn report_guess(&self, format: Format, head: &[u8]) {
        let text = String::from_utf8_lossy(head);
        if self.format.is_none() && format == Format::Lines && text.lines().take(8).any(|it| it.contains(SEPARATORS)) {
            self.reporter
                .info(format!("{}: read as lines of text; if it is a table, say so with --format csv", self.name));
        }
    }

    /// Reports those of a decoder's remarks that are not yet in `reported`.
    pub fn report_remarks(&self, remarks: Vec<String>, reported: &mut Vec<String>) {
        for remark in remarks.iter().filter(|remark| !reported.contains(remark)) {
            self.reporter.info(format!("{}: {remark}", self.name));
        }
        *reported = remarks;
    }

    pub fn decoder(&self, format: Format) -> Decoder {
        let options = DecodeOptions { now: Some(now()), ..self.options.clone() };
        if self.columns.is_empty() {
            Decoder::new(format, options)
        } else {
            Decoder::with_columns(&self.columns, options)
        }
    }

    pub fn refusal(&self, format: Format, error: &DecodeError) -> Failure {
        if error.is_too_large() || error.is_ambiguity() {
            return Failure::bad_input(format!("{}: {error}", self.name));
        }
        self.refusal_as(format, &error.to_string())
    }

    fn refusal_as(&self, format: Format, cause: &str) -> Failure {
        let failure = Failure::bad_input(format!("{}: {cause}", self.name));
        match self.format {
            Some(_) => failure,
            None => {
                failure.with_note(format!("It was read as {format}; if it is something else, say so with --format."))
            }
        }
    }

    pub fn unreadable(&self, error: std::io::Error) -> Failure {
        Failure::other(format!("cannot read {}: {error}", self.name))
    }
}

pub(super) fn now() -> Timestamp {
    SystemTime::now().into()
}

pub(super) fn has_whole_line(head: &[u8]) -> bool {
    head.trim_ascii_start().iter().any(|byte| matches!(byte, b'\n' | b'\r'))
}
