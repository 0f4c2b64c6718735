//! Writing for people: to stdout and stderr without a panic when they are closed, and users' text as text.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use crate::failure::Failure;

/// Writes a command's whole result to stdout, with a final line break.
pub(crate) fn print(text: &str) -> Result<(), Failure> {
    writeln!(io::stdout(), "{}", text.trim_end_matches('\n')).or_else(unless_closed)
}

/// A reader that has had enough, as `head` does, is no failure.
pub(crate) fn unless_closed(error: io::Error) -> Result<(), Failure> {
    match error.kind() {
        ErrorKind::BrokenPipe => Ok(()),
        _ => Err(Failure::other(format!("cannot write the output: {error}"))),
    }
}

/// Writes progress or an error to stderr.
pub(crate) fn say(message: impl Display) {
    let message = format!("hourglass: {}\n", printable_lines(&message.to_string()));
    // With stderr closed there is nobody left to tell.
    let _ = io::stderr().write_all(message.as_bytes());
}

/// The text on one line, with nothing that a terminal would obey.
pub(crate) fn printable(text: &str) -> Cow<'_, str> {
    // The two ranges reorder the text around them.
    let is_obeyed = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_obeyed) {
        return text.into();
    }
    let mut shown = String::new();
    for character in text.chars() {
        if is_obeyed(character) { shown.extend(character.escape_default()) } else { shown.push(character) }
    }
    shown.into()
}

/// Like [`printable`], but keeps line breaks.
pub(crate) fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

/// `1 item`, `2 items`.
pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Rows in aligned columns under a header.
pub(crate) fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows = rows.into_iter().map(|row| row.map(|cell| if cell.is_empty() { "-".into() } else { cell }));
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let mut widths = Widths::default();
    rows.iter().for_each(|row| widths.fit(row));
    rows.iter().map(|row| widths.line(row)).collect()
}

/// The widths of a table's columns.
#[derive(Default)]
pub(crate) struct Widths(Vec<usize>);

impl Widths {
    /// A longer cell pushes the rest of its own row along, rather than widening every row.
    const WIDEST: usize = 60;

    pub(crate) fn fit(&mut self, row: &[String]) {
        self.0.resize(self.0.len().max(row.len()), 0);
        for (width, cell) in self.0.iter_mut().zip(row) {
            *width = printable(cell).chars().count().min(Self::WIDEST).max(*width);
        }
    }

    /// A row that has been fitted, with its line break.
    pub(crate) fn line(&self, row: &[String]) -> String {
        let line: String =
            row.iter().zip(&self.0).map(|(cell, width)| format!("{:width$}  ", printable(cell))).collect();
        format!("{}\n", line.trim_end())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_cannot_break_its_row_or_command_the_terminal() {
        let rows = [["a\nb".into(), "\u{1b}[2J".into()], ["é".into(), String::new()]];
        assert_eq!(table(["K", "V"], rows), "K     V\na\\nb  \\u{1b}[2J\né     -\n");
    }
}
