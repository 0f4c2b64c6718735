//! Distinguishes a CTP packet that is heard again, at another hop or on a retry, from a new one with the same numbers.
//!
//! A sequence number has eight bits and starts again with its mote, and a steady sensor repeats its payload. So only a
//! packet that is near its origin's newest, both in number and in time, can be a repeat.

use std::collections::BTreeMap;
use std::time::Duration;

/// How far from the newest a number may be, in either direction.
const NEAR: u8 = 32;
/// CTP gives a packet up after 30 retries at a hop, which takes about a second.
const MEMORY: Duration = Duration::from_secs(30);
const MAX_ORIGINS: usize = 4096;

#[derive(Default)]
pub(super) struct Deduplicator(BTreeMap<(u16, u8), Vec<Heard>>);

struct Heard {
    at: Duration,
    sequence: u8,
    payload: Vec<u8>,
}

impl Deduplicator {
    /// `stream` is the origin and the collection's id.
    pub(super) fn is_repeat(&mut self, now: Duration, stream: (u16, u8), sequence: u8, payload: &[u8]) -> bool {
        if self.0.len() >= MAX_ORIGINS && !self.0.contains_key(&stream) {
            self.0.pop_first();
        }
        let heard = self.0.entry(stream).or_default();
        let distance = |it: &Heard| (it.sequence.wrapping_sub(sequence) as i8).unsigned_abs();
        heard.retain(|it| now < it.at + MEMORY && distance(it) <= NEAR);
        if heard.iter().any(|it| it.sequence == sequence && it.payload == payload) {
            return true;
        }
        heard.retain(|it| it.sequence != sequence);
        heard.push(Heard { at: now, sequence, payload: payload.to_vec() });
        false
    }
}
