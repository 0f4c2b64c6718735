//! Evaluates a term.

use super::text::{MAX_TEXT_BYTES, like};
use super::{Column, Comparison, Operator, Question, Scalar, Term};

/// What a term is evaluated against.
pub trait Scope<'a>: Copy {
    fn column(self, column: Column) -> Scalar<'a>;

    fn ask(self, _subquery: usize, _question: &'a Question) -> Scalar<'a> {
        Scalar::Null
    }

    /// Called when `term` evaluates to NULL because a value has the wrong type.
    fn note_type_mismatch(self, _term: &Term) {}

    /// Guesses which column caused a type mismatch in `term`. A column that holds no number is the likeliest.
    fn likely_mismatched_column(self, term: &Term) -> Option<Column> {
        let is_odd = |column| !self.column(column).is_null() && self.column(column).number().is_none();
        term.find_column(is_odd).or_else(|| term.find_column(|column| !self.column(column).is_null()))
    }

    fn holds(self, term: &'a Term) -> bool {
        truth(self, &self.value(term), term) == Some(true)
    }

    #[inline]
    fn value(self, term: &'a Term) -> Scalar<'a> {
        match term {
            Term::Literal(literal) => literal.borrowed(),
            Term::Column(column) => self.column(*column),
            _ => compute(self, term),
        }
    }
}

fn compute<'a>(scope: impl Scope<'a>, term: &'a Term) -> Scalar<'a> {
    match term {
        Term::Literal(_) | Term::Column(_) => scope.value(term),
        Term::Chain(first, rest) => {
            let mut value = scope.value(first);
            for (operator, next) in rest {
                if !matches!((operator, value.truth()), (Operator::And, Some(false)) | (Operator::Or, Some(true))) {
                    value = combine(scope, term, value, *operator, scope.value(next));
                }
            }
            value
        }
        Term::Not(inner) => Scalar::from_truth(truth(scope, &scope.value(inner), inner).map(|truth| !truth)),
        Term::In(needle, list) => {
            let value = scope.value(needle);
            let mut without_a_match = Some(false);
            for member in list {
                match compare(scope, term, &value, Comparison::Equal, &scope.value(member)) {
                    Some(true) => return Scalar::Bool(true),
                    Some(false) => {}
                    None => without_a_match = None,
                }
            }
            Scalar::from_truth(without_a_match)
        }
        Term::Between(terms) => {
            let value = scope.value(&terms[0]);
            let against = |comparison, bound| compare(scope, term, &value, comparison, &scope.value(bound));
            Scalar::from_truth(and(against(Comparison::AtLeast, &terms[1]), against(Comparison::AtMost, &terms[2])))
        }
        Term::Like { text, pattern, escape, ignore_case } => {
            let text = scope.value(text);
            let pattern = scope.value(pattern);
            let matched = like(&text, &pattern, *escape, *ignore_case).map(Scalar::Bool);
            or_null(scope, term, matched, text.is_null() || pattern.is_null())
        }
        Term::Case { subject, arms, otherwise } => {
            let value = subject.as_ref().map_or(Scalar::Bool(true), |subject| scope.value(subject));
            let arm = arms.iter().find(|(when, _)| {
                compare(scope, subject.as_deref().unwrap_or(when), &value, Comparison::Equal, &scope.value(when))
                    == Some(true)
            });
            scope.value(arm.map_or(otherwise, |(_, then)| then))
        }
        Term::Call(function, arguments) => {
            let arguments = Vec::from_iter(arguments.iter().map(|argument| scope.value(argument)));
            let has_null = arguments.iter().any(Scalar::is_null);
            or_null(scope, term, function.apply(arguments), has_null)
        }
        Term::Subquery(number, question) => scope.ask(*number, question),
    }
}

/// An operation that has no result although no operand was NULL was given a wrong type, which is noted.
fn or_null<'a>(scope: impl Scope<'a>, term: &Term, result: Option<Scalar<'a>>, had_null: bool) -> Scalar<'a> {
    if result.is_none() && !had_null {
        scope.note_type_mismatch(term);
    }
    result.unwrap_or(Scalar::Null)
}

fn compare<'a>(
    scope: impl Scope<'a>,
    term: &Term,
    left: &Scalar<'_>,
    comparison: Comparison,
    right: &Scalar<'_>,
) -> Option<bool> {
    let outcome = comparison.test(left, right);
    if outcome.is_none() && !left.is_null() && !right.is_null() {
        scope.note_type_mismatch(term);
    }
    outcome
}

fn truth<'a>(scope: impl Scope<'a>, value: &Scalar<'_>, term: &Term) -> Option<bool> {
    if !matches!(value, Scalar::Bool(_) | Scalar::Null) {
        scope.note_type_mismatch(term);
    }
    value.truth()
}

fn and(left: Option<bool>, right: Option<bool>) -> Option<bool> {
    if left == Some(false) || right == Some(false) { Some(false) } else { left.and(right) }
}

fn or(left: Option<bool>, right: Option<bool>) -> Option<bool> {
    if left == Some(true) || right == Some(true) { Some(true) } else { left.and(right) }
}

fn combine<'a>(
    scope: impl Scope<'a>,
    term: &Term,
    left: Scalar<'a>,
    operator: Operator,
    right: Scalar<'a>,
) -> Scalar<'a> {
    let had_null = left.is_null() || right.is_null();
    match operator {
        Operator::And => Scalar::from_truth(and(truth(scope, &left, term), truth(scope, &right, term))),
        Operator::Or => Scalar::from_truth(or(truth(scope, &left, term), truth(scope, &right, term))),
        Operator::Compare(wanted) => Scalar::from_truth(compare(scope, term, &left, wanted, &right)),
        Operator::Is => {
            Scalar::Bool((left.is_null() && right.is_null()) || Comparison::Equal.test(&left, &right) == Some(true))
        }
        Operator::Arithmetic(operator) => or_null(scope, term, left.calculate(operator, &right), had_null),
        Operator::Concat => match (left.into_text(), right.into_text()) {
            (Some(left), Some(right)) if left.len() + right.len() <= MAX_TEXT_BYTES => Scalar::Text(left + right),
            _ => or_null(scope, term, None, had_null),
        },
    }
}
