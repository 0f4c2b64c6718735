//! Recovers the latest plan for a manager that was restored from a backup, and so may have forgotten moves.
//!
//! A stage that has moved holds state and items that exist nowhere else. So its host keeps a signed copy of the plan,
//! refuses an earlier plan, and hands its own back. A provider that refuses a flow with an old fencing token names the
//! flow's later host, and the manager waits for that host's answer for as long as the host is a member. The restored
//! plan stands only if no host has a later one.

pub(crate) mod backup;

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::ProviderName;
use hourglass_model::time::Time;
use hourglass_services::flow::{Health, Refusal};
use serde::{Deserialize, Serialize};

use crate::layout::Branch;

/// A reachable host checks twice in this time that its circuit is alive.
const PATIENCE: Duration = Duration::from_secs(60);
const ASK_AGAIN: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Recovery {
    flags: RecoveryFlags,
    awaited: Awaited,
    /// Orders or flows were refused as outdated. Unless a host gives a later plan by this time, the present plan stands.
    fence_at: Option<Time>,
    /// The providers that a forgotten move sent a flow to, each with whether it has answered an assignment since.
    later_hosts: BTreeMap<ProviderName, bool>,
    has_reported_rollback: bool,
}

/// What is stored of a recovery.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct RecoveryFlags {
    /// The provider was rolled back, and has yet to confirm that its plan is the latest. Storage reports a rollback at
    /// one start only, so this carries it over later restarts.
    #[serde(rename = "is_provisional", default, skip_serializing_if = "std::ops::Not::not")]
    is_unconfirmed: bool,
    /// After a rollback, the provider may have run an earlier plan than its latest.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    had_stale_plan: bool,
}

/// Whose answers a restored manager is waiting for, and until when.
#[derive(Clone, Copy, Default)]
enum Awaited {
    #[default]
    Nobody,
    Hosts(Time),
    /// The hosts have confirmed the plan, but a source may still know of a later one.
    Sources(Time),
}

/// What the circuit must do next.
#[derive(Debug, PartialEq)]
pub(crate) enum RecoveryStep {
    /// Have the hosts make the stages that they lack.
    ConfirmPlan,
    /// The recovery is over. Skip the versions that forgotten moves may have used, and store the circuit.
    AllowMoves,
    /// Give every flow a new fencing token, so that the present plan stands. Then call [`Recovery::on_fenced`].
    Fence,
    /// Send these providers an assignment, which they will answer with any later plan.
    AskHosts(Vec<ProviderName>),
}

impl Recovery {
    pub(crate) fn load(mut flags: RecoveryFlags, was_rolled_back: bool, now: Time) -> Recovery {
        flags.is_unconfirmed |= was_rolled_back;
        let awaited = if flags.is_unconfirmed { Awaited::Hosts(now + PATIENCE) } else { Awaited::Nobody };
        Recovery { flags, awaited, ..Recovery::default() }
    }

    pub(crate) fn flags(&self) -> RecoveryFlags {
        self.flags
    }

    pub(crate) fn had_stale_plan(&self) -> bool {
        self.flags.had_stale_plan
    }

    /// While this holds, a stage that a host lacks may have moved away, so the host must not make it anew.
    pub(crate) fn is_provisional(&self) -> bool {
        matches!(self.awaited, Awaited::Hosts(_))
    }

    /// A move from a plan that is not the latest would leave the stage's state and items behind.
    pub(crate) fn allows_moves(&self) -> bool {
        matches!(self.awaited, Awaited::Nobody) && self.fence_at.is_none()
    }

    /// Call on proof that a move was forgotten. Returns true the first time, when the consumer must be told.
    pub(crate) fn on_forgotten_move(&mut self) -> bool {
        let is_first = !self.has_reported_rollback;
        self.has_reported_rollback = true;
        is_first
    }

    pub(crate) fn on_plan_adopted(&mut self) {
        self.flags.had_stale_plan = true;
    }

    /// An assignment or a flow was refused as outdated.
    pub(crate) fn on_refusal(&mut self, now: Time) {
        self.fence_at.get_or_insert(now + PATIENCE);
    }

    pub(crate) fn on_later_host(&mut self, host: ProviderName, now: Time) {
        self.later_hosts.entry(host).or_insert(false);
        self.on_refusal(now);
    }

    pub(crate) fn on_answer_from(&mut self, host: &ProviderName) {
        if let Some(has_answered) = self.later_hosts.get_mut(host) {
            *has_answered = true;
        }
    }

    pub(crate) fn forget_revoked(&mut self, is_revoked: impl Fn(&ProviderName) -> bool) {
        self.later_hosts.retain(|host, _| !is_revoked(host));
    }

    /// The sources are waited for again: the plan that stands may be a host's, and a source may know of a later one.
    pub(crate) fn on_fenced(&mut self, now: Time) {
        self.awaited = Awaited::Sources(now + PATIENCE);
        self.fence_at = None;
        self.later_hosts.clear();
    }

    /// Call until it returns `None`, and again at the [`deadline`](Self::deadline).
    pub(crate) fn poll(&mut self, now: Time, hosts_answered: bool, sources_answered: bool) -> Option<RecoveryStep> {
        match self.awaited {
            Awaited::Hosts(until) if hosts_answered || until <= now => {
                self.awaited = Awaited::Sources(now + PATIENCE);
                return Some(RecoveryStep::ConfirmPlan);
            }
            Awaited::Sources(until) if self.fence_at.is_none() && (sources_answered || until <= now) => {
                self.awaited = Awaited::Nobody;
                // A host that is offline may still hold a later plan, which a new move would override.
                self.flags = RecoveryFlags { is_unconfirmed: false, had_stale_plan: true };
                return Some(RecoveryStep::AllowMoves);
            }
            _ => {}
        }
        self.fence_at.take_if(|at| *at <= now)?;
        let silent = Vec::from_iter(self.silent_hosts().cloned());
        if silent.is_empty() {
            return Some(RecoveryStep::Fence);
        }
        self.fence_at = Some(now + ASK_AGAIN);
        Some(RecoveryStep::AskHosts(silent))
    }

    pub(crate) fn deadline(&self) -> Time {
        let fence_at = self.fence_at.unwrap_or(Time::NEVER);
        match self.awaited {
            Awaited::Hosts(until) => until.min(fence_at),
            Awaited::Sources(until) if self.fence_at.is_none() => until,
            Awaited::Sources(_) | Awaited::Nobody => fence_at,
        }
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.silent_hosts().map(|host| {
            format!(
                "an operator had moved to `{host}` before this provider was restored, so its input waits until that \
                 answers; if `{host}` is gone for good, revoke it, and the operator starts afresh"
            )
        })
    }

    pub(crate) fn check_invariants(&self) {
        assert!(self.later_hosts.is_empty() || self.fence_at.is_some(), "a later host is awaited with no deadline");
        assert!(!(self.flags.is_unconfirmed && self.allows_moves()), "moves are allowed from an unconfirmed plan");
    }

    fn silent_hosts(&self) -> impl Iterator<Item = &ProviderName> {
        self.later_hosts.iter().filter(|(_, has_answered)| !**has_answered).map(|(host, _)| host)
    }
}

/// Whether a branch's source has answered its flow without knowing of a later fencing token.
pub(crate) fn has_source_answered(branch: &Branch) -> bool {
    !matches!(branch.health, Health::Connecting | Health::Disconnected | Health::Refused(Refusal::Moved(_)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::name;

    #[test]
    fn moves_wait_for_the_hosts_and_then_for_the_sources() {
        let mut recovery = Recovery::load(RecoveryFlags::default(), true, Time::ZERO);
        assert_eq!(recovery.poll(Time::ZERO, false, true), None);
        assert!(recovery.is_provisional());
        assert_eq!(recovery.poll(Time::ZERO, true, false), Some(RecoveryStep::ConfirmPlan));
        assert_eq!(recovery.poll(Time::ZERO, true, false), None);
        assert!(!recovery.is_provisional() && !recovery.allows_moves());
        assert!(Recovery::load(recovery.flags(), false, Time::ZERO).is_provisional());

        assert_eq!(recovery.poll(recovery.deadline(), true, false), Some(RecoveryStep::AllowMoves));
        assert_eq!((recovery.allows_moves(), recovery.deadline()), (true, Time::NEVER));
        assert!(Recovery::load(recovery.flags(), false, Time::ZERO).allows_moves());
    }

    #[test]
    fn a_later_host_is_named_and_asked_until_it_answers() {
        let mut recovery = Recovery::default();
        recovery.on_later_host(name("west"), Time::ZERO);
        recovery.on_answer_from(&name("east"));
        assert!(matches!(&Vec::from_iter(recovery.warnings())[..], [only] if only.contains("`west`")));
        assert_eq!(recovery.poll(recovery.deadline(), true, true), Some(RecoveryStep::AskHosts(vec![name("west")])));

        recovery.on_answer_from(&name("west"));
        assert_eq!((recovery.warnings().count(), recovery.allows_moves()), (0, false));
        assert_eq!(recovery.poll(recovery.deadline(), true, true), Some(RecoveryStep::Fence));
        recovery.on_fenced(Time::ZERO);
        assert_eq!(recovery.poll(recovery.deadline(), true, true), Some(RecoveryStep::AllowMoves));
    }
}
