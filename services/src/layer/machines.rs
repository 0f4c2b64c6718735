//! The stages that run Wasm modules.
//!
//! A module's input waits in a log, and its outputs are committed with how far it has read. Its memory is saved to its
//! image now and then, and only then is its input freed: starting again is loading the image and replaying that input
//! with the output thrown away. A stateless module has no image, and serves any number of circuits at once.

use std::collections::BTreeSet;

use hourglass_model::entry::{Audience, Content, Entry, Gap, GapReason, Item, NoticeEvent, Origin, Run};
use hourglass_model::items::{PackedItem, Packer};
use hourglass_model::time::Time;
use hourglass_model::{CircuitId, FlowId, PayloadKind, ServiceName};
use hourglass_storage::Read;
use hourglass_wasm::{Instance, Limits, Module};

use super::credit::OUTPUT_RETRY;
use super::serve::READ_RETRY;
use super::{Event, ServiceLayer};

/// Keeps a turn to a few milliseconds, unless one item takes longer.
const FUEL_A_TURN: u64 = 2_000_000;
const BYTES_A_TURN: usize = 256 << 10;
/// Saving hashes all of a module's memory, so it is done after input of an eighth of that, or a second's work.
const LEAST_UNSAVED_BYTES: u64 = 64 << 10;
const MOST_UNSAVED_FUEL: u64 = 500_000_000;
const TOPIC: &str = "$wasm";

#[derive(Default)]
pub(super) struct Machine {
    pub(super) module: Option<Module>,
    pub(super) instance: Option<Instance>,
    /// The next position of its input. It is short of what is committed while that is being replayed.
    pub(super) next: u64,
    pub(super) unsaved_fuel: u64,
    /// The circuits whose items a stateless instance has seen.
    audience: Vec<CircuitId>,
    pub(super) meter: Meter,
}

/// Totals that are halved now and then, so that they follow what a module does now.
#[derive(Clone, Copy, Default)]
pub(super) struct Meter {
    pub(super) items: u64,
    pub(super) fuel: u64,
    pub(super) bytes_in: u64,
    pub(super) bytes_out: u64,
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

/// Output that is whole JSON is a JSON item, on one line.
fn kind_of(output: &mut [u8]) -> PayloadKind {
    match std::str::from_utf8(output) {
        Ok(text) if serde_json::from_str::<&serde_json::value::RawValue>(text).is_ok() => {
            output.iter_mut().filter(|byte| matches!(byte, b'\n' | b'\r')).for_each(|byte| *byte = b' ');
            PayloadKind::Json
        }
        Ok(_) => PayloadKind::Text,
        Err(_) => PayloadKind::Bytes,
    }
}

impl ServiceLayer {
    pub(super) fn add_machine(&mut self, name: &ServiceName) {
        self.machines.insert(name.clone(), Machine::default());
        self.machine_timers.ring_by(name, self.now.time);
    }

    pub(super) fn remove_machine(&mut self, name: &ServiceName) {
        if self.machines.remove(name).is_some() {
            self.machine_timers.cancel(name);
            self.forget_unwanted_fetches();
        }
    }

    pub(super) fn awaits_module(&self, name: &ServiceName) -> bool {
        self.machines.get(name).is_some_and(|machine| machine.module.is_none())
    }

    /// Whether a flow may bring a module more.
    pub(super) fn machine_wants(&mut self, name: &ServiceName, flow: FlowId) -> bool {
        let (Some(service), Some(tenant)) = (self.services.get(name), self.tenant(flow.circuit, name)) else {
            return false;
        };
        let has_way_out = || self.feeds_out_of(flow.circuit, name).next().is_some();
        let is_open = tenant.record.failure.is_none() && (!service.is_shared() || has_way_out());
        let (input, read, window) = (service.record.input, service.committed().0, self.credit_window());
        is_open && input.is_some_and(|input| self.storage.bytes_from(input, read) < window / 4)
    }

    pub(super) fn run_machines(&mut self) {
        for name in self.machine_timers.take_due(self.now.time) {
            let again = self.run_machine(&name);
            self.machine_timers.ring_by(&name, again.unwrap_or(Time::NEVER));
        }
    }

    fn live_tenants(&self, name: &ServiceName, among: impl Iterator<Item = CircuitId>) -> Vec<CircuitId> {
        among.filter(|circuit| self.tenant(*circuit, name).is_some_and(|it| it.record.failure.is_none())).collect()
    }

    /// Gives when to go on, unless that is when there is more input.
    fn run_machine(&mut self, name: &ServiceName) -> Option<Time> {
        let (now, service) = (self.now.time, self.services.get(name)?);
        let (input, committed, is_shared) = (service.record.input?, service.committed().0, service.is_shared());
        let first = *self.live_tenants(name, service.tenants.iter().copied()).first()?;
        if self.awaits_module(name) {
            return self.find_module(name);
        }
        if !is_shared {
            if self.machines.get(name)?.instance.is_none() {
                self.start_machine(name, &[first])?;
            }
            if let Some(again) = self.read_image(first, name) {
                return Some(again);
            }
        }
        let from = self.machines.get(name)?.next.max(self.storage.base(input));
        if from >= self.storage.synced_head(input) {
            return None;
        }
        // One slow consumer of a shared module must not stop it for the others, short of the buffer's limit.
        let has_room =
            |layer: &mut Self| layer.has_room_for_output(name) || (is_shared && layer.make_room_for(name, 0).is_ok());
        if from >= committed && (self.storage.is_failing() || !has_room(self)) {
            return Some(now + OUTPUT_RETRY);
        }
        let (mut reached, mut budget) = (from, FUEL_A_TURN);
        let unreadable = match self.storage.read(input, from, BYTES_A_TURN) {
            Ok(Read::Frames(frames)) => frames.iter().find_map(|frame| {
                let end = frame.end();
                if reached < frame.first || budget == 0 {
                    return None;
                }
                let Ok(entry) = Entry::from_bytes(&frame.body) else { return Some(end) };
                reached = self.work_through(name, entry, frame.first, reached, &mut budget);
                None
            }),
            Ok(Read::Damaged { until } | Read::Freed { until }) => Some(until),
            Ok(Read::End) | Err(_) => return Some(now + READ_RETRY),
        };
        match unreadable {
            Some(_) if reached < committed => return self.start_afresh(first, name, GapReason::Damaged).map(|()| now),
            Some(until) => {
                // Whose items they were is part of what was lost, and so is any gap among them.
                let gap = Gap { lost: None, reason: GapReason::Damaged };
                self.add_output(name, Entry::notice(None, NoticeEvent::Gap(gap)));
                reached = until;
            }
            None => {}
        }
        self.machines.get_mut(name)?.next = reached;
        if reached > committed {
            self.note_commit(name, reached);
            self.receipts.room_was_made();
            self.crowding.note_work(now);
            let unsaved = self.storage.bytes(input) - self.storage.bytes_from(input, reached);
            let worth = LEAST_UNSAVED_BYTES.max(self.memory_of(name) / 8).min(self.policy.buffer_limit / 16);
            let is_due =
                unreadable.is_some() || unsaved >= worth || self.machines.get(name)?.unsaved_fuel >= MOST_UNSAVED_FUEL;
            if is_shared {
                self.storage.trim(input, reached);
            } else if is_due && !self.storage.is_failing() {
                // Saving frees the input, which a full disk gives up at once, before it has the image.
                self.save_machine(name);
            }
        }
        Some(now)
    }

    /// If it cannot be started, it fails these circuits.
    pub(super) fn start_machine(&mut self, name: &ServiceName, circuits: &[CircuitId]) -> Option<()> {
        let (hosting, config) = (&self.policy.hosting, &self.services.get(name)?.record.module.as_ref()?.config);
        let limits = Limits {
            memory_bytes: hosting.wasm_memory,
            fuel: hosting.wasm_fuel,
            item_bytes: self.policy.max_item_bytes,
        };
        let machine = self.machines.get_mut(name)?;
        machine.instance = None;
        match Instance::start(machine.module.as_ref()?, config, limits) {
            Ok(instance) => (machine.instance, machine.audience) = (Some(instance), circuits.to_vec()),
            Err(why) => {
                self.fail_stage(name, circuits, &format!("it could not start: {why}"));
                return None;
            }
        }
        self.crowding.note_work(self.now.time);
        Some(())
    }

    /// Gives the module the entry's items from the position `from` on, while there is `budget`. Gives where it got to.
    fn work_through(&mut self, name: &ServiceName, entry: Entry, first: u64, from: u64, budget: &mut u64) -> u64 {
        let Some(service) = self.services.get(name) else { return from };
        let (end, committed, is_shared) = (first + u64::from(entry.span()), service.committed().0, service.is_shared());
        let Some(Audience { circuits, input }) = entry.audience else { return end };
        let circuits = self.live_tenants(name, circuits.into_iter());
        let audience = is_shared.then(|| Audience { circuits: circuits.clone(), input: 0 });
        let run = match entry.content {
            _ if circuits.is_empty() => return if is_shared { end } else { from },
            Content::Run(run) => run,
            notice => {
                if from >= committed {
                    self.add_output(name, Entry { audience, content: notice });
                }
                return end;
            }
        };
        // A module that broke its promise could otherwise tell one circuit of another's items.
        let is_among = |seen_by: &[CircuitId]| {
            seen_by == circuits || BTreeSet::from_iter(&circuits).is_subset(&BTreeSet::from_iter(seen_by))
        };
        let is_fit = |it: &Machine| it.instance.is_some() && is_among(&it.audience);
        if is_shared && !self.machines.get(name).is_some_and(is_fit) {
            *budget = budget.saturating_sub(FUEL_A_TURN / 16);
            if self.start_machine(name, &circuits).is_none() {
                return end;
            }
        }
        let Some(Machine { instance: Some(instance), meter, unsaved_fuel, audience: seen_by, .. }) =
            self.machines.get_mut(name)
        else {
            return from;
        };
        seen_by.clone_from(&circuits);
        let producer = run.origin.as_ref().map(|origin| origin.producer.to_string()).unwrap_or_default();
        let (mut reached, mut outputs, mut failure) = (from, Vec::new(), None);
        for item in run.items().skip((from - first) as usize) {
            let given =
                hourglass_wasm::Item { input, producer: &producer, time: item.time.as_micros(), payload: item.payload };
            let Ok((emitted, fuel)) = instance.consume(given).map_err(|why| failure = Some((item.seq, why))) else {
                break;
            };
            let bytes: usize = emitted.iter().map(Vec::len).sum();
            meter.add(fuel, item.payload.len(), bytes);
            (*budget, *unsaved_fuel) = (budget.saturating_sub(fuel + bytes as u64), unsaved_fuel.saturating_add(fuel));
            outputs.extend(emitted.into_iter().filter(|_| reached >= committed).map(|output| (item, output)));
            reached += 1;
            if *budget == 0 {
                break;
            }
        }
        self.add_items(name, &run, audience, outputs);
        let Some((seq, why)) = failure else { return reached };
        self.fail_stage(name, &circuits, &format!("at item {seq} of `{producer}` {why}"));
        if is_shared { end } else { reached }
    }

    /// What a stateless module gives stands for the item that it came from, so it is the same wherever it runs.
    fn add_items(
        &mut self,
        name: &ServiceName,
        source: &Run,
        audience: Option<Audience>,
        outputs: Vec<(Item<'_>, Vec<u8>)>,
    ) {
        let (Some(service), Ok(topic)) = (self.services.get_mut(name), TOPIC.parse()) else { return };
        let mut template = source.clone();
        if !service.is_shared() {
            template.origin = Some(Origin { producer: service.signature(&self.me), topic });
            (template.epoch, template.marks) = (self.storage.next_epoch(service.record.log), None);
        }
        let mut runs: Vec<(u64, u64, Packer)> = Vec::new();
        for (item, mut output) in outputs {
            service.progress.numbered += 1;
            let seq = if service.is_shared() { item.seq } else { service.progress.numbered };
            if runs.last().is_none_or(|(_, next, packer)| seq < *next || !packer.has_room_for(&output)) {
                runs.push((seq, seq, Packer::default()));
            }
            let Some((_, next, packer)) = runs.last_mut() else { continue };
            let time = Some(item.time).filter(|time| (*time, item.time_suspect) != (source.accepted, source.suspect));
            let (kind, suspect) = (kind_of(&mut output), time.is_some() && item.time_suspect);
            let payload = if kind == PayloadKind::Json { output.trim_ascii() } else { &output };
            packer.push(PackedItem { skipped: seq - *next, kind, time, suspect, payload });
            *next = seq.saturating_add(1);
        }
        for (first_seq, items) in runs.into_iter().filter_map(|(first, _, packer)| Some((first, packer.finish()?))) {
            let content = Content::Run(Run { first_seq, items, ..template.clone() });
            self.add_output(name, Entry { audience: audience.clone(), content });
        }
    }

    pub(super) fn add_output(&mut self, name: &ServiceName, entry: Entry) {
        let Some(log) = self.services.get(name).map(|service| service.record.log) else { return };
        self.rouse_audience(name, entry.audience.as_ref());
        self.append(log, &entry);
        if entry.run().is_some() { self.note_growth(name) } else { self.note_notice(name) }
    }

    /// The stage takes no more for these circuits, so what they have not had stays owed to them where it is.
    pub(super) fn fail_stage(&mut self, name: &ServiceName, circuits: &[CircuitId], why: &str) {
        let reason = format!("the Wasm module on `{}` has stopped: {why}", self.me);
        self.machines.entry(name.clone()).and_modify(|machine| machine.instance = None);
        for circuit in circuits.iter().copied() {
            tracing::warn!(%circuit, why, "an operator has failed");
            let is_arriving = self.tenant(circuit, name).is_some_and(|tenant| tenant.is_arriving());
            let failure = if is_arriving { why.to_owned() } else { reason.clone() };
            self.change_tenancy(circuit, name, |tenancy| tenancy.failure = Some(failure));
            self.events.push_back(Event::StagesChanged(circuit));
            if !is_arriving {
                self.add_output(name, Entry::notice(None, NoticeEvent::Failed(reason.clone())).only_for(circuit));
            }
        }
    }
}
