//! Why a text is not a time. A message names a flag only if that flag gives the right time.

use crate::{Dates, UtcOffset};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum DateError {
    #[error(
        "`{0}` is not a time; write a whole date, such as 2026-12-25T08:00:00Z, 25.12.2026 08:00 or Dec 25, 2026, or \
         Unix seconds, milliseconds, microseconds or nanoseconds"
    )]
    Unreadable(String),
    #[error("`{0}` is not a time: its {1} is out of range")]
    OutOfRange(String, &'static str),
    #[error("`{0}` does not say which {1} it is in; write the whole date")]
    Partial(String, &'static str),
    #[error("`{0}` may have the day or the month first; say which with --dates dmy or --dates mdy")]
    Order(String),
    #[error(
        "`{0}` has no year of four digits, so its order and century are in doubt; give the order with --dates dmy, \
         --dates mdy or --dates ymd, and 69 to 99 are then 19xx"
    )]
    ShortYear(String),
    #[error(
        "`{0}` may be a spreadsheet's count of days, or seconds; say which with --dates serial or --dates unix, and \
         for a workbook that counts from 1904, --dates serial-1904"
    )]
    Serial(String),
    #[error("`{0}` seems to be a date without its dashes; say so with --dates ymd")]
    Compact(String),
    #[error("`{0}` seems to be {1}, and not Unix time; {2}")]
    Lookalike(String, &'static str, &'static str),
    #[error("`{0}` seems to be {1}, and not Unix time; say so with --dates {2}")]
    Ticks(String, &'static str, Dates),
    #[error(
        "as Unix time, `{0}` is in the year {1}; write the whole date or, only if that year is right, give --dates unix"
    )]
    Implausible(String, String),
    #[error(
        "it holds only a part of the time; join the parts with --time-field '{list}'{}",
        .alone.as_ref().map(|name| format!(", or time each row at midnight with --time-field '{name},'")).unwrap_or_default()
    )]
    Beside { list: String, alone: Option<String> },
    #[error(
        "`{0}` names a zone that is unknown or has several meanings; give it with --utc-offset, as AREA/CITY or +HH:MM"
    )]
    Zone(String),
    #[error(
        "`{0}` never was in {1}, whose clocks were put forward then; if this clock ignores daylight saving, give its offset \
         with --utc-offset +HH:MM"
    )]
    Skipped(String, UtcOffset),
    #[error(
        "`{0}` came twice in {1}, and no earlier time tells which this is; start with an earlier row, or add its offset"
    )]
    Repeated(String, UtcOffset),
    #[error("`{text}` has the day and the month the other way round from `{earlier}` on line {line}; write them alike")]
    Contradiction { text: String, earlier: String, line: u64 },
    #[error("`{0}` is not a date in the order {1}, in which this input is read; write all the dates in one order")]
    OtherOrder(String, Dates),
}

impl DateError {
    /// Whether the text is valid but ambiguous, so that an option from the user would settle it.
    pub(crate) fn is_ambiguity(&self) -> bool {
        matches!(
            self,
            Self::Order(_)
                | Self::ShortYear(_)
                | Self::Serial(_)
                | Self::Compact(_)
                | Self::Zone(_)
                | Self::Lookalike(..)
                | Self::Ticks(..)
                | Self::Implausible(..)
                | Self::Beside { .. }
                | Self::Skipped(..)
                | Self::Repeated(..)
        )
    }
}
