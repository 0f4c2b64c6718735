//! The tree that a condition is evaluated from. Runs of operators are flat, so its depth is only that of nesting.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use super::Scalar;
use super::function::Function;

pub(super) struct Program {
    pub(super) root: Term,
    /// The top-level payload keys that the condition names, each with the slot that its value is put in.
    pub(super) slots: BTreeMap<Vec<u8>, usize>,
    pub(super) reads_predicates: bool,
}

pub(super) enum Term {
    Literal(Scalar<'static>),
    /// A name, with its whole dotted form, which is the key when it names a predicate.
    Field(Source, String),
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
}

/// Where in an item a name finds its value.
pub(super) enum Source {
    Payload { slot: usize, nested: Vec<String> },
    Time,
    Producer,
    Predicate,
}

#[derive(Clone, Copy)]
pub(super) enum Operator {
    And,
    Or,
    Compare(fn(Ordering) -> bool),
    /// `IS NOT DISTINCT FROM`, and with it `IS NULL`, `IS TRUE` and `IS FALSE`.
    Is,
    Concat,
    Arithmetic(Arithmetic),
}

#[derive(Clone, Copy)]
pub(super) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}
