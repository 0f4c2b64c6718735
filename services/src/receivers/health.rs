//! What steps and signals do to a receiver, and which notices its circuit is then owed.

use hourglass_model::FlowId;
use hourglass_model::entry::{Gap, GapReason, NoticeEvent};

use super::receiver::Presence;
use super::{Receiver, Receivers};
use crate::context::Context;
use crate::flow::{Change, Health, OwedFlows, Refusal, Step, Tally};

#[derive(Debug, PartialEq)]
pub(crate) enum DueNotice {
    /// The gap for a refusal.
    Gap(GapReason),
    /// The source has joined, gone or come back. A stage that joins is recorded, but gives no notice.
    Presence(Option<NoticeEvent>),
}

impl Receiver {
    /// Returns whether that is a change.
    pub(crate) fn set_health(&mut self, health: Health) -> bool {
        if health == Health::Connected {
            self.retry.reset();
        }
        let has_changed = self.health != health;
        self.health = health;
        self.is_caught_up &= !has_changed;
        has_changed
    }

    /// Whether this step brings items from a producer that had ended.
    pub(crate) fn is_revived_by(&self, step: &Step) -> bool {
        self.progress.cursor.ended && step.has_items()
    }

    /// A step was dropped for lack of this much room. Zero clears that.
    pub(crate) fn set_wanted_room(&mut self, bytes: u64) {
        self.wanted_room = bytes;
    }

    /// Takes a `CaughtUp` signal. Returns false if the news of a later outage has overtaken it.
    pub(crate) fn note_caught_up(&mut self) -> bool {
        let is_current = self.health == Health::Connected;
        self.is_caught_up |= is_current;
        is_current
    }

    /// Takes a `Flushed` signal for the present opening.
    pub(crate) fn note_flushed(&mut self) {
        self.connection.as_mut().expect("the signal came on its handle").is_flushed = true;
    }

    /// Returns whether that is a change. The flow must then be opened again.
    pub(crate) fn set_flushing(&mut self, is_flushing: bool) -> bool {
        let has_changed = self.is_flushing != is_flushing;
        self.is_flushing = is_flushing;
        has_changed
    }

    pub(crate) fn set_unjudged(&mut self, tally: Tally) {
        self.unjudged = Some(Box::new(tally));
    }

    /// The source's provider was revoked. The circuit gets no gap for that if `owed` shows that the flow has had everything.
    pub(crate) fn note_source_revoked(&mut self, owed: Option<&OwedFlows>) {
        self.is_source_revoked = true;
        if owed.zip(self.mark()).is_some_and(|(owed, reached)| owed.is_whole(self.spec(), reached)) {
            self.progress.reported_gap = Some(GapReason::Revoked);
        }
    }

    /// The source's provider was invited back. Returns whether the flow is to be opened again.
    pub(crate) fn note_source_readmitted(&mut self) -> bool {
        self.is_source_revoked = false;
        let has_ended = self.ends_with_revocation() || self.finished().is_some();
        let tries_again = self.health == Health::Refused(Refusal::Revoked) && !has_ended;
        if tries_again {
            self.progress.reported_gap.take_if(|reason| *reason == GapReason::Revoked);
        }
        tries_again
    }
}

impl Receivers {
    /// Moves the flow's cursor past a step. The caller must write the step's entries in the same commit.
    pub(crate) fn take_step(&mut self, flow: FlowId, step: &Step) {
        let receiver = self.existing_mut(flow);
        receiver.progress.cursor.advance(step);
        receiver.behind = step.behind;
        receiver.search = None;
        receiver.connection.as_mut().expect("the step came on its handle").received += step.cost();
        // Through a relay, the first step of a new opening can come before the signal that the source is in reach.
        if let Health::Refused(_) = receiver.health {
            receiver.health = Health::Connecting;
        }
        if receiver.is_sink() && matches!(step.change, Change::Entries { .. }) {
            receiver.progress.reported_gap = None;
        }
        self.receipts.note_change(flow);
    }

    /// Records how a flow has finished. `offset` is the last that its target has. It takes effect once that is synced.
    pub(crate) fn finish(&mut self, flow: FlowId, health: Health, offset: u64) {
        self.existing_mut(flow).progress.finished = Some((health, offset));
        self.receipts.note_change(flow);
    }

    /// The next notice that a sink's circuit is owed for the flow's health. A change of presence is recorded as reported.
    pub(crate) fn next_due_notice(&mut self, cx: &mut Context, flow: FlowId) -> Option<DueNotice> {
        let receiver = self.receivers.get_mut(&flow).filter(|receiver| receiver.is_running() && receiver.is_sink())?;
        if cx.storage.is_failing() {
            self.receipts.wait_for_room(cx, flow);
            return None;
        }
        if let Some(reason) = receiver.unreported_refusal() {
            return Some(DueNotice::Gap(reason));
        }
        receiver.mark()?;
        let (presence, event) = match (receiver.health, receiver.progress.reported_presence) {
            (Health::Connected | Health::Disconnected, None) => {
                (Presence::Present, receiver.spec().is_from_producer().then_some(NoticeEvent::Joined))
            }
            (Health::Connected, Some(Presence::Disconnected)) => (Presence::Present, Some(NoticeEvent::Reconnected)),
            (Health::Disconnected, Some(Presence::Present)) => {
                (Presence::Disconnected, Some(NoticeEvent::Disconnected))
            }
            _ => return None,
        };
        receiver.progress.reported_presence = Some(presence);
        self.receipts.note_change(flow);
        Some(DueNotice::Presence(event))
    }

    /// Records that the circuit is given a gap. Returns false if it has just had the same one, and is not to be.
    pub(crate) fn note_gap(&mut self, cx: &mut Context, flow: FlowId, gap: Gap) -> bool {
        let receiver = self.existing_mut(flow);
        if gap.is_history {
            self.receipts.note_change(flow);
            return true;
        }
        if gap.lost.is_none() {
            if receiver.progress.reported_gap == Some(gap.reason) {
                return false;
            }
            receiver.progress.reported_gap = Some(gap.reason);
        }
        let producer = &receiver.spec().source;
        tracing::warn!(circuit = %flow.circuit, %producer, lost = gap.lost, reason = gap.reason.as_str(), "a circuit has a gap");
        // This gap may have replaced the record of the gap for a refusal, which is then due again.
        if receiver.unreported_refusal().is_some() {
            self.receipts.wait_for_room(cx, flow);
        }
        self.receipts.note_change(flow);
        true
    }
}
