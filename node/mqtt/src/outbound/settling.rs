//! Telling the provider how far the peer has come, while messages go on being sent.

use futures::future::join_all;
use hourglass_provider::api::{Problem, Request};
use rmqtt_codec::v5::{DisconnectReasonCode, Packet};

use super::Outbound;
use super::feeds::Fetched;
use crate::exchange::Ending;
use crate::session::{Key, Session};
use crate::wire::Wire;
use crate::{inbound, write_notes};

const REFUSED: &str = "the broker does not take it, for its size, its payload or its topic";

pub(crate) enum News {
    Fetched(Option<Fetched>),
    Settled(Result<Vec<Packet>, Problem>),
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

    /// An acknowledgement also renews a circuit's lease. One that fails is made good by the next.
    pub(super) fn begin_settling(&mut self, renews: bool) {
        self.has_moved = false;
        let (packets, due) = (std::mem::take(&mut self.unsaved), self.session.take_acknowledgements(renews));
        let refused = std::mem::take(&mut self.refused);
        if packets.is_empty() && due.is_empty() && refused.is_empty() {
            return;
        }
        let notes = if packets.is_empty() { Vec::new() } else { self.session.notes() };
        let (shared, outlet) = (self.shared.clone(), self.outlet.clone());
        self.settling.spawn(async move {
            // They are stored before their lines are freed. They have been counted, whether or not that succeeds.
            let (provider, bridge) = (&shared.provider, outlet.bridge.as_deref().unwrap_or_default());
            join_all(refused.into_iter().map(|publish| inbound::reject(&shared, bridge, publish, REFUSED))).await;
            let acks =
                due.into_iter().map(|(circuit, offset)| provider.ask(Request::Ack { circuit, offset, log: None }));
            tokio::join!(write_notes(provider, notes), join_all(acks)).0.map(|()| packets)
        });
    }

    /// Waits for something to hand to [`on_news`](Self::on_news). It may be cancelled.
    pub(crate) async fn news(&mut self) -> News {
        let may_renew = self.settling.is_empty() && !self.session.subscriptions.is_empty();
        tokio::select! {
            biased;
            Some(Ok(settled)) = self.settling.join_next() => News::Settled(settled),
            _ = self.renewals.tick(), if may_renew => News::RenewalIsDue,
            fetched = self.feeds.fetched() => News::Fetched(fetched),
        }
    }

    /// Gives a subscription whose circuit is gone.
    pub(crate) fn on_news(&mut self, news: News, wire: &mut Wire) -> Result<Option<Key>, Ending> {
        match news {
            News::Fetched(fetched) => return Ok(self.feeds.on_fetched(fetched)),
            News::RenewalIsDue => self.begin_settling(true),
            News::Settled(packets) => {
                for packet in packets.map_err(unsaved)? {
                    self.unsaved_bytes -= payload_bytes(&packet);
                    wire.send(packet);
                }
            }
        }
        Ok(None)
    }

    /// Writes the session down as it now is, after whatever earlier copy is on its way.
    pub(crate) async fn save(&mut self, wire: &mut Wire) -> Result<(), Ending> {
        if let Some(Ok(settled)) = self.settling.join_next().await {
            self.on_news(News::Settled(settled), wire)?;
        }
        self.session.save(&self.shared.provider).await.map_err(unsaved)
    }

    pub(crate) async fn finish(mut self) -> Session {
        self.pause();
        self.settling.join_next().await;
        self.unsaved.clear();
        self.begin_settling(true);
        self.settling.join_next().await;
        self.session
    }
}

fn payload_bytes(packet: &Packet) -> usize {
    if let Packet::Publish(publish) = packet { publish.payload.len() } else { 0 }
}

fn unsaved(problem: Problem) -> Ending {
    Ending::new(DisconnectReasonCode::ServerBusy, format!("its session cannot be saved: {problem}"))
}
