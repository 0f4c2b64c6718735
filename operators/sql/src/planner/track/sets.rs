//! Set expressions in the FROM of a tracked query. Their arms are read as a UNION ALL is, so that the outer WHERE and
//! GROUP BY reach each of them, and only the coordinator tells them apart.

use hourglass_expr::{Lowering, SqlError};
use sqlparser::ast::{self, Distinct, Query, SetExpr, SetOperator, SetQuantifier};

use crate::planner::shape::Shape;
use crate::planner::{Planner, Relation};
use crate::syntax::Window;
use hourglass_query::track::Set;

pub(in crate::planner) struct SetDraft {
    /// The expression, over the numbers of the arms.
    pub(super) set: Set,
    /// The arm of each branch of the stream.
    pub(super) arms: Vec<usize>,
    pub(super) windows: Vec<Option<Window>>,
}

/// Whether the query removes duplicate rows.
fn is_set(body: &SetExpr) -> bool {
    match body {
        SetExpr::SetOperation { op: SetOperator::Union, set_quantifier: SetQuantifier::All, .. } => false,
        SetExpr::SetOperation { .. } => true,
        SetExpr::Select(select) => select.distinct == Some(Distinct::Distinct),
        SetExpr::Query(query) => is_set(&query.body),
        _ => false,
    }
}

impl Planner<'_> {
    /// Plans a set expression. Returns `None` unless the query is one, in the outermost FROM of a tracked query.
    pub(in crate::planner) fn set_relation(&mut self, query: &Query) -> Result<Option<Relation>, SqlError> {
        if self.context.tracked.is_none() || self.context.scopes.len() > 1 || !is_set(&query.body) {
            return Ok(None);
        }
        let mut arms = Vec::new();
        let set = self.set_of_query(query, &mut arms)?;
        let (arms, windows): (Vec<_>, _) = arms.into_iter().unzip();
        let branches = |arm: &Relation| if let Relation::Stream(stream) = arm { stream.branches.len() } else { 0 };
        let numbers = arms.iter().enumerate().flat_map(|(number, arm)| vec![number; branches(arm)]).collect();
        let Relation::Stream(stream) = self.union(arms)? else { return Err(self.error("this set reads no topic")) };
        // A member of a set has no single time or producer.
        if let Shape::Listed { hidden, .. } = &mut self.shapes[stream.shape] {
            *hidden = None;
        }
        self.context.tracked.get_or_insert_default().set = Some(SetDraft { set, arms: numbers, windows });
        Ok(Some(Relation::Stream(stream)))
    }

    fn set_of_query(&mut self, query: &Query, arms: &mut Vec<(Relation, Option<Window>)>) -> Result<Set, SqlError> {
        if query.with.is_some() || query.order_by.is_some() || query.limit_clause.is_some() {
            return Err(self.error("a set expression takes no WITH, ORDER BY or LIMIT of its own"));
        }
        self.set_of(&query.body, arms)
    }

    fn set_of(&mut self, body: &SetExpr, arms: &mut Vec<(Relation, Option<Window>)>) -> Result<Set, SqlError> {
        self.count_part()?;
        self.deeper(|planner| match body {
            SetExpr::SetOperation { left, op, set_quantifier, right } => {
                let sides = Box::new([planner.set_of(left, arms)?, planner.set_of(right, arms)?]);
                match (op, set_quantifier) {
                    (SetOperator::Union, _) => Ok(Set::Union(sides)),
                    (_, SetQuantifier::All) => Err(planner.error(format!("{op} ALL cannot be tracked; leave ALL out"))),
                    (SetOperator::Intersect, _) => Ok(Set::Intersect(sides)),
                    _ => Ok(Set::Except(sides)),
                }
            }
            SetExpr::Query(query) => planner.set_of_query(query, arms),
            SetExpr::Select(select) => {
                arms.push(planner.arm(select)?);
                Ok(Set::Of(arms.len() - 1))
            }
            _ => Err(planner.error("each side of a set expression is a SELECT from a topic")),
        })
    }

    /// Plans one arm. Its table's window applies to the whole query, so it is removed here and returned.
    fn arm(&mut self, sql: &ast::Select) -> Result<(Relation, Option<Window>), SqlError> {
        let outer = std::mem::take(&mut self.context);
        let arm = self.select(sql, None, false).and_then(|mut lowered| {
            let window = self.context.tables.first_mut().and_then(|table| table.window.take());
            lowered.select.is_distinct = false;
            Ok((self.plan_select(lowered)?, window))
        });
        self.context = outer;
        arm
    }
}
