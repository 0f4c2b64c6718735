//! Doing this provider's part of a circuit as its manager orders, and reporting back. The manager may be this provider.

use hourglass_circuit_manager::{Assignment, Network, Order, Report};
use hourglass_hcdl::ProviderName;
use hourglass_services::flow::{CircuitId, FlowId};

use super::Node;
use super::requests::Deferred;
use crate::wire::Text;

impl Node {
    pub(super) fn obey(&mut self, manager: &ProviderName, order: Order) {
        match order {
            Order::Assign(assignment) if assignment.owner.manager == *manager => self.take_assignment(*assignment),
            Order::Detach(flow) if self.manager_of(flow.circuit).as_ref() == Some(manager) => self.layer.detach(flow),
            Order::Remove(circuit) => self.layer.drop_circuit(circuit, manager),
            Order::Assign(_) | Order::Detach(_) => {}
        }
    }

    fn manager_of(&self, circuit: CircuitId) -> Option<ProviderName> {
        self.layer.owner_of(circuit).map(|owner| owner.manager.clone())
    }

    fn take_assignment(&mut self, assignment: Assignment) {
        let Assignment { circuit, owner, birth, serial, whole, stages, flows, running } = assignment;
        let is_own = owner.manager == *self.me();
        // A consumer's lines can only be written by its own manager's order.
        if !is_own
            && (self.manager.standing(circuit).is_some()
                || self.manager_of(circuit).is_some_and(|known| known != owner.manager))
        {
            return;
        }
        let mut fault =
            (!is_own && self.layer.storage().is_failing()).then(|| "its disk is full or failing".to_owned());
        let mut attached = Vec::new();
        if fault.is_none() {
            stages.into_iter().for_each(|stage| self.layer.install_stage(circuit, &owner, stage));
            for attachment in flows.into_iter().filter(|it| it.spec.id.circuit == circuit && it.spec.owner == owner) {
                attached.push(attachment.spec.id);
                fault = self.layer.attach(attachment, birth, running).err().map(|error| error.to_string()).or(fault);
            }
        }
        self.layer.hear_of(circuit, &owner.manager);
        let flows: Vec<_> = if whole {
            self.layer.flow_reports(circuit).collect()
        } else {
            attached.into_iter().filter_map(|flow| self.layer.flow_report(flow)).collect()
        };
        let report = self.report_to(owner.manager, circuit);
        report.serials.push(serial);
        report.flows.extend(flows);
        report.fault = fault.or(report.fault.take());
    }

    fn report_to(&mut self, manager: ProviderName, circuit: CircuitId) -> &mut Report {
        self.reports.entry((manager, circuit)).or_insert_with(|| Report::new(circuit))
    }

    pub(super) fn report_flow(&mut self, flow: FlowId) {
        if let (Some(manager), Some(report)) = (self.manager_of(flow.circuit), self.layer.flow_report(flow)) {
            self.layer.repeat_reports(flow.circuit);
            self.report_to(manager, flow.circuit).flows.push(report);
        }
    }

    pub(super) fn report_warnings(&mut self, circuit: CircuitId) {
        if let Some(manager) = self.manager_of(circuit).filter(|manager| manager != self.me()) {
            self.report_to(manager, circuit);
        }
    }

    /// Our own manager's records share our syncs, so only another's must wait for one.
    pub(super) fn send_reports(&mut self) {
        for ((manager, circuit), mut report) in std::mem::take(&mut self.reports) {
            report.warnings = self.layer.warnings_of(circuit);
            if manager == *self.me() || self.layer.storage().is_failing() {
                self.post(&manager, Text::Report(report));
            } else {
                self.deferred.push(Deferred::Report { manager, report });
            }
        }
    }

    pub(super) fn inquire(&mut self, manager: &ProviderName, circuits: Vec<CircuitId>) {
        if let Some(core) = self.registry.core() {
            let (around, absence) = (&self.around, core.max_disconnect_of(manager).unwrap_or_default());
            let is_elsewhere = |name: &ProviderName| {
                around.is_core(name) || core.home_of(name).is_some_and(|home| *home != around.identity.name)
            };
            for circuit in &circuits {
                self.layer.expect_absence(*circuit, absence);
                self.layer.drop_bypassed_relays(*circuit, &is_elsewhere);
            }
        }
        self.post(manager, Text::Inquiry(circuits));
    }

    pub(super) fn on_verdict(&mut self, manager: &ProviderName, alive: &[CircuitId], gone: &[CircuitId]) {
        gone.iter().for_each(|circuit| self.layer.drop_circuit(*circuit, manager));
        for circuit in alive
            .iter()
            .copied()
            .filter(|circuit| self.manager_of(*circuit).as_ref() == Some(manager))
            .collect::<Vec<_>>()
        {
            self.layer.hear_of(circuit, manager);
            let flows = self.layer.reports_to_repeat(circuit);
            if !flows.is_empty() {
                self.report_to(manager.clone(), circuit).flows.extend(flows);
            }
        }
    }
}
