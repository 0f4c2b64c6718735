//! The in-memory index of one log, and the changes to it.
//!
//! The log's frames lie in `segments` and then in `waiting`, in order. Positions between the base and the head that
//! neither covers were freed.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;

use super::files::{Files, SegmentFile, Unsynced};
use super::format::FRAME_HEADER;
use super::records::{Boundary, Extent, Front, LogRecord};
use super::search::{HEADER_READ_AHEAD, Hints};
use super::segment::{self, Segment};
use super::{EpochStart, LogId, Stamp};

/// How many emptied epochs are remembered, so that a peer which was away for that many restarts is still recognised.
const OLD_EPOCHS: usize = 256;

pub(super) struct Log {
    pub front: Front,
    pub head: Boundary,
    pub synced_head: u64,
    pub lineage: Vec<EpochStart>,
    pub segments: VecDeque<Segment>,
    pub waiting: VecDeque<Waiting>,
    /// The freed byte ranges after the front, sorted and disjoint.
    pub holes: Vec<Range<u64>>,
    pub bytes: u64,
    pub waiting_bytes: u64,
    pub hints: Hints,
}

/// A frame that is in no segment yet.
pub(super) struct Waiting {
    pub extent: Extent,
    pub body: Body,
}

pub(super) enum Body {
    Memory(Bytes),
    /// Recovery leaves bodies where they are, so that it needs neither memory nor free space for them.
    Journal {
        file: Rc<str>,
        offset: u64,
        length: u32,
        crc: u32,
    },
}

impl Body {
    fn length(&self) -> u64 {
        match self {
            Body::Memory(bytes) => bytes.len() as u64,
            Body::Journal { length, .. } => u64::from(*length),
        }
    }

    /// Returns the body at its full length, without verifying its checksum.
    pub fn load(&self, files: &mut Files) -> io::Result<Bytes> {
        match self {
            Body::Memory(bytes) => Ok(bytes.clone()),
            Body::Journal { file, offset, length, .. } => {
                let mut bytes = files.read(file, *offset, u64::from(*length))?;
                bytes.resize(*length as usize, 0);
                Ok(bytes.into())
            }
        }
    }

    /// Returns `None` if the body is damaged.
    pub fn load_checked(&self, files: &mut Files) -> io::Result<Option<Bytes>> {
        let bytes = self.load(files)?;
        let damaged = matches!(self, Body::Journal { crc, .. } if *crc != crc32fast::hash(&bytes));
        Ok((!damaged).then_some(bytes))
    }
}

impl Waiting {
    pub fn new(start: Boundary, span: u32, stamp: Stamp, body: Body) -> Waiting {
        let position = start.position.saturating_add(span.into());
        let end = Boundary { position, byte: start.byte + FRAME_HEADER + body.length() };
        Waiting { extent: Extent { start, end, latest: stamp }, body }
    }
}

impl Log {
    pub fn new(start: EpochStart) -> Log {
        let head = Boundary { position: start.first, byte: 0 };
        let front = Front { base: start.first, held: head, discarded: None };
        Log::from_record(LogRecord { front, head, lineage: vec![start], segments: Vec::new(), holes: Vec::new() })
    }

    pub fn from_record(LogRecord { front, head, lineage, segments, holes }: LogRecord) -> Log {
        let segments = segments.into_iter().map(|(id, extent)| Segment { id, extent, marks: vec![], growing: false });
        let mut log = Log {
            front,
            head,
            synced_head: head.position,
            lineage,
            segments: segments.collect(),
            waiting: VecDeque::new(),
            holes,
            bytes: 0,
            waiting_bytes: 0,
            hints: Hints::default(),
        };
        log.bytes = log.bytes_after(front.held.byte);
        log
    }

    /// The record is complete only if no frame is waiting.
    pub fn to_record(&self) -> LogRecord {
        LogRecord {
            front: self.front,
            head: self.head,
            lineage: self.lineage.clone(),
            segments: self.segments.iter().map(|segment| (segment.id, segment.extent)).collect(),
            holes: self.holes.clone(),
        }
    }

    /// Returns whether the epoch is new.
    pub fn enter_epoch(&mut self, start: EpochStart) -> bool {
        let new = self.lineage.last().is_none_or(|last| last.epoch != start.epoch);
        if new {
            self.lineage.push(start);
            self.forget_old_epochs();
        }
        new
    }

    /// Returns the frame's size.
    pub fn push(&mut self, span: u32, stamp: Stamp, body: Body) -> u64 {
        let frame = Waiting::new(self.head, span, stamp, body);
        let bytes = frame.extent.bytes();
        self.head = frame.extent.end;
        self.bytes += bytes;
        self.waiting_bytes += bytes;
        self.waiting.push_back(frame);
        bytes
    }

    pub fn bytes_after(&self, byte: u64) -> u64 {
        let freed: u64 = self.holes.iter().map(|hole| hole.end.saturating_sub(hole.start.max(byte))).sum();
        self.head.byte - byte - freed
    }

    pub fn trim(&mut self, files: &mut Files, before: u64, dropped: &mut Vec<u64>) {
        let mut front = Front { base: before, ..self.front };
        for segment in self.segments.iter_mut().take_while(|segment| segment.extent.start.position < before) {
            if segment.extent.end.position <= before {
                front.discard(segment.extent.latest);
            } else if trim_within(segment, files, &mut front).is_err() {
                // The bytes stay counted until a later trim can read the headers.
                front.discard(segment.extent.latest);
            }
        }
        for frame in self.waiting.iter().take_while(|frame| frame.extent.start.position < before) {
            front.discard(frame.extent.latest);
        }
        self.set_front(front, dropped);
    }

    pub fn set_front(&mut self, front: Front, dropped: &mut Vec<u64>) {
        self.front = front;
        self.drop_within(0..front.base, dropped);
        self.forget_old_epochs();
    }

    /// The extent from the first to the last of the segments and synced waiting frames that lie wholly in `range`.
    pub fn freeable(&self, range: Range<u64>) -> Option<Extent> {
        let (segments, waiting) = self.within(range.start..range.end.min(self.synced_head));
        let segments = self.segments.range(segments).map(|segment| segment.extent);
        segments.chain(self.waiting.range(waiting).map(|frame| frame.extent)).reduce(Extent::through)
    }

    pub fn punch(&mut self, hole: Extent, dropped: &mut Vec<u64>) {
        let start = hole.start.byte;
        let end = hole.end.byte;
        let touching =
            self.holes.partition_point(|old| old.end < start)..self.holes.partition_point(|old| old.start <= end);
        let merge = |merged: Range<u64>, old: &Range<u64>| merged.start.min(old.start)..merged.end.max(old.end);
        let merged = self.holes[touching.clone()].iter().fold(start..end, merge);
        self.holes.splice(touching, [merged]);
        self.front.discard(hole.latest);
        self.drop_within(hole.start.position..hole.end.position, dropped);
    }

    /// Moves the waiting frames before position `until` into segments. After an error the rest still wait.
    pub fn write_out(&mut self, files: &mut Files, log: LogId, until: u64, segment_bytes: u64) -> io::Result<()> {
        while let Some(first) = self.waiting.front().map(|frame| frame.extent).filter(|it| it.end.position <= until) {
            let fits = |start: Boundary, frame: &Extent| frame.end.byte - start.byte <= segment_bytes;
            let last = self.segments.back_mut();
            let last = last.filter(|it| it.growing && it.extent.end == first.start && fits(it.extent.start, &first));
            let start = last.as_ref().map_or(first.start, |segment| segment.extent.start);
            let file = last.as_deref().map(Segment::file).unwrap_or_else(|| {
                files.next_segment += 1;
                SegmentFile { id: files.next_segment - 1, first_byte: start.byte }
            });

            let mut run = first;
            let mut count = 1;
            for Waiting { extent, .. } in self.waiting.range(1..) {
                if extent.start != run.end || extent.end.position > until || !fits(start, extent) {
                    break;
                }
                run = run.through(*extent);
                count += 1;
            }

            if let Err(error) = segment::write(files, file, run.start, self.waiting.range(..count)) {
                files.truncate_tail(&file.name(), segment::length_before(file, run.start));
                if let Some(segment) = last {
                    segment.growing = false;
                }
                return Err(error);
            }
            match last {
                Some(segment) => segment.extent = segment.extent.through(run),
                None => self.segments.push_back(Segment { id: file.id, extent: run, marks: vec![], growing: true }),
            }
            files.unsynced.entry(file.id).or_insert(Unsynced { log, file, from: run.start, to: run.end }).to = run.end;
            self.drop_waiting(0..count);
        }
        Ok(())
    }

    /// The indices of the segments and of the waiting frames that lie wholly in `range`.
    fn within(&self, range: Range<u64>) -> (Range<usize>, Range<usize>) {
        fn indices<T>(items: &VecDeque<T>, extent: fn(&T) -> &Extent, range: &Range<u64>) -> Range<usize> {
            let start = items.partition_point(|item| extent(item).start.position < range.start);
            start..items.partition_point(|item| extent(item).end.position <= range.end).max(start)
        }
        (indices(&self.segments, |it| &it.extent, &range), indices(&self.waiting, |it| &it.extent, &range))
    }

    fn drop_within(&mut self, range: Range<u64>, dropped: &mut Vec<u64>) {
        let (segments, waiting) = self.within(range);
        dropped.extend(self.segments.drain(segments).map(|segment| segment.id));
        release_spare(&mut self.segments);
        self.drop_waiting(waiting);
        let held = self.front.held.max(self.next_piece(0));
        self.front.held = held;
        self.holes.retain(|hole| hole.end > held.byte);
        self.bytes = self.bytes_after(held.byte);
    }

    fn drop_waiting(&mut self, indices: Range<usize>) {
        self.waiting_bytes -= self.waiting.drain(indices).map(|frame| frame.extent.bytes()).sum::<u64>();
        release_spare(&mut self.waiting);
    }

    /// The start of the first segment or waiting frame that ends after `position`, or else the head.
    pub fn next_piece(&self, position: u64) -> Boundary {
        let segment = self.segments.get(self.segments.partition_point(|it| it.extent.end.position <= position));
        let frame = || self.waiting.get(self.waiting.partition_point(|it| it.extent.end.position <= position));
        segment.map(|it| it.extent.start).or_else(|| frame().map(|it| it.extent.start)).unwrap_or(self.head)
    }

    fn forget_old_epochs(&mut self) {
        let emptied = self.lineage.partition_point(|start| start.first <= self.front.base).saturating_sub(1);
        self.lineage.drain(..emptied.saturating_sub(OLD_EPOCHS));
    }
}

/// Advances `front.held` to `front.base`, which lies inside `segment`.
fn trim_within(segment: &mut Segment, files: &mut Files, front: &mut Front) -> io::Result<()> {
    front.held = front.held.max(segment.extent.start);
    let mut walk = segment.walk(files, front.held, HEADER_READ_AHEAD);
    while front.held.position < front.base
        && let Some(step) = walk.step(files)?
    {
        segment.mark(step.extent, front.held);
        front.discard(step.extent.latest);
        if step.extent.end.position > front.base {
            break;
        }
        front.held = step.extent.end;
    }
    Ok(())
}

/// Gives back the memory of a burst, but not so eagerly that a steady flow allocates each time.
fn release_spare<T>(items: &mut VecDeque<T>) {
    if items.capacity() > 4 * items.len() + 4 {
        items.shrink_to(2 * items.len());
    }
}
