//! Turning a step's entries into the lines that a sink writes: each is labelled with its producer and its topic.

use hourglass_model::entry::{Content, Entry, Gap, GapReason, NoticeEvent, Origin};
use hourglass_model::revision::Revision;
use hourglass_model::{Endpoint, FlowId, Topic};

use crate::catalog::REJECTED_TOPIC;
use crate::context::Context;
use crate::flow::{FlowSpec, Target};
use crate::receivers::Receivers;
use crate::regroup::regroup;

/// How a flow labels a step's entries. Flows that agree in this share the work and the bytes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Labels {
    /// The topic that the circuit found the source by.
    topic: Option<Topic>,
    /// The source is a producer or a store, so its items show its own topic and not the one that they first had.
    is_from_producer: bool,
    /// Notices other than gaps pass through from a stage.
    passes_notices: bool,
    /// The flow, if the step has a revision. Each flow filters and takes a revision in its own way.
    revised_for: Option<FlowId>,
}

impl Labels {
    pub(super) fn new(spec: &FlowSpec, topics: &[Topic], entries: &[Entry]) -> Labels {
        Labels {
            topic: spec.topic_among(topics).cloned(),
            is_from_producer: spec.is_from_producer(),
            passes_notices: spec.notify && !spec.is_from_producer(),
            revised_for: entries.iter().any(|entry| entry.revision().is_some()).then_some(spec.id),
        }
    }

    pub(super) fn passes(&self, event: &NoticeEvent) -> bool {
        self.passes_notices || event.is_always_delivered()
    }

    /// The lines for the positions to which `class_of` gives a class. An item over this provider's limit becomes a gap.
    pub(super) fn lines<K: PartialEq + Clone>(
        &self,
        cx: &Context,
        receivers: &Receivers,
        source: &Endpoint,
        entries: &[Entry],
        class_of: impl Fn(usize) -> Option<K>,
    ) -> Vec<(K, Entry)> {
        // A rejected payload of the largest size grows past the limit in Base64.
        let is_rejected = source.provider == cx.me && source.service.as_str() == REJECTED_TOPIC;
        let limit = if is_rejected { usize::MAX } else { cx.policy.max_item_bytes };
        let groups =
            regroup(entries, |at, item| Some((class_of(at)?, item.is_some_and(|item| item.payload.len() > limit))));
        let line = |((class, is_too_large), entry): ((K, bool), Entry)| match entry.revision().zip(self.revised_for) {
            Some((revision, flow)) => Some((class, self.label_revision(receivers, flow, revision)?)),
            None => Some((class, self.label(source, entry, is_too_large)?)),
        };
        groups.into_iter().filter_map(line).collect()
    }

    fn label(&self, source: &Endpoint, mut entry: Entry, is_too_large: bool) -> Option<Entry> {
        let span = entry.span();
        let run = match &mut entry.content {
            Content::Notice(notice) => return self.passes(&notice.event).then_some(entry),
            Content::Run(run) => run,
        };
        let (producer, own_topic) = run.origin.take().map(|origin| (origin.producer, origin.topic)).unzip();
        let producer = producer.unwrap_or_else(|| source.clone());
        if is_too_large {
            let gap = Gap::new(Some(span.into()), GapReason::TooLarge);
            return Some(Entry::notice(Some(producer), NoticeEvent::Gap(gap)));
        }
        let found_by = self.topic.clone().filter(|_| self.is_from_producer || own_topic.is_none());
        run.origin = Some(Origin { producer, topic: found_by.or(own_topic)? });
        Some(entry)
    }

    /// A revision in the form that the flow's target takes.
    fn label_revision(&self, receivers: &Receivers, flow: FlowId, revision: &Revision) -> Option<Entry> {
        let receiver = &receivers[flow];
        let mut revision = receiver.spec().filter_revision(revision)?;
        let origin = revision.origin.as_mut()?;
        if let Some(topic) = self.topic.as_ref().filter(|_| self.is_from_producer) {
            origin.topic = topic.clone();
        }
        // Other queries may give the same target rows for the same window, and those must not be replaced.
        let shares_target =
            receivers.of_circuit(flow.circuit).filter(|other| other.target() == receiver.target()).count() > 1;
        if self.is_from_producer || shares_target {
            revision.marks.producer.get_or_insert_with(|| origin.producer.clone());
        }
        Some(match receiver.target()? {
            Target::Consumer => revision.to_run().into(),
            Target::Operator { .. } => revision.to_plain_run().into(),
            _ => Entry::notice(None, NoticeEvent::Revised(Box::new(revision))),
        })
    }
}
