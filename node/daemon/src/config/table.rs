//! Wraps serde's derived structs so that a key may be written with `-` or `_` and in any case, so that an unknown key gets
//! a suggestion, and so that the position of each key is known afterwards.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::ops::Deref;

use hourglass_model::{excerpt, nearest};
use serde::de::{Deserialize, DeserializeSeed, Deserializer, Error, IntoDeserializer, MapAccess, SeqAccess, Visitor};
use toml::Spanned;

use super::NodeOptions;

/// A struct that is read from one kind of table.
pub(super) trait Heading {
    /// As a message shows it, such as `[[mqtt.topic]]`. It is empty for the top of the file.
    const HEADING: &str;
}

/// A table's fields, and where they are in the file.
#[derive(Clone)]
pub(super) struct Table<T> {
    fields: T,
    offset: usize,
    /// Each field that is set, with its key as it is written.
    keys: Vec<(&'static str, Spanned<String>)>,
}

/// An error in the value of one key.
pub(super) struct KeyError {
    pub offset: usize,
    pub message: String,
}

impl KeyError {
    pub fn new(offset: usize, key: &str, cause: impl Display) -> KeyError {
        KeyError { offset, message: format!("`{}`: {cause}", excerpt(key)) }
    }
}

impl<T: Heading> Table<T> {
    pub fn has(&self, field: &str) -> bool {
        self.keys.iter().any(|(set, _)| *set == field)
    }

    /// An error on the field's line, or on the heading's line if the field is not set.
    pub fn error(&self, field: &str, cause: impl Display) -> KeyError {
        match self.keys.iter().find(|(set, _)| *set == field) {
            Some((_, key)) => KeyError::new(key.span().start, key.get_ref(), cause),
            None => KeyError::new(self.offset, field, cause),
        }
    }

    pub fn required<V: Clone>(&self, field: &str, value: &Option<V>) -> Result<V, KeyError> {
        value.clone().ok_or_else(|| self.error(field, format!("this {} lacks it; add it", T::HEADING)))
    }

    /// Fails if any of these fields is set.
    pub fn forbid(&self, fields: &[&str], cause: impl Display) -> Result<(), KeyError> {
        fields.iter().find(|field| self.has(field)).map_or(Ok(()), |field| Err(self.error(field, cause)))
    }
}

impl<T> Deref for Table<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.fields
    }
}

/// The tables under one key. A single `[heading]` counts as a list of one.
#[derive(Clone)]
pub(super) struct Tables<T>(pub Vec<Table<T>>);

impl<T> Default for Tables<T> {
    fn default() -> Self {
        Tables(Vec::new())
    }
}

impl<'de, T: Deserialize<'de> + Heading> Deserialize<'de> for Tables<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Spanned::<TablesOrValue<T>>::deserialize(deserializer)?;
        let offset = value.span().start;
        match value.into_inner() {
            TablesOrValue::One(table) => Ok(Tables(vec![Table { offset, ..table }])),
            TablesOrValue::Many(tables) => Ok(tables),
            TablesOrValue::Value(value) => Err(D::Error::custom(format!(
                "it cannot be a TOML {}; write its keys under {}",
                value.type_str(),
                T::HEADING
            ))),
        }
    }
}

pub(super) enum TablesOrValue<T> {
    One(Table<T>),
    Many(Tables<T>),
    Value(toml::Value),
}

impl<'de, T: Deserialize<'de> + Heading> Deserialize<'de> for TablesOrValue<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TableVisitor(PhantomData))
    }
}

struct TableVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de> + Heading> Visitor<'de> for TableVisitor<T> {
    type Value = TablesOrValue<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "keys under {}", T::HEADING)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        let mut keys = Vec::new();
        let fields =
            T::deserialize(Entries { map, known: KnownKeys { heading: T::HEADING, fields: &[] }, keys: &mut keys })?;
        Ok(TablesOrValue::One(Table { fields, offset: 0, keys }))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Self::Value, A::Error> {
        let mut all = Vec::new();
        while let Some(Tables(tables)) = array.next_element()? {
            all.extend(tables);
        }
        Ok(TablesOrValue::Many(Tables(all)))
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(TablesOrValue::Value(text.into()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self::Value, E> {
        Ok(TablesOrValue::Value(number.into()))
    }
}

/// Presents a table's entries to a derived struct, with each key replaced by the name of its field.
struct Entries<'a, A> {
    map: A,
    known: KnownKeys,
    keys: &'a mut Vec<(&'static str, Spanned<String>)>,
}

impl<'de, A: MapAccess<'de>> Deserializer<'de> for Entries<'_, A> {
    type Error = A::Error;

    fn deserialize_struct<V: Visitor<'de>>(
        mut self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, A::Error> {
        self.known.fields = fields;
        visitor.visit_map(self)
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, A::Error> {
        visitor.visit_map(self)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct newtype_struct
        seq tuple tuple_struct map enum identifier ignored_any
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Entries<'_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, A::Error> {
        let Some((field, key)) = self.map.next_key_seed(self.known)? else { return Ok(None) };
        self.keys.push((field, key));
        seed.deserialize(field.into_deserializer()).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.map.next_value_seed(seed)
    }
}

/// Finds the field that a key names. It is a seed so that `toml` gives its errors the position of the key.
#[derive(Clone, Copy)]
struct KnownKeys {
    heading: &'static str,
    fields: &'static [&'static str],
}

impl<'de> DeserializeSeed<'de> for KnownKeys {
    type Value = (&'static str, Spanned<String>);

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        let KnownKeys { heading, fields } = self;
        let written = Spanned::<String>::deserialize(deserializer)?;
        let key = normalized(written.get_ref());
        if let Some(field) = fields.iter().find(|field| normalized(field) == key) {
            return Ok((field, written));
        }
        let all = fields.join(", ");
        Err(D::Error::custom(match nearest(&key, fields.iter().copied()) {
            _ if key == "config" => "one config file cannot name another; remove it".into(),
            _ if NodeOptions::has_flag(&key) => {
                format!("it stands under {heading}, but is a key of the node; move it above the first [heading]")
            }
            Some(name) => format!("there is no such key; did you mean `{name}`?"),
            None if heading.is_empty() => {
                format!("there is no such key; the keys, which stand under no [heading], are {all}")
            }
            None => format!("there is no such key; the keys of {heading} are {all}"),
        }))
    }
}

pub(super) fn normalized(key: &str) -> String {
    key.trim_start_matches('-').replace('_', "-").to_ascii_lowercase()
}
