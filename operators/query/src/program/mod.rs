//! What a query is compiled to. Programs cross links and are kept on disk, so the serialized names here are part of
//! those formats.
//!
//! Each table of a query has a *slot*, and a term names a column by its slot and index. A *slice* is a stretch of time
//! that divides every window, and a *cell* is the partial aggregate of one group in one slice. Times and lengths of
//! time are in microseconds.

mod read;
mod timing;

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_expr::{Field, Scalar, Term};
use hourglass_model::{Period, Timestamp};
use serde::{Deserialize, Serialize};

pub use self::read::Program;
pub(crate) use self::read::is_length;
pub(crate) use self::timing::{ALL_TIMES, Times};
use crate::track::{CoordinatorProgram, SiteProgram, UpdateSpec};

pub type Row = Vec<Scalar<'static>>;
pub type Blocks = BTreeMap<usize, Block>;
/// The terms for the keys of some cells, and the aggregates that the cells hold.
pub type CellTerms = (Vec<Term>, Vec<(Fold, Term)>);

/// The slot of the current window. The constants below are its columns.
pub const WINDOW: usize = 0;
pub const WINDOW_START: usize = 0;
pub const WINDOW_END: usize = 1;
pub const ROW_TIME: usize = 2;

/// A century. With every length below this and every time within [`MAX_TIME`], no sum of them overflows.
pub const MAX_LENGTH: i64 = 100 * 366 * 86_400_000_000;
pub const MAX_TIME: i64 = 1 << 61;
/// The needed watermark of a row that is emitted as soon as its item arrives.
pub const IMMEDIATE: i64 = i64::MIN;
pub const MAX_NODES: usize = 32;
const DEFAULT_REVISE: Duration = Duration::from_secs(24 * 3600);

/// A SELECT, a UNION ALL or a list of rows, over tables that are all in memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Block {
    pub body: Body,
    pub varies: Varies,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Body {
    Select(Box<Select>),
    Union(Vec<usize>),
    Values(Vec<Vec<Term>>),
}

/// How often a block's rows must be recomputed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Varies {
    Never,
    ByTrigger,
    ByRow,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Select {
    pub steps: Vec<Step>,
    pub grouping: Option<Grouping>,
    pub outputs: Vec<Term>,
    pub is_distinct: bool,
    pub order: Vec<Sort>,
    pub offset: u64,
    pub limit: Option<u64>,
}

/// One of the nested loops that make a block's rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    Keep(Term),
    /// Fills a slot with computed columns.
    Let(usize, Vec<Term>),
    Join(Join),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Join {
    pub slot: usize,
    pub source: Source,
    /// A column and the term that it must equal, for an index lookup.
    pub probe: Option<(usize, Term)>,
    pub on: Vec<Term>,
    pub is_outer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Source {
    /// One of the node's tables.
    Table(usize),
    Block(usize),
}

/// GROUP BY. Each group's keys, followed by its aggregates, are put in `slot`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grouping {
    pub slot: usize,
    pub keys: Vec<Term>,
    pub aggregates: Vec<Aggregate>,
    pub having: Option<Term>,
    /// If set, this table of the node already holds the cells, and the SELECT's steps are not run.
    pub summary: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Aggregate {
    pub fold: Fold,
    pub argument: Term,
    pub is_distinct: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fold {
    Count,
    Sum,
    Avg,
    Min,
    Max,
    Stddev,
    StddevPop,
    Variance,
    VariancePop,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sort {
    pub term: Term,
    pub is_descending: bool,
    pub nulls_first: bool,
}

/// The stateless work on each row of a stream: filters and joins with static tables, then a projection or a partial
/// aggregate.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FilterProject {
    /// The slot that the input row is put in.
    pub slot: usize,
    pub steps: Vec<Step>,
    /// The columns to pass on or, with a summary, the keys of its cells.
    pub outputs: Vec<Term>,
    pub summary: Option<Summary>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    /// The width of a slice.
    pub width: i64,
    pub folds: Vec<(Fold, Term)>,
}

/// Where a stream's rows go: a node and one of its tables, or the query's result if `None`.
pub type Outlet = Option<(usize, usize)>;
/// Stands in the history for the outlet of a row that goes straight to the result.
pub const RESULT: (usize, usize) = (usize::MAX, 0);

/// A stateful operator: it keeps rows of some streams, and produces a stream of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    pub trigger: Trigger,
    pub tables: Vec<Table>,
    /// How far the rows of its inputs may lag behind the query's watermark.
    pub lag: i64,
    #[serde(rename = "sift")]
    pub filter_project: FilterProject,
    pub outlet: Outlet,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Table {
    /// The window's length in time or, for [`Trigger::Counts`], in rows.
    pub range: Period,
    /// In a query that never combines producers, the column that names the producer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub producer: Option<usize>,
    pub summary: Option<Slicing>,
    /// Set if the node needs only the top rows of each window, and so only those of each slice. It is the width of a
    /// slice.
    pub top_of: Option<i64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Slicing {
    pub width: i64,
    pub folds: Vec<Fold>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Trigger {
    /// Windows of time. `span` is the window length that the output rows are labelled with.
    Windows { slide: Period, span: Period, block: usize },
    /// Windows of rows, one for each value of the column `producer`.
    Counts { slide: i64, producer: usize, block: usize },
    /// A join on time bounds. An eager node joins each row as it arrives, and has a driver for each table. Any other
    /// node has one driver, whose rows wait until all the rows that they are compared with have arrived. No driver
    /// looks further than `behind` and `ahead`.
    Events { drivers: Vec<Driver>, is_eager: bool, behind: i64, ahead: i64 },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Driver {
    pub table: usize,
    /// The block's last output is the time of the row.
    pub block: usize,
    /// For each table, the least and the most by which a relevant row's time exceeds the driving row's.
    pub bounds: Vec<(i64, i64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Heading {
    Named(String),
    /// An object, whose fields are the columns.
    Spread,
}

/// When windows end and can be final, which is when a producer's watermark is worth reporting.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct WindowTiming {
    /// Every window ends on a multiple of this.
    #[serde(rename = "beat")]
    pub boundary_step: Option<i64>,
    pub lateness: i64,
    /// Whether windows also wait for each producer's learned delay.
    #[serde(default)]
    pub learns_delay: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ScanProgram {
    pub fields: Vec<Field>,
    #[serde(rename = "sift")]
    pub filter_project: FilterProject,
    pub blocks: Blocks,
    /// `None` if nothing waits for time to pass.
    #[serde(rename = "rhythm")]
    pub timing: Option<WindowTiming>,
    /// Set only in a tracked query.
    #[serde(rename = "feeding", default, skip_serializing_if = "Option::is_none")]
    pub update_spec: Option<UpdateSpec>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum EngineProgram {
    Root(Box<RootProgram>),
    Merge {
        folds: Vec<Fold>,
        #[serde(rename = "rhythm")]
        timing: WindowTiming,
    },
    Site(SiteProgram),
    Coordinator(Box<CoordinatorProgram>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RootProgram {
    pub inputs: Vec<RootInput>,
    /// A node comes before the node that it feeds.
    pub nodes: Vec<Node>,
    pub blocks: Blocks,
    pub headings: Vec<Heading>,
    #[serde(rename = "rhythm")]
    pub timing: Option<WindowTiming>,
    pub idle: Duration,
    pub max_wait: Option<Duration>,
    #[serde(default)]
    pub revise: Option<Duration>,
    /// How long after an item the last row that includes it may come.
    pub tail: i64,
    /// Whether each producer's windows wait for that producer alone.
    pub is_by_producer: bool,
    /// Whether each row comes from exactly one item, and keeps that item's identity.
    pub keeps_identity: bool,
    /// Only a consumer is given provisional rows: an operator or a store could not tell them from the final ones.
    pub feeds_consumer: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RootInput {
    pub topic: String,
    pub fields: Vec<Field>,
    pub outlet: Outlet,
}

impl Node {
    /// Whether the node's rows depend on the times of its input, and not on the order of arrival.
    pub(crate) fn is_timed(&self) -> bool {
        !matches!(self.trigger, Trigger::Counts { .. })
    }

    pub(crate) fn is_eager(&self) -> bool {
        matches!(self.trigger, Trigger::Events { is_eager: true, .. })
    }

    /// In a batch, this driver alone gives all the rows of a join on time bounds.
    pub(crate) fn first_driver(&self) -> Option<&Driver> {
        if let Trigger::Events { drivers, .. } = &self.trigger { drivers.first() } else { None }
    }

    pub(crate) fn is_events(&self) -> bool {
        matches!(self.trigger, Trigger::Events { .. })
    }

    /// The watermark that the rows of a window or an event wait for, given their time.
    pub(crate) fn due_for(&self, time: i64) -> i64 {
        time + 1 + self.reach_ahead() + self.lag
    }

    /// The watermark that a batch marks those rows with. A live eager join would not have waited.
    pub(crate) fn needed_for(&self, time: i64) -> i64 {
        if self.is_eager() { IMMEDIATE } else { self.due_for(time) }
    }

    /// How far past a row's time the node needs input before it can emit that row.
    pub(crate) fn reach_ahead(&self) -> i64 {
        if let Trigger::Events { ahead, .. } = self.trigger { ahead } else { 0 }
    }
}

impl RootProgram {
    /// Whether some row depends on the absence of an item, so that the query must wait for every producer.
    pub fn is_strict(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.trigger, Trigger::Events { is_eager: false, .. }))
    }

    /// Whether any span of time can be recomputed by itself. It cannot if a window of rows counts the output of a timed
    /// node.
    pub(crate) fn is_replayable(&self) -> bool {
        let feeds_counts =
            |node: &Node| node.outlet.and_then(|(at, _)| self.nodes.get(at)).is_some_and(|it| !it.is_timed());
        self.timing.is_some() && !self.nodes.iter().any(|node| node.is_timed() && feeds_counts(node))
    }

    /// Whether a range can be recomputed as a whole, even if a part of it cannot.
    pub(crate) fn is_replayable_whole(&self) -> bool {
        let is_timed = |input: &RootInput| self.table_at(input.outlet).is_none_or(|(node, _)| node.is_timed());
        self.timing.is_some() && self.inputs.iter().all(is_timed) && !self.nodes.iter().any(Node::is_eager)
    }

    /// Whether rows that go through no node are kept in the history. A revision of an event replaces all rows of its
    /// time, so it must repeat those too.
    pub(crate) fn records_direct_rows(&self) -> bool {
        self.inputs.iter().any(|input| input.outlet.is_none())
            && self.nodes.iter().any(|node| node.is_events() && node.outlet.is_none())
            && self.revises()
    }

    /// Whether an eager join reads the rows of another timed node. Its rows then wait for that node's.
    pub(crate) fn joins_timed_rows(&self) -> bool {
        let mut fed = self.nodes.iter().filter(|node| node.is_timed()).filter_map(|node| self.table_at(node.outlet));
        fed.any(|(node, _)| node.is_eager())
    }

    /// How long a final window can be revised.
    pub(crate) fn revision_period(&self) -> Duration {
        if self.is_replayable() { self.revise.unwrap_or(DEFAULT_REVISE) } else { Duration::ZERO }
    }

    /// How long the state of a silent producer is kept.
    pub(crate) fn longest_silence(&self, retain: Duration) -> Duration {
        retain.max(self.revise.unwrap_or(DEFAULT_REVISE))
    }

    pub(crate) fn revises(&self) -> bool {
        !self.revision_period().is_zero()
    }

    pub(crate) fn table_at(&self, outlet: Outlet) -> Option<(&Node, &Table)> {
        let (at, table) = outlet?;
        self.nodes.get(at).and_then(|node| Some((node, node.tables.get(table)?)))
    }
}

impl WindowTiming {
    /// A value that changes when the watermark passes a window's end, and again when it passes that end by the
    /// lateness.
    pub(crate) fn phase(self, latest: i64) -> Option<(i64, i64)> {
        self.boundary_step
            .map(|boundary_step| (latest.div_euclid(boundary_step), (latest - self.lateness).div_euclid(boundary_step)))
    }
}

/// Clamps an external time to half of [`MAX_TIME`], so that lengths can be added to it.
#[inline]
pub(crate) fn clamp_time(time: Timestamp) -> i64 {
    time.as_micros().clamp(-MAX_TIME / 2, MAX_TIME / 2)
}

pub(crate) fn floor(time: i64, step: i64) -> i64 {
    time - time.rem_euclid(step)
}

pub fn micros(duration: Duration) -> i64 {
    i64::try_from(duration.as_micros()).unwrap_or(MAX_LENGTH).min(MAX_LENGTH)
}
