//! Finds a zone in the name of a time field, such as `Date Time, GMT-05:00` or `Time (CET)`.

use super::read_offset;
use super::written::abbreviated_offset;
use crate::UtcOffset;

const AREAS: [&str; 10] =
    ["Africa", "America", "Antarctica", "Arctic", "Asia", "Atlantic", "Australia", "Europe", "Indian", "Pacific"];

#[derive(Debug, PartialEq)]
pub(super) enum NamedZone {
    Known(UtcOffset),
    /// It looks like a zone, but may mean several or none.
    Unclear(String),
}

pub(super) fn zone_in_name(name: &str) -> Option<NamedZone> {
    let is_utc = |letters: &[u8]| letters.eq_ignore_ascii_case(b"utc") || letters.eq_ignore_ascii_case(b"gmt");
    if let Some(at) = name.as_bytes().windows(3).position(is_utc) {
        return offset_after_utc(&name[at + 3..]);
    }
    if let Some(words) =
        ["standard time", "daylight time", "summer time"].iter().find(|it| name.to_lowercase().contains(*it))
    {
        return Some(NamedZone::Unclear((*words).to_owned()));
    }
    let is_bracketed = |word: &str| name.split(['(', '[']).skip(1).any(|inner| inner.trim_start().starts_with(word));
    name.split([' ', ',', '(', ')', '[', ']']).enumerate().find_map(|(at, word)| {
        let unclear = |word: &str| Some(NamedZone::Unclear(word.to_owned()));
        match word.split_once('/') {
            Some((area, _)) if AREAS.contains(&area) => {
                UtcOffset::of_zone(word).map(NamedZone::Known).or(unclear(word))
            }
            // Standard and daylight time, as in `EST/EDT`.
            Some((one, other)) if is_abbreviation(one) && is_abbreviation(other) => unclear(word),
            _ if word.starts_with(['+', '-']) && word.len() >= 5 => known(read_offset(word)?),
            _ if at > 0 && is_abbreviation(word) => match abbreviated_offset(word) {
                Some(minutes) => known(minutes),
                None => unclear(word).filter(|_| is_bracketed(word) && word.ends_with('T')),
            },
            // `TIME_EST` may also be an estimate.
            _ => unclear(
                word.rsplit_once('_')
                    .filter(|(_, last)| abbreviated_offset(last).is_some_and(|minutes| minutes != 0))?
                    .1,
            ),
        }
    })
}

fn known(minutes: i16) -> Option<NamedZone> {
    Some(NamedZone::Known(UtcOffset::Minutes(minutes)))
}

fn is_abbreviation(word: &str) -> bool {
    (3..=4).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_uppercase())
}

fn offset_after_utc(rest: &str) -> Option<NamedZone> {
    let rest = rest.trim_start();
    let digits = rest.strip_prefix(['+', '-', '\u{2212}'])?.trim_start();
    let digits = digits.split(|c: char| !matches!(c, '0'..='9' | ':' | '.')).next().filter(|it| !it.is_empty())?;
    let sign = if rest.starts_with('+') { '+' } else { '-' };
    let offset = format!("{sign}{digits}");
    read_offset(&offset).map_or_else(|| Some(NamedZone::Unclear(format!("UTC{offset}"))), known)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zone_is_taken_only_where_it_is_plain() {
        let zone = |name| match zone_in_name(name) {
            Some(NamedZone::Known(offset)) => offset.to_string(),
            Some(NamedZone::Unclear(word)) => format!("{word}?"),
            None => String::new(),
        };
        let cases = [
            ("Date Time, GMT-05:00", "-05:00"),
            ("Date Time - GMT -0400", "-04:00"),
            ("time_utc+1", "+01:00"),
            ("Zeit [+05:30]", "+05:30"),
            ("Date-Time (CEST)", "+02:00"),
            ("Time (America/New_York)", "America/New_York"),
            ("Date-Time (EST/EDT)", "EST/EDT?"),
            ("Time (CST)", "CST?"),
            ("TIME_EST", "EST?"),
            ("time_cet", "cet?"),
            ("Date-Time (Eastern Standard Time)", "standard time?"),
            ("Time (UTC+5.5)", "UTC+5.5?"),
        ];
        assert_eq!(cases.map(|(name, _)| (name, zone(name))), cases.map(|(name, zone)| (name, zone.to_owned())));
        for name in ["time", "Date/Time", "Time (UTC)", "utc-time", "DATE TIME", "LAST SEEN", "Time [s]", "t (ISO)"] {
            assert_eq!(zone(name), "", "{name}");
        }
    }
}
