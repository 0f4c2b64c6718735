//! The helpers between a query's producers and its root.
//!
//! A helper is added when the first producer that needs it joins. It is never removed, and a producer keeps the route
//! that it was given.

use std::collections::BTreeSet;

use hourglass_model::{Endpoint, FlowId, ProviderName};
use hourglass_registry::Found;
use hourglass_services::flow::Health;

use super::{Branch, Layout};
use crate::Network;
use crate::plan::{Labels, MAX_LEVELS, Mobility, Sink, Stage, Work, ancestry, stage_name};

/// Stands in for the leg's index in the id of a helper's output, which must not depend on the order in which helpers
/// were made.
const HELPER_KEY: usize = usize::MAX;

pub(crate) struct NewHelper {
    pub(crate) stage: usize,
    pub(crate) output: FlowId,
    /// The helper is a tracked query's site, and adding it has changed what the other sites are allotted.
    pub(crate) changes_allotments: bool,
}

impl Layout {
    /// The helpers that a producer which joins `leg` sends through, nearest to the root first. Some may not exist yet.
    pub(crate) fn helper_route(&self, leg: usize, found: &Found, network: &dyn Network) -> Vec<Endpoint> {
        let plan = &self.plan;
        let root = plan.legs[leg].sink;
        let (Some(stage), Some(scan)) = (root.stage, plan.scan_for(root)) else { return Vec::new() };
        let mut chain = ancestry(found, network);
        let top = match scan.merge {
            Some(_) if chain.len() > 1 || plan.is_tracked(root) => plan.stages[stage].host(),
            None if plan.query_at(stage).is_some_and(|query| query.plan.is_by_producer) => {
                chain.truncate(1);
                // A producer that returns must find its windows again, wherever the root has moved since.
                &plan.stages[stage].original.provider
            }
            _ => return Vec::new(),
        };
        chain.truncate(chain.iter().position(|provider| provider == top).unwrap_or(usize::MAX));
        let service = stage_name("query", self.circuit, format_args!("{stage}/{}", root.input));
        chain.into_iter().rev().map(|provider| Endpoint { provider, service: service.clone() }).collect()
    }

    /// The stage that was first made at this endpoint.
    pub(crate) fn find_helper(&self, original: &Endpoint) -> Option<usize> {
        self.plan.stages.iter().position(|stage| stage.original == *original)
    }

    /// Adds a helper that works for `root` and sends its output to `sink`, which is the root or another helper.
    pub(crate) fn add_helper(
        &mut self,
        endpoint: Endpoint,
        root: Sink,
        sink: Sink,
        network: &dyn Network,
    ) -> NewHelper {
        let plan = &mut self.plan;
        let reason = "it is on its producers' way";
        let helper = Stage::new(endpoint, Work::Helper(root), Labels::default(), Mobility::Settled, reason);
        let depth = sink.stage.map_or(0, |above| plan.stages[above].depth) + 1;
        let sibling = plan.stages.iter().position(|other| matches!(other.work, Work::Helper(helped) if helped == root));
        let allotted = sibling.and_then(|sibling| plan.allotment_of(sibling));
        let leg = plan.legs.len();
        let stage = plan.add_stage(Stage { depth, ..helper }, Vec::new(), sink);
        let changes_allotments = sibling.and_then(|sibling| plan.allotment_of(sibling)) != allotted;
        NewHelper { stage, output: self.add_stage_output(leg, HELPER_KEY, network), changes_allotments }
    }

    /// The outputs of the helpers that a branch's partial results pass through, nearest first.
    pub(crate) fn helpers_after<'a>(&'a self, branch: &'a Branch) -> impl Iterator<Item = &'a Branch> {
        let next = |branch: &&Branch| {
            let helper = Some(&self.plan.stages[self.sink_of(branch).stage?]).filter(|stage| stage.is_helper())?;
            self.branches.get(self.flow_id(HELPER_KEY, &helper.original))
        };
        std::iter::successors(Some(branch), next).skip(1).take(MAX_LEVELS)
    }

    /// The producers whose partial results a helper's output carries.
    pub(crate) fn producers_behind(&self, output: &Branch) -> Vec<Endpoint> {
        let mut producers = BTreeSet::new();
        let mut unvisited = vec![output];
        while let Some(branch) = unvisited.pop() {
            match self.leg_of(branch).source_stage() {
                Some(stage) => unvisited.extend(self.inputs_of(Some(stage))),
                None => _ = producers.insert(&branch.source),
            }
        }
        producers.into_iter().cloned().collect()
    }

    pub(crate) fn is_from_helper(&self, branch: &Branch) -> bool {
        self.plan.helped_by(self.leg_of(branch)).is_some()
    }

    /// Whether a remote provider hosts nothing but helpers. A circuit starts without such a host, as it starts without
    /// a producer that is offline.
    pub(crate) fn hosts_only_helpers(&self, host: &ProviderName) -> bool {
        *host != self.manager && self.plan.stages.iter().filter(|stage| stage.host() == host).all(Stage::is_helper)
    }

    /// A branch's health as the consumer sees it. A helper's last report means nothing while the helper is unreachable.
    pub(crate) fn health_at_consumer(&self, branch: &Branch) -> Health {
        let is_cut_off = self.helpers_after(branch).any(|helper| helper.health == Health::Disconnected);
        if is_cut_off { Health::Disconnected } else { branch.health }
    }
}
