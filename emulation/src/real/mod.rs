//! Providers as real processes, and relays that stand in for the links between them.
//!
//! Everything is on loopback and needs no privileges. `--dial-via` gives each node a relay of its own for each core. So
//! a relay knows whose connection it carries, and one provider can be cut off while the others carry on.

mod backend;
mod connection;
mod fabric;
mod limits;
mod member;
mod node;
mod process;
mod processes;
mod relay;
mod threads;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use node::{Node, NodeError, peak_memory};
pub use processes::Processes;
pub use relay::{Direction, Relay};

const ANY_PORT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
/// The polling interval for what cannot be waited on, such as a log or a signal handler's flag.
const POLL: Duration = Duration::from_millis(10);

/// A panic is reported by its own thread, and must not keep the others from cleaning up.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
