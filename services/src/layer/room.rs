//! The buffer limit: what is given up for room, in which order, and who is refused when nothing can be.

use std::ops::Range;
use std::time::Duration;

use hourglass_hcdl::{ServiceName, WhenFull, format_size};

use super::feed::Feed;
use super::service::union;
use super::{Service, ServiceLayer, ServiceRole};
use crate::flow::{CircuitId, FlowId};

/// Space comes back only after a sync, so freeing begins this long before the disk is full.
const DISK_MARGIN: u64 = 1 << 20;

/// How long status goes on warning after a refusal.
const LATELY: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Full {
    #[error(
        "the buffer is full: {} of --buffer-limit {} is owed to circuits, or to none yet, and {} more does not fit; \
         try again once it drains, or raise the limit; `hourglass status` names the circuits that hold it",
        format_size(*.used), format_size(*.limit), format_size(*.wanted)
    )]
    Buffer { used: u64, limit: u64, wanted: u64 },
    #[error("this body needs {}, more than the whole --buffer-limit of {}; send less at once", format_size(*.wanted), format_size(*.limit))]
    LargerThanBuffer { limit: u64, wanted: u64 },
    #[error("the buffer of circuit {circuit} is at its limit of {}; try again once it drains", format_size(*.limit))]
    CircuitBuffer { circuit: CircuitId, limit: u64 },
    #[error("the disk under --data-dir is full or failing; free some space, and accepting resumes by itself")]
    Disk,
}

/// What may be given up, least harmful first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tier {
    Delivered,
    /// Synced at a relay. It is lost if that relay is, or if this edge takes another home before the sink has it.
    Relayed,
    /// Owed only to circuits that said that they would rather lose it.
    Expendable,
    /// Anything: the owner chose `--when-full drop-oldest`.
    Oldest,
}

impl Tier {
    /// How far a feed counts as served, at this tier.
    fn reached(self, feed: &Feed) -> u64 {
        let sheds = feed.spec.buffer.is_some_and(|buffer| buffer.when_full == Some(WhenFull::DropOldest));
        match self {
            Tier::Delivered => feed.progress.delivered.position,
            Tier::Expendable if sheds || !feed.spec.is_buffered() => u64::MAX,
            Tier::Relayed | Tier::Expendable => feed.progress.held.position,
            Tier::Oldest => u64::MAX,
        }
    }
}

impl ServiceLayer {
    pub fn used_bytes(&self) -> u64 {
        self.storage.total_bytes() - self.keys.stored_bytes(&self.storage)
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
        let drops = self.policy.when_full == WhenFull::DropOldest;
        // What is not yet synced, and consumers' lines, cannot be dropped; the newest items are taken all the same.
        if !self.fit(wanted, if drops { Tier::Oldest } else { Tier::Expendable }) && !drops {
            self.buffer_full_at = Some(self.now.time);
            return Err(Full::Buffer { used: self.used_bytes(), limit, wanted });
        }
        self.raise_floors(floors);
        Ok(())
    }

    pub(super) fn raise_floors(&mut self, floors: Vec<(FlowId, u64)>) {
        for (flow, floor) in floors {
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
            self.free(2 * (wanted + DISK_MARGIN), Tier::Delivered);
        }
        let has_room = self.storage.has_room(wanted);
        if !has_room {
            self.disk_full_at = Some(self.now.time);
        }
        has_room
    }

    /// Whether `wanted` more bytes fit under the limit, after giving up what `worst` and the tiers before it allow.
    pub(super) fn fit(&mut self, wanted: u64, worst: Tier) -> bool {
        let limit = self.policy.buffer_limit;
        for tier in
            [Tier::Delivered, Tier::Relayed, Tier::Expendable, Tier::Oldest].into_iter().filter(|tier| *tier <= worst)
        {
            let excess = (self.used_bytes() + wanted).saturating_sub(limit);
            if excess == 0 {
                return true;
            }
            // The search visits every service, so it frees a little more than it must.
            self.free(excess + limit / if tier == Tier::Delivered { 32 } else { 256 }, tier);
        }
        self.used_bytes() + wanted <= limit
    }

    /// Frees about `bytes`, from the logs with the oldest items first.
    fn free(&mut self, bytes: u64, tier: Tier) {
        let resting = self.services.iter().filter(|(_, service)| !service.resting.is_empty());
        Vec::from_iter(resting.map(|(name, _)| name.clone())).iter().for_each(|name| self.catch_up(name));
        self.save_feeds();
        let goal = self.used_bytes().saturating_sub(bytes);
        if tier == Tier::Expendable {
            self.services
                .keys()
                .cloned()
                .collect::<Vec<_>>()
                .iter()
                .for_each(|name| self.expire_items(name, Duration::ZERO));
        }
        let mut candidates = Vec::new();
        for service in self.services.values().filter(|service| self.storage.bytes(service.record.log) > 0) {
            candidates.push((None, service.record.name.clone(), service.record.log, self.spare(service, tier)));
        }
        candidates.retain(|(.., ranges)| !ranges.is_empty());
        for (oldest, _, log, _) in &mut candidates {
            *oldest = self.storage.oldest(*log).map(|stamp| stamp.accepted);
        }
        candidates.sort_by_key(|(oldest, ..)| *oldest);

        for (_, name, log, ranges) in candidates {
            for range in ranges {
                let Some(short) = self.used_bytes().checked_sub(goal).filter(|short| *short > 0) else { return };
                // Behind items that must stay, only whole segments can go, so the range must be sure to cover one.
                let slack = if range.start > self.storage.base(log) { 2 * self.policy.segment_bytes() } else { 0 };
                let keep = self.storage.bytes_from(log, range.start).saturating_sub(short + slack);
                let end = self.storage.position_keeping(log, keep).min(range.end);
                let owed = if tier == Tier::Oldest { self.owed_among(&name, range.start..end) } else { 0 };
                if self.storage.free(log, range.start..end) > 0 && tier > Tier::Delivered {
                    self.note_dropped(&name, end);
                    self.count_dropped(owed);
                }
            }
        }
        if tier == Tier::Relayed {
            self.trim_relays();
        }
    }

    /// How many of these positions only `drop-oldest` may give up.
    fn owed_among(&self, name: &ServiceName, positions: Range<u64>) -> u64 {
        let spare = self.services.get(name).map(|service| self.spare(service, Tier::Expendable)).unwrap_or_default();
        let shared = |range: &Range<u64>| range.end.min(positions.end).saturating_sub(range.start.max(positions.start));
        shared(&positions) - spare.iter().map(shared).sum::<u64>()
    }

    fn note_dropped(&mut self, name: &ServiceName, before: u64) {
        if let Some(service) = self.services.get_mut(name) {
            service.progress.dropped_before = service.progress.dropped_before.max(before);
            self.save_service_progress(name);
        }
    }

    /// The positions of a log that `tier` allows to go. Those that no circuit has taken count as owed, as does all that
    /// a store keeps.
    fn spare(&self, service: &Service, tier: Tier) -> Vec<Range<u64>> {
        let log = service.record.log;
        let (base, end) = (self.storage.base(log), self.first_owed(service, tier));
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
