//! What a proxy inside the node, such as MQTT's, asks for beyond what applications can.

use std::sync::Arc;

use hourglass_model::ServiceName;
use hourglass_model::items::Items;
use hourglass_services::layer::Account;
pub use hourglass_services::layer::{OwnerTag, Terms};
use serde::Deserialize;
use utoipa::ToSchema;

#[derive(Debug)]
pub enum ProxyRequest {
    /// [`Answer::Appended`](super::Answer::Appended), once everything that was accepted is synced.
    Append {
        appends: Vec<ConnectorAppend>,
        /// The most services that proxies may own. No single sender gets all of them.
        max_producers: usize,
    },
    /// [`Answer::Done`](super::Answer::Done), once the items are synced on `$rejected`, in one commit with the notes.
    Reject { batches: Vec<Items>, checkpoints: Vec<Checkpoint> },
    /// [`Answer::Done`](super::Answer::Done). From now on the circuit takes only items from before this moment.
    EndCircuit { circuit: String },
    /// [`Answer::Terms`](super::Answer::Terms) of this service if it exists or, without a name, of every service that
    /// a proxy owns.
    Terms { name: Option<ServiceName> },
    /// [`Answer::Done`](super::Answer::Done). Changes the terms of a service, which a proxy must own.
    ChangeTerms { name: ServiceName, terms: Terms },
    /// [`Answer::Checkpoints`](super::Answer::Checkpoints) whose keys start with `prefix`.
    Checkpoints { prefix: Vec<u8> },
    /// [`Answer::Done`](super::Answer::Done), once the notes are synced.
    SaveCheckpoints { checkpoints: Vec<Checkpoint> },
    /// [`Answer::Done`](super::Answer::Done). Sets or clears a warning in the status. A failure of the journal clears
    /// them all.
    Warn { subject: String, message: Option<String> },
    /// [`Answer::Done`](super::Answer::Done), once it is synced. Each report is a write, so add up frequent ones
    /// first.
    Discard(Discard),
    /// [`Answer::Tags`](super::Answer::Tags): how many of `max_producers` services proxies own.
    Tags { max_producers: usize },
    /// [`Answer::Network`](super::Answer::Network).
    Network,
}

/// An append of items with the proxy's checkpoints. They are committed together or not at all, even in a crash.
///
/// It is refused as `Conflict` if the service has other terms. A service that does not exist is announced, if the terms
/// have an owner tag. Once an append is refused as `Full`, so are the later ones in the same request for the same
/// service, which keeps its items in order.
#[derive(Debug)]
pub struct ConnectorAppend {
    pub name: ServiceName,
    pub terms: Arc<Terms>,
    /// The sender whose share of `max_producers` the service counts against, if it has to be announced.
    pub sender: Arc<Account>,
    pub batches: Vec<Items>,
    pub checkpoints: Vec<Checkpoint>,
}

/// Readings that were dropped, skipped or given up outside the buffer. One count is kept for each source and reason.
#[derive(Clone, Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Discard {
    /// What discarded the readings, such as a producer or a bridge.
    pub source: String,
    /// A few words that are the same for every report of this kind.
    pub reason: String,
    /// Null if it is not known how many there were.
    pub count: Option<u64>,
    /// What is particular to this report, such as a line number or what to do. The latest is shown.
    pub detail: Option<String>,
    /// A report with the same key as the last for its source and reason is not counted again.
    pub key: Option<String>,
}

impl Discard {
    pub fn new(source: impl Into<String>, reason: impl Into<String>, count: Option<u64>) -> Discard {
        Discard { source: source.into(), reason: reason.into(), count, detail: None, key: None }
    }
}

/// A checkpoint: something that a proxy must remember across restarts. The provider does not read it, and never expires
/// it.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub key: Vec<u8>,
    /// `None` deletes it.
    pub value: Option<Vec<u8>>,
}
