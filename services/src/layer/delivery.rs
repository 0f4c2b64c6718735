//! What this provider does with a step that has arrived: a relay stores it, and a sink writes it to its target.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use hourglass_model::entry::{Content, Entry, NoticeEvent, Recipients};
use hourglass_model::operator::Input;
use hourglass_model::{CircuitId, Endpoint, FlowId, ProviderName, ServiceName, Topic};
use hourglass_storage::{LogId, Stamp};

use super::ServiceLayer;
use super::labels::Labels;
use super::notices::{complete_engine_input, count_gap, notify, report_gap, report_health, tell_engine};
use crate::flow::{Change, Health, Recipient, Step, Target};
use crate::receivers::EncodedSteps;
use crate::regroup::Mask;
use crate::stages::ends_snapshot;

/// How soon a flow whose step found no room is opened again.
const NO_ROOM_RETRY: Duration = Duration::from_millis(500);

pub(super) fn on_step(layer: &mut ServiceLayer, peer: &ProviderName, step: &Step, recipients: Vec<Recipient>) {
    let mut sinks = Vec::new();
    let mut relayed = EncodedSteps::new();
    let mut cost_so_far = 0;
    for Recipient { handle, mask } in recipients {
        let Some(flow) = layer.receivers.flow_at(peer, handle) else { continue };
        cost_so_far += step.cost();
        let fits = layer.room().can_take_step(flow, cost_so_far);
        let receiver = layer.receivers.existing_mut(flow);
        receiver.set_wanted_room(if fits { 0 } else { cost_so_far });
        if !fits {
            // The sender still has the step, and the cursor has not moved.
            layer.receivers.close(&mut layer.cx, flow, false);
            layer.cx.schedule_flow(flow, layer.cx.now.time + NO_ROOM_RETRY);
            continue;
        }
        let from = receiver.mark();
        let is_sink = receiver.is_sink();
        let is_revived = receiver.is_revived_by(step);
        layer.receivers.take_step(flow, step);
        if !is_sink {
            layer.relays().store(flow, from, step, mask, &mut relayed);
            continue;
        }
        if is_revived {
            notify(layer, flow, NoticeEvent::Joined);
        }
        match step.change {
            Change::Entries { .. } => sinks.push((flow, mask)),
            Change::Gap(gap) => report_gap(layer, flow, gap),
            // The source may be out of reach all the while, with a relay giving what it holds.
            Change::Began => report_health(layer, flow),
            Change::Ended => on_source_ended(layer, flow),
            Change::Complete => on_last_step(layer, flow, Health::Complete),
            Change::Retired => on_last_step(layer, flow, Health::Retired),
        }
    }
    if !sinks.is_empty() || !relayed.is_empty() {
        layer.receivers.count_stored_step(step.cost());
    }
    if let Change::Entries { topics, entries } = &step.change {
        deliver(layer, topics, entries, sinks);
    }
}

fn on_source_ended(layer: &mut ServiceLayer, flow: FlowId) {
    let spec = layer.receivers[flow].spec();
    let is_stage = spec.source.service.is_reserved() && !spec.is_from_producer();
    if !is_stage {
        notify(layer, flow, NoticeEvent::Ended);
        tell_engine(layer, flow, Input::Ended { flow: flow.number });
    }
}

fn on_last_step(layer: &mut ServiceLayer, flow: FlowId, health: Health) {
    complete_engine_input(layer, flow);
    let log = layer.receivers[flow].log(&layer.catalog, &layer.inboxes);
    layer.receivers.finish(flow, health, log.map_or(0, |log| layer.cx.storage.head(log)));
}

/// A log that takes a flow's lines as they are.
enum Destination {
    Consumer(CircuitId),
    Stage(ServiceName),
}

/// Each sink has the mask of the positions that are its own.
fn deliver(layer: &mut ServiceLayer, topics: &[Topic], entries: &[Entry], sinks: Vec<(FlowId, Option<Mask>)>) {
    let mut engines = Vec::new();
    let mut logs: BTreeMap<(Labels, Option<Mask>), Vec<_>> = BTreeMap::new();
    let mut operators: BTreeMap<(Labels, ServiceName, u32), Vec<(CircuitId, _)>> = BTreeMap::new();
    let mut source = None;
    for (flow, mask) in sinks {
        let receiver = &layer.receivers[flow];
        let Some(log) = receiver.log(&layer.catalog, &layer.inboxes) else { continue };
        // A step is from one source. A peer that addresses it to flows from others is ignored.
        if *source.get_or_insert_with(|| receiver.spec().source.clone()) != receiver.spec().source {
            continue;
        }
        let labels = Labels::new(receiver.spec(), topics, entries);
        match receiver.target().expect("only sinks are delivered to") {
            Target::Consumer => {
                logs.entry((labels, mask)).or_default().push((log, Destination::Consumer(flow.circuit)))
            }
            Target::Stage(name) => {
                logs.entry((labels, mask)).or_default().push((log, Destination::Stage(name.clone())))
            }
            Target::Engine { service, .. } => engines.push((flow, service.clone(), labels)),
            Target::Operator { service, input } => {
                operators.entry((labels, service.clone(), *input)).or_default().push((flow.circuit, mask));
            }
            Target::Snapshot(_) => deliver_to_snapshot(layer, flow, log, entries),
        }
    }
    let Some(source) = source else { return };
    for (flow, name, labels) in engines {
        deliver_to_engine(layer, flow, &name, &labels, entries);
    }
    for ((labels, mask), destinations) in logs {
        let is_wanted = |at| mask.as_ref().is_none_or(|mask| mask.get(at)).then_some(());
        let lines = labels.lines(&layer.cx, &layer.receivers, &source, entries, is_wanted);
        deliver_to_logs(layer, lines.into_iter().map(|((), line)| line), destinations);
    }
    for ((labels, name, input), circuits) in operators {
        deliver_to_operator(layer, (&name, input), &labels, &source, entries, &circuits);
    }
}

/// The move's handoff finishes the flow, so that nothing which befalls the old host later can spoil the snapshot.
fn deliver_to_snapshot(layer: &mut ServiceLayer, flow: FlowId, log: LogId, entries: &[Entry]) {
    for entry in entries {
        layer.cx.append(log, entry);
    }
    if ends_snapshot(entries, layer.receivers[flow].spec().fencing_token) {
        layer.receivers.finish(flow, Health::Complete, 0);
    }
}

fn deliver_to_engine(layer: &mut ServiceLayer, flow: FlowId, name: &ServiceName, labels: &Labels, entries: &[Entry]) {
    for entry in entries {
        match &entry.content {
            Content::Run(run) => {
                for item in run.items() {
                    layer.step_engine(
                        name,
                        &Input::PartialResult { flow: flow.number, bytes: Bytes::copy_from_slice(item.payload) },
                    );
                }
            }
            Content::Notice(notice) if labels.passes(&notice.event) => layer.outputs().append(name, entry),
            Content::Notice(_) => {}
        }
    }
}

/// The lines are stamped and encoded once for all the logs.
fn deliver_to_logs(
    layer: &mut ServiceLayer,
    lines: impl Iterator<Item = Entry>,
    destinations: Vec<(LogId, Destination)>,
) {
    let frames: Vec<(Stamp, Bytes, Entry)> =
        lines.map(|line| (layer.cx.stamp_for(&line), line.to_bytes(), line)).collect();
    let has_notice = frames.iter().any(|(.., line)| line.run().is_none());
    for (log, destination) in destinations {
        for (stamp, body, line) in &frames {
            match &destination {
                Destination::Consumer(circuit) => count_gap(layer, *circuit, line),
                Destination::Stage(name) => layer.senders.note_repeat_warning(&mut layer.cx, name, line),
            }
            layer.cx.storage.append(log, line.span(), *stamp, body.clone());
        }
        match destination {
            Destination::Stage(name) if has_notice => layer.catalog.note_notice(&mut layer.cx, &name),
            Destination::Stage(name) => layer.catalog.note_growth(&layer.cx, &name),
            Destination::Consumer(_) => {}
        }
    }
}

/// An item that several circuits bring to one input of an operator becomes one line, which names them all.
fn deliver_to_operator(
    layer: &mut ServiceLayer,
    (name, input): (&ServiceName, u32),
    labels: &Labels,
    source: &Endpoint,
    entries: &[Entry],
    masks: &[(CircuitId, Option<Mask>)],
) {
    let circuits_at = |at: usize| {
        let wanting = masks.iter().filter(|(_, mask)| mask.as_ref().is_none_or(|mask| mask.get(at)));
        Vec::from_iter(wanting.map(|(circuit, _)| *circuit))
    };
    // In the usual case every circuit wants every item, and no list need be made for each.
    let is_all_for_all = masks.iter().all(|(_, mask)| mask.is_none());
    let class_of =
        |at| if is_all_for_all { Some(None) } else { Some(circuits_at(at)).filter(|it| !it.is_empty()).map(Some) };
    for (circuits, line) in labels.lines(&layer.cx, &layer.receivers, source, entries, class_of) {
        let recipients = Recipients { circuits: circuits.unwrap_or_else(|| circuits_at(0)), input };
        layer.outputs().append_input(name, &Entry { recipients: Some(recipients), ..line });
    }
}
