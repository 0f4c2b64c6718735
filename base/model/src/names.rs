//! The names of providers, services and topics. A value of one of these types has been validated.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::excerpt;

/// Listed in `missing` and `unreachable` in place of producers that a circuit cannot discover.
pub const REGISTRY: &str = "the registry";

/// The longest DNS label, plus one: a host name always fits.
const MAX_PROVIDER_BYTES: usize = 64;
/// The length of a name fits in one byte.
const MAX_NAME_BYTES: usize = 255;

/// Why a text is not a name or an endpoint.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("`{text}` is not a valid {what}: {reason}")]
pub struct NameError {
    what: &'static str,
    text: String,
    reason: String,
}

impl NameError {
    pub(crate) fn new(what: &'static str, text: &str, reason: impl Into<String>) -> Self {
        Self { what, text: excerpt(text), reason: reason.into() }
    }
}

macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $what:literal, $check:ident) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(Arc<str>);

        impl $name {
            /// The name as it was written.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = NameError;

            fn from_str(text: &str) -> Result<Self, NameError> {
                $check(text).map(|()| Self(text.into())).map_err(|reason| NameError::new($what, text, reason))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        serde_as_text!($name);
    };
}

name! {
    /// The name of one node: 1 to 64 ASCII letters, digits, `-`, `_` and `.`.
    ProviderName, "provider name", check_provider
}
name! {
    /// The name of a service on its provider: 1 to 255 bytes, which may hold `/` and inner spaces.
    ServiceName, "service name", check_service
}
name! {
    /// A name that services share, with optional `/` levels and no wildcards.
    Topic, "topic", check_topic
}
name! {
    /// A topic in which `+` stands for one level and a final `#` for any number, as in MQTT.
    TopicFilter, "topic", check_filter
}

impl ServiceName {
    /// Whether the name starts with `$`, which marks the overlay's own services.
    pub fn is_reserved(&self) -> bool {
        self.0.starts_with('$')
    }
}

impl Topic {
    /// Whether the topic starts with `$`, which marks the overlay's own topics.
    pub fn is_reserved(&self) -> bool {
        self.0.starts_with('$')
    }

    /// The part before the first `/`.
    pub fn first_level(&self) -> &str {
        first_level(&self.0)
    }
}

impl TopicFilter {
    /// Whether the filter takes in `topic`. `a/#` matches `a`; a leading wildcard matches no reserved topic.
    pub fn matches(&self, topic: &Topic) -> bool {
        if topic.is_reserved() && self.first_level().is_none() {
            return false;
        }
        let mut levels = topic.0.split('/');
        for wanted in self.0.split('/') {
            if wanted == "#" {
                return true;
            }
            if !levels.next().is_some_and(|level| wanted == "+" || wanted == level) {
                return false;
            }
        }
        levels.next().is_none()
    }

    /// The part before the first `/`, unless that is a wildcard.
    pub fn first_level(&self) -> Option<&str> {
        Some(first_level(&self.0)).filter(|level| !matches!(*level, "+" | "#"))
    }
}

impl From<Topic> for TopicFilter {
    fn from(topic: Topic) -> Self {
        Self(topic.0)
    }
}

fn first_level(text: &str) -> &str {
    text.split_once('/').map_or(text, |(first, _)| first)
}

fn check_length(text: &str, limit: usize) -> Result<(), String> {
    match text.len() {
        0 => Err("it is empty".into()),
        length if length > limit => Err(format!("it is {length} bytes long, and the limit is {limit}")),
        _ => Ok(()),
    }
}

fn check_provider(text: &str) -> Result<(), String> {
    match text.chars().find(|c| !c.is_ascii_alphanumeric() && !"-_.".contains(*c)) {
        Some(odd) => Err(format!("it holds {odd:?}; use only the letters A to Z and a to z, digits, `-`, `_` and `.`")),
        None => check_length(text, MAX_PROVIDER_BYTES),
    }
}

fn check_free_text(text: &str) -> Result<(), String> {
    check_length(text, MAX_NAME_BYTES)?;
    if let Some(odd) = text.chars().find(|c| c.is_control()) {
        return Err(format!("it holds the control character {odd:?}; remove it"));
    }
    if text.trim() != text {
        return Err("it starts or ends with a space; remove the space".into());
    }
    Ok(())
}

fn check_service(text: &str) -> Result<(), String> {
    if matches!(text, "." | "..") {
        return Err("it could not be part of a URL; choose another name".into());
    }
    check_free_text(text)
}

fn check_topic(text: &str) -> Result<(), String> {
    if text.contains(['+', '#']) {
        return Err("`+` and `#` are wildcards, which only a reader may use; name one topic".into());
    }
    check_free_text(text)
}

fn check_filter(text: &str) -> Result<(), String> {
    check_free_text(text)?;
    if text.split('/').any(|level| level.len() > 1 && level.contains(['+', '#'])) {
        return Err("a wildcard stands for a whole level, as in `ward/+/pulse` or `ward/#`".into());
    }
    if text.contains("#/") {
        return Err("`#` may only be the last level; use `+` for one level".into());
    }
    Ok(())
}
