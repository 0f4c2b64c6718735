//! Seeded storms of cuts, crashes and power cuts, after which everything must be whole and nothing left behind.
//!
//! `HOURGLASS_STORM_SEEDS=FIRST..END` chooses other seeds.

use std::collections::BTreeMap;

use hourglass_provider::api::{IdempotencyKey, Request};

use crate::city::*;
use crate::operators::{THROUGH_TRIAGE, pass_on, triage};

const CORES: [&str; 4] = ["hospital", "clinic", "dispatch", "archive"];
const EDGES: [&str; 3] = ["amb-1", "amb-2", "phone"];
const INPUTS: [&str; 5] = [
    ANY_VITALS,
    r#"<filter where="spo2 &lt; 90"><producer topic="vitals" wait="true"/></filter>"#,
    r#"<store topic="history" at="hospital"><producer topic="vitals" wait="true"/></store>"#,
    r#"<buffer at="phone" limit="1GB"><producer topic="vitals" wait="true"/></buffer>"#,
    THROUGH_TRIAGE,
];

struct Storm {
    city: City,
    random: fastrand::Rng,
    hosts: Vec<&'static str>,
    operator_host: &'static str,
    consumers: Vec<(Consumer, &'static str)>,
    /// Each producer's host, how many items it has had accepted, and where the body that it must repeat ends.
    producers: BTreeMap<&'static str, (u64, Option<u64>)>,
}

impl Storm {
    fn gather(seed: u64) -> Storm {
        let (mut city, mut random) = (City::with_seed(seed), fastrand::Rng::with_seed(seed));
        let cores = &CORES[..random.usize(1..=CORES.len())];
        (1..cores.len()).for_each(|at| city.core(cores[at], cores[random.usize(..at)]));
        EDGES.iter().for_each(|edge| city.edge(edge, random.choice(cores).unwrap()));
        let hosts = [cores, &EDGES].concat();
        for host in &hosts {
            (city.host(host).latency, city.host(host).sync_time) =
                (millis(random.u64(1..40)), millis(random.u64(1..15)));
        }
        let operator_host = random.choice(hosts.clone()).unwrap();
        city.announce(operator_host, "triage", triage());
        let mut open = |_| {
            let (input, priority) =
                (random.choice(INPUTS).unwrap(), random.choice(["alert", "normal", "bulk"]).unwrap());
            (
                city.open(random.choice(&hosts).unwrap(), &format!(r#"priority="{priority}" notify="true""#), input),
                input,
            )
        };
        let consumers = (0..5).map(&mut open).collect();
        let producers = [EDGES[0], EDGES[1], cores[cores.len() - 1]].map(|host| (host, (0, None))).into();
        Storm { city, random, hosts, operator_host, consumers, producers }
    }

    /// A body's fate is unknown if its provider dies before answering, so it is sent again under the same key.
    fn publish(&mut self, host: &'static str, waits: bool) {
        self.city.request(host, Request::Announce { name: "oximeter".parse().unwrap(), announcement: offer("vitals") });
        let (first, pending) = self.producers.get_mut(host).unwrap();
        let end = *pending.get_or_insert(*first + self.random.choice([1, 1, 3, 40, 700]).unwrap());
        let base = 1_000_000 * self.hosts.iter().position(|known| *known == host).unwrap() as u64;
        let key = Some(IdempotencyKey { key: first.to_le_bytes().to_vec(), fingerprint: 0 });
        let request =
            Request::Accept { name: "oximeter".parse().unwrap(), batches: readings(base + *first..base + end), key };
        if !waits {
            self.city.request(host, request);
        } else if matches!(self.city.call(host, request), Some(Ok(_))) {
            (*first, *pending) = (end, None);
        }
    }

    fn blow(&mut self) {
        let host = self.random.choice(self.hosts.clone()).unwrap();
        let producer = self.random.choice(Vec::from_iter(self.producers.keys().copied())).unwrap();
        let is_running = self.city.host(host).is_running();
        match self.random.u8(..22) {
            0 => self.city.cut(host),
            1 => self.city.host(host).can_send = false,
            2 => self.city.host(host).can_receive = false,
            3..=6 => self.city.heal(host),
            7 => self.city.kill(host),
            8 => self.city.cut_power(host),
            9 if is_running => self.city.stop(host),
            10 => self.city.host(host).disk.fail_syncs(self.random.u8(..3) == 0),
            11..=13 if !is_running => self.city.restart(host),
            14 => self.publish(producer, false),
            15 | 16 => self.serve(),
            _ => self.publish(producer, true),
        }
        let longest = self.random.choice([3, 60, 400, 4000]).unwrap();
        self.city.run_for(millis(self.random.u64(..longest)));
    }

    /// The operator and the consumers do their work. A failing disk may refuse it, and it is then done again later.
    fn serve(&mut self) {
        if self.city.host(self.operator_host).is_running() {
            drop(pass_on(&mut self.city, self.operator_host));
        }
        for (consumer, _) in &mut self.consumers {
            if self.city.host(&consumer.host).is_running() {
                self.city.read(consumer);
                drop(self.city.acknowledge(consumer));
            }
        }
    }

    fn clear_up(&mut self) {
        for host in self.hosts.clone() {
            self.city.heal(host);
            self.city.host(host).disk.fail_syncs(false);
            if !self.city.host(host).is_running() {
                self.city.restart(host);
            }
        }
        self.city.run_for(seconds(2));
        Vec::from_iter(self.producers.keys().copied()).into_iter().for_each(|host| self.publish(host, true));
        for _ in 0..40 {
            self.city.run_for(millis(500));
            self.serve();
        }
    }

    fn check(&mut self) {
        for (consumer, input) in &self.consumers {
            assert_eq!(consumer.gaps(), [], "at {} through {input}", consumer.host);
            let mut got: BTreeMap<u64, Vec<u64>> = BTreeMap::new();
            consumer.numbers().into_iter().for_each(|n| got.entry(n / 1_000_000).or_default().push(n % 1_000_000));
            for (host, (accepted, _)) in &self.producers {
                let got = got
                    .remove(&(self.hosts.iter().position(|known| known == host).unwrap() as u64))
                    .unwrap_or_default();
                let wanted = Vec::from_iter((0..*accepted).filter(|n| !input.contains("spo2") || n % 20 < 10));
                assert!(
                    got == wanted,
                    "{} of {} from {host} at {} through {input}",
                    got.len(),
                    wanted.len(),
                    consumer.host
                );
            }
        }
        for host in &self.hosts {
            let status = self.city.status(host);
            assert_eq!((status.backlog_items, status.relayed_items), (0, 0), "on {host}");
        }
        for (consumer, _) in &self.consumers {
            self.city.must(&consumer.host, Request::DeleteCircuit { circuit: consumer.id.clone() });
        }
        self.city.run_for(seconds(35));
        self.hosts.iter().for_each(|host| assert!(self.city.circuits(host).is_empty(), "a part is left on {host}"));
        assert_eq!(self.city.services("hospital", "$circuits"), []);
    }
}

fn weather(seed: u64) -> Storm {
    let mut storm = Storm::gather(seed);
    (0..120).for_each(|_| storm.blow());
    storm.clear_up();
    storm
}

pub fn for_each_seed(story: fn(u64)) {
    let chosen = std::env::var("HOURGLASS_STORM_SEEDS").unwrap_or("0..25".to_owned());
    let (first, end) = chosen.split_once("..").expect("seeds are given as FIRST..END");
    let fails = |seed: &u64| std::panic::catch_unwind(|| story(*seed)).is_err();
    let failed = Vec::from_iter((first.parse().unwrap()..end.parse().unwrap()).filter(fails));
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

#[test]
fn after_any_storm_every_circuit_is_whole() {
    for_each_seed(|seed| weather(seed).check());
}

#[test]
fn one_seed_always_gives_the_same_lines() {
    let lines = || Vec::from_iter(weather(3).consumers.into_iter().map(|(consumer, _)| consumer.lines));
    assert!(lines() == lines());
}
