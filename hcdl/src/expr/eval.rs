//! Evaluates a term against one item or one service.

use std::borrow::Cow;
use std::cmp::Ordering;

use super::function::like;
use super::term::{Operator, Source, Term};
use super::{ItemView, Scalar};
use crate::{Predicates, json_field};

/// Four items of the default limit. Past it `||` is NULL, so that a short condition cannot fill the memory.
const MAX_CONCAT_BYTES: usize = 4 << 20;

/// What the names in a condition refer to.
#[derive(Clone, Copy)]
pub(super) enum Scope<'a> {
    Service(&'a Predicates),
    /// An item, and the text of each payload field that has a slot.
    Item(&'a ItemView<'a>, &'a [Option<&'a str>]),
}

impl<'a> Scope<'a> {
    pub(super) fn holds(self, term: &'a Term) -> bool {
        self.value(term).truth() == Some(true)
    }

    fn value(self, term: &'a Term) -> Scalar<'a> {
        match term {
            Term::Literal(Scalar::Text(text)) => Scalar::Text(Cow::Borrowed(text)),
            Term::Literal(literal) => literal.clone(),
            Term::Field(source, key) => self.field(source, key).unwrap_or(Scalar::Null),
            Term::Chain(first, rest) => {
                let mut value = self.value(first);
                for (operator, term) in rest {
                    if !matches!((operator, value.truth()), (Operator::And, Some(false)) | (Operator::Or, Some(true))) {
                        value = combine(value, *operator, self.value(term));
                    }
                }
                value
            }
            Term::Not(inner) => Scalar::from_truth(self.value(inner).truth().map(|truth| !truth)),
            Term::In(needle, list) => Scalar::from_truth(self.is_in(&self.value(needle), list)),
            Term::Between(terms) => {
                let value = self.value(&terms[0]);
                let against = |bound| value.compare(&self.value(bound));
                Scalar::from_truth(and(
                    against(&terms[1]).map(Ordering::is_ge),
                    against(&terms[2]).map(Ordering::is_le),
                ))
            }
            Term::Like { text, pattern, escape, ignore_case } => {
                Scalar::from_truth(like(&self.value(text), &self.value(pattern), *escape, *ignore_case))
            }
            Term::Case { subject, arms, otherwise } => {
                let subject = subject.as_ref().map_or(Scalar::Bool(true), |subject| self.value(subject));
                let arm = arms.iter().find(|(when, _)| subject.compare(&self.value(when)) == Some(Ordering::Equal));
                self.value(arm.map_or(otherwise, |(_, then)| then))
            }
            Term::Call(function, arguments) => {
                function.apply(&mut arguments.iter().map(|argument| self.value(argument))).unwrap_or(Scalar::Null)
            }
        }
    }

    fn field(self, source: &Source, key: &str) -> Option<Scalar<'a>> {
        match (self, source) {
            (Self::Service(predicates), _) => predicates.get(key).map(Scalar::from),
            (Self::Item(item, _), Source::Predicate) => item.predicates.get(key).map(Scalar::from),
            (Self::Item(item, _), Source::Time) => Some(Scalar::Time(item.time)),
            (Self::Item(item, _), Source::Producer) => Some(Scalar::Text(item.producer.into())),
            (Self::Item(_, fields), Source::Payload { slot, nested }) => {
                nested.iter().try_fold(fields[*slot]?, |json, name| json_field(json, name)).map(Scalar::from_json)
            }
        }
    }

    fn is_in(self, needle: &Scalar<'_>, list: &'a [Term]) -> Option<bool> {
        let mut without_a_match = Some(false);
        for term in list {
            match needle.compare(&self.value(term)) {
                Some(Ordering::Equal) => return Some(true),
                Some(_) => {}
                None => without_a_match = None,
            }
        }
        without_a_match
    }
}

fn and(left: Option<bool>, right: Option<bool>) -> Option<bool> {
    if left == Some(false) || right == Some(false) { Some(false) } else { left.and(right) }
}

fn or(left: Option<bool>, right: Option<bool>) -> Option<bool> {
    if left == Some(true) || right == Some(true) { Some(true) } else { left.and(right) }
}

fn combine<'a>(left: Scalar<'a>, operator: Operator, right: Scalar<'a>) -> Scalar<'a> {
    match operator {
        Operator::And => Scalar::from_truth(and(left.truth(), right.truth())),
        Operator::Or => Scalar::from_truth(or(left.truth(), right.truth())),
        Operator::Compare(accepts) => Scalar::from_truth(left.compare(&right).map(accepts)),
        Operator::Is => {
            Scalar::Bool((left.is_null() && right.is_null()) || left.compare(&right) == Some(Ordering::Equal))
        }
        Operator::Arithmetic(operator) => left.calculate(operator, &right).unwrap_or(Scalar::Null),
        Operator::Concat => match (left.into_text(), right.into_text()) {
            (Some(left), Some(right)) if left.len() + right.len() <= MAX_CONCAT_BYTES => Scalar::Text(left + right),
            _ => Scalar::Null,
        },
    }
}
