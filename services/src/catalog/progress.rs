//! What is known of a service's log, beyond the items in it. Every change is written to the open commit at once.

use std::ops::Range;

use hourglass_model::codec::is_zero;
use hourglass_storage::Table;
use serde::{Deserialize, Serialize};

use super::Service;
use super::idempotency::Series;
use super::predecessors::Predecessors;
use super::successors::Orphaned;
use super::vanished::VanishedFlows;
use crate::context::Context;

/// Past this many delivered ranges the shortest is forgotten, which can only keep its items longer.
const MAX_DELIVERED_RANGES: usize = 64;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct ServiceProgress {
    /// The positions that were delivered to circuits which are gone. The ranges are sorted and do not touch.
    #[serde(rename = "taken")]
    delivered: Vec<Range<u64>>,
    /// Items that are missing before this position may have been dropped for room before they were delivered.
    dropped_before: u64,
    /// The same, but only for the circuits that would rather lose items than have them refused.
    #[serde(default, skip_serializing_if = "is_zero")]
    shed_before: u64,
    /// How many positions hold a notice, and so have no sequence number.
    notices: u64,
    /// No position from here on holds a notice. An earlier one might stand for any number of items.
    notices_before: u64,
    /// An operator's input offset, once it has committed.
    committed: Option<u64>,
    /// An operator's circuits have been given a gap for the damage in its input before this position.
    #[serde(default, skip_serializing_if = "is_zero")]
    damage_reported_until: u64,
    /// The sequence numbers that a Wasm module has used, or that a query engine used before it moved here.
    #[serde(rename = "numbered", default, skip_serializing_if = "is_zero")]
    used_sequence_numbers: u64,
    #[serde(default, skip_serializing_if = "Series::is_empty")]
    pub(super) series: Series,
    /// The position of the last notice that a rollback may have lost this producer's items.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rollback_notice: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) orphaned: Option<Orphaned>,
    #[serde(default, skip_serializing_if = "VanishedFlows::is_empty")]
    pub(super) vanished_flows: VanishedFlows,
    #[serde(default, skip_serializing_if = "Predecessors::is_empty")]
    pub(super) predecessors: Predecessors,
}

impl Service {
    pub(crate) fn save_progress(&self, cx: &mut Context) {
        Table::ServiceProgress.put(&mut cx.storage, self.name().as_str(), &self.progress);
    }

    /// An operator's last committed input offset, and its state as JSON.
    pub fn committed(&self) -> (u64, Option<&str>) {
        (self.committed_offset(), self.state.as_deref())
    }

    pub(crate) fn committed_offset(&self) -> u64 {
        self.progress.committed.unwrap_or(0)
    }

    pub(crate) fn has_committed(&self, offset: u64) -> bool {
        self.progress.committed >= Some(offset)
    }

    pub(crate) fn commit_input(&mut self, cx: &mut Context, offset: u64) {
        self.progress.committed = Some(offset);
        self.save_progress(cx);
    }

    /// The sequence number of the last item before this position.
    pub(crate) fn sequence_number_at(&self, position: u64) -> u64 {
        position.saturating_sub(self.progress.notices)
    }

    /// How many items these positions held, if that is known.
    pub(crate) fn items_in(&self, positions: Range<u64>) -> Option<u64> {
        (positions.start >= self.progress.notices_before).then(|| positions.end - positions.start)
    }

    /// Call before appending a notice to a log whose items are numbered by their position.
    pub(crate) fn skip_sequence_number(&mut self) {
        self.progress.notices += 1;
    }

    /// Call after appending a notice, or anything else that may stand for any number of items.
    pub(super) fn note_notice(&mut self, cx: &mut Context) {
        self.progress.notices_before = cx.storage.head(self.log());
        self.save_progress(cx);
    }

    pub(crate) fn rollback_notice(&self) -> Option<u64> {
        self.progress.rollback_notice
    }

    /// Call before appending the notice of a rollback.
    pub(crate) fn note_rollback_notice(&mut self, cx: &Context) {
        self.progress.rollback_notice = Some(cx.storage.head(self.log()));
    }

    pub(crate) fn damage_reported_until(&self) -> u64 {
        self.progress.damage_reported_until
    }

    /// The change is saved with the notice that reports the damage.
    pub(crate) fn note_damage_reported(&mut self, until: u64) {
        self.progress.damage_reported_until = until;
    }

    pub(crate) fn used_sequence_numbers(&self) -> u64 {
        self.progress.used_sequence_numbers
    }

    /// The change is saved with the stage's next commit.
    pub(crate) fn set_used_sequence_numbers(&mut self, count: u64) {
        self.progress.used_sequence_numbers = count;
    }

    pub(crate) fn dropped_before(&self) -> u64 {
        self.progress.dropped_before
    }

    pub(crate) fn note_dropped(&mut self, cx: &mut Context, before: u64) {
        self.progress.dropped_before = self.progress.dropped_before.max(before);
        self.save_progress(cx);
    }

    pub(crate) fn shed_before(&self) -> u64 {
        self.progress.shed_before
    }

    pub(crate) fn note_shed(&mut self, cx: &mut Context, before: u64) {
        self.progress.shed_before = self.progress.shed_before.max(before);
        self.save_progress(cx);
    }

    pub(crate) fn delivered_to_former_circuits(&self) -> &[Range<u64>] {
        &self.progress.delivered
    }

    /// Call when a flow is removed, with the positions that it had delivered.
    pub(super) fn note_delivered(&mut self, cx: &mut Context, positions: Range<u64>) {
        let base = cx.storage.base(self.log());
        let delivered = &mut self.progress.delivered;
        *delivered = union(delivered.drain(..).chain([positions]).filter(|range| range.end > base));
        if delivered.len() > MAX_DELIVERED_RANGES {
            let shortest = (0..delivered.len()).min_by_key(|at| delivered[*at].end - delivered[*at].start);
            delivered.remove(shortest.expect("there are several ranges"));
        }
        self.save_progress(cx);
    }
}

/// The same positions, in ranges that are sorted and do not touch.
pub(crate) fn union(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut ranges: Vec<_> = ranges.filter(|range| !range.is_empty()).collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    ranges
}
