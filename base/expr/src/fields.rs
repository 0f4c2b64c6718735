//! The fields of an item that an expression names, and a reader that extracts only those.

use std::collections::BTreeMap;
use std::fmt;

use hourglass_model::{PayloadKind, json, json_field};
use serde::{Deserialize, Serialize};

use super::{ItemView, Scalar};

/// Up to this many keys are quicker compared one by one than looked up.
const FEW_KEYS: usize = 8;
/// The name under which a payload that is not a JSON object appears as a single field.
pub const LONE_VALUE: &str = "value";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Field {
    /// A path of keys into the payload.
    Payload(Vec<String>),
    /// All of the payload.
    Whole,
    Time,
    Producer,
    Predicate(String),
}

impl Field {
    /// `None` for `_meta` by itself.
    pub fn at(path: &[&str]) -> Option<Field> {
        Some(match path {
            [] | ["_meta"] => return None,
            ["_meta", key @ ..] => Field::Predicate(key.join(".")),
            ["_time"] => Field::Time,
            ["_producer"] => Field::Producer,
            _ => Field::Payload(path.iter().copied().map(str::to_owned).collect()),
        })
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Field::Payload(path) => f.write_str(&path.join(".")),
            Field::Whole => f.write_str("*"),
            Field::Time => f.write_str("_time"),
            Field::Producer => f.write_str("_producer"),
            Field::Predicate(key) => write!(f, "_meta.{key}"),
        }
    }
}

/// Reads some fields of items, in one pass over each payload.
pub struct FieldReader {
    /// Each field, with the slot of its top-level key.
    fields: Vec<(Field, usize)>,
    /// The top-level keys, sorted. A key's index is its slot.
    keys: Vec<Box<[u8]>>,
}

impl FieldReader {
    pub fn new(fields: Vec<Field>) -> FieldReader {
        let top = |field: &Field| if let Field::Payload(path) = field { path.first().cloned() } else { None };
        let mut slots = BTreeMap::from_iter(fields.iter().filter_map(top).map(|key| (key, 0)));
        for (at, slot) in slots.values_mut().enumerate() {
            *slot = at;
        }
        let slot_of = |field: &Field| top(field).and_then(|key| slots.get(&key).copied()).unwrap_or(usize::MAX);
        let fields = fields.into_iter().map(|field| (field.clone(), slot_of(&field))).collect();
        FieldReader { fields, keys: slots.into_keys().map(|key| key.into_bytes().into()).collect() }
    }

    pub fn slots(&self) -> usize {
        self.keys.len()
    }

    /// Fills `slots` with the text of the top-level keys. A JSON payload that is not an object is the field
    /// [`LONE_VALUE`].
    pub fn pick<'a>(&self, item: &ItemView<'a>, slots: &mut [Option<&'a str>]) {
        slots.fill(None);
        if item.kind == PayloadKind::Json
            && !self.keys.is_empty()
            && let Ok(payload) = str::from_utf8(item.payload)
        {
            let slot_of = |key: &[u8]| match self.keys.len() {
                ..=FEW_KEYS => self.keys.iter().position(|known| known.len() == key.len() && known.iter().eq(key)),
                _ => self.keys.binary_search_by(|known| (**known).cmp(key)).ok(),
            };
            if payload.trim_ascii_start().starts_with('{') {
                json::pick_fields(payload, slot_of, slots);
            } else if let Some(slot) = slot_of(LONE_VALUE.as_bytes()) {
                slots[slot] = Some(payload.trim_ascii());
            }
        }
    }

    /// `None` if the item does not have the field, which is not the same as having it null.
    #[inline]
    pub fn value<'a>(&self, index: usize, item: &ItemView<'a>, slots: &[Option<&'a str>]) -> Option<Scalar<'a>> {
        match self.fields.get(index)? {
            (Field::Payload(path), _) if item.kind != PayloadKind::Json => {
                let text = str::from_utf8(item.payload).ok().filter(|_| *path == [LONE_VALUE])?;
                Some(Scalar::Text(text.trim_end_matches('\0').into()))
            }
            (Field::Payload(path), slot) => path
                .iter()
                .skip(1)
                .try_fold((*slots.get(*slot)?)?, |json, name| json_field(json, name))
                .map(Scalar::from_json),
            (Field::Time, _) => Some(Scalar::Time(item.time)),
            (Field::Producer, _) => Some(Scalar::Text(item.producer.into())),
            (Field::Predicate(key), _) => item.predicates.get(key).map(Scalar::from),
            (Field::Whole, _) if item.kind == PayloadKind::Json => {
                Some(Scalar::Json(String::from_utf8_lossy(item.payload.trim_ascii())))
            }
            (Field::Whole, _) => Some(Scalar::Text(String::from_utf8_lossy(item.payload))),
        }
    }
}
