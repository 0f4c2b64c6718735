//! The server for devices: accepts connections, and gives each a session.

mod admission;
mod conversation;
mod session_locks;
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

use self::admission::{Admitted, Denial};
use self::session_locks::{Protection, SessionLocks};
pub(super) use self::wills::WaitingWills;
use self::wills::{Reconnections, Will};
use super::connections::{Connections, Slot};
use super::discards::SERVER;
use super::session::{Session, Unreleased};
use super::wire::Wire;
use super::{MqttUsage, Shared, exchange, write_checkpoints};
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
    session_locks: Arc<SessionLocks>,
    reconnections: Reconnections,
}

/// A server that has loaded the sessions of earlier runs, and does not accept connections yet.
pub(super) struct RestoredServer {
    pub(super) server: Arc<Server>,
    tasks: JoinSet<()>,
}

impl Server {
    /// `descriptors` is the process's limit on open files. The API takes up to half of them, and MQTT a quarter.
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
            session_locks: Arc::default(),
            reconnections: Reconnections::default(),
        }
    }

    pub(super) async fn restore_sessions(mut self) -> RestoredServer {
        let mut tasks = JoinSet::new();
        for will in Will::load_all(&self.shared).await {
            tasks.spawn(self.reconnections.await_client(self.shared.clone(), will));
        }
        let server = Arc::new(self);
        for session in Session::load_all(&server.shared).await {
            let origin = Some(session.origin.as_str().into());
            let (session_lock, _) = server.session_locks.take(&session.client, false, origin).await;
            let server = server.clone();
            session_lock.note(&session);
            tasks.spawn(async move { session_lock.keep(&server.shared, session, None).await });
        }
        RestoredServer { server, tasks }
    }

    pub(super) fn usage(&self) -> [MqttUsage; 2] {
        let fix =
            if self.max_connections < self.max_clients { "raise `ulimit -n`" } else { "raise --max-mqtt-clients" };
        [self.connections.usage(fix), self.session_locks.usage(self.max_clients)]
    }

    /// Serves one connection, and then keeps its session until the client reconnects or the session expires.
    async fn serve_connection(self: Arc<Self>, stream: TcpStream, peer: SocketAddr, mut slot: Slot) {
        let secured = tokio::select! {
            secured = self.secure(stream) => secured,
            () = slot.evicted() => return,
            () = self.shared.stopped() => return,
        };
        let mut wire = match secured {
            Ok(stream) => Wire::from_client(stream, slot, self.shared.max_packet_bytes),
            Err(why) => {
                return self.shared.throttled_log.add(
                    "refused a connection",
                    0,
                    format_args!("from {}: {why}", peer.ip()),
                );
            }
        };
        let outcome = tokio::select! {
            outcome = self.handshake(&mut wire, peer.ip()) => outcome,
            () = self.shared.stopped() => return,
        };
        let mut admitted = match outcome {
            Ok(admitted) => admitted,
            Err(denial) => return self.deny(wire, peer, denial).await,
        };
        let origin = (admitted.expiry > 0).then(|| admitted.origin.clone());
        let (mut session_lock, earlier) = self.session_locks.take(&admitted.client, admitted.resumes, origin).await;
        let is_present = earlier.is_some();
        let mut session = earlier.unwrap_or_else(|| Session::new(admitted.client.clone(), admitted.expiry));
        if !is_present {
            session.token = admitted.token_name.clone();
        }
        session_lock.note(&session);
        let (wire, session, will) = match self.open_session(&mut session, &admitted).await {
            Ok(unreleased) => {
                session_lock.note(&session);
                self.reconnections.on_connect(&admitted.client, admitted.token_name.as_deref(), admitted.will.as_ref());
                wire.send(self.welcome(&admitted, is_present).into());
                let (wire, session) =
                    self.run_connection(wire, &mut admitted, &mut session_lock, session, unreleased).await;
                (wire, session, admitted.will.take())
            }
            Err(denial) => {
                self.send_denial(&mut wire, peer, denial);
                session.expiry = if is_present { session.expiry } else { 0 };
                (wire, session, None)
            }
        };
        let label = admitted.label();
        tokio::join!(
            exchange::close(wire, &self.shared, SERVER, &label),
            session_lock.keep(&self.shared, session, will)
        );
    }

    async fn secure(&self, stream: TcpStream) -> Result<Stream, String> {
        let Some(tls) = &self.tls else { return Ok(Stream::Left(stream)) };
        match tls.accept(stream).await.map_err(|error| format!("its TLS handshake failed: {error}"))? {
            Stream::Left(_) => Err("it does not speak TLS, and this node has a --tls-cert".to_owned()),
            secured => Ok(secured),
        }
    }

    async fn open_session(&self, session: &mut Session, admitted: &Admitted) -> Result<Unreleased, Denial> {
        // The earlier connection may have subscribed since this one was let in.
        self.check_takeover(admitted, &Protection::of(session)).await?;
        let provider = &self.shared.provider;
        let before = std::mem::replace(&mut session.expiry, admitted.expiry);
        session.origin = admitted.origin.to_string();
        // An admin who looks into a session does not take it from its owner.
        if !admitted.is_admin {
            session.token = admitted.token_name.clone();
        }
        // A failing disk must not keep a client from draining its subscriptions, so the will may go unsaved.
        let will = write_checkpoints(provider, admitted.will.iter().map(Will::note).collect());
        let (opened, _) =
            tokio::join!(futures::future::try_join(session.save(provider), session.unreleased(provider)), will);
        opened.map(|((), unreleased)| unreleased).map_err(|problem| {
            session.expiry = before;
            Denial::new(ConnectAckReason::ServerUnavailable, format!("its session cannot be saved: {problem}"))
        })
    }

    /// The CONNACK. It has no Maximum Packet Size, since a sender would then drop a larger message itself, where nobody
    /// counts it.
    fn welcome(&self, admitted: &Admitted, session_present: bool) -> ConnectAck {
        ConnectAck {
            session_present,
            session_expiry_interval_secs: Some(admitted.expiry),
            assigned_client_id: admitted.is_nameless.then(|| admitted.client.as_str().into()),
            retain_available: false,
            shared_subscription_available: false,
            ..ConnectAck::default()
        }
    }

    async fn deny(&self, mut wire: Wire, peer: SocketAddr, denial: Denial) {
        self.send_denial(&mut wire, peer, denial);
        wire.close().await;
    }

    fn send_denial(&self, wire: &mut Wire, peer: SocketAddr, denial: Denial) {
        let (code, detail) = match denial {
            Denial::Left => return,
            Denial::Silent(detail) => (0, detail),
            Denial::Told(reason_code, detail) => {
                let reason_string = Some(detail.as_str().into());
                wire.send(ConnectAck { reason_code, reason_string, ..ConnectAck::default() }.into());
                (reason_code as u8, detail)
            }
        };
        self.shared.throttled_log.add("refused a connection", code, format_args!("from {}: {detail}", peer.ip()));
    }
}

impl RestoredServer {
    /// Ends once the node is stopping and each client has its last answers.
    pub(super) async fn serve(self, listener: TcpListener) {
        let RestoredServer { server, mut tasks } = self;
        let mut stopped = pin!(server.shared.stopped());
        loop {
            tokio::select! {
                () = &mut stopped => break,
                Some(_) = tasks.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok((stream, peer)) => {
                        let slot = server.connections.open(peer.ip().to_string().into());
                        tasks.spawn(server.clone().serve_connection(stream, peer, slot));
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
