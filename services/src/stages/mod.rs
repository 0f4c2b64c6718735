//! Stages: the services that exist for circuits. They are buffers, stores, query engines and Wasm modules.
//!
//! A stage's output is an ordinary service's log, which an ordinary flow reads. Its input comes from receivers.

mod archives;
mod capacity;
mod emissions;
mod engines;
mod install;
mod migration;
mod module_room;
mod modules;
mod snapshots;
mod tenants;
#[cfg(test)]
mod tests;
mod wasm;

use std::collections::BTreeMap;

use hourglass_model::codec::Corrupt;
use hourglass_model::entry::{Gap, GapReason};
use hourglass_model::operator::Input;
use hourglass_model::time::Time;
use hourglass_model::timers::Timers;
use hourglass_model::{CircuitId, ServiceName};
use hourglass_storage::Table;

pub use self::capacity::HostCapacity;
use self::capacity::HostLoad;
use self::engines::Engines;
pub(crate) use self::migration::{MoveProgress, MoveState};
pub use self::migration::{StageReport, StageState};
use self::modules::Fetch;
pub use self::modules::{ModuleError, ModulePiece, ModuleRecord};
pub(crate) use self::snapshots::ends_snapshot;
pub(crate) use self::tenants::Tenant;
use self::tenants::{TenantRecord, Tenants};
pub(crate) use self::wasm::Readiness;
use self::wasm::WasmStage;
use crate::catalog::{Catalog, ServiceKind};
use crate::context::{Context, Event};
use crate::flow::Target;
use crate::outputs::ServiceWriter;

pub(crate) struct Stages {
    tenants: Tenants,
    engines: Engines,
    modules: BTreeMap<ServiceName, WasmStage>,
    module_timers: Timers<ServiceName>,
    /// The Wasm modules that are being fetched from managers, by hash.
    fetches: BTreeMap<String, Fetch>,
    load: HostLoad,
    /// When to look at the moving stages again though nothing has happened.
    check_moves_at: Time,
}

/// One stage, with the means to append to its logs. Its service exists.
pub(crate) struct Stage<'a> {
    out: ServiceWriter<'a>,
    stages: &'a mut Stages,
    name: &'a ServiceName,
}

impl Stages {
    pub(crate) fn load(cx: &mut Context, catalog: &Catalog) -> Result<Stages, Corrupt> {
        let mut stages = Stages {
            tenants: Tenants::default(),
            engines: Engines::load(&cx.storage)?,
            modules: BTreeMap::new(),
            module_timers: Timers::default(),
            fetches: BTreeMap::new(),
            load: HostLoad::load(&cx.storage)?,
            check_moves_at: Time::NEVER,
        };
        for service in catalog.iter() {
            stages.start(cx, service.name(), service.kind())?;
        }
        for record in Table::Stage.all::<TenantRecord>(&cx.storage)? {
            let circuit = record.circuit;
            let name = record.service.clone();
            stages.tenants.insert(record);
            if cx.storage.rollback().is_some() {
                stages.tenants.update(cx, circuit, &name, |record| record.is_unconfirmed = true);
            }
        }
        Ok(stages)
    }

    /// Starts whatever fills a service of this kind.
    fn start(&mut self, cx: &mut Context, name: &ServiceName, kind: &ServiceKind) -> Result<(), Corrupt> {
        match kind {
            ServiceKind::Query(program) => self.engines.start(cx, name, program)?,
            ServiceKind::Module(module) => {
                self.modules.insert(name.clone(), WasmStage::new(module.hash.clone()));
                self.module_timers.schedule_by(name, cx.now.time);
            }
            ServiceKind::Listed | ServiceKind::Withdrawn | ServiceKind::Buffer | ServiceKind::Snapshot => {}
        }
        Ok(())
    }

    /// Stops a query engine before its inputs are removed. It would take their loss for their end, and give its last rows
    /// to nobody.
    pub(crate) fn stop_engine(&mut self, cx: &mut Context, name: &ServiceName) {
        self.engines.remove(cx, name);
    }

    /// Call when a service is deleted.
    pub(crate) fn forget_service(&mut self, cx: &mut Context, name: &ServiceName) {
        self.engines.remove(cx, name);
        if self.modules.remove(name).is_some() {
            self.module_timers.cancel(name);
            self.fetches.retain(|hash, _| self.modules.values().any(|stage| stage.hash() == hash));
        }
    }

    pub(crate) fn tenants(&self) -> &Tenants {
        &self.tenants
    }

    pub(crate) fn engines(&self) -> &Engines {
        &self.engines
    }

    /// `None` if the service does not exist, which a stage's record can outlive on a damaged disk.
    pub(crate) fn stage<'a>(&'a mut self, out: ServiceWriter<'a>, name: &'a ServiceName) -> Option<Stage<'a>> {
        out.catalog.contains(name).then_some(Stage { out, stages: self, name })
    }

    pub(crate) fn is_module(&self, name: &ServiceName) -> bool {
        self.modules.contains_key(name)
    }

    /// Whether the stage is a Wasm module whose code has yet to be fetched or compiled.
    pub(crate) fn awaits_code(&self, name: &ServiceName) -> bool {
        self.modules.get(name).is_some_and(|stage| stage.code().is_none())
    }

    /// Whether a circuit's flow into this target must stay closed for now.
    pub(crate) fn holds_back(&self, catalog: &Catalog, circuit: CircuitId, target: &Target) -> bool {
        match target {
            Target::Consumer => false,
            // The old host freezes once its snapshot is being read, so that begins only when this host could run the stage.
            Target::Snapshot(snapshot) => {
                self.tenants.of_circuit(circuit).any(|it| it.snapshot() == snapshot && self.awaits_code(it.stage()))
            }
            Target::Stage(name) | Target::Engine { service: name, .. } | Target::Operator { service: name, .. } => {
                // A store never moves.
                let can_move = || catalog.get(name).is_some_and(|service| service.kind().is_private());
                let may_have_moved = self.tenants.get(circuit, name).is_some_and(Tenant::is_unconfirmed) && can_move();
                self.tenants.is_paused_by_move(circuit, name) || may_have_moved
            }
        }
    }

    /// Gives an input to the engine of that name, if there is one and it is not frozen.
    pub(crate) fn step_engine(&mut self, out: &mut ServiceWriter<'_>, name: &ServiceName, input: &Input) {
        let is_paused_by_move =
            self.tenants.circuits_of(name).next().is_some_and(|circuit| self.tenants.is_paused_by_move(circuit, name));
        if !is_paused_by_move && self.engines.step(out, name, input) {
            self.load.note_work(out.cx.now.time);
        }
    }

    /// Call for an engine whose timer is due, once its output has room.
    pub(crate) fn tick_engine(&mut self, out: &mut ServiceWriter<'_>, name: &ServiceName) {
        if self.engines.take_warning_change(name, out.cx.now.time)
            && let Some(circuit) = self.tenants.circuits_of(name).next()
        {
            out.cx.emit(Event::WarningsChanged(circuit));
        }
        self.step_engine(out, name, &Input::Tick);
        // A flow that is to stop at the head of an engine's log has been waiting for the last rows.
        if let Some(service) = out.catalog.get(name).filter(|_| !self.engines.is_busy(name)) {
            out.senders.stop_at_head(out.cx, service);
        }
    }

    pub(crate) fn note_gap_sent(&mut self, name: &ServiceName, now: Time) {
        self.engines.note_gap_sent(name, now);
    }

    /// Call when a gap comes to a stage. A shared module that has no reader in that circuit yet keeps it for the reader.
    pub(crate) fn note_gap_received(
        &mut self,
        cx: &mut Context,
        catalog: &Catalog,
        circuit: CircuitId,
        name: &ServiceName,
        gap: Gap,
    ) {
        let is_shared = catalog.get(name).is_some_and(|service| service.is_shared());
        if is_shared && self.tenants.get(circuit, name).is_some_and(Tenant::awaits_reader) {
            self.tenants.update(cx, circuit, name, |record| match gap {
                Gap { is_history: true, reason: GapReason::Expired, .. } => record.has_early_history_gap = true,
                Gap { reason, .. } => record.early_gap = Some(reason),
            });
        }
    }

    /// The circuit has opened the flow out of a stage that was awaiting that.
    pub(crate) fn note_reader(&mut self, cx: &mut Context, circuit: CircuitId, name: &ServiceName) {
        self.tenants.update(cx, circuit, name, |record| record.awaits_reader = false);
    }

    pub(crate) fn schedule_engine(&mut self, name: &ServiceName, at: Time) {
        self.engines.schedule(name, at);
    }

    pub(crate) fn take_due_engines(&mut self, now: Time) -> Vec<ServiceName> {
        self.engines.take_due(now)
    }

    pub(crate) fn schedule_module(&mut self, name: &ServiceName, at: Time) {
        self.module_timers.schedule_by(name, at);
    }

    pub(crate) fn take_due_modules(&mut self, now: Time) -> Vec<ServiceName> {
        self.module_timers.take_due(now)
    }

    pub(crate) fn deadline(&self) -> Time {
        self.engines.deadline().min(self.module_timers.deadline()).min(self.check_moves_at).min(self.load.deadline())
    }

    pub(crate) fn check_invariants(&self, catalog: &Catalog) {
        self.tenants.check_invariants();
        for name in self.engines.names() {
            assert!(matches!(catalog[name].kind(), ServiceKind::Query(_)), "`{name}` has an engine, and is no query");
        }
        for (name, stage) in &self.modules {
            assert_eq!(catalog[name].module().map(|module| module.hash.as_str()), Some(stage.hash()));
        }
    }
}
