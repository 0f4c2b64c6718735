//! SenML (RFC 8428): each resolved record is an item, with its own time as the event time.
//!
//! The JSON splitter finds the packs and their records. This holds a pack's records to put them in time order.

mod record;

use std::ops::Range;

use hourglass_model::{PayloadKind, Timestamp};

use self::record::Bases;
pub(crate) use self::record::{SenmlError, is_unmistakable};
use super::{GrowthBudget, Sink};
use crate::error::{Cause, ItemError};
use crate::{Reading, check, json_syntax};

/// A pack whose resolved records exceed this size (some 100,000 records) is sorted one such stretch at a time.
const SORTED_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Pack {
    /// A stream's records are emitted as they come, and its array may never be closed.
    pub(super) is_stream: bool,
    bases: Bases,
    /// When the pack began.
    now: Option<Timestamp>,
    json: Vec<u8>,
    held: Vec<Held>,
    growth_budget: GrowthBudget,
}

struct Held {
    json: Range<usize>,
    time: Timestamp,
    line: u64,
}

impl Pack {
    pub(super) fn new(is_stream: bool) -> Self {
        Self { is_stream, ..Self::default() }
    }

    pub(super) fn take(&mut self, record: &[u8], line: u64, sink: &mut Sink<'_>) -> Result<(), ItemError> {
        let text = check::utf8(record)?;
        json_syntax::check(record, sink.options.max_depth)?;
        if self.is_stream || self.now.is_none() {
            self.now = sink.options.now;
        }
        let start = self.json.len();
        let Some(time) = self.bases.resolve(text, self.now, &mut self.json).map_err(Cause::from)? else {
            return Ok(());
        };
        let json = start..self.json.len();
        check::size(json.len(), sink.options)?;
        self.growth_budget.spend(record.len(), json.len())?;
        self.held.push(Held { json, time, line });
        if self.is_stream || self.json.len() >= SORTED_BYTES {
            self.emit_held(sink);
        }
        Ok(())
    }

    /// Ends a pack. Its base fields do not apply to the next pack.
    pub(super) fn end(&mut self, sink: &mut Sink<'_>) {
        self.emit_held(sink);
        self.bases = Default::default();
        self.now = Default::default();
    }

    fn emit_held(&mut self, sink: &mut Sink<'_>) {
        self.held.sort_unstable_by_key(|held| (held.time, held.json.start));
        for Held { json, time, line } in self.held.drain(..) {
            sink.emit(Reading::new(PayloadKind::Json, &self.json[json], Some(time), line));
        }
        self.json.clear();
    }
}
