//! What a circuit's manager tells a provider to run: its stages, and the flows that it is to receive.
//!
//! A plan has *versions*, which rise with each step of a move. A provider refuses an assignment with an older version
//! than it has seen.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use hourglass_model::codec::is_zero;
use hourglass_model::operator::{Scope, SitePosition};
use hourglass_model::{CircuitId, Endpoint, ProviderName, ServiceName, Topic};
use serde::{Deserialize, Serialize};

use crate::flow::{Birth, FlowSpec, Owner, Target};

/// One provider's assignment in a circuit. It is idempotent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FragmentSpec {
    pub circuit: CircuitId,
    pub owner: Owner,
    /// By the clock of the provider that holds this value.
    pub birth: Birth,
    #[serde(rename = "edition", default, skip_serializing_if = "is_zero")]
    pub plan_version: u64,
    /// All the stages that are to run here, so any other is removed. `None` if the assignment only adds flows.
    pub stages: Option<Vec<StageSpec>>,
    pub flows: Vec<Attachment>,
    pub running: bool,
    /// The consumer has had all that it will get.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_complete: bool,
    /// The manager was restored from a backup. A stage that is missing here may have moved, so it is not created again yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_provisional: bool,
    /// The plan version in which a stage last came to a new host. A manager of release 0.1.0 sends none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placed: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan: Option<PlanBackup>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageSpec {
    pub service: ServiceName,
    pub kind: StageKind,
    /// Who may replay a store: only the providers that all of its producers allow.
    pub allow: Option<BTreeSet<ProviderName>>,
    /// The service whose log holds the stage's snapshot. Each copy of a stage has its own.
    #[serde(rename = "image")]
    pub snapshot: ServiceName,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transit: Option<Transit>,
    /// The stage first ran on another provider, so a host that lacks it has lost the state that it was handed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_moved: bool,
    #[serde(rename = "allotment", default, skip_serializing_if = "Option::is_none")]
    pub site_position: Option<SitePosition>,
    /// Only for a query's root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scope: Option<Scope>,
}

impl StageSpec {
    /// The move that brings the stage here, if one does.
    pub(crate) fn arrives_by(&self) -> Option<u64> {
        if let Some(Transit::Arriving(number)) = self.transit { Some(number) } else { None }
    }

    /// The move that takes the stage away, if one does.
    pub(crate) fn leaves_by(&self) -> Option<u64> {
        if let Some(Transit::Leaving(number)) = self.transit { Some(number) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StageKind {
    /// Holds items in transit, for a filter or a buffer that is pinned to this provider.
    #[serde(rename = "Waypoint")]
    Buffer,
    Store {
        topic: Topic,
        retain: Option<Duration>,
    },
    /// Runs this query program on partial results.
    Engine(Bytes),
    Module(ModuleSpec),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModuleSpec {
    pub hash: String,
    pub config: String,
    pub is_stateless: bool,
    pub least_memory: u64,
}

/// A move is numbered by the plan version that began it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Transit {
    Leaving(u64),
    Arriving(u64),
}

/// A signed copy of a circuit's plan. The hosts of its stages keep it, in case the manager is restored to before a move.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlanBackup {
    /// The plan version in which a stage last came to a new host.
    pub placed: u64,
    pub body: Bytes,
    pub signature: Bytes,
}

/// A flow that this provider is to receive.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub spec: FlowSpec,
    pub target: Target,
    /// If the flow's source is a merge: the producers whose partial results it merges.
    #[serde(rename = "speaks_for", default, skip_serializing_if = "Option::is_none")]
    pub merged_producers: Option<Vec<Endpoint>>,
    /// A fingerprint that is equal in circuits which bring an application's operator the same items.
    #[serde(rename = "kin", default, skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<u64>,
    /// The providers that may see what the flow brings to an application's operator. `None` allows all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub readers: Option<BTreeSet<ProviderName>>,
}

/// Why a provider did not carry out an assignment. The manager puts the provider's name before the message.
#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    #[error("it has no operator named `{0}`")]
    NoOperator(ServiceName),
    #[error("the `allow` of its operator `{0}` does not list the circuit's provider")]
    NotAllowed(ServiceName),
    #[error("it holds nothing for this circuit to deliver to")]
    NoTarget,
    #[error("{0}")]
    Unwilling(String),
    #[error("it has had a later version of this circuit's plan, number {0}")]
    Outdated(u64),
    #[error("it has had a later plan of this circuit")]
    LaterPlan(PlanBackup),
}
