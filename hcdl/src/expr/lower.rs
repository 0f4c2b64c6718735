//! Turns sqlparser's tree into ours.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use sqlparser::ast::{
    BinaryOperator, CaseWhen, Expr as Sql, Function as SqlFunction, FunctionArg, FunctionArgExpr, FunctionArguments,
    Ident, InTarget, UnaryOperator, Value, ValueWithSpan,
};
use sqlparser::tokenizer::Location;

use super::function::{Function, MAX_PATTERN_BYTES};
use super::parse::MAX_LEVELS;
use super::term::{Arithmetic, Operator, Program, Source, Term};
use super::{Flaw, Scalar};
use crate::{Timestamp, excerpt};

pub(super) fn program(tree: &Sql, start: Location) -> Result<Program, Flaw> {
    let mut lowering = Lowering { slots: BTreeMap::new(), reads_predicates: false, location: start, depth: 0 };
    let root = lowering.term(tree)?;
    if !may_be_true(&root) {
        return Err(Flaw(start, "this is a value, which is never true; compare it with something".into()));
    }
    Ok(Program { root, slots: lowering.slots, reads_predicates: lowering.reads_predicates })
}

fn may_be_true(term: &Term) -> bool {
    match term {
        Term::Literal(literal) => matches!(literal, Scalar::Bool(_) | Scalar::Null),
        Term::Chain(_, rest) => !matches!(rest.last(), Some((Operator::Arithmetic(_) | Operator::Concat, _))),
        _ => true,
    }
}

struct Lowering {
    slots: BTreeMap<Vec<u8>, usize>,
    reads_predicates: bool,
    /// Where the latest name or constant is. Asking sqlparser for the span of a tree would recurse through it.
    location: Location,
    depth: usize,
}

impl Lowering {
    fn term(&mut self, sql: &Sql) -> Result<Term, Flaw> {
        // Postfix operators, as in `a IS NULL IS NULL`, nest without sqlparser counting them.
        if self.depth > MAX_LEVELS {
            return Err(Flaw::too_deep(self.location));
        }
        self.depth += 1;
        let term = self.lower(sql);
        self.depth -= 1;
        Ok(if is_negated(sql) { Term::Not(Box::new(term?)) } else { term? })
    }

    /// Lowers all but the NOT that [`is_negated`] finds.
    fn lower(&mut self, sql: &Sql) -> Result<Term, Flaw> {
        match sql {
            Sql::Identifier(name) => self.field(std::slice::from_ref(name)),
            Sql::CompoundIdentifier(path) => self.field(path),
            Sql::Value(value) => self.literal(value),
            Sql::Nested(inner) | Sql::UnaryOp { op: UnaryOperator::Not, expr: inner } => self.term(inner),
            Sql::UnaryOp { op: UnaryOperator::Minus, expr } => self.signed(Arithmetic::Subtract, expr),
            Sql::UnaryOp { op: UnaryOperator::Plus, expr } => self.signed(Arithmetic::Add, expr),
            Sql::BinaryOp { .. } => self.chain(sql),
            Sql::IsNull(inner) | Sql::IsNotNull(inner) | Sql::IsUnknown(inner) | Sql::IsNotUnknown(inner) => {
                Ok(pair(self.term(inner)?, Operator::Is, Term::Literal(Scalar::Null)))
            }
            Sql::IsTrue(inner) | Sql::IsNotTrue(inner) | Sql::IsFalse(inner) | Sql::IsNotFalse(inner) => {
                let truth = matches!(sql, Sql::IsTrue(_) | Sql::IsNotTrue(_));
                Ok(pair(self.term(inner)?, Operator::Is, Term::Literal(Scalar::Bool(truth))))
            }
            Sql::IsDistinctFrom(left, right) | Sql::IsNotDistinctFrom(left, right) => {
                Ok(pair(self.term(left)?, Operator::Is, self.term(right)?))
            }
            Sql::In { expr, target: InTarget::List(list), .. } => {
                let needle = self.term(expr)?;
                let list = list.iter().map(|member| self.compared_with(&needle, member)).collect::<Result<_, _>>()?;
                Ok(Term::In(Box::new(needle), list))
            }
            Sql::Between { expr, low, high, .. } => {
                let value = self.term(expr)?;
                let (low, high) = (self.compared_with(&value, low)?, self.compared_with(&value, high)?);
                Ok(Term::Between(Box::new([value, low, high])))
            }
            Sql::Like { expr, pattern, escape_char, .. } => self.like(expr, pattern, escape_char.as_deref(), false),
            Sql::ILike { expr, pattern, escape_char, .. } => self.like(expr, pattern, escape_char.as_deref(), true),
            Sql::Case { operand, conditions, else_result, .. } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())
            }
            Sql::Function(function) => self.call(function),
            Sql::Tuple(_) => Err(self.flaw("a row such as (a, b) is not supported; a list may only follow IN")),
            _ => Err(self.flaw("this form of expression is not supported in this version")),
        }
    }

    fn flaw(&self, message: impl Into<String>) -> Flaw {
        Flaw(self.location, message.into())
    }

    fn field(&mut self, path: &[Ident]) -> Result<Term, Flaw> {
        self.location = path.first().map_or(self.location, |first| first.span.start);
        let names: Vec<&str> = path.iter().map(|name| name.value.as_str()).collect();
        let source = match names[..] {
            [] | ["_meta"] => return Err(self.flaw("name one predicate, as in `_meta.town`")),
            ["_meta", ref key @ ..] => {
                self.reads_predicates = true;
                return Ok(Term::Field(Source::Predicate, key.join(".")));
            }
            ["_time"] => Source::Time,
            ["_producer"] => Source::Producer,
            [first, ref nested @ ..] => {
                let unused = self.slots.len();
                let slot = *self.slots.entry(first.into()).or_insert(unused);
                Source::Payload { slot, nested: nested.iter().map(ToString::to_string).collect() }
            }
        };
        Ok(Term::Field(source, names.join(".")))
    }

    fn literal(&mut self, literal: &ValueWithSpan) -> Result<Term, Flaw> {
        self.location = literal.span.start;
        Ok(Term::Literal(match &literal.value {
            Value::Number(digits, _) => Scalar::from_number(digits),
            Value::SingleQuotedString(text) => Scalar::Text(text.clone().into()),
            Value::Boolean(truth) => Scalar::Bool(*truth),
            Value::Null => Scalar::Null,
            other => return Err(self.flaw(format!("`{}` is not supported", excerpt(&other.to_string())))),
        }))
    }

    fn signed(&mut self, sign: Arithmetic, operand: &Sql) -> Result<Term, Flaw> {
        Ok(match self.term(operand)? {
            Term::Literal(literal) => Term::Literal(Scalar::Int(0).calculate(sign, &literal).unwrap_or(Scalar::Null)),
            term => pair(Term::Literal(Scalar::Int(0)), Operator::Arithmetic(sign), term),
        })
    }

    /// Walks down the left side in a loop, since that is where a long run of operators makes the tree deep.
    fn chain(&mut self, mut sql: &Sql) -> Result<Term, Flaw> {
        let mut steps = Vec::new();
        while let Sql::BinaryOp { left, op, right } = sql {
            steps.push((op, right));
            sql = left;
        }
        let first = self.term(sql)?;
        let mut rest = Vec::with_capacity(steps.len());
        for (op, right) in steps.into_iter().rev() {
            let operator = operator(op).ok_or_else(|| self.flaw(format!("the operator `{op}` is not supported")))?;
            let right = match (rest.last(), operator) {
                (Some((Operator::Compare(_), _)), Operator::Compare(_)) => {
                    return Err(self.flaw("comparisons do not chain; join them with AND, or use BETWEEN"));
                }
                (None, Operator::Compare(_)) => self.compared_with(&first, right)?,
                (_, Operator::Arithmetic(_)) if matches!(first, Term::Field(Source::Time, _)) && rest.is_empty() => {
                    return Err(self.flaw("arithmetic on `_time` is not supported in this version"));
                }
                _ => self.term(right)?,
            };
            rest.push((operator, right));
        }
        Ok(Term::Chain(Box::new(first), rest))
    }

    /// Reads text that is compared with `_time` now, so that a mistake in it is an error and not an empty stream.
    fn compared_with(&mut self, other: &Term, sql: &Sql) -> Result<Term, Flaw> {
        match (other, self.term(sql)?) {
            (Term::Field(Source::Time, _), Term::Literal(Scalar::Text(text))) => match text.parse::<Timestamp>() {
                Ok(time) => Ok(Term::Literal(Scalar::Time(time))),
                Err(error) => Err(self.flaw(error.to_string())),
            },
            (_, term) => Ok(term),
        }
    }

    fn like(&mut self, text: &Sql, pattern: &Sql, escape: Option<&Sql>, ignore_case: bool) -> Result<Term, Flaw> {
        let (text, pattern) = (Box::new(self.term(text)?), Box::new(self.term(pattern)?));
        if matches!(&*pattern, Term::Literal(Scalar::Text(pattern)) if pattern.len() > MAX_PATTERN_BYTES) {
            return Err(self.flaw(format!("the pattern is longer than the limit of {MAX_PATTERN_BYTES} bytes")));
        }
        let escape = match escape.map(|escape| self.term(escape)).transpose()? {
            None => Some('\\'),
            Some(Term::Literal(Scalar::Text(escape))) if escape.chars().count() <= 1 => escape.chars().next(),
            Some(_) => return Err(self.flaw("ESCAPE takes one character in quotes")),
        };
        Ok(Term::Like { text, pattern, escape, ignore_case })
    }

    fn case(&mut self, subject: Option<&Sql>, arms: &[CaseWhen], otherwise: Option<&Sql>) -> Result<Term, Flaw> {
        let subject = subject.map(|subject| self.term(subject)).transpose()?.map(Box::new);
        let arms = arms.iter().map(|arm| Ok((self.term(&arm.condition)?, self.term(&arm.result)?)));
        let arms = arms.collect::<Result<_, Flaw>>()?;
        let otherwise = otherwise.map_or(Ok(Term::Literal(Scalar::Null)), |otherwise| self.term(otherwise))?;
        Ok(Term::Case { subject, arms, otherwise: Box::new(otherwise) })
    }

    fn call(&mut self, call: &SqlFunction) -> Result<Term, Flaw> {
        let known = match (&call.name.0[..], &call.args) {
            ([name], FunctionArguments::List(list)) if list.clauses.is_empty() => {
                name.as_ident().and_then(|name| Some((name, Function::named(&name.value)?, &list.args)))
            }
            _ => None,
        };
        let (name, function, arguments) = known.ok_or_else(|| self.flaw("this call is not supported"))?;
        let (counts, in_words) = function.arity();
        let misused = || Flaw(name.span.start, format!("`{}` takes {in_words}", name.value));
        if !counts.contains(&arguments.len()) {
            return Err(misused());
        }
        let arguments = arguments.iter().map(|argument| match argument {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(argument)) => self.term(argument),
            _ => Err(misused()),
        });
        Ok(Term::Call(function, arguments.collect::<Result<_, _>>()?))
    }
}

fn pair(left: Term, operator: Operator, right: Term) -> Term {
    Term::Chain(Box::new(left), vec![(operator, right)])
}

fn is_negated(sql: &Sql) -> bool {
    match sql {
        Sql::In { negated, .. } | Sql::Between { negated, .. } => *negated,
        Sql::Like { negated, .. } | Sql::ILike { negated, .. } => *negated,
        Sql::IsNotNull(_) | Sql::IsNotUnknown(_) | Sql::IsNotTrue(_) | Sql::IsNotFalse(_) => true,
        Sql::IsDistinctFrom(..) | Sql::UnaryOp { op: UnaryOperator::Not, .. } => true,
        _ => false,
    }
}

fn operator(sql: &BinaryOperator) -> Option<Operator> {
    Some(match sql {
        BinaryOperator::And => Operator::And,
        BinaryOperator::Or => Operator::Or,
        BinaryOperator::Eq => Operator::Compare(Ordering::is_eq),
        BinaryOperator::NotEq => Operator::Compare(Ordering::is_ne),
        BinaryOperator::Lt => Operator::Compare(Ordering::is_lt),
        BinaryOperator::LtEq => Operator::Compare(Ordering::is_le),
        BinaryOperator::Gt => Operator::Compare(Ordering::is_gt),
        BinaryOperator::GtEq => Operator::Compare(Ordering::is_ge),
        BinaryOperator::StringConcat => Operator::Concat,
        BinaryOperator::Plus => Operator::Arithmetic(Arithmetic::Add),
        BinaryOperator::Minus => Operator::Arithmetic(Arithmetic::Subtract),
        BinaryOperator::Multiply => Operator::Arithmetic(Arithmetic::Multiply),
        BinaryOperator::Divide => Operator::Arithmetic(Arithmetic::Divide),
        BinaryOperator::Modulo => Operator::Arithmetic(Arithmetic::Remainder),
        _ => return None,
    })
}
