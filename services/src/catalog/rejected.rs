//! The log of `$rejected`, where a connector stores the messages that can never be accepted.
//!
//! It is a service like any other, but for its room: it lies outside the buffer, so a full buffer neither refuses nor
//! frees its items, and it has a small cap of its own, past which the oldest are dropped.

use std::collections::BTreeSet;

use hourglass_model::ServiceName;
use hourglass_model::time::Time;
use hourglass_storage::{LogId, Storage};

use super::{Description, Offer};

/// The name of the topic, and of its one producer.
pub const REJECTED_TOPIC: &str = "$rejected";

const MIN_CAP: u64 = 256 << 10;
const MAX_CAP: u64 = 16 << 20;
/// Room for four of the largest payloads, in Base64.
const MIN_CAP_IN_ITEM_LIMITS: u64 = 6;

pub(super) struct Rejected {
    name: ServiceName,
    cap: u64,
    /// `None` until something is rejected, or a circuit asks for it.
    log: Option<LogId>,
    latest: Option<Time>,
}

impl Rejected {
    pub(super) fn new(buffer_limit: u64, max_item_bytes: usize) -> Rejected {
        let for_items = (max_item_bytes as u64).saturating_mul(MIN_CAP_IN_ITEM_LIMITS);
        let cap = (buffer_limit / 16).clamp(MIN_CAP, MAX_CAP).max(for_items);
        Rejected { name: REJECTED_TOPIC.parse().expect("it is a valid name"), cap, log: None, latest: None }
    }

    pub(super) fn name(&self) -> &ServiceName {
        &self.name
    }

    /// No other provider is allowed to read it.
    pub(super) fn offer() -> Offer {
        let topics = vec![REJECTED_TOPIC.parse().expect("it is a valid topic")];
        let description = Description { topics, ..Description::default() };
        Offer { description, allow: Some(BTreeSet::new()), ..Offer::default() }
    }

    pub(super) fn attach(&mut self, log: LogId, storage: &mut Storage) {
        let last = storage.head(log).checked_sub(1).and_then(|last| storage.stamp_at(log, last));
        (self.log, self.latest) = (Some(log), last.map(|stamp| stamp.accepted));
    }

    pub(super) fn owns(&self, log: LogId) -> bool {
        self.log == Some(log)
    }

    pub(super) fn note_growth(&mut self, now: Time) {
        self.latest = Some(now);
    }

    pub(super) fn latest(&self) -> Option<Time> {
        self.latest
    }

    /// How many messages it has ever been given.
    pub(super) fn count(&self, storage: &Storage) -> u64 {
        self.log.map_or(0, |log| storage.head(log))
    }

    pub(super) fn stored_bytes(&self, storage: &Storage) -> u64 {
        self.log.map_or(0, |log| storage.bytes(log))
    }

    /// Drops the oldest synced items that are past the cap. If there are any, returns their number and the new base.
    pub(super) fn trim(&self, storage: &mut Storage) -> Option<(u64, u64)> {
        let log = self.log.filter(|log| storage.bytes(*log) > self.cap)?;
        let (before, keep_from) = (storage.base(log), storage.position_keeping(log, self.cap));
        storage.trim(log, keep_from);
        let base = storage.base(log);
        (base > before).then(|| (base - before, base))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cap_follows_the_buffer_within_bounds_and_has_room_for_the_largest_items() {
        let cap = |buffer_limit, max_item_bytes| Rejected::new(buffer_limit, max_item_bytes).cap;
        assert_eq!([cap(100_000, 1000), cap(32 << 20, 1000), cap(1 << 40, 1000)], [MIN_CAP, 2 << 20, MAX_CAP]);
        assert!(cap(100_000, 3 << 20) > 4 * (4 << 20));
    }
}
