//! The state of a query's nodes: what each keeps, when it is due, and what it then passes to the next node.

use std::time::Duration;

use hourglass_expr::Scalar;
use hourglass_model::Timestamp;
use hourglass_model::operator::{Archive, StepContext};
use hourglass_model::time::Time;
use serde::{Deserialize, Serialize};

use super::interpret::View;
use super::row_windows::RowWindows;
use super::rows::{EVERYWHERE, Key, RowId, Rows, memory_of};
use super::select::prune_to_top;
use super::slices::Slices;
use super::{Cells, Context, Frame, Library, Projected};
use crate::program::{Driver, MAX_TIME, Node, Outlet, RESULT, Row, Trigger, WINDOW};

/// How many rows one trigger may examine, plus `FUEL_PER_ROW` for each row that its node holds. It is about a second's
/// work.
const FUEL: u64 = 10_000_000;
const FUEL_PER_ROW: u64 = 16;
const ROWS_BEFORE_PRUNING: usize = 32;
/// The work that one step may do: about 10 ms, or a megabyte of rows.
pub(crate) const EFFORT: u64 = 128 << 10;
/// The needed watermark of a row that is emitted as soon as its item arrives.
pub(crate) const IMMEDIATE: i64 = i64::MIN;
pub(crate) const TOO_MUCH_STATE: &str =
    "it needs more at once than --max-query-memory holds; shorten the range, or raise the limit";
const ROWS_GIVEN_UP: &str =
    "its rows outgrew --max-query-memory or --max-query-disk; shorten the range, or raise the limit";

/// A row of the query's result.
pub(crate) struct Output {
    pub(crate) row: Row,
    pub(crate) time: i64,
    pub(crate) window: Option<(i64, i64)>,
    /// The watermark that every producer had to reach for this row.
    pub(crate) needed_watermark: i64,
}

/// A window, or a span of events, whose rows could not be computed.
pub(crate) struct Failure {
    pub(crate) window: (i64, i64),
    pub(crate) reason: &'static str,
}

/// The input to a table for one time.
#[derive(Clone)]
pub(crate) enum Content {
    Row(Row),
    Cells(Cells),
}

/// Input for a timed node that comes from no other timed node, and so may be late.
pub(crate) struct Arrival {
    pub(crate) outlet: Outlet,
    pub(crate) time: i64,
    pub(crate) content: Content,
}

/// The program and limits that a pipeline runs with, and the results that it collects.
pub(crate) struct Work<'a> {
    pub(crate) nodes: &'a [Node],
    pub(crate) library: &'a Library,
    pub(crate) memory: u64,
    /// Makes eager nodes wait until their rows are complete, as other nodes do.
    pub(crate) is_batch: bool,
    pub(crate) outputs: Vec<Output>,
    pub(crate) failures: Vec<Failure>,
    /// The output of windows of rows that is bound for timed nodes. It may be late, so the caller must admit it.
    pub(crate) arrivals: Vec<Arrival>,
    /// A measure of time spent: rows made, triggers fired and rows examined.
    pub(crate) effort: u64,
    pub(crate) type_mismatches: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Pipeline {
    states: Vec<NodeState>,
    /// Every row that was due up to this watermark has been emitted.
    closed: i64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct NodeState {
    /// A pair for each table. A table uses either the rows or the slices.
    tables: Vec<(Rows, Slices)>,
    /// The end of the last window, or the last driving row.
    fired: Option<RowId>,
    counts: RowWindows,
    count_bytes: u64,
    /// How many rows were left after the last pruning to the top rows.
    top_rows: usize,
}

impl NodeState {
    fn new(node: &Node) -> NodeState {
        NodeState { tables: vec![Default::default(); node.tables.len()], ..NodeState::default() }
    }

    fn timed_bytes(&self) -> u64 {
        self.tables.iter().map(|(rows, slices)| rows.bytes() + slices.bytes()).sum()
    }
}

/// The window that some rows belong to, and the watermark that they needed.
#[derive(Clone, Copy)]
struct RowContext {
    window: Option<(i64, i64)>,
    needed_watermark: i64,
}

impl Pipeline {
    pub(crate) fn new(nodes: &[Node]) -> Pipeline {
        Pipeline { states: nodes.iter().map(NodeState::new).collect(), closed: -MAX_TIME }
    }

    /// A pipeline that spends no work on result rows before `first`.
    pub(crate) fn starting_at(nodes: &[Node], first: i64) -> Pipeline {
        let mut pipeline = Pipeline::new(nodes);
        for (at, node) in nodes.iter().enumerate().filter(|(_, node)| node.outlet.is_none()) {
            pipeline.skip_to(at, node, first);
        }
        pipeline
    }

    /// Makes a node emit no row before `first`.
    pub(crate) fn skip_to(&mut self, at: usize, node: &Node, first: i64) {
        self.states[at].fired = match node.trigger {
            Trigger::Windows { slide, .. } => Some((slide.floor(first), 0)),
            _ => Some((first - 1, u64::MAX - 1)),
        };
    }

    pub(crate) fn fits(&self, nodes: &[Node]) -> bool {
        self.states.iter().map(|state| state.tables.len()).eq(nodes.iter().map(|node| node.tables.len()))
    }

    pub(crate) fn closed(&self) -> i64 {
        self.closed
    }

    pub(crate) fn close_through(&mut self, time: i64) {
        self.closed = self.closed.max(time);
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.timed_bytes() + self.states.iter().map(|state| state.count_bytes).sum::<u64>()
    }

    pub(crate) fn timed_bytes(&self) -> u64 {
        self.states.iter().map(NodeState::timed_bytes).sum()
    }

    /// Replaces the timed nodes by those of `other`. The windows of rows stay.
    pub(crate) fn replace_timed(&mut self, other: Pipeline, nodes: &[Node]) {
        let states = self.states.iter_mut().zip(other.states).zip(nodes).filter(|(_, node)| node.is_timed());
        for ((own, other), _) in states {
            *own = other;
        }
    }

    /// Empties a timed node. Returns the end of its last window, or the time of its next driving row.
    pub(crate) fn clear_node(&mut self, at: usize, node: &Node) -> i64 {
        let fired = std::mem::replace(&mut self.states[at], NodeState::new(node)).fired.map_or(-MAX_TIME, |it| it.0);
        match node.trigger {
            Trigger::Windows { slide, .. } => fired.max(slide.floor(self.closed)),
            _ => (fired + 1).max(self.closed - node.reach_ahead()),
        }
    }

    /// Whether rows that depend on input at this time have already been emitted.
    pub(crate) fn is_late(&self, node: &Node, time: i64) -> bool {
        match node.trigger {
            Trigger::Windows { slide, .. } => time < slide.floor(self.closed - node.lag),
            Trigger::Events { .. } => time < self.closed - node.lag,
            Trigger::Counts { .. } => false,
        }
    }

    /// The input must not be late.
    pub(crate) fn take(&mut self, Arrival { outlet, time, content }: Arrival, work: &mut Work<'_>) {
        match content {
            Content::Row(row) => {
                self.put_row(outlet, time, row, RowContext { window: None, needed_watermark: IMMEDIATE }, work)
            }
            Content::Cells(cells) => self.put_cells(outlet, time, cells.into_pairs(), work),
        }
    }

    /// Takes a row, or a cell's key and state, whichever the table holds.
    pub(crate) fn take_record(
        &mut self,
        (at, table): (usize, usize),
        time: i64,
        record: (Row, Row),
        work: &mut Work<'_>,
    ) {
        let outlet = Some((at, table)).filter(|outlet| *outlet != RESULT);
        let (values, state) = record;
        match work.nodes.get(at).and_then(|node| node.tables.get(table)?.summary.as_ref()) {
            Some(_) => self.put_cells(outlet, time, [(Key(values), state)].into_iter(), work),
            None => self.take(Arrival { outlet, time, content: Content::Row(values) }, work),
        }
    }

    fn put_cells(
        &mut self,
        outlet: Outlet,
        start: i64,
        cells: impl Iterator<Item = (Key<'static>, Row)>,
        work: &Work<'_>,
    ) {
        if let Some((at, table)) = outlet
            && let Some(slicing) = work.nodes.get(at).and_then(|node| node.tables.get(table)?.summary.as_ref())
        {
            self.states[at].tables[table].1.absorb(&slicing.folds, start, cells);
        }
    }

    fn put_row(&mut self, outlet: Outlet, time: i64, row: Row, row_context: RowContext, work: &mut Work<'_>) {
        let Some((at, table)) = outlet else {
            work.effort += memory_of(&row) / 8;
            return work.outputs.push(Output {
                row,
                time,
                window: row_context.window,
                needed_watermark: row_context.needed_watermark,
            });
        };
        let holds_rows = |node: &&Node| node.tables.get(table).is_some_and(|it| it.summary.is_none());
        let Some(node) = work.nodes.get(at).filter(holds_rows) else { return };
        if !node.is_timed() {
            return self.count(at, (time, row), row_context.needed_watermark, work);
        }
        let state = &mut self.states[at];
        let place = state.tables[table].0.insert(time, row);
        if let (Some(width), Trigger::Windows { block, .. }) = (node.tables[table].top_of, &node.trigger)
            && state.tables[table].0.len() > 2 * state.top_rows + ROWS_BEFORE_PRUNING
        {
            prune_to_top(&mut state.tables[table].0, width, *block, work.library);
            state.top_rows = state.tables[table].0.len();
        }
        if let Trigger::Events { drivers, is_eager: true, .. } = &node.trigger
            && let Some(driver) = drivers.iter().find(|driver| driver.table == table && !work.is_batch)
        {
            self.drive(at, driver, place, row_context.needed_watermark, work);
        }
    }

    fn count(&mut self, at: usize, row: (i64, Row), needed_watermark: i64, work: &mut Work<'_>) {
        let node = &work.nodes[at];
        let state = &mut self.states[at];
        let time = row.0;
        let Trigger::Counts { slide, producer, block } = node.trigger else {
            unreachable!("the node is a window of rows")
        };
        let key = Key(Vec::from_iter(row.1.get(producer).cloned()));
        let range = node.tables[0].range.longest();
        let (count, latest) = state.counts.push(key, row, range, &mut state.count_bytes);
        if count % slide != 0 {
            return;
        }
        let times = latest.iter().map(|(time, _)| *time);
        let window = times.fold((time, time + 1), |(start, end), time| (start.min(time), end.max(time + 1)));
        if (latest.len() as i64) < count.min(range) {
            return work.failures.push(Failure { window, reason: ROWS_GIVEN_UP });
        }
        let rows: Rows = latest.iter().map(|(_, row)| row.clone()).collect();
        let rows = evaluate_block(block, &[View::Rows(&rows, EVERYWHERE)], Some(window), time, work);
        self.pass_on(at, rows.into_iter().map(|row| (time, row)), Some(window), needed_watermark, work)
    }

    /// Call before a row of a scan is put into a window of rows.
    pub(crate) fn load_row_window(
        &mut self,
        at: usize,
        node: &Node,
        row: &Row,
        moment: StepContext,
        archive: &mut dyn Archive,
    ) {
        if let Trigger::Counts { producer, .. } = node.trigger {
            let NodeState { counts, count_bytes, .. } = &mut self.states[at];
            counts.load(Key(Vec::from_iter(row.get(producer).cloned())), moment.time, archive, count_bytes);
        }
    }

    /// The windows of rows, with their byte counts, of the nodes that only scans feed.
    fn row_windows<'a>(&'a mut self, nodes: &'a [Node]) -> impl Iterator<Item = (&'a mut RowWindows, &'a mut u64)> {
        let is_fed_by_node = |at: usize| nodes.iter().any(|node| node.outlet.is_some_and(|(next, _)| next == at));
        let states = self.states.iter_mut().enumerate().filter(move |(at, _)| !is_fed_by_node(*at));
        states.map(|(_, state)| (&mut state.counts, &mut state.count_bytes))
    }

    pub(crate) fn store_row_windows(&mut self, nodes: &[Node], moment: StepContext, archive: &mut dyn Archive) {
        for (it, bytes) in self.row_windows(nodes) {
            it.store_quietest(archive, moment.memory, moment.disk, bytes);
        }
    }

    pub(crate) fn forget_row_windows(
        &mut self,
        nodes: &[Node],
        now: Time,
        silence: Duration,
        archive: &mut dyn Archive,
    ) {
        for (it, bytes) in self.row_windows(nodes) {
            it.forget_silent(now, silence, archive, bytes);
        }
    }

    pub(crate) fn archived(&self) -> impl Iterator<Item = u64> {
        self.states.iter().flat_map(|state| state.counts.stored()).map(|(id, _)| id)
    }

    fn drive(&mut self, at: usize, driver: &Driver, place: RowId, needed_watermark: i64, work: &mut Work<'_>) {
        let rows = driven_rows(self.states[at].tables.iter().map(|(rows, _)| rows), driver, place, work);
        self.pass_on(at, rows.into_iter(), None, needed_watermark, work)
    }

    fn close_window(&mut self, at: usize, end: i64, work: &mut Work<'_>) {
        let node = &work.nodes[at];
        let state = &mut self.states[at];
        let Trigger::Windows { slide, span, block } = node.trigger else {
            unreachable!("only a window of time is closed")
        };
        state.fired = Some((end, 0));
        let views = node.tables.iter().zip(&mut state.tables).map(|(table, (rows, slices))| match &table.summary {
            Some(slicing) => View::Cells(slices.window(&slicing.folds, table.range.before(end), end)),
            None => View::Rows(rows, (table.range.before(end), 0)..=(end - 1, u64::MAX)),
        });
        let views = Vec::from_iter(views);
        let window = Some((span.before(end), end));
        let is_empty = views.iter().all(|view| match view {
            View::Cells(cells) => cells.is_empty(),
            View::Rows(rows, places) => rows.within(places.clone()).next().is_none(),
        });
        let rows = if is_empty { Vec::new() } else { evaluate_block(block, &views, window, end - 1, work) };
        for (table, (rows, slices)) in node.tables.iter().zip(&mut state.tables) {
            let next_start = table.range.before(slide.next_boundary(end));
            rows.drop_before(next_start);
            if let Some(slicing) = &table.summary {
                slices.drop_before(&slicing.folds, next_start);
            }
        }
        self.pass_on(at, rows.into_iter().map(|row| (end - 1, row)), window, end + node.lag, work);
    }

    /// Filters and projects a node's rows, and passes them to the node's outlet.
    pub(crate) fn pass_on(
        &mut self,
        at: usize,
        rows: impl Iterator<Item = (i64, Row)>,
        window: Option<(i64, i64)>,
        needed_watermark: i64,
        work: &mut Work<'_>,
    ) {
        let node = &work.nodes[at];
        let mut last = 0;
        let is_to_timed = node.outlet.and_then(|(next, _)| work.nodes.get(next)).is_some_and(Node::is_timed);
        let may_be_late = !node.is_timed() && needed_watermark == IMMEDIATE && is_to_timed;
        let context = Context::new(work.library, FUEL, work.memory);
        let outlet = node.outlet;
        for (time, row) in rows {
            let bounds = window_row(window, time);
            let mut projected = Projected::default();
            Frame::first(&context, WINDOW, &bounds).with(node.filter_project.slot, &row).filter_project(
                &node.filter_project,
                time,
                1,
                &mut projected,
            );
            for row in projected.rows {
                if may_be_late {
                    work.arrivals.push(Arrival { outlet, time, content: Content::Row(row) })
                } else {
                    self.put_row(outlet, time, row, RowContext { window, needed_watermark }, work)
                }
            }
            for (time, cells) in projected.slices {
                if may_be_late {
                    work.arrivals.push(Arrival { outlet, time, content: Content::Cells(cells) })
                } else {
                    self.put_cells(outlet, time, cells.into_pairs(), work)
                }
            }
            last = time;
        }
        work.record_outcome(&context, window, last);
    }

    /// The earliest trigger: the watermark at which it is due, its node, and its window's end or its driving row.
    fn next(&self, nodes: &[Node], is_batch: bool) -> Option<(i64, usize, RowId)> {
        let due = nodes.iter().zip(&self.states).enumerate().filter_map(|(at, (node, state))| match &node.trigger {
            Trigger::Windows { slide, .. } => {
                let first =
                    state.tables.iter().flat_map(|(rows, slices)| rows.first_time().or(slices.first_time())).min()?;
                let end = slide.next_boundary(first.max(state.fired.map_or(-MAX_TIME, |(end, _)| end)));
                Some((end + node.lag, at, (end, 0)))
            }
            Trigger::Events { drivers, is_eager, ahead, .. } if !is_eager || is_batch => {
                let from = state.fired.map_or(*EVERYWHERE.start(), |(time, serial)| (time, serial + 1));
                let (place, _) = state.tables.get(drivers.first()?.table)?.0.within(from..=*EVERYWHERE.end()).next()?;
                Some((place.0 + ahead + 1 + node.lag, at, *place))
            }
            _ => None,
        });
        due.min()
    }

    /// The watermark at which the next row is due.
    pub(crate) fn next_due(&self, nodes: &[Node]) -> Option<i64> {
        self.next(nodes, false).map(|(due, ..)| due)
    }

    /// Fires the triggers that are due by `reached`, until `effort` is spent. Returns whether all of them have fired.
    ///
    /// Once they have, items before `settled` count as late too, even though no row was emitted for their time.
    pub(crate) fn advance(&mut self, reached: i64, settled: i64, effort: u64, work: &mut Work<'_>) -> bool {
        let nodes = work.nodes;
        while let Some((due, at, place)) = self.next(nodes, work.is_batch).filter(|(due, ..)| *due <= reached) {
            if work.effort >= effort {
                return false;
            }
            work.effort += 16;
            self.close_through(due);
            match &nodes[at].trigger {
                Trigger::Events { drivers, is_eager, .. } => {
                    self.states[at].fired = Some(place);
                    self.drive(at, &drivers[0], place, if *is_eager { IMMEDIATE } else { due }, work);
                }
                _ => self.close_window(at, place.0, work),
            }
        }
        self.close_through(settled);
        for (node, state) in nodes.iter().zip(&mut self.states) {
            if let Trigger::Events { is_eager, behind, ahead, .. } = node.trigger {
                let oldest = self.closed - node.lag - behind - if is_eager && !work.is_batch { 0 } else { ahead };
                for (rows, _) in &mut state.tables {
                    rows.drop_before(oldest);
                }
            }
        }
        true
    }
}

impl<'a> Work<'a> {
    pub(crate) fn new(nodes: &'a [Node], library: &'a Library, memory: u64) -> Work<'a> {
        Work {
            nodes,
            library,
            memory,
            is_batch: false,
            outputs: Vec::new(),
            failures: Vec::new(),
            arrivals: Vec::new(),
            effort: 0,
            type_mismatches: 0,
        }
    }

    /// Calls `run` with a separate `Work`, and returns its outputs. Its failures are dropped, and only its effort is
    /// added to this one.
    pub(crate) fn run_isolated(&mut self, run: impl FnOnce(&mut Work<'a>)) -> Vec<Output> {
        let mut own = Work { effort: self.effort, ..Work::new(self.nodes, self.library, self.memory) };
        run(&mut own);
        self.effort = own.effort;
        own.outputs
    }

    /// Records the type mismatches and any failure of an evaluation. Returns whether it succeeded.
    fn record_outcome(&mut self, context: &Context<'_>, window: Option<(i64, i64)>, time: i64) -> bool {
        self.type_mismatches += context.type_mismatches.borrow().values().sum::<u64>();
        let window = window.unwrap_or((time, time + 1));
        self.failures.extend(context.failure().map(|reason| Failure { window, reason }));
        context.failure().is_none()
    }
}

fn window_row(window: Option<(i64, i64)>, time: i64) -> [Scalar<'static>; 3] {
    let (start, end) = window.unzip();
    [start, end, Some(time)].map(|time| time.map_or(Scalar::Null, |time| Scalar::Time(Timestamp::from_micros(time))))
}

/// The output of one driving row, each row with its time.
pub(super) fn driven_rows<'r>(
    tables: impl Iterator<Item = &'r Rows>,
    driver: &Driver,
    place: RowId,
    work: &mut Work<'_>,
) -> Vec<(i64, Row)> {
    let views = tables.zip(&driver.bounds).enumerate().map(|(table, (rows, bounds))| {
        if table == driver.table {
            View::Rows(rows, place..=place)
        } else {
            View::Rows(rows, (place.0 + bounds.0, 0)..=(place.0 + bounds.1, u64::MAX))
        }
    });
    let timed = |mut row: Row| match row.pop() {
        Some(Scalar::Time(time)) => (time.as_micros().clamp(-MAX_TIME, MAX_TIME), row),
        _ => (place.0, row),
    };
    evaluate_block(driver.block, &Vec::from_iter(views), None, place.0, work).into_iter().map(timed).collect()
}

fn evaluate_block(
    block: usize,
    views: &[View<'_>],
    window: Option<(i64, i64)>,
    time: i64,
    work: &mut Work<'_>,
) -> Vec<Row> {
    evaluate(views, window, time, work, |frame| frame.evaluate(block, u64::MAX, true))
}

/// Returns no rows if the evaluation fails.
pub(super) fn evaluate<T>(
    views: &[View<'_>],
    window: Option<(i64, i64)>,
    time: i64,
    work: &mut Work<'_>,
    rows_of: impl for<'f> FnOnce(&'f Frame<'f>) -> Vec<T>,
) -> Vec<T> {
    let held = views.iter().map(|view| match view {
        View::Rows(rows, _) => rows.len() as u64,
        View::Cells(cells) => cells.len() as u64,
    });
    let fuel = FUEL + FUEL_PER_ROW * held.sum::<u64>();
    let mut context = Context::new(work.library, fuel, work.memory);
    context.views = views;
    let rows = rows_of(&Frame::first(&context, WINDOW, &window_row(window, time)));
    work.effort += fuel - context.fuel_left();
    if work.record_outcome(&context, window, time) { rows } else { Vec::new() }
}
