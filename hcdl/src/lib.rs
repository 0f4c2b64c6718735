//! Internal to Hourglass: the circuit language, names, predicates and expressions.
//!
//! Nothing here does IO or reads a clock.

/// Serializes a type as its `Display` text, and validates it with `FromStr` when it is read back.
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

mod choices;
mod endpoint;
mod names;
mod text;
mod time;
mod units;
mod value;

pub use choices::{ChoiceError, Delivery, LeaseTerm, Match, PayloadKind, Priority, Start, Until, WhenFull};
pub use endpoint::{Endpoint, EndpointRef, Host};
pub use names::{NameError, ProviderName, ServiceName, Topic, TopicFilter};
pub use text::{TextError, Utf16, decode_text, excerpt};
pub use time::{TimeError, Timestamp};
pub use units::{UnitError, format_duration, format_size, parse_duration, parse_size};
pub use value::{Predicates, Value};
