//! An application that reads one circuit, acknowledges what it has, and comes back after any fault.

use hourglass_client::Line;

use super::{Run, pause};
use crate::ledger::Event;
use crate::scenario::Circuit;
use crate::stage::{RefusalKind, Stage};

impl Run<'_> {
    pub(super) async fn consume<S: Stage>(&self, index: usize, part: usize, stage: &S) {
        let circuit = &self.scenario.circuits[index];
        stage.sleep_until(circuit.at).await;
        let (mut is_open, mut has_read, mut reader) = (circuit.at.is_zero(), false, S::Reader::default());
        let mut is_complete = false;
        while !self.board().record.is_dead(circuit.provider) {
            self.board().unfinished[part] = !is_open || (circuit.hcdl.until.is_some() && !is_complete);
            if !is_open {
                is_open = self.open(index, stage).await;
                continue;
            }
            if let Some(away) = circuit.pause.as_ref().filter(|away| away.contains(&stage.now())) {
                self.board().unfinished[part] = true;
                stage.sleep_until(away.end).await;
                continue;
            }
            let refusal = match stage.read(circuit, &mut reader).await {
                // It goes on reading, since a restore may undo the completion.
                Ok(lines) if lines.is_empty() => {
                    is_complete = true;
                    drop(stage.acknowledge(circuit, &reader).await);
                    pause(stage).await;
                    continue;
                }
                Ok(lines) => {
                    is_complete = false;
                    lines.iter().for_each(|line| self.take(index, circuit, line, stage));
                    // The next acknowledgement covers one that fails.
                    drop(stage.acknowledge(circuit, &reader).await);
                    has_read = true;
                    continue;
                }
                Err(refusal) => refusal,
            };
            let event = match refusal.kind {
                RefusalKind::Away | RefusalKind::Full => {
                    pause(stage).await;
                    continue;
                }
                RefusalKind::Conflict => Event::Rewound,
                RefusalKind::Gone if has_read => Event::Rewound,
                RefusalKind::Gone | RefusalKind::NotFound => Event::Vanished,
                RefusalKind::Other => {
                    return self.problem(format!("circuit {} cannot be read: {refusal}", circuit.name));
                }
            };
            (is_open, has_read, reader) = (matches!(event, Event::Rewound), false, S::Reader::default());
            is_complete = false;
            self.board().record.note(index, event, stage.now());
        }
    }

    /// One try.
    async fn open(&self, index: usize, stage: &impl Stage) -> bool {
        let (circuit, asked) = (&self.scenario.circuits[index], stage.now());
        let Err(refusal) = stage.open(circuit).await else {
            self.board().last_refusals.remove(&index);
            self.board().record.note(index, Event::Opened, stage.now());
            return true;
        };
        // A provider that is not running refuses at once.
        if stage.now() > asked {
            self.board().record.note_failed_set_up(index);
        }
        if refusal.kind == RefusalKind::Gone {
            drop(stage.delete(circuit).await);
        }
        self.board().last_refusals.insert(index, refusal.detail);
        pause(stage).await;
        false
    }

    fn take(&self, index: usize, circuit: &Circuit, line: &Line, stage: &impl Stage) {
        let (now, mut board) = (stage.now(), self.board());
        if board.record.read(index, line, now) {
            return;
        }
        match line {
            Line::Item(item) if let Ok(order) = item.data.parse() => {
                let news = board.town.hear(circuit.provider, &order, now);
                drop(board);
                news.inspect(|news| self.audience.news(now, news));
            }
            _ => board.problems.push(format!("circuit {} read what nobody posted: {}", circuit.name, line.raw())),
        }
    }
}
