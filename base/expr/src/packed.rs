//! A scalar on the wire and on disk: the plain value where MessagePack has one, and otherwise a tag and a value.

use std::fmt;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Scalar;

const WIDE: u8 = 0;
const TIME: u8 = 1;
const INTERVAL: u8 = 2;
const JSON: u8 = 3;

impl Serialize for Scalar<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => serializer.serialize_unit(),
            Self::Bool(value) => value.serialize(serializer),
            Self::Int(value) if let Ok(narrow) = i64::try_from(*value) => narrow.serialize(serializer),
            Self::Int(value) => (WIDE, value).serialize(serializer),
            Self::Float(value) => value.serialize(serializer),
            Self::Text(text) => text.serialize(serializer),
            Self::Time(time) => (TIME, time).serialize(serializer),
            Self::Interval(micros) => (INTERVAL, micros).serialize(serializer),
            Self::Json(text) => (JSON, text).serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Scalar<'_> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Unpacker)
    }
}

struct Unpacker;

impl<'de> Visitor<'de> for Unpacker {
    type Value = Scalar<'static>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value of a query")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Scalar::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Self::Value, E> {
        Ok(Scalar::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Self::Value, E> {
        Ok(Scalar::Int(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Self::Value, E> {
        Ok(Scalar::Int(value.into()))
    }

    /// A NaN would break the order that groups are kept in.
    fn visit_f64<E>(self, value: f64) -> Result<Self::Value, E> {
        Ok(if value.is_nan() { Scalar::Null } else { Scalar::Float(value) })
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(Scalar::Text(text.to_owned().into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<Self::Value, A::Error> {
        let value = match pair.next_element()? {
            Some(WIDE) => pair.next_element()?.map(Scalar::Int),
            Some(TIME) => pair.next_element()?.map(Scalar::Time),
            Some(INTERVAL) => pair.next_element()?.map(Scalar::Interval),
            Some(JSON) => pair.next_element::<String>()?.map(|text| Scalar::Json(text.into())),
            _ => None,
        };
        value.ok_or_else(|| A::Error::custom("a value has an unknown type tag"))
    }
}
