//! Sorts chunks roughly by time, so that reading them one by one keeps little in memory.

use serde::{Deserialize, Serialize};

use super::ChunkReader;
use super::split::{MOST_WAYS, Part, Split};
use crate::history::{Chunk, Selection};
use crate::program::MAX_TIME;

#[derive(Serialize, Deserialize)]
pub(super) struct Sort {
    sorted: Vec<Chunk>,
    /// Sets of chunks whose times do not overlap, with the earliest set last.
    unsorted: Vec<Vec<Chunk>>,
    split: Option<Split>,
}

fn key_of(time: i64) -> u64 {
    (time + MAX_TIME).unsigned_abs()
}

/// The most bytes of chunks that span any one time. Chunks that hold a single time are ignored, since sorting cannot
/// help them.
fn overlap(chunks: &[Chunk]) -> u64 {
    let spread = chunks.iter().filter(|chunk| chunk.times.0 < chunk.times.1);
    let mut ends =
        Vec::from_iter(spread.flat_map(|it| [(it.times.0, it.bytes as i64), (it.times.1, -(it.bytes as i64))]));
    ends.sort_unstable();
    let open = ends.into_iter().scan(0, |open, (_, change)| {
        *open += change;
        Some(*open)
    });
    open.max().unwrap_or(0).unsigned_abs()
}

impl Sort {
    pub(super) fn new(chunks: Vec<Chunk>) -> Sort {
        Sort { sorted: Vec::new(), unsorted: vec![chunks], split: None }
    }

    /// Does one step. When done, returns the chunks in the order of their first times, overlapping by at most
    /// `most_overlap`.
    pub(super) fn step(
        &mut self,
        most_overlap: u64,
        selection: &Selection,
        reader: &mut ChunkReader<'_>,
    ) -> Option<Vec<Chunk>> {
        if let Some(split) = &mut self.split {
            let parts = split.step(selection, reader, |_, time, _| Some(key_of(time)))?;
            self.unsorted.extend(parts.into_iter().map(|part| part.chunks));
            self.split = None;
        }
        while let Some(mut chunks) = self.unsorted.pop() {
            if overlap(&chunks) > most_overlap {
                let ends = chunks.iter().map(|chunk| (key_of(chunk.times.0), key_of(chunk.times.1)));
                let keys = ends.fold((u64::MAX, 0), |all, own| (all.0.min(own.0), all.1.max(own.1)));
                self.split = Some(Split::new(Part { chunks, keys }, MOST_WAYS));
                return None;
            }
            chunks.sort_by_key(|chunk| chunk.times.0);
            self.sorted.extend(chunks);
        }
        Some(std::mem::take(&mut self.sorted))
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.sorted.iter().chain(self.unsorted.iter().flatten()).chain(self.split.iter().flat_map(Split::chunks))
    }
}
