//! Keeps each host's fragment of a circuit up to date, over links that lose messages whenever they fail.
//!
//! The circuit marks what a host must be sent: its whole fragment, or single flows. Each assignment has a serial, and
//! the whole fragment is resent, with a doubling delay, until the host has answered every serial.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_model::backoff::Backoff;
use hourglass_model::time::Time;
use hourglass_model::{Endpoint, FlowId, ProviderName};
use hourglass_services::flow::{Health, Refusal};
use hourglass_services::layer::{FlowReport, StageReport, StageState};
use hourglass_storage::Commit;

use crate::Report;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(8);
/// A host checks every 30 s that its circuit is alive. A host that is silent for this long may have lost its fragment.
const SILENCE: Duration = Duration::from_secs(75);

pub(crate) struct Hosts {
    manager: ProviderName,
    hosts: BTreeMap<ProviderName, Host>,
    /// No assignment is sent until this commit is synced, so that no host acts on a change that a crash could undo.
    held_until: Option<Commit>,
}

#[derive(Default)]
struct Host {
    needs_whole: bool,
    unsent_flows: BTreeSet<FlowId>,
    /// Of the last assignment.
    serial: u64,
    unanswered: BTreeSet<u64>,
    /// Each new flow, with the serial of the assignment that brings it, until that assignment is answered.
    joining: BTreeMap<FlowId, u64>,
    retry: Retry,
    /// When to resend the whole fragment, unless the host is heard from first.
    resend_at: Option<Time>,
    has_answered: bool,
    /// This and the fields below are from the host's last report.
    warnings: Vec<String>,
    stages: Vec<StageReport>,
    is_draining: bool,
    has_failed: bool,
}

struct Retry(Backoff);

impl Default for Retry {
    fn default() -> Retry {
        Retry(Backoff::new(FIRST_RETRY, LAST_RETRY))
    }
}

/// An assignment to build and send.
#[derive(Debug, PartialEq)]
pub(crate) struct Due {
    pub(crate) host: ProviderName,
    pub(crate) serial: u64,
    /// `None` stands for the host's whole fragment.
    pub(crate) flows: Option<BTreeSet<FlowId>>,
}

impl Hosts {
    pub(crate) fn new(manager: ProviderName) -> Hosts {
        Hosts { manager, hosts: BTreeMap::new(), held_until: None }
    }

    /// Marks a host's whole fragment to be sent, and adds the host if it is new.
    pub(crate) fn assign_whole(&mut self, host: &ProviderName) {
        self.hosts.entry(host.clone()).or_default().needs_whole = true;
    }

    /// Like [`assign_whole`](Self::assign_whole), but does nothing for a provider that is not a host.
    pub(crate) fn reassign(&mut self, provider: &ProviderName) {
        if let Some(host) = self.hosts.get_mut(provider) {
            host.needs_whole = true;
        }
    }

    pub(crate) fn assign_flow(&mut self, host: &ProviderName, flow: FlowId) {
        self.hosts.entry(host.clone()).or_default().unsent_flows.insert(flow);
    }

    /// A new flow's producer may have been on the circuit before. Until the host answers the next assignment, a report
    /// that the producer is gone may date from then, and is ignored.
    pub(crate) fn note_joining(&mut self, host: &ProviderName, flow: FlowId) {
        let host = self.hosts.entry(host.clone()).or_default();
        host.joining.insert(flow, host.serial + 1);
    }

    /// Messages to or from `provider`, or every remote host if that is `None`, may have been lost. Returns whether any
    /// host is affected.
    pub(crate) fn on_reconnected(&mut self, provider: Option<&ProviderName>) -> bool {
        let mut is_affected = false;
        for (name, host) in &mut self.hosts {
            if *name != self.manager && provider.is_none_or(|provider| provider == name) {
                host.needs_whole = true;
                is_affected = true;
            }
        }
        is_affected
    }

    pub(crate) fn hold_until(&mut self, commit: Commit) {
        self.held_until = Some(commit);
    }

    pub(crate) fn awaits_plan_sync(&self, synced: Commit) -> bool {
        self.held_until.is_some_and(|commit| commit > synced)
    }

    /// Takes the assignments that are due, except to `blocked` hosts. Also returns when the next resend is due.
    pub(crate) fn take_due(&mut self, now: Time, blocked: &BTreeSet<ProviderName>) -> (Vec<Due>, Time) {
        let mut due = Vec::new();
        let mut next_resend = Time::NEVER;
        for (name, host) in self.hosts.iter_mut().filter(|(name, _)| !blocked.contains(*name)) {
            // An order from the manager to itself is never lost.
            let is_remote = *name != self.manager;
            due.extend(host.take_due(name, is_remote, now));
            if let Some(at) = host.resend_at.filter(|_| is_remote) {
                next_resend = next_resend.min(at);
            }
        }
        (due, next_resend)
    }

    /// Takes in a report from a known host, and removes from it the flow reports that are stale. Returns whether this
    /// is the first assignment that the host has carried out.
    pub(crate) fn on_report(&mut self, from: &ProviderName, report: &mut Report, now: Time) -> bool {
        let host = self.hosts.get_mut(from).expect("the caller has checked that the report is from a host");
        let has_attached_flows = report.error.is_none() || !report.flows.is_empty();
        if let Some(answered) = report.serials.iter().max().filter(|_| has_attached_flows) {
            host.joining.retain(|_, serial| *serial > *answered);
        }
        report.flows.retain(|flow| !(is_source_gone(flow) && host.joining.contains_key(&flow.flow)));

        if let Some(error) = &report.error {
            // The assignment stays unanswered, and so is resent.
            host.warnings.clear();
            if !report.serials.is_empty() && report.later_version.is_none() {
                host.warnings.push(format!("`{from}` cannot take its part of the circuit: {error}"));
            }
            return false;
        }
        host.unanswered.retain(|serial| !report.serials.contains(serial));
        host.note_alive(now);
        host.warnings = std::mem::take(&mut report.warnings);
        host.stages = std::mem::take(&mut report.stages);
        host.is_draining = report.is_draining;
        host.has_failed = report.has_failed;
        let is_first_answer = !host.has_answered && !report.serials.is_empty();
        host.has_answered |= is_first_answer;
        is_first_answer
    }

    pub(crate) fn on_liveness_check(&mut self, from: &ProviderName, now: Time) {
        if let Some(host) = self.hosts.get_mut(from) {
            host.note_alive(now);
        }
    }

    /// Call when the plan's version changes, since the stage reports are about the previous version.
    pub(crate) fn forget_stage_reports(&mut self) {
        for host in self.hosts.values_mut() {
            host.stages.clear();
        }
    }

    pub(crate) fn remove(&mut self, host: &ProviderName) {
        self.hosts.remove(host);
    }

    /// Forgets every host. Returns their names, with the manager last, whether or not it was a host.
    pub(crate) fn remove_all(&mut self) -> Vec<ProviderName> {
        let remote = std::mem::take(&mut self.hosts).into_keys().filter(|host| *host != self.manager);
        remote.chain([self.manager.clone()]).collect()
    }

    pub(crate) fn contains(&self, provider: &ProviderName) -> bool {
        self.hosts.contains_key(provider)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.hosts.is_empty()
    }

    /// The hosts that have an assignment unsent or unanswered.
    pub(crate) fn awaited(&self) -> impl Iterator<Item = &ProviderName> {
        self.hosts.iter().filter(|(_, host)| host.is_awaited()).map(|(name, _)| name)
    }

    pub(crate) fn is_awaited(&self, provider: &ProviderName) -> bool {
        self.hosts.get(provider).is_some_and(Host::is_awaited)
    }

    pub(crate) fn have_all_answered(&self) -> bool {
        self.awaited().next().is_none()
    }

    /// Whether `provider` is a host that has yet to carry out its first assignment.
    pub(crate) fn has_never_answered(&self, provider: &ProviderName) -> bool {
        self.hosts.get(provider).is_some_and(|host| !host.has_answered)
    }

    /// Whether `serials` include the last assignment sent to a host, and nothing has changed for it since.
    pub(crate) fn is_latest(&self, provider: &ProviderName, serials: &[u64]) -> bool {
        self.hosts.get(provider).is_some_and(|host| !host.has_unsent() && serials.contains(&host.serial))
    }

    /// What the host of one copy of a stage last reported about that copy.
    pub(crate) fn stage_states<'a>(&'a self, copy: &'a Endpoint) -> impl Iterator<Item = &'a StageState> {
        let reports = self.hosts.get(&copy.provider).into_iter().flat_map(|host| &host.stages);
        reports.filter(|report| report.service == copy.service).map(|report| &report.state)
    }

    pub(crate) fn is_draining(&self, provider: &ProviderName) -> bool {
        self.hosts.get(provider).is_some_and(|host| host.is_draining)
    }

    /// Whether a module or a query has stopped at any host.
    pub(crate) fn has_failure(&self) -> bool {
        self.hosts.values().any(|host| host.has_failed)
    }

    /// The manager's own warnings count only while it has an assignment outstanding. Otherwise they are those of its
    /// queries and modules, which the provider gets from its service layer.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = &String> {
        let remote = self.hosts.iter().filter(|(name, _)| **name != self.manager).map(|(_, host)| host);
        let own = self.hosts.get(&self.manager).filter(|host| host.is_awaited());
        remote.chain(own).flat_map(|host| &host.warnings)
    }

    pub(crate) fn check_invariants(&self) {
        for (name, host) in &self.hosts {
            let was_sent = |serial: &u64| *serial <= host.serial;
            assert!(host.unanswered.iter().all(was_sent), "`{name}` is awaited for an assignment that was never sent");
            assert!(host.unanswered.is_empty() || host.resend_at.is_some(), "`{name}` is awaited with no resend due");
        }
    }
}

impl Host {
    fn has_unsent(&self) -> bool {
        self.needs_whole || !self.unsent_flows.is_empty()
    }

    fn is_awaited(&self) -> bool {
        self.has_unsent() || !self.unanswered.is_empty()
    }

    fn note_alive(&mut self, now: Time) {
        if self.unanswered.is_empty() {
            self.retry.0.reset();
            self.resend_at = Some(now + SILENCE);
        }
    }

    fn take_due(&mut self, name: &ProviderName, is_remote: bool, now: Time) -> Option<Due> {
        let is_repeat = !self.has_unsent() && self.unanswered.len() == 1;
        self.needs_whole |= is_remote && self.resend_at.is_some_and(|at| at <= now);
        if !self.has_unsent() {
            return None;
        }
        let is_whole = std::mem::take(&mut self.needs_whole);
        let flows = std::mem::take(&mut self.unsent_flows);
        if is_whole || self.unanswered.is_empty() {
            self.resend_at = Some(self.retry.0.schedule(now));
        }
        // A repeat keeps its serial, so that on a slow link the answer to an earlier try still counts.
        if !is_repeat {
            self.serial += 1;
        }
        if is_whole {
            self.unanswered.clear();
        }
        self.unanswered.insert(self.serial);
        Some(Due { host: name.clone(), serial: self.serial, flows: (!is_whole).then_some(flows) })
    }
}

/// Whether the flow's source has nothing more to send, and the flow has no cursor that is worth keeping.
pub(crate) fn is_source_gone(report: &FlowReport) -> bool {
    report.health == Health::Retired || (report.health == Health::Refused(Refusal::Missing) && !report.begun)
}

#[cfg(test)]
mod tests;
