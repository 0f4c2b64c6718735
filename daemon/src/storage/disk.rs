//! The disk seam over one real directory. However many files there are, only a few are open.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use hourglass_services::disk::Disk;

use super::data_dir::private_file;
use crate::sockets::is_out_of_descriptors;

/// An eighth of the 256 descriptors that a small device may allow.
const MAX_OPEN_FILES: usize = 32;
/// So much free space is not used up in so short a time, and need not be asked for at every write.
const AMPLE_BYTES: u64 = 4 << 30;
const AMPLE_FOR: Duration = Duration::from_millis(100);

pub(crate) struct FileDisk {
    directory: PathBuf,
    /// The most recently used is last.
    open: Vec<(String, File)>,
    free: Option<(Instant, u64)>,
}

impl FileDisk {
    pub(crate) fn new(directory: PathBuf) -> FileDisk {
        FileDisk { directory, open: Vec::new(), free: None }
    }

    fn file(&mut self, name: &str, create: bool) -> io::Result<&File> {
        let entry = match self.open.iter().rposition(|(open, _)| open == name) {
            Some(index) => self.open.remove(index),
            None => (name.to_owned(), self.open_file(name, create)?),
        };
        if self.open.len() == MAX_OPEN_FILES {
            self.open.remove(0);
        }
        self.open.push(entry);
        Ok(&self.open[self.open.len() - 1].1)
    }

    fn open_file(&mut self, name: &str, create: bool) -> io::Result<File> {
        loop {
            match private_file().create(create).open(self.directory.join(name)) {
                Err(error) if is_out_of_descriptors(&error) && !self.open.is_empty() => drop(self.open.remove(0)),
                result => return result,
            }
        }
    }

    fn forget(&mut self, name: &str) {
        self.open.retain(|(open, _)| open != name);
    }
}

impl Disk for FileDisk {
    fn list(&mut self) -> io::Result<Vec<(String, u64)>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            let found = fs::metadata(entry.path())?;
            if let (true, Ok(name)) = (found.is_file(), entry.file_name().into_string()) {
                files.push((name, found.len()));
            }
        }
        files.sort();
        Ok(files)
    }

    fn read_at(&mut self, name: &str, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let file = self.file(name, false)?;
        // A length read from a damaged file must not decide how much is allocated.
        let available = usize::try_from(file.metadata()?.len().saturating_sub(offset)).unwrap_or(usize::MAX);
        let mut bytes = vec![0; length.min(available)];
        file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }

    fn write_at(&mut self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file(name, true)?.write_all_at(bytes, offset)
    }

    fn truncate(&mut self, name: &str, length: u64) -> io::Result<()> {
        self.file(name, false)?.set_len(length)
    }

    fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        self.forget(from);
        self.forget(to);
        fs::rename(self.directory.join(from), self.directory.join(to))
    }

    fn remove(&mut self, name: &str) -> io::Result<()> {
        // An open file would keep its space.
        self.forget(name);
        match fs::remove_file(self.directory.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    fn free_bytes(&mut self) -> io::Result<u64> {
        if let Some((_, free)) = self.free.filter(|(at, free)| *free > AMPLE_BYTES && at.elapsed() < AMPLE_FOR) {
            return Ok(free);
        }
        let space = rustix::fs::statvfs(&self.directory)?;
        Ok(self.free.insert((Instant::now(), space.f_bavail.saturating_mul(space.f_frsize))).1)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_read_stops_where_the_file_ends_and_creates_nothing() {
        let root = tempfile::tempdir().unwrap();
        let mut disk = FileDisk::new(root.path().into());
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
        let mut disk = FileDisk::new(root.path().into());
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
    fn open_files_do_not_grow_with_the_directory() {
        let root = tempfile::tempdir().unwrap();
        let mut disk = FileDisk::new(root.path().into());
        (0..100).for_each(|index| disk.write_at(&index.to_string(), 0, &[index]).unwrap());
        (0..100).for_each(|index| assert_eq!(disk.read_at(&index.to_string(), 0, 1).unwrap(), [index]));
        assert_eq!(disk.open.len(), MAX_OPEN_FILES);
    }
}
