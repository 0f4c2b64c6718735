//! Errors in a text that a user wrote: their positions, and how to show them.

use std::fmt::{self, Write};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

/// A longer source line is clipped around its caret.
const TERMINAL_WIDTH: usize = 120;

/// A place in a text. Lines and columns count from 1, and columns count characters.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub line: u32,
    pub column: u32,
}

/// One error. Its message says what is wrong and how to fix it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Diagnostic {
    pub position: Position,
    pub message: String,
}

/// All the errors in a text, in the order of their positions.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl Position {
    /// The place of the byte at `offset`. A line ends with LF, CRLF or a lone CR.
    pub fn of(text: &str, offset: usize) -> Self {
        Locator::new(text).locate(offset)
    }

    /// Converts this position into a position in an enclosing text, in which the inner text begins at `start`.
    pub fn within(self, start: Position) -> Self {
        let column = if self.line == 1 { self.column + start.column.saturating_sub(1) } else { self.column };
        Self { line: self.line + start.line.saturating_sub(1), column }
    }
}

impl Diagnostics {
    /// Shows each error as `FILE:LINE:COLUMN: message`, above its source line and a caret.
    pub fn render(&self, file_name: &str, source: &str) -> String {
        let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let lines: Vec<&str> = source.split(['\n', '\r']).collect();
        let mut out = String::new();
        for Diagnostic { position: Position { line, column }, message } in &self.0 {
            out += &format!("{file_name}:{line}:{column}: {message}\n");
            if let Some(text) = (*line as usize).checked_sub(1).and_then(|index| lines.get(index)) {
                out += &snippet(text, *line, *column);
            }
        }
        out.truncate(out.trim_end().len());
        out
    }
}

/// One source line, with its number and a caret under `column`.
fn snippet(text: &str, line: u32, column: u32) -> String {
    let offset = text.char_indices().nth(column.saturating_sub(1) as usize).map_or(text.len(), |(offset, _)| offset);
    let snippet =
        Snippet::source(text).line_start(line as usize).annotation(AnnotationKind::Primary.span(offset..offset));
    Renderer::plain().term_width(TERMINAL_WIDTH).render(&[Group::with_level(Level::ERROR).element(snippet)]) + "\n"
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, column {}", self.line, self.column)
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, error) in self.0.iter().enumerate() {
            if index > 0 {
                f.write_char('\n')?;
            }
            write!(f, "{}: {}", error.position, error.message)?;
        }
        Ok(())
    }
}

impl std::error::Error for Diagnostics {}

/// Turns rising byte offsets into positions, in one pass over the text.
pub struct Locator<'a> {
    text: &'a [u8],
    offset: usize,
    position: Position,
}

impl<'a> Locator<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text: text.as_bytes(), offset: 0, position: Position { line: 1, column: 1 } }
    }

    pub fn locate(&mut self, offset: usize) -> Position {
        while self.offset < offset.min(self.text.len()) {
            match self.text[self.offset..] {
                // A UTF-8 continuation byte, or the CR of a CRLF.
                [0x80..=0xBF, ..] | [b'\r', b'\n', ..] => {}
                [b'\r' | b'\n', ..] => {
                    self.position = Position { line: self.position.line.saturating_add(1), column: 1 }
                }
                _ => self.position.column = self.position.column.saturating_add(1),
            }
            self.offset += 1;
        }
        self.position
    }
}

/// Suggests a fix for an unknown word: the known word that it most resembles, or else the list of all of them.
pub fn suggest(word: &str, known: &[&str]) -> String {
    match nearest(word, known.iter().copied()) {
        Some(candidate) => format!("did you mean `{candidate}`?"),
        None if known.is_empty() => "remove it".into(),
        None => format!("the choices are `{}`", known.join("`, `")),
    }
}

/// The known word of which `word` is likely a misspelling.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_ascii_lowercase();
    // The comparison is quadratic, so words of very different lengths are left out first.
    let alike = known.into_iter().filter(|other| other.len().abs_diff(word.len()) <= 2);
    let distances = alike.map(|other| (strsim::osa_distance(&word, &other.to_ascii_lowercase()), other));
    let near = distances.filter(|(distance, other)| *distance <= other.len().div_ceil(4).min(2));
    near.min_by_key(|(distance, _)| *distance).map(|(_, other)| other)
}
