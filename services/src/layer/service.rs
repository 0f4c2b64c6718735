//! One service on this provider: what it is announced as, and what is known of its log.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use hourglass_model::codec::is_zero;
use hourglass_model::lease::Lease;
use hourglass_model::time::Time;
use hourglass_model::{CircuitId, Endpoint, FlowId, LeaseTerm, Predicates, ProviderName, Topic};
use hourglass_storage::{LogId, Stamp};
use serde::{Deserialize, Serialize};

use super::idempotency::Series;
use super::predecessors::Predecessors;
use super::vanished::VanishedFlows;
use crate::flow::Selection;

/// Past this many, the oldest two are joined, which can only give a circuit an item too many.
const MAX_ERAS: usize = 64;
/// Past this many, the shortest is forgotten, which can only keep its items longer.
const MAX_TAKEN_RANGES: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ServiceRole {
    #[default]
    Producer,
    Operator,
    Store,
    /// A running circuit, as listed under the control topic.
    Circuit,
    /// The definition of a view.
    View,
}

/// What a service says of itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub role: ServiceRole,
    pub description: Description,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema: Option<String>,
    #[serde(default, skip_serializing_if = "Predicates::is_empty")]
    pub qos: Predicates,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allow: Option<BTreeSet<ProviderName>>,
}

impl Offer {
    /// A service's own provider may always read it.
    pub fn allows(&self, manager: &ProviderName, own_provider: &ProviderName) -> bool {
        manager == own_provider || self.allow.as_ref().is_none_or(|allowed| allowed.contains(manager))
    }
}

/// What a service is found by.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub topics: Vec<Topic>,
    pub predicates: Predicates,
}

impl Description {
    pub fn fits(&self, selection: &Selection) -> bool {
        self.has_topic_of(selection) && selection.conditions.iter().all(|condition| condition.holds(&self.predicates))
    }

    fn has_topic_of(&self, selection: &Selection) -> bool {
        selection.topic.as_ref().is_none_or(|filter| self.topics.iter().any(|topic| filter.matches(topic)))
    }
}

pub struct Service {
    pub(super) record: ServiceRecord,
    pub(super) progress: ServiceProgress,
    /// An operator's, as JSON. It has a record of its own, since it may be large and change seldom.
    pub(super) state: Option<String>,
    /// Its feeds, each in one of these two, and where the log ended when the resting ones were last brought up to date.
    pub(super) awake: BTreeSet<FlowId>,
    pub(super) resting: BTreeSet<FlowId>,
    pub(super) caught_up: u64,
    /// When its log last grew, or else when this provider came to have it.
    pub(super) grew_at: Time,
    /// The feeds whose `buffer` element has a limit of its own.
    pub(super) limited_feeds: BTreeSet<FlowId>,
    /// The flows that come into it, if it is an operator or a stage.
    pub(super) intakes: BTreeSet<FlowId>,
    /// Those of them that are over, once the operator has committed its input through this offset.
    pub(super) draining: BTreeMap<FlowId, u64>,
    /// The circuits that it is a stage of, or the image of one. Only a stateless module has several.
    pub(super) tenants: BTreeSet<CircuitId>,
    /// How long an application's operator has lately taken over its input.
    pub(super) pace: Option<Duration>,
    /// One of an operator's inputs has had an `allow`, and the circuits that have been told that they miss outputs for that.
    pub(super) has_restricted_input: bool,
    pub(super) withheld_from: BTreeSet<CircuitId>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ServiceRecord {
    pub(super) name: hourglass_model::ServiceName,
    pub(super) offer: Offer,
    pub(super) time_field: Option<String>,
    pub(super) lease: Lease,
    pub(super) ended: Option<Time>,
    /// It is kept only for members that may not have heard of it.
    pub(super) is_overdue: bool,
    pub(super) born: Stamp,
    pub(super) log: LogId,
    /// An operator's input.
    pub(super) input: Option<LogId>,
    /// What it was announced as before, oldest first. An item belongs to the topics that it was given under.
    pub(super) eras: Vec<Era>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) former_allow: Option<FormerAllow>,
    /// It is a stage other than a store, or an image: no registry lists it, and only its tenants may read it.
    pub(super) waypoint: bool,
    pub(super) retain: Option<Duration>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) claim: Option<super::Claim>,
    /// The program of the engine that fills its log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) program: Option<bytes::Bytes>,
    /// The module that fills its log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) module: Option<super::ModuleSpec>,
    /// It is kept only for the circuits that it still owes something, and no other finds it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_withdrawn: bool,
    /// Its log is a stage's state, which stays whoever has read it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_image: bool,
    /// What a stage that has moved here is still called in its items, and by how much its clock is ahead of ours.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) moved: Option<(Endpoint, i64)>,
}

/// An `allow` that a later announcement left out. It still covers the items that were accepted under it.
#[derive(Serialize, Deserialize)]
pub(super) struct FormerAllow {
    pub(super) until: u64,
    pub(super) allowed: BTreeSet<ProviderName>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Era {
    until: u64,
    description: Description,
    /// It stands for several, so its predicates say nothing.
    blurred: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct ServiceProgress {
    /// What circuits that are now gone had delivered: sorted, and apart.
    pub(super) taken: Vec<Range<u64>>,
    /// Whatever is missing before this position may have been given up for room before it was delivered.
    pub(super) dropped_before: u64,
    /// The same, but only for the circuits that would rather lose items than have them refused.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(super) shed_before: u64,
    /// Positions in its log that hold a notice, and so have no sequence number.
    pub(super) notices: u64,
    /// No position from here on holds a notice. One before might stand for any number of items.
    pub(super) notices_before: u64,
    /// An operator's input offset, once it has committed.
    pub(super) committed: Option<u64>,
    /// An operator's circuits have had a gap for the damage in its input before this position.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(super) damage_reported_until: u64,
    /// The sequence numbers that a module has used, or that an engine used before it moved here.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(super) numbered: u64,
    #[serde(default, skip_serializing_if = "Series::is_empty")]
    pub(super) series: Series,
    /// The position of the last notice that this provider may have lost items of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) rollback_notice: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) orphaned: Option<Orphaned>,
    #[serde(default, skip_serializing_if = "VanishedFlows::is_empty")]
    pub(super) vanished_flows: VanishedFlows,
    #[serde(default, skip_serializing_if = "Predecessors::is_empty")]
    pub(super) predecessors: Predecessors,
}

/// Items that were still owed to a circuit when it vanished, which do not expire until a new circuit could ask for them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Orphaned {
    pub(super) from: u64,
    pub(super) until: Time,
    /// Until then they are not freed for room either, since the circuit's manager was replaced or restored. It ends
    /// when a new circuit takes them over.
    pub(super) awaited_until: Option<Time>,
}

/// What a service was announced as at some position of its log.
pub(super) struct EraView<'a> {
    pub(super) description: &'a Description,
    pub(super) until: u64,
    blurred: bool,
}

impl EraView<'_> {
    pub(super) fn fits(&self, selection: &Selection) -> bool {
        if self.blurred { self.description.has_topic_of(selection) } else { self.description.fits(selection) }
    }
}

impl Service {
    pub(super) fn new(record: ServiceRecord, progress: ServiceProgress, now: Time) -> Service {
        let empty = BTreeSet::new;
        Service {
            record,
            progress,
            state: None,
            awake: empty(),
            resting: empty(),
            caught_up: 0,
            grew_at: now,
            limited_feeds: empty(),
            intakes: empty(),
            draining: BTreeMap::new(),
            tenants: BTreeSet::new(),
            pace: None,
            has_restricted_input: false,
            withheld_from: BTreeSet::new(),
        }
    }

    pub(super) fn feeds(&self) -> impl Iterator<Item = &FlowId> {
        self.awake.iter().chain(&self.resting)
    }

    pub(super) fn is_stage_of(&self, circuit: CircuitId) -> bool {
        self.tenants.contains(&circuit)
    }

    /// A stateless module, which serves every circuit that wants the same of it.
    pub(super) fn is_shared(&self) -> bool {
        self.record.module.as_ref().is_some_and(|module| module.is_stateless)
    }

    /// Who gave a stage's items, as they say it.
    pub(super) fn signature(&self, here: &ProviderName) -> Endpoint {
        let own = || Endpoint { provider: here.clone(), service: self.record.name.clone() };
        self.record.moved.as_ref().map_or_else(own, |(first, _)| first.clone())
    }

    pub fn offer(&self) -> &Offer {
        &self.record.offer
    }

    pub fn born(&self) -> Time {
        self.record.born.accepted
    }

    pub fn has_ended(&self) -> bool {
        self.record.ended.is_some()
    }

    pub fn is_overdue(&self) -> bool {
        self.record.is_overdue
    }

    pub fn lease(&self) -> LeaseTerm {
        self.record.lease.term()
    }

    pub fn time_field(&self) -> Option<&str> {
        self.record.time_field.as_deref()
    }

    /// An operator's last committed input offset, and its state as JSON.
    pub fn committed(&self) -> (u64, Option<&str>) {
        (self.progress.committed.unwrap_or(0), self.state.as_deref())
    }

    /// What it was announced as when it gave items that it still has, newest first.
    pub fn former_descriptions(&self) -> impl Iterator<Item = &Description> {
        self.record.eras.iter().rev().map(|era| &era.description)
    }

    /// The providers that may read the items which it still has from before an announcement left out `allow`.
    pub fn former_allow(&self) -> Option<&BTreeSet<ProviderName>> {
        self.record.former_allow.as_ref().map(|former| &former.allowed)
    }

    /// Call before `new` replaces its `allow`. A list covers all that it holds, but leaving the list out opens only later items.
    pub(super) fn keep_held_items_restricted(&mut self, new: Option<&BTreeSet<ProviderName>>, held: Range<u64>) {
        match (&self.record.offer.allow, new) {
            (_, Some(_)) => self.record.former_allow = None,
            (Some(allowed), None) if !held.is_empty() => {
                self.record.former_allow = Some(FormerAllow { until: held.end, allowed: allowed.clone() })
            }
            (_, None) => {}
        }
    }

    pub(super) fn orphaned(&self, now: Time) -> Option<Orphaned> {
        self.progress.orphaned.filter(|orphaned| now < orphaned.until)
    }

    /// The first position that is kept for the circuits of a manager that was replaced or restored.
    pub(super) fn awaited_by_successor(&self, now: Time) -> Option<u64> {
        self.orphaned(now).filter(|orphaned| Some(now) < orphaned.awaited_until).map(|orphaned| orphaned.from)
    }

    /// How many items the positions held, if that is known.
    pub(super) fn items_in(&self, positions: Range<u64>) -> Option<u64> {
        (positions.start >= self.progress.notices_before).then(|| positions.end - positions.start)
    }

    pub(super) fn era_at(&self, position: u64) -> EraView<'_> {
        match self.record.eras.iter().find(|era| position < era.until) {
            Some(era) => EraView { description: &era.description, until: era.until, blurred: era.blurred },
            None => EraView { description: &self.record.offer.description, until: u64::MAX, blurred: false },
        }
    }

    /// Notes that the log's items up to its end were given under the present description.
    pub(super) fn close_era(&mut self, held: Range<u64>) {
        let eras = &mut self.record.eras;
        if eras.last().map_or(held.start, |era| era.until) >= held.end {
            return;
        }
        eras.push(Era { until: held.end, description: self.record.offer.description.clone(), blurred: false });
        if eras.len() > MAX_ERAS {
            let oldest = eras.remove(0);
            let joined = &mut eras[0];
            joined.blurred = true;
            joined.description.topics.extend(oldest.description.topics);
            joined.description.topics.sort();
            joined.description.topics.dedup();
        }
    }

    /// Whether any era or former `allow` ended at or before `base`, and so was forgotten.
    pub(super) fn forget_eras(&mut self, base: u64) -> bool {
        let before = self.record.eras.len();
        self.record.eras.retain(|era| era.until > base);
        self.record.former_allow.take_if(|former| former.until <= base).is_some() || self.record.eras.len() < before
    }

    pub(super) fn note_taken(&mut self, range: Range<u64>, base: u64) {
        let taken = &mut self.progress.taken;
        *taken = union(taken.drain(..).chain([range]).filter(|range| range.end > base));
        if taken.len() > MAX_TAKEN_RANGES
            && let Some(shortest) = (0..taken.len()).min_by_key(|at| taken[*at].end - taken[*at].start)
        {
            taken.remove(shortest);
        }
    }
}

/// The same positions, in ranges that are sorted and apart.
pub(super) fn union(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut ranges: Vec<_> = ranges.filter(|range| !range.is_empty()).collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    ranges
}
