//! The fault search: each seed draws a scenario, which must balance once its faults have healed.
//!
//! `HOURGLASS_SEEDS=FIRST..END` chooses other seeds. With a single seed, the nodes' logs are printed too.
//! `HOURGLASS_SCENARIO=FILE` plays that file in place of those in `scenarios`, with the logs under `--nocapture`.

mod circuits;
mod faults;
mod moves;
mod network;
mod queries;
#[path = "../support/mod.rs"]
mod support;

use std::ops::Range;
use std::path::PathBuf;
use std::{env, fs, panic};

use hourglass_emulation::play::play;
use hourglass_emulation::report::{Ledger, Mode, Report};
use hourglass_emulation::scenario::Scenario;
use hourglass_emulation::simulated::Simulation;

const CI_SEEDS: Range<u64> = 0..75;
/// From here on, a seed has fewer providers and readings, and its faults come close to each other and to what
/// its applications do.
const FIRST_DENSE_SEED: u64 = 10_000_000;

/// A scenario's text, as it is being drawn.
struct Draft {
    random: fastrand::Rng,
    /// Draws only the consumers' pauses, so that the rest of a seed's scenario does not depend on them.
    pauses: fastrand::Rng,
    /// Likewise for the senders' clocks. It is `None` where the readings are dated long ago.
    clocks: Option<fastrand::Rng>,
    text: String,
    /// In milliseconds, as all times here are.
    duration: u64,
    /// The cores come first.
    providers: Vec<String>,
    cores: usize,
    is_dense: bool,
    has_queries: bool,
    has_moves: bool,
    /// The edges have small buffers, and a consumer is away for long.
    has_full_relays: bool,
    /// The providers of the circuits.
    consumers: Vec<String>,
    /// The ids of the movable operators of the circuit that is being drawn.
    movable: Vec<String>,
    /// When operators move. In a dense seed, also when circuits are opened and when producers come and go.
    eventful_times: Vec<u64>,
}

impl Draft {
    fn of(seed: u64) -> String {
        let mut random = fastrand::Rng::with_seed(seed).fork();
        let is_dense = seed >= FIRST_DENSE_SEED;
        let (seconds, most) = if is_dense { (10..20, 3) } else { (10..45, 4) };
        let (duration, cores, edges) = (random.u64(seconds) * 1000, random.usize(1..=most), random.usize(1..=most));
        let names = (0..cores).map(|n| format!("core-{n}")).chain((0..edges).map(|n| format!("edge-{n}")));
        let text = format!("title = 'Seed {seed}'\nseed = {seed}\nduration = '{duration}ms'\nsettle = '5m'\n");
        let (providers, has_queries, has_moves) = (names.collect(), seed % 3 == 2, seed % 2 == 1);
        let has_full_relays = seed % 5 == 4;
        let (movable, eventful_times, consumers) = Default::default();
        let mut draft = Draft {
            random,
            pauses: fastrand::Rng::with_seed(!seed).fork(),
            clocks: (has_queries && !seed.is_multiple_of(4))
                .then(|| fastrand::Rng::with_seed(seed.rotate_left(32)).fork()),
            text,
            duration,
            providers,
            cores,
            is_dense,
            has_queries,
            has_moves,
            has_full_relays,
            consumers,
            movable,
            eventful_times,
        };
        let kinds = draft.kinds_of_fault();
        draft.network();
        // A circuit that a fault destroys is opened again, and its producers may be gone by then.
        draft.applications(kinds.iter().any(|kind| faults::HARSH.contains(kind)));
        draft.drains();
        if has_full_relays {
            let away = draft.pick(&draft.consumers.clone());
            draft.outage_behind_relays(&away);
        }
        draft.faults(&kinds);
        draft.text
    }

    fn table(&mut self, name: &str, lines: &[String]) {
        self.text += &format!("\n[[{name}]]\n");
        self.text.extend(lines.iter().filter(|line| !line.is_empty()).map(|line| format!("{line}\n")));
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.random.u8(..100) < percent
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    /// `KEY = 'VALUE'` this often, and otherwise nothing.
    fn maybe(&mut self, percent: u8, key: &str, values: &[&str]) -> String {
        if self.chance(percent) { format!("{key} = '{}'", self.pick(values)) } else { String::new() }
    }

    fn any_provider(&mut self) -> String {
        self.providers[self.random.usize(..self.providers.len())].clone()
    }

    fn note_event(&mut self, time: u64) {
        if self.is_dense && (1..self.duration).contains(&time) {
            self.eventful_times.push(time);
        }
    }

    fn any_time(&mut self) -> u64 {
        self.random.u64(1..self.duration)
    }
}

/// The totals of a scenario that balanced.
struct Outcome {
    ledger: Ledger,
    /// The rows of queries and modules that were checked.
    rows: u64,
    revisions: u64,
    moves: u64,
}

fn run(text: &str) -> Result<Report, String> {
    let scenario = Scenario::parse(text, &|name| Ok(moves::module(name).into_bytes())).map_err(|it| it.to_string())?;
    let stage = Simulation::start(&scenario, scenario.seed)?;
    play(&scenario, scenario.seed, Mode::Virtual, &stage, &()).map_err(|error| error.to_string())
}

fn examine(text: &str) -> Result<Outcome, String> {
    let mut report = panic::catch_unwind(|| run(text)).map_err(|_| "it panicked")??;
    // Only a death, or a limit with nobody to take what fills it, may keep a producer waiting for good.
    if !["'death'", "buffer_limit", "limit="].iter().any(|cause| text.contains(cause)) {
        let stuck = report.producers.iter().filter(|producer| producer.unaccepted > 0);
        report.problems.extend(stuck.map(|producer| format!("{} was never let go on", producer.endpoint)));
    }
    let queries = report.circuits.iter().filter_map(|circuit| circuit.query.as_ref());
    let checked = queries.filter(|query| query.is_checked);
    let (rows, revisions) = checked.fold((0, 0), |sums, query| (sums.0 + query.rows, sums.1 + query.revisions));
    let moves = report.moves.iter().filter(|one| one.done_s.is_some()).count() as u64;
    if report.problems.is_empty() {
        Ok(Outcome { ledger: report.ledger, rows, revisions, moves })
    } else {
        Err(report.problems.join("\n  "))
    }
}

fn print_logs() {
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::DEBUG)
        .without_time()
        .with_target(false)
        .with_ansi(false)
        .with_test_writer()
        .init();
}

/// Each file in `scenarios` once failed. Most are seeds, cut down to the part that made them fail.
#[test]
fn the_scenarios_that_once_failed_are_whole() {
    let files = match env::var_os("HOURGLASS_SCENARIO") {
        Some(file) => {
            if env::args().any(|argument| argument == "--nocapture") {
                print_logs();
            }
            vec![PathBuf::from(file)]
        }
        None => {
            let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/search/scenarios")).unwrap();
            folder.map(|file| file.unwrap().path()).collect()
        }
    };
    assert!(!files.is_empty());
    let problems_of = |index| examine(&fs::read_to_string(&files[index as usize]).unwrap()).err();
    let outcomes = support::on_every_processor(0..files.len() as u64, problems_of);
    let failures = outcomes
        .into_iter()
        .filter_map(|(index, problems)| Some(format!("{:?}:\n  {}\n", files[index as usize], problems?)));
    let failures = String::from_iter(failures);
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn every_seed_is_whole_once_its_faults_have_healed() {
    let seeds = support::chosen_seeds("HOURGLASS_SEEDS", CI_SEEDS);
    if seeds.end - seeds.start == 1 {
        print_logs();
    }
    let outcomes = support::on_every_processor(seeds.clone(), |seed| examine(&Draft::of(seed)));
    let total = |count: fn(&Outcome) -> u64| outcomes.iter().flat_map(|(_, outcome)| outcome).map(count).sum::<u64>();
    let (rows, revisions, moves) = (total(|it| it.rows), total(|it| it.revisions), total(|it| it.moves));
    let (accepted, deliveries) = (total(|it| it.ledger.accepted), total(|it| it.ledger.deliveries));
    let (reported, erased, repeated) =
        (total(|it| it.ledger.reported), total(|it| it.ledger.erased), total(|it| it.ledger.repeated));
    println!(
        "{seeds:?}: {accepted} accepted, {deliveries} read, {reported} reported, {erased} erased, {repeated} repeated, \
         {rows} rows of queries and modules checked, {revisions} revisions, {moves} moves"
    );
    let failures = Vec::from_iter(outcomes.iter().filter_map(|(seed, outcome)| Some((seed, outcome.as_ref().err()?))));
    for (seed, problems) in &failures {
        let file = format!("{}/seed-{seed}.toml", env!("CARGO_TARGET_TMPDIR"));
        fs::write(&file, Draft::of(**seed)).unwrap();
        for name in moves::MODULES {
            fs::write(format!("{}/{name}", env!("CARGO_TARGET_TMPDIR")), moves::module(name)).unwrap();
        }
        println!("seed {seed}:\n  {problems}");
        println!("  replay: HOURGLASS_SEEDS={seed} cargo test -p hourglass-emulation --test search");
        println!("  plots:  cargo run -- emulate {file} --report target/report");
    }
    assert!(failures.is_empty(), "{} of {} seeds failed", failures.len(), outcomes.len());
    assert!(seeds.count() < 10 || deliveries.min(rows).min(revisions).min(moves) > 0);
}
