//! Kademlia among the cores, used only to find each other: it stores no records.
//!
//! Kademlia sees just the connections whose peer is a member core, so edges and strangers can ask it nothing and their
//! links carry none of its traffic. Its table holds only member cores, and it dials only those. Whatever else it hears
//! of is reported, and the provider decides whether to believe it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use either::Either;
use futures::FutureExt;
use hourglass_model::backoff::Backoff;
use hourglass_provider::PublicKey;
use libp2p::core::transport::PortUse;
use libp2p::core::{ConnectedPoint, Endpoint};
use libp2p::swarm::behaviour::{ConnectionClosed, ConnectionEstablished, DialFailure};
use libp2p::swarm::{
    ConnectionDenied, ConnectionId, DialError, FromSwarm, NetworkBehaviour, NotifyHandler, THandler, THandlerOutEvent,
    ToSwarm,
};
use libp2p::{Multiaddr, PeerId, StreamProtocol, kad};
use tokio::time::{Instant, Sleep, sleep};

use super::Cores;
use super::addressing::{host_and_port, multiaddr, peer_id, public_key};
use super::gate::{Gate, GateCommand, Kademlia};

const PROTOCOL: StreamProtocol = StreamProtocol::new("/hourglass/kad/1");
/// The delay before a walk after the set of cores has changed. It lets a burst of changes reach the other cores too.
const SETTLE: Duration = Duration::from_millis(200);
/// The wait between walks doubles from the first of these to the second, and starts again at each change.
const FIRST_INTERVAL: Duration = Duration::from_secs(1);
const LAST_INTERVAL: Duration = Duration::from_secs(300);
/// The longest wait for a walk while dials to some core are failing.
const SEARCH_INTERVAL: Duration = Duration::from_secs(5);
/// A bound on what one walk can report, whatever the other cores say.
const MAX_FINDINGS: usize = 1024;

type KademliaHeard = THandlerOutEvent<Kademlia>;

pub(super) struct Dht {
    kademlia: Kademlia,
    local: PeerId,
    cores: BTreeMap<PeerId, Vec<Multiaddr>>,
    /// Every connection of the swarm. Kademlia has been told of exactly those whose peer is in `cores`.
    connections: BTreeMap<PeerId, BTreeMap<ConnectionId, ConnectedPoint>>,
    /// The cores that dials have failed to reach since the last walk.
    missing: BTreeSet<PeerId>,
    /// What has been reported since the last walk began.
    findings: BTreeSet<(PeerId, String)>,
    next_walk: Pin<Box<Sleep>>,
    walk_interval: Backoff,
    actions: VecDeque<ToSwarm<Found, GateCommand>>,
}

/// A core's address that the provider did not give us.
#[derive(Debug)]
pub(super) struct Found {
    pub(super) key: PublicKey,
    pub(super) address: String,
}

impl Dht {
    pub(super) fn new(local: PeerId) -> Dht {
        let mut walk_interval = Backoff::new(FIRST_INTERVAL, LAST_INTERVAL);
        walk_interval.saturate();
        let mut config = kad::Config::new(PROTOCOL);
        config
            .set_kbucket_inserts(kad::BucketInserts::Manual)
            .set_record_filtering(kad::StoreInserts::FilterBoth)
            .set_periodic_bootstrap_interval(None)
            .set_replication_interval(None)
            .set_publication_interval(None)
            .set_provider_publication_interval(None);
        let mut kademlia = Kademlia::with_config(local, kad::store::MemoryStore::new(local), config);
        kademlia.set_mode(Some(kad::Mode::Server));
        Dht {
            kademlia,
            local,
            cores: BTreeMap::new(),
            connections: BTreeMap::new(),
            missing: BTreeSet::new(),
            findings: BTreeSet::new(),
            next_walk: Box::pin(sleep(LAST_INTERVAL)),
            walk_interval,
            actions: VecDeque::new(),
        }
    }

    pub(super) fn set_cores(&mut self, cores: &Cores) {
        let targets = |addresses: &[String]| addresses.iter().filter_map(|address| multiaddr(address)).collect();
        let cores = cores.iter().filter_map(|(key, addresses)| Some((peer_id(*key)?, targets(addresses)))).collect();
        let before = std::mem::replace(&mut self.cores, cores);
        if before == self.cores {
            return;
        }
        for peer in before.keys().filter(|peer| self.cores.get(peer) != before.get(peer)) {
            self.kademlia.remove_peer(peer);
        }
        let peers: Vec<PeerId> = self.connections.keys().copied().collect();
        for peer in peers {
            match (before.contains_key(&peer), self.cores.contains_key(&peer)) {
                (false, true) => self.admit(peer),
                (true, false) => self.expel(peer),
                _ => {}
            }
        }
        self.fill_table();
        self.walk_interval.reset();
        self.walk_within(SETTLE);
    }

    /// Asks soon whether a core that cannot be dialed has moved.
    pub(super) fn look_for(&mut self, peer: PeerId) {
        if self.cores.contains_key(&peer) {
            self.missing.insert(peer);
            self.walk_within(SEARCH_INTERVAL);
        }
    }

    fn walk_within(&mut self, wait: Duration) {
        let deadline = self.next_walk.deadline().min(Instant::now() + wait);
        self.next_walk.as_mut().reset(deadline);
    }

    /// Kademlia forgets an address that fails, but a core that was down comes back to it.
    fn fill_table(&mut self) {
        for (peer, addresses) in &self.cores {
            for address in addresses {
                self.kademlia.add_address(peer, address.clone());
            }
        }
    }

    fn walk(&mut self) {
        self.next_walk.as_mut().reset(self.walk_interval.schedule(Instant::now()));
        self.findings.clear();
        self.fill_table();
        // A walk that still waits for a dead core has nothing to add to this one.
        for mut query in self.kademlia.iter_queries_mut() {
            query.finish();
        }
        if self.kademlia.bootstrap().is_ok() {
            for peer in std::mem::take(&mut self.missing) {
                self.kademlia.get_closest_peers(peer);
            }
        }
    }

    /// Shows Kademlia the connections that a new core already has.
    fn admit(&mut self, peer: PeerId) {
        let connections = self.connections.get(&peer).cloned().unwrap_or_default();
        for (other_established, (&connection_id, endpoint)) in connections.iter().enumerate() {
            if let Some(handler) = self.handler(connection_id, peer, endpoint) {
                let event = GateCommand::Open(Box::new(handler));
                let handler = NotifyHandler::One(connection_id);
                self.actions.push_back(ToSwarm::NotifyHandler { peer_id: peer, handler, event });
            }
            self.kademlia.on_swarm_event(FromSwarm::ConnectionEstablished(ConnectionEstablished {
                peer_id: peer,
                connection_id,
                endpoint,
                failed_addresses: &[],
                other_established,
            }));
        }
    }

    /// Hides a former core's connections. They stay open, so that the provider can say why it closes them.
    fn expel(&mut self, peer: PeerId) {
        let connections = self.connections.get(&peer).into_iter().flat_map(|open| open.iter().enumerate().rev());
        for (remaining_established, (&connection_id, endpoint)) in connections {
            let closed =
                ConnectionClosed { peer_id: peer, connection_id, endpoint, cause: None, remaining_established };
            self.kademlia.on_swarm_event(FromSwarm::ConnectionClosed(closed));
        }
    }

    fn handler(&mut self, id: ConnectionId, peer: PeerId, endpoint: &ConnectedPoint) -> Option<THandler<Kademlia>> {
        match endpoint {
            _ if !self.cores.contains_key(&peer) => None,
            ConnectedPoint::Listener { local_addr, send_back_addr } => {
                self.kademlia.handle_established_inbound_connection(id, peer, local_addr, send_back_addr).ok()
            }
            ConnectedPoint::Dialer { address, role_override, port_use } => {
                self.kademlia.handle_established_outbound_connection(id, peer, address, *role_override, *port_use).ok()
            }
        }
    }

    /// Kademlia's own results name only the peers that it went on to reach, so addresses are taken from each answer.
    fn report(&mut self, heard_of: &kad::KadPeer) {
        let peer = heard_of.node_id;
        let Some(key) = public_key(peer).filter(|_| peer != self.local) else { return };
        let known: Vec<String> = self.cores.get(&peer).into_iter().flatten().filter_map(host_and_port).collect();
        for address in heard_of.multiaddrs.iter().filter_map(host_and_port) {
            if !known.contains(&address)
                && self.findings.len() < MAX_FINDINGS
                && self.findings.insert((peer, address.clone()))
            {
                self.actions.push_back(ToSwarm::GenerateEvent(Found { key, address }));
            }
        }
    }
}

impl NetworkBehaviour for Dht {
    type ConnectionHandler = Gate;
    type ToSwarm = Found;

    fn handle_established_inbound_connection(
        &mut self,
        connection: ConnectionId,
        peer: PeerId,
        local: &Multiaddr,
        remote: &Multiaddr,
    ) -> Result<Gate, ConnectionDenied> {
        let endpoint = ConnectedPoint::Listener { local_addr: local.clone(), send_back_addr: remote.clone() };
        Ok(Gate::new(self.handler(connection, peer, &endpoint)))
    }

    fn handle_pending_outbound_connection(
        &mut self,
        connection: ConnectionId,
        peer: Option<PeerId>,
        addresses: &[Multiaddr],
        role: Endpoint,
    ) -> Result<Vec<Multiaddr>, ConnectionDenied> {
        self.kademlia.handle_pending_outbound_connection(connection, peer, addresses, role)
    }

    fn handle_established_outbound_connection(
        &mut self,
        connection: ConnectionId,
        peer: PeerId,
        address: &Multiaddr,
        role_override: Endpoint,
        port_use: PortUse,
    ) -> Result<Gate, ConnectionDenied> {
        let endpoint = ConnectedPoint::Dialer { address: address.clone(), role_override, port_use };
        Ok(Gate::new(self.handler(connection, peer, &endpoint)))
    }

    fn on_swarm_event(&mut self, event: FromSwarm<'_>) {
        let peer = match event {
            FromSwarm::ConnectionEstablished(ConnectionEstablished { peer_id, connection_id, endpoint, .. }) => {
                self.connections.entry(peer_id).or_default().insert(connection_id, endpoint.clone());
                peer_id
            }
            FromSwarm::ConnectionClosed(ConnectionClosed { peer_id, connection_id, .. }) => {
                if self.connections.get_mut(&peer_id).is_some_and(|open| {
                    open.remove(&connection_id);
                    open.is_empty()
                }) {
                    self.connections.remove(&peer_id);
                }
                peer_id
            }
            // One failed dial of many says nothing about a peer that is connected.
            FromSwarm::DialFailure(DialFailure { peer_id: Some(peer), .. })
                if !self.connections.contains_key(&peer) =>
            {
                peer
            }
            _ => return,
        };
        if self.cores.contains_key(&peer) {
            self.kademlia.on_swarm_event(event);
        }
    }

    fn on_connection_handler_event(&mut self, peer: PeerId, connection: ConnectionId, event: THandlerOutEvent<Self>) {
        let Either::Left(event) = event;
        if !self.cores.contains_key(&peer) {
            return;
        }
        if let KademliaHeard::FindNodeRes { closer_peers, .. } = &event {
            for heard_of in closer_peers.iter() {
                self.report(heard_of);
            }
        }
        self.kademlia.on_connection_handler_event(peer, connection, event);
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<ToSwarm<Found, GateCommand>> {
        while self.next_walk.poll_unpin(cx).is_ready() {
            self.walk();
        }
        if let Some(action) = self.actions.pop_front() {
            return Poll::Ready(action);
        }
        loop {
            match std::task::ready!(self.kademlia.poll(cx)) {
                ToSwarm::NotifyHandler { peer_id, handler, event } if self.cores.contains_key(&peer_id) => {
                    let event = GateCommand::Pass(Box::new(event));
                    return Poll::Ready(ToSwarm::NotifyHandler { peer_id, handler, event });
                }
                ToSwarm::Dial { opts } => {
                    let peer_id = opts.get_peer_id();
                    let connection_id = opts.connection_id();
                    if peer_id.is_some_and(|peer| self.cores.contains_key(&peer)) {
                        return Poll::Ready(ToSwarm::Dial { opts });
                    }
                    let refusal = DialFailure { peer_id, error: &DialError::Aborted, connection_id };
                    self.kademlia.on_swarm_event(FromSwarm::DialFailure(refusal));
                }
                _ => {}
            }
        }
    }
}
