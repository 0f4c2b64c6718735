//! Partitions records on disk by ranges of a key, a few chunks at each step.

use serde::{Deserialize, Serialize};

use super::ChunkReader;
use crate::history::{Chunk, ChunkWriter, Header, Selection};

pub(super) const MOST_WAYS: u64 = 64;
/// So that a step writes chunks of about 32 KiB.
const BYTES_PER_STEP: u64 = 2 << 20;

/// Records whose keys lie in the inclusive range `keys`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Part {
    pub(super) chunks: Vec<Chunk>,
    pub(super) keys: (u64, u64),
}

impl Part {
    pub(super) fn can_split(&self) -> bool {
        self.keys.0 < self.keys.1
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Split {
    whole: Part,
    parts: Vec<Part>,
}

impl Split {
    pub(super) fn new(mut whole: Part, ways: u64) -> Split {
        whole.chunks.reverse();
        Split { whole, parts: vec![Part { chunks: Vec::new(), keys: (u64::MAX, 0) }; ways as usize] }
    }

    /// Does one step. When done, returns the parts that are not empty, with the highest keys first. A record with no
    /// key is dropped.
    pub(super) fn step(
        &mut self,
        selection: &Selection,
        reader: &mut ChunkReader<'_>,
        mut key_of: impl FnMut(&Header, i64, &[u8]) -> Option<u64>,
    ) -> Option<Vec<Part>> {
        let (least, greatest) = self.whole.keys;
        let width = (greatest - least) / self.parts.len() as u64 + 1;
        let mut writers = Vec::from_iter(self.parts.iter().map(|_| ChunkWriter::default()));
        while reader.bytes_read < BYTES_PER_STEP
            && let Some(chunk) = self.whole.chunks.pop()
        {
            reader.read(&chunk, selection, |header, time, record| {
                let Some(key) = key_of(header, time, record).map(|key| key.clamp(least, greatest)) else { return };
                let at = ((key - least) / width) as usize;
                writers[at].push(header, time, record);
                self.parts[at].keys = (self.parts[at].keys.0.min(key), self.parts[at].keys.1.max(key));
            });
        }
        for (part, writer) in self.parts.iter_mut().zip(&mut writers) {
            part.chunks.extend(writer.flush(reader.archive));
        }
        let is_done = self.whole.chunks.is_empty();
        is_done.then(|| self.parts.drain(..).rev().filter(|part| !part.chunks.is_empty()).collect())
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.parts.iter().chain([&self.whole]).flat_map(|part| &part.chunks)
    }
}
