//! What the layer can say of itself: for status and metrics, and for managers that follow flows or choose hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_model::{CircuitId, Endpoint, FlowId, ProviderName, ServiceName};
use hourglass_storage::LogId;
use serde::{Deserialize, Serialize};

use super::ServiceLayer;
use super::timers::occupancy_of;
use crate::budget::{BufferReport, DropCause, Tier, first_owed, served, used_bytes};
use crate::catalog::{Service, TagsReport};
use crate::flow::{FlowReport, FlowSpec, Health, Owner, Refusal, Stop, Tally, Target};
use crate::fragments::Occupancy;
use crate::growth::MAX_DATED_LOGS;
use crate::inboxes::GapCounts;
use crate::losses::LOSS_MEMORY;
use crate::receivers::Receiver;
use crate::stages::{HostCapacity, StageReport, Tenant};

/// A gauge gives a producer's rate over this span.
const GAUGE_SPAN: Duration = Duration::from_secs(60);

/// Counts of items.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backlog {
    /// Owed to a circuit, and not yet synced at the next provider.
    pub owed: u64,
    /// Synced at a relay, and not yet at the sink.
    pub relayed: u64,
    /// Not yet asked for by any circuit.
    pub unclaimed: u64,
    /// Delivered here, and not yet acknowledged by an application.
    pub unacknowledged: u64,
}

/// What this provider has of one circuit.
pub struct FragmentReport {
    pub circuit: CircuitId,
    pub owner: Owner,
    /// Each flow's source and sink, with its health and backlog as seen from here.
    pub flows: Vec<(Endpoint, ProviderName, Health, u64)>,
    /// What runs here, each with the name of its HCDL element.
    pub operators: Vec<(String, &'static str)>,
}

/// What has been measured of one service, for a manager that is choosing a host.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Gauge {
    pub bytes_a_second: Option<u64>,
    /// How many other circuits have its items, and so could share the cost of sending them.
    pub readers: u32,
    /// Of a module: its bytes out for each byte in, and its fuel for each item.
    pub work: Option<(f32, u64)>,
    /// Of an application's operator: the time from an item's arrival to its commit.
    pub pace: Option<Duration>,
    pub memory: u64,
    /// It already does for another circuit just what this one wants.
    pub is_shared: bool,
}

/// The buffer, and the limits beside it.
impl ServiceLayer {
    /// The bytes that count towards the buffer limit.
    pub fn used_bytes(&self) -> u64 {
        used_bytes(&self.cx, &self.catalog, &self.stages)
    }

    /// How much of the buffer cannot be freed, why, and how soon that will fill it.
    pub fn buffer_report(&mut self) -> BufferReport {
        self.room().report()
    }

    /// The bytes that each circuit keeps from being freed, largest first.
    pub fn holders(&mut self) -> Vec<(CircuitId, Option<Owner>, u64)> {
        let held = self.room().bytes_by_circuit();
        held.into_iter().map(|(circuit, bytes)| (circuit, self.owner_of(circuit).cloned(), bytes)).collect()
    }

    pub fn was_recently_full(&self) -> bool {
        self.budget.was_recently_full(self.cx.now.time)
    }

    /// The circuit whose own buffer limit has recently had a producer refused.
    pub fn recently_refusing_circuit(&self) -> Option<CircuitId> {
        self.budget.recently_refusing_circuit(self.cx.now.time)
    }

    pub fn is_short_of_disk(&self) -> bool {
        self.cx.storage.is_failing() || self.budget.was_disk_recently_full(self.cx.now.time)
    }

    pub fn accepted_items(&self) -> u64 {
        self.catalog.accepted_items()
    }

    pub fn dropped_items(&self) -> u64 {
        self.budget.dropped_items()
    }

    /// How many items were dropped for this cause in all, if any were in the last hour.
    pub fn recently_dropped(&self, cause: DropCause) -> Option<u64> {
        self.budget.recently_dropped(cause, self.cx.now.time)
    }

    /// A warning for each producer that seems to send local times as UTC.
    pub fn zone_warnings(&self) -> impl Iterator<Item = String> {
        self.catalog.iter().filter_map(|service| service.zone_warning(self.cx.now))
    }

    /// How many messages were ever rejected, and whether the last one is recent enough to warn of.
    pub fn rejected_items(&self) -> (u64, bool) {
        let (count, latest) = self.catalog.rejections(&self.cx.storage);
        (count, latest.is_some_and(|latest| self.cx.now.time.since(latest) < LOSS_MEMORY))
    }

    /// The gaps of one circuit, or with `None` those that were losses, in all the circuits that were ever managed here.
    pub fn gap_counts(&self, circuit: Option<CircuitId>) -> GapCounts {
        GapCounts::load(&self.cx.storage, circuit)
    }

    /// How many idempotency keys are remembered.
    pub fn key_count(&self) -> u64 {
        self.catalog.key_count()
    }

    /// The producer that has the most idempotency keys. It visits every service.
    pub fn largest_key_holder(&self) -> Option<&ServiceName> {
        self.catalog.largest_key_holder()
    }

    /// How soon idempotency keys will be refused at their recent rate, unless the oldest expire first.
    pub fn keys_full_in(&mut self) -> Option<Duration> {
        self.catalog.keys_full_in(&mut self.cx)
    }

    /// It visits every tagged service.
    pub fn tags_report(&self, limit: usize) -> TagsReport {
        self.catalog.tags_report(limit, self.cx.now.time)
    }
}

/// Backlogs, and who reads each service.
impl ServiceLayer {
    /// The first position that is still held, and is owed to a flow at this tier.
    fn first_waiting(&self, service: &Service, tier: Tier) -> u64 {
        first_owed(&self.cx, self.senders.cursors(), service, tier).max(self.cx.storage.base(service.log()))
    }

    /// How much of a service's log is owed, and the sequence number of its last item.
    pub fn service_counts(&self, service: &Service) -> (u64, u64) {
        let head = self.cx.storage.synced_head(service.log());
        (head.saturating_sub(self.first_waiting(service, Tier::Relayed)), service.sequence_number_at(head))
    }

    /// The shortest sampling interval that a circuit asks of a service. One whose range has ended asks for nothing.
    pub fn interval_asked_of(&self, service: &Service) -> Option<Duration> {
        let live = self.senders.cursors().active(service.name()).filter(|cursor| cursor.stop().is_none());
        let asked = live.flat_map(|cursor| &cursor.spec().intervals);
        asked.filter(|(selection, _)| service.offer().description.fits(selection)).map(|(_, interval)| *interval).min()
    }

    /// Whether some circuit wants what a service gives from now on.
    pub fn is_being_read(&self, service: &Service) -> bool {
        self.senders.cursors().active(service.name()).any(|cursor| cursor.stop().is_none())
    }

    /// The services whose new items would wait here if this provider were cut off. Each comes with its log and head.
    pub fn read_from_elsewhere(&self) -> impl Iterator<Item = (LogId, &Service, u64)> {
        let waits = |spec: &FlowSpec| spec.is_buffered() && spec.sink != self.cx.me;
        let is_read = move |service: &&Service| {
            self.senders.cursors().active(service.name()).any(|cursor| cursor.stop().is_none() && waits(cursor.spec()))
        };
        let services = self.catalog.buffered().filter(|service| !service.is_snapshot()).filter(is_read);
        services.map(|service| (service.log(), service, self.cx.storage.head(service.log())))
    }

    pub fn service_count(&self) -> usize {
        self.catalog.iter().count()
    }

    /// The circuits that an operator is on, each with its name if it has one.
    pub fn circuits_of(&self, name: &ServiceName) -> impl Iterator<Item = (CircuitId, Option<&str>)> {
        self.senders
            .cursors()
            .of_service(name)
            .map(|cursor| (cursor.spec().id.circuit, cursor.spec().owner.name.as_deref()))
    }

    /// A consumer's last acknowledged offset, its last synced one, and its last of all.
    pub fn offsets(&self, circuit: CircuitId) -> (u64, u64, u64) {
        let storage = &self.cx.storage;
        self.inboxes
            .log_of(circuit)
            .map(|log| (storage.base(log), storage.synced_head(log), storage.head(log)))
            .unwrap_or_default()
    }

    pub fn backlog(&self) -> Backlog {
        let storage = &self.cx.storage;
        let mut total = Backlog::default();
        for service in self.catalog.buffered().filter(|service| !service.is_snapshot()) {
            let base = storage.base(service.log());
            let head = storage.synced_head(service.log());
            let first_unsent = self.first_waiting(service, Tier::Relayed);
            let asked_for = served(self.senders.cursors(), service, Tier::Oldest);
            let asked_for: u64 =
                asked_for.iter().map(|range| range.end.min(head).saturating_sub(range.start.max(base))).sum();
            total.owed += head.saturating_sub(first_unsent);
            total.relayed += first_unsent.saturating_sub(self.first_waiting(service, Tier::Delivered));
            total.unclaimed += head.saturating_sub(base + asked_for);
        }
        // Circuits that relay the same producer wait for the same items, which count once.
        let mut relayed: BTreeMap<&Endpoint, u64> = BTreeMap::new();
        for relay in self.receivers.iter().filter(|receiver| receiver.relay_backlog() > 0) {
            let most = relayed.entry(&relay.spec().source).or_default();
            *most = relay.relay_backlog().max(*most);
        }
        total.owed += relayed.values().sum::<u64>();
        let inputs = self.catalog.iter().filter(|service| service.module().is_none()).filter_map(Service::input);
        let logs = self.inboxes.iter().map(|(_, log)| log).chain(inputs);
        total.unacknowledged = logs.map(|log| storage.synced_head(log) - storage.base(log)).sum();
        total
    }

    /// How long the oldest item that is owed has waited here, in running time.
    pub fn backlog_age(&mut self) -> Duration {
        let services = self.catalog.iter().filter(|service| !service.is_snapshot());
        let own = services.map(|service| (service.log(), self.first_waiting(service, Tier::Relayed)));
        let relays = self.receivers.iter().filter(|it| it.relay_backlog() > 0).filter_map(Receiver::relay_log);
        self.age_of_oldest(own.chain(relays.map(|log| (log, self.cx.storage.base(log)))).collect())
    }

    /// How long ago this provider accepted the oldest item that a relay has and its sink has not.
    pub fn relayed_age(&mut self) -> Duration {
        let relayed = self.catalog.iter().filter(|service| !service.is_snapshot()).filter_map(|service| {
            let undelivered = self.first_waiting(service, Tier::Delivered);
            (undelivered < self.first_waiting(service, Tier::Relayed)).then_some((service.log(), undelivered))
        });
        self.age_of_oldest(relayed.collect())
    }

    fn age_of_oldest(&mut self, mut positions: Vec<(LogId, u64)>) -> Duration {
        positions.retain(|(log, position)| *position < self.cx.storage.synced_head(*log));
        positions.truncate(MAX_DATED_LOGS);
        let stamps = positions.into_iter().filter_map(|(log, position)| self.cx.storage.stamp_at(log, position));
        stamps.map(|stamp| self.cx.now.time.since(stamp.accepted)).max().unwrap_or_default()
    }
}

/// Flows and fragments.
impl ServiceLayer {
    /// How far into its source's log a flow has come, if either end of it is here.
    pub fn position_of(&self, flow: FlowId) -> Option<u64> {
        let received = self.receivers.get(flow).and_then(Receiver::mark).map(|mark| mark.position);
        received.or_else(|| Some(self.senders.cursors().get(flow)?.held()))
    }

    /// The exact backlog of a flow whose source is here.
    pub fn source_backlog(&self, flow: FlowId) -> Option<u64> {
        let cursor = self.senders.cursors().get(flow)?;
        let log = self.catalog.get(&cursor.spec().source.service)?.log();
        if self.senders.cursors().is_parked(cursor) {
            return Some(0);
        }
        let start = cursor.held().max(cursor.floor()).max(self.cx.storage.base(log));
        Some(self.cx.storage.synced_head(log).min(cursor.end()).saturating_sub(start))
    }

    /// `None` unless the flow's sink is here.
    pub fn flow_report(&self, flow: FlowId) -> Option<FlowReport> {
        let receiver = self.receivers.get(flow)?;
        let has_end = receiver.spec().stop != Stop::Never || receiver.finished().is_some();
        let health = match receiver.target()? {
            // The manager would end the flow before its gap is written, which a failing disk delays.
            _ if receiver.unreported_refusal().is_some() => Health::Disconnected,
            Target::Operator { service, .. } if has_end && self.receivers.is_draining(service, flow) => {
                Health::Connected
            }
            _ => receiver.health(),
        };
        let backlog = self.source_backlog(flow).unwrap_or(receiver.behind());
        Some(FlowReport { flow, health, begun: receiver.mark().is_some(), backlog })
    }

    pub fn flow_reports(&self, circuit: CircuitId) -> impl Iterator<Item = FlowReport> {
        self.receivers.of_circuit(circuit).filter_map(|receiver| self.flow_report(receiver.spec().id))
    }

    /// For a flow that now passes through here on its way to another sink. A manager that was restored may not know that.
    pub fn superseded_report(&self, flow: FlowId) -> Option<FlowReport> {
        let of_cursor = self.senders.cursors().get(flow).map(|cursor| cursor.spec());
        let spec = of_cursor.or_else(|| self.receivers.get(flow).map(Receiver::spec))?;
        Some(FlowReport { flow, health: Health::Refused(Refusal::Moved(spec.fencing_token)), begun: true, backlog: 0 })
    }

    /// `None` if there is nothing to show: the fragment is empty, or it is dormant and owed no items.
    pub fn fragment_report(&self, circuit: CircuitId) -> Option<FragmentReport> {
        let fragment = self.fragments.get(circuit)?;
        let specs = || self.senders.cursors().of_circuit(circuit).map(|cursor| cursor.spec());
        let is_idle = fragment.is_dormant() && specs().all(|spec| self.source_backlog(spec.id) <= Some(0));
        if is_idle || occupancy_of(self, circuit, &fragment.owner().manager) == Occupancy::Empty {
            return None;
        }

        let mut flows = Vec::new();
        let mut operators = BTreeSet::new();
        let mut runs = |name: &ServiceName, element| _ = operators.insert((name.to_string(), element));
        for spec in specs() {
            let health = if self.senders.is_attached(spec.id) { Health::Connected } else { Health::Disconnected };
            flows.push((spec.source.clone(), spec.sink.clone(), health, self.source_backlog(spec.id).unwrap_or(0)));
            let buffers = spec.is_buffered() && spec.sink != self.cx.me;
            let elements = [("filter", !spec.filters.is_empty()), ("scan", spec.scan.is_some()), ("buffer", buffers)];
            for (element, _) in elements.into_iter().filter(|(_, is_here)| *is_here) {
                runs(&spec.source.service, element);
            }
        }
        for receiver in self.receivers.of_circuit(circuit) {
            let spec = receiver.spec();
            let is_abandoned = !receiver.is_sink() && !self.senders.is_attached(spec.id);
            let health = if is_abandoned { Health::Disconnected } else { receiver.health() };
            let backlog = if receiver.is_sink() { receiver.behind() } else { receiver.relay_backlog() };
            if !self.senders.cursors().contains(spec.id) {
                flows.push((spec.source.clone(), spec.sink.clone(), health, backlog));
            }
            match receiver.target() {
                None => runs(&spec.source.service, "buffer"),
                Some(Target::Operator { service, .. }) if !service.is_reserved() => runs(service, "operator"),
                Some(_) => {}
            }
        }
        for stage in self.stages.tenants().of_circuit(circuit).filter_map(|tenant| self.catalog.get(tenant.stage())) {
            runs(stage.name(), stage.kind().element());
        }
        Some(FragmentReport {
            circuit,
            owner: fragment.owner().clone(),
            flows,
            operators: operators.into_iter().collect(),
        })
    }
}

/// Stages, and this provider as a host.
impl ServiceLayer {
    pub fn stage_reports(&self, circuit: CircuitId) -> Vec<StageReport> {
        self.stages.reports(circuit)
    }

    /// Whether one of a circuit's queries here has rows to give without more input.
    pub fn is_working_on(&self, circuit: CircuitId) -> bool {
        self.stages.tenants().of_circuit(circuit).any(|tenant| self.stages.engines().is_busy(tenant.stage()))
    }

    fn engine_failure(&self, tenant: &Tenant) -> Option<&str> {
        self.stages.engines().get(tenant.stage())?.failure()
    }

    /// Why a query of the circuit's that runs here has stopped.
    pub fn failure_of(&self, circuit: CircuitId) -> Option<&str> {
        self.stages.tenants().of_circuit(circuit).find_map(|tenant| self.engine_failure(tenant))
    }

    /// A copy that fails as it arrives does not count, since that only calls its move off.
    pub fn has_failed(&self, circuit: CircuitId) -> bool {
        self.failure_of(circuit).is_some()
            || self
                .stages
                .tenants()
                .of_circuit(circuit)
                .any(|tenant| tenant.failure().is_some() && !tenant.is_arriving())
    }

    /// The circuits that have a query or a module here that has stopped, each with the cause.
    pub fn failures(&self) -> impl Iterator<Item = (CircuitId, &str)> {
        let tenants = self.stages.tenants();
        tenants.circuits().filter_map(|circuit| {
            Some((
                circuit,
                tenants.of_circuit(circuit).find_map(|it| it.failure().or_else(|| self.engine_failure(it)))?,
            ))
        })
    }

    /// What the circuit's queries and filters have found wrong with their input, and why its modules here have stopped.
    pub fn warnings_of(&self, circuit: CircuitId) -> Vec<String> {
        let mut warnings = Vec::new();
        for tenant in self.stages.tenants().of_circuit(circuit) {
            warnings.extend(self.stages.engines().get(tenant.stage()).into_iter().flat_map(|engine| engine.warnings()));
            warnings.extend(tenant.failure().map(str::to_owned));
        }
        let mut unjudged = Tally::default();
        for tally in self.receivers.of_circuit(circuit).filter(|it| it.is_sink()).filter_map(Receiver::unjudged) {
            unjudged.add(tally);
        }
        warnings.extend(unjudged.warnings());
        warnings
    }

    pub fn capacity(&self, manager: &ProviderName) -> HostCapacity {
        self.stages.capacity_for(&self.cx, manager)
    }

    pub fn is_short_of_memory(&self) -> bool {
        self.stages.is_short_of_memory()
    }

    pub fn is_draining(&self) -> bool {
        self.stages.is_draining()
    }

    /// Every stage here, and every application's operator that is on a circuit: the circuit, whose it is, the element,
    /// and whether it can move.
    pub fn hosted(&self) -> Vec<(CircuitId, &Owner, &'static str, bool)> {
        let mut hosted = Vec::new();
        for circuit in self.fragments.circuits() {
            let owner = self.owner_of(circuit).expect("the fragment has just been listed");
            for tenant in self.stages.tenants().of_circuit(circuit) {
                let Some(kind) = self.catalog.get(tenant.stage()).map(Service::kind) else { continue };
                hosted.push((circuit, owner, kind.element(), kind.is_private() && tenant.failure().is_none()));
            }
            let targets = self.receivers.of_circuit(circuit).filter_map(Receiver::service);
            let operators = BTreeSet::from_iter(targets.filter(|name| !name.is_reserved()));
            hosted.extend(operators.iter().map(|_| (circuit, owner, "operator", false)));
        }
        hosted
    }

    /// Measures a service for the circuit `asker`. `fingerprint` stands for the items that it would bring the service.
    pub fn gauge(&mut self, name: &ServiceName, asker: CircuitId, fingerprint: Option<u64>) -> Option<Gauge> {
        let service = self.catalog.get(name)?;
        let has_other_tenant = service.is_shared() && self.stages.tenants().circuits_of(name).any(|it| it != asker);
        let brings_same_items = |input: &Receiver| {
            input.spec().id.circuit != asker && fingerprint.is_some() && input.fingerprint() == fingerprint
        };
        let others =
            self.senders.cursors().of_service(name).map(|it| it.spec()).filter(|spec| spec.id.circuit != asker);
        let could_share = others.filter(|spec| {
            let target = self.receivers.get(spec.id).and_then(|receiver| self.catalog.get(receiver.service()?));
            spec.scan.is_none() && (spec.sink != self.cx.me || target.is_some_and(Service::is_stateful_module))
        });
        let readers = could_share.count() as u32;

        let storage = &mut self.cx.storage;
        let since = service.born().max(self.cx.now.time - GAUGE_SPAN);
        let first_recent = storage.seek(service.log(), &|stamp| stamp.accepted >= since);
        let rate = storage.bytes_from(service.log(), first_recent) / self.cx.now.time.since(since).as_secs().max(1);
        Some(Gauge {
            // A private stage's log is trimmed as it is delivered, so it shows no rate.
            bytes_a_second: (!service.kind().is_private() && storage.head(service.log()) > 0).then_some(rate),
            readers,
            work: self.stages.work_rates_of(name),
            pace: service.commit_latency(),
            memory: self.stages.memory_of(name),
            is_shared: has_other_tenant || self.receivers.inputs_of(name).any(brings_same_items),
        })
    }
}
