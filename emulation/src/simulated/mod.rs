//! The product's own [`Provider`](hourglass_provider::Provider)s on a virtual clock, network and disk. An hour's outage
//! takes no waiting, and one seed always gives the same run.

mod backend;
mod changes;
mod connections;
mod host;
mod operator;
mod tasks;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_provider::api::{Answer, Problem, ProblemKind, Request};
use hourglass_provider::{ConnectionId, Input, Output, RequestId, Settings, StartError};
use hourglass_storage::disk::SyncJob;

use crate::network::{HostId, Network, Shape, StreamId, Way};
pub use backend::Simulation;
use connections::{End, Parcel};
pub use host::Host;

/// A provider that asks for this many turns in a row without time passing is spinning, which is a bug.
const MAX_TURNS_AT_ONCE: u32 = 100_000;
/// The delay from an input to the turn that handles it, with any other inputs by then. A turn itself takes no time.
const REACTION: Duration = Duration::from_micros(50);
/// As long as a real node is given to stop before it gives up on its disk.
const STOP_PATIENCE: Duration = Duration::from_secs(10);

/// Machines and their links. Time passes only while it is run.
pub struct World {
    now: Duration,
    /// The scenario's time zero.
    zero: Duration,
    random: fastrand::Rng,
    hosts: Vec<Host>,
    ids: BTreeMap<String, HostId>,
    network: Network<Parcel>,
    ends: BTreeMap<ConnectionId, End>,
    /// By time, and then by the order in which they were scheduled.
    agenda: BTreeMap<(Duration, u64), Scheduled>,
    turns: BTreeSet<(Duration, HostId)>,
    next_number: u64,
    replies: BTreeMap<RequestId, Result<Answer, Problem>>,
}

enum Scheduled {
    /// The sync belongs to one run of the host's provider, and is dropped if that run has ended.
    Sync {
        host: HostId,
        run: u64,
        job: SyncJob,
    },
    HandshakeDue(ConnectionId),
    Forget(StreamId),
}

impl World {
    pub fn with_seed(seed: u64) -> World {
        World::on(Network::with_seed(seed), seed)
    }

    fn on(network: Network<Parcel>, seed: u64) -> World {
        World {
            now: Duration::ZERO,
            zero: Duration::ZERO,
            random: fastrand::Rng::with_seed(seed).fork(),
            hosts: Vec::new(),
            ids: BTreeMap::new(),
            network,
            ends: BTreeMap::new(),
            agenda: BTreeMap::new(),
            turns: BTreeSet::new(),
            next_number: 0,
            replies: BTreeMap::new(),
        }
    }

    /// The true wall time.
    pub fn wall(&self) -> hourglass_model::Timestamp {
        hourglass_model::Timestamp::from_micros(host::WALL_AT_ZERO + self.now.as_micros() as i64)
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    /// The bytes that all links have carried, with their TCP/IP headers.
    pub fn carried_bytes(&self) -> u64 {
        self.network.carried().values().sum()
    }

    /// Adds a machine with an empty disk and a new key, in place of any of that name. It listens at `NAME:16800`.
    pub fn add(&mut self, name: &str, settings: Settings) -> &mut Host {
        let host = Host::new(name, settings, std::array::from_fn(|_| self.random.u8(..)));
        let id = *self.ids.entry(name.to_owned()).or_insert(self.hosts.len());
        if id == self.hosts.len() {
            self.hosts.push(host);
        } else {
            self.end_run(id);
            self.hosts[id] = host;
        }
        &mut self.hosts[id]
    }

    /// Machines are numbered in the order in which they were first added.
    ///
    /// # Panics
    /// If no machine of that name was added.
    pub fn id(&self, name: &str) -> HostId {
        *self.ids.get(name).unwrap_or_else(|| panic!("there is no host named {name}"))
    }

    pub fn host(&mut self, name: &str) -> &mut Host {
        let id = self.id(name);
        &mut self.hosts[id]
    }

    /// Gives a machine's access link this shape, both ways.
    pub fn shape(&mut self, name: &str, shape: Shape) {
        self.network.shape(Way::From(self.id(name)), shape.clone());
        self.network.shape(Way::To(self.id(name)), shape);
    }

    /// Until this is called, a recorded trace limits nothing.
    pub fn start_traces(&mut self) {
        self.network.start_traces(self.now);
    }

    /// Drops packets silently, until the way has been healed as often as it was cut.
    pub fn cut_way(&mut self, way: Way) {
        self.network.cut(way);
    }

    pub fn heal_way(&mut self, way: Way) {
        self.network.heal(way);
    }

    pub fn start(&mut self, name: &str) -> Result<(), StartError> {
        let id = self.id(name);
        self.end_run(id);
        let run = self.number();
        let seed = std::array::from_fn(|_| self.random.u8(..));
        self.hosts[id].start(self.now, run, seed)?;
        self.schedule_turn(id, self.now);
        Ok(())
    }

    /// As `kill -9` does: what was written stays in the page cache, and the kernel closes the sockets.
    pub fn kill(&mut self, name: &str) {
        self.end_run(self.id(name));
    }

    /// What was not synced may be lost or torn, and peers are told nothing.
    pub fn cut_power(&mut self, name: &str) {
        let id = self.id(name);
        self.hosts[id].has_power = false;
        self.end_run(id);
        self.hosts[id].disk.power_cut(&mut self.random);
        self.hosts[id].share.clear();
    }

    /// Stops a provider as SIGTERM does.
    pub fn stop(&mut self, name: &str) {
        let id = self.id(name);
        self.give(id, Input::Stop);
        self.run_until(STOP_PATIENCE, |world| !world.hosts[id].is_running());
    }

    fn end_run(&mut self, id: HostId) {
        let host = &mut self.hosts[id];
        if host.run == 0 {
            return;
        }
        host.provider = None;
        host.inputs = Vec::new();
        if let Some(time) = host.next_turn.take() {
            self.turns.remove(&(time, id));
        }
        let unanswered = std::mem::take(&mut host.unanswered);
        self.replies.extend(unanswered.into_iter().map(|request| (request, Err(not_running()))));
        self.close_ends_of(id);
    }

    pub fn request(&mut self, name: &str, request: Request) -> RequestId {
        self.request_at(self.id(name), request)
    }

    fn request_at(&mut self, host: HostId, request: Request) -> RequestId {
        let id = RequestId(self.number());
        if self.hosts[host].is_running() {
            self.hosts[host].unanswered.insert(id);
            self.give(host, Input::Request { id, request });
        } else {
            self.replies.insert(id, Err(not_running()));
        }
        id
    }

    fn abandon(&mut self, host: HostId, id: RequestId) {
        self.replies.remove(&id);
        if self.hosts[host].unanswered.remove(&id) {
            self.give(host, Input::Abandon { id });
        }
    }

    pub fn take_reply(&mut self, id: RequestId) -> Option<Result<Answer, Problem>> {
        self.replies.remove(&id)
    }

    /// Makes a request and runs until it is answered. `None` if that takes a minute.
    pub fn call(&mut self, name: &str, request: Request) -> Option<Result<Answer, Problem>> {
        let id = self.request(name, request);
        self.run_until(Duration::from_secs(60), |world| world.replies.contains_key(&id));
        self.take_reply(id)
    }

    pub fn run_for(&mut self, duration: Duration) {
        self.run_until(duration, |_| false);
    }

    fn run_until(&mut self, limit: Duration, is_done: impl Fn(&World) -> bool) {
        let end = self.now.saturating_add(limit);
        while !is_done(self) {
            let scheduled = self.agenda.first_key_value().map(|((time, _), _)| *time);
            let arrival = self.network.deadline();
            let turn = self.turns.first().map(|(time, _)| *time);
            let Some(time) = [arrival, scheduled, turn].into_iter().flatten().min().filter(|time| *time <= end) else {
                self.now = end;
                return;
            };
            self.now = self.now.max(time);
            if arrival == Some(time) {
                while let Some((stream, parcel)) = self.network.poll(self.now) {
                    self.land(stream, parcel);
                }
            } else if scheduled == Some(time) {
                let (_, event) = self.agenda.pop_first().expect("an event is scheduled");
                self.on_scheduled(event);
            } else if let Some((_, host)) = self.turns.pop_first() {
                self.take_turn(host);
            }
        }
    }

    fn on_scheduled(&mut self, event: Scheduled) {
        match event {
            Scheduled::Sync { host, run, job } if self.hosts[host].run == run && self.hosts[host].is_running() => {
                self.give(host, Input::Synced { lane: job.lane, result: self.hosts[host].disk.sync(&job) });
            }
            Scheduled::Sync { .. } => {}
            Scheduled::HandshakeDue(connection) => self.time_out(connection),
            Scheduled::Forget(stream) => self.network.close(stream),
        }
    }

    fn give(&mut self, host: HostId, input: Input) {
        if self.hosts[host].is_running() {
            self.hosts[host].inputs.push(input);
            self.schedule_turn(host, self.now + REACTION);
        }
    }

    fn schedule_turn(&mut self, id: HostId, time: Duration) {
        let next_turn = &mut self.hosts[id].next_turn;
        if next_turn.is_none_or(|planned| time < planned) {
            if let Some(planned) = next_turn.replace(time) {
                self.turns.remove(&(planned, id));
            }
            self.turns.insert((time, id));
        }
    }

    fn take_turn(&mut self, id: HostId) {
        let host = &mut self.hosts[id];
        host.next_turn = None;
        host.turns = (self.now, if host.turns.0 == self.now { host.turns.1 + 1 } else { 1 });
        if host.turns.1 > MAX_TURNS_AT_ONCE {
            return self.act(id, Output::Fatal("it is spinning, with no time passing".to_owned()));
        }
        let _span = tracing::info_span!("turn", at = ?self.now.saturating_sub(self.zero), of = %host.name).entered();
        let clocks = host.clocks(self.now);
        let Some(provider) = &mut host.provider else { return };
        for input in host.inputs.drain(..) {
            provider.handle(clocks, input);
        }
        provider.turn(clocks);
        provider.check_invariants();
        while let Some(output) = self.hosts[id].provider.as_mut().and_then(|provider| provider.poll()) {
            self.act(id, output);
        }
        if let Some(deadline) = self.hosts[id].deadline() {
            self.schedule_turn(id, deadline.max(self.now));
        }
    }

    fn act(&mut self, id: HostId, output: Output) {
        let host = &mut self.hosts[id];
        match output {
            Output::Dial { key, address } => self.dial(id, key, address),
            Output::Send { connection, bytes } => self.carry(connection, bytes),
            Output::Close { connection } => self.close(connection),
            Output::Sync(job) => {
                let delay = host.sync_time.mul_f64(0.5 + self.random.f64());
                let run = host.run;
                self.schedule(delay, Scheduled::Sync { host: id, run, job });
            }
            Output::Reply { id, result } if host.unanswered.remove(&id) => self.replies.extend([(id, result)]),
            Output::Share { key, value: Some(value) } => host.share.extend([(key, value)]),
            Output::Share { key, value: None } => drop(host.share.remove(&key)),
            Output::Fatal(reason) => {
                host.fatal = Some(reason);
                self.end_run(id);
            }
            Output::Stopped => self.end_run(id),
            Output::Reply { .. } | Output::Cores(_) | Output::Tokens(_) | Output::Admitted => {}
        }
    }

    fn schedule(&mut self, delay: Duration, event: Scheduled) {
        let key = (self.now + delay, self.number());
        self.agenda.insert(key, event);
    }

    fn number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number
    }
}

fn not_running() -> Problem {
    ProblemKind::Unavailable.because("the node is not running")
}
