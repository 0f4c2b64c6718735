//! An incoming message, and its verdict.

use std::fmt::Display;
use std::num::NonZeroU16;

use bytes::Bytes;
use bytestring::ByteString;
use hourglass_provider::api::{Checkpoint, Problem, ProblemKind};
use rmqtt_codec::v5::PublishAckReason;

pub(crate) struct Message {
    pub(super) topic: ByteString,
    pub(super) payload: Bytes,
    pub(super) step: AckStep,
    /// QoS 2 or will state, to be written in the same commit as the message's items.
    pub(super) note: Option<Box<Checkpoint>>,
    /// The reason, if the message can never be accepted. Its verdict then says whether it was stored on `$rejected`.
    pub(super) rejection: Option<ByteString>,
    /// `None` until the provider has been asked to store the message.
    pub(super) verdict: Option<Verdict>,
}

/// How a message is answered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AckStep {
    Unanswered,
    Acknowledge(NonZeroU16),
    /// The first step of QoS 2, with a checksum of the topic and the payload.
    Receive(NonZeroU16, u32),
    /// The second step of QoS 2, which has no topic and no payload.
    Release(NonZeroU16),
}

pub(crate) type Verdict = Result<(), Refusal>;

#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub(crate) why: RefusalKind,
    pub(crate) detail: ByteString,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RefusalKind {
    /// The message can never be accepted. The sender is not refused: the message goes to `$rejected`.
    Unacceptable,
    Forbidden,
    /// The buffer or the disk is full, which may be temporary.
    Full,
    /// The provider is stopping or recovering, and cannot say whether it has stored the message.
    Away,
}

impl Message {
    pub(super) fn new(topic: ByteString, payload: Bytes, step: AckStep) -> Message {
        Message { topic, payload, step, note: None, rejection: None, verdict: None }
    }

    /// An unacceptable message gets no verdict yet, so that the next try stores it on `$rejected`.
    pub(super) fn judge(&mut self, verdict: Verdict) {
        match verdict {
            Err(Refusal { why: RefusalKind::Unacceptable, detail }) => self.rejection = Some(detail),
            verdict => self.verdict = Some(verdict),
        }
    }

    /// Its approximate size in memory, in bytes.
    pub(super) fn weight(&self) -> usize {
        size_of::<Message>() + self.topic.len() + self.payload.len()
    }

    pub(super) fn lacked_room(&self) -> bool {
        matches!(&self.verdict, Some(Err(refusal)) if refusal.why == RefusalKind::Full)
    }
}

impl AckStep {
    /// The packet id, if this is a step of QoS 2.
    pub(super) fn exact_id(self) -> Option<NonZeroU16> {
        match self {
            AckStep::Receive(id, _) | AckStep::Release(id) => Some(id),
            AckStep::Unanswered | AckStep::Acknowledge(_) => None,
        }
    }
}

impl RefusalKind {
    pub(crate) fn because(self, detail: impl Display) -> Refusal {
        Refusal { why: self, detail: detail.to_string().into() }
    }

    pub(super) fn code(self) -> PublishAckReason {
        match self {
            RefusalKind::Forbidden => PublishAckReason::NotAuthorized,
            RefusalKind::Full => PublishAckReason::QuotaExceeded,
            RefusalKind::Unacceptable | RefusalKind::Away => PublishAckReason::UnspecifiedError,
        }
    }
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Refusal {
        let why = match problem.kind {
            ProblemKind::Full | ProblemKind::Conflict => RefusalKind::Full,
            ProblemKind::Unavailable => RefusalKind::Away,
            _ => RefusalKind::Unacceptable,
        };
        why.because(problem)
    }
}
