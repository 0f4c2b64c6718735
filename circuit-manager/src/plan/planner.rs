//! Turns a circuit's elements into stages and legs.

use std::collections::BTreeMap;

use hourglass_hcdl::{Circuit, Consumer, Node, NodeKind};
use hourglass_model::{Endpoint, ProviderName};
use hourglass_services::flow::Buffer;
use hourglass_services::layer::{ModuleRecord, ModuleSpec, StageKind};
use sha2::{Digest, Sha256};

use super::expand::compiled;
use super::{
    Compiled, InlineKind, InlineOperator, Labels, Leg, Mobility, PINNED, Plan, Sink, Source, Stage, Work, stage_name,
};
use crate::need::resolve;
use crate::terms::Terms;
use crate::{Network, SetupError};

/// What the registry, the compiler and the placer have decided about a circuit's elements.
pub(crate) struct PlanInputs<'a> {
    /// The service that was picked for each need that is for an operator.
    pub(crate) operators: &'a BTreeMap<usize, Endpoint>,
    pub(crate) queries: &'a [Compiled],
    /// The hosts that were picked. The key counts the stages, parents first, without the buffer stages, because
    /// whether a filter needs a buffer stage depends on these hosts.
    pub(crate) hosts: &'a BTreeMap<usize, ProviderName>,
    /// By their hashes.
    pub(crate) modules: &'a BTreeMap<String, ModuleRecord>,
    /// For each need, the ancestry of each reachable producer. Empty if the circuit has no query.
    pub(crate) ancestries: &'a [Vec<Vec<ProviderName>>],
}

/// `circuit` has been through [`expand`](super::expand()).
pub(crate) fn make_plan(
    circuit: &Circuit,
    terms: &Terms,
    inputs: PlanInputs<'_>,
    network: &dyn Network,
) -> Result<Plan, SetupError> {
    let plan = Plan { consumer_inschemas: circuit.consumer.inschemas.clone(), ..Plan::default() };
    let mut planner = Planner { terms, inputs, network, next_need: 0, plan };
    planner.place_inputs(&circuit.consumer.inputs, None, &[])?;
    let plan = planner.plan;
    let is_from_built_in = |leg: &&Leg| leg.source_stage().is_some_and(|stage| !plan.stages[stage].is_operator());
    if plan.legs.iter().filter(is_from_built_in).flat_map(Leg::filters).any(|filter| filter.reads_predicates()) {
        return Err(SetupError::Contradiction(
            "a filter that reads `_meta` must run at the producer, whose predicates those are; put it below any \
             store, query or module, and leave out its `at`"
                .to_owned(),
        ));
    }
    Ok(plan)
}

struct Planner<'a> {
    terms: &'a Terms,
    inputs: PlanInputs<'a>,
    network: &'a dyn Network,
    /// The planner meets the producers and operators in the order of the circuit's needs.
    next_need: usize,
    plan: Plan,
}

impl Planner<'_> {
    fn place_inputs(
        &mut self,
        inputs: &[Node],
        stage: Option<usize>,
        inline: &[InlineOperator],
    ) -> Result<(), SetupError> {
        for (input, node) in inputs.iter().enumerate() {
            self.place(node, Sink { stage, input }, inline.to_vec())?;
        }
        Ok(())
    }

    /// `inline` holds the filters and buffers between `node` and `sink`.
    fn place(&mut self, node: &Node, sink: Sink, inline: Vec<InlineOperator>) -> Result<(), SetupError> {
        let pin = node.at.as_ref().map(|host| resolve(host, self.network)).transpose()?;
        let next_host = self.plan.host(sink, self.terms.manager()).clone();
        let stage = match &node.kind {
            NodeKind::Producer { .. } => {
                let source = Source::Producers { need: self.take_need(), labels: labels_of(node) };
                self.plan.legs.push(Leg { source, inline, sink });
                return Ok(());
            }
            NodeKind::Filter(filter) => {
                return self.place_inline(node, InlineKind::Filter(filter.clone()), pin, sink, inline);
            }
            NodeKind::Buffer { limit, when_full } => {
                let kind = InlineKind::Buffer(Buffer { limit: *limit, when_full: *when_full });
                return self.place_inline(node, kind, pin, sink, inline);
            }
            NodeKind::Operator(_) => {
                let need = self.take_need();
                let endpoint = self.inputs.operators[&need].clone();
                let reason = "it is announced there";
                let stage = Stage::new(endpoint, Work::Operator { need }, labels_of(node), Mobility::Settled, reason);
                Stage { fingerprint: Some(fingerprint_of(node)), ..stage }
            }
            NodeKind::Store { topic, retain } => {
                let work = Work::BuiltIn(StageKind::Store { topic: topic.clone(), retain: *retain });
                self.new_stage("store", work, pin, (next_host, "its output goes there"), labels_of(node))
            }
            NodeKind::Wasm { module, config } => self.module_stage(node, module, config, pin, next_host),
            NodeKind::Query(element) => {
                let query = compiled(element, self.inputs.queries)?;
                let picked = self.picked_host().map(|host| (host, ""));
                let lowest =
                    self.lowest_host(node, query).map(|host| (host, "it is the lowest that sees all its inputs"));
                let host = picked.or(lowest).unwrap_or((next_host, "its rows go there"));
                let stage = self.new_stage("query", Work::Query(Box::new(query.clone())), pin, host, labels_of(node));
                let stage = Some(self.plan.add_stage(stage, inline, sink));
                for (input, scan) in node.inputs.iter().enumerate() {
                    for source in &scan.inputs {
                        self.place(source, Sink { stage, input }, Vec::new())?;
                    }
                }
                return Ok(());
            }
        };
        let stage = self.plan.add_stage(stage, inline, sink);
        self.place_inputs(&node.inputs, Some(stage), &[])
    }

    /// Pushes a filter or a buffer down to its sources, or gives it a buffer stage if it is pinned elsewhere.
    fn place_inline(
        &mut self,
        node: &Node,
        kind: InlineKind,
        pin: Option<ProviderName>,
        sink: Sink,
        mut inline: Vec<InlineOperator>,
    ) -> Result<(), SetupError> {
        let next_host = self.plan.host(sink, self.terms.manager()).clone();
        let operator = InlineOperator { id: node.id.clone(), kind, pinned: pin.is_some() };
        match pin.filter(|pin| !self.all_come_from(&node.inputs, pin, &next_host, self.next_need)) {
            None => inline.push(operator),
            // A sink stores what it receives anyway.
            Some(pin) if pin == next_host && operator.kind == InlineKind::Buffer(Buffer::default()) => {}
            Some(pin) => {
                // An unpinned filter gives the same items on either side of a buffer stage, so it goes on down.
                let (below, mut here): (Vec<_>, Vec<_>) =
                    inline.into_iter().partition(|operator| !operator.pinned && operator.filter().is_some());
                here.push(operator);
                let work = Work::BuiltIn(StageKind::Buffer);
                let stage = self.new_stage("waypoint", work, Some(pin), (next_host, ""), Labels::default());
                let stage = self.plan.add_stage(stage, here, sink);
                return self.place_inputs(&node.inputs, Some(stage), &below);
            }
        }
        node.inputs.iter().try_for_each(|input| self.place(input, sink, inline.clone()))
    }

    fn module_stage(
        &self,
        node: &Node,
        hash: &str,
        config: &str,
        pin: Option<ProviderName>,
        next_host: ProviderName,
    ) -> Stage {
        let known = self.inputs.modules.get(hash);
        let is_stateless = known.is_some_and(|module| module.is_stateless);
        let least_memory = known.map_or(0, |module| module.least_memory);
        let spec = ModuleSpec { hash: hash.to_owned(), config: config.to_owned(), is_stateless, least_memory };
        let host = self.picked_host().unwrap_or(next_host);
        let mut stage =
            self.new_stage("wasm", Work::BuiltIn(StageKind::Module(spec)), pin, (host, ""), labels_of(node));
        if stage.pin().is_none() {
            stage.mobility = Mobility::Free;
        }
        if is_stateless {
            // A shared instance tells circuits apart, but not two uses in one circuit, so each use gets a number.
            let fingerprint = fingerprint_of(node);
            let earlier_uses = self.plan.stages.iter().filter(|other| other.fingerprint == Some(fingerprint)).count();
            let name = format!("$wasm/{fingerprint:016x}/{earlier_uses}");
            stage.endpoint.service = name.parse().expect("the name is short and has no reserved character");
            stage.original = stage.endpoint.clone();
            stage.fingerprint = Some(fingerprint);
        }
        stage
    }

    /// The host that the placer picked for the stage that is about to be added.
    fn picked_host(&self) -> Option<ProviderName> {
        self.inputs.hosts.get(&self.plan.stages.iter().filter(|stage| !stage.is_buffer_stage()).count()).cloned()
    }

    fn take_need(&mut self) -> usize {
        self.next_need += 1;
        self.next_need - 1
    }

    /// Whether all output of `nodes` is sure to arise on `provider`. `first_need` is the first need among the nodes.
    fn all_come_from(
        &self,
        nodes: &[Node],
        provider: &ProviderName,
        next_host: &ProviderName,
        first_need: usize,
    ) -> bool {
        let mut next_need = first_need;
        nodes.iter().all(|node| {
            let need = next_need;
            next_need += needs_in(node);
            match (&node.kind, &node.at) {
                (NodeKind::Producer { .. }, _) => self.terms.needs[need].provider.as_ref() == Some(provider),
                (NodeKind::Operator(_), _) => self.inputs.operators[&need].provider == *provider,
                (_, Some(at)) => {
                    let is_left_out =
                        matches!(node.kind, NodeKind::Buffer { limit: None, when_full: None }) && provider == next_host;
                    !is_left_out && resolve(at, self.network).is_ok_and(|at| at == *provider)
                }
                (NodeKind::Store { .. }, None) => next_host == provider,
                (NodeKind::Query(_) | NodeKind::Wasm { .. }, None) => false,
                (_, None) => self.all_come_from(&node.inputs, provider, next_host, need),
            }
        })
    }

    /// The lowest provider that is sure to see all of a query's producers, or that is an ancestor of every producer
    /// found so far. A query that keeps only summaries gains nothing from a low root, since helpers merge those.
    fn lowest_host(&self, node: &Node, query: &Compiled) -> Option<ProviderName> {
        let is_plain = |node: &Node| {
            node.at.is_none()
                && matches!(node.kind, NodeKind::Producer { .. } | NodeKind::Filter(_) | NodeKind::Buffer { .. })
        };
        let range = self.next_need..self.next_need + needs_in(node);
        let ancestries = &self.inputs.ancestries[range.clone()];
        if !query.plan.keeps_rows
            || query.plan.is_by_producer
            || !node.with_all_below().skip(1).all(is_plain)
            || ancestries.iter().any(Vec::is_empty)
        {
            return None;
        }
        let chains = || ancestries.iter().flatten();
        let is_pinned = self.terms.needs[range].iter().all(|need| need.provider.is_some());
        let mut common = chains().next()?.iter().filter(|host| chains().all(|chain| chain.contains(host)));
        common.find(|host| is_pinned || chains().any(|chain| chain[1..].contains(host))).cloned()
    }

    /// `unpinned` is the stage's host if it has no pin, and the reason for that host.
    fn new_stage(
        &self,
        family: &str,
        work: Work,
        pin: Option<ProviderName>,
        unpinned: (ProviderName, &str),
        labels: Labels,
    ) -> Stage {
        let (provider, reason) = pin.clone().map_or(unpinned, |pin| (pin, PINNED));
        let endpoint = Endpoint { provider, service: stage_name(family, self.terms.id, self.plan.stages.len()) };
        Stage::new(endpoint, work, labels, pin.map_or(Mobility::Settled, Mobility::Pinned), reason)
    }
}

fn labels_of(node: &Node) -> Labels {
    Labels { id: node.id.clone(), outschema: node.outschema.clone(), inschemas: node.inschemas.clone() }
}

/// A hash of what an element and everything below it do, whatever they are called and wherever they run.
fn fingerprint_of(node: &Node) -> u64 {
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
