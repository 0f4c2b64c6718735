//! A deployment and its faults, with every group of the file expanded and every name resolved.
//!
//! Times count from the moment at which all providers have joined, and the first circuits are open.

mod read;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use hourglass_expr::Expr;
use hourglass_model::{Position, Predicates, ProviderName, ServiceName, Topic, WhenFull};
use hourglass_provider::Role;
use hourglass_query::Plan;
use hourglass_sensor_proxies::mote::Simulation;

pub use self::read::{MAX_FILE_BYTES, MAX_SCENARIO_BYTES};
use crate::network::{Network, Shape, Way};

/// The field that the ledger adds to each reading for its event time, in Unix milliseconds.
const TIME_FIELD: &str = "_at";

/// An index into [`Scenario::providers`].
pub type ProviderId = usize;

#[derive(Debug)]
pub struct Scenario {
    pub title: String,
    pub description: String,
    pub seed: u64,
    /// How long producers publish. Every outage and fault ends by then too, except a death.
    pub duration: Duration,
    /// How long after that the last readings may take to arrive.
    pub settle: Duration,
    pub reference: Option<Reference>,
    /// The first is a core, and founds the network. Each comes after its home.
    pub providers: Vec<Provider>,
    /// At most one for a provider, and one for a pair.
    pub links: Vec<Link>,
    /// The services of hospitals and ambulances are among these.
    pub producers: Vec<Producer>,
    pub operators: Vec<Operator>,
    pub circuits: Vec<Circuit>,
    /// A link's `outages` are among these.
    pub faults: Vec<Fault>,
    pub moves: Vec<Move>,
    pub drains: Vec<Drain>,
    pub town: Town,
}

/// A published recovery time, to be shown beside ours.
#[derive(Clone, Debug)]
pub struct Reference {
    pub source: String,
    pub recovery: Duration,
}

/// A setting that is `None` has a node's default.
#[derive(Debug)]
pub struct Provider {
    pub name: ProviderName,
    pub role: Role,
    /// The core that invites it. The founder has none.
    pub home: Option<ProviderId>,
    /// The core that merges its partial results.
    pub parent: Option<ProviderName>,
    pub max_disconnect: Option<Duration>,
    pub retain: Option<Duration>,
    pub buffer_limit: Option<u64>,
    pub when_full: Option<WhenFull>,
    pub max_item_bytes: Option<usize>,
    pub max_operators: Option<usize>,
    /// The mean time that its virtual disk takes to sync.
    pub sync_time: Duration,
}

/// A provider's access link, which all its packets cross, or with `to` the path between two providers.
#[derive(Debug)]
pub struct Link {
    pub provider: ProviderId,
    pub to: Option<ProviderId>,
    /// Away from `provider`.
    pub up: Shape,
    pub down: Shape,
    pub coverage: Option<Coverage>,
}

/// A link that comes and goes at random, with these mean times.
#[derive(Clone, Copy, Debug)]
pub struct Coverage {
    pub on: Duration,
    pub off: Duration,
}

/// What a producer or an operator announces. No two of one provider have the same name.
#[derive(Clone, Debug)]
pub struct Offer {
    pub provider: ProviderId,
    pub name: ServiceName,
    pub topic: Topic,
    pub predicates: Predicates,
    /// The field that holds a reading's event time. Readings have one only in a scenario with queries or modules.
    pub time_field: Option<&'static str>,
    /// The providers whose circuits may read it, besides its own. `None` is all.
    pub allow: Option<BTreeSet<ProviderName>>,
}

#[derive(Debug)]
pub struct Producer {
    pub offer: Offer,
    pub feed: Feed,
    /// Between posts. Never zero.
    pub every: Duration,
    /// The readings in each post. Never zero.
    pub batch: usize,
    pub from: Duration,
    /// No later than the scenario's duration.
    pub until: Duration,
    /// The producer ends its service at the first time. At the second it returns, and posts what fell due meanwhile.
    pub pause: Option<(Duration, Duration)>,
    pub clocks: Clocks,
}

/// How the devices behind a producer date their readings.
#[derive(Debug, Default)]
pub struct Clocks {
    /// How far each device's clock is ahead, in microseconds. The devices take turns. If there are none, a reading is
    /// dated when it is posted.
    pub errors: Vec<i64>,
    /// A reading may be up to this much older still.
    pub disorder: Duration,
}

/// Readings, each a JSON object on one line. Never empty.
pub type Recording = Arc<[String]>;

#[derive(Debug)]
pub enum Feed {
    /// Readings of about this many bytes.
    Generated {
        bytes: usize,
    },
    Replay {
        recording: Recording,
        repeats: bool,
    },
    /// What a proxy reads from a simulated mote network, one packet in each post.
    Motes(Simulation),
    /// The beds of the hospital with this index.
    Beds(usize),
    /// The position of the ambulance with this index.
    Position(usize),
    /// The vital signs of the patient in the ambulance with this index.
    Vitals(usize),
}

#[derive(Debug)]
pub struct Operator {
    pub offer: Offer,
    pub kind: OperatorKind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OperatorKind {
    /// Passes on each reading that meets the condition, to the circuits that it came on.
    Forward(Option<Expr>),
    Dispatch,
}

#[derive(Debug)]
pub struct Circuit {
    /// Where its consumer is.
    pub provider: ProviderId,
    /// Unique among the circuits of one provider.
    pub name: String,
    pub hcdl: hourglass_hcdl::Circuit,
    /// The compiled query, if the circuit was given as SQL. The HCDL is then just that query.
    pub plan: Option<Plan>,
    /// By hash, which is how its HCDL names them.
    pub modules: BTreeMap<String, Arc<Program>>,
    /// When it is opened.
    pub at: Duration,
    /// The span in which the consumer neither reads nor renews the lease.
    pub pause: Option<Range<Duration>>,
    /// Where the file defines it.
    pub position: Position,
}

impl Circuit {
    pub(crate) fn shortens_revisions(&self) -> bool {
        self.hcdl
            .nodes()
            .any(|node| matches!(&node.kind, hourglass_hcdl::NodeKind::Query(query) if query.revise.is_some()))
    }
}

/// A WebAssembly module.
pub struct Program {
    pub binary: Vec<u8>,
    pub compiled: hourglass_wasm::Module,
}

impl std::fmt::Debug for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a module of {} bytes", self.binary.len())
    }
}

/// As `hourglass move`.
#[derive(Debug)]
pub struct Move {
    /// An index into [`Scenario::circuits`].
    pub circuit: usize,
    pub operator: String,
    pub to: ProviderId,
    pub at: Duration,
}

/// As `hourglass drain`, and then `--undo`.
#[derive(Debug)]
pub struct Drain {
    pub provider: ProviderId,
    pub at: Duration,
    pub until: Duration,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub provider: ProviderId,
    pub kind: FaultKind,
    pub at: Duration,
    /// When the link heals, the provider starts again or the disk works again: from `at` to the scenario's duration.
    pub until: Duration,
    pub position: Position,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultKind {
    /// Packets vanish on the provider's access link, or only between it and `to`.
    Cut {
        to: Option<ProviderId>,
        direction: Direction,
    },
    /// The provider's access link carries no more than this, each way.
    Slow {
        bits_per_second: u64,
    },
    /// SIGTERM.
    Stop,
    /// `kill -9`.
    Crash,
    /// What was not synced may be lost or torn, and peers are told nothing.
    PowerCut,
    /// One bit of one of its files changes.
    BitFlip,
    /// It crashes, and its newest journal is cut to this fraction of its length, or deleted.
    JournalLoss {
        keep: Option<f64>,
    },
    /// An edge is revoked, and at the end is invited back with its data.
    Revocation,
    /// It crashes, and starts again from a copy of its files that was taken at `backup`, which is before `at`.
    Restore {
        backup: Duration,
    },
    /// It crashes, and joins again under its name with an empty disk.
    Wipe,
    /// It vanishes for good.
    Death,
    DiskFull,
    SyncFailure,
    /// Its wall clock jumps by this many microseconds, and stays so.
    ClockStep {
        micros: i64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Both,
    /// Away from the provider.
    Up,
    Down,
}

/// The world of the dispatch scenario.
#[derive(Debug)]
pub struct Town {
    /// How many of the town's seconds pass in one of the scenario's.
    pub pace: f64,
    pub hospitals: Vec<Hospital>,
    pub ambulances: Vec<Ambulance>,
}

#[derive(Debug)]
pub struct Hospital {
    pub provider: ProviderId,
    /// Latitude and longitude, in degrees.
    pub position: [f64; 2],
    pub beds: u32,
    /// Never empty.
    pub treats: Vec<String>,
}

#[derive(Debug)]
pub struct Ambulance {
    pub provider: ProviderId,
    /// Each patient is given one of these. Never empty.
    pub recordings: Vec<Recording>,
}

impl FaultKind {
    /// The kind as a scenario file spells it.
    pub fn name(self) -> &'static str {
        match self {
            FaultKind::Cut { .. } => "cut",
            FaultKind::Slow { .. } => "slow",
            FaultKind::Stop => "stop",
            FaultKind::Crash => "crash",
            FaultKind::PowerCut => "power-cut",
            FaultKind::BitFlip => "bit-flip",
            FaultKind::JournalLoss { .. } => "journal-loss",
            FaultKind::Revocation => "revocation",
            FaultKind::Restore { .. } => "restore",
            FaultKind::Wipe => "wipe",
            FaultKind::Death => "death",
            FaultKind::DiskFull => "disk-full",
            FaultKind::SyncFailure => "sync-failure",
            FaultKind::ClockStep { .. } => "clock-step",
        }
    }

    pub(crate) fn is_link_fault(self) -> bool {
        matches!(self, FaultKind::Cut { .. } | FaultKind::Slow { .. })
    }

    /// Whether a provider can come back from it without something that it had synced.
    pub(crate) fn loses_data(self) -> bool {
        matches!(self, FaultKind::Wipe | FaultKind::Restore { .. } | FaultKind::BitFlip | FaultKind::JournalLoss { .. })
    }

    /// Whether the provider's process ends.
    fn stops(self) -> bool {
        use FaultKind::*;
        matches!(
            self,
            Stop | Crash | PowerCut | BitFlip | JournalLoss { .. } | Revocation | Restore { .. } | Wipe | Death
        )
    }
}

impl Producer {
    pub(crate) fn posts(&self) -> u64 {
        self.until.saturating_sub(self.from).as_nanos().div_ceil(self.every.as_nanos()) as u64
    }

    /// How many readings the producer posts in all. A producer in the town may post fewer.
    pub(crate) fn readings(&self) -> u64 {
        let room = self.posts().saturating_mul(self.batch as u64);
        match &self.feed {
            Feed::Replay { recording, repeats: false } => room.min(recording.len() as u64),
            _ => room,
        }
    }
}

impl Scenario {
    /// `PROVIDER/NAME`.
    pub fn endpoint(&self, offer: &Offer) -> String {
        format!("{}/{}", self.providers[offer.provider].name, offer.name)
    }

    /// Whether the circuits of a provider may read a service.
    pub(crate) fn may_read(&self, provider: ProviderId, offer: &Offer) -> bool {
        provider == offer.provider
            || offer.allow.as_ref().is_none_or(|allow| allow.contains(&self.providers[provider].name))
    }

    pub(crate) fn cores(&self) -> impl Iterator<Item = ProviderId> {
        (0..self.providers.len()).filter(|id| self.providers[*id].role == Role::Core)
    }

    /// A network with every link shaped.
    pub(crate) fn network<P>(&self, seed: u64) -> Network<P> {
        let mut network = Network::with_seed(seed);
        for link in &self.links {
            let (up, down) = Way::of(link.provider, link.to);
            network.shape(up, link.up.clone());
            network.shape(down, link.down.clone());
        }
        network
    }
}
