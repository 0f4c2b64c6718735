//! A flow's *send cursor*: the durable record of what a service's log still owes to that flow.
//!
//! Buffering is no more than this: the log, and how much of it each flow has had. An outage runs no code of its own.

use std::ops::Range;

use bytes::Bytes;
use hourglass_model::codec::{self, is_zero};
use hourglass_model::time::Time;
use hourglass_storage::{Commit, Table};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::first_gaps::FirstGaps;
use super::unjudged::Unjudged;
use crate::catalog::VanishingFlow;
use crate::context::Context;
use crate::flow::{Begin, FlowSpec};

pub(crate) struct SendCursor {
    pub(super) spec: FlowSpec,
    /// Equal for flows that want the same items, so that each item is filtered once for all of them.
    pub(super) filter_key: Bytes,
    /// Equal for flows that compute the same partial results from those items, whatever their circuits.
    pub(super) scan_key: Bytes,
    pub(super) progress: SendProgress,
    /// The commit that first writes the cursor, and when it was made. `None` if it was loaded from disk.
    pub(super) first_written: Option<(Commit, Time)>,
    pub(super) unjudged: Unjudged,
}

/// Positions in the service's log.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct SendProgress {
    pub(super) start: u64,
    pub(super) stop: Option<u64>,
    /// Synced at the next provider on the way.
    pub(super) held: Reached,
    /// Synced at the sink.
    pub(super) delivered: Reached,
    /// What `delivered` was before an opening moved it back, as the opening of a restored relay does. The sink's own
    /// cursor may still stand at the start of that skipped range. In a retired cursor, this is how far the flow had come.
    pub(super) former: Reached,
    /// The positions before this were given up to the flow's own buffer limit.
    pub(super) floor: u64,
    /// Items before this may have been given up by a `drop-oldest` buffer that has since moved downstream.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(super) shed_before: u64,
    /// The items that are missing before this position are older than the circuit, and were gone when the flow began.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(super) history_end: u64,
    /// The base of the log at that time. Items from there on may have been held then, and dropped since.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(super) first_base: u64,
    /// The service was deleted after the sink had all of it. The cursor stays only until the sink has been told.
    pub(super) retired: bool,
    #[serde(default, skip_serializing_if = "FirstGaps::is_empty")]
    pub(super) first_gaps: FirstGaps,
    /// The positions of the first and the last notice that warn this flow's circuit that items may be repeated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) repeat_warnings: Option<(u64, u64)>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Reached {
    pub(super) position: u64,
    /// The flow wanted none of the items from here to `position`. To spare the link, the receiver was not told, so its
    /// own cursor still stands here.
    #[serde(rename = "quiet_from")]
    pub(super) skipped_from: u64,
}

impl Reached {
    pub(super) fn exactly(position: u64) -> Reached {
        Reached { position, skipped_from: position }
    }

    fn back_to(self, position: u64) -> Reached {
        Reached { position: self.position.min(position), skipped_from: self.skipped_from.min(position) }
    }

    /// Where a receiver whose own cursor is at `position` really stands.
    pub(super) fn past_skipped(self, position: u64) -> u64 {
        if (self.skipped_from..self.position).contains(&position) { self.position } else { position }
    }
}

impl SendProgress {
    pub(super) fn starting_at(start: u64) -> SendProgress {
        let reached = Reached::exactly(start);
        SendProgress { start, held: reached, delivered: reached, ..SendProgress::default() }
    }

    pub(super) fn note_repeat_warning(&mut self, position: u64) {
        let undelivered = self.repeat_warnings.filter(|(_, last)| *last >= self.delivered.position);
        self.repeat_warnings = Some((undelivered.map_or(position, |(first, _)| first), position));
    }

    /// Whether skipping these positions may skip a warning that items are repeated.
    pub(super) fn may_skip_repeat_warning(&self, skipped: Range<u64>) -> bool {
        self.repeat_warnings.is_some_and(|(first, last)| skipped.start.max(first) < skipped.end.min(last + 1))
    }

    /// A receiver's cursor may be ahead of what it has synced, so an opening only ever moves the progress back.
    pub(super) fn back_to(self, position: u64) -> SendProgress {
        let held = self.held.back_to(position);
        let delivered = self.delivered.back_to(position);
        let loses_skipped_range = delivered.position.max(self.delivered.skipped_from) < self.delivered.position;
        let former = if loses_skipped_range { self.delivered } else { self.former };
        SendProgress { start: self.start.min(position), held, delivered, former, ..self }
    }
}

impl SendCursor {
    pub(super) fn new(spec: FlowSpec, progress: SendProgress, first_written: Option<(Commit, Time)>) -> SendCursor {
        let event_time = matches!(spec.begin, Begin::EventTime(_)).then_some(spec.begin);
        let filter_key: Bytes =
            codec::encode(&(&spec.filters, event_time, spec.before, spec.or_accepted_before)).into();
        // An operator's outputs are addressed to circuits, so flows that read them cannot share a scan.
        let recipient = (!spec.is_from_producer()).then_some(spec.id);
        let scan_key = spec.scan.as_ref().map_or_else(Bytes::new, |scan| {
            let parts = (&filter_key, &scan.program, &spec.selections, spec.priority, spec.delivery, recipient);
            Sha256::digest(codec::encode(&parts)).to_vec().into()
        });
        SendCursor { spec, filter_key, scan_key, progress, first_written, unjudged: Unjudged::default() }
    }

    pub(super) fn save_progress(&self, cx: &mut Context) {
        Table::SendProgress.put(&mut cx.storage, self.spec.id.to_bytes(), &self.progress);
    }

    pub(crate) fn spec(&self) -> &FlowSpec {
        &self.spec
    }

    pub(crate) fn start(&self) -> u64 {
        self.progress.start
    }

    /// The position before which the flow stops, once that is known.
    pub(crate) fn stop(&self) -> Option<u64> {
        self.progress.stop
    }

    /// As [`stop`](Self::stop), but `u64::MAX` for a flow with no end.
    pub(crate) fn end(&self) -> u64 {
        self.progress.stop.unwrap_or(u64::MAX)
    }

    /// Everything before this position is synced at the next provider on the way.
    pub(crate) fn held(&self) -> u64 {
        self.progress.held.position
    }

    /// Everything before this position is synced at the sink.
    pub(crate) fn delivered(&self) -> u64 {
        self.progress.delivered.position
    }

    /// The positions before this were given up to the flow's own buffer limit.
    pub(crate) fn floor(&self) -> u64 {
        self.progress.floor
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.progress.retired
    }

    /// The first position from `reached` on that the flow is still owed. `None` if that is past its end.
    pub(crate) fn owed_from(&self, reached: u64) -> Option<u64> {
        Some(reached.max(self.floor())).filter(|from| self.stop().is_none_or(|stop| *from < stop))
    }

    pub(crate) fn vanishing(&self) -> VanishingFlow<'_> {
        let SendProgress { start, stop, floor, .. } = self.progress;
        VanishingFlow { spec: &self.spec, start, delivered: self.delivered(), floor, stop }
    }
}
