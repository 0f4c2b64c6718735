//! Why a circuit's plan may not be the latest that this manager made, and what it is waiting for to be sure.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::ProviderName;
use hourglass_model::time::Time;

/// A host that is in reach asks after its part twice in this time.
const PATIENCE: Duration = Duration::from_secs(60);
const ASK_AGAIN: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct PlanDoubt {
    awaited: Awaited,
    /// Orders or flows were refused as out of date. Unless a host gives a later plan by this time, the present one stands.
    fence_at: Option<Time>,
    /// The providers that a forgotten move sent a flow to, each with whether it has answered an order since.
    later_hosts: BTreeMap<ProviderName, bool>,
    has_gone_back: bool,
}

/// Whose word a restored manager is waiting for, and until when.
#[derive(Clone, Copy, Default)]
enum Awaited {
    #[default]
    Nobody,
    Hosts(Time),
    /// The hosts have confirmed the plan, but a source may yet know of a later one.
    Sources(Time),
}

/// What the manager must do next.
#[derive(Debug, PartialEq)]
pub(crate) enum Resolution {
    /// Have the hosts make the stages that they lack.
    ConfirmPlan,
    AllowMoves,
    /// Give every flow a new generation, so that the present plan stands, and then call [`PlanDoubt::note_fenced`].
    Fence,
    AskHosts(Vec<ProviderName>),
}

impl PlanDoubt {
    pub(crate) fn after_rollback(now: Time) -> PlanDoubt {
        PlanDoubt { awaited: Awaited::Hosts(now + PATIENCE), ..PlanDoubt::default() }
    }

    /// Returns whether that is news.
    pub(crate) fn note_going_back(&mut self) -> bool {
        !std::mem::replace(&mut self.has_gone_back, true)
    }

    pub(crate) fn is_provisional(&self) -> bool {
        matches!(self.awaited, Awaited::Hosts(_))
    }

    /// A move from a plan that is not the latest would leave the stage's state and items behind.
    pub(crate) fn allows_moves(&self) -> bool {
        matches!(self.awaited, Awaited::Nobody) && self.fence_at.is_none()
    }

    pub(crate) fn note_refusal(&mut self, now: Time) {
        self.fence_at.get_or_insert(now + PATIENCE);
    }

    pub(crate) fn note_later_host(&mut self, host: ProviderName, now: Time) {
        self.later_hosts.entry(host).or_insert(false);
        self.note_refusal(now);
    }

    pub(crate) fn note_answer_from(&mut self, host: &ProviderName) {
        self.later_hosts.entry(host.clone()).and_modify(|has_answered| *has_answered = true);
    }

    pub(crate) fn forget_revoked(&mut self, is_revoked: impl Fn(&ProviderName) -> bool) {
        self.later_hosts.retain(|host, _| !is_revoked(host));
    }

    /// The plan that now stands may be a host's, and a source may know of a later one still.
    pub(crate) fn note_fenced(&mut self, now: Time) {
        self.awaited = Awaited::Sources(now + PATIENCE);
        self.fence_at = None;
        self.later_hosts.clear();
    }

    /// Call it until it returns `None`, and again at the [`deadline`](Self::deadline).
    pub(crate) fn poll(&mut self, now: Time, hosts_answered: bool, sources_answered: bool) -> Option<Resolution> {
        match self.awaited {
            Awaited::Hosts(until) if hosts_answered || until <= now => {
                self.awaited = Awaited::Sources(now + PATIENCE);
                return Some(Resolution::ConfirmPlan);
            }
            Awaited::Sources(until) if self.fence_at.is_none() && (sources_answered || until <= now) => {
                self.awaited = Awaited::Nobody;
                return Some(Resolution::AllowMoves);
            }
            _ => {}
        }
        self.fence_at.take_if(|at| *at <= now)?;
        let silent = Vec::from_iter(self.silent_hosts().cloned());
        if silent.is_empty() {
            return Some(Resolution::Fence);
        }
        self.fence_at = Some(now + ASK_AGAIN);
        Some(Resolution::AskHosts(silent))
    }

    pub(crate) fn deadline(&self) -> Time {
        let fence_at = self.fence_at.unwrap_or(Time::NEVER);
        match self.awaited {
            Awaited::Hosts(until) => until.min(fence_at),
            Awaited::Sources(until) if self.fence_at.is_none() => until,
            Awaited::Sources(_) | Awaited::Nobody => fence_at,
        }
    }

    fn silent_hosts(&self) -> impl Iterator<Item = &ProviderName> {
        self.later_hosts.iter().filter(|(_, has_answered)| !**has_answered).map(|(host, _)| host)
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.silent_hosts().map(|host| {
            format!(
                "an operator had moved to `{host}` before this provider was restored, so its input waits until that \
                 answers; if `{host}` is gone for good, revoke it, and the operator starts afresh"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moves_wait_for_the_hosts_and_then_for_the_sources() {
        let mut doubt = PlanDoubt::after_rollback(Time::ZERO);
        assert_eq!(doubt.poll(Time::ZERO, false, true), None);
        assert!(doubt.is_provisional());
        assert_eq!(doubt.poll(Time::ZERO, true, false), Some(Resolution::ConfirmPlan));
        assert_eq!(doubt.poll(Time::ZERO, true, false), None);
        assert!(!doubt.is_provisional() && !doubt.allows_moves());
        assert_eq!(doubt.poll(doubt.deadline(), true, false), Some(Resolution::AllowMoves));
        assert_eq!((doubt.allows_moves(), doubt.deadline()), (true, Time::NEVER));
    }

    #[test]
    fn a_later_host_is_named_and_asked_until_it_answers() {
        let [east, west]: [ProviderName; 2] = ["east", "west"].map(|name| name.parse().unwrap());
        let mut doubt = PlanDoubt::default();
        doubt.note_later_host(west.clone(), Time::ZERO);
        doubt.note_answer_from(&east);
        assert!(matches!(&Vec::from_iter(doubt.warnings())[..], [only] if only.contains("`west`")));
        assert_eq!(doubt.poll(doubt.deadline(), true, true), Some(Resolution::AskHosts(vec![west.clone()])));

        doubt.note_answer_from(&west);
        assert_eq!((doubt.warnings().count(), doubt.allows_moves()), (0, false));
        assert_eq!(doubt.poll(doubt.deadline(), true, true), Some(Resolution::Fence));
        doubt.note_fenced(Time::ZERO);
        assert_eq!(doubt.poll(doubt.deadline(), true, true), Some(Resolution::AllowMoves));
    }
}
