//! The rounds of work that are done at every provider before time zero, and after the last reading has arrived.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use hourglass_model::{Diagnostic, Diagnostics, LeaseTerm, Position};

use super::{PlayError, Run, pause};
use crate::backend::{Backend, Refusal, RefusalKind, TaskSet};
use crate::ledger::Event;
use crate::scenario::ProviderId;

/// Long enough for an announcement to reach the registry over a poor link.
const SET_UP_PATIENCE: Duration = Duration::from_secs(15);
/// A host that missed a circuit's deletion asks the manager within half a minute.
pub(super) const CLEAN_UP_PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub(super) enum RoundKind {
    Announce,
    Open,
    /// Check that each module runs once. One task does this for the whole network.
    CountCopies,
    Delete,
    /// Check that nothing is left of any circuit.
    Inspect,
}

/// Task 0 waits for the others. Each other task handles one provider, or when opening, one circuit.
struct Round<'r, 'a> {
    run: &'r Run<'a>,
    kind: RoundKind,
    count: usize,
    left: AtomicUsize,
}

impl TaskSet for Round<'_, '_> {
    fn count(&self) -> usize {
        self.count + 1
    }

    async fn run_task(&self, task: usize, backend: &impl Backend) {
        let Some(index) = task.checked_sub(1) else {
            while self.left.load(Ordering::SeqCst) > 0 {
                backend.sleep_until(backend.now() + POLL).await;
            }
            return;
        };
        match self.kind {
            RoundKind::Announce => self.run.announce_all(index, backend).await,
            RoundKind::Open => self.run.open_early(index, backend).await,
            RoundKind::CountCopies => self.run.count_copies(backend).await,
            // A provider that is not running has been reported already, unless the scenario kills it.
            _ if backend.status(index).await.is_err() => {}
            RoundKind::Delete => self.run.delete_all(index, backend).await,
            RoundKind::Inspect => self.run.inspect(index, backend).await,
        }
        self.left.fetch_sub(1, Ordering::SeqCst);
        // Nobody reads the circuit yet, so renew its lease while the others are opened.
        while let (RoundKind::Open, Some(circuit)) = (self.kind, self.run.scenario.circuits.get(index))
            && let (Duration::ZERO, Some(LeaseTerm::For(term))) = (circuit.at, circuit.hcdl.lease)
        {
            backend.sleep_until(backend.now() + (term / 4).max(POLL)).await;
            drop(backend.open(circuit).await);
        }
    }
}

impl Run<'_> {
    pub(super) fn run_round(&self, kind: RoundKind, backend: &impl Backend) -> Result<(), PlayError> {
        let count = match kind {
            RoundKind::Open => self.scenario.circuits.len(),
            RoundKind::CountCopies => self.scenario.circuits.iter().any(|circuit| !circuit.modules.is_empty()).into(),
            _ => self.scenario.providers.len(),
        };
        let round = Round { run: self, kind, count, left: count.into() };
        backend.run_tasks(&round);
        let mut refused = std::mem::take(&mut self.shared().refused);
        refused.sort_by_key(|fault| fault.position);
        refused.dedup_by_key(|fault| fault.position);
        match round.left.into_inner() {
            0 if refused.is_empty() => Ok(()),
            0 => Err(PlayError::Scenario(Diagnostics(refused))),
            _ => Err(PlayError::Interrupted),
        }
    }

    async fn announce_all(&self, provider: ProviderId, backend: &impl Backend) {
        let producers = self.scenario.producers.iter().filter(|it| it.from.is_zero()).map(|it| (&it.offer, false));
        let offers = self.scenario.operators.iter().map(|operator| (&operator.offer, true)).chain(producers);
        for (offer, is_operator) in offers.filter(|(offer, _)| offer.provider == provider) {
            if let Err(refusal) = with_retries(backend, async || backend.announce(offer, is_operator).await).await {
                let message = format!("{} cannot be announced: {refusal}", self.scenario.endpoint(offer));
                return self.shared().refused.push(Diagnostic { position: Position { line: 1, column: 1 }, message });
            }
        }
    }

    async fn open_early(&self, index: usize, backend: &impl Backend) {
        let Some(circuit) = self.scenario.circuits.get(index).filter(|circuit| circuit.at.is_zero()) else { return };
        match with_retries(backend, async || backend.open(circuit).await).await {
            Ok(()) => self.shared().record.note(index, Event::Opened, Duration::ZERO),
            Err(refusal) => {
                let message = format!("`circuit`: {} refused {}: {refusal}", self.name(circuit.provider), circuit.name);
                self.shared().refused.push(Diagnostic { position: circuit.position, message });
            }
        }
    }

    async fn delete_all(&self, provider: ProviderId, backend: &impl Backend) {
        for (index, circuit) in self.scenario.circuits.iter().enumerate().filter(|(_, it)| it.provider == provider) {
            let placed = backend.placement(circuit).await.unwrap_or_default();
            self.shared().placements.insert(index, placed);
            match backend.delete(circuit).await {
                Ok(()) | Err(Refusal { kind: RefusalKind::NotFound, .. }) => {}
                Err(refusal) => self.problem(format!("circuit {} could not be deleted: {refusal}", circuit.name)),
            }
        }
    }

    async fn inspect(&self, provider: ProviderId, backend: &impl Backend) {
        // A host cannot tell a dead manager from an offline one, so it keeps those circuits for the grace period.
        let orphans = self.shared().record.orphaned_circuits();
        let end = backend.now() + CLEAN_UP_PATIENCE;
        let left = loop {
            match backend.circuit_state(provider).await {
                Ok((fragments, listed)) if fragments.max(listed) <= orphans => return,
                Ok((fragments, listed)) if backend.now() > end => {
                    break format!("has parts of {fragments}, and lists {listed}");
                }
                Err(refusal) if backend.now() > end => break format!("cannot say what is left: {refusal}"),
                _ => pause(backend).await,
            }
        };
        self.problem(format!("{CLEAN_UP_PATIENCE:?} after every circuit was deleted, {} {left}", self.name(provider)));
    }
}

async fn with_retries(backend: &impl Backend, request: impl AsyncFn() -> Result<(), Refusal>) -> Result<(), Refusal> {
    let end = backend.now() + SET_UP_PATIENCE;
    loop {
        match request().await {
            Err(_) if backend.now() < end => pause(backend).await,
            outcome => return outcome,
        }
    }
}
