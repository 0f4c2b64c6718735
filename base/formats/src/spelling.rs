//! What a user may say about input that can be read in more than one way.

use std::fmt;
use std::str::FromStr;

use hourglass_model::excerpt;
use serde::{Deserialize, Serialize};

use crate::Separator;
use crate::dates::read_offset;

/// A setting that is `None` is inferred from the input. If the input does not reveal it, the input is refused.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spelling {
    pub dates: Option<Dates>,
    pub utc_offset: Option<UtcOffset>,
    pub decimal: Option<DecimalMark>,
    pub separator: Option<Separator>,
}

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
}

/// The offset from UTC of times that do not state their own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct UtcOffset {
    pub(crate) minutes: i16,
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

const DATES: [(&str, Dates); 6] = [
    ("dmy", Dates::DayFirst),
    ("mdy", Dates::MonthFirst),
    ("ymd", Dates::YearFirst),
    ("serial", Dates::Serial),
    ("serial-1904", Dates::Serial1904),
    ("unix", Dates::Unix),
];

impl Spelling {
    /// Takes each setting that is `None` from `other`.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            dates: self.dates.or(other.dates),
            utc_offset: self.utc_offset.or(other.utc_offset),
            decimal: self.decimal.or(other.decimal),
            separator: self.separator.or(other.separator),
        }
    }
}

impl SpellingError {
    fn new(text: &str, what: &'static str, choices: &'static str) -> Self {
        Self { text: excerpt(text), what, choices }
    }
}

impl FromStr for Dates {
    type Err = SpellingError;

    fn from_str(text: &str) -> Result<Self, SpellingError> {
        let found = DATES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        let choices = "`dmy`, `mdy`, `ymd`, `serial`, `serial-1904` or `unix`";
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
        let refusal = || SpellingError::new(text, "an offset from UTC", "hours and minutes, such as +05:30 or -08:00");
        read_offset(text.trim()).map(|minutes| Self { minutes }).ok_or_else(refusal)
    }
}

impl fmt::Display for UtcOffset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.minutes < 0 { '-' } else { '+' };
        let minutes = self.minutes.unsigned_abs();
        write!(f, "{sign}{:02}:{:02}", minutes / 60, minutes % 60)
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
