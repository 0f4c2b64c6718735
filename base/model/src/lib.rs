//! Internal to Hourglass: the names, times, ids and items that every other crate uses, and the operator traits.
//!
//! Nothing here does IO or reads a clock.

/// Serializes a type as its `Display` text, and validates it with `FromStr` when it is read back.
#[macro_export]
macro_rules! serde_as_text {
    ($($name:ty),+) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )+};
}

pub mod backoff;
mod choices;
pub mod codec;
pub mod diagnostic;
mod endpoint;
pub mod entry;
pub mod fair_share;
mod ids;
pub mod items;
pub mod json;
pub mod lease;
mod names;
pub mod operator;
mod payload;
mod period;
pub mod revision;
pub mod shares;
mod text;
pub mod time;
pub mod timers;
pub mod timestamp;
pub mod units;
mod value;

pub use choices::{ChoiceError, Delivery, LeaseTerm, Match, PayloadKind, Priority, Start, Until, WhenFull};
pub use diagnostic::{Diagnostic, Diagnostics, Position, nearest, suggest};
pub use endpoint::{Endpoint, EndpointRef, Host};
pub use ids::{CircuitId, Epoch, FlowId};
pub use json::{json_field, json_string, with_fields};
pub use names::{NameError, ProviderName, REGISTRY, ServiceName, Topic, TopicFilter};
pub use payload::intended_json;
pub use period::Period;
pub use text::{TextError, check_slashes, decode_text, decode_unicode, decode_windows_1252, excerpt};
pub use timestamp::{TimeError, Timestamp};
pub use units::{UnitError, format_duration, format_size, parse_duration, parse_interval, parse_size};
pub use value::{Predicates, Value};
