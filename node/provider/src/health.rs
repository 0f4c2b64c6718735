//! The provider's own health as a producer of the topic `$health`. It takes readings only while a circuit reads them.

use std::time::Duration;

use hourglass_model::items::ItemsBuilder;
use hourglass_model::time::Time;
use hourglass_model::{LeaseTerm, PayloadKind, ProviderName, ServiceName, Value};
use hourglass_registry::{HEALTH_TOPIC, OWNER_PREDICATE};
use hourglass_services::layer::{Description, Offer, ServiceLayer};
use serde::Serialize;

use crate::api::StatusView;
use crate::settings::Role;

const INTERVAL: Duration = Duration::from_secs(5);
/// A reading is costly, because it visits every service.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct Health {
    service: ServiceName,
    last_reading: Option<Time>,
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
    /// The longest round trip to a connected peer.
    rtt_ms: Option<f64>,
    sent_bytes: u64,
    received_bytes: u64,
    warnings: usize,
    /// The first warning.
    warning: Option<&'a str>,
}

impl Default for Health {
    fn default() -> Health {
        Health { service: HEALTH_TOPIC.parse().expect("it is a valid name"), last_reading: None }
    }
}

impl Health {
    pub(crate) fn announce(&self, me: &ProviderName, role: Role, layer: &mut ServiceLayer) {
        let fields = [(OWNER_PREDICATE, me.as_str()), ("role", if role == Role::Core { "core" } else { "edge" })];
        let predicates = fields.into_iter().map(|(key, text)| (key.to_owned(), Value::Text(text.to_owned()))).collect();
        let description = Description { topics: HEALTH_TOPIC.parse().into_iter().collect(), predicates };
        // Only the announcement of an operator can be refused.
        _ = layer.announce(&self.service, Offer { description, ..Offer::default() }, LeaseTerm::Forever, None);
    }

    /// When the next reading is due.
    pub(crate) fn deadline(&self, layer: &ServiceLayer) -> Time {
        let Some(service) = layer.service(&self.service).filter(|service| layer.is_being_read(service)) else {
            return Time::NEVER;
        };
        let interval = layer.interval_asked_of(service).unwrap_or(INTERVAL).max(SHORTEST_INTERVAL);
        self.last_reading.map_or(Time::ZERO, |last| last + interval)
    }

    pub(crate) fn take_reading(&mut self, status: &StatusView, now: Time, layer: &mut ServiceLayer) {
        self.last_reading = Some(now);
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
        items.push(
            PayloadKind::Json,
            None,
            &serde_json::to_vec(&reading).expect("text and numbers can always be written"),
        );
        if let Err(error) = layer.accept(&self.service, items.finish(), None) {
            tracing::debug!(%error, "no room for a reading of this provider's health");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{layer, name};

    #[test]
    fn the_producer_is_announced_but_takes_no_readings_while_no_circuit_reads_it() {
        let mut layer = layer("edge");
        let health = Health::default();
        health.announce(&name("edge"), Role::Edge, &mut layer);

        let predicates = &layer.service(&health.service).unwrap().offer().description.predicates;
        assert_eq!(predicates.get(OWNER_PREDICATE), Some(&Value::Text("edge".into())));
        assert_eq!(health.deadline(&layer), Time::NEVER);
    }
}
