//! Orders a SELECT's tables and conditions, and pushes conditions and aggregates down to the streams.

use hourglass_expr::{Comparison, Operator, Term};

use super::terms::{Parts, sides};
use super::{Lowered, Planner};
use crate::syntax::Unit;
use hourglass_query::program::{Body, Join, Select, Source, Step};

impl Lowered {
    pub(super) fn tables(&self) -> impl Iterator<Item = (usize, &Join)> {
        self.joins
            .iter()
            .filter_map(|join| if let Source::Table(table) = join.source { Some((table, join)) } else { None })
    }

    /// Whether the SELECT needs all its input at once: it groups, sorts, limits or removes duplicates.
    pub(super) fn needs_all_rows(&self) -> bool {
        let Select { grouping, is_distinct, order, offset, limit, .. } = &self.select;
        grouping.is_some() || *is_distinct || !order.is_empty() || *offset > 0 || limit.is_some()
    }
}

impl Planner<'_> {
    /// Makes a block of the SELECT. `may_summarise` is false if the rows themselves are needed, so that aggregates must
    /// not be pushed down.
    pub(super) fn block_of(&mut self, mut lowered: Lowered, may_summarise: bool) -> usize {
        if !(may_summarise && self.summarise(&mut lowered)) {
            self.push_conditions(&mut lowered);
            lowered.select.steps = self.arrange(&lowered, None);
        }
        self.add_block(Body::Select(Box::new(lowered.select)))
    }

    /// Pushes the conditions that concern one table down to its streams. A window of rows is exempt, since it counts
    /// rows before any condition.
    pub(super) fn push_conditions(&mut self, lowered: &mut Lowered) {
        for join in &mut lowered.joins {
            let Source::Table(table) = join.source else { continue };
            if self.context.tables[table].window.is_none_or(|window| window.unit != Unit::Rows) {
                let conditions = if join.is_outer { &mut join.on } else { &mut lowered.conditions };
                let own = Vec::from_iter(conditions.extract_if(.., |term| self.reads(term).is_within(&[join.slot])));
                self.context.tables[table].steps.extend(own.into_iter().map(Step::Keep));
            }
        }
    }

    /// If the SELECT is driven by one stream and otherwise has only static tables, returns that stream's table and the
    /// steps after it.
    pub(super) fn steps_after_stream(&self, lowered: &Lowered) -> Option<(usize, Vec<Step>)> {
        let [(table, _)] = Vec::from_iter(lowered.tables().filter(|(_, join)| !join.is_outer))[..] else { return None };
        let steps = self.arrange(lowered, Some(table)).split_off(1);
        (lowered.tables().count() == 1).then_some((table, steps))
    }

    /// Pushes the joins and partial aggregates down to the streams, if they depend on nothing else. Returns whether it
    /// did.
    fn summarise(&mut self, lowered: &mut Lowered) -> bool {
        let Some((table, mut steps)) = self.steps_after_stream(lowered) else { return false };
        let (Some(grouping), Some(window)) = (&lowered.select.grouping, self.context.tables[table].window) else {
            return false;
        };
        let slots = Vec::from_iter(lowered.joins.iter().map(|join| join.slot));
        let (keys, folds) = grouping.cell_terms();
        let is_own = |term: &Term| self.reads(term).is_within(&slots);
        let terms = keys.iter().chain(folds.iter().map(|(_, argument)| argument));
        if window.unit != Unit::Micros
            || !Parts::of_steps(&mut steps).terms.into_iter().map(|it| &*it).chain(terms).all(is_own)
        {
            return false;
        }
        let draft = &mut self.context.tables[table];
        draft.steps = steps;
        draft.cells = Some((keys, folds));
        if let Some(grouping) = &mut lowered.select.grouping {
            // The node needs only the number of keys and aggregates, and not their terms.
            let terms = grouping.keys.iter_mut().chain(grouping.aggregates.iter_mut().map(|it| &mut it.argument));
            for term in terms {
                *term = Term::Literal(Default::default());
            }
            grouping.summary = Some(table);
        }
        true
    }

    /// The steps of the SELECT: its tables in the written order, except that `first` comes first, and each condition as
    /// early as possible.
    pub(super) fn arrange(&self, lowered: &Lowered, first: Option<usize>) -> Vec<Step> {
        let mut joins = lowered.joins.clone();
        if let Some(at) = joins.iter().position(|join| Some(join.source) == first.map(Source::Table)) {
            joins[..=at].rotate_right(1);
        }
        let mut unbound = Vec::from_iter(joins.iter().map(|join| join.slot));
        let mut conditions = Vec::from_iter(lowered.conditions.iter().map(|term| (self.reads(term), term)));
        let mut steps = Vec::new();
        for mut join in joins {
            unbound.remove(0);
            let ready = conditions.extract_if(.., |(reads, _)| unbound.iter().all(|slot| !reads.slots.contains(slot)));
            // A subquery is expensive, so the other conditions go first.
            let (expensive, cheap): (Vec<_>, Vec<_>) = ready.partition(|(reads, _)| reads.streams);
            let ready = Vec::from_iter(cheap.into_iter().chain(expensive).map(|(_, term)| term.clone()));
            join.probe =
                if join.is_outer { &join.on } else { &ready }.iter().find_map(|term| self.probe(term, join.slot));
            steps.push(Step::Join(join));
            steps.extend(ready.into_iter().map(Step::Keep));
        }
        steps.extend(conditions.into_iter().map(|(_, term)| Step::Keep(term.clone())));
        steps
    }

    fn probe(&self, condition: &Term, slot: usize) -> Option<(usize, Term)> {
        let (left, Operator::Compare(Comparison::Equal), right) = sides(condition)? else { return None };
        [(&left, right), (right, &left)].into_iter().find_map(|sides| match sides {
            (Term::Column(column), other) if column.row == slot && !self.reads(other).slots.contains(&slot) => {
                Some((column.index, other.clone()))
            }
            _ => None,
        })
    }
}
