//! A provider's connections: those that are still strangers, and the one link that it has to each member.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use hourglass_link::{Lane, Link, LinkError, Outset, Remnant};
use hourglass_model::ProviderName;
use hourglass_model::time::Time;
use hourglass_model::timers::Timers;
use hourglass_services::flow::FlowMessage;

use crate::seam::{ConnectionId, Output, PublicKey};
use crate::settings::Role;
use crate::wire::{Greeting, Message};

/// A peer whose link failed within this time gets closer heartbeats on its next one.
const RECENT_FAILURE: Duration = Duration::from_secs(5 * 60);
/// What is kept of messages that dead links left unfinished. The newest is kept whatever its size.
const MAX_REMNANT_BYTES: usize = 16 << 20;

pub(crate) struct Connection {
    pub(crate) key: PublicKey,
    /// The address that we dialed, unless the peer dialed us.
    pub(crate) dialed: Option<String>,
    pub(crate) opened: Time,
    pub(crate) link: Link,
    pub(crate) stage: Stage,
    bytes: Traffic,
    last_receipt: Option<FlowMessage>,
}

pub(crate) enum Stage {
    /// We dialed, and have not yet said hello: an edge would rather have its home, or is trying another connection.
    Standby {
        until: Time,
    },
    AwaitingWelcome,
    AwaitingHello,
    /// Another connection has this identity, and is being asked whether it is still there.
    Contending {
        greeting: Box<Greeting>,
        since: Time,
        until: Time,
    },
    /// Its invite is being marked as used.
    Joining,
    Linked(Linked),
}

#[derive(Clone)]
pub(crate) struct Linked {
    pub(crate) name: ProviderName,
    pub(crate) role: Role,
    pub(crate) instance: u64,
    pub(crate) keeps_revocations: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Traffic {
    pub(crate) sent: u64,
    pub(crate) received: u64,
}

/// What is remembered of a peer's earlier links.
#[derive(Clone, Copy, Default)]
struct History {
    bytes: Traffic,
    round_trip: Option<Duration>,
    failed: Option<Time>,
}

#[derive(Default)]
pub(crate) struct Links {
    connections: BTreeMap<ConnectionId, Connection>,
    linked: BTreeMap<ProviderName, ConnectionId>,
    strangers: BTreeSet<ConnectionId>,
    history: BTreeMap<PublicKey, History>,
    remnants: VecDeque<(PublicKey, Remnant)>,
    /// Those that may have something to transmit.
    stirred: BTreeSet<ConnectionId>,
    timers: Timers<ConnectionId>,
}

impl Links {
    pub(crate) fn open(&mut self, now: Time, id: ConnectionId, key: PublicKey, dialed: Option<String>, stage: Stage) {
        let failed = self.history.get(&key).and_then(|history| history.failed);
        let is_watchful = failed.is_some_and(|failed| now.since(failed) < RECENT_FAILURE);
        let link = Link::new(now, Outset { is_dialer: dialed.is_some(), is_watchful });
        self.connections.insert(
            id,
            Connection { key, dialed, opened: now, link, stage, bytes: Traffic::default(), last_receipt: None },
        );
        self.strangers.insert(id);
        self.stirred.insert(id);
    }

    pub(crate) fn admit(&mut self, id: ConnectionId, linked: Linked) {
        if let Some(connection) = self.connections.get_mut(&id) {
            self.strangers.remove(&id);
            self.linked.insert(linked.name.clone(), id);
            let (own, others) = self.remnants.drain(..).partition::<VecDeque<_>, _>(|(key, _)| *key == connection.key);
            self.remnants = others;
            connection.link.admit(own.into_iter().map(|(_, remnant)| remnant).collect());
            connection.stage = Stage::Linked(linked);
        }
    }

    pub(crate) fn remove(&mut self, now: Time, id: ConnectionId) -> Option<Connection> {
        let mut connection = self.connections.remove(&id)?;
        self.strangers.remove(&id);
        self.stirred.remove(&id);
        self.timers.cancel(&id);
        if let Stage::Linked(linked) = &connection.stage {
            self.linked.remove(&linked.name);
            let history = self.history.entry(connection.key).or_default();
            *history = History {
                bytes: history.bytes.plus(connection.bytes),
                round_trip: connection.link.round_trip(),
                failed: Some(now),
            };
            self.remnants.extend(connection.link.leave_remnants().into_iter().map(|it| (connection.key, it)));
            let mut bytes: usize = self.remnants.iter().map(|(_, remnant)| remnant.size()).sum();
            while bytes > MAX_REMNANT_BYTES && self.remnants.len() > 1 {
                bytes -= self.remnants.pop_front().map_or(0, |(_, remnant)| remnant.size());
            }
        }
        Some(connection)
    }

    pub(crate) fn get(&self, id: ConnectionId) -> Option<&Connection> {
        self.connections.get(&id)
    }

    pub(crate) fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        let connection = self.connections.get_mut(&id)?;
        self.stirred.insert(id);
        Some(connection)
    }

    pub(crate) fn id_of(&self, name: &ProviderName) -> Option<ConnectionId> {
        self.linked.get(name).copied()
    }

    pub(crate) fn to(&self, name: &ProviderName) -> Option<&Connection> {
        self.get(self.id_of(name)?)
    }

    pub(crate) fn ids(&self) -> Vec<ConnectionId> {
        self.connections.keys().copied().collect()
    }

    pub(crate) fn linked(&self) -> impl Iterator<Item = &Linked> {
        self.linked.values().filter_map(|id| self.get(*id)?.linked())
    }

    pub(crate) fn strangers(&self) -> impl ExactSizeIterator<Item = (ConnectionId, &Connection)> {
        self.strangers.iter().map(|id| (*id, &self.connections[id]))
    }

    pub(crate) fn receive(&mut self, id: ConnectionId, bytes: &[u8]) {
        if let Some(connection) = self.get_mut(id) {
            connection.bytes.received += bytes.len() as u64;
            connection.link.receive(bytes);
        }
    }

    pub(crate) fn send(&mut self, id: ConnectionId, lane: Lane, mut message: Message) {
        if let Some(connection) = self.get_mut(id) {
            if let Some(birth) = message.birth_mut() {
                birth.leave(&connection.link);
            }
            connection.link.send(lane, message.to_bytes());
        }
    }

    pub(crate) fn send_receipt(&mut self, id: ConnectionId, mut acks: FlowMessage) {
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

    /// The connections that have been touched, or whose time has come.
    pub(crate) fn take_stirred(&mut self, now: Time) -> BTreeSet<ConnectionId> {
        self.stirred.extend(self.timers.take_due(now));
        std::mem::take(&mut self.stirred)
    }

    pub(crate) fn transmit(&mut self, now: Time, id: ConnectionId) -> Result<Vec<Output>, LinkError> {
        let Some(connection) = self.connections.get_mut(&id) else { return Ok(Vec::new()) };
        let pieces = connection.link.transmit(now)?;
        connection.bytes.sent += pieces.iter().map(|piece| piece.len() as u64).sum::<u64>();
        self.timers.ring_by(&id, connection.link.deadline());
        Ok(pieces.into_iter().map(|piece| Output::Send { connection: id, bytes: piece.into() }).collect())
    }

    pub(crate) fn deadline(&self) -> Time {
        if self.stirred.is_empty() { self.timers.deadline() } else { Time::ZERO }
    }

    pub(crate) fn has_met(&self, key: PublicKey) -> bool {
        self.history.contains_key(&key)
    }

    pub(crate) fn last_failure(&self, key: PublicKey) -> Option<Time> {
        self.history.get(&key)?.failed
    }

    /// A member's bytes over all of its links, and its latest round trip.
    pub(crate) fn measures(&self, name: &ProviderName, key: PublicKey) -> (Traffic, Option<Duration>) {
        let History { bytes, round_trip, .. } = self.history.get(&key).copied().unwrap_or_default();
        self.to(name).map_or((bytes, round_trip), |now| (bytes.plus(now.bytes), now.link.round_trip().or(round_trip)))
    }
}

impl Connection {
    pub(crate) fn linked(&self) -> Option<&Linked> {
        if let Stage::Linked(linked) = &self.stage { Some(linked) } else { None }
    }
}

impl Traffic {
    fn plus(self, other: Traffic) -> Traffic {
        Traffic { sent: self.sent + other.sent, received: self.received + other.received }
    }
}
