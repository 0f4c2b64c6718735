//! Updates, each a key and a weight, and the keys themselves.
//!
//! ```text
//! update = 4 × the key's length + form, key, weight
//! weight = nothing for 1 (form 0) | a signed whole number (form 1) | 8 bytes of a float (form 2)
//! key    = values in MessagePack; or, for a table with several joins, a length and such values for each
//! ```

use std::collections::BTreeMap;

use bytes::Bytes;
use hourglass_expr::Scalar;
use hourglass_model::codec::{Corrupt, Reader, put_signed, put_varint};
use serde::{Deserialize, Serialize};

/// Products of a few numbers up to this, and their sums, stay finite.
pub(super) const LARGEST: f64 = 1e30;
/// Every whole number up to this is exact as a float.
const EXACT: f64 = (1u64 << 53) as f64;
/// MessagePack's marker for a float. Most tracked values are floats, so they bypass serde.
const FLOAT_MARKER: u8 = 0xcb;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(try_from = "Bytes", into = "Bytes")]
pub(super) struct Updates {
    bytes: Vec<u8>,
    count: usize,
}

impl Updates {
    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    #[inline]
    pub(super) fn push(&mut self, key: &[u8], weight: f64) {
        let form = if weight == 1.0 { 0 } else { 2 - u64::from(is_whole(weight)) };
        put_varint(&mut self.bytes, 4 * key.len() as u64 + form);
        self.bytes.extend_from_slice(key);
        match form {
            0 => {}
            1 => put_signed(&mut self.bytes, weight as i64),
            _ => self.bytes.extend(weight.to_le_bytes()),
        }
        self.count += 1;
    }

    pub(super) fn append(&mut self, other: &Updates) {
        self.bytes.extend_from_slice(&other.bytes);
        self.count += other.count;
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&[u8], f64)> {
        let mut reader = Reader::new(&self.bytes);
        (0..self.count).map_while(move |_| read_update(&mut reader).ok())
    }

    /// The updates with their weights summed by key.
    pub(super) fn condensed(&self) -> Updates {
        let mut weights = BTreeMap::<&[u8], f64>::new();
        let mut condensed = Updates::default();
        for (key, weight) in self.iter() {
            *weights.entry(key).or_default() += weight;
        }
        for (key, weight) in weights.into_iter().filter(|(_, weight)| *weight != 0.0) {
            condensed.push(key, weight);
        }
        condensed
    }
}

#[inline]
fn read_update<'a>(reader: &mut Reader<'a>) -> Result<(&'a [u8], f64), Corrupt> {
    let head = reader.varint()?;
    let key = reader.take(usize::try_from(head / 4).unwrap_or(usize::MAX))?;
    let weight = match head % 4 {
        0 => 1.0,
        1 => reader.signed()? as f64,
        _ => f64::from_le_bytes(reader.array()?),
    };
    if weight.is_finite() { Ok((key, weight)) } else { Err(Corrupt("a weight is not a finite number".to_owned())) }
}

impl TryFrom<Bytes> for Updates {
    type Error = Corrupt;

    fn try_from(bytes: Bytes) -> Result<Updates, Corrupt> {
        let mut reader = Reader::new(&bytes);
        let mut count = 0;
        while !reader.is_empty() {
            read_update(&mut reader)?;
            count += 1;
        }
        Ok(Updates { bytes: bytes.into(), count })
    }
}

impl From<Updates> for Bytes {
    fn from(updates: Updates) -> Bytes {
        updates.bytes.into()
    }
}

#[inline]
pub(super) fn is_whole(number: f64) -> bool {
    number.abs() <= EXACT && number as i64 as f64 == number
}

/// A number as a row shows it: `3`, and not `3.0`.
pub(super) fn plain(number: f64) -> Scalar<'static> {
    if is_whole(number) { Scalar::Int((number as i64).into()) } else { Scalar::finite(number) }
}

/// Appends a value to a key. Equal values give the same bytes.
#[inline]
pub(super) fn put_value(key: &mut Vec<u8>, value: &Scalar<'_>) {
    let written = match value {
        Scalar::Float(number) if number.is_finite() && !is_whole(*number) => {
            key.push(FLOAT_MARKER);
            return key.extend_from_slice(&number.to_be_bytes());
        }
        Scalar::Float(number) => rmp_serde::encode::write(key, &plain(*number)),
        other => rmp_serde::encode::write(key, other),
    };
    written.expect("a value can always be written to memory");
}

pub(super) fn values_of(key: &[u8]) -> Vec<Scalar<'static>> {
    let mut deserializer = rmp_serde::Deserializer::new(key);
    std::iter::from_fn(|| Scalar::deserialize(&mut deserializer).ok()).collect()
}

#[inline]
pub(super) fn number_of(key: &[u8]) -> Option<f64> {
    let number = match key {
        [FLOAT_MARKER, bytes @ ..] => f64::from_be_bytes(bytes.try_into().ok()?),
        _ => rmp_serde::from_slice::<Scalar<'_>>(key).ok()?.float()?,
    };
    (number.abs() <= LARGEST).then_some(number)
}
