//! The ways in which lines of a followed file can go unsent. Each is a warning, and a count at the node.

use std::path::PathBuf;

use hourglass_connector::Reporter;
use hourglass_connector::unreported::Unreported;

pub(super) const BAD_LINES: &str = "skipped bad lines";

pub(super) enum Loss {
    /// The file was truncated, and there is no copy to read the rest from.
    Truncated(PathBuf),
    /// The file that the bookmark is in could not be found at the start.
    Gone { path: PathBuf, line: u64 },
    /// It looks like a rotated file, but cannot be read as one.
    PassedOver(PathBuf),
}

impl Loss {
    pub fn record(self, unreported: &mut Unreported, reporter: &Reporter) {
        let (reason, detail) = match self {
            Loss::Truncated(path) => (
                "the file was truncated",
                format!("{} was truncated, with no copy beside it; whatever had not been read is gone", path.display()),
            ),
            Loss::Gone { path, line } => (
                "the file is gone",
                format!("what was {} is gone; if it had more after line {line}, that was not sent", path.display()),
            ),
            Loss::PassedOver(path) => (
                "a rotated file was not read",
                format!("{} may hold lines that were not sent; it is not followed", path.display()),
            ),
        };
        reporter.warn(&detail);
        unreported.add(reason, None, detail);
    }
}
