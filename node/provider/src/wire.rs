//! The messages on a link. The first byte says whether the rest is a flow's message, or one of these in MessagePack.

use std::time::Duration;

use bytes::Bytes;
use hourglass_circuit_manager::{Order, Report, Sounding};
use hourglass_link::Lane;
use hourglass_model::codec::Garbled;
use hourglass_model::{CircuitId, ProviderName, Timestamp, codec};
use hourglass_services::flow::{Birth, FlowMessage};
use hourglass_services::layer::{Holdings, ModulePiece, OwedFlows};
use serde::{Deserialize, Serialize};

use crate::api::DrainView;
use crate::membership::{Digests, Grant, Member, Revocation, Secret};
use crate::seam::PublicKey;
use crate::starts::{KnownStarts, Start};

const FLOW: u8 = 0;
const CONTROL: u8 = 1;

pub(crate) enum Message {
    Flow(FlowMessage),
    Control(Control),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Control {
    /// The dialer's first message.
    Hello(Box<Greeting>),
    /// The answer, with the new grant if an invite was taken.
    Welcome(Box<Greeting>, Option<Grant>),
    /// The link ends after this.
    Refuse(Box<Rejection>),
    Members(Vec<Member>),
    Registry(hourglass_registry::Message),
    Letter(Box<Letter>),
    /// An edge asks its home how long ago every member had last heard what it announced. No answer means never.
    RollCall,
    Roll(Duration),
    /// This member would forget, in a crash, the producers that it has lately found. Only for a peer whose greeting had digests.
    FailingDisk(ProviderName),
    /// Whether an edge's home is linked to every other core, as a new home is taken to be. Only for such a peer too.
    ReachesEveryCore(bool),
    /// Only for a peer whose greeting had digests.
    Revocations(Vec<Revocation>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub(crate) network: PublicKey,
    pub(crate) chain: Vec<Grant>,
    pub(crate) invite: Option<(ProviderName, Secret)>,
    /// Fresh at each start, which tells a second running copy from a new connection of the same one.
    pub(crate) instance: u64,
    pub(crate) wall: Timestamp,
    pub(crate) max_disconnect: Duration,
    /// Absent from a release that keeps no signed revocations.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) revocations: Option<Digests>,
    /// The sender has been told that it is revoked. A restored core may no longer know.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_revoked: bool,
    /// The sender's present start, and the last of the receiver's that it knows of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) start: Option<Start>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) your_starts: Option<KnownStarts>,
    /// With a grant: the receiver's name had a member before it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) you_replace_member: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Rejection {
    pub(crate) reason: String,
    /// Otherwise, asking again soon may do.
    pub(crate) lasting: bool,
    /// The refused member's record, if it is revoked. A revoked core passes that on, so that its edges leave it.
    pub(crate) revocation: Option<Member>,
}

/// Between a manager and a provider on one of its circuits, by way of their cores. An edge's core vouches for `from`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Letter {
    pub(crate) from: ProviderName,
    pub(crate) to: ProviderName,
    pub(crate) text: Text,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Text {
    Order(Order),
    Report(Report),
    Inquiry(Vec<(CircuitId, Holdings)>),
    Verdict {
        alive: Vec<CircuitId>,
        gone: Vec<CircuitId>,
    },
    Sounding(Sounding),
    Fetch {
        hash: String,
        offset: u64,
    },
    Module(ModulePiece),
    /// From a core: begin to drain, or stop.
    Drain(bool),
    /// `None` is said for a provider that is out of reach.
    Drained(Option<DrainView>),
    /// From a core that is about to revoke this member.
    AskOwed,
    /// `None` is said for a member that is out of reach, and by one that owes too many flows to list.
    Owed(Option<OwedFlows>),
}

impl Message {
    pub(crate) fn to_bytes(&self) -> Bytes {
        match self {
            Message::Flow(message) => {
                let mut bytes = vec![FLOW];
                message.write(&mut bytes);
                bytes.into()
            }
            Message::Control(control) => [&[CONTROL][..], &codec::encode(control)].concat().into(),
        }
    }

    pub(crate) fn from_bytes(bytes: &Bytes) -> Result<Message, Garbled> {
        match bytes.first() {
            Some(&FLOW) => FlowMessage::read(&bytes.slice(1..)).map(Message::Flow),
            Some(&CONTROL) => codec::decode(&bytes[1..]).map(Message::Control),
            _ => Err(Garbled("a message is of no known kind".to_owned())),
        }
    }

    /// The moment in it that each hop must restate in the next one's clock.
    pub(crate) fn birth_mut(&mut self) -> Option<&mut Birth> {
        match self {
            Message::Flow(message) => message.as_open().map(|open| &mut open.birth),
            Message::Control(Control::Letter(letter)) => match &mut letter.text {
                Text::Order(Order::Assign(assignment)) => Some(&mut assignment.share.birth),
                _ => None,
            },
            Message::Control(_) => None,
        }
    }
}

impl Control {
    pub(crate) fn lane(&self) -> Lane {
        match self {
            Control::Registry(_) | Control::RollCall | Control::Roll(_) | Control::FailingDisk(_) => Lane::Directory,
            Control::Letter(letter) if matches!(letter.text, Text::Module(_)) => Lane::Normal,
            // A member's record must not arrive after an opening that its key is needed to check.
            Control::Members(_)
            | Control::ReachesEveryCore(_)
            | Control::Revocations(_)
            | Control::Hello(_)
            | Control::Welcome(..)
            | Control::Refuse(_)
            | Control::Letter(_) => Lane::Control,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Captured from running providers, one of each shape that they sent. Each follows its length, in four bytes.
    const FORMAT_1: &[u8] = include_bytes!("../fixtures/messages-1.bin");

    #[test]
    fn messages_of_the_first_format_are_read_and_written_back_the_same() {
        let (mut rest, mut count) = (Bytes::from_static(FORMAT_1), 0);
        while !rest.is_empty() {
            let length = bytes::Buf::get_u32_le(&mut rest);
            let sent = rest.split_to(length as usize);
            assert_eq!(Message::from_bytes(&sent).unwrap().to_bytes(), sent, "message {count}");
            count += 1;
        }
        assert_eq!(count, 182);
    }
}
