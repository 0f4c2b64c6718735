//! Each producer's window of rows. When memory is short, the windows of quiet producers move to disk until their next
//! row.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use hourglass_model::codec;
use hourglass_model::operator::Archive;
use hourglass_model::time::Time;
use serde::{Deserialize, Serialize};

use super::rows::{Key, memory_of};
use crate::program::Row;

/// The methods keep the caller's `bytes`, the memory that the windows take, up to date.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct RowWindows(BTreeMap<Key<'static>, Window>);

/// In order: how many rows the producer has given, the latest of them, when it last gave one, and the id and size of
/// the archive record if the rows are on disk.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Window(i64, VecDeque<(i64, Row)>, #[serde(default)] Option<Time>, #[serde(default)] Option<(u64, u64)>);

fn memory_of_all(rows: &VecDeque<(i64, Row)>) -> u64 {
    rows.iter().map(|(_, row)| memory_of(row)).sum()
}

impl RowWindows {
    fn window(&mut self, producer: Key<'static>, bytes: &mut u64) -> &mut Window {
        self.0.entry(producer).or_insert_with_key(|key| {
            *bytes += 2 * memory_of(&key.0);
            Window::default()
        })
    }

    /// Loads a producer's rows from disk if they are there. Call this before `push`.
    pub(super) fn load(&mut self, producer: Key<'static>, now: Time, archive: &mut dyn Archive, bytes: &mut u64) {
        let Window(_, rows, last_seen, stored) = self.window(producer, bytes);
        *last_seen = Some(now);
        if let Some((id, _)) = stored.take() {
            *rows = archive.read(id).and_then(|record| codec::decode(&record).ok()).unwrap_or_default();
            *bytes += memory_of_all(rows);
        }
    }

    /// Adds a row. Returns how many rows the producer has given, and the latest `range` of them, or fewer if some were
    /// dropped.
    pub(super) fn push(
        &mut self,
        producer: Key<'static>,
        row: (i64, Row),
        range: i64,
        bytes: &mut u64,
    ) -> (i64, &VecDeque<(i64, Row)>) {
        let Window(count, rows, ..) = self.window(producer, bytes);
        *count += 1;
        *bytes += memory_of(&row.1);
        rows.push_back(row);
        if rows.len() as i64 > range {
            *bytes -= rows.pop_front().map_or(0, |(_, row)| memory_of(&row));
        }
        (*count, rows)
    }

    /// Moves the quietest producers' rows to disk until half of the memory is free. Rows that would not fit in `disk`,
    /// or in `memory` when they are loaded again, are dropped.
    pub(super) fn store_quietest(&mut self, archive: &mut dyn Archive, memory: u64, disk: u64, bytes: &mut u64) {
        let mut room = disk.saturating_sub(self.stored().map(|(_, size)| size).sum());
        let mut windows = Vec::from_iter(self.0.values_mut().filter(|it| !it.1.is_empty()));
        let goal = *bytes / 2;
        windows.sort_by_key(|window| window.2);
        for Window(_, rows, _, stored) in windows {
            let rows = std::mem::take(rows);
            let weight = *bytes;
            *bytes -= memory_of_all(&rows);
            let record = codec::encode(&rows);
            let size = record.len() as u64;
            if size <= room && weight - *bytes <= memory {
                room -= size;
                *stored = Some((archive.append(record), size));
            }
            if *bytes <= goal {
                break;
            }
        }
    }

    pub(super) fn forget_silent(&mut self, now: Time, retain: Duration, archive: &mut dyn Archive, bytes: &mut u64) {
        self.0.retain(|key, Window(_, rows, last_seen, stored)| {
            let stays = now.since(*last_seen.get_or_insert(now)) <= retain;
            if !stays {
                *bytes -= 2 * memory_of(&key.0) + memory_of_all(rows);
                archive.note_released(stored.map_or(0, |(_, size)| size));
            }
            stays
        });
    }

    /// The id and the size of each archive record.
    pub(super) fn stored(&self) -> impl Iterator<Item = (u64, u64)> {
        self.0.values().filter_map(|window| window.3)
    }
}

#[cfg(test)]
mod tests {
    use hourglass_expr::Scalar;
    use hourglass_model::operator::MemoryArchive;

    use super::*;

    #[test]
    fn a_quiet_producer_finds_its_rows_again_until_it_has_been_silent_for_too_long() {
        let mut windows = RowWindows::default();
        let mut archive = MemoryArchive::default();
        let mut bytes = 0;
        let key = |name: i128| Key(vec![Scalar::Int(name)]);
        let at = |second: i64| Time::from_micros(second * 1_000_000);
        for (second, name) in [(0, 1), (1, 1), (2, 2)] {
            windows.load(key(name), at(second), &mut archive, &mut bytes);
            windows.push(key(name), (second, Row::new()), 3, &mut bytes);
        }
        windows.store_quietest(&mut archive, u64::MAX, u64::MAX, &mut bytes);
        assert_eq!(windows.stored().count(), 2);
        windows.load(key(1), at(9), &mut archive, &mut bytes);
        let (count, rows) = windows.push(key(1), (9, Row::new()), 3, &mut bytes);
        assert_eq!((count, Vec::from_iter(rows.iter().map(|(time, _)| *time))), (3, vec![0, 1, 9]));
        windows.forget_silent(at(10), Duration::from_secs(5), &mut archive, &mut bytes);
        assert_eq!((windows.0.len(), windows.stored().count()), (1, 0));
        windows.forget_silent(at(20), Duration::from_secs(5), &mut archive, &mut bytes);
        assert_eq!(bytes, 0);
    }
}
