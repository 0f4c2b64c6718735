//! The messages of one connection, both ways, whichever end of it this node is.

use std::fmt::Display;
use std::time::Duration;

use rmqtt_codec::types::Publish;
use rmqtt_codec::v5::{Disconnect, DisconnectReasonCode, Packet};
use tokio::time::{Instant, sleep};

use super::Shared;
use super::inbound::{Inbound, Verdict, Why};
use super::outbound::Outbound;
use super::session::{Key, Session};
use super::wire::{Fault, Frame, Wire};

pub(super) struct Exchange {
    pub(super) wire: Wire,
    pub(super) inbound: Inbound,
    pub(super) outbound: Outbound,
    /// How long the peer may be silent.
    pub(super) patience: Duration,
    pub(super) heard_at: Instant,
}

/// What an exchange leaves to its owner.
pub(super) enum Event {
    Packet(Packet),
    /// A subscription's circuit has lapsed, or was deleted.
    Lost(Key),
    /// A subscription has had all that it was to have.
    Drained(Key),
}

/// Why a connection is over.
#[derive(Debug)]
pub(super) struct Ending {
    /// What to tell the peer. `None` if it is the peer that left.
    pub(super) code: Option<DisconnectReasonCode>,
    pub(super) detail: String,
}

impl Ending {
    pub(super) fn new(code: DisconnectReasonCode, detail: impl Display) -> Ending {
        Ending { code: Some(code), detail: detail.to_string() }
    }

    pub(super) fn by_peer(detail: impl Display) -> Ending {
        Ending { code: None, detail: detail.to_string() }
    }

    pub(super) fn out_of_place() -> Ending {
        Ending::new(DisconnectReasonCode::ProtocolError, "it sent a packet that has no place here")
    }
}

impl From<Fault> for Ending {
    fn from(fault: Fault) -> Ending {
        match fault {
            Fault::TooLarge { .. } => Ending::new(DisconnectReasonCode::PacketTooLarge, fault),
            Fault::NotMqtt | Fault::Malformed(_) => Ending::new(DisconnectReasonCode::MalformedPacket, fault),
            Fault::Evicted => Ending::new(DisconnectReasonCode::QuotaExceeded, fault),
            Fault::Io(_) | Fault::Closed => Ending::by_peer(fault),
        }
    }
}

impl Exchange {
    /// Carries messages until something else comes up. It may be cancelled, and called again.
    ///
    /// `screen` gives the verdict on a message that is not to be taken.
    pub(super) async fn run(&mut self, screen: &impl Fn(&Publish) -> Option<Verdict>) -> Result<Event, Ending> {
        let mut silence = std::pin::pin!(sleep(self.patience.saturating_sub(self.heard_at.elapsed())));
        loop {
            while self.may_read()
                && let Some(frame) = self.wire.take()?
            {
                if let Some(packet) = self.on_frame(frame, screen)? {
                    return Ok(Event::Packet(packet));
                }
            }
            if let Some(key) = self.outbound.pump(&mut self.wire) {
                return Ok(Event::Drained(key));
            }
            // While it is not listened to for want of room here, its silence is not its own doing.
            let is_held_up = !self.inbound.has_room() || self.wire.is_waiting_for_memory();
            let may_read = self.may_read();
            tokio::select! {
                biased;
                messages = self.inbound.judged() => self.inbound.answer(messages, &mut self.wire)?,
                news = self.outbound.news() => {
                    if let Some(key) = self.outbound.on_news(news, &mut self.wire)? {
                        return Ok(Event::Lost(key));
                    }
                }
                has_read = self.wire.transfer(may_read) => {
                    if has_read? {
                        self.heard_at = Instant::now();
                    }
                }
                () = &mut silence, if !is_held_up => match self.patience.checked_sub(self.heard_at.elapsed()) {
                    Some(left) => silence.set(sleep(left)),
                    None => {
                        let detail = format!("it was silent for {:?}, which is past its keep-alive", self.patience);
                        return Err(Ending::new(DisconnectReasonCode::KeepAliveTimeout, detail));
                    }
                },
            }
            if is_held_up {
                self.heard_at = Instant::now();
            }
        }
    }

    fn may_read(&self) -> bool {
        self.inbound.has_room() && !self.wire.is_clogged()
    }

    /// Hands back a packet that is not about a message.
    fn on_frame(
        &mut self,
        frame: Frame,
        screen: &impl Fn(&Publish) -> Option<Verdict>,
    ) -> Result<Option<Packet>, Ending> {
        match frame {
            Frame::Unfit(publish, reason) => {
                let verdict = screen(&publish).unwrap_or_else(|| Err(Why::Unacceptable.because(reason)));
                self.inbound.on_publish(*publish, Some(verdict));
            }
            Frame::Packet(Packet::Publish(publish)) => {
                if publish.properties.as_ref().is_some_and(|properties| properties.topic_alias.is_some()) {
                    let detail = "it used a topic alias, and the Topic Alias Maximum is 0";
                    return Err(Ending::new(DisconnectReasonCode::TopicAliasInvalid, detail));
                }
                let verdict = screen(&publish);
                self.inbound.on_publish(*publish, verdict);
            }
            Frame::Packet(Packet::PublishRelease(release)) => self.inbound.on_release(release.packet_id),
            Frame::Packet(Packet::PublishAck(ack)) => self.outbound.on_ack(&ack)?,
            Frame::Packet(Packet::PublishReceived(ack)) => self.outbound.on_received(&ack, &mut self.wire)?,
            Frame::Packet(Packet::PublishComplete(ack)) => self.outbound.on_complete(ack.packet_id),
            Frame::Packet(packet) => return Ok(Some(packet)),
        }
        Ok(None)
    }

    /// Takes the messages that were read, and notes what the peer has had. The wire is left for [`close`].
    pub(super) async fn finish(self, ending: &Ending) -> (Wire, Session) {
        let Exchange { mut wire, inbound, outbound, .. } = self;
        let ((), session) = tokio::join!(inbound.finish(&mut wire), outbound.finish());
        if let Some(code) = ending.code {
            let reason_string = (!ending.detail.is_empty()).then(|| ending.detail.as_str().into());
            wire.send(Disconnect { reason_string, ..Disconnect::new(code) }.into());
        }
        (wire, session)
    }
}

/// Closes a connection, and counts the messages that are lost with it.
pub(super) async fn close(wire: Wire, shared: &Shared, source: &str, peer: &str) {
    let detail = format!("{peer} had sent them when its connection was closed");
    shared.discards.add(source, "QoS 0 messages not read", Some(wire.close().await), detail);
}
