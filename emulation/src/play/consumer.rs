//! An application that reads one circuit, acknowledges what it has, and comes back after any fault.

use hourglass_client::Line;

use super::{Run, pause};
use crate::backend::{Backend, RefusalKind};
use crate::ledger::Event;
use crate::scenario::Circuit;

impl Run<'_> {
    pub(super) async fn consume<S: Backend>(&self, index: usize, task: usize, backend: &S) {
        let circuit = &self.scenario.circuits[index];
        backend.sleep_until(circuit.at).await;
        let mut is_open = circuit.at.is_zero();
        let mut has_read = false;
        let mut reader = S::Reader::default();
        let mut is_complete = false;
        while !self.shared().record.is_dead(circuit.provider) {
            self.shared().unfinished[task] = !is_open || (circuit.hcdl.until.is_some() && !is_complete);
            if !is_open {
                is_open = self.open(index, backend).await;
                continue;
            }
            if let Some(away) = circuit.pause.as_ref().filter(|away| away.contains(&backend.now())) {
                self.shared().unfinished[task] = true;
                backend.sleep_until(away.end).await;
                continue;
            }
            let refusal = match backend.read(circuit, &mut reader).await {
                // Keep reading, since a restore may undo the completion.
                Ok(lines) if lines.is_empty() => {
                    is_complete = true;
                    drop(backend.acknowledge(circuit, &reader).await);
                    pause(backend).await;
                    continue;
                }
                Ok(lines) => {
                    is_complete = false;
                    for line in lines.iter() {
                        self.record_line(index, circuit, line, backend);
                    }
                    // The next acknowledgement covers one that fails.
                    drop(backend.acknowledge(circuit, &reader).await);
                    has_read = true;
                    continue;
                }
                Err(refusal) => refusal,
            };
            let event = match refusal.kind {
                RefusalKind::Away | RefusalKind::Full => {
                    pause(backend).await;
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
            self.shared().record.note(index, event, backend.now());
        }
    }

    /// Tries once to open the circuit. Returns whether it is open.
    async fn open(&self, index: usize, backend: &impl Backend) -> bool {
        let circuit = &self.scenario.circuits[index];
        let asked = backend.now();
        let Err(refusal) = backend.open(circuit).await else {
            self.shared().last_refusals.remove(&index);
            self.shared().record.note(index, Event::Opened, backend.now());
            return true;
        };
        // A provider that is not running refuses at once, and so has not begun a set-up.
        if backend.now() > asked {
            self.shared().record.note_failed_set_up(index);
        }
        if refusal.kind == RefusalKind::Gone {
            drop(backend.delete(circuit).await);
        }
        self.shared().last_refusals.insert(index, refusal.detail);
        pause(backend).await;
        false
    }

    fn record_line(&self, index: usize, circuit: &Circuit, line: &Line, backend: &impl Backend) {
        let now = backend.now();
        let mut shared = self.shared();
        if shared.record.read(index, line, now) {
            return;
        }
        match line {
            Line::Item(item) if let Ok(order) = item.data.parse() => {
                *shared.orders.entry(index).or_default() += 1;
                let news = shared.town.hear(circuit.provider, &order, now);
                drop(shared);
                news.inspect(|news| self.listener.news(now, news));
            }
            _ => shared.problems.push(format!("circuit {} read what nobody posted: {}", circuit.name, line.raw())),
        }
    }
}
