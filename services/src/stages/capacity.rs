//! What this provider is willing to run for circuits, and when it asks for some of that to be moved away.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::codec::Corrupt;
use hourglass_model::time::Time;
use hourglass_model::{ProviderName, ServiceName};
use hourglass_storage::{Storage, Table};
use serde::{Deserialize, Serialize};

use super::Stages;
use crate::assignment::StageKind;
use crate::context::{Context, Event};
use crate::flow::Owner;

const MEMORY_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// The capacity that a provider has left for one manager.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HostCapacity {
    pub operators: usize,
    pub memory: u64,
    pub runs_modules: bool,
    /// The most memory that one Wasm module may have.
    pub module_memory: u64,
    pub is_draining: bool,
    pub megafuel: Duration,
}

/// Why this provider wants stages to be moved away.
pub(super) struct HostLoad {
    is_draining: bool,
    check_at: Time,
    /// The stages whose removal would end the shortage of memory, with their bytes.
    excess: BTreeMap<ServiceName, u64>,
}

impl HostLoad {
    pub(super) fn load(storage: &Storage) -> Result<HostLoad, Corrupt> {
        let is_draining = Table::Draining.get::<bool>(storage, [])?.is_some();
        Ok(HostLoad { is_draining, check_at: Time::NEVER, excess: BTreeMap::new() })
    }

    /// An operator's memory may have grown.
    pub(super) fn note_work(&mut self, now: Time) {
        self.check_at = self.check_at.min(now + MEMORY_CHECK_INTERVAL);
    }

    pub(super) fn deadline(&self) -> Time {
        self.check_at
    }

    /// The bytes of a stage that should be moved away for its memory.
    pub(super) fn excess_of(&self, name: &ServiceName) -> Option<u64> {
        self.excess.get(name).copied()
    }
}

impl Stages {
    pub(crate) fn memory_of(&self, name: &ServiceName) -> u64 {
        let module = self.modules.get(name).map(|stage| stage.memory_bytes());
        module.or_else(|| Some(self.engines.get(name)?.bytes())).unwrap_or(0)
    }

    /// The query engines and the Wasm modules, each with its memory.
    fn operators(&self) -> impl Iterator<Item = (u64, &ServiceName)> {
        self.engines.names().chain(self.modules.keys()).map(|name| (self.memory_of(name), name))
    }

    fn operator_count(&self) -> usize {
        self.engines.names().len() + self.modules.len()
    }

    pub(crate) fn capacity_for(&self, cx: &Context, manager: &ProviderName) -> HostCapacity {
        let hosting = &cx.policy.hosting;
        HostCapacity {
            operators: hosting.max_operators.saturating_sub(self.operator_count()),
            memory: hosting.operator_memory.saturating_sub(self.operators().map(|(bytes, _)| bytes).sum()),
            runs_modules: hosting.wasm_from.includes(manager),
            module_memory: hosting.wasm_memory,
            is_draining: self.load.is_draining,
            megafuel: hosting.megafuel,
        }
    }

    /// A stage that was here before and is only being created again is not `is_new`, and need not find room. Nor need a
    /// shared module that `exists` already. The manager puts this provider's name before the error.
    pub(super) fn admit(
        &self,
        cx: &Context,
        owner: &Owner,
        kind: &StageKind,
        is_new: bool,
        exists: bool,
    ) -> Result<(), String> {
        let hosting = &cx.policy.hosting;
        let adds_operator = is_new && !exists && matches!(kind, StageKind::Module(_) | StageKind::Engine(_));
        if matches!(kind, StageKind::Module(_)) && !hosting.wasm_from.includes(&owner.manager) {
            Err(format!("its --wasm-from does not list `{}`", owner.manager))
        } else if is_new && self.load.is_draining {
            Err("it is drained for maintenance".to_owned())
        } else if adds_operator && self.operator_count() >= hosting.max_operators {
            Err(format!("it is at its --max-operators of {}", hosting.max_operators))
        } else if adds_operator && self.is_short_of_memory() {
            Err("it is past its --max-operator-memory".to_owned())
        } else {
            Ok(())
        }
    }

    /// If a check is due, asks for the largest operators to be moved until the rest would fit.
    pub(crate) fn check_memory(&mut self, cx: &mut Context) {
        if self.load.check_at > cx.now.time {
            return;
        }
        let mut operators = Vec::from_iter(self.operators());
        operators.sort();
        let mut total: u64 = operators.iter().map(|(bytes, _)| bytes).sum();
        let mut excess = BTreeMap::new();
        while let Some((bytes, name)) = operators.pop().filter(|_| total > cx.policy.hosting.operator_memory) {
            excess.insert(name.clone(), bytes);
            total -= bytes;
        }
        let before = &self.load.excess;
        let changed =
            before.keys().chain(excess.keys()).filter(|it| before.contains_key(*it) != excess.contains_key(*it));
        for circuit in changed.flat_map(|name| self.tenants.circuits_of(name)) {
            cx.emit(Event::StagesChanged(circuit));
        }
        self.load.check_at = if excess.is_empty() { Time::NEVER } else { cx.now.time + MEMORY_CHECK_INTERVAL };
        self.load.excess = excess;
    }

    pub(crate) fn is_short_of_memory(&self) -> bool {
        !self.load.excess.is_empty()
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.load.is_draining
    }

    /// It is stored, since maintenance involves restarts.
    pub(crate) fn set_draining(&mut self, cx: &mut Context, is_draining: bool) {
        if self.load.is_draining == is_draining {
            return;
        }
        self.load.is_draining = is_draining;
        if is_draining {
            Table::Draining.put(&mut cx.storage, [], &true);
        } else {
            Table::Draining.delete(&mut cx.storage, &[][..]);
        }
        for circuit in self.tenants.circuits() {
            cx.emit(Event::StagesChanged(circuit));
        }
    }
}
