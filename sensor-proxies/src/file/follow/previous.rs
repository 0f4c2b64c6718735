//! The file that was last rotated away. A writer may go on adding lines to it, so it has a bookmark of its own.

use std::fs::File;
use std::path::{Path, PathBuf};

use hourglass_connector::{Checkpoint, Failure, SendReport};

use super::bookmark::{Bookmark, Mark};
use super::follower::{Follower, Turn};
use super::rotated;
use super::tail::Tail;
use crate::file::spec::InputSpec;

pub(super) struct PreviousFile {
    spec: InputSpec,
    path: PathBuf,
    bookmark: Bookmark,
    /// The file and the position in it, until the file grows. Resuming decodes it from its start, so that is deferred.
    unchanged: Option<(File, Mark)>,
    follower: Option<Follower>,
    /// The lines that were skipped in earlier rotated files.
    skipped_lines: u64,
}

impl PreviousFile {
    /// Carries on from the last run, unless `tail` is still in the same file or the user is starting over.
    pub fn open(
        spec: &InputSpec,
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
        let spec = InputSpec { name: format!("the rotated {}", spec.name), ..spec.clone() };
        Ok(Self { spec, path: path.into(), bookmark, unchanged, follower: None, skipped_lines: 0 })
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

    /// Reads some of the whole lines that have been added.
    pub fn poll(&mut self) -> Result<Turn, Failure> {
        let has_more = |(file, mark): &mut (File, Mark)| {
            mark.in_doubt.is_some() || file.metadata().is_ok_and(|metadata| metadata.len() > mark.file.length)
        };
        if let Some((file, mark)) = self.unchanged.take_if(has_more) {
            let tail = Tail::of_rotated_file(&self.path, file, &self.spec.reporter)
                .map_err(|error| self.spec.unreadable(error))?;
            self.follower =
                Some(Follower::new(self.spec.clone(), tail, self.bookmark.clone(), mark, Default::default()));
        }
        self.follower.as_mut().map_or(Ok(Turn::Idle), |follower| follower.poll(false, &mut |_, _| {}))
    }

    /// The checkpoint of the items that `poll` has returned.
    pub fn checkpoint(&mut self) -> &mut dyn Checkpoint {
        self.follower.as_mut().expect("only a follower returns items")
    }

    pub fn report_discards(&mut self, send: SendReport<'_>) {
        if let Some(follower) = &mut self.follower {
            follower.report_discards(send);
        }
    }

    pub fn skipped_lines(&self) -> u64 {
        self.skipped_lines + self.follower.as_ref().map_or(0, Follower::skipped_lines)
    }
}
