//! The shape of one circuit: its plan, the flows that run along the plan's legs, and who may read each stage.
//!
//! Every index in a branch or in the readers is valid for the plan. This file answers questions about the layout,
//! `changes.rs` changes it, and `helpers.rs` adds and follows the helpers of queries.

mod branches;
mod changes;
mod helpers;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use hourglass_model::{CircuitId, Endpoint, FlowId, ProviderName, ServiceName};
use hourglass_services::flow::{Health, Refusal};
use sha2::{Digest, Sha256};

pub(crate) use branches::{Branch, Branches};
pub(crate) use changes::Relocation;

use crate::Network;
use crate::need::Need;
use crate::plan::{Leg, Plan, PlanError, Sink, stage_name};
use crate::terms::Terms;

/// For each stage whose producers have an `allow`, the providers that may host it, or replay it if it is a store.
pub(crate) type Readers = BTreeMap<usize, BTreeSet<ProviderName>>;

/// The consumer's key in [`Readers`].
pub(crate) const CONSUMER: usize = usize::MAX;

pub(crate) struct Layout {
    circuit: CircuitId,
    manager: ProviderName,
    /// Empty until the circuit is realized.
    plan: Plan,
    /// Each set only ever shrinks.
    readers: Readers,
    branches: Branches,
}

impl Layout {
    pub(crate) fn new(terms: &Terms) -> Layout {
        Layout::load(terms, Plan::default(), Readers::new(), Vec::new())
    }

    /// The caller has validated the indices.
    pub(crate) fn load(terms: &Terms, plan: Plan, readers: Readers, stored: Vec<Branch>) -> Layout {
        let mut branches = Branches::new(terms.needs.len());
        for branch in stored {
            let need = plan.legs[branch.leg].need();
            branches.insert(branch, need);
        }
        Layout { circuit: terms.id, manager: terms.manager().clone(), plan, readers, branches }
    }

    pub(crate) fn manager(&self) -> &ProviderName {
        &self.manager
    }

    pub(crate) fn plan(&self) -> &Plan {
        &self.plan
    }

    pub(crate) fn readers(&self) -> &Readers {
        &self.readers
    }

    pub(crate) fn branches(&self) -> &Branches {
        &self.branches
    }

    /// A hash, so that a manager that was restored from a backup gives a flow the same id as before. `key` is the
    /// index of the flow's leg, or a number near `usize::MAX` for a helper's output or a snapshot.
    pub(crate) fn flow_id(&self, key: usize, source: &Endpoint) -> FlowId {
        let hash = Sha256::digest(format!("{key} {source}"));
        FlowId { circuit: self.circuit, number: u64::from_be_bytes(std::array::from_fn(|at| hash[at])) }
    }

    /// The service that holds the snapshot of one copy of a stage. The stage's index is not in the name, because
    /// helpers are numbered in the order in which they were made, and a restored manager may make them in another.
    pub(crate) fn snapshot_service(&self, stage: usize, copy: u64) -> ServiceName {
        let number = self.flow_id(0, &self.plan.stages[stage].original).number;
        stage_name("state", self.circuit, format_args!("{number:x}/{copy}"))
    }

    pub(crate) fn leg_of(&self, branch: &Branch) -> &Leg {
        &self.plan.legs[branch.leg]
    }

    pub(crate) fn sink_of(&self, branch: &Branch) -> Sink {
        branch.helper.unwrap_or(self.leg_of(branch).sink)
    }

    /// The provider that receives a branch.
    pub(crate) fn host_of(&self, branch: &Branch) -> &ProviderName {
        self.plan.host(self.sink_of(branch), &self.manager)
    }

    /// The provider that receives a stage's output.
    pub(crate) fn host_after(&self, stage: usize) -> &ProviderName {
        self.plan.host(self.plan.leg_from(stage).sink, &self.manager)
    }

    /// The branches that lead into a stage, or into the consumer if `stage` is `None`.
    pub(crate) fn inputs_of(&self, stage: Option<usize>) -> impl Iterator<Item = &Branch> {
        self.branches.iter().filter(move |branch| self.sink_of(branch).stage == stage)
    }

    pub(crate) fn is_from_producer(&self, branch: &Branch) -> bool {
        self.leg_of(branch).need().is_some()
    }

    pub(crate) fn producer_branches(&self) -> impl Iterator<Item = &Branch> {
        self.branches.iter().filter(|branch| self.is_from_producer(branch))
    }

    /// The flow that a producer has on this leg or on an equivalent one, or else the id for a new flow.
    pub(crate) fn producer_flow(&self, leg: usize, producer: &Endpoint) -> FlowId {
        let mut alike = self.plan.legs_like(&self.plan.legs[leg]).map(|(other, _)| self.flow_id(other, producer));
        alike.find(|flow| self.branches.get(*flow).is_some()).unwrap_or_else(|| self.flow_id(leg, producer))
    }

    /// Whether the need has producers, and all of them are on the manager's own provider.
    pub(crate) fn is_filled_locally(&self, need: usize) -> bool {
        self.branches.fills(need) && self.branches.of_need(need).all(|branch| branch.source.provider == self.manager)
    }

    /// Whether every producer below a stage lets `provider` see its items.
    pub(crate) fn may_host(&self, stage: usize, provider: &ProviderName) -> bool {
        self.readers.get(&stage).is_none_or(|readers| readers.contains(provider))
    }

    /// Whether a stage was put on an edge for that edge's producers, and has since gained producers elsewhere, which
    /// the edge's outages would hold up.
    pub(crate) fn is_detour(&self, index: usize, network: &dyn Network) -> bool {
        let stage = &self.plan.stages[index];
        let host = stage.host();
        let comes_from_elsewhere =
            |branch: &Branch| branch.source.provider != *host && self.plan.leads_through(self.leg_of(branch), index);
        stage.is_module_or_query()
            && stage.pin() != Some(host)
            && *host != self.manager
            && !network.is_core(host)
            && self.producer_branches().any(comes_from_elsewhere)
    }

    /// The stages whose host was revoked, with that host. They cannot move, because their state is there. A helper on
    /// an edge is left out, since it served only producers that were revoked with it.
    pub(crate) fn stranded_stages<'a>(
        &'a self,
        network: &'a dyn Network,
    ) -> impl Iterator<Item = (usize, &'a ProviderName)> {
        self.plan.stages.iter().enumerate().filter_map(|(index, stage)| {
            let host = stage.host();
            let is_lost = *host != self.manager && network.is_revoked(host);
            (is_lost && (network.is_core(host) || !stage.is_helper())).then_some((index, host))
        })
    }

    /// Whether a branch will deliver nothing more. A producer that refuses has left a gap if its flow had begun.
    pub(crate) fn is_done(&self, branch: &Branch) -> bool {
        match branch.health {
            Health::Complete | Health::Retired | Health::Refused(Refusal::Revoked | Refusal::NotAllowed) => true,
            Health::Refused(Refusal::Moved(_)) => false,
            Health::Refused(_) => self.is_from_producer(branch),
            Health::Connecting | Health::Connected | Health::Disconnected => false,
        }
    }

    /// Whether a stage, or the consumer if `stage` is `None`, has received all the input that it will ever get.
    pub(crate) fn has_all_input(&self, stage: Option<usize>) -> bool {
        self.inputs_of(stage).all(|branch| self.is_done(branch))
    }

    pub(crate) fn check_invariants(&self, needs: &[Need], is_realized: bool) {
        if is_realized {
            self.plan.validate(needs).expect("the plan stays valid");
        } else {
            assert!(self.plan.legs.is_empty(), "a circuit has a plan before it is realized");
        }
        validate_readers(&self.readers, &self.plan).expect("the readers are those of the plan's stages");
        self.branches.check_invariants();
        for branch in self.branches.iter() {
            assert_eq!(branch.flow.circuit, self.circuit, "a branch belongs to another circuit");
            branch.validate(&self.plan).expect("every branch fits the plan");
        }
    }
}

pub(crate) fn validate_readers(readers: &Readers, plan: &Plan) -> Result<(), PlanError> {
    readers.keys().filter(|stage| **stage != CONSUMER).try_for_each(|stage| plan.validate_stage(*stage))
}
