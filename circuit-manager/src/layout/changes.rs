//! Changes to a layout. The caller stores what changed and tells the hosts.

use std::collections::BTreeSet;

use hourglass_model::{Endpoint, FlowId, ProviderName};
use hourglass_registry::Found;
use hourglass_services::flow::Health;
use hourglass_services::layer::{FlowReport, StageKind};

use super::{Branch, CONSUMER, Layout, Readers};
use crate::Network;
use crate::plan::{InlineOperator, Labels, Mobility, PINNED, Plan, Sink, Stage, Work, stage_name};

/// The copy of a stage that a committed move has made the current one.
#[derive(Debug, PartialEq)]
pub(crate) struct Relocation {
    pub(crate) stage: usize,
    pub(crate) endpoint: Endpoint,
    pub(crate) copy: u64,
    pub(crate) pins: bool,
    pub(crate) reason: String,
}

impl Layout {
    /// Takes a new circuit's plan, and gives each stage's output a branch.
    pub(crate) fn realize(&mut self, plan: Plan, network: &dyn Network) {
        assert!(self.plan.legs.is_empty(), "a circuit is realized once");
        self.plan = plan;
        for leg in 0..self.plan.legs.len() {
            if self.plan.legs[leg].source_stage().is_some() {
                self.add_stage_output(leg, leg, network);
            }
        }
    }

    /// Adds the branch for a leg that leads out of a stage. `key` is as for [`flow_id`](Self::flow_id).
    pub(super) fn add_stage_output(&mut self, leg: usize, key: usize, network: &dyn Network) -> FlowId {
        let stage = self.plan.legs[leg].source_stage().expect("the leg leads out of a stage");
        let source = self.plan.stages[stage].endpoint.clone();
        let flow = self.flow_id(key, &source);
        let is_edge = !network.is_core(&source.provider);
        self.branches.insert(Branch::new(flow, leg, source, is_edge), None);
        flow
    }

    /// The producer may have been on the circuit before, with a flow that led to another host. `fencing_token` must be
    /// at least that flow's.
    pub(crate) fn add_producer(
        &mut self,
        leg: usize,
        found: &Found,
        helper: Option<Sink>,
        fencing_token: u64,
    ) -> FlowId {
        let flow = self.flow_id(leg, &found.endpoint());
        let branch = Branch {
            helper,
            fencing_token,
            health: if found.reachable { Health::Connecting } else { Health::Disconnected },
            is_unbegun: true,
            source_born: found.listing.born,
            ..Branch::new(flow, leg, found.endpoint(), found.edge)
        };
        self.branches.insert(branch, self.plan.legs[leg].need());
        flow
    }

    /// Notes that an existing flow's producer fills this need too.
    pub(crate) fn share_producer(&mut self, need: usize, flow: FlowId) {
        self.branches.count_for(need, flow);
    }

    pub(crate) fn remove_branch(&mut self, flow: FlowId) {
        self.branches.remove(flow);
    }

    pub(crate) fn on_flow_report(&mut self, report: FlowReport) {
        let branch = self.branches.get_mut(report.flow);
        branch.health = report.health;
        branch.backlog = report.backlog;
        branch.is_unbegun = !report.begun && report.health != Health::Connected;
    }

    /// Removes from a stage's readers those that are not `allowed`. Returns whether the readers changed.
    pub(crate) fn narrow_readers(&mut self, stage: usize, allowed: &BTreeSet<ProviderName>) -> bool {
        let readers = self.readers.get(&stage).map_or_else(|| allowed.clone(), |before| before & allowed);
        self.readers.insert(stage, readers.clone()) != Some(readers)
    }

    /// Marks as drained the output of each stage that has all its input. Returns the flows that were marked.
    pub(crate) fn drain_stages(&mut self) -> Vec<FlowId> {
        let is_due = |branch: &&Branch| {
            !branch.drained && self.leg_of(branch).source_stage().is_some_and(|stage| self.has_all_input(Some(stage)))
        };
        let flows = Vec::from_iter(self.branches.iter().filter(is_due).map(|branch| branch.flow));
        for flow in &flows {
            self.branches.get_mut(*flow).drained = true;
        }
        flows
    }

    /// Pins a stage to the host that it is on.
    pub(crate) fn pin_in_place(&mut self, stage: usize) {
        let stage = &mut self.plan.stages[stage];
        stage.mobility = Mobility::Pinned(stage.host().clone());
        stage.reason = PINNED.to_owned();
    }

    /// Points a stage at its new copy. Its inputs and its output get a new fencing token, which shuts the old copy out.
    /// Returns those flows.
    pub(crate) fn relocate(&mut self, to: Relocation, fencing_token: u64, network: &dyn Network) -> Vec<FlowId> {
        let stage = &mut self.plan.stages[to.stage];
        stage.endpoint = to.endpoint.clone();
        stage.copy = to.copy;
        stage.reason = to.reason;
        if to.pins {
            stage.mobility = Mobility::Pinned(to.endpoint.provider.clone());
        }
        let mut fenced = Vec::new();
        for flow in self.branches.flows() {
            let is_output = self.leg_of(&self.branches[flow]).source_stage() == Some(to.stage);
            let is_input = self.sink_of(&self.branches[flow]).stage == Some(to.stage);
            let branch = self.branches.get_mut(flow);
            if is_output {
                branch.source = to.endpoint.clone();
                branch.source_is_edge = !network.is_core(&to.endpoint.provider);
            }
            if is_output || is_input {
                branch.fencing_token = fencing_token;
                fenced.push(flow);
            }
        }
        fenced
    }

    /// Gives every flow this fencing token.
    pub(crate) fn fence_all(&mut self, fencing_token: u64) {
        for flow in self.branches.flows() {
            self.branches.get_mut(flow).fencing_token = fencing_token;
        }
    }

    /// Gives an inline filter a buffer stage of its own, so that it can be moved. The stage starts on the provider that
    /// the filter's items go to. They arrive there already, so their flows only need a new target.
    ///
    /// Returns the new stage and its output flow.
    pub(crate) fn lift_filter(&mut self, leg: usize, index: usize, network: &dyn Network) -> (usize, FlowId) {
        let plan = &mut self.plan;
        let sink = plan.legs[leg].sink;
        let lifted: Vec<InlineOperator> = plan.legs[leg].inline[..=index].to_vec();
        let target = plan.target(sink);
        let runs_filter =
            |leg: &usize| plan.legs[*leg].inline.starts_with(&lifted) && plan.target(plan.legs[*leg].sink) == target;
        let inputs = Vec::from_iter((0..plan.legs.len()).filter(runs_filter));

        let provider = plan.host(sink, &self.manager).clone();
        let endpoint = Endpoint { provider, service: stage_name("waypoint", self.circuit, plan.stages.len()) };
        let work = Work::BuiltIn(StageKind::Buffer);
        let reason = "a move from its producers got that far";
        let output = plan.legs.len();
        let stage =
            plan.add_stage(Stage::new(endpoint, work, Labels::default(), Mobility::Settled, reason), lifted, sink);
        for leg in inputs {
            plan.legs[leg].inline.drain(..=index);
            plan.legs[leg].sink = Sink { stage: Some(stage), input: 0 };
        }
        let readers = sink.stage.and_then(|next| self.readers.get(&next)).or(self.readers.get(&CONSUMER));
        self.readers.extend(readers.cloned().map(|readers| (stage, readers)));
        (stage, self.add_stage_output(output, output, network))
    }

    /// Whether `later` can replace the plan. Stages and legs are known by their index, so it may only have added some.
    pub(crate) fn is_continued_by(&self, later: &Plan) -> bool {
        let own = &self.plan;
        own.stages.len() <= later.stages.len()
            && own.legs.len() <= later.legs.len()
            && own.stages.iter().zip(&later.stages).all(|(own, later)| own.original == later.original)
    }

    /// Takes a later plan, with the outputs of its stages, from a host's backup. The caller has validated the indices.
    pub(crate) fn adopt(&mut self, plan: Plan, readers: Readers, outputs: Vec<Branch>) {
        assert!(self.is_continued_by(&plan), "the caller has checked that the plan continues this one");
        self.plan = plan;
        for (stage, readers) in readers {
            self.narrow_readers(stage, &readers);
        }
        for branch in outputs {
            let drained = self.branches.get(branch.flow).is_some_and(|own| own.drained);
            let need = self.leg_of(&branch).need();
            self.branches.insert(Branch { drained, ..branch }, need);
        }
    }
}
