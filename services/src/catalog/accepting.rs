//! What the catalog keeps about incoming items: their numbering, idempotency keys, owner tags, and `$rejected`.

use std::time::Duration;

use hourglass_model::ServiceName;
use hourglass_model::entry::Run;
use hourglass_model::fair_share::unreserved;
use hourglass_model::items::Items;
use hourglass_model::time::Time;
use hourglass_storage::{LogId, Storage};

use super::{Catalog, OwnerTag, Rejected, RequestKey, Seen, Service, ServiceKind};
use crate::context::Context;
use crate::growth::{RATE_SPAN, UPLOAD_SPAN, time_to_fill};

/// An item of `$rejected` never expires. Only that log's cap frees it.
const REJECTED_RETAIN: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// How much of the limit on tagged services is in use.
#[derive(Clone, Debug, Default)]
pub struct TagsReport {
    pub used: u64,
    /// A client or an origin, and how much it uses.
    pub largest_holder: Option<(String, u64)>,
    /// How soon the largest holder will be refused, if new services are still being announced.
    pub full_in: Option<Duration>,
}

/// When a service ended, and whether it is overdue.
pub(crate) struct EndState(Option<Time>, bool);

impl Catalog {
    /// Numbers and dates items that are about to be appended to the service's log.
    pub(crate) fn number_items(&mut self, cx: &Context, name: &ServiceName, items: Items) -> Run {
        if !name.is_reserved() {
            self.accepted_items += u64::from(items.count());
        }
        let service = &self[name];
        Run {
            origin: None,
            marks: None,
            epoch: cx.storage.next_epoch(service.log()),
            first_seq: service.sequence_number_at(cx.storage.head(service.log())) + 1,
            accepted: cx.now.wall,
            suspect: cx.now.wall_suspect,
            items,
        }
    }

    pub(crate) fn accepted_items(&self) -> u64 {
        self.accepted_items
    }

    pub(crate) fn look_up_key(&self, name: &ServiceName, key: RequestKey) -> Seen {
        self.look_up_in_series(name, key).unwrap_or_else(|| self.keys.look_up(key))
    }

    fn look_up_in_series(&self, name: &ServiceName, key: RequestKey) -> Option<Seen> {
        self.get(name)?.progress.series.look_up(key)
    }

    /// A key that continues a known series replaces that series' latest key, and so needs no room.
    pub(crate) fn has_room_for_key(&self, name: &ServiceName, key: RequestKey, limit: u64) -> bool {
        self.look_up_in_series(name, key).is_some() || self.keys.has_room_for(name, limit)
    }

    /// Call in the same commit as the `count` items that the key's request brought.
    pub(crate) fn remember_key(&mut self, cx: &mut Context, name: &ServiceName, key: RequestKey, count: u64) {
        let mut to_log = Some((key, count));
        if key.series.is_some() {
            let service = self.existing_mut(name);
            to_log = service.progress.series.advance(key, count);
            service.save_progress(cx);
        }
        if let Some((key, count)) = to_log {
            let stamp = cx.stamp(cx.now.wall);
            self.keys.remember(&mut cx.storage, name, key, count, stamp, cx.policy.retain);
        }
    }

    pub(crate) fn key_count(&self) -> u64 {
        self.keys.len() as u64
    }

    pub(crate) fn keys_held_by(&self, name: &ServiceName) -> u64 {
        self.keys.held_by(name)
    }

    /// Visits every service.
    pub(crate) fn largest_key_holder(&self) -> Option<&ServiceName> {
        self.services.keys().filter(|name| self.keys.held_by(name) > 0).max_by_key(|name| self.keys.held_by(name))
    }

    /// How soon keys will be refused at their recent rate, unless the oldest expire first.
    pub(crate) fn keys_full_in(&self, cx: &mut Context) -> Option<Duration> {
        let room = unreserved(cx.policy.max_idempotency_keys as u64).saturating_sub(self.key_count());
        time_to_fill(room, self.keys.recent_rate(&mut cx.storage, cx.now.time, RATE_SPAN))
    }

    pub(crate) fn is_key_log(&self, log: LogId) -> bool {
        self.keys.owns(log)
    }

    pub(crate) fn end_state(&self, name: &ServiceName) -> EndState {
        self.get(name)
            .map_or(EndState(None, false), |service| EndState(service.record.ended, service.record.is_overdue))
    }

    /// Tags a service that a connector has just announced. It goes back to `before`, so a service that had ended stays
    /// ended until it is given items.
    pub(crate) fn set_tag(&mut self, cx: &mut Context, name: &ServiceName, tag: Option<OwnerTag>, before: EndState) {
        self.tags.set(name, tag.as_ref());
        let service = self.existing_mut(name);
        let EndState(ended, is_overdue) = before;
        service.record.ended = ended;
        service.record.is_overdue = is_overdue;
        service.record.tag = tag;
        service.save(cx);
    }

    pub(crate) fn tagged(&self) -> impl Iterator<Item = &ServiceName> {
        self.tags.iter()
    }

    pub(crate) fn is_tagged(&self, name: &ServiceName) -> bool {
        self.tags.contains(name)
    }

    pub(crate) fn has_room_for_tag(&self, tag: &OwnerTag, limit: usize) -> bool {
        self.tags.has_room_for(tag, limit)
    }

    /// Visits every tagged service.
    pub(crate) fn tags_report(&self, limit: usize, now: Time) -> TagsReport {
        let mut recent = 0;
        let mut newest_age = RATE_SPAN;
        let mut span = Duration::from_secs(1);
        for (name, weight) in self.tags.weights() {
            let age = now.since(self[name].born());
            recent += if age < RATE_SPAN { weight } else { 0 };
            newest_age = newest_age.min(age);
            span = span.max(age.min(RATE_SPAN));
        }
        // New services have stopped coming after twice their usual pause, which for a burst is next to nothing.
        let usual_pause = span.saturating_sub(newest_age) / u32::try_from(recent.max(1)).unwrap_or(u32::MAX);
        let are_coming = newest_age <= 2 * usual_pause.max(UPLOAD_SPAN);
        let rate = if are_coming { recent as f64 / span.as_secs_f64() } else { 0.0 };
        let used = self.tags.total() as u64;
        TagsReport {
            used,
            largest_holder: self.tags.largest_holder().map(|(holder, held)| (holder.clone(), held as u64)),
            full_in: time_to_fill(unreserved(limit as u64).saturating_sub(used), rate),
        }
    }

    /// Creates the producer of `$rejected` unless it exists, and returns its name.
    pub(crate) fn open_rejected(&mut self, cx: &mut Context) -> ServiceName {
        let name = self.rejected.name().clone();
        if !self.contains(&name) {
            self.create(cx, &name, ServiceKind::Listed, Rejected::offer(), Some(REJECTED_RETAIN));
            self.rejected.attach(self[&name].log(), &mut cx.storage);
        }
        name
    }

    pub(crate) fn note_rejection(&mut self, now: Time) {
        self.rejected.note_growth(now);
    }

    /// Brings `$rejected` under its cap, and returns how many items that dropped.
    pub(crate) fn trim_rejected(&mut self, cx: &mut Context) -> u64 {
        let Some((dropped, base)) = self.rejected.trim(&mut cx.storage) else { return 0 };
        let name = self.rejected.name().clone();
        self.existing_mut(&name).note_dropped(cx, base);
        dropped
    }

    /// How many messages were ever rejected, and when the last one was.
    pub(crate) fn rejections(&self, storage: &Storage) -> (u64, Option<Time>) {
        (self.rejected.count(storage), self.rejected.latest())
    }

    /// The services whose logs count towards the buffer limit.
    pub(crate) fn buffered(&self) -> impl Iterator<Item = &Service> {
        self.iter().filter(|service| !self.rejected.owns(service.log()))
    }

    /// The bytes of the logs that have limits of their own: the idempotency keys, and `$rejected`.
    pub(crate) fn bytes_outside_buffer(&self, storage: &Storage) -> u64 {
        self.keys.stored_bytes(storage) + self.rejected.stored_bytes(storage)
    }
}
