//! Providers as real processes, and relays that stand in for the links between them.
//!
//! Everything is on loopback and needs no privileges. Each link has a [`Relay`] of its own, which the dialing node is
//! told of with `--dial-via`, so that one edge can be cut off while the others carry on.

mod node;
mod process;
mod relay;
mod vitals;

pub use node::{Node, NodeError};
pub use relay::{Direction, Relay};
pub use vitals::{VitalsError, vital_signs};
