//! Which flows may send, and how much. Credit is the backpressure from a slow consumer, a slow disk or a full buffer.

use std::time::Duration;

use hourglass_model::{CircuitId, FlowId, ServiceName, WhenFull};
use hourglass_storage::LogId;

use super::{Room, Tier};
use crate::flow::{Buffer, Target};

/// What may wait in memory for the disk. Past this, peers' steps are dropped and asked for again.
const MAX_UNSYNCED_BYTES: u64 = 64 << 20;
/// The credit of a flow whose source has no backlog. Thousands of idle flows may hold this much each.
const IDLE_CREDIT: u64 = 256 << 10;
/// How soon a stage whose output had no room tries again.
pub(crate) const OUTPUT_RETRY: Duration = Duration::from_millis(100);

impl Room<'_> {
    /// How much a sender may have in flight that is not yet synced here. `draining` is how many sources are sending a
    /// backlog, or zero if this one is not. Those share half of what may wait for the disk.
    pub(crate) fn credit_among(&mut self, draining: usize) -> u64 {
        let window = self.cx.policy.credit_window();
        let share = (MAX_UNSYNCED_BYTES / 2).checked_div(draining as u64).unwrap_or(0).min(window);
        if share > IDLE_CREDIT && !self.cx.storage.lacks_space_for(share) { share } else { IDLE_CREDIT.min(window) }
    }

    /// Whether little of what a service has given is still owed to anybody.
    pub(super) fn is_drained(&mut self, name: &ServiceName) -> bool {
        let service = &self.catalog[name];
        let log = service.log();
        let first_owed = self.first_owed(service, Tier::Delivered);
        self.cx.storage.bytes_from(log, first_owed) < self.cx.policy.credit_window()
            && (self.free_delivered_for(log, 0) || self.used_bytes() < self.cx.policy.overdraft_limit())
    }

    /// Whether a query engine or a Wasm module may give more. Output that nobody is taking must not fill the buffer.
    pub(crate) fn has_room_for_output(&mut self, name: &ServiceName) -> bool {
        // A timer may outlive its stage.
        let Some(log) = self.catalog.get(name).map(|service| service.log()) else { return true };
        if self.is_drained(name) {
            return true;
        }
        let own = self.cx.storage.bytes(log);
        own == 0 || (own < self.cx.policy.buffer_limit / 4 && self.make_room_for(name, 0).is_ok())
    }

    /// Whether to give a flow more credit. Making room for a stage may drop relays.
    pub(crate) fn has_room_to_receive(&mut self, flow: FlowId) -> bool {
        let Some(receiver) = self.receivers.get(flow) else { return false };
        let Some(log) = receiver.log(self.catalog, self.inboxes) else { return false };
        let own = self.cx.storage.bytes(log);
        let target = receiver.target().cloned();
        let awaits_set_up = receiver.is_sink() && !receiver.is_running();
        if awaits_set_up || self.receivers.is_closed_for_flush(flow) || !self.has_disk_for(receiver.wanted_room()) {
            return false;
        }
        match target {
            Some(Target::Engine { service, .. }) => {
                let engines = self.stages.engines();
                !engines.is_busy(&service) && engines.takes_input(&service) && self.has_room_for_output(&service)
            }
            Some(Target::Stage(service) | Target::Snapshot(service)) => {
                self.make_room_for(&service, 0).is_ok() || own == 0
            }
            Some(Target::Operator { service, .. }) if self.is_output_at_own_limit(flow.circuit, &service) => false,
            Some(Target::Operator { service, .. }) if self.stages.is_module(&service) => {
                self.module_wants_input(flow.circuit, &service, log)
            }
            // After a wipe the circuit's flow out of the operator is gone too, and outputs that no flow is owed would expire.
            Some(Target::Operator { service, .. }) if !self.has_flow_out_of(flow.circuit, &service) => false,
            Some(Target::Operator { .. } | Target::Consumer) | None => {
                !self.awaits_reader(flow) && self.has_room_in_queue(flow, log, own)
            }
        }
    }

    fn has_flow_out_of(&self, circuit: CircuitId, name: &ServiceName) -> bool {
        self.senders.cursors().of_circuit_in(circuit, name).next().is_some()
    }

    fn module_wants_input(&mut self, circuit: CircuitId, name: &ServiceName, input: LogId) -> bool {
        let service = &self.catalog[name];
        let is_live = self.stages.tenants().get(circuit, name).is_some_and(|tenant| tenant.failure().is_none());
        is_live
            && (!service.is_shared() || self.has_flow_out_of(circuit, name))
            && self.cx.storage.bytes_from(input, service.committed_offset()) < self.cx.policy.credit_window() / 4
    }

    /// For the log of a consumer, of an application's operator or of a relay, which holds `own` bytes.
    fn has_room_in_queue(&mut self, flow: FlowId, log: LogId, own: u64) -> bool {
        let receiver = &self.receivers[flow];
        let is_buffered = receiver.spec().is_buffered();
        let is_local = receiver.spec().source.provider == self.cx.me;
        let is_relay = !receiver.is_sink();
        let is_consumer = receiver.target() == Some(&Target::Consumer);
        let window = self.cx.policy.credit_window();
        let limit = self.cx.policy.buffer_limit;

        // A reader that keeps up is always served. Otherwise a full provider could never drain.
        let always_served = if self.used_bytes() < limit { window } else { window.min(IDLE_CREDIT) };
        let done = if is_consumer { self.inboxes.may_have_acknowledged(flow.circuit) } else { 0 };
        if own < always_served
            || (done > self.cx.storage.base(log) && self.cx.storage.bytes_from(log, done) < always_served)
        {
            return true;
        }
        // Lines that nobody reads must not crowd out what was promised room, or the newest items.
        if (!is_buffered && own > limit / 8) || (self.cx.policy.when_full == WhenFull::DropOldest && own > limit / 2) {
            return false;
        }
        if is_relay && !self.has_room_to_relay() {
            return false;
        }
        let has_searched = self.budget.nothing_spare_at == Some(self.cx.now.time);
        if self.is_within_share(log, window) || (!has_searched && self.free_delivered_for(log, window)) {
            return true;
        }
        self.budget.nothing_spare_at = Some(self.cx.now.time);
        // A local flow only moves its items, since the producer's copy can go once they have arrived.
        is_local && own < limit && self.used_bytes() < limit.saturating_add(4 * window)
    }

    /// Whether a circuit's `buffer` after an operator is full. The operator may serve other circuits too, so it is this
    /// circuit's input that waits.
    fn is_output_at_own_limit(&mut self, circuit: CircuitId, operator: &ServiceName) -> bool {
        let log = self.catalog[operator].log();
        self.senders.cursors().of_circuit_in(circuit, operator).any(|cursor| {
            match (cursor.spec().buffer, cursor.owed_from(cursor.held())) {
                (Some(Buffer { limit: Some(limit), when_full }), Some(from)) => {
                    when_full.unwrap_or(self.cx.policy.when_full) == WhenFull::Refuse
                        && self.cx.storage.bytes_from(log, from) >= limit
                }
                _ => false,
            }
        })
    }

    /// Whether the flow copies a store's items to a consumer that has yet to read what was copied before.
    pub(crate) fn awaits_reader(&mut self, flow: FlowId) -> bool {
        self.receivers.get(flow).is_some_and(|receiver| receiver.spec().ends_in_store && receiver.is_sink())
            && self.inboxes.is_reader_behind(self.cx, flow.circuit)
    }

    /// Relays get half of the buffer. Their sources can keep the rest, and this core's own producers have no other place.
    fn has_room_to_relay(&mut self) -> bool {
        let now = self.cx.now.time;
        if let Some((_, has_room)) = self.budget.relay_room.filter(|(at, _)| *at == now) {
            return has_room;
        }
        let share = self.cx.policy.buffer_limit / 2;
        let mut relays = self.relays();
        let mut has_room = relays.stored_bytes() <= share;
        if !has_room {
            relays.trim_caches();
            has_room = relays.stored_bytes() <= share;
        }
        self.budget.relay_room = Some((now, has_room));
        has_room
    }

    /// Whether to store a step that has arrived. `cost` includes the copies of it that other flows are storing.
    pub(crate) fn can_take_step(&mut self, flow: FlowId, cost: u64) -> bool {
        let receiver = &self.receivers[flow];
        let own = receiver.log(self.catalog, self.inboxes).map_or(0, |log| self.cx.storage.bytes(log));
        let is_engine_stuck = matches!(receiver.target(), Some(Target::Engine { service, .. }) if !self.stages.engines().takes_input(service));
        self.receivers.unsynced_bytes() < MAX_UNSYNCED_BYTES
            && !is_engine_stuck
            && self.has_disk_for(cost)
            && (own < self.cx.policy.credit_window() || self.used_bytes() < self.cx.policy.overdraft_limit())
    }
}
