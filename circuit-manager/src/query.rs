//! Queries in a circuit: the inputs that their topics stand for, and the helpers between their producers and their root.
//!
//! A *helper* is a stage that is added when the first producer that needs it joins. It merges the digests of those below
//! a parent, runs a copy of the root beside the producers, or is a tracked query's site. Once made it stays, and so does
//! each producer's way.

use std::collections::BTreeSet;

use bytes::Bytes;
use hourglass_hcdl::{Circuit, Node, NodeKind, Query};
use hourglass_model::operator::{Allotment, Scope};
use hourglass_model::{Endpoint, FlowId, Match, ProviderName, ServiceName, TopicFilter, Until, excerpt};
use hourglass_query::{Plan as QueryPlan, Scan};
use hourglass_registry::Found;
use hourglass_services::flow::Begin;
use serde::{Deserialize, Serialize};

use crate::circuit::{Branch, Managed};
use crate::plan::{Labels, Leg, Plan, Sink, Siting, Source, Stage, Work};
use crate::{Context, Network, SetupError};

/// More levels than this are a mistake, such as parents in a ring.
const MAX_LEVELS: usize = 16;

/// A `query` element with its SQL compiled.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Compiled {
    pub element: Query,
    pub plan: QueryPlan,
}

/// Gives each query one child for each of its scans: a bare buffer around that scan's sources.
pub(crate) fn expand(request: &Circuit, queries: &[Compiled]) -> Result<Circuit, SetupError> {
    let mut circuit = request.clone();
    circuit.consumer.inputs.iter_mut().try_for_each(|node| expand_node(node, queries))?;
    Ok(circuit)
}

pub(crate) fn compiled<'a>(element: &Query, queries: &'a [Compiled]) -> Result<&'a Compiled, SetupError> {
    let found = queries.iter().find(|query| query.element == *element);
    found.ok_or_else(|| SetupError::Contradiction("a `query` has no SELECT".to_owned()))
}

fn expand_node(node: &mut Node, queries: &[Compiled]) -> Result<(), SetupError> {
    node.inputs.iter_mut().try_for_each(|input| expand_node(input, queries))?;
    let NodeKind::Query(element) = &node.kind else { return Ok(()) };
    let (plan, children) = (&compiled(element, queries)?.plan, std::mem::take(&mut node.inputs));
    let has_one_topic = plan.topics().all(|topic| plan.topics().next() == Some(topic));
    let is_read = |child: &&Node| has_one_topic || plan.topics().any(|topic| is_named(child, topic));
    if let Some(unread) = children.iter().find(|child| !is_read(child)) {
        let (name, line) = (unread.kind.name(), unread.position.line);
        return Err(SetupError::Contradiction(format!(
            "the query reads nothing from the `{name}` in line {line}; give it an `id` that is a table's name"
        )));
    }
    let mut size = 0;
    for Scan { selector, .. } in &plan.scans {
        let feeds =
            |child: &&Node| has_one_topic || selector.topic.as_ref().is_some_and(|topic| is_named(child, topic));
        let mut sources = Vec::from_iter(children.iter().filter(feeds).cloned());
        if sources.is_empty() {
            let kind = NodeKind::Producer { selector: selector.clone(), matching: Match::All, wait: element.wait };
            sources.push(Node::new(kind, Vec::new()));
        }
        size += sources.iter().flat_map(Node::with_all_below).count();
        if size > 4 * crate::setup::MAX_NEEDS {
            let sql = excerpt(&element.sql);
            return Err(SetupError::Contradiction(format!(
                "`{sql}` reads its inputs too many times over; store them, and read the store"
            )));
        }
        node.inputs.push(Node::new(NodeKind::Buffer { limit: None, when_full: None }, sources));
    }
    Ok(())
}

/// A child is a table by its id, or by the topic of a producer or a store in it.
fn is_named(child: &Node, table: &TopicFilter) -> bool {
    child.id.as_deref() == Some(table.as_str())
        || match &child.kind {
            NodeKind::Producer { selector, .. } => selector.topic.as_ref() == Some(table),
            NodeKind::Store { topic, .. } if table.matches(topic) => true,
            NodeKind::Query(_) | NodeKind::Operator(_) | NodeKind::Wasm { .. } => false,
            _ => child.inputs.iter().any(|input| is_named(input, table)),
        }
}

/// A producer's provider, its parent, and so on up.
pub(crate) fn ancestry(found: &Found, network: &dyn Network) -> Vec<ProviderName> {
    let (mut chain, mut next) = (vec![found.provider.clone()], found.listing.parent.clone());
    let is_live_core = |it: &ProviderName| network.is_core(it) && !network.is_revoked(it);
    while let Some(parent) = next.filter(|it| is_live_core(it) && !chain.contains(it) && chain.len() < MAX_LEVELS) {
        next = network.parent_of(&parent);
        chain.push(parent);
    }
    chain
}

impl Plan {
    pub(crate) fn query_at(&self, stage: usize) -> Option<&Compiled> {
        if let Work::Query(query) = &self.stages.get(stage)?.work { Some(query) } else { None }
    }

    /// The scan that runs at the source of whatever leads here.
    pub(crate) fn scan_for(&self, sink: Sink) -> Option<&Scan> {
        self.query_at(sink.stage?)?.plan.scans.get(sink.input)
    }

    /// The root's input that a leg's source helps, if it is a helper.
    pub(crate) fn helped_by(&self, leg: &Leg) -> Option<Sink> {
        let Source::Stage(stage) = leg.source else { return None };
        if let Work::Helper(root) = self.stages.get(stage)?.work { Some(root) } else { None }
    }

    pub(crate) fn is_tracked(&self, root: Sink) -> bool {
        root.stage.and_then(|stage| self.query_at(stage)).is_some_and(|query| query.plan.tracked_keys.is_some())
    }

    /// `None` unless the stage is a site. Their number is rounded up, so that few of those that join change it.
    pub(crate) fn allotment_of(&self, stage: usize) -> Option<Allotment> {
        let Stage { work: Work::Helper(root), depth, .. } = self.stages.get(stage)? else { return None };
        let sites = self.stages.iter().filter(|it| matches!(it.work, Work::Helper(own) if own == *root));
        self.is_tracked(*root).then(|| Allotment {
            depth: *depth,
            levels: sites.clone().map(|site| site.depth).max().unwrap_or(1),
            sites: u32::try_from(sites.count().next_power_of_two()).unwrap_or(u32::MAX),
        })
    }

    /// What a root or a helper runs.
    pub(crate) fn program_of(&self, stage: usize) -> Option<Bytes> {
        let root = |stage: usize| {
            let leg = self.leg_from(stage)?;
            let is_holder = |stage: usize| self.stages[stage].work.is_waypoint();
            let plan = &self.query_at(stage)?.plan;
            Some(
                if self.stages_after(leg).all(is_holder) { &plan.root_for_consumer } else { &plan.root_for_stage }
                    .clone(),
            )
        };
        match self.stages.get(stage)?.work {
            Work::Helper(input) => self.scan_for(input)?.merge.clone().or_else(|| root(input.stage?)),
            _ => root(stage),
        }
    }
}

impl Managed {
    /// `None` unless the stage is a query's root.
    pub(crate) fn scope_of(&self, stage: usize) -> Option<Scope> {
        let (record, created) = (&self.record, self.record.birth.manager_wall());
        record.plan.query_at(stage)?;
        let from = match record.begin {
            Begin::Creation | Begin::Earlier(_) => Some(created),
            Begin::EventTime(from) => Some(from),
            Begin::Oldest => None,
        };
        let until = record.until.map(|until| if let Until::At(time) = until { time } else { created });
        let ended_at = until.filter(|until| record.sealed || *until <= created).map(|until| until.max(created));
        let below = record.plan.legs.iter().filter(|leg| record.plan.stages_after(leg).any(|it| it == stage));
        let needs = Vec::from_iter(below.filter_map(Leg::need));
        let left_out = BTreeSet::from_iter(needs.iter().flat_map(|need| record.coverage.left_out(*need)).cloned());
        let is_cut_off = needs.iter().any(|need| record.coverage.is_unanswered(*need));
        Some(Scope { from, until, ended_at, left_out: left_out.into_iter().collect(), is_cut_off })
    }

    /// Where a producer that joins a leg sends its digests, if that is to a helper. It makes those that are missing.
    pub(crate) fn helper_for(&mut self, leg: usize, found: &Found, context: &mut Context<'_>) -> Option<Sink> {
        let (plan, root) = (&self.record.plan, self.record.plan.legs.get(leg)?.sink);
        let (mut top, mut chain) = (plan.host(root, &self.record.owner.manager), ancestry(found, context.network));
        match plan.scan_for(root)?.merge {
            Some(_) if chain.len() > 1 || plan.is_tracked(root) => {}
            None if plan.query_at(root.stage?)?.plan.is_by_producer => {
                // A producer that returns must find its windows again, wherever the root has moved since.
                top = &plan.stages[root.stage?].first.provider;
                chain.truncate(1)
            }
            _ => return None,
        }
        chain.truncate(chain.iter().position(|provider| provider == top).unwrap_or(usize::MAX));
        let service: ServiceName = format!("$query/{}/{}/{}", self.id(), root.stage?, root.input).parse().ok()?;
        let mut sink = None;
        for provider in chain.into_iter().rev() {
            let endpoint = Endpoint { provider, service: service.clone() };
            let known = self.record.plan.stages.iter().position(|stage| stage.first == endpoint);
            let stage = known.unwrap_or_else(|| self.add_helper(endpoint, root, sink.unwrap_or(root), context));
            sink = Some(Sink { stage: Some(stage), input: 0 });
        }
        sink
    }

    fn add_helper(&mut self, endpoint: Endpoint, root: Sink, sink: Sink, context: &mut Context<'_>) -> usize {
        // Its name tells it from every other helper, whatever the order in which they were made.
        let (flow, plan) = (self.flow_id(usize::MAX, &endpoint), &mut self.record.plan);
        let reason = "it is on its producers' way";
        let helper = Stage::new(endpoint.clone(), Work::Helper(root), Labels::default(), Siting::Settled, reason);
        let depth = sink.stage.and_then(|above| plan.stages.get(above)).map_or(0, |above| above.depth) + 1;
        let other = plan.stages.iter().position(|it| matches!(it.work, Work::Helper(own) if own == root));
        let allotted = other.and_then(|other| plan.allotment_of(other));
        let (leg, stage) = (plan.legs.len(), plan.add_stage(Stage { depth, ..helper }, Vec::new(), sink));
        if other.and_then(|other| plan.allotment_of(other)) != allotted {
            self.assign_everywhere();
        }
        self.hosts.entry(endpoint.provider.clone()).or_default();
        self.assign_whole(&endpoint.provider);
        let is_edge = !context.network.is_core(&endpoint.provider);
        self.insert_branch(Branch::new(flow, leg, endpoint, is_edge));
        self.save(context.storage);
        self.save_branch(flow, context.storage);
        // A manager that lost the helper in a crash would have its host drop it, with all that it had merged.
        if self.is_running() {
            self.held_for = Some(context.storage.pending_commit());
        }
        stage
    }

    /// The branches out of the helpers that a branch's digests pass through, nearest first.
    pub(crate) fn helpers_after<'a>(&'a self, branch: &'a Branch) -> impl Iterator<Item = &'a Branch> {
        let next = |branch: &&Branch| {
            let stage = self.record.plan.stages.get(self.sink_of(branch)?.stage?)?;
            matches!(stage.work, Work::Helper(_)).then(|| self.branches.get(&self.flow_id(usize::MAX, &stage.first)))?
        };
        std::iter::successors(Some(branch), next).skip(1).take(MAX_LEVELS)
    }

    /// Call when a producer's branch has come, or is about to go: every stage above it must know whom to wait for.
    pub(crate) fn assign_helpers_after(&mut self, flow: FlowId) {
        let after = self.branches.get(&flow).into_iter().flat_map(|branch| self.helpers_after(branch));
        Vec::from_iter(after.map(|helper| helper.flow)).into_iter().for_each(|flow| self.assign_branch(flow));
    }

    /// The producers whose digests a helper's branch carries.
    pub(crate) fn spoken_for_by(&self, helper: &Branch) -> Vec<Endpoint> {
        let (mut producers, mut stages) = (BTreeSet::new(), vec![helper]);
        while let Some(Source::Stage(stage)) =
            stages.pop().and_then(|branch| Some(&self.record.plan.legs.get(branch.leg)?.source))
        {
            for branch in
                self.branches.values().filter(|it| self.sink_of(it).is_some_and(|sink| sink.stage == Some(*stage)))
            {
                if self.is_from_producer(branch) {
                    _ = producers.insert(branch.source.clone())
                } else {
                    stages.push(branch)
                }
            }
        }
        producers.into_iter().collect()
    }

    pub(crate) fn is_from_helper(&self, branch: &Branch) -> bool {
        self.record.plan.legs.get(branch.leg).is_some_and(|leg| self.record.plan.helped_by(leg).is_some())
    }

    /// A circuit starts without a host that has only helpers, as it does without a producer that is away.
    pub(crate) fn only_helps(&self, host: &ProviderName) -> bool {
        let mut hosted = self.record.plan.stages.iter().filter(|stage| stage.endpoint.provider == *host);
        *host != self.record.owner.manager && hosted.all(|stage| matches!(stage.work, Work::Helper(_)))
    }
}
