//! Carrying out a manager's assignment: its stages first, and then the flows into them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_model::operator::Input;
use hourglass_model::{CircuitId, FlowId, ServiceName};

use super::ServiceLayer;
use super::connection::{close_if_finished, connect, reconnect};
use super::fencing::{check_token, clear_outdated};
use super::notices::{report_health, tell_engine};
use super::removal::{enforce_allow, evict_stage, remove_flows_at, remove_receiver, remove_snapshot};
use crate::assignment::{AttachError, Attachment, FragmentSpec, StageSpec};
use crate::catalog::ServiceRole;
use crate::flow::{Birth, FlowSpec, Health, Refusal, Target};
use crate::receivers::ReceiverProgress;
use crate::stages::MoveState;

/// A move that began before a rollback is over or called off within this time after it.
const TIME_TO_END_MOVES: Duration = Duration::from_secs(60);

/// The cursors that have arrived with a stage, by the numbers of their flows.
type Cursors = Vec<(u64, ReceiverProgress)>;

/// Does all that it can, and returns the first thing that it could not.
pub(super) fn carry_out(layer: &mut ServiceLayer, mut assignment: FragmentSpec) -> Result<(), AttachError> {
    let circuit = assignment.circuit;
    layer.stages.check_is_current(&layer.cx, &assignment)?;
    if let Some(wanted) = &assignment.stages {
        for name in layer.stages.unwanted(circuit, wanted) {
            evict_stage(layer, circuit, &name, assignment.plan_version);
        }
        if (assignment.is_provisional || layer.cx.was_rolled_back_recently()) && !assignment.is_complete {
            drop_replaced_producers(layer, circuit, &assignment.flows);
        }
    }

    let mut outcome = Ok(());
    let mut arrived_cursors = BTreeMap::new();
    let stages = assignment.stages.take().unwrap_or_default();
    for spec in &stages {
        match place_stage(layer, &assignment, spec) {
            Ok(cursors) => {
                arrived_cursors.extend(cursors.into_iter().map(|(flow, cursor)| (flow, (&spec.service, cursor))))
            }
            Err(error) => outcome = outcome.and(Err(error)),
        }
    }
    let FragmentSpec { owner, birth, flows, running, .. } = assignment;
    for attachment in flows.into_iter().filter(|it| it.spec.id.circuit == circuit && it.spec.owner == owner) {
        let flow = attachment.spec.id;
        let progress = arrived_cursors.remove(&flow.number).map(|(_, progress)| progress);
        let has_finished = progress.as_ref().is_some_and(ReceiverProgress::has_finished);
        outcome = outcome.and(attach(layer, attachment, birth, running, progress));
        if has_finished {
            close_if_finished(layer, flow);
        }
    }
    for (flow, (name, _)) in arrived_cursors {
        layer.step_engine(name, &Input::Gone { flow });
    }

    // A manager that was restored together with this provider knows no more than this provider does.
    let can_confirm = !(assignment.is_provisional && owner.manager == layer.cx.me);
    for spec in stages.iter().filter(|spec| can_confirm && spec.leaves_by().is_none()) {
        if layer.stages.confirm(&mut layer.cx, circuit, &spec.service) {
            for flow in layer.receivers.flows_into(circuit, &spec.service) {
                connect(layer, flow);
            }
        }
    }
    if assignment.is_complete {
        close_unfinished_inputs(layer, circuit);
    }
    outcome
}

/// After a rollback, here or at the manager, this provider may be reading a producer that a `match="one"` has replaced.
fn drop_replaced_producers(layer: &mut ServiceLayer, circuit: CircuitId, assigned: &[Attachment]) {
    let assigned = BTreeSet::from_iter(assigned.iter().map(|attachment| attachment.spec.id));
    for flow in layer.receivers.flows_of(circuit).into_iter().filter(|flow| !assigned.contains(flow)) {
        let receiver = &layer.receivers[flow];
        if receiver.is_sink() && receiver.spec().is_sole && receiver.spec().is_from_producer() {
            remove_receiver(layer, flow, false);
        }
    }
}

/// Creates a stage, or brings it up to date.
fn place_stage(layer: &mut ServiceLayer, assignment: &FragmentSpec, spec: &StageSpec) -> Result<Cursors, AttachError> {
    let circuit = assignment.circuit;
    let name = &spec.service;
    if spec.arrives_by().is_none()
        && layer.stages.tenants().get(circuit, name).is_some_and(|tenant| tenant.is_incomplete())
    {
        evict_stage(layer, circuit, name, 0);
    }
    let is_new = layer.stages.tenants().get(circuit, name).is_none();
    if is_new {
        if !layer.fragments.may_join(circuit, &assignment.owner) {
            return Err(AttachError::NoTarget);
        }
        let (stages, mut out) = layer.stages_and_outputs();
        stages.install(&mut out, circuit, &assignment.owner, spec, assignment.running)?;
        layer.fragments.join(circuit, &assignment.owner, layer.cx.now.time);
    }
    if let Some(store) = layer.catalog.get_mut(name).filter(|service| !service.kind().is_private())
        && store.set_allow(&mut layer.cx, spec.allow.clone())
    {
        enforce_allow(layer, name);
    }
    // A stage that is to leave, and is not here, has been lost. The exception is a filter that ran at its sources, which
    // gets its first stage from the very move that takes it away.
    let has_had_setback = layer.cx.setbacks.has_any_within(TIME_TO_END_MOVES, layer.cx.now.time);
    let was_lost = is_new && spec.leaves_by().is_some() && (spec.leaves_by() != assignment.placed || has_had_setback);
    layer.stages.set_plan(&mut layer.cx, circuit, name, (assignment.plan_version, assignment.plan.clone()), was_lost);
    let cursors = follow_move(layer, circuit, spec);
    for input in spec.site_position.map(Input::SitePosition).into_iter().chain(spec.scope.clone().map(Input::Scope)) {
        layer.step_engine(name, &input);
    }
    Ok(cursors)
}

/// Ends the move that the stage was in, unless the spec continues it, and begins the move that the spec names.
fn follow_move(layer: &mut ServiceLayer, circuit: CircuitId, spec: &StageSpec) -> Cursors {
    let tenant = layer.stages.tenants().existing(circuit, &spec.service);
    let new_move = spec.leaves_by().filter(|number| Some(*number) != tenant.leaves_by());
    let continues_move = spec.transit.is_some() && new_move.is_none();
    let was_moving = !matches!(tenant.move_state(), MoveState::Staying);
    let cursors = if was_moving && !continues_move { run_here(layer, circuit, &spec.service) } else { Vec::new() };
    if let Some(number) = new_move {
        let (stages, mut out) = layer.stages_and_outputs();
        stages.begin_leaving(&mut out, circuit, &spec.service, number);
    }
    cursors
}

/// For a stage that has arrived, or whose move away was called off.
fn run_here(layer: &mut ServiceLayer, circuit: CircuitId, name: &ServiceName) -> Cursors {
    let cursors = layer.stages.stay(&mut layer.cx, &mut layer.catalog, circuit, name);
    let snapshot = layer.stages.tenants().existing(circuit, name).snapshot().clone();
    if layer.catalog.get(name).is_some_and(|service| service.is_stateful_module()) {
        remove_flows_at(layer, circuit, &snapshot, true);
    } else {
        remove_snapshot(layer, circuit, &snapshot);
    }
    for flow in layer.receivers.flows_into(circuit, name) {
        // The engine did not hear of a producer that joined while it was frozen.
        let receiver = &layer.receivers[flow];
        if let Some(&Target::Engine { input, .. }) = receiver.target().filter(|_| receiver.spec().is_from_producer()) {
            let producers = vec![receiver.spec().source.clone()];
            tell_engine(layer, flow, Input::Expect { flow: flow.number, input, producers, is_merged: false });
        }
        if layer.receivers.existing_mut(flow).set_flushing(false) {
            reconnect(layer, flow);
        } else {
            connect(layer, flow);
        }
    }
    cursors
}

/// Receives a flow here, or brings one that is already here up to date. `arrived` is how far the flow had come at its
/// stage's last host.
fn attach(
    layer: &mut ServiceLayer,
    attachment: Attachment,
    birth: Birth,
    is_running: bool,
    arrived: Option<ReceiverProgress>,
) -> Result<(), AttachError> {
    let Attachment { spec, target, merged_producers, fingerprint, readers } = attachment;
    let flow = spec.id;
    match check_token(layer, &spec) {
        Err(Refusal::Moved(token)) => return Err(AttachError::Outdated(token)),
        Ok(()) if spec.sink == layer.cx.me => clear_outdated(layer, &spec),
        _ => return Err(AttachError::NoTarget),
    }
    let has_other_target = layer.receivers.get(flow).is_none_or(|receiver| receiver.target() != Some(&target));
    if has_other_target {
        check_target(layer, &spec, &target)?;
    }
    // A rollback may have brought back an older cursor than the one that the stage has arrived with.
    let has_lower_token =
        layer.receivers.get(flow).is_some_and(|receiver| receiver.spec().fencing_token < spec.fencing_token);
    if arrived.is_some() && has_lower_token && has_other_target {
        remove_receiver(layer, flow, false);
    }
    let expectation = if let Target::Engine { input, .. } = target {
        let producers = merged_producers.unwrap_or_else(|| vec![spec.source.clone()]);
        Some(Input::Expect { flow: flow.number, input, producers, is_merged: spec.scan.is_none() })
    } else {
        None
    };
    let is_new = layer.receivers.get(flow).is_none();
    if is_new {
        layer.fragments.join(flow.circuit, &spec.owner, layer.cx.now.time);
        layer.receivers.add_sink(spec.clone(), target, birth, is_running, fingerprint, arrived.unwrap_or_default());
    } else if has_other_target || layer.receivers[flow].spec().source != spec.source {
        redirect(layer, spec.clone(), target);
    }
    let was_refused = matches!(layer.receivers[flow].health(), Health::Refused(_));
    let has_changed = layer.receivers.update_sink(spec, readers);
    if let Some(expectation) = expectation {
        tell_engine(layer, flow, expectation);
    }
    if is_new || has_changed || was_refused {
        reconnect(layer, flow);
    }
    if is_running {
        start(layer, flow);
    }
    layer.receivers[flow].save(&mut layer.cx);
    Ok(())
}

fn redirect(layer: &mut ServiceLayer, spec: FlowSpec, target: Target) {
    let flow = spec.id;
    if let Some(former_target) = layer.receivers[flow].service() {
        layer.catalog.check_soon(former_target, layer.cx.now.time);
    }
    layer.fragments.check_soon(flow.circuit, layer.cx.now.time);
    layer.receivers.redirect(&mut layer.cx, spec, target);
    connect(layer, flow);
}

fn check_target(layer: &ServiceLayer, spec: &FlowSpec, target: &Target) -> Result<(), AttachError> {
    let circuit = spec.id.circuit;
    let tenants = layer.stages.tenants();
    let is_present = match target {
        Target::Consumer => layer.inboxes.log_of(circuit).is_some(),
        Target::Operator { service: name, .. } if !name.is_reserved() => {
            let operator = layer.catalog.get(name).filter(|service| service.offer().role == ServiceRole::Operator);
            let operator = operator.ok_or_else(|| AttachError::NoOperator(name.clone()))?;
            if !operator.offer().allows(&spec.owner.manager, &layer.cx.me) {
                return Err(AttachError::NotAllowed(name.clone()));
            }
            true
        }
        Target::Snapshot(name) => {
            layer.catalog.get(name).is_some_and(|it| it.is_snapshot()) && tenants.belongs_to(name, circuit)
        }
        Target::Stage(name) | Target::Engine { service: name, .. } | Target::Operator { service: name, .. } => {
            let is_right_kind = layer.stages.is_module(name) == matches!(target, Target::Operator { .. });
            is_right_kind && tenants.get(circuit, name).is_some_and(|tenant| !tenant.is_arriving())
        }
    };
    if is_present { Ok(()) } else { Err(AttachError::NoTarget) }
}

/// The last step of set-up: items may flow.
fn start(layer: &mut ServiceLayer, flow: FlowId) {
    if layer.receivers.start(flow) {
        // A flow that has not begun by now can no longer begin "now". It must name the moment of creation.
        if layer.receivers[flow].mark().is_none() {
            reconnect(layer, flow);
        }
        report_health(layer, flow);
    }
}

/// The circuit is complete. A host that was rolled back must not take in again what no stage will pass on, and a source
/// that has refused must not give the consumer more.
fn close_unfinished_inputs(layer: &mut ServiceLayer, circuit: CircuitId) {
    for flow in layer.receivers.flows_of(circuit) {
        let receiver = &layer.receivers[flow];
        if receiver.finished().is_some() {
            continue;
        }
        if receiver.service().is_some() {
            remove_receiver(layer, flow, true);
        } else if let (true, health @ Health::Refused(_)) = (receiver.is_sink(), receiver.health()) {
            layer.receivers.finish(flow, health, 0);
        }
    }
}
