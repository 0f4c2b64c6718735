//! Makes text safe to show on a terminal, and aligns it in columns.

use std::borrow::Cow;

/// Escapes line breaks, and every other character that a terminal would interpret.
pub fn printable(text: &str) -> Cow<'_, str> {
    // The two ranges are the bidirectional controls, which reorder the text around them.
    let needs_escape = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(needs_escape) {
        return text.into();
    }
    let mut shown = String::new();
    for character in text.chars() {
        if needs_escape(character) { shown.extend(character.escape_default()) } else { shown.push(character) }
    }
    shown.into()
}

/// Like [`printable`], but keeps line breaks.
pub fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

/// Rows in aligned columns under a header.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows = rows.into_iter().map(|row| row.map(|cell| if cell.is_empty() { "-".into() } else { cell }));
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let mut widths = Widths::default();
    for row in &rows {
        widths.fit(row);
    }
    rows.iter().map(|row| widths.line(row)).collect()
}

/// The widths of a table's columns.
#[derive(Default)]
pub struct Widths(Vec<usize>);

impl Widths {
    /// A longer cell pushes the rest of its own row along, rather than widening every row.
    const WIDEST: usize = 60;

    pub fn fit(&mut self, row: &[String]) {
        self.0.resize(self.0.len().max(row.len()), 0);
        for (width, cell) in self.0.iter_mut().zip(row) {
            *width = printable(cell).chars().count().min(Self::WIDEST).max(*width);
        }
    }

    /// A row that has been fitted, with its line break.
    pub fn line(&self, row: &[String]) -> String {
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
