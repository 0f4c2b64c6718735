//! A client's connection, from its CONNACK to its end.

use std::pin::pin;
use std::time::Duration;

use rmqtt_codec::types::Publish;
use rmqtt_codec::v5::{Disconnect, DisconnectReasonCode, Packet};
use tokio::time::{Instant, timeout};

use super::admission::{Guest, is_bridge_state};
use super::seats::Seat;
use super::{LONGEST_EXPIRY, Server};
use crate::discards::SERVER;
use crate::exchange::{Ending, Event, Exchange};
use crate::inbound::{Inbound, Sender, Verdict, Why};
use crate::outbound::{Outbound, Outlet};
use crate::session::{Session, Unreleased};
use crate::wire::{Version, Wire};

/// At a takeover or a stop, a connection is read until it is silent for the first of these, or for the second in all.
const LAST_WORDS_SILENCE: Duration = Duration::from_millis(10);
const LAST_WORDS_WAIT: Duration = Duration::from_secs(1);

impl Server {
    /// Leaves the guest its will only if that is to be published.
    pub(super) async fn converse(
        &self,
        wire: Wire,
        guest: &mut Guest,
        seat: &mut Seat,
        session: Session,
        unreleased: Unreleased,
    ) -> (Wire, Session) {
        let (shared, hears_refusals) = (&self.shared, wire.version == Version::Five);
        let sender = Sender { hears_refusals, ..Sender::client(&guest.client, guest.account.clone()) };
        let outlet = Outlet { label: guest.label(), source: SERVER.to_owned(), ..Outlet::default() };
        let mut exchange = Exchange {
            wire,
            inbound: Inbound::new(shared.clone(), sender, unreleased),
            outbound: Outbound::new(shared.clone(), outlet, session, guest.receive_max),
            patience: guest.patience.unwrap_or(Duration::MAX),
            heard_at: Instant::now(),
        };
        exchange.outbound.resume(&mut exchange.wire);
        tracing::debug!("MQTT: {} is connected", guest.label());

        let ending = self.carry_on(&mut exchange, guest, seat).await;
        match ending.code {
            None | Some(DisconnectReasonCode::ServerShuttingDown) => {
                tracing::debug!("MQTT: {} is gone: {}", guest.label(), ending.detail);
            }
            Some(code) => {
                shared.complaints.add(
                    "ended a connection",
                    code.into(),
                    format_args!("{}: {}", guest.label(), ending.detail),
                );
            }
        }
        exchange.finish(&ending).await
    }

    async fn carry_on(&self, exchange: &mut Exchange, guest: &mut Guest, seat: &mut Seat) -> Ending {
        let may_publish = guest.may_publish;
        let screen = |publish: &Publish| match () {
            () if is_bridge_state(&publish.topic) => Some(Ok(())),
            () if !may_publish => Some(Err(Why::Forbidden.because("its token lacks the scope `publish`"))),
            () if self.shared.is_echo(publish) => Some(Err(
                Why::Forbidden.because("a bridge of this very network wrote it, so it would go round for ever")
            )),
            () => None,
        };
        let (mut stopped, mut revoked) = (pin!(self.shared.stopped()), pin!(self.revoked(guest.token.clone())));
        loop {
            let event = tokio::select! {
                biased;
                () = &mut stopped => {
                    let ending = self.hear_out(exchange, guest, &screen).await;
                    // Its note stays for the next start.
                    guest.will.take_if(|_| ending.is_none());
                    let stopping = || Ending::new(DisconnectReasonCode::ServerShuttingDown, "the node is stopping");
                    return ending.unwrap_or_else(stopping);
                }
                () = &mut revoked => {
                    if let Some(will) = guest.will.take() {
                        will.give_up(&self.shared, "its token was revoked").await;
                    }
                    return Ending::new(DisconnectReasonCode::NotAuthorized, "its token was revoked");
                }
                () = seat.wanted() => {
                    let detail = "another connection came with its client id";
                    let ending = self.hear_out(exchange, guest, &screen).await;
                    return ending.unwrap_or_else(|| Ending::new(DisconnectReasonCode::SessionTakenOver, detail));
                }
                event = exchange.run(&screen) => event,
            };
            if let Err(ending) = async { self.on_event(event?, exchange, guest, seat).await }.await {
                return ending;
            }
        }
    }

    async fn on_event(
        &self,
        event: Event,
        exchange: &mut Exchange,
        guest: &mut Guest,
        seat: &Seat,
    ) -> Result<(), Ending> {
        match event {
            Event::Packet(Packet::PingRequest) => exchange.wire.send(Packet::PingResponse),
            Event::Packet(Packet::Subscribe(subscribe)) => self.subscribe(exchange, subscribe, guest).await?,
            Event::Packet(Packet::Unsubscribe(unsubscribe)) => self.unsubscribe(exchange, unsubscribe).await?,
            Event::Packet(Packet::Disconnect(disconnect)) => {
                return Err(self.take_leave(&disconnect, exchange, guest).await);
            }
            Event::Packet(_) => return Err(Ending::out_of_place()),
            Event::Lost(key) => self.subscribe_anew(exchange, key, guest).await?,
            Event::Drained(_) => {}
        }
        seat.note(&exchange.outbound.session);
        // Setting a circuit up may take seconds, during which the client was not listened to.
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

    async fn take_leave(&self, disconnect: &Disconnect, exchange: &mut Exchange, guest: &mut Guest) -> Ending {
        let session = &mut exchange.outbound.session;
        if let Some(expiry) = disconnect.session_expiry_interval_secs.filter(|_| session.expiry > 0) {
            session.expiry = expiry.min(LONGEST_EXPIRY.as_secs() as u32);
        }
        if let Some(will) = guest.will.take_if(|_| disconnect.reason_code == DisconnectReasonCode::NormalDisconnection)
        {
            will.cancel(&self.shared).await;
        }
        Ending::by_peer("it disconnected")
    }

    /// Takes what the client has already sent, and gives the ending if the client had itself left. One that sends,
    /// closes and connects again may be back before its last messages have been read.
    async fn hear_out(
        &self,
        exchange: &mut Exchange,
        guest: &mut Guest,
        screen: &impl Fn(&Publish) -> Option<Verdict>,
    ) -> Option<Ending> {
        exchange.outbound.pause();
        (exchange.patience, exchange.heard_at) = (LAST_WORDS_SILENCE, Instant::now());
        let last_words = async {
            loop {
                if let Event::Packet(Packet::Disconnect(disconnect)) = exchange.run(screen).await? {
                    return Ok::<_, Ending>(disconnect);
                }
            }
        };
        match timeout(LAST_WORDS_WAIT, last_words).await.ok()? {
            Ok(disconnect) => Some(self.take_leave(&disconnect, exchange, guest).await),
            Err(ending) => Some(ending).filter(|ending| ending.code.is_none()),
        }
    }
}
