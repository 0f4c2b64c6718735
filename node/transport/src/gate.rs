//! A connection handler that speaks no protocol until it is given Kademlia's.
//!
//! A core that joins is connected before it is a member, so the choice cannot be made once, when a connection opens.

use std::fmt;
use std::task::{Context, Poll};

use either::Either;
use libp2p::kad;
use libp2p::swarm::handler::ConnectionEvent;
use libp2p::swarm::{ConnectionHandler, ConnectionHandlerEvent, SubstreamProtocol, THandler, THandlerInEvent, dummy};

pub(super) type Kademlia = kad::Behaviour<kad::store::MemoryStore>;
type Inner = Either<THandler<Kademlia>, dummy::ConnectionHandler>;

pub(super) struct Gate(Inner);

pub(super) enum GateCommand {
    Open(Box<THandler<Kademlia>>),
    Pass(Box<THandlerInEvent<Kademlia>>),
}

impl Gate {
    pub(super) fn new(handler: Option<THandler<Kademlia>>) -> Gate {
        Gate(handler.map_or(Either::Right(dummy::ConnectionHandler), Either::Left))
    }
}

impl ConnectionHandler for Gate {
    type FromBehaviour = GateCommand;
    type ToBehaviour = <Inner as ConnectionHandler>::ToBehaviour;
    type InboundProtocol = <Inner as ConnectionHandler>::InboundProtocol;
    type OutboundProtocol = <Inner as ConnectionHandler>::OutboundProtocol;
    type InboundOpenInfo = <Inner as ConnectionHandler>::InboundOpenInfo;
    type OutboundOpenInfo = <Inner as ConnectionHandler>::OutboundOpenInfo;

    fn listen_protocol(&self) -> SubstreamProtocol<Self::InboundProtocol, Self::InboundOpenInfo> {
        self.0.listen_protocol()
    }

    fn poll(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<ConnectionHandlerEvent<Self::OutboundProtocol, Self::OutboundOpenInfo, Self::ToBehaviour>> {
        self.0.poll(cx)
    }

    /// A gate never closes again once it is open. `Either` panics if a negotiation ends on another side than it began
    /// on, and only the closed side can have no negotiation under way.
    fn on_behaviour_event(&mut self, command: GateCommand) {
        match (command, &mut self.0) {
            (GateCommand::Open(handler), inner) => *inner = Either::Left(*handler),
            (GateCommand::Pass(event), Either::Left(handler)) => handler.on_behaviour_event(*event),
            (GateCommand::Pass(_), Either::Right(_)) => {}
        }
    }

    fn on_connection_event(
        &mut self,
        event: ConnectionEvent<
            '_,
            Self::InboundProtocol,
            Self::OutboundProtocol,
            Self::InboundOpenInfo,
            Self::OutboundOpenInfo,
        >,
    ) {
        self.0.on_connection_event(event);
    }
}

impl fmt::Debug for GateCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            GateCommand::Open(_) => f.write_str("Open"),
            GateCommand::Pass(event) => event.fmt(f),
        }
    }
}
