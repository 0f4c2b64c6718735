//! Picks named fields out of a JSON object, as slices of its text, without building the rest.
//!
//! Filters and queries do this for every item. Flat objects therefore have a scanner of their own, which takes about
//! half the time of `serde_json` or `jiter`. All other JSON goes through `serde_json`.

use std::borrow::Cow;
use std::fmt;

use serde::Deserializer;
use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

/// The text of the field `name` in a JSON object. If the key is repeated, the last one counts.
pub fn json_field<'a>(json: &'a str, name: &str) -> Option<&'a str> {
    let mut found = [None];
    pick_fields(json, |key| (key == name.as_bytes()).then_some(0), &mut found);
    found[0]
}

/// Adds those of `fields` that a JSON object lacks to its end, and leaves the rest of its text as it is.
pub fn with_fields<'a>(object: &str, fields: impl IntoIterator<Item = (&'a str, serde_json::Value)>) -> String {
    let mut text = object.trim_end().strip_suffix('}').unwrap_or("{").trim_end().to_owned();
    for (name, value) in fields.into_iter().filter(|(name, _)| json_field(object, name).is_none()) {
        let comma = if text.ends_with('{') { "" } else { "," };
        text += &format!("{comma}{}:{value}", serde_json::Value::from(name));
    }
    text + "}"
}

/// The value of a JSON string, which is given with its quotes.
pub fn json_string(json: &str) -> Option<Cow<'_, str>> {
    let inner = json.strip_prefix('"')?.strip_suffix('"')?;
    if inner.contains('\\') { serde_json::from_str(json).ok().map(Cow::Owned) } else { Some(Cow::Borrowed(inner)) }
}

/// Puts each field for which `slot_of` has a slot into `found`. Anything but an object has no fields.
pub fn pick_fields<'a>(json: &'a str, slot_of: impl Fn(&[u8]) -> Option<usize>, found: &mut [Option<&'a str>]) {
    if pick_flat(json, &slot_of, found).is_none() {
        pick_any(json, slot_of, found);
    }
}

fn pick_any<'a>(json: &'a str, slot_of: impl Fn(&[u8]) -> Option<usize>, found: &mut [Option<&'a str>]) {
    found.fill(None);
    let is_object = json.trim_ascii_start().starts_with('{');
    if is_object && serde_json::Deserializer::from_str(json).deserialize_map(Fields { slot_of, found }).is_err() {
        found.fill(None);
    }
}

/// The fast path, for an object with no nesting and no escapes. Returns `None` for any other text.
///
/// It does not check the spelling of numbers, since the producer's provider has done so.
#[inline]
fn pick_flat<'a>(
    json: &'a str,
    slot_of: &impl Fn(&[u8]) -> Option<usize>,
    found: &mut [Option<&'a str>],
) -> Option<()> {
    let bytes = json.as_bytes();
    let past_space = |at: usize| at + usize::from(bytes.get(at) == Some(&b' '));
    let past_string = |quote: usize| {
        let end = find(bytes, quote + 1, |word| equal(word, b'"') | equal(word, b'\\'))?;
        (bytes[quote] == b'"' && bytes[end] == b'"').then_some(end + 1)
    };
    let mut at = (bytes.first() == Some(&b'{')).then_some(0)?;
    loop {
        let key = past_space(at + 1);
        let colon = past_string(key).filter(|colon| bytes.get(*colon) == Some(&b':'))?;
        let value = past_space(colon + 1);
        at = match bytes.get(value)? {
            b'"' => past_string(value)?,
            b'-' | b'0'..=b'9' | b't' | b'f' | b'n' => {
                find(bytes, value, |word| equal(word, b',') | equal(word, b'}') | below(word, b'!'))?
            }
            _ => return None,
        };
        if let Some(slot) = slot_of(&bytes[key + 1..colon - 1]) {
            found[slot] = Some(json.get(value..at)?);
        }
        match bytes.get(at)? {
            b',' => {}
            b'}' => return Some(()),
            _ => return None,
        }
    }
}

const ONES: u64 = u64::MAX / 0xff;

/// Marks the first of the eight bytes in `word` that is below `limit`: the result's lowest set bit lies in that byte.
/// Higher bits mean nothing.
#[inline]
fn below(word: u64, limit: u8) -> u64 {
    word.wrapping_sub(ONES * u64::from(limit)) & !word & (ONES << 7)
}

#[inline]
fn equal(word: u64, byte: u8) -> u64 {
    below(word ^ (ONES * u64::from(byte)), 1)
}

/// Finds the first byte from `at` on that `hits` marks, eight bytes at a time. Keys and numbers are too short for
/// `memchr` to pay off. It finds nothing in a text of fewer than eight bytes.
#[inline]
fn find(bytes: &[u8], mut at: usize, hits: impl Fn(u64) -> u64) -> Option<usize> {
    while let Some(word) = bytes.get(at..)?.first_chunk() {
        match hits(u64::from_le_bytes(*word)) {
            0 => at += 8,
            hits => return Some(at + hits.trailing_zeros() as usize / 8),
        }
    }
    let rest = u64::from_le_bytes(*bytes.last_chunk()?).checked_shr(8 * (at + 8 - bytes.len()) as u32)?;
    Some(at + hits(rest).trailing_zeros() as usize / 8).filter(|found| *found < bytes.len())
}

struct Fields<'a, 'f, F> {
    slot_of: F,
    found: &'f mut [Option<&'a str>],
}

impl<'a, F: Fn(&[u8]) -> Option<usize>> Visitor<'a> for Fields<'a, '_, F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some(slot) = map.next_key_seed(Key(&self.slot_of))? {
            match slot {
                Some(slot) => self.found[slot] = Some(map.next_value::<&RawValue>()?.get()),
                None => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}

/// Reads a key as bytes, so that one with a broken escape does not hide the other fields.
struct Key<F>(F);

impl<'a, F: Fn(&[u8]) -> Option<usize>> DeserializeSeed<'a> for Key<F> {
    type Value = Option<usize>;

    fn deserialize<D: Deserializer<'a>>(self, deserializer: D) -> Result<Option<usize>, D::Error> {
        deserializer.deserialize_bytes(self)
    }
}

impl<F: Fn(&[u8]) -> Option<usize>> Visitor<'_> for Key<F> {
    type Value = Option<usize>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_bytes<E>(self, key: &[u8]) -> Result<Option<usize>, E> {
        Ok(self.0(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fast_path_finds_what_serde_json_does() {
        let keys = [r#""a""#, r#""b""#, r#""\u0061""#, r#""é""#, r#""""#, r#""a\"b""#];
        let values = ["1", "-2.5e+3", "true", "null", r#""x,}""#, r#""\"""#, r#""ü""#, r#"{"a":9}"#, "[1,2]", r#""""#];
        let mut random = fastrand::Rng::with_seed(1);
        let mut quick = 0;
        for _ in 0..20_000 {
            let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
            let spaces = ["", "", "", "", "", "", "", "", " ", "\n"];
            let count = pick(&["", "1", "22", "333"]).len();
            let mut field =
                |_| [&spaces[..], &keys, &spaces, &[":"], &spaces, &values, &spaces].map(&mut pick).concat();
            let json = format!("{{{}}}", Vec::from_iter((0..count).map(&mut field)).join(","));
            let slot_of = |key: &[u8]| ["a", "é", ""].iter().position(|own| own.as_bytes() == key);
            let mut flat = [None; 3];
            let mut any = [None; 3];
            pick_any(&json, slot_of, &mut any);
            if pick_flat(&json, &slot_of, &mut flat).is_some() {
                assert_eq!(flat, any, "{json}");
                quick += 1;
            }
            let cut = &json[..json.floor_char_boundary(random.usize(..json.len()))];
            assert_eq!(pick_flat(cut, &slot_of, &mut flat), None, "{cut}");
        }
        assert!(quick > 1000, "{quick}");
    }
}
