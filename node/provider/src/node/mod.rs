//! A running provider: its parts, and the turn that routes events between them.
//!
//! The parts own the state and the rules. [`Node`] lends them to each other and decides the order of effects. Its
//! methods are in five files, and each file calls only those below it:
//!
//! | File | Handles |
//! |---|---|
//! | this one | Loading, inputs, the turn, and stopping |
//! | [`requests`] | Requests of the API |
//! | [`connections`] | Messages from other providers, and links and members that come and go |
//! | [`lookups`] | Events of the registry, and the requests that need its answers, such as opening a circuit |
//! | [`events`] | Events of the service layer and the manager, and replies |

mod connections;
mod events;
mod lookups;
mod requests;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use hourglass_circuit_manager::{Context, Manager};
use hourglass_model::codec::Corrupt;
use hourglass_model::time::{Now, Time};
use hourglass_registry::Registry;
use hourglass_services::layer::{Full, ServiceLayer};
use hourglass_storage::{Failure, Rollback, Storage, Table};

use crate::clock::Clock;
use crate::deferred::{AfterSync, Deferred};
use crate::driver::{Input, Output, Outputs};
use crate::fleet::Fleet;
use crate::health::Health;
use crate::membership::{Membership, Profile};
use crate::outbox::Outbox;
use crate::peers::Peers;
use crate::proxy_health::ProxyHealth;
use crate::random::Random;
use crate::requests::{Outcome, out_of_reach, stopping};
use crate::rollbacks::Rollbacks;
use crate::settings::Settings;
use crate::tokens::TokenTable;
use crate::views::Views;
use crate::waiting::Waiting;
use crate::{CHECKED_ENTRIES, members};

/// An idle provider saves its running time this often, so that restarts do not keep leases alive for ever.
const SAVE_CLOCK_INTERVAL: Duration = Duration::from_secs(10 * 60);

/// What a node is made from, at the start and after each failure of its journal.
pub(crate) struct Startup {
    pub(crate) settings: Settings,
    pub(crate) profile: Profile,
    /// The records of a core's share of the registry.
    pub(crate) registry_share: Vec<Vec<u8>>,
    /// What was found wrong while recovering the disk.
    pub(crate) recovery_warnings: Vec<String>,
    pub(crate) rollback: Option<Rollback>,
}

pub(crate) struct Node {
    settings: Settings,
    now: Now,
    random: Random,

    layer: ServiceLayer,
    registry: Registry,
    manager: Manager,

    membership: Membership,
    peers: Peers,
    outbox: Outbox,

    deferred: Deferred,
    waiting: Waiting,
    views: Views,
    tokens: TokenTable,

    rollbacks: Rollbacks,
    proxy_health: ProxyHealth,
    health: Health,
    fleet: Fleet,

    save_clock_at: Time,
    stopping: Option<Stopping>,
    outputs: Outputs,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stopping {
    /// The replies that wait for a sync are still to be sent.
    Replying,
    /// The links are closed, and the last checkpoint is being written.
    Checkpointing,
    Done,
}

impl Node {
    pub(crate) fn load(startup: &mut Startup, storage: Storage, mut random: Random, now: Now) -> Result<Node, Corrupt> {
        let settings = startup.settings.clone();
        let membership = Membership::load(startup.profile.clone(), &storage)?;
        let me = membership.name().clone();
        let tokens = TokenTable::load(&storage)?;
        let proxy_health = ProxyHealth::load(&storage)?;
        let fleet = Fleet::load(&storage, now)?;
        let mut layer = ServiceLayer::load(me.clone(), settings.policy(membership.role()), storage, now)?;
        let mut registry = Registry::new(me.clone(), membership.is_core().then(|| membership.key().0), now.time);
        if let Some(core) = registry.core_mut() {
            for record in std::mem::take(&mut startup.registry_share) {
                core.restore(&record);
            }
        }
        let mut context = Context { now, storage: layer.storage(), registry: &mut registry, network: &membership };
        let manager = Manager::load(me.clone(), &mut context)?;
        let warnings = startup.recovery_warnings.clone();
        let rollbacks = Rollbacks::load(&membership, warnings, &mut layer, &mut registry, now.time)?;
        let mut node = Node {
            peers: Peers::new(membership.role(), settings.grace(), random.number()),
            settings,
            now,
            random,
            layer,
            registry,
            manager,
            membership,
            outbox: Outbox::new(me.clone()),
            deferred: Deferred::default(),
            waiting: Waiting::default(),
            views: Views::new(me),
            tokens,
            rollbacks,
            proxy_health,
            health: Health::default(),
            fleet,
            save_clock_at: now.time + SAVE_CLOCK_INTERVAL,
            stopping: None,
            outputs: Outputs::default(),
        };
        node.start(startup.rollback)?;
        Ok(node)
    }

    fn start(&mut self, rollback: Option<Rollback>) -> Result<(), Corrupt> {
        self.outputs.push(Output::Tokens(self.tokens.clone()));
        members::resume(&mut self.membership, &mut self.layer, &self.manager);
        if self.membership.has_joined() {
            self.outputs.push(Output::Admitted);
        }
        self.update_cores();
        if !self.membership.is_core() {
            let last_home = self.membership.home_member().map(|home| home.grant.key);
            self.peers.seek_home(self.now.time, self.membership.parent_key().or(last_home));
        }
        self.circuits().reconcile_inboxes();
        if let Some(rollback) = rollback {
            self.rollbacks.report(rollback, self.random.number(), &mut self.layer, &mut self.registry, self.now);
        }
        self.health.announce(self.membership.name(), self.membership.role(), &mut self.layer);
        // The registry must know the local services before anything is asked of it.
        self.route_layer_events();
        self.load_views()?;
        self.route_events();
        Ok(())
    }

    /// When an edge links to a core, `clock` is given that core's wall clock.
    pub(crate) fn handle(&mut self, now: Now, input: Input, clock: &mut Clock) -> Result<(), Failure> {
        self.set_clock(now);
        match input {
            Input::Connected { connection, .. } if self.stopping.is_some() => {
                self.outputs.push(Output::Close { connection })
            }
            Input::Connected { connection, key, dialed } => self.handshake().on_connected(connection, key, dialed),
            Input::DialAnswered { key, took } => self.peers.on_dial_answered(now.time, key, took),
            Input::DialFailed { key, reason } => self.peers.on_dial_failed(key, reason, self.membership.directory()),
            Input::Received { connection, bytes } => self.on_received(connection, &bytes, clock),
            Input::Closed { connection } => self.disconnect(connection, &"it closed the connection"),
            Input::FoundCore { key, address } => self.peers.on_found_core(now.time, key, address, &self.membership),
            Input::Request { id, request } => self.on_request(id, request),
            Input::Abandon { id } => self.waiting.abandon(id),
            Input::Stop => {
                self.stopping.get_or_insert(Stopping::Replying);
                self.refuse_waiting();
            }
            Input::Synced { lane, result } => {
                let was_failing = self.layer.storage().is_failing();
                let grown = self.layer.storage().on_synced(lane, result)?;
                if was_failing && !self.layer.storage().is_failing() {
                    tracing::info!("the disk works again");
                }
                self.layer.on_synced(grown);
                self.run_synced_actions();
            }
        }
        Ok(())
    }

    pub(crate) fn turn(&mut self, now: Now) -> Result<(), Failure> {
        self.set_clock(now);
        if self.stopping.is_none() {
            self.run_timers();
            self.route_events();
            self.layer.serve_locally();
            self.serve_peers();
            // This comes after serving, so that the readers of `$rejected` get its items before any are dropped.
            self.proxy_health.trim_rejected(&mut self.layer, now.wall);
        }
        self.route_events();
        if self.save_clock_at <= now.time {
            self.save_clock();
        }
        // After `settle`, all of this turn's changes are in the storage's open group.
        self.layer.settle();
        self.deferred.seal(self.layer.storage().pending_commit());
        self.run_synced_actions();
        self.route_events();
        for connection in self.peers.take_dirty(now.time) {
            self.transmit(connection);
        }
        self.continue_stopping();

        self.layer.storage().flush(now.time)?;
        while let Some(job) = self.layer.storage().poll_sync() {
            self.outputs.push(Output::Sync(job));
        }
        Ok(())
    }

    fn run_timers(&mut self) {
        let now = self.now.time;
        self.layer.run_timers();
        if self.health.deadline(&self.layer) <= now {
            let status = self.status();
            self.health.take_reading(&status, now, &mut self.layer);
        }
        if self.fleet.measure(&self.layer, &self.peers, now) {
            let status = self.status();
            self.fleet.report(&status, &self.layer, &mut self.peers, now);
        }
        for ask in self.waiting.overdue_lookups(now) {
            self.registry.cancel(ask);
            self.finish_lookup(ask, false);
        }
        while let Some((request, provider)) = self.waiting.take_overdue_drain(now) {
            self.outputs.reply(request, Err(out_of_reach(&provider)));
        }
        while let Some((request, member)) = self.waiting.take_overdue_revocation(now) {
            self.finish_revocation(request, &member, None);
        }
        for connection in self.peers.handshaking() {
            if let Some(authenticated) = self.handshake().on_timer(connection) {
                self.link_up(authenticated);
            }
        }
        self.peers.dial(now, &mut self.outputs);
    }

    /// Passes on the events of every part, until no part has any more.
    fn route_events(&mut self) {
        loop {
            self.apply_member_changes();
            self.update_routes();
            let mut has_routed = self.route_layer_events();
            has_routed |= self.route_registry_events();
            has_routed |= self.route_manager_events();
            for report in self.host().send_reports() {
                self.deferred.push(report);
            }
            while let Some(body) = self.outbox.pop_to_self() {
                self.on_routed(&self.membership.name().clone(), body);
                has_routed = true;
            }
            if !has_routed {
                return;
            }
        }
    }

    fn run_synced_actions(&mut self) {
        let synced = self.layer.storage().synced_commit();
        while let Some(action) = self.deferred.pop_synced(synced) {
            match action {
                AfterSync::Reply { id, answer } => self.outputs.reply(id, Ok(answer)),
                AfterSync::List { name, reply: None } => self.update_listing(&name),
                AfterSync::List { name, reply: Some((id, answer)) } => {
                    if let Outcome::AfterSync(answer) = self.confirm_listing(id, &name, None, answer) {
                        self.outputs.reply(id, Ok(answer));
                    }
                }
                AfterSync::Send { to, body } => self.send(&to, body),
                AfterSync::Welcome { connection, greeting, grant } => {
                    if let Some(authenticated) = self.handshake().welcome(connection, greeting, Some(grant)) {
                        self.link_up(authenticated);
                    }
                }
            }
        }
    }

    fn save_clock(&mut self) {
        self.save_clock_at = self.now.time + SAVE_CLOCK_INTERVAL;
        Table::Clock.put(self.layer.storage(), [], &self.now.time);
    }

    pub(crate) fn poll(&mut self) -> Option<Output> {
        self.outputs.pop()
    }

    pub(crate) fn deadline(&self) -> Time {
        let storage = self.layer.peek_storage();
        let storage_deadline = storage.deadline().unwrap_or(Time::NEVER);
        match self.stopping {
            Some(Stopping::Checkpointing) if storage.is_settled() || storage.is_failing() => Time::ZERO,
            Some(Stopping::Done) => Time::NEVER,
            Some(_) => storage_deadline,
            None if self.peers.has_stale_routes() || self.deferred.has_open() || self.has_peers_to_serve() => {
                Time::ZERO
            }
            None => storage_deadline
                .min(self.layer.deadline())
                .min(self.registry.deadline())
                .min(self.manager.deadline())
                .min(self.peers.deadline(self.rollbacks.starts().is_ready(storage)))
                .min(self.waiting.deadline())
                .min(self.health.deadline(&self.layer))
                .min(self.fleet.deadline(&self.layer))
                .min(self.save_clock_at),
        }
    }

    /// Replies with an error to every request that waits for something other than the disk.
    fn refuse_waiting(&mut self) {
        for request in std::mem::take(&mut self.waiting).requests() {
            self.outputs.reply(request, Err(stopping()));
        }
    }

    fn continue_stopping(&mut self) {
        let is_failing = self.layer.storage().is_failing();
        match self.stopping {
            Some(Stopping::Replying) if !self.deferred.awaits_sync() || is_failing => {
                self.stopping = Some(Stopping::Checkpointing);
                self.peers.close_all(self.now.time, &mut self.outputs);
                self.layer.save_cursors();
                self.fleet.on_stopping(self.layer.storage(), self.now);
                self.save_clock();
                self.layer.storage().checkpoint();
            }
            Some(Stopping::Checkpointing) if self.layer.storage().is_settled() || is_failing => {
                self.stopping = Some(Stopping::Done);
                self.outputs.push(Output::Stopped);
            }
            _ => {}
        }
    }

    /// Drops all state that is not on disk, because the journal has failed. Open reads and a pending stop are added to
    /// `retries`, for the node that is loaded next.
    pub(crate) fn dismantle(
        mut self,
        startup: &mut Startup,
        outputs: &mut Outputs,
        retries: &mut VecDeque<Input>,
    ) -> Storage {
        retries.extend(self.waiting.take_reads().map(|(id, read)| Input::Request { id, request: read.into() }));
        retries.extend(self.stopping.map(|_| Input::Stop));
        for request in std::mem::take(&mut self.deferred).into_requests() {
            self.outputs.reply(request, Err(Full::Disk.into()));
        }
        self.refuse_waiting();
        self.peers.close_all(self.now.time, &mut self.outputs);
        startup.profile.identity = self.membership.identity().clone();
        startup.registry_share = self.registry.core().map(|core| core.records()).unwrap_or_default();
        outputs.extend(std::iter::from_fn(|| self.outputs.pop()));
        self.layer.into_storage()
    }

    /// Panics if the parts disagree with each other. It holds only at the end of a turn.
    pub(crate) fn check_invariants(&self) {
        self.layer.check_invariants();
        self.manager.check_invariants();
        self.registry.check_invariants();
        self.peers.check_invariants();
        self.deferred.check_invariants();
        self.waiting.check_invariants();
        if self.stopping.is_some() {
            // A stopping node closes its links without telling the other parts, so they need not agree about those.
            return assert_eq!(self.waiting.requests().next(), None, "a request waits at a node that is stopping");
        }

        let directory = self.membership.directory();
        assert_eq!(self.registry.link_count(), self.peers.all().len(), "the registry has missed a change of links");
        for peer in self.peers.all().take(CHECKED_ENTRIES) {
            let name = &peer.name;
            let is_current = directory.get(name).is_some_and(|it| !it.is_revoked() && it.grant.key == peer.key);
            assert!(is_current, "`{name}` is linked, but is revoked or has another key");
            assert!(self.registry.is_linked_to(name), "the registry does not know of the link to `{name}`");
            let is_home = self.membership.home_name() == Some(name);
            assert!(self.membership.is_core() || is_home, "this edge is linked to `{name}`, which is not its home");
        }
        for provider in self.waiting.providers().take(CHECKED_ENTRIES) {
            assert!(directory.get(provider).is_some(), "a request waits for `{provider}`, which was never a member");
        }
        for view in self.views.listed_names().take(CHECKED_ENTRIES) {
            assert!(self.registry.has_own_listing(&view), "the view `{view}` is not in the registry");
        }
        // A link that fails at the end of a turn can leave events for the next turn, which is then due at once.
        if !self.peers.has_stale_routes() {
            for circuit in self.waiting.circuits().take(CHECKED_ENTRIES) {
                assert!(self.manager.standing(circuit).is_some(), "a request waits for {circuit}, which is gone");
            }
            for service in self.deferred.unlisted().take(CHECKED_ENTRIES) {
                assert!(!self.registry.has_own_listing(service), "`{service}` was listed before it was synced");
            }
        }
    }
}
