//! The work that time brings on: expiring services, running stages, advancing moves, and checking fragments.

use std::collections::BTreeMap;

use hourglass_model::time::Time;
use hourglass_model::{CircuitId, ProviderName, ServiceName};

use super::ServiceLayer;
use super::connection::{connect_circuit, reconnect};
use super::removal::{drop_vanished_fragment, end_service, put_to_sleep, remove_service};
use crate::budget::OUTPUT_RETRY;
use crate::catalog::{Catalog, Expiry};
use crate::context::{Context, Event};
use crate::fragments::{Occupancy, Verdict};
use crate::senders::SendCursor;
use crate::stages::{MoveProgress, Readiness};

/// Ends a service whose lease has lapsed, frees its expired items, and deletes it once it has ended and expired.
pub(super) fn check_service(layer: &mut ServiceLayer, name: &ServiceName) {
    if layer.catalog[name].has_lapsed(layer.cx.now.time) {
        tracing::info!(service = %name, "a service's lease lapsed");
        end_service(layer, name);
    }
    layer.catalog.existing_mut(name).release_holds_for_revoked(&mut layer.cx);
    let mut room = layer.room();
    room.expire_items(name, false);
    let extension = room.retention_extension();
    if layer.catalog[name].is_snapshot() {
        return;
    }
    // Every flow must be open, so that it can be told. One that is away would take a missing service for a wiped one.
    // An operator stays for as long as it is on a circuit.
    let is_unneeded = |cx: &Context, catalog: &Catalog| {
        let head = cx.storage.head(catalog[name].log());
        let has_had_all = |cursor: &SendCursor| {
            let knows_of_end = layer.senders.get(cursor.spec().id).is_some_and(|sender| sender.has_sent_ended());
            knows_of_end && cursor.delivered() >= head && cursor.spec().is_from_producer()
        };
        !layer.receivers.has_inputs(name) && layer.senders.cursors().of_service(name).all(has_had_all)
    };
    match layer.catalog.check_expiry(&mut layer.cx, name, extension, is_unneeded) {
        Expiry::Keep => {}
        // A `match="one"` need not wait for that, and looks for another producer.
        Expiry::Overdue => layer.senders.retire_flows(&mut layer.cx, name, |spec| spec.is_sole),
        Expiry::Delete => remove_service(layer, name),
    }
}

pub(super) fn run_engines(layer: &mut ServiceLayer) {
    for name in layer.stages.take_due_engines(layer.cx.now.time) {
        let has_room = !layer.cx.storage.is_failing()
            && layer.room().has_room_for_output(&name)
            && layer.stages.engines().has_room_to_sort(&mut layer.cx, &name);
        if has_room {
            let (stages, mut out) = layer.stages_and_outputs();
            stages.tick_engine(&mut out, &name);
        } else {
            layer.stages.schedule_engine(&name, layer.cx.now.time + OUTPUT_RETRY);
        }
    }
}

pub(super) fn run_modules(layer: &mut ServiceLayer) {
    for name in layer.stages.take_due_modules(layer.cx.now.time) {
        let again = run_module(layer, &name);
        layer.stages.schedule_module(&name, again);
    }
}

/// Returns when to go on.
fn run_module(layer: &mut ServiceLayer, name: &ServiceName) -> Time {
    let now = layer.cx.now.time;
    match layer.stage(name).map_or(Readiness::Later(Time::NEVER), |mut stage| stage.prepare_module()) {
        Readiness::Later(time) => return time,
        Readiness::CodeLoaded(circuits) => {
            for circuit in circuits {
                connect_circuit(layer, circuit);
            }
            return now;
        }
        Readiness::NewInput if !has_room_for_module(layer, name) => return now + OUTPUT_RETRY,
        Readiness::NewInput | Readiness::Replay => {}
    }
    let (again, committed) = layer.stage(name).expect("the module has just been prepared").run_module();
    if let Some(offset) = committed {
        layer.receivers.note_commit(&mut layer.cx, name, offset);
    }
    again
}

fn has_room_for_module(layer: &mut ServiceLayer, name: &ServiceName) -> bool {
    // One slow consumer of a shared module must not stop it for the others, short of the buffer's limit.
    let is_shared = layer.catalog[name].is_shared();
    !layer.cx.storage.is_failing()
        && (layer.room().has_room_for_output(name) || (is_shared && layer.room().make_room_for(name, 0).is_ok()))
}

pub(super) fn advance_moves(layer: &mut ServiceLayer) {
    let is_report_due = layer.stages.begin_move_check(layer.cx.now.time);
    for (circuit, name) in layer.stages.tenants().moving().clone() {
        while !layer.cx.storage.is_failing() && advance_move(layer, circuit, &name) {}
        if is_report_due && let Some((mut stage, receivers)) = layer.stage_and_receivers(&name) {
            stage.report_move_progress(circuit, receivers);
        }
    }
}

/// Returns whether the stage has gone on to its next state.
fn advance_move(layer: &mut ServiceLayer, circuit: CircuitId, name: &ServiceName) -> bool {
    let Some((mut stage, receivers)) = layer.stage_and_receivers(name) else { return false };
    match stage.advance_move(circuit, receivers) {
        MoveProgress::Advanced => true,
        MoveProgress::Waiting => false,
        MoveProgress::ReadyToFreeze => {
            let inputs = layer.receivers.flows_into(circuit, name);
            let relayed = Vec::from_iter(inputs.iter().copied().filter(|flow| layer.receivers.awaits_relay(*flow)));
            for flow in &relayed {
                if layer.receivers.existing_mut(*flow).set_flushing(true) {
                    reconnect(layer, *flow);
                }
            }
            if !relayed.is_empty() {
                return false;
            }
            for flow in inputs {
                layer.receivers.close(&mut layer.cx, flow, false);
            }
            layer.stage(name).expect("the stage has just been advanced").freeze(circuit);
            true
        }
    }
}

pub(super) fn check_fragments(layer: &mut ServiceLayer) {
    let mut inquiries: BTreeMap<ProviderName, Vec<CircuitId>> = BTreeMap::new();
    for circuit in layer.fragments.take_due(layer.cx.now.time) {
        let manager =
            layer.fragments.get(circuit).expect("only a fragment that exists has a timer").owner().manager.clone();
        let occupancy = occupancy_of(layer, circuit, &manager);
        let verdict = layer.fragments.check(&layer.cx, circuit, occupancy);
        if !matches!(verdict, Verdict::Nothing | Verdict::Drop) {
            inquiries.entry(manager).or_default().push(circuit);
        }
        match verdict {
            Verdict::Nothing | Verdict::Inquire => {}
            Verdict::InquireAndSleep { has_waited_a_day } => put_to_sleep(layer, circuit, has_waited_a_day),
            Verdict::InquireAndDrop | Verdict::Drop => drop_vanished_fragment(layer, circuit),
        }
    }
    for (manager, circuits) in inquiries {
        layer.cx.emit(Event::Inquire { manager, circuits });
    }
}

/// A flow that has a sender would be closed by its receiver. Anything else can be ended only by the manager itself.
pub(super) fn occupancy_of(layer: &ServiceLayer, circuit: CircuitId, manager: &ProviderName) -> Occupancy {
    let is_managed_elsewhere = *manager != layer.cx.me;
    let is_closed = |flow| !layer.senders.is_attached(flow);
    let stages = layer.stages.tenants().of_circuit(circuit).map(|_| is_managed_elsewhere);
    let cursors = layer.senders.cursors().of_circuit(circuit).map(|cursor| is_closed(cursor.spec().id));
    let receivers = layer.receivers.of_circuit(circuit);
    let receivers = receivers.map(|it| if it.is_sink() { is_managed_elsewhere } else { is_closed(it.spec().id) });
    let mut are_unattended = stages.chain(cursors).chain(receivers).peekable();
    if are_unattended.peek().is_none() {
        Occupancy::Empty
    } else if are_unattended.any(|is_unattended| is_unattended) {
        Occupancy::Unattended
    } else {
        Occupancy::Attended
    }
}
