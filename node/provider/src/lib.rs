//! Internal to Hourglass: one provider as a state machine. Nothing here is promised to other programs; use
//! `hourglass-client`.
//!
//! A [`Provider`] is a service layer, a registry and a circuit manager, with membership and the links between
//! providers. It is told the time, given a seed and a disk, and hands back what to send. The daemon drives it with real
//! sockets and files; the emulator drives the same code with neither.

pub mod api;
mod clock;
mod dialer;
mod discards;
mod links;
mod membership;
mod node;
mod pressure;
mod provider;
mod random;
mod rejected;
mod rollbacks;
mod seam;
mod settings;
mod starts;
mod tokens;
mod wire;

pub use membership::{Invite, InviteError, public_key};
pub use pressure::time_left;
pub use provider::Provider;
pub use seam::{Clocks, ConnectionId, DIAL_TIMEOUT, Input, Output, PublicKey, RequestId};
pub use settings::{Addresses, Hosting, ITEM_LIMIT_CEILING, ModuleSenders, Resources, Role, Settings, StartError};
pub use tokens::{Scope, TokenTable};
