//! Removing flows, services, stages and whole fragments from every owner that has a part in them.

use hourglass_model::operator::Input;
use hourglass_model::{CircuitId, FlowId, ServiceName};

use super::ServiceLayer;
use super::notices::tell_engine;
use crate::catalog::Service;
use crate::context::Effect;
use crate::flow::{FlowSpec, Refusal};
use crate::fragments::ManagerSetback;

/// The flow has a receiver. With `is_finished`, its source is told that nothing more is owed.
pub(super) fn remove_receiver(layer: &mut ServiceLayer, flow: FlowId, is_finished: bool) {
    tell_engine(layer, flow, Input::Gone { flow: flow.number });
    let receiver = layer.receivers.remove(&mut layer.cx, flow, is_finished);
    let Some(name) = receiver.service() else { return };
    layer.catalog.check_soon(name, layer.cx.now.time);
    // An application's operator that is on no circuit any more has no use for its unread input.
    if let Some(input) =
        layer.catalog.listed(name).and_then(Service::input).filter(|_| !layer.receivers.has_inputs(name))
    {
        layer.cx.storage.trim(input, u64::MAX);
    }
}

pub(super) fn may_read(layer: &ServiceLayer, service: &Service, spec: &FlowSpec) -> bool {
    layer.stages.tenants().belongs_to(service.name(), spec.id.circuit)
        || layer.catalog.allows(&layer.cx.me, service, spec)
}

/// Cuts off the flows that a service no longer allows.
pub(super) fn enforce_allow(layer: &mut ServiceLayer, name: &ServiceName) {
    for flow in layer.senders.cursors().flows_of_service(name) {
        if !may_read(layer, &layer.catalog[name], layer.senders.cursors()[flow].spec()) {
            layer.senders.cut_off(&mut layer.cx, &mut layer.catalog, flow, Refusal::NotAllowed);
        }
    }
}

pub(super) fn end_service(layer: &mut ServiceLayer, name: &ServiceName) {
    if layer.catalog.end(&mut layer.cx, name) {
        layer.senders.resume_recipients(&mut layer.cx, name, None);
        layer.senders.wake_readers_of(name);
    }
}

/// Does nothing if the service does not exist.
pub(super) fn remove_service(layer: &mut ServiceLayer, name: &ServiceName) {
    layer.senders.forget_service(&mut layer.cx, name);
    layer.stages.forget_service(&mut layer.cx, name);
    layer.catalog.remove(&mut layer.cx, name);
}

/// Removes a circuit's flows into and out of a service.
pub(super) fn remove_flows_at(layer: &mut ServiceLayer, circuit: CircuitId, name: &ServiceName, is_finished: bool) {
    for flow in layer.receivers.flows_into(circuit, name) {
        remove_receiver(layer, flow, is_finished);
    }
    for flow in layer.senders.cursors().flows_of_service(name).into_iter().filter(|flow| flow.circuit == circuit) {
        layer.senders.cut_off(&mut layer.cx, &mut layer.catalog, flow, Refusal::Rerouted);
    }
}

pub(super) fn remove_snapshot(layer: &mut ServiceLayer, circuit: CircuitId, snapshot: &ServiceName) {
    remove_flows_at(layer, circuit, snapshot, true);
    remove_service(layer, snapshot);
}

/// Takes a stage away from a circuit that goes on. The stage's sources are not told that nothing more is owed.
pub(super) fn evict_stage(layer: &mut ServiceLayer, circuit: CircuitId, name: &ServiceName, plan_version: u64) {
    layer.stages.note_eviction(&layer.cx, circuit, plan_version);
    layer.stages.stop_engine(&mut layer.cx, name);
    remove_flows_at(layer, circuit, name, false);
    remove_tenant(layer, circuit, name);
    layer.cx.add_effect(Effect::FlowEndRemoved(circuit));
}

/// The stage goes with its last tenant. But a store that has had any items stays for replay, as a producer that has ended.
fn remove_tenant(layer: &mut ServiceLayer, circuit: CircuitId, name: &ServiceName) {
    let snapshot = layer.stages.remove_tenant(&mut layer.cx, circuit, name);
    remove_snapshot(layer, circuit, &snapshot);
    let Some(service) = layer.catalog.get(name) else { return };
    if layer.stages.tenants().circuits_of(name).next().is_some() {
        layer.senders.save_cursors(&mut layer.cx, &layer.catalog);
        layer.senders.cursors().trim_delivered(&mut layer.cx, &layer.catalog, name);
    } else if service.kind().is_private() || layer.cx.storage.head(service.log()) == 0 {
        remove_service(layer, name);
    } else {
        end_service(layer, name);
    }
}

fn cursors_of(layer: &ServiceLayer, circuit: CircuitId) -> Vec<FlowId> {
    layer.senders.cursors().of_circuit(circuit).map(|cursor| cursor.spec().id).collect()
}

/// Removes all that this provider has of a circuit. With `is_finished`, the sources are told that nothing more is owed.
pub(super) fn drop_fragment(layer: &mut ServiceLayer, circuit: CircuitId, is_finished: bool) {
    let stages = layer.stages.tenants().stages_of(circuit);
    for name in &stages {
        layer.stages.stop_engine(&mut layer.cx, name);
    }
    for flow in layer.senders.attached_flows_of(circuit) {
        layer.senders.refuse(&mut layer.cx, flow, Refusal::Rerouted);
    }
    for flow in layer.receivers.flows_of(circuit) {
        remove_receiver(layer, flow, is_finished);
    }
    for flow in cursors_of(layer, circuit) {
        layer.senders.remove_cursor(&mut layer.cx, &mut layer.catalog, flow);
    }
    for name in &stages {
        remove_tenant(layer, circuit, name);
    }
    layer.fragments.remove(circuit);
}

/// Removes the fragment of a circuit that may not have been deleted on purpose, and keeps its undelivered items for a
/// while. Sources further up are not told that nothing more is owed. They ask the manager, and then do the same.
pub(super) fn drop_vanished_fragment(layer: &mut ServiceLayer, circuit: CircuitId) {
    let fragment = layer.fragments.get(circuit).expect("the caller has found the fragment");
    let setback = fragment.manager_setback();
    let is_revoked = fragment.is_manager_revoked();
    for cursor in layer.senders.cursors().of_circuit(circuit) {
        // A retired flow's service is gone.
        let Some(service) = layer.catalog.get_mut(&cursor.spec().source.service) else { continue };
        let flow = cursor.vanishing();
        service.keep_for_successor(&mut layer.cx, &flow, setback);
        service.remember_delivery(&mut layer.cx, &flow, is_revoked);
        if setback == Some(ManagerSetback::Replaced) || is_revoked {
            service.remember_predecessor(&mut layer.cx, &flow);
        }
    }
    drop_fragment(layer, circuit, false);
}

/// Stops a dormant fragment's flows, and drops its relays' caches. Its stages and their cursors stay. Without those, a
/// manager that came back would get items twice, or miss the items that an operator had yet to read.
///
/// With `has_waited_a_day`, a circuit that has a short lease or no buffer is owed nothing more.
pub(super) fn put_to_sleep(layer: &mut ServiceLayer, circuit: CircuitId, has_waited_a_day: bool) {
    for flow in layer.receivers.flows_of(circuit) {
        let receiver = &layer.receivers[flow];
        let has_lapsed = has_waited_a_day && receiver.spec().has_short_lease;
        if receiver.is_sink() {
            layer.receivers.close(&mut layer.cx, flow, false);
        } else if !layer.senders.is_attached(flow) && (has_lapsed || receiver.is_cache(&layer.cx.storage)) {
            remove_receiver(layer, flow, false);
        }
    }
    for flow in cursors_of(layer, circuit) {
        let spec = layer.senders.cursors()[flow].spec();
        if has_waited_a_day && (spec.has_short_lease || !spec.is_buffered()) && !layer.senders.is_attached(flow) {
            layer.senders.remove_cursor(&mut layer.cx, &mut layer.catalog, flow);
        }
    }
}
