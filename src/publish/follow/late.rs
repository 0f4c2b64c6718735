//! The file that was last rotated away. A writer may go on adding lines to it, so it has a bookmark of its own.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::bookmark::{Bookmark, Mark};
use super::follower::{Follower, Turn};
use super::rotated;
use super::tail::Tail;
use crate::failure::Failure;
use crate::publish::producer::Producer;
use crate::publish::source::Source;

pub(super) struct LateLines {
    source: Source,
    path: PathBuf,
    bookmark: Bookmark,
    /// The file and the place in it, until it grows. Carrying on means decoding it from its start, so that is put off.
    unchanged: Option<(File, Mark)>,
    follower: Option<Follower>,
    /// In the files before this one.
    skipped_lines: u64,
}

impl LateLines {
    /// Carries on from the last run, unless `tail` is still in the same file or the user is starting over.
    pub fn open(
        source: &Source,
        path: &Path,
        followed: &Bookmark,
        is_first_run: bool,
        tail: &mut Tail,
    ) -> Result<Self, Failure> {
        let (mut bookmark, mut mark) = followed.open_for_rotated_file(path)?;
        if mark.take_if(|_| is_first_run).is_some() {
            bookmark.write(&Mark::default());
        }
        let current_inode = tail.current().map(|current| current.fingerprint().inode);
        // A file that gave no item cannot be told from a later one that has its inode and its header.
        let mark = mark.filter(|mark| mark.done > 0 && Some(mark.file.inode) != current_inode);
        let unchanged = mark.and_then(|mark| Some((rotated::find_renamed(mark.file, path)?, mark)));
        tail.set_previous(unchanged.as_ref().and_then(|(file, _)| file.try_clone().ok()));
        let source = Source { name: format!("the rotated {}", source.name), ..source.clone() };
        Ok(Self { source, path: path.into(), bookmark, unchanged, follower: None, skipped_lines: 0 })
    }

    /// Takes over a file that has been sent up to `mark`, in place of the one before it.
    pub fn replace(&mut self, file: File, mut mark: Mark) {
        if let Some(follower) = self.follower.take() {
            self.skipped_lines += follower.skipped_lines();
            mark.unreported = follower.into_unreported();
        }
        self.bookmark.write(&mark);
        self.unchanged = Some((file, mark));
    }

    /// Sends some of the whole lines that have been added.
    pub fn take_turn(&mut self, producer: &mut Producer<'_>) -> Result<Turn, Failure> {
        let has_more = |(file, mark): &mut (File, Mark)| {
            mark.unanswered.is_some() || file.metadata().is_ok_and(|metadata| metadata.len() > mark.file.length)
        };
        if let Some((file, mark)) = self.unchanged.take_if(has_more) {
            let tail = Tail::of_rotated_file(&self.path, file).map_err(|error| self.source.unreadable(error))?;
            self.follower = Some(Follower::new(self.source.clone(), tail, self.bookmark.clone(), mark));
        }
        self.follower.as_mut().map_or(Ok(Turn::Idle), |follower| follower.take_turn(false, producer, &mut |_, _| {}))
    }

    pub fn report(&mut self, producer: &Producer<'_>) {
        self.follower.iter_mut().for_each(|follower| follower.report(producer));
    }

    pub fn skipped_lines(&self) -> u64 {
        self.skipped_lines + self.follower.as_ref().map_or(0, Follower::skipped_lines)
    }
}
