//! Turns a connection with a proven key into a link with a member.
//!
//! The dialer sends `Hello` with its chain of grants, or with an invite. The core replies with `Welcome` and its own
//! chain, or with `Refuse`.

use std::time::Duration;

use hourglass_model::time::{Now, Time};
use hourglass_model::{ProviderName, excerpt};
use hourglass_registry::Core;
use hourglass_storage::Storage;

use super::links::{Connection, Phase};
use super::{Peer, Peers};
use crate::driver::{ConnectionId, Output, Outputs, PublicKey};
use crate::membership::{AuthError, Grant, Joined, Membership, Secret};
use crate::settings::Role;
use crate::starts::Starts;
use crate::wire::{Control, Greeting, Rejection};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: usize = 512;
/// When the network returns, an edge's home answers within one retry of the dialer. Another core waits that long.
const HOME_HEAD_START: Duration = Duration::from_millis(500);
/// When a second connection claims to be a linked member, the old link gets this long, plus three of its round trips,
/// to show that it is alive.
const PROBE_TIMEOUT: Duration = Duration::from_millis(400);
/// If two cores dial each other within this time, both keep the connection from the core whose name sorts first.
const SIMULTANEOUS_DIAL: Duration = Duration::from_secs(1);
const MAX_REASON_BYTES: usize = 400;

/// What the handshake borrows for one step. It closes only connections that are not links yet.
pub(crate) struct Handshake<'a> {
    pub(crate) peers: &'a mut Peers,
    pub(crate) membership: &'a mut Membership,
    pub(crate) starts: &'a Starts,
    /// A core's part of the registry, which knows where each edge is connected.
    pub(crate) registry: Option<&'a Core>,
    pub(crate) storage: &'a mut Storage,
    pub(crate) outputs: &'a mut Outputs,
    pub(crate) now: Now,
}

/// A finished handshake. The caller closes any old link to the peer, and then calls [`Peers::admit`].
pub(crate) struct Authenticated {
    pub(crate) peer: Peer,
    pub(crate) greeting: Box<Greeting>,
}

pub(crate) enum Progress {
    Authenticated(Authenticated),
    /// The peer's invite was redeemed. The caller calls [`Handshake::welcome`] once that is on disk, since otherwise a
    /// crash could let a second key use the same invite.
    Redeemed {
        greeting: Box<Greeting>,
        grant: Grant,
    },
}

/// When a connection's handshake next needs [`Handshake::on_timer`].
pub(super) fn due_at(peers: &Peers, connection: &Connection, is_start_ready: bool) -> Time {
    match connection.phase() {
        Phase::Standby { until } if may_say_hello(peers, is_start_ready) => *until,
        Phase::Contending { until, .. } => *until,
        _ => connection.opened + HANDSHAKE_TIMEOUT,
    }
}

/// An edge greets one core at a time, or two cores would each become its home. It also waits until the record of its
/// own start is on disk.
fn may_say_hello(peers: &Peers, is_start_ready: bool) -> bool {
    peers.is_core || (is_start_ready && awaiting_welcome(peers).next().is_none())
}

fn awaiting_welcome(peers: &Peers) -> impl Iterator<Item = &Connection> {
    peers.links.handshaking().map(|(_, it)| it).filter(|it| matches!(it.phase(), Phase::AwaitingWelcome))
}

impl Handshake<'_> {
    pub(crate) fn on_connected(&mut self, id: ConnectionId, key: PublicKey, dialed: Option<String>) {
        let is_wanted = match dialed {
            None => self.peers.is_core && self.membership.has_joined(),
            Some(_) if !self.dialed_to(key).is_empty() => false,
            Some(_) if self.peers.is_core => self.peers.all().all(|peer| peer.key != key),
            Some(_) => self.peers.all().len() == 0,
        };
        if !is_wanted || key == self.membership.key() {
            return self.outputs.push(Output::Close { connection: id });
        }
        if self.peers.links.handshaking().len() >= MAX_HANDSHAKES {
            self.abandon(self.peers.handshaking()[0], "too many connections are in their handshake");
        }
        let prefers_home = self.membership.home_member().is_some_and(|it| it.is_live_core() && it.grant.key != key);
        let until = self.now.time + if prefers_home { HOME_HEAD_START } else { Duration::ZERO };
        let phase = if dialed.is_some() { Phase::Standby { until } } else { Phase::AwaitingHello };
        self.peers.links.open(self.now.time, id, key, dialed, phase);
    }

    /// The connections that we dialed to `key`, and that are still in their handshake.
    fn dialed_to(&self, key: PublicKey) -> Vec<ConnectionId> {
        let dialed = self.peers.links.handshaking().filter(|(_, it)| it.key == key && it.dialed.is_some());
        dialed.map(|(id, _)| id).collect()
    }

    /// Takes the step that a connection is due for, if any.
    pub(crate) fn on_timer(&mut self, id: ConnectionId) -> Option<Authenticated> {
        let connection = self.peers.links.get(id)?;
        let is_start_ready = self.starts.is_ready(self.storage);
        let is_due = due_at(self.peers, connection, is_start_ready) <= self.now.time;
        match connection.phase() {
            Phase::Standby { .. } if !self.peers.is_core && self.peers.all().len() > 0 => {
                self.abandon(id, "another core answered first");
            }
            Phase::Standby { .. } if is_due && may_say_hello(self.peers, is_start_ready) => {
                let greeting = self.greeting(connection.key);
                self.peers.send_on(id, Control::Hello(Box::new(greeting)));
                self.peers.links.set_phase(id, Phase::AwaitingWelcome);
            }
            Phase::Contending { greeting, since, .. } => {
                let old = greeting.chain.last().and_then(|grant| self.peers.links.to(&grant.name));
                if let Some(alive) = old.filter(|old| old.link.has_answered_since(*since)).and_then(Connection::peer) {
                    self.refuse_duplicate(id, &alive.clone(), "this core");
                } else if is_due || old.is_none() {
                    let Phase::Contending { greeting, .. } = self.peers.links.set_phase(id, Phase::AwaitingHello)
                    else {
                        unreachable!("the phase was just matched")
                    };
                    return self.welcome(id, greeting, None);
                }
            }
            _ if is_due => self.abandon(id, "the handshake timed out"),
            _ => {}
        }
        None
    }

    fn greeting(&self, peer: PublicKey) -> Greeting {
        let identity = self.membership.identity();
        Greeting {
            network: self.membership.network(),
            chain: identity.chain().to_vec(),
            invite: identity.pending_invite().map(|invite| (invite.name, invite.secret)),
            instance: self.membership.instance(),
            start: self.starts.current(self.storage),
            your_starts: Some(Starts::of_peer(peer, self.storage)),
            you_replace_member: false,
            knows_summaries: true,
            wall: self.now.wall,
            max_disconnect: self.peers.max_disconnect,
            revocations: Some(self.membership.revocation_digests(peer)),
            is_revoked: self.membership.knows_itself_revoked(),
        }
    }

    pub(crate) fn on_hello(&mut self, id: ConnectionId, greeting: Box<Greeting>) -> Option<Progress> {
        let connection = self.peers.links.get(id)?;
        let key = connection.key;
        if !matches!(connection.phase(), Phase::AwaitingHello) {
            self.abandon(id, "it sent an unexpected hello");
            return None;
        }
        if greeting.network != self.membership.network() {
            self.refuse(id, "this core belongs to another network", true);
            return None;
        }
        if let Some(invite) = &greeting.invite {
            let grant = self.redeem(id, key, invite)?;
            return Some(Progress::Redeemed { greeting, grant });
        }
        let peer = self.authenticate(id, key, &greeting.chain, &greeting)?;
        if greeting.is_revoked
            && let Some(grant) = greeting.chain.last()
            && self.membership.accept_self_revocation(grant, self.storage)
        {
            let signed = self.membership.sign_revocations(None, self.storage);
            self.peers.send_revocations(&signed, |_| true);
            self.refuse(id, &AuthError::Revoked(peer.name).to_string(), true);
            return None;
        }
        if let Some(home) = self.registry.and_then(|core| core.home_of_duplicate(&peer.name, peer.instance)) {
            self.refuse_duplicate(id, &peer, &format!("`{home}`"));
            return None;
        }
        let old = self.peers.links.id_of(&peer.name).and_then(|old| self.peers.links.get_mut(old));
        if let Some(old) = old.filter(|old| old.key == key && old.peer().is_some_and(|it| it.instance != peer.instance))
        {
            // Either the peer has restarted and its old link is dead, or two copies of it are running.
            old.link.probe(self.now.time);
            let until = self.now.time + PROBE_TIMEOUT + old.link.round_trip().unwrap_or_default() * 3;
            self.peers.links.set_phase(id, Phase::Contending { greeting, since: self.now.time, until });
            return None;
        }
        if self.prefers_own_dial(&peer) {
            self.abandon(id, "we dialed it at the same moment");
            return None;
        }
        self.welcome(id, greeting, None).map(Progress::Authenticated)
    }

    /// Refuses the connection if its invite cannot be redeemed.
    fn redeem(&mut self, id: ConnectionId, key: PublicKey, (name, secret): &(ProviderName, Secret)) -> Option<Grant> {
        self.peers.links.set_phase(id, Phase::Joining);
        if self.storage.is_failing() {
            self.refuse(id, "this core's disk is full or failing, so it can admit nobody just now", false);
            return None;
        }
        let redeemed = self.membership.redeem(name, secret, key, self.now.wall, self.storage);
        redeemed.map_err(|reason| self.refuse(id, &format!("{reason}; ask a core for a fresh invite"), true)).ok()
    }

    fn prefers_own_dial(&self, peer: &Peer) -> bool {
        let is_simultaneous = |ours: &Connection| {
            let window = SIMULTANEOUS_DIAL + ours.link.round_trip().unwrap_or_default() * 2;
            ours.key == peer.key && ours.dialed.is_some() && self.now.time.since(ours.opened) < window
        };
        *self.membership.name() < peer.name
            && awaiting_welcome(self.peers).chain(self.peers.links.to(&peer.name)).any(is_simultaneous)
    }

    /// Refuses the connection if `chain` does not prove that `key` is a member's.
    fn authenticate(&mut self, id: ConnectionId, key: PublicKey, chain: &[Grant], greeting: &Greeting) -> Option<Peer> {
        match self.membership.authenticate(key, chain, self.storage) {
            Ok(Grant { name, role, .. }) => {
                let keeps_revocations = greeting.revocations.is_some();
                Some(Peer {
                    name,
                    role,
                    key,
                    connection: id,
                    instance: greeting.instance,
                    keeps_revocations,
                    knows_summaries: greeting.knows_summaries,
                })
            }
            Err(reason) => {
                self.refuse(id, &reason, true);
                None
            }
        }
    }

    /// Replies to a hello. `grant` is the one that the peer's invite was redeemed for.
    pub(crate) fn welcome(
        &mut self,
        id: ConnectionId,
        greeting: Box<Greeting>,
        grant: Option<Grant>,
    ) -> Option<Authenticated> {
        let key = self.peers.links.get(id)?.key;
        // The peer is authenticated again, because it may have been revoked while it waited.
        let chain = grant.as_ref().map_or(&greeting.chain[..], std::slice::from_ref);
        let peer = self.authenticate(id, key, chain, &greeting)?;
        for ours in self.dialed_to(key) {
            self.abandon(ours, "it dialed us at the same moment");
        }
        let you_replace_member = grant.is_some() && self.membership.invite_replaces_member(&peer.name, self.storage);
        let reply = Greeting { you_replace_member, ..self.greeting(key) };
        self.peers.send_on(id, Control::Welcome(Box::new(reply), grant));
        Some(Authenticated { peer, greeting })
    }

    /// Takes the grant in a welcome, if we expect a welcome and have an invite from that core. Call this before
    /// [`on_welcome`](Self::on_welcome), which needs the core to be a known member.
    pub(crate) fn join(&mut self, id: ConnectionId, greeting: &Greeting, grant: Grant) -> Option<Joined> {
        let key = self.peers.links.get(id).filter(|it| matches!(it.phase(), Phase::AwaitingWelcome))?.key;
        self.membership.join(key, &greeting.chain, grant, greeting.you_replace_member, self.storage)
    }

    pub(crate) fn on_welcome(&mut self, id: ConnectionId, greeting: Box<Greeting>) -> Option<Authenticated> {
        let connection = self.peers.links.get(id)?;
        let key = connection.key;
        if !matches!(connection.phase(), Phase::AwaitingWelcome) {
            self.abandon(id, "it sent an unexpected welcome");
            return None;
        }
        match self.authenticate(id, key, &greeting.chain, &greeting) {
            Some(peer) if peer.role == Role::Core => return Some(Authenticated { peer, greeting }),
            Some(_) => self.abandon(id, "it is not a core"),
            None => self.peers.dialer.on_refusal(self.now.time, key),
        }
        None
    }

    /// Handles the refusal of the core with `key`, whose connection is already closed.
    pub(crate) fn on_refused(&mut self, key: PublicKey, rejection: Rejection) {
        let Rejection { reason, is_permanent, revocation } = rejection;
        if let Some(record) = revocation {
            self.membership.accept_own_revocation(key, record, self.storage);
        }
        let reason = reason.split(char::is_control).map(str::trim).collect::<Vec<_>>().join(" ");
        let reason = if reason.len() > MAX_REASON_BYTES { excerpt(&reason).to_string() } else { reason };
        if is_permanent && self.membership.identity().pending_invite().is_some_and(|invite| invite.issuer == key) {
            return self.outputs.push(Output::Fatal(format!("the invite was refused: {reason}")));
        }
        self.peers.dialer.on_refusal(self.now.time, key);
        let core = self.membership.directory().name_of(key).map_or("a core".to_owned(), |name| format!("`{name}`"));
        let warning = format!("{core} turned this provider away: {reason}");
        if self.peers.refusals.note_refused(&warning) {
            tracing::error!("{warning}");
        }
    }

    /// `place` names the core to which the first copy is connected.
    fn refuse_duplicate(&mut self, id: ConnectionId, peer: &Peer, place: &str) {
        self.peers.refusals.note_duplicate(peer.name.clone(), self.now.time);
        let reason = format!(
            "another running copy of `{}` is connected to {place}; this one keeps its items, and is let in once that \
             one stops",
            peer.name
        );
        self.refuse(id, &reason, false);
    }

    fn refuse(&mut self, id: ConnectionId, reason: &str, is_permanent: bool) {
        let directory = self.membership.directory();
        let lost = self.peers.refuse(id, reason, is_permanent, self.now.time, directory, self.outputs);
        assert!(lost.is_none(), "the handshake closed a link");
    }

    fn abandon(&mut self, id: ConnectionId, reason: &str) {
        tracing::debug!(connection = id.0, "abandoned a handshake: {reason}");
        let lost = self.peers.close(id, &reason, self.now.time, self.outputs);
        assert!(lost.is_none(), "the handshake closed a link");
    }
}
