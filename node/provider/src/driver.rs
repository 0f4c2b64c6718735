//! What a driver tells a provider, and what the provider asks of it. With [`Disk`](hourglass_storage::disk::Disk),
//! this is all that a provider knows of the world.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use hourglass_model::Timestamp;
use hourglass_storage::disk::{SyncJob, SyncLane};
use serde::{Deserialize, Serialize};

use crate::api::{Answer, Problem, Request};
use crate::tokens::TokenTable;

/// A reading of both of the driver's clocks.
#[derive(Clone, Copy, Debug)]
pub struct Clocks {
    /// Monotonic, from any fixed moment.
    pub uptime: Duration,
    /// May be wrong, and may step either way.
    pub wall: Timestamp,
}

/// An Ed25519 public key: a provider's identity on every link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PublicKey(pub [u8; 32]);

/// An ordered, encrypted byte stream to a peer whose key is proven. The driver picks ids and never reuses one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

/// Pairs a [`Request`] with its reply. The driver picks ids and never reuses one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

#[derive(Debug)]
pub enum Input {
    /// `dialed` is the address that an [`Output::Dial`] named, or `None` if the peer dialed us.
    Connected {
        connection: ConnectionId,
        key: PublicKey,
        dialed: Option<String>,
    },
    /// A dial has had the first bytes of its handshake, this long after TCP connected.
    DialAnswered {
        key: PublicKey,
        took: Duration,
    },
    DialFailed {
        key: PublicKey,
        reason: String,
    },
    /// The next bytes of the stream, cut anywhere.
    Received {
        connection: ConnectionId,
        bytes: Bytes,
    },
    Closed {
        connection: ConnectionId,
    },
    /// The DHT says that a core may be at this address. It has yet to prove that it is a member.
    FoundCore {
        key: PublicKey,
        address: String,
    },
    Synced {
        lane: SyncLane,
        result: io::Result<()>,
    },
    Request {
        id: RequestId,
        request: Request,
    },
    /// Nobody waits for the reply to this request any more, so the provider may leave it out.
    Abandon {
        id: RequestId,
    },
    /// Reply to the pending requests, write everything to disk, and then output [`Output::Stopped`].
    Stop,
}

#[derive(Debug)]
pub enum Output {
    /// Start one more attempt to reach `HOST:PORT`, beside any that are under way, and give it up after
    /// [`DIAL_TIMEOUT`]. The provider paces these, so that it notices the end of an outage without waiting for TCP.
    Dial {
        key: PublicKey,
        address: String,
    },
    /// The provider keeps what is unacknowledged on a connection below a few MiB. The peer must be able to read
    /// these bytes as soon as they arrive, without waiting for the next `Send`.
    Send {
        connection: ConnectionId,
        bytes: Bytes,
    },
    /// Try briefly to write what was sent, then drop the connection. No `Closed` is needed in return.
    Close {
        connection: ConnectionId,
    },
    Sync(SyncJob),
    Reply {
        id: RequestId,
        result: Result<Answer, Problem>,
    },
    /// A change to this core's share of the registry. It can be rebuilt, so the driver may keep it without syncing.
    Share {
        key: Vec<u8>,
        value: Option<Vec<u8>>,
    },
    /// Every other core that is a member, with its addresses. The DHT serves these and no others.
    Cores(Vec<(PublicKey, Vec<String>)>),
    /// The API's tokens: at the start, and before the reply to each change.
    Tokens(TokenTable),
    /// This provider is a member of a network: at the start, or once its invite is redeemed.
    Admitted,
    /// The provider cannot go on, for this reason.
    Fatal(String),
    Stopped,
}

/// The outputs that the driver has yet to poll, oldest first.
#[derive(Default)]
pub(crate) struct Outputs(VecDeque<Output>);

impl Outputs {
    pub(crate) fn push(&mut self, output: Output) {
        self.0.push_back(output);
    }

    pub(crate) fn extend(&mut self, outputs: impl IntoIterator<Item = Output>) {
        self.0.extend(outputs);
    }

    pub(crate) fn reply(&mut self, id: RequestId, result: Result<Answer, Problem>) {
        self.push(Output::Reply { id, result });
    }

    pub(crate) fn pop(&mut self) -> Option<Output> {
        self.0.pop_front()
    }
}

/// Long enough for the five round trips of a handshake on a satellite or a congested cellular link.
pub const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
