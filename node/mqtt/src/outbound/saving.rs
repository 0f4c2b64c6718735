//! Saves the session and acknowledges circuits in the background, while messages go on being sent.

use futures::future::join_all;
use hourglass_provider::api::{Problem, Request};
use rmqtt_codec::v5::{DisconnectReasonCode, Packet};

use super::Outbound;
use super::cursors::Fetched;
use crate::exchange::Ending;
use crate::session::{Key, Session};
use crate::wire::Wire;
use crate::{inbound, write_checkpoints};

const REFUSED: &str = "the broker does not take it, for its size, its payload or its topic";

pub(crate) enum OutboundEvent {
    Fetched(Option<Fetched>),
    Saved(Result<Vec<Packet>, Problem>),
    RenewalIsDue,
}

impl Outbound {
    pub(super) fn send_when_saved(&mut self, packet: Packet, wire: &mut Wire) {
        if !self.session.is_stored {
            return wire.send(packet);
        }
        self.unsaved_bytes += payload_bytes(&packet);
        self.unsaved.push(packet);
    }

    /// An acknowledgement also renews a circuit's lease. If one fails, the next covers its lines too.
    pub(super) fn start_saving(&mut self, renews: bool) {
        self.has_moved = false;
        let packets = std::mem::take(&mut self.unsaved);
        let due = self.session.take_acknowledgements(renews);
        let refused = std::mem::take(&mut self.refused);
        if packets.is_empty() && due.is_empty() && refused.is_empty() {
            return;
        }
        let checkpoints = if packets.is_empty() { Vec::new() } else { self.session.checkpoints() };
        let shared = self.shared.clone();
        let destination = self.destination.clone();
        self.saving.spawn(async move {
            // Refused messages are stored on `$rejected` before their lines are freed. They are already counted, even
            // if storing fails.
            let provider = &shared.provider;
            let bridge = destination.bridge.as_deref().unwrap_or_default();
            join_all(refused.into_iter().map(|publish| inbound::reject(&shared, bridge, publish, REFUSED))).await;
            let acks =
                due.into_iter().map(|(circuit, offset)| provider.ask(Request::Ack { circuit, offset, log: None }));
            tokio::join!(write_checkpoints(provider, checkpoints), join_all(acks)).0.map(|()| packets)
        });
    }

    /// Waits for something to hand to [`on_event`](Self::on_event). It is cancel safe.
    pub(crate) async fn next_event(&mut self) -> OutboundEvent {
        let may_renew = self.saving.is_empty() && !self.session.subscriptions.is_empty();
        tokio::select! {
            biased;
            Some(Ok(saved)) = self.saving.join_next() => OutboundEvent::Saved(saved),
            _ = self.renewals.tick(), if may_renew => OutboundEvent::RenewalIsDue,
            fetched = self.cursors.fetched() => OutboundEvent::Fetched(fetched),
        }
    }

    /// Returns the subscription, if its circuit turns out to be gone.
    pub(crate) fn on_event(&mut self, event: OutboundEvent, wire: &mut Wire) -> Result<Option<Key>, Ending> {
        match event {
            OutboundEvent::Fetched(fetched) => return Ok(self.cursors.on_fetched(fetched)),
            OutboundEvent::RenewalIsDue => self.start_saving(true),
            OutboundEvent::Saved(packets) => {
                for packet in packets.map_err(unsaved)? {
                    self.unsaved_bytes -= payload_bytes(&packet);
                    wire.send(packet);
                }
            }
        }
        Ok(None)
    }

    /// Saves the current session, after any save that is under way.
    pub(crate) async fn save(&mut self, wire: &mut Wire) -> Result<(), Ending> {
        if let Some(Ok(saved)) = self.saving.join_next().await {
            self.on_event(OutboundEvent::Saved(saved), wire)?;
        }
        self.session.save(&self.shared.provider).await.map_err(unsaved)
    }

    pub(crate) async fn finish(mut self) -> Session {
        self.pause();
        self.saving.join_next().await;
        self.unsaved.clear();
        self.start_saving(true);
        self.saving.join_next().await;
        self.session
    }
}

fn payload_bytes(packet: &Packet) -> usize {
    if let Packet::Publish(publish) = packet { publish.payload.len() } else { 0 }
}

fn unsaved(problem: Problem) -> Ending {
    Ending::new(DisconnectReasonCode::ServerBusy, format!("its session cannot be saved: {problem}"))
}
