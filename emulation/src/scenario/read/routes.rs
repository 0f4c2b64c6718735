//! Refuses a circuit that could not be opened, or of which the ledger could not say what it should deliver.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_expr::Filter;
use hourglass_hcdl::{Circuit as Hcdl, Node, NodeKind, Selector};
use hourglass_model::{Diagnostic, Diagnostics, Host, Position, Start, Topic, Until, nearest};
use hourglass_query::Plan;

use super::limits::Total;
use super::providers::ProviderList;
use super::report::Report;
use super::services::Services;
use super::table::Table;
use super::value::timeless;
use crate::scenario::{Circuit, Offer, ProviderId};

pub(super) struct Routes<'a> {
    provider_list: &'a ProviderList,
    producers: ByTopic<&'a Offer>,
    operators: ByTopic<&'a Offer>,
    has_all_services: bool,
    /// The errors in the circuit that is being checked.
    faults: Vec<Diagnostic>,
}

struct ByTopic<T>(BTreeMap<Topic, Vec<T>>);

impl<'a> Routes<'a> {
    pub(super) fn new(provider_list: &'a ProviderList, services: &'a Services<'_>) -> Self {
        let producers = ByTopic::new(services.producers.iter().map(|one| (&one.offer.topic, &one.offer)));
        let operators = ByTopic::new(services.operators.iter().map(|one| (&one.offer.topic, &one.offer)));
        Self { provider_list, producers, operators, has_all_services: services.is_complete, faults: Vec::new() }
    }

    /// The positions are those of the HCDL.
    pub(super) fn check(
        &mut self,
        table: &Table<'_>,
        provider: ProviderId,
        hcdl: &Hcdl,
        plan: Option<&Plan>,
    ) -> Result<(), Diagnostics> {
        let start = Position { line: 1, column: 1 };
        if let Some(query) =
            hcdl.nodes().find(|node| matches!(node.kind, NodeKind::Query(_))).filter(|_| plan.is_none())
        {
            self.refuse(query.position, "the ledger follows a query only by itself; give it as the circuit's `sql`");
        }
        for scan in plan.into_iter().flat_map(|plan| &plan.scans) {
            let has_none =
                self.producers.matching(table.report, table.offset, &scan.selector).is_some_and(|it| it.is_empty());
            if let Some(topic) = scan.selector.topic.as_ref().filter(|_| has_none && self.has_all_services) {
                self.refuse(
                    start,
                    format!("no producer of the scenario has the topic `{topic}`; add one, or fix the name"),
                );
            }
        }
        if matches!(hcdl.until, Some(Until::At(_))) {
            self.refuse(start, "a scenario has no calendar, so `until` cannot be a time; write `now`");
        }
        if matches!(hcdl.from, Start::At(_)) {
            self.refuse(start, "a scenario has no calendar, so `from` cannot be a time; write `now` or `start`");
        }
        let name = &self.provider_list.providers[provider].name;
        if hcdl.consumer.endpoint.as_ref().is_some_and(|endpoint| endpoint.host != Host::Name(name.clone())) {
            let message = format!("the consumer is on `{name}`, the circuit's `provider`; remove its `endpoint`");
            self.refuse(hcdl.consumer.position, message);
        }
        let nodes = Vec::from_iter(hcdl.nodes());
        let forks = nodes.iter().filter(|node| node.inputs.is_empty()).count() > 1;
        let mut reached = BTreeSet::new();
        for node in nodes {
            if self.faults.len() < 10 {
                self.check_node(table, node, forks.then_some(&mut reached));
            }
        }
        if self.faults.is_empty() { Ok(()) } else { Err(Diagnostics(std::mem::take(&mut self.faults))) }
    }

    /// `reached` holds the producers of the nodes before, if the circuit has several routes.
    fn check_node(
        &mut self,
        table: &Table<'_>,
        node: &Node,
        reached: Option<&mut BTreeSet<(ProviderId, &'a str)>>,
    ) -> Option<()> {
        if let Some(host) = &node.at {
            self.provider(node.position, host);
        }
        let (selector, is_producer, waits) = match &node.kind {
            NodeKind::Filter(Filter::Where(condition)) => {
                return timeless(condition).map_err(|cause| self.refuse(node.position, cause)).ok();
            }
            NodeKind::Producer { selector, wait, .. } => (selector, true, *wait),
            NodeKind::Operator(selector) => (selector, false, false),
            _ => return Some(()),
        };
        let provider = match &selector.endpoint {
            Some(endpoint) => Some(self.provider(node.position, &endpoint.host)?),
            None => None,
        };
        let service = selector.endpoint.as_ref().and_then(|endpoint| endpoint.service.as_ref());
        let offers = if is_producer { &self.producers } else { &self.operators };
        let lists = offers.matching(table.report, table.offset, selector)?;
        let fits = |offer: &&Offer| {
            table.spend(Total::Comparisons, 1 + selector.conditions.len() as u64).is_some()
                && provider.is_none_or(|provider| provider == offer.provider)
                && service.is_none_or(|service| *service == offer.name)
                && selector.conditions.iter().all(|condition| condition.holds(&offer.predicates))
        };
        let mut matches = lists.iter().copied().flatten().copied().filter(fits).peekable();
        let what = node.kind.name();
        let message = if selector.topic.is_some() && lists.is_empty() {
            // Whether the topic is a typo or belongs to a store is known only once all circuits are read.
            return None;
        } else if !waits && matches.peek().is_none() {
            let fix = "correct its `endpoint` or its predicates";
            self.has_all_services.then(|| format!("no {what} of the scenario matches this `{what}`; {fix}"))?
        } else {
            let reached = reached.filter(|_| is_producer)?;
            let twice = matches.find(|offer| !reached.insert((offer.provider, offer.name.as_str())))?;
            format!(
                "`{}/{}` reaches the consumer by two routes, and the ledger could not tell the second copy from a \
                 duplicate; let each `producer` match others, or use two circuits",
                self.provider_list.providers[twice.provider].name, twice.name
            )
        };
        self.refuse(node.position, message);
        None
    }

    fn provider(&mut self, position: Position, host: &Host) -> Option<ProviderId> {
        let cause = match host {
            Host::Name(name) if let Some(id) = self.provider_list.id(name.as_str()) => return Some(id),
            Host::Name(name) => self.provider_list.unknown(name.as_str())?,
            Host::Address(address) => format!("a scenario has no addresses such as `{address}`; name the provider"),
        };
        self.refuse(position, cause);
        None
    }

    fn refuse(&mut self, position: Position, message: impl Into<String>) {
        self.faults.push(Diagnostic { position, message: message.into() });
    }

    /// Refuses a topic that a store keeps, or that no service has. `places` has the offset and key of each circuit.
    pub(super) fn check_topics(
        &self,
        report: &Report<'_>,
        circuits: &[Circuit],
        places: &[(usize, &str)],
    ) -> Option<()> {
        let trees: Vec<_> =
            circuits.iter().map(|circuit| (circuit.position.line, Vec::from_iter(circuit.hcdl.nodes()))).collect();
        let stores = ByTopic::new(trees.iter().flat_map(|(line, nodes)| {
            nodes.iter().filter_map(move |node| match &node.kind {
                NodeKind::Store { topic, .. } => Some((topic, (topic, line))),
                _ => None,
            })
        }));
        for ((_, nodes), &(offset, key)) in trees.iter().zip(places) {
            for node in nodes {
                // One that names only a provider would take in a store that is placed there.
                let is_open = |one: &&Selector| one.endpoint.as_ref().is_none_or(|at| at.service.is_none());
                let selector = node.kind.selector().filter(|selector| selector.topic.is_some() || is_open(selector));
                let Some(selector) = selector else { continue };
                let what = node.kind.name();
                let is_producer = node.inputs.is_empty();
                let offers = if is_producer { &self.producers } else { &self.operators };
                if is_producer && let Some([(kept, line), ..]) = stores.matching(report, offset, selector)?.first() {
                    let fix = "the ledger cannot follow stored readings, so read only other topics";
                    let message =
                        || format!("`{key}`: it reads `{kept}`, which the circuit on line {line} stores; {fix}");
                    report.add_once(offset, message);
                } else if let Some(topic) = &selector.topic
                    && self.has_all_services
                    && offers.matching(report, offset, selector)?.is_empty()
                {
                    report.add_once(offset, || {
                        let near = nearest(topic.as_str(), offers.0.keys().map(Topic::as_str));
                        let fix = near.map_or(format!("add a `[[{what}]]`"), |near| format!("did you mean `{near}`?"));
                        format!("`{key}`: no {what} of the scenario has the topic `{topic}`; {fix}")
                    });
                }
            }
        }
        Some(())
    }
}

impl<T> ByTopic<T> {
    fn new<'t>(all: impl Iterator<Item = (&'t Topic, T)>) -> Self {
        let mut lists = BTreeMap::<_, Vec<_>>::new();
        for (topic, one) in all {
            lists.entry(topic.clone()).or_default().push(one);
        }
        Self(lists)
    }

    /// The lists of the topics that a selector takes in. `None` past the limit on comparisons.
    fn matching(&self, report: &Report<'_>, offset: usize, selector: &Selector) -> Option<Vec<&[T]>> {
        let filter = selector.topic.as_ref();
        let exact = filter.and_then(|filter| filter.as_str().parse::<Topic>().ok());
        report.spend(offset, Total::Comparisons, if exact.is_some() { 1 } else { self.0.len() as u64 })?;
        if let Some(topic) = exact {
            return Some(self.0.get(&topic).map(Vec::as_slice).into_iter().collect());
        }
        let lists = self.0.iter().filter(|(topic, _)| filter.is_none_or(|filter| filter.matches(topic)));
        Some(lists.map(|(_, list)| list.as_slice()).collect())
    }
}
