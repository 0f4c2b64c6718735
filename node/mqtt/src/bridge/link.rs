//! A bridge's connection to its broker: connecting, pinging, and reporting its health.

use std::sync::Arc;
use std::time::Duration;

use hourglass_model::backoff::Backoff;
use hourglass_model::excerpt;
use hourglass_provider::api::{ProxyRequest, Request};
use hourglass_runtime::resolver::resolve;
use hourglass_services::layer::Account;
use rmqtt_codec::types::Publish;
use rmqtt_codec::v5::{Connect, ConnectAck, ConnectAckReason, DisconnectReasonCode, Packet};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout};

use super::{Bridge, Direction};
use crate::Shared;
use crate::exchange::{self, Ending, Event, Exchange};
use crate::inbound::{Inbound, Sender, Verdict};
use crate::outbound::{Destination, Outbound};
use crate::session::{Session, Unreleased};
use crate::wire::{Frame, Version, Wire, WireError};

const CONNECT_WAIT: Duration = Duration::from_secs(10);
const KEEP_ALIVE_SECONDS: u16 = 60;
const PING: Duration = Duration::from_secs(20);
/// Time for two pings to go unanswered.
const SILENCE: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// The most unacknowledged messages from the broker. It is enough to share syncs well, and is the most that a crash can
/// repeat.
const RECEIVE_MAX: u16 = 1000;

pub(super) struct Link {
    pub(super) shared: Arc<Shared>,
    pub(super) bridge: Bridge,
    pub(super) label: String,
    source: String,
    backoff: Backoff,
    ping: Duration,
    ping_at: Instant,
    /// The last failure that was logged, until a connection has lasted.
    failure: Option<String>,
    /// Whether the last log line about the bridge says that it is up.
    is_logged_up: bool,
    /// Connections keep failing quickly with the same error, so a new one is logged only once it has lasted.
    is_flapping: bool,
    up_line: Option<String>,
}

impl Link {
    pub(super) fn new(shared: Arc<Shared>, bridge: Bridge) -> Link {
        let way = if matches!(bridge.direction, Direction::Read(_)) { "from" } else { "to" };
        let name = if bridge.name == bridge.broker.to_string() { String::new() } else { format!(" `{}`", bridge.name) };
        Link {
            shared,
            label: format!("the bridge{name} {way} {}", bridge.broker),
            source: format!("mqtt bridge{name} {way} {}", bridge.broker),
            bridge,
            backoff: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
            ping: PING,
            ping_at: Instant::now(),
            failure: None,
            is_logged_up: false,
            is_flapping: false,
            up_line: None,
        }
    }

    /// The bridge's name in the node's status.
    pub(super) fn source(&self) -> String {
        self.source.clone()
    }

    /// Sets or clears the bridge's warning in the status.
    fn warn(&self, message: Option<String>) {
        let provider = self.shared.provider.clone();
        let request = ProxyRequest::Warn { subject: self.source(), message };
        tokio::spawn(async move { provider.ask(Request::Proxy(request)).await.is_ok() });
    }

    /// Connects with MQTT 5, and falls back to 3.1.1. An older broker refuses MQTT 5 with its own CONNACK, or just
    /// hangs up.
    pub(super) async fn connect(&self) -> Result<(Wire, ConnectAck), String> {
        let attempts = async {
            let (wire, ack) = match self.handshake(Version::Five).await? {
                Ok((wire, ack)) if ack.reason_code != ConnectAckReason::UnsupportedProtocolVersion => (wire, ack),
                _ => self.handshake(Version::Three).await?.map_err(|error| error.to_string())?,
            };
            match ack.reason_code {
                ConnectAckReason::Success => Ok((wire, ack)),
                ConnectAckReason::BadUserNameOrPassword | ConnectAckReason::NotAuthorized => {
                    Err("it refused the connection as not authorized; check `username` and `password`".into())
                }
                other => Err(format!("it refused the connection ({other:?})")),
            }
        };
        tokio::select! {
            outcome = timeout(CONNECT_WAIT, attempts) => {
                outcome.unwrap_or_else(|_| Err(format!("no answer came within {CONNECT_WAIT:?}")))
            }
            () = self.shared.stopped() => Err(String::new()),
        }
    }

    async fn handshake(&self, version: Version) -> Result<Result<(Wire, ConnectAck), WireError>, String> {
        let Bridge { name, broker, client_id, username, password, direction } = &self.bridge;
        let connect = async { TcpStream::connect(&*resolve(&broker.host, broker.port).await?).await };
        let stream = connect.await.map_err(|error| format!("cannot connect: {error}"))?;
        let mut wire = Wire::to_broker(stream, version, self.shared.max_packet_bytes);
        let reads = matches!(direction, Direction::Read(_));
        // Two networks may each have a node of this name.
        let own_id = || {
            format!("hourglass-{}-{}-{name}-{}", self.shared.network, self.shared.me, if reads { "in" } else { "out" })
        };
        let connect = Connect {
            clean_start: !reads,
            session_expiry_interval_secs: if reads { u32::MAX } else { 0 },
            keep_alive: KEEP_ALIVE_SECONDS,
            receive_max: RECEIVE_MAX.try_into().ok(),
            client_id: client_id.clone().unwrap_or_else(own_id).into(),
            username: username.as_deref().map(Into::into),
            password: password.as_ref().map(|password| password.0.clone().into()),
            ..Connect::default()
        };
        wire.send(connect.into());
        Ok(match wire.receive().await {
            Ok(Frame::Packet(Packet::ConnectAck(ack))) => Ok((wire, *ack)),
            Ok(_) => Err(WireError::NotMqtt),
            Err(error) => Err(error),
        })
    }

    pub(super) fn exchange(
        &mut self,
        mut wire: Wire,
        ack: &ConnectAck,
        destination: Destination,
        session: Session,
    ) -> Exchange {
        wire.peer_max_bytes = ack.max_packet_size.map_or(usize::MAX, |size| size as usize);
        let ingress = self.bridge.broker.to_string().into();
        let sender = Sender {
            label: self.label.clone(),
            name: self.bridge.name.clone(),
            account: Account::named(&self.label).into(),
            source: self.source(),
            ingress,
            room_timeout: Duration::MAX,
            hears_refusals: true,
        };
        let asked =
            ack.server_keepalive_sec.filter(|seconds| *seconds > 0).map(|it| Duration::from_secs(it.into()) / 2);
        self.ping = asked.map_or(PING, |asked| asked.min(PING));
        self.ping_at = Instant::now() + self.ping;
        let destination =
            Destination { source: self.source(), keeps_properties: wire.version == Version::Five, ..destination };
        Exchange {
            wire,
            inbound: Inbound::new(self.shared.clone(), sender, Unreleased::default()),
            outbound: Outbound::new(self.shared.clone(), destination, session, Some(ack.receive_max)),
            max_silence: SILENCE,
            heard_at: Instant::now(),
        }
    }

    pub(super) async fn next_event(
        &mut self,
        exchange: &mut Exchange,
        precheck: &impl Fn(&Publish) -> Option<Verdict>,
    ) -> Result<Event, Ending> {
        loop {
            let event = tokio::select! {
                biased;
                () = self.shared.stopped() => return Err(Ending::new(DisconnectReasonCode::NormalDisconnection, "")),
                () = sleep_until(self.ping_at) => None,
                event = exchange.run(precheck) => Some(event?),
            };
            match event {
                None => {
                    exchange.wire.send(Packet::PingRequest);
                    self.ping_at = Instant::now() + self.ping;
                    self.failure = None;
                    self.is_flapping = false;
                    self.backoff.reset();
                    self.log_up();
                }
                Some(Event::Packet(Packet::PingResponse)) => {}
                Some(Event::Packet(Packet::Disconnect(disconnect))) => {
                    let reason =
                        disconnect.reason_string.map(|text| format!(": {}", excerpt(&text))).unwrap_or_default();
                    return Err(Ending::by_peer(format!("it disconnected ({:?}{reason})", disconnect.reason_code)));
                }
                Some(event) => return Ok(event),
            }
        }
    }

    /// Disconnects with the reason code for a normal disconnection, since a client may not send some of the other
    /// codes.
    pub(super) async fn hang_up(&self, exchange: Exchange, ending: &Ending) -> Session {
        let plain =
            Ending { code: ending.code.map(|_| DisconnectReasonCode::NormalDisconnection), detail: String::new() };
        let (wire, session) = exchange.finish(&plain).await;
        exchange::close(wire, &self.shared, &self.source(), "the broker").await;
        session
    }

    pub(super) fn came_up(&mut self, version: Version) {
        let version = if version == Version::Five { "5" } else { "3.1.1" };
        self.up_line = Some(format!("MQTT: {} is up, with MQTT {version}", self.label));
        if !self.is_flapping {
            self.log_up();
        }
    }

    fn log_up(&mut self) {
        if let Some(line) = self.up_line.take() {
            tracing::info!("{line}");
            self.is_logged_up = true;
            self.warn(None);
        }
    }

    /// Logs a change of state, and waits. Returns whether to try again.
    pub(super) async fn went_down(&mut self, cause: String) -> bool {
        if *self.shared.stopping.borrow() {
            return false;
        }
        let is_same = self.failure.as_ref() == Some(&cause);
        self.is_flapping = is_same && (self.is_logged_up || self.up_line.is_some());
        if self.is_logged_up || !is_same {
            tracing::warn!("MQTT: {} is down, and keeps trying: {cause}", self.label);
        }
        self.warn(Some(format!("it is down, and keeps trying: {cause}")));
        self.failure = Some(cause);
        self.is_logged_up = false;
        self.up_line = None;
        timeout(self.backoff.next_delay(), self.shared.stopped()).await.is_err()
    }
}
