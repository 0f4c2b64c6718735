//! Internal to Hourglass: the circuit manager. Nothing here is promised to other programs; use `hourglass-client`.
//!
//! The manager realizes a circuit from the registry, has each provider on it set up its fragment, starts it, and ends
//! it when its lease lapses. The manager never touches an item, and items keep flowing while it is unreachable.
//!
//! To set a circuit up, it looks up the producers and assigns the hosts. Each sink opens its flows with no credit and
//! reports, and then the manager starts the circuit.
//!
//! # Where to start reading
//!
//! [`Manager`] routes each call to one circuit, and carries out the actions that the circuit returns. A circuit
//! (`circuit/`) is a state machine that passes results between these owners of its state:
//!
//! | Owner | State | Reads |
//! |---|---|---|
//! | `Layout` | The plan, the flows that run along it, and who may read each stage | |
//! | `Versions` | The plan's version, from which fencing tokens are drawn | |
//! | `Searches` | What the registry has found for each producer and operator element | |
//! | `Hosts` | What each host has been sent, and what it last reported | |
//! | `Surveys` | The capacity and measurements that providers replied with | |
//! | `Ending` | How far a circuit with `until` is towards completion | |
//! | `Recovery` | What a manager that was restored from a backup is waiting for | |
//! | `Coverage` | The producers that a query may lack | `Searches` |
//! | `Migration` | The move of one stage to another host | `Layout`, `Hosts` |
//! | `Rebalancer` | When to review the placement, and the moves that a review chose | `Layout`, `Hosts`, `Surveys` |
//! | `Setup` | The phase, from the request to the start | `Layout`, `Hosts`, `Surveys`, `Searches` |
//!
//! Only the circuit changes an owner. The other modules hold no state: `plan` and `placer` decide where stages run,
//! `assignment` builds what hosts are sent, `record` is the form on disk, and `view` is what applications are shown.

mod assignment;
mod circuit;
mod coverage;
mod ending;
mod hosts;
mod layout;
mod manager;
mod migration;
mod need;
mod orders;
pub mod placement;
mod placer;
mod plan;
mod rebalancer;
mod record;
mod recovery;
mod searches;
mod setup;
mod surveys;
mod terms;
#[cfg(test)]
mod testing;
mod versions;
mod view;

use bytes::Bytes;
use hourglass_model::time::Now;
use hourglass_model::{CircuitId, ProviderName};
use hourglass_registry::Registry;
use hourglass_storage::Storage;

pub use manager::Manager;
pub use migration::MoveError;
pub use orders::{Assignment, HostError, LaterHost, Order, PeerRoundTrips, Report, Survey, SurveyReply};
pub use plan::Compiled;
pub use setup::SetupError;
pub use view::{CircuitReport, LinkReport, Placement, Progress};

/// The prefix of the names of the circuits that run a provider's exported views.
pub const VIEW_CIRCUITS: &str = "$view/";

/// What a manager needs to know about the network. Its provider implements this.
pub trait Network {
    /// The provider that listens at `HOST:PORT`.
    fn provider_at(&self, address: &str) -> Option<ProviderName>;
    /// Stays true for a core that has been revoked.
    fn is_core(&self, provider: &ProviderName) -> bool;
    fn is_revoked(&self, provider: &ProviderName) -> bool;
    fn cores(&self) -> Vec<ProviderName>;
    /// The parent that a core has named.
    fn parent_of(&self, core: &ProviderName) -> Option<ProviderName>;
    /// This provider's home core, if this provider is an edge.
    fn home(&self) -> Option<ProviderName>;
    /// Signs with this provider's key. The same bytes always give the same signature.
    fn sign(&self, bytes: &[u8]) -> Bytes;
}

/// The rest of the provider, lent for one call.
pub struct Context<'a> {
    pub now: Now,
    pub storage: &'a mut Storage,
    pub registry: &'a mut Registry,
    pub network: &'a dyn Network,
}

/// What the manager asks of its provider, or tells it.
#[derive(Debug)]
pub enum Event {
    /// Send this order. It may be lost: assignments are resent, and other orders are repeated when the host next checks
    /// whether the circuit is alive.
    Order { to: ProviderName, order: Order },
    /// A new circuit was written to the open commit group. A gap that its consumer must see from the start has to be
    /// written to the same group.
    Recorded(CircuitId),
    /// A circuit is running, or its set-up has failed and been undone.
    SetUp { circuit: CircuitId, result: Result<(), SetupError> },
    /// A circuit with `until` has delivered everything in its range.
    Completed(CircuitId),
    /// A circuit's assignments are held back because the disk is failing. Repeated for as long as the disk fails.
    AwaitsDisk,
    /// This provider was restored from a backup that predates a move, or that may predate a producer which it cannot
    /// find again.
    RolledBack(CircuitId),
    /// The outcome of a move that an application asked for.
    Moved { circuit: CircuitId, result: Result<(), MoveError> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CircuitState {
    SettingUp,
    Running,
    Complete,
    Lapsed,
}
