//! The values that an expression computes with, and how they compare and combine.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::time::Duration;

use hourglass_model::{Timestamp, Value, format_duration, json_string, parse_duration};

use super::Arithmetic;

/// `==` tells `1` from `1.0`; [`compare`](Self::compare) and [`order`](Self::order) do not.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Scalar<'a> {
    #[default]
    Null,
    Bool(bool),
    /// Wide enough to hold both signed and unsigned 64-bit integers exactly.
    Int(i128),
    Float(f64),
    Text(Cow<'a, str>),
    Time(Timestamp),
    /// In microseconds.
    Interval(i64),
    /// The text of an array or an object: not NULL, but comparable with nothing.
    Json(Cow<'a, str>),
}

impl<'a> Scalar<'a> {
    #[inline]
    pub(super) fn from_json(json: &'a str) -> Self {
        match json.as_bytes().first() {
            Some(b'"') => json_string(json).map_or(Self::Null, Self::Text),
            Some(b't') => Self::Bool(true),
            Some(b'f') => Self::Bool(false),
            Some(b'{' | b'[') => Self::Json(json.into()),
            Some(b'n') | None => Self::Null,
            Some(_) => Self::from_number(json),
        }
    }

    pub(super) fn from_number(digits: &str) -> Self {
        // Parsing as `i128` is slow, and rarely succeeds after `i64` has failed.
        match digits.parse::<i64>() {
            Ok(number) => Self::Int(number.into()),
            Err(_)
                if digits.len() > 18
                    && let Ok(wide) = digits.parse() =>
            {
                Self::Int(wide)
            }
            Err(_) => digits.parse().map_or(Self::Null, Self::Float),
        }
    }

    pub fn from_truth(truth: Option<bool>) -> Self {
        truth.map_or(Self::Null, Self::Bool)
    }

    /// NULL in place of an infinity or a NaN.
    pub fn finite(number: f64) -> Self {
        if number.is_finite() { Self::Float(number) } else { Self::Null }
    }

    #[inline]
    pub fn borrowed(&self) -> Scalar<'_> {
        match self {
            Self::Text(text) => Scalar::Text(Cow::Borrowed(text)),
            Self::Json(text) => Scalar::Json(Cow::Borrowed(text)),
            other => other.clone(),
        }
    }

    pub fn owned(&self) -> Scalar<'static> {
        match self {
            Self::Null => Scalar::Null,
            Self::Bool(value) => Scalar::Bool(*value),
            Self::Int(value) => Scalar::Int(*value),
            Self::Float(value) => Scalar::Float(*value),
            Self::Text(text) => Scalar::Text(String::from(&**text).into()),
            Self::Time(value) => Scalar::Time(*value),
            Self::Interval(value) => Scalar::Interval(*value),
            Self::Json(text) => Scalar::Json(String::from(&**text).into()),
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    pub(super) fn truth(&self) -> Option<bool> {
        if let Self::Bool(truth) = self { Some(*truth) } else { None }
    }

    pub(super) fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// A whole number, however it is spelled.
    pub(super) fn int(&self) -> Option<i64> {
        match self.number()? {
            Scalar::Int(number) => i64::try_from(number).ok(),
            other => other.float().filter(|it| it.fract() == 0.0 && it.abs() < 9e18).map(|it| it as i64),
        }
    }

    /// The value if it is a number, or the number that its text spells.
    #[inline]
    pub fn number(&self) -> Option<Scalar<'static>> {
        match self {
            Self::Int(number) => Some(Scalar::Int(*number)),
            Self::Float(number) => Some(Scalar::Float(*number)),
            Self::Text(text) => Scalar::from_number(text.trim_ascii()).finite_number(),
            _ => None,
        }
    }

    fn finite_number(&self) -> Option<Scalar<'static>> {
        self.float().is_some_and(f64::is_finite).then(|| self.owned())
    }

    pub fn float(&self) -> Option<f64> {
        match self {
            // Converting an `i128` takes a function call, whereas an `i64` takes one instruction.
            Self::Int(number) => Some(i64::try_from(*number).map_or_else(|_| *number as f64, |small| small as f64)),
            Self::Float(number) => Some(*number),
            _ => None,
        }
    }

    /// The value as `||` writes it.
    pub fn into_text(self) -> Option<Cow<'a, str>> {
        Some(match self {
            Self::Text(text) => text,
            Self::Bool(value) => value.to_string().into(),
            Self::Int(value) => value.to_string().into(),
            Self::Float(value) => value.to_string().into(),
            Self::Time(value) => value.to_string().into(),
            Self::Interval(micros) => {
                let length = format_duration(Duration::from_micros(micros.unsigned_abs()));
                format!("{}{length}", if micros < 0 { "-" } else { "" }).into()
            }
            Self::Null | Self::Json(_) => return None,
        })
    }

    /// The value read as a time field would be.
    pub fn time(&self) -> Option<Timestamp> {
        match self {
            Self::Time(time) => Some(*time),
            other => other.borrowed().into_text()?.parse().ok(),
        }
    }

    /// An interval, or text such as `10 sec`, in microseconds.
    pub fn interval(&self) -> Option<i64> {
        let Self::Text(text) = self else {
            return if let Self::Interval(micros) = self { Some(*micros) } else { None };
        };
        let (sign, length) = text.trim().strip_prefix('-').map_or((1, &**text), |rest| (-1, rest));
        Some(sign * i64::try_from(parse_duration(length).ok()?.as_micros()).ok()?)
    }

    /// Returns `None` if either value is NULL, or if the types are incompatible.
    #[inline]
    pub fn compare(&self, other: &Scalar<'_>) -> Option<Ordering> {
        match (self, other) {
            (Self::Int(a), Scalar::Int(b)) => Some(a.cmp(b)),
            (Self::Float(a), Scalar::Float(b)) => a.partial_cmp(b),
            (Self::Int(a), Scalar::Float(b)) => compare_exactly(*a, *b),
            (Self::Float(a), Scalar::Int(b)) => compare_exactly(*b, *a).map(Ordering::reverse),
            (Self::Text(a), Scalar::Text(b)) => Some(a.as_bytes().cmp(b.as_bytes())),
            (Self::Bool(a), Scalar::Bool(b)) => Some(a.cmp(b)),
            (Self::Time(_), _) | (_, Scalar::Time(_)) => Some(self.time()?.cmp(&other.time()?)),
            (Self::Interval(_), _) | (_, Scalar::Interval(_)) => Some(self.interval()?.cmp(&other.interval()?)),
            (Self::Text(_), Scalar::Int(_) | Scalar::Float(_)) => self.number()?.compare(other),
            (Self::Int(_) | Self::Float(_), Scalar::Text(_)) => self.compare(&other.number()?),
            _ => None,
        }
    }

    /// Like [`compare`](Self::compare), for `<`, `<=`, `>` and `>=`. Two texts that both spell numbers compare as those
    /// numbers.
    #[inline]
    pub fn compare_size(&self, other: &Scalar<'_>) -> Option<Ordering> {
        if let (Self::Text(_), Scalar::Text(_)) = (self, other)
            && let Some(own) = self.number()
            && let Some(other) = other.number()
        {
            return own.compare(&other);
        }
        self.compare(other)
    }

    /// The key for ORDER BY, `min` and `max`: the number that the value spells, or else the value itself.
    #[inline]
    pub fn sort_key(&self) -> Scalar<'_> {
        self.number().unwrap_or_else(|| self.borrowed())
    }

    /// The sort order of types. Values of one rank can be compared with each other.
    pub fn rank(&self) -> u8 {
        match self {
            Self::Null => 0,
            Self::Int(_) | Self::Float(_) => 1,
            Self::Time(_) => 2,
            Self::Interval(_) => 3,
            Self::Text(_) => 4,
            Self::Bool(_) => 5,
            Self::Json(_) => 6,
        }
    }

    /// A total order over all values, for grouping and sorting.
    #[inline]
    pub fn order(&self, other: &Scalar<'_>) -> Ordering {
        match (self, other) {
            (Self::Int(a), Scalar::Int(b)) => a.cmp(b),
            (Self::Json(a), Scalar::Json(b)) => a.as_bytes().cmp(b.as_bytes()),
            _ => self.rank().cmp(&other.rank()).then_with(|| self.compare(other).unwrap_or(Ordering::Equal)),
        }
    }

    /// Division keeps the fraction, so that `7` and `7.0` give the same result. Returns `None` if the types are
    /// incompatible.
    pub(super) fn calculate(&self, operator: Arithmetic, other: &Scalar<'_>) -> Option<Scalar<'static>> {
        if let (Self::Int(a), Scalar::Int(b)) = (self, other)
            && (operator != Arithmetic::Divide || a.checked_rem(*b) == Some(0))
        {
            let result = match operator {
                Arithmetic::Add => a.checked_add(*b),
                Arithmetic::Subtract => a.checked_sub(*b),
                Arithmetic::Multiply => a.checked_mul(*b),
                Arithmetic::Divide => a.checked_div(*b),
                Arithmetic::Remainder => a.checked_rem(*b),
            };
            return Some(result.map_or(Scalar::Null, Scalar::Int));
        }
        let (Some(a), Some(b)) = (self.float(), other.float()) else {
            return match self.number().zip(other.number()) {
                Some((a, b)) => a.calculate(operator, &b),
                None => self.borrowed().calculate_with_times(operator, &other.borrowed()),
            };
        };
        Some(Scalar::finite(match operator {
            Arithmetic::Add => a + b,
            Arithmetic::Subtract => a - b,
            Arithmetic::Multiply => a * b,
            Arithmetic::Divide => a / b,
            Arithmetic::Remainder => a % b,
        }))
    }

    /// Arithmetic with times and intervals.
    fn calculate_with_times(&self, operator: Arithmetic, other: &Self) -> Option<Scalar<'static>> {
        use Arithmetic::{Add, Divide, Multiply, Subtract};
        let signed = |micros: i64| if operator == Subtract { micros.saturating_neg() } else { micros };
        let shifted =
            |time: Timestamp, by: i64| Scalar::Time(Timestamp::from_micros(time.as_micros().saturating_add(by)));
        let scaled =
            |micros: f64| if micros.is_finite() { Scalar::Interval(micros.round() as i64) } else { Scalar::Null };
        Some(match (self, operator, other) {
            (Self::Interval(a), Add | Subtract, Self::Interval(b)) => Scalar::Interval(a.saturating_add(signed(*b))),
            (Self::Int(0), Add | Subtract, Self::Interval(b)) => Scalar::Interval(signed(*b)),
            (time, Add | Subtract, Self::Interval(by)) | (Self::Interval(by), Add, time) => {
                shifted(time.time()?, signed(*by))
            }
            (Self::Time(time), Add | Subtract, by) if let Some(by) = by.interval() => shifted(*time, signed(by)),
            (Self::Time(_), Subtract, _) | (_, Subtract, Self::Time(_)) => {
                Scalar::Interval(self.time()?.as_micros().saturating_sub(other.time()?.as_micros()))
            }
            (Self::Interval(a), Multiply, by) | (by, Multiply, Self::Interval(a)) => {
                scaled(*a as f64 * by.number()?.float()?)
            }
            (Self::Interval(a), Divide, by) => scaled(*a as f64 / by.number()?.float()?),
            _ => return None,
        })
    }
}

/// Rounding the integer to a float keeps the order but may create a tie. In a tie the float is whole, so the two are
/// compared as integers.
fn compare_exactly(integer: i128, float: f64) -> Option<Ordering> {
    Some(Scalar::Int(integer).float()?.partial_cmp(&float)?.then_with(|| integer.cmp(&(float as i128))))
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
