//! Going through a run of items, with the fields that a scan reads of each.

use hourglass_expr::{Field, FieldReader, ItemView, Scalar};
use hourglass_model::entry::{Item, Run};
use hourglass_model::operator::Provenance;

use super::{FAR_AHEAD, Notes};
use crate::program::{Rhythm, ScanProgram, Sift};
use crate::run::{Context, Frame, Library};

/// What one batch of items may be turned into, and how many rows of static tables one item may be compared with.
const MAX_BYTES: u64 = 32 << 20;
const FUEL_AN_ITEM: u64 = 200_000;

pub(crate) struct Prepared {
    fields: Vec<Field>,
    reader: FieldReader,
    pub(crate) sift: Sift,
    library: Library,
    pub(super) rhythm: Option<Rhythm>,
}

/// The latest time that an item can be believed to have.
pub(crate) fn horizon_of(provenance: &Provenance<'_>) -> i64 {
    provenance.wall.as_micros().saturating_add(FAR_AHEAD)
}

impl Prepared {
    pub(crate) fn new(ScanProgram { fields, sift, blocks, rhythm, .. }: ScanProgram) -> Prepared {
        Prepared { reader: FieldReader::new(fields.clone()), fields, sift, library: Library::new(blocks), rhythm }
    }

    /// Visits each item that is wanted, and gives a bit for each field that one of them had. `held` is how many bytes
    /// earlier runs have led to.
    #[inline]
    pub(crate) fn scan(
        &self,
        (run, provenance): (&Run, &Provenance<'_>),
        held: u64,
        notes: &mut Notes,
        mut is_wanted: impl FnMut(&Item<'_>, &mut Notes) -> bool,
        mut visit: impl for<'f> FnMut(&Item<'_>, &'f Frame<'f>),
    ) -> u64 {
        let producer = run.origin.as_ref().map_or(provenance.source, |origin| &origin.producer).to_string();
        let context = Context::new(&self.library, FUEL_AN_ITEM, MAX_BYTES.saturating_sub(held));
        let (mut slots, mut row, mut seen) = (vec![None; self.reader.slots()], Vec::new(), 0);
        for item in run.items() {
            if !is_wanted(&item, notes) {
                continue;
            }
            let (kind, payload, predicates) = (item.kind, item.payload, provenance.predicates);
            let view = ItemView { kind, payload, time: item.time, producer: &producer, predicates };
            let Some(json) = view.intended_json() else {
                self.reader.pick(&view, &mut slots);
                seen |= self.read_row(&view, &slots, &mut row);
                if !self.visit_row(&item, &row, &context, notes, &mut visit) {
                    break;
                }
                continue;
            };
            let (view, mut slots, mut row) = (view.or_json(Some(&json)), vec![None; slots.len()], Vec::new());
            self.reader.pick(&view, &mut slots);
            seen |= self.read_row(&view, &slots, &mut row);
            if !self.visit_row(&item, &row, &context, notes, &mut visit) {
                break;
            }
        }
        seen
    }

    /// Gives a bit for each field that the item has.
    #[inline]
    fn read_row<'a>(&self, view: &ItemView<'a>, slots: &[Option<&'a str>], row: &mut Vec<Scalar<'a>>) -> u64 {
        let mut seen = 0;
        row.clear();
        row.extend((0..self.fields.len()).map(|index| {
            let value = self.reader.value(index, view, slots);
            seen |= u64::from(value.is_some()).unbounded_shl(index as u32);
            value.unwrap_or(Scalar::Null)
        }));
        seen
    }

    /// Gives whether the scan can go on.
    #[inline]
    fn visit_row(
        &self,
        item: &Item<'_>,
        row: &[Scalar<'_>],
        context: &Context<'_>,
        notes: &mut Notes,
        visit: &mut impl for<'f> FnMut(&Item<'_>, &'f Frame<'f>),
    ) -> bool {
        context.refuel(FUEL_AN_ITEM);
        visit(item, &Frame::first(context, self.sift.slot, row));
        if !context.misfits.borrow().is_empty() {
            // An item counts once for a field, however many terms it spoilt.
            for column in context.misfits.take().into_keys() {
                let field = column.filter(|it| it.row == self.sift.slot).and_then(|it| self.fields.get(it.index));
                notes.count_misfits(field.map(Field::to_string).unwrap_or_default(), 1);
            }
        }
        context.failure().inspect(|why| notes.failure = Some((*why).to_owned())).is_none()
    }
}
