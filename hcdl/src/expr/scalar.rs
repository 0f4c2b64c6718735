//! The values that a condition computes with, and how they compare and combine.

use std::borrow::Cow;
use std::cmp::Ordering;

use super::term::Arithmetic;
use crate::{Timestamp, Value, json_string};

#[derive(Debug, Clone)]
pub(crate) enum Scalar<'a> {
    Null,
    Bool(bool),
    /// Wide enough to hold both signed and unsigned 64-bit integers exactly.
    Int(i128),
    Float(f64),
    Text(Cow<'a, str>),
    Time(Timestamp),
    /// An array or an object: not NULL, but comparable with nothing.
    Compound,
}

impl<'a> Scalar<'a> {
    pub(super) fn from_json(json: &'a str) -> Self {
        match json.as_bytes().first() {
            Some(b'"') => json_string(json).map_or(Self::Null, Self::Text),
            Some(b't') => Self::Bool(true),
            Some(b'f') => Self::Bool(false),
            Some(b'{' | b'[') => Self::Compound,
            Some(b'n') | None => Self::Null,
            Some(_) => Self::from_number(json),
        }
    }

    pub(super) fn from_number(digits: &str) -> Self {
        digits.parse().map(Self::Int).or_else(|_| digits.parse().map(Self::Float)).unwrap_or(Self::Null)
    }

    pub(super) fn from_truth(truth: Option<bool>) -> Self {
        truth.map_or(Self::Null, Self::Bool)
    }

    pub(super) fn finite(number: f64) -> Option<Self> {
        number.is_finite().then_some(Self::Float(number))
    }

    pub(super) fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    pub(super) fn truth(&self) -> Option<bool> {
        if let Self::Bool(truth) = self { Some(*truth) } else { None }
    }

    pub(super) fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub(super) fn float(&self) -> Option<f64> {
        match self {
            Self::Int(number) => Some(*number as f64),
            Self::Float(number) => Some(*number),
            _ => None,
        }
    }

    /// The value as `||` writes it.
    pub(super) fn into_text(self) -> Option<Cow<'a, str>> {
        Some(match self {
            Self::Text(text) => text,
            Self::Bool(value) => value.to_string().into(),
            Self::Int(value) => value.to_string().into(),
            Self::Float(value) => value.to_string().into(),
            Self::Time(value) => value.to_string().into(),
            Self::Null | Self::Compound => return None,
        })
    }

    /// The value read as a time field would be.
    pub(super) fn time(&self) -> Option<Timestamp> {
        match self {
            Self::Time(time) => Some(*time),
            Self::Text(text) => text.parse().ok(),
            other => other.clone().into_text()?.parse().ok(),
        }
    }

    /// `None` if either is NULL, or their types do not go together.
    pub(crate) fn compare(&self, other: &Scalar<'_>) -> Option<Ordering> {
        match (self, other) {
            (Self::Int(a), Scalar::Int(b)) => Some(a.cmp(b)),
            (Self::Float(a), Scalar::Float(b)) => a.partial_cmp(b),
            (Self::Int(a), Scalar::Float(b)) => compare_exactly(*a, *b),
            (Self::Float(a), Scalar::Int(b)) => compare_exactly(*b, *a).map(Ordering::reverse),
            (Self::Text(a), Scalar::Text(b)) => Some(a.as_bytes().cmp(b.as_bytes())),
            (Self::Bool(a), Scalar::Bool(b)) => Some(a.cmp(b)),
            (Self::Time(_), _) | (_, Scalar::Time(_)) => Some(self.time()?.cmp(&other.time()?)),
            _ => None,
        }
    }

    /// As in PostgreSQL, dividing two integers drops the remainder.
    pub(super) fn calculate(&self, operator: Arithmetic, other: &Self) -> Option<Self> {
        if let (Self::Int(a), Self::Int(b)) = (self, other) {
            let result = match operator {
                Arithmetic::Add => a.checked_add(*b),
                Arithmetic::Subtract => a.checked_sub(*b),
                Arithmetic::Multiply => a.checked_mul(*b),
                Arithmetic::Divide => a.checked_div(*b),
                Arithmetic::Remainder => a.checked_rem(*b),
            };
            return result.map(Self::Int);
        }
        let (a, b) = (self.float()?, other.float()?);
        Self::finite(match operator {
            Arithmetic::Add => a + b,
            Arithmetic::Subtract => a - b,
            Arithmetic::Multiply => a * b,
            Arithmetic::Divide => a / b,
            Arithmetic::Remainder => a % b,
        })
    }
}

/// Rounding to a float keeps order but may make a tie, and the float in a tie is a whole number.
fn compare_exactly(integer: i128, float: f64) -> Option<Ordering> {
    Some((integer as f64).partial_cmp(&float)?.then(integer.cmp(&(float as i128))))
}

impl<'a> From<&'a Value> for Scalar<'a> {
    fn from(value: &'a Value) -> Self {
        match value {
            Value::Bool(value) => Self::Bool(*value),
            Value::Int(value) => Self::Int((*value).into()),
            Value::UInt(value) => Self::Int((*value).into()),
            Value::Float(value) => Self::Float(*value),
            Value::Text(value) => Self::Text(Cow::Borrowed(value)),
        }
    }
}
