//! The part of a query that runs at a producer.

use std::rc::Rc;
use std::time::Duration;

use hourglass_hcdl::Timestamp;
use hourglass_services::codec;
use hourglass_services::compute::{Digester, Provenance, Urgency};
use hourglass_services::entry::{Item, Run};

use super::digest::{Batch, Digest, Slice, State, Word};
use super::{Notes, Prepared, has_seen_more, horizon_of, seen_by_either};
use crate::program::{Row, ScanProgram, floor, in_range};
use crate::run::Sifted;

/// A digest that has grown to this in memory is sent at once.
const FULL_BYTES: u64 = 512 << 10;

/// What its receiver has been told, which decides only when the next digest is worth sending.
#[derive(Clone, Copy, Default)]
struct Told {
    latest: Option<i64>,
    seen: Option<u64>,
    has_failed: bool,
    /// The latest time in any item, whether or not the source vouched for it.
    highest: Option<i64>,
}

pub(super) struct Scanner {
    program: Rc<Prepared>,
    told: Told,
    /// Its slices have their parts, and their cells are in `sifted` until it is sent.
    digest: Digest,
    sifted: Sifted,
    latest: Option<i64>,
    seen: Option<u64>,
    has_late_items: bool,
}

impl Scanner {
    pub(super) fn new(program: ScanProgram) -> Scanner {
        Scanner::after(Rc::new(Prepared::new(program)), Told::default())
    }

    fn after(program: Rc<Prepared>, told: Told) -> Scanner {
        let (digest, sifted) = Default::default();
        Scanner { program, told, digest, sifted, latest: None, seen: None, has_late_items: false }
    }

    fn keep_rows(&mut self, run: &Run, provenance: &Provenance<'_>, rows: Vec<(u64, i64, Row)>) {
        let producer = run.origin.as_ref().map(|origin| origin.producer.clone());
        let topic = provenance.topic.or(run.origin.as_ref().map(|origin| &origin.topic)).cloned();
        match self.digest.batches.last_mut() {
            _ if rows.is_empty() => {}
            Some(last) if (&last.producer, &last.topic, last.epoch) == (&producer, &topic, run.epoch) => {
                last.rows.extend(rows)
            }
            _ => self.digest.batches.push(Batch { producer, topic, epoch: run.epoch, rows }),
        }
    }
}

impl Digester for Scanner {
    fn take(&mut self, run: &Run, provenance: &Provenance<'_>) {
        if self.told.has_failed || self.digest.notes.failure.is_some() {
            return;
        }
        let program = self.program.clone();
        let origin = run.origin.as_ref().map(|origin| &origin.producer);
        let (horizon, stride, mut rows) = (horizon_of(provenance), provenance.stride.max(1), Vec::new());
        let lateness = program.rhythm.map_or(0, |rhythm| rhythm.lateness);
        let mut late_before = self.told.latest.map_or(i64::MIN, |latest| latest - lateness);
        if let Some(beat) = program.rhythm.and_then(|rhythm| rhythm.beat).filter(|_| self.told.latest.is_some()) {
            late_before = floor(late_before, beat);
        }
        let is_wanted = |item: &Item<'_>, notes: &mut Notes| {
            let time = in_range(item.time);
            if time <= horizon {
                self.told.highest = self.told.highest.max(Some(time));
            } else if program.rhythm.is_some() {
                notes.far_ahead += 1;
            }
            if stride == 1 {
                return true;
            }
            notes.note_sampled((time, time));
            let is_drawn = is_drawn(item.seq, stride);
            notes.skipped += u64::from(!is_drawn && program.sift.summary.is_none());
            is_drawn
        };
        let seen =
            program.scan((run, provenance), self.sifted.bytes, &mut self.digest.notes, is_wanted, |item, frame| {
                let time = in_range(item.time);
                if frame.sift(&program.sift, time, stride, &mut self.sifted) {
                    self.has_late_items |= time < late_before;
                    rows.extend(self.sifted.rows.drain(..).map(|row| (item.seq, time, row)));
                    if let Some(summary) = &program.sift.summary {
                        let slice: &mut Slice = self.digest.slices.entry(floor(time, summary.width)).or_default();
                        slice.credit(origin, run.epoch, (item.seq, item.seq), 1);
                    }
                }
            });
        self.latest = self.latest.max(self.told.highest.filter(|_| provenance.vouches));
        self.seen = seen_by_either(self.seen, Some(seen));
        self.keep_rows(run, provenance, rows);
        // The rows of a view say themselves when a window is whole, which spares the next level its lateness.
        let marks = run.marks.as_ref().filter(|marks| marks.is_last && provenance.vouches);
        if let Some((_, end)) = marks.and_then(|marks| marks.window) {
            self.pass(end.min(Timestamp::from_micros(horizon.saturating_sub(lateness))));
        }
    }

    fn pass(&mut self, time: Timestamp) {
        let lateness = self.program.rhythm.map_or(0, |rhythm| rhythm.lateness);
        self.latest = self.latest.max(Some(in_range(time) + lateness));
    }

    fn urgency(&self) -> Urgency {
        let (notes, told) = (&self.digest.notes, self.told.latest);
        let progress = self.program.rhythm.zip(self.latest).filter(|(_, latest)| Some(*latest) > told);
        let has_passed =
            progress.is_some_and(|(rhythm, latest)| told.is_none_or(|told| rhythm.phase(told) != rhythm.phase(latest)));
        let has_new_fields = has_seen_more(self.seen, self.told.seen);
        if notes.failure.is_some() || self.sifted.bytes >= FULL_BYTES {
            Urgency::Now
        } else if has_passed || self.has_late_items || has_new_fields || !self.digest.batches.is_empty() {
            Urgency::WhenCaughtUp
        } else if progress.is_some() || !self.digest.slices.is_empty() || *notes != Default::default() {
            Urgency::Later
        } else {
            Urgency::None
        }
    }

    fn digest(&self, idle_at: Option<Timestamp>, grace: Duration) -> Vec<u8> {
        let mut digest = self.digest.clone();
        for (start, cells) in &self.sifted.slices {
            digest.slices.entry(*start).or_default().0 = cells.clone();
        }
        // Those that share a digest may not have shared the last, so each says all that it saw.
        digest.notes.seen = self.seen;
        if self.program.rhythm.is_some() {
            let state = idle_at.map_or(State::Active, |at| State::Idle(in_range(at)));
            digest.words.push(Word { producer: None, latest: self.latest, state, grace: Some(grace) });
        }
        codec::encode(&digest)
    }

    fn successor(&self) -> Box<dyn Digester> {
        let told = Told {
            latest: self.told.latest.max(self.latest),
            highest: self.told.highest,
            seen: seen_by_either(self.seen, self.told.seen),
            has_failed: self.told.has_failed || self.digest.notes.failure.is_some(),
        };
        Box::new(Scanner::after(self.program.clone(), told))
    }
}

/// One item in `stride`, in no pattern that readings which take turns could fall in with.
fn is_drawn(seq: u64, stride: u64) -> bool {
    let mixed = seq.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32).is_multiple_of(stride)
}
