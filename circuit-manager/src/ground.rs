//! A circuit's plan and what is known of the network, as a problem of placement.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_model::{Endpoint, ProviderName};
use hourglass_registry::Found;
use hourglass_services::layer::Gauge;

use crate::Network;
use crate::circuit::{Managed, Phase};
use crate::placement::{Problem, Site, Task};
use crate::plan::{Plan, Source, Stage};
use crate::search::load_of;
use crate::survey::{Atlas, Canvass, MOST_MATCHES};

/// The first producers on so many providers stand for them all.
const MOST_SENSOR_HOSTS: usize = 64;
/// What counts for what has not been measured: a link's round trip in microseconds, a producer's bytes a second, and a
/// module's bytes out for each byte in and fuel for each item.
const UNKNOWN_ROUND_TRIP: u32 = 500_000;
const UNKNOWN_RATE: f64 = 1000.0;
const UNKNOWN_WORK: (f32, u64) = (0.4, 10_000);
const QUERY_RATIO: f64 = 0.1;

pub(crate) struct Ground<'a> {
    pub(crate) circuit: &'a Managed,
    pub(crate) plan: &'a Plan,
    atlas: &'a Atlas,
    pub(crate) network: &'a dyn Network,
    pub(crate) canvass: Option<&'a Canvass>,
    pub(crate) sensors: Vec<(usize, Endpoint)>,
}

/// The endpoints that a stage may have, each with what it does there, in microseconds.
pub(crate) type Options = BTreeMap<usize, Vec<(Endpoint, u32)>>;

impl Managed {
    pub(crate) fn ground<'a>(&'a self, plan: &'a Plan, atlas: &'a Atlas, network: &'a dyn Network) -> Ground<'a> {
        let canvass = self.canvass.as_ref().or(self.review.findings.as_deref());
        Ground { circuit: self, plan, atlas, network, canvass, sensors: self.sensors(plan) }
    }

    /// Only before the circuit is realized are there any.
    pub(crate) fn matches_for(&self, need: usize) -> Vec<&Found> {
        let is_open = matches!(self.phase, Phase::Resolving { .. });
        let fit = self.searches[need].fit(&self.record.needs[need], &self.record.owner.manager);
        let mut matches = Vec::from_iter(fit.filter(|_| is_open));
        matches.sort_by(|one, other| load_of(one).total_cmp(&load_of(other)));
        matches.truncate(MOST_MATCHES);
        matches
    }

    /// Producers, each with its leg.
    pub(crate) fn sensors(&self, plan: &Plan) -> Vec<(usize, Endpoint)> {
        let mut sensors = Vec::from_iter(
            self.branches.values().filter(|it| self.is_from_producer(it)).map(|it| (it.leg, it.source.clone())),
        );
        for (index, leg) in plan.legs.iter().enumerate().filter(|_| matches!(self.phase, Phase::Resolving { .. })) {
            let Some((need, search)) = leg.need().map(|need| (&self.record.needs[need], &self.searches[need])) else {
                continue;
            };
            match need.wants_one() {
                true => {
                    sensors.extend(search.pick(need, &self.record.owner.manager, &[]).map(|it| (index, it.endpoint())))
                }
                false => sensors.extend(search.fit(need, &self.record.owner.manager).map(|it| (index, it.endpoint()))),
            }
        }
        let mut hosts = BTreeSet::new();
        sensors.retain(|(_, it)| {
            hosts.contains(&it.provider) || (hosts.len() < MOST_SENSOR_HOSTS && hosts.insert(it.provider.clone()))
        });
        sensors
    }
}

impl<'a> Ground<'a> {
    pub(crate) fn manager(&self) -> &'a ProviderName {
        &self.circuit.record.owner.manager
    }

    pub(crate) fn gauge(&self, endpoint: &Endpoint) -> Gauge {
        self.canvass.and_then(|canvass| canvass.gauges.get(endpoint)).copied().unwrap_or_default()
    }

    fn round_trip(&self, one: &ProviderName, other: &ProviderName) -> Option<u32> {
        let said = |by, of| self.atlas.get(by)?.round_trips.get(of).copied();
        if one == other { Some(0) } else { said(one, other).or_else(|| said(other, one)) }
    }

    /// The core through which a provider is reached, and the round trip to that.
    fn access(&self, provider: &'a ProviderName) -> Option<(&'a ProviderName, u32)> {
        let is_ours = self.atlas.get(self.manager()).is_some_and(|own| own.round_trips.contains_key(provider));
        let home = match () {
            () if self.network.is_core(provider) => provider,
            () if is_ours => self.manager(),
            () => self.atlas.get(provider)?.home.as_ref()?,
        };
        Some((home, self.round_trip(provider, home)?))
    }

    /// The providers whose word is missing for a prediction.
    pub(crate) fn unlocated(&self) -> BTreeSet<ProviderName> {
        let hosts = self.plan.stages.iter().map(|stage| &stage.endpoint).chain(self.sensors.iter().map(|(_, it)| it));
        let hosts = Vec::from_iter(hosts.map(|endpoint| &endpoint.provider).filter(|it| *it != self.manager()));
        let is_direct = self.plan.stages.iter().all(|it| it.endpoint.provider == *self.manager());
        let is_known = |it: &ProviderName| {
            self.atlas.contains_key(it) || (is_direct && self.round_trip(self.manager(), it).is_some())
        };
        let home =
            self.network.home().filter(|home| !self.atlas.contains_key(home) && hosts.iter().any(|it| *it != home));
        hosts.into_iter().filter(|it| !is_known(it)).cloned().chain(home).collect()
    }

    pub(crate) fn work(&self, stage: &Stage, endpoint: &Endpoint) -> u32 {
        let megafuel = self.canvass.and_then(|it| it.vacancies.get(&endpoint.provider)).map(|it| it.megafuel);
        let time = match stage.module() {
            Some(_) => {
                megafuel.map_or(0.0, |it| it.as_secs_f64())
                    * self.gauge(&stage.endpoint).work.unwrap_or(UNKNOWN_WORK).1 as f64
            }
            None => self.gauge(endpoint).pace.map_or(0.0, |pace| pace.as_micros() as f64),
        };
        time as u32
    }

    pub(crate) fn staying(&self, stage: &Stage) -> Vec<(Endpoint, u32)> {
        vec![(stage.endpoint.clone(), self.work(stage, &stage.endpoint))]
    }

    /// The problem, and the stage of each of its tasks but the last, which are the sensors. Gives also whether every
    /// link that it has was measured.
    pub(crate) fn problem(&self, options: &Options, toll: f64) -> (Problem, Vec<usize>, bool) {
        let mut order = Vec::from_iter(self.feeding(None));
        let mut next = 0;
        while let Some(stage) = order.get(next).copied() {
            order.extend(self.feeding(Some(stage)));
            next += 1;
        }
        let task_of = BTreeMap::from_iter(order.iter().copied().zip(0..));
        let fed_by = |leg: &crate::plan::Leg| leg.sink.stage.and_then(|stage| task_of.get(&stage)).copied();
        let (mut places, mut pools, mut problem) =
            (BTreeMap::from([(self.manager(), 0)]), BTreeMap::new(), Problem::default());
        let mut place_of = |provider| {
            let count = places.len();
            *places.entry(provider).or_insert(count)
        };
        for index in &order {
            let stage = &self.plan.stages[*index];
            let sites = options[index].iter().map(|(endpoint, work)| {
                let pool = self.room_at(stage, endpoint).map(|(key, room)| {
                    *pools.entry(key).or_insert_with(|| {
                        problem.pools.push(room);
                        problem.pools.len() - 1
                    })
                });
                Site { place: place_of(&endpoint.provider), work: *work, pool }
            });
            let sites = sites.collect();
            problem.tasks.push(Task {
                feeds: self.plan.leg_from(*index).and_then(fed_by),
                toll: 0,
                joint_toll: 0,
                sites,
            });
        }
        let mut rates = vec![0.0; order.len()];
        let mut sensors: BTreeMap<(Option<usize>, usize), f64> = BTreeMap::new();
        for (leg, endpoint) in &self.sensors {
            let (gauge, feeds) = (self.gauge(endpoint), fed_by(&self.plan.legs[*leg]));
            let rate = gauge.bytes_a_second.map_or(UNKNOWN_RATE, |rate| rate as f64);
            feeds.into_iter().for_each(|task| rates[task] += rate);
            // Raw items cross a link once for all who read them, so this circuit pays only its share.
            *sensors.entry((feeds, place_of(&endpoint.provider))).or_default() +=
                rate / (1.0 + f64::from(gauge.readers));
        }
        for ((feeds, place), rate) in sensors {
            problem.tasks.push(Task {
                feeds,
                toll: (rate * toll) as u32,
                joint_toll: 0,
                sites: vec![Site { place, work: 0, pool: None }],
            });
        }
        for (task, stage) in order.iter().map(|index| &self.plan.stages[*index]).enumerate().rev() {
            let rate = rates[task]
                * match stage.kind() {
                    "wasm" => self.gauge(&stage.endpoint).work.unwrap_or(UNKNOWN_WORK).0.into(),
                    "query" => QUERY_RATIO,
                    _ => 1.0,
                };
            problem.tasks[task].toll = (rate * toll) as u32;
            problem.tasks[task].feeds.into_iter().for_each(|next| rates[next] += rate);
        }
        let mut joint_tolls = BTreeMap::<_, u32>::new();
        for task in &problem.tasks {
            let sum = joint_tolls.entry(task.feeds).or_default();
            *sum = sum.saturating_add(task.toll);
        }
        problem.tasks.iter_mut().for_each(|task| task.joint_toll = joint_tolls[&task.feeds]);
        let mut names = Vec::from_iter(places);
        names.sort_by_key(|(_, place)| *place);
        let accesses = Vec::from_iter(names.iter().map(|(name, _)| self.access(name)));
        let trips = Vec::from_iter(accesses.iter().flat_map(|from| {
            accesses.iter().map(move |to| {
                let ((one, first), (other, last)) = from.zip(*to)?;
                Some(first.saturating_add(self.round_trip(one, other)?).saturating_add(last))
            })
        }));
        problem.is_edge = names.iter().map(|(name, _)| !self.network.is_core(name)).collect();
        problem.delays = trips.iter().map(|trip| trip.unwrap_or(UNKNOWN_ROUND_TRIP) / 2).collect();
        let is_measured = problem.tasks.iter().all(|task| {
            let (from, to) = (task.sites[0].place, task.feeds.map_or(0, |next| problem.tasks[next].sites[0].place));
            from == to || trips[from * names.len() + to].is_some()
        });
        (problem, order, is_measured)
    }

    /// The stages whose output goes straight to this one. Helpers lie on their producers' way, and are left out.
    fn feeding(&self, sink: Option<usize>) -> impl Iterator<Item = usize> {
        let legs =
            self.plan.legs.iter().filter(move |leg| leg.sink.stage == sink && self.plan.helped_by(leg).is_none());
        legs.filter_map(|leg| if let Source::Stage(stage) = leg.source { Some(stage) } else { None })
    }

    /// What a stage would take a share of there, and how many shares that has.
    fn room_at(&self, stage: &Stage, endpoint: &Endpoint) -> Option<(String, usize)> {
        let is_there = self.circuit.is_running() && stage.endpoint == *endpoint;
        let vacancy = self.canvass.and_then(|canvass| canvass.vacancies.get(&endpoint.provider));
        match stage.kind() {
            // An operator tells circuits apart, but not two places in one circuit.
            "operator" => Some((endpoint.to_string(), 1)),
            "wasm" | "query" if !is_there && !self.gauge(endpoint).is_shared => {
                Some((endpoint.provider.to_string(), vacancy?.operators))
            }
            _ => None,
        }
    }

    fn present(&self) -> Options {
        self.plan.stages.iter().map(|stage| self.staying(stage)).enumerate().collect()
    }

    pub(crate) fn present_cost(&self, toll: f64) -> (u64, bool) {
        let (problem, _, is_measured) = self.problem(&self.present(), toll);
        (problem.cost_of(&vec![0; problem.tasks.len()]), is_measured)
    }

    pub(crate) fn delay(&self) -> Option<Duration> {
        let (cost, is_measured) = self.present_cost(0.0);
        is_measured.then(|| Duration::from_micros(cost))
    }
}
