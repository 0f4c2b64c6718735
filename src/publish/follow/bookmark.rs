//! How far a followed file has been accepted, kept so that the same command carries on from there.
//!
//! It is written before and after each request, and synced before. A power cut thus leaves at worst the last request,
//! which is made again under its key.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use hourglass_connector::unreported::Unreported;
use hourglass_daemon::BOOKMARK_FAILS;
use hourglass_formats::{Format, Precedent};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::reading::Fingerprint;
use crate::arguments::state_folder;
use crate::failure::Failure;
use crate::publish::producer::Request;
use crate::terminal::say;

#[derive(Clone)]
pub(super) struct Bookmark {
    pub path: PathBuf,
    /// `None` if it cannot be kept.
    file: Option<Rc<File>>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Mark {
    /// Of what had been read, which is at least what was sent.
    pub file: Fingerprint,
    /// Empty until it is known. It then holds for every later file.
    pub format: String,
    pub precedent: Precedent,
    /// How many of the file's items and skipped lines are dealt with.
    pub done: u64,
    /// On which the last of them starts.
    pub line: u64,
    /// Whether the file was truncated in the middle of a line, whose rest it then starts with.
    pub starts_in_cut_line: bool,
    /// A request for the next items, which the node may or may not have accepted.
    pub unanswered: Option<Request>,
    /// What was skipped or lost up to here, and the node has not counted yet.
    #[serde(default)]
    pub unreported: Unreported,
}

impl Mark {
    pub fn format(&self) -> Option<Format> {
        self.format.parse().ok()
    }

    /// A copy of the place alone, with nothing to report or to send again.
    pub fn place(&self) -> Mark {
        let (format, precedent) = (self.format.clone(), self.precedent.clone());
        Mark { format, precedent, unanswered: None, unreported: Unreported::default(), ..*self }
    }

    /// For the start of another file.
    pub fn restart(&mut self) {
        (self.done, self.line, self.starts_in_cut_line, self.unanswered) = (0, 0, false, None);
    }
}

impl Bookmark {
    /// There is one for each producer, topic and file. Gives what it held.
    pub fn open(endpoint: &str, topic: &str, followed: &Path) -> Result<(Self, Option<Mark>), Failure> {
        let followed = std::path::absolute(followed).unwrap_or_else(|_| followed.into());
        // The file itself may be a link that is pointed elsewhere at each rotation.
        let in_real_folder = || Some(followed.parent()?.canonicalize().ok()?.join(followed.file_name()?));
        let followed = in_real_folder().unwrap_or(followed);
        // A node's own producer has one file, which may be moved with the config and the data.
        let place = if hourglass_daemon::is_standing() { &[] } else { followed.as_os_str().as_encoded_bytes() };
        let parts = [endpoint.as_bytes(), topic.as_bytes(), place];
        let name: String = Sha256::digest(parts.join(&0))[..12].iter().map(|byte| format!("{byte:02x}")).collect();
        let path = state_folder("follow").unwrap_or_default().join(name + ".json");
        Self::open_at(path).ok_or_else(|| {
            let followed = followed.display();
            Failure::other(format!("another publish is following {followed} as {endpoint}; stop it first"))
        })
    }

    /// The second bookmark of a followed file, for the one that was last rotated away.
    pub fn open_for_rotated_file(&self, followed: &Path) -> Result<(Self, Option<Mark>), Failure> {
        let path = self.path.with_extension("rotated.json");
        if self.file.is_none() {
            return Ok((Self { path, file: None }, None));
        }
        let is_locked = || Failure::other(format!("another publish is following {}", followed.display()));
        Self::open_at(path).ok_or_else(is_locked)
    }

    /// `None` if another process has it.
    fn open_at(path: PathBuf) -> Option<(Self, Option<Mark>)> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        let opened =
            folder.ok_or_else(|| io::Error::other("neither XDG_STATE_HOME nor HOME is set")).and_then(|folder| {
                fs::create_dir_all(folder)?;
                let file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
                // Some file systems cannot sync a folder, and the place is still worth keeping there.
                let _ = File::open(folder).and_then(|folder| folder.sync_all());
                Ok(file)
            });
        let mut bookmark = Self { path, file: None };
        let file = match opened {
            Ok(file) => file,
            Err(error) => {
                bookmark.give_up(&error);
                return Some((bookmark, None));
            }
        };
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return None;
        }
        // Each mark is written over the last, whose end may be left behind it.
        let mark = serde_json::Deserializer::from_reader(BufReader::new(&file)).into_iter().next().transpose();
        let mark = mark.unwrap_or_else(|error| {
            say(format!("warning: {} is damaged ({error}), so lines may be sent again", bookmark.path.display()));
            None
        });
        bookmark.file = Some(Rc::new(file));
        Some((bookmark, mark))
    }

    pub fn write(&mut self, mark: &Mark) {
        let Some(file) = &self.file else { return };
        if let Err(error) =
            serde_json::to_vec(mark).map_err(io::Error::from).and_then(|json| file.write_all_at(&json, 0))
        {
            self.give_up(&error);
        }
    }

    /// The followed file goes first: were a power cut to take lines that the mark counts, the file would seem edited,
    /// and be sent again whole.
    pub fn sync(&mut self, followed: Option<&File>) {
        // It may be on a file system that is read-only, or cannot sync.
        let _ = followed.map(File::sync_data);
        if let Some(Err(error)) = self.file.as_deref().map(File::sync_data) {
            self.give_up(&error);
        }
    }

    fn give_up(&mut self, error: &io::Error) {
        self.file = None;
        say(format!("{BOOKMARK_FAILS} in {} ({error}); a restart will repeat lines", self.path.display()));
    }
}
