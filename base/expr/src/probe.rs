//! Builds an index [`Probe`] from the comparisons between a predicate and a constant that a condition requires.

use std::cmp::Ordering;

use super::{Comparison, Operator, Scalar, Term};
use crate::{Probe, Rank};

/// Holds the predicate key that each column names.
pub(super) struct Prober<'a>(pub(super) &'a [String]);

impl Prober<'_> {
    pub(super) fn of(&self, term: &Term) -> Probe {
        let found = match term {
            Term::Column(key) => Some(Probe::comparing(&self.0[key.index], Rank::Bool(true), Ordering::is_eq)),
            Term::Chain(first, rest) => Some(self.of_chain(first, rest)),
            Term::In(needle, list) => list
                .iter()
                .map(|it| self.compared(needle, it, Comparison::Equal))
                .collect::<Option<_>>()
                .map(Probe::AnyOf),
            Term::Between(terms) => {
                let [value, low, high] = &**terms;
                Some(all_of(
                    [self.compared(value, low, Comparison::AtLeast), self.compared(value, high, Comparison::AtMost)]
                        .into_iter()
                        .flatten(),
                ))
            }
            Term::Like { text, pattern, escape, ignore_case: false } => self.starting_alike(text, pattern, *escape),
            _ => None,
        };
        found.unwrap_or(Probe::ANY)
    }

    /// A chain is evaluated from left to right and may be any length, so only its last two runs of AND or OR are
    /// examined.
    fn of_chain(&self, first: &Term, rest: &[(Operator, Term)]) -> Probe {
        let run = |rest: &[(Operator, Term)], is_in: fn(&Operator) -> bool| {
            rest.iter().rposition(|(operator, _)| !is_in(operator)).map_or(0, |last| last + 1)
        };
        let (before, alternatives) = rest.split_at(run(rest, |operator| matches!(operator, Operator::Or)));
        let (head, demands) = before.split_at(run(before, |operator| matches!(operator, Operator::And)));
        let head = match head {
            [] => Some(self.of(first)),
            [(Operator::Compare(wanted), second)] => self.compared(first, second, *wanted),
            [(Operator::Is, second)] => self.compared(first, second, Comparison::Equal),
            _ => None,
        };
        let all = all_of(head.into_iter().chain(demands.iter().map(|(_, term)| self.of(term))));
        if alternatives.is_empty() {
            return all;
        }
        Probe::AnyOf([all].into_iter().chain(alternatives.iter().map(|(_, term)| self.of(term))).collect())
    }

    fn compared(&self, left: &Term, right: &Term, wanted: Comparison) -> Option<Probe> {
        let (key, value, is_reversed) = match (left, right) {
            (Term::Column(key), Term::Literal(value)) => (&self.0[key.index], value, false),
            (Term::Literal(value), Term::Column(key)) => (&self.0[key.index], value, true),
            _ => return None,
        };
        let accepts = |order: Ordering| wanted.accepts(if is_reversed { order.reverse() } else { order });
        Some(match value.text().filter(|_| wanted != Comparison::Equal) {
            Some(text) => Probe::comparing(key, Rank::Text(text.into()), accepts).or_any_number(key),
            None => Probe::comparing(key, Rank::of_scalar(value)?, accepts),
        })
    }

    fn starting_alike(&self, text: &Term, pattern: &Term, escape: Option<char>) -> Option<Probe> {
        let (Term::Column(key), Term::Literal(Scalar::Text(pattern))) = (text, pattern) else { return None };
        let start = pattern.split(|c| matches!(c, '%' | '_') || Some(c) == escape).next()?;
        let (last, stem) = start.char_indices().next_back().map(|(at, last)| (last, &start[..at]))?;
        let high = char::from_u32(u32::from(last) + 1).map(|next| Rank::Text(format!("{stem}{next}").into()));
        let key = &self.0[key.index];
        let low = Rank::Text(start.into());
        let probe = Probe::Within { key: key.clone(), low, high };
        Some(if start.starts_with(char::is_alphabetic) { probe } else { probe.or_any_number(key) })
    }
}

/// Two bounds on one predicate, next to each other, become one range.
fn all_of(probes: impl Iterator<Item = Probe>) -> Probe {
    let mut all: Vec<Probe> = Vec::new();
    for probe in probes {
        let probe = match probe {
            Probe::AllOf(mut one) if one.len() == 1 => one.remove(0),
            other => other,
        };
        match (all.last_mut(), probe) {
            (Some(Probe::Within { key, low, high }), Probe::Within { key: same, low: above, high: below })
                if *key == same =>
            {
                *low = above.max(low.clone());
                *high = high.take().into_iter().chain(below).min();
            }
            (_, probe) => all.push(probe),
        }
    }
    Probe::AllOf(all)
}
