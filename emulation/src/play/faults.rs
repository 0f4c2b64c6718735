//! Injects a scenario's faults and its lapses of coverage, step by step.

use std::time::Duration;

use super::{Run, pause};
use crate::backend::{Backend, Change, Refusal, RefusalKind};
use crate::ledger::{Incident, stamps_in};
use crate::network::Way;
use crate::report::Placed;
use crate::scenario::{Coverage, Direction, Fault, FaultKind, ProviderId, Scenario};

/// Steps in time order, each with the index of its incident. Starting a real node takes a while, so each machine has a
/// timeline of its own. The links share one.
pub(super) type Timeline = Vec<(Duration, Step, usize)>;

#[derive(Clone, Copy)]
pub(super) enum Step {
    Backup,
    Begin,
    End,
}

pub(super) fn plan(scenario: &Scenario, random: &mut fastrand::Rng, incidents: &mut Vec<Incident>) -> Vec<Timeline> {
    let mut faults = Vec::from_iter(scenario.faults.iter().map(|fault| (fault.clone(), false)));
    for link in &scenario.links {
        let kind = FaultKind::Cut { to: link.to, direction: Direction::Both };
        for (at, until) in link.coverage.map_or(Vec::new(), |coverage| lapses(coverage, scenario.duration, random)) {
            faults.push((Fault { provider: link.provider, kind, at, until, position: Default::default() }, true));
        }
    }
    faults.sort_by_key(|(fault, _)| (fault.at, fault.until));

    let mut timelines = vec![Timeline::new(); scenario.providers.len() + 1];
    for (index, (Fault { provider, kind, at, until, .. }, is_coverage)) in faults.into_iter().enumerate() {
        let timeline = &mut timelines[if kind.is_link_fault() { 0 } else { provider + 1 }];
        if let FaultKind::Restore { backup } = kind {
            timeline.push((backup, Step::Backup, index));
        }
        timeline.push((at, Step::Begin, index));
        match kind {
            FaultKind::Death => {}
            FaultKind::ClockStep { .. } => timeline.push((at, Step::End, index)),
            _ => timeline.push((until, Step::End, index)),
        }
        incidents.push(Incident {
            provider,
            kind,
            is_coverage,
            from: None,
            until: None,
            rejoined: None,
            readings_on_disk: None,
            backup: Default::default(),
        });
    }
    timelines.retain(|timeline| !timeline.is_empty());
    for timeline in &mut timelines {
        timeline.sort_by_key(|(time, ..)| *time);
    }
    timelines
}

/// The times in and out of coverage are exponentially distributed.
fn lapses(coverage: Coverage, end: Duration, random: &mut fastrand::Rng) -> Vec<(Duration, Duration)> {
    let mut draw =
        |mean: Duration| Duration::from_millis(1 + (mean.as_millis() as f64 * -(1.0 - random.f64()).ln()) as u64);
    let mut lapses = Vec::new();
    let mut time = draw(coverage.on);
    while time < end {
        let until = end.min(time + draw(coverage.off));
        lapses.push((time, until));
        time = until + draw(coverage.on);
    }
    lapses
}

impl Run<'_> {
    pub(super) async fn inject_faults(&self, timeline: &Timeline, backend: &impl Backend) {
        for &(time, step, index) in timeline {
            backend.sleep_until(time).await;
            let (provider, kind, began) = {
                let incident = &mut self.shared().record.incidents[index];
                match step {
                    Step::Backup => {}
                    // Recorded before it is injected, so that the ledger can explain whatever it causes.
                    Step::Begin => incident.from = Some(backend.now()),
                    Step::End if incident.kind == FaultKind::Revocation => {}
                    Step::End => incident.until = Some(backend.now()),
                }
                (incident.provider, incident.kind, backend.now())
            };
            match (step, kind) {
                (Step::End, FaultKind::Wipe) => {
                    self.retry_at_cores(&self.inviters(provider), |core| Change::Wipe(provider, core), backend).await
                }
                (Step::Begin, FaultKind::Revocation) => {
                    self.retry_at_cores(&self.inviters(provider), |core| Change::Revoke(provider, core), backend).await
                }
                (Step::End, FaultKind::Revocation) => {
                    self.retry_at_cores(&self.inviters(provider), |core| Change::InviteBack(provider, core), backend)
                        .await
                }
                _ => {}
            }
            if matches!(step, Step::Begin) && kind.loses_data() {
                self.shared().record.incidents[index].readings_on_disk =
                    backend.files(provider).as_deref().map(stamps_in);
            }
            for change in self.changes(provider, kind, step, index) {
                if let Err(reason) = backend.change(change).await {
                    self.problem(format!("after the {} at {time:?}, {}: {reason}", kind.name(), self.name(provider)));
                }
            }
            match step {
                Step::Backup => self.shared().record.incidents[index].backup = began..backend.now(),
                Step::Begin => self.shared().record.incidents[index].from = Some(backend.now()),
                Step::End if kind == FaultKind::Revocation => {
                    self.shared().record.incidents[index].until = Some(backend.now())
                }
                Step::End => {}
            }
            if matches!(step, Step::Begin) && kind.loses_data() {
                self.note_modules_at(provider, backend).await;
            }
            if let Some(news) = news(kind, step) {
                self.listener.news(began, &format!("{}: {news}", self.name(provider)));
            }
        }
    }

    pub(super) async fn note_modules_at(&self, host: ProviderId, backend: &impl Backend) {
        let others = self.scenario.circuits.iter().enumerate().filter(|(_, circuit)| circuit.provider != host);
        for (index, _) in others.filter(|(_, circuit)| !circuit.modules.is_empty()) {
            self.ask_for_module_at(index, host, backend).await;
        }
    }

    /// Records whether the circuit has a module on `host`. A store counts too, since it is placed beside the module
    /// that it feeds. A manager that is down moves nothing, so it can be asked again once it is back.
    pub(super) async fn ask_for_module_at(&self, circuit: usize, host: ProviderId, backend: &impl Backend) {
        let is_there = |it: &Placed| matches!(it.kind.as_str(), "wasm" | "store") && it.provider == self.name(host);
        match backend.placement(&self.scenario.circuits[circuit]).await {
            Ok(placed) if placed.iter().any(is_there) => self.shared().record.note_module_host(circuit, host),
            Err(Refusal { kind: RefusalKind::Away, .. }) => _ = self.shared().unanswered_hosts.insert((circuit, host)),
            _ => {}
        }
    }

    fn changes(&self, id: ProviderId, kind: FaultKind, step: Step, index: usize) -> Vec<Change> {
        let shared = self.shared();
        let (up, down) = Way::of(id, None);
        // Faults of one kind may overlap.
        let incidents =
            || shared.record.incidents.iter().filter(|it| it.provider == id && it.from.is_some() && it.until.is_none());
        match (kind, step) {
            (_, Step::Backup) => vec![Change::Backup(id, index)],
            (FaultKind::Cut { to, direction }, _) => {
                let (up, down) = Way::of(id, to);
                let ways =
                    [(up, Direction::Down), (down, Direction::Up)].into_iter().filter(|(_, not)| direction != *not);
                ways.map(|(way, _)| if let Step::Begin = step { Change::Cut(way) } else { Change::Heal(way) }).collect()
            }
            (FaultKind::Slow { .. }, _) => {
                let rate = |it: &Incident| {
                    if let FaultKind::Slow { bits_per_second } = it.kind { Some(bits_per_second) } else { None }
                };
                [up, down].map(|way| Change::Throttle(way, incidents().filter_map(rate).min())).into()
            }
            (FaultKind::DiskFull, _) => vec![Change::FillDisk(id, incidents().any(|incident| incident.kind == kind))],
            (FaultKind::SyncFailure, _) => {
                vec![Change::FailSyncs(id, incidents().any(|incident| incident.kind == kind))]
            }
            (FaultKind::ClockStep { micros }, Step::Begin) => vec![Change::StepClock(id, micros)],
            (FaultKind::ClockStep { .. }, Step::End) => Vec::new(),
            (FaultKind::Death, _) => vec![Change::Cut(up), Change::Cut(down), Change::Kill(id)],
            (FaultKind::Stop, Step::Begin) => vec![Change::Stop(id)],
            (FaultKind::PowerCut, Step::Begin) => vec![Change::CutPower(id)],
            (FaultKind::BitFlip, Step::Begin) => {
                vec![Change::Kill(id), Change::FlipBit(id, self.seed ^ (index as u64) << 32)]
            }
            (FaultKind::JournalLoss { keep }, Step::Begin) => vec![Change::Kill(id), Change::LoseJournal(id, keep)],
            (FaultKind::Revocation, Step::Begin) => Vec::new(),
            (FaultKind::Revocation, Step::End) => vec![Change::Stop(id), Change::Start(id)],
            (_, Step::Begin) => vec![Change::Kill(id)],
            (FaultKind::Restore { .. }, Step::End) => vec![Change::Restore(id, index), Change::Start(id)],
            (_, Step::End) => vec![Change::Start(id)],
        }
    }

    /// The cores to ask for an invite. An invite is valid only at the core that issued it, so cores that will keep
    /// their data are preferred.
    fn inviters(&self, id: ProviderId) -> Vec<ProviderId> {
        let Scenario { providers, faults, .. } = self.scenario;
        let will_lose_data =
            |core| faults.iter().any(|it| it.provider == core && (it.kind.loses_data() || it.kind == FaultKind::Death));
        let cores = self.scenario.cores().filter(|core| *core != id);
        let mut cores = Vec::from_iter(providers[id].home.into_iter().chain(cores));
        if !cores.iter().all(|core| will_lose_data(*core)) {
            cores.retain(|core| !will_lose_data(*core));
        }
        let count = |kind| faults.iter().filter(|it| it.provider == id && it.kind == kind).count();
        // Another core might invite before it has heard of the revocation, which then cancels the invite.
        // Of two invites from cores that have not met, the older may win.
        if count(FaultKind::Revocation) > 0 || count(FaultKind::Wipe) > 1 {
            cores.truncate(1);
        }
        cores
    }

    /// Tries the cores in turn, until one makes the change.
    async fn retry_at_cores(
        &self,
        cores: &[ProviderId],
        change: impl Fn(ProviderId) -> Change,
        backend: &impl Backend,
    ) {
        for core in cores.iter().cycle() {
            if backend.change(change(*core)).await.is_ok() {
                return;
            }
            pause(backend).await;
        }
    }
}

fn news(kind: FaultKind, step: Step) -> Option<&'static str> {
    match (kind, step) {
        (_, Step::Backup) | (FaultKind::ClockStep { .. }, Step::End) => None,
        (FaultKind::Cut { .. }, Step::Begin) => Some("link cut"),
        (FaultKind::Cut { .. } | FaultKind::Slow { .. }, Step::End) => Some("link back"),
        (FaultKind::DiskFull | FaultKind::SyncFailure, Step::End) => Some("disk works again"),
        (_, Step::Begin) => Some(kind.name()),
        (_, Step::End) => Some("started again"),
    }
}
