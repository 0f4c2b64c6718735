//! Relays on loopback whose connections all cross one [`Network`], on the real clock and on one thread.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::{Events, Interest, Poll, Registry, Token, Waker};

use super::connection::{Connection, Packet, Route, Wire};
use super::{ANY_PORT, lock};
use crate::network::{HostId, Network};

/// As much as a node reads at once.
const BUFFER_BYTES: usize = 64 << 10;
const EVENTS_AT_ONCE: usize = 1024;
/// The relays have the tokens from 0, and connections those after them.
const STOP: Token = Token(usize::MAX);

/// Dropping it closes every port and connection.
pub(super) struct Fabric {
    state: Arc<Mutex<State>>,
    /// Each route, and where its relay listens.
    relays: Vec<(Route, SocketAddr)>,
    stop: Waker,
    thread: Option<JoinHandle<()>>,
}

struct State {
    origin: Instant,
    network: Network<Packet>,
    relays: Vec<(Route, TcpListener)>,
    connections: BTreeMap<Token, Connection>,
    next_token: usize,
    /// The hosts whose next data is to be damaged.
    to_corrupt: BTreeSet<HostId>,
}

impl Fabric {
    pub(super) fn start(network: Network<Packet>, routes: impl IntoIterator<Item = Route>) -> io::Result<Fabric> {
        let poll = Poll::new()?;
        let mut listeners = Vec::new();
        let mut relays = Vec::new();
        for route in routes {
            let mut listener = TcpListener::bind(ANY_PORT)?;
            poll.registry().register(&mut listener, Token(relays.len()), Interest::READABLE)?;
            relays.push((route, listener.local_addr()?));
            listeners.push((route, listener));
        }
        let state = State {
            origin: Instant::now(),
            network,
            relays: listeners,
            connections: BTreeMap::new(),
            next_token: relays.len(),
            to_corrupt: BTreeSet::new(),
        };
        let state = Arc::new(Mutex::new(state));
        let stop = Waker::new(poll.registry(), STOP)?;
        let shared = state.clone();
        let thread = thread::Builder::new().name("relays".into()).spawn(move || run(poll, &shared))?;
        Ok(Fabric { state, relays, stop, thread: Some(thread) })
    }

    /// The flags that make a node take its host's routes.
    pub(super) fn flags(&self, host: HostId) -> impl Iterator<Item = String> {
        let own = self.relays.iter().filter(move |(route, _)| route.from == host);
        own.map(|(route, relay)| format!("--dial-via={}={relay}", route.target))
    }

    /// The address of each route's relay.
    pub(super) fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.relays.iter().map(|(_, relay)| *relay)
    }

    /// Lends the network, with its time. The caller must not send on it, since the relay thread would not be woken.
    pub(super) fn network<T>(&self, with: impl FnOnce(&mut Network<Packet>, Duration) -> T) -> T {
        let state = &mut *lock(&self.state);
        with(&mut state.network, state.origin.elapsed())
    }

    /// Inverts the last byte of the next packet with data to arrive from a host.
    pub(super) fn corrupt(&self, sender: HostId) {
        lock(&self.state).to_corrupt.insert(sender);
    }

    pub(super) fn has_pending_corruption(&self) -> bool {
        !lock(&self.state).to_corrupt.is_empty()
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        if let (Ok(()), Some(thread)) = (self.stop.wake(), self.thread.take()) {
            let _ = thread.join();
        }
    }
}

fn run(mut poll: Poll, state: &Mutex<State>) {
    let mut events = Events::with_capacity(EVENTS_AT_ONCE);
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut wait = None;
    loop {
        match poll.poll(&mut events, wait) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => events.clear(),
            outcome => outcome.expect("waiting on our own descriptors fails only for a signal"),
        }
        if events.iter().any(|event| event.token() == STOP) {
            return;
        }
        wait = lock(state).turn(&events, poll.registry(), &mut buffer);
    }
}

impl State {
    /// Returns how long the thread can sleep if no socket becomes ready.
    fn turn(&mut self, events: &Events, registry: &Registry, buffer: &mut [u8]) -> Option<Duration> {
        let wire = &mut Wire { network: &mut self.network, registry, now: self.origin.elapsed() };
        let mut ready = BTreeSet::new();
        // What was due earlier takes its place in each queue before anything new.
        while let Some((_, packet)) = wire.network.poll(wire.now) {
            let Some(connection) = self.connections.get_mut(&packet.connection) else { continue };
            ready.insert(packet.connection);
            connection.receive(packet, wire, |sender, byte| {
                if self.to_corrupt.remove(&sender) {
                    *byte ^= 0xff;
                }
            });
        }
        for event in events {
            let token = event.token();
            if let Some((route, listener)) = self.relays.get(token.0) {
                // A dial that finds no descriptor free waits for the next dial, or is closed.
                while let Ok((dialer, _)) = listener.accept() {
                    let token = Token(self.next_token);
                    self.next_token += 1;
                    self.connections.extend(Connection::dial(dialer, token, *route, wire).map(|new| (token, new)));
                }
            } else if event.is_read_closed() && self.connections.get(&token).is_some_and(|it| !it.is_answered()) {
                // A dial that is given up is not tried again, and nobody hears of it.
                if let Some(dial) = self.connections.remove(&token) {
                    dial.end(wire.network);
                }
            } else {
                ready.insert(token);
            }
        }
        for token in ready {
            let Some(connection) = self.connections.get_mut(&token) else { continue };
            connection.pump(buffer, wire);
            if connection.is_over() {
                self.connections.remove(&token).expect("the connection was just pumped").end(wire.network);
            }
        }
        self.network.deadline().map(|deadline| deadline.saturating_sub(self.origin.elapsed()))
    }
}
