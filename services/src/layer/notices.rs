//! What a sink tells a circuit beside its items: gaps, and producers that come and go.

use std::time::Duration;

use hourglass_model::entry::{Audience, Entry, Gap, GapReason, NoticeEvent};
use hourglass_model::time::Time;
use hourglass_model::{CircuitId, Endpoint, FlowId, ProviderName, ServiceName};
use hourglass_storage::Read;
use serde::{Deserialize, Serialize};

use super::{DAY, Intake, Service, ServiceLayer, ServiceRole};
use crate::flow::{Health, Open, Refusal, Target};

/// After a link comes up, the flows that wait for it are opened within this time.
const TIME_TO_REOPEN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct RecentRollback {
    /// When the first was found, of several that were less than a day apart.
    pub first_at: Time,
    pub at: Time,
    pub reason: GapReason,
}

/// What the circuit was last told of a producer.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Told {
    Present,
    Disconnected,
}

impl Intake {
    /// The gap that a refusal calls for, unless the circuit has had it.
    pub(super) fn untold_refusal(&self) -> Option<GapReason> {
        let Health::Refused(refusal) = self.health else { return None };
        let has_begun = self.progress.cursor.mark().is_some();
        let reason = match refusal {
            Refusal::Revoked => GapReason::Revoked,
            Refusal::Missing if has_begun => GapReason::Diverged,
            // It was listed, and is gone before it could be asked, with whatever it had for this circuit.
            Refusal::Missing if self.spec().is_from_producer() => GapReason::Expired,
            Refusal::NotAllowed if has_begun => GapReason::NotAllowed,
            _ => return None,
        };
        (self.record.running && self.progress.warned != Some(reason)).then_some(reason)
    }
}

impl ServiceLayer {
    /// Brings what the circuit has been told of a flow up to date with its health.
    pub(super) fn tell(&mut self, flow: FlowId) {
        let is_running_sink = |intake: &&mut Intake| intake.record.running && intake.target().is_some();
        let Some(intake) = self.intakes.get_mut(&flow).filter(is_running_sink) else { return };
        let begun = intake.progress.cursor.mark().is_some();
        if self.storage.is_failing() {
            return self.receipts.tell_later(flow, self.now.time);
        }
        let is_producer = intake.spec().is_from_producer();
        if let Some(reason) = intake.untold_refusal() {
            return self.report_gap(flow, Gap { lost: None, reason });
        }
        let (told, event) = match (intake.health, intake.progress.told) {
            _ if !begun => return,
            (Health::Connected | Health::Disconnected, None) => {
                (Told::Present, is_producer.then_some(NoticeEvent::Joined))
            }
            (Health::Connected, Some(Told::Disconnected)) => (Told::Present, Some(NoticeEvent::Reconnected)),
            (Health::Disconnected, Some(Told::Present)) => (Told::Disconnected, Some(NoticeEvent::Disconnected)),
            _ => return,
        };
        intake.progress.told = Some(told);
        self.receipts.owe(flow);
        if let Some(event) = event {
            self.notify(flow, event);
        }
        self.tell(flow);
    }

    pub(super) fn report_gap(&mut self, flow: FlowId, gap: Gap) {
        let Some(intake) = self.intakes.get_mut(&flow) else { return };
        if gap.lost.is_none() && intake.progress.warned.replace(gap.reason) == Some(gap.reason) {
            return;
        }
        let (circuit, producer) = (flow.circuit, &intake.spec().source);
        tracing::warn!(%circuit, %producer, lost = gap.lost, reason = gap.reason.as_str(), "a circuit has a gap");
        let shared = intake.service().filter(|name| self.services.get(*name).is_some_and(Service::is_shared)).cloned();
        if let Some(name) = shared.filter(|name| self.tenant(circuit, name).is_some_and(|it| it.record.awaits_reader)) {
            self.change_tenancy(circuit, &name, |tenancy| tenancy.early_gap = Some(gap.reason));
        }
        self.receipts.owe(flow);
        // This gap may have displaced the record of a refusal's.
        if self.intakes[&flow].untold_refusal().is_some() {
            self.receipts.tell_later(flow, self.now.time);
        }
        self.write_notice(flow, NoticeEvent::Gap(gap));
    }

    /// Tells a circuit's consumer that its own provider went back in time. No cursor shows that behind a shared module.
    pub fn report_setback(&mut self, circuit: CircuitId) {
        for flow in self.intakes_of(circuit) {
            if self.intakes.get(&flow).is_some_and(|intake| intake.target() == Some(&Target::Consumer)) {
                self.report_gap(flow, Gap { lost: None, reason: GapReason::Diverged });
            }
        }
    }

    /// This provider may have lost items that it had accepted. Each producer's log gets a gap in their place, which every
    /// circuit that reads past that place is given, and so does each stage's. Returns whether there is any producer.
    pub fn report_rollback(&mut self, reason: GapReason) -> bool {
        let is_producer = |it: &&Service| it.offer().role == ServiceRole::Producer && !it.record.name.is_reserved();
        let producers = Vec::from_iter(self.services.values().filter(is_producer).map(|it| it.record.name.clone()));
        for name in &producers {
            let service = self.services.get_mut(name).expect("it was just listed");
            let log = service.record.log;
            service.progress.notices += 1;
            service.progress.rollback_notice = Some(self.storage.head(log));
            let producer = Endpoint { provider: self.me.clone(), service: name.clone() };
            let notice = Entry::notice(Some(producer), NoticeEvent::Gap(Gap { lost: None, reason }));
            self.append(log, &notice);
            self.note_notice(name);
        }
        self.report_rollback_of_stages();
        !producers.is_empty()
    }

    /// A stage may have lost input that its source will not give again, and neither of its neighbours need be able to tell.
    fn report_rollback_of_stages(&mut self) {
        let gap = Gap { lost: None, reason: GapReason::Diverged };
        let others = self.parts.iter().filter(|(_, part)| part.owner.manager != self.me);
        let stages = others.flat_map(|(circuit, part)| part.stages.iter().map(move |(name, it)| (*circuit, name, it)));
        let stages = stages.filter(|(.., tenant)| !tenant.is_arriving());
        for (circuit, name) in Vec::from_iter(stages.map(|(circuit, name, _)| (circuit, name.clone()))) {
            let notice = Entry::notice(None, NoticeEvent::Gap(gap));
            self.add_output(&name, if self.machines.contains_key(&name) { notice.only_for(circuit) } else { notice });
        }
        let is_open = |intake: &Intake| intake.spec().ends_away_from_manager() && intake.progress.finished.is_none();
        let into_operators = self.intakes.iter().filter(|(_, it)| it.service().is_some_and(|name| !name.is_reserved()));
        for flow in Vec::from_iter(into_operators.filter(|(_, it)| is_open(it)).map(|(flow, _)| *flow)) {
            self.report_gap(flow, gap);
        }
    }

    /// Call before a flow is ended at the head of its log. The manager may have found a stage's input complete before a
    /// rollback here took some of it back.
    pub(super) fn report_rollback_before_end(&mut self, open: &Open) -> Result<(), Refusal> {
        let has_gone_back = self.setbacks.last_rollback().is_some_and(|rollback| open.birth.time <= rollback.at);
        if !has_gone_back || open.spec.is_from_producer() || open.spec.owner.manager == self.me {
            return Ok(());
        }
        if self.storage.is_failing() {
            return Err(Refusal::Rerouted);
        }
        let name = &open.spec.source.service;
        let gap = Entry::notice(None, NoticeEvent::Gap(Gap { lost: None, reason: GapReason::Diverged }));
        match self.services[name].record.input {
            Some(_) => self.pass_notice_on(name, &gap.only_for(open.spec.id.circuit)),
            None => self.add_output(name, gap),
        }
        Ok(())
    }

    /// Whether this position of a producer's log holds the gap of a rollback, which is the only notice that such a log has.
    pub(super) fn is_rollback_notice(&mut self, name: &ServiceName, position: u64) -> bool {
        let service = &self.services[name];
        match service.progress.rollback_notice {
            Some(last) if position < last => match self.storage.read(service.record.log, position, 0) {
                Ok(Read::Frames(frames)) => Entry::from_bytes(&frames[0].body).is_ok_and(|entry| entry.run().is_none()),
                _ => false,
            },
            last => last == Some(position),
        }
    }

    pub fn remember_rollback(&mut self, rollback: RecentRollback) {
        self.setbacks.note_rollback(rollback);
    }

    /// A producer that was announced since a rollback may be one that the rollback lost. Gives the reason for a gap, if
    /// the flow's circuit wants items from before then, and had no chance to find the producer missing.
    pub(super) fn loss_before_announcement(&self, born: Time, peer: &ProviderName, open: &Open) -> Option<GapReason> {
        let RecentRollback { first_at, at, reason } = self.setbacks.last_rollback()?;
        let would_be_retained = open.birth.time.since(at) < self.policy.retain;
        let wants_earlier =
            open.birth.time <= at || (would_be_retained && open.spec.begin.reaches_back_to(self.now.wall_at(at)));
        let first_chance = open.birth.latest().0.max(self.peers[peer].linked_since + TIME_TO_REOPEN);
        let is_suspect = (first_at..at + DAY).contains(&born) && (open.setting_up || born <= first_chance);
        (open.spec.is_from_producer() && wants_earlier && is_suspect).then_some(reason)
    }

    /// Gives a circuit's consumer here a gap that belongs to none of the circuit's flows.
    pub fn report_circuit_gap(&mut self, circuit: CircuitId, producer: Option<Endpoint>, reason: GapReason) {
        let name = producer.as_ref().map(tracing::field::display);
        tracing::warn!(%circuit, producer = name, reason = reason.as_str(), "a circuit has a gap");
        // It may have been deleted in the same turn.
        let Some(&log) = self.inboxes.get(&circuit) else { return };
        self.append(log, &Entry::notice(producer, NoticeEvent::Gap(Gap { lost: None, reason })));
    }

    pub(super) fn notify(&mut self, flow: FlowId, event: NoticeEvent) {
        if self.intakes.get(&flow).is_some_and(|intake| intake.spec().notify) {
            self.write_notice(flow, event);
        }
    }

    fn write_notice(&mut self, flow: FlowId, event: NoticeEvent) {
        let (Some(intake), Some(log)) = (self.intakes.get(&flow), self.target_log(flow)) else { return };
        let entry = Entry::notice(Some(intake.spec().source.clone()), event);
        match intake.target().cloned().expect("a relay's log holds steps, and never a notice") {
            Target::Operator { service, input } => {
                let audience = Some(Audience { circuits: vec![flow.circuit], input });
                self.give_to_operator(&service, Entry { audience, ..entry });
            }
            Target::Stage(service) | Target::Engine { service, .. } => {
                self.append(log, &entry);
                self.note_notice(&service);
            }
            Target::Consumer | Target::Image(_) => self.append(log, &entry),
        }
    }
}
