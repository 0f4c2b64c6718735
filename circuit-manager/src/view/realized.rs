//! Turns a layout back into HCDL, with every endpoint filled in, and every filter and buffer shown where it runs.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_hcdl::{Circuit, Consumer, Node, NodeKind, Selector};
use hourglass_model::{Delivery, Endpoint, EndpointRef, Host, LeaseTerm, ProviderName, Start, Until};
use hourglass_services::flow::Begin;
use hourglass_services::layer::{ModuleSpec, StageKind};

use super::Placement;
use crate::Network;
use crate::layout::{Branch, Layout};
use crate::need::{Need, NeedKind};
use crate::plan::{InlineKind, Labels, Leg, OperatorRef, PINNED, Plan, Source, Work};
use crate::terms::Terms;

pub(crate) struct Realized {
    pub(crate) consumer: Consumer,
    /// Every operator, under the id that the HCDL shows and that a move takes.
    pub(crate) operators: Vec<Placement>,
}

impl Realized {
    pub(crate) fn new(terms: &Terms, layout: &Layout, network: &dyn Network) -> Realized {
        let mut by_leg = vec![Vec::new(); layout.plan().legs.len()];
        for branch in layout.branches().iter() {
            by_leg[branch.leg].push(branch);
        }
        for branches in &mut by_leg {
            branches.sort_by_key(|branch| &branch.source);
        }
        let elements = TreeBuilder { terms, plan: layout.plan(), network, by_leg }.inputs(None);

        let mut namer = Namer::new(layout.plan());
        namer.reserve(&elements);
        let inputs = namer.name(elements);
        for (kind, provider, stage) in query_operators(layout) {
            let id = namer.fresh_id(kind.to_owned());
            namer.add_operator(id, kind, provider, stage.map(OperatorRef::Stage));
        }
        let consumer = Consumer {
            endpoint: Some(EndpointRef { host: Host::Name(terms.manager().clone()), service: None }),
            inschemas: layout.plan().consumer_inschemas.clone(),
            inputs,
            ..Consumer::default()
        };
        Realized { consumer, operators: namer.operators }
    }

    /// Returns the whole circuit as text, and its operators.
    pub(crate) fn into_hcdl(self, terms: &Terms, lease: LeaseTerm, until: Option<Until>) -> (String, Vec<Placement>) {
        let from = match terms.begin {
            Begin::Creation => Start::Now,
            Begin::Earlier(ago) => Start::AcceptedAgo(ago),
            Begin::Oldest => Start::Beginning,
            Begin::EventTime(time) => Start::At(time),
        };
        let Terms { delivery, priority, notify, .. } = *terms;
        let circuit = Circuit { lease: Some(lease), delivery, priority, from, until, notify, consumer: self.consumer };
        (circuit.to_string(), self.operators)
    }

    /// What messages call a stage.
    pub(crate) fn title_of(&self, plan: &Plan, stage: usize) -> String {
        let is_on_stage = |operator: &&Placement| operator.in_plan.and_then(|at| plan.stage_of(at)) == Some(stage);
        // Of the filters and buffers that share a buffer stage, the stage was made for the last.
        match self.operators.iter().rfind(is_on_stage) {
            Some(Placement { kind, id, .. }) => format!("the `{kind}` `{id}`"),
            None => plan.stages[stage].title(),
        }
    }
}

/// The scans and helpers below the roots of queries, which HCDL has no elements for. Each is given by its kind, its
/// provider and, for a helper, its stage.
fn query_operators(layout: &Layout) -> Vec<(&'static str, &ProviderName, Option<usize>)> {
    let plan = layout.plan();
    let mut operators = Vec::from_iter(layout.branches().iter().filter_map(|branch| {
        let leg = layout.leg_of(branch);
        let provider = &branch.source.provider;
        match plan.helped_by(leg) {
            Some(root) => Some((if plan.merges_for(root) { "merge" } else { "query" }, provider, leg.source_stage())),
            None => plan.scan_for(leg.sink).map(|_| ("scan", provider, None)),
        }
    }));
    operators.sort();
    operators
}

/// An HCDL element, and what it stands for in the plan.
struct Element {
    /// Without its inputs, until it is named.
    node: Node,
    in_plan: Option<OperatorRef>,
    inputs: Vec<Element>,
}

impl Element {
    fn new(kind: NodeKind, at: Option<&ProviderName>, in_plan: Option<OperatorRef>, inputs: Vec<Element>) -> Element {
        Element { node: Node { at: at.cloned().map(Host::Name), ..Node::new(kind, Vec::new()) }, in_plan, inputs }
    }

    /// A buffer that the request did not have.
    fn buffer(at: &ProviderName, inputs: Vec<Element>) -> Element {
        Element::new(NodeKind::Buffer { limit: None, when_full: None }, Some(at), None, inputs)
    }

    fn labelled(self, labels: &Labels) -> Element {
        let Labels { id, outschema, inschemas } = labels.clone();
        Element { node: Node { id, outschema, inschemas, ..self.node }, ..self }
    }
}

struct TreeBuilder<'a> {
    terms: &'a Terms,
    plan: &'a Plan,
    network: &'a dyn Network,
    by_leg: Vec<Vec<&'a Branch>>,
}

impl TreeBuilder<'_> {
    /// The inputs of a stage, or of the consumer if `stage` is `None`.
    fn inputs(&self, stage: Option<usize>) -> Vec<Element> {
        let plan = self.plan;
        let host = stage.map_or(self.terms.manager(), |stage| plan.stages[stage].host());
        let mut inputs: BTreeMap<usize, Vec<Element>> = BTreeMap::new();
        for (index, leg) in plan.legs.iter().enumerate() {
            if leg.sink.stage == stage && plan.helped_by(leg).is_none() {
                inputs.entry(leg.sink.input).or_default().extend(self.leg(index, host));
            }
        }
        // Where inputs are told apart by their order, several sources of one input are joined under a buffer.
        let is_ordered = match stage.map(|stage| &plan.stages[stage]) {
            Some(stage) => stage.is_operator() || stage.module().is_some() || !stage.labels.inschemas.is_empty(),
            None => !plan.consumer_inschemas.is_empty(),
        };
        let joined = |sources: Vec<Element>| {
            if is_ordered && sources.len() > 1 { vec![Element::buffer(host, sources)] } else { sources }
        };
        inputs.into_values().flat_map(joined).collect()
    }

    fn leg(&self, index: usize, sink: &ProviderName) -> Vec<Element> {
        let leg = &self.plan.legs[index];
        if self.by_leg[index].is_empty() {
            return self.under_inline_operators(index, self.source(leg, None), None);
        }
        let of_branch = |branch: &&Branch| {
            let from = &branch.source.provider;
            let mut elements = self.under_inline_operators(index, self.source(leg, Some(&branch.source)), Some(from));
            // Show where a lossless flow's items wait during an outage: before an edge's link, and at our home core.
            if self.terms.delivery == Delivery::Lossless && from != sink {
                if (branch.source_is_edge || !self.network.is_core(sink)) && leg.buffer().is_none() {
                    elements = vec![Element::buffer(from, elements)];
                }
                if let Some(home) = self.network.home().filter(|home| sink == self.terms.manager() && home != from) {
                    elements = vec![Element::buffer(&home, elements)];
                }
            }
            elements
        };
        self.by_leg[index].iter().flat_map(of_branch).collect()
    }

    fn under_inline_operators(&self, leg: usize, source: Vec<Element>, at: Option<&ProviderName>) -> Vec<Element> {
        self.plan.legs[leg].inline.iter().enumerate().rev().fold(source, |inputs, (index, operator)| {
            let kind = match &operator.kind {
                InlineKind::Filter(filter) => NodeKind::Filter(filter.clone()),
                InlineKind::Buffer(buffer) => NodeKind::Buffer { limit: buffer.limit, when_full: buffer.when_full },
            };
            let mut element = Element::new(kind, at, Some(OperatorRef::Inline { leg, index }), inputs);
            element.node.id = operator.id.clone();
            vec![element]
        })
    }

    /// `endpoint` is the producer, if the leg has one.
    fn source(&self, leg: &Leg, endpoint: Option<&Endpoint>) -> Vec<Element> {
        match &leg.source {
            Source::Stage(stage) => self.stage(*stage),
            Source::Producers { need, labels } => {
                let need = &self.terms.needs[*need];
                let NeedKind::Producers { matching, wait } = need.kind else {
                    unreachable!("a valid plan has no leg from a need for an operator")
                };
                let kind = NodeKind::Producer { selector: selector(need, endpoint), matching, wait };
                let mut element = Element::new(kind, None, None, Vec::new()).labelled(labels);
                element.node.interval = need.interval;
                vec![element]
            }
        }
    }

    /// A stage that has no element of its own is replaced by its inputs.
    fn stage(&self, index: usize) -> Vec<Element> {
        let stage = &self.plan.stages[index];
        let inputs = self.inputs(Some(index));
        let kind = match &stage.work {
            Work::BuiltIn(StageKind::Buffer | StageKind::Engine(_)) | Work::Helper(_) => return inputs,
            Work::Query(query) => NodeKind::Query(query.element.clone()),
            Work::BuiltIn(StageKind::Store { topic, retain }) => {
                NodeKind::Store { topic: topic.clone(), retain: *retain }
            }
            Work::BuiltIn(StageKind::Module(ModuleSpec { hash, config, .. })) => {
                NodeKind::Wasm { module: hash.clone(), config: config.clone() }
            }
            Work::Operator { need } => NodeKind::Operator(selector(&self.terms.needs[*need], Some(&stage.endpoint))),
        };
        // An operator's endpoint says where it is.
        let at = (!stage.is_operator()).then(|| stage.host());
        vec![Element::new(kind, at, Some(OperatorRef::Stage(index)), inputs).labelled(&stage.labels)]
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

/// Gives every operator an id of its own, and lists the operators. An operator that runs at several producers keeps its
/// id at the first of them.
struct Namer<'a> {
    plan: &'a Plan,
    /// The ids that the request gave.
    reserved: BTreeSet<String>,
    used: BTreeSet<String>,
    /// The last number that was appended to each stem.
    counts: BTreeMap<String, usize>,
    operators: Vec<Placement>,
}

impl<'a> Namer<'a> {
    fn new(plan: &'a Plan) -> Namer<'a> {
        Namer { plan, reserved: BTreeSet::new(), used: BTreeSet::new(), counts: BTreeMap::new(), operators: Vec::new() }
    }

    fn reserve(&mut self, elements: &[Element]) {
        for element in elements {
            self.reserved.extend(element.node.id.clone());
            self.reserve(&element.inputs);
        }
    }

    fn name(&mut self, elements: Vec<Element>) -> Vec<Node> {
        let mut nodes = Vec::new();
        for Element { mut node, in_plan, inputs } in elements {
            let is_producer = matches!(node.kind, NodeKind::Producer { .. });
            node.id = match node.id.take() {
                Some(id) if self.used.insert(id.clone()) => Some(id),
                _ if is_producer => None,
                id => Some(self.fresh_id(id.unwrap_or_else(|| node.kind.name().to_owned()))),
            };
            let host =
                node.at.as_ref().or(node.kind.selector().and_then(|selector| Some(&selector.endpoint.as_ref()?.host)));
            if !is_producer && let (Some(id), Some(Host::Name(provider))) = (&node.id, host) {
                self.add_operator(id.clone(), node.kind.name(), provider, in_plan);
            }
            node.inputs = self.name(inputs);
            nodes.push(node);
        }
        nodes
    }

    fn add_operator(&mut self, id: String, kind: &'static str, provider: &ProviderName, in_plan: Option<OperatorRef>) {
        let plan = self.plan;
        let reason = match (in_plan.and_then(|operator| plan.stage_of(operator)), in_plan) {
            (Some(stage), _) => plan.stages[stage].reason.as_str(),
            (None, Some(OperatorRef::Inline { leg, index })) if plan.legs[leg].inline[index].pinned => PINNED,
            _ if kind == "buffer" => "items wait there for the next link",
            _ => "its items are there, so what it drops crosses no link",
        };
        self.operators.push(Placement { id, kind, provider: provider.clone(), reason: reason.to_owned(), in_plan });
    }

    fn fresh_id(&mut self, stem: String) -> String {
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
