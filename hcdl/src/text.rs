//! Text as editors save it, and text made safe to quote in a message.

use std::borrow::Cow;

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
        let lines = valid.replace("\r\n", "\n").replace('\r', "\n");
        let last = lines.rsplit('\n').next().unwrap_or_default();
        let from_one = |count: usize| u32::try_from(count + 1).unwrap_or(u32::MAX);
        Self { line: from_one(lines.matches('\n').count()), column: from_one(last.chars().count()), encoding }
    }
}

/// The byte order of UTF-16 text.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Utf16 {
    LittleEndian,
    BigEndian,
}

impl Utf16 {
    /// Tells UTF-16 from its first two bytes: a byte order mark, or an ASCII character beside a zero byte.
    pub fn detect(first_bytes: &[u8]) -> Option<Self> {
        match first_bytes {
            [0xFF, 0xFE, ..] | [b'\t'..=b'~', 0, ..] => Some(Self::LittleEndian),
            [0xFE, 0xFF, ..] | [0, b'\t'..=b'~', ..] => Some(Self::BigEndian),
            _ => None,
        }
    }

    /// The code unit that two bytes make.
    pub fn unit(self, bytes: [u8; 2]) -> u16 {
        match self {
            Self::LittleEndian => u16::from_le_bytes(bytes),
            Self::BigEndian => u16::from_be_bytes(bytes),
        }
    }
}

/// Reads UTF-8 or UTF-16 of either byte order, and drops a byte order mark.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, TextError> {
    let Some(order) = Utf16::detect(bytes) else {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        return str::from_utf8(bytes)
            .map(Cow::Borrowed)
            .map_err(|error| TextError::after(&String::from_utf8_lossy(&bytes[..error.valid_up_to()]), "UTF-8"));
    };
    let (pairs, odd_byte) = bytes.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    for decoded in char::decode_utf16(pairs.iter().map(|pair| order.unit(*pair))) {
        match decoded {
            Ok('\u{feff}') if text.is_empty() => {}
            Ok(character) => text.push(character),
            Err(_) => return Err(TextError::after(&text, "UTF-16")),
        }
    }
    if odd_byte.is_empty() { Ok(Cow::Owned(text)) } else { Err(TextError::after(&text, "UTF-16")) }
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
