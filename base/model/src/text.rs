//! Text as editors save it, and text made safe to quote in a message.

use std::borrow::Cow;

use encoding_rs::{DecoderResult, Encoding, UTF_16BE, UTF_16LE, WINDOWS_1252};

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

/// Tells UTF-16 from its first two bytes: a byte order mark, or an ASCII character beside a zero byte.
pub fn utf16_of(first_bytes: &[u8]) -> Option<&'static Encoding> {
    match first_bytes {
        [0xFF, 0xFE, ..] | [b'\t'..=b'~', 0, ..] => Some(UTF_16LE),
        [0xFE, 0xFF, ..] | [0, b'\t'..=b'~', ..] => Some(UTF_16BE),
        _ => None,
    }
}

/// Reads a file as an editor may have saved it: as [`decode_unicode`] does, or else as Windows-1252.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, TextError> {
    decode_unicode(bytes).or_else(|error| {
        // Beside sound UTF-8, a stray byte is damage. And no editor writes a zero byte.
        let is_ansi = bytes.utf8_chunks().all(|chunk| chunk.valid().is_ascii()) && !bytes.contains(&0);
        let is_ansi = is_ansi && utf16_of(bytes).is_none();
        if is_ansi { Ok(WINDOWS_1252.decode_without_bom_handling(bytes).0) } else { Err(error) }
    })
}

/// Reads UTF-8 or UTF-16 of either byte order, and drops a byte order mark.
pub fn decode_unicode(bytes: &[u8]) -> Result<Cow<'_, str>, TextError> {
    let Some(utf16) = utf16_of(bytes) else {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        return str::from_utf8(bytes)
            .map(Cow::Borrowed)
            .map_err(|error| TextError::after(&String::from_utf8_lossy(&bytes[..error.valid_up_to()]), "UTF-8"));
    };
    let mut decoder = utf16.new_decoder_with_bom_removal();
    let mut text = String::with_capacity(decoder.max_utf8_buffer_length_without_replacement(bytes.len()).unwrap_or(0));
    match decoder.decode_to_string_without_replacement(bytes, &mut text, true) {
        (DecoderResult::InputEmpty, _) => Ok(Cow::Owned(text)),
        _ => Err(TextError::after(&text, "UTF-16")),
    }
}

/// Refuses a path from a TOML file that was written for Windows. In double quotes, the `\n` of `data\new` has already
/// become a line break.
pub fn check_slashes(path: &str) -> Result<(), &'static str> {
    match path.contains(|character: char| character == '\\' || character.is_control()) {
        true => Err("the path has a `\\`, as on Windows; write it with `/`"),
        false => Ok(()),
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
