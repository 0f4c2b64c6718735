//! Computes the value of each aggregate, and its error bound, from a group's summaries.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use hourglass_expr::Scalar;

use super::cell_map::Estimate;
use super::methods::{Counted, Counters, DEPTH, Hashes, Method, Points, Sample, Sketch, Summary, median};
use super::store::SummaryStore;
use super::updates::{plain, put_value, values_of};
use super::{Measure, Set, Statistic, SummaryKind};
use crate::engine::write_row;
use crate::program::Heading;

#[derive(Default)]
pub(super) struct Answer {
    pub(super) value: Scalar<'static>,
    pub(super) bound: f64,
    /// The absolute error, in the units of the value or of the counts in it.
    pub(super) error: Option<f64>,
    pub(super) effort: u64,
}

/// For each table, its measures with their estimates.
pub(super) struct Estimates<'a>(Vec<BTreeMap<usize, (&'a Measure, Estimate)>>);

/// Rounds an error up to two digits, so that a small change in it does not cause a new row at every report.
pub(super) fn rounded_up(number: f64) -> f64 {
    let exponent = format!("{number:e}").split_once('e').and_then(|(_, it)| it.parse::<i32>().ok()).unwrap_or(0) - 1;
    let scaled = |digits: f64| format!("{digits}e{exponent}").parse().unwrap_or(number);
    Some(scaled((number / scaled(1.0)).ceil())).filter(|it| it.is_finite()).unwrap_or(f64::MAX)
}

impl Estimate {
    /// The relative error: the slack divided by the least that the true mass can be.
    fn drift(&self) -> f64 {
        if self.slack == 0.0 { 0.0 } else { self.slack / (self.mass - self.slack).max(0.0) }
    }
}

impl<'a> Estimates<'a> {
    pub(super) fn of(store: &'a SummaryStore, tables: &[Range<usize>], group: &[Bytes], slices: Range<i64>) -> Self {
        let table = |(measures, keys): (&Range<usize>, &Bytes)| {
            let own = |at: usize| {
                Some((at, (store.program.measures.get(at)?, store.cell_maps.get(at)?.estimate(keys, slices.clone()))))
            };
            measures.clone().filter_map(own).collect()
        };
        Estimates(tables.iter().zip(group).map(table).collect())
    }

    pub(super) fn effort(&self) -> u64 {
        self.0.iter().flat_map(BTreeMap::values).map(|(_, estimate)| estimate.effort).sum()
    }

    pub(super) fn empty_tables(&self) -> impl Iterator<Item = usize> {
        (0..self.0.len()).filter(|table| self.0[*table].values().all(|(_, estimate)| estimate.effort == 0))
    }

    fn get(&self, table: usize, measure: usize) -> Option<(&Measure, &Estimate)> {
        self.0.get(table)?.get(&measure).map(|(measure, estimate)| (*measure, estimate))
    }

    /// The answer is NULL if the summary is of the wrong kind for the statistic.
    pub(super) fn answer(&self, statistic: &Statistic, asked: f64) -> Answer {
        let answer = match statistic {
            Statistic::Distinct(set) => self.distinct(set, asked),
            Statistic::Join(measures) => self.join(measures),
            Statistic::Total(at)
            | Statistic::Quantile(at, _)
            | Statistic::Histogram(at, ..)
            | Statistic::HeavyHitters(at, _) => {
                self.get(0, *at).and_then(|(measure, estimate)| certain(statistic, measure, estimate))
            }
            Statistic::Frequency(at, _)
            | Statistic::RangeCount(at, ..)
            | Statistic::Grid(at, ..)
            | Statistic::Wavelets(at, ..) => {
                self.get(0, *at).and_then(|(measure, estimate)| sketched(statistic, measure, estimate))
            }
        };
        answer.unwrap_or_default()
    }

    /// Estimates a set's size. The fraction of the union's sample that is in the set approximates the fraction of the
    /// whole union that is.
    fn distinct(&self, set: &Set, asked: f64) -> Option<Answer> {
        let mut samples = BTreeMap::new();
        let mut union = Hashes::default();
        let mut slack = 0.0;
        let measure = self.get(0, *set.measures().first()?)?.0;
        let method = Sample { size: measure.size };
        for at in set.measures() {
            let (_, Estimate { summary: Summary::Hashes(hashes), slack: own, .. }) = self.get(0, at)? else {
                return None;
            };
            method.combine(&mut union, hashes, 1.0);
            samples.insert(at, &hashes.0);
            slack += own;
        }
        let (drawn, each) = method.drawn(&union);
        let mass = method.mass(&union);
        let is_in = |hash: &&u64| set.holds(&|at| samples.get(&at).is_some_and(|it| it.binary_search(hash).is_ok()));
        let value = plain((drawn.iter().filter(is_in).count() as f64 * each).round());
        let bound = measure.bound_at(if slack == 0.0 { 0.0 } else { slack / mass });
        // A sample that is not full holds every value.
        let own = if each == 1.0 { 0.0 } else { measure.own_error() };
        let error = own * mass / (1.0 - own.min(asked)) + (1.0 + own) * slack;
        Some(Answer { value, bound, error: Some(error), effort: drawn.len() as u64 })
    }

    fn join(&self, measures: &[usize]) -> Option<Answer> {
        let tables = Option::<Vec<_>>::from_iter(measures.iter().enumerate().map(|(table, at)| self.get(table, *at)))?;
        let sketches = Option::<Vec<_>>::from_iter(tables.iter().map(|(measure, it)| sketch_of(measure, it)))?;
        let size = sketches.first()?.0.join_size(&Vec::from_iter(sketches.iter().map(|(_, counters)| *counters)));
        let estimates = Vec::from_iter(tables.iter().map(|(_, estimate)| *estimate));
        let (bound, error) = sketch_errors(tables.first()?.0, &estimates);
        Some(Answer { value: plain(round_to_error(size, error)), bound, error: Some(error), effort: 0 })
    }
}

/// Drops digits that are far finer than the error.
fn round_to_error(value: f64, error: f64) -> f64 {
    if error >= 50.0 { value.round() } else { value }
}

fn object(fields: &[(&str, Scalar<'_>)]) -> String {
    let headings = Vec::from_iter(fields.iter().map(|(name, _)| Heading::Named((*name).to_owned())));
    let values = Vec::from_iter(fields.iter().map(|(_, value)| value.borrowed()));
    String::from_utf8_lossy(&write_row(&headings, &values)).into_owned()
}

fn array(items: impl IntoIterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(items).join(","))
}

fn count(estimate: f64) -> Scalar<'static> {
    plain(estimate.round().max(0.0))
}

/// Answers the statistics whose bounds are deterministic.
fn certain(statistic: &Statistic, measure: &Measure, estimate: &Estimate) -> Option<Answer> {
    let value = match (statistic, &estimate.summary) {
        (Statistic::Total(_), Summary::Sums(sums)) if measure.kind == (SummaryKind::Totals { is_whole: true }) => {
            count(sums.0)
        }
        (Statistic::Total(_), Summary::Sums(_)) if !estimate.has_updates => Scalar::Null,
        (Statistic::Total(_), Summary::Sums(sums)) => plain(round_to_error(sums.0, estimate.slack)),
        (Statistic::Quantile(_, share), Summary::Points(points)) => {
            let at = points.ranks().find(|(_, rank)| *rank >= share * estimate.mass).or(points.0.last().copied());
            at.map_or(Scalar::Null, |(value, _)| plain(value))
        }
        (Statistic::Histogram(_, buckets, ends), Summary::Points(points)) => {
            let buckets = match ends {
                Some(ends) => equal_widths(points, *buckets, *ends),
                None => equal_depths(points, *buckets, estimate.mass),
            };
            let bucket = |(from, to, own)| object(&[("from", plain(from)), ("to", plain(to)), ("count", count(own))]);
            Scalar::Json(array(buckets.into_iter().map(bucket)).into())
        }
        (Statistic::HeavyHitters(_, share), Summary::Counted(counted)) => heavy_hitters(counted, *share, estimate),
        _ => return None,
    };
    let error = (!matches!(statistic, Statistic::Quantile(..))).then_some(estimate.slack);
    Some(Answer { value, bound: measure.bound_at(estimate.drift()), error, effort: 0 })
}

fn equal_widths(points: &Points, buckets: usize, (low, high): (f64, f64)) -> Vec<(f64, f64, f64)> {
    let edge = |at: usize| if at == buckets { high } else { low + (high - low) * at as f64 / buckets as f64 };
    let mut points = points.0.iter().skip_while(|(value, _)| *value < low).peekable();
    let bucket = |at| {
        let inside = std::iter::from_fn(|| points.next_if(|(value, _)| *value < edge(at + 1)));
        (edge(at), edge(at + 1), inside.map(|(_, weight)| weight).sum())
    };
    (0..buckets).map(bucket).collect()
}

/// Equal-depth buckets. Each ends at a quantile, and includes that value. A value that fills several buckets merges
/// them.
fn equal_depths(points: &Points, buckets: usize, total: f64) -> Vec<(f64, f64, f64)> {
    let mut found = Vec::new();
    let mut ranks = points.ranks().peekable();
    let mut next = 1.0;
    let mut before = (points.0.first().map_or(0.0, |(value, _)| *value), 0.0);
    while let Some((value, rank)) = ranks.next() {
        let filled = rank * buckets as f64 / total;
        if (filled >= next && next < buckets as f64) || ranks.peek().is_none() {
            found.push((before.0, value, rank - before.1));
            before = (value, rank);
            next = filled.floor() + 1.0;
        }
    }
    found
}

/// Every value whose frequency may reach `share`, the most frequent first.
fn heavy_hitters(counted: &Counted, share: f64, estimate: &Estimate) -> Scalar<'static> {
    let least = share * (estimate.mass - estimate.slack) - estimate.slack;
    let mut heavy = Vec::from_iter(counted.counts.iter().filter(|(_, own)| **own >= least.max(0.5) - 1e-9));
    heavy.sort_by(|one, other| other.1.total_cmp(one.1));
    let entry = |(key, own): (&Bytes, &f64)| {
        object(&[("value", values_of(key).pop().unwrap_or_default()), ("count", count(*own))])
    };
    Scalar::Json(array(heavy.into_iter().map(entry)).into())
}

fn sketch_of<'a>(measure: &Measure, estimate: &'a Estimate) -> Option<(Sketch, &'a Counters)> {
    let (SummaryKind::Sketch { edges, .. }, Summary::Counters(counters)) = (&measure.kind, &estimate.summary) else {
        return None;
    };
    Some((Sketch { width: measure.size, edges: edges.clone() }, counters))
}

/// The relative bound, and the absolute error that it implies with the largest possible norms.
fn sketch_errors(measure: &Measure, estimates: &[&Estimate]) -> (f64, f64) {
    let worst = |drift: fn(&Estimate) -> f64| estimates.iter().map(|it| drift(it)).fold(0.0, f64::max);
    let norms = estimates.iter().map(|it| (it.mass + it.slack) / (1.0 - measure.own_error()).sqrt());
    let error = measure.bound_at(worst(|it| it.slack / (it.mass + it.slack))) * norms.product::<f64>();
    (measure.bound_at(worst(Estimate::drift)), error)
}

/// Answers the statistics that are weighted sums of frequencies. Each row of the sketch gives an estimate, and the
/// answer is their median.
fn sketched(statistic: &Statistic, measure: &Measure, estimate: &Estimate) -> Option<Answer> {
    let (sketch, counters) = sketch_of(measure, estimate)?;
    let (bound, mut error) = sketch_errors(measure, &[estimate]);
    let mut key = Vec::new();
    let mut effort = 0;
    let mut frequencies = |values: &[Scalar<'_>]| {
        key.clear();
        for value in values.iter() {
            put_value(&mut key, value);
        }
        effort += 4 * DEPTH as u64;
        sketch.frequencies(counters, &key)
    };
    let whole = |first: i64, at: usize| Scalar::Int(i128::from(first) + at as i128);
    let value = match *statistic {
        Statistic::Frequency(_, ref value) => {
            plain(round_to_error(median(frequencies(std::slice::from_ref(value))), error))
        }
        Statistic::RangeCount(_, first, length) => {
            let rows = (0..length).map(|at| frequencies(&[whole(first, at)])).fold([0.0; DEPTH], add);
            error *= (length as f64).sqrt();
            plain(round_to_error(median(rows), error))
        }
        Statistic::Grid(_, columns, rows) => {
            let mut cell = |x, y| round_to_error(median(frequencies(&[whole(0, x), whole(0, y)])), error) + 0.0;
            Scalar::Json(array((0..columns).map(|x| array((0..rows).map(|y| cell(x, y).to_string())))).into())
        }
        Statistic::Wavelets(_, first, length, top) => {
            let mut coefficients = haar((0..length).map(|at| frequencies(&[whole(first, at)])).collect());
            coefficients.sort_by(|one, other| other.2.abs().total_cmp(&one.2.abs()));
            let entry = |(level, span, value): (u32, Range<usize>, f64)| {
                let from = whole(first, span.start);
                let to = whole(first, span.end - 1);
                let level = Scalar::Int(level.into());
                let value = plain(round_to_error(value, error));
                object(&[("level", level), ("from", from), ("to", to), ("value", value)])
            };
            Scalar::Json(array(coefficients.into_iter().take(top).map(entry)).into())
        }
        _ => return None,
    };
    Some(Answer { value, bound, error: Some(error), effort })
}

fn add(one: [f64; DEPTH], other: [f64; DEPTH]) -> [f64; DEPTH] {
    std::array::from_fn(|row| one[row] + other[row])
}

/// The orthonormal Haar coefficients, each with its level and its span. Level 0 is the sum of all; any other is the
/// first half of its span less the second.
fn haar(mut sums: Vec<[f64; DEPTH]>) -> Vec<(u32, Range<usize>, f64)> {
    let length = sums.len();
    let mut coefficients = Vec::new();
    while sums.len() > 1 {
        let level = sums.len().ilog2();
        let width = 2 * length / sums.len();
        for (at, pair) in sums.chunks_exact(2).enumerate() {
            let difference = median(add(pair[0], pair[1].map(|sum| -sum)));
            coefficients.push((level, at * width..(at + 1) * width, difference / (width as f64).sqrt()));
        }
        sums = sums.chunks_exact(2).map(|pair| add(pair[0], pair[1])).collect();
    }
    coefficients.extend(sums.pop().map(|sum| (0, 0..length, median(sum) / (length as f64).sqrt())));
    coefficients
}
