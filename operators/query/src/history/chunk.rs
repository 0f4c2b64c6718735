//! A query's input as it lies on disk.
//!
//! ```text
//! chunk  = (0, header | record)*
//! header = length, MessagePack                       holds for the records after it
//! record = 1, time - the last time, length, MessagePack of a row, or of a cell's key and state
//! ```

use bytes::Bytes;
use hourglass_model::codec::{Corrupt, Reader, put_bytes, put_signed, put_varint};
use hourglass_model::operator::Archive;
use hourglass_model::{Endpoint, codec};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use xxhash_rust::xxh3::xxh3_64;

use crate::program::{MAX_TIME, Row, Times};

pub(super) const CHUNK_BYTES: usize = 64 << 10;
/// A chunk with more lanes than this does not list them.
const LISTED_LANES: usize = 16;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) lane: Option<Endpoint>,
    /// The node and the table that the records go into.
    pub(crate) outlet: (usize, usize),
    /// Increases with each partial result, and with each revision inside one.
    pub(crate) serial: u64,
    /// The records did not go into the pipeline on arrival.
    pub(crate) is_deferred: bool,
    /// Identifies the window of another query that the records came from, if a revision may replace them.
    pub(crate) section: Option<u64>,
}

impl Header {
    /// The header of records that a replay writes for itself.
    pub(crate) const fn temporary(lane: Option<Endpoint>, outlet: (usize, usize)) -> Header {
        Header { lane, outlet, serial: 0, is_deferred: false, section: None }
    }
}

/// In a chunk, a header is an array of its fields, without their names.
impl Header {
    fn pack(&self) -> Vec<u8> {
        codec::encode(&(&self.lane, self.outlet, self.serial, self.is_deferred, self.section))
    }

    fn unpack(bytes: &[u8]) -> Result<Header, Corrupt> {
        let (lane, outlet, serial, is_deferred, section) = codec::decode(bytes)?;
        Ok(Header { lane, outlet, serial, is_deferred, section })
    }
}

/// Where a chunk is, and what it holds.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "PackedChunk", from = "PackedChunk")]
pub(crate) struct Chunk {
    pub(crate) place: Place,
    pub(crate) times: Times,
    pub(crate) bytes: u64,
    /// The hashes of the chunk's lanes. Empty if there are more than `LISTED_LANES`.
    lanes: Vec<u16>,
}

/// A snapshot lists thousands of chunks, so it leaves the names of their fields out.
type PackedChunk = (Place, Times, u64, Vec<u16>);

impl From<Chunk> for PackedChunk {
    fn from(chunk: Chunk) -> PackedChunk {
        (chunk.place, chunk.times, chunk.bytes, chunk.lanes)
    }
}

impl From<PackedChunk> for Chunk {
    fn from((place, times, bytes, lanes): PackedChunk) -> Chunk {
        Chunk { place, times, bytes, lanes }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Place {
    /// A record of the archive.
    At(u64),
    /// One of the history's chunks that is still being filled.
    Open(usize),
}

fn hash_of(lane: Option<&Endpoint>) -> u16 {
    lane.map_or(0, |producer| xxh3_64(producer.to_string().as_bytes()) as u16)
}

impl Chunk {
    pub(crate) fn id(&self) -> Option<u64> {
        if let Place::At(id) = self.place { Some(id) } else { None }
    }

    /// The chunks that may have records of `lane` within `times`, each with its own times narrowed to that range.
    pub(crate) fn within<'a>(
        chunks: impl Iterator<Item = &'a Chunk>,
        lane: Option<&Endpoint>,
        times: Times,
    ) -> Vec<Chunk> {
        let lane = hash_of(lane);
        let wanted = chunks.filter(|it| it.times.0 <= times.1 && times.0 <= it.times.1);
        let wanted = wanted.filter(|it| it.lanes.is_empty() || it.lanes.contains(&lane));
        wanted.map(|it| Chunk { times: (it.times.0.max(times.0), it.times.1.min(times.1)), ..it.clone() }).collect()
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ChunkWriter {
    #[serde(serialize_with = "as_bytes", deserialize_with = "from_bytes")]
    bytes: Vec<u8>,
    header: Option<Header>,
    last_time: i64,
    times: Option<Times>,
    lanes: Vec<u16>,
}

fn as_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

fn from_bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    Bytes::deserialize(deserializer).map(Vec::from)
}

/// Encodes a cell's key and state, or a row with an empty `state`.
pub(crate) fn encode_record(out: &mut Vec<u8>, values: &Row, state: &Row) {
    out.clear();
    rmp_serde::encode::write(out, &(values, state)).expect("values can always be written to memory");
}

pub(crate) fn decode_record(bytes: &[u8]) -> Option<(Row, Row)> {
    codec::decode(bytes).ok()
}

impl ChunkWriter {
    #[inline]
    pub(crate) fn push(&mut self, header: &Header, time: i64, record: &[u8]) {
        if self.header.as_ref() != Some(header) {
            put_varint(&mut self.bytes, 0);
            put_bytes(&mut self.bytes, &header.pack());
            let lane = hash_of(header.lane.as_ref());
            if self.lanes.len() <= LISTED_LANES && !self.lanes.contains(&lane) {
                self.lanes.push(lane);
            }
            self.header = Some(header.clone());
        }
        put_varint(&mut self.bytes, 1);
        put_signed(&mut self.bytes, time - self.last_time);
        self.last_time = time;
        put_bytes(&mut self.bytes, record);
        self.times = Some(self.times.map_or((time, time), |(first, last)| (first.min(time), last.max(time))));
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns `None` if the chunk is empty.
    pub(crate) fn describe(&self, place: Place) -> Option<Chunk> {
        let lanes = if self.lanes.len() > LISTED_LANES { Vec::new() } else { self.lanes.clone() };
        Some(Chunk { place, times: self.times?, bytes: self.bytes.len() as u64, lanes })
    }

    /// Appends the chunk to the archive, unless it is empty, and starts a new one.
    pub(crate) fn flush(&mut self, archive: &mut dyn Archive) -> Option<Chunk> {
        let chunk = self.describe(Place::Open(0))?;
        Some(Chunk { place: Place::At(archive.append(std::mem::take(self).bytes)), ..chunk })
    }
}

/// Writes any number of records as a list of chunks.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ChunkListWriter {
    chunks: Vec<Chunk>,
    open: ChunkWriter,
}

impl ChunkListWriter {
    pub(crate) fn push(&mut self, header: &Header, time: i64, record: &[u8], archive: &mut dyn Archive) {
        self.open.push(header, time, record);
        if self.open.bytes().len() >= CHUNK_BYTES {
            self.chunks.extend(self.open.flush(archive));
        }
    }

    /// Returns all the chunks, and leaves the writer empty.
    pub(crate) fn finish(&mut self, archive: &mut dyn Archive) -> Vec<Chunk> {
        self.chunks.extend(self.open.flush(archive));
        std::mem::take(&mut self.chunks)
    }

    pub(crate) fn chunks(&self) -> &[Chunk] {
        &self.chunks
    }
}

/// Visits the records under each header that `is_wanted` accepts.
pub(super) fn read(
    bytes: &[u8],
    is_wanted: impl Fn(&Header) -> bool,
    mut visit: impl FnMut(&Header, i64, &[u8]),
) -> Result<(), Corrupt> {
    let mut reader = Reader::new(bytes);
    let mut header = None;
    let mut time = 0i64;
    while !reader.is_empty() {
        if reader.varint()? == 0 {
            header = Some(Header::unpack(reader.bytes()?)?).filter(&is_wanted);
        } else {
            time = time.saturating_add(reader.signed()?).clamp(-MAX_TIME, MAX_TIME);
            let record = reader.bytes()?;
            for header in header.iter() {
                visit(header, time, record);
            }
        }
    }
    Ok(())
}
