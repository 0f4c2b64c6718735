//! The task that drives the swarm: it places dials, gives each new stream a pipe, and reports what comes of both.

use std::io;

use futures::StreamExt;
use hourglass_provider::{ConnectionId, Input, PublicKey};
use libp2p::core::upgrade::Version;
use libp2p::identity::Keypair;
use libp2p::swarm::{self, NetworkBehaviour, SwarmEvent};
use libp2p::{PeerId, Stream, Swarm};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::addressing::{multiaddr, peer_id, public_key};
use super::dht::{Dht, Found};
use super::links::{LinkEvent, Links};
use super::pipe::Pipes;
use super::{Cores, transport};
use crate::Detours;

pub(super) struct SwarmDriver {
    swarm: Swarm<Behaviour>,
    pipes: Pipes,
    /// Each task returns the id of the connection that should be closed.
    running: JoinSet<swarm::ConnectionId>,
    last_connection: u64,
    inputs: mpsc::Sender<Input>,
}

#[derive(NetworkBehaviour)]
struct Behaviour {
    links: Links,
    dht: Dht,
}

impl SwarmDriver {
    pub(super) fn new(
        secret_key: [u8; 32],
        listener: Option<TcpListener>,
        detours: Detours,
        pipes: Pipes,
        inputs: mpsc::Sender<Input>,
    ) -> io::Result<SwarmDriver> {
        let keys = Keypair::ed25519_from_bytes(secret_key).map_err(io::Error::other)?;
        let local = keys.public().to_peer_id();
        let config = swarm::Config::with_tokio_executor().with_substream_upgrade_protocol_override(Version::V1Lazy);
        let behaviour = Behaviour { links: Links::default(), dht: Dht::new(local) };
        let swarm = Swarm::new(transport::build(&keys, listener, detours, inputs.clone())?, behaviour, local, config);
        Ok(SwarmDriver { swarm, pipes, running: JoinSet::new(), last_connection: 0, inputs })
    }

    /// Runs until the [`Network`](super::Network) is dropped.
    pub(super) async fn run(
        mut self,
        mut dials: mpsc::Receiver<(PublicKey, String)>,
        mut cores: watch::Receiver<Cores>,
    ) {
        loop {
            tokio::select! {
                dial = dials.recv() => match dial {
                    Some((key, address)) => self.dial(key, address).await,
                    None => return,
                },
                Ok(()) = cores.changed() => self.swarm.behaviour_mut().dht.set_cores(&cores.borrow_and_update()),
                Some(Ok(connection)) = self.running.join_next() => drop(self.swarm.close_connection(connection)),
                event = self.swarm.select_next_some() => self.on_event(event).await,
            }
        }
    }

    async fn dial(&mut self, key: PublicKey, address: String) {
        let reason = match (peer_id(key), multiaddr(&address)) {
            (Some(peer), Some(target)) => return self.swarm.behaviour_mut().links.dial(peer, target, address),
            (None, _) => "its key is not an Ed25519 key".into(),
            (_, None) => format!("`{}` is not HOST:PORT", hourglass_model::excerpt(&address)),
        };
        self.report(Input::DialFailed { key, reason }).await;
    }

    async fn on_event(&mut self, event: SwarmEvent<BehaviourEvent>) {
        match event {
            SwarmEvent::Behaviour(BehaviourEvent::Links(LinkEvent::Opened { connection, peer, dialed, stream })) => {
                self.connect(connection, peer, dialed, *stream).await;
            }
            SwarmEvent::Behaviour(BehaviourEvent::Links(LinkEvent::DialFailed { peer, reason })) => {
                self.swarm.behaviour_mut().dht.look_for(peer);
                if let Some(key) = public_key(peer) {
                    self.report(Input::DialFailed { key, reason }).await;
                }
            }
            SwarmEvent::Behaviour(BehaviourEvent::Dht(Found { key, address })) => {
                self.report(Input::FoundCore { key, address }).await;
            }
            SwarmEvent::ListenerError { error, .. } => tracing::debug!("could not accept a peer: {error}"),
            _ => {}
        }
    }

    async fn connect(&mut self, socket: swarm::ConnectionId, peer: PeerId, dialed: Option<String>, stream: Stream) {
        let Some(key) = public_key(peer) else {
            self.swarm.close_connection(socket);
            return;
        };
        self.last_connection += 1;
        let connection = ConnectionId(self.last_connection);
        // The pipe accepts writes before the provider hears of the connection, and starts reading only afterwards.
        let pipe = self.pipes.open(connection, stream, self.inputs.clone());
        self.report(Input::Connected { connection, key, dialed }).await;
        self.running.spawn(async move {
            pipe.await;
            socket
        });
    }

    async fn report(&mut self, input: Input) {
        // The driver is gone only when the node is stopping.
        let _ = self.inputs.send(input).await;
    }
}
