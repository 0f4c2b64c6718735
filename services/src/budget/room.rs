//! Making room for new items in a service's log, or refusing them.

use hourglass_model::fair_share::{admits, unreserved};
use hourglass_model::{FlowId, ServiceName, WhenFull};
use hourglass_storage::LogId;

use super::{DropCause, Full, Room, Tier};
use crate::catalog::{Service, ServiceRole};

/// Space comes back only after a sync, so freeing begins this far before the disk is full.
const DISK_MARGIN: u64 = 1 << 20;
/// A producer counts as small up to this fraction of the overdraft, so the half that is kept for small ones serves 512.
const SMALL_PRODUCER_FRACTION: u64 = 1024;

impl Room<'_> {
    /// Makes room for `wanted` more bytes in the log of a service that exists, or says why there is none.
    pub(crate) fn make_room_for(&mut self, name: &ServiceName, wanted: u64) -> Result<(), Full> {
        self.make_room_beside(name, wanted, 0)
    }

    /// The same for `own` bytes, when `others` are about to be appended to other logs.
    pub(crate) fn make_room_beside(&mut self, name: &ServiceName, own: u64, others: u64) -> Result<(), Full> {
        let wanted = own + others;
        let limit = self.cx.policy.buffer_limit;
        if wanted > limit {
            return Err(Full::LargerThanBuffer { limit, wanted });
        }
        if !self.has_disk_for(wanted) {
            return Err(Full::Disk);
        }
        let floors = self.floors_for(name, own)?;
        let log = self.catalog[name].log();
        if self.cx.policy.when_full == WhenFull::DropOldest {
            // Unsynced items and consumers' lines cannot be dropped. The new items are taken all the same.
            self.drop_oldest(wanted);
        } else if !self.make_fair_room(log, wanted)
            && !self.may_overdraw(name, wanted)
            && !self.drop_unread_topics_for(name, wanted)
            && !self.may_pass_through(name, wanted)
        {
            self.budget.buffer_full_at = Some(self.cx.now.time);
            self.senders.flush_results_of(self.cx, self.catalog, name);
            return Err(Full::Buffer { used: self.used_bytes(), limit, own: self.cx.storage.bytes(log), wanted });
        }
        self.senders.raise_floors(self.cx, self.catalog, floors);
        Ok(())
    }

    /// Makes room for an operator's outputs of `wanted` bytes, whose commit frees `freed` bytes of its input.
    pub(crate) fn make_room_for_commit(&mut self, name: &ServiceName, wanted: u64, freed: u64) -> Result<(), Full> {
        if !self.is_drained(name) || !self.cx.storage.has_room(wanted) {
            return self.make_room_for(name, wanted.saturating_sub(freed));
        }
        // An operator whose input fills the buffer can empty it only by committing, so only circuits' own limits hold.
        let floors = self.floors_for(name, wanted)?;
        self.senders.raise_floors(self.cx, self.catalog, floors);
        Ok(())
    }

    /// Where the flows that have a buffer limit of their own must skip to, for `wanted` more bytes to fit.
    fn floors_for(&mut self, name: &ServiceName, wanted: u64) -> Result<Vec<(FlowId, u64)>, Full> {
        let service = &self.catalog[name];
        let log = service.log();
        let cursors = self.senders.cursors();
        let mut floors = Vec::new();
        for cursor in cursors.limited(name) {
            let Some((buffer, from)) = cursor.spec().buffer.zip(cursor.owed_from(cursor.held())) else { continue };
            let flow = cursor.spec().id;
            let limit = buffer.limit.unwrap_or(u64::MAX);
            let waiting = self.cx.storage.bytes_from(log, from);
            if waiting == 0 || waiting + wanted <= limit {
                continue;
            }
            if buffer.when_full.unwrap_or(self.cx.policy.when_full) == WhenFull::Refuse {
                // An operator goes on for its other circuits, and it is this circuit's input that waits.
                if service.input().is_some() && cursors.of_service(name).nth(1).is_some() {
                    continue;
                }
                self.budget.refusing_circuit = Some((flow.circuit, self.cx.now.time));
                return Err(Full::CircuitBuffer { circuit: flow.circuit, limit });
            }
            let floor = self.cx.storage.position_keeping(log, limit.saturating_sub(wanted));
            floors.push((flow, floor.min(self.cx.storage.synced_head(log))));
        }
        Ok(floors)
    }

    pub(crate) fn has_disk_for(&mut self, wanted: u64) -> bool {
        if self.cx.storage.lacks_space_for(wanted + DISK_MARGIN) {
            self.free(2 * (wanted + DISK_MARGIN), Tier::Delivered, 0);
        }
        let has_room = self.cx.storage.has_room(wanted);
        if !has_room {
            self.budget.disk_full_at = Some(self.cx.now.time);
        }
        has_room
    }

    /// Whether a log's fair share of the buffer has room for `wanted` more bytes, with nothing freed.
    pub(super) fn is_within_share(&self, log: LogId, wanted: u64) -> bool {
        admits(self.cx.policy.buffer_limit, self.used_bytes(), self.cx.storage.bytes(log), wanted)
    }

    /// How much to free so that `wanted` more bytes stay out of the reserve. A search for items to free visits every
    /// service, so a further fraction of the limit is freed.
    fn excess(&self, wanted: u64, further_fraction: u64) -> u64 {
        let limit = self.cx.policy.buffer_limit;
        (self.used_bytes() + wanted).saturating_sub(unreserved(limit)) + limit / further_fraction
    }

    /// Frees delivered items if need be, and returns whether the log's share then has room.
    pub(super) fn free_delivered_for(&mut self, log: LogId, wanted: u64) -> bool {
        if !self.is_within_share(log, wanted) {
            self.free(self.excess(wanted, 32), Tier::Delivered, 0);
        }
        self.is_within_share(log, wanted)
    }

    /// Frees what no lossless circuit would miss, and returns whether the log's share then has room.
    fn make_fair_room(&mut self, log: LogId, wanted: u64) -> bool {
        if self.free_delivered_for(log, wanted) {
            return true;
        }
        self.relays().shrink_caches();
        if !self.is_within_share(log, wanted) {
            // A log must not cost a smaller one its items.
            self.free(self.excess(wanted, 256), Tier::Expendable, self.cx.storage.bytes(log));
        }
        self.is_within_share(log, wanted)
    }

    /// Flows that had credit, and readers that keep up, may take the buffer past its limit. A producer that holds little
    /// is not refused because of that.
    fn may_overdraw(&self, name: &ServiceName, wanted: u64) -> bool {
        let is_producer = |service: &&Service| service.offer().role == ServiceRole::Producer;
        let bytes_of = |service: &Service| self.cx.storage.bytes(service.log());
        let limit = self.cx.policy.buffer_limit;
        let service = &self.catalog[name];
        let own = bytes_of(service);
        if !is_producer(&service) || own > limit / 16 || self.used_bytes() + wanted > self.cx.policy.overdraft_limit() {
            return false;
        }
        admits(limit, self.catalog.buffered().filter(is_producer).map(bytes_of).sum(), own, wanted)
    }

    /// Each large log takes half of what is left, so enough of them use up the reserve. A producer that a circuit reads
    /// may then go past the limit while it is owed little, since delivery gives that room back.
    fn may_pass_through(&mut self, name: &ServiceName, wanted: u64) -> bool {
        let service = &self.catalog[name];
        let is_read = self.senders.cursors().of_service(name).any(|cursor| cursor.stop().is_none());
        if service.offer().role != ServiceRole::Producer || !is_read {
            return false;
        }
        let limit = self.cx.policy.buffer_limit;
        let overdraft = self.cx.policy.overdraft_limit() - limit;
        let small = overdraft / SMALL_PRODUCER_FRACTION;
        let own = self.cx.storage.bytes(service.log()) + wanted;
        let excess = (self.used_bytes() + wanted).saturating_sub(limit);
        if own <= small {
            return excess <= overdraft;
        }
        // One larger body, or delivered items that cannot be freed until their segment is full, get only the first half.
        let first_owed = self.first_owed(service, Tier::Delivered);
        let owed = self.cx.storage.bytes_from(service.log(), first_owed);
        owed <= small && own <= 4 * self.cx.policy.segment_bytes() && excess <= overdraft / 2
    }

    /// Refusing one MQTT topic disconnects a client that carries many. So the topics that no circuit reads first give up
    /// their oldest items, beginning with the largest topic. Returns whether `name` then has room.
    fn drop_unread_topics_for(&mut self, name: &ServiceName, wanted: u64) -> bool {
        if !self.catalog.is_tagged(name) {
            return false;
        }
        let log = self.catalog[name].log();
        let unread =
            self.catalog.tagged().map(|topic| &self.catalog[topic]).filter(|it| self.is_known_to_be_unread(it));
        let mut unread = Vec::from_iter(unread.map(|topic| (topic.log(), topic.name().clone())));
        unread.sort_by_cached_key(|(log, _)| std::cmp::Reverse(self.cx.storage.bytes(*log)));
        let bytes = wanted + self.cx.policy.buffer_limit / 256;
        for (unread_log, topic) in unread {
            let everything = 0..self.cx.storage.synced_head(unread_log);
            while !self.is_within_share(log, wanted)
                && self.free_from(&topic, everything.clone(), bytes, Tier::Oldest, DropCause::Unread)
            {}
        }
        self.is_within_share(log, wanted)
    }

    fn drop_oldest(&mut self, wanted: u64) {
        let limit = self.cx.policy.buffer_limit;
        for tier in [Tier::Delivered, Tier::Expendable, Tier::Relayed, Tier::Oldest] {
            let excess = (self.used_bytes() + wanted).saturating_sub(limit);
            if excess == 0 {
                return;
            }
            if tier == Tier::Expendable {
                self.relays().shrink_caches();
            }
            self.free(excess + limit / if tier == Tier::Delivered { 32 } else { 256 }, tier, 0);
        }
    }
}
