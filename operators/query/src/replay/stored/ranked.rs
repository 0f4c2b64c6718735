//! An external merge sort of the rows of a SELECT that is evaluated on disk.

use std::collections::VecDeque;

use bytes::Bytes;
use hourglass_model::codec::{Reader, put_bytes};
use hourglass_model::operator::Archive;
use serde::{Deserialize, Serialize};

use crate::history::{decode_record, encode_record};
use crate::program::Row;
use crate::run::{Ranked, Ranking, memory_of};

/// A merge holds one block of each run in memory.
const BLOCK_BYTES: usize = 16 << 10;
const ROWS_PER_STEP: u64 = 16 << 10;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct SortedRuns {
    /// The rows that are not in a run yet, and their size in memory.
    unsorted: Vec<Ranked>,
    unsorted_bytes: u64,
    runs: Vec<SortedRun>,
    /// How many distinct rows have been merged, and the last of them.
    merged: u64,
    previous: Option<Ranked>,
}

/// The ids of a run's blocks, and the offset of its next row in the first block.
#[derive(Serialize, Deserialize)]
struct SortedRun {
    blocks: VecDeque<u64>,
    offset: usize,
}

/// A run's next row, and where that ends in its block.
struct Head {
    run: usize,
    block: Bytes,
    row: Ranked,
    end: usize,
}

impl SortedRuns {
    /// Writes a run whenever the rows in memory exceed `budget`.
    pub(super) fn add(&mut self, rows: Vec<Ranked>, ranking: &Ranking<'_>, budget: u64, archive: &mut dyn Archive) {
        self.unsorted_bytes += rows.iter().map(|(order, row)| memory_of(order) + memory_of(row)).sum::<u64>();
        self.unsorted.extend(rows);
        if self.unsorted_bytes > budget {
            self.write_run(ranking, archive);
        }
    }

    fn write_run(&mut self, ranking: &Ranking<'_>, archive: &mut dyn Archive) {
        let mut rows = std::mem::take(&mut self.unsorted);
        self.unsorted_bytes = 0;
        rows.sort_by(|one, other| ranking.compare(one, other));
        rows.dedup_by(|row, previous| ranking.is_repeat(row, Some(previous)));
        rows.truncate(usize::try_from(ranking.emitted_ranks().end).unwrap_or(usize::MAX));
        let mut blocks = VecDeque::new();
        let mut block = Vec::new();
        let mut record = Vec::new();
        for (at, (order, row)) in rows.iter().enumerate() {
            encode_record(&mut record, order, row);
            put_bytes(&mut block, &record);
            if block.len() >= BLOCK_BYTES || at + 1 == rows.len() {
                blocks.push_back(archive.append(std::mem::take(&mut block)));
            }
        }
        self.runs.push(SortedRun { blocks, offset: 0 });
    }

    /// Reads a run's next row. `block` is the run's first block, if the caller already has it.
    fn head(&mut self, at: usize, mut block: Option<Bytes>, archive: &mut dyn Archive) -> Option<Head> {
        let run = &mut self.runs[at];
        loop {
            let block = block.take().or_else(|| archive.read(*run.blocks.front()?)).unwrap_or_default();
            let rest = block.get(run.offset..).unwrap_or_default();
            if let Ok(record) = Reader::new(rest).bytes()
                && let Some(row) = decode_record(record)
            {
                let end = record.as_ptr_range().end.addr() - block.as_ptr().addr();
                return Some(Head { run: at, block, row, end });
            }
            run.blocks.pop_front()?;
            run.offset = 0;
        }
    }

    /// Returns the next rows, and whether they are the last.
    pub(super) fn step(&mut self, ranking: &Ranking<'_>, archive: &mut dyn Archive) -> (Vec<Row>, bool) {
        if !self.unsorted.is_empty() {
            self.write_run(ranking, archive);
        }
        // The least row is last.
        let mut heads = Vec::from_iter((0..self.runs.len()).filter_map(|run| self.head(run, None, archive)));
        heads.sort_by(|one, other| ranking.compare(&other.row, &one.row));
        let mut rows = Vec::new();
        let emitted_ranks = ranking.emitted_ranks();
        for _ in 0..ROWS_PER_STEP {
            let Some(Head { run, block, row, end }) = heads.pop().filter(|_| self.merged < emitted_ranks.end) else {
                return (rows, true);
            };
            self.runs[run].offset = end;
            if let Some(next) = self.head(run, Some(block), archive) {
                heads.insert(heads.partition_point(|head| ranking.compare(&head.row, &next.row).is_gt()), next);
            }
            if !ranking.is_repeat(&row, self.previous.as_ref()) {
                if emitted_ranks.contains(&self.merged) {
                    rows.push(row.1.clone());
                }
                self.merged += 1;
                self.previous = Some(row);
            }
        }
        (rows, false)
    }

    pub(super) fn archived(&self) -> impl Iterator<Item = u64> {
        self.runs.iter().flat_map(|run| &run.blocks).copied()
    }
}
