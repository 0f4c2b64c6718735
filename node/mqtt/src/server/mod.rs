//! The server for devices: its port, and the way from a connection to a session.

mod admission;
mod conversation;
mod seats;
mod subscriptions;
mod wills;

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hourglass_provider::TokenTable;
use hourglass_runtime::sockets::ACCEPT_PAUSE;
use hourglass_runtime::tls::{Stream, Tls};
use rmqtt_codec::v5::{ConnectAck, ConnectAckReason};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinSet, yield_now};
use tokio::time::sleep;

use self::admission::{Denial, Guest};
use self::seats::{Protection, Seats};
pub(super) use self::wills::WaitingWills;
use self::wills::{Returns, Will};
use super::connections::{Connections, Slot};
use super::discards::SERVER;
use super::session::{Session, Unreleased};
use super::wire::Wire;
use super::{MqttUsage, Shared, exchange, write_notes};
use crate::MqttConfig;

/// As long as a named circuit's default lease.
const LONGEST_EXPIRY: Duration = Duration::from_secs(7 * 24 * 60 * 60);

pub(super) struct Server {
    shared: Arc<Shared>,
    tokens: watch::Receiver<TokenTable>,
    demands_token: bool,
    tls: Option<Arc<Tls>>,
    max_clients: usize,
    max_connections: usize,
    max_subscriptions: usize,
    connections: Connections,
    seats: Arc<Seats>,
    returns: Returns,
}

/// A server with the sessions of earlier runs, whose clients are away.
pub(super) struct Opening {
    pub(super) server: Arc<Server>,
    tasks: JoinSet<()>,
}

impl Server {
    /// `descriptors` is how many the process may have open. The API takes up to half of them, and this a quarter.
    pub(super) fn new(
        shared: Arc<Shared>,
        config: &MqttConfig,
        bound: SocketAddr,
        descriptors: u64,
        tokens: watch::Receiver<TokenTable>,
        tls: Option<Arc<Tls>>,
    ) -> Server {
        let max_connections = config.max_clients.min(usize::try_from(descriptors / 4).unwrap_or(usize::MAX));
        Server {
            connections: Connections::new(max_connections, shared.max_packet_bytes),
            tls,
            shared,
            tokens,
            demands_token: !bound.ip().to_canonical().is_loopback(),
            max_clients: config.max_clients,
            max_connections,
            max_subscriptions: config.max_subscriptions,
            seats: Arc::default(),
            returns: Returns::default(),
        }
    }

    pub(super) async fn recall_sessions(mut self) -> Opening {
        let mut tasks = JoinSet::new();
        for will in Will::load_all(&self.shared).await {
            tasks.spawn(self.returns.await_client(self.shared.clone(), will));
        }
        let server = Arc::new(self);
        for session in Session::load_all(&server.shared).await {
            let origin = Some(session.origin.as_str().into());
            let (server, (seat, _)) = (server.clone(), server.seats.take(&session.client, false, origin).await);
            seat.note(&session);
            tasks.spawn(async move { seat.keep(&server.shared, session, None).await });
        }
        Opening { server, tasks }
    }

    pub(super) fn usage(&self) -> [MqttUsage; 2] {
        let fix =
            if self.max_connections < self.max_clients { "raise `ulimit -n`" } else { "raise --max-mqtt-clients" };
        [self.connections.usage(fix), self.seats.usage(self.max_clients)]
    }

    /// One connection, and then its session for as long as that waits for the next.
    async fn attend(self: Arc<Self>, stream: TcpStream, peer: SocketAddr, mut slot: Slot) {
        let secured = tokio::select! {
            secured = self.secure(stream) => secured,
            () = slot.evicted() => return,
            () = self.shared.stopped() => return,
        };
        let mut wire = match secured {
            Ok(stream) => Wire::from_client(stream, slot, self.shared.max_packet_bytes),
            Err(why) => {
                return self.shared.complaints.add(
                    "refused a connection",
                    0,
                    format_args!("from {}: {why}", peer.ip()),
                );
            }
        };
        let greeted = tokio::select! {
            greeted = self.greet(&mut wire, peer.ip()) => greeted,
            () = self.shared.stopped() => return,
        };
        let mut guest = match greeted {
            Ok(guest) => guest,
            Err(denial) => return self.deny(wire, peer, denial).await,
        };
        let origin = (guest.expiry > 0).then(|| guest.origin.clone());
        let (mut seat, earlier) = self.seats.take(&guest.client, guest.resumes, origin).await;
        let is_present = earlier.is_some();
        let mut session = earlier.unwrap_or_else(|| Session::new(guest.client.clone(), guest.expiry));
        if !is_present {
            session.token = guest.token_name.clone();
        }
        seat.note(&session);
        let (wire, session, will) = match self.open_session(&mut session, &guest).await {
            Ok(unreleased) => {
                seat.note(&session);
                self.returns.on_connect(&guest.client, guest.token_name.as_deref(), guest.will.as_ref());
                wire.send(self.welcome(&guest, is_present).into());
                let (wire, session) = self.converse(wire, &mut guest, &mut seat, session, unreleased).await;
                (wire, session, guest.will.take())
            }
            Err(denial) => {
                self.tell_denial(&mut wire, peer, denial);
                session.expiry = if is_present { session.expiry } else { 0 };
                (wire, session, None)
            }
        };
        let label = guest.label();
        tokio::join!(exchange::close(wire, &self.shared, SERVER, &label), seat.keep(&self.shared, session, will));
    }

    async fn secure(&self, stream: TcpStream) -> Result<Stream, String> {
        let Some(tls) = &self.tls else { return Ok(Stream::Left(stream)) };
        match tls.accept(stream).await.map_err(|error| format!("its TLS handshake failed: {error}"))? {
            Stream::Left(_) => Err("it does not speak TLS, and this node has a --tls-cert".to_owned()),
            secured => Ok(secured),
        }
    }

    async fn open_session(&self, session: &mut Session, guest: &Guest) -> Result<Unreleased, Denial> {
        // The earlier connection may have subscribed since this one was let in.
        self.check_takeover(guest, &Protection::of(session)).await?;
        let (provider, before) = (&self.shared.provider, std::mem::replace(&mut session.expiry, guest.expiry));
        session.origin = guest.origin.to_string();
        // An admin who looks into a session does not take it from its owner.
        if !guest.is_admin {
            session.token = guest.token_name.clone();
        }
        // A failing disk must not keep a client from draining its subscriptions, so the will may go unsaved.
        let will = write_notes(provider, guest.will.iter().map(Will::note).collect());
        let (opened, _) =
            tokio::join!(futures::future::try_join(session.save(provider), session.unreleased(provider)), will);
        opened.map(|((), unreleased)| unreleased).map_err(|problem| {
            session.expiry = before;
            Denial::new(ConnectAckReason::ServerUnavailable, format!("its session cannot be saved: {problem}"))
        })
    }

    /// It names no Maximum Packet Size: a sender would drop a larger message itself, where nobody counts it.
    fn welcome(&self, guest: &Guest, session_present: bool) -> ConnectAck {
        ConnectAck {
            session_present,
            session_expiry_interval_secs: Some(guest.expiry),
            assigned_client_id: guest.is_nameless.then(|| guest.client.as_str().into()),
            retain_available: false,
            shared_subscription_available: false,
            ..ConnectAck::default()
        }
    }

    async fn deny(&self, mut wire: Wire, peer: SocketAddr, denial: Denial) {
        self.tell_denial(&mut wire, peer, denial);
        wire.close().await;
    }

    fn tell_denial(&self, wire: &mut Wire, peer: SocketAddr, denial: Denial) {
        let (code, detail) = match denial {
            Denial::Left => return,
            Denial::Silent(detail) => (0, detail),
            Denial::Told(reason_code, detail) => {
                let reason_string = Some(detail.as_str().into());
                wire.send(ConnectAck { reason_code, reason_string, ..ConnectAck::default() }.into());
                (reason_code as u8, detail)
            }
        };
        self.shared.complaints.add("refused a connection", code, format_args!("from {}: {detail}", peer.ip()));
    }
}

impl Opening {
    /// Ends once the node is stopping and each client has its last answers.
    pub(super) async fn serve(self, listener: TcpListener) {
        let Opening { server, mut tasks } = self;
        let mut stopped = pin!(server.shared.stopped());
        loop {
            tokio::select! {
                () = &mut stopped => break,
                Some(_) = tasks.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok((stream, peer)) => {
                        let slot = server.connections.open(peer.ip().to_string().into());
                        tasks.spawn(server.clone().attend(stream, peer, slot));
                        // Lets an evicted connection close, and a CONNECT be read before a burst can evict its sender.
                        yield_now().await;
                    }
                    Err(error) => {
                        tracing::debug!("could not accept an MQTT client: {error}");
                        sleep(ACCEPT_PAUSE).await;
                    }
                },
            }
        }
        drop(listener);
        while tasks.join_next().await.is_some() {}
    }
}

/// Names that must differ from those of earlier runs.
fn random_name() -> String {
    format!("{:016x}", getrandom::u64().expect("the system gave random bytes when the node started"))
}
