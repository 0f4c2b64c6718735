//! One managed circuit, as a state machine.
//!
//! Each `on_*` method is an input. After any input, [`poll`](ManagedCircuit::poll) until `None`. Most inputs only record what
//! happened and ask for a tick, and [`on_tick`](ManagedCircuit::on_tick) then takes every step that has become due.
//!
//! The circuit keeps no state of its own but the lease. It asks an owner what to do, and applies the answer to the other
//! owners, to storage and to its actions:
//!
//! - `lifecycle.rs`: from the request to the start, producers that join, and the end
//! - `hosting.rs`: assignments to hosts, and their reports
//! - `moves.rs`: moves, rebalancing, and recovery after a restore
//! - `status.rs`: read-only questions

mod actions;
mod hosting;
mod lifecycle;
mod moves;
mod status;

use std::borrow::Cow;
use std::cell::Cell;
use std::time::Duration;

use hourglass_model::lease::Lease;
use hourglass_model::time::Now;
use hourglass_model::{CircuitId, FlowId};
use hourglass_storage::Storage;

use actions::Actions;
pub(crate) use actions::{Action, RegistryAction};

use crate::Network;
use crate::coverage::Coverage;
use crate::ending::Ending;
use crate::hosts::Hosts;
use crate::layout::Layout;
use crate::migration::Migration;
use crate::placer::RoundTrips;
use crate::rebalancer::Rebalancer;
use crate::record::{self, CircuitRecord, StoredCircuit};
use crate::recovery::Recovery;
use crate::searches::Searches;
use crate::setup::{Phase, Request, Setup};
use crate::surveys::Surveys;
use crate::terms::Terms;
use crate::versions::Versions;

/// How long a lapse is put off while the disk is failing. Such a disk cannot record the lapse, so a crash would bring
/// the circuit back without its stages. The wait is bounded, because this circuit's backlog may be what fills the disk.
const LAPSE_DELAY: Duration = Duration::from_secs(60);

pub(crate) struct ManagedCircuit {
    terms: Terms,
    lease: Lease,
    setup: Setup,
    layout: Layout,
    versions: Versions,
    searches: Searches,
    coverage: Coverage,
    hosts: Hosts,
    surveys: Surveys,
    migration: Migration,
    rebalancer: Rebalancer,
    recovery: Recovery,
    ending: Ending,
    actions: Actions,
    /// The invariants have been checked since the last input.
    is_checked: Cell<bool>,
}

/// What a circuit is lent for one input.
pub(crate) struct Env<'a> {
    pub(crate) now: Now,
    pub(crate) storage: &'a mut Storage,
    pub(crate) network: &'a dyn Network,
    pub(crate) round_trips: &'a RoundTrips,
}

impl ManagedCircuit {
    /// The first input must be [`on_opened`](Self::on_opened).
    pub(crate) fn new(terms: Terms, request: Request, lease: Lease, ending: Ending, now: Now) -> ManagedCircuit {
        ManagedCircuit {
            lease,
            setup: Setup::new(request, now.time),
            layout: Layout::new(&terms),
            versions: Versions::default(),
            searches: Searches::new(&terms),
            coverage: Coverage::default(),
            hosts: Hosts::new(terms.manager().clone()),
            surveys: Surveys::default(),
            migration: Migration::default(),
            rebalancer: Rebalancer::default(),
            recovery: Recovery::default(),
            ending,
            actions: Actions::default(),
            is_checked: Cell::new(false),
            terms,
        }
    }

    /// The first input must be [`on_loaded`](Self::on_loaded).
    pub(crate) fn load(stored: StoredCircuit, now: Now, storage: &mut Storage) -> ManagedCircuit {
        let StoredCircuit { mut record, mut lease, branches } = stored;
        lease.resume(now.time);
        record.birth.resume(now);
        let terms = Terms {
            id: record.id,
            owner: record.owner.into_owned(),
            request: record.request.into_owned(),
            birth: record.birth,
            begin: record.begin,
            priority: record.priority,
            delivery: record.delivery,
            notify: record.notify,
            needs: record.needs.into_owned(),
        };
        let was_rolled_back = storage.rollback().is_some();
        let circuit = ManagedCircuit {
            lease,
            setup: Setup::load(record.lapsed),
            layout: Layout::load(&terms, record.plan.into_owned(), record.readers.into_owned(), branches),
            versions: record.versions,
            searches: Searches::new(&terms),
            coverage: record.coverage.into_owned(),
            hosts: Hosts::new(terms.manager().clone()),
            surveys: Surveys::default(),
            migration: Migration::load(record.moving),
            rebalancer: Rebalancer::default(),
            recovery: Recovery::load(record.recovery, was_rolled_back, now.time),
            ending: Ending::load(record.until, record.was_ended, record.end),
            actions: Actions::default(),
            is_checked: Cell::new(false),
            terms,
        };
        if was_rolled_back {
            circuit.save(storage);
        }
        circuit
    }

    /// Takes every step that is due.
    pub(crate) fn on_tick(&mut self, env: &mut Env<'_>) {
        self.update_coverage(env.storage);
        let lapses_at = self.lease.expires() + if env.storage.is_failing() { LAPSE_DELAY } else { Duration::ZERO };
        match self.setup.phase() {
            Phase::Resolving { .. } | Phase::Linking { .. } => self.advance_setup(env),
            Phase::Starting { .. } => self.await_start(env),
            Phase::Running if lapses_at <= env.now.time => self.lapse(env.storage),
            Phase::Running => {
                self.actions.wake_by(lapses_at);
                self.retry_searches(env.now.time);
                self.advance_recovery(env);
                self.advance_move(env);
                self.rebalance(env);
                self.advance_ending(env);
            }
            Phase::Lapsed => {}
            Phase::Deleted => unreachable!("a deleted circuit gets no input"),
        }
        if !self.setup.is_deleted() {
            self.send_assignments(env);
        }
    }

    pub(crate) fn on_renew(&mut self, env: &mut Env<'_>) {
        if self.setup.is_running() && self.lease.renew(env.now.time) {
            record::save_lease(self.id(), &self.lease, env.storage);
        }
    }

    pub(crate) fn poll(&mut self) -> Option<Action> {
        self.is_checked.set(false);
        self.actions.pop()
    }

    pub(crate) fn id(&self) -> CircuitId {
        self.terms.id
    }

    /// Costs nothing for a circuit that has had no input since the last check.
    pub(crate) fn check_invariants(&self) {
        if self.is_checked.replace(true) {
            return;
        }
        assert!(self.actions.is_empty(), "a circuit's actions were not carried out");
        assert!(!self.setup.is_deleted(), "a deleted circuit was not forgotten");
        self.layout.check_invariants(&self.terms.needs, !self.setup.is_resolving());
        self.versions.check_invariants();
        self.hosts.check_invariants();
        self.migration.check_invariants(self.layout.plan(), self.versions.current());
        self.rebalancer.check_invariants(self.layout.plan());
        self.recovery.check_invariants();
        self.ending.check_invariants();

        assert!(!(self.migration.is_moving() && self.ending.is_sealed()), "a stage of a sealed circuit is moving");
        assert!(!(self.migration.is_moving() && self.setup.owes_answer()), "a stage is moving during set-up");
        if self.setup.is_resolving() || self.setup.has_lapsed() {
            assert!(self.hosts.is_empty(), "a circuit that is resolving or has lapsed has hosts");
        } else {
            assert!(
                self.current_hosts().all(|host| self.hosts.contains(host)),
                "a stage's host is not kept up to date"
            );
        }
    }

    /// Stores the record and the lease, unless the circuit has yet to start.
    fn save(&self, storage: &mut Storage) {
        if !self.setup.is_running() && !self.setup.has_lapsed() {
            return;
        }
        let terms = &self.terms;
        let record = CircuitRecord {
            id: terms.id,
            owner: Cow::Borrowed(&terms.owner),
            request: Cow::Borrowed(&terms.request),
            birth: terms.birth,
            begin: terms.begin,
            until: self.ending.until(),
            was_ended: self.ending.was_ended(),
            priority: terms.priority,
            delivery: terms.delivery,
            notify: terms.notify,
            needs: Cow::Borrowed(&terms.needs),
            plan: Cow::Borrowed(self.layout.plan()),
            versions: self.versions,
            moving: self.migration.current().cloned(),
            recovery: self.recovery.flags(),
            readers: Cow::Borrowed(self.layout.readers()),
            coverage: Cow::Borrowed(&self.coverage),
            end: self.ending.flags(),
            lapsed: self.setup.has_lapsed(),
        };
        record.save(storage);
        record::save_lease(terms.id, &self.lease, storage);
    }

    /// Stores a branch, unless the circuit has yet to start.
    fn save_branch(&self, flow: FlowId, storage: &mut Storage) {
        if self.setup.is_running() {
            record::save_branch(&self.layout.branches()[flow], storage);
        }
    }

    fn remove_branch(&mut self, flow: FlowId, storage: &mut Storage) {
        self.layout.remove_branch(flow);
        record::delete_branch(flow, storage);
    }
}
