//! The producers that an engine receives from, their watermarks, and which of them are unreachable.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_model::Endpoint;
use hourglass_model::operator::{Input, StepContext};
use hourglass_model::time::Time;
use serde::{Deserialize, Serialize};

use super::partial_result::{ProgressReport, State};
use super::{FAR_AHEAD, MAX_DEPARTED, upgrade};
use crate::program::{MAX_TIME, clamp_time};

/// A scan forgets a producer's delay when its link drops. The last reported delay is used for this long.
const DELAY_MEMORY: Duration = Duration::from_secs(3600);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Roster {
    flows: BTreeMap<u64, Flow>,
    /// The query inputs that have ever had a producer. An input whose producers have all gone is not waited for, unlike
    /// one that has had none yet.
    #[serde(default)]
    begun_inputs: BTreeSet<u32>,
    /// There may be producers that the circuit has not heard of.
    #[serde(default)]
    may_be_incomplete: bool,
    /// The flows that each producer is a member of. Flows from stages are under `None`.
    #[serde(skip)]
    index: BTreeSet<(Option<Endpoint>, u64)>,
}

#[derive(Default, Serialize, Deserialize)]
struct Flow {
    input: u32,
    is_reachable: bool,
    #[serde(default)]
    is_merged: bool,
    members: BTreeMap<Endpoint, Member>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Member {
    pub(super) latest: Option<i64>,
    /// The highest watermark from an idle report. A later reading does not lower it.
    #[serde(rename = "vouched")]
    idle_watermark: Option<i64>,
    pub(super) state: State,
    /// See [`upgrade`].
    #[serde(skip_serializing_if = "super::is_default")]
    pub(super) is_fresh: bool,
    pub(super) grace: Option<Duration>,
    pub(super) away_since: Option<Time>,
    /// The merge that reports for this producer can reach it.
    is_present: bool,
    /// The learned delay, and when it was reported.
    delay: Option<(i64, Time)>,
    pub(super) missing: BTreeMap<String, i64>,
}

pub(super) type Listed<'a> = (u32, &'a Endpoint, &'a Member);

/// Whether a source's items may be those of other producers.
pub(super) fn is_stage(source: &Endpoint) -> bool {
    source.service.is_reserved() && source.service.as_str() != "$health"
}

fn index_key(name: &Endpoint, flow: u64) -> (Option<Endpoint>, u64) {
    (Some(name).filter(|name| !is_stage(name)).cloned(), flow)
}

impl Member {
    pub(super) fn delay(&self) -> i64 {
        self.delay.map_or(0, |(delay, _)| delay)
    }

    /// The producer's watermark, from its readings or its idle reports, before the allowed lateness is subtracted.
    pub(super) fn progress(&self) -> i64 {
        self.latest.max(self.idle_watermark).unwrap_or(-MAX_TIME).max(match self.state {
            State::Active | State::Ended => -MAX_TIME,
            State::Idle(at) => at - self.delay(),
            State::Complete => MAX_TIME,
        })
    }

    pub(super) fn is_complete(&self) -> bool {
        self.state == State::Complete
    }

    pub(super) fn is_away(&self) -> bool {
        self.away_since.is_some() && !self.is_complete()
    }

    pub(super) fn report(&self, producer: Endpoint) -> ProgressReport {
        ProgressReport {
            producer: Some(producer),
            latest: self.latest,
            state: self.state,
            grace: self.grace,
            delay: self.delay.map(|(delay, _)| delay),
            is_away: self.away_since.is_some(),
            missing: self.missing.clone(),
        }
    }

    fn update_reachability(&mut self, flow_is_reachable: bool, is_merged: bool, now: Time) {
        let is_away = !flow_is_reachable || (is_merged && !self.is_present);
        self.away_since = is_away.then(|| self.away_since.unwrap_or(now));
    }
}

impl Flow {
    fn update_reachability(&mut self, now: Time) {
        for member in self.members.values_mut() {
            member.update_reachability(self.is_reachable, self.is_merged, now);
        }
    }
}

impl Roster {
    /// Call this after reading the roster from a snapshot.
    pub(super) fn build_index(&mut self) {
        let keys =
            self.flows.iter().flat_map(|(number, flow)| flow.members.keys().map(|name| index_key(name, *number)));
        self.index = keys.collect();
    }

    pub(super) fn members(&self) -> impl Iterator<Item = Listed<'_>> + Clone {
        self.flows.values().flat_map(|flow| flow.members.iter().map(|(name, member)| (flow.input, name, member)))
    }

    /// The members whose flows may carry this producer's items.
    pub(super) fn members_for<'a>(&'a self, producer: &Endpoint) -> Vec<Listed<'a>> {
        let under = |key: Option<&Endpoint>| self.index.range((key.cloned(), 0)..=(key.cloned(), u64::MAX));
        let flows = under(Some(producer)).chain(under(None)).filter_map(|(_, number)| self.flows.get(number));
        flows.flat_map(|flow| flow.members.iter().map(|(name, member)| (flow.input, name, member))).collect()
    }

    pub(super) fn members_of(&self, flow: u64) -> impl Iterator<Item = &Member> {
        self.flows.get(&flow).into_iter().flat_map(|flow| flow.members.values())
    }

    pub(super) fn member(&self, flow: u64, name: &Endpoint) -> Option<&Member> {
        self.flows.get(&flow)?.members.get(name)
    }

    pub(super) fn input_of(&self, flow: u64) -> Option<u32> {
        Some(self.flows.get(&flow)?.input)
    }

    pub(super) fn has_begun(&self, input: u32) -> bool {
        self.begun_inputs.contains(&input)
    }

    pub(super) fn may_be_incomplete(&self) -> bool {
        self.may_be_incomplete
    }

    pub(super) fn set_incomplete(&mut self, may_be_incomplete: bool) {
        self.may_be_incomplete = may_be_incomplete;
    }

    /// The producer that a partial result on this flow refers to when it names none.
    pub(super) fn source_of(&self, flow: u64) -> Option<&Endpoint> {
        self.flows.get(&flow)?.members.keys().next()
    }

    /// Applies a change in a flow's membership or state. Returns the affected producers, or `None` if nothing changed.
    pub(super) fn update(&mut self, input: &Input, moment: StepContext) -> Option<Vec<Endpoint>> {
        match *input {
            Input::Expect { flow, input, ref producers, is_merged } => {
                self.expect(flow, input, producers, is_merged, moment)
            }
            Input::Reachability { flow, reachable } => {
                let flow = self.flows.get_mut(&flow).filter(|flow| flow.is_reachable != reachable)?;
                flow.is_reachable = reachable;
                flow.update_reachability(moment.time);
                if moment.is_of_first_release() {
                    return Some(upgrade::update_states(&mut flow.members, input));
                }
                // A source that refused the flow earlier may give items after it reconnects.
                for member in flow.members.values_mut().filter(|it| it.is_complete() && reachable && !flow.is_merged) {
                    member.state = State::Active;
                }
                Some(flow.members.keys().cloned().collect())
            }
            Input::Ended { flow } if moment.is_of_first_release() => {
                Some(upgrade::update_states(&mut self.flows.get_mut(&flow)?.members, input)).filter(|it| !it.is_empty())
            }
            Input::Complete { flow } => {
                let members = self.flows.get_mut(&flow)?.members.iter_mut().filter(|(_, it)| !it.is_complete());
                let changed = Vec::from_iter(members.map(|(name, member)| {
                    member.state = State::Complete;
                    name.clone()
                }));
                Some(changed).filter(|it| !it.is_empty())
            }
            Input::Gone { flow } => {
                let gone = Vec::from_iter(self.flows.remove(&flow)?.members.into_keys());
                for name in gone.iter() {
                    self.index.remove(&index_key(name, flow));
                }
                Some(gone)
            }
            _ => None,
        }
    }

    fn expect(
        &mut self,
        number: u64,
        input: u32,
        producers: &[Endpoint],
        is_merged: bool,
        moment: StepContext,
    ) -> Option<Vec<Endpoint>> {
        let is_new = self.flows.get(&number).is_none_or(|flow| flow.is_merged != is_merged);
        self.begun_inputs.extend(producers.first().map(|_| input));
        let flow = self.flows.entry(number).or_insert_with(|| Flow { input, ..Flow::default() });
        let mut before = std::mem::take(&mut flow.members);
        let changed = Vec::from_iter(producers.iter().filter(|name| !before.contains_key(name)).cloned());
        flow.members.extend(producers.iter().map(|name| (name.clone(), before.remove(name).unwrap_or_default())));
        // Producers that are no longer expected are kept, because a report from them may still be in flight.
        let count = before.len() + flow.members.len();
        // Keep ended producers too, up to a limit: one may be expected again, and the merge below will not repeat that
        // it ended.
        let has_room = before.len() <= MAX_DEPARTED;
        for (name, mut member) in before {
            if member.state == State::Ended && !moment.is_of_first_release() {
                member.state = State::Complete;
            }
            if has_room || !matches!(member.state, State::Ended | State::Complete) {
                flow.members.insert(name, member);
            } else {
                self.index.remove(&index_key(&name, number));
            }
        }
        self.index.extend(changed.iter().map(|name| index_key(name, number)));
        let has_changed = is_new || !changed.is_empty() || flow.members.len() != count;
        if has_changed {
            flow.is_merged = is_merged;
            flow.update_reachability(moment.time);
        }
        has_changed.then_some(changed)
    }

    /// Applies a progress report, and returns the producer that it was about.
    pub(super) fn apply_report(&mut self, flow: u64, report: ProgressReport, moment: StepContext) -> Option<Endpoint> {
        let name = report.producer.or_else(|| self.source_of(flow).cloned())?;
        let flow = self.flows.get_mut(&flow)?;
        let now = moment.time;
        let member = flow.members.entry(name.clone()).or_default();
        member.latest =
            member.latest.max(report.latest.filter(|latest| *latest <= clamp_time(moment.wall) + FAR_AHEAD));
        member.grace = report.grace.or(member.grace);
        let remembered = member.delay.filter(|(_, reported)| now.since(*reported) < DELAY_MEMORY);
        member.delay = report.delay.map(|delay| (delay, now)).or(remembered);
        member.state = report.state;
        member.is_present = !report.is_away;
        member.missing = report.missing;
        member.update_reachability(flow.is_reachable, flow.is_merged, now);
        if moment.is_of_first_release() {
            upgrade::limit_idle_report(member, flow.is_reachable, moment);
        } else if let State::Idle(_) = member.state {
            member.idle_watermark = Some(member.progress());
        }
        Some(name)
    }
}
