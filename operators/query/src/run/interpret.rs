//! Nested loops over a block's tables, and the scope that terms are evaluated in.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::{ControlFlow, RangeInclusive};
use std::rc::Rc;

use hourglass_expr::{Column, Comparison, Question, Scalar, Scope, Term};

use super::rows::{EVERYWHERE, Key, RowId, Rows, memory_of};
use super::{Cells, Need, Probe, Stored};
use crate::program::{ALL_TIMES, Blocks, Body, FilterProject, Join, Row, Source, Step, Times, Varies, floor};

/// More than the planner lets through, and little enough for any thread's stack.
const MAX_DEPTH: usize = 200;

/// The number of type mismatches, by the column that caused them if that is known.
pub(crate) type TypeMismatches = BTreeMap<Option<Column>, u64>;
type Results = RefCell<BTreeMap<usize, Rc<Rows>>>;

/// A program's blocks, with the rows of those that never change.
pub(crate) struct Library {
    pub(super) blocks: Blocks,
    constants: Results,
}

impl Library {
    pub(crate) fn new(blocks: Blocks) -> Library {
        Library { blocks, constants: Results::default() }
    }

    pub(crate) fn body(&self, block: usize) -> Option<&Body> {
        self.blocks.get(&block).map(|block| &block.body)
    }
}

/// The part of a node's table that one trigger sees.
pub(super) enum View<'a> {
    Rows(&'a Rows, RangeInclusive<RowId>),
    Cells(Vec<(Key<'static>, Row)>),
    /// The rows or cells at these times of a table that is on disk.
    Stored(&'a dyn Stored, Times),
}

impl View<'_> {
    /// How many rows or cells the whole table has in memory.
    pub(super) fn held(&self) -> u64 {
        match self {
            View::Rows(rows, _) => rows.len() as u64,
            View::Cells(cells) => cells.len() as u64,
            View::Stored(..) => 0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        match self {
            View::Rows(rows, places) => rows.within(places.clone()).next().is_none(),
            View::Cells(cells) => cells.is_empty(),
            View::Stored(..) => false,
        }
    }
}

/// Why an evaluation stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cause {
    TooSlow,
    TooLarge,
    TooDeep,
    SeveralRows,
    Needs(Need),
}

impl Cause {
    pub(crate) fn reason(self) -> &'static str {
        match self {
            Cause::TooSlow => "one window or event compares too many rows; join on `=`, or narrow the range",
            Cause::TooLarge => {
                "what one row is combined with outgrows --max-query-memory; narrow the query, or raise the limit"
            }
            Cause::TooDeep => "the query nests too deeply",
            Cause::SeveralRows => {
                "a subquery that stands for one value gave several rows; aggregate it, or add LIMIT 1"
            }
            Cause::Needs(need) => unreachable!("{need:?} is built, and is not reported"),
        }
    }
}

/// The state of one trigger's evaluation.
pub(crate) struct Context<'a> {
    pub(super) library: &'a Library,
    pub(super) views: &'a [View<'a>],
    /// Set if the results of uncorrelated subqueries are on disk.
    pub(super) subqueries: Option<&'a dyn Stored>,
    results: Results,
    /// How many more rows may be examined. `room` is how many more bytes may be kept. Both keep one query from stalling
    /// a provider.
    fuel: Cell<u64>,
    room: Cell<u64>,
    depth: Cell<usize>,
    pub(crate) type_mismatches: RefCell<TypeMismatches>,
    failure: Cell<Option<Cause>>,
}

/// Binds a row to one slot. The parent frames bind the other slots.
pub(crate) struct Frame<'a> {
    pub(super) context: &'a Context<'a>,
    parent: Option<&'a Frame<'a>>,
    slot: usize,
    row: &'a [Scalar<'a>],
}

/// The output of a [`FilterProject`] for some rows.
#[derive(Default)]
pub(crate) struct Projected {
    pub(crate) rows: Vec<Row>,
    pub(crate) slices: BTreeMap<i64, Cells>,
    pub(crate) bytes: u64,
}

pub(crate) type Visitor<'v> = dyn for<'f> FnMut(&'f Frame<'f>) -> ControlFlow<()> + 'v;

impl<'a> Context<'a> {
    pub(crate) fn new(library: &'a Library, fuel: u64, room: u64) -> Context<'a> {
        Context {
            library,
            views: &[],
            subqueries: None,
            results: Results::default(),
            fuel: fuel.into(),
            room: room.into(),
            depth: Cell::new(0),
            type_mismatches: RefCell::default(),
            failure: Cell::new(None),
        }
    }

    pub(crate) fn refuel(&self, fuel: u64) {
        self.fuel.set(fuel);
    }

    pub(super) fn renew_room(&self, room: u64) {
        self.room.set(room);
    }

    pub(super) fn fuel_left(&self) -> u64 {
        self.fuel.get()
    }

    pub(crate) fn failure(&self) -> Option<Cause> {
        self.failure.get()
    }

    pub(super) fn fail(&self, why: Cause) -> ControlFlow<()> {
        self.failure.set(self.failure.get().or(Some(why)));
        self.fuel.set(0);
        ControlFlow::Break(())
    }

    pub(super) fn spend_fuel(&self) -> ControlFlow<()> {
        self.spend(&self.fuel, 1, Cause::TooSlow)
    }

    #[inline]
    fn spend(&self, allowance: &Cell<u64>, amount: u64, why: Cause) -> ControlFlow<()> {
        let Some(left) = allowance.get().checked_sub(amount) else { return self.fail(why) };
        allowance.set(left);
        ControlFlow::Continue(())
    }

    /// Stops the evaluation if a scan of stored rows could not start.
    pub(super) fn require(&self, scanned: Result<ControlFlow<()>, Need>) -> ControlFlow<()> {
        scanned.unwrap_or_else(|need| self.fail(Cause::Needs(need)))
    }

    /// Where a block's rows are, if they are on disk.
    fn stored_result(&self, block: usize) -> Option<&'a dyn Stored> {
        self.subqueries.filter(|_| self.library.blocks.get(&block).is_some_and(|it| it.varies == Varies::ByTrigger))
    }

    pub(super) fn deeper<T: Default>(&self, work: impl FnOnce() -> T) -> T {
        if self.depth.get() >= MAX_DEPTH {
            _ = self.fail(Cause::TooDeep);
            return T::default();
        }
        let depth = self.depth.replace(self.depth.get() + 1);
        let outcome = work();
        self.depth.set(depth);
        outcome
    }
}

impl<'a> Frame<'a> {
    pub(crate) fn first(context: &'a Context<'a>, slot: usize, row: &'a [Scalar<'a>]) -> Frame<'a> {
        Frame { context, parent: None, slot, row }
    }

    pub(crate) fn with(&'a self, slot: usize, row: &'a [Scalar<'a>]) -> Frame<'a> {
        Frame { context: self.context, parent: Some(self), slot, row }
    }

    pub(super) fn row_of(&'a self, terms: &'a [Term]) -> Row {
        terms.iter().map(|term| self.value(term).owned()).collect()
    }

    /// Charges bytes that the current row has produced against the memory limit.
    pub(crate) fn keep(&self, bytes: u64) -> ControlFlow<()> {
        self.context.spend(&self.context.room, bytes, Cause::TooLarge)
    }

    /// Filters and projects the current row, whose time is `time`. Returns whether any row passed.
    #[inline]
    pub(crate) fn filter_project(
        &'a self,
        filter_project: &'a FilterProject,
        time: i64,
        weight: u64,
        into: &mut Projected,
    ) -> bool {
        let mut passed = false;
        _ = self.walk(&filter_project.steps, &mut |frame| {
            passed = true;
            let bytes = match &filter_project.summary {
                Some(summary) => {
                    let slice = into.slices.entry(floor(time, summary.width)).or_default();
                    slice.add(frame, &filter_project.outputs, &summary.folds, weight)
                }
                None => memory_of(into.rows.push_mut(frame.row_of(&filter_project.outputs))),
            };
            into.bytes += bytes;
            frame.keep(bytes)
        });
        passed
    }

    /// Calls `visit` with each combination of rows that the steps let through.
    pub(crate) fn walk(&'a self, mut steps: &'a [Step], visit: &mut Visitor<'_>) -> ControlFlow<()> {
        while let [Step::Keep(condition), rest @ ..] = steps {
            if !self.holds(condition) {
                return ControlFlow::Continue(());
            }
            steps = rest;
        }
        let Some((step, rest)) = steps.split_first() else { return visit(self) };
        let mut go_on = || match step {
            Step::Join(join) => self.join(join, rest, visit),
            Step::Let(slot, terms) => {
                let row = Vec::from_iter(terms.iter().map(|term| self.value(term)));
                self.with(*slot, &row).walk(rest, visit)
            }
            Step::Keep(_) => ControlFlow::Continue(()),
        };
        self.context.deeper(|| Some(go_on())).unwrap_or(ControlFlow::Break(()))
    }

    fn join(&'a self, join: &'a Join, rest: &'a [Step], visit: &mut Visitor<'_>) -> ControlFlow<()> {
        let result;
        let whole;
        let view = match join.source {
            Source::Table(table) => match self.context.views.get(table) {
                Some(view) => view,
                None => return ControlFlow::Continue(()),
            },
            Source::Block(block) => {
                whole = match self.context.stored_result(block) {
                    Some(stored) => View::Stored(stored, ALL_TIMES),
                    None => {
                        result = self.result(block, u64::MAX);
                        View::Rows(&result, EVERYWHERE)
                    }
                };
                &whole
            }
        };
        let mut matched = false;
        let mut consider = |row: &Row| {
            self.context.spend_fuel()?;
            let frame = self.with(join.slot, row);
            if !join.on.iter().all(|condition| frame.holds(condition)) {
                return ControlFlow::Continue(());
            }
            matched = true;
            frame.walk(rest, visit)
        };
        let is_one_row = matches!(view, View::Rows(_, places) if places.start() == places.end());
        let wanted =
            join.probe.as_ref().filter(|_| !is_one_row).map(|(column, term)| (*column, self.value(term), term));
        let probe = wanted.as_ref().map(|(column, value, term)| Probe { column: *column, value, term });
        match view {
            View::Cells(_) => return ControlFlow::Continue(()),
            _ if probe.is_some_and(|probe| probe.value.is_null()) => {}
            View::Rows(rows, places) => match probe.and_then(|it| rows.matching(it.column, it.value, places.clone())) {
                Some(mut found) => found.try_for_each(&mut consider)?,
                None => rows.within(places.clone()).try_for_each(|(_, row)| consider(row))?,
            },
            View::Stored(stored, times) => {
                self.context.require(stored.scan(join.source, *times, probe, &mut |row, _| consider(&row)))?
            }
        }
        if join.is_outer && !matched { self.with(join.slot, &[]).walk(rest, visit) } else { ControlFlow::Continue(()) }
    }

    /// A block's rows, or their representatives if they are on disk. Evaluation may stop after `wanted` rows.
    fn result(&'a self, number: usize, wanted: u64) -> Rc<Rows> {
        let cache = match self.context.library.blocks.get(&number).map(|block| block.varies) {
            Some(Varies::Never) => &self.context.library.constants,
            Some(Varies::ByTrigger) => &self.context.results,
            _ => {
                let room = self.context.room.get();
                let rows = self.evaluate(number, wanted, false);
                self.context.room.set(room);
                return Rc::new(rows.into_iter().collect());
            }
        };
        let known = cache.borrow().get(&number).cloned();
        known.unwrap_or_else(|| {
            let rows: Rc<Rows> = Rc::new(self.compute_once(number).into_iter().collect());
            // After a failure the rows may be incomplete.
            if self.context.failure().is_none() {
                cache.borrow_mut().insert(number, rows.clone());
            }
            rows
        })
    }

    /// The rows of a block that does not depend on the current row.
    fn compute_once(&'a self, block: usize) -> Vec<Row> {
        let context = self.context;
        if context.failure().is_some() {
            return Vec::new();
        }
        if let Some(stored) = context.stored_result(block) {
            return stored
                .representatives(block)
                .inspect_err(|need| _ = context.fail(Cause::Needs(*need)))
                .unwrap_or_default();
        }
        // A static table's size is bounded by the query's text, so it gets its own fuel whatever one item is allowed.
        let fuel = context.fuel.replace(context.fuel.get().max(CONSTANT_FUEL));
        let rows = self.evaluate(block, u64::MAX, false);
        context.fuel.set(fuel.min(context.fuel.get()));
        rows
    }

    /// Whether a subquery's rows are on disk, and one of them equals the value.
    fn has_stored_equal(&'a self, block: usize, value: &Scalar<'_>, term: &Term) -> bool {
        let Some(stored) = self.context.stored_result(block).filter(|_| !value.is_null()) else { return false };
        let mut is_found = false;
        let probe = Probe { column: 0, value, term };
        _ = self.context.require(stored.scan(Source::Block(block), ALL_TIMES, Some(probe), &mut |row, _| {
            is_found = row.first().and_then(|other| Comparison::Equal.test(value, other)) == Some(true);
            if is_found { ControlFlow::Break(()) } else { self.context.spend_fuel() }
        }));
        is_found
    }

    /// `ANY`, as in PostgreSQL: true if the comparison holds for any row, or else unknown if any comparison is unknown.
    fn any(&'a self, value: &Scalar<'_>, comparison: Comparison, rows: &Rows) -> Option<bool> {
        let test = |other: &Scalar<'_>| comparison.test(value, other);
        let as_number = if comparison.is_equality() { value.float().is_some() } else { value.number().is_some() };
        let has = |wanted: &Scalar<'_>| {
            let is_it = |row: &Row| wanted.is_null() || row.first().and_then(test) == Some(true);
            rows.matching(0, wanted, EVERYWHERE).is_some_and(|mut found| found.any(is_it))
        };
        if rows.len() > FEW_ROWS
            && let Some(ends) = rows.extremes((0, as_number))
            && ends[0].rank() == ends[1].rank()
            && (ends[0].rank() == value.rank() || ends[0].float().is_some())
            && ends.iter().all(|end| test(end).is_some())
        {
            let found = if comparison == Comparison::Equal {
                has(value)
            } else {
                ends.iter().any(|end| test(end) == Some(true))
            };
            return (found || !has(&Scalar::Null)).then_some(found);
        }
        if value.is_null() {
            return (rows.len() == 0).then_some(false);
        }
        let mut outcome = Some(false);
        for (_, row) in rows.within(EVERYWHERE).take_while(|_| self.context.spend_fuel().is_continue()) {
            match row.first().and_then(test) {
                Some(true) => return Some(true),
                Some(false) => {}
                None => outcome = None,
            }
        }
        outcome
    }
}

/// Up to this many rows are quicker compared one by one than indexed.
const FEW_ROWS: usize = 8;
const CONSTANT_FUEL: u64 = 5_000_000;

impl<'a> Scope<'a> for &'a Frame<'a> {
    #[inline]
    fn column(self, column: Column) -> Scalar<'a> {
        let frame = std::iter::successors(Some(self), |frame| frame.parent).find(|frame| frame.slot == column.row);
        frame.and_then(|frame| frame.row.get(column.index)).map_or(Scalar::Null, Scalar::borrowed)
    }

    fn ask(self, block: usize, question: &'a Question) -> Scalar<'a> {
        match question {
            Question::Exists => Scalar::Bool(self.result(block, 1).len() > 0),
            Question::Any(term, comparison) => {
                let value = self.value(term);
                if *comparison == Comparison::Equal && self.has_stored_equal(block, &value, term) {
                    return Scalar::Bool(true);
                }
                Scalar::from_truth(self.any(&value, *comparison, &self.result(block, u64::MAX)))
            }
            Question::Value => {
                let rows = self.result(block, 2);
                if rows.len() > 1 {
                    _ = self.context.fail(Cause::SeveralRows);
                }
                rows.within(EVERYWHERE).next().and_then(|(_, row)| row.first()).cloned().unwrap_or_default()
            }
        }
    }

    fn note_type_mismatch(self, term: &Term) {
        let column = self.likely_mismatched_column(term);
        *self.context.type_mismatches.borrow_mut().entry(column).or_default() += 1;
    }
}
