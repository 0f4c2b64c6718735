//! Decides whether a file that has taken the place of the followed one is the same file saved again, or a new one.
//!
//! A file that is being saved is at first empty, and then a part of itself. So the decision waits until it is safe.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant, SystemTime};

use hourglass_formats::{Decoder, Reading as Item, Skipped};

use super::alignment::Alignment;
use super::item_hashes::{ItemHash, MAX_ITEMS};
use super::reading::{Chunk, Reading};

/// A file is taken to be whole once it has been still for this long. The first is for one that shares no line with the old.
const BRIEFLY: Duration = Duration::from_millis(250);
const A_WHILE: Duration = Duration::from_secs(1);
/// A logger may never let its file be still, so the wait lasts at most this many times as long.
const PATIENCE: u32 = 4;

pub(super) struct Comparison {
    old: Vec<ItemHash>,
    began: Instant,
    latest: Option<Snapshot>,
}

/// The new file when it was last read.
struct Snapshot {
    /// Its length and its time of modification.
    version: (u64, SystemTime),
    taken: Instant,
    items: u64,
    /// It is empty, or starts with a line that the old file has.
    may_be_start: bool,
    alignment: Option<Alignment>,
}

pub(super) enum Verdict {
    Undecided,
    NewFile,
    SavedAgain(Alignment),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Urgency {
    None,
    /// Any new lines must be sent now. The comparison can be made again by the next run.
    Stopping,
    /// Yet another file has taken the name.
    Replaced,
}

impl Comparison {
    pub fn new(old: Vec<ItemHash>) -> Comparison {
        Comparison { old, began: Instant::now(), latest: None }
    }

    pub fn poll(&mut self, file: &File, decoder: Decoder, urgency: Urgency) -> io::Result<Verdict> {
        let metadata = file.metadata()?;
        let version = (metadata.len(), metadata.modified()?);
        let snapshot = match self.latest.take().filter(|latest| latest.version == version) {
            Some(latest) => latest,
            None => self.take_snapshot(file, decoder, version)?,
        };
        let still = snapshot.taken.elapsed().max(version.1.elapsed().unwrap_or_default());
        let has_waited =
            |wait: Duration| urgency != Urgency::None || still >= wait || self.began.elapsed() >= PATIENCE * wait;
        let is_decided = match &snapshot.alignment {
            Some(alignment) if alignment.missing_at_end == 0 => true,
            // There is nothing to send, and the rest of the old lines may still come.
            Some(alignment) if alignment.known_count() == snapshot.items && urgency != Urgency::Replaced => {
                self.began = Instant::now();
                false
            }
            Some(_) => has_waited(A_WHILE),
            None => has_waited(if snapshot.may_be_start { A_WHILE } else { BRIEFLY }),
        };
        if !is_decided {
            self.latest = Some(snapshot);
            return Ok(Verdict::Undecided);
        }
        Ok(snapshot.alignment.filter(Alignment::is_of_one_file).map_or(Verdict::NewFile, Verdict::SavedAgain))
    }

    fn take_snapshot(&self, file: &File, mut decoder: Decoder, version: (u64, SystemTime)) -> io::Result<Snapshot> {
        let mut reading = Reading::new(file.try_clone()?)?;
        let mut new = Vec::new();
        let hash = |next: Result<Item<'_>, Skipped>| next.map_or(ItemHash::SKIPPED, |item| ItemHash::of(&item));
        // An error is reported when the file is read to be sent.
        while reading.offset() < version.0
            && new.len() as u64 <= 2 * MAX_ITEMS
            && let Chunk::Bytes(bytes) = reading.next()?
            && decoder.feed_skipping_errors(&bytes, &mut |next| new.push(hash(next))).is_ok()
        {}
        _ = decoder.pause(true, &mut |next| new.push(hash(next)));
        Ok(Snapshot {
            version,
            taken: Instant::now(),
            items: new.len() as u64,
            may_be_start: new.first().is_none_or(|first| self.old.contains(first)),
            alignment: Alignment::of(&self.old, &new),
        })
    }
}
