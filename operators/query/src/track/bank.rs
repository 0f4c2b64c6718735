//! All the cells of one measure, whatever its method.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use hourglass_model::codec;

use super::cell::{Cell, Terms};
use super::message::CellId;
use super::methods::{Counts, Method, Ranks, Sample, Sketch, Summary, Totals};
use super::updates::Updates;
use super::{Family, Measure, Model};

/// A group's summary, what errors in it are relative to, and how far the truth may be from it.
pub(super) struct Estimate {
    pub(super) summary: Summary,
    pub(super) mass: f64,
    pub(super) slack: f64,
    /// About how many entries were gone through to make it. Zero if the group has nothing.
    pub(super) effort: u64,
    pub(super) has_updates: bool,
}

pub(super) trait Bank {
    /// Gives whether the cell may have drifted too far.
    fn take(&mut self, id: &CellId, updates: &Updates, terms: Terms<'_>) -> bool;
    fn hear(&mut self, id: &CellId, flow: u64, report: &[u8], models: &[Model]) -> Option<()>;
    /// Each of these gives the cells that it changed.
    fn forget(&mut self, flow: u64) -> Vec<CellId>;
    fn drop_before(&mut self, slice: i64) -> Vec<CellId>;
    fn untell(&mut self);
    fn ids(&self) -> Vec<CellId>;
    /// Also gives the effort.
    fn report(&mut self, id: &CellId, terms: Terms<'_>, is_last: bool) -> (Option<Vec<u8>>, u64);
    fn estimate(&self, group: &Bytes, slices: Range<i64>) -> Estimate;
    fn bytes(&self) -> u64;
    fn snapshot(&self) -> Bytes;
}

/// `None` if the snapshot cannot be read.
pub(super) fn open(measure: &Measure, snapshot: Option<&[u8]>) -> Option<Box<dyn Bank>> {
    let size = measure.size;
    match &measure.family {
        Family::Totals { is_whole } => Cells::open(Totals { is_whole: *is_whole }, snapshot),
        Family::Ranks => Cells::open(Ranks { size }, snapshot),
        Family::Counts { .. } => Cells::open(Counts { size }, snapshot),
        Family::Sample { .. } => Cells::open(Sample { size }, snapshot),
        Family::Sketch { edges, .. } => Cells::open(Sketch { width: size, edges: edges.clone() }, snapshot),
    }
}

type CellOf<M> = Cell<<M as Method>::Own, <M as Method>::Summary>;

struct Cells<M: Method> {
    method: M,
    cells: BTreeMap<CellId, CellOf<M>>,
    bytes: u64,
}

impl<M: Method + 'static> Cells<M> {
    fn open(method: M, snapshot: Option<&[u8]>) -> Option<Box<dyn Bank>> {
        let mut bank = Cells { method, cells: snapshot.map_or(Ok(BTreeMap::new()), codec::decode).ok()?, bytes: 0 };
        bank.weigh();
        Some(Box::new(bank))
    }

    fn weigh(&mut self) {
        self.bytes = self.cells.iter().map(|(id, cell)| id.0.len() as u64 + cell.bytes(&self.method)).sum();
    }

    fn change<T>(&mut self, id: &CellId, change: impl FnOnce(&M, &mut CellOf<M>) -> T) -> T {
        let weight = |cell: &CellOf<M>| id.0.len() as u64 + cell.bytes(&self.method);
        let before = self.cells.get(id).map_or(0, weight);
        let cell = self.cells.entry(id.clone()).or_default();
        let outcome = change(&self.method, cell);
        self.bytes = (self.bytes + weight(cell)).saturating_sub(before);
        outcome
    }

    fn effort(&self, cell: &CellOf<M>) -> u64 {
        cell.sources() as u64 * (self.method.size() as u64 + 100)
    }
}

impl<M: Method + 'static> Bank for Cells<M> {
    fn take(&mut self, id: &CellId, updates: &Updates, terms: Terms<'_>) -> bool {
        self.change(id, |method, cell| {
            cell.take(method, updates, terms);
            cell.has_drifted(method)
        })
    }

    fn hear(&mut self, id: &CellId, flow: u64, report: &[u8], models: &[Model]) -> Option<()> {
        self.change(id, |method, cell| cell.hear(method, flow, report, models))
    }

    fn forget(&mut self, flow: u64) -> Vec<CellId> {
        let changed = self.cells.iter_mut().filter_map(|(id, cell)| cell.forget(flow).then(|| id.clone())).collect();
        self.weigh();
        changed
    }

    fn drop_before(&mut self, slice: i64) -> Vec<CellId> {
        let dropped = self.cells.extract_if(.., |id, _| id.1 < slice).map(|(id, _)| id).collect();
        self.weigh();
        dropped
    }

    fn untell(&mut self) {
        self.cells.values_mut().for_each(Cell::untell);
        self.weigh();
    }

    fn ids(&self) -> Vec<CellId> {
        self.cells.keys().cloned().collect()
    }

    fn report(&mut self, id: &CellId, terms: Terms<'_>, is_last: bool) -> (Option<Vec<u8>>, u64) {
        let Some(effort) = self.cells.get(id).map(|cell| self.effort(cell)) else { return (None, 0) };
        (self.change(id, |method, cell| cell.report(method, terms, is_last)), effort)
    }

    fn estimate(&self, group: &Bytes, slices: Range<i64>) -> Estimate {
        let (mut summary, mut slack, mut effort, mut has_updates) = (M::Summary::default(), 0.0, 0, false);
        let ids = CellId(group.clone(), slices.start)..CellId(group.clone(), slices.end.max(slices.start));
        for cell in self.cells.range(ids).map(|(_, cell)| cell).filter(|cell| !cell.is_empty()) {
            let (own, own_slack) = cell.estimate(&self.method);
            self.method.combine(&mut summary, &own, 1.0);
            (slack, effort) = (slack + own_slack, effort + self.effort(cell));
            has_updates |= cell.clock() > 0;
        }
        Estimate { mass: self.method.mass(&summary), summary: M::wrap(summary), slack, effort, has_updates }
    }

    fn bytes(&self) -> u64 {
        self.bytes
    }

    fn snapshot(&self) -> Bytes {
        codec::encode(&self.cells).into()
    }
}
