//! Tells numbers from text, and spells them as JSON with the digits that they have.

use std::ops::RangeInclusive;

use hourglass_model::excerpt;

use super::TableError;
use crate::{DecimalMark, DecodeError};

/// A plus sign before this many digits starts a telephone number.
const TELEPHONE_DIGITS: usize = 8;
/// 64 bits hold any integer of this many digits.
const SAFE_DIGITS: usize = 18;
/// The typographic minus sign, which spreadsheets write in some languages.
const MINUS: char = '\u{2212}';

/// A number as it is written, in parts.
pub(super) struct Number<'a> {
    text: &'a str,
    is_negative: bool,
    /// The digits before `mark`, including any thousands separators.
    whole: &'a str,
    /// A point or a comma, which is the decimal mark unless it [may group thousands](Self::may_group).
    mark: Option<u8>,
    fraction: &'a str,
    exponent: &'a str,
}

/// Which decimal marks a table has used unambiguously. They decide whether `1,234` is about one or about a thousand.
#[derive(Default)]
pub(crate) struct Marks {
    given: Option<DecimalMark>,
    has_point: bool,
    has_comma: bool,
    /// The first number such as `1.234` that was read as a fraction while no mark had been shown, and its line.
    presumed: Option<(String, u64)>,
    /// Whether a number such as `1,234` is accepted for now, because a later number may reveal the decimal mark.
    pub(crate) defers_ambiguity: bool,
    /// The first number that was accepted in that way, and its line.
    unresolved: Option<(String, u64)>,
}

impl<'a> Number<'a> {
    /// Returns `None` for text, and for an identifier: digits with a leading zero, or too many for 64 bits.
    pub(super) fn parse(text: &'a str) -> Option<Self> {
        let unsigned = text.strip_prefix(['-', '+', MINUS]).unwrap_or(text);
        let exponent = unsigned.trim_start_matches(|c| matches!(c, '0'..='9' | '.' | ',' | '\u{a0}' | '\u{202f}'));
        let digits = &unsigned[..unsigned.len() - exponent.len()];
        let (whole, mark, fraction) = match digits.bytes().rposition(|byte| matches!(byte, b'.' | b',')) {
            Some(at) => (&digits[..at], Some(digits.as_bytes()[at]), &digits[at + 1..]),
            None => (digits, None, ""),
        };
        let mut number = Self { text, is_negative: text.starts_with(['-', MINUS]), whole, mark, fraction, exponent };
        let is_valid = match (mark, whole.chars().find(|c| !c.is_ascii_digit())) {
            _ if !fraction.is_ascii() => false,
            (None, Some(space)) => is_grouped(whole, space),
            // `12E3` is more likely a hexadecimal tag, since programs write one digit before the exponent, or a sign in
            // it.
            (None, _) if !exponent.is_empty() => whole.len() == 1 || (whole.len() > 1 && exponent.contains(['+', '-'])),
            (None, _) if text.starts_with('+') => (1..TELEPHONE_DIGITS).contains(&whole.len()),
            (None, _) => {
                (1..=SAFE_DIGITS).contains(&whole.len()) || text.parse::<u64>().is_ok() || text.parse::<i64>().is_ok()
            }
            (Some(b','), Some(',')) => {
                number.whole = digits;
                number.mark = None;
                number.fraction = "";
                is_grouped(digits, ',')
            }
            // Several points make a date, a version or an address.
            (Some(mark), Some(group)) => char::from(mark) != group && !fraction.is_empty() && is_grouped(whole, group),
            (Some(b','), None) => !whole.is_empty() && !fraction.is_empty(),
            (Some(_), None) => digits.len() > 1,
        };
        let is_padded = whole.len() > 1 && whole.starts_with('0');
        (is_valid && !is_padded && (exponent.is_empty() || number.has_valid_exponent())).then_some(number)
    }

    fn has_valid_exponent(&self) -> bool {
        let power = self.exponent.strip_prefix(['e', 'E']).and_then(|power| power.parse::<i16>().ok());
        let is_finite = || self.text.replace(',', ".").parse().is_ok_and(f64::is_finite);
        power.is_some_and(|power| self.whole.len() + usize::from(power.unsigned_abs()) < 300 || is_finite())
    }

    fn may_group(&self) -> bool {
        self.fraction.len() == 3 && self.exponent.is_empty() && is_first_group(self.whole)
    }

    pub(super) fn write(&self, mark_groups: bool, json: &mut Vec<u8>) {
        if self.is_negative {
            json.push(b'-');
        }
        if self.whole.is_empty() {
            json.push(b'0');
        }
        json.extend(self.whole.bytes().filter(u8::is_ascii_digit));
        if !self.fraction.is_empty() && !mark_groups {
            json.push(b'.');
        }
        json.extend_from_slice(self.fraction.as_bytes());
        json.extend_from_slice(self.exponent.as_bytes());
    }
}

impl Marks {
    pub(crate) fn new(given: Option<DecimalMark>) -> Self {
        Self { given, ..Self::default() }
    }

    /// The decimal mark that another reader must be given to read the ambiguous numbers in the same way.
    pub(crate) fn decimal(&self) -> Option<DecimalMark> {
        let shown = if self.has_point { DecimalMark::Point } else { DecimalMark::Comma };
        self.given.or((self.unresolved.is_some() && self.has_point != self.has_comma).then_some(shown))
    }

    pub(crate) fn unresolved(&self) -> Option<DecodeError> {
        let (text, line) = self.unresolved.clone().filter(|_| self.decimal().is_none())?;
        Some(TableError::Thousands(text).on_line(line))
    }

    /// Whether the text is already a JSON number and reveals nothing new about decimal marks. Most cells are, and need
    /// no parsing.
    pub(super) fn is_plain_number(&self, text: &str) -> bool {
        let unsigned = text.strip_prefix('-').unwrap_or(text).as_bytes();
        let (whole, rest) = unsigned.split_at(unsigned.iter().take_while(|byte| byte.is_ascii_digit()).count());
        let has_plain_end = match rest {
            [] => true,
            [b'.', fraction @ ..] if self.has_point && self.given != Some(DecimalMark::Comma) => {
                !fraction.is_empty() && fraction.iter().all(u8::is_ascii_digit)
            }
            _ => false,
        };
        has_plain_end && matches!(whole, [_] | [b'1'..=b'9', ..]) && whole.len() <= SAFE_DIGITS
    }

    pub(super) fn learn(&mut self, number: &Number<'_>) -> Result<(), TableError> {
        if number.fraction.is_empty() || number.may_group() {
            return Ok(());
        }
        self.has_point |= number.mark == Some(b'.');
        self.has_comma |= number.mark == Some(b',');
        match self.presumed.take() {
            Some((text, line)) if text.contains('.') != self.has_point => {
                Err(TableError::MixedMarks { text: excerpt(number.text), earlier: text, line })
            }
            _ => Ok(()),
        }
    }

    /// Whether the number's mark groups thousands. Semicolons between cells suggest decimal commas.
    pub(super) fn groups(&mut self, number: &Number<'_>, has_semicolons: bool, line: u64) -> Result<bool, TableError> {
        if !number.may_group() {
            return self.learn(number).map(|()| false);
        }
        let is_point = number.mark == Some(b'.');
        if let Some(given) = self.given {
            return Ok(is_point != (given == DecimalMark::Point));
        }
        let (has_same, has_other) =
            if is_point { (self.has_point, self.has_comma) } else { (self.has_comma, self.has_point) };
        let is_usual = is_point || has_semicolons;
        let agrees = self.presumed.as_ref().is_none_or(|(text, _)| text.contains('.') == is_point);
        match (has_same, has_other) {
            (true, _) if is_usual || !has_other => Ok(false),
            (false, true) if !is_usual => Ok(true),
            (false, false) if is_point && has_semicolons && !self.defers_ambiguity => {
                Err(TableError::Thousands(number.text.into()))
            }
            (false, false) if is_usual && agrees => {
                if is_point && has_semicolons {
                    self.unresolved.get_or_insert_with(|| (number.text.into(), line));
                }
                self.presumed.get_or_insert_with(|| (number.text.into(), line));
                Ok(false)
            }
            (false, false) if self.defers_ambiguity && !is_point => {
                self.unresolved.get_or_insert_with(|| (number.text.into(), line));
                Ok(false)
            }
            _ => Err(TableError::Thousands(number.text.into())),
        }
    }
}

/// Rewrites a number in full-width digits, or a negative number as accountants write it, in a form that
/// [`Number::parse`] takes.
///
/// `(2)` and `(1,2)` may well be labels, so without a point they count as negative only in a column of numbers.
pub(super) fn respelled(text: &str, is_below_numbers: bool) -> Option<String> {
    const FULL_WIDTH: RangeInclusive<char> = '＋'..='９';
    if text.contains(|c| FULL_WIDTH.contains(&c)) {
        let narrow =
            |c: char| if FULL_WIDTH.contains(&c) { char::from((c as u32 - '＋' as u32) as u8 + b'+') } else { c };
        return Some(text.chars().map(narrow).collect());
    }
    let amount = text.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).or(text.strip_suffix('-'))?;
    (is_below_numbers || amount.contains('.')).then(|| format!("-{amount}"))
}

pub(super) fn is_null(text: &str) -> bool {
    matches!(text, "" | "NaN" | "nan" | "NAN" | "NA" | "N/A" | "n/a" | "#N/A" | "NULL" | "null")
}

fn is_first_group(digits: &str) -> bool {
    (1..=3).contains(&digits.len()) && !digits.starts_with('0') && digits.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_grouped(digits: &str, mark: char) -> bool {
    let mut groups = digits.split(mark);
    groups.next().is_some_and(is_first_group)
        && groups.all(|group| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit()))
}
