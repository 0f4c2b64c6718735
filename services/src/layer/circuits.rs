//! What circuits' managers ask of the layer, whether they are on this provider or on another.

use std::collections::BTreeSet;
use std::time::Duration;

use hourglass_model::entry::{Gap, GapReason};
use hourglass_model::{CircuitId, Endpoint, FlowId, ProviderName, ServiceName};
use serde::{Deserialize, Serialize};

use super::connection::connect_circuit;
use super::notices::{count_gap, report_gap};
use super::removal::{drop_fragment, drop_vanished_fragment, remove_receiver};
use super::{ServiceLayer, assigning};
use crate::assignment::{AttachError, FragmentSpec};
use crate::flow::{FlowReport, Health, Owner, Refusal, Target, gap_notice};
use crate::stages::{ModuleError, ModulePiece, ModuleRecord};

/// One inquiry names at most this many flows of each kind. The rest have their turn once those are gone.
const MAX_NAMED_FLOWS: usize = 64;

/// What a provider has of a circuit. Its manager finds from it what a move or a rollback has left behind.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holdings {
    pub stages: usize,
    /// The number, the fencing token and the source of each flow that it relays for nobody.
    pub relays: Vec<(u64, u64, Endpoint)>,
    /// The numbers of the flows that it is the source of, and that no receiver has open.
    #[serde(default, skip_serializing_if = "Vec::is_empty", rename = "feeds")]
    pub closed_flows: Vec<u64>,
    /// How many flows end there. A provider of release 0.1.0 gives none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inputs: Option<usize>,
}

impl ServiceLayer {
    /// Does all of the assignment that it can, and returns the first thing that it could not.
    pub fn take_assignment(&mut self, assignment: FragmentSpec) -> Result<(), AttachError> {
        assigning::carry_out(self, assignment)
    }

    /// The circuits that have a fragment here.
    pub fn circuits(&self) -> impl Iterator<Item = CircuitId> {
        self.fragments.circuits()
    }

    pub fn owner_of(&self, circuit: CircuitId) -> Option<&Owner> {
        self.fragments.get(circuit).map(|fragment| fragment.owner())
    }

    pub fn stages_of(&self, circuit: CircuitId) -> Vec<ServiceName> {
        self.stages.tenants().stages_of(circuit)
    }

    /// The circuits that have a consumer's log here.
    pub fn inboxes(&self) -> impl Iterator<Item = CircuitId> {
        self.inboxes.iter().map(|(circuit, _)| circuit)
    }

    pub fn open_inbox(&mut self, circuit: CircuitId) {
        self.inboxes.open(&mut self.cx, circuit);
    }

    /// The circuit's manager says that it exists.
    pub fn confirm_circuit(&mut self, circuit: CircuitId, manager: &ProviderName) {
        if self.fragments.confirm(circuit, manager) {
            connect_circuit(self, circuit);
        }
    }

    /// A manager on an edge may be away for longer than this provider would wait by itself.
    pub fn expect_absence(&mut self, circuit: CircuitId, absence: Duration) {
        self.fragments.expect_absence(circuit, absence);
    }

    /// What the circuit's manager is told when it is asked whether the circuit exists.
    pub fn holdings(&self, circuit: CircuitId) -> Holdings {
        let specs = self.receivers.of_circuit(circuit).filter(|it| !it.is_sink()).map(|relay| relay.spec());
        let relays = specs.filter(|spec| !self.senders.is_attached(spec.id)).take(MAX_NAMED_FLOWS);
        let cursors = self.senders.cursors().of_circuit(circuit);
        let mut closed = Vec::from_iter(cursors.filter(|cursor| !self.senders.is_attached(cursor.spec().id)));
        // Those with an end are the likeliest to have finished.
        closed.sort_by_key(|cursor| cursor.stop().is_none());
        Holdings {
            stages: self.stages.tenants().of_circuit(circuit).count(),
            relays: relays.map(|spec| (spec.id.number, spec.fencing_token, spec.source.clone())).collect(),
            closed_flows: closed.iter().take(MAX_NAMED_FLOWS).map(|cursor| cursor.spec().id.number).collect(),
            inputs: Some(self.receivers.of_circuit(circuit).filter(|receiver| receiver.is_sink()).count()),
        }
    }

    /// The reports of the circuit's flows that end here, unless the manager has been sent the same ones often enough.
    pub fn reports_to_repeat(&mut self, circuit: CircuitId) -> Vec<FlowReport> {
        let reports = self.flow_reports(circuit).collect();
        self.fragments.reports_to_repeat(circuit, reports)
    }

    /// Call when a report is sent. If the next one were lost, the manager would otherwise be left with this one.
    pub fn repeat_reports(&mut self, circuit: CircuitId) {
        self.fragments.reset_report_repeats(circuit);
    }

    /// Removes all that this provider has of a circuit, because its manager says so.
    pub fn drop_circuit(&mut self, circuit: CircuitId, manager: &ProviderName) {
        if self.fragments.is_managed_by(circuit, manager) {
            drop_fragment(self, circuit, true);
        }
        if *manager == self.cx.me {
            self.inboxes.close(&mut self.cx, circuit);
        }
    }

    /// Removes a circuit that its manager does not know. It may have been deleted, or lost with the manager's disk.
    pub fn drop_unknown_circuit(&mut self, circuit: CircuitId, manager: &ProviderName) {
        if self.fragments.is_managed_by(circuit, manager) {
            drop_vanished_fragment(self, circuit);
        }
        self.drop_circuit(circuit, manager);
    }

    /// Removes one flow of a circuit that goes on. A flow that has begun and may yet go on is kept, for its cursor.
    pub fn detach(&mut self, flow: FlowId) {
        let receiver = self.receivers.get(flow).filter(|receiver| receiver.is_sink());
        if receiver.is_some_and(|receiver| receiver.health() == Health::Retired || receiver.mark().is_none()) {
            remove_receiver(self, flow, true);
        }
    }

    /// The flow's sink has had all that it will get, and its own message about that was lost.
    pub fn drop_finished_cursor(&mut self, flow: FlowId) {
        let Some(cursor) = self.senders.cursors().get(flow).filter(|_| !self.senders.is_attached(flow)) else { return };
        // It may be the manager that was restored, and that has yet to find this producer again.
        if let Some(service) = self.catalog.get_mut(&cursor.spec().source.service).filter(|_| cursor.stop().is_none()) {
            service.keep_for_successor(&mut self.cx, &cursor.vanishing(), None);
        }
        self.senders.finish_cursor(&mut self.cx, &mut self.catalog, flow);
    }

    pub fn drop_stale_relay(&mut self, flow: FlowId, fencing_token: u64) {
        let is_that_relay = self.receivers.relay(flow).is_some_and(|relay| relay.spec().fencing_token == fencing_token);
        if is_that_relay && !self.senders.is_attached(flow) {
            remove_receiver(self, flow, false);
        }
    }

    /// A core is on a flow's way only while it is home to one of its ends. `is_elsewhere` says which providers are known
    /// not to be at home here. A relay that may hold an only copy stays until the manager says that it is not needed.
    pub fn drop_bypassed_relays(&mut self, circuit: CircuitId, is_elsewhere: &dyn Fn(&ProviderName) -> bool) {
        for flow in self.receivers.flows_of(circuit) {
            let relay = &self.receivers[flow];
            if relay.is_cache(&self.cx.storage)
                && is_elsewhere(&relay.spec().source.provider)
                && is_elsewhere(&relay.spec().sink)
            {
                self.relays().abandon(flow, Refusal::Rerouted);
            }
        }
    }

    /// Keeps what a circuit has stored here from any circuit that is not reading it already.
    pub fn withdraw_stores(&mut self, circuit: CircuitId) {
        for name in self.stages_of(circuit) {
            if let Some(store) = self.catalog.get_mut(&name).filter(|service| !service.kind().is_private()) {
                store.withdraw(&mut self.cx);
            }
        }
    }

    /// Tells a circuit's consumer that its own provider was rolled back. Behind a shared module no cursor shows that.
    pub fn report_setback(&mut self, circuit: CircuitId) {
        for flow in self.receivers.flows_of(circuit) {
            if self.receivers[flow].target() == Some(&Target::Consumer) {
                report_gap(self, flow, Gap::new(None, GapReason::Diverged));
            }
        }
    }

    /// Gives a circuit's consumer here a gap that belongs to none of the circuit's flows.
    pub fn report_circuit_gap(&mut self, circuit: CircuitId, producer: Option<Endpoint>, reason: GapReason) {
        let name = producer.as_ref().map(tracing::field::display);
        tracing::warn!(%circuit, producer = name, reason = reason.as_str(), "a circuit has a gap");
        // The circuit may have been deleted in the same turn.
        if let Some(log) = self.inboxes.log_of(circuit) {
            let gap = gap_notice(producer, reason);
            self.cx.append(log, &gap);
            count_gap(self, circuit, &gap);
        }
    }

    /// While it is drained, this provider takes no stages and asks for those that it has to be moved.
    pub fn set_draining(&mut self, is_draining: bool) {
        self.stages.set_draining(&mut self.cx, is_draining);
    }

    pub fn modules(&self) -> Vec<ModuleRecord> {
        ModuleRecord::all(&self.cx.storage)
    }

    /// Stores an uploaded module, and returns its record and whether it is new. `managed` are the hashes that this
    /// provider's own circuits use, wherever those run. `token` names the uploader, unless that is an admin.
    pub fn add_module(
        &mut self,
        file: &[u8],
        token: Option<&str>,
        managed: BTreeSet<String>,
    ) -> Result<(ModuleRecord, bool), ModuleError> {
        self.stages.add_module(&mut self.cx, file, token, managed)
    }

    pub fn module_piece(&self, hash: String, offset: u64) -> Option<ModulePiece> {
        ModulePiece::read(&self.cx.storage, hash, offset)
    }

    /// Returns the hash and the offset to ask for next, if there is more.
    pub fn take_module_piece(
        &mut self,
        piece: ModulePiece,
        managed: impl FnOnce() -> BTreeSet<String>,
    ) -> Option<(String, u64)> {
        self.stages.take_module_piece(&mut self.cx, piece, managed)
    }
}
