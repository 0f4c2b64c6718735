//! The tasks that move operators and drain providers. They retry when that fails.

use std::time::Duration;

use hourglass_hcdl::NodeKind;
use hourglass_provider::Role;

use super::rounds::CLEAN_UP_PATIENCE;
use super::{Run, pause};
use crate::backend::{Backend, Copies, RefusalKind};
use crate::scenario::{Drain, Move, ProviderId};

const RETRY: Duration = Duration::from_secs(1);

impl Run<'_> {
    pub(super) async fn make_move(&self, index: usize, backend: &impl Backend) {
        let Move { circuit, ref operator, to, at } = self.scenario.moves[index];
        let circuit = &self.scenario.circuits[circuit];
        let to = &self.scenario.providers[to].name;
        backend.sleep_until(at).await;
        loop {
            let Err(refusal) = backend.move_operator(circuit, operator, to).await else {
                self.shared().moves[index] = Ok(backend.now());
                return self.listener.news(backend.now(), &format!("{operator} of {} now runs at {to}", circuit.name));
            };
            self.shared().moves[index] = Err(refusal.detail);
            if matches!(refusal.kind, RefusalKind::Conflict | RefusalKind::Other)
                || backend.now() > self.scenario.duration
            {
                return;
            }
            backend.sleep_until(backend.now() + RETRY).await;
        }
    }

    pub(super) async fn drain(&self, index: usize, backend: &impl Backend) {
        let Drain { provider, at, until } = self.scenario.drains[index];
        backend.sleep_until(at).await;
        self.listener.news(at, &format!("{}: drained", self.name(provider)));
        while backend.now() < until && self.request_drain(provider, true, backend).await.is_none() {
            pause(backend).await;
        }
        backend.sleep_until(until).await;
        self.undo_drain(provider, backend).await;
        // A restore or a lost journal may bring back the state in which the provider was drained.
        let data_losses = self.scenario.faults.iter().filter(|it| it.provider == provider && it.kind.loses_data());
        for data_loss in data_losses.filter(|data_loss| data_loss.until >= until) {
            backend.sleep_until(data_loss.until + RETRY).await;
            self.undo_drain(provider, backend).await;
        }
    }

    async fn undo_drain(&self, provider: ProviderId, backend: &impl Backend) {
        while !self.shared().record.is_dead(provider) && self.request_drain(provider, false, backend).await.is_none() {
            pause(backend).await;
        }
    }

    /// Sends the request to the provider itself if it is a core, and otherwise to the first core that can reach it.
    async fn request_drain(&self, provider: ProviderId, is_draining: bool, backend: &impl Backend) -> Option<Copies> {
        let providers = &self.scenario.providers;
        for core in self.scenario.cores().filter(|core| *core == provider || providers[provider].role == Role::Edge) {
            if let Ok(copies) = backend.drain(core, &providers[provider].name, is_draining).await {
                return Some(copies);
            }
        }
        None
    }

    /// Checks that, once every fault has healed, each module runs exactly once.
    pub(super) async fn count_copies(&self, backend: &impl Backend) {
        let end = backend.now() + CLEAN_UP_PATIENCE;
        loop {
            let copies = self.all_copies(backend).await;
            let problem = match &copies {
                Some(copies) => self.miscount(copies, backend).await,
                None => None,
            };
            if backend.now() > end || (copies.is_some() && problem.is_none()) {
                if let Some(problem) = problem {
                    self.problem(problem);
                }
                return;
            }
            backend.sleep_until(backend.now() + RETRY).await;
        }
    }

    /// The modules that run anywhere. `None` if some provider does not answer, or its list is truncated.
    async fn all_copies(&self, backend: &impl Backend) -> Option<Copies> {
        // A provider lists at most this many of its operators.
        const LISTED: usize = 100;
        let living = Vec::from_iter((0..self.scenario.providers.len()).filter(|id| !self.shared().record.is_dead(*id)));
        let mut copies = Vec::new();
        for provider in living {
            copies.extend(self.request_drain(provider, false, backend).await.filter(|own| own.len() < LISTED)?);
        }
        Some(copies)
    }

    async fn miscount(&self, copies: &Copies, backend: &impl Backend) -> Option<String> {
        for (index, circuit) in self.scenario.circuits.iter().enumerate() {
            let manager = self.name(circuit.provider);
            let name = &circuit.name;
            let found = copies.iter().filter(|(by, of)| by == manager && of.as_ref() == Some(name)).count();
            let wanted = circuit.hcdl.nodes().filter(|node| matches!(node.kind, NodeKind::Wasm { .. })).count();
            // Nobody reads any more, so a circuit with a short lease may have lapsed.
            if found != wanted
                && !self.shared().record.needs_dead_provider(index)
                && backend.placement(circuit).await.is_ok()
            {
                return Some(format!("circuit {name} at {manager} has {wanted} modules, but {found} are running"));
            }
        }
        None
    }
}
