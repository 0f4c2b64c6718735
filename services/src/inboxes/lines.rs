//! Reading a log that an application reads. A line's offset is its position plus one.

use hourglass_model::Epoch;
use hourglass_model::entry::{Entry, Gap, GapReason, NoticeEvent};
use hourglass_storage::{EpochStart, LogId, Read, Storage};

use crate::flow::{Lineage, Mark};

const PAGE_BYTES: usize = 256 << 10;
/// How many epochs a log's name lists. A reader is rarely more than one restart behind.
const NAMED_EPOCHS: usize = 4;

/// The lines after one offset, through another.
#[derive(Debug)]
pub struct Lines {
    /// Each entry with the offset of its first line. The first entry may begin at or before `after`.
    pub entries: Vec<(u64, Entry)>,
    pub after: u64,
    pub through: u64,
    /// The last offset that is synced.
    pub head: u64,
    /// Names the history that these offsets belong to.
    pub log: String,
}

#[derive(Debug, thiserror::Error)]
pub enum OffsetError {
    #[error("it has no lines here")]
    NoInbox,
    #[error("the lines through offset {0} were acknowledged and freed; read after {0}, or leave `after` out")]
    Freed(u64),
    #[error("offset {offset} is past the last line, which is {head}")]
    PastEnd { offset: u64, head: u64 },
    #[error(
        "this node never wrote offset {0} of the log that Hourglass-Log names: it was restored since, or the circuit \
         was made anew; read again without `after`, as a command does when it is run again, and tell repeats by producer, epoch and seq"
    )]
    OtherLog(u64),
    #[error("Hourglass-Log is not one that a node gave; echo it unchanged")]
    BadLogName,
    #[error("the disk cannot be read just now: {0}")]
    Disk(#[from] std::io::Error),
}

/// What an application asks for.
#[derive(Clone, Copy)]
pub(crate) struct PageRequest<'a> {
    /// `None` reads on from the last offset that the application has acknowledged or committed.
    pub(crate) after: Option<u64>,
    /// The name of the log that `after` came from.
    pub(crate) log_name: Option<&'a str>,
}

pub(crate) struct Page {
    pub(crate) lines: Lines,
    /// The end of the last unreadable positions in the page. A gap stands for them.
    pub(crate) damaged_until: Option<u64>,
}

/// `done` is the last offset that the reader has finished with. `has_only_items` says that no line of the log is a
/// gap, so that the size of a damaged range can be given.
pub(crate) fn read_page(
    storage: &mut Storage,
    log: LogId,
    done: u64,
    request: PageRequest<'_>,
    has_only_items: bool,
) -> Result<Page, OffsetError> {
    if let Some(after) = request.after {
        check_offset(storage, log, after, request.log_name)?;
        if after < done {
            return Err(OffsetError::Freed(done));
        }
    }
    // An operator's input is also freed when the circuits that it came from are gone.
    let after = request.after.unwrap_or(done).max(storage.base(log));
    let head = storage.synced_head(log);
    let mut lines = Lines { entries: Vec::new(), after, through: after, head, log: name_of(storage, log) };
    let mut damaged_until = None;
    // The gap is one line, at the last of the offsets that it stands for.
    let mut add_gap = |lines: &mut Lines, until: u64| {
        let lost = has_only_items.then(|| until.saturating_sub(lines.through));
        lines.entries.push((until, Entry::notice(None, NoticeEvent::Gap(Gap::new(lost, GapReason::Damaged)))));
        damaged_until = Some(until);
    };
    match storage.read(log, after, PAGE_BYTES)? {
        Read::Frames(frames) => {
            for frame in frames {
                match Entry::from_bytes(&frame.body) {
                    Ok(entry) => lines.entries.push((frame.first + 1, entry)),
                    Err(_) => add_gap(&mut lines, frame.end()),
                }
                lines.through = frame.end();
            }
        }
        Read::Freed { until } | Read::Damaged { until } => {
            add_gap(&mut lines, until);
            lines.through = until;
        }
        Read::End => {}
    }
    Ok(Page { lines, damaged_until })
}

/// Checks that an application's offset is one that this log has given out.
pub(crate) fn check_offset(
    storage: &Storage,
    log: LogId,
    offset: u64,
    log_name: Option<&str>,
) -> Result<(), OffsetError> {
    if let Some(log_name) = log_name {
        let named: Vec<_> =
            log_name.split('_').map(parse_start).collect::<Option<_>>().ok_or(OffsetError::BadLogName)?;
        // An offset that is older than every named epoch is checked against the oldest of them.
        let start = named.iter().find(|start| start.first < offset).or(named.last());
        let is_ours =
            |start: &EpochStart| Lineage::of(storage, log).holds(Mark { epoch: start.epoch, position: offset });
        if offset > 0 && !start.is_some_and(is_ours) {
            return Err(OffsetError::OtherLog(offset));
        }
    }
    let head = storage.synced_head(log);
    if offset > head { Err(OffsetError::PastEnd { offset, head }) } else { Ok(()) }
}

fn name_of(storage: &Storage, log: LogId) -> String {
    let lineage = Lineage::of(storage, log);
    let starts = lineage.recent(NAMED_EPOCHS).map(|start| format!("{}-{}", start.epoch, start.first));
    starts.collect::<Vec<_>>().join("_")
}

fn parse_start(text: &str) -> Option<EpochStart> {
    let (epoch, first) = text.trim().split_once('-')?;
    Some(EpochStart { epoch: Epoch(u32::from_str_radix(epoch, 16).ok()?), first: first.parse().ok()? })
}
