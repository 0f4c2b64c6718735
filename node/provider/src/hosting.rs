//! This provider as a host of circuit fragments: it carries out their managers' orders, and reports back.
//!
//! The manager may be this provider itself. Every order is checked against the manager on record for its circuit.

use hourglass_circuit_manager::{
    Assignment, HostError, LaterHost, Manager, Order, PeerRoundTrips, Survey, SurveyReply,
};
use hourglass_model::{CircuitId, FlowId, ProviderName};
use hourglass_registry::Registry;
use hourglass_services::flow::{FlowSpec, Refusal};
use hourglass_services::layer::{AttachError, ServiceLayer};

use crate::api::{DrainView, HostedView};
use crate::deferred::AfterSync;
use crate::membership::{Directory, Membership, verify};
use crate::outbox::Outbox;
use crate::peers::{Peer, Peers};
use crate::settings::Role;
use crate::wire::Body;

const LISTED_OPERATORS: usize = 100;

/// The service layer, which holds the fragments, and what is needed to reach their managers.
pub(crate) struct Host<'a> {
    pub(crate) layer: &'a mut ServiceLayer,
    pub(crate) outbox: &'a mut Outbox,
    pub(crate) peers: &'a mut Peers,
    pub(crate) registry: &'a Registry,
    pub(crate) membership: &'a Membership,
    /// This provider's manager, whose circuits no other manager may assign.
    pub(crate) own_manager: &'a Manager,
}

impl Host<'_> {
    pub(crate) fn on_order(&mut self, from: &ProviderName, order: Order) {
        match order {
            Order::Assign(assignment) if assignment.fragment.owner.manager == *from => self.on_assignment(*assignment),
            Order::Detach(flow) if self.is_managed_by(flow.circuit, from) => self.layer.detach(flow),
            Order::DropRelay(flow, fencing_token, ends) if self.is_managed_by(flow.circuit, from) => {
                if ends.iter().all(|end| is_homed_elsewhere(end, self.membership, self.registry)) {
                    self.layer.drop_stale_relay(flow, fencing_token);
                }
            }
            Order::Finished(flow) if self.is_managed_by(flow.circuit, from) => self.layer.drop_finished_cursor(flow),
            Order::Remove(circuit) => self.layer.drop_circuit(circuit, from),
            Order::Survey(survey) => self.on_survey(from, survey),
            Order::Assign(_) | Order::Detach(_) | Order::DropRelay(..) | Order::Finished(_) => {}
        }
    }

    fn manager_of(&self, circuit: CircuitId) -> Option<ProviderName> {
        self.layer.owner_of(circuit).map(|owner| owner.manager.clone())
    }

    fn is_managed_by(&self, circuit: CircuitId, manager: &ProviderName) -> bool {
        self.layer.owner_of(circuit).is_some_and(|owner| owner.manager == *manager)
    }

    fn on_assignment(&mut self, assignment: Assignment) {
        let Assignment { serial, fragment } = assignment;
        let circuit = fragment.circuit;
        let manager = fragment.owner.manager.clone();
        let is_own = manager == *self.membership.name();
        // Only a circuit's own manager may decide what is written to its consumer's inbox.
        let has_other_manager = self.own_manager.standing(circuit).is_some()
            || self.manager_of(circuit).is_some_and(|known| known != manager);
        if !is_own && has_other_manager {
            return;
        }
        let is_whole_fragment = fragment.stages.is_some();
        let assigned =
            Vec::from_iter(fragment.flows.iter().map(|it| it.spec.id).filter(|flow| flow.circuit == circuit));
        let error = match !is_own && self.layer.peek_storage().is_failing() {
            true => Some(AttachError::Unwilling("its disk is full or failing".to_owned())),
            false => self.layer.take_assignment(fragment).err(),
        };
        self.layer.confirm_circuit(circuit, &manager);

        let report = self.outbox.report(manager, circuit);
        report.serials.push(serial);
        if is_whole_fragment {
            report.flows.extend(self.layer.flow_reports(circuit));
        } else {
            report.flows.extend(assigned.into_iter().filter_map(|flow| self.layer.flow_report(flow)));
        }
        if let Some(error) = error {
            report.error = Some(HostError::Refused(error.to_string()));
            match error {
                AttachError::Outdated(version) => report.later_version = Some(version),
                AttachError::LaterPlan(plan) => report.later_plan = Some(plan),
                _ => {}
            }
        }
    }

    fn on_survey(&mut self, manager: &ProviderName, Survey { circuit, services }: Survey) {
        let gauges = services.into_iter().filter_map(|(name, fingerprint)| {
            let gauge = self.layer.gauge(&name, circuit, fingerprint)?;
            Some((name, gauge))
        });
        let gauges = gauges.collect();
        // A core may have thousands of edges, and each of them can report its own round trip to a remote manager.
        let round_trips = self.peers.round_trips(manager == self.membership.name());
        let position = PeerRoundTrips { home: self.membership.home_name().cloned(), round_trips };
        let place = Some((position, self.layer.capacity(manager)));
        self.outbox.send(manager, Body::SurveyReply(SurveyReply { circuit, place, gauges }), self.peers, self.registry);
    }

    pub(crate) fn report_flow(&mut self, flow: FlowId) {
        let report = self.layer.flow_report(flow).or_else(|| self.layer.superseded_report(flow));
        if let (Some(manager), Some(report)) = (self.manager_of(flow.circuit), report) {
            self.layer.repeat_reports(flow.circuit);
            self.outbox.report(manager, flow.circuit).flows.push(report);
        }
    }

    /// Two specs of a flow conflict. Tells the manager of the one with the higher fencing token, which it may have forgotten.
    pub(crate) fn report_later_host(&mut self, FlowSpec { id: flow, fencing_token, sink: host, owner, .. }: FlowSpec) {
        self.outbox.report(owner.manager, flow.circuit).later_hosts.push(LaterHost { flow, fencing_token, host });
    }

    /// The warnings of this provider's own circuits are read from the service layer, and need no report.
    pub(crate) fn report_warnings(&mut self, circuit: CircuitId) {
        if let Some(manager) = self.manager_of(circuit).filter(|manager| manager != self.membership.name()) {
            self.outbox.report(manager, circuit);
        }
    }

    pub(crate) fn report_stages(&mut self, circuit: CircuitId) {
        if let Some(manager) = self.manager_of(circuit) {
            self.outbox.report(manager, circuit);
        }
    }

    /// Completes and sends the collected reports. Returns those that must wait for a sync, which are the ones to other
    /// providers: our own manager's records are synced together with the state that is reported.
    pub(crate) fn send_reports(&mut self) -> Vec<AfterSync> {
        let mut deferred = Vec::new();
        for (manager, mut report) in self.outbox.take_reports() {
            report.warnings = self.layer.warnings_of(report.circuit);
            report.has_failed = self.layer.has_failed(report.circuit);
            report.stages = self.layer.stage_reports(report.circuit);
            report.is_draining = self.layer.is_draining();
            if manager == *self.membership.name() {
                self.outbox.send(&manager, Body::Report(report), self.peers, self.registry);
            } else if self.layer.peek_storage().is_failing() {
                // A move must not go ahead on the basis of state that may not be on disk.
                report.stages.clear();
                self.outbox.send(&manager, Body::Report(report), self.peers, self.registry);
            } else {
                deferred.push(AfterSync::Send { to: manager, body: Body::Report(report) });
            }
        }
        deferred
    }

    /// Asks a manager whether these circuits still exist.
    pub(crate) fn check_liveness(&mut self, manager: &ProviderName, circuits: Vec<CircuitId>) {
        if let Some(core) = self.registry.core() {
            let absence = core.max_disconnect_of(manager).unwrap_or_default();
            let is_elsewhere = |name: &ProviderName| is_homed_elsewhere(name, self.membership, self.registry);
            for circuit in &circuits {
                self.layer.expect_absence(*circuit, absence);
                self.layer.drop_bypassed_relays(*circuit, &is_elsewhere);
            }
        }
        let circuits = circuits.into_iter().map(|circuit| (circuit, self.layer.holdings(circuit))).collect();
        self.outbox.send(manager, Body::LivenessCheck(circuits), self.peers, self.registry);
    }

    pub(crate) fn on_liveness_reply(&mut self, manager: &ProviderName, mut alive: Vec<CircuitId>, gone: &[CircuitId]) {
        for circuit in gone {
            self.layer.drop_unknown_circuit(*circuit, manager);
        }
        alive.retain(|circuit| self.is_managed_by(*circuit, manager));
        for circuit in alive {
            self.layer.confirm_circuit(circuit, manager);
            let flows = self.layer.reports_to_repeat(circuit);
            let has_stages_to_drain = self.layer.is_draining() && !self.layer.stages_of(circuit).is_empty();
            if !flows.is_empty() || has_stages_to_drain || !self.layer.stage_reports(circuit).is_empty() {
                self.outbox.report(manager.clone(), circuit).flows.extend(flows);
            }
        }
    }

    /// Starts or stops draining, and returns the operators that still run here.
    pub(crate) fn set_draining(&mut self, draining: bool) -> DrainView {
        self.layer.set_draining(draining);
        let mut operators =
            Vec::from_iter(self.layer.hosted().into_iter().map(|(circuit, owner, kind, movable)| HostedView {
                circuit: circuit.to_string(),
                name: owner.name.clone(),
                manager: owner.manager.clone(),
                kind: kind.to_owned(),
                movable,
            }));
        operators.sort_by_key(|operator| !operator.movable);
        let remaining = operators.iter().filter(|operator| operator.movable).count() as u64;
        operators.truncate(LISTED_OPERATORS);
        DrainView { provider: self.membership.name().clone(), draining, remaining, operators }
    }
}

/// Whether a provider is known not to be an edge whose home is this core.
fn is_homed_elsewhere(name: &ProviderName, membership: &Membership, registry: &Registry) -> bool {
    let home = registry.core().and_then(|core| core.home_of(name));
    membership.directory().has_core_role(name) || home.is_some_and(|home| home != membership.name())
}

/// Checks that a peer may open a flow. A core is trusted to have checked already. An edge may open a flow only to
/// itself, and for another manager only with that manager's signature; otherwise `allow` would keep nobody out.
pub(crate) fn authorize_flow(peer: &Peer, spec: &FlowSpec, directory: &Directory) -> Result<(), Refusal> {
    if directory.is_revoked(&spec.source.provider) {
        return Err(Refusal::Revoked);
    }
    if peer.role == Role::Edge && spec.sink != peer.name {
        return Err(Refusal::NotAllowed);
    }
    let manager = &spec.owner.manager;
    let is_signed = || match (directory.get(manager), &spec.signature) {
        (Some(manager), Some(signature)) => verify(manager.grant.key, &spec.signed_statement(), signature),
        _ => false,
    };
    let is_authorized = peer.role == Role::Core || *manager == peer.name || is_signed();
    // Our record of the members and their keys may be out of date, so this refusal tells the peer to try again.
    if !is_authorized || directory.is_revoked(manager) || directory.is_revoked(&spec.sink) {
        return Err(Refusal::Rerouted);
    }
    Ok(())
}
