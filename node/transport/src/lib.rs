//! Internal to Hourglass: a provider's network, on libp2p. It provides authenticated byte streams to peers, and a DHT
//! among the cores.
//!
//! One task drives the swarm, and one for each connection moves its bytes, so data never passes through the swarm.
//! A connection's inputs come in order: `Connected`, any number of `Received`, and `Closed` unless we closed it.

mod addressing;
mod detours;
mod dht;
mod gate;
mod links;
mod pings;
mod pipe;
mod records;
mod socket;
mod swarm_driver;
#[cfg(test)]
mod tests;
mod transport;

use std::io;

use bytes::Bytes;
use hourglass_provider::{ConnectionId, Input, PublicKey};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};

pub use self::detours::Detours;
use self::pipe::Pipes;
use self::swarm_driver::SwarmDriver;

/// Dials wait here only until the swarm's task next runs, so this is far more than one turn asks for.
const QUEUED_DIALS: usize = 1024;

/// The other cores, each with its addresses.
type Cores = Vec<(PublicKey, Vec<String>)>;

/// The driver's end of the network. No call waits, and dropping it closes every socket.
pub struct Network {
    dials: mpsc::Sender<(PublicKey, String)>,
    cores: watch::Sender<Cores>,
    pipes: Pipes,
}

impl Network {
    /// Every event of the network goes to `inputs`. An edge has no `listener`.
    pub fn start(
        secret_key: [u8; 32],
        listener: Option<TcpListener>,
        detours: Detours,
        inputs: mpsc::Sender<Input>,
    ) -> io::Result<Network> {
        let (dials, dial_queue) = mpsc::channel(QUEUED_DIALS);
        let (cores, core_changes) = watch::channel(Cores::new());
        let pipes = Pipes::default();
        let swarm_driver = SwarmDriver::new(secret_key, listener, detours, pipes.clone(), inputs)?;
        tokio::spawn(swarm_driver.run(dial_queue, core_changes));
        Ok(Network { dials, cores, pipes })
    }

    /// A dial that cannot even be queued fails at once, with the input that says so.
    pub fn dial(&self, key: PublicKey, address: String) -> Option<Input> {
        let queued = self.dials.try_send((key, address));
        queued.err().map(|_| Input::DialFailed { key, reason: "too many dials are under way".into() })
    }

    pub fn send(&self, connection: ConnectionId, bytes: Bytes) {
        self.pipes.send(connection, bytes);
    }

    pub fn close(&self, connection: ConnectionId) {
        self.pipes.close(connection);
    }

    pub fn set_cores(&self, cores: Cores) {
        self.cores.send_replace(cores);
    }

    /// Gives every connection a moment to write its last bytes.
    pub async fn finish(self) {
        self.pipes.close_all().await;
    }
}
