//! The service layer of one provider: its services' logs, and its share of every flow.
//!
//! ```text
//!  source                          relaying core                      sink
//!  service's log -> feed -> tap => intake -> relay's log -> tap => intake -> inbox, operator's input, or a stage's log
//! ```
//!
//! - A *feed* is the durable note of what a service's log owes to one flow. A *tap* is a flow's sending end while its
//!   receiver is attached. An *intake* is a receiving end, with the durable cursor.
//! - Nothing is sent before it is synced here, and nothing is acknowledged before it is synced there, together with the
//!   cursor that covers it.
//! - A flow within one provider goes the same way, over a peer that is the provider itself.

mod accept;
mod access;
mod archives;
mod catalog;
mod claimed;
mod claims;
mod contact;
mod credit;
mod deliver;
mod digesting;
mod engines;
mod feed;
mod first_gaps;
mod flush;
mod gates;
mod gauges;
mod hosting;
mod idempotency;
mod images;
mod inbox;
mod intake;
mod level;
mod losses;
mod machines;
mod module_room;
mod modules;
mod moves;
mod notices;
mod opening;
mod operator;
mod parts;
mod peer;
mod predecessors;
mod readers;
mod receipts;
mod rejected;
mod relay;
mod relay_search;
mod report;
mod rest;
mod retention;
mod revocation;
mod room;
mod routes;
mod select;
mod serve;
mod service;
mod setbacks;
mod stages;
mod tap;
mod unjudged;
mod upstream;
mod vanished;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use hourglass_link::Lane;
use hourglass_model::codec::Garbled;
use hourglass_model::operator::Machinery;
use hourglass_model::time::{Now, Time};
use hourglass_model::timers::Timers;
use hourglass_model::{CircuitId, FlowId, ProviderName, ServiceName, Timestamp, TopicFilter, WhenFull};
use hourglass_storage::{Commit, LogId, Storage, Table};

use crate::flow::{Body, FlowMessage, FlowSpec, Signal};
pub use accept::AcceptError;
pub use catalog::AnnounceError;
use claimed::Claimed;
pub use claims::{Account, Claim, ClaimsReport, Terms};
use feed::Feed;
pub use gauges::Gauge;
pub use hosting::{Hosting, ModuleSenders, Vacancy};
use idempotency::Keys;
pub use idempotency::RequestKey;
pub use inbox::{InboxId, Lines, OffsetError};
use intake::Intake;
pub use intake::{AttachError, Attachment};
pub use losses::{DropCause, LOSS_MEMORY, Loss, Losses};
pub use modules::{ModuleError, ModulePiece, ModuleRecord};
pub use moves::{StageReport, StageState};
pub use notices::RecentRollback;
pub use operator::{CommitError, Output};
use parts::Part;
pub use parts::{DAY, DORMANCY, Holdings, ManagerSetback};
use peer::Peer;
use receipts::Receipts;
pub use rejected::REJECTED_TOPIC;
use rejected::Rejected;
pub use report::{Backlog, BufferReport, FlowReport, PartReport, UnreadBytes};
pub use revocation::OwedFlows;
pub use room::Full;
use routes::Route;
pub use service::{Description, Offer, Service, ServiceRole};
pub use stages::{ModuleSpec, PlanBackup, Share, StageKind, StageSpec, Transit};
use tap::Tap;

#[derive(Clone, Debug)]
pub struct Policy {
    pub retain: Duration,
    /// How long a part of a circuit is kept with no word from its manager.
    pub grace: Duration,
    pub buffer_limit: u64,
    pub when_full: WhenFull,
    pub max_item_bytes: usize,
    pub max_idempotency_keys: usize,
    /// The most state that one of a query's engines keeps.
    pub max_query_bytes: u64,
    pub max_query_disk: u64,
    pub machinery: Machinery,
    pub hosting: Hosting,
    /// Only a core passes flows on for others.
    pub relays: bool,
}

#[derive(Debug)]
pub enum Event {
    Send {
        peer: ProviderName,
        lane: Lane,
        message: FlowMessage,
    },
    /// Acknowledgements that nothing is held up for.
    Receipt {
        peer: ProviderName,
        message: FlowMessage,
    },
    /// What the registry should say of this service has changed, or the service is gone.
    ServiceChanged(ServiceName),
    /// The health of a flow whose sink is here has changed.
    FlowChanged(FlowId),
    /// What a query here has to warn of has changed.
    WarningsChanged(CircuitId),
    /// What there is to say of a circuit's stages here has changed.
    StagesChanged(CircuitId),
    /// The next piece of a module is wanted.
    Fetch {
        from: ProviderName,
        hash: String,
        offset: u64,
    },
    /// There may be more to read, or the inbox is gone.
    Readable(InboxId),
    /// A producer is due to be forgotten, once [`ServiceLayer::on_roll`] says that every member has heard of it.
    CallRoll,
    /// These circuits have parts here that nobody is attending to. Their manager is to be asked whether they still live.
    Inquire {
        manager: ProviderName,
        circuits: Vec<CircuitId>,
    },
    /// Two generations of a flow have met here. This is the later, which the manager may have forgotten.
    Superseded(Box<FlowSpec>),
}

/// Each turn: [`set_clock`](Self::set_clock), any inputs, [`run_timers`](Self::run_timers), serve the peers that have
/// work, and then [`settle`](Self::settle) before flushing the storage.
pub struct ServiceLayer {
    me: ProviderName,
    policy: Policy,
    now: Now,
    started: Time,
    storage: Storage,
    owners: BTreeMap<LogId, LogOwner>,

    services: BTreeMap<ServiceName, Service>,
    service_timers: Timers<ServiceName>,
    /// The services that have a [`Claim`].
    claimed: Claimed,
    rejected: Rejected,
    /// When the roll was last called, and up to when every member is known to have heard of our services.
    roll_called: Time,
    heard_through: Option<Time>,
    keys: Keys,
    /// From users' producers and operators, since the start.
    accepted_items: u64,
    dropped: losses::Dropped,
    inboxes: BTreeMap<CircuitId, LogId>,
    readers: readers::Readers,
    engines: BTreeMap<ServiceName, engines::Running>,
    engine_timers: Timers<ServiceName>,
    archives: archives::Archives,
    machines: BTreeMap<ServiceName, machines::Machine>,
    machine_timers: Timers<ServiceName>,
    fetches: BTreeMap<String, modules::Fetch>,
    /// The stages that are coming or going, and when to look at them again though nothing has happened.
    moving: BTreeSet<(CircuitId, ServiceName)>,
    tend_moves_at: Time,
    /// The editions by which stages were lately taken away, so that an older order cannot bring them back.
    evictions: VecDeque<(Time, CircuitId, u64)>,
    crowding: hosting::Crowding,
    /// The topics that only this provider's own circuits may read.
    hidden: Vec<TopicFilter>,

    feeds: BTreeMap<FlowId, Feed>,
    unsaved_feeds: BTreeSet<FlowId>,
    save_feeds_at: Time,
    taps: BTreeMap<FlowId, Tap>,
    gates: gates::Gates,
    retiring: VecDeque<(Commit, FlowId)>,
    peers: BTreeMap<ProviderName, Peer>,
    busy_peers: BTreeSet<ProviderName>,
    contact: contact::Contact,
    setbacks: setbacks::Setbacks,

    intakes: BTreeMap<FlowId, Intake>,
    next_handle: u32,
    /// When to open an intake again, or to look again at a tap: its digest is due, or its disk failed it.
    flow_timers: Timers<FlowId>,
    routes: BTreeMap<ProviderName, Route>,
    unrouted: BTreeSet<ProviderName>,
    receipts: Receipts,

    parts: BTreeMap<CircuitId, Part>,
    part_timers: Timers<CircuitId>,
    /// The turn in which a search for space to free last came up short.
    nothing_spare_at: Option<Time>,
    /// Whether relays had room, and the turn in which that was last added up.
    relay_room: Option<(Time, bool)>,
    /// When items were last refused because the buffer was full, and because the disk was.
    buffer_full_at: Option<Time>,
    disk_full_at: Option<Time>,
    /// The circuit whose own buffer limit last had a producer refused, and when.
    refusing_circuit: Option<(CircuitId, Time)>,
    loopback: VecDeque<FlowMessage>,
    events: VecDeque<Event>,
}

#[derive(Clone)]
enum LogOwner {
    Service(ServiceName),
    Inbox(InboxId),
    Relay(FlowId),
}

impl ServiceLayer {
    pub fn load(me: ProviderName, policy: Policy, storage: Storage, now: Now) -> Result<ServiceLayer, Garbled> {
        let mut layer = ServiceLayer {
            peers: BTreeMap::from([(me.clone(), Peer::new(now.time))]),
            rejected: Rejected::new(policy.buffer_limit, policy.max_item_bytes),
            archives: archives::Archives::load(&storage)?,
            me,
            policy,
            now,
            started: now.time,
            storage,
            owners: BTreeMap::new(),
            services: BTreeMap::new(),
            claimed: Claimed::default(),
            service_timers: Timers::default(),
            roll_called: Time::ZERO,
            heard_through: None,
            keys: Keys::default(),
            accepted_items: 0,
            dropped: losses::Dropped::default(),
            inboxes: BTreeMap::new(),
            readers: readers::Readers::default(),
            engines: BTreeMap::new(),
            engine_timers: Timers::default(),
            machines: BTreeMap::new(),
            machine_timers: Timers::default(),
            fetches: BTreeMap::new(),
            moving: BTreeSet::new(),
            tend_moves_at: Time::NEVER,
            evictions: VecDeque::new(),
            crowding: hosting::Crowding::default(),
            hidden: Vec::new(),
            feeds: BTreeMap::new(),
            unsaved_feeds: BTreeSet::new(),
            save_feeds_at: Time::NEVER,
            taps: BTreeMap::new(),
            gates: gates::Gates::default(),
            retiring: VecDeque::new(),
            busy_peers: BTreeSet::new(),
            contact: contact::Contact::default(),
            setbacks: setbacks::Setbacks::default(),
            intakes: BTreeMap::new(),
            next_handle: 0,
            flow_timers: Timers::default(),
            routes: BTreeMap::new(),
            unrouted: BTreeSet::new(),
            receipts: Receipts::default(),
            parts: BTreeMap::new(),
            part_timers: Timers::default(),
            nothing_spare_at: None,
            relay_room: None,
            buffer_full_at: None,
            disk_full_at: None,
            refusing_circuit: None,
            loopback: VecDeque::new(),
            events: VecDeque::new(),
        };
        layer.load_services()?;
        layer.load_stages()?;
        layer.keys = Keys::load(&mut layer.storage, now.time)?;
        layer.load_inboxes()?;
        layer.load_feeds()?;
        layer.load_intakes()?;
        if layer.storage.rollback().is_some() {
            layer.remove_ownerless_logs()?;
        }
        Ok(layer)
    }

    /// The rest of the provider keeps its records here too, so that they share each sync and each commit.
    pub fn storage(&mut self) -> &mut Storage {
        &mut self.storage
    }

    pub fn peek_storage(&self) -> &Storage {
        &self.storage
    }

    pub fn into_storage(self) -> Storage {
        self.storage
    }

    pub fn set_clock(&mut self, now: Now) {
        self.now = now;
    }

    pub fn poll(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn on_message(&mut self, peer: &ProviderName, message: FlowMessage) {
        match message.0 {
            Body::Step(step, recipients) => self.on_step(peer, &step, recipients),
            Body::Acks(acks) => acks.into_iter().for_each(|ack| self.on_ack(peer, ack)),
            Body::Signal(Signal::Open(open)) => self.on_open(peer, *open),
            Body::Signal(Signal::Close { handle, finished }) => self.on_close(peer, handle, finished),
            Body::Signal(Signal::Reach { handle, reachable, source_keeps }) => {
                self.on_reach(peer, handle, reachable, source_keeps)
            }
            Body::Signal(Signal::Level { handle }) => self.on_level(peer, handle),
            Body::Signal(Signal::Unjudged { handle, tally }) => self.on_unjudged(peer, handle, tally),
            Body::Signal(Signal::Flushed { handle }) => self.on_flushed(peer, handle),
            Body::Signal(Signal::Refused { handle, refusal }) => self.on_refused(peer, handle, refusal),
        }
    }

    /// The storage has synced a group, in which these logs grew.
    pub fn on_synced(&mut self, grown: Vec<LogId>) {
        for log in grown {
            match self.owners.get(&log).cloned() {
                Some(LogOwner::Service(name)) => self.wake_feeds(&name),
                Some(LogOwner::Inbox(InboxId::Operator(name))) if self.machines.contains_key(&name) => {
                    self.machine_timers.ring_by(&name, self.now.time)
                }
                Some(LogOwner::Inbox(inbox)) => self.events.push_back(Event::Readable(inbox)),
                Some(LogOwner::Relay(flow)) => self.wake(flow),
                None => {}
            }
        }
        self.open_gates();
        self.send_receipts();
    }

    pub fn run_timers(&mut self) {
        let now = self.now.time;
        for name in self.service_timers.take_due(now) {
            self.tend_service(&name);
        }
        for flow in self.flow_timers.take_due(now) {
            self.wake(flow);
            self.connect(flow);
        }
        self.run_engines();
        self.run_machines();
        self.weigh_operators();
        self.tend_parts();
        self.feed_the_starved();
        self.keys.expire(&mut self.storage, now, self.policy.retain);
    }

    /// Puts this turn's changes into the open group, so that cursors commit with the items that they cover.
    pub fn settle(&mut self) {
        self.tend_moves();
        if self.save_feeds_at <= self.now.time {
            self.save_feeds();
        }
        self.queue_receipts();
        self.open_gates();
        self.send_receipts();
    }

    pub fn deadline(&self) -> Time {
        if !self.loopback.is_empty() || self.busy_peers.contains(&self.me) || !self.unrouted.is_empty() {
            return self.now.time;
        }
        let timers = [
            self.service_timers.deadline(),
            self.flow_timers.deadline(),
            self.part_timers.deadline(),
            self.engine_timers.deadline(),
            self.machine_timers.deadline(),
        ];
        let chores = [
            self.save_feeds_at,
            self.tend_moves_at,
            self.crowding.check_at,
            self.receipts.deadline(),
            self.keys.deadline(),
        ];
        timers.into_iter().chain(chores).min().unwrap_or(Time::NEVER)
    }

    /// The wall time by a core's clock, or else by our own.
    fn network_wall(&self) -> Timestamp {
        self.now.network_wall.unwrap_or(self.now.wall)
    }

    fn send(&mut self, peer: &ProviderName, lane: Lane, message: FlowMessage) {
        if *peer == self.me {
            self.loopback.push_back(message);
        } else {
            self.events.push_back(Event::Send { peer: peer.clone(), lane, message });
        }
    }

    fn signal(&mut self, peer: &ProviderName, signal: Signal) {
        match &signal {
            Signal::Open(open) => {
                let (flow, source, cursor) = (open.spec.id, &open.spec.source, open.cursor.point());
                tracing::debug!(%peer, open.handle, %flow.circuit, %source, ?cursor, open.setting_up, "opening a flow");
            }
            signal => tracing::debug!(%peer, ?signal),
        }
        self.send(peer, Lane::Control, signal.into());
    }

    fn create_log(&mut self, first: u64, owner: LogOwner) -> LogId {
        let log = self.storage.create_log(first);
        self.owners.insert(log, owner);
        log
    }

    /// Salvage can keep a log and lose the record of its owner. Nothing could ever read or free such a log.
    fn remove_ownerless_logs(&mut self) -> Result<(), Garbled> {
        let keys: Option<LogId> = Table::IdempotencyLog.get(&self.storage, [])?;
        let is_ownerless =
            |log: &LogId| !self.owners.contains_key(log) && Some(*log) != keys && !self.archives.owns(*log);
        Vec::from_iter(self.storage.logs().filter(is_ownerless)).into_iter().for_each(|log| self.remove_log(log));
        Ok(())
    }

    fn remove_log(&mut self, log: LogId) {
        self.owners.remove(&log);
        self.storage.remove_log(log);
        self.receipts.room_was_made();
    }
}
