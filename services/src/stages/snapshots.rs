//! A stage's *snapshot*: its state as a log, so that it is stored as items are, and is moved by an ordinary flow.
//!
//! Each item is one piece, whose first byte gives its kind.

use hourglass_model::entry::{Content, Entry, GapReason, Notice, NoticeEvent, Run};
use hourglass_model::time::Time;
use hourglass_model::{CircuitId, codec, format_size};
use hourglass_storage::{Frame, LogId, Read};

use super::migration::Handoff;
use super::{MoveState, Stage};
use crate::catalog::ServiceKind;
use crate::context::{Context, Event, READ_RETRY};
use crate::flow::gap_notice;

/// The changes to a Wasm module's memory and globals since the piece before.
const MODULE: u8 = 0;
/// Part of a query engine's state.
const ENGINE: u8 = 1;
/// A [`Handoff`], which ends a move.
const HANDOFF: u8 = 2;
/// The pieces before this one are of an instance that is gone.
const AFRESH: u8 = 3;
/// A record of a query engine's archive, after its id.
const ARCHIVE_RECORD: u8 = 4;

const ENGINE_PIECE_BYTES: usize = 64 << 10;
const BYTES_PER_TURN: usize = 2 << 20;
const DAMAGED: &str = "its saved state is damaged";
const TOO_LARGE: &str = "its state is larger than --max-query-memory";

enum SnapshotError {
    /// Some of it is lost, for this reason.
    Damaged(GapReason),
    /// It is whole, but cannot run here.
    Unusable(String),
}

const CORRUPT: SnapshotError = SnapshotError::Damaged(GapReason::Damaged);

fn append_piece(cx: &mut Context, log: LogId, kind: u8, bytes: &[u8]) {
    cx.append(log, &Run::opaque(&[&[kind], bytes].concat()).into());
}

/// Whether these entries of a snapshot hold the handoff of this move.
pub(crate) fn ends_snapshot(entries: &[Entry], move_number: u64) -> bool {
    let pieces = entries.iter().filter_map(Entry::run).flat_map(Run::items);
    let mut handoffs = pieces.filter_map(|piece| piece.payload.strip_prefix(&[HANDOFF]));
    handoffs.any(|bytes| codec::decode(bytes).is_ok_and(|handoff: Handoff| handoff.number == move_number))
}

impl Stage<'_> {
    /// `None` if the stage has no snapshot at present.
    pub(super) fn snapshot_log(&self, circuit: CircuitId) -> Option<LogId> {
        Some(self.out.catalog.get(self.stages.tenants.get(circuit, self.name)?.snapshot())?.log())
    }

    /// Adds the next records of an engine's archive to its snapshot, until they come to `bytes`. Returns whether they did.
    pub(super) fn copy_archive(&mut self, log: LogId, bytes: u64) -> bool {
        self.stages.engines.copy_archive(self.out.cx, self.name, bytes, |cx, id, record| {
            append_piece(cx, log, ARCHIVE_RECORD, &[&id.to_le_bytes(), record].concat())
        })
    }

    /// Ends a snapshot with the rest of an engine's state, if the stage is one, and with the handoff.
    pub(super) fn finish_snapshot(&mut self, log: LogId, handoff: &Handoff) {
        let state = self.stages.engines.get(self.name).map(|engine| engine.snapshot()).unwrap_or_default();
        self.copy_archive(log, u64::MAX);
        for piece in state.chunks(ENGINE_PIECE_BYTES) {
            append_piece(self.out.cx, log, ENGINE, piece);
        }
        append_piece(self.out.cx, log, HANDOFF, &codec::encode(handoff));
    }

    /// Takes in the next few pieces of the stage's snapshot. Returns when to go on, or `None` once it has read them all.
    pub(super) fn read_snapshot(&mut self, circuit: CircuitId) -> Option<Time> {
        let log = self.snapshot_log(circuit)?;
        let tenant = self.stages.tenants.existing(circuit, self.name);
        let is_arriving = tenant.is_arriving();
        let storage = &mut self.out.cx.storage;
        let from = tenant.snapshot_read_to.max(storage.base(log));
        let outcome = match storage.read(log, from, BYTES_PER_TURN) {
            Ok(Read::End) if from >= storage.head(log) => return None,
            Ok(Read::End) | Err(_) => return Some(self.out.cx.now.time + READ_RETRY),
            Ok(Read::Damaged { .. } | Read::Freed { .. }) => Err(CORRUPT),
            Ok(Read::Frames(frames)) => frames.iter().try_for_each(|frame| self.take_frame(circuit, log, frame)),
        };
        match outcome {
            Ok(()) => {}
            Err(SnapshotError::Damaged(_)) if is_arriving => self.fail(&[circuit], DAMAGED),
            Err(SnapshotError::Damaged(reason)) => self.start_afresh(circuit, reason).then_some(())?,
            Err(SnapshotError::Unusable(reason)) => self.fail(&[circuit], &reason),
        }
        Some(self.out.cx.now.time)
    }

    fn take_frame(&mut self, circuit: CircuitId, log: LogId, frame: &Frame) -> Result<(), SnapshotError> {
        match Entry::from_bytes(&frame.body).map_err(|_| CORRUPT)?.content {
            Content::Run(run) => run.items().try_for_each(|piece| self.take_piece(circuit, piece.payload))?,
            Content::Notice(Notice { event: NoticeEvent::Gap(gap), .. }) => {
                return Err(SnapshotError::Damaged(gap.reason));
            }
            Content::Notice(_) => return Err(CORRUPT),
        }
        let tenant = self.stages.tenants.existing_mut(circuit, self.name);
        tenant.snapshot_read_to = frame.end();
        // An archive's records come before the engine's state, and may be many times the size of the buffer.
        if tenant.engine_state.is_empty() && self.stages.engines.get(self.name).is_some() {
            self.out.cx.storage.trim(log, frame.end());
        }
        Ok(())
    }

    fn take_piece(&mut self, circuit: CircuitId, piece: &[u8]) -> Result<(), SnapshotError> {
        let unusable = |reason: &str| SnapshotError::Unusable(reason.to_owned());
        match piece.split_first().ok_or(CORRUPT)? {
            (&MODULE, changes) => {
                let instance = self.stages.modules.get_mut(self.name).and_then(|wasm| wasm.instance.as_mut());
                instance
                    .ok_or_else(|| unusable("its saved state is not its own"))?
                    .load(changes)
                    .map_err(SnapshotError::Unusable)?;
                self.check_module_state_size().map_err(SnapshotError::Unusable)
            }
            (&AFRESH, _) => {
                let has_started = self.stages.is_module(self.name) && self.start_instance(&[circuit]);
                if has_started { Ok(()) } else { Err(unusable("it could not start")) }
            }
            (&ARCHIVE_RECORD, bytes) => {
                let (id, record) = bytes.split_first_chunk().ok_or(CORRUPT)?;
                self.stages.engines.restore_record(self.out.cx, self.name, u64::from_le_bytes(*id), record);
                Ok(())
            }
            (&ENGINE, bytes) => {
                let state = &mut self.stages.tenants.existing_mut(circuit, self.name).engine_state;
                state.extend(bytes);
                if state.len() as u64 <= 4 * self.out.cx.policy.max_query_bytes {
                    Ok(())
                } else {
                    Err(unusable(TOO_LARGE))
                }
            }
            (&HANDOFF, bytes) => {
                self.take_handoff(circuit, codec::decode(bytes).ok().filter(Handoff::is_sane).ok_or(CORRUPT)?)
            }
            _ => Err(CORRUPT),
        }
    }

    fn take_handoff(&mut self, circuit: CircuitId, handoff: Handoff) -> Result<(), SnapshotError> {
        let tenant = self.stages.tenants.existing_mut(circuit, self.name);
        let state = std::mem::take(&mut tenant.engine_state);
        // A module's snapshot also has the handoffs of its earlier moves, and of those that were called off.
        if !matches!(tenant.move_state(), MoveState::Arriving(number) if *number == handoff.number) {
            return Ok(());
        }
        if let ServiceKind::Query(program) = self.out.catalog[self.name].kind() {
            self.stages.engines.restore(self.out.cx, self.name, program, state).map_err(|_| CORRUPT)?;
            if self.stages.memory_of(self.name) > self.out.cx.policy.max_query_bytes {
                return Err(SnapshotError::Unusable(TOO_LARGE.to_owned()));
            }
        }
        self.stages
            .tenants
            .update(self.out.cx, circuit, self.name, |record| record.move_state = MoveState::Arrived(handoff));
        self.out.cx.emit(Event::StagesChanged(circuit));
        Ok(())
    }

    /// A module whose state cannot be rebuilt goes on as a new one after a gap, just as it would on a host that was wiped.
    /// Returns false if the stage is not a module with a snapshot.
    pub(super) fn start_afresh(&mut self, circuit: CircuitId, reason: GapReason) -> bool {
        let Some(log) = self.snapshot_log(circuit).filter(|_| self.stages.is_module(self.name)) else { return false };
        tracing::warn!(%circuit, "a module starts afresh, since {DAMAGED}");
        let input = self.input_log();
        let committed = self.service().committed_offset();
        self.out.cx.storage.trim(log, self.out.cx.storage.head(log));
        self.out.cx.storage.trim(input, committed);
        let move_state = self.stages.tenants.existing(circuit, self.name).move_state();
        if matches!(move_state, MoveState::Leaving { .. } | MoveState::Frozen { .. }) {
            append_piece(self.out.cx, log, AFRESH, &[0]);
            // The gap must be delivered before the stage is sealed.
            self.stages.tenants.update(self.out.cx, circuit, self.name, |record| {
                if let MoveState::Frozen { output_end, .. } = &mut record.move_state {
                    *output_end = None;
                }
            });
        }
        self.stages.tenants.existing_mut(circuit, self.name).snapshot_read_to = self.out.cx.storage.head(log);
        let wasm = self.wasm();
        wasm.instance = None;
        wasm.next = committed;
        self.out.append(self.name, &gap_notice(None, reason));
        true
    }

    fn check_module_state_size(&self) -> Result<(), String> {
        let limit = self.out.cx.policy.buffer_limit / 4;
        if self.stages.modules[self.name].instance.as_ref().is_some_and(|instance| instance.saved_bytes() > limit) {
            return Err(format!("its state is more than a quarter of --buffer-limit, {}", format_size(limit)));
        }
        Ok(())
    }

    /// Adds the changes to a stateful module's memory to its snapshot, and frees the input that they cover. Returns how
    /// many bytes that took, or `None` if the module is still restoring its state or has failed.
    pub(crate) fn save_module(&mut self) -> Option<u64> {
        if !self.service().is_stateful_module() {
            return Some(0);
        }
        let circuit = self.stages.tenants.circuits_of(self.name).next()?;
        let log = self.snapshot_log(circuit)?;
        let input = self.input_log();
        let committed = self.service().committed_offset();
        let tenant = self.stages.tenants.existing(circuit, self.name);
        let is_being_sent = self.out.senders.cursors().of_service(tenant.snapshot()).next().is_some();
        let storage = &self.out.cx.storage;
        let head = storage.head(log);
        let wasm = self.stages.modules.get_mut(self.name).expect("the stage is a module");
        let is_restored = tenant.snapshot_read_to >= head && wasm.next.max(storage.base(input)) >= committed;
        let instance = wasm.instance.as_mut().filter(|_| is_restored)?;
        // Once the changes outweigh the state, the whole state replaces them.
        let is_whole = !is_being_sent && storage.bytes(log) > 2 * instance.saved_bytes();
        let pieces = instance.save(is_whole);
        wasm.unsaved_fuel = 0;
        if let Err(reason) = self.check_module_state_size() {
            self.fail(&[circuit], &reason);
            return None;
        }
        for piece in pieces.iter().filter(|piece| !piece.is_empty()) {
            append_piece(self.out.cx, log, MODULE, piece);
        }
        if is_whole {
            self.out.cx.storage.trim(log, head);
        }
        self.out.cx.storage.trim(input, committed);
        self.stages.tenants.existing_mut(circuit, self.name).snapshot_read_to = self.out.cx.storage.head(log);
        Some(pieces.iter().map(|piece| piece.len() as u64).sum())
    }
}
