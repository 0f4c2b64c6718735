//! A circuit as it is stored: a record, a lease, and one entry for each branch.
//!
//! Nothing is stored until the circuit runs. So a set-up that a crash cuts short leaves only fragments on hosts, which
//! drop them on learning that the manager does not know the circuit.

use std::borrow::Cow;
use std::collections::BTreeMap;

use hourglass_model::codec::Corrupt;
use hourglass_model::lease::Lease;
use hourglass_model::{CircuitId, Delivery, FlowId, Priority, Until};
use hourglass_services::flow::{Begin, Birth, Owner};
use hourglass_storage::{Storage, Table};
use serde::{Deserialize, Serialize};

use crate::coverage::Coverage;
use crate::ending::EndFlags;
use crate::layout::{Branch, Readers, validate_readers};
use crate::migration::Move;
use crate::need::Need;
use crate::plan::{Plan, PlanError};
use crate::recovery::RecoveryFlags;
use crate::versions::Versions;

/// The names and the order of these fields are the format on disk. A record borrows from the owners when it is written.
#[derive(Serialize, Deserialize)]
pub(crate) struct CircuitRecord<'a> {
    pub(crate) id: CircuitId,
    pub(crate) owner: Cow<'a, Owner>,
    pub(crate) request: Cow<'a, str>,
    pub(crate) birth: Birth,
    pub(crate) begin: Begin,
    pub(crate) until: Option<Until>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) was_ended: bool,
    pub(crate) priority: Priority,
    pub(crate) delivery: Delivery,
    pub(crate) notify: bool,
    pub(crate) needs: Cow<'a, [Need]>,
    pub(crate) plan: Cow<'a, Plan>,
    #[serde(flatten)]
    pub(crate) versions: Versions,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) moving: Option<Move>,
    #[serde(flatten)]
    pub(crate) recovery: RecoveryFlags,
    pub(crate) readers: Cow<'a, Readers>,
    #[serde(default, skip_serializing_if = "Coverage::is_complete")]
    pub(crate) coverage: Cow<'a, Coverage>,
    #[serde(flatten)]
    pub(crate) end: EndFlags,
    pub(crate) lapsed: bool,
}

/// A circuit as read from disk. Every index in it is valid.
pub(crate) struct StoredCircuit {
    pub(crate) record: CircuitRecord<'static>,
    pub(crate) lease: Lease,
    pub(crate) branches: Vec<Branch>,
}

impl CircuitRecord<'_> {
    pub(crate) fn save(&self, storage: &mut Storage) {
        Table::Circuit.put(storage, self.id.to_bytes(), self);
    }

    fn validate(&self) -> Result<(), PlanError> {
        self.plan.validate(&self.needs)?;
        validate_readers(&self.readers, &self.plan)?;
        self.moving.as_ref().map_or(Ok(()), |moving| self.plan.validate_stage(moving.stage()))
    }
}

pub(crate) fn load_all(storage: &mut Storage) -> Result<Vec<StoredCircuit>, Corrupt> {
    let mut circuits = BTreeMap::new();
    for record in Table::Circuit.all::<CircuitRecord>(storage)? {
        let id = record.id;
        record.validate().map_err(|error| Corrupt(format!("the plan of circuit {id} is corrupt: {error}")))?;
        let lease = Table::CircuitLease.get(storage, id.to_bytes())?;
        let lease = lease.ok_or_else(|| Corrupt(format!("circuit {id} has no lease")))?;
        circuits.insert(id, StoredCircuit { record, lease, branches: Vec::new() });
    }
    for branch in Table::CircuitBranch.all::<Branch>(storage)? {
        let Some(circuit) = circuits.get_mut(&branch.flow.circuit) else { continue };
        match branch.validate(&circuit.record.plan) {
            Ok(()) => circuit.branches.push(branch),
            // Salvage can keep a branch and lose the record that extended the plan for it. That must not stop the
            // provider from starting, and the registry will find the branch's producer again.
            Err(error) => {
                let circuit = branch.flow.circuit;
                tracing::warn!(%circuit, source = %branch.source, "dropping a flow that does not fit its plan: {error}");
                delete_branch(branch.flow, storage);
            }
        }
    }
    Ok(circuits.into_values().collect())
}

pub(crate) fn save_lease(circuit: CircuitId, lease: &Lease, storage: &mut Storage) {
    Table::CircuitLease.put(storage, circuit.to_bytes(), lease);
}

pub(crate) fn save_branch(branch: &Branch, storage: &mut Storage) {
    Table::CircuitBranch.put(storage, branch.flow.to_bytes(), branch);
}

pub(crate) fn delete_branch(flow: FlowId, storage: &mut Storage) {
    Table::CircuitBranch.delete(storage, flow.to_bytes());
}

/// Deletes the record and the lease. The caller has deleted the branches.
pub(crate) fn delete(circuit: CircuitId, storage: &mut Storage) {
    Table::Circuit.delete(storage, circuit.to_bytes());
    Table::CircuitLease.delete(storage, circuit.to_bytes());
}
