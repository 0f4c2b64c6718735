//! The two encodings used on disk and on the wire.
//!
//! Fields that travel with every batch are packed by hand, in varints. Everything else is MessagePack with named
//! fields, so that a later version can add a field without breaking an earlier one.

mod msgpack;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Positions and counts from a peer stay below this, which leaves room to add them without overflow.
pub const COUNT_LIMIT: u64 = 1 << 60;

/// Bytes from a peer or a disk are corrupt. The text says how.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Corrupt(pub String);

impl Corrupt {
    pub fn new(what: &str) -> Corrupt {
        Corrupt(what.to_owned())
    }
}

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    // Enough for a flow's progress, which is written for every step.
    let mut bytes = Vec::with_capacity(256);
    rmp_serde::encode::write_named(&mut bytes, value).expect("our records hold nothing that MessagePack cannot");
    bytes
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Corrupt> {
    // None of our records nests half this deep; the bound keeps a peer from exhausting the stack.
    const MAX_DEPTH: usize = 32;
    decode_to_depth(bytes, MAX_DEPTH)
}

/// Like [`decode`], for a record whose arrays and maps may nest `max_depth` deep.
pub fn decode_to_depth<T: DeserializeOwned>(bytes: &[u8], max_depth: usize) -> Result<T, Corrupt> {
    T::deserialize(&mut msgpack::Decoder::new(bytes, max_depth))
}

#[inline]
pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub fn put_signed(out: &mut Vec<u8>, value: i64) {
    put_varint(out, ((value << 1) ^ (value >> 63)) as u64);
}

pub fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_varint(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

/// Reads packed fields, checking every length against what is there.
#[derive(Clone)]
pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Reader<'a> {
        Reader(bytes)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn rest(&self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn take(&mut self, length: usize) -> Result<&'a [u8], Corrupt> {
        let (taken, rest) = self.0.split_at_checked(length).ok_or_else(|| Corrupt::new("a field is cut short"))?;
        self.0 = rest;
        Ok(taken)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Corrupt> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    #[inline]
    pub fn byte(&mut self) -> Result<u8, Corrupt> {
        Ok(self.take(1)?[0])
    }

    #[inline]
    pub fn varint(&mut self) -> Result<u64, Corrupt> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(Corrupt::new("a number is too long"))
    }

    /// A position or a count.
    pub fn count(&mut self) -> Result<u64, Corrupt> {
        Some(self.varint()?).filter(|count| *count < COUNT_LIMIT).ok_or_else(|| Corrupt::new("a count is too large"))
    }

    pub fn small(&mut self) -> Result<u32, Corrupt> {
        u32::try_from(self.varint()?).map_err(|_| Corrupt::new("a number is too large"))
    }

    pub fn signed(&mut self) -> Result<i64, Corrupt> {
        let value = self.varint()?;
        Ok((value >> 1) as i64 ^ -((value & 1) as i64))
    }

    #[inline]
    pub fn bytes(&mut self) -> Result<&'a [u8], Corrupt> {
        let length = self.small()?;
        self.take(length as usize)
    }

    /// Like [`bytes`](Self::bytes), sharing the memory of `whole`, which this reader was made from.
    pub(crate) fn shared(&mut self, whole: &Bytes) -> Result<Bytes, Corrupt> {
        Ok(whole.slice_ref(self.bytes()?))
    }

    /// Reads a count, then that many values. No memory is reserved by the count, which may be false.
    pub fn list<T>(&mut self, mut read: impl FnMut(&mut Self) -> Result<T, Corrupt>) -> Result<Vec<T>, Corrupt> {
        let mut values = Vec::new();
        for _ in 0..self.small()? {
            values.push(read(self)?);
        }
        Ok(values)
    }

    pub fn parsed<T: std::str::FromStr<Err: std::fmt::Display>>(&mut self) -> Result<T, Corrupt> {
        let text = std::str::from_utf8(self.bytes()?).map_err(|_| Corrupt::new("a name is not UTF-8"))?;
        text.parse().map_err(|error: T::Err| Corrupt(error.to_string()))
    }
}

/// For `skip_serializing_if`.
pub fn is_zero(number: &u64) -> bool {
    *number == 0
}
