//! How an input is decoded, and how its errors are worded.

use std::time::SystemTime;

use hourglass_connector::unreported::Unreported;
use hourglass_connector::{Failure, Limits, Producer, Reporter};
use hourglass_formats::{DecodeError, DecodeOptions, Decoder, Format, ZeroRuns, binary_kind, is_workbook};
use hourglass_model::Timestamp;

use super::pace::Pace;

/// The size of a pipe on Linux, and as much as a guess at the format looks at.
pub(super) const CHUNK_BYTES: usize = 64 << 10;
const SEPARATORS: [char; 3] = [',', ';', '\t'];
pub(super) const MAY_BE_HEADER: &str =
    "this may be a header, so it waits for the next line; --format would tell at once";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    File,
    Pipe,
    Followed,
}

#[derive(Clone)]
pub(super) struct InputSpec {
    /// The name that messages use for the input.
    pub name: String,
    /// `None` if the format is to be guessed.
    pub format: Option<Format>,
    pub access: Access,
    pub sheet: Option<String>,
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
        let format = match self.format {
            Some(Format::Csv) if is_workbook(head) => Format::Workbook,
            Some(format) => format,
            None => Format::guess(Some(&self.name), head),
        };
        self.check_access(format, head).map_err(|cause| Failure::bad_input(format!("{}: {cause}", self.name)))?;
        let has_times = time_field.is_some() || format.has_own_times();
        if format.time_field().is_some_and(is_other_field) {
            return Err(self.refusal_as(format, "a SenML record has its own time; leave --time-field out"));
        }
        if format == Format::Influx && time_field.is_some() {
            return Err(self.refusal_as(format, "a point has its own time; leave --time-field out"));
        }
        if matches!(self.pace, Some(Pace::Recorded(_))) && !has_times {
            let fix = "name the field that holds them with --time-field, or give a rate, as in --pace 10/s or 1/5s";
            return Err(Failure::bad_input(format!("--pace needs the recorded times; {fix}")));
        }
        Ok(format)
    }

    fn check_access(&self, format: Format, head: &[u8]) -> Result<(), String> {
        match (format, self.access) {
            (Format::Workbook | Format::Bytes, Access::Followed) => {
                Err(format!("--follow is for lines of text, and not for {format}; leave it out"))
            }
            (Format::Workbook, Access::Pipe) => {
                Err("it is a workbook, which a pipe can give only with --format xlsx".into())
            }
            (Format::Workbook, _) if self.options.spelling.decimal.is_some() => {
                Err("it is a workbook, whose numbers have no decimal mark; leave --decimal out".into())
            }
            (Format::Workbook | Format::Bytes, _) => Ok(()),
            _ => match binary_kind(head) {
                Some(kind) if self.access == Access::Followed => {
                    Err(format!("it is {kind}, and --follow is for lines of text"))
                }
                Some(kind) => {
                    Err(format!("it is {kind}, and not text; to send it whole as one item, give --format binary"))
                }
                None => Ok(()),
            },
        }
    }

    /// A header alone would be taken for lines of text.
    pub fn can_guess_format(&self, head: &[u8]) -> bool {
        let may_be_header = || {
            hourglass_formats::may_be_header(head, self.options.time_field.is_some())
                && self.format_of(head).is_ok_and(|format| format == Format::Lines)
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
        Decoder::new(format, options).with_columns(&self.columns)
    }

    /// Warns of the runs of zero bytes beyond the first `known`, and queues a count of them for the node.
    pub fn note_zero_runs(&self, found: ZeroRuns, known: &mut u64, unreported: &mut Unreported) {
        if let Some(detail) = found.describe().filter(|_| found.runs > *known) {
            let detail = format!("{}: {detail}", self.name);
            self.reporter.warn(&detail);
            unreported.add(ZeroRuns::REASON, None, detail);
            *known = found.runs;
        }
    }

    /// The same for an input that has no bookmark. If the node cannot count them, the warning is all that the user gets.
    pub fn report_zero_runs(&self, found: ZeroRuns, known: &mut u64, producer: &Producer) {
        let mut unreported = Unreported::default();
        self.note_zero_runs(found, known, &mut unreported);
        if let Some(report) = unreported.oldest() {
            _ = producer.report(report);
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
        match error.kind() {
            std::io::ErrorKind::InvalidData => Failure::bad_input(format!("{}: {error}", self.name)),
            _ => Failure::other(format!("cannot read {}: {error}", self.name)),
        }
    }
}

pub(super) fn now() -> Timestamp {
    SystemTime::now().into()
}

pub(super) fn has_whole_line(head: &[u8]) -> bool {
    head.trim_ascii_start().iter().any(|byte| matches!(byte, b'\n' | b'\r'))
}
