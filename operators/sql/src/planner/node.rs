//! What a SELECT over streams becomes: more steps on its stream, or a node that waits for windows, rows or events.

use std::collections::BTreeSet;
use std::time::Duration;

use hourglass_expr::{Column, Lowering, Scalar, SqlError, Term};
use hourglass_model::{Period, excerpt, format_duration};

use super::shape::{Output, PRODUCER, Shape, TIME};
use super::terms::Parts;
use super::{Branch, Lowered, NodeDraft, Origin, Planner, Relation, Stream, TableDraft, column, index_in};
use crate::syntax::{Unit, Window};
use hourglass_query::program::{
    Body, Driver, FilterProject, Heading, MAX_NODES, Node, Outlet, Select, Slicing, Step, Summary, Table, Trigger,
    WINDOW,
};

const A_WINDOW: &str = "[RANGE BY '1 min']";

pub(super) fn gcd(one: i64, other: i64) -> i64 {
    if other == 0 { one } else { gcd(other, one % other) }
}

pub(super) fn format_micros(micros: i64) -> String {
    format_duration(Duration::from_micros(micros.unsigned_abs()))
}

impl Planner<'_> {
    pub(super) fn plan_select(&mut self, lowered: Lowered) -> Result<Relation, SqlError> {
        self.place.location = lowered.at;
        let tables = &self.context.tables;
        let has_window = tables.iter().any(|it| it.window.is_some());
        let all_come_from_windows = tables.iter().all(|it| it.stream.source_window.is_some());
        if let Some(at) =
            self.context.names_window.filter(|_| !has_window && (!all_come_from_windows || tables.is_empty()))
        {
            return Err(SqlError(at, format!("these rows belong to no window; give the table one, as in {A_WINDOW}")));
        }
        if tables.is_empty() {
            let names = lowered.outputs.iter().filter_map(Output::name).map(str::to_owned).collect();
            return Ok(Relation::Static { block: self.block_of(lowered, false), names });
        }
        if has_window {
            return self.windowed(lowered);
        }
        let driver = lowered.tables().find(|(_, join)| !join.is_outer).map(|(table, _)| table);
        match (self.steps_after_stream(&lowered), driver.map(|driver| (driver, self.bounds_from(driver)))) {
            (Some((_, steps)), _) if tables.len() == 1 && !lowered.needs_all_rows() => {
                Ok(self.stateless(lowered, steps))
            }
            (_, Some((driver, Ok(_)))) if !lowered.needs_all_rows() => self.events(lowered, driver),
            _ if all_come_from_windows => self.windowed(lowered),
            (_, Some((driver, Err(table)))) if !lowered.needs_all_rows() => {
                let name = excerpt(&tables[table].name);
                let other = excerpt(&tables[driver].name);
                Err(SqlError(
                    tables[table].at,
                    format!(
                        "`{name}` would have to be kept for ever; give it and `{other}` a window each, as in {A_WINDOW}, or bound \
                     its time on both sides, as in b._time BETWEEN a._time - '10 sec' AND a._time + '10 sec'"
                    ),
                ))
            }
            _ => {
                let table = tables.iter().find(|table| table.stream.source_window.is_none()).unwrap_or(&tables[0]);
                let only_limits = lowered.select.grouping.is_none()
                    && lowered.select.limit.is_some()
                    && lowered.select.order.is_empty();
                let (what, hint) = if only_limits {
                    ("LIMIT", "; to stop after some rows, use --count")
                } else if lowered.needs_all_rows() {
                    ("an aggregate, DISTINCT or ORDER BY", "")
                } else {
                    ("this SELECT", "")
                };
                let name = excerpt(&table.name);
                Err(SqlError(
                    table.at,
                    format!("`{name}` never ends, so {what} needs a window, as in FROM {name} {A_WINDOW}{hint}"),
                ))
            }
        }
    }

    fn stateless(&mut self, mut lowered: Lowered, mut steps: Vec<Step>) -> Relation {
        let TableDraft { mut stream, slot, .. } = self.context.tables.remove(0);
        self.inline_columns(
            slot,
            Parts::of_steps(&mut steps).terms.into_iter().chain(lowered.outputs.iter_mut().map(|it| &mut it.term)),
        );
        let slot = self.new_slot();
        let mut computed = Vec::new();
        for output in lowered.outputs.iter_mut().filter(|output| !matches!(output.term, Term::Column(_))) {
            computed.push(std::mem::replace(&mut output.term, column(slot, computed.len())));
        }
        if !computed.is_empty() {
            steps.push(Step::Let(slot, computed));
        }
        for branch in &mut stream.branches {
            branch.steps.extend(steps.clone());
        }
        let shape = self.add_shape(Shape::Listed { outputs: lowered.outputs, hidden: Some(stream.shape) });
        Relation::Stream(Stream { shape, ..stream })
    }

    /// Plans a SELECT with windows. A table whose rows already come from windows needs none of its own, and inherits
    /// those.
    fn windowed(&mut self, mut lowered: Lowered) -> Result<Relation, SqlError> {
        let mut first: Option<Window> = None;
        let mut span = Period::Fixed(0);
        let count = self.context.tables.len();
        for table in &mut self.context.tables {
            let own = table.window.map(|it| it.range).or(table.stream.source_window.map(|(_, span)| span));
            span = own.filter(|own| own.longest() > span.longest()).unwrap_or(span);
            let inherited = table.stream.source_window.map(|(slide, _)| Window {
                unit: Unit::Micros,
                range: slide,
                slide,
                at: table.at,
            });
            let Some(window) = table.window.or(inherited) else {
                return Err(SqlError(
                    table.at,
                    format!("`{}` needs a window too, as the other tables have one", excerpt(&table.name)),
                ));
            };
            table.window = Some(window);
            if window.unit == Unit::Rows && count > 1 {
                return Err(SqlError(
                    window.at,
                    "a window of rows cannot be joined with another stream; put it in a subquery in FROM".into(),
                ));
            }
            let slide = first.get_or_insert(window).slide;
            if slide != window.slide {
                return Err(SqlError(
                    window.at,
                    format!("windows that are joined slide together; add SLIDE BY '{slide}'"),
                ));
            }
        }
        let Some(Window { unit, range, slide, at }) = first else { return Err(self.error("this SELECT has no table")) };
        let headings = headings_of(&lowered);
        let mut work = work_of(&lowered, count);
        if unit == Unit::Rows {
            let range = range.longest();
            let slide = slide.longest();
            let Some(Term::Column(producer)) = self.resolve(self.context.tables[0].shape, &[PRODUCER]) else {
                return Err(SqlError(
                    at,
                    "a window of rows is for each producer, and these rows have no `_producer`; select it".into(),
                ));
            };
            let block = self.block_of(lowered, false);
            work.insert(0, format!("windows of {range} rows every {slide}"));
            return self.add_node(Trigger::Counts { slide, producer: producer.index, block }, headings, work);
        }
        let keeps_readings = count == 1 && lowered.select.grouping.is_none() && !lowered.select.is_distinct;
        let reading_time = keeps_readings.then(|| self.resolve(self.context.tables[0].shape, &[TIME])).flatten();
        let time_column = reading_time.map(|time| index_in(&mut lowered.select.outputs, time));
        let block = self.block_of(lowered, true);
        let top_of = (count == 1 && self.wants_only_the_top(block)).then(|| gcd(range.divisor(), slide.divisor()));
        work.insert(0, format!("windows of {span} every {slide}"));
        let relation = self.add_node(Trigger::Windows { slide, span, block }, headings, work)?;
        if let (Relation::Stream(stream), Some(index)) = (&relation, time_column) {
            self.show_reading_time(stream.shape, Column { row: stream.branches[0].slot, index });
        }
        for table in self.nodes.last_mut().into_iter().flat_map(|it| &mut it.node.tables) {
            table.top_of = top_of;
        }
        Ok(relation)
    }

    /// Whether a block is a top-N over its one table, in which each row's rank depends on that row alone.
    fn wants_only_the_top(&self, block: usize) -> bool {
        let Body::Select(select) = &self.blocks[block].0.body else { return false };
        let ([Step::Join(join)], None, false, Some(_)) =
            (&select.steps[..], &select.grouping, select.is_distinct, select.limit)
        else {
            return false;
        };
        let is_own = |term: &Term| self.reads(term).is_within(&[join.slot]);
        let is_fixed = |term: &Term| self.reads(term).is_within(&[WINDOW]);
        select.order.iter().all(|sort| is_own(&sort.term)) && select.outputs.iter().all(|it| is_own(it) || is_fixed(it))
    }

    fn events(&mut self, mut lowered: Lowered, first: usize) -> Result<Relation, SqlError> {
        let headings = headings_of(&lowered);
        let count = self.context.tables.len();
        let eager = (0..count).map(|table| Some((table, self.bounds_from(table).ok()?))).collect::<Option<Vec<_>>>();
        let eager = eager.filter(|_| lowered.tables().filter(|(_, join)| !join.is_outer).count() == count);
        let is_eager = eager.is_some();
        self.push_conditions(&mut lowered);
        lowered.select.outputs.extend(self.time_of(first));
        let mut drivers = Vec::new();
        for (table, bounds) in eager.unwrap_or_else(|| vec![(first, self.bounds_from(first).unwrap_or_default())]) {
            let select = Select { steps: self.arrange(&lowered, Some(table)), ..lowered.select.clone() };
            drivers.push(Driver { table, block: self.add_block(Body::Select(Box::new(select))), bounds });
        }
        let bounds = || drivers.iter().flat_map(|driver| &driver.bounds);
        let behind = bounds().map(|it| -it.0).fold(0, i64::max);
        let ahead = bounds().map(|it| it.1).fold(0, i64::max);
        let work = if is_eager {
            format!("join within {}", format_micros(ahead.max(behind)))
        } else {
            format!("compare each row with {} before and {} after", format_micros(behind), format_micros(ahead))
        };
        self.add_node(Trigger::Events { drivers, is_eager, behind, ahead }, headings, vec![work])
    }

    fn add_node(&mut self, trigger: Trigger, headings: Vec<Heading>, work: Vec<String>) -> Result<Relation, SqlError> {
        if self.nodes.len() == MAX_NODES {
            return Err(self.error(format!("with its views it has more than {MAX_NODES} windows and joins; split it")));
        }
        let number = self.nodes.len();
        let used = self.columns_read_by(&trigger);
        let mut tables = Vec::new();
        let mut lag = 0;
        let mut tail = 0;
        for (at, draft) in std::mem::take(&mut self.context.tables).into_iter().enumerate() {
            for branch in &draft.stream.branches {
                if let Origin::Node(input) = branch.origin {
                    lag = lag.max(self.nodes[input].lag);
                    tail = tail.max(self.nodes[input].tail);
                }
            }
            tables.push(self.close_table(draft, &used, Some((number, at))));
        }
        let (own_lag, own_tail, source_window) = match trigger {
            Trigger::Windows { slide, span, .. } => (0, span.longest().max(slide.longest()), Some((slide, span))),
            Trigger::Events { ahead, .. } => (ahead, ahead + 1, None),
            Trigger::Counts { .. } => (0, 0, None),
        };
        let node = Node { trigger, tables, lag, filter_project: FilterProject::default(), outlet: None };
        self.nodes.push(NodeDraft { node, lag: lag + own_lag, tail: tail + own_tail, work: work.join(", ") });
        let slot = self.new_slot();
        let branches = vec![Branch { origin: Origin::Node(number), slot, steps: Vec::new() }];
        Ok(Relation::Stream(Stream { branches, shape: self.shape_of_rows(slot, headings, true), source_window }))
    }

    fn columns_read_by(&mut self, trigger: &Trigger) -> BTreeSet<(usize, usize)> {
        let (blocks, mut used) = match trigger {
            Trigger::Windows { block, .. } => (vec![*block], BTreeSet::new()),
            Trigger::Counts { block, producer, .. } => {
                (vec![*block], BTreeSet::from([(self.context.tables[0].slot, *producer)]))
            }
            Trigger::Events { drivers, .. } => (drivers.iter().map(|driver| driver.block).collect(), BTreeSet::new()),
        };
        for block in blocks {
            self.rewrite_block(
                block,
                &mut |term| matches!(term, Term::Column(column) if used.insert((column.row, column.index))),
            );
        }
        used
    }

    /// Makes a table's streams output the columns that its node reads.
    fn close_table(&mut self, draft: TableDraft, used: &BTreeSet<(usize, usize)>, outlet: Outlet) -> Table {
        let TableDraft { stream, slot, window, mut steps, cells, .. } = draft;
        let (range, width) =
            window.map_or((Period::Fixed(1), 1), |it| (it.range, gcd(it.range.divisor(), it.slide.divisor())));
        let own = |index| if used.contains(&(slot, index)) { column(slot, index) } else { Term::Literal(Scalar::Null) };
        let (mut outputs, mut summary) = match cells {
            Some((keys, folds)) => (keys, Some(Summary { width, folds })),
            None => ((0..self.table_columns.get(&slot).map_or(0, Vec::len)).map(own).collect(), None),
        };
        let arguments = summary.iter_mut().flat_map(|summary| &mut summary.folds).map(|(_, argument)| argument);
        self.inline_columns(slot, Parts::of_steps(&mut steps).terms.into_iter().chain(&mut outputs).chain(arguments));
        let slicing =
            summary.as_ref().map(|it| Slicing { width, folds: it.folds.iter().map(|(fold, _)| *fold).collect() });
        self.connect(stream, &FilterProject { slot, steps, outputs, summary }, outlet);
        Table { range, summary: slicing, top_of: None, producer: None }
    }

    /// Appends `last` to each branch of a stream, and connects the branch to `outlet`.
    pub(super) fn connect(&mut self, stream: Stream, last: &FilterProject, outlet: Outlet) {
        for Branch { origin, slot, mut steps } in stream.branches {
            steps.extend(last.steps.iter().cloned());
            let filter_project = FilterProject { slot, steps, ..last.clone() };
            match origin {
                Origin::Scan(scan) => {
                    self.scans[scan].filter_project = filter_project;
                    self.scans[scan].outlet = outlet;
                }
                Origin::Node(node) => {
                    self.nodes[node].node.filter_project = filter_project;
                    self.nodes[node].node.outlet = outlet;
                }
            }
        }
    }
}

fn headings_of(lowered: &Lowered) -> Vec<Heading> {
    lowered.outputs.iter().map(|output| output.heading.clone()).collect()
}

fn work_of(lowered: &Lowered, tables: usize) -> Vec<String> {
    let select = &lowered.select;
    let words =
        [(tables > 1, "join"), (select.grouping.is_some(), "final aggregate"), (select.is_distinct, "distinct")];
    let words = words.into_iter().filter(|(applies, _)| *applies).map(|(_, word)| word.to_owned());
    words.chain(select.limit.map(|limit| format!("top {limit}"))).collect()
}
