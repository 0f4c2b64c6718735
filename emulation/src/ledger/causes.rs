//! Which gaps and losses a scenario's faults can explain. A gap that nothing explains counts as a loss.
//!
//! Under `refuse`, a reading that a lossless circuit was owed may be missing only if it was on a disk that was destroyed,
//! damaged or restored, or if the circuit had yet to reach its producer and it was freed as unwanted.

use std::time::Duration;

use hourglass_model::entry::GapReason;
use hourglass_model::{Delivery, WhenFull};

use super::routes::{Route, hosts_of, move_targets};
use super::{Event, Incident, Reading, Record};
use crate::scenario::{Circuit, FaultKind, Provider, ProviderId};

/// A node's default `--retain` and `--max-disconnect`.
pub(super) const DAY: Duration = Duration::from_secs(24 * 60 * 60);

impl Record<'_> {
    fn incidents_at(&self, provider: ProviderId) -> impl Iterator<Item = (&Incident, Duration)> {
        self.machine_incidents[provider]
            .iter()
            .map(|index| &self.incidents[*index])
            .filter_map(|incident| Some((incident, incident.from?)))
    }

    pub(super) fn has_had_fault(&self, provider: ProviderId, is_kind: impl Fn(FaultKind) -> bool) -> bool {
        self.incidents_at(provider).any(|(incident, _)| is_kind(incident.kind))
    }

    pub(crate) fn is_dead(&self, provider: ProviderId) -> bool {
        self.has_had_fault(provider, |kind| kind == FaultKind::Death)
    }

    /// Whether the circuit's consumer, a source or a stage is on a dead provider. Its items then wait as in an outage.
    pub(crate) fn needs_dead_provider(&self, circuit: usize) -> bool {
        let has_dead_host = self.failed_module_hosts.get(&circuit).into_iter().flatten().any(|id| self.is_dead(*id));
        let routes = &self.routes[circuit];
        let circuit = &self.scenario.circuits[circuit];
        self.is_dead(circuit.provider)
            || has_dead_host
            || hosts_of(self.scenario, circuit).into_iter().any(|id| self.is_dead(id))
            || routes.iter().flat_map(|route| self.path(circuit, route)).any(|id| self.is_dead(id))
    }

    /// Whether a provider's producers are read by a circuit that needs a dead provider, or whose consumer's provider
    /// was wiped. The readings that such a circuit is owed are kept for the grace period.
    pub(crate) fn may_hold_items_for_lost_circuit(&self, provider: ProviderId) -> bool {
        let reads_there = |route: &Route| self.scenario.producers[route.producer].offer.provider == provider;
        self.scenario.circuits.iter().enumerate().any(|(index, circuit)| {
            let is_lost =
                self.needs_dead_provider(index) || self.has_had_fault(circuit.provider, |it| it == FaultKind::Wipe);
            is_lost && self.routes[index].iter().any(reads_there)
        })
    }

    /// When a provider on the route last came back without some of its data, or the consumer's provider was readmitted.
    pub(super) fn last_data_loss(&self, circuit: &Circuit, route: &Route) -> Option<Duration> {
        let incidents = self
            .path(circuit, route)
            .flat_map(|id| self.incidents_at(id))
            .filter(|(incident, _)| incident.kind.loses_data());
        incidents
            .map(|(incident, _)| incident.until.unwrap_or(Duration::MAX))
            .chain(self.readmitted_at(circuit.provider))
            .max()
    }

    /// When a provider last became a member again after a revocation. Its circuits were not live before that.
    fn readmitted_at(&self, provider: ProviderId) -> Option<Duration> {
        let revocations = self.incidents_at(provider).filter(|(incident, _)| incident.kind == FaultKind::Revocation);
        revocations.map(|(incident, _)| incident.rejoined.or(incident.until).unwrap_or(Duration::MAX)).max()
    }

    pub(super) fn has_clock_steps(&self) -> bool {
        (0..self.machine_incidents.len())
            .any(|id| self.has_had_fault(id, |kind| matches!(kind, FaultKind::ClockStep { .. })))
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
    pub(super) fn explains_gap(&self, circuit: &Circuit, route: &Route, reason: GapReason) -> bool {
        let any = |holds: &dyn Fn(ProviderId, &Provider) -> bool| {
            self.path(circuit, route).any(|id| holds(id, &self.scenario.providers[id]))
        };
        let any_suffered = |is_kind: fn(FaultKind) -> bool| any(&|id, _| self.has_had_fault(id, is_kind));
        let went_back = self.last_data_loss(circuit, route).is_some();
        let is_asked_for = self.is_asked_for(circuit, route, reason);
        match reason {
            _ if is_asked_for => true,
            GapReason::Diverged => went_back,
            GapReason::Damaged => {
                any_suffered(|kind| matches!(kind, FaultKind::BitFlip | FaultKind::JournalLoss { .. }))
            }
            GapReason::Expired => {
                went_back || (self.frees_unwanted(route) && self.may_reach_late(circuit, route, Duration::MAX))
            }
            GapReason::Revoked => any_suffered(|kind| kind == FaultKind::Revocation),
            _ => false,
        }
    }

    /// Whether a circuit that reads no producer, and so is owed nothing, may still have a gap from one of its stages.
    pub(super) fn explains_gap_without_producers(&self, index: usize) -> bool {
        let circuit = &self.scenario.circuits[index];
        let named = hosts_of(self.scenario, circuit).into_iter().chain(move_targets(self.scenario, index));
        let mut hosts = named.chain(self.scenario.cores()).chain([circuit.provider]);
        let is_harmed = |id| self.has_had_fault(id, |kind| kind.loses_data() || kind == FaultKind::Revocation);
        self.routes[index].is_empty() && (circuit.hcdl.delivery == Delivery::BestEffort || hosts.any(is_harmed))
    }

    /// Whether a stage that no producer's readings pass through had a cause for this gap. Such a gap covers no reading.
    pub(super) fn explains_gap_of_idle_stage(&self, index: usize, reason: GapReason) -> bool {
        let mut hosts = hosts_of(self.scenario, &self.scenario.circuits[index]);
        hosts.retain(|host| self.routes[index].iter().all(|route| !route.via.contains(host)));
        let is_cause = |kind: FaultKind| match reason {
            GapReason::Revoked => kind == FaultKind::Revocation,
            GapReason::Diverged | GapReason::Damaged => kind.loses_data(),
            _ => false,
        };
        hosts.into_iter().any(|host| self.has_had_fault(host, is_cause))
    }

    /// Whether the circuit, or the owner of a provider on its way, chose to lose readings for this reason.
    fn is_asked_for(&self, circuit: &Circuit, route: &Route, reason: GapReason) -> bool {
        let any =
            |holds: fn(&Provider) -> bool| self.path(circuit, route).any(|id| holds(&self.scenario.providers[id]));
        match reason {
            GapReason::BestEffort | GapReason::BufferFull | GapReason::Expired
                if circuit.hcdl.delivery == Delivery::BestEffort =>
            {
                true
            }
            GapReason::BufferFull => route.drops_oldest || any(|it| it.when_full == Some(WhenFull::DropOldest)),
            GapReason::TooLarge => any(|it| it.max_item_bytes.is_some()),
            _ => false,
        }
    }

    /// Whether a gap with this reason may cover this reading. `had_reached(since)` says whether, when this reading was
    /// posted, the circuit had read any reading that the same producer posted after `since`.
    pub(super) fn may_be_missing(
        &self,
        circuit: &Circuit,
        route: &Route,
        reading: &Reading,
        reason: GapReason,
        had_reached: impl Fn(Duration) -> bool,
    ) -> bool {
        let was_unknown = || {
            self.frees_unwanted(route)
                && self.may_reach_late(circuit, route, reading.posted)
                && !had_reached(self.announced_before(route, reading.posted).max(self.remade_at(circuit)))
        };
        // A range that has ended does not wait for a revoked provider to be invited back.
        let was_cut_short = reason == GapReason::Revoked && circuit.hcdl.until.is_some();
        // The gap that reported the reading may itself have been on a lost disk. The gap for that disk then covers it.
        let incidents = || self.path(circuit, route).flat_map(|id| self.incidents_at(id));
        let may_have_lost_gap =
            || incidents().any(|(incident, began)| incident.kind.loses_data() && reading.posted <= began);
        let was_given_up =
            |reason| self.is_asked_for(circuit, route, reason) || (reason == GapReason::Expired && was_unknown());
        was_given_up(reason)
            || (may_have_lost_gap() && [GapReason::BufferFull, GapReason::Expired].into_iter().any(was_given_up))
            || self.was_on_lost_disk(circuit, route, reading)
            || self.readmitted_at(circuit.provider) >= Some(reading.posted)
            || was_cut_short
    }

    /// Whether a lost disk may have held the only copy. A source frees a reading once the next stage or the consumer's
    /// provider has synced it.
    fn was_on_lost_disk(&self, circuit: &Circuit, route: &Route, reading: &Reading) -> bool {
        let source = self.scenario.producers[route.producer].offer.provider;
        // A restored consumer's provider has an older cursor, and its source still has everything after that cursor.
        let is_sent_again = !route.is_staged && route.via.is_empty() && !self.frees_unwanted(route);
        let took_it = |id: ProviderId, incident: &Incident| {
            let may_hold_copy = id == circuit.provider || route.via.contains(&id);
            let had_it =
                incident.readings_on_disk.as_ref().is_none_or(|it| it.contains(&(route.producer, reading.index)));
            match incident.kind {
                FaultKind::Restore { .. } if id == source && reading.accepted >= Some(incident.backup.start) => true,
                FaultKind::Restore { .. } => may_hold_copy && had_it && !is_sent_again,
                kind => kind.loses_data() && (id == source || had_it),
            }
        };
        self.path(circuit, route)
            .any(|id| self.incidents_at(id).any(|(incident, began)| reading.posted <= began && took_it(id, incident)))
    }

    /// Whether the producer's provider may, within the scenario, free readings that no circuit known to it is owed.
    fn frees_unwanted(&self, route: &Route) -> bool {
        let id = self.scenario.producers[route.producer].offer.provider;
        let provider = &self.scenario.providers[id];
        provider.buffer_limit.is_some()
            || provider.retain.unwrap_or(DAY) < self.scenario.duration + self.scenario.settle
            || self.has_had_fault(id, |kind| kind == FaultKind::DiskFull)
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

    /// When the producer was last announced before `time`: at its start, after its pause, or after a loss of data.
    fn announced_before(&self, route: &Route, time: Duration) -> Duration {
        let producer = &self.scenario.producers[route.producer];
        let data_losses = self.incidents_at(producer.offer.provider).filter(|(incident, _)| incident.kind.loses_data());
        let returns = producer.pause.map(|(_, returns)| returns).into_iter().chain(data_losses.map(|(_, began)| began));
        returns.filter(|returns| *returns <= time).fold(producer.from, Duration::max)
    }

    /// Whether a reading can have gone without trace: it waits for a dead provider, or its producer's disk was lost
    /// before the circuit had heard of the producer. `arrived_within(from, to)` says whether the consumer's provider
    /// has any reading that this producer posted in that span.
    pub(super) fn may_have_erased(
        &self,
        circuit: &Circuit,
        route: &Route,
        reading: &Reading,
        arrived_within: impl Fn(Duration, Duration) -> bool,
    ) -> bool {
        let is_cut_off = self.path(circuit, route).any(|id| self.is_dead(id));
        let announced = self.announced_before(route, reading.posted);
        let incidents = self.incidents_at(self.scenario.producers[route.producer].offer.provider);
        is_cut_off && !arrived_within(reading.posted + Duration::from_nanos(1), Duration::MAX)
            || incidents.filter(|(_, began)| reading.posted <= *began).any(|(incident, began)| match incident.kind {
                FaultKind::Wipe => !arrived_within(announced, began),
                FaultKind::Restore { .. } => {
                    !announced.is_zero()
                        && reading.accepted >= Some(incident.backup.start)
                        && !arrived_within(announced, began)
                }
                FaultKind::BitFlip | FaultKind::JournalLoss { .. } => {
                    !announced.is_zero() && !arrived_within(announced, began)
                }
                _ => false,
            })
    }
}
