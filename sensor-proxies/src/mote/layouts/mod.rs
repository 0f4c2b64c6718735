//! Packet types that an owner describes, and their readings as items.

mod file;

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

pub use self::file::LayoutsError;
use super::item::{MoteItem, Object, Taken, hex};
use super::packet::Packet;
use super::platform::Platform;
use super::units::{FAILED, Sensor, from_ticks};

/// The field that names the mote, in place of the header's source.
const MOTE: &str = "mote";

/// A packet is decoded by the layout with its type and length. No two share both.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layouts(Vec<Layout>);

#[derive(Clone, Debug, PartialEq)]
struct Layout {
    app: String,
    kind: u8,
    /// `None` is the order of the packet's own header.
    order: Option<ByteOrder>,
    length: usize,
    fields: Vec<Field>,
}

#[derive(Clone, Debug, PartialEq)]
struct Field {
    name: String,
    offset: usize,
    encoding: Encoding,
    /// How many values, or of text and hex how many bytes. `None` is one value, and not a list of one.
    count: Option<usize>,
    conversion: Conversion,
    /// The raw value that stands for a failed read.
    missing: Option<i128>,
    /// Its values are readings taken this far apart, and each is an item.
    every: Option<Spacing>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ByteOrder {
    Big,
    Little,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Encoding {
    Integer { bytes: usize, is_signed: bool },
    Float,
    Text,
    Hex,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Conversion {
    None,
    Linear { scale: f64, offset: f64 },
    Sensor(Sensor),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Spacing {
    Fixed(Duration),
    /// The index of the field that holds it, in ticks.
    Field(usize),
}

/// A payload that fits its layout.
#[derive(Clone, Copy)]
struct Payload<'a> {
    bytes: &'a [u8],
    order: ByteOrder,
    platform: Option<Platform>,
    temperature: Option<f64>,
}

impl Layouts {
    /// The sensors that its fields name.
    pub fn sensors(&self) -> impl Iterator<Item = Sensor> {
        self.0.iter().flat_map(|layout| &layout.fields).filter_map(|field| match field.conversion {
            Conversion::Sensor(sensor) => Some(sensor),
            _ => None,
        })
    }

    pub(super) fn decode(&self, packet: Packet<'_>, platform: Option<Platform>) -> Option<Vec<MoteItem>> {
        let layout = self.0.iter().find(|it| (it.kind, it.length) == (packet.kind, packet.payload.len()))?;
        let order = layout.order.unwrap_or(if packet.is_old() { ByteOrder::Little } else { ByteOrder::Big });
        let mut payload = Payload { bytes: packet.payload, order, platform, temperature: None };
        let thermometer = layout.fields.iter().find(|it| it.conversion == Conversion::Sensor(Sensor::Temperature));
        payload.temperature = thermometer.and_then(|field| payload.whole(field).as_f64());

        let mote = layout.fields.iter().find(|field| field.name == MOTE);
        let head = Object::new(&layout.app, mote.map_or(packet.source.into(), |field| payload.whole(field)));
        let item = |index| {
            layout.fields.iter().filter(|field| field.name != MOTE).fold(head.clone(), |item, field| {
                let value = if field.every.is_some() { payload.value(field, index) } else { payload.whole(field) };
                match field.conversion {
                    // Under the field's own name, it would be taken for volts or degrees.
                    Conversion::Sensor(sensor) if payload.converter(sensor).is_none() => {
                        item.with(&format!("{}_raw", field.name), value)
                    }
                    _ => item.with(&field.name, value),
                }
            })
        };
        let Some((count, spacing)) = layout.fields.iter().find_map(|field| field.count.zip(field.every)) else {
            return Some(vec![item(0).just_now()]);
        };
        let spacing = match spacing {
            Spacing::Fixed(spacing) => spacing,
            Spacing::Field(index) => from_ticks(payload.bits(&layout.fields[index], 0) as u32),
        };
        let age = |index| Taken::Ago(spacing.saturating_mul((count - index) as u32));
        Some((0..count).map(|index| item(index).taken(age(index))).collect())
    }
}

impl Encoding {
    fn bytes(self) -> usize {
        match self {
            Encoding::Integer { bytes, .. } => bytes,
            Encoding::Float => 4,
            Encoding::Text | Encoding::Hex => 1,
        }
    }
}

impl Payload<'_> {
    fn converter(self, sensor: Sensor) -> Option<Platform> {
        self.platform.filter(|platform| platform.converts(sensor))
    }

    fn whole(self, field: &Field) -> Value {
        let bytes = || &self.bytes[field.offset..][..field.count.unwrap_or(1)];
        match (field.encoding, field.count) {
            (Encoding::Text, _) => {
                String::from_utf8_lossy(bytes().split(|byte| *byte == 0).next().unwrap_or_default()).into()
            }
            (Encoding::Hex, _) => hex(bytes()).into(),
            (_, None) => self.value(field, 0),
            (_, Some(count)) => (0..count).map(|index| self.value(field, index)).collect(),
        }
    }

    fn value(self, field: &Field, index: usize) -> Value {
        let bits = self.bits(field, index);
        let spare = 64 - 8 * field.encoding.bytes();
        let (exact, number) = match field.encoding {
            Encoding::Integer { is_signed: true, .. } => {
                let number = ((bits << spare) as i64) >> spare;
                (Value::from(number), number as f64)
            }
            // By way of its shortest spelling, so that 21.4 does not become 21.399999618530273.
            Encoding::Float => {
                let number = f32::from_bits(bits as u32).to_string().parse().unwrap_or(f64::NAN);
                (Value::from(number), number)
            }
            _ => (Value::from(bits), bits as f64),
        };
        let is_missing = |missing: i128| match field.encoding {
            Encoding::Float => missing as f64 == number,
            // Either spelling of a signed value will do: -1 or 0xffff.
            _ => (missing as u64) << spare == bits << spare,
        };
        match field.conversion {
            _ if field.missing.is_some_and(is_missing) => Value::Null,
            Conversion::None => exact,
            Conversion::Sensor(sensor) => match self.converter(sensor) {
                Some(platform) => platform.convert(sensor, bits as u16, self.temperature).into(),
                None => Some(bits as u16).filter(|raw| *raw != FAILED).into(),
            },
            // Twelve digits keep all that a sensor has, and none of the arithmetic's noise.
            Conversion::Linear { scale, offset } => {
                format!("{:.11e}", number * scale + offset).parse::<f64>().ok().into()
            }
        }
    }

    fn bits(self, field: &Field, index: usize) -> u64 {
        let width = field.encoding.bytes();
        let bytes = self.bytes[field.offset + index * width..][..width].iter();
        let append = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
        if self.order == ByteOrder::Big { bytes.fold(0, append) } else { bytes.rfold(0, append) }
    }
}
