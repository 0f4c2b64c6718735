//! What a name in a term stands for, and the subqueries that a term may hold.

use hourglass_expr::{Comparison, Lowering, MAX_DEPTH, Names, Place, Question, SqlError, Term, comparison};
use hourglass_model::{excerpt, suggest};
use sqlparser::ast::{BinaryOperator, Expr as Sql, Ident, InTarget, Query};

use super::shape::{Has, Output, ShapeId, find};
use super::{Planner, aggregates, column};
use hourglass_query::program::{Grouping, WINDOW, WINDOW_END, WINDOW_START};

/// The names of one SELECT.
#[derive(Default)]
pub(super) struct Scope {
    pub(super) tables: Vec<(String, ShapeId)>,
    /// The column names that USING has merged, each with the table that it then refers to.
    pub(super) shared: Vec<(String, ShapeId)>,
    /// The SELECT's outputs. Set only while lowering the clauses that may refer to them.
    pub(super) aliases: Vec<Output>,
    /// The SELECT's keys and aggregates. Set only while lowering the clauses that may have aggregates.
    pub(super) grouping: Option<Grouping>,
}

impl Scope {
    pub(super) fn table(&self, name: &str) -> Option<ShapeId> {
        let loosely = || self.tables.iter().find(|(own, _)| own.eq_ignore_ascii_case(name));
        self.tables.iter().find(|(own, _)| own == name).or_else(loosely).map(|(_, shape)| *shape)
    }
}

impl Planner<'_> {
    pub(super) fn scope(&mut self) -> &mut Scope {
        self.context.scopes.last_mut().expect("terms are lowered only inside a SELECT")
    }

    /// Finds the table that has a column, and returns it with the unqualified path. As in PostgreSQL, inner SELECTs
    /// come first.
    fn owner<'p>(&self, path: &'p [&'p str]) -> Result<Option<(ShapeId, &'p [&'p str])>, String> {
        let scopes = || self.context.scopes.iter().rev();
        if let [qualifier, rest @ ..] = path
            && let Some(shape) = scopes().find_map(|scope| scope.table(qualifier)).filter(|_| !rest.is_empty())
        {
            return Ok(Some((shape, rest)));
        }
        for scope in scopes() {
            if let Some((_, shape)) = scope.shared.iter().find(|(name, _)| name == path[0]) {
                return Ok(Some((*shape, path)));
            }
            let best = scope.tables.iter().map(|(_, shape)| self.has(*shape, path[0])).max().unwrap_or(Has::No);
            let mut owners =
                scope.tables.iter().filter(|(_, shape)| best > Has::No && self.has(*shape, path[0]) == best);
            match (owners.next(), owners.next()) {
                (Some((one, _)), Some((other, _))) => {
                    let name = excerpt(path[0]);
                    return Err(format!("`{name}` could be of `{one}` or of `{other}`; say which, as in {one}.{name}"));
                }
                (Some((_, shape)), None) => return Ok(Some((*shape, path))),
                _ => {}
            }
        }
        Ok(None)
    }

    fn unknown(&self, name: &str, table: Option<ShapeId>) -> String {
        let tables = self.context.scopes.iter().flat_map(|scope| &scope.tables).map(|(_, shape)| *shape);
        let known =
            Vec::from_iter(tables.filter(|it| table.is_none_or(|table| table == *it)).flat_map(|it| self.names_in(it)));
        match name {
            "_meta" | "_producer" if !known.is_empty() => {
                format!("these rows have no `{name}`; select it where they are made")
            }
            "_meta" => "name one predicate, as in `_meta.town`".to_owned(),
            _ if known.is_empty() => format!("there is no column `{}`; text goes in 'single quotes'", excerpt(name)),
            _ => format!("there is no column `{}`; {}", excerpt(name), suggest(name, &known[..known.len().min(40)])),
        }
    }

    fn one_column(&mut self, query: &Query) -> Result<usize, SqlError> {
        match self.subquery(query)? {
            (block, Some(1)) => Ok(block),
            _ => Err(self.error("this subquery must select exactly one column")),
        }
    }

    fn any(&mut self, left: &Sql, comparison: Comparison, query: &Query) -> Result<Term, SqlError> {
        let value = Box::new(self.term(left)?);
        Ok(Term::Subquery(self.one_column(query)?, Question::Any(value, comparison)))
    }

    fn quantified(
        &mut self,
        left: &Sql,
        operator: &BinaryOperator,
        right: &Sql,
        is_all: bool,
    ) -> Result<Term, SqlError> {
        let (Some(comparison), Sql::Subquery(query)) = (comparison(operator), right) else {
            return Err(self.error("ANY and ALL go between a comparison and a subquery, as in n >= ALL (SELECT ..)"));
        };
        if is_all {
            Ok(Term::Not(self.any(left, comparison.opposite(), query)?.into()))
        } else {
            self.any(left, comparison, query)
        }
    }
}

impl Names for Planner<'_> {
    const OWN_FUNCTIONS: &'static [&'static str] = aggregates::NAMES;

    fn place(&mut self) -> &mut Place {
        &mut self.place
    }

    fn name(&mut self, path: &[Ident]) -> Result<Term, SqlError> {
        let names = Vec::from_iter(path.iter().map(|name| name.value.as_str()));
        if names.len() > MAX_DEPTH / 4 {
            return Err(SqlError::too_deep(self.place.location));
        }
        if let [name] = names[..] {
            if let Some(alias) = find(&self.scope().aliases, name).map(|alias| alias.term.clone()) {
                return self.count_part().map(|()| alias);
            }
            let index =
                [("_window_start", WINDOW_START), ("_window_end", WINDOW_END)].into_iter().find(|it| it.0 == name);
            let is_column = |scope: &Scope| scope.tables.iter().any(|(_, shape)| self.has(*shape, name) == Has::Yes);
            if let Some((_, index)) = index.filter(|_| !self.context.scopes.iter().any(is_column)) {
                self.context.names_window = Some(self.place.location);
                return Ok(column(WINDOW, index));
            }
        }
        let owner = self.owner(&names).map_err(|why| self.error(why))?;
        let Some(term) = owner.and_then(|(shape, path)| self.resolve(shape, path)) else {
            let (table, path) = owner.unzip();
            let why = self.unknown(path.unwrap_or(&names)[0], table);
            return Err(self.error(why));
        };
        self.mentions.extend(term.find_column(|_| true).map(|column| (column, (self.place.location, names.join(".")))));
        Ok(term)
    }

    fn is_time(&self, term: &Term) -> bool {
        matches!(term, Term::Column(column) if self.times.contains(column))
    }

    fn special(&mut self, sql: &Sql) -> Result<Option<Term>, SqlError> {
        Ok(Some(match sql {
            Sql::Function(call) => return self.aggregate(call),
            Sql::Subquery(query) => Term::Subquery(self.one_column(query)?, Question::Value),
            Sql::Exists { subquery, .. } => Term::Subquery(self.existence(subquery)?, Question::Exists),
            Sql::In { expr, target: InTarget::Subquery(query), .. } => self.any(expr, Comparison::Equal, query)?,
            Sql::AnyOp { left, compare_op, right, .. } => self.quantified(left, compare_op, right, false)?,
            Sql::AllOp { left, compare_op, right } => self.quantified(left, compare_op, right, true)?,
            _ => return Ok(None),
        }))
    }
}
