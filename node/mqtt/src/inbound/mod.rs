//! The messages that come in on one connection, from their arrival to their acknowledgement, which is in order.
//!
//! One batch is with the intake at a time, and what arrives meanwhile forms the next. A message that can never be
//! accepted is stored on `$rejected` and acknowledged like any other, so its sender goes on to the next.
//!
//! QoS 2: a packet id is *unreleased* from the acceptance of its message until its PUBREL, and a message under it is
//! meanwhile a repeat. In a stored session the id is a note, written in one commit with the items, and deleted on disk
//! before PUBCOMP lets the client use it again. So a crash neither repeats a message nor takes a new one for a repeat.

mod intake;
mod message;
mod payload;
mod producers;
mod rejection;

use std::collections::{HashSet, VecDeque};
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use bytestring::ByteString;
use hourglass_model::excerpt;
use hourglass_provider::api::Note;
use hourglass_services::layer::Account;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{DisconnectReasonCode, Packet, PublishAck, PublishAck2};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};

pub(super) use self::intake::{Intake, IntakeHandle};
use self::message::{Message, Refusal, Step};
pub(super) use self::message::{Verdict, Why};
use self::producers::SERVER_DOOR;
pub(super) use self::producers::terms_of;
use super::discards::SERVER;
use super::exchange::Ending;
use super::session::Unreleased;
use super::wire::Wire;
use super::{RETRY, Shared};

/// The socket is not read while this much waits for the intake.
const WAITING_BYTES: usize = 512 << 10;
/// A full node holds a client's acknowledgement back this long, and then hangs up, so that the client keeps the message.
/// MQTT 5 could refuse it, but its usual clients then drop the message and report success.
const ROOM_WAIT: Duration = Duration::from_secs(5);
/// Messages of QoS 0 wait for room this long into a shortage, which is enough for a burst. After that they are dropped
/// at once, since the connection's other topics wait behind them.
const QOS_0_WAIT: Duration = Duration::from_secs(2);
/// A shortage is over when no message of QoS 0 has lacked room for this long.
const SHORTAGE_END: Duration = Duration::from_secs(10);

pub(super) struct Inbound {
    shared: Arc<Shared>,
    sender: Arc<Sender>,
    waiting: VecDeque<Message>,
    waiting_bytes: usize,
    batch: Batch,
    /// Since when there has been no room for the first message in line.
    held_since: Option<Instant>,
    /// When a message of QoS 0 first and last lacked room.
    shortage: Option<(Instant, Instant)>,
    unreleased: Unreleased,
    /// A refusal has ended the connection, so nothing more can be acknowledged.
    has_halted: bool,
    is_closing: bool,
}

/// The far end of a connection. Its producers are kept alive for as long as this exists.
pub(super) struct Sender {
    /// As the log names it.
    pub(super) label: String,
    /// As `$rejected` names it: a client's id, or a bridge's name.
    pub(super) name: String,
    /// What its new topics count against.
    pub(super) account: Arc<Account>,
    /// As the counts of discarded messages name it.
    pub(super) source: String,
    /// The server's, or a bridge's broker.
    pub(super) door: Arc<str>,
    /// How long a message waits for room before the connection is ended.
    pub(super) patience: Duration,
    /// Whether a refusal is answered, or can only end the connection.
    pub(super) hears_refusals: bool,
}

impl Sender {
    pub(super) fn client(client: &str, account: Account) -> Sender {
        Sender {
            label: client_label(client),
            name: client.to_owned(),
            account: account.into(),
            source: SERVER.to_owned(),
            door: SERVER_DOOR.into(),
            patience: ROOM_WAIT,
            hears_refusals: true,
        }
    }
}

pub(super) fn client_label(client: &str) -> String {
    format!("the client `{}`", excerpt(client))
}

enum Batch {
    None,
    Asked(oneshot::Receiver<Vec<Message>>),
    /// To be tried again then.
    Held(Vec<Message>, Instant),
}

impl Inbound {
    pub(super) fn new(shared: Arc<Shared>, sender: Sender, unreleased: Unreleased) -> Inbound {
        Inbound {
            shared,
            sender: Arc::new(sender),
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            batch: Batch::None,
            held_since: None,
            shortage: None,
            unreleased,
            has_halted: false,
            is_closing: false,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        self.waiting_bytes < WAITING_BYTES
    }

    pub(super) fn on_publish(&mut self, publish: Publish, verdict: Option<Verdict>) {
        let Publish { qos, topic, packet_id, payload, .. } = publish;
        let step = match packet_id {
            None => Step::Unanswered,
            Some(id) if qos == QoS::AtLeastOnce => Step::Acknowledge(id),
            Some(id) => {
                let mut fingerprint = crc32fast::Hasher::new();
                [topic.as_bytes(), &payload].into_iter().for_each(|part| fingerprint.update(part));
                Step::Receive(id, fingerprint.finalize())
            }
        };
        let mut message = Message::new(topic, payload, step);
        verdict.into_iter().for_each(|verdict| message.judge(verdict));
        self.push(message);
    }

    pub(super) fn on_release(&mut self, id: NonZeroU16) {
        let (topic, payload) = Default::default();
        self.push(Message::new(topic, payload, Step::Release(id)));
    }

    fn push(&mut self, message: Message) {
        self.waiting_bytes += message.weight();
        self.waiting.push_back(message);
    }

    /// Waits for the verdicts on a batch, which go to [`answer`](Self::answer). It may be cancelled.
    pub(super) async fn judged(&mut self) -> Vec<Message> {
        loop {
            let messages = match &mut self.batch {
                Batch::None if self.waiting.is_empty() => std::future::pending().await,
                Batch::None => self.next_batch(),
                Batch::Held(messages, until) => {
                    sleep_until(*until).await;
                    std::mem::take(messages)
                }
                Batch::Asked(verdicts) => {
                    let messages = verdicts.await.unwrap_or_default();
                    self.batch = Batch::None;
                    return messages;
                }
            };
            self.batch = Batch::Asked(self.shared.intake.submit(self.sender.clone(), messages));
        }
    }

    /// It ends before a second step under one packet id, since that depends on how the first turns out.
    fn next_batch(&mut self) -> Vec<Message> {
        let (mut batch, mut ids) = (Vec::with_capacity(self.waiting.len()), HashSet::new());
        while let Some(mut message) =
            self.waiting.pop_front_if(|next| next.step.exact_id().is_none_or(|id| ids.insert(id)))
        {
            self.waiting_bytes -= message.weight();
            match message.step {
                // A device that has lost its half of the session uses ids again, and its messages are new.
                Step::Receive(id, fingerprint) if self.unreleased.ids.get(&id) == Some(&fingerprint) => {
                    (message.rejection, message.verdict) = (None, Some(Ok(())));
                }
                Step::Receive(id, fingerprint) => message.note = self.unreleased.note(id, Some(fingerprint)),
                Step::Release(id) => message.note = self.unreleased.note(id, None),
                Step::Unanswered | Step::Acknowledge(_) => {}
            }
            batch.push(message);
        }
        batch
    }

    pub(super) fn answer(&mut self, messages: Vec<Message>, wire: &mut Wire) -> Result<(), Ending> {
        let may_hold =
            !self.is_closing && self.held_since.map_or(Duration::ZERO, |since| since.elapsed()) < self.sender.patience;
        let ending = messages.iter().find_map(|message| self.ending_by(message, may_hold));
        let is_short = messages.iter().any(|message| message.step == Step::Unanswered && message.lacked_room());
        let may_hold_qos_0 = is_short && self.note_shortage() < QOS_0_WAIT && ending.is_none();
        let mut held = Vec::new();
        for mut message in messages {
            let is_for_later =
                message.lacked_room() && if message.step == Step::Unanswered { may_hold_qos_0 } else { may_hold };
            // A client may match acknowledgements by their order, so none follows a message that gets none.
            self.has_halted |= ending.is_some() && (is_for_later || self.ending_by(&message, may_hold).is_some());
            if ending.is_none() && (is_for_later || !held.is_empty()) {
                if let Some(Err(refusal)) = message.verdict.take_if(|_| is_for_later)
                    && held.is_empty()
                    && self.held_since.is_none()
                {
                    self.complain("a message has to wait for room", &message, refusal.why, &refusal.detail);
                }
                held.push(message);
            } else if !is_for_later {
                self.held_since = None;
                self.reply(&message, wire);
            }
        }
        if !held.is_empty() {
            self.held_since.get_or_insert_with(Instant::now);
            self.batch = Batch::Held(held, Instant::now() + RETRY);
        }
        ending.map_or(Ok(()), Err)
    }

    /// Gives how long the shortage has lasted.
    fn note_shortage(&mut self) -> Duration {
        let now = Instant::now();
        let began = self.shortage.filter(|(_, last)| now - *last < SHORTAGE_END).map_or(now, |(began, _)| began);
        self.shortage = Some((began, now));
        now - began
    }

    /// A refusal that cannot be answered leaves the message with the peer, which sends it again on a new connection.
    fn ending_by(&self, message: &Message, may_hold: bool) -> Option<Ending> {
        let Some(Err(refusal)) = &message.verdict else { return None };
        let code = match (message.step, refusal.why) {
            (Step::Unanswered, _) => return None,
            (_, Why::Away) | (Step::Release(_), _) => DisconnectReasonCode::ServerBusy,
            (_, Why::Full) if may_hold => return None,
            (_, Why::Full) => DisconnectReasonCode::QuotaExceeded,
            _ if self.sender.hears_refusals => return None,
            _ => DisconnectReasonCode::UnspecifiedError,
        };
        Some(Ending::new(code, format!("a message could not be accepted: {}", refusal.detail)))
    }

    fn reply(&mut self, message: &Message, wire: &mut Wire) {
        let Some(verdict) = &message.verdict else { return };
        let mut ack = PublishAck::default();
        match (verdict, &message.rejection) {
            (Ok(()), None) => {}
            (Ok(()), Some(reason)) => {
                self.complain("stored a message on `$rejected`", message, Why::Unacceptable, reason);
                ack.reason_string = Some(format!("it is stored on `$rejected`: {reason}").into());
            }
            (Err(refusal), _) if message.step == Step::Unanswered => self.drop_message(message, refusal),
            (Err(refusal), _) => {
                self.complain("refused a message", message, refusal.why, &refusal.detail);
                (ack.reason_code, ack.reason_string) = (refusal.why.code(), Some(refusal.detail.clone()));
            }
        }
        match message.step {
            _ if self.has_halted => {}
            Step::Unanswered => {}
            Step::Acknowledge(packet_id) => wire.send(Packet::PublishAck(PublishAck { packet_id, ..ack })),
            Step::Receive(packet_id, fingerprint) => {
                self.unreleased.ids.extend(verdict.is_ok().then_some((packet_id, fingerprint)));
                wire.send(Packet::PublishReceived(PublishAck { packet_id, ..ack }));
            }
            Step::Release(packet_id) => {
                self.unreleased.ids.remove(&packet_id);
                wire.send(Packet::PublishComplete(PublishAck2 { packet_id, ..Default::default() }));
            }
        }
    }

    fn drop_message(&self, message: &Message, refusal: &Refusal) {
        self.complain("dropped a QoS 0 message", message, refusal.why, &refusal.detail);
        let reason = match refusal.why {
            Why::Full => "no room for QoS 0 messages",
            Why::Forbidden => "QoS 0 messages not permitted",
            Why::Away | Why::Unacceptable => "QoS 0 messages while the node was stopping or starting over",
        };
        let detail = format_args!("from {} on `{}`", self.sender.label, excerpt(&message.topic));
        self.shared.discards.add(&self.sender.source, reason, Some(1), detail);
    }

    fn complain(&self, what: &'static str, message: &Message, why: Why, detail: &str) {
        let topic = std::fmt::from_fn(|f| f.write_str(&excerpt(&message.topic)));
        self.shared.complaints.add(what, why as u8, format_args!("from {} on `{topic}`: {detail}", self.sender.label));
    }

    /// A client may close as soon as it has written, so what was read is still taken.
    pub(super) async fn finish(mut self, wire: &mut Wire) {
        self.is_closing = true;
        loop {
            if self.has_halted {
                self.waiting.retain(|message| message.step == Step::Unanswered);
            }
            if self.waiting.is_empty() && matches!(self.batch, Batch::None) {
                return;
            }
            let messages = self.judged().await;
            let _ = self.answer(messages, wire);
        }
    }
}

/// Takes a message that no connection waits for, as a will, in one commit with `note`.
pub(super) async fn publish_alone(
    shared: &Shared,
    sender: Sender,
    topic: ByteString,
    payload: Bytes,
    note: Note,
) -> Verdict {
    let (give_up_at, sender) = (Instant::now() + sender.patience, Arc::new(sender));
    loop {
        let note = Some(Box::new(note.clone()));
        let message = Message { note, ..Message::new(topic.clone(), payload.clone(), Step::Unanswered) };
        match submit_one(shared, sender.clone(), message).await {
            Err(_) if Instant::now() < give_up_at && !*shared.stopping.borrow() => sleep(RETRY).await,
            verdict => return verdict,
        }
    }
}

/// Stores a message on `$rejected` that a broker would not take from a bridge.
pub(super) async fn reject(shared: &Shared, bridge: &str, publish: Publish, reason: &'static str) -> Verdict {
    let rejection = Some(ByteString::from_static(reason));
    let message = Message { rejection, ..Message::new(publish.topic, publish.payload, Step::Unanswered) };
    submit_one(shared, Arc::new(Sender::client(bridge, Account::named(bridge))), message).await
}

async fn submit_one(shared: &Shared, sender: Arc<Sender>, message: Message) -> Verdict {
    let judged = shared.intake.submit(sender, vec![message]).await.unwrap_or_default().pop();
    judged.and_then(|message| message.verdict).unwrap_or_else(|| Err(Why::Away.because("the node is stopping")))
}
