//! Picks named fields out of a JSON object, as slices of its text, without building the rest.

use std::borrow::Cow;
use std::fmt;

use serde::Deserializer;
use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

/// The text of the field `name` in a JSON object. Of a key that is repeated, the last counts.
pub fn json_field<'a>(json: &'a str, name: &str) -> Option<&'a str> {
    let mut found = [None];
    pick_fields(json, |key| (key == name.as_bytes()).then_some(0), &mut found);
    found[0]
}

/// What a JSON string, given with its quotes, stands for.
pub fn json_string(json: &str) -> Option<Cow<'_, str>> {
    let inner = json.strip_prefix('"')?.strip_suffix('"')?;
    if inner.contains('\\') { serde_json::from_str(json).ok().map(Cow::Owned) } else { Some(Cow::Borrowed(inner)) }
}

/// Puts each field for which `slot_of` has a slot into `found`. Anything but an object has no fields.
pub(crate) fn pick_fields<'a>(json: &'a str, slot_of: impl Fn(&[u8]) -> Option<usize>, found: &mut [Option<&'a str>]) {
    let is_object = json.trim_ascii_start().starts_with('{');
    if is_object && serde_json::Deserializer::from_str(json).deserialize_map(Fields { slot_of, found }).is_err() {
        found.fill(None);
    }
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
