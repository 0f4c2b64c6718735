//! The part of a tracked query that runs at a producer: it turns items into updates for the site beside it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use hourglass_expr::{Scalar, Scope, Term};
use hourglass_model::codec::put_bytes;
use hourglass_model::entry::{Item, Run};
use hourglass_model::operator::{Provenance, ScanOperator, Urgency};
use hourglass_model::revision::Revision;
use hourglass_model::{Timestamp, codec};

use super::message::{CellId, Message};
use super::updates::{LARGEST, Updates, put_value};
use super::{MeasureSpec, UpdateSpec};
use crate::engine::{Diagnostics, Prepared, latest_plausible_time, seen_by_either, widen};
use crate::program::{ScanProgram, clamp_time, floor};
use crate::run::Frame;

/// A partial result that has grown to this size is sent at once.
const FULL_BYTES: u64 = 256 << 10;
const CELL_BYTES: u64 = 128;
/// The times of the items that are left out are rounded up to this, so that a wrong clock costs few messages.
const LEFT_OUT_STEP: i64 = 60 * 1_000_000;

pub(crate) struct TrackingScanner {
    program: Rc<(Prepared, UpdateSpec)>,
    /// The updates for each measure, keyed by a group's keys followed by a slice's start.
    cells: BTreeMap<Vec<u8>, Vec<Updates>>,
    bytes: u64,
    diagnostics: Diagnostics,
    has_failed: bool,
}

/// Buffers that are reused for each item.
#[derive(Default)]
struct Scratch {
    cell: Vec<u8>,
    key: Vec<u8>,
    part: Vec<u8>,
}

/// The value as a number. Any other type is noted as a mismatch, and counts as NULL.
#[inline]
fn number<'a>(frame: &'a Frame<'a>, term: &'a Term, value: &Scalar<'_>) -> Option<f64> {
    let number = value.number().and_then(|it| it.float()).filter(|number| number.abs() <= LARGEST);
    if number.is_none() && !value.is_null() {
        frame.note_type_mismatch(term);
    }
    number
}

impl MeasureSpec {
    /// Writes the update's key to `scratch`, and returns its weight. Returns `None` if the row does not count.
    #[inline]
    fn update<'a>(&self, frame: &'a Frame<'a>, outputs: &'a [Term], scratch: &mut Scratch) -> Option<f64> {
        scratch.key.clear();
        for part in &self.parts {
            scratch.part.clear();
            for term in outputs.get(part.clone())? {
                let value = frame.value(term);
                if (value.is_null() && !self.keeps_null) || (self.is_numeric && number(frame, term, &value).is_none()) {
                    return None;
                }
                put_value(if self.parts.len() == 1 { &mut scratch.key } else { &mut scratch.part }, &value);
            }
            if self.parts.len() > 1 {
                put_bytes(&mut scratch.key, &scratch.part);
            }
        }
        outputs.get(self.factors.clone())?.iter().map(|term| number(frame, term, &frame.value(term))).product()
    }
}

impl TrackingScanner {
    pub(crate) fn new(program: ScanProgram, update_spec: UpdateSpec) -> TrackingScanner {
        TrackingScanner::after(Rc::new((Prepared::new(program), update_spec)), false)
    }

    fn after(program: Rc<(Prepared, UpdateSpec)>, has_failed: bool) -> TrackingScanner {
        TrackingScanner { program, cells: BTreeMap::new(), bytes: 0, diagnostics: Diagnostics::default(), has_failed }
    }

    /// Adds the current row's updates, and returns the bytes that this added.
    #[inline]
    fn add_updates<'a>(
        &mut self,
        program: &'a (Prepared, UpdateSpec),
        frame: &'a Frame<'a>,
        slice: i64,
        scratch: &mut Scratch,
    ) -> u64 {
        let outputs = &program.0.filter_project.outputs;
        let update_spec = &program.1;
        let mut bytes = 0;
        scratch.cell.clear();
        for term in outputs.iter().take(update_spec.keys) {
            put_value(&mut scratch.cell, &frame.value(term));
        }
        scratch.cell.extend(slice.to_le_bytes());
        let updates = match self.cells.get_mut(&scratch.cell) {
            Some(updates) => updates,
            None => {
                bytes += CELL_BYTES + scratch.cell.len() as u64;
                self.cells
                    .entry(scratch.cell.clone())
                    .or_insert(vec![Updates::default(); update_spec.measure_specs.len()])
            }
        };
        for (spec, updates) in update_spec.measure_specs.iter().zip(updates) {
            if let Some(weight) = spec.update(frame, outputs, scratch) {
                updates.push(&scratch.key, weight);
                bytes += 1 + scratch.key.len() as u64;
            }
        }
        bytes
    }
}

impl ScanOperator for TrackingScanner {
    /// Takes every item even under overload, since no bound would hold for a sample.
    fn take(&mut self, run: &Run, provenance: &Provenance<'_>) {
        if self.has_failed || self.diagnostics.failure.is_some() {
            return;
        }
        let program = self.program.clone();
        let mut diagnostics = std::mem::take(&mut self.diagnostics);
        let mut scratch = Scratch::default();
        let span = program.1.span;
        let horizon = latest_plausible_time(provenance);
        // Skip an item that is dated far ahead, since it would move the window past all other items. If the clock was
        // never set, though, every item looks far ahead, so none is skipped.
        let is_wanted = |item: &Item<'_>, diagnostics: &mut Diagnostics| {
            let is_wanted = span.is_none() || provenance.is_wall_suspect || clamp_time(item.time) <= horizon;
            if !is_wanted {
                let time = clamp_time(item.time);
                diagnostics.far_ahead += 1;
                widen(&mut diagnostics.partial, (time, floor(time, LEFT_OUT_STEP) + LEFT_OUT_STEP - 1));
            }
            is_wanted
        };
        let seen = program.0.scan((run, provenance), self.bytes, &mut diagnostics, is_wanted, |item, frame| {
            let slice = span.map_or(0, |span| floor(clamp_time(item.time), span.width));
            _ = frame.walk(&program.0.filter_project.steps, &mut |frame| {
                let bytes = self.add_updates(&program, frame, slice, &mut scratch);
                self.bytes += bytes;
                frame.keep(bytes)
            });
            // Without GROUP BY there is a row even if nothing passes WHERE.
            if self.cells.is_empty() && program.1.keys == 0 {
                self.cells
                    .insert(slice.to_le_bytes().to_vec(), vec![Updates::default(); program.1.measure_specs.len()]);
            }
        });
        self.diagnostics = Diagnostics { seen: seen_by_either(diagnostics.seen, Some(seen)), ..diagnostics };
    }

    fn take_revision(&mut self, _: &Revision, _: &Provenance<'_>) {
        self.diagnostics.unapplied += 1;
    }

    fn urgency(&self) -> Urgency {
        if self.diagnostics.failure.is_some() || self.bytes >= FULL_BYTES {
            Urgency::Now
        } else if self.diagnostics != Diagnostics::default() {
            Urgency::WhenCaughtUp
        } else {
            Urgency::None
        }
    }

    fn partial_result(&self, _: Option<Timestamp>, _: Duration) -> Vec<u8> {
        let mut message = Message { diagnostics: self.diagnostics.clone(), ..Message::default() };
        for ((group, slice), updates) in self.cells.iter().filter_map(|(id, it)| Some((id.split_last_chunk()?, it))) {
            let id = CellId(Bytes::copy_from_slice(group), i64::from_le_bytes(*slice));
            // A group in which nothing counted still gets its row.
            let is_bare = updates.iter().all(|updates| updates.count() == 0);
            let updates = updates.iter().enumerate().filter(|(at, it)| it.count() > 0 || (is_bare && *at == 0));
            message
                .items
                .extend(updates.map(|(measure, it)| (measure, id.clone(), Bytes::copy_from_slice(it.bytes()))));
        }
        codec::encode(&message)
    }

    fn successor(&self) -> Box<dyn ScanOperator> {
        Box::new(TrackingScanner::after(self.program.clone(), self.has_failed || self.diagnostics.failure.is_some()))
    }
}
