//! Evaluates one SELECT of a window on disk, in three phases: its joins and filters a batch at a time, then its groups,
//! and then its DISTINCT, ORDER BY and LIMIT.

use hourglass_expr::Column;
use hourglass_model::operator::Archive;
use serde::{Deserialize, Serialize};

use super::Limits;
use super::batches::{Batches, inner_tables};
use super::groups::Groups;
use super::ranked::SortedRuns;
use super::store::{Cache, Store};
use crate::program::{Body, Grouping, Node, Row, Select};
use crate::replay::ChunkReader;
use crate::run::{Cause, EFFORT, FUEL, Key, Library, Ranked, Ranking, StoredWindow, Work, memory_of};

/// About the number of records in a chunk.
const LARGEST_BATCH: usize = 4096;
/// A batch that needs more fuel than this is halved, so that steps stay short.
const BATCH_FUEL: u64 = FUEL / 8;
/// The fuel that each driving row adds. A join may then give this many rows for each, however large the window is.
const FUEL_PER_DRIVING_ROW: u64 = 256;

#[derive(Serialize, Deserialize)]
pub(super) struct LargeSelect {
    block: usize,
    /// Whether an aggregate over no rows gives no row.
    skips_empty: bool,
    phase: Phase,
    groups: Groups,
    runs: SortedRuns,
}

#[derive(Serialize, Deserialize)]
enum Phase {
    New,
    /// Without batches, the SELECT has no table that can be taken in pieces.
    Joining(Option<Batches>),
    Grouping,
    Ranking,
    Done,
}

/// What a step works with. It leaves the SELECT's next rows in `rows`, even if it then fails.
pub(super) struct Step<'a> {
    pub(super) node: &'a Node,
    pub(super) window: (i64, i64),
    pub(super) store: &'a Store,
    pub(super) limits: &'a mut Limits,
    pub(super) rows: &'a mut Vec<Row>,
}

impl Step<'_> {
    /// Runs an evaluation with at most `fuel`, and charges what a successful one has spent.
    fn evaluate<T>(
        &mut self,
        cache: &Cache<'_, '_>,
        fuel: u64,
        work: &mut Work<'_>,
        evaluate: impl FnOnce(StoredWindow<'_>, &mut Work<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let fuel = fuel.min(self.limits.fuel);
        let effort = work.effort;
        let window = StoredWindow { node: self.node, window: self.window, stored: cache, fuel, room: work.memory };
        let outcome = evaluate(window, work)?;
        self.limits.fuel -= work.effort - effort;
        Ok(outcome)
    }
}

impl LargeSelect {
    /// The SELECTs of a block, with the first one last. There are several if the block is a UNION ALL.
    pub(super) fn of_block(block: usize, skips_empty: bool, library: &Library) -> Vec<LargeSelect> {
        if let Some(Body::Union(arms)) = library.body(block) {
            return arms.iter().rev().flat_map(|arm| LargeSelect::of_block(*arm, false, library)).collect();
        }
        let (groups, runs) = Default::default();
        vec![LargeSelect { block, skips_empty, phase: Phase::New, groups, runs }]
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done)
    }

    /// The SELECT's grouping, if `table` holds its cells.
    pub(super) fn grouping_of<'l>(&self, table: usize, library: &'l Library) -> Option<&'l Grouping> {
        let Body::Select(select) = library.body(self.block)? else { return None };
        select.grouping.as_ref().filter(|grouping| grouping.summary == Some(table))
    }

    pub(super) fn add_cell(&mut self, grouping: &Grouping, (key, state): (Row, Row), archive: &mut dyn Archive) {
        self.groups.add(grouping, &key, &state, archive);
    }

    /// Tells the SELECT that the values of this column will be looked up in an index.
    pub(super) fn expect_lookups(&mut self, column: Column) {
        if let Phase::Joining(Some(batches)) = &mut self.phase {
            batches.sort_by(column);
        }
    }

    pub(super) fn step(
        &mut self,
        mut step: Step<'_>,
        reader: &mut ChunkReader<'_>,
        work: &mut Work<'_>,
    ) -> Result<(), Cause> {
        let cache = &Cache::new(step.store, reader, step.limits.memory);
        let Some(Body::Select(select)) = work.library.body(self.block) else {
            let rows = step.evaluate(cache, u64::MAX, work, |window, work| window.whole(self.block, work))?;
            step.rows.extend(rows);
            self.phase = Phase::Done;
            return Ok(());
        };
        match &mut self.phase {
            Phase::New => {
                let summary = select.grouping.as_ref().and_then(|grouping| Some((grouping.slot, grouping.summary?)));
                let driving = summary.or_else(|| inner_tables(select).next());
                self.phase =
                    Phase::Joining(driving.map(|(slot, it)| Batches::new(step.store, Some(slot), it, LARGEST_BATCH)));
            }
            Phase::Joining(None) => {
                self.join(select, None, u64::MAX, (&mut step, cache), work)?;
                self.end_joining(select, cache);
            }
            Phase::Joining(Some(batches)) => {
                if !batches.continue_sort(&mut cache.reader()) {
                    self.join_batches(select, (&mut step, cache), work)?;
                }
            }
            Phase::Grouping => self.group(select, (&mut step, cache), work)?,
            Phase::Ranking => {
                let ranking = Ranking::of(select);
                let merged = ranking.map(|ranking| self.runs.step(&ranking, cache.reader().archive));
                let (rows, is_done) = merged.unwrap_or((Vec::new(), true));
                step.rows.extend(rows);
                if is_done {
                    self.phase = Phase::Done;
                } else {
                    work.effort += EFFORT;
                }
            }
            Phase::Done => unreachable!("a finished SELECT is not stepped"),
        }
        Ok(())
    }

    fn batches(&mut self) -> &mut Batches {
        let Phase::Joining(Some(batches)) = &mut self.phase else { unreachable!("the SELECT is reading batches") };
        batches
    }

    fn join_batches(
        &mut self,
        select: &Select,
        (step, cache): (&mut Step<'_>, &Cache<'_, '_>),
        work: &mut Work<'_>,
    ) -> Result<(), Cause> {
        let table = self.batches().table();
        while work.effort < EFFORT {
            let Some(records) = self.batches().peek(cache) else {
                self.end_joining(select, cache);
                break;
            };
            let count = records.len() as u64;
            work.effort += 16 * count;
            let records = records.into_iter().map(|(_, record)| record);
            if let Some(grouping) = self.grouping_of(table, work.library) {
                for cell in records {
                    self.add_cell(grouping, cell, cache.reader().archive);
                }
                self.batches().advance();
                continue;
            }
            let can_shrink = self.batches().can_shrink();
            let fuel = if can_shrink { BATCH_FUEL } else { u64::MAX };
            match self.join(select, Some((table, records.map(|(row, _)| row).collect())), fuel, (step, cache), work) {
                Ok(()) => {
                    step.limits.fuel += FUEL_PER_DRIVING_ROW * count;
                    self.batches().advance();
                }
                Err(Cause::TooLarge | Cause::TooSlow) if can_shrink => self.batches().shrink(),
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    fn join(
        &mut self,
        select: &Select,
        batch: Option<(usize, Vec<Row>)>,
        fuel: u64,
        (step, cache): (&mut Step<'_>, &Cache<'_, '_>),
        work: &mut Work<'_>,
    ) -> Result<(), Cause> {
        if let Some(grouping) = &select.grouping {
            let cells = step.evaluate(cache, fuel, work, |window, work| window.cells(select, grouping, batch, work))?;
            cells.for_each(|key, state| self.groups.add(grouping, key, state, cache.reader().archive));
        } else {
            let rows = step.evaluate(cache, fuel, work, |window, work| window.rows(select, batch, work))?;
            self.take_rows(select, rows, (step, cache), work);
        }
        Ok(())
    }

    fn end_joining(&mut self, select: &Select, cache: &Cache<'_, '_>) {
        self.groups.finish_writing(cache.reader().archive);
        self.phase = if select.grouping.is_some() { Phase::Grouping } else { Phase::Ranking };
    }

    fn group(
        &mut self,
        select: &Select,
        (step, cache): (&mut Step<'_>, &Cache<'_, '_>),
        work: &mut Work<'_>,
    ) -> Result<(), Cause> {
        let grouping = select.grouping.as_ref().expect("only a grouped SELECT has this phase");
        let Some(mut merged) = self.groups.step(grouping, step.limits.memory, &mut cache.reader()) else {
            return Ok(());
        };
        let is_empty = merged.complete.is_empty() && merged.unfinished.is_empty();
        if is_empty && !self.skips_empty {
            merged.complete.extend(grouping.empty_group().map(|(keys, state)| (Key(keys), state)));
        }
        work.effort += 4 * merged.complete.len() as u64;
        let groups = merged.complete;
        match step.evaluate(cache, u64::MAX, work, |window, work| window.groups(select, grouping, groups, work)) {
            Ok(rows) => self.take_rows(select, rows, (step, cache), work),
            Err(Cause::TooLarge) => return self.groups.split(),
            Err(cause) => return Err(cause),
        }
        self.groups.advance(merged.unfinished);
        if self.groups.is_done() {
            self.phase = Phase::Ranking;
        }
        Ok(())
    }

    fn take_rows(
        &mut self,
        select: &Select,
        rows: Vec<Ranked>,
        (step, cache): (&mut Step<'_>, &Cache<'_, '_>),
        work: &mut Work<'_>,
    ) {
        work.effort += rows.iter().map(|(_, row)| memory_of(row)).sum::<u64>() / 8;
        match Ranking::of(select) {
            Some(ranking) => self.runs.add(rows, &ranking, step.limits.memory, cache.reader().archive),
            None => step.rows.extend(rows.into_iter().map(|(_, row)| row)),
        }
    }

    pub(super) fn archived(&self) -> impl Iterator<Item = u64> {
        let batches = if let Phase::Joining(Some(batches)) = &self.phase { Some(batches.archived()) } else { None };
        batches.into_iter().flatten().chain(self.groups.archived()).chain(self.runs.archived())
    }
}
