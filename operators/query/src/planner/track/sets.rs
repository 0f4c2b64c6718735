//! Set expressions in the FROM of a tracked query. Their arms are read as a UNION ALL is, so that the outer WHERE and
//! GROUP BY reach each of them, and only the coordinator tells them apart.

use hourglass_expr::{Flaw, Lowering};
use sqlparser::ast::{self, Distinct, Query, SetExpr, SetOperator, SetQuantifier};

use crate::planner::shape::Shape;
use crate::planner::{Planner, Relation};
use crate::sql::Window;
use crate::track::Set;

pub(in crate::planner) struct SetDraft {
    /// Over the numbers of the arms.
    pub(super) set: Set,
    /// For each strand of the stream, its arm.
    pub(super) arms: Vec<usize>,
    pub(super) windows: Vec<Option<Window>>,
}

/// Whether each row counts once, however often it comes.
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
    /// `None` unless it is a set, in a tracked query's own FROM.
    pub(in crate::planner) fn set_relation(&mut self, query: &Query) -> Result<Option<Relation>, Flaw> {
        if self.nest.tracked.is_none() || self.nest.scopes.len() > 1 || !is_set(&query.body) {
            return Ok(None);
        }
        let mut arms = Vec::new();
        let set = self.set_of_query(query, &mut arms)?;
        let (arms, windows): (Vec<_>, _) = arms.into_iter().unzip();
        let strands = |arm: &Relation| if let Relation::Stream(stream) = arm { stream.strands.len() } else { 0 };
        let numbers = arms.iter().enumerate().flat_map(|(number, arm)| vec![number; strands(arm)]).collect();
        let Relation::Stream(stream) = self.union(arms)? else { return Err(self.flaw("this set reads no topic")) };
        // A value of a set has no one time or producer.
        if let Shape::Listed { hidden, .. } = &mut self.shapes[stream.shape] {
            *hidden = None;
        }
        self.nest.tracked.get_or_insert_default().set = Some(SetDraft { set, arms: numbers, windows });
        Ok(Some(Relation::Stream(stream)))
    }

    fn set_of_query(&mut self, query: &Query, arms: &mut Vec<(Relation, Option<Window>)>) -> Result<Set, Flaw> {
        if query.with.is_some() || query.order_by.is_some() || query.limit_clause.is_some() {
            return Err(self.flaw("a set expression takes no WITH, ORDER BY or LIMIT of its own"));
        }
        self.set_of(&query.body, arms)
    }

    fn set_of(&mut self, body: &SetExpr, arms: &mut Vec<(Relation, Option<Window>)>) -> Result<Set, Flaw> {
        self.count_part()?;
        self.deeper(|planner| match body {
            SetExpr::SetOperation { left, op, set_quantifier, right } => {
                let sides = Box::new([planner.set_of(left, arms)?, planner.set_of(right, arms)?]);
                match (op, set_quantifier) {
                    (SetOperator::Union, _) => Ok(Set::Union(sides)),
                    (_, SetQuantifier::All) => Err(planner.flaw(format!("{op} ALL cannot be tracked; leave ALL out"))),
                    (SetOperator::Intersect, _) => Ok(Set::Intersect(sides)),
                    _ => Ok(Set::Except(sides)),
                }
            }
            SetExpr::Query(query) => planner.set_of_query(query, arms),
            SetExpr::Select(select) => {
                arms.push(planner.arm(select)?);
                Ok(Set::Of(arms.len() - 1))
            }
            _ => Err(planner.flaw("each side of a set expression is a SELECT from a topic")),
        })
    }

    /// Its table's window is the whole query's, so it is taken off here.
    fn arm(&mut self, sql: &ast::Select) -> Result<(Relation, Option<Window>), Flaw> {
        let outer = std::mem::take(&mut self.nest);
        let arm = self.select(sql, None, false).and_then(|mut lowered| {
            let window = self.nest.tables.first_mut().and_then(|table| table.window.take());
            lowered.select.is_distinct = false;
            Ok((self.settle(lowered)?, window))
        });
        self.nest = outer;
        arm
    }
}
