//! Changes to where a running circuit's stages are: moves, the reviews that decide on them, and the recovery of moves
//! that a restored manager has forgotten.

use std::collections::BTreeMap;

use hourglass_model::time::Time;
use hourglass_model::{ProviderName, ServiceName};
use hourglass_services::layer::{Gauge, HostCapacity, PlanBackup};
use hourglass_storage::Storage;

use super::{Env, ManagedCircuit};
use crate::layout::Branch;
use crate::migration::{MoveRequest, MoveStep, PlannedMove, Verdict};
use crate::placer::Placer;
use crate::rebalancer::{Advice, Urgency};
use crate::recovery::{RecoveryStep, backup, has_source_answered};
use crate::setup::Phase;
use crate::surveys::{Questions, SurveyState};
use crate::view::Realized;
use crate::{Event, HostError, LaterHost, MoveError, Order, Survey};

// Moves.
impl ManagedCircuit {
    pub(crate) fn on_move_request(
        &mut self,
        operator: &str,
        to: ProviderName,
        env: &mut Env<'_>,
    ) -> Result<(), MoveError> {
        let unavailable = |why: &str| Err(MoveError::Unavailable(why.to_owned()));
        if !matches!(self.setup.phase(), Phase::Running) {
            return Err(MoveError::not_running());
        }
        let operators = Realized::new(&self.terms, &self.layout, env.network).operators;
        let request = MoveRequest::new(&operators, operator, &to)?;
        if self.migration.is_moving() {
            return unavailable("an operator of this circuit is moving already; try again when it is done");
        }
        if !self.recovery.allows_moves() {
            return unavailable(
                "this provider was restored, and has yet to hear where the operators are; try again soon",
            );
        }
        let done = Event::Moved { circuit: self.id(), result: Ok(()) };
        let stage = match request.check(&self.layout, self.ending.is_sealed())? {
            Verdict::AlreadyThere => {
                self.actions.emit(done);
                return Ok(());
            }
            Verdict::Stage(stage) => stage,
            Verdict::Lift { leg, index } => {
                let (stage, output) = self.layout.lift_filter(leg, index, env.network);
                self.save_branch(output, env.storage);
                self.versions.place_in_next();
                stage
            }
        };
        if *self.layout.plan().stages[stage].host() == to {
            self.layout.pin_in_place(stage);
            self.publish_version(env.storage);
            self.actions.emit(done);
            self.actions.wake_now();
        } else {
            self.begin_move(
                PlannedMove { stage, to, reason: "it was moved there, and is pinned".to_owned() },
                true,
                env,
            );
        }
        Ok(())
    }

    fn begin_move(&mut self, planned: PlannedMove, is_requested: bool, env: &mut Env<'_>) {
        let title = self.title_of(planned.stage, env.network);
        let from = self.layout.plan().stages[planned.stage].host();
        tracing::info!(circuit = %self.id(), %from, to = %planned.to, reason = planned.reason, "moving {title}");
        self.migration.begin(planned, is_requested, self.layout.plan(), self.versions.next(), env.now.time);
        self.publish_version(env.storage);
        self.actions.wake_now();
    }

    pub(super) fn advance_move(&mut self, env: &mut Env<'_>) {
        match self.migration.poll(&self.layout, &self.hosts, env.now.time) {
            None => {}
            Some(MoveStep::WakeBy(time)) => self.actions.wake_by(time),
            Some(MoveStep::Commit(relocation, deadline)) => {
                self.actions.wake_by(deadline);
                self.versions.place_in_next();
                for flow in self.layout.relocate(relocation, self.versions.next(), env.network) {
                    self.save_branch(flow, env.storage);
                }
                self.publish_version(env.storage);
            }
            Some(MoveStep::End(result)) => self.end_move(result, env),
            Some(MoveStep::Overdue(stage)) => {
                let title = self.title_of(stage, env.network);
                let to = self.layout.plan().stages[stage].host();
                let why = format!(
                    "{title} now belongs to `{to}`, and goes on there once the providers on its way are in reach"
                );
                self.answer_move(Err(MoveError::Unavailable(why)));
            }
        }
    }

    pub(super) fn abort_move_if_involved(&mut self, host: &ProviderName, error: &HostError, env: &mut Env<'_>) {
        // While the assignments are held, the error is about an earlier assignment than the move's.
        if !self.hosts.awaits_plan_sync(env.storage.synced_commit())
            && let Some(error) = self.migration.aborted_by(host, error, &self.layout)
        {
            self.end_move(Err(error), env);
        }
    }

    /// Ends the current move, if there is one. Every host is assigned again in either case.
    fn end_move(&mut self, mut result: Result<(), MoveError>, env: &mut Env<'_>) {
        // This must come first, so that the other copy's host is included, and drops the copy on finding it unlisted.
        self.assign_everywhere();
        let Some(moving) = self.migration.end() else { return };
        self.publish_version(env.storage);
        if let Err(MoveError::Refused(why) | MoveError::Unavailable(why)) = &mut result {
            let host = self.layout.plan().stages[moving.stage()].host();
            *why = format!("{why}; {} stays at `{host}`", self.title_of(moving.stage(), env.network));
            tracing::warn!(circuit = %self.id(), "a move was called off: {why}");
        }
        self.rebalancer.on_move_ended(result.as_ref().err().filter(|_| !moving.was_requested()), env.now.time);
        self.answer_move(result);
        self.actions.wake_now();
    }

    pub(super) fn answer_move(&mut self, result: Result<(), MoveError>) {
        if self.migration.take_waiter() {
            self.actions.emit(Event::Moved { circuit: self.id(), result });
        }
    }

    /// Stores the plan under a new version, and sends it to every host once it is on disk.
    pub(super) fn publish_version(&mut self, storage: &mut Storage) {
        self.versions.advance();
        self.assign_everywhere();
        self.hosts.forget_stage_reports();
        self.save(storage);
        self.hosts.hold_until(storage.pending_commit());
    }
}

// Surveys and reviews.
impl ManagedCircuit {
    pub(crate) fn on_survey_reply(
        &mut self,
        from: &ProviderName,
        capacity: Option<HostCapacity>,
        gauges: BTreeMap<ServiceName, Gauge>,
    ) {
        if self.surveys.on_reply(from, capacity, gauges) {
            self.actions.wake_now();
        }
    }

    pub(super) fn begin_survey(&mut self, questions: Questions, now: Time) {
        self.actions.wake_by(self.surveys.begin(&questions, now));
        for (to, services) in questions.services {
            self.actions.order(to, Order::Survey(Survey { circuit: self.id(), services }));
        }
    }

    /// Asks the providers on the circuit whose round trips are unknown, so that its delay can be predicted.
    pub(super) fn ask_for_round_trips(&mut self, env: &Env<'_>) {
        for to in self.cost_model(env.round_trips, env.network).unmeasured() {
            self.actions.order(to, Order::Survey(Survey { circuit: self.id(), services: BTreeMap::new() }));
        }
    }

    pub(super) fn rebalance(&mut self, env: &mut Env<'_>) {
        let now = env.now.time;
        let may_move = !self.migration.is_moving() && self.recovery.allows_moves() && !self.ending.is_sealed();
        if !may_move || self.layout.plan().stages.is_empty() {
            return;
        }
        match self.surveys.state(now) {
            SurveyState::Idle => {}
            SurveyState::Waiting(deadline) => return self.actions.wake_by(deadline),
            SurveyState::Answered => {
                let placer = Placer::new(self.subject(), self.surveys.replies(), env.round_trips, env.network);
                let advice = Advice::of(&placer, &self.layout, &self.hosts, |stage| self.title_of(stage, env.network));
                self.rebalancer.on_advice(advice, now);
                self.surveys.finish(self.layout.plan());
            }
        }
        if let Some(planned) = self.rebalancer.next_move(self.layout.plan()) {
            return self.begin_move(planned, false, env);
        }
        match self.rebalancer.poll_review(Urgency::of(&self.layout, &self.hosts, env.network), now) {
            Some(due) => self.actions.wake_by(due),
            None => self.begin_survey(self.subject().wide_questions(env.network), now),
        }
    }
}

// Recovery after a restore.
impl ManagedCircuit {
    pub(super) fn on_later_host(&mut self, LaterHost { flow, fencing_token, host }: LaterHost, now: Time) {
        let is_forgotten =
            |branch: &Branch| fencing_token > branch.fencing_token && *self.layout.host_of(branch) != host;
        if host != *self.terms.manager() && self.layout.branches().get(flow).is_some_and(is_forgotten) {
            self.recovery.on_later_host(host, now);
            self.versions.raise_to(fencing_token);
        }
        self.actions.wake_now();
    }

    /// A host has refused an assignment, and handed back the plan that it holds.
    pub(super) fn on_later_plan(&mut self, later: &PlanBackup, env: &mut Env<'_>) {
        if !self.setup.is_running() || later.placed <= self.versions.placed() {
            return;
        }
        self.abort_move_after_restore(env);
        match backup::read(later, &self.terms, &self.layout, env.network) {
            Ok(saved) => {
                tracing::warn!(circuit = %self.id(), "this provider had forgotten a move, and has learned of it from a host");
                // The hosts of the restored plan are told too, so that they drop the stages that they have made anew.
                self.assign_everywhere();
                self.layout.adopt(saved.plan, saved.readers, saved.outputs);
                self.versions.raise_to(saved.version);
                self.recovery.on_plan_adopted();
            }
            Err(error) => tracing::warn!(circuit = %self.id(), "a host has a later plan that cannot be used: {error}"),
        }
        self.versions.adopt_placed(later.placed);
        self.report_forgotten_move();
        self.fence_earlier_flows(env);
    }

    /// A host or a source has refused an assignment or a flow, because it has seen this version.
    pub(super) fn on_later_version(&mut self, version: u64, env: &mut Env<'_>) {
        if !self.setup.is_running() {
            return;
        }
        self.actions.wake_now();
        if version > self.versions.current() {
            self.versions.raise_to(version);
            self.publish_version(env.storage);
            self.report_forgotten_move();
            self.abort_move_after_restore(env);
        } else {
            self.recovery.on_refusal(env.now.time);
            if self.migration.uncommitted().is_some() {
                self.abort_move_after_restore(env);
            }
        }
    }

    pub(super) fn advance_recovery(&mut self, env: &mut Env<'_>) {
        if self.recovery.allows_moves() {
            return;
        }
        self.recovery.forget_revoked(|host| env.network.is_revoked(host));
        let hosts_answered = self.hosts.awaited().all(|host| self.layout.hosts_only_helpers(host));
        let sources_answered =
            self.searches.are_producers_answered() && self.layout.branches().iter().all(has_source_answered);
        while let Some(step) = self.recovery.poll(env.now.time, hosts_answered, sources_answered) {
            match step {
                RecoveryStep::ConfirmPlan => self.assign_everywhere(),
                RecoveryStep::AllowMoves => {
                    self.versions.skip_forgotten(env.storage.run_id());
                    self.save(env.storage);
                }
                // A host that was wiped has no fragment, and so would never make a liveness check by itself.
                RecoveryStep::AskHosts(hosts) => {
                    for host in &hosts {
                        self.hosts.assign_whole(host);
                    }
                }
                RecoveryStep::Fence => {
                    self.abort_move_after_restore(env);
                    return self.fence_earlier_flows(env);
                }
            }
        }
        self.actions.wake_by(self.recovery.deadline());
    }

    fn abort_move_after_restore(&mut self, env: &mut Env<'_>) {
        self.end_move(Err(MoveError::Unavailable("this provider was restored".to_owned())), env);
    }

    fn report_forgotten_move(&mut self) {
        if self.recovery.on_forgotten_move() {
            self.actions.emit(Event::RolledBack(self.id()));
        }
    }

    /// Gives every flow a fencing token above all that are known, so that the present plan stands.
    fn fence_earlier_flows(&mut self, env: &mut Env<'_>) {
        self.layout.fence_all(self.versions.next());
        for flow in self.layout.branches().flows() {
            self.save_branch(flow, env.storage);
        }
        self.recovery.on_fenced(env.now.time);
        self.publish_version(env.storage);
        self.actions.wake_now();
    }
}
