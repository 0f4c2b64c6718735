//! A stage's *image*: its state as a log, so that it is kept as items are, and moved by an ordinary flow.
//!
//! Each item is one piece, whose first byte gives its kind. A module's pieces are changes to its memory and globals.

use hourglass_model::entry::{Content, Entry, Gap, GapReason, Notice, NoticeEvent, Run};
use hourglass_model::time::Time;
use hourglass_model::{CircuitId, FlowId, ServiceName, codec, format_size};
use hourglass_storage::{LogId, Read, Table};

use super::moves::{Handoff, Tenure};
use super::serve::READ_RETRY;
use super::{Event, ServiceLayer};
use crate::flow::Health;

const CHUNK_BYTES: usize = 64 << 10;
const BYTES_A_TURN: usize = 2 << 20;
const DAMAGED: &str = "its saved state is damaged";
const TOO_LARGE: &str = "its state is larger than --max-query-memory";

#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Piece {
    Module = 0,
    /// Part of an engine's snapshot.
    Engine = 1,
    Handoff = 2,
    /// The pieces before it are of an instance that is gone.
    Afresh = 3,
    /// A record of an engine's archive, after its id.
    Record = 4,
}

impl ServiceLayer {
    /// Whether a stage has its image all the time, and not only while it moves.
    pub(super) fn keeps_image(&self, name: &ServiceName) -> bool {
        self.services.get(name).is_some_and(|service| service.record.module.is_some() && !service.is_shared())
    }

    pub(super) fn add_to_image(&mut self, image: &ServiceName, kind: Piece, bytes: &[u8]) {
        let Some(log) = self.services.get(image).map(|service| service.record.log) else { return };
        for chunk in bytes.chunks(if let Piece::Engine = kind { CHUNK_BYTES } else { usize::MAX }) {
            self.append(log, &Run::opaque(&[&[kind as u8], chunk].concat()).into());
        }
    }

    /// Adds the next records of an engine's archive to its image, until they come to `bytes`. Gives whether they did.
    pub(super) fn add_archive_to_image(&mut self, name: &ServiceName, image: &ServiceName, bytes: u64) -> bool {
        let Some(running) = self.engines.get(name) else { return false };
        let (mut ids, mut added) = (running.engine.archived(), 0);
        ids.retain(|id| *id >= running.copied_to);
        ids.sort_unstable();
        for id in ids {
            // One that is lost here is empty there, and so is lost there too.
            let record = self.archives.get(&mut self.storage, name, id).unwrap_or_default();
            self.add_to_image(image, Piece::Record, &[&id.to_le_bytes(), &record[..]].concat());
            self.engines.entry(name.clone()).and_modify(|running| running.copied_to = id + 1);
            added += record.len() as u64;
            if added >= bytes {
                return true;
            }
        }
        false
    }

    /// The move's handoff finishes the flow, so that nothing which befalls the old host later can spoil the image.
    pub(super) fn receive_image(&mut self, flow: FlowId, log: LogId, entries: &[Entry]) {
        entries.iter().for_each(|entry| self.append(log, entry));
        let intake = self.intakes.get_mut(&flow).expect("a step is delivered only to an intake");
        let pieces = entries.iter().filter_map(Entry::run).flat_map(Run::items);
        let mut handoffs = pieces.filter_map(|piece| piece.payload.strip_prefix(&[Piece::Handoff as u8]));
        if handoffs.any(|bytes| codec::decode(bytes).is_ok_and(|it: Handoff| it.number == intake.spec().generation)) {
            intake.progress.finished = Some((Health::Complete, 0));
        }
    }

    pub(super) fn wake_for_image(&mut self, circuit: CircuitId, name: &ServiceName) {
        let Some(tenant) = self.tenant(circuit, name).filter(|_| !self.awaits_module(name)) else { return };
        let end = self.services.get(&tenant.record.image).map(|image| self.storage.synced_head(image.record.log));
        if end > Some(tenant.read_to) {
            self.machine_timers.ring_by(name, self.now.time);
        }
    }

    /// Takes in the next few pieces. Gives when to go on, or `None` once it has them all.
    pub(super) fn read_image(&mut self, circuit: CircuitId, name: &ServiceName) -> Option<Time> {
        let tenant = self.tenant(circuit, name)?;
        let log = self.services.get(&tenant.record.image)?.record.log;
        let from = tenant.read_to.max(self.storage.base(log));
        let mut reason = GapReason::Damaged;
        let outcome = match self.storage.read(log, from, BYTES_A_TURN) {
            Ok(Read::End) if from >= self.storage.head(log) => return None,
            Ok(Read::End) | Err(_) => return Some(self.now.time + READ_RETRY),
            Ok(Read::Damaged { .. } | Read::Freed { .. }) => Err(DAMAGED.to_owned()),
            Ok(Read::Frames(frames)) => frames.iter().try_for_each(|frame| {
                let entry = Entry::from_bytes(&frame.body).map_err(|_| DAMAGED)?;
                if let Content::Notice(Notice { event: NoticeEvent::Gap(gap), .. }) = &entry.content {
                    reason = gap.reason;
                }
                entry
                    .run()
                    .ok_or(DAMAGED)?
                    .items()
                    .try_for_each(|item| self.take_piece(circuit, name, item.payload))?;
                let tenant = self.tenant_mut(circuit, name).ok_or(DAMAGED)?;
                tenant.read_to = frame.end();
                // Records come before the snapshot, and may be many times the size of the buffer.
                if tenant.snapshot.is_empty() && self.engines.contains_key(name) {
                    self.storage.trim(log, frame.end());
                }
                Ok(())
            }),
        };
        match outcome {
            Err(why) if why == DAMAGED && !self.tenant(circuit, name)?.is_arriving() => {
                self.start_afresh(circuit, name, reason)?
            }
            Err(why) => self.fail_stage(name, &[circuit], &why),
            Ok(()) => {}
        }
        Some(self.now.time)
    }

    /// A module whose state cannot be rebuilt goes on as a new one, after a gap, just as on a host that was wiped.
    pub(super) fn start_afresh(&mut self, circuit: CircuitId, name: &ServiceName, reason: GapReason) -> Option<()> {
        let (service, image) = (self.services.get(name)?, &self.tenant(circuit, name)?.record.image);
        let (input, committed, log) =
            (service.record.input?, service.committed().0, self.services.get(image)?.record.log);
        tracing::warn!(%circuit, "a module starts afresh, since {DAMAGED}");
        self.storage.trim(log, self.storage.head(log));
        self.storage.trim(input, committed);
        let tenancy = &self.tenant(circuit, name)?.record;
        if matches!(tenancy.tenure, Tenure::Leaving { .. } | Tenure::Frozen { .. }) {
            self.add_to_image(&tenancy.image.clone(), Piece::Afresh, &[0]);
            // The gap must be delivered before the stage is sealed.
            self.change_tenancy(circuit, name, |tenancy| {
                if let Tenure::Frozen { output_end, .. } = &mut tenancy.tenure {
                    *output_end = None;
                }
            });
        }
        self.tenant_mut(circuit, name)?.read_to = self.storage.head(log);
        self.machines.entry(name.clone()).and_modify(|machine| (machine.instance, machine.next) = (None, committed));
        self.add_output(name, Entry::notice(None, NoticeEvent::Gap(Gap { lost: None, reason })));
        Some(())
    }

    fn take_piece(&mut self, circuit: CircuitId, name: &ServiceName, piece: &[u8]) -> Result<(), String> {
        let (kind, bytes) = piece.split_first().ok_or(DAMAGED)?;
        if *kind == Piece::Module as u8 {
            return self.load_into_machine(name, bytes);
        }
        if *kind == Piece::Afresh as u8 {
            return self.start_machine(name, &[circuit]).ok_or_else(|| "it could not start".to_owned());
        }
        if *kind == Piece::Record as u8 {
            let (id, record) = bytes.split_first_chunk().ok_or(DAMAGED)?;
            self.archives.put(&mut self.storage, name, u64::from_le_bytes(*id), record.to_vec().into());
            return Ok(());
        }
        let limit = 4 * self.policy.max_query_bytes;
        let tenant = self.tenant_mut(circuit, name).ok_or(DAMAGED)?;
        if *kind == Piece::Engine as u8 {
            tenant.snapshot.extend(bytes);
            let fits = tenant.snapshot.len() as u64 <= limit;
            return fits.then_some(()).ok_or_else(|| TOO_LARGE.into());
        }
        let (handoff, snapshot): (Handoff, _) =
            (codec::decode(bytes).map_err(|_| DAMAGED)?, std::mem::take(&mut tenant.snapshot));
        // A module's image also has the handoffs of its earlier moves, and of those that were called off.
        if !matches!(tenant.record.tenure, Tenure::Arriving(number) if number == handoff.number) {
            return Ok(());
        }
        if let Some(program) = self.services.get(name).and_then(|service| service.record.program.clone()) {
            Table::EngineState.put(&mut self.storage, name.as_str(), &bytes::Bytes::from(snapshot));
            self.load_engine(name, &program).map_err(|_| DAMAGED)?;
            if self.memory_of(name) > self.policy.max_query_bytes {
                return Err(TOO_LARGE.into());
            }
        }
        self.change_tenancy(circuit, name, |tenancy| tenancy.tenure = Tenure::Arrived(handoff));
        self.events.push_back(Event::StagesChanged(circuit));
        Ok(())
    }

    fn load_into_machine(&mut self, name: &ServiceName, piece: &[u8]) -> Result<(), String> {
        let instance = self.machines.get_mut(name).and_then(|machine| machine.instance.as_mut());
        instance.ok_or("its saved state is not its own")?.load(piece)?;
        self.check_state_size(name)
    }

    fn check_state_size(&self, name: &ServiceName) -> Result<(), String> {
        let (instance, most) =
            (self.machines.get(name).and_then(|it| it.instance.as_ref()), self.policy.buffer_limit / 4);
        match instance.is_some_and(|instance| instance.saved_bytes() > most) {
            true => Err(format!("its state is more than a quarter of --buffer-limit, {}", format_size(most))),
            false => Ok(()),
        }
    }

    /// Gives how many bytes that took, or `None` if the module is not yet where it had got to, or has failed.
    pub(super) fn save_machine(&mut self, name: &ServiceName) -> Option<u64> {
        if !self.keeps_image(name) {
            return Some(0);
        }
        let (circuit, service) = (self.circuit_of(name)?, self.services.get(name)?);
        let (tenant, input, committed) = (self.tenant(circuit, name)?, service.record.input?, service.committed().0);
        let (image, read_to) = (self.services.get(&tenant.record.image)?, tenant.read_to);
        let (log, is_being_sent, image) = (image.record.log, image.feeds().next().is_some(), image.record.name.clone());
        let (machine, head) = (self.machines.get_mut(name)?, self.storage.head(log));
        let is_level = read_to >= head && machine.next.max(self.storage.base(input)) >= committed;
        let instance = machine.instance.as_mut().filter(|_| is_level)?;
        let is_whole = !is_being_sent && self.storage.bytes(log) > 2 * instance.saved_bytes();
        let pieces = instance.save(is_whole);
        machine.unsaved_fuel = 0;
        if let Err(why) = self.check_state_size(name) {
            self.fail_stage(name, &[circuit], &why);
            return None;
        }
        let bytes = pieces.iter().map(|piece| piece.len() as u64).sum();
        pieces.into_iter().for_each(|piece| self.add_to_image(&image, Piece::Module, &piece));
        self.storage.trim(log, if is_whole { head } else { 0 });
        self.storage.trim(input, committed);
        self.tenant_mut(circuit, name)?.read_to = self.storage.head(log);
        Some(bytes)
    }
}
