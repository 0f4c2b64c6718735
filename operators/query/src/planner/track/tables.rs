//! Which summaries each table of a tracked query keeps, and what the coordinator asks of them.

use std::collections::BTreeMap;

use hourglass_expr::{Arithmetic, Comparison, Flaw, Lowering, Operator, Term};

use super::calls::{Call, one};
use super::sets::SetDraft;
use crate::planner::terms::sides;
use crate::planner::{Lowered, Planner, index_in};
use crate::track::{Ask, Family, Set};

const MAX_TABLES: usize = 6;

/// A measure, with the terms that feed it.
#[derive(Clone, PartialEq)]
pub(super) struct Need {
    pub(super) family: Family,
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
    /// For each key, its table and its place there.
    pub(super) keys: Vec<(usize, usize)>,
    /// Each names a measure by its place in its own table.
    pub(super) asks: Vec<Ask>,
}

fn is_count_of_all(call: &Call) -> bool {
    call.family == (Family::Totals { is_whole: true }) && call.key == [one()]
}

impl Planner<'_> {
    /// One stream, with any static tables.
    pub(super) fn lay_out_one(&mut self, keys: Vec<Term>, calls: Vec<Call>) -> Layout {
        let places = (0..keys.len()).map(|at| (0, at)).collect();
        let mut table = Table { keys, needs: Vec::new() };
        let ask = |Call { mut ask, family, key, .. }| {
            let place = index_in(&mut table.needs, Need { family, parts: vec![key], factors: Vec::new() });
            match &mut ask {
                Ask::Total(at) | Ask::Quantile(at, _) | Ask::Histogram(at, ..) | Ask::HeavyHitters(at, _) => {
                    *at = place
                }
                Ask::Frequency(at, _) | Ask::RangeCount(at, ..) | Ask::Grid(at, ..) | Ask::Wavelets(at, ..) => {
                    *at = place
                }
                Ask::Distinct(set) => *set = Set::Of(place),
                Ask::Join(_) => {}
            }
            ask
        };
        let asks = calls.into_iter().map(ask).collect();
        Layout { tables: vec![table], keys: places, asks }
    }

    /// The table has one need, and each arm a measure of its own for it.
    pub(super) fn lay_out_set(&mut self, keys: Vec<Term>, calls: &[Call], set: &SetDraft) -> Result<Layout, Flaw> {
        if let Some(call) = calls.iter().find(|call| !is_count_of_all(call)) {
            return Err(Flaw(call.at, "of a set, only count(*) can be tracked".into()));
        }
        let row = self.all_of(self.nest.tables[0].shape).into_iter().map(|output| output.term).collect();
        let need = Need { family: Family::Sample { sets: set.windows.len() }, parts: vec![row], factors: Vec::new() };
        let (places, asks) =
            ((0..keys.len()).map(|at| (0, at)).collect(), vec![Ask::Distinct(set.set.clone()); calls.len()]);
        Ok(Layout { tables: vec![Table { keys, needs: vec![need] }], keys: places, asks })
    }

    pub(super) fn lay_out_join(
        &mut self,
        lowered: &mut Lowered,
        keys: Vec<Term>,
        calls: Vec<Call>,
    ) -> Result<Layout, Flaw> {
        let count = self.nest.tables.len();
        match () {
            () if lowered.joins.iter().any(|join| join.is_outer) => {
                Err("a LEFT JOIN of streams cannot be tracked".to_owned())
            }
            () if lowered.joins.len() > count => {
                Err("join a static table in a subquery, and that to the other streams".to_owned())
            }
            () if count > MAX_TABLES => Err(format!("a join of at most {MAX_TABLES} streams can be tracked")),
            () => Ok(()),
        }
        .map_err(|why| self.flaw(why))?;
        self.push_conditions(lowered);
        let edges = self.edges(&lowered.conditions)?;
        let mut layout = Layout { tables: vec![Table::default(); count], keys: Vec::new(), asks: Vec::new() };
        for key in keys {
            let table = self.table_of(&key).ok_or_else(|| self.flaw("each key of GROUP BY must be of one table"))?;
            layout.keys.push((table, layout.tables[table].keys.len()));
            layout.tables[table].keys.push(key);
        }
        for call in calls {
            let factors = self.factors(&call).ok_or_else(|| {
                Flaw(
                    call.at,
                    "of a join, only count(*) and a sum such as sum(a.x) or sum(a.x * b.y) can be tracked".into(),
                )
            })?;
            let place = |(number, table): (usize, &mut Table)| {
                let own = edges.iter().zip(0..).filter_map(|(sides, edge)| Some((edge, sides.get(&number)?.clone())));
                let (edges, parts) = own.unzip();
                let factors = factors.iter().filter(|(of, _)| *of == number).map(|(_, term)| term.clone()).collect();
                index_in(&mut table.needs, Need { family: Family::Sketch { edges, tables: count }, parts, factors })
            };
            layout.asks.push(Ask::Join(layout.tables.iter_mut().enumerate().map(place).collect()));
        }
        Ok(layout)
    }

    fn table_of(&self, term: &Term) -> Option<usize> {
        self.nest.tables.iter().position(|table| self.reads(term).is_within(&[table.slot]))
    }

    /// For each pair of tables that are joined, the key of each. They must make a tree, or no bound would hold.
    fn edges(&mut self, conditions: &[Term]) -> Result<Vec<BTreeMap<usize, Vec<Term>>>, Flaw> {
        let mut edges = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        let mut islands = Vec::from_iter(0..self.nest.tables.len());
        for condition in conditions {
            let equality =
                sides(condition).filter(|(_, operator, _)| *operator == Operator::Compare(Comparison::Equal));
            let Some([(one, left), (other, right)]) = equality.and_then(|(left, _, right)| {
                Some([(self.table_of(&left)?, left), (self.table_of(right)?, right.clone())])
            }) else {
                return Err(self.flaw("streams can be tracked only where they are joined by `=`, as in ON a.k = b.k"));
            };
            let (edge, (from, to)) =
                (edges.entry((one.min(other), one.max(other))).or_default(), (islands[one], islands[other]));
            if edge.is_empty() && from == to {
                return Err(
                    self.flaw("these conditions join the tables in a ring, which cannot be tracked; leave one out")
                );
            }
            islands.iter_mut().filter(|island| **island == from).for_each(|island| *island = to);
            edge.entry(one).or_default().push(left);
            edge.entry(other).or_default().push(right);
        }
        if islands.iter().any(|island| *island != islands[0]) {
            return Err(self.flaw("each stream must be joined to another by `=`, as in ON a.k = b.k"));
        }
        Ok(edges.into_values().collect())
    }

    /// What a joined row counts for, as a product of terms that are each of one table.
    fn factors(&self, call: &Call) -> Option<Vec<(usize, Term)>> {
        let (mut rest, mut factors) =
            (call.key.first().filter(|_| matches!(call.ask, Ask::Total(_)))?.clone(), Vec::new());
        loop {
            if let Some(table) = self.table_of(&rest) {
                factors.extend((rest != one()).then_some((table, rest)));
                return Some(factors);
            }
            let (left, Operator::Arithmetic(Arithmetic::Multiply), right) = sides(&rest)? else { return None };
            factors.push((self.table_of(right)?, right.clone()));
            rest = left;
        }
    }
}
