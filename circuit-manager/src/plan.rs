//! Where each element of a circuit runs.
//!
//! A *stage* is an element with a log of its own: an application's operator, a store, a query, or a waypoint. A *leg* leads from
//! a stage, or from the producers that fill one need, to the next stage or the consumer. Filters and buffers are no
//! stages: they are pushed down to the source of each leg, so that they run before any link. Only one that is pinned
//! elsewhere needs a waypoint.

use std::collections::BTreeMap;

use hourglass_hcdl::{Circuit, Endpoint, Filter, Node, NodeKind, ProviderName, ServiceName};
use hourglass_services::flow::{Buffer, CircuitId, Target};
use hourglass_services::layer::StageKind;
use serde::{Deserialize, Serialize};

use crate::need::{Need, resolve};
use crate::query::{Compiled, compiled};
use crate::{Network, SetupError};

/// It is kept as it was made, so that a later version which would place things otherwise leaves running circuits alone.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Plan {
    /// A stage comes after the one that it leads to.
    pub(crate) stages: Vec<Stage>,
    pub(crate) legs: Vec<Leg>,
    pub(crate) consumer_inschemas: BTreeMap<usize, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Stage {
    pub(crate) endpoint: Endpoint,
    pub(crate) work: Work,
    pub(crate) labels: Labels,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Work {
    Operator {
        need: usize,
    },
    BuiltIn(StageKind),
    /// The root of a query.
    Query(Box<Compiled>),
    /// It works for this input of a query's root.
    Helper(Sink),
}

impl Work {
    pub(crate) fn is_waypoint(&self) -> bool {
        matches!(self, Work::BuiltIn(StageKind::Waypoint))
    }
}

/// What the registry and the compiler made of a circuit's elements.
pub(crate) struct Findings<'a> {
    /// The service that was picked for each need that is for an operator.
    pub(crate) operators: &'a BTreeMap<usize, Endpoint>,
    pub(crate) queries: &'a [Compiled],
    /// For each need, the ancestry of each producer that is within reach.
    pub(crate) ancestries: Vec<Vec<Vec<ProviderName>>>,
}

/// What an element said of itself that only matters for showing it again.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Labels {
    pub(crate) id: Option<String>,
    pub(crate) outschema: Option<String>,
    pub(crate) inschemas: BTreeMap<usize, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Leg {
    pub(crate) source: Source,
    /// Nearest to the consumer first.
    pub(crate) passes: Vec<Pass>,
    pub(crate) sink: Sink,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Source {
    Producers { need: usize, labels: Labels },
    Stage(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Sink {
    /// `None` is the consumer.
    pub(crate) stage: Option<usize>,
    pub(crate) input: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pass {
    pub(crate) id: Option<String>,
    pub(crate) kind: PassKind,
    pinned: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum PassKind {
    Filter(Filter),
    Buffer(Buffer),
}

impl Leg {
    pub(crate) fn need(&self) -> Option<usize> {
        match self.source {
            Source::Producers { need, .. } => Some(need),
            Source::Stage(_) => None,
        }
    }

    pub(crate) fn filters(&self) -> Vec<Filter> {
        let filter = |pass: &Pass| if let PassKind::Filter(filter) = &pass.kind { Some(filter.clone()) } else { None };
        self.passes.iter().rev().filter_map(filter).collect()
    }

    /// Of several buffers in one place, the tightest.
    pub(crate) fn buffer(&self) -> Option<Buffer> {
        let buffer = |pass: &Pass| if let PassKind::Buffer(buffer) = pass.kind { Some(buffer) } else { None };
        self.passes
            .iter()
            .filter_map(buffer)
            .min_by_key(|buffer| (buffer.limit.unwrap_or(u64::MAX), buffer.when_full.is_none()))
    }
}

impl Plan {
    pub(crate) fn new(
        id: CircuitId,
        circuit: &Circuit,
        manager: &ProviderName,
        needs: &[Need],
        findings: Findings<'_>,
        network: &dyn Network,
    ) -> Result<Plan, SetupError> {
        let plan = Plan { consumer_inschemas: circuit.consumer.inschemas.clone(), ..Plan::default() };
        let mut planner = Planner { id, manager, needs, findings, network, next_need: 0, plan };
        planner.place_inputs(&circuit.consumer.inputs, None, &[])?;
        let Plan { stages, legs, .. } = &planner.plan;
        let is_built_in = |leg: &&Leg| matches!(leg.source, Source::Stage(stage) if !matches!(stages[stage].work, Work::Operator { .. }));
        if legs.iter().filter(is_built_in).flat_map(Leg::filters).any(|filter| filter.reads_predicates()) {
            return Err(SetupError::Contradiction(
        "a filter that reads `_meta` must run at the producer, whose predicates those are; put it below any store or query, and leave out its `at`".to_owned(),
    ));
        }
        Ok(planner.plan)
    }

    pub(crate) fn host<'a>(&'a self, sink: Sink, manager: &'a ProviderName) -> &'a ProviderName {
        sink.stage.and_then(|stage| self.stages.get(stage)).map_or(manager, |stage| &stage.endpoint.provider)
    }

    pub(crate) fn target(&self, sink: Sink) -> Target {
        match sink.stage.and_then(|stage| self.stages.get(stage)) {
            None => Target::Consumer,
            Some(Stage { endpoint, work: Work::BuiltIn(_), .. }) => Target::Stage(endpoint.service.clone()),
            Some(Stage { endpoint, work: Work::Query(_) | Work::Helper(_), .. }) => {
                Target::Engine { service: endpoint.service.clone(), input: sink.input as u32 }
            }
            Some(Stage { endpoint, .. }) => {
                Target::Operator { service: endpoint.service.clone(), input: sink.input as u32 }
            }
        }
    }

    /// The legs that lead through the same to the same. A producer that fits several of them is delivered once.
    pub(crate) fn legs_like<'a>(&'a self, leg: &'a Leg) -> impl Iterator<Item = (usize, &'a Leg)> {
        let is_alike = |other: &Leg| {
            self.helped_by(other).is_none()
                && other.passes == leg.passes
                && self.target(other.sink) == self.target(leg.sink)
        };
        self.legs.iter().enumerate().filter(move |(_, other)| is_alike(other))
    }

    /// The stage that a leg leads to, the one after that, and so on to the consumer.
    pub(crate) fn stages_after(&self, leg: &Leg) -> impl Iterator<Item = usize> {
        let next = |stage: &usize| {
            self.legs.iter().find(|leg| matches!(leg.source, Source::Stage(from) if from == *stage))?.sink.stage
        };
        std::iter::successors(leg.sink.stage, next)
    }
}

struct Planner<'a> {
    id: CircuitId,
    manager: &'a ProviderName,
    needs: &'a [Need],
    findings: Findings<'a>,
    network: &'a dyn Network,
    next_need: usize,
    plan: Plan,
}

impl Planner<'_> {
    fn place_inputs(&mut self, inputs: &[Node], stage: Option<usize>, passes: &[Pass]) -> Result<(), SetupError> {
        inputs.iter().enumerate().try_for_each(|(input, node)| self.place(node, Sink { stage, input }, passes.to_vec()))
    }

    fn place(&mut self, node: &Node, sink: Sink, mut passes: Vec<Pass>) -> Result<(), SetupError> {
        let labels =
            Labels { id: node.id.clone(), outschema: node.outschema.clone(), inschemas: node.inschemas.clone() };
        let at = node.at.as_ref().map(|host| resolve(host, self.network)).transpose()?;
        let above = self.plan.host(sink, self.manager).clone();
        let kind = match &node.kind {
            NodeKind::Producer { .. } => {
                let source = Source::Producers { need: self.take_need(), labels };
                self.plan.legs.push(Leg { source, passes, sink });
                return Ok(());
            }
            NodeKind::Operator(_) => {
                let need = self.take_need();
                let endpoint = self.findings.operators.get(&need).cloned().ok_or(SetupError::Deleted)?;
                let stage = self.add_stage(Stage { endpoint, work: Work::Operator { need }, labels }, passes, sink);
                return self.place_inputs(&node.inputs, Some(stage), &[]);
            }
            NodeKind::Store { topic, retain } => {
                let kind = StageKind::Store { topic: topic.clone(), retain: *retain };
                let stage = self.stage("store", Work::BuiltIn(kind), at.unwrap_or(above), labels)?;
                let stage = self.add_stage(stage, passes, sink);
                return self.place_inputs(&node.inputs, Some(stage), &[]);
            }
            NodeKind::Query(element) => {
                let query = compiled(element, self.findings.queries)?;
                let host = at.or_else(|| self.lowest_host(node, query)).unwrap_or(above);
                let stage = self.stage("query", Work::Query(Box::new(query.clone())), host, labels)?;
                let stage = Some(self.add_stage(stage, passes, sink));
                let mut sources = node
                    .inputs
                    .iter()
                    .enumerate()
                    .flat_map(|(input, scan)| scan.inputs.iter().map(move |it| (input, it)));
                return sources.try_for_each(|(input, source)| self.place(source, Sink { stage, input }, Vec::new()));
            }
            NodeKind::Filter(filter) => PassKind::Filter(filter.clone()),
            NodeKind::Buffer { limit, when_full } => PassKind::Buffer(Buffer { limit: *limit, when_full: *when_full }),
        };

        let pass = Pass { id: node.id.clone(), kind, pinned: at.is_some() };
        match at.filter(|at| !self.all_come_from(&node.inputs, at, &above, &mut self.next_need.clone())) {
            None => passes.push(pass),
            // A sink keeps what it receives anyway.
            Some(at) if at == above && pass.kind == PassKind::Buffer(Buffer::default()) => {}
            Some(at) => {
                // A filter that is free to move gives the same items on either side of a waypoint.
                let is_free = |pass: &Pass| !pass.pinned && matches!(pass.kind, PassKind::Filter(_));
                let (below, mut here): (Vec<_>, Vec<_>) = passes.into_iter().partition(is_free);
                here.push(pass);
                let stage = self.stage("waypoint", Work::BuiltIn(StageKind::Waypoint), at, Labels::default())?;
                let stage = self.add_stage(stage, here, sink);
                return self.place_inputs(&node.inputs, Some(stage), &below);
            }
        }
        node.inputs.iter().try_for_each(|input| self.place(input, sink, passes.clone()))
    }

    fn take_need(&mut self) -> usize {
        self.next_need += 1;
        self.next_need - 1
    }

    /// Whether all that `nodes` give is sure to be given on `provider`. `need` counts off the needs among them.
    fn all_come_from(&self, nodes: &[Node], provider: &ProviderName, above: &ProviderName, need: &mut usize) -> bool {
        nodes.iter().all(|node| {
            let first = *need;
            *need += needs_in(node);
            match (&node.kind, &node.at) {
                (NodeKind::Producer { .. }, _) => {
                    self.needs.get(first).is_some_and(|it| it.provider.as_ref() == Some(provider))
                }
                (NodeKind::Operator(_), _) => {
                    self.findings.operators.get(&first).is_some_and(|it| it.provider == *provider)
                }
                (_, Some(at)) => {
                    let is_left_out =
                        matches!(node.kind, NodeKind::Buffer { limit: None, when_full: None }) && provider == above;
                    !is_left_out && resolve(at, self.network).is_ok_and(|at| at == *provider)
                }
                (NodeKind::Store { .. }, None) => above == provider,
                (NodeKind::Query(_), None) => false,
                (_, None) => self.all_come_from(&node.inputs, provider, above, &mut first.clone()),
            }
        })
    }

    /// The lowest provider that is sure to see all of a query's producers, or that their owners have made the parent of
    /// all that there are. A query that keeps only summaries gains nothing by it, since those are merged on the way.
    fn lowest_host(&self, node: &Node, query: &Compiled) -> Option<ProviderName> {
        let is_plain = |node: &Node| {
            node.at.is_none()
                && matches!(node.kind, NodeKind::Producer { .. } | NodeKind::Filter(_) | NodeKind::Buffer { .. })
        };
        let range = self.next_need..self.next_need + needs_in(node);
        let (needs, found) = (self.needs.get(range.clone())?, self.findings.ancestries.get(range)?);
        if !query.plan.keeps_rows
            || query.plan.is_by_producer
            || !node.with_all_below().skip(1).all(is_plain)
            || found.iter().any(Vec::is_empty)
        {
            return None;
        }
        let chains = || found.iter().flatten();
        let is_pinned = needs.iter().all(|need| need.provider.is_some());
        let mut common = chains().next()?.iter().filter(|host| chains().all(|chain| chain.contains(host)));
        common.find(|host| is_pinned || chains().any(|chain| chain[1..].contains(host))).cloned()
    }

    fn stage(&self, family: &str, work: Work, provider: ProviderName, labels: Labels) -> Result<Stage, SetupError> {
        let name = format!("${family}/{}/{}", self.id, self.plan.stages.len());
        let service: ServiceName = name.parse().map_err(|error| SetupError::Contradiction(format!("{error}")))?;
        Ok(Stage { endpoint: Endpoint { provider, service }, work, labels })
    }

    fn add_stage(&mut self, stage: Stage, passes: Vec<Pass>, sink: Sink) -> usize {
        let index = self.plan.stages.len();
        self.plan.stages.push(stage);
        self.plan.legs.push(Leg { source: Source::Stage(index), passes, sink });
        index
    }
}

fn needs_in(node: &Node) -> usize {
    usize::from(node.kind.selector().is_some()) + node.inputs.iter().map(needs_in).sum::<usize>()
}
