//! Doing this provider's part of a circuit as its manager orders, and reporting back. The manager may be this provider.

use hourglass_circuit_manager::{Assignment, HostError, LaterHost, Network, Order, Report};
use hourglass_model::{CircuitId, FlowId, ProviderName};
use hourglass_registry::Registry;
use hourglass_services::flow::FlowSpec;
use hourglass_services::layer::AttachError;

use super::requests::Deferred;
use super::{Node, Surroundings};
use crate::wire::Text;

impl Node {
    pub(super) fn obey(&mut self, manager: &ProviderName, order: Order) {
        match order {
            Order::Assign(assignment) if assignment.share.owner.manager == *manager => {
                self.take_assignment(*assignment)
            }
            Order::Detach(flow) if self.manager_of(flow.circuit).as_ref() == Some(manager) => self.layer.detach(flow),
            Order::DropRelay(flow, generation, ends) if self.manager_of(flow.circuit).as_ref() == Some(manager) => {
                if ends.iter().all(|end| is_elsewhere(&self.around, &self.registry, end)) {
                    self.layer.drop_stale_relay(flow, generation);
                }
            }
            Order::Finished(flow) if self.manager_of(flow.circuit).as_ref() == Some(manager) => {
                self.layer.drop_finished_feed(flow)
            }
            Order::Remove(circuit) => self.layer.drop_circuit(circuit, manager),
            Order::Survey(survey) => self.answer_survey(manager, survey),
            Order::Assign(_) | Order::Detach(_) | Order::DropRelay(..) | Order::Finished(_) => {}
        }
    }

    fn manager_of(&self, circuit: CircuitId) -> Option<ProviderName> {
        self.layer.owner_of(circuit).map(|owner| owner.manager.clone())
    }

    fn take_assignment(&mut self, assignment: Assignment) {
        let Assignment { serial, share } = assignment;
        let (circuit, owner, whole) = (share.circuit, share.owner.clone(), share.stages.is_some());
        let is_own = owner.manager == *self.me();
        // A consumer's lines can only be written by its own manager's order.
        if !is_own
            && (self.manager.standing(circuit).is_some()
                || self.manager_of(circuit).is_some_and(|known| known != owner.manager))
        {
            return;
        }
        let attached = Vec::from_iter(share.flows.iter().map(|it| it.spec.id).filter(|flow| flow.circuit == circuit));
        let fault = match !is_own && self.layer.storage().is_failing() {
            true => Some(AttachError::Unwilling("its disk is full or failing".to_owned())),
            false => self.layer.take_share(share).err(),
        };
        self.layer.hear_of(circuit, &owner.manager);
        let flows: Vec<_> = if whole {
            self.layer.flow_reports(circuit).collect()
        } else {
            attached.into_iter().filter_map(|flow| self.layer.flow_report(flow)).collect()
        };
        let report = self.report_to(owner.manager, circuit);
        report.serials.push(serial);
        report.flows.extend(flows);
        match &fault {
            Some(AttachError::Outdated(edition)) => report.has_edition = Some(*edition),
            Some(AttachError::LaterPlan(plan)) => report.later_plan = Some(plan.clone()),
            _ => {}
        }
        report.fault = fault.map(|fault| HostError::Refused(fault.to_string())).or(report.fault.take());
    }

    fn report_to(&mut self, manager: ProviderName, circuit: CircuitId) -> &mut Report {
        self.reports.entry((manager, circuit)).or_insert_with(|| Report::new(circuit))
    }

    pub(super) fn report_flow(&mut self, flow: FlowId) {
        let report = self.layer.flow_report(flow).or_else(|| self.layer.superseded_report(flow));
        if let (Some(manager), Some(report)) = (self.manager_of(flow.circuit), report) {
            self.layer.repeat_reports(flow.circuit);
            self.report_to(manager, flow.circuit).flows.push(report);
        }
    }

    pub(super) fn report_later_host(&mut self, FlowSpec { id: flow, generation, sink: host, owner, .. }: FlowSpec) {
        self.report_to(owner.manager, flow.circuit).later_hosts.push(LaterHost { flow, generation, host });
    }

    pub(super) fn report_warnings(&mut self, circuit: CircuitId) {
        if let Some(manager) = self.manager_of(circuit).filter(|manager| manager != self.me()) {
            self.report_to(manager, circuit);
        }
    }

    pub(super) fn report_stages(&mut self, circuit: CircuitId) {
        if let Some(manager) = self.manager_of(circuit) {
            self.report_to(manager, circuit);
        }
    }

    /// Our own manager's records share our syncs, so only another's must wait for one.
    pub(super) fn send_reports(&mut self) {
        for ((manager, circuit), mut report) in std::mem::take(&mut self.reports) {
            (report.warnings, report.has_failed) = (self.layer.warnings_of(circuit), self.layer.has_failed(circuit));
            (report.stages, report.is_draining) = (self.layer.stage_reports(circuit), self.layer.is_draining());
            if manager == *self.me() || self.layer.storage().is_failing() {
                // What may not be on disk is no ground for a move.
                report.stages.retain(|_| manager == *self.me());
                self.post(&manager, Text::Report(report));
            } else {
                self.deferred.push(Deferred::Letter { to: manager, text: Text::Report(report) });
            }
        }
    }

    pub(super) fn inquire(&mut self, manager: &ProviderName, circuits: Vec<CircuitId>) {
        if let Some(core) = self.registry.core() {
            let absence = core.max_disconnect_of(manager).unwrap_or_default();
            let is_elsewhere = |name: &ProviderName| is_elsewhere(&self.around, &self.registry, name);
            for circuit in &circuits {
                self.layer.expect_absence(*circuit, absence);
                self.layer.drop_bypassed_relays(*circuit, &is_elsewhere);
            }
        }
        let circuits = circuits.into_iter().map(|circuit| (circuit, self.layer.holdings(circuit))).collect();
        self.post(manager, Text::Inquiry(circuits));
    }

    pub(super) fn on_verdict(&mut self, manager: &ProviderName, alive: &[CircuitId], gone: &[CircuitId]) {
        gone.iter().for_each(|circuit| self.layer.drop_unknown_circuit(*circuit, manager));
        for circuit in alive
            .iter()
            .copied()
            .filter(|circuit| self.manager_of(*circuit).as_ref() == Some(manager))
            .collect::<Vec<_>>()
        {
            self.layer.hear_of(circuit, manager);
            let flows = self.layer.reports_to_repeat(circuit);
            let is_pleading = self.layer.is_draining() && !self.layer.stages_of(circuit).is_empty();
            if !flows.is_empty() || is_pleading || !self.layer.stage_reports(circuit).is_empty() {
                self.report_to(manager.clone(), circuit).flows.extend(flows);
            }
        }
    }
}

/// Whether a provider is known not to be at home on this one.
fn is_elsewhere(around: &Surroundings, registry: &Registry, name: &ProviderName) -> bool {
    let home = registry.core().and_then(|core| core.home_of(name));
    around.is_core(name) || home.is_some_and(|home| *home != around.identity.name)
}
