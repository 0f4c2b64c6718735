//! The interface between the service layer and a query's operators. The service layer sees their programs and their
//! partial results only as bytes.
//!
//! ```text
//! producer's log -> scan ==partial results==> [engine that merges ==partial results==>] engine -> rows
//! ```
//!
//! A scan ([`ScanOperator`]) keeps nothing durable: the log still holds the items that it has not sent, so after a crash it
//! reads them again. An [`Engine`] is a state machine whose inputs are stored together with the cursors that cover
//! them.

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

/// Constructs operators from programs. An unreadable program gives an operator that reports the failure.
#[derive(Clone, Copy, Debug)]
pub struct OperatorFactory {
    pub new_scanner: fn(&[u8]) -> Box<dyn ScanOperator>,
    pub engine: MakeEngine,
}

/// Takes a program, and the snapshot to resume from.
type MakeEngine = fn(&[u8], Option<&[u8]>) -> Box<dyn Engine>;

/// Tells a flow's source to send partial results in place of items.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScanSpec {
    pub program: Bytes,
    /// After this long without items, the source reports that it is idle, as it does once its producer has ended. It
    /// repeats the report at least every `idle_repeat`.
    pub idle: Option<Duration>,
    pub idle_repeat: Duration,
    /// The longest that a partial result is held before it is sent.
    pub hold: Duration,
    /// Whether a partial result stays small however many items it covers.
    pub summarises: bool,
}

/// Where and when some runs were read.
pub struct Provenance<'a> {
    pub source: &'a Endpoint,
    pub topic: Option<&'a Topic>,
    pub predicates: &'a Predicates,
    pub wall: Timestamp,
    /// The wall clock is known to be wrong, and there is no better clock.
    pub is_wall_suspect: bool,
    /// How far `wall` is ahead of the clock that dated the runs' acceptance, in microseconds.
    pub clock_error: i64,
    /// Above 1 under overload, when only one item in this many is to be sampled.
    pub stride: u64,
    /// Whether the items may advance the watermark. False while the source is a stage that may still give earlier
    /// items, from a producer that is behind the others.
    pub advances_watermark: bool,
    /// The runs are the rows of a query on this provider, which reports its own watermark.
    pub follows_query: bool,
}

impl<'a> Provenance<'a> {
    /// For a producer with no topic, a correct clock and no overload.
    pub fn new(source: &'a Endpoint, predicates: &'a Predicates, wall: Timestamp) -> Self {
        Provenance {
            source,
            topic: None,
            predicates,
            wall,
            is_wall_suspect: false,
            clock_error: 0,
            stride: 1,
            advances_watermark: true,
            follows_query: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Nothing needs to be sent for these items.
    None,
    Later,
    /// Within a second.
    Soon,
    WhenCaughtUp,
    Now,
}

pub trait ScanOperator {
    fn take(&mut self, run: &Run, provenance: &Provenance<'_>);
    fn take_revision(&mut self, revision: &Revision, provenance: &Provenance<'_>);

    /// Reports the watermark of the query whose rows fill the source.
    fn pass(&mut self, _: &Watermark) {}

    /// How long after an idle report at `wall` the next is worth sending, if windows wait for such reports.
    fn idle_report_interval(&self, _wall: Timestamp) -> Option<Duration> {
        None
    }
    fn urgency(&self) -> Urgency;
    /// Encodes the partial result. `idle_at` is the wall time up to which the source has had no more items, and `grace`
    /// is how long its provider may be unreachable.
    fn partial_result(&self, idle_at: Option<Timestamp>, grace: Duration) -> Vec<u8>;
    /// An empty operator that continues from this one, for use once this one's partial result is sent.
    fn successor(&self) -> Box<dyn ScanOperator>;
}

/// A query's output watermark.
#[derive(Clone, Debug)]
pub struct Watermark {
    /// No more rows will come from before this time, except in revisions.
    pub time: Timestamp,
    /// The producers that the query's rows lack, each with the time from which it is missing.
    pub missing: BTreeMap<String, Timestamp>,
}

/// An engine's records on disk. They are committed together with the engine's inputs, and migrate with the engine.
pub trait Archive {
    /// Returns the record's id, which is higher than any before.
    fn append(&mut self, record: Vec<u8>) -> u64;

    /// `None` if the disk has lost the record. The engine's circuit is then given a gap.
    fn read(&mut self, id: u64) -> Option<Bytes>;

    /// Reports that records of this total size are no longer in [`Engine::archived`].
    fn note_released(&mut self, bytes: u64);
}

/// An archive for an engine that runs outside any provider.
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

/// The clocks and limits at one step: all that an engine knows of the world besides its input.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StepContext {
    pub time: Time,
    pub wall: Timestamp,
    /// The most bytes of state that the engine may keep.
    pub memory: u64,
    /// How long to wait for a producer that has not said how long it may be away.
    pub grace: Duration,
    /// The most bytes that the engine may keep in its archive. Inputs that release 0.1.0 wrote lack this field and
    /// those after it.
    #[serde(default)]
    pub disk: u64,
    /// The disk is short of space, so readings may soon need the space that is kept for revisions.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_disk_short: bool,
    /// How long a silent producer's state is kept.
    #[serde(default)]
    pub retain: Duration,
    /// The id of the next record in the engine's archive.
    #[serde(default)]
    pub next_record: u64,
}

impl StepContext {
    /// A moment with no limit except on memory.
    pub fn new(time: Time, wall: Timestamp, memory: u64) -> StepContext {
        let grace = Duration::MAX;
        let retain = Duration::MAX;
        StepContext { time, wall, memory, grace, disk: u64::MAX, is_disk_short: false, retain, next_record: 0 }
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
    /// When the range ended, if it has. Readings that were accepted later are not read.
    pub ended_at: Option<Timestamp>,
    /// The producers of the query's topics that the circuit is not allowed to read.
    pub left_out: Vec<String>,
    /// The registry has never answered in full, so there may be producers that the circuit does not know.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_cut_off: bool,
}

/// One input to an engine. A flow is identified by its number.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Input {
    Tick,
    /// The flow carries the items of these producers, for one of the query's inputs.
    Expect {
        flow: u64,
        input: u32,
        producers: Vec<Endpoint>,
        /// The flow's source is another engine, and not a scan.
        is_merged: bool,
    },
    #[serde(rename = "Digest")]
    PartialResult {
        flow: u64,
        bytes: Bytes,
    },
    #[serde(rename = "Reach")]
    Reachability {
        flow: u64,
        reachable: bool,
    },
    /// The flow has caught up: it has delivered all that was waiting when it became reachable. It is sent only if the
    /// flow's spec asks for it.
    #[serde(rename = "Level")]
    CaughtUp {
        flow: u64,
    },
    /// The flow's producer has ended, though it may come back.
    Ended {
        flow: u64,
    },
    /// The flow has delivered all of its range, or was refused. Unlike a producer that has ended, it is not waited for.
    Complete {
        flow: u64,
    },
    Scope(Scope),
    Gone {
        flow: u64,
    },
    /// No flow will give any more.
    Finish,
    #[serde(rename = "Allot")]
    SitePosition(SitePosition),
    /// Some of the partial results that this engine emitted may never arrive.
    Resend,
}

/// The position of a tracked query's site in its tree, which decides the site's share of the error bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SitePosition {
    /// 1 for a site that reports to the coordinator. `levels` is the greatest depth of any site.
    pub depth: u8,
    pub levels: u8,
    /// An upper bound on the number of sites.
    pub sites: u32,
}

#[derive(Debug)]
pub enum Emission {
    Row(Row),
    PartialResult(Vec<u8>),
    Notice(Notice),
}

#[derive(Debug)]
pub struct Row {
    pub json: Vec<u8>,
    pub time: Timestamp,
    pub marks: Arc<RowMarks>,
    /// The item that the row was made from, if there is just one, with its sequence number.
    pub item: Option<(Origin, Epoch, u64)>,
}

/// A query operator with state. It must be deterministic: the same moments and inputs always lead to the same state.
pub trait Engine {
    /// Applies one input, and returns whether the state changed. After a bounded amount of output the engine stops, and
    /// is then busy.
    fn step(&mut self, moment: StepContext, input: &Input, archive: &mut dyn Archive, out: &mut Vec<Emission>) -> bool;
    /// Whether a tick would give more output even if no time passed.
    fn is_busy(&self) -> bool;
    /// When the next tick is due.
    fn deadline(&self, moment: StepContext) -> Time;
    /// False if the engine's saved state cannot be read. Partial results then wait for a version that can read it.
    fn takes_input(&self) -> bool {
        true
    }

    /// The output watermark, or `None` if the engine's rows do not wait for time to pass.
    fn horizon(&self, _: StepContext) -> Option<Watermark> {
        None
    }

    /// The ids of the archive records that the engine still needs, in any order.
    fn archived(&self) -> Vec<u64> {
        Vec::new()
    }

    /// Why the engine has stopped giving rows, if it has.
    fn failure(&self) -> Option<&str>;
    /// About how much memory the engine's state takes.
    fn bytes(&self) -> u64;
    fn snapshot(&self) -> Vec<u8>;
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}
