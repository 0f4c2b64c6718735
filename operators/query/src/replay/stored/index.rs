//! Builds a hash index on disk: a copy of some rows, in small buckets by the hash of one column.

use serde::{Deserialize, Serialize};

use super::records::{Page, Parts, RecordWriter, join_hash};
use crate::history::{Chunk, decode_record};
use crate::replay::ChunkReader;
use crate::replay::split::{MOST_WAYS, Part};

/// A lookup reads a whole bucket, and the list of buckets is in memory.
const BUCKET_BYTES: u64 = 48 << 10;

#[derive(Serialize, Deserialize)]
pub(super) struct IndexBuilder {
    column: usize,
    /// The next chunk to hash is last.
    unhashed: Vec<Chunk>,
    hashed: RecordWriter,
    parts: Parts,
    buckets: Vec<Part>,
}

impl IndexBuilder {
    pub(super) fn new(mut chunks: Vec<Chunk>, column: usize) -> IndexBuilder {
        chunks.reverse();
        IndexBuilder {
            column,
            unhashed: chunks,
            hashed: RecordWriter::default(),
            parts: Parts::default(),
            buckets: Vec::new(),
        }
    }

    /// Does one step. When done, returns the buckets in the order of their hashes.
    pub(super) fn step(&mut self, reader: &mut ChunkReader<'_>) -> Option<Vec<Part>> {
        if let Some(chunk) = self.unhashed.pop() {
            let page = Page::load(&chunk, reader);
            for (time, encoded) in page.records(0..page.len()) {
                let hash = decode_record(encoded).and_then(|(row, _)| row.get(self.column).map(join_hash));
                self.hashed.push(hash.unwrap_or(0), time, encoded, reader.archive);
            }
            if self.unhashed.is_empty() {
                self.parts = Parts::of(self.hashed.finish(reader.archive));
            }
            return None;
        }
        if self.parts.continue_split(reader) {
            return None;
        }
        while let Some(part) = self.parts.peek(0) {
            let bytes: u64 = part.chunks.iter().map(|chunk| chunk.bytes).sum();
            if bytes > BUCKET_BYTES && part.can_split() {
                // Aim at half-full buckets, so that few need another split.
                self.parts.split_next((2 * bytes / BUCKET_BYTES).min(MOST_WAYS));
                return None;
            }
            self.buckets.extend(self.parts.pop());
        }
        Some(std::mem::take(&mut self.buckets))
    }

    pub(super) fn archived(&self) -> impl Iterator<Item = u64> {
        let chunks = self.unhashed.iter().chain(self.buckets.iter().flat_map(|bucket| &bucket.chunks));
        chunks.filter_map(Chunk::id).chain(self.hashed.archived()).chain(self.parts.archived())
    }
}
