//! Reading a directory and judging whether it holds all that was synced. Nothing here changes a file.

use super::checkpoint::Checkpoints;
use super::contents::Contents;
use super::files::{Files, Listing};
use super::format::{
    self, FILE_HEADER, JOURNAL_MAGIC, JOURNAL_PREFIX, MARKER, SALVAGED_SNAPSHOT, SNAPSHOT, SNAPSHOT_COPY,
};
use super::journal::JournalFile;
use super::marker::MarkerRecord;
use super::origin::{Origin, Source};
use super::records::Snapshot;
use super::replay::{self, Bounds, End};
use super::{OpenError, Rollback};

pub(super) struct Inspection {
    pub listing: Listing,
    pub contents: Contents,
    pub checkpoints: Checkpoints,
    pub last_group: u64,
    pub journals: Vec<JournalFile>,
    /// Journals that hold only groups which failed.
    pub void: Vec<JournalFile>,
    /// Journals that were written after the backup which has been copied over them.
    pub superseded: Vec<JournalFile>,
    /// Whether segments that the snapshot does not know may hold frames that no journal has.
    pub has_unjournalled_segments: bool,
    /// What the marker should say from now on.
    pub marker: MarkerRecord,
    pub is_marker_unreadable: bool,
    pub origin: Origin,
    pub notes: Vec<String>,
}

/// `synced` is the last group that counts, if the caller knows it.
pub(super) fn inspect(files: &mut Files, synced: Option<u64>) -> Result<Inspection, OpenError> {
    let listing = Listing::from_iter(files.disk.list()?);
    if listing.contains_key(SALVAGED_SNAPSHOT) {
        return Err(OpenError::Damaged("a salvage was interrupted".into()));
    }
    let found = MarkerRecord::read(files, MARKER)?;
    let (origin, source) = Origin::read(files, &listing)?;
    let marker = found.unwrap_or_default();
    let mut notes = Vec::new();
    let is_superseded =
        |file: &JournalFile| source == Source::CopiedOver && found.is_some_and(|it| file.first_group > it.group);
    let (superseded, all) = list_journals(files, &listing)?.into_iter().partition(is_superseded);
    let (journals, void) = split_off_void(all, synced);

    let mut contents = Contents::default();
    let checkpoints = load_snapshot(files, &listing, &mut contents, &mut notes)?;
    let was_checkpointed = |name: &String| name == SNAPSHOT_COPY || format::segment_id(name).is_some();
    if !listing.contains_key(SNAPSHOT) && journals.is_empty() && listing.keys().any(was_checkpointed) {
        return Err(OpenError::Damaged(format!("`{SNAPSHOT}` is missing")));
    }
    let bounds = Bounds { after: checkpoints.snapshot_group, last: synced, marker, skips_lost: false };
    let end = replay::replay(files, &journals, bounds, &mut notes, |_, group| contents.apply(&group))?;

    let damage = match found {
        None if origin.implies_marker() => Some(format!("`{MARKER}` is missing or damaged")),
        _ => find_loss(bounds, &journals, &end),
    };
    let is_copy = source != Source::WrittenHere;
    if is_copy || marker.rollback == Some(Rollback::Restored) {
        notes.push(format!("This node was restored from a backup, or its data directory was copied. {RESTORED}"));
    }
    if let Some(damage) = &damage {
        notes.push(format!("The data directory is damaged: {damage}. {DAMAGED}"));
    } else if marker.rollback == Some(Rollback::Damaged) {
        notes.push(format!("The data directory was damaged, and this node started with what is intact. {DAMAGED}"));
    }
    let rollback = if is_copy { Some(Rollback::Restored) } else { damage.is_some().then_some(Rollback::Damaged) };
    let as_found = |marked: JournalFile| {
        let file = journals.iter().find(|file| file.is(&marked))?;
        Some(JournalFile { length: file.length.min(marked.length), ..marked })
    };
    Ok(Inspection {
        marker: MarkerRecord {
            group: marker.group.min(end.last_group),
            journal: marker.journal.and_then(as_found),
            rollback: marker.rollback.or(rollback),
            ..marker
        },
        is_marker_unreadable: found.is_none(),
        has_unjournalled_segments: damage.is_some() || source == Source::CopiedOver,
        last_group: end.last_group,
        listing,
        contents,
        checkpoints,
        journals,
        void,
        superseded,
        origin,
        notes,
    })
}

const RESTORED: &str = "What it accepted after the copy was made is not here, so its consumers get a gap.";
const DAMAGED: &str = "Readings that it had accepted may be lost, so its consumers get a gap.";

fn load_snapshot(
    files: &mut Files,
    listing: &Listing,
    contents: &mut Contents,
    notes: &mut Vec<String>,
) -> Result<Checkpoints, OpenError> {
    let Some(&length) = listing.get(SNAPSHOT) else { return Ok(Checkpoints::default()) };
    let bytes = files.read(SNAPSHOT, 0, length)?;
    let copy = files.read(SNAPSHOT_COPY, 0, length / 2)?;
    let (snapshot, intact) = match Snapshot::decode(&bytes) {
        Ok((snapshot, intact)) => {
            if !intact {
                notes.push(format!("One copy in `{SNAPSHOT}` is damaged; the other was used."));
            }
            (snapshot, intact)
        }
        Err(OpenError::Damaged(why)) => {
            notes.push(format!("Both copies in `{SNAPSHOT}` are damaged; `{SNAPSHOT_COPY}` was used."));
            (Snapshot::decode_copy(&copy, &bytes).ok_or(OpenError::Damaged(why))?, false)
        }
        Err(error) => return Err(error),
    };
    let has_copy = copy == bytes[..bytes.len() / 2];
    let checkpoints = Checkpoints::after(snapshot.group, length + length / 2, intact && has_copy);
    files.salt = snapshot.salt;
    files.next_segment = snapshot.next_segment;
    contents.load(snapshot);
    Ok(checkpoints)
}

/// Describes the evidence that synced groups are missing from the end of the journal, if there is any.
fn find_loss(Bounds { after, marker, .. }: Bounds, journals: &[JournalFile], end: &End) -> Option<String> {
    if let Some(marked) = marker.journal.filter(|marked| marked.first_group > after) {
        let Some(file) = journals.iter().find(|file| file.is(&marked)) else {
            return Some(format!("`{}` is missing", marked.name()));
        };
        // A later journal shows where this one's groups end, and replay has found them all.
        if file.length < marked.length && journals.last() == Some(file) && !end.is_followed_by_zeros {
            return Some(format!("`{}` was cut from {} bytes to {}", file.name(), marked.length, file.length));
        }
    }
    let place = journals.last().map_or(SNAPSHOT.to_owned(), JournalFile::name);
    let is_short = marker.group > end.last_group || end.lacks_synced_group;
    is_short.then(|| format!("`{place}` ends at group {}, but later groups were synced", end.last_group))
}

/// Every journal, in order.
pub(super) fn list_journals(files: &mut Files, listing: &Listing) -> Result<Vec<JournalFile>, OpenError> {
    let mut found = Vec::new();
    for (name, length) in listing.iter().filter(|(name, _)| name.starts_with(JOURNAL_PREFIX)) {
        // A damaged header costs nothing, since the records have checksums of their own.
        format::check_file_header(name, JOURNAL_MAGIC, &files.read(name, 0, FILE_HEADER)?)?;
        found.extend(JournalFile::parse(name, *length));
    }
    found.sort();
    Ok(found)
}

/// Splits the journals into those that count, and those that hold only failed groups.
pub(super) fn split_off_void(found: Vec<JournalFile>, synced: Option<u64>) -> (Vec<JournalFile>, Vec<JournalFile>) {
    let mut end = synced.map_or(u64::MAX, |last| last + 1);
    let (mut journals, void): (Vec<_>, Vec<_>) = found.into_iter().rev().partition(|file| {
        let counts = file.first_group < end;
        end = end.min(file.first_group);
        counts
    });
    journals.reverse();
    (journals, void)
}
