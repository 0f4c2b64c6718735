//! Reads the table that drives a SELECT or a join on time bounds, a batch of rows at a time.

use hourglass_expr::Column;
use serde::{Deserialize, Serialize};

use super::index::IndexBuilder;
use super::store::{Cache, Store};
use crate::history::{Chunk, decode_record};
use crate::program::{Row, Select, Source, Step};
use crate::replay::ChunkReader;

#[derive(Serialize, Deserialize)]
pub(super) struct Batches {
    table: usize,
    /// The slot that the table has in the SELECT.
    slot: Option<usize>,
    /// The current chunk is last. `done` of its records have been evaluated.
    chunks: Vec<Chunk>,
    done: usize,
    /// The most records in a batch.
    size: usize,
    order: Order,
}

/// Lookups in a large index are many times quicker if the rows come in the order of the index.
#[derive(Serialize, Deserialize)]
enum Order {
    AsWritten,
    Sorting(Box<IndexBuilder>),
    ByHash,
}

/// The slot and the table of each join whose rows can be taken separately: each inner join with one of the node's tables.
pub(super) fn inner_tables(select: &Select) -> impl Iterator<Item = (usize, usize)> {
    select.steps.iter().filter_map(|step| match step {
        Step::Join(join) if let (Source::Table(table), false) = (join.source, join.is_outer) => {
            Some((join.slot, table))
        }
        _ => None,
    })
}

impl Batches {
    pub(super) fn new(store: &Store, slot: Option<usize>, table: usize, size: usize) -> Batches {
        let mut chunks = store.chunks(Source::Table(table));
        chunks.reverse();
        Batches { table, slot, chunks, done: 0, size, order: Order::AsWritten }
    }

    pub(super) fn table(&self) -> usize {
        self.table
    }

    /// The next batch: the time, the values and the state of each record. It stays the same until `advance` is called.
    pub(super) fn peek(&mut self, cache: &Cache<'_, '_>) -> Option<Vec<(i64, (Row, Row))>> {
        loop {
            let page = cache.page(self.chunks.last()?);
            if self.done < page.len() {
                let records = page.records(self.done..page.len().min(self.done + self.size));
                return Some(records.filter_map(|(time, encoded)| Some((time, decode_record(encoded)?))).collect());
            }
            self.chunks.pop();
            self.done = 0;
        }
    }

    pub(super) fn advance(&mut self) {
        self.done += self.size;
    }

    pub(super) fn can_shrink(&self) -> bool {
        self.size > 1
    }

    pub(super) fn shrink(&mut self) {
        self.size /= 2;
    }

    /// Starts sorting the remaining chunks by the hash of a column, if the column is this table's and they are unsorted.
    pub(super) fn sort_by(&mut self, column: Column) {
        if Some(column.row) == self.slot && matches!(self.order, Order::AsWritten) && self.chunks.len() > 1 {
            let later = self.chunks.drain(..self.chunks.len() - 1).rev().collect();
            self.order = Order::Sorting(Box::new(IndexBuilder::new(later, column.index)));
        }
    }

    /// Does one step of the sort. Returns false if none is running.
    pub(super) fn continue_sort(&mut self, reader: &mut ChunkReader<'_>) -> bool {
        let Order::Sorting(builder) = &mut self.order else { return false };
        if let Some(buckets) = builder.step(reader) {
            self.chunks.splice(..0, buckets.into_iter().flat_map(|bucket| bucket.chunks).rev());
            self.order = Order::ByHash;
        }
        true
    }

    pub(super) fn archived(&self) -> impl Iterator<Item = u64> {
        let sorting = if let Order::Sorting(builder) = &self.order { Some(builder.archived()) } else { None };
        self.chunks.iter().filter_map(Chunk::id).chain(sorting.into_iter().flatten())
    }
}
