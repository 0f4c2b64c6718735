//! Internal to Hourglass: one provider as a state machine. Nothing here is promised to other programs; use
//! `hourglass-client`.
//!
//! A [`Provider`] is a service layer, a registry and a circuit manager, with membership and the links between
//! providers. It is told the time, given a seed and a disk, and hands back what to send. The daemon drives it with real
//! sockets and files; the emulator drives the same code with neither. To follow a request or a message through it,
//! start in `node/mod.rs`.

pub mod api;
mod clock;
mod deferred;
mod discards;
mod driver;
mod fleet;
mod health;
mod hosting;
mod members;
mod membership;
mod node;
mod outbox;
mod peers;
mod pressure;
mod provider;
mod proxy_health;
mod random;
mod rejected;
mod requests;
mod rollbacks;
mod settings;
mod starts;
mod status;
#[cfg(test)]
mod testing;
mod tokens;
mod views;
mod waiting;
mod wire;

pub use driver::{Clocks, ConnectionId, DIAL_TIMEOUT, Input, Output, PublicKey, RequestId};
pub use membership::{Invite, InviteError, public_key};
pub use pressure::time_left;
pub use provider::Provider;
pub use settings::{Addresses, Hosting, ITEM_LIMIT_CEILING, ModuleSenders, Resources, Role, Settings, StartError};
pub use tokens::{Scope, Ticket, TokenTable};

/// `check_invariants` looks at no more entries of a table than this, so that a turn of a large emulation stays cheap.
const CHECKED_ENTRIES: usize = 32;
