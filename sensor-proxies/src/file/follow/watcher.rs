//! Opens each file that takes the followed name. It has a thread of its own, so that no file is missed while the
//! follower waits for the node.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender, TrySendError};
use std::time::{Duration, Instant};
use std::{io, thread};

use hourglass_connector::{Component, Health, POLL_INTERVAL, Reporter};

/// The most files that are held open while an earlier one waits for the node.
pub(super) const MAX_WAITING: usize = 256;
/// A rotation leaves the name free for a moment, which is not worth reporting.
const MISSING_GRACE: Duration = Duration::from_secs(1);

/// The files that have taken the name, in order. Dropping this ends the thread.
pub(super) struct NewFiles {
    files: Receiver<File>,
    _alive: Sender<()>,
}

struct Watcher {
    path: PathBuf,
    /// Held open, so that no other file can be given its inode.
    latest: Option<File>,
    sender: SyncSender<File>,
    missing_since: Option<Instant>,
}

impl NewFiles {
    /// `known` is the file that the follower has open already.
    pub fn watch(path: &Path, known: Option<File>, reporter: Reporter) -> io::Result<NewFiles> {
        let (sender, files) = mpsc::sync_channel(MAX_WAITING);
        let (alive, dropped) = mpsc::channel();
        let mut watcher = Watcher { path: path.into(), latest: known, sender, missing_since: None };
        watcher.open_if_new();
        thread::Builder::new().name("watcher".into()).spawn(move || {
            let mut reported = Health::Healthy;
            while dropped.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let health = watcher.open_if_new();
                if health != reported {
                    reporter.health(Component::Input, health.clone());
                    reported = health;
                }
            }
        })?;
        Ok(NewFiles { files, _alive: alive })
    }

    pub fn take(&self) -> Option<File> {
        self.files.try_recv().ok()
    }
}

impl Watcher {
    fn open_if_new(&mut self) -> Health {
        let Ok(named) = fs::metadata(&self.path) else {
            let missing_for = self.missing_since.get_or_insert_with(Instant::now).elapsed();
            return if missing_for < MISSING_GRACE { Health::Healthy } else { Health::FileMissing(self.path.clone()) };
        };
        self.missing_since = None;
        let latest = self.latest.as_ref().and_then(|file| file.metadata().ok());
        let is_known = latest.is_some_and(|latest| latest.dev() == named.dev() && latest.ino() == named.ino());
        if is_known || !named.is_file() {
            return Health::Healthy;
        }
        match self.open() {
            Ok(()) => Health::Healthy,
            Err(error) => {
                Health::Failing(format!("cannot open the new {}: {error}; trying again", self.path.display()))
            }
        }
    }

    fn open(&mut self) -> io::Result<()> {
        let file = File::open(&self.path)?;
        if let Err(TrySendError::Full(_)) = self.sender.try_send(file.try_clone()?) {
            return Err(io::Error::other(format!("{MAX_WAITING} earlier files are still to be sent")));
        }
        self.latest = Some(file);
        Ok(())
    }
}
