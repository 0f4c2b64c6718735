//! What a sink tells a circuit beside its items: gaps, and producers that come and go.

use hourglass_model::entry::{Entry, Gap, GapReason, NoticeEvent, Recipients};
use hourglass_model::operator::Input;
use hourglass_model::{CircuitId, FlowId};

use super::ServiceLayer;
use crate::catalog::ServiceRole;
use crate::flow::{Open, Refusal, Target, gap_notice};
use crate::receivers::{DueNotice, Receiver};

/// Gives the circuit the notices that it is owed for the health of one of its flows.
pub(super) fn report_health(layer: &mut ServiceLayer, flow: FlowId) {
    while let Some(due) = layer.receivers.next_due_notice(&mut layer.cx, flow) {
        match due {
            DueNotice::Gap(reason) => return report_gap(layer, flow, Gap::new(None, reason)),
            DueNotice::Presence(Some(event)) => notify(layer, flow, event),
            DueNotice::Presence(None) => {}
        }
    }
}

/// The flow ends here.
pub(super) fn report_gap(layer: &mut ServiceLayer, flow: FlowId, gap: Gap) {
    if layer.receivers.note_gap(&mut layer.cx, flow, gap) {
        if let Some(name) = layer.receivers[flow].service() {
            layer.stages.note_gap_received(&mut layer.cx, &layer.catalog, flow.circuit, name, gap);
        }
        write_notice(layer, flow, NoticeEvent::Gap(gap));
    }
}

/// Writes a notice that only a circuit with `notify` wants. The flow ends here.
pub(super) fn notify(layer: &mut ServiceLayer, flow: FlowId, event: NoticeEvent) {
    if layer.receivers[flow].spec().notify {
        write_notice(layer, flow, event);
    }
}

fn write_notice(layer: &mut ServiceLayer, flow: FlowId, event: NoticeEvent) {
    let receiver = &layer.receivers[flow];
    let Some(log) = receiver.log(&layer.catalog, &layer.inboxes) else { return };
    let entry = Entry::notice(Some(receiver.spec().source.clone()), event);
    match receiver.target().cloned().expect("a relay's log holds steps, and never a notice") {
        Target::Operator { service, input } => {
            let recipients = Recipients { circuits: vec![flow.circuit], input };
            layer.outputs().append_input(&service, &Entry { recipients: Some(recipients), ..entry });
        }
        Target::Stage(service) | Target::Engine { service, .. } => layer.outputs().append(&service, &entry),
        Target::Snapshot(_) => layer.cx.append(log, &entry),
        Target::Consumer => {
            layer.cx.append(log, &entry);
            count_gap(layer, flow.circuit, &entry);
        }
    }
}

/// Call with each entry that is appended to a consumer's log.
pub(super) fn count_gap(layer: &mut ServiceLayer, circuit: CircuitId, entry: &Entry) {
    if entry.run().is_none() {
        let is_lossless =
            layer.receivers.of_circuit(circuit).next().is_none_or(|receiver| receiver.spec().is_buffered());
        let name = layer.fragments.get(circuit).and_then(|fragment| fragment.owner().name.as_deref());
        layer.inboxes.count_gap(&mut layer.cx, circuit, name, entry, is_lossless);
    }
}

/// Gives an input to the query engine that a flow leads into, if it leads into one.
pub(super) fn tell_engine(layer: &mut ServiceLayer, flow: FlowId, input: Input) {
    if let Some(Target::Engine { service, .. }) = layer.receivers.get(flow).and_then(Receiver::target) {
        let name = service.clone();
        layer.step_engine(&name, &input);
    }
}

/// Tells a flow's engine that the flow will give no more.
pub(super) fn complete_engine_input(layer: &mut ServiceLayer, flow: FlowId) {
    tell_engine(layer, flow, Input::Ended { flow: flow.number });
    tell_engine(layer, flow, Input::Complete { flow: flow.number });
}

/// Puts a gap into the log of each producer and each stage, since a rollback may have lost their items. Every circuit
/// that reads past that place gets it. Returns whether there is any producer.
pub(super) fn report_rollback(layer: &mut ServiceLayer, reason: GapReason) -> bool {
    let producers =
        layer.catalog.names_where(|it| it.offer().role == ServiceRole::Producer && !it.name().is_reserved());
    for name in &producers {
        layer.catalog.existing_mut(name).note_rollback_notice(&layer.cx);
        let notice = gap_notice(Some(layer.cx.endpoint_of(name)), reason);
        layer.outputs().append_notice_among_items(name, &notice);
    }

    // A stage may have lost input that its source will not send again, and neither of its neighbours could tell.
    let stages = layer.stages.tenants().iter().filter(|it| it.owner().manager != layer.cx.me && !it.is_arriving());
    let stages = stages.filter(|tenant| layer.catalog.contains(tenant.stage()));
    for (circuit, name) in Vec::from_iter(stages.map(|tenant| (tenant.circuit(), tenant.stage().clone()))) {
        let notice = gap_notice(None, GapReason::Diverged);
        let notice = if layer.stages.is_module(&name) { notice.only_for(circuit) } else { notice };
        layer.outputs().append(&name, &notice);
    }
    let into_operators = layer.receivers.iter().filter(|it| it.service().is_some_and(|name| !name.is_reserved()));
    let unfinished = into_operators.filter(|it| it.spec().ends_away_from_manager() && it.finished().is_none());
    for flow in Vec::from_iter(unfinished.map(|receiver| receiver.spec().id)) {
        report_gap(layer, flow, Gap::new(None, GapReason::Diverged));
    }
    !producers.is_empty()
}

/// Call before a flow is ended at the head of its stage's log. The manager may have found the stage's input complete
/// before a rollback here took some of it back.
pub(super) fn report_rollback_before_end(layer: &mut ServiceLayer, open: &Open) -> Result<(), Refusal> {
    let was_rolled_back = layer.cx.setbacks.last_rollback().is_some_and(|rollback| open.birth.time <= rollback.at);
    if !was_rolled_back || open.spec.is_from_producer() || open.spec.owner.manager == layer.cx.me {
        return Ok(());
    }
    if layer.cx.storage.is_failing() {
        return Err(Refusal::Rerouted);
    }
    let name = &open.spec.source.service;
    let gap = gap_notice(None, GapReason::Diverged);
    if layer.catalog[name].input().is_some() {
        layer.outputs().append_notice_among_items(name, &gap.only_for(open.spec.id.circuit));
    } else {
        layer.outputs().append(name, &gap);
    }
    Ok(())
}
