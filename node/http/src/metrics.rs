//! Prometheus metrics. Each scrape is made afresh from the status, so a peer that has left takes its series with it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use hourglass_mqtt::MqttUsage;
use hourglass_provider::Role;
use hourglass_provider::api::{PeerView, StatusView};
use prometheus::{CounterVec, GaugeVec, Histogram, HistogramOpts, Opts, Registry, TEXT_FORMAT, TextEncoder};

use super::access::Reader;
use super::admin::Load;
use super::{Kind, Refusal, admin};

/// The most peers that get series of their own. Cores and disconnected peers come first. The totals cover all peers.
const MAX_LABELLED_PEERS: usize = 500;
/// From a fast SSD to an SD card that is collecting garbage.
const SYNC_BUCKETS: [f64; 9] = [0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0];

/// The sources of the metrics that do not come from the status.
pub struct Metrics {
    data_dir: PathBuf,
    sync_times: Histogram,
}

/// Sends Prometheus metrics
#[utoipa::path(get, path = "/metrics", operation_id = "metrics", security(("token" = ["read"])),
    responses((status = 200, description = "In the text format", body = String)))]
pub(super) async fn scrape(access: Reader) -> Result<Response, Refusal> {
    let (status, mqtt) = admin::status_of(&access).await?;
    let text = access.api.metrics.render(*status, &Load::of(&access.api), &mqtt);
    let text = text.map_err(|error| Kind::Internal.because(format!("{error}; please report this as a bug")))?;
    Ok(([(CONTENT_TYPE, TEXT_FORMAT)], text).into_response())
}

impl Metrics {
    pub fn new(data_dir: PathBuf) -> prometheus::Result<Metrics> {
        let options = HistogramOpts::new("sync_duration_seconds", "The syncs that acceptance waits for");
        Ok(Metrics { data_dir, sync_times: Histogram::with_opts(options.buckets(SYNC_BUCKETS.into()))? })
    }

    pub fn sync_times(&self) -> Histogram {
        self.sync_times.clone()
    }

    fn render(&self, mut status: StatusView, load: &Load, mqtt: &[MqttUsage]) -> prometheus::Result<String> {
        let scrape = Scrape(Registry::new_custom(Some("hourglass".into()), None)?);
        scrape.0.register(Box::new(self.sync_times()))?;
        let role = if status.role == Role::Core { "core" } else { "edge" };
        let labels = vec![status.name.as_str(), role, status.version];
        scrape.add("info", "This provider", &["provider", "role", "version"], [(labels, 1.0)])?;
        let sum = |of: fn(&PeerView) -> u64| status.peers.iter().map(of).sum::<u64>();
        let disk = rustix::fs::statvfs(&self.data_dir).ok().into_iter().flat_map(|disk| {
            [
                (
                    "disk_available_bytes",
                    "Free on the data directory's disk",
                    disk.f_bavail.saturating_mul(disk.f_frsize),
                ),
                ("disk_size_bytes", "The size of that disk", disk.f_blocks.saturating_mul(disk.f_frsize)),
            ]
        });
        let counts = [
            ("backlog_items", "Owed to a circuit, and not yet at the next provider", status.backlog_items),
            ("relayed_items", "At a relaying core, and not yet at the consumer's provider", status.relayed_items),
            ("unclaimed_items", "Retained, and not yet asked for", status.unclaimed_items),
            ("unacked_items", "Delivered here, and not yet acknowledged", status.unacked_items),
            ("accepted_items_total", "From this provider's producers and operators", status.accepted_items),
            (
                "dropped_items_total",
                "Given up here by drop-oldest, or of MQTT topics that nobody reads",
                status.dropped_items,
            ),
            ("rejected_items_total", "MQTT messages that were stored on $rejected", status.rejected_items),
            ("discarded_items_total", "Dropped, skipped or given up by proxies", status.discarded_items),
            ("gaps_total", "Reported to this provider's lossless circuits, except gaps of history", status.gaps),
            ("lost_items_total", "In those gaps, once for each circuit that missed an item", status.lost_items),
            ("unseen_losses", "Losses that no operator has marked as seen", status.unseen_losses),
            ("buffer_used_bytes", "The disk that items take", status.buffer.used_bytes),
            ("buffer_limit_bytes", "The most that they may take", status.buffer.limit_bytes),
            ("buffer_held_bytes", "The part of it that cannot be freed for room", status.buffer.held_bytes),
            ("idempotency_keys", "The keys that are remembered", status.idempotency_keys.count),
            ("idempotency_keys_limit", "The most that may be", status.idempotency_keys.limit),
            ("peers", "The providers that this one has a link to, or should have", sum(|_| 1)),
            ("peers_connected", "Those that it has a link to", sum(|peer| peer.connected.into())),
            ("api_connections", "Open to the API", load.connections),
            ("api_connections_limit", "The most that may be", load.connections_limit),
            ("api_evicted_connections_total", "Closed to make room", load.evicted_connections),
            ("api_memory_bytes", "For bodies, what they decode into, and unread answers", load.memory_bytes),
            ("api_memory_limit_bytes", "The most that those may take", load.memory_limit_bytes),
            ("api_body_memory_bytes", "The part of it for bodies that are still arriving", load.body_memory_bytes),
            ("api_body_memory_limit_bytes", "The most that those may take", load.body_memory_limit_bytes),
            ("warnings", "How many `hourglass status` would print", status.warnings.len() as u64),
        ];
        let age = ("backlog_age_seconds", "How long the oldest item of the backlog has waited", status.backlog_age_s);
        let figures = counts.into_iter().chain(disk).map(|(name, help, count)| (name, help, count as f64));
        for (name, help, value) in figures.chain([age]) {
            scrape.add(name, help, &[], [(Vec::new(), value)])?;
        }
        scrape.add_pressure(&status)?;
        scrape.add_mqtt(mqtt)?;
        status.peers.sort_by_key(|peer| (peer.role != Role::Core, peer.connected));
        let peers = status.peers.iter().take(MAX_LABELLED_PEERS);
        let link = |name, help, of: fn(&PeerView) -> Option<f64>| {
            scrape.add(name, help, &["peer"], peers.clone().filter_map(|it| Some((vec![it.name.as_str()], of(it)?))))
        };
        link("link_up", "1 while the link has a heartbeat", |peer| Some(u8::from(peer.connected).into()))?;
        link("link_round_trip_seconds", "As last measured", |peer| Some(peer.rtt_ms? / 1000.0))?;
        link("link_sent_bytes_total", "After compression, before encryption", |peer| Some(peer.sent_bytes as f64))?;
        link("link_received_bytes_total", "Counted as those sent are", |peer| Some(peer.received_bytes as f64))?;
        TextEncoder::new().encode_to_string(&scrape.0.gather())
    }
}

struct Scrape(Registry);

impl Scrape {
    /// What fills the buffer and the idempotency keys, and how long is left. The times are there from half full.
    fn add_pressure(&self, status: &StatusView) -> prometheus::Result<()> {
        let buffer = &status.buffer;
        let keys = &status.idempotency_keys;
        let circuits = buffer.held_by.iter().map(|it| ("circuit", it.name.as_deref().unwrap_or(&it.circuit), it.bytes));
        let unread =
            buffer.unread.iter().map(|it| (if it.store { "store" } else { "topic" }, it.topic.as_str(), it.bytes));
        let mut holders: BTreeMap<Vec<&str>, f64> = BTreeMap::new();
        for (kind, name, bytes) in circuits.chain(unread) {
            *holders.entry(vec![kind, name]).or_default() += bytes as f64;
        }
        let largest = holders.iter().max_by(|one, other| one.1.total_cmp(other.1)).map(|(labels, _)| labels.clone());
        let time_left = largest.zip(buffer.full_in_s.map(|seconds| seconds as f64));
        self.add("buffer_holder_bytes", "What the largest holders keep in the buffer", &["kind", "holder"], holders)?;
        self.add("buffer_full_in_seconds", "Until the largest holder is refused", &["kind", "holder"], time_left)?;
        let holder = keys.largest_holder.as_ref().map(|name| vec![name.as_str()]);
        let time_left = holder.zip(keys.full_in_s.map(|seconds| seconds as f64));
        self.add("idempotency_keys_full_in_seconds", "Until the largest holder is refused", &["holder"], time_left)
    }

    fn add_mqtt(&self, usage: &[MqttUsage]) -> prometheus::Result<()> {
        let always = |name, help, of: fn(&MqttUsage) -> u64| {
            self.add(name, help, &["resource"], usage.iter().map(|it| (vec![it.resource], of(it) as f64)))
        };
        always("mqtt_used", "MQTT's connections, persistent sessions and topics", |it| it.used)?;
        always("mqtt_limit", "The most that there may be", |it| it.limit)?;
        let from_half = |name, help, of: fn(&MqttUsage) -> Option<u64>| {
            let series =
                usage.iter().filter_map(|it| Some((vec![it.resource, it.largest_holder.as_deref()?], of(it)? as f64)));
            self.add(name, help, &["resource", "holder"], series)
        };
        from_half("mqtt_largest_held", "From half full, what the largest holder has", |it| it.largest_held)?;
        from_half("mqtt_full_in_seconds", "Until the largest holder is refused", |it| it.full_in_s)
    }

    /// Registers a counter if the name ends in `_total`, and otherwise a gauge.
    fn add<'a>(
        &self,
        name: &str,
        help: &str,
        labels: &[&str],
        series: impl IntoIterator<Item = (Vec<&'a str>, f64)>,
    ) -> prometheus::Result<()> {
        if name.ends_with("_total") {
            let counters = CounterVec::new(Opts::new(name, help), labels)?;
            for (values, count) in series {
                counters.with_label_values(&values).inc_by(count);
            }
            return self.0.register(Box::new(counters));
        }
        let gauges = GaugeVec::new(Opts::new(name, help), labels)?;
        for (values, value) in series {
            gauges.with_label_values(&values).set(value);
        }
        self.0.register(Box::new(gauges))
    }
}
