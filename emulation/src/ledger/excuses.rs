//! What a scenario can explain. A gap is no way out of the promise: one that nothing explains counts as a loss.
//!
//! Under `refuse`, a reading that a lossless circuit was owed may be missing only if it was on a disk that was destroyed,
//! damaged or restored, or if the circuit had yet to reach its producer and it was freed as unwanted.

use std::time::Duration;

use hourglass_model::{Delivery, WhenFull};

use super::routes::{Route, hosts_of, move_targets};
use super::{Blow, Event, Reading, Record};
use crate::scenario::{Circuit, FaultKind, Provider, ProviderId};

/// A node's default `--retain` and `--max-disconnect`.
pub(super) const DAY: Duration = Duration::from_secs(24 * 60 * 60);

impl Record<'_> {
    fn blows_at(&self, provider: ProviderId) -> impl Iterator<Item = (&Blow, Duration)> {
        self.machine_blows[provider].iter().map(|index| &self.blows[*index]).filter_map(|blow| Some((blow, blow.from?)))
    }

    pub(super) fn has_suffered(&self, provider: ProviderId, is_kind: impl Fn(FaultKind) -> bool) -> bool {
        self.blows_at(provider).any(|(blow, _)| is_kind(blow.kind))
    }

    pub(crate) fn is_dead(&self, provider: ProviderId) -> bool {
        self.has_suffered(provider, |kind| kind == FaultKind::Death)
    }

    /// What is for a dead provider, from one or through one, waits for it as for one that is away.
    pub(crate) fn needs_the_dead(&self, circuit: usize) -> bool {
        let has_dead_host = self.harmed_hosts.get(&circuit).into_iter().flatten().any(|id| self.is_dead(*id));
        let (routes, circuit) = (&self.routes[circuit], &self.scenario.circuits[circuit]);
        self.is_dead(circuit.provider)
            || has_dead_host
            || hosts_of(self.scenario, circuit).into_iter().any(|id| self.is_dead(id))
            || routes.iter().flat_map(|route| self.path(circuit, route)).any(|id| self.is_dead(id))
    }

    /// Whether a provider's producers are read by a circuit that needs a dead provider, or whose own was wiped. What that
    /// circuit was owed is kept for the grace period.
    pub(crate) fn may_hold_room_for_the_lost(&self, provider: ProviderId) -> bool {
        let reads_there = |route: &Route| self.scenario.producers[route.producer].offer.provider == provider;
        self.scenario.circuits.iter().enumerate().any(|(index, circuit)| {
            let is_lost = self.needs_the_dead(index) || self.has_suffered(circuit.provider, |it| it == FaultKind::Wipe);
            is_lost && self.routes[index].iter().any(reads_there)
        })
    }

    /// When a provider on the way last came back without some of its data, or the circuit's own from a revocation.
    pub(super) fn last_setback(&self, circuit: &Circuit, route: &Route) -> Option<Duration> {
        let blows =
            self.path(circuit, route).flat_map(|id| self.blows_at(id)).filter(|(blow, _)| blow.kind.loses_data());
        blows.map(|(blow, _)| blow.until.unwrap_or(Duration::MAX)).chain(self.readmitted_at(circuit.provider)).max()
    }

    /// When a provider last became a member again after a revocation. Its circuits were not live before that.
    fn readmitted_at(&self, provider: ProviderId) -> Option<Duration> {
        let revocations = self.blows_at(provider).filter(|(blow, _)| blow.kind == FaultKind::Revocation);
        revocations.map(|(blow, _)| blow.rejoined.or(blow.until).unwrap_or(Duration::MAX)).max()
    }

    pub(super) fn has_clock_steps(&self) -> bool {
        (0..self.machine_blows.len())
            .any(|id| self.has_suffered(id, |kind| matches!(kind, FaultKind::ClockStep { .. })))
    }

    /// How many circuits may have been made, or tried, by providers that are now dead.
    pub(crate) fn orphaned_circuits(&self) -> usize {
        let orphans = (0..self.events.len()).filter(|index| self.is_dead(self.scenario.circuits[*index].provider));
        let vanished = |index: usize| self.events[index].iter().filter(|(_, it)| matches!(it, Event::Vanished)).count();
        orphans.map(|index| 1 + vanished(index) + self.failed_set_ups[index]).sum()
    }

    fn path(&self, circuit: &Circuit, route: &Route) -> impl Iterator<Item = ProviderId> {
        [self.scenario.producers[route.producer].offer.provider, circuit.provider].into_iter().chain(route.via.clone())
    }

    /// Whether the scenario holds a cause for a gap with this reason on this route.
    pub(super) fn explains_gap(&self, circuit: &Circuit, route: &Route, reason: &str) -> bool {
        let any = |holds: &dyn Fn(ProviderId, &Provider) -> bool| {
            self.path(circuit, route).any(|id| holds(id, &self.scenario.providers[id]))
        };
        let any_suffered = |is_kind: fn(FaultKind) -> bool| any(&|id, _| self.has_suffered(id, is_kind));
        let went_back = self.last_setback(circuit, route).is_some();
        let is_asked_for = self.is_asked_for(circuit, route, reason);
        match reason {
            _ if is_asked_for => true,
            "wiped or restored" => went_back,
            "damaged" => any_suffered(|kind| matches!(kind, FaultKind::BitFlip | FaultKind::JournalLoss { .. })),
            "expired" => {
                went_back || (self.frees_unwanted(route) && self.may_reach_late(circuit, route, Duration::MAX))
            }
            "revoked" => any_suffered(|kind| kind == FaultKind::Revocation),
            _ => false,
        }
    }

    /// Whether a circuit that reads no producer, and so is owed nothing, may still have a gap from one of its stages.
    pub(super) fn explains_gap_without_producers(&self, index: usize) -> bool {
        let circuit = &self.scenario.circuits[index];
        let named = hosts_of(self.scenario, circuit).into_iter().chain(move_targets(self.scenario, index));
        let mut hosts = named.chain(self.scenario.cores()).chain([circuit.provider]);
        let is_harmed = |id| self.has_suffered(id, |kind| kind.loses_data() || kind == FaultKind::Revocation);
        self.routes[index].is_empty() && (circuit.hcdl.delivery == Delivery::BestEffort || hosts.any(is_harmed))
    }

    /// Whether a stage that no producer's readings pass through had a reason for this gap. It stands for no reading.
    pub(super) fn explains_gap_of_idle_stage(&self, index: usize, reason: &str) -> bool {
        let mut hosts = hosts_of(self.scenario, &self.scenario.circuits[index]);
        hosts.retain(|host| self.routes[index].iter().all(|route| !route.via.contains(host)));
        let is_cause = |kind: FaultKind| match reason {
            "revoked" => kind == FaultKind::Revocation,
            "wiped or restored" | "damaged" => kind.loses_data(),
            _ => false,
        };
        hosts.into_iter().any(|host| self.has_suffered(host, is_cause))
    }

    /// Whether the circuit, or the owner of a provider on its way, chose to lose readings for this reason.
    fn is_asked_for(&self, circuit: &Circuit, route: &Route, reason: &str) -> bool {
        let any =
            |holds: fn(&Provider) -> bool| self.path(circuit, route).any(|id| holds(&self.scenario.providers[id]));
        match reason {
            "best-effort" | "buffer full" | "expired" if circuit.hcdl.delivery == Delivery::BestEffort => true,
            "buffer full" => route.drops_oldest || any(|it| it.when_full == Some(WhenFull::DropOldest)),
            "item too large" => any(|it| it.max_item_bytes.is_some()),
            _ => false,
        }
    }

    /// Whether a gap with this reason may stand for this reading. `had_reached` tells whether the circuit had read, by the
    /// time that the reading was posted, any that its producer posted since some time.
    pub(super) fn may_be_missing(
        &self,
        circuit: &Circuit,
        route: &Route,
        reading: &Reading,
        reason: &str,
        had_reached: impl Fn(Duration) -> bool,
    ) -> bool {
        let was_unknown = || {
            self.frees_unwanted(route)
                && self.may_reach_late(circuit, route, reading.posted)
                && !had_reached(self.announced_before(route, reading.posted).max(self.remade_at(circuit)))
        };
        // A range that has ended does not wait for a revoked provider to be invited back.
        let was_cut_short = reason == "revoked" && circuit.hcdl.until.is_some();
        // The gap that told of it may itself have been on a lost disk, and the gap for that disk then stands for it.
        let blows = || self.path(circuit, route).flat_map(|id| self.blows_at(id));
        let may_have_lost_gap = || blows().any(|(blow, struck)| blow.kind.loses_data() && reading.posted <= struck);
        let was_given_up = |reason| self.is_asked_for(circuit, route, reason) || (reason == "expired" && was_unknown());
        was_given_up(reason)
            || (may_have_lost_gap() && ["buffer full", "expired"].into_iter().any(was_given_up))
            || self.was_on_lost_disk(circuit, route, reading)
            || self.readmitted_at(circuit.provider) >= Some(reading.posted)
            || was_cut_short
    }

    /// Once a stage or the consumer's provider has synced a reading, its source owes it no more.
    fn was_on_lost_disk(&self, circuit: &Circuit, route: &Route, reading: &Reading) -> bool {
        let source = self.scenario.producers[route.producer].offer.provider;
        // A consumer's provider that goes back has an older cursor, and its source still has all that came after that.
        let is_sent_again = !route.is_staged && route.via.is_empty() && !self.frees_unwanted(route);
        let took_it = |id: ProviderId, blow: &Blow| {
            let may_hold_copy = id == circuit.provider || route.via.contains(&id);
            let had_it = blow.readings_on_disk.as_ref().is_none_or(|it| it.contains(&(route.producer, reading.index)));
            match blow.kind {
                FaultKind::Restore { .. } if id == source && reading.accepted >= Some(blow.backup.start) => true,
                FaultKind::Restore { .. } => may_hold_copy && had_it && !is_sent_again,
                kind => kind.loses_data() && (id == source || had_it),
            }
        };
        self.path(circuit, route)
            .any(|id| self.blows_at(id).any(|(blow, struck)| reading.posted <= struck && took_it(id, blow)))
    }

    /// Whether the producer's provider may, within the scenario, free readings that no circuit known to it is owed.
    fn frees_unwanted(&self, route: &Route) -> bool {
        let id = self.scenario.producers[route.producer].offer.provider;
        let provider = &self.scenario.providers[id];
        provider.buffer_limit.is_some()
            || provider.retain.unwrap_or(DAY) < self.scenario.duration + self.scenario.settle
            || self.has_suffered(id, |kind| kind == FaultKind::DiskFull)
    }

    /// Whether the circuit and the producer, as it was announced at `time`, were not linked before time zero.
    fn may_reach_late(&self, circuit: &Circuit, route: &Route, time: Duration) -> bool {
        !circuit.at.max(self.remade_at(circuit)).is_zero()
            || route.one_of.is_some()
            || !self.announced_before(route, time).is_zero()
    }

    /// When the circuit was last found to be gone with its provider's disk, and was made anew; or else zero.
    fn remade_at(&self, circuit: &Circuit) -> Duration {
        let index = self.scenario.circuits.element_offset(circuit).expect("it is one of the scenario's");
        let vanished = self.events[index].iter().rfind(|(_, event)| matches!(event, Event::Vanished));
        vanished.map_or(Duration::ZERO, |(time, _)| *time)
    }

    /// When the producer last came new to its provider before `time`: at its start, on its return, or after a setback.
    fn announced_before(&self, route: &Route, time: Duration) -> Duration {
        let producer = &self.scenario.producers[route.producer];
        let setbacks = self.blows_at(producer.offer.provider).filter(|(blow, _)| blow.kind.loses_data());
        let returns = producer.pause.map(|(_, returns)| returns).into_iter().chain(setbacks.map(|(_, struck)| struck));
        returns.filter(|returns| *returns <= time).fold(producer.from, Duration::max)
    }

    /// Whether a reading can have gone without trace: it waits for a dead provider, or its producer was on a disk that is
    /// gone before the circuit had heard of that producer. `arrived_within` tells whether the consumer's provider has any
    /// of this producer's readings that were posted in a span of time.
    pub(super) fn may_have_erased(
        &self,
        circuit: &Circuit,
        route: &Route,
        reading: &Reading,
        arrived_within: impl Fn(Duration, Duration) -> bool,
    ) -> bool {
        let is_cut_off = self.path(circuit, route).any(|id| self.is_dead(id));
        let announced = self.announced_before(route, reading.posted);
        let blows = self.blows_at(self.scenario.producers[route.producer].offer.provider);
        is_cut_off && !arrived_within(reading.posted + Duration::from_nanos(1), Duration::MAX)
            || blows.filter(|(_, struck)| reading.posted <= *struck).any(|(blow, struck)| match blow.kind {
                FaultKind::Wipe => !arrived_within(announced, struck),
                FaultKind::Restore { .. } => {
                    !announced.is_zero()
                        && reading.accepted >= Some(blow.backup.start)
                        && !arrived_within(announced, struck)
                }
                FaultKind::BitFlip | FaultKind::JournalLoss { .. } => {
                    !announced.is_zero() && !arrived_within(announced, struck)
                }
                _ => false,
            })
    }
}
