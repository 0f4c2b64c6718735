//! A running provider: its parts, and the turn that carries what each has to say to the others.

mod admin;
mod circuit_views;
mod circuits;
mod connections;
mod handshake;
mod health;
mod hosting;
mod letters;
mod lookups;
mod members;
mod operators;
mod proxies;
mod queries;
mod reads;
mod requests;
mod revoking;
mod services;
mod status;
mod stopping;
mod surroundings;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use hourglass_circuit_manager::{Manager, Report};
use hourglass_model::codec::Garbled;
use hourglass_model::time::{Now, Time};
use hourglass_model::timers::Timers;
use hourglass_model::{CircuitId, ProviderName, ServiceName, Timestamp};
use hourglass_registry::{AskId, Found, Registry};
use hourglass_services::layer::{Event as LayerEvent, ServiceLayer};
use hourglass_storage::{Commit, Failure, Rollback, Storage, Table};

use self::lookups::Lookup;
use self::reads::WaitingReads;
use self::requests::Deferred;
use self::stopping::Stopping;
use self::surroundings::Surroundings;
use crate::dialer::Dialer;
use crate::discards::Discards;
use crate::links::Links;
use crate::membership::{Directory, Identity, Signer};
use crate::random::Random;
use crate::rollbacks::Rollbacks;
use crate::seam::{Input, Output, PublicKey, RequestId};
use crate::settings::{Addresses, Role, Settings};
use crate::starts::Starts;
use crate::tokens::TokenTable;
use crate::wire::{Control, Message, Text};

/// An idle provider writes its running time down this often, so that restarts do not keep leases alive for ever.
const CLOCK_RECORD: Duration = Duration::from_secs(10 * 60);

/// What a node is made from, the first time and after each failure of its disk.
pub(crate) struct Outset {
    pub(crate) settings: Settings,
    pub(crate) signer: Signer,
    pub(crate) identity: Identity,
    pub(crate) instance: u64,
    pub(crate) addresses: Addresses,
    pub(crate) share: Vec<Vec<u8>>,
    /// What recovery found amiss.
    pub(crate) notes: Vec<String>,
    pub(crate) rollback: Option<Rollback>,
}

pub(crate) struct Node {
    settings: Settings,
    around: Surroundings,
    instance: u64,
    now: Now,
    random: Random,

    layer: ServiceLayer,
    registry: Registry,
    manager: Manager,
    rollbacks: Rollbacks,
    starts: Starts,
    tokens: TokenTable,
    links: Links,
    dialer: Dialer,
    /// The way to every provider may have changed, or only that to these edges.
    routes_changed: bool,
    moved_edges: BTreeSet<ProviderName>,

    /// What this turn's changes must be synced for, and what earlier turns' must.
    deferred: Vec<Deferred>,
    unsynced: VecDeque<(Commit, Deferred)>,
    reads: WaitingReads,
    /// New services that are not yet on disk. A listing that a power cut left without its service would look like a loss.
    unlisted: BTreeSet<ServiceName>,
    lookups: BTreeMap<AskId, Lookup>,
    lookup_timers: Timers<AskId>,
    /// The requests that wait for each circuit's set-up, and whether each is the one that made it.
    openings: BTreeMap<CircuitId, Vec<(RequestId, bool)>>,
    /// The requests that wait for a move in each circuit, and for a provider to drain or to stop, until some time.
    movers: BTreeMap<CircuitId, Vec<RequestId>>,
    drainers: VecDeque<(Time, ProviderName, bool, RequestId)>,
    pending_revocations: revoking::PendingRevocations,
    /// What this turn has to tell each circuit's manager.
    reports: BTreeMap<(ProviderName, CircuitId), Report>,
    /// The views that were made here, and the others as the registry last gave them.
    views: BTreeMap<String, queries::View>,
    others_views: Vec<Found>,
    health: health::Health,
    /// Letters to ourselves.
    mail: VecDeque<Text>,

    notes: Vec<String>,
    /// What is wrong with the node's own producers and circuits, by their titles.
    proxy_troubles: BTreeMap<String, String>,
    discards: Discards,
    /// Why a core last turned us away, until one takes us.
    refusal: Option<String>,
    /// The members of which a second running copy was turned away, and when.
    twins: BTreeMap<ProviderName, Time>,
    /// Members that share no wire format with us: when that was last seen, and what to tell the owner.
    mismatched: BTreeMap<PublicKey, (Time, String)>,
    home_clock: Option<(Time, Timestamp)>,
    /// When the manager was last given this provider's round trips.
    located_at: Option<Time>,
    record_clock_at: Time,
    stopping: Option<Stopping>,
    outputs: VecDeque<Output>,
}

impl Node {
    pub(crate) fn load(outset: &mut Outset, storage: Storage, mut random: Random, now: Now) -> Result<Node, Garbled> {
        let share = std::mem::take(&mut outset.share);
        let Outset { settings, signer, identity, addresses, .. } = &*outset;
        let (me, role) = (identity.name.clone(), identity.role);
        let (directory, tokens) = (Directory::load(identity.network, &storage)?, TokenTable::load(&storage)?);
        let discards = Discards::load(&storage)?;
        let around = Surroundings {
            identity: identity.clone(),
            signer: signer.clone(),
            addresses: addresses.clone(),
            directory,
        };
        let mut layer = ServiceLayer::load(me.clone(), settings.policy(role), storage, now)?;
        let mut registry = Registry::new(me.clone(), (role == Role::Core).then(|| signer.key().0), now.time);
        if let Some(core) = registry.core_mut() {
            share.iter().for_each(|record| core.restore(record));
        }
        let manager = Manager::load(me, &mut around.context(now, &mut layer, &mut registry))?;
        let rollbacks = Rollbacks::load(identity.name.clone(), &mut layer, &mut registry, now.time)?;
        let starts = Starts::load(layer.storage(), outset.instance)?;
        let mut node = Node {
            settings: settings.clone(),
            around,
            instance: outset.instance,
            now,
            dialer: Dialer::new(role == Role::Edge, random.number()),
            random,
            layer,
            registry,
            manager,
            rollbacks,
            starts,
            outputs: VecDeque::from([Output::Tokens(tokens.clone())]),
            tokens,
            links: Links::default(),
            routes_changed: true,
            moved_edges: BTreeSet::new(),
            deferred: Vec::new(),
            unsynced: VecDeque::new(),
            reads: WaitingReads::default(),
            unlisted: BTreeSet::new(),
            lookups: BTreeMap::new(),
            lookup_timers: Timers::default(),
            openings: BTreeMap::new(),
            movers: BTreeMap::new(),
            drainers: VecDeque::new(),
            pending_revocations: Default::default(),
            reports: BTreeMap::new(),
            views: BTreeMap::new(),
            others_views: Vec::new(),
            health: health::Health::default(),
            mail: VecDeque::new(),
            notes: outset.notes.clone(),
            proxy_troubles: BTreeMap::new(),
            discards,
            refusal: None,
            twins: BTreeMap::new(),
            mismatched: BTreeMap::new(),
            home_clock: None,
            located_at: None,
            record_clock_at: now.time + CLOCK_RECORD,
            stopping: None,
        };
        node.take_up_membership();
        node.drop_unmanaged_inboxes();
        if let Some(rollback) = outset.rollback {
            node.report_rollback(rollback);
        }
        // The registry must know the local services before anything is asked of it.
        node.announce_health();
        node.carry_layer_events();
        node.load_views()?;
        node.carry_events();
        Ok(node)
    }

    fn report_rollback(&mut self, rollback: Rollback) {
        let (id, is_core) = (self.random.number(), self.is_core());
        self.rollbacks.report(rollback, id, is_core, &mut self.layer, &mut self.registry, self.now.time);
        self.starts.pass_over_lost(self.now.wall, self.layer.storage());
    }

    fn me(&self) -> &ProviderName {
        &self.around.identity.name
    }

    fn is_core(&self) -> bool {
        self.around.identity.role == Role::Core
    }

    fn set_clock(&mut self, now: Now) {
        self.now = now;
        self.layer.set_clock(now);
        if let Some(core) = self.registry.core_mut() {
            core.set_clock(now.time);
        }
    }

    pub(crate) fn handle(&mut self, now: Now, input: Input) -> Result<(), Failure> {
        self.set_clock(now);
        match input {
            Input::Connected { connection, key, dialed } => self.on_connected(connection, key, dialed),
            Input::DialAnswered { key, took } => self.dialer.on_answer(self.now.time, key, took),
            Input::DialFailed { key, reason } => self.on_dial_failed(key, reason),
            Input::Received { connection, bytes } => self.on_received(connection, &bytes),
            Input::Closed { connection } => self.drop_connection(connection, &"it closed the connection"),
            Input::FoundCore { key, address } => self.on_found_core(key, address),
            Input::Request { id, request } => self.on_request(id, request),
            Input::Abandon { id } => self.reads.abandon(id),
            Input::Stop => self.begin_stopping(),
            Input::Synced { lane, result } => {
                let was_failing = self.layer.storage().is_failing();
                let grown = self.layer.storage().on_synced(lane, result)?;
                if was_failing && !self.layer.storage().is_failing() {
                    tracing::info!("the disk works again");
                }
                self.layer.on_synced(grown);
                self.release_deferred();
            }
        }
        Ok(())
    }

    pub(crate) fn turn(&mut self, now: Now) -> Result<(), Failure> {
        self.set_clock(now);
        if self.stopping.is_none() {
            self.layer.run_timers();
            self.take_health_reading();
            self.expire_lookups();
            self.expire_drainers();
            self.revoke_silent_members();
            self.tend_strangers();
            self.dial();
            self.carry_events();
            self.layer.serve_locally();
            self.serve_peers();
            self.trim_rejected();
        }
        self.carry_events();
        if self.record_clock_at <= now.time {
            self.record_clock();
        }
        self.layer.settle();
        self.commit_deferred();
        self.carry_events();
        self.transmit();
        self.go_on_stopping();

        self.layer.storage().flush(now.time)?;
        while let Some(job) = self.layer.storage().poll_sync() {
            self.outputs.push_back(Output::Sync(job));
        }
        Ok(())
    }

    /// Passes on what each part has to say, until none has more.
    fn carry_events(&mut self) {
        loop {
            self.spread_member_changes();
            self.update_routes();
            let mut carried = self.carry_layer_events();
            self.registry.flush(self.now.time);
            while let Some(event) = self.registry.poll() {
                self.on_registry_event(event);
                carried = true;
            }
            self.with_manager(|manager, context| manager.run(context));
            while let Some(event) = self.manager.poll() {
                self.on_manager_event(event);
                carried = true;
            }
            self.send_reports();
            while let Some(text) = self.mail.pop_front() {
                self.read_letter(&self.me().clone(), text);
                carried = true;
            }
            if !carried {
                return;
            }
        }
    }

    fn carry_layer_events(&mut self) -> bool {
        let mut carried = false;
        while let Some(event) = self.layer.poll() {
            carried = true;
            match event {
                LayerEvent::Send { peer, lane, message } => {
                    if let Some(connection) = self.links.id_of(&peer) {
                        self.links.send(connection, lane, Message::Flow(message));
                    }
                }
                LayerEvent::Receipt { peer, message } => {
                    if let Some(connection) = self.links.id_of(&peer) {
                        self.links.send_receipt(connection, message);
                    }
                }
                LayerEvent::ServiceChanged(name) => self.relist(&name),
                LayerEvent::FlowChanged(flow) => self.report_flow(flow),
                LayerEvent::WarningsChanged(circuit) => self.report_warnings(circuit),
                LayerEvent::StagesChanged(circuit) => self.report_stages(circuit),
                LayerEvent::Fetch { from, hash, offset } => self.post(&from, Text::Fetch { hash, offset }),
                LayerEvent::Readable(inbox) => self.wake_readers(&inbox),
                LayerEvent::CallRoll => self.call_roll(&self.me().clone()),
                LayerEvent::Inquire { manager, circuits } => self.inquire(&manager, circuits),
                LayerEvent::Superseded(later) => self.report_later_host(*later),
            }
        }
        carried
    }

    fn on_registry_event(&mut self, event: hourglass_registry::Event) {
        use hourglass_registry::Event;
        match event {
            Event::Send { to, message } => self.tell(&to, Control::Registry(message)),
            Event::Found { ask, found } if self.manager.is_asking(ask) => {
                self.with_manager(|manager, context| manager.on_found(ask, found, context));
            }
            Event::Found { ask, found } if self.rollbacks.is_watch(ask) => {
                found.iter().for_each(|found| {
                    self.rollbacks.on_found(found, &mut self.layer, &mut self.manager, self.now.time)
                });
            }
            Event::Found { ask, found } => self.on_lookup_found(ask, found),
            Event::Settled { ask, whole } if self.manager.is_asking(ask) => self.manager.on_settled(ask, whole),
            Event::Settled { ask, whole } => self.finish_lookup(ask, whole),
            Event::Share { key, value } => self.outputs.push_back(Output::Share { key, value }),
            Event::HomeChanged(edge) => _ = self.moved_edges.insert(edge),
            Event::Evict(edge) => {
                if let Some(connection) = self.links.id_of(&edge) {
                    self.drop_connection(connection, &"it is at home on another core now");
                }
            }
        }
    }

    fn record_clock(&mut self) {
        self.record_clock_at = self.now.time + CLOCK_RECORD;
        Table::Clock.put(self.layer.storage(), [], &self.now.time);
    }

    pub(crate) fn poll(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub(crate) fn take_home_clock(&mut self) -> Option<(Time, Timestamp)> {
        self.home_clock.take()
    }

    pub(crate) fn deadline(&self) -> Time {
        let storage = self.layer.peek_storage();
        match self.stopping {
            Some(Stopping::Writing) if storage.is_settled() || storage.is_failing() => return Time::ZERO,
            Some(Stopping::Done) => return Time::NEVER,
            Some(_) => return storage.deadline().unwrap_or(Time::NEVER),
            None if self.routes_changed
                || !self.moved_edges.is_empty()
                || !self.deferred.is_empty()
                || self.has_peers_to_serve() =>
            {
                return Time::ZERO;
            }
            None => {}
        }
        let parts = [self.layer.deadline(), self.registry.deadline(), self.manager.deadline(), self.links.deadline()];
        let own = [
            self.dialer.deadline(),
            self.lookup_timers.deadline(),
            self.strangers_deadline(),
            self.record_clock_at,
            self.health_deadline(),
            self.pending_revocations.deadline(),
            self.drainers.front().map_or(Time::NEVER, |(until, ..)| *until),
        ];
        parts.into_iter().chain(own).chain(storage.deadline()).min().unwrap_or(Time::NEVER)
    }
}
