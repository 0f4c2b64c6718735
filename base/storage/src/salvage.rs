//! Rebuilding a directory that cannot be opened, from whatever in it is intact.
//!
//! Salvage loads the newest readable snapshot and every readable group after it, also those beyond a lost one. It
//! writes the outcome to new segments and to `snapshot.salvaged`, and up to there changes no old file but the marker.
//! It then sets the old files aside and renames that snapshot. Opening is refused in between, and a second run goes on
//! from there.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io;

use hourglass_model::format_size;

use super::contents::Contents;
use super::files::{Files, Listing};
use super::format::{
    self, JOURNAL_PREFIX, MARKER, NEXT_SNAPSHOT, NEXT_SNAPSHOT_COPY, SALVAGED_SNAPSHOT, SNAPSHOT, SNAPSHOT_COPY,
};
use super::log::Log;
use super::marker::{Marker, MarkerRecord};
use super::records::{BodyRecord, LogChange, Snapshot};
use super::replay::{self, Bounds, Replayed};
use super::{Epoch, EpochStart, LogId, OpenError, Rollback, inspection};
use crate::disk::{Disk, SyncJob, SyncLane};

/// The node's own settings are not known here. These suit any buffer and any disk.
const SEGMENT_BYTES: u64 = 1 << 20;
const BLOCK_BYTES: u64 = 4096;
/// No body has this checksum at this length, so a frame made of it reads as damaged.
const LOST_BODY: BodyRecord = BodyRecord { offset: 0, length: 0, crc: 1 };

#[derive(Debug, PartialEq, Eq)]
pub enum Salvage {
    /// The directory opens as it is, and no file was changed. `notes` are the messages that opening it will give.
    NotNeeded { notes: Vec<String> },
    /// `report` says what was kept and what was lost.
    Done { report: Vec<String> },
}

#[derive(Debug, thiserror::Error)]
pub enum SalvageError {
    #[error("{0}; nothing was deleted, so fix that and run `hourglass salvage` again")]
    Io(#[from] io::Error),
    #[error(transparent)]
    Refused(OpenError),
}

impl From<OpenError> for SalvageError {
    fn from(error: OpenError) -> SalvageError {
        match error {
            OpenError::Io(error) => SalvageError::Io(error),
            error => SalvageError::Refused(error),
        }
    }
}

type RunSync<'a> = &'a mut dyn FnMut(&SyncJob) -> io::Result<()>;

/// Makes the directory open again, with [`Rollback::Damaged`]. `run` must be random, and `sync` runs a job at once.
pub fn salvage(disk: Box<dyn Disk>, run: u64, sync: RunSync<'_>) -> Result<Salvage, SalvageError> {
    let files = &mut Files::new(disk, run);
    let mut report = match inspection::inspect(files, None) {
        Ok(found) => return Ok(Salvage::NotNeeded { notes: found.notes }),
        Err(OpenError::Damaged(cause)) => vec![format!("Found: {cause}.")],
        Err(OpenError::Io(cause)) => vec![format!("Found: {cause}.")],
        Err(error) => return Err(error.into()),
    };
    let listing = Listing::from_iter(files.disk.list()?);
    let snapshot = match read_snapshot(files, &listing, SALVAGED_SNAPSHOT)? {
        Some(snapshot) => snapshot,
        None => {
            let (contents, group) = gather(files, &listing, run, &mut report)?;
            write(files, contents, group, sync).inspect_err(|_| {
                // The disk may be full, and the next attempt needs the space.
                files.remove_segments(Vec::from_iter(files.unsynced.keys().copied()));
            })?
        }
    };
    install(files, snapshot, sync, &mut report)?;
    Ok(Salvage::Done { report })
}

fn read_snapshot(files: &mut Files, listing: &Listing, name: &str) -> Result<Option<Snapshot<'static>>, OpenError> {
    let Some(&length) = listing.get(name) else { return Ok(None) };
    match Snapshot::decode(&files.read(name, 0, length)?) {
        Err(OpenError::Damaged(_)) => Ok(None),
        outcome => Ok(Some(outcome?.0)),
    }
}

/// Returns all that can be read, and the last group in it.
fn gather(
    files: &mut Files,
    listing: &Listing,
    run: u64,
    report: &mut Vec<String>,
) -> Result<(Contents, u64), OpenError> {
    let mut snapshots = Vec::new();
    // An unfinished snapshot may be ahead of its segments, so it is the last resort.
    for (name, is_finished) in
        [(NEXT_SNAPSHOT_COPY, false), (NEXT_SNAPSHOT, false), (SNAPSHOT_COPY, true), (SNAPSHOT, true)]
    {
        snapshots.extend(read_snapshot(files, listing, name)?.map(|snapshot| (is_finished, name, snapshot)));
    }
    let mut merge = Merge { contents: Contents::default(), last_group: 0, run, lost_groups: 0, lost_positions: 0 };
    match snapshots.into_iter().max_by_key(|(is_finished, _, snapshot)| (*is_finished, snapshot.group)) {
        Some((_, name, snapshot)) => {
            report.push(format!("Kept: `{name}`, which holds the groups up to {}.", snapshot.group));
            files.salt = snapshot.salt;
            files.next_segment = snapshot.next_segment;
            merge.last_group = snapshot.group;
            merge.contents.load(snapshot);
        }
        None => report.push(
            "Lost: the snapshot and its copy, and so all but the journals. The node may need a fresh invite.".into(),
        ),
    }
    let last_segment = listing.keys().filter_map(|name| format::segment_id(name)).max();
    files.next_segment = files.next_segment.max(last_segment.map_or(0, |id| id + 1));

    let (journals, _) = inspection::split_off_void(inspection::list_journals(files, listing)?, None);
    let marker = MarkerRecord::read(files, MARKER)?.unwrap_or_default();
    let bounds = Bounds { after: merge.last_group, last: None, marker, skips_lost: true };
    let mut kept = 0;
    replay::replay(files, &journals, bounds, report, |files, group| {
        merge.apply(files, &group);
        kept += 1;
        Ok::<(), OpenError>(())
    })?;
    report.push(format!("Kept: every readable group of changes in the journals ({kept})."));
    let last_group = merge.last_group.max(marker.group);
    match merge.lost_groups + last_group - merge.last_group {
        0 => report.push("Lost: no group that is known to have been synced.".into()),
        lost if merge.lost_positions == 0 => report.push(format!("Lost: groups ({lost}), with any items in them.")),
        lost => report.push(format!("Lost: groups ({lost}), with their items (at least {}).", merge.lost_positions)),
    }
    Ok((merge.contents, last_group))
}

/// Applies a sequence of groups of which some are missing. Byte counts in later groups include the lost frames, so only
/// positions are trusted.
struct Merge {
    contents: Contents,
    last_group: u64,
    run: u64,
    lost_groups: u64,
    lost_positions: u64,
}

impl Merge {
    fn apply(&mut self, files: &mut Files, group: &Replayed) {
        let lost = group.number - self.last_group - 1;
        self.last_group = group.number;
        self.lost_groups += lost;
        // A later record may name a log that a lost group created, and appends to an unknown log would be ignored.
        for id in (self.contents.logs.next_id..group.record.next_log).filter(|_| lost > 0) {
            let start = EpochStart { epoch: Epoch(format::mix(self.run, id)), first: 0 };
            self.contents.logs.insert(LogId(id), Log::new(start));
        }
        self.contents.apply_values(&group.record);
        for change in &group.record.logs {
            if let Some(start) = change.epoch.filter(|_| change.created) {
                self.contents.logs.remove(change.log, &mut Vec::new());
                self.contents.logs.insert(change.log, Log::new(start));
            }
            let lost = self.contents.logs.change(change.log, |log| apply_to_log(files, log, change, group));
            self.lost_positions += lost.unwrap_or(0);
        }
        for log in &group.record.removed_logs {
            self.contents.logs.remove(*log, &mut Vec::new());
        }
    }
}

/// Returns how many positions were lost before the change's frames.
fn apply_to_log(files: &mut Files, log: &mut Log, change: &LogChange, group: &Replayed) -> u64 {
    let fill = |log: &mut Log, until: u64, stamp| {
        let lost = until.saturating_sub(log.head.position);
        while log.head.position < until {
            log.push(u32::try_from(until - log.head.position).unwrap_or(u32::MAX), stamp, group.body(LOST_BODY));
        }
        lost
    };
    let lost = change.appends.first().map_or(0, |append| fill(log, append.first, append.stamp));
    if let Some(start) = change.epoch.filter(|start| start.first == log.head.position) {
        log.enter_epoch(start);
    }
    for append in &change.appends {
        if append.first == log.head.position {
            log.push(append.span, append.stamp, group.body(append.body));
        }
    }
    let front = change.front.filter(|front| front.base > log.front.base);
    if let Some(front) = front {
        fill(log, front.base, front.discarded.unwrap_or_default());
    }
    log.synced_head = log.head.position;
    // Segments that are dropped here are set aside with the other files that the new snapshot does not know.
    let dropped = &mut Vec::new();
    for hole in &change.holes {
        if let Some(hole) = log.freeable(hole.start.position..hole.end.position) {
            log.punch(hole, dropped);
        }
    }
    if let Some(front) = front {
        log.trim(files, front.base, dropped);
    }
    lost
}

/// Makes the contents durable in new files, and records the rollback. The snapshot still has its temporary name.
fn write(files: &mut Files, mut contents: Contents, group: u64, sync: RunSync<'_>) -> io::Result<Snapshot<'static>> {
    for id in contents.logs.with_waiting() {
        contents.logs.change(id, |log| log.write_out(files, id, u64::MAX, SEGMENT_BYTES)).transpose()?;
    }
    let record = MarkerRecord { group, rollback: Some(Rollback::Damaged), ..MarkerRecord::default() };
    let is_unreadable = MarkerRecord::read(files, MARKER)?.is_none();
    Marker::new(record, is_unreadable).write_first(files)?;
    sync_now(sync, files.unsynced.keys().map(|id| format::segment_name(*id)).chain([MARKER.to_owned()]).collect())?;
    Ok(Snapshot {
        group,
        clock: contents.clock,
        salt: files.salt,
        next_log: contents.logs.next_id,
        next_segment: files.next_segment,
        logs: contents.logs.iter().map(|(id, log)| (id, log.to_record())).collect(),
        values: Cow::Owned(contents.values),
    })
}

fn install(files: &mut Files, snapshot: Snapshot<'_>, sync: RunSync<'_>, report: &mut Vec<String>) -> io::Result<()> {
    // An interrupted run may have written the same bytes and not synced them. They are overwritten in place, so that
    // the file stays whole meanwhile.
    let half = snapshot.encode_half(BLOCK_BYTES)?;
    files.disk.write_at(SALVAGED_SNAPSHOT, 0, &half.repeat(2))?;
    files.disk.truncate(SALVAGED_SNAPSHOT, 2 * half.len() as u64)?;
    sync_now(sync, vec![SALVAGED_SNAPSHOT.to_owned()])?;

    let listing = Listing::from_iter(files.disk.list()?);
    let segments = BTreeSet::from_iter(snapshot.logs.iter().flat_map(|(_, log)| &log.segments).map(|(id, _)| *id));
    let is_replaced = |name: &&String| {
        name.starts_with(JOURNAL_PREFIX)
            || [SNAPSHOT, SNAPSHOT_COPY].contains(&name.as_str())
            || format::segment_id(name).is_some_and(|id| !segments.contains(&id))
    };
    let replaced = Vec::from_iter(listing.keys().filter(is_replaced).cloned());
    let prefix = files.set_aside(&listing, &replaced)?;
    sync_now(sync, Vec::new())?;
    files.disk.rename(SALVAGED_SNAPSHOT, SNAPSHOT)?;
    sync_now(sync, Vec::new())?;

    let missing = segments.iter().filter(|id| !listing.contains_key(&format::segment_name(**id))).count();
    if missing > 0 {
        report.push(format!("Lost: segment files ({missing})."));
    }
    let bytes = snapshot.logs.into_iter().map(|(_, log)| Log::from_record(log).bytes).sum();
    report.push(format!("The directory now holds {} of items.", format_size(bytes)));
    if !replaced.is_empty() {
        report.push(format!("The files that were replaced or unusable are kept beside the others as `{prefix}*`."));
    }
    Ok(())
}

/// Syncs these files and the directory.
fn sync_now(sync: RunSync<'_>, files: Vec<String>) -> io::Result<()> {
    sync(&SyncJob { lane: SyncLane::Checkpoint, files, directory: true })
}
