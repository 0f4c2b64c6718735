//! Answering a receiver that opens a flow here, at the flow's source or at a relay on its way.

use hourglass_link::Lane;
use hourglass_model::ProviderName;
use hourglass_model::entry::GapReason;
use hourglass_model::operator::Input;

use super::ServiceLayer;
use super::connection::{connect, reconnect};
use super::fencing::{check_token, clear_outdated};
use super::notices::report_rollback_before_end;
use super::removal::{drop_vanished_fragment, may_read, remove_receiver};
use crate::context::Event;
use crate::flow::{Change, IfFreed, Open, Refusal, SETUP_LIMIT, STRAGGLER_LIMIT, Step, Stop};
use crate::senders::SourceState;
use crate::stages::MoveState;

/// The peer is linked.
pub(super) fn on_open(layer: &mut ServiceLayer, peer: &ProviderName, open: Open) -> Result<(), Refusal> {
    let flow = open.spec.id;
    check_token(layer, &open.spec)?;
    // A relay with nobody downstream may no longer be on the flow's way, so it must not take the flow from another peer.
    if !open.attended && layer.senders.is_attached_elsewhere(flow, peer) {
        if layer.senders.cursors().get(flow).is_some_and(|cursor| cursor.spec().fencing_token < open.spec.fencing_token)
        {
            layer.cx.emit(Event::Superseded(Box::new(open.spec)));
        }
        return Err(Refusal::Rerouted);
    }
    clear_outdated(layer, &open.spec);
    if open.spec.source.provider == layer.cx.me {
        open_at_source(layer, peer, open)
    } else {
        open_at_relay(layer, peer, open)
    }
}

fn open_at_source(layer: &mut ServiceLayer, peer: &ProviderName, mut open: Open) -> Result<(), Refusal> {
    let flow = open.spec.id;
    let name = open.spec.source.service.clone();
    let age = layer.cx.now.time.since(open.birth.time);
    // A delayed heartbeat may overstate a circuit's age, and a range must rather end late than early.
    let creation_is_now = open.setting_up && age < SETUP_LIMIT;
    // A set-up goes on without a producer that is slow, but never without a stage.
    open.setting_up &= !open.spec.is_from_producer() || age < STRAGGLER_LIMIT;
    // A replaced manager's new circuit may arrive before its answer that the old one of that name is gone.
    if !layer.senders.cursors().contains(flow)
        && let Some(namesake) = layer.fragments.replaced_namesake(flow.circuit, &open.spec.owner)
    {
        drop_vanished_fragment(layer, namesake);
    }
    layer.senders.resume(&mut layer.cx, &name, flow);
    if layer.senders.cursors().get(flow).is_some_and(|cursor| cursor.is_retired()) {
        if let Some(mark) = open.cursor.mark() {
            layer.senders.open_retired(&mut layer.cx, peer, &open, mark);
            return Ok(());
        }
        layer.senders.remove_cursor(&mut layer.cx, &mut layer.catalog, flow);
    }
    check_source(layer, &open)?;
    if open.spec.stop == Stop::AtHead {
        if layer.senders.cursors().get(flow).is_none_or(|cursor| cursor.stop().is_none()) {
            report_rollback_before_end(layer, &open)?;
        }
        layer.step_engine(&name, &Input::Finish);
    }

    let tenant = layer.stages.tenants().get(flow.circuit, &name);
    let source = SourceState {
        lost_state: tenant.filter(|tenant| tenant.may_have_lost_state(&layer.cx)).map(|_| GapReason::Diverged),
        early_gap: tenant.and_then(|tenant| tenant.early_gap()),
        has_early_history_gap: tenant.is_some_and(|tenant| tenant.has_early_history_gap()),
        is_busy: layer.stages.engines().is_busy(&name),
        creation_is_now,
    };
    if tenant.is_some_and(|tenant| tenant.awaits_reader()) {
        layer.stages.note_reader(&mut layer.cx, flow.circuit, &name);
    }
    layer.fragments.join(flow.circuit, &open.spec.owner, layer.cx.now.time);
    layer.senders.open(&mut layer.cx, layer.catalog.existing_mut(&name), source, peer, open);
    Ok(())
}

/// Checks that the opening's source exists, and can serve it.
fn check_source(layer: &ServiceLayer, open: &Open) -> Result<(), Refusal> {
    let spec = &open.spec;
    let service = layer.catalog.get(&spec.source.service).ok_or(Refusal::Missing)?;
    if !may_read(layer, service, spec) {
        // To a circuit whose assignment is still on its way, a shared stage is not here yet.
        return Err(if service.is_shared() { Refusal::Missing } else { Refusal::NotAllowed });
    }
    if service.is_snapshot() && !layer.stages.is_sending_snapshot(spec) {
        return Err(Refusal::Rerouted);
    }
    if let Some(tenant) = layer.stages.tenants().get(spec.id.circuit, service.name()) {
        if let Some(arrival) = tenant.arrival().filter(|arrival| spec.fencing_token <= *arrival) {
            return Err(Refusal::Moved(arrival.saturating_add(1)));
        }
        // The receiver had everything, closed this flow for the new copy's, and then lost the record of that in a crash.
        if matches!(tenant.move_state(), MoveState::Sealed(_)) && !layer.senders.cursors().contains(spec.id) {
            return Err(Refusal::Rerouted);
        }
        // A crash would take the cursor, and other circuits' outputs would then be freed from where the receiver stands.
        if tenant.awaits_reader() && service.is_shared() && layer.cx.storage.is_failing() {
            return Err(Refusal::Rerouted);
        }
    }
    if open.freed == IfFreed::Refuse && layer.senders.is_next_item_only_at_relay(&layer.cx, service, open) {
        return Err(Refusal::OnlyAtRelay);
    }
    Ok(())
}

fn open_at_relay(layer: &mut ServiceLayer, peer: &ProviderName, open: Open) -> Result<(), Refusal> {
    let flow = open.spec.id;
    if !layer.cx.policy.relays || open.spec.sink == layer.cx.me {
        return Err(Refusal::Rerouted);
    }
    let is_for_sink = *peer == open.spec.sink;
    let usable_log = layer.receivers.get(flow).and_then(|relay| relay.log_for(&mut layer.cx.storage, &open));
    if open.freed == IfFreed::Seek {
        let has_next_step = usable_log.is_some_and(|log| layer.cx.storage.head(log) > open.cursor.steps);
        if !has_next_step || layer.senders.is_attached_elsewhere(flow, peer) {
            return Err(Refusal::Rerouted);
        }
    }
    layer.senders.attach_relay(&mut layer.cx, peer, &open);
    if usable_log.is_some() {
        resume_relay(layer, &open, is_for_sink);
    } else {
        if layer.receivers.get(flow).is_some() {
            remove_receiver(layer, flow, false);
        }
        layer.fragments.join(flow.circuit, &open.spec.owner, layer.cx.now.time);
        layer.receivers.add_relay(&mut layer.cx, open, is_for_sink);
        connect(layer, flow);
    }
    // Connecting may have found that the relay would make a loop, and dropped it.
    if let Some(relay) = layer.receivers.get(flow) {
        relay.save(&mut layer.cx);
    }
    layer.relays().send_flushed_if_due(flow);
    Ok(())
}

fn resume_relay(layer: &mut ServiceLayer, open: &Open, is_for_sink: bool) {
    let flow = open.spec.id;
    let relay = layer.receivers.existing_mut(flow);
    let beginning = relay.beginning_for(open);
    if relay.reopen_relay(open, is_for_sink) {
        reconnect(layer, flow);
    }
    if let Some(to) = beginning {
        layer.senders.send_step_to(&mut layer.cx, Lane::Control, Step { to, behind: 0, change: Change::Began }, flow);
    }
    connect(layer, flow);
    layer.relays().pass_on_reach(flow);
    layer.relays().pass_on_unjudged(flow);
    layer.senders.wake(flow);
}
