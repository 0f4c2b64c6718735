//! Evaluates one window, or one stretch of events, in parts that each fit in memory.
//!
//! Records are partitioned by a hash, so that those which are combined are in the same part. Parts are evaluated in the
//! order of that hash.

use std::cmp::Ordering;
use std::ops::ControlFlow;

use hourglass_expr::Scalar;
use hourglass_model::Timestamp;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::interpret::View;
use super::pipeline::{driven_rows, evaluate};
use super::rows::{EVERYWHERE, Key, Rows};
use super::{Cells, Library, TOO_MUCH_STATE, Work};
use crate::program::{Body, Node, Partitioning, Row, Select, Times, Trigger};

/// The values that a row is sorted by, and the row.
pub(crate) type Ranked = (Row, Row);

const GROUP_BITS: u64 = u64::MAX << 32;

fn select_of<'a>(node: &Node, library: &'a Library) -> Option<&'a Select> {
    let Trigger::Windows { block, .. } = node.trigger else { return None };
    if let Body::Select(select) = &library.blocks.get(&block)?.body { Some(select) } else { None }
}

/// Values that GROUP BY takes to be the same have the same hash.
fn hash_of(values: &[Scalar<'_>]) -> u64 {
    values.iter().fold(0, |seed, value| match value.number().and_then(|number| number.float()) {
        Some(number) => xxh3_64_with_seed(&(number + 0.0).to_le_bytes(), seed),
        None => xxh3_64_with_seed(value.borrowed().into_text().unwrap_or_default().as_bytes(), seed),
    })
}

/// Values that `=` takes to be the same have the same hash. A time equals a number or a text that spells it.
fn join_hash(value: &Scalar<'_>) -> u64 {
    let key = value.sort_key();
    let micros = key.time().map(Timestamp::as_micros).or_else(|| key.interval());
    hash_of(&[micros.map_or(key, |micros| Scalar::Int(micros.into()))])
}

/// The partitioning hash of a row of one of a node's tables, or of a cell's key. It is 0 if the node cannot be
/// partitioned.
///
/// For a cell, the upper 32 bits are the hash of its group. With one DISTINCT aggregate, the lower bits spread a group
/// by that aggregate's argument.
pub(crate) fn hash_in(node: &Node, library: &Library, table: usize, time: i64, values: &[Scalar<'_>]) -> u64 {
    let grouping = select_of(node, library).and_then(|select| select.grouping.as_ref());
    match (&node.partitioning, grouping.filter(|it| it.summary.is_some() && node.tables.len() == 1)) {
        (Some(Partitioning::Any), _) => xxh3_64_with_seed(&time.to_le_bytes(), hash_of(values)),
        (Some(Partitioning::ByColumns(columns)), _) => {
            columns.get(table).and_then(|column| values.get(*column)).map_or(0, join_hash)
        }
        (None, Some(grouping)) => {
            let (group, distinct) = values.split_at(grouping.keys.len().min(values.len()));
            hash_of(group) & GROUP_BITS | if distinct.len() == 1 { hash_of(distinct) & !GROUP_BITS } else { 0 }
        }
        (None, None) => 0,
    }
}

/// One part of a node's tables.
#[derive(Serialize, Deserialize)]
pub(crate) struct PartTables {
    tables: Vec<(Rows, Cells)>,
    cell_bytes: u64,
}

/// The groups that later parts may add to.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Carry {
    cells: Cells,
    bytes: u64,
}

impl PartTables {
    pub(crate) fn new(node: &Node) -> PartTables {
        PartTables { tables: vec![Default::default(); node.tables.len()], cell_bytes: 0 }
    }

    /// Adds a row, or a cell's key and state.
    pub(crate) fn insert(&mut self, node: &Node, table: usize, time: i64, (values, state): (Row, Row)) {
        let Some(((rows, cells), table)) = self.tables.get_mut(table).zip(node.tables.get(table)) else { return };
        match &table.summary {
            Some(slicing) => self.cell_bytes += cells.merge_one(&slicing.folds, Key(values), state),
            None => _ = rows.insert(time, values),
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.cell_bytes + self.tables.iter().map(|(rows, _)| rows.bytes()).sum::<u64>()
    }

    /// The output of the driving rows at these times, each with its time.
    pub(crate) fn events(&self, node: &Node, (first, last): Times, work: &mut Work<'_>) -> Vec<(i64, Row)> {
        let Trigger::Events { drivers, .. } = &node.trigger else { return Vec::new() };
        let Some((driver, (driving, _))) = drivers.first().and_then(|it| Some((it, self.tables.get(it.table)?))) else {
            return Vec::new();
        };
        let places = driving.within((first, 0)..=(last, u64::MAX)).map(|(place, _)| *place);
        places.flat_map(|place| driven_rows(self.tables.iter().map(|(rows, _)| rows), driver, place, work)).collect()
    }

    /// This part's share of a window's rows, sorted if they have a [`Ranking`]. `next` is the least hash of any later
    /// part.
    pub(crate) fn window(
        mut self,
        node: &Node,
        window: (i64, i64),
        carry: &mut Carry,
        next: Option<u64>,
        work: &mut Work<'_>,
    ) -> Vec<Ranked> {
        let library = work.library;
        let memory = work.memory;
        let Some(select) = select_of(node, library) else { return Vec::new() };
        let views = node.tables.iter().zip(&mut self.tables).map(|(table, (rows, cells))| match table.summary {
            Some(_) => View::Cells(std::mem::take(cells).into_pairs().collect()),
            None => View::Rows(rows, EVERYWHERE),
        });
        let views = Vec::from_iter(views);
        let mut rows = evaluate(&views, Some(window), window.1 - 1, work, |frame| {
            frame.gather(select, select.enough(u64::MAX), |visit| {
                let Some(grouping) = &select.grouping else { return frame.walk(&select.steps, visit) };
                if let Some(View::Cells(cells)) = grouping.summary.and_then(|table| views.get(table)) {
                    let folds = grouping.folds().0;
                    let mut groups = std::mem::take(&mut carry.cells);
                    for (keys, state) in grouping.groups(cells) {
                        groups.merge_one(&folds, Key(keys), state);
                    }
                    let goes_on = |keys: &Key<'_>| next.is_some_and(|next| (next ^ hash_of(&keys.0)) & GROUP_BITS == 0);
                    let whole = groups.into_pairs().filter_map(|(keys, state)| {
                        if goes_on(&keys) {
                            carry.cells.merge_one(&folds, keys, state);
                            None
                        } else {
                            Some((keys.0, state))
                        }
                    });
                    return frame.visit_groups(grouping, Vec::from_iter(whole).into_iter(), visit);
                }
                frame.fold_rows(select, grouping, &mut carry.cells, &mut carry.bytes)?;
                if carry.bytes > memory {
                    return frame.context.fail(TOO_MUCH_STATE);
                }
                if next.is_some() {
                    return ControlFlow::Continue(());
                }
                let cells = Vec::from_iter(std::mem::take(&mut carry.cells).into_pairs());
                frame.visit_groups(grouping, grouping.groups(&cells), visit)
            })
        });
        if Ranking::of(node, library).is_some() {
            rows.sort_by(|one, other| select.compare(one, other));
            rows.truncate(usize::try_from(select.enough(u64::MAX)).unwrap_or(usize::MAX));
        }
        rows
    }
}

/// What a window does with all of its rows together: DISTINCT, ORDER BY, OFFSET and LIMIT.
pub(crate) struct Ranking<'a>(&'a Select);

impl<'a> Ranking<'a> {
    pub(crate) fn of(node: &Node, library: &'a Library) -> Option<Ranking<'a>> {
        let ranks = |it: &&Select| it.is_distinct || !it.order.is_empty() || it.offset > 0 || it.limit.is_some();
        select_of(node, library).filter(ranks).map(Ranking)
    }

    pub(crate) fn compare(&self, one: &Ranked, other: &Ranked) -> Ordering {
        self.0.compare(one, other)
    }

    pub(crate) fn is_repeat(&self, row: &Ranked, previous: Option<&Ranked>) -> bool {
        self.0.is_distinct && previous.is_some_and(|previous| self.compare(row, previous).is_eq())
    }

    /// The ranks of the rows that are emitted, counted from 0.
    pub(crate) fn emitted_ranks(&self) -> std::ops::Range<u64> {
        self.0.offset..self.0.enough(u64::MAX)
    }
}
