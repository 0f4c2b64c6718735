//! The part of a query that runs at a producer.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use hourglass_model::entry::{Item, Origin, RowMarks, Run};
use hourglass_model::operator::{Provenance, ScanOperator, Urgency, Watermark};
use hourglass_model::revision::Revision;
use hourglass_model::{Epoch, Timestamp, codec};

use super::diagnostics::widen;
use super::partial_result::{Batch, PartialResult, ProgressReport, Section, Slice, State};
use super::progress::{Accepted, Progress};
use super::{Diagnostics, Prepared, has_seen_more, latest_plausible_time, seen_by_either};
use crate::program::{Row, ScanProgram, clamp_time, floor};
use crate::run::{Cells, Projected};

/// A partial result that has grown to this size in memory is sent at once.
const FULL_BYTES: u64 = 512 << 10;
/// About what a section takes beside its rows.
const SECTION_BYTES: u64 = 512;
/// An idle producer is reported no more often than this, however short the windows are.
const MIN_IDLE_REPORT_INTERVAL: i64 = 500_000;

/// What has already been sent to the receiver. It only decides when the next partial result is worth sending.
#[derive(Clone, Default)]
struct Reported {
    latest: Option<i64>,
    seen: Option<u64>,
    has_failed: bool,
    missing: BTreeMap<String, i64>,
}

pub(super) struct Scanner {
    program: Rc<Prepared>,
    reported: Reported,
    progress: Progress,
    /// The partial result being built. Its slices have their parts, but their cells stay in `projected` until it is
    /// encoded.
    partial_result: PartialResult,
    projected: Projected,
    latest: Option<i64>,
    seen: Option<u64>,
    missing: BTreeMap<String, i64>,
    /// Some item belongs to a window that the reported watermark has passed. `has_overdue_items` is for a window that
    /// only the clock has passed, which the root may have closed too, after its maximum wait or a restart here.
    has_late_items: bool,
    has_overdue_items: bool,
}

impl Scanner {
    pub(super) fn new(program: ScanProgram) -> Scanner {
        Scanner::after(Rc::new(Prepared::new(program)), Reported::default(), Progress::default())
    }

    fn after(program: Rc<Prepared>, reported: Reported, progress: Progress) -> Scanner {
        let missing = reported.missing.clone();

        Scanner {
            program,
            reported,
            progress,
            partial_result: PartialResult::default(),
            projected: Projected::default(),
            latest: None,
            seen: None,
            missing,
            has_late_items: false,
            has_overdue_items: false,
        }
    }

    fn has_failed(&self) -> bool {
        self.reported.has_failed || self.partial_result.diagnostics.failure.is_some()
    }

    fn lateness(&self) -> i64 {
        self.program.timing.map_or(0, |timing| timing.lateness)
    }

    /// The start of the earliest window that is still open when a producer's watermark is `time`.
    fn open_from(&self, time: i64) -> i64 {
        let time = time - self.lateness();
        self.program
            .timing
            .and_then(|timing| timing.boundary_step)
            .map_or(time, |boundary_step| floor(time, boundary_step))
    }

    fn delay_at(&self, wall: i64) -> Option<i64> {
        self.progress.delay_at(wall).filter(|_| self.program.timing.is_some_and(|timing| timing.learns_delay))
    }

    fn keep_rows(&mut self, run: &Run, provenance: &Provenance<'_>, rows: Vec<(u64, i64, Row)>) {
        let producer = run.origin.as_ref().map(|origin| &origin.producer);
        let topic = provenance.topic.or(run.origin.as_ref().map(|origin| &origin.topic));
        match self.partial_result.batches.last_mut() {
            _ if rows.is_empty() => {}
            Some(last) if (last.producer.as_ref(), last.topic.as_ref(), last.epoch) == (producer, topic, run.epoch) => {
                last.rows.extend(rows)
            }
            _ => {
                let producer = producer.cloned();
                let topic = topic.cloned();
                self.partial_result.batches.push(Batch { producer, topic, epoch: run.epoch, rows })
            }
        }
    }

    fn take_items(&mut self, run: &Run, provenance: &Provenance<'_>) {
        let program = self.program.clone();
        let origin = run.origin.as_ref().map(|origin| &origin.producer);
        let horizon = latest_plausible_time(provenance);
        let stride = provenance.stride.max(1);
        let mut rows = Vec::new();
        let wall = clamp_time(provenance.wall);
        let late_before = self.reported.latest.map_or(i64::MIN, |latest| self.open_from(latest));
        let overdue_before = self.open_from(wall - self.delay_at(wall).unwrap_or(0));
        let accepted = clamp_time(run.accepted()).saturating_add(provenance.clock_error).min(wall);
        let mut times =
            Accepted::at(if origin.is_some() { wall } else { clamp_time(Timestamp::from_micros(accepted)) });
        let is_wanted = |item: &Item<'_>, diagnostics: &mut Diagnostics| {
            let time = clamp_time(item.time);
            times.add(time, item.time_suspect);
            diagnostics.far_ahead += u64::from(time > horizon && program.timing.is_some());
            if stride == 1 {
                return true;
            }
            widen(&mut diagnostics.sampled, (time, time));
            let is_sampled = is_sampled(item.seq, stride);
            diagnostics.skipped += u64::from(!is_sampled && program.filter_project.summary.is_none());
            is_sampled
        };
        let seen = program.scan(
            (run, provenance),
            self.projected.bytes,
            &mut self.partial_result.diagnostics,
            is_wanted,
            |item, frame| {
                let time = clamp_time(item.time);
                if frame.filter_project(&program.filter_project, time, stride, &mut self.projected) {
                    self.has_late_items |= time < late_before;
                    self.has_overdue_items |= time < overdue_before;
                    rows.extend(self.projected.rows.drain(..).map(|row| (item.seq, time, row)));
                    if let Some(summary) = &program.filter_project.summary {
                        let slice: &mut Slice =
                            self.partial_result.slices.entry(floor(time, summary.width)).or_default();
                        slice.add_part(origin, run.epoch, (item.seq, item.seq), 1);
                    }
                }
            },
        );
        match origin {
            _ if provenance.is_wall_suspect || provenance.follows_query => {}
            None => self.progress.take(&times, program.timing.is_some_and(|timing| timing.learns_delay)),
            Some(_) => self.progress.take_forwarded(&times),
        }
        self.seen = seen_by_either(self.seen, Some(seen));
        self.keep_rows(run, provenance, rows);
    }

    /// Takes rows that a revision may replace, or the rows of a revision.
    fn take_sections(&mut self, run: &Run, origin: &Origin, marks: &RowMarks, provenance: &Provenance<'_>) {
        let program = self.program.clone();
        let mut times = Accepted::at(clamp_time(provenance.wall));
        let origin = Origin { topic: provenance.topic.unwrap_or(&origin.topic).clone(), ..origin.clone() };
        let PartialResult { sections, diagnostics, .. } = &mut self.partial_result;
        let is_wanted = |item: &Item<'_>, _: &mut Diagnostics| {
            times.add(clamp_time(item.time), false);
            !item.payload.is_empty()
        };
        if marks.revision > 0 {
            sections.push(Section::empty(&origin, marks, clamp_time(run.accepted()), run.epoch, 1));
        }
        let folds =
            Vec::from_iter(program.filter_project.summary.iter().flat_map(|it| &it.folds).map(|(fold, _)| *fold));
        let seen = program.scan((run, provenance), self.projected.bytes, diagnostics, is_wanted, |item, frame| {
            let time = clamp_time(item.time);
            let mut projected = Projected::default();
            if !frame.filter_project(&program.filter_project, time, 1, &mut projected) {
                return;
            }
            let is_its_own =
                |it: &Section| (it.time, it.epoch, &it.origin, &it.marks) == (time, run.epoch, &origin, marks);
            if !sections.last().is_some_and(is_its_own) {
                sections.push(Section::empty(&origin, marks, time, run.epoch, item.seq));
                self.projected.bytes += SECTION_BYTES;
            }
            let section = sections.last_mut().expect("a section was just pushed");
            section.seqs.1 = item.seq;
            section.rows.extend(projected.rows.into_iter().map(|row| (item.seq, row)));
            for cells in projected.slices.into_values() {
                section.cells.merge(&folds, cells);
            }
            self.projected.bytes += projected.bytes;
        });
        if !provenance.follows_query {
            self.progress.take_forwarded(&times);
        }
        self.seen = seen_by_either(self.seen, Some(seen).filter(|seen| *seen != 0 || marks.revision == 0));
    }

    /// Carries the marks of another query's rows over to this query's rows.
    fn inherit(&mut self, marks: &RowMarks, time: i64, provenance: &Provenance<'_>) {
        if marks.is_approximate {
            widen(&mut self.partial_result.diagnostics.sampled, (time, time));
        }
        if marks.is_partial {
            widen(&mut self.partial_result.diagnostics.partial, (time, time));
        }
        if !provenance.follows_query && marks.bound.is_none() {
            self.missing.retain(|name, _| marks.missing.contains(name));
        }
        for name in &marks.missing {
            self.missing.entry(name.clone()).or_insert(time);
        }
        // A view's rows mark the end of each window, so the next query need not wait for its lateness.
        if let Some((_, end)) = marks.window.filter(|_| marks.is_last && provenance.advances_watermark) {
            self.latest = self.latest.max(Some(clamp_time(end.min(provenance.wall)) + self.lateness()));
        }
    }
}

impl Section {
    fn empty(origin: &Origin, marks: &RowMarks, time: i64, epoch: Epoch, seq: u64) -> Section {
        let origin = origin.clone();
        let marks = marks.clone();
        Section { origin, marks, time, epoch, seqs: (seq, seq), cells: Cells::default(), rows: Vec::new() }
    }
}

impl ScanOperator for Scanner {
    fn take(&mut self, run: &Run, provenance: &Provenance<'_>) {
        if self.has_failed() {
            return;
        }
        match run.origin.as_ref().zip(run.marks.as_deref().filter(|marks| marks.is_revisable)) {
            Some((origin, marks)) => self.take_sections(run, origin, marks, provenance),
            None => self.take_items(run, provenance),
        }
        self.latest = self.latest.max(self.progress.reached().filter(|_| provenance.advances_watermark));
        if let Some(marks) = &run.marks {
            self.inherit(marks, clamp_time(run.accepted()), provenance);
        }
    }

    fn take_revision(&mut self, revision: &Revision, provenance: &Provenance<'_>) {
        self.has_late_items = true;
        self.take(&revision.to_run(), provenance);
    }

    fn pass(&mut self, horizon: &Watermark) {
        self.latest = self.latest.max(Some(clamp_time(horizon.time) + self.lateness()));
        self.missing = horizon.missing.iter().map(|(name, since)| (name.clone(), clamp_time(*since))).collect();
    }

    fn idle_report_interval(&self, wall: Timestamp) -> Option<Duration> {
        let boundary_step = self.program.timing?.boundary_step?;
        let wall = clamp_time(wall);
        let idle_watermark = wall - self.delay_at(wall).unwrap_or(0) - self.lateness();
        Some(Duration::from_micros(
            (floor(idle_watermark + MIN_IDLE_REPORT_INTERVAL, boundary_step) + boundary_step - idle_watermark)
                .unsigned_abs(),
        ))
    }

    fn urgency(&self) -> Urgency {
        let PartialResult { diagnostics, slices, batches, sections, .. } = &self.partial_result;
        let reported = self.reported.latest;
        let progress = self.program.timing.zip(self.latest).filter(|(_, latest)| Some(*latest) > reported);
        let has_passed = progress.is_some_and(|(timing, latest)| {
            reported.is_none_or(|reported| timing.phase(reported) != timing.phase(latest))
        });
        let has_news =
            has_seen_more(self.seen, self.reported.seen) || !self.missing.keys().eq(self.reported.missing.keys());
        let has_rows = !batches.is_empty() || sections.last().is_some_and(|section| !section.rows.is_empty());
        if diagnostics.failure.is_some() || self.projected.bytes >= FULL_BYTES {
            Urgency::Now
        } else if has_passed || self.has_late_items || has_news || has_rows {
            Urgency::WhenCaughtUp
        } else if self.has_overdue_items {
            Urgency::Soon
        } else if progress.is_some() || !slices.is_empty() || !sections.is_empty() || *diagnostics != Default::default()
        {
            Urgency::Later
        } else {
            Urgency::None
        }
    }

    fn partial_result(&self, idle_at: Option<Timestamp>, grace: Duration) -> Vec<u8> {
        let mut partial_result = self.partial_result.clone();
        for (start, cells) in &self.projected.slices {
            partial_result.slices.entry(*start).or_default().0 = cells.clone();
        }
        // Report every field seen, and not just the new ones: flows that share this partial result may not have shared
        // the last.
        partial_result.diagnostics.seen = self.seen;
        if self.program.timing.is_some() {
            let idle_at = idle_at.map(clamp_time);
            let missing = self.missing.clone();
            let state = idle_at.map_or(State::Active, State::Idle);
            let delay = self.delay_at(idle_at.unwrap_or(0));
            partial_result.reports.push(ProgressReport {
                latest: self.latest,
                state,
                grace: Some(grace),
                delay,
                missing,
                ..ProgressReport::default()
            });
        }
        codec::encode(&partial_result)
    }

    fn successor(&self) -> Box<dyn ScanOperator> {
        let reported = Reported {
            latest: self.reported.latest.max(self.latest),
            seen: seen_by_either(self.seen, self.reported.seen),
            has_failed: self.has_failed(),
            missing: self.missing.clone(),
        };
        Box::new(Scanner::after(self.program.clone(), reported, self.progress))
    }
}

/// Samples one item in `stride` by a hash, so that the sample cannot line up with readings that take turns.
fn is_sampled(seq: u64, stride: u64) -> bool {
    let mixed = seq.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32).is_multiple_of(stride)
}
