//! What a query is compiled to. Programs cross links and are kept on disk, so the names here are part of those formats.
//!
//! Each table of a query has a *slot*, and a term names a column by its slot and index. Times and lengths of time are
//! in microseconds.

mod read;
mod timing;

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_expr::{Field, Scalar, Term};
use hourglass_model::{Period, Timestamp};
use serde::{Deserialize, Serialize};

pub(crate) use self::read::{Program, is_length};
pub(crate) use self::timing::Times;
use crate::track::{CoordinatorProgram, Feeding, SiteProgram};

pub(crate) type Row = Vec<Scalar<'static>>;
pub(crate) type Blocks = BTreeMap<usize, Block>;
/// The keys of some cells, and the aggregates that their states are of.
pub(crate) type CellTerms = (Vec<Term>, Vec<(Fold, Term)>);

/// The slot of the window at hand, and its columns.
pub(crate) const WINDOW: usize = 0;
pub(crate) const WINDOW_START: usize = 0;
pub(crate) const WINDOW_END: usize = 1;
pub(crate) const ROW_TIME: usize = 2;

/// A century. With every length below this and every time within [`FAR`], no sum of them overflows.
pub(crate) const LONGEST: i64 = 100 * 366 * 86_400_000_000;
pub(crate) const FAR: i64 = 1 << 61;
pub(crate) const MAX_NODES: usize = 32;
const DEFAULT_REVISE: Duration = Duration::from_secs(24 * 3600);

/// A SELECT, or a list of rows, over tables that are all at hand.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Block {
    pub(crate) body: Body,
    pub(crate) varies: Varies,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Body {
    Select(Box<Select>),
    Union(Vec<usize>),
    Values(Vec<Vec<Term>>),
}

/// How often a block's rows must be worked out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Varies {
    Never,
    ByTrigger,
    ByRow,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Select {
    pub(crate) steps: Vec<Step>,
    pub(crate) grouping: Option<Grouping>,
    pub(crate) outputs: Vec<Term>,
    pub(crate) is_distinct: bool,
    pub(crate) order: Vec<Sort>,
    pub(crate) offset: u64,
    pub(crate) limit: Option<u64>,
}

/// One of the nested loops that make a block's rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Step {
    Keep(Term),
    /// Fills a slot with computed columns.
    Let(usize, Vec<Term>),
    Join(Join),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Join {
    pub(crate) slot: usize,
    pub(crate) source: Source,
    /// A column, and the term that it must equal: the way into an index.
    pub(crate) probe: Option<(usize, Term)>,
    pub(crate) on: Vec<Term>,
    pub(crate) is_outer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Source {
    /// One of the node's.
    Table(usize),
    Block(usize),
}

/// Its slot gets the keys, and then the aggregates.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Grouping {
    pub(crate) slot: usize,
    pub(crate) keys: Vec<Term>,
    pub(crate) aggregates: Vec<Aggregate>,
    pub(crate) having: Option<Term>,
    /// The node's table that has the cells already, in place of any steps.
    pub(crate) summary: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Aggregate {
    pub(crate) fold: Fold,
    pub(crate) argument: Term,
    pub(crate) is_distinct: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Fold {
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
pub(crate) struct Sort {
    pub(crate) term: Term,
    pub(crate) is_descending: bool,
    pub(crate) nulls_first: bool,
}

/// What is done to each row of a stream, by itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Sift {
    /// Where the row goes.
    pub(crate) slot: usize,
    pub(crate) steps: Vec<Step>,
    /// The columns to pass on or, with a summary, the keys of its cells.
    pub(crate) outputs: Vec<Term>,
    pub(crate) summary: Option<Summary>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Summary {
    /// Of a slice.
    pub(crate) width: i64,
    pub(crate) folds: Vec<(Fold, Term)>,
}

/// Where a stream leads: a node and its table, or else the query's result.
pub(crate) type Outlet = Option<(usize, usize)>;
/// Stands in the history for the outlet of a row that goes straight to the result.
pub(crate) const RESULT: (usize, usize) = (usize::MAX, 0);

/// Keeps rows of some streams, and gives a stream of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Node {
    pub(crate) trigger: Trigger,
    pub(crate) tables: Vec<Table>,
    /// How far its inputs' rows may lie behind the query's own progress.
    pub(crate) lag: i64,
    pub(crate) sift: Sift,
    pub(crate) outlet: Outlet,
    /// How its tables can be cut into parts that are evaluated apart, if they hold rows and can be.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) partitioning: Option<Partitioning>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Partitioning {
    /// Its one table's rows never meet.
    Any,
    /// Only rows that are equal in these columns meet. There is one for each table.
    ByColumns(Vec<usize>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Table {
    /// In time, or for [`Trigger::Counts`] in rows.
    pub(crate) range: Period,
    /// In a query that never looks across producers, the column that names one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) producer: Option<usize>,
    pub(crate) summary: Option<Slicing>,
    /// The width of its slices, if its node wants only the top rows of each window, and so of each of those.
    pub(crate) top_of: Option<i64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Slicing {
    pub(crate) width: i64,
    pub(crate) folds: Vec<Fold>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Trigger {
    /// `span` is the length of the window that its rows are said to be for.
    Windows { slide: Period, span: Period, block: usize },
    /// `producer` is the column that tells whose a row is.
    Counts { slide: i64, producer: usize, block: usize },
    /// An eager node joins each row as it comes, and has a driver for each table. Any other has one driver, whose rows
    /// wait until all that they are compared with has come. No driver looks further than `behind` and `ahead`.
    Events { drivers: Vec<Driver>, is_eager: bool, behind: i64, ahead: i64 },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Driver {
    pub(crate) table: usize,
    /// Its last output is the time of the row.
    pub(crate) block: usize,
    /// For each table, the least and the most by which the time of a row that matters exceeds the driving row's.
    pub(crate) bounds: Vec<(i64, i64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Heading {
    Named(String),
    /// An object, whose fields are the columns.
    Spread,
}

/// When windows end and may be final, which is when a producer's progress is worth telling.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Rhythm {
    /// Every window ends on a multiple of this.
    pub(crate) beat: Option<i64>,
    pub(crate) lateness: i64,
    /// Each producer's learned delay is waited for too.
    #[serde(default)]
    pub(crate) learns_delay: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ScanProgram {
    pub(crate) fields: Vec<Field>,
    pub(crate) sift: Sift,
    pub(crate) blocks: Blocks,
    /// `None` if nothing waits for time to pass.
    pub(crate) rhythm: Option<Rhythm>,
    /// Only in a tracked query.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) feeding: Option<Feeding>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum EngineProgram {
    Root(Box<RootProgram>),
    Merge { folds: Vec<Fold>, rhythm: Rhythm },
    Site(SiteProgram),
    Coordinator(Box<CoordinatorProgram>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RootProgram {
    pub(crate) inputs: Vec<RootInput>,
    /// A node comes before the one that it leads to.
    pub(crate) nodes: Vec<Node>,
    pub(crate) blocks: Blocks,
    pub(crate) headings: Vec<Heading>,
    pub(crate) rhythm: Option<Rhythm>,
    pub(crate) idle: Duration,
    pub(crate) max_wait: Option<Duration>,
    #[serde(default)]
    pub(crate) revise: Option<Duration>,
    /// How long after an item the last row that it counts in may come.
    pub(crate) tail: i64,
    /// Each producer's windows wait for it alone.
    pub(crate) is_by_producer: bool,
    /// Each row stands for one item.
    pub(crate) keeps_identity: bool,
    /// Only a consumer is given provisional rows: an operator or a store could not tell them from the final ones.
    pub(crate) feeds_consumer: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RootInput {
    pub(crate) topic: String,
    pub(crate) fields: Vec<Field>,
    pub(crate) outlet: Outlet,
}

impl Node {
    /// Its rows depend on the times of its input, and not on the order in which that came.
    pub(crate) fn is_timed(&self) -> bool {
        !matches!(self.trigger, Trigger::Counts { .. })
    }

    pub(crate) fn is_eager(&self) -> bool {
        matches!(self.trigger, Trigger::Events { is_eager: true, .. })
    }

    pub(crate) fn is_events(&self) -> bool {
        matches!(self.trigger, Trigger::Events { .. })
    }

    /// How far past one of its rows it must see to give it.
    pub(crate) fn reach_ahead(&self) -> i64 {
        if let Trigger::Events { ahead, .. } = self.trigger { ahead } else { 0 }
    }
}

impl RootProgram {
    /// Some row rests on the absence of an item, so no producer may be given up on.
    pub(crate) fn is_strict(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.trigger, Trigger::Events { is_eager: false, .. }))
    }

    /// Whether a span of time can be evaluated again by itself. It cannot if a window of rows counts timed rows.
    pub(crate) fn is_replayable(&self) -> bool {
        let feeds_counts =
            |node: &Node| node.outlet.and_then(|(at, _)| self.nodes.get(at)).is_some_and(|it| !it.is_timed());
        self.rhythm.is_some() && !self.nodes.iter().any(|node| node.is_timed() && feeds_counts(node))
    }

    /// Whether a range can be evaluated again as a whole, though a span of it cannot.
    pub(crate) fn is_replayable_whole(&self) -> bool {
        let is_timed = |input: &RootInput| self.table_at(input.outlet).is_none_or(|(node, _)| node.is_timed());
        self.rhythm.is_some() && self.inputs.iter().all(is_timed) && !self.nodes.iter().any(Node::is_eager)
    }

    /// A revision of an event replaces all rows of its time, so it must repeat those that went through no node.
    pub(crate) fn records_direct_rows(&self) -> bool {
        self.inputs.iter().any(|input| input.outlet.is_none())
            && self.nodes.iter().any(|node| node.is_events() && node.outlet.is_none())
            && self.revises()
    }

    /// How long a final window can be revised.
    pub(crate) fn revision_period(&self) -> Duration {
        if self.is_replayable() { self.revise.unwrap_or(DEFAULT_REVISE) } else { Duration::ZERO }
    }

    /// How long the state of a producer that gives nothing is kept.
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

impl Rhythm {
    /// Changes when a producer passes a window's end, and again when it has passed that by the lateness.
    pub(crate) fn phase(self, latest: i64) -> Option<(i64, i64)> {
        self.beat.map(|beat| (latest.div_euclid(beat), (latest - self.lateness).div_euclid(beat)))
    }
}

/// A time from outside, brought so far within [`FAR`] that lengths can be added to it.
#[inline]
pub(crate) fn in_range(time: Timestamp) -> i64 {
    time.as_micros().clamp(-FAR / 2, FAR / 2)
}

pub(crate) fn floor(time: i64, step: i64) -> i64 {
    time - time.rem_euclid(step)
}

pub(crate) fn micros(duration: Duration) -> i64 {
    i64::try_from(duration.as_micros()).unwrap_or(LONGEST).min(LONGEST)
}
