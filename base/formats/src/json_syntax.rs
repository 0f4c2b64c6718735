//! Checks that bytes are one JSON value (RFC 8259) within a nesting limit, without building it.
//!
//! `serde_json` checks the syntax. This module adds the limit, and the fixes for mistakes that people often make.

use hourglass_model::excerpt;
use serde::de::IgnoredAny;

use crate::error::{Cause, ItemError};

pub(crate) fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
}

/// Whether the byte could be part of a number or a bare word.
pub(crate) fn is_word_part(byte: u8) -> bool {
    !is_space(byte) && !matches!(byte, b'{' | b'}' | b'[' | b']' | b',' | b':' | b'"')
}

/// Counts the open brackets of JSON text, a byte at a time. Brackets inside strings do not count.
#[derive(Default)]
pub(crate) struct Nesting {
    depth: usize,
    in_string: bool,
    after_backslash: bool,
}

impl Nesting {
    #[inline]
    pub(crate) fn push(&mut self, byte: u8) {
        match byte {
            _ if self.after_backslash => self.after_backslash = false,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => self.after_backslash = byte == b'\\',
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }

    pub(crate) fn is_in_string(&self) -> bool {
        self.in_string
    }

    /// Whether no bracket or string is open.
    pub(crate) fn is_at_top(&self) -> bool {
        self.depth == 0 && !self.in_string
    }
}

/// If the value is only cut short, the error is placed at the end of the bytes.
pub(crate) fn check(bytes: &[u8], max_depth: usize) -> Result<(), ItemError> {
    let Err(error) = serde_json::from_slice::<IgnoredAny>(bytes) else { return check_depth(bytes, max_depth) };
    let offset = offset_of(&error, bytes);
    check_depth(&bytes[..offset], max_depth)?;
    Err(explain(&error, bytes, offset))
}

fn check_depth(bytes: &[u8], max_depth: usize) -> Result<(), ItemError> {
    // This runs for every item that is published, and nearly all have too few brackets to need a closer look.
    if bytes.len() <= max_depth || memchr::memchr2_iter(b'{', b'[', bytes).nth(max_depth).is_none() {
        return Ok(());
    }
    let mut nesting = Nesting::default();
    for (offset, byte) in bytes.iter().enumerate() {
        nesting.push(*byte);
        if nesting.depth > max_depth {
            return Err(Cause::TooDeep(max_depth).at_offset(offset));
        }
    }
    Ok(())
}

/// `serde_json` places an error by its line, and by a column that counts bytes from 1.
fn offset_of(error: &serde_json::Error, bytes: &[u8]) -> usize {
    if error.is_eof() {
        return bytes.len();
    }
    let earlier_lines = bytes.split_inclusive(|byte| *byte == b'\n').take(error.line().saturating_sub(1));
    (earlier_lines.map(<[u8]>::len).sum::<usize>() + error.column()).saturating_sub(1).min(bytes.len())
}

#[cold]
fn explain(error: &serde_json::Error, bytes: &[u8], offset: usize) -> ItemError {
    let message = error.to_string();
    let position = format!(" at line {} column {}", error.line(), error.column());
    let cause = message.strip_suffix(&position).unwrap_or(&message);
    let mut nesting = Nesting::default();
    for byte in &bytes[..offset] {
        nesting.push(*byte);
    }
    if nesting.in_string {
        let message = match &bytes[offset..] {
            [] | [b'\n' | b'\r', ..] | [_, b'\n' | b'\r', ..] => {
                "a string lacks its closing quote; write a line break as `\\n`".into()
            }
            _ if nesting.after_backslash => "this is not an escape that JSON has; write a backslash as `\\\\`".into(),
            _ => format!("{cause}; write an escape such as `\\u0009`"),
        };
        return Cause::Json(message).at_offset(offset);
    }
    if error.is_eof() {
        return Cause::Json("the text ends before the value is complete".into()).at_offset(offset);
    }

    // A bad word such as `tru` is noticed only at the byte after it, but the error belongs at its start.
    let word_start = offset - bytes[..offset].iter().rev().take_while(|byte| is_word_part(**byte)).count();
    let is_word_complete = serde_json::from_slice::<IgnoredAny>(&bytes[word_start..offset]).is_ok()
        && !bytes.get(offset).copied().is_some_and(is_word_part);
    let start = if is_word_complete { offset } else { word_start };
    let length = bytes[start..].iter().take_while(|byte| is_word_part(**byte)).count().max(1);
    let found = excerpt(&String::from_utf8_lossy(&bytes[start..bytes.len().min(start + length)]));
    let message = match found.trim_start_matches(['-', '+']).to_ascii_lowercase().as_str() {
        "nan" | "inf" | "infinity" => format!("`{found}` is not a number that JSON can hold; write null instead"),
        "}" | "]" if bytes[..start].trim_ascii_end().ends_with(b",") => {
            format!("expected more, but found `{found}`; remove the comma before it")
        }
        _ if ["//", "/*", "#"].iter().any(|comment| found.starts_with(comment)) => {
            format!("found `{found}`; JSON has no comments, so remove it")
        }
        _ if found.starts_with('\'') => format!("found `{found}`; JSON has keys and text in double quotes"),
        _ if found.starts_with("```") => "this line is Markdown; remove it".into(),
        _ if found.starts_with('\u{feff}') => "a byte order mark stands in the middle of the input; remove it".into(),
        _ => format!("{cause} at `{found}`"),
    };
    Cause::Json(message).at_offset(start)
}

pub(crate) fn write_string(text: &str, json: &mut Vec<u8>) {
    serde_json::to_writer(json, text).expect("text can always be written to memory");
}
