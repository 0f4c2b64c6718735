//! The rows of a block: grouping, DISTINCT, ORDER BY and LIMIT.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::ops::ControlFlow;

use hourglass_hcdl::expr::{Scalar, Scope};

use super::fold::{blank, merge_all};
use super::interpret::{Frame, View, Visitor};
use super::rows::{EVERYWHERE, Key, Rows, order_of, weight_of};
use super::{Cells, Context, Library};
use crate::program::{Body, CellTerms, Fold, Grouping, Row, Select, Sort, Step, floor};

impl Grouping {
    pub(crate) fn cell_terms(&self) -> CellTerms {
        let (distinct, plain): (Vec<_>, Vec<_>) = self.aggregates.iter().partition(|aggregate| aggregate.is_distinct);
        let keys = self.keys.iter().chain(distinct.into_iter().map(|aggregate| &aggregate.argument));
        (keys.cloned().collect(), plain.into_iter().map(|it| (it.fold, it.argument.clone())).collect())
    }

    /// The keys and aggregates of one group, from its cells.
    fn row_of(&self, folds: &[Fold], cells: &[(Key<'static>, Row)]) -> Row {
        let mut row = Row::with_capacity(self.keys.len() + self.aggregates.len());
        row.extend(cells.first().into_iter().flat_map(|(key, _)| key.0.iter().take(self.keys.len()).cloned()));
        let mut state = blank(folds.iter().copied());
        cells.iter().for_each(|(_, part)| merge_all(folds, &mut state, part));
        let (mut at, mut column) = (0, self.keys.len());
        for aggregate in &self.aggregates {
            let fold = aggregate.fold;
            if aggregate.is_distinct {
                let mut values = Vec::from_iter(cells.iter().filter_map(|(key, _)| key.0.get(column)));
                values.sort_by(|one, other| one.order(other));
                values.dedup_by(|one, other| one.order(other).is_eq());
                let mut own = blank([fold].into_iter());
                values.into_iter().for_each(|value| _ = fold.add(&mut own, value.borrowed(), 1));
                row.push(fold.result(&own));
                column += 1;
            } else {
                row.push(fold.result(&state[at..at + fold.width()]));
                at += fold.width();
            }
        }
        row
    }
}

impl<'a> Frame<'a> {
    /// `wanted` rows may be enough. With `skips_empty`, aggregates of no rows at all give no row.
    pub(super) fn evaluate(&'a self, block: usize, wanted: u64, skips_empty: bool) -> Vec<Row> {
        self.context.deeper(|| match self.context.library.blocks.get(&block).map(|block| &block.body) {
            _ if self.context.burn().is_break() => Vec::new(),
            Some(Body::Select(select)) => self.select(select, wanted, skips_empty),
            Some(Body::Union(arms)) => arms.iter().flat_map(|arm| self.evaluate(*arm, wanted, false)).collect(),
            Some(Body::Values(rows)) => rows.iter().map(|terms| self.row_of(terms)).collect(),
            None => Vec::new(),
        })
    }

    fn select(&'a self, select: &'a Select, wanted: u64, skips_empty: bool) -> Vec<Row> {
        let enough = select.offset.saturating_add(select.limit.unwrap_or(u64::MAX).min(wanted));
        let (mut rows, mut seen): (Vec<(Row, Row)>, _) = (Vec::new(), BTreeSet::new());
        let visit: &mut Visitor<'_> = &mut |frame| {
            let row = frame.row_of(&select.outputs);
            if select.is_distinct && !seen.insert(Key(row.clone())) {
                return ControlFlow::Continue(());
            }
            frame.keep(weight_of(&row))?;
            rows.push((select.order.iter().map(|sort| frame.value(&sort.term).owned()).collect(), row));
            if select.order.is_empty() && rows.len() as u64 >= enough {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        _ = match &select.grouping {
            Some(grouping) => self.group(select, grouping, skips_empty, visit),
            None => self.walk(&select.steps, visit),
        };
        if !select.order.is_empty() {
            // Ties go by the columns, so that the top rows do not depend on the order in which items came.
            rows.sort_by(|one, other| sorted(&select.order, &one.0, &other.0).then_with(|| order_of(&one.1, &other.1)));
        }
        let size = |count: u64| usize::try_from(count).unwrap_or(usize::MAX);
        rows.into_iter().take(size(enough)).skip(size(select.offset)).map(|(_, row)| row).collect()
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
                let ((keys, folds), mut cells) = (grouping.cell_terms(), Cells::default());
                self.walk(&select.steps, &mut |frame| frame.keep(cells.add(frame, &keys, &folds, 1)))?;
                own = cells.into_pairs().collect();
                &own
            }
        };
        let folds = Vec::from_iter(grouping.aggregates.iter().filter(|it| !it.is_distinct).map(|it| it.fold));
        let width = grouping.keys.len();
        let groups = cells.chunk_by(|(one, _), (other, _)| {
            one.0.iter().zip(&other.0).take(width).all(|(one, other)| one.order(other).is_eq())
        });
        let nothing = (cells.is_empty() && width == 0 && !skips_empty).then_some(&[][..]);
        groups.chain(nothing).try_for_each(|cells| {
            self.context.burn()?;
            let row = grouping.row_of(&folds, cells);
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
pub(super) fn keep_the_top(rows: &mut Rows, width: i64, block: usize, library: &Library) {
    let Some(Body::Select(select)) = library.blocks.get(&block).map(|block| &block.body) else { return };
    let ([Step::Join(join)], Some(limit)) = (&select.steps[..], select.limit) else { return };
    let context = Context::new(library, u64::MAX, u64::MAX);
    let mut ranked = Vec::from_iter(rows.within(EVERYWHERE).map(|(place, row)| {
        let frame = Frame::first(&context, join.slot, row);
        let keys = Row::from_iter(select.order.iter().map(|sort| frame.value(&sort.term).owned()));
        (*place, keys, if select.order.is_empty() { Row::new() } else { frame.row_of(&select.outputs) })
    }));
    let enough = usize::try_from(limit.saturating_add(select.offset)).unwrap_or(usize::MAX);
    for slice in ranked.chunk_by_mut(|one, other| floor(one.0.0, width) == floor(other.0.0, width)) {
        slice.sort_by(|one, other| sorted(&select.order, &one.1, &other.1).then_with(|| order_of(&one.2, &other.2)));
        slice.iter().skip(enough).for_each(|(place, ..)| rows.remove(*place));
    }
}

fn sorted(order: &[Sort], one: &[Scalar<'_>], other: &[Scalar<'_>]) -> Ordering {
    let mut orders = order.iter().zip(one.iter().zip(other)).map(|(sort, (one, other))| {
        let is_reversed = if one.is_null() || other.is_null() { !sort.nulls_first } else { sort.is_descending };
        if is_reversed { other.order(one) } else { one.order(other) }
    });
    orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}
