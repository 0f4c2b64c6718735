//! Writes to stdout and stderr, without a panic if they are closed.

use std::fmt::Display;
use std::io::{self, Write};

use hourglass_connector::Failure;
use hourglass_sinks::terminal::printable_lines;

/// Writes a command's whole result to stdout, with a final line break.
pub(crate) fn print(text: &str) -> Result<(), Failure> {
    writeln!(io::stdout(), "{}", text.trim_end_matches('\n')).or_else(Failure::unless_closed)
}

/// Writes progress or an error to stderr.
pub(crate) fn say(message: impl Display) {
    let message = format!("hourglass: {}\n", printable_lines(&message.to_string()));
    // If stderr is closed, the error has nowhere to go.
    let _ = io::stderr().write_all(message.as_bytes());
}
