//! Stages: the services that exist for circuits, and carrying out a manager's order for this provider's share of one.
//!
//! A circuit is a *tenant* of each of its stages. Its plan has *editions*, which rise with each step of a move.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use hourglass_model::codec::{Garbled, is_zero};
use hourglass_model::entry::{Entry, Gap, GapReason, NoticeEvent};
use hourglass_model::operator::{Allotment, Input, Scope};
use hourglass_model::{CircuitId, ProviderName, ServiceName, Topic};
use hourglass_storage::Table;
use serde::{Deserialize, Serialize};

use super::moves::Tenure;
use super::{
    AttachError, Attachment, Description, Event, InboxId, LogOwner, Offer, Service, ServiceLayer, ServiceRole,
};
use crate::flow::{Birth, Health, Owner, Refusal};

/// No order is on its way for longer than this.
const EVICTION_MEMORY: Duration = Duration::from_secs(10 * 60);
/// A move that began before a rollback is over or called off within this time after it.
const TIME_TO_END_MOVES: Duration = Duration::from_secs(60);
const MAX_EVICTIONS: usize = 10_000;
const IMAGE_TOPIC: &str = "$state";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageSpec {
    pub service: ServiceName,
    pub kind: StageKind,
    /// Who may replay a store: only those whom all of its producers allow.
    pub allow: Option<BTreeSet<ProviderName>>,
    /// The service that holds its state, if that is a module's or is moving. Each copy of a stage has its own.
    pub image: ServiceName,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transit: Option<Transit>,
    /// It ran elsewhere first, so a host that does not have it has lost what it was handed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_moved: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allotment: Option<Allotment>,
    /// Only for a query's root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scope: Option<Scope>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StageKind {
    /// Holds items on their way, for a filter or a buffer that is pinned to this provider.
    Waypoint,
    Store {
        topic: Topic,
        retain: Option<Duration>,
    },
    /// Runs this program on digests. Its log is as a waypoint's.
    Engine(Bytes),
    Module(ModuleSpec),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModuleSpec {
    pub hash: String,
    pub config: String,
    pub is_stateless: bool,
    pub least_memory: u64,
}

/// A move is named by the edition that began it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Transit {
    Leaving(u64),
    Arriving(u64),
}

/// What a manager would have this provider run of a circuit. Repeating one does no harm.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Share {
    pub circuit: CircuitId,
    pub owner: Owner,
    /// In the clock of the provider that holds this.
    pub birth: Birth,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub edition: u64,
    /// All of them, so that any other is to go; or `None` if this only adds flows.
    pub stages: Option<Vec<StageSpec>>,
    pub flows: Vec<Attachment>,
    pub running: bool,
    /// The consumer has had all that it will get.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_complete: bool,
    /// The manager was restored, so a stage that is missing here may have moved, and is not to be made anew yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_provisional: bool,
    /// The edition in which a stage last came to a new host. A manager of the previous release gives none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placed: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan: Option<PlanBackup>,
}

/// A circuit's plan, which the hosts of its stages keep for a manager that may be restored to before a move.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlanBackup {
    /// As in [`Share`].
    pub placed: u64,
    pub body: Bytes,
    pub signature: Bytes,
}

pub(super) struct Tenant {
    pub(super) record: Tenancy,
    /// How far its image has been read, and what that has given so far of an engine's state.
    pub(super) read_to: u64,
    pub(super) snapshot: Vec<u8>,
    /// How far its move had come when its manager was last told.
    pub(super) reported: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Tenancy {
    circuit: CircuitId,
    owner: Owner,
    service: ServiceName,
    pub(super) image: ServiceName,
    edition: u64,
    pub(super) tenure: Tenure,
    /// Why it does no more for this circuit.
    pub(super) failure: Option<String>,
    /// It was made anew in the place of one that had moved here, whose output may not all have been delivered.
    pub(super) was_lost: bool,
    /// This provider has gone back, or had lost the stage, so it may have been handed to another host since. It takes
    /// nothing in until the manager orders it to stay.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_unconfirmed: bool,
    /// The circuit has yet to open the flow out of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) awaits_reader: bool,
    /// A gap that reached a shared module before then. The circuit's flow begins at the head of that log, and so after it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) early_gap: Option<GapReason>,
    /// The move that brought it here. A flow of that generation or an earlier one was meant for another copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) arrival: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    plan: Option<PlanBackup>,
}

fn key_of(circuit: CircuitId, name: &ServiceName) -> Vec<u8> {
    [&circuit.to_bytes(), name.as_str().as_bytes()].concat()
}

impl Service {
    /// The HCDL element that a stage is for.
    pub(super) fn stage_kind(&self) -> &'static str {
        match () {
            () if self.record.module.is_some() => "wasm",
            () if self.record.program.is_some() => "query",
            () if self.record.waypoint => "buffer",
            () => "store",
        }
    }
}

impl ServiceLayer {
    pub(super) fn load_stages(&mut self) -> Result<(), Garbled> {
        for record in Table::Stage.all::<Tenancy>(&self.storage)? {
            let (circuit, name) = (record.circuit, record.service.clone());
            self.insert_tenant(record);
            if self.storage.rollback().is_some() {
                self.change_tenancy(circuit, &name, |tenancy| tenancy.is_unconfirmed = true);
            }
        }
        self.crowding.is_draining = Table::Draining.get::<bool>(&self.storage, [])?.is_some();
        Ok(())
    }

    fn insert_tenant(&mut self, record: Tenancy) {
        let (circuit, name) = (record.circuit, record.service.clone());
        for name in [&name, &record.image] {
            self.services.entry(name.clone()).and_modify(|service| _ = service.tenants.insert(circuit));
        }
        if !matches!(record.tenure, Tenure::Staying) {
            self.moving.insert((circuit, name.clone()));
        }
        let (owner, tenant) = (record.owner.clone(), Tenant { record, read_to: 0, snapshot: Vec::new(), reported: 0 });
        self.join_part(circuit, &owner).stages.insert(name, tenant);
    }

    pub(super) fn tenant(&self, circuit: CircuitId, name: &ServiceName) -> Option<&Tenant> {
        self.parts.get(&circuit)?.stages.get(name)
    }

    pub(super) fn tenant_mut(&mut self, circuit: CircuitId, name: &ServiceName) -> Option<&mut Tenant> {
        self.parts.get_mut(&circuit)?.stages.get_mut(name)
    }

    pub(super) fn change_tenancy(&mut self, circuit: CircuitId, name: &ServiceName, change: impl FnOnce(&mut Tenancy)) {
        if let Some(tenant) = self.parts.get_mut(&circuit).and_then(|part| part.stages.get_mut(name)) {
            change(&mut tenant.record);
            Table::Stage.put(&mut self.storage, key_of(circuit, name), &tenant.record);
        }
    }

    /// The tenant of a stage that has only one.
    pub(super) fn circuit_of(&self, name: &ServiceName) -> Option<CircuitId> {
        self.services.get(name)?.tenants.first().copied()
    }

    pub fn stages_of(&self, circuit: CircuitId) -> Vec<ServiceName> {
        self.parts.get(&circuit).into_iter().flat_map(|part| part.stages.keys()).cloned().collect()
    }

    /// Does all that it can, and gives the first thing that it could not.
    pub fn take_share(&mut self, share: Share) -> Result<(), AttachError> {
        let Share { circuit, owner, birth, edition, stages, flows, running, is_complete, is_provisional, placed, plan } =
            share;
        let tenancies = || self.parts.get(&circuit).into_iter().flat_map(|it| it.stages.values()).map(|it| &it.record);
        let is_later = |plan: &&PlanBackup| placed.is_some_and(|placed| plan.placed > placed);
        if let Some(later) = tenancies().filter_map(|it| it.plan.as_ref()).find(is_later) {
            return Err(AttachError::LaterPlan(later.clone()));
        }
        let evicted = self.evictions.iter().filter(|(_, own, _)| *own == circuit).map(|(.., edition)| *edition);
        if let Some(known) = tenancies().map(|it| it.edition).chain(evicted).max().filter(|known| *known > edition) {
            return Err(AttachError::Outdated(known));
        }
        let is_missing = |spec: &StageSpec| spec.transit.is_none() && self.tenant(circuit, &spec.service).is_none();
        if is_provisional && owner.manager != self.me && stages.iter().flatten().any(is_missing) {
            return Err(AttachError::Outdated(edition));
        }
        if let Some(stages) = &stages {
            let is_wanted = |(name, tenant): &(&ServiceName, &Tenant)| {
                stages.iter().any(|spec| (&spec.service, &spec.image) == (*name, &tenant.record.image))
            };
            let tenants = self.parts.get(&circuit).into_iter().flat_map(|part| &part.stages);
            for name in Vec::from_iter(tenants.filter(|it| !is_wanted(it)).map(|(name, _)| name.clone())) {
                self.evict(circuit, &name, edition);
            }
        }
        if (is_provisional || self.has_lately_gone_back()) && !is_complete && stages.is_some() {
            self.drop_forgotten_picks(circuit, &flows);
        }
        let can_confirm = !(is_provisional && owner.manager == self.me);
        let (mut outcome, mut inherited, mut staying) = (Ok(()), BTreeMap::new(), Vec::new());
        for spec in stages.into_iter().flatten() {
            let (name, transit) = (spec.service.clone(), spec.transit);
            let inputs = spec.allotment.map(Input::Allot).into_iter().chain(spec.scope.clone().map(Input::Scope));
            let leaves_by = if let Some(Transit::Leaving(number)) = transit { Some(number) } else { None };
            let is_arriving = matches!(transit, Some(Transit::Arriving(_)));
            if !is_arriving && self.tenant(circuit, &name).is_some_and(Tenant::is_incomplete) {
                self.evict(circuit, &name, 0);
            }
            // A filter that ran at its sources gets its first stage from the very move that takes it away.
            let may_have_had_it = leaves_by != placed || self.setbacks.has_any_within(TIME_TO_END_MOVES, self.now.time);
            let is_lost = leaves_by.is_some() && may_have_had_it && self.tenant(circuit, &name).is_none();
            outcome = outcome.and(self.install_stage(circuit, &owner, spec, running));
            self.change_tenancy(circuit, &name, |tenancy| {
                (tenancy.edition, tenancy.plan) = (edition, plan.clone());
                tenancy.is_unconfirmed |= is_lost;
            });
            staying.extend((can_confirm && leaves_by.is_none()).then(|| name.clone()));
            let cursors = self.follow_transit(circuit, &name, transit);
            inputs.for_each(|input| self.step_engine(&name, &input));
            inherited.extend(cursors.into_iter().map(|(flow, progress)| (flow, (name.clone(), progress))));
        }
        for attachment in flows.into_iter().filter(|it| it.spec.id.circuit == circuit && it.spec.owner == owner) {
            let (flow, progress) = (attachment.spec.id, inherited.remove(&attachment.spec.id.number).map(|it| it.1));
            let has_finished = progress.as_ref().is_some_and(|progress| progress.finished.is_some());
            outcome = outcome.and(self.attach(attachment, birth, running, progress));
            if has_finished {
                self.finish_intake(flow);
            }
        }
        inherited.into_iter().for_each(|(flow, (name, _))| self.step_engine(&name, &Input::Gone { flow }));
        staying.iter().for_each(|name| self.confirm_stage(circuit, name));
        if is_complete {
            self.close_unfinished_inputs(circuit);
        }
        outcome
    }

    /// After a rollback, here or at the manager, this provider may be reading a producer that a `match="one"` has replaced.
    fn drop_forgotten_picks(&mut self, circuit: CircuitId, known: &[Attachment]) {
        let known = BTreeSet::from_iter(known.iter().map(|attachment| attachment.spec.id));
        for flow in self.intakes_of(circuit).into_iter().filter(|flow| !known.contains(flow)) {
            let intake = &self.intakes[&flow];
            if intake.target().is_some() && intake.spec().is_sole && intake.spec().is_from_producer() {
                self.remove_intake(flow, false);
            }
        }
    }

    fn confirm_stage(&mut self, circuit: CircuitId, name: &ServiceName) {
        if self.tenant(circuit, name).is_some_and(|tenant| tenant.record.is_unconfirmed) {
            self.change_tenancy(circuit, name, |tenancy| tenancy.is_unconfirmed = false);
            self.intakes_into(circuit, name).into_iter().for_each(|flow| self.connect(flow));
        }
    }

    /// A host that went back in time must not take in again what no stage will pass on. Nor may a source that refused give
    /// the consumer more, once that has been told that the circuit is complete.
    fn close_unfinished_inputs(&mut self, circuit: CircuitId) {
        for flow in self.intakes_of(circuit) {
            let intake = self.intakes.get_mut(&flow).expect("it was just listed");
            if intake.progress.finished.is_some() {
                continue;
            }
            if intake.service().is_some() {
                self.remove_intake(flow, true);
            } else if intake.target().is_some() && matches!(intake.health, Health::Refused(_)) {
                intake.progress.finished = Some((intake.health, 0));
                self.receipts.owe(flow);
            }
        }
    }

    /// Makes the stage, or narrows who may read it.
    fn install_stage(
        &mut self,
        circuit: CircuitId,
        owner: &Owner,
        spec: StageSpec,
        running: bool,
    ) -> Result<(), AttachError> {
        let StageSpec { service: name, kind, allow, image, transit, has_moved, .. } = spec;
        if self.tenant(circuit, &name).is_none() {
            let is_its_own = |name: &ServiceName| name.as_str().contains(&circuit.to_string());
            let is_free = match (self.services.get(&name), &kind) {
                (Some(known), StageKind::Module(module)) => {
                    known.is_shared() && known.record.module.as_ref() == Some(module)
                }
                (None, StageKind::Module(module)) if module.is_stateless => name.as_str().starts_with("$wasm/"),
                (known, _) => known.is_none_or(|it| !it.record.waypoint && it.tenants.is_empty()) && is_its_own(&name),
            };
            let is_sound =
                name.is_reserved() && image.is_reserved() && is_its_own(&image) && !self.services.contains_key(&image);
            if !is_free || !is_sound || !self.is_owner(circuit, owner) {
                return Err(AttachError::NoTarget);
            }
            let arrival = if let Some(Transit::Arriving(number)) = transit { Some(number) } else { None };
            self.admit(owner, &name, &kind, !running || arrival.is_some()).map_err(AttachError::Unwilling)?;
            if matches!(&kind, StageKind::Module(module) if !module.is_stateless) || arrival.is_some() {
                self.create_image(circuit, &image);
            }
            let (was_lost, is_known) = (has_moved && arrival.is_none(), self.services.contains_key(&name));
            self.create_stage(&name, kind);
            // A shared module may still hold an earlier copy's outputs for this circuit, which are about to be made again.
            if was_lost && is_known {
                let gap = Entry::notice(None, NoticeEvent::Gap(Gap { lost: None, reason: GapReason::Diverged }));
                self.add_output(&name, gap.only_for(circuit));
            }
            let (owner, tenure) = (owner.clone(), arrival.map_or(Tenure::Staying, Tenure::Arriving));
            // A store outlives its part in the circuit, so its reader may have come back first.
            let awaits_reader = self.feeds_out_of(circuit, &name).next().is_none();
            self.insert_tenant(Tenancy {
                circuit,
                owner,
                service: name.clone(),
                image,
                edition: 0,
                tenure,
                failure: None,
                was_lost,
                is_unconfirmed: false,
                awaits_reader,
                early_gap: None,
                arrival,
                plan: None,
            });
            self.events.extend(self.crowding.is_draining.then_some(Event::StagesChanged(circuit)));
        }
        if let Some(service) = self.services.get_mut(&name).filter(|service| !service.record.waypoint)
            && std::mem::replace(&mut service.record.offer.allow, allow) != service.record.offer.allow
        {
            self.events.push_back(Event::ServiceChanged(name.clone()));
            self.enforce_allow(&name);
            self.save_service(&name);
        }
        Ok(())
    }

    fn create_stage(&mut self, name: &ServiceName, kind: StageKind) {
        if self.services.contains_key(name) {
            // A store outlives its part in the circuit, but its cursors do not, so items may come again or be missed.
            if matches!(kind, StageKind::Store { .. }) {
                self.add_output(
                    name,
                    Entry::notice(None, NoticeEvent::Gap(Gap { lost: None, reason: GapReason::Diverged })),
                );
            }
            return self.renew_service(name);
        }
        self.create_service(name, Offer { role: ServiceRole::Store, ..Offer::default() });
        let input = matches!(kind, StageKind::Module(_))
            .then(|| self.create_log(0, LogOwner::Inbox(InboxId::Operator(name.clone()))));
        let Some(record) = self.services.get_mut(name).map(|service| &mut service.record) else { return };
        (record.waypoint, record.input) = (!matches!(kind, StageKind::Store { .. }), input);
        match kind {
            StageKind::Waypoint => {}
            StageKind::Store { topic, retain } => {
                (record.offer.description.topics, record.retain) = (vec![topic], retain)
            }
            StageKind::Engine(program) => {
                record.program = Some(program.clone());
                // It has nothing on disk yet, so there is nothing that could be garbled.
                _ = self.load_engine(name, &program);
            }
            StageKind::Module(module) => {
                record.module = Some(module);
                self.add_machine(name);
            }
        }
        self.save_service(name);
    }

    pub(super) fn create_image(&mut self, circuit: CircuitId, name: &ServiceName) {
        if !self.services.contains_key(name) {
            let description =
                Description { topics: IMAGE_TOPIC.parse().into_iter().collect(), ..Description::default() };
            self.create_service(name, Offer { role: ServiceRole::Store, description, ..Offer::default() });
            self.services.entry(name.clone()).and_modify(|service| {
                (service.record.waypoint, service.record.is_image) = (true, true);
                service.tenants.insert(circuit);
            });
            self.save_service(name);
        }
    }

    /// Takes a stage from a circuit that goes on. Its sources are not told that nothing more is owed.
    fn evict(&mut self, circuit: CircuitId, name: &ServiceName, edition: u64) {
        let (now, evictions) = (self.now.time, &mut self.evictions);
        while evictions.pop_front_if(|(at, ..)| now.since(*at) > EVICTION_MEMORY).is_some() {}
        evictions.drain(..evictions.len().saturating_sub(MAX_EVICTIONS));
        evictions.push_back((now, circuit, edition));
        self.remove_engine(name);
        self.cut_loose(circuit, name, false);
        self.dismiss_stage(circuit, name);
        self.doubt(circuit);
    }

    /// Removes a circuit's flows into and out of a service.
    pub(super) fn cut_loose(&mut self, circuit: CircuitId, name: &ServiceName, finished: bool) {
        self.intakes_into(circuit, name).into_iter().for_each(|flow| self.remove_intake(flow, finished));
        for flow in self.feeds_of(name).into_iter().filter(|flow| flow.circuit == circuit) {
            self.refuse_tap(flow, Refusal::Rerouted);
            self.remove_feed(flow);
        }
    }

    pub(super) fn remove_image(&mut self, circuit: CircuitId, image: &ServiceName) {
        self.cut_loose(circuit, image, true);
        self.remove_service(image);
    }

    /// A store that holds anything stays for replay, as a producer that has ended.
    pub(super) fn dismiss_stage(&mut self, circuit: CircuitId, name: &ServiceName) {
        let Some(tenant) = self.parts.get_mut(&circuit).and_then(|part| part.stages.remove(name)) else { return };
        Table::Stage.delete(&mut self.storage, key_of(circuit, name));
        self.moving.remove(&(circuit, name.clone()));
        self.remove_image(circuit, &tenant.record.image);
        let Some(service) = self.services.get_mut(name) else { return };
        service.tenants.remove(&circuit);
        if !service.tenants.is_empty() {
            self.save_feeds();
            self.note_delivery(name);
        } else if service.record.waypoint || self.storage.head(service.record.log) == 0 {
            self.remove_service(name);
        } else {
            self.end_service(name);
        }
    }
}
