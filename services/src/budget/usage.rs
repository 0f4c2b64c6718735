//! What takes the buffer's room, for status.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_model::fair_share::unreserved;
use hourglass_model::{CircuitId, ServiceName, Topic};
use hourglass_storage::LogId;

use super::{Room, Tier};
use crate::catalog::ServiceRole;
use crate::context::LogOwner;
use crate::flow::Target;
use crate::growth::{MAX_DATED_LOGS, RATE_SPAN, is_growing, time_to_fill};

pub struct BufferReport {
    /// What cannot be freed: items that are owed to a circuit or to none yet, stored items, and unacknowledged lines.
    pub held_bytes: u64,
    /// The services that keep items for no circuit in particular, largest first.
    pub unread: Vec<UnreadBytes>,
    /// From half full on, how soon the largest holder will be refused if nothing drains. `None` if nothing is arriving.
    pub full_in: Option<Duration>,
}

pub struct UnreadBytes {
    pub service: ServiceName,
    pub topic: Topic,
    pub is_store: bool,
    pub bytes: u64,
}

impl Room<'_> {
    /// The bytes of a service's log that cannot be freed for room.
    fn held_bytes(&mut self, name: &ServiceName) -> u64 {
        let service = &self.catalog[name];
        let log = service.log();
        let mut freeable = self.freeable(service, Tier::Delivered);
        if self.senders.cursors().of_service(name).any(|cursor| cursor.spec().is_unread) {
            let cutoff = self.cx.now.time - service.retain(&self.cx.policy);
            let owed = self.first_owed(service, Tier::Expendable);
            freeable.push(0..self.cx.storage.seek(log, &|stamp| stamp.accepted > cutoff).min(owed));
        }
        let storage = &mut self.cx.storage;
        let sizes = freeable
            .into_iter()
            .map(|it| storage.bytes_from(log, it.start).saturating_sub(storage.bytes_from(log, it.end)));
        let freeable_bytes: u64 = sizes.sum();
        storage.bytes(log).saturating_sub(freeable_bytes)
    }

    pub(crate) fn report(&mut self) -> BufferReport {
        let filled = self.catalog.buffered().filter(|service| self.cx.storage.bytes(service.log()) > 0);
        let mut held_by_log: BTreeMap<LogId, u64> = BTreeMap::new();
        let mut unread = Vec::new();
        for name in Vec::from_iter(filled.map(|service| service.name().clone())) {
            let held = self.held_bytes(&name);
            let service = &self.catalog[&name];
            held_by_log.insert(service.log(), held);
            let is_store = service.offer().role == ServiceRole::Store;
            let owed_from = self.first_owed(service, if is_store { Tier::Expendable } else { Tier::Delivered });
            let bytes = held.saturating_sub(self.cx.storage.bytes_from(service.log(), owed_from));
            if let Some(topic) =
                service.offer().description.topics.first().filter(|_| bytes > 0 && !service.kind().is_private())
            {
                unread.push(UnreadBytes { service: name, topic: topic.clone(), is_store, bytes });
            }
        }
        unread.sort_by_key(|unread| Reverse(unread.bytes));
        for (log, _) in self.cx.owned_logs().filter(|(_, owner)| !matches!(owner, LogOwner::Service(_))) {
            held_by_log.insert(log, self.cx.storage.bytes(log));
        }
        let held_bytes = held_by_log.values().sum();
        let limit = self.cx.policy.buffer_limit;
        let rate = if held_bytes >= limit / 2 { self.filling_rate(held_by_log) } else { 0.0 };
        BufferReport { held_bytes, unread, full_in: time_to_fill(unreserved(limit).saturating_sub(held_bytes), rate) }
    }

    /// How fast the held items of these logs have recently arrived, in bytes a second.
    fn filling_rate(&mut self, held_by_log: BTreeMap<LogId, u64>) -> f64 {
        let mut logs = Vec::from_iter(held_by_log.into_iter().filter(|(_, held)| *held > 0));
        logs.sort_by_key(|(_, held)| Reverse(*held));
        let total: u64 = logs.iter().map(|(_, held)| held).sum();
        logs.truncate(MAX_DATED_LOGS);
        let now = self.cx.now.time;
        let storage = &mut self.cx.storage;
        let mut sampled = 0;
        let mut recent = 0;
        let mut span = Duration::from_secs(1);
        for (log, held) in logs {
            let first_recent = storage.seek(log, &|stamp| stamp.accepted >= now - RATE_SPAN);
            let first_held = storage.position_keeping(log, held);
            let oldest = storage.stamp_at(log, first_held).map_or(now, |stamp| stamp.accepted);
            sampled += held;
            if is_growing(storage, log, now) {
                recent += storage.bytes_from(log, first_recent).min(held);
            }
            span = span.max(now.since(oldest).min(RATE_SPAN));
        }
        recent as f64 / span.as_secs_f64() * total as f64 / sampled.max(1) as f64
    }

    /// The bytes that each circuit keeps from being freed, largest first.
    pub(crate) fn bytes_by_circuit(&mut self) -> Vec<(CircuitId, u64)> {
        let mut held =
            BTreeMap::from_iter(self.inboxes.iter().map(|(circuit, log)| (circuit, self.cx.storage.bytes(log))));
        for service in self.catalog.iter() {
            let head = self.cx.storage.head(service.log());
            for cursor in self.senders.cursors().active(service.name()) {
                let holds_items = cursor.spec().is_buffered() && !cursor.spec().is_unread;
                if let Some(from) = cursor.owed_from(cursor.delivered()).filter(|from| holds_items && *from < head) {
                    *held.entry(cursor.spec().id.circuit).or_default() +=
                        self.cx.storage.bytes_from(service.log(), from);
                }
            }
        }
        let mut counted = BTreeSet::new();
        for receiver in self.receivers.iter().filter(|receiver| receiver.target() != Some(&Target::Consumer)) {
            let circuit = receiver.spec().id.circuit;
            // What a store keeps is its own, and a stage's output has been counted with its cursors.
            let log = receiver.log(self.catalog, self.inboxes);
            let log = log.filter(|log| !matches!(self.cx.log_owner(*log), Some(LogOwner::Service(_))));
            if let Some(log) = log.filter(|log| counted.insert((circuit, *log))) {
                *held.entry(circuit).or_default() += self.cx.storage.bytes(log);
            }
        }
        let mut holders = Vec::from_iter(held.into_iter().filter(|(_, bytes)| *bytes > 0));
        holders.sort_by_key(|(_, bytes)| Reverse(*bytes));
        holders
    }
}
