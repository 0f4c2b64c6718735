//! The sending end of a flow. It exists only while a receiver has the flow open.

use std::collections::VecDeque;

use hourglass_model::{Endpoint, Epoch, Priority, ProviderName};
use hourglass_storage::{LogId, Storage};

use super::partials::ScanState;
use crate::context::Context;
use crate::flow::{Change, Lineage, Mark, Open, Signal, Step};

pub(crate) struct Sender {
    pub(super) peer: ProviderName,
    pub(super) handle: u32,
    pub(super) source: Endpoint,
    pub(super) priority: Priority,
    /// The cost of all the steps that it has sent. It may send while this is below its credit.
    spent: u64,
    credit: u64,
    pub(super) phase: Phase,
    /// How many steps the receiver has, counting those in flight, and where the last of them ends.
    pub(super) steps: u64,
    pub(super) sent: Option<Mark>,
    /// Where to read next in the source's log. It runs ahead of `sent` over items that the flow does not want.
    pub(super) next: u64,
    /// Steps that must be sent before any more items.
    pub(super) queued: VecDeque<(Mark, Change)>,
    /// The receiver has been told that the producer ended.
    pub(super) has_sent_ended: bool,
    /// The receiver has asked for these signals, and has not had them yet.
    pub(super) owes_caught_up: bool,
    pub(super) owes_flushed: bool,
    pub(super) scan: ScanState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// Its send cursor is not yet on disk.
    Gated,
    /// The receiver knows where the flow begins, and may have to wait for its first items.
    Begun,
    Open,
    Complete,
}

impl Sender {
    pub(super) fn new(peer: &ProviderName, open: &Open, phase: Phase) -> Sender {
        Sender {
            peer: peer.clone(),
            handle: open.handle,
            source: open.spec.source.clone(),
            priority: open.spec.priority,
            spent: 0,
            credit: open.credit,
            phase,
            steps: open.cursor.steps,
            sent: open.cursor.mark(),
            next: open.cursor.mark().map_or(0, |mark| mark.position),
            queued: VecDeque::new(),
            has_sent_ended: open.cursor.ended,
            owes_caught_up: open.spec.reports_caught_up,
            owes_flushed: open.spec.flushes,
            scan: ScanState::default(),
        }
    }

    pub(crate) fn steps_sent(&self) -> u64 {
        self.steps
    }

    pub(crate) fn next_position(&self) -> u64 {
        self.next
    }

    pub(crate) fn has_sent_ended(&self) -> bool {
        self.has_sent_ended
    }

    pub(crate) fn owes_flushed(&self) -> bool {
        self.owes_flushed
    }

    pub(crate) fn can_send(&self) -> bool {
        self.phase == Phase::Open && self.spent < self.credit
    }

    /// Whether the receiver has been sent the step that begins the flow, and any gaps that follow it.
    pub(crate) fn has_begun(&self) -> bool {
        self.sent.is_some() && self.queued.is_empty()
    }

    /// Whether the receiver's last step lies in this epoch.
    pub(super) fn knows_epoch(&self, epoch: Epoch) -> bool {
        self.sent.is_some_and(|sent| sent.epoch == epoch)
    }

    /// The mark for a step that carries nothing further.
    pub(super) fn present_mark(&self, storage: &Storage, log: LogId) -> Mark {
        // After a fork the last mark names a newer epoch than the lineage would, and that must not be taken back.
        let sent = self.sent.filter(|sent| sent.position == self.next);
        sent.unwrap_or_else(|| Lineage::of(storage, log).mark(self.next))
    }

    pub(super) fn raise_credit(&mut self, credit: u64) {
        self.credit = self.credit.max(credit);
    }

    pub(super) fn count_step(&mut self, step: &Step, cost: u64) {
        self.spent += cost;
        self.steps += 1;
        self.sent = Some(step.to);
        self.next = step.to.position;
        match step.change {
            Change::Entries { .. } => self.has_sent_ended &= !step.has_items(),
            Change::Ended => self.has_sent_ended = true,
            Change::Complete | Change::Retired => self.phase = Phase::Complete,
            Change::Gap(_) | Change::Began => {}
        }
    }

    /// Sends the signal that `for_handle` makes, ahead of any queued items.
    pub(crate) fn signal(&self, cx: &mut Context, for_handle: impl FnOnce(u32) -> Signal) {
        cx.signal(&self.peer, for_handle(self.handle));
    }

    /// Sends a signal in the flow's own lane, so that it arrives after the steps that were sent before it.
    pub(super) fn signal_in_order(&self, cx: &mut Context, signal: Signal) {
        cx.send(&self.peer, self.priority.into(), signal.into());
    }
}
