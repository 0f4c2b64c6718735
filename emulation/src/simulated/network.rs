//! Connections between virtual machines.

use std::time::Duration;

use bytes::Bytes;
use hourglass_provider::{ConnectionId, DIAL_TIMEOUT, Input, PublicKey, Role, public_key};

use super::{HappeningKind, World};

/// TCP, protocol negotiation and Noise take this many crossings before the first message.
const HANDSHAKE_CROSSINGS: u32 = 6;

/// One host's end of a connection.
pub(super) struct End {
    host: String,
    other: ConnectionId,
    /// Something that this end sent was lost, so nothing after it can arrive.
    broken: bool,
    /// Nothing overtakes what was sent before it, though the delay may have changed since.
    clear_at: Duration,
}

pub(super) fn address_of(name: &str) -> String {
    format!("{name}:16800")
}

impl World {
    /// How long a packet takes, if it arrives.
    fn delay(&self, from: &str, to: &str) -> Option<Duration> {
        let (from, to) = (self.hosts.get(from)?, self.hosts.get(to)?);
        (from.can_send && to.can_receive).then(|| from.latency + to.latency)
    }

    pub(super) fn dial(&mut self, from: &str, key: PublicKey, address: String) {
        let to = address.split(':').next().unwrap_or_default().to_owned();
        let fail = |reason: &str| HappeningKind::Input(Input::DialFailed { key, reason: reason.to_owned() });
        let Some(delay) = self.delay(from, &to).filter(|_| self.delay(&to, from).is_some()) else {
            return self.schedule(from, DIAL_TIMEOUT, fail("timed out"));
        };
        let listener = &self.hosts[&to];
        let listens = listener.provider.as_ref().is_some_and(|provider| provider.role() == Role::Core);
        if !listens || public_key(&listener.secret_key) != key {
            return self.schedule(from, 2 * delay, fail("connection refused"));
        }
        let (near, far) = (ConnectionId(self.number()), ConnectionId(self.number()));
        let (handshake, dialer) = (HANDSHAKE_CROSSINGS * delay, public_key(&self.hosts[from].secret_key));
        for (connection, other, host, key, dialed) in
            [(far, near, &*to, dialer, None), (near, far, from, key, Some(address))]
        {
            self.ends.insert(
                connection,
                End { host: host.to_owned(), other, broken: false, clear_at: self.now + handshake },
            );
            self.schedule(host, handshake, HappeningKind::Input(Input::Connected { connection, key, dialed }));
        }
    }

    /// Sends bytes from one end, or with `None` closes it.
    pub(super) fn carry(&mut self, from: ConnectionId, bytes: Option<Bytes>) {
        let Some(mut end) = self.ends.remove(&from) else { return };
        let (connection, stays_open) = (end.other, bytes.is_some());
        let to = self.ends.get(&connection).map(|other| other.host.clone());
        match to.and_then(|to| Some((self.delay(&end.host, &to).filter(|_| !end.broken)?, to))) {
            Some((delay, to)) => {
                end.clear_at = end.clear_at.max(self.now + delay);
                let input = bytes.map_or(Input::Closed { connection }, |bytes| Input::Received { connection, bytes });
                self.schedule(&to, end.clear_at - self.now, HappeningKind::Input(input));
            }
            None => end.broken = true,
        }
        if stays_open {
            self.ends.insert(from, end);
        }
    }

    pub(super) fn close_ends_of(&mut self, name: &str, tell_peers: bool) {
        for connection in self.ends.iter().filter(|(_, end)| end.host == name).map(|(id, _)| *id).collect::<Vec<_>>() {
            if tell_peers {
                self.carry(connection, None);
            }
            self.ends.remove(&connection);
        }
    }
}
