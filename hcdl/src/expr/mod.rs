//! SQL expressions: the conditions of filters and predicates, and the terms that queries are made of.
//!
//! A condition goes through sqlparser's tokenizer, our `screen`, sqlparser's parser, and [`Lowering`] into a [`Term`].
//! Evaluation follows PostgreSQL's rules for NULL and cannot fail: a missing field, a wrong type, an overflow and
//! a division by zero are all NULL, and only TRUE matches.

mod calendar;
mod condition;
mod eval;
mod fields;
mod function;
mod lower;
mod lower_call;
mod packed;
mod parse;
mod probe;
mod scalar;
mod screen;
mod term;
mod text;

pub use condition::{Expr, ExprError, ItemView, Verdict};
pub use eval::Scope;
pub use fields::{Field, FieldReader, LONE_VALUE};
pub use function::Function;
pub use lower::{Lowering, Names, Place, comparison, undotted};
pub use parse::{PlainSql, on_deep_stack};
pub use scalar::Scalar;
pub use screen::mend_for;
use sqlparser::tokenizer::Location;
pub use term::{Arithmetic, Column, Comparison, Operator, Question, Term};

/// How deep parentheses may nest: the same as the default for HCDL and for items.
pub const MAX_DEPTH: usize = 64;

/// An error that is still placed as sqlparser places things.
#[derive(Debug)]
pub struct Flaw(pub Location, pub String);

impl Flaw {
    pub fn too_deep(location: Location) -> Self {
        Self(location, format!("this is nested deeper than the limit of {MAX_DEPTH}; flatten it"))
    }

    pub fn never_true(location: Location) -> Self {
        Self(location, "this is a value, which is never true; compare it with something".into())
    }
}
