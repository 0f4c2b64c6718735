//! Items, packed side by side so that a batch moves from socket to disk to socket without being taken apart.
//!
//! ```text
//! item = flags, [sequence numbers skipped], [event time - the last one given], length, payload
//! flags: bits 0-1 the payload's kind, bit 2 has its own time, bit 3 that time is suspect, bit 4 skips
//! ```

use crate::{PayloadKind, Timestamp};
use bytes::Bytes;

use crate::codec::{Corrupt, Reader, put_bytes, put_signed, put_varint};

/// A batch is closed at this size. That bounds what one damaged spot on a disk can cost, while headers and checksums
/// come to only a thousandth of it.
const BATCH_BYTES: usize = 64 * 1024;
const ITEM_HEADER_BYTES: usize = 32;

const KINDS: [PayloadKind; 4] = [PayloadKind::Json, PayloadKind::Xml, PayloadKind::Text, PayloadKind::Bytes];
const TIMED: u8 = 1 << 2;
const SUSPECT: u8 = 1 << 3;
const SKIPS: u8 = 1 << 4;

/// A batch of at least one item, known to be well formed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Items {
    packed: Bytes,
    summary: Summary,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Summary {
    count: u32,
    latest: Option<Timestamp>,
    untimed: bool,
}

impl Summary {
    fn add(&mut self, item: &PackedItem<'_>) {
        // This cannot overflow: a batch is far shorter than 8 GiB, and an item takes at least two bytes.
        self.count += 1;
        self.latest = self.latest.max(item.time);
        self.untimed |= item.time.is_none();
    }
}

/// An item as it is packed. One with no time of its own takes its batch's time of acceptance.
#[derive(Clone, Copy)]
pub struct PackedItem<'a> {
    pub skipped: u64,
    pub kind: PayloadKind,
    pub time: Option<Timestamp>,
    pub suspect: bool,
    pub payload: &'a [u8],
}

impl Items {
    pub(crate) fn parse(packed: Bytes) -> Result<Items, Corrupt> {
        let mut unpacker = Unpacker { reader: Reader::new(&packed), time: 0 };
        let mut summary = Summary::default();
        loop {
            summary.add(&unpacker.unpack()?);
            if unpacker.reader.is_empty() {
                return Ok(Items { packed, summary });
            }
        }
    }

    pub(crate) fn one(kind: PayloadKind, payload: &[u8]) -> Items {
        let mut packer = Packer::default();
        packer.push(PackedItem { skipped: 0, kind, time: None, suspect: false, payload });
        Items { packed: packer.packed.into(), summary: packer.summary }
    }

    pub fn count(&self) -> u32 {
        self.summary.count
    }

    pub fn packed_bytes(&self) -> usize {
        self.packed.len()
    }

    pub(crate) fn packed(&self) -> &[u8] {
        &self.packed
    }

    /// The latest time among the items that have one of their own.
    pub fn latest_own_time(&self) -> Option<Timestamp> {
        self.summary.latest
    }

    /// The latest event time, if the batch was accepted at `accepted`.
    pub(crate) fn latest(&self, accepted: Timestamp) -> Timestamp {
        self.summary.latest.max(self.summary.untimed.then_some(accepted)).unwrap_or(accepted)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = PackedItem<'_>> {
        let mut unpacker = Unpacker { reader: Reader::new(&self.packed), time: 0 };
        (0..self.count()).map_while(move |_| unpacker.unpack().ok())
    }
}

struct Unpacker<'a> {
    reader: Reader<'a>,
    time: i64,
}

impl<'a> Unpacker<'a> {
    #[inline]
    fn unpack(&mut self) -> Result<PackedItem<'a>, Corrupt> {
        let flags = self.reader.byte()?;
        if flags >= SKIPS << 1 {
            return Err(Corrupt::new("an item has unknown flags"));
        }
        let skipped = if flags & SKIPS == 0 { 0 } else { self.reader.count()? };
        let mut time = None;
        if flags & TIMED != 0 {
            self.time = self.time.wrapping_add(self.reader.signed()?);
            time = Some(Timestamp::from_micros(self.time));
        }
        let kind = KINDS[usize::from(flags & 3)];
        let suspect = flags & SUSPECT != 0;
        Ok(PackedItem { skipped, kind, time, suspect, payload: self.reader.bytes()? })
    }
}

/// Packs one batch.
#[derive(Default)]
pub struct Packer {
    packed: Vec<u8>,
    summary: Summary,
    time: i64,
}

impl Packer {
    pub fn push(&mut self, item: PackedItem<'_>) {
        let kind = KINDS.iter().position(|kind| *kind == item.kind).unwrap_or_default() as u8;
        let flag = |set: bool, flag: u8| if set { flag } else { 0 };
        self.packed.push(
            kind | flag(item.time.is_some(), TIMED) | flag(item.suspect, SUSPECT) | flag(item.skipped > 0, SKIPS),
        );
        if item.skipped > 0 {
            put_varint(&mut self.packed, item.skipped);
        }
        if let Some(time) = item.time {
            put_signed(&mut self.packed, time.as_micros().wrapping_sub(self.time));
            self.time = time.as_micros();
        }
        put_bytes(&mut self.packed, item.payload);
        self.summary.add(&item);
    }

    pub fn has_room_for(&self, payload: &[u8]) -> bool {
        self.packed.is_empty() || self.packed.len() + payload.len() <= BATCH_BYTES
    }

    pub fn finish(self) -> Option<Items> {
        (!self.packed.is_empty()).then(|| Items { packed: self.packed.into(), summary: self.summary })
    }
}

/// Packs any number of a producer's items into batches.
#[derive(Default)]
pub struct ItemsBuilder {
    full: Vec<Items>,
    open: Packer,
}

impl ItemsBuilder {
    /// An item with no `time` gets the time of its acceptance.
    pub fn push(&mut self, kind: PayloadKind, time: Option<Timestamp>, payload: &[u8]) {
        self.pack(PackedItem { skipped: 0, kind, time, suspect: false, payload });
    }

    /// For an item whose time is from a clock that is known to be wrong.
    pub fn push_suspect(&mut self, kind: PayloadKind, time: Timestamp, payload: &[u8]) {
        self.pack(PackedItem { skipped: 0, kind, time: Some(time), suspect: true, payload });
    }

    fn pack(&mut self, item: PackedItem<'_>) {
        if !self.open.has_room_for(item.payload) {
            self.full.extend(std::mem::take(&mut self.open).finish());
            self.open.packed.reserve(BATCH_BYTES + ITEM_HEADER_BYTES);
        }
        self.open.push(item);
    }

    pub fn finish(mut self) -> Vec<Items> {
        self.full.extend(self.open.finish());
        self.full
    }
}
