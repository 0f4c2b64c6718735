//! Frees dropped segments before the journal has recorded the drop, because a full disk may have no room for the
//! record.
//!
//! Such a segment's file is renamed to a tombstone, so that after a crash its frames count as freed and not as damaged.
//! The file is emptied only once its new name is durable.

use std::collections::BTreeMap;

use super::format;
use crate::disk::Disk;

#[derive(Default)]
pub(super) struct Tombstones {
    by_segment: BTreeMap<u64, State>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// The segment's whole log was removed, so it gets no tombstone: if a crash brings the log back, its owner never
    /// freed these frames.
    Denied,
    /// The segment's file was removed, and left no tombstone.
    Absent,
    /// The tombstone still holds the segment's bytes.
    Renamed,
    Emptied,
}

impl Tombstones {
    /// Takes over the tombstones that an earlier run left. Call [`Tombstones::empty_renamed`] next.
    pub fn found(segments: impl IntoIterator<Item = u64>) -> Tombstones {
        Tombstones { by_segment: segments.into_iter().map(|id| (id, State::Renamed)).collect() }
    }

    pub fn has(&self, segment: u64) -> bool {
        matches!(self.by_segment.get(&segment), Some(State::Renamed | State::Emptied))
    }

    /// Makes [`Tombstones::leave`] remove this segment outright, unless it has a tombstone already.
    pub fn deny(&mut self, segment: u64) {
        self.by_segment.entry(segment).or_insert(State::Denied);
    }

    /// Puts a tombstone in place of the segment's file. Doing so again changes nothing.
    pub fn leave(&mut self, disk: &mut dyn Disk, segment: u64) {
        let name = format::segment_name(segment);
        let state = match self.by_segment.get(&segment) {
            None if disk.rename(&name, &format::tombstone_name(segment)).is_ok() => State::Renamed,
            None | Some(State::Denied) if disk.remove(&name).is_ok() => State::Absent,
            _ => return,
        };
        self.by_segment.insert(segment, state);
    }

    /// Whether some tombstones wait for a sync of the directory.
    pub fn await_sync(&self) -> bool {
        self.by_segment.values().any(|state| *state == State::Renamed)
    }

    pub fn empty_renamed(&mut self, disk: &mut dyn Disk) {
        for (segment, state) in self.by_segment.iter_mut().filter(|(_, state)| **state == State::Renamed) {
            *state = State::Emptied;
            if let Err(error) = disk.truncate(&format::tombstone_name(*segment), 0) {
                tracing::warn!(segment, %error, "cannot empty a file that is no longer needed");
            }
        }
    }

    /// Call it when the drop is durable. Returns the name of the file that is left to remove.
    pub fn forget(&mut self, segment: u64) -> String {
        let name_of = if self.has(segment) { format::tombstone_name } else { format::segment_name };
        self.by_segment.remove(&segment);
        name_of(segment)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory_disk::MemoryDisk;

    fn disk_with_segment(id: u64) -> MemoryDisk {
        let mut disk = MemoryDisk::new();
        disk.write_at(&format::segment_name(id), 0, b"frames").unwrap();
        disk
    }

    #[test]
    fn a_tombstone_keeps_its_bytes_until_it_is_emptied_and_is_left_once() {
        let mut disk = disk_with_segment(7);
        let mut tombstones = Tombstones::default();
        tombstones.leave(&mut disk, 7);
        assert!(tombstones.await_sync());
        assert_eq!(disk.list().unwrap(), [(format::tombstone_name(7), 6)]);

        tombstones.empty_renamed(&mut disk);
        tombstones.leave(&mut disk, 7);
        assert!(tombstones.has(7) && !tombstones.await_sync());
        assert_eq!(disk.list().unwrap(), [(format::tombstone_name(7), 0)]);
        assert_eq!(tombstones.forget(7), format::tombstone_name(7));
        assert!(!tombstones.has(7));
    }

    #[test]
    fn a_segment_of_a_removed_log_leaves_no_tombstone() {
        let mut disk = disk_with_segment(7);
        let mut tombstones = Tombstones::default();
        tombstones.deny(7);
        tombstones.leave(&mut disk, 7);
        assert!(disk.list().unwrap().is_empty() && !tombstones.has(7) && !tombstones.await_sync());
    }
}
