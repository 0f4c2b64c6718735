//! The registry in the emulator, with edges and topics growing in step with the cores: what each core holds and sends.

use std::time::Duration;

use hourglass_emulation::network::Shape;
use hourglass_emulation::simulated::World;
use hourglass_expr::Condition;
use hourglass_model::{LeaseTerm, Value};
use hourglass_provider::api::{Announcement, Answer, Request};
use hourglass_provider::{Role, Settings};

use crate::Outcome;
use crate::table::Table;

const CORES: usize = 100;
const EDGES_EACH: usize = 100;
const TOPICS_EACH: usize = 50;
const SERVICES_AN_EDGE: usize = 5;
const SETTLING: Duration = Duration::from_secs(3);
/// With ten cores, three in ten of a core's errands are to itself, and cost no bytes.
const LEVEL: f64 = 1.5;

struct Overlay {
    world: World,
    cores: usize,
}

/// For each core.
struct Load {
    listings: Vec<f64>,
    announcing: Vec<f64>,
    looking_up: Vec<f64>,
    joining: Vec<f64>,
    idling: Vec<f64>,
}

pub fn run(table: &mut Table) -> Outcome<()> {
    let loads = [measure(CORES / 10)?, measure(CORES)?];
    let mean = |figures: &[f64]| figures.iter().sum::<f64>() / figures.len() as f64;
    let most = |figures: &[f64]| figures.iter().copied().fold(0.0, f64::max);
    let mut level =
        |what, figure: &dyn Fn(&Load) -> f64, growth| table.growth(what, loads.each_ref().map(figure), growth);
    level("Listings on a core, among 100 cores and 10,000 edges", &|load| mean(&load.listings), LEVEL);
    level("The same on the fullest core", &|load| most(&load.listings), 2.0 * LEVEL);
    level("A core's link kB while every edge announces 5 services", &|load| mean(&load.announcing), LEVEL);
    level("The same while every edge looks 5 up", &|load| mean(&load.looking_up), LEVEL);
    level("The same for an idle minute", &|load| mean(&load.idling), LEVEL);
    level("The same while every edge joins", &|load| mean(&load.joining), LEVEL);
    Ok(())
}

fn measure(cores: usize) -> Outcome<Load> {
    let mut overlay = Overlay { world: World::with_seed(1), cores };
    overlay.start(&core(0), Settings::new(core(0).parse()?))?;
    overlay.join((1..cores).map(|index| (core(index), core(0))).collect(), Role::Core)?;
    let edges = cores * EDGES_EACH;
    let newcomers = (0..edges).map(|index| (edge(index), core(index % cores))).collect();
    let joining = overlay.bytes_of(|overlay| overlay.join(newcomers, Role::Edge))?;
    let topic = |id: usize| format!("topic-{}", id % (cores * TOPICS_EACH));
    let announcing = overlay.bytes_of(|overlay| {
        let announce = |id: usize| {
            let (topics, predicates) = (vec![topic(id).parse()?], [("id".into(), Value::Int(id as i64))].into());
            let announcement =
                Announcement { topics, predicates, lease: Some(LeaseTerm::Forever), ..Default::default() };
            Ok((edge(id % edges), Request::Announce { name: format!("s{id}").parse()?, announcement }))
        };
        overlay.ask_all((0..edges * SERVICES_AN_EDGE).map(announce).collect::<Outcome<_>>()?).map(drop)
    })?;
    let looking_up = overlay.bytes_of(|overlay| {
        let look_up = |id: usize| {
            let conditions = vec![Condition::Equals { key: "id".into(), value: id.to_string() }];
            Ok((edge((id + 1) % edges), Request::Services { topic: Some(topic(id).parse()?), conditions }))
        };
        let answers = overlay.ask_all((0..edges * SERVICES_AN_EDGE).map(look_up).collect::<Outcome<_>>()?)?;
        let is_right = |answer: &Answer| matches!(answer, Answer::Services(found) if found.listings.len() == 1);
        if answers.iter().all(is_right) { Ok(()) } else { Err("a lookup did not find its one service".into()) }
    })?;
    let idling = overlay.bytes_of(|overlay| {
        overlay.world.run_for(Duration::from_secs(60) - SETTLING);
        Ok(())
    })?;
    let listings = (0..cores).map(|index| overlay.world.host(&core(index)).listings() as f64).collect();
    Ok(Load { listings, announcing, looking_up, joining, idling })
}

fn core(index: usize) -> String {
    format!("core-{index}")
}

fn edge(index: usize) -> String {
    format!("edge-{index}")
}

impl Overlay {
    fn start(&mut self, name: &str, settings: Settings) -> Outcome<()> {
        self.world.add(name, settings);
        self.world.shape(name, Shape { latency: Duration::from_millis(2), ..Shape::default() });
        Ok(self.world.start(name)?)
    }

    /// Each newcomer, with the core that invites it.
    fn join(&mut self, newcomers: Vec<(String, String)>, role: Role) -> Outcome<()> {
        let invite =
            |(name, inviter): &(String, String)| Ok((inviter.clone(), Request::Invite { name: name.parse()?, role }));
        let invites = self.ask_all(newcomers.iter().map(invite).collect::<Outcome<_>>()?)?;
        for ((name, inviter), invite) in newcomers.iter().zip(invites) {
            let Answer::Secret(invite) = invite else { return Err(format!("{inviter} gave no invite").into()) };
            self.start(name, Settings { join: Some(invite.parse()?), ..Settings::new(name.parse()?) })?;
        }
        Ok(())
    }

    fn ask_all(&mut self, requests: Vec<(String, Request)>) -> Outcome<Vec<Answer>> {
        let ids = Vec::from_iter(requests.into_iter().map(|(host, request)| self.world.request(&host, request)));
        self.world.run_for(Duration::from_secs(1));
        ids.into_iter().map(|id| Ok(self.world.take_reply(id).ok_or("a request was not answered")??)).collect()
    }

    /// The kilobytes that each core sends and receives meanwhile.
    fn bytes_of(&mut self, work: impl FnOnce(&mut Overlay) -> Outcome<()>) -> Outcome<Vec<f64>> {
        let before = self.bytes()?;
        work(self)?;
        eprintln!("  {} cores, at {:.0?} of virtual time", self.cores, self.world.now());
        Ok(self.bytes()?.into_iter().zip(before).map(|(after, before)| (after - before) as f64 / 1e3).collect())
    }

    fn bytes(&mut self) -> Outcome<Vec<u64>> {
        self.world.run_for(SETTLING);
        let of = |index| match self.world.call(&core(index), Request::Status) {
            Some(Ok(Answer::Status(status))) => {
                Ok(status.peers.iter().map(|it| it.sent_bytes + it.received_bytes).sum())
            }
            _ => Err("a core gave no status".into()),
        };
        (0..self.cores).map(of).collect()
    }
}
