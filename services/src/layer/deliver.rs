//! What a sink does with a step: the lines that it writes for a consumer, an operator or a stage.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use hourglass_model::entry::{Audience, Content, Entry, Gap, GapReason, NoticeEvent, Origin};
use hourglass_model::operator::Input;
use hourglass_model::revision::Revision;
use hourglass_model::{CircuitId, Endpoint, FlowId, ProviderName, ServiceName, Topic};
use hourglass_storage::Stamp;

use super::ServiceLayer;
use crate::flow::{Change, FlowSpec, Health, Recipient, Step, Target};
use crate::regroup::{Mask, regroup};

/// How soon a flow whose step found no room is opened again.
const NO_ROOM_RETRY: Duration = Duration::from_millis(500);

/// How a flow turns a step's entries into lines. Flows that agree in this share the work and the bytes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Labels {
    /// The topic that the circuit found the source by.
    topic: Option<Topic>,
    /// A replay shows the store's topic, not the one that its items first had.
    replay: bool,
    /// Whether notices other than gaps pass through from a stage.
    notify: bool,
    /// The flow, if the step has a revision, which each flow filters and takes in its own way.
    revised_for: Option<FlowId>,
}

impl Labels {
    fn new(spec: &FlowSpec, topics: &[Topic], entries: &[Entry]) -> Labels {
        let revised_for = entries.iter().any(|entry| entry.revision().is_some()).then_some(spec.id);
        let replay = spec.is_from_producer();
        Labels { topic: spec.topic_among(topics).cloned(), replay, notify: spec.notify && !replay, revised_for }
    }
}

impl ServiceLayer {
    pub(super) fn on_step(&mut self, peer: &ProviderName, step: &Step, recipients: Vec<Recipient>) {
        let (mut sinks, mut relayed) = (Vec::new(), BTreeMap::new());
        let mut to_come = 0;
        for Recipient { handle, mask } in recipients {
            let Some(flow) = self.intake_at(peer, handle) else { continue };
            to_come += step.cost();
            let fits = self.can_take(flow, to_come);
            self.intakes.entry(flow).and_modify(|intake| intake.wanted_room = if fits { 0 } else { to_come });
            if !fits {
                // The sender still has it, and the cursor has not moved.
                self.disconnect(flow, Some(false));
                self.flow_timers.ring_by(&flow, self.now.time + NO_ROOM_RETRY);
                continue;
            }
            let Some(intake) = self.intakes.get_mut(&flow) else { continue };
            let (from, revived) = (intake.progress.cursor.mark(), intake.progress.cursor.ended && step.has_items());
            intake.progress.cursor.advance(step);
            intake.behind = step.behind;
            intake.search = None;
            // Through a relay, the first step of a new opening can come before word that the source is in reach.
            if let Health::Refused(_) = intake.health {
                intake.health = Health::Connecting;
            }
            if let Some(upstream) = &mut intake.upstream {
                upstream.received += step.cost();
            }
            let relay_log = intake.relay_log();
            self.receipts.owe(flow);
            match relay_log {
                Some(log) => self.hold(flow, log, from, step, mask, &mut relayed),
                None if self.on_change(flow, &step.change, revived) => sinks.push((flow, mask)),
                None => {}
            }
        }
        if !sinks.is_empty() || !relayed.is_empty() {
            self.receipts.count_step(step.cost());
        }
        if let Change::Entries { topics, entries } = &step.change {
            self.deliver(topics, entries, sinks);
        }
    }

    /// Gives whether the step has entries for the flow.
    fn on_change(&mut self, flow: FlowId, change: &Change, revived: bool) -> bool {
        let Some(intake) = self.intakes.get_mut(&flow) else { return false };
        let is_stage = intake.spec().source.service.is_reserved() && !intake.spec().is_from_producer();
        match change {
            Change::Entries { .. } => {
                intake.progress.warned = None;
                if revived {
                    self.notify(flow, NoticeEvent::Joined);
                }
                return true;
            }
            Change::Gap(gap) => self.report_gap(flow, *gap),
            Change::Ended if !is_stage => {
                self.notify(flow, NoticeEvent::Ended);
                self.tell_engine(flow, Input::Ended { flow: flow.number });
            }
            // Its source may be out of reach all the while, with a relay giving what it holds.
            Change::Began => self.tell(flow),
            Change::Ended => {}
            Change::Complete | Change::Retired => {
                self.complete_engine_input(flow);
                let health = if *change == Change::Complete { Health::Complete } else { Health::Retired };
                let offset = self.target_log(flow).map_or(0, |log| self.storage.head(log));
                self.intakes.entry(flow).and_modify(|intake| intake.progress.finished = Some((health, offset)));
            }
        }
        false
    }

    fn deliver(&mut self, topics: &[Topic], entries: &[Entry], sinks: Vec<(FlowId, Option<Mask>)>) {
        let mut logs: BTreeMap<(Labels, Option<Mask>), Vec<_>> = BTreeMap::new();
        let mut operators: BTreeMap<(Labels, ServiceName, u32), Vec<(CircuitId, _)>> = BTreeMap::new();
        let (mut source, mut engines) = (None, Vec::new());
        for (flow, mask) in sinks {
            let (Some(intake), Some(log)) = (self.intakes.get(&flow), self.target_log(flow)) else { continue };
            if *source.get_or_insert_with(|| intake.spec().source.clone()) != intake.spec().source {
                continue;
            }
            let labels = Labels::new(intake.spec(), topics, entries);
            match intake.target() {
                Some(Target::Operator { service, input }) => {
                    operators.entry((labels, service.clone(), *input)).or_default().push((flow.circuit, mask));
                }
                Some(Target::Engine { service, .. }) => engines.push((flow, service.clone(), log, labels.notify)),
                Some(Target::Image(_)) => self.receive_image(flow, log, entries),
                Some(Target::Stage(name)) => logs.entry((labels, mask)).or_default().push((log, Some(name.clone()))),
                _ => logs.entry((labels, mask)).or_default().push((log, None)),
            }
        }
        let Some(source) = source else { return };

        for (flow, name, log, notify) in engines {
            for entry in entries {
                match &entry.content {
                    Content::Run(run) => run.items().for_each(|item| {
                        let bytes = Bytes::copy_from_slice(item.payload);
                        self.step_engine(&name, &Input::Digest { flow: flow.number, bytes });
                    }),
                    Content::Notice(notice) if notify || notice.event.is_owed() => {
                        self.append(log, entry);
                        self.note_notice(&name);
                    }
                    Content::Notice(_) => {}
                }
            }
        }
        for ((labels, mask), targets) in logs {
            let lines =
                self.lines(entries, &source, &labels, |at| mask.as_ref().is_none_or(|mask| mask.get(at)).then_some(()));
            let frames: Vec<(&Entry, Stamp, Bytes)> =
                lines.iter().map(|((), entry)| (entry, self.stamp_for(entry), entry.to_bytes())).collect();
            for (log, stage) in targets {
                frames.iter().for_each(|(entry, stamp, body)| self.append_encoded(log, entry, *stamp, body.clone()));
                match stage {
                    Some(stage) if lines.iter().any(|((), entry)| entry.run().is_none()) => self.note_notice(&stage),
                    Some(stage) => self.note_growth(&stage),
                    None => {}
                }
            }
        }
        // An item that several circuits bring to one operator is one line, which names them all.
        for ((labels, name, input), wanting) in operators {
            let wants =
                |at: usize| wanting.iter().filter(move |(_, mask)| mask.as_ref().is_none_or(|mask| mask.get(at)));
            let everyone = wanting.iter().all(|(_, mask)| mask.is_none());
            let circuits_at = |at| wants(at).map(|(circuit, _)| *circuit).collect::<Vec<_>>();
            let class = |at| {
                if everyone { Some(None) } else { Some(circuits_at(at)).filter(|some| !some.is_empty()).map(Some) }
            };
            for (circuits, entry) in self.lines(entries, &source, &labels, class) {
                let audience = Audience { circuits: circuits.unwrap_or_else(|| circuits_at(0)), input };
                self.give_to_operator(&name, Entry { audience: Some(audience), ..entry });
            }
        }
    }

    /// The entries that have a class, each named for its producer, with a gap in place of items over our limit.
    fn lines<K: PartialEq + Clone>(
        &self,
        entries: &[Entry],
        source: &Endpoint,
        labels: &Labels,
        class: impl Fn(usize) -> Option<K>,
    ) -> Vec<(K, Entry)> {
        // A rejected payload of the largest size grows past the limit in Base64.
        let is_rejected = source.provider == self.me && source.service == *self.rejected.name();
        let limit = if is_rejected { usize::MAX } else { self.policy.max_item_bytes };
        let groups =
            regroup(entries, |at, item| Some((class(at)?, item.is_some_and(|item| item.payload.len() > limit))));
        let label = |((class, too_large), mut entry): ((K, bool), Entry)| {
            if let Some((revision, flow)) = entry.revision().zip(labels.revised_for) {
                return Some((class, self.revision_for(flow, revision, labels)?));
            }
            let span = entry.span();
            match &mut entry.content {
                Content::Notice(notice) if !labels.notify && !notice.event.is_owed() => {
                    return None;
                }
                Content::Notice(_) => {}
                Content::Run(run) => {
                    let (producer, own_topic) = run.origin.take().map(|origin| (origin.producer, origin.topic)).unzip();
                    let producer = producer.unwrap_or_else(|| source.clone());
                    if too_large {
                        let gap = Gap { lost: Some(span.into()), reason: GapReason::TooLarge };
                        return Some((class, Entry::notice(Some(producer), NoticeEvent::Gap(gap))));
                    }
                    let found_by = labels.topic.clone().filter(|_| labels.replay || own_topic.is_none());
                    run.origin = Some(Origin { producer, topic: found_by.or(own_topic)? });
                }
            }
            Some((class, entry))
        };
        groups.into_iter().filter_map(label).collect()
    }

    /// A revision as a flow's target takes it.
    fn revision_for(&self, flow: FlowId, revision: &Revision, labels: &Labels) -> Option<Entry> {
        let intake = &self.intakes[&flow];
        let mut revision = intake.spec().filter_revision(revision)?;
        let origin = revision.origin.as_mut()?;
        if let Some(topic) = labels.topic.as_ref().filter(|_| labels.replay) {
            origin.topic = topic.clone();
        }
        let beside = self.intakes.range(flow.circuit.flows()).filter(|(_, other)| other.target() == intake.target());
        // Other queries may give rows for the same window.
        if labels.replay || beside.count() > 1 {
            revision.marks.producer.get_or_insert_with(|| origin.producer.clone());
        }
        Some(match intake.target()? {
            Target::Consumer => revision.to_run().into(),
            Target::Operator { .. } => revision.to_plain_run().into(),
            _ => Entry::notice(None, NoticeEvent::Revised(Box::new(revision))),
        })
    }

    /// A notice also goes on to the consumers, who are the ones that were promised word of it.
    pub(super) fn give_to_operator(&mut self, name: &ServiceName, entry: Entry) {
        let Some(service) = self.services.get(name) else { return };
        let Some(input) = service.record.input else { return };
        // A module's notices keep their place among its items, so its machine passes them on.
        if entry.run().is_none() && service.record.module.is_none() {
            self.pass_notice_on(name, &entry);
        }
        self.append(input, &entry);
    }

    /// Puts a notice among an application's operator's outputs.
    pub(super) fn pass_notice_on(&mut self, name: &ServiceName, notice: &Entry) {
        let service = self.services.get_mut(name).expect("the caller has found the operator");
        let output = service.record.log;
        service.progress.notices += 1;
        self.rouse_audience(name, notice.audience.as_ref());
        self.append(output, notice);
        self.note_notice(name);
    }

    /// Call after appending a notice to a service's log.
    pub(super) fn note_notice(&mut self, name: &ServiceName) {
        if let Some(service) = self.services.get_mut(name) {
            service.progress.notices_before = self.storage.head(service.record.log);
            self.save_service_progress(name);
            self.note_growth(name);
        }
    }
}
