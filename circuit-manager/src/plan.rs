//! Where each element of a circuit runs.
//!
//! A *stage* is an element with a log of its own: an application's operator, a store, a query, a module or a waypoint.
//! A *leg* leads from a stage, or from the producers that fill one need, to the next stage or the consumer. Filters and
//! buffers are no stages: they are pushed down to the source of each leg, so that they run before any link. Only one
//! that is pinned elsewhere needs a waypoint.

use std::collections::BTreeMap;

use hourglass_expr::Filter;
use hourglass_model::{CircuitId, Endpoint, ProviderName, ServiceName};
use hourglass_services::flow::{Buffer, Target};
use hourglass_services::layer::{ModuleSpec, StageKind};
use serde::{Deserialize, Serialize};

use crate::query::Compiled;

/// It is kept as it was made, so that a later version which would place things otherwise leaves running circuits alone.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) stages: Vec<Stage>,
    pub(crate) legs: Vec<Leg>,
    pub(crate) consumer_inschemas: BTreeMap<usize, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Stage {
    pub(crate) endpoint: Endpoint,
    pub(crate) work: Work,
    pub(crate) labels: Labels,
    /// Where it was first made, which names it for good, and the edition of the move that made its present copy.
    pub(crate) first: Endpoint,
    pub(crate) born: u64,
    pub(crate) siting: Siting,
    /// Why it is where it is.
    pub(crate) reason: String,
    /// Equal in circuits that would have it do the same to the same items.
    pub(crate) kin: Option<u64>,
    /// For a helper, how many hops it is from its root.
    pub(crate) depth: u8,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Siting {
    /// It is elsewhere only while that provider is drained.
    Pinned(ProviderName),
    /// It goes wherever the delay is least.
    Free,
    /// It stays where it is for as long as that provider will have it.
    Settled,
}

impl Stage {
    pub(crate) fn new(endpoint: Endpoint, work: Work, labels: Labels, siting: Siting, reason: &str) -> Stage {
        Stage {
            first: endpoint.clone(),
            endpoint,
            work,
            labels,
            born: 0,
            siting,
            reason: reason.to_owned(),
            kin: None,
            depth: 0,
        }
    }

    pub(crate) fn module(&self) -> Option<&ModuleSpec> {
        if let Work::BuiltIn(StageKind::Module(module)) = &self.work { Some(module) } else { None }
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.module().is_some_and(|module| module.is_stateless)
    }

    /// An application's operator is a program of its own, and a store's items must be replayed from one log.
    pub(crate) fn is_movable(&self) -> bool {
        !matches!(self.work, Work::Operator { .. } | Work::BuiltIn(StageKind::Store { .. }))
    }

    /// The HCDL element that it is for, or `merge`.
    pub(crate) fn kind(&self) -> &'static str {
        match self.work {
            Work::Operator { .. } => "operator",
            Work::BuiltIn(StageKind::Store { .. }) => "store",
            Work::BuiltIn(StageKind::Module(_)) => "wasm",
            Work::BuiltIn(_) => "buffer",
            Work::Query(_) => "query",
            Work::Helper(_) => "merge",
        }
    }

    /// What messages call it until its circuit is realized, which gives every operator an id.
    pub(crate) fn title(&self) -> String {
        self.labels.id.as_ref().map_or(format!("the `{}`", self.kind()), |id| format!("the `{}` `{id}`", self.kind()))
    }
}

pub(crate) fn stage_name(family: &str, circuit: CircuitId, number: impl std::fmt::Display) -> ServiceName {
    format!("${family}/{circuit}/{number}").parse().expect("it is short, and has no odd character")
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
    pub(crate) pinned: bool,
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
    pub(crate) fn host<'a>(&'a self, sink: Sink, manager: &'a ProviderName) -> &'a ProviderName {
        sink.stage.and_then(|stage| self.stages.get(stage)).map_or(manager, |stage| &stage.endpoint.provider)
    }

    pub(crate) fn target(&self, sink: Sink) -> Target {
        match sink.stage.and_then(|stage| self.stages.get(stage)) {
            None => Target::Consumer,
            Some(stage @ Stage { endpoint, work: Work::BuiltIn(_), .. }) if stage.module().is_none() => {
                Target::Stage(endpoint.service.clone())
            }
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

    /// The leg that leads out of a stage.
    pub(crate) fn leg_from(&self, stage: usize) -> Option<&Leg> {
        self.legs.iter().find(|leg| matches!(leg.source, Source::Stage(from) if from == stage))
    }

    pub(crate) fn add_stage(&mut self, stage: Stage, passes: Vec<Pass>, sink: Sink) -> usize {
        self.stages.push(stage);
        self.legs.push(Leg { source: Source::Stage(self.stages.len() - 1), passes, sink });
        self.stages.len() - 1
    }

    /// The stage that a leg leads to, the one after that, and so on to the consumer.
    pub(crate) fn stages_after(&self, leg: &Leg) -> impl Iterator<Item = usize> {
        std::iter::successors(leg.sink.stage, |stage| self.leg_from(*stage)?.sink.stage)
    }
}
