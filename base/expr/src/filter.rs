//! The two kinds of test in a circuit: a filter on items, and a condition on a service's predicates.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt;

use hourglass_formats::xml;
use hourglass_model::{PayloadKind, Predicates, Value};
use serde::{Deserialize, Serialize};

use crate::{Expr, ItemView, Probe, Rank, Scalar, Verdict, XPath};

/// Which items a `filter` lets through.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Filter {
    Where(Expr),
    XPath(XPath),
}

impl Filter {
    /// Whether the filter names `_meta.KEY`, which only the producer's own provider can look up.
    pub fn reads_predicates(&self) -> bool {
        matches!(self, Self::Where(expr) if expr.reads_predicates())
    }

    pub fn matches(&self, item: &ItemView<'_>) -> bool {
        self.judge(item) == Verdict::Match
    }

    /// An XPath never matches an item that is not XML.
    pub fn judge(&self, item: &ItemView<'_>) -> Verdict<'_> {
        match self {
            Self::Where(expr) => expr.judge(item),
            Self::XPath(_) if item.kind != PayloadKind::Xml => Verdict::Unreadable(""),
            Self::XPath(path) if path.matches(item.payload) => Verdict::Match,
            Self::XPath(_) => Verdict::NoMatch,
        }
    }
}

/// What a circuit asks of a service's predicates. Two conditions are equal when they are the same in HCDL.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Condition {
    /// The value is text as a user typed it, so `2` matches the number 2 and the text "2" alike.
    Equals {
        key: String,
        value: String,
    },
    Where(Expr),
}

impl Condition {
    pub fn holds(&self, predicates: &Predicates) -> bool {
        match self {
            Self::Where(expr) => expr.matches_predicates(predicates),
            Self::Equals { key, value } => match predicates.get(key) {
                None => false,
                Some(Value::Text(text)) => text == value,
                Some(other) => match Value::from_text(value) {
                    // A value such as `007` is a name, and does not equal the number 7.
                    Value::Text(_) => false,
                    typed => Scalar::from(other).compare(&Scalar::from(&typed)) == Some(Ordering::Equal),
                },
            },
        }
    }

    pub fn probe(&self) -> Probe {
        match self {
            Self::Where(expr) => expr.probe(),
            Self::Equals { key, value } => {
                let mut ranks = vec![Rank::Text(value.as_str().into()), Rank::of(&Value::from_text(value))];
                ranks.dedup();
                Probe::AnyOf(ranks.into_iter().map(|rank| Probe::comparing(key, rank, Ordering::is_eq)).collect())
            }
        }
    }

    /// The name and value of the attribute that expresses this condition in a `predicate` element.
    pub fn as_attribute(&self) -> (&str, Cow<'_, str>) {
        match self {
            Self::Where(expr) => ("where", expr.as_str().into()),
            // A colon or `xmlns` means something else to an XML reader.
            Self::Equals { key, value }
                if xml::is_name(key) && !key.contains(':') && !matches!(&**key, "where" | "xmlns") =>
            {
                (key, value.into())
            }
            Self::Equals { key, value } => {
                let field = format!("\"{}\"", key.replace('"', "\"\""));
                let as_text = format!("{field} = '{}'", value.replace('\'', "''"));
                match Value::from_text(value) {
                    Value::Text(_) if Scalar::Text(value.into()).number().is_some() => {
                        ("where", format!("concat({field}) = '{value}'").into())
                    }
                    Value::Bool(truth) => ("where", format!("{as_text} OR {field} = {truth}").into()),
                    // A quoted number equals that number too.
                    _ => ("where", as_text.into()),
                }
            }
        }
    }
}

impl PartialEq for Condition {
    fn eq(&self, other: &Self) -> bool {
        self.as_attribute() == other.as_attribute()
    }
}

impl Eq for Condition {}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Equals { key, value } => write!(f, "{}={value:?}", key.escape_debug()),
            Self::Where(expr) => expr.fmt(f),
        }
    }
}
