//! A core's part of the registry, kept in sled so that a restarted core can answer lookups at once.
//!
//! The providers announce their services again, so losing the store costs only time. Nothing here may therefore fail
//! the node or make it wait: sled has its own thread, and after any error or panic its files are wiped and recreated.

use std::fs::{self, File};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

const CACHE_BYTES: u64 = 2 << 20;
/// Past either of these, changes are dropped and the store is begun again, so that it never holds a deleted record.
const MAX_QUEUED_CHANGES: usize = 16 << 10;
const MAX_QUEUED_BYTES: usize = 16 << 20;
/// Changes that come this close together share a flush.
const GATHER: Duration = Duration::from_millis(100);
/// How long the node waits for sled, at the start for each record and at the end for the last flush.
const SLED_TIMEOUT: Duration = Duration::from_secs(2);
/// After a failure, such as a full disk, the node does without the store for this long.
const RETRY: Duration = Duration::from_secs(30);
/// Exists while the store is being read. A damaged store can abort the process, but then only once.
const LOADING_MARK: &str = "loading";
/// The file that sled locks.
const DATABASE_FILE: &str = "db";

type Change = (Vec<u8>, Option<Vec<u8>>);

pub(crate) struct ShareStore {
    changes: SyncSender<Change>,
    backlog: Arc<Backlog>,
    /// Disconnects when the thread ends.
    finished: Receiver<()>,
}

#[derive(Default)]
struct Backlog {
    bytes: AtomicUsize,
    overflowed: AtomicBool,
}

impl ShareStore {
    /// Hands every record that was kept to `restore`.
    pub(crate) fn open(directory: PathBuf, restore: impl FnMut(&[u8], &[u8])) -> ShareStore {
        ShareStore::open_within(directory, SLED_TIMEOUT, restore)
    }

    fn open_within(directory: PathBuf, patience: Duration, mut restore: impl FnMut(&[u8], &[u8])) -> ShareStore {
        let (changes, queue) = sync_channel(MAX_QUEUED_CHANGES);
        let (loaded, records) = sync_channel(64);
        let (finishing, finished) = mpsc::channel();
        let backlog = Arc::new(Backlog::default());
        let mut writer = SledWriter { directory, database: None, failed_at: None, backlog: backlog.clone() };
        let spawned = thread::Builder::new().name("registry-share".into()).spawn(move || {
            writer.load(loaded);
            writer.keep(&queue);
            drop((writer, finishing));
        });
        if let Err(error) = spawned {
            tracing::warn!("running without a stored share of the registry: {error}");
        }
        while let Ok((key, value)) = records.recv_timeout(patience) {
            restore(&key, &value);
        }
        ShareStore { changes, backlog, finished }
    }

    /// `None` deletes the record.
    pub(crate) fn change(&self, key: Vec<u8>, value: Option<Vec<u8>>) {
        let change = (key, value);
        let bytes = size_of_change(&change);
        let queued = self.backlog.bytes.fetch_add(bytes, Ordering::Relaxed);
        if queued > MAX_QUEUED_BYTES || self.changes.try_send(change).is_err() {
            self.backlog.bytes.fetch_sub(bytes, Ordering::Relaxed);
            self.backlog.overflowed.store(true, Ordering::Relaxed);
        }
    }

    pub(crate) fn close(self) {
        drop(self.changes);
        let _ = self.finished.recv_timeout(SLED_TIMEOUT);
    }
}

fn size_of_change((key, value): &Change) -> usize {
    key.len() + value.as_ref().map_or(0, Vec::len)
}

/// sled's own threads keep its file, and so its lock, for a moment after a close. So does a child process between its
/// fork and its exec. sled does not wait for the lock, and its error would be taken for damage.
fn wait_for_lock(directory: &Path) {
    // The explicit unlock also covers a copy of this descriptor in a child.
    let _ = File::open(directory.join(DATABASE_FILE)).and_then(|file| file.lock().and_then(|()| file.unlock()));
}

struct SledWriter {
    directory: PathBuf,
    database: Option<sled::Db>,
    failed_at: Option<Instant>,
    backlog: Arc<Backlog>,
}

impl SledWriter {
    fn load(&mut self, loaded: SyncSender<(sled::IVec, sled::IVec)>) {
        let mark = self.directory.join(LOADING_MARK);
        if mark.exists() {
            self.wipe();
        }
        if !self.directory.exists() {
            return;
        }
        // Before the mark is made, so that a node which is stopped while it waits does not look like one that crashed.
        wait_for_lock(&self.directory);
        self.attempt(|writer| {
            fs::write(&mark, "")?;
            for record in writer.database()?.iter() {
                if loaded.send(record?).is_err() {
                    break;
                }
            }
            fs::remove_file(&mark)
        });
        // The wipe has removed the corruption, so the next change may try again at once.
        self.failed_at = None;
    }

    fn keep(&mut self, queue: &Receiver<Change>) {
        while let Ok(first) = queue.recv() {
            let flush_at = Instant::now() + GATHER;
            let more = || queue.recv_timeout(flush_at.checked_duration_since(Instant::now())?).ok();
            let mut changes: Vec<Change> = std::iter::once(first).chain(std::iter::from_fn(more)).collect();
            self.backlog.bytes.fetch_sub(changes.iter().map(size_of_change).sum(), Ordering::Relaxed);
            if self.backlog.overflowed.swap(false, Ordering::Relaxed) {
                // A dropped change may have deleted what older changes wrote, so those are dropped too.
                changes.clear();
                let stale = queue.try_iter().take(MAX_QUEUED_CHANGES).map(|change| size_of_change(&change));
                self.backlog.bytes.fetch_sub(stale.sum(), Ordering::Relaxed);
                self.wipe();
            }
            if self.failed_at.is_none_or(|time| time.elapsed() > RETRY) {
                self.attempt(|writer| writer.write(changes));
            }
        }
    }

    fn write(&mut self, changes: Vec<Change>) -> io::Result<()> {
        let database = self.database()?;
        for (key, value) in changes {
            match value {
                Some(value) => database.insert(key, value)?,
                None => database.remove(key)?,
            };
        }
        database.flush()?;
        Ok(())
    }

    fn database(&mut self) -> io::Result<&sled::Db> {
        let database = match self.database.take() {
            Some(database) => database,
            None => {
                sled::Config::new().path(&self.directory).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?
            }
        };
        Ok(self.database.insert(database))
    }

    fn attempt(&mut self, work: impl FnOnce(&mut SledWriter) -> io::Result<()>) {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(self)));
        match outcome.unwrap_or_else(|_| Err(io::Error::other("sled panicked"))) {
            Ok(()) => self.failed_at = None,
            Err(error) => {
                if self.failed_at.replace(Instant::now()).is_none() {
                    tracing::warn!("{} is being rebuilt, which loses no data: {error}", self.directory.display());
                }
                self.wipe();
            }
        }
    }

    fn wipe(&mut self) {
        let database = self.database.take();
        let _ = catch_unwind(AssertUnwindSafe(|| drop(database)));
        let _ = fs::remove_dir_all(&self.directory);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs the store once: gives what it restored, and then makes the changes.
    fn run(directory: &Path, changes: &[(&str, Option<&str>)]) -> Vec<String> {
        let mut restored = Vec::new();
        let store = ShareStore::open_within(directory.into(), Duration::from_secs(600), |key, value| {
            restored.push(format!("{}={}", String::from_utf8_lossy(key), String::from_utf8_lossy(value)));
        });
        for (key, value) in changes.iter() {
            store.change((*key).into(), value.map(Into::into));
        }
        drop(store.changes);
        assert!(store.finished.recv().is_err());
        restored
    }

    #[test]
    fn the_share_comes_back_without_what_was_deleted() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("registry");
        assert!(run(&directory, &[("a", Some("1")), ("b", Some("2")), ("a", None), ("b", Some("3"))]).is_empty());
        assert_eq!(run(&directory, &[]), ["b=3"]);
    }

    #[test]
    fn a_store_whose_lock_is_still_held_is_waited_for_and_kept() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("registry");
        run(&directory, &[("a", Some("1"))]);
        let holder = File::open(directory.join(DATABASE_FILE)).unwrap();
        holder.lock().unwrap();
        let restored = thread::scope(|scope| {
            let opening = scope.spawn(|| run(&directory, &[]));
            // Long enough for an opening that does not wait to fail. One that waits passes after any time.
            thread::sleep(Duration::from_millis(200));
            holder.unlock().unwrap();
            opening.join().unwrap()
        });
        assert_eq!(restored, ["a=1"]);
    }

    #[test]
    fn a_store_that_is_damaged_or_that_crashed_its_reader_is_begun_again() {
        for spoiled in ["conf", LOADING_MARK] {
            let root = tempfile::tempdir().unwrap();
            let directory = root.path().join("registry");
            run(&directory, &[("a", Some("1"))]);
            fs::write(directory.join(spoiled), [0xA5; 300]).unwrap();
            assert!(run(&directory, &[("b", Some("2"))]).is_empty(), "{spoiled}");
            assert_eq!(run(&directory, &[]), ["b=2"], "{spoiled}");
        }
    }
}
