//! All the cells of one measure, behind an interface that does not depend on the summary's type.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use hourglass_model::codec;

use super::cell::{Cell, ErrorBudget};
use super::message::CellId;
use super::methods::{Counts, Method, Ranks, Sample, Sketch, Summary, Totals};
use super::updates::Updates;
use super::{Measure, Model, SummaryKind};

/// A group's summary, the mass that its errors are relative to, and the slack: how far the truth may be from it.
pub(super) struct Estimate {
    pub(super) summary: Summary,
    pub(super) mass: f64,
    pub(super) slack: f64,
    /// About how many entries were processed to make the estimate. Zero if the group is empty.
    pub(super) effort: u64,
    pub(super) has_updates: bool,
}

pub(super) trait CellMap {
    /// Applies a scan's updates, and returns whether the cell may have drifted past its slack.
    fn take(&mut self, id: &CellId, updates: &Updates, budget: ErrorBudget<'_>) -> bool;
    fn receive(&mut self, id: &CellId, flow: u64, report: &[u8], models: &[Model]) -> Option<()>;
    /// This method and the next return the cells that they changed.
    fn forget(&mut self, flow: u64) -> Vec<CellId>;
    fn drop_before(&mut self, slice: i64) -> Vec<CellId>;
    fn reset_reported(&mut self);
    fn ids(&self) -> Vec<CellId>;
    /// Returns the cell's report, if one is needed, and the effort spent.
    fn report(&mut self, id: &CellId, budget: ErrorBudget<'_>, is_last: bool) -> (Option<Vec<u8>>, u64);
    fn estimate(&self, group: &Bytes, slices: Range<i64>) -> Estimate;
    fn bytes(&self) -> u64;
    fn snapshot(&self) -> Bytes;
}

/// Returns `None` if the snapshot cannot be read.
pub(super) fn open(measure: &Measure, snapshot: Option<&[u8]>) -> Option<Box<dyn CellMap>> {
    let size = measure.size;
    match &measure.kind {
        SummaryKind::Totals { is_whole } => Cells::open(Totals { is_whole: *is_whole }, snapshot),
        SummaryKind::Ranks => Cells::open(Ranks { size }, snapshot),
        SummaryKind::Counts { .. } => Cells::open(Counts { size }, snapshot),
        SummaryKind::Sample { .. } => Cells::open(Sample { size }, snapshot),
        SummaryKind::Sketch { edges, .. } => Cells::open(Sketch { width: size, edges: edges.clone() }, snapshot),
    }
}

type CellOf<M> = Cell<<M as Method>::Own, <M as Method>::Summary>;

struct Cells<M: Method> {
    method: M,
    cells: BTreeMap<CellId, CellOf<M>>,
    bytes: u64,
}

impl<M: Method + 'static> Cells<M> {
    fn open(method: M, snapshot: Option<&[u8]>) -> Option<Box<dyn CellMap>> {
        let mut cell_map = Cells { method, cells: snapshot.map_or(Ok(BTreeMap::new()), codec::decode).ok()?, bytes: 0 };
        cell_map.weigh();
        Some(Box::new(cell_map))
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

impl<M: Method + 'static> CellMap for Cells<M> {
    fn take(&mut self, id: &CellId, updates: &Updates, budget: ErrorBudget<'_>) -> bool {
        self.change(id, |method, cell| {
            cell.take(method, updates, budget);
            cell.has_drifted(method)
        })
    }

    fn receive(&mut self, id: &CellId, flow: u64, report: &[u8], models: &[Model]) -> Option<()> {
        self.change(id, |method, cell| cell.receive(method, flow, report, models))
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

    fn reset_reported(&mut self) {
        for cell in self.cells.values_mut() {
            cell.reset_reported();
        }
        self.weigh();
    }

    fn ids(&self) -> Vec<CellId> {
        self.cells.keys().cloned().collect()
    }

    fn report(&mut self, id: &CellId, budget: ErrorBudget<'_>, is_last: bool) -> (Option<Vec<u8>>, u64) {
        let Some(effort) = self.cells.get(id).map(|cell| self.effort(cell)) else { return (None, 0) };
        (self.change(id, |method, cell| cell.report(method, budget, is_last)), effort)
    }

    fn estimate(&self, group: &Bytes, slices: Range<i64>) -> Estimate {
        let mut summary = M::Summary::default();
        let mut slack = 0.0;
        let mut effort = 0;
        let mut has_updates = false;
        let ids = CellId(group.clone(), slices.start)..CellId(group.clone(), slices.end.max(slices.start));
        for cell in self.cells.range(ids).map(|(_, cell)| cell).filter(|cell| !cell.is_empty()) {
            let (own, own_slack) = cell.estimate(&self.method);
            self.method.combine(&mut summary, &own, 1.0);
            slack += own_slack;
            effort += self.effort(cell);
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
