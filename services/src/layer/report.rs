//! What the service layer can say of itself, for status and for circuit managers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use hourglass_model::fair_share::unreserved;
use hourglass_model::time::Time;
use hourglass_model::{CircuitId, Endpoint, FlowId, ProviderName, ServiceName, Topic};
use hourglass_storage::{LogId, Storage};
use serde::{Deserialize, Serialize};

use super::room::Tier;
use super::{LogOwner, Service, ServiceLayer, ServiceRole};
use crate::flow::{Health, Owner, Stop, Target};

/// Dating a backlog may take a read of the disk.
const MAX_DATED_LOGS: usize = 1000;
/// Long enough to cover a few posts of a logger that uploads in batches.
pub(super) const RATE_SPAN: Duration = Duration::from_secs(10 * 60);

/// Items that come within this long of each other count as one upload.
pub(super) const UPLOAD_SPAN: Duration = Duration::from_secs(10);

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

/// What takes the buffer's room.
pub struct BufferReport {
    /// What cannot be freed: items that are owed to a circuit or to none yet, stored items, and unacknowledged lines.
    pub held_bytes: u64,
    /// The services that keep items for no circuit in particular, largest first.
    pub unread: Vec<UnreadBytes>,
    /// From half full, how soon the largest holder will be refused if nothing drains. `None` if nothing is arriving.
    pub full_in: Option<Duration>,
}

pub struct UnreadBytes {
    pub service: ServiceName,
    pub topic: Topic,
    pub is_store: bool,
    pub bytes: u64,
}

/// One flow, as its sink sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowReport {
    pub flow: FlowId,
    pub health: Health,
    pub begun: bool,
    pub backlog: u64,
}

/// What this provider has of one circuit.
pub struct PartReport {
    pub circuit: CircuitId,
    pub owner: Owner,
    /// Each flow's source and sink, with its health and backlog as seen from here.
    pub flows: Vec<(Endpoint, ProviderName, Health, u64)>,
    /// What runs here, each with the name of its HCDL element.
    pub operators: Vec<(String, &'static str)>,
}

impl ServiceLayer {
    /// What is owed of one service's log, and the sequence number of its last item.
    pub fn service_counts(&self, service: &Service) -> (u64, u64) {
        let head = self.storage.synced_head(service.record.log);
        (head.saturating_sub(self.reached(service, Tier::Relayed)), head.saturating_sub(service.progress.notices))
    }

    /// The shortest sampling interval that a circuit asks of a service. One whose range has ended asks for nothing.
    pub fn interval_asked_of(&self, service: &Service) -> Option<Duration> {
        let feeds = service.awake.iter().filter_map(|flow| self.feeds.get(flow));
        let asked = feeds.filter(|feed| feed.progress.stop.is_none()).flat_map(|feed| &feed.spec.intervals);
        asked.filter(|(selection, _)| service.offer().description.fits(selection)).map(|(_, interval)| *interval).min()
    }

    /// Whether some circuit wants what a service gives from now on.
    pub fn is_being_read(&self, service: &Service) -> bool {
        service.awake.iter().filter_map(|flow| self.feeds.get(flow)).any(|feed| feed.progress.stop.is_none())
    }

    /// The first position that is still held, and owed to a flow at this tier.
    fn reached(&self, service: &Service, tier: Tier) -> u64 {
        self.first_owed(service, tier).max(self.storage.base(service.record.log))
    }

    fn service_backlog(&self, service: &Service) -> Backlog {
        let log = service.record.log;
        let (base, head) = (self.storage.base(log), self.storage.synced_head(log));
        let [delivered, held] = [Tier::Delivered, Tier::Relayed].map(|tier| self.reached(service, tier));
        let claimed = self.taken(service, Tier::Oldest);
        let claimed: u64 = claimed.iter().map(|range| range.end.min(head).saturating_sub(range.start.max(base))).sum();
        Backlog {
            owed: head.saturating_sub(held),
            relayed: held.saturating_sub(delivered),
            unclaimed: head.saturating_sub(base + claimed),
            unacknowledged: 0,
        }
    }

    pub fn backlog(&self) -> Backlog {
        let mut total = Backlog::default();
        for service in self.buffered_services().filter(|service| !service.record.is_image) {
            let own = self.service_backlog(service);
            total.owed += own.owed;
            total.relayed += own.relayed;
            total.unclaimed += own.unclaimed;
        }
        // Circuits that relay the same producer wait for the same items, which count once.
        let mut relayed = BTreeMap::new();
        for intake in self.intakes.values().filter(|intake| intake.relay_backlog() > 0) {
            let most: &mut u64 = relayed.entry(&intake.spec().source).or_default();
            *most = intake.relay_backlog().max(*most);
        }
        total.owed += relayed.values().sum::<u64>();
        let inputs =
            self.services.values().filter(|it| it.record.module.is_none()).filter_map(|service| service.record.input);
        let unread = |log| self.storage.synced_head(log) - self.storage.base(log);
        total.unacknowledged = self.inboxes.values().copied().chain(inputs).map(unread).sum();
        total
    }

    /// How long the oldest item that is owed has waited here, while the provider ran.
    pub fn backlog_age(&mut self) -> Duration {
        let services = self.services.values().filter(|service| !service.record.is_image);
        let own = services.map(|service| (service.record.log, self.reached(service, Tier::Relayed)));
        let relays = self.intakes.values().filter(|it| it.relay_backlog() > 0).filter_map(|it| it.relay_log());
        self.age_of_oldest(own.chain(relays.map(|log| (log, self.storage.base(log)))).collect())
    }

    /// How long ago the oldest item was taken in here that a relay has, and its sink has not.
    pub fn relayed_age(&mut self) -> Duration {
        let relayed = self.services.values().filter(|service| !service.record.is_image).filter_map(|service| {
            let delivered = self.reached(service, Tier::Delivered);
            (delivered < self.reached(service, Tier::Relayed)).then_some((service.record.log, delivered))
        });
        self.age_of_oldest(relayed.collect())
    }

    fn age_of_oldest(&mut self, mut firsts: Vec<(LogId, u64)>) -> Duration {
        firsts.retain(|(log, position)| *position < self.storage.synced_head(*log));
        firsts.truncate(MAX_DATED_LOGS);
        let stamps = firsts.into_iter().filter_map(|(log, position)| self.storage.stamp_at(log, position));
        stamps.map(|stamp| self.now.time.since(stamp.accepted)).max().unwrap_or_default()
    }

    pub fn accepted_items(&self) -> u64 {
        self.accepted_items
    }

    /// How far into its source's log a flow has come, if either end of it is here.
    pub fn position_of(&self, flow: FlowId) -> Option<u64> {
        let received = || Some(self.intakes.get(&flow)?.progress.cursor.mark()?.position);
        received().or_else(|| Some(self.feeds.get(&flow)?.progress.held.position))
    }

    /// Why a query of the circuit's that runs here has stopped.
    pub fn failure_of(&self, circuit: CircuitId) -> Option<&str> {
        self.parts.get(&circuit)?.stages.keys().find_map(|name| self.engines.get(name)?.engine.failure())
    }

    /// A copy that fails as it arrives only calls its move off.
    pub fn has_failed(&self, circuit: CircuitId) -> bool {
        let mut tenants = self.parts.get(&circuit).into_iter().flat_map(|part| part.stages.values());
        self.failure_of(circuit).is_some() || tenants.any(|it| it.record.failure.is_some() && !it.is_arriving())
    }

    /// What the circuit's queries here have found amiss in their input, and why its modules have stopped.
    pub fn warnings_of(&self, circuit: CircuitId) -> Vec<String> {
        let stages = self.parts.get(&circuit).into_iter().flat_map(|part| &part.stages);
        let warnings = stages.flat_map(|(name, tenant)| {
            let own = self.engines.get(name).map(|running| running.engine.warnings());
            own.into_iter().flatten().chain(tenant.record.failure.clone())
        });
        warnings.chain(self.filter_warnings(circuit)).collect()
    }

    /// The circuits that have a query or a module here that has stopped, each with the cause.
    pub fn failures(&self) -> impl Iterator<Item = (CircuitId, &str)> {
        self.parts.iter().filter_map(|(circuit, part)| {
            let cause = part.stages.iter().find_map(|(name, tenant)| {
                tenant.record.failure.as_deref().or_else(|| self.engines.get(name)?.engine.failure())
            });
            Some((*circuit, cause?))
        })
    }

    /// The bytes of a service's log that cannot be freed for room.
    fn held_bytes(&mut self, name: &ServiceName) -> u64 {
        let service = &self.services[name];
        let log = service.record.log;
        let mut spare = self.spare(service, Tier::Delivered);
        if service.feeds().any(|flow| self.feeds[flow].spec.is_unread) {
            let (cutoff, owed) = (self.now.time - self.retain_of(service), self.first_owed(service, Tier::Expendable));
            spare.push(0..self.storage.seek(log, &|stamp| stamp.accepted > cutoff).min(owed));
        }
        let bytes_in = |range: Range<u64>| {
            self.storage.bytes_from(log, range.start).saturating_sub(self.storage.bytes_from(log, range.end))
        };
        let spare_bytes: u64 = spare.into_iter().map(bytes_in).sum();
        self.storage.bytes(log).saturating_sub(spare_bytes)
    }

    /// How much of the buffer cannot be freed, why, and how soon that will fill it.
    pub fn buffer_report(&mut self) -> BufferReport {
        let filled = self.buffered_services().filter(|service| self.storage.bytes(service.record.log) > 0);
        let mut held_by_log: BTreeMap<LogId, u64> = BTreeMap::new();
        let mut unread: Vec<UnreadBytes> = Vec::new();
        for name in Vec::from_iter(filled.map(|service| service.record.name.clone())) {
            let held = self.held_bytes(&name);
            let service = &self.services[&name];
            let log = service.record.log;
            held_by_log.insert(log, held);
            let is_store = service.offer().role == ServiceRole::Store;
            let owed_from = self.first_owed(service, if is_store { Tier::Expendable } else { Tier::Delivered });
            let bytes = held.saturating_sub(self.storage.bytes_from(log, owed_from));
            if let Some(topic) =
                service.offer().description.topics.first().filter(|_| bytes > 0 && !service.record.waypoint)
            {
                unread.push(UnreadBytes { service: name, topic: topic.clone(), is_store, bytes });
            }
        }
        unread.sort_by_key(|unread| std::cmp::Reverse(unread.bytes));
        for log in self.owners.iter().filter(|(_, owner)| !matches!(owner, LogOwner::Service(_))).map(|(log, _)| *log) {
            held_by_log.insert(log, self.storage.bytes(log));
        }
        let held_bytes = held_by_log.values().sum();
        let room = unreserved(self.policy.buffer_limit).saturating_sub(held_bytes);
        let is_half_full = held_bytes >= self.policy.buffer_limit / 2;
        let rate = if is_half_full { self.filling_rate(held_by_log) } else { 0.0 };
        BufferReport { held_bytes, unread, full_in: time_to_fill(room, rate) }
    }

    /// In bytes a second: how fast the held items of these logs have lately arrived.
    fn filling_rate(&mut self, held_by_log: BTreeMap<LogId, u64>) -> f64 {
        let mut logs = Vec::from_iter(held_by_log.into_iter().filter(|(_, held)| *held > 0));
        logs.sort_by_key(|(_, held)| std::cmp::Reverse(*held));
        let total: u64 = logs.iter().map(|(_, held)| held).sum();
        logs.truncate(MAX_DATED_LOGS);
        let now = self.now.time;
        let (mut sampled, mut recent, mut span) = (0, 0, Duration::from_secs(1));
        for (log, held) in logs {
            let first_recent = self.storage.seek(log, &|stamp| stamp.accepted >= now - RATE_SPAN);
            let first_held = self.storage.position_keeping(log, held);
            let oldest = self.storage.stamp_at(log, first_held).map_or(now, |stamp| stamp.accepted);
            sampled += held;
            if is_growing(&mut self.storage, log, now) {
                recent += self.storage.bytes_from(log, first_recent).min(held);
            }
            span = span.max(now.since(oldest).min(RATE_SPAN));
        }
        recent as f64 / span.as_secs_f64() * total as f64 / sampled.max(1) as f64
    }

    /// How many idempotency keys are remembered.
    pub fn key_count(&self) -> u64 {
        self.keys.len() as u64
    }

    /// The producer that has the most idempotency keys. It visits every service.
    pub fn largest_key_holder(&self) -> Option<&ServiceName> {
        self.services.keys().filter(|name| self.keys.held_by(name) > 0).max_by_key(|name| self.keys.held_by(name))
    }

    /// How soon keys will be refused at the rate at which they have lately come, unless the oldest expire first.
    pub fn keys_full_in(&mut self) -> Option<Duration> {
        let room = unreserved(self.policy.max_idempotency_keys as u64).saturating_sub(self.key_count());
        let rate = self.keys.recent_rate(&mut self.storage, self.now.time, RATE_SPAN);
        time_to_fill(room, rate)
    }

    /// The bytes that each circuit keeps from being freed, largest first.
    pub fn holders(&mut self) -> Vec<(CircuitId, Option<Owner>, u64)> {
        let mut held: BTreeMap<CircuitId, u64> =
            self.inboxes.iter().map(|(circuit, log)| (*circuit, self.storage.bytes(*log))).collect();
        for service in self.services.values() {
            let head = self.storage.head(service.record.log);
            for feed in service.awake.iter().filter_map(|flow| self.feeds.get(flow)).filter(|it| it.spec.is_buffered())
            {
                let owed_from = feed.owed_from(feed.progress.delivered.position).filter(|_| !feed.spec.is_unread);
                if let Some(from) = owed_from.filter(|from| *from < head) {
                    *held.entry(feed.spec.id.circuit).or_default() += self.storage.bytes_from(service.record.log, from);
                }
            }
        }
        let mut counted = std::collections::BTreeSet::new();
        for (flow, _) in self.intakes.iter().filter(|(_, intake)| intake.target() != Some(&Target::Consumer)) {
            // What a store keeps is its own, and a stage's output was counted with its feeds.
            let log = self.target_log(*flow).filter(|log| !matches!(self.owners.get(log), Some(LogOwner::Service(_))));
            if let Some(log) = log.filter(|log| self.storage.bytes(*log) > 0 && counted.insert((flow.circuit, *log))) {
                *held.entry(flow.circuit).or_default() += self.storage.bytes(log);
            }
        }
        let holders = held.into_iter().filter(|(_, bytes)| *bytes > 0);
        let mut holders: Vec<_> =
            holders.map(|(circuit, bytes)| (circuit, self.owner_of(circuit).cloned(), bytes)).collect();
        holders.sort_by_key(|(.., bytes)| std::cmp::Reverse(*bytes));
        holders
    }

    /// A flow whose sink is here.
    pub fn flow_report(&self, flow: FlowId) -> Option<FlowReport> {
        let intake = self.intakes.get(&flow)?;
        let draining = match intake.target()? {
            Target::Operator { service, .. } => {
                let ends = intake.spec().stop != Stop::Never || intake.progress.finished.is_some();
                ends && self.services.get(service).is_some_and(|it| it.draining.contains_key(&flow))
            }
            _ => false,
        };
        Some(FlowReport {
            flow,
            health: match intake.untold_refusal() {
                // The manager would end the flow before its gap is written, which a failing disk delays.
                Some(_) => Health::Disconnected,
                None if draining => Health::Connected,
                None => intake.health,
            },
            begun: intake.progress.cursor.mark().is_some(),
            backlog: self.feed_backlog(flow).unwrap_or(intake.behind),
        })
    }

    pub fn flow_reports(&self, circuit: CircuitId) -> impl Iterator<Item = FlowReport> {
        self.intakes.range(circuit.flows()).filter_map(|(flow, _)| self.flow_report(*flow))
    }

    /// Exact, since the flow's source is here.
    pub fn feed_backlog(&self, flow: FlowId) -> Option<u64> {
        let feed = self.feeds.get(&flow)?;
        let log = self.services.get(&feed.spec.source.service)?.record.log;
        let end = self.storage.synced_head(log).min(feed.progress.end());
        if self.is_at_rest(feed) {
            return Some(0);
        }
        Some(end.saturating_sub(feed.progress.held.position.max(feed.progress.floor).max(self.storage.base(log))))
    }

    pub fn circuits(&self) -> impl Iterator<Item = CircuitId> {
        self.parts.keys().copied()
    }

    pub fn part_report(&self, circuit: CircuitId) -> Option<PartReport> {
        let is_owed_items = || self.feeds.range(circuit.flows()).any(|(flow, _)| self.feed_backlog(*flow) > Some(0));
        let part = self
            .parts
            .get(&circuit)
            .filter(|part| (!part.dormant || is_owed_items()) && !self.is_empty_part(circuit))?;
        let mut report = PartReport { circuit, owner: part.owner.clone(), flows: Vec::new(), operators: Vec::new() };
        let mut runs = |name: &ServiceName, kind| report.operators.push((name.to_string(), kind));
        for (flow, feed) in self.feeds.range(circuit.flows()) {
            let health = if self.taps.contains_key(flow) { Health::Connected } else { Health::Disconnected };
            let (spec, backlog) = (&feed.spec, self.feed_backlog(*flow).unwrap_or(0));
            report.flows.push((spec.source.clone(), spec.sink.clone(), health, backlog));
            spec.filters.iter().for_each(|_| runs(&spec.source.service, "filter"));
            spec.digest.iter().for_each(|_| runs(&spec.source.service, "scan"));
            if spec.is_buffered() && spec.sink != self.me {
                runs(&spec.source.service, "buffer");
            }
        }
        for (flow, intake) in self.intakes.range(circuit.flows()) {
            let spec = intake.spec();
            let (health, backlog) = match intake.target() {
                None if !self.taps.contains_key(flow) => (Health::Disconnected, intake.relay_backlog()),
                None => (intake.health, intake.relay_backlog()),
                Some(_) => (intake.health, intake.behind),
            };
            if !self.feeds.contains_key(flow) {
                report.flows.push((spec.source.clone(), spec.sink.clone(), health, backlog));
            }
            match intake.target() {
                None => runs(&spec.source.service, "buffer"),
                Some(Target::Operator { service, .. }) if !service.is_reserved() => runs(service, "operator"),
                Some(_) => {}
            }
        }
        for service in part.stages.keys().filter_map(|name| self.services.get(name)) {
            runs(&service.record.name, service.stage_kind());
        }
        report.operators.sort();
        report.operators.dedup();
        Some(report)
    }
}

/// A log has stopped growing once it has been silent for twice the pause between its last two uploads.
pub(super) fn is_growing(storage: &mut Storage, log: LogId, now: Time) -> bool {
    let Some(last) = storage.head(log).checked_sub(1).and_then(|last| storage.stamp_at(log, last)) else {
        return false;
    };
    let last_upload = storage.seek(log, &|stamp| stamp.accepted + UPLOAD_SPAN >= last.accepted);
    let before = last_upload.checked_sub(1).and_then(|position| storage.stamp_at(log, position));
    let pause = before.map_or(UPLOAD_SPAN, |before| last.accepted.since(before.accepted));
    now.since(last.accepted) <= 2 * pause
}

/// `rate` is for a second. What is full has no time left, though refusals have stopped its growth.
pub(super) fn time_to_fill(room: u64, rate: f64) -> Option<Duration> {
    if room == 0 { Some(Duration::ZERO) } else { Duration::try_from_secs_f64(room as f64 / rate).ok() }
}
