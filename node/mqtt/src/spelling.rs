//! How an MQTT topic is spelled in Hourglass, whose names are at most 255 bytes of printable text with no space at
//! either end. Nearly every topic is its own spelling.
//!
//! 1. *Escaped*: a control character, or a space at either end, is percent-encoded. Text that would read as such an
//!    escape has its `%` encoded, so [`unescape`] gives the topic back.
//! 2. *Shortened*, if that is too long: each long level is cut, and ends in `~` and a checksum.
//! 3. *Cut*, if that is still too long: three levels, the level `~cut`, and a checksum of the whole.
//!
//! The last two cannot be undone, so the topic's producer has it in full in the predicate [`FULL_TOPIC`].

use std::fmt::Write;

pub(super) const FULL_TOPIC: &str = "mqtt_topic";

const MAX_NAME_BYTES: usize = 255;
/// Three levels of this size leave room for the end of a cut topic.
const MAX_LEVEL_BYTES: usize = 64;
const KEPT_LEVELS: usize = 3;
const CUT_LEVEL: &str = "~cut";
const CHECKSUM_DIGITS: usize = 8;

/// The name of a topic or a service.
pub(super) fn spell(topic: &str) -> String {
    Some(escape(topic)).filter(fits).or_else(|| Some(shorten(topic)).filter(fits)).unwrap_or_else(|| cut(topic))
}

/// Whether [`spell`] keeps all of the topic.
pub(super) fn is_reversible(topic: &str) -> bool {
    fits(&escape(topic))
}

/// Whether a name looks shortened or cut.
pub(super) fn looks_abridged(name: &str) -> bool {
    let is_checksum = |end: &str| end.len() == CHECKSUM_DIGITS && end.bytes().all(|byte| byte.is_ascii_hexdigit());
    name.split('/').filter_map(|level| level.rsplit_once('~')).any(|(_, end)| is_checksum(end))
}

/// Hourglass filters that together match the spelling of every topic that an MQTT filter matches, and may match more.
pub(super) fn spell_filter(filter: &str) -> Vec<String> {
    if !filter.contains(['+', '#']) {
        return vec![spell(filter)];
    }
    let mut filters = vec![escape(filter), shorten(filter)];
    let parent = filter.strip_suffix("/#");
    // `a /#` also matches `a `, whose space is at the end.
    filters.extend(parent.filter(|parent| escape(parent) + "/#" != filters[0]).map(escape));
    // `a/b/#` ends exactly at the limit where `a/b` does not.
    filters.extend(parent.filter(|_| !fits(&filters[0])).map(escape));
    filters.extend(parent.filter(|_| !fits(&filters[1])).map(shorten));
    if parent.unwrap_or(filter).split('/').count() > KEPT_LEVELS {
        filters.push(format!("{}/{CUT_LEVEL}/+", kept_levels(filter)));
    }
    filters.retain(fits);
    filters.sort();
    filters.dedup();
    filters
}

#[expect(clippy::ptr_arg, reason = "it is given to `filter` and `retain`")]
fn fits(name: &String) -> bool {
    name.len() <= MAX_NAME_BYTES
}

fn needs_escape(character: char, is_at_an_end: bool) -> bool {
    character.is_control() || (is_at_an_end && character.is_whitespace())
}

fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for (at, character) in text.char_indices() {
        let is_at_an_end = at == 0 || at + character.len_utf8() == text.len();
        if needs_escape(character, is_at_an_end) || escape_at(text, at).is_some() {
            push_encoded(&mut escaped, character);
        } else {
            escaped.push(character);
        }
    }
    escaped
}

pub(super) fn unescape(name: &str) -> String {
    let mut topic = String::with_capacity(name.len());
    let mut at = 0;
    while let Some(next) = name[at..].chars().next() {
        let (character, length) = escape_at(name, at).unwrap_or((next, next.len_utf8()));
        topic.push(character);
        at += length;
    }
    topic
}

/// The character that an escape at this place stands for, and the escape's length. `%25` is an escape only where the
/// text would read as one with `%` in its place.
fn escape_at(text: &str, at: usize) -> Option<(char, usize)> {
    let after_percent = text[at..].strip_prefix('%')?;
    let mut rest = after_percent.trim_start_matches("25");
    let is_nested = rest.len() < after_percent.len();
    let mut bytes = Vec::new();
    let character = loop {
        let digits = rest.get(..2).filter(|it| it.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'A'..=b'F')))?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        rest = &rest[2..];
        match str::from_utf8(&bytes) {
            Ok(decoded) => break decoded.chars().next()?,
            Err(error) if error.error_len().is_none() => rest = rest.strip_prefix('%')?,
            Err(_) => return None,
        }
    };
    let escape = if is_nested { ('%', "%25".len()) } else { (character, text.len() - at - rest.len()) };
    (character != '\0' && needs_escape(character, at == 0 || rest.is_empty())).then_some(escape)
}

fn shorten(topic: &str) -> String {
    Vec::from_iter(topic.split('/').map(shorten_level)).join("/")
}

fn shorten_level(level: &str) -> String {
    let escaped = escape(level);
    if escaped.len() <= MAX_LEVEL_BYTES {
        return escaped;
    }
    let start = &escaped[..escaped.floor_char_boundary(MAX_LEVEL_BYTES - CHECKSUM_DIGITS - 1)];
    format!("{start}{}", checksum(level))
}

pub(super) fn cut(topic: &str) -> String {
    format!("{}/{CUT_LEVEL}/{}", kept_levels(topic), checksum(topic))
}

fn kept_levels(topic: &str) -> String {
    Vec::from_iter(topic.split('/').take(KEPT_LEVELS).map(shorten_level)).join("/")
}

pub(super) fn checksum(text: &str) -> String {
    format!("~{:08x}", crc32fast::hash(text.as_bytes()))
}

/// MQTT lets a receiver hang up on these characters, and Mosquitto's broker and clients do.
pub(super) fn is_unsafe_to_send(character: char) -> bool {
    character.is_control() || ('\u{fdd0}'..='\u{fdef}').contains(&character) || character as u32 & 0xfffe == 0xfffe
}

pub(super) fn encode_unsafe(topic: &str) -> String {
    let mut encoded = String::with_capacity(topic.len());
    for character in topic.chars() {
        if is_unsafe_to_send(character) { push_encoded(&mut encoded, character) } else { encoded.push(character) }
    }
    encoded
}

fn push_encoded(text: &mut String, character: char) {
    for byte in character.encode_utf8(&mut [0; 4]).bytes() {
        write!(text, "%{byte:02X}").expect("writing to a string cannot fail");
    }
}

#[cfg(test)]
mod tests {
    use hourglass_model::{Topic, TopicFilter};

    use super::*;
    use crate::Pattern;

    /// Every text of up to `length` of these pieces.
    fn texts(pieces: &[&str], length: usize, separator: &str) -> Vec<String> {
        let mut all = Vec::from_iter(pieces.iter().map(|piece| piece.to_string()));
        let mut longest = all.clone();
        for _ in 1..length {
            let longer = longest.iter().flat_map(|text| pieces.iter().map(move |it| format!("{text}{separator}{it}")));
            longest = longer.collect();
            all.extend(longest.clone());
        }
        all.retain(|text| !text.is_empty());
        all
    }

    #[test]
    fn an_ordinary_topic_is_its_own_spelling() {
        for topic in ["a", "/", "a//b/", "home/Living Room /heat", "100%", "a%20b", "50%25", "%C3%A9", "%00", "é"] {
            assert_eq!([spell(topic), unescape(topic)], [topic; 2]);
        }
        assert_eq!(spell_filter("a/+/c/#"), ["a/+/c/#"]);
    }

    #[test]
    fn escaping_gives_a_valid_name_and_can_be_undone() {
        assert_eq!(spell("home/Living Room "), "home/Living Room%20");
        assert_eq!([spell("a\tb"), spell("a%09b"), spell("\u{a0}a")], ["a%09b", "a%2509b", "%C2%A0a"]);
        for topic in texts(&["a", " ", "\n", "\u{85}", "\u{2003}", "%", "25", "20", "0A", "%C2", "%85"], 4, "") {
            let name = spell(&topic);
            assert!(name.parse::<Topic>().is_ok() && unescape(&name) == topic, "{topic:?} gave {name}");
        }
    }

    #[test]
    fn a_filters_spelling_matches_the_spelling_of_each_topic_that_the_filter_matches() {
        let medium = "m".repeat(64);
        let long = "é".repeat(70);
        let nearly_all = "n".repeat(254);
        let topics = texts(&["", "a ", &medium, &long], 5, "/").into_iter().chain([nearly_all]);
        for topic in topics.chain(["x".repeat(65_535), "/".repeat(300)]) {
            let name: Topic = spell(&topic).parse().unwrap();
            assert_eq!(looks_abridged(name.as_str()), !is_reversible(&topic), "{name}");
            let levels = Vec::from_iter(topic.split('/'));
            let mut filters = vec![topic.clone(), format!("{topic}/#"), vec!["+"; levels.len()].join("/")];
            for at in 0..levels.len().min(5) {
                filters.push([&levels[..at], &["+"], &levels[at + 1..]].concat().join("/"));
                filters.push([&levels[..at], &["#"]].concat().join("/"));
            }
            for filter in filters.iter().filter(|filter| filter.len() <= 65_535) {
                assert!(filter.parse::<Pattern>().unwrap().wildcards_in(&topic).is_some());
                let spelled = Vec::from_iter(spell_filter(filter).iter().map(|it| it.parse::<TopicFilter>().unwrap()));
                assert!(spelled.iter().any(|filter| filter.matches(&name)), "{spelled:?} and {name}");
            }
        }
    }
}
