//! Queries, each with how far a row of it is from the exact answer.

use std::collections::BTreeMap;
use std::ops::RangeBounds;

use serde_json::Value;

/// How often each value of `k` has come on one topic.
pub type Counts = BTreeMap<i64, f64>;
/// Those of the topics `a`, `b` and `c`.
pub type Truth = [Counts; 3];

pub struct Case {
    pub sql: &'static str,
    pub is_certain: bool,
    pub takes_deletions: bool,
    /// The error of each number in the column `r`, and the mass that the bound is relative to.
    pub errors: fn(&Truth, &Value) -> (Vec<f64>, f64),
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn whole(value: &Value) -> i64 {
    value.as_i64().unwrap()
}

fn entries(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().unwrap().iter()
}

fn total(counts: &Counts, values: impl RangeBounds<i64>) -> f64 {
    counts.range(values).map(|(_, count)| count).sum()
}

fn all(counts: &Counts) -> f64 {
    counts.values().sum()
}

fn mapped(counts: &Counts, key: impl Fn(i64) -> i64) -> Counts {
    let mut mapped = Counts::new();
    for (k, count) in counts.iter() {
        *mapped.entry(key(*k)).or_default() += count;
    }
    mapped
}

fn weighed(counts: &Counts, weight: impl Fn(i64) -> f64) -> Counts {
    let mut weighed = counts.clone();
    for (k, count) in weighed.iter_mut() {
        *count *= weight(*k);
    }
    weighed
}

fn dot(one: &Counts, other: &Counts) -> f64 {
    one.iter().map(|(k, count)| count * other.get(k).unwrap_or(&0.0)).sum()
}

fn squares(counts: &Counts) -> f64 {
    counts.values().map(|count| count * count).sum()
}

fn norm(counts: &Counts) -> f64 {
    squares(counts).sqrt()
}

fn rank_error(counts: &Counts, share: f64, value: &Value) -> (Vec<f64>, f64) {
    let all = all(counts);
    let value = whole(value);
    let wanted = share * all;
    let below = total(counts, ..value);
    (vec![(below - wanted).max(wanted - below - total(counts, value..=value)).max(0.0)], all)
}

fn set_error(truth: &Truth, sets: usize, value: &Value, is_in: fn([bool; 3]) -> bool) -> (Vec<f64>, f64) {
    let greatest = truth.iter().filter_map(|counts| counts.keys().next_back()).max().unwrap_or(&0);
    let mut union = vec![[false; 3]; *greatest as usize + 1];
    for (set, counts) in truth[..sets].iter().enumerate() {
        for k in counts.keys() {
            union[*k as usize][set] = true;
        }
    }
    union.retain(|[a, b, c]| *a || *b || *c);
    (vec![number(value) - union.iter().filter(|sets| is_in(**sets)).count() as f64], union.len() as f64)
}

fn heavy_hitters([a, ..]: &Truth, row: &Value) -> (Vec<f64>, f64) {
    let given = Counts::from_iter(entries(row).map(|it| (whole(&it["value"]), number(&it["count"]))));
    let least = 0.05 * all(a);
    assert!(a.iter().all(|(k, count)| *count < least || given.contains_key(k)), "a heavy hitter is not in {row}");
    (given.iter().flat_map(|(k, count)| [count - a[k], (least - a[k]).max(0.0)]).collect(), all(a))
}

fn grid([a, ..]: &Truth, row: &Value) -> (Vec<f64>, f64) {
    let mut cells = mapped(a, |k| k / 1000 * 10 + k % 10 / 2);
    cells.retain(|cell, _| *cell < 80);
    let given = entries(row).zip(0..).flat_map(|(column, x)| entries(column).zip(x * 10..));
    (given.map(|(count, cell)| number(count) - cells.get(&cell).unwrap_or(&0.0)).collect(), norm(&cells))
}

fn wavelets([a, ..]: &Truth, row: &Value) -> (Vec<f64>, f64) {
    let a = mapped(a, |k| k / 32);
    let error = |it: &Value| {
        let from = whole(&it["from"]);
        let end = whole(&it["to"]) + 1;
        let [low, high] = [from..from.midpoint(end), from.midpoint(end)..end].map(|half| total(&a, half));
        number(&it["value"]) - if it["level"] == 0 { low + high } else { low - high } / ((end - from) as f64).sqrt()
    };
    (entries(row).map(error).collect(), norm(&a))
}

const fn certain(sql: &'static str, errors: fn(&Truth, &Value) -> (Vec<f64>, f64)) -> Case {
    Case { sql, is_certain: true, takes_deletions: false, errors }
}

const fn sampled(sql: &'static str, errors: fn(&Truth, &Value) -> (Vec<f64>, f64)) -> Case {
    Case { sql, is_certain: false, takes_deletions: false, errors }
}

const fn sketched(sql: &'static str, errors: fn(&Truth, &Value) -> (Vec<f64>, f64)) -> Case {
    Case { sql, is_certain: false, takes_deletions: true, errors }
}

pub const CASES: [Case; 17] = [
    certain("SELECT median(k) AS r FROM a WITHIN 0.02", |[a, ..], row| rank_error(a, 0.5, row)),
    certain("SELECT quantile(k, 0.95) AS r FROM a WITHIN 0.05", |[a, ..], row| rank_error(a, 0.95, row)),
    certain("SELECT histogram(k, 0, 10000, 20) AS r FROM a WITHIN 0.03", |[a, ..], row| {
        let error = |it: &Value| number(&it["count"]) - total(a, whole(&it["from"])..whole(&it["to"]));
        (entries(row).map(error).collect(), all(a))
    }),
    certain("SELECT histogram(k, 8) AS r FROM a WITHIN 0.03", |[a, ..], row| {
        let values = |at, it: &Value| (if at == 0 { i64::MIN } else { whole(&it["from"]) + 1 })..whole(&it["to"]) + 1;
        (entries(row).zip(0..).map(|(it, at)| number(&it["count"]) - total(a, values(at, it))).collect(), all(a))
    }),
    certain("SELECT heavy_hitters(k, 0.05) AS r FROM a WITHIN 0.03", heavy_hitters),
    Case {
        takes_deletions: true,
        ..certain("SELECT sum(k - 1000) AS r FROM a WITHIN 0.02", |[a, ..], row| {
            let terms = || a.iter().map(|(k, count)| (k - 1000) as f64 * count);
            (vec![number(row) - terms().sum::<f64>()], terms().map(f64::abs).sum())
        })
    },
    sampled("SELECT count(DISTINCT k) AS r FROM a WITHIN 0.15", |truth, row| set_error(truth, 1, row, |_| true)),
    sampled("SELECT count(*) AS r FROM (SELECT k FROM a INTERSECT SELECT k FROM b) WITHIN 0.15", |truth, row| {
        set_error(truth, 2, row, |[a, b, _]| a && b)
    }),
    sampled(
        "SELECT count(*) AS r FROM (SELECT k FROM a UNION SELECT k FROM b EXCEPT SELECT k FROM c) WITHIN 0.2",
        |truth, row| set_error(truth, 3, row, |[a, b, c]| (a || b) && !c),
    ),
    sketched("SELECT count(*) AS r FROM a x JOIN a y ON x.k = y.k WITHIN 0.2", |[a, ..], row| {
        (vec![number(row) - squares(a)], squares(a))
    }),
    sketched("SELECT count(*) AS r FROM a JOIN b USING (k) WITHIN 0.2", |[a, b, _], row| {
        (vec![number(row) - dot(a, b)], norm(a) * norm(b))
    }),
    sketched("SELECT sum(a.k % 5 * 0.5) AS r FROM a, b WHERE a.k = b.k WITHIN 0.3", |[a, b, _], row| {
        let a = weighed(a, |k| (k % 5) as f64 * 0.5);
        (vec![number(row) - dot(&a, b)], norm(&a) * norm(b))
    }),
    sketched(
        "SELECT count(*) AS r FROM a JOIN b ON a.k = b.k JOIN c ON c.k % 4 = b.k % 4 WITHIN 0.4",
        |[a, b, c], row| {
            let c = mapped(c, |k| k % 4);
            let exact = dot(a, &weighed(b, |k| *c.get(&(k % 4)).unwrap_or(&0.0)));
            (vec![number(row) - exact], norm(a) * norm(b) * norm(&c))
        },
    ),
    sketched("SELECT frequency(div(k, 100), 5) AS r FROM a WITHIN 0.15", |[a, ..], row| {
        let a = mapped(a, |k| k / 100);
        (vec![number(row) - a.get(&5).unwrap_or(&0.0)], norm(&a))
    }),
    sketched("SELECT range_count(k, 501, 600) AS r FROM a WITHIN 0.15", |[a, ..], row| {
        (vec![number(row) - total(a, 501..=600)], norm(a) * 10.0)
    }),
    sketched("SELECT histogram2d(k, 0, 8000, 8, k % 10, 0, 10, 5) AS r FROM a WITHIN 0.15", grid),
    sketched("SELECT wavelets(div(k, 32), 0, 255, 6) AS r FROM a WITHIN 0.15", wavelets),
];
