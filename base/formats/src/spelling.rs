//! What a user may say about input that can be read in more than one way.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU8;
use std::str::FromStr;
use std::sync::Mutex;

use encoding_rs::Encoding;
use hourglass_model::excerpt;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::dates::read_offset;
use crate::{Precision, Separator};

/// A setting that is `None` is inferred from the input. If the input does not reveal it, the input is refused.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spelling {
    pub dates: Option<Dates>,
    pub utc_offset: Option<UtcOffset>,
    pub decimal: Option<DecimalMark>,
    pub separator: Option<Separator>,
    /// How many lines a table's header takes: the names, and the rows under them that are not readings.
    #[serde(skip)]
    pub header_rows: Option<NonZeroU8>,
    #[serde(skip)]
    pub precision: Option<Precision>,
    #[serde(skip)]
    pub charset: Option<Charset>,
}

/// A character encoding, by any of its usual names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Charset(pub(crate) &'static Encoding);

/// How the time field is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dates {
    DayFirst,
    MonthFirst,
    YearFirst,
    /// A spreadsheet's count of days.
    Serial,
    /// The same in a workbook that counts from 1904, as those of old Macs do.
    Serial1904,
    /// Numbers are Unix time, even those that look like dates.
    Unix,
    /// Windows ticks of 100 ns since 1601, in UTC.
    Filetime,
    /// .NET ticks of 100 ns since the year 1.
    DotNet,
}

/// The offset from UTC of times that do not state their own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "StoredOffset", try_from = "StoredOffset")]
pub enum UtcOffset {
    Minutes(i16),
    /// A zone whose offset may change with daylight saving.
    Zone(&'static TimeZone),
}

/// A [`UtcOffset`] as a bookmark holds it.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum StoredOffset {
    Fixed { minutes: i16 },
    Zone(String),
}

impl From<UtcOffset> for StoredOffset {
    fn from(offset: UtcOffset) -> Self {
        match offset {
            UtcOffset::Minutes(minutes) => Self::Fixed { minutes },
            UtcOffset::Zone(_) => Self::Zone(offset.to_string()),
        }
    }
}

impl TryFrom<StoredOffset> for UtcOffset {
    type Error = SpellingError;

    fn try_from(stored: StoredOffset) -> Result<Self, SpellingError> {
        match stored {
            StoredOffset::Fixed { minutes } => Ok(Self::Minutes(minutes)),
            StoredOffset::Zone(name) => name.parse(),
        }
    }
}

impl UtcOffset {
    /// Each zone is loaded once and never freed, so that a [`Spelling`] can be copied. There are about 600.
    pub(crate) fn of_zone(name: &str) -> Option<Self> {
        static LOADED: Mutex<BTreeMap<String, &'static TimeZone>> = Mutex::new(BTreeMap::new());
        let zone = TimeZone::get(name).ok()?;
        let mut loaded = LOADED.lock().expect("nothing panics while it is locked");
        Some(Self::Zone(loaded.entry(zone.iana_name()?.to_owned()).or_insert_with(|| Box::leak(Box::new(zone)))))
    }
}

/// The mark before a number's fraction. The other one groups thousands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DecimalMark {
    Point,
    Comma,
}

/// A value that is none of a setting's choices.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("`{text}` is not {what}; write {choices}")]
pub struct SpellingError {
    text: String,
    what: &'static str,
    choices: &'static str,
}

const DATES: [(&str, Dates); 8] = [
    ("dmy", Dates::DayFirst),
    ("mdy", Dates::MonthFirst),
    ("ymd", Dates::YearFirst),
    ("serial", Dates::Serial),
    ("serial-1904", Dates::Serial1904),
    ("unix", Dates::Unix),
    ("filetime", Dates::Filetime),
    ("dotnet", Dates::DotNet),
];

impl Spelling {
    /// Takes each setting that is `None` from `other`.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            dates: self.dates.or(other.dates),
            utc_offset: self.utc_offset.or(other.utc_offset),
            decimal: self.decimal.or(other.decimal),
            separator: self.separator.or(other.separator),
            ..self
        }
    }
}

impl SpellingError {
    pub(crate) fn new(text: &str, what: &'static str, choices: &'static str) -> Self {
        Self { text: excerpt(text), what, choices }
    }
}

impl FromStr for Dates {
    type Err = SpellingError;

    fn from_str(text: &str) -> Result<Self, SpellingError> {
        let found = DATES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        let choices = "`dmy`, `mdy`, `ymd`, `serial`, `serial-1904`, `unix`, `filetime` or `dotnet`";
        found.map(|(_, dates)| *dates).ok_or_else(|| SpellingError::new(text, "a way to write dates", choices))
    }
}

impl fmt::Display for Dates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(DATES.iter().find(|(_, dates)| dates == self).map_or("", |(name, _)| name))
    }
}

impl FromStr for UtcOffset {
    type Err = SpellingError;

    fn from_str(text: &str) -> Result<Self, SpellingError> {
        let choices = "hours and minutes, such as +05:30 or -08:00, or a zone, such as Europe/Berlin";
        let offset = read_offset(text.trim()).map(Self::Minutes).or_else(|| Self::of_zone(text.trim()));
        offset.ok_or_else(|| SpellingError::new(text, "an offset from UTC", choices))
    }
}

impl fmt::Display for UtcOffset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Minutes(minutes) => {
                let sign = if *minutes < 0 { '-' } else { '+' };
                write!(f, "{sign}{:02}:{:02}", minutes.abs() / 60, minutes.abs() % 60)
            }
            Self::Zone(zone) => f.pad(zone.iana_name().expect("a zone is found by its name")),
        }
    }
}

impl FromStr for DecimalMark {
    type Err = SpellingError;

    fn from_str(text: &str) -> Result<Self, SpellingError> {
        match text.trim().to_ascii_lowercase().as_str() {
            "point" | "." => Ok(Self::Point),
            "comma" | "," => Ok(Self::Comma),
            _ => Err(SpellingError::new(text, "a decimal mark", "`point` or `comma`")),
        }
    }
}

impl FromStr for Separator {
    type Err = SpellingError;

    fn from_str(text: &str) -> Result<Self, SpellingError> {
        match text.to_ascii_lowercase().as_bytes() {
            b"comma" => Ok(Self::Byte(b',')),
            b"semicolon" => Ok(Self::Byte(b';')),
            b"tab" | b"\t" | b"\\t" => Ok(Self::Byte(b'\t')),
            b"space" | b"spaces" | b" " => Ok(Self::Spaces),
            [mark] if mark.is_ascii_punctuation() && *mark != b'"' => Ok(Self::Byte(*mark)),
            _ => {
                let choices = "`comma`, `semicolon`, `tab`, `spaces`, or one punctuation mark";
                Err(SpellingError::new(text, "a separator", choices))
            }
        }
    }
}

impl FromStr for Charset {
    type Err = SpellingError;

    fn from_str(text: &str) -> Result<Self, SpellingError> {
        // Senders that say ASCII often mean UTF-8, whereas the web's table of names has it as Windows-1252.
        let label = if ["ascii", "us-ascii"].iter().any(|it| it.eq_ignore_ascii_case(text)) { "utf-8" } else { text };
        let choices = "a name such as utf-8, utf-16le, windows-1251 or shift_jis";
        let encoding = Encoding::for_label_no_replacement(label.as_bytes());
        encoding.map(Self).ok_or_else(|| SpellingError::new(text, "a known charset", choices))
    }
}
