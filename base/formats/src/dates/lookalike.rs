//! Numbers that would pass for Unix time, but that people and spreadsheets write for something else.

use std::ops::RangeInclusive;

use super::LIKELY_YEARS;

/// A spreadsheet shows, and saves, no more digits of a large number.
const ROUNDED_DIGITS: usize = 6;

/// Describes what the number seems to be other than Unix time, if anything, and the fix.
pub(super) fn lookalike(text: &str) -> Option<(&'static str, &'static str)> {
    const WRITE_IT_OUT: &str = "write the whole date, as in 2026-12-25 08:00:00";
    let has = |at: usize, digits: usize, range: RangeInclusive<i16>| {
        text.get(at..at + digits).and_then(|part| part.parse().ok()).is_some_and(|part| range.contains(&part))
    };
    let has_day_and_hour = |at| has(at, 2, 1..=12) && has(at + 2, 2, 1..=31) && has(at + 4, 2, 0..=23);
    let has_minute_and_second = |at| has(at, 2, 0..=59) && has(at + 2, 2, 0..=59);
    match text.as_bytes() {
        [b'0', b'0'..=b'9', b'.', _, _] if has(3, 2, 0..=59) => {
            Some(("a time of day", "name the date's column too, as in --time-field Date,Time"))
        }
        [_, b'.', rest @ ..] if is_rounded(rest) => {
            Some(("a number that a spreadsheet has rounded", "export it again with all its digits"))
        }
        bytes if !bytes.iter().all(u8::is_ascii_digit) => None,
        bytes if bytes.len() == 10 && has(0, 4, LIKELY_YEARS) && has_day_and_hour(4) => {
            Some(("a date and an hour", "say so with --dates ymd"))
        }
        bytes if bytes.len() == 12 && has_day_and_hour(2) && has_minute_and_second(8) => {
            Some(("a date and time with a year of two digits", WRITE_IT_OUT))
        }
        _ => None,
    }
}

/// `rest` is what follows the point of a number such as `1.79819E+12`.
fn is_rounded(rest: &[u8]) -> bool {
    matches!(rest, [fraction @ .., b'E', b'+', b'0', b'9'] | [fraction @ .., b'E', b'+', b'1', _]
        if fraction.len() < ROUNDED_DIGITS)
}
