//! What the service layer asks of a query's operators. It carries their programs and their digests as bytes.
//!
//! ```text
//! producer's log -> digester ==digests==> [engine that merges ==digests==>] engine -> rows
//! ```
//!
//! A [`Digester`] keeps nothing durable: the log still holds what it has not sent, so after a crash it reads that again.
//! An [`Engine`] is a state machine whose inputs are written down together with the cursors that cover them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::{Endpoint, Predicates, Timestamp, Topic};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Epoch;
use crate::entry::{Notice, Origin, RowMarks, Run};
use crate::revision::Revision;
use crate::time::Time;

/// Makes operators from programs. One that cannot be read gives an operator that reports so.
#[derive(Clone, Copy, Debug)]
pub struct Machinery {
    pub digester: fn(&[u8]) -> Box<dyn Digester>,
    pub engine: MakeEngine,
}

/// From a program, and the snapshot to go on from.
type MakeEngine = fn(&[u8], Option<&[u8]>) -> Box<dyn Engine>;

/// What a flow's source does in place of sending items.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DigestSpec {
    pub program: Bytes,
    /// After this long without items the source vouches that it has no more, as it does once its producer has
    /// ended. It does so again at least every `idle_repeat`.
    pub idle: Option<Duration>,
    pub idle_repeat: Duration,
    /// The longest that anything worth saying waits.
    pub hold: Duration,
    /// A digest is small however many items it stands for.
    pub summarises: bool,
}

/// Where some runs were read.
pub struct Provenance<'a> {
    pub source: &'a Endpoint,
    pub topic: Option<&'a Topic>,
    pub predicates: &'a Predicates,
    pub wall: Timestamp,
    /// The clock is known to be wrong, and there is no better one.
    pub is_wall_suspect: bool,
    /// How far `wall` is ahead of the clock that dated the runs' acceptance, in microseconds.
    pub clock_error: i64,
    /// Above one under overload: only one item in this many is to be looked at.
    pub stride: u64,
    /// False while the source is a stage that may yet give earlier items, from a producer that is behind the others.
    pub vouches: bool,
    /// The runs are the rows of a query here, which says itself how far it has come.
    pub follows_query: bool,
}

impl<'a> Provenance<'a> {
    /// Of a producer on no topic, with a sound clock and no overload.
    pub fn new(source: &'a Endpoint, predicates: &'a Predicates, wall: Timestamp) -> Self {
        Provenance {
            source,
            topic: None,
            predicates,
            wall,
            is_wall_suspect: false,
            clock_error: 0,
            stride: 1,
            vouches: true,
            follows_query: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// The items may be passed over without a word.
    None,
    Later,
    /// Within a second.
    Soon,
    WhenCaughtUp,
    Now,
}

pub trait Digester {
    fn take(&mut self, run: &Run, provenance: &Provenance<'_>);
    fn take_revision(&mut self, revision: &Revision, provenance: &Provenance<'_>);

    /// The query that fills the source has come this far.
    fn pass(&mut self, _: &Horizon) {}

    /// How long after vouching at `wall` it is worth vouching again, if windows wait for that.
    fn vouch_interval(&self, _wall: Timestamp) -> Option<Duration> {
        None
    }
    fn urgency(&self) -> Urgency;
    /// `idle_at` is the wall time up to which the source has had nothing more. `grace` is how long it may be away.
    fn digest(&self, idle_at: Option<Timestamp>, grace: Duration) -> Vec<u8>;
    /// An empty one, to go on with once this one's digest is sent.
    fn successor(&self) -> Box<dyn Digester>;
}

/// How far a query has come.
#[derive(Clone, Debug)]
pub struct Horizon {
    /// No row is to come from before this time, but for revisions.
    pub time: Timestamp,
    /// The producers that its rows lack, each with the time from which they do.
    pub missing: BTreeMap<String, Timestamp>,
}

/// An engine's records on disk. They are committed together with its inputs, and move with it.
pub trait Archive {
    /// Gives the record's id, which is higher than any before.
    fn append(&mut self, record: Vec<u8>) -> u64;

    /// `None` if the disk has lost the record. The engine's circuit is then given a gap.
    fn read(&mut self, id: u64) -> Option<Bytes>;

    /// Records of this size have left [`Engine::archived`].
    fn note_released(&mut self, bytes: u64);
}

/// For an engine that runs on no provider.
#[derive(Default)]
pub struct MemoryArchive(Vec<Bytes>);

impl Archive for MemoryArchive {
    fn append(&mut self, record: Vec<u8>) -> u64 {
        self.0.push(record.into());
        self.0.len() as u64 - 1
    }

    fn read(&mut self, id: u64) -> Option<Bytes> {
        self.0.get(id as usize).cloned()
    }

    fn note_released(&mut self, _: u64) {}
}

/// All that an engine knows of the world beside its input.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Moment {
    pub time: Time,
    pub wall: Timestamp,
    /// The most bytes of state that it may keep.
    pub memory: u64,
    /// How long to wait for a producer that has not said how long it may be away.
    pub grace: Duration,
    /// The most bytes that it may keep in its archive. Inputs that release 0.1.0 wrote have none of these fields.
    #[serde(default)]
    pub disk: u64,
    /// Readings may soon need the space that revisions take.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_disk_short: bool,
    /// How long a silent producer's state is kept.
    #[serde(default)]
    pub retain: Duration,
    /// The id of the next record in its archive.
    #[serde(default)]
    pub next_record: u64,
}

impl Moment {
    /// With no limit but that on memory.
    pub fn new(time: Time, wall: Timestamp, memory: u64) -> Moment {
        let (grace, retain) = (Duration::MAX, Duration::MAX);
        Moment { time, wall, memory, grace, disk: u64::MAX, is_disk_short: false, retain, next_record: 0 }
    }

    pub fn is_of_first_release(&self) -> bool {
        self.disk == 0
    }
}

/// Which readings a query's circuit takes in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    pub from: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// When the range ended, if it has. Nothing that was accepted later is read.
    pub ended_at: Option<Timestamp>,
    /// The producers of its topics that it may not read.
    pub left_out: Vec<String>,
    /// The registry has never answered in full, so there may be producers that it has not heard of.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_cut_off: bool,
}

/// A flow is named by its number.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Input {
    Tick,
    /// This flow speaks for these producers, of one of the query's inputs.
    Expect {
        flow: u64,
        input: u32,
        producers: Vec<Endpoint>,
        /// Its source is another engine, and not a digester.
        is_merged: bool,
    },
    Digest {
        flow: u64,
        bytes: Bytes,
    },
    Reach {
        flow: u64,
        reachable: bool,
    },
    /// It has brought all that was waiting when it came within reach. Only a flow whose spec asks for it says so.
    Level {
        flow: u64,
    },
    /// It has nothing more to give, unless it is heard from again.
    Ended {
        flow: u64,
    },
    /// It has all of its range, or was refused. Unlike a producer that has ended, it is not waited for.
    Complete {
        flow: u64,
    },
    Scope(Scope),
    Gone {
        flow: u64,
    },
    /// No flow will give any more.
    Finish,
    Allot(Allotment),
    /// Some of the digests that it gave may never arrive.
    Resend,
}

/// Where a site of a tracked query stands in its tree, which decides its part of the bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allotment {
    /// One for a site that reports to the coordinator. `levels` is the greatest of any.
    pub depth: u8,
    pub levels: u8,
    /// No fewer than there are.
    pub sites: u32,
}

#[derive(Debug)]
pub enum Emission {
    Row(Row),
    Digest(Vec<u8>),
    Notice(Notice),
}

#[derive(Debug)]
pub struct Row {
    pub json: Vec<u8>,
    pub time: Timestamp,
    pub marks: Arc<RowMarks>,
    /// The item that it stands for, if there is just one, with its sequence number.
    pub item: Option<(Origin, Epoch, u64)>,
}

/// The same moments and inputs must always lead to the same state.
pub trait Engine {
    /// Gives whether the state changed. It stops after a bounded amount of output, and is then busy.
    fn step(&mut self, moment: Moment, input: &Input, archive: &mut dyn Archive, out: &mut Vec<Emission>) -> bool;
    /// Whether ticks would give more output, however little time passed.
    fn is_busy(&self) -> bool;
    /// When the next tick is due.
    fn deadline(&self, moment: Moment) -> Time;
    /// False if its saved state cannot be read. The digests then wait for a version that can.
    fn takes_input(&self) -> bool {
        true
    }

    /// `None` if its rows do not wait for time to pass.
    fn horizon(&self, _: Moment) -> Option<Horizon> {
        None
    }

    /// The records of its archive that it still needs, in any order.
    fn archived(&self) -> Vec<u64> {
        Vec::new()
    }

    /// Why it gives no more rows.
    fn failure(&self) -> Option<&str>;
    /// About how much memory its state takes.
    fn bytes(&self) -> u64;
    fn snapshot(&self) -> Vec<u8>;
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}
