//! From a circuit's elements to its stages and legs.

use std::collections::BTreeMap;

use hourglass_hcdl::{Circuit, Consumer, Node, NodeKind};
use hourglass_model::{CircuitId, Endpoint, ProviderName};
use hourglass_services::flow::Buffer;
use hourglass_services::layer::{ModuleRecord, ModuleSpec, StageKind};
use sha2::{Digest, Sha256};

use crate::need::{Need, resolve};
use crate::plan::{Labels, Leg, Pass, PassKind, Plan, Sink, Siting, Source, Stage, Work, stage_name};
use crate::query::{Compiled, compiled};
use crate::{Network, SetupError};

pub(crate) const PINNED: &str = "it is pinned there";

/// What the registry and the compiler made of a circuit's elements.
pub(crate) struct Findings<'a> {
    /// The service that was picked for each need that is for an operator.
    pub(crate) operators: &'a BTreeMap<usize, Endpoint>,
    pub(crate) queries: &'a [Compiled],
    /// The hosts that were picked, for each stage that is no waypoint, counted parents first.
    pub(crate) hosts: &'a BTreeMap<usize, ProviderName>,
    /// By their hashes.
    pub(crate) modules: &'a BTreeMap<String, ModuleRecord>,
    /// For each need, the ancestry of each producer that is within reach.
    pub(crate) ancestries: &'a [Vec<Vec<ProviderName>>],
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
                "a filter that reads `_meta` must run at the producer, whose predicates those are; put it below any \
                 store, query or module, and leave out its `at`"
                    .to_owned(),
            ));
        }
        Ok(planner.plan)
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
        let picked =
            self.findings.hosts.get(&self.plan.stages.iter().filter(|it| !it.work.is_waypoint()).count()).cloned();
        let kind = match &node.kind {
            NodeKind::Producer { .. } => {
                let source = Source::Producers { need: self.take_need(), labels };
                self.plan.legs.push(Leg { source, passes, sink });
                return Ok(());
            }
            NodeKind::Operator(_) => {
                let need = self.take_need();
                let endpoint = self.findings.operators.get(&need).cloned().ok_or(SetupError::Deleted)?;
                let stage =
                    Stage::new(endpoint, Work::Operator { need }, labels, Siting::Settled, "it is announced there");
                let stage = self.plan.add_stage(Stage { kin: Some(kin_of(node)), ..stage }, passes, sink);
                return self.place_inputs(&node.inputs, Some(stage), &[]);
            }
            NodeKind::Store { topic, retain } => {
                let kind = StageKind::Store { topic: topic.clone(), retain: *retain };
                let stage = self.stage("store", Work::BuiltIn(kind), at, (above, "its output goes there"), labels);
                let stage = self.plan.add_stage(stage, passes, sink);
                return self.place_inputs(&node.inputs, Some(stage), &[]);
            }
            NodeKind::Wasm { module, config } => {
                let known = self.findings.modules.get(module);
                let (is_stateless, least_memory) =
                    known.map(|it| (it.is_stateless, it.least_memory)).unwrap_or_default();
                let kind = StageKind::Module(ModuleSpec {
                    hash: module.clone(),
                    config: config.clone(),
                    is_stateless,
                    least_memory,
                });
                let (is_free, host) = (at.is_none(), picked.unwrap_or(above));
                let mut stage = self.stage("wasm", Work::BuiltIn(kind), at, (host, ""), labels);
                stage.siting = if is_free { Siting::Free } else { stage.siting };
                if is_stateless {
                    // It tells circuits apart, but not two places in one circuit.
                    stage.kin = Some(kin_of(node));
                    let twins = self.plan.stages.iter().filter(|other| other.kin == stage.kin).count();
                    let name = format!("$wasm/{:016x}/{twins}", kin_of(node));
                    stage.endpoint.service =
                        name.parse().map_err(|error| SetupError::Contradiction(format!("{error}")))?;
                    stage.first = stage.endpoint.clone();
                }
                let stage = self.plan.add_stage(stage, passes, sink);
                return self.place_inputs(&node.inputs, Some(stage), &[]);
            }
            NodeKind::Query(element) => {
                let query = compiled(element, self.findings.queries)?;
                let lowest =
                    self.lowest_host(node, query).map(|host| (host, "it is the lowest that sees all its inputs"));
                let host = picked.map(|host| (host, "")).or(lowest).unwrap_or((above, "its rows go there"));
                let stage = self.stage("query", Work::Query(Box::new(query.clone())), at, host, labels);
                let stage = Some(self.plan.add_stage(stage, passes, sink));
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
                let stage = self.stage(
                    "waypoint",
                    Work::BuiltIn(StageKind::Waypoint),
                    Some(at),
                    (above, ""),
                    Labels::default(),
                );
                let stage = self.plan.add_stage(stage, here, sink);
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
                (NodeKind::Query(_) | NodeKind::Wasm { .. }, None) => false,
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

    /// `otherwise` is its host if it is not pinned, and why.
    fn stage(
        &self,
        family: &str,
        work: Work,
        at: Option<ProviderName>,
        otherwise: (ProviderName, &str),
        labels: Labels,
    ) -> Stage {
        let (provider, reason) = at.clone().map_or(otherwise, |at| (at, PINNED));
        let endpoint = Endpoint { provider, service: stage_name(family, self.id, self.plan.stages.len()) };
        Stage::new(endpoint, work, labels, at.map_or(Siting::Settled, Siting::Pinned), reason)
    }
}

/// A digest of what an element and all below it do, whatever they are called and wherever they run.
fn kin_of(node: &Node) -> u64 {
    fn bare(node: &Node) -> Node {
        Node::new(node.kind.clone(), node.inputs.iter().map(bare).collect())
    }
    let consumer = Consumer { inputs: vec![bare(node)], ..Consumer::default() };
    let hash = Sha256::digest(Circuit { consumer, ..Circuit::default() }.to_string());
    u64::from_be_bytes(std::array::from_fn(|at| hash[at]))
}

fn needs_in(node: &Node) -> usize {
    usize::from(node.kind.selector().is_some()) + node.inputs.iter().map(needs_in).sum::<usize>()
}
