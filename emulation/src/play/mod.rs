//! Plays a scenario on a stage: its applications, its faults, and the observer that keeps the ledger.

mod chores;
mod consumer;
mod director;
mod faults;
mod motes;
mod moves;
mod producer;
mod samples;

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use chores::Chore;
use faults::Timeline;
use hourglass_client::{Item, Outputs, Service, ServiceError};
use hourglass_hcdl::{Expr, Fault, Faults, ItemView, PayloadKind, Timestamp};
use hourglass_provider::Role;
use samples::Samples;

use crate::ledger::Record;
use crate::report::{Mode, Placed, Reference, Report, Size};
use crate::scenario::{OperatorKind, ProviderId, Scenario};
use crate::stage::{Cast, Stage};
use crate::town::{Dispatch, Town};

/// Between an application's tries at a provider that is away or full.
const PAUSE: Duration = Duration::from_millis(250);
/// The first problems say what is wrong, and the ledger how much.
const MAX_PROBLEMS: usize = 50;

/// Somebody who watches a run.
pub trait Audience: Sync {
    /// At each sample.
    fn progress(&self, _: &Progress) {}
    /// A fault has begun or ended, or a crew has its orders.
    fn news(&self, _time: Duration, _text: &str) {}
}

/// Nobody.
impl Audience for () {}

pub struct Progress {
    pub time: Duration,
    pub accepted: u64,
    pub deliveries: u64,
    /// Each provider's backlog and whether it is connected, if it is running.
    pub providers: Vec<Option<(u64, bool)>>,
}

#[derive(Debug, thiserror::Error)]
pub enum PlayError {
    /// A provider refused something that the file asks for.
    #[error("{0}")]
    Scenario(Faults),
    #[error("the run was interrupted; its nodes are stopped and their files removed")]
    Interrupted,
}

struct Run<'a> {
    scenario: &'a Scenario,
    seed: u64,
    audience: &'a dyn Audience,
    timelines: Vec<Timeline>,
    parts: Vec<Part>,
    board: Mutex<Board<'a>>,
}

/// All that the parts share.
struct Board<'a> {
    record: Record<'a>,
    town: Town<'a>,
    samples: Samples,
    /// The parts that have something left to do before the run can end.
    unfinished: Vec<bool>,
    /// By producer, the readings that are yet to be posted.
    unposted: Vec<u64>,
    /// By circuit, why it was last not opened.
    last_refusals: BTreeMap<usize, String>,
    /// By producer, when it was first told that there was no room, and in what words.
    crowded: BTreeMap<usize, (Duration, String)>,
    /// By move, when it was done, or else why it last was not.
    moves: Vec<Result<Duration, String>>,
    /// By circuit.
    placements: BTreeMap<usize, Vec<Placed>>,
    refused: Vec<Fault>,
    problems: Vec<String>,
    settled: Option<Duration>,
}

#[derive(Clone, Copy)]
enum Part {
    Director,
    Timeline(usize),
    Sampler(ProviderId),
    Producer(usize),
    Operator(usize),
    Consumer(usize),
    Move(usize),
    Drain(usize),
}

pub fn play(
    scenario: &Scenario,
    seed: u64,
    mode: Mode,
    stage: &impl Stage,
    audience: &dyn Audience,
) -> Result<Report, PlayError> {
    let run = Run::new(scenario, seed, audience);
    run.do_everywhere(Chore::Announce, stage)?;
    run.do_everywhere(Chore::Open, stage)?;
    stage.begin();
    stage.perform(&run);
    let settled = run.board().settled.ok_or(PlayError::Interrupted)?;
    run.do_everywhere(Chore::CountCopies, stage)?;
    run.do_everywhere(Chore::Delete, stage)?;
    run.do_everywhere(Chore::Inspect, stage)?;
    run.note_failures(stage);
    Ok(run.report(mode, settled))
}

impl<'a> Run<'a> {
    fn new(scenario: &'a Scenario, seed: u64, audience: &'a dyn Audience) -> Run<'a> {
        let (mut random, mut blows) = (fastrand::Rng::with_seed(!seed), Vec::new());
        let town = Town::new(scenario, &mut random);
        let timelines = faults::plan(scenario, &mut random, &mut blows);
        let mut parts = vec![Part::Director];
        parts.extend((0..timelines.len()).map(Part::Timeline));
        parts.extend((0..scenario.providers.len()).map(Part::Sampler));
        parts.extend((0..scenario.producers.len()).map(Part::Producer));
        parts.extend((0..scenario.operators.len()).map(Part::Operator));
        parts.extend((0..scenario.circuits.len()).map(Part::Consumer));
        parts.extend((0..scenario.moves.len()).map(Part::Move));
        parts.extend((0..scenario.drains.len()).map(Part::Drain));
        let board = Board {
            record: Record::new(scenario, blows),
            town,
            samples: Samples::new(scenario),
            unfinished: parts
                .iter()
                .map(|it| !matches!(it, Part::Director | Part::Sampler(_) | Part::Operator(_)))
                .collect(),
            unposted: vec![0; scenario.producers.len()],
            last_refusals: BTreeMap::new(),
            crowded: BTreeMap::new(),
            moves: vec![Err("no answer came".to_owned()); scenario.moves.len()],
            placements: BTreeMap::new(),
            refused: Vec::new(),
            problems: Vec::new(),
            settled: None,
        };
        Run { scenario, seed, audience, timelines, parts, board: Mutex::new(board) }
    }

    fn board(&self) -> MutexGuard<'_, Board<'a>> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn name(&self, provider: ProviderId) -> &str {
        self.scenario.providers[provider].name.as_str()
    }

    fn problem(&self, text: String) {
        self.board().problems.push(text);
    }

    fn note_failures(&self, stage: &impl Stage) {
        for (provider, reason) in stage.take_failures() {
            self.problem(format!("{} ended by itself: {reason}", self.name(provider)));
        }
    }

    fn report(self, mode: Mode, settled: Duration) -> Report {
        let (scenario, board) = (self.scenario, self.board.into_inner().unwrap_or_else(PoisonError::into_inner));
        let cores = scenario.providers.iter().filter(|provider| provider.role == Role::Core).count();
        let mut report = Report {
            problems: board.problems,
            title: scenario.title.clone(),
            description: scenario.description.clone(),
            mode,
            seed: self.seed,
            duration_s: scenario.duration.as_secs_f64(),
            settled_s: settled.as_millis() as f64 / 1e3,
            size: Size {
                cores,
                edges: scenario.providers.len() - cores,
                services: scenario.producers.len() + scenario.operators.len(),
                circuits: scenario.circuits.len(),
            },
            reference: (scenario.reference.clone())
                .map(|it| Reference { source: it.source, recovery_s: it.recovery.as_secs_f64() }),
            ..Report::default()
        };
        board.samples.summarize(scenario, &mut report);
        board.record.summarize(board.record.judge(&board.town.destinations()), &board.unposted, &mut report);
        board.placements.into_iter().for_each(|(circuit, placed)| report.circuits[circuit].operators = placed);
        moves::summarize(scenario, board.moves, &mut report);
        report.patients = board.town.into_reports();
        report.warnings.extend(board.crowded.iter().take(MAX_PROBLEMS).map(|(producer, (time, why))| {
            format!(
                "{} was refused at {time:.1?}, and had to wait: {why}",
                scenario.endpoint(&scenario.producers[*producer].offer)
            )
        }));
        if let count @ 1.. = report.patients.iter().filter(|patient| patient.hospital.is_none()).count() {
            report.warnings.push(format!(
                "no order came for {count} of the patients; does each crew and hospital have its circuit?"
            ));
        }
        // Whatever puts the ledger out is also named as a problem.
        report.balanced = report.problems.is_empty();
        if let Some(more @ 1..) = report.problems.len().checked_sub(MAX_PROBLEMS) {
            report.problems.splice(MAX_PROBLEMS.., [format!("and {more} more")]);
        }
        report
    }

    async fn operate(&self, index: usize, stage: &impl Stage) {
        let operator = &self.scenario.operators[index];
        let reason = match &operator.kind {
            OperatorKind::Forward(condition) => stage.operate(&operator.offer, Forward(condition.clone())).await,
            OperatorKind::Dispatch => stage.operate(&operator.offer, Dispatch).await,
        };
        self.problem(format!("the operator {} failed: {reason}", self.scenario.endpoint(&operator.offer)));
    }
}

impl Cast for Run<'_> {
    fn parts(&self) -> usize {
        self.parts.len()
    }

    async fn play(&self, part: usize, stage: &impl Stage) {
        match self.parts[part] {
            Part::Director => self.direct(stage).await,
            Part::Timeline(index) => self.strike(&self.timelines[index], stage).await,
            Part::Sampler(provider) => self.sample(provider, stage).await,
            Part::Producer(index) => self.produce(index, stage).await,
            Part::Operator(index) => self.operate(index, stage).await,
            Part::Consumer(index) => self.consume(index, part, stage).await,
            Part::Move(index) => self.make_move(index, stage).await,
            Part::Drain(index) => self.drain(index, stage).await,
        }
        self.board().unfinished[part] = false;
    }
}

async fn pause(stage: &impl Stage) {
    stage.sleep_until(stage.now() + PAUSE).await;
}

#[derive(Clone)]
struct Forward(Option<Expr>);

impl Service for Forward {
    type State = ();

    fn consume(&self, (): &mut (), item: &Item, outputs: &mut Outputs) -> Result<(), ServiceError> {
        let passes = |condition: &Expr| {
            let (payload, time) = (item.data.to_string(), item.time.parse().unwrap_or(Timestamp::from_micros(0)));
            let (kind, producer, predicates) = (PayloadKind::Json, &item.producer, &Default::default());
            condition.matches_item(&ItemView { kind, payload: payload.as_bytes(), time, producer, predicates })
        };
        if self.0.as_ref().is_none_or(passes) {
            outputs.produce(item.data.clone()).at(&item.time).to(&item.circuits);
        }
        Ok(())
    }
}
