//! Plays a scenario on a stage: its applications, its faults, and the observer that keeps the ledger.

mod chores;
mod consumer;
mod director;
mod faults;
mod motes;
mod moves;
mod operator;
mod producer;
mod samples;
mod summary;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hourglass_model::{Fault, Faults};

use crate::ledger::Record;
use crate::report::{Mode, Placed, Report};
use crate::scenario::{ProviderId, Scenario};
use crate::stage::{Cast, Stage};
use crate::town::Town;
use chores::Chore;
use faults::Timeline;
use samples::Samples;

/// Between an application's tries at a provider that is away or full.
const PAUSE: Duration = Duration::from_millis(250);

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
    /// Each circuit whose manager has yet to say whether it had a module on a provider that lost data.
    unanswered_hosts: BTreeSet<(usize, ProviderId)>,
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
    let began = stage.begin();
    run.board().record.note_beginning(began);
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
            unanswered_hosts: BTreeSet::new(),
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
