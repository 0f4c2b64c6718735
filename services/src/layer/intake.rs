//! The receiving ends of flows: making and removing them, and opening them towards their source.

use std::time::Duration;

use hourglass_hcdl::{ProviderName, ServiceName};
use serde::{Deserialize, Serialize};

use super::deliver::Told;
use super::{Event, LogOwner, ServiceLayer, ServiceRole};
use crate::codec::Garbled;
use crate::entry::GapReason;
use crate::flow::{Birth, Cursor, FlowId, FlowSpec, Health, Open, Point, Refusal, Signal, Target};
use crate::records::Table;
use crate::storage::LogId;

/// After a restart, links get this long to come back before a consumer is told of a disconnection.
const RESTART_PATIENCE: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(30);

/// A manager's order to receive a flow here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub spec: FlowSpec,
    pub target: Target,
}

#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    #[error("it has no operator named `{0}`")]
    NoOperator(ServiceName),
    #[error("the `allow` of its operator `{0}` does not list the circuit's provider")]
    NotAllowed(ServiceName),
    #[error("it holds nothing for this circuit to deliver to")]
    NoTarget,
}

pub(super) struct Intake {
    pub(super) record: IntakeRecord,
    pub(super) progress: IntakeProgress,
    pub(super) upstream: Option<Upstream>,
    pub(super) health: Health,
    /// How many items the source last said were still to come.
    pub(super) behind: u64,
    retry: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) struct IntakeRecord {
    pub(super) spec: FlowSpec,
    pub(super) birth: Birth,
    pub(super) purpose: Purpose,
    /// Until its circuit is set up, a sink gives no credit.
    pub(super) running: bool,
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

#[derive(Default, Serialize, Deserialize)]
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

    pub(super) fn completed_at(&self) -> Option<u64> {
        self.progress.finished.map(|(_, offset)| offset)
    }

    fn service(&self) -> Option<&ServiceName> {
        match self.target()? {
            Target::Operator { service, .. } | Target::Stage(service) => Some(service),
            Target::Consumer => None,
        }
    }
}

impl ServiceLayer {
    pub(super) fn load_intakes(&mut self) -> Result<(), Garbled> {
        for mut record in Table::Intake.all::<IntakeRecord>(&self.storage)? {
            let flow = record.spec.id;
            record.birth.resume(self.now);
            let progress: IntakeProgress =
                Table::IntakeProgress.get(&self.storage, flow.to_bytes())?.unwrap_or_default();
            if let Purpose::Relay { log, .. } = record.purpose {
                self.owners.insert(log, LogOwner::Relay(flow));
            }
            self.insert_intake(record, progress);
            self.finish_intake(flow);
        }
        Ok(())
    }

    pub(super) fn insert_intake(&mut self, record: IntakeRecord, progress: IntakeProgress) {
        let (flow, origin) = (record.spec.id, record.spec.source.provider.clone());
        self.join_part(flow.circuit, &record.spec.owner);
        let intake =
            Intake { record, progress, upstream: None, health: Health::Connecting, behind: 0, retry: FIRST_RETRY };
        if let Some(service) = intake.service().and_then(|name| self.services.get_mut(name)) {
            service.intakes.insert(flow);
        }
        self.intakes.insert(flow, intake);
        self.add_route(origin, flow);
    }

    /// Receives a flow here, or brings one that is already here up to date. Repeating it does no harm.
    pub fn attach(&mut self, attachment: Attachment, birth: Birth, running: bool) -> Result<(), AttachError> {
        let Attachment { spec, target } = attachment;
        let flow = spec.id;
        if spec.sink != self.me || !self.is_owner(flow.circuit, &spec.owner) {
            return Err(AttachError::NoTarget);
        }
        match self.intakes.get_mut(&flow) {
            Some(intake) if intake.target().is_none() => return Err(AttachError::NoTarget),
            Some(intake) => {
                let refused = matches!(intake.health, Health::Refused(_));
                if std::mem::replace(&mut intake.record.spec, spec) != intake.record.spec || refused {
                    self.reconnect(flow);
                }
                if running {
                    self.start_flow(flow);
                }
            }
            None => {
                self.check_target(&spec, &target)?;
                let record = IntakeRecord { spec, birth, purpose: Purpose::Sink(target), running };
                self.insert_intake(record, IntakeProgress::default());
                self.connect(flow);
            }
        }
        self.save_intake(flow);
        Ok(())
    }

    fn check_target(&self, spec: &FlowSpec, target: &Target) -> Result<(), AttachError> {
        let circuit = spec.id.circuit;
        let present = match target {
            Target::Consumer => self.inboxes.contains_key(&circuit),
            Target::Stage(name) => self.services.get(name).is_some_and(|service| service.is_stage_of(circuit)),
            Target::Operator { service: name, .. } => {
                let operator = self.services.get(name).filter(|service| service.offer().role == ServiceRole::Operator);
                let operator = operator.ok_or_else(|| AttachError::NoOperator(name.clone()))?;
                if !operator.offer().allows(&spec.owner.manager, &self.me) {
                    return Err(AttachError::NotAllowed(name.clone()));
                }
                true
            }
        };
        if present { Ok(()) } else { Err(AttachError::NoTarget) }
    }

    /// The last step of set-up: items may flow.
    pub(super) fn start_flow(&mut self, flow: FlowId) {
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

    pub(super) fn save_intake(&mut self, flow: FlowId) {
        if let Some(intake) = self.intakes.get(&flow) {
            Table::Intake.put(&mut self.storage, flow.to_bytes(), &intake.record);
        }
    }

    /// With `finished`, the source is told that nothing more is owed.
    pub(super) fn remove_intake(&mut self, flow: FlowId, finished: bool) {
        self.disconnect(flow, Some(finished));
        let Some(intake) = self.intakes.remove(&flow) else { return };
        if let Some(service) = intake.service().and_then(|name| self.services.get_mut(name)) {
            service.intakes.remove(&flow);
            service.draining.remove(&flow);
            self.service_timers.ring_by(&service.record.name, self.now.time);
            if let Some(input) = service.record.input.filter(|_| service.intakes.is_empty()) {
                self.storage.trim(input, u64::MAX);
            }
        }
        if let Some(log) = intake.relay_log() {
            self.remove_log(log);
        }
        Table::Intake.delete(&mut self.storage, flow.to_bytes());
        Table::IntakeProgress.delete(&mut self.storage, flow.to_bytes());
        self.flow_timers.cancel(&flow);
        self.remove_route(&intake.spec().source.provider, flow);
        self.doubt(flow.circuit);
    }

    /// Opens the flow from its cursor, if it is not open and there is a way to its source.
    pub(super) fn connect(&mut self, flow: FlowId) {
        let idle = |intake: &&Intake| intake.upstream.is_none() && intake.progress.finished.is_none();
        let Some(intake) = self.intakes.get(&flow).filter(idle) else { return };
        let origin = &intake.spec().source.provider;
        if self.unrouted.contains(origin) || intake.health == Health::Refused(Refusal::Revoked) {
            return;
        }
        let Some(hop) = self.hop_towards(origin).cloned() else {
            let patience = self.started + RESTART_PATIENCE;
            if intake.health == Health::Connecting && intake.progress.told.is_some() && self.now.time < patience {
                self.flow_timers.ring_by(&flow, patience);
            } else {
                self.set_health(flow, Health::Disconnected);
            }
            return;
        };
        // Only the sink's own core may pass a flow on to another core, so no flow can go round in a circle.
        if matches!(intake.record.purpose, Purpose::Relay { for_sink: false, .. }) && hop != *origin {
            return self.abandon_relay(flow, Refusal::Rerouted);
        }
        let credit = if self.has_room_to_receive(flow) { self.credit_among(0) } else { 0 };
        let (Some(intake), Some(peer)) = (self.intakes.get_mut(&flow), self.peers.get_mut(&hop)) else { return };
        let handle = self.next_handle;
        self.next_handle = handle.wrapping_add(1);
        peer.intakes.insert(handle, flow);
        intake.upstream = Some(Upstream { peer: hop.clone(), handle, received: 0, synced: (None, 0), credit });
        let IntakeRecord { spec, birth, running, .. } = &intake.record;
        let cursor = intake.progress.cursor.clone();
        let setting_up = !running && cursor.mark().is_none();
        let open = Open { handle, spec: spec.clone(), birth: *birth, setting_up, cursor, credit };
        self.signal(&hop, Signal::Open(Box::new(open)));
        self.receipts.owe(flow);
    }

    /// A new opening replaces the old one at the sender, so that one need not be closed.
    pub(super) fn reconnect(&mut self, flow: FlowId) {
        self.disconnect(flow, None);
        self.connect(flow);
    }

    /// Forgets the present opening. With `close`, the sender is told, and whether the flow is finished.
    pub(super) fn disconnect(&mut self, flow: FlowId, close: Option<bool>) {
        let Some(upstream) = self.intakes.get_mut(&flow).and_then(|intake| intake.upstream.take()) else { return };
        let Some(peer) = self.peers.get_mut(&upstream.peer) else { return };
        peer.intakes.remove(&upstream.handle);
        if let Some(finished) = close {
            self.signal(&upstream.peer, Signal::Close { handle: upstream.handle, finished });
        }
    }

    pub(super) fn intake_at(&self, peer: &ProviderName, handle: u32) -> Option<FlowId> {
        self.peers.get(peer)?.intakes.get(&handle).copied()
    }

    pub(super) fn on_reach(&mut self, peer: &ProviderName, handle: u32, reachable: bool) {
        if let Some(flow) = self.intake_at(peer, handle) {
            self.set_health(flow, if reachable { Health::Connected } else { Health::Disconnected });
        }
    }

    pub(super) fn on_refused(&mut self, peer: &ProviderName, handle: u32, refusal: Refusal) {
        if let Some(flow) = self.intake_at(peer, handle) {
            self.disconnect(flow, None);
            self.be_refused(flow, refusal);
        }
    }

    /// A sink keeps its cursor and asks again, ever less often, since most refusals can be mended at the source.
    pub(super) fn be_refused(&mut self, flow: FlowId, refusal: Refusal) {
        let Some(intake) = self.intakes.get_mut(&flow).filter(|intake| intake.progress.finished.is_none()) else {
            return;
        };
        if intake.relay_log().is_some() {
            return self.abandon_relay(flow, refusal);
        }
        let longest = if refusal == Refusal::Rerouted { FIRST_RETRY * 4 } else { LAST_RETRY };
        self.flow_timers.ring_by(&flow, self.now.time + intake.retry.min(longest));
        intake.retry = (intake.retry * 2).min(LAST_RETRY);
        if refusal != Refusal::Rerouted {
            self.set_health(flow, Health::Refused(refusal));
        } else if intake.retry > longest * 8 {
            self.set_health(flow, Health::Disconnected);
        }
    }

    pub(super) fn set_health(&mut self, flow: FlowId, health: Health) {
        let Some(intake) = self.intakes.get_mut(&flow) else { return };
        if health == Health::Connected {
            intake.retry = FIRST_RETRY;
        }
        if std::mem::replace(&mut intake.health, health) == health {
            return;
        }
        if intake.relay_log().is_some() {
            self.pass_on_reach(flow);
        } else {
            self.events.push_back(Event::FlowChanged(flow));
            self.tell(flow);
        }
    }

    /// Call once the step that finished a flow is synced.
    pub(super) fn finish_intake(&mut self, flow: FlowId) {
        let Some(intake) = self.intakes.get(&flow) else { return };
        let Some((health, offset)) = intake.progress.finished else { return };
        if let Some(Target::Operator { service, .. }) = intake.target()
            && let Some(service) = self.services.get_mut(service).filter(|service| service.committed().0 < offset)
        {
            service.draining.insert(flow);
        }
        self.disconnect(flow, Some(true));
        self.set_health(flow, health);
    }
}
