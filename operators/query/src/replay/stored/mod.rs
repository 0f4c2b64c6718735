//! Evaluates a window, or a stretch of events, whose input does not fit in memory.
//!
//! Each table is copied to chunks of its own. One table is then read in batches, and the interpreter reads the others from
//! disk. When it asks for an index or for the rows of an uncorrelated subquery, these are built on disk first, and the
//! batch is evaluated again. Only what a single row is combined with must fit in memory.

mod batches;
mod groups;
mod index;
mod ranked;
mod records;
mod representatives;
mod select;
mod store;

use hourglass_expr::Scalar;
use hourglass_model::operator::Archive;
use serde::{Deserialize, Serialize};

use self::batches::{Batches, inner_tables};
use self::index::IndexBuilder;
use self::records::RecordWriter;
use self::representatives::Representatives;
use self::select::{LargeSelect, Step};
use self::store::{Cache, Store};
use super::ChunkReader;
use crate::history::decode_record;
use crate::program::{Body, Driver, Node, Row, Source, Trigger};
use crate::run::{Cause, EFFORT, FUEL, FUEL_PER_ROW, Library, Need, Work, memory_of, stored_event};

#[derive(Serialize, Deserialize)]
pub(super) struct StoredEvaluation {
    /// The window, or the times of the driving rows.
    span: (i64, i64),
    /// The tables while they are being copied.
    tables: Vec<RecordWriter>,
    store: Store,
    /// Each task waits for the one after it.
    tasks: Vec<Task>,
    limits: Limits,
}

#[derive(Serialize, Deserialize)]
struct Limits {
    /// How many more rows a window may examine, or how many each event may.
    fuel: u64,
    /// The size of the cache, of a part's groups, and of a sorted run.
    memory: u64,
}

#[derive(Serialize, Deserialize)]
enum Task {
    /// The SELECTs that give the window's rows. The next one is last.
    Window(Vec<LargeSelect>),
    Events(Batches),
    Subquery {
        block: usize,
        selects: Vec<LargeSelect>,
        rows: RecordWriter,
        representatives: Representatives,
    },
    Index(Source, usize, IndexBuilder),
}

impl StoredEvaluation {
    pub(super) fn new(node: &Node, span: (i64, i64), memory: u64, library: &Library) -> StoredEvaluation {
        let tasks = match node.trigger {
            Trigger::Windows { block, .. } => vec![Task::Window(LargeSelect::of_block(block, true, library))],
            _ => Vec::new(),
        };
        let tables = node.tables.iter().map(|_| RecordWriter::default()).collect();
        StoredEvaluation { span, tables, store: Store::default(), tasks, limits: Limits { fuel: FUEL, memory } }
    }

    /// Adds one of the history's records to a table.
    pub(super) fn add(&mut self, table: usize, time: i64, record: &[u8], library: &Library, archive: &mut dyn Archive) {
        self.limits.fuel += FUEL_PER_ROW;
        // Most large windows only group their cells. Those skip the copy.
        if let [Task::Window(selects)] = &mut self.tasks[..]
            && let [select] = &mut selects[..]
            && let Some(grouping) = select.grouping_of(table, library)
            && let Some(cell) = decode_record(record)
        {
            select.add_cell(grouping, cell, archive);
        } else {
            self.tables[table].push(0, time, record, archive);
        }
    }

    /// Call once all records have been added.
    pub(super) fn finish_tables(&mut self, node: &Node, library: &Library, archive: &mut dyn Archive) {
        for (table, mut writer) in self.tables.drain(..).enumerate() {
            self.store.add_table(table, writer.finish(archive).chunks);
        }
        if let Some(driver) = node.first_driver() {
            let select = if let Some(Body::Select(select)) = library.body(driver.block) { Some(select) } else { None };
            let own = select.and_then(|select| inner_tables(select).find(|(_, table)| *table == driver.table));
            self.tasks.push(Task::Events(Batches::new(&self.store, own.map(|(slot, _)| slot), driver.table, 1)));
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Does one step, and returns the node's next rows with their times. A failure is left in `work`.
    pub(super) fn step(&mut self, node: &Node, reader: &mut ChunkReader<'_>, work: &mut Work<'_>) -> Vec<(i64, Row)> {
        let mut output = Vec::new();
        match self.step_task(node, &mut output, reader, work) {
            Ok(true) => _ = self.tasks.pop(),
            Ok(false) => {}
            Err(Cause::Needs(need)) => self.build(need, work.library),
            Err(cause) => {
                work.fail(self.span, cause);
                self.tasks.clear();
            }
        }
        output
    }

    /// Returns whether the last task is done.
    fn step_task(
        &mut self,
        node: &Node,
        output: &mut Vec<(i64, Row)>,
        reader: &mut ChunkReader<'_>,
        work: &mut Work<'_>,
    ) -> Result<bool, Cause> {
        let StoredEvaluation { span, store, tasks, limits, .. } = self;
        let mut new_rows = Vec::new();
        let step = Step { node, window: *span, store, limits, rows: &mut new_rows };
        match tasks.last_mut().expect("a finished evaluation is not stepped") {
            Task::Window(selects) => {
                let is_done = step_selects(selects, step, reader, work);
                output.extend(new_rows.into_iter().map(|row| (span.1 - 1, row)));
                is_done
            }
            Task::Subquery { block, selects, rows, representatives } => {
                let is_done = step_selects(selects, step, reader, work);
                for row in new_rows {
                    representatives.add(row.first().unwrap_or(&Scalar::Null));
                    rows.encode(0, &row, &Row::new(), reader.archive);
                }
                if is_done == Ok(true) {
                    let representatives = std::mem::take(representatives).into_rows();
                    store.add_subquery(*block, rows.finish(reader.archive).chunks, representatives);
                }
                is_done
            }
            Task::Events(batches) => {
                if batches.continue_sort(reader) {
                    return Ok(false);
                }
                let driver = node.first_driver().expect("only a join on time bounds has events");
                let cache = Cache::new(store, reader, limits.memory);
                step_events(batches, (driver, *span), &cache, limits.fuel, output, work)
            }
            Task::Index(source, column, builder) => {
                Ok(builder.step(reader).map(|buckets| store.add_index(*source, *column, buckets)).is_some())
            }
        }
    }

    fn build(&mut self, need: Need, library: &Library) {
        let task = match need {
            Need::Subquery(block) => {
                let (rows, representatives) = Default::default();
                Task::Subquery { block, selects: LargeSelect::of_block(block, false, library), rows, representatives }
            }
            Need::Index { source, column, probed_by } => {
                let chunks = self.store.chunks(source);
                let fits_cache = chunks.iter().map(|chunk| chunk.bytes).sum::<u64>() < self.limits.memory / 16;
                if let Some(probed_by) = probed_by.filter(|_| !fits_cache) {
                    match self.tasks.last_mut().expect("a task has asked") {
                        Task::Window(selects) | Task::Subquery { selects, .. } => {
                            selects.last_mut().expect("a SELECT has asked").expect_lookups(probed_by)
                        }
                        Task::Events(batches) => batches.sort_by(probed_by),
                        Task::Index(..) => unreachable!("an index needs nothing"),
                    }
                }
                Task::Index(source, column, IndexBuilder::new(chunks, column))
            }
        };
        self.tasks.push(task);
    }

    pub(super) fn archived(&self) -> Vec<u64> {
        let mut ids = Vec::from_iter(self.tables.iter().flat_map(RecordWriter::archived).chain(self.store.archived()));
        for task in &self.tasks {
            match task {
                Task::Window(selects) => ids.extend(selects.iter().flat_map(LargeSelect::archived)),
                Task::Events(batches) => ids.extend(batches.archived()),
                Task::Subquery { selects, rows, .. } => {
                    ids.extend(selects.iter().flat_map(LargeSelect::archived).chain(rows.archived()))
                }
                Task::Index(_, _, builder) => ids.extend(builder.archived()),
            }
        }
        ids
    }
}

/// Does one step of the next SELECT. Returns whether all of them are done.
fn step_selects(
    selects: &mut Vec<LargeSelect>,
    step: Step<'_>,
    reader: &mut ChunkReader<'_>,
    work: &mut Work<'_>,
) -> Result<bool, Cause> {
    if let Some(select) = selects.last_mut() {
        select.step(step, reader, work)?;
    }
    selects.pop_if(|select| select.is_done());
    Ok(selects.is_empty())
}

/// Evaluates some of the driving rows that lie in the span. Returns whether all of them are done.
fn step_events(
    batches: &mut Batches,
    (driver, (start, end)): (&Driver, (i64, i64)),
    cache: &Cache<'_, '_>,
    fuel: u64,
    output: &mut Vec<(i64, Row)>,
    work: &mut Work<'_>,
) -> Result<bool, Cause> {
    while work.effort < EFFORT {
        let Some(batch) = batches.peek(cache) else { return Ok(true) };
        work.effort += 16;
        for (time, (row, _)) in batch.into_iter().filter(|(time, _)| (start..end).contains(time)) {
            match stored_event(driver, (time, row), cache, fuel, work) {
                Ok(rows) => {
                    work.effort += rows.iter().map(|(_, row)| memory_of(row)).sum::<u64>() / 8;
                    output.extend(rows);
                }
                Err(cause @ Cause::Needs(_)) => return Err(cause),
                Err(cause) => work.fail((time, time + 1), cause),
            }
        }
        batches.advance();
    }
    Ok(false)
}
