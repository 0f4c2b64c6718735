//! Freeing items, because they have expired or because their room is needed.
//!
//! Expiry goes by running time, and never touches an item that a live circuit is still owed.

use std::ops::Range;
use std::time::Duration;

use hourglass_model::entry::GapReason;
use hourglass_model::{Endpoint, FlowId, ServiceName, WhenFull};

use super::tiers::freeable;
use super::{DropCause, Room, Tier, first_owed};
use crate::catalog::{Service, union};
use crate::context::TIME_TO_BE_ASKED;
use crate::losses::{self, LossSubject};

impl Room<'_> {
    pub(super) fn first_owed(&self, service: &Service, tier: Tier) -> u64 {
        first_owed(self.cx, self.senders.cursors(), service, tier)
    }

    pub(super) fn freeable(&self, service: &Service, tier: Tier) -> Vec<Range<u64>> {
        freeable(self.cx, self.senders.cursors(), service, tier)
    }

    /// How much longer than its retention everything is kept, unless its room is needed.
    ///
    /// An edge that is cut off cannot know which circuits have been made meanwhile, until it has been linked for long
    /// enough to be asked. Nor can a provider that was rolled back, or that has taken another member's place.
    pub(crate) fn retention_extension(&self) -> Duration {
        let cx = &*self.cx;
        let is_cut_off = !cx.policy.relays && cx.links.established(cx.now.time).next().is_none();
        let has_had_setback = cx.setbacks.has_any_within(cx.policy.grace, cx.now.time);
        if is_cut_off || has_had_setback { cx.policy.grace } else { Duration::ZERO }
    }

    /// Frees a service's expired items. With `needs_room`, those that are kept longer only as a precaution go too.
    pub(crate) fn expire_items(&mut self, name: &ServiceName, needs_room: bool) {
        let service = &self.catalog[name];
        if service.is_snapshot() || self.awaits_first_reader(service) {
            return;
        }
        let now = self.cx.now.time;
        let (extension, tier, orphaned) = if needs_room {
            (Duration::ZERO, Tier::Expendable, service.first_awaited_by_successor(now))
        } else {
            (self.retention_extension(), Tier::Delivered, service.first_orphaned(now))
        };
        let log = service.log();
        let cutoff = now - service.retain(&self.cx.policy) - extension;
        let owed =
            orphaned.into_iter().chain(service.first_held_for_revoked()).fold(self.first_owed(service, tier), u64::min);
        let delivered = self.first_owed(service, Tier::Delivered);
        let expired = self.cx.storage.seek(log, &|stamp| stamp.accepted > cutoff).min(owed);
        if expired > self.cx.storage.base(log) {
            self.senders.update_parked(self.cx, name);
            self.senders.save_cursors(self.cx, self.catalog);
            self.cx.storage.trim(log, expired);
            if expired > delivered {
                self.catalog.existing_mut(name).note_shed(self.cx, expired);
            }
            self.cx.note_room_freed();
        }
        self.catalog.existing_mut(name).forget_freed_eras(self.cx);
    }

    /// The next provider may be away for any time before it asks for the output of a stage that is new here.
    fn awaits_first_reader(&self, service: &Service) -> bool {
        let name = service.name();
        if service.kind().is_private() {
            return self.senders.cursors().of_service(name).next().is_none();
        }
        let tenants = self.stages.tenants();
        tenants.circuits_of(name).any(|circuit| tenants.get(circuit, name).is_some_and(|tenant| tenant.awaits_reader()))
    }

    /// Whether no circuit reads the service, though this provider has been in touch with the network for long enough to know.
    pub(super) fn is_known_to_be_unread(&self, service: &Service) -> bool {
        let cx = &*self.cx;
        let now = cx.now.time;
        let is_in_touch = || match cx.policy.relays {
            true => cx.contact.other_cores().all(|core| cx.links.established(now).any(|peer| peer == core)),
            false => cx.links.established(now).next().is_some(),
        };
        self.senders.cursors().of_service(service.name()).next().is_none()
            && !service.expects_reader(now)
            && now.since(service.born().max(cx.started)) >= TIME_TO_BE_ASKED
            && is_in_touch()
    }

    /// Frees about `bytes` from the logs that hold at least `least_held`, beginning with the log whose items are oldest.
    pub(super) fn free(&mut self, bytes: u64, tier: Tier, least_held: u64) {
        self.senders.update_all_parked(self.cx);
        if tier != Tier::Delivered {
            self.skip_others_outputs(tier);
        }
        self.senders.save_cursors(self.cx, self.catalog);
        let goal = self.used_bytes().saturating_sub(bytes);
        let large_enough = self.catalog.buffered().filter(|it| self.cx.storage.bytes(it.log()) >= least_held.max(1));
        let mut candidates = Vec::new();
        for name in Vec::from_iter(large_enough.map(|service| service.name().clone())) {
            self.catalog.existing_mut(&name).release_holds_for_revoked(self.cx);
            if tier == Tier::Expendable {
                self.expire_items(&name, true);
            }
            let service = &self.catalog[&name];
            let ranges = self.freeable(service, tier);
            if !ranges.is_empty() {
                candidates.push((self.cx.storage.oldest(service.log()).map(|stamp| stamp.accepted), name, ranges));
            }
        }
        candidates.sort_by_key(|(oldest, ..)| *oldest);
        for (_, name, ranges) in candidates {
            for range in ranges {
                let shortfall = self.used_bytes().saturating_sub(goal);
                if shortfall == 0 {
                    return;
                }
                self.free_from(&name, range, shortfall, tier, DropCause::BufferFull);
            }
        }
    }

    /// Call before `tier` gives up any of an operator's outputs, so that no flow gets a gap for other circuits' alone.
    fn skip_others_outputs(&mut self, tier: Tier) {
        for operator in self.catalog.iter().filter(|service| service.input().is_some()) {
            let head = self.cx.storage.synced_head(operator.log());
            let at_risk = self.senders.cursors().active(operator.name()).map(|cursor| cursor.spec());
            let at_risk = at_risk.filter(|spec| tier == Tier::Oldest || spec.may_be_dropped());
            for flow in at_risk.map(|spec| spec.id).collect::<Vec<FlowId>>() {
                self.senders.skip_others_outputs(self.cx, self.catalog, flow, head);
            }
        }
    }

    /// Frees about `bytes` from the start of a range that `tier` allows to go. Returns whether it freed any.
    pub(super) fn free_from(
        &mut self,
        name: &ServiceName,
        range: Range<u64>,
        bytes: u64,
        tier: Tier,
        cause: DropCause,
    ) -> bool {
        let log = self.catalog[name].log();
        let base = self.cx.storage.base(log);
        let start = range.start.max(base);
        // Behind items that must stay only whole segments can go, so the range must be sure to cover one.
        let slack = if start > base { 2 * self.cx.policy.segment_bytes() } else { 0 };
        let keep = self.cx.storage.bytes_from(log, start).saturating_sub(bytes + slack);
        let end = self.cx.storage.position_keeping(log, keep).min(range.end);
        let lost_items = if tier == Tier::Oldest { self.count_owed(name, start..end) } else { 0 };
        if self.cx.storage.free(log, start..end) == 0 {
            return false;
        }
        if self.cx.policy.when_full == WhenFull::Refuse {
            let first_undelivered = self.first_owed(&self.catalog[name], Tier::Expendable);
            assert!(end <= first_undelivered, "items of `{name}` were freed before a lossless circuit had them");
        }
        self.budget.count_dropped(cause, lost_items, self.cx.now.time);
        if lost_items > 0 {
            let producer = Some(Endpoint { provider: self.cx.me.clone(), service: name.clone() });
            let subject = LossSubject { circuit: None, producer, reason: GapReason::BufferFull.as_str().to_owned() };
            losses::record(&mut self.cx.storage, self.cx.now.wall, subject, Some(lost_items));
        }
        match tier {
            Tier::Delivered => {}
            Tier::Expendable => self.catalog.existing_mut(name).note_shed(self.cx, end),
            Tier::Relayed | Tier::Oldest => self.catalog.existing_mut(name).note_dropped(self.cx, end),
        }
        true
    }

    /// How many of these positions hold items that a circuit may still need, and that no relay has.
    fn count_owed(&self, name: &ServiceName, positions: Range<u64>) -> u64 {
        let service = &self.catalog[name];
        let unneeded =
            union([Tier::Expendable, Tier::Relayed].into_iter().flat_map(|tier| self.freeable(service, tier)));
        let overlap =
            |range: &Range<u64>| range.end.min(positions.end).saturating_sub(range.start.max(positions.start));
        overlap(&positions) - unneeded.iter().map(overlap).sum::<u64>()
    }
}
