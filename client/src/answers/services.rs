//! Answers about services.

use std::collections::BTreeMap;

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
    /// The unit of each field that has one.
    #[serde(default)]
    pub units: BTreeMap<String, String>,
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
    /// False if nothing changed: that much had been committed already, or another run had committed meanwhile.
    pub committed: bool,
}

/// The result of a search for services.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listings {
    /// The services that were found.
    pub listings: Vec<Listing>,
    /// The node could not reach all of the registry, so others may exist.
    pub partial: bool,
}
