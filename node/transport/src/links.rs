//! The behaviour that gives each connection its one long-lived stream, which the dialer opens.
//!
//! Every dial ends in exactly one event. A connection without the stream belongs to an unknown peer or to the DHT: only
//! so many may be open at once, and none for long.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::convert::Infallible;
use std::error::Error;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::FutureExt;
use hourglass_provider::DIAL_TIMEOUT;
use libp2p::core::Endpoint;
use libp2p::core::transport::{PortUse, TransportError};
use libp2p::core::upgrade::ReadyUpgrade;
use libp2p::swarm::dial_opts::{DialOpts, PeerCondition};
use libp2p::swarm::handler::{ConnectionEvent, FullyNegotiatedInbound, FullyNegotiatedOutbound};
use libp2p::swarm::{
    CloseConnection, ConnectionDenied, ConnectionHandler, ConnectionHandlerEvent, ConnectionId, DialError, FromSwarm,
    NetworkBehaviour, SubstreamProtocol, ToSwarm,
};
use libp2p::{Multiaddr, PeerId, Stream, StreamProtocol};
use tokio::time::{Sleep, sleep};

const PROTOCOL: StreamProtocol = StreamProtocol::new("/hourglass/1");
/// Inbound connections that have yet to open the stream. Enough for a few hundred edges that return together; one
/// that is turned away dials again.
pub(super) const MAX_HANDSHAKES: usize = 256;

#[derive(Default)]
pub(super) struct Links {
    /// The address that each unfinished dial named.
    dials: BTreeMap<ConnectionId, (PeerId, String)>,
    handshakes: BTreeSet<ConnectionId>,
    actions: VecDeque<ToSwarm<LinkEvent, Infallible>>,
}

#[derive(Debug)]
pub(super) enum LinkEvent {
    Opened { connection: ConnectionId, peer: PeerId, dialed: Option<String>, stream: Box<Stream> },
    DialFailed { peer: PeerId, reason: String },
}

impl Links {
    /// Starts one more attempt, whatever else is open or under way.
    pub(super) fn dial(&mut self, peer: PeerId, target: Multiaddr, address: String) {
        let opts = DialOpts::peer_id(peer).condition(PeerCondition::Always).addresses(vec![target]).build();
        self.dials.insert(opts.connection_id(), (peer, address));
        self.actions.push_back(ToSwarm::Dial { opts });
    }

    fn forget(&mut self, connection: ConnectionId, cause: &str) {
        self.handshakes.remove(&connection);
        if let Some((peer, address)) = self.dials.remove(&connection) {
            let reason = format!("{address}: {cause}");
            self.actions.push_back(ToSwarm::GenerateEvent(LinkEvent::DialFailed { peer, reason }));
        }
    }
}

impl NetworkBehaviour for Links {
    type ConnectionHandler = Opener;
    type ToSwarm = LinkEvent;

    fn handle_pending_inbound_connection(
        &mut self,
        connection: ConnectionId,
        _: &Multiaddr,
        _: &Multiaddr,
    ) -> Result<(), ConnectionDenied> {
        if self.handshakes.len() >= MAX_HANDSHAKES {
            return Err(ConnectionDenied::new("too many handshakes are under way"));
        }
        self.handshakes.insert(connection);
        Ok(())
    }

    fn handle_established_inbound_connection(
        &mut self,
        _: ConnectionId,
        _: PeerId,
        _: &Multiaddr,
        _: &Multiaddr,
    ) -> Result<Opener, ConnectionDenied> {
        Ok(Opener::new(OpenerState::Listening))
    }

    fn handle_established_outbound_connection(
        &mut self,
        connection: ConnectionId,
        _: PeerId,
        _: &Multiaddr,
        _: Endpoint,
        _: PortUse,
    ) -> Result<Opener, ConnectionDenied> {
        Ok(Opener::new(if self.dials.contains_key(&connection) { OpenerState::ToOpen } else { OpenerState::Waiting }))
    }

    fn on_swarm_event(&mut self, event: FromSwarm<'_>) {
        match event {
            FromSwarm::DialFailure(failure) => self.forget(failure.connection_id, &cause_of(failure.error)),
            FromSwarm::ConnectionClosed(closed) => self.forget(closed.connection_id, "it closed the connection"),
            FromSwarm::ListenFailure(failure) => drop(self.handshakes.remove(&failure.connection_id)),
            _ => {}
        }
    }

    fn on_connection_handler_event(&mut self, peer: PeerId, connection: ConnectionId, stream: Option<Box<Stream>>) {
        self.actions.push_back(match stream {
            Some(stream) => {
                self.handshakes.remove(&connection);
                let dialed = self.dials.remove(&connection).map(|(_, address)| address);
                ToSwarm::GenerateEvent(LinkEvent::Opened { connection, peer, dialed, stream })
            }
            None => ToSwarm::CloseConnection { peer_id: peer, connection: CloseConnection::One(connection) },
        });
    }

    fn poll(&mut self, _: &mut Context<'_>) -> Poll<ToSwarm<LinkEvent, Infallible>> {
        self.actions.pop_front().map_or(Poll::Pending, Poll::Ready)
    }
}

/// libp2p wraps a cause in several layers that add nothing for a reader.
fn cause_of(error: &DialError) -> String {
    match error {
        DialError::WrongPeerId { .. } | DialError::LocalPeerId { .. } => "another node answers there".into(),
        DialError::Transport(attempts) => match attempts.first() {
            Some((_, TransportError::Other(error))) => {
                let causes = std::iter::successors(Some(error as &dyn Error), |error| (*error).source());
                causes.last().unwrap_or(error).to_string()
            }
            _ => "it is not a TCP address".into(),
        },
        other => other.to_string(),
    }
}

/// Hands the behaviour a connection's stream, or `None` if it has not come in time.
pub(super) struct Opener {
    stage: OpenerState,
    deadline: Pin<Box<Sleep>>,
}

enum OpenerState {
    ToOpen,
    /// Waiting for the stream that we requested or, on a connection that the DHT dialed, only for the deadline.
    Waiting,
    Listening,
    Opened(Box<Stream>),
    Reported,
}

impl Opener {
    fn new(stage: OpenerState) -> Opener {
        Opener { stage, deadline: Box::pin(sleep(DIAL_TIMEOUT)) }
    }
}

impl ConnectionHandler for Opener {
    type FromBehaviour = Infallible;
    type ToBehaviour = Option<Box<Stream>>;
    type InboundProtocol = ReadyUpgrade<StreamProtocol>;
    type OutboundProtocol = ReadyUpgrade<StreamProtocol>;
    type InboundOpenInfo = ();
    type OutboundOpenInfo = ();

    fn listen_protocol(&self) -> SubstreamProtocol<Self::InboundProtocol> {
        SubstreamProtocol::new(ReadyUpgrade::new(PROTOCOL), ())
    }

    /// The provider judges whether a link is alive; libp2p must not close one for being idle.
    fn connection_keep_alive(&self) -> bool {
        true
    }

    fn poll(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<ConnectionHandlerEvent<Self::OutboundProtocol, (), Self::ToBehaviour>> {
        match std::mem::replace(&mut self.stage, OpenerState::Reported) {
            OpenerState::Reported => Poll::Pending,
            OpenerState::Opened(stream) => Poll::Ready(ConnectionHandlerEvent::NotifyBehaviour(Some(stream))),
            OpenerState::ToOpen => {
                self.stage = OpenerState::Waiting;
                Poll::Ready(ConnectionHandlerEvent::OutboundSubstreamRequest { protocol: self.listen_protocol() })
            }
            _ if self.deadline.poll_unpin(cx).is_ready() => Poll::Ready(ConnectionHandlerEvent::NotifyBehaviour(None)),
            unchanged => {
                self.stage = unchanged;
                Poll::Pending
            }
        }
    }

    fn on_behaviour_event(&mut self, event: Infallible) {
        match event {}
    }

    fn on_connection_event(&mut self, event: ConnectionEvent<'_, Self::InboundProtocol, Self::OutboundProtocol>) {
        match (&self.stage, event) {
            (
                OpenerState::Listening,
                ConnectionEvent::FullyNegotiatedInbound(FullyNegotiatedInbound { protocol, .. }),
            )
            | (
                OpenerState::Waiting,
                ConnectionEvent::FullyNegotiatedOutbound(FullyNegotiatedOutbound { protocol, .. }),
            ) => {
                self.stage = OpenerState::Opened(Box::new(protocol));
            }
            _ => {}
        }
    }
}
