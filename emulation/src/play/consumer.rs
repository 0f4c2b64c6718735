//! An application that reads one circuit, acknowledges what it has, and comes back after any fault.

use hourglass_client::Line;

use super::{Run, pause};
use crate::ledger::Event;
use crate::scenario::Circuit;
use crate::stage::{RefusalKind, Stage};

impl Run<'_> {
    pub(super) async fn consume<S: Stage>(&self, index: usize, task: usize, stage: &S) {
        let circuit = &self.scenario.circuits[index];
        stage.sleep_until(circuit.at).await;
        let mut is_open = circuit.at.is_zero();
        let mut has_read = false;
        let mut reader = S::Reader::default();
        let mut is_complete = false;
        while !self.shared().record.is_dead(circuit.provider) {
            self.shared().unfinished[task] = !is_open || (circuit.hcdl.until.is_some() && !is_complete);
            if !is_open {
                is_open = self.open(index, stage).await;
                continue;
            }
            if let Some(away) = circuit.pause.as_ref().filter(|away| away.contains(&stage.now())) {
                self.shared().unfinished[task] = true;
                stage.sleep_until(away.end).await;
                continue;
            }
            let refusal = match stage.read(circuit, &mut reader).await {
                // Keep reading, since a restore may undo the completion.
                Ok(lines) if lines.is_empty() => {
                    is_complete = true;
                    drop(stage.acknowledge(circuit, &reader).await);
                    pause(stage).await;
                    continue;
                }
                Ok(lines) => {
                    is_complete = false;
                    for line in lines.iter() {
                        self.record_line(index, circuit, line, stage);
                    }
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
            is_open = matches!(event, Event::Rewound);
            has_read = false;
            reader = S::Reader::default();
            is_complete = false;
            self.shared().record.note(index, event, stage.now());
        }
    }

    /// Tries once to open the circuit. Returns whether it is open.
    async fn open(&self, index: usize, stage: &impl Stage) -> bool {
        let circuit = &self.scenario.circuits[index];
        let asked = stage.now();
        let Err(refusal) = stage.open(circuit).await else {
            self.shared().last_refusals.remove(&index);
            self.shared().record.note(index, Event::Opened, stage.now());
            return true;
        };
        // A provider that is not running refuses at once, and so has not begun a set-up.
        if stage.now() > asked {
            self.shared().record.note_failed_set_up(index);
        }
        if refusal.kind == RefusalKind::Gone {
            drop(stage.delete(circuit).await);
        }
        self.shared().last_refusals.insert(index, refusal.detail);
        pause(stage).await;
        false
    }

    fn record_line(&self, index: usize, circuit: &Circuit, line: &Line, stage: &impl Stage) {
        let now = stage.now();
        let mut shared = self.shared();
        if shared.record.read(index, line, now) {
            return;
        }
        match line {
            Line::Item(item) if let Ok(order) = item.data.parse() => {
                let news = shared.town.hear(circuit.provider, &order, now);
                drop(shared);
                news.inspect(|news| self.listener.news(now, news));
            }
            _ => shared.problems.push(format!("circuit {} read what nobody posted: {}", circuit.name, line.raw())),
        }
    }
}
