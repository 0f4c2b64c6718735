//! A provider's keys and `HOST:PORT` addresses, as libp2p writes them.

use std::net::{IpAddr, SocketAddr};

use hourglass_provider::PublicKey;
use libp2p::identity::{self, ed25519};
use libp2p::multiaddr::Protocol;
use libp2p::{Multiaddr, PeerId};

pub(super) fn peer_id(key: PublicKey) -> Option<PeerId> {
    let key = ed25519::PublicKey::try_from_bytes(&key.0).ok()?;
    Some(identity::PublicKey::from(key).to_peer_id())
}

/// An Ed25519 key is short enough that its peer id holds it whole, unhashed.
pub(super) fn public_key(peer: PeerId) -> Option<PublicKey> {
    let key = identity::PublicKey::try_decode_protobuf(peer.as_ref().digest()).ok()?;
    let is_whole = key.to_peer_id() == peer;
    Some(PublicKey(key.try_into_ed25519().ok().filter(|_| is_whole)?.to_bytes()))
}

pub(super) fn multiaddr(address: &str) -> Option<Multiaddr> {
    if let Ok(socket) = address.parse() {
        return Some(socket_multiaddr(socket));
    }
    let (host, port) = address.rsplit_once(':')?;
    Some(Multiaddr::from(Protocol::Dns(host.into())).with(Protocol::Tcp(port.parse().ok()?)))
}

pub(super) fn socket_multiaddr(socket: SocketAddr) -> Multiaddr {
    Multiaddr::from(socket.ip()).with(Protocol::Tcp(socket.port()))
}

pub(super) fn host_and_port(address: &Multiaddr) -> Option<String> {
    let mut parts = address.iter();
    let (host, Protocol::Tcp(port)) = (parts.next()?, parts.next()?) else {
        return None;
    };
    match host {
        Protocol::Ip4(ip) => Some(SocketAddr::new(IpAddr::V4(ip), port).to_string()),
        Protocol::Ip6(ip) => Some(SocketAddr::new(IpAddr::V6(ip), port).to_string()),
        Protocol::Dns(name) => Some(format!("{name}:{port}")),
        _ => None,
    }
}
