//! Watches the run, and ends it once everything has arrived or there is no more time.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Progress, Run, Shared, Task, pause};
use crate::backend::{Backend, Status};

/// Where readings may have been erased, this long without an arrival means that the rest will not come.
const SILENCE: Duration = Duration::from_secs(15);
const LONGEST_TRANSIT: Duration = Duration::from_secs(5);
const BUSY_SAMPLES_PER_VERDICT: u32 = 8;

/// The last verdict: the number of lines that it covered, whether any reading is lost, and whether any more may come.
type Judged = Option<(usize, bool, bool)>;

impl Run<'_> {
    pub(super) async fn supervise(&self, backend: &impl Backend) {
        let duration = self.scenario.duration;
        let interval = self.shared().samples.interval;
        let mut finished = None::<Duration>;
        let mut judged = None;
        let mut lines = 0;
        for index in 0.. {
            let time = interval * index;
            backend.sleep_until(time).await;
            self.note_failures(backend);
            let unanswered = std::mem::take(&mut self.shared().unanswered_hosts);
            for (circuit, host) in unanswered {
                self.ask_for_module_at(circuit, host, backend).await;
            }
            let is_late = time >= duration + self.scenario.settle;
            if is_late || finished.is_some_and(|finished| finished + interval == time) {
                for dead in (0..self.scenario.providers.len()).filter(|id| self.shared().record.is_dead(*id)) {
                    self.note_modules_at(dead, backend).await;
                }
            }
            let (progress, has_arrived) = {
                let carried = backend.carried();
                let mut shared = self.shared();
                shared.samples.note_links(carried);
                finished = finished.or(Some(time)).filter(|_| time >= duration && !shared.unfinished.contains(&true));
                let accepted = shared.record.accepted;
                let deliveries = shared.record.deliveries;
                // A verdict reruns every module and query, so it is seldom computed while lines keep coming.
                let is_quiet = shared.record.lines() == lines;
                lines = shared.record.lines();
                let is_due = is_quiet || is_late || index % BUSY_SAMPLES_PER_VERDICT == 0;
                let has_arrived =
                    finished.is_some_and(|it| it < time && is_due && shared.has_all_arrived(time, it, &mut judged));
                (Progress { time, accepted, deliveries, providers: shared.samples.latest() }, has_arrived)
            };
            self.listener.progress(&progress);
            if !has_arrived && !is_late {
                continue;
            }
            let mut backlogs = self.backlogs(backend, Duration::ZERO).await;
            if is_late {
                // A query's watermarks keep coming, so at any one moment some provider may have one in flight. But a
                // provider that has an item which is stuck is never seen without a backlog.
                while !backlogs.is_empty() && backend.now() < time + LONGEST_TRANSIT {
                    pause(backend).await;
                    let present = self.backlogs(backend, Duration::ZERO).await;
                    backlogs.retain(|provider, _| present.contains_key(provider));
                }
                if !backlogs.is_empty() {
                    let old = self.backlogs(backend, LONGEST_TRANSIT).await;
                    backlogs = old.into_iter().filter(|(provider, _)| backlogs.contains_key(provider)).collect();
                }
            }
            let mut stuck = Vec::from_iter(backlogs.into_values());
            if is_late {
                stuck.extend(self.blocked_producers(backend).await);
            }
            if stuck.is_empty() && !self.shared().unfinished.contains(&true) || is_late {
                let mut shared = self.shared();
                shared.settled = Some(if has_arrived { shared.record.last_delivery.max(duration) } else { time });
                stuck.extend(self.unfinished_problems(&shared));
                return shared.problems.append(&mut stuck);
            }
        }
    }

    /// Describes each backlog in which an item has waited for at least `least_wait`, or that has a count but no age.
    async fn backlogs(&self, backend: &impl Backend, least_wait: Duration) -> BTreeMap<usize, String> {
        let mut stuck = BTreeMap::new();
        if (0..self.scenario.circuits.len()).any(|circuit| self.shared().record.needs_dead_provider(circuit)) {
            return stuck;
        }
        for provider in 0..self.scenario.providers.len() {
            let Ok(Status { backlog_items, relayed_items, longest_wait, warnings, .. }) =
                backend.status(provider).await
            else {
                continue;
            };
            if let count @ 1.. = backlog_items + relayed_items
                && (longest_wait >= least_wait.as_secs_f64() || longest_wait == 0.0)
            {
                let why = warnings.last().map_or("it may need more bandwidth, or a longer `settle`", |it| it);
                stuck.insert(
                    provider,
                    format!("at the end, {count} items still wait at {}; {why}", self.name(provider)),
                );
            }
        }
        stuck
    }

    /// Describes each producer that is still refused for lack of room, though its provider holds no unclaimed readings.
    async fn blocked_producers(&self, backend: &impl Backend) -> Vec<String> {
        let mut blocked = Vec::new();
        for (task, kind) in self.tasks.iter().enumerate() {
            let Task::Producer(index) = *kind else { continue };
            let offer = &self.scenario.producers[index].offer;
            let has_no_unclaimed = backend.status(offer.provider).await.is_ok_and(|status| status.unclaimed_items == 0);
            let shared = self.shared();
            if let Some((_, why)) = shared.first_full_refusals.get(&index)
                && shared.unfinished[task]
                && has_no_unclaimed
                && !shared.record.may_hold_items_for_lost_circuit(offer.provider)
            {
                let producer = self.scenario.endpoint(offer);
                blocked.push(format!("{producer} is still refused at the end; at first, {why}"));
            }
        }
        blocked
    }

    fn unfinished_problems(&self, shared: &Shared) -> Vec<String> {
        let tasks = self.tasks.iter().zip(&shared.unfinished).filter(|(_, unfinished)| **unfinished);
        let problems = tasks.filter_map(|(task, _)| match *task {
            Task::Consumer(index) if !shared.record.needs_dead_provider(index) => {
                let name = &self.scenario.circuits[index].name;
                Some(match shared.last_refusals.get(&index) {
                    Some(why) => format!("circuit {name} could not be opened: {why}"),
                    None => format!("circuit {name} was never opened, or never completed"),
                })
            }
            Task::Timeline(_) => Some("a provider was never started again".to_owned()),
            _ => None,
        });
        problems.collect()
    }
}

impl Shared<'_> {
    fn has_all_arrived(&self, now: Duration, finished: Duration, judged: &mut Judged) -> bool {
        let lines = self.record.lines();
        let (_, is_lost, may_come) = *judged.insert(judged.filter(|(then, ..)| *then == lines).unwrap_or_else(|| {
            let verdict = self.record.judge(&self.town.destinations());
            let is_unplaced = self.town.destinations().contains(&None);
            // A query's row that looks wrong may yet be revised.
            (lines, verdict.has(|it| it.lost + it.altered), is_unplaced || verdict.has(|it| it.erased + it.reported))
        }));
        !is_lost && (!may_come || now >= self.record.last_delivery.max(finished) + SILENCE)
    }
}
