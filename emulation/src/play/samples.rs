//! Each provider's status and each link's bytes, at even intervals.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_provider::Role;

use super::Run;
use crate::backend::Backend;
use crate::network::HostId;
use crate::report::{LinkReport, ProviderSeries, Report};
use crate::scenario::{ProviderId, Scenario};

/// About one sample for every third pixel of a plot. A run that is slow to settle has up to six times as many.
const SAMPLES: u32 = 300;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Samples {
    pub(super) interval: Duration,
    /// By provider: its backlog and whether it was connected, if it answered.
    statuses: Vec<Vec<Option<(u64, bool)>>>,
    /// The links' cumulative bytes at each sample.
    carried: Vec<BTreeMap<(HostId, HostId), u64>>,
}

impl Samples {
    pub(super) fn new(scenario: &Scenario) -> Samples {
        let span = scenario.duration.max((scenario.duration + scenario.settle) / 6);
        let interval =
            SHORTEST_INTERVAL * (span / SAMPLES).as_nanos().div_ceil(SHORTEST_INTERVAL.as_nanos()).max(1) as u32;
        Samples { interval, statuses: vec![Vec::new(); scenario.providers.len()], carried: Vec::new() }
    }

    pub(super) fn note_links(&mut self, carried: BTreeMap<(HostId, HostId), u64>) {
        self.carried.push(carried);
    }

    pub(super) fn latest(&self) -> Vec<Option<(u64, bool)>> {
        self.statuses.iter().map(|samples| samples.last().copied().flatten()).collect()
    }

    pub(super) fn summarize(self, scenario: &Scenario, report: &mut Report) {
        let count = self.carried.len();
        report.series.time_s = (0..count as u32).map(|index| (self.interval * index).as_secs_f64()).collect();
        for (provider, mut samples) in scenario.providers.iter().zip(self.statuses) {
            samples.resize(count, samples.last().copied().flatten());
            report.series.providers.push(ProviderSeries {
                name: provider.name.to_string(),
                is_core: provider.role == Role::Core,
                backlog: samples.iter().map(|sample| sample.map(|(backlog, _)| backlog)).collect(),
                connected: samples.iter().map(|sample| sample.is_some_and(|(_, connected)| connected)).collect(),
            });
        }

        // The bytes that set the network up came before the first sample, and are left out.
        let (Some(first), Some(last)) = (self.carried.first(), self.carried.last()) else { return };
        let bytes =
            |totals: &BTreeMap<_, u64>, way| totals.get(&way).map_or(0, |total| total - first.get(&way).unwrap_or(&0));
        let rank = |id: ProviderId| (scenario.providers[id].role == Role::Edge, id);
        let mut pairs = Vec::from_iter(
            last.keys().map(|&(one, other)| if rank(one) > rank(other) { (one, other) } else { (other, one) }),
        );
        pairs.sort_unstable();
        pairs.dedup();
        for (from, to) in pairs {
            let both = self.carried.iter().map(|totals| bytes(totals, (from, to)) + bytes(totals, (to, from)));
            let previous = std::iter::once(0).chain(both.clone());
            report.links.push(LinkReport {
                from: scenario.providers[from].name.to_string(),
                to: scenario.providers[to].name.to_string(),
                sent_bytes: bytes(last, (from, to)),
                received_bytes: bytes(last, (to, from)),
                bytes: both.zip(previous).map(|(total, previous)| total - previous).collect(),
            });
        }
        report.links.retain(|link| link.sent_bytes + link.received_bytes > 0);
    }
}

impl Run<'_> {
    pub(super) async fn sample(&self, provider: ProviderId, backend: &impl Backend) {
        let interval = self.shared().samples.interval;
        for index in 0.. {
            backend.sleep_until(interval * index).await;
            // If the provider was slow to answer, the samples that fell due meanwhile count as unanswered.
            let asked = backend.now();
            let status = if asked < interval * (index + 1) { backend.status(provider).await.ok() } else { None };
            if status.as_ref().is_some_and(|status| status.is_connected) {
                self.shared().record.note_connected(provider, backend.now());
            }
            self.shared().samples.statuses[provider].push(status.map(|it| (it.backlog_items, it.is_connected)));
        }
    }
}
