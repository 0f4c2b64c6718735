//! What a mote's reading becomes: a JSON object that starts with `app` and `mote`, and when it was taken.

use std::fmt::Write;
use std::time::Duration;

use hourglass_model::Timestamp;
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MoteItem {
    pub json: String,
    pub taken: Taken,
}

/// When a reading was taken. No packet carries a time that can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Taken {
    /// This long before the bytes that completed it arrived.
    Ago(Duration),
    /// As a saved log says.
    At(Timestamp),
}

/// Keeps its keys in the order in which they are added.
#[derive(Clone)]
pub(super) struct Object(String);

impl Object {
    pub(super) fn new(app: &str, mote: impl Serialize) -> Object {
        Object(format!("{{\"app\":{}", json(app))).with("mote", mote)
    }

    /// A float that is not finite becomes null.
    pub(super) fn with(mut self, key: &str, value: impl Serialize) -> Object {
        let _ = write!(self.0, ",{}:{}", json(key), json(value));
        self
    }

    pub(super) fn with_hex(self, key: &str, bytes: &[u8]) -> Object {
        self.with(key, hex(bytes))
    }

    pub(super) fn taken(self, taken: Taken) -> MoteItem {
        MoteItem { json: self.0 + "}", taken }
    }

    pub(super) fn just_now(self) -> MoteItem {
        self.taken(Taken::Ago(Duration::ZERO))
    }
}

fn json(value: impl Serialize) -> String {
    serde_json::to_string(&value).expect("text, numbers and lists of them can always be written")
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Drops digits that are only the noise of a conversion.
pub(super) fn rounded(value: f64, places: i32) -> f64 {
    let scale = 10f64.powi(places);
    // Adding zero turns -0.0 into 0.0.
    (value * scale).round() / scale + 0.0
}
