//! Rows in order of time, with an index on any column that is asked for.

use std::cell::{Ref, RefCell};
use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use hourglass_expr::Scalar;
use hourglass_model::Timestamp;
use serde::{Deserialize, Serialize};

use crate::program::Row;

/// A row's time, and how many rows were inserted before it.
pub(super) type RowId = (i64, u64);
pub(super) const EVERYWHERE: RangeInclusive<RowId> = (i64::MIN, 0)..=(i64::MAX, u64::MAX);

/// The approximate overhead of a row in a B-tree and in the allocator.
const ROW_OVERHEAD: u64 = 96;

/// Values as a key: equal where SQL would group them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Key<'a>(pub(crate) Vec<Scalar<'a>>);

impl Ord for Key<'_> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        order_of(&self.0, &other.0)
    }
}

impl PartialOrd for Key<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Key<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Key<'_> {}

#[inline]
pub(super) fn order_of(one: &[Scalar<'_>], other: &[Scalar<'_>]) -> Ordering {
    let mut orders = one.iter().zip(other).map(|(one, other)| one.order(other));
    orders.find(|order| order.is_ne()).unwrap_or(one.len().cmp(&other.len()))
}

/// About how many bytes a row takes in memory.
pub(crate) fn memory_of(row: &[Scalar<'_>]) -> u64 {
    let text =
        |value: &Scalar<'_>| if let Scalar::Text(text) | Scalar::Json(text) = value { text.len() + 16 } else { 0 };
    ROW_OVERHEAD + (size_of_val(row) + row.iter().map(text).sum::<usize>()) as u64
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Rows {
    rows: BTreeMap<RowId, Row>,
    inserted: u64,
    bytes: u64,
    #[serde(skip)]
    indexes: RefCell<BTreeMap<Indexed, Index>>,
}

type Index = BTreeSet<(Key<'static>, RowId)>;

/// An indexed column, and whether text that spells a number is indexed as that number.
pub(super) type Indexed = (usize, bool);

fn entry(row: &Row, (column, as_number): Indexed, place: RowId) -> (Key<'static>, RowId) {
    let value = row.get(column).unwrap_or(&Scalar::Null);
    (Key(vec![as_number.then(|| value.number()).flatten().unwrap_or_else(|| value.clone())]), place)
}

impl Rows {
    pub(super) fn insert(&mut self, time: i64, row: Row) -> RowId {
        let place = (time, self.inserted);
        self.inserted += 1;
        self.bytes += memory_of(&row);
        for (column, index) in self.indexes.get_mut() {
            index.insert(entry(&row, *column, place));
        }
        self.rows.insert(place, row);
        place
    }

    pub(super) fn drop_before(&mut self, time: i64) {
        while let Some(first) = self.rows.keys().next().filter(|first| first.0 < time) {
            self.remove(*first);
        }
    }

    pub(super) fn remove(&mut self, place: RowId) {
        if let Some(row) = self.rows.remove(&place) {
            self.bytes = self.bytes.saturating_sub(memory_of(&row));
            for (column, index) in self.indexes.get_mut() {
                index.remove(&entry(&row, *column, place));
            }
        }
    }

    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn within(&self, places: RangeInclusive<RowId>) -> impl Iterator<Item = (&RowId, &Row)> {
        (!places.is_empty()).then(|| self.rows.range(places)).into_iter().flatten()
    }

    pub(super) fn first_time(&self) -> Option<i64> {
        self.rows.keys().next().map(|(time, _)| *time)
    }

    fn index(&self, column: Indexed) -> Ref<'_, Index> {
        if !self.indexes.borrow().contains_key(&column) {
            let index = self.rows.iter().map(|(place, row)| entry(row, column, *place)).collect();
            self.indexes.borrow_mut().insert(column, index);
        }
        Ref::map(self.indexes.borrow(), |indexes| &indexes[&column])
    }

    /// The least and the greatest value of a column that are not NULL.
    pub(super) fn extremes(&self, column: Indexed) -> Option<[Scalar<'static>; 2]> {
        let index = self.index(column);
        let mut values = index.range((Key(vec![Scalar::Null]), *EVERYWHERE.end())..).map(|(key, _)| &key.0[0]);
        let least = values.next()?;
        Some([least.clone(), values.next_back().unwrap_or(least).clone()])
    }

    /// Whether `is_wanted` accepts the type rank of the first value that sorts after every number.
    fn has_rank_among(&self, column: Indexed, is_wanted: impl Fn(u8) -> bool) -> bool {
        let after_numbers = (Key(vec![Scalar::Time(Timestamp::MIN)]), *EVERYWHERE.start());
        self.index(column).range(after_numbers..).next().is_some_and(|(key, _)| is_wanted(key.0[0].rank()))
    }

    /// The rows whose column may equal `value`. Returns `None` if the types are so mixed that the index could miss a
    /// match.
    pub(super) fn matching<'a>(
        &'a self,
        column: usize,
        value: &Scalar<'_>,
        places: RangeInclusive<RowId>,
    ) -> Option<impl Iterator<Item = &'a Row> + use<'a>> {
        let column = (column, true);
        let number = value.number();
        let value = number.as_ref().unwrap_or(value);
        // In this index only times and intervals can equal values of other types. Their ranks lie between those of
        // numbers and text.
        let converts = |rank: u8| rank == Scalar::Time(Timestamp::MIN).rank() || rank == Scalar::Interval(0).rank();
        if let Some([least, greatest]) = self.extremes(column).filter(|_| !value.is_null())
            && (least.rank(), greatest.rank()) != (value.rank(), value.rank())
            && (converts(value.rank()) || self.has_rank_among(column, converts))
        {
            return None;
        }
        let key = Key(vec![value.owned()]);
        let mut from = (key.clone(), *places.start());
        let to = (key, *places.end());
        // Borrow the index only within each step, because the caller may build another index meanwhile.
        Some(std::iter::from_fn(move || {
            let place = self.index(column).range(&from..).next().filter(|found| **found <= to)?.1;
            from.1 = (place.0, place.1 + 1);
            self.rows.get(&place)
        }))
    }
}

impl FromIterator<Row> for Rows {
    fn from_iter<I: IntoIterator<Item = Row>>(rows: I) -> Rows {
        let mut all = Rows::default();
        for row in rows {
            all.insert(0, row);
        }
        all
    }
}
