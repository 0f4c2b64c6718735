//! The vocabulary of the stories: providers, producers, and consumers that keep what they read.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut, Range};
use std::time::Duration;

use hourglass_emulation::network::{Shape, Way};
use hourglass_emulation::simulated::World;
use hourglass_hcdl::{Circuit, HcdlLimits};
use hourglass_model::items::{Items, ItemsBuilder};
use hourglass_model::{LeaseTerm, PayloadKind};
use hourglass_provider::api::{
    Announcement, Answer, CircuitView, Inbox, LineStyle, Problem, Request, StatusView, request,
};
use hourglass_provider::{Role, Settings};
use serde_json::Value;

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn nearby() -> Shape {
    Shape { latency: millis(2), ..Shape::default() }
}

pub struct City(World);

impl Deref for City {
    type Target = World;

    fn deref(&self) -> &World {
        &self.0
    }
}

impl DerefMut for City {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.0
    }
}

/// An application that reads one circuit.
pub struct Consumer {
    pub host: String,
    pub id: String,
    pub lines: Vec<Value>,
    pub log: Option<String>,
    pub offset: u64,
    pub complete: bool,
}

impl Consumer {
    /// The `n` of each reading, in the order of arrival.
    pub fn numbers(&self) -> Vec<u64> {
        self.lines.iter().filter_map(|line| line["data"]["n"].as_u64()).collect()
    }

    pub fn numbers_by_producer(&self) -> BTreeMap<String, Vec<u64>> {
        let mut numbers: BTreeMap<String, Vec<u64>> = BTreeMap::new();
        for line in self.lines.iter().filter(|line| line["notice"].is_null()) {
            numbers
                .entry(line["producer"].as_str().unwrap().to_owned())
                .or_default()
                .push(line["data"]["n"].as_u64().unwrap());
        }
        numbers
    }

    pub fn notices(&self) -> Vec<&str> {
        self.lines.iter().filter_map(|line| line["notice"].as_str()).collect()
    }

    pub fn gaps(&self) -> Vec<(Option<u64>, &str)> {
        let gaps = self.lines.iter().filter(|line| line["notice"] == "gap");
        gaps.map(|line| (line["lost"].as_u64(), line["reason"].as_str().unwrap())).collect()
    }

    #[track_caller]
    pub fn assert_whole(&self, numbers: Range<u64>) {
        assert_eq!(self.gaps(), []);
        assert_eq!(self.numbers(), Vec::from_iter(numbers));
    }
}

/// About a hundred bytes, which compress no better than real ones.
pub fn reading(n: u64) -> String {
    let (spo2, noise) = (80 + n % 20, fastrand::Rng::with_seed(n).u32(..));
    format!(r#"{{"n":{n},"spo2":{spo2},"trace":{noise},"note":"a reading from the pulse oximeter of a patient"}}"#)
}

pub fn readings(numbers: Range<u64>) -> Vec<Items> {
    let mut builder = ItemsBuilder::default();
    numbers.for_each(|n| builder.push(PayloadKind::Json, None, reading(n).as_bytes()));
    builder.finish()
}

/// One reading of just this size, which compresses to no less than three quarters.
pub fn image(n: u64, bytes: usize) -> Vec<Items> {
    let (mut random, mut text) = (fastrand::Rng::with_seed(n), format!(r#"{{"n":{n},"image":""#).into_bytes());
    let start = text.len();
    text.resize(bytes - 2, 0);
    random.fill(&mut text[start..]);
    text[start..].iter_mut().for_each(|byte| *byte = b']' + *byte % 32 - (*byte >> 7) * 33);
    text.extend(br#""}"#);
    let mut builder = ItemsBuilder::default();
    builder.push(PayloadKind::Json, None, &text);
    builder.finish()
}

pub fn accept(service: &str, batches: Vec<Items>) -> Request {
    Request::Accept { name: service.parse().unwrap(), batches, key: None }
}

pub fn offer(topic: &str) -> Announcement {
    Announcement { topics: vec![topic.parse().unwrap()], lease: Some(LeaseTerm::Forever), ..Announcement::default() }
}

/// A circuit with these attributes, whose consumer has this input. It is leased for ever, unless they say otherwise.
pub fn hcdl(attributes: &str, input: &str) -> String {
    let lease = if attributes.contains("lease") { "" } else { r#"lease="forever""# };
    format!("<circuit {lease} {attributes}><consumer>{input}</consumer></circuit>")
}

pub const VITALS: &str = r#"<producer topic="vitals"/>"#;
pub const ANY_VITALS: &str = r#"<producer topic="vitals" wait="true"/>"#;

impl City {
    /// A network of one core, `hospital`.
    pub fn with_seed(seed: u64) -> City {
        City::founded(seed, |_| {})
    }

    pub fn founded(seed: u64, choose: impl FnOnce(&mut Settings)) -> City {
        let mut world = World::with_seed(seed);
        choose(&mut world.add("hospital", Settings::new("hospital".parse().unwrap())).settings);
        world.shape("hospital", nearby());
        world.start("hospital").unwrap();
        City(world)
    }

    /// A hospital, and an edge `amb` whose `oximeter` is announced on `vitals`.
    pub fn with_ambulance(choose: impl FnOnce(&mut Settings)) -> City {
        let mut city = City::with_seed(7);
        city.join("amb", Role::Edge, "hospital", choose);
        city.announce("amb", "oximeter", offer("vitals"));
        city
    }

    pub fn invite(&mut self, name: &str, role: Role, core: &str) -> Settings {
        let Answer::Secret(invite) = self.must(core, Request::Invite { name: name.parse().unwrap(), role }) else {
            panic!()
        };
        Settings { join: Some(invite.parse().unwrap()), ..Settings::new(name.parse().unwrap()) }
    }

    pub fn join(&mut self, name: &str, role: Role, core: &str, choose: impl FnOnce(&mut Settings)) {
        let settings = self.invite(name, role, core);
        choose(&mut self.add(name, settings).settings);
        self.shape(name, nearby());
        self.restart(name);
        self.run_for(seconds(2));
        assert!(self.status(name).member, "{name} did not join");
    }

    pub fn edge(&mut self, name: &str, core: &str) {
        self.join(name, Role::Edge, core, |_| {});
    }

    pub fn core(&mut self, name: &str, core: &str) {
        self.join(name, Role::Core, core, |_| {});
    }

    pub fn restart(&mut self, name: &str) {
        self.start(name).unwrap();
    }

    pub fn cut(&mut self, name: &str) {
        let (up, down) = Way::of(self.id(name), None);
        self.heal(name);
        [up, down].into_iter().for_each(|way| self.cut_way(way));
    }

    pub fn heal(&mut self, name: &str) {
        let (up, down) = Way::of(self.id(name), None);
        [up, down].into_iter().for_each(|way| self.heal_way(way));
    }

    #[track_caller]
    pub fn ask(&mut self, host: &str, request: Request) -> Result<Answer, Problem> {
        self.call(host, request).unwrap_or_else(|| panic!("{host} did not answer: {:?}", self.host(host).fatal))
    }

    #[track_caller]
    pub fn must(&mut self, host: &str, request: Request) -> Answer {
        self.ask(host, request).unwrap()
    }

    pub fn status(&mut self, host: &str) -> StatusView {
        let Answer::Status(status) = self.must(host, Request::Status) else { panic!() };
        *status
    }

    pub fn is_connected(&mut self, host: &str, peer: &str) -> bool {
        self.status(host).peers.iter().any(|it| it.name.as_str() == peer && it.connected)
    }

    pub fn sent_bytes(&mut self, host: &str) -> u64 {
        self.status(host).peers.iter().map(|peer| peer.sent_bytes).sum()
    }

    pub fn announce(&mut self, host: &str, service: &str, announcement: Announcement) {
        self.must(host, Request::Announce { name: service.parse().unwrap(), announcement });
    }

    pub fn end(&mut self, host: &str, service: &str) {
        self.must(host, Request::EndService { name: service.parse().unwrap() });
    }

    pub fn try_publish(&mut self, host: &str, service: &str, numbers: Range<u64>) -> Result<Answer, Problem> {
        self.ask(host, accept(service, readings(numbers)))
    }

    #[track_caller]
    pub fn publish(&mut self, host: &str, service: &str, numbers: Range<u64>) {
        self.try_publish(host, service, numbers).unwrap();
    }

    /// Each endpoint on a topic, and whether it is within reach.
    pub fn services(&mut self, host: &str, topic: &str) -> Vec<(String, bool)> {
        let request = Request::Services { topic: Some(topic.parse().unwrap()), conditions: Vec::new() };
        let Answer::Services(request::Listings { listings, .. }) = self.must(host, request) else { panic!() };
        listings.into_iter().map(|listing| (listing.endpoint.to_string(), listing.reachable)).collect()
    }

    pub fn try_open(&mut self, host: &str, name: Option<&str>, hcdl: &str) -> Result<Consumer, Problem> {
        let circuit = Box::new(Circuit::parse(hcdl, &HcdlLimits::default()).unwrap());
        let Answer::Opened { circuit, .. } =
            self.ask(host, Request::OpenCircuit { name: name.map(str::to_owned), circuit })?
        else {
            panic!()
        };
        Ok(Consumer { host: host.to_owned(), id: circuit.id, lines: Vec::new(), log: None, offset: 0, complete: false })
    }

    #[track_caller]
    pub fn open(&mut self, host: &str, attributes: &str, input: &str) -> Consumer {
        self.try_open(host, None, &hcdl(attributes, input)).unwrap()
    }

    pub fn view(&mut self, consumer: &Consumer) -> CircuitView {
        let Answer::Circuit(view) = self.must(&consumer.host, Request::Circuit { circuit: consumer.id.clone() }) else {
            panic!()
        };
        *view
    }

    pub fn circuits(&mut self, host: &str) -> Vec<CircuitView> {
        let Answer::Circuits(views) = self.must(host, Request::Circuits) else { panic!() };
        views
    }

    /// One page of an inbox: its lines, the offset that they end at, the log's name, and whether they are the last.
    pub fn page(
        &mut self,
        host: &str,
        inbox: Inbox,
        after: Option<u64>,
        log: Option<String>,
    ) -> Result<(Vec<Value>, u64, String, bool), Problem> {
        let Answer::Page(page) = self.ask(host, Request::Read { inbox, after, log, wait: false })? else { panic!() };
        let mut text = Vec::new();
        page.write(LineStyle::Ndjson, &mut text);
        let lines = text.split_inclusive(|byte| *byte == b'\n').map(|line| serde_json::from_slice(line).unwrap());
        Ok((lines.collect(), page.through, page.log, page.last))
    }

    /// Reads what is there, and acknowledges nothing.
    pub fn read(&mut self, consumer: &mut Consumer) {
        loop {
            let inbox = Inbox::Circuit(consumer.id.clone());
            let (lines, through, log, last) =
                self.page(&consumer.host, inbox, Some(consumer.offset), consumer.log.clone()).unwrap();
            (consumer.offset, consumer.log, consumer.complete) = (through, Some(log), last);
            if lines.is_empty() {
                return;
            }
            consumer.lines.extend(lines);
        }
    }

    pub fn acknowledge(&mut self, consumer: &Consumer) -> Result<Answer, Problem> {
        self.ask(
            &consumer.host,
            Request::Ack { circuit: consumer.id.clone(), offset: consumer.offset, log: consumer.log.clone() },
        )
    }

    /// Reads and acknowledges for a while.
    pub fn consume(&mut self, consumer: &mut Consumer, duration: Duration) {
        let end = self.now() + duration;
        while self.now() < end {
            self.run_for(millis(100));
            self.read(consumer);
            self.acknowledge(consumer).unwrap();
        }
    }

    /// Reads and acknowledges until `count` readings have come in all, which must be within `limit`.
    #[track_caller]
    pub fn receive(&mut self, consumer: &mut Consumer, count: u64, limit: Duration) {
        let (end, mut looked, mut seen) = (self.now() + limit, 0, 0);
        loop {
            seen += consumer.lines[looked..].iter().filter(|line| line["notice"].is_null()).count() as u64;
            looked = consumer.lines.len();
            if seen >= count {
                return;
            }
            assert!(self.now() < end, "{seen} of {count} after {limit:?}, and {:?}", consumer.notices());
            self.consume(consumer, millis(100));
        }
    }

    /// How long it takes until `holds`.
    #[track_caller]
    pub fn time_until(&mut self, mut holds: impl FnMut(&mut City) -> bool) -> Duration {
        let start = self.now();
        while !holds(self) {
            assert!(self.now() - start < seconds(120), "it never happened");
            self.run_for(millis(20));
        }
        self.now() - start
    }
}
