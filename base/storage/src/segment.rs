//! One segment file: a file header, then contiguous frames of one log.

use std::io;

use bytes::Bytes;

use super::files::{Appender, Files, ReadAhead, SegmentFile};
use super::format::{FRAME_HEADER, FrameHeader, SEGMENT_MAGIC};
use super::log::{Body, Waiting};
use super::records::{Boundary, Extent};

/// A search walks at most this far from a mark, and the marks of a gibibyte take 224 KiB.
const MARK_BYTES: u64 = 256 << 10;

pub(super) struct Segment {
    pub id: u64,
    pub extent: Extent,
    /// A sparse index: contiguous runs of frames from the first held frame, as far as any search has walked.
    pub marks: Vec<Extent>,
    /// Whether frames may be appended, which is true only for a file that this run created and never failed to write.
    pub growing: bool,
}

impl Segment {
    pub fn file(&self) -> SegmentFile {
        SegmentFile { id: self.id, first_byte: self.extent.start.byte }
    }

    pub fn walk(&self, files: &Files, from: Boundary, read_ahead: u64) -> Walk {
        let file = self.file();
        let window = ReadAhead::new(file.name(), file.offset(self.extent.end), read_ahead);
        Walk { file, salt: file.salt(files), window, segment: self.extent, next: from }
    }

    /// Notes a frame that a walk has passed. `held` is where the log's first held frame starts.
    pub fn mark(&mut self, frame: Extent, held: Boundary) {
        match self.marks.last_mut() {
            Some(last) if last.end == frame.start && last.bytes() < MARK_BYTES => *last = last.through(frame),
            Some(last) if last.end == frame.start => self.marks.push(frame),
            Some(last) if last.end >= held => {}
            _ if frame.start == held.max(self.extent.start) => self.marks = vec![frame],
            _ => {}
        }
    }
}

/// Writes contiguous frames at their places in a segment file.
pub(super) fn write<'a>(
    files: &mut Files,
    file: SegmentFile,
    from: Boundary,
    frames: impl IntoIterator<Item = &'a Waiting>,
) -> io::Result<()> {
    let salt = file.salt(files);
    let mut appender = Appender::new(file.name(), length_before(file, from), SEGMENT_MAGIC);
    for Waiting { extent, body } in frames {
        // A body that was damaged in the journal keeps its checksum, and so stays damaged.
        let bytes = body.load(files)?;
        let body_crc = match body {
            Body::Memory(_) => crc32fast::hash(&bytes),
            Body::Journal { crc, .. } => *crc,
        };
        let first = extent.start.position;
        let span = extent.span();
        let header = FrameHeader { first, span, body_length: bytes.len() as u32, stamp: extent.latest, body_crc };
        appender.push(files, &header.encode(salt, appender.offset()))?;
        appender.push(files, &bytes)?;
    }
    appender.flush(files)
}

/// How long the file is before the frame at `place` is written.
pub(super) fn length_before(file: SegmentFile, place: Boundary) -> u64 {
    if place.byte == file.first_byte { 0 } else { file.offset(place) }
}

/// Steps through a segment's headers.
pub(super) struct Walk {
    file: SegmentFile,
    salt: u32,
    window: ReadAhead,
    segment: Extent,
    next: Boundary,
}

/// A frame, or the damaged stretch from a bad header to the next good one, which takes the stamp of what follows it.
pub(super) struct WalkStep {
    pub extent: Extent,
    body_crc: Option<u32>,
}

impl Walk {
    pub fn step(&mut self, files: &mut Files) -> io::Result<Option<WalkStep>> {
        let start = self.next;
        let end = self.segment.end;
        if start.byte >= end.byte {
            return Ok(None);
        }
        let expected = self.file.offset(start);
        let salt = self.salt;
        let found = self.window.search(files, expected, FRAME_HEADER, |bytes, offset| {
            FrameHeader::claimed_first(bytes).filter(|first| (start.position..end.position).contains(first))?;
            let header = FrameHeader::decode(bytes, salt, offset)?;
            let from = Boundary { position: header.first, byte: start.byte + (offset - expected) };
            let to = Boundary {
                position: from.position.checked_add(header.span.into())?,
                byte: from.byte + FRAME_HEADER + u64::from(header.body_length),
            };
            let fits = to.position <= end.position && to.byte <= end.byte;
            let follows = (offset == expected) == (from.position == start.position);
            let extent = Extent { start: from, end: to, latest: header.stamp };
            (fits && follows).then_some(WalkStep { extent, body_crc: Some(header.body_crc) })
        })?;
        let lost = |end, latest| WalkStep { extent: Extent { start, end, latest }, body_crc: None };
        let step = match found {
            Some((offset, step)) if offset == expected => step,
            Some((_, later)) => lost(later.extent.start, later.extent.latest),
            None => lost(end, self.segment.latest),
        };
        self.next = step.extent.end;
        Ok(Some(step))
    }

    /// Returns `None` if the body is damaged.
    pub fn body(&mut self, files: &mut Files, step: &WalkStep) -> io::Result<Option<Bytes>> {
        let Some(crc) = step.body_crc else { return Ok(None) };
        let length = step.extent.bytes() - FRAME_HEADER;
        let body = self.window.get(files, self.file.offset(step.extent.start) + FRAME_HEADER, length)?;
        Ok((body.len() as u64 == length && crc32fast::hash(&body) == crc).then_some(body))
    }
}
