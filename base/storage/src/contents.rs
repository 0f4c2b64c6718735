//! The map and the logs, as a snapshot and the groups after it give them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use hourglass_model::time::Time;

use super::OpenError;
use super::log::Log;
use super::logs::Logs;
use super::records::{GroupRecord, Snapshot};
use super::replay::Replayed;

#[derive(Default)]
pub(super) struct Contents {
    pub values: BTreeMap<Bytes, Bytes>,
    pub logs: Logs,
    pub clock: Time,
    pub unconfirmed: Unconfirmed,
}

/// Data that a killed process may have left only in the page cache. No group is written after it until it is synced.
#[derive(Default)]
pub(super) struct Unconfirmed {
    /// The last group, if nothing shows that it was synced.
    pub group: Option<(Rc<str>, Range<u64>)>,
    /// The segments that this group dropped, which are needed again if the group is lost.
    pub dropped_segments: Vec<u64>,
}

impl Contents {
    pub fn load(&mut self, snapshot: Snapshot<'_>) {
        self.values = snapshot.values.into_owned();
        self.clock = snapshot.clock;
        self.logs.next_id = snapshot.next_log;
        for (id, record) in snapshot.logs {
            self.logs.insert(id, Log::from_record(record));
        }
    }

    /// Applies everything in a group except its changes to logs.
    pub fn apply_values(&mut self, record: &GroupRecord) {
        self.clock = record.clock;
        self.logs.next_id = record.next_log;
        for (key, value) in &record.values {
            match value {
                Some(value) => self.values.insert(key.clone(), value.clone()),
                None => self.values.remove(key),
            };
        }
    }

    pub fn apply(&mut self, group: &Replayed) -> Result<(), OpenError> {
        self.apply_values(&group.record);
        let record = &group.record;
        let dropped = &mut self.unconfirmed.dropped_segments;
        self.unconfirmed.group = (!group.confirmed).then(|| (group.file.clone(), group.range.clone()));
        for change in &record.logs {
            if let Some(start) = change.epoch.filter(|_| change.created) {
                self.logs.insert(change.log, Log::new(start));
            }
            let follows = |log: &Log| change.appends.first().is_none_or(|append| append.first == log.head.position);
            if !self.logs.get(change.log).is_some_and(follows) {
                return Err(OpenError::Damaged(format!("`{}` does not follow from the snapshot", group.file)));
            }
            self.logs.change(change.log, |log| {
                if let Some(start) = change.epoch {
                    log.enter_epoch(start);
                }
                for append in &change.appends {
                    log.push(append.span, append.stamp, group.body(append.body));
                }
                log.synced_head = log.head.position;
                for hole in &change.holes {
                    log.punch(*hole, dropped);
                }
                if let Some(front) = change.front {
                    log.set_front(front, dropped);
                }
            });
        }
        for log in &record.removed_logs {
            self.logs.remove(*log, dropped);
        }
        if group.confirmed {
            dropped.clear();
        }
        Ok(())
    }
}
