//! From a group's summaries to the value of each aggregate, with what may be claimed for it.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use hourglass_expr::Scalar;

use super::bank::Estimate;
use super::holdings::Holdings;
use super::methods::{Counted, Counters, DEPTH, Hashes, Method, Points, Sample, Sketch, Summary, median};
use super::updates::{plain, put_value, values_of};
use super::{Ask, Family, Measure, Set};
use crate::engine::write_row;
use crate::program::Heading;

#[derive(Default)]
pub(super) struct Answer {
    pub(super) value: Scalar<'static>,
    pub(super) bound: f64,
    /// In the units of the value, or of the counts in it.
    pub(super) error: Option<f64>,
    pub(super) effort: u64,
}

/// For each table, its measures with their estimates.
pub(super) struct Estimates<'a>(Vec<BTreeMap<usize, (&'a Measure, Estimate)>>);

/// To two digits, so that it does not give a new row by itself at every report.
pub(super) fn rounded_up(number: f64) -> f64 {
    let exponent = format!("{number:e}").split_once('e').and_then(|(_, it)| it.parse::<i32>().ok()).unwrap_or(0) - 1;
    let scaled = |digits: f64| format!("{digits}e{exponent}").parse().unwrap_or(number);
    Some(scaled((number / scaled(1.0)).ceil())).filter(|it| it.is_finite()).unwrap_or(f64::MAX)
}

impl Estimate {
    /// The slack, over the least that the true mass can be.
    fn drift(&self) -> f64 {
        if self.slack == 0.0 { 0.0 } else { self.slack / (self.mass - self.slack).max(0.0) }
    }
}

impl<'a> Estimates<'a> {
    pub(super) fn of(holdings: &'a Holdings, tables: &[Range<usize>], group: &[Bytes], slices: Range<i64>) -> Self {
        let table = |(measures, keys): (&Range<usize>, &Bytes)| {
            let own = |at: usize| {
                Some((at, (holdings.program.measures.get(at)?, holdings.banks.get(at)?.estimate(keys, slices.clone()))))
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

    /// NULL if the program asks a summary what it cannot tell.
    pub(super) fn answer(&self, ask: &Ask, asked: f64) -> Answer {
        let answer = match ask {
            Ask::Distinct(set) => self.distinct(set, asked),
            Ask::Join(measures) => self.join(measures),
            Ask::Total(at) | Ask::Quantile(at, _) | Ask::Histogram(at, ..) | Ask::HeavyHitters(at, _) => {
                self.get(0, *at).and_then(|(measure, estimate)| certain(ask, measure, estimate))
            }
            Ask::Frequency(at, _) | Ask::RangeCount(at, ..) | Ask::Grid(at, ..) | Ask::Wavelets(at, ..) => {
                self.get(0, *at).and_then(|(measure, estimate)| sketched(ask, measure, estimate))
            }
        };
        answer.unwrap_or_default()
    }

    /// Of the union's sample, the share that is in the set is about the share of the union that is.
    fn distinct(&self, set: &Set, asked: f64) -> Option<Answer> {
        let (mut samples, mut union, mut slack) = (BTreeMap::new(), Hashes::default(), 0.0);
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
        let ((drawn, each), mass) = (method.drawn(&union), method.mass(&union));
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
        Some(Answer { value: plain(tidy(size, error)), bound, error: Some(error), effort: 0 })
    }
}

/// Without digits that are far finer than its error.
fn tidy(value: f64, error: f64) -> f64 {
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

/// The answers whose bounds always hold.
fn certain(ask: &Ask, measure: &Measure, estimate: &Estimate) -> Option<Answer> {
    let value = match (ask, &estimate.summary) {
        (Ask::Total(_), Summary::Sums(sums)) if measure.family == (Family::Totals { is_whole: true }) => count(sums.0),
        (Ask::Total(_), Summary::Sums(_)) if !estimate.has_updates => Scalar::Null,
        (Ask::Total(_), Summary::Sums(sums)) => plain(tidy(sums.0, estimate.slack)),
        (Ask::Quantile(_, share), Summary::Points(points)) => {
            let at = points.ranks().find(|(_, rank)| *rank >= share * estimate.mass).or(points.0.last().copied());
            at.map_or(Scalar::Null, |(value, _)| plain(value))
        }
        (Ask::Histogram(_, buckets, ends), Summary::Points(points)) => {
            let buckets = match ends {
                Some(ends) => equal_widths(points, *buckets, *ends),
                None => equal_depths(points, *buckets, estimate.mass),
            };
            let bucket = |(from, to, own)| object(&[("from", plain(from)), ("to", plain(to)), ("count", count(own))]);
            Scalar::Json(array(buckets.into_iter().map(bucket)).into())
        }
        (Ask::HeavyHitters(_, share), Summary::Counted(counted)) => heavy_hitters(counted, *share, estimate),
        _ => return None,
    };
    let error = (!matches!(ask, Ask::Quantile(..))).then_some(estimate.slack);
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

/// Each ends with a quantile, and has that value. A value that fills several makes them one.
fn equal_depths(points: &Points, buckets: usize, total: f64) -> Vec<(f64, f64, f64)> {
    let (mut found, mut ranks, mut next) = (Vec::new(), points.ranks().peekable(), 1.0);
    let mut before = (points.0.first().map_or(0.0, |(value, _)| *value), 0.0);
    while let Some((value, rank)) = ranks.next() {
        let filled = rank * buckets as f64 / total;
        if (filled >= next && next < buckets as f64) || ranks.peek().is_none() {
            found.push((before.0, value, rank - before.1));
            (before, next) = ((value, rank), filled.floor() + 1.0);
        }
    }
    found
}

/// Every value that may have the share, the most frequent first.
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
    let (Family::Sketch { edges, .. }, Summary::Counters(counters)) = (&measure.family, &estimate.summary) else {
        return None;
    };
    Some((Sketch { width: measure.size, edges: edges.clone() }, counters))
}

/// The bound, and what it comes to by the most that the norms can be.
fn sketch_errors(measure: &Measure, estimates: &[&Estimate]) -> (f64, f64) {
    let worst = |drift: fn(&Estimate) -> f64| estimates.iter().map(|it| drift(it)).fold(0.0, f64::max);
    let norms = estimates.iter().map(|it| (it.mass + it.slack) / (1.0 - measure.own_error()).sqrt());
    let error = measure.bound_at(worst(|it| it.slack / (it.mass + it.slack))) * norms.product::<f64>();
    (measure.bound_at(worst(Estimate::drift)), error)
}

/// Each is a sum of frequencies with some weights. Every row of the sketch gives one, and the answer is their median.
fn sketched(ask: &Ask, measure: &Measure, estimate: &Estimate) -> Option<Answer> {
    let ((sketch, counters), (bound, mut error)) = (sketch_of(measure, estimate)?, sketch_errors(measure, &[estimate]));
    let (mut key, mut effort) = (Vec::new(), 0);
    let mut frequencies = |values: &[Scalar<'_>]| {
        key.clear();
        values.iter().for_each(|value| put_value(&mut key, value));
        effort += 4 * DEPTH as u64;
        sketch.frequencies(counters, &key)
    };
    let whole = |first: i64, at: usize| Scalar::Int(i128::from(first) + at as i128);
    let value = match *ask {
        Ask::Frequency(_, ref value) => plain(tidy(median(frequencies(std::slice::from_ref(value))), error)),
        Ask::RangeCount(_, first, length) => {
            let rows = (0..length).map(|at| frequencies(&[whole(first, at)])).fold([0.0; DEPTH], add);
            error *= (length as f64).sqrt();
            plain(tidy(median(rows), error))
        }
        Ask::Grid(_, columns, rows) => {
            let mut cell = |x, y| tidy(median(frequencies(&[whole(0, x), whole(0, y)])), error) + 0.0;
            Scalar::Json(array((0..columns).map(|x| array((0..rows).map(|y| cell(x, y).to_string())))).into())
        }
        Ask::Wavelets(_, first, length, top) => {
            let mut coefficients = haar((0..length).map(|at| frequencies(&[whole(first, at)])).collect());
            coefficients.sort_by(|one, other| other.2.abs().total_cmp(&one.2.abs()));
            let entry = |(level, span, value): (u32, Range<usize>, f64)| {
                let (from, to) = (whole(first, span.start), whole(first, span.end - 1));
                let (level, value) = (Scalar::Int(level.into()), plain(tidy(value, error)));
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
    let (length, mut coefficients) = (sums.len(), Vec::new());
    while sums.len() > 1 {
        let (level, width) = (sums.len().ilog2(), 2 * length / sums.len());
        for (at, pair) in sums.chunks_exact(2).enumerate() {
            let difference = median(add(pair[0], pair[1].map(|sum| -sum)));
            coefficients.push((level, at * width..(at + 1) * width, difference / (width as f64).sqrt()));
        }
        sums = sums.chunks_exact(2).map(|pair| add(pair[0], pair[1])).collect();
    }
    coefficients.extend(sums.pop().map(|sum| (0, 0..length, median(sum) / (length as f64).sqrt())));
    coefficients
}
