//! One file being read as it grows, and how to know it again under another name.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::publish::source::CHUNK_BYTES;

/// This much is read again with each chunk. A file that was truncated and has grown back shows itself there.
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

/// The start of a file.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    inode: u64,
    length: u64,
    checksum: u32,
    /// When the file had last been written to.
    written: Option<SystemTime>,
}

impl Reading {
    pub fn new(file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let (inode, written) = (metadata.ino(), metadata.modified()?);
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

    /// Goes on in a copy of the file.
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
}

impl Fingerprint {
    /// The file itself, whatever it is now called in that folder, or else a copy of it with a name like `path`.
    pub fn find(self, path: &Path) -> Option<(PathBuf, File)> {
        let is_same = |found: &Path| fs::metadata(found).is_ok_and(|metadata| metadata.ino() == self.inode);
        let mut likely: Vec<_> =
            neighbours(path).filter(|found| is_same(found) || is_named_after(found, path)).collect();
        likely.push(path.into());
        likely.sort_by_cached_key(|found| (!is_same(found), found != path, std::cmp::Reverse(modified(found))));
        // Any file starts with nothing.
        likely.retain(|found| found.is_file() && (self.length > 0 || is_same(found)));
        likely.into_iter().find_map(|found| {
            let file = File::open(&found).ok()?;
            self.starts(&file).unwrap_or(false).then_some((found, file))
        })
    }

    /// The files that `path` seems to have been rotated to, and that were written later than this one.
    pub fn newer_rotations(self, path: &Path) -> impl Iterator<Item = PathBuf> {
        neighbours(path).filter(move |found| is_named_after(found, path) && modified(found) > self.written)
    }

    fn starts(self, file: &File) -> io::Result<bool> {
        let (mut checksum, mut chunk) = (crc32fast::Hasher::new(), vec![0; CHUNK_BYTES]);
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

/// The other files in its folder.
fn neighbours(path: &Path) -> impl Iterator<Item = PathBuf> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| path.with_file_name(entry.file_name())).filter(move |found| found != path && found.is_file())
}

/// As `ward.log.1`, `ward.log-20261225.gz` and `ward.1.log` are after `ward.log`.
fn is_named_after(found: &Path, path: &Path) -> bool {
    let text = |part: Option<&std::ffi::OsStr>| part.unwrap_or_default().to_string_lossy().into_owned();
    let name = text(found.file_name());
    let has_infix = name.strip_prefix(&text(path.file_stem())).is_some_and(|rest| rest.starts_with(['.', '-', '_']));
    name.starts_with(&text(path.file_name())) || (has_infix && found.extension() == path.extension())
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|metadata| metadata.modified()).ok()
}
