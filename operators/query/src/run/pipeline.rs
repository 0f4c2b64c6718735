//! The state of a query's nodes: what each keeps, when it is due, and what it then gives to the next.

use std::time::Duration;

use hourglass_expr::Scalar;
use hourglass_model::Timestamp;
use hourglass_model::operator::{Archive, Moment};
use hourglass_model::time::Time;
use serde::{Deserialize, Serialize};

use super::interpret::View;
use super::row_windows::RowWindows;
use super::rows::{EVERYWHERE, Key, Place, Rows, weight_of};
use super::select::keep_the_top;
use super::slices::Slices;
use super::{Cells, Context, Frame, Library, Sifted};
use crate::program::{Driver, FAR, Node, Outlet, RESULT, Row, Trigger, WINDOW};

/// How many rows one trigger may look at, beside some for each that its node holds: about a second's work.
const FUEL: u64 = 10_000_000;
const FUEL_A_ROW: u64 = 16;
const ROWS_BEFORE_THINNING: usize = 32;
/// About 10 ms of work, or a megabyte of rows.
pub(crate) const EFFORT: u64 = 128 << 10;
/// What a row needs that an item gave as it came.
pub(crate) const AT_ONCE: i64 = i64::MIN;
pub(crate) const TOO_MUCH_STATE: &str =
    "it needs more at once than --max-query-memory holds; shorten the range, or raise the limit";
const ROWS_GIVEN_UP: &str =
    "its rows outgrew --max-query-memory or --max-query-disk; shorten the range, or raise the limit";

/// A row of the query's result.
pub(crate) struct Output {
    pub(crate) row: Row,
    pub(crate) time: i64,
    pub(crate) window: Option<(i64, i64)>,
    /// How far every producer had to be for it.
    pub(crate) needs: i64,
}

/// A window, or a span of events, whose rows could not be worked out.
pub(crate) struct Failure {
    pub(crate) window: (i64, i64),
    pub(crate) reason: &'static str,
}

/// What comes to a table at one time.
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

/// What a pipeline works with, and what comes of that.
pub(crate) struct Work<'a> {
    pub(crate) nodes: &'a [Node],
    pub(crate) library: &'a Library,
    pub(crate) memory: u64,
    /// An eager node waits for its rows to be complete, as any other does.
    pub(crate) is_batch: bool,
    pub(crate) outputs: Vec<Output>,
    pub(crate) failures: Vec<Failure>,
    /// What windows of rows have given for timed nodes. The caller is to put it in.
    pub(crate) arrivals: Vec<Arrival>,
    /// Rows made, triggers fired and rows looked at by them, as a measure of time.
    pub(crate) effort: u64,
    pub(crate) misfits: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Pipeline {
    states: Vec<NodeState>,
    /// Whatever was due up to here has been given.
    closed: i64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct NodeState {
    /// One of each for every table, of which it uses one.
    tables: Vec<(Rows, Slices)>,
    /// The end of the last window, or the last driving row.
    fired: Option<Place>,
    counts: RowWindows,
    count_bytes: u64,
    /// How many rows were left when all but the top ones were last dropped.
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

/// Where rows that a trigger gave stand.
#[derive(Clone, Copy)]
struct Occasion {
    window: Option<(i64, i64)>,
    needs: i64,
}

impl Pipeline {
    pub(crate) fn new(nodes: &[Node]) -> Pipeline {
        Pipeline { states: nodes.iter().map(NodeState::new).collect(), closed: -FAR }
    }

    /// One that spends no work on the rows of the result before `first`.
    pub(crate) fn starting_at(nodes: &[Node], first: i64) -> Pipeline {
        let mut pipeline = Pipeline::new(nodes);
        for (at, node) in nodes.iter().enumerate().filter(|(_, node)| node.outlet.is_none()) {
            pipeline.skip_to(at, node, first);
        }
        pipeline
    }

    /// A node is to give no row before `first`.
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

    /// Takes another's timed nodes in place of its own. Its windows of rows stay.
    pub(crate) fn replace_timed(&mut self, other: Pipeline, nodes: &[Node]) {
        let states = self.states.iter_mut().zip(other.states).zip(nodes).filter(|(_, node)| node.is_timed());
        states.for_each(|((own, other), _)| *own = other);
    }

    /// Empties a timed node. Gives the end of its last window, or the time of the first driving row that is to come.
    pub(crate) fn clear_node(&mut self, at: usize, node: &Node) -> i64 {
        let fired = std::mem::replace(&mut self.states[at], NodeState::new(node)).fired.map_or(-FAR, |it| it.0);
        match node.trigger {
            Trigger::Windows { slide, .. } => fired.max(slide.floor(self.closed)),
            _ => (fired + 1).max(self.closed - node.reach_ahead()),
        }
    }

    /// Whether rows that would depend on input at this time have been given.
    pub(crate) fn is_late(&self, node: &Node, time: i64) -> bool {
        match node.trigger {
            Trigger::Windows { slide, .. } => time < slide.floor(self.closed - node.lag),
            Trigger::Events { .. } => time < self.closed - node.lag,
            Trigger::Counts { .. } => false,
        }
    }

    /// It must not be late.
    pub(crate) fn take(&mut self, Arrival { outlet, time, content }: Arrival, work: &mut Work<'_>) {
        match content {
            Content::Row(row) => self.put_row(outlet, time, row, Occasion { window: None, needs: AT_ONCE }, work),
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
        let (outlet, (values, state)) = (Some((at, table)).filter(|outlet| *outlet != RESULT), record);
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

    fn put_row(&mut self, outlet: Outlet, time: i64, row: Row, occasion: Occasion, work: &mut Work<'_>) {
        let Some((at, table)) = outlet else {
            work.effort += weight_of(&row) / 8;
            return work.outputs.push(Output { row, time, window: occasion.window, needs: occasion.needs });
        };
        let holds_rows = |node: &&Node| node.tables.get(table).is_some_and(|it| it.summary.is_none());
        let Some(node) = work.nodes.get(at).filter(holds_rows) else { return };
        if !node.is_timed() {
            return self.count(at, (time, row), occasion.needs, work);
        }
        let state = &mut self.states[at];
        let place = state.tables[table].0.insert(time, row);
        if let (Some(width), Trigger::Windows { block, .. }) = (node.tables[table].top_of, &node.trigger)
            && state.tables[table].0.len() > 2 * state.top_rows + ROWS_BEFORE_THINNING
        {
            keep_the_top(&mut state.tables[table].0, width, *block, work.library);
            state.top_rows = state.tables[table].0.len();
        }
        if let Trigger::Events { drivers, is_eager: true, .. } = &node.trigger
            && let Some(driver) = drivers.iter().find(|driver| driver.table == table && !work.is_batch)
        {
            self.drive(at, driver, place, occasion.needs, work);
        }
    }

    fn count(&mut self, at: usize, row: (i64, Row), needs: i64, work: &mut Work<'_>) {
        let (node, state, time) = (&work.nodes[at], &mut self.states[at], row.0);
        let Trigger::Counts { slide, producer, block } = node.trigger else { unreachable!("it is not timed") };
        let (key, range) = (Key(Vec::from_iter(row.1.get(producer).cloned())), node.tables[0].range.longest());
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
        self.pass_on(at, rows.into_iter().map(|row| (time, row)), Some(window), needs, work)
    }

    /// Call before a row of a scan is put into a window of rows.
    pub(crate) fn wake_row_window(
        &mut self,
        at: usize,
        node: &Node,
        row: &Row,
        moment: Moment,
        archive: &mut dyn Archive,
    ) {
        if let Trigger::Counts { producer, .. } = node.trigger {
            let NodeState { counts, count_bytes, .. } = &mut self.states[at];
            counts.wake(Key(Vec::from_iter(row.get(producer).cloned())), moment.time, archive, count_bytes);
        }
    }

    /// Of the nodes that only scans feed.
    fn row_windows<'a>(&'a mut self, nodes: &'a [Node]) -> impl Iterator<Item = (&'a mut RowWindows, &'a mut u64)> {
        let is_fed_by_node = |at: usize| nodes.iter().any(|node| node.outlet.is_some_and(|(next, _)| next == at));
        let states = self.states.iter_mut().enumerate().filter(move |(at, _)| !is_fed_by_node(*at));
        states.map(|(_, state)| (&mut state.counts, &mut state.count_bytes))
    }

    pub(crate) fn store_row_windows(&mut self, nodes: &[Node], moment: Moment, archive: &mut dyn Archive) {
        self.row_windows(nodes).for_each(|(it, bytes)| it.store_quietest(archive, moment.memory, moment.disk, bytes));
    }

    pub(crate) fn forget_row_windows(
        &mut self,
        nodes: &[Node],
        now: Time,
        silence: Duration,
        archive: &mut dyn Archive,
    ) {
        self.row_windows(nodes).for_each(|(it, bytes)| it.forget_silent(now, silence, archive, bytes));
    }

    pub(crate) fn archived(&self) -> impl Iterator<Item = u64> {
        self.states.iter().flat_map(|state| state.counts.stored()).map(|(id, _)| id)
    }

    fn drive(&mut self, at: usize, driver: &Driver, place: Place, needs: i64, work: &mut Work<'_>) {
        let rows = driven_rows(self.states[at].tables.iter().map(|(rows, _)| rows), driver, place, work);
        self.pass_on(at, rows.into_iter(), None, needs, work)
    }

    fn close_window(&mut self, at: usize, end: i64, work: &mut Work<'_>) {
        let (node, state) = (&work.nodes[at], &mut self.states[at]);
        let Trigger::Windows { slide, span, block } = node.trigger else { unreachable!("its window was due") };
        state.fired = Some((end, 0));
        let views = node.tables.iter().zip(&mut state.tables).map(|(table, (rows, slices))| match &table.summary {
            Some(slicing) => View::Cells(slices.window(&slicing.folds, table.range.before(end), end)),
            None => View::Rows(rows, (table.range.before(end), 0)..=(end - 1, u64::MAX)),
        });
        let (views, window) = (Vec::from_iter(views), Some((span.before(end), end)));
        let is_empty = views.iter().all(|view| match view {
            View::Cells(cells) => cells.is_empty(),
            View::Rows(rows, places) => rows.within(places.clone()).next().is_none(),
        });
        let rows = if is_empty { Vec::new() } else { evaluate_block(block, &views, window, end - 1, work) };
        for (table, (rows, slices)) in node.tables.iter().zip(&mut state.tables) {
            let next_start = table.range.before(slide.next_boundary(end));
            rows.drop_before(next_start);
            table.summary.iter().for_each(|slicing| slices.drop_before(&slicing.folds, next_start));
        }
        self.pass_on(at, rows.into_iter().map(|row| (end - 1, row)), window, end + node.lag, work);
    }

    /// Takes a node's rows to wherever it leads.
    pub(crate) fn pass_on(
        &mut self,
        at: usize,
        rows: impl Iterator<Item = (i64, Row)>,
        window: Option<(i64, i64)>,
        needs: i64,
        work: &mut Work<'_>,
    ) {
        let (node, mut last) = (&work.nodes[at], 0);
        let is_to_timed = node.outlet.and_then(|(next, _)| work.nodes.get(next)).is_some_and(Node::is_timed);
        let may_be_late = !node.is_timed() && needs == AT_ONCE && is_to_timed;
        let (context, outlet) = (Context::new(work.library, FUEL, work.memory), node.outlet);
        for (time, row) in rows {
            let (bounds, mut sifted) = (window_row(window, time), Sifted::default());
            Frame::first(&context, WINDOW, &bounds).with(node.sift.slot, &row).sift(&node.sift, time, 1, &mut sifted);
            for row in sifted.rows {
                match may_be_late {
                    true => work.arrivals.push(Arrival { outlet, time, content: Content::Row(row) }),
                    false => self.put_row(outlet, time, row, Occasion { window, needs }, work),
                }
            }
            for (time, cells) in sifted.slices {
                match may_be_late {
                    true => work.arrivals.push(Arrival { outlet, time, content: Content::Cells(cells) }),
                    false => self.put_cells(outlet, time, cells.into_pairs(), work),
                }
            }
            last = time;
        }
        work.note(&context, window, last);
    }

    /// The earliest trigger: how far the query must be for it, its node, and its window's end or its driving row.
    fn next(&self, nodes: &[Node], is_batch: bool) -> Option<(i64, usize, Place)> {
        let due = nodes.iter().zip(&self.states).enumerate().filter_map(|(at, (node, state))| match &node.trigger {
            Trigger::Windows { slide, .. } => {
                let first =
                    state.tables.iter().flat_map(|(rows, slices)| rows.first_time().or(slices.first_time())).min()?;
                let end = slide.next_boundary(first.max(state.fired.map_or(-FAR, |(end, _)| end)));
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

    /// How far the query must be to give its next row.
    pub(crate) fn next_due(&self, nodes: &[Node]) -> Option<i64> {
        self.next(nodes, false).map(|(due, ..)| due)
    }

    /// Fires what is due by `reached`, until `effort` is spent. Gives whether all is done.
    ///
    /// Once it is, items before `settled` are late too, though no row has been given for their time.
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
                    self.drive(at, &drivers[0], place, if *is_eager { AT_ONCE } else { due }, work);
                }
                _ => self.close_window(at, place.0, work),
            }
        }
        self.close_through(settled);
        for (node, state) in nodes.iter().zip(&mut self.states) {
            if let Trigger::Events { is_eager, behind, ahead, .. } = node.trigger {
                let oldest = self.closed - node.lag - behind - if is_eager && !work.is_batch { 0 } else { ahead };
                state.tables.iter_mut().for_each(|(rows, _)| rows.drop_before(oldest));
            }
        }
        true
    }
}

impl<'a> Work<'a> {
    pub(crate) fn new(nodes: &'a [Node], library: &'a Library, memory: u64) -> Work<'a> {
        let (outputs, failures, arrivals) = Default::default();
        Work { nodes, library, memory, is_batch: false, outputs, failures, arrivals, effort: 0, misfits: 0 }
    }

    /// Runs something whose rows and failures nobody is to get. Only its effort counts.
    pub(crate) fn aside(&mut self, run: impl FnOnce(&mut Work<'a>)) -> Vec<Output> {
        let mut own = Work { effort: self.effort, ..Work::new(self.nodes, self.library, self.memory) };
        run(&mut own);
        self.effort = own.effort;
        own.outputs
    }

    /// Gives whether the evaluation succeeded.
    fn note(&mut self, context: &Context<'_>, window: Option<(i64, i64)>, time: i64) -> bool {
        self.misfits += context.misfits.borrow().values().sum::<u64>();
        let window = window.unwrap_or((time, time + 1));
        self.failures.extend(context.failure().map(|reason| Failure { window, reason }));
        context.failure().is_none()
    }
}

fn window_row(window: Option<(i64, i64)>, time: i64) -> [Scalar<'static>; 3] {
    let (start, end) = window.unzip();
    [start, end, Some(time)].map(|time| time.map_or(Scalar::Null, |time| Scalar::Time(Timestamp::from_micros(time))))
}

/// The rows that one driving row gives, each with its time.
pub(super) fn driven_rows<'r>(
    tables: impl Iterator<Item = &'r Rows>,
    driver: &Driver,
    place: Place,
    work: &mut Work<'_>,
) -> Vec<(i64, Row)> {
    let views = tables.zip(&driver.bounds).enumerate().map(|(table, (rows, bounds))| match table == driver.table {
        true => View::Rows(rows, place..=place),
        false => View::Rows(rows, (place.0 + bounds.0, 0)..=(place.0 + bounds.1, u64::MAX)),
    });
    let timed = |mut row: Row| match row.pop() {
        Some(Scalar::Time(time)) => (time.as_micros().clamp(-FAR, FAR), row),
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

/// Gives nothing if it fails.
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
    let fuel = FUEL + FUEL_A_ROW * held.sum::<u64>();
    let mut context = Context::new(work.library, fuel, work.memory);
    context.views = views;
    let rows = rows_of(&Frame::first(&context, WINDOW, &window_row(window, time)));
    work.effort += fuel - context.fuel_left();
    if work.note(&context, window, time) { rows } else { Vec::new() }
}
