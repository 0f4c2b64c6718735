//! What passes between a circuit and its hosts: assignments, reports and liveness checks.

use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{FlowId, ProviderName};
use hourglass_services::flow::{Health, Refusal};
use hourglass_services::layer::{FlowReport, Holdings};

use super::{Action, Env, ManagedCircuit};
use crate::assignment::{AssignmentBuilder, Leftovers, copies_at};
use crate::hosts::is_source_gone;
use crate::layout::Branch;
use crate::plan::Stage;
use crate::{Event, Order, Report, SetupError};

/// How often a circuit whose assignments wait for the disk checks whether the disk is failing.
const DISK_CHECK: Duration = Duration::from_secs(5);

impl ManagedCircuit {
    pub(crate) fn on_report(&mut self, from: &ProviderName, mut report: Report, env: &mut Env<'_>) {
        for later in std::mem::take(&mut report.later_hosts) {
            self.on_later_host(later, env.now.time);
        }
        if !report.serials.is_empty() {
            self.recovery.on_answer_from(from);
        }
        if let Some(backup) = &report.later_plan {
            return self.on_later_plan(backup, env);
        }
        // A restored manager's versions may catch up with those that it has forgotten, though its plan does not. So a
        // refusal of the latest assignment counts, whatever version it names.
        if let Some(version) = report.later_version
            && (version > self.versions.current() || self.hosts.is_latest(from, &report.serials))
        {
            return self.on_later_version(version, env);
        }
        if !self.hosts.contains(from) {
            return;
        }

        let is_first_answer = self.hosts.on_report(from, &mut report, env.now.time);
        if let Some(error) = report.error {
            if !self.setup.is_running() && !self.layout.hosts_only_helpers(from) {
                return self.delete(SetupError::Host { host: from.clone(), error }, env.storage);
            }
            tracing::debug!(circuit = %self.id(), host = %from, %error, "a host cannot run its fragment");
            if report.later_version.is_none() {
                self.abort_move_if_involved(from, &error, env);
            }
        }
        if is_first_answer {
            // The outputs of the host's stages may have been opened before those stages were there.
            let was_early = |branch: &&Branch| {
                branch.source.provider == *from && branch.health == Health::Refused(Refusal::Missing)
            };
            for flow in Vec::from_iter(self.layout.branches().iter().filter(was_early).map(|branch| branch.flow)) {
                self.assign_branch(flow);
            }
        }
        for flow in report.flows {
            self.on_flow_report(from, flow, env);
        }
        self.actions.wake_now();
    }

    fn on_flow_report(&mut self, from: &ProviderName, report: FlowReport, env: &mut Env<'_>) {
        let flow = report.flow;
        let Some(branch) = self.layout.branches().get(flow).filter(|branch| self.layout.host_of(branch) == from) else {
            if is_source_gone(&report) && self.migration.snapshot_flow(&self.layout) != Some(flow) {
                self.actions.order(from.clone(), Order::Detach(flow));
            }
            return;
        };
        if let Health::Refused(Refusal::Moved(fencing_token)) = report.health
            && fencing_token > branch.fencing_token
        {
            return self.on_later_version(fencing_token, env);
        }
        let need = self.layout.leg_of(branch).need();
        let was_cut_off = matches!(branch.health, Health::Disconnected | Health::Refused(_));
        let has_changed = branch.health != report.health;
        self.layout.on_flow_report(report);
        match need {
            _ if !self.setup.is_running() => {}
            Some(need) if is_source_gone(&report) => {
                self.assign_helpers_after(flow);
                self.remove_branch(flow, env.storage);
                self.actions.order(from.clone(), Order::Detach(flow));
                self.actions.wake_by(self.searches.retry_soon(need, env.now.time));
            }
            // The stage's host may have come back wiped, and would then not know to ask for its fragment.
            None if was_cut_off && has_changed => self.hosts.reassign(&self.layout.branches()[flow].source.provider),
            _ => {}
        }
    }

    /// A provider that has a fragment of the circuit asks whether the circuit is alive, and lists what it holds.
    pub(crate) fn on_liveness_check(&mut self, from: &ProviderName, holdings: Holdings, now: Time) {
        self.hosts.on_liveness_check(from, now);
        if self.setup.is_running() && self.is_out_of_date(from, &holdings) {
            self.hosts.assign_whole(from);
            self.actions.wake_now();
        }
        let leftovers = Leftovers {
            layout: &self.layout,
            version: self.versions.current(),
            snapshot_flow: self.migration.snapshot_flow(&self.layout),
            is_running: self.setup.is_running(),
            is_complete: self.ending.is_complete(),
            has_searched: self.searches.are_producers_answered(),
        };
        let flow = |number| FlowId { circuit: self.terms.id, number };
        let cursors = holdings.closed_flows.into_iter().map(|number| leftovers.for_cursor(flow(number)));
        let relays =
            holdings.relays.into_iter().map(|(number, token, source)| leftovers.for_relay(flow(number), token, source));
        for order in cursors.chain(relays).flatten() {
            self.actions.order(from.clone(), order);
        }
    }

    fn is_out_of_date(&self, provider: &ProviderName, holdings: &Holdings) -> bool {
        // The provider still has a copy of a stage that has moved away.
        let has_stray_stage =
            holdings.stages > 0 && holdings.stages > copies_at(provider, &self.layout, &self.migration).count();
        // The provider was wiped, and has since been given only the flows that were new.
        let assigned =
            || self.layout.branches().iter().filter(|branch| self.layout.host_of(branch) == provider).count();
        let is_remote_host = provider != self.terms.manager() && self.hosts.contains(provider);
        let lacks_flows =
            is_remote_host && !self.ending.is_complete() && holdings.inputs.is_some_and(|inputs| inputs < assigned());
        has_stray_stage || lacks_flows
    }

    pub(crate) fn on_reconnected(&mut self, provider: Option<&ProviderName>) {
        if self.hosts.on_reconnected(provider) {
            self.actions.wake_now();
        }
    }

    pub(super) fn send_assignments(&mut self, env: &mut Env<'_>) {
        if self.hosts.awaits_plan_sync(env.storage.synced_commit()) {
            self.actions.push(Action::WakeWhenSynced);
            if env.storage.is_failing() {
                self.actions.emit(Event::AwaitsDisk);
            }
            return self.actions.wake_by(env.now.time + DISK_CHECK);
        }
        let blocked = self.setup.blocked_hosts(&self.layout, &self.hosts);
        let (due, next_resend) = self.hosts.take_due(env.now.time, &blocked);
        self.actions.wake_by(next_resend);
        let builder = AssignmentBuilder {
            terms: &self.terms,
            lease: self.lease.term(),
            is_running: self.setup.is_running(),
            layout: &self.layout,
            versions: &self.versions,
            coverage: &self.coverage,
            ending: &self.ending,
            migration: &self.migration,
            recovery: &self.recovery,
            network: env.network,
        };
        for due in due {
            let assignment = builder.build(&due);
            // A provider that hosts nothing any more is told once. If it misses that, its liveness check will show it.
            if !self.current_hosts().any(|host| *host == due.host) {
                self.hosts.remove(&due.host);
            }
            self.actions.order(due.host, Order::Assign(Box::new(assignment)));
        }
    }

    /// The manager, and every provider that has a copy of a stage. A provider may come more than once.
    pub(super) fn current_hosts(&self) -> impl Iterator<Item = &ProviderName> {
        let other_copy = self.migration.current().map(|moving| &moving.other().provider);
        self.layout.plan().stages.iter().map(Stage::host).chain(other_copy).chain([self.terms.manager()])
    }

    pub(super) fn assign_everywhere(&mut self) {
        for host in Vec::from_iter(self.current_hosts().cloned()) {
            self.hosts.assign_whole(&host);
        }
    }

    pub(super) fn assign_branch(&mut self, flow: FlowId) {
        self.hosts.assign_flow(self.layout.host_of(&self.layout.branches()[flow]), flow);
    }

    /// Call when a producer has joined or is about to leave: every stage above a helper must know whom to wait for.
    pub(super) fn assign_helpers_after(&mut self, flow: FlowId) {
        for output in self.layout.helpers_after(&self.layout.branches()[flow]) {
            self.hosts.assign_flow(self.layout.host_of(output), output.flow);
        }
    }
}
