//! What the service layer asks of a query's operators. It carries their programs and their digests as bytes.
//!
//! ```text
//! producer's log -> digester ==digests==> [engine that merges ==digests==>] engine -> rows
//! ```
//!
//! A [`Digester`] keeps nothing durable: the log still holds what it has not sent, so after a crash it reads that again.
//! An [`Engine`] is a state machine whose inputs are written down together with the cursors that cover them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hourglass_hcdl::{Endpoint, Predicates, Timestamp, Topic};
use serde::{Deserialize, Serialize};

use crate::entry::{Notice, Origin, RowMarks, Run};
use crate::storage::Epoch;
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
    /// After this long without items the source says so, and says it again every `idle_repeat`.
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
    /// Above one under overload: only one item in this many is to be looked at.
    pub stride: u64,
    /// False while the source is a stage that may yet give earlier items, from a producer that is behind the others.
    pub vouches: bool,
}

impl<'a> Provenance<'a> {
    /// Of a producer on no topic, with a sound clock and no overload.
    pub fn new(source: &'a Endpoint, predicates: &'a Predicates, wall: Timestamp) -> Self {
        Provenance { source, topic: None, predicates, wall, is_wall_suspect: false, stride: 1, vouches: true }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// The items may be passed over without a word.
    None,
    Later,
    WhenCaughtUp,
    Now,
}

pub trait Digester {
    fn take(&mut self, run: &Run, provenance: &Provenance<'_>);
    /// The source will give nothing more from before this time.
    fn pass(&mut self, time: Timestamp);
    fn urgency(&self) -> Urgency;
    /// `idle_at` is the wall time up to which the source has had nothing more. `grace` is how long it may be away.
    fn digest(&self, idle_at: Option<Timestamp>, grace: Duration) -> Vec<u8>;
    /// An empty one, to go on with once this one's digest is sent.
    fn successor(&self) -> Box<dyn Digester>;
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
    fn step(&mut self, moment: Moment, input: &Input, out: &mut Vec<Emission>) -> bool;
    /// Whether ticks would give more output, however little time passed.
    fn is_busy(&self) -> bool;
    /// When the next tick is due.
    fn deadline(&self, moment: Moment) -> Time;
    /// Whether a flow may send more, if the state is to stay within `memory`. One that holds the others back always may.
    fn wants(&self, _flow: u64, _memory: u64) -> bool {
        true
    }
    /// No row is to come from before this time. `None` if its rows do not wait for time to pass.
    fn horizon(&self, _: Moment) -> Option<Timestamp> {
        None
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
