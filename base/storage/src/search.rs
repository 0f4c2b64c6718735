//! Finds and reads frames in one log.
//!
//! A search skips whole segments by their extents, then runs of frames by the segment's sparse index (`marks`) or by
//! hints, and reads headers only for the rest. Where a search has no way to report an error, it gives the answer that
//! discards nothing.

use std::collections::VecDeque;
use std::io;

use bytes::Bytes;

use super::files::Files;
use super::format::FRAME_HEADER;
use super::log::Log;
use super::records::{Boundary, Extent};
use super::{Frame, Read, Stamp};

/// Two pages: many small frames in one read, and little waste when frames are large.
pub(super) const HEADER_READ_AHEAD: u64 = 8 << 10;
/// More sequential readers of one log than this fall back on marks.
const READERS: usize = 16;
/// A cable or a controller may fail a read once; a sector that fails this often is gone.
pub(super) const READ_TRIES: u8 = 3;

/// A cache of what recent searches and reads found. Correctness does not depend on it.
#[derive(Default)]
pub(super) struct Hints {
    /// The last frame that each reader got.
    readers: VecDeque<Extent>,
    last_found: Option<Boundary>,
    oldest: Option<Extent>,
    /// Where reads are failing, and how often they have.
    failed_reads: VecDeque<(u64, u8)>,
}

#[derive(Clone, Copy)]
enum Target<'a> {
    Position(u64),
    Byte(u64),
    Stamp(&'a dyn Fn(&Stamp) -> bool),
}

impl Target<'_> {
    fn is_past(self, place: Boundary) -> bool {
        match self {
            Target::Position(position) => place.position <= position,
            Target::Byte(byte) => place.byte <= byte,
            Target::Stamp(_) => false,
        }
    }

    fn may_be_in(self, extent: &Extent) -> bool {
        match self {
            Target::Stamp(passes) => passes(&extent.latest),
            _ => !self.is_past(extent.end),
        }
    }
}

/// The frames of one read.
struct Batch {
    frames: Vec<Frame>,
    last: Option<Extent>,
    budget: u64,
    damaged_until: Option<u64>,
}

impl Batch {
    fn wants(&self, frame: &Extent, synced_head: u64) -> bool {
        frame.end.position <= synced_head
            && self.last.is_none_or(|last| last.end == frame.start && frame.bytes() <= self.budget)
    }

    /// Returns whether the frame was intact.
    fn add(&mut self, frame: Extent, body: Option<Bytes>) -> bool {
        let Some(body) = body else {
            self.damaged_until = Some(frame.end.position);
            return false;
        };
        self.frames.push(Frame { first: frame.start.position, span: frame.span(), stamp: frame.latest, body });
        self.budget = self.budget.saturating_sub(frame.bytes());
        self.last = Some(frame);
        true
    }
}

impl Hints {
    fn boundaries(&self) -> impl Iterator<Item = Boundary> {
        self.readers.iter().flat_map(|frame| [frame.start, frame.end]).chain(self.last_found)
    }

    fn move_reader(&mut self, from: u64, to: Extent) {
        let own = self.readers.iter().position(|frame| (frame.start.position..=frame.end.position).contains(&from));
        if own.is_some() || self.readers.len() == READERS {
            self.readers.remove(own.unwrap_or(0));
        }
        self.readers.push_back(to);
    }

    /// Counts a failed read, and says whether to give up on that position.
    fn give_up(&mut self, from: u64) -> bool {
        let own = self.failed_reads.iter().position(|(position, _)| *position == from);
        let tries = own.and_then(|index| self.failed_reads.remove(index)).map_or(1, |(_, tries)| tries + 1);
        self.failed_reads.push_front((from, tries.min(READ_TRIES)));
        self.failed_reads.truncate(u8::MAX.into());
        tries >= READ_TRIES
    }
}

impl Log {
    pub fn read(&mut self, files: &mut Files, from: u64, max_bytes: u64) -> io::Result<Read> {
        let untrimmed = from.max(self.front.base);
        let held = untrimmed.max(self.next_piece(untrimmed).position);
        if held > from {
            return Ok(Read::Freed { until: held });
        }
        if from >= self.synced_head {
            return Ok(Read::End);
        }
        files.bad_pages.clear();
        let Some(first) = self.find(files, Target::Position(from))? else { return Ok(Read::End) };
        let mut batch = Batch { frames: Vec::new(), last: None, budget: max_bytes, damaged_until: None };
        let outcome = self.gather(files, first.start, &mut batch);
        if let Some(last) = batch.last {
            self.hints.move_reader(from, last);
            // The batch can begin before `from` only if the disk gave different bytes to the search and to the read.
            let stale = batch.frames.partition_point(|frame| frame.end() <= from);
            batch.frames.drain(..stale);
        }
        if !batch.frames.is_empty() {
            return Ok(Read::Frames(batch.frames));
        }
        outcome?;
        if files.needs_rewrite && files.unsynced.values().any(|it| (it.from.position..it.to.position).contains(&from)) {
            return Err(io::Error::other("a sync failed, and these frames are yet to be restored from the journal"));
        }
        match files.medium_error(0..u64::MAX) {
            Some(error) if !self.hints.give_up(from) => Err(error),
            _ => {
                let until = batch.damaged_until.filter(|until| *until > from).unwrap_or(first.end.position);
                Ok(Read::Damaged { until: until.min(self.synced_head) })
            }
        }
    }

    fn gather(&mut self, files: &mut Files, from: Boundary, batch: &mut Batch) -> io::Result<()> {
        let skipped = self.segments.partition_point(|segment| segment.extent.end <= from);
        for segment in self.segments.range_mut(skipped..) {
            let read_ahead = batch.budget.saturating_add(FRAME_HEADER);
            let mut walk = segment.walk(files, from.max(segment.extent.start), read_ahead);
            while let Some(step) = walk.step(files)? {
                segment.mark(step.extent, self.front.held);
                if !batch.wants(&step.extent, self.synced_head) || !batch.add(step.extent, walk.body(files, &step)?) {
                    return Ok(());
                }
            }
        }
        for frame in self.waiting.range(self.waiting.partition_point(|frame| frame.extent.end <= from)..) {
            if !batch.wants(&frame.extent, self.synced_head)
                || !batch.add(frame.extent, frame.body.load_checked(files)?)
            {
                break;
            }
        }
        Ok(())
    }

    pub fn bytes_from(&mut self, files: &mut Files, position: u64) -> u64 {
        if position <= self.front.base {
            return self.bytes;
        }
        let known = self.hints.boundaries().find(|place| place.position == position && *place >= self.front.held);
        let place = match known {
            Some(place) => Ok(Some(place)),
            None => self.find(files, Target::Position(position)).map(|frame| frame.map(|frame| frame.start)),
        };
        place.map_or(self.bytes, |place| place.map_or(0, |place| self.bytes_after(place.byte)))
    }

    pub fn position_keeping(&mut self, files: &mut Files, bytes: u64) -> u64 {
        if bytes >= self.bytes {
            return self.front.base;
        }
        let skip_hole =
            |byte, hole: &std::ops::Range<u64>| if byte <= hole.end { byte - (hole.end - hole.start) } else { byte };
        let first_kept = self.holes.iter().rev().fold(self.head.byte - bytes, skip_hole);
        match self.find(files, Target::Byte(first_kept.saturating_sub(1))) {
            Ok(frame) => frame.map_or(self.head, |frame| frame.end).position.max(self.front.base),
            Err(_) => self.front.base,
        }
    }

    pub fn oldest(&mut self, files: &mut Files) -> Option<Stamp> {
        if self.hints.oldest.is_none_or(|frame| frame.start != self.front.held) {
            match self.find(files, Target::Position(self.front.base)) {
                Ok(frame) => self.hints.oldest = frame,
                Err(_) => return self.segments.front().map(|segment| segment.extent.latest),
            }
        }
        self.hints.oldest.map(|frame| frame.latest)
    }

    pub fn stamp_at(&mut self, files: &mut Files, position: u64) -> Option<Stamp> {
        Some(self.find(files, Target::Position(position)).ok()??.latest)
    }

    pub fn seek(&mut self, files: &mut Files, passes: &dyn Fn(&Stamp) -> bool) -> u64 {
        match self.find(files, Target::Stamp(passes)) {
            Ok(frame) => frame.map_or(self.head, |frame| frame.start).position.max(self.front.base),
            Err(_) => self.front.base,
        }
    }

    /// The first held frame that holds the target or lies after it.
    fn find(&mut self, files: &mut Files, target: Target<'_>) -> io::Result<Option<Extent>> {
        let held = self.front.held;
        let skipped = self.segments.partition_point(|segment| target.is_past(segment.extent.end));
        for segment in self.segments.range_mut(skipped..).filter(|segment| target.may_be_in(&segment.extent)) {
            let marked = segment.marks.iter().take_while(|mark| mark.end <= held || !target.may_be_in(mark));
            let hinted = self.hints.boundaries().filter(|place| target.is_past(*place));
            let from = marked.map(|mark| mark.end).chain(hinted).fold(held.max(segment.extent.start), Boundary::max);
            let mut walk = segment.walk(files, from, HEADER_READ_AHEAD);
            while let Some(step) = walk.step(files)? {
                segment.mark(step.extent, held);
                if step.extent.end.position > self.front.base && target.may_be_in(&step.extent) {
                    self.hints.last_found = Some(step.extent.start);
                    return Ok(Some(step.extent));
                }
            }
        }
        let skipped = self.waiting.partition_point(|frame| target.is_past(frame.extent.end));
        Ok(self.waiting.range(skipped..).map(|frame| frame.extent).find(|extent| target.may_be_in(extent)))
    }
}
