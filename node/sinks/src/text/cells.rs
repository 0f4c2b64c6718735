//! The named cells of an item: those from its envelope, its payload's fields, and its marks.

use std::borrow::Cow;
use std::fmt;

use hourglass_client::{Item, Payload};
use hourglass_model::intended_json;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

pub(super) const WINDOW: [&str; 2] = ["_window_start", "_window_end"];
/// The topic of rows that a query computes from several items.
const ROW_TOPIC: &str = "$query";

#[derive(Clone, Copy)]
pub(super) struct CellOptions {
    /// A window's row begins with the window, in place of `_time` and `_producer`.
    pub(super) shows_window: bool,
    /// Each row says whether it is final.
    pub(super) shows_provisional: bool,
}

/// Gives `take` the name and the text of each cell. A later cell replaces an earlier one of the same name.
pub(super) fn for_each_cell(item: &Item, options: CellOptions, take: &mut dyn FnMut(&str, &str)) {
    let first = match &item.window {
        Some(window) if options.shows_window => [(WINDOW[0], &window.start), (WINDOW[1], &window.end)],
        _ => [("_time", &item.time), ("_producer", &item.producer)],
    };
    let marks = (options.shows_provisional || item.bound.is_some() || !item.is_final).then(|| {
        let certainty = item.bound.map_or(("_final", item.is_final.to_string()), |it| ("_bound", it.to_string()));
        [certainty, ("_missing", item.missing.join(" "))]
    });
    let own = || first.into_iter().chain(marks.iter().flatten().map(|(name, text)| (*name, text)));
    own().for_each(|(name, text)| take(name, text));
    for_each_field(&item.data, &mut |key, text| {
        // If a query selects `_time` or `_producer`, its value replaces the envelope's.
        let clashes = key.starts_with('_') && own().any(|(name, same)| name == key && same != text);
        if clashes && item.topic != ROW_TOPIC { take(&format!("data.{key}"), text) } else { take(key, text) }
    });
    for (key, error) in &item.error {
        take(&format!("_error.{key}"), &error.to_string());
    }
    if !item.missing.is_empty() && marks.is_none() {
        take("_missing", &item.missing.join(" "));
    }
    if item.partial {
        take("_partial", "true");
    }
}

/// An object's fields in their order, or any other payload under the name `data`.
fn for_each_field(payload: &Payload, take: &mut dyn FnMut(&str, &str)) {
    match payload {
        Payload::Json(json) => match fields_in_order(json.get()) {
            Some(fields) => fields.iter().for_each(|(key, value)| take(key, &cell_text(value))),
            None => take("data", &cell_text(json)),
        },
        Payload::Text(text) if let Some(json) = intended_json(text.as_bytes()).filter(|json| json.starts_with('{')) => {
            for_each_field(&Payload::Json(RawValue::from_string(json).expect("it is JSON")), take)
        }
        other => take("data", &other.to_string()),
    }
}

/// A JSON string, which is borrowed unless it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

fn cell_text(json: &RawValue) -> Cow<'_, str> {
    match json.get() {
        "null" => "".into(),
        string if string.starts_with('"') => serde_json::from_str(string).map_or(string.into(), |Text(text)| text),
        other => other.into(),
    }
}

/// `None` unless it is an object.
pub fn fields_in_order(json: &str) -> Option<Vec<(Cow<'_, str>, &RawValue)>> {
    serde_json::Deserializer::from_str(json).deserialize_map(InOrder).ok()
}

struct InOrder;

impl<'de> Visitor<'de> for InOrder {
    type Value = Vec<(Cow<'de, str>, &'de RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        // Enough for most readings, which are then read with one allocation.
        let mut fields = Vec::with_capacity(16);
        while let Some((Text(key), value)) = map.next_entry()? {
            fields.push((key, value));
        }
        Ok(fields)
    }
}
