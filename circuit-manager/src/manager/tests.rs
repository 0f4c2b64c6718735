//! A manager with storage and a registry, whose hosts are played by the test.

use hourglass_model::codec::{decode, encode};
use hourglass_registry::Registry;
use hourglass_services::flow::Health;
use hourglass_services::layer::FlowReport;
use hourglass_storage::memory_disk::MemoryDisk;
use hourglass_storage::{Storage, StorageOptions, Table};

use super::*;
use crate::layout::Branch;
use crate::record::CircuitRecord;
use crate::testing::{FakeNetwork, PINNED_FILTER, answer, circuit_id, manager, name, now_at, request};
use crate::{HostError, Order};

struct Rig {
    disk: MemoryDisk,
    storage: Storage,
    registry: Registry,
    manager: Manager,
    now: i64,
}

impl Rig {
    /// A running circuit named `ward`, whose filter `op` is at `core-1`.
    fn running() -> Rig {
        let disk = MemoryDisk::new();
        let options = StorageOptions { segment_bytes: 1 << 20, checkpoint_bytes: 1 << 20, block_bytes: 1 };
        let (mut storage, _) = Storage::open(Box::new(disk.clone()), options, 1).unwrap();
        let mut registry = Registry::new(manager(), None, Time::ZERO);
        let mut context =
            Context { now: now_at(0), storage: &mut storage, registry: &mut registry, network: &FakeNetwork };
        let manager = Manager::load(manager(), &mut context).unwrap();
        let mut rig = Rig { disk, storage, registry, manager, now: 0 };
        rig.sync();
        let name = Some("ward".to_owned());
        rig.call(|manager, context| manager.open(circuit_id(), name, request(PINNED_FILTER), Vec::new(), context))
            .unwrap();
        // The registry never answers, so the circuit starts without producers once the time limit has passed.
        rig.now = 10;
        assert!(matches!(rig.obey()[..], [Event::Recorded(_), Event::SetUp { result: Ok(()), .. }]));
        rig.sync();
        rig
    }

    fn call<T>(&mut self, call: impl FnOnce(&mut Manager, &mut Context<'_>) -> T) -> T {
        let Rig { storage, registry, manager, now, .. } = self;
        let result = call(manager, &mut Context { now: now_at(*now), storage, registry, network: &FakeNetwork });
        self.manager.check_invariants();
        result
    }

    fn run(&mut self) -> Vec<Event> {
        self.call(Manager::run);
        std::iter::from_fn(|| self.manager.poll()).collect()
    }

    /// Carries out every assignment until the manager is quiet. Returns the events that are not orders.
    fn obey(&mut self) -> Vec<Event> {
        let mut others = Vec::new();
        loop {
            let events = self.run();
            if events.is_empty() {
                return others;
            }
            for event in events {
                match event {
                    Event::Order { to, order: Order::Assign(assignment) } => {
                        let connected = |flow| FlowReport { flow, health: Health::Connected, begun: true, backlog: 0 };
                        let flows = assignment.fragment.flows.iter().map(|flow| connected(flow.spec.id)).collect();
                        let report = Report { flows, ..answer(assignment.serial) };
                        self.call(|manager, context| manager.on_report(&to, report, context));
                    }
                    Event::Order { .. } => {}
                    other => others.push(other),
                }
            }
        }
    }

    fn sync(&mut self) {
        self.storage.flush(now_at(self.now).time).unwrap();
        while let Some(job) = self.storage.poll_sync() {
            self.storage.on_synced(job.lane, self.disk.sync(&job)).unwrap();
            self.storage.flush(now_at(self.now).time).unwrap();
        }
    }

    fn restart(&mut self) -> Result<(), Corrupt> {
        self.manager = self.call(|_, context| Manager::load(manager(), context))?;
        self.manager.check_invariants();
        Ok(())
    }

    fn begin_move(&mut self) {
        self.call(|manager, context| manager.move_operator(circuit_id(), "op", name("core-2"), context)).unwrap();
    }

    fn stored_record(&self) -> &[u8] {
        Table::Circuit.get_bytes(&self.storage, circuit_id().to_bytes()).unwrap()
    }
}

#[test]
fn no_host_hears_of_a_move_before_it_is_on_disk() {
    let mut rig = Rig::running();
    rig.begin_move();
    assert!(rig.run().is_empty());
    rig.sync();
    let told = Vec::from_iter(rig.run().into_iter().map(|event| match event {
        Event::Order { to, order: Order::Assign(assignment) } => (to, assignment.fragment.plan_version),
        other => panic!("{other:?}"),
    }));
    assert_eq!(told, ["core-0", "core-1", "core-2"].map(|host| (name(host), 1)));
}

#[test]
fn an_unreachable_new_host_aborts_the_move() {
    let mut rig = Rig::running();
    rig.begin_move();
    rig.sync();
    rig.run();
    let bounced = Report { error: Some(HostError::Unreachable), ..Report::new(circuit_id()) };
    rig.call(|manager, context| manager.on_report(&name("core-2"), bounced, context));
    let why = "`core-2` cannot take part in the move: it is out of reach; the `filter` `op` stays at `core-1`";
    assert!(matches!(&rig.run()[..], [Event::Moved { result: Err(MoveError::Unavailable(said)), .. }] if said == why));
}

#[test]
fn a_lapsed_circuit_keeps_its_name_across_a_restart_until_it_is_deleted() {
    let mut rig = Rig::running();
    rig.now = 8 * 24 * 60 * 60;
    rig.run();
    rig.restart().unwrap();
    assert_eq!(rig.manager.find("ward").and_then(|id| rig.manager.standing(id)), Some(CircuitState::Lapsed));

    rig.call(|manager, context| manager.delete(circuit_id(), context));
    rig.restart().unwrap();
    assert_eq!(rig.manager.find("ward"), None);
}

#[test]
fn the_record_of_a_moving_circuit_has_its_golden_bytes() {
    let mut rig = Rig::running();
    rig.begin_move();
    let stored = rig.stored_record();
    assert_eq!(stored.escape_ascii().to_string(), include_str!("moving_record.golden").trim_end());
    assert_eq!(encode(&decode::<CircuitRecord>(stored).unwrap()), stored);
}

#[test]
fn a_stored_plan_with_a_bad_index_is_an_error() {
    let mut rig = Rig::running();
    let mut record: CircuitRecord = decode(rig.stored_record()).unwrap();
    record.plan.to_mut().legs[1].sink.stage = Some(7);
    record.save(&mut rig.storage);
    assert!(rig.restart().unwrap_err().to_string().ends_with("is corrupt: there is no stage 7"));
}

#[test]
fn a_stored_branch_that_its_plan_lacks_is_dropped() {
    let mut rig = Rig::running();
    let output = Table::CircuitBranch.all::<Branch>(&rig.storage).unwrap().remove(0);
    record::save_branch(&Branch { flow: crate::testing::flow(1), leg: 7, ..output }, &mut rig.storage);
    rig.restart().unwrap();
    assert_eq!(rig.manager.report(circuit_id(), &FakeNetwork).unwrap().links.len(), 1);
    assert_eq!(Table::CircuitBranch.all::<Branch>(&rig.storage).unwrap().len(), 1);
}
