//! The fixed-size headers and the file names. Integers are little-endian, and checksums are CRC-32.
//!
//! ```text
//! file    | magic 8 | version 4 | crc 4 |
//! record  | tag 4 | group 8 | metadata length 4 | bodies length 8 | metadata crc 4 | salted crc 4 |
//! frame   | first 8 | span 4 | body length 4 | accepted 8 | wall 8 | latest event 8 | body crc 4 | salted crc 4 |
//! ```
//!
//! A salted checksum also covers a secret of the file and the header's own offset, so that neither a payload nor a
//! stale copy passes for a header when a reader searches for the next one.

use bytes::{Buf, BufMut};

use super::{OpenError, Stamp};

pub(super) const VERSION: u32 = 1;
pub(super) const FILE_HEADER: u64 = 16;
pub(super) const RECORD_HEADER: u64 = 32;
pub(super) const FRAME_HEADER: u64 = 48;

pub(super) const JOURNAL_MAGIC: &[u8; 8] = b"HGLSjrnl";
pub(super) const SEGMENT_MAGIC: &[u8; 8] = b"HGLSsegm";
pub(super) const SNAPSHOT_MAGIC: &[u8; 8] = b"HGLSsnap";
pub(super) const MARKER_MAGIC: &[u8; 8] = b"HGLSmark";

pub(super) const JOURNAL_PREFIX: &str = "journal-";
pub(super) const SNAPSHOT: &str = "snapshot";
pub(super) const NEXT_SNAPSHOT: &str = "snapshot.tmp";
pub(super) const SNAPSHOT_COPY: &str = "copy-of-snapshot";
pub(super) const NEXT_SNAPSHOT_COPY: &str = "copy-of-snapshot.tmp";
pub(super) const SALVAGED_SNAPSHOT: &str = "snapshot.salvaged";
pub(super) const MARKER: &str = "marker";
pub(super) const ASIDE_PREFIX: &str = "aside-";
pub(super) const BALLAST: &str = "ballast";
pub(super) const SPARE: &str = "spare";

pub(super) fn segment_name(id: u64) -> String {
    format!("segment-{id:010}")
}

pub(super) fn segment_id(name: &str) -> Option<u64> {
    number_in(name, segment_name)
}

pub(super) fn tombstone_name(segment: u64) -> String {
    format!("freed-{segment:010}")
}

pub(super) fn tombstone_id(name: &str) -> Option<u64> {
    number_in(name, tombstone_name)
}

pub(super) fn origin_name(number: u64) -> String {
    format!("origin-{number}")
}

pub(super) fn origin_number(name: &str) -> Option<u64> {
    number_in(name, origin_name)
}

fn number_in(name: &str, name_of: fn(u64) -> String) -> Option<u64> {
    // Parse as `i64`, so that half of the range is left for counting on from any name that is found.
    let number = name.split_once('-')?.1.parse::<i64>().ok()?.unsigned_abs();
    (name_of(number) == name).then_some(number)
}

pub(super) fn file_header(magic: &[u8; 8]) -> Vec<u8> {
    let mut header = magic.to_vec();
    header.put_u32_le(VERSION);
    header.put_u32_le(crc32fast::hash(&header));
    header
}

/// Returns whether the header is intact. Only an intact header's version is trusted.
pub(super) fn check_file_header(file: &str, magic: &[u8; 8], bytes: &[u8]) -> Result<bool, OpenError> {
    let Some(mut fields) = bytes.get(..FILE_HEADER as usize).and_then(|header| header.strip_prefix(magic)) else {
        return Ok(false);
    };
    let found = fields.get_u32_le();
    let intact = fields.get_u32_le() == crc32fast::hash(&bytes[..12]);
    if intact && found != VERSION {
        return Err(OpenError::OtherFormat { file: file.to_owned(), found, supported: VERSION });
    }
    Ok(intact)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RecordKind {
    /// A group's metadata, before its bodies.
    Opening,
    /// A second copy of the metadata, after the bodies.
    Closing,
    /// Says that the group was synced, and has no metadata.
    Synced,
}

impl RecordKind {
    fn tag(self) -> &'static [u8; 4] {
        match self {
            RecordKind::Opening => b"open",
            RecordKind::Closing => b"shut",
            RecordKind::Synced => b"sync",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct RecordHeader {
    pub kind: RecordKind,
    pub group: u64,
    pub metadata_length: u32,
    pub bodies_length: u64,
    pub metadata_crc: u32,
}

impl RecordHeader {
    pub fn encode(&self, salt: u32, offset: u64) -> [u8; RECORD_HEADER as usize] {
        let mut header = [0; RECORD_HEADER as usize];
        let mut fields = &mut header[..];
        fields.put_slice(self.kind.tag());
        fields.put_u64_le(self.group);
        fields.put_u32_le(self.metadata_length);
        fields.put_u64_le(self.bodies_length);
        fields.put_u32_le(self.metadata_crc);
        seal(header, salt, offset)
    }

    pub fn decode(bytes: &[u8], salt: u32, offset: u64) -> Option<RecordHeader> {
        let kinds = [RecordKind::Opening, RecordKind::Closing, RecordKind::Synced];
        // Recovery tries every offset of a journal's unused end, so this compares words and not slices.
        let tag: [u8; 4] = *bytes.first_chunk()?;
        let kind = kinds.into_iter().find(|kind| tag == *kind.tag())?;
        let mut fields = &unseal(bytes, RECORD_HEADER, salt, offset)?[4..];
        Some(RecordHeader {
            kind,
            group: fields.get_u64_le(),
            metadata_length: fields.get_u32_le(),
            bodies_length: fields.get_u64_le(),
            metadata_crc: fields.get_u32_le(),
        })
    }

    /// The length of the header and its metadata.
    pub fn length(&self) -> u64 {
        RECORD_HEADER + u64::from(self.metadata_length)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct FrameHeader {
    pub first: u64,
    pub span: u32,
    pub body_length: u32,
    pub stamp: Stamp,
    pub body_crc: u32,
}

impl FrameHeader {
    pub fn encode(&self, salt: u32, offset: u64) -> [u8; FRAME_HEADER as usize] {
        let mut header = [0; FRAME_HEADER as usize];
        let mut fields = &mut header[..];
        fields.put_u64_le(self.first);
        fields.put_u32_le(self.span);
        fields.put_u32_le(self.body_length);
        for time in <[i64; 3]>::from(self.stamp) {
            fields.put_i64_le(time);
        }
        fields.put_u32_le(self.body_crc);
        seal(header, salt, offset)
    }

    /// The first position that an unchecked header claims. It is far cheaper than decoding, for a search that tries
    /// every offset.
    pub fn claimed_first(bytes: &[u8]) -> Option<u64> {
        bytes.first_chunk().copied().map(u64::from_le_bytes)
    }

    pub fn decode(bytes: &[u8], salt: u32, offset: u64) -> Option<FrameHeader> {
        let mut fields = unseal(bytes, FRAME_HEADER, salt, offset)?;
        Some(FrameHeader {
            first: fields.get_u64_le(),
            span: fields.get_u32_le(),
            body_length: fields.get_u32_le(),
            stamp: [fields.get_i64_le(), fields.get_i64_le(), fields.get_i64_le()].into(),
            body_crc: fields.get_u32_le(),
        })
    }
}

fn seal<const N: usize>(mut header: [u8; N], salt: u32, offset: u64) -> [u8; N] {
    let (fields, crc) = header.split_at_mut(N - 4);
    crc.copy_from_slice(&salted_crc(fields, salt, offset));
    header
}

fn unseal(bytes: &[u8], length: u64, salt: u32, offset: u64) -> Option<&[u8]> {
    let (fields, crc) = bytes.get(..length as usize)?.split_last_chunk()?;
    (*crc == salted_crc(fields, salt, offset)).then_some(fields)
}

fn salted_crc(fields: &[u8], salt: u32, offset: u64) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new_with_initial(salt);
    hasher.update(&offset.to_le_bytes());
    hasher.update(fields);
    hasher.finalize().to_le_bytes()
}

/// Derives epochs and salts, with the constants of SplitMix64.
pub(super) fn mix(seed: u64, index: u64) -> u32 {
    let scramble = |mut bits: u64| {
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    };
    (scramble(scramble(seed).wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15))) >> 32) as u32
}
