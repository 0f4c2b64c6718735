//! Where each element of a circuit runs.
//!
//! A *stage* is an element with a log of its own: an application's operator, a store, a query, a module or a buffer
//! stage. A *leg* leads from a stage, or from the producers that fill one need, to the next stage or the consumer.
//! Filters and buffers are not stages. They are *inline*: pushed down to the source of each leg, so that they run before
//! any link. Only a filter or buffer that is pinned elsewhere needs a *buffer stage* to hold its items.
//!
//! Stages, legs and needs refer to each other by index. Indices are never reused, because stages and legs are only ever
//! appended. A plan from the disk or from a peer goes through [`Plan::validate`], so all other code indexes directly.

mod expand;
mod planner;
mod queries;
mod validate;

use std::collections::BTreeMap;

use hourglass_expr::Filter;
use hourglass_model::{CircuitId, Endpoint, ProviderName, ServiceName};
use hourglass_services::flow::{Buffer, Target};
use hourglass_services::layer::{ModuleSpec, StageKind};
use serde::{Deserialize, Serialize};

pub(crate) use expand::expand;
pub(crate) use planner::{PlanInputs, make_plan};
pub use queries::Compiled;
pub(crate) use queries::{MAX_LEVELS, ancestry};
pub(crate) use validate::PlanError;

/// The reason that is shown for a stage that runs where it is pinned.
pub(crate) const PINNED: &str = "it is pinned there";

/// The plan is stored as it was made, so that a later release with other placement rules leaves running circuits alone.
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
    /// Where the stage was first made. This identifies it across moves.
    #[serde(rename = "first")]
    pub(crate) original: Endpoint,
    /// The number of the move that made the present copy, or zero if the stage has never moved.
    #[serde(rename = "born")]
    pub(crate) copy: u64,
    #[serde(rename = "siting")]
    pub(crate) mobility: Mobility,
    /// Why the stage is at its host, for people to read.
    pub(crate) reason: String,
    /// Equal in circuits whose stages do the same work on the same items, and so can be shared.
    #[serde(rename = "kin")]
    pub(crate) fingerprint: Option<u64>,
    /// For a helper, how many hops it is from its query's root.
    pub(crate) depth: u8,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Mobility {
    /// The stage runs elsewhere only while this provider is drained.
    Pinned(ProviderName),
    /// The stage moves to wherever the delay is least.
    Free,
    /// The stage stays for as long as its host is willing to run it.
    Settled,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Work {
    /// An application's own program.
    Operator {
        need: usize,
    },
    BuiltIn(StageKind),
    /// The root of a query.
    Query(Box<Compiled>),
    /// A helper for this input of a query's root.
    Helper(Sink),
}

/// The attributes of an element that matter only for printing it again.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Labels {
    pub(crate) id: Option<String>,
    pub(crate) outschema: Option<String>,
    pub(crate) inschemas: BTreeMap<usize, String>,
}

/// One connection in the plan. It has a flow for each of its sources.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Leg {
    pub(crate) source: Source,
    /// Nearest to the consumer first.
    #[serde(rename = "passes")]
    pub(crate) inline: Vec<InlineOperator>,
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

/// A filter or a buffer that runs at the source of a leg.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct InlineOperator {
    pub(crate) id: Option<String>,
    pub(crate) kind: InlineKind,
    pub(crate) pinned: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum InlineKind {
    Filter(Filter),
    Buffer(Buffer),
}

/// Where an HCDL operator is in the plan.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum OperatorRef {
    Stage(usize),
    Inline { leg: usize, index: usize },
}

impl Plan {
    /// The provider that receives what is sent to `sink`.
    pub(crate) fn host<'a>(&'a self, sink: Sink, manager: &'a ProviderName) -> &'a ProviderName {
        sink.stage.map_or(manager, |stage| self.stages[stage].host())
    }

    pub(crate) fn target(&self, sink: Sink) -> Target {
        let Some(stage) = sink.stage.map(|stage| &self.stages[stage]) else { return Target::Consumer };
        let service = stage.endpoint.service.clone();
        let input = sink.input as u32;
        match stage.work {
            Work::Operator { .. } | Work::BuiltIn(StageKind::Module(_)) => Target::Operator { service, input },
            Work::Query(_) | Work::Helper(_) => Target::Engine { service, input },
            Work::BuiltIn(_) => Target::Stage(service),
        }
    }

    /// The legs with the same inline operators and target as `leg`. A producer that fits several is delivered once.
    pub(crate) fn legs_like<'a>(&'a self, leg: &'a Leg) -> impl Iterator<Item = (usize, &'a Leg)> {
        let is_alike = |other: &Leg| {
            self.helped_by(other).is_none()
                && other.inline == leg.inline
                && self.target(other.sink) == self.target(leg.sink)
        };
        self.legs.iter().enumerate().filter(move |(_, other)| is_alike(other))
    }

    pub(crate) fn leg_from(&self, stage: usize) -> &Leg {
        self.legs.iter().find(|leg| leg.source_stage() == Some(stage)).expect("every stage has an output leg")
    }

    /// The index of the leg that a need's producers join.
    pub(crate) fn leg_for(&self, need: usize) -> usize {
        self.legs.iter().position(|leg| leg.need() == Some(need)).expect("every need for producers has a leg")
    }

    /// Appends a stage and its output leg. Returns the stage's index.
    pub(crate) fn add_stage(&mut self, stage: Stage, inline: Vec<InlineOperator>, sink: Sink) -> usize {
        let index = self.stages.len();
        self.stages.push(stage);
        self.legs.push(Leg { source: Source::Stage(index), inline, sink });
        index
    }

    /// The stage that a leg leads to, the stage after that, and so on to the consumer.
    pub(crate) fn stages_after(&self, leg: &Leg) -> impl Iterator<Item = usize> {
        std::iter::successors(leg.sink.stage, |stage| self.leg_from(*stage).sink.stage)
    }

    /// Whether the items on `leg` pass through `stage`.
    pub(crate) fn leads_through(&self, leg: &Leg, stage: usize) -> bool {
        self.stages_after(leg).any(|later| later == stage)
    }

    /// The needs whose producers' items pass through `stage`.
    pub(crate) fn needs_below(&self, stage: usize) -> impl Iterator<Item = usize> {
        self.legs.iter().filter(move |leg| self.leads_through(leg, stage)).filter_map(Leg::need)
    }

    /// The stage that moves when this operator does. `None` for an inline operator that has no buffer stage.
    pub(crate) fn stage_of(&self, operator: OperatorRef) -> Option<usize> {
        match operator {
            OperatorRef::Stage(stage) => Some(stage),
            OperatorRef::Inline { leg, .. } => {
                self.legs[leg].source_stage().filter(|stage| self.stages[*stage].is_buffer_stage())
            }
        }
    }
}

impl Stage {
    pub(crate) fn new(endpoint: Endpoint, work: Work, labels: Labels, mobility: Mobility, reason: &str) -> Stage {
        Stage {
            original: endpoint.clone(),
            endpoint,
            work,
            labels,
            copy: 0,
            mobility,
            reason: reason.to_owned(),
            fingerprint: None,
            depth: 0,
        }
    }

    pub(crate) fn host(&self) -> &ProviderName {
        &self.endpoint.provider
    }

    pub(crate) fn module(&self) -> Option<&ModuleSpec> {
        if let Work::BuiltIn(StageKind::Module(module)) = &self.work { Some(module) } else { None }
    }

    pub(crate) fn is_operator(&self) -> bool {
        matches!(self.work, Work::Operator { .. })
    }

    pub(crate) fn is_store(&self) -> bool {
        matches!(self.work, Work::BuiltIn(StageKind::Store { .. }))
    }

    pub(crate) fn is_buffer_stage(&self) -> bool {
        matches!(self.work, Work::BuiltIn(StageKind::Buffer))
    }

    pub(crate) fn is_query(&self) -> bool {
        matches!(self.work, Work::Query(_))
    }

    pub(crate) fn is_helper(&self) -> bool {
        matches!(self.work, Work::Helper(_))
    }

    pub(crate) fn is_module_or_query(&self) -> bool {
        self.module().is_some() || self.is_query()
    }

    /// Whether one instance can serve several circuits.
    pub(crate) fn is_shared(&self) -> bool {
        self.module().is_some_and(|module| module.is_stateless)
    }

    /// An application's operator is a separate program, and a store's items must be replayed from one log.
    pub(crate) fn is_movable(&self) -> bool {
        !self.is_operator() && !self.is_store()
    }

    pub(crate) fn has_moved(&self) -> bool {
        self.copy > 0
    }

    pub(crate) fn pin(&self) -> Option<&ProviderName> {
        if let Mobility::Pinned(pin) = &self.mobility { Some(pin) } else { None }
    }

    /// What messages call the stage until its circuit is realized. Realizing gives every operator an id.
    pub(crate) fn title(&self) -> String {
        let kind = match self.work {
            Work::Operator { .. } => "operator",
            Work::BuiltIn(StageKind::Store { .. }) => "store",
            Work::BuiltIn(StageKind::Module(_)) => "wasm",
            Work::BuiltIn(_) => "buffer",
            Work::Query(_) => "query",
            Work::Helper(_) => "merge",
        };
        self.labels.id.as_ref().map_or(format!("the `{kind}`"), |id| format!("the `{kind}` `{id}`"))
    }
}

impl Leg {
    pub(crate) fn need(&self) -> Option<usize> {
        if let Source::Producers { need, .. } = self.source { Some(need) } else { None }
    }

    pub(crate) fn source_stage(&self) -> Option<usize> {
        if let Source::Stage(stage) = self.source { Some(stage) } else { None }
    }

    /// In the order in which they run.
    pub(crate) fn filters(&self) -> impl Iterator<Item = &Filter> {
        self.inline.iter().rev().filter_map(InlineOperator::filter)
    }

    /// The tightest of the leg's buffers.
    pub(crate) fn buffer(&self) -> Option<Buffer> {
        let buffers = self.inline.iter().filter_map(|operator| match operator.kind {
            InlineKind::Buffer(buffer) => Some(buffer),
            InlineKind::Filter(_) => None,
        });
        buffers.min_by_key(|buffer| (buffer.limit.unwrap_or(u64::MAX), buffer.when_full.is_none()))
    }
}

impl InlineOperator {
    pub(crate) fn filter(&self) -> Option<&Filter> {
        if let InlineKind::Filter(filter) = &self.kind { Some(filter) } else { None }
    }
}

pub(crate) fn stage_name(family: &str, circuit: CircuitId, number: impl std::fmt::Display) -> ServiceName {
    format!("${family}/{circuit}/{number}").parse().expect("a stage's name is short and has no reserved character")
}
