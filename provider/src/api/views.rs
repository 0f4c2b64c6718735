//! What a provider shows of itself. Each of these, as JSON, is the body of an HTTP answer.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

use hourglass_hcdl::{Endpoint, LeaseTerm, Predicates, ProviderName, ServiceName, Timestamp, Topic};
use hourglass_services::ServiceRole;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::settings::Role;
use crate::tokens::Scope;

/// A service as the registry knows it.
#[derive(Clone, Debug, Serialize)]
pub struct ListingView {
    pub endpoint: Endpoint,
    pub topics: Vec<Topic>,
    pub predicates: Predicates,
    pub reachable: bool,
    pub ended: bool,
    pub role: ServiceRole,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<String>,
    #[serde(skip_serializing_if = "Predicates::is_empty")]
    pub qos: Predicates,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow: Option<BTreeSet<ProviderName>>,
}

/// A service as its own provider knows it.
#[derive(Clone, Debug, Serialize)]
pub struct ServiceView {
    pub name: ServiceName,
    #[serde(flatten)]
    pub listing: ListingView,
    #[serde(serialize_with = "as_text")]
    pub lease: LeaseTerm,
    pub time_field: Option<String>,
    /// The sequence number of its last item.
    pub seq: u64,
    pub backlog_items: u64,
    /// The shortest sampling interval that a circuit asks for.
    #[serde(rename = "interval_ms", serialize_with = "as_milliseconds")]
    pub interval: Option<Duration>,
    /// The provider's wall clock, for dating what a producer gives.
    #[serde(serialize_with = "as_text")]
    pub now: Timestamp,
    #[serde(skip)]
    pub is_now_suspect: bool,
    /// An operator's last committed input offset, and the state that went with it; otherwise 0 and null.
    pub offset: u64,
    pub state: Option<Box<RawValue>>,
}

/// A circuit as its manager knows it, or the part of one that runs on another provider.
#[derive(Clone, Debug, Serialize)]
pub struct CircuitView {
    pub id: String,
    pub name: Option<String>,
    pub manager: ProviderName,
    pub state: CircuitState,
    pub operators: Vec<OperatorView>,
    pub links: Vec<LinkView>,
    #[serde(flatten)]
    pub managed: Option<ManagedView>,
}

/// What only a circuit's manager knows.
#[derive(Clone, Debug, Serialize)]
pub struct ManagedView {
    /// Realized as far as it now can be.
    pub hcdl: String,
    #[serde(serialize_with = "as_text")]
    pub lease: LeaseTerm,
    /// The producers that were asked for and do not exist yet, in words.
    pub waiting_for: Vec<String>,
    /// What the circuit needs and cannot now reach: endpoints, or "the registry".
    pub unreachable: Vec<String>,
    pub acked_offset: u64,
    pub last_offset: u64,
    /// From the farthest producer, by the measured links and operators on the way. Null while one is not measured.
    pub predicted_delay_ms: Option<f64>,
    /// Where a query's operators run, drawn as a tree.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<String>,
    /// What its queries have found amiss in their input.
    pub warnings: BTreeSet<String>,
}

/// A SQL view or static table.
#[derive(Clone, Debug, Serialize)]
pub struct ViewListing {
    pub name: String,
    /// Where it was made.
    pub providers: BTreeSet<ProviderName>,
    pub exported: bool,
    pub sql: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CircuitState {
    Starting,
    Running,
    /// `until` has passed, and all that can be reached is delivered, but something is `unreachable`.
    Incomplete,
    /// `until` has passed, and everything before it is delivered.
    Complete,
    /// A module or a query of it has stopped.
    Failed,
    Lapsed,
}

#[derive(Clone, Debug, Serialize)]
pub struct OperatorView {
    pub id: String,
    pub kind: &'static str,
    pub provider: ProviderName,
    /// Why it runs there. Only the manager knows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ModuleView {
    pub hash: String,
    pub bytes: u64,
    pub stateless: bool,
}

/// What a provider still runs for circuits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DrainView {
    pub provider: ProviderName,
    pub draining: bool,
    /// How many of its operators are yet to move.
    pub remaining: u64,
    /// The first hundred, those that can move first.
    pub operators: Vec<HostedView>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostedView {
    pub circuit: String,
    pub name: Option<String>,
    pub manager: ProviderName,
    pub kind: String,
    pub movable: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct LinkView {
    pub from: Endpoint,
    pub to: ProviderName,
    /// `connecting`, `connected`, `disconnected`, `complete` or `refused`.
    pub state: &'static str,
    /// Items waiting to cross: exact where they wait, and elsewhere as last heard.
    pub backlog: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct StatusView {
    pub name: ProviderName,
    pub role: Role,
    pub version: &'static str,
    /// False until its invite has been taken.
    pub member: bool,
    /// Where a core is dialed.
    pub addresses: Vec<String>,
    /// The core that an edge uses, or last used.
    pub home: Option<ProviderName>,
    /// Owed to a circuit, and not yet synced at the next provider on the way.
    pub backlog_items: u64,
    /// Synced at a relaying core, and not yet at the consumer's provider.
    pub relayed_items: u64,
    /// Retained, and not yet asked for by any circuit.
    pub unclaimed_items: u64,
    /// Lines delivered here that an application has not acknowledged.
    pub unacked_items: u64,
    pub buffer: BufferView,
    pub peers: Vec<PeerView>,
    /// What is wrong, and how to mend it.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct BufferView {
    pub used_bytes: u64,
    pub limit_bytes: u64,
    pub when_full: String,
    /// The circuits that hold the most, largest first.
    pub held_by: Vec<HolderView>,
}

#[derive(Clone, Debug, Serialize)]
pub struct HolderView {
    pub circuit: String,
    pub name: Option<String>,
    pub manager: ProviderName,
    pub bytes: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct PeerView {
    pub name: ProviderName,
    pub role: Role,
    pub connected: bool,
    /// Null until it has been measured.
    pub rtt_ms: Option<f64>,
    /// Since this provider started: after compression, before encryption.
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct TokenView {
    pub name: String,
    pub scopes: BTreeSet<Scope>,
}

fn as_text<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

fn as_milliseconds<S: Serializer>(duration: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    duration.map(|duration| u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)).serialize(serializer)
}
