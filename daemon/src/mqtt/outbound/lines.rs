//! From a circuit's page to the messages that a peer is to get.

use std::collections::HashMap;

use bytes::Bytes;
use bytestring::ByteString;
use hourglass_hcdl::{Endpoint, excerpt};
use hourglass_provider::api::{Claim, Page};
use hourglass_services::entry::{self, GapReason, Notice, NoticeEvent};
use serde::Serialize;

use crate::mqtt::Shared;
use crate::mqtt::inbound::terms_of;
use crate::mqtt::rules::Pattern;
use crate::mqtt::session::Key;

/// Nobody can publish on a topic that begins with `$`, so a notice cannot be forged.
pub(in crate::mqtt) const GAP_TOPIC: &str = "$hourglass/gap";

/// Where messages go.
#[derive(Clone, Default)]
pub(in crate::mqtt) struct Outlet {
    /// As the log names it.
    pub(in crate::mqtt) label: String,
    pub(in crate::mqtt) is_broker: bool,
    /// What goes before each topic.
    pub(in crate::mqtt) prefix: String,
    /// A broker's door, and what this node reads through it.
    pub(in crate::mqtt) read_back: Option<(String, Vec<Pattern>)>,
    /// Whether the peer passes on the property by which this network knows its own messages.
    pub(in crate::mqtt) keeps_properties: bool,
    /// The circuits that are followed only up to an offset.
    pub(in crate::mqtt) ends: HashMap<String, u64>,
}

pub(super) struct Line {
    pub(super) subscription: Key,
    pub(super) offset: u64,
    pub(super) content: Content,
}

pub(super) enum Content {
    Item { topic: ByteString, payload: Bytes },
    Gap(Box<Gap>),
    EndOfPage,
}

/// As JSON, the payload of a notice.
#[derive(Serialize)]
pub(in crate::mqtt) struct Gap {
    notice: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    producer: Option<Endpoint>,
    #[serde(skip_serializing_if = "Option::is_none")]
    topic: Option<String>,
    lost: Option<u64>,
    reason: &'static str,
}

impl Gap {
    pub(super) fn too_large(topic: &str) -> Gap {
        Gap { lost: Some(1), reason: GapReason::TooLarge.as_str(), ..Gap::circuit_gone(topic) }
    }

    pub(in crate::mqtt) fn circuit_gone(filter: &str) -> Gap {
        Gap { notice: "gap", producer: None, topic: Some(filter.into()), lost: None, reason: "circuit deleted" }
    }
}

impl Line {
    /// About what it takes in memory.
    pub(super) fn weight(&self) -> usize {
        size_of::<Line>() + if let Content::Item { payload, .. } = &self.content { payload.len() } else { 0 }
    }
}

impl Outlet {
    pub(super) async fn lines(&self, shared: &Shared, subscription: Key, page: Page) -> Vec<Line> {
        let (through, (after, entries)) = (page.through, page.into_entries());
        let (mut lines, mut doors) = (Vec::new(), HashMap::new());
        for (first, entry) in entries {
            match entry.content {
                entry::Content::Notice(Notice { producer, event: NoticeEvent::Gap(gap) }) => {
                    let gap = Gap { notice: "gap", producer, topic: None, lost: gap.lost, reason: gap.reason.as_str() };
                    lines.push(Line { subscription, offset: first, content: Content::Gap(Box::new(gap)) });
                }
                entry::Content::Notice(_) => {}
                entry::Content::Run(run) => {
                    let Some(origin) = &run.origin else { continue };
                    let topic = ByteString::from(sendable(format!("{}{}", self.prefix, origin.topic)));
                    if self.would_loop(shared, &origin.producer, &topic, &mut doors).await {
                        continue;
                    }
                    let items = (first..).zip(run.items()).filter(|(offset, _)| *offset > after);
                    lines.extend(items.map(|(offset, item)| {
                        let content =
                            Content::Item { topic: topic.clone(), payload: Bytes::copy_from_slice(item.payload) };
                        Line { subscription, offset, content }
                    }));
                }
            }
        }
        lines.push(Line { subscription, offset: through, content: Content::EndOfPage });
        lines
    }

    /// Whether a producer's items came from this very broker, and would be read from it again on this topic.
    async fn would_loop(
        &self,
        shared: &Shared,
        producer: &Endpoint,
        topic: &str,
        doors: &mut HashMap<Endpoint, Option<Claim>>,
    ) -> bool {
        let Some((door, read)) = self.read_back.as_ref().filter(|_| producer.provider == shared.me) else {
            return false;
        };
        if read.iter().all(|pattern| pattern.wildcards_in(topic).is_none()) {
            return false;
        }
        if !doors.contains_key(producer) {
            let terms = terms_of(&shared.provider, Some(&producer.service)).await.unwrap_or_default().pop();
            doors.insert(producer.clone(), terms.and_then(|(_, terms)| terms.claim));
        }
        let Some(claim) = doors[producer].as_ref().filter(|claim| claim.proxy == *door) else { return false };
        if claim.source != topic && !self.keeps_properties {
            let cause = "it is read from there too, and in MQTT 3.1.1 would go round; keep the two apart with `prefix`";
            let detail = format_args!("on `{}` by {}: {cause}", excerpt(topic), self.label);
            shared.complaints.add("items were not written", 0, detail);
        }
        claim.source == topic || !self.keeps_properties
    }
}

/// MQTT lets a peer hang up on Unicode's non-characters, and Mosquitto does, so they are percent-encoded.
fn sendable(topic: String) -> String {
    let is_barred = |c: char| ('\u{fdd0}'..='\u{fdef}').contains(&c) || c as u32 & 0xfffe == 0xfffe;
    if !topic.contains(is_barred) {
        return topic;
    }
    let spelled = |c: char| match is_barred(c) {
        true => c.to_string().bytes().map(|byte| format!("%{byte:02X}")).collect(),
        false => c.to_string(),
    };
    topic.chars().map(spelled).collect()
}
