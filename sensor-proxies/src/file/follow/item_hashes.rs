//! A hash of each item and skipped line of the followed file, on disk. It tells which items of a file that is saved again
//! have been sent. It is not synced: if it is lost, such a file is sent again whole, with a warning.

use std::fs::File;
use std::os::unix::fs::FileExt;

use hourglass_formats::Reading;

/// Comparing two files of this many items takes about 100 MB. A larger file that is saved again counts as a new one.
pub(super) const MAX_ITEMS: u64 = 1 << 21;
const HASH_BYTES: usize = 8;
/// Set in a key that is made of a time.
pub(super) const TIMED: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ItemHash {
    pub content: u32,
    /// Of the item's time, or else of its first field. A correction usually leaves that as it was.
    pub key: u32,
}

impl ItemHash {
    pub const SKIPPED: ItemHash = ItemHash { content: 0, key: 0 };

    pub fn of(reading: &Reading<'_>) -> ItemHash {
        let key = match reading.time {
            Some(time) => crc32fast::hash(&time.as_micros().to_le_bytes()) | TIMED,
            None => crc32fast::hash(reading.payload.split(|byte| *byte == b',').next().unwrap_or_default()) & !TIMED,
        };
        let mut content = crc32fast::Hasher::new_with_initial(key);
        content.update(reading.payload);
        ItemHash { content: content.finalize(), key }
    }
}

#[derive(Default)]
pub(super) struct ItemHashes {
    /// `None` if it cannot be written.
    file: Option<File>,
    /// How many hashes of the current file have been written, and those that follow them.
    written: u64,
    pending: Vec<u8>,
}

impl ItemHashes {
    pub fn new(file: Option<File>) -> ItemHashes {
        ItemHashes { file, ..ItemHashes::default() }
    }

    /// Call for each item of the file, from its start.
    pub fn push(&mut self, hash: ItemHash) {
        self.pending.extend(hash.content.to_le_bytes());
        self.pending.extend(hash.key.to_le_bytes());
    }

    pub fn flush(&mut self) {
        let offset = self.written * HASH_BYTES as u64;
        self.file.take_if(|file| self.written <= MAX_ITEMS && file.write_all_at(&self.pending, offset).is_err());
        self.written += (self.pending.len() / HASH_BYTES) as u64;
        self.pending.clear();
    }

    /// Goes on to another file.
    pub fn restart(&mut self) {
        self.file.take_if(|file| file.set_len(0).is_err());
        self.written = 0;
        self.pending.clear();
    }

    /// The first `count` hashes. `None` if there are none, too many, or fewer on disk.
    pub fn read(&self, count: u64) -> Option<Vec<ItemHash>> {
        let mut bytes = vec![0; Some(count).filter(|count| (1..=MAX_ITEMS).contains(count))? as usize * HASH_BYTES];
        self.file.as_ref()?.read_exact_at(&mut bytes, 0).ok()?;
        let hash = |&[a, b, c, d, e, f, g, h]: &[u8; HASH_BYTES]| ItemHash {
            content: u32::from_le_bytes([a, b, c, d]),
            key: u32::from_le_bytes([e, f, g, h]),
        };
        Some(bytes.as_chunks().0.iter().map(hash).collect())
    }
}
