//! The manager's side of moving a stage to another host. The hosts' side is in the `services` crate.
//!
//! A move takes three versions of the plan. Each is on the manager's disk before any host hears of it.
//!
//! 1. **Begun.** The old host sends a snapshot to a new copy on the new host while the stage runs. Then it freezes the
//!    stage, and sends the rest with its cursors.
//! 2. **Committed,** once the new host has the whole snapshot. This is the one moment at which the move happens: the
//!    plan points at the new copy, and the stage's flows get a new fencing token, which shuts the old copy out.
//! 3. **Finished,** once the new host and the next host downstream have taken up the commit. The old copy is dropped.
//!
//! Any failure before the commit aborts the move. After the commit, the move can only finish.

mod request;
#[cfg(test)]
mod tests;

use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{Endpoint, FlowId, ProviderName};
use hourglass_services::layer::{StageState, Transit};
use serde::{Deserialize, Serialize};

pub(crate) use request::{MoveRequest, Verdict};

use crate::HostError;
use crate::hosts::Hosts;
use crate::layout::{Layout, Relocation};
use crate::plan::Plan;

/// A move that makes no progress for this long is aborted.
const STALL_LIMIT: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum MoveError {
    #[error("{0}")]
    NoOperator(String),
    #[error("{0}")]
    NotAllowed(String),
    /// Asking again would not help.
    #[error("{0}")]
    Refused(String),
    /// Asking again later may help.
    #[error("{0}")]
    Unavailable(String),
}

impl MoveError {
    pub(crate) fn not_running() -> MoveError {
        MoveError::Unavailable("the circuit is still being set up; try again in a moment".to_owned())
    }
}

/// A circuit moves one stage at a time.
#[derive(Default)]
pub(crate) struct Migration {
    current: Option<Move>,
    /// An application waits to hear how the move ends.
    is_awaited: bool,
    /// `None` after a restart, until the first poll.
    stalls_at: Option<Time>,
    /// The last progress figures from the plan's copy and from the other copy. Any change counts as progress.
    progress: [u64; 2],
}

/// What is stored of a move.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Move {
    stage: usize,
    /// The plan version that began the move.
    number: u64,
    /// The copy that the plan does not point at: the new copy before the commit, and the old copy after it.
    other: Endpoint,
    /// That copy's number, as in `Stage::copy`.
    #[serde(rename = "other_born")]
    other_copy: u64,
    is_committed: bool,
    /// An application asked for the move, so the stage is pinned to its new host.
    pins: bool,
    reason: String,
}

/// Where to move a stage, and why.
#[derive(Debug, PartialEq)]
pub(crate) struct PlannedMove {
    pub(crate) stage: usize,
    pub(crate) to: ProviderName,
    pub(crate) reason: String,
}

/// What the circuit must do next.
#[derive(Debug, PartialEq)]
pub(crate) enum MoveStep {
    WakeBy(Time),
    /// The move has just been committed. Apply this to the layout, publish a new version, and poll again by this time.
    Commit(Relocation, Time),
    /// Call [`Migration::end`], and publish a new version.
    End(Result<(), MoveError>),
    /// The move of this stage is committed, but the hosts are slow to confirm that. Stop the application's wait.
    Overdue(usize),
}

impl Migration {
    pub(crate) fn load(current: Option<Move>) -> Migration {
        Migration { current, ..Migration::default() }
    }

    pub(crate) fn current(&self) -> Option<&Move> {
        self.current.as_ref()
    }

    pub(crate) fn is_moving(&self) -> bool {
        self.current.is_some()
    }

    /// The current move, if it can still be aborted.
    pub(crate) fn uncommitted(&self) -> Option<&Move> {
        self.current().filter(|moving| !moving.is_committed)
    }

    /// The number of the move, if the plan's copy of this stage is handing over its state.
    pub(crate) fn leaving(&self, stage: usize) -> Option<u64> {
        self.uncommitted().filter(|moving| moving.stage == stage).map(|moving| moving.number)
    }

    /// The flow that carries the moving stage's snapshot.
    pub(crate) fn snapshot_flow(&self, layout: &Layout) -> Option<FlowId> {
        self.current().map(|moving| moving.snapshot_flow(layout))
    }

    /// Call after a restart, which aborts a move that was not committed.
    pub(crate) fn drop_uncommitted(&mut self) {
        self.current.take_if(|moving| !moving.is_committed);
    }

    /// `version` is the plan version that the caller is about to publish.
    pub(crate) fn begin(&mut self, planned: PlannedMove, is_requested: bool, plan: &Plan, version: u64, now: Time) {
        assert!(self.current.is_none(), "a circuit moves one stage at a time");
        let PlannedMove { stage, to, reason } = planned;
        let original = &plan.stages[stage].original.service;
        // Each copy gets a name of its own, so that two can be on one host. A shared module is found by its name.
        let renamed = format!("{original}/move-{version}").parse().ok().filter(|_| !plan.stages[stage].is_shared());
        let other = Endpoint { provider: to, service: renamed.unwrap_or_else(|| original.clone()) };
        let moving = Move {
            stage,
            number: version,
            other,
            other_copy: version,
            is_committed: false,
            pins: is_requested,
            reason,
        };
        *self = Migration {
            current: Some(moving),
            is_awaited: is_requested,
            stalls_at: Some(now + STALL_LIMIT),
            progress: [0; 2],
        };
    }

    /// `None` if nothing is moving.
    pub(crate) fn poll(&mut self, layout: &Layout, hosts: &Hosts, now: Time) -> Option<MoveStep> {
        let moving = self.current.as_mut()?;
        let stage = &layout.plan().stages[moving.stage];
        let stalls_at = self.stalls_at.get_or_insert(now + STALL_LIMIT);
        if moving.is_committed {
            let is_confirmed = !hosts.is_awaited(stage.host()) && !hosts.is_awaited(layout.host_after(moving.stage));
            return Some(if is_confirmed {
                MoveStep::End(Ok(()))
            } else if *stalls_at > now {
                MoveStep::WakeBy(*stalls_at)
            } else {
                MoveStep::Overdue(moving.stage)
            });
        }

        let new_copy = moving.other.clone();
        for (copy, last_progress) in [&stage.endpoint, &new_copy].into_iter().zip(&mut self.progress) {
            match hosts.stage_states(copy).next() {
                Some(StageState::Moving(progress)) if progress != last_progress => {
                    *last_progress = *progress;
                    *stalls_at = now + STALL_LIMIT;
                }
                Some(StageState::Failed(why)) => {
                    return Some(MoveStep::End(Err(MoveError::Refused(format!("at `{}`, {why}", copy.provider)))));
                }
                Some(StageState::Arrived(number)) if *number == moving.number => {
                    *stalls_at = now + STALL_LIMIT;
                    return Some(MoveStep::Commit(moving.commit(layout.plan()), *stalls_at));
                }
                _ => {}
            }
        }
        if *stalls_at > now {
            return Some(MoveStep::WakeBy(*stalls_at));
        }
        let why = "the move got no further for 15 s, since a provider is out of reach or a buffer is full";
        Some(MoveStep::End(Err(MoveError::Unavailable(why.to_owned()))))
    }

    /// If a host's error aborts the move, the error to end the move with.
    pub(crate) fn aborted_by(&self, host: &ProviderName, error: &HostError, layout: &Layout) -> Option<MoveError> {
        let moving = self.uncommitted()?;
        let old_host = layout.plan().stages[moving.stage].host();
        let takes_part = [old_host, &moving.other.provider, layout.host_after(moving.stage)].contains(&host);
        let why = format!("`{host}` cannot take part in the move: {error}");
        takes_part.then_some(match error {
            HostError::Unreachable => MoveError::Unavailable(why),
            HostError::Refused(_) => MoveError::Refused(why),
        })
    }

    /// Ends the move, whether or not it was committed, and returns it.
    pub(crate) fn end(&mut self) -> Option<Move> {
        self.current.take()
    }

    /// Returns whether an application was waiting. The caller must then answer it.
    pub(crate) fn take_waiter(&mut self) -> bool {
        std::mem::take(&mut self.is_awaited)
    }

    pub(crate) fn check_invariants(&self, plan: &Plan, version: u64) {
        assert!(self.is_moving() || !self.is_awaited, "an application waits for a move that has ended");
        if let Some(moving) = &self.current {
            let stage = &plan.stages[moving.stage];
            let new_copy = if moving.is_committed { stage.copy } else { moving.other_copy };
            assert!(stage.is_movable(), "a store or an application's operator is moving");
            assert_eq!(new_copy, moving.number, "the new copy is not numbered after its move");
            assert!(moving.number <= version, "a move has begun in a version that has not been published");
        }
    }
}

impl Move {
    pub(crate) fn stage(&self) -> usize {
        self.stage
    }

    pub(crate) fn number(&self) -> u64 {
        self.number
    }

    pub(crate) fn other(&self) -> &Endpoint {
        &self.other
    }

    pub(crate) fn other_copy(&self) -> u64 {
        self.other_copy
    }

    pub(crate) fn was_requested(&self) -> bool {
        self.pins
    }

    /// What the host of the other copy is told about that copy.
    pub(crate) fn other_transit(&self) -> Transit {
        if self.is_committed { Transit::Leaving(self.number) } else { Transit::Arriving(self.number) }
    }

    /// The key counts down from `usize::MAX`, which keeps it apart from the indices of legs.
    pub(crate) fn snapshot_flow(&self, layout: &Layout) -> FlowId {
        layout.flow_id(!(self.number as usize), &self.other)
    }

    /// Swaps the roles of the two copies.
    fn commit(&mut self, plan: &Plan) -> Relocation {
        let old = &plan.stages[self.stage];
        self.is_committed = true;
        Relocation {
            stage: self.stage,
            endpoint: std::mem::replace(&mut self.other, old.endpoint.clone()),
            copy: std::mem::replace(&mut self.other_copy, old.copy),
            pins: self.pins,
            reason: self.reason.clone(),
        }
    }
}
