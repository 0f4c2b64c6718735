//! A flow is what one source's log owes to one sink.
//!
//! The sink pulls. It keeps the cursor, synced together with the items, and names it whenever it opens the flow. So an
//! outage, a restart and a new route are all the same thing: the flow is opened again.

mod birth;
mod cursor;
mod message;
mod owed;
mod tally;

use std::time::Duration;

use bytes::Bytes;
use hourglass_expr::{Condition, Filter, ItemView};
use hourglass_model::codec::is_zero;
use hourglass_model::entry::{Entry, Gap, GapReason, NoticeEvent};
use hourglass_model::operator::ScanSpec;
use hourglass_model::revision::Revision;
use hourglass_model::time::Time;
use hourglass_model::{
    Delivery, Endpoint, FlowId, PayloadKind, Predicates, Priority, ProviderName, ServiceName, Timestamp, Topic,
    TopicFilter, WhenFull,
};
use serde::{Deserialize, Serialize};

pub(crate) use birth::CLOCK_CORRECTION;
pub use birth::{Birth, SETUP_LIMIT, STRAGGLER_LIMIT};
pub(crate) use cursor::{Cursor, Lineage, Mark, Point};
pub(crate) use message::{Ack, Body, Change, IfFreed, PROGRESS_TOPIC, Recipient, Signal, Step, read_mask, write_mask};
pub use message::{FlowMessage, Open};
pub use owed::OwedFlows;
pub(crate) use tally::Tally;

/// Whose a circuit is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub manager: ProviderName,
    pub name: Option<String>,
}

/// Everything that the source, a relay and the sink need to know of a flow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FlowSpec {
    pub id: FlowId,
    pub owner: Owner,
    pub source: Endpoint,
    pub sink: ProviderName,
    /// A producer must have been announced as one of these when it gave an item. There are none if the source is one
    /// of the circuit's own stages.
    pub selections: Vec<Selection>,
    /// How often a producer is asked to sample, while it fits the selection.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub intervals: Vec<(Selection, Duration)>,
    pub filters: Vec<Filter>,
    /// The items that pass the filters are scanned for a query, and only partial results are sent.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "digest")]
    pub scan: Option<ScanSpec>,
    pub begin: Begin,
    /// Only items with an earlier event time are wanted.
    pub before: Option<Timestamp>,
    /// So are those that were accepted before then, however they are dated.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub or_accepted_before: bool,
    pub stop: Stop,
    pub priority: Priority,
    pub delivery: Delivery,
    pub buffer: Option<Buffer>,
    pub notify: bool,
    /// It is for a `match="one"`, whose circuit looks for another producer once this flow is retired.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_sole: bool,
    /// The fencing token. It rises when either end moves, so that the old end can no longer open the flow.
    #[serde(rename = "generation", default, skip_serializing_if = "is_zero")]
    pub fencing_token: u64,
    /// A move waits for its acknowledgements, so those are not delayed or batched.
    #[serde(rename = "hurries", default, skip_serializing_if = "std::ops::Not::not")]
    pub has_urgent_acks: bool,
    /// Its sink is told when it has caught up, each time that its source comes within reach.
    #[serde(rename = "says_level", default, skip_serializing_if = "std::ops::Not::not")]
    pub reports_caught_up: bool,
    /// Its sink is about to move, so relays take no more, and say when they have passed all on.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub flushes: bool,
    /// Its circuit ends in a store, and this flow takes that store's items on to the consumer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ends_in_store: bool,
    /// Nobody reads that consumer's lines, so the store's items may expire unread when it needs the room.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_unread: bool,
    /// Its circuit's lease is shorter than a day, so a source stops waiting for a silent manager sooner.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_short_lease: bool,
    /// Its manager once forgot a move, so an earlier sink may have been a stale copy of the stage, which is now gone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub had_stale_plan: bool,
    /// When the producer that the manager found was made, in its provider's running time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_born: Option<Time>,
    /// The manager's signature of [`FlowSpec::signed_statement`], where the sink is another provider.
    #[serde(rename = "warrant")]
    pub signature: Option<Bytes>,
}

impl FlowSpec {
    /// The statement that the manager signs, and that `allow` rests on: that this manager sends this source's items to this sink.
    pub fn signed_statement(&self) -> Vec<u8> {
        let FlowSpec { id: FlowId { circuit, number }, owner, source, sink, fencing_token, .. } = self;
        format!("hourglass flow\0{circuit}\0{number}\0{}\0{source}\0{sink}\0{fencing_token}", owner.manager)
            .into_bytes()
    }

    /// Its sink is a stage on another provider than the consumer's.
    pub fn ends_away_from_manager(&self) -> bool {
        self.sink != self.owner.manager
    }

    /// It carries a moving stage's state, and no items.
    pub(crate) fn carries_snapshot(&self) -> bool {
        self.source.service.as_str().starts_with("$state/")
    }

    pub(crate) fn is_from_producer(&self) -> bool {
        !self.selections.is_empty()
    }

    /// Whether it takes a producer's items to a named circuit, with no end and through outages.
    pub(crate) fn is_standing(&self) -> bool {
        self.owner.name.is_some() && self.is_from_producer() && self.is_buffered() && self.stop == Stop::Never
    }

    /// The one of a source's topics that the circuit found it by.
    pub(crate) fn topic_among<'a>(&self, topics: &'a [Topic]) -> Option<&'a Topic> {
        let filters = || self.selections.iter().filter_map(|selection| selection.topic.as_ref());
        topics.iter().find(|topic| filters().any(|filter| filter.matches(topic))).or(topics.first())
    }

    /// The revision with only the rows that pass this flow's filters, or `None` if it lies outside the flow's range.
    pub(crate) fn filter_revision(&self, revision: &Revision) -> Option<Revision> {
        let time = revision.time();
        let is_too_early = matches!(self.begin, Begin::EventTime(from) if time < from);
        if is_too_early || self.before.is_some_and(|before| time >= before) {
            return None;
        }
        let producer = &revision.origin.as_ref()?.producer.to_string();
        let predicates = &Predicates::new();
        let passes = |row: &&String| {
            let item = ItemView { kind: PayloadKind::Json, payload: row.as_bytes(), time, producer, predicates };
            self.filters.iter().all(|filter| filter.matches(&item))
        };
        let rows = revision.rows.iter().filter(passes).cloned().collect();
        Some(Revision { origin: revision.origin.clone(), epoch: revision.epoch, marks: revision.marks.clone(), rows })
    }

    /// Whether items wait for it through an outage.
    pub(crate) fn is_buffered(&self) -> bool {
        self.delivery == Delivery::Lossless || self.buffer.is_some()
    }

    /// Whether its source may give up its undelivered items when it needs the room, even under `refuse`.
    pub(crate) fn may_be_dropped(&self) -> bool {
        self.drops_oldest() || self.is_unread || !self.is_buffered()
    }

    pub(crate) fn drops_oldest(&self) -> bool {
        self.buffer.is_some_and(|buffer| buffer.when_full == Some(WhenFull::DropOldest))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    pub topic: Option<TopicFilter>,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Begin {
    /// With the first item accepted after the circuit was created.
    Creation,
    /// With the first that was accepted no more than this long before that.
    Earlier(Duration),
    Oldest,
    /// Only items with this event time or a later one are wanted.
    EventTime(Timestamp),
}

impl Begin {
    /// Whether a circuit that was `created` after `time` asks for items from before `time`.
    pub fn reaches_back_to(self, time: Timestamp, created: Timestamp) -> bool {
        match self {
            Begin::Creation => false,
            Begin::Earlier(by) => created.saturating_sub(by) < time,
            Begin::Oldest => true,
            Begin::EventTime(from) => from < time,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stop {
    Never,
    /// With the last item accepted before the circuit was created.
    AtCreation,
    /// With the last item that the source has when it first hears this.
    AtHead,
}

/// A `buffer` element's own bound on what may wait for one flow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Buffer {
    pub limit: Option<u64>,
    pub when_full: Option<WhenFull>,
}

/// Where a sink puts what it receives.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Target {
    Consumer,
    /// The input of an application's operator, or of a Wasm module.
    Operator {
        service: ServiceName,
        input: u32,
    },
    /// The log of a store, or of a filter or buffer that is pinned away from its source.
    Stage(ServiceName),
    /// One input of a query's engine, which takes partial results.
    Engine {
        service: ServiceName,
        input: u32,
    },
    /// The snapshot of a stage that is moving here.
    #[serde(rename = "Image")]
    Snapshot(ServiceName),
}

/// How a flow is doing, as its sink sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Health {
    Connecting,
    Connected,
    Disconnected,
    Refused(Refusal),
    /// All of its range is delivered.
    Complete,
    /// Its producer ended, and is now forgotten.
    Retired,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("its provider has no such service")]
    Missing,
    #[error("its `allow` does not list the circuit's provider")]
    NotAllowed,
    #[error("its provider was revoked")]
    Revoked,
    /// It cannot be served here just now, most often because the network is changing. Asking again soon will do.
    #[error("the way to it is changing")]
    Rerouted,
    /// The flow has this higher fencing token.
    #[error("one of its ends has moved")]
    Moved(u64),
    /// Said only to a core that has offered to look for that relay.
    #[error("its next items are held only by a relay")]
    OnlyAtRelay,
}

/// One flow, as its sink sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowReport {
    pub flow: FlowId,
    pub health: Health,
    pub begun: bool,
    pub backlog: u64,
}

/// The notice of a gap of unknown size.
pub(crate) fn gap_notice(producer: Option<Endpoint>, reason: GapReason) -> Entry {
    Entry::notice(producer, NoticeEvent::Gap(Gap::new(None, reason)))
}
