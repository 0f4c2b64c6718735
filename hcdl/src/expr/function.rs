//! The functions that a condition may call, and `LIKE`.

use std::cmp::Ordering;
use std::ops::RangeInclusive;

use super::Scalar;

/// Matching takes up to the pattern's length in steps for each character of the text.
pub(super) const MAX_PATTERN_BYTES: usize = 1024;

#[derive(Clone, Copy)]
pub(super) enum Function {
    Abs,
    Ceil,
    Coalesce,
    Floor,
    Greatest,
    Least,
    Length,
    Lower,
    NullIf,
    Power,
    Round,
    Sqrt,
    Trim,
    Upper,
}

pub(super) const FUNCTIONS: [(&str, Function); 16] = [
    ("abs", Function::Abs),
    ("ceil", Function::Ceil),
    ("ceiling", Function::Ceil),
    ("char_length", Function::Length),
    ("coalesce", Function::Coalesce),
    ("floor", Function::Floor),
    ("greatest", Function::Greatest),
    ("least", Function::Least),
    ("length", Function::Length),
    ("lower", Function::Lower),
    ("nullif", Function::NullIf),
    ("power", Function::Power),
    ("round", Function::Round),
    ("sqrt", Function::Sqrt),
    ("trim", Function::Trim),
    ("upper", Function::Upper),
];

impl Function {
    pub(super) fn named(name: &str) -> Option<Self> {
        FUNCTIONS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, function)| *function)
    }

    /// How many arguments it takes, and the same in words.
    pub(super) fn arity(self) -> (RangeInclusive<usize>, &'static str) {
        match self {
            Self::Coalesce | Self::Greatest | Self::Least => (1..=usize::MAX, "one or more arguments"),
            Self::NullIf | Self::Power => (2..=2, "two arguments"),
            Self::Round => (1..=2, "one or two arguments"),
            _ => (1..=1, "one argument"),
        }
    }

    /// `None` stands for NULL.
    pub(super) fn apply<'a>(self, arguments: &mut dyn Iterator<Item = Scalar<'a>>) -> Option<Scalar<'a>> {
        let mut first = arguments.next()?;
        match (self, &first) {
            (Self::Coalesce, _) => std::iter::once(first).chain(arguments).find(|value| !value.is_null()),
            (Self::Greatest | Self::Least, _) => {
                let better = if matches!(self, Self::Greatest) { Ordering::Greater } else { Ordering::Less };
                for value in arguments.filter(|value| !value.is_null()) {
                    if first.is_null() || value.compare(&first)? == better {
                        first = value;
                    }
                }
                Some(first)
            }
            (Self::NullIf, _) => (first.compare(&arguments.next()?) != Some(Ordering::Equal)).then_some(first),
            (Self::Abs, Scalar::Int(number)) => number.checked_abs().map(Scalar::Int),
            (Self::Ceil | Self::Floor, Scalar::Int(_)) => Some(first),
            (Self::Abs, _) => Scalar::finite(first.float()?.abs()),
            (Self::Ceil, _) => Scalar::finite(first.float()?.ceil()),
            (Self::Floor, _) => Scalar::finite(first.float()?.floor()),
            (Self::Sqrt, _) => Scalar::finite(first.float()?.sqrt()),
            (Self::Power, _) => Scalar::finite(first.float()?.powf(arguments.next()?.float()?)),
            (Self::Round, _) => round(first, arguments.next().unwrap_or(Scalar::Int(0))),
            (Self::Length, _) => Some(Scalar::Int(first.text()?.chars().count() as i128)),
            (Self::Lower, _) => Some(Scalar::Text(first.text()?.to_lowercase().into())),
            (Self::Upper, _) => Some(Scalar::Text(first.text()?.to_uppercase().into())),
            (Self::Trim, _) => Some(Scalar::Text(first.text()?.trim_matches(' ').to_owned().into())),
        }
    }
}

fn round<'a>(number: Scalar<'a>, places: Scalar<'a>) -> Option<Scalar<'a>> {
    let Scalar::Int(places) = places else { return None };
    if matches!(number, Scalar::Int(_)) && places >= 0 {
        return Some(number);
    }
    let (number, scale) = (number.float()?, 10f64.powi(i32::try_from(places.unsigned_abs()).ok()?));
    Scalar::finite(if places >= 0 { (number * scale).round() / scale } else { (number / scale).round() * scale })
}

/// `text LIKE pattern`, or NULL unless both are text and the pattern is within the limit.
pub(super) fn like(text: &Scalar<'_>, pattern: &Scalar<'_>, escape: Option<char>, ignore_case: bool) -> Option<bool> {
    let mut pattern = pattern.text().filter(|pattern| pattern.len() <= MAX_PATTERN_BYTES)?.chars();
    let mut text = text.text()?.chars();
    let same = |a: char, b: char| a == b || (ignore_case && a.to_lowercase().eq(b.to_lowercase()));
    // Only the latest `%` is ever retried: whatever an earlier one could swallow, it can too.
    let mut retry = None;
    loop {
        let agrees = match pattern.next() {
            Some(wanted) if Some(wanted) == escape => {
                let wanted = pattern.next().unwrap_or(wanted);
                text.next().is_some_and(|found| same(found, wanted))
            }
            Some('%') if pattern.as_str().is_empty() => return Some(true),
            Some('%') => {
                retry = Some((pattern.clone(), text.clone()));
                true
            }
            Some(wanted) => text.next().is_some_and(|found| wanted == '_' || same(found, wanted)),
            None if text.as_str().is_empty() => return Some(true),
            None => false,
        };
        if !agrees {
            let Some((after_wildcard, unswallowed)) = &mut retry else { return Some(false) };
            if unswallowed.next().is_none() {
                return Some(false);
            }
            (pattern, text) = (after_wildcard.clone(), unswallowed.clone());
        }
    }
}
