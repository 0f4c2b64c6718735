//! The rows of a block: grouping, DISTINCT, ORDER BY and LIMIT.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::ops::ControlFlow;

use hourglass_expr::{Scalar, Scope};

use super::fold::{blank, merge_all};
use super::interpret::{Frame, View, Visitor};
use super::rows::{EVERYWHERE, Key, Rows, memory_of, order_of};
use super::{Cells, Context, Library};
use crate::program::{Aggregate, Body, CellTerms, Fold, Grouping, Row, Select, Sort, Source, Step, floor};

/// The values that a row is sorted by, and the row.
pub(crate) type Ranked = (Row, Row);

impl Grouping {
    pub fn cell_terms(&self) -> CellTerms {
        let (distinct, plain): (Vec<_>, Vec<_>) = self.aggregates.iter().partition(|aggregate| aggregate.is_distinct);
        let keys = self.keys.iter().chain(distinct.into_iter().map(|aggregate| &aggregate.argument));
        (keys.cloned().collect(), plain.into_iter().map(|it| (it.fold, it.argument.clone())).collect())
    }

    /// The aggregates in a group's state, with the DISTINCT ones last, and the number of those that are not DISTINCT.
    pub(crate) fn folds(&self) -> (Vec<Fold>, usize) {
        let of_kind = |is_distinct| self.aggregates.iter().filter(move |it| it.is_distinct == is_distinct);
        (of_kind(false).chain(of_kind(true)).map(|it| it.fold).collect(), of_kind(false).count())
    }

    /// The keys and the state of each group, from cells in the order of their keys.
    pub(crate) fn groups<'c>(&'c self, cells: &'c [(Key<'static>, Row)]) -> impl Iterator<Item = (Row, Row)> {
        let width = self.keys.len();
        let (folds, plain) = self.folds();
        let groups = cells.chunk_by(move |(one, _), (other, _)| {
            one.0.iter().zip(&other.0).take(width).all(|(one, other)| one.order(other).is_eq())
        });
        groups.map(move |cells| {
            let mut keys = Row::with_capacity(width + folds.len());
            keys.extend(cells[0].0.0.iter().take(width).cloned());
            let mut state = blank(folds[..plain].iter().copied());
            for (_, part) in cells.iter() {
                merge_all(&folds[..plain], &mut state, part);
            }
            for (column, fold) in (width..).zip(&folds[plain..]) {
                let mut values = Vec::from_iter(cells.iter().filter_map(|(key, _)| key.0.get(column)));
                values.sort_by(|one, other| one.order(other));
                values.dedup_by(|one, other| one.order(other).is_eq());
                let mut own = blank([*fold].into_iter());
                for value in values {
                    fold.add(&mut own, value.borrowed(), 1);
                }
                state.extend(own);
            }
            (keys, state)
        })
    }

    /// The state of a cell's aggregates that are not DISTINCT, before any row is added.
    pub(crate) fn blank_cell(&self) -> Row {
        blank(self.aggregates.iter().filter(|it| !it.is_distinct).map(|it| it.fold))
    }

    /// The one group that an aggregate without GROUP BY has when there are no rows.
    pub(crate) fn empty_group(&self) -> Option<(Row, Row)> {
        self.keys.is_empty().then(|| (Row::new(), blank(self.folds().0.into_iter())))
    }

    /// A group's keys, and then its aggregates.
    fn row_of(&self, mut row: Row, state: &[Scalar<'static>]) -> Row {
        let plain = self.aggregates.iter().filter(|it| !it.is_distinct);
        let mut next = [0, plain.map(|it| it.fold.width()).sum()];
        for Aggregate { fold, is_distinct, .. } in &self.aggregates {
            let at = &mut next[usize::from(*is_distinct)];
            row.push(fold.result(&state[*at..*at + fold.width()]));
            *at += fold.width();
        }
        row
    }
}

impl Select {
    /// How many of the first rows OFFSET and LIMIT need, if the caller wants at most `wanted`.
    pub(super) fn enough(&self, wanted: u64) -> u64 {
        self.offset.saturating_add(self.limit.unwrap_or(u64::MAX).min(wanted))
    }

    fn sort_keys<'a>(&'a self, frame: &'a Frame<'a>) -> Row {
        self.order.iter().map(|sort| frame.value(&sort.term).sort_key().owned()).collect()
    }

    /// Ties are broken by the output columns, so that the top rows do not depend on the order in which items came.
    pub(super) fn compare(&self, one: &Ranked, other: &Ranked) -> Ordering {
        sorted(&self.order, &one.0, &other.0).then_with(|| order_of(&one.1, &other.1))
    }
}

/// What a SELECT does with all of its rows together: DISTINCT, ORDER BY, OFFSET and LIMIT.
pub(crate) struct Ranking<'a>(&'a Select);

impl<'a> Ranking<'a> {
    pub(crate) fn of(select: &'a Select) -> Option<Ranking<'a>> {
        let ranks = select.is_distinct || !select.order.is_empty() || select.offset > 0 || select.limit.is_some();
        ranks.then_some(Ranking(select))
    }

    pub(crate) fn compare(&self, one: &Ranked, other: &Ranked) -> Ordering {
        self.0.compare(one, other)
    }

    pub(crate) fn is_repeat(&self, row: &Ranked, previous: Option<&Ranked>) -> bool {
        self.0.is_distinct && previous.is_some_and(|previous| self.compare(row, previous).is_eq())
    }

    /// The ranks of the rows that are emitted, counted from 0.
    pub(crate) fn emitted_ranks(&self) -> std::ops::Range<u64> {
        self.0.offset..self.0.enough(u64::MAX)
    }
}

impl<'a> Frame<'a> {
    /// Evaluates a block, and may stop after `wanted` rows. With `skips_empty`, an aggregate over no rows gives no row.
    pub(super) fn evaluate(&'a self, block: usize, wanted: u64, skips_empty: bool) -> Vec<Row> {
        self.context.deeper(|| match self.context.library.blocks.get(&block).map(|block| &block.body) {
            _ if self.context.spend_fuel().is_break() => Vec::new(),
            Some(Body::Select(select)) => self.select(select, wanted, skips_empty),
            Some(Body::Union(arms)) => arms.iter().flat_map(|arm| self.evaluate(*arm, wanted, false)).collect(),
            Some(Body::Values(rows)) => rows.iter().map(|terms| self.row_of(terms)).collect(),
            None => Vec::new(),
        })
    }

    fn select(&'a self, select: &'a Select, wanted: u64, skips_empty: bool) -> Vec<Row> {
        let enough = select.enough(wanted);
        let mut rows = self.gather(select, enough, |visit| match &select.grouping {
            Some(grouping) => self.group(select, grouping, skips_empty, visit),
            None => self.walk(&select.steps, visit),
        });
        if !select.order.is_empty() {
            rows.sort_by(|one, other| select.compare(one, other));
        }
        let size = |count: u64| usize::try_from(count).unwrap_or(usize::MAX);
        rows.into_iter().take(size(enough)).skip(size(select.offset)).map(|(_, row)| row).collect()
    }

    /// Collects the rows that `source` visits, unsorted.
    pub(super) fn gather(
        &'a self,
        select: &'a Select,
        enough: u64,
        source: impl FnOnce(&mut Visitor<'_>) -> ControlFlow<()>,
    ) -> Vec<Ranked> {
        let mut rows: Vec<Ranked> = Vec::new();
        let mut seen = BTreeSet::new();
        let visit: &mut Visitor<'_> = &mut |frame| {
            let row = frame.row_of(&select.outputs);
            if select.is_distinct && !seen.insert(Key(row.clone())) {
                return ControlFlow::Continue(());
            }
            frame.keep(memory_of(&row))?;
            rows.push((select.sort_keys(frame), row));
            if select.order.is_empty() && rows.len() as u64 >= enough {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        _ = source(visit);
        rows
    }

    fn group(
        &'a self,
        select: &'a Select,
        grouping: &'a Grouping,
        skips_empty: bool,
        visit: &mut Visitor<'_>,
    ) -> ControlFlow<()> {
        let own: Vec<_>;
        let cells = match grouping.summary.and_then(|table| self.context.views.get(table)) {
            Some(View::Cells(cells)) => cells,
            _ => {
                let mut cells = Cells::default();
                self.fold_rows(select, grouping, &mut cells)?;
                own = cells.into_pairs().collect();
                &own
            }
        };
        let nothing = if cells.is_empty() && !skips_empty { grouping.empty_group() } else { None };
        self.visit_groups(grouping, grouping.groups(cells).chain(nothing), visit)
    }

    /// Aggregates a SELECT's rows into `cells`, or merges its cells if they are on disk.
    pub(super) fn fold_rows(&'a self, select: &'a Select, grouping: &Grouping, cells: &mut Cells) -> ControlFlow<()> {
        if let Some(table) = grouping.summary
            && let Some(View::Stored(stored, times)) = self.context.views.get(table)
        {
            let (folds, plain) = grouping.folds();
            return self.context.require(stored.scan(Source::Table(table), *times, None, &mut |key, state| {
                self.context.spend_fuel()?;
                self.keep(cells.merge_one(&folds[..plain], Key(key), state))
            }));
        }
        let (keys, folds) = grouping.cell_terms();
        self.walk(&select.steps, &mut |frame| frame.keep(cells.add(frame, &keys, &folds, 1)))
    }

    pub(super) fn visit_groups(
        &'a self,
        grouping: &'a Grouping,
        mut groups: impl Iterator<Item = (Row, Row)>,
        visit: &mut Visitor<'_>,
    ) -> ControlFlow<()> {
        groups.try_for_each(|(keys, state)| {
            self.context.spend_fuel()?;
            let row = grouping.row_of(keys, &state);
            let frame = self.with(grouping.slot, &row);
            if grouping.having.iter().all(|having| frame.holds(having)) {
                visit(&frame)
            } else {
                ControlFlow::Continue(())
            }
        })
    }
}

/// Drops the rows that a block's LIMIT would leave out of their own slice, and so out of every window.
pub(super) fn prune_to_top(rows: &mut Rows, width: i64, block: usize, library: &Library) {
    let Some(Body::Select(select)) = library.blocks.get(&block).map(|block| &block.body) else { return };
    let ([Step::Join(join)], Some(limit)) = (&select.steps[..], select.limit) else { return };
    let context = Context::new(library, u64::MAX, u64::MAX);
    let mut ranked = Vec::from_iter(rows.within(EVERYWHERE).map(|(place, row)| {
        let frame = Frame::first(&context, join.slot, row);
        let keys = select.sort_keys(&frame);
        (*place, keys, if select.order.is_empty() { Row::new() } else { frame.row_of(&select.outputs) })
    }));
    let enough = usize::try_from(limit.saturating_add(select.offset)).unwrap_or(usize::MAX);
    for slice in ranked.chunk_by_mut(|one, other| floor(one.0.0, width) == floor(other.0.0, width)) {
        slice.sort_by(|one, other| sorted(&select.order, &one.1, &other.1).then_with(|| order_of(&one.2, &other.2)));
        for (place, ..) in slice.iter().skip(enough) {
            rows.remove(*place);
        }
    }
}

fn sorted(order: &[Sort], one: &[Scalar<'_>], other: &[Scalar<'_>]) -> Ordering {
    let mut orders = order.iter().zip(one.iter().zip(other)).map(|(sort, (one, other))| {
        let is_reversed = if one.is_null() || other.is_null() { !sort.nulls_first } else { sort.is_descending };
        if is_reversed { other.order(one) } else { one.order(other) }
    });
    orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}
