//! This provider's connections to other providers: dialing, the handshake, and sending and receiving on each link.
//!
//! An edge has at most one link, to its home core. A core is linked to every other core and to its own edges.

mod dialer;
mod handshake;
mod links;
mod status;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::time::Duration;

use hourglass_link::{Lane, Link, LinkError};
use hourglass_model::ProviderName;
use hourglass_model::time::{Now, Time};
use hourglass_services::flow::FlowMessage;

use self::dialer::Dialer;
pub(crate) use self::handshake::{Authenticated, Handshake, Progress};
use self::links::{Connection, Links};
use self::status::Refusals;
use crate::driver::{ConnectionId, Output, Outputs, PublicKey};
use crate::membership::{Directory, Membership, REVOCATIONS_PER_MESSAGE, Revocation};
use crate::settings::Role;
use crate::wire::{Control, Message, Rejection};

/// Collecting the round trips visits every link, so the manager gets them at most this often.
const ROUND_TRIPS_LIFETIME: Duration = Duration::from_secs(1);

/// An authenticated member at the other end of a connection.
#[derive(Clone)]
pub(crate) struct Peer {
    pub(crate) name: ProviderName,
    pub(crate) role: Role,
    pub(crate) key: PublicKey,
    pub(crate) connection: ConnectionId,
    pub(crate) instance: u64,
    /// False for an older release, which does not know `Revocations`, `FailingDisk` or `ReachesEveryCore`.
    pub(crate) keeps_revocations: bool,
    pub(crate) knows_summaries: bool,
}

/// The destinations whose next hop may have changed.
#[derive(Default)]
pub(crate) struct StaleRoutes {
    pub(crate) all: bool,
    pub(crate) edges: BTreeSet<ProviderName>,
}

impl StaleRoutes {
    pub(crate) fn is_empty(&self) -> bool {
        !self.all && self.edges.is_empty()
    }
}

/// A method that may close a link returns the [`Peer`] that was lost, and the caller must tell the rest of the node.
/// An id of a connection that is already closed is ignored, since the driver may still have inputs queued for it.
pub(crate) struct Peers {
    is_core: bool,
    /// What our greeting says about how long we may be away.
    max_disconnect: Duration,
    links: Links,
    dialer: Dialer,
    refusals: Refusals,
    stale_routes: StaleRoutes,
    /// When the manager last got the round trips. A change of links clears it.
    round_trips_taken_at: Option<Time>,
}

impl Peers {
    pub(crate) fn new(role: Role, max_disconnect: Duration, seed: u64) -> Peers {
        Peers {
            is_core: role == Role::Core,
            max_disconnect,
            links: Links::default(),
            dialer: Dialer::new(role == Role::Edge, seed),
            refusals: Refusals::default(),
            stale_routes: StaleRoutes { all: true, edges: BTreeSet::new() },
            round_trips_taken_at: None,
        }
    }

    pub(crate) fn get(&self, name: &ProviderName) -> Option<&Peer> {
        self.links.to(name)?.peer()
    }

    /// Every linked peer, in the order of their names.
    pub(crate) fn all(&self) -> impl ExactSizeIterator<Item = &Peer> {
        self.links.peers()
    }

    pub(crate) fn link_to(&self, name: &ProviderName) -> Option<(ConnectionId, &Link)> {
        let connection = self.links.to(name)?;
        Some((connection.peer()?.connection, &connection.link))
    }

    /// When an open connection was opened, and its peer if the handshake is over.
    pub(crate) fn connection(&self, id: ConnectionId) -> Option<(Time, Option<&Peer>)> {
        self.links.get(id).map(|connection| (connection.opened, connection.peer()))
    }

    pub(crate) fn handshaking(&self) -> Vec<ConnectionId> {
        self.links.handshaking().map(|(id, _)| id).collect()
    }

    /// Sets the cores that may be dialed, with their addresses.
    pub(crate) fn set_cores(&mut self, now: Time, cores: &[(PublicKey, Vec<String>)]) {
        self.dialer.set_cores(now, cores);
    }

    /// Starts the search of an edge that has no link.
    pub(crate) fn seek_home(&mut self, now: Time, preferred: Option<PublicKey>) {
        self.dialer.seek(now, preferred);
    }

    pub(crate) fn dial(&mut self, now: Time, outputs: &mut Outputs) {
        let is_greeting = |key| self.links.handshaking().any(|(_, it)| it.key == key && it.dialed.is_some());
        for (key, address) in self.dialer.due(now, is_greeting) {
            outputs.push(Output::Dial { key, address });
        }
    }

    pub(crate) fn on_dial_answered(&mut self, now: Time, key: PublicKey, took: Duration) {
        self.dialer.on_answer(now, key, took);
    }

    pub(crate) fn on_dial_failed(&mut self, key: PublicKey, reason: String, directory: &Directory) {
        if self.dialer.on_failure(key, reason.clone()) {
            tracing::info!(core = directory.name_of(key), reason, "cannot reach a core; still trying");
        }
    }

    /// Takes an address from the DHT, unless the key is known to belong to an edge or to a revoked core.
    pub(crate) fn on_found_core(&mut self, now: Time, key: PublicKey, address: String, membership: &Membership) {
        let may_be_core = membership.directory().with_key(key).all(|member| member.is_live_core());
        if self.is_core && key != membership.key() && may_be_core && membership.has_joined() {
            self.dialer.hint(now, key, address);
        }
    }

    pub(crate) fn receive(&mut self, id: ConnectionId, bytes: &[u8], now: Time) {
        self.links.receive(id, bytes, now);
    }

    /// When bytes last came over a member's last link, if that has closed.
    pub(crate) fn last_received(&self, key: PublicKey) -> Option<Time> {
        self.links.last_received(key)
    }

    /// The next whole message that has arrived on a connection, with its times converted to our clock.
    pub(crate) fn next_message(&mut self, id: ConnectionId, now: Now) -> Result<Option<Message>, LinkError> {
        let Some(connection) = self.links.get_mut(id) else { return Ok(None) };
        let Some(bytes) = connection.link.next_message(now.time)? else { return Ok(None) };
        let mut message = Message::from_bytes(&bytes)?;
        if let Some(birth) = message.birth_mut() {
            birth.arrive(&connection.link, now);
        }
        Ok(Some(message))
    }

    pub(crate) fn expect_alerts(&mut self, peer: &Peer) {
        self.links.get_mut(peer.connection).expect("the peer is linked").link.expect_alerts();
    }

    /// Like the other ways to send, this drops the message if there is no link to `to`.
    pub(crate) fn send(&mut self, to: &ProviderName, control: Control) {
        if let Some(id) = self.links.id_of(to) {
            self.send_on(id, control);
        }
    }

    fn send_on(&mut self, id: ConnectionId, control: Control) {
        self.links.send(id, control.lane(), Message::Control(control));
    }

    pub(crate) fn send_flow(&mut self, to: &ProviderName, lane: Lane, message: FlowMessage) {
        if let Some(id) = self.links.id_of(to) {
            self.links.send(id, lane, Message::Flow(message));
        }
    }

    pub(crate) fn send_receipt(&mut self, to: &ProviderName, message: FlowMessage) {
        if let Some(id) = self.links.id_of(to) {
            self.links.send_receipt(id, message);
        }
    }

    /// Sends each linked peer the message that `message_for` makes for it, if any.
    pub(crate) fn broadcast(&mut self, message_for: impl Fn(&Peer) -> Option<Control>) {
        let messages = Vec::from_iter(self.all().filter_map(|peer| Some((peer.connection, message_for(peer)?))));
        for (id, control) in messages {
            self.send_on(id, control);
        }
    }

    /// Sends revocations to each peer that keeps them and that `is_recipient` accepts.
    pub(crate) fn send_revocations(&mut self, revocations: &[Revocation], is_recipient: impl Fn(&Peer) -> bool) {
        for page in revocations.chunks(REVOCATIONS_PER_MESSAGE) {
            self.broadcast(|peer| {
                (peer.keeps_revocations && is_recipient(peer)).then(|| Control::Revocations(page.to_vec()))
            });
        }
    }

    pub(crate) fn send_revocations_to(&mut self, peer: &Peer, revocations: &[Revocation]) {
        for page in revocations.chunks(REVOCATIONS_PER_MESSAGE) {
            self.send_on(peer.connection, Control::Revocations(page.to_vec()));
        }
    }

    /// The connections to [`transmit`](Self::transmit) on.
    pub(crate) fn take_dirty(&mut self, now: Time) -> BTreeSet<ConnectionId> {
        self.links.take_dirty(now)
    }

    #[must_use]
    pub(crate) fn transmit(
        &mut self,
        id: ConnectionId,
        now: Time,
        directory: &Directory,
        outputs: &mut Outputs,
    ) -> Option<Peer> {
        match self.links.transmit(now, id) {
            Ok(sends) => {
                outputs.extend(sends);
                None
            }
            Err(error) => self.fail(id, &error, now, directory, outputs),
        }
    }

    /// Makes an authenticated connection the link to its peer. Any old link to that peer must be closed first.
    pub(crate) fn admit(&mut self, peer: &Peer, now: Time) {
        let connection = self.links.admit(peer.clone());
        tracing::info!(peer = %peer.name, "connected");
        if peer.role == Role::Core {
            self.dialer.on_link_up(now, peer.key, connection.dialed.as_ref());
        }
        self.refusals.on_link_up(peer);
        self.on_link_changed(peer);
    }

    #[must_use]
    pub(crate) fn close(
        &mut self,
        id: ConnectionId,
        reason: &dyn Display,
        now: Time,
        outputs: &mut Outputs,
    ) -> Option<Peer> {
        let connection = self.links.remove(now, id)?;
        outputs.push(Output::Close { connection: id });
        let peer = connection.peer()?.clone();
        tracing::info!(peer = %peer.name, "disconnected: {reason}");
        self.dialer.on_link_down(now, peer.key);
        self.on_link_changed(&peer);
        Some(peer)
    }

    /// Closes a connection on which the link protocol has failed.
    #[must_use]
    pub(crate) fn fail(
        &mut self,
        id: ConnectionId,
        error: &LinkError,
        now: Time,
        directory: &Directory,
        outputs: &mut Outputs,
    ) -> Option<Peer> {
        let connection = self.links.get(id)?;
        let key = connection.key;
        let we_dialed = connection.dialed.is_some();
        if !matches!(error, LinkError::Silent(_)) && !self.refusals.is_incompatible(key) {
            tracing::warn!(peer = directory.name_of(key), "dropping a connection: {error}");
        }
        if let LinkError::Version { .. } = error {
            // The peer learns our version from the first bytes that we send.
            outputs.extend(self.links.transmit(now, id).unwrap_or_default());
            match directory.name_of(key) {
                Some(name) => self.refusals.note_incompatible(key, format!("cannot link to `{name}`: {error}"), now),
                None if we_dialed => _ = self.refusals.note_refused(&format!("cannot link to a core: {error}")),
                None => {}
            }
            if we_dialed {
                self.dialer.on_refusal(now, key);
            }
        }
        self.close(id, error, now, outputs)
    }

    /// Tells the other end why it is refused, and closes the connection.
    #[must_use]
    pub(crate) fn refuse(
        &mut self,
        id: ConnectionId,
        reason: &str,
        is_permanent: bool,
        now: Time,
        directory: &Directory,
        outputs: &mut Outputs,
    ) -> Option<Peer> {
        tracing::warn!("turned a peer away: {reason}");
        let key = self.links.get(id)?.key;
        let revocation = directory.with_key(key).find(|member| member.is_revoked()).cloned();
        self.send_on(id, Control::Refuse(Box::new(Rejection { reason: reason.to_owned(), is_permanent, revocation })));
        self.transmit(id, now, directory, outputs).or_else(|| self.close(id, &reason, now, outputs))
    }

    /// The key at the other end, if a refusal on this connection should be believed. It should not if it comes from an
    /// edge, or from an unauthenticated peer that dialed us: neither may decide what our owner is told.
    pub(crate) fn key_of_refusing_core(&self, id: ConnectionId) -> Option<PublicKey> {
        let is_believed = |connection: &&Connection| match connection.peer() {
            Some(peer) => peer.role == Role::Core,
            None => connection.dialed.is_some(),
        };
        self.links.get(id).filter(is_believed).map(|connection| connection.key)
    }

    /// Closes every connection without reporting the lost peers, so that consumers hear of a disconnection only if it
    /// outlasts a restart.
    pub(crate) fn close_all(&mut self, now: Time, outputs: &mut Outputs) {
        for connection in self.links.ids() {
            self.links.remove(now, connection);
            outputs.push(Output::Close { connection });
        }
    }

    fn on_link_changed(&mut self, peer: &Peer) {
        self.round_trips_taken_at = None;
        match peer.role {
            Role::Core => self.stale_routes.all = true,
            // No route to another provider leads through an edge.
            Role::Edge => self.on_edge_moved(peer.name.clone()),
        }
    }

    pub(crate) fn on_edge_moved(&mut self, edge: ProviderName) {
        self.stale_routes.edges.insert(edge);
    }

    pub(crate) fn has_stale_routes(&self) -> bool {
        !self.stale_routes.is_empty()
    }

    pub(crate) fn take_stale_routes(&mut self) -> StaleRoutes {
        std::mem::take(&mut self.stale_routes)
    }

    /// The round trip to each linked core, and to each linked edge too if `with_edges`, in microseconds.
    pub(crate) fn round_trips(&self, with_edges: bool) -> BTreeMap<ProviderName, u32> {
        let peers = self.all().filter(|peer| with_edges || peer.role == Role::Core);
        let round_trips = peers.filter_map(|peer| {
            let round_trip = self.links.get(peer.connection)?.link.round_trip()?;
            Some((peer.name.clone(), u32::try_from(round_trip.as_micros()).unwrap_or(u32::MAX)))
        });
        round_trips.collect()
    }

    /// All round trips, unless the result of an earlier call is still fresh.
    pub(crate) fn take_fresh_round_trips(&mut self, now: Time) -> Option<BTreeMap<ProviderName, u32>> {
        if self.round_trips_taken_at.is_some_and(|at| now.since(at) < ROUND_TRIPS_LIFETIME) {
            return None;
        }
        self.round_trips_taken_at = Some(now);
        Some(self.round_trips(true))
    }

    /// `is_start_ready` is [`Starts::is_ready`](crate::starts::Starts::is_ready).
    pub(crate) fn deadline(&self, is_start_ready: bool) -> Time {
        let handshakes = self.links.handshaking().map(|(_, it)| handshake::due_at(self, it, is_start_ready));
        handshakes.fold(self.links.deadline().min(self.dialer.deadline()), Time::min)
    }

    pub(crate) fn check_invariants(&self) {
        self.links.check_invariants();
        if !self.is_core {
            assert!(self.all().len() <= 1, "an edge has more than one link");
            assert!(self.all().all(|peer| peer.role == Role::Core), "an edge is linked to another edge");
        }
    }
}
