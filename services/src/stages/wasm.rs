//! The stages that run Wasm modules.
//!
//! A module's input waits in a log, and its outputs are committed together with how far it has read. Its memory is saved
//! to its snapshot now and then, and only then is that input freed. So starting again is loading the snapshot, and
//! replaying the input with the output thrown away. A stateless module has no snapshot, and serves any number of circuits.

use std::collections::BTreeSet;

use hourglass_model::entry::{Content, Entry, GapReason, Item, NoticeEvent, Origin, Recipients, Run};
use hourglass_model::items::{PackedItem, Packer};
use hourglass_model::time::Time;
use hourglass_model::{CircuitId, PayloadKind, ServiceName};
use hourglass_storage::{LogId, Read};
use hourglass_wasm::{Instance, Limits, Module};

use super::{Stage, Stages};
use crate::catalog::Service;
use crate::context::{Event, READ_RETRY};
use crate::flow::gap_notice;

/// Keeps a turn to a few milliseconds, unless one item takes longer.
const FUEL_PER_TURN: u64 = 2_000_000;
const BYTES_PER_TURN: usize = 256 << 10;
/// Saving hashes all of a module's memory. So it waits for input of an eighth of that size, or for a second's work.
const LEAST_UNSAVED_BYTES: u64 = 64 << 10;
const MOST_UNSAVED_FUEL: u64 = 500_000_000;
const OUTPUT_TOPIC: &str = "$wasm";

pub(super) struct WasmStage {
    hash: String,
    code: Option<Module>,
    pub(super) instance: Option<Instance>,
    /// The next position of its input. It lies before the committed offset while input is being replayed.
    pub(super) next: u64,
    pub(super) unsaved_fuel: u64,
    /// The circuits whose items the present instance has seen.
    seen_circuits: Vec<CircuitId>,
    meter: Meter,
}

/// Totals that are halved now and then, so that they follow what a module has been doing recently.
#[derive(Clone, Copy, Default)]
struct Meter {
    items: u64,
    fuel: u64,
    bytes_in: u64,
    bytes_out: u64,
}

impl Meter {
    fn add(&mut self, fuel: u64, bytes_in: usize, bytes_out: usize) {
        let shift = u32::from(self.items >= 10_000);
        *self = Meter {
            items: (self.items >> shift) + 1,
            fuel: (self.fuel >> shift).saturating_add(fuel),
            bytes_in: (self.bytes_in >> shift) + bytes_in as u64,
            bytes_out: (self.bytes_out >> shift) + bytes_out as u64,
        };
    }
}

impl WasmStage {
    pub(super) fn new(hash: String) -> WasmStage {
        WasmStage {
            hash,
            code: None,
            instance: None,
            next: 0,
            unsaved_fuel: 0,
            seen_circuits: Vec::new(),
            meter: Meter::default(),
        }
    }

    pub(super) fn hash(&self) -> &str {
        &self.hash
    }

    pub(super) fn code(&self) -> Option<&Module> {
        self.code.as_ref()
    }

    pub(super) fn memory_bytes(&self) -> u64 {
        self.instance.as_ref().map_or(0, Instance::memory_bytes)
    }

    /// Its bytes out for each byte in, and its fuel for each item. `None` until it has had an item.
    pub(super) fn work_rates(&self) -> Option<(f32, u64)> {
        let Meter { items, fuel, bytes_in, bytes_out } = self.meter;
        Some((bytes_out as f32 / bytes_in.max(1) as f32, fuel.checked_div(items)?))
    }
}

/// What a module that is due can do in this turn.
#[derive(Debug, PartialEq)]
pub(crate) enum Readiness {
    /// Nothing until this time, or until it is woken.
    Later(Time),
    /// Its code has just been loaded, so these circuits' flows can be opened.
    CodeLoaded(Vec<CircuitId>),
    /// It has input to replay, which gives no output.
    Replay,
    /// It has new input, and needs room for the output.
    NewInput,
}

fn live_tenants(stages: &Stages, name: &ServiceName, among: impl Iterator<Item = CircuitId>) -> Vec<CircuitId> {
    among.filter(|circuit| stages.tenants.get(*circuit, name).is_some_and(|it| it.failure().is_none())).collect()
}

impl Stage<'_> {
    pub(super) fn service(&self) -> &Service {
        &self.out.catalog[self.name]
    }

    pub(super) fn input_log(&self) -> LogId {
        self.service().input().expect("a module has an input log")
    }

    pub(super) fn wasm(&mut self) -> &mut WasmStage {
        self.stages.modules.get_mut(self.name).expect("the stage is a module")
    }

    fn first_live_tenant(&self) -> Option<CircuitId> {
        live_tenants(self.stages, self.name, self.stages.tenants.circuits_of(self.name)).first().copied()
    }

    fn next_input(&self) -> u64 {
        self.stages.modules[self.name].next.max(self.out.cx.storage.base(self.input_log()))
    }

    /// Takes the next step towards running the module: gets its code, starts it, or reads some of its snapshot.
    pub(crate) fn prepare_module(&mut self) -> Readiness {
        let Some(circuit) = self.first_live_tenant().filter(|_| self.stages.is_module(self.name)) else {
            return Readiness::Later(Time::NEVER);
        };
        if self.wasm().code.is_none() {
            return self.load_code();
        }
        if !self.service().is_shared() {
            if self.wasm().instance.is_none() && !self.start_instance(&[circuit]) {
                return Readiness::Later(Time::NEVER);
            }
            if let Some(again) = self.read_snapshot(circuit) {
                return Readiness::Later(again);
            }
        }
        match self.next_input() {
            next if next >= self.out.cx.storage.synced_head(self.input_log()) => Readiness::Later(Time::NEVER),
            next if next < self.service().committed_offset() => Readiness::Replay,
            _ => Readiness::NewInput,
        }
    }

    fn load_code(&mut self) -> Readiness {
        let spec = self.service().module().expect("the stage is a module").clone();
        let circuits = Vec::from_iter(self.stages.tenants.circuits_of(self.name));
        match self.stages.find_code(&self.out.cx.storage, &spec.hash) {
            None => return Readiness::Later(self.stages.fetch_code(self.out.cx, &spec.hash)),
            Some(Ok(code)) if code.is_stateless() == spec.is_stateless => {
                self.wasm().code = Some(code);
                return Readiness::CodeLoaded(circuits);
            }
            Some(Ok(_)) => self.fail(&circuits, "it is not the module that was asked for"),
            Some(Err(reason)) => self.fail(&circuits, &reason),
        }
        Readiness::Later(self.out.cx.now.time)
    }

    /// Gives a prepared module a turn's worth of its input. Returns when to go on, and its input offset if that has risen.
    pub(crate) fn run_module(&mut self) -> (Time, Option<u64>) {
        let now = self.out.cx.now.time;
        let input = self.input_log();
        let committed = self.service().committed_offset();
        let circuit = self.first_live_tenant();
        let mut reached = self.next_input();
        let mut fuel = FUEL_PER_TURN;
        let mut unreadable_until = None;
        match self.out.cx.storage.read(input, reached, BYTES_PER_TURN) {
            Ok(Read::Frames(frames)) => {
                for frame in frames {
                    if reached < frame.first || fuel == 0 {
                        break;
                    }
                    let Ok(entry) = Entry::from_bytes(&frame.body) else {
                        unreadable_until = Some(frame.end());
                        break;
                    };
                    reached = self.consume_entry(entry, frame.first, reached, &mut fuel);
                }
            }
            Ok(Read::Damaged { until } | Read::Freed { until }) => unreadable_until = Some(until),
            Ok(Read::End) | Err(_) => return (now + READ_RETRY, None),
        }
        if let Some(until) = unreadable_until {
            if reached < committed {
                let has_restarted = circuit.is_some_and(|circuit| self.start_afresh(circuit, GapReason::Damaged));
                return (if has_restarted { now } else { Time::NEVER }, None);
            }
            // The gap is for every circuit, since the record of whose items these were is lost with them.
            self.out.append(self.name, &gap_notice(None, GapReason::Damaged));
            reached = until;
        }
        self.wasm().next = reached;
        if reached <= committed {
            return (now, None);
        }
        self.commit_input(reached, unreadable_until.is_some());
        (now, Some(reached))
    }

    fn commit_input(&mut self, reached: u64, must_save: bool) {
        let input = self.input_log();
        self.out.catalog.existing_mut(self.name).commit_input(self.out.cx, reached);
        self.out.cx.note_room_freed();
        self.stages.load.note_work(self.out.cx.now.time);
        let storage = &mut self.out.cx.storage;
        let unsaved_bytes = storage.bytes(input) - storage.bytes_from(input, reached);
        let worth_saving =
            LEAST_UNSAVED_BYTES.max(self.wasm().memory_bytes() / 8).min(self.out.cx.policy.buffer_limit / 16);
        let is_save_due = must_save || unsaved_bytes >= worth_saving || self.wasm().unsaved_fuel >= MOST_UNSAVED_FUEL;
        if self.service().is_shared() {
            self.out.cx.storage.trim(input, reached);
        } else if is_save_due && !self.out.cx.storage.is_failing() {
            // Saving frees the input. A failing disk would give that up at once, before it had the snapshot.
            self.save_module();
        }
    }

    /// Replaces the module's instance with a new one. If that cannot start, these circuits fail and it returns false.
    pub(super) fn start_instance(&mut self, circuits: &[CircuitId]) -> bool {
        let policy = &self.out.cx.policy;
        let limits = Limits {
            memory_bytes: policy.hosting.wasm_memory,
            fuel: policy.hosting.wasm_fuel,
            item_bytes: policy.max_item_bytes,
        };
        let config = &self.out.catalog[self.name].module().expect("the stage is a module").config;
        let wasm = self.stages.modules.get_mut(self.name).expect("the stage is a module");
        // The old instance goes first, so that both are never in memory.
        wasm.instance = None;
        let Some(code) = &wasm.code else { return false };
        match Instance::start(code, config, limits) {
            Ok(instance) => {
                wasm.instance = Some(instance);
                wasm.seen_circuits = circuits.to_vec();
                self.stages.load.note_work(self.out.cx.now.time);
                true
            }
            Err(reason) => {
                self.fail(circuits, &format!("it could not start: {reason}"));
                false
            }
        }
    }

    /// Gives the module an entry that begins at the position `first`, from the position `from` on, while there is `fuel`.
    /// Returns the position that it got to.
    fn consume_entry(&mut self, entry: Entry, first: u64, from: u64, fuel: &mut u64) -> u64 {
        let end = first + u64::from(entry.span());
        let committed = self.service().committed_offset();
        let is_shared = self.service().is_shared();
        let Some(Recipients { circuits, input }) = entry.recipients else { return end };
        let circuits = live_tenants(self.stages, self.name, circuits.into_iter());
        if circuits.is_empty() {
            return if is_shared { end } else { from };
        }
        let recipients = is_shared.then(|| Recipients { circuits: circuits.clone(), input: 0 });
        let Content::Run(run) = entry.content else {
            if from >= committed {
                self.out.append(self.name, &Entry { recipients, content: entry.content });
            }
            return end;
        };
        if is_shared && !self.may_reuse_instance(&circuits) {
            *fuel = fuel.saturating_sub(FUEL_PER_TURN / 16);
            if !self.start_instance(&circuits) {
                return end;
            }
        }
        let WasmStage { instance: Some(instance), meter, unsaved_fuel, seen_circuits, .. } = self.wasm() else {
            return from;
        };
        seen_circuits.clone_from(&circuits);
        let producer = run.origin.as_ref().map(|origin| origin.producer.to_string()).unwrap_or_default();
        let mut reached = from;
        let mut outputs = Vec::new();
        let mut failure = None;
        for item in run.items().skip((from - first) as usize) {
            let given =
                hourglass_wasm::Item { input, producer: &producer, time: item.time.as_micros(), payload: item.payload };
            let (emitted, used) = match instance.consume(given) {
                Ok(outcome) => outcome,
                Err(reason) => {
                    failure = Some(format!("at item {} of `{producer}` {reason}", item.seq));
                    break;
                }
            };
            let bytes: usize = emitted.iter().map(Vec::len).sum();
            meter.add(used, item.payload.len(), bytes);
            *fuel = fuel.saturating_sub(used + bytes as u64);
            *unsaved_fuel = unsaved_fuel.saturating_add(used);
            if reached >= committed {
                outputs.extend(emitted.into_iter().map(|output| (item, output)));
            }
            reached += 1;
            if *fuel == 0 {
                break;
            }
        }
        self.append_outputs(&run, recipients, outputs);
        let Some(reason) = failure else { return reached };
        self.fail(&circuits, &reason);
        if is_shared { end } else { reached }
    }

    /// A shared instance may serve only circuits that have had all the items that it has seen. Otherwise a module that
    /// breaks its promise to be stateless could tell one circuit of another's items.
    fn may_reuse_instance(&mut self, circuits: &[CircuitId]) -> bool {
        let wasm = self.wasm();
        let seen = &wasm.seen_circuits;
        wasm.instance.is_some()
            && (seen == circuits || BTreeSet::from_iter(circuits).is_subset(&BTreeSet::from_iter(seen)))
    }

    /// A stateless module's output keeps the identity of the item that it came from, so it is the same wherever the module
    /// runs. Any other module is a producer of its own.
    fn append_outputs(&mut self, source: &Run, recipients: Option<Recipients>, outputs: Vec<(Item<'_>, Vec<u8>)>) {
        let service = self.out.catalog.existing_mut(self.name);
        let is_shared = service.is_shared();
        let mut template = source.clone();
        if !is_shared {
            let topic = OUTPUT_TOPIC.parse().expect("it is a valid topic");
            template.origin = Some(Origin { producer: service.output_endpoint(self.out.cx), topic });
            template.epoch = self.out.cx.storage.next_epoch(service.log());
            template.marks = None;
        }
        let used = service.used_sequence_numbers();
        service.set_used_sequence_numbers(used + outputs.len() as u64);
        // Each run's first sequence number, its next one, and its items.
        let mut runs: Vec<(u64, u64, Packer)> = Vec::new();
        for (number, (item, mut output)) in (used + 1..).zip(outputs) {
            let seq = if is_shared { item.seq } else { number };
            if runs.last().is_none_or(|(_, next, packer)| seq < *next || !packer.has_room_for(&output)) {
                runs.push((seq, seq, Packer::default()));
            }
            let (_, next, packer) = runs.last_mut().expect("one has been added if there was none");
            let time = Some(item.time).filter(|time| (*time, item.time_suspect) != (source.accepted, source.suspect));
            let kind = kind_of(&mut output);
            let payload = if kind == PayloadKind::Json { output.trim_ascii() } else { &output };
            packer.push(PackedItem {
                skipped: seq - *next,
                kind,
                time,
                suspect: time.is_some() && item.time_suspect,
                payload,
            });
            *next = seq.saturating_add(1);
        }
        for (first_seq, _, packer) in runs {
            let run = Run { first_seq, items: packer.finish().expect("each run has an item"), ..template.clone() };
            self.out.append(self.name, &Entry { recipients: recipients.clone(), content: Content::Run(run) });
        }
    }

    /// The stage takes no more for these circuits, so whatever they have not had stays owed to them where it is.
    pub(super) fn fail(&mut self, circuits: &[CircuitId], why: &str) {
        let message = format!("the Wasm module on `{}` has stopped: {why}", self.out.cx.me);
        if let Some(wasm) = self.stages.modules.get_mut(self.name) {
            wasm.instance = None;
        }
        for circuit in circuits.iter().copied() {
            tracing::warn!(%circuit, why, "an operator has failed");
            // A copy that fails as it arrives only calls its move off, and the circuit goes on.
            let is_arriving = self.stages.tenants.existing(circuit, self.name).is_arriving();
            let failure = if is_arriving { why.to_owned() } else { message.clone() };
            self.stages.tenants.update(self.out.cx, circuit, self.name, |record| record.failure = Some(failure));
            self.out.cx.emit(Event::StagesChanged(circuit));
            if !is_arriving {
                self.out
                    .append(self.name, &Entry::notice(None, NoticeEvent::Failed(message.clone())).only_for(circuit));
            }
        }
    }
}

/// Output that is valid JSON becomes a JSON item, on one line.
fn kind_of(output: &mut [u8]) -> PayloadKind {
    match std::str::from_utf8(output) {
        Ok(text) if serde_json::from_str::<&serde_json::value::RawValue>(text).is_ok() => {
            for byte in output.iter_mut().filter(|byte| matches!(byte, b'\n' | b'\r')) {
                *byte = b' ';
            }
            PayloadKind::Json
        }
        Ok(_) => PayloadKind::Text,
        Err(_) => PayloadKind::Bytes,
    }
}
