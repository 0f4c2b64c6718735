//! Reads each file that takes the followed name to its end, one after another.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use hourglass_connector::Reporter;

use super::bookmark::Mark;
use super::losses::Loss;
use super::reading::{Chunk, Fingerprint, Reading};
use super::rotated;
use super::watcher::{MAX_WAITING, NewFiles};

/// How long a renamed file is waited on, since its writer goes on with it until it is told of the new one.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct Tail {
    path: PathBuf,
    current: Option<Reading>,
    /// When the current file last gave something.
    grew: Instant,
    /// The files to read next, before those that the watcher has opened.
    next: VecDeque<File>,
    /// `None` if this tail stays with one file.
    opened: Option<NewFiles>,
    /// The file before the current one.
    previous: Option<File>,
    /// Whether the current file is the copy of one that was truncated.
    is_in_copy: bool,
    losses: Vec<Loss>,
    reporter: Reporter,
}

pub(super) enum Event {
    Bytes(Vec<u8>),
    /// There is nothing more for now.
    Idle,
    /// The next bytes are the start of another file.
    Replaced {
        by_truncation: bool,
        /// The last file was rotated away, so this is not the same file saved again.
        is_rotation: bool,
    },
}

impl Tail {
    /// Also returns whether the tail starts in the file that the mark refers to.
    pub fn open(path: &Path, mark: Option<&Mark>, reporter: &Reporter) -> io::Result<(Self, bool)> {
        let mut losses = Vec::new();
        let marked = mark.and_then(|mark| find(mark.file, mark.done > 0, path, &mut losses, reporter));
        let is_marked = marked.is_some();
        let first = match marked.map_or_else(|| File::open(path), Ok) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            opened => Some(opened?),
        };
        if let Some(mark) = mark.filter(|mark| !is_marked && (mark.done > 0 || mark.file.length > 0)) {
            losses.push(Loss::Gone { path: path.into(), line: mark.line });
        }
        if first.is_none() {
            reporter.info(format!("waiting for {} to appear", path.display()));
        }
        let opened = NewFiles::watch(path, first.as_ref().map(File::try_clone).transpose()?, reporter.clone())?;
        Ok((Self { opened: Some(opened), losses, ..Self::starting_with(path, first, reporter)? }, is_marked))
    }

    /// A tail that never goes on to another file.
    pub fn of_rotated_file(path: &Path, file: File, reporter: &Reporter) -> io::Result<Self> {
        Self::starting_with(path, Some(file), reporter)
    }

    fn starting_with(path: &Path, first: Option<File>, reporter: &Reporter) -> io::Result<Self> {
        Ok(Self {
            path: path.into(),
            current: first.map(Reading::new).transpose()?,
            grew: Instant::now(),
            next: VecDeque::new(),
            opened: None,
            previous: None,
            is_in_copy: false,
            losses: Vec::new(),
            reporter: reporter.clone(),
        })
    }

    pub fn previous(&self) -> Option<&File> {
        self.previous.as_ref()
    }

    pub fn set_previous(&mut self, file: Option<File>) {
        self.previous = file;
    }

    pub fn current(&self) -> Option<&Reading> {
        self.current.as_ref()
    }

    /// Whether the current file still has the followed name.
    pub fn is_at_path(&self) -> bool {
        self.current.as_ref().is_some_and(|current| rotated::has_inode(&self.path, current.fingerprint().inode))
    }

    pub fn take_losses(&mut self) -> Vec<Loss> {
        std::mem::take(&mut self.losses)
    }

    /// Whether a file with something in it waits for its turn.
    fn has_next(&mut self) -> bool {
        // An empty file may have been created by a rotation, while the writer still writes to the old one.
        while !self.next.iter().any(|file| length(file) > 0) && self.next.len() < MAX_WAITING {
            let Some(file) = self.opened.as_ref().and_then(NewFiles::take) else { return false };
            self.next.push_back(file);
        }
        true
    }

    /// `is_stopping` cuts short the wait for a writer's last lines. `has_items` says whether the current file has given any.
    pub fn next(&mut self, is_stopping: bool, has_items: bool) -> io::Result<Event> {
        let Some(current) = &mut self.current else { return self.replace() };
        match current.next()? {
            Chunk::Bytes(bytes) => {
                self.grew = Instant::now();
                Ok(Event::Bytes(bytes))
            }
            Chunk::End | Chunk::Truncated if self.opened.is_none() => Ok(Event::Idle),
            Chunk::End if is_stopping || self.grew.elapsed() >= LINGER || is_still(&current.file) => self.replace(),
            Chunk::End => Ok(Event::Idle),
            Chunk::Truncated => {
                match find(current.fingerprint(), has_items, &self.path, &mut self.losses, &self.reporter) {
                    Some(copy) => {
                        self.next.push_front(current.move_to(copy)?);
                        self.is_in_copy = true;
                        Ok(Event::Bytes(Vec::new()))
                    }
                    None => {
                        self.losses.push(Loss::Truncated(self.path.clone()));
                        *current = Reading::new(current.file.try_clone()?)?;
                        Ok(Event::Replaced { by_truncation: true, is_rotation: false })
                    }
                }
            }
        }
    }

    fn replace(&mut self) -> io::Result<Event> {
        let mut name = self.path.display().to_string();
        let has_next = self.has_next();
        let mut passed_over = Vec::new();
        let readable = self.rotated_before_next().into_iter().find_map(|found| {
            match rotated::is_surely_rotated(&found, &self.path).then(|| rotated::open(&found)) {
                // It is the compressed copy of a file that was open here before it was removed.
                Some(Ok(file)) if rotated::is_compressed(&found) && self.files().any(|it| is_copy(&file, it)) => {}
                Some(Ok(file)) => return Some((found, file)),
                _ => passed_over.push(Loss::PassedOver(found)),
            }
            None
        });
        if readable.is_none() && !has_next {
            return Ok(Event::Idle);
        }
        self.losses.append(&mut passed_over);
        if let Some((found, file)) = readable {
            self.next.push_front(file);
            name = found.display().to_string();
        }
        let Some(file) = self.next.pop_front() else { return Ok(Event::Idle) };
        if let Some(current) = self.current.as_mut().filter(|current| is_saved_again(current, &file)) {
            current.move_to(file)?;
            self.reporter.info(format!("{name} was saved again with more in it; going on where it was"));
            return Ok(Event::Bytes(Vec::new()));
        }
        let is_rotation =
            self.current.as_ref().is_some_and(|current| rotated::is_kept(current.fingerprint(), &self.path));
        self.previous = self.current.replace(Reading::new(file)?).map(|reading| reading.file);
        self.reporter.info(format!("going on from the start of {name}"));
        Ok(Event::Replaced { by_truncation: std::mem::take(&mut self.is_in_copy), is_rotation })
    }

    /// The files that are open here.
    fn files(&self) -> impl Iterator<Item = &File> {
        self.current.iter().map(|reading| &reading.file).chain(&self.previous).chain(&self.next)
    }

    /// The files that came and went under the name while nobody could open them, or that were copied from it.
    fn rotated_before_next(&self) -> Vec<PathBuf> {
        let (Some(current), Some(next)) = (&self.current, self.next.front()) else { return Vec::new() };
        let known: Vec<_> = self.files().filter_map(|file| Some(file.metadata().ok()?.ino())).collect();
        let mut found = rotated::since(written(&current.file), &self.path);
        found.retain(|found| fs::metadata(found).is_ok_and(|metadata| !known.contains(&metadata.ino())));
        found.retain(|found| rotated::modified(found) <= written(next));
        found
    }
}

/// Finds the file with this fingerprint. If that is gone, a later file cannot be told from a part of it, so later files are
/// reported as losses and not read.
fn find(start: Fingerprint, has_items: bool, path: &Path, losses: &mut Vec<Loss>, reporter: &Reporter) -> Option<File> {
    let Some((found, file)) = rotated::find(start, has_items, path) else {
        losses.extend(rotated::since(start.written, path).into_iter().map(Loss::PassedOver));
        return None;
    };
    if found != path {
        reporter.info(format!("{} has become {}; reading the rest of that first", path.display(), found.display()));
    }
    Some(file)
}

/// An editor or `rsync` puts a longer file in the place of the old one, whereas a rotation keeps the old one.
fn is_saved_again(old: &Reading, new: &File) -> bool {
    old.file.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
        && (1..length(new)).contains(&old.offset())
        && old.fingerprint().is_start_of(new).unwrap_or(false)
}

fn is_copy(copy: &File, original: &File) -> bool {
    length(copy) == length(original)
        && Fingerprint::of_whole(copy).and_then(|it| it.is_start_of(original)).unwrap_or(false)
}

fn written(file: &File) -> Option<SystemTime> {
    file.metadata().and_then(|metadata| metadata.modified()).ok()
}

fn is_still(file: &File) -> bool {
    written(file).and_then(|written| written.elapsed().ok()).is_some_and(|still| still >= LINGER)
}

fn length(file: &File) -> u64 {
    file.metadata().map_or(0, |metadata| metadata.len())
}
