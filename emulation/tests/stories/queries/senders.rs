//! Random senders: they sleep, batch, restart, share a gateway, run fast or slow, and send out of order.

use fastrand::Rng;
use serde_json::Value;

/// What a sender does at one moment. All times are in milliseconds from when the senders begin.
pub struct Post {
    pub at: i64,
    /// Each with the time that its device gave it.
    pub readings: Vec<(i64, Value)>,
    /// It ends its service afterwards, as a program that cron runs does.
    pub ends: bool,
}

/// No reading is dated this long before the senders begin, or this long after.
pub const EARLIEST: i64 = -80_000;
pub const LATEST: i64 = 180_000;

/// The sender takes a reading every second, except while it sleeps.
pub fn posts(values: Vec<Value>, random: &mut Rng) -> Vec<Post> {
    let devices = random.choice([1, 1, 2, 3]).unwrap();
    let errors = Vec::from_iter((0..devices).map(|_| random.choice([0, 0, 0, 500, 30_000, -3000, -25_000]).unwrap()));
    let (batch, disorder) = (random.choice([1, 5, 5, 20]).unwrap(), random.choice([0, 1000, 20_000]).unwrap());
    let (sleeps_before, sleep) = (random.usize(..values.len()), random.choice([0, 0, 25_000, 75_000]).unwrap());
    let restarts = random.choice([0, 0, 20, 100]).unwrap();
    let taken_at = |index: usize| index as i64 * 1000 + if index >= sleeps_before { sleep } else { 0 };
    let numbered = Vec::from_iter(values.into_iter().enumerate());
    let post = |readings: &[(usize, Value)]| {
        let (at, ends) = (taken_at(readings[readings.len() - 1].0), random.u8(..100) < restarts);
        let dated = |(index, value): &(usize, Value)| {
            let behind = if random.u8(..8) == 0 { random.i64(0..=disorder) } else { random.i64(0..3) * 500 };
            (taken_at(*index) + errors[index % devices] - behind, value.clone())
        };
        Post { at, readings: readings.iter().map(dated).collect(), ends }
    };
    numbered.chunks(batch).map(post).collect()
}
