//! After every step, the last row is within its bound of the exact answer. `HOURGLASS_TRACKING_SEEDS` runs more seeds.

use fastrand::Rng;

use crate::exact::{CASES, Case, Truth};
use crate::streams::{SEEDED, recorded, seeded};
use crate::tree::Tree;

/// Sites, and levels of them.
const SHAPES: [(usize, u8); 6] = [(1, 1), (2, 1), (4, 2), (7, 1), (16, 3), (64, 1)];
const MODELS: [&str; 4] = ["", " MODEL static", " MODEL linear", " MODEL acceleration"];

#[derive(Debug, Default)]
struct Tally {
    numbers: u64,
    broken: u64,
    /// As a share of the bound.
    worst: f64,
}

fn play(case: &Case, values: &[i64], seed: u64, tally: &mut Tally) {
    let mut random = Rng::with_seed(seed).fork();
    let (sites, levels) = SHAPES[seed as usize % SHAPES.len()];
    let deletes = case.takes_deletions && random.bool();
    let is_by_value = random.bool();
    let model = if case.is_certain || case.takes_deletions { MODELS[random.usize(..4)] } else { "" };
    let sql = format!("{}{model}{}", case.sql, if deletes { " WEIGHT BY w" } else { "" });
    let topics =
        1 + usize::from(sql.contains(" b")) + usize::from(sql.contains(" c ")) + usize::from(sql.contains(" c)"));
    let asked: f64 = case.sql.rsplit(' ').next().unwrap().parse().unwrap();
    let mut tree = Tree::new(&sql, sites, levels);
    let mut truth = Truth::default();
    let mut done = 0;
    let mut given: Vec<(usize, usize, &[i64])> = Vec::new();
    while done < values.len() {
        // Steps stay well under what a site may hold back, so that every state of that is seen.
        let fresh = &values[done..values.len().min(done + random.usize(1..=2 + done / 40))];
        let site = if is_by_value { fresh[0] as usize % sites } else { random.usize(..sites) };
        let is_deletion = deletes && given.len() > 5 && random.u8(..4) == 0;
        let (site, topic, batch) = if is_deletion {
            given.swap_remove(random.usize(..given.len()))
        } else {
            *given.push_mut((site, random.usize(..topics), fresh))
        };
        let weight = if is_deletion { -1 } else { 1 };
        done += if is_deletion { 0 } else { batch.len() };
        for k in batch.iter() {
            *truth[topic].entry(*k).or_default() += f64::from(weight);
        }
        tree.give_values(site, ["a", "b", "c"][topic], batch, weight);
        if random.u8(..100) == 0 {
            tree.reload();
        }
        let Some((row, marks)) = tree.rows.last() else { continue };
        let bound = marks.bound.as_ref().unwrap();
        let (errors, scale) = (case.errors)(&truth, &row["r"]);
        let place =
            || format!("{sql}, seed {seed}, after {done}: {row} with {bound:?} is off by {errors:?} of {scale}");
        assert!(bound.relative == asked && marks.missing.is_empty() && tree.notices.is_empty(), "{}", place());
        // Whether a value is listed has no absolute figure.
        let absolute = bound.absolute.first().filter(|_| !sql.contains("heavy")).map_or(f64::MAX, |(_, it)| *it);
        for error in errors.iter().map(|error| error.abs()) {
            let is_broken = error > absolute.min(asked * scale) + 1e-6;
            assert!(!is_broken || !case.is_certain, "{}", place());
            tally.numbers += 1;
            tally.broken += u64::from(is_broken);
            tally.worst = tally.worst.max(if scale > 0.0 { error / (asked * scale) } else { 0.0 });
        }
    }
}

/// Each case has a thread, so that no core is idle while the longest runs.
fn check(streams: impl Fn(u64) -> Vec<Vec<i64>> + Sync, is_chosen: fn(&Case) -> bool) {
    let seeds = std::env::var("HOURGLASS_TRACKING_SEEDS").map_or(1, |count| count.parse().unwrap());
    let check_case = |case: &Case, number: u64| {
        let mut tally = Tally::default();
        let streams = (0..seeds).flat_map(|seed| streams(100 * seed + number)).filter(|values| !values.is_empty());
        for (values, seed) in streams.zip(number * 1001..) {
            play(case, &values, seed, &mut tally);
        }
        println!("{}: {tally:?}", case.sql);
        assert!(tally.broken * 20 <= tally.numbers, "{}: {tally:?}", case.sql);
    };
    std::thread::scope(|scope| {
        for (case, number) in CASES.iter().zip(0..).filter(|(case, _)| is_chosen(case)) {
            let check_case = &check_case;
            scope.spawn(move || check_case(case, number));
        }
    });
}

fn every_kind(seed: u64) -> Vec<Vec<i64>> {
    SEEDED.map(|kind| seeded(kind, seed, 12_000)).into()
}

#[test]
fn a_certain_bound_is_never_broken() {
    check(every_kind, |case| case.is_certain);
}

#[test]
fn a_likely_bound_is_broken_less_than_once_in_twenty() {
    check(every_kind, |case| !case.is_certain);
}

#[test]
fn bounds_hold_on_real_temperatures_pulses_and_signal_strengths() {
    let streams = [("telosb", 4), ("vitals", 1), ("rfid", 5)].map(|(folder, column)| recorded(folder, column));
    check(|_| streams.to_vec(), |_| true);
}
