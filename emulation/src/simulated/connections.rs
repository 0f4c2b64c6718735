//! Connections between virtual machines: dialing, carrying bytes, and closing.

use std::time::Duration;

use bytes::Bytes;
use hourglass_provider::{ConnectionId, DIAL_TIMEOUT, Input, PublicKey, Role};

use super::{Happening, World};
use crate::network::{HostId, StreamId};

/// The bytes of each crossing before the first message: TCP's, the protocol negotiation's and Noise's.
const HANDSHAKE: [usize; 6] = [8, 8, 70, 230, 230, 50];
/// The first that carries bytes from the listener.
const FIRST_ANSWER: usize = 3;
/// Noise's length and tag, and a yamux header.
const FRAMING_BYTES: usize = 30;
/// How long a kernel goes on trying to deliver for a socket that was closed.
const LINGER: Duration = Duration::from_secs(30);
/// What had left a machine before its power failed still arrives, but is not sent again for long.
const IN_FLIGHT: Duration = Duration::from_secs(1);

/// One host's end of a connection.
pub(super) struct End {
    host: HostId,
    peer: HostId,
    other: ConnectionId,
    outward: StreamId,
    /// Whom it dialed, and where.
    dialed: Option<(PublicKey, String)>,
    /// Its provider has been told of it.
    is_open: bool,
    has_spoken: bool,
    /// When the last crossing of its handshake arrived.
    last_crossing: Duration,
}

pub(super) struct Parcel {
    to: ConnectionId,
    content: Content,
}

enum Content {
    /// The dialer's first crossing.
    Knock(ConnectionId),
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
        let (near, far) = (ConnectionId(self.number()), ConnectionId(self.number()));
        self.add_end(near, far, host, peer, Some((key, address)));
        self.send(near, HANDSHAKE[0], Content::Knock(near));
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
            End { host, peer, other, outward, dialed, is_open: false, has_spoken: false, last_crossing: self.now },
        );
        self.schedule(DIAL_TIMEOUT, Happening::HandshakeDue(id));
    }

    fn send(&mut self, from: ConnectionId, length: usize, content: Content) {
        if let Some(end) = self.ends.get(&from) {
            self.network.send(self.now, end.outward, length, Parcel { to: end.other, content });
        }
    }

    pub(super) fn carry(&mut self, from: ConnectionId, mut bytes: Bytes) {
        if let Some(end) = self.ends.get_mut(&from).filter(|end| !end.has_spoken) {
            end.has_spoken = true;
            // Each end is shown the pose, so that the one that poses refuses whom a real release would.
            let (own, peers) = (&self.hosts[end.host].poses_as, &self.hosts[end.peer].poses_as);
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
            self.schedule(if is_dial { Duration::ZERO } else { LINGER }, Happening::Forget(end.outward));
        }
    }

    pub(super) fn land(&mut self, stream: StreamId, Parcel { to, content }: Parcel) {
        match (content, self.ends.get(&to)) {
            (Content::Knock(dialer), _) => self.answer_knock(to, dialer),
            (Content::Handshake(crossing), Some(_)) => self.shake_hands(to, crossing),
            (Content::Bytes(bytes), Some(end)) => self.give(end.host, Input::Received { connection: to, bytes }),
            (Content::Close, _) => {
                self.network.close(stream);
                self.break_off(to, "connection refused");
            }
            (_, None) => {}
        }
    }

    fn answer_knock(&mut self, id: ConnectionId, dialer: ConnectionId) {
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

    fn shake_hands(&mut self, id: ConnectionId, crossing: usize) {
        if let Some(length) = HANDSHAKE.get(crossing + 1) {
            self.send(id, *length, Content::Handshake(crossing + 1));
        }
        if let Some(End { host, dialed: Some((key, _)), last_crossing, .. }) = self.ends.get_mut(&id) {
            let (host, key, took) = (*host, *key, self.now - std::mem::replace(last_crossing, self.now));
            if crossing == FIRST_ANSWER {
                self.give(host, Input::DialAnswered { key, took });
            }
        }
        if let Some(end) = self.ends.get_mut(&id).filter(|_| crossing + 2 >= HANDSHAKE.len()) {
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
            self.break_off(id, "timed out");
        }
    }

    fn break_off(&mut self, id: ConnectionId, reason: &str) {
        let Some(end) = self.ends.remove(&id) else { return };
        self.network.close(end.outward);
        match end.dialed {
            _ if end.is_open => self.give(end.host, Input::Closed { connection: id }),
            Some((key, _)) => self.give(end.host, Input::DialFailed { key, reason: reason.to_owned() }),
            None => {}
        }
    }

    /// A kernel that still has power tells the peers.
    pub(super) fn close_ends_of(&mut self, host: HostId) {
        for id in Vec::from_iter(self.ends.iter().filter(|(_, end)| end.host == host).map(|(id, _)| *id)) {
            if self.hosts[host].has_power {
                self.close(id);
            } else if let Some(end) = self.ends.remove(&id) {
                self.schedule(IN_FLIGHT, Happening::Forget(end.outward));
            }
        }
    }
}
