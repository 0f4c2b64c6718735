//! A message on its way in, and what became of it.

use std::fmt::Display;
use std::num::NonZeroU16;

use bytes::Bytes;
use bytestring::ByteString;
use hourglass_provider::api::{Note, Problem, ProblemKind};
use rmqtt_codec::v5::PublishAckReason;

pub(in crate::mqtt) struct Message {
    pub(super) topic: ByteString,
    pub(super) payload: Bytes,
    pub(super) step: Step,
    /// To be written together with its items.
    pub(super) note: Option<Box<Note>>,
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

pub(in crate::mqtt) type Verdict = Result<(), Refusal>;

#[derive(Clone, Debug)]
pub(in crate::mqtt) struct Refusal {
    pub(super) why: Why,
    pub(super) detail: ByteString,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::mqtt) enum Why {
    Topic,
    Payload,
    Forbidden,
    TooManyTopics,
    /// The buffer or the disk, which may pass.
    Full,
    /// The provider is stopping or starting over, and cannot say whether it has the message.
    Away,
}

impl Message {
    /// About what it takes in memory.
    pub(super) fn weight(&self) -> usize {
        size_of::<Message>() + self.topic.len() + self.payload.len()
    }

    /// Whether it was refused for now, and its sender is waiting to hear.
    pub(super) fn lacked_room(&self) -> bool {
        self.step != Step::Unanswered && matches!(&self.verdict, Some(Err(refusal)) if refusal.why == Why::Full)
    }

    /// Whether it was refused for good, and its sender is waiting to hear.
    pub(super) fn is_hopeless(&self) -> bool {
        self.step != Step::Unanswered && matches!(&self.verdict, Some(Err(refusal)) if refusal.why != Why::Full)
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
    pub(in crate::mqtt) fn because(self, detail: impl Display) -> Refusal {
        Refusal { why: self, detail: detail.to_string().into() }
    }

    pub(super) fn code(self) -> PublishAckReason {
        match self {
            Why::Topic => PublishAckReason::TopicNameInvalid,
            Why::Payload => PublishAckReason::PayloadFormatInvalid,
            Why::Forbidden => PublishAckReason::NotAuthorized,
            Why::TooManyTopics | Why::Full => PublishAckReason::QuotaExceeded,
            Why::Away => PublishAckReason::UnspecifiedError,
        }
    }
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Refusal {
        let why = match problem.kind {
            ProblemKind::Full | ProblemKind::Conflict => Why::Full,
            ProblemKind::TooLarge => Why::Payload,
            ProblemKind::Forbidden => Why::TooManyTopics,
            ProblemKind::Unavailable => Why::Away,
            _ => Why::Topic,
        };
        why.because(problem)
    }
}
