//! Skips the runs of zero bytes that a power cut leaves between lines, where the file had grown but its data had not
//! reached the disk.

use crate::DecodeError;
use crate::split::{Sink, Split};

/// The runs of zero bytes that were skipped. Each may stand where readings were lost.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ZeroRuns {
    pub runs: u64,
    bytes: u64,
    /// The line that the latest run came before.
    line: u64,
}

impl ZeroRuns {
    /// The reason under which a node counts them.
    pub const REASON: &str = "skipped zero bytes";

    /// `None` if there were none.
    pub fn describe(self) -> Option<String> {
        let ZeroRuns { runs, bytes, line } = self;
        let place = if runs == 1 { "on".to_owned() } else { format!("in {runs} places, the last on") };
        (runs > 0).then(|| {
            format!("skipped {bytes} zero bytes {place} line {line}; a power cut may have lost readings there")
        })
    }
}

/// Passes all other bytes on to a splitter.
pub(crate) struct ZeroFilter {
    pub(crate) split: Box<dyn Split>,
    pub(crate) skipped: ZeroRuns,
    /// The last two bytes that were passed on.
    passed: [u8; 2],
    is_in_run: bool,
}

impl ZeroFilter {
    pub(crate) fn new(split: Box<dyn Split>) -> Self {
        Self { split, skipped: ZeroRuns::default(), passed: *b"\n\n", is_in_run: false }
    }

    pub(crate) fn feed(&mut self, mut bytes: &[u8], sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        while !bytes.is_empty() {
            let (text, rest) = bytes.split_at(memchr::memchr(0, bytes).unwrap_or(bytes.len()));
            self.pass(text, sink)?;
            let (zeros, rest) = rest.split_at(rest.iter().take_while(|byte| **byte == 0).count());
            // A zero on both sides of a line break is UTF-16 with no byte order mark, which the splitter must refuse.
            if !matches!(self.passed, [1..=u8::MAX, b'\n' | b'\r']) {
                self.pass(zeros, sink)?;
            } else if !zeros.is_empty() {
                self.skipped.runs += u64::from(!self.is_in_run);
                self.skipped.bytes += zeros.len() as u64;
                self.skipped.line = self.split.line();
                self.is_in_run = true;
            }
            bytes = rest;
        }
        Ok(())
    }

    fn pass(&mut self, bytes: &[u8], sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        self.passed = match *bytes {
            [] => return Ok(()),
            [last] => [self.passed[1], last],
            [.., before, last] => [before, last],
        };
        self.is_in_run = false;
        self.split.feed(bytes, sink)
    }

    pub(crate) fn line(&self) -> u64 {
        self.split.line()
    }
}
