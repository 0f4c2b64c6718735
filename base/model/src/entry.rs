//! What a log holds and a link carries: runs of items, and notices between them.
//!
//! ```text
//! entry    = flags, [audience], run | notice
//! flags    : bit 0 is a notice, bit 1 has an audience, bit 2 has an origin, bit 3 the time of acceptance is suspect,
//!            bit 4 has the marks of a query's rows
//! audience = input, count, circuit ids of 16 bytes
//! run      = [producer, topic], [length, marks in MessagePack], epoch (4 bytes), first sequence number,
//!            time of acceptance, length, items
//! notice   = length, MessagePack
//! ```

use std::sync::Arc;

use crate::{Endpoint, PayloadKind, Timestamp, Topic};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::codec::{self, Corrupt, Reader, is_zero, put_bytes, put_signed, put_varint};
use crate::items::Items;
use crate::revision::Revision;
use crate::{CircuitId, Epoch};

/// One record of a log. A run takes one position for each item, and a notice takes one position.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// Set only in the logs of an operator or a module.
    pub recipients: Option<Recipients>,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Run(Run),
    Notice(Notice),
}

/// The circuits that an operator's input came on, or that its output is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recipients {
    pub circuits: Vec<CircuitId>,
    /// Which of the operator's children an input came from.
    pub input: u32,
}

/// Items of one producer and epoch, in rising order of sequence number.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    /// `None` in the producer's own log, where the origin is implied.
    pub origin: Option<Origin>,
    /// Set only on a query's rows.
    pub marks: Option<Arc<RowMarks>>,
    pub epoch: Epoch,
    pub first_seq: u64,
    pub accepted: Timestamp,
    pub suspect: bool,
    pub items: Items,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RowMarks {
    /// The window's start (inclusive) and end (exclusive).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<(Timestamp, Timestamp)>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_provisional: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub missing: Vec<String>,
    /// The row was computed from a sample of the items.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_approximate: bool,
    /// No later row belongs to a window that ends at or before the end of this row's window.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_last: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bound: Option<Bound>,
    /// The circuit's `from` or `until` cuts the row's window short.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_partial: bool,
    /// The only producer that the row was computed from, in a query that never combines producers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub producer: Option<Endpoint>,
    /// A revision may replace the row.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_revisable: bool,
    /// The revision number. If it is above zero, the run is a whole [`Revision`] in the form that a consumer's log
    /// holds.
    #[serde(skip_serializing_if = "is_zero")]
    pub revision: u64,
    /// If above zero, this is a provisional row of a range that cannot finish, and it replaces the rows of earlier
    /// attempts.
    #[serde(skip_serializing_if = "is_zero")]
    pub attempt: u64,
}

/// How far a tracked query's row may be from the truth.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bound {
    pub relative: f64,
    /// The absolute error of each column, in that column's units.
    pub absolute: Vec<(String, f64)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub producer: Endpoint,
    pub topic: Topic,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Item<'a> {
    pub seq: u64,
    pub time: Timestamp,
    pub time_suspect: bool,
    pub kind: PayloadKind,
    pub payload: &'a [u8],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    /// `None` only if the entries that named the producer are themselves what was lost.
    pub producer: Option<Endpoint>,
    pub event: NoticeEvent,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NoticeEvent {
    Joined,
    Disconnected,
    Reconnected,
    Ended,
    Gap(Gap),
    Late(Late),
    /// A query has stopped, for this reason.
    Failed(String),
    /// A query gives no rows for this span of time, and goes on with later ones.
    WindowFailed {
        window: (Timestamp, Timestamp),
        reason: String,
    },
    Revised(Box<Revision>),
}

impl NoticeEvent {
    /// Whether a circuit gets this notice even if it did not ask for notices.
    pub fn is_always_delivered(&self) -> bool {
        !matches!(self, NoticeEvent::Joined | NoticeEvent::Disconnected | NoticeEvent::Reconnected | NoticeEvent::Ended)
    }
}

/// Items that came too late for a query: those of this epoch whose sequence number and event time lie within these
/// bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Late {
    pub count: u64,
    pub epoch: Epoch,
    pub first_seq: u64,
    pub last_seq: u64,
    pub start: Timestamp,
    pub end: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    /// The number of lost items, or `None` if it cannot be known. It is counted before any filter, since lost items
    /// cannot be filtered.
    pub lost: Option<u64>,
    pub reason: GapReason,
    /// The items are older than the circuit, and were gone before it asked for them. So nothing was lost on the way.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_history: bool,
}

impl Gap {
    pub fn new(lost: Option<u64>, reason: GapReason) -> Gap {
        Gap { lost, reason, is_history: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GapReason {
    BufferFull,
    Expired,
    Damaged,
    /// The producer's log was wiped or restored, so items that were never sent may be gone.
    Diverged,
    BestEffort,
    TooLarge,
    NotAllowed,
    Revoked,
}

impl GapReason {
    /// The inverse of [`GapReason::as_str`].
    pub fn from_code(code: &str) -> Option<GapReason> {
        use GapReason::{BestEffort, BufferFull, Damaged, Diverged, Expired, NotAllowed, Revoked, TooLarge};
        [BufferFull, Expired, Damaged, Diverged, BestEffort, TooLarge, NotAllowed, Revoked]
            .into_iter()
            .find(|it| it.as_str() == code)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            GapReason::BufferFull => "buffer full",
            GapReason::Expired => "expired",
            GapReason::Damaged => "damaged",
            GapReason::Diverged => "wiped or restored",
            GapReason::BestEffort => "best-effort",
            GapReason::TooLarge => "item too large",
            GapReason::NotAllowed => "not allowed",
            GapReason::Revoked => "revoked",
        }
    }
}

impl Run {
    /// A run as the producer's own log holds it.
    pub fn new(epoch: Epoch, first_seq: u64, accepted: Timestamp, items: Items) -> Run {
        Run { origin: None, marks: None, epoch, first_seq, accepted, suspect: false, items }
    }

    /// A run of one item that is not a reading, and so has no sequence number or time: a query's partial result, or a
    /// piece of a snapshot.
    pub fn opaque(payload: &[u8]) -> Run {
        Run::new(Epoch(0), 0, Timestamp::default(), Items::one(PayloadKind::Bytes, payload))
    }

    /// When the run was accepted, by its provider's own clock. For a query's rows, this is the time of the first row.
    pub fn accepted(&self) -> Timestamp {
        self.accepted
    }

    pub fn items(&self) -> impl Iterator<Item = Item<'_>> {
        let mut next = self.first_seq;
        self.items.iter().map(move |item| {
            let seq = next.saturating_add(item.skipped);
            next = seq.saturating_add(1);
            let (time, time_suspect) = item.time.map_or((self.accepted, self.suspect), |time| (time, item.suspect));
            Item { seq, time, time_suspect, kind: item.kind, payload: item.payload }
        })
    }

    /// An upper bound on the event times of the run's items.
    pub fn latest_event(&self) -> Timestamp {
        self.items.latest(self.accepted)
    }
}

const NOTICE: u8 = 1;
const AUDIENCE: u8 = 1 << 1;
const ORIGIN: u8 = 1 << 2;
const SUSPECT: u8 = 1 << 3;
const MARKS: u8 = 1 << 4;

impl From<Run> for Entry {
    fn from(run: Run) -> Entry {
        Entry { recipients: None, content: Content::Run(run) }
    }
}

impl Entry {
    pub fn notice(producer: Option<Endpoint>, event: NoticeEvent) -> Entry {
        Entry { recipients: None, content: Content::Notice(Notice { producer, event }) }
    }

    /// Addresses the entry to one circuit, for the output of a stage that serves several.
    pub fn only_for(self, circuit: CircuitId) -> Entry {
        Entry { recipients: Some(Recipients { circuits: vec![circuit], input: 0 }), ..self }
    }

    pub fn is_for(&self, circuit: CircuitId) -> bool {
        self.recipients.as_ref().is_none_or(|recipients| recipients.circuits.contains(&circuit))
    }

    pub fn span(&self) -> u32 {
        self.run().map_or(1, |run| run.items.count())
    }

    pub fn run(&self) -> Option<&Run> {
        match &self.content {
            Content::Run(run) => Some(run),
            Content::Notice(_) => None,
        }
    }

    pub fn revision(&self) -> Option<&Revision> {
        match &self.content {
            Content::Notice(Notice { event: NoticeEvent::Revised(revision), .. }) => Some(revision),
            _ => None,
        }
    }

    pub fn item_bytes(&self) -> usize {
        let revised = || self.revision().map_or(0, |revision| revision.rows.iter().map(String::len).sum());
        self.run().map_or_else(revised, |run| run.items.packed_bytes())
    }

    pub fn to_bytes(&self) -> Bytes {
        let mut out = Vec::with_capacity(self.item_bytes() + 96);
        self.write(&mut out);
        out.into()
    }

    pub fn from_bytes(bytes: &Bytes) -> Result<Entry, Corrupt> {
        Entry::read(&mut Reader::new(bytes), bytes)
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        let content_flags = self.run().map_or(NOTICE, |run| {
            (u8::from(run.origin.is_some()) * ORIGIN)
                | (u8::from(run.suspect) * SUSPECT)
                | (u8::from(run.marks.is_some()) * MARKS)
        });
        out.push(content_flags | (u8::from(self.recipients.is_some()) * AUDIENCE));
        if let Some(recipients) = &self.recipients {
            put_varint(out, recipients.input.into());
            put_varint(out, recipients.circuits.len() as u64);
            out.extend(recipients.circuits.iter().flat_map(|circuit| circuit.to_bytes()));
        }
        match &self.content {
            Content::Notice(notice) => put_bytes(out, &codec::encode(notice)),
            Content::Run(run) => {
                if let Some(origin) = &run.origin {
                    put_bytes(out, origin.producer.to_string().as_bytes());
                    put_bytes(out, origin.topic.as_str().as_bytes());
                }
                if let Some(marks) = &run.marks {
                    put_bytes(out, &codec::encode(marks));
                }
                out.extend(run.epoch.0.to_le_bytes());
                put_varint(out, run.first_seq);
                put_signed(out, run.accepted.as_micros());
                put_bytes(out, run.items.packed());
            }
        }
    }

    pub fn read(reader: &mut Reader<'_>, whole: &Bytes) -> Result<Entry, Corrupt> {
        let flags = reader.byte()?;
        if flags >= MARKS << 1 {
            return Err(Corrupt::new("an entry has unknown flags"));
        }
        let mut recipients = None;
        if flags & AUDIENCE != 0 {
            let input = reader.small()?;
            let circuits = reader.list(|reader| reader.array().map(CircuitId::from_bytes))?;
            recipients = Some(Recipients { circuits, input });
        }
        if flags & NOTICE != 0 {
            return Ok(Entry { recipients, content: Content::Notice(codec::decode(reader.bytes()?)?) });
        }
        let origin = match flags & ORIGIN {
            0 => None,
            _ => Some(Origin { producer: reader.parsed()?, topic: reader.parsed()? }),
        };
        let run = Run {
            origin,
            marks: if flags & MARKS == 0 { None } else { Some(codec::decode(reader.bytes()?)?) },
            epoch: Epoch(u32::from_le_bytes(reader.array()?)),
            first_seq: reader.count()?,
            accepted: Timestamp::from_micros(reader.signed()?),
            suspect: flags & SUSPECT != 0,
            items: Items::parse(reader.shared(whole)?)?,
        };
        Ok(Entry { recipients, content: Content::Run(run) })
    }
}
