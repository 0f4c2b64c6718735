//! Reads the MessagePack that [`encode`](super::encode) writes.
//!
//! `rmp_serde`'s deserializer is compiled afresh for every field and record type, which costs megabytes of code. Here
//! all bytes are parsed by one non-generic function, [`Decoder::token`], and each type is offered only the kind of
//! value that it asks for. In particular a struct must be a map of named fields, and never an array.

use rmp::Marker;
use serde::de::{self, DeserializeSeed, Visitor};

use super::{Corrupt, Reader};

type Result<T> = std::result::Result<T, Corrupt>;

/// A scalar, or the header of an array or a map with its length.
#[derive(Clone, Copy)]
enum Token<'a> {
    Nil,
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    Float(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
    Array(usize),
    Map(usize),
}

pub(super) struct Decoder<'a> {
    reader: Reader<'a>,
    /// How many more arrays and maps may open inside the current one.
    depth_left: usize,
    /// The same for enums, which can nest with no array or map between them.
    enum_depth_left: usize,
}

impl de::Error for Corrupt {
    fn custom<T: std::fmt::Display>(message: T) -> Self {
        Corrupt(message.to_string())
    }
}

#[cold]
fn expected(what: &str) -> Corrupt {
    Corrupt(format!("expected {what}"))
}

fn descend(depth_left: &mut usize) -> Result<()> {
    *depth_left = depth_left.checked_sub(1).ok_or_else(|| Corrupt::new("a record is nested too deeply"))?;
    Ok(())
}

impl<'a> Decoder<'a> {
    pub(super) fn new(bytes: &'a [u8], max_depth: usize) -> Self {
        Decoder { reader: Reader::new(bytes), depth_left: max_depth, enum_depth_left: max_depth }
    }

    fn token(&mut self) -> Result<Token<'a>> {
        Ok(match Marker::from_u8(self.reader.byte()?) {
            Marker::Null => Token::Nil,
            Marker::False => Token::Bool(false),
            Marker::True => Token::Bool(true),
            Marker::FixPos(number) => Token::Unsigned(number.into()),
            Marker::U8 => Token::Unsigned(self.big_endian(1)?),
            Marker::U16 => Token::Unsigned(self.big_endian(2)?),
            Marker::U32 => Token::Unsigned(self.big_endian(4)?),
            Marker::U64 => Token::Unsigned(self.big_endian(8)?),
            Marker::FixNeg(number) => Token::Signed(number.into()),
            Marker::I8 => Token::Signed(i8::from_be_bytes(self.reader.array()?).into()),
            Marker::I16 => Token::Signed(i16::from_be_bytes(self.reader.array()?).into()),
            Marker::I32 => Token::Signed(i32::from_be_bytes(self.reader.array()?).into()),
            Marker::I64 => Token::Signed(i64::from_be_bytes(self.reader.array()?)),
            Marker::F32 => Token::Float(f32::from_be_bytes(self.reader.array()?).into()),
            Marker::F64 => Token::Float(f64::from_be_bytes(self.reader.array()?)),
            Marker::FixStr(length) => text_token(self.reader.take(length.into())?)?,
            Marker::Str8 => text_token(self.length_prefixed(1)?)?,
            Marker::Str16 => text_token(self.length_prefixed(2)?)?,
            Marker::Str32 => text_token(self.length_prefixed(4)?)?,
            Marker::Bin8 => Token::Bytes(self.length_prefixed(1)?),
            Marker::Bin16 => Token::Bytes(self.length_prefixed(2)?),
            Marker::Bin32 => Token::Bytes(self.length_prefixed(4)?),
            Marker::FixArray(length) => Token::Array(length.into()),
            Marker::Array16 => Token::Array(self.big_endian(2)? as usize),
            Marker::Array32 => Token::Array(self.big_endian(4)? as usize),
            Marker::FixMap(length) => Token::Map(length.into()),
            Marker::Map16 => Token::Map(self.big_endian(2)? as usize),
            Marker::Map32 => Token::Map(self.big_endian(4)? as usize),
            _ => return Err(expected("a value, and not a MessagePack extension")),
        })
    }

    fn big_endian(&mut self, width: usize) -> Result<u64> {
        Ok(self.reader.take(width)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    fn length_prefixed(&mut self, prefix_width: usize) -> Result<&'a [u8]> {
        let length = self.big_endian(prefix_width)?;
        self.reader.take(length as usize)
    }

    fn peek(&self) -> Option<Marker> {
        self.reader.rest().first().copied().map(Marker::from_u8)
    }

    fn text(&mut self) -> Result<&'a str> {
        let Token::Text(text) = self.token()? else { return Err(expected("text")) };
        Ok(text)
    }

    fn open_array(&mut self) -> Result<Members<'_, 'a>> {
        let Token::Array(length) = self.token()? else { return Err(expected("an array")) };
        self.open(length)
    }

    fn open_map(&mut self) -> Result<Members<'_, 'a>> {
        let Token::Map(length) = self.token()? else { return Err(expected("a map")) };
        self.open(length)
    }

    fn open(&mut self, length: usize) -> Result<Members<'_, 'a>> {
        descend(&mut self.depth_left)?;
        Ok(Members { decoder: self, left: length })
    }

    /// A variant is written as its name alone, or as a map from its name to its content.
    fn open_variant(&mut self) -> Result<Variant<'_, 'a>> {
        descend(&mut self.enum_depth_left)?;
        match self.token()? {
            Token::Text(name) => Ok(Variant { name, has_content: false, decoder: self }),
            Token::Map(1) => Ok(Variant { name: self.text()?, has_content: true, decoder: self }),
            _ => Err(expected("a variant of an enum")),
        }
    }
}

fn text_token(bytes: &[u8]) -> Result<Token<'_>> {
    str::from_utf8(bytes).map(Token::Text).map_err(|_| expected("text in UTF-8"))
}

/// Defines methods of `Deserializer` that ignore their other arguments and call `$target`.
macro_rules! forward {
    ($target:ident: $($method:ident($($unused:ty),*))+) => {$(
        fn $method<V: Visitor<'a>>(self, $(_: $unused,)* visitor: V) -> Result<V::Value> {
            self.$target(visitor)
        }
    )+};
}

impl<'a> de::Deserializer<'a> for &mut Decoder<'a> {
    type Error = Corrupt;

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        match self.token()? {
            Token::Nil => visitor.visit_unit(),
            Token::Bool(value) => visitor.visit_bool(value),
            Token::Unsigned(number) => visitor.visit_u64(number),
            Token::Signed(number) => visitor.visit_i64(number),
            Token::Float(number) => visitor.visit_f64(number),
            Token::Text(text) => visitor.visit_borrowed_str(text),
            Token::Bytes(bytes) => visitor.visit_borrowed_bytes(bytes),
            Token::Array(length) => self.open(length)?.read_with(|members| visitor.visit_seq(members)),
            Token::Map(length) => self.open(length)?.read_with(|members| visitor.visit_map(members)),
        }
    }

    fn deserialize_str<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_borrowed_str(self.text()?)
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.open_array()?.read_with(|members| visitor.visit_seq(members))
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.open_map()?.read_with(|members| visitor.visit_map(members))
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        if self.peek() != Some(Marker::Null) {
            return visitor.visit_some(self);
        }
        self.token()?;
        visitor.visit_none()
    }

    fn deserialize_enum<V: Visitor<'a>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value> {
        let value = visitor.visit_enum(self.open_variant()?);
        self.enum_depth_left += 1;
        value
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_unit_struct<V: Visitor<'a>>(self, _: &str, visitor: V) -> Result<V::Value> {
        self.open_array()?.read_with(|_| visitor.visit_unit())
    }

    /// MessagePack has no integers of 128 bits, so `rmp_serde` writes them as 16 bytes.
    fn deserialize_i128<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_i128(match self.token()? {
            Token::Unsigned(number) => number.into(),
            Token::Signed(number) => number.into(),
            Token::Bytes(bytes) if let Ok(bytes) = bytes.try_into() => i128::from_be_bytes(bytes),
            _ => return Err(expected("an integer")),
        })
    }

    fn deserialize_u128<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_u128(<i128 as de::Deserialize>::deserialize(self)? as u128)
    }

    forward!(deserialize_str: deserialize_string() deserialize_char() deserialize_identifier());
    forward!(deserialize_seq: deserialize_tuple(usize) deserialize_tuple_struct(&str, usize));
    forward!(deserialize_map: deserialize_struct(&str, &[&str]));
    serde::forward_to_deserialize_any!(<V: Visitor<'a>> bool u8 u16 u32 u64 i8 i16 i32 i64 f32 f64);
    serde::forward_to_deserialize_any!(<V: Visitor<'a>> bytes byte_buf unit ignored_any);
}

/// The elements of an open array, or the entries of an open map.
struct Members<'d, 'a> {
    decoder: &'d mut Decoder<'a>,
    left: usize,
}

impl Members<'_, '_> {
    fn read_with<T>(mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let value = read(&mut self)?;
        self.decoder.depth_left += 1;
        if self.left == 0 { Ok(value) } else { Err(expected("fewer elements")) }
    }
}

impl<'a> de::SeqAccess<'a> for Members<'_, 'a> {
    type Error = Corrupt;

    fn next_element_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        seed.deserialize(&mut *self.decoder).map(Some)
    }

    /// Bounded by the input, so that a false length cannot make the caller reserve memory.
    fn size_hint(&self) -> Option<usize> {
        Some(self.left.min(self.decoder.reader.rest().len()))
    }
}

impl<'a> de::MapAccess<'a> for Members<'_, 'a> {
    type Error = Corrupt;

    fn next_key_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(&mut *self.decoder)
    }
}

struct Variant<'d, 'a> {
    name: &'a str,
    has_content: bool,
    decoder: &'d mut Decoder<'a>,
}

impl<'d, 'a> Variant<'d, 'a> {
    fn content(self) -> Result<&'d mut Decoder<'a>> {
        if self.has_content { Ok(self.decoder) } else { Err(expected("the content of a variant")) }
    }
}

impl<'a> de::EnumAccess<'a> for Variant<'_, 'a> {
    type Error = Corrupt;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'a>>(self, seed: S) -> Result<(S::Value, Self)> {
        let variant = seed.deserialize(de::value::BorrowedStrDeserializer::<Corrupt>::new(self.name))?;
        Ok((variant, self))
    }
}

impl<'a> de::VariantAccess<'a> for Variant<'_, 'a> {
    type Error = Corrupt;

    fn unit_variant(self) -> Result<()> {
        if self.has_content { de::Deserialize::deserialize(self.decoder) } else { Ok(()) }
    }

    fn newtype_variant_seed<S: DeserializeSeed<'a>>(self, seed: S) -> Result<S::Value> {
        seed.deserialize(self.content()?)
    }

    fn tuple_variant<V: Visitor<'a>>(self, _: usize, visitor: V) -> Result<V::Value> {
        de::Deserializer::deserialize_seq(self.content()?, visitor)
    }

    fn struct_variant<V: Visitor<'a>>(self, _: &[&str], visitor: V) -> Result<V::Value> {
        de::Deserializer::deserialize_map(self.content()?, visitor)
    }
}
