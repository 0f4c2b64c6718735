//! The receiving end of a flow. It holds the flow's cursor, which is synced together with the items that it covers.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use hourglass_model::backoff::Backoff;
use hourglass_model::entry::GapReason;
use hourglass_model::{ProviderName, ServiceName};
use hourglass_storage::{LogId, Table};
use serde::{Deserialize, Serialize};

use super::relay_search::RelaySearch;
use crate::catalog::Catalog;
use crate::context::Context;
use crate::flow::{Birth, Cursor, FlowSpec, Health, Mark, Point, Refusal, Stop, Tally, Target};
use crate::inboxes::Inboxes;

pub(super) const FIRST_RETRY: Duration = Duration::from_millis(100);
pub(super) const LAST_RETRY: Duration = Duration::from_secs(30);

pub(crate) struct Receiver {
    pub(super) record: ReceiverRecord,
    pub(super) progress: ReceiverProgress,
    /// `None` while the flow is not open.
    pub(super) connection: Option<Connection>,
    pub(super) health: Health,
    /// How many items the source last said were still to come.
    pub(super) behind: u64,
    /// The sender has said that it has caught up, since it was last out of reach.
    pub(super) is_caught_up: bool,
    /// A relay upstream has been asked to empty itself.
    pub(super) is_flushing: bool,
    /// At a relay: the steps that skipped positions which the flow did not want, and how many each skipped.
    pub(super) skipped: VecDeque<(u64, u64)>,
    /// The room that the last step needed, if it had to be dropped. The flow gets no credit until that much is free.
    pub(super) wanted_room: u64,
    /// How long to wait before opening the flow again after a refusal.
    pub(super) retry: Backoff,
    /// This provider itself knows that the source's provider is revoked, and has not only heard so from a relay.
    pub(super) is_source_revoked: bool,
    /// The source has freed the next items, and the other cores are being asked for them.
    pub(super) search: Option<RelaySearch>,
    /// The source's latest count of the items that the flow's filters could not judge.
    pub(super) unjudged: Option<Box<Tally>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ReceiverRecord {
    pub(super) spec: FlowSpec,
    pub(super) birth: Birth,
    pub(super) purpose: Purpose,
    /// A sink gives no credit until its circuit is set up.
    pub(super) running: bool,
    #[serde(rename = "kin", default, skip_serializing_if = "Option::is_none")]
    pub(super) fingerprint: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) readers: Option<BTreeSet<ProviderName>>,
    /// At a relay: the step from which on the source keeps every item until it is delivered, if it does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) source_keeps_from: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Purpose {
    Sink(Target),
    /// `for_sink` says that the next provider downstream is the sink itself.
    Relay {
        log: LogId,
        for_sink: bool,
    },
}

/// It moves to the new host with the stage that the flow leads into.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ReceiverProgress {
    pub(super) cursor: Cursor,
    #[serde(rename = "told", default, skip_serializing_if = "Option::is_none")]
    pub(super) reported_presence: Option<Presence>,
    /// The last gap of unknown size that was reported, if no item has come since. It is not reported twice in a row.
    #[serde(rename = "warned", default, skip_serializing_if = "Option::is_none")]
    pub(super) reported_gap: Option<GapReason>,
    /// How the flow finished, and the last offset that its target had then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) finished: Option<(Health, u64)>,
    /// At a relay: where the flow began, for a sink that was away then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) began: Option<Mark>,
    /// At a relay: its last step finishes the flow.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_last_step: bool,
    /// At a relay: what the next provider has, and what the sink has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) held: Option<Point>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) delivered: Option<Point>,
}

impl ReceiverProgress {
    pub(crate) fn has_finished(&self) -> bool {
        self.finished.is_some()
    }

    /// Check this on progress that has come from another provider.
    pub(crate) fn is_sane(&self) -> bool {
        self.cursor.is_sane()
    }
}

/// What the circuit was last told of a producer.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Presence {
    Present,
    Disconnected,
}

/// One opening of a flow.
pub(super) struct Connection {
    pub(super) peer: ProviderName,
    pub(super) handle: u32,
    /// The cost of all steps on this handle.
    pub(super) received: u64,
    /// The latest point that is synced, and how much of `received` it covers.
    pub(super) synced: (Option<Point>, u64),
    pub(super) credit: u64,
    /// The relay at the other end has said that it has passed everything on.
    pub(super) is_flushed: bool,
}

impl Receiver {
    pub(super) fn new(record: ReceiverRecord, progress: ReceiverProgress) -> Receiver {
        Receiver {
            record,
            progress,
            connection: None,
            health: Health::Connecting,
            behind: 0,
            is_caught_up: false,
            is_flushing: false,
            skipped: VecDeque::new(),
            wanted_room: 0,
            retry: Backoff::new(FIRST_RETRY, LAST_RETRY),
            is_source_revoked: false,
            search: None,
            unjudged: None,
        }
    }

    pub(crate) fn save(&self, cx: &mut Context) {
        Table::Receiver.put(&mut cx.storage, self.spec().id.to_bytes(), &self.record);
    }

    pub(crate) fn spec(&self) -> &FlowSpec {
        &self.record.spec
    }

    /// `None` at a relay.
    pub(crate) fn target(&self) -> Option<&Target> {
        match &self.record.purpose {
            Purpose::Sink(target) => Some(target),
            Purpose::Relay { .. } => None,
        }
    }

    pub(crate) fn is_sink(&self) -> bool {
        self.target().is_some()
    }

    pub(crate) fn relay_log(&self) -> Option<LogId> {
        match self.record.purpose {
            Purpose::Relay { log, .. } => Some(log),
            Purpose::Sink(_) => None,
        }
    }

    /// The operator, stage or snapshot that the flow leads into.
    pub(crate) fn service(&self) -> Option<&ServiceName> {
        match self.target()? {
            Target::Operator { service, .. } | Target::Engine { service, .. } => Some(service),
            Target::Stage(service) | Target::Snapshot(service) => Some(service),
            Target::Consumer => None,
        }
    }

    /// The log that the flow's steps are written to. `None` if its inbox or its service is gone.
    pub(crate) fn log(&self, catalog: &Catalog, inboxes: &Inboxes) -> Option<LogId> {
        match self.target() {
            None => self.relay_log(),
            Some(Target::Consumer) => inboxes.log_of(self.spec().id.circuit),
            Some(Target::Operator { service, .. }) => catalog.get(service)?.input(),
            Some(Target::Stage(service) | Target::Snapshot(service) | Target::Engine { service, .. }) => {
                Some(catalog.get(service)?.log())
            }
        }
    }

    pub(crate) fn health(&self) -> Health {
        self.health
    }

    pub(crate) fn is_running(&self) -> bool {
        self.record.running
    }

    /// How far it has the source's log. `None` until the flow has begun.
    pub(crate) fn mark(&self) -> Option<Mark> {
        self.progress.cursor.mark()
    }

    pub(crate) fn steps_received(&self) -> u64 {
        self.progress.cursor.steps
    }

    /// How many items the source last said were still to come.
    pub(crate) fn behind(&self) -> u64 {
        self.behind
    }

    pub(crate) fn is_caught_up(&self) -> bool {
        self.is_caught_up
    }

    pub(crate) fn is_flushing(&self) -> bool {
        self.is_flushing
    }

    pub(crate) fn wanted_room(&self) -> u64 {
        self.wanted_room
    }

    pub(crate) fn fingerprint(&self) -> Option<u64> {
        self.record.fingerprint
    }

    /// How the flow finished, and the last offset that its target had then.
    pub(crate) fn finished(&self) -> Option<(Health, u64)> {
        self.progress.finished
    }

    pub(crate) fn unjudged(&self) -> Option<&Tally> {
        self.unjudged.as_deref()
    }

    /// The progress to hand to a stage's new host, whose input log begins empty.
    pub(crate) fn progress_to_hand_over(&self) -> ReceiverProgress {
        ReceiverProgress { finished: self.finished().map(|(health, _)| (health, 0)), ..self.progress.clone() }
    }

    /// A range does not wait for a revoked provider, so the stage that this flow leads into may have given its last
    /// output. The flow then stays ended even if the provider is invited back.
    pub(super) fn ends_with_revocation(&self) -> bool {
        self.spec().stop != Stop::Never && self.service().is_some()
    }

    /// The gap that a refusal calls for, unless the circuit has had it.
    pub(crate) fn unreported_refusal(&self) -> Option<GapReason> {
        let Health::Refused(refusal) = self.health else { return None };
        let has_begun = self.mark().is_some();
        let reason = match refusal {
            Refusal::Revoked => GapReason::Revoked,
            Refusal::Missing if has_begun => GapReason::Diverged,
            // The producer was listed, but was deleted before it could be asked, with whatever it had for this circuit.
            Refusal::Missing if self.spec().is_from_producer() => GapReason::Expired,
            Refusal::NotAllowed if has_begun => GapReason::NotAllowed,
            _ => return None,
        };
        (self.is_running() && self.progress.reported_gap != Some(reason)).then_some(reason)
    }
}
