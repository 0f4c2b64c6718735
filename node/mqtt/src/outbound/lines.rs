//! From a circuit's page to the messages that a peer is to get.

use std::collections::HashMap;

use bytes::Bytes;
use bytestring::ByteString;
use hourglass_model::entry::{GapReason, Notice, NoticeEvent};
use hourglass_model::{Endpoint, entry};
use hourglass_provider::api::{OwnerTag, Page};
use serde::Serialize;

use super::topics::sendable;
use crate::inbound::terms_of;
use crate::rules::Pattern;
use crate::session::Key;
use crate::{Shared, spelling};

/// Nobody can publish on a topic that begins with `$`, so a notice cannot be forged.
pub(crate) const GAP_TOPIC: &str = "$hourglass/gap";

/// Where messages go.
#[derive(Clone, Default)]
pub(crate) struct Destination {
    /// The peer's name in the log.
    pub(crate) label: String,
    /// The source under which the peer's discarded messages are counted.
    pub(crate) source: String,
    /// The bridge's name, if the peer is a broker.
    pub(crate) bridge: Option<String>,
    /// What goes before each topic.
    pub(crate) prefix: String,
    /// A broker's address, and the filters that this node also reads from that broker.
    pub(crate) read_back: Option<(String, Vec<Pattern>)>,
    /// Whether the peer passes on the property by which this network knows its own messages.
    pub(crate) keeps_properties: bool,
}

pub(super) struct Line {
    pub(super) subscription: Key,
    pub(super) offset: u64,
    pub(super) content: Content,
}

pub(super) enum Content {
    Item {
        topic: ByteString,
        payload: Bytes,
    },
    /// An item that would loop for ever if it were written on this topic.
    Skipped(ByteString),
    Gap(Box<Gap>),
    EndOfPage,
}

/// Why an item that came from a broker is not written back to that broker.
enum Loop {
    /// The item came from the broker on this same topic.
    AlreadyThere,
    WouldLoop,
}

/// As JSON, the payload of a notice.
#[derive(Serialize)]
pub(crate) struct Gap {
    notice: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    producer: Option<Endpoint>,
    #[serde(skip_serializing_if = "Option::is_none")]
    topic: Option<String>,
    pub(super) lost: Option<u64>,
    reason: &'static str,
}

impl Gap {
    pub(super) fn too_large(topic: &str) -> Gap {
        Gap { lost: Some(1), reason: GapReason::TooLarge.as_str(), ..Gap::circuit_gone(topic) }
    }

    pub(crate) fn circuit_gone(filter: &str) -> Gap {
        Gap { notice: "gap", producer: None, topic: Some(filter.into()), lost: None, reason: "circuit deleted" }
    }
}

impl Line {
    /// Its approximate size in memory, in bytes.
    pub(super) fn weight(&self) -> usize {
        size_of::<Line>() + if let Content::Item { payload, .. } = &self.content { payload.len() } else { 0 }
    }
}

impl Destination {
    pub(super) fn is_broker(&self) -> bool {
        self.bridge.is_some()
    }

    /// Skips topics that the client's `filter` does not match. Its circuit may deliver those, since long topics can
    /// share a spelling.
    pub(super) async fn lines(
        &self,
        shared: &Shared,
        subscription: Key,
        filter: Option<&Pattern>,
        page: Page,
    ) -> Vec<Line> {
        let takes_any_character = filter.is_some_and(|it| it.as_str().contains(spelling::is_unsafe_to_send));
        let through = page.through;
        let (after, entries) = page.into_entries();
        let mut lines = Vec::new();
        let mut ingresses = HashMap::new();
        for (first, entry) in entries {
            match entry.content {
                entry::Content::Notice(Notice { producer, event: NoticeEvent::Gap(gap) }) => {
                    let gap = Gap { notice: "gap", producer, topic: None, lost: gap.lost, reason: gap.reason.as_str() };
                    lines.push(Line { subscription, offset: first, content: Content::Gap(Box::new(gap)) });
                }
                entry::Content::Notice(_) => {}
                entry::Content::Run(run) => {
                    let Some(origin) = &run.origin else { continue };
                    let topic = match shared.full_topics.of(origin, &shared.provider).await {
                        Some(topic) if filter.is_some_and(|filter| filter.wildcards_in(&topic).is_none()) => continue,
                        topic => topic.unwrap_or_else(|| origin.topic.to_string()),
                    };
                    let topic = ByteString::from(sendable(&self.prefix, &topic, takes_any_character, self.is_broker()));
                    let items = (first..).zip(run.items()).filter(|(offset, _)| *offset > after);
                    match self.loop_risk(shared, &origin.producer, &topic, &mut ingresses).await {
                        Some(Loop::AlreadyThere) => continue,
                        Some(Loop::WouldLoop) => {
                            lines.extend(items.map(|(offset, _)| Line {
                                subscription,
                                offset,
                                content: Content::Skipped(topic.clone()),
                            }));
                            continue;
                        }
                        None => {}
                    }
                    lines.extend(items.map(|(offset, item)| {
                        let marked = run.marks.as_ref().and_then(|marks| marks.add_to(item.payload));
                        let payload = marked.map_or_else(|| Bytes::copy_from_slice(item.payload), Bytes::from);
                        let content = Content::Item { topic: topic.clone(), payload };
                        Line { subscription, offset, content }
                    }));
                }
            }
        }
        lines.push(Line { subscription, offset: through, content: Content::EndOfPage });
        lines
    }

    /// Whether a producer's items came from this very broker, and would be read from it again on this topic.
    async fn loop_risk(
        &self,
        shared: &Shared,
        producer: &Endpoint,
        topic: &str,
        ingresses: &mut HashMap<Endpoint, Option<OwnerTag>>,
    ) -> Option<Loop> {
        let (ingress, read) = self.read_back.as_ref().filter(|_| producer.provider == shared.me)?;
        read.iter().find_map(|pattern| pattern.wildcards_in(topic))?;
        if !ingresses.contains_key(producer) {
            let terms = terms_of(&shared.provider, Some(&producer.service)).await.unwrap_or_default().pop();
            ingresses.insert(producer.clone(), terms.and_then(|(_, terms)| terms.owner_tag));
        }
        let owner_tag = ingresses[producer].as_ref().filter(|owner_tag| owner_tag.proxy == *ingress)?;
        if owner_tag.source == topic {
            Some(Loop::AlreadyThere)
        } else {
            (!self.keeps_properties).then_some(Loop::WouldLoop)
        }
    }
}
