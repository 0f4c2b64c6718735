//! The TOML file in which an owner describes packet types.

use std::ops::Range;
use std::str::FromStr;

use hourglass_model::{excerpt, parse_duration};
use serde::Deserialize;
use toml::Spanned;

use super::{ByteOrder, Conversion, Encoding, Field, Layout, Layouts, MOTE, Spacing};
use crate::mote::units::Sensor;

/// What is left of the longest packet after its header.
const MAX_PAYLOAD_BYTES: usize = 247;
/// Each name is repeated in each item.
const MAX_NAME_BYTES: usize = 64;
const TYPES: &str = "u8, u16, u32, u64, i8, i16, i32, i64, f32, text or hex";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct LayoutsError {
    line: usize,
    cause: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    packet: Vec<Spanned<PacketTable>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PacketTable {
    app: String,
    r#type: u8,
    #[serde(alias = "byte-order")]
    byte_order: Option<ByteOrder>,
    #[serde(alias = "field")]
    fields: Vec<Spanned<FieldTable>>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct FieldTable {
    name: Option<String>,
    r#type: Option<String>,
    count: Option<u8>,
    sensor: Option<String>,
    scale: Option<f64>,
    offset: Option<f64>,
    missing: Option<i64>,
    every: Option<String>,
    skip: Option<u8>,
}

type Diagnostic = (Range<usize>, String);

impl FromStr for Layouts {
    type Err = LayoutsError;

    fn from_str(text: &str) -> Result<Layouts, LayoutsError> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let file = toml::from_str(&text).map_err(|error| (error.span().unwrap_or(0..0), error.message().to_owned()));
        file.and_then(layouts).map_err(|(span, cause)| LayoutsError {
            line: 1 + text.bytes().take(span.start).filter(|byte| *byte == b'\n').count(),
            cause,
        })
    }
}

fn layouts(file: File) -> Result<Layouts, Diagnostic> {
    if file.packet.is_empty() {
        return Err((0..0, "it describes no packet; add a [[packet]] with `app`, `type` and `fields`".into()));
    }
    let mut layouts: Vec<Layout> = Vec::new();
    for table in file.packet {
        let layout = layout(table.span(), table.get_ref())?;
        if let Some(twin) = layouts.iter().find(|it| (it.kind, it.length) == (layout.kind, layout.length)) {
            let cause = format!("`{}` has this type and length too, so no packet could be told to be this", twin.app);
            return Err((table.span(), cause));
        }
        layouts.push(layout);
    }
    Ok(Layouts(layouts))
}

fn layout(span: Range<usize>, table: &PacketTable) -> Result<Layout, Diagnostic> {
    let app = name("app", &table.app).map_err(|cause| (span, cause))?;
    let mut layout = Layout { app, kind: table.r#type, order: table.byte_order, length: 0, fields: Vec::new() };
    for entry in &table.fields {
        let error = |cause| (entry.span(), cause);
        match entry.get_ref() {
            skipped @ FieldTable { skip: Some(bytes), .. } => {
                if *skipped != (FieldTable { skip: Some(*bytes), ..FieldTable::default() }) {
                    return Err(error("`skip` stands alone, as in { skip = 2 }".into()));
                }
                layout.length += usize::from(*bytes);
            }
            table => {
                let field = field(table, &layout).map_err(error)?;
                layout.length += field.encoding.bytes() * field.count.unwrap_or(1);
                layout.fields.push(field);
            }
        }
        if layout.length > MAX_PAYLOAD_BYTES {
            return Err(error(format!("the fields come to more than the {MAX_PAYLOAD_BYTES} bytes of a payload")));
        }
    }
    Ok(layout)
}

/// `layout` holds the fields before it.
fn field(table: &FieldTable, layout: &Layout) -> Result<Field, String> {
    let (Some(written), Some(kind)) = (&table.name, &table.r#type) else {
        return Err("a field needs a `name` and a `type`, as in { name = \"counter\", type = \"u16\" }".into());
    };
    let name = name("name", written)?;
    let encoding = encoding(kind)?;
    let count = table.count.map(usize::from);
    let is_number = !matches!(encoding, Encoding::Text | Encoding::Hex);
    let conversion = conversion(table, encoding)?;
    let every = table.every.as_deref().map(|every| spacing(every, layout)).transpose()?;
    let other_series = layout.fields.iter().find(|field| field.every.is_some());
    let cause = match () {
        () if name == "app" || layout.fields.iter().any(|field| field.name == name) => "the item has this name already",
        () if count == Some(0) => "`count` is at least 1",
        () if !is_number && count.is_none() => "say how many bytes it has, with `count`",
        () if !is_number && (conversion != Conversion::None || table.missing.is_some() || every.is_some()) => {
            "`sensor`, `scale`, `offset`, `missing` and `every` are for numbers"
        }
        () if every.is_some() && (count.is_none() || name == MOTE) => "`every` is for a `count` of readings",
        () if every.is_some() && other_series.is_some_and(|other| (other.count, other.every) != (count, every)) => {
            "all fields with `every` must agree in it and in `count`"
        }
        () => {
            let missing = table.missing.map(i128::from);
            return Ok(Field { name, offset: layout.length, encoding, count, conversion, missing, every });
        }
    };
    Err(format!("`{name}`: {cause}"))
}

fn name(key: &str, text: &str) -> Result<String, String> {
    let name = Some(text.trim()).filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()));
    name.map(str::to_owned).ok_or_else(|| format!("`{key}` is 1 to {MAX_NAME_BYTES} bytes of text"))
}

/// Types may be copied from a nesC header, as `nx_uint16_t`.
fn encoding(text: &str) -> Result<Encoding, String> {
    let lower = text.trim().to_ascii_lowercase();
    let short = lower.trim_start_matches("nx_").trim_end_matches("_t").replace("uint", "u").replace("int", "i");
    match (short.as_str(), short.split_at_checked(1)) {
        ("f32" | "float", _) => Ok(Encoding::Float),
        ("text", _) => Ok(Encoding::Text),
        ("hex", _) => Ok(Encoding::Hex),
        (_, Some((sign @ ("u" | "i"), bits @ ("8" | "16" | "32" | "64")))) => {
            Ok(Encoding::Integer { bytes: bits.parse().unwrap_or(8) / 8, is_signed: sign == "i" })
        }
        _ => Err(format!("`{}` is not a type; write {TYPES}", excerpt(text))),
    }
}

fn conversion(table: &FieldTable, encoding: Encoding) -> Result<Conversion, String> {
    let scale = table.scale.unwrap_or(1.0);
    let offset = table.offset.unwrap_or(0.0);
    match (table.sensor.as_deref().map(str::parse).transpose()?, table.scale.or(table.offset)) {
        (None | Some(Sensor::Raw), None) => Ok(Conversion::None),
        (None, Some(_)) if scale.is_finite() && offset.is_finite() => Ok(Conversion::Linear { scale, offset }),
        (None, Some(_)) => Err("`scale` and `offset` must be finite".into()),
        (Some(_), Some(_)) => Err("give either `sensor`, or `scale` and `offset`".into()),
        (Some(sensor), None) if encoding == (Encoding::Integer { bytes: 2, is_signed: false }) => {
            Ok(Conversion::Sensor(sensor))
        }
        (Some(_), None) => Err("a TelosB's sensors give a u16; for another type, use `scale` and `offset`".into()),
    }
}

fn spacing(text: &str, layout: &Layout) -> Result<Spacing, String> {
    let holds_ticks = |field: &Field| {
        matches!((field.encoding, field.count), (Encoding::Integer { bytes: ..=4, is_signed: false }, None))
    };
    let field = layout.fields.iter().position(|field| field.name == text.trim() && holds_ticks(field));
    field.map(Spacing::Field).or(parse_duration(text).ok().map(Spacing::Fixed)).ok_or_else(|| {
        format!("`every` is `{}`; write a duration, or name an earlier unsigned field that counts ticks", excerpt(text))
    })
}
