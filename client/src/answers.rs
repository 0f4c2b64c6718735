//! What a node answers. Unknown fields are skipped, and sets of words that may grow are kept as text, so that this
//! library goes on working with a newer node.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

/// A service as the registry knows it.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Listing {
    /// `PROVIDER/NAME`.
    pub endpoint: String,
    /// What it publishes on.
    pub topics: Vec<String>,
    /// What it says of itself.
    pub predicates: BTreeMap<String, Value>,
    /// Whether its provider is connected now.
    pub reachable: bool,
    /// An ended producer stays listed while its items are retained.
    pub ended: bool,
    /// `producer`, `operator`, or another role.
    #[serde(default)]
    pub role: String,
    /// The schema of its items.
    pub schema: Option<String>,
    /// Its qualities of service.
    #[serde(default)]
    pub qos: BTreeMap<String, Value>,
    /// The only providers whose circuits may read it.
    pub allow: Option<Vec<String>>,
}

/// A service as its own provider knows it.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct ServiceInfo {
    /// Its name on that provider.
    pub name: String,
    /// What the registry is told.
    #[serde(flatten)]
    pub listing: Listing,
    /// A duration, or `forever`.
    pub lease: String,
    /// The field that holds each item's event time.
    pub time_field: Option<String>,
    /// The sequence number of its last item.
    pub seq: u64,
    /// Its items that are owed to a circuit.
    pub backlog_items: u64,
    /// The shortest sampling interval that a circuit asks of it, in milliseconds.
    pub interval_ms: Option<u64>,
    /// An operator's last committed input offset; otherwise 0.
    pub offset: u64,
    /// The state that was committed with that offset.
    pub state: Option<Box<RawValue>>,
}

/// The answer to an operator's commit.
#[derive(Clone, Copy, Debug, Deserialize)]
#[non_exhaustive]
pub struct Committed {
    /// The input offset that now stands.
    pub offset: u64,
    /// False if that much had been committed already, so that nothing changed.
    pub committed: bool,
}

/// A circuit. The fields from `hcdl` on are empty unless the node that was asked is its manager.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Circuit {
    /// Its UUID.
    pub id: String,
    /// The name that it was put under.
    pub name: Option<String>,
    /// The provider of its consumer.
    pub manager: String,
    /// How far it has got.
    pub state: CircuitState,
    /// Where its operators run.
    pub operators: Vec<Operator>,
    /// How its items travel.
    pub links: Vec<Link>,
    /// Realized as far as it now can be.
    #[serde(default)]
    pub hcdl: String,
    /// A duration, or `forever`.
    #[serde(default)]
    pub lease: String,
    /// The producers that were asked for and do not exist yet, in words.
    #[serde(default)]
    pub waiting_for: Vec<String>,
    /// What it needs and cannot now reach: endpoints, or "the registry".
    #[serde(default)]
    pub unreachable: Vec<String>,
    /// The last line that was acknowledged.
    #[serde(default)]
    pub acked_offset: u64,
    /// How many gaps it has reported.
    #[serde(default)]
    pub gaps: u64,
    /// The latest of them, the oldest first.
    #[serde(default)]
    pub last_gaps: Vec<ReportedGap>,
    /// The last line that was delivered.
    #[serde(default)]
    pub last_offset: u64,
    /// From the farthest producer, by the measured links and operators on the way.
    #[serde(default)]
    pub predicted_delay_ms: Option<f64>,
    /// Where a query's operators run, drawn as a tree for people to read.
    #[serde(default)]
    pub plan: Option<String>,
    /// What its queries have found amiss in their input, in words.
    #[serde(default)]
    pub warnings: Vec<String>,
}

/// What a script of SQL came to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum SqlAnswer {
    /// It had a SELECT, whose rows are this circuit's items.
    Circuit(Box<Circuit>),
    /// It had none, and these are now the views.
    Views(Vec<View>),
}

/// A SQL view or static table.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct View {
    /// What queries call it.
    pub name: String,
    /// Where it was made.
    pub providers: Vec<String>,
    /// Whether those providers run it, and hide the topics under it.
    pub exported: bool,
    /// Its CREATE statement.
    pub sql: String,
}

/// How far a circuit has got.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CircuitState {
    /// It is being set up.
    Starting,
    /// It delivers items as they come.
    Running,
    /// `until` has passed, and all that can be reached is delivered, but something is out of reach.
    Incomplete,
    /// `until` has passed, and everything before it is delivered.
    Complete,
    /// A module or a query of it has stopped. Its warnings say why.
    Failed,
    /// Its lease ran out.
    Lapsed,
    /// A state that is newer than this library.
    #[serde(untagged)]
    Other(String),
}

impl fmt::Display for CircuitState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Incomplete => "incomplete",
            Self::Complete => "complete",
            Self::Failed => "failed",
            Self::Lapsed => "lapsed",
            Self::Other(state) => state,
        })
    }
}

/// One operator of a circuit.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Operator {
    /// Its `id` in the HCDL.
    pub id: String,
    /// Its element in the HCDL, such as `filter`.
    pub kind: String,
    /// Where it runs.
    pub provider: String,
    /// Why it runs there, in words. Only the manager knows.
    pub reason: Option<String>,
}

/// What a provider still runs for circuits.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Drain {
    /// Whether it is refusing new operators and shedding the rest.
    pub draining: bool,
    /// How many of its operators are yet to move.
    pub remaining: u64,
    /// The first hundred operators, those that can move first.
    pub operators: Vec<Hosted>,
}

/// An operator, as the provider that runs it knows it.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Hosted {
    /// The UUID of its circuit.
    pub circuit: String,
    /// The name that the circuit was put under.
    pub name: Option<String>,
    /// The provider of the circuit's consumer.
    pub manager: String,
    /// Its element in the HCDL, such as `wasm`.
    pub kind: String,
    /// False for what is bound to its provider, such as a store.
    pub movable: bool,
}

/// One link of a circuit.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Link {
    /// The endpoint that sends.
    pub from: String,
    /// The provider that receives.
    pub to: String,
    /// `connecting`, `connected`, `disconnected`, `complete` or `refused`.
    pub state: String,
    /// Items waiting to cross.
    pub backlog: u64,
    /// Why it is in that state.
    pub detail: Option<String>,
}

/// A gap that a circuit has reported.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct ReportedGap {
    /// When it was reported, in RFC 3339.
    pub time: String,
    /// Whose items are missing, if that is known.
    pub producer: Option<String>,
    /// Why.
    pub reason: String,
    /// How many, if that is known.
    pub lost: Option<u64>,
}

/// How a node is doing.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The provider's name.
    pub name: String,
    /// `core` or `edge`.
    pub role: String,
    /// The version of Hourglass that it runs.
    pub version: String,
    /// False until its invite has been taken.
    pub member: bool,
    /// Where a core is dialed.
    pub addresses: Vec<String>,
    /// The core that an edge uses, or last used.
    pub home: Option<String>,
    /// Owed to a circuit, and not yet synced at the next provider on the way.
    pub backlog_items: u64,
    /// How many seconds the oldest of those has waited.
    #[serde(default)]
    pub backlog_age_s: f64,
    /// How many gaps its lossless circuits have ever reported.
    #[serde(default)]
    pub gaps: u64,
    /// The items in those gaps whose size is known.
    #[serde(default)]
    pub lost_items: u64,
    /// Synced at a relaying core, and not yet at the consumer's provider.
    pub relayed_items: u64,
    /// Retained, and not yet asked for by any circuit.
    pub unclaimed_items: u64,
    /// Lines delivered here that an application has not acknowledged.
    pub unacked_items: u64,
    /// The disk that items take.
    pub buffer: Buffer,
    /// The providers that it has links to.
    pub peers: Vec<Peer>,
    /// What is wrong, and how to mend it.
    pub warnings: Vec<String>,
    /// How much its API takes.
    pub limits: Option<Limits>,
}

/// The disk that a node's items take.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Buffer {
    /// In use now.
    pub used_bytes: u64,
    /// Where `when_full` starts to apply.
    pub limit_bytes: u64,
    /// `refuse` or `drop-oldest`.
    pub when_full: String,
    /// The circuits that hold the most, largest first.
    pub held_by: Vec<Holder>,
}

/// A circuit for which a node keeps items.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Holder {
    /// Its UUID.
    pub circuit: String,
    /// The name that it was put under.
    pub name: Option<String>,
    /// The provider of its consumer.
    pub manager: String,
    /// What it is owed.
    pub bytes: u64,
}

/// Another provider, as one node sees it.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Peer {
    /// The provider's name.
    pub name: String,
    /// `core` or `edge`.
    pub role: String,
    /// Whether the link is up.
    pub connected: bool,
    /// The round trip, once it has been measured.
    pub rtt_ms: Option<f64>,
    /// Since the node started, after compression.
    pub sent_bytes: u64,
    /// Since the node started, before decompression.
    pub received_bytes: u64,
}

/// How much a node's API takes.
#[derive(Clone, Copy, Debug, Deserialize)]
#[non_exhaustive]
pub struct Limits {
    /// The largest item.
    pub item_bytes: usize,
    /// The largest request body.
    pub body_bytes: usize,
    /// The deepest nesting of JSON and XML.
    pub depth: usize,
}

/// A token, without its secret.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Token {
    /// The name under which it is revoked.
    pub name: String,
    /// Some of `publish`, `read` and `admin`.
    pub scopes: Vec<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_nodes_fields_and_states_are_taken() {
        let json = r#"{"id":"c","manager":"m","state":"moving","operators":[],"links":[],"cost":3}"#;
        assert_eq!(serde_json::from_str::<Circuit>(json).unwrap().state.to_string(), "moving");
    }

    #[test]
    fn an_operators_state_comes_back_as_it_was_written() {
        let json = r#"{"name":"n","endpoint":"p/n","topics":[],"predicates":{"crew":2},"reachable":true,"ended":false,
            "lease":"1m","seq":0,"backlog_items":0,"offset":7,"state":{"z":1.50,"a":2}}"#;
        let service: ServiceInfo = serde_json::from_str(json).unwrap();
        assert_eq!(service.state.unwrap().get(), r#"{"z":1.50,"a":2}"#);
        assert_eq!(service.listing.predicates["crew"], 2);
    }
}
