//! The state of a query's nodes: what each keeps, when it is due, and what it then passes to the next node.

use std::time::Duration;

use hourglass_model::operator::{Archive, StepContext};
use hourglass_model::time::Time;
use serde::{Deserialize, Serialize};

use super::evaluation::{Evaluation, FUEL, driven_rows, window_row, window_rows};
use super::interpret::View;
use super::row_windows::RowWindows;
use super::rows::{EVERYWHERE, Key, RowId, Rows, memory_of};
use super::select::prune_to_top;
use super::slices::Slices;
use super::{Arrival, Cause, Content, Context, Failure, Frame, Output, Projected, Work};
use crate::program::{Driver, IMMEDIATE, MAX_TIME, Node, Outlet, RESULT, Row, Trigger, WINDOW};

const ROWS_BEFORE_PRUNING: usize = 32;
const ROWS_GIVEN_UP: &str =
    "its rows outgrew --max-query-memory or --max-query-disk; shorten the range, or raise the limit";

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
            && let Some(driver) = drivers.iter().find(|driver| driver.table == table && work.batch_limit.is_none())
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
        let rows = Evaluation::new(&[View::Rows(&rows, EVERYWHERE)], Some(window), time, work).rows_of(block, work);
        let rows = rows.inspect_err(|cause| work.fail(window, *cause)).unwrap_or_default();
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
        let window = (span.before(end), end);
        let rows = match window_rows(block, &views, window, work) {
            Ok(rows) => rows,
            Err(Cause::TooLarge) if work.can_spill => return work.must_spill = true,
            Err(cause) => {
                work.fail(window, cause);
                Vec::new()
            }
        };
        for (table, (rows, slices)) in node.tables.iter().zip(&mut state.tables) {
            let next_start = table.range.before(slide.next_boundary(end));
            rows.drop_before(next_start);
            if let Some(slicing) = &table.summary {
                slices.drop_before(&slicing.folds, next_start);
            }
        }
        self.pass_on(at, rows.into_iter().map(|row| (end - 1, row)), Some(window), end + node.lag, work);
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
        if work.batch_limit.is_some_and(|limit| needed_watermark > limit) {
            return;
        }
        let mut last = 0;
        let is_to_timed = node.outlet.and_then(|(next, _)| work.nodes.get(next)).is_some_and(Node::is_timed);
        let may_be_late = !node.is_timed() && needed_watermark == IMMEDIATE;
        let is_for_caller = is_to_timed && (may_be_late || work.batch_limit.is_some());
        let context = Context::new(work.library, FUEL, work.memory);
        let outlet = node.outlet;
        for (time, row) in rows {
            context.renew_room(work.memory);
            let bounds = window_row(window, time);
            let mut projected = Projected::default();
            Frame::first(&context, WINDOW, &bounds).with(node.filter_project.slot, &row).filter_project(
                &node.filter_project,
                time,
                1,
                &mut projected,
            );
            for row in projected.rows {
                if is_for_caller {
                    work.arrivals.push(Arrival { outlet, time, content: Content::Row(row) })
                } else {
                    self.put_row(outlet, time, row, RowContext { window, needed_watermark }, work)
                }
            }
            for (time, cells) in projected.slices {
                if is_for_caller {
                    work.arrivals.push(Arrival { outlet, time, content: Content::Cells(cells) })
                } else {
                    self.put_cells(outlet, time, cells.into_pairs(), work)
                }
            }
            last = time;
        }
        work.type_mismatches += context.type_mismatches.borrow().values().sum::<u64>();
        if let Some(cause) = context.failure() {
            work.fail(window.unwrap_or((last, last + 1)), cause);
        }
    }

    /// The earliest trigger: the watermark at which it is due, its node, and its window's end or its driving row.
    fn next(&self, nodes: &[Node], batch_limit: Option<i64>) -> Option<(i64, usize, RowId)> {
        let due = nodes.iter().zip(&self.states).enumerate().filter_map(|(at, (node, state))| match &node.trigger {
            Trigger::Windows { slide, .. } => {
                let first =
                    state.tables.iter().flat_map(|(rows, slices)| rows.first_time().or(slices.first_time())).min()?;
                let end = slide.next_boundary(first.max(state.fired.map_or(-MAX_TIME, |(end, _)| end)));
                Some((end + node.lag, at, (end, 0)))
            }
            Trigger::Events { drivers, is_eager, .. } if !is_eager || batch_limit.is_some() => {
                let from = state.fired.map_or(*EVERYWHERE.start(), |(time, serial)| (time, serial + 1));
                let (place, _) = state.tables.get(drivers.first()?.table)?.0.within(from..=*EVERYWHERE.end()).next()?;
                Some((node.due_for(place.0), at, *place))
            }
            _ => None,
        });
        due.filter(|(due, at, _)| nodes[*at].is_eager() || batch_limit.is_none_or(|limit| *due <= limit)).min()
    }

    /// The watermark at which the next row is due.
    pub(crate) fn next_due(&self, nodes: &[Node]) -> Option<i64> {
        self.next(nodes, None).map(|(due, ..)| due)
    }

    /// Fires the triggers that are due by `reached`, until `effort` is spent. Returns whether all of them have fired.
    ///
    /// Once they have, items before `settled` count as late too, even though no row was emitted for their time.
    pub(crate) fn advance(&mut self, reached: i64, settled: i64, effort: u64, work: &mut Work<'_>) -> bool {
        let nodes = work.nodes;
        // The state before the first trigger at the current watermark.
        let mut closed = self.closed;
        let mut results = work.count_results();
        while let Some((due, at, place)) = self.next(nodes, work.batch_limit).filter(|(due, ..)| *due <= reached) {
            // After a spill, a replay continues from the watermark, so all triggers at one watermark fire or none does.
            if due > self.closed || !work.can_spill {
                if work.effort >= effort {
                    return false;
                }
                closed = self.closed;
                results = work.count_results();
            }
            work.effort += 16;
            self.close_through(due);
            match &nodes[at].trigger {
                Trigger::Events { drivers, .. } => {
                    self.states[at].fired = Some(place);
                    self.drive(at, &drivers[0], place, nodes[at].needed_for(place.0), work);
                }
                _ => self.close_window(at, place.0, work),
            }
            if work.must_spill {
                self.closed = closed;
                work.withdraw_results(results);
                return false;
            }
        }
        self.close_through(settled);
        for (node, state) in nodes.iter().zip(&mut self.states) {
            if let Trigger::Events { is_eager, behind, ahead, .. } = node.trigger {
                let oldest =
                    self.closed - node.lag - behind - if is_eager && work.batch_limit.is_none() { 0 } else { ahead };
                for (rows, _) in &mut state.tables {
                    rows.drop_before(oldest);
                }
            }
        }
        true
    }
}
