//! Carries one connection's messages in both directions, whether this node is the server or a bridge.

use std::fmt::Display;
use std::time::Duration;

use rmqtt_codec::types::Publish;
use rmqtt_codec::v5::{Disconnect, DisconnectReasonCode, Packet};
use tokio::time::{Instant, sleep};

use super::Shared;
use super::inbound::{Inbound, RefusalKind, Verdict};
use super::outbound::Outbound;
use super::session::{Key, Session};
use super::wire::{Frame, Wire, WireError};

pub(super) struct Exchange {
    pub(super) wire: Wire,
    pub(super) inbound: Inbound,
    pub(super) outbound: Outbound,
    /// How long the peer may be silent.
    pub(super) max_silence: Duration,
    pub(super) heard_at: Instant,
}

/// What an exchange cannot handle itself, and returns to its owner.
pub(super) enum Event {
    Packet(Packet),
    /// A subscription's circuit has lapsed, or was deleted.
    Lost(Key),
    /// A subscription has delivered its last line.
    Drained(Key),
}

/// Why a connection is over.
#[derive(Debug)]
pub(super) struct Ending {
    /// The reason code to send to the peer. `None` if the peer ended the connection.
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

impl From<WireError> for Ending {
    fn from(error: WireError) -> Ending {
        match error {
            WireError::TooLarge { .. } => Ending::new(DisconnectReasonCode::PacketTooLarge, error),
            WireError::NotMqtt | WireError::Malformed(_) => Ending::new(DisconnectReasonCode::MalformedPacket, error),
            WireError::Evicted => Ending::new(DisconnectReasonCode::QuotaExceeded, error),
            WireError::Io(_) | WireError::Closed => Ending::by_peer(error),
        }
    }
}

impl Exchange {
    /// Carries messages until there is an event for the owner. It is cancel safe, and may be called again.
    ///
    /// `precheck` returns a verdict for a message that must not be stored, and `None` for any other.
    pub(super) async fn run(&mut self, precheck: &impl Fn(&Publish) -> Option<Verdict>) -> Result<Event, Ending> {
        let mut silence = std::pin::pin!(sleep(self.max_silence.saturating_sub(self.heard_at.elapsed())));
        loop {
            while self.may_read()
                && let Some(frame) = self.wire.take()?
            {
                if let Some(packet) = self.on_frame(frame, precheck)? {
                    return Ok(Event::Packet(packet));
                }
            }
            if let Some(key) = self.outbound.pump(&mut self.wire) {
                return Ok(Event::Drained(key));
            }
            // While backpressure stops this node from reading, the peer's silence does not count against its
            // keep-alive.
            let is_held_up = !self.inbound.has_room() || self.wire.is_waiting_for_memory();
            let may_read = self.may_read();
            tokio::select! {
                biased;
                messages = self.inbound.judged() => self.inbound.answer(messages, &mut self.wire)?,
                event = self.outbound.next_event() => {
                    if let Some(key) = self.outbound.on_event(event, &mut self.wire)? {
                        return Ok(Event::Lost(key));
                    }
                }
                has_read = self.wire.transfer(may_read) => {
                    if has_read? {
                        self.heard_at = Instant::now();
                    }
                }
                () = &mut silence, if !is_held_up => match self.max_silence.checked_sub(self.heard_at.elapsed()) {
                    Some(left) => silence.set(sleep(left)),
                    None => {
                        let detail = format!("it was silent for {:?}, which is past its keep-alive", self.max_silence);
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
        self.inbound.has_room() && !self.wire.is_backed_up()
    }

    /// Handles a packet that carries or acknowledges a message, and returns any other.
    fn on_frame(
        &mut self,
        frame: Frame,
        precheck: &impl Fn(&Publish) -> Option<Verdict>,
    ) -> Result<Option<Packet>, Ending> {
        match frame {
            Frame::Unacceptable(publish, reason) => {
                let verdict = precheck(&publish).unwrap_or_else(|| Err(RefusalKind::Unacceptable.because(reason)));
                self.inbound.on_publish(*publish, Some(verdict));
            }
            Frame::Packet(Packet::Publish(publish)) => {
                if publish.properties.as_ref().is_some_and(|properties| properties.topic_alias.is_some()) {
                    let detail = "it used a topic alias, and the Topic Alias Maximum is 0";
                    return Err(Ending::new(DisconnectReasonCode::TopicAliasInvalid, detail));
                }
                let verdict = precheck(&publish);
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

    /// Stores the messages that were already read, and acknowledges what the peer has received. The caller must
    /// [`close`] the wire.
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
