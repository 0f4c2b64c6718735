//! Keeping a service's items for a circuit that has vanished without being deleted, in case it is made again.

use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{FlowId, ProviderName};
use serde::{Deserialize, Serialize};

use super::Service;
use crate::context::Context;
use crate::flow::{Begin, FlowSpec};
use crate::fragments::ManagerSetback;
use crate::policy::DAY;

/// Long enough for a restored manager to confirm its plans, and for the circuits in its backup to open their flows.
const TIME_TO_RECOVER: Duration = Duration::from_secs(120);

/// Items that were still owed to a circuit when it vanished. They do not expire before `until`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Orphaned {
    from: u64,
    until: Time,
    /// Until this time they are not freed for room either, since the circuit's manager was replaced or restored. It is
    /// cleared when a new circuit takes them over.
    awaited_until: Option<Time>,
}

/// How far a flow had got when its circuit vanished.
pub(crate) struct VanishingFlow<'a> {
    pub(crate) spec: &'a FlowSpec,
    pub(crate) start: u64,
    pub(crate) delivered: u64,
    /// Positions before this were given up to the flow's own buffer limit.
    pub(crate) floor: u64,
    pub(crate) stop: Option<u64>,
}

impl VanishingFlow<'_> {
    fn owed_from(&self, position: u64) -> Option<u64> {
        Some(position.max(self.floor)).filter(|from| self.stop.is_none_or(|stop| *from < stop))
    }
}

impl Service {
    fn orphaned(&self, now: Time) -> Option<Orphaned> {
        self.progress.orphaned.filter(|orphaned| now < orphaned.until)
    }

    /// The first position that must not expire yet, because a vanished circuit was owed it.
    pub(crate) fn first_orphaned(&self, now: Time) -> Option<u64> {
        self.orphaned(now).map(|orphaned| orphaned.from)
    }

    /// The first position that must not be freed for room either, because the manager was replaced or restored.
    pub(crate) fn first_awaited_by_successor(&self, now: Time) -> Option<u64> {
        self.orphaned(now).filter(|orphaned| Some(now) < orphaned.awaited_until).map(|orphaned| orphaned.from)
    }

    /// The first position that is held in case a revoked manager has been invited back.
    pub(crate) fn first_held_for_revoked(&self) -> Option<u64> {
        self.progress.vanished_flows.first_held()
    }

    /// Whether a circuit that has no flow here at present is expected to open one.
    pub(crate) fn expects_reader(&self, now: Time) -> bool {
        self.first_awaited_by_successor(now).is_some() || self.progress.vanished_flows.awaits_return()
    }

    /// Keeps what the flow had not delivered for the grace period.
    pub(crate) fn keep_for_successor(
        &mut self,
        cx: &mut Context,
        flow: &VanishingFlow<'_>,
        setback: Option<ManagerSetback>,
    ) {
        if !flow.spec.is_from_producer() || !flow.spec.is_buffered() {
            return;
        }
        let now = cx.now.time;
        let until = now + cx.policy.grace;
        let undelivered = flow.owed_from(flow.delivered).filter(|from| *from < cx.storage.head(self.log()));
        let (from, awaited_until) = match setback {
            None => (undelivered, None),
            Some(ManagerSetback::Replaced) => (undelivered, Some(until)),
            // The rollback has also lost the items that were delivered last, in the circuit's stages or its inbox.
            Some(ManagerSetback::RolledBack) => {
                let recent = cx.storage.position_keeping(self.log(), cx.policy.buffer_limit / 4);
                (flow.owed_from(flow.delivered.min(recent).max(flow.start)), Some(now + TIME_TO_RECOVER))
            }
        };
        let Some(from) = from else { return };
        let earlier = self.orphaned(now);
        self.progress.orphaned = Some(Orphaned {
            from: earlier.map_or(from, |earlier| earlier.from.min(from)),
            until,
            awaited_until: awaited_until.max(earlier.and_then(|earlier| earlier.awaited_until)),
        });
        self.save_progress(cx);
    }

    /// A revoked manager may be invited back and create its stages again. They must not pass the same items on twice.
    pub(crate) fn remember_delivery(&mut self, cx: &mut Context, flow: &VanishingFlow<'_>, is_manager_revoked: bool) {
        let delivered = if flow.delivered > flow.start { flow.delivered } else { 0 };
        let is_owed_more = flow.spec.is_from_producer() && flow.spec.is_buffered() && flow.stop.is_none();
        let hold_until = (is_owed_more && is_manager_revoked).then_some(cx.now.time + cx.policy.grace.max(DAY));
        if delivered > 0 || hold_until.is_some() {
            self.progress.vanished_flows.add(flow.spec.id, flow.spec.owner.manager.clone(), delivered, hold_until);
            self.save_progress(cx);
        }
    }

    /// How far this same flow had been delivered before its circuit vanished.
    pub(crate) fn delivered_before_vanishing(&self, flow: FlowId) -> Option<u64> {
        self.progress.vanished_flows.delivered(flow)
    }

    /// Notes how far a named circuit had got when its manager was replaced or revoked.
    pub(crate) fn remember_predecessor(&mut self, cx: &mut Context, flow: &VanishingFlow<'_>) {
        if let Some(from) = flow.owed_from(flow.delivered).filter(|_| flow.spec.is_standing()) {
            self.progress.predecessors.add(&flow.spec.owner, from, cx.now.time + cx.policy.grace, cx.now.time);
            self.save_progress(cx);
        }
    }

    /// Call when a flow opens. If it replaces an earlier circuit of the same manager and name, returns the first position
    /// that the earlier one was still owed. A query takes nothing over, since its windows begin when it is made.
    pub(crate) fn take_over_from_predecessor(&mut self, cx: &mut Context, spec: &FlowSpec) -> Option<u64> {
        if !spec.is_standing() {
            return None;
        }
        let from = self.progress.predecessors.hand_to(spec.id.circuit, &spec.owner, cx.now.time)?;
        self.save_progress(cx);
        Some(from).filter(|_| spec.begin == Begin::Creation && spec.scan.is_none())
    }

    /// Call when a new lossless flow begins at `position`. If it is owed the orphaned items, its cursor holds them now.
    pub(crate) fn hand_orphans_to_flow(&mut self, cx: &mut Context, position: u64) {
        if let Some(orphaned) = self.progress.orphaned.as_mut().filter(|orphaned| position <= orphaned.from) {
            orphaned.awaited_until = None;
            self.save_progress(cx);
        }
    }

    pub(crate) fn note_flow_opened(&mut self, cx: &mut Context, flow: FlowId) {
        if self.progress.vanished_flows.on_opened(flow) {
            self.save_progress(cx);
        }
    }

    pub(super) fn note_readmitted(&mut self, cx: &mut Context, manager: &ProviderName) {
        if self.progress.vanished_flows.on_readmitted(manager, cx.now.time) {
            self.save_progress(cx);
        }
    }

    /// Stops holding the items that came while the managers of vanished flows were certainly still revoked.
    pub(crate) fn release_holds_for_revoked(&mut self, cx: &mut Context) {
        if self.first_held_for_revoked().is_some() {
            let informed = cx.contact.informed_until(cx.now.time);
            let position = cx.storage.seek(self.log(), &|stamp| stamp.accepted > informed);
            self.progress.vanished_flows.release(informed, position, cx.now.time);
        }
    }
}
