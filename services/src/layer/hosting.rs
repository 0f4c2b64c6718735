//! What this provider is willing to run for circuits, and when it asks to be rid of some of it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{CircuitId, ProviderName, ServiceName};
use hourglass_storage::Table;
use serde::{Deserialize, Serialize};

use super::{Event, ServiceLayer, StageKind};
use crate::flow::Owner;

const WEIGH_INTERVAL: Duration = Duration::from_secs(2);

/// What a provider's owner lets circuits run there.
#[derive(Clone, Debug)]
pub struct Hosting {
    /// Queries, their merges, and modules.
    pub max_operators: usize,
    /// For all of those together. Past it the provider takes no more, and asks for some to be moved.
    pub operator_memory: u64,
    pub wasm_memory: u64,
    pub wasm_fuel: u64,
    pub wasm_from: ModuleSenders,
    /// What a million units of fuel take on this machine.
    pub megafuel: Duration,
}

/// The providers whose circuits may run modules here.
#[derive(Clone, Debug, PartialEq)]
pub enum ModuleSenders {
    Any,
    Only(BTreeSet<ProviderName>),
}

impl ModuleSenders {
    fn includes(&self, manager: &ProviderName) -> bool {
        match self {
            ModuleSenders::Any => true,
            ModuleSenders::Only(senders) => senders.contains(manager),
        }
    }
}

impl Default for Hosting {
    fn default() -> Hosting {
        Hosting {
            max_operators: 10_000,
            operator_memory: 512 << 20,
            wasm_memory: 128 << 20,
            wasm_fuel: 50_000_000,
            wasm_from: ModuleSenders::Any,
            megafuel: Duration::from_millis(1),
        }
    }
}

/// What a provider has left for one manager.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Vacancy {
    pub operators: usize,
    pub memory: u64,
    pub runs_modules: bool,
    /// The most that one module may have.
    pub module_memory: u64,
    pub is_draining: bool,
    pub megafuel: Duration,
}

/// Why this provider would be rid of stages.
pub(super) struct Crowding {
    pub(super) is_draining: bool,
    pub(super) check_at: Time,
    /// The stages whose going would end the shortage, with their bytes.
    pub(super) unwanted: BTreeMap<ServiceName, u64>,
}

impl Default for Crowding {
    fn default() -> Crowding {
        Crowding { is_draining: false, check_at: Time::NEVER, unwanted: BTreeMap::new() }
    }
}

impl Crowding {
    pub(super) fn note_work(&mut self, now: Time) {
        self.check_at = self.check_at.min(now + WEIGH_INTERVAL);
    }
}

impl ServiceLayer {
    pub(super) fn memory_of(&self, name: &ServiceName) -> u64 {
        let module = self.machines.get(name).and_then(|machine| Some(machine.instance.as_ref()?.memory_bytes()));
        module.or_else(|| Some(self.engines.get(name)?.engine.bytes())).unwrap_or(0)
    }

    fn operators(&self) -> impl Iterator<Item = (u64, &ServiceName)> {
        self.engines.keys().chain(self.machines.keys()).map(|name| (self.memory_of(name), name))
    }

    pub fn vacancy(&self, manager: &ProviderName) -> Vacancy {
        let hosting = &self.policy.hosting;
        Vacancy {
            operators: hosting.max_operators.saturating_sub(self.engines.len() + self.machines.len()),
            memory: hosting.operator_memory.saturating_sub(self.operators().map(|(bytes, _)| bytes).sum()),
            runs_modules: hosting.wasm_from.includes(manager),
            module_memory: hosting.wasm_memory,
            is_draining: self.crowding.is_draining,
            megafuel: hosting.megafuel,
        }
    }

    /// A stage that was here before, and is only being made again, is not `is_newcomer` and need not find room.
    pub(super) fn admit(
        &self,
        owner: &Owner,
        name: &ServiceName,
        kind: &StageKind,
        is_newcomer: bool,
    ) -> Result<(), String> {
        let (is_module, manager) = (matches!(kind, StageKind::Module(_)), &owner.manager);
        let is_added =
            is_newcomer && (is_module || matches!(kind, StageKind::Engine(_))) && !self.services.contains_key(name);
        let hosting = &self.policy.hosting;
        Err(match () {
            () if is_module && !hosting.wasm_from.includes(manager) => {
                format!("its --wasm-from does not list `{manager}`")
            }
            () if is_newcomer && self.crowding.is_draining => "it is drained for maintenance".to_owned(),
            () if is_added && self.engines.len() + self.machines.len() >= hosting.max_operators => {
                format!("it is at its --max-operators of {}", hosting.max_operators)
            }
            () if is_added && !self.crowding.unwanted.is_empty() => "it is past its --max-operator-memory".to_owned(),
            () => return Ok(()),
        })
    }

    /// Asks for the largest operators to be moved, until the rest would fit.
    pub(super) fn weigh_operators(&mut self) {
        if self.crowding.check_at > self.now.time {
            return;
        }
        let mut operators = Vec::from_iter(self.operators());
        let (mut total, mut unwanted) = (operators.iter().map(|(bytes, _)| bytes).sum::<u64>(), BTreeMap::new());
        operators.sort();
        while let Some((bytes, name)) = operators.pop().filter(|_| total > self.policy.hosting.operator_memory) {
            unwanted.insert(name.clone(), bytes);
            total -= bytes;
        }
        let before = std::mem::replace(&mut self.crowding.unwanted, unwanted);
        let (after, now) = (&self.crowding.unwanted, self.now.time);
        let changed =
            before.keys().chain(after.keys()).filter(|it| before.contains_key(*it) != after.contains_key(*it));
        let tenants = changed.filter_map(|name| self.services.get(name)).flat_map(|service| &service.tenants);
        self.events.extend(tenants.map(|circuit| Event::StagesChanged(*circuit)));
        self.crowding.check_at = if after.is_empty() { Time::NEVER } else { now + WEIGH_INTERVAL };
    }

    pub fn is_short_of_memory(&self) -> bool {
        !self.crowding.unwanted.is_empty()
    }

    pub fn is_draining(&self) -> bool {
        self.crowding.is_draining
    }

    /// It lasts through restarts, which is what maintenance is.
    pub fn set_draining(&mut self, is_draining: bool) {
        if std::mem::replace(&mut self.crowding.is_draining, is_draining) != is_draining {
            match is_draining {
                true => Table::Draining.put(&mut self.storage, [], &true),
                false => Table::Draining.delete(&mut self.storage, &[][..]),
            }
            let hosted = self.parts.iter().filter(|(_, part)| !part.stages.is_empty());
            self.events.extend(hosted.map(|(circuit, _)| Event::StagesChanged(*circuit)));
        }
    }

    /// Every stage here, and every application's operator that is on a circuit: the circuit, whose it is, the element,
    /// and whether it can move.
    pub fn hosted(&self) -> Vec<(CircuitId, &Owner, &'static str, bool)> {
        let mut hosted = Vec::new();
        for (circuit, part) in &self.parts {
            let stages = part.stages.iter().filter_map(|(name, tenant)| {
                let kind = self.services.get(name)?.stage_kind();
                Some((kind, kind != "store" && tenant.record.failure.is_none()))
            });
            let targets = self.intakes.range(circuit.flows()).filter_map(|(_, intake)| intake.service());
            let operators = BTreeSet::from_iter(targets.filter(|name| !name.is_reserved()));
            let all = stages.chain(operators.iter().map(|_| ("operator", false)));
            hosted.extend(all.map(|(kind, is_movable)| (*circuit, &part.owner, kind, is_movable)));
        }
        hosted
    }
}
