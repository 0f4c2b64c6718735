//! What applications are shown of a circuit.

mod drawing;
mod realized;

use std::collections::BTreeSet;
use std::time::Duration;

use hourglass_model::{Endpoint, FlowId, LeaseTerm, ProviderName};
use hourglass_services::flow::{Health, Owner};

pub(crate) use drawing::draw;
pub(crate) use realized::Realized;

use crate::layout::{Branch, Layout};
use crate::plan::OperatorRef;
use crate::searches::Searches;

pub struct CircuitReport {
    pub owner: Owner,
    pub progress: Progress,
    pub lease: LeaseTerm,
    pub hcdl: String,
    pub operators: Vec<Placement>,
    /// From the farthest producer to the consumer, if the links on the way have been measured.
    pub delay: Option<Duration>,
    pub links: Vec<LinkReport>,
    pub waiting_for: Vec<String>,
    pub unreachable: Vec<String>,
    /// Where a query's operators run, drawn as a tree.
    pub plan: Option<String>,
    /// The columns of its queries that come from a GROUP BY.
    pub group_columns: Vec<String>,
    /// Without the warnings of this provider's own queries and modules, which its service layer has.
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Starting,
    Running,
    /// The circuit's range has ended, and everything that it still waits for is unreachable.
    Stalled,
    /// One of the circuit's modules or queries has stopped.
    Failed,
    Complete,
    Lapsed,
}

pub struct LinkReport {
    pub flow: FlowId,
    pub source: Endpoint,
    pub sink: ProviderName,
    pub health: Health,
    pub backlog: u64,
}

/// One operator of a circuit, and where it runs.
pub struct Placement {
    pub id: String,
    /// The name of its HCDL element.
    pub kind: &'static str,
    pub provider: ProviderName,
    pub reason: String,
    /// `None` for a scan, and for a buffer that stands for an edge's link.
    pub(crate) in_plan: Option<OperatorRef>,
}

/// Sorted by source.
pub(crate) fn links(layout: &Layout) -> Vec<LinkReport> {
    let mut links = Vec::from_iter(layout.branches().iter().map(|branch| LinkReport {
        flow: branch.flow,
        source: branch.source.clone(),
        sink: layout.host_of(branch).clone(),
        health: layout.health_at_consumer(branch),
        backlog: branch.backlog,
    }));
    links.sort_by(|one, other| one.source.cmp(&other.source));
    links
}

/// The producers and stages, other than helpers, that the consumer is cut off from.
pub(crate) fn unreachable_sources(layout: &Layout) -> Vec<String> {
    let offline =
        layout.branches().iter().filter(|branch| is_offline(layout, branch) && !layout.is_from_helper(branch));
    BTreeSet::from_iter(offline.map(|branch| &branch.source)).into_iter().map(Endpoint::to_string).collect()
}

/// The needs that have no producer yet.
pub(crate) fn waiting_for(layout: &Layout, searches: &Searches) -> Vec<String> {
    let unfilled = searches.for_producers().filter(|(need, _)| !layout.branches().fills(*need));
    let described = unfilled.map(|(_, search)| match search.last_rejection() {
        Some(why) => format!("a {} ({why})", search.need()),
        None => format!("a {}", search.need()),
    });
    described.collect()
}

/// A warning for each need of a query that has some producers and has had to reject another.
pub(crate) fn left_out_warnings(layout: &Layout, searches: &Searches) -> Vec<String> {
    let has_query = layout.plan().has_query();
    let filled = searches.for_producers().filter(|(need, _)| has_query && layout.branches().fills(*need));
    filled.filter_map(|(_, search)| Some(format!("a producer is left out: {}", search.last_rejection()?))).collect()
}

/// Whether a sealed circuit waits only for what is unreachable. `awaits_registry` says whether that includes the registry.
pub(crate) fn is_stalled(layout: &Layout, awaits_registry: bool) -> bool {
    let branches = || layout.branches().iter();
    let is_idle =
        |branch: &Branch| !layout.is_from_producer(branch) && branch.health == Health::Connected && branch.backlog == 0;
    (awaits_registry || branches().any(|branch| is_offline(layout, branch)))
        && branches().all(|branch| layout.is_done(branch) || is_offline(layout, branch) || is_idle(branch))
}

fn is_offline(layout: &Layout, branch: &Branch) -> bool {
    layout.health_at_consumer(branch) == Health::Disconnected
}
