//! The provider's disk, in one real directory.

use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io};

use hourglass_storage::disk::{Disk, FileIdentity};

use super::OpenFiles;
use super::identity::identity_of;

/// With this much free space, the disk cannot fill between two checks, so the free space need not be checked at every
/// write.
const AMPLE_BYTES: u64 = 4 << 30;
const AMPLE_FOR: Duration = Duration::from_millis(100);

pub(crate) struct FileDisk {
    files: OpenFiles,
    /// A file that is copied with the directory, and that a node never writes.
    unchanging: PathBuf,
    free: Option<(Instant, u64)>,
}

impl FileDisk {
    pub(crate) fn new(files: OpenFiles, unchanging: PathBuf) -> FileDisk {
        FileDisk { files, unchanging, free: None }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.files.directory().join(name)
    }
}

impl Disk for FileDisk {
    fn list(&mut self) -> io::Result<Vec<(String, u64)>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(self.files.directory())? {
            let entry = entry?;
            let found = match fs::metadata(entry.path()) {
                // A link to nowhere counts as a missing file.
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                found => found?,
            };
            if let (true, Ok(name)) = (found.is_file(), entry.file_name().into_string()) {
                files.push((name, found.len()));
            }
        }
        files.sort();
        Ok(files)
    }

    fn read_at(&mut self, name: &str, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let file = self.files.for_reading(name)?;
        // A length read from a damaged file must not decide how much is allocated.
        let available = usize::try_from(file.metadata()?.len().saturating_sub(offset)).unwrap_or(usize::MAX);
        let mut bytes = vec![0; length.min(available)];
        file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }

    fn write_at(&mut self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.files.write(name, true, |file| file.write_all_at(bytes, offset))
    }

    fn truncate(&mut self, name: &str, length: u64) -> io::Result<()> {
        self.files.write(name, false, |file| file.set_len(length))
    }

    fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path(from), self.path(to))?;
        self.files.on_renamed(from, to);
        Ok(())
    }

    fn remove(&mut self, name: &str) -> io::Result<()> {
        self.files.on_removed(name);
        match fs::remove_file(self.path(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    fn free_bytes(&mut self) -> io::Result<u64> {
        if let Some((_, free)) = self.free.filter(|(at, free)| *free > AMPLE_BYTES && at.elapsed() < AMPLE_FOR) {
            return Ok(free);
        }
        let space = rustix::fs::statvfs(self.files.directory())?;
        Ok(self.free.insert((Instant::now(), space.f_bavail.saturating_mul(space.f_frsize))).1)
    }

    fn identity(&mut self, name: &str) -> io::Result<FileIdentity> {
        identity_of(&self.path(name), &self.unchanging)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn disk_in(root: &tempfile::TempDir) -> FileDisk {
        FileDisk::new(OpenFiles::new(root.path().into(), 0), root.path().into())
    }

    #[test]
    fn a_read_stops_where_the_file_ends_and_creates_nothing() {
        let root = tempfile::tempdir().unwrap();
        let mut disk = disk_in(&root);
        disk.write_at("a", 2, b"cdef").unwrap();
        disk.truncate("a", 5).unwrap();
        assert_eq!(disk.read_at("a", 1, usize::MAX).unwrap(), b"\0cde");
        assert_eq!(disk.read_at("a", u64::MAX, 4).unwrap(), b"");
        assert_eq!(disk.read_at("b", 0, 1).unwrap_err().kind(), io::ErrorKind::NotFound);
        assert_eq!(disk.list().unwrap(), [("a".to_owned(), 5)]);
        assert_eq!(fs::metadata(root.path().join("a")).unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn a_name_never_reaches_the_file_that_it_used_to_name() {
        let root = tempfile::tempdir().unwrap();
        let mut disk = disk_in(&root);
        disk.write_at("old", 0, b"old").unwrap();
        disk.write_at("new", 0, b"new").unwrap();
        disk.rename("new", "old").unwrap();
        disk.write_at("new", 0, b"x").unwrap();
        assert_eq!(disk.read_at("old", 0, 9).unwrap(), b"new");

        disk.remove("old").unwrap();
        disk.remove("old").unwrap();
        disk.write_at("old", 0, b"y").unwrap();
        assert_eq!(fs::read(root.path().join("old")).unwrap(), b"y");
    }

    #[test]
    fn more_files_than_may_be_open_are_written_and_read() {
        let root = tempfile::tempdir().unwrap();
        let mut disk = disk_in(&root);
        for index in 0..100 {
            disk.write_at(&index.to_string(), 0, &[index]).unwrap();
        }
        for index in 0..100 {
            assert_eq!(disk.read_at(&index.to_string(), 0, 1).unwrap(), [index]);
        }
    }
}
