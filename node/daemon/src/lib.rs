//! Internal to Hourglass: a provider's real network, disk, clock, HTTP API and MQTT.
//!
//! [`run`] drives one [`hourglass_provider::Provider`] and takes no protocol decisions. The provider, its connections
//! and its API share one thread, so a reading is handed between threads only to be synced or, in a large body, decoded.

mod config;
mod driver;
mod error;
mod handle;
mod http;
mod mote;
mod mqtt;
mod network;
mod node;
mod random;
mod resolver;
mod shutdown;
mod sockets;
mod standing;
mod storage;
mod timed;
mod tls;
mod unreported;

pub use config::{Config, ConfigError, check_config};
pub use error::NodeError;
pub use mote::{MoteSettings, SimulatedPort, run_mote_proxy};
pub use node::run;
pub use resolver::resolve_blocking;
pub use standing::{
    BOOKMARK_FAILS, CircuitText, OPEN_FAILS, OPEN_WORKS, POST_FAILS, POST_WORKS, follow_parent, is_standing,
    webhook_url,
};
pub use storage::salvage;
pub use unreported::{Report, Unreported};
