//! How far each consumer has read, so that a circuit which ends in a store can run with no reader.
//!
//! The store has the items already, so such a circuit copies them to its consumer's log only a little ahead of the reader.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::CircuitId;
use hourglass_model::time::Time;

use crate::policy::DAY;

/// How long lines may wait unread before the reader counts as absent, if it has read before and if it never has.
const READER_PATIENCE: Duration = DAY;
const FIRST_READ_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Readers(BTreeMap<CircuitId, Reader>);

#[derive(Default)]
struct Reader {
    read_through: u64,
    /// The last offset that the log had when this provider started.
    recovered_through: u64,
    /// Since when the copying has waited for the next read.
    awaited_since: Option<Time>,
    is_absent: bool,
}

impl Readers {
    pub(super) fn read_through(&self, circuit: CircuitId) -> u64 {
        self.0.get(&circuit).map_or(0, |reader| reader.read_through)
    }

    pub(super) fn on_recovered(&mut self, circuit: CircuitId, through: u64) {
        self.0.entry(circuit).or_default().recovered_through = through;
    }

    /// A failing disk or a rollback can lose an acknowledgement that was answered. Its reader asks for later lines, and
    /// acknowledges again only when it gets some. Returns how far that may have happened.
    pub(super) fn may_have_acknowledged(&self, circuit: CircuitId) -> u64 {
        self.0.get(&circuit).map_or(0, |reader| reader.read_through.min(reader.recovered_through))
    }

    pub(super) fn is_absent(&self, circuit: CircuitId) -> bool {
        self.0.get(&circuit).is_some_and(|reader| reader.is_absent)
    }

    /// Returns whether the reader had been absent.
    pub(super) fn on_read(&mut self, circuit: CircuitId, through: u64) -> bool {
        let reader = self.0.entry(circuit).or_default();
        reader.read_through = reader.read_through.max(through);
        reader.awaited_since = None;
        std::mem::take(&mut reader.is_absent)
    }

    /// Call while the copying waits for the reader. Returns true once, when the reader begins to count as absent.
    pub(super) fn on_waiting(&mut self, circuit: CircuitId, acknowledged: u64, now: Time) -> bool {
        let reader = self.0.entry(circuit).or_default();
        let has_read = reader.read_through.max(acknowledged) > 0;
        let patience = if has_read { READER_PATIENCE } else { FIRST_READ_PATIENCE };
        let awaited_since = *reader.awaited_since.get_or_insert(now);
        let becomes_absent = !reader.is_absent && now.since(awaited_since) >= patience;
        reader.is_absent |= becomes_absent;
        becomes_absent
    }

    pub(super) fn remove(&mut self, circuit: CircuitId) {
        self.0.remove(&circuit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_is_absent_only_after_a_wait_that_no_read_interrupts() {
        let circuit = CircuitId::from_bytes([1; 16]);
        let at = |seconds| Time::ZERO + Duration::from_secs(seconds);
        let mut readers = Readers::default();
        assert!(!readers.on_waiting(circuit, 0, at(0)));
        assert!(!readers.on_read(circuit, 5));
        assert!(!readers.on_waiting(circuit, 0, at(5)));
        assert!(!readers.on_waiting(circuit, 0, at(4) + DAY));
        assert!(readers.on_waiting(circuit, 0, at(5) + DAY));
        assert!(!readers.on_waiting(circuit, 0, at(6) + DAY));
        assert!(readers.is_absent(circuit));
        assert!(readers.on_read(circuit, 3));
        assert_eq!((readers.is_absent(circuit), readers.read_through(circuit)), (false, 5));
    }
}
