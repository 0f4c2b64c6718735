//! Compares a query's final rows, once its revisions are applied, with those that the same query gives over all the
//! accepted readings at once and with no network.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_client::Line;
use hourglass_model::entry::Run;
use hourglass_model::items::ItemsBuilder;
use hourglass_model::operator::{Emission, Row};
use hourglass_model::{Endpoint, Epoch, PayloadKind, Timestamp, excerpt};
use hourglass_query::{Plan, Source};
use serde_json::Value;

use super::judge::{Delivery, Fate, Verdict};
use super::routes::Route;
use super::tracked::first_mismatch;
use super::{Event, Record};
use crate::report::QueryReport;
use crate::scenario::{FaultKind, Offer};

/// How far a provider's estimate of its core's clock may be ahead.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(500);
pub(super) const SHOWN_ROWS: usize = 20;

/// The key by which rows are compared. Floats are rounded, since a sum's last digits depend on the order of its terms.
fn comparison_key(time: Timestamp, json: &str) -> String {
    fn rounded(value: Value) -> Value {
        match value {
            Value::Number(number) if let Some(float) = number.as_f64().filter(|it| it.abs() < 1e15) => {
                format!("{float:.8e}").into()
            }
            Value::Object(fields) => fields.into_iter().map(|(key, value)| (key, rounded(value))).collect(),
            other => other,
        }
    }
    format!("{time} {}", serde_json::from_str(json).map(rounded).unwrap_or_default())
}

impl Record<'_> {
    /// Returns whether the line was a query's result, and so has been dealt with.
    pub(super) fn read_answer(&mut self, circuit: usize, line: &Line, now: Duration) -> bool {
        if !self.answers.get_mut(&circuit).is_some_and(|answers| answers.read(line, now)) {
            return false;
        }
        if matches!(line, Line::Item(row) if row.is_final) {
            self.deliveries += 1;
            self.last_delivery = now;
        }
        self.answer_lines += 1;
        true
    }

    /// Whether it is known exactly which readings the circuit had. A gap or a loss of data leaves that open.
    pub(super) fn has_known_input(&self, circuit: usize) -> bool {
        let definition = &self.scenario.circuits[circuit];
        let routes = &self.routes[circuit];
        let went_back = |route| self.last_data_loss(definition, route).is_some();
        let may_be_forgotten = |route: &Route| {
            let provider = &self.scenario.providers[self.scenario.producers[route.producer].offer.provider];
            let span = self.scenario.duration + self.scenario.settle;
            !definition.at.is_zero() && provider.retain.is_some_and(|retain| retain < span)
        };
        self.events[circuit]
            .iter()
            .all(|(_, event)| matches!(event, Event::Opened | Event::Reading { .. } | Event::UnknownProducerGap { .. }))
            && !self.needs_dead_provider(circuit)
            && !routes.iter().any(|route| went_back(route) || may_be_forgotten(route))
            && routes.iter().flat_map(|route| &self.readings[route.producer]).all(|reading| reading.accepted.is_some())
    }

    /// Over the readings that are dated before `end`.
    fn expected_rows(&self, circuit: usize, plan: &Plan, end: Timestamp) -> Vec<Row> {
        let sources = Vec::from_iter(self.routes[circuit].iter().map(|route| {
            let mut items = ItemsBuilder::default();
            for reading in self.readings[route.producer].iter().filter(|reading| reading.event_time < end) {
                items.push(PayloadKind::Json, Some(reading.event_time), reading.text.as_bytes());
            }
            let runs =
                items.finish().into_iter().map(|items| Run::new(Epoch(0), 1, Timestamp::default(), items)).collect();
            let Offer { provider, name, topic, predicates, .. } = self.scenario.producers[route.producer].offer.clone();
            let endpoint = Endpoint { provider: self.scenario.providers[provider].name.clone(), service: name };
            Source { endpoint, topic, predicates, runs }
        }));
        let emissions = plan.evaluate(&sources).into_iter();
        emissions.filter_map(|emission| if let Emission::Row(row) = emission { Some(row) } else { None }).collect()
    }

    /// Enters fates for a circuit whose lines are not its readings. `fate_of` takes the producer's and the reading's
    /// index.
    pub(super) fn give_fates(&self, circuit: usize, verdict: &mut Verdict, fate_of: impl Fn(usize, usize) -> Fate) {
        for route in &self.routes[circuit] {
            for (index, _) in self.readings[route.producer].iter().enumerate().filter(|(_, it)| it.accepted.is_some()) {
                let fate = fate_of(route.producer, index);
                let worst = &mut verdict.fates[route.producer][index];
                verdict.circuits[circuit].count(fate);
                *worst = fate.max(*worst);
            }
        }
    }

    /// Returns the first problem, if there is one.
    pub(super) fn judge_query(&self, circuit: usize, plan: &Plan, verdict: &mut Verdict) -> Option<String> {
        let answers = &self.answers[&circuit];
        // Only a scenario that shortens `revise` can make a reading late.
        let may_be_late = self.scenario.circuits[circuit].shortens_revisions();
        // On a clock that was set back, the last windows lie in the future, and have yet to close.
        let is_waiting = (0..self.scenario.providers.len()).any(|id| {
            self.has_had_fault(id, |kind| matches!(kind, FaultKind::ClockStep { micros } if micros < -60_000_000))
        });
        let given = Vec::from_iter(answers.first_rows().iter().map(|(_, row)| row));
        // A tracked query's last row must then be right for the window that it names, or say that it is partial.
        let stalled_row = given.last().filter(|_| is_waiting && plan.tracked_keys.is_some());
        let end = stalled_row.and_then(|row| row.window.as_ref()?.end.parse().ok()).unwrap_or(Timestamp::MAX);
        let is_checked = self.has_known_input(circuit)
            && !(may_be_late && answers.late_readings() > 0)
            && !stalled_row.is_some_and(|row| row.partial);
        let (mut owed, mut stray): (BTreeMap<String, Vec<_>>, _) = (BTreeMap::new(), Vec::new());
        let has_input = is_checked && !self.routes[circuit].is_empty();
        let due = if has_input { self.expected_rows(circuit, plan, end) } else { Vec::new() };
        let mismatch = plan.tracked_keys.as_ref().and_then(|keys| first_mismatch(&given, &due, keys));
        let is_exact = is_checked && plan.tracked_keys.is_none();
        for row in due.iter().filter(|_| is_exact) {
            let json = String::from_utf8_lossy(&row.json).into_owned();
            owed.entry(comparison_key(row.time, &json)).or_default().push((row.time, json));
        }
        for (time, json) in answers.current_rows() {
            match owed.get_mut(&comparison_key(time, json)).map(Vec::pop) {
                Some(Some(_)) => {}
                known if is_exact => stray.push((known.is_some(), time, json)),
                _ => {}
            }
        }
        for (read, row) in answers.first_rows() {
            // A tracked row is dated by the clock, and stands for no one reading.
            let dated = self.origin.elapsed_at(row.time.parse().unwrap_or_default());
            let posted = if row.bound.is_some() { *read } else { dated.min(*read) };
            let producer = self.routes[circuit].first()?.producer;
            verdict.deliveries.push(Delivery { circuit, producer, posted, read: *read });
        }
        let unseen = Vec::from_iter(owed.into_values().flatten().filter(|_| !is_waiting));

        let ledger = &mut verdict.circuits[circuit];
        ledger.deliveries = answers.current_rows().count() as u64;
        ledger.duplicated = stray.iter().filter(|(is_repeat, ..)| *is_repeat).count() as u64;
        ledger.altered = stray.len() as u64 - ledger.duplicated;
        let ledger = *ledger;
        let fate = if !is_checked {
            Fate::Reported
        } else if unseen.is_empty() && mismatch.is_none() {
            Fate::Delivered
        } else {
            Fate::Lost
        };
        self.give_fates(circuit, verdict, |_, _| fate);
        if let Some(route) = self.routes[circuit].first() {
            let total = &mut verdict.producers[route.producer];
            total.deliveries += ledger.deliveries;
            total.altered += ledger.altered;
            total.duplicated += ledger.duplicated;
        }
        let mut last_rows =
            Vec::from_iter(answers.current_rows().rev().take(SHOWN_ROWS).map(|(_, json)| json.to_owned()));
        last_rows.reverse();
        let report = QueryReport {
            rows: ledger.deliveries,
            provisional_rows: answers.provisional_rows(),
            revisions: answers.revisions(),
            late: answers.late_readings(),
            is_checked,
            last_rows,
        };
        verdict.queries.insert(circuit, report);

        let first_stray = stray.first().map(|(is_repeat, time, json)| {
            let how = if *is_repeat { "twice" } else { "though the readings give no such row" };
            format!("got {} for {time} {how}", excerpt(json))
        });
        let first_unseen = unseen
            .iter()
            .min()
            .map(|(time, json)| format!("never got {} rows; the first was {} for {time}", unseen.len(), excerpt(json)));
        let late = (answers.late_readings() > 0 && !may_be_late)
            .then(|| format!("left out {} readings as late", answers.late_readings()));
        let failure = answers.failure().map(|why| format!("failed: {why}"));
        failure.or(late).or(first_stray).or(first_unseen).or(mismatch).or_else(|| self.first_early_row(circuit))
    }

    /// A later revision would put such a row right, but no window may be final before the clock has passed its end.
    fn first_early_row(&self, circuit: usize) -> Option<String> {
        let is_clock_step = |kind| matches!(kind, FaultKind::ClockStep { .. });
        let has_stepped_clock = (0..self.scenario.providers.len()).any(|id| self.has_had_fault(id, is_clock_step));
        if !self.origin.is_live() || has_stepped_clock || self.scenario.circuits[circuit].hcdl.until.is_some() {
            return None;
        }
        self.answers[&circuit].first_rows().iter().filter(|(_, row)| row.bound.is_none()).find_map(|(read, row)| {
            let end: Timestamp = row.window.as_ref()?.end.parse().ok()?;
            // A window of rows ends a microsecond after its last reading, which a fast clock may have dated ahead.
            let is_time_window = end.as_micros() % 1000 == 0;
            (is_time_window && *read + CLOCK_TOLERANCE < self.origin.elapsed_at(end))
                .then(|| format!("got a final row for the window that ends at {end} before that time"))
        })
    }
}
