//! An operator may be on thousands of circuits, and address each output to a few of them. The flows of the other
//! circuits are *parked*: they are neither woken nor served, so an output costs only as much as its recipients.
//!
//! A parked flow is owed nothing up to the head of the log. Its cursor is brought up to date only now and then.

use hourglass_model::entry::{Entry, Recipients};
use hourglass_model::{FlowId, ServiceName};
use hourglass_storage::Read;

use super::Senders;
use crate::catalog::{Catalog, Service};
use crate::context::Context;

/// After a crash, a parked flow reads no more than this many positions again.
const POSITIONS_BETWEEN_UPDATES: u64 = 16 << 10;

impl Senders {
    /// Call when a flow has skipped entries that were addressed to other circuits.
    pub(super) fn park_if_idle(&mut self, cx: &Context, service: &Service, flow: FlowId) {
        let cursor = &self.cursors[flow];
        if cursor.stop().is_some() || service.has_ended() || cursor.delivered() < cx.storage.head(service.log()) {
            return;
        }
        let flows = self.cursors.service_flows_mut(service.name()).expect("the flow reads this service");
        if flows.limited.contains(&flow) {
            return;
        }
        flows.active.remove(&flow);
        flows.parked.insert(flow);
        let sender = &self.attached[&flow];
        self.peers.get_mut(&sender.peer).expect("the flow is being served").leave_group(&sender.source, flow);
    }

    /// Call before appending to a service's log. An entry with no list of recipients is for every circuit.
    pub(crate) fn resume_recipients(&mut self, cx: &mut Context, name: &ServiceName, recipients: Option<&Recipients>) {
        let Some(flows) = self.cursors.service_flows(name).filter(|flows| !flows.parked.is_empty()) else { return };
        let resumed: Vec<FlowId> = match recipients {
            Some(to) => to.circuits.iter().flat_map(|circuit| flows.parked.range(circuit.flows())).copied().collect(),
            None => flows.parked.iter().copied().collect(),
        };
        let is_update_due = cx.storage.head(flows.log) >= flows.parked_updated_at + POSITIONS_BETWEEN_UPDATES;
        for flow in resumed {
            self.resume(cx, name, flow);
        }
        if is_update_due {
            self.update_parked(cx, name);
        }
    }

    /// Makes the flow active again, if it is parked.
    pub(crate) fn resume(&mut self, cx: &mut Context, name: &ServiceName, flow: FlowId) {
        let Some(flows) = self.cursors.service_flows_mut(name).filter(|flows| flows.parked.contains(&flow)) else {
            return;
        };
        flows.parked.remove(&flow);
        flows.active.insert(flow);
        let head = cx.storage.head(flows.log);
        self.skip_to(cx, flow, head);
        let sender = &self.attached[&flow];
        // The peer is gone already if the flow is being detached because its link went down.
        if let Some(queue) = self.peers.get_mut(&sender.peer) {
            queue.join_group(&sender.source, flow);
        }
    }

    /// Brings the cursors of a service's parked flows up to date. Call it before freeing anything of that log.
    pub(crate) fn update_parked(&mut self, cx: &mut Context, name: &ServiceName) {
        let Some(flows) = self.cursors.service_flows_mut(name) else { return };
        let head = cx.storage.head(flows.log);
        if flows.parked_updated_at != head {
            flows.parked_updated_at = head;
            for flow in flows.parked.clone() {
                self.skip_to(cx, flow, head);
            }
        }
    }

    pub(crate) fn update_all_parked(&mut self, cx: &mut Context) {
        for name in self.cursors.services_with_parked_flows() {
            self.update_parked(cx, &name);
        }
    }

    /// The flow has a sender, and wants nothing before `position`.
    pub(super) fn skip_to(&mut self, cx: &mut Context, flow: FlowId, position: u64) {
        self.existing_mut(flow).next = position;
        self.count_skipped_as_delivered(cx, flow);
    }

    /// Moves the cursor of a flow that cannot be served just now towards `end`, over an operator's outputs for other
    /// circuits. Freeing those must not give this flow a gap. Returns whether the cursor got to `end`.
    pub(crate) fn skip_others_outputs(&mut self, cx: &mut Context, catalog: &Catalog, flow: FlowId, end: u64) -> bool {
        let cursor = &self.cursors[flow];
        let service = &catalog[&cursor.spec.source.service];
        let start = cursor.delivered();
        let is_all_delivered = cursor.held() == start && cursor.floor() <= start && cursor.stop().is_none();
        let has_nothing_in_flight =
            self.get(flow).is_none_or(|it| it.queued.is_empty() && it.sent.is_some_and(|sent| sent.position <= start));
        if service.input().is_none() || cursor.spec.scan.is_some() || !is_all_delivered || !has_nothing_in_flight {
            return false;
        }
        let mut position = start;
        while position < end
            && let Ok(Read::Frames(frames)) = cx.storage.read(service.log(), position, 0)
            && Entry::from_bytes(&frames[0].body).is_ok_and(|entry| !entry.is_for(flow.circuit))
        {
            position = frames[0].end();
        }
        if position == start {
            return false;
        }
        self.attached.entry(flow).and_modify(|sender| sender.next = sender.next.max(position));
        let progress = &mut self.cursors.existing_mut(flow).progress;
        progress.held.position = position;
        progress.delivered.position = position;
        self.cursors.note_progress(cx, flow);
        position >= end
    }
}
