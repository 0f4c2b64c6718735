//! The table of connections: those still in their handshake, and the one link to each connected member.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use hourglass_link::{Lane, Link, LinkError, LinkStart, PartialMessage};
use hourglass_model::ProviderName;
use hourglass_model::time::Time;
use hourglass_model::timers::Timers;
use hourglass_services::flow::FlowMessage;

use super::Peer;
use crate::CHECKED_ENTRIES;
use crate::driver::{ConnectionId, Output, PublicKey};
use crate::wire::{Greeting, Message};

/// A peer whose link failed within this time gets more frequent heartbeats on its next link.
const RECENT_FAILURE: Duration = Duration::from_secs(5 * 60);
/// The limit on partly transferred messages that are kept for the next link. The newest is kept whatever its size.
const MAX_REMNANT_BYTES: usize = 16 << 20;

pub(super) struct Connection {
    pub(super) key: PublicKey,
    /// The address that we dialed, or `None` if the peer dialed us.
    pub(super) dialed: Option<String>,
    pub(super) opened: Time,
    pub(super) link: Link,
    phase: Phase,
    bytes: Traffic,
    last_received: Time,
    last_receipt: Option<FlowMessage>,
}

pub(super) enum Phase {
    /// We dialed, and have not yet said hello, because this edge prefers its home or is trying another connection.
    Standby {
        until: Time,
    },
    AwaitingWelcome,
    AwaitingHello,
    /// The member already has a link, which is being probed to see whether it is still alive.
    Contending {
        greeting: Box<Greeting>,
        since: Time,
        until: Time,
    },
    /// The peer's invite is redeemed, and the welcome waits until that is on disk.
    Joining,
    Linked(Peer),
}

#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    pub(super) sent: u64,
    pub(super) received: u64,
}

/// What is remembered of a peer's earlier links.
#[derive(Clone, Copy, Default)]
struct History {
    bytes: Traffic,
    round_trip: Option<Duration>,
    failed: Option<Time>,
    last_received: Time,
}

#[derive(Default)]
pub(super) struct Links {
    connections: BTreeMap<ConnectionId, Connection>,
    linked: BTreeMap<ProviderName, ConnectionId>,
    handshaking: BTreeSet<ConnectionId>,
    history: BTreeMap<PublicKey, History>,
    remnants: VecDeque<(PublicKey, PartialMessage)>,
    /// The connections that may have something to transmit.
    dirty: BTreeSet<ConnectionId>,
    timers: Timers<ConnectionId>,
}

impl Links {
    pub(super) fn open(&mut self, now: Time, id: ConnectionId, key: PublicKey, dialed: Option<String>, phase: Phase) {
        let failed = self.history.get(&key).and_then(|history| history.failed);
        let failed_recently = failed.is_some_and(|failed| now.since(failed) < RECENT_FAILURE);
        let link = Link::new(now, LinkStart { is_dialer: dialed.is_some(), failed_recently });
        let connection = Connection {
            key,
            dialed,
            opened: now,
            link,
            phase,
            bytes: Traffic::default(),
            last_received: now,
            last_receipt: None,
        };
        self.connections.insert(id, connection);
        self.handshaking.insert(id);
        self.dirty.insert(id);
    }

    /// Moves a connection to another phase of its handshake, and returns the phase that it was in.
    pub(super) fn set_phase(&mut self, id: ConnectionId, phase: Phase) -> Phase {
        assert!(self.handshaking.contains(&id) && !matches!(phase, Phase::Linked(_)));
        let connection = self.get_mut(id).expect("a connection in its handshake is open");
        std::mem::replace(&mut connection.phase, phase)
    }

    /// Ends a connection's handshake, and makes it the link to `peer`.
    pub(super) fn admit(&mut self, peer: Peer) -> &Connection {
        assert!(self.handshaking.remove(&peer.connection), "only a connection in its handshake is admitted");
        let replaced = self.linked.insert(peer.name.clone(), peer.connection);
        assert!(replaced.is_none(), "the old link to `{}` is closed first", peer.name);
        let connection = self.connections.get_mut(&peer.connection).expect("a connection in its handshake is open");
        let (own, others) = self.remnants.drain(..).partition::<VecDeque<_>, _>(|(key, _)| *key == connection.key);
        self.remnants = others;
        connection.link.admit(own.into_iter().map(|(_, remnant)| remnant).collect());
        connection.phase = Phase::Linked(peer);
        connection
    }

    pub(super) fn remove(&mut self, now: Time, id: ConnectionId) -> Option<Connection> {
        let mut connection = self.connections.remove(&id)?;
        self.handshaking.remove(&id);
        self.dirty.remove(&id);
        self.timers.cancel(&id);
        if let Phase::Linked(peer) = &connection.phase {
            self.linked.remove(&peer.name);
            let history = self.history.entry(connection.key).or_default();
            *history = History {
                bytes: history.bytes.plus(connection.bytes),
                round_trip: connection.link.round_trip(),
                failed: Some(now),
                last_received: connection.last_received,
            };
            self.remnants.extend(connection.link.take_partial_messages().into_iter().map(|it| (connection.key, it)));
            let mut bytes: usize = self.remnants.iter().map(|(_, remnant)| remnant.size()).sum();
            while bytes > MAX_REMNANT_BYTES && self.remnants.len() > 1 {
                let (_, oldest) = self.remnants.pop_front().expect("there is more than one");
                bytes -= oldest.size();
            }
        }
        Some(connection)
    }

    pub(super) fn get(&self, id: ConnectionId) -> Option<&Connection> {
        self.connections.get(&id)
    }

    /// Marks the connection as dirty.
    pub(super) fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        let connection = self.connections.get_mut(&id)?;
        self.dirty.insert(id);
        Some(connection)
    }

    pub(super) fn id_of(&self, name: &ProviderName) -> Option<ConnectionId> {
        self.linked.get(name).copied()
    }

    pub(super) fn to(&self, name: &ProviderName) -> Option<&Connection> {
        Some(&self.connections[&self.id_of(name)?])
    }

    pub(super) fn ids(&self) -> Vec<ConnectionId> {
        self.connections.keys().copied().collect()
    }

    pub(super) fn peers(&self) -> impl ExactSizeIterator<Item = &Peer> {
        self.linked.values().map(|id| self.connections[id].peer().expect("a linked connection has a peer"))
    }

    pub(super) fn handshaking(&self) -> impl ExactSizeIterator<Item = (ConnectionId, &Connection)> {
        self.handshaking.iter().map(|id| (*id, &self.connections[id]))
    }

    pub(super) fn receive(&mut self, id: ConnectionId, bytes: &[u8], now: Time) {
        if let Some(connection) = self.get_mut(id) {
            connection.last_received = now;
            connection.bytes.received += bytes.len() as u64;
            connection.link.receive(bytes);
        }
    }

    pub(super) fn send(&mut self, id: ConnectionId, lane: Lane, mut message: Message) {
        if let Some(connection) = self.get_mut(id) {
            if let Some(birth) = message.birth_mut() {
                birth.leave(&connection.link);
            }
            connection.link.send(lane, message.to_bytes());
        }
    }

    pub(super) fn send_receipt(&mut self, id: ConnectionId, mut acks: FlowMessage) {
        if let Some(connection) = self.get_mut(id) {
            if let Some(waiting) = connection.last_receipt.take()
                && connection.link.withdraw_receipt(Lane::Control)
            {
                acks = acks.after(waiting);
            }
            connection.link.send_receipt(Lane::Control, Message::Flow(acks.clone()).to_bytes());
            connection.last_receipt = Some(acks);
        }
    }

    /// The connections that are dirty, or whose timer has fired.
    pub(super) fn take_dirty(&mut self, now: Time) -> BTreeSet<ConnectionId> {
        self.dirty.extend(self.timers.take_due(now));
        std::mem::take(&mut self.dirty)
    }

    pub(super) fn transmit(&mut self, now: Time, id: ConnectionId) -> Result<Vec<Output>, LinkError> {
        let Some(connection) = self.connections.get_mut(&id) else { return Ok(Vec::new()) };
        let pieces = connection.link.transmit(now)?;
        connection.bytes.sent += pieces.iter().map(|piece| piece.len() as u64).sum::<u64>();
        self.timers.schedule_by(&id, connection.link.deadline());
        Ok(pieces.into_iter().map(|piece| Output::Send { connection: id, bytes: piece.into() }).collect())
    }

    pub(super) fn deadline(&self) -> Time {
        if self.dirty.is_empty() { self.timers.deadline() } else { Time::ZERO }
    }

    pub(super) fn has_met(&self, key: PublicKey) -> bool {
        self.history.contains_key(&key)
    }

    pub(super) fn last_failure(&self, key: PublicKey) -> Option<Time> {
        self.history.get(&key)?.failed
    }

    pub(super) fn last_received(&self, key: PublicKey) -> Option<Time> {
        Some(self.history.get(&key)?.last_received)
    }

    /// The bytes exchanged with a member over all of its links, and the latest round trip to it.
    pub(super) fn statistics(&self, name: &ProviderName, key: PublicKey) -> (Traffic, Option<Duration>) {
        let History { bytes, round_trip, .. } = self.history.get(&key).copied().unwrap_or_default();
        match self.to(name) {
            Some(current) => (bytes.plus(current.bytes), current.link.round_trip().or(round_trip)),
            None => (bytes, round_trip),
        }
    }

    pub(super) fn check_invariants(&self) {
        assert_eq!(self.connections.len(), self.linked.len() + self.handshaking.len());
        for (id, connection) in self.connections.iter().take(CHECKED_ENTRIES) {
            match connection.peer() {
                Some(peer) => {
                    assert_eq!(self.id_of(&peer.name), Some(*id), "the link to `{}` is not indexed", peer.name);
                    assert!(peer.connection == *id && peer.key == connection.key);
                }
                None => assert!(self.handshaking.contains(id), "{id:?} is neither linked nor in its handshake"),
            }
        }
        assert!(self.dirty.iter().all(|id| self.connections.contains_key(id)), "a closed connection is dirty");
    }
}

impl Connection {
    pub(super) fn phase(&self) -> &Phase {
        &self.phase
    }

    pub(super) fn peer(&self) -> Option<&Peer> {
        if let Phase::Linked(peer) = &self.phase { Some(peer) } else { None }
    }
}

impl Traffic {
    fn plus(self, other: Traffic) -> Traffic {
        Traffic { sent: self.sent + other.sent, received: self.received + other.received }
    }
}
