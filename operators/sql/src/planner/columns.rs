//! The clauses that name columns: the list after SELECT, GROUP BY and ORDER BY.

use hourglass_expr::{Lowering, Scalar, SqlError, Term, undotted};
use hourglass_model::excerpt;
use sqlparser::ast::{self, Expr as Sql, Query, SelectItem};

use super::select::MAX_COLUMNS;
use super::shape::{Has, Output, find};
use super::{Lowered, Planner};
use hourglass_query::program::Sort;

impl Planner<'_> {
    /// A key may be an output's alias or number. A name that is both an alias and a field is the field.
    pub(super) fn keys(&mut self, sql: &ast::Select) -> Result<Vec<Term>, SqlError> {
        let ast::GroupByExpr::Expressions(keys, _) = &sql.group_by else {
            return Err(self.error("GROUP BY ALL is not supported; name the columns"));
        };
        let mut terms = Vec::new();
        for key in keys {
            let is_named = |item: &&SelectItem| matches!((item, key), (SelectItem::ExprWithAlias { alias, .. }, Sql::Identifier(name)) if alias.value == name.value);
            let term = match self.ordinal(key, sql.projection.len())?.map(|at| &sql.projection[at]) {
                Some(SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. }) => self.term(expr)?,
                Some(_) => return Err(self.error("`*` cannot be grouped by; name the columns")),
                None => match sql.projection.iter().find(is_named) {
                    Some(SelectItem::ExprWithAlias { expr, alias })
                        if let Some(term) = self.try_term(expr)
                            && !self.is_field(&alias.value, &term) =>
                    {
                        term
                    }
                    _ => self.term(key)?,
                },
            };
            if !terms.contains(&term) {
                terms.push(term);
            }
        }
        Ok(terms)
    }

    /// Whether `name` is a field as well as an alias. A topic may have any field, so it is assumed to have this one if
    /// the aliased term reads it. Otherwise that term would be neither a key nor an aggregate.
    fn is_field(&self, name: &str, aliased: &Term) -> bool {
        let tables = self.context.scopes.last().into_iter().flat_map(|scope| &scope.tables);
        let is_named = |column| self.mentions.get(&column).is_some_and(|(_, path)| path == name);
        tables.into_iter().any(|(_, shape)| self.has(*shape, name) == Has::Yes)
            || aliased.find_column(is_named).is_some()
    }

    /// Lowers an aliased term, or returns `None` if it cannot be a key. With `max(temp) AS temp`, GROUP BY's `temp` is
    /// thus the field.
    fn try_term(&mut self, sql: &Sql) -> Option<Term> {
        let depth = self.context.scopes.len();
        let term = self.count_part().and_then(|()| self.term(sql)).ok();
        self.context.scopes.truncate(depth);
        term
    }

    fn ordinal(&mut self, sql: &Sql, count: usize) -> Result<Option<usize>, SqlError> {
        let Sql::Value(_) = sql else { return Ok(None) };
        match self.term(sql)? {
            Term::Literal(Scalar::Int(number)) if (1..=count as i128).contains(&number) => {
                self.count_part().map(|()| Some(number as usize - 1))
            }
            Term::Literal(Scalar::Text(_)) => {
                Err(self.error("this is text, not a column; leave the single quotes out"))
            }
            _ => Err(self.error(format!("a column's number here is from 1 to {count}"))),
        }
    }

    pub(super) fn outputs(&mut self, item: &SelectItem) -> Result<Vec<Output>, SqlError> {
        let (tables, at) = match item {
            SelectItem::UnnamedExpr(expr) => return Ok(vec![Output::named(&name_for(expr), self.term(expr)?)]),
            SelectItem::ExprWithAlias { expr, alias } => {
                return Ok(vec![Output::named(&alias.value, self.term(expr)?)]);
            }
            SelectItem::Wildcard(options) => (
                Vec::from_iter(self.scope().tables.iter().map(|(_, shape)| *shape)),
                options.wildcard_token.0.span.start,
            ),
            SelectItem::QualifiedWildcard(ast::SelectItemQualifiedWildcardKind::ObjectName(name), options) => (
                Vec::from_iter(undotted(name).and_then(|name| self.scope().table(&name.value))),
                options.wildcard_token.0.span.start,
            ),
            other => return Err(self.error(format!("`{}` is not supported", excerpt(&other.to_string())))),
        };
        self.place.location = at;
        self.count_part()?;
        if tables.is_empty() {
            return Err(self.error("this `*` refers to no table in FROM"));
        }
        let mut outputs: Vec<Output> = Vec::new();
        for output in Vec::from_iter(tables.into_iter().flat_map(|shape| self.all_of(shape))) {
            let is_shared = |name: &str| self.scope().shared.iter().any(|(shared, _)| shared == name);
            if !output.name().filter(|name| find(&outputs, name).is_some()).is_some_and(is_shared) {
                outputs.push(output);
            }
        }
        if outputs.len() > MAX_COLUMNS {
            Err(self.error(format!("this `*` is more than {MAX_COLUMNS} columns")))
        } else {
            Ok(outputs)
        }
    }

    pub(super) fn order_and_limit(
        &mut self,
        sql: &ast::Select,
        query: Option<&Query>,
        lowered: &mut Lowered,
    ) -> Result<(), SqlError> {
        match query.and_then(|query| query.order_by.as_ref()).map(|order| &order.kind) {
            None => {}
            Some(ast::OrderByKind::All(_)) => return Err(self.error("ORDER BY ALL is not supported; name the columns")),
            Some(ast::OrderByKind::Expressions(sorts)) => {
                for ast::OrderByExpr { expr, options, .. } in sorts {
                    let term = match self.ordinal(expr, lowered.outputs.len())? {
                        Some(at) => lowered.outputs[at].term.clone(),
                        None => self.term(expr)?,
                    };
                    let is_descending = matches!(options.sort, Some(ast::OrderBySort::Desc));
                    lowered.select.order.push(Sort {
                        term,
                        is_descending,
                        nulls_first: options.nulls_first.unwrap_or(is_descending),
                    });
                }
            }
        }
        if let Some(ast::Top { quantity: Some(ast::TopQuantity::Constant(count)), .. }) = sql.top {
            lowered.select.limit = Some(count);
        }
        if let Some(ast::LimitClause::LimitOffset { limit, offset, .. }) =
            query.and_then(|query| query.limit_clause.as_ref())
        {
            let mut count = |sql: &Sql| match self.term(sql)? {
                Term::Literal(Scalar::Int(count)) if let Ok(count) = u64::try_from(count) => Ok(count),
                _ => Err(self.error("LIMIT and OFFSET take a whole number, zero or more")),
            };
            lowered.select.limit = limit.as_ref().map(&mut count).transpose()?.or(lowered.select.limit);
            lowered.select.offset = offset.as_ref().map_or(Ok(0), |offset| count(&offset.value))?;
        }
        Ok(())
    }
}

/// The name that PostgreSQL would give a column or, where PostgreSQL has none, the column's SQL text.
fn name_for(sql: &Sql) -> String {
    const MAX_CHARS: usize = 60;
    match sql {
        Sql::Identifier(name) => name.value.clone(),
        Sql::CompoundIdentifier(path) => path.last().map(|name| name.value.clone()).unwrap_or_default(),
        Sql::Function(call) => call.name.to_string().to_lowercase(),
        Sql::Nested(inner) | Sql::Cast { expr: inner, .. } => name_for(inner),
        Sql::Case { .. } => "case".to_owned(),
        other => other.to_string().chars().take(MAX_CHARS).collect(),
    }
}
