//! The functions on text, and `LIKE`. Positions count characters, from 1.

use super::{Function, Scalar};

/// Matching takes up to the pattern's length in steps for each character of the text.
pub(super) const MAX_PATTERN_BYTES: usize = 1024;
/// Four items of the default limit. Longer text is NULL, so that a short expression cannot fill the memory.
pub(super) const MAX_TEXT_BYTES: usize = 4 << 20;

pub(super) fn apply(function: Function, arguments: &[Scalar<'_>]) -> Option<Scalar<'static>> {
    let text = |at: usize| arguments.get(at)?.text();
    let number = |at: usize| arguments.get(at)?.int();
    let first = text(0)?;
    let length = || first.chars().count() as i64;
    let between =
        |from: i64, to: i64| -> String { first.chars().take(to.max(0) as usize).skip(from.max(0) as usize).collect() };
    let unwanted = || if arguments.len() > 1 { text(1).filter(|it| it.len() <= MAX_PATTERN_BYTES) } else { Some(" ") };
    let result = match function {
        Function::Length => return Some(Scalar::Int(length().into())),
        Function::StartsWith => return Some(Scalar::Bool(first.starts_with(text(1)?))),
        Function::Find => {
            return Some(Scalar::Int(first.find(text(1)?).map_or(0, |at| first[..at].chars().count() as i128 + 1)));
        }
        Function::Lower => first.to_lowercase(),
        Function::Upper => first.to_uppercase(),
        Function::Reverse => first.chars().rev().collect(),
        Function::Trim => unwanted().map(|set| first.trim_matches(|c| set.contains(c)))?.to_owned(),
        Function::TrimStart => unwanted().map(|set| first.trim_start_matches(|c| set.contains(c)))?.to_owned(),
        Function::TrimEnd => unwanted().map(|set| first.trim_end_matches(|c| set.contains(c)))?.to_owned(),
        Function::Left => number(1).map(|count| between(0, if count < 0 { length() + count } else { count }))?,
        Function::Right => {
            let count = number(1)?;
            between(if count < 0 { count.saturating_neg() } else { length() - count }, i64::MAX)
        }
        Function::Substring => {
            let from = number(1)?.saturating_sub(1);
            between(from, if arguments.len() > 2 { from.saturating_add(number(2)?) } else { i64::MAX })
        }
        Function::SplitPart => {
            let separator = text(1).filter(|it| !it.is_empty())?;
            let place = number(2)?;
            let skipped = usize::try_from(place.unsigned_abs().checked_sub(1)?).ok()?;
            let part =
                if place > 0 { first.split(separator).nth(skipped) } else { first.rsplit(separator).nth(skipped) };
            part.unwrap_or_default().to_owned()
        }
        Function::Replace => match (text(1)?, text(2)?) {
            ("", _) => first.to_owned(),
            (old, new) if first.len() + first.matches(old).count() * new.len() > MAX_TEXT_BYTES => {
                return Some(Scalar::Null);
            }
            (old, new) => first.replace(old, new),
        },
        _ => return None,
    };
    Some(Scalar::Text(result.into()))
}

/// `text LIKE pattern`, or NULL unless both are text and the pattern is within the limit.
pub(super) fn like(text: &Scalar<'_>, pattern: &Scalar<'_>, escape: Option<char>, ignore_case: bool) -> Option<bool> {
    let mut pattern = pattern.text().filter(|pattern| pattern.len() <= MAX_PATTERN_BYTES)?.chars();
    let mut text = text.text()?.chars();
    let same = |a: char, b: char| a == b || (ignore_case && a.to_lowercase().eq(b.to_lowercase()));
    // Only the latest `%` is ever retried, since it can match anything that an earlier `%` could.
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
            pattern = after_wildcard.clone();
            text = unswallowed.clone();
        }
    }
}
