//! The messages that come in on one connection, from their arrival to their acknowledgement, which is in order.
//!
//! One batch is with the intake at a time, and what arrives meanwhile forms the next.
//!
//! QoS 2: a packet id is *unreleased* from the acceptance of its message until its PUBREL, and a message under it is
//! meanwhile a repeat. In a stored session the id is a note, written in one commit with the items, and deleted on disk
//! before PUBCOMP lets the client use it again. So a crash neither repeats a message nor takes a new one for a repeat.

mod intake;
mod message;
mod payload;
mod producers;

use std::collections::{HashSet, VecDeque};
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use hourglass_hcdl::excerpt;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{DisconnectReasonCode, Packet, PublishAck, PublishAck2};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

pub(super) use self::intake::{Intake, IntakeHandle};
use self::message::{Message, Step};
pub(super) use self::message::{Verdict, Why};
pub(super) use self::producers::{SERVER_DOOR, terms_of};
use super::exchange::Ending;
use super::session::Unreleased;
use super::wire::Wire;
use super::{RETRY, Shared};

/// The socket is not read while this much waits for the intake.
const WAITING_BYTES: usize = 512 << 10;

pub(super) struct Inbound {
    shared: Arc<Shared>,
    sender: Arc<Sender>,
    waiting: VecDeque<Message>,
    waiting_bytes: usize,
    batch: Batch,
    /// Since when there has been no room for the first message in line.
    held_since: Option<Instant>,
    unreleased: Unreleased,
    /// A refusal has ended the connection, so nothing more can be acknowledged.
    has_halted: bool,
    is_closing: bool,
}

/// The far end of a connection. Its producers are kept alive for as long as this exists.
pub(super) struct Sender {
    /// As the log names it.
    pub(super) label: String,
    /// The server's, or a bridge's broker.
    pub(super) door: Arc<str>,
    /// How long a message waits for room before the connection is ended.
    pub(super) patience: Duration,
    /// Whether a refusal is answered, or can only end the connection.
    pub(super) hears_refusals: bool,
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
        self.push(Message { topic, payload, step, note: None, verdict });
    }

    pub(super) fn on_release(&mut self, id: NonZeroU16) {
        let (topic, payload) = Default::default();
        self.push(Message { topic, payload, step: Step::Release(id), note: None, verdict: None });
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
                    message.verdict = Some(Ok(()));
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
        let mut held = Vec::new();
        for mut message in messages {
            let is_for_later = may_hold && message.lacked_room();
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
        if let Err(refusal) = verdict {
            let what = if message.step == Step::Unanswered { "dropped a QoS 0 message" } else { "refused a message" };
            self.complain(what, message, refusal.why, &refusal.detail);
            (ack.reason_code, ack.reason_string) = (refusal.why.code(), Some(refusal.detail.clone()));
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

/// Takes a message that no connection waits for, as a will.
pub(super) async fn publish_alone(
    shared: &Shared,
    sender: Sender,
    topic: bytestring::ByteString,
    payload: bytes::Bytes,
) {
    let (label, place) = (sender.label.clone(), excerpt(&topic));
    let message = Message { topic, payload, step: Step::Unanswered, note: None, verdict: None };
    let judged = shared.intake.submit(Arc::new(sender), vec![message]).await.unwrap_or_default();
    if let Some(Message { verdict: Some(Err(refusal)), .. }) = judged.first() {
        let detail = format_args!("from {label} on `{place}`: {}", refusal.detail);
        shared.complaints.add("dropped a will", refusal.why as u8, detail);
    }
}
