//! Checks that bytes are one JSON value (RFC 8259), without building it.
//!
//! serde_json can skip a value too, but not to a depth of our choosing, and it allocates to do so. This runs for
//! every item that is published, so it neither recurses nor, up to 64 levels, allocates.

use hourglass_model::excerpt;

use crate::error::{Cause, Flaw};

pub(crate) fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
}

/// Whether the byte could be part of a number or a bare word.
pub(crate) fn is_word_part(byte: u8) -> bool {
    !is_space(byte) && !matches!(byte, b'{' | b'}' | b'[' | b']' | b',' | b':' | b'"')
}

/// A value that is only cut short has its fault at the end of the bytes, or in their last word.
pub(crate) fn check(bytes: &[u8], max_depth: usize) -> Result<(), Flaw> {
    let mut scanner = Scanner { bytes, at: 0 };
    let mut open = Nesting::default();
    loop {
        match scanner.peek_token() {
            Some(b'{' | b'[') if open.depth >= max_depth => return Err(Cause::TooDeep(max_depth).at_offset(scanner.at)),
            Some(bracket @ (b'{' | b'[')) => {
                scanner.at += 1;
                if !scanner.take_token(if bracket == b'{' { b'}' } else { b']' }) {
                    open.push(bracket == b'{');
                    scanner.key_if(bracket == b'{')?;
                    continue;
                }
            }
            Some(b'"') => scanner.string()?,
            _ => scanner.word()?,
        }
        // A value has ended: close what ends with it, then move on to the next.
        loop {
            let Some(in_object) = open.innermost() else {
                return scanner.peek_token().map_or(Ok(()), |_| Err(scanner.expected("nothing more after the value")));
            };
            if scanner.take_token(b',') {
                scanner.key_if(in_object)?;
                break;
            }
            if !scanner.take_token(if in_object { b'}' } else { b']' }) {
                return Err(scanner.expected(if in_object { "`,` or `}`" } else { "`,` or `]`" }));
            }
            open.pop();
        }
    }
}

/// A stack with a bit for each open bracket, set for an object.
#[derive(Default)]
struct Nesting {
    depth: usize,
    inner: u64,
    outer: Vec<bool>,
}

impl Nesting {
    fn push(&mut self, is_object: bool) {
        if self.depth >= u64::BITS as usize {
            self.outer.push(self.inner.leading_ones() > 0);
        }
        self.inner = self.inner << 1 | u64::from(is_object);
        self.depth += 1;
    }

    fn pop(&mut self) {
        self.inner = self.inner >> 1 | u64::from(self.outer.pop() == Some(true)) << (u64::BITS - 1);
        self.depth -= 1;
    }

    fn innermost(&self) -> Option<bool> {
        (self.depth > 0).then_some(self.inner & 1 == 1)
    }
}

/// How many of these eight bytes come before the first quote, backslash or control character.
fn plain_bytes(word: u64) -> usize {
    const EACH: u64 = u64::MAX / 0xff;
    // A borrow can mark a byte falsely, but only above one that is marked rightly.
    let below = |word: u64, limit: u8| word.wrapping_sub(EACH * u64::from(limit)) & !word & (EACH << 7);
    let equal = |byte: u8| below(word ^ (EACH * u64::from(byte)), 1);
    (below(word, b' ') | equal(b'"') | equal(b'\\')).trailing_zeros() as usize / 8
}

struct Scanner<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl Scanner<'_> {
    fn peek(&self) -> Option<u8> {
        self.bytes.get(self.at).copied()
    }

    /// Says whether it skipped anything.
    fn skip_while(&mut self, wanted: impl Fn(u8) -> bool) -> bool {
        let (start, mut at) = (self.at, self.at);
        while self.bytes.get(at).is_some_and(|byte| wanted(*byte)) {
            at += 1;
        }
        self.at = at;
        at > start
    }

    fn take(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    fn peek_token(&mut self) -> Option<u8> {
        self.skip_while(is_space);
        self.peek()
    }

    fn take_token(&mut self, byte: u8) -> bool {
        self.skip_while(is_space);
        self.take(byte)
    }

    #[inline(always)]
    fn key_if(&mut self, in_object: bool) -> Result<(), Flaw> {
        if !in_object {
            return Ok(());
        }
        if self.peek_token() != Some(b'"') {
            return Err(self.expected("a key in double quotes"));
        }
        self.string()?;
        if self.take_token(b':') { Ok(()) } else { Err(self.expected("`:`")) }
    }

    /// Most strings are short and have no escapes, and are passed eight bytes at a time.
    #[inline(always)]
    fn string(&mut self) -> Result<(), Flaw> {
        self.at += 1;
        while let Some(word) = self.bytes[self.at..].first_chunk().copied().map(u64::from_le_bytes) {
            let plain = plain_bytes(word);
            self.at += plain;
            if plain < 8 {
                break;
            }
        }
        if self.take(b'"') { Ok(()) } else { self.rest_of_string() }
    }

    fn rest_of_string(&mut self) -> Result<(), Flaw> {
        loop {
            self.skip_while(|byte| byte >= b' ' && byte != b'"' && byte != b'\\');
            self.at += match &self.bytes[self.at..] {
                [b'"', ..] => break,
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
                [b'\\', b'u', rest @ ..] if rest.get(..4).is_some_and(|hex| hex.iter().all(u8::is_ascii_hexdigit)) => 6,
                [b'\\', ..] => {
                    return Err(self.flaw("this is not an escape that JSON has; write a backslash as `\\\\`"));
                }
                [] | [b'\n' | b'\r', ..] => {
                    return Err(self.flaw("a string lacks its closing quote; write a line break as `\\n`"));
                }
                [control, ..] => {
                    return Err(self.flaw(format!("a string holds a control character; write `\\u{control:04x}`")));
                }
            };
        }
        self.at += 1;
        Ok(())
    }

    /// A number, `true`, `false` or `null`.
    fn word(&mut self) -> Result<(), Flaw> {
        let start = self.at;
        let literal = match self.bytes[start..] {
            [b't', b'r', b'u', b'e', ..] | [b'n', b'u', b'l', b'l', ..] => 4,
            [b'f', b'a', b'l', b's', b'e', ..] => 5,
            _ => 0,
        };
        self.at += literal;
        if (literal > 0 || self.number()) && !self.peek().is_some_and(is_word_part) {
            return Ok(());
        }
        self.at = start;
        Err(self.expected("a value"))
    }

    fn number(&mut self) -> bool {
        let digit = |byte: u8| byte.is_ascii_digit();
        self.take(b'-');
        if !(self.take(b'0') || self.skip_while(digit)) || (self.take(b'.') && !self.skip_while(digit)) {
            return false;
        }
        if !(self.take(b'e') || self.take(b'E')) {
            return true;
        }
        if !self.take(b'+') {
            self.take(b'-');
        }
        self.skip_while(digit)
    }

    #[cold]
    fn flaw(&self, message: impl Into<String>) -> Flaw {
        Cause::Json(message.into()).at_offset(self.at)
    }

    #[cold]
    fn expected(&self, what: &str) -> Flaw {
        let rest = &self.bytes[self.at..];
        let length = rest.iter().take_while(|byte| is_word_part(**byte)).count().max(1);
        let Some(found) = rest.get(..length).map(|word| excerpt(&String::from_utf8_lossy(word))) else {
            return self.flaw(format!("it ends where {what} should be"));
        };
        self.flaw(match found.trim_start_matches(['-', '+']).to_ascii_lowercase().as_str() {
            "nan" | "inf" | "infinity" => format!("`{found}` is not a number that JSON can hold; write null instead"),
            "}" | "]" if self.bytes[..self.at].trim_ascii_end().ends_with(b",") => {
                format!("expected {what}, but found `{found}`; remove the comma before it")
            }
            _ if ["//", "/*", "#"].iter().any(|start| found.starts_with(start)) => {
                format!("expected {what}, but found `{found}`; JSON has no comments, so remove it")
            }
            _ if found.starts_with("```") => "this line is Markdown; remove it".into(),
            _ if found.starts_with('\u{feff}') => {
                "a byte order mark stands in the middle of the input; remove it".into()
            }
            _ => format!("expected {what}, but found `{found}`"),
        })
    }
}
