//! The stages that run a query's engines, and keeping their state through a crash.
//!
//! On disk an engine is a snapshot and the inputs since. An input is written in the same commit as the cursor that
//! covers it and the rows that it gave, so starting again is replaying the inputs with their output thrown away.

use std::time::Duration;

use bytes::Bytes;
use hourglass_model::codec::Garbled;
use hourglass_model::entry::{Content, Entry, Gap, GapReason, Notice, NoticeEvent, Origin, Run};
use hourglass_model::items::{PackedItem, Packer};
use hourglass_model::operator::{Emission, Engine, Input, Moment, Row};
use hourglass_model::time::Time;
use hourglass_model::{CircuitId, Epoch, FlowId, PayloadKind, ServiceName, codec};
use hourglass_storage::{Storage, Table};

use super::credit::OUTPUT_RETRY;
use super::digesting::DIGEST_TOPIC;
use super::{Event, ServiceLayer};
use crate::flow::{Stop, Target};

/// A snapshot is taken once the inputs since the last outweigh it, and this.
const LEAST_INPUT_BYTES: usize = 32 << 10;
/// Counts in warnings change with every digest, and a manager needs only the gist.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);
const ROW_TOPIC: &str = "$query";
/// Reading or releasing this many bytes of an archive counts as one byte of input.
const ARCHIVE_BYTES_AN_INPUT_BYTE: u64 = 4;
/// With less than this free on the disk, or a quarter of the buffer limit, queries give up what only revisions need.
const SPARE_DISK: u64 = 64 << 20;
/// A sort waits while this much has yet to go to the journal.
const MAX_OPEN_BYTES: u64 = 8 << 20;

pub(super) struct Running {
    pub(super) engine: Box<dyn Engine>,
    /// Its receiver was sent a gap, or may have been just before a crash or a move.
    pub(super) must_resend: bool,
    /// The records of its archive before this one are in the image of the present move.
    pub(super) copied_to: u64,
    /// A replay could not read the archive, and its circuit has yet to get a gap.
    owes_gap: bool,
    snapshot_bytes: usize,
    inputs: u64,
    input_bytes: usize,
    /// What its manager was last told, and when to look again.
    warnings: Vec<String>,
    warn_at: Option<Time>,
}

fn input_key(name: &ServiceName, number: Option<u64>) -> Vec<u8> {
    name.as_str().bytes().chain([0]).chain(number.into_iter().flat_map(u64::to_be_bytes)).collect()
}

fn delete_inputs(storage: &mut Storage, name: &ServiceName, count: u64) {
    (0..count).for_each(|at| Table::EngineInput.delete(storage, input_key(name, Some(at))));
}

impl ServiceLayer {
    pub(super) fn load_engine(&mut self, name: &ServiceName, program: &[u8]) -> Result<(), Garbled> {
        let snapshot: Option<Bytes> = Table::EngineState.get(&self.storage, name.as_str())?;
        let engine = (self.policy.machinery.engine)(program, snapshot.as_deref());
        let snapshot_bytes = snapshot.map_or(0, |snapshot| snapshot.len());
        let mut running = Running {
            engine,
            must_resend: true,
            copied_to: 0,
            owes_gap: false,
            snapshot_bytes,
            inputs: 0,
            input_bytes: 0,
            warnings: Vec::new(),
            warn_at: None,
        };
        for (_, bytes) in Table::EngineInput.bytes_under(&self.storage, &input_key(name, None)) {
            let (moment, input) = codec::decode(&bytes)?;
            let mut archive = self.archives.open(&mut self.storage, name, moment);
            running.engine.step(moment, &input, &mut archive, &mut Vec::new());
            let usage = archive.close();
            running.owes_gap |= usage.has_lost_record;
            running.inputs += 1;
            running.input_bytes += bytes.len() + (usage.bytes / ARCHIVE_BYTES_AN_INPUT_BYTE) as usize;
        }
        self.engines.insert(name.clone(), running);
        self.engine_timers.ring_by(name, self.now.time);
        Ok(())
    }

    pub(super) fn remove_engine(&mut self, name: &ServiceName) {
        if let Some(running) = self.engines.remove(name) {
            delete_inputs(&mut self.storage, name, running.inputs);
            Table::EngineState.delete(&mut self.storage, name.as_str());
            self.engine_timers.cancel(name);
            self.archives.remove(&mut self.storage, name);
        }
    }

    /// An engine keeps the running time of its first host.
    pub(super) fn time_of(&self, name: &ServiceName) -> Time {
        let lead = self.services.get(name).and_then(|service| service.record.moved.as_ref()).map_or(0, |it| it.1);
        Time::from_micros(self.now.time.as_micros().saturating_add(lead))
    }

    pub(super) fn moment(&self, name: &ServiceName) -> Moment {
        Moment {
            time: self.time_of(name),
            wall: self.network_wall(),
            memory: self.policy.max_query_bytes,
            grace: self.policy.grace,
            disk: self.policy.max_query_disk,
            is_disk_short: false,
            retain: self.policy.retain,
            next_record: self.archives.next_id(&self.storage, name),
        }
    }

    /// Tells the engine that a flow leads into, if it leads into one.
    pub(super) fn tell_engine(&mut self, flow: FlowId, input: Input) {
        if let Some(Target::Engine { service, .. }) = self.intakes.get(&flow).and_then(|intake| intake.target()) {
            self.step_engine(&service.clone(), &input);
        }
    }

    /// Tells a flow's engine that the flow will give no more.
    pub(super) fn complete_engine_input(&mut self, flow: FlowId) {
        self.tell_engine(flow, Input::Ended { flow: flow.number });
        self.tell_engine(flow, Input::Complete { flow: flow.number });
    }

    pub(super) fn step_engine(&mut self, name: &ServiceName, input: &Input) {
        let spare = SPARE_DISK.min(self.policy.buffer_limit / 4);
        let is_disk_short = self.archives.bytes() > 0 && self.storage.lacks_space_for(spare);
        let (moment, mut out) = (Moment { is_disk_short, ..self.moment(name) }, Vec::new());
        let is_still = self.circuit_of(name).is_some_and(|circuit| self.stands_still(circuit, name));
        let Some(running) = self.engines.get_mut(name).filter(|_| !is_still) else { return };
        if matches!(input, Input::Tick) && std::mem::take(&mut running.must_resend) {
            self.step_engine(name, &Input::Resend);
            return self.step_engine(name, input);
        }
        let mut archive = self.archives.open(&mut self.storage, name, moment);
        let has_changed = running.engine.step(moment, input, &mut archive, &mut out);
        let usage = archive.close();
        let is_damaged = std::mem::take(&mut running.owes_gap) || usage.has_lost_record;
        if is_damaged {
            let event = NoticeEvent::Gap(Gap { lost: None, reason: GapReason::Damaged });
            out.insert(0, Emission::Notice(Notice { producer: None, event }));
        }
        if has_changed || is_damaged {
            let bytes = codec::encode(&(moment, input));
            running.input_bytes += bytes.len() + (usage.bytes / ARCHIVE_BYTES_AN_INPUT_BYTE) as usize;
            if running.input_bytes <= running.snapshot_bytes.max(LEAST_INPUT_BYTES) && !is_damaged {
                Table::EngineInput.put_bytes(&mut self.storage, input_key(name, Some(running.inputs)), bytes);
                running.inputs += 1;
            } else {
                let snapshot = Bytes::from(running.engine.snapshot());
                delete_inputs(&mut self.storage, name, running.inputs);
                Table::EngineState.put(&mut self.storage, name.as_str(), &snapshot);
                self.archives.keep_only(&mut self.storage, name, running.engine.archived());
                (running.snapshot_bytes, running.inputs, running.input_bytes) = (snapshot.len(), 0, 0);
            }
            running.warn_at.get_or_insert(self.now.time + WARNING_INTERVAL);
            self.crowding.note_work(self.now.time);
            self.receipts.room_was_made();
        }
        let tick = Some(running.engine.deadline(moment)).filter(|at| *at != Time::NEVER);
        let deadline = tick.map(|at| self.now.time + at.since(moment.time)).into_iter().chain(running.warn_at).min();
        self.engine_timers.ring_by(name, deadline.unwrap_or(Time::NEVER));
        self.emit(name, out);
    }

    pub(super) fn run_engines(&mut self) {
        for name in self.engine_timers.take_due(self.now.time) {
            if self.storage.is_failing() || !self.has_room_for_output(&name) || !self.has_room_to_sort(&name) {
                self.engine_timers.ring_by(&name, self.now.time + OUTPUT_RETRY);
                continue;
            }
            if let Some(running) = self.engines.get_mut(&name)
                && running.warn_at.take_if(|at| *at <= self.now.time).is_some()
                && std::mem::replace(&mut running.warnings, running.engine.warnings()) != running.warnings
                && let Some(circuit) = self.circuit_of(&name)
            {
                self.events.push_back(Event::WarningsChanged(circuit));
            }
            self.step_engine(&name, &Input::Tick);
            self.stop_if_finished(&name);
        }
    }

    /// A busy engine may be sorting its archive, which must not outrun the disk or fill it.
    fn has_room_to_sort(&mut self, name: &ServiceName) -> bool {
        let may_sort = self.is_engine_busy(name) && self.archives.next_id(&self.storage, name) > 0;
        !may_sort || (self.storage.open_bytes() < MAX_OPEN_BYTES && !self.storage.lacks_space_for(0))
    }

    pub(super) fn engine_takes_input(&self, name: &ServiceName) -> bool {
        self.engines.get(name).is_none_or(|running| running.engine.takes_input())
    }

    /// Whether one of a circuit's queries here has rows to give, without more input.
    pub fn is_working_on(&self, circuit: CircuitId) -> bool {
        self.stages_of(circuit).iter().any(|name| self.is_engine_busy(name))
    }

    pub(super) fn is_engine_busy(&self, name: &ServiceName) -> bool {
        self.engines.get(name).is_some_and(|running| running.engine.is_busy())
    }

    /// A flow that is to stop at the head of an engine's log waits for the last rows.
    fn stop_if_finished(&mut self, name: &ServiceName) {
        let Some(service) = self.services.get(name).filter(|_| !self.is_engine_busy(name)) else { return };
        let head = self.storage.head(service.record.log);
        for flow in Vec::from_iter(service.feeds().copied()) {
            if let Some(feed) = self.feeds.get_mut(&flow).filter(|feed| feed.spec.stop == Stop::AtHead)
                && feed.progress.stop.is_none()
            {
                feed.progress.stop = Some(head);
                Table::FeedProgress.put(&mut self.storage, flow.to_bytes(), &feed.progress);
                self.wake(flow);
            }
        }
    }

    fn emit(&mut self, name: &ServiceName, emissions: Vec<Emission>) {
        let Some(service) = self.services.get(name).filter(|_| !emissions.is_empty()) else { return };
        let (log, before, producer) = (service.record.log, service.progress.numbered, service.signature(&self.me));
        let mut emissions = emissions.into_iter().peekable();
        while let Some(emission) = emissions.next() {
            let own = |topic: &str| Some(Origin { producer: producer.clone(), topic: topic.parse().ok()? });
            let content = match emission {
                Emission::Notice(mut notice) => {
                    if let NoticeEvent::Revised(revision) = &mut notice.event {
                        revision.origin = revision.origin.take().or_else(|| own(ROW_TOPIC));
                        let position = before + self.storage.head(log) + 1;
                        revision.epoch = Epoch(self.storage.next_epoch(log).0.wrapping_add(position as u32));
                    }
                    Some(Content::Notice(notice))
                }
                Emission::Digest(digest) => {
                    Some(Content::Run(Run { origin: own(DIGEST_TOPIC), ..Run::opaque(&digest) }))
                }
                Emission::Row(first) => {
                    let numbered = (self.storage.next_epoch(log), before + self.storage.head(log) + 1);
                    let (origin, (epoch, first_seq)) = match &first.item {
                        Some((origin, epoch, seq)) => (Some(origin.clone()), (*epoch, *seq)),
                        None => (own(ROW_TOPIC), numbered),
                    };
                    let (marks, accepted) = (Some(first.marks.clone()), first.time);
                    pack(first, &mut emissions).finish().map(|items| {
                        Content::Run(Run { origin, marks, epoch, first_seq, accepted, suspect: false, items })
                    })
                }
            };
            let Some(entry) = content.map(|content| Entry { audience: None, content }) else { continue };
            self.append(log, &entry);
            // A digest may stand for any number of items, as a notice may.
            if entry.run().is_some_and(|run| run.marks.is_some()) {
                self.note_growth(name)
            } else {
                self.note_notice(name)
            }
        }
    }
}

/// Packs a row, and as many of the next as can share its run.
fn pack(first: Row, rest: &mut std::iter::Peekable<impl Iterator<Item = Emission>>) -> Packer {
    let (mut packer, accepted, mut row, mut skipped) = (Packer::default(), first.time, first, 0);
    loop {
        let time = Some(row.time).filter(|time| *time != accepted);
        packer.push(PackedItem { skipped, kind: PayloadKind::Json, time, suspect: false, payload: &row.json });
        let gap_to = |next: &Row| match (&row.item, &next.item) {
            _ if next.marks != row.marks || !packer.has_room_for(&next.json) => None,
            (None, None) => Some(0),
            (Some(this), Some(next)) if (&this.0, this.1) == (&next.0, next.1) => {
                next.2.checked_sub(this.2.checked_add(1)?)
            }
            _ => None,
        };
        match rest.next_if(|next| matches!(next, Emission::Row(next) if gap_to(next).is_some())) {
            Some(Emission::Row(next)) => (skipped, row) = (gap_to(&next).unwrap_or(0), next),
            _ => return packer,
        }
    }
}
