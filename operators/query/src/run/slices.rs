//! A sliding window over slices of partial aggregates. The cost of a slide does not grow with the window's range.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Cells;
use super::fold::merge_all;
use super::rows::{Key, memory_of};
use crate::program::{Fold, MAX_TIME, Row};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Slices {
    /// The slices that no window has covered yet, by their start, each with its bytes.
    open: BTreeMap<i64, (Cells, u64)>,
    groups: BTreeMap<Key<'static>, Queue>,
    bytes: u64,
}

/// One group's slices, as a two-stack queue. Nothing is ever subtracted, which `min` could not do and floats would do
/// badly.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Queue {
    /// Oldest on top. Each entry is the total of itself and all entries below it.
    leaving: Vec<(i64, Row)>,
    /// Newest on top. `total` is the total of these.
    arrived: Vec<(i64, Row)>,
    total: Option<Row>,
}

impl Queue {
    fn push(&mut self, folds: &[Fold], start: i64, state: Row) {
        match &mut self.total {
            Some(total) => merge_all(folds, total, &state),
            None => self.total = Some(state.clone()),
        }
        self.arrived.push((start, state));
    }

    /// Returns how many slices were dropped.
    fn drop_before(&mut self, folds: &[Fold], time: i64) -> u64 {
        let held = self.leaving.len() + self.arrived.len();
        while self.leaving.pop_if(|(start, _)| *start < time).is_some() {}
        if self.leaving.is_empty() && self.arrived.first().is_some_and(|(start, _)| *start < time) {
            self.total = None;
            for (start, mut state) in self.arrived.drain(..).rev().take_while(|(start, _)| *start >= time) {
                if let Some((_, later)) = self.leaving.last() {
                    merge_all(folds, &mut state, later);
                }
                self.leaving.push((start, state));
            }
        }
        (held - self.leaving.len() - self.arrived.len()) as u64
    }

    fn total(&self, folds: &[Fold]) -> Option<Row> {
        let Some((_, older)) = self.leaving.last() else { return self.total.clone() };
        let mut total = older.clone();
        if let Some(newer) = &self.total {
            merge_all(folds, &mut total, newer);
        }
        Some(total)
    }
}

/// The memory of one slice of one group. The text in a `min` or `max` is not counted, since it changes with each merge.
fn state_bytes(folds: &[Fold]) -> u64 {
    48 + 32 * folds.iter().map(|fold| fold.width() as u64).sum::<u64>()
}

impl Slices {
    pub(super) fn absorb(&mut self, folds: &[Fold], start: i64, cells: impl Iterator<Item = (Key<'static>, Row)>) {
        let (open, bytes) = self.open.entry(start).or_default();
        let added: u64 = cells.map(|(key, state)| open.merge_one(folds, key, state)).sum();
        *bytes += added;
        self.bytes += added;
    }

    /// The cells of the window from `start` to `end`, in the order of their keys.
    pub(super) fn window(&mut self, folds: &[Fold], start: i64, end: i64) -> Vec<(Key<'static>, Row)> {
        while let Some(first) = self.open.first_entry().filter(|first| *first.key() < end) {
            let (slice, (cells, bytes)) = first.remove_entry();
            self.bytes = self.bytes.saturating_sub(bytes);
            for (key, state) in cells.into_pairs().filter(|_| slice >= start) {
                let queue = self.groups.entry(key).or_insert_with_key(|key| {
                    self.bytes += 2 * memory_of(&key.0);
                    Queue::default()
                });
                queue.push(folds, slice, state);
                self.bytes += state_bytes(folds);
            }
        }
        self.groups.iter().filter_map(|(key, queue)| Some((key.clone(), queue.total(folds)?))).collect()
    }

    pub(super) fn drop_before(&mut self, folds: &[Fold], time: i64) {
        self.groups.retain(|key, queue| {
            let dropped = queue.drop_before(folds, time);
            let is_empty = queue.leaving.is_empty() && queue.arrived.is_empty();
            let freed = dropped * state_bytes(folds) + if is_empty { 2 * memory_of(&key.0) } else { 0 };
            self.bytes = self.bytes.saturating_sub(freed);
            !is_empty
        });
    }

    /// A lower bound on the start of any slice.
    pub(super) fn first_time(&self) -> Option<i64> {
        if self.groups.is_empty() { self.open.keys().next().copied() } else { Some(-MAX_TIME) }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }
}
