//! Lowering a query's clauses, whether it stands as a table or inside a term.

use std::collections::BTreeSet;
use std::rc::Rc;

use hourglass_expr::{Lowering, SqlError, Term};
use sqlparser::ast::{self, Query, SelectItem, SetExpr};

use super::names::Scope;
use super::{Lowered, Planner, Relation};
use hourglass_query::fresh_name;
use hourglass_query::program::{Body, Grouping, Heading, Select};

pub(super) const MAX_COLUMNS: usize = 1000;

/// The body of a query. A SELECT comes with the query that has its ORDER BY and LIMIT, if any.
enum Form<'q> {
    Select(&'q ast::Select, Option<&'q Query>),
    Values(&'q ast::Values),
    Query(&'q Query),
    Union(Vec<&'q SetExpr>),
}

impl Planner<'_> {
    fn form<'q>(&mut self, mut body: &'q SetExpr, query: Option<&'q Query>) -> Result<Form<'q>, SqlError> {
        self.count_part()?;
        let mut arms = Vec::new();
        while let SetExpr::SetOperation { left, op, set_quantifier, right } = body {
            match (op, set_quantifier) {
                (ast::SetOperator::Union, ast::SetQuantifier::All) => {
                    arms.push(&**right);
                    body = left;
                }
                (ast::SetOperator::Union, _) => {
                    return Err(self.error_at(
                        right,
                        "UNION without ALL is not supported; write UNION ALL, and SELECT DISTINCT from that".into(),
                    ));
                }
                _ => {
                    return Err(self.error_at(
                        right,
                        format!(
                            "{op} is not supported here; use IN or NOT IN with a subquery, or count it with WITHIN"
                        ),
                    ));
                }
            }
        }
        match body {
            SetExpr::Select(select) if arms.is_empty() => Ok(Form::Select(select, query)),
            _ if query.is_some_and(|query| query.order_by.is_some() || query.limit_clause.is_some()) => Err(self
                .error_at(
                    body,
                    "ORDER BY and LIMIT go with one SELECT; put this in a subquery, and select from that".into(),
                )),
            _ if !arms.is_empty() => Ok(Form::Union([body].into_iter().chain(arms.into_iter().rev()).collect())),
            SetExpr::Query(query) => Ok(Form::Query(query)),
            SetExpr::Values(values) => Ok(Form::Values(values)),
            _ => Err(self.error("only SELECT and VALUES are supported here")),
        }
    }

    fn error_at(&self, body: &SetExpr, why: String) -> SqlError {
        SqlError(
            if let SetExpr::Select(select) = body { select.select_token.0.span.start } else { self.place.location },
            why,
        )
    }

    fn with<T>(
        &mut self,
        query: &Query,
        work: impl FnOnce(&mut Self, Form<'_>) -> Result<T, SqlError>,
    ) -> Result<T, SqlError> {
        let known = self.statement.ctes.len();
        if let Some(with) = &query.with {
            if with.recursive {
                return Err(SqlError(with.with_token.0.span.start, "WITH RECURSIVE is not supported".into()));
            }
            self.statement.has_ctes = true;
            self.statement.ctes.extend(with.cte_tables.iter().cloned().map(Rc::new));
        }
        let outcome = self.form(&query.body, Some(query)).and_then(|form| self.deeper(|planner| work(planner, form)));
        self.statement.ctes.truncate(known);
        outcome
    }

    /// Plans a query that stands by itself or as a table.
    pub(super) fn relation(&mut self, query: &Query) -> Result<Relation, SqlError> {
        self.with(query, Self::relation_of)
    }

    /// Lowers the SELECT of a tracked query, and leaves its tables in the current context.
    pub(super) fn lone_select(&mut self, query: &Query) -> Result<Lowered, SqlError> {
        const ONE: &str =
            "WITHIN goes with one SELECT, as in SELECT count(*) FROM (SELECT .. UNION SELECT ..) WITHIN 0.1";
        if matches!(*query.body, SetExpr::SetOperation { .. }) {
            return Err(self.error(ONE));
        }
        self.with(query, |planner, form| match form {
            Form::Select(select, query) => planner.select(select, query, false),
            Form::Query(query) => planner.lone_select(query),
            Form::Values(_) | Form::Union(_) => Err(planner.error(ONE)),
        })
    }

    fn relation_of(&mut self, form: Form<'_>) -> Result<Relation, SqlError> {
        let outer = std::mem::take(&mut self.context);
        let relation = match form {
            Form::Select(select, query) => {
                self.select(select, query, false).and_then(|lowered| self.plan_select(lowered))
            }
            Form::Query(query) => self.relation(query),
            Form::Values(values) => self.values(values).and_then(|(block, width)| match self.context.tables.first() {
                Some(table) => Err(SqlError(table.at, "VALUES cannot read a topic; use SELECT".into())),
                None => Ok(Relation::Static { block, names: (1..=width).map(|at| format!("column{at}")).collect() }),
            }),
            Form::Union(arms) => {
                let arms = arms.into_iter().map(|arm| self.form(arm, None).and_then(|form| self.relation_of(form)));
                arms.collect::<Result<_, _>>().and_then(|arms| self.union(arms))
            }
        };
        self.context = outer;
        relation
    }

    /// Plans a query inside a term. Returns its block, and its number of columns unless a `*` leaves that unknown.
    pub(super) fn subquery(&mut self, query: &Query) -> Result<(usize, Option<usize>), SqlError> {
        self.with(query, |planner, form| planner.subquery_of(form, false))
    }

    /// Plans a query after EXISTS, whose `*` need not be fetched.
    pub(super) fn existence(&mut self, query: &Query) -> Result<usize, SqlError> {
        Ok(self.with(query, |planner, form| planner.subquery_of(form, true))?.0)
    }

    fn subquery_of(&mut self, form: Form<'_>, only_exists: bool) -> Result<(usize, Option<usize>), SqlError> {
        match form {
            Form::Select(select, query) => {
                let lowered = self.select(select, query, only_exists)?;
                let width =
                    lowered.outputs.iter().all(|output| output.name().is_some()).then_some(lowered.outputs.len());
                Ok((self.block_of(lowered, true), width))
            }
            Form::Query(query) => self.subquery(query),
            Form::Values(values) => self.values(values).map(|(block, width)| (block, Some(width))),
            Form::Union(arms) => {
                let arms = arms
                    .into_iter()
                    .map(|arm| self.form(arm, None).and_then(|form| self.subquery_of(form, only_exists)));
                let (blocks, widths): (Vec<_>, Vec<_>) = arms.collect::<Result<_, _>>()?;
                Ok((
                    self.add_block(Body::Union(blocks)),
                    widths[0].filter(|_| widths.iter().all(|it| *it == widths[0])),
                ))
            }
        }
    }

    fn values(&mut self, values: &ast::Values) -> Result<(usize, usize), SqlError> {
        self.context.scopes.push(Scope::default());
        let mut rows: Vec<Vec<Term>> = Vec::new();
        for row in &values.rows {
            rows.push(row.content.iter().map(|value| self.term(value)).collect::<Result<_, _>>()?);
            if row.content.len() != rows[0].len() || row.content.len() > MAX_COLUMNS {
                let why = format!(
                    "this row has {} values; each has as many as the first, and at most {MAX_COLUMNS}",
                    row.content.len()
                );
                return Err(SqlError(row.opening_token.0.span.start, why));
            }
        }
        self.context.scopes.pop();
        let width = rows.first().map_or(0, Vec::len);
        Ok((self.add_block(Body::Values(rows)), width))
    }

    pub(super) fn select(
        &mut self,
        sql: &ast::Select,
        query: Option<&Query>,
        only_exists: bool,
    ) -> Result<Lowered, SqlError> {
        let at = sql.select_token.0.span.start;
        self.place.location = at;
        let is_distinct = match &sql.distinct {
            Some(ast::Distinct::On(_)) => return Err(self.error("DISTINCT ON is not supported; use GROUP BY")),
            distinct => *distinct == Some(ast::Distinct::Distinct),
        };
        if sql.projection.is_empty() || sql.projection.len() > MAX_COLUMNS {
            return Err(self.error(format!("SELECT takes from 1 to {MAX_COLUMNS} columns")));
        }
        let select = Select { is_distinct, ..Select::default() };
        let mut lowered = Lowered { joins: Vec::new(), conditions: Vec::new(), select, outputs: Vec::new(), at };
        self.context.scopes.push(Scope::default());
        self.lower_from(&sql.from, &mut lowered)?;
        if let Some(condition) = &sql.selection {
            lowered.conditions.extend(self.condition(condition)?);
        }
        self.note_time_bounds(&lowered);

        let keys = self.keys(sql)?;
        let slot = self.new_slot();
        let is_grouped = !keys.is_empty() || sql.having.is_some();
        self.scope().grouping = Some(Grouping { slot, keys, aggregates: Vec::new(), having: None, summary: None });
        let mut taken = BTreeSet::new();
        for item in
            sql.projection.iter().filter(|item| !only_exists || is_distinct || !matches!(item, SelectItem::Wildcard(_)))
        {
            for mut output in self.outputs(item)? {
                if let Heading::Named(name) = &mut output.heading {
                    *name = fresh_name(name, &mut taken);
                }
                lowered.outputs.push(output);
            }
        }
        self.scope().aliases = lowered.outputs.clone();
        let mut having = sql.having.as_ref().map(|having| self.term(having)).transpose()?;
        self.order_and_limit(sql, query, &mut lowered)?;

        let grouping = self.context.scopes.pop().and_then(|scope| scope.grouping);
        if let Some(grouping) = grouping.filter(|grouping| is_grouped || !grouping.aggregates.is_empty()) {
            let slots = Vec::from_iter(lowered.joins.iter().map(|join| join.slot));
            let outputs = lowered.outputs.iter_mut().map(|output| &mut output.term);
            for term in outputs.chain(&mut having).chain(lowered.select.order.iter_mut().map(|sort| &mut sort.term)) {
                self.read_from_group(term, &grouping, &slots)?;
            }
            let is_key =
                |term: &Term| matches!(term, Term::Column(it) if it.row == slot && it.index < grouping.keys.len());
            let keys = lowered.outputs.iter().filter(|output| is_key(&output.term));
            self.key_names.extend(keys.filter_map(|output| Some(output.name()?.to_owned())));
            lowered.select.grouping = Some(Grouping { having, ..grouping });
        }
        lowered.select.outputs = lowered.outputs.iter().map(|output| output.term.clone()).collect();
        if is_distinct && lowered.select.order.iter().any(|sort| !lowered.select.outputs.contains(&sort.term)) {
            return Err(SqlError(at, "with DISTINCT, ORDER BY takes only what is selected".into()));
        }
        Ok(lowered)
    }
}
