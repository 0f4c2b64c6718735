//! Turns sqlparser's tree into ours.

use hourglass_model::{Timestamp, excerpt};
use sqlparser::ast::{
    BinaryOperator, CaseWhen, Expr as Sql, Ident, InTarget, ObjectName, UnaryOperator, Value, ValueWithSpan,
};
use sqlparser::tokenizer::Location;

use super::text::MAX_PATTERN_BYTES;
use super::{Arithmetic, Comparison, Operator, Scalar, SqlError, Term, lower_call};

/// What the names in an expression stand for.
pub trait Names: Sized {
    /// The functions that [`special`](Self::special) knows, so that errors can suggest them.
    const OWN_FUNCTIONS: &[&str] = &[];

    fn place(&mut self) -> &mut Place;
    fn name(&mut self, path: &[Ident]) -> Result<Term, SqlError>;
    fn is_time(&self, term: &Term) -> bool;

    /// Lowers what only a query has: aggregates and subqueries. A leading NOT is left to the caller.
    fn special(&mut self, _: &Sql) -> Result<Option<Term>, SqlError> {
        Ok(None)
    }
}

/// The position and nesting depth that lowering has reached.
pub struct Place {
    /// The location of the latest name or constant. Asking sqlparser for the span of a tree would recurse through the
    /// tree.
    pub location: Location,
    levels_left: usize,
}

impl Place {
    pub fn new(location: Location, max_levels: usize) -> Place {
        Place { location, levels_left: max_levels }
    }
}

pub trait Lowering: Names {
    fn term(&mut self, mut sql: &Sql) -> Result<Term, SqlError> {
        while let Sql::Nested(inner) = sql {
            sql = inner;
        }
        // Postfix operators, as in `a IS NULL IS NULL`, nest without sqlparser counting them.
        let term = self.deeper(|names| names.special(sql)?.map_or_else(|| lower(names, sql), Ok))?;
        Ok(if is_negated(sql) { Term::Not(Box::new(term)) } else { term })
    }

    /// Runs `work` one nesting level down, or fails if that is too deep.
    fn deeper<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, SqlError>) -> Result<T, SqlError> {
        let place = self.place();
        place.levels_left = place.levels_left.checked_sub(1).ok_or_else(|| SqlError::too_deep(place.location))?;
        let outcome = work(self);
        self.place().levels_left += 1;
        outcome
    }

    fn error(&mut self, message: impl Into<String>) -> SqlError {
        SqlError(self.place().location, message.into())
    }
}

impl<N: Names> Lowering for N {}

/// Lowers all but the NOT that [`is_negated`] finds.
fn lower(names: &mut impl Names, sql: &Sql) -> Result<Term, SqlError> {
    match sql {
        Sql::Identifier(name) => field(names, std::slice::from_ref(name)),
        Sql::CompoundIdentifier(path) => field(names, path),
        Sql::Value(value) => literal(names, value),
        Sql::UnaryOp { op: UnaryOperator::Not, expr } => names.term(expr),
        Sql::UnaryOp { op: UnaryOperator::Minus, expr } => signed(names, Arithmetic::Subtract, expr),
        Sql::UnaryOp { op: UnaryOperator::Plus, expr } => signed(names, Arithmetic::Add, expr),
        Sql::BinaryOp { .. } => chain(names, sql),
        Sql::IsNull(inner) | Sql::IsNotNull(inner) | Sql::IsUnknown(inner) | Sql::IsNotUnknown(inner) => {
            Ok(Term::pair(names.term(inner)?, Operator::Is, Term::Literal(Scalar::Null)))
        }
        Sql::IsTrue(inner) | Sql::IsNotTrue(inner) | Sql::IsFalse(inner) | Sql::IsNotFalse(inner) => {
            let truth = matches!(sql, Sql::IsTrue(_) | Sql::IsNotTrue(_));
            Ok(Term::pair(names.term(inner)?, Operator::Is, Term::Literal(Scalar::Bool(truth))))
        }
        Sql::IsDistinctFrom(left, right) | Sql::IsNotDistinctFrom(left, right) => {
            Ok(Term::pair(names.term(left)?, Operator::Is, names.term(right)?))
        }
        Sql::In { expr, target: InTarget::List(list), .. } => {
            let needle = names.term(expr)?;
            let list = list.iter().map(|member| compared_with(names, &needle, member)).collect::<Result<_, _>>()?;
            Ok(Term::In(Box::new(needle), list))
        }
        Sql::Between { expr, low, high, .. } => {
            let value = names.term(expr)?;
            let low = compared_with(names, &value, low)?;
            let high = compared_with(names, &value, high)?;
            Ok(Term::Between(Box::new([value, low, high])))
        }
        Sql::Like { expr, pattern, escape_char, any: false, .. } => {
            like(names, expr, pattern, escape_char.as_deref(), false)
        }
        Sql::ILike { expr, pattern, escape_char, any: false, .. } => {
            like(names, expr, pattern, escape_char.as_deref(), true)
        }
        Sql::Case { operand, conditions, else_result, .. } => {
            case(names, operand.as_deref(), conditions, else_result.as_deref())
        }
        Sql::Tuple(_) => Err(names.error("a row such as (a, b) is not supported; a list may only follow IN")),
        _ => lower_call::lower(names, sql),
    }
}

fn field(names: &mut impl Names, path: &[Ident]) -> Result<Term, SqlError> {
    path.first().inspect(|first| names.place().location = first.span.start);
    names.name(path)
}

pub(super) fn literal(names: &mut impl Names, literal: &ValueWithSpan) -> Result<Term, SqlError> {
    names.place().location = literal.span.start;
    Ok(Term::Literal(match &literal.value {
        Value::Number(digits, _) => Scalar::from_number(digits),
        Value::SingleQuotedString(text) => Scalar::Text(text.clone().into()),
        Value::Boolean(truth) => Scalar::Bool(*truth),
        Value::Null => Scalar::Null,
        other => return Err(names.error(format!("`{}` is not supported", excerpt(&other.to_string())))),
    }))
}

fn signed(names: &mut impl Names, sign: Arithmetic, operand: &Sql) -> Result<Term, SqlError> {
    Ok(match names.term(operand)? {
        Term::Literal(literal) => Term::Literal(Scalar::Int(0).calculate(sign, &literal).unwrap_or(Scalar::Null)),
        term => Term::pair(Term::Literal(Scalar::Int(0)), Operator::Arithmetic(sign), term),
    })
}

/// Walks down the left side in a loop, since that is where a long run of operators makes the tree deep.
fn chain(names: &mut impl Names, mut sql: &Sql) -> Result<Term, SqlError> {
    let mut steps = Vec::new();
    while let Sql::BinaryOp { left, op, right } = sql {
        steps.push((op, right));
        sql = left;
    }
    let first = names.term(sql)?;
    let mut rest = Vec::with_capacity(steps.len());
    for (op, right) in steps.into_iter().rev() {
        let operator = operator(op).ok_or_else(|| names.error(format!("the operator `{op}` is not supported")))?;
        let right = match (rest.last(), operator) {
            (Some((Operator::Compare(_), _)), Operator::Compare(_)) => {
                return Err(names.error("comparisons do not chain; join them with AND, or use BETWEEN"));
            }
            (None, Operator::Compare(_)) => compared_with(names, &first, right)?,
            (None, Operator::Arithmetic(_)) if names.is_time(&first) => match names.term(right)? {
                Term::Literal(Scalar::Int(_) | Scalar::Float(_)) => {
                    return Err(names.error("arithmetic on `_time` needs a unit, as in `_time + '10 sec'`"));
                }
                term => term,
            },
            _ => names.term(right)?,
        };
        rest.push((operator, right));
    }
    Ok(Term::Chain(Box::new(first), rest))
}

/// Parses text that is compared with `_time` at compile time, so that a mistake in it is an error and not an empty
/// stream.
fn compared_with(names: &mut impl Names, other: &Term, sql: &Sql) -> Result<Term, SqlError> {
    match names.term(sql)? {
        Term::Literal(Scalar::Text(text)) if names.is_time(other) => match text.parse::<Timestamp>() {
            Ok(time) => Ok(Term::Literal(Scalar::Time(time))),
            Err(error) => Err(names.error(error.to_string())),
        },
        term => Ok(term),
    }
}

fn like(
    names: &mut impl Names,
    text: &Sql,
    pattern: &Sql,
    escape: Option<&Sql>,
    ignore_case: bool,
) -> Result<Term, SqlError> {
    let text = Box::new(names.term(text)?);
    let pattern = Box::new(names.term(pattern)?);
    if matches!(&*pattern, Term::Literal(Scalar::Text(pattern)) if pattern.len() > MAX_PATTERN_BYTES) {
        return Err(names.error(format!("the pattern is longer than the limit of {MAX_PATTERN_BYTES} bytes")));
    }
    let escape = match escape.map(|escape| names.term(escape)).transpose()? {
        None => Some('\\'),
        Some(Term::Literal(Scalar::Text(escape))) if escape.chars().count() <= 1 => escape.chars().next(),
        Some(_) => return Err(names.error("ESCAPE takes one character in quotes")),
    };
    Ok(Term::Like { text, pattern, escape, ignore_case })
}

fn case(
    names: &mut impl Names,
    subject: Option<&Sql>,
    arms: &[CaseWhen],
    otherwise: Option<&Sql>,
) -> Result<Term, SqlError> {
    let subject = subject.map(|subject| names.term(subject)).transpose()?.map(Box::new);
    let arms = arms.iter().map(|arm| Ok((names.term(&arm.condition)?, names.term(&arm.result)?)));
    let arms = arms.collect::<Result<_, SqlError>>()?;
    let otherwise = otherwise.map_or(Ok(Term::Literal(Scalar::Null)), |otherwise| names.term(otherwise))?;
    Ok(Term::Case { subject, arms, otherwise: Box::new(otherwise) })
}

fn is_negated(sql: &Sql) -> bool {
    match sql {
        Sql::In { negated, .. } | Sql::Between { negated, .. } | Sql::Exists { negated, .. } => *negated,
        Sql::Like { negated, .. } | Sql::ILike { negated, .. } => *negated,
        Sql::IsNotNull(_) | Sql::IsNotUnknown(_) | Sql::IsNotTrue(_) | Sql::IsNotFalse(_) => true,
        Sql::IsDistinctFrom(..) | Sql::UnaryOp { op: UnaryOperator::Not, .. } => true,
        _ => false,
    }
}

/// `None` if the name has a dot.
pub fn undotted(name: &ObjectName) -> Option<&Ident> {
    if let [only] = &name.0[..] { only.as_ident() } else { None }
}

pub fn comparison(sql: &BinaryOperator) -> Option<Comparison> {
    Some(match sql {
        BinaryOperator::Eq => Comparison::Equal,
        BinaryOperator::NotEq => Comparison::NotEqual,
        BinaryOperator::Lt => Comparison::Less,
        BinaryOperator::LtEq => Comparison::AtMost,
        BinaryOperator::Gt => Comparison::Greater,
        BinaryOperator::GtEq => Comparison::AtLeast,
        _ => return None,
    })
}

fn operator(sql: &BinaryOperator) -> Option<Operator> {
    Some(match sql {
        BinaryOperator::And => Operator::And,
        BinaryOperator::Or => Operator::Or,
        BinaryOperator::StringConcat => Operator::Concat,
        BinaryOperator::Plus => Operator::Arithmetic(Arithmetic::Add),
        BinaryOperator::Minus => Operator::Arithmetic(Arithmetic::Subtract),
        BinaryOperator::Multiply => Operator::Arithmetic(Arithmetic::Multiply),
        BinaryOperator::Divide => Operator::Arithmetic(Arithmetic::Divide),
        BinaryOperator::Modulo => Operator::Arithmetic(Arithmetic::Remainder),
        other => Operator::Compare(comparison(other)?),
    })
}
