//! Connecting receivers to their sources, following their health, and acknowledging what they have synced.
//!
//! Making room for one flow's credit may drop another's relay. So each function here ignores a flow that has no receiver.

use std::collections::BTreeSet;

use hourglass_model::operator::Input;
use hourglass_model::{CircuitId, FlowId, ProviderName};

use super::ServiceLayer;
use super::notices::{complete_engine_input, report_health, tell_engine};
use crate::context::Event;
use crate::flow::{Health, Refusal, Signal, Target};
use crate::receivers::{Acks, AfterRefusal, NextHop, OpenOptions};

/// Opens the flow from its cursor, if it is closed and there is a way to its source.
pub(super) fn connect(layer: &mut ServiceLayer, flow: FlowId) {
    let Some(receiver) = layer.receivers.get(flow) else { return };
    if let Some(target) = receiver.target() {
        let is_dormant = layer.fragments.get(flow.circuit).is_some_and(|fragment| fragment.is_dormant());
        if is_dormant || layer.stages.holds_back(&layer.catalog, flow.circuit, target) {
            return;
        }
    }
    match layer.receivers.next_hop(&mut layer.cx, flow) {
        NextHop::NotNow => {}
        NextHop::Unreachable => set_health(layer, flow, Health::Disconnected),
        NextHop::WouldLoop => take_refusal(layer, flow, Refusal::Rerouted),
        NextHop::Peer(peer, freed) => {
            let mut room = layer.room();
            let options = OpenOptions {
                credit: if room.has_room_to_receive(flow) { room.credit_among(0) } else { 0 },
                has_sender: layer.senders.is_attached(flow),
                is_reader_absent: layer.inboxes.is_reader_absent(flow.circuit),
            };
            layer.receivers.open(&mut layer.cx, flow, peer, freed, options);
        }
    }
}

pub(super) fn connect_circuit(layer: &mut ServiceLayer, circuit: CircuitId) {
    for flow in layer.receivers.flows_of(circuit) {
        connect(layer, flow);
    }
}

/// A new opening replaces the old one at the same peer. Any other old opening is closed, since a sender that is not told
/// keeps its fragment for as long as the link lasts.
pub(super) fn reconnect(layer: &mut ServiceLayer, flow: FlowId) {
    let old = layer.receivers.forget_connection(flow);
    connect(layer, flow);
    if let Some((peer, handle)) = old.filter(|(peer, _)| layer.receivers.peer_of(flow) != Some(peer)) {
        layer.cx.signal(&peer, Signal::Close { handle, finished: false });
    }
}

/// Looks up the next hop towards a provider, and opens its flows again if that has changed.
pub(super) fn route(
    layer: &mut ServiceLayer,
    origin: &ProviderName,
    next_hop: &dyn Fn(&ProviderName) -> Option<ProviderName>,
) {
    let hop = if *origin == layer.cx.me { Some(origin.clone()) } else { next_hop(origin) };
    for flow in layer.receivers.set_hop(origin, hop) {
        layer.receivers.close(&mut layer.cx, flow, false);
        connect(layer, flow);
    }
}

pub(super) fn on_link_down(layer: &mut ServiceLayer, peer: &ProviderName) {
    if !layer.cx.links.remove(peer) {
        return;
    }
    let sent_flows = layer.senders.remove_peer(peer);
    let received_flows = layer.receivers.remove_peer(peer);
    for flow in sent_flows {
        let was_flushing = layer.senders.detach(&mut layer.cx, flow).is_some_and(|sender| sender.owes_flushed());
        if was_flushing && layer.receivers.relay(flow).is_some() {
            layer.receivers.existing_mut(flow).abandon_flush(&mut layer.cx);
            reconnect(layer, flow);
        }
        layer.relays().on_sender_detached(flow, false);
    }
    layer.receivers.forget_hop(peer);
    for flow in received_flows {
        layer.receivers.forget_connection(flow);
        set_health(layer, flow, Health::Disconnected);
    }
}

/// The flow is closed, and its source or a relay will not serve it.
pub(super) fn take_refusal(layer: &mut ServiceLayer, flow: FlowId, refusal: Refusal) {
    match layer.receivers.back_off(&mut layer.cx, flow, refusal) {
        AfterRefusal::Nothing => {}
        AfterRefusal::SetHealth(health) => set_health(layer, flow, health),
        AfterRefusal::AbandonRelay => layer.relays().abandon(flow, refusal),
    }
}

pub(super) fn set_health(layer: &mut ServiceLayer, flow: FlowId, health: Health) {
    if !layer.receivers.get_mut(flow).is_some_and(|receiver| receiver.set_health(health)) {
        return;
    }
    if !layer.receivers[flow].is_sink() {
        return layer.relays().on_health_changed(flow);
    }
    layer.cx.emit(Event::FlowChanged(flow));
    report_health(layer, flow);
    let reach = |reachable| Input::Reachability { flow: flow.number, reachable };
    match health {
        // A stage may be opened before its own assignment has arrived, and has not ended for that.
        Health::Refused(Refusal::Missing) if !layer.receivers[flow].spec().is_from_producer() => {
            tell_engine(layer, flow, reach(false))
        }
        Health::Connecting | Health::Disconnected | Health::Refused(Refusal::Moved(_)) => {
            tell_engine(layer, flow, reach(false))
        }
        Health::Connected => tell_engine(layer, flow, reach(true)),
        Health::Refused(_) | Health::Complete | Health::Retired => complete_engine_input(layer, flow),
    }
    if let (Health::Refused(_), Some(log)) = (health, layer.receivers[flow].log(&layer.catalog, &layer.inboxes)) {
        await_commit(layer, flow, layer.cx.storage.head(log));
    }
}

/// Closes a flow for good, if its last step has come. Call it once that step is synced.
pub(super) fn close_if_finished(layer: &mut ServiceLayer, flow: FlowId) {
    if let Some((health, offset)) = layer.receivers.get(flow).and_then(|receiver| receiver.finished()) {
        await_commit(layer, flow, offset);
        layer.receivers.close(&mut layer.cx, flow, true);
        set_health(layer, flow, health);
    }
}

/// A flow into an operator is not over until the operator has committed its input through `offset`.
fn await_commit(layer: &mut ServiceLayer, flow: FlowId, offset: u64) {
    if let Some(Target::Operator { service, .. }) = layer.receivers[flow].target()
        && let Some(operator) = layer.catalog.get(service).filter(|operator| operator.committed_offset() < offset)
        // Its input is freed, uncommitted, when its last circuit goes.
        && operator.input().is_some_and(|input| layer.cx.storage.base(input) < offset)
    {
        layer.receivers.drain_until(operator.name(), flow, offset);
    }
}

/// Acknowledges the flows whose progress has reached the disk.
pub(super) fn acknowledge_synced(layer: &mut ServiceLayer) {
    let synced = layer.receivers.take_synced(&layer.cx);
    acknowledge(layer, synced.to_acknowledge, true);
    for flow in synced.finished {
        close_if_finished(layer, flow);
    }
}

/// If a room check is due, gives credit and overdue notices to the flows that were blocked.
pub(super) fn retry_blocked(layer: &mut ServiceLayer) {
    if !layer.cx.take_room_check() {
        return;
    }
    let blocked = layer.receivers.take_blocked();
    for flow in blocked.iter().copied() {
        // The manager has been told that the flow is only disconnected, for as long as its gap could not be written.
        let is_refused = layer.receivers.get(flow).is_some_and(|receiver| receiver.unreported_refusal().is_some());
        if is_refused && !layer.cx.storage.is_failing() {
            layer.cx.emit(Event::FlowChanged(flow));
        }
        report_health(layer, flow);
        // A store's provider is told once nobody reads the flow, so that storing does not stop for it.
        if layer.room().awaits_reader(flow) && layer.inboxes.note_waiting_for_reader(&layer.cx, flow.circuit) {
            reconnect(layer, flow);
        }
    }
    acknowledge(layer, blocked, false);
}

/// Without `always`, only the flows that get new credit are acknowledged.
fn acknowledge(layer: &mut ServiceLayer, flows: BTreeSet<FlowId>, always: bool) {
    let mut acks = Acks::default();
    let draining_sources = layer.receivers.count_sources_with_backlog(&flows);
    for flow in flows {
        let has_backlog = layer.receivers.get(flow).is_some_and(|receiver| receiver.behind() > 0);
        let mut room = layer.room();
        let has_room = room.has_room_to_receive(flow);
        let window = room.credit_among(if has_backlog { draining_sources } else { 0 });
        layer.receivers.acknowledge(&mut layer.cx, &mut acks, flow, has_room.then_some(window), always);
    }
    acks.send(&mut layer.cx);
}
