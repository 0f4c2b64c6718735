//! The provider's own health as a producer of the topic `$health`. It takes readings only while a circuit reads them.

use std::time::Duration;

use hourglass_model::items::ItemsBuilder;
use hourglass_model::time::Time;
use hourglass_model::{LeaseTerm, PayloadKind, ServiceName, Value};
use hourglass_registry::{HEALTH_TOPIC, OWNER_PREDICATE};
use hourglass_services::layer::{Description, Offer};
use serde::Serialize;

use super::Node;
use crate::settings::Role;

const INTERVAL: Duration = Duration::from_secs(5);
/// A reading visits every service.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Health {
    service: ServiceName,
    last: Option<Time>,
}

#[derive(Serialize)]
struct Reading<'a> {
    provider: &'a str,
    role: Role,
    home: Option<&'a str>,
    accepted_items: u64,
    dropped_items: u64,
    gaps: u64,
    lost_items: u64,
    backlog_items: u64,
    backlog_age_s: f64,
    relayed_items: u64,
    unclaimed_items: u64,
    unacked_items: u64,
    buffer_bytes: u64,
    buffer_limit_bytes: u64,
    peers: usize,
    connected_peers: usize,
    /// The longest to a connected peer.
    rtt_ms: Option<f64>,
    sent_bytes: u64,
    received_bytes: u64,
    warnings: usize,
    /// The first of them.
    warning: Option<&'a str>,
}

impl Default for Health {
    fn default() -> Health {
        Health { service: HEALTH_TOPIC.parse().expect("it is a valid name"), last: None }
    }
}

impl Node {
    pub(super) fn announce_health(&mut self) {
        let facts = [(OWNER_PREDICATE, self.me().as_str()), ("role", if self.is_core() { "core" } else { "edge" })];
        let predicates = facts.into_iter().map(|(key, text)| (key.to_owned(), Value::Text(text.to_owned()))).collect();
        let description = Description { topics: HEALTH_TOPIC.parse().into_iter().collect(), predicates };
        // Only an operator can be refused.
        _ = self.layer.announce(
            &self.health.service,
            Offer { description, ..Offer::default() },
            LeaseTerm::Forever,
            None,
        );
    }

    pub(super) fn health_deadline(&self) -> Time {
        let Some(service) =
            self.layer.service(&self.health.service).filter(|service| self.layer.is_being_read(service))
        else {
            return Time::NEVER;
        };
        let interval = self.layer.interval_asked_of(service).unwrap_or(INTERVAL).max(SHORTEST_INTERVAL);
        self.health.last.map_or(Time::ZERO, |last| last + interval)
    }

    pub(super) fn take_health_reading(&mut self) {
        if self.health_deadline() > self.now.time {
            return;
        }
        self.health.last = Some(self.now.time);
        let status = self.status();
        let connected = || status.peers.iter().filter(|peer| peer.connected);
        let reading = Reading {
            provider: status.name.as_str(),
            role: status.role,
            home: status.home.as_ref().map(|home| home.as_str()),
            accepted_items: status.accepted_items,
            dropped_items: status.dropped_items,
            gaps: status.gaps,
            lost_items: status.lost_items,
            backlog_items: status.backlog_items,
            backlog_age_s: status.backlog_age_s,
            relayed_items: status.relayed_items,
            unclaimed_items: status.unclaimed_items,
            unacked_items: status.unacked_items,
            buffer_bytes: status.buffer.used_bytes,
            buffer_limit_bytes: status.buffer.limit_bytes,
            peers: status.peers.len(),
            connected_peers: connected().count(),
            rtt_ms: connected().filter_map(|peer| peer.rtt_ms).reduce(f64::max),
            sent_bytes: status.peers.iter().map(|peer| peer.sent_bytes).sum(),
            received_bytes: status.peers.iter().map(|peer| peer.received_bytes).sum(),
            warnings: status.warnings.len(),
            warning: status.warnings.first().map(String::as_str),
        };
        let mut items = ItemsBuilder::default();
        items.push(PayloadKind::Json, None, &serde_json::to_vec(&reading).unwrap_or_default());
        if let Err(error) = self.layer.accept(&self.health.service, items.finish(), None) {
            tracing::debug!(%error, "no room for a reading of this provider's health");
        }
    }
}
