//! The receiving ends of flows: what each remembers, and making and removing them.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use hourglass_model::codec::Garbled;
use hourglass_model::entry::GapReason;
use hourglass_model::operator::Input;
use hourglass_model::{Endpoint, FlowId, ProviderName, ServiceName};
use hourglass_storage::{LogId, Table};
use serde::{Deserialize, Serialize};

use super::notices::Told;
use super::relay_search::RelaySearch;
use super::upstream::FIRST_RETRY;
use super::{LogOwner, PlanBackup, ServiceLayer, ServiceRole};
use crate::flow::{Birth, Cursor, FlowSpec, Health, Mark, Point, Refusal, Stop, Tally, Target};

/// A manager's order to receive a flow here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub spec: FlowSpec,
    pub target: Target,
    /// The producers whose digests the flow's source merges, if that is what its source does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub speaks_for: Option<Vec<Endpoint>>,
    /// Equal in circuits that bring an application's operator the same items.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kin: Option<u64>,
    /// The providers that may see what the flow brings to an application's operator, unless all may.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub readers: Option<BTreeSet<ProviderName>>,
}

#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    #[error("it has no operator named `{0}`")]
    NoOperator(ServiceName),
    #[error("the `allow` of its operator `{0}` does not list the circuit's provider")]
    NotAllowed(ServiceName),
    #[error("it holds nothing for this circuit to deliver to")]
    NoTarget,
    #[error("{0}")]
    Unwilling(String),
    #[error("it has had a later edition of this circuit, number {0}")]
    Outdated(u64),
    #[error("it has had a later plan of this circuit")]
    LaterPlan(PlanBackup),
}

pub(super) struct Intake {
    pub(super) record: IntakeRecord,
    pub(super) progress: IntakeProgress,
    pub(super) upstream: Option<Upstream>,
    pub(super) health: Health,
    /// How many items the source last said were still to come.
    pub(super) behind: u64,
    /// The sender has said that it has caught up, since it was last out of reach.
    pub(super) is_level: bool,
    /// A relay upstream has been asked to empty itself.
    pub(super) is_flushing: bool,
    /// At a relay: the steps that passed over positions which the flow did not want, and over how many.
    pub(super) passed_over: VecDeque<(u64, u64)>,
    /// The room that the last step needed, if it had to be dropped. There is no credit until that much is free.
    pub(super) wanted_room: u64,
    /// How long it waits before it asks again after a refusal.
    pub(super) retry: Duration,
    /// This provider knows that its source's is revoked, and does not only have a relay's word for that.
    pub(super) is_source_revoked: bool,
    /// Its source has freed the next items, and the other cores are being asked for them.
    pub(super) search: Option<RelaySearch>,
    /// What the source last said that the flow's filters could not judge.
    pub(super) unjudged: Option<Box<Tally>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct IntakeRecord {
    pub(super) spec: FlowSpec,
    pub(super) birth: Birth,
    pub(super) purpose: Purpose,
    /// Until its circuit is set up, a sink gives no credit.
    pub(super) running: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) kin: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) readers: Option<BTreeSet<ProviderName>>,
    /// At a relay: the first step of those whose items the source keeps until they are delivered, if it does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) source_keeps_from: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Purpose {
    Sink(Target),
    /// `for_sink` says that the next provider downstream is the sink itself.
    Relay {
        log: LogId,
        for_sink: bool,
    },
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct IntakeProgress {
    pub(super) cursor: Cursor,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) told: Option<Told>,
    /// The gap of unknown size that was last reported, if no item has come since. It is not reported twice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) warned: Option<GapReason>,
    /// How the flow finished, and the last offset that its target then had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) finished: Option<(Health, u64)>,
    /// At a relay: where the flow began, for a sink that was away then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) began: Option<Mark>,
    /// At a relay: its last step finishes the flow.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_last_step: bool,
    /// At a relay: what the next provider has, and what the sink has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) held: Option<Point>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) delivered: Option<Point>,
}

pub(super) struct Upstream {
    pub(super) peer: ProviderName,
    pub(super) handle: u32,
    /// The cost of all steps on this handle.
    pub(super) received: u64,
    /// What was last acknowledged, and how much of `received` that covered.
    pub(super) synced: (Option<Point>, u64),
    pub(super) credit: u64,
    pub(super) is_flushed: bool,
}

impl Intake {
    pub(super) fn spec(&self) -> &FlowSpec {
        &self.record.spec
    }

    pub(super) fn target(&self) -> Option<&Target> {
        match &self.record.purpose {
            Purpose::Sink(target) => Some(target),
            Purpose::Relay { .. } => None,
        }
    }

    pub(super) fn relay_log(&self) -> Option<LogId> {
        match self.record.purpose {
            Purpose::Relay { log, .. } => Some(log),
            Purpose::Sink(_) => None,
        }
    }

    /// A range does not wait for a revoked provider, so a stage that this leads to may have given its last output.
    pub(super) fn ends_with_revocation(&self) -> bool {
        self.spec().stop != Stop::Never && self.service().is_some()
    }

    pub(super) fn service(&self) -> Option<&ServiceName> {
        match self.target()? {
            Target::Operator { service, .. } | Target::Engine { service, .. } => Some(service),
            Target::Stage(service) | Target::Image(service) => Some(service),
            Target::Consumer => None,
        }
    }
}

impl ServiceLayer {
    pub(super) fn load_intakes(&mut self) -> Result<(), Garbled> {
        for mut record in Table::Intake.all::<IntakeRecord>(&self.storage)? {
            let flow = record.spec.id;
            record.birth.resume(self.now);
            let mut progress: IntakeProgress =
                Table::IntakeProgress.get(&self.storage, flow.to_bytes())?.unwrap_or_default();
            // The flow may since have been retired, and begun anew under the same id.
            if self.storage.rollback().is_some() && progress.began.take().is_some() {
                self.receipts.owe(flow);
            }
            if let Purpose::Relay { log, .. } = record.purpose {
                self.owners.insert(log, LogOwner::Relay(flow));
            }
            self.insert_intake(record, progress);
            self.tell_engine(flow, Input::Reach { flow: flow.number, reachable: false });
            self.finish_intake(flow);
        }
        Ok(())
    }

    pub(super) fn insert_intake(&mut self, record: IntakeRecord, progress: IntakeProgress) {
        let (flow, origin) = (record.spec.id, record.spec.source.provider.clone());
        self.join_part(flow.circuit, &record.spec.owner);

        let intake = Intake {
            record,
            progress,
            upstream: None,
            health: Health::Connecting,
            behind: 0,
            is_level: false,
            is_flushing: false,
            passed_over: VecDeque::new(),
            wanted_room: 0,
            retry: FIRST_RETRY,
            is_source_revoked: false,
            search: None,
            unjudged: None,
        };
        if let Some(service) = intake.service().and_then(|name| self.services.get_mut(name)) {
            service.intakes.insert(flow);
            service.has_restricted_input |= intake.record.readers.is_some();
        }
        self.intakes.insert(flow, intake);
        self.add_route(origin, flow);
    }

    /// Receives a flow here, or brings one that is already here up to date. Repeating it does no harm.
    ///
    /// `inherited` is how far the flow had come at the stage's last host.
    pub(super) fn attach(
        &mut self,
        attachment: Attachment,
        birth: Birth,
        running: bool,
        inherited: Option<IntakeProgress>,
    ) -> Result<(), AttachError> {
        let Attachment { spec, target, speaks_for, kin, readers } = attachment;
        let flow = spec.id;
        let expectation = match target {
            Target::Engine { input, .. } => {
                let producers = speaks_for.unwrap_or_else(|| vec![spec.source.clone()]);
                Some(Input::Expect { flow: flow.number, input, producers, is_merged: spec.digest.is_none() })
            }
            _ => None,
        };
        match self.check_generation(&spec) {
            Err(Refusal::Moved(generation)) => return Err(AttachError::Outdated(generation)),
            Ok(()) if spec.sink == self.me => self.clear_earlier_generation(&spec),
            _ => return Err(AttachError::NoTarget),
        }
        if self.intakes.get(&flow).is_none_or(|intake| intake.target() != Some(&target)) {
            self.check_target(&spec, &target)?;
        }
        // A rollback may have brought back an older cursor than the one that a stage has arrived with.
        let is_stale = |it: &Intake| it.spec().generation < spec.generation && it.target() != Some(&target);
        if inherited.is_some() && self.intakes.get(&flow).is_some_and(is_stale) {
            self.remove_intake(flow, false);
        }
        let is_new = !self.intakes.contains_key(&flow);
        if is_new {
            let record = IntakeRecord {
                spec: spec.clone(),
                birth,
                purpose: Purpose::Sink(target),
                running,
                kin,
                readers: None,
                source_keeps_from: None,
            };
            self.insert_intake(record, inherited.unwrap_or_default());
            self.receipts.owe(flow);
        } else {
            self.redirect(&spec, target);
        }
        let Some(intake) = self.intakes.get_mut(&flow) else { return Ok(()) };
        if let Some(service) = intake.service().and_then(|name| self.services.get_mut(name)) {
            service.has_restricted_input |= readers.is_some();
        }
        intake.record.readers = readers;
        let refused = matches!(intake.health, Health::Refused(_));
        let changed = std::mem::replace(&mut intake.record.spec, spec) != intake.record.spec;
        expectation.into_iter().for_each(|input| self.tell_engine(flow, input));
        if is_new || changed || refused {
            self.reconnect(flow);
        }
        if running {
            self.start_flow(flow);
        }
        self.save_intake(flow);
        Ok(())
    }

    /// A flow whose source has moved had all that the old one gave, and begins afresh in the new one's log. One that
    /// leads into another stage now simply goes on there.
    fn redirect(&mut self, spec: &FlowSpec, target: Target) {
        let flow = spec.id;
        let Some(intake) = self.intakes.get(&flow) else { return };
        let has_moved = intake.spec().source != spec.source;
        if !has_moved && intake.target() == Some(&target) {
            return;
        }
        self.disconnect(flow, Some(has_moved));
        let Some(Intake { mut record, mut progress, .. }) = self.take_intake(flow) else { return };
        (record.spec, record.purpose) = (spec.clone(), Purpose::Sink(target));
        if has_moved {
            progress.cursor = Cursor::default();
        }
        self.insert_intake(record, progress);
        self.receipts.owe(flow);
        self.connect(flow);
    }

    fn check_target(&self, spec: &FlowSpec, target: &Target) -> Result<(), AttachError> {
        let circuit = spec.id.circuit;
        let present = match target {
            Target::Consumer => self.inboxes.contains_key(&circuit),
            Target::Operator { service: name, .. } if !name.is_reserved() => {
                let operator = self.services.get(name).filter(|service| service.offer().role == ServiceRole::Operator);
                let operator = operator.ok_or_else(|| AttachError::NoOperator(name.clone()))?;
                if !operator.offer().allows(&spec.owner.manager, &self.me) {
                    return Err(AttachError::NotAllowed(name.clone()));
                }
                true
            }
            Target::Image(name) => {
                self.services.get(name).is_some_and(|it| it.record.is_image && it.is_stage_of(circuit))
            }
            Target::Stage(name) | Target::Engine { service: name, .. } | Target::Operator { service: name, .. } => {
                let takes_input = self.machines.contains_key(name) == matches!(target, Target::Operator { .. });
                takes_input && self.tenant(circuit, name).is_some_and(|tenant| !tenant.is_arriving())
            }
        };
        if present { Ok(()) } else { Err(AttachError::NoTarget) }
    }

    /// The last step of set-up: items may flow.
    fn start_flow(&mut self, flow: FlowId) {
        let Some(intake) = self.intakes.get_mut(&flow).filter(|intake| !intake.record.running) else { return };
        intake.record.running = true;
        // One that has not begun by now can no longer begin "now": it must name the moment of creation.
        if intake.progress.cursor.mark().is_none() {
            self.reconnect(flow);
        }
        self.save_intake(flow);
        self.tell(flow);
        self.receipts.owe(flow);
    }

    /// The log that a flow's steps are written to.
    pub(super) fn target_log(&self, flow: FlowId) -> Option<LogId> {
        let intake = self.intakes.get(&flow)?;
        match intake.target() {
            None => intake.relay_log(),
            Some(Target::Consumer) => self.inboxes.get(&flow.circuit).copied(),
            Some(Target::Operator { service, .. }) => self.services.get(service)?.record.input,
            Some(Target::Stage(service) | Target::Image(service) | Target::Engine { service, .. }) => {
                Some(self.services.get(service)?.record.log)
            }
        }
    }

    pub(super) fn save_intake(&mut self, flow: FlowId) {
        if let Some(intake) = self.intakes.get(&flow) {
            Table::Intake.put(&mut self.storage, flow.to_bytes(), &intake.record);
        }
    }

    /// With `finished`, the source is told that nothing more is owed.
    pub(super) fn remove_intake(&mut self, flow: FlowId, finished: bool) {
        self.disconnect(flow, Some(finished));
        self.tell_engine(flow, Input::Gone { flow: flow.number });
        let Some(intake) = self.take_intake(flow) else { return };
        let operator = intake.service().and_then(|name| self.service(name)).filter(|it| it.intakes.is_empty());
        if let Some(input) = operator.and_then(|operator| operator.record.input) {
            self.storage.trim(input, u64::MAX);
        }
        if let Some(log) = intake.relay_log() {
            self.remove_log(log);
        }
        Table::Intake.delete(&mut self.storage, flow.to_bytes());
        Table::IntakeProgress.delete(&mut self.storage, flow.to_bytes());
        self.doubt(flow.circuit);
    }

    /// Undoes [`insert_intake`](Self::insert_intake).
    fn take_intake(&mut self, flow: FlowId) -> Option<Intake> {
        let intake = self.intakes.remove(&flow)?;
        if let Some(service) = intake.service().and_then(|name| self.services.get_mut(name)) {
            service.intakes.remove(&flow);
            service.draining.remove(&flow);
            self.service_timers.ring_by(&service.record.name, self.now.time);
        }
        self.flow_timers.cancel(&flow);
        self.remove_route(&intake.spec().source.provider, flow);
        Some(intake)
    }
}
