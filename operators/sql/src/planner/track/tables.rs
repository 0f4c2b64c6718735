//! Which summaries each table of a tracked query keeps, and what the coordinator asks of them.

use std::collections::BTreeMap;

use hourglass_expr::{Arithmetic, Comparison, Lowering, Operator, SqlError, Term};

use super::calls::{Call, one};
use super::sets::SetDraft;
use crate::planner::terms::sides;
use crate::planner::{Lowered, Planner, index_in};
use hourglass_query::track::{Set, Statistic, SummaryKind};

const MAX_TABLES: usize = 6;

/// A measure, with the terms that feed it.
#[derive(Clone, PartialEq)]
pub(super) struct Need {
    pub(super) kind: SummaryKind,
    pub(super) parts: Vec<Vec<Term>>,
    pub(super) factors: Vec<Term>,
}

#[derive(Clone, Default)]
pub(super) struct Table {
    pub(super) keys: Vec<Term>,
    /// Aggregates that need the same summary share it.
    pub(super) needs: Vec<Need>,
}

pub(super) struct Layout {
    pub(super) tables: Vec<Table>,
    /// For each key, its table and its index among that table's keys.
    pub(super) keys: Vec<(usize, usize)>,
    /// Each names a measure by its index in its own table.
    pub(super) statistics: Vec<Statistic>,
}

fn is_count_of_all(call: &Call) -> bool {
    call.kind == (SummaryKind::Totals { is_whole: true }) && call.key == [one()]
}

impl Planner<'_> {
    /// The layout for one stream, with any static tables.
    pub(super) fn lay_out_one(&mut self, keys: Vec<Term>, calls: Vec<Call>) -> Layout {
        let places = (0..keys.len()).map(|at| (0, at)).collect();
        let mut table = Table { keys, needs: Vec::new() };
        let statistic = |Call { mut statistic, kind, key, .. }| {
            let place = index_in(&mut table.needs, Need { kind, parts: vec![key], factors: Vec::new() });
            match &mut statistic {
                Statistic::Total(at)
                | Statistic::Quantile(at, _)
                | Statistic::Histogram(at, ..)
                | Statistic::HeavyHitters(at, _) => *at = place,
                Statistic::Frequency(at, _)
                | Statistic::RangeCount(at, ..)
                | Statistic::Grid(at, ..)
                | Statistic::Wavelets(at, ..) => *at = place,
                Statistic::Distinct(set) => *set = Set::Of(place),
                Statistic::Join(_) => {}
            }
            statistic
        };
        let statistics = calls.into_iter().map(statistic).collect();
        Layout { tables: vec![table], keys: places, statistics }
    }

    /// The layout for a set expression. The table has one [`Need`], and each arm gets a measure of its own for it.
    pub(super) fn lay_out_set(&mut self, keys: Vec<Term>, calls: &[Call], set: &SetDraft) -> Result<Layout, SqlError> {
        if let Some(call) = calls.iter().find(|call| !is_count_of_all(call)) {
            return Err(SqlError(call.at, "of a set, only count(*) can be tracked".into()));
        }
        let row = self.all_of(self.context.tables[0].shape).into_iter().map(|output| output.term).collect();
        let need =
            Need { kind: SummaryKind::Sample { sets: set.windows.len() }, parts: vec![row], factors: Vec::new() };
        let places = (0..keys.len()).map(|at| (0, at)).collect();
        let statistics = vec![Statistic::Distinct(set.set.clone()); calls.len()];
        Ok(Layout { tables: vec![Table { keys, needs: vec![need] }], keys: places, statistics })
    }

    pub(super) fn lay_out_join(
        &mut self,
        lowered: &mut Lowered,
        keys: Vec<Term>,
        calls: Vec<Call>,
    ) -> Result<Layout, SqlError> {
        let count = self.context.tables.len();
        if lowered.joins.iter().any(|join| join.is_outer) {
            return Err(self.error("a LEFT JOIN of streams cannot be tracked"));
        }
        if lowered.joins.len() > count {
            return Err(self.error("join a static table in a subquery, and that to the other streams"));
        }
        if count > MAX_TABLES {
            return Err(self.error(format!("a join of at most {MAX_TABLES} streams can be tracked")));
        }
        self.push_conditions(lowered);
        let edges = self.edges(&lowered.conditions)?;
        let mut layout = Layout { tables: vec![Table::default(); count], keys: Vec::new(), statistics: Vec::new() };
        for key in keys {
            let table = self.table_of(&key).ok_or_else(|| self.error("each key of GROUP BY must be of one table"))?;
            layout.keys.push((table, layout.tables[table].keys.len()));
            layout.tables[table].keys.push(key);
        }
        for call in calls {
            let factors = self.factors(&call).ok_or_else(|| {
                SqlError(
                    call.at,
                    "of a join, only count(*) and a sum such as sum(a.x) or sum(a.x * b.y) can be tracked".into(),
                )
            })?;
            let place = |(number, table): (usize, &mut Table)| {
                let own = edges.iter().zip(0..).filter_map(|(sides, edge)| Some((edge, sides.get(&number)?.clone())));
                let (edges, parts) = own.unzip();
                let factors = factors.iter().filter(|(of, _)| *of == number).map(|(_, term)| term.clone()).collect();
                index_in(&mut table.needs, Need { kind: SummaryKind::Sketch { edges, tables: count }, parts, factors })
            };
            layout.statistics.push(Statistic::Join(layout.tables.iter_mut().enumerate().map(place).collect()));
        }
        Ok(layout)
    }

    fn table_of(&self, term: &Term) -> Option<usize> {
        self.context.tables.iter().position(|table| self.reads(term).is_within(&[table.slot]))
    }

    /// For each pair of joined tables, the join key of each. The joins must form a tree, or no error bound would hold.
    fn edges(&mut self, conditions: &[Term]) -> Result<Vec<BTreeMap<usize, Vec<Term>>>, SqlError> {
        let mut edges = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        let mut islands = Vec::from_iter(0..self.context.tables.len());
        for condition in conditions {
            let equality =
                sides(condition).filter(|(_, operator, _)| *operator == Operator::Compare(Comparison::Equal));
            let Some([(one, left), (other, right)]) = equality.and_then(|(left, _, right)| {
                Some([(self.table_of(&left)?, left), (self.table_of(right)?, right.clone())])
            }) else {
                return Err(self.error("streams can be tracked only where they are joined by `=`, as in ON a.k = b.k"));
            };
            let edge = edges.entry((one.min(other), one.max(other))).or_default();
            let from = islands[one];
            let to = islands[other];
            if edge.is_empty() && from == to {
                return Err(
                    self.error("these conditions join the tables in a ring, which cannot be tracked; leave one out")
                );
            }
            for island in islands.iter_mut().filter(|island| **island == from) {
                *island = to;
            }
            edge.entry(one).or_default().push(left);
            edge.entry(other).or_default().push(right);
        }
        if islands.iter().any(|island| *island != islands[0]) {
            return Err(self.error("each stream must be joined to another by `=`, as in ON a.k = b.k"));
        }
        Ok(edges.into_values().collect())
    }

    /// The weight of a joined row, as a product of terms that each read one table.
    fn factors(&self, call: &Call) -> Option<Vec<(usize, Term)>> {
        let mut rest = call.key.first().filter(|_| matches!(call.statistic, Statistic::Total(_)))?.clone();
        let mut factors = Vec::new();
        loop {
            if let Some(table) = self.table_of(&rest) {
                if rest != one() {
                    factors.push((table, rest));
                }
                return Some(factors);
            }
            let (left, Operator::Arithmetic(Arithmetic::Multiply), right) = sides(&rest)? else { return None };
            factors.push((self.table_of(right)?, right.clone()));
            rest = left;
        }
    }
}
