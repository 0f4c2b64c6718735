//! Creating and removing stages, as a manager's assignment says.

use hourglass_model::entry::GapReason;
use hourglass_model::{CircuitId, ServiceName};

use super::{MoveState, Stages, TenantRecord};
use crate::assignment::{AttachError, FragmentSpec, PlanBackup, StageKind, StageSpec};
use crate::catalog::{Catalog, Description, Offer, ServiceKind, ServiceRole};
use crate::context::{Context, Event};
use crate::flow::{Owner, gap_notice};
use crate::outputs::ServiceWriter;

const SNAPSHOT_TOPIC: &str = "$state";

impl Stages {
    /// Refuses an assignment that is older than what this provider has seen of the circuit.
    pub(crate) fn check_is_current(&self, cx: &Context, assignment: &FragmentSpec) -> Result<(), AttachError> {
        let circuit = assignment.circuit;
        let mut plans = self.tenants.of_circuit(circuit).filter_map(|tenant| tenant.record.plan.as_ref());
        if let Some(later) = plans.find(|plan| assignment.placed.is_some_and(|placed| plan.placed > placed)) {
            return Err(AttachError::LaterPlan(later.clone()));
        }
        if let Some(known) = self.tenants.latest_plan_version(circuit).filter(|known| *known > assignment.plan_version)
        {
            return Err(AttachError::Outdated(known));
        }
        // A restored manager may have forgotten that a stage which is missing here has moved away.
        let is_missing =
            |spec: &StageSpec| spec.transit.is_none() && self.tenants.get(circuit, &spec.service).is_none();
        let is_from_restored_peer = assignment.is_provisional && assignment.owner.manager != cx.me;
        if is_from_restored_peer && assignment.stages.iter().flatten().any(is_missing) {
            return Err(AttachError::Outdated(assignment.plan_version));
        }
        Ok(())
    }

    /// The circuit's stages here that are not among `wanted`.
    pub(crate) fn unwanted(&self, circuit: CircuitId, wanted: &[StageSpec]) -> Vec<ServiceName> {
        let tenants = self.tenants.of_circuit(circuit);
        let unwanted = tenants
            .filter(|it| !wanted.iter().any(|spec| spec.service == *it.stage() && spec.snapshot == *it.snapshot()));
        unwanted.map(|tenant| tenant.stage().clone()).collect()
    }

    /// Makes the circuit a tenant of a stage, and creates the stage if need be. Follow it with
    /// [`set_plan`](Self::set_plan), which saves the tenant. `is_running` says that the circuit is already set up.
    pub(crate) fn install(
        &mut self,
        out: &mut ServiceWriter<'_>,
        circuit: CircuitId,
        owner: &Owner,
        spec: &StageSpec,
        is_running: bool,
    ) -> Result<(), AttachError> {
        let name = &spec.service;
        if !self.are_names_free(out.catalog, circuit, spec) {
            return Err(AttachError::NoTarget);
        }
        let arrival = spec.arrives_by();
        let exists = out.catalog.contains(name);
        self.admit(out.cx, owner, &spec.kind, !is_running || arrival.is_some(), exists)
            .map_err(AttachError::Unwilling)?;
        if matches!(&spec.kind, StageKind::Module(module) if !module.is_stateless) || arrival.is_some() {
            create_snapshot_log(out, &spec.snapshot);
        }
        if exists {
            // A store outlives its tenancy, but its receivers' cursors do not, so items may be repeated or missed.
            if matches!(spec.kind, StageKind::Store { .. }) {
                out.append(name, &gap_notice(None, GapReason::Diverged));
            }
            out.catalog.renew(out.cx, name);
        } else {
            self.create(out, name, spec.kind.clone());
        }
        let was_lost = spec.has_moved && arrival.is_none();
        // A shared module may still hold an earlier copy's outputs for this circuit, which are about to be made again.
        if was_lost && exists {
            out.append(name, &gap_notice(None, GapReason::Diverged).only_for(circuit));
        }
        self.tenants.insert(TenantRecord {
            circuit,
            owner: owner.clone(),
            service: name.clone(),
            snapshot: spec.snapshot.clone(),
            plan_version: 0,
            move_state: arrival.map_or(MoveState::Staying, MoveState::Arriving),
            failure: None,
            was_lost,
            is_unconfirmed: false,
            // The reader of a store that has outlived its tenancy may have come back first.
            awaits_reader: out.senders.cursors().of_circuit_in(circuit, name).next().is_none(),
            early_gap: None,
            has_early_history_gap: false,
            arrival,
            plan: None,
        });
        if self.is_draining() {
            out.cx.emit(Event::StagesChanged(circuit));
        }
        Ok(())
    }

    /// A manager may name only services that contain its circuit's id, or a shared module, so it cannot take over others'.
    fn are_names_free(&self, catalog: &Catalog, circuit: CircuitId, spec: &StageSpec) -> bool {
        let name = &spec.service;
        let is_circuits_own = |name: &ServiceName| name.as_str().contains(&circuit.to_string());
        let is_stage_free = match (catalog.get(name), &spec.kind) {
            (Some(known), StageKind::Module(module)) => known.is_shared() && known.module() == Some(module),
            (None, StageKind::Module(module)) if module.is_stateless => name.as_str().starts_with("$wasm/"),
            (None, _) => is_circuits_own(name),
            (Some(known), _) => {
                !known.kind().is_private() && self.tenants.circuits_of(name).next().is_none() && is_circuits_own(name)
            }
        };
        let is_snapshot_free =
            is_circuits_own(&spec.snapshot) && !catalog.contains(&spec.snapshot) && spec.snapshot != *name;
        is_stage_free && is_snapshot_free && name.is_reserved() && spec.snapshot.is_reserved()
    }

    fn create(&mut self, out: &mut ServiceWriter<'_>, name: &ServiceName, kind: StageKind) {
        let (kind, topics, retain) = match kind {
            StageKind::Buffer => (ServiceKind::Buffer, Vec::new(), None),
            StageKind::Store { topic, retain } => (ServiceKind::Listed, vec![topic], retain),
            StageKind::Engine(program) => (ServiceKind::Query(program), Vec::new(), None),
            StageKind::Module(module) => (ServiceKind::Module(module), Vec::new(), None),
        };
        out.catalog.create(out.cx, name, kind.clone(), stage_offer(topics), retain);
        self.start(out.cx, name, &kind).expect("a new stage has nothing on disk that could be corrupt");
    }

    /// Saves what the latest assignment says of the circuit's plan. With `is_unconfirmed`, the stage takes no input until
    /// it is confirmed.
    pub(crate) fn set_plan(
        &mut self,
        cx: &mut Context,
        circuit: CircuitId,
        name: &ServiceName,
        (version, plan): (u64, Option<PlanBackup>),
        is_unconfirmed: bool,
    ) {
        self.tenants.update(cx, circuit, name, |record| {
            record.plan_version = version;
            record.plan = plan;
            record.is_unconfirmed |= is_unconfirmed;
        });
    }

    /// The manager says that the stage stays here. Returns whether that was in doubt.
    pub(crate) fn confirm(&mut self, cx: &mut Context, circuit: CircuitId, name: &ServiceName) -> bool {
        let was_unconfirmed = self.tenants.get(circuit, name).is_some_and(|tenant| tenant.is_unconfirmed());
        if was_unconfirmed {
            self.tenants.update(cx, circuit, name, |record| record.is_unconfirmed = false);
        }
        was_unconfirmed
    }

    /// Remembers that this plan version has taken one of the circuit's stages away.
    pub(crate) fn note_eviction(&mut self, cx: &Context, circuit: CircuitId, plan_version: u64) {
        self.tenants.note_eviction(circuit, plan_version, cx.now.time);
    }

    /// Returns the name of the stage's snapshot, which the caller must remove.
    pub(crate) fn remove_tenant(&mut self, cx: &mut Context, circuit: CircuitId, name: &ServiceName) -> ServiceName {
        self.tenants.remove(cx, circuit, name).record.snapshot
    }
}

fn stage_offer(topics: Vec<hourglass_model::Topic>) -> Offer {
    Offer {
        role: ServiceRole::Store,
        description: Description { topics, ..Description::default() },
        ..Offer::default()
    }
}

/// Does nothing if the log exists.
pub(super) fn create_snapshot_log(out: &mut ServiceWriter<'_>, name: &ServiceName) {
    if !out.catalog.contains(name) {
        let offer = stage_offer(vec![SNAPSHOT_TOPIC.parse().expect("it is a valid topic")]);
        out.catalog.create(out.cx, name, ServiceKind::Snapshot, offer, None);
    }
}
