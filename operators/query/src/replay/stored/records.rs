//! The temporary records of an evaluation on disk. Each is a hash of 8 bytes, followed by a row or a cell as the history
//! encodes it. The hash is 0 until the records are indexed or grouped.

use hourglass_expr::Scalar;
use hourglass_model::Timestamp;
use hourglass_model::operator::Archive;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::history::{Chunk, ChunkListWriter, Header, Selection, encode_record};
use crate::program::{ALL_TIMES, Row};
use crate::replay::ChunkReader;
use crate::replay::split::{Part, Split};

const HEADER: Header = Header::temporary(None, (0, 0));
const EVERYTHING: Selection = Selection { lane: None, times: ALL_TIMES, as_of: None };

/// Values that GROUP BY takes to be the same have the same hash.
pub(super) fn group_hash(values: &[Scalar<'_>]) -> u64 {
    values.iter().fold(0, |seed, value| match value.number().and_then(|number| number.float()) {
        Some(number) => xxh3_64_with_seed(&(number + 0.0).to_le_bytes(), seed),
        None => xxh3_64_with_seed(value.borrowed().into_text().unwrap_or_default().as_bytes(), seed),
    })
}

/// Values that `=` takes to be the same have the same hash. A time equals a number or a text that spells it.
pub(super) fn join_hash(value: &Scalar<'_>) -> u64 {
    let key = value.sort_key();
    let micros = key.time().map(Timestamp::as_micros).or_else(|| key.interval());
    group_hash(&[micros.map_or(key, |micros| Scalar::Int(micros.into()))])
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct RecordWriter {
    chunks: ChunkListWriter,
    /// The least and the greatest hash.
    hashes: Option<(u64, u64)>,
    #[serde(skip)]
    buffer: Vec<u8>,
}

impl RecordWriter {
    pub(super) fn push(&mut self, hash: u64, time: i64, encoded: &[u8], archive: &mut dyn Archive) {
        self.buffer.clear();
        self.buffer.extend(hash.to_le_bytes());
        self.buffer.extend(encoded);
        self.chunks.push(&HEADER, time, &self.buffer, archive);
        self.hashes = Some(self.hashes.map_or((hash, hash), |(least, greatest)| (least.min(hash), greatest.max(hash))));
    }

    pub(super) fn encode(&mut self, hash: u64, values: &Row, state: &Row, archive: &mut dyn Archive) {
        let mut encoded = Vec::new();
        encode_record(&mut encoded, values, state);
        self.push(hash, 0, &encoded, archive);
    }

    /// Returns all the records, and leaves the writer empty.
    pub(super) fn finish(&mut self, archive: &mut dyn Archive) -> Part {
        Part { chunks: self.chunks.finish(archive), keys: self.hashes.take().unwrap_or_default() }
    }

    pub(super) fn archived(&self) -> impl Iterator<Item = u64> {
        self.chunks.chunks().iter().filter_map(Chunk::id)
    }
}

fn hash_and_rest(record: &[u8]) -> Option<(u64, &[u8])> {
    record.split_first_chunk().map(|(hash, encoded)| (u64::from_le_bytes(*hash), encoded))
}

/// Visits the hash, the time and the encoded row or cell of each record.
pub(super) fn read(chunk: &Chunk, reader: &mut ChunkReader<'_>, mut visit: impl FnMut(u64, i64, &[u8])) {
    reader.read(chunk, &EVERYTHING, |_, time, record| {
        if let Some((hash, encoded)) = hash_and_rest(record) {
            visit(hash, time, encoded);
        }
    });
}

/// One chunk's records in memory, still encoded, in the order of their hashes.
pub(super) struct Page {
    bytes: Vec<u8>,
    /// Each record's hash, time and place in `bytes`.
    entries: Vec<(u64, i64, std::ops::Range<usize>)>,
}

impl Page {
    pub(super) fn load(chunk: &Chunk, reader: &mut ChunkReader<'_>) -> Page {
        let mut bytes = Vec::new();
        let mut entries = Vec::new();
        read(chunk, reader, |hash, time, encoded| {
            entries.push((hash, time, bytes.len()..bytes.len() + encoded.len()));
            bytes.extend(encoded);
        });
        entries.sort_by_key(|(hash, ..)| *hash);
        Page { bytes, entries }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn memory(&self) -> u64 {
        (self.bytes.len() + size_of_val(&self.entries[..])) as u64
    }

    /// The positions of the records with this hash.
    pub(super) fn find(&self, hash: u64) -> std::ops::Range<usize> {
        self.entries.partition_point(|entry| entry.0 < hash)..self.entries.partition_point(|entry| entry.0 <= hash)
    }

    /// The time and the encoded row or cell at each of these positions.
    pub(super) fn records(&self, positions: std::ops::Range<usize>) -> impl Iterator<Item = (i64, &[u8])> {
        self.entries[positions].iter().map(|(_, time, place)| (*time, &self.bytes[place.clone()]))
    }
}

/// Parts of some records by hash, which can be split further as they come up.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Parts {
    /// The part with the lowest hashes is last.
    parts: Vec<Part>,
    split: Option<Split>,
}

impl Parts {
    pub(super) fn of(whole: Part) -> Parts {
        Parts { parts: vec![whole], split: None }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.parts.is_empty() && self.split.is_none()
    }

    /// The part that comes after `skipped` others. Call only when no split is running.
    pub(super) fn peek(&self, skipped: usize) -> Option<&Part> {
        self.parts.iter().rev().nth(skipped)
    }

    pub(super) fn pop(&mut self) -> Option<Part> {
        self.parts.pop()
    }

    pub(super) fn split_next(&mut self, ways: u64) {
        self.split = self.parts.pop().map(|part| Split::new(part, ways));
    }

    /// Does one step of the running split. Returns false if there is none.
    pub(super) fn continue_split(&mut self, reader: &mut ChunkReader<'_>) -> bool {
        let Some(split) = &mut self.split else { return false };
        if let Some(parts) = split.step(&EVERYTHING, reader, |_, _, record| Some(hash_and_rest(record)?.0)) {
            self.parts.extend(parts);
            self.split = None;
        }
        true
    }

    pub(super) fn archived(&self) -> impl Iterator<Item = u64> {
        let chunks = self.parts.iter().flat_map(|part| &part.chunks).chain(self.split.iter().flat_map(Split::chunks));
        chunks.filter_map(Chunk::id)
    }
}
