//! Keeping each host's part of a circuit as the manager wants it, over links that lose messages whenever they fail.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{CircuitId, FlowId, ProviderName, ServiceName};
use hourglass_services::flow::{Health, Refusal};
use hourglass_services::layer::{FlowReport, Holdings, Share, StageKind, StageReport, StageSpec, Transit};

use crate::circuit::{Branch, Managed, Phase};
use crate::plan::{Source, Work};
use crate::{Assignment, Context, Event, Manager, Network, Order, Report, SetupError, Standing};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(8);
/// How often a circuit whose assignments wait for the disk looks whether that is failing.
const DISK_CHECK: Duration = Duration::from_secs(5);
/// A host asks after its part every 30 s. One that has not for this long may have lost it.
const SILENCE: Duration = Duration::from_secs(75);

#[derive(Default)]
pub(crate) struct HostState {
    /// What has yet to be sent.
    whole: bool,
    flows: BTreeSet<FlowId>,
    serial: u64,
    unanswered: BTreeSet<u64>,
    /// The flows that have joined, each with the assignment that brings it, until that is answered.
    joining: BTreeMap<FlowId, u64>,
    retry: Duration,
    /// When to send it all again, unless the host is heard from.
    again_at: Option<Time>,
    has_answered: bool,
    /// What it last said.
    pub(crate) warnings: Vec<String>,
    pub(crate) stages: Vec<StageReport>,
    pub(crate) is_draining: bool,
    has_failed: bool,
}

impl HostState {
    pub(crate) fn is_awaited(&self) -> bool {
        self.whole || !self.flows.is_empty() || !self.unanswered.is_empty()
    }

    /// Whether a report is on the last assignment, and nothing has changed since.
    fn is_answered_by(&self, report: &Report) -> bool {
        !self.whole && self.flows.is_empty() && report.serials.contains(&self.serial)
    }

    fn heard(&mut self, now: Time) {
        if self.unanswered.is_empty() {
            (self.retry, self.again_at) = (Duration::ZERO, Some(now + SILENCE));
        }
    }
}

impl Managed {
    fn present_hosts(&self) -> impl Iterator<Item = &ProviderName> {
        let stages = self.record.plan.stages.iter().map(|stage| &stage.endpoint);
        let copies = stages.chain(self.record.moving.iter().map(|moving| &moving.other));
        copies.map(|endpoint| &endpoint.provider).chain([&self.record.owner.manager])
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.hosts.values().any(|host| host.has_failed)
    }

    pub(crate) fn assign_everywhere(&mut self) {
        for host in Vec::from_iter(self.present_hosts().cloned()) {
            self.hosts.entry(host).or_default().whole = true;
        }
    }

    /// Set-up reserves from the consumer towards the sensors: a host waits for the one that its output goes to.
    fn waiting_hosts(&self) -> BTreeSet<ProviderName> {
        let (plan, manager) = (&self.record.plan, &self.record.owner.manager);
        let (mut seen, mut waiting) = (BTreeSet::from([manager]), BTreeSet::new());
        for leg in plan.legs.iter().filter(|_| matches!(self.phase, Phase::Linking { .. })) {
            let Source::Stage(stage) = leg.source else { continue };
            let (host, next) = (&plan.stages[stage].endpoint.provider, plan.host(leg.sink, manager));
            let is_reserved = next == manager || self.hosts.get(next).is_none_or(|it| it.has_answered);
            if plan.helped_by(leg).is_none() && seen.insert(host) && !is_reserved {
                waiting.insert(host.clone());
            }
        }
        waiting
    }

    pub(crate) fn assign_whole(&mut self, host: &ProviderName) {
        self.hosts.entry(host.clone()).and_modify(|host| host.whole = true);
    }

    pub(crate) fn assign_branch(&mut self, flow: FlowId) {
        if let Some(host) = self.branches.get(&flow).map(|branch| self.host_of(branch).clone()) {
            self.hosts.entry(host).or_default().flows.insert(flow);
        }
    }

    /// Its producer may have been on the circuit before, and the host's reports of that may still be on their way.
    pub(crate) fn note_joining(&mut self, flow: FlowId) {
        let host = self.hosts.entry(self.host_of(&self.branches[&flow]).clone()).or_default();
        host.joining.insert(flow, host.serial + 1);
    }

    /// `flows` is `None` for all of the host's part.
    fn assignment(
        &self,
        host: &ProviderName,
        serial: u64,
        flows: Option<BTreeSet<FlowId>>,
        network: &dyn Network,
    ) -> Assignment {
        let (record, whole) = (&self.record, flows.is_none());
        let branches: Vec<_> = match flows {
            Some(flows) => flows.iter().filter_map(|flow| self.branches.get(flow)).collect(),
            None => self.branches.values().collect(),
        };
        // A host that lost its part must not take in again what no stage will pass on.
        let is_over = |branch: &Branch| record.complete && self.sink_of(branch).is_some_and(|it| it.stage.is_some());
        let branches = branches.into_iter().filter(|branch| self.host_of(branch) == host && !is_over(branch));
        let image = self.image_attachment(network).filter(|it| whole && it.spec.sink == *host);
        let share = Share {
            circuit: self.id(),
            owner: record.owner.clone(),
            birth: record.birth,
            edition: record.edition,
            stages: whole.then(|| self.stages_at(host)),
            flows: branches.filter_map(|branch| self.attachment(branch, network)).chain(image).collect(),
            running: self.is_running(),
            is_complete: record.complete,
            is_provisional: self.doubt.is_provisional() && !self.only_helps(host),
            placed: Some(record.placed),
            plan: whole.then(|| self.plan_backup_for(host, network)).flatten(),
        };
        Assignment { serial, share }
    }

    fn stages_at(&self, host: &ProviderName) -> Vec<StageSpec> {
        let (plan, moving) = (&self.record.plan, self.record.moving.as_ref());
        let own = plan.stages.iter().enumerate().map(|(index, stage)| {
            let transit = moving.filter(|it| it.is_leaving(index)).map(|it| Transit::Leaving(it.number));
            (index, &stage.endpoint, stage.born, transit)
        });
        let other = moving.map(|it| (it.stage, &it.other, it.other_born, Some(it.other_transit())));
        let copies = own.chain(other).filter(|(_, endpoint, ..)| endpoint.provider == *host);
        let specs = copies.filter_map(|(index, endpoint, born, transit)| {
            let kind = match &plan.stages.get(index)?.work {
                Work::BuiltIn(kind) => kind.clone(),
                Work::Query(_) | Work::Helper(_) => StageKind::Engine(plan.program_of(index)?),
                Work::Operator { .. } => return None,
            };
            let (allow, image) = (self.record.readers.get(&index).cloned(), self.image_of(index, born));
            let (service, allotment) = (endpoint.service.clone(), plan.allotment_of(index));
            Some(StageSpec {
                service,
                kind,
                allow,
                image,
                transit,
                has_moved: born > 0,
                allotment,
                scope: self.scope_of(index),
            })
        });
        specs.collect()
    }

    /// Helpers are numbered in the order in which they were made, which a restored manager need not repeat.
    pub(crate) fn image_of(&self, stage: usize, born: u64) -> ServiceName {
        let number = self.record.plan.stages.get(stage).map_or(0, |stage| self.flow_id(0, &stage.first).number);
        crate::plan::stage_name("state", self.id(), format_args!("{number:x}/{born}"))
    }
}

impl Manager {
    pub(crate) fn send_assignments(&mut self, id: CircuitId, context: &mut Context<'_>) {
        let Some(circuit) = self.circuits.get_mut(&id) else { return };
        if circuit.held_for.is_some_and(|commit| commit > context.storage.synced_commit()) {
            self.held.insert(id);
            self.events.extend(context.storage.is_failing().then_some(Event::AwaitsDisk));
            self.timers.ring_by(&id, context.now.time + DISK_CHECK);
            return;
        }
        let (now, waiting) = (context.now.time, circuit.waiting_hosts());
        let mut due = Vec::new();
        for (name, host) in circuit.hosts.iter_mut().filter(|(name, _)| !waiting.contains(*name)) {
            // Orders to ourselves are never lost.
            let remote = *name != self.me;
            let changed = host.whole || !host.flows.is_empty() || host.unanswered.len() != 1;
            host.whole |= remote && host.again_at.is_some_and(|at| at <= now);
            if host.whole || !host.flows.is_empty() {
                let flows = std::mem::take(&mut host.flows);
                let flows = (!std::mem::take(&mut host.whole)).then_some(flows);
                if flows.is_none() || host.unanswered.is_empty() {
                    host.retry = (host.retry * 2).clamp(FIRST_RETRY, LAST_RETRY);
                    host.again_at = Some(now + host.retry);
                }
                // A mere repeat keeps its serial, so that on a slow link the answer to an earlier try still counts.
                host.serial += u64::from(changed);
                if flows.is_none() {
                    host.unanswered.clear();
                }
                host.unanswered.insert(host.serial);
                due.push((name.clone(), host.serial, flows));
            }
            self.timers.ring_by(&id, host.again_at.filter(|_| remote).unwrap_or(Time::NEVER));
        }
        for (to, serial, flows) in due {
            let assignment = circuit.assignment(&to, serial, flows, context.network);
            // One that hosts nothing now is told once. If it misses that, it will ask.
            if !circuit.present_hosts().any(|host| *host == to) {
                circuit.hosts.remove(&to);
            }
            self.events.push_back(Event::Order { to, order: Order::Assign(Box::new(assignment)) });
        }
    }

    pub fn on_report(&mut self, from: &ProviderName, mut report: Report, context: &mut Context<'_>) {
        let id = report.circuit;
        let Some(circuit) = self.circuits.get_mut(&id) else { return };
        let is_needed = !circuit.is_running() && report.fault.is_some() && !circuit.only_helps(from);
        for later in report.later_hosts.drain(..) {
            circuit.note_later_host(later, context.now.time);
            self.stirred.insert(id);
        }
        if !report.serials.is_empty() {
            circuit.doubt.note_answer_from(from);
        }
        if let Some(plan) = report.later_plan {
            return self.on_later_plan(id, &plan, context);
        }
        // A restored manager's editions may catch up with those that it has forgotten, though its plan does not.
        let refuses_latest = circuit.hosts.get(from).is_some_and(|host| host.is_answered_by(&report));
        if let Some(edition) = report.has_edition.filter(|edition| *edition > circuit.record.edition || refuses_latest)
        {
            return self.on_later_edition(id, edition, context);
        }
        let Some(host) = circuit.hosts.get_mut(from) else { return };
        if let Some(answered) =
            report.serials.iter().max().filter(|_| report.fault.is_none() || !report.flows.is_empty())
        {
            host.joining.retain(|_, serial| *serial > *answered);
        }
        report.flows.retain(|it| !(is_gone(it) && host.joining.contains_key(&it.flow)));
        let mut is_reserved = false;
        match report.fault {
            Some(fault) if is_needed => return self.undo(id, SetupError::Host { host: from.clone(), fault }, context),
            // It stays unanswered, and so is tried again.
            Some(fault) => {
                tracing::debug!(circuit = %id, host = %from, fault, "a host cannot run its part");
                host.warnings = vec![format!("`{from}` cannot take its part of the circuit: {fault}")];
                host.warnings.retain(|_| !report.serials.is_empty() && report.has_edition.is_none());
                if report.has_edition.is_none() {
                    self.on_fault_in_move(id, from, &fault, context);
                }
            }
            None => {
                host.unanswered.retain(|serial| !report.serials.contains(serial));
                host.heard(context.now.time);
                (host.warnings, host.stages, host.is_draining) = (report.warnings, report.stages, report.is_draining);
                host.has_failed = report.has_failed;
                is_reserved = !report.serials.is_empty() && !std::mem::replace(&mut host.has_answered, true);
            }
        }
        if let Some(circuit) = self.circuits.get_mut(&id).filter(|_| is_reserved) {
            // What its stages give may have been asked for before they were there.
            let is_early =
                |it: &&Branch| it.source.provider == *from && it.health() == Health::Refused(Refusal::Missing);
            let early = Vec::from_iter(circuit.branches.values().filter(is_early).map(|branch| branch.flow));
            early.into_iter().for_each(|flow| circuit.assign_branch(flow));
        }
        report.flows.into_iter().for_each(|flow| self.on_flow_report(id, from, flow, context));
        self.stirred.insert(id);
    }

    fn on_flow_report(&mut self, id: CircuitId, host: &ProviderName, report: FlowReport, context: &mut Context<'_>) {
        let Some(circuit) = self.circuits.get_mut(&id) else { return };
        let is_gone = is_gone(&report);
        let detach = Event::Order { to: host.clone(), order: Order::Detach(report.flow) };
        let Some(branch) = circuit.branches.get(&report.flow).filter(|branch| circuit.host_of(branch) == host) else {
            return self.events.extend((is_gone && circuit.image_flow() != Some(report.flow)).then_some(detach));
        };
        if let Health::Refused(Refusal::Moved(generation)) = report.health
            && generation > branch.generation
        {
            return self.on_later_edition(id, generation, context);
        }
        let (need, before) = (circuit.record.plan.legs.get(branch.leg).and_then(|leg| leg.need()), branch.health());
        let source = branch.source.provider.clone();
        circuit.branches.entry(report.flow).and_modify(|branch| {
            (branch.health, branch.backlog) = (Some(report.health), report.backlog);
            branch.is_unbegun = !report.begun && report.health != Health::Connected;
        });
        match need {
            _ if !circuit.is_running() => {}
            Some(need) if is_gone => {
                circuit.assign_helpers_after(report.flow);
                circuit.remove_branch(report.flow, context.storage);
                self.events.push_back(detach);
                self.search_again_soon(id, need, context.now.time);
            }
            // A host that was away may have come back wiped, and would then not know to ask for its part.
            None if before != report.health && matches!(before, Health::Disconnected | Health::Refused(_)) => {
                circuit.assign_whole(&source)
            }
            _ => {}
        }
    }

    /// Answers a provider that has a part of a circuit, and says what that holds: whether the circuit lives.
    pub fn on_inquiry(&mut self, from: &ProviderName, id: CircuitId, holdings: Holdings, now: Time) -> bool {
        let Holdings { stages, relays, feeds, inputs } = holdings;
        if let Some(circuit) = self.circuits.get_mut(&id) {
            circuit.hosts.entry(from.clone()).and_modify(|host| host.heard(now));
            // It has a copy that has since moved away.
            let has_stray_stage = stages > 0 && stages > circuit.stages_at(from).len();
            // It was wiped, and has since been given only the flows that were new.
            let assigned = || circuit.branches.values().filter(|branch| circuit.host_of(branch) == from).count();
            let is_host = *from != self.me && circuit.hosts.contains_key(from) && !circuit.record.complete;
            let lacks_flows = is_host && inputs.is_some_and(|inputs| inputs < assigned());
            if circuit.is_running() && (has_stray_stage || lacks_flows) {
                circuit.hosts.entry(from.clone()).or_default().whole = true;
                self.stirred.insert(id);
            }
            let is_complete = |flow: &FlowId| {
                circuit.record.complete || circuit.branches.get(flow).is_some_and(|it| it.health() == Health::Complete)
            };
            // A source that was restored may have the feed of a flow that has since been retired. But if it is the manager
            // that went back, it may have yet to find that producer again.
            let is_retired = |flow: &FlowId| {
                circuit.is_running()
                    && circuit.has_searched()
                    && !circuit.branches.contains_key(flow)
                    && circuit.image_flow() != Some(*flow)
            };
            let feeds = feeds.into_iter().map(|number| FlowId { circuit: id, number });
            for flow in feeds.filter(|flow| is_complete(flow) || is_retired(flow)) {
                self.events.push_back(Event::Order { to: from.clone(), order: Order::Finished(flow) });
            }
            let has_answer = |it: &Branch| matches!(it.health(), Health::Connected | Health::Refused(Refusal::Missing));
            for (number, generation, source) in relays.into_iter().filter(|_| circuit.is_running()) {
                let flow = FlowId { circuit: id, number };
                let ends = match circuit.branches.get(&flow) {
                    Some(_) if is_complete(&flow) => Vec::new(),
                    // A sink that has an answer from the source some other way will not ask this relay.
                    Some(branch) if branch.generation <= generation && !has_answer(branch) => continue,
                    Some(branch) if branch.source == source => vec![source.provider, circuit.host_of(branch).clone()],
                    None if circuit.record.edition < generation || circuit.image_flow() == Some(flow) => continue,
                    _ => Vec::new(),
                };
                self.events
                    .push_back(Event::Order { to: from.clone(), order: Order::DropRelay(flow, generation, ends) });
            }
        }
        !matches!(self.standing(id), None | Some(Standing::Lapsed))
    }

    /// Whatever was on its way to or from `host` may have been lost. `None` is every host.
    pub fn on_reconnected(&mut self, host: Option<&ProviderName>) {
        for (id, circuit) in &mut self.circuits {
            let affected = |name: &ProviderName| *name != self.me && host.is_none_or(|host| host == name);
            for (_, state) in circuit.hosts.iter_mut().filter(|(name, _)| affected(name)) {
                state.whole = true;
                self.stirred.insert(*id);
            }
        }
    }
}

/// Whether the flow's source has nothing more, and the flow no cursor that is worth keeping.
fn is_gone(report: &FlowReport) -> bool {
    report.health == Health::Retired || (report.health == Health::Refused(Refusal::Missing) && !report.begun)
}
