//! The FROM clause: topics, views, subqueries and joins.

use std::rc::Rc;

use hourglass_expr::{Comparison, Lowering, Operator, SqlError, Term};
use hourglass_model::{TopicFilter, excerpt};
use sqlparser::ast::{
    Cte, Expr as Sql, Ident, JoinConstraint, JoinOperator, ObjectName, TableAlias, TableFactor, TableWithJoins,
};

use super::shape::{Has, Shape, ShapeId, TIME};
use super::terms::conjuncts;
use super::{Branch, Lowered, Origin, Planner, Relation, ScanDraft, Stream, TableDraft};
use crate::syntax::{self, Statement};
use hourglass_query::program::{FilterProject, Heading, Join, Source};

/// Each scan needs a flow from every producer of its topic.
const MAX_SCANS: usize = 32;
const MAX_JOINS: usize = 16;

impl Planner<'_> {
    pub(super) fn lower_from(&mut self, from: &[TableWithJoins], lowered: &mut Lowered) -> Result<(), SqlError> {
        for TableWithJoins { relation, joins } in from {
            self.table(relation, lowered)?;
            for join in joins {
                let shape = self.table(&join.relation, lowered)?;
                let (constraint, is_outer) = match &join.join_operator {
                    JoinOperator::Join(on) | JoinOperator::Inner(on) | JoinOperator::CrossJoin(on) => (on, false),
                    JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => (on, true),
                    JoinOperator::Right(_) | JoinOperator::RightOuter(_) => {
                        return Err(self.error("RIGHT JOIN is not supported; swap the tables, and write LEFT JOIN"));
                    }
                    _ => return Err(self.error("FULL JOIN is not supported; use LEFT JOIN, or UNION ALL")),
                };
                let on = match constraint {
                    JoinConstraint::On(condition) => self.condition(condition)?,
                    JoinConstraint::Using(names) => {
                        names.iter().map(|name| self.using(name, shape)).collect::<Result<_, _>>()?
                    }
                    JoinConstraint::None if matches!(join.join_operator, JoinOperator::CrossJoin(_)) => Vec::new(),
                    JoinConstraint::Natural => {
                        return Err(self.error("NATURAL JOIN is not supported; write ON or USING"));
                    }
                    _ => return Err(self.error("this JOIN needs ON or USING")),
                };
                match lowered.joins.last_mut().filter(|_| is_outer) {
                    Some(join) => {
                        join.on = on;
                        join.is_outer = true;
                    }
                    None => lowered.conditions.extend(on),
                }
            }
        }
        Ok(())
    }

    /// Lowers a condition into the terms that must all hold.
    pub(super) fn condition(&mut self, sql: &Sql) -> Result<Vec<Term>, SqlError> {
        let mut terms = Vec::new();
        conjuncts(self.term(sql)?, &mut terms);
        if terms.iter().all(Term::may_be_true) { Ok(terms) } else { Err(SqlError::never_true(self.place.location)) }
    }

    fn using(&mut self, name: &ObjectName, right: ShapeId) -> Result<Term, SqlError> {
        let name = self.single_name(name)?.value.as_str();
        let tables =
            Vec::from_iter(self.scope().tables.iter().map(|(_, shape)| *shape).filter(|shape| *shape != right));
        let left = tables
            .into_iter()
            .rev()
            .max_by_key(|shape| self.has(*shape, name))
            .filter(|it| self.has(*it, name) > Has::No);
        let terms = left.and_then(|left| Some((left, self.resolve(left, &[name])?, self.resolve(right, &[name])?)));
        let (left, one, other) =
            terms.ok_or_else(|| self.error(format!("`{}` is not a column of both tables", excerpt(name))))?;
        self.scope().shared.push((name.to_owned(), left));
        Ok(Term::pair(one, Operator::Compare(Comparison::Equal), other))
    }

    fn single_name<'n>(&mut self, name: &'n ObjectName) -> Result<&'n Ident, SqlError> {
        let first = name.0.first().and_then(|part| part.as_ident());
        first.inspect(|first| self.place.location = first.span.start);
        let whole = excerpt(&name.to_string());
        first
            .filter(|_| name.0.len() == 1)
            .ok_or_else(|| self.error(format!("a name with a dot is quoted, as in \"{whole}\"")))
    }

    /// Adds a table to the SELECT, with no condition yet.
    fn table(&mut self, factor: &TableFactor, lowered: &mut Lowered) -> Result<ShapeId, SqlError> {
        let (relation, own, alias) = match factor {
            TableFactor::Table { name, alias, args: None, .. } => {
                let name = self.single_name(name)?;
                (self.deeper(|planner| planner.named(name))?, Some(name), alias)
            }
            TableFactor::Derived { lateral: false, subquery, alias, .. } => {
                (self.deeper(|it| it.set_relation(subquery)?.map_or_else(|| it.relation(subquery), Ok))?, None, alias)
            }
            TableFactor::Derived { .. } => {
                return Err(self.error("LATERAL is not supported; use a subquery in SELECT or WHERE"));
            }
            TableFactor::NestedJoin { .. } => {
                return Err(self.error("parentheses around a join are not supported; leave them out"));
            }
            _ => return Err(self.error(
                "a function as a table is not supported; a window goes in brackets, as in readings [RANGE BY '1 min']",
            )),
        };
        let names = || alias.iter().map(|alias| &alias.name).chain(own);
        let (name, at) =
            names().next().map_or((String::new(), self.place.location), |it| (it.value.clone(), it.span.start));
        self.place.location = at;
        self.count_part()?;
        let relation = self.aliased(relation, alias.as_ref())?;
        let mut windows =
            names().filter_map(|name| Some((name.span.start, *self.statement.windows.get(&name.span.start)?)));
        let (owner, window) = windows.next().unzip();
        self.statement.used_windows.extend(owner);

        let slot = self.new_slot();
        let (source, shape) = match (relation, window) {
            (Relation::Static { .. }, Some(window)) => {
                return Err(SqlError(window.at, format!("`{name}` is a static table, which takes no window")));
            }
            (Relation::Static { block, names }, None) => {
                (Source::Block(block), self.shape_of_rows(slot, names.into_iter().map(Heading::Named).collect(), false))
            }
            (Relation::Stream(stream), window) => {
                let shape = self.add_shape(Shape::Table { stream: stream.shape, slot });
                let name = own.map_or(name.clone(), |own| own.value.clone());
                self.context.tables.push(TableDraft {
                    name,
                    at,
                    stream,
                    slot,
                    window,
                    shape,
                    steps: Vec::new(),
                    cells: None,
                });
                (Source::Table(self.context.tables.len() - 1), shape)
            }
        };
        if !name.is_empty() && self.scope().tables.iter().any(|(known, _)| *known == name) {
            return Err(self.error(format!("two tables are called `{}`; give one an alias", excerpt(&name))));
        }
        if lowered.joins.len() == MAX_JOINS {
            return Err(self.error(format!("one SELECT joins at most {MAX_JOINS} tables")));
        }
        self.scope().tables.push((name, shape));
        lowered.joins.push(Join { slot, source, probe: None, on: Vec::new(), is_outer: false });
        Ok(shape)
    }

    /// Resolves a table's name to a WITH query, a view or a topic. Inside a view, the view's own name means the topic.
    fn named(&mut self, name: &Ident) -> Result<Relation, SqlError> {
        if let Some(at) = self.statement.ctes.iter().rposition(|cte| cte.alias.name.value == name.value) {
            let later = self.statement.ctes.split_off(at);
            let cte: Rc<Cte> = later[0].clone();
            let relation = self.relation(&cte.query).and_then(|relation| self.aliased(relation, Some(&cte.alias)));
            self.statement.ctes.extend(later);
            return relation;
        }
        let catalog = self.catalog;
        let is_open = !self.expanding.contains(&name.value);
        if let Some(view) = catalog.temporary.get(&name.value).filter(|_| is_open) {
            self.used.insert(name.value.clone());
            return self.view(view);
        }
        if let Some(view) = catalog.stored.get(&name.value).filter(|view| is_open && !view.is_exported) {
            self.used.insert(name.value.clone());
            let relation = syntax::parse(&view.sql, catalog.levels / 2).and_then(|statements| match &statements[..] {
                [Statement::Create(view)] => self.view(view),
                _ => Err(self.error("its definition is not a CREATE VIEW statement")),
            });
            return relation
                .map_err(|SqlError(_, why)| SqlError(name.span.start, format!("in the view `{}`: {why}", name.value)));
        }
        let topic: TopicFilter = name.value.parse().map_err(|error| self.error(format!("{error}")))?;
        if self.scans.len() == MAX_SCANS {
            return Err(self.error(format!("with its views it reads topics more than {MAX_SCANS} times; split it")));
        }
        let scan = self.scans.len();
        let slot = self.new_slot();
        self.scans.push(ScanDraft {
            topic,
            fields: Vec::new(),
            filter_project: FilterProject::default(),
            outlet: None,
        });
        let branches = vec![Branch { origin: Origin::Scan(scan), slot, steps: Vec::new() }];
        Ok(Relation::Stream(Stream {
            branches,
            shape: self.add_shape(Shape::Items { scan, slot }),
            source_window: None,
        }))
    }

    fn aliased(&mut self, relation: Relation, alias: Option<&TableAlias>) -> Result<Relation, SqlError> {
        self.renamed(relation, &Vec::from_iter(alias.into_iter().flat_map(|alias| &alias.columns).map(|it| &it.name)))
    }

    /// Gives the first columns these names.
    pub(super) fn renamed(&mut self, mut relation: Relation, names: &[&Ident]) -> Result<Relation, SqlError> {
        let Some(last) = names.last() else { return Ok(relation) };
        let own: Vec<&mut String> = match &mut relation {
            Relation::Static { names, .. } => names.iter_mut().collect(),
            Relation::Stream(stream) => match &mut self.shapes[stream.shape] {
                Shape::Listed { outputs, .. } => outputs
                    .iter_mut()
                    .map_while(|it| if let Heading::Named(name) = &mut it.heading { Some(name) } else { None })
                    .collect(),
                _ => Vec::new(),
            },
        };
        if own.len() < names.len() {
            return Err(SqlError(
                last.span.start,
                format!("there are {} names for {} columns", names.len(), own.len()),
            ));
        }
        for (own, name) in own.into_iter().zip(names) {
            own.clone_from(&name.value);
        }
        Ok(relation)
    }

    /// The column with the time of a table's rows.
    pub(super) fn time_of(&mut self, table: usize) -> Option<Term> {
        self.own(self.context.tables[table].shape, TIME)
    }
}
