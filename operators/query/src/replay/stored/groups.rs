//! GROUP BY on disk. Cells are written with a hash, and are then merged in parts that each fit in memory.
//!
//! The upper 32 bits of the hash are those of the cell's group. The lower bits spread one group by the arguments of its
//! DISTINCT aggregates, so a group may span several consecutive parts.

use hourglass_expr::Scalar;
use hourglass_model::operator::Archive;
use serde::{Deserialize, Serialize};

use super::records::{self, Parts, RecordWriter, group_hash};
use crate::history::decode_record;
use crate::program::{Grouping, Row};
use crate::replay::ChunkReader;
use crate::replay::split::MOST_WAYS;
use crate::run::{Cause, Cells, Key};

const GROUP_BITS: u64 = u64::MAX << 32;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Groups {
    written: RecordWriter,
    parts: Parts,
    /// The cells of the next part so far, their size in memory, and the number of chunks that they came from.
    loaded: Cells,
    loaded_bytes: u64,
    loaded_chunks: usize,
    /// The groups that later parts may add to.
    unfinished: Cells,
}

/// The groups of one part.
pub(super) struct Merged {
    pub(super) complete: Vec<(Key<'static>, Row)>,
    pub(super) unfinished: Cells,
}

fn cell_hash(grouping: &Grouping, key: &Row) -> u64 {
    let (group, distinct) = key.split_at(grouping.keys.len().min(key.len()));
    group_hash(group) & GROUP_BITS | group_hash(distinct) & !GROUP_BITS
}

impl Groups {
    pub(super) fn add(&mut self, grouping: &Grouping, key: &Row, state: &Row, archive: &mut dyn Archive) {
        let first_distinct = grouping.keys.len();
        if key.len() <= first_distinct + 1 {
            return self.written.encode(cell_hash(grouping, key), key, state, archive);
        }
        // Each DISTINCT argument gets a cell of its own, so that equal arguments meet in one part. Aggregates ignore the
        // NULLs that fill the other places.
        let blank = grouping.blank_cell();
        for kept in first_distinct..key.len() {
            let is_kept = |at: usize| at < first_distinct || at == kept;
            let own =
                Row::from_iter((0..).zip(key).map(|(at, it)| if is_kept(at) { it.clone() } else { Scalar::Null }));
            let state = if kept == first_distinct { state } else { &blank };
            self.written.encode(cell_hash(grouping, &own), &own, state, archive);
        }
    }

    /// Call once all cells have been added.
    pub(super) fn finish_writing(&mut self, archive: &mut dyn Archive) {
        self.parts = Parts::of(self.written.finish(archive));
    }

    pub(super) fn is_done(&self) -> bool {
        self.parts.is_empty()
    }

    /// Does one step. Once the next part is loaded, returns its groups. The caller must then call `advance` or `split`, or
    /// else the part is loaded again.
    pub(super) fn step(&mut self, grouping: &Grouping, budget: u64, reader: &mut ChunkReader<'_>) -> Option<Merged> {
        if self.parts.continue_split(reader) {
            return None;
        }
        let part = self.parts.peek(0)?;
        let (folds, plain) = grouping.folds();
        if let Some(chunk) = part.chunks.get(self.loaded_chunks) {
            records::read(chunk, reader, |_, _, encoded| {
                if let Some((key, state)) = decode_record(encoded) {
                    self.loaded_bytes += self.loaded.merge_one(&folds[..plain], Key(key), state);
                }
            });
            self.loaded_chunks += 1;
            if self.loaded_bytes > budget && part.can_split() {
                self.unload();
                self.parts.split_next(MOST_WAYS);
            }
            return None;
        }
        let cells = Vec::from_iter(self.unload().into_pairs());
        let mut groups = self.unfinished.clone();
        for (keys, state) in grouping.groups(&cells) {
            groups.merge_one(&folds, Key(keys), state);
        }
        let next = self.parts.peek(1).map(|part| part.keys.0);
        let mut merged = Merged { complete: Vec::new(), unfinished: Cells::default() };
        for (keys, state) in groups.into_pairs() {
            if next.is_some_and(|next| (next ^ group_hash(&keys.0)) & GROUP_BITS == 0) {
                merged.unfinished.merge_one(&folds, keys, state);
            } else {
                merged.complete.push((keys, state));
            }
        }
        Some(merged)
    }

    fn unload(&mut self) -> Cells {
        self.loaded_bytes = 0;
        self.loaded_chunks = 0;
        std::mem::take(&mut self.loaded)
    }

    /// Goes on to the next part.
    pub(super) fn advance(&mut self, unfinished: Cells) {
        self.parts.pop();
        self.unfinished = unfinished;
    }

    /// Splits a part whose rows did not fit in memory.
    pub(super) fn split(&mut self) -> Result<(), Cause> {
        if !self.parts.peek(0).is_some_and(|part| part.can_split()) {
            return Err(Cause::TooLarge);
        }
        self.parts.split_next(MOST_WAYS);
        Ok(())
    }

    pub(super) fn archived(&self) -> impl Iterator<Item = u64> {
        self.written.archived().chain(self.parts.archived())
    }
}
