//! The messages that go out on one connection: a circuit's lines, acknowledged once the peer has them.
//!
//! A line that was in flight when a connection ended is read again from its circuit, and sent under the same packet id.
//! In a stored session each PUBLISH and PUBREL of QoS 2 waits until the session is on disk, so that this also holds
//! after a crash, and a message that was released is never sent again.

mod cursors;
mod lines;
mod saving;
mod topics;

use std::collections::HashMap;
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use bytestring::ByteString;
use hourglass_model::excerpt;
use hourglass_provider::api::Problem;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{DisconnectReasonCode, Packet, PublishAck, PublishAck2, PublishAckReason, PublishProperties};
use tokio::task::JoinSet;
use tokio::time::{Interval, MissedTickBehavior, interval};

use self::cursors::Cursors;
use self::lines::{Content, Line};
pub(super) use self::lines::{Destination, GAP_TOPIC, Gap};
pub(super) use self::topics::FullTopics;
use super::exchange::Ending;
use super::session::{Awaited, Flight, Key, Session, Subscription};
use super::wire::Wire;
use super::{NETWORK_PROPERTY, Shared};

/// The most messages in flight. A session may keep this many for each subscription, and must not run out of ids.
const WINDOW: usize = 128;
/// A third of the shortest lease that a subscription's circuit has.
const RENEWAL: Duration = Duration::from_secs(20);

pub(super) struct Outbound {
    shared: Arc<Shared>,
    destination: Arc<Destination>,
    pub(super) session: Session,
    cursors: Cursors,
    window: usize,
    on_wire: usize,
    /// Only one message is in flight until a broker has accepted one. It may refuse the first again, and each retry
    /// would then repeat the messages behind it.
    is_probing: bool,
    /// The messages that a broker has yet to answer, and those that it will never take, which go to `$rejected`.
    unanswered: HashMap<NonZeroU16, Publish>,
    refused: Vec<Publish>,
    /// Packets that wait for the session to be saved.
    unsaved: Vec<Packet>,
    unsaved_bytes: usize,
    /// At most one task. It saves the session, acknowledges the circuits, and returns the packets that waited for the
    /// save.
    saving: JoinSet<Result<Vec<Packet>, Problem>>,
    has_moved: bool,
    renewals: Interval,
}

impl Outbound {
    pub(super) fn new(
        shared: Arc<Shared>,
        destination: Destination,
        session: Session,
        receive_max: Option<NonZeroU16>,
    ) -> Self {
        let destination = Arc::new(destination);
        let mut renewals = interval(RENEWAL);
        renewals.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Outbound {
            cursors: Cursors::new(shared.clone(), destination.clone()),
            is_probing: destination.is_broker(),
            unanswered: HashMap::new(),
            refused: Vec::new(),
            shared,
            destination,
            session,
            window: receive_max.map_or(WINDOW, |most| WINDOW.min(most.get().into())),
            on_wire: 0,
            unsaved: Vec::new(),
            unsaved_bytes: 0,
            saving: JoinSet::new(),
            has_moved: false,
            renewals,
        }
    }

    /// Resumes the session where its last connection ended.
    pub(super) fn resume(&mut self, wire: &mut Wire) {
        for flight in self.session.flights.values_mut() {
            flight.is_on_wire = false;
        }
        let keys = Vec::from_iter(self.session.subscriptions.keys().copied());
        self.give_up(wire, |flight| flight.stage == Awaited::Pubcomp || !keys.contains(&flight.subscription));
        for key in keys {
            self.follow(key);
        }
    }

    pub(super) fn follow(&mut self, key: Key) {
        if let Some(subscription) = self.session.subscriptions.get(&key) {
            self.cursors.follow(key, subscription);
        }
    }

    /// Returns the subscription, so that the caller can delete its circuit.
    pub(super) fn remove(&mut self, key: Key, wire: &mut Wire) -> Option<Subscription> {
        self.cursors.leave(key);
        self.give_up(wire, |flight| flight.subscription == key);
        self.session.subscriptions.remove(&key)
    }

    /// Sends nothing more, though acknowledgements are still taken.
    pub(super) fn pause(&mut self) {
        for key in self.session.subscriptions.keys() {
            self.cursors.leave(*key);
        }
    }

    /// Abandons the matching messages that were in flight on an earlier connection, and will not be sent again. One at
    /// QoS 2 gets a PUBREL, since the client may still hold its id and would take the next message with that id for a
    /// repeat.
    fn give_up(&mut self, wire: &mut Wire, is_meant: impl Fn(&Flight) -> bool) {
        let flights = self.session.flights.iter().filter(|(_, flight)| !flight.is_on_wire && is_meant(flight));
        for (id, stage) in Vec::from_iter(flights.map(|(id, flight)| (*id, flight.stage))) {
            if stage == Awaited::Puback { self.finish_flight(id, stage) } else { self.release(id, wire) }
        }
    }

    /// Sends as much as the peer has room for. Returns a subscription that has delivered its last line, if there is
    /// one.
    pub(super) fn pump(&mut self, wire: &mut Wire) -> Option<Key> {
        while self.on_wire < if self.is_probing { 1 } else { self.window }
            && self.refused.len() < WINDOW
            && wire.wants_messages(self.unsaved_bytes)
            && let Some(line) = self.cursors.next_line()
        {
            self.send_line(line, wire);
            self.has_moved = true;
        }
        if self.saving.is_empty() && (self.has_moved || !self.unsaved.is_empty()) {
            self.start_saving(false);
        }
        let is_done = |key: &Key| self.session.flights.values().all(|flight| flight.subscription != *key);
        self.cursors.take_drained(is_done)
    }

    fn send_line(&mut self, Line { subscription: key, offset, content }: Line, wire: &mut Wire) {
        let Some(subscription) = self.session.subscriptions.get_mut(&key) else { return };
        let is_again = offset <= subscription.sent;
        subscription.sent = subscription.sent.max(offset);
        let mut qos = QoS::try_from(subscription.qos).unwrap_or(QoS::AtLeastOnce);
        let identifier = subscription.identifier;
        let (topic, payload) = match content {
            // Corruption on the disk may have removed lines that were in flight, so those cannot be sent again.
            Content::EndOfPage => {
                return self.give_up(wire, |flight| flight.subscription == key && flight.offset <= offset);
            }
            Content::Item { topic, payload } => (topic, payload),
            // A broker gets no notice of a gap, since it may refuse the notice's topic.
            Content::Gap(_) | Content::Skipped(_) if self.destination.is_broker() && is_again => return,
            Content::Gap(gap) if self.destination.is_broker() => {
                return self.discard("a gap in its circuit", gap.lost, &self.gap_notice(&gap).1);
            }
            Content::Gap(gap) => {
                let (topic, notice) = self.gap_notice(&gap);
                (topic, notice.into())
            }
            Content::Skipped(topic) => {
                let detail = format!("`{}` is read from there too; keep the two apart with `prefix`", excerpt(&topic));
                return self.discard("in MQTT 3.1.1 they would go round for ever", Some(1), &detail);
            }
        };
        let mut id = None;
        if is_again {
            let is_its = |flight: &Flight| (flight.subscription, flight.offset) == (key, offset) && !flight.is_on_wire;
            let Some((own, flight)) = self.session.flights.iter().find(|(_, flight)| is_its(flight)) else { return };
            id = Some(*own);
            qos = if flight.stage == Awaited::Puback { QoS::AtLeastOnce } else { QoS::ExactlyOnce };
        }
        let mut publish = Publish { dup: is_again, ..self.message(topic, payload, qos, identifier) };
        if !wire.fits(&publish) {
            self.give_up_message("over the receiver's Maximum Packet Size", &publish);
            if self.destination.is_broker() {
                return;
            }
            let (topic, notice) = self.gap_notice(&Gap::too_large(&publish.topic));
            publish.topic = topic;
            publish.payload = notice.into();
            if !wire.fits(&publish) {
                return;
            }
        }
        if qos != QoS::AtMostOnce {
            let id = id.unwrap_or_else(|| self.session.free_id());
            let stage = if qos == QoS::AtLeastOnce { Awaited::Puback } else { Awaited::Pubrec };
            self.session.flights.insert(id, Flight { subscription: key, offset, stage, is_on_wire: true });
            self.on_wire += 1;
            publish.packet_id = Some(id);
            if self.destination.is_broker() {
                self.unanswered.insert(id, publish.clone());
            }
        }
        if qos == QoS::ExactlyOnce { self.send_when_saved(publish.into(), wire) } else { wire.send(publish.into()) }
    }

    fn message(&self, topic: ByteString, payload: Bytes, qos: QoS, identifier: Option<NonZeroU32>) -> Publish {
        let mut properties = PublishProperties { subscription_ids: Vec::from_iter(identifier), ..Default::default() };
        if self.destination.is_broker() {
            properties.user_properties.push((ByteString::from_static(NETWORK_PROPERTY), self.shared.network.clone()));
        }
        Publish { dup: false, retain: false, qos, topic, packet_id: None, payload, properties: Some(properties) }
    }

    /// Logs a gap, and returns the topic and payload of its notice.
    fn gap_notice(&self, gap: &Gap) -> (ByteString, String) {
        let notice = serde_json::to_string(gap).unwrap_or_default();
        self.shared.throttled_log.add("items are missing", 0, format_args!("for {}: {notice}", self.destination.label));
        (ByteString::from_static(GAP_TOPIC), notice)
    }

    /// Sends a gap notice that does not come from a line of a circuit.
    pub(super) fn send_gap(&mut self, gap: &Gap, wire: &mut Wire) {
        let (topic, notice) = self.gap_notice(gap);
        wire.send(self.message(topic, notice.into(), QoS::AtMostOnce, None).into());
    }

    fn discard(&self, reason: &str, count: Option<u64>, detail: &str) {
        self.shared.discards.add(
            &self.destination.source,
            reason,
            count,
            format_args!("for {}: {detail}", self.destination.label),
        );
    }

    /// Counts a message that the peer will never accept. If the peer is a broker, the message also goes to `$rejected`.
    fn give_up_message(&mut self, reason: &str, publish: &Publish) {
        self.discard(reason, Some(1), &format!("one was on `{}`", excerpt(&publish.topic)));
        self.refused.extend(self.destination.is_broker().then(|| publish.clone()));
    }

    pub(super) fn on_ack(&mut self, ack: &PublishAck) -> Result<(), Ending> {
        self.check(ack)?;
        self.is_probing = false;
        self.finish_flight(ack.packet_id, Awaited::Puback);
        Ok(())
    }

    pub(super) fn on_received(&mut self, ack: &PublishAck, wire: &mut Wire) -> Result<(), Ending> {
        if !self.check(ack)? {
            self.finish_flight(ack.packet_id, Awaited::Pubrec);
        } else if self.session.flights.get(&ack.packet_id).is_some_and(|flight| flight.stage == Awaited::Pubrec) {
            self.release(ack.packet_id, wire);
        }
        Ok(())
    }

    pub(super) fn on_complete(&mut self, id: NonZeroU16) {
        self.finish_flight(id, Awaited::Pubcomp);
    }

    /// Whether the peer accepted the message. A message that a broker refuses is kept for a retry, unless the message
    /// itself is at fault.
    fn check(&mut self, ack: &PublishAck) -> Result<bool, Ending> {
        let code = ack.reason_code;
        let sent = self.unanswered.remove(&ack.packet_id);
        let is_permanent = matches!(code, PublishAckReason::PayloadFormatInvalid | PublishAckReason::TopicNameInvalid);
        match sent {
            _ if u8::from(code) < 0x80 => return Ok(true),
            Some(publish) if is_permanent => {
                let detail = format_args!(
                    "for {}: it refused one for its size or its payload, or for its topic",
                    self.destination.label
                );
                self.shared.throttled_log.add("items are missing", 1, detail);
                self.give_up_message("refused by the broker", &publish);
            }
            _ if self.destination.is_broker() => {
                let detail = format!("it refused a message ({code:?}), which is kept and will be sent again");
                return Err(Ending::new(DisconnectReasonCode::NormalDisconnection, detail));
            }
            _ if self.session.flights.contains_key(&ack.packet_id) => {
                self.discard("refused by a subscriber", Some(1), &format!("it answered {code:?}"));
            }
            _ => {}
        }
        Ok(false)
    }

    fn release(&mut self, packet_id: NonZeroU16, wire: &mut Wire) {
        if let Some(flight) = self.session.flights.get_mut(&packet_id) {
            flight.stage = Awaited::Pubcomp;
            self.on_wire += usize::from(!flight.is_on_wire);
            flight.is_on_wire = true;
            self.send_when_saved(Packet::PublishRelease(PublishAck2 { packet_id, ..Default::default() }), wire);
        }
    }

    fn finish_flight(&mut self, id: NonZeroU16, stage: Awaited) {
        if self.session.flights.get(&id).is_some_and(|flight| flight.stage == stage) {
            self.on_wire -= usize::from(self.session.flights.remove(&id).is_some_and(|flight| flight.is_on_wire));
            self.has_moved = true;
        }
    }
}
