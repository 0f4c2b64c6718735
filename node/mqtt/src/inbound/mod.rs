//! The messages that come in on one connection, from their arrival to their acknowledgement, which is in order.
//!
//! One batch is with the ingester at a time, and what arrives meanwhile forms the next. A message that can never be
//! accepted is stored on `$rejected` and acknowledged like any other, so its sender goes on to the next.
//!
//! QoS 2: a packet id is *unreleased* from the acceptance of its message until its PUBREL, and a message under it is
//! meanwhile a repeat. In a stored session the id is a record at the provider, written in one commit with the items,
//! and deleted on disk before PUBCOMP lets the client use it again. So a crash neither repeats a message nor takes a
//! new one for a repeat.

mod ingester;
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
use hourglass_provider::api::Checkpoint;
use hourglass_services::layer::Account;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{DisconnectReasonCode, Packet, PublishAck, PublishAck2};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};

pub(super) use self::ingester::{Ingester, IngesterHandle};
use self::message::{AckStep, Message, Refusal};
pub(super) use self::message::{RefusalKind, Verdict};
use self::producers::SERVER_INGRESS;
pub(super) use self::producers::terms_of;
use super::discards::SERVER;
use super::exchange::Ending;
use super::session::Unreleased;
use super::wire::Wire;
use super::{RETRY, Shared};

/// The socket is not read while this much waits for the ingester.
const WAITING_BYTES: usize = 512 << 10;
/// A full node holds a client's acknowledgement back this long, and then hangs up, so that the client keeps the message.
/// MQTT 5 could refuse it, but its usual clients then drop the message and report success.
const ROOM_WAIT: Duration = Duration::from_secs(5);
/// Messages of QoS 0 wait for room during the first part of a shortage, which is long enough for a burst. After that
/// they are dropped at once, since the connection's other topics wait behind them.
const QOS_0_WAIT: Duration = Duration::from_secs(2);
/// A shortage is over when no message of QoS 0 has lacked room for this long.
const SHORTAGE_END: Duration = Duration::from_secs(10);

pub(super) struct Inbound {
    shared: Arc<Shared>,
    sender: Arc<Sender>,
    waiting: VecDeque<Message>,
    waiting_bytes: usize,
    batch: Batch,
    /// When the first waiting message first found no room.
    held_since: Option<Instant>,
    /// When a message of QoS 0 first and last lacked room.
    shortage: Option<(Instant, Instant)>,
    unreleased: Unreleased,
    /// A refusal has ended the connection, so nothing more can be acknowledged.
    has_halted: bool,
    is_closing: bool,
}

/// The peer that sends on a connection. The leases of its producers are renewed for as long as this exists.
pub(super) struct Sender {
    /// The peer's name in the log.
    pub(super) label: String,
    /// The peer's name on `$rejected`: a client's id, or a bridge's name.
    pub(super) name: String,
    /// The quota that the peer's new topics count against.
    pub(super) account: Arc<Account>,
    /// The source under which the peer's discarded messages are counted.
    pub(super) source: String,
    /// Where its messages come in: `mqtt` for the server, or the address of a bridge's broker.
    pub(super) ingress: Arc<str>,
    /// How long a message waits for room before the connection is ended.
    pub(super) room_timeout: Duration,
    /// Whether the peer can be sent a refusal. If not, a refusal ends the connection.
    pub(super) hears_refusals: bool,
}

impl Sender {
    pub(super) fn client(client: &str, account: Account) -> Sender {
        Sender {
            label: client_label(client),
            name: client.to_owned(),
            account: account.into(),
            source: SERVER.to_owned(),
            ingress: SERVER_INGRESS.into(),
            room_timeout: ROOM_WAIT,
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
    /// Messages that found no room, and the time at which to try them again.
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
            None => AckStep::Unanswered,
            Some(id) if qos == QoS::AtLeastOnce => AckStep::Acknowledge(id),
            Some(id) => {
                let mut fingerprint = crc32fast::Hasher::new();
                for part in [topic.as_bytes(), &payload] {
                    fingerprint.update(part);
                }
                AckStep::Receive(id, fingerprint.finalize())
            }
        };
        let mut message = Message::new(topic, payload, step);
        if let Some(verdict) = verdict {
            message.judge(verdict);
        }
        self.push(message);
    }

    pub(super) fn on_release(&mut self, id: NonZeroU16) {
        self.push(Message::new(ByteString::new(), Bytes::new(), AckStep::Release(id)));
    }

    fn push(&mut self, message: Message) {
        self.waiting_bytes += message.weight();
        self.waiting.push_back(message);
    }

    /// Waits for the verdicts on a batch, which go to [`answer`](Self::answer). It is cancel safe.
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
            self.batch = Batch::Asked(self.shared.ingester.submit(self.sender.clone(), messages));
        }
    }

    /// Takes the next batch. It ends before a second QoS 2 step with the same packet id, which depends on the result of
    /// the first.
    fn next_batch(&mut self) -> Vec<Message> {
        let mut batch = Vec::with_capacity(self.waiting.len());
        let mut ids = HashSet::new();
        while let Some(mut message) =
            self.waiting.pop_front_if(|next| next.step.exact_id().is_none_or(|id| ids.insert(id)))
        {
            self.waiting_bytes -= message.weight();
            match message.step {
                // A device that has lost its half of the session uses ids again, and its messages are new.
                AckStep::Receive(id, fingerprint) if self.unreleased.ids.get(&id) == Some(&fingerprint) => {
                    message.rejection = None;
                    message.verdict = Some(Ok(()));
                }
                AckStep::Receive(id, fingerprint) => message.note = self.unreleased.note(id, Some(fingerprint)),
                AckStep::Release(id) => message.note = self.unreleased.note(id, None),
                AckStep::Unanswered | AckStep::Acknowledge(_) => {}
            }
            batch.push(message);
        }
        batch
    }

    pub(super) fn answer(&mut self, messages: Vec<Message>, wire: &mut Wire) -> Result<(), Ending> {
        let may_hold = !self.is_closing
            && self.held_since.map_or(Duration::ZERO, |since| since.elapsed()) < self.sender.room_timeout;
        let ending = messages.iter().find_map(|message| self.ending_by(message, may_hold));
        let is_short = messages.iter().any(|message| message.step == AckStep::Unanswered && message.lacked_room());
        let may_hold_qos_0 = is_short && self.note_shortage() < QOS_0_WAIT && ending.is_none();
        let mut held = Vec::new();
        for mut message in messages {
            let is_for_later =
                message.lacked_room() && if message.step == AckStep::Unanswered { may_hold_qos_0 } else { may_hold };
            // A client may match acknowledgements by their order, so none follows a message that gets none.
            self.has_halted |= ending.is_some() && (is_for_later || self.ending_by(&message, may_hold).is_some());
            if ending.is_none() && (is_for_later || !held.is_empty()) {
                if let Some(Err(refusal)) = message.verdict.take_if(|_| is_for_later)
                    && held.is_empty()
                    && self.held_since.is_none()
                {
                    self.log_refusal("a message has to wait for room", &message, refusal.why, &refusal.detail);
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

    /// Returns how long the shortage has lasted.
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
            (AckStep::Unanswered, _) => return None,
            (_, RefusalKind::Away) | (AckStep::Release(_), _) => DisconnectReasonCode::ServerBusy,
            (_, RefusalKind::Full) if may_hold => return None,
            (_, RefusalKind::Full) => DisconnectReasonCode::QuotaExceeded,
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
                self.log_refusal("stored a message on `$rejected`", message, RefusalKind::Unacceptable, reason);
                ack.reason_string = Some(format!("it is stored on `$rejected`: {reason}").into());
            }
            (Err(refusal), _) if message.step == AckStep::Unanswered => self.drop_message(message, refusal),
            (Err(refusal), _) => {
                self.log_refusal("refused a message", message, refusal.why, &refusal.detail);
                ack.reason_code = refusal.why.code();
                ack.reason_string = Some(refusal.detail.clone());
            }
        }
        match message.step {
            _ if self.has_halted => {}
            AckStep::Unanswered => {}
            AckStep::Acknowledge(packet_id) => wire.send(Packet::PublishAck(PublishAck { packet_id, ..ack })),
            AckStep::Receive(packet_id, fingerprint) => {
                self.unreleased.ids.extend(verdict.is_ok().then_some((packet_id, fingerprint)));
                wire.send(Packet::PublishReceived(PublishAck { packet_id, ..ack }));
            }
            AckStep::Release(packet_id) => {
                self.unreleased.ids.remove(&packet_id);
                wire.send(Packet::PublishComplete(PublishAck2 { packet_id, ..Default::default() }));
            }
        }
    }

    fn drop_message(&self, message: &Message, refusal: &Refusal) {
        self.log_refusal("dropped a QoS 0 message", message, refusal.why, &refusal.detail);
        let reason = match refusal.why {
            RefusalKind::Full => "no room for QoS 0 messages",
            RefusalKind::Forbidden => "QoS 0 messages not permitted",
            RefusalKind::Away | RefusalKind::Unacceptable => {
                "QoS 0 messages while the node was stopping or starting over"
            }
        };
        let detail = format_args!("from {} on `{}`", self.sender.label, excerpt(&message.topic));
        self.shared.discards.add(&self.sender.source, reason, Some(1), detail);
    }

    fn log_refusal(&self, what: &'static str, message: &Message, why: RefusalKind, detail: &str) {
        let topic = std::fmt::from_fn(|f| f.write_str(&excerpt(&message.topic)));
        self.shared.throttled_log.add(
            what,
            why as u8,
            format_args!("from {} on `{topic}`: {detail}", self.sender.label),
        );
    }

    /// Stores the messages that were already read, since a client may close as soon as it has written.
    pub(super) async fn finish(mut self, wire: &mut Wire) {
        self.is_closing = true;
        loop {
            if self.has_halted {
                self.waiting.retain(|message| message.step == AckStep::Unanswered);
            }
            if self.waiting.is_empty() && matches!(self.batch, Batch::None) {
                return;
            }
            let messages = self.judged().await;
            let _ = self.answer(messages, wire);
        }
    }
}

/// Stores a message that no connection waits for, such as a will, in one commit with `note`.
pub(super) async fn publish_alone(
    shared: &Shared,
    sender: Sender,
    topic: ByteString,
    payload: Bytes,
    note: Checkpoint,
) -> Verdict {
    let give_up_at = Instant::now() + sender.room_timeout;
    let sender = Arc::new(sender);
    loop {
        let note = Some(Box::new(note.clone()));
        let message = Message { note, ..Message::new(topic.clone(), payload.clone(), AckStep::Unanswered) };
        match submit_one(shared, sender.clone(), message).await {
            Err(_) if Instant::now() < give_up_at && !*shared.stopping.borrow() => sleep(RETRY).await,
            verdict => return verdict,
        }
    }
}

/// Stores a message on `$rejected` that a broker would not take from a bridge.
pub(super) async fn reject(shared: &Shared, bridge: &str, publish: Publish, reason: &'static str) -> Verdict {
    let rejection = Some(ByteString::from_static(reason));
    let message = Message { rejection, ..Message::new(publish.topic, publish.payload, AckStep::Unanswered) };
    submit_one(shared, Arc::new(Sender::client(bridge, Account::named(bridge))), message).await
}

async fn submit_one(shared: &Shared, sender: Arc<Sender>, message: Message) -> Verdict {
    let judged = shared.ingester.submit(sender, vec![message]).await.unwrap_or_default().pop();
    judged.and_then(|message| message.verdict).unwrap_or_else(|| Err(RefusalKind::Away.because("the node is stopping")))
}
