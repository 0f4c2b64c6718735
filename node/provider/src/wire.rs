//! The messages on a link. The first byte says whether a flow message follows, or a [`Control`] in MessagePack.

use std::time::Duration;

use bytes::Bytes;
use hourglass_circuit_manager::{Order, Report, SurveyReply};
use hourglass_link::Lane;
use hourglass_model::codec::Corrupt;
use hourglass_model::{CircuitId, ProviderName, Timestamp, codec};
use hourglass_services::flow::{Birth, FlowMessage};
use hourglass_services::layer::{Holdings, ModulePiece, OwedFlows};
use hourglass_services::losses::SeenLoss;
use serde::{Deserialize, Serialize};

use crate::api::DrainView;
use crate::driver::PublicKey;
use crate::fleet::News;
use crate::membership::{Digests, Grant, Member, Revocation, Secret};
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
    /// The reply to `Hello`, with the new grant if an invite was redeemed.
    Welcome(Box<Greeting>, Option<Grant>),
    /// The sender closes the connection after this.
    Refuse(Box<Rejection>),
    Members(Vec<Member>),
    Registry(hourglass_registry::Message),
    #[serde(rename = "Letter")]
    Routed(Box<Routed>),
    /// An edge asks its home for the seen-by-all watermark: the moment up to which every member has seen what the edge
    /// announced. The home does not reply if there is no such moment.
    #[serde(rename = "RollCall")]
    AskWatermark,
    /// The age of the seen-by-all watermark.
    #[serde(rename = "Roll")]
    Watermark(Duration),
    /// This member's disk is failing, so a crash would make it forget the producers that it found recently.
    ///
    /// This message and the next two are sent only to a peer whose greeting had `revocations`.
    FailingDisk(ProviderName),
    /// Whether an edge's home is linked to every other core. The edge assumes so until it is told otherwise.
    ReachesEveryCore(bool),
    Revocations(Vec<Revocation>),
    /// Sent only to a core whose greeting had `knows_summaries`.
    Summary(Box<News>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub(crate) network: PublicKey,
    pub(crate) chain: Vec<Grant>,
    pub(crate) invite: Option<(ProviderName, Secret)>,
    /// Random for each start, which tells a second running copy from a new connection of the same copy.
    pub(crate) instance: u64,
    pub(crate) wall: Timestamp,
    pub(crate) max_disconnect: Duration,
    /// Absent if the sender's release keeps no signed revocations.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) revocations: Option<Digests>,
    /// The sender has been told that it is revoked. A core that was restored from a backup may not know that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_revoked: bool,
    /// The sender's current start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) start: Option<Start>,
    /// The latest starts of the receiver that the sender knows of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) your_starts: Option<KnownStarts>,
    /// Sent with a grant, if an earlier member had the receiver's name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) you_replace_member: bool,
    /// False if the sender's release has no [`Control::Summary`] or [`Body::MarkLossesSeen`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) knows_summaries: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Rejection {
    pub(crate) reason: String,
    /// If false, trying again soon may succeed.
    #[serde(rename = "lasting")]
    pub(crate) is_permanent: bool,
    /// The refused member's record, if it is revoked. A revoked core passes that on, so that its edges leave it.
    pub(crate) revocation: Option<Member>,
}

/// A message between any two providers, which their cores forward. An edge's home core checks `from`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Routed {
    pub(crate) from: ProviderName,
    pub(crate) to: ProviderName,
    #[serde(rename = "text")]
    pub(crate) body: Body,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Body {
    /// From a circuit's manager to a host of one of its fragments.
    Order(Order),
    /// From a host to the manager.
    Report(Report),
    /// A host asks a manager which of these circuits still exist.
    #[serde(rename = "Inquiry")]
    LivenessCheck(Vec<(CircuitId, Holdings)>),
    #[serde(rename = "Verdict")]
    LivenessReply {
        alive: Vec<CircuitId>,
        gone: Vec<CircuitId>,
    },
    #[serde(rename = "Sounding")]
    SurveyReply(SurveyReply),
    /// Asks for the piece of a Wasm module that begins at `offset`.
    Fetch {
        hash: String,
        offset: u64,
    },
    Module(ModulePiece),
    /// From a core: start draining if true, and stop if false.
    Drain(bool),
    /// A provider on the route sends `None` on behalf of one that it cannot reach.
    Drained(Option<DrainView>),
    /// From a core that is about to revoke the receiver: which flows has the receiver yet to finish?
    AskOwed,
    /// `None` if the member cannot be reached, or owes too many flows to list.
    Owed(Option<OwedFlows>),
    /// From a core: an operator has seen these losses, or with `None` all of them.
    MarkLossesSeen(Option<Vec<SeenLoss>>),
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

    pub(crate) fn from_bytes(bytes: &Bytes) -> Result<Message, Corrupt> {
        match bytes.first() {
            Some(&FLOW) => FlowMessage::read(&bytes.slice(1..)).map(Message::Flow),
            Some(&CONTROL) => codec::decode(&bytes[1..]).map(Message::Control),
            _ => Err(Corrupt("a message is of no known kind".to_owned())),
        }
    }

    /// The time in this message that each hop must convert to the next hop's clock.
    pub(crate) fn birth_mut(&mut self) -> Option<&mut Birth> {
        match self {
            Message::Flow(message) => message.as_open().map(|open| &mut open.birth),
            Message::Control(Control::Routed(routed)) => match &mut routed.body {
                Body::Order(Order::Assign(assignment)) => Some(&mut assignment.fragment.birth),
                _ => None,
            },
            Message::Control(_) => None,
        }
    }
}

impl Control {
    pub(crate) fn lane(&self) -> Lane {
        match self {
            Control::Registry(_)
            | Control::Summary(_)
            | Control::AskWatermark
            | Control::Watermark(_)
            | Control::FailingDisk(_) => Lane::Directory,
            Control::Routed(routed) if matches!(routed.body, Body::Module(_)) => Lane::Normal,
            // A member's record must arrive before any flow opening whose signature is checked with that member's key.
            Control::Members(_)
            | Control::ReachesEveryCore(_)
            | Control::Revocations(_)
            | Control::Hello(_)
            | Control::Welcome(..)
            | Control::Refuse(_)
            | Control::Routed(_) => Lane::Control,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One message of each shape, captured from running providers. Each has a four-byte length prefix.
    const FORMAT_1: &[u8] = include_bytes!("../fixtures/messages-1.bin");

    #[test]
    fn messages_of_the_first_format_are_read_and_written_back_the_same() {
        let mut rest = Bytes::from_static(FORMAT_1);
        let mut count = 0;
        while !rest.is_empty() {
            let length = bytes::Buf::get_u32_le(&mut rest);
            let sent = rest.split_to(length as usize);
            assert_eq!(Message::from_bytes(&sent).unwrap().to_bytes(), sent, "message {count}");
            count += 1;
        }
        assert_eq!(count, 182);
    }
}
