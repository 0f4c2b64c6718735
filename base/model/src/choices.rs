//! The small settings of a circuit. Each is written the same way in HCDL, on the command line and in serde.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::{TimeError, Timestamp, UnitError, excerpt, format_duration, parse_duration};

/// Why a text is not one of a setting's values.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("`{text}` is not {what}; write {choices}")]
pub struct ChoiceError {
    text: String,
    what: &'static str,
    choices: String,
}

impl ChoiceError {
    fn new(text: &str, what: &'static str, choices: impl Into<String>) -> Self {
        Self { text: excerpt(text), what, choices: choices.into() }
    }
}

macro_rules! choice {
    ($(#[$meta:meta])* $name:ident, $what:literal, $($(#[$variant_meta:meta])* $variant:ident = $word:literal),+) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $(#[$meta])*
        pub enum $name {
            $($(#[$variant_meta])* $variant),+
        }

        impl $name {
            /// The word for this value.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word),+
                }
            }
        }

        impl FromStr for $name {
            type Err = ChoiceError;

            fn from_str(text: &str) -> Result<Self, ChoiceError> {
                match text.trim().to_ascii_lowercase().replace('_', "-").as_str() {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(ChoiceError::new(text, $what, [$(concat!("`", $word, "`")),+].join(" or "))),
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        serde_as_text!($name);
    };
}

choice! {
    /// What the bytes of an item are.
    PayloadKind, "a kind of payload", Json = "json", Xml = "xml", Text = "text", Bytes = "bytes"
}
choice! {
    /// Whether a circuit waits out a disconnection or skips what it missed.
    #[derive(Default)]
    Delivery, "a kind of delivery", #[default] Lossless = "lossless", BestEffort = "best-effort"
}
choice! {
    /// Which traffic goes first on a link. The most urgent sorts first.
    #[derive(Default)]
    Priority, "a priority", Alert = "alert", #[default] Normal = "normal", Bulk = "bulk"
}
choice! {
    /// What a full buffer does with one more item.
    #[derive(Default)]
    WhenFull, "a policy for a full buffer", #[default] Refuse = "refuse", DropOldest = "drop-oldest"
}
choice! {
    /// How many of the matching producers a circuit takes.
    #[derive(Default)]
    Match, "a way to match", #[default] All = "all", One = "one"
}

/// How long a circuit or a service lives without being renewed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LeaseTerm {
    For(Duration),
    Forever,
}

/// Where in its producers' logs a circuit begins.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Start {
    /// The circuit's creation.
    #[default]
    Now,
    /// All that is still kept; written `start`.
    Beginning,
    At(Timestamp),
    /// This long before the circuit's creation.
    Ago(Duration),
    /// The same by the time of acceptance, however the items are dated; written `accepted 10m ago`.
    AcceptedAgo(Duration),
}

/// Where a circuit ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Until {
    /// The circuit's creation.
    Now,
    At(Timestamp),
}

serde_as_text!(LeaseTerm, Start, Until);

/// The lease of a circuit without a name, and of a service.
impl Default for LeaseTerm {
    fn default() -> Self {
        Self::For(Duration::from_secs(60))
    }
}

impl FromStr for LeaseTerm {
    type Err = ChoiceError;

    fn from_str(text: &str) -> Result<Self, ChoiceError> {
        if text.trim().eq_ignore_ascii_case("forever") {
            return Ok(Self::Forever);
        }
        let choices = match parse_duration(text) {
            Ok(Duration::ZERO) => "a duration above zero, such as `60s`, or `forever`".into(),
            Ok(duration) => return Ok(Self::For(duration)),
            Err(UnitError::NoUnit(number)) => format!("a duration with its unit, such as `{number}s`, or `forever`"),
            Err(UnitError::TooLong(_)) => "a shorter duration, or `forever`".into(),
            Err(_) => "a duration, such as `60s` or `7d`, or `forever`".into(),
        };
        Err(ChoiceError::new(text, "a lease", choices))
    }
}

impl FromStr for Start {
    type Err = ChoiceError;

    fn from_str(text: &str) -> Result<Self, ChoiceError> {
        let lower = text.trim().to_lowercase();
        match lower.as_str() {
            "now" => Ok(Self::Now),
            "start" => Ok(Self::Beginning),
            other => text.parse().map(Self::At).or_else(|error| {
                let choices = "`now`, `start`, a time such as `2026-12-25T08:00:00Z`, or how long ago, such as `10m`";
                let ago = other.strip_suffix(" ago").unwrap_or(other);
                let by_acceptance = ago.strip_prefix("accepted ");
                parse_duration(by_acceptance.unwrap_or(ago))
                    .map(if by_acceptance.is_some() { Self::AcceptedAgo } else { Self::Ago })
                    .map_err(|_| not_a_time(text, "a starting point", choices, &error))
            }),
        }
    }
}

impl FromStr for Until {
    type Err = ChoiceError;

    fn from_str(text: &str) -> Result<Self, ChoiceError> {
        if text.trim().eq_ignore_ascii_case("now") {
            return Ok(Self::Now);
        }
        let choices = "`now` or a time such as `2026-12-25T08:00:00Z`";
        text.parse().map(Self::At).map_err(|error| not_a_time(text, "an end point", choices, &error))
    }
}

fn not_a_time(text: &str, what: &'static str, choices: &str, cause: &TimeError) -> ChoiceError {
    match cause {
        TimeError::Unreadable(_) => ChoiceError::new(text, what, choices),
        TimeError::OutOfRange { part, .. } => {
            ChoiceError::new(text, what, format!("{choices} (its {part} is out of range)"))
        }
    }
}

impl fmt::Display for LeaseTerm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::For(duration) => f.pad(&format_duration(*duration)),
            Self::Forever => f.pad("forever"),
        }
    }
}

impl fmt::Display for Start {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Now => f.pad("now"),
            Self::Beginning => f.pad("start"),
            Self::At(time) => time.fmt(f),
            Self::Ago(duration) => f.pad(&format_duration(*duration)),
            Self::AcceptedAgo(duration) => f.pad(&format!("accepted {} ago", format_duration(*duration))),
        }
    }
}

impl fmt::Display for Until {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Now => f.pad("now"),
            Self::At(time) => time.fmt(f),
        }
    }
}
