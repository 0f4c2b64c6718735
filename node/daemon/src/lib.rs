//! Internal to Hourglass: a provider's real network, disk, clock, HTTP API and MQTT.
//!
//! [`run`] drives one [`hourglass_provider::Provider`] and takes no protocol decisions. The provider, its connections
//! and its API share one thread, so a reading is handed between threads only to be synced or, in a large body, decoded.

#[cfg(test)]
mod api_tests;
mod config;
mod driver;
mod mote;
mod node;
mod standing;
mod storage;

pub use config::{Config, ConfigError, check_config};
pub use mote::{MoteSettings, SimulatedPort, run_mote_proxy};
pub use node::run;
pub use standing::{
    BOOKMARK_FAILS, CircuitText, OPEN_FAILS, OPEN_WORKS, POST_FAILS, POST_WORKS, follow_parent, is_standing,
    webhook_url,
};
pub use storage::salvage;
