//! A scenario's faults and lapses of coverage, as steps in time.

use std::time::Duration;

use super::{Run, pause};
use crate::ledger::{Blow, stamps_in};
use crate::network::Way;
use crate::report::Placed;
use crate::scenario::{Coverage, Direction, Fault, FaultKind, ProviderId, Scenario};
use crate::stage::{Change, Refusal, RefusalKind, Stage};

/// Steps that follow one another, each for the blow of that index. Starting a real node takes a while, so each
/// machine has a timeline of its own, and the links share one.
pub(super) type Timeline = Vec<(Duration, Step, usize)>;

#[derive(Clone, Copy)]
pub(super) enum Step {
    Backup,
    Begin,
    End,
}

pub(super) fn plan(scenario: &Scenario, random: &mut fastrand::Rng, blows: &mut Vec<Blow>) -> Vec<Timeline> {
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
        let timeline = &mut timelines[if kind.is_of_a_link() { 0 } else { provider + 1 }];
        if let FaultKind::Restore { backup } = kind {
            timeline.push((backup, Step::Backup, index));
        }
        timeline.push((at, Step::Begin, index));
        match kind {
            FaultKind::Death => {}
            FaultKind::ClockStep { .. } => timeline.push((at, Step::End, index)),
            _ => timeline.push((until, Step::End, index)),
        }
        blows.push(Blow {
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
    timelines.iter_mut().for_each(|timeline| timeline.sort_by_key(|(time, ..)| *time));
    timelines
}

/// The times in and out of coverage are exponential.
fn lapses(coverage: Coverage, end: Duration, random: &mut fastrand::Rng) -> Vec<(Duration, Duration)> {
    let mut draw =
        |mean: Duration| Duration::from_millis(1 + (mean.as_millis() as f64 * -(1.0 - random.f64()).ln()) as u64);
    let (mut lapses, mut time) = (Vec::new(), draw(coverage.on));
    while time < end {
        let until = end.min(time + draw(coverage.off));
        lapses.push((time, until));
        time = until + draw(coverage.on);
    }
    lapses
}

impl Run<'_> {
    pub(super) async fn strike(&self, timeline: &Timeline, stage: &impl Stage) {
        for &(time, step, index) in timeline {
            stage.sleep_until(time).await;
            let (provider, kind, began) = {
                let blow = &mut self.board().record.blows[index];
                match step {
                    Step::Backup => {}
                    // Noted first, so that whatever comes of it has its explanation.
                    Step::Begin => blow.from = Some(stage.now()),
                    Step::End if blow.kind == FaultKind::Revocation => {}
                    Step::End => blow.until = Some(stage.now()),
                }
                (blow.provider, blow.kind, stage.now())
            };
            match (step, kind) {
                (Step::End, FaultKind::Wipe) => {
                    self.insist_at(&self.inviters(provider), |core| Change::Wipe(provider, core), stage).await
                }
                (Step::Begin, FaultKind::Revocation) => {
                    self.insist_at(&self.inviters(provider), |core| Change::Revoke(provider, core), stage).await
                }
                (Step::End, FaultKind::Revocation) => {
                    self.insist_at(&self.inviters(provider), |core| Change::InviteBack(provider, core), stage).await
                }
                _ => {}
            }
            if matches!(step, Step::Begin) && kind.loses_data() {
                self.board().record.blows[index].readings_on_disk = stage.files(provider).as_deref().map(stamps_in);
            }
            for change in self.changes(provider, kind, step, index) {
                if let Err(reason) = stage.change(change).await {
                    self.problem(format!("after the {} at {time:?}, {}: {reason}", kind.name(), self.name(provider)));
                }
            }
            match step {
                Step::Backup => self.board().record.blows[index].backup = began..stage.now(),
                Step::Begin => self.board().record.blows[index].from = Some(stage.now()),
                Step::End if kind == FaultKind::Revocation => {
                    self.board().record.blows[index].until = Some(stage.now())
                }
                Step::End => {}
            }
            if matches!(step, Step::Begin) && kind.loses_data() {
                self.note_modules_at(provider, stage).await;
            }
            if let Some(news) = news(kind, step) {
                self.audience.news(began, &format!("{}: {news}", self.name(provider)));
            }
        }
    }

    pub(super) async fn note_modules_at(&self, host: ProviderId, stage: &impl Stage) {
        let others = self.scenario.circuits.iter().enumerate().filter(|(_, circuit)| circuit.provider != host);
        for (index, _) in others.filter(|(_, circuit)| !circuit.modules.is_empty()) {
            self.ask_for_module_at(index, host, stage).await;
        }
    }

    /// A store counts too, since it is made beside the module that it feeds.
    /// A manager that is down moves nothing, so it can still say where a module was once it is back.
    pub(super) async fn ask_for_module_at(&self, circuit: usize, host: ProviderId, stage: &impl Stage) {
        let is_there = |it: &Placed| matches!(it.kind.as_str(), "wasm" | "store") && it.provider == self.name(host);
        match stage.placement(&self.scenario.circuits[circuit]).await {
            Ok(placed) if placed.iter().any(is_there) => self.board().record.note_module_host(circuit, host),
            Err(Refusal { kind: RefusalKind::Away, .. }) => _ = self.board().unanswered_hosts.insert((circuit, host)),
            _ => {}
        }
    }

    fn changes(&self, id: ProviderId, kind: FaultKind, step: Step, index: usize) -> Vec<Change> {
        let (board, (up, down)) = (self.board(), Way::of(id, None));
        // Faults of one kind may overlap.
        let blows =
            || board.record.blows.iter().filter(|it| it.provider == id && it.from.is_some() && it.until.is_none());
        match (kind, step) {
            (_, Step::Backup) => vec![Change::Backup(id, index)],
            (FaultKind::Cut { to, direction }, _) => {
                let (up, down) = Way::of(id, to);
                let ways =
                    [(up, Direction::Down), (down, Direction::Up)].into_iter().filter(|(_, not)| direction != *not);
                ways.map(|(way, _)| if let Step::Begin = step { Change::Cut(way) } else { Change::Heal(way) }).collect()
            }
            (FaultKind::Slow { .. }, _) => {
                let rate = |it: &Blow| {
                    if let FaultKind::Slow { bits_per_second } = it.kind { Some(bits_per_second) } else { None }
                };
                [up, down].map(|way| Change::Throttle(way, blows().filter_map(rate).min())).into()
            }
            (FaultKind::DiskFull, _) => vec![Change::FillDisk(id, blows().any(|blow| blow.kind == kind))],
            (FaultKind::SyncFailure, _) => vec![Change::FailSyncs(id, blows().any(|blow| blow.kind == kind))],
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

    /// An invite is good only at the core that gave it, so a core that will keep its data is asked if there is one.
    fn inviters(&self, id: ProviderId) -> Vec<ProviderId> {
        let Scenario { providers, faults, .. } = self.scenario;
        let is_doomed =
            |core| faults.iter().any(|it| it.provider == core && (it.kind.loses_data() || it.kind == FaultKind::Death));
        let cores = self.scenario.cores().filter(|core| *core != id);
        let mut cores = Vec::from_iter(providers[id].home.into_iter().chain(cores));
        if !cores.iter().all(|core| is_doomed(*core)) {
            cores.retain(|core| !is_doomed(*core));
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
    async fn insist_at(&self, cores: &[ProviderId], change: impl Fn(ProviderId) -> Change, stage: &impl Stage) {
        for core in cores.iter().cycle() {
            if stage.change(change(*core)).await.is_ok() {
                return;
            }
            pause(stage).await;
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
