//! What storage should hold, kept the obvious way.

use std::collections::{BTreeMap, VecDeque};

use super::*;

#[derive(Clone, Default)]
pub struct Model {
    pub values: BTreeMap<Vec<u8>, Vec<u8>>,
    pub logs: BTreeMap<LogId, ModelLog>,
}

#[derive(Clone, Default)]
pub struct ModelLog {
    pub base: u64,
    pub head: u64,
    pub frames: VecDeque<Frame>,
    pub lineage: Vec<EpochStart>,
    pub discarded: Option<Stamp>,
}

pub fn end(frame: &Frame) -> u64 {
    frame.first + u64::from(frame.span)
}

pub fn size<'a>(frames: impl IntoIterator<Item = &'a Frame>) -> u64 {
    frames.into_iter().map(|frame| format::FRAME_HEADER + frame.body.len() as u64).sum()
}

impl Model {
    /// Compares everything but the frames themselves.
    pub fn describes(&self, storage: &Storage) -> bool {
        storage.scan(b"").eq(self.values.iter().map(|(key, value)| (&key[..], &value[..])))
            && storage.logs.iter().map(|(id, _)| id).eq(self.logs.keys().copied())
            && storage.total_bytes() == size(self.logs.values().flat_map(|log| &log.frames))
            && self.logs.iter().all(|(&id, log)| {
                (storage.base(id), storage.head(id), storage.bytes(id)) == (log.base, log.head, size(&log.frames))
                    && storage.lineage(id) == log.lineage
                    && storage.discarded(id) == log.discarded
            })
    }
}

impl ModelLog {
    pub fn trim(&mut self, before: u64) {
        if before > self.base {
            self.base = before;
            self.discard(|frame| frame.first < before);
            self.frames.retain(|frame| end(frame) > before);
        }
    }

    pub fn discard(&mut self, lost: impl Fn(&Frame) -> bool) {
        let stamps = self.frames.iter().filter(|frame| lost(frame)).map(|frame| frame.stamp);
        self.discarded = stamps.chain(self.discarded).reduce(Stamp::latest);
    }

    pub fn read(&self, from: u64, max_bytes: u64, synced_head: u64) -> Read {
        let untrimmed = from.max(self.base);
        let mut rest = self.frames.iter().skip_while(|frame| end(frame) <= untrimmed).peekable();
        let until = untrimmed.max(rest.peek().map_or(self.head, |frame| frame.first));
        if until > from {
            return Read::Freed { until };
        }
        let mut frames: Vec<Frame> = Vec::new();
        for frame in rest.take_while(|frame| end(frame) <= synced_head) {
            if frames.last().is_some_and(|last| end(last) != frame.first || size(&frames) + size([frame]) > max_bytes) {
                break;
            }
            frames.push(frame.clone());
        }
        if frames.is_empty() { Read::End } else { Read::Frames(frames) }
    }

    pub fn bytes_from(&self, position: u64) -> u64 {
        size(self.frames.iter().filter(|frame| end(frame) > position))
    }

    pub fn position_keeping(&self, bytes: u64) -> u64 {
        let mut boundaries = [self.base].into_iter().chain(self.frames.iter().map(end));
        boundaries.find(|position| self.bytes_from(*position) <= bytes).unwrap()
    }

    pub fn seek(&self, passes: &dyn Fn(&Stamp) -> bool) -> u64 {
        self.frames.iter().find(|frame| passes(&frame.stamp)).map_or(self.head, |frame| frame.first.max(self.base))
    }
}
