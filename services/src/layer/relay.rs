//! A core passing a flow on, and keeping it while the next provider is away.
//!
//! A relay's log holds steps as they came, one to a position. It is only a cache of the source's log: whenever it cannot
//! serve a cursor, it starts afresh from that cursor, and the source sends again. A source that does not say that it
//! keeps its items may free them, so then the log is kept until it is delivered.
//!
//! ```text
//! frame = the mark that the step follows, this flow's mask, step
//! ```

use std::collections::BTreeMap;

use bytes::Bytes;
use hourglass_link::Lane;
use hourglass_model::codec::{Garbled, Reader};
use hourglass_model::{FlowId, ProviderName};
use hourglass_storage::{LogId, Read, Storage};

use super::intake::{IntakeProgress, IntakeRecord, Purpose};
use super::select::narrow;
use super::serve::{READ_RETRY, Turn};
use super::tap::Phase;
use super::{Intake, LogOwner, ServiceLayer};
use crate::flow::{Ack, Change, Freed, Health, Mark, Open, Point, Refusal, Signal, Step, read_mask, write_mask};
use crate::regroup::Mask;

/// The bytes of one step, for the flows that hold it alike.
pub(super) type Encoded = BTreeMap<(Mark, Option<Mask>), Bytes>;

struct Held {
    from: Mark,
    mask: Option<Mask>,
    step: Bytes,
}

impl Held {
    fn read(body: &Bytes) -> Result<Held, Garbled> {
        let mut reader = Reader::new(body);
        let (from, mask) = (Mark::read(&mut reader)?, read_mask(&mut reader)?);
        Ok(Held { from, mask, step: body.slice_ref(reader.rest()) })
    }
}

impl Intake {
    /// Past a few hundred, steps are counted together, which can only make the backlog look smaller for a while.
    fn note_passed_over(&mut self, positions: u64) {
        let (held, step) = (self.progress.held.map_or(0, |held| held.steps), self.progress.cursor.steps);
        while self.passed_over.pop_front_if(|(step, _)| *step <= held).is_some() {}
        if positions > 0 {
            let joined = if self.passed_over.len() >= 256 { self.passed_over.pop_back() } else { None };
            self.passed_over.push_back((step, positions + joined.map_or(0, |(_, count)| count)));
        }
    }

    /// Whether this is a relay whose source also keeps all that the relay holds.
    pub(super) fn is_cache(&self, storage: &Storage) -> bool {
        self.relay_log()
            .is_some_and(|log| storage.base(log) >= self.record.source_keeps_from.unwrap_or(storage.head(log)))
    }

    /// Whether this is a relay that may hold the only copy of an item.
    pub(super) fn may_hold_only_copy(&self, storage: &Storage) -> bool {
        self.relay_log().is_some() && !self.is_cache(storage)
    }

    /// The items that a relay has, and the next provider has not.
    pub(super) fn relay_backlog(&self) -> u64 {
        if self.spec().is_of_image() {
            return 0;
        }
        let Some(held) = self.progress.held.filter(|held| held.steps < self.progress.cursor.steps) else { return 0 };
        let unwanted: u64 =
            self.passed_over.iter().filter(|(step, _)| *step > held.steps).map(|(_, count)| count).sum();
        let positions = self.progress.cursor.mark().map_or(0, |mark| mark.position.saturating_sub(held.mark.position));
        positions.saturating_sub(unwanted)
    }
}

impl ServiceLayer {
    pub(super) fn open_relay(&mut self, peer: &ProviderName, open: Open) -> Result<(), Refusal> {
        let flow = open.spec.id;
        if !self.policy.relays || open.spec.sink == self.me {
            return Err(Refusal::Rerouted);
        }
        let for_sink = *peer == open.spec.sink;
        let kept = self.relay_can_serve(&open);
        if open.freed == Freed::Seek {
            let has_next_step = kept.is_some_and(|log| self.storage.head(log) > open.cursor.steps);
            if !has_next_step || self.taps.get(&flow).is_some_and(|tap| tap.peer != *peer) {
                return Err(Refusal::Rerouted);
            }
        }
        self.attach_tap(peer, &open, Phase::Open);
        let Open { spec, birth, setting_up, cursor, .. } = open;
        match (kept, self.intakes.get_mut(&flow)) {
            (Some(log), Some(intake)) => {
                intake.record.purpose = Purpose::Relay { log, for_sink };
                intake.is_flushing &= spec.flushes;
                let unbegun = intake.progress.began.filter(|_| cursor.mark().is_none());
                let stands = unbegun.map(|mark| Point { steps: 1, mark }).or(cursor.point());
                intake.progress.held = intake.progress.held.filter(|held| held.steps <= cursor.steps).or(stands);
                if std::mem::replace(&mut intake.record.spec, spec) != intake.record.spec {
                    self.reconnect(flow);
                }
                if let Some(to) = unbegun {
                    self.send_step(Lane::Control, Step { to, behind: 0, change: Change::Began }, vec![(flow, None)]);
                }
                self.connect(flow);
                self.pass_on_reach(flow);
                self.pass_on_unjudged(flow);
                self.wake(flow);
            }
            _ => {
                self.remove_intake(flow, false);
                // The step that begins a flow needs no credit, so it is kept apart from the log.
                let log = self.create_log(cursor.steps.max(1), LogOwner::Relay(flow));
                let record = IntakeRecord {
                    spec,
                    birth,
                    purpose: Purpose::Relay { log, for_sink },
                    running: !setting_up,
                    kin: None,
                    readers: None,
                    source_keeps_from: None,
                };
                self.insert_intake(
                    record,
                    IntakeProgress { held: cursor.point(), cursor, ..IntakeProgress::default() },
                );
                self.receipts.owe(flow);
                self.connect(flow);
            }
        }
        self.save_intake(flow);
        self.say_flushed(flow);
        Ok(())
    }

    /// The relay's log, if it goes on from exactly where the opener stands, and has passed its filters.
    fn relay_can_serve(&mut self, open: &Open) -> Option<LogId> {
        // A restored manager may ask for a filter again that had since moved downstream.
        let is_sifted = |it: &&Intake| open.spec.filters.iter().all(|filter| it.spec().filters.contains(filter));
        let intake = self.intakes.get(&open.spec.id).filter(is_sifted)?;
        // A beginning that was made "now", for a set-up that then went on without it, may have come too late.
        let began = intake.progress.began.filter(|_| intake.record.running).map(|mark| Point { steps: 1, mark });
        let point = open.cursor.point().or(began)?;
        let log = intake.relay_log()?;
        if intake.progress.cursor.point() == Some(point) {
            // A relay that was restored may have had other steps since, as many and to the same mark. An opener has not
            // had one that finishes the flow, or it would not be opening it.
            let is_same = !intake.progress.has_last_step && intake.progress.cursor.ended == open.cursor.ended;
            return is_same.then_some(log);
        }
        let Ok(Read::Frames(frames)) = self.storage.read(log, point.steps, 0) else { return None };
        (Held::read(&frames.first()?.body).ok()?.from == point.mark).then_some(log)
    }

    pub(super) fn hold(
        &mut self,
        flow: FlowId,
        log: LogId,
        from: Option<Mark>,
        step: &Step,
        mask: Option<Mask>,
        encoded: &mut Encoded,
    ) {
        let Some(from) = from else {
            if let Some(intake) = self.intakes.get_mut(&flow) {
                (intake.progress.began, intake.progress.held) = (Some(step.to), intake.progress.cursor.point());
            }
            return self.send_step(Lane::Control, step.clone(), vec![(flow, None)]);
        };
        let carried: u64 = step.entries().iter().map(|entry| u64::from(entry.span())).sum();
        let passed_over = step.to.position.saturating_sub(from.position + carried);
        let intake = self.intakes.get_mut(&flow).expect("only a relay holds a step");
        intake.note_passed_over(passed_over);
        intake.progress.has_last_step = matches!(step.change, Change::Complete | Change::Retired);
        let body = encoded.entry((from, mask)).or_insert_with_key(|(from, mask)| {
            let mut body = Vec::new();
            from.write(&mut body);
            write_mask(mask.as_ref(), &mut body);
            step.write(&mut body);
            body.into()
        });
        let stamp = self.stamp(self.now.wall);
        self.storage.append(log, 1, stamp, body.clone());
    }

    /// Gives the position that the first of the turn's flows has reached, unless the disk failed it.
    pub(super) fn serve_relayed(&mut self, turn: Turn) -> Option<u64> {
        let mut queues = Vec::new();
        for flow in turn.members.iter().chain(&turn.riders).copied() {
            let (Some(tap), Some(log)) = (self.taps.get(&flow), self.target_log(flow)) else { continue };
            let held = match self.storage.read(log, tap.steps, turn.bytes) {
                Ok(Read::Frames(frames)) => frames.iter().map(|frame| Held::read(&frame.body)).collect(),
                Ok(_) => Err(Garbled::new("a relay's log has a hole")),
                Err(_) => {
                    self.flow_timers.ring_by(&flow, self.now.time + READ_RETRY);
                    return None;
                }
            };
            match held {
                Ok::<Vec<Held>, _>(held) => queues.push((flow, held.into_iter())),
                Err(_) => self.abandon_relay(flow, Refusal::Rerouted),
            }
        }
        loop {
            let mut alike: Vec<(Bytes, Vec<_>)> = Vec::new();
            queues.retain_mut(|(flow, queue)| {
                let can_send = self.taps.get(flow).is_some_and(|tap| tap.can_send());
                let Some(Held { mask, step, .. }) = queue.next().filter(|_| can_send) else { return false };
                match alike.iter_mut().find(|(other, _)| *other == step) {
                    Some((_, members)) => members.push((*flow, mask)),
                    // A rider only goes where a transmission is going anyway.
                    None if turn.riders.contains(flow) => return false,
                    None => alike.push((step, vec![(*flow, mask)])),
                }
                true
            });
            if alike.is_empty() {
                break;
            }
            alike.into_iter().for_each(|(step, members)| self.forward(turn.priority.into(), &step, members));
        }
        turn.members.iter().chain(&turn.riders).for_each(|flow| self.say_flushed(*flow));
        turn.riders.iter().for_each(|flow| self.wake(*flow));
        Some(turn.members.first().and_then(|flow| self.taps.get(flow)).map_or(turn.position, |tap| tap.next))
    }

    fn forward(&mut self, lane: Lane, stored: &Bytes, mut members: Vec<(FlowId, Option<Mask>)>) {
        let Ok(mut step) = Step::read(&mut Reader::new(stored), stored) else {
            return members.into_iter().for_each(|(flow, _)| self.abandon_relay(flow, Refusal::Rerouted));
        };
        if let Change::Entries { entries, .. } = &mut step.change {
            *entries = narrow(std::mem::take(entries), &mut members);
        }
        if let Some(intake) = members.first().and_then(|(flow, _)| self.intakes.get(flow)) {
            let held_here =
                intake.progress.cursor.mark().map_or(0, |mark| mark.position.saturating_sub(step.to.position));
            step.behind = intake.behind + held_here;
        }
        self.send_step(lane, step, members);
    }

    /// Word of delivery frees the relay's copy, and travels on towards the source.
    pub(super) fn on_relay_ack(&mut self, flow: FlowId, ack: Ack) {
        let Some(intake) = self.intakes.get_mut(&flow) else { return };
        let Some(log) = intake.relay_log() else { return };
        intake.progress.held = ack.held.or(intake.progress.held);
        if let Some(delivered) = ack.delivered.filter(|_| ack.delivered != intake.progress.delivered) {
            intake.progress.delivered = Some(delivered);
            self.storage.trim(log, delivered.steps);
            self.receipts.owe(flow);
        }
        self.receipts.room_was_made();
    }

    pub(super) fn pass_on_reach(&mut self, flow: FlowId) {
        let (Some(tap), Some(intake)) = (self.taps.get(&flow), self.intakes.get(&flow)) else { return };
        if intake.health != Health::Connecting {
            let source_keeps = intake.record.source_keeps_from.is_some() && intake.is_cache(&self.storage);
            let signal =
                Signal::Reach { handle: tap.handle, reachable: intake.health == Health::Connected, source_keeps };
            self.signal(&tap.peer.clone(), signal);
        }
    }

    /// The next provider has gone. A relay goes on receiving for it, unless the flow is over or is not buffered.
    pub(super) fn on_relay_unattended(&mut self, flow: FlowId, finished: bool) {
        let Some(relay) = self.intakes.get(&flow).filter(|intake| intake.relay_log().is_some()) else { return };
        if finished || !relay.spec().is_buffered() {
            self.remove_intake(flow, finished);
        }
    }

    pub(super) fn abandon_relay(&mut self, flow: FlowId, refusal: Refusal) {
        self.refuse_tap(flow, refusal);
        self.remove_intake(flow, false);
    }
}
