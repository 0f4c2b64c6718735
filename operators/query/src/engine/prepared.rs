//! Iterates over a run of items, and extracts from each the fields that a scan reads.

use hourglass_expr::{Field, FieldReader, ItemView, Scalar};
use hourglass_model::entry::{Item, Run};
use hourglass_model::operator::Provenance;

use super::{Diagnostics, FAR_AHEAD};
use crate::program::{FilterProject, ScanProgram, WindowTiming};
use crate::run::{Context, Frame, Library};

/// The most bytes that one batch of items may produce. The fuel below bounds the rows of static tables that one item is
/// compared with.
const MAX_BYTES: u64 = 32 << 20;
const FUEL_PER_ITEM: u64 = 200_000;

pub(crate) struct Prepared {
    fields: Vec<Field>,
    reader: FieldReader,
    pub(crate) filter_project: FilterProject,
    library: Library,
    pub(super) timing: Option<WindowTiming>,
}

/// The latest event time that is plausible for an item.
pub(crate) fn latest_plausible_time(provenance: &Provenance<'_>) -> i64 {
    provenance.wall.as_micros().saturating_add(FAR_AHEAD)
}

impl Prepared {
    pub(crate) fn new(ScanProgram { fields, filter_project, blocks, timing, .. }: ScanProgram) -> Prepared {
        Prepared {
            reader: FieldReader::new(fields.clone()),
            fields,
            filter_project,
            library: Library::new(blocks),
            timing,
        }
    }

    /// Visits each item that `is_wanted` accepts, and returns a bit for each field that any of them had. `held` is the
    /// bytes that earlier runs have already produced.
    #[inline]
    pub(crate) fn scan(
        &self,
        (run, provenance): (&Run, &Provenance<'_>),
        held: u64,
        diagnostics: &mut Diagnostics,
        mut is_wanted: impl FnMut(&Item<'_>, &mut Diagnostics) -> bool,
        mut visit: impl for<'f> FnMut(&Item<'_>, &'f Frame<'f>),
    ) -> u64 {
        let producer = run.origin.as_ref().map_or(provenance.source, |origin| &origin.producer).to_string();
        let context = Context::new(&self.library, FUEL_PER_ITEM, MAX_BYTES.saturating_sub(held));
        let mut slots = vec![None; self.reader.slots()];
        let mut row = Vec::new();
        let mut seen = 0;
        for item in run.items() {
            if !is_wanted(&item, diagnostics) {
                continue;
            }
            let kind = item.kind;
            let payload = item.payload;
            let predicates = provenance.predicates;
            let view = ItemView { kind, payload, time: item.time, producer: &producer, predicates };
            let Some(json) = view.intended_json() else {
                self.reader.pick(&view, &mut slots);
                seen |= self.read_row(&view, &slots, &mut row);
                if !self.visit_row(&item, &row, &context, diagnostics, &mut visit) {
                    break;
                }
                continue;
            };
            let view = view.or_json(Some(&json));
            let mut slots = vec![None; slots.len()];
            let mut row = Vec::new();
            self.reader.pick(&view, &mut slots);
            seen |= self.read_row(&view, &slots, &mut row);
            if !self.visit_row(&item, &row, &context, diagnostics, &mut visit) {
                break;
            }
        }
        seen
    }

    /// Fills `row`, and returns a bit for each field that the item has.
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

    /// Returns whether the scan can go on.
    #[inline]
    fn visit_row(
        &self,
        item: &Item<'_>,
        row: &[Scalar<'_>],
        context: &Context<'_>,
        diagnostics: &mut Diagnostics,
        visit: &mut impl for<'f> FnMut(&Item<'_>, &'f Frame<'f>),
    ) -> bool {
        context.refuel(FUEL_PER_ITEM);
        visit(item, &Frame::first(context, self.filter_project.slot, row));
        if !context.type_mismatches.borrow().is_empty() {
            // Count an item once for each field, however many terms the mismatch affected.
            for column in context.type_mismatches.take().into_keys() {
                let field =
                    column.filter(|it| it.row == self.filter_project.slot).and_then(|it| self.fields.get(it.index));
                diagnostics.count_type_mismatches(field.map(Field::to_string).unwrap_or_default(), 1);
            }
        }
        context.failure().inspect(|why| diagnostics.failure = Some(why.reason().to_owned())).is_none()
    }
}
