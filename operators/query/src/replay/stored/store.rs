//! The tables, subquery results and indexes of one evaluation on disk, and reading them through a cache.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::rc::Rc;

use hourglass_expr::Term;
use serde::{Deserialize, Serialize};

use super::records::{Page, join_hash};
use crate::history::{Chunk, decode_record};
use crate::program::{Row, Source, Times};
use crate::replay::ChunkReader;
use crate::replay::split::Part;
use crate::run::{Need, Probe, Stored};

/// The cache holds a few pages however little memory the query has.
const LEAST_CACHE: u64 = 512 << 10;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Store {
    rows: BTreeMap<Source, Vec<Chunk>>,
    /// Keyed by the source and its column.
    indexes: BTreeMap<(Source, usize), Vec<Part>>,
    representatives: BTreeMap<usize, Vec<Row>>,
}

impl Store {
    pub(super) fn add_table(&mut self, table: usize, chunks: Vec<Chunk>) {
        self.rows.insert(Source::Table(table), chunks);
    }

    pub(super) fn add_subquery(&mut self, block: usize, chunks: Vec<Chunk>, representatives: Vec<Row>) {
        self.rows.insert(Source::Block(block), chunks);
        self.representatives.insert(block, representatives);
    }

    pub(super) fn add_index(&mut self, source: Source, column: usize, buckets: Vec<Part>) {
        self.indexes.insert((source, column), buckets);
    }

    pub(super) fn chunks(&self, source: Source) -> Vec<Chunk> {
        self.rows.get(&source).cloned().unwrap_or_default()
    }

    pub(super) fn archived(&self) -> impl Iterator<Item = u64> {
        let indexed = self.indexes.values().flatten().flat_map(|bucket| &bucket.chunks);
        self.rows.values().flatten().chain(indexed).filter_map(Chunk::id)
    }
}

/// Reads a store for one step. No page outlives the step, so that a step does the same work after a restart.
pub(super) struct Cache<'a, 'r> {
    store: &'a Store,
    reader: RefCell<&'a mut ChunkReader<'r>>,
    pages: RefCell<BTreeMap<Option<u64>, Rc<Page>>>,
    bytes: Cell<u64>,
    budget: u64,
}

impl<'a, 'r> Cache<'a, 'r> {
    pub(super) fn new(store: &'a Store, reader: &'a mut ChunkReader<'r>, budget: u64) -> Cache<'a, 'r> {
        let budget = budget.max(LEAST_CACHE);
        Cache { store, reader: reader.into(), pages: RefCell::default(), bytes: Cell::new(0), budget }
    }

    pub(super) fn reader(&self) -> RefMut<'_, &'a mut ChunkReader<'r>> {
        self.reader.borrow_mut()
    }

    pub(super) fn page(&self, chunk: &Chunk) -> Rc<Page> {
        let mut pages = self.pages.borrow_mut();
        if self.bytes.get() > self.budget {
            pages.clear();
            self.bytes.set(0);
        }
        let page = pages.entry(chunk.id()).or_insert_with(|| {
            let page = Page::load(chunk, &mut self.reader());
            self.bytes.set(self.bytes.get() + page.memory());
            Rc::new(page)
        });
        page.clone()
    }

    /// The chunks of the bucket for a hash.
    fn bucket(&self, source: Source, probe: Probe<'_>, hash: u64) -> Result<&'a [Chunk], Need> {
        let probed_by = if let Term::Column(column) = probe.term { Some(*column) } else { None };
        let need = Need::Index { source, column: probe.column, probed_by };
        let buckets = self.store.indexes.get(&(source, probe.column)).ok_or(need)?;
        let bucket = buckets.get(buckets.partition_point(|bucket| bucket.keys.1 < hash));
        Ok(bucket.filter(|bucket| bucket.keys.0 <= hash).map_or(&[], |bucket| &bucket.chunks))
    }
}

impl Stored for Cache<'_, '_> {
    fn scan(
        &self,
        source: Source,
        (first, last): Times,
        probe: Option<Probe<'_>>,
        visit: &mut dyn FnMut(Row, Row) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, Need> {
        let all = match (self.store.rows.get(&source), source) {
            (Some(chunks), _) => &chunks[..],
            (None, Source::Block(block)) => return Err(Need::Subquery(block)),
            (None, Source::Table(_)) => &[],
        };
        let hash = probe.map(|probe| join_hash(probe.value));
        let chunks = probe.zip(hash).map_or(Ok(all), |(probe, hash)| self.bucket(source, probe, hash))?;
        let mut overlapping = chunks.iter().filter(|chunk| chunk.times.0 <= last && first <= chunk.times.1);
        Ok(overlapping.try_for_each(|chunk| {
            let page = self.page(chunk);
            let records = page.records(hash.map_or(0..page.len(), |hash| page.find(hash)));
            let wanted = records.filter(|(time, _)| (first..=last).contains(time));
            wanted
                .filter_map(|(_, encoded)| decode_record(encoded))
                .try_for_each(|(values, state)| visit(values, state))
        }))
    }

    fn representatives(&self, block: usize) -> Result<Vec<Row>, Need> {
        self.store.representatives.get(&block).cloned().ok_or(Need::Subquery(block))
    }
}
