//! Internal to Hourglass: the circuit language, names, predicates and expressions.
//!
//! Nothing here does IO or reads a clock.
//!
//! ```
//! use hourglass_hcdl::{Circuit, HcdlLimits, Realization};
//!
//! let text = r#"<circuit><consumer><producer topic="vitals"/></consumer></circuit>"#;
//! let circuit = Circuit::parse(text, &HcdlLimits::default())?;
//! assert_eq!(circuit.realization(), Realization::Unrealized);
//! assert_eq!(Circuit::parse(&circuit.to_string(), &HcdlLimits::default())?, circuit);
//! # Ok::<(), hourglass_hcdl::Faults>(())
//! ```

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

/// Gives a type that keeps its source, and has `parse` and `as_str`, the traits of that text.
macro_rules! source_text_traits {
    ($name:ident) => {
        impl FromStr for $name {
            type Err = ExprError;

            fn from_str(text: &str) -> Result<Self, ExprError> {
                Self::parse(text)
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.as_str() == other.as_str()
            }
        }

        impl Eq for $name {}

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.as_str())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.as_str()).finish()
            }
        }

        serde_as_text!($name);
    };
}

mod choices;
mod circuit;
mod condition;
mod endpoint;
pub mod expr;
mod fault;
mod json;
mod names;
mod payload;
mod period;
mod probe;
mod text;
mod time;
mod units;
mod value;
mod xml;
mod xpath;

pub use choices::{ChoiceError, Delivery, LeaseTerm, Match, PayloadKind, Priority, Start, Until, WhenFull};
pub use circuit::{Circuit, Consumer, HcdlLimits, Node, NodeKind, Query, Realization, Selector};
pub use condition::{Condition, Filter};
pub use endpoint::{Endpoint, EndpointRef, Host};
pub use expr::{Expr, ExprError, ItemView, Verdict};
pub use fault::{Fault, Faults, Position, nearest, suggest};
pub use json::{json_field, json_string, with_fields};
pub use names::{NameError, ProviderName, REGISTRY, ServiceName, Topic, TopicFilter};
pub use payload::intended_json;
pub use period::Period;
pub use probe::{Probe, Rank};
pub use text::{TextError, check_slashes, decode_text, decode_unicode, excerpt, utf16_of};
pub use time::{TimeError, Timestamp};
pub use units::{UnitError, format_duration, format_size, parse_duration, parse_interval, parse_size};
pub use value::{Predicates, Value};
pub use xml::{XmlAttribute, XmlError, XmlEvent, XmlReader, XmlTag};
pub use xpath::XPath;
