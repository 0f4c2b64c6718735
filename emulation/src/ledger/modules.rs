//! Compares a circuit's module outputs with a reference run: the same modules over the accepted readings, in one place.
//!
//! The reference run takes several producers' readings in the order of posting, and a network need not. So a module
//! with several producers below it must not depend on how their readings interleave.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_client::{Line, NoticeKind, Payload};
use hourglass_expr::{Filter, ItemView};
use hourglass_hcdl::{Node, NodeKind};
use hourglass_model::{Delivery as DeliveryMode, PayloadKind, Predicates, Start, Timestamp, excerpt};
use hourglass_provider::Settings;
use hourglass_wasm::{Instance, Item, Limits};

use super::judge::{Delivery, Fate, Verdict};
use super::queries::SHOWN_ROWS;
use super::routes::{Route, fits};
use super::{Record, Stamp};
use crate::report::QueryReport;
use crate::scenario::{Circuit, OperatorKind};

/// The items that a consumer read, each with the time at which it did.
#[derive(Default)]
pub(super) struct Outputs {
    items: Vec<(Duration, String)>,
    failure: Option<String>,
}

/// An item on its way through the reference run.
#[derive(Clone)]
struct ReferenceItem<'a> {
    posted: Duration,
    time: Timestamp,
    producer: String,
    predicates: &'a Predicates,
    text: String,
}

impl ReferenceItem<'_> {
    fn meets(&self, filter: &Filter) -> bool {
        let ReferenceItem { time, ref producer, predicates, ref text, .. } = *self;
        filter.matches(&ItemView { kind: PayloadKind::Json, payload: text.as_bytes(), time, producer, predicates })
    }
}

impl Record<'_> {
    /// Returns whether the line is an output of a circuit that has modules.
    pub(super) fn read_output(&mut self, circuit: usize, line: &Line, now: Duration) -> bool {
        if self.scenario.circuits[circuit].modules.is_empty() {
            return false;
        }
        let outputs = self.outputs.entry(circuit).or_default();
        match line {
            Line::Item(item) => {
                let text = if let Payload::Bytes(bytes) = &item.data { as_read(bytes) } else { item.data.to_string() };
                outputs.items.push((now, text));
                self.deliveries += 1;
                self.last_delivery = now;
            }
            Line::Notice(notice) if notice.kind == NoticeKind::Failed => outputs.failure.clone_from(&notice.reason),
            _ => return false,
        }
        self.answer_lines += 1;
        true
    }

    /// The outputs of the nodes in the reference run, each with the index of its node.
    fn merged(&self, circuit: &Circuit, nodes: &[Node]) -> Vec<(u32, ReferenceItem<'_>)> {
        let each = (0..).zip(nodes).flat_map(|(at, node)| self.run(circuit, node).into_iter().map(move |it| (at, it)));
        let mut items = Vec::from_iter(each);
        items.sort_by_key(|(_, item)| item.posted);
        items
    }

    fn run(&self, circuit: &Circuit, node: &Node) -> Vec<ReferenceItem<'_>> {
        let scenario = self.scenario;
        let inputs = self.merged(circuit, &node.inputs).into_iter();
        let filter = match &node.kind {
            NodeKind::Producer { selector, .. } => {
                let offers = scenario.producers.iter().map(|producer| &producer.offer).zip(&self.readings);
                let read = offers
                    .filter(|(offer, _)| fits(scenario, selector, offer) && scenario.may_read(circuit.provider, offer));
                let items = read.flat_map(|(offer, readings)| {
                    let producer = scenario.endpoint(offer);
                    let predicates = &offer.predicates;
                    readings.iter().map(move |it| {
                        let posted = it.posted;
                        let time = it.event_time;
                        let text = it.text.to_string();
                        ReferenceItem { posted, time, producer: producer.clone(), predicates, text }
                    })
                });
                return items.collect();
            }
            NodeKind::Wasm { module, config } => return run_module(circuit, module, config, inputs),
            NodeKind::Filter(filter) => Some(filter.clone()),
            NodeKind::Operator(selector) => {
                let operator = scenario.operators.iter().find(|operator| fits(scenario, selector, &operator.offer));
                match operator.map(|operator| &operator.kind) {
                    Some(OperatorKind::Forward(condition)) => condition.clone().map(Filter::Where),
                    _ => None,
                }
            }
            _ => None,
        };
        inputs.map(|(_, item)| item).filter(|item| filter.as_ref().is_none_or(|filter| item.meets(filter))).collect()
    }

    /// Returns whether the modules pass each reading on with its stamp, so that readings can be followed as on any
    /// circuit. Also returns the first problem, if there is one.
    pub(super) fn judge_outputs(&self, index: usize, verdict: &mut Verdict) -> (bool, Option<String>) {
        let circuit = &self.scenario.circuits[index];
        let routes = &self.routes[index];
        let none = Outputs::default();
        let Outputs { items, failure } = self.outputs.get(&index).unwrap_or(&none);
        let expected = Vec::from_iter(self.merged(circuit, &circuit.hcdl.consumer.inputs).into_iter().map(|it| it.1));
        let is_plain = |route: &Route| route.one_of.is_none() && route.hospitals.is_none() && !route.is_uncertain;
        let is_checked = self.has_known_input(index)
            && routes.iter().all(is_plain)
            && circuit.hcdl.delivery == DeliveryMode::Lossless
            && circuit.hcdl.until.is_none()
            && (circuit.at.is_zero() || circuit.hcdl.from == Start::Beginning);

        let mut owed = BTreeMap::<_, Vec<_>>::new();
        let mut stray = Vec::new();
        let mut matched = Vec::new();
        for (at, item) in expected.iter().enumerate().rev() {
            owed.entry(&item.text).or_default().push(at);
        }
        for (read, text) in items {
            match owed.get_mut(text).map(Vec::pop) {
                Some(Some(at)) => matched.push((*read, at)),
                known => stray.extend(is_checked.then_some((known.is_some(), text))),
            }
        }
        let unseen = Vec::from_iter(owed.into_values().flatten().filter(|_| is_checked));
        let swap = matched.windows(2).find(|pair| is_checked && routes.len() == 1 && pair[0].1 > pair[1].1);

        let keeps_readings = self.are_readings(routes, &expected);
        if let Some(first) = routes.first() {
            let repeats = stray.iter().filter(|(is_repeat, _)| *is_repeat).count() as u64;
            for ledger in [&mut verdict.circuits[index], &mut verdict.producers[first.producer]] {
                ledger.altered += stray.len() as u64 - repeats;
                if !keeps_readings {
                    ledger.deliveries += items.len() as u64;
                    ledger.duplicated += repeats;
                    ledger.reordered += u64::from(swap.is_some());
                }
            }
            if !keeps_readings {
                let fate = if unseen.is_empty() { Fate::Delivered } else { Fate::Lost };
                self.give_fates(index, verdict, |_, _| if is_checked { fate } else { Fate::Reported });
                let delivery = |&(read, at): &(_, usize)| Delivery {
                    circuit: index,
                    producer: first.producer,
                    posted: expected[at].posted,
                    read,
                };
                verdict.deliveries.extend(matched.iter().map(delivery));
            }
        }
        let last_rows = items.iter().rev().take(SHOWN_ROWS).rev().map(|(_, text)| text.clone()).collect();
        let report =
            QueryReport { rows: items.len() as u64, provisional_rows: 0, revisions: 0, late: 0, is_checked, last_rows };
        verdict.queries.insert(index, report);

        let first_stray = stray.first().map(|(is_repeat, text)| {
            format!(
                "got {} {}",
                excerpt(text),
                if *is_repeat { "twice" } else { "though its modules give no such item" }
            )
        });
        let first_unseen = unseen.iter().min().map(|at| {
            format!(
                "never got {} of its modules' outputs; the first was {}",
                unseen.len(),
                excerpt(&expected[*at].text)
            )
        });
        let first_swap = swap.map(|pair| format!("got {} out of order", excerpt(&expected[pair[1].1].text)));
        let failure = failure.as_ref().map(|why| format!("failed: {why}"));
        (keeps_readings, failure.or(first_stray).or(first_unseen).or(first_swap))
    }

    /// Whether the items' stamps are exactly those of the readings that would arrive with no modules.
    fn are_readings(&self, routes: &[Route<'_>], items: &[ReferenceItem<'_>]) -> bool {
        let stamps = items.iter().map(|item| serde_json::from_str(&item.text).ok().map(|Stamp { id }| id));
        let passing = routes.iter().flat_map(|route| {
            let readings = self.readings[route.producer].iter().enumerate();
            readings.filter(|(_, reading)| route.passes(&reading.text)).map(|(index, _)| (route.producer, index))
        });
        let passing = BTreeSet::from_iter(passing);
        passing.len() == items.len() && Option::<BTreeSet<_>>::from_iter(stamps) == Some(passing)
    }
}

/// The outputs end where the module fails.
fn run_module<'a>(
    circuit: &Circuit,
    hash: &str,
    config: &str,
    inputs: impl Iterator<Item = (u32, ReferenceItem<'a>)>,
) -> Vec<ReferenceItem<'a>> {
    let (Some(program), Ok(name)) = (circuit.modules.get(hash), "ledger".parse()) else { return Vec::new() };
    let Settings { hosting, max_item_bytes: item_bytes, .. } = Settings::new(name);
    let limits = Limits { memory_bytes: hosting.wasm_memory, fuel: hosting.wasm_fuel, item_bytes };
    let Ok(mut instance) = Instance::start(&program.compiled, config, limits) else { return Vec::new() };
    let consume = |(input, item): (u32, ReferenceItem<'a>)| {
        let given =
            Item { input, producer: &item.producer, time: item.time.as_micros(), payload: item.text.as_bytes() };
        let (outputs, _) = instance.consume(given).ok()?;
        let output = move |bytes: Vec<u8>| ReferenceItem { text: as_read(&bytes), ..item.clone() };
        Some(outputs.into_iter().map(output))
    };
    inputs.map_while(consume).flatten().collect()
}

/// An output as the consumer reads it: a node puts JSON on one line.
fn as_read(output: &[u8]) -> String {
    let text = String::from_utf8_lossy(output);
    match serde_json::from_str::<serde::de::IgnoredAny>(&text) {
        Ok(_) => text.trim_ascii().replace(['\n', '\r'], " "),
        Err(_) => text.into_owned(),
    }
}
