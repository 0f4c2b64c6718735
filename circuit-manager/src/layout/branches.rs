//! The flows of one circuit.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use hourglass_model::codec::is_zero;
use hourglass_model::time::Time;
use hourglass_model::{Endpoint, FlowId};
use hourglass_services::flow::Health;
use serde::{Deserialize, Serialize};

use crate::plan::{Plan, PlanError, Sink};

/// One flow of the circuit: a leg of the plan, from one source.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Branch {
    pub(crate) flow: FlowId,
    pub(crate) leg: usize,
    pub(crate) source: Endpoint,
    pub(crate) source_is_edge: bool,
    /// When the source was announced, if it is a producer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) source_born: Option<Time>,
    /// The helper that the flow leads to, on the way to its leg's sink.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) helper: Option<Sink>,
    /// The source is a stage, and that stage has received all the input that it will ever get.
    pub(crate) drained: bool,
    /// The plan version in which one of the flow's ends last moved.
    #[serde(rename = "generation", default, skip_serializing_if = "is_zero")]
    pub(crate) fencing_token: u64,
    #[serde(skip, default = "connecting")]
    pub(crate) health: Health,
    #[serde(skip)]
    pub(crate) backlog: u64,
    /// The flow is known not to have begun. False after a restart, until the sink reports.
    #[serde(skip)]
    pub(crate) is_unbegun: bool,
}

fn connecting() -> Health {
    Health::Connecting
}

impl Branch {
    pub(super) fn new(flow: FlowId, leg: usize, source: Endpoint, source_is_edge: bool) -> Branch {
        Branch {
            flow,
            leg,
            source,
            source_is_edge,
            source_born: None,
            helper: None,
            drained: false,
            fencing_token: 0,
            health: Health::Connecting,
            backlog: 0,
            is_unbegun: false,
        }
    }

    /// Checks the indices of a branch that comes from the disk or from a peer.
    pub(crate) fn validate(&self, plan: &Plan) -> Result<(), PlanError> {
        if self.leg >= plan.legs.len() {
            return Err(PlanError::NoLeg(self.leg));
        }
        self.helper.and_then(|helper| helper.stage).map_or(Ok(()), |stage| plan.validate_stage(stage))
    }
}

pub(crate) struct Branches {
    by_flow: BTreeMap<FlowId, Branch>,
    /// The flows of the producers that fill each need. One flow can fill several needs.
    by_need: Vec<BTreeSet<FlowId>>,
}

impl Branches {
    pub(super) fn new(needs: usize) -> Branches {
        Branches { by_flow: BTreeMap::new(), by_need: vec![BTreeSet::new(); needs] }
    }

    /// For a flow that a peer has named. Index directly with a flow that is known to exist.
    pub(crate) fn get(&self, flow: FlowId) -> Option<&Branch> {
        self.by_flow.get(&flow)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Branch> {
        self.by_flow.values()
    }

    pub(crate) fn flows(&self) -> Vec<FlowId> {
        self.by_flow.keys().copied().collect()
    }

    pub(crate) fn of_need(&self, need: usize) -> impl Iterator<Item = &Branch> {
        self.by_need[need].iter().map(|flow| &self[*flow])
    }

    /// Whether any producer fills the need.
    pub(crate) fn fills(&self, need: usize) -> bool {
        !self.by_need[need].is_empty()
    }

    pub(super) fn get_mut(&mut self, flow: FlowId) -> &mut Branch {
        self.by_flow.get_mut(&flow).expect("the flow is a branch of this circuit")
    }

    pub(super) fn insert(&mut self, branch: Branch, need: Option<usize>) {
        let flow = branch.flow;
        self.by_flow.insert(flow, branch);
        if let Some(need) = need {
            self.count_for(need, flow);
        }
    }

    pub(super) fn count_for(&mut self, need: usize, flow: FlowId) {
        assert!(self.by_flow.contains_key(&flow), "only a branch can fill a need");
        self.by_need[need].insert(flow);
    }

    pub(super) fn remove(&mut self, flow: FlowId) {
        self.by_flow.remove(&flow).expect("the flow is a branch of this circuit");
        for flows in &mut self.by_need {
            flows.remove(&flow);
        }
    }

    pub(super) fn check_invariants(&self) {
        let is_branch = |flow| self.by_flow.contains_key(flow);
        assert!(self.by_need.iter().flatten().all(is_branch), "a need is filled by a flow that was removed");
    }
}

impl Index<FlowId> for Branches {
    type Output = Branch;

    fn index(&self, flow: FlowId) -> &Branch {
        self.get(flow).expect("the flow is a branch of this circuit")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{flow, producer};

    #[test]
    fn removing_a_flow_empties_every_need_that_it_filled() {
        let mut branches = Branches::new(3);
        branches.insert(Branch::new(flow(1), 0, producer("edge-1").endpoint(), true), Some(0));
        branches.insert(Branch::new(flow(2), 2, producer("edge-2").endpoint(), true), Some(2));
        branches.count_for(1, flow(1));
        assert_eq!([0, 1, 2].map(|need| branches.fills(need)), [true, true, true]);

        branches.remove(flow(1));
        assert_eq!([0, 1, 2].map(|need| branches.fills(need)), [false, false, true]);
        branches.check_invariants();
    }
}
