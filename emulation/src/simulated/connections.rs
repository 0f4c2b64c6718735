//! Connections between virtual machines: dialing, carrying bytes, and closing.

use std::time::Duration;

use bytes::Bytes;
use hourglass_provider::{ConnectionId, DIAL_TIMEOUT, Input, PublicKey, Role};

use super::{Scheduled, World};
use crate::network::{HostId, StreamId};

/// The size of each handshake message: TCP's, then the protocol negotiation's, then Noise's.
const HANDSHAKE: [usize; 6] = [8, 8, 70, 230, 230, 50];
/// The index of the first handshake message that carries data from the listener.
const FIRST_ANSWER: usize = 3;
/// Noise's length and tag, and a yamux header.
const FRAMING_BYTES: usize = 30;
/// How long a kernel goes on trying to deliver for a socket that was closed.
const LINGER: Duration = Duration::from_secs(30);
/// How long packets that left a machine before its power failed may still arrive.
const IN_FLIGHT: Duration = Duration::from_secs(1);

/// One host's end of a connection.
pub(super) struct End {
    host: HostId,
    peer: HostId,
    other: ConnectionId,
    outward: StreamId,
    /// The key and the address that this end dialed. `None` at the listener.
    dialed: Option<(PublicKey, String)>,
    /// The host's provider has been told of the connection.
    is_open: bool,
    has_sent: bool,
    /// When the last handshake message arrived.
    last_step_at: Duration,
}

pub(super) struct Parcel {
    to: ConnectionId,
    content: Content,
}

enum Content {
    /// The dialer's first message.
    Syn(ConnectionId),
    Handshake(usize),
    Bytes(Bytes),
    Close,
}

pub(super) fn address_of(name: &str) -> String {
    format!("{name}:16800")
}

impl World {
    pub(super) fn dial(&mut self, host: HostId, key: PublicKey, address: String) {
        let Some(&peer) = self.ids.get(address.split(':').next().unwrap_or_default()) else {
            return self.give(host, Input::DialFailed { key, reason: "no such host".to_owned() });
        };
        let near = ConnectionId(self.number());
        let far = ConnectionId(self.number());
        self.add_end(near, far, host, peer, Some((key, address)));
        self.send(near, HANDSHAKE[0], Content::Syn(near));
    }

    fn add_end(
        &mut self,
        id: ConnectionId,
        other: ConnectionId,
        host: HostId,
        peer: HostId,
        dialed: Option<(PublicKey, String)>,
    ) {
        let outward = self.network.open(host, peer);
        self.ends.insert(
            id,
            End { host, peer, other, outward, dialed, is_open: false, has_sent: false, last_step_at: self.now },
        );
        self.schedule(DIAL_TIMEOUT, Scheduled::HandshakeDue(id));
    }

    fn send(&mut self, from: ConnectionId, length: usize, content: Content) {
        if let Some(end) = self.ends.get(&from) {
            self.network.send(self.now, end.outward, length, Parcel { to: end.other, content });
        }
    }

    pub(super) fn carry(&mut self, from: ConnectionId, mut bytes: Bytes) {
        if let Some(end) = self.ends.get_mut(&from).filter(|end| !end.has_sent) {
            end.has_sent = true;
            // Rewrite the hello in both directions, so that a host which pretends to run another release refuses the
            // same peers as that release would.
            let own = &self.hosts[end.host].poses_as;
            let peers = &self.hosts[end.peer].poses_as;
            if let Some(formats) = own.as_ref().or(peers.as_ref()).filter(|_| own != peers) {
                bytes = [&[*formats.end(), *formats.start()], &bytes[2..]].concat().into();
            }
        }
        self.send(from, bytes.len() + FRAMING_BYTES, Content::Bytes(bytes));
    }

    pub(super) fn close(&mut self, id: ConnectionId) {
        self.send(id, 0, Content::Close);
        if let Some(end) = self.ends.remove(&id) {
            // A dial that was given up is not tried again.
            let is_dial = end.dialed.is_some() && !end.is_open;
            self.schedule(if is_dial { Duration::ZERO } else { LINGER }, Scheduled::Forget(end.outward));
        }
    }

    pub(super) fn land(&mut self, stream: StreamId, Parcel { to, content }: Parcel) {
        match (content, self.ends.get(&to)) {
            (Content::Syn(dialer), _) => self.on_syn(to, dialer),
            (Content::Handshake(step), Some(_)) => self.shake_hands(to, step),
            (Content::Bytes(bytes), Some(end)) => self.give(end.host, Input::Received { connection: to, bytes }),
            (Content::Close, _) => {
                self.network.close(stream);
                self.abort(to, "connection refused");
            }
            (_, None) => {}
        }
    }

    fn on_syn(&mut self, id: ConnectionId, dialer: ConnectionId) {
        let Some(&End { host: peer, peer: host, dialed: Some((key, _)), .. }) = self.ends.get(&dialer) else { return };
        let listener = &self.hosts[host];
        if !listener.has_power {
            return;
        }
        let listens = listener.provider.as_ref().is_some_and(|provider| provider.role() == Role::Core);
        let is_welcome = listens && listener.public_key() == key;
        self.add_end(id, dialer, host, peer, None);
        if is_welcome { self.shake_hands(id, 0) } else { self.close(id) }
    }

    fn shake_hands(&mut self, id: ConnectionId, step: usize) {
        if let Some(length) = HANDSHAKE.get(step + 1) {
            self.send(id, *length, Content::Handshake(step + 1));
        }
        if let Some(End { host, dialed: Some((key, _)), last_step_at, .. }) = self.ends.get_mut(&id) {
            let host = *host;
            let key = *key;
            let took = self.now - *last_step_at;
            *last_step_at = self.now;
            if step == FIRST_ANSWER {
                self.give(host, Input::DialAnswered { key, took });
            }
        }
        if let Some(end) = self.ends.get_mut(&id).filter(|_| step + 2 >= HANDSHAKE.len()) {
            end.is_open = true;
            let (key, dialed) = match end.dialed.clone() {
                Some((key, address)) => (key, Some(address)),
                None => (self.hosts[end.peer].public_key(), None),
            };
            let host = end.host;
            self.give(host, Input::Connected { connection: id, key, dialed });
        }
    }

    pub(super) fn time_out(&mut self, id: ConnectionId) {
        if self.ends.get(&id).is_some_and(|end| !end.is_open) {
            self.abort(id, "timed out");
        }
    }

    fn abort(&mut self, id: ConnectionId, reason: &str) {
        let Some(end) = self.ends.remove(&id) else { return };
        self.network.close(end.outward);
        match end.dialed {
            _ if end.is_open => self.give(end.host, Input::Closed { connection: id }),
            Some((key, _)) => self.give(end.host, Input::DialFailed { key, reason: reason.to_owned() }),
            None => {}
        }
    }

    /// Closes a host's connections. The peers are told only if the host still has power.
    pub(super) fn close_ends_of(&mut self, host: HostId) {
        for id in Vec::from_iter(self.ends.iter().filter(|(_, end)| end.host == host).map(|(id, _)| *id)) {
            if self.hosts[host].has_power {
                self.close(id);
            } else if let Some(end) = self.ends.remove(&id) {
                self.schedule(IN_FLIGHT, Scheduled::Forget(end.outward));
            }
        }
    }
}
