//! Internal to Hourglass: the circuit manager. Nothing here is promised to other programs; use `hourglass-client`.
//!
//! It realizes a circuit from the registry, has each provider on it set up its part, starts it, and ends it when its
//! lease lapses. It never touches an item, and items flow while it is out of reach.
//!
//! The paper's nine steps are: the request (1 to 3), lookups (4, 5), assignments (6), each sink opening its flows with
//! no credit (7), reports (8), and the start (9).

mod assign;
mod attachment;
mod choosing;
mod circuit;
mod coverage;
mod doubt;
mod drawing;
mod finish;
mod ground;
mod move_request;
mod moving;
mod need;
mod orders;
pub mod placement;
mod plan;
mod planner;
mod query;
mod realized;
mod restore;
mod review;
mod search;
mod setup;
mod survey;
mod view;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use hourglass_hcdl::Circuit;
use hourglass_model::codec::Garbled;
use hourglass_model::time::{Now, Time};
use hourglass_model::timers::Timers;
use hourglass_model::{CircuitId, LeaseTerm, ProviderName, TopicFilter};
use hourglass_registry::{AskId, Registry};
use hourglass_services::flow::Owner;
use hourglass_storage::Storage;

use circuit::{Managed, Phase};
pub use moving::MoveError;
pub use orders::{Assignment, LaterHost, Order, Report};
pub use query::Compiled;
pub use realized::Placement;
pub use setup::SetupError;
pub use survey::{Bearings, Sounding, Survey};
pub use view::{CircuitReport, LinkReport, Progress};

/// How the names begin of the circuits that run a provider's exported views.
pub const VIEW_CIRCUITS: &str = "$view/";

const UNNAMED_LEASE: Duration = Duration::from_secs(60);
const NAMED_LEASE: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// A failing disk cannot record a lapse, so a crash would bring the circuit back without its stages. The wait is bounded,
/// since it may be this circuit's backlog that fills the disk.
const LAPSE_DELAY: Duration = Duration::from_secs(60);

/// What a manager needs to know of the network, which only its provider can say.
pub trait Network {
    /// The provider that listens at `HOST:PORT`.
    fn provider_at(&self, address: &str) -> Option<ProviderName>;
    /// A core that was revoked is still one.
    fn is_core(&self, provider: &ProviderName) -> bool;
    fn is_revoked(&self, provider: &ProviderName) -> bool;
    fn cores(&self) -> Vec<ProviderName>;
    /// The parent that a core has named.
    fn parent_of(&self, core: &ProviderName) -> Option<ProviderName>;
    /// The core that this provider, if it is an edge, is at home on.
    fn home(&self) -> Option<ProviderName>;
    fn sign(&self, claim: &[u8]) -> Bytes;
}

/// The rest of the provider, lent for one call.
pub struct Context<'a> {
    pub now: Now,
    pub storage: &'a mut Storage,
    pub registry: &'a mut Registry,
    pub network: &'a dyn Network,
}

#[derive(Debug)]
pub enum Event {
    /// It may be lost. What matters is sent again, and the rest is made good when the part asks.
    Order {
        to: ProviderName,
        order: Order,
    },
    /// A new circuit is in the open group. Whatever it must be told from the start has to join that group.
    Recorded(CircuitId),
    /// A circuit is running, or it has been undone.
    SetUp {
        circuit: CircuitId,
        result: Result<(), SetupError>,
    },
    Completed(CircuitId),
    /// A circuit's assignments are held back, since the disk is failing. It is repeated for as long as that lasts.
    AwaitsDisk,
    /// This provider was restored to before a move, or perhaps to before a producer that it cannot find again.
    WentBack(CircuitId),
    /// How a move that an application asked for has ended.
    Moved {
        circuit: CircuitId,
        result: Result<(), MoveError>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    SettingUp,
    Running,
    Complete,
    Lapsed,
}

/// After any call, [`run`](Manager::run) and then [`poll`](Manager::poll) until `None`.
pub struct Manager {
    me: ProviderName,
    circuits: BTreeMap<CircuitId, Managed>,
    names: BTreeMap<String, CircuitId>,
    /// The circuit and the need that each of our lookups and watches is for.
    asks: BTreeMap<AskId, (CircuitId, usize)>,
    /// Those that something has happened to since they were last looked at.
    stirred: BTreeSet<CircuitId>,
    /// Those whose assignments wait for the disk.
    held: BTreeSet<CircuitId>,
    /// Where each provider last said that it lies.
    atlas: survey::Atlas,
    timers: Timers<CircuitId>,
    events: VecDeque<Event>,
}

impl Manager {
    pub fn load(me: ProviderName, context: &mut Context<'_>) -> Result<Manager, Garbled> {
        let mut manager = Manager {
            me,
            circuits: BTreeMap::new(),
            names: BTreeMap::new(),
            asks: BTreeMap::new(),
            stirred: BTreeSet::new(),
            held: BTreeSet::new(),
            atlas: survey::Atlas::new(),
            timers: Timers::default(),
            events: VecDeque::new(),
        };
        for circuit in Managed::load_all(context)? {
            let id = circuit.id();
            manager.insert(circuit);
            manager.resume(id, context);
        }
        Ok(manager)
    }

    fn insert(&mut self, circuit: Managed) {
        self.names.extend(circuit.record.owner.name.clone().map(|name| (name, circuit.id())));
        self.stirred.insert(circuit.id());
        self.circuits.insert(circuit.id(), circuit);
    }

    /// By its id, or by the name that it was put under.
    pub fn find(&self, id_or_name: &str) -> Option<CircuitId> {
        let id = id_or_name.parse().ok().filter(|id| self.circuits.contains_key(id));
        id.or_else(|| self.names.get(id_or_name).copied())
    }

    pub fn circuits(&self) -> impl Iterator<Item = CircuitId> {
        self.circuits.keys().copied()
    }

    /// The circuits that have an operator, a store or a query on the way to their consumer.
    pub fn circuits_with_stages(&self) -> Vec<CircuitId> {
        self.circuits.iter().filter(|(_, it)| !it.record.plan.stages.is_empty()).map(|(id, _)| *id).collect()
    }

    pub fn standing(&self, id: CircuitId) -> Option<Standing> {
        self.circuits.get(&id).map(|circuit| match circuit.phase {
            Phase::Resolving { .. } | Phase::Linking { .. } => Standing::SettingUp,
            Phase::Running if circuit.record.complete => Standing::Complete,
            Phase::Running => Standing::Running,
            Phase::Lapsed => Standing::Lapsed,
        })
    }

    /// Whether `request` asks for just what this circuit was made from.
    pub fn was_asked_as(&self, id: CircuitId, request: &Circuit) -> bool {
        self.circuits.get(&id).is_some_and(|circuit| circuit.record.request == canonical(request, true))
    }

    pub fn owner(&self, id: CircuitId) -> Option<&Owner> {
        self.circuits.get(&id).map(|circuit| &circuit.record.owner)
    }

    /// The topics that a circuit's producers and operators are selected by, those of its queries too.
    pub fn topics(&self, id: CircuitId) -> impl Iterator<Item = &TopicFilter> {
        let needs = self.circuits.get(&id).into_iter().flat_map(|circuit| &circuit.record.needs);
        needs.filter_map(|need| need.selection.topic.as_ref())
    }

    /// The hashes of the modules that its circuits run.
    pub fn modules(&self) -> BTreeSet<String> {
        let mut hashes = BTreeSet::new();
        for circuit in self.circuits.values() {
            hashes.extend(circuit.record.plan.stages.iter().filter_map(|stage| Some(stage.module()?.hash.clone())));
            if let Phase::Resolving { modules, .. } = &circuit.phase {
                hashes.extend(modules.keys().cloned());
            }
        }
        hashes
    }

    pub fn lease(&self, id: CircuitId) -> Option<LeaseTerm> {
        self.circuits.get(&id).map(|circuit| circuit.lease.term())
    }

    pub fn renew(&mut self, id: CircuitId, context: &mut Context<'_>) {
        if let Some(circuit) = self.circuits.get_mut(&id).filter(|circuit| matches!(circuit.phase, Phase::Running))
            && circuit.lease.renew(context.now.time)
        {
            circuit.save_lease(context.storage);
        }
    }

    pub fn delete(&mut self, id: CircuitId, context: &mut Context<'_>) {
        self.undo(id, SetupError::Deleted, context);
    }

    fn forget(&mut self, id: CircuitId, context: &mut Context<'_>) {
        self.tear_down(id, context);
        if let Some(circuit) = self.circuits.remove(&id) {
            circuit.erase(context.storage);
            circuit.record.owner.name.and_then(|name| self.names.remove(&name));
        }
    }

    /// A name stays behind, so that its application learns that it missed something rather than start afresh unawares.
    fn lapse(&mut self, id: CircuitId, context: &mut Context<'_>) {
        tracing::info!(circuit = %id, "a circuit's lease lapsed");
        if self.circuits.get(&id).is_some_and(|circuit| circuit.record.owner.name.is_none()) {
            return self.forget(id, context);
        }
        self.tear_down(id, context);
        if let Some(circuit) = self.circuits.get_mut(&id) {
            (circuit.phase, circuit.record.lapsed) = (Phase::Lapsed, true);
            circuit.save(context.storage);
        }
    }

    pub fn run(&mut self, context: &mut Context<'_>) {
        self.stirred.extend(self.timers.take_due(context.now.time));
        let (circuits, synced) = (&self.circuits, context.storage.synced_commit());
        let is_released = |id: &CircuitId| circuits.get(id).is_none_or(|circuit| circuit.held_for <= Some(synced));
        self.stirred.extend(self.held.extract_if(.., is_released));
        while let Some(id) = self.stirred.pop_first() {
            let Some(circuit) = self.circuits.get_mut(&id) else { continue };
            circuit.update_coverage(context.storage);
            let lapses_at =
                circuit.lease.expires() + if context.storage.is_failing() { LAPSE_DELAY } else { Duration::ZERO };
            match circuit.phase {
                Phase::Resolving { .. } | Phase::Linking { .. } => self.set_up(id, context),
                Phase::Running if circuit.answer_by.is_some() => self.await_start(id, context),
                Phase::Running if lapses_at <= context.now.time => self.lapse(id, context),
                Phase::Running => {
                    self.timers.ring_by(&id, lapses_at);
                    self.search_again_if_due(id, context);
                    self.tend_restore(id, context);
                    self.tend_move(id, context);
                    self.review(id, context);
                    self.approach_the_end(id, context);
                }
                Phase::Lapsed => {}
            }
            self.send_assignments(id, context);
        }
    }

    pub fn poll(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn deadline(&self) -> Time {
        if self.stirred.is_empty() && self.events.is_empty() { self.timers.deadline() } else { Time::ZERO }
    }
}

/// The request as it is compared and kept: printed, with its lease spelt out.
fn canonical(request: &Circuit, named: bool) -> String {
    Circuit { lease: Some(lease_of(request, named)), ..request.clone() }.to_string()
}

fn lease_of(request: &Circuit, named: bool) -> LeaseTerm {
    request.lease.unwrap_or(LeaseTerm::For(if named { NAMED_LEASE } else { UNNAMED_LEASE }))
}
