//! Which producers a circuit reads, and through what: worked out from the scenario, with no help from a registry.

use std::collections::BTreeSet;

use hourglass_expr::{Filter, ItemView};
use hourglass_hcdl::{Node, NodeKind, Selector};
use hourglass_model::{Host, Match, PayloadKind, Timestamp, WhenFull};

use crate::scenario::{Circuit, Feed, Offer, OperatorKind, ProviderId, Scenario};

/// The path from one producer to one circuit's consumer.
#[derive(Clone, Default)]
pub(super) struct Route<'a> {
    pub(super) producer: usize,
    /// The providers of the operators, stores and pinned elements on the path, including all that could have been
    /// picked.
    pub(super) via: Vec<ProviderId>,
    /// The path has an operator or a store, so a gap may not be in the position of the readings that it covers.
    pub(super) is_staged: bool,
    pub(super) drops_oldest: bool,
    /// If the producer is a candidate for a `match="one"`, the first of those candidates, which names the group.
    pub(super) one_of: Option<usize>,
    /// Set if the dispatch service decides where readings go. The circuit belongs to these hospitals.
    pub(super) hospitals: Option<Vec<usize>>,
    /// Which readings arrive depends on which operator was picked.
    pub(super) is_uncertain: bool,
    /// The service whose items the next element sees.
    source: Option<&'a Offer>,
    filters: Vec<(Filter, String, &'a Offer)>,
}

impl Route<'_> {
    pub(super) fn passes(&self, reading: &str) -> bool {
        self.filters.iter().all(|(filter, producer, offer)| {
            let kind = PayloadKind::Json;
            let payload = reading.as_bytes();
            let time = Timestamp::from_micros(0);
            filter.matches(&ItemView { kind, payload, time, producer, predicates: &offer.predicates })
        })
    }
}

pub(super) fn of(scenario: &Scenario, index: usize) -> Vec<Route<'_>> {
    let circuit = &scenario.circuits[index];
    let mut routes = as_opened(scenario, circuit);
    let mut hosts = Vec::from_iter(move_targets(scenario, index));
    let has_stage = routes.iter().any(|route| route.is_staged || !route.via.is_empty()) || !hosts.is_empty();
    if !circuit.modules.is_empty() || (has_stage && !scenario.drains.is_empty()) {
        hosts.extend(scenario.cores());
    }
    // A drain may take a pinned stage to the edge that has all of its producers, and others may join it there.
    let pins = Vec::from_iter(hosts_of(scenario, circuit).into_iter().chain(move_targets(scenario, index)));
    if scenario.drains.iter().any(|drain| pins.contains(&drain.provider)) {
        hosts.extend(routes.iter().map(|route| scenario.producers[route.producer].offer.provider));
    }
    // An `allow` that bars a query's usual host sends its root to any core that it lists.
    if circuit.plan.is_some() {
        let offers = || routes.iter().map(|route| &scenario.producers[route.producer].offer);
        let is_listed = |core: &ProviderId| offers().any(|it| it.allow.is_some() && scenario.may_read(*core, it));
        hosts.extend(scenario.cores().filter(is_listed));
    }
    for route in &mut routes {
        route.via.extend(&hosts);
    }

    routes
}

pub(super) fn move_targets(scenario: &Scenario, circuit: usize) -> impl Iterator<Item = ProviderId> {
    scenario.moves.iter().filter(move |it| it.circuit == circuit).map(|it| it.to)
}

fn as_opened<'a>(scenario: &'a Scenario, circuit: &Circuit) -> Vec<Route<'a>> {
    let Some(plan) = &circuit.plan else {
        return circuit
            .hcdl
            .consumer
            .inputs
            .iter()
            .flat_map(|node| through(scenario, circuit.provider, node))
            .collect();
    };
    let parent_of = |id: &ProviderId| {
        scenario.providers[*id]
            .parent
            .as_ref()
            .and_then(|parent| scenario.providers.iter().position(|it| it.name == *parent))
    };
    let offers = scenario.producers.iter().map(|producer| &producer.offer).enumerate();
    let offers = offers.filter(|(_, offer)| scenario.may_read(circuit.provider, offer));
    let read = offers.filter(|(_, offer)| plan.scans.iter().any(|scan| fits(scenario, &scan.selector, offer)));
    let chain = |offer: &Offer| std::iter::successors(Some(offer.provider), parent_of).take(scenario.providers.len());
    // The root may run anywhere along any producer's chain of parents.
    let via = BTreeSet::from_iter(read.clone().flat_map(|(_, offer)| chain(offer)));
    let route =
        |(producer, _)| Route { producer, via: Vec::from_iter(via.clone()), is_staged: true, ..Route::default() };
    read.map(route).collect()
}

fn through<'a>(scenario: &'a Scenario, manager: ProviderId, node: &Node) -> Vec<Route<'a>> {
    let mut routes = Vec::from_iter(node.inputs.iter().flat_map(|input| through(scenario, manager, input)));
    let pinned = pinned_at(scenario, node);
    for route in &mut routes {
        route.via.extend(pinned);
    }
    match &node.kind {
        NodeKind::Producer { selector, matching, .. } => {
            let offers = scenario.producers.iter().map(|producer| &producer.offer).enumerate();
            let is_read = |offer| fits(scenario, selector, offer) && scenario.may_read(manager, offer);
            for (producer, offer) in offers.filter(|(_, offer)| is_read(offer)) {
                let one_of = (*matching == Match::One).then(|| routes.first().map_or(producer, |it| it.producer));
                routes.push(Route { producer, one_of, source: Some(offer), ..Route::default() });
            }
        }
        NodeKind::Operator(selector) => operate(scenario, selector, pinned, &mut routes),
        NodeKind::Filter(filter) => {
            for route in &mut routes {
                add_filter(scenario, route, filter.clone());
            }
        }
        NodeKind::Buffer { when_full, .. } => {
            for route in &mut routes {
                route.drops_oldest |= *when_full == Some(WhenFull::DropOldest);
            }
        }
        NodeKind::Store { .. } | NodeKind::Query(_) | NodeKind::Wasm { .. } => {
            for route in &mut routes {
                route.is_staged = true;
            }
        }
    }
    routes
}

fn operate<'a>(scenario: &'a Scenario, selector: &Selector, at: Option<ProviderId>, routes: &mut [Route<'a>]) {
    let is_candidate = |offer: &Offer| fits(scenario, selector, offer) && at.is_none_or(|at| at == offer.provider);
    let candidates = Vec::from_iter(scenario.operators.iter().filter(|operator| is_candidate(&operator.offer)));
    let Some(first) = candidates.first() else { return };
    let hospital =
        |route: &Route| if let Feed::Beds(at) = scenario.producers[route.producer].feed { Some(at) } else { None };
    let hospitals = Vec::from_iter(routes.iter().filter_map(hospital));
    for route in routes {
        route.via.extend(candidates.iter().map(|operator| operator.offer.provider));
        route.is_staged = true;
        route.is_uncertain |= candidates.iter().any(|operator| operator.kind != first.kind);
        match &first.kind {
            OperatorKind::Forward(None) => {}
            OperatorKind::Forward(Some(condition)) => add_filter(scenario, route, Filter::Where(condition.clone())),
            OperatorKind::Dispatch => route.hospitals = Some(hospitals.clone()),
        }
        route.source = Some(&first.offer);
    }
}

fn add_filter(scenario: &Scenario, route: &mut Route<'_>, filter: Filter) {
    route.filters.extend(route.source.map(|source| (filter, scenario.endpoint(source), source)));
}

pub(super) fn fits(scenario: &Scenario, selector: &Selector, offer: &Offer) -> bool {
    selector.takes(&scenario.providers[offer.provider].name, &offer.name, &offer.topic, &offer.predicates)
}

fn pinned_at(scenario: &Scenario, node: &Node) -> Option<ProviderId> {
    node.at.as_ref().and_then(|at| (0..scenario.providers.len()).find(|id| is_host(scenario, at, *id)))
}

/// The providers that a circuit names for its elements, or whose operators it may use, even if it reads no producer.
pub(super) fn hosts_of(scenario: &Scenario, circuit: &Circuit) -> Vec<ProviderId> {
    let mut hosts = Vec::new();
    for node in circuit.hcdl.nodes() {
        hosts.extend(pinned_at(scenario, node));
        if let NodeKind::Operator(selector) = &node.kind {
            let offers = scenario.operators.iter().map(|operator| &operator.offer);
            hosts.extend(offers.filter(|offer| fits(scenario, selector, offer)).map(|offer| offer.provider));
        }
    }
    hosts
}

fn is_host(scenario: &Scenario, host: &Host, provider: ProviderId) -> bool {
    matches!(host, Host::Name(name) if *name == scenario.providers[provider].name)
}
