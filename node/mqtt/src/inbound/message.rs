//! A message on its way in, and what became of it.

use std::fmt::Display;
use std::num::NonZeroU16;

use bytes::Bytes;
use bytestring::ByteString;
use hourglass_provider::api::{Note, Problem, ProblemKind};
use rmqtt_codec::v5::PublishAckReason;

pub(crate) struct Message {
    pub(super) topic: ByteString,
    pub(super) payload: Bytes,
    pub(super) step: Step,
    /// To be written together with its items.
    pub(super) note: Option<Box<Note>>,
    /// Why it can never be accepted, if so. Its verdict is then on storing it on `$rejected`.
    pub(super) rejection: Option<ByteString>,
    /// `None` while it has not been tried.
    pub(super) verdict: Option<Verdict>,
}

/// How a message is answered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Unanswered,
    Acknowledge(NonZeroU16),
    /// The first step of QoS 2, with a checksum of the topic and the payload.
    Receive(NonZeroU16, u32),
    /// The second, which has neither.
    Release(NonZeroU16),
}

pub(crate) type Verdict = Result<(), Refusal>;

#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub(crate) why: Why,
    pub(crate) detail: ByteString,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Why {
    /// As it stands, it can never be accepted. No sender is told this: the message goes to `$rejected`.
    Unacceptable,
    Forbidden,
    /// The buffer or the disk, which may pass.
    Full,
    /// The provider is stopping or starting over, and cannot say whether it has the message.
    Away,
}

impl Message {
    pub(super) fn new(topic: ByteString, payload: Bytes, step: Step) -> Message {
        Message { topic, payload, step, note: None, rejection: None, verdict: None }
    }

    /// A message that is unacceptable is left to be tried again, on `$rejected`.
    pub(super) fn judge(&mut self, verdict: Verdict) {
        match verdict {
            Err(Refusal { why: Why::Unacceptable, detail }) => self.rejection = Some(detail),
            verdict => self.verdict = Some(verdict),
        }
    }

    /// About what it takes in memory.
    pub(super) fn weight(&self) -> usize {
        size_of::<Message>() + self.topic.len() + self.payload.len()
    }

    pub(super) fn lacked_room(&self) -> bool {
        matches!(&self.verdict, Some(Err(refusal)) if refusal.why == Why::Full)
    }
}

impl Step {
    /// Its packet id, at QoS 2.
    pub(super) fn exact_id(self) -> Option<NonZeroU16> {
        match self {
            Step::Receive(id, _) | Step::Release(id) => Some(id),
            Step::Unanswered | Step::Acknowledge(_) => None,
        }
    }
}

impl Why {
    pub(crate) fn because(self, detail: impl Display) -> Refusal {
        Refusal { why: self, detail: detail.to_string().into() }
    }

    pub(super) fn code(self) -> PublishAckReason {
        match self {
            Why::Forbidden => PublishAckReason::NotAuthorized,
            Why::Full => PublishAckReason::QuotaExceeded,
            Why::Unacceptable | Why::Away => PublishAckReason::UnspecifiedError,
        }
    }
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Refusal {
        let why = match problem.kind {
            ProblemKind::Full | ProblemKind::Conflict => Why::Full,
            ProblemKind::Unavailable => Why::Away,
            _ => Why::Unacceptable,
        };
        why.because(problem)
    }
}
