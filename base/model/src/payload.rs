//! Repairs payloads that small devices mean as JSON but that are invalid: those with C's closing NUL, or with the `nan`
//! that `printf` writes.

use serde::de::IgnoredAny;

/// How `printf`, Arduino and Python spell a number that is not finite, without its sign.
const NOT_FINITE: [&str; 4] = ["nan", "inf", "infinity", "ovf"];

/// The JSON that such a payload stands for, with null for each number that is not finite.
pub fn intended_json(payload: &[u8]) -> Option<String> {
    let text = str::from_utf8(payload).ok()?.trim_start().trim_end_matches(|c: char| c == '\0' || c.is_whitespace());
    let mut json = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '"' => string_length(rest)?,
            _ if is_in_word(first) => rest.find(|c| !is_in_word(c)).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        let (token, after) = rest.split_at(length);
        let is_not_finite =
            NOT_FINITE.iter().any(|word| token.trim_start_matches(['-', '+']).eq_ignore_ascii_case(word));
        json.push_str(if is_not_finite { "null" } else { token });
        rest = after;
    }
    serde_json::from_str::<IgnoredAny>(&json).is_ok().then_some(json)
}

fn is_in_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '-' | '+' | '.')
}

/// The length of the string that `text` begins with, including both quotes.
fn string_length(text: &str) -> Option<usize> {
    let mut is_escaped = true;
    let is_closing_quote = |byte: u8| {
        let was_escaped = std::mem::take(&mut is_escaped);
        is_escaped = byte == b'\\' && !was_escaped;
        byte == b'"' && !was_escaped
    };
    Some(text.bytes().position(is_closing_quote)? + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_lies_outside_strings_is_changed() {
        let cases = [
            ("{\"a\":1}\0\0", Some(r#"{"a":1}"#)),
            ("21.5\r\n\0", Some("21.5")),
            (
                r#"{"nan":NaN,"b":[-inf, 1e-3],"c":"\" nan \\"}"#,
                Some(r#"{"nan":null,"b":[null, 1e-3],"c":"\" nan \\"}"#),
            ),
            ("-nan", Some("null")),
            (r#"{"a":nano}"#, None),
            (r#"{"a":"nan"#, None),
            ("\0", None),
            ("ON", None),
        ];
        for (payload, expected) in cases {
            assert_eq!(intended_json(payload.as_bytes()).as_deref(), expected, "{payload:?}");
        }
    }
}
