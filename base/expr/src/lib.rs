//! SQL expressions: the conditions of filters and predicates, and the terms that queries are made of.
//!
//! A condition goes through sqlparser's tokenizer, our `screen`, sqlparser's parser, and [`Lowering`] into a [`Term`].
//! Evaluation follows PostgreSQL's rules for NULL and cannot fail: a missing field, a wrong type, an overflow and
//! a division by zero are all NULL, and only TRUE matches.

/// Implements parsing, comparing, printing and serializing by source text, for a type that has `parse` and `as_str`.
macro_rules! source_text_traits {
    ($name:ident) => {
        impl FromStr for $name {
            type Err = ExprError;

            fn from_str(text: &str) -> Result<Self, ExprError> {
                Self::parse(text)
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.as_str() == other.as_str()
            }
        }

        impl Eq for $name {}

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.as_str())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.as_str()).finish()
            }
        }

        hourglass_model::serde_as_text!($name);
    };
}

mod calendar;
mod condition;
mod eval;
mod fields;
mod filter;
mod function;
mod index_probe;
mod lower;
mod lower_call;
mod packed;
mod parse;
mod probe;
mod scalar;
mod screen;
mod term;
mod text;
mod xpath;

pub use condition::{Expr, ExprError, ItemView, Verdict};
pub use eval::Scope;
pub use fields::{Field, FieldReader, LONE_VALUE};
pub use filter::{Condition, Filter};
pub use function::Function;
pub use index_probe::{Probe, Rank};
pub use lower::{Lowering, Names, Place, comparison, undotted};
pub use parse::{PlainSql, on_deep_stack};
pub use scalar::Scalar;
pub use screen::fix_for;
use sqlparser::tokenizer::Location;
pub use term::{Arithmetic, Column, Comparison, Operator, Question, Term};
pub use xpath::XPath;

/// How deep parentheses may nest: the same as the default for HCDL and for items.
pub const MAX_DEPTH: usize = 64;

/// An error in SQL text: its location as sqlparser counts it, and its message.
#[derive(Debug)]
pub struct SqlError(pub Location, pub String);

impl SqlError {
    pub fn too_deep(location: Location) -> Self {
        Self(location, format!("this is nested deeper than the limit of {MAX_DEPTH}; flatten it"))
    }

    pub fn never_true(location: Location) -> Self {
        Self(location, "this is a value, which is never true; compare it with something".into())
    }
}
