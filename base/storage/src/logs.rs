//! Every log, with running totals, so that no question about all of them has to visit each.

use std::collections::{BTreeMap, BTreeSet};

use super::LogId;
use super::log::Log;

#[derive(Default)]
pub(super) struct Logs {
    table: BTreeMap<LogId, Log>,
    pub next_id: u64,
    bytes: u64,
    waiting_bytes: u64,
    with_waiting: BTreeSet<LogId>,
}

impl Logs {
    pub fn unused_id(&mut self) -> LogId {
        self.next_id += 1;
        LogId(self.next_id - 1)
    }

    /// The log must have nothing waiting.
    pub fn insert(&mut self, id: LogId, log: Log) {
        self.bytes += log.bytes;
        self.table.insert(id, log);
    }

    /// Returns whether there was such a log, and adds the ids of its segments to `dropped`.
    pub fn remove(&mut self, id: LogId, dropped: &mut Vec<u64>) -> bool {
        let Some(log) = self.table.remove(&id) else { return false };
        self.bytes -= log.bytes;
        self.waiting_bytes -= log.waiting_bytes;
        self.with_waiting.remove(&id);
        dropped.extend(log.segments.iter().map(|segment| segment.id));
        true
    }

    pub fn get(&self, id: LogId) -> Option<&Log> {
        self.table.get(&id)
    }

    /// Only for changes that leave the log's frames as they are. Use [`Logs::change`] for the rest.
    pub fn get_mut(&mut self, id: LogId) -> Option<&mut Log> {
        self.table.get_mut(&id)
    }

    pub fn change<T>(&mut self, id: LogId, change: impl FnOnce(&mut Log) -> T) -> Option<T> {
        let log = self.table.get_mut(&id)?;
        let bytes = log.bytes;
        let waiting_bytes = log.waiting_bytes;
        let outcome = change(log);
        self.bytes = self.bytes - bytes + log.bytes;
        self.waiting_bytes = self.waiting_bytes - waiting_bytes + log.waiting_bytes;
        if log.waiting_bytes == 0 {
            self.with_waiting.remove(&id);
        } else if waiting_bytes == 0 {
            self.with_waiting.insert(id);
        }
        Some(outcome)
    }

    pub fn iter(&self) -> impl Iterator<Item = (LogId, &Log)> {
        self.table.iter().map(|(id, log)| (*id, log))
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn waiting_bytes(&self) -> u64 {
        self.waiting_bytes
    }

    /// The logs that have frames waiting, those with most first.
    pub fn with_waiting(&self) -> Vec<LogId> {
        let mut ids = Vec::from_iter(self.with_waiting.iter().copied());
        ids.sort_by_cached_key(|id| std::cmp::Reverse(self.get(*id).map(|log| log.waiting_bytes)));
        ids
    }
}
