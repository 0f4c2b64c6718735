//! Decides which providers may run each stage of a circuit, which of them should, and why.

mod costs;
mod subject;

use std::collections::{BTreeMap, BTreeSet};

use hourglass_model::{Endpoint, ProviderName, format_size};
use hourglass_registry::Found;
use hourglass_services::layer::StageState;

use costs::Options;
pub(crate) use costs::{CostModel, RoundTrips};
pub(crate) use subject::Subject;

use crate::Network;
use crate::plan::{Mobility, PINNED, Stage, Work};
use crate::searches::load_of;
use crate::surveys::Replies;

/// The cost of one second's bytes on an edge's link, in microseconds a byte: the time that they take at 1 Mbit/s.
const TOLL: f64 = 8.0;
/// In microseconds for each unit of the `load` that an operator states.
const LOAD_COST: f64 = 100_000.0;
/// An operator that already does the same work for another circuit is shared, unless that makes the cost more than
/// this many times the best cost, plus [`SHARING_ALLOWANCE`].
const SHARING_FACTOR: u64 = 2;
/// In microseconds.
const SHARING_ALLOWANCE: u64 = 50_000;
/// How many providers' objections an error lists.
const LISTED_OBJECTIONS: usize = 6;

pub(crate) struct Placer<'a> {
    subject: Subject<'a>,
    costs: CostModel<'a>,
    network: &'a dyn Network,
}

pub(crate) struct Choice {
    /// Where each stage that had a choice should be, and why.
    pub(crate) picks: BTreeMap<usize, (Endpoint, String)>,
    pub(crate) cost: u64,
    /// The cost of leaving every stage where it is.
    pub(crate) present_cost: u64,
}

/// Why a circuit cannot be placed.
#[derive(Debug, PartialEq)]
pub(crate) enum NoPlace {
    /// Every provider objects to this stage.
    ForStage { stage: usize, objections: String },
    /// Each stage has a possible host, but they do not all fit at once.
    NoRoom,
}

impl NoPlace {
    pub(crate) fn describe(&self, title_of: impl FnOnce(usize) -> String) -> String {
        match self {
            NoPlace::ForStage { stage, objections } => {
                format!("no provider can run {}: {objections}", title_of(*stage))
            }
            NoPlace::NoRoom => {
                "the providers that could run its operators have no room for them all; see their --max-operators"
                    .to_owned()
            }
        }
    }
}

impl<'a> Placer<'a> {
    pub(crate) fn new(
        subject: Subject<'a>,
        replies: Option<&'a Replies>,
        round_trips: &'a RoundTrips,
        network: &'a dyn Network,
    ) -> Placer<'a> {
        Placer { subject, costs: CostModel::new(subject, replies, round_trips, network), network }
    }

    pub(crate) fn choose(&self) -> Result<Choice, NoPlace> {
        let stages = self.subject.plan().stages.iter().enumerate().filter(|(_, stage)| !stage.is_helper());
        let all: Options = stages.map(|(index, _)| Ok((index, self.options_for(index)?))).collect::<Result<_, _>>()?;
        let (mut cost, mut endpoints) = self.solve(&all).ok_or(NoPlace::NoRoom)?;

        let is_shared = |(endpoint, _): &(Endpoint, u32)| self.costs.gauge(endpoint).is_shared;
        let mut sharing = all.clone();
        for options in sharing.values_mut().filter(|options| options.iter().any(is_shared)) {
            options.retain(is_shared);
        }
        if sharing != all
            && let Some((shared_cost, shared_endpoints)) = self.solve(&sharing)
            && shared_cost <= cost * SHARING_FACTOR + SHARING_ALLOWANCE
        {
            cost = shared_cost;
            endpoints = shared_endpoints;
        }

        let picks = endpoints.into_iter().filter_map(|(index, endpoint)| {
            let reason = self.reason_for(index, &endpoint, all[&index].len())?;
            Some((index, (endpoint, reason)))
        });
        let (present_cost, _) = self.costs.present_cost(TOLL);
        Ok(Choice { picks: picks.collect(), cost, present_cost })
    }

    /// Why a provider cannot host a stage, as a phrase that follows the provider's name. `None` if it can.
    pub(crate) fn objection(&self, index: usize, provider: &ProviderName) -> Option<String> {
        let stage = self.stage(index);
        let Some(capacity) = self.costs.capacity(provider) else {
            // A host that is offline keeps its stage, because buffers ride out an outage.
            return (stage.host() != provider).then(|| "is out of reach".to_owned());
        };
        let is_pinned = stage.pin() == Some(provider);
        let is_module = stage.module().is_some();
        if capacity.is_draining {
            return Some("is drained".to_owned());
        }
        if is_module && !capacity.runs_modules {
            return Some(format!("has a --wasm-from that does not list `{}`", self.subject.manager()));
        }
        if !is_pinned && !self.subject.may_host(index, provider) {
            return Some("is not in a producer's `allow`".to_owned());
        }
        if let Subject::Running { layout, hosts } = self.subject
            && stage.host() == provider
        {
            if layout.is_detour(index, self.network) {
                return Some("is an edge, and other providers' items would pass through it".to_owned());
            }
            let is_crowded = hosts.stage_states(&stage.endpoint).any(|state| matches!(state, StageState::Crowded(_)));
            return (is_crowded && !is_pinned).then(|| "is short of memory".to_owned());
        }

        let held = self.costs.gauge(&stage.endpoint).memory.max(stage.module().map_or(0, |module| module.least_memory));
        if is_module && capacity.module_memory < held {
            return Some(format!("has a --max-wasm-memory below the {} that it needs", format_size(held)));
        }
        if stage.is_buffer_stage() || self.costs.gauge(&endpoint_at(stage, provider)).is_shared {
            return None;
        }
        if capacity.operators == 0 {
            return Some("is at its --max-operators".to_owned());
        }
        // A quarter more than the stage holds, or the new host would soon be short of memory too.
        let needed = (held / 4).saturating_mul(5);
        (capacity.memory <= needed).then(|| {
            let left = format_size(capacity.memory);
            format!(
                "has only {left} of its --max-operator-memory left, and more than {} is needed",
                format_size(needed)
            )
        })
    }

    /// The providers to consider for a stage: its host, the consumer's provider, and of those that replied to the survey,
    /// the cores and an edge that has all of the stage's producers.
    pub(crate) fn places_for(&self, index: usize) -> Vec<&ProviderName> {
        let sensor_hosts = self.costs.sensor_hosts_below(index);
        let has_all_sensors = |provider| sensor_hosts.len() == 1 && sensor_hosts.contains(provider);
        let surveyed =
            self.costs.surveyed().filter(|provider| self.network.is_core(provider) || has_all_sensors(*provider));
        let mut seen = BTreeSet::new();
        let places = [self.stage(index).host(), self.subject.manager()].into_iter().chain(surveyed);
        places.filter(|provider| seen.insert(*provider)).collect()
    }

    fn stage(&self, index: usize) -> &'a Stage {
        &self.subject.plan().stages[index]
    }

    fn solve(&self, options: &Options) -> Option<(u64, BTreeMap<usize, Endpoint>)> {
        let posed = self.costs.pose(options, TOLL);
        let solution = posed.problem.solve()?;
        let sites = posed.stages.into_iter().zip(solution.sites);
        Some((solution.cost, sites.map(|(stage, site)| (stage, options[&stage][site].0.clone())).collect()))
    }

    fn options_for(&self, index: usize) -> Result<Vec<(Endpoint, u32)>, NoPlace> {
        let stage = self.stage(index);
        let is_new = !self.subject.is_running();
        let option = |provider| {
            let endpoint = endpoint_at(stage, provider);
            let work = self.costs.work(stage, &endpoint);
            (endpoint, work)
        };
        match (&stage.work, stage.pin()) {
            (Work::Operator { need }, _) if is_new => return Ok(self.operator_options(stage, *need)),
            // If the host cannot run the stage, it gives its own reason when it is assigned.
            (_, Some(_)) if is_new => return Ok(self.costs.staying(stage)),
            _ if !stage.is_movable() => return Ok(self.costs.staying(stage)),
            (_, Some(pin)) if self.objection(index, pin).is_none() => return Ok(vec![option(pin)]),
            _ => {}
        }
        if stage.mobility != Mobility::Free && self.objection(index, stage.host()).is_none() {
            return Ok(self.costs.staying(stage));
        }
        let mut options = Vec::new();
        let mut objections = Vec::new();
        for provider in self.places_for(index) {
            match self.objection(index, provider) {
                None => options.push(option(provider)),
                Some(why) => objections.push(format!("`{provider}` {why}")),
            }
        }
        if options.is_empty() {
            let more = if objections.len() > LISTED_OBJECTIONS { ", and so on" } else { "" };
            objections.truncate(LISTED_OBJECTIONS);
            return Err(NoPlace::ForStage { stage: index, objections: objections.join("; ") + more });
        }
        Ok(options)
    }

    /// An operator on a drained provider is an option only if there is no other.
    fn operator_options(&self, stage: &Stage, need: usize) -> Vec<(Endpoint, u32)> {
        let is_drained =
            |found: &&Found| self.costs.capacity(&found.provider).is_some_and(|capacity| capacity.is_draining);
        let (drained, others): (Vec<_>, Vec<_>) =
            self.subject.operator_candidates(need).into_iter().partition(is_drained);
        let matches = if others.is_empty() { drained } else { others };
        let least_load = matches.first().map_or(0.0, |found| load_of(found));
        let option = |found: &Found| {
            let load_cost = ((load_of(found) - least_load) * LOAD_COST) as u32;
            (found.endpoint(), self.costs.work(stage, &found.endpoint()).saturating_add(load_cost))
        };
        matches.into_iter().map(option).collect()
    }

    /// Why a stage should be at `endpoint`, which was one of `options`. `None` if the stage's present reason stands.
    fn reason_for(&self, index: usize, endpoint: &Endpoint, options: usize) -> Option<String> {
        let stage = self.stage(index);
        let is_free = stage.mobility == Mobility::Free;
        let moves = *endpoint != stage.endpoint;
        // A new stage that is free has only a placeholder for a host, so that host's objection explains nothing.
        if moves
            && stage.is_movable()
            && (!is_free || self.subject.is_running())
            && let Some(why) = self.objection(index, stage.host())
        {
            Some(format!("`{}` {why}", stage.host()))
        } else if stage.pin() == Some(&endpoint.provider) {
            Some(PINNED.to_owned())
        } else if self.costs.gauge(endpoint).is_shared {
            Some("it already runs there for another circuit".to_owned())
        } else if options > 1 {
            Some(format!("of {options} places, the least delay and bytes on edge links"))
        } else {
            (is_free || moves).then(|| "no other provider would run it".to_owned())
        }
    }
}

fn endpoint_at(stage: &Stage, provider: &ProviderName) -> Endpoint {
    Endpoint { provider: provider.clone(), service: stage.endpoint.service.clone() }
}
