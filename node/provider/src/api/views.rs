//! What a provider shows of itself. Each of these, as JSON, is the body of an HTTP answer.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::time::Duration;

use hourglass_model::{Endpoint, LeaseTerm, Predicates, ProviderName, ServiceName, Timestamp, Topic};
use hourglass_services::ServiceRole;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::settings::Role;
use crate::tokens::Scope;

/// A service as the registry knows it.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Listing)]
pub struct ListingView {
    #[schema(value_type = String)]
    pub endpoint: Endpoint,
    #[schema(value_type = Vec<String>)]
    pub topics: Vec<Topic>,
    #[schema(value_type = Object)]
    pub predicates: Predicates,
    pub reachable: bool,
    pub ended: bool,
    #[schema(value_type = String)]
    pub role: ServiceRole,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<String>,
    #[serde(skip_serializing_if = "Predicates::is_empty")]
    #[schema(value_type = Object)]
    pub qos: Predicates,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub units: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<String>>)]
    pub allow: Option<BTreeSet<ProviderName>>,
}

/// A service as its own provider knows it.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Service)]
pub struct ServiceView {
    #[schema(value_type = String)]
    pub name: ServiceName,
    #[serde(flatten)]
    pub listing: ListingView,
    #[serde(serialize_with = "as_text")]
    #[schema(value_type = String)]
    pub lease: LeaseTerm,
    pub time_field: Option<String>,
    /// The sequence number of the service's last item.
    pub seq: u64,
    pub backlog_items: u64,
    /// The shortest sampling interval that a circuit asks for.
    #[serde(rename = "interval_ms", serialize_with = "as_milliseconds")]
    #[schema(value_type = Option<u64>)]
    pub interval: Option<Duration>,
    /// The provider's wall clock, which a producer can use to date its items.
    #[serde(serialize_with = "as_text")]
    #[schema(value_type = String)]
    pub now: Timestamp,
    #[serde(skip)]
    pub is_now_suspect: bool,
    /// An operator's last committed input offset, and the state that went with it; otherwise 0 and null.
    pub offset: u64,
    #[schema(value_type = serde_json::Value)]
    pub state: Option<Box<RawValue>>,
}

/// A circuit as its manager knows it, or the fragment of one as the provider that hosts it knows it.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Circuit)]
pub struct CircuitView {
    pub id: String,
    pub name: Option<String>,
    #[schema(value_type = String)]
    pub manager: ProviderName,
    pub state: CircuitState,
    pub operators: Vec<OperatorView>,
    pub links: Vec<LinkView>,
    #[serde(flatten)]
    #[schema(value_type = ManagedView)]
    pub managed: Option<ManagedView>,
}

/// What only a circuit's manager knows.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = ManagedCircuit)]
pub struct ManagedView {
    /// The circuit, with the endpoints and placements that are known so far.
    pub hcdl: String,
    #[serde(serialize_with = "as_text")]
    #[schema(value_type = String)]
    pub lease: LeaseTerm,
    /// The producers that were asked for and do not exist yet, in words.
    pub waiting_for: Vec<String>,
    /// What the circuit needs and cannot now reach: endpoints, or "the registry".
    pub unreachable: Vec<String>,
    pub acked_offset: u64,
    pub last_offset: u64,
    /// The delay from the farthest producer, from the measured links and operators on the way. Null until all of
    /// those are measured.
    pub predicted_delay_ms: Option<f64>,
    /// Where a query's operators run, drawn as a tree.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<String>,
    /// The columns of a query's rows that come from its GROUP BY.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub group_columns: Vec<String>,
    /// What is wrong with the circuit's readings, its operators or a move.
    pub warnings: BTreeSet<String>,
    /// How many gaps the circuit has reported.
    pub gaps: u64,
    /// How many of those are of history: of items that were gone before the circuit was created.
    pub history_gaps: u64,
    /// The items in the other gaps whose size is known.
    pub lost_items: u64,
    /// Up to ten, the oldest first.
    pub last_gaps: Vec<GapView>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Gap)]
pub struct GapView {
    /// When the gap was reported.
    #[serde(serialize_with = "as_text")]
    #[schema(value_type = String)]
    pub time: Timestamp,
    #[schema(value_type = Option<String>)]
    pub producer: Option<Endpoint>,
    pub reason: &'static str,
    pub lost: Option<u64>,
    /// The items were gone before the circuit was created, so this is no loss.
    pub history: bool,
}

/// A SQL view or static table.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = SqlView)]
pub struct ViewListing {
    pub name: String,
    /// The providers at which the view was defined.
    #[schema(value_type = Vec<String>)]
    pub providers: BTreeSet<ProviderName>,
    pub exported: bool,
    pub sql: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum CircuitState {
    Starting,
    Running,
    /// `until` has passed, and all that can be reached is delivered, but something is `unreachable`.
    Incomplete,
    /// `until` has passed, and everything before it is delivered.
    Complete,
    /// One of the circuit's modules or queries has stopped.
    Failed,
    Lapsed,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Operator)]
pub struct OperatorView {
    pub id: String,
    pub kind: &'static str,
    #[schema(value_type = String)]
    pub provider: ProviderName,
    /// Why the operator runs at this provider. Only the manager knows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Module)]
pub struct ModuleView {
    pub hash: String,
    pub bytes: u64,
    pub stateless: bool,
}

/// What a provider still runs for circuits.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Drain)]
pub struct DrainView {
    #[schema(value_type = String)]
    pub provider: ProviderName,
    pub draining: bool,
    /// How many of its operators are yet to move.
    pub remaining: u64,
    /// Up to a hundred operators, the movable ones first.
    pub operators: Vec<HostedView>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = HostedOperator)]
pub struct HostedView {
    pub circuit: String,
    pub name: Option<String>,
    #[schema(value_type = String)]
    pub manager: ProviderName,
    pub kind: String,
    pub movable: bool,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Link)]
pub struct LinkView {
    #[schema(value_type = String)]
    pub from: Endpoint,
    #[schema(value_type = String)]
    pub to: ProviderName,
    /// `connecting`, `connected`, `disconnected`, `complete` or `refused`.
    pub state: &'static str,
    /// The items that wait to cross the link. It is exact at the sender, and elsewhere as last reported.
    pub backlog: u64,
    /// How many of the source's lines the link has processed, before any filter. Known only at the link's two ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub passed: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = ProviderStatus)]
pub struct StatusView {
    #[schema(value_type = String)]
    pub name: ProviderName,
    pub role: Role,
    pub version: &'static str,
    /// False until a core has accepted the provider's invite.
    pub member: bool,
    /// The addresses at which a core can be dialed.
    pub addresses: Vec<String>,
    /// The core that an edge uses, or last used.
    #[schema(value_type = Option<String>)]
    pub home: Option<ProviderName>,
    /// Items that a circuit needs, and that are not yet synced at the next provider on the way.
    pub backlog_items: u64,
    /// How long the oldest of those has waited, while the provider ran.
    pub backlog_age_s: f64,
    /// Items that are synced at a relaying core, and not yet at the consumer's provider.
    pub relayed_items: u64,
    /// How long the oldest of those has waited, while the provider ran.
    pub relayed_age_s: f64,
    /// Items that are retained, and not yet asked for by any circuit.
    pub unclaimed_items: u64,
    /// Lines delivered here that an application has not acknowledged.
    pub unacked_items: u64,
    /// Items accepted from the provider's own producers and operators, since it started.
    pub accepted_items: u64,
    /// Items that `drop-oldest` dropped while a circuit still needed them, since the provider started.
    pub dropped_items: u64,
    /// The gaps that were ever reported to the provider's lossless circuits, except those of history.
    pub gaps: u64,
    /// The items in those gaps whose size is known. An item counts once for each circuit that missed it.
    pub lost_items: u64,
    /// The entries in its list of losses that no operator has marked as seen.
    pub unseen_losses: u64,
    /// The MQTT messages that were ever stored on `$rejected`.
    pub rejected_items: u64,
    /// The readings that its proxies have ever dropped, skipped or given up. A report without a count adds one.
    pub discarded_items: u64,
    /// The discarded readings by source and reason: the latest hundred entries, the latest first.
    pub discarded: Vec<DiscardedView>,
    pub buffer: BufferView,
    pub idempotency_keys: KeysView,
    pub peers: Vec<PeerView>,
    /// What is wrong, and how to fix it.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Discarded)]
pub struct DiscardedView {
    pub source: String,
    pub reason: String,
    /// The sum of the reports that had a count.
    pub items: u64,
    /// How many reports had no count.
    pub uncounted: u64,
    /// The time of the latest report. `detail` is from that report too.
    #[serde(serialize_with = "as_text")]
    #[schema(value_type = String)]
    pub time: Timestamp,
    pub detail: Option<String>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Buffer)]
pub struct BufferView {
    pub used_bytes: u64,
    pub limit_bytes: u64,
    /// The bytes that cannot be freed to make room, which is all but the items that have been delivered.
    pub held_bytes: u64,
    /// Once the buffer is half full, the seconds until the largest holder is refused, if items go on arriving and
    /// none drain.
    pub full_in_s: Option<u64>,
    pub when_full: String,
    /// The circuits that hold the most, largest first.
    pub held_by: Vec<HolderView>,
    /// The producers and stores that hold the most for no circuit, largest first.
    pub unread: Vec<UnreadView>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Unread)]
pub struct UnreadView {
    #[schema(value_type = String)]
    pub service: ServiceName,
    #[schema(value_type = String)]
    pub topic: Topic,
    pub store: bool,
    pub bytes: u64,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = IdempotencyKeys)]
pub struct KeysView {
    pub count: u64,
    pub limit: u64,
    /// Once half of the keys are in use, the producer that has the most.
    #[schema(value_type = Option<String>)]
    pub largest_holder: Option<ServiceName>,
    /// The seconds until that producer is refused, if no keys expire.
    pub full_in_s: Option<u64>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Holder)]
pub struct HolderView {
    pub circuit: String,
    pub name: Option<String>,
    #[schema(value_type = String)]
    pub manager: ProviderName,
    pub bytes: u64,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Peer)]
pub struct PeerView {
    #[schema(value_type = String)]
    pub name: ProviderName,
    pub role: Role,
    pub connected: bool,
    /// The seconds since the link ended. Null while connected, or if there was no link since this provider started.
    pub away_s: Option<u64>,
    /// Null until it has been measured.
    pub rtt_ms: Option<f64>,
    /// The bytes since this provider started, counted after compression, before encryption.
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Token)]
pub struct TokenView {
    pub name: String,
    pub scopes: BTreeSet<Scope>,
}

pub(super) fn as_text<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

fn as_milliseconds<S: Serializer>(duration: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    duration.map(|duration| u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)).serialize(serializer)
}
