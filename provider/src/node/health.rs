//! The provider's own health as a producer of the topic `$health`. It takes readings only while a circuit reads them.

use std::time::Duration;

use hourglass_hcdl::{LeaseTerm, PayloadKind, ServiceName, Value};
use hourglass_registry::{HEALTH_TOPIC, OWNER_PREDICATE};
use hourglass_services::items::ItemsBuilder;
use hourglass_services::layer::{Description, Offer};
use hourglass_services::time::Time;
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
    backlog_items: u64,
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
}

impl Default for Health {
    fn default() -> Health {
        Health { service: HEALTH_TOPIC.parse().expect("it is a valid name"), last: None }
    }
}

impl Node {
    pub(super) fn announce_health(&mut self) {
        let predicates = [(OWNER_PREDICATE.to_owned(), Value::Text(self.me().to_string()))].into_iter().collect();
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
            backlog_items: status.backlog_items,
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
        };
        let mut items = ItemsBuilder::default();
        items.push(PayloadKind::Json, None, &serde_json::to_vec(&reading).unwrap_or_default());
        if let Err(error) = self.layer.accept(&self.health.service, items.finish(), None) {
            tracing::debug!(%error, "no room for a reading of this provider's health");
        }
    }
}
