//! A bridge that reads: a persistent session at the broker, whose messages are acknowledged once they are accepted.

use std::convert::Infallible;
use std::num::NonZeroU16;

use hourglass_model::codec;
use hourglass_provider::api::Checkpoint;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{
    DisconnectReasonCode, Packet, RetainHandling, Subscribe, SubscribeAck, SubscribeAckReason, SubscriptionOptions,
    Unsubscribe,
};

use super::link::Link;
use crate::exchange::{Ending, Event, Exchange};
use crate::outbound::Destination;
use crate::rules::Pattern;
use crate::session::Session;
use crate::wire::Version;
use crate::{read_checkpoints, retry_until_ok, write_checkpoints};

const SUBSCRIBE_ID: NonZeroU16 = NonZeroU16::MIN;
const UNSUBSCRIBE_ID: NonZeroU16 = NonZeroU16::MAX;

struct Reader {
    link: Link,
    filters: Vec<String>,
    /// The filters that the broker's session is subscribed to, as stored under `key`. `None` before the first
    /// subscription.
    subscribed: Option<Vec<String>>,
    key: Vec<u8>,
}

pub(super) async fn run(link: Link, filters: Vec<Pattern>) {
    let key = format!("mqtt/b/{}\0{}\0", link.bridge.name, link.bridge.broker).into_bytes();
    let noted = retry_until_ok(|| read_checkpoints(&link.shared.provider, key.clone())).await.pop();
    let subscribed = noted.and_then(|(_, value)| codec::decode(&value).ok());
    let filters = filters.iter().map(|filter| filter.as_str().to_owned()).collect();
    let mut reader = Reader { link, filters, subscribed, key };
    loop {
        let Err(cause) = reader.connect_and_read().await;
        if !reader.link.went_down(cause).await {
            return;
        }
    }
}

impl Reader {
    async fn connect_and_read(&mut self) -> Result<Infallible, String> {
        let (wire, ack) = self.link.connect().await?;
        if !ack.session_present && self.subscribed.as_ref().is_some_and(|filters| !filters.is_empty()) {
            self.subscribed = Some(Vec::new());
            let detail = "it finds its session gone, so what was published while it was away is missing; have the \
                          broker keep sessions, as Mosquitto's `persistence true` does";
            self.link.shared.discards.add(&self.link.source(), "the broker lost its session", None, detail);
        }
        let mut exchange = self.link.exchange(wire, &ack, Destination::default(), Session::default());
        let Err(ending) = self.read(&mut exchange, ack.session_present).await;
        self.link.hang_up(exchange, &ending).await;
        Err(ending.detail)
    }

    async fn read(&mut self, exchange: &mut Exchange, is_resumed: bool) -> Result<Infallible, Ending> {
        let shared = self.link.shared.clone();
        let version = exchange.wire.version;
        let known = self.subscribed.clone().filter(|_| is_resumed).unwrap_or_default();
        let stale = Vec::from_iter(known.iter().filter(|it| !self.filters.contains(it)).map(|it| it.as_str().into()));
        if !stale.is_empty() {
            exchange.wire.send(
                Unsubscribe { packet_id: UNSUBSCRIBE_ID, user_properties: Vec::new(), topic_filters: stale }.into(),
            );
        }
        let options = SubscriptionOptions {
            qos: QoS::AtLeastOnce,
            retain_handling: RetainHandling::AtSubscribeNew,
            ..Default::default()
        };
        let topic_filters = self.filters.iter().map(|filter| (filter.as_str().into(), options)).collect();
        exchange
            .wire
            .send(Subscribe { packet_id: SUBSCRIBE_ID, id: None, user_properties: Vec::new(), topic_filters }.into());

        // A broker of version 3 sends its retained messages at every subscription, and not only at a new one.
        let known = Vec::from_iter(known.iter().filter_map(|filter| filter.parse::<Pattern>().ok()));
        let was_had = |publish: &Publish| {
            let is_retained = version == Version::Three && publish.retain && !publish.dup;
            is_retained && known.iter().any(|filter| filter.wildcards_in(&publish.topic).is_some())
        };
        let precheck = |publish: &Publish| (shared.is_echo(publish) || was_had(publish)).then_some(Ok(()));
        loop {
            match self.link.next_event(exchange, &precheck).await? {
                Event::Packet(Packet::SubscribeAck(ack)) => {
                    self.on_subscribed(&ack).await?;
                    self.link.came_up(version);
                }
                Event::Packet(Packet::UnsubscribeAck(_)) => {}
                _ => return Err(Ending::out_of_place()),
            }
        }
    }

    async fn on_subscribed(&mut self, ack: &SubscribeAck) -> Result<(), Ending> {
        let mut granted = Vec::new();
        let mut refusal = None;
        for (filter, reason) in self.filters.iter().zip(&ack.status) {
            let error = match reason {
                SubscribeAckReason::GrantedQos1 | SubscribeAckReason::GrantedQos2 => None,
                SubscribeAckReason::GrantedQos0 => {
                    Some(format!("it gives `{filter}` only at QoS 0, which may lose messages"))
                }
                other => Some(format!("it refused the subscription to `{filter}` ({other:?})")),
            };
            granted.extend((u8::from(*reason) < 0x80).then(|| filter.clone()));
            refusal = refusal.or(error);
        }
        match refusal {
            Some(cause) if granted.is_empty() => {
                return Err(Ending::new(DisconnectReasonCode::NormalDisconnection, cause));
            }
            Some(cause) => tracing::warn!("MQTT: {}: {cause}", self.link.label),
            None => {}
        }
        // If this write fails, the worst outcome is one repeated retained message, or a stale subscription at the
        // broker.
        let note = Checkpoint { key: self.key.clone(), value: Some(codec::encode(&granted)) };
        let _ = write_checkpoints(&self.link.shared.provider, vec![note]).await;
        self.subscribed = Some(granted);
        Ok(())
    }
}
