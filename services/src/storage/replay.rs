//! Reading the journal back, one group at a time.
//!
//! A group is *confirmed* if anything shows that it was synced: a later record, or a later file. A flaw in a confirmed
//! group is damage. A flaw in any other is a torn write, and the group is dropped whole.

use std::io;
use std::ops::Range;
use std::rc::Rc;

use super::OpenError;
use super::files::{CHUNK, Files, Window};
use super::format::{FILE_HEADER, RECORD_HEADER, RecordHeader, RecordKind};
use super::journal::JournalFile;
use super::log::Body;
use super::records::{BodyRecord, GroupRecord};

pub(super) struct Replayed {
    pub record: GroupRecord,
    pub file: Rc<str>,
    /// Where in the file it lies.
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

/// Calls `visit` with each group after `snapshot`, and returns the number of the last.
///
/// `journals` are in order, and none is wholly void. `synced` is the last group that counts, if the caller knows it.
pub(super) fn replay<E: From<OpenError>>(
    files: &mut Files,
    journals: &[JournalFile],
    snapshot: u64,
    synced: Option<u64>,
    notes: &mut Vec<String>,
    mut visit: impl FnMut(&mut Files, Replayed) -> Result<(), E>,
) -> Result<u64, E> {
    let mut next = snapshot + 1;
    for (index, file) in journals.iter().enumerate().filter(|(_, file)| file.first_group > snapshot) {
        if file.first_group != next {
            return Err(missing(format!("the snapshot or journal that comes before `{}`", file.name())).into());
        }
        let end = journals.get(index + 1).map(|later| later.first_group).or(synced.map(|last| last + 1));
        let window = Window::new(file.name(), file.length, CHUNK);
        let mut reader = Reader { name: file.name().into(), file: *file, window, offset: FILE_HEADER, end, notes };
        files.bad_pages.clear();
        while let Some(group) = reader.group(files, next)? {
            visit(files, group)?;
            next += 1;
        }
    }
    if synced.is_some_and(|last| last >= next) {
        return Err(missing(format!("the journal that holds group {next}")).into());
    }
    Ok(next - 1)
}

fn missing(what: String) -> OpenError {
    OpenError::BeyondRepair(format!("{what} is missing"))
}

struct Reader<'a> {
    name: Rc<str>,
    file: JournalFile,
    window: Window,
    /// The end of the last record that was understood.
    offset: u64,
    /// If known: the groups before this one were synced, and the rest are void.
    end: Option<u64>,
    notes: &'a mut Vec<String>,
}

impl Reader<'_> {
    fn group(&mut self, files: &mut Files, number: u64) -> Result<Option<Replayed>, OpenError> {
        if self.end.is_some_and(|end| number >= end) {
            return Ok(None);
        }
        let (mut from, mut reach) = (self.offset, 0);
        while let Some((offset, header)) = self.header(files, from)? {
            from = offset + RECORD_HEADER;
            if header.group < number {
                self.offset = from;
            } else if header.group > number || header.kind == RecordKind::Synced {
                return Err(self.lost(number));
            } else if let Some(record) = self.metadata(files, offset, &header)? {
                return self.check(files, offset, &header, record);
            } else {
                reach = offset + 2 * header.length() + header.bodies_length;
            }
        }
        if self.end.is_some() { Err(self.lost(number)) } else { self.torn_tail(files, reach) }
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
        let (mut damaged, mut checked) = (0, 0);
        for body in record.logs.iter().flat_map(|change| &change.appends).map(|append| append.body) {
            // A body that frames share comes up again with an earlier offset.
            if body.offset >= checked {
                let bytes = self.window.get(files, bodies_offset + body.offset, body.length.into())?;
                damaged += usize::from(bytes.len() != body.length as usize || crc32fast::hash(&bytes) != body.crc);
                checked = body.offset + u64::from(body.length);
            }
        }
        let confirmed = self.end.is_some() || self.header(files, end)?.is_some();
        if damaged > 0 && !confirmed {
            return self.torn_tail(files, end);
        }
        let (name, number) = (&self.name, header.group);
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
        Ok(Some(Replayed { record, file: self.name.clone(), range, confirmed, bodies_offset }))
    }

    /// `reach` is where the unfinished group ends, as far as that is known.
    fn torn_tail(&mut self, files: &mut Files, reach: u64) -> Result<Option<Replayed>, OpenError> {
        let has_more = self.window.get(files, self.offset, RECORD_HEADER)?.iter().any(|byte| *byte != 0);
        let name = &self.name;
        // What could not be read there may well have been synced. A bad page anywhere else hides no group.
        let suspect = self.offset..reach.max(self.offset) + RECORD_HEADER;
        if let Some(error) = files.medium_error(suspect).filter(|_| self.offset < self.file.length) {
            return Err(io::Error::new(error.kind(), format!("the end of `{name}`: {error}")).into());
        }
        if has_more {
            self.notes.push(format!("Dropped an unfinished write at the end of `{name}`."));
        }
        Ok(None)
    }

    fn lost(&self, number: u64) -> OpenError {
        OpenError::BeyondRepair(format!("both copies of the metadata of group {number} in `{}` are bad", self.name))
    }
}
