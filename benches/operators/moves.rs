//! How long a module's output pauses while it moves between real nodes, under load.

use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use hourglass_client::{Announcement, Client, Line, Position};
use hourglass_emulation::real::Node;
use hourglass_wasm::{Instance, Item, Limits, Module, binary_of};

use crate::Outcome;

/// Its state is noise, and each reading changes a word of it at random.
const TALLY: &str = include_str!("../../emulation/tests/tally.wat");
const MOVES: usize = 10;
const POST_EVERY: Duration = Duration::from_millis(5);
const READINGS_A_POST: usize = 5;

fn reading(n: usize) -> String {
    format!(r#"{{"n":{n},"spo2":{}}}"#, 80 + n % 20)
}

pub fn run() -> Outcome<()> {
    [(1_000_000, 100), (100_000_000, 1000)].into_iter().try_for_each(|(bytes, aim_ms)| trial(bytes, aim_ms))
}

fn trial(state_bytes: usize, aim_ms: u64) -> Outcome<()> {
    let binary = Path::new(env!("CARGO_BIN_EXE_hourglass"));
    let hub = Node::core(binary, &["--name=hub"])?;
    let client = hub.client();
    let join = |name| -> Outcome<Node> { Ok(Node::core(binary, &["--join", &client.invite_core(name)?])?) };
    let _hosts = [join("east")?, join("west")?];
    thread::sleep(Duration::from_secs(2));
    client.announce("oximeter", &Announcement::new("vitals").lease_forever())?;
    let (hash, config) = (client.add_module(TALLY.as_bytes())?, state_bytes.div_ceil(1024).to_string());
    let element =
        format!(r#"<wasm id="op" module="{hash}" config="{config}" at="east"><producer topic="vitals"/></wasm>"#);
    let id = client.open_circuit(&format!("<circuit><consumer>{element}</consumer></circuit>"))?.id;

    let (arrivals, is_over) = (Mutex::new(Vec::new()), AtomicBool::new(false));
    let arrived = || arrivals.lock().map_or(usize::MAX, |arrivals| arrivals.len());
    let (reader, stopper) = client.stoppable();
    let (spans, posted) = thread::scope(|scope| -> Outcome<_> {
        let load = scope.spawn(|| publish(&client, &is_over));
        scope.spawn(|| {
            for line in reader.items(&id, &Position::default()).into_iter().flatten().map_while(Result::ok) {
                let text = if let Line::Item(item) = &line { item.data.to_string() } else { line.raw().to_owned() };
                arrivals.lock().into_iter().for_each(|mut arrivals| arrivals.push((Instant::now(), text.clone())));
            }
        });
        // The first readings fill the state, 64 KiB each.
        wait_until(|| arrived() > 2000 + state_bytes / 65_536);
        let spans = Outcome::<Vec<_>>::from_iter(["west", "east"].into_iter().cycle().take(MOVES).map(|to| {
            thread::sleep(Duration::from_secs(1));
            let start = Instant::now();
            client.move_operator(&id, "op", to)?;
            let took = start.elapsed();
            thread::sleep(Duration::from_millis(500));
            Ok((start..Instant::now(), took))
        }));
        is_over.store(true, SeqCst);
        let posted = load.join().unwrap_or_else(|_| Err("the producer panicked".into()));
        wait_until(|| posted.as_ref().map_or(true, |posted| arrived() >= *posted));
        stopper.stop();
        Ok((spans?, posted?))
    })?;

    let arrivals = arrivals.into_inner().map_err(|_| "the consumer panicked")?;
    if !arrivals.iter().map(|(_, text)| text.as_bytes()).eq(unmoved(&config, posted)?.iter().map(Vec::as_slice)) {
        return Err("the output is not that of a module that never moved".into());
    }
    let (mut pauses, mut totals): (Vec<_>, Vec<_>) = (spans.iter())
        .map(|(span, took)| {
            let within = arrivals.windows(2).filter(|pair| pair[1].0 >= span.start && pair[0].0 <= span.end);
            (within.map(|pair| pair[1].0 - pair[0].0).max().unwrap_or_default(), *took)
        })
        .unzip();
    pauses.sort();
    totals.sort();
    println!(
        "{} MB of state: output pauses for {:.0?} at the median and {:.0?} at worst (aim: under {aim_ms} ms); \
         a move takes {:.0?}; all {posted} outputs are right",
        state_bytes / 1_000_000,
        pauses[MOVES / 2],
        pauses[MOVES - 1],
        totals[MOVES / 2]
    );
    Ok(())
}

/// Or until it plainly never will hold, which the comparison of outputs then shows.
fn wait_until(holds: impl Fn() -> bool) {
    let end = Instant::now() + Duration::from_secs(60);
    while !holds() && Instant::now() < end {
        thread::sleep(Duration::from_millis(20));
    }
}

/// Gives how many readings that came to.
fn publish(client: &Client, is_over: &AtomicBool) -> Outcome<usize> {
    let (mut count, mut due) = (0, Instant::now());
    while !is_over.load(SeqCst) {
        let body = Vec::from_iter((count..count + READINGS_A_POST).map(reading)).join("\n");
        client.post_items("oximeter", "application/x-ndjson", body.as_bytes(), None)?;
        (count, due) = (count + READINGS_A_POST, due + POST_EVERY);
        thread::sleep(due.saturating_duration_since(Instant::now()));
    }
    Ok(count)
}

fn unmoved(config: &str, count: usize) -> Outcome<Vec<Vec<u8>>> {
    let limits = Limits { memory_bytes: 1 << 30, fuel: 1 << 30, item_bytes: 1 << 20 };
    let mut instance = Instance::start(&Module::compile(&binary_of(TALLY.as_bytes())?)?, config, limits)?;
    let mut outputs = Vec::new();
    for n in 0..count {
        outputs
            .extend(instance.consume(Item { input: 0, producer: "hub", time: 0, payload: reading(n).as_bytes() })?.0);
    }
    Ok(outputs)
}
