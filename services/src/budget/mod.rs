//! The buffer limit: what is given up for room and in which order, who is refused when nothing can be, and which flows
//! get credit.

mod credit;
mod freeing;
mod room;
#[cfg(test)]
mod tests;
mod tiers;
mod usage;

use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{CircuitId, format_size};

pub(crate) use self::credit::OUTPUT_RETRY;
pub(crate) use self::tiers::{Tier, first_owed, served};
pub use self::usage::{BufferReport, UnreadBytes};
use crate::catalog::Catalog;
use crate::context::Context;
use crate::inboxes::Inboxes;
use crate::losses::LOSS_MEMORY;
use crate::receivers::Receivers;
use crate::relay::Relays;
use crate::senders::Senders;
use crate::stages::Stages;

/// How long status goes on warning after a refusal.
const REFUSAL_MEMORY: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Full {
    #[error(
        "the buffer is full: {} of --buffer-limit {} is owed to circuits, or to none yet, {} of it this producer's, and \
         {} more does not fit beside the room that is kept for producers that hold little; try again once it drains, or \
         raise the limit; `hourglass status` names the circuits that hold it",
        format_size(*.used), format_size(*.limit), format_size(*.own), format_size(*.wanted)
    )]
    Buffer { used: u64, limit: u64, own: u64, wanted: u64 },
    #[error("this body needs {}, more than the whole --buffer-limit of {}; send less at once", format_size(*.wanted), format_size(*.limit))]
    LargerThanBuffer { limit: u64, wanted: u64 },
    #[error("the buffer of circuit {circuit} is at its limit of {}; try again once it drains", format_size(*.limit))]
    CircuitBuffer { circuit: CircuitId, limit: u64 },
    #[error("the disk under --data-dir is full or failing; free some space, and accepting resumes by itself")]
    Disk,
}

/// Why items were freed before they were delivered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DropCause {
    /// `--when-full drop-oldest`.
    BufferFull,
    /// No circuit reads their MQTT topic.
    Unread,
}

/// What has recently been refused or dropped, and what this turn has already found out about room.
#[derive(Default)]
pub(crate) struct Budget {
    /// The turn in which a search for delivered items to free last came up short.
    nothing_spare_at: Option<Time>,
    /// Whether relays had room, and the turn in which that was last added up.
    relay_room: Option<(Time, bool)>,
    buffer_full_at: Option<Time>,
    disk_full_at: Option<Time>,
    /// The circuit whose own buffer limit last had a producer refused, and when.
    refusing_circuit: Option<(CircuitId, Time)>,
    /// For each [`DropCause`]: the items that were dropped since the start, and when the last were.
    dropped: [(u64, Option<Time>); 2],
}

impl Budget {
    pub(crate) fn was_recently_full(&self, now: Time) -> bool {
        self.buffer_full_at.is_some_and(|at| now.since(at) < REFUSAL_MEMORY)
    }

    pub(crate) fn was_disk_recently_full(&self, now: Time) -> bool {
        self.disk_full_at.is_some_and(|at| now.since(at) < REFUSAL_MEMORY)
    }

    pub(crate) fn recently_refusing_circuit(&self, now: Time) -> Option<CircuitId> {
        self.refusing_circuit.filter(|(_, at)| now.since(*at) < REFUSAL_MEMORY).map(|(circuit, _)| circuit)
    }

    pub(crate) fn dropped_items(&self) -> u64 {
        self.dropped.iter().map(|(total, _)| total).sum()
    }

    /// How many items were dropped for this cause in all, if any were in the last hour.
    pub(crate) fn recently_dropped(&self, cause: DropCause, now: Time) -> Option<u64> {
        let (total, last) = self.dropped[cause as usize];
        last.filter(|last| now.since(*last) < LOSS_MEMORY).map(|_| total)
    }

    fn count_dropped(&mut self, cause: DropCause, items: u64, now: Time) {
        if items == 0 {
            return;
        }
        if self.recently_dropped(cause, now).is_none() {
            let which = match cause {
                DropCause::BufferFull => "readings",
                DropCause::Unread => "readings of MQTT topics that no circuit reads",
            };
            tracing::warn!(
                "the buffer is full, so the oldest {which} are being dropped; `hourglass status` counts them"
            );
        }
        let (total, last) = &mut self.dropped[cause as usize];
        *total += items;
        *last = Some(now);
    }
}

/// The bytes that count towards the buffer limit.
pub(crate) fn used_bytes(cx: &Context, catalog: &Catalog, stages: &Stages) -> u64 {
    cx.storage.total_bytes() - catalog.bytes_outside_buffer(&cx.storage) - stages.engines().archive_bytes()
}

/// The budget, with the owners whose logs it may free and those that it must only look at.
pub(crate) struct Room<'a> {
    pub(crate) budget: &'a mut Budget,
    pub(crate) cx: &'a mut Context,
    pub(crate) catalog: &'a mut Catalog,
    pub(crate) senders: &'a mut Senders,
    pub(crate) receivers: &'a mut Receivers,
    pub(crate) stages: &'a Stages,
    pub(crate) inboxes: &'a Inboxes,
}

impl Room<'_> {
    fn used_bytes(&self) -> u64 {
        used_bytes(self.cx, self.catalog, self.stages)
    }

    fn relays(&mut self) -> Relays<'_> {
        Relays { cx: self.cx, senders: self.senders, receivers: self.receivers }
    }
}
