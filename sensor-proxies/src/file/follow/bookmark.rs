//! How far a followed file has been accepted, kept so that the same command carries on from there.
//!
//! A bookmark is written and synced before each append, and written again after it. So a power cut leaves at worst the
//! last append in doubt, and that is repeated under its key.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use hourglass_connector::unreported::Unreported;
use hourglass_connector::{Append, Component, Failure, Health, Reporter};
use hourglass_formats::{Format, InheritedFormat};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::item_hashes::ItemHashes;
use super::reading::Fingerprint;

/// Where bookmarks are kept, and how they are named.
#[derive(Clone, Debug)]
pub struct Bookmarks {
    /// `None` if the user has no folder for state.
    pub folder: Option<PathBuf>,
    /// Whether a producer has a bookmark for each file. A `[[producer]]` has only one, so that its file can be moved
    /// together with the config and the data directory.
    pub is_per_file: bool,
}

#[derive(Clone)]
pub(super) struct Bookmark {
    pub path: PathBuf,
    /// `None` if the bookmark cannot be written.
    file: Option<Rc<File>>,
    reporter: Reporter,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Mark {
    /// The fingerprint of what had been read, which is at least what was sent.
    pub file: Fingerprint,
    /// Empty until it is known. It then holds for every later file.
    pub format: String,
    #[serde(rename = "precedent")]
    pub inherited: InheritedFormat,
    /// How many of the file's items and skipped lines are dealt with.
    pub done: u64,
    /// The line on which the last of them starts.
    pub line: u64,
    /// Whether the file was truncated in the middle of a line, whose rest it then starts with.
    pub starts_in_cut_line: bool,
    /// An append of the next items, which the node may or may not have accepted.
    #[serde(rename = "unanswered")]
    pub in_doubt: Option<Append>,
    /// What was skipped or lost up to here, and the node has not counted yet.
    #[serde(default)]
    pub unreported: Unreported,
    /// In a file that was saved again, the positions beyond `done` of the items that were sent from its earlier version.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sent_before: Vec<Range<u64>>,
    /// How many of the file's runs of zero bytes have been reported.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub zero_runs: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Mark {
    pub fn format(&self) -> Option<Format> {
        self.format.parse().ok()
    }

    /// A copy of the position alone, with nothing to report or to send again.
    pub fn position(&self) -> Mark {
        Mark {
            format: self.format.clone(),
            inherited: self.inherited.clone(),
            in_doubt: None,
            unreported: Unreported::default(),
            sent_before: self.sent_before.clone(),
            ..*self
        }
    }

    /// Moves to the start of another file.
    pub fn restart(&mut self) {
        self.done = 0;
        self.line = 0;
        self.starts_in_cut_line = false;
        self.in_doubt = None;
        self.sent_before.clear();
        self.zero_runs = 0;
    }

    /// Whether the item or skipped line at this position has been dealt with.
    pub fn has_passed(&self, position: u64) -> bool {
        let next = self.sent_before.partition_point(|range| range.end <= position);
        position < self.done || self.sent_before.get(next).is_some_and(|range| range.contains(&position))
    }
}

impl Bookmarks {
    /// Opens and locks the bookmark of a producer, a topic and a file. Also returns the mark that it holds.
    pub(super) fn open(
        &self,
        endpoint: &str,
        topic: &str,
        followed: &Path,
        reporter: &Reporter,
    ) -> Result<(Bookmark, Option<Mark>), Failure> {
        let followed = std::path::absolute(followed).unwrap_or_else(|_| followed.into());
        // The file itself may be a link that is pointed elsewhere at each rotation.
        let in_real_folder = || Some(followed.parent()?.canonicalize().ok()?.join(followed.file_name()?));
        let followed = in_real_folder().unwrap_or(followed);
        let file = if self.is_per_file { followed.as_os_str().as_encoded_bytes() } else { &[] };
        let parts = [endpoint.as_bytes(), topic.as_bytes(), file];
        let name: String = Sha256::digest(parts.join(&0))[..12].iter().map(|byte| format!("{byte:02x}")).collect();
        let path = self.folder.clone().unwrap_or_default().join(name + ".json");
        Bookmark::open_at(path, reporter).ok_or_else(|| {
            let followed = followed.display();
            Failure::other(format!("another publish is following {followed} as {endpoint}; stop it first"))
        })
    }
}

impl Bookmark {
    /// The second bookmark of a followed file, for the one that was last rotated away.
    pub fn open_for_rotated_file(&self, followed: &Path) -> Result<(Self, Option<Mark>), Failure> {
        let path = self.path.with_extension("rotated.json");
        if self.file.is_none() {
            return Ok((Self { path, file: None, reporter: self.reporter.clone() }, None));
        }
        let is_locked = || Failure::other(format!("another publish is following {}", followed.display()));
        Self::open_at(path, &self.reporter).ok_or_else(is_locked)
    }

    /// The list of the items of the followed file, which lies beside the bookmark.
    pub fn open_item_hashes(&self) -> ItemHashes {
        let path = self.path.with_extension("items");
        let open = || File::options().read(true).write(true).create(true).truncate(false).open(path).ok();
        ItemHashes::new(self.file.as_ref().and_then(|_| open()))
    }

    /// `None` if another follower has locked it.
    fn open_at(path: PathBuf, reporter: &Reporter) -> Option<(Self, Option<Mark>)> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        let opened =
            folder.ok_or_else(|| io::Error::other("neither XDG_STATE_HOME nor HOME is set")).and_then(|folder| {
                fs::create_dir_all(folder)?;
                let file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
                // Some file systems cannot sync a folder, and a bookmark is still worth keeping there.
                let _ = File::open(folder).and_then(|folder| folder.sync_all());
                Ok(file)
            });
        let mut bookmark = Self { path, file: None, reporter: reporter.clone() };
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
            reporter.warn(format!("{} is damaged ({error}), so lines may be sent again", bookmark.path.display()));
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

    /// The followed file is synced first. If a power cut took lines that the mark counts, the file would seem edited, and
    /// would be sent again whole.
    pub fn sync(&mut self, followed: Option<&File>) {
        // It may be on a file system that is read-only, or cannot sync.
        let _ = followed.map(File::sync_data);
        if let Some(Err(error)) = self.file.as_deref().map(File::sync_data) {
            self.give_up(&error);
        }
    }

    fn give_up(&mut self, error: &io::Error) {
        self.file = None;
        let cause = format!("cannot keep the place in {} ({error}); a restart will repeat lines", self.path.display());
        self.reporter.health(Component::Checkpoint, Health::Failing(cause));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// If the name or the fields of a bookmark changed, an upgraded node would send a whole file again.
    #[test]
    fn a_bookmark_of_a_released_node_is_found_and_read() {
        let folder = tempfile::tempdir().unwrap();
        let stored = concat!(
            r#"{"file":{"inode":7,"length":61,"checksum":1898532883,"written":{"secs_since_epoch":1,"nanos_since_epoch":0}},"#,
            r#""format":"csv","precedent":{"spelling":{"dates":"DayFirst","utc_offset":null,"decimal":null,"#,
            r#""separator":null},"heading":{"separator":{"Byte":44},"names":["t","n"],"has_header":true,"opening":"t","#,
            r#""has_values":true}},"done":2,"line":3,"starts_in_cut_line":false,"#,
            r#""unanswered":{"key":"1c25cba-2","items":1},"unreported":{"reports":[]}}"#,
        );
        fs::write(folder.path().join("f86d51ea226e9aca551afed8.json"), stored).unwrap();

        let bookmarks = Bookmarks { folder: Some(folder.path().into()), is_per_file: false };
        let (_, mark) = bookmarks.open("ward/pump", "vitals", Path::new("any.csv"), &Reporter::new(drop)).unwrap();
        let mark = mark.unwrap();
        assert_eq!((mark.done, mark.in_doubt.as_ref().unwrap().items), (2, 1));
        assert_eq!(serde_json::to_string(&mark).unwrap(), stored);
    }
}
