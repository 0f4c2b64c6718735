//! Free space: refuses frames before the disk is full, and keeps a *ballast* file that can be deleted if the disk fills
//! anyway.

use std::io;

use hourglass_model::time::Time;

use super::Storage;
use super::commit::RETRY;
use super::format::BALLAST;

/// Room for a hundred groups of trims and cursor moves after appends have stopped, yet a disk of 4 MiB still takes the
/// largest item.
const RESERVE: u64 = 512 << 10;
/// The ballast is deleted when another program has taken the reserve, so that dozens of groups of metadata still fit.
const BALLAST_BYTES: u64 = 128 << 10;

pub(super) struct Room {
    /// The disk's free bytes, as measured at some moment since the last flush.
    free: Option<u64>,
    has_ballast: bool,
    next_ballast_try: Option<Time>,
}

impl Room {
    pub fn new(ballast_length: Option<u64>) -> Room {
        Room { free: None, has_ballast: ballast_length == Some(BALLAST_BYTES), next_ballast_try: None }
    }

    pub fn has_ballast(&self) -> bool {
        self.has_ballast
    }

    pub fn forget(&mut self) {
        self.free = None;
    }
}

impl Storage {
    /// Whether frames of this size can be appended. If space is short, this also requests a checkpoint to free the
    /// journal.
    pub fn has_room(&mut self, bytes: u64) -> bool {
        !self.is_failing() && !self.is_backed_up() && !self.lacks_space_for(bytes)
    }

    /// Whether the disk lacks space for these frames, so that freeing logs would help. It would not help a disk that
    /// fails for another reason.
    pub fn lacks_space_for(&mut self, bytes: u64) -> bool {
        // Each frame is written twice: to the journal, and to its segment.
        !self.has_space(bytes.saturating_mul(2))
    }

    pub(super) fn has_space(&mut self, bytes: u64) -> bool {
        let unwritten = self.open.frame_bytes + self.logs.waiting_bytes() + self.checkpoints.snapshot_bytes;
        let needed = bytes.saturating_add(unwritten + RESERVE);
        // Measure again before refusing. If the disk cannot report its free space, let the write find out.
        let known = self.room.free.filter(|free| *free >= needed);
        let free = known.unwrap_or_else(|| self.files.disk.free_bytes().unwrap_or(u64::MAX));
        self.room.free = Some(free);
        if free < needed {
            self.reclaim_journal();
        }
        free >= needed
    }

    /// A checkpoint that ran out of space halfway would free nothing, and leave none for the journal.
    pub(super) fn make_room_for_checkpoint(&mut self) -> io::Result<()> {
        let needed = self.logs.waiting_bytes() + self.checkpoints.snapshot_bytes;
        let lacking = needed.saturating_sub(self.files.disk.free_bytes().unwrap_or(u64::MAX));
        if lacking > if self.room.has_ballast { BALLAST_BYTES } else { 0 } {
            return Err(io::ErrorKind::StorageFull.into());
        }
        if lacking > 0 {
            self.drop_ballast();
        }
        Ok(())
    }

    pub(super) fn keep_ballast(&mut self) {
        if self.room.has_ballast || self.room.next_ballast_try.is_some_and(|due| self.now < due) {
            return;
        }
        self.room.next_ballast_try = Some(self.now + RETRY);
        if self.has_space(BALLAST_BYTES) {
            self.room.forget();
            self.room.has_ballast = self.files.disk.write_at(BALLAST, 0, &vec![0; BALLAST_BYTES as usize]).is_ok();
            if !self.room.has_ballast {
                self.drop_ballast();
            }
        }
    }

    /// Keeps the ballast if the disk fails for a reason other than space, since the disk may yet fill up.
    pub(super) fn drop_ballast_if_short(&mut self) {
        if self.files.disk.free_bytes().is_ok_and(|free| free < RESERVE) {
            self.drop_ballast();
        }
    }

    pub(super) fn drop_ballast(&mut self) {
        self.room.has_ballast = false;
        self.files.remove(BALLAST);
    }
}
