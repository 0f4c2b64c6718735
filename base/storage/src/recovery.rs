//! Opening a directory: inspect it, tidy it, and make what was found durable before any group is written.

use std::collections::BTreeMap;
use std::io;

use super::commit::{Health, SyncLanes};
use super::contents::Contents;
use super::files::{CHUNK, Files, Listing};
use super::format::{self, BALLAST, MARKER, NEXT_SNAPSHOT, NEXT_SNAPSHOT_COPY, SPARE};
use super::group::OpenGroup;
use super::inspection::{self, Inspection};
use super::journal::{Journal, JournalFile};
use super::marker::Marker;
use super::room::Room;
use super::tombstones::Tombstones;
use super::{Commit, OpenError, Recovery, Rollback, Storage, StorageOptions};
use crate::disk::{Disk, SyncJob, SyncLane};

impl Storage {
    /// `run` must be random. Files with names that storage does not use are left alone.
    pub fn open(disk: Box<dyn Disk>, options: StorageOptions, run: u64) -> Result<(Storage, Recovery), OpenError> {
        Storage::recover(disk, options, run, None, None)
    }

    /// Goes back to the last synced commit, in the failing state. Call it only when not
    /// [`is_syncing`](Storage::is_syncing). `run` gives fresh salts.
    pub fn reopen(self, run: u64) -> Result<(Storage, Recovery), OpenError> {
        let synced = self.unconfirmed.is_none().then_some(self.synced.0);
        // Frames that wait in memory are let go before the replay needs any.
        drop((self.logs, self.values, self.open, self.sealed));
        let (mut storage, recovery) =
            Storage::recover(self.files.disk, self.options, run, synced, self.marker.rollback())?;
        // No reader saw the positions that were rolled back, so the epochs continue and readers' cursors stay valid.
        storage.now = self.now;
        storage.run = self.run;
        storage.start_failing();
        Ok((storage, recovery))
    }

    /// What [`Recovery::rollback`] said, until the first group is synced.
    pub fn rollback(&self) -> Option<Rollback> {
        self.marker.rollback()
    }

    /// Whether the last recovered group may exist only in the page cache, because no sync has succeeded yet.
    pub fn has_unconfirmed_group(&self) -> bool {
        self.unconfirmed.as_ref().is_some_and(|unconfirmed| unconfirmed.group.is_some())
    }

    /// True until the first sync job is reported, whatever its outcome.
    pub fn is_recovering(&self) -> bool {
        self.recovering
    }

    /// `unrecorded` is a rollback that this process has found, and may have been unable to write to the marker.
    fn recover(
        disk: Box<dyn Disk>,
        options: StorageOptions,
        run: u64,
        synced: Option<u64>,
        unrecorded: Option<Rollback>,
    ) -> Result<(Storage, Recovery), OpenError> {
        // Anyone can see epochs, which are derived from `run`, so derive the salts from a different value.
        let secret = run.rotate_left(32) ^ u64::from(format::mix(run, u64::MAX));
        let mut files = Files::new(disk, secret);
        let mut found = inspection::inspect(&mut files, synced)?;
        found.marker.rollback = unrecorded.or(found.marker.rollback);
        clean_up(&mut files, &mut found)?;
        let Inspection { listing, contents, checkpoints, journals, void, origin, notes, .. } = found;
        let next_journal = journals.iter().chain(&void).map(|file| file.number + 1).max().unwrap_or(1);
        let mut storage = Storage {
            options,
            run,
            files,
            journal: Journal::new(journals, next_journal, secret),
            marker: Marker::new(found.marker, found.is_marker_unreadable),
            origin,
            values: contents.values,
            logs: contents.logs,
            open: OpenGroup::default(),
            sealed: None,
            synced: Commit(found.last_group),
            unconfirmed: Some(contents.unconfirmed),
            recovering: true,
            health: Health::Healthy,
            lanes: SyncLanes::default(),
            checkpoints,
            room: Room::new(listing.get(BALLAST).copied()),
            clock: contents.clock,
            now: contents.clock,
        };
        storage.free_tombstoned_segments();
        storage.begin();
        Ok((storage, Recovery { notes, rollback: found.marker.rollback }))
    }

    /// Drops the segments that have tombstones, because a crash kept their drop from reaching the journal.
    fn free_tombstoned_segments(&mut self) {
        let segments = self.logs.iter().flat_map(|(id, log)| log.segments.iter().map(move |segment| (id, segment)));
        let freed = segments.filter(|(_, segment)| self.files.tombstones.has(segment.id));
        for (log, extent) in Vec::from_iter(freed.map(|(log, segment)| (log, segment.extent))) {
            self.free(log, extent.start.position..extent.end.position);
        }
    }

    fn begin(&mut self) {
        self.files.remove(SPARE);
        self.files.remove(NEXT_SNAPSHOT_COPY);
        // One write both tests the disk and takes the place of any half-written snapshot.
        self.files.remove(NEXT_SNAPSHOT);
        let writable = self.files.disk.write_at(NEXT_SNAPSHOT, 0, &[0]);
        self.files.remove(NEXT_SNAPSHOT);
        let rewritten = self.rewrite_unconfirmed();
        self.lanes.confirming = rewritten.is_ok();
        if let Err(error) = writable.and(rewritten) {
            tracing::warn!(%error, "cannot write to the data directory");
            self.start_failing();
        }
        // Always sync the last journal, so that a failed group that was truncated away cannot come back.
        let files = self.journal.files.last().map(JournalFile::name).into_iter().chain([MARKER.to_owned()]).collect();
        self.lanes.submit(SyncJob { lane: SyncLane::Journal, files, directory: true });
        self.checkpoint();
    }

    /// Tries again to make what was recovered durable.
    pub(super) fn confirm_again(&mut self) -> io::Result<()> {
        self.rewrite_unconfirmed()?;
        let group = self.unconfirmed.iter().flat_map(|unconfirmed| &unconfirmed.group);
        let files = group.map(|(name, _)| name.to_string()).chain([MARKER.to_owned()]).collect();
        self.lanes.confirming = true;
        self.lanes.submit(SyncJob { lane: SyncLane::Journal, files, directory: true });
        Ok(())
    }

    pub(super) fn on_recovery_synced(&mut self, result: io::Result<()>) {
        self.recovering = false;
        let Some(unconfirmed) = self.unconfirmed.take() else { return };
        if result.is_ok() && self.lanes.confirming {
            self.origin.replace_earlier(&mut self.files);
            self.files.remove_segments(unconfirmed.dropped_segments);
            let covered = self.checkpoints.snapshot_group;
            self.journal.remove(&mut self.files, |file| file.first_group <= covered);
        } else {
            self.unconfirmed = Some(unconfirmed);
            self.start_failing();
        }
    }

    /// Rewrites the unconfirmed pages. If an earlier sync of them failed, no later sync would write them otherwise.
    fn rewrite_unconfirmed(&mut self) -> io::Result<()> {
        for (name, range) in self.unconfirmed.iter().flat_map(|unconfirmed| &unconfirmed.group) {
            for offset in range.clone().step_by(CHUNK as usize) {
                let bytes = self.files.disk.read_at(name, offset, CHUNK.min(range.end - offset) as usize)?;
                self.files.disk.write_at(name, offset, &bytes)?;
            }
        }
        self.marker.write_first(&mut self.files)
    }
}

/// Removes the files that are not part of the recovered state. A file that may hold the only copy of a frame is set
/// aside instead.
fn clean_up(files: &mut Files, found: &mut Inspection) -> io::Result<()> {
    let mut unknown = clean_up_segments(files, &found.listing, &found.contents, &mut found.notes);
    let mut kept = Vec::from_iter(found.superseded.iter().map(JournalFile::name));
    if found.has_unjournalled_segments {
        kept.extend(unknown.extract_if(.., |id| !files.tombstones.has(*id)).map(format::segment_name));
    }
    if !kept.is_empty() {
        let prefix = files.set_aside(&found.listing, &kept)?;
        found.notes.push(format!("Files that could not be used were kept as `{prefix}*`; they may be deleted."));
    }
    files.remove_segments(unknown);
    for file in &found.void {
        files.remove(&file.name());
    }
    Ok(())
}

/// Cuts back the tails that the snapshot does not know, notes what is missing, and returns the unknown segments.
fn clean_up_segments(files: &mut Files, listing: &Listing, contents: &Contents, notes: &mut Vec<String>) -> Vec<u64> {
    let mut found = BTreeMap::from_iter(listing.iter().filter_map(|(name, n)| Some((format::segment_id(name)?, *n))));
    let mut tombstones = Vec::from_iter(listing.keys().filter_map(|name| format::tombstone_id(name)));
    // A restore may have put the segment back.
    for id in tombstones.extract_if(.., |id| found.contains_key(id)) {
        files.remove(&format::tombstone_name(id));
    }
    found.extend(tombstones.iter().map(|id| (*id, 0)));
    files.tombstones = Tombstones::found(tombstones);
    files.empty_tombstones();
    files.next_segment = files.next_segment.max(found.last_key_value().map_or(0, |(id, _)| id + 1));
    let mut short = Vec::new();
    for segment in contents.logs.iter().flat_map(|(_, log)| &log.segments) {
        let file = segment.file();
        let length = found.remove(&segment.id).unwrap_or(0);
        let expected = file.offset(segment.extent.end);
        if length > expected {
            files.truncate_tail(&file.name(), expected);
        } else if length < expected && !files.tombstones.has(segment.id) {
            short.push(file);
        }
    }
    if let Some(first) = short.first() {
        let count = short.len();
        let name = first.name();
        notes.push(format!("Segment files are missing or cut short ({count}, starting with `{name}`)."));
    }
    for id in &contents.unconfirmed.dropped_segments {
        found.remove(id);
    }
    found.into_keys().collect()
}
