//! The partial results that a query's flows are sent in place of items.
//!
//! A partial result is one step, which covers every position since the last step. Flows that scan the same items in the
//! same way share one [`PendingResult`], and so share the work and the transmission.

use std::cell::RefCell;
use std::rc::Rc;

use hourglass_model::entry::{Entry, Run};
use hourglass_model::operator::ScanOperator;
use hourglass_model::time::Time;
use hourglass_model::{FlowId, ServiceName, Timestamp};

use super::{Sender, Senders};
use crate::catalog::Catalog;
use crate::context::Context;
use crate::flow::{Change, Mark, PROGRESS_TOPIC, Step};

pub(crate) const PARTIAL_RESULT_TOPIC: &str = "$digest";

/// A partial result that has not been sent yet.
pub(super) struct PendingResult {
    pub(super) scanner: Box<dyn ScanOperator>,
    /// Where the items that it has scanned end. `None` until it has scanned any.
    pub(super) to: Option<Mark>,
    /// When it scanned its first item.
    pub(super) since: Time,
    /// The size of the items that it has scanned.
    pub(super) bytes: u64,
    pub(super) notices: Vec<Entry>,
}

pub(super) type SharedResult = Rc<RefCell<PendingResult>>;

fn empty_result(scanner: Box<dyn ScanOperator>) -> SharedResult {
    Rc::new(RefCell::new(PendingResult { scanner, to: None, since: Time::ZERO, bytes: 0, notices: Vec::new() }))
}

/// One sender's part in a scan.
#[derive(Default)]
pub(super) struct ScanState {
    pub(super) pending: Option<SharedResult>,
    /// The first position that was scanned into the pending result.
    pub(super) unsent_from: Option<u64>,
    /// When the receiver was last told that the source has nothing more, unless items have come since.
    pub(super) reported_idle_at: Option<Time>,
    pub(super) has_reported_failure: bool,
}

impl Sender {
    /// A sender that had no credit for a turn is overtaken by those that it shared a result with. It then leaves that
    /// result, and goes back to scan its items again.
    pub(super) fn rewind_if_overtaken(&mut self) {
        let reached = self.scan.pending.as_ref().and_then(|pending| pending.borrow().to);
        if reached.is_some_and(|to| self.scan.unsent_from.is_none() || to.position != self.next) {
            self.next = self.scan.unsent_from.take().unwrap_or(self.next);
            self.scan.pending = None;
        }
    }
}

impl Senders {
    /// The flow has a sender, and a cursor whose spec has a scan.
    pub(super) fn pending_result(&mut self, cx: &Context, flow: FlowId) -> SharedResult {
        let scan = self.cursors[flow].spec.scan.as_ref().expect("only a query's flow has partial results");
        let sender = self.attached.get_mut(&flow).expect("only an open flow is scanned");
        sender
            .scan
            .pending
            .get_or_insert_with(|| empty_result((cx.policy.operator_factory.new_scanner)(&scan.program)))
            .clone()
    }

    /// Gives the flows an empty result that goes on from `previous`.
    pub(super) fn begin_next_result(&mut self, flows: &[FlowId], previous: &SharedResult) {
        let next = empty_result(previous.borrow().scanner.successor());
        for flow in flows {
            let scan = &mut self.existing_mut(*flow).scan;
            scan.pending = Some(next.clone());
            scan.unsent_from = None;
        }
    }

    /// Sends the result that these flows share. `idle_at` is the wall time up to which the source has had nothing more.
    pub(super) fn send_result(
        &mut self,
        cx: &mut Context,
        catalog: &Catalog,
        flows: &[FlowId],
        idle_at: Option<Timestamp>,
    ) {
        let pending = self.pending_result(cx, flows[0]);
        let sender = &self.attached[&flows[0]];
        // The service may have been deleted while the flow's retirement waits for the disk.
        let Some(log) = catalog.get(&sender.source.service).map(|service| service.log()) else { return };
        let lane = sender.priority.into();
        let result = pending.borrow();
        let to = result.to.unwrap_or_else(|| sender.present_mark(&cx.storage, log));
        let run = Run::opaque(&result.scanner.partial_result(idle_at, cx.policy.grace));
        let entries = result.notices.iter().cloned().chain([run.into()]).collect();
        let topic = if result.to.is_none() && idle_at.is_some() { PROGRESS_TOPIC } else { PARTIAL_RESULT_TOPIC };
        let change = Change::Entries { topics: vec![topic.parse().expect("it is a valid topic")], entries };
        let behind = cx.storage.synced_head(log).saturating_sub(to.position);
        self.begin_next_result(flows, &pending);
        self.send_step(cx, lane, Step { to, behind, change }, flows.iter().map(|flow| (*flow, None)).collect());
    }

    /// Call before any other step of an open flow. Returns false if the sender has had to go back and scan again, and
    /// so must not send that step.
    pub(super) fn flush_result(&mut self, cx: &mut Context, catalog: &Catalog, flow: FlowId) -> bool {
        let sender = self.existing_mut(flow);
        let before = sender.next;
        sender.rewind_if_overtaken();
        let has_kept_its_place = sender.next == before;
        if sender.scan.unsent_from.is_some() {
            self.send_result(cx, catalog, &[flow], None);
        }
        has_kept_its_place
    }

    /// Call when a service is refused room. Its items that wait in a pending result cannot be freed, and no more would
    /// come to fill that result.
    pub(crate) fn flush_results_of(&mut self, cx: &mut Context, catalog: &Catalog, name: &ServiceName) {
        let has_result =
            |flow: &FlowId| self.get(*flow).is_some_and(|it| it.can_send() && it.scan.unsent_from.is_some());
        for flow in Vec::from_iter(self.cursors.active(name).map(|cursor| cursor.spec.id).filter(has_result)) {
            self.flush_result(cx, catalog, flow);
            self.wake(flow);
        }
    }
}
