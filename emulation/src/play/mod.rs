//! Runs a scenario on a backend. Each application, each timeline of faults and each sampler is a task.

mod consumer;
mod faults;
mod motes;
mod moves;
mod operator;
mod producer;
mod rounds;
mod samples;
mod summary;
mod supervisor;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hourglass_model::{Diagnostic, Diagnostics};

use crate::backend::{Backend, TaskSet};
use crate::ledger::Record;
use crate::report::{Mode, Placed, Report};
use crate::scenario::{ProviderId, Scenario};
use crate::town::Town;
use faults::Timeline;
use rounds::RoundKind;
use samples::Samples;

/// The delay before an application retries a provider that is unavailable or full.
const PAUSE: Duration = Duration::from_millis(250);

/// Receives the progress of a run.
pub trait ProgressListener: Sync {
    /// Called at each sample.
    fn progress(&self, _: &Progress) {}
    /// Called when a fault begins or ends, or a crew gets its order.
    fn news(&self, _time: Duration, _text: &str) {}
}

/// Ignores everything.
impl ProgressListener for () {}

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
    Scenario(Diagnostics),
    #[error("the run was interrupted; its nodes are stopped and their files removed")]
    Interrupted,
}

struct Run<'a> {
    scenario: &'a Scenario,
    seed: u64,
    listener: &'a dyn ProgressListener,
    timelines: Vec<Timeline>,
    tasks: Vec<Task>,
    shared: Mutex<Shared<'a>>,
}

/// The state that the tasks share.
struct Shared<'a> {
    record: Record<'a>,
    town: Town<'a>,
    samples: Samples,
    /// By task, whether it has something left to do before the run can end.
    unfinished: Vec<bool>,
    /// By producer, the readings that are yet to be posted.
    unposted: Vec<u64>,
    /// By circuit, why the last attempt to open it failed.
    last_refusals: BTreeMap<usize, String>,
    /// By circuit, how many of the dispatch service's orders it has read.
    orders: BTreeMap<usize, u64>,
    /// By producer, when it was first refused for lack of room, and the refusal's message.
    first_full_refusals: BTreeMap<usize, (Duration, String)>,
    /// By move, when it finished, or else why the last attempt failed.
    moves: Vec<Result<Duration, String>>,
    /// By circuit, where its operators ran at the end.
    placements: BTreeMap<usize, Vec<Placed>>,
    /// Each circuit whose manager has yet to say whether it had a module on a provider that lost data.
    unanswered_hosts: BTreeSet<(usize, ProviderId)>,
    refused: Vec<Diagnostic>,
    problems: Vec<String>,
    settled: Option<Duration>,
}

#[derive(Clone, Copy)]
enum Task {
    Supervisor,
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
    backend: &impl Backend,
    listener: &dyn ProgressListener,
) -> Result<Report, PlayError> {
    let run = Run::new(scenario, seed, listener);
    run.run_round(RoundKind::Announce, backend)?;
    run.run_round(RoundKind::Open, backend)?;
    let began = backend.begin();
    run.shared().record.note_beginning(began);
    backend.run_tasks(&run);
    let settled = run.shared().settled.ok_or(PlayError::Interrupted)?;
    run.run_round(RoundKind::CountCopies, backend)?;
    run.run_round(RoundKind::Delete, backend)?;
    run.run_round(RoundKind::Inspect, backend)?;
    run.note_failures(backend);
    Ok(run.report(mode, settled))
}

impl<'a> Run<'a> {
    fn new(scenario: &'a Scenario, seed: u64, listener: &'a dyn ProgressListener) -> Run<'a> {
        let mut random = fastrand::Rng::with_seed(!seed);
        let mut incidents = Vec::new();
        let town = Town::new(scenario, &mut random);
        let timelines = faults::plan(scenario, &mut random, &mut incidents);
        let mut tasks = vec![Task::Supervisor];
        tasks.extend((0..timelines.len()).map(Task::Timeline));
        tasks.extend((0..scenario.providers.len()).map(Task::Sampler));
        tasks.extend((0..scenario.producers.len()).map(Task::Producer));
        tasks.extend((0..scenario.operators.len()).map(Task::Operator));
        tasks.extend((0..scenario.circuits.len()).map(Task::Consumer));
        tasks.extend((0..scenario.moves.len()).map(Task::Move));
        tasks.extend((0..scenario.drains.len()).map(Task::Drain));
        let shared = Shared {
            record: Record::new(scenario, incidents),
            town,
            samples: Samples::new(scenario),
            unfinished: tasks
                .iter()
                .map(|it| !matches!(it, Task::Supervisor | Task::Sampler(_) | Task::Operator(_)))
                .collect(),
            unposted: vec![0; scenario.producers.len()],
            last_refusals: BTreeMap::new(),
            orders: BTreeMap::new(),
            first_full_refusals: BTreeMap::new(),
            moves: vec![Err("no answer came".to_owned()); scenario.moves.len()],
            placements: BTreeMap::new(),
            unanswered_hosts: BTreeSet::new(),
            refused: Vec::new(),
            problems: Vec::new(),
            settled: None,
        };
        Run { scenario, seed, listener, timelines, tasks, shared: Mutex::new(shared) }
    }

    fn shared(&self) -> MutexGuard<'_, Shared<'a>> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn name(&self, provider: ProviderId) -> &str {
        self.scenario.providers[provider].name.as_str()
    }

    fn problem(&self, text: String) {
        self.shared().problems.push(text);
    }

    fn note_failures(&self, backend: &impl Backend) {
        for (provider, reason) in backend.take_failures() {
            self.problem(format!("{} ended by itself: {reason}", self.name(provider)));
        }
    }
}

impl TaskSet for Run<'_> {
    fn count(&self) -> usize {
        self.tasks.len()
    }

    async fn run_task(&self, task: usize, backend: &impl Backend) {
        match self.tasks[task] {
            Task::Supervisor => self.supervise(backend).await,
            Task::Timeline(index) => self.inject_faults(&self.timelines[index], backend).await,
            Task::Sampler(provider) => self.sample(provider, backend).await,
            Task::Producer(index) => self.produce(index, backend).await,
            Task::Operator(index) => self.operate(index, backend).await,
            Task::Consumer(index) => self.consume(index, task, backend).await,
            Task::Move(index) => self.make_move(index, backend).await,
            Task::Drain(index) => self.drain(index, backend).await,
        }
        self.shared().unfinished[task] = false;
    }
}

async fn pause(backend: &impl Backend) {
    backend.sleep_until(backend.now() + PAUSE).await;
}
