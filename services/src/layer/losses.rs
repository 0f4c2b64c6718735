//! Counts of what was lost: the items that this provider dropped, and the gaps that consumers here were told of. Those
//! outlast the lines, which are freed once acknowledged.

use std::time::Duration;

use hourglass_model::entry::{Content, Entry, Gap, GapReason, Notice, NoticeEvent};
use hourglass_model::time::Time;
use hourglass_model::{CircuitId, Endpoint, Timestamp};
use hourglass_storage::{LogId, Table};
use serde::{Deserialize, Serialize};

use super::{InboxId, LogOwner, ServiceLayer};

/// How long a loss is warned of.
pub const LOSS_MEMORY: Duration = Duration::from_secs(60 * 60);
const KEPT: usize = 10;
/// The key of the provider's own record, which no circuit has.
const OVERALL: [u8; 0] = [];

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Losses {
    pub gaps: u64,
    /// Over the gaps whose size is known.
    pub items: u64,
    /// The oldest first.
    pub latest: Vec<Loss>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Loss {
    pub circuit: CircuitId,
    pub reported: Timestamp,
    pub producer: Option<Endpoint>,
    pub gap: Gap,
}

/// Why items were freed before they were delivered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DropCause {
    /// `--when-full drop-oldest`.
    BufferFull,
    /// No circuit reads their MQTT topic.
    Unread,
}

/// The items that were dropped since the provider started, and when the last were, for each cause.
#[derive(Default)]
pub(super) struct Dropped([(u64, Option<Time>); 2]);

impl Dropped {
    pub(super) fn count(&mut self, cause: DropCause, items: u64, now: Time) {
        if items == 0 {
            return;
        }
        if self.recent(cause, now).is_none() {
            let which = match cause {
                DropCause::BufferFull => "readings",
                DropCause::Unread => "readings of MQTT topics that no circuit reads",
            };
            tracing::warn!(
                "the buffer is full, so the oldest {which} are being dropped; `hourglass status` counts them"
            );
        }
        let (total, last) = &mut self.0[cause as usize];
        *total += items;
        *last = Some(now);
    }

    fn recent(&self, cause: DropCause, now: Time) -> Option<u64> {
        let (total, last) = self.0[cause as usize];
        last.filter(|last| now.since(*last) < LOSS_MEMORY).map(|_| total)
    }
}

impl ServiceLayer {
    pub fn dropped_items(&self) -> u64 {
        self.dropped.0.iter().map(|(total, _)| total).sum()
    }

    /// How many items were dropped for this cause in all, if any were in the last hour.
    pub fn recently_dropped(&self, cause: DropCause) -> Option<u64> {
        self.dropped.recent(cause, self.now.time)
    }

    /// Of one circuit, or of all that this provider ever managed and that were meant to lose nothing.
    pub fn losses(&self, circuit: Option<CircuitId>) -> Losses {
        Table::Losses.get(&self.storage, key(circuit)).ok().flatten().unwrap_or_default()
    }

    /// Call with each entry that is appended to a log.
    pub(super) fn count_loss(&mut self, log: LogId, entry: &Entry) {
        let Content::Notice(Notice { producer, event: NoticeEvent::Gap(gap) }) = &entry.content else { return };
        let Some(LogOwner::Inbox(InboxId::Circuit(circuit))) = self.owners.get(&log) else { return };
        let loss = Loss { circuit: *circuit, reported: self.now.wall, producer: producer.clone(), gap: *gap };
        let is_lossless = self.intakes.range(circuit.flows()).next().is_none_or(|(_, it)| it.spec().is_buffered());
        // What `$rejected` drops past its cap is counted once, as discarded, and not again for each reader.
        let is_counted = gap.reason == GapReason::BufferFull
            && producer.as_ref().is_some_and(|producer| producer.service == *self.rejected.name());
        for scope in [Some(loss.circuit)].into_iter().chain((is_lossless && !is_counted).then_some(None)) {
            let mut losses = self.losses(scope);
            (losses.gaps, losses.items) = (losses.gaps + 1, losses.items.saturating_add(gap.lost.unwrap_or(0)));
            losses.latest.drain(..losses.latest.len().saturating_sub(KEPT - 1));
            losses.latest.push(loss.clone());
            Table::Losses.put(&mut self.storage, key(scope), &losses);
        }
    }
}

fn key(circuit: Option<CircuitId>) -> Vec<u8> {
    circuit.map_or(OVERALL.to_vec(), |circuit| circuit.to_bytes().to_vec())
}
