//! The typed values with which a service describes itself.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Error, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

/// What a service says about itself, such as `company = "HMSAmbulance"` or `crew = 2`.
pub type Predicates = BTreeMap<String, Value>;

/// The value of one predicate. It is serialized as the plain scalar.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Value {
    Bool(bool),
    Int(i64),
    /// Only for numbers above `i64::MAX`.
    UInt(u64),
    Float(f64),
    Text(String),
}

impl Value {
    /// Infers the type of a value that a user wrote: `true`, `false`, or a number as JSON writes it. `02115` stays
    /// text.
    pub fn from_text(text: &str) -> Self {
        let is_bare = text.trim() == text && !text.starts_with('"');
        match serde_json::from_str(text) {
            // An integer beyond 64 bits is an identifier, whose digits a float would lose.
            Ok(Self::Float(_)) if !text.contains(['.', 'e', 'E']) => Self::Text(text.into()),
            Ok(value) if is_bare => value,
            _ => Self::Text(text.into()),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::UInt(value) => value.fmt(f),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Text(value) => value.fmt(f),
        }
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ScalarVisitor)
    }
}

struct ScalarVisitor;

impl Visitor<'_> for ScalarVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a predicate's value: a string, a finite number, true or false")
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(Value::Int(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(i64::try_from(value).map_or(Value::UInt(value), Value::Int))
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Value, E> {
        if value.is_finite() { Ok(Value::Float(value)) } else { Err(E::invalid_value(Unexpected::Float(value), &self)) }
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(Value::Text(value.into()))
    }
}
