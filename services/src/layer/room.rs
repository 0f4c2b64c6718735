//! The buffer limit: what is given up for room, in which order, and who is refused when nothing can be.

use std::ops::Range;
use std::time::Duration;

use hourglass_model::fair_share::{admits, unreserved};
use hourglass_model::{CircuitId, FlowId, ServiceName, WhenFull, format_size};
use hourglass_storage::LogId;

use super::feed::Feed;
use super::losses::DropCause;
use super::service::union;
use super::{Service, ServiceLayer, ServiceRole};

/// Space comes back only after a sync, so freeing begins this long before the disk is full.
const DISK_MARGIN: u64 = 1 << 20;

/// A producer counts as small up to this fraction of the overdraft, so the half that is kept for them serves 512.
const SMALL_PRODUCER_FRACTION: u64 = 1024;

/// How long status goes on warning after a refusal.
const LATELY: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Full {
    #[error(
        "the buffer is full: {} of --buffer-limit {} is owed to circuits, or to none yet, {} of it this producer's, and \
         {} more does not fit beside the room that is kept for producers that hold little; try again once it drains, or \
         raise the limit; `hourglass status` names the circuits that hold it",
        format_size(*.used), format_size(*.limit), format_size(*.own), format_size(*.wanted)
    )]
    Buffer { used: u64, limit: u64, own: u64, wanted: u64 },
    #[error("this body needs {}, more than the whole --buffer-limit of {}; send less at once", format_size(*.wanted), format_size(*.limit))]
    LargerThanBuffer { limit: u64, wanted: u64 },
    #[error("the buffer of circuit {circuit} is at its limit of {}; try again once it drains", format_size(*.limit))]
    CircuitBuffer { circuit: CircuitId, limit: u64 },
    #[error("the disk under --data-dir is full or failing; free some space, and accepting resumes by itself")]
    Disk,
}

/// Which items may be given up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tier {
    Delivered,
    /// Also those that are owed only to circuits that would rather lose them, or that nobody reads behind a store.
    Expendable,
    /// Those that are synced at the next provider on the way. Only `drop-oldest` frees these, since a relay may be lost.
    Relayed,
    /// Anything: the owner chose `--when-full drop-oldest`, or no circuit reads an MQTT topic.
    Oldest,
}

impl Tier {
    /// How far a feed counts as served, at this tier.
    fn reached(self, feed: &Feed) -> u64 {
        match self {
            Tier::Expendable if feed.spec.may_be_dropped() => u64::MAX,
            Tier::Delivered | Tier::Expendable => feed.progress.delivered.position,
            Tier::Relayed => feed.progress.held.position,
            Tier::Oldest => u64::MAX,
        }
    }
}

impl ServiceLayer {
    pub fn used_bytes(&self) -> u64 {
        self.storage.total_bytes()
            - self.keys.stored_bytes(&self.storage)
            - self.rejected.stored_bytes(&self.storage)
            - self.archives.bytes()
    }

    /// The services whose logs count towards the buffer limit.
    pub(super) fn buffered_services(&self) -> impl Iterator<Item = &Service> {
        self.services.values().filter(|service| !self.rejected.owns(service.record.log))
    }

    pub fn was_lately_full(&self) -> bool {
        self.buffer_full_at.is_some_and(|at| self.now.time.since(at) < LATELY)
    }

    pub fn lately_refusing_circuit(&self) -> Option<CircuitId> {
        self.refusing_circuit.filter(|(_, at)| self.now.time.since(*at) < LATELY).map(|(circuit, _)| circuit)
    }

    pub fn is_short_of_disk(&self) -> bool {
        self.storage.is_failing() || self.disk_full_at.is_some_and(|at| self.now.time.since(at) < LATELY)
    }

    /// Makes room for `wanted` more bytes in a service's log, or says why there is none.
    pub(super) fn make_room_for(&mut self, name: &ServiceName, wanted: u64) -> Result<(), Full> {
        let limit = self.policy.buffer_limit;
        if wanted > limit {
            return Err(Full::LargerThanBuffer { limit, wanted });
        }
        if !self.has_disk_for(wanted) {
            return Err(Full::Disk);
        }
        let floors = self.floors_for(name, wanted)?;
        let log = self.services.get(name).expect("room is made only for a service that exists").record.log;
        if self.policy.when_full == WhenFull::DropOldest {
            // What is not yet synced, and consumers' lines, cannot be dropped; the newest items are taken all the same.
            self.drop_oldest(wanted);
        } else if !self.make_fair_room(log, wanted)
            && !self.may_overdraw(name, wanted)
            && !self.drop_unread_topics_for(name, wanted)
            && !self.may_pass_through(name, wanted)
        {
            self.buffer_full_at = Some(self.now.time);
            self.send_all_held(name);
            return Err(Full::Buffer { used: self.used_bytes(), limit, own: self.storage.bytes(log), wanted });
        }
        self.raise_floors(floors);
        Ok(())
    }

    pub(super) fn raise_floors(&mut self, floors: Vec<(FlowId, u64)>) {
        for (flow, floor) in floors {
            if self.pass_over_others_outputs(flow, floor) {
                continue;
            }
            self.feeds.entry(flow).and_modify(|feed| feed.progress.floor = floor.max(feed.progress.floor));
            self.note_feed_progress(flow);
        }
    }

    /// Where the flows that have a buffer limit of their own must skip to, for `wanted` more bytes to fit.
    pub(super) fn floors_for(&mut self, name: &ServiceName, wanted: u64) -> Result<Vec<(FlowId, u64)>, Full> {
        let Some(service) = self.services.get(name) else { return Ok(Vec::new()) };
        let (log, mut floors) = (service.record.log, Vec::new());
        for feed in service.limited_feeds.iter().filter_map(|flow| self.feeds.get(flow)) {
            let (Some(buffer), Some(from)) = (feed.spec.buffer, feed.owed_from(feed.progress.held.position)) else {
                continue;
            };
            let (limit, waiting) = (buffer.limit.unwrap_or(u64::MAX), self.storage.bytes_from(log, from));
            if waiting == 0 || waiting + wanted <= limit {
                continue;
            }
            if buffer.when_full.unwrap_or(self.policy.when_full) == WhenFull::Refuse {
                // An operator goes on for its other circuits, and this one's input waits.
                if service.record.input.is_some() && service.feeds().nth(1).is_some() {
                    continue;
                }
                self.refusing_circuit = Some((feed.spec.id.circuit, self.now.time));
                return Err(Full::CircuitBuffer { circuit: feed.spec.id.circuit, limit });
            }
            let floor = self.storage.position_keeping(log, limit.saturating_sub(wanted));
            floors.push((feed.spec.id, floor.min(self.storage.synced_head(log))));
        }
        Ok(floors)
    }

    pub(super) fn has_disk_for(&mut self, wanted: u64) -> bool {
        if self.storage.lacks_space_for(wanted + DISK_MARGIN) {
            self.free(2 * (wanted + DISK_MARGIN), Tier::Delivered, 0);
        }
        let has_room = self.storage.has_room(wanted);
        if !has_room {
            self.disk_full_at = Some(self.now.time);
        }
        has_room
    }

    /// Whether a log's share of the buffer has room for `wanted` more bytes, as things stand.
    pub(super) fn is_within_share(&self, log: LogId, wanted: u64) -> bool {
        admits(self.policy.buffer_limit, self.used_bytes(), self.storage.bytes(log), wanted)
    }

    /// How much to free for `wanted` more bytes to stay out of the reserve. A search for items to free visits every
    /// service, so this is a little more than it must be.
    fn excess(&self, wanted: u64, spare_fraction: u64) -> u64 {
        let limit = self.policy.buffer_limit;
        (self.used_bytes() + wanted).saturating_sub(unreserved(limit)) + limit / spare_fraction
    }

    /// Frees delivered items, if need be, and returns whether the log's share then has room.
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
        self.shrink_relay_caches();
        if !self.is_within_share(log, wanted) {
            // A large holder must not cost a smaller one its items.
            self.free(self.excess(wanted, 256), Tier::Expendable, self.storage.bytes(log));
        }
        self.is_within_share(log, wanted)
    }

    /// Flows that had credit, and readers that keep up, may take the buffer past its limit. A producer that holds little
    /// is not refused for that.
    fn may_overdraw(&self, name: &ServiceName, wanted: u64) -> bool {
        let is_producer = |service: &&Service| service.offer().role == ServiceRole::Producer;
        let bytes_of = |service: &Service| self.storage.bytes(service.record.log);
        let limit = self.policy.buffer_limit;
        let Some(own) = self.services.get(name).filter(is_producer).map(bytes_of) else { return false };
        if own > limit / 16 || self.used_bytes() + wanted > self.overdraft_limit() {
            return false;
        }
        let produced = self.buffered_services().filter(is_producer).map(bytes_of).sum();
        admits(limit, produced, own, wanted)
    }

    /// Each large holder takes half of what is left, so enough of them use up the reserve. A producer that a circuit reads
    /// may then go past the limit while it is owed little, since delivery gives that room back.
    fn may_pass_through(&mut self, name: &ServiceName, wanted: u64) -> bool {
        let service = &self.services[name];
        let mut feeds = service.feeds().filter_map(|flow| self.feeds.get(flow));
        if service.offer().role != ServiceRole::Producer || !feeds.any(|feed| feed.progress.stop.is_none()) {
            return false;
        }
        let (log, limit) = (service.record.log, self.policy.buffer_limit);
        let overdraft = self.overdraft_limit() - limit;
        let small = overdraft / SMALL_PRODUCER_FRACTION;
        let (own, excess) = (self.storage.bytes(log) + wanted, (self.used_bytes() + wanted).saturating_sub(limit));
        if own <= small {
            return excess <= overdraft;
        }
        // One larger body, or delivered items that cannot be freed until their segment is full, get only the first half.
        let owed = self.storage.bytes_from(log, self.first_owed(service, Tier::Delivered));
        owed <= small && own <= 4 * self.policy.segment_bytes() && excess <= overdraft / 2
    }

    /// Refusing one MQTT topic disconnects a client that carries many. So the topics that no circuit reads give up their
    /// oldest items first, the largest topic before the others. Returns whether `name` then has room.
    fn drop_unread_topics_for(&mut self, name: &ServiceName, wanted: u64) -> bool {
        if !self.claimed.contains(name) {
            return false;
        }
        let log = self.services[name].record.log;
        let unread = self.claimed.iter().filter(|topic| self.is_known_to_be_unread(&self.services[*topic]));
        let mut unread = Vec::from_iter(unread.map(|topic| (self.services[topic].record.log, topic.clone())));
        unread.sort_by_cached_key(|(log, _)| std::cmp::Reverse(self.storage.bytes(*log)));
        for (unread_log, topic) in unread {
            while !self.is_within_share(log, wanted) {
                let bytes = wanted + self.policy.buffer_limit / 256;
                if !self.free_from(
                    &topic,
                    0..self.storage.synced_head(unread_log),
                    bytes,
                    Tier::Oldest,
                    DropCause::Unread,
                ) {
                    break;
                }
            }
        }
        self.is_within_share(log, wanted)
    }

    fn drop_oldest(&mut self, wanted: u64) {
        let limit = self.policy.buffer_limit;
        for tier in [Tier::Delivered, Tier::Expendable, Tier::Relayed, Tier::Oldest] {
            let excess = (self.used_bytes() + wanted).saturating_sub(limit);
            if excess == 0 {
                return;
            }
            if tier == Tier::Expendable {
                self.shrink_relay_caches();
            }
            self.free(excess + limit / if tier == Tier::Delivered { 32 } else { 256 }, tier, 0);
        }
    }

    /// Frees about `bytes` from the logs that hold at least `least_held`, those with the oldest items first.
    fn free(&mut self, bytes: u64, tier: Tier, least_held: u64) {
        let resting = self.services.iter().filter(|(_, service)| !service.resting.is_empty());
        Vec::from_iter(resting.map(|(name, _)| name.clone())).iter().for_each(|name| self.catch_up(name));
        if tier != Tier::Delivered {
            let operators = self.services.iter().filter(|(_, service)| service.record.input.is_some());
            for name in Vec::from_iter(operators.map(|(name, _)| name.clone())) {
                self.pass_over_before_freeing(&name, tier);
            }
        }
        self.save_feeds();
        let goal = self.used_bytes().saturating_sub(bytes);
        let is_large_enough = |service: &&Service| self.storage.bytes(service.record.log) >= least_held.max(1);
        let names = Vec::from_iter(self.buffered_services().filter(is_large_enough).map(|it| it.record.name.clone()));
        let mut candidates = Vec::new();
        for name in names {
            self.release_revoked_holds(&name);
            if tier == Tier::Expendable {
                self.expire_items(&name, true);
            }
            let service = &self.services[&name];
            let (log, ranges) = (service.record.log, self.spare(service, tier));
            if !ranges.is_empty() {
                candidates.push((self.storage.oldest(log).map(|stamp| stamp.accepted), name, ranges));
            }
        }
        candidates.sort_by_key(|(oldest, ..)| *oldest);
        for (_, name, ranges) in candidates {
            for range in ranges {
                let Some(short) = self.used_bytes().checked_sub(goal).filter(|short| *short > 0) else { return };
                self.free_from(&name, range, short, tier, DropCause::BufferFull);
            }
        }
    }

    /// Frees about `bytes` from the start of `range`, which `tier` allows to go, and returns whether it freed any.
    fn free_from(&mut self, name: &ServiceName, range: Range<u64>, bytes: u64, tier: Tier, cause: DropCause) -> bool {
        let log = self.services[name].record.log;
        let start = range.start.max(self.storage.base(log));
        // Behind items that must stay, only whole segments can go, so the range must be sure to cover one.
        let slack = if start > self.storage.base(log) { 2 * self.policy.segment_bytes() } else { 0 };
        let keep = self.storage.bytes_from(log, start).saturating_sub(bytes + slack);
        let end = self.storage.position_keeping(log, keep).min(range.end);
        let owed = if tier == Tier::Oldest { self.owed_among(name, start..end) } else { 0 };
        if self.storage.free(log, start..end) == 0 {
            return false;
        }
        self.dropped.count(cause, owed, self.now.time);
        match tier {
            Tier::Delivered => {}
            Tier::Expendable => self.note_shed(name, end),
            Tier::Relayed | Tier::Oldest => self.note_dropped(name, end),
        }
        true
    }

    pub(super) fn note_shed(&mut self, name: &ServiceName, before: u64) {
        let progress = &mut self.services.get_mut(name).expect("only a service that exists is trimmed").progress;
        progress.shed_before = progress.shed_before.max(before);
        self.save_service_progress(name);
    }

    /// How many of these positions hold items that a circuit may still need and that no relay has.
    fn owed_among(&self, name: &ServiceName, positions: Range<u64>) -> u64 {
        let service = &self.services[name];
        let spare = union([Tier::Expendable, Tier::Relayed].into_iter().flat_map(|tier| self.spare(service, tier)));
        let shared = |range: &Range<u64>| range.end.min(positions.end).saturating_sub(range.start.max(positions.start));
        shared(&positions) - spare.iter().map(shared).sum::<u64>()
    }

    pub(super) fn note_dropped(&mut self, name: &ServiceName, before: u64) {
        if let Some(service) = self.services.get_mut(name) {
            service.progress.dropped_before = service.progress.dropped_before.max(before);
            self.save_service_progress(name);
        }
    }

    /// The positions of a log that `tier` allows to go. Those that no circuit has taken count as owed, as does all that
    /// a store keeps.
    pub(super) fn spare(&self, service: &Service, tier: Tier) -> Vec<Range<u64>> {
        let base = self.storage.base(service.record.log);
        let awaited = [service.awaited_by_successor(self.now.time), service.progress.vanished_flows.first_held()];
        let awaited = awaited.into_iter().flatten().filter(|_| tier != Tier::Oldest);
        let end = awaited.fold(self.first_owed(service, tier), u64::min);
        let taken = match tier {
            _ if service.record.is_image => Vec::new(),
            Tier::Oldest => std::iter::once(0..u64::MAX).collect(),
            _ if service.offer().role == ServiceRole::Store && !service.record.waypoint => Vec::new(),
            _ => self.taken(service, tier),
        };
        union(taken.into_iter().map(|range| range.start.max(base)..range.end.min(end)))
    }

    pub(super) fn taken(&self, service: &Service, tier: Tier) -> Vec<Range<u64>> {
        let feeds = service.feeds().filter_map(|flow| self.feeds.get(flow));
        let served = feeds.map(|feed| {
            let reached = tier.reached(feed).max(feed.progress.floor);
            feed.progress.start..reached.min(feed.progress.end())
        });
        union(served.chain(service.progress.taken.iter().cloned()))
    }

    /// The first position that a buffered flow is still owed, or else the synced head.
    pub(super) fn first_owed(&self, service: &Service, tier: Tier) -> u64 {
        let feeds = service.awake.iter().filter_map(|flow| self.feeds.get(flow)).filter(|feed| feed.spec.is_buffered());
        feeds
            .filter_map(|feed| feed.owed_from(tier.reached(feed)))
            .fold(self.storage.synced_head(service.record.log), u64::min)
    }
}

impl super::Policy {
    /// Small enough that freeing by whole segments wastes little of the limit, and large enough to need few files.
    pub fn segment_bytes(&self) -> u64 {
        (self.buffer_limit / 32).clamp(16 << 10, 16 << 20)
    }
}
