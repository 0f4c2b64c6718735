//! The log of a relay, which holds a flow's steps as they came, one at each position.
//!
//! It is only a cache of the source's log. Whenever it cannot serve a cursor, it starts afresh from that cursor, and the
//! source sends again. But a source that does not promise to keep its items may free them, and then the relay's log is
//! kept until it is delivered.
//!
//! ```text
//! frame = the mark that the step follows, this flow's mask, step
//! ```

use std::collections::BTreeMap;

use bytes::Bytes;
use hourglass_model::FlowId;
use hourglass_model::codec::{Corrupt, Reader};
use hourglass_storage::{LogId, Read, Storage};

use super::receiver::{Purpose, ReceiverRecord};
use super::{Receiver, ReceiverProgress, Receivers};
use crate::context::{Context, LogOwner};
use crate::flow::{Ack, Change, Mark, Open, Point, Step, read_mask, write_mask};
use crate::regroup::Mask;

/// Past this many, steps that skip positions are counted together. That can only make the backlog look smaller for a while.
const MAX_SKIPPING_STEPS: usize = 256;

/// The frames of one step, each encoded once for all the flows that store it alike.
pub(crate) type EncodedSteps = BTreeMap<(Mark, Option<Mask>), Bytes>;

pub(crate) struct StoredStep {
    from: Mark,
    pub(crate) mask: Option<Mask>,
    pub(crate) step: Bytes,
}

impl StoredStep {
    pub(crate) fn read(body: &Bytes) -> Result<StoredStep, Corrupt> {
        let mut reader = Reader::new(body);
        let from = Mark::read(&mut reader)?;
        let mask = read_mask(&mut reader)?;
        Ok(StoredStep { from, mask, step: body.slice_ref(reader.rest()) })
    }
}

impl Receiver {
    /// Whether this is a relay whose source also keeps all that the relay holds.
    pub(crate) fn is_cache(&self, storage: &Storage) -> bool {
        self.relay_log()
            .is_some_and(|log| storage.base(log) >= self.record.source_keeps_from.unwrap_or(storage.head(log)))
    }

    /// Whether this relay can promise the next provider that the source keeps every item.
    pub(crate) fn can_promise_source_keeps(&self, storage: &Storage) -> bool {
        self.record.source_keeps_from.is_some() && self.is_cache(storage)
    }

    /// Takes a source's promise to keep its items, or the end of that promise. A sink has no use for it.
    pub(crate) fn set_source_keeps(&mut self, cx: &mut Context, source_keeps: bool) {
        if !self.is_sink() && self.record.source_keeps_from.is_some() != source_keeps {
            self.record.source_keeps_from = source_keeps.then_some(self.steps_received());
            self.save(cx);
        }
    }

    /// How many items this relay has that the next provider has not.
    pub(crate) fn relay_backlog(&self) -> u64 {
        let Some(held) = self.progress.held.filter(|held| held.steps < self.steps_received()) else { return 0 };
        if self.spec().carries_snapshot() {
            return 0;
        }
        let skipped: u64 = self.skipped.iter().filter(|(step, _)| *step > held.steps).map(|(_, count)| count).sum();
        self.positions_after(held.mark).saturating_sub(skipped)
    }

    /// How many positions of the source's log this receiver has beyond a mark.
    pub(crate) fn positions_after(&self, mark: Mark) -> u64 {
        self.mark().map_or(0, |own| own.position.saturating_sub(mark.position))
    }

    /// Frees what the next provider holds too, if this is a relay whose source also keeps it.
    pub(crate) fn trim_cache(&self, storage: &mut Storage) {
        if let Some((log, held)) = self.relay_log().zip(self.progress.held).filter(|_| self.is_cache(storage)) {
            storage.trim(log, held.steps);
        }
    }

    /// The step that begins a flow needs no credit, so it is kept apart from the log.
    pub(crate) fn keep_first_step(&mut self, step: &Step) {
        self.progress.began = Some(step.to);
        self.progress.held = self.progress.cursor.point();
    }

    /// Appends a step that follows the mark `from`.
    pub(crate) fn store_step(
        &mut self,
        cx: &mut Context,
        from: Mark,
        step: &Step,
        mask: Option<Mask>,
        encoded: &mut EncodedSteps,
    ) {
        let carried: u64 = step.entries().iter().map(|entry| u64::from(entry.span())).sum();
        self.note_skipped(step.to.position.saturating_sub(from.position + carried));
        self.progress.has_last_step = matches!(step.change, Change::Complete | Change::Retired);
        let body = encoded.entry((from, mask)).or_insert_with_key(|(from, mask)| {
            let mut body = Vec::new();
            from.write(&mut body);
            write_mask(mask.as_ref(), &mut body);
            step.write(&mut body);
            body.into()
        });
        let stamp = cx.stamp(cx.now.wall);
        cx.storage.append(self.relay_log().expect("only a relay stores steps"), 1, stamp, body.clone());
    }

    fn note_skipped(&mut self, positions: u64) {
        let passed_on = self.progress.held.map_or(0, |held| held.steps);
        while self.skipped.pop_front_if(|(step, _)| *step <= passed_on).is_some() {}
        if positions > 0 {
            let merged = if self.skipped.len() >= MAX_SKIPPING_STEPS { self.skipped.pop_back() } else { None };
            self.skipped.push_back((self.steps_received(), positions + merged.map_or(0, |(_, count)| count)));
        }
    }

    /// This relay's log, if it goes on from exactly where the opener stands and has been through the opener's filters.
    pub(crate) fn log_for(&self, storage: &mut Storage, open: &Open) -> Option<LogId> {
        let log = self.relay_log()?;
        // A restored manager may ask again for a filter that had since moved downstream.
        if !open.spec.filters.iter().all(|filter| self.spec().filters.contains(filter)) {
            return None;
        }
        // A flow that began "now", for a set-up that then went on without it, may have begun too late.
        let began = self.progress.began.filter(|_| self.is_running()).map(|mark| Point { steps: 1, mark });
        let point = open.cursor.point().or(began)?;
        if self.progress.cursor.point() == Some(point) {
            // A relay that was restored may have had other steps since, just as many and up to the same mark. An opener
            // has not had a step that finishes the flow, or it would not be opening it.
            let is_same = !self.progress.has_last_step && self.progress.cursor.ended == open.cursor.ended;
            return is_same.then_some(log);
        }
        let Ok(Read::Frames(frames)) = storage.read(log, point.steps, 0) else { return None };
        (StoredStep::read(&frames[0].body).ok()?.from == point.mark).then_some(log)
    }

    /// Where the flow began, if this opener has yet to be told.
    pub(crate) fn beginning_for(&self, open: &Open) -> Option<Mark> {
        self.progress.began.filter(|_| open.cursor.mark().is_none())
    }

    /// Takes an opening that this relay's log can serve. Returns whether the flow's spec has changed.
    pub(crate) fn reopen_relay(&mut self, open: &Open, is_for_sink: bool) -> bool {
        let log = self.relay_log().expect("only a relay has a log that can serve an opening");
        self.record.purpose = Purpose::Relay { log, for_sink: is_for_sink };
        self.is_flushing &= open.spec.flushes;
        let opener_has = self.beginning_for(open).map(|mark| Point { steps: 1, mark }).or(open.cursor.point());
        self.progress.held = self.progress.held.filter(|held| held.steps <= open.cursor.steps).or(opener_has);
        let has_changed = self.record.spec != open.spec;
        self.record.spec = open.spec.clone();
        has_changed
    }

    /// For a relay whose next provider was cut off during a flush, and so cannot move. It may be away for long.
    pub(crate) fn abandon_flush(&mut self, cx: &mut Context) {
        self.record.spec.flushes = false;
        self.is_flushing = false;
        self.save(cx);
    }
}

impl Receivers {
    /// Adds a relay with an empty log, which goes on from the opener's cursor.
    pub(crate) fn add_relay(&mut self, cx: &mut Context, open: Open, is_for_sink: bool) {
        let Open { spec, birth, setting_up, cursor, .. } = open;
        let log = cx.create_log(cursor.steps.max(1), LogOwner::Relay(spec.id));
        self.receipts.note_change(spec.id);
        let record = ReceiverRecord {
            spec,
            birth,
            purpose: Purpose::Relay { log, for_sink: is_for_sink },
            running: !setting_up,
            fingerprint: None,
            readers: None,
            source_keeps_from: None,
        };
        self.insert(record, ReceiverProgress { held: cursor.point(), cursor, ..ReceiverProgress::default() });
    }

    /// Takes the next provider's acknowledgement. Delivery frees the relay's copy, and is reported on towards the source.
    pub(crate) fn on_relay_ack(&mut self, cx: &mut Context, flow: FlowId, ack: Ack) {
        let Some(relay) = self.receivers.get_mut(&flow) else { return };
        let Some(log) = relay.relay_log() else { return };
        relay.progress.held = ack.held.or(relay.progress.held);
        if let Some(delivered) = ack.delivered.filter(|_| ack.delivered != relay.progress.delivered) {
            relay.progress.delivered = Some(delivered);
            cx.storage.trim(log, delivered.steps);
            self.receipts.note_change(flow);
        }
        cx.note_room_freed();
    }
}
