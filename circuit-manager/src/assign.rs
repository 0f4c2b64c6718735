//! Keeping each host's part of a circuit as the manager wants it, over links that lose messages whenever they fail.

use std::collections::BTreeSet;
use std::time::Duration;

use hourglass_hcdl::ProviderName;
use hourglass_services::flow::{CircuitId, FlowId, Health, Refusal};
use hourglass_services::layer::{FlowReport, StageKind, StageSpec};
use hourglass_services::time::Time;

use crate::circuit::Managed;
use crate::plan::Work;
use crate::{Assignment, Context, Event, Manager, Network, Order, Report, SetupError, Standing};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(8);
/// A host asks after its part every 30 s. One that has not for this long may have lost it.
const SILENCE: Duration = Duration::from_secs(75);

#[derive(Default)]
pub(crate) struct HostState {
    /// What has yet to be sent.
    whole: bool,
    flows: BTreeSet<FlowId>,
    serial: u64,
    unanswered: BTreeSet<u64>,
    retry: Duration,
    /// When to send it all again, unless the host is heard from.
    again_at: Option<Time>,
    pub(crate) warnings: Vec<String>,
}

impl HostState {
    pub(crate) fn is_awaited(&self) -> bool {
        self.whole || !self.flows.is_empty() || !self.unanswered.is_empty()
    }

    fn heard(&mut self, now: Time) {
        if self.unanswered.is_empty() {
            (self.retry, self.again_at) = (Duration::ZERO, Some(now + SILENCE));
        }
    }
}

impl Managed {
    pub(crate) fn assign_everywhere(&mut self) {
        let stages = self.record.plan.stages.iter().map(|stage| &stage.endpoint.provider);
        for host in stages.chain([&self.record.owner.manager]) {
            self.hosts.entry(host.clone()).or_default().whole = true;
        }
    }

    pub(crate) fn assign_whole(&mut self, host: &ProviderName) {
        self.hosts.entry(host.clone()).and_modify(|host| host.whole = true);
    }

    pub(crate) fn assign_branch(&mut self, flow: FlowId) {
        if let Some(host) = self.branches.get(&flow).map(|branch| self.host_of(branch).clone()) {
            self.hosts.entry(host).or_default().flows.insert(flow);
        }
    }

    /// `flows` is `None` for all of the host's part.
    fn assignment(
        &self,
        host: &ProviderName,
        serial: u64,
        flows: Option<BTreeSet<FlowId>>,
        network: &dyn Network,
    ) -> Assignment {
        let whole = flows.is_none();
        let stages =
            self.record.plan.stages.iter().enumerate().filter(|(_, stage)| whole && stage.endpoint.provider == *host);
        let stages = stages.filter_map(|(index, stage)| {
            let kind = match &stage.work {
                Work::BuiltIn(kind) => kind.clone(),
                Work::Query(_) | Work::Helper(_) => StageKind::Engine(self.record.plan.program_of(index)?),
                Work::Operator { .. } => return None,
            };
            let allow = self.record.store_readers.get(&index).cloned();
            Some(StageSpec { service: stage.endpoint.service.clone(), kind, allow })
        });
        let branches: Vec<_> = match flows {
            Some(flows) => flows.iter().filter_map(|flow| self.branches.get(flow)).collect(),
            None => self.branches.values().filter(|branch| self.host_of(branch) == host).collect(),
        };
        Assignment {
            circuit: self.id(),
            owner: self.record.owner.clone(),
            birth: self.record.birth,
            serial,
            whole,
            stages: stages.collect(),
            flows: branches.into_iter().filter_map(|branch| self.attachment(branch, network)).collect(),
            running: self.is_running(),
        }
    }
}

impl Manager {
    pub(crate) fn send_assignments(&mut self, id: CircuitId, context: &mut Context<'_>) {
        let Some(circuit) = self.circuits.get_mut(&id) else { return };
        let now = context.now.time;
        let mut due = Vec::new();
        for (name, host) in &mut circuit.hosts {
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
            self.events.push_back(Event::Order { to, order: Order::Assign(Box::new(assignment)) });
        }
    }

    pub fn on_report(&mut self, from: &ProviderName, report: Report, context: &mut Context<'_>) {
        let id = report.circuit;
        let Some(circuit) = self.circuits.get_mut(&id) else { return };
        let is_needed = !circuit.is_running() && report.fault.is_some() && !circuit.only_helps(from);
        let Some(host) = circuit.hosts.get_mut(from) else { return };
        match report.fault {
            Some(fault) if is_needed => return self.undo(id, SetupError::Host { host: from.clone(), fault }, context),
            // It stays unanswered, and so is tried again.
            Some(fault) => tracing::debug!(circuit = %id, host = %from, fault, "a host cannot run its part"),
            None => {
                host.unanswered.retain(|serial| !report.serials.contains(serial));
                host.heard(context.now.time);
                host.warnings = report.warnings;
            }
        }
        report.flows.into_iter().for_each(|flow| self.on_flow_report(id, from, flow, context));
        self.stirred.insert(id);
    }

    fn on_flow_report(&mut self, id: CircuitId, host: &ProviderName, report: FlowReport, context: &mut Context<'_>) {
        let Some(circuit) = self.circuits.get_mut(&id) else { return };
        let is_gone =
            report.health == Health::Retired || (report.health == Health::Refused(Refusal::Missing) && !report.begun);
        let detach = Event::Order { to: host.clone(), order: Order::Detach(report.flow) };
        let Some(branch) = circuit.branches.get(&report.flow).filter(|branch| circuit.host_of(branch) == host) else {
            return self.events.extend(is_gone.then_some(detach));
        };
        let (need, before) = (circuit.record.plan.legs.get(branch.leg).and_then(|leg| leg.need()), branch.health());
        let source = branch.source.provider.clone();
        circuit
            .branches
            .entry(report.flow)
            .and_modify(|branch| (branch.health, branch.backlog) = (Some(report.health), report.backlog));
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

    /// Answers a provider that has a part of a circuit: whether the circuit lives.
    pub fn on_inquiry(&mut self, from: &ProviderName, id: CircuitId, now: Time) -> bool {
        if let Some(host) = self.circuits.get_mut(&id).and_then(|circuit| circuit.hosts.get_mut(from)) {
            host.heard(now);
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
