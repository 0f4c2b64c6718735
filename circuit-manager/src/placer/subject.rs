//! The circuit that is being placed, and the questions that a survey for it asks.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_model::{Endpoint, ProviderName};
use hourglass_registry::Found;
use hourglass_services::layer::HostCapacity;

use crate::Network;
use crate::hosts::Hosts;
use crate::layout::Layout;
use crate::plan::{Mobility, Plan, Stage, Work};
use crate::searches::{Searches, readers_of};
use crate::surveys::{Questions, Surveys};

/// The producers on this many providers stand in for all of a circuit's producers.
const MAX_SENSOR_HOSTS: usize = 64;

#[derive(Clone, Copy)]
pub(crate) enum Subject<'a> {
    /// A draft plan, whose producers and operators are still search results.
    New {
        plan: &'a Plan,
        manager: &'a ProviderName,
        searches: &'a Searches,
    },
    Running {
        layout: &'a Layout,
        hosts: &'a Hosts,
    },
}

impl<'a> Subject<'a> {
    pub(super) fn plan(self) -> &'a Plan {
        match self {
            Subject::New { plan, .. } => plan,
            Subject::Running { layout, .. } => layout.plan(),
        }
    }

    pub(super) fn manager(self) -> &'a ProviderName {
        match self {
            Subject::New { manager, .. } => manager,
            Subject::Running { layout, .. } => layout.manager(),
        }
    }

    pub(super) fn is_running(self) -> bool {
        matches!(self, Subject::Running { .. })
    }

    /// The services that could fill a need for an operator. A running circuit keeps the operators that it has.
    pub(super) fn operator_candidates(self, need: usize) -> Vec<&'a Found> {
        match self {
            Subject::New { searches, .. } => searches[need].candidates(),
            Subject::Running { .. } => Vec::new(),
        }
    }

    /// Whether every producer below a stage lets `provider` see its items.
    pub(super) fn may_host(self, stage: usize, provider: &ProviderName) -> bool {
        match self {
            Subject::New { plan, manager, searches } => {
                let producers = plan.needs_below(stage).flat_map(|need| searches[need].fitting());
                producers.filter_map(|found| readers_of(found, manager)).all(|readers| readers.contains(provider))
            }
            Subject::Running { layout, .. } => layout.may_host(stage, provider),
        }
    }

    /// A sample of the producers, each with the index of its leg.
    pub(super) fn sensors(self) -> Vec<(usize, Endpoint)> {
        let mut sensors = Vec::new();
        match self {
            Subject::New { plan, searches, .. } => {
                for (leg, need) in plan.legs.iter().enumerate().filter_map(|(index, leg)| Some((index, leg.need()?))) {
                    let search = &searches[need];
                    if search.need().wants_one() {
                        sensors.extend(search.pick(&[]).map(|found| (leg, found.endpoint())));
                    } else {
                        sensors.extend(search.usable().map(|found| (leg, found.endpoint())));
                    }
                }
            }
            Subject::Running { layout, .. } => {
                sensors.extend(layout.producer_branches().map(|branch| (branch.leg, branch.source.clone())));
            }
        }
        let mut hosts = BTreeSet::new();
        sensors.retain(|(_, sensor)| {
            if hosts.len() < MAX_SENSOR_HOSTS {
                hosts.insert(sensor.provider.clone());
            }
            hosts.contains(&sensor.provider)
        });
        sensors
    }

    /// What has yet to be asked before a new circuit can be placed.
    ///
    /// If no stage has a choice of hosts, only the queries' default hosts are asked. Everyone else is asked only if one
    /// of those cannot run its query.
    pub(crate) fn open_questions(self, surveys: &Surveys, network: &dyn Network) -> Option<Questions> {
        let stages = &self.plan().stages;
        let has_choice = |stage: &Stage| match stage.work {
            Work::Operator { need } => self.operator_candidates(need).len() > 1,
            _ => stage.mobility == Mobility::Free,
        };
        let is_full = |capacity: &HostCapacity| capacity.is_draining || capacity.operators == 0 || capacity.memory == 0;
        let is_any_host_full = || surveys.replies().is_some_and(|replies| replies.capacities.values().any(is_full));
        let is_any_host_barred =
            || stages.iter().enumerate().any(|(index, stage)| stage.is_query() && !self.may_host(index, stage.host()));
        match surveys.is_wide() {
            None if stages.iter().any(has_choice) => Some(self.wide_questions(network)),
            None => {
                let queries = stages.iter().filter(|stage| stage.is_query() && stage.mobility == Mobility::Settled);
                let services = BTreeMap::from_iter(queries.map(|stage| (stage.host().clone(), BTreeMap::new())));
                (!services.is_empty()).then_some(Questions { services, is_wide: false })
            }
            Some(false) if is_any_host_full() || is_any_host_barred() => Some(self.wide_questions(network)),
            Some(_) => None,
        }
    }

    /// Asks every provider that could host a stage, and the providers of the sensors.
    pub(crate) fn wide_questions(self, network: &dyn Network) -> Questions {
        let stages = &self.plan().stages;
        let cores = if stages.iter().any(Stage::is_movable) { network.cores() } else { Vec::new() };
        let pins = stages.iter().filter_map(Stage::pin);
        let places = cores.iter().chain(pins).chain([self.manager()]);
        let mut services = BTreeMap::from_iter(places.map(|provider| (provider.clone(), BTreeMap::new())));
        let mut ask = |Endpoint { provider, service }, fingerprint| {
            services.entry(provider).or_default().insert(service, fingerprint);
        };
        for (_, sensor) in self.sensors() {
            ask(sensor, None);
        }
        for stage in stages {
            ask(stage.endpoint.clone(), stage.fingerprint);
            if let Work::Operator { need } = stage.work {
                for found in self.operator_candidates(need) {
                    ask(found.endpoint(), stage.fingerprint);
                }
            }
        }
        // Any provider may already run a shared module for another circuit.
        for stage in stages.iter().filter(|stage| stage.is_shared()) {
            for asked in services.values_mut() {
                asked.insert(stage.endpoint.service.clone(), None);
            }
        }
        Questions { services, is_wide: true }
    }
}
