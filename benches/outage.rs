//! What an outage costs, on real nodes: `cargo bench --bench outage`. With `-- --long` it also sits out an outage of over
//! five minutes. `docs/reference/performance.md` has the method and the figures.

use std::error::Error;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use hourglass_client::{Announcement, Line, Position};
use hourglass_emulation::real::{Direction, Node, Relay};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

const PATIENCE: Duration = Duration::from_secs(60);
const CIRCUIT: &str = r#"<circuit lease="forever"><consumer><producer topic="vitals"/></consumer></circuit>"#;

fn main() -> Outcome<()> {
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
}

impl Pair {
    fn start() -> Outcome<Pair> {
        let binary = Path::new(env!("CARGO_BIN_EXE_hourglass"));
        let core = Node::core(binary, &["--name=hospital"])?;
        let link = Relay::to(core.listen().ok_or("the core does not listen")?)?;
        let edge = Node::edge(binary, &["--join", &core.client().invite_edge("amb")?, &link.flag()])?;
        edge.client().announce("oximeter", &Announcement::new("vitals").lease_forever())?;
        let circuit = core.client().open_circuit(CIRCUIT)?.id;
        Ok(Pair { core, edge, link, circuit })
    }

    fn publish(&self, n: u64) -> Outcome<()> {
        Ok(self.edge.client().publish("oximeter", &[n]).map(drop)?)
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

/// Each outage lasts until both ends have noticed it, and then one of `lengths` more. They take turns in direction.
fn outages(title: &str, lengths: &[Duration]) -> Outcome<()> {
    let pair = Pair::start()?;
    let mut lines = pair.core.client().items(&pair.circuit, &Position::default())?;
    let (mut noticed, mut resumed) = (Vec::new(), Vec::new());
    for (n, length) in (0..).zip(lengths) {
        pair.wait_until_linked(true)?;
        thread::sleep(Duration::from_millis(n * 130));
        match n % 3 {
            0 => pair.link.cut(),
            1 => pair.link.cut_one_way(Direction::Up),
            _ => pair.link.cut_one_way(Direction::Down),
        }
        noticed.push(pair.wait_until_linked(false)?);
        pair.publish(n)?;
        thread::sleep(*length);
        pair.link.heal();
        let start = Instant::now();
        match lines.next().ok_or("the stream ended")?? {
            Line::Item(item) if item.seq == n + 1 => {}
            line => return Err(format!("reading {n} was due, and this came: {}", line.raw()).into()),
        }
        resumed.push(start.elapsed());
    }
    println!("{title}: noticed at both ends after {noticed:.2?}\n{title}: flowing again after {resumed:.2?}");
    Ok(())
}
