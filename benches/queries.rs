//! What queries cost: `cargo bench --bench queries`, or with `-- rate`, `range`, `bytes` or `cascade` just that
//! trial.
//! `docs/reference/performance.md` has the method and the figures.

use std::collections::HashSet;
use std::error::Error;
use std::path::Path;
use std::time::{Duration, Instant};

use hourglass_client::{Announcement, Client, Line, Lines, Position, SqlAnswer};
use hourglass_emulation::play::play;
use hourglass_emulation::real::Node;
use hourglass_emulation::report::Mode;
use hourglass_emulation::scenario::Scenario;
use hourglass_emulation::simulated::Simulation;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use serde_json::{Value, json};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

const TELOSB: &str = include_str!("peers/telosb.csv");
/// The start of 2020, in milliseconds.
const ORIGIN: u64 = 1_577_836_800_000;

fn main() -> Outcome<()> {
    let chosen = Vec::from_iter(std::env::args().skip(1).filter(|argument| !argument.starts_with('-')));
    for (name, trial) in
        [("rate", rate as fn() -> Outcome<()>), ("range", range), ("bytes", bytes), ("cascade", cascade)]
    {
        if chosen.is_empty() || chosen.iter().any(|it| it == name) {
            trial()?;
        }
    }
    Ok(())
}

fn binary() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_hourglass"))
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

fn open(client: &Client, sql: &str, parameters: &[(&str, &str)]) -> Outcome<Lines> {
    let SqlAnswer::Circuit(circuit) = client.run_sql(None, sql, parameters)? else { return Err("no circuit".into()) };
    Ok(client.items(&circuit.id, &Position::default())?)
}

fn timed_producer() -> Announcement {
    Announcement::new("readings").time_field("at").lease_forever()
}

/// From opening a query over readings on disk to its last row, with the node and its consumer on one core.
fn rate() -> Outcome<()> {
    const READINGS: u64 = 4_000_000;
    const MOTES: u64 = 20;
    let (all, mut one) = (sched_getaffinity(None)?, CpuSet::new());
    one.set(sched_getcpu());
    sched_setaffinity(None, &one)?;
    let node = Node::core(binary(), &["--name=gateway"])?;
    let client = node.client();
    client.announce("motes", &timed_producer())?;
    let mut samples = TELOSB.lines().skip(1).map(|line| Vec::from_iter(line.split(','))).cycle();
    for first in (0..READINGS).step_by(10_000) {
        let body = String::from_iter((first..first + 10_000).zip(&mut samples).map(|(n, cells)| {
            let (at, mote, humidity, temperature) = (ORIGIN + n, n % MOTES, cells[3], cells[4]);
            format!("{{\"at\":{at},\"mote\":{mote},\"humidity\":{humidity},\"temperature\":{temperature}}}\n")
        }));
        client.post_items("motes", "application/x-ndjson", body.as_bytes(), None)?;
    }
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..5 {
        for (range, times) in [1, 100].into_iter().zip(&mut times) {
            let sql = format!(
                "SELECT mote, avg(temperature) FROM readings [RANGE {range}s, SLIDE 1s] WHERE humidity < 90 GROUP BY mote"
            );
            let start = Instant::now();
            let lines = open(&client, &sql, &[("from", "start"), ("until", "now")])?;
            let rows = lines.map(|line| line.map(|_| 1)).sum::<Result<u64, _>>()?;
            times.push(start.elapsed());
            let due = (READINGS / 1000 + range - 1) * MOTES;
            if rows != due {
                return Err(format!("{rows} rows came, and {due} were due").into());
            }
        }
    }
    let [short, long] = times.map(|times| median(times).as_secs_f64());
    let [fast, slow] = [short, long].map(|time| READINGS as f64 / time);
    println!("readings a second on one core: {fast:.0} with a range of one slide, {slow:.0} with 100 (aim: 1,000,000)");
    println!("a range of 100 slides costs {:.2} times a range of one (aim: under 2)", long / short);
    Ok(sched_setaffinity(None, &all)?)
}

/// A closed range over readings in no order, with far more groups than fit in a query's memory.
fn range() -> Outcome<()> {
    const READINGS: u64 = 20_000_000;
    const GROUPS: u64 = 1_000_000;
    /// It shares no factor with `READINGS`, so its multiples visit every reading once.
    const STRIDE: u64 = 7_368_787;
    let node = Node::core(binary(), &["--name=gateway", "--buffer-limit=4GiB"])?;
    let client = node.client();
    client.announce("motes", &timed_producer())?;
    for first in (0..READINGS).step_by(10_000) {
        let numbers = (first..first + 10_000).map(|n| n * STRIDE % READINGS);
        let lines = numbers.map(|n| format!("{{\"at\":{},\"tag\":{},\"n\":{n}}}\n", ORIGIN + n, n % GROUPS));
        client.post_items("motes", "application/x-ndjson", String::from_iter(lines).as_bytes(), None)?;
    }
    let sql = "SELECT tag, count(*) AS count, sum(n) AS sum FROM readings [RANGE 1d] GROUP BY tag";
    let (start, mut tags) = (Instant::now(), HashSet::new());
    for line in open(&client, sql, &[("from", "start"), ("until", "now")])? {
        let line: Value = line?.raw().parse()?;
        let tag = line["data"]["tag"].as_u64().ok_or_else(|| format!("not a row: {line}"))?;
        let count = READINGS / GROUPS;
        let sum = count * tag + GROUPS * count * (count - 1) / 2;
        if line["data"] != json!({"tag": tag, "count": count, "sum": sum}) || !tags.insert(tag) {
            return Err(format!("a wrong or repeated row: {line}").into());
        }
    }
    if tags.len() as u64 != GROUPS {
        return Err(format!("{} rows came, and {GROUPS} were due", tags.len()).into());
    }
    let megabytes = node.peak_memory().ok_or("the node has stopped")? / 1_000_000;
    println!("{READINGS} readings in {GROUPS} groups: exact in {:.0?}, with a peak of {megabytes} MB", start.elapsed());
    Ok(())
}

/// The bytes both ways on an edge's link in a virtual hour. Its producer posts `batch` readings at a time, at 100 Hz.
fn link_bytes(batch: u64, circuit: &str) -> Outcome<f64> {
    let text = format!(
        "duration = '1h'\n[[provider]]\nname = 'core'\n[[provider]]\nname = 'edge'\n\
         [[producer]]\nprovider = 'edge'\ntopic = 'readings'\nfile = 'telosb.csv'\nevery = '{}ms'\nbatch = {batch}\n\
         [[circuit]]\nprovider = 'core'\n{circuit}",
        batch * 10
    );
    let scenario = Scenario::parse(&text, &|_| Ok(TELOSB.into())).map_err(|diagnostics| diagnostics.to_string())?;
    let report = play(&scenario, 1, Mode::Virtual, &Simulation::start(&scenario, 1)?, &())?;
    if !report.balanced {
        return Err(report.problems.join("; ").into());
    }
    Ok(report.links.iter().map(|link| link.sent_bytes + link.received_bytes).sum::<u64>() as f64)
}

fn bytes() -> Outcome<()> {
    let sql = "SELECT count(*), avg(temperature), min(temperature), max(temperature) FROM readings [RANGE 5m]";
    for batch in [1, 100] {
        let idle = link_bytes(batch, "topic = 'readings'\nwhere = 'temperature > 1000'")?;
        let shipped = link_bytes(batch, "topic = 'readings'")? - idle;
        let summed = link_bytes(batch, &format!("sql = '{sql}'"))? - idle;
        println!(
            "100 Hz in posts of {batch}, link bytes an hour beyond the idle {idle}: {shipped} shipped, {summed} as \
             five-minute aggregates, which is 1/{:.0} (aim: 1/100)",
            shipped / summed
        );
    }
    Ok(())
}

/// From posting the reading that closes a window at the last of two doors, to the final row at headquarters.
fn delay_through(levels: &[&str]) -> Outcome<Duration> {
    let mut cores = vec![Node::core(binary(), &["--name=hq"])?];
    let mut parent = "hq";
    for name in levels {
        cores.push(Node::core(binary(), &["--join", &cores[0].client().invite_core(name)?, "--parent", parent])?);
        parent = name;
    }
    let (hq, mut doors) = (cores[0].client(), Vec::new());
    for name in ["door-1", "door-2"] {
        let invite = cores[cores.len() - 1].client().invite_edge(name)?;
        let flags = ["--join", &invite, "--parent", parent];
        doors.push(Node::edge(binary(), &flags[..if levels.is_empty() { 2 } else { 4 }])?);
        doors[doors.len() - 1].client().announce("reader", &timed_producer())?;
    }
    std::thread::sleep(Duration::from_secs(2));
    let mut lines = open(&hq, "SELECT count(*) AS n FROM readings [RANGE 10s]", &[("lateness", "0s")])?;
    let merges = hq.circuits()?.iter().flat_map(|it| &it.operators).filter(|it| it.kind == "merge").count();
    if merges < levels.len() {
        return Err(format!("only {merges} providers merge").into());
    }
    let mut delays = Vec::new();
    for window in 0..=21 {
        let mut start = Instant::now();
        for door in &doors {
            std::thread::sleep(Duration::from_millis(50));
            start = Instant::now();
            door.client().publish("reader", &[json!({"at": ORIGIN + window * 10_000})])?;
        }
        if window > 0 {
            match lines.next().ok_or("the rows ended")?? {
                Line::Item(row) if row.is_final && row.data.to_string() == r#"{"n":2}"# => delays.push(start.elapsed()),
                line => return Err(format!("a final count of 2 was due, and this came: {}", line.raw()).into()),
            }
        }
    }
    println!(
        "{} between the doors and headquarters: at worst {:.1?}",
        levels.len(),
        delays.iter().max().ok_or("no rows")?
    );
    Ok(median(delays))
}

fn cascade() -> Outcome<()> {
    let (one, four) = (delay_through(&[])?, delay_through(&["region", "warehouse"])?);
    println!(
        "a final row comes after {one:.1?} with one level, and {four:.1?} with four (aim: within 1 s of each other)"
    );
    Ok(())
}
