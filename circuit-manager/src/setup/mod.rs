//! The phases of a circuit, from its request to its start.
//!
//! ```text
//! Resolving -> Linking -> Starting -> Running -> Lapsed
//! ```
//!
//! Any phase can end in `Deleted`. The application waits for an answer until the circuit is `Running` or `Deleted`.

mod error;
mod linking;
mod resolving;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use hourglass_model::ProviderName;
use hourglass_model::time::Time;
use hourglass_services::flow::{SETUP_LIMIT, STRAGGLER_LIMIT};

pub use error::SetupError;
pub(crate) use resolving::{Request, Resolution, Resolver};

use crate::hosts::Hosts;
use crate::layout::Layout;
use crate::need::Need;

pub(crate) struct Setup {
    phase: Phase,
}

pub(crate) enum Phase {
    /// Waiting for the registry, and then for a survey, in order to make the plan.
    Resolving {
        request: Box<Request>,
        since: Time,
    },
    /// Waiting for the hosts to open their flows, which have no credit yet.
    Linking {
        since: Time,
    },
    /// The circuit is stored and runs. The application is answered once every host has started, so that what it
    /// publishes next is batched with what other circuits get, and by `answer_by` at the latest.
    Starting {
        answer_by: Time,
    },
    Running,
    /// The lease ran out. Only the record is left.
    Lapsed,
    Deleted,
}

impl Setup {
    pub(crate) fn new(request: Request, now: Time) -> Setup {
        Setup { phase: Phase::Resolving { request: Box::new(request), since: now } }
    }

    pub(crate) fn load(has_lapsed: bool) -> Setup {
        Setup { phase: if has_lapsed { Phase::Lapsed } else { Phase::Running } }
    }

    pub(crate) fn phase(&self) -> &Phase {
        &self.phase
    }

    pub(crate) fn is_resolving(&self) -> bool {
        matches!(self.phase, Phase::Resolving { .. })
    }

    /// Whether items flow. That begins before the application is answered.
    pub(crate) fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Starting { .. } | Phase::Running)
    }

    pub(crate) fn has_lapsed(&self) -> bool {
        matches!(self.phase, Phase::Lapsed)
    }

    pub(crate) fn is_deleted(&self) -> bool {
        matches!(self.phase, Phase::Deleted)
    }

    /// Whether the application has yet to hear how the set-up ended.
    pub(crate) fn owes_answer(&self) -> bool {
        matches!(self.phase, Phase::Resolving { .. } | Phase::Linking { .. } | Phase::Starting { .. })
    }

    /// While resolving: tries to make the plan. Once it returns the plan, the phase is `Linking`.
    pub(crate) fn poll_resolving(&mut self, resolver: &Resolver<'_>, now: Time) -> Result<Resolution, SetupError> {
        let Phase::Resolving { request, since } = &self.phase else { panic!("the circuit is not resolving") };
        let resolution = resolver.resolve(request, *since + SETUP_LIMIT, now)?;
        if matches!(resolution, Resolution::Planned(_)) {
            self.phase = Phase::Linking { since: now };
        }
        Ok(resolution)
    }

    /// While linking: when the next time limit passes.
    pub(crate) fn linking_deadline(&self, now: Time) -> Time {
        let Phase::Linking { since } = self.phase else { panic!("the circuit is not linking") };
        [since + STRAGGLER_LIMIT, since + SETUP_LIMIT].into_iter().find(|at| *at > now).unwrap_or(Time::NEVER)
    }

    /// While linking: returns whether the circuit can start. If so, the phase is `Starting`.
    pub(crate) fn poll_linking(
        &mut self,
        needs: &[Need],
        layout: &Layout,
        hosts: &Hosts,
        now: Time,
    ) -> Result<bool, SetupError> {
        let Phase::Linking { since } = self.phase else { panic!("the circuit is not linking") };
        let is_linked = linking::is_linked(needs, layout, hosts, now.since(since))?;
        if is_linked {
            self.phase = Phase::Starting { answer_by: now + STRAGGLER_LIMIT };
        }
        Ok(is_linked)
    }

    /// While starting: returns until when to go on waiting for the hosts. If that is `None`, the phase is `Running`.
    pub(crate) fn poll_starting(&mut self, hosts: &Hosts, now: Time) -> Option<Time> {
        let Phase::Starting { answer_by } = self.phase else { panic!("the circuit is not starting") };
        if answer_by > now && !hosts.have_all_answered() {
            return Some(answer_by);
        }
        self.phase = Phase::Running;
        None
    }

    /// The hosts that must not be assigned yet.
    pub(crate) fn blocked_hosts(&self, layout: &Layout, hosts: &Hosts) -> BTreeSet<ProviderName> {
        match self.phase {
            Phase::Linking { .. } => linking::blocked_hosts(layout, hosts),
            _ => BTreeSet::new(),
        }
    }

    pub(crate) fn lapse(&mut self) {
        assert!(matches!(self.phase, Phase::Running), "only a running circuit's lease can lapse");
        self.phase = Phase::Lapsed;
    }

    pub(crate) fn delete(&mut self) {
        self.phase = Phase::Deleted;
    }
}
