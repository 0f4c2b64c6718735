//! The tree that an XPath is evaluated from.

use std::ops::RangeInclusive;

pub(super) enum Term {
    Number(f64),
    Text(String),
    Root,
    Context,
    /// Steps from the nodes of a term.
    Path(Box<Term>, Vec<Step>),
    /// Predicates over all the nodes of a term, as in `(//a)[1]`.
    Filtered(Box<Term>, Vec<Term>),
    Union(Vec<Term>),
    /// The first term, combined from left to right with each of the others.
    Chain(Box<Term>, Vec<(Operator, Term)>),
    Call(Function, Vec<Term>),
}

impl Term {
    pub(super) fn is_node_set(&self) -> bool {
        matches!(self, Self::Root | Self::Context | Self::Path(..) | Self::Filtered(..) | Self::Union(_))
    }
}

pub(super) struct Step {
    pub(super) axis: Axis,
    pub(super) test: Test,
    pub(super) predicates: Vec<Term>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Axis {
    Child,
    Attribute,
    Itself,
    Parent,
    DescendantOrSelf,
}

pub(super) enum Test {
    Node,
    Text,
    /// An element or attribute whose name has this prefix: `*` and `prefix:*`.
    Prefix(String),
    Name(String),
}

#[derive(Clone, Copy)]
pub(super) enum Operator {
    Or,
    And,
    /// `=` when true, `!=` when false.
    Equality(bool),
    Order(fn(&f64, &f64) -> bool),
    Arithmetic(fn(f64, f64) -> f64),
}

#[derive(Clone, Copy)]
pub(super) enum Function {
    Boolean,
    Ceiling,
    Contains,
    Count,
    False,
    Floor,
    Last,
    LocalName,
    Name,
    NormalizeSpace,
    Not,
    Number,
    Position,
    Round,
    StartsWith,
    String,
    StringLength,
    Sum,
    True,
}

/// Each function with the numbers of arguments that it takes.
pub(super) const FUNCTIONS: [(&str, Function, RangeInclusive<usize>); 19] = [
    ("boolean", Function::Boolean, 1..=1),
    ("ceiling", Function::Ceiling, 1..=1),
    ("contains", Function::Contains, 2..=2),
    ("count", Function::Count, 1..=1),
    ("false", Function::False, 0..=0),
    ("floor", Function::Floor, 1..=1),
    ("last", Function::Last, 0..=0),
    ("local-name", Function::LocalName, 0..=1),
    ("name", Function::Name, 0..=1),
    ("normalize-space", Function::NormalizeSpace, 0..=1),
    ("not", Function::Not, 1..=1),
    ("number", Function::Number, 0..=1),
    ("position", Function::Position, 0..=0),
    ("round", Function::Round, 1..=1),
    ("starts-with", Function::StartsWith, 2..=2),
    ("string", Function::String, 0..=1),
    ("string-length", Function::StringLength, 0..=1),
    ("sum", Function::Sum, 1..=1),
    ("true", Function::True, 0..=0),
];
