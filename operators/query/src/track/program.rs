//! What a tracked query is compiled to. The names here are part of the formats of links and disks.

use std::ops::Range;

use hourglass_expr::{Scalar, Term};
use serde::{Deserialize, Serialize};

use crate::program::{Blocks, Heading, RootInput, is_length};

/// How a summary is expected to go on from the last that was sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Model {
    #[default]
    Static,
    Linear,
    Acceleration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Family {
    /// A sum. With `is_whole` it counts readings.
    Totals {
        is_whole: bool,
    },
    Ranks,
    /// Of the values that have at least this share.
    Counts {
        share: f64,
    },
    /// Of one of so many sets in an expression.
    Sample {
        sets: usize,
    },
    /// Of one of so many joined tables, with a key for each of its `edges` in the join's tree.
    Sketch {
        edges: Vec<u64>,
        tables: usize,
    },
}

/// One summary, which is kept for each group and slice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Measure {
    pub(crate) family: Family,
    /// How many entries it has: a sample's values, or the counters in one row of a sketch.
    pub(crate) size: usize,
    /// The part of the bound that is left for all sites together to drift by.
    pub(crate) drift: f64,
}

/// A sliding window, and the width of its slices.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Span {
    pub(crate) range: i64,
    pub(crate) slide: i64,
    pub(crate) width: i64,
}

/// How a scan's outputs become updates.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Feeding {
    /// How many of the outputs, from the first, are the group's keys.
    pub(crate) keys: usize,
    /// One for each of the site's measures.
    pub(crate) feeds: Vec<Feed>,
    pub(crate) span: Option<Span>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Feed {
    /// The outputs in each part of the key.
    pub(crate) parts: Vec<Range<usize>>,
    /// The outputs whose product is the weight.
    pub(crate) factors: Range<usize>,
    pub(crate) is_numeric: bool,
    /// In a set, NULL is a value like any other.
    pub(crate) keeps_null: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SiteProgram {
    pub(crate) measures: Vec<Measure>,
    pub(crate) span: Option<Span>,
    pub(crate) models: Vec<Model>,
    /// How many summaries from each site are added up in an answer: slices, times arms of a UNION ALL.
    pub(crate) addends: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CoordinatorProgram {
    /// The measures of all inputs.
    pub(crate) site: SiteProgram,
    /// Each with the number here of its first measure.
    pub(crate) inputs: Vec<(RootInput, usize)>,
    /// The measures of each table. A row is for one group of each.
    pub(crate) tables: Vec<Range<usize>>,
    /// For each key, its table, and its place among that table's keys.
    pub(crate) keys: Vec<(usize, usize)>,
    pub(crate) asks: Vec<Ask>,
    /// The outputs read the keys, and then the answers, in this slot.
    pub(crate) slot: usize,
    pub(crate) outputs: Vec<Term>,
    pub(crate) headings: Vec<Heading>,
    pub(crate) blocks: Blocks,
    pub(crate) bound: f64,
}

/// An aggregate. The first number in each is its measure.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Ask {
    Total(usize),
    Quantile(usize, f64),
    /// So many buckets, of equal width between two ends, or else of equal depth.
    Histogram(usize, usize, Option<(f64, f64)>),
    HeavyHitters(usize, f64),
    Distinct(Set),
    /// A measure of each table.
    Join(Vec<usize>),
    Frequency(usize, Scalar<'static>),
    /// So many whole numbers from the first.
    RangeCount(usize, i64, usize),
    Grid(usize, usize, usize),
    /// The same, and how many coefficients.
    Wavelets(usize, i64, usize, usize),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Set {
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

impl Ask {
    /// The most values, buckets or cells that one answer is worked out over.
    pub(crate) const MAX_CELLS: usize = 1 << 16;

    fn is_sane(&self) -> bool {
        let cells = match *self {
            Ask::Histogram(_, cells, _) | Ask::RangeCount(_, _, cells) => cells,
            Ask::Wavelets(_, _, cells, _) if cells.is_power_of_two() => cells,
            Ask::Wavelets(..) => 0,
            Ask::Grid(_, columns, rows) => columns.saturating_mul(rows),
            _ => 1,
        };
        (1..=Ask::MAX_CELLS).contains(&cells)
    }
}

impl Span {
    pub(crate) fn is_sane(self) -> bool {
        [self.range, self.slide, self.width].into_iter().all(is_length)
    }
}

impl SiteProgram {
    pub(crate) fn is_sane(&self) -> bool {
        let is_sane = |Measure { family, size, drift }: &Measure| {
            let fits = match family {
                Family::Sketch { tables, .. } => size.is_power_of_two() && *tables <= 16,
                _ => true,
            };
            fits && (2..=Measure::MAX_SIZE).contains(size) && (0.0..1.0).contains(drift)
        };
        self.measures.iter().all(is_sane) && self.span.is_none_or(Span::is_sane) && self.addends > 0
    }
}

impl CoordinatorProgram {
    pub(crate) fn is_sane(&self) -> bool {
        let is_table = |measures: &Range<usize>| measures.end <= self.site.measures.len();
        self.site.is_sane() && self.asks.iter().all(Ask::is_sane) && self.tables.iter().all(is_table)
    }
}
