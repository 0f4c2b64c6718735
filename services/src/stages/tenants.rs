//! Which circuits each stage runs for. A circuit is a *tenant* of each of its stages, and only a stateless Wasm module has
//! several tenants.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use hourglass_model::entry::GapReason;
use hourglass_model::time::Time;
use hourglass_model::{CircuitId, ServiceName};
use hourglass_storage::Table;
use serde::{Deserialize, Serialize};

use super::MoveState;
use crate::assignment::PlanBackup;
use crate::context::Context;
use crate::flow::Owner;

/// No assignment is in flight for longer than this.
const EVICTION_MEMORY: Duration = Duration::from_secs(10 * 60);
const MAX_EVICTIONS: usize = 10_000;

#[derive(Default)]
pub(crate) struct Tenants {
    by_circuit: BTreeMap<CircuitId, BTreeMap<ServiceName, Tenant>>,
    /// The circuits of each stage, and of each stage's snapshot.
    by_service: BTreeMap<ServiceName, BTreeSet<CircuitId>>,
    /// The stages that are arriving or leaving.
    moving: BTreeSet<(CircuitId, ServiceName)>,
    /// The plan versions that have recently taken stages away, so that an older assignment cannot bring those back.
    evictions: VecDeque<(Time, CircuitId, u64)>,
}

pub(crate) struct Tenant {
    pub(super) record: TenantRecord,
    /// How far the stage's snapshot has been read, and what that has given so far of a query engine's state.
    pub(super) snapshot_read_to: u64,
    pub(super) engine_state: Vec<u8>,
    /// How far its move had come when the manager was last told.
    pub(super) reported_progress: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TenantRecord {
    pub(super) circuit: CircuitId,
    pub(super) owner: Owner,
    pub(super) service: ServiceName,
    #[serde(rename = "image")]
    pub(super) snapshot: ServiceName,
    #[serde(rename = "edition")]
    pub(super) plan_version: u64,
    #[serde(rename = "tenure")]
    pub(super) move_state: MoveState,
    /// Why the stage does no more for this circuit.
    pub(super) failure: Option<String>,
    /// The stage was created anew in place of one that had moved here, whose output may not all have been delivered.
    pub(super) was_lost: bool,
    /// This provider was rolled back or had lost the stage, so the stage may have been handed to another host since. It
    /// takes no input until the manager tells it to stay.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_unconfirmed: bool,
    /// The circuit has yet to open the flow out of the stage.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) awaits_reader: bool,
    /// A gap that reached a shared module before that. The circuit's flow begins at the head of the log, and so after it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) early_gap: Option<GapReason>,
    /// The same for a gap that is only history.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_early_history_gap: bool,
    /// The move that brought the stage here. A flow whose fencing token is no higher was meant for another copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) arrival: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) plan: Option<PlanBackup>,
}

impl Tenant {
    pub(crate) fn circuit(&self) -> CircuitId {
        self.record.circuit
    }

    pub(crate) fn owner(&self) -> &Owner {
        &self.record.owner
    }

    pub(crate) fn stage(&self) -> &ServiceName {
        &self.record.service
    }

    /// The service whose log holds the stage's snapshot, whenever it has one.
    pub(crate) fn snapshot(&self) -> &ServiceName {
        &self.record.snapshot
    }

    pub(crate) fn move_state(&self) -> &MoveState {
        &self.record.move_state
    }

    pub(crate) fn failure(&self) -> Option<&str> {
        self.record.failure.as_deref()
    }

    pub(crate) fn is_unconfirmed(&self) -> bool {
        self.record.is_unconfirmed
    }

    pub(crate) fn awaits_reader(&self) -> bool {
        self.record.awaits_reader
    }

    pub(crate) fn has_early_history_gap(&self) -> bool {
        self.record.has_early_history_gap
    }

    pub(crate) fn early_gap(&self) -> Option<GapReason> {
        self.record.early_gap
    }

    pub(crate) fn arrival(&self) -> Option<u64> {
        self.record.arrival
    }

    /// Whether the stage was created anew, or may be a stale copy that a rollback brought back.
    pub(crate) fn may_have_lost_state(&self, cx: &Context) -> bool {
        self.record.was_lost || (self.is_unconfirmed() && cx.was_rolled_back_recently())
    }

    pub(crate) fn is_arriving(&self) -> bool {
        matches!(self.move_state(), MoveState::Arriving(_) | MoveState::Arrived(_))
    }

    /// Whether some of the stage's state has yet to arrive, or could not be read. If the manager takes the stage to have
    /// arrived, this provider has been restored or damaged since.
    pub(crate) fn is_incomplete(&self) -> bool {
        match self.move_state() {
            MoveState::Arriving(_) => true,
            MoveState::Arrived(_) => self.failure().is_some(),
            _ => false,
        }
    }

    /// The move that is taking the stage away.
    pub(crate) fn leaves_by(&self) -> Option<u64> {
        match *self.move_state() {
            MoveState::Leaving { number, .. } | MoveState::Frozen { number, .. } | MoveState::Sealed(number) => {
                Some(number)
            }
            _ => None,
        }
    }
}

fn key_of(circuit: CircuitId, name: &ServiceName) -> Vec<u8> {
    [&circuit.to_bytes(), name.as_str().as_bytes()].concat()
}

impl Tenants {
    pub(crate) fn get(&self, circuit: CircuitId, name: &ServiceName) -> Option<&Tenant> {
        self.by_circuit.get(&circuit)?.get(name)
    }

    #[track_caller]
    pub(crate) fn existing(&self, circuit: CircuitId, name: &ServiceName) -> &Tenant {
        self.get(circuit, name).expect("the caller has made sure that the circuit has this stage")
    }

    /// For the fields that are not stored.
    #[track_caller]
    pub(super) fn existing_mut(&mut self, circuit: CircuitId, name: &ServiceName) -> &mut Tenant {
        let tenant = self.by_circuit.get_mut(&circuit).and_then(|stages| stages.get_mut(name));
        tenant.expect("the caller has made sure that the circuit has this stage")
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Tenant> {
        self.by_circuit.values().flat_map(BTreeMap::values)
    }

    pub(crate) fn of_circuit(&self, circuit: CircuitId) -> impl Iterator<Item = &Tenant> {
        self.by_circuit.get(&circuit).into_iter().flat_map(BTreeMap::values)
    }

    pub(crate) fn stages_of(&self, circuit: CircuitId) -> Vec<ServiceName> {
        self.of_circuit(circuit).map(|tenant| tenant.stage().clone()).collect()
    }

    pub(crate) fn has_stages(&self, circuit: CircuitId) -> bool {
        self.by_circuit.contains_key(&circuit)
    }

    pub(crate) fn circuits(&self) -> impl Iterator<Item = CircuitId> {
        self.by_circuit.keys().copied()
    }

    /// The circuits that a service is a stage of, or the snapshot of a stage of.
    pub(crate) fn circuits_of(&self, name: &ServiceName) -> impl Iterator<Item = CircuitId> {
        self.by_service.get(name).into_iter().flatten().copied()
    }

    pub(crate) fn belongs_to(&self, name: &ServiceName, circuit: CircuitId) -> bool {
        self.by_service.get(name).is_some_and(|circuits| circuits.contains(&circuit))
    }

    pub(crate) fn moving(&self) -> &BTreeSet<(CircuitId, ServiceName)> {
        &self.moving
    }

    /// Whether a stage does nothing for a circuit, because its state is on its way out or in.
    pub(crate) fn is_paused_by_move(&self, circuit: CircuitId, name: &ServiceName) -> bool {
        let is_paused_by_move =
            |it: &Tenant| !matches!(it.move_state(), MoveState::Staying | MoveState::Leaving { .. });
        !self.moving.is_empty() && self.get(circuit, name).is_some_and(is_paused_by_move)
    }

    /// Does not save the record.
    pub(super) fn insert(&mut self, record: TenantRecord) {
        let circuit = record.circuit;
        let name = record.service.clone();
        for name in [&name, &record.snapshot] {
            self.by_service.entry(name.clone()).or_default().insert(circuit);
        }
        if !matches!(record.move_state, MoveState::Staying) {
            self.moving.insert((circuit, name.clone()));
        }
        let tenant = Tenant { record, snapshot_read_to: 0, engine_state: Vec::new(), reported_progress: 0 };
        self.by_circuit.entry(circuit).or_default().insert(name, tenant);
    }

    /// Changes a tenant's record, and saves it.
    #[track_caller]
    pub(super) fn update<T>(
        &mut self,
        cx: &mut Context,
        circuit: CircuitId,
        name: &ServiceName,
        change: impl FnOnce(&mut TenantRecord) -> T,
    ) -> T {
        let record = &mut self.existing_mut(circuit, name).record;
        let outcome = change(record);
        Table::Stage.put(&mut cx.storage, key_of(circuit, name), record);
        if matches!(record.move_state, MoveState::Staying) {
            self.moving.remove(&(circuit, name.clone()));
        } else {
            self.moving.insert((circuit, name.clone()));
        }
        outcome
    }

    pub(super) fn remove(&mut self, cx: &mut Context, circuit: CircuitId, name: &ServiceName) -> Tenant {
        let stages = self.by_circuit.get_mut(&circuit).expect("the circuit has this stage");
        let tenant = stages.remove(name).expect("the circuit has this stage");
        if stages.is_empty() {
            self.by_circuit.remove(&circuit);
        }
        for name in [name, tenant.snapshot()] {
            if let Some(circuits) = self.by_service.get_mut(name) {
                circuits.remove(&circuit);
                if circuits.is_empty() {
                    self.by_service.remove(name);
                }
            }
        }
        self.moving.remove(&(circuit, name.clone()));
        Table::Stage.delete(&mut cx.storage, key_of(circuit, name));
        tenant
    }

    pub(super) fn note_eviction(&mut self, circuit: CircuitId, plan_version: u64, now: Time) {
        while self.evictions.pop_front_if(|(at, ..)| now.since(*at) > EVICTION_MEMORY).is_some() {}
        self.evictions.drain(..self.evictions.len().saturating_sub(MAX_EVICTIONS));
        self.evictions.push_back((now, circuit, plan_version));
    }

    /// The latest plan version of the circuit that has placed a stage here, or taken one away.
    pub(super) fn latest_plan_version(&self, circuit: CircuitId) -> Option<u64> {
        let evicted = self.evictions.iter().filter(|(_, own, _)| *own == circuit).map(|(.., version)| *version);
        self.of_circuit(circuit).map(|tenant| tenant.record.plan_version).chain(evicted).max()
    }

    pub(super) fn check_invariants(&self) {
        let mut moving = 0;
        for tenant in self.iter() {
            assert!(self.belongs_to(tenant.stage(), tenant.circuit()), "`{}` lacks a tenant", tenant.stage());
            moving += usize::from(!matches!(tenant.move_state(), MoveState::Staying));
        }
        assert_eq!(self.moving.len(), moving, "a stage is wrongly counted as moving");
        assert!(self.by_service.values().flatten().all(|circuit| self.has_stages(*circuit)));
    }
}
