//! What a scenario can explain. A gap is no way out of the promise: one that nothing explains counts as a loss.

use std::time::Duration;

use hourglass_hcdl::{Delivery, Start, WhenFull};
use hourglass_provider::Role;

use super::routes::Route;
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
        let (routes, circuit) = (&self.routes[circuit], &self.scenario.circuits[circuit]);
        self.is_dead(circuit.provider)
            || routes.iter().flat_map(|route| self.path(circuit, route)).any(|id| self.is_dead(id))
    }

    /// When a provider on the way last came back without some of its data.
    pub(super) fn last_setback(&self, circuit: &Circuit, route: &Route) -> Option<Duration> {
        let blows =
            self.path(circuit, route).flat_map(|id| self.blows_at(id)).filter(|(blow, _)| blow.kind.loses_data());
        blows.map(|(blow, _)| blow.until.unwrap_or(Duration::MAX)).max()
    }

    pub(super) fn has_clock_steps(&self) -> bool {
        (0..self.machine_blows.len())
            .any(|id| self.has_suffered(id, |kind| matches!(kind, FaultKind::ClockStep { .. })))
    }

    /// How many circuits may have been made, or tried, by providers that are now dead.
    pub(crate) fn orphaned_circuits(&self) -> usize {
        let circuits = self.scenario.circuits.iter().zip(&self.events).filter(|(it, _)| self.is_dead(it.provider));
        circuits.map(|(_, events)| 1 + events.iter().filter(|(_, it)| matches!(it, Event::Vanished)).count()).sum()
    }

    fn path(&self, circuit: &Circuit, route: &Route) -> impl Iterator<Item = ProviderId> {
        [self.scenario.producers[route.producer].offer.provider, circuit.provider].into_iter().chain(route.via.clone())
    }

    /// `is_first` is whether the circuit had yet to read anything of this route's.
    pub(super) fn explains_gap(&self, circuit: &Circuit, route: &Route, reason: &str, is_first: bool) -> bool {
        let providers = &self.scenario.providers;
        let is_first = is_first || !circuit.at.is_zero() && circuit.hcdl.from != Start::Now;
        let any = |holds: &dyn Fn(ProviderId, &Provider) -> bool| {
            self.path(circuit, route).any(|id| holds(id, &providers[id]))
        };
        let went_back = any(&|id, _| self.has_suffered(id, FaultKind::loses_data));
        let was_cramped =
            any(&|id, it| it.buffer_limit.is_some() || self.has_suffered(id, |it| it == FaultKind::DiskFull));
        // At its limit a provider frees what has been delivered, and then what a relay holds. That is missed only by a
        // circuit that comes late or goes back, or when the relay is lost or left for another home.
        let cores = self.scenario.cores().count();
        let may_lose_relay =
            any(&|_, it| it.role == Role::Edge) && (cores > 1 || self.has_suffered(0, FaultKind::loses_data));
        let misses_freed = was_cramped && (is_first || went_back || may_lose_relay);
        match reason {
            "best-effort" | "buffer full" | "expired" if circuit.hcdl.delivery == Delivery::BestEffort => true,
            "wiped or restored" => went_back,
            // What was freed on a full disk reads as damaged after a crash.
            "damaged" => any(&|id, _| {
                self.has_suffered(id, |it| it == FaultKind::BitFlip || is_first && it == FaultKind::DiskFull)
            }),
            "buffer full" => {
                misses_freed || route.drops_oldest || any(&|_, it| it.when_full == Some(WhenFull::DropOldest))
            }
            "expired" => {
                let span = self.scenario.duration + self.scenario.settle;
                let is_forgetful = is_first && any(&|_, it| it.retain.unwrap_or(DAY) < span);
                // What another circuit had, while this one had yet to reach the producer, may lie amid what it is owed.
                let came_late = was_cramped && !circuit.at.is_zero();
                misses_freed
                    || came_late
                    || went_back
                    || is_forgetful
                    || any(&|_, it| it.max_disconnect.unwrap_or(DAY) < span)
            }
            "item too large" => any(&|_, it| it.max_item_bytes.is_some()),
            _ => false,
        }
    }

    /// Whether a reading can have gone without trace. `arrived_within` tells whether the consumer's provider has any of
    /// this producer's that were posted in a span of time: if so, it can tell that the producer went back.
    pub(super) fn may_have_erased(
        &self,
        circuit: &Circuit,
        route: &Route,
        reading: &Reading,
        arrived_within: impl Fn(Duration, Duration) -> bool,
    ) -> bool {
        let is_cut_off = self.path(circuit, route).any(|id| self.is_dead(id));
        let blows = self.blows_at(self.scenario.producers[route.producer].offer.provider);
        is_cut_off && !arrived_within(reading.posted + Duration::from_nanos(1), Duration::MAX)
            || blows.filter(|(_, struck)| reading.posted <= *struck).any(|(blow, struck)| match blow.kind {
                FaultKind::Wipe => !arrived_within(Duration::ZERO, struck),
                FaultKind::Restore { .. } => {
                    reading.accepted >= Some(blow.backup.start) && !arrived_within(blow.backup.end, struck)
                }
                FaultKind::BitFlip => !arrived_within(reading.posted, struck),
                _ => false,
            })
    }
}
