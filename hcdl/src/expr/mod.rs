//! SQL conditions over an item's fields or a service's predicates.
//!
//! The text goes through sqlparser's tokenizer, our `screen`, sqlparser's parser, and `lower` into a `Term`.
//! Evaluation follows PostgreSQL's rules for NULL and cannot fail: a missing field, a wrong type, an overflow and
//! a division by zero are all NULL, and only TRUE matches.

mod eval;
mod function;
mod lower;
mod parse;
mod probe;
mod scalar;
mod screen;
mod term;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use sqlparser::tokenizer::Location;

use crate::{PayloadKind, Predicates, Probe, Timestamp, json};
use eval::Scope;
pub(crate) use scalar::Scalar;
use term::Program;

/// How deep parentheses may nest: the same as the default for HCDL and for items.
pub(crate) const MAX_DEPTH: usize = 64;
/// Most conditions name no more fields than this, and then need no allocation.
const FIELDS_ON_STACK: usize = 8;

/// A parsed condition, such as `spo2 < 90 AND _meta.town IN ('Cambridge', 'Boston')`.
#[derive(Clone)]
pub struct Expr(Arc<(String, Program)>);

/// What a filter may see of an item.
#[derive(Debug, Clone, Copy)]
pub struct ItemView<'a> {
    pub kind: PayloadKind,
    pub payload: &'a [u8],
    pub time: Timestamp,
    pub producer: &'a str,
    pub predicates: &'a Predicates,
}

/// Why a text is not a condition or an XPath.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("at character {position}: {message}")]
pub struct ExprError {
    /// Counts the characters of the whole text, from 1.
    pub position: usize,
    pub message: String,
}

/// An error that is still placed as sqlparser places things.
struct Flaw(Location, String);

impl Flaw {
    fn too_deep(location: Location) -> Self {
        Self(location, format!("the condition is nested deeper than the limit of {MAX_DEPTH}; flatten it"))
    }
}

impl Expr {
    pub fn parse(text: &str) -> Result<Self, ExprError> {
        match screen::tokens(text).and_then(parse::program) {
            Ok(program) => Ok(Self(Arc::new((text.into(), program)))),
            // Line 0 is sqlparser's mark for the end of the text.
            Err(Flaw(Location { line: 0, .. }, message)) => {
                Err(ExprError { position: text.chars().count() + 1, message })
            }
            Err(Flaw(Location { line, column }, message)) => {
                let before: usize =
                    text.split_inclusive('\n').take(line as usize - 1).map(|line| line.chars().count()).sum();
                Err(ExprError { position: before + column as usize, message })
            }
        }
    }

    /// The text as it was written.
    pub fn as_str(&self) -> &str {
        &self.0.0
    }

    /// Whether it holds of a service. Both `KEY` and `_meta.KEY` name a predicate.
    pub fn matches_predicates(&self, predicates: &Predicates) -> bool {
        Scope::Service(predicates).holds(&self.0.1.root)
    }

    pub(crate) fn probe(&self) -> Probe {
        probe::of(&self.0.1.root)
    }

    pub(crate) fn reads_predicates(&self) -> bool {
        self.0.1.reads_predicates
    }

    /// Whether it holds of an item. In an item that is not a JSON object, every payload field is NULL.
    pub fn matches_item(&self, item: &ItemView<'_>) -> bool {
        let Program { root, slots, .. } = &self.0.1;
        let (mut few, mut many) = ([None; FIELDS_ON_STACK], Vec::new());
        let fields = if slots.len() <= FIELDS_ON_STACK {
            &mut few[..]
        } else {
            many.resize(slots.len(), None);
            &mut many[..]
        };
        if item.kind == PayloadKind::Json
            && !slots.is_empty()
            && let Ok(payload) = str::from_utf8(item.payload)
        {
            json::pick_fields(payload, |key| slots.get(key).copied(), fields);
        }
        Scope::Item(item, fields).holds(root)
    }
}

source_text_traits!(Expr);
