//! A client's connection, from its CONNACK to its end.

use std::pin::pin;
use std::time::Duration;

use rmqtt_codec::types::Publish;
use rmqtt_codec::v5::{Disconnect, DisconnectReasonCode, Packet};
use tokio::time::{Instant, timeout};

use super::admission::{Admitted, is_bridge_state};
use super::session_locks::SessionLock;
use super::{LONGEST_EXPIRY, Server};
use crate::discards::SERVER;
use crate::exchange::{Ending, Event, Exchange};
use crate::inbound::{Inbound, RefusalKind, Sender, Verdict};
use crate::outbound::{Destination, Outbound};
use crate::session::{Session, Unreleased};
use crate::wire::{Version, Wire};

/// At a takeover or a stop, a connection is read until it has been silent for `DRAIN_SILENCE`, and for at most
/// `DRAIN_TIMEOUT`.
const DRAIN_SILENCE: Duration = Duration::from_millis(10);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

impl Server {
    /// Afterwards, `admitted.will` is set only if the will is to be published.
    pub(super) async fn run_connection(
        &self,
        wire: Wire,
        admitted: &mut Admitted,
        session_lock: &mut SessionLock,
        session: Session,
        unreleased: Unreleased,
    ) -> (Wire, Session) {
        let shared = &self.shared;
        let hears_refusals = wire.version == Version::Five;
        let sender = Sender { hears_refusals, ..Sender::client(&admitted.client, admitted.account.clone()) };
        let destination = Destination { label: admitted.label(), source: SERVER.to_owned(), ..Destination::default() };
        let mut exchange = Exchange {
            wire,
            inbound: Inbound::new(shared.clone(), sender, unreleased),
            outbound: Outbound::new(shared.clone(), destination, session, admitted.receive_max),
            max_silence: admitted.max_silence.unwrap_or(Duration::MAX),
            heard_at: Instant::now(),
        };
        exchange.outbound.resume(&mut exchange.wire);
        tracing::debug!("MQTT: {} is connected", admitted.label());

        let ending = self.run_until_end(&mut exchange, admitted, session_lock).await;
        match ending.code {
            None | Some(DisconnectReasonCode::ServerShuttingDown) => {
                tracing::debug!("MQTT: {} is gone: {}", admitted.label(), ending.detail);
            }
            Some(code) => {
                shared.throttled_log.add(
                    "ended a connection",
                    code.into(),
                    format_args!("{}: {}", admitted.label(), ending.detail),
                );
            }
        }
        exchange.finish(&ending).await
    }

    async fn run_until_end(
        &self,
        exchange: &mut Exchange,
        admitted: &mut Admitted,
        session_lock: &mut SessionLock,
    ) -> Ending {
        let may_publish = admitted.may_publish;
        let precheck =
            |publish: &Publish| match () {
                () if is_bridge_state(&publish.topic) => Some(Ok(())),
                () if !may_publish => Some(Err(RefusalKind::Forbidden.because("its token lacks the scope `publish`"))),
                () if self.shared.is_echo(publish) => Some(Err(RefusalKind::Forbidden
                    .because("a bridge of this very network wrote it, so it would go round for ever"))),
                () => None,
            };
        let mut stopped = pin!(self.shared.stopped());
        let mut revoked = pin!(self.revoked(admitted.token.clone()));
        loop {
            let event = tokio::select! {
                biased;
                () = &mut stopped => {
                    let ending = self.drain_client(exchange, admitted, &precheck).await;
                    // The stored will stays for the next start.
                    admitted.will.take_if(|_| ending.is_none());
                    let stopping = || Ending::new(DisconnectReasonCode::ServerShuttingDown, "the node is stopping");
                    return ending.unwrap_or_else(stopping);
                }
                () = &mut revoked => {
                    if let Some(will) = admitted.will.take() {
                        will.give_up(&self.shared, "its token was revoked").await;
                    }
                    return Ending::new(DisconnectReasonCode::NotAuthorized, "its token was revoked");
                }
                () = session_lock.wanted() => {
                    let detail = "another connection came with its client id";
                    let ending = self.drain_client(exchange, admitted, &precheck).await;
                    return ending.unwrap_or_else(|| Ending::new(DisconnectReasonCode::SessionTakenOver, detail));
                }
                event = exchange.run(&precheck) => event,
            };
            if let Err(ending) = async { self.on_event(event?, exchange, admitted, session_lock).await }.await {
                return ending;
            }
        }
    }

    async fn on_event(
        &self,
        event: Event,
        exchange: &mut Exchange,
        admitted: &mut Admitted,
        session_lock: &SessionLock,
    ) -> Result<(), Ending> {
        match event {
            Event::Packet(Packet::PingRequest) => exchange.wire.send(Packet::PingResponse),
            Event::Packet(Packet::Subscribe(subscribe)) => self.subscribe(exchange, subscribe, admitted).await?,
            Event::Packet(Packet::Unsubscribe(unsubscribe)) => self.unsubscribe(exchange, unsubscribe).await?,
            Event::Packet(Packet::Disconnect(disconnect)) => {
                return Err(self.on_disconnect(&disconnect, exchange, admitted).await);
            }
            Event::Packet(_) => return Err(Ending::out_of_place()),
            Event::Lost(key) => self.subscribe_anew(exchange, key, admitted).await?,
            Event::Drained(_) => {}
        }
        session_lock.note(&exchange.outbound.session);
        // Opening a circuit may take seconds, during which nothing was read from the client.
        exchange.heard_at = Instant::now();
        Ok(())
    }

    async fn revoked(&self, token: Option<String>) {
        let is_revoked = match token {
            Some(token) => self.tokens.clone().wait_for(|tokens| tokens.scopes(&token).is_none()).await.is_ok(),
            None => false,
        };
        if !is_revoked {
            std::future::pending().await
        }
    }

    async fn on_disconnect(&self, disconnect: &Disconnect, exchange: &mut Exchange, admitted: &mut Admitted) -> Ending {
        let session = &mut exchange.outbound.session;
        if let Some(expiry) = disconnect.session_expiry_interval_secs.filter(|_| session.expiry > 0) {
            session.expiry = expiry.min(LONGEST_EXPIRY.as_secs() as u32);
        }
        if let Some(will) =
            admitted.will.take_if(|_| disconnect.reason_code == DisconnectReasonCode::NormalDisconnection)
        {
            will.cancel(&self.shared).await;
        }
        Ending::by_peer("it disconnected")
    }

    /// Reads what the client has already sent, and returns the ending if the client had disconnected by itself. A
    /// client that sends, closes and reconnects may be back before its last messages have been read.
    async fn drain_client(
        &self,
        exchange: &mut Exchange,
        admitted: &mut Admitted,
        precheck: &impl Fn(&Publish) -> Option<Verdict>,
    ) -> Option<Ending> {
        exchange.outbound.pause();
        exchange.max_silence = DRAIN_SILENCE;
        exchange.heard_at = Instant::now();
        let drain = async {
            loop {
                if let Event::Packet(Packet::Disconnect(disconnect)) = exchange.run(precheck).await? {
                    return Ok::<_, Ending>(disconnect);
                }
            }
        };
        match timeout(DRAIN_TIMEOUT, drain).await.ok()? {
            Ok(disconnect) => Some(self.on_disconnect(&disconnect, exchange, admitted).await),
            Err(ending) => Some(ending).filter(|ending| ending.code.is_none()),
        }
    }
}
