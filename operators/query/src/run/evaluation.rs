//! One evaluation of a block, for a window or for an event, within limits on its time and its memory.

use hourglass_expr::Scalar;
use hourglass_model::Timestamp;

use super::interpret::View;
use super::rows::{RowId, Rows};
use super::{Cause, Context, Frame, Stored, Work};
use crate::program::{Driver, MAX_TIME, Row, WINDOW};

/// How many rows one trigger may examine, plus `FUEL_PER_ROW` for each row that its node holds. It is about a second's
/// work.
pub(crate) const FUEL: u64 = 10_000_000;
pub(crate) const FUEL_PER_ROW: u64 = 16;

pub(super) struct Evaluation<'a> {
    pub(super) views: &'a [View<'a>],
    pub(super) subqueries: Option<&'a dyn Stored>,
    pub(super) window: Option<(i64, i64)>,
    pub(super) time: i64,
    pub(super) fuel: u64,
    pub(super) room: u64,
}

impl<'a> Evaluation<'a> {
    pub(super) fn new(views: &'a [View<'a>], window: Option<(i64, i64)>, time: i64, work: &Work<'_>) -> Evaluation<'a> {
        let fuel = FUEL + FUEL_PER_ROW * views.iter().map(View::held).sum::<u64>();
        Evaluation { views, subqueries: None, window, time, fuel, room: work.memory }
    }

    /// Adds the fuel that was spent to the effort in `work`.
    pub(super) fn run<T>(
        self,
        work: &mut Work<'_>,
        evaluate: impl for<'f> FnOnce(&'f Frame<'f>) -> T,
    ) -> Result<T, Cause> {
        let mut context = Context::new(work.library, self.fuel, self.room);
        context.views = self.views;
        context.subqueries = self.subqueries;
        let outcome = evaluate(&Frame::first(&context, WINDOW, &window_row(self.window, self.time)));
        work.effort += self.fuel - context.fuel_left();
        if let Some(cause) = context.failure() {
            return Err(cause);
        }
        work.type_mismatches += context.type_mismatches.borrow().values().sum::<u64>();
        Ok(outcome)
    }

    /// The rows of a node's own block, in which an aggregate over no rows gives no row.
    pub(super) fn rows_of(self, block: usize, work: &mut Work<'_>) -> Result<Vec<Row>, Cause> {
        self.run(work, |frame| frame.evaluate(block, u64::MAX, true))
    }

    /// The rows of an event, each with its time.
    pub(super) fn timed_rows_of(self, driver: &Driver, work: &mut Work<'_>) -> Result<Vec<(i64, Row)>, Cause> {
        let event_time = self.time;
        let timed = |mut row: Row| match row.pop() {
            Some(Scalar::Time(time)) => (time.as_micros().clamp(-MAX_TIME, MAX_TIME), row),
            _ => (event_time, row),
        };
        Ok(self.rows_of(driver.block, work)?.into_iter().map(timed).collect())
    }
}

pub(super) fn window_row(window: Option<(i64, i64)>, time: i64) -> [Scalar<'static>; 3] {
    let (start, end) = window.unzip();
    [start, end, Some(time)].map(|time| time.map_or(Scalar::Null, |time| Scalar::Time(Timestamp::from_micros(time))))
}

/// The rows of a window of time. A window with no input has none.
pub(super) fn window_rows(
    block: usize,
    views: &[View<'_>],
    window: (i64, i64),
    work: &mut Work<'_>,
) -> Result<Vec<Row>, Cause> {
    if views.iter().all(View::is_empty) {
        return Ok(Vec::new());
    }
    Evaluation::new(views, Some(window), window.1 - 1, work).rows_of(block, work)
}

/// The output of one driving row, each row with its time. A failure is left in `work`.
pub(super) fn driven_rows<'r>(
    tables: impl Iterator<Item = &'r Rows>,
    driver: &Driver,
    place: RowId,
    work: &mut Work<'_>,
) -> Vec<(i64, Row)> {
    let (time, _) = place;
    let views = tables.zip(&driver.bounds).enumerate().map(|(table, (rows, bounds))| {
        if table == driver.table {
            View::Rows(rows, place..=place)
        } else {
            View::Rows(rows, (time + bounds.0, 0)..=(time + bounds.1, u64::MAX))
        }
    });
    let views = Vec::from_iter(views);
    let rows = Evaluation::new(&views, None, time, work).timed_rows_of(driver, work);
    rows.inspect_err(|cause| work.fail((time, time + 1), *cause)).unwrap_or_default()
}
