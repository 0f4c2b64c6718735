//! What an outage costs, on real nodes: `cargo bench --bench outage`. With `-- --long` it also sits out an outage of over
//! five minutes. `docs/performance.md` has the method and the figures.

use std::error::Error;
use std::ops::Range;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use hourglass_client::{Announcement, Client, Line, Lines, Position};
use hourglass_emulation::real::{Direction, Node, Relay, vital_signs};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

const BODY_READINGS: u64 = 1000;
const ACK_EVERY: u64 = 20_000;
const PATIENCE: Duration = Duration::from_secs(60);
const CIRCUIT: &str = r#"<circuit lease="forever"><consumer><producer topic="vitals"/></consumer></circuit>"#;

fn main() -> Outcome<()> {
    live(1, 2_000_000)?;
    live(10, 2_000_000)?;
    one_at_a_time(2000)?;
    for readings in [50_000, 500_000, 5_000_000] {
        backlog(readings)?;
    }
    outages("short outages", &Vec::from_iter((0..15).map(|round| Duration::from_millis(round * 370))))?;
    if std::env::args().any(|argument| argument == "--long") {
        outages("outages of 295 s and 330 s", &[295, 330].map(Duration::from_secs))?;
    }
    Ok(())
}

/// An edge with a producer, its core with a consumer, and the link between them.
struct Pair {
    core: Node,
    edge: Node,
    link: Relay,
    circuit: String,
    vitals: Vec<String>,
}

impl Pair {
    fn start() -> Outcome<Pair> {
        let binary = Path::new(env!("CARGO_BIN_EXE_hourglass"));
        // The nine circuits that nobody reads must not meet the buffer limit.
        let core = Node::core(binary, &["--name=hospital", "--buffer-limit=10GiB"])?;
        let link = Relay::to(core.listen().ok_or("the core does not listen")?)?;
        let edge = Node::edge(binary, &["--join", &core.client().invite_edge("amb")?, &link.flag()])?;
        edge.client().announce("oximeter", &Announcement::new("vitals").lease_forever())?;
        let circuit = core.client().open_circuit(CIRCUIT)?.id;
        let vitals = vital_signs(include_str!("../examples/vitals/bidmc_25_Numerics.csv"))?;
        Ok(Pair { core, edge, link, circuit, vitals })
    }

    fn publish(&self, producer: &Client, numbers: Range<u64>) -> Outcome<()> {
        for first in numbers.clone().step_by(BODY_READINGS as usize) {
            let reading =
                |n: u64| format!("{{\"n\":{n},\"vitals\":{}}}\n", self.vitals[n as usize % self.vitals.len()]);
            let body: String = (first..numbers.end.min(first + BODY_READINGS)).map(reading).collect();
            producer.post_items("oximeter", "application/x-ndjson", body.as_bytes(), None)?;
        }
        Ok(())
    }

    fn lines(&self) -> Outcome<Lines> {
        Ok(self.core.client().items(&self.circuit, &Position::default())?)
    }

    /// Fails unless exactly these readings come next.
    fn consume(&self, lines: &mut Lines, numbers: Range<u64>) -> Outcome<()> {
        for n in numbers {
            match lines.next().ok_or("the stream ended")?? {
                Line::Item(item) if item.seq == n + 1 => {}
                line => return Err(format!("reading {n} was due, and this came: {}", line.raw()).into()),
            }
            if (n + 1) % ACK_EVERY == 0 {
                self.core.client().ack(&self.circuit, lines.reached())?;
            }
        }
        Ok(())
    }

    fn wait_until_linked(&self, linked: bool) -> Outcome<Duration> {
        let (start, ends) = (Instant::now(), [self.core.client(), self.edge.client()]);
        for end in ends {
            while end.status()?.peers.iter().any(|peer| peer.connected != linked) {
                if start.elapsed() > PATIENCE {
                    return Err("the link's state never changed".into());
                }
                thread::sleep(Duration::from_millis(10));
            }
        }
        Ok(start.elapsed())
    }
}

fn live(circuits: usize, readings: u64) -> Outcome<()> {
    let pair = Pair::start()?;
    for _ in 1..circuits {
        pair.core.client().open_circuit(CIRCUIT)?;
    }
    let (mut lines, start) = (pair.lines()?, Instant::now());
    thread::scope(|scope| {
        let consumer = scope.spawn(|| pair.consume(&mut lines, 0..readings));
        pair.publish(&pair.edge.client(), 0..readings)?;
        consumer.join().map_err(|_| "the consumer failed")?
    })?;
    let (rate, bytes) = (readings as f64 / start.elapsed().as_secs_f64(), pair.link.carried(Direction::Up));
    println!("live, {circuits} circuit(s): {rate:.0} readings/s, {bytes} bytes up the link");
    Ok(())
}

fn one_at_a_time(readings: u64) -> Outcome<()> {
    let pair = Pair::start()?;
    let (mut lines, producer, mut delays) = (pair.lines()?, pair.edge.client(), Vec::new());
    for n in 0..readings {
        let start = Instant::now();
        pair.publish(&producer, n..n + 1)?;
        pair.consume(&mut lines, n..n + 1)?;
        delays.push(start.elapsed());
    }
    delays.sort();
    println!(
        "one at a time: median {:.2?}, 99th percentile {:.2?}",
        delays[delays.len() / 2],
        delays[delays.len() * 99 / 100]
    );
    Ok(())
}

fn backlog(readings: u64) -> Outcome<()> {
    let megabytes =
        |node: &Node| node.peak_memory().map_or("?".to_owned(), |bytes| format!("{:.1}", bytes as f64 / 1e6));
    let mut pair = Pair::start()?;
    pair.link.cut();
    pair.wait_until_linked(false)?;
    pair.publish(&pair.edge.client(), 0..readings - 1)?;
    let queuing = megabytes(&pair.edge);

    let start = Instant::now();
    pair.edge.restart()?;
    pair.publish(&pair.edge.client(), readings - 1..readings)?;
    let restart = start.elapsed();

    let mut lines = pair.lines()?;
    pair.link.heal();
    pair.consume(&mut lines, 0..1)?;
    let start = Instant::now();
    pair.consume(&mut lines, 1..readings)?;
    println!(
        "backlog of {readings}: accepting {restart:.0?} after kill -9, drained in {:.2?}; peak MB: edge {queuing} queuing, \
         {} restarting and draining, core {}",
        start.elapsed(),
        megabytes(&pair.edge),
        megabytes(&pair.core)
    );
    Ok(())
}

/// Each outage lasts until both ends have noticed it, and then one of `lengths` more. They take turns in direction.
fn outages(title: &str, lengths: &[Duration]) -> Outcome<()> {
    let pair = Pair::start()?;
    let (mut lines, mut noticed, mut resumed) = (pair.lines()?, Vec::new(), Vec::new());
    for (n, length) in (0..).zip(lengths) {
        pair.wait_until_linked(true)?;
        thread::sleep(Duration::from_millis(n * 130));
        match n % 3 {
            0 => pair.link.cut(),
            1 => pair.link.cut_one_way(Direction::Up),
            _ => pair.link.cut_one_way(Direction::Down),
        }
        noticed.push(pair.wait_until_linked(false)?);
        pair.publish(&pair.edge.client(), n..n + 1)?;
        thread::sleep(*length);
        pair.link.heal();
        let start = Instant::now();
        pair.consume(&mut lines, n..n + 1)?;
        resumed.push(start.elapsed());
    }
    println!("{title}: noticed at both ends after {noticed:.2?}\n{title}: flowing again after {resumed:.2?}");
    Ok(())
}
