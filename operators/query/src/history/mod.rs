//! All the input of a query's timed nodes, kept on disk while any window that depends on it is open or can be revised.
//! The input is stored in chunks in the order of arrival, and only the list of chunks is in memory.

mod chunk;

use std::collections::BTreeMap;

use hourglass_model::Endpoint;
use hourglass_model::operator::Archive;
use serde::{Deserialize, Serialize};

use self::chunk::{CHUNK_BYTES, Place};
pub(crate) use self::chunk::{Chunk, ChunkListWriter, ChunkWriter, Header, decode_record, encode_record};
use crate::program::Times;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct History {
    chunks: Vec<Chunk>,
    bytes: u64,
    /// The chunks being filled. The second is for input that is dated far ahead, which would otherwise keep current
    /// input on disk just as long.
    open: [ChunkWriter; 2],
    serial: u64,
    replaced: BTreeMap<u64, Replacement>,
}

/// For one section, the serial numbers of its latest revision, and of the latest revision that the emitted rows
/// reflect.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Replacement {
    time: i64,
    latest: u64,
    earlier: u64,
}

/// Some of the history's records.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Selection {
    pub(crate) lane: Option<Endpoint>,
    pub(crate) times: Times,
    /// Leaves out input that was deferred after this serial number, so that a replay gives the rows as they were
    /// emitted.
    pub(crate) as_of: Option<u64>,
}

impl History {
    pub(crate) fn serial(&self) -> u64 {
        self.serial
    }

    pub(crate) fn next_serial(&mut self) {
        self.serial += 1;
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    #[inline]
    pub(crate) fn add(
        &mut self,
        header: &Header,
        time: i64,
        is_far_ahead: bool,
        record: &[u8],
        archive: &mut dyn Archive,
    ) {
        let writer = &mut self.open[usize::from(is_far_ahead)];
        writer.push(header, time, record);
        if writer.bytes().len() >= CHUNK_BYTES {
            self.bytes += writer.bytes().len() as u64;
            self.chunks.extend(writer.flush(archive));
        }
    }

    /// Marks a section's earlier records as replaced. The lane's emitted rows reflect the input up to the serial number
    /// `applied`.
    pub(crate) fn replace(&mut self, section: u64, time: i64, applied: u64) {
        self.next_serial();
        let known = self.replaced.entry(section).or_insert(Replacement { time, latest: 0, earlier: 0 });
        known.earlier = if known.latest <= applied { known.latest } else { known.earlier };
        known.latest = self.serial;
    }

    pub(crate) fn chunks_of(&self, selection: &Selection) -> Vec<Chunk> {
        let open = Vec::from_iter((0..).zip(&self.open).filter_map(|(at, writer)| writer.describe(Place::Open(at))));
        Chunk::within(self.chunks.iter().chain(&open), selection.lane.as_ref(), selection.times)
    }

    /// Visits a chunk's records that are in a selection. If the disk has lost the chunk, the archive reports that.
    pub(crate) fn read(
        &self,
        chunk: &Chunk,
        selection: &Selection,
        archive: &mut dyn Archive,
        mut visit: impl FnMut(&Header, i64, &[u8], &mut dyn Archive),
    ) {
        let is_wanted = |header: &Header| {
            let is_seen = |serial: u64| selection.as_of.is_none_or(|as_of| serial <= as_of);
            let replacement = header.section.and_then(|section| self.replaced.get(&section));
            let first = replacement.map_or(0, |it| if is_seen(it.latest) { it.latest } else { it.earlier });
            header.lane == selection.lane && (!header.is_deferred || is_seen(header.serial)) && header.serial >= first
        };
        let stored = chunk.id().and_then(|id| archive.read(id)).unwrap_or_default();
        let bytes = if let Place::Open(at) = chunk.place { self.open[at].bytes() } else { &stored };
        // Storage verifies each record, so a chunk is corrupt only after another was lost, and that loss has been
        // reported.
        _ = chunk::read(bytes, is_wanted, |header, time, record| {
            if (selection.times.0..=selection.times.1).contains(&time) {
                visit(header, time, record, archive);
            }
        });
    }

    /// Drops the chunks that lie wholly before `time`.
    pub(crate) fn drop_before(&mut self, time: i64, archive: &mut dyn Archive) {
        let released: u64 = self.chunks.extract_if(.., |chunk| chunk.times.1 < time).map(|chunk| chunk.bytes).sum();
        self.bytes -= released;
        archive.note_released(released);
    }

    /// Of the chunks that reach past `time`, drops the latest until the rest take at most `bytes`. Returns the range of
    /// times that was dropped.
    pub(crate) fn drop_after(&mut self, time: i64, bytes: u64, archive: &mut dyn Archive) -> Option<Times> {
        let later = self.chunks.iter().filter(|chunk| chunk.times.1 > time);
        let mut ends = Vec::from_iter(later.map(|chunk| (chunk.times.1, chunk.bytes)));
        ends.sort_unstable();
        let first_dropped = first_beyond(bytes, ends.into_iter())?;
        let dropped = Vec::from_iter(self.chunks.extract_if(.., |chunk| chunk.times.1 >= first_dropped));
        let released: u64 = dropped.iter().map(|chunk| chunk.bytes).sum();
        self.bytes -= released;
        archive.note_released(released);
        dropped.iter().map(|chunk| chunk.times).reduce(|all, own| (all.0.min(own.0), all.1.max(own.1)))
    }

    /// Call once no lane can read what lies before `time`.
    pub(crate) fn forget_replacements_before(&mut self, time: i64) {
        self.replaced.retain(|_, replacement| replacement.time >= time);
    }

    /// The earliest time to pass to `drop_before` so that the remaining chunks take at most `bytes`. `None` if they
    /// already fit.
    pub(crate) fn time_keeping(&self, bytes: u64) -> Option<i64> {
        let mut ends = Vec::from_iter(self.chunks.iter().map(|chunk| (chunk.times.1, chunk.bytes)));
        ends.sort_unstable();
        first_beyond(bytes, ends.into_iter().rev()).map(|last| last + 1)
    }

    pub(crate) fn archived(&self) -> impl Iterator<Item = u64> {
        self.chunks.iter().filter_map(Chunk::id)
    }
}

/// Takes the last time and the size of each chunk. Returns the time of the first chunk that does not fit in `bytes`.
fn first_beyond(bytes: u64, mut chunks: impl Iterator<Item = (i64, u64)>) -> Option<i64> {
    let mut kept = 0;
    chunks.find_map(|(last, size)| {
        kept += size;
        (kept > bytes).then_some(last)
    })
}

#[cfg(test)]
mod tests {
    use hourglass_model::operator::MemoryArchive;

    use super::*;

    fn add(history: &mut History, archive: &mut MemoryArchive, time: i64, is_deferred: bool, section: Option<u64>) {
        let header = Header { lane: None, outlet: (0, 0), serial: history.serial(), is_deferred, section };
        history.add(&header, time, false, &[0; 30_000], archive);
    }

    fn times(history: &History, archive: &mut MemoryArchive, as_of: Option<u64>) -> Vec<i64> {
        let selection = Selection { lane: None, times: (1, 8), as_of };
        let mut times = Vec::new();
        for chunk in history.chunks_of(&selection) {
            history.read(&chunk, &selection, archive, |_, time, _, _| times.push(time));
        }
        times
    }

    #[test]
    fn it_gives_the_input_both_as_it_is_and_as_it_was_before_what_is_deferred() {
        let (mut history, mut archive) = Default::default();
        for time in [0, 1, 9] {
            add(&mut history, &mut archive, time, false, None);
        }
        add(&mut history, &mut archive, 2, false, Some(7));
        for time in [3, 4] {
            history.replace(7, time, 0);
            add(&mut history, &mut archive, time, true, Some(7));
        }
        assert_eq!(
            (times(&history, &mut archive, None), times(&history, &mut archive, Some(0))),
            (vec![1, 4], vec![1, 2])
        );
        assert_eq!((history.time_keeping(100_000), history.time_keeping(200_000)), (Some(5), None));
        history.drop_before(5, &mut archive);
        assert_eq!(times(&history, &mut archive, None), [1]);
    }
}
