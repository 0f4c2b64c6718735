//! A scenario's providers as running nodes: how the network is founded, and how it is changed.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use hourglass_client::{Client, Error, Status};
use hourglass_model::Diagnostics;
use hourglass_provider::Role;

use super::connection::Route;
use super::fabric::Fabric;
use super::member::Member;
use super::node::Node;
use super::threads::Threads;
use super::{limits, lock};
use crate::backend::{Change, Refusal, RefusalKind};
use crate::scenario::{ProviderId, Scenario};

/// How long a provider may take to join over a poor link on a machine that is very busy.
const PATIENCE: Duration = Duration::from_secs(60);
/// The delay before a request to a node is retried.
pub(super) const PAUSE: Duration = Duration::from_millis(50);

/// Dropping it ends every process and removes every file.
pub struct Processes {
    // The relays are dropped first: they may hold every descriptor, and removing a directory needs some.
    pub(super) fabric: Fabric,
    pub(super) providers: Vec<Provider>,
    pub(super) threads: Threads,
    /// The ids of the scenario's circuits. A user who watches in the console opens others.
    pub(super) opened: Mutex<BTreeSet<String>>,
}

pub(super) struct Provider {
    name: String,
    role: Role,
    api: SocketAddr,
    /// Locked for as long as a change takes.
    pub(super) member: Mutex<Member>,
}

impl Processes {
    /// Refuses a scenario whose faults need root, or that is too large for one machine.
    pub fn check(scenario: &Scenario) -> Result<(), Diagnostics> {
        limits::check(scenario)
    }

    /// Returns once every provider is a member and is linked. Once `interrupted` is set, nothing is waited for.
    pub fn start(
        scenario: &Scenario,
        seed: u64,
        binary: &Path,
        interrupted: Arc<AtomicBool>,
    ) -> Result<Processes, String> {
        limits::raise_descriptor_limit();
        let processes = Processes::prepare(scenario, seed, binary, Threads::new(interrupted))
            .map_err(|error| format!("cannot set up the nodes' directories and relays: {error}"))?;
        let has_joined = Vec::from_iter(scenario.providers.iter().map(|_| AtomicBool::new(false)));
        let failure = OnceLock::new();
        processes.threads.run(scenario.providers.len(), async |id| {
            let outcome = processes.join(id, scenario.providers[id].home, &has_joined).await;
            outcome.map_err(|error| failure.set(error)).is_err()
        });
        if processes.threads.is_over() {
            return Err("interrupted".into());
        }
        failure.into_inner().map_or(Ok(processes), Err)
    }

    /// The provider's API address, which stays the same through restarts, wipes and restores.
    pub fn api(&self, provider: ProviderId) -> SocketAddr {
        self.providers[provider].api
    }

    fn prepare(scenario: &Scenario, seed: u64, binary: &Path, threads: Threads) -> std::io::Result<Processes> {
        let nodes = scenario.providers.iter().map(|provider| Node::new(binary, provider.role == Role::Core));
        let nodes: Vec<Node> = nodes.collect::<Result<_, _>>()?;
        let cores = nodes.iter().enumerate().filter_map(|(id, node)| Some((id, node.listen()?)));
        let routes = cores.flat_map(|(to, target)| (0..nodes.len()).map(move |from| Route { from, to, target }));
        let fabric = Fabric::start(scenario.network(seed), routes.filter(|route| route.from != route.to))?;
        let providers = nodes.into_iter().zip(&scenario.providers).enumerate().map(|(id, (mut node, provider))| {
            node.is_cancelled = threads.is_over.clone();
            let name = provider.name.to_string();
            let role = provider.role;
            let api = node.api();
            Provider { name, role, api, member: Mutex::new(Member::new(node, provider, fabric.flags(id))) }
        });
        Ok(Processes { providers: providers.collect(), fabric, threads, opened: Mutex::default() })
    }

    /// Cores take turns, since the handshakes of all their pairs at once could be more than the machine keeps up with.
    async fn join(&self, id: ProviderId, home: Option<ProviderId>, has_joined: &[AtomicBool]) -> Result<(), String> {
        let Provider { name, role, member, .. } = &self.providers[id];
        let cores: Vec<ProviderId> = match role {
            Role::Core => (0..id).filter(|earlier| self.providers[*earlier].role == Role::Core).collect(),
            Role::Edge => home.into_iter().collect(),
        };
        while !cores.iter().all(|core| has_joined[*core].load(SeqCst)) {
            self.threads.sleep(PAUSE).await;
        }
        if let Some(home) = home {
            self.apply(Change::Wipe(id, home)).await?;
        }
        self.apply(Change::Start(id)).await?;

        let deadline = self.threads.now() + PATIENCE;
        let is_in = |status: Status| {
            let linked = status.peers.iter().filter(|peer| peer.connected && peer.role == "core");
            status.member && linked.count() >= cores.len()
        };
        while !self.call(id, Client::status).await.is_ok_and(is_in) {
            if let Some(failure) = lock(member).take_failures().pop() {
                return Err(format!("{name} did not join: {failure}"));
            }
            if self.threads.now() > deadline {
                return Err(format!(
                    "{name} did not join within {PATIENCE:?}; give it better links, or use fewer cores"
                ));
            }
            self.threads.sleep(PAUSE).await;
        }
        has_joined[id].store(true, SeqCst);
        Ok(())
    }

    /// Once the run is over, this never returns, unless a request that was under way succeeds.
    pub(super) async fn call<T>(
        &self,
        id: ProviderId,
        request: impl FnOnce(&Client) -> Result<T, Error>,
    ) -> Result<T, Refusal> {
        self.threads.halt_if_over().await;
        let error = match request(&self.threads.client(self.api(id))) {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        self.threads.halt_if_over().await;
        let kind = match error.status() {
            Some(404) => RefusalKind::NotFound,
            Some(409) => RefusalKind::Conflict,
            Some(410) => RefusalKind::Gone,
            Some(507) => RefusalKind::Full,
            _ if error.is_transient() || matches!(error, Error::Stopped) => RefusalKind::Away,
            _ => RefusalKind::Other,
        };
        let detail = match error {
            Error::Unreachable { cause, .. } => format!("{} does not answer: {cause}", self.providers[id].name),
            error => error.to_string(),
        };
        Err(Refusal { kind, detail })
    }

    pub(super) async fn apply(&self, change: Change) -> Result<(), String> {
        self.threads.halt_if_over().await;
        match change {
            Change::Cut(way) => self.fabric.network(|network, _| network.cut(way)),
            Change::Heal(way) => self.fabric.network(|network, _| network.heal(way)),
            Change::Throttle(way, limit) => self.fabric.network(|network, _| network.throttle(way, limit)),
            Change::Kill(id) => lock(&self.providers[id].member).kill(),
            Change::Stop(id) => self.alter(id, "stop", Member::stop).await?,
            Change::Start(id) => self.alter(id, "start", Member::start).await?,
            Change::Backup(id, number) => self.alter(id, "back up", |member| member.back_up(number)).await?,
            Change::Restore(id, number) => self.alter(id, "restore", |member| member.restore(number)).await?,
            Change::FlipBit(id, number) => self.alter(id, "damage", |member| member.flip_bit(number)).await?,
            Change::LoseJournal(id, keep) => self.alter(id, "damage", |member| member.lose_journal(keep)).await?,
            Change::Wipe(id, inviter) => {
                let invite = self.invite(id, inviter).await?;
                self.alter(id, "wipe", |member| member.wipe(&invite)).await?;
            }
            Change::Revoke(id, core) => {
                let name = &self.providers[id].name;
                let outcome = self.call(core, |client| client.revoke_member(name)).await;
                outcome.map_err(|refusal| format!("cannot revoke {name}: {refusal}"))?;
            }
            Change::InviteBack(id, core) => {
                let invite = self.invite(id, core).await?;
                lock(&self.providers[id].member).join_with(&invite);
            }
            Change::CutPower(_) | Change::FillDisk(..) | Change::FailSyncs(..) | Change::StepClock(..) => {
                return Err(format!("real nodes cannot be put through {change:?}"));
            }
        }
        Ok(())
    }

    async fn invite(&self, id: ProviderId, inviter: ProviderId) -> Result<String, String> {
        let Provider { name, role, .. } = &self.providers[id];
        let invite = if *role == Role::Core { Client::invite_core } else { Client::invite_edge };
        let invite = self.call(inviter, |client| invite(client, name)).await;
        invite.map_err(|refusal| format!("cannot invite {name}: {refusal}"))
    }

    async fn alter<E: std::error::Error>(
        &self,
        id: ProviderId,
        verb: &str,
        action: impl FnOnce(&mut Member) -> Result<(), E>,
    ) -> Result<(), String> {
        let Provider { name, member, .. } = &self.providers[id];
        let outcome = action(&mut lock(member));
        self.threads.halt_if_over().await;
        outcome.map_err(|error| format!("cannot {verb} {name}: {error}"))
    }
}
