//! Reads one file as it grows, and fingerprints it so that it can be recognised under another name.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::file::spec::CHUNK_BYTES;

/// Each chunk reads this many bytes again. If they differ, the file was truncated and has grown back.
const OVERLAP_BYTES: usize = 4 << 10;

pub(super) struct Reading {
    pub file: File,
    inode: u64,
    written: SystemTime,
    offset: u64,
    checksum: crc32fast::Hasher,
    /// The last bytes before the offset.
    recent: Vec<u8>,
    has_text: bool,
}

pub(super) enum Chunk {
    Bytes(Vec<u8>),
    End,
    /// What was read is no longer there.
    Truncated,
}

/// Identifies a file by its inode, and by the length and checksum of its start.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    pub inode: u64,
    pub length: u64,
    checksum: u32,
    /// When the file had last been written to.
    pub written: Option<SystemTime>,
}

impl Reading {
    pub fn new(file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let inode = metadata.ino();
        let written = metadata.modified()?;
        Ok(Self { file, inode, written, offset: 0, checksum: Default::default(), recent: Vec::new(), has_text: false })
    }

    pub fn next(&mut self) -> io::Result<Chunk> {
        let known = self.recent.len();
        let mut bytes = vec![0; known + CHUNK_BYTES];
        let length = self.file.read_at(&mut bytes, self.offset - known as u64)?;
        let Some(mut new) = bytes[..length].strip_prefix(&self.recent[..]) else { return Ok(Chunk::Truncated) };
        if new.is_empty() {
            return Ok(Chunk::End);
        }
        // A writer that does not append leaves a hole of zeros where the file was truncated.
        let is_in_hole = !self.has_text && (self.offset > 0 || new.starts_with(&[0, 0]));
        self.written = self.file.metadata()?.modified()?;
        self.offset += new.len() as u64;
        self.checksum.update(new);
        self.recent = bytes[length.saturating_sub(OVERLAP_BYTES)..length].to_vec();
        if is_in_hole {
            new = &new[new.iter().take_while(|byte| **byte == 0).count()..];
        }
        self.has_text |= !new.is_empty();
        Ok(Chunk::Bytes(new.to_vec()))
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Continues at the same offset in a copy of the file, and returns the original.
    pub fn move_to(&mut self, copy: File) -> io::Result<File> {
        self.inode = copy.metadata()?.ino();
        Ok(std::mem::replace(&mut self.file, copy))
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint {
            inode: self.inode,
            length: self.offset,
            checksum: self.checksum.clone().finalize(),
            written: Some(self.written),
        }
    }

    /// The fingerprint of the lines above `line`.
    pub fn fingerprint_above(&self, line: u64) -> io::Result<Fingerprint> {
        let mut checksum = crc32fast::Hasher::new();
        let mut chunk = vec![0; CHUNK_BYTES];
        let mut length = 0;
        let mut lines_left = line.saturating_sub(1);
        let mut last = 0;
        while lines_left > 0 && length < self.offset {
            let chunk = &mut chunk[..(self.offset - length).min(CHUNK_BYTES as u64) as usize];
            self.file.read_exact_at(chunk, length)?;
            let end = chunk.iter().position(|&byte| {
                lines_left -= u64::from(byte == b'\r' || (byte == b'\n' && last != b'\r'));
                last = if byte == 0 { last } else { byte };
                lines_left == 0
            });
            let above = &chunk[..end.map_or(chunk.len(), |end| end + 1)];
            checksum.update(above);
            length += above.len() as u64;
        }
        Ok(Fingerprint { length, checksum: checksum.finalize(), ..self.fingerprint() })
    }
}

impl Fingerprint {
    pub fn of_whole(file: &File) -> io::Result<Self> {
        let mut reading = Reading::new(file.try_clone()?)?;
        while let Chunk::Bytes(_) = reading.next()? {}
        Ok(reading.fingerprint())
    }

    pub fn is_start_of(self, file: &File) -> io::Result<bool> {
        let mut checksum = crc32fast::Hasher::new();
        let mut chunk = vec![0; CHUNK_BYTES];
        if file.metadata()?.len() < self.length {
            return Ok(false);
        }
        for offset in (0..self.length).step_by(CHUNK_BYTES) {
            let chunk = &mut chunk[..(self.length - offset).min(CHUNK_BYTES as u64) as usize];
            file.read_exact_at(chunk, offset)?;
            checksum.update(chunk);
        }
        Ok(checksum.finalize() == self.checksum)
    }
}
