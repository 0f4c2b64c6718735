//! Work that the root does by replaying its history: revisions, the rows of a spilled lane, and restoring such a lane's
//! state.
//!
//! A revision compares two replays, one without the deferred input and one with it, so only a window whose rows differ
//! is revised. The root takes no input while it has a job.

use std::collections::BTreeMap;
use std::sync::Arc;

use hourglass_model::Timestamp;
use hourglass_model::entry::RowMarks;
use hourglass_model::operator::{Emission, Row};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::lanes::LaneId;
use super::marks::{Finality, RowWriter, report_failure, revised};
use super::write_row;
use crate::history::History;
use crate::program::{IMMEDIATE, RootProgram, Times};
use crate::replay::{ChunkReader, Replay, Restore};
use crate::run::{Output, Work};

/// A revision must fit in one line of output and in one message.
const MAX_REVISION_BYTES: usize = 16 << 20;
const TOO_LARGE: &str = "late readings have changed its rows, and a revision holds at most 16 MiB; ask for it again";
/// Past this many revised windows, their counters are dropped, and all windows continue from the highest revision
/// number.
const MAX_NUMBERED: usize = 16 << 10;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Task {
    /// Revise the rows at these times, whose input was deferred after this serial number.
    Revise(Times, u64),
    /// Emit the rows that are due up to this watermark.
    Close(i64),
    /// Emit all rows as provisional, with this attempt number.
    Preview(u64),
    Restore,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Job {
    Rows(Box<RowsJob>),
    Restore(Restore),
}

#[derive(Serialize, Deserialize)]
pub(super) struct RowsJob {
    task: Task,
    /// The rows that were due up to this watermark have already been emitted.
    closed: i64,
    new: Replay,
    old: Option<Replay>,
    /// Keyed by the time of the rows, and their window.
    compared: BTreeMap<(i64, Option<(i64, i64)>), Comparison>,
}

#[derive(Default, Serialize, Deserialize)]
struct Comparison {
    /// The hashes of the old rows. `new` has those of the new rows.
    old: Vec<u64>,
    new: Vec<u64>,
    /// The new rows, as far as they fit in a revision.
    rows: Vec<String>,
    bytes: usize,
    #[serde(rename = "needs")]
    needed_watermark: i64,
}

/// How often each window has been revised.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct RevisionNumbers {
    /// Keyed by the time of the window's rows, and its lane.
    windows: BTreeMap<(i64, LaneId), u64>,
    base: u64,
}

impl RevisionNumbers {
    fn next(&mut self, time: i64, lane: LaneId) -> u64 {
        if self.windows.len() >= MAX_NUMBERED {
            self.base = std::mem::take(&mut self.windows).into_values().fold(self.base, u64::max);
        }
        *self.windows.entry((time, lane)).and_modify(|number| *number += 1).or_insert(self.base + 1)
    }

    pub(super) fn forget_before(&mut self, time: i64) {
        self.windows = self.windows.split_off(&(time, None));
    }
}

impl Job {
    /// `outputs` is the range of times of the rows to compute.
    pub(super) fn new(
        task: Task,
        program: &RootProgram,
        history: &History,
        lane: &LaneId,
        closed: i64,
        outputs: Times,
    ) -> Job {
        let replay = |as_of, limit| Replay::new(program, history, (lane.clone(), as_of), outputs, limit);
        let (new, old) = match task {
            Task::Revise(_, applied) => (replay(None, closed), Some(replay(Some(applied), closed))),
            // A join's rows do not show whether they waited for a window below the join, so a second replay finds those
            // already emitted.
            Task::Close(limit) if program.joins_timed_rows() => (replay(None, limit), Some(replay(None, closed))),
            Task::Close(limit) => (replay(None, limit), None),
            Task::Preview(_) => (replay(None, i64::MAX), None),
            Task::Restore => return Job::Restore(Restore::new(program, history, lane.clone(), closed)),
        };
        Job::Rows(Box::new(RowsJob { task, closed, new, old, compared: BTreeMap::new() }))
    }

    pub(super) fn is_done(&self) -> bool {
        match self {
            Job::Rows(job) => job.replays().all(Replay::is_done),
            Job::Restore(restore) => restore.is_done(),
        }
    }

    pub(super) fn archived(&self) -> Vec<u64> {
        match self {
            Job::Rows(job) => job.replays().flat_map(Replay::archived).collect(),
            Job::Restore(_) => Vec::new(),
        }
    }
}

impl RowsJob {
    fn replays(&self) -> impl Iterator<Item = &Replay> {
        self.old.iter().chain([&self.new])
    }

    /// Does a bounded amount of the job. Failures are left in `work`.
    pub(super) fn step(
        &mut self,
        budget: u64,
        (reader, work): (&mut ChunkReader<'_>, &mut Work<'_>),
        (row_writer, numbers): (RowWriter<'_>, &mut RevisionNumbers),
        out: &mut Vec<Emission>,
    ) {
        let program = row_writer.program;
        let budget = if self.old.is_some() { budget / 2 } else { budget };
        let new_before = self.new.complete_before(program);
        if let Some(old) = self.old.as_mut().filter(|old| !old.is_done() && old.complete_before(program) <= new_before)
        {
            for output in work.run_isolated(|work| old.step(program, budget, reader, work)) {
                let hash = xxh3_64(&write_row(&program.headings, &output.row));
                self.comparison_of(&output).old.push(hash);
            }
        } else {
            self.new.step(program, budget, reader, work);
            let given = Vec::from_iter(work.outputs.extract_if(.., |output| output.needed_watermark <= self.closed));
            for output in given.iter().filter(|_| self.old.is_some()).collect::<Vec<_>>() {
                self.comparison_of(output).add_new(write_row(&program.headings, &output.row));
            }
            let finality =
                if let Task::Preview(attempt) = self.task { Finality::Stalled(attempt) } else { Finality::Final };
            row_writer.write(&mut work.outputs, finality, None, out);
        }
        let complete = self.replays().map(|replay| replay.complete_before(program)).min();
        while let Some(first) = self.compared.first_entry().filter(|first| Some(first.key().0) < complete) {
            let ((time, window), mut comparison) = first.remove_entry();
            if comparison.needed_watermark == IMMEDIATE && program.joins_timed_rows() {
                // The row may rest on a window that some producer is missing from.
                comparison.needed_watermark = (time + program.longest_wait()).min(self.new.limit());
            }
            comparison.report(time, window, row_writer, numbers, out);
        }
    }

    fn comparison_of(&mut self, output: &Output) -> &mut Comparison {
        let comparison = self.compared.entry((output.time, output.window));
        let comparison =
            comparison.or_insert_with(|| Comparison { needed_watermark: IMMEDIATE, ..Comparison::default() });
        comparison.needed_watermark = comparison.needed_watermark.max(output.needed_watermark);
        comparison
    }
}

impl Comparison {
    fn add_new(&mut self, json: Vec<u8>) {
        self.new.push(xxh3_64(&json));
        self.bytes += json.len() + 1;
        if self.bytes <= MAX_REVISION_BYTES {
            self.rows.push(String::from_utf8(json).expect("a row is written as text"));
        }
    }

    fn report(
        self,
        time: i64,
        window: Option<(i64, i64)>,
        row_writer: RowWriter<'_>,
        numbers: &mut RevisionNumbers,
        out: &mut Vec<Emission>,
    ) {
        let mut unmatched: BTreeMap<u64, usize> = BTreeMap::new();
        for hash in &self.old {
            *unmatched.entry(*hash).or_default() += 1;
        }
        let mut is_added =
            |hash: &u64| unmatched.get_mut(hash).filter(|count| **count > 0).map(|count| *count -= 1).is_none();
        let added = Vec::from_iter((0..self.new.len()).filter(|at| is_added(&self.new[*at])));
        let has_lost_rows = self.new.len() - added.len() < self.old.len();
        if added.is_empty() && !has_lost_rows {
            return;
        }
        let marks = row_writer.marks(time, window, self.needed_watermark, Finality::Final);
        let span = window.unwrap_or((time, time + 1));
        if self.bytes > MAX_REVISION_BYTES {
            report_failure(out, row_writer.producer, span, TOO_LARGE);
        } else if window.is_none() && !has_lost_rows {
            // A late reading that only adds events withdraws nothing, so the new rows are emitted as they are.
            let marks = Arc::new(marks);
            let time = Timestamp::from_micros(time);
            let row =
                |at: usize| Row { json: self.rows[at].clone().into_bytes(), time, marks: marks.clone(), item: None };
            out.extend(added.into_iter().map(|at| Emission::Row(row(at))));
        } else {
            let window = Some((Timestamp::from_micros(span.0), Timestamp::from_micros(span.1)));
            let revision = numbers.next(time, row_writer.producer.cloned());
            out.push(revised(None, RowMarks { window, revision, is_provisional: false, ..marks }, self.rows));
        }
    }
}
