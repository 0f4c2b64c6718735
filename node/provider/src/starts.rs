//! Detects that a disk image or a file system was rolled back in place, which nothing on the disk itself can show.
//!
//! A provider records each of its starts and sends the latest to its peers. A peer sends it back when they next
//! link. If the provider does not know that start, its disk was rolled back.

use hourglass_model::Timestamp;
use hourglass_model::codec::Corrupt;
use hourglass_storage::{Commit, Storage, Table};
use serde::{Deserialize, Serialize};

use crate::driver::PublicKey;

const REMEMBERED: usize = 64;
/// More starts than any rollback can have lost.
const PAST_LOST_STARTS: u64 = 1 << 32;
/// The key of this provider's own record. Its peers' are under their public keys.
const OWN: [u8; 0] = [];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Start {
    number: u64,
    instance: u64,
}

/// A peer's last starts, the latest first. There are several, since a link may fail before the peer has checked them.
pub(crate) type KnownStarts = [Option<Start>; 4];

pub(crate) struct Starts {
    /// The oldest first, and the current one last.
    own: Vec<Start>,
    saved_in: Commit,
    has_reported_rollback: bool,
}

impl Starts {
    /// Records the current start. `instance` is drawn at random.
    pub(crate) fn load(storage: &mut Storage, instance: u64) -> Result<Starts, Corrupt> {
        let mut own: Vec<Start> = Table::Start.get(storage, OWN)?.unwrap_or_default();
        if own.last().is_none_or(|last| last.instance != instance) {
            own.push(Start { number: own.last().map_or(0, |last| last.number.saturating_add(1)), instance });
            own.drain(..own.len().saturating_sub(REMEMBERED));
        }
        Ok(Starts::save(own, storage))
    }

    fn save(own: Vec<Start>, storage: &mut Storage) -> Starts {
        Table::Start.put(storage, OWN, &own);
        Starts { own, saved_in: storage.pending_commit(), has_reported_rollback: false }
    }

    /// The current start, once no power cut can undo its record.
    pub(crate) fn current(&self, storage: &Storage) -> Option<Start> {
        self.own.last().copied().filter(|_| self.saved_in <= storage.synced_commit())
    }

    /// Whether an edge may greet a core: its start is on disk, or the disk is failing and waiting would not help.
    pub(crate) fn is_ready(&self, storage: &Storage) -> bool {
        self.current(storage).is_some() || storage.is_failing()
    }

    /// Whether a start that a peer remembers is one that this disk should know, and does not.
    pub(crate) fn has_lost(&self, start: Start) -> bool {
        !self.has_reported_rollback && start.number >= self.own[0].number && !self.own.contains(&start)
    }

    /// Renumbers the current start past the lost ones, so that a rollback is not reported again by the next peer.
    pub(crate) fn skip_lost(&mut self, wall: Timestamp, storage: &mut Storage) {
        let current = *self.own.last().expect("the current start is always there");
        // One backup may be restored twice, and only the clock tells the two restores apart.
        let number = current.number.saturating_add(PAST_LOST_STARTS).max(wall.as_micros().try_into().unwrap_or(0));
        *self = Starts::save(vec![Start { number, ..current }], storage);
        self.has_reported_rollback = true;
    }

    pub(crate) fn of_peer(peer: PublicKey, storage: &Storage) -> KnownStarts {
        Table::Start.get(storage, peer.0).ok().flatten().unwrap_or_default()
    }

    pub(crate) fn note_peer(peer: PublicKey, start: Start, storage: &mut Storage) {
        let mut known = Starts::of_peer(peer, storage);
        if known[0] != Some(start) {
            known.rotate_right(1);
            known[0] = Some(start);
            Table::Start.put(storage, peer.0, &known);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{WALL, storage, sync};

    fn start(storage: &mut Storage, instance: u64) -> (Starts, Start) {
        let starts = Starts::load(storage, instance).unwrap();
        assert_eq!(starts.current(storage), None);
        sync(storage);
        let current = starts.current(storage).unwrap();
        (starts, current)
    }

    #[test]
    fn a_start_that_the_disk_has_lost_is_reported_once() {
        let mut original = storage();
        let (_, before_backup) = start(&mut original, 1);
        let (_, after_backup) = start(&mut original, 2);

        let mut restored = storage();
        start(&mut restored, 1);
        let (mut starts, _) = start(&mut restored, 3);
        assert!(!starts.has_lost(before_backup) && starts.has_lost(after_backup));

        starts.skip_lost(WALL, &mut restored);
        assert!(!start(&mut restored, 4).0.has_lost(after_backup));
    }
}
