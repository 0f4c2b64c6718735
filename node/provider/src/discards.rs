//! Counts of the readings that were dropped, skipped or given up outside the buffer, by source and reason.
//!
//! No gap reports such a reading, so these counts are its only trace. They take a fixed number of slots, each with its
//! own record on disk. When all are in use, the one that was idle longest is reused, and its count stays in the total.

use std::cmp::Reverse;

use hourglass_model::Timestamp;
use hourglass_model::codec::Corrupt;
use hourglass_services::losses::LOSS_MEMORY;
use hourglass_storage::{Storage, Table};
use serde::{Deserialize, Serialize};

use crate::api::{Discard, DiscardedView};

const MAX_SLOTS: usize = 100;
/// Room for a path, or for an error message.
const MAX_TEXT_CHARS: usize = 300;
/// Further sources share one warning.
const MAX_WARNINGS: usize = 5;

#[derive(Default)]
pub(crate) struct Discards {
    slots: Vec<Slot>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Slot {
    source: String,
    reason: String,
    items: u64,
    /// The reports that had no count.
    uncounted: u64,
    /// `time`, `detail` and `key` are from the latest report.
    time: Timestamp,
    detail: Option<String>,
    key: Option<String>,
    /// The total of the sources that had this slot before.
    inherited: u64,
}

impl Discards {
    pub(crate) fn load(storage: &Storage) -> Result<Discards, Corrupt> {
        Ok(Discards { slots: Table::Discard.all(storage)? })
    }

    pub(crate) fn record(&mut self, discard: &Discard, now: Timestamp, storage: &mut Storage) {
        if let Some(index) = self.add(discard, now) {
            let key = u8::try_from(index).expect("there are fewer than 256 slots");
            Table::Discard.put(storage, [key], &self.slots[index]);
        }
    }

    /// Returns the slot that changed, if any did.
    fn add(&mut self, discard: &Discard, now: Timestamp) -> Option<usize> {
        if discard.count == Some(0) {
            return None;
        }
        let index = self.slot_for(clip(&discard.source), clip(&discard.reason));
        let slot = &mut self.slots[index];
        let key = discard.key.as_deref().map(clip);
        if key.is_some() && key == slot.key {
            return None;
        }
        let was_warned_of = slot.is_recent(now);
        match discard.count {
            Some(count) => slot.items = slot.items.saturating_add(count),
            None => slot.uncounted = slot.uncounted.saturating_add(1),
        }
        slot.time = now;
        slot.detail = discard.detail.as_deref().map(clip);
        slot.key = key;
        if !was_warned_of {
            tracing::warn!("{}", slot.warning());
        }
        Some(index)
    }

    fn slot_for(&mut self, source: String, reason: String) -> usize {
        if let Some(index) = self.slots.iter().position(|slot| slot.source == source && slot.reason == reason) {
            return index;
        }
        let new = Slot { source, reason, ..Slot::default() };
        if self.slots.len() < MAX_SLOTS {
            self.slots.push(new);
            return self.slots.len() - 1;
        }
        let slots = self.slots.iter_mut().enumerate();
        let (index, oldest) = slots.min_by_key(|(_, slot)| slot.time).expect("all slots are in use");
        *oldest = Slot { inherited: oldest.total(), ..new };
        index
    }

    /// A report without a count adds one, so that an alert on this total fires for it too.
    pub(crate) fn total(&self) -> u64 {
        self.slots.iter().map(Slot::total).fold(0, u64::saturating_add)
    }

    pub(crate) fn views(&self) -> Vec<DiscardedView> {
        let view = |slot: &Slot| DiscardedView {
            source: slot.source.clone(),
            reason: slot.reason.clone(),
            items: slot.items,
            uncounted: slot.uncounted,
            time: slot.time,
            detail: slot.detail.clone(),
        };
        self.latest_first().into_iter().map(view).collect()
    }

    pub(crate) fn warnings(&self, now: Timestamp) -> Vec<String> {
        let mut recent = self.latest_first().into_iter().filter(|slot| slot.is_recent(now));
        let mut warnings = Vec::from_iter(recent.by_ref().take(MAX_WARNINGS).map(Slot::warning));
        match recent.count() {
            0 => {}
            more => warnings.push(format!("`hourglass status` lists {more} more recent cases of discarded readings")),
        }
        warnings
    }

    fn latest_first(&self) -> Vec<&Slot> {
        let mut slots = Vec::from_iter(&self.slots);
        slots.sort_by_key(|slot| Reverse(slot.time));
        slots
    }
}

impl Slot {
    fn total(&self) -> u64 {
        self.items.saturating_add(self.uncounted).saturating_add(self.inherited)
    }

    fn is_recent(&self, now: Timestamp) -> bool {
        let has_reports = self.items > 0 || self.uncounted > 0;
        has_reports && u128::from(now.as_micros().abs_diff(self.time.as_micros())) < LOSS_MEMORY.as_micros()
    }

    fn warning(&self) -> String {
        let Slot { source, reason, time, .. } = self;
        let count = match (self.items, self.uncounted) {
            (0, _) => "an unknown number of readings".into(),
            (1, 0) => "1 reading".into(),
            (items, 0) => format!("{items} readings"),
            (items, _) => format!("{items} or more readings"),
        };
        let detail = self.detail.as_ref().map_or(String::new(), |detail| format!(": {detail}"));
        format!("{source}: {reason}; discarded {count}, most recently at {time}{detail}")
    }
}

/// Shortens a client's text, and puts it on one line.
fn clip(text: &str) -> String {
    let mut characters = text.trim().chars().map(|it| if it.is_control() { ' ' } else { it });
    let mut clipped = String::from_iter(characters.by_ref().take(MAX_TEXT_CHARS));
    clipped.extend(characters.next().map(|_| '…'));
    clipped
}

#[cfg(test)]
mod tests {
    use super::*;

    fn minute(minute: i64) -> Timestamp {
        Timestamp::from_micros(minute * 60_000_000)
    }

    #[test]
    fn reports_add_up_by_source_and_reason_and_warn_for_an_hour() {
        let mut discards = Discards::default();
        for (reason, count) in [("bad line", Some(2)), ("bad line", Some(3)), ("truncated", None), ("none", Some(0))] {
            discards.add(&Discard::new("log", reason, count), minute(1));
        }
        assert_eq!((discards.total(), discards.views().len()), (6, 2));
        let warnings = discards.warnings(minute(60));
        assert!(warnings[0].starts_with("log: bad line; discarded 5 readings"), "{warnings:?}");
        assert!(warnings[1].starts_with("log: truncated; discarded an unknown number"), "{warnings:?}");
        assert_eq!((discards.warnings(minute(61)).len(), discards.total()), (0, 6));
    }

    #[test]
    fn a_report_that_is_repeated_under_its_key_counts_once() {
        let mut discards = Discards::default();
        for key in ["a", "a", "b"] {
            discards.add(&Discard { key: Some(key.into()), ..Discard::new("log", "bad line", Some(2)) }, minute(1));
        }
        assert_eq!(discards.total(), 4);
    }

    #[test]
    fn many_sources_take_bounded_room_and_all_stay_in_the_total() {
        let mut discards = Discards::default();
        for source in 0..1000 {
            discards
                .add(&Discard::new(source.to_string(), "é\n".repeat(1000), Some(2)), Timestamp::from_micros(source));
        }
        let views = discards.views();
        assert_eq!((discards.total(), views.len(), &*views[0].source), (2000, MAX_SLOTS, "999"));
        assert!(views[0].reason.chars().count() == MAX_TEXT_CHARS + 1 && !views[0].reason.contains('\n'));
        assert_eq!(discards.warnings(minute(1)).len(), MAX_WARNINGS + 1);
    }
}
