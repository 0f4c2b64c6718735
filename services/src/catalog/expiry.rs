//! When a service is next checked, and when one that has ended is deleted. All of it goes by running time.

use std::ops::Range;
use std::time::Duration;

use hourglass_model::ServiceName;
use hourglass_model::time::Time;

use super::Catalog;
use crate::context::{Context, Event};
use crate::fragments::DORMANCY;

/// The least and the most time between two requests for the seen-by-all watermark.
const WATERMARK_INTERVALS: Range<Duration> = Duration::from_millis(500)..Duration::from_secs(600);

#[derive(Debug, PartialEq)]
pub(crate) enum Expiry {
    Keep,
    /// It has expired, but some member may not have seen its listing, and could still make a circuit that wants it.
    Overdue,
    Delete,
}

impl Catalog {
    /// Call after appending to a service's log.
    pub(crate) fn note_growth(&mut self, cx: &Context, name: &ServiceName) {
        let service = self.existing_mut(name);
        service.grew_at = cx.now.time;
        let expires = cx.now.time + service.retain(&cx.policy);
        self.timers.schedule_by(name, expires);
    }

    /// Call instead of [`note_growth`](Self::note_growth) after appending a notice or a partial result.
    pub(crate) fn note_notice(&mut self, cx: &mut Context, name: &ServiceName) {
        self.existing_mut(name).note_notice(cx);
        self.note_growth(cx, name);
    }

    /// Has the service checked at the next chance, if it exists.
    pub(crate) fn check_soon(&mut self, name: &ServiceName, now: Time) {
        if self.contains(name) {
            self.timers.schedule_by(name, now);
        }
    }

    pub(crate) fn take_due(&mut self, now: Time) -> Vec<ServiceName> {
        self.timers.take_due(now)
    }

    pub(crate) fn expire_keys(&mut self, cx: &mut Context) {
        self.keys.expire(&mut cx.storage, cx.now.time, cx.policy.retain);
    }

    pub(crate) fn deadline(&self) -> Time {
        self.timers.deadline().min(self.keys.deadline())
    }

    /// Every member had seen this provider's listings `age` ago.
    pub(crate) fn note_seen_by_all(&mut self, age: Duration, now: Time) {
        if now.since(Time::ZERO) >= age {
            self.seen_by_all_until = self.seen_by_all_until.max(Some(now - age));
        }
    }

    /// Decides whether a service whose expired items have been freed is to be deleted, and if not schedules its next
    /// check. `extension` is added to its retention. `is_unneeded` says whether every flow has finished with it.
    pub(crate) fn check_expiry(
        &mut self,
        cx: &mut Context,
        name: &ServiceName,
        extension: Duration,
        is_unneeded: impl FnOnce(&Context, &Catalog) -> bool,
    ) -> Expiry {
        let now = cx.now.time;
        let service = &self[name];
        let log = service.log();
        let retain = service.retain(&cx.policy);
        let is_empty = cx.storage.base(log) == cx.storage.head(log);
        let mut next_check = service.record.ended.map_or(service.record.lease.expires(), |ended| ended + retain);
        let mut expiry = Expiry::Keep;
        if service.has_ended() && next_check + extension <= now && is_empty && is_unneeded(cx, self) {
            let expired_at = next_check;
            // Until its items expired, a member that was cut off could make a circuit that is owed them.
            let is_seen_by_all = self.seen_by_all_until >= Some(expired_at);
            // After a restart it may look unused only because a crash took the cursor of a flow that had begun.
            let is_unused = cx.storage.head(log) == 0 && service.born() >= cx.started;
            if is_unused || is_seen_by_all || expired_at + DORMANCY <= now {
                return Expiry::Delete;
            }
            self.mark_overdue(cx, name, expired_at);
            expiry = Expiry::Overdue;
        }
        // Items expire in sweeps, and not each at its own moment. A service that waits for a circuit is checked as often.
        let next_sweep = now + (retain / 64).clamp(Duration::from_millis(250), Duration::from_secs(60));
        if next_check <= now {
            next_check = next_sweep;
        }
        if let Some(oldest) = cx.storage.oldest(log) {
            next_check = next_check.min((oldest.accepted + retain).max(next_sweep));
        }
        self.timers.schedule_by(name, next_check);
        expiry
    }

    fn mark_overdue(&mut self, cx: &mut Context, name: &ServiceName, expired_at: Time) {
        let service = self.existing_mut(name);
        if !service.record.is_overdue {
            service.record.is_overdue = true;
            service.save_and_relist(cx);
        }
        // Back off, since a member may stay away for days and the link may be metered.
        let interval = (cx.now.time.since(expired_at) / 4).clamp(WATERMARK_INTERVALS.start, WATERMARK_INTERVALS.end);
        if self.watermark_requested_at + interval <= cx.now.time {
            self.watermark_requested_at = cx.now.time;
            cx.emit(Event::RequestSeenByAll);
        }
    }
}
