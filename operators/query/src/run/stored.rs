//! Evaluates a window or an event whose tables are on disk.
//!
//! Each evaluation here changes nothing. If it needs something that is not on disk yet, it stops with a [`Need`], and the
//! caller builds that and evaluates again.

use std::ops::ControlFlow;

use hourglass_expr::{Column, Scalar, Term};
use serde::{Deserialize, Serialize};

use super::evaluation::Evaluation;
use super::interpret::View;
use super::rows::{EVERYWHERE, Key, Rows};
use super::{Cause, Cells, Frame, Ranked, Work};
use crate::program::{ALL_TIMES, Driver, Grouping, Node, Row, Select, Source, Times};

/// A node's tables, and the results of its uncorrelated subqueries.
pub(crate) trait Stored {
    /// Visits the rows, or the keys and states of the cells, at these times. With a probe, it may leave out rows whose
    /// column does not equal the value.
    fn scan(
        &self,
        source: Source,
        times: Times,
        probe: Option<Probe<'_>>,
        visit: &mut dyn FnMut(Row, Row) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, Need>;

    /// A few values of a subquery's first column, which give the same answer as all of them to any question but
    /// `= ANY`.
    fn representatives(&self, block: usize) -> Result<Vec<Row>, Need>;
}

/// A column, the value that it must equal, and the term that gave the value.
#[derive(Clone, Copy)]
pub(crate) struct Probe<'a> {
    pub(crate) column: usize,
    pub(crate) value: &'a Scalar<'a>,
    pub(crate) term: &'a Term,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Need {
    /// The rows of this block.
    Subquery(usize),
    /// An index on a column. `probed_by` is the column that the wanted values come from, if they come from one.
    Index { source: Source, column: usize, probed_by: Option<Column> },
}

/// A window, and the limits of one evaluation of a part of it.
pub(crate) struct StoredWindow<'a> {
    pub(crate) node: &'a Node,
    pub(crate) window: (i64, i64),
    pub(crate) stored: &'a dyn Stored,
    pub(crate) fuel: u64,
    pub(crate) room: u64,
}

/// One of the node's tables, and the rows that stand in for it.
type Batch = Option<(usize, Vec<Row>)>;

impl StoredWindow<'_> {
    fn evaluate<T>(
        &self,
        batch: Batch,
        work: &mut Work<'_>,
        evaluate: impl for<'f> FnOnce(&'f Frame<'f>) -> T,
    ) -> Result<T, Cause> {
        let batch = batch.map(|(table, rows)| (table, Rows::from_iter(rows)));
        let views = Vec::from_iter((0..self.node.tables.len()).map(|table| match &batch {
            Some((driving, rows)) if *driving == table => View::Rows(rows, EVERYWHERE),
            _ => View::Stored(self.stored, ALL_TIMES),
        }));
        let evaluation = Evaluation {
            views: &views,
            subqueries: Some(self.stored),
            window: Some(self.window),
            time: self.window.1 - 1,
            fuel: self.fuel,
            room: self.room,
        };
        evaluation.run(work, evaluate)
    }

    /// All the rows of a block.
    pub(crate) fn whole(&self, block: usize, work: &mut Work<'_>) -> Result<Vec<Row>, Cause> {
        self.evaluate(None, work, |frame| frame.evaluate(block, u64::MAX, false))
    }

    /// The rows that a batch gives in a SELECT without GROUP BY.
    pub(crate) fn rows(&self, select: &Select, batch: Batch, work: &mut Work<'_>) -> Result<Vec<Ranked>, Cause> {
        self.evaluate(batch, work, |frame| {
            frame.gather(select, select.enough(u64::MAX), |visit| frame.walk(&select.steps, visit))
        })
    }

    /// The partial aggregates of a batch.
    pub(crate) fn cells(
        &self,
        select: &Select,
        grouping: &Grouping,
        batch: Batch,
        work: &mut Work<'_>,
    ) -> Result<Cells, Cause> {
        let mut cells = Cells::default();
        self.evaluate(batch, work, |frame| _ = frame.fold_rows(select, grouping, &mut cells))?;
        Ok(cells)
    }

    /// The rows of some complete groups.
    pub(crate) fn groups(
        &self,
        select: &Select,
        grouping: &Grouping,
        groups: Vec<(Key<'static>, Row)>,
        work: &mut Work<'_>,
    ) -> Result<Vec<Ranked>, Cause> {
        let groups = groups.into_iter().map(|(keys, state)| (keys.0, state));
        self.evaluate(None, work, |frame| {
            frame.gather(select, select.enough(u64::MAX), |visit| frame.visit_groups(grouping, groups, visit))
        })
    }
}

/// The output of one driving row, each row with its time.
pub(crate) fn stored_event(
    driver: &Driver,
    (time, row): (i64, Row),
    stored: &dyn Stored,
    fuel: u64,
    work: &mut Work<'_>,
) -> Result<Vec<(i64, Row)>, Cause> {
    let driving = Rows::from_iter([row]);
    let views = driver.bounds.iter().enumerate().map(|(table, bounds)| {
        if table == driver.table {
            View::Rows(&driving, EVERYWHERE)
        } else {
            View::Stored(stored, (time + bounds.0, time + bounds.1))
        }
    });
    let views = Vec::from_iter(views);
    Evaluation { fuel, ..Evaluation::new(&views, None, time, work) }.timed_rows_of(driver, work)
}
