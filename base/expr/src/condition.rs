//! A condition over an item's fields or a service's predicates.

use std::cell::Cell;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use hourglass_model::{PayloadKind, Predicates, Timestamp, intended_json};
use sqlparser::ast::{Expr as Sql, Ident};
use sqlparser::tokenizer::Location;

use super::{Column, Field, FieldReader, Lowering, Names, Place, Scalar, Scope, SqlError, Term, parse, probe, screen};
use crate::Probe;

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

impl ItemView<'_> {
    /// The JSON that a text payload was meant to be, if any. Filters and queries read that JSON in place of the text.
    #[inline]
    pub fn intended_json(&self) -> Option<String> {
        (self.kind == PayloadKind::Text).then(|| intended_json(self.payload)).flatten()
    }

    #[inline]
    pub fn or_json<'a>(&'a self, json: Option<&'a str>) -> ItemView<'a> {
        json.map_or(*self, |json| ItemView { kind: PayloadKind::Json, payload: json.as_bytes(), ..*self })
    }
}

/// The outcome of testing an item against a condition. Only `Match` lets the item through.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict<'a> {
    Match,
    NoMatch,
    /// The result is unknown, because this field has the wrong type or the payload has no fields at all.
    Unreadable(&'a str),
    /// The result is unknown, because the item lacks this field.
    Lacks(&'a str),
}

/// Why a text is not a condition or an XPath.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("at character {position}: {message}")]
pub struct ExprError {
    /// Counts the characters of the whole text, from 1.
    pub position: usize,
    pub message: String,
}

pub(super) struct Program {
    root: Term,
    reader: FieldReader,
    /// For each column, the predicate key that the column names when the condition is tested against a service.
    keys: Vec<String>,
    reads_predicates: bool,
}

impl Program {
    pub(super) fn of(tree: &Sql, start: Location) -> Result<Program, SqlError> {
        let mut names = ItemNames { fields: Vec::new(), place: Place::new(start, parse::MAX_LEVELS) };
        let root = names.term(tree)?;
        if !root.may_be_true() {
            return Err(SqlError::never_true(start));
        }
        let key = |field: &Field| if let Field::Predicate(key) = field { key.clone() } else { field.to_string() };
        Ok(Program {
            root,
            keys: names.fields.iter().map(key).collect(),
            reads_predicates: names.fields.iter().any(|field| matches!(field, Field::Predicate(_))),
            reader: FieldReader::new(names.fields),
        })
    }
}

struct ItemNames {
    fields: Vec<Field>,
    place: Place,
}

impl Names for ItemNames {
    fn place(&mut self) -> &mut Place {
        &mut self.place
    }

    fn name(&mut self, path: &[Ident]) -> Result<Term, SqlError> {
        let path = Vec::from_iter(path.iter().map(|name| name.value.as_str()));
        let field = Field::at(&path).ok_or_else(|| self.error("name one predicate, as in `_meta.town`"))?;
        let index = self.fields.iter().position(|known| *known == field).unwrap_or(self.fields.len());
        if index == self.fields.len() {
            self.fields.push(field);
        }
        Ok(Term::Column(Column { row: 0, index }))
    }

    fn is_time(&self, term: &Term) -> bool {
        matches!(term, Term::Column(column) if self.fields.get(column.index) == Some(&Field::Time))
    }
}

#[derive(Clone, Copy)]
enum Subject<'a> {
    Service(&'a [String], &'a Predicates),
    /// The `Cell` receives the index of the first column that had the wrong type.
    Item(&'a FieldReader, &'a ItemView<'a>, &'a [Option<&'a str>], &'a Cell<Option<usize>>),
}

impl<'a> Scope<'a> for Subject<'a> {
    fn column(self, Column { index, .. }: Column) -> Scalar<'a> {
        match self {
            Self::Service(keys, predicates) => predicates.get(&keys[index]).map(Scalar::from),
            Self::Item(reader, item, slots, _) => reader.value(index, item, slots),
        }
        .unwrap_or_default()
    }

    fn note_type_mismatch(self, term: &Term) {
        if let Self::Item(.., type_mismatch) = self {
            type_mismatch.set(type_mismatch.get().or_else(|| Some(self.likely_mismatched_column(term)?.index)));
        }
    }
}

impl Expr {
    pub fn parse(text: &str) -> Result<Self, ExprError> {
        match screen::tokens(text).and_then(parse::program) {
            Ok(program) => Ok(Self(Arc::new((text.into(), program)))),
            // Line 0 is sqlparser's mark for the end of the text.
            Err(SqlError(Location { line: 0, .. }, message)) => {
                Err(ExprError { position: text.chars().count() + 1, message })
            }
            Err(SqlError(Location { line, column }, message)) => {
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

    /// Whether a service with these predicates meets the condition. Both `KEY` and `_meta.KEY` name a predicate.
    pub fn matches_predicates(&self, predicates: &Predicates) -> bool {
        Subject::Service(&self.0.1.keys, predicates).holds(&self.0.1.root)
    }

    pub(crate) fn probe(&self) -> Probe {
        probe::Prober(&self.0.1.keys).of(&self.0.1.root)
    }

    pub(crate) fn reads_predicates(&self) -> bool {
        self.0.1.reads_predicates
    }

    pub fn matches_item(&self, item: &ItemView<'_>) -> bool {
        self.judge(item) == Verdict::Match
    }

    pub fn judge(&self, item: &ItemView<'_>) -> Verdict<'_> {
        let Program { root, reader, keys, .. } = &self.0.1;
        let json = item.intended_json();
        let type_mismatch = Cell::new(None);
        let item = &item.or_json(json.as_deref());
        let mut few = [None; FIELDS_ON_STACK];
        let mut many = Vec::new();
        let slots = if reader.slots() <= FIELDS_ON_STACK {
            &mut few[..]
        } else {
            many.resize(reader.slots(), None);
            &mut many[..]
        };
        reader.pick(item, slots);
        let subject = Subject::Item(reader, item, slots, &type_mismatch);
        match subject.value(root) {
            Scalar::Bool(true) => return Verdict::Match,
            Scalar::Bool(false) => return Verdict::NoMatch,
            Scalar::Null => {}
            _ => subject.note_type_mismatch(root),
        }
        let absent = (0..keys.len()).find(|index| reader.value(*index, item, slots).is_none());
        match (type_mismatch.get(), absent) {
            (Some(index), _) => Verdict::Unreadable(&keys[index]),
            (None, Some(index)) if item.kind != PayloadKind::Json => Verdict::Unreadable(&keys[index]),
            (None, Some(index)) => Verdict::Lacks(&keys[index]),
            (None, None) => Verdict::NoMatch,
        }
    }
}

source_text_traits!(Expr);
