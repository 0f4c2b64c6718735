//! The state of a query's nodes: what each keeps, when it is due, and what it then gives to the next.

use std::collections::{BTreeMap, VecDeque};

use hourglass_hcdl::Timestamp;
use hourglass_hcdl::expr::Scalar;
use serde::{Deserialize, Serialize};

use super::interpret::View;
use super::rows::{EVERYWHERE, Key, Place, Rows, weight_of};
use super::select::keep_the_top;
use super::slices::Slices;
use super::{Cells, Context, Frame, Library, Sifted};
use crate::program::{Driver, FAR, Node, Outlet, Row, Trigger, WINDOW, floor};

/// How many rows one trigger may look at, beside some for each that its node holds: about a second's work.
const FUEL: u64 = 10_000_000;
const FUEL_A_ROW: u64 = 16;
const ROWS_BEFORE_THINNING: usize = 32;

/// A row of the query's result.
pub(crate) struct Output {
    pub(crate) row: Row,
    pub(crate) time: i64,
    pub(crate) window: Option<(i64, i64)>,
    /// How far every producer had to be for it.
    pub(crate) needs: i64,
}

/// What a pipeline works with, and what comes of that.
pub(crate) struct Work<'a> {
    pub(crate) nodes: &'a [Node],
    pub(crate) library: &'a Library,
    pub(crate) memory: u64,
    pub(crate) outputs: Vec<Output>,
    /// Rows made, triggers fired and rows looked at by them, as a measure of time.
    pub(crate) effort: u64,
    pub(crate) misfits: u64,
    pub(crate) failure: Option<&'static str>,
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
    /// For each producer, how many rows it has given, and the latest.
    counts: BTreeMap<Key<'static>, (i64, VecDeque<(i64, Row)>)>,
    count_bytes: u64,
    /// How many rows were left when all but the top ones were last dropped.
    top_rows: usize,
}

/// Where rows that a trigger gave stand.
#[derive(Clone, Copy)]
struct Occasion {
    window: Option<(i64, i64)>,
    needs: i64,
}

/// Rows that an item gave as it came. Only these can be late.
const AT_ONCE: i64 = i64::MIN;

impl Pipeline {
    pub(crate) fn new(nodes: &[Node]) -> Pipeline {
        let state =
            |node: &Node| NodeState { tables: vec![Default::default(); node.tables.len()], ..NodeState::default() };
        Pipeline { states: nodes.iter().map(state).collect(), closed: -FAR }
    }

    pub(crate) fn fits(&self, nodes: &[Node]) -> bool {
        self.states.iter().map(|state| state.tables.len()).eq(nodes.iter().map(|node| node.tables.len()))
    }

    pub(crate) fn closed(&self) -> i64 {
        self.closed
    }

    pub(crate) fn bytes(&self) -> u64 {
        let tables =
            self.states.iter().flat_map(|state| &state.tables).map(|(rows, slices)| rows.bytes() + slices.bytes());
        tables.chain(self.states.iter().map(|state| state.count_bytes)).sum()
    }

    fn is_late(&self, node: &Node, time: i64) -> bool {
        match node.trigger {
            Trigger::Windows { slide, .. } => time < floor(self.closed - node.lag, slide),
            Trigger::Events { .. } => time < self.closed - node.lag,
            Trigger::Counts { .. } => false,
        }
    }

    /// Gives whether the slice came in time.
    pub(crate) fn take_slice(&mut self, outlet: Outlet, start: i64, cells: Cells, work: &mut Work<'_>) -> bool {
        self.put_slice(outlet, start, cells, AT_ONCE, work)
    }

    /// Gives whether the row came in time.
    pub(crate) fn take_row(&mut self, outlet: Outlet, time: i64, row: Row, work: &mut Work<'_>) -> bool {
        self.put_row(outlet, time, row, Occasion { window: None, needs: AT_ONCE }, work)
    }

    fn put_slice(&mut self, outlet: Outlet, start: i64, cells: Cells, needs: i64, work: &mut Work<'_>) -> bool {
        let Some((at, table, node)) = outlet.and_then(|(at, table)| Some((at, table, work.nodes.get(at)?))) else {
            return true;
        };
        let is_in_time = needs != AT_ONCE || !self.is_late(node, start);
        if let Some(slicing) = node.tables.get(table).and_then(|table| table.summary.as_ref()).filter(|_| is_in_time) {
            self.states[at].tables[table].1.absorb(&slicing.folds, start, cells);
        }
        is_in_time
    }

    fn put_row(&mut self, outlet: Outlet, time: i64, row: Row, occasion: Occasion, work: &mut Work<'_>) -> bool {
        let Some((at, table)) = outlet else {
            work.effort += weight_of(&row) / 8;
            work.outputs.push(Output { row, time, window: occasion.window, needs: occasion.needs });
            return true;
        };
        let Some(node) =
            work.nodes.get(at).filter(|node| node.tables.get(table).is_some_and(|it| it.summary.is_none()))
        else {
            return true;
        };
        if occasion.needs == AT_ONCE && self.is_late(node, time) {
            return false;
        }
        if let Trigger::Counts { slide, producer, block } = node.trigger {
            return self.count(at, (slide, producer, block), (time, row), occasion.needs, work);
        }
        let place = self.states[at].tables[table].0.insert(time, row);
        let state = &mut self.states[at];
        if let (Some(width), Trigger::Windows { block, .. }) = (node.tables[table].top_of, &node.trigger)
            && state.tables[table].0.len() > 2 * state.top_rows + ROWS_BEFORE_THINNING
        {
            keep_the_top(&mut state.tables[table].0, width, *block, work.library);
            state.top_rows = state.tables[table].0.len();
        }
        match &node.trigger {
            Trigger::Events { drivers, is_eager: true, .. } => {
                let driver = drivers.iter().find(|driver| driver.table == table);
                driver.is_none_or(|driver| self.drive(at, driver, place, occasion.needs, work))
            }
            _ => true,
        }
    }

    fn count(
        &mut self,
        at: usize,
        trigger: (i64, usize, usize),
        row: (i64, Row),
        needs: i64,
        work: &mut Work<'_>,
    ) -> bool {
        let ((slide, producer, block), state, time) = (trigger, &mut self.states[at], row.0);
        let key = Key(Vec::from_iter(row.1.get(producer).cloned()));
        let (count, latest) = state.counts.entry(key).or_insert_with_key(|key| {
            state.count_bytes += 2 * weight_of(&key.0);
            Default::default()
        });
        *count += 1;
        state.count_bytes += weight_of(&row.1);
        latest.push_back(row);
        if latest.len() as i64 > work.nodes[at].tables[0].range {
            state.count_bytes -= latest.pop_front().map_or(0, |(_, row)| weight_of(&row));
        }
        if *count % slide != 0 {
            return true;
        }
        let times = latest.iter().map(|(time, _)| *time);
        let window = times.clone().min().zip(times.max().map(|last| last + 1));
        let rows: Rows = latest.iter().map(|(_, row)| row.clone()).collect();
        let rows = evaluate(block, &[View::Rows(&rows, EVERYWHERE)], window, time, work);
        self.pass_on(at, rows.into_iter().map(|row| (time, row)), Occasion { window, needs }, work)
    }

    fn drive(&mut self, at: usize, driver: &Driver, place: Place, needs: i64, work: &mut Work<'_>) -> bool {
        let views =
            self.states[at].tables.iter().zip(&driver.bounds).enumerate().map(|(table, ((rows, _), bounds))| {
                View::Rows(
                    rows,
                    if table == driver.table {
                        place..=place
                    } else {
                        (place.0 + bounds.0, 0)..=(place.0 + bounds.1, u64::MAX)
                    },
                )
            });
        let rows = evaluate(driver.block, &Vec::from_iter(views), None, place.0, work);
        let timed = |mut row: Row| match row.pop() {
            Some(Scalar::Time(time)) => (time.as_micros().clamp(-FAR, FAR), row),
            _ => (place.0, row),
        };
        self.pass_on(at, rows.into_iter().map(timed), Occasion { window: None, needs }, work)
    }

    fn close_window(&mut self, at: usize, end: i64, work: &mut Work<'_>) {
        let (node, state) = (&work.nodes[at], &mut self.states[at]);
        let Trigger::Windows { slide, span, block } = node.trigger else { return };
        state.fired = Some((end, 0));
        let views = node.tables.iter().zip(&mut state.tables).map(|(table, (rows, slices))| match &table.summary {
            Some(slicing) => View::Cells(slices.window(&slicing.folds, end - table.range, end)),
            None => View::Rows(rows, (end - table.range, 0)..=(end - 1, u64::MAX)),
        });
        let (views, window) = (Vec::from_iter(views), Some((end - span, end)));
        let is_empty = views.iter().all(|view| match view {
            View::Cells(cells) => cells.is_empty(),
            View::Rows(rows, places) => rows.within(places.clone()).next().is_none(),
        });
        let rows = if is_empty { Vec::new() } else { evaluate(block, &views, window, end - 1, work) };
        for (table, (rows, slices)) in node.tables.iter().zip(&mut state.tables) {
            let next_start = end + slide - table.range;
            rows.drop_before(next_start);
            table.summary.iter().for_each(|slicing| slices.drop_before(&slicing.folds, next_start));
        }
        self.pass_on(at, rows.into_iter().map(|row| (end - 1, row)), Occasion { window, needs: end + node.lag }, work);
    }

    fn pass_on(
        &mut self,
        at: usize,
        rows: impl Iterator<Item = (i64, Row)>,
        occasion: Occasion,
        work: &mut Work<'_>,
    ) -> bool {
        let (node, mut is_in_time) = (&work.nodes[at], true);
        let context = Context::new(work.library, FUEL, work.memory);
        for (time, row) in rows {
            let (bounds, mut sifted) = (window_row(occasion.window, time), Sifted::default());
            Frame::first(&context, WINDOW, &bounds).with(node.sift.slot, &row).sift(&node.sift, time, 1, &mut sifted);
            for row in sifted.rows {
                is_in_time &= self.put_row(node.outlet, time, row, occasion, work);
            }
            for (start, cells) in sifted.slices {
                is_in_time &= self.put_slice(node.outlet, start, cells, occasion.needs, work);
            }
        }
        work.note(&context);
        is_in_time
    }

    /// The earliest trigger: how far the query must be for it, its node, and its window's end or its driving row.
    fn next(&self, nodes: &[Node]) -> Option<(i64, usize, Place)> {
        let due = nodes.iter().zip(&self.states).enumerate().filter_map(|(at, (node, state))| match &node.trigger {
            Trigger::Windows { slide, .. } => {
                let first =
                    state.tables.iter().flat_map(|(rows, slices)| rows.first_time().or(slices.first_time())).min()?;
                let end = floor(first, *slide).max(state.fired.map_or(-FAR, |(end, _)| end)) + slide;
                Some((end + node.lag, at, (end, 0)))
            }
            Trigger::Events { drivers, is_eager: false, ahead, .. } => {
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
        self.next(nodes).map(|(due, ..)| due)
    }

    /// Fires what is due by `reached`, until `effort` is spent. Gives whether all is done.
    ///
    /// Once it is, items before `settled` are late too, though no row has been given for their time.
    pub(crate) fn advance(&mut self, reached: i64, settled: i64, effort: u64, work: &mut Work<'_>) -> bool {
        let nodes = work.nodes;
        while let Some((due, at, place)) = self.next(nodes).filter(|(due, ..)| *due <= reached) {
            if work.effort >= effort || work.failure.is_some() {
                return false;
            }
            work.effort += 16;
            self.closed = self.closed.max(due);
            match &nodes[at].trigger {
                Trigger::Events { drivers, .. } => {
                    self.states[at].fired = Some(place);
                    if let Some(driver) = drivers.first() {
                        self.drive(at, driver, place, due, work);
                    }
                }
                _ => self.close_window(at, place.0, work),
            }
        }
        self.closed = self.closed.max(settled);
        for (node, state) in nodes.iter().zip(&mut self.states) {
            if let Trigger::Events { is_eager, behind, ahead, .. } = node.trigger {
                let oldest = self.closed - node.lag - behind - if is_eager { 0 } else { ahead };
                state.tables.iter_mut().for_each(|(rows, _)| rows.drop_before(oldest));
            }
        }
        true
    }
}

impl Work<'_> {
    fn note(&mut self, context: &Context<'_>) {
        self.misfits += context.misfits.borrow().values().sum::<u64>();
        self.failure = self.failure.or(context.failure());
    }
}

fn window_row(window: Option<(i64, i64)>, time: i64) -> [Scalar<'static>; 3] {
    let (start, end) = window.unzip();
    [start, end, Some(time)].map(|time| time.map_or(Scalar::Null, |time| Scalar::Time(Timestamp::from_micros(time))))
}

fn evaluate(block: usize, views: &[View<'_>], window: Option<(i64, i64)>, time: i64, work: &mut Work<'_>) -> Vec<Row> {
    let held = views.iter().map(|view| match view {
        View::Rows(rows, _) => rows.len() as u64,
        View::Cells(cells) => cells.len() as u64,
    });
    let fuel = FUEL + FUEL_A_ROW * held.sum::<u64>();
    let mut context = Context::new(work.library, fuel, work.memory);
    context.views = views;
    let rows = Frame::first(&context, WINDOW, &window_row(window, time)).evaluate(block, u64::MAX, true);
    work.note(&context);
    work.effort += fuel - context.fuel_left();
    if work.failure.is_some() { Vec::new() } else { rows }
}
