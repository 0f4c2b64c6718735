//! The part of a tracked query that runs at a producer: it turns items into updates for the site beside it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use hourglass_expr::{Scalar, Scope, Term};
use hourglass_model::codec::put_bytes;
use hourglass_model::entry::{Item, Run};
use hourglass_model::operator::{Digester, Provenance, Urgency};
use hourglass_model::revision::Revision;
use hourglass_model::{Timestamp, codec};

use super::message::{CellId, Message};
use super::updates::{LARGEST, Updates, put_value};
use super::{Feed, Feeding};
use crate::engine::{Notes, Prepared, horizon_of, seen_by_either, widen};
use crate::program::{ScanProgram, floor, in_range};
use crate::run::Frame;

/// A digest that has grown to this is sent at once.
const FULL_BYTES: u64 = 256 << 10;
const CELL_BYTES: u64 = 128;
/// The times of the items that are left out are rounded up to this, so that a wrong clock costs few messages.
const LEFT_OUT_STEP: i64 = 60 * 1_000_000;

pub(crate) struct Feeder {
    program: Rc<(Prepared, Feeding)>,
    /// By a group's keys and then a slice's start, the updates for each measure.
    cells: BTreeMap<Vec<u8>, Vec<Updates>>,
    bytes: u64,
    notes: Notes,
    has_failed: bool,
}

/// Room to build in, which is used again for each item.
#[derive(Default)]
struct Scratch {
    cell: Vec<u8>,
    key: Vec<u8>,
    part: Vec<u8>,
}

/// A value of another type is noted, and counts as NULL.
#[inline]
fn number<'a>(frame: &'a Frame<'a>, term: &'a Term, value: &Scalar<'_>) -> Option<f64> {
    let number = value.number().and_then(|it| it.float()).filter(|number| number.abs() <= LARGEST);
    if number.is_none() && !value.is_null() {
        frame.note_misfit(term);
    }
    number
}

impl Feed {
    /// Leaves the key in `scratch`, and gives the weight. `None` if the row does not count.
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

impl Feeder {
    pub(crate) fn new(program: ScanProgram, feeding: Feeding) -> Feeder {
        Feeder::after(Rc::new((Prepared::new(program), feeding)), false)
    }

    fn after(program: Rc<(Prepared, Feeding)>, has_failed: bool) -> Feeder {
        Feeder { program, cells: BTreeMap::new(), bytes: 0, notes: Notes::default(), has_failed }
    }

    /// Gives how many bytes that added.
    #[inline]
    fn feed<'a>(
        &mut self,
        program: &'a (Prepared, Feeding),
        frame: &'a Frame<'a>,
        slice: i64,
        scratch: &mut Scratch,
    ) -> u64 {
        let (outputs, feeding, mut bytes) = (&program.0.sift.outputs, &program.1, 0);
        scratch.cell.clear();
        outputs.iter().take(feeding.keys).for_each(|term| put_value(&mut scratch.cell, &frame.value(term)));
        scratch.cell.extend(slice.to_le_bytes());
        let updates = match self.cells.get_mut(&scratch.cell) {
            Some(updates) => updates,
            None => {
                bytes += CELL_BYTES + scratch.cell.len() as u64;
                self.cells.entry(scratch.cell.clone()).or_insert(vec![Updates::default(); feeding.feeds.len()])
            }
        };
        for (feed, updates) in feeding.feeds.iter().zip(updates) {
            if let Some(weight) = feed.update(frame, outputs, scratch) {
                updates.push(&scratch.key, weight);
                bytes += 1 + scratch.key.len() as u64;
            }
        }
        bytes
    }
}

impl Digester for Feeder {
    /// It looks at every item even under overload, since no bound would hold for a sample.
    fn take(&mut self, run: &Run, provenance: &Provenance<'_>) {
        if self.has_failed || self.notes.failure.is_some() {
            return;
        }
        let (program, mut notes, mut scratch) =
            (self.program.clone(), std::mem::take(&mut self.notes), Scratch::default());
        let (span, horizon) = (program.1.span, horizon_of(provenance));
        // An item from far ahead would take the window with it, and leave every other behind. But by a clock that was
        // never set, every item is from far ahead.
        let is_wanted = |item: &Item<'_>, notes: &mut Notes| {
            let is_wanted = span.is_none() || provenance.is_wall_suspect || in_range(item.time) <= horizon;
            if !is_wanted {
                let time = in_range(item.time);
                notes.far_ahead += 1;
                widen(&mut notes.partial, (time, floor(time, LEFT_OUT_STEP) + LEFT_OUT_STEP - 1));
            }
            is_wanted
        };
        let seen = program.0.scan((run, provenance), self.bytes, &mut notes, is_wanted, |item, frame| {
            let slice = span.map_or(0, |span| floor(in_range(item.time), span.width));
            _ = frame.walk(&program.0.sift.steps, &mut |frame| {
                let bytes = self.feed(&program, frame, slice, &mut scratch);
                self.bytes += bytes;
                frame.keep(bytes)
            });
            // Without GROUP BY there is a row even if nothing passes WHERE.
            if self.cells.is_empty() && program.1.keys == 0 {
                self.cells.insert(slice.to_le_bytes().to_vec(), vec![Updates::default(); program.1.feeds.len()]);
            }
        });
        self.notes = Notes { seen: seen_by_either(notes.seen, Some(seen)), ..notes };
    }

    fn take_revision(&mut self, _: &Revision, _: &Provenance<'_>) {
        self.notes.unapplied += 1;
    }

    fn urgency(&self) -> Urgency {
        match () {
            () if self.notes.failure.is_some() || self.bytes >= FULL_BYTES => Urgency::Now,
            () if self.notes != Notes::default() => Urgency::WhenCaughtUp,
            () => Urgency::None,
        }
    }

    fn digest(&self, _: Option<Timestamp>, _: Duration) -> Vec<u8> {
        let mut message = Message { notes: self.notes.clone(), ..Message::default() };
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

    fn successor(&self) -> Box<dyn Digester> {
        Box::new(Feeder::after(self.program.clone(), self.has_failed || self.notes.failure.is_some()))
    }
}
