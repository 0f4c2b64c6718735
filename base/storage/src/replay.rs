//! Reads the journal back, one group at a time.
//!
//! A group is *confirmed* if anything shows that it was synced: a later record, a later file, or the marker. Bad bytes
//! in a confirmed group are damage. Bad bytes in any other group are a torn write, and the whole group is dropped.

use std::io;
use std::ops::Range;
use std::rc::Rc;

use super::OpenError;
use super::files::{CHUNK, Files, ReadAhead};
use super::format::{FILE_HEADER, RECORD_HEADER, RecordHeader, RecordKind};
use super::journal::JournalFile;
use super::log::Body;
use super::marker::MarkerRecord;
use super::records::{BodyRecord, GroupRecord};

/// Which groups to replay.
#[derive(Clone, Copy, Default)]
pub(super) struct Bounds {
    /// The last group that the snapshot includes.
    pub after: u64,
    /// The last group that counts, if the caller knows it.
    pub last: Option<u64>,
    pub marker: MarkerRecord,
    /// Whether to go on past groups that are lost. Otherwise they are an error, unless nothing follows them.
    pub skips_lost: bool,
}

/// How the last journal ends.
pub(super) struct End {
    pub last_group: u64,
    /// Zeros follow the journal's last record, so no later group can have been cut off.
    pub is_followed_by_zeros: bool,
    /// A record says that one more group was synced.
    pub lacks_synced_group: bool,
}

pub(super) struct Replayed {
    pub number: u64,
    pub record: GroupRecord,
    pub file: Rc<str>,
    /// The group's byte range in the file.
    pub range: Range<u64>,
    pub confirmed: bool,
    bodies_offset: u64,
}

impl Replayed {
    pub fn body(&self, body: BodyRecord) -> Body {
        let offset = self.bodies_offset + body.offset;
        Body::Journal { file: self.file.clone(), offset, length: body.length, crc: body.crc }
    }
}

/// Calls `visit` with each group within `bounds`. `journals` are in order, and none is wholly void.
pub(super) fn replay<E: From<OpenError>>(
    files: &mut Files,
    journals: &[JournalFile],
    bounds: Bounds,
    notes: &mut Vec<String>,
    mut visit: impl FnMut(&mut Files, Replayed) -> Result<(), E>,
) -> Result<End, E> {
    let mut end = End { last_group: bounds.after, is_followed_by_zeros: false, lacks_synced_group: false };
    for (index, file) in journals.iter().enumerate().filter(|(_, file)| file.first_group > bounds.after) {
        if file.first_group != end.last_group + 1 && !bounds.skips_lost {
            return Err(missing(format!("the snapshot or journal that comes before `{}`", file.name())).into());
        }
        let is_marked = bounds.marker.journal.is_some_and(|marked| marked.is(file));
        let mut reader = Reader {
            name: file.name().into(),
            file: *file,
            window: ReadAhead::new(file.name(), file.length, CHUNK),
            offset: FILE_HEADER,
            end: journals.get(index + 1).map(|later| later.first_group).or(bounds.last.map(|last| last + 1)),
            marked_group: if is_marked { bounds.marker.group } else { 0 },
            skips_lost: bounds.skips_lost,
            is_followed_by_zeros: false,
            lacks_synced_group: false,
            notes,
        };
        files.bad_pages.clear();
        while let Some(group) = reader.group(files, end.last_group + 1)? {
            end.last_group = group.number;
            visit(files, group)?;
        }
        end.is_followed_by_zeros = reader.is_followed_by_zeros;
        end.lacks_synced_group = reader.lacks_synced_group;
    }
    if bounds.last.is_some_and(|last| last > end.last_group) {
        return Err(missing(format!("the journal that holds group {}", end.last_group + 1)).into());
    }
    Ok(end)
}

fn missing(what: String) -> OpenError {
    OpenError::Damaged(format!("{what} is missing"))
}

struct Reader<'a> {
    name: Rc<str>,
    file: JournalFile,
    window: ReadAhead,
    /// The end of the last record that was understood.
    offset: u64,
    /// If it is known, the first void group of this file. The groups before it were synced.
    end: Option<u64>,
    /// The marker says that the groups up to this one were synced.
    marked_group: u64,
    skips_lost: bool,
    is_followed_by_zeros: bool,
    lacks_synced_group: bool,
    notes: &'a mut Vec<String>,
}

impl Reader<'_> {
    /// The group with this number or, if lost groups are skipped, the next that can be read.
    fn group(&mut self, files: &mut Files, number: u64) -> Result<Option<Replayed>, OpenError> {
        let is_void = |end: Option<u64>, group| end.is_some_and(|end| group >= end);
        if is_void(self.end, number) {
            return Ok(None);
        }
        let mut from = self.offset;
        let mut reach = 0;
        while let Some((offset, header)) = self.header(files, from)? {
            from = offset + RECORD_HEADER;
            if header.group < number {
                self.offset = from;
            } else if header.group > number && !self.skips_lost {
                return Err(self.lost(number));
            } else if is_void(self.end, header.group) {
                break;
            } else if header.kind == RecordKind::Synced {
                self.lacks_synced_group = true;
            } else if let Some(record) = self.metadata(files, offset, &header)? {
                return self.check(files, offset, &header, record);
            } else {
                reach = offset + 2 * header.length() + header.bodies_length;
            }
        }
        match self.end {
            _ if self.skips_lost => Ok(None),
            Some(_) => Err(self.lost(number)),
            None => self.torn_tail(files, number, reach),
        }
    }

    fn header(&mut self, files: &mut Files, from: u64) -> io::Result<Option<(u64, RecordHeader)>> {
        let salt = self.file.salt;
        self.window.search(files, from, RECORD_HEADER, |bytes, offset| RecordHeader::decode(bytes, salt, offset))
    }

    fn metadata(&mut self, files: &mut Files, offset: u64, header: &RecordHeader) -> io::Result<Option<GroupRecord>> {
        let bytes = self.window.get(files, offset + RECORD_HEADER, header.metadata_length.into())?;
        Ok((crc32fast::hash(&bytes) == header.metadata_crc).then(|| rmp_serde::from_slice(&bytes).ok()).flatten())
    }

    /// Judges a group by its bodies and by what follows it, given one good copy of its metadata.
    fn check(
        &mut self,
        files: &mut Files,
        offset: u64,
        header: &RecordHeader,
        record: GroupRecord,
    ) -> Result<Option<Replayed>, OpenError> {
        let bodies_offset = match header.kind {
            RecordKind::Opening => offset + header.length(),
            _ => offset.saturating_sub(header.bodies_length),
        };
        let end = bodies_offset + header.bodies_length + header.length();
        let mut damaged = 0;
        let mut checked = 0;
        for body in record.logs.iter().flat_map(|change| &change.appends).map(|append| append.body) {
            // A body that frames share comes up again with an earlier offset.
            if body.offset >= checked {
                let bytes = self.window.get(files, bodies_offset + body.offset, body.length.into())?;
                damaged += usize::from(bytes.len() != body.length as usize || crc32fast::hash(&bytes) != body.crc);
                checked = body.offset + u64::from(body.length);
            }
        }
        let confirmed = self.end.is_some() || header.group <= self.marked_group || self.header(files, end)?.is_some();
        if damaged > 0 && !confirmed && !self.skips_lost {
            return self.torn_tail(files, header.group, end);
        }
        let name = &self.name;
        let number = header.group;
        if damaged > 0 {
            self.notes.push(format!("Group {number} in `{name}` is damaged: {damaged} of its frames cannot be read."));
        }
        if confirmed && header.kind == RecordKind::Closing {
            self.notes.push(format!("Group {number} in `{name}` has damaged metadata; its second copy was used."));
        }
        // The first group was written together with the file's header.
        let start = if self.offset == FILE_HEADER { 0 } else { self.offset };
        self.offset = end;
        let range = start..end.min(self.file.length);
        Ok(Some(Replayed { number, record, file: self.name.clone(), range, confirmed, bodies_offset }))
    }

    /// `reach` is where the unfinished group ends, as far as that is known.
    fn torn_tail(&mut self, files: &mut Files, number: u64, reach: u64) -> Result<Option<Replayed>, OpenError> {
        let following = self.window.get(files, self.offset, RECORD_HEADER)?;
        let has_more = following.iter().any(|byte| *byte != 0);
        self.is_followed_by_zeros = !has_more && following.len() as u64 == RECORD_HEADER;
        let name = &self.name;
        // An unreadable page here may hide a synced group. An unreadable page anywhere else cannot.
        let suspect = self.offset..reach.max(self.offset) + RECORD_HEADER;
        if let Some(error) = files.medium_error(suspect).filter(|_| self.offset < self.file.length) {
            return Err(io::Error::new(error.kind(), format!("the end of `{name}`: {error}")).into());
        }
        if has_more && number > self.marked_group && !self.lacks_synced_group {
            self.notes.push(format!("Dropped an unfinished write at the end of `{name}`."));
        }
        Ok(None)
    }

    fn lost(&self, number: u64) -> OpenError {
        OpenError::Damaged(format!("both copies of the metadata of group {number} in `{}` are bad", self.name))
    }
}
