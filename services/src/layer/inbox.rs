//! The logs that applications read: a consumer's lines, and an operator's input. A line's offset is its position plus
//! one, and everything before a consumer's log's base has been acknowledged.

use hourglass_model::codec::Garbled;
use hourglass_model::entry::{Entry, Gap, GapReason, NoticeEvent};
use hourglass_model::{CircuitId, Epoch, ServiceName};
use hourglass_storage::{EpochStart, LogId, Read, Table};

use super::{Event, LogOwner, ServiceLayer};
use crate::flow::{Lineage, Mark};

const PAGE_BYTES: usize = 256 << 10;
/// How many epochs a log's name lists. A reader is rarely more than one restart behind.
const NAMED_EPOCHS: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InboxId {
    Circuit(CircuitId),
    Operator(ServiceName),
}

/// The lines after one offset, through another.
#[derive(Debug)]
pub struct Lines {
    /// Each with the offset of its first line. The first may begin at or before `after`.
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

impl ServiceLayer {
    pub(super) fn load_inboxes(&mut self) -> Result<(), Garbled> {
        for (circuit, log) in Table::Inbox.all::<(CircuitId, LogId)>(&self.storage)? {
            self.inboxes.insert(circuit, log);
            self.readers.on_recovered(circuit, self.storage.head(log));
            self.owners.insert(log, LogOwner::Inbox(InboxId::Circuit(circuit)));
        }
        Ok(())
    }

    pub fn inboxes(&self) -> impl Iterator<Item = CircuitId> {
        self.inboxes.keys().copied()
    }

    pub fn open_inbox(&mut self, circuit: CircuitId) {
        if !self.inboxes.contains_key(&circuit) {
            let log = self.create_log(0, LogOwner::Inbox(InboxId::Circuit(circuit)));
            Table::Inbox.put(&mut self.storage, circuit.to_bytes(), &(circuit, log));
            self.inboxes.insert(circuit, log);
        }
    }

    pub(super) fn close_inbox(&mut self, circuit: CircuitId) {
        if let Some(log) = self.inboxes.remove(&circuit) {
            self.remove_log(log);
            self.readers.remove(circuit);
            Table::Inbox.delete(&mut self.storage, circuit.to_bytes());
            if self.losses(Some(circuit)).gaps > 0 {
                Table::Losses.delete(&mut self.storage, circuit.to_bytes());
            }
            self.events.push_back(Event::Readable(InboxId::Circuit(circuit)));
        }
    }

    /// The last offset that was acknowledged, the last that is synced, and the last of all.
    pub fn offsets(&self, circuit: CircuitId) -> (u64, u64, u64) {
        let offsets = |log: &LogId| (self.storage.base(*log), self.storage.synced_head(*log), self.storage.head(*log));
        self.inboxes.get(&circuit).map(offsets).unwrap_or_default()
    }

    /// The inbox's log, and the last offset that its reader is done with.
    pub(super) fn inbox(&self, inbox: &InboxId) -> Result<(LogId, u64), OffsetError> {
        match inbox {
            InboxId::Circuit(circuit) => self.inboxes.get(circuit).map(|log| (*log, self.storage.base(*log))),
            InboxId::Operator(name) => {
                self.service(name).and_then(|service| Some((service.record.input?, service.committed().0)))
            }
        }
        .ok_or(OffsetError::NoInbox)
    }

    /// Without `after`, from where the reader last said that it was done.
    pub fn read(&mut self, inbox: &InboxId, after: Option<u64>, log_name: Option<&str>) -> Result<Lines, OffsetError> {
        let (log, done) = self.inbox(inbox)?;
        if let Some(after) = after {
            self.check_offset(log, after, log_name)?;
            if after < done {
                return Err(OffsetError::Freed(done));
            }
        }
        // An operator's input is also freed when the circuits that it came on are gone.
        let after = after.unwrap_or(done).max(self.storage.base(log));
        let (head, name) = (self.storage.synced_head(log), self.log_name(log));
        let mut lines = Lines { entries: Vec::new(), after, through: after, head, log: name };
        let mut damaged_until = None;
        // The line of a gap may stand for any number of items.
        let is_countable = matches!(inbox, InboxId::Circuit(circuit) if self.losses(Some(*circuit)).gaps == 0);
        match self.storage.read(log, after, PAGE_BYTES)? {
            Read::Frames(frames) => {
                for frame in frames {
                    let end = frame.end();
                    match Entry::from_bytes(&frame.body) {
                        Ok(entry) => lines.entries.push((frame.first + 1, entry)),
                        Err(_) => lines.entries.push(damage(lines.through, *damaged_until.insert(end), is_countable)),
                    }
                    lines.through = end;
                }
            }
            Read::Freed { until } | Read::Damaged { until } => {
                lines.entries.push(damage(after, until, is_countable));
                (lines.through, damaged_until) = (until, Some(until));
            }
            Read::End => {}
        }
        match (inbox, damaged_until) {
            (InboxId::Circuit(circuit), _) => self.on_read(*circuit, lines.through),
            (InboxId::Operator(name), Some(until)) => self.report_damaged_input(name, until)?,
            (InboxId::Operator(_), None) => {}
        }
        Ok(lines)
    }

    fn on_read(&mut self, circuit: CircuitId, through: u64) {
        let has_read_more = through > self.readers.read_through(circuit);
        let was_absent = self.readers.on_read(circuit, through);
        if !was_absent && !has_read_more {
            return;
        }
        let from_stores = self.intakes.range(circuit.flows()).filter(|(_, intake)| intake.spec().ends_in_store);
        for flow in Vec::from_iter(from_stores.map(|(flow, _)| *flow)) {
            self.receipts.room_was_made();
            if was_absent {
                self.reconnect(flow);
            }
        }
    }

    /// Frees a consumer's lines through `offset`. Gives the offset that then stands.
    pub fn acknowledge(&mut self, circuit: CircuitId, offset: u64, log_name: Option<&str>) -> Result<u64, OffsetError> {
        let (log, _) = self.inbox(&InboxId::Circuit(circuit))?;
        self.check_offset(log, offset, log_name)?;
        self.storage.trim(log, offset);
        self.receipts.room_was_made();
        Ok(self.storage.base(log))
    }

    pub(super) fn check_offset(&self, log: LogId, offset: u64, log_name: Option<&str>) -> Result<(), OffsetError> {
        if let Some(log_name) = log_name {
            let named: Vec<_> =
                log_name.split('_').map(parse_start).collect::<Option<_>>().ok_or(OffsetError::BadLogName)?;
            // An offset older than every epoch named is vouched for by the oldest of them.
            let start = named.iter().find(|start| start.first < offset).or(named.last());
            let ours = |start: &EpochStart| {
                Lineage::of(&self.storage, log).holds(Mark { epoch: start.epoch, position: offset })
            };
            if offset > 0 && !start.is_some_and(ours) {
                return Err(OffsetError::OtherLog(offset));
            }
        }
        let head = self.storage.synced_head(log);
        if offset > head { Err(OffsetError::PastEnd { offset, head }) } else { Ok(()) }
    }

    fn log_name(&self, log: LogId) -> String {
        let lineage = Lineage::of(&self.storage, log);
        let starts = lineage.recent(NAMED_EPOCHS).map(|start| format!("{}-{}", start.epoch, start.first));
        starts.collect::<Vec<_>>().join("_")
    }
}

fn parse_start(text: &str) -> Option<EpochStart> {
    let (epoch, first) = text.trim().split_once('-')?;
    Some(EpochStart { epoch: Epoch(u32::from_str_radix(epoch, 16).ok()?), first: first.parse().ok()? })
}

/// One line, at the last of the offsets that it stands for.
fn damage(after: u64, through: u64, is_countable: bool) -> (u64, Entry) {
    let gap = Gap { lost: is_countable.then(|| through.saturating_sub(after)), reason: GapReason::Damaged };
    (through, Entry::notice(None, NoticeEvent::Gap(gap)))
}
