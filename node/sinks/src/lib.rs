//! Internal to Hourglass: the sinks that send what a circuit delivers to a webhook or print it.
//!
//! [`definition`] builds the circuit that a sink reads, in the same way for a command and for a node's config.

pub mod definition;
mod modules;
pub mod terminal;
pub mod text;
pub mod webhook;
