//! Bridges: this node as a client of a broker that its owner runs. Each direction has a connection of its own, so that
//! a failure of one does not stop the other.

mod link;
mod read;
mod write;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use hourglass_hcdl::Circuit;
use hourglass_runtime::address::HostPort;
use tokio::task::JoinSet;
use tokio::time::timeout;

use self::link::Link;
use self::write::Writer;
use super::Shared;
use super::rules::Pattern;

/// The node does not wait longer than this for a bridge's circuit before it says that it is ready.
const CIRCUIT_WAIT: Duration = Duration::from_secs(3);

/// One direction of an `[[mqtt.bridge]]`.
#[derive(Clone, Debug)]
pub struct Bridge {
    pub name: String,
    pub broker: HostPort,
    pub client_id: Option<String>,
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub direction: Direction,
}

#[derive(Clone, Debug)]
pub enum Direction {
    Read(Vec<Pattern>),
    Write { circuit: Box<Circuit>, prefix: String },
}

/// Text that no log may show.
#[derive(Clone)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

pub(super) async fn start_all(shared: &Arc<Shared>, bridges: &[Bridge], tasks: &mut JoinSet<()>) {
    let mut writers = Vec::new();
    for bridge in bridges {
        let link = Link::new(shared.clone(), bridge.clone());
        match &bridge.direction {
            Direction::Read(filters) => drop(tasks.spawn(read::run(link, filters.clone()))),
            Direction::Write { circuit, prefix } => {
                let read_back = bridges.iter().filter(|other| other.broker == bridge.broker).flat_map(|other| {
                    if let Direction::Read(filters) = &other.direction { filters.clone() } else { Vec::new() }
                });
                writers.push(Writer::new(link, circuit, prefix, read_back.collect()));
            }
        }
    }
    let _ = timeout(CIRCUIT_WAIT, join_all(writers.iter_mut().map(Writer::open_circuit))).await;
    for writer in writers {
        drop(tasks.spawn(writer.run()));
    }
}
