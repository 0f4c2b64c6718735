//! The emulator's backend that runs scenarios on real processes.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use hourglass_client::{Client, Item, Line, Outputs, Payload, Service, ServiceError};
use hourglass_emulation::backend::{Backend, Change, RefusalKind, TaskSet};
use hourglass_emulation::network::{Capacity, Shape, Way};
use hourglass_emulation::real::Processes;
use hourglass_emulation::scenario::{Circuit, Fault, FaultKind, Link, Offer, Provider, Scenario, Town};
use hourglass_hcdl::HcdlLimits;
use hourglass_model::Position;
use hourglass_provider::Role;
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{PATIENCE, binary, circuit, noise, wait_for};

const EAST: usize = 0;
const WEST: usize = 1;
const AMBULANCE: usize = 2;
const LATENCY: Duration = Duration::from_millis(40);
const BITS_PER_SECOND: u64 = 400_000;

/// The founder is the home of the others, and those from `cores` on are edges.
fn scenario(providers: usize, cores: usize) -> Scenario {
    let provider = |id| Provider {
        name: format!("p{id}").parse().unwrap(),
        role: if id < cores { Role::Core } else { Role::Edge },
        home: (id > 0).then_some(0),
        parent: None,
        max_disconnect: (id >= cores).then_some(Duration::from_secs(5400)),
        retain: Some(Duration::from_secs(600)),
        buffer_limit: Some(50_000_000),
        when_full: Some("drop-oldest".parse().unwrap()),
        max_item_bytes: Some(5000),
        max_operators: None,
        sync_time: Duration::ZERO,
    };
    Scenario {
        title: String::new(),
        description: String::new(),
        seed: 1,
        duration: Duration::ZERO,
        settle: Duration::ZERO,
        reference: None,
        providers: (0..providers).map(provider).collect(),
        links: Vec::new(),
        producers: Vec::new(),
        operators: Vec::new(),
        circuits: Vec::new(),
        faults: Vec::new(),
        moves: Vec::new(),
        drains: Vec::new(),
        town: Town { pace: 1.0, hospitals: Vec::new(), ambulances: Vec::new() },
    }
}

fn start(scenario: &Scenario) -> Processes {
    Processes::start(scenario, 1, binary(), Arc::default()).unwrap()
}

fn offer(provider: usize, name: &str) -> Offer {
    let predicates = [("crew".to_owned(), hourglass_model::Value::Int(2))].into();
    Offer {
        provider,
        name: name.parse().unwrap(),
        topic: name.parse().unwrap(),
        predicates,
        time_field: None,
        allow: None,
    }
}

fn reading_of(provider: usize, name: &str, body: &str) -> Circuit {
    let hcdl = hourglass_hcdl::Circuit::parse(&circuit(r#"from="start""#, body), &HcdlLimits::default()).unwrap();
    Circuit {
        provider,
        name: name.into(),
        hcdl,
        plan: None,
        modules: Default::default(),
        at: Duration::ZERO,
        pause: None,
        position: Position::default(),
    }
}

const VITALS: &str = r#"<producer topic="vitals" wait="true"><predicate crew="2"/></producer>"#;

async fn until(backend: &impl Backend, what: &str, mut is_so: impl AsyncFnMut() -> bool) {
    let deadline = backend.now() + PATIENCE;
    while !is_so().await {
        assert!(backend.now() < deadline, "gave up waiting for {what}");
        backend.sleep_until(backend.now() + Duration::from_millis(25)).await;
    }
}

async fn take<S: Backend>(backend: &S, circuit: &Circuit, reader: &mut S::Reader, count: usize) -> Vec<String> {
    let mut payloads = Vec::new();
    while payloads.len() < count {
        for line in backend.read(circuit, reader).await.unwrap() {
            if let Line::Item(item) = line {
                payloads.push(item.data.to_string());
            }
        }
    }
    payloads
}

async fn change(backend: &impl Backend, changes: &[Change]) {
    for change in changes {
        backend.change(*change).await.unwrap();
    }
}

async fn watchdog(backend: &impl Backend) {
    backend.sleep_until(Duration::from_secs(90)).await;
    panic!("the story did not end");
}

/// The process and the directory of one of the backend's nodes.
fn traces_of(backend: &Processes, provider: usize) -> (Pid, PathBuf) {
    let mut found = std::fs::read_dir("/proc").unwrap().flatten().filter_map(|process| {
        let line = std::fs::read_to_string(process.path().join("cmdline")).ok()?;
        let (before, _) = line.split_once(&format!("\0--api={}\0", backend.api(provider)))?;
        let id = Pid::from_raw(process.file_name().to_str()?.parse().ok()?)?;
        Some((id, Path::new(before.rsplit('\0').next()?).parent()?.to_owned()))
    });
    found.next().unwrap()
}

struct Links;

impl TaskSet for Links {
    fn count(&self) -> usize {
        2
    }

    async fn run_task(&self, part: usize, backend: &impl Backend) {
        if part == 1 {
            return watchdog(backend).await;
        }
        let monitor = offer(AMBULANCE, "vitals");
        let ward = reading_of(WEST, "ward", VITALS);
        let readings = noise(54, 1000);
        let reader = &mut Default::default();
        backend.announce(&monitor, false).await.unwrap();
        backend.open(&ward).await.unwrap();
        backend.begin();
        let mut pass = async |range: std::ops::Range<usize>| {
            let start = backend.now();
            let readings = &readings[range.clone()];
            backend.post(&monitor, readings, range.start as u64).await.unwrap();
            assert_eq!(take(backend, &ward, reader, readings.len()).await, readings);
            backend.now() - start
        };
        pass(0..1).await;
        assert!(pass(1..2).await >= LATENCY);
        // Noise does not compress to less than half.
        assert!(pass(2..52).await >= Duration::from_millis(25_000 * 8 * 1000 / BITS_PER_SECOND));
        assert!(backend.carried()[&(AMBULANCE, EAST)] > 25_000);

        let ways = [Way::From(AMBULANCE), Way::Between(WEST, EAST)];
        change(backend, &ways.map(Change::Cut)).await;
        backend.post(&monitor, &readings[52..], 52).await.unwrap();
        for provider in [AMBULANCE, EAST, WEST] {
            until(backend, "the cuts to show", async || !backend.status(provider).await.unwrap().is_connected).await;
        }
        assert!(backend.status(AMBULANCE).await.unwrap().backlog_items >= 2);
        change(backend, &ways.map(Change::Heal)).await;
        assert_eq!(take(backend, &ward, reader, 2).await, readings[52..]);

        backend.acknowledge(&ward, reader).await.unwrap();
        assert_eq!(backend.circuit_state(WEST).await.unwrap().0, 1);
        backend.delete(&ward).await.unwrap();
        assert_eq!(backend.read(&ward, reader).await.unwrap_err().kind, RefusalKind::NotFound);
        backend.end(&monitor).await.unwrap();
        until(backend, "the circuit to go", async || backend.circuit_state(EAST).await.unwrap() == (0, 0)).await;
    }
}

#[test]
fn links_delay_limit_and_are_cut_and_healed() {
    let mut scenario = scenario(3, 2);
    let down = Shape { latency: LATENCY, ..Shape::default() };
    let up = Shape { capacity: Capacity::BitsPerSecond(BITS_PER_SECOND), ..down.clone() };
    scenario.links.push(Link { provider: AMBULANCE, to: None, up, down, coverage: None });
    let backend = start(&scenario);
    let status = Client::new(&backend.api(AMBULANCE).to_string()).unwrap().status().unwrap();
    assert_eq!((status.buffer.limit_bytes, status.buffer.when_full.as_str()), (50_000_000, "drop-oldest"));
    assert_eq!(status.limits.unwrap().item_bytes, 5000);
    backend.run_tasks(&Links);
    assert_eq!(backend.take_failures(), []);
}

/// Returns the number of items that it has had.
#[derive(Clone)]
struct Count;

impl Service for Count {
    type State = u64;

    fn consume(&self, count: &mut u64, item: &Item, outputs: &mut Outputs) -> Result<(), ServiceError> {
        *count += 1;
        outputs.produce(Payload::json(count)?).to(&item.circuits);
        Ok(())
    }
}

/// The operator is on an edge, and both producer and consumer are on the founder.
struct Disks;

impl TaskSet for Disks {
    fn count(&self) -> usize {
        4
    }

    async fn run_task(&self, part: usize, backend: &impl Backend) {
        const EDGE: usize = 1;
        let monitor = offer(EAST, "vitals");
        let counter = offer(EDGE, "count");
        match part {
            1 => return watchdog(backend).await,
            2 => panic!("{}", backend.operate(&counter, Count).await),
            3 => {
                let silent = reading_of(EAST, "silent", r#"<producer topic="nothing" wait="true"/>"#);
                backend.open(&silent).await.unwrap();
                let mut reader = Default::default();
                // The restored edge may have lost a producer of any topic.
                let lines = backend.read(&silent, &mut reader).await.unwrap();
                assert!(matches!(&lines[..], [line] if line.raw().contains("p1/$unknown")), "{lines:?}");
                panic!("{:?}", backend.read(&silent, &mut reader).await);
            }
            _ => {}
        }
        backend.announce(&monitor, false).await.unwrap();
        let counted = |name| reading_of(EAST, name, &format!(r#"<operator topic="count">{VITALS}</operator>"#));
        let first = counted("first");
        let reader = &mut Default::default();
        until(backend, "the operator", async || backend.open(&first).await.is_ok()).await;
        let post = async |key| backend.post(&monitor, &noise(1, 1), key).await.unwrap();
        post(1).await;
        assert_eq!(take(backend, &first, reader, 1).await, ["1"]);

        change(backend, &[Change::Kill(EDGE), Change::Stop(EDGE)]).await;
        assert_eq!(backend.status(EDGE).await.unwrap_err().kind, RefusalKind::Away);
        post(1).await;
        post(2).await;
        change(backend, &[Change::Start(EDGE)]).await;
        assert_eq!(take(backend, &first, reader, 1).await, ["2"]);
        backend.delete(&first).await.unwrap();

        let later = reading_of(EDGE, "later", VITALS);
        change(backend, &[Change::Backup(EDGE, 7)]).await;
        backend.open(&later).await.unwrap();
        change(backend, &[Change::Stop(EDGE), Change::Restore(EDGE, 7), Change::Start(EDGE)]).await;
        assert_eq!(backend.delete(&later).await.unwrap_err().kind, RefusalKind::NotFound);
        let second = counted("second");
        until(backend, "the restored operator", async || backend.open(&second).await.is_ok()).await;
        assert_eq!(take(backend, &second, &mut Default::default(), 2).await, ["3", "4"]);
        backend.delete(&second).await.unwrap();

        change(backend, &[Change::Kill(EDGE), Change::Wipe(EDGE, EAST), Change::Start(EDGE)]).await;
        let third = counted("third");
        until(backend, "the wiped operator", async || backend.open(&third).await.is_ok()).await;
        assert_eq!(take(backend, &third, &mut Default::default(), 2).await, ["1", "2"]);
    }
}

#[test]
fn an_operator_outlasts_a_kill_a_restore_and_a_wipe_and_nothing_is_left_behind() {
    let backend = start(&scenario(2, 1));
    backend.run_tasks(&Disks);
    assert_eq!(backend.take_failures(), []);

    let traces = [0, 1].map(|provider| traces_of(&backend, provider));
    kill_process(traces[1].0, Signal::KILL).unwrap();
    let failures = wait_for("the death to show", || backend.take_failures(), |failures| !failures.is_empty());
    assert!(
        matches!(&failures[..], [(1, why)] if why.contains("SIGKILL") && why.contains("p1 is ready")),
        "{failures:?}"
    );
    assert_eq!(backend.take_failures(), []);

    let are_there = |(id, directory): &(Pid, PathBuf)| [Path::new(&format!("/proc/{id}")).exists(), directory.exists()];
    assert_eq!(are_there(&traces[0]), [true; 2]);
    drop(backend);
    assert_eq!(traces.each_ref().map(are_there), [[false; 2]; 2]);
}

/// Part 0 would sleep for ever, and part 1 does this.
struct Upset<F>(F);

impl<F: Fn() + Sync> TaskSet for Upset<F> {
    fn count(&self) -> usize {
        2
    }

    async fn run_task(&self, part: usize, backend: &impl Backend) {
        if part == 1 {
            return self.0();
        }
        backend.sleep_until(Duration::MAX).await;
        panic!("a sleep returned");
    }
}

#[test]
fn a_panic_or_an_interruption_ends_every_part() {
    let scenario = scenario(1, 1);
    let interrupted = Arc::new(AtomicBool::new(false));
    let backend = Processes::start(&scenario, 1, binary(), interrupted.clone()).unwrap();
    let panic = std::thread::scope(|scope| scope.spawn(|| backend.run_tasks(&Upset(|| panic!("on purpose")))).join());
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"on purpose"));
    backend.run_tasks(&Upset(|| interrupted.store(true, SeqCst)));
    assert_eq!(Processes::start(&scenario, 1, binary(), interrupted).err().unwrap(), "interrupted");
}

#[test]
fn what_real_nodes_cannot_play_is_refused() {
    assert_eq!(Processes::check(&scenario(32, 4)), Ok(()));
    let mut scenario = scenario(65, 1);
    for (line, kind) in [(9, FaultKind::PowerCut), (9, FaultKind::PowerCut), (5, FaultKind::Crash)] {
        let (at, until) = Default::default();
        scenario.faults.push(Fault { provider: 0, kind, at, until, position: Position { line, column: 1 } });
    }
    let faults = Processes::check(&scenario).unwrap_err().0;
    assert_eq!(Vec::from_iter(faults.iter().map(|fault| fault.position.line)), [1, 9]);
    assert!(faults[0].message.contains("allow 64") && faults[1].message.contains("`power-cut`"), "{faults:?}");

    scenario.providers.truncate(2);
    scenario.providers[1].buffer_limit = Some(0);
    let refusal = Processes::start(&scenario, 1, binary(), Arc::default()).err().unwrap();
    assert!(refusal.contains("cannot start p1") && refusal.contains("--buffer-limit"), "{refusal}");
}
