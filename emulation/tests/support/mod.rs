//! What the stories and the fault search share: running many seeds, and a module.

use std::ops::Range;
use std::sync::Mutex;
use std::{env, thread};

pub const TALLY: &str = include_str!("../tally.wat");

/// [`TALLY`] with no memory of the past.
pub fn stateless() -> String {
    TALLY.replace("i32 (i32.const 31))", r#"i32 (i32.const 0)) (func (export "stateless"))"#)
}

/// Those that the environment variable names, as one number or as `FIRST..END`.
pub fn chosen_seeds(variable: &str, default: Range<u64>) -> Range<u64> {
    let Ok(chosen) = env::var(variable) else { return default };
    let number = |text: &str| text.parse().unwrap_or_else(|_| panic!("{variable} is a number, or FIRST..END"));
    chosen
        .split_once("..")
        .map_or_else(|| number(&chosen)..number(&chosen) + 1, |(first, end)| number(first)..number(end))
}

/// Each seed with its outcome, in order.
pub fn on_every_processor<T: Send>(seeds: Range<u64>, examine: impl Fn(u64) -> T + Sync) -> Vec<(u64, T)> {
    let (left, outcomes) = (Mutex::new(seeds), Mutex::new(Vec::new()));
    let next = || left.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    let outcome = examine(seed);
                    outcomes.lock().unwrap().push((seed, outcome));
                }
            });
        }
    });
    let mut outcomes = outcomes.into_inner().unwrap();
    outcomes.sort_by_key(|(seed, _)| *seed);
    outcomes
}
