//! Internal to Hourglass: a node's config, data directory and wiring.
//!
//! [`run`] drives one [`hourglass_provider::Provider`] and takes no protocol decisions. The provider, its connections
//! and its API share one thread, so a reading is handed between threads only to be synced or, in a large body, decoded.
//! Each connector of the config has a thread of its own.

#[cfg(test)]
mod api_tests;
mod config;
mod connectors;
mod driver;
mod node;
mod storage;

pub use config::{Config, ConfigError, NodeOptions, check_config};
pub use connectors::{CircuitSettings, CircuitSource};
pub use node::run;
pub use storage::salvage;
