//! At most one pending timer for each key, so that idle keys cost no processor time.

use std::collections::{BTreeMap, BTreeSet};

use crate::time::Time;

pub struct Timers<K> {
    by_time: BTreeSet<(Time, K)>,
    by_key: BTreeMap<K, Time>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Timers { by_time: BTreeSet::new(), by_key: BTreeMap::new() }
    }
}

impl<K: Ord + Clone> Timers<K> {
    /// Schedules the key's timer for `time`, unless it is already scheduled to fire sooner.
    pub fn schedule_by(&mut self, key: &K, time: Time) {
        if time < self.by_key.get(key).copied().unwrap_or(Time::NEVER) {
            self.cancel(key);
            self.by_key.insert(key.clone(), time);
            self.by_time.insert((time, key.clone()));
        }
    }

    pub fn cancel(&mut self, key: &K) {
        if let Some((key, time)) = self.by_key.remove_entry(key) {
            self.by_time.remove(&(time, key));
        }
    }

    /// Removes and returns every key whose timer is due. A timer that is scheduled again meanwhile fires at the next
    /// call.
    pub fn take_due(&mut self, now: Time) -> Vec<K> {
        let due: Vec<K> =
            self.by_time.iter().take_while(|(time, _)| *time <= now).map(|(_, key)| key.clone()).collect();
        for key in due.iter() {
            self.cancel(key);
        }
        due
    }

    pub fn deadline(&self) -> Time {
        self.by_time.first().map_or(Time::NEVER, |(time, _)| *time)
    }
}
