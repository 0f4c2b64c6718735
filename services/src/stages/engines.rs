//! The query engines that run here, and keeping their state through a crash.
//!
//! On disk an engine is a snapshot and the inputs since. An input is written in the same commit as the cursor that covers
//! it and the rows that it gave. So starting again is replaying those inputs with their output thrown away.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use hourglass_model::ServiceName;
use hourglass_model::codec::{self, Corrupt};
use hourglass_model::entry::{Gap, GapReason, Notice, NoticeEvent};
use hourglass_model::operator::{Emission, Engine, Input, StepContext, Watermark};
use hourglass_model::time::Time;
use hourglass_model::timers::Timers;
use hourglass_storage::{LogId, Storage, Table};

use super::archives::Archives;
use super::emissions;
use crate::catalog::Service;
use crate::context::Context;
use crate::outputs::ServiceWriter;

/// A snapshot is taken once the inputs since the last one outweigh both that snapshot and this.
const LEAST_INPUT_BYTES: usize = 32 << 10;
/// The counts in warnings change with every partial result, and a manager needs only the gist.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);
/// Reading or releasing this many bytes of an archive counts as one byte of input.
const ARCHIVE_BYTES_PER_INPUT_BYTE: u64 = 4;
/// With less than this free on the disk, or a quarter of the buffer limit, queries give up what only revisions need.
const SPARE_DISK: u64 = 64 << 20;
/// A sort on disk waits while this much has yet to go to the journal.
const MAX_OPEN_BYTES: u64 = 8 << 20;

pub(crate) struct Engines {
    running: BTreeMap<ServiceName, Running>,
    timers: Timers<ServiceName>,
    archives: Archives,
}

struct Running {
    engine: Box<dyn Engine>,
    /// Its receiver was sent a gap, or may have been just before a crash or a move.
    must_resend: bool,
    /// The archive's records before this id are in the snapshot of the present move.
    copied_to: u64,
    /// A replay could not read the archive, and the circuit has yet to get a gap.
    owes_gap: bool,
    snapshot_bytes: usize,
    /// The number and the weight of the inputs that are stored after the snapshot.
    inputs: u64,
    input_bytes: usize,
    /// The warnings that the manager was last told of, and when to look at them again.
    warnings: Vec<String>,
    check_warnings_at: Option<Time>,
}

fn input_key(name: &ServiceName, number: Option<u64>) -> Vec<u8> {
    name.as_str().bytes().chain([0]).chain(number.into_iter().flat_map(u64::to_be_bytes)).collect()
}

impl Running {
    fn delete_inputs(&mut self, storage: &mut Storage, name: &ServiceName) {
        for number in 0..self.inputs {
            Table::EngineInput.delete(storage, input_key(name, Some(number)));
        }
        self.inputs = 0;
        self.input_bytes = 0;
    }
}

impl Engines {
    pub(super) fn load(storage: &Storage) -> Result<Engines, Corrupt> {
        Ok(Engines { running: BTreeMap::new(), timers: Timers::default(), archives: Archives::load(storage)? })
    }

    /// Starts an engine from whatever is stored for it. It replaces one that is running under that name.
    pub(super) fn start(&mut self, cx: &mut Context, name: &ServiceName, program: &[u8]) -> Result<(), Corrupt> {
        let snapshot: Option<Bytes> = Table::EngineState.get(&cx.storage, name.as_str())?;
        let mut running = Running {
            engine: (cx.policy.operator_factory.engine)(program, snapshot.as_deref()),
            must_resend: true,
            copied_to: 0,
            owes_gap: false,
            snapshot_bytes: snapshot.map_or(0, |snapshot| snapshot.len()),
            inputs: 0,
            input_bytes: 0,
            warnings: Vec::new(),
            check_warnings_at: None,
        };
        for (_, bytes) in Table::EngineInput.bytes_under(&cx.storage, &input_key(name, None)) {
            let (moment, input) = codec::decode(&bytes)?;
            let mut archive = self.archives.open(&mut cx.storage, name, moment);
            running.engine.step(moment, &input, &mut archive, &mut Vec::new());
            let usage = archive.close();
            running.owes_gap |= usage.has_lost_record;
            running.inputs += 1;
            running.input_bytes += bytes.len() + (usage.bytes / ARCHIVE_BYTES_PER_INPUT_BYTE) as usize;
        }
        self.running.insert(name.clone(), running);
        self.schedule(name, cx.now.time);
        Ok(())
    }

    /// Stops the engine of that name, if there is one, and deletes its state.
    pub(super) fn remove(&mut self, cx: &mut Context, name: &ServiceName) {
        if let Some(mut running) = self.running.remove(name) {
            running.delete_inputs(&mut cx.storage, name);
            Table::EngineState.delete(&mut cx.storage, name.as_str());
            self.timers.cancel(name);
            self.archives.remove(&mut cx.storage, name);
        }
    }

    pub(crate) fn get(&self, name: &ServiceName) -> Option<&dyn Engine> {
        self.running.get(name).map(|running| &*running.engine)
    }

    pub(super) fn names(&self) -> impl ExactSizeIterator<Item = &ServiceName> {
        self.running.keys()
    }

    /// Whether the service is an engine that has more rows to give without more input.
    pub(crate) fn is_busy(&self, name: &ServiceName) -> bool {
        self.get(name).is_some_and(|engine| engine.is_busy())
    }

    pub(crate) fn takes_input(&self, name: &ServiceName) -> bool {
        self.get(name).is_none_or(|engine| engine.takes_input())
    }

    pub(crate) fn watermark(&self, cx: &Context, service: &Service) -> Option<Watermark> {
        self.get(service.name())?.horizon(self.moment(cx, service))
    }

    /// A busy engine may be sorting its archive, which must not outrun the disk or fill it.
    pub(crate) fn has_room_to_sort(&self, cx: &mut Context, name: &ServiceName) -> bool {
        let may_sort = self.is_busy(name) && self.archives.next_id(&cx.storage, name) > 0;
        !may_sort || (cx.storage.open_bytes() < MAX_OPEN_BYTES && !cx.storage.lacks_space_for(0))
    }

    pub(crate) fn archive_bytes(&self) -> u64 {
        self.archives.bytes()
    }

    pub(crate) fn is_archive(&self, log: LogId) -> bool {
        self.archives.owns(log)
    }

    fn moment(&self, cx: &Context, service: &Service) -> StepContext {
        StepContext {
            time: service.running_time(cx.now.time),
            wall: cx.network_wall(),
            memory: cx.policy.max_query_bytes,
            grace: cx.policy.grace,
            disk: cx.policy.max_query_disk,
            is_disk_short: false,
            retain: cx.policy.retain,
            next_record: self.archives.next_id(&cx.storage, service.name()),
        }
    }

    /// Gives an input to the engine of that name, if there is one, and appends its output. Returns whether its state changed.
    pub(super) fn step(&mut self, out: &mut ServiceWriter<'_>, name: &ServiceName, input: &Input) -> bool {
        let Some(running) = self.running.get_mut(name) else { return false };
        if matches!(input, Input::Tick) && running.must_resend {
            running.must_resend = false;
            let has_resent = self.step(out, name, &Input::Resend);
            return self.step(out, name, input) || has_resent;
        }
        let cx = &mut *out.cx;
        let is_disk_short =
            self.archives.bytes() > 0 && cx.storage.lacks_space_for(SPARE_DISK.min(cx.policy.buffer_limit / 4));
        let moment = StepContext { is_disk_short, ..self.moment(cx, &out.catalog[name]) };
        let running = self.running.get_mut(name).expect("it has just been found");
        let mut output = Vec::new();
        let mut archive = self.archives.open(&mut cx.storage, name, moment);
        let has_changed = running.engine.step(moment, input, &mut archive, &mut output);
        let usage = archive.close();
        let is_damaged = running.owes_gap || usage.has_lost_record;
        if is_damaged {
            running.owes_gap = false;
            let event = NoticeEvent::Gap(Gap::new(None, GapReason::Damaged));
            output.insert(0, Emission::Notice(Notice { producer: None, event }));
        }
        if has_changed || is_damaged {
            let bytes = codec::encode(&(moment, input));
            running.input_bytes += bytes.len() + (usage.bytes / ARCHIVE_BYTES_PER_INPUT_BYTE) as usize;
            if running.input_bytes <= running.snapshot_bytes.max(LEAST_INPUT_BYTES) && !is_damaged {
                Table::EngineInput.put_bytes(&mut cx.storage, input_key(name, Some(running.inputs)), bytes);
                running.inputs += 1;
            } else {
                let snapshot = Bytes::from(running.engine.snapshot());
                running.delete_inputs(&mut cx.storage, name);
                running.snapshot_bytes = snapshot.len();
                Table::EngineState.put(&mut cx.storage, name.as_str(), &snapshot);
                self.archives.keep_only(&mut cx.storage, name, running.engine.archived());
            }
            running.check_warnings_at.get_or_insert(cx.now.time + WARNING_INTERVAL);
            cx.note_room_freed();
        }
        // The engine's deadline is in its own running time.
        let tick_at = Some(running.engine.deadline(moment)).filter(|at| *at != Time::NEVER);
        let tick_at = tick_at.map_or(Time::NEVER, |at| cx.now.time + at.since(moment.time));
        self.timers.schedule_by(name, tick_at.min(running.check_warnings_at.unwrap_or(Time::NEVER)));
        emissions::append(out, name, output);
        has_changed || is_damaged
    }

    /// Returns true if it is time to look at the engine's warnings, and they differ from those last reported.
    pub(super) fn take_warning_change(&mut self, name: &ServiceName, now: Time) -> bool {
        let Some(running) = self.running.get_mut(name) else { return false };
        if running.check_warnings_at.take_if(|at| *at <= now).is_none() {
            return false;
        }
        let warnings = running.engine.warnings();
        let has_changed = warnings != running.warnings;
        running.warnings = warnings;
        has_changed
    }

    /// If the service is an engine, it sends its state again at its next tick.
    pub(super) fn note_gap_sent(&mut self, name: &ServiceName, now: Time) {
        if let Some(running) = self.running.get_mut(name) {
            running.must_resend = true;
            self.schedule(name, now);
        }
    }

    pub(super) fn schedule(&mut self, name: &ServiceName, at: Time) {
        self.timers.schedule_by(name, at);
    }

    pub(super) fn take_due(&mut self, now: Time) -> Vec<ServiceName> {
        self.timers.take_due(now)
    }

    pub(super) fn deadline(&self) -> Time {
        self.timers.deadline()
    }

    /// The archive's records before this id are in the snapshot of the present move.
    pub(super) fn copied_to(&self, name: &ServiceName) -> u64 {
        self.running.get(name).map_or(0, |running| running.copied_to)
    }

    pub(super) fn restart_copy(&mut self, name: &ServiceName) {
        self.running.entry(name.clone()).and_modify(|running| running.copied_to = 0);
    }

    /// Passes the archive's next records to `copy`, until they come to `bytes`. Returns whether they did.
    pub(super) fn copy_archive(
        &mut self,
        cx: &mut Context,
        name: &ServiceName,
        bytes: u64,
        mut copy: impl FnMut(&mut Context, u64, &[u8]),
    ) -> bool {
        let Some(running) = self.running.get_mut(name) else { return false };
        let mut ids = running.engine.archived();
        ids.retain(|id| *id >= running.copied_to);
        ids.sort_unstable();
        let mut copied = 0;
        for id in ids {
            // A record that is lost here is copied as empty, which the new host reads as lost too.
            let record = self.archives.get(&mut cx.storage, name, id).unwrap_or_default();
            copy(cx, id, &record);
            running.copied_to = id + 1;
            copied += record.len() as u64;
            if copied >= bytes {
                return true;
            }
        }
        false
    }

    /// Adds a record that has come from the engine's last host.
    pub(super) fn restore_record(&mut self, cx: &mut Context, name: &ServiceName, id: u64, record: &[u8]) {
        self.archives.put(&mut cx.storage, name, id, Bytes::copy_from_slice(record));
    }

    /// Starts the engine again from the state that has come from its last host.
    pub(super) fn restore(
        &mut self,
        cx: &mut Context,
        name: &ServiceName,
        program: &[u8],
        state: Vec<u8>,
    ) -> Result<(), Corrupt> {
        Table::EngineState.put(&mut cx.storage, name.as_str(), &Bytes::from(state));
        self.start(cx, name, program)
    }
}
