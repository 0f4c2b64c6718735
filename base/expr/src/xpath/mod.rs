//! A subset of XPath 1.0, as a test on XML items. See [`XPath`] for what it holds.

mod document;
mod eval;
mod parse;
mod term;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::ExprError;
use document::Document;
use term::Term;

/// A parsed XPath, such as `/vitals[@ward = 3]/spo2 < 90`. It is evaluated at the document's root.
///
/// - Paths: absolute and relative, with `//`, `*`, `.`, `..`, `@name`, `@*`, `text()`, `node()`, predicates and `|`.
/// - Operators: `or`, `and`, `=`, `!=`, `<`, `<=`, `>`, `>=`, `+`, `-`, `*`, `div` and `mod`.
/// - Functions: `boolean`, `ceiling`, `contains`, `count`, `false`, `floor`, `last`, `local-name`, `name`,
///   `normalize-space`, `not`, `number`, `position`, `round`, `starts-with`, `string`, `string-length`, `sum`, `true`.
///
/// Named axes, variables and other functions are refused. Names match as they are written, prefix and all, since a
/// filter has no way to declare a namespace. Comments and processing instructions are not nodes.
#[derive(Clone)]
pub struct XPath(Arc<(String, Term)>);

impl XPath {
    pub fn parse(text: &str) -> Result<Self, ExprError> {
        parse::expression(text).map(|term| Self(Arc::new((text.into(), term))))
    }

    /// The text as it was written.
    pub fn as_str(&self) -> &str {
        &self.0.0
    }

    /// Whether the result is true as a boolean. An item that is not well-formed does not match. An item that takes more
    /// than ten million steps to test does match, because an extra reading does less harm than one that is silently
    /// lost.
    pub fn matches(&self, xml: &[u8]) -> bool {
        let document = str::from_utf8(xml).ok().and_then(Document::parse);
        document.is_some_and(|document| eval::holds(&self.0.1, &document))
    }
}

source_text_traits!(XPath);
