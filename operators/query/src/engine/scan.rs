//! The part of a query that runs at a producer.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use hourglass_model::entry::{Item, Origin, RowMarks, Run};
use hourglass_model::operator::{Digester, Horizon, Provenance, Urgency};
use hourglass_model::revision::Revision;
use hourglass_model::{Epoch, Timestamp, codec};

use super::digest::{Batch, Digest, Section, Slice, State, Word};
use super::notes::widen;
use super::progress::{Accepted, Progress};
use super::{Notes, Prepared, has_seen_more, horizon_of, seen_by_either};
use crate::program::{Row, ScanProgram, floor, in_range};
use crate::run::{Cells, Sifted};

/// A digest that has grown to this in memory is sent at once.
const FULL_BYTES: u64 = 512 << 10;
/// About what a section takes beside its rows.
const SECTION_BYTES: u64 = 512;
/// A silent producer is vouched for no more often than this, however short the windows are.
const LEAST_VOUCH_INTERVAL: i64 = 500_000;

/// What its receiver has been told, which decides only when the next digest is worth sending.
#[derive(Clone, Default)]
struct Told {
    latest: Option<i64>,
    seen: Option<u64>,
    has_failed: bool,
    missing: BTreeMap<String, i64>,
}

pub(super) struct Scanner {
    program: Rc<Prepared>,
    told: Told,
    progress: Progress,
    /// Its slices have their parts, and their cells are in `sifted` until it is sent.
    digest: Digest,
    sifted: Sifted,
    latest: Option<i64>,
    seen: Option<u64>,
    missing: BTreeMap<String, i64>,
    /// It has an item for a window that it has said it has passed, or for one that only the clock has passed. The root
    /// may have closed that too, after a wait or a restart here.
    has_late_items: bool,
    has_overdue_items: bool,
}

impl Scanner {
    pub(super) fn new(program: ScanProgram) -> Scanner {
        Scanner::after(Rc::new(Prepared::new(program)), Told::default(), Progress::default())
    }

    fn after(program: Rc<Prepared>, told: Told, progress: Progress) -> Scanner {
        let ((digest, sifted, has_late_items, has_overdue_items), missing) = (Default::default(), told.missing.clone());
        let (latest, seen) = (None, None);
        Scanner { program, told, progress, digest, sifted, latest, seen, missing, has_late_items, has_overdue_items }
    }

    fn has_failed(&self) -> bool {
        self.told.has_failed || self.digest.notes.failure.is_some()
    }

    fn lateness(&self) -> i64 {
        self.program.rhythm.map_or(0, |rhythm| rhythm.lateness)
    }

    /// The start of the earliest window that is still open when a producer has come to `time`.
    fn open_from(&self, time: i64) -> i64 {
        let time = time - self.lateness();
        self.program.rhythm.and_then(|rhythm| rhythm.beat).map_or(time, |beat| floor(time, beat))
    }

    fn delay_at(&self, wall: i64) -> Option<i64> {
        self.progress.delay_at(wall).filter(|_| self.program.rhythm.is_some_and(|rhythm| rhythm.learns_delay))
    }

    fn keep_rows(&mut self, run: &Run, provenance: &Provenance<'_>, rows: Vec<(u64, i64, Row)>) {
        let producer = run.origin.as_ref().map(|origin| &origin.producer);
        let topic = provenance.topic.or(run.origin.as_ref().map(|origin| &origin.topic));
        match self.digest.batches.last_mut() {
            _ if rows.is_empty() => {}
            Some(last) if (last.producer.as_ref(), last.topic.as_ref(), last.epoch) == (producer, topic, run.epoch) => {
                last.rows.extend(rows)
            }
            _ => {
                let (producer, topic) = (producer.cloned(), topic.cloned());
                self.digest.batches.push(Batch { producer, topic, epoch: run.epoch, rows })
            }
        }
    }

    fn take_items(&mut self, run: &Run, provenance: &Provenance<'_>) {
        let program = self.program.clone();
        let origin = run.origin.as_ref().map(|origin| &origin.producer);
        let (horizon, stride, mut rows) = (horizon_of(provenance), provenance.stride.max(1), Vec::new());
        let wall = in_range(provenance.wall);
        let late_before = self.told.latest.map_or(i64::MIN, |latest| self.open_from(latest));
        let overdue_before = self.open_from(wall - self.delay_at(wall).unwrap_or(0));
        let accepted = in_range(run.accepted()).saturating_add(provenance.clock_error).min(wall);
        let mut times = Accepted::at(if origin.is_some() { wall } else { in_range(Timestamp::from_micros(accepted)) });
        let is_wanted = |item: &Item<'_>, notes: &mut Notes| {
            let time = in_range(item.time);
            times.add(time, item.time_suspect);
            notes.far_ahead += u64::from(time > horizon && program.rhythm.is_some());
            if stride == 1 {
                return true;
            }
            widen(&mut notes.sampled, (time, time));
            let is_drawn = is_drawn(item.seq, stride);
            notes.skipped += u64::from(!is_drawn && program.sift.summary.is_none());
            is_drawn
        };
        let seen =
            program.scan((run, provenance), self.sifted.bytes, &mut self.digest.notes, is_wanted, |item, frame| {
                let time = in_range(item.time);
                if frame.sift(&program.sift, time, stride, &mut self.sifted) {
                    self.has_late_items |= time < late_before;
                    self.has_overdue_items |= time < overdue_before;
                    rows.extend(self.sifted.rows.drain(..).map(|row| (item.seq, time, row)));
                    if let Some(summary) = &program.sift.summary {
                        let slice: &mut Slice = self.digest.slices.entry(floor(time, summary.width)).or_default();
                        slice.credit(origin, run.epoch, (item.seq, item.seq), 1);
                    }
                }
            });
        match origin {
            _ if provenance.is_wall_suspect || provenance.follows_query => {}
            None => self.progress.take(&times, program.rhythm.is_some_and(|rhythm| rhythm.learns_delay)),
            Some(_) => self.progress.take_forwarded(&times),
        }
        self.seen = seen_by_either(self.seen, Some(seen));
        self.keep_rows(run, provenance, rows);
    }

    /// Takes rows that a revision may replace, or the rows of one.
    fn take_sections(&mut self, run: &Run, origin: &Origin, marks: &RowMarks, provenance: &Provenance<'_>) {
        let (program, mut times) = (self.program.clone(), Accepted::at(in_range(provenance.wall)));
        let origin = Origin { topic: provenance.topic.unwrap_or(&origin.topic).clone(), ..origin.clone() };
        let Digest { sections, notes, .. } = &mut self.digest;
        let is_wanted = |item: &Item<'_>, _: &mut Notes| {
            times.add(in_range(item.time), false);
            !item.payload.is_empty()
        };
        if marks.revision > 0 {
            sections.push(Section::empty(&origin, marks, in_range(run.accepted()), run.epoch, 1));
        }
        let folds = Vec::from_iter(program.sift.summary.iter().flat_map(|it| &it.folds).map(|(fold, _)| *fold));
        let seen = program.scan((run, provenance), self.sifted.bytes, notes, is_wanted, |item, frame| {
            let (time, mut sifted) = (in_range(item.time), Sifted::default());
            if !frame.sift(&program.sift, time, 1, &mut sifted) {
                return;
            }
            let is_its_own =
                |it: &Section| (it.time, it.epoch, &it.origin, &it.marks) == (time, run.epoch, &origin, marks);
            if !sections.last().is_some_and(is_its_own) {
                sections.push(Section::empty(&origin, marks, time, run.epoch, item.seq));
                self.sifted.bytes += SECTION_BYTES;
            }
            let section = sections.last_mut().expect("it was just made");
            section.seqs.1 = item.seq;
            section.rows.extend(sifted.rows.into_iter().map(|row| (item.seq, row)));
            sifted.slices.into_values().for_each(|cells| _ = section.cells.merge(&folds, cells));
            self.sifted.bytes += sifted.bytes;
        });
        if !provenance.follows_query {
            self.progress.take_forwarded(&times);
        }
        self.seen = seen_by_either(self.seen, Some(seen).filter(|seen| *seen != 0 || marks.revision == 0));
    }

    /// What another query says of its rows holds of ours too.
    fn inherit(&mut self, marks: &RowMarks, time: i64, provenance: &Provenance<'_>) {
        if marks.is_approximate {
            widen(&mut self.digest.notes.sampled, (time, time));
        }
        if marks.is_partial {
            widen(&mut self.digest.notes.partial, (time, time));
        }
        if !provenance.follows_query && marks.bound.is_none() {
            self.missing.retain(|name, _| marks.missing.contains(name));
        }
        marks.missing.iter().for_each(|name| _ = self.missing.entry(name.clone()).or_insert(time));
        // The rows of a view say themselves when a window is whole, which spares the next level its lateness.
        if let Some((_, end)) = marks.window.filter(|_| marks.is_last && provenance.vouches) {
            self.latest = self.latest.max(Some(in_range(end.min(provenance.wall)) + self.lateness()));
        }
    }
}

impl Section {
    fn empty(origin: &Origin, marks: &RowMarks, time: i64, epoch: Epoch, seq: u64) -> Section {
        let (origin, marks) = (origin.clone(), marks.clone());
        Section { origin, marks, time, epoch, seqs: (seq, seq), cells: Cells::default(), rows: Vec::new() }
    }
}

impl Digester for Scanner {
    fn take(&mut self, run: &Run, provenance: &Provenance<'_>) {
        if self.has_failed() {
            return;
        }
        match run.origin.as_ref().zip(run.marks.as_deref().filter(|marks| marks.is_revisable)) {
            Some((origin, marks)) => self.take_sections(run, origin, marks, provenance),
            None => self.take_items(run, provenance),
        }
        self.latest = self.latest.max(self.progress.reached().filter(|_| provenance.vouches));
        run.marks.iter().for_each(|marks| self.inherit(marks, in_range(run.accepted()), provenance));
    }

    fn take_revision(&mut self, revision: &Revision, provenance: &Provenance<'_>) {
        self.has_late_items = true;
        self.take(&revision.to_run(), provenance);
    }

    fn pass(&mut self, horizon: &Horizon) {
        self.latest = self.latest.max(Some(in_range(horizon.time) + self.lateness()));
        self.missing = horizon.missing.iter().map(|(name, since)| (name.clone(), in_range(*since))).collect();
    }

    fn vouch_interval(&self, wall: Timestamp) -> Option<Duration> {
        let (beat, wall) = (self.program.rhythm?.beat?, in_range(wall));
        let vouched = wall - self.delay_at(wall).unwrap_or(0) - self.lateness();
        Some(Duration::from_micros((floor(vouched + LEAST_VOUCH_INTERVAL, beat) + beat - vouched).unsigned_abs()))
    }

    fn urgency(&self) -> Urgency {
        let (Digest { notes, slices, batches, sections, .. }, told) = (&self.digest, self.told.latest);
        let progress = self.program.rhythm.zip(self.latest).filter(|(_, latest)| Some(*latest) > told);
        let has_passed =
            progress.is_some_and(|(rhythm, latest)| told.is_none_or(|told| rhythm.phase(told) != rhythm.phase(latest)));
        let has_news = has_seen_more(self.seen, self.told.seen) || !self.missing.keys().eq(self.told.missing.keys());
        let has_rows = !batches.is_empty() || sections.last().is_some_and(|section| !section.rows.is_empty());
        if notes.failure.is_some() || self.sifted.bytes >= FULL_BYTES {
            Urgency::Now
        } else if has_passed || self.has_late_items || has_news || has_rows {
            Urgency::WhenCaughtUp
        } else if self.has_overdue_items {
            Urgency::Soon
        } else if progress.is_some() || !slices.is_empty() || !sections.is_empty() || *notes != Default::default() {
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
            let (idle_at, missing) = (idle_at.map(in_range), self.missing.clone());
            let (state, delay) = (idle_at.map_or(State::Active, State::Idle), self.delay_at(idle_at.unwrap_or(0)));
            digest.words.push(Word {
                latest: self.latest,
                state,
                grace: Some(grace),
                delay,
                missing,
                ..Word::default()
            });
        }
        codec::encode(&digest)
    }

    fn successor(&self) -> Box<dyn Digester> {
        let told = Told {
            latest: self.told.latest.max(self.latest),
            seen: seen_by_either(self.seen, self.told.seen),
            has_failed: self.has_failed(),
            missing: self.missing.clone(),
        };
        Box::new(Scanner::after(self.program.clone(), told, self.progress))
    }
}

/// One item in `stride`, in no pattern that readings which take turns could fall in with.
fn is_drawn(seq: u64, stride: u64) -> bool {
    let mixed = seq.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32).is_multiple_of(stride)
}
