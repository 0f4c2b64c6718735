//! A circuit's plan as HCDL again: every endpoint filled in, and every filter and buffer shown where it runs.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use hourglass_hcdl::{Circuit, Consumer, Node, NodeKind, Selector};
use hourglass_model::{Delivery, Endpoint, EndpointRef, Host, Match, Position, ProviderName, Start};
use hourglass_services::flow::Begin;
use hourglass_services::layer::{ModuleSpec, StageKind};

use crate::Network;
use crate::circuit::{Branch, Managed};
use crate::need::{Need, NeedKind};
use crate::plan::{Labels, Leg, PassKind, Plan, Source, Work};
use crate::planner::PINNED;

/// One operator of a circuit, where it runs.
pub struct Placement {
    pub id: String,
    /// The name of its element.
    pub kind: &'static str,
    pub provider: ProviderName,
    pub reason: String,
    pub(crate) part: Option<Part>,
}

/// What an operator is in the plan. A buffer at an edge's link is nothing there, and nor is a scan.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Stage(usize),
    Pass { leg: usize, index: usize },
}

pub(crate) fn realize(circuit: &Managed, network: &dyn Network) -> (Circuit, Vec<Placement>) {
    let record = &circuit.record;
    let mut by_leg: BTreeMap<usize, Vec<&Branch>> = BTreeMap::new();
    circuit.branches.values().for_each(|branch| by_leg.entry(branch.leg).or_default().push(branch));
    by_leg.values_mut().for_each(|branches| branches.sort_by_key(|branch| &branch.source));

    let realizer = Realizer { circuit, network, by_leg, parts: RefCell::default() };
    let mut inputs = realizer.inputs(None);
    let mut namer = Namer { parts: realizer.parts.take(), ..Namer::default() };
    namer.reserve(&inputs);
    namer.name(&mut inputs);
    for (kind, provider, stage) in query_parts(circuit) {
        let (id, part) = (namer.fresh(kind.to_owned()), stage.map(Part::Stage));
        namer.placements.push(Placement { id, kind, provider: provider.clone(), reason: String::new(), part });
    }
    for placement in &mut namer.placements {
        let plan = &record.plan;
        placement.reason = match placement.part.and_then(|part| plan.stage_of(part)) {
            Some(stage) => &plan.stages[stage].reason,
            None if matches!(placement.part, Some(Part::Pass { leg, index }) if plan.legs[leg].passes[index].pinned) => PINNED,
            None if placement.kind == "buffer" => "items wait there for the next link",
            None => "its items are there, so what it drops crosses no link",
        }
        .to_owned();
    }
    let consumer = Consumer {
        endpoint: Some(EndpointRef { host: Host::Name(record.owner.manager.clone()), service: None }),
        inschemas: record.plan.consumer_inschemas.clone(),
        inputs,
        ..Consumer::default()
    };
    let from = match record.begin {
        Begin::Creation | Begin::Earlier(_) => Start::Now,
        Begin::Oldest => Start::Beginning,
        Begin::EventTime(time) => Start::At(time),
    };
    let (delivery, priority, until, notify) = (record.delivery, record.priority, record.until, record.notify);
    (Circuit { lease: Some(circuit.lease.term()), delivery, priority, from, until, notify, consumer }, namer.placements)
}

impl Managed {
    /// What messages call a stage of the circuit's own plan: by the id that its view shows, and that a move takes.
    pub(crate) fn title_of(&self, stage: usize, network: &dyn Network) -> String {
        let (plan, placements) = (&self.record.plan, realize(self, network).1);
        // Of the filters and buffers that share a waypoint, the last is the one that it was made for.
        match placements.iter().rfind(|it| it.part.and_then(|part| plan.stage_of(part)) == Some(stage)) {
            Some(Placement { kind, id, .. }) => format!("the `{kind}` `{id}`"),
            None => plan.stages[stage].title(),
        }
    }
}

/// What runs of queries below their roots. HCDL has no elements for these.
fn query_parts(circuit: &Managed) -> Vec<(&'static str, &ProviderName, Option<usize>)> {
    let plan = &circuit.record.plan;
    let mut parts = Vec::from_iter(circuit.branches.values().filter_map(|branch| {
        let leg = plan.legs.get(branch.leg)?;
        let kind = match plan.helped_by(leg) {
            Some(root) => plan.scan_for(root)?.merge.as_ref().map_or("query", |_| "merge"),
            None => plan.scan_for(leg.sink).map(|_| "scan")?,
        };
        let stage = if let (Source::Stage(stage), false) = (&leg.source, kind == "scan") { Some(*stage) } else { None };
        Some((kind, &branch.source.provider, stage))
    }));
    parts.sort();
    parts
}

struct Realizer<'a> {
    circuit: &'a Managed,
    network: &'a dyn Network,
    by_leg: BTreeMap<usize, Vec<&'a Branch>>,
    /// What the elements stand for. Each is numbered here by its `line`, which a tree that was never text has no use for.
    parts: RefCell<Vec<Part>>,
}

impl Plan {
    /// The stage that moves when this operator does.
    pub(crate) fn stage_of(&self, part: Part) -> Option<usize> {
        match part {
            Part::Stage(stage) => Some(stage),
            Part::Pass { leg, .. } => match self.legs.get(leg)?.source {
                Source::Stage(stage) if self.stages.get(stage)?.work.is_waypoint() => Some(stage),
                _ => None,
            },
        }
    }
}

impl Realizer<'_> {
    fn number(&self, part: Part) -> Position {
        self.parts.borrow_mut().push(part);
        Position { line: self.parts.borrow().len() as u32, column: 0 }
    }

    fn passes(&self, leg: usize, source: Vec<Node>, at: Option<&ProviderName>) -> Vec<Node> {
        self.circuit.record.plan.legs[leg].passes.iter().enumerate().rev().fold(source, |inputs, (index, pass)| {
            let kind = match &pass.kind {
                PassKind::Filter(filter) => NodeKind::Filter(filter.clone()),
                PassKind::Buffer(buffer) => NodeKind::Buffer { limit: buffer.limit, when_full: buffer.when_full },
            };
            let position = self.number(Part::Pass { leg, index });
            vec![Node { id: pass.id.clone(), at: at.cloned().map(Host::Name), position, ..Node::new(kind, inputs) }]
        })
    }

    /// An operator tells its inputs apart by their order, so several sources of one input are joined under a buffer.
    fn inputs(&self, stage: Option<usize>) -> Vec<Node> {
        let record = &self.circuit.record;
        let mut inputs: BTreeMap<usize, (Vec<Node>, &ProviderName)> = BTreeMap::new();
        for (index, leg) in record
            .plan
            .legs
            .iter()
            .enumerate()
            .filter(|(_, leg)| leg.sink.stage == stage && record.plan.helped_by(leg).is_none())
        {
            let host = record.plan.host(leg.sink, &record.owner.manager);
            inputs.entry(leg.sink.input).or_insert((Vec::new(), host)).0.extend(self.leg(index, leg, host));
        }
        let is_numbered = match stage.and_then(|stage| record.plan.stages.get(stage)) {
            Some(stage) => matches!(stage.kind(), "operator" | "wasm") || !stage.labels.inschemas.is_empty(),
            None => !record.plan.consumer_inschemas.is_empty(),
        };
        let joined = |(nodes, host): (Vec<Node>, _)| {
            if is_numbered && nodes.len() > 1 { vec![buffer(host, nodes)] } else { nodes }
        };
        inputs.into_values().flat_map(joined).collect()
    }

    fn leg(&self, index: usize, leg: &Leg, sink: &ProviderName) -> Vec<Node> {
        let branches = self.by_leg.get(&index).map_or(&[][..], Vec::as_slice);
        if branches.is_empty() {
            return self.passes(index, self.source(leg, None), None);
        }
        let realized = |branch: &&Branch| {
            let from = &branch.source.provider;
            let mut nodes = self.passes(index, self.source(leg, Some(&branch.source)), Some(from));
            if self.circuit.record.delivery == Delivery::Lossless && from != sink {
                let to_edge = !self.network.is_core(sink);
                if (branch.source_is_edge || to_edge) && leg.buffer().is_none() {
                    nodes = vec![buffer(from, nodes)];
                }
                let is_ours = *sink == self.circuit.record.owner.manager;
                if let Some(home) = self.network.home().filter(|home| is_ours && home != from) {
                    nodes = vec![buffer(&home, nodes)];
                }
            }
            nodes
        };
        branches.iter().flat_map(realized).collect()
    }

    fn source(&self, leg: &Leg, endpoint: Option<&Endpoint>) -> Vec<Node> {
        let record = &self.circuit.record;
        let (kind, labels, inputs, at) = match &leg.source {
            Source::Producers { need, labels } => {
                let Some(need) = record.needs.get(*need) else { return Vec::new() };
                let (matching, wait) = match need.kind {
                    NeedKind::Producers { matching, wait } => (matching, wait),
                    NeedKind::Operator => (Match::One, false),
                };
                (NodeKind::Producer { selector: selector(need, endpoint), matching, wait }, labels, Vec::new(), None)
            }
            Source::Stage(index) => {
                let Some(stage) = record.plan.stages.get(*index) else { return Vec::new() };
                let inputs = self.inputs(Some(*index));
                let (kind, at) = match &stage.work {
                    Work::BuiltIn(StageKind::Waypoint | StageKind::Engine(_)) | Work::Helper(_) => return inputs,
                    Work::Query(query) => (NodeKind::Query(query.element.clone()), Some(&stage.endpoint.provider)),
                    Work::BuiltIn(StageKind::Store { topic, retain }) => {
                        (NodeKind::Store { topic: topic.clone(), retain: *retain }, Some(&stage.endpoint.provider))
                    }
                    Work::BuiltIn(StageKind::Module(ModuleSpec { hash, config, .. })) => (
                        NodeKind::Wasm { module: hash.clone(), config: config.clone() },
                        Some(&stage.endpoint.provider),
                    ),
                    Work::Operator { need } => {
                        let found = record.needs.get(*need).map(|need| selector(need, Some(&stage.endpoint)));
                        (NodeKind::Operator(found.unwrap_or_default()), None)
                    }
                };
                (kind, &stage.labels, inputs, at)
            }
        };
        let Labels { id, outschema, inschemas } = labels.clone();
        let interval = leg.need().and_then(|need| record.needs.get(need)?.interval);
        let position = if let Source::Stage(stage) = leg.source {
            self.number(Part::Stage(stage))
        } else {
            Position { line: 0, column: 0 }
        };
        vec![Node { id, interval, outschema, inschemas, at: at.cloned().map(Host::Name), position, kind, inputs }]
    }
}

fn selector(need: &Need, endpoint: Option<&Endpoint>) -> Selector {
    let asked =
        need.provider.clone().map(|provider| EndpointRef { host: Host::Name(provider), service: need.service.clone() });
    Selector {
        endpoint: endpoint.cloned().map(EndpointRef::from).or(asked),
        topic: need.selection.topic.clone(),
        conditions: need.selection.conditions.clone(),
    }
}

fn buffer(at: &ProviderName, inputs: Vec<Node>) -> Node {
    let position = Position { line: 0, column: 0 };
    Node {
        at: Some(Host::Name(at.clone())),
        position,
        ..Node::new(NodeKind::Buffer { limit: None, when_full: None }, inputs)
    }
}

/// Gives every operator an id of its own. One that runs at several producers keeps its id at the first.
#[derive(Default)]
struct Namer {
    reserved: BTreeSet<String>,
    used: BTreeSet<String>,
    counts: BTreeMap<String, usize>,
    parts: Vec<Part>,
    placements: Vec<Placement>,
}

impl Namer {
    fn reserve(&mut self, nodes: &[Node]) {
        for node in nodes {
            self.reserved.extend(node.id.clone());
            self.reserve(&node.inputs);
        }
    }

    fn name(&mut self, nodes: &mut [Node]) {
        for node in nodes {
            let is_producer = matches!(node.kind, NodeKind::Producer { .. });
            node.id = match node.id.take() {
                Some(id) if self.used.insert(id.clone()) => Some(id),
                _ if is_producer => None,
                id => Some(self.fresh(id.unwrap_or_else(|| node.kind.name().to_owned()))),
            };
            let host =
                node.at.as_ref().or(node.kind.selector().and_then(|selector| Some(&selector.endpoint.as_ref()?.host)));
            if let (Some(id), Some(Host::Name(provider)), false) = (&node.id, host, is_producer) {
                let part = (node.position.line as usize).checked_sub(1).and_then(|at| self.parts.get(at)).copied();
                let (id, kind, provider) = (id.clone(), node.kind.name(), provider.clone());
                self.placements.push(Placement { id, kind, provider, reason: String::new(), part });
            }
            self.name(&mut node.inputs);
        }
    }

    fn fresh(&mut self, stem: String) -> String {
        let count = self.counts.entry(stem.clone()).or_insert(usize::from(self.used.contains(&stem)));
        loop {
            *count += 1;
            let id = format!("{stem}-{count}");
            if !self.reserved.contains(&id) && self.used.insert(id.clone()) {
                return id;
            }
        }
    }
}
