//! The tree that an expression is evaluated from. Runs of operators are flat, so its depth is only that of nesting.
//!
//! A query's terms travel to other providers and are kept on disk, so the names here are part of those formats.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use super::{Function, Scalar};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Term {
    Literal(Scalar<'static>),
    Column(Column),
    /// The first term, combined from left to right with each of the others.
    Chain(Box<Term>, Vec<(Operator, Term)>),
    Not(Box<Term>),
    In(Box<Term>, Vec<Term>),
    /// The value, and its lower and upper bound.
    Between(Box<[Term; 3]>),
    Like {
        text: Box<Term>,
        pattern: Box<Term>,
        escape: Option<char>,
        ignore_case: bool,
    },
    Case {
        subject: Option<Box<Term>>,
        arms: Vec<(Term, Term)>,
        otherwise: Box<Term>,
    },
    Call(Function, Vec<Term>),
    /// A subquery, by its block number, and what is asked about its rows.
    Subquery(usize, Question),
}

/// One value of one of the rows that a term is evaluated against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Column {
    pub row: usize,
    pub index: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Question {
    Value,
    Exists,
    /// Whether the comparison holds between the term and any of the rows. `IN` and `ALL` are both lowered to this.
    Any(Box<Term>, Comparison),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operator {
    And,
    Or,
    Compare(Comparison),
    /// `IS NOT DISTINCT FROM`, and with it `IS NULL`, `IS TRUE` and `IS FALSE`.
    Is,
    Concat,
    Arithmetic(Arithmetic),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    AtMost,
    Greater,
    AtLeast,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl Comparison {
    pub fn is_equality(self) -> bool {
        matches!(self, Self::Equal | Self::NotEqual)
    }

    /// Returns `None` if either value is NULL, or if the types are incompatible.
    #[inline]
    pub fn test(self, left: &Scalar<'_>, right: &Scalar<'_>) -> Option<bool> {
        let order = if self.is_equality() { left.compare(right) } else { left.compare_size(right) };
        order.map(|order| self.accepts(order))
    }

    pub fn accepts(self, order: Ordering) -> bool {
        match self {
            Self::Equal => order.is_eq(),
            Self::NotEqual => order.is_ne(),
            Self::Less => order.is_lt(),
            Self::AtMost => order.is_le(),
            Self::Greater => order.is_gt(),
            Self::AtLeast => order.is_ge(),
        }
    }

    pub fn opposite(self) -> Self {
        match self {
            Self::Equal => Self::NotEqual,
            Self::NotEqual => Self::Equal,
            Self::Less => Self::AtLeast,
            Self::AtMost => Self::Greater,
            Self::Greater => Self::AtMost,
            Self::AtLeast => Self::Less,
        }
    }
}

/// Lists the terms directly inside one, for shared and for mutable borrows alike.
macro_rules! parts {
    ($term:expr, $iter:ident, $($borrow:tt)+) => {
        match $term {
            Term::Literal(_) | Term::Column(_) | Term::Subquery(_, Question::Value | Question::Exists) => Vec::new(),
            Term::Not(inner) | Term::Subquery(_, Question::Any(inner, _)) => vec![$($borrow)+ **inner],
            Term::Chain(first, rest) => {
                [$($borrow)+ **first].into_iter().chain(rest.$iter().map(|(_, term)| term)).collect()
            }
            Term::In(first, rest) => [$($borrow)+ **first].into_iter().chain(rest).collect(),
            Term::Between(terms) => terms.$iter().collect(),
            Term::Like { text, pattern, .. } => vec![$($borrow)+ **text, $($borrow)+ **pattern],
            Term::Case { subject, arms, otherwise } => {
                let ends = subject.$iter().chain([otherwise]).map(|term| $($borrow)+ **term);
                ends.chain(arms.$iter().flat_map(|(when, then)| [when, then])).collect()
            }
            Term::Call(_, arguments) => arguments.$iter().collect(),
        }
    };
}

impl Term {
    pub fn pair(left: Term, operator: Operator, right: Term) -> Term {
        Term::Chain(Box::new(left), vec![(operator, right)])
    }

    pub fn may_be_true(&self) -> bool {
        match self {
            Term::Literal(literal) => matches!(literal, Scalar::Bool(_) | Scalar::Null),
            Term::Chain(_, rest) => !matches!(rest.last(), Some((Operator::Arithmetic(_) | Operator::Concat, _))),
            _ => true,
        }
    }

    /// The first result that `pick` returns for this term or for a term inside it.
    fn find<T>(&self, pick: &impl Fn(&Term) -> Option<T>) -> Option<T> {
        pick(self).or_else(|| parts!(self, iter, &).into_iter().find_map(|part| part.find(pick)))
    }

    pub fn find_column(&self, fits: impl Fn(Column) -> bool) -> Option<Column> {
        self.find(&|term| if let Term::Column(column) = term { Some(*column).filter(|it| fits(*it)) } else { None })
    }

    /// Calls `visit` with this term and every term in it.
    pub fn visit(&self, visit: &mut impl FnMut(&Term)) {
        visit(self);
        for part in parts!(self, iter, &) {
            part.visit(visit);
        }
    }

    pub fn parts_mut(&mut self) -> Vec<&mut Term> {
        parts!(self, iter_mut, &mut)
    }
}
