//! A client's connection, from its CONNACK to its end.

use std::pin::pin;
use std::time::Duration;

use rmqtt_codec::types::Publish;
use rmqtt_codec::v5::{Disconnect, DisconnectReasonCode, Packet};
use tokio::time::{Instant, timeout};

use super::admission::{Guest, is_bridge_state};
use super::seats::Seat;
use super::{LONGEST_EXPIRY, Server};
use crate::mqtt::exchange::{Ending, Event, Exchange};
use crate::mqtt::inbound::{Inbound, SERVER_DOOR, Sender, Verdict, Why};
use crate::mqtt::outbound::{Outbound, Outlet};
use crate::mqtt::session::{Session, Unreleased};
use crate::mqtt::wire::{Version, Wire};

/// A full node holds its acknowledgement back this long, and then hangs up, so that the client keeps the message.
/// MQTT 5 could refuse it, but its usual clients then drop the message and report success.
const ROOM_WAIT: Duration = Duration::from_secs(5);
/// A connection that was taken over is read until it is silent for the first of these, or for the second in all.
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
        let sender = Sender { label: guest.label(), door: SERVER_DOOR.into(), patience: ROOM_WAIT, hears_refusals };
        let outlet = Outlet { label: guest.label(), ..Outlet::default() };
        let mut exchange = Exchange {
            wire,
            inbound: Inbound::new(shared.clone(), sender, unreleased),
            outbound: Outbound::new(shared.clone(), outlet, session, guest.receive_max),
            patience: guest.keep_alive.map_or(Duration::MAX, |keep_alive| keep_alive * 3 / 2),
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
                    guest.will = None;
                    return Ending::new(DisconnectReasonCode::ServerShuttingDown, "the node is stopping");
                }
                () = &mut revoked => {
                    guest.will = None;
                    return Ending::new(DisconnectReasonCode::NotAuthorized, "its token was revoked");
                }
                () = seat.wanted() => return hear_out(exchange, guest, &screen).await,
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
            Event::Packet(Packet::Subscribe(subscribe)) => self.subscribe(exchange, subscribe, guest.may_read).await?,
            Event::Packet(Packet::Unsubscribe(unsubscribe)) => self.unsubscribe(exchange, unsubscribe).await?,
            Event::Packet(Packet::Disconnect(disconnect)) => return Err(take_leave(&disconnect, exchange, guest)),
            Event::Packet(_) => return Err(Ending::out_of_place()),
            Event::Lost(key) => self.subscribe_anew(exchange, key).await?,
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
}

fn take_leave(disconnect: &Disconnect, exchange: &mut Exchange, guest: &mut Guest) -> Ending {
    let session = &mut exchange.outbound.session;
    if let Some(expiry) = disconnect.session_expiry_interval_secs.filter(|_| session.expiry > 0) {
        session.expiry = expiry.min(LONGEST_EXPIRY.as_secs() as u32);
    }
    guest.will.take_if(|_| disconnect.reason_code == DisconnectReasonCode::NormalDisconnection);
    Ending::by_peer("it disconnected")
}

/// A client that sends, closes and connects again may be back before its last messages have been read.
async fn hear_out(exchange: &mut Exchange, guest: &mut Guest, screen: &impl Fn(&Publish) -> Option<Verdict>) -> Ending {
    exchange.outbound.pause();
    (exchange.patience, exchange.heard_at) = (LAST_WORDS_SILENCE, Instant::now());
    let last_words = async {
        loop {
            if let Event::Packet(Packet::Disconnect(disconnect)) = exchange.run(screen).await? {
                return Ok::<_, Ending>(take_leave(&disconnect, exchange, guest));
            }
        }
    };
    match timeout(LAST_WORDS_WAIT, last_words).await {
        Ok(Ok(ending) | Err(ending @ Ending { code: None, .. })) => ending,
        _ => Ending::new(DisconnectReasonCode::SessionTakenOver, "another connection came with its client id"),
    }
}
