//! This provider's part in each circuit, and how it is cleaned up.
//!
//! Only a circuit's manager ends it. A flow that is closed takes its parts with it, hop by hop; a part that missed that
//! finds itself unattended and asks the manager. With no answer for the grace period it becomes dormant. Its feeds stay
//! even then, since the circuit may still live: they go only after a much longer silence, in which it could have answered.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{CircuitId, Endpoint, FlowId, ProviderName, ServiceName};
use serde::{Deserialize, Serialize};

use super::feed::Feed;
use super::stages::Tenant;
use super::{Event, FlowReport, Intake, ServiceLayer};
use crate::flow::{Health, Owner, Refusal};

/// Long enough for a receiver that is merely reconnecting to open its flows again.
const FIRST_INQUIRY: Duration = Duration::from_millis(500);
const LAST_INQUIRY: Duration = Duration::from_secs(30);
/// In one inquiry. The rest have their turn once those are gone.
const MOST_NAMED_FLOWS: usize = 64;
pub const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// How long after the grace period a part's feeds, cursors and unread input are kept, in case its manager does return.
pub const DORMANCY: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// What a provider has of a circuit that a move, or a restore here, may have left behind.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holdings {
    pub stages: usize,
    /// The number, the generation and the source of each flow that it relays for nobody.
    pub relays: Vec<(u64, u64, Endpoint)>,
    /// The numbers of the flows that it is the source of, and that no receiver has open.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub feeds: Vec<u64>,
    /// How many flows end there. A provider of the previous release gives none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inputs: Option<usize>,
}

/// How a manager may have lost a circuit without deleting it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ManagerSetback {
    /// It was restored, or its disk was damaged.
    WentBack,
    /// It has a new key.
    Replaced,
}

pub(super) struct Part {
    pub(super) owner: Owner,
    pub(super) stages: BTreeMap<ServiceName, Tenant>,
    /// Since when it has needed word from its manager and had none.
    silent_since: Option<Time>,
    /// How much of that silence this provider was linked for, and when that was last added up.
    unanswered_for: Duration,
    checked_at: Time,
    /// Since its manager last said that the circuit lives.
    manager_setback: Option<ManagerSetback>,
    /// When its manager was revoked.
    revoked_at: Option<Time>,
    inquiry_interval: Duration,
    /// It has outlived its grace period. It receives nothing, and keeps no cache for a relay.
    pub(super) dormant: bool,
    /// How long its manager said that it may be away, if that is longer than our own grace period.
    manager_absence: Duration,
    /// What its manager was last told again of its flows, and how often in a row.
    repeated: (Vec<FlowReport>, u8),
}

impl ServiceLayer {
    /// Nobody may add to a circuit in another manager's name.
    pub(super) fn is_owner(&self, circuit: CircuitId, owner: &Owner) -> bool {
        self.parts.get(&circuit).is_none_or(|part| part.owner.manager == owner.manager)
    }

    pub fn owner_of(&self, circuit: CircuitId) -> Option<&Owner> {
        self.parts.get(&circuit).map(|part| &part.owner)
    }

    pub(super) fn join_part(&mut self, circuit: CircuitId, owner: &Owner) -> &mut Part {
        self.part_timers.ring_by(&circuit, self.now.time + FIRST_INQUIRY);
        self.parts.entry(circuit).or_insert_with(|| Part {
            owner: owner.clone(),
            stages: BTreeMap::new(),
            silent_since: None,
            unanswered_for: Duration::ZERO,
            checked_at: self.now.time,
            manager_setback: None,
            revoked_at: None,
            dormant: false,
            inquiry_interval: FIRST_INQUIRY,
            manager_absence: Duration::ZERO,
            repeated: Default::default(),
        })
    }

    /// Something has left the part, so it may now be unattended, or empty.
    pub(super) fn doubt(&mut self, circuit: CircuitId) {
        if self.parts.contains_key(&circuit) {
            self.part_timers.ring_by(&circuit, self.now.time + FIRST_INQUIRY);
        }
    }

    /// A manager that was out of reach may be back.
    pub fn ask_again_soon(&mut self, may_be_back: impl Fn(&ProviderName) -> bool) {
        let waiting = self.parts.iter_mut().filter(|(_, part)| part.inquiry_interval > FIRST_INQUIRY);
        for (circuit, part) in waiting.filter(|(_, part)| may_be_back(&part.owner.manager)) {
            (part.inquiry_interval, part.repeated.1) = (FIRST_INQUIRY, 0);
            self.part_timers.ring_by(circuit, self.now.time + FIRST_INQUIRY);
        }
    }

    /// The circuit's manager says that it lives.
    pub fn hear_of(&mut self, circuit: CircuitId, manager: &ProviderName) {
        if let Some(part) = self.parts.get_mut(&circuit).filter(|part| part.owner.manager == *manager) {
            part.silent_since = None;
            part.manager_setback = None;
            if std::mem::take(&mut part.dormant) {
                self.intakes_of(circuit).into_iter().for_each(|flow| self.connect(flow));
            }
        }
    }

    /// An earlier report may have been lost on the way, so each is repeated twice before the link is spared it.
    pub fn reports_to_repeat(&mut self, circuit: CircuitId) -> Vec<FlowReport> {
        let reports = Vec::from_iter(self.flow_reports(circuit));
        let Some(Part { repeated: (last, count), .. }) = self.parts.get_mut(&circuit) else { return reports };
        *count = if *last == reports { count.saturating_add(1) } else { 1 };
        *last = reports;
        if *count <= 2 { last.clone() } else { Vec::new() }
    }

    /// Call when a report is sent: should the next be lost, the manager would be left with this one.
    pub fn repeat_reports(&mut self, circuit: CircuitId) {
        self.parts.entry(circuit).and_modify(|part| part.repeated.1 = 0);
    }

    /// A core is on a flow's way only while it is home to one of its ends. `is_elsewhere` says which providers are known
    /// not to be at home here. A relay that may hold an only copy stays until the manager says that it is not needed.
    pub fn drop_bypassed_relays(&mut self, circuit: CircuitId, is_elsewhere: &dyn Fn(&ProviderName) -> bool) {
        for flow in self.intakes_of(circuit) {
            let relay = self.intakes.get(&flow).filter(|intake| intake.is_cache(&self.storage)).map(Intake::spec);
            if relay.is_some_and(|spec| is_elsewhere(&spec.source.provider) && is_elsewhere(&spec.sink)) {
                self.abandon_relay(flow, Refusal::Rerouted);
            }
        }
    }

    /// What its manager is told when it is asked whether the circuit lives.
    pub fn holdings(&self, circuit: CircuitId) -> Holdings {
        let unattended = self.intakes.range(circuit.flows()).filter(|(flow, _)| !self.taps.contains_key(flow));
        let relays = unattended.filter(|(_, it)| it.relay_log().is_some()).take(MOST_NAMED_FLOWS);
        let relays = relays.map(|(flow, it)| (flow.number, it.spec().generation, it.spec().source.clone())).collect();
        let mut feeds =
            Vec::from_iter(self.feeds.range(circuit.flows()).filter(|(flow, _)| !self.taps.contains_key(flow)));
        // Those with an end are the likeliest to have finished.
        feeds.sort_by_key(|(_, feed)| feed.progress.stop.is_none());
        let feeds = feeds.into_iter().take(MOST_NAMED_FLOWS).map(|(flow, _)| flow.number).collect();
        let inputs = self.intakes.range(circuit.flows()).filter(|(_, intake)| intake.target().is_some()).count();
        Holdings { stages: self.stages_of(circuit).len(), relays, feeds, inputs: Some(inputs) }
    }

    pub(super) fn intakes_of(&self, circuit: CircuitId) -> Vec<FlowId> {
        self.intakes.range(circuit.flows()).map(|(flow, _)| *flow).collect()
    }

    /// An edge may be away for longer than this provider would wait by itself.
    pub fn expect_absence(&mut self, circuit: CircuitId, absence: Duration) {
        self.parts.entry(circuit).and_modify(|part| part.manager_absence = absence);
    }

    pub(super) fn tend_parts(&mut self) {
        let now = self.now.time;
        let is_linked = self.policy.relays || self.peers.len() > 1;
        let mut inquiries: BTreeMap<ProviderName, Vec<CircuitId>> = BTreeMap::new();
        for circuit in self.part_timers.take_due(now) {
            let (empty, unattended) = (self.is_empty_part(circuit), self.needs_word(circuit));
            let Some(part) = self.parts.get_mut(&circuit) else { continue };
            if empty {
                self.parts.remove(&circuit);
            } else if let Some(revoked_at) = part.revoked_at {
                // One that is cut off from a core would not have heard that the member is back. A core may be dead, though.
                let in_touch_until = if self.policy.relays { now } else { self.contact.in_touch_until() };
                let has_waited = revoked_at + self.policy.grace.max(DAY) <= in_touch_until;
                if revoked_at <= self.contact.informed_until(now) || has_waited {
                    self.drop_vanished_part(circuit);
                } else {
                    self.part_timers.ring_by(&circuit, now + FIRST_INQUIRY);
                }
            } else if !unattended {
                (part.silent_since, part.inquiry_interval, part.dormant) = (None, FIRST_INQUIRY, false);
            } else {
                let grace = self.policy.grace.max(part.manager_absence);
                match part.silent_since {
                    None => part.unanswered_for = Duration::ZERO,
                    Some(_) if is_linked => part.unanswered_for += now.since(part.checked_at),
                    Some(_) => {}
                }
                part.checked_at = now;
                let unanswered_for = part.unanswered_for;
                let gives_up = *part.silent_since.get_or_insert(now) + grace;
                part.inquiry_interval = (part.inquiry_interval * 2).min(LAST_INQUIRY);
                // On the beat, so that all the parts of one manager's circuits share a letter.
                let past_the_beat = now.as_micros().rem_euclid(part.inquiry_interval.as_micros() as i64) as u64;
                self.part_timers.ring_by(&circuit, now + part.inquiry_interval - Duration::from_micros(past_the_beat));
                inquiries.entry(part.owner.manager.clone()).or_default().push(circuit);
                if now < gives_up {
                    self.part_timers.ring_by(&circuit, gives_up);
                } else if unanswered_for < grace.saturating_add(DORMANCY) {
                    self.make_dormant(circuit, unanswered_for >= grace.max(DAY));
                } else {
                    self.drop_vanished_part(circuit);
                }
            }
        }
        self.events.extend(inquiries.into_iter().map(|(manager, circuits)| Event::Inquire { manager, circuits }));
    }

    /// Its stages here only sleep: without their cursors, a manager that came back would get items twice, or miss those
    /// that an operator had yet to read. With `has_waited_a_day`, a circuit with a short lease or no
    /// buffer is owed nothing more.
    fn make_dormant(&mut self, circuit: CircuitId, has_waited_a_day: bool) {
        if let Some(part) = self.parts.get_mut(&circuit).filter(|part| !part.dormant) {
            tracing::warn!(%circuit, manager = %part.owner.manager, "a circuit has been silent for the grace period");
            part.dormant = true;
        }
        for flow in self.intakes_of(circuit) {
            let intake = &self.intakes[&flow];
            let has_lapsed = has_waited_a_day && intake.spec().has_short_lease;
            if intake.target().is_some() {
                self.disconnect(flow, Some(false));
            } else if !self.taps.contains_key(&flow) && (has_lapsed || !intake.may_hold_only_copy(&self.storage)) {
                self.remove_intake(flow, false);
            }
        }
        let is_over = |(flow, feed): &(&FlowId, &Feed)| {
            let can_lapse = feed.spec.has_short_lease || !feed.spec.is_buffered();
            has_waited_a_day && can_lapse && !self.taps.contains_key(flow)
        };
        for flow in Vec::from_iter(self.feeds.range(circuit.flows()).filter(is_over).map(|(flow, _)| *flow)) {
            self.remove_feed(flow);
        }
    }

    pub(super) fn is_empty_part(&self, circuit: CircuitId) -> bool {
        self.feeds.range(circuit.flows()).next().is_none()
            && self.intakes.range(circuit.flows()).next().is_none()
            && self.parts.get(&circuit).is_none_or(|part| part.stages.is_empty())
    }

    /// A flow with a tap would be closed by its receiver. Anything else can only be ended by the manager's own word.
    fn needs_word(&self, circuit: CircuitId) -> bool {
        let Some(part) = self.parts.get(&circuit) else { return false };
        let foreign = part.owner.manager != self.me;
        let untapped = |flow: &FlowId| !self.taps.contains_key(flow);
        (foreign && !part.stages.is_empty())
            || self.feeds.range(circuit.flows()).any(|(flow, _)| untapped(flow))
            || self.intakes.range(circuit.flows()).any(|(flow, intake)| match intake.target() {
                Some(_) => foreign,
                None => untapped(flow),
            })
    }

    /// Removes all that this provider has of a circuit, on its manager's word.
    pub fn drop_circuit(&mut self, circuit: CircuitId, manager: &ProviderName) {
        if self.parts.get(&circuit).is_some_and(|part| part.owner.manager == *manager) {
            self.drop_part(circuit, true);
        }
        if *manager == self.me {
            self.close_inbox(circuit);
        }
    }

    /// Removes a circuit that its manager does not know. It may have been deleted, or lost with the manager's disk.
    pub fn drop_unknown_circuit(&mut self, circuit: CircuitId, manager: &ProviderName) {
        if self.parts.get(&circuit).is_some_and(|part| part.owner.manager == *manager) {
            self.drop_vanished_part(circuit);
        }
        self.drop_circuit(circuit, manager);
    }

    pub fn note_setback_of(&mut self, manager: &ProviderName, setback: ManagerSetback) {
        for part in self.parts.values_mut().filter(|part| part.owner.manager == *manager) {
            part.manager_setback = part.manager_setback.max(Some(setback));
        }
    }

    /// Its circuits' stages here stop at once, and go a little later.
    pub(super) fn revoke_circuits_of(&mut self, manager: &ProviderName) {
        let theirs = self.parts.iter().filter(|(_, part)| part.owner.manager == *manager).map(|(circuit, _)| *circuit);
        for circuit in Vec::from_iter(theirs) {
            let part = self.parts.get_mut(&circuit).expect("it was just listed");
            (part.revoked_at, part.dormant) = (Some(self.now.time), true);
            self.part_timers.ring_by(&circuit, self.now.time + FIRST_INQUIRY);
            self.intakes_of(circuit).into_iter().for_each(|flow| self.disconnect(flow, Some(false)));
        }
    }

    pub(super) fn reinstate_circuits_of(&mut self, manager: &ProviderName) {
        let theirs = self.parts.iter_mut().filter(|(_, part)| part.owner.manager == *manager);
        let revoked = theirs.filter_map(|(circuit, part)| part.revoked_at.take().map(|_| *circuit));
        Vec::from_iter(revoked).into_iter().for_each(|circuit| self.hear_of(circuit, manager));
    }

    /// Sources further up are not told that nothing more is owed. They ask the manager, and then keep their items too.
    fn drop_vanished_part(&mut self, circuit: CircuitId) {
        let Part { manager_setback: setback, revoked_at, .. } = self.parts[&circuit];
        for flow in Vec::from_iter(self.feeds.range(circuit.flows()).map(|(flow, _)| *flow)) {
            self.keep_for_successor(flow, setback);
            self.remember_delivery(flow);
            if setback == Some(ManagerSetback::Replaced) || revoked_at.is_some() {
                self.remember_predecessor(flow);
            }
        }
        self.drop_part(circuit, false);
    }

    /// A replaced manager's new circuit may arrive before its answer that the old one of that name is gone.
    pub(super) fn drop_replaced_namesake(&mut self, circuit: CircuitId, owner: &Owner) {
        let is_namesake = |(id, part): &(&CircuitId, &Part)| {
            part.manager_setback == Some(ManagerSetback::Replaced) && part.owner == *owner && **id != circuit
        };
        if let Some((&old, _)) = owner.name.as_ref().and_then(|_| self.parts.iter().find(is_namesake)) {
            self.drop_vanished_part(old);
        }
    }

    /// A revoked manager may be invited back, and make its stages anew. They must not pass the same items on again.
    fn remember_delivery(&mut self, flow: FlowId) {
        let Feed { spec, progress, .. } = &self.feeds[&flow];
        let name = spec.source.service.clone();
        let delivered = if progress.delivered.position > progress.start { progress.delivered.position } else { 0 };
        let is_owed_more = spec.is_from_producer() && spec.is_buffered() && progress.stop.is_none();
        let is_held = is_owed_more && self.parts[&flow.circuit].revoked_at.is_some();
        if let Some(service) = self.services.get_mut(&name).filter(|_| delivered > 0 || is_held) {
            let hold_until = is_held.then_some(self.now.time + self.policy.grace.max(DAY));
            service.progress.vanished_flows.add(flow, spec.owner.manager.clone(), delivered, hold_until);
            self.save_service_progress(&name);
        }
    }

    fn drop_part(&mut self, circuit: CircuitId, finished: bool) {
        // First, or an engine would take the loss of its flows for their end, and give its last rows to nobody.
        let stages = self.stages_of(circuit);
        stages.iter().for_each(|stage| self.remove_engine(stage));
        for flow in self.taps.range(circuit.flows()).map(|(flow, _)| *flow).collect::<Vec<_>>() {
            self.refuse_tap(flow, Refusal::Rerouted);
        }
        for flow in self.intakes_of(circuit) {
            self.remove_intake(flow, finished);
        }
        for flow in self.feeds.range(circuit.flows()).map(|(flow, _)| *flow).collect::<Vec<_>>() {
            self.remove_feed(flow);
        }
        stages.iter().for_each(|stage| self.dismiss_stage(circuit, stage));
        self.part_timers.cancel(&circuit);
        self.parts.remove(&circuit);
    }

    /// Removes one flow of a circuit that goes on. One that has begun and may yet go on is kept, for its cursor.
    pub fn detach(&mut self, flow: FlowId) {
        let disposable = |intake: &Intake| intake.health == Health::Retired || intake.progress.cursor.mark().is_none();
        if self.intakes.get(&flow).is_some_and(|intake| intake.target().is_some() && disposable(intake)) {
            self.remove_intake(flow, true);
        }
    }

    /// The flow's sink has had all that it will get, and its own word of that was lost.
    pub fn drop_finished_feed(&mut self, flow: FlowId) {
        let Some(feed) = self.feeds.get(&flow).filter(|_| !self.taps.contains_key(&flow)) else { return };
        if feed.progress.stop.is_none() {
            // It may be the manager that was restored, and that has yet to find this producer again.
            self.keep_for_successor(flow, None);
        }
        self.finish_feed(flow);
    }

    pub fn drop_stale_relay(&mut self, flow: FlowId, generation: u64) {
        let is_it = |intake: &Intake| intake.relay_log().is_some() && intake.spec().generation == generation;
        if self.intakes.get(&flow).is_some_and(is_it) && !self.taps.contains_key(&flow) {
            self.remove_intake(flow, false);
        }
    }
}
