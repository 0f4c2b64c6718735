//! The lexical rules of XML 1.0: names, the inside of a tag, and references.

use std::borrow::Cow;

use hourglass_model::excerpt;

use super::{XmlAttribute, XmlError};

pub(super) const BARE_AMPERSAND: &str = "a bare `&` is not allowed in XML; write `&amp;`";
pub(super) const UNCLOSED_TAG: &str = "this tag never ends; add its `>`";
const CURLY_QUOTES: [char; 5] = ['“', '”', '‘', '’', '„'];
const STRAIGHTEN: &str = "curly quotes do not delimit a value; use straight quotes (\")";
/// Longer than any reference in use; it keeps the search for a `;` short.
const MAX_REFERENCE_BYTES: usize = 32;

pub fn is_space(c: char) -> bool {
    matches!(c, ' ' | '\t' | '\r' | '\n')
}

pub fn is_name_start(c: char) -> bool {
    matches!(c, 'a'..='z' | 'A'..='Z' | '_' | ':' | '\u{C0}'..='\u{D6}' | '\u{D8}'..='\u{F6}' | '\u{F8}'..='\u{2FF}'
        | '\u{370}'..='\u{37D}' | '\u{37F}'..='\u{1FFF}' | '\u{200C}'..='\u{200D}' | '\u{2070}'..='\u{218F}'
        | '\u{2C00}'..='\u{2FEF}' | '\u{3001}'..='\u{D7FF}' | '\u{F900}'..='\u{FDCF}' | '\u{FDF0}'..='\u{FFFD}'
        | '\u{10000}'..='\u{EFFFF}')
}

pub fn is_name_part(c: char) -> bool {
    is_name_start(c) || matches!(c, '0'..='9' | '-' | '.' | '\u{B7}' | '\u{300}'..='\u{36F}' | '\u{203F}'..='\u{2040}')
}

pub fn is_name(text: &str) -> bool {
    !text.is_empty() && leading_name(text).len() == text.len()
}

fn is_allowed(c: char) -> bool {
    is_space(c) || (c >= ' ' && !matches!(c, '\u{FFFE}' | '\u{FFFF}'))
}

fn leading_name(text: &str) -> &str {
    if text.starts_with(is_name_start) { &text[..text.find(|c| !is_name_part(c)).unwrap_or(text.len())] } else { "" }
}

pub(super) fn check_characters(raw: &str, offset: usize) -> Result<(), XmlError> {
    match raw.char_indices().find(|(_, c)| !is_allowed(*c)) {
        Some((at, c)) => Err(XmlError::new(offset + at, format!("XML may not hold the character {c:?}; remove it"))),
        None => Ok(()),
    }
}

/// Reads the name and attributes of the tag with which `raw` starts.
pub(super) fn read_tag(raw: &str, offset: usize, lenient: bool) -> Result<(&str, Vec<XmlAttribute<'_>>), XmlError> {
    let offset_of = |rest: &str| offset + raw.len() - rest.len();
    let body = raw.strip_prefix('<').unwrap_or(raw);
    let name = leading_name(body);
    if name.is_empty() {
        return Err(XmlError::new(offset, "`<` must be followed by an element's name; for less-than write `&lt;`"));
    }
    let mut rest = &body[name.len()..];
    let mut attributes: Vec<XmlAttribute<'_>> = Vec::new();
    loop {
        let next = rest.trim_start_matches(is_space);
        if next.starts_with('>') || next.starts_with("/>") {
            return check_distinct(&attributes).map(|()| (name, attributes));
        }
        if next.is_empty() || next.starts_with('<') {
            return Err(XmlError::new(offset, UNCLOSED_TAG));
        }
        if next.len() == rest.len() || !next.starts_with(is_name_start) {
            return Err(misplaced(next, offset_of(next), attributes.last()));
        }
        let (attribute, after) = read_attribute(next, offset_of(next), lenient)?;
        attributes.push(attribute);
        rest = after;
    }
}

/// Explains text where an attribute or the tag's end should be. The cause is often in the value before it.
fn misplaced(text: &str, offset: usize, before: Option<&XmlAttribute<'_>>) -> XmlError {
    let found = excerpt(text.split(is_space).next().unwrap_or_default());
    match before {
        Some(before) if before.raw_value.contains(CURLY_QUOTES) => XmlError::new(before.offset, STRAIGHTEN),
        Some(before) if before.raw_value.trim_end().ends_with('=') => XmlError::new(
            before.offset,
            format!(
                "`{}` lacks its closing quote, or holds a quote that should be `'` or `&quot;`",
                excerpt(before.name)
            ),
        ),
        _ => XmlError::new(
            offset,
            format!("found `{found}` in a tag; write attributes as name=\"value\", with spaces between"),
        ),
    }
}

fn read_attribute(text: &str, offset: usize, lenient: bool) -> Result<(XmlAttribute<'_>, &str), XmlError> {
    let name = leading_name(text);
    let needs = |what: &str| XmlError::new(offset, format!("`{0}` needs {what}, as in {0}=\"..\"", excerpt(name)));
    let quoted = text[name.len()..].trim_start_matches(is_space).strip_prefix('=').ok_or_else(|| needs("a value"))?;
    let quoted = quoted.trim_start_matches(is_space);
    let quote_offset = offset + text.len() - quoted.len();
    let quote = match quoted.chars().next() {
        Some(quote @ ('"' | '\'')) => quote,
        Some(other) if CURLY_QUOTES.contains(&other) => return Err(XmlError::new(quote_offset, STRAIGHTEN)),
        _ => return Err(needs("quotes around its value")),
    };
    let Some((raw_value, rest)) = quoted[1..].split_once(quote) else {
        return Err(if quoted.contains(CURLY_QUOTES) {
            XmlError::new(offset, STRAIGHTEN)
        } else {
            needs("a closing quote")
        });
    };
    let value_offset = quote_offset + 1;
    let mut value = Cow::Borrowed(raw_value);
    if raw_value.contains(['&', '<', '\t', '\r', '\n']) {
        let mut decoded = String::new();
        let mut at = 0;
        while let Some((character, length)) = next_in_value(&raw_value[at..], value_offset + at, lenient)? {
            decoded.push(character);
            at += length;
        }
        value = Cow::Owned(decoded);
    }
    Ok((XmlAttribute { name, value, offset, raw_value, value_offset }, rest))
}

/// The first character that the rest of an attribute's value stands for, and the bytes that it takes up.
pub(super) fn next_in_value(raw: &str, offset: usize, lenient: bool) -> Result<Option<(char, usize)>, XmlError> {
    Ok(match raw.chars().next() {
        Some('&') => Some(resolve(raw, offset, lenient)?),
        Some('<') if !lenient => return Err(XmlError::new(offset, "an attribute may not hold `<`; write `&lt;`")),
        Some('\r') if raw.starts_with("\r\n") => Some((' ', 2)),
        other => other.map(|c| (if is_space(c) { ' ' } else { c }, c.len_utf8())),
    })
}

/// The character that the reference at the start of `raw` stands for, and the length of the reference.
pub(super) fn resolve(raw: &str, offset: usize, lenient: bool) -> Result<(char, usize), XmlError> {
    let end = raw.bytes().take(MAX_REFERENCE_BYTES).position(|byte| byte == b';');
    let Some(name) = end.and_then(|end| raw.get(1..end)).filter(|name| is_name(name) || name.starts_with('#')) else {
        return if lenient { Ok(('&', 1)) } else { Err(XmlError::new(offset, BARE_AMPERSAND)) };
    };
    let numbered = |digits: &str, radix| {
        let code = u32::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?;
        char::from_u32(code).filter(|c| lenient || is_allowed(*c))
    };
    let character = match name {
        "lt" => Some('<'),
        "gt" => Some('>'),
        "amp" => Some('&'),
        "quot" => Some('"'),
        "apos" => Some('\''),
        _ if name.starts_with("#x") => numbered(&name[2..], 16),
        _ => name.strip_prefix('#').and_then(|digits| numbered(digits, 10)),
    };
    character.map(|character| (character, name.len() + 2)).ok_or_else(|| {
        let fix = "write the character itself, or `&amp;` for a plain `&`";
        XmlError::new(offset, format!("`&{};` is not a reference that XML defines; {fix}", excerpt(name)))
    })
}

fn check_distinct(attributes: &[XmlAttribute<'_>]) -> Result<(), XmlError> {
    if attributes.len() < 2 {
        return Ok(());
    }
    let mut names: Vec<_> = attributes.iter().map(|attribute| (attribute.name, attribute.offset)).collect();
    names.sort_unstable();
    match names.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        Some(&[_, (name, offset)]) => {
            Err(XmlError::new(offset, format!("the attribute `{}` is given twice; remove one", excerpt(name))))
        }
        _ => Ok(()),
    }
}
