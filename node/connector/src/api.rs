//! The calls that a connector makes to its node.

use std::ops::Range;
use std::sync::Arc;

use hourglass_client::{Circuit, Listing};
use hourglass_model::{Diagnostics, Timestamp};
pub use hourglass_provider::api::{Announcement, Discard};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Batch, Cursor, Page, Stop};

/// A node, either in this process or behind HTTP. Every call blocks, so none may be made on the provider's thread.
pub trait NodeApi: Send + Sync {
    /// The same node, whose calls fail with [`ErrorKind::Stopped`] once `stop` is requested, even if they are under way.
    fn interruptible(&self, stop: &Stop) -> Arc<dyn NodeApi>;

    /// `None` if the node is away, or if the token may only publish.
    fn limits(&self) -> Option<Limits>;

    /// Announces a producer with the default lease, or renews it.
    fn announce(&self, name: &str, announcement: &Announcement) -> Result<Listing, ApiError>;

    fn service(&self, name: &str) -> Result<ServiceStatus, ApiError>;

    fn end_service(&self, name: &str) -> Result<(), ApiError>;

    /// Returns once these items of the batch are synced. `key` is an idempotency key that ends in a rising number.
    fn append(&self, name: &str, batch: &Batch, items: Range<usize>, key: &str) -> Result<(), ApiError>;

    /// Like [`append`](Self::append), for lines in the [`timed`](crate::timed) format. The node's clock read `wall` when
    /// the sender's read `uptime`.
    fn append_timed(&self, name: &str, lines: &str, key: &str, uptime: f64, wall: Timestamp) -> Result<(), ApiError>;

    fn report_discard(&self, discard: Discard) -> Result<(), ApiError>;

    fn circuit(&self, id: &str) -> Result<Circuit, ApiError>;

    /// Reads a circuit's lines after a cursor. Unless it is to `follow`, the read ends with the lines that are there now.
    fn read(&self, id: &str, after: &Cursor, follow: bool) -> Result<Pages, ApiError>;

    fn ack(&self, id: &str, through: &Cursor) -> Result<(), ApiError>;

    fn delete_circuit(&self, id: &str) -> Result<(), ApiError>;
}

/// An open read. `next` blocks until there is a page, and no page is empty.
pub type Pages = Box<dyn Iterator<Item = Result<Page, ApiError>>>;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_item_bytes: usize,
    pub max_depth: usize,
    pub buffer_bytes: u64,
}

/// A service, as its own provider knows it.
#[derive(Deserialize)]
pub struct ServiceStatus {
    #[serde(flatten)]
    pub listing: Listing,
    /// The provider's wall clock, in RFC 3339. Old nodes do not send it.
    pub now: Option<String>,
    /// The shortest sampling interval that a circuit asks for.
    pub interval_ms: Option<u64>,
}

/// Why a call failed. Code branches on `kind`; `message` is for the user.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub kind: ErrorKind,
    pub message: String,
    /// The errors in a text of HCDL or SQL, with their positions.
    pub diagnostics: Option<Diagnostics>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A stop interrupted the call, which may or may not have taken effect.
    Stopped,
    /// The node is away or not ready. The call may or may not have taken effect, and is worth repeating.
    Unavailable,
    /// The node, or a proxy in front of it, timed out, was overloaded or hit a bug.
    Internal,
    /// The node refused the request as malformed.
    Invalid,
    /// The address, the token or the media type cannot be used.
    Unusable,
    NotFound,
    Conflict,
    Gone,
    TooLarge,
    /// The node has accepted another body under this idempotency key, or a later key of its series.
    KeyReused,
    /// The node's buffer or disk is full.
    Full,
    Other,
}

impl ApiError {
    pub(crate) fn new(kind: ErrorKind, message: impl ToString) -> ApiError {
        ApiError { kind, message: message.to_string(), diagnostics: None }
    }

    pub(crate) fn stopped() -> ApiError {
        ApiError::new(ErrorKind::Stopped, "stopped")
    }

    pub fn is_transient(&self) -> bool {
        self.kind == ErrorKind::Unavailable
    }

    pub fn is_stopped(&self) -> bool {
        self.kind == ErrorKind::Stopped
    }
}

/// Converts between two types that have the same JSON, such as a provider's view and the client's type for it.
pub(crate) fn via_json<T: DeserializeOwned>(value: &impl Serialize) -> T {
    let json = serde_json::to_string(value).expect("the API's types can be written as JSON");
    serde_json::from_str(&json).expect("both types have the same JSON")
}
