//! The descriptors of the provider's files, which the thread that writes shares with the threads that sync.
//!
//! Linux may forget a write error once the last descriptor of a file is closed. So a descriptor that has written stays
//! open until it has been synced. If too many are waiting, one is synced here and now, and its outcome is kept.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hourglass_runtime::sockets::is_out_of_descriptors;

use super::data_dir::private_file;

/// An eighth of the 256 descriptors that a small device may allow. No more than this many are kept for reading.
const MIN_OPEN_FILES: usize = 32;
/// However many files wait for a sync, this many descriptors are left for reading.
const KEPT_FOR_READING: usize = 8;

/// A handle: clones share one set of descriptors.
#[derive(Clone)]
pub(crate) struct OpenFiles {
    directory: Arc<Path>,
    table: Arc<Mutex<Table>>,
}

struct Table {
    limit: usize,
    /// Descriptors that have written since their last sync began.
    written: BTreeMap<String, Arc<File>>,
    /// The other open descriptors. The most recently used is last.
    clean: Vec<(String, Arc<File>)>,
    /// Errors from the syncs that were made to close a descriptor, until a job asks for the file.
    failures: BTreeMap<String, io::Error>,
}

impl OpenFiles {
    /// Takes an eighth of `descriptors`, the number that the process may have open.
    pub(crate) fn new(directory: PathBuf, descriptors: u64) -> OpenFiles {
        let limit = usize::try_from(descriptors / 8).unwrap_or(usize::MAX).max(MIN_OPEN_FILES);
        let table = Table { limit, written: BTreeMap::new(), clean: Vec::new(), failures: BTreeMap::new() };
        OpenFiles { directory: directory.into(), table: Arc::new(Mutex::new(table)) }
    }

    pub(super) fn directory(&self) -> &Path {
        &self.directory
    }

    pub(super) fn for_reading(&self, name: &str) -> io::Result<Arc<File>> {
        let mut table = self.lock();
        if let Some(file) = table.written.get(name) {
            return Ok(file.clone());
        }
        let file = table.take_or_open(&self.directory, name, false)?;
        table.keep_clean(name, file.clone());
        Ok(file)
    }

    /// The lock is held during `change`, so that no sync can begin before it and count as covering it.
    pub(super) fn write(
        &self,
        name: &str,
        create: bool,
        change: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut table = self.lock();
        if !table.written.contains_key(name) {
            if table.written.len() + KEPT_FOR_READING >= table.limit {
                table.sync_and_close_one();
            }
            let file = table.take_or_open(&self.directory, name, create)?;
            table.written.insert(name.to_owned(), file);
            table.close_spare();
        }
        change(&table.written[name])
    }

    /// The descriptor that wrote the file, which the caller must sync. `None` if it is no longer open.
    pub(super) fn for_syncing(&self, name: &str) -> io::Result<Option<Arc<File>>> {
        let mut table = self.lock();
        if let Some(error) = table.failures.remove(name) {
            return Err(error);
        }
        let file = table.written.remove(name).or_else(|| table.take_clean(name));
        Ok(file.inspect(|file| table.keep_clean(name, file.clone())))
    }

    pub(super) fn on_renamed(&self, from: &str, to: &str) {
        let mut table = self.lock();
        let written = table.written.remove(from);
        let failure = table.failures.remove(from);
        table.forget(from);
        table.forget(to);
        table.written.extend(written.map(|file| (to.to_owned(), file)));
        table.failures.extend(failure.map(|error| (to.to_owned(), error)));
    }

    /// An open descriptor would keep the space of a removed file.
    pub(super) fn on_removed(&self, name: &str) {
        self.lock().forget(name);
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Table {
    fn take_clean(&mut self, name: &str) -> Option<Arc<File>> {
        Some(self.clean.remove(self.clean.iter().rposition(|(open, _)| open == name)?).1)
    }

    fn take_or_open(&mut self, directory: &Path, name: &str, create: bool) -> io::Result<Arc<File>> {
        if let Some(file) = self.take_clean(name) {
            return Ok(file);
        }
        loop {
            match private_file().create(create).open(directory.join(name)) {
                Err(error) if is_out_of_descriptors(&error) && !self.clean.is_empty() => drop(self.clean.remove(0)),
                Err(error) if is_out_of_descriptors(&error) && self.sync_and_close_one() => {}
                result => return result.map(Arc::new),
            }
        }
    }

    fn keep_clean(&mut self, name: &str, file: Arc<File>) {
        self.clean.push((name.to_owned(), file));
        self.close_spare();
    }

    fn close_spare(&mut self) {
        let room = self.limit.saturating_sub(self.written.len()).min(MIN_OPEN_FILES);
        self.clean.drain(..self.clean.len().saturating_sub(room));
    }

    /// Returns whether there was one to close. Segments sort after the journal, so they go first.
    fn sync_and_close_one(&mut self) -> bool {
        // Of two syncs at once on one descriptor, only one would see an error.
        let idle = self.written.iter().rfind(|(_, file)| Arc::strong_count(file) == 1).map(|(name, _)| name.clone());
        let Some((name, file)) = idle.and_then(|name| self.written.remove_entry(&name)) else { return false };
        if let Err(error) = file.sync_data() {
            self.failures.insert(name, error);
        }
        true
    }

    fn forget(&mut self, name: &str) {
        self.written.remove(name);
        self.failures.remove(name);
        self.take_clean(name);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use super::*;

    fn append(files: &OpenFiles, name: &str) {
        files.write(name, true, |mut file| file.write_all(b"x")).unwrap();
    }

    #[test]
    fn the_descriptor_that_wrote_is_synced_however_many_files_are_read_meanwhile() {
        let root = tempfile::tempdir().unwrap();
        let files = OpenFiles::new(root.path().into(), 0);
        append(&files, "old name");
        std::fs::rename(root.path().join("old name"), root.path().join("written")).unwrap();
        files.on_renamed("old name", "written");
        for name in (0..100).map(|index| index.to_string()) {
            std::fs::write(root.path().join(&name), "").unwrap();
            files.for_reading(&name).unwrap();
        }
        let file = files.for_syncing("written").unwrap().unwrap();
        assert_eq!((&*file).stream_position().unwrap(), 1, "a new descriptor would be at the start");
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_file_is_synced_before_it_is_closed_and_the_next_job_gets_the_error() {
        let root = tempfile::tempdir().unwrap();
        // This device takes writes and refuses syncs.
        std::os::unix::fs::symlink("/dev/null", root.path().join("unsyncable")).unwrap();
        let files = OpenFiles::new(root.path().into(), 0);
        append(&files, "unsyncable");
        for index in 0..40 {
            append(&files, &index.to_string());
            let table = files.lock();
            assert!(table.written.len() + table.clean.len() <= MIN_OPEN_FILES);
        }
        assert_eq!(files.for_syncing("unsyncable").unwrap_err().kind(), io::ErrorKind::InvalidInput);
    }
}
