//! What a tracked query is compiled to. The serialized names here are part of the wire and disk formats.

use std::ops::Range;

use hourglass_expr::{Scalar, Term};
use serde::{Deserialize, Serialize};

use crate::program::{Blocks, Heading, RootInput, is_length};

/// How a summary is predicted to evolve after the last one that was sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Model {
    #[default]
    Static,
    Linear,
    Acceleration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SummaryKind {
    /// A sum. With `is_whole` it counts readings.
    Totals {
        is_whole: bool,
    },
    Ranks,
    /// The counts of the values that have at least this share.
    Counts {
        share: f64,
    },
    /// A sample for one of the `sets` sets in an expression.
    Sample {
        sets: usize,
    },
    /// A sketch for one of `tables` joined tables, with a key for each of its `edges` in the join's tree.
    Sketch {
        edges: Vec<u64>,
        tables: usize,
    },
}

/// One summary, which is kept for each group and slice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measure {
    #[serde(rename = "family")]
    pub kind: SummaryKind,
    /// The number of entries: a sample's values, or the counters in one row of a sketch.
    pub size: usize,
    /// The part of the error bound by which all sites together may drift.
    pub drift: f64,
}

/// A sliding window, and the width of its slices.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub range: i64,
    pub slide: i64,
    pub width: i64,
}

/// How a scan's outputs become updates.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpdateSpec {
    /// How many of the outputs, from the first, are the group's keys.
    pub keys: usize,
    /// One for each of the site's measures.
    #[serde(rename = "feeds")]
    pub measure_specs: Vec<MeasureSpec>,
    pub span: Option<Span>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MeasureSpec {
    /// The outputs in each part of the key.
    pub parts: Vec<Range<usize>>,
    /// The outputs whose product is the weight.
    pub factors: Range<usize>,
    pub is_numeric: bool,
    /// In a set, NULL is a value like any other.
    pub keeps_null: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SiteProgram {
    pub measures: Vec<Measure>,
    pub span: Option<Span>,
    pub models: Vec<Model>,
    /// How many summaries from each site are added up in an answer: slices, times arms of a UNION ALL.
    pub addends: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CoordinatorProgram {
    /// The measures of all inputs.
    pub site: SiteProgram,
    /// Each input, with the index of its first measure in `site`.
    pub inputs: Vec<(RootInput, usize)>,
    /// The measures of each table. A row is for one group of each.
    pub tables: Vec<Range<usize>>,
    /// For each key, its table and its index among that table's keys.
    pub keys: Vec<(usize, usize)>,
    #[serde(rename = "asks")]
    pub statistics: Vec<Statistic>,
    /// The outputs read the keys, and then the answers, in this slot.
    pub slot: usize,
    pub outputs: Vec<Term>,
    pub headings: Vec<Heading>,
    pub blocks: Blocks,
    pub bound: f64,
}

/// An aggregate to answer. The first number in each variant is the index of its measure.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Statistic {
    Total(usize),
    Quantile(usize, f64),
    /// The number of buckets. They have equal widths between two ends if those are given, and otherwise equal depths.
    Histogram(usize, usize, Option<(f64, f64)>),
    HeavyHitters(usize, f64),
    Distinct(Set),
    /// A measure of each table.
    Join(Vec<usize>),
    Frequency(usize, Scalar<'static>),
    /// The first whole number of the range, and the range's length.
    RangeCount(usize, i64, usize),
    Grid(usize, usize, usize),
    /// The range as in `RangeCount`, and the number of coefficients.
    Wavelets(usize, i64, usize, usize),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Set {
    Of(usize),
    Union(Box<[Set; 2]>),
    Intersect(Box<[Set; 2]>),
    Except(Box<[Set; 2]>),
}

impl Set {
    pub(crate) fn measures(&self) -> Vec<usize> {
        match self {
            Set::Of(measure) => vec![*measure],
            Set::Union(sides) | Set::Intersect(sides) | Set::Except(sides) => {
                sides.iter().flat_map(Set::measures).collect()
            }
        }
    }

    pub(super) fn holds(&self, is_in: &impl Fn(usize) -> bool) -> bool {
        match self {
            Set::Of(measure) => is_in(*measure),
            Set::Union(sides) => sides[0].holds(is_in) || sides[1].holds(is_in),
            Set::Intersect(sides) => sides[0].holds(is_in) && sides[1].holds(is_in),
            Set::Except(sides) => sides[0].holds(is_in) && !sides[1].holds(is_in),
        }
    }
}

impl Statistic {
    /// The most values, buckets or cells that one answer is computed over.
    pub const MAX_CELLS: usize = 1 << 16;

    fn is_valid(&self) -> bool {
        let cells = match *self {
            Statistic::Histogram(_, cells, _) | Statistic::RangeCount(_, _, cells) => cells,
            Statistic::Wavelets(_, _, cells, _) if cells.is_power_of_two() => cells,
            Statistic::Wavelets(..) => 0,
            Statistic::Grid(_, columns, rows) => columns.saturating_mul(rows),
            _ => 1,
        };
        (1..=Statistic::MAX_CELLS).contains(&cells)
    }
}

impl Span {
    pub(crate) fn is_valid(self) -> bool {
        [self.range, self.slide, self.width].into_iter().all(is_length)
    }
}

impl SiteProgram {
    pub(crate) fn is_valid(&self) -> bool {
        let is_valid = |Measure { kind, size, drift }: &Measure| {
            let fits = match kind {
                SummaryKind::Sketch { tables, .. } => size.is_power_of_two() && *tables <= 16,
                _ => true,
            };
            fits && (2..=Measure::MAX_SIZE).contains(size) && (0.0..1.0).contains(drift)
        };
        self.measures.iter().all(is_valid) && self.span.is_none_or(Span::is_valid) && self.addends > 0
    }
}

impl CoordinatorProgram {
    pub(crate) fn is_valid(&self) -> bool {
        let is_table = |measures: &Range<usize>| measures.end <= self.site.measures.len();
        self.site.is_valid() && self.statistics.iter().all(Statistic::is_valid) && self.tables.iter().all(is_table)
    }
}
