//! Asking providers how far apart they are and what they would run. Nothing is measured for it: links know their round
//! trips from their heartbeats. So a network in which nothing is being placed pays nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{CircuitId, Endpoint, ProviderName, ServiceName};
use hourglass_services::layer::{Gauge, Vacancy};
use serde::{Deserialize, Serialize};

use crate::circuit::{Managed, Phase};
use crate::plan::{Plan, Siting, Work};
use crate::{Context, Event, Manager, Network, Order};

/// A provider that has not answered by then is no place for an operator.
const SURVEY_LIMIT: Duration = Duration::from_secs(2);
/// Of more matches than this for one operator, those with the least stated load are considered.
pub(crate) const MOST_MATCHES: usize = 512;

/// Asks for a provider's bearings and vacancy, and for the gauges of these services, each with the kin that is sought.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survey {
    pub circuit: CircuitId,
    pub services: BTreeMap<ServiceName, Option<u64>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sounding {
    pub circuit: CircuitId,
    /// `None` is said for a provider that is out of reach.
    pub place: Option<(Bearings, Vacancy)>,
    pub gauges: BTreeMap<ServiceName, Gauge>,
}

/// Where a provider lies.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Bearings {
    /// An edge's.
    pub home: Option<ProviderName>,
    /// In microseconds.
    pub round_trips: BTreeMap<ProviderName, u32>,
}

pub(crate) type Atlas = BTreeMap<ProviderName, Bearings>;

/// Whom to ask about what.
#[derive(Default)]
pub(crate) struct Inquiries {
    asked: BTreeMap<ProviderName, BTreeMap<ServiceName, Option<u64>>>,
    is_wide: bool,
}

/// A survey that is under way, or whose answers have yet to be acted on.
pub(crate) struct Canvass {
    awaited: BTreeSet<ProviderName>,
    pub(crate) until: Time,
    /// Every provider that could host anything was asked.
    is_wide: bool,
    pub(crate) vacancies: BTreeMap<ProviderName, Vacancy>,
    pub(crate) gauges: BTreeMap<Endpoint, Gauge>,
}

impl Canvass {
    pub(crate) fn is_over(&self, now: Time) -> bool {
        self.awaited.is_empty() || self.until <= now
    }
}

impl Inquiries {
    fn add(&mut self, endpoint: &Endpoint, kin: Option<u64>) {
        self.asked.entry(endpoint.provider.clone()).or_default().insert(endpoint.service.clone(), kin);
    }
}

impl Managed {
    /// What has yet to be asked before a new circuit can be placed. A query's usual host is asked first, by itself.
    pub(crate) fn inquiries_for(&self, plan: &Plan, network: &dyn Network) -> Option<Inquiries> {
        let has_choice = plan.stages.iter().any(|stage| match stage.work {
            Work::Operator { need } => self.matches_for(need).len() > 1,
            _ => stage.siting == Siting::Free,
        });
        let queries =
            || plan.stages.iter().filter(|it| matches!(it.work, Work::Query(_)) && it.siting == Siting::Settled);
        let is_unwilling = |vacancy: &Vacancy| vacancy.is_draining || vacancy.operators == 0 || vacancy.memory == 0;
        let is_any_host_barred = || {
            let mut queries = plan.stages.iter().enumerate().filter(|(_, stage)| matches!(stage.work, Work::Query(_)));
            queries.any(|(index, stage)| !self.may_host(plan, index, &stage.endpoint.provider))
        };
        match &self.canvass {
            None if has_choice => Some(self.all_inquiries(plan, network)),
            None => {
                let asked =
                    BTreeMap::from_iter(queries().map(|stage| (stage.endpoint.provider.clone(), BTreeMap::new())));
                (!asked.is_empty()).then_some(Inquiries { asked, is_wide: false })
            }
            Some(canvass)
                if !canvass.is_wide && (canvass.vacancies.values().any(is_unwilling) || is_any_host_barred()) =>
            {
                Some(self.all_inquiries(plan, network))
            }
            Some(_) => None,
        }
    }

    pub(crate) fn all_inquiries(&self, plan: &Plan, network: &dyn Network) -> Inquiries {
        let mut inquiries = Inquiries { is_wide: true, ..Inquiries::default() };
        let cores = plan.stages.iter().any(|stage| stage.is_movable()).then(|| network.cores());
        let pins = plan
            .stages
            .iter()
            .filter_map(|it| if let Siting::Pinned(pin) = &it.siting { Some(pin.clone()) } else { None });
        let places = cores.into_iter().flatten().chain(pins).chain([self.record.owner.manager.clone()]);
        inquiries.asked.extend(places.map(|provider| (provider, BTreeMap::new())));
        self.sensors(plan).iter().for_each(|(_, endpoint)| inquiries.add(endpoint, None));
        for stage in &plan.stages {
            inquiries.add(&stage.endpoint, stage.kin);
            if let Work::Operator { need } = stage.work {
                self.matches_for(need).iter().for_each(|found| inquiries.add(&found.endpoint(), stage.kin));
            }
        }
        for stage in plan.stages.iter().filter(|stage| stage.is_shared()) {
            inquiries.asked.values_mut().for_each(|services| _ = services.insert(stage.endpoint.service.clone(), None));
        }
        inquiries
    }

    /// Keeps what a survey found of the stages where they now are, for predicting the delay.
    pub(crate) fn keep_findings(&mut self) {
        let (Some(mut canvass), stages) = (self.canvass.take(), &self.record.plan.stages) else { return };
        canvass.gauges.retain(|endpoint, _| stages.iter().any(|stage| stage.endpoint == *endpoint));
        canvass.vacancies.retain(|provider, _| stages.iter().any(|stage| stage.endpoint.provider == *provider));
        self.review.findings = Some(Box::new(canvass));
    }
}

impl Manager {
    /// Call with this provider's own bearings, its edges included, before asking for reports or opening a circuit.
    pub fn locate(&mut self, own: Bearings) {
        self.atlas.insert(self.me.clone(), own);
    }

    pub(crate) fn begin_survey(&mut self, id: CircuitId, Inquiries { asked, is_wide }: Inquiries, now: Time) {
        let Some(circuit) = self.circuits.get_mut(&id) else { return };
        let (awaited, until, (vacancies, gauges)) =
            (asked.keys().cloned().collect(), now + SURVEY_LIMIT, Default::default());
        circuit.canvass = Some(Canvass { awaited, until, is_wide, vacancies, gauges });
        self.timers.ring_by(&id, until);
        let order = |(to, services)| Event::Order { to, order: Order::Survey(Survey { circuit: id, services }) };
        self.events.extend(asked.into_iter().map(order));
    }

    /// Asks those on a circuit that have never said where they lie, so that its delay can be predicted.
    pub(crate) fn take_bearings(&mut self, id: CircuitId, context: &Context<'_>) {
        let Some(circuit) = self.circuits.get(&id) else { return };
        for to in circuit.ground(&circuit.record.plan, &self.atlas, context.network).unlocated() {
            self.events.push_back(Event::Order {
                to,
                order: Order::Survey(Survey { circuit: id, services: BTreeMap::new() }),
            });
        }
    }

    pub fn on_sounding(&mut self, from: &ProviderName, Sounding { circuit: id, place, gauges }: Sounding) {
        let Some(circuit) = self.circuits.get_mut(&id).filter(|it| !matches!(it.phase, Phase::Lapsed)) else { return };
        let (bearings, vacancy) = place.unzip();
        self.atlas.extend(bearings.map(|bearings| (from.clone(), bearings)));
        if let Some(canvass) = &mut circuit.canvass
            && canvass.awaited.remove(from)
        {
            canvass.vacancies.extend(vacancy.map(|vacancy| (from.clone(), vacancy)));
            canvass
                .gauges
                .extend(gauges.into_iter().map(|(service, it)| (Endpoint { provider: from.clone(), service }, it)));
            self.stirred.extend(canvass.awaited.is_empty().then_some(id));
        }
    }
}
