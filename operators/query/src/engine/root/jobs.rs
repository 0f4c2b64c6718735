//! The root's queue of jobs, and running the first of them.

use std::collections::VecDeque;

use hourglass_model::operator::{Archive, Emission, StepContext};
use hourglass_model::time::Time;
use serde::{Deserialize, Serialize};

use super::limits::memory_budget;
use super::{Root, RowWriter, close_policy, report_failures};
use crate::engine::job::{Job, Task};
use crate::engine::lane::Replays;
use crate::engine::lanes::{LaneId, Lanes};
use crate::engine::marks::report_failure;
use crate::engine::watermarks::Watermarks;
use crate::program::MAX_TIME;
use crate::replay::ChunkReader;
use crate::run::Work;

const HISTORY_GIVEN_UP: &str = "its input has outgrown --max-query-disk; shorten the range, or raise the limit";

/// Identifies a preview of a range: the serial number of the latest input, and the producers that are missing.
type Attempt = (u64, Vec<String>);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Jobs {
    /// The tasks of one lane are adjacent.
    queue: VecDeque<(LaneId, Task)>,
    /// The job for the first task, once it has begun. `began` is when the first job of the same lane began.
    running: Option<Job>,
    began: Option<Time>,
    attempts: u64,
    previewed: Option<Attempt>,
}

impl Jobs {
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn add_replays(&mut self, id: &LaneId, Replays { revise, close, restore }: Replays, lanes: &Lanes) {
        let applied = lanes.get(id).expect("the lane has just been advanced").applied();
        let revisions = revise.into_iter().map(|times| Task::Revise(times, applied));
        let tasks = revisions.chain(close.map(Task::Close)).chain(restore.then_some(Task::Restore));
        self.queue.extend(tasks.map(|task| (id.clone(), task)));
    }

    pub(super) fn has_previewed(&self, attempt: &Attempt) -> bool {
        self.previewed.as_ref() == Some(attempt)
    }

    pub(super) fn add_preview(&mut self, attempt: Attempt) {
        self.attempts += 1;
        self.previewed = Some(attempt);
        self.queue.push_back((None, Task::Preview(self.attempts)));
    }

    pub(super) fn archived(&self) -> impl Iterator<Item = u64> {
        self.running.iter().flat_map(Job::archived)
    }
}

impl Root {
    pub(super) fn run_job(&mut self, moment: StepContext, archive: &mut dyn Archive, out: &mut Vec<Emission>) {
        let (id, task) = self.state.jobs.queue.front().cloned().expect("the queue has a job");
        self.state.jobs.began.get_or_insert(moment.time);
        let Some(mut job) = self.state.jobs.running.take().or_else(|| self.begin_job(&id, task, out)) else {
            return self.end_job(&id, None, moment);
        };
        let Root { program, library, state } = self;
        let (timing, lane) = program.timing.zip(state.lanes.get(&id)).expect("only a timed lane has jobs");
        let mut watermarks = Watermarks::of(program, timing, &state.roster, (id.as_ref(), lane.times().1), moment);
        close_policy(program, &state.scope, state.is_finished, &id, &mut watermarks);
        let budget = match task {
            Task::Restore => memory_budget(moment).saturating_sub(state.lanes.bytes()),
            _ => memory_budget(moment),
        };
        let mut reader = ChunkReader::new(&state.history, archive);
        let mut work = Work::new(&program.nodes, library, moment.memory);
        let row_writer =
            RowWriter::new(program, &state.scope, [&state.sampled, &state.partial]).of_lane(&id, &watermarks);
        match &mut job {
            Job::Rows(job) => job.step(budget, (&mut reader, &mut work), (row_writer, &mut state.numbers), out),
            Job::Restore(restore) => _ = work.run_isolated(|work| restore.step(budget, &mut reader, work)),
        }
        report_failures(&mut work, program, &id, &mut state.partial, out);
        state.type_mismatches += if let Task::Close(_) = task { work.type_mismatches } else { 0 };
        if job.is_done() {
            self.end_job(&id, Some(job), moment)
        } else {
            state.jobs.running = Some(job);
        }
    }

    /// Returns `None` if the lane's state cannot be restored. Rows whose input is no longer in the history are reported
    /// as failed.
    fn begin_job(&self, id: &LaneId, task: Task, out: &mut Vec<Emission>) -> Option<Job> {
        let program = &self.program;
        let lane = self.state.lanes.get(id).expect("a lane stays while it has jobs");
        let first_open = program.first_open_output(lane.closed());
        let of_input = program.outputs_of(lane.times());
        let (mut first, last) = match task {
            Task::Revise(times, _) => times,
            Task::Close(limit) => (first_open.max(of_input.0), limit.min(of_input.1)),
            Task::Preview(_) => (first_open.max(of_input.0), of_input.1),
            Task::Restore => (first_open, MAX_TIME),
        };
        if program.inputs_of((first, MAX_TIME)).0 < lane.floor() {
            let last_lost = program.outputs_of((lane.floor() - 1, lane.floor() - 1)).1;
            match task {
                Task::Restore => return None,
                Task::Preview(_) => {}
                _ if first > last => {}
                _ => {
                    let (start, last_input) = program.inputs_of((first, last_lost.min(last)));
                    report_failure(out, id.as_ref(), (start, last_input + 1), HISTORY_GIVEN_UP);
                }
            }
            first = last_lost + 1;
        }
        Some(Job::new(task, program, &self.state.history, id, lane.closed(), (first, last)))
    }

    fn end_job(&mut self, id: &LaneId, job: Option<Job>, moment: StepContext) {
        let Root { program, state, .. } = self;
        let (_, task) = state.jobs.queue.pop_front().expect("the queue has a job");
        let is_last = state.jobs.queue.front().is_none_or(|(next, _)| next != id);
        let began = state.jobs.began.take_if(|_| is_last).filter(|_| !matches!(task, Task::Preview(_)));
        state.lanes.change_known(id, |lane| {
            match (task, job) {
                (Task::Close(limit), Some(_)) => lane.untimed().close_through(limit),
                (_, Some(Job::Restore(restore))) => {
                    if let Some(it) = restore.into_pipeline() {
                        lane.restore(it, program);
                    }
                }
                _ => {}
            }
            if let Some(began) = began {
                lane.end_replays(state.history.serial(), began, moment.time);
            }
        });
        state.dirty.insert(id.clone());
        state.expiry.note_change(moment.time);
        state.is_busy = true;
    }
}
