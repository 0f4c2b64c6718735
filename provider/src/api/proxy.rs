//! What a proxy inside the node, such as MQTT's, asks for beyond what applications can.

use std::sync::Arc;

use hourglass_hcdl::ServiceName;
use hourglass_services::items::Items;
pub use hourglass_services::layer::{Claim, Terms};

#[derive(Debug)]
pub enum ProxyRequest {
    /// [`Answer::Consigned`](super::Answer::Consigned), once all that was taken is synced.
    Consign {
        consignments: Vec<Consignment>,
        /// No service is announced while this many are claimed.
        max_claimed: usize,
    },
    /// [`Answer::Terms`](super::Answer::Terms) of this service if it exists, or with no name of each that is claimed.
    Terms { name: Option<ServiceName> },
    /// [`Answer::Done`](super::Answer::Done). Changes a service that is claimed, and no other.
    Restate { name: ServiceName, terms: Terms },
    /// [`Answer::Notes`](super::Answer::Notes) whose keys begin so.
    Notes { prefix: Vec<u8> },
    /// [`Answer::Done`](super::Answer::Done), once they are synced.
    Write { notes: Vec<Note> },
    /// [`Answer::Done`](super::Answer::Done). Sets or clears a warning of the status. A disk's failure clears them all.
    Warn { subject: String, trouble: Option<String> },
    /// [`Answer::Network`](super::Answer::Network).
    Network,
}

/// Items and notes that are taken together or not at all, whenever the node may crash.
///
/// It is refused as `Conflict` if the service does not stand on these terms. One that is missing is announced, if they
/// hold a claim. After one is refused as `Full`, so are those behind it for the same service, which keeps their order.
#[derive(Debug)]
pub struct Consignment {
    pub name: ServiceName,
    pub terms: Arc<Terms>,
    pub batches: Vec<Items>,
    pub notes: Vec<Note>,
}

/// Something that a proxy must remember across restarts. The provider does not read it, and never expires it.
#[derive(Clone, Debug)]
pub struct Note {
    pub key: Vec<u8>,
    /// `None` deletes it.
    pub value: Option<Vec<u8>>,
}
