//! Watches the run, and ends it once everything has arrived or there is no more time.

use std::time::Duration;

use super::{Board, Part, Progress, Run};
use crate::stage::{Stage, Status};

/// Where readings may have been erased, this long without an arrival means that the rest will not come.
const SILENCE: Duration = Duration::from_secs(15);

impl Run<'_> {
    pub(super) async fn direct(&self, stage: &impl Stage) {
        let (duration, interval) = (self.scenario.duration, self.board().samples.interval);
        let (mut finished, mut judged) = (None, None);
        for index in 0.. {
            let time = interval * index;
            stage.sleep_until(time).await;
            self.note_failures(stage);
            let (carried, mut board) = (stage.carried(), self.board());
            board.samples.note_links(carried);
            let (accepted, deliveries) = (board.record.accepted, board.record.deliveries);
            let progress = Progress { time, accepted, deliveries, providers: board.samples.glance() };

            if time >= duration && !board.unfinished.contains(&true) {
                finished = finished.or(Some(time));
            }
            if finished.is_some_and(|finished| board.is_whole(time, finished, &mut judged)) {
                board.settled = Some(board.record.last_delivery.max(duration));
            } else if time >= duration + self.scenario.settle {
                board.settled = Some(time);
                self.name_what_is_stuck(&mut board);
            }
            let is_over = board.settled.is_some();
            drop(board);
            self.audience.progress(&progress);
            if is_over {
                return;
            }
        }
    }

    fn name_what_is_stuck(&self, board: &mut Board) {
        // What is for a dead provider, or through one, waits for it as for one that is away.
        if board.record.has_deaths() {
            return;
        }
        for (provider, (_, status)) in board.samples.latest.iter().enumerate() {
            if let Some(Status { backlog_items, relayed_items, warnings, .. }) =
                status.as_ref().filter(|it| !is_drained(it))
            {
                let (name, count) = (self.name(provider), backlog_items + relayed_items);
                let warnings = String::from_iter(warnings.iter().map(|warning| format!("; {warning}")));
                board.problems.push(format!("at the end, {count} items still wait at {name}{warnings}"));
            }
        }
        for (part, _) in self.parts.iter().zip(&board.unfinished).filter(|(_, unfinished)| **unfinished) {
            match part {
                Part::Consumer(index) => {
                    let (name, why) = (&self.scenario.circuits[*index].name, board.last_refusals.get(index));
                    board
                        .problems
                        .push(format!("circuit {name} could not be opened: {}", why.map_or("no answer", |it| it)));
                }
                Part::Timeline(_) => board.problems.push("a provider was never started again".to_owned()),
                _ => {}
            }
        }
    }
}

impl Board<'_> {
    /// `judged` keeps the last verdict, with the count of lines that it was for.
    fn is_whole(&self, now: Duration, finished: Duration, judged: &mut Option<(usize, bool, bool)>) -> bool {
        let is_silent = now >= self.record.last_delivery.max(finished) + SILENCE;
        let is_quiet = |(provider, (asked, status)): (usize, &(Duration, Option<Status>))| {
            self.record.is_dead(provider) || *asked > finished && status.as_ref().is_some_and(is_drained)
        };
        if !(self.samples.latest.iter().enumerate().all(is_quiet) || is_silent && self.record.has_deaths()) {
            return false;
        }
        let lines = self.record.lines();
        let (_, is_lost, may_come) = *judged.insert(judged.filter(|(then, ..)| *then == lines).unwrap_or_else(|| {
            let verdict = self.record.judge(&self.town.destinations());
            (lines, verdict.has(|it| it.lost), verdict.has(|it| it.erased + it.reported))
        }));
        !is_lost && (is_silent || !may_come)
    }
}

fn is_drained(status: &Status) -> bool {
    status.backlog_items + status.relayed_items == 0
}
