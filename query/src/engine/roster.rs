//! The producers that an engine hears from, and how far each has come.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_hcdl::Endpoint;
use hourglass_services::compute::{Input, Moment};
use serde::{Deserialize, Serialize};

use super::digest::{State, Word};
use super::{FAR_AHEAD, MAX_DEPARTED};
use crate::program::in_range;

/// Word of idleness that is older than this when it comes was held up on the way, and items may be right behind it.
const FRESH: i64 = 10_000_000;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Roster {
    pub(super) flows: BTreeMap<u64, Flow>,
    /// The inputs that have had a producer. One that has none left is not waited for as one that has had none yet is.
    #[serde(default)]
    pub(super) begun_inputs: BTreeSet<u32>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Flow {
    pub(super) input: u32,
    is_reachable: bool,
    pub(super) members: BTreeMap<Endpoint, Member>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Member {
    pub(super) latest: Option<i64>,
    pub(super) state: State,
    /// It may be taken to be idle still.
    pub(super) is_fresh: bool,
    pub(super) grace: Option<Duration>,
}

impl Roster {
    pub(super) fn members(&self) -> impl Iterator<Item = (u32, &Endpoint, &Member)> + Clone {
        self.flows.values().flat_map(|flow| flow.members.iter().map(|(name, member)| (flow.input, name, member)))
    }

    /// The producer that a digest on this flow means where it names none.
    pub(super) fn source_of(&self, flow: u64) -> Option<&Endpoint> {
        self.flows.get(&flow)?.members.keys().next()
    }

    /// Takes news of a flow. Gives `None` if nothing changed, and else the producers for which something did.
    pub(super) fn update(&mut self, input: &Input) -> Option<Vec<Endpoint>> {
        let restate = |flow: &mut Flow, fits: fn(State) -> bool, state: State| {
            let members = flow.members.iter_mut().filter(|(_, member)| fits(member.state));
            Vec::from_iter(members.map(|(name, member)| {
                member.state = state;
                name.clone()
            }))
        };
        match input {
            Input::Expect { flow, input, producers, .. } => {
                let is_new = !self.flows.contains_key(flow);
                self.begun_inputs.extend(producers.first().map(|_| *input));
                let flow = self.flows.entry(*flow).or_insert_with(|| Flow { input: *input, ..Flow::default() });
                let mut before = std::mem::take(&mut flow.members);
                let changed = Vec::from_iter(producers.iter().filter(|name| !before.contains_key(name)).cloned());
                flow.members
                    .extend(producers.iter().map(|name| (name.clone(), before.remove(name).unwrap_or_default())));
                // One that is no longer expected may still have a word on its way.
                let count = before.len() + flow.members.len();
                // One that has ended may be expected again, and its helper will not say so twice.
                let has_room = before.len() <= MAX_DEPARTED;
                flow.members.extend(before.into_iter().filter(|(_, member)| member.state != State::Ended || has_room));
                (is_new || !changed.is_empty() || flow.members.len() != count).then_some(changed)
            }
            Input::Reach { flow, reachable } => {
                let flow = self.flows.get_mut(flow).filter(|flow| flow.is_reachable != *reachable)?;
                flow.is_reachable = *reachable;
                // Whoever is out of reach may be taking readings all the while.
                Some(restate(flow, |state| matches!(state, State::Idle(_)), State::Active))
            }
            Input::Ended { flow } => {
                Some(restate(self.flows.get_mut(flow)?, |state| state != State::Ended, State::Ended))
                    .filter(|it| !it.is_empty())
            }
            Input::Gone { flow } => Some(self.flows.remove(flow)?.members.into_keys().collect()),
            _ => None,
        }
    }

    /// Gives the producer that the word was of.
    pub(super) fn hear(&mut self, flow: u64, word: Word, moment: Moment) -> Option<Endpoint> {
        let name = word.producer.or_else(|| self.source_of(flow).cloned())?;
        let (flow, wall) = (self.flows.get_mut(&flow)?, in_range(moment.wall));
        let member = flow.members.entry(name.clone()).or_default();
        member.latest = member.latest.max(word.latest.filter(|latest| *latest <= wall + FAR_AHEAD));
        member.grace = word.grace.or(member.grace);
        member.state = match word.state {
            State::Idle(_) if !flow.is_reachable => State::Active,
            State::Idle(at) => State::Idle(at.min(wall)),
            state => state,
        };
        member.is_fresh = matches!(member.state, State::Idle(at) if wall - at < FRESH);
        Some(name)
    }
}
