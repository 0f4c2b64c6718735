//! TCP, then noise, then yamux.
//!
//! The TCP layer is ours because libp2p's sets `SO_REUSEPORT`, with which two nodes share a port in silence, and
//! resolves no host names. Ours takes a listener that is already bound, and dials from a fresh port each time.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Ready, select_ok};
use hourglass_provider::{DIAL_TIMEOUT, Input};
use hourglass_runtime::resolver::resolve;
use hourglass_runtime::sockets::ACCEPT_PAUSE;
use libp2p::core::muxing::{StreamMuxer, StreamMuxerBox, StreamMuxerEvent, StreamMuxerExt, SubstreamBox};
use libp2p::core::transport::{Boxed, DialOpts, ListenerId, TransportError, TransportEvent};
use libp2p::core::upgrade::Version;
use libp2p::identity::Keypair;
use libp2p::multiaddr::Protocol;
use libp2p::{Multiaddr, PeerId, Transport, noise, yamux};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{Sleep, sleep};

use super::addressing::{host_and_port, public_key, socket_multiaddr};
use super::records::ShortRecords;
use super::socket::Socket;
use crate::Detours;

/// A connection needs one stream for its link and a few for the DHT. Each may make us buffer 256 KiB.
const MAX_STREAMS: usize = 64;
/// The head start that each of a name's addresses has on the next, as RFC 8305 recommends.
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: u32 = 8;

/// Protocols are proposed lazily, so a dialer's first bytes leave after two round trips: TCP's and noise's.
pub(super) fn build(
    keys: &Keypair,
    listener: Option<TcpListener>,
    detours: Detours,
    inputs: mpsc::Sender<Input>,
) -> io::Result<Boxed<(PeerId, StreamMuxerBox)>> {
    let mut yamux = yamux::Config::default();
    yamux.set_max_num_streams(MAX_STREAMS);
    Ok(Tcp { listener, detours, inputs, id: ListenerId::next(), pause: None }
        .upgrade(Version::V1Lazy)
        .authenticate(noise::Config::new(keys).map_err(io::Error::other)?)
        .multiplex(ShortRecords::new(yamux))
        .timeout(DIAL_TIMEOUT)
        .map(|(peer, muxer), _| (peer, StreamMuxerBox::new(CloseByDrop(StreamMuxerBox::new(muxer)))))
        .boxed())
}

struct Tcp {
    listener: Option<TcpListener>,
    detours: Detours,
    inputs: mpsc::Sender<Input>,
    id: ListenerId,
    pause: Option<Pin<Box<Sleep>>>,
}

impl Transport for Tcp {
    type Output = Socket;
    type Error = io::Error;
    type ListenerUpgrade = Ready<io::Result<Self::Output>>;
    type Dial = BoxFuture<'static, io::Result<Self::Output>>;

    fn listen_on(&mut self, _: ListenerId, address: Multiaddr) -> Result<(), TransportError<io::Error>> {
        Err(TransportError::MultiaddrNotSupported(address))
    }

    fn remove_listener(&mut self, _: ListenerId) -> bool {
        false
    }

    fn dial(&mut self, address: Multiaddr, _: DialOpts) -> Result<Self::Dial, TransportError<io::Error>> {
        let key = address.iter().find_map(|part| if let Protocol::P2p(peer) = part { public_key(peer) } else { None });
        let reports_to = key.map(|key| (key, self.inputs.clone()));
        let target = host_and_port(&address).ok_or(TransportError::MultiaddrNotSupported(address))?;
        let target = self.detours.route(target);
        Ok(async move { Socket::new(connect(&target).await?, reports_to) }.boxed())
    }

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<TransportEvent<Self::ListenerUpgrade, io::Error>> {
        let Tcp { listener: Some(listener), id, pause, .. } = self.get_mut() else {
            return Poll::Pending;
        };
        if let Some(sleep) = pause {
            ready!(sleep.poll_unpin(cx));
            *pause = None;
        }
        let accepted = ready!(listener.poll_accept(cx));
        Poll::Ready(match accepted.and_then(|(stream, remote)| Ok((stream.local_addr()?, remote, stream))) {
            Ok((local, remote, stream)) => TransportEvent::Incoming {
                listener_id: *id,
                upgrade: futures::future::ready(Socket::new(stream, None)),
                local_addr: socket_multiaddr(local),
                send_back_addr: socket_multiaddr(remote),
            },
            Err(error) => {
                *pause = Some(Box::pin(sleep(ACCEPT_PAUSE)));
                TransportEvent::ListenerError { listener_id: *id, error }
            }
        })
    }
}

/// Takes the first of the name's addresses to answer.
async fn connect(target: &str) -> io::Result<TcpStream> {
    let attempt = |(rank, address)| {
        Box::pin(async move {
            if rank > 0 {
                sleep(NEXT_ADDRESS_DELAY * rank).await;
            }
            TcpStream::connect(address).await
        })
    };
    let host_and_port = target.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let (host, port) = host_and_port.ok_or_else(|| io::Error::other("the address is not HOST:PORT"))?;
    let attempts = (0..MAX_ADDRESSES).zip(resolve(host, port).await?).map(attempt);
    Ok(select_ok(attempts).await?.0)
}

/// A muxer that closes by being dropped. Yamux would first flush, which in a black hole takes for ever; by now the
/// link's pipe has already had its time to write.
struct CloseByDrop(StreamMuxerBox);

impl StreamMuxer for CloseByDrop {
    type Substream = SubstreamBox;
    type Error = io::Error;

    fn poll_inbound(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<SubstreamBox>> {
        self.0.poll_inbound_unpin(cx)
    }

    fn poll_outbound(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<SubstreamBox>> {
        self.0.poll_outbound_unpin(cx)
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<StreamMuxerEvent>> {
        self.0.poll_unpin(cx)
    }
}
