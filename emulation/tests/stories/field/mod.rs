//! Faults that users of brokers, bridges and log shippers have reported. Those that need real processes are in
//! `tests/end_to_end/field`.

mod clocks;
mod disks;
mod links;
mod poor_links;
mod versions;

use hourglass_emulation::network::{Capacity, Shape};
use hourglass_provider::{Role, Settings};

use crate::city::*;

const NOTIFY: &str = r#"notify="true""#;

/// Where the consumer is, what the ambulance's link is like, and the seed.
#[derive(Clone, Debug)]
struct Staging {
    sink: &'static str,
    seed: u64,
    link: Shape,
}

fn link(latency_ms: u64, bits_a_second: u64, loss: f64) -> Shape {
    Shape { latency: millis(latency_ms), capacity: Capacity::BitsPerSecond(bits_a_second), loss }
}

/// How many times over each story is told, with other seeds. A failure's output names the staging.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("HOURGLASS_FIELD_SEEDS").map_or(1, |count| count.parse().unwrap())
}

/// With the consumer on the ambulance's core, on another core, and on that one's edge.
fn stagings_over(link: Shape) -> impl Iterator<Item = Staging> {
    let sinks = seeds().flat_map(|_| ["hospital", "clinic", "phone"]);
    sinks.zip(0..).map(move |(sink, seed)| Staging { sink, link: link.clone(), seed })
}

/// Over a good link and a mobile one.
fn stagings() -> impl Iterator<Item = Staging> {
    stagings_over(nearby()).chain(stagings_over(link(40, 2_000_000, 0.01)))
}

impl Staging {
    /// An edge `amb` whose `oximeter` is on `vitals`, and a consumer of that with these attributes.
    fn set(&self, attributes: &str) -> (City, Consumer) {
        self.set_with(attributes, |_| {})
    }

    fn set_with(&self, attributes: &str, choose: impl Fn(&mut Settings)) -> (City, Consumer) {
        println!("{:.200}", format!("{self:?}"));
        let mut city = City::founded(self.seed, &choose);
        city.join("amb", Role::Edge, "hospital", &choose);
        city.announce("amb", "oximeter", offer("vitals"));
        if self.sink != "hospital" {
            city.join("clinic", Role::Core, "hospital", &choose);
        }
        if self.sink == "phone" {
            city.join("phone", Role::Edge, "clinic", &choose);
        }
        city.run_for(millis(100));
        let consumer = city.open(self.sink, attributes, VITALS);
        city.shape("amb", self.link.clone());
        // This gives the timers a different phase for each seed, and lets the link's new shape be measured.
        city.run_for(millis(fastrand::Rng::with_seed(self.seed).u64(5000..10_000)));
        (city, consumer)
    }
}

impl City {
    /// Every reading has come, and nothing more does.
    #[track_caller]
    fn assert_drains_whole(&mut self, consumer: &mut Consumer, count: u64, limit: std::time::Duration) {
        self.receive(consumer, count, limit);
        let settled = self.time_until(|city| city.undelivered("amb") == 0);
        assert!(settled < seconds(10), "the backlog stood for {settled:?} more");
        self.consume(consumer, seconds(1));
        consumer.assert_whole(0..count);
    }

    fn undelivered(&mut self, host: &str) -> u64 {
        let status = self.status(host);
        status.backlog_items + status.relayed_items
    }

    fn has_link(&mut self, host: &str) -> bool {
        self.status(host).peers.iter().any(|peer| peer.connected)
    }

    #[track_caller]
    fn assert_warns(&mut self, host: &str, words: &[&str]) {
        let warnings = self.status(host).warnings;
        assert!(warnings.iter().any(|it| words.iter().all(|word| it.contains(word))), "{host}: {warnings:?}");
    }
}
