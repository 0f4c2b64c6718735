//! The product's own [`Provider`]s on a virtual clock, network and disk. An hour's outage takes no waiting, and one
//! seed always gives the same run.
//!
//! The network is ordered streams with a delay. A cut is silent: what is sent into it vanishes, and that direction of
//! the connection never works again. Bandwidth, packet loss, the DHT and HTTP are not modelled.

mod host;
mod network;

use std::collections::BTreeMap;
use std::time::Duration;

pub use host::Host;
use hourglass_provider::api::{Answer, Problem, Request};
use hourglass_provider::{ConnectionId, Input, Output, RequestId, Settings, StartError};
use hourglass_services::disk::SyncJob;
use network::End;

/// A provider that asks for this many turns in a row without time passing is spinning, which is a fault of its own.
const MAX_TURNS_AT_ONCE: u32 = 100_000;

pub struct World {
    now: Duration,
    random: fastrand::Rng,
    hosts: BTreeMap<String, Host>,
    ends: BTreeMap<ConnectionId, End>,
    /// By time, and then by the order in which they were scheduled.
    agenda: BTreeMap<(Duration, u64), Happening>,
    next_number: u64,
    replies: BTreeMap<RequestId, Result<Answer, Problem>>,
}

struct Happening {
    host: String,
    /// It is for one run of the host's provider, and no later one.
    run: u64,
    kind: HappeningKind,
}

enum HappeningKind {
    Input(Input),
    Sync(SyncJob),
}

impl World {
    pub fn with_seed(seed: u64) -> World {
        World {
            now: Duration::ZERO,
            random: fastrand::Rng::with_seed(seed),
            hosts: BTreeMap::new(),
            ends: BTreeMap::new(),
            agenda: BTreeMap::new(),
            next_number: 0,
            replies: BTreeMap::new(),
        }
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    /// Adds a machine with an empty disk and a new key, in place of any of that name. It listens at `NAME:16800`.
    pub fn add(&mut self, name: &str, settings: Settings) -> &mut Host {
        self.kill(name);
        let host = Host::new(settings, std::array::from_fn(|_| self.random.u8(..)));
        self.hosts.entry(name.to_owned()).insert_entry(host).into_mut()
    }

    /// # Panics
    /// If no machine of that name was added.
    pub fn host(&mut self, name: &str) -> &mut Host {
        self.hosts.get_mut(name).unwrap_or_else(|| panic!("there is no host named {name}"))
    }

    pub fn start(&mut self, name: &str) -> Result<(), StartError> {
        self.kill(name);
        let (now, run, seed) = (self.now, self.number(), std::array::from_fn(|_| self.random.u8(..)));
        self.host(name).start(now, run, seed, network::address_of(name))
    }

    /// As `kill -9` does: what was written stays in the page cache, and the kernel closes the sockets.
    pub fn kill(&mut self, name: &str) {
        if self.hosts.get_mut(name).and_then(|host| host.provider.take()).is_some() {
            self.close_ends_of(name, true);
        }
    }

    /// What was not synced may be lost or torn, and peers are told nothing.
    pub fn cut_power(&mut self, name: &str) {
        let mut random = self.random.fork();
        let host = self.host(name);
        host.provider = None;
        host.disk.power_cut(&mut random);
        host.share.clear();
        self.close_ends_of(name, false);
    }

    /// As SIGTERM does.
    pub fn stop(&mut self, name: &str) {
        self.schedule(name, Duration::ZERO, HappeningKind::Input(Input::Stop));
        self.run_until(Duration::from_secs(10), |world| world.hosts[name].provider.is_none());
    }

    pub fn request(&mut self, name: &str, request: Request) -> RequestId {
        let id = RequestId(self.number());
        self.schedule(name, Duration::ZERO, HappeningKind::Input(Input::Request { id, request }));
        id
    }

    pub fn take_reply(&mut self, id: RequestId) -> Option<Result<Answer, Problem>> {
        self.replies.remove(&id)
    }

    /// Makes a request and runs until it is answered. `None` if the provider is not running, or takes a minute.
    pub fn call(&mut self, name: &str, request: Request) -> Option<Result<Answer, Problem>> {
        let id = self.request(name, request);
        self.run_until(Duration::from_secs(60), |world| {
            world.replies.contains_key(&id) || !world.hosts[name].is_running()
        });
        self.take_reply(id)
    }

    pub fn run_for(&mut self, duration: Duration) {
        self.run_until(duration, |_| false);
    }

    fn run_until(&mut self, limit: Duration, is_done: impl Fn(&World) -> bool) {
        let (end, mut turns) = (self.now + limit, 0);
        while !is_done(self) {
            let wakers = self.hosts.iter().filter_map(|(name, host)| Some((host.deadline()?, name)));
            let scheduled = self.agenda.first_key_value().map(|((time, _), happening)| (*time, &happening.host));
            let Some((time, name)) = wakers.chain(scheduled).min().filter(|(time, _)| *time <= end) else {
                self.now = end;
                return;
            };
            turns = if time > self.now { 0 } else { turns + 1 };
            assert!(turns < MAX_TURNS_AT_ONCE, "{name} is spinning at {:?}", self.now);
            self.now = self.now.max(time);
            self.take_turn(&name.clone());
        }
    }

    fn take_turn(&mut self, name: &str) {
        let now = self.now;
        let due: Vec<_> = self.agenda.extract_if(..=(now, u64::MAX), |_, happening| happening.host == name).collect();
        let host = self.host(name);
        let (clocks, run) = (host.clocks(now), host.run);
        let Some(provider) = &mut host.provider else { return };
        for (_, happening) in due.into_iter().filter(|(_, happening)| happening.run == run) {
            let input = match happening.kind {
                HappeningKind::Input(input) => input,
                HappeningKind::Sync(job) => Input::Synced { lane: job.lane, result: host.disk.sync(&job) },
            };
            provider.handle(clocks, input);
        }
        provider.turn(clocks);
        for output in std::iter::from_fn(|| provider.poll()).collect::<Vec<_>>() {
            self.act(name, output);
        }
    }

    fn act(&mut self, name: &str, output: Output) {
        match output {
            Output::Dial { key, address } => self.dial(name, key, address),
            Output::Send { connection, bytes } => self.carry(connection, Some(bytes)),
            Output::Close { connection } => self.carry(connection, None),
            Output::Sync(job) => {
                let delay = self.host(name).sync_time.mul_f64(0.5 + self.random.f64());
                self.schedule(name, delay, HappeningKind::Sync(job));
            }
            Output::Reply { id, result } => self.replies.extend([(id, result)]),
            Output::Share { key, value: Some(value) } => self.host(name).share.extend([(key, value)]),
            Output::Share { key, value: None } => drop(self.host(name).share.remove(&key)),
            Output::Fatal(reason) => {
                self.host(name).fatal = Some(reason);
                self.kill(name);
            }
            Output::Stopped => self.kill(name),
            Output::Cores(_) | Output::Tokens(_) | Output::Admitted => {}
        }
    }

    fn schedule(&mut self, name: &str, delay: Duration, kind: HappeningKind) {
        let (key, run) = ((self.now + delay, self.number()), self.host(name).run);
        self.agenda.insert(key, Happening { host: name.to_owned(), run, kind });
    }

    fn number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number
    }
}
