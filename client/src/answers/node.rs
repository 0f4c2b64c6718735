//! Answers about a node itself.

use serde::Deserialize;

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
    /// Given up by `drop-oldest` while they were still owed, since it started.
    #[serde(default)]
    pub dropped_items: u64,
    /// How many gaps its lossless circuits have ever reported, except those of history.
    #[serde(default)]
    pub gaps: u64,
    /// The items in those gaps whose size is known. An item counts once for each circuit that missed it.
    #[serde(default)]
    pub lost_items: u64,
    /// Its losses that no operator has marked as seen.
    #[serde(default)]
    pub unseen_losses: u64,
    /// The MQTT messages that were ever stored on `$rejected`.
    #[serde(default)]
    pub rejected_items: u64,
    /// Ever dropped, skipped or given up by its proxies. A report without a count adds one.
    #[serde(default)]
    pub discarded_items: u64,
    /// Those by source and reason, the latest first.
    #[serde(default)]
    pub discarded: Vec<Discarded>,
    /// Synced at a relaying core, and not yet at the consumer's provider.
    pub relayed_items: u64,
    /// How long the oldest of those has waited, while the node ran.
    #[serde(default)]
    pub relayed_age_s: f64,
    /// Retained, and not yet asked for by any circuit.
    pub unclaimed_items: u64,
    /// Lines delivered here that an application has not acknowledged.
    pub unacked_items: u64,
    /// The disk that items take.
    pub buffer: Buffer,
    /// The providers that it has links to.
    pub peers: Vec<Peer>,
    /// What is wrong, and how to fix it.
    pub warnings: Vec<String>,
    /// How much its API takes.
    pub limits: Option<Limits>,
}

/// The readings of one producer that one circuit missed, or that one provider dropped, for one reason.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Loss {
    /// The circuit's manager, or the provider that dropped the readings.
    pub provider: String,
    /// Unique at that provider.
    pub id: u64,
    /// The circuit's UUID, or `None` for readings that the provider dropped.
    pub circuit: Option<String>,
    /// The name that the circuit was put under.
    pub circuit_name: Option<String>,
    /// Whose readings they were, if that is known.
    pub producer: Option<String>,
    /// Why.
    pub reason: String,
    /// When the provider first learned of the loss, in RFC 3339.
    pub first: String,
    /// When the loss last grew.
    pub last: String,
    /// The readings that are known to be lost.
    pub lost: u64,
    /// An unknown number more may be lost.
    pub uncounted: bool,
    /// An operator has marked it as seen.
    pub seen: bool,
}

/// The readings that one source gave up for one reason.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Discarded {
    /// What gave them up, such as a producer or a bridge.
    pub source: String,
    /// Why.
    pub reason: String,
    /// The sum of the reports that had a count.
    pub items: u64,
    /// How many reports had none.
    pub uncounted: u64,
    /// When the latest report came, in RFC 3339.
    pub time: String,
    /// What was particular to that report.
    pub detail: Option<String>,
}

/// The disk that a node's items take.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Buffer {
    /// In use now.
    pub used_bytes: u64,
    /// Where `when_full` starts to apply.
    pub limit_bytes: u64,
    /// What cannot be freed for room.
    #[serde(default)]
    pub held_bytes: u64,
    /// From half full, the seconds until the largest holder is refused, if items go on arriving and none drain.
    pub full_in_s: Option<u64>,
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
    /// The seconds since its link ended, if it has had one since the node started.
    pub away_s: Option<u64>,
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
