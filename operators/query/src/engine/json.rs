//! A row of the result as a JSON object.

use std::collections::BTreeSet;
use std::fmt;

use hourglass_expr::{LONE_VALUE, Scalar};
use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::program::Heading;

pub(crate) fn write_row(headings: &[Heading], row: &[Scalar<'_>]) -> Vec<u8> {
    if let ([Heading::Spread], [Scalar::Json(object)]) = (headings, row)
        && object.starts_with('{')
    {
        return object.as_bytes().to_vec();
    }
    let may_clash = headings.contains(&Heading::Spread);
    let mut object = Object { out: Vec::with_capacity(32 * row.len()), names: may_clash.then(BTreeSet::new) };
    for (heading, value) in headings.iter().zip(row) {
        match (heading, value) {
            (Heading::Named(name), value) => object.field(name, value),
            (Heading::Spread, Scalar::Null) => {}
            (Heading::Spread, Scalar::Json(text)) if text.starts_with('{') => {
                // The producer's provider has validated this JSON. If it is invalid anyway, the fields written so far
                // are still complete.
                _ = serde_json::Deserializer::from_str(text).deserialize_map(&mut object);
            }
            (Heading::Spread, value) => object.field(LONE_VALUE, value),
        }
    }
    object.out.extend(if object.out.is_empty() { &b"{}"[..] } else { b"}" });
    object.out
}

struct Object {
    out: Vec<u8>,
    /// The names written so far. They are tracked only if a `*` keeps the planner from knowing them all.
    names: Option<BTreeSet<String>>,
}

impl Object {
    fn field(&mut self, name: &str, value: &Scalar<'_>) {
        self.out.push(if self.out.is_empty() { b'{' } else { b',' });
        match &mut self.names {
            Some(names) => write(&mut self.out, &fresh_name(name, names)),
            None => write(&mut self.out, name),
        }
        self.out.push(b':');
        match value {
            Scalar::Null => self.out.extend(b"null"),
            Scalar::Bool(truth) => write(&mut self.out, truth),
            Scalar::Int(number) => write(&mut self.out, number),
            Scalar::Float(number) => write(&mut self.out, number),
            Scalar::Json(text) => self.out.extend(text.as_bytes()),
            other => write(&mut self.out, &other.borrowed().into_text()),
        }
    }
}

impl<'a> Visitor<'a> for &mut Object {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            self.field(&name, &Scalar::Json(value.get().into()));
        }
        Ok(())
    }
}

/// Returns the first of `name`, `name_2`, `name_3` and so on that is not in `taken`, and adds it.
pub fn fresh_name(name: &str, taken: &mut BTreeSet<String>) -> String {
    let names = std::iter::once(name.to_owned()).chain((2..).map(|number| format!("{name}_{number}")));
    names.into_iter().find(|name| taken.insert(name.clone())).unwrap_or_default()
}

fn write<T: serde::Serialize + ?Sized>(out: &mut Vec<u8>, value: &T) {
    serde_json::to_writer(out, value).expect("text and numbers can always be written to memory");
}
