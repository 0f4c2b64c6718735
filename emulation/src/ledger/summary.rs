//! Turns the verdict into a report's figures.

use std::time::Duration;

use super::judge::{Delivery, Verdict};
use super::{Event, Incident, Record};
use crate::report::{CircuitReport, Delay, FaultReport, Ledger, ProducerReport, Report, seconds};
use crate::scenario::{Direction, FaultKind, ProviderId};

impl Record<'_> {
    /// Fills in everything that the ledger knows. The caller has set `report.series.time_s`.
    pub(crate) fn summarize(&self, mut verdict: Verdict, unposted: &[u64], report: &mut Report) {
        let scenario = self.scenario;
        verdict.deliveries.sort_by_key(|delivery| delivery.read);
        let mut by_circuit = vec![Vec::new(); scenario.circuits.len()];
        let mut by_provider = vec![Vec::new(); scenario.providers.len()];
        for delivery in &verdict.deliveries {
            by_circuit[delivery.circuit].push(delivery);
        }
        for delivery in verdict.deliveries.iter().chain(&verdict.missing) {
            let from = scenario.producers[delivery.producer].offer.provider;
            let to = Some(scenario.circuits[delivery.circuit].provider).filter(|to| *to != from);
            for provider in to.into_iter().chain([from]) {
                by_provider[provider].push(delivery);
            }
        }

        for (index, producer) in scenario.producers.iter().enumerate() {
            let mut ledger = verdict.producers[index];
            let readings = &self.readings[index];
            let accepted = readings.iter().zip(&verdict.fates[index]).filter(|(reading, _)| reading.accepted.is_some());
            for (_, fate) in accepted {
                ledger.count(*fate);
            }
            report.ledger.add(&ledger);
            let unaccepted = readings.len() as u64 - ledger.accepted + unposted[index];
            report.producers.push(ProducerReport { endpoint: scenario.endpoint(&producer.offer), ledger, unaccepted });
        }
        for (index, circuit) in scenario.circuits.iter().enumerate() {
            report.circuits.push(CircuitReport {
                provider: scenario.providers[circuit.provider].name.to_string(),
                name: circuit.name.clone(),
                ledger: verdict.circuits[index],
                gaps: self.events[index]
                    .iter()
                    .filter(|(_, event)| matches!(event, Event::Gap { .. } | Event::UnknownProducerGap { .. }))
                    .count() as u64,
                orders: 0,
                operators: Vec::new(),
                query: verdict.queries.remove(&index),
                delay: delay_of(by_circuit[index].iter().copied()),
            });
        }
        for (provider, deliveries) in by_provider.iter().enumerate() {
            report.faults.extend(self.faults_at(provider, deliveries));
        }
        report.faults.sort_by(|one, other| one.from_s.total_cmp(&other.from_s));

        report.delay = delay_of(&verdict.deliveries);
        let mut rest = &verdict.deliveries[..];
        for end in &report.series.time_s {
            let (within, later) = rest.split_at(rest.partition_point(|delivery| delivery.read.as_secs_f64() <= *end));
            rest = later;
            let delay = delay_of(within);
            report.series.delay_median_ms.push(delay.map(|delay| delay.median_ms));
            report.series.delay_max_ms.push(delay.map(|delay| delay.max_ms));
        }
        report.problems.append(&mut verdict.problems);
    }

    /// `deliveries` are those from or to the provider, in the order in which they were read.
    fn faults_at(&self, provider: ProviderId, deliveries: &[&Delivery]) -> Vec<FaultReport> {
        // For each delivery, the earliest posting time of it and of all later deliveries.
        let mut earliest = Vec::from_iter(deliveries.iter().map(|delivery| delivery.posted));
        for at in (1..earliest.len()).rev() {
            earliest[at - 1] = earliest[at - 1].min(earliest[at]);
        }
        let incidents = Vec::from_iter(
            self.incidents.iter().filter(|incident| incident.provider == provider && incident.from.is_some()),
        );
        // For each incident, when the last outage up to and including it ended.
        let mut back = Duration::ZERO;
        let outage_ends = Vec::from_iter(incidents.iter().map(|incident| {
            back = if is_outage(incident.kind) { back.max(incident.until.unwrap_or(Duration::MAX)) } else { back };
            back
        }));
        let report = |incident: &&Incident| {
            // There is no recovery time for a clock step, or for a fault that ends during another outage.
            let is_clear = |end: &Duration| {
                outage_ends[..incidents.partition_point(|it| it.from <= Some(*end))].last() <= Some(end)
            };
            let end =
                incident.until.filter(|end| is_clear(end) && !matches!(incident.kind, FaultKind::ClockStep { .. }));
            let waits = end.map_or(Vec::new(), |end| {
                let later = deliveries.partition_point(|it| it.read <= end)..earliest.partition_point(|it| *it < end);
                let waiting = deliveries.get(later).into_iter().flatten().filter(|delivery| delivery.posted < end);
                waiting.map(|it| (it.read < Duration::MAX).then(|| seconds(it.read - end))).collect()
            });
            FaultReport {
                provider: self.scenario.providers[provider].name.to_string(),
                kind: if incident.is_coverage { "coverage" } else { incident.kind.name() },
                detail: self.detail(incident.kind),
                from_s: seconds(incident.from.unwrap_or_default()),
                until_s: incident.until.map(seconds),
                waiting: waits.len() as u64,
                resumed_s: waits.first().copied().flatten(),
                recovered_s: waits.last().copied().flatten(),
            }
        };
        incidents.iter().map(report).collect()
    }

    fn detail(&self, kind: FaultKind) -> String {
        match kind {
            FaultKind::Cut { to, direction } => {
                let to = to.map(|to| format!("to {}", self.scenario.providers[to].name));
                let way = [(Direction::Up, "up only"), (Direction::Down, "down only")];
                let way = way.into_iter().find(|(it, _)| *it == direction).map(|(_, words)| words.to_owned());
                Vec::from_iter(to.into_iter().chain(way)).join(", ")
            }
            FaultKind::Slow { bits_per_second } => format!("{} kbit/s", bits_per_second as f64 / 1e3),
            FaultKind::Restore { backup } => format!("from the backup at {backup:?}"),
            FaultKind::ClockStep { micros } => format!("by {:+} s", micros as f64 / 1e6),
            _ => String::new(),
        }
    }
}

fn is_outage(kind: FaultKind) -> bool {
    !matches!(kind, FaultKind::Slow { .. } | FaultKind::DiskFull | FaultKind::SyncFailure | FaultKind::ClockStep { .. })
}

fn delay_of<'a>(deliveries: impl IntoIterator<Item = &'a Delivery>) -> Option<Delay> {
    let mut delays = Vec::from_iter(deliveries.into_iter().map(|it| it.read.saturating_sub(it.posted)));
    delays.sort_unstable();
    let at = |percent: usize| {
        Some(delays.get((delays.len() * percent).div_ceil(100).checked_sub(1)?)?.as_micros() as f64 / 1e3)
    };
    Some(Delay { median_ms: at(50)?, p90_ms: at(90)?, p99_ms: at(99)?, max_ms: at(100)? })
}

impl Ledger {
    fn add(&mut self, other: &Ledger) {
        self.accepted += other.accepted;
        self.delivered += other.delivered;
        self.lost += other.lost;
        self.duplicated += other.duplicated;
        self.reordered += other.reordered;
        self.altered += other.altered;
        self.misdirected += other.misdirected;
        self.unwanted += other.unwanted;
        self.reported += other.reported;
        self.erased += other.erased;
        self.repeated += other.repeated;
        self.deliveries += other.deliveries;
    }
}
