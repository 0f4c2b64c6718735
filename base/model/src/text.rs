//! Text as editors save it, and text made safe to quote in a message.

use std::borrow::Cow;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{UTF_8, WINDOWS_1252};

use crate::Position;

/// Enough to recognise a value, and short enough to keep a message on a line or two.
const EXCERPT_CHARS: usize = 80;

/// Bytes that are not text, and where they are. Lines and columns count from 1, in characters.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {line}, column {column}: the text is not valid {encoding}; save it as UTF-8")]
pub struct TextError {
    pub line: u32,
    pub column: u32,
    encoding: &'static str,
}

impl TextError {
    fn after(valid: &str, encoding: &'static str) -> Self {
        let Position { line, column } = Position::of(valid, valid.len());
        Self { line, column, encoding }
    }
}

/// Decodes a file as an editor may have saved it: in Unicode (see [`decode_unicode`]) or in Windows-1252.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, TextError> {
    decode_unicode(bytes).or_else(|error| decode_windows_1252(bytes).ok_or(error))
}

/// Decodes UTF-8, or UTF-16 that starts with a byte order mark, and drops the mark.
pub fn decode_unicode(bytes: &[u8]) -> Result<Cow<'_, str>, TextError> {
    let (text, encoding, is_malformed) = UTF_8.decode(bytes);
    // NUL is refused because UTF-16 without its mark would otherwise pass for UTF-8.
    match text.find(|character| character == '\0' || (is_malformed && character == char::REPLACEMENT_CHARACTER)) {
        Some(offset) => Err(TextError::after(&text[..offset], if encoding == UTF_8 { "UTF-8" } else { "UTF-16" })),
        None => Ok(text),
    }
}

/// Decodes bytes that are not UTF-8. Returns `None` if they are in another code page, or are damaged Unicode.
pub fn decode_windows_1252(bytes: &[u8]) -> Option<Cow<'_, str>> {
    /// Tells the detector to expect a western language. Without a hint it takes `µg/m³` for ISO 8859-2.
    const WESTERN_DOMAIN: &[u8] = b"fr";
    let is_damaged_unicode = bytes.contains(&0) || bytes.utf8_chunks().any(|chunk| !chunk.valid().is_ascii());
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(bytes, true);
    let is_western = detector.guess(Some(WESTERN_DOMAIN), Utf8Detection::Deny) == WINDOWS_1252;
    (is_western && !is_damaged_unicode).then(|| WINDOWS_1252.decode_without_bom_handling(bytes).0)
}

/// Refuses a path from a TOML file that was written for Windows. In double quotes, the `\n` of `data\new` has already
/// become a line break.
pub fn check_slashes(path: &str) -> Result<(), &'static str> {
    if path.contains(|character: char| character == '\\' || character.is_control()) {
        Err("the path has a `\\`, as on Windows; write it with `/`")
    } else {
        Ok(())
    }
}

/// A user's text for quoting in a message: clipped, on one line, and with nothing that a terminal would obey.
pub fn excerpt(text: &str) -> String {
    let mut shown = String::new();
    for (count, character) in text.chars().enumerate() {
        if count == EXCERPT_CHARS {
            shown.push('…');
            break;
        }
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}
