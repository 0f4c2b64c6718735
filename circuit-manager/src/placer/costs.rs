//! Turns a plan, and what is known of the network, into a [`Problem`] for the solver. Also predicts a circuit's delay.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_model::{Endpoint, ProviderName};
use hourglass_services::layer::{Gauge, HostCapacity};

use super::Subject;
use crate::placement::{Problem, Site, Task};
use crate::plan::{Leg, Plan, Stage};
use crate::surveys::Replies;
use crate::{Network, PeerRoundTrips};

/// The round trip that is assumed for a link that has not been measured, in microseconds.
const UNKNOWN_ROUND_TRIP: u32 = 500_000;
/// The bytes a second that are assumed for a producer that has not been measured.
const UNKNOWN_RATE: f64 = 1000.0;
/// What is assumed for a module that has not been measured: its bytes out for each byte in, and its fuel for each item.
const UNKNOWN_WORK: (f32, u64) = (0.4, 10_000);
/// A query's assumed bytes out for each byte in.
const QUERY_RATIO: f64 = 0.1;

/// The round trips that each provider last reported.
pub(crate) type RoundTrips = BTreeMap<ProviderName, PeerRoundTrips>;

/// For each stage, the endpoints that it may have, each with the stage's processing time there in microseconds.
pub(super) type Options = BTreeMap<usize, Vec<(Endpoint, u32)>>;

pub(crate) struct CostModel<'a> {
    plan: &'a Plan,
    manager: &'a ProviderName,
    is_running: bool,
    sensors: Vec<(usize, Endpoint)>,
    replies: Option<&'a Replies>,
    round_trips: &'a RoundTrips,
    network: &'a dyn Network,
}

pub(super) struct Posed {
    pub(super) problem: Problem,
    /// The stage of each task. The tasks after these are the sensors.
    pub(super) stages: Vec<usize>,
    /// Every link between the tasks' first sites has been measured.
    is_measured: bool,
}

/// Numbers the providers of a problem. The manager is place zero.
struct Places<'a>(BTreeMap<&'a ProviderName, usize>);

impl<'a> Places<'a> {
    fn number(&mut self, provider: &'a ProviderName) -> usize {
        let next = self.0.len();
        *self.0.entry(provider).or_insert(next)
    }

    fn in_order(self) -> Vec<&'a ProviderName> {
        let mut places = Vec::from_iter(self.0);
        places.sort_by_key(|(_, number)| *number);
        places.into_iter().map(|(provider, _)| provider).collect()
    }
}

impl<'a> CostModel<'a> {
    pub(crate) fn new(
        subject: Subject<'a>,
        replies: Option<&'a Replies>,
        round_trips: &'a RoundTrips,
        network: &'a dyn Network,
    ) -> CostModel<'a> {
        CostModel {
            plan: subject.plan(),
            manager: subject.manager(),
            is_running: subject.is_running(),
            sensors: subject.sensors(),
            replies,
            round_trips,
            network,
        }
    }

    /// From the farthest producer to the consumer. `None` unless every link on the way has been measured.
    pub(crate) fn delay(&self) -> Option<Duration> {
        let (cost, is_measured) = self.present_cost(0.0);
        is_measured.then(|| Duration::from_micros(cost))
    }

    /// The providers whose round trips are needed to predict the delay, and are not known.
    pub(crate) fn unmeasured(&self) -> BTreeSet<ProviderName> {
        let sensor_hosts = self.sensors.iter().map(|(_, sensor)| &sensor.provider);
        let hosts = self.plan.stages.iter().map(Stage::host).chain(sensor_hosts);
        let hosts = Vec::from_iter(hosts.filter(|host| *host != self.manager));
        let is_direct = self.plan.stages.iter().all(|stage| stage.host() == self.manager);
        let is_known = |host: &ProviderName| {
            self.round_trips.contains_key(host) || (is_direct && self.round_trip(self.manager, host).is_some())
        };
        let is_needed =
            |home: &ProviderName| !self.round_trips.contains_key(home) && hosts.iter().any(|host| *host != home);
        let home = self.network.home().filter(is_needed);
        hosts.into_iter().filter(|host| !is_known(host)).cloned().chain(home).collect()
    }

    /// The providers of the sensors whose items pass through a stage.
    pub(super) fn sensor_hosts_below(&self, stage: usize) -> BTreeSet<&ProviderName> {
        let below = self.sensors.iter().filter(|(leg, _)| self.plan.leads_through(&self.plan.legs[*leg], stage));
        below.map(|(_, sensor)| &sensor.provider).collect()
    }

    /// The providers that replied to the survey.
    pub(super) fn surveyed(&self) -> impl Iterator<Item = &'a ProviderName> {
        self.replies.into_iter().flat_map(|replies| replies.capacities.keys())
    }

    pub(super) fn capacity(&self, provider: &ProviderName) -> Option<&'a HostCapacity> {
        self.replies?.capacities.get(provider)
    }

    pub(super) fn gauge(&self, endpoint: &Endpoint) -> Gauge {
        self.replies.and_then(|replies| replies.gauges.get(endpoint)).copied().unwrap_or_default()
    }

    /// How long a stage would take over one item at `endpoint`, in microseconds.
    pub(super) fn work(&self, stage: &Stage, endpoint: &Endpoint) -> u32 {
        let micros = if stage.module().is_some() {
            let (_, fuel) = self.gauge(&stage.endpoint).work.unwrap_or(UNKNOWN_WORK);
            self.capacity(&endpoint.provider).map_or(0.0, |capacity| capacity.megafuel.as_secs_f64()) * fuel as f64
        } else {
            self.gauge(endpoint).pace.map_or(0.0, |pace| pace.as_micros() as f64)
        };
        micros as u32
    }

    /// The options of a stage that stays where it is.
    pub(super) fn staying(&self, stage: &Stage) -> Vec<(Endpoint, u32)> {
        vec![(stage.endpoint.clone(), self.work(stage, &stage.endpoint))]
    }

    /// The cost with every stage where it is, and whether every link in that cost has been measured.
    pub(super) fn present_cost(&self, toll: f64) -> (u64, bool) {
        let present = self.plan.stages.iter().map(|stage| self.staying(stage)).enumerate().collect();
        let Posed { problem, is_measured, .. } = self.pose(&present, toll);
        (problem.cost_of(&vec![0; problem.tasks.len()]), is_measured)
    }

    /// `toll` is what one byte a second on an edge's link costs, in microseconds.
    pub(super) fn pose(&self, options: &Options, toll: f64) -> Posed {
        let stages = self.stages_from_consumer();
        let task_of = BTreeMap::from_iter(stages.iter().copied().zip(0..));
        let task_after = |leg: &Leg| leg.sink.stage.and_then(|stage| task_of.get(&stage)).copied();
        let mut places = Places(BTreeMap::from([(self.manager, 0)]));
        let mut problem = Problem::default();

        let mut pools = BTreeMap::new();
        for index in &stages {
            let mut sites = Vec::new();
            for (endpoint, work) in &options[index] {
                let pool = self.pool_at(&self.plan.stages[*index], endpoint).map(|(name, size)| {
                    *pools.entry(name).or_insert_with(|| {
                        problem.pools.push(size);
                        problem.pools.len() - 1
                    })
                });
                sites.push(Site { place: places.number(&endpoint.provider), work: *work, pool });
            }
            problem.tasks.push(Task { feeds: task_after(self.plan.leg_from(*index)), toll: 0, joint_toll: 0, sites });
        }

        let mut input_rates = vec![0.0; stages.len()];
        let mut sensor_rates: BTreeMap<(Option<usize>, usize), f64> = BTreeMap::new();
        for (leg, sensor) in &self.sensors {
            let gauge = self.gauge(sensor);
            let feeds = task_after(&self.plan.legs[*leg]);
            let rate = gauge.bytes_a_second.map_or(UNKNOWN_RATE, |rate| rate as f64);
            if let Some(task) = feeds {
                input_rates[task] += rate;
            }
            // Raw items cross a link once for all circuits that read them, so this circuit pays only its share.
            *sensor_rates.entry((feeds, places.number(&sensor.provider))).or_default() +=
                rate / (1.0 + f64::from(gauge.readers));
        }
        for ((feeds, place), rate) in sensor_rates {
            let sites = vec![Site { place, work: 0, pool: None }];
            problem.tasks.push(Task { feeds, toll: (rate * toll) as u32, joint_toll: 0, sites });
        }
        for (task, stage) in stages.iter().enumerate().rev() {
            let rate = input_rates[task] * self.output_ratio(&self.plan.stages[*stage]);
            problem.tasks[task].toll = (rate * toll) as u32;
            if let Some(next) = problem.tasks[task].feeds {
                input_rates[next] += rate;
            }
        }
        set_joint_tolls(&mut problem.tasks);
        let is_measured = self.set_delays(&mut problem, &places.in_order());
        Posed { problem, stages, is_measured }
    }

    /// Returns whether every link between the tasks' first sites has been measured.
    fn set_delays(&self, problem: &mut Problem, places: &[&ProviderName]) -> bool {
        let uplinks = Vec::from_iter(places.iter().map(|provider| self.uplink(provider)));
        let trips = Vec::from_iter(uplinks.iter().flat_map(|from| {
            uplinks.iter().map(move |to| {
                let ((one, first), (other, last)) = from.zip(*to)?;
                Some(first.saturating_add(self.round_trip(one, other)?).saturating_add(last))
            })
        }));
        problem.is_edge = places.iter().map(|provider| !self.network.is_core(provider)).collect();
        problem.delays = trips.iter().map(|trip| trip.unwrap_or(UNKNOWN_ROUND_TRIP) / 2).collect();
        problem.tasks.iter().all(|task| {
            let from = task.sites[0].place;
            let to = task.feeds.map_or(problem.consumer, |next| problem.tasks[next].sites[0].place);
            from == to || trips[from * places.len() + to].is_some()
        })
    }

    /// The stages, breadth first. Helpers are left out, since they are on their producers' path anyway.
    fn stages_from_consumer(&self) -> Vec<usize> {
        let feeding = |sink: Option<usize>| {
            let sources = self.plan.legs.iter().filter(move |leg| leg.sink.stage == sink).filter_map(Leg::source_stage);
            sources.filter(|stage| !self.plan.stages[*stage].is_helper())
        };
        let mut stages = Vec::from_iter(feeding(None));
        let mut next = 0;
        while let Some(stage) = stages.get(next).copied() {
            stages.extend(feeding(Some(stage)));
            next += 1;
        }
        stages
    }

    /// A stage's bytes out for each byte in.
    fn output_ratio(&self, stage: &Stage) -> f64 {
        if stage.module().is_some() {
            let (ratio, _) = self.gauge(&stage.endpoint).work.unwrap_or(UNKNOWN_WORK);
            ratio.into()
        } else if stage.is_query() {
            QUERY_RATIO
        } else {
            1.0
        }
    }

    /// The name and the size of the pool in which a stage would take a slot at `endpoint`.
    fn pool_at(&self, stage: &Stage, endpoint: &Endpoint) -> Option<(String, usize)> {
        let is_there = self.is_running && stage.endpoint == *endpoint;
        if stage.is_operator() {
            // An operator tells circuits apart, but not two uses in one circuit.
            Some((endpoint.to_string(), 1))
        } else if stage.is_module_or_query() && !is_there && !self.gauge(endpoint).is_shared {
            Some((endpoint.provider.to_string(), self.capacity(&endpoint.provider)?.operators))
        } else {
            None
        }
    }

    fn round_trip(&self, one: &ProviderName, other: &ProviderName) -> Option<u32> {
        let reported = |by, to| self.round_trips.get(by)?.round_trips.get(to).copied();
        if one == other { Some(0) } else { reported(one, other).or_else(|| reported(other, one)) }
    }

    /// The core through which a provider is reached, and the round trip between the two.
    fn uplink(&self, provider: &'a ProviderName) -> Option<(&'a ProviderName, u32)> {
        let core = if self.network.is_core(provider) {
            provider
        } else if self.round_trips.get(self.manager).is_some_and(|own| own.round_trips.contains_key(provider)) {
            self.manager
        } else {
            self.round_trips.get(provider)?.home.as_ref()?
        };
        Some((core, self.round_trip(provider, core)?))
    }
}

fn set_joint_tolls(tasks: &mut [Task]) {
    let mut sums = BTreeMap::<_, u32>::new();
    for task in tasks.iter() {
        let sum = sums.entry(task.feeds).or_default();
        *sum = sum.saturating_add(task.toll);
    }
    for task in tasks {
        task.joint_toll = sums[&task.feeds];
    }
}
