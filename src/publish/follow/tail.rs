//! The bytes of each file that has a name in turn, each to its end.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use hourglass_daemon::{OPEN_FAILS, OPEN_WORKS};

use super::bookmark::Mark;
use super::losses::Loss;
use super::reading::{Chunk, Fingerprint, Reading};
use super::rotated;
use crate::terminal::say;

/// How often the name, and a file that has been read to its end, are looked at.
pub(super) const POLL: Duration = Duration::from_millis(100);
/// A writer goes on with a renamed file until it is told of the new one.
const LINGER: Duration = Duration::from_secs(1);
/// Files that are held open while an earlier one waits for the node.
const MAX_WAITING: usize = 256;

pub(super) struct Tail {
    path: PathBuf,
    current: Option<Reading>,
    /// When the current file last gave something.
    grew: Instant,
    /// The files to read next, before those that the watcher has opened.
    next: VecDeque<File>,
    /// `None` if it stays with one file.
    opened: Option<Receiver<File>>,
    /// The file before the current one.
    previous: Option<File>,
    /// Whether the current file is the copy of one that was truncated.
    is_in_copy: bool,
    losses: Vec<Loss>,
}

pub(super) enum Event {
    Bytes(Vec<u8>),
    /// There is nothing more for now.
    Idle,
    /// The next bytes are the start of another file.
    Replaced {
        by_truncation: bool,
    },
}

impl Tail {
    /// Also says whether it begins with the file that the mark is in.
    pub fn open(path: &Path, mark: Option<&Mark>) -> io::Result<(Self, bool)> {
        let mut losses = Vec::new();
        let (name, marked) = (path.display(), mark.and_then(|mark| find(mark.file, mark.done > 0, path, &mut losses)));
        let is_marked = marked.is_some();
        let first = match marked.map_or_else(|| File::open(path), Ok) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            opened => Some(opened?),
        };
        if let Some(mark) = mark.filter(|mark| !is_marked && (mark.done > 0 || mark.file.length > 0)) {
            losses.push(Loss::Gone { path: path.into(), line: mark.line });
        }
        if first.is_none() {
            say(format!("waiting for {name} to appear"));
        }
        let (sender, opened) = mpsc::sync_channel(MAX_WAITING);
        let mut watcher =
            Watcher { path: path.into(), latest: first.as_ref().map(File::try_clone).transpose()?, sender };
        watcher.look();
        thread::spawn(move || watcher.run());
        Ok((Self { opened: Some(opened), losses, ..Self::starting_with(path, first)? }, is_marked))
    }

    /// It never goes on to another file.
    pub fn of_rotated_file(path: &Path, file: File) -> io::Result<Self> {
        Self::starting_with(path, Some(file))
    }

    fn starting_with(path: &Path, first: Option<File>) -> io::Result<Self> {
        Ok(Self {
            path: path.into(),
            current: first.map(Reading::new).transpose()?,
            grew: Instant::now(),
            next: VecDeque::new(),
            opened: None,
            previous: None,
            is_in_copy: false,
            losses: Vec::new(),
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

    pub fn take_losses(&mut self) -> Vec<Loss> {
        std::mem::take(&mut self.losses)
    }

    /// Whether a file with something in it waits for its turn.
    fn has_next(&mut self) -> bool {
        // An empty one may be only what a rotation left for a writer that has not moved yet.
        while !self.next.iter().any(|file| length(file) > 0) && self.next.len() < MAX_WAITING {
            let Some(file) = self.opened.as_ref().and_then(|opened| opened.try_recv().ok()) else { return false };
            self.next.push_back(file);
        }
        true
    }

    /// `is_hurried` cuts short the wait for a writer's last lines. `has_items` is of the current file.
    pub fn next(&mut self, is_hurried: bool, has_items: bool) -> io::Result<Event> {
        let Some(current) = &mut self.current else { return self.replace() };
        match current.next()? {
            Chunk::Bytes(bytes) => {
                self.grew = Instant::now();
                Ok(Event::Bytes(bytes))
            }
            Chunk::End | Chunk::Truncated if self.opened.is_none() => Ok(Event::Idle),
            Chunk::End if is_hurried || self.grew.elapsed() >= LINGER || is_still(&current.file) => self.replace(),
            Chunk::End => Ok(Event::Idle),
            Chunk::Truncated => match find(current.fingerprint(), has_items, &self.path, &mut self.losses) {
                Some(copy) => {
                    self.next.push_front(current.move_to(copy)?);
                    self.is_in_copy = true;
                    Ok(Event::Bytes(Vec::new()))
                }
                None => {
                    self.losses.push(Loss::Truncated(self.path.clone()));
                    *current = Reading::new(current.file.try_clone()?)?;
                    Ok(Event::Replaced { by_truncation: true })
                }
            },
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
            say(format!("{name} was saved again with more in it; going on where it was"));
            return Ok(Event::Bytes(Vec::new()));
        }
        self.previous = self.current.replace(Reading::new(file)?).map(|reading| reading.file);
        say(format!("going on from the start of {name}"));
        Ok(Event::Replaced { by_truncation: std::mem::take(&mut self.is_in_copy) })
    }

    /// Those that it has open.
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

/// If the file is gone, a later one cannot be told from a part of it, and is only named.
fn find(start: Fingerprint, has_items: bool, path: &Path, losses: &mut Vec<Loss>) -> Option<File> {
    let Some((found, file)) = rotated::find(start, has_items, path) else {
        losses.extend(rotated::since(start.written, path).into_iter().map(Loss::PassedOver));
        return None;
    };
    if found != path {
        say(format!("{} has become {}; reading the rest of that first", path.display(), found.display()));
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

/// Opens each file that takes the name, on a thread of its own, so that none is missed while the node is away.
struct Watcher {
    path: PathBuf,
    /// Held open, so that no other file can be given its inode.
    latest: Option<File>,
    sender: SyncSender<File>,
}

impl Watcher {
    fn run(mut self) {
        let mut said = None;
        loop {
            thread::sleep(POLL);
            let trouble = self.look();
            match &trouble {
                _ if trouble == said => {}
                Some(trouble) => say(format!("{OPEN_FAILS} {}: {trouble}; trying again", self.path.display())),
                None => say(OPEN_WORKS),
            }
            said = trouble;
        }
    }

    /// Gives what stands in the way, if anything does.
    fn look(&mut self) -> Option<String> {
        let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        let named = fs::metadata(&self.path).ok().filter(fs::Metadata::is_file).map(identity)?;
        if self.latest.as_ref().and_then(|file| file.metadata().ok()).map(identity) == Some(named) {
            return None;
        }
        match File::open(&self.path).and_then(|file| Ok((self.sender.try_send(file.try_clone()?), file))) {
            Ok((Err(TrySendError::Full(_)), _)) => Some(format!("{MAX_WAITING} earlier files are still to be sent")),
            Ok((_, file)) => {
                self.latest = Some(file);
                None
            }
            Err(error) => Some(error.to_string()),
        }
    }
}
