//! Which providers may run each stage of a circuit, which of them should, and why.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_model::{Endpoint, ProviderName, format_size};
use hourglass_registry::Found;
use hourglass_services::layer::StageState;

use crate::Network;
use crate::circuit::{Branch, Managed, Phase};
use crate::ground::{Ground, Options};
use crate::plan::{Plan, Siting, Stage, Work};
use crate::search::{load_of, readers_of};

/// A second's worth of bytes on an edge's link costs what it would take at 1 Mbit/s, in microseconds a byte.
const TOLL: f64 = 8.0;
/// In microseconds for each unit of the `load` that an operator states.
const LOAD_COST: f64 = 100_000.0;
/// An operator that already does the same for another circuit is used, unless that makes the cost this much worse.
const SHARING_SLACK: (u64, u64) = (2, 50_000);
const NAMED_OBJECTIONS: usize = 6;

pub(crate) struct Choice {
    /// Where each stage that had a choice should be, and why.
    pub(crate) picks: BTreeMap<usize, (Endpoint, String)>,
    pub(crate) cost: u64,
    /// The cost of leaving everything where it is.
    pub(crate) present_cost: u64,
}

impl Managed {
    /// Whether every producer below a stage lets this provider see its items.
    pub(crate) fn may_host(&self, plan: &Plan, stage: usize, provider: &ProviderName) -> bool {
        let is_listed = |readers: &BTreeSet<ProviderName>| readers.contains(provider);
        if !matches!(self.phase, Phase::Resolving { .. }) {
            return self.record.readers.get(&stage).is_none_or(is_listed);
        }
        let needs =
            plan.legs.iter().filter(|leg| plan.stages_after(leg).any(|it| it == stage)).filter_map(|leg| leg.need());
        let found = needs.flat_map(|need| self.searches[need].found.values().map(move |found| (need, found)));
        let taken =
            found.filter(|(need, found)| self.record.needs[*need].judge(found, &self.record.owner.manager).is_ok());
        taken.filter_map(|(_, found)| readers_of(found, &self.record.owner.manager)).all(|readers| is_listed(&readers))
    }

    /// Whether a stage went to an edge for that edge's producers, and now has others too, whom its outages would hold up.
    pub(crate) fn is_detour(&self, index: usize, network: &dyn Network) -> bool {
        let (plan, stage) = (&self.record.plan, &self.record.plan.stages[index]);
        let host = &stage.endpoint.provider;
        let is_stranger = |branch: &Branch| {
            let leg = plan.legs.get(branch.leg).filter(|leg| leg.need().is_some() && branch.source.provider != *host);
            leg.is_some_and(|leg| plan.stages_after(leg).any(|it| it == index))
        };
        matches!(stage.kind(), "wasm" | "query")
            && stage.siting != Siting::Pinned(host.clone())
            && *host != self.record.owner.manager
            && !network.is_core(host)
            && self.branches.values().any(is_stranger)
    }
}

impl<'a> Ground<'a> {
    /// Why a provider will not do for a stage.
    pub(crate) fn objection(&self, index: usize, provider: &ProviderName) -> Option<String> {
        let stage = &self.plan.stages[index];
        let is_there = self.circuit.is_running() && stage.endpoint.provider == *provider;
        let Some(vacancy) = self.canvass.and_then(|canvass| canvass.vacancies.get(provider)) else {
            // Outages are met by buffering.
            return (stage.endpoint.provider != *provider).then(|| "is out of reach".to_owned());
        };
        let is_pinned = stage.siting == Siting::Pinned(provider.clone());
        let takes_room = !is_there && !stage.work.is_waypoint() && !self.gauge(&at(stage, provider)).is_shared;
        let reports = self.circuit.hosts.get(provider).into_iter().flat_map(|host| &host.stages);
        let is_unwanted = reports
            .into_iter()
            .any(|it| it.service == stage.endpoint.service && matches!(it.state, StageState::Crowded(_)));
        let held = self.gauge(&stage.endpoint).memory.max(stage.module().map_or(0, |module| module.least_memory));
        // With some to spare, or the new host would soon want to be rid of it too.
        let memory = held / 4 * 5;
        Some(match () {
            () if vacancy.is_draining => "is drained".to_owned(),
            () if stage.module().is_some() && !vacancy.runs_modules => {
                format!("has a --wasm-from that does not list `{}`", self.manager())
            }
            () if !is_pinned && !self.circuit.may_host(self.plan, index, provider) => {
                "is not in a producer's `allow`".to_owned()
            }
            () if stage.module().is_some() && !is_there && vacancy.module_memory < held => {
                format!("has a --max-wasm-memory below the {} that it needs", format_size(held))
            }
            () if is_there && self.circuit.is_detour(index, self.network) => {
                "is an edge, and other providers' items would pass through it".to_owned()
            }
            () if is_there && is_unwanted && !is_pinned => "is short of memory".to_owned(),
            () if takes_room && vacancy.operators == 0 => "is at its --max-operators".to_owned(),
            () if takes_room && vacancy.memory <= memory => {
                let (left, needed) = (format_size(vacancy.memory), format_size(memory));
                format!("has only {left} of its --max-operator-memory left, and more than {needed} is needed")
            }
            () => return None,
        })
    }

    /// Of the providers that were asked, the consumer's, the cores, and an edge that has all of the stage's producers.
    pub(crate) fn places_for(&self, index: usize) -> Vec<&'a ProviderName> {
        let is_below = |leg: usize| self.plan.stages_after(&self.plan.legs[leg]).any(|stage| stage == index);
        let hosts =
            BTreeSet::from_iter(self.sensors.iter().filter(|(leg, _)| is_below(*leg)).map(|(_, it)| &it.provider));
        let is_fit = |it: &&ProviderName| self.network.is_core(it) || (hosts.len() == 1 && hosts.contains(it));
        let present = &self.plan.stages[index].endpoint.provider;
        let asked = self.canvass.into_iter().flat_map(|canvass| canvass.vacancies.keys()).filter(is_fit);
        let mut seen = BTreeSet::new();
        [present, self.manager()].into_iter().chain(asked).filter(|it| seen.insert(*it)).collect()
    }

    fn options_for(&self, index: usize) -> Result<Vec<(Endpoint, u32)>, String> {
        let (stage, is_running) = (&self.plan.stages[index], self.circuit.is_running());
        let option = |provider| (at(stage, provider), self.work(stage, &at(stage, provider)));
        let wish = match (&stage.work, &stage.siting) {
            (Work::Operator { need }, _) if !is_running => {
                let is_drained = |it: &&Found| {
                    self.canvass
                        .and_then(|canvass| canvass.vacancies.get(&it.provider))
                        .is_some_and(|it| it.is_draining)
                };
                let (drained, mut matches): (Vec<_>, Vec<_>) =
                    self.circuit.matches_for(*need).into_iter().partition(is_drained);
                matches.extend(drained.into_iter().take(if matches.is_empty() { usize::MAX } else { 0 }));
                let least = matches.first().map_or(0.0, |found| load_of(found));
                let option = |it: &Found| {
                    (
                        it.endpoint(),
                        self.work(stage, &it.endpoint()).saturating_add(((load_of(it) - least) * LOAD_COST) as u32),
                    )
                };
                return Ok(matches.into_iter().map(option).collect());
            }
            // Its host says for itself why it will not have it.
            (_, Siting::Pinned(_)) if !is_running => return Ok(self.staying(stage)),
            _ if !stage.is_movable() => return Ok(self.staying(stage)),
            (_, Siting::Pinned(pin)) if self.objection(index, pin).is_none() => return Ok(vec![option(pin)]),
            (_, siting) => Some(&stage.endpoint.provider).filter(|_| *siting != Siting::Free),
        };
        if wish.is_some_and(|wish| self.objection(index, wish).is_none()) {
            return Ok(self.staying(stage));
        }
        let judged = Vec::from_iter(self.places_for(index).into_iter().map(|it| (it, self.objection(index, it))));
        let options =
            Vec::from_iter(judged.iter().filter(|(_, objection)| objection.is_none()).map(|(it, _)| option(it)));
        if options.is_empty() {
            let named =
                judged.iter().take(NAMED_OBJECTIONS).filter_map(|(it, why)| Some(format!("`{it}` {}", why.as_ref()?)));
            let more = if judged.len() > NAMED_OBJECTIONS { ", and so on" } else { "" };
            let title = if is_running { self.circuit.title_of(index, self.network) } else { stage.title() };
            return Err(format!("no provider can run {title}: {}{more}", Vec::from_iter(named).join("; ")));
        }
        Ok(options)
    }

    /// The error says which constraint failed.
    pub(crate) fn choose(&self) -> Result<Choice, String> {
        let stages =
            (0..self.plan.stages.len()).filter(|index| !matches!(self.plan.stages[*index].work, Work::Helper(_)));
        let all: Options = stages.map(|index| Ok((index, self.options_for(index)?))).collect::<Result<_, String>>()?;
        let solve = |options: &Options| {
            let (problem, order, _) = self.problem(options, TOLL);
            let solution = problem.solve()?;
            let picks =
                order.into_iter().zip(solution.sites).map(|(stage, site)| (stage, options[&stage][site].0.clone()));
            Some((solution.cost, BTreeMap::from_iter(picks)))
        };
        let full = || {
            "the providers that could run its operators have no room for them all; see their --max-operators".to_owned()
        };
        let mut best = solve(&all).ok_or_else(full)?;
        let mut shared = all.clone();
        for options in shared.values_mut().filter(|options| options.iter().any(|(it, _)| self.gauge(it).is_shared)) {
            options.retain(|(endpoint, _)| self.gauge(endpoint).is_shared);
        }
        if shared != all {
            best =
                solve(&shared).filter(|(cost, _)| *cost <= best.0 * SHARING_SLACK.0 + SHARING_SLACK.1).unwrap_or(best);
        }
        let reasoned = best.1.into_iter().filter_map(|(index, endpoint)| {
            let (stage, count) = (&self.plan.stages[index], all[&index].len());
            let driven_out = self
                .objection(index, &stage.endpoint.provider)
                .filter(|_| stage.siting != Siting::Free || self.circuit.is_running());
            let reason = match driven_out.filter(|_| stage.is_movable() && endpoint != stage.endpoint) {
                Some(why) => format!("`{}` {why}", stage.endpoint.provider),
                None if stage.siting == Siting::Pinned(endpoint.provider.clone()) => crate::planner::PINNED.to_owned(),
                None if self.gauge(&endpoint).is_shared => "it already runs there for another circuit".to_owned(),
                None if count > 1 => format!("of {count} places, the least delay and bytes on edge links"),
                None if stage.siting == Siting::Free || endpoint != stage.endpoint => {
                    "no other provider would run it".to_owned()
                }
                None => return None,
            };
            Some((index, (endpoint, reason)))
        });
        Ok(Choice { picks: reasoned.collect(), cost: best.0, present_cost: self.present_cost(TOLL).0 })
    }
}

fn at(stage: &Stage, provider: &ProviderName) -> Endpoint {
    Endpoint { provider: provider.clone(), service: stage.endpoint.service.clone() }
}
