//! What a manager knows of one circuit, and which of that it writes down. Nothing is written until the circuit runs, so
//! a set-up that a crash cuts short leaves only parts, which find that their manager does not know them.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_hcdl::Circuit;
use hourglass_model::codec::{Garbled, is_zero};
use hourglass_model::lease::Lease;
use hourglass_model::time::Time;
use hourglass_model::{CircuitId, Delivery, Endpoint, FlowId, Priority, ProviderName, Until};
use hourglass_services::flow::{Begin, Birth, Health, Owner};
use hourglass_services::layer::ModuleRecord;
use hourglass_storage::{Commit, Storage, Table};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::Context;
use crate::assign::HostState;
use crate::coverage::Coverage;
use crate::doubt::PlanDoubt;
use crate::moving::{Move, Watch};
use crate::need::Need;
use crate::plan::{Plan, Sink};
use crate::query::Compiled;
use crate::review::Review;
use crate::search::Search;
use crate::survey::Canvass;

/// Stands for the consumer among the stages whose readers are restricted.
pub(crate) const CONSUMER: usize = usize::MAX;

pub(crate) struct Managed {
    pub(crate) record: CircuitRecord,
    pub(crate) lease: Lease,
    pub(crate) phase: Phase,
    /// Its application has yet to hear how the set-up ended, and hears by this time at the latest.
    pub(crate) answer_by: Option<Time>,
    /// One for each need.
    pub(crate) searches: Vec<Search>,
    pub(crate) branches: BTreeMap<FlowId, Branch>,
    pub(crate) hosts: BTreeMap<ProviderName, HostState>,
    pub(crate) canvass: Option<Canvass>,
    pub(crate) review: Review,
    pub(crate) watch: Option<Watch>,
    /// No host hears of a change that a crash must not undo, such as a new edition, before that is on disk here.
    pub(crate) held_for: Option<Commit>,
    pub(crate) doubt: PlanDoubt,
}

pub(crate) enum Phase {
    /// Its queries have been given their inputs.
    Resolving {
        request: Box<Circuit>,
        queries: Vec<Compiled>,
        modules: BTreeMap<String, ModuleRecord>,
        since: Time,
    },
    Linking {
        since: Time,
    },
    Running,
    Lapsed,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CircuitRecord {
    pub(crate) id: CircuitId,
    pub(crate) owner: Owner,
    /// The HCDL that was asked for.
    pub(crate) request: String,
    pub(crate) birth: Birth,
    pub(crate) begin: Begin,
    pub(crate) until: Option<Until>,
    /// `until` is not what was asked for, but the moment at which the circuit was told to end.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) was_ended: bool,
    pub(crate) priority: Priority,
    pub(crate) delivery: Delivery,
    pub(crate) notify: bool,
    pub(crate) needs: Vec<Need>,
    pub(crate) plan: Plan,
    /// It rises with each step of a move.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) edition: u64,
    /// The edition in which a stage last came to a new host.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) placed: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) moving: Option<Move>,
    /// This provider went back in time, and has yet to make sure that this is the latest plan.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_provisional: bool,
    /// This provider may have run an earlier plan than its latest, after a rollback.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) had_stale_plan: bool,
    /// Who may host each stage whose producers restrict that, or replay it if it is a store. It only ever narrows.
    pub(crate) readers: BTreeMap<usize, BTreeSet<ProviderName>>,
    #[serde(default, skip_serializing_if = "Coverage::is_whole")]
    pub(crate) coverage: Coverage,
    /// `until` has passed.
    pub(crate) sealed: bool,
    /// No more producers will join.
    pub(crate) closed: bool,
    pub(crate) complete: bool,
    pub(crate) lapsed: bool,
}

/// One flow of the circuit: a leg, from one source.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Branch {
    pub(crate) flow: FlowId,
    pub(crate) leg: usize,
    pub(crate) source: Endpoint,
    pub(crate) source_is_edge: bool,
    /// From a producer's listing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) source_born: Option<Time>,
    /// The helper that it leads to, on its way to its leg's sink.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) helper: Option<Sink>,
    /// Its source is a stage, and all that will ever come into that stage has.
    pub(crate) drained: bool,
    /// The edition in which one of its ends last moved.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) generation: u64,
    #[serde(skip)]
    pub(crate) health: Option<Health>,
    #[serde(skip)]
    pub(crate) backlog: u64,
    /// The flow is known to have yet to begin.
    #[serde(skip)]
    pub(crate) is_unbegun: bool,
}

impl Branch {
    pub(crate) fn new(flow: FlowId, leg: usize, source: Endpoint, source_is_edge: bool) -> Branch {
        Branch {
            flow,
            leg,
            source,
            source_is_edge,
            helper: None,
            drained: false,
            generation: 0,
            health: None,
            backlog: 0,
            is_unbegun: false,
            source_born: None,
        }
    }

    pub(crate) fn health(&self) -> Health {
        self.health.unwrap_or(Health::Connecting)
    }
}

impl Managed {
    pub(crate) fn load_all(context: &mut Context<'_>) -> Result<Vec<Managed>, Garbled> {
        let mut circuits = BTreeMap::new();
        for mut record in Table::Circuit.all::<CircuitRecord>(context.storage)? {
            let lease: Option<Lease> = Table::CircuitLease.get(context.storage, record.id.to_bytes())?;
            let mut lease = lease.ok_or_else(|| Garbled(format!("circuit {} has no lease", record.id)))?;
            lease.resume(context.now.time);
            record.birth.resume(context.now);
            let phase = if record.lapsed { Phase::Lapsed } else { Phase::Running };
            let mut circuit = Managed::new(record, lease, phase);
            circuit.resume_doubt(context);
            circuits.insert(circuit.id(), circuit);
        }
        for branch in Table::CircuitBranch.all::<Branch>(context.storage)? {
            if let Some(circuit) = circuits.get_mut(&branch.flow.circuit) {
                circuit.insert_branch(branch);
            }
        }
        Ok(circuits.into_values().collect())
    }

    pub(crate) fn new(record: CircuitRecord, lease: Lease, phase: Phase) -> Managed {
        let searches = record.needs.iter().map(|_| Search::default()).collect();
        let answer_by = matches!(phase, Phase::Resolving { .. }).then_some(Time::NEVER);
        let (branches, hosts, canvass, review, watch, held_for, doubt) = Default::default();
        Managed { record, lease, phase, answer_by, searches, branches, hosts, canvass, review, watch, held_for, doubt }
    }

    pub(crate) fn id(&self) -> CircuitId {
        self.record.id
    }

    pub(crate) fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running)
    }

    pub(crate) fn save(&self, storage: &mut Storage) {
        if matches!(self.phase, Phase::Running | Phase::Lapsed) {
            Table::Circuit.put(storage, self.id().to_bytes(), &self.record);
            self.save_lease(storage);
        }
    }

    pub(crate) fn save_lease(&self, storage: &mut Storage) {
        Table::CircuitLease.put(storage, self.id().to_bytes(), &self.lease);
    }

    pub(crate) fn save_branch(&self, flow: FlowId, storage: &mut Storage) {
        if let Some(branch) = self.branches.get(&flow).filter(|_| self.is_running()) {
            Table::CircuitBranch.put(storage, flow.to_bytes(), branch);
        }
    }

    pub(crate) fn erase(&self, storage: &mut Storage) {
        Table::Circuit.delete(storage, self.id().to_bytes());
        Table::CircuitLease.delete(storage, self.id().to_bytes());
    }

    /// The same on every try, so that a manager that was restored from a backup names a flow as it did before.
    pub(crate) fn flow_id(&self, leg: usize, source: &Endpoint) -> FlowId {
        let hash = Sha256::digest(format!("{leg} {source}"));
        FlowId { circuit: self.id(), number: u64::from_be_bytes(std::array::from_fn(|at| hash[at])) }
    }

    pub(crate) fn insert_branch(&mut self, branch: Branch) {
        let need = self.record.plan.legs.get(branch.leg).and_then(|leg| leg.need());
        if let Some(search) = need.and_then(|need| self.searches.get_mut(need)) {
            search.flows.insert(branch.flow);
        }
        self.branches.insert(branch.flow, branch);
    }

    pub(crate) fn remove_branch(&mut self, flow: FlowId, storage: &mut Storage) {
        self.branches.remove(&flow);
        for search in &mut self.searches {
            search.flows.remove(&flow);
        }
        Table::CircuitBranch.delete(storage, flow.to_bytes());
    }

    /// Returns whether that changed who may read the stage.
    pub(crate) fn narrow_readers(&mut self, stage: usize, allowed: &BTreeSet<ProviderName>) -> bool {
        let readers = self.record.readers.get(&stage).map_or_else(|| allowed.clone(), |before| before & allowed);
        self.record.readers.insert(stage, readers.clone()) != Some(readers)
    }

    pub(crate) fn sink_of(&self, branch: &Branch) -> Option<Sink> {
        branch.helper.or(self.record.plan.legs.get(branch.leg).map(|leg| leg.sink))
    }

    /// The provider that receives a branch.
    pub(crate) fn host_of(&self, branch: &Branch) -> &ProviderName {
        let manager = &self.record.owner.manager;
        self.sink_of(branch).map_or(manager, |sink| self.record.plan.host(sink, manager))
    }

    pub(crate) fn is_from_producer(&self, branch: &Branch) -> bool {
        self.record.plan.legs.get(branch.leg).is_some_and(|leg| leg.need().is_some())
    }
}
