//! The queries in a plan.
//!
//! A query has a *root* stage, and one input for each of its *scans*. A scan runs at each producer and sends partial
//! results. A *helper* is a stage between the producers and the root. It merges the partial results of the providers
//! below a parent, runs a copy of the root beside the producers, or is a tracked query's site.

use bytes::Bytes;
use hourglass_hcdl::Query;
use hourglass_model::ProviderName;
use hourglass_model::operator::SitePosition;
use hourglass_query::{Plan as QueryPlan, Scan};
use hourglass_registry::Found;
use serde::{Deserialize, Serialize};

use super::{Leg, Plan, Sink, Stage, Work};
use crate::Network;

/// A chain of parents that is longer than this is a mistake, such as a cycle.
pub(crate) const MAX_LEVELS: usize = 16;

/// A `query` element with its SQL compiled.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Compiled {
    pub element: Query,
    pub plan: QueryPlan,
}

/// A producer's provider, that provider's parent, and so on up.
pub(crate) fn ancestry(found: &Found, network: &dyn Network) -> Vec<ProviderName> {
    let mut chain = vec![found.provider.clone()];
    let mut next = found.listing.parent.clone();
    while let Some(parent) = next {
        if !network.is_core(&parent)
            || network.is_revoked(&parent)
            || chain.contains(&parent)
            || chain.len() >= MAX_LEVELS
        {
            break;
        }
        next = network.parent_of(&parent);
        chain.push(parent);
    }
    chain
}

impl Plan {
    pub(crate) fn has_query(&self) -> bool {
        self.stages.iter().any(Stage::is_query)
    }

    pub(crate) fn query_at(&self, stage: usize) -> Option<&Compiled> {
        if let Work::Query(query) = &self.stages[stage].work { Some(query) } else { None }
    }

    pub(crate) fn group_columns(&self) -> Vec<String> {
        let queries = (0..self.stages.len()).filter_map(|stage| self.query_at(stage));
        queries.flat_map(|query| query.plan.group_columns.iter().cloned()).collect()
    }

    /// If `sink` is an input of a query's root, the scan that runs at the sources of that input.
    pub(crate) fn scan_for(&self, sink: Sink) -> Option<&Scan> {
        self.query_at(sink.stage?)?.plan.scans.get(sink.input)
    }

    /// If the leg's source is a helper, the input of the root that the helper works for.
    pub(crate) fn helped_by(&self, leg: &Leg) -> Option<Sink> {
        if let Work::Helper(root) = self.stages[leg.source_stage()?].work { Some(root) } else { None }
    }

    pub(crate) fn is_tracked(&self, root: Sink) -> bool {
        root.stage.and_then(|stage| self.query_at(stage)).is_some_and(|query| query.plan.tracked_keys.is_some())
    }

    /// Whether the helpers for this input of a root merge partial results. If not, they are copies of the root.
    pub(crate) fn merges_for(&self, root: Sink) -> bool {
        self.scan_for(root).is_some_and(|scan| scan.merge.is_some())
    }

    /// `None` unless the stage is a tracked query's site. The number of sites is rounded up to a power of two, so that
    /// it seldom changes when a site is added.
    pub(crate) fn allotment_of(&self, stage: usize) -> Option<SitePosition> {
        let Stage { work: Work::Helper(root), depth, .. } = &self.stages[stage] else { return None };
        let sites = self.stages.iter().filter(|other| matches!(other.work, Work::Helper(helped) if helped == *root));
        self.is_tracked(*root).then(|| SitePosition {
            depth: *depth,
            levels: sites.clone().map(|site| site.depth).max().unwrap_or(1),
            sites: u32::try_from(sites.count().next_power_of_two()).unwrap_or(u32::MAX),
        })
    }

    /// The program that a query's root or helper runs.
    pub(crate) fn program_of(&self, stage: usize) -> Bytes {
        match self.stages[stage].work {
            Work::Helper(root) => {
                let scan = self.scan_for(root).expect("a helper works for a query's input");
                scan.merge.clone().unwrap_or_else(|| self.program_of(root.stage.expect("a root is a stage")))
            }
            _ => {
                let plan = &self.query_at(stage).expect("only a query's stages have a program").plan;
                let feeds_consumer =
                    self.stages_after(self.leg_from(stage)).all(|later| self.stages[later].is_buffer_stage());
                if feeds_consumer { plan.root_for_consumer.clone() } else { plan.root_for_stage.clone() }
            }
        }
    }
}
