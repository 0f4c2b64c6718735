//! A circuit as HCDL describes it: a tree from producers through operators to one consumer.
//!
//! Printing a valid circuit and parsing the text gives an equal circuit. Equality ignores positions.

mod attributes;
mod draft;
mod parse;
mod print;
mod report;
mod schemas;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use hourglass_expr::{Condition, Expr, Filter};
use hourglass_model::{
    Delivery, Diagnostics, EndpointRef, Host, LeaseTerm, Match, Position, Predicates, Priority, ProviderName,
    ServiceName, Start, Topic, TopicFilter, Until, WhenFull,
};
use serde::{Deserialize, Serialize};

/// One HCDL document. `Display` prints it as HCDL.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Circuit {
    /// `None` leaves it to the manager, whose default depends on whether the circuit has a name.
    pub lease: Option<LeaseTerm>,
    pub delivery: Delivery,
    pub priority: Priority,
    pub from: Start,
    pub until: Option<Until>,
    pub notify: bool,
    pub consumer: Consumer,
}

/// The root of the tree.
#[derive(Debug, Clone, Default)]
pub struct Consumer {
    pub endpoint: Option<EndpointRef>,
    /// The schema expected of each input, by its index.
    pub inschemas: BTreeMap<usize, String>,
    pub inputs: Vec<Node>,
    pub position: Position,
}

/// A producer, or an operator with its inputs.
#[derive(Debug, Clone)]
pub struct Node {
    pub kind: NodeKind,
    pub id: Option<String>,
    /// The provider that an operator is pinned to. Always `None` for a producer.
    pub at: Option<Host>,
    /// How often a producer is asked to sample. Always `None` for an operator.
    pub interval: Option<Duration>,
    pub outschema: Option<String>,
    /// The schema expected of each input, by its index.
    pub inschemas: BTreeMap<usize, String>,
    pub inputs: Vec<Node>,
    pub position: Position,
}

/// What a node does.
#[derive(Debug, Clone, PartialEq)]
pub enum NodeKind {
    Producer {
        selector: Selector,
        matching: Match,
        wait: bool,
    },
    /// A service that a user announced.
    Operator(Selector),
    Filter(Filter),
    /// The limit is in bytes.
    Buffer {
        limit: Option<u64>,
        when_full: Option<WhenFull>,
    },
    Store {
        topic: Topic,
        retain: Option<Duration>,
    },
    Query(Query),
    /// `module` is a hash, or on the command line a file.
    Wasm {
        module: String,
        config: String,
    },
}

/// A `query` element. Its SQL is only text here. A duration that is `None` has its default.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Query {
    pub sql: String,
    pub lateness: Option<Duration>,
    pub idle: Option<Duration>,
    pub max_wait: Option<Duration>,
    #[serde(default)]
    pub revise: Option<Duration>,
    /// Whether the query waits for producers of its topics, and does not fail if there are none.
    pub wait: bool,
    /// Where the SQL begins.
    #[serde(skip)]
    pub position: Position,
}

/// Selects the services that may fill a node: those that meet every field that is set.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selector {
    pub endpoint: Option<EndpointRef>,
    pub topic: Option<TopicFilter>,
    pub conditions: Vec<Condition>,
}

/// The limits on an HCDL document.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HcdlLimits {
    pub max_bytes: usize,
    /// Counts elements from `circuit` to the deepest producer. Up to 256 is safe on a 2 MB stack.
    pub max_depth: usize,
}

/// How many of a circuit's services are tied to an endpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Realization {
    Unrealized,
    Partial,
    Full,
}

impl Circuit {
    /// Reads HCDL, or reports the first hundred errors in it.
    pub fn parse(text: &str, limits: &HcdlLimits) -> Result<Self, Diagnostics> {
        parse::circuit(text, limits)
    }

    /// A circuit that consists of one query.
    pub fn of_query(query: Query) -> Self {
        let inputs = vec![Node::new(NodeKind::Query(query), Vec::new())];
        Self { consumer: Consumer { inputs, ..Consumer::default() }, ..Self::default() }
    }

    /// A circuit from every matching producer, including future ones, through `filter` if there is one.
    pub fn of_producers(selector: Selector, interval: Option<Duration>, filter: Option<Expr>) -> Self {
        let producers = NodeKind::Producer { selector, matching: Match::All, wait: true };
        let mut input = Node { interval, ..Node::new(producers, Vec::new()) };
        if let Some(condition) = filter {
            input = Node::new(NodeKind::Filter(Filter::Where(condition)), vec![input]);
        }
        Self { consumer: Consumer { inputs: vec![input], ..Consumer::default() }, ..Self::default() }
    }

    /// All nodes, parents first.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.consumer.inputs.iter().flat_map(Node::with_all_below)
    }

    /// The `module` of each `wasm` element, with the element's position.
    pub fn modules_mut(&mut self) -> Vec<(&mut String, Position)> {
        let mut unvisited = Vec::from_iter(&mut self.consumer.inputs);
        let mut modules = Vec::new();
        while let Some(Node { kind, inputs, position, .. }) = unvisited.pop() {
            if let NodeKind::Wasm { module, .. } = kind {
                modules.push((module, *position));
            }
            unvisited.extend(inputs);
        }
        modules
    }

    pub fn has_query(&self) -> bool {
        self.nodes().any(|node| matches!(node.kind, NodeKind::Query(_)))
    }

    /// A circuit is fully realized once the consumer and each `producer` and `operator` has an endpoint. Filters,
    /// buffers and stores need none, since any provider can run them.
    pub fn realization(&self) -> Realization {
        let mut all = self.consumer.endpoint.is_some();
        let mut any = all;
        for node in self.nodes() {
            let is_bound = node.kind.selector().map(|selector| selector.endpoint.is_some());
            all &= is_bound.unwrap_or(!node.inputs.is_empty());
            any |= is_bound == Some(true) || node.at.is_some();
        }
        match (all, any) {
            (true, _) => Realization::Full,
            (false, true) => Realization::Partial,
            (false, false) => Realization::Unrealized,
        }
    }
}

impl Selector {
    /// Whether the selector matches a service on one of its topics. A host that is named by its address matches no
    /// service.
    pub fn takes(
        &self,
        provider: &ProviderName,
        service: &ServiceName,
        topic: &Topic,
        predicates: &Predicates,
    ) -> bool {
        let is_there = |at: &EndpointRef| {
            matches!(&at.host, Host::Name(name) if name == provider) && at.service.iter().all(|it| it == service)
        };
        self.topic.iter().all(|filter| filter.matches(topic))
            && self.conditions.iter().all(|condition| condition.holds(predicates))
            && self.endpoint.iter().all(is_there)
    }
}

impl Node {
    /// A node with no id, place or schemas.
    pub fn new(kind: NodeKind, inputs: Vec<Node>) -> Self {
        Self {
            kind,
            id: None,
            at: None,
            interval: None,
            outschema: None,
            inschemas: BTreeMap::new(),
            inputs,
            position: Position::default(),
        }
    }

    /// This node and all its descendants, parents first.
    pub fn with_all_below(&self) -> impl Iterator<Item = &Node> {
        let mut unvisited = vec![self];
        std::iter::from_fn(move || unvisited.pop().inspect(|node| unvisited.extend(node.inputs.iter().rev())))
    }
}

impl NodeKind {
    /// The name of its element.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Producer { .. } => "producer",
            Self::Operator(_) => "operator",
            Self::Filter(_) => "filter",
            Self::Buffer { .. } => "buffer",
            Self::Store { .. } => "store",
            Self::Query(_) => "query",
            Self::Wasm { .. } => "wasm",
        }
    }

    /// How a producer or an `operator` is found.
    pub fn selector(&self) -> Option<&Selector> {
        match self {
            Self::Producer { selector, .. } | Self::Operator(selector) => Some(selector),
            _ => None,
        }
    }
}

impl PartialEq for Consumer {
    fn eq(&self, other: &Self) -> bool {
        let Self { endpoint, inschemas, inputs, position: _ } = self;
        (endpoint, inschemas, inputs) == (&other.endpoint, &other.inschemas, &other.inputs)
    }
}

impl PartialEq for Query {
    fn eq(&self, other: &Self) -> bool {
        let Self { sql, lateness, idle, max_wait, revise, wait, position: _ } = self;
        (sql, lateness, idle, max_wait, revise, wait)
            == (&other.sql, &other.lateness, &other.idle, &other.max_wait, &other.revise, &other.wait)
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        let Self { kind, id, at, interval, outschema, inschemas, inputs, position: _ } = self;
        (kind, id, at, interval, outschema, inschemas, inputs)
            == (&other.kind, &other.id, &other.at, &other.interval, &other.outschema, &other.inschemas, &other.inputs)
    }
}

impl Default for HcdlLimits {
    fn default() -> Self {
        Self { max_bytes: 1 << 20, max_depth: 64 }
    }
}

impl fmt::Display for Realization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Unrealized => "unrealized",
            Self::Partial => "partially realized",
            Self::Full => "fully realized",
        })
    }
}
