//! The messages that go out on one connection: a circuit's lines, acknowledged once the peer has them.
//!
//! A line that was in flight when a connection ended is read again from its circuit, and sent under the same packet id.
//! In a stored session each PUBLISH and PUBREL of QoS 2 waits until the session is on disk, so that this also holds
//! after a crash, and a message that was released is never sent again.

mod feeds;
mod lines;
mod settling;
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

use self::feeds::Feeds;
use self::lines::{Content, Line};
pub(super) use self::lines::{GAP_TOPIC, Gap, Outlet};
pub(super) use self::topics::FullTopics;
use super::exchange::Ending;
use super::session::{Flight, Key, Session, Stage, Subscription};
use super::wire::Wire;
use super::{NETWORK_PROPERTY, Shared};

/// The most messages in flight. A session may keep this many for each subscription, and must not run out of ids.
const WINDOW: usize = 128;
/// A third of the shortest lease that a subscription's circuit has.
const RENEWAL: Duration = Duration::from_secs(20);

pub(super) struct Outbound {
    shared: Arc<Shared>,
    outlet: Arc<Outlet>,
    pub(super) session: Session,
    feeds: Feeds,
    window: usize,
    on_wire: usize,
    /// A broker may refuse the first message again, and those sent behind it would be repeated at each try.
    is_on_trial: bool,
    /// The messages that a broker has yet to answer, and those that it will never take, which go to `$rejected`.
    unanswered: HashMap<NonZeroU16, Publish>,
    refused: Vec<Publish>,
    /// Packets that wait for the session to be saved.
    unsaved: Vec<Packet>,
    unsaved_bytes: usize,
    /// At most one task, which saves the session and acknowledges its circuits, and gives back the packets that waited.
    settling: JoinSet<Result<Vec<Packet>, Problem>>,
    has_moved: bool,
    renewals: Interval,
}

impl Outbound {
    pub(super) fn new(shared: Arc<Shared>, outlet: Outlet, session: Session, receive_max: Option<NonZeroU16>) -> Self {
        let (outlet, mut renewals) = (Arc::new(outlet), interval(RENEWAL));
        renewals.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Outbound {
            feeds: Feeds::new(shared.clone(), outlet.clone()),
            is_on_trial: outlet.is_broker(),
            unanswered: HashMap::new(),
            refused: Vec::new(),
            shared,
            outlet,
            session,
            window: receive_max.map_or(WINDOW, |most| WINDOW.min(most.get().into())),
            on_wire: 0,
            unsaved: Vec::new(),
            unsaved_bytes: 0,
            settling: JoinSet::new(),
            has_moved: false,
            renewals,
        }
    }

    /// Takes the session up where its last connection left it.
    pub(super) fn resume(&mut self, wire: &mut Wire) {
        self.session.flights.values_mut().for_each(|flight| flight.is_on_wire = false);
        let keys = Vec::from_iter(self.session.subscriptions.keys().copied());
        self.give_up(wire, |flight| flight.stage == Stage::Pubcomp || !keys.contains(&flight.subscription));
        keys.into_iter().for_each(|key| self.follow(key));
    }

    pub(super) fn follow(&mut self, key: Key) {
        if let Some(subscription) = self.session.subscriptions.get(&key) {
            self.feeds.follow(key, subscription);
        }
    }

    /// Gives the subscription back, for its circuit to be deleted.
    pub(super) fn remove(&mut self, key: Key, wire: &mut Wire) -> Option<Subscription> {
        self.feeds.leave(key);
        self.give_up(wire, |flight| flight.subscription == key);
        self.session.subscriptions.remove(&key)
    }

    /// Sends nothing more, though acknowledgements are still taken.
    pub(super) fn pause(&mut self) {
        self.session.subscriptions.keys().for_each(|key| self.feeds.leave(*key));
    }

    /// Ends these flights of earlier connections, whose messages are not to be sent again. The client may hold the id
    /// of one at QoS 2, and would take the next message under it for a repeat, so that is released.
    fn give_up(&mut self, wire: &mut Wire, is_meant: impl Fn(&Flight) -> bool) {
        let flights = self.session.flights.iter().filter(|(_, flight)| !flight.is_on_wire && is_meant(flight));
        for (id, stage) in Vec::from_iter(flights.map(|(id, flight)| (*id, flight.stage))) {
            if stage == Stage::Puback { self.land(id, stage) } else { self.release(id, wire) }
        }
    }

    /// Sends what the peer has room for. Gives a subscription that has had all that it was to have.
    pub(super) fn pump(&mut self, wire: &mut Wire) -> Option<Key> {
        while self.on_wire < if self.is_on_trial { 1 } else { self.window }
            && self.refused.len() < WINDOW
            && wire.wants_messages(self.unsaved_bytes)
            && let Some(line) = self.feeds.next_line()
        {
            self.send_line(line, wire);
            self.has_moved = true;
        }
        if self.settling.is_empty() && (self.has_moved || !self.unsaved.is_empty()) {
            self.begin_settling(false);
        }
        let is_done = |key: &Key| self.session.flights.values().all(|flight| flight.subscription != *key);
        self.feeds.take_drained(is_done)
    }

    fn send_line(&mut self, Line { subscription: key, offset, content }: Line, wire: &mut Wire) {
        let Some(subscription) = self.session.subscriptions.get_mut(&key) else { return };
        let is_again = offset <= subscription.sent;
        subscription.sent = subscription.sent.max(offset);
        let (mut qos, identifier) =
            (QoS::try_from(subscription.qos).unwrap_or(QoS::AtLeastOnce), subscription.identifier);
        let (topic, payload) = match content {
            // Damage may have taken the very lines that were in flight.
            Content::EndOfPage => {
                return self.give_up(wire, |flight| flight.subscription == key && flight.offset <= offset);
            }
            Content::Item { topic, payload } => (topic, payload),
            // A broker is told nothing, since it may refuse the topic.
            Content::Gap(_) | Content::Skipped(_) if self.outlet.is_broker() && is_again => return,
            Content::Gap(gap) if self.outlet.is_broker() => {
                return self.discard("a gap in its circuit", gap.lost, &self.tell(&gap).1);
            }
            Content::Gap(gap) => {
                let (topic, notice) = self.tell(&gap);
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
            (id, qos) = (Some(*own), if flight.stage == Stage::Puback { QoS::AtLeastOnce } else { QoS::ExactlyOnce });
        }
        let mut publish = Publish { dup: is_again, ..self.message(topic, payload, qos, identifier) };
        if !wire.fits(&publish) {
            self.give_up_message("over the receiver's Maximum Packet Size", &publish);
            if self.outlet.is_broker() {
                return;
            }
            let (topic, notice) = self.tell(&Gap::too_large(&publish.topic));
            (publish.topic, publish.payload) = (topic, notice.into());
            if !wire.fits(&publish) {
                return;
            }
        }
        if qos != QoS::AtMostOnce {
            let id = id.unwrap_or_else(|| self.session.free_id());
            let stage = if qos == QoS::AtLeastOnce { Stage::Puback } else { Stage::Pubrec };
            self.session.flights.insert(id, Flight { subscription: key, offset, stage, is_on_wire: true });
            self.on_wire += 1;
            publish.packet_id = Some(id);
            if self.outlet.is_broker() {
                self.unanswered.insert(id, publish.clone());
            }
        }
        if qos == QoS::ExactlyOnce { self.send_when_saved(publish.into(), wire) } else { wire.send(publish.into()) }
    }

    fn message(&self, topic: ByteString, payload: Bytes, qos: QoS, identifier: Option<NonZeroU32>) -> Publish {
        let mut properties = PublishProperties { subscription_ids: Vec::from_iter(identifier), ..Default::default() };
        if self.outlet.is_broker() {
            properties.user_properties.push((ByteString::from_static(NETWORK_PROPERTY), self.shared.network.clone()));
        }
        Publish { dup: false, retain: false, qos, topic, packet_id: None, payload, properties: Some(properties) }
    }

    /// Logs a gap, and gives the topic and payload of its notice.
    fn tell(&self, gap: &Gap) -> (ByteString, String) {
        let notice = serde_json::to_string(gap).unwrap_or_default();
        self.shared.complaints.add("items are missing", 0, format_args!("for {}: {notice}", self.outlet.label));
        (ByteString::from_static(GAP_TOPIC), notice)
    }

    /// For a gap that is no line of a circuit.
    pub(super) fn send_gap(&mut self, gap: &Gap, wire: &mut Wire) {
        let (topic, notice) = self.tell(gap);
        wire.send(self.message(topic, notice.into(), QoS::AtMostOnce, None).into());
    }

    fn discard(&self, reason: &str, count: Option<u64>, detail: &str) {
        self.shared.discards.add(
            &self.outlet.source,
            reason,
            count,
            format_args!("for {}: {detail}", self.outlet.label),
        );
    }

    /// For a message that the peer will never take.
    fn give_up_message(&mut self, reason: &str, publish: &Publish) {
        self.discard(reason, Some(1), &format!("one was on `{}`", excerpt(&publish.topic)));
        self.refused.extend(self.outlet.is_broker().then(|| publish.clone()));
    }

    pub(super) fn on_ack(&mut self, ack: &PublishAck) -> Result<(), Ending> {
        self.check(ack)?;
        self.is_on_trial = false;
        self.land(ack.packet_id, Stage::Puback);
        Ok(())
    }

    pub(super) fn on_received(&mut self, ack: &PublishAck, wire: &mut Wire) -> Result<(), Ending> {
        if !self.check(ack)? {
            self.land(ack.packet_id, Stage::Pubrec);
        } else if self.session.flights.get(&ack.packet_id).is_some_and(|flight| flight.stage == Stage::Pubrec) {
            self.release(ack.packet_id, wire);
        }
        Ok(())
    }

    pub(super) fn on_complete(&mut self, id: NonZeroU16) {
        self.land(id, Stage::Pubcomp);
    }

    /// Whether the peer took the message. What a broker refuses is kept, unless the fault is in the message itself.
    fn check(&mut self, ack: &PublishAck) -> Result<bool, Ending> {
        let (code, sent) = (ack.reason_code, self.unanswered.remove(&ack.packet_id));
        let is_hopeless = matches!(code, PublishAckReason::PayloadFormatInvalid | PublishAckReason::TopicNameInvalid);
        match sent {
            _ if u8::from(code) < 0x80 => return Ok(true),
            Some(publish) if is_hopeless => {
                let detail = format_args!(
                    "for {}: it refused one for its size or its payload, or for its topic",
                    self.outlet.label
                );
                self.shared.complaints.add("items are missing", 1, detail);
                self.give_up_message("refused by the broker", &publish);
            }
            _ if self.outlet.is_broker() => {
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
            flight.stage = Stage::Pubcomp;
            self.on_wire += usize::from(!std::mem::replace(&mut flight.is_on_wire, true));
            self.send_when_saved(Packet::PublishRelease(PublishAck2 { packet_id, ..Default::default() }), wire);
        }
    }

    fn land(&mut self, id: NonZeroU16, stage: Stage) {
        if self.session.flights.get(&id).is_some_and(|flight| flight.stage == stage) {
            self.on_wire -= usize::from(self.session.flights.remove(&id).is_some_and(|flight| flight.is_on_wire));
            self.has_moved = true;
        }
    }
}
