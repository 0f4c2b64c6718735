//! Which flows may send, and how much. Credit is how a slow consumer, a slow disk or a full buffer holds its senders back.

use std::time::Duration;

use hourglass_model::{CircuitId, FlowId, ServiceName, WhenFull};

use super::room::Tier;
use super::{Intake, ServiceLayer};
use crate::flow::{Buffer, Refusal, Target};

/// What waits in memory for the disk. Past this, peers' steps are dropped and asked for again.
const MAX_UNSYNCED_BYTES: u64 = 64 << 20;
/// The credit of a flow whose source has no backlog. Thousands of idle flows may hold one each.
const IDLE_CREDIT: u64 = 256 << 10;
/// How soon a stage whose output had no room tries again.
pub(super) const OUTPUT_RETRY: Duration = Duration::from_millis(100);

impl ServiceLayer {
    /// How much a sender may have on its way that is not yet synced here. `draining` is how many sources are sending a
    /// backlog, or zero if this one is not; they share half of what may wait for the disk.
    pub(super) fn credit_among(&mut self, draining: usize) -> u64 {
        let share = (MAX_UNSYNCED_BYTES / 2).checked_div(draining as u64).unwrap_or(0).min(self.credit_window());
        let is_generous = share > IDLE_CREDIT && !self.storage.lacks_space_for(share);
        if is_generous { share } else { IDLE_CREDIT.min(self.credit_window()) }
    }

    /// The most credit that a flow ever has.
    pub(super) fn credit_window(&self) -> u64 {
        (self.policy.buffer_limit / 16).clamp(16 << 10, 4 << 20)
    }

    /// Whether little of what a service gave is still owed to anybody.
    pub(super) fn keeps_up(&mut self, name: &ServiceName) -> bool {
        let Some(service) = self.services.get(name) else { return false };
        let (log, from) = (service.record.log, self.first_owed(service, Tier::Delivered));
        let keeps_up = self.storage.bytes_from(log, from) < self.credit_window();
        keeps_up && (self.free_delivered_for(log, 0) || self.used_bytes() < self.overdraft_limit())
    }

    /// Whether an engine or a module may give more. Output that nobody is taking must not fill the buffer.
    pub(super) fn has_room_for_output(&mut self, name: &ServiceName) -> bool {
        if self.keeps_up(name) {
            return true;
        }
        let own = self.services.get(name).map_or(0, |service| self.storage.bytes(service.record.log));
        own == 0 || (own < self.policy.buffer_limit / 4 && self.make_room_for(name, 0).is_ok())
    }

    /// Steps that had credit are taken up to here, though others have filled the buffer since.
    pub(super) fn overdraft_limit(&self) -> u64 {
        self.policy.buffer_limit.saturating_add((self.policy.buffer_limit / 4).max(4 << 20))
    }

    /// Whether to give a flow more credit.
    pub(super) fn has_room_to_receive(&mut self, flow: FlowId) -> bool {
        let (Some(intake), Some(log)) = (self.intakes.get(&flow), self.target_log(flow)) else { return false };
        let (target, spec) = (intake.target().cloned(), intake.spec());
        let (buffered, local) = (spec.is_buffered(), spec.source.provider == self.me);
        let (window, limit, own) = (self.credit_window(), self.policy.buffer_limit, self.storage.bytes(log));
        if (target.is_some() && !intake.record.running) || self.is_shut(flow) || !self.has_disk_for(intake.wanted_room)
        {
            return false;
        }
        if let Some(Target::Engine { service, .. }) = &target {
            return !self.is_engine_busy(service)
                && self.engine_takes_input(service)
                && self.has_room_for_output(service);
        }
        if let Some(Target::Operator { service, .. }) = &target {
            if self.is_output_at_own_limit(flow.circuit, service) {
                return false;
            }
            if self.machines.contains_key(service) {
                return self.machine_wants(service, flow);
            }
            // After a wipe the circuit's output flow is gone too, and outputs that no flow is owed would expire.
            if self.feeds_out_of(flow.circuit, service).next().is_none() {
                return false;
            }
        }
        if let Some(Target::Stage(name) | Target::Image(name)) = target {
            return self.make_room_for(&name, 0).is_ok() || own == 0;
        }
        if self.awaits_reader(flow) {
            return false;
        }
        // A reader that keeps up is always served, or a full provider could never drain.
        let always_served = if self.used_bytes() < limit { window } else { window.min(IDLE_CREDIT) };
        let done = if target == Some(Target::Consumer) { self.readers.may_have_acknowledged(flow.circuit) } else { 0 };
        if own < always_served || (done > self.storage.base(log) && self.storage.bytes_from(log, done) < always_served)
        {
            return true;
        }
        // Lines that nobody reads must not crowd out what was promised room, or the newest items.
        if (!buffered && own > limit / 8) || (self.policy.when_full == WhenFull::DropOldest && own > limit / 2) {
            return false;
        }
        if target.is_none() && !self.has_room_to_relay() {
            return false;
        }
        let searched = self.nothing_spare_at == Some(self.now.time);
        if self.is_within_share(log, window) || (!searched && self.free_delivered_for(log, window)) {
            return true;
        }
        self.nothing_spare_at = Some(self.now.time);
        // A local flow only moves its items: the producer's copy can go once they have arrived.
        local && own < limit && self.used_bytes() < limit.saturating_add(4 * window)
    }

    /// Whether a circuit's `buffer` after an operator is full. The operator may serve others too, so it is the circuit's
    /// input that waits.
    fn is_output_at_own_limit(&mut self, circuit: CircuitId, operator: &ServiceName) -> bool {
        let Some(service) = self.services.get(operator) else { return false };
        let mut feeds = service.limited_feeds.range(circuit.flows()).map(|flow| &self.feeds[flow]);
        feeds.any(|feed| match (feed.spec.buffer, feed.owed_from(feed.progress.held.position)) {
            (Some(Buffer { limit: Some(limit), when_full }), Some(from)) => {
                when_full.unwrap_or(self.policy.when_full) == WhenFull::Refuse
                    && self.storage.bytes_from(service.record.log, from) >= limit
            }
            _ => false,
        })
    }

    /// Whether the flow copies a store's items to a consumer that has yet to read what was copied before.
    fn awaits_reader(&mut self, flow: FlowId) -> bool {
        let is_from_store = self.intakes.get(&flow).is_some_and(|it| it.spec().ends_in_store && it.target().is_some());
        let Some(log) = self.target_log(flow).filter(|_| is_from_store) else { return false };
        self.storage.bytes_from(log, self.readers.read_through(flow.circuit)) >= self.credit_window()
    }

    /// Tells a store's provider once nobody reads the flow, so that storing does not stop for it.
    pub(super) fn check_reader(&mut self, flow: FlowId) {
        let (acknowledged, ..) = self.offsets(flow.circuit);
        if self.awaits_reader(flow) && self.readers.on_waiting(flow.circuit, acknowledged, self.now.time) {
            self.reconnect(flow);
        }
    }

    /// Relays get half of the buffer. Their sources can keep the rest, and this core's own producers have no other place.
    fn has_room_to_relay(&mut self) -> bool {
        let (now, share) = (self.now.time, self.policy.buffer_limit / 2);
        if self.relay_room.is_none_or(|(at, _)| at != now) {
            let held = |layer: &Self| {
                layer.intakes.values().filter_map(Intake::relay_log).map(|log| layer.storage.bytes(log)).sum::<u64>()
            };
            let mut has_room = held(self) <= share;
            if !has_room {
                self.trim_relays();
                has_room = held(self) <= share;
            }
            self.relay_room = Some((now, has_room));
        }
        self.relay_room.is_some_and(|(_, has_room)| has_room)
    }

    /// Frees what the next relay on the way holds too, where the source also keeps it.
    fn trim_relays(&mut self) {
        for intake in self.intakes.values() {
            if let (Some(log), Some(held)) = (intake.relay_log(), intake.progress.held)
                && intake.is_cache(&self.storage)
            {
                self.storage.trim(log, held.steps);
            }
        }
    }

    /// Drops the largest relays whose sources keep their items, until the rest take an eighth of the buffer.
    pub(super) fn shrink_relay_caches(&mut self) {
        self.trim_relays();
        let caches = self.intakes.iter().filter(|(_, intake)| intake.is_cache(&self.storage));
        let caches = caches.filter_map(|(flow, intake)| Some((self.storage.bytes(intake.relay_log()?), *flow)));
        let mut caches = Vec::from_iter(caches);
        let mut total: u64 = caches.iter().map(|(bytes, _)| bytes).sum();
        caches.retain(|(_, flow)| !self.holds_only_what_is_passing(*flow));
        caches.sort_unstable();
        while let Some((bytes, flow)) = caches.pop().filter(|_| total > self.policy.buffer_limit / 8) {
            self.abandon_relay(flow, Refusal::Rerouted);
            total -= bytes;
        }
    }

    /// Whether a relay's receiver is attached, and the relay has no more than it would be sent again at once: two
    /// grants of credit, each of which one step may overshoot. Dropping that could keep it from ever passing a step on.
    fn holds_only_what_is_passing(&mut self, flow: FlowId) -> bool {
        let log = self.intakes[&flow].relay_log().expect("only a relay is a cache");
        let last_steps = self.storage.bytes_from(log, self.storage.head(log).saturating_sub(2));
        self.taps.contains_key(&flow) && self.storage.bytes(log) <= 2 * self.credit_window() + last_steps
    }

    /// Whether to store a step that has arrived. `cost` includes the copies of it that other flows are taking.
    pub(super) fn can_take(&mut self, flow: FlowId, cost: u64) -> bool {
        let own = self.target_log(flow).map_or(0, |log| self.storage.bytes(log));
        let target = self.intakes.get(&flow).and_then(Intake::target);
        self.receipts.unsynced_bytes() < MAX_UNSYNCED_BYTES
            && !matches!(target, Some(Target::Engine { service, .. }) if !self.engine_takes_input(service))
            && self.has_disk_for(cost)
            && (own < self.credit_window() || self.used_bytes() < self.overdraft_limit())
    }
}
