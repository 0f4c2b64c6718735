//! A circuit's life: its set-up, the producers that join it, and its end.

use hourglass_model::time::Time;
use hourglass_registry::Found;
use hourglass_services::flow::Health;
use hourglass_storage::Storage;

use super::{Action, Env, ManagedCircuit, RegistryAction};
use crate::coverage::Coverage;
use crate::ending::EndStep;
use crate::layout::CONSUMER;
use crate::plan::{Plan, Sink};
use crate::searches::readers_of;
use crate::setup::{Resolution, Resolver};
use crate::{Event, MoveError, Order, SetupError, record};

// Set-up.
impl ManagedCircuit {
    pub(crate) fn on_opened(&mut self) {
        self.actions.wake_now();
        for need in 0..self.terms.needs.len() {
            self.search(need);
        }
    }

    pub(crate) fn on_loaded(&mut self, env: &mut Env<'_>) {
        self.actions.wake_now();
        if !self.setup.is_running() {
            return;
        }
        self.assign_everywhere();
        self.announce();
        // The last version may not have been synced before the restart, so the hosts get a new one.
        if self.versions.current() > 0 {
            self.migration.drop_uncommitted();
            self.publish_version(env.storage);
        }
        if env.storage.rollback().is_some() && self.may_have_forgotten_producers() {
            self.actions.emit(Event::RolledBack(self.id()));
        }
        self.search_for_producers();
    }

    pub(super) fn advance_setup(&mut self, env: &mut Env<'_>) {
        if let Err(error) = self.resolve_and_link(env) {
            self.delete(error, env.storage);
        }
    }

    fn resolve_and_link(&mut self, env: &mut Env<'_>) -> Result<(), SetupError> {
        let now = env.now.time;
        if self.setup.is_resolving() {
            let ManagedCircuit { terms, searches, surveys, .. } = self;
            let resolver = Resolver { terms, searches, surveys, round_trips: env.round_trips, network: env.network };
            match self.setup.poll_resolving(&resolver, now)? {
                Resolution::WakeBy(time) => self.actions.wake_by(time),
                Resolution::Survey(questions) => self.begin_survey(questions, now),
                Resolution::Planned(plan) => self.begin_linking(plan, env),
            }
        }
        if !self.setup.is_resolving() {
            self.actions.wake_by(self.setup.linking_deadline(now));
            if self.setup.poll_linking(&self.terms.needs, &self.layout, &self.hosts, now)? {
                self.start(env);
            }
        }
        Ok(())
    }

    fn begin_linking(&mut self, plan: Plan, env: &mut Env<'_>) {
        self.surveys.finish(&plan);
        if plan.has_query() {
            self.coverage = Coverage::new(&self.terms);
        }
        self.layout.realize(plan, env.network);
        self.assign_everywhere();
        for need in 0..self.terms.needs.len() {
            if self.terms.needs[need].is_operator() {
                self.actions.registry(RegistryAction::CancelLookup(need));
            } else {
                self.add_found_producers(need, env);
            }
        }
        self.update_coverage(env.storage);
    }

    fn start(&mut self, env: &mut Env<'_>) {
        self.lease.renew(env.now.time);
        self.save(env.storage);
        for flow in self.layout.branches().flows() {
            self.save_branch(flow, env.storage);
        }
        self.assign_everywhere();
        self.announce();
        tracing::info!(circuit = %self.id(), name = self.terms.owner.name, "a circuit is running");
        self.actions.emit(Event::Recorded(self.id()));
        self.actions.wake_now();
        self.ask_for_round_trips(env);
    }

    pub(super) fn await_start(&mut self, env: &mut Env<'_>) {
        match self.setup.poll_starting(&self.hosts, env.now.time) {
            Some(deadline) => self.actions.wake_by(deadline),
            None => {
                self.on_renew(env);
                self.actions.emit(Event::SetUp { circuit: self.id(), result: Ok(()) });
                self.actions.wake_now();
            }
        }
    }

    fn announce(&mut self) {
        self.actions.registry(RegistryAction::Announce(Box::new(self.terms.listing())));
    }
}

// Searches, and the producers that they find.
impl ManagedCircuit {
    pub(crate) fn on_found(&mut self, need: usize, found: Vec<Found>, env: &mut Env<'_>) {
        self.searches.on_found(need, found, self.setup.is_resolving());
        if !self.setup.is_resolving() {
            self.add_found_producers(need, env);
        }
    }

    pub(crate) fn on_settled(&mut self, need: usize, is_full: bool) {
        self.searches.on_settled(need, is_full);
        self.actions.wake_now();
    }

    pub(super) fn retry_searches(&mut self, now: Time) {
        for need in self.searches.take_retries(now) {
            self.search(need);
        }
        self.actions.wake_by(self.searches.next_retry());
    }

    /// Tells the queries' roots if the producers that they may lack have changed.
    pub(super) fn update_coverage(&mut self, storage: &mut Storage) {
        if !self.ending.is_closed() && self.layout.plan().has_query() && self.coverage.update(&self.searches) {
            self.save(storage);
            self.assign_everywhere();
        }
    }

    fn search(&mut self, need: usize) {
        self.actions.registry(RegistryAction::CancelLookup(need));
        if self.searches.restart(need, self.layout.branches().fills(need), self.ending.is_closed()) {
            let wanted = &self.terms.needs[need];
            self.actions.registry(RegistryAction::Lookup { need, query: wanted.query(), watch: !wanted.is_operator() });
        }
    }

    fn search_for_producers(&mut self) {
        for need in Vec::from_iter(self.terms.producer_needs()) {
            self.search(need);
        }
    }

    fn cancel_lookups(&mut self) {
        for need in 0..self.terms.needs.len() {
            self.actions.registry(RegistryAction::CancelLookup(need));
        }
    }

    fn add_found_producers(&mut self, need: usize, env: &mut Env<'_>) {
        let joining = self.searches.take_joining(need, self.layout.branches().fills(need), self.ending.is_sealed());
        let leg = self.layout.plan().leg_for(need);
        for found in &joining {
            self.add_producer(leg, need, found, env);
        }
        if self.terms.needs[need].wants_one() && !joining.is_empty() {
            self.actions.registry(RegistryAction::CancelLookup(need));
        }
        self.actions.wake_now();
    }

    fn add_producer(&mut self, leg: usize, need: usize, found: &Found, env: &mut Env<'_>) {
        self.restrict_readers(leg, found, env.storage);
        let known = self.layout.producer_flow(leg, &found.endpoint());
        if let Some(health) = self.layout.branches().get(known).map(|branch| branch.health) {
            self.layout.share_producer(need, known);
            // The new announcement may fix whatever made the producer refuse.
            if matches!(health, Health::Refused(_)) {
                self.assign_branch(known);
            }
            return;
        }

        let helper = self.add_helpers(leg, found, env);
        let flow = self.layout.add_producer(leg, found, helper, self.versions.current());
        self.save_branch(flow, env.storage);
        let host = self.layout.host_of(&self.layout.branches()[flow]);
        self.hosts.note_joining(host, flow);
        // A remote host must not open a flow that a crash could make the manager forget: the manager might then pick
        // another producer, or move the stage without this flow's cursor. But a steady stream of producers must not
        // hold the assignments back for ever, so only a sole producer extends a hold.
        let may_hold = self.terms.needs[need].wants_one() || !self.hosts.awaits_plan_sync(env.storage.synced_commit());
        if self.setup.is_running() && host != self.terms.manager() && may_hold {
            self.hosts.hold_until(env.storage.pending_commit());
        }
        self.assign_helpers_after(flow);
        self.assign_branch(flow);
    }

    /// Storing a producer's items, or choosing where to work on them, must not open them to providers that the producer
    /// does not allow. An exported view is the exception, since opening its result to others is its purpose.
    fn restrict_readers(&mut self, leg: usize, found: &Found, storage: &mut Storage) {
        let Some(allowed) = readers_of(found, self.terms.manager()).filter(|_| !self.terms.is_exported_view()) else {
            return;
        };
        let plan = self.layout.plan();
        for stage in Vec::from_iter(plan.stages_after(&plan.legs[leg])) {
            if self.layout.narrow_readers(stage, &allowed) {
                self.save(storage);
                // Other circuits may read the output of a store or an application's operator, so its host must know.
                let stage = &self.layout.plan().stages[stage];
                if !stage.is_movable() {
                    self.hosts.reassign(stage.host());
                }
            }
        }
        if self.layout.narrow_readers(CONSUMER, &allowed) {
            self.save(storage);
        }
    }

    /// Adds the helpers that are missing on a new producer's route. Returns the helper that the producer sends to.
    fn add_helpers(&mut self, leg: usize, found: &Found, env: &mut Env<'_>) -> Option<Sink> {
        let root = self.layout.plan().legs[leg].sink;
        let mut lowest = None;
        for endpoint in self.layout.helper_route(leg, found, env.network) {
            let stage = self.layout.find_helper(&endpoint).unwrap_or_else(|| {
                self.hosts.assign_whole(&endpoint.provider);
                let helper = self.layout.add_helper(endpoint, root, lowest.unwrap_or(root), env.network);
                if helper.changes_allotments {
                    self.assign_everywhere();
                }
                self.save(env.storage);
                self.save_branch(helper.output, env.storage);
                // A manager that lost the helper in a crash would have its host drop it, with all that it had merged.
                if self.setup.is_running() {
                    self.hosts.hold_until(env.storage.pending_commit());
                }
                helper.stage
            });
            lowest = Some(Sink { stage: Some(stage), input: 0 });
        }
        lowest
    }
}

// The end.
impl ManagedCircuit {
    pub(crate) fn on_end_now(&mut self, env: &mut Env<'_>) {
        if self.setup.is_running() && self.ending.end_at(env.now.wall) {
            self.save(env.storage);
            self.advance_ending(env);
        }
    }

    pub(crate) fn on_delete(&mut self, storage: &mut Storage) {
        self.delete(SetupError::Deleted, storage);
    }

    pub(super) fn advance_ending(&mut self, env: &mut Env<'_>) {
        let knows_producers = || self.searches.knows_all_producers(|need| self.layout.is_filled_locally(need));
        match self.ending.poll(env.now, self.migration.is_moving(), knows_producers) {
            None => {}
            Some(EndStep::WakeBy(time)) => self.actions.wake_by(time),
            Some(EndStep::Sealed) => {
                self.assign_everywhere();
                self.save(env.storage);
                self.actions.wake_now();
                // What the registry answered before an outage may lack producers that have come since.
                self.search_for_producers();
            }
            Some(EndStep::Closed) => {
                self.save(env.storage);
                self.cancel_lookups();
                self.drain(env.storage);
            }
            Some(EndStep::Drain) => self.drain(env.storage),
        }
    }

    fn drain(&mut self, storage: &mut Storage) {
        // What a host reported of its flows before it knew that they end may be out of date.
        if !self.hosts.have_all_answered() {
            return;
        }
        for flow in self.layout.drain_stages() {
            self.save_branch(flow, storage);
            // A local stage reports that its input is complete before its last outputs are on disk.
            self.hosts.hold_until(storage.pending_commit());
            self.assign_branch(flow);
        }
        if self.layout.has_all_input(None) {
            self.ending.complete();
            // A host that was wiped may have reopened its inputs, with nobody left to read its output.
            self.assign_everywhere();
            self.save(storage);
            self.actions.emit(Event::Completed(self.id()));
        }
    }

    /// A named circuit leaves its record behind, so that its application learns that it has missed items, and does not
    /// start afresh unawares.
    pub(super) fn lapse(&mut self, storage: &mut Storage) {
        tracing::info!(circuit = %self.id(), "a circuit's lease lapsed");
        if self.terms.owner.name.is_none() {
            return self.on_delete(storage);
        }
        self.tear_down(storage);
        self.setup.lapse();
        self.save(storage);
    }

    /// `error` is the answer for an application that still waits for the set-up.
    pub(super) fn delete(&mut self, error: SetupError, storage: &mut Storage) {
        if self.setup.owes_answer() {
            self.actions.emit(Event::SetUp { circuit: self.id(), result: Err(error) });
        }
        self.tear_down(storage);
        self.setup.delete();
        record::delete(self.id(), storage);
        self.actions.push(Action::Forget);
    }

    /// Has every host drop its fragment. The providers further upstream follow as their flows are closed.
    fn tear_down(&mut self, storage: &mut Storage) {
        self.cancel_lookups();
        self.actions.push(Action::CancelWake);
        self.answer_move(Err(MoveError::Refused("the circuit has ended".to_owned())));
        for flow in self.layout.branches().flows() {
            self.remove_branch(flow, storage);
        }
        self.actions.registry(RegistryAction::Withdraw(self.terms.listed_name()));
        for host in self.hosts.remove_all() {
            self.actions.order(host, Order::Remove(self.id()));
        }
    }
}
